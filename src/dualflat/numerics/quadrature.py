"""Adaptive Gauss-Legendre quadrature in one dimension, with nodes placed where the mass is.

Entropies, divergences and metrics with no closed form are integrated here, under `jit`.

1. A *landmark* is a centre and a width that say where a density has mass. A family knows its
   landmarks, and `find_modes` searches for those of any other density.
2. From each landmark, a *ladder* of panels runs outwards on a sinh scale, to near the end of the
   floating-point range. Each panel gets a Gauss-Legendre rule.
3. `refine` halves the panels with the largest errors.

A bounded interval or a half-line is first mapped onto the whole line, by a logit or a logarithm.
Rules are constants to autodiff: an integral is differentiated through its integrand.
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
"""The nodes and weights of a double-exponential rule for ∫ exp(−s) f(s) ds over s > 0."""

# The edges of a ladder's panels, as the arcsinh of their distance from the landmark in widths.
_RUNGS = np.r_[
    np.arange(0.5, 4.5, 0.5), 5, 6, 8, 10, 12, 15, 18, 22, 27, 34, 45, 64, 90, 128, 200, 300
]
_ORDER = 12  # Nodes in each panel. Fewer would need more panels for float64's accuracy.
_MODES = 64  # How many modes a search can hold.
_NEGLIGIBLE_MODES = 8  # How many negligible modes it keeps, since a tail may have no end of them.
_SUMMED = 128  # How many integers at each end of a range are summed one by one.

Bounds = tuple[Any, Any]
Integrand = Callable[[Array], Array]


def gauss_legendre(order: int, dtype: jnp.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes and weights of the Gauss-Legendre rule on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(order)
    return ((nodes + 1) / 2).astype(dtype), (weights / 2).astype(dtype)


def tolerance(like: Array) -> float:
    """Return the relative error above which an integral counts as failed: 2e-9 in float64."""
    return epsilon(like) ** 0.55


class Landmarks(NamedTuple):
    """The places where a density has its mass, each as a centre and a width."""

    centres: Array
    widths: Array


def join(*landmarks: Landmarks) -> Landmarks:
    """Concatenate sets of landmarks into one flat set."""
    return jax.tree.map(lambda *parts: jnp.concatenate([jnp.ravel(a) for a in parts]), *landmarks)


class Modes(NamedTuple):
    """The local maxima of a density, in arrays of a fixed size. Unused entries have no mass."""

    centres: Array
    widths: Array
    log_masses: Array
    """Each mode's mass is roughly estimated as its height times its width."""

    def heaviest(self, count: int) -> Landmarks:
        """Return the `count` heaviest modes. If there are fewer, the heaviest is repeated."""
        log_masses, places = jax.lax.top_k(self.log_masses, count)
        places = jnp.where(log_masses > -jnp.inf, places, places[0])
        return Landmarks(self.centres[places], self.widths[places])


class Quadrature(NamedTuple):
    """A quadrature rule: ∫ f ≈ Σ exp(`log_weights`) f(`nodes`)."""

    nodes: Array
    log_weights: Array
    is_outer: Array
    """Which nodes lie so far out that a convergent integral gets nothing from them."""

    def keep(self, useful: Array) -> "Quadrature":
        """Give weight 0 to nodes that are not `useful`, and move them to a useful one.

        Left where they were, they could make the integrand or its derivative NaN.
        """
        useful &= self.log_weights > -jnp.inf
        harmless = self.nodes[jnp.argmax(jnp.where(useful, 2 - self.is_outer, 0))]
        nodes = jax.vmap(jnp.where, (0, 0, None))(useful, self.nodes, harmless)
        return Quadrature(nodes, jnp.where(useful, self.log_weights, -jnp.inf), self.is_outer)

    def onto(self, bounds: Bounds) -> "Quadrature":
        """Return the same weights, with the nodes mapped from the line onto an interval.

        On a half-line, nodes whose squares would overflow are drawn in, and count as outer ones.
        """
        is_half = jnp.isfinite(bounds[0]) ^ jnp.isfinite(bounds[1])
        log_max = np.log(jnp.finfo(self.nodes.dtype).max)  # exp(u)² overflows at u = log_max / 2.
        nodes = jnp.where(is_half & (self.nodes > 0.48 * log_max), 0.48 * log_max, self.nodes)
        is_outer = self.is_outer | (is_half & (nodes > 0.42 * log_max))
        return Quadrature(onto(bounds, nodes)[0], self.log_weights, is_outer)

    def unless(self, failed: Array) -> "Quadrature":
        """Return the rule, with NaN weights if `failed`."""
        return self._replace(log_weights=jnp.where(failed, jnp.nan, self.log_weights))

    def total(self, terms: Array) -> Array:
        """Sum weighted terms along the last axis, or give NaN if the outer nodes contribute."""
        sizes = jnp.abs(jax.lax.stop_gradient(terms))
        outer = jnp.sum(jnp.where(self.is_outer, sizes, 0), axis=-1)
        return terms.sum(-1) * jnp.where(outer > tolerance(terms) * sizes.sum(-1), jnp.nan, 1)


def concatenate(*rules: Quadrature) -> Quadrature:
    """Return the rule for the sum of several integrals."""
    return jax.tree.map(lambda *parts: jnp.concatenate([jnp.ravel(a) for a in parts]), *rules)


def point_rule(points: Array) -> Quadrature:
    """Return the rule for a plain sum over these points."""
    return Quadrature(points, jnp.zeros(len(points), points.dtype), jnp.zeros(len(points), bool))


class Panels(NamedTuple):
    """A set of intervals, each covered by `centres` + `widths` sinh(v), `low` ≤ v ≤ `high`."""

    centres: Array
    widths: Array
    low: Array
    high: Array
    is_outer: Array
    """Which panels lie so far out that a convergent integral gets nothing from them."""

    def position(self, fraction: Array) -> Array:
        """Return the point at this fraction of each panel's range of v."""
        return self.centres + self.widths * jnp.sinh(self.low + fraction * (self.high - self.low))

    def part(self, start: ArrayLike, end: ArrayLike) -> "Panels":
        """Return the part of each panel between two fractions of its range of v."""
        span = self.high - self.low
        return self._replace(low=self.low + start * span, high=self.low + end * span)

    def split(self, parts: int) -> "Panels":
        """Cut each panel into equal parts."""
        cuts = np.linspace(0, 1, parts + 1, dtype=self.low.dtype)
        pieces = [self.part(start, end) for start, end in pairwise(cuts)]
        return jax.tree.map(lambda *a: jnp.concatenate(a), *pieces)

    def fractions(self) -> Any:
        """Return where the nodes lie within a panel, along a new first axis."""
        return gauss_legendre(_ORDER, self.low.dtype)[0].reshape(-1, *[1] * self.low.ndim)

    def weights(self) -> Array:
        """Return the nodes' weights, which include the slope of the sinh map."""
        t, span = self.fractions(), self.high - self.low
        unit = gauss_legendre(_ORDER, self.low.dtype)[1].reshape(t.shape)
        return unit * span * self.widths * jnp.cosh(self.low + t * span)

    def rule(self) -> Quadrature:
        """Return the rule, with a first axis for the nodes within each panel."""
        nodes = self.position(self.fractions())
        return Quadrature(
            nodes, jnp.log(self.weights()), jnp.broadcast_to(self.is_outer, nodes.shape)
        )

    def flat_rule(self) -> Quadrature:
        """Return the rule, with all its nodes along one axis."""
        return jax.tree.map(jnp.ravel, self.rule())

    def log_masses(self, log_integrand: Integrand) -> Array:
        """Return the logarithm of the integral over each panel. A NaN integrand counts as 0."""
        nodes, log_weights, _ = self.rule()
        return jax.nn.logsumexp(_nan_as_no_mass(log_integrand(nodes) + log_weights), axis=0)


def ladder(
    landmarks: Landmarks,
    lower: ArrayLike = -np.inf,
    upper: ArrayLike = np.inf,
    breaks: Array | None = None,
) -> Panels:
    """Return panels in order from `lower` to `upper`, which are finest near the landmarks.

    No panel straddles one of the `breaks`, where the integrand may have a kink or a jump.
    """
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
    offsets = jnp.arcsinh((edges - centres[:, None]) / widths[:, None])
    spans = _nan_as_no_mass(jnp.diff(offsets, axis=1))
    owner = jnp.argmax(jnp.where(spans < jnp.inf, spans, 0), axis=0)
    index = jnp.arange(len(edges) - 1)
    reach = jnp.maximum(jnp.abs(offsets[:, :-1]), jnp.abs(offsets[:, 1:])).min(axis=0)
    is_outer = reach > 0.95 * rungs[-1]
    low, high = offsets[owner, index], offsets[owner, index + 1]
    return Panels(centres[owner], widths[owner], low, high, is_outer)


def refine(
    panels: Panels, log_integrand: Integrand, count: int = 32, modes: Modes | None = None
) -> tuple[Panels, Array]:
    """Halve the worst panel up to `count` times, and return the panels and their relative error.

    A panel's error is the difference between its integral and the sum over its two halves. Any of
    the `modes` that could hide between its nodes counts as an error too.
    """
    starts, ends = np.array([[0, 0, 0.5], [1, 0.5, 1]], panels.low.dtype)[..., None]
    first_look = panels.part(starts, ends).log_masses(log_integrand)
    log_unit = first_look.max()

    def assess(panels: Panels, log_masses: Array) -> tuple[Panels, Array, Array]:
        """Return the panels, their masses and their errors, from those of wholes and halves."""
        whole, left, right = jnp.exp(log_masses - log_unit)
        errors = jnp.where(panels.is_outer, whole, jnp.abs(whole - left - right))
        if modes is not None:
            errors += jnp.exp(_hidden_mass(panels, modes) - log_unit)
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


def _hidden_mass(panels: Panels, modes: Modes) -> Array:
    """Return the log-mass of the heaviest much narrower mode that reaches into each panel."""
    start, end = (panels.position(jnp.full_like(panels.low, t))[:, None] for t in (0, 1))
    radius = 8 * modes.widths
    overlaps = (start < modes.centres + radius) & (end > modes.centres - radius)
    hides = overlaps & (end - start > 2 * radius)
    return jnp.where(hides, modes.log_masses, -jnp.inf).max(-1)


def find_modes(log_density: Integrand, dtype: jnp.dtype) -> tuple[Modes, Array]:
    """Return the modes of a density on the line, and whether there was room for all of them.

    A scan looks for sign changes of the slope, on a grid that widens with the distance from its
    origin. It cannot separate distant modes, so every mode that is found becomes the origin of a
    scan.
    """
    # The points lie about 13% apart, at distances from 1e-12 to 1e15 on both sides.
    grid = 1e-12 * jnp.sinh(jnp.linspace(-63, 63, 1024, dtype=dtype))
    eps = epsilon(grid)

    def scan(carry: tuple[Modes, Array, Array]) -> tuple[Modes, Array, Array]:
        """Add the highest new mode that this origin's grid shows, or else go to the next origin."""
        modes, count, scanned = carry
        points = jnp.append(0, modes.centres)[scanned] + grid
        values, slopes = jax.jvp(log_density, (points,), (jnp.ones_like(points),))
        low, high, values = points[:-1], points[1:], _nan_as_no_mass(values)
        rises = jnp.maximum(slopes[:-1], -slopes[1:]) * (high - low)
        # This bounds the log-mass of each cell, if the log-density is concave in it.
        bounds = _nan_as_no_mass(jnp.maximum(values[:-1], values[1:]) + rises + jnp.log(high - low))

        # Rounding makes the slope turn again and again on the flat top of a known mode.
        margins = jnp.where(rises < rounding_tolerance(grid), 1, 0)[:, None] * modes.widths
        first, last = low[:, None] - margins, high[:, None] + margins
        is_known = (first <= modes.centres) & (modes.centres <= last)
        in_use = jnp.arange(_MODES) < count
        negligible = modes.log_masses.max() + np.log(eps)
        is_negligible = in_use & (modes.log_masses < negligible)
        has_enough_negligible = jnp.sum(is_negligible) >= _NEGLIGIBLE_MODES
        is_new = (slopes[:-1] > 0) & (slopes[1:] <= 0) & ~(is_known & in_use).any(-1)
        is_new &= bounds > jnp.where(has_enough_negligible, negligible, -jnp.inf)

        # The highest point stands in for the mode of a density whose slope never turns.
        heights = jnp.where(is_new, bounds, -jnp.inf)
        cell = jnp.argmax(jnp.where(is_new.any(), heights, values[:-1]))
        is_kept = is_new.any() | (count == 0)
        mode = _mode_between(log_density, low[cell], high[cell])
        modes = jax.tree.map(lambda a, b: jnp.where(is_kept, a.at[count].set(b), a), modes, mode)
        return modes, count + is_kept, scanned + ~is_kept

    def is_unfinished(carry: tuple[Modes, Array, Array]) -> Array:
        _, count, scanned = carry
        return (scanned <= count) & (count < _MODES)

    blank, zero = jnp.zeros(_MODES, dtype), jnp.zeros((), int)
    first = Modes(blank, blank + 1, blank - jnp.inf), zero, zero
    modes, count, _ = jax.lax.stop_gradient(jax.lax.while_loop(is_unfinished, scan, first))
    return modes, count < _MODES


def _mode_between(log_density: Integrand, low: Array, high: Array) -> Modes:
    """Find the mode between two points.

    Its width is the least power of 2 over which the log-density falls by ½.
    """
    centre = bisect(lambda x: slope(log_density)(x) > 0, low, high)
    reaches = 2.0 ** jnp.arange(-60, 61, dtype=low.dtype)
    points = centre + reaches[:, None] * jnp.array([0, -1, 1], low.dtype)
    around = _nan_as_no_mass(log_density(points))
    fallen = around[:, 1:].min(-1) < around[:, 0] - 0.5
    width = jnp.where(fallen.any(), reaches[jnp.argmax(fallen)], 1)
    return Modes(centre, width, around[0, 0] + jnp.log(width))


def bisect(is_below: Integrand, low: Array, high: Array, halvings: int | None = None) -> Array:
    """Return the point between two ends where a test turns false, by default to full precision."""

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        below = is_below(middle)
        return jnp.where(below, middle, ends[0]), jnp.where(below, ends[1], middle)

    return jax.lax.fori_loop(0, halvings or jnp.finfo(low.dtype).nmant + 4, halve, (low, high))[0]


def onto(bounds: Bounds, u: Array) -> tuple[Array, Array]:
    """Map the line onto an interval, and return the images and the logarithms of the map's slope.

    The map is a sigmoid, an exponential or the identity, for two, one or no finite bounds. The
    log-slope is −∞ where the image rounds to an end, so that such a node gets no weight.
    """
    lower, upper = (jnp.asarray(end, u.dtype) for end in bounds)
    has_lower, has_upper = lower > -jnp.inf, upper < jnp.inf
    is_bounded, is_half = has_lower & has_upper, has_lower ^ has_upper
    width = jnp.where(is_bounded, upper - lower, 1)
    from_end = jnp.exp(jnp.where(is_half, u, 0))
    rising, falling = width * jax.nn.sigmoid(u), width * jax.nn.sigmoid(-u)
    between = jnp.where(u < 0, lower + rising, upper - falling)
    beyond = jnp.where(has_lower, lower + from_end, upper - from_end)
    x = jnp.where(is_half, beyond, jnp.where(is_bounded, between, u))
    return x, jnp.where((x > lower) & (x < upper), log_slope_of_onto(bounds, u), -jnp.inf)


def log_slope_of_onto(bounds: Bounds, u: Array) -> Array:
    """Return log |slope| of `onto`, which stays finite where the image rounds to an end."""
    lower, upper = (jnp.asarray(end, u.dtype) for end in bounds)
    has_lower, has_upper = lower > -jnp.inf, upper < jnp.inf
    width = jnp.where(has_lower & has_upper, upper - lower, 1)
    squeeze = jnp.log(width) + jax.nn.log_sigmoid(u) + jax.nn.log_sigmoid(-u)
    return jnp.where(has_lower & has_upper, squeeze, u * (has_lower ^ has_upper))


def to_line(bounds: Bounds, x: Array) -> Array:
    """Map an interval onto the line. This is the inverse of `onto`."""
    lower, upper = (jnp.asarray(end, x.dtype) for end in bounds)
    has_lower, has_upper = lower > -jnp.inf, upper < jnp.inf
    left = jnp.log(jnp.where(has_lower, x - jnp.where(has_lower, lower, 0), 1))
    right = jnp.log(jnp.where(has_upper, jnp.where(has_upper, upper, 0) - x, 1))
    return jnp.where(has_lower ^ has_upper, left + right, jnp.where(has_lower, left - right, x))


def runs_downwards(bounds: Bounds) -> Array:
    """Return whether `onto` decreases, as it does for an interval with only an upper end."""
    return jnp.logical_and(bounds[0] == -jnp.inf, bounds[1] < jnp.inf)


def on_line(log_density: Integrand, bounds: Bounds) -> Integrand:
    """Change the variable of a log-density on an interval, to give one on the whole line."""

    def pulled_back(u: Array) -> Array:
        x, log_slope = onto(bounds, u)
        return log_density(x) + log_slope

    return pulled_back


def interval_rule(panels: Panels, bounds: Bounds) -> Quadrature:
    """Return the rule on an interval that `onto` makes of panels on the line."""
    rule = panels.flat_rule()
    nodes, log_slopes = onto(bounds, rule.nodes)
    # An exponential map runs out of floating-point range long before the panels do.
    log_max = np.log(jnp.finfo(nodes.dtype).max)
    is_outer = rule.is_outer | (log_slopes > 0.42 * log_max) | (log_slopes < -0.7 * log_max)
    return Quadrature(nodes, rule.log_weights + log_slopes, is_outer)


def adaptive_panels(
    log_kernel: Integrand, bounds: Bounds, dtype: jnp.dtype
) -> tuple[Panels, Array]:
    """Return panels for any log-density on an interval, and whether they are accurate."""
    integrand = on_line(frozen(log_kernel, dtype), bounds)
    modes, are_all = find_modes(integrand, dtype)
    # A ladder takes about 50 panels, and halving reaches a further mode with about 10.
    panels, error = refine(ladder(modes.heaviest(4)), integrand, 160, modes)
    return panels, are_all & (error < tolerance(error))


def adaptive_rule(
    log_kernel: Integrand, bounds: Bounds, dtype: jnp.dtype, parts: int = 1
) -> Quadrature:
    """Return the rule on `adaptive_panels`, each cut into `parts`, or NaN if it is inaccurate."""
    panels, accurate = adaptive_panels(log_kernel, bounds, dtype)
    rule = interval_rule(panels.split(parts), bounds)
    log_masses = jax.lax.stop_gradient(log_kernel(rule.nodes)) + rule.log_weights
    return rule.keep(does_not_underflow(log_masses)).unless(~accurate)


def does_not_underflow(log_masses: Array) -> Array:
    """Return which masses would not underflow if they were divided by the largest."""
    return log_masses > jnp.nanmax(log_masses) + np.log(jnp.finfo(log_masses.dtype).tiny)


def frozen(function: Integrand, dtype: jnp.dtype) -> Integrand:
    """Return an elementwise function, with the arrays that it closes over constant to autodiff."""
    closed, constants = jax.closure_convert(lambda x: function(x), jnp.zeros((), dtype))
    constants = jax.lax.stop_gradient(constants)
    return jnp.vectorize(lambda x: closed(x, *constants))


def counting_rule(landmarks: Landmarks, limit: ArrayLike, parts: int = 1) -> Quadrature:
    """Return a rule for the sum over 0, ..., `limit` of a function that is smooth between integers.

    Near the ends, the terms are summed. Further in, the sum equals an integral to within rounding,
    and a smooth ramp hands over from one to the other.
    """
    dtype = landmarks.centres.dtype
    limit = jax.lax.stop_gradient(jnp.asarray(limit, dtype))
    k = jnp.arange(_SUMMED, dtype=dtype)
    middle = _SUMMED / 2
    softness = 10.0  # The ramp's width. It is smooth between integers, and flat at both its ends.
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


def _nan_as_no_mass(logarithm: Array) -> Array:
    """Replace NaN by −∞, so that a point where a log-density is undefined has no mass."""
    return jnp.where(jnp.isnan(logarithm), -jnp.inf, logarithm)
