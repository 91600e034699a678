"""A tabulated distribution function and its inverse, for optimal transport on the line.

Transport needs thousands of quantiles of one member. So its mass is integrated once, on intervals
called *panels*, and each quantile is then found within its panel by Newton's method.

The table is in the unconstrained variable s, which is x, log x or logit x according to the support.
A probability is always that of the nearer tail, which keeps its digits. Everything can be
differentiated in the parameters, to any order.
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

_NEWTON_STEPS = 20  # Newton's method is quicker, but may cycle. Only bisection is used after these.
_MAX_STEPS = 80  # This leaves bisection enough halvings for the digits of float64.


def check_on_line(family: type[Distribution], support: Domain) -> None:
    """Raise `TypeError` unless the family is univariate, continuous and not one of angles."""
    if issubclass(family, VonMises):
        raise TypeError("Transport on a circle is not supported.")
    if support.bounds is None or support.is_discrete:
        raise TypeError(
            f"Transport here needs a continuous univariate family, got {family.__name__}."
        )


def least_tail(like: Any) -> float:
    """Return the tail probability at which integrals are cut off. Its cube does not underflow."""
    return float(jnp.finfo(like.dtype).tiny) ** (1 / 3)


class LineDensity(eqx.Module):
    """One member's log-density of the unconstrained variable s, which is safe to differentiate.

    Close to an end of the support, a formula's derivatives would overflow, or its argument would
    round to the end. There the density is continued as a power of the distance from that end.
    """

    p: Distribution
    log_normaliser: Array
    mode: Array
    cuts: Array
    """The s below and above which that power law applies, or ∓∞ on a side that has no end."""

    def __init__(self, p: Distribution, mode: Array):
        self.p, self.log_normaliser, self.mode = p, _log_normaliser(p), mode
        ends = jax.lax.stop_gradient(jnp.array(self.bounds, mode.dtype))
        has_end, eps = jnp.isfinite(ends), epsilon(mode)
        width = jnp.where(has_end.all(), ends[1] - ends[0], 1)
        sides = jnp.where(has_end.all(), jnp.array([1, -1], mode.dtype), 1)
        near = jnp.log(least_tail(mode)) / 2 + jnp.where(has_end.all(), 0, mode)
        cuts = sides * jnp.maximum(near, jnp.log(eps**0.5 * jnp.abs(ends) / width))
        # The one end of a half-line lies at s = −∞.
        lower = jnp.where(has_end[0], cuts[0], jnp.where(has_end[1], cuts[1], -jnp.inf))
        self.cuts = jnp.stack([lower, jnp.where(has_end.all(), cuts[1], jnp.inf)])

    @property
    def bounds(self) -> Any:
        return self.p.support.bounds

    @property
    def is_reversed(self) -> Array:
        """Whether x falls as s grows, as it does on a support with only an upper end."""
        return runs_downwards(self.bounds)

    def image(self, s: Array) -> Array:
        """Map s to the observation x."""
        return s if self.is_unbounded else onto(self.bounds, s)[0]

    @lazy_jit
    def __call__(self, s: Array) -> Array:
        """Return the log-density. It is −∞ where the density underflows, with no NaN derivative."""
        return _log_density(self, s)

    @property
    def is_unbounded(self) -> bool:
        return is_concrete(self.bounds) and not np.isfinite(self.bounds).any()

    @lazy_jit
    def formula(self, s: Array) -> Array:
        """Return the log-density, continued linearly in s beyond the `cuts`."""
        if self.is_unbounded:
            return _log_kernel(self.p, s) - self.log_normaliser
        is_below, is_above = s < self.cuts[0], s > self.cuts[1]
        inside = jnp.where(is_below, self.cuts[0], jnp.where(is_above, self.cuts[1], s))
        inwards = jnp.array([1, -1], s.dtype)
        is_needed = jnp.stack([is_below.any(), is_above.any()])
        beside = jnp.where(is_needed, self.cuts + inwards, self.mode)
        logs = on_line(partial(_log_kernel, self.p), self.bounds)(jnp.append(inside, beside))
        at_inside = logs[:-2].reshape(s.shape)
        fall = jnp.where(is_below, logs[-2], jnp.where(is_above, logs[-1], at_inside)) - at_inside
        return at_inside - fall * jnp.where(is_below, inside - s, s - inside) - self.log_normaliser


def _log_normaliser(p: Distribution) -> Array:
    """Return a `DerivedFamily`'s log-partition, so that it is integrated only once, or else 0."""
    return p.psi._value(p.theta) if isinstance(p, DerivedFamily) else jnp.zeros((), p.dtype)


def _log_kernel(p: Distribution, x: Array) -> Array:
    """Return the log-density of x, without the term of `_log_normaliser`."""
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

    def where_positive(density: LineDensity, s: Array) -> Array:
        safe = jnp.where(logs > -jnp.inf, s, density.mode)
        return jnp.where(logs > -jnp.inf, density.formula(safe), 0)

    return logs, jax.jvp(where_positive, primals, tangents)[1]


class Cumulative(eqx.Module):
    """One member's distribution function, tabulated at the edges of a quadrature's panels."""

    density: LineDensity
    panels: Panels
    """The panels of the quadrature, in order."""
    below: Array
    """The probability below each panel."""
    above: Array
    """The probability above each panel."""
    total: Array

    @property
    def is_complete(self) -> Array:
        """Whether the panels hold all the mass."""
        return jnp.abs(self.total - 1) < tolerance(self.total)

    def locate(self, s: Array) -> tuple[Array, Array]:
        """Return the panel of each point, and whether the upper tail is the smaller one there."""
        cell = jnp.searchsorted(_edge(self.panels, 0), s, side="right").clip(1) - 1
        return cell, self.below[cell] > self.above[cell]

    @lazy_jit
    def tail(self, s: Array, cell: Array, is_upper: Array) -> Array:
        """Return the probability above `s` if `is_upper`, or else below. `cell` is its panel."""
        panel = jax.tree.map(lambda a: a[cell], self.panels)
        cut = jnp.arcsinh((s - panel.centres) / panel.widths)
        low, high = jnp.where(is_upper, cut, panel.low), jnp.where(is_upper, panel.high, cut)
        part = _masses(self.density, panel._replace(low=low, high=high))
        return part + jnp.where(is_upper, self.above[cell], self.below[cell])

    def quantile(self, mass: Array, is_upper: Array) -> Array:
        """Return the x that has the probability `mass` above it if `is_upper`, or else below it."""
        return self.density.image(self.invert(mass, is_upper))

    def invert(self, mass: Array, is_upper: Array) -> Array:
        """Return `quantile` as a value of s. `is_upper` still refers to the order of x."""
        return _root(self, mass, is_upper ^ self.density.is_reversed)[0]


@lazy_jit
def tabulate(p: Distribution, like: Cumulative | None = None) -> Cumulative:
    """Tabulate one member's distribution function, on the panels of the table `like` if given."""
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
    """Return a mode of s, and panels in increasing order that resolve the density."""
    landmarks = _landmarks(p)
    mode = jnp.ravel(landmarks.centres)[0]
    panels = refine(ladder(landmarks), LineDensity(p, mode))[0]
    # The array is padded with panels of no width. They are moved to the end of the last one.
    is_used = panels.high > panels.low
    order = jnp.argsort(jnp.where(is_used, _edge(panels, 0), jnp.inf))
    panels = jax.tree.map(lambda a: a[order], panels)
    last = jax.tree.map(lambda a: a[is_used.sum() - 1], panels).part(1, 1)
    return mode, jax.tree.map(lambda a, b: jnp.where(is_used[order], a, b), panels, last)


def _landmarks(p: Distribution) -> Landmarks:
    """Locate the mass. A user's family is searched without its normaliser, which is an integral."""
    if isinstance(p, DerivedFamily) and p.support.bounds is not None:
        kernel = on_line(partial(_log_kernel, p), p.support.bounds)
        return find_modes(kernel, p.dtype)[0].heaviest(6)
    return p.landmarks()


def _edge(panels: Panels, fraction: int) -> Array:
    """Return each panel's lower edge for `fraction` 0, or its upper edge for 1."""
    return panels.position(jnp.full_like(panels.low, fraction))


def _masses(density: LineDensity, panels: Panels) -> Array:
    """Return the probability of each panel."""
    return jnp.sum(jnp.exp(density(panels.position(panels.fractions()))) * panels.weights(), 0)


@jax.custom_jvp
def _root(table: Cumulative, mass: Array, is_upper: Array) -> tuple[Array, Array]:
    """Return the s with the tail probability `mass`, and its panel, by bracketed Newton steps."""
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
    """Differentiate the root implicitly: it moves by the change of its tail over the density."""
    table, _, is_upper = primals
    s, cell = _root(*primals)
    d_tail = jax.jvp(lambda table: table.tail(s, cell, is_upper), (table,), tangents[:1])[1]
    ds = per_density(jnp.where(is_upper, -1, 1) * (tangents[1] - d_tail), table.density(s))
    return (s, cell), (ds, np.zeros(cell.shape, jax.dtypes.float0))


def per_density(mass: Array, log_density: Array, power: float = 1) -> Array:
    """Divide `mass` by a power of the density, in such a way that no derivative overflows."""
    logs = power * jnp.where(log_density > -jnp.inf, log_density, 0)
    unit = jax.lax.stop_gradient(logs)
    return mass * jnp.exp(-unit) * jnp.exp(unit - logs)
