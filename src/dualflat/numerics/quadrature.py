"""Quadrature rules that are placed where the mass is.

A *landmark* is a centre and a width. From each one, a ladder of panels runs outwards, growing until
it reaches the end of the floating-point range, and each panel gets a Gauss-Legendre rule. Rules are
constants to autodiff: an integral is differentiated through its integrand.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erfc
from jax.typing import ArrayLike

from dualflat.numerics.derivatives import slope
from dualflat.numerics.linalg import epsilon
from dualflat.numerics.tolerances import rounding_tolerance

_GRID, _SPACING = np.linspace(-3.6, 3.6, 96, retstep=True)
_NODES = np.exp(_GRID - np.exp(-_GRID))
EXPONENTIAL_RULE = _NODES, _SPACING * _NODES * (1 + np.exp(-_GRID)) * np.exp(-_NODES)
"""Nodes and weights for ∫ exp(−s) f(s) ds over s > 0, by a double-exponential substitution."""

# Panel edges, as the arcsinh of the distance from a landmark in widths.
_RUNGS = np.r_[
    np.arange(0.5, 4.5, 0.5), 5, 6, 8, 10, 12, 15, 18, 22, 27, 34, 45, 64, 90, 128, 200, 300
]
_ORDER = 12
_MODES = 64  # How many modes a search can hold.
_SLIGHT_MODES = 8  # How many of negligible mass it follows, as a tail may have no end of them.
_SUMMED = 128  # How many integers at each end of a range are summed one by one.

Bounds = tuple[Any, Any]
Integrand = Callable[[Array], Array]


def gauss_legendre(order: int, dtype: jnp.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(order)
    return ((nodes + 1) / 2).astype(dtype), (weights / 2).astype(dtype)


def tolerance(like: Array) -> float:
    """The relative error above which an integral counts as failed: 2e-9 in float64."""
    return epsilon(like) ** 0.55


class Landmarks(NamedTuple):
    centres: Array
    widths: Array


def join(*landmarks: Landmarks) -> Landmarks:
    return jax.tree.map(lambda *parts: jnp.concatenate([jnp.ravel(a) for a in parts]), *landmarks)


class Modes(NamedTuple):
    """The local maxima of a density. Places that are not in use have no mass."""

    centres: Array
    widths: Array
    log_masses: Array
    """Roughly: the height times the width."""

    def heaviest(self, count: int) -> Landmarks:
        log_masses, places = jax.lax.top_k(self.log_masses, count)
        places = jnp.where(log_masses > -jnp.inf, places, places[0])
        return Landmarks(self.centres[places], self.widths[places])


class Quadrature(NamedTuple):
    """∫ f ≈ Σ exp(`log_weights`) f(`nodes`)."""

    nodes: Array
    log_weights: Array
    is_outer: Array
    """Nodes so far out that a convergent integral gets nothing from them."""

    def keep(self, useful: Array) -> "Quadrature":
        """Give the other nodes no weight, and move them to where the integrand is harmless."""
        useful &= self.log_weights > -jnp.inf
        harmless = self.nodes[jnp.argmax(jnp.where(useful, 2 - self.is_outer, 0))]
        nodes = jax.vmap(jnp.where, (0, 0, None))(useful, self.nodes, harmless)
        return Quadrature(nodes, jnp.where(useful, self.log_weights, -jnp.inf), self.is_outer)

    def onto(self, bounds: Bounds) -> "Quadrature":
        """The same weights, with the nodes mapped from the line onto an interval.

        On a half-line, nodes whose squares would overflow are drawn in, and count as outer ones.
        """
        is_half = jnp.isfinite(bounds[0]) ^ jnp.isfinite(bounds[1])
        reach = np.log(jnp.finfo(self.nodes.dtype).max)
        nodes = jnp.where(is_half & (self.nodes > 0.48 * reach), 0.48 * reach, self.nodes)
        is_outer = self.is_outer | (is_half & (nodes > 0.42 * reach))
        return Quadrature(onto(bounds, nodes)[0], self.log_weights, is_outer)

    def unless(self, failed: Array) -> "Quadrature":
        return self._replace(log_weights=jnp.where(failed, jnp.nan, self.log_weights))

    def total(self, terms: Array) -> Array:
        """The sum of weighted terms along the last axis, or NaN if it has not converged."""
        sizes = jnp.abs(jax.lax.stop_gradient(terms))
        outer = jnp.sum(jnp.where(self.is_outer, sizes, 0), axis=-1)
        return terms.sum(-1) * jnp.where(outer > tolerance(terms) * sizes.sum(-1), jnp.nan, 1)


def concatenate(*rules: Quadrature) -> Quadrature:
    """The rule for the sum of several integrals."""
    return jax.tree.map(lambda *parts: jnp.concatenate([jnp.ravel(a) for a in parts]), *rules)


def point_rule(points: Array) -> Quadrature:
    """A plain sum."""
    return Quadrature(points, jnp.zeros(len(points), points.dtype), jnp.zeros(len(points), bool))


class Panels(NamedTuple):
    """The intervals `centres` + `widths` sinh(v), for v from `low` to `high`."""

    centres: Array
    widths: Array
    low: Array
    high: Array
    is_outer: Array

    def position(self, fraction: Array) -> Array:
        return self.centres + self.widths * jnp.sinh(self.low + fraction * (self.high - self.low))

    def part(self, start: ArrayLike, end: ArrayLike) -> "Panels":
        span = self.high - self.low
        return self._replace(low=self.low + start * span, high=self.low + end * span)

    def split(self, parts: int) -> "Panels":
        cuts = np.linspace(0, 1, parts + 1, dtype=self.low.dtype)
        pieces = [self.part(start, end) for start, end in pairwise(cuts)]
        return jax.tree.map(lambda *a: jnp.concatenate(a), *pieces)

    def fractions(self) -> Any:
        """Where the nodes lie in a panel. Arrays over nodes have one more axis, in front."""
        return gauss_legendre(_ORDER, self.low.dtype)[0].reshape(-1, *[1] * self.low.ndim)

    def weights(self) -> Array:
        t, span = self.fractions(), self.high - self.low
        unit = gauss_legendre(_ORDER, self.low.dtype)[1].reshape(t.shape)
        return unit * span * self.widths * jnp.cosh(self.low + t * span)

    def rule(self) -> Quadrature:
        nodes = self.position(self.fractions())
        return Quadrature(
            nodes, jnp.log(self.weights()), jnp.broadcast_to(self.is_outer, nodes.shape)
        )

    def flat_rule(self) -> Quadrature:
        return jax.tree.map(jnp.ravel, self.rule())

    def log_masses(self, log_integrand: Integrand) -> Array:
        nodes, log_weights, _ = self.rule()
        return jax.nn.logsumexp(_defined(log_integrand(nodes) + log_weights), axis=0)


def ladder(
    landmarks: Landmarks,
    lower: ArrayLike = -np.inf,
    upper: ArrayLike = np.inf,
    breaks: Array | None = None,
) -> Panels:
    """Panels in order from `lower` to `upper`, of which none straddles one of the `breaks`."""
    centres, widths = jax.lax.stop_gradient(join(landmarks))
    largest = float(jnp.finfo(centres.dtype).max)
    rungs = np.minimum(_RUNGS, 0.42 * np.log(largest))  # Squares must not overflow.
    steps = np.sinh(np.r_[-rungs[::-1], 0, rungs]).astype(centres.dtype)
    edges = jnp.ravel(centres[:, None] + widths[:, None] * steps)
    if breaks is not None:
        edges = jnp.append(edges, jax.lax.stop_gradient(breaks).clip(edges.min(), edges.max()))
    edges = jnp.sort(edges)
    edges = jnp.clip(edges, jnp.maximum(lower, -largest), jnp.minimum(upper, largest))
    # A panel is spaced by the landmark from which it looks widest.
    views = jnp.arcsinh((edges - centres[:, None]) / widths[:, None])
    spans = _defined(jnp.diff(views, axis=1))
    own = jnp.argmax(jnp.where(spans < jnp.inf, spans, 0), axis=0)
    index = jnp.arange(len(edges) - 1)
    reach = jnp.maximum(jnp.abs(views[:, :-1]), jnp.abs(views[:, 1:])).min(axis=0)
    is_outer = reach > 0.95 * rungs[-1]
    return Panels(centres[own], widths[own], views[own, index], views[own, index + 1], is_outer)


def refine(
    panels: Panels, log_integrand: Integrand, count: int = 32, modes: Modes | None = None
) -> tuple[Panels, Array]:
    """Halve the worst panel, up to `count` times. Also gives the relative error that is left.

    Any of the `modes` that could hide between a panel's nodes counts as an error of that panel.
    """
    starts, ends = np.array([[0, 0, 0.5], [1, 0.5, 1]], panels.low.dtype)[..., None]
    first_look = panels.part(starts, ends).log_masses(log_integrand)
    log_unit = first_look.max()

    def assess(panels: Panels, log_masses: Array) -> tuple[Panels, Array, Array]:
        whole, left, right = jnp.exp(log_masses - log_unit)
        errors = jnp.where(panels.is_outer, whole, jnp.abs(whole - left - right))
        if modes is not None:
            errors += jnp.exp(_hidden(panels, modes) - log_unit)
        return panels, whole, errors

    def halve(carry: tuple[Any, Any]) -> tuple[Any, Any]:
        (panels, _, errors), slot = carry
        worst = jnp.argmax(errors)
        twice = jax.tree.map(lambda a: a[worst, None].repeat(2), panels)
        pair = twice.part(starts[1:, 0], ends[1:, 0])
        halves = assess(pair, pair.part(starts, ends).log_masses(log_integrand))
        places = jnp.stack([worst, slot])
        return jax.tree.map(lambda a, b: a.at[places].set(b), carry[0], halves), slot + 1

    def is_rough(carry: tuple[Any, Any]) -> Array:
        (_, masses, errors), slot = carry
        return (slot < len(errors)) & (errors.max() > epsilon(errors) * masses.sum())

    padded = jax.tree.map(lambda a: jnp.pad(a, (0, count)), assess(panels, first_look))
    panels, masses, errors = jax.lax.while_loop(is_rough, halve, (padded, len(panels.low)))[0]
    return panels, errors.sum() / masses.sum()


def _hidden(panels: Panels, modes: Modes) -> Array:
    """For each panel, the log-mass of the heaviest far narrower mode that reaches into it."""
    start, end = (panels.position(jnp.full_like(panels.low, t))[:, None] for t in (0, 1))
    reach = 8 * modes.widths
    overlaps = (start < modes.centres + reach) & (end > modes.centres - reach)
    hides = overlaps & (end - start > 2 * reach)
    return jnp.where(hides, modes.log_masses, -jnp.inf).max(-1)


def find_modes(log_density: Integrand, dtype: jnp.dtype) -> tuple[Modes, Array]:
    """The modes of a density on the line, wherever they lie, and whether there was room for all.

    A scan looks for turns of the slope on a grid that widens with the distance from its origin. So
    it cannot part distant modes, and every mode that is found becomes the origin of a scan.
    """
    grid = 1e-12 * jnp.sinh(jnp.linspace(-63, 63, 1024, dtype=dtype))
    eps = epsilon(grid)

    def scan(carry: tuple[Modes, Array, Array]) -> tuple[Modes, Array, Array]:
        modes, found, scanned = carry
        points = jnp.append(0, modes.centres)[scanned] + grid
        values, slopes = jax.jvp(log_density, (points,), (jnp.ones_like(points),))
        low, high, values = points[:-1], points[1:], _defined(values)
        rises = jnp.maximum(slopes[:-1], -slopes[1:]) * (high - low)
        # What a cell can hold, if the log-density is concave in it.
        bounds = _defined(jnp.maximum(values[:-1], values[1:]) + rises + jnp.log(high - low))

        # Rounding makes the slope turn again and again on the flat top of a known mode.
        margins = jnp.where(rises < rounding_tolerance(grid), 1, 0)[:, None] * modes.widths
        first, last = low[:, None] - margins, high[:, None] + margins
        is_known = (first <= modes.centres) & (modes.centres <= last)
        in_use = jnp.arange(_MODES) < found
        slight = modes.log_masses.max() + np.log(eps)
        is_choosy = jnp.sum(in_use & (modes.log_masses < slight)) >= _SLIGHT_MODES
        is_new = (slopes[:-1] > 0) & (slopes[1:] <= 0) & ~(is_known & in_use).any(-1)
        is_new &= bounds > jnp.where(is_choosy, slight, -jnp.inf)

        # The highest point stands in for the mode of a density whose slope never turns.
        heights = jnp.where(is_new, bounds, -jnp.inf)
        cell = jnp.argmax(jnp.where(is_new.any(), heights, values[:-1]))
        is_kept = is_new.any() | (found == 0)
        mode = _mode_between(log_density, low[cell], high[cell])
        modes = jax.tree.map(lambda a, b: jnp.where(is_kept, a.at[found].set(b), a), modes, mode)
        return modes, found + is_kept, scanned + ~is_kept

    def is_unfinished(carry: tuple[Modes, Array, Array]) -> Array:
        _, found, scanned = carry
        return (scanned <= found) & (found < _MODES)

    blank, zero = jnp.zeros(_MODES, dtype), jnp.zeros((), int)
    first = Modes(blank, blank + 1, blank - jnp.inf), zero, zero
    modes, found, _ = jax.lax.stop_gradient(jax.lax.while_loop(is_unfinished, scan, first))
    return modes, found < _MODES


def _mode_between(log_density: Integrand, low: Array, high: Array) -> Modes:
    """Find the mode between two points.

    Its width is the least power of 2 over which the log-density falls by ½.
    """
    centre = bisect(lambda x: slope(log_density)(x) > 0, low, high)
    reaches = 2.0 ** jnp.arange(-60, 61, dtype=low.dtype)
    around = _defined(log_density(centre + reaches[:, None] * jnp.array([0, -1, 1], low.dtype)))
    fallen = around[:, 1:].min(-1) < around[:, 0] - 0.5
    width = jnp.where(fallen.any(), reaches[jnp.argmax(fallen)], 1)
    return Modes(centre, width, around[0, 0] + jnp.log(width))


def bisect(is_below: Integrand, low: Array, high: Array, halvings: int | None = None) -> Array:
    """Where a test turns false between two ends, by default to the precision of the ends."""

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        below = is_below(middle)
        return jnp.where(below, middle, ends[0]), jnp.where(below, ends[1], middle)

    return jax.lax.fori_loop(0, halvings or jnp.finfo(low.dtype).nmant + 4, halve, (low, high))[0]


def onto(bounds: Bounds, u: Array) -> tuple[Array, Array]:
    """Map the line onto an interval. The log-slope is −∞ where the image rounds to an end."""
    lower, upper = (jnp.asarray(end, u.dtype) for end in bounds)
    has_lower, has_upper = lower > -jnp.inf, upper < jnp.inf
    is_bounded, is_half = has_lower & has_upper, has_lower ^ has_upper
    width = jnp.where(is_bounded, upper - lower, 1)
    reach = jnp.exp(jnp.where(is_half, u, 0))
    rising, falling = width * jax.nn.sigmoid(u), width * jax.nn.sigmoid(-u)
    between = jnp.where(u < 0, lower + rising, upper - falling)
    beyond = jnp.where(has_lower, lower + reach, upper - reach)
    x = jnp.where(is_half, beyond, jnp.where(is_bounded, between, u))
    return x, jnp.where((x > lower) & (x < upper), log_stretch(bounds, u), -jnp.inf)


def log_stretch(bounds: Bounds, u: Array) -> Array:
    """The logarithm of the absolute slope of `onto`, also where the image rounds to an end."""
    lower, upper = (jnp.asarray(end, u.dtype) for end in bounds)
    has_lower, has_upper = lower > -jnp.inf, upper < jnp.inf
    width = jnp.where(has_lower & has_upper, upper - lower, 1)
    squeeze = jnp.log(width) + jax.nn.log_sigmoid(u) + jax.nn.log_sigmoid(-u)
    return jnp.where(has_lower & has_upper, squeeze, u * (has_lower ^ has_upper))


def to_line(bounds: Bounds, x: Array) -> Array:
    """The inverse of `onto`."""
    lower, upper = (jnp.asarray(end, x.dtype) for end in bounds)
    has_lower, has_upper = lower > -jnp.inf, upper < jnp.inf
    left = jnp.log(jnp.where(has_lower, x - jnp.where(has_lower, lower, 0), 1))
    right = jnp.log(jnp.where(has_upper, jnp.where(has_upper, upper, 0) - x, 1))
    return jnp.where(has_lower ^ has_upper, left + right, jnp.where(has_lower, left - right, x))


def runs_downwards(bounds: Bounds) -> Array:
    """Whether `onto` decreases, as it does for an interval that has only an upper end."""
    return jnp.logical_and(bounds[0] == -jnp.inf, bounds[1] < jnp.inf)


def on_line(log_density: Integrand, bounds: Bounds) -> Integrand:
    """A log-density on an interval, as one on the line."""

    def pulled_back(u: Array) -> Array:
        x, log_slope = onto(bounds, u)
        return log_density(x) + log_slope

    return pulled_back


def interval_rule(panels: Panels, bounds: Bounds) -> Quadrature:
    """The rule on an interval that `onto` makes of panels on the line."""
    rule = panels.flat_rule()
    nodes, log_slopes = onto(bounds, rule.nodes)
    # An exponential map runs out of floating-point range long before the panels do.
    reach = np.log(jnp.finfo(nodes.dtype).max)
    is_outer = rule.is_outer | (log_slopes > 0.42 * reach) | (log_slopes < -0.7 * reach)
    return Quadrature(nodes, rule.log_weights + log_slopes, is_outer)


def adaptive_panels(
    log_kernel: Integrand, bounds: Bounds, dtype: jnp.dtype
) -> tuple[Panels, Array]:
    """Panels that find the mass of any density on an interval, and whether they are accurate."""
    integrand = on_line(frozen(log_kernel, dtype), bounds)
    modes, are_all = find_modes(integrand, dtype)
    # A ladder takes about 50 panels, and halving reaches a further mode with about 10.
    panels, error = refine(ladder(modes.heaviest(4)), integrand, 160, modes)
    return panels, are_all & (error < tolerance(error))


def adaptive_rule(
    log_kernel: Integrand, bounds: Bounds, dtype: jnp.dtype, parts: int = 1
) -> Quadrature:
    """The rule on those panels, each cut into `parts`. It is NaN if it is not accurate."""
    panels, accurate = adaptive_panels(log_kernel, bounds, dtype)
    rule = interval_rule(panels.split(parts), bounds)
    log_masses = jax.lax.stop_gradient(log_kernel(rule.nodes)) + rule.log_weights
    return rule.keep(is_weighty(log_masses)).unless(~accurate)


def is_weighty(log_masses: Array) -> Array:
    """Which masses do not underflow beside the largest."""
    return log_masses > jnp.nanmax(log_masses) + np.log(jnp.finfo(log_masses.dtype).tiny)


def frozen(function: Integrand, dtype: jnp.dtype) -> Integrand:
    """An elementwise function, with what it closes over made constant to autodiff."""
    closed, constants = jax.closure_convert(lambda x: function(x), jnp.zeros((), dtype))
    constants = jax.lax.stop_gradient(constants)
    return jnp.vectorize(lambda x: closed(x, *constants))


def counting_rule(landmarks: Landmarks, limit: ArrayLike, parts: int = 1) -> Quadrature:
    """For a sum over 0, ..., `limit` of a function that is smooth between the integers.

    Near the ends, the terms are summed. Further in, the sum equals an integral to within rounding,
    and a smooth ramp hands over from one to the other.
    """
    dtype = landmarks.centres.dtype
    limit = jax.lax.stop_gradient(jnp.asarray(limit, dtype))
    k = jnp.arange(_SUMMED, dtype=dtype)
    middle = _SUMMED / 2
    softness = 10.0
    is_long = limit >= 2 * _SUMMED
    ramps = jnp.stack([middle, jnp.where(limit < jnp.inf, limit - middle, middle)])
    landmarks = join(landmarks, Landmarks(ramps, jnp.full_like(ramps, softness)))
    inner = ladder(landmarks, 1, jnp.maximum(limit - 1, 1)).split(parts).flat_rule()
    inset = jnp.minimum(inner.nodes, limit - inner.nodes)
    integrated = jnp.where(is_long, erfc((middle - inset) / softness) / 2, 0)
    summed = jnp.where(is_long, erfc((k - middle) / softness) / 2, 1)
    weights = [summed * (2 * k <= limit), summed * (2 * k < limit) * (limit < jnp.inf)]
    return Quadrature(
        jnp.concatenate([k, limit - k, inner.nodes]),
        jnp.concatenate([*map(jnp.log, weights), inner.log_weights + jnp.log(integrated)]),
        jnp.pad(inner.is_outer, (2 * _SUMMED, 0)),
    )


def _defined(logarithm: Array) -> Array:
    return jnp.where(jnp.isnan(logarithm), -jnp.inf, logarithm)
