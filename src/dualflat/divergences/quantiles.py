"""The distribution function of a continuous member and its inverse, from one table of masses.

Points lie on the line that `onto` maps to the support. A mass is that of the nearer tail, which
keeps its digits. Everything can be differentiated in the parameters, to any order.
"""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.distributions import Distribution, VonMises
from dualflat.distributions.derived import DerivedFamily
from dualflat.execution.policy import lazy_jit
from dualflat.numerics.control import is_concrete
from dualflat.numerics.domains import Domain
from dualflat.numerics.linalg import epsilon
from dualflat.numerics.quadrature import (
    Landmarks,
    Panels,
    find_modes,
    ladder,
    on_line,
    onto,
    refine,
    runs_downwards,
    tolerance,
)

_NEWTON_STEPS = 20  # After these, bisection alone is sure to finish.
_MAX_STEPS = 80


def check_on_line(family: type[Distribution], support: Domain) -> None:
    if issubclass(family, VonMises):
        raise TypeError("Transport on a circle is not supported.")
    if support.bounds is None or support.is_discrete:
        raise TypeError(
            f"Transport here needs a continuous univariate family, got {family.__name__}."
        )


def least_tail(like: Any) -> float:
    """The mass beyond which an integral is cut off. Its cube does not underflow."""
    return float(jnp.finfo(like.dtype).tiny) ** (1 / 3)


class LineDensity(eqx.Module):
    """Close to an end of the support, where a formula's derivatives would overflow or its argument
    round to the end, the density goes on as a power of the distance."""

    p: Distribution
    log_normaliser: Array
    mode: Array
    cuts: Array
    """Where that begins, on each side. They are infinite where the support has no end."""

    def __init__(self, p: Distribution, mode: Array):
        self.p, self.log_normaliser, self.mode = p, _log_normaliser(p), mode
        ends = jax.lax.stop_gradient(jnp.array(self.bounds, mode.dtype))
        has_end, eps = jnp.isfinite(ends), epsilon(mode)
        width = jnp.where(has_end.all(), ends[1] - ends[0], 1)
        sides = jnp.where(has_end.all(), jnp.array([1, -1], mode.dtype), 1)
        near = jnp.log(least_tail(mode)) / 2 + jnp.where(has_end.all(), 0, mode)
        cuts = sides * jnp.maximum(near, jnp.log(eps**0.5 * jnp.abs(ends) / width))
        # A half-line has its one end on the left.
        lower = jnp.where(has_end[0], cuts[0], jnp.where(has_end[1], cuts[1], -jnp.inf))
        self.cuts = jnp.stack([lower, jnp.where(has_end.all(), cuts[1], jnp.inf)])

    @property
    def bounds(self) -> Any:
        return self.p.support.bounds

    @property
    def is_reversed(self) -> Array:
        """Whether the line runs down the support, as it does on one with only an upper end."""
        return runs_downwards(self.bounds)

    def image(self, s: Array) -> Array:
        return s if self.is_unbounded else onto(self.bounds, s)[0]

    @lazy_jit
    def __call__(self, s: Array) -> Array:
        """The logarithm. Where the density underflows it is −∞, with no NaN in its derivatives."""
        return _log_density(self, s)

    @property
    def is_unbounded(self) -> bool:
        return is_concrete(self.bounds) and not np.isfinite(self.bounds).any()

    @lazy_jit
    def formula(self, s: Array) -> Array:
        if self.is_unbounded:
            return _log_kernel(self.p, s) - self.log_normaliser
        is_below, is_above = s < self.cuts[0], s > self.cuts[1]
        inside = jnp.where(is_below, self.cuts[0], jnp.where(is_above, self.cuts[1], s))
        inwards = jnp.array([1, -1], s.dtype)
        is_needed = jnp.stack([is_below.any(), is_above.any()])
        beside = jnp.where(is_needed, self.cuts + inwards, self.mode)
        logs = on_line(partial(_log_kernel, self.p), self.bounds)(jnp.append(inside, beside))
        own = logs[:-2].reshape(s.shape)
        fall = jnp.where(is_below, logs[-2], jnp.where(is_above, logs[-1], own)) - own
        return own - fall * jnp.where(is_below, inside - s, s - inside) - self.log_normaliser


def _log_normaliser(p: Distribution) -> Array:
    """A family of the user's integrates for it, so it is kept out of the loops."""
    return p.psi._value(p.theta) if isinstance(p, DerivedFamily) else jnp.zeros((), p.dtype)


def _log_kernel(p: Distribution, x: Array) -> Array:
    if isinstance(p, DerivedFamily):
        return jnp.sum(p.sufficient_statistics(x) * p.theta, -1) + p.log_base_measure(x)
    return p.log_density(x)


@jax.custom_jvp
def _log_density(density: LineDensity, s: Array) -> Array:
    logs = density.formula(s)
    return jnp.where(jnp.exp(logs) > 0, logs, -jnp.inf)


@_log_density.defjvp
def _log_density_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    logs = _log_density(*primals)

    def harmless(density: LineDensity, s: Array) -> Array:
        safe = jnp.where(logs > -jnp.inf, s, density.mode)
        return jnp.where(logs > -jnp.inf, density.formula(safe), 0)

    return logs, jax.jvp(harmless, primals, tangents)[1]


class Cumulative(eqx.Module):
    density: LineDensity
    panels: Panels
    """The panels of the quadrature, in order."""
    below: Array
    above: Array
    """The masses on each side of each panel."""
    total: Array

    @property
    def is_complete(self) -> Array:
        return jnp.abs(self.total - 1) < tolerance(self.total)

    def locate(self, s: Array) -> tuple[Array, Array]:
        """The panel of each point, and whether the upper tail is the nearer there."""
        cell = jnp.searchsorted(_edge(self.panels, 0), s, side="right").clip(1) - 1
        return cell, self.below[cell] > self.above[cell]

    @lazy_jit
    def tail(self, s: Array, cell: Array, is_upper: Array) -> Array:
        """The mass on one side of s, which lies in the panel `cell`."""
        panel = jax.tree.map(lambda a: a[cell], self.panels)
        cut = jnp.arcsinh((s - panel.centres) / panel.widths)
        low, high = jnp.where(is_upper, cut, panel.low), jnp.where(is_upper, panel.high, cut)
        part = _masses(self.density, panel._replace(low=low, high=high))
        return part + jnp.where(is_upper, self.above[cell], self.below[cell])

    def quantile(self, mass: Array, is_upper: Array) -> Array:
        """The point of the support that has `mass` on one side."""
        return self.density.image(self.invert(mass, is_upper))

    def invert(self, mass: Array, is_upper: Array) -> Array:
        """Return the quantile on the real line. `is_upper` names the tail in the support."""
        return _root(self, mass, is_upper ^ self.density.is_reversed)[0]


@lazy_jit
def tabulate(p: Distribution, like: Cumulative | None = None) -> Cumulative:
    """Tabulate one member's distribution function.

    An earlier table of it spares the search for panels.
    """
    if like is None:
        mode, panels = _panels_for(jax.lax.stop_gradient(p))
    else:
        mode, panels = like.density.mode, like.panels
    density = LineDensity(p, mode)
    masses = _masses(density, panels)
    below = jnp.append(0, jnp.cumsum(masses)[:-1])
    above = jnp.append(jax.lax.cumsum(masses, reverse=True)[1:], 0)
    return Cumulative(density, panels, below, above, masses.sum())


@lazy_jit
def _panels_for(p: Distribution) -> tuple[Array, Panels]:
    landmarks = _landmarks(p)
    mode = jnp.ravel(landmarks.centres)[0]
    panels = refine(ladder(landmarks), LineDensity(p, mode))[0]
    # Places that are not in use have no width. They become empty panels after the last.
    is_used = panels.high > panels.low
    order = jnp.argsort(jnp.where(is_used, _edge(panels, 0), jnp.inf))
    panels = jax.tree.map(lambda a: a[order], panels)
    last = jax.tree.map(lambda a: a[is_used.sum() - 1], panels).part(1, 1)
    return mode, jax.tree.map(lambda a, b: jnp.where(is_used[order], a, b), panels, last)


def _landmarks(p: Distribution) -> Landmarks:
    """A family of the user's is searched without its normaliser, which is an integral."""
    if isinstance(p, DerivedFamily) and p.support.bounds is not None:
        kernel = on_line(partial(_log_kernel, p), p.support.bounds)
        return find_modes(kernel, p.dtype)[0].heaviest(6)
    return p.landmarks()


def _edge(panels: Panels, fraction: int) -> Array:
    return panels.position(jnp.full_like(panels.low, fraction))


def _masses(density: LineDensity, panels: Panels) -> Array:
    return jnp.sum(jnp.exp(density(panels.position(panels.fractions()))) * panels.weights(), 0)


@jax.custom_jvp
def _root(table: Cumulative, mass: Array, is_upper: Array) -> tuple[Array, Array]:
    """The point and its panel, by Newton's method on the tail's logarithm within a bracket."""
    from_below = jnp.searchsorted(table.below, mass).clip(1) - 1
    cell = jnp.where(is_upper, jnp.searchsorted(-table.above, -mass), from_below)
    start, end = (_edge(table.panels, fraction)[cell] for fraction in (0, 1))
    sign = jnp.where(is_upper, -1, 1)

    def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        s, low, high, is_done, steps = carry
        tail = table.tail(s, cell, is_upper)
        excess = sign * jnp.log(tail / mass)
        low, high = jnp.where(excess < 0, s, low), jnp.where(excess < 0, high, s)
        guess = s - excess * tail / jnp.exp(table.density(s))
        is_inside = (guess >= low) & (guess <= high) & (steps < _NEWTON_STEPS)
        is_close = jnp.abs(excess) < epsilon(s) ** 0.6
        moved = jnp.where(is_inside, guess, jnp.where(is_close, s, (low + high) / 2))
        return jnp.where(is_done, s, moved), low, high, is_done | is_close | (moved == s), steps + 1

    first = (start + end) / 2, start, end, jnp.isnan(mass + table.total), 0
    return jax.lax.while_loop(lambda c: ~c[3].all() & (c[4] < _MAX_STEPS), advance, first)[0], cell


@_root.defjvp
def _root_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    table, _, is_upper = primals
    s, cell = _root(*primals)
    gain = jax.jvp(lambda table: table.tail(s, cell, is_upper), (table,), tangents[:1])[1]
    slope = per_density(jnp.where(is_upper, -1, 1) * (tangents[1] - gain), table.density(s))
    return (s, cell), (slope, np.zeros(cell.shape, jax.dtypes.float0))


def per_density(mass: Array, log_density: Array, power: float = 1) -> Array:
    """Divided by a power of the density, in such a way that no derivative overflows."""
    logs = power * jnp.where(log_density > -jnp.inf, log_density, 0)
    unit = jax.lax.stop_gradient(logs)
    return mass * jnp.exp(-unit) * jnp.exp(unit - logs)
