"""Log tail probabilities of a density, by double-exponential quadrature (Takahasi and Mori).

Censored and truncated responses need log P(X ≤ x) and log P(X > x) far out in the tails, with
derivatives in the shape parameters. JAX's incomplete gamma and beta functions do not give those.
The nodes here crowd towards the ends of a range, where a tail has its mass. Their spacing is
constant to autodiff, which therefore gives derivatives of any order.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dualflat.numerics.derivatives import slope
from dualflat.numerics.quadrature import Landmarks, Quadrature, concatenate
from dualflat.numerics.special import log_gamma_gap, log_gap, log_sigmoid

Tails = tuple[Array, Array]
"""The pair log P(X ≤ x) and log P(X > x)."""
LogDensity = Callable[[Array], Array]


def _half_line_rule(step: float, end: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes and log-weights of the exp-sinh rule for the positive half-line."""
    grid = np.arange(-3.8, end, step)
    distances = np.exp(np.pi / 2 * np.sinh(grid))
    return distances, np.log(step * np.pi / 2 * np.cosh(grid) * distances)


_SHORT_RULE = _half_line_rule(1 / 28, 2.6)  # For exponential tails: it reaches 3e4 decay lengths.
_LONG_RULE = _half_line_rule(1 / 48, 5.3)  # For moments of power laws: it reaches 1e66.
# The tanh-sinh rule for [0, 1]: its nodes are `_FRACTIONS`, and its log-weights `_LOG_SHARES`.
_STEP = 1 / 24
_GRID = np.arange(-3.2, 3.21, _STEP)
_FRACTIONS = 1 / (1 + np.exp(-np.pi * np.sinh(_GRID)))
_LOG_SHARES = np.log(_STEP * np.pi / 4 * np.cosh(_GRID) / np.cosh(np.pi / 2 * np.sinh(_GRID)) ** 2)


def log_complement(log_p: Array) -> Array:
    """Return log(1 − p) from log p, for a p below 1."""
    is_large = log_p > -np.log(2)
    near, far = jnp.where(is_large, log_p, -1), jnp.where(is_large, -1, log_p)
    return jnp.where(is_large, jnp.log(-jnp.expm1(near)), jnp.log1p(-jnp.exp(far)))


def from_one_side(log_mass: Array, is_lower: Array | bool) -> Tails:
    """Return both tails, given the lower one where `is_lower`, and elsewhere the upper one."""
    other = log_complement(log_mass)
    return jnp.where(is_lower, log_mass, other), jnp.where(is_lower, other, log_mass)


def from_smaller(below: Array, above: Array) -> Tails:
    """Return both tails from the smaller of their two estimates, which has more digits."""
    return from_one_side(jnp.minimum(below, above), below < above)


def log_sum(logs: Array, axis: int = 0) -> Array:
    """Return `logsumexp`, with derivatives that ignore the terms of −∞ instead of being NaN."""
    top = jax.lax.stop_gradient(jnp.max(logs, axis, keepdims=True))
    is_empty, is_zero = top == -jnp.inf, logs == -jnp.inf
    top = jnp.where(is_empty, 0, top)
    terms = jnp.where(is_zero, 0, jnp.exp(jnp.where(is_zero, top, logs) - top))
    total = jnp.log(terms.sum(axis, keepdims=True) + is_empty) + top
    return jnp.where(is_empty, -jnp.inf, total).squeeze(axis)


def _finite_log_density(log_density: LogDensity, nodes: Array, safe: Array) -> Array:
    """Return the log-density at the nodes, and −∞ at those so far out that it overflows.

    It is evaluated at the point `safe` instead of those, so that derivatives stay finite.
    """
    is_useful = jax.lax.stop_gradient(log_density(nodes) - log_density(safe)) > -1e30
    is_useful &= jax.lax.stop_gradient(jnp.isfinite(slope(slope(log_density))(nodes)))
    return jnp.where(is_useful, log_density(jnp.where(is_useful, nodes, safe)), -jnp.inf)


def _interval_rule(start: Array, width: Array) -> tuple[Array, Array]:
    """Return tanh-sinh nodes over `width` from `start`, on a new first axis, with log-weights."""
    is_empty = width == 0
    logs = jnp.where(is_empty, -jnp.inf, jnp.log(jnp.abs(jnp.where(is_empty, 1, width))))
    return start + width * _column(_FRACTIONS, start), _column(_LOG_SHARES, start) + logs


def decay_length(log_density: LogDensity, u: Array) -> Array:
    """Estimate how far from u the density has changed by a factor of e."""
    first, second = jax.jvp(slope(log_density), (u,), (jnp.ones_like(u),))
    return jax.lax.stop_gradient(1 / (jnp.abs(first) + jnp.sqrt(jnp.abs(second))))


def masses_on_line(
    log_density: LogDensity, landmarks: Landmarks, first: Array, last: Array
) -> Quadrature:
    """Return quadrature nodes from `first` to `last`, weighted by a density's mass at each.

    Either end may be infinite. `landmarks` has the centres and widths of the density's peaks.
    Nodes crowd towards those centres, and towards both ends.
    """
    centres = jnp.sort(jnp.ravel(landmarks.centres))
    knots = jnp.where(centres <= first, first, jnp.where(centres >= last, last, centres))
    inner = _interval_rule(knots[:-1], jnp.diff(knots))

    # From each outermost knot runs a rule for a half-line, squeezed into the room that is left.
    edges = jnp.stack([knots[0], knots[-1]])
    room = jnp.stack([knots[0] - first, last - knots[-1]])
    is_empty, is_open = ~(room > 0), room == jnp.inf
    room = jnp.where(is_empty | is_open, 1, room)
    steps = jnp.fmin(decay_length(log_density, edges), jnp.max(landmarks.widths))
    steps = jax.lax.stop_gradient(jnp.where(is_open, steps, jnp.minimum(steps, room)))
    is_in_range = _LONG_RULE[0] < float(jnp.finfo(edges.dtype).max) ** 0.3
    distances, log_spacings = (_column(a[is_in_range], edges) for a in _LONG_RULE)
    squeeze = 1 + jnp.where(is_open, 0, steps / room) * distances
    outer = edges + np.array([-1, 1], edges.dtype) * steps * (distances / squeeze)
    weights = jnp.where(is_empty, -jnp.inf, log_spacings + jnp.log(steps) - 2 * jnp.log(squeeze))
    is_outer = jnp.broadcast_to(distances > distances[-1] ** 0.9, outer.shape)

    rule = concatenate(
        Quadrature(*inner, jnp.zeros(inner[0].shape, bool)), Quadrature(outer, weights, is_outer)
    )
    logs = _finite_log_density(log_density, rule.nodes, centres[0]) + rule.log_weights
    return rule._replace(log_weights=logs)


def of_log_concave(
    log_density: LogDensity,
    u: Array,
    mean: ArrayLike,
    shoulders: tuple[ArrayLike, ArrayLike],
    rates: tuple[ArrayLike, ArrayLike],
) -> Tails:
    """Return log P(U ≤ u) and log P(U > u), for a log-concave density on the real line.

    The side away from the mean is integrated. It holds at most 1 − 1/e of the mass (Grünbaum), so
    its complement loses no digits.

    Args:
        log_density: The normalised log-density.
        u: The points, with the batch's whole shape.
        mean: The mean, which need only be right to within a fraction of a standard deviation.
        shoulders: For the lower and the upper tail, where a density that is nearly level begins to
            fall. The integral is split there.
        rates: The slopes with which the log-density falls at −∞ and at ∞. They may be infinite.
    """
    is_lower = u < mean
    sign = jnp.where(is_lower, -1, 1)
    to_shoulder = jnp.maximum(sign * (jnp.where(is_lower, *shoulders) - u), 0)
    to_shoulder = jax.lax.stop_gradient(sign * to_shoulder)  # All nodes move with u, as one.
    step = jnp.maximum(decay_length(log_density, u + to_shoulder), 1 / jnp.where(is_lower, *rates))
    step = jax.lax.stop_gradient(step)
    near, log_shares = _interval_rule(u, to_shoulder)
    distances, log_spacings = (_column(a, u) for a in _SHORT_RULE)
    nodes = jnp.concatenate([near, u + to_shoulder + sign * step * distances])
    weights = jnp.concatenate([log_shares, log_spacings + jnp.log(step)])
    return from_one_side(log_sum(_finite_log_density(log_density, nodes, u) + weights), is_lower)


def log_gamma_density(shape: Array, u: Array) -> Array:
    """Return the log-density of u = log(x / mean), for a gamma variable x."""
    return -shape * log_gap(jnp.expm1(u), u) - log_gamma_gap(shape)


def log_beta_density(a: Array, b: Array, u: Array) -> Array:
    """Return the log-density of u = logit x, for a beta variable x."""
    constant = log_gamma_gap(a + b) - log_gamma_gap(a) - log_gamma_gap(b)
    # Each side's deviance from the mean is small there, however large a and b are.
    up, down = (log_sigmoid(s * u) - log_sigmoid(s * jnp.log(a / b)) for s in (1, -1))
    return constant - a * log_gap(jnp.expm1(up), up) - b * log_gap(jnp.expm1(down), down)


def of_gamma(shape: Array, log_x: Array) -> Tails:
    """Return the tails of a gamma distribution with a rate of 1, at the point exp(`log_x`)."""
    density, shoulder = partial(log_gamma_density, shape), jnp.log1p(1 / shape)
    u = log_x - jnp.log(shape)
    return of_log_concave(density, u, -1 / shape, (shoulder, shoulder), (shape, np.inf))


def of_beta(a: Array, b: Array, logit: Array) -> Tails:
    """Return the tails of a beta distribution, at the point with this `logit`."""
    mean, shoulder = jnp.log(a / b) - 1 / a + 1 / b, jnp.log((a + 1) / (b + 1))
    density, u = partial(log_beta_density, a, b), logit + jnp.zeros_like(mean)
    return of_log_concave(density, u, mean, (shoulder, shoulder), (a, b))


def _column(values: np.ndarray, like: Array) -> np.ndarray:
    """Reshape a rule's vector to lie along a new first axis of `like`, in that array's dtype."""
    return values.astype(like.dtype).reshape(-1, *[1] * like.ndim)
