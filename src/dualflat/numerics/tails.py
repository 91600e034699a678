"""The logarithms of the masses on each side of a point, by double-exponential quadrature.

Takahasi and Mori's nodes crowd towards the ends of a range, where a tail has its mass. They do not
move with the parameters, so autodiff gives derivatives of any order.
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
"""log P(X ≤ x) and log P(X > x)."""
LogDensity = Callable[[Array], Array]


def _half_line_rule(step: float, end: float) -> tuple[np.ndarray, np.ndarray]:
    """Distances from 0, and the logarithms of their weights."""
    grid = np.arange(-3.8, end, step)
    distances = np.exp(np.pi / 2 * np.sinh(grid))
    return distances, np.log(step * np.pi / 2 * np.cosh(grid) * distances)


_SHORT_RULE = _half_line_rule(1 / 28, 2.6)  # For exponential tails: it reaches 3e4 decay lengths.
_LONG_RULE = _half_line_rule(1 / 48, 5.3)  # For moments of power laws: it reaches 1e66.
_STEP = 1 / 24
_BOTH = np.arange(-3.2, 3.21, _STEP)
_FRACTIONS = 1 / (1 + np.exp(-np.pi * np.sinh(_BOTH)))
_LOG_SHARES = np.log(_STEP * np.pi / 4 * np.cosh(_BOTH) / np.cosh(np.pi / 2 * np.sinh(_BOTH)) ** 2)


def log_complement(log_p: Array) -> Array:
    """log(1 − p), for a p below 1."""
    is_large = log_p > -np.log(2)
    near, far = jnp.where(is_large, log_p, -1), jnp.where(is_large, -1, log_p)
    return jnp.where(is_large, jnp.log(-jnp.expm1(near)), jnp.log1p(-jnp.exp(far)))


def from_one_side(log_mass: Array, is_lower: Array | bool) -> Tails:
    other = log_complement(log_mass)
    return jnp.where(is_lower, log_mass, other), jnp.where(is_lower, other, log_mass)


def from_smaller(below: Array, above: Array) -> Tails:
    """Return both tails from the smaller of their two estimates, which has more digits."""
    return from_one_side(jnp.minimum(below, above), below < above)


def log_sum(logs: Array, axis: int = 0) -> Array:
    """`logsumexp` whose derivatives ignore the terms that are 0."""
    top = jax.lax.stop_gradient(jnp.max(logs, axis, keepdims=True))
    is_empty, is_zero = top == -jnp.inf, logs == -jnp.inf
    top = jnp.where(is_empty, 0, top)
    terms = jnp.where(is_zero, 0, jnp.exp(jnp.where(is_zero, top, logs) - top))
    total = jnp.log(terms.sum(axis, keepdims=True) + is_empty) + top
    return jnp.where(is_empty, -jnp.inf, total).squeeze(axis)


def log_masses(log_density: LogDensity, nodes: Array, safe: Array) -> Array:
    """The log-density at nodes so far out that it may overflow. `safe` stands in for those."""
    is_useful = jax.lax.stop_gradient(log_density(nodes) - log_density(safe)) > -1e30
    is_useful &= jax.lax.stop_gradient(jnp.isfinite(slope(slope(log_density))(nodes)))
    return jnp.where(is_useful, log_density(jnp.where(is_useful, nodes, safe)), -jnp.inf)


def _across(start: Array, width: Array) -> tuple[Array, Array]:
    """Nodes along a new first axis, and their log-weights, from `start` to `start` + `width`."""
    is_empty = width == 0
    logs = jnp.where(is_empty, -jnp.inf, jnp.log(jnp.abs(jnp.where(is_empty, 1, width))))
    return start + width * _column(_FRACTIONS, start), _column(_LOG_SHARES, start) + logs


def decay_length(log_density: LogDensity, u: Array) -> Array:
    """About how far from u the density has changed by a factor of e."""
    first, second = jax.jvp(slope(log_density), (u,), (jnp.ones_like(u),))
    return jax.lax.stop_gradient(1 / (jnp.abs(first) + jnp.sqrt(jnp.abs(second))))


def masses_on_line(
    log_density: LogDensity, landmarks: Landmarks, first: Array, last: Array
) -> Quadrature:
    """A rule whose weights are the masses of a density between two points, which may be infinite.

    Nodes crowd towards each landmark and towards both points.
    """
    centres = jnp.sort(jnp.ravel(landmarks.centres))
    knots = jnp.where(centres <= first, first, jnp.where(centres >= last, last, centres))
    inner = _across(knots[:-1], jnp.diff(knots))

    # From each outermost knot runs a rule for a half-line, squeezed into the room that is left.
    edges = jnp.stack([knots[0], knots[-1]])
    room = jnp.stack([knots[0] - first, last - knots[-1]])
    is_empty, is_open = ~(room > 0), room == jnp.inf
    room = jnp.where(is_empty | is_open, 1, room)
    steps = jnp.fmin(decay_length(log_density, edges), jnp.max(landmarks.widths))
    steps = jax.lax.stop_gradient(jnp.where(is_open, steps, jnp.minimum(steps, room)))
    is_in_range = _LONG_RULE[0] < float(jnp.finfo(edges.dtype).max) ** 0.3
    distances, widths = (_column(a[is_in_range], edges) for a in _LONG_RULE)
    squeeze = 1 + jnp.where(is_open, 0, steps / room) * distances
    outer = edges + np.array([-1, 1], edges.dtype) * steps * (distances / squeeze)
    weights = jnp.where(is_empty, -jnp.inf, widths + jnp.log(steps) - 2 * jnp.log(squeeze))
    is_outer = jnp.broadcast_to(distances > distances[-1] ** 0.9, outer.shape)

    rule = concatenate(
        Quadrature(*inner, jnp.zeros(inner[0].shape, bool)), Quadrature(outer, weights, is_outer)
    )
    logs = log_masses(log_density, rule.nodes, centres[0]) + rule.log_weights
    return rule._replace(log_weights=logs)


def of_log_concave(
    log_density: LogDensity,
    u: Array,
    mean: ArrayLike,
    shoulders: tuple[ArrayLike, ArrayLike],
    rates: tuple[ArrayLike, ArrayLike],
) -> Tails:
    """The tails at `u` of a log-concave density on the line. `u` has the batch's shape.

    The side away from the mean is integrated. It holds at most 1 − 1/e of the mass (Grünbaum), so
    its complement loses no digits.

    Args:
        mean: It need only be right to within a fraction of a standard deviation.
        shoulders: For the lower and the upper tail, where a density that is nearly level begins
            to fall. The integral is split there.
        rates: The slopes with which the log-density falls at −∞ and at ∞. They may be infinite.
    """
    is_lower = u < mean
    sign = jnp.where(is_lower, -1, 1)
    level = jnp.maximum(sign * (jnp.where(is_lower, *shoulders) - u), 0)
    level = jax.lax.stop_gradient(sign * level)  # All nodes move with u, as one.
    step = jnp.maximum(decay_length(log_density, u + level), 1 / jnp.where(is_lower, *rates))
    step = jax.lax.stop_gradient(step)
    near, shares = _across(u, level)
    distances, widths = (_column(a, u) for a in _SHORT_RULE)
    nodes = jnp.concatenate([near, u + level + sign * step * distances])
    weights = jnp.concatenate([shares, widths + jnp.log(step)])
    return from_one_side(log_sum(log_masses(log_density, nodes, u) + weights), is_lower)


def log_gamma_density(shape: Array, u: Array) -> Array:
    """The log-density of u = log(x / mean), for a gamma variable x."""
    return -shape * log_gap(jnp.expm1(u), u) - log_gamma_gap(shape)


def log_beta_density(a: Array, b: Array, u: Array) -> Array:
    """The log-density of u = logit x, for a beta variable x."""
    constant = log_gamma_gap(a + b) - log_gamma_gap(a) - log_gamma_gap(b)
    # Each side's deviance from the mean is small there, however large a and b are.
    up, down = (log_sigmoid(s * u) - log_sigmoid(s * jnp.log(a / b)) for s in (1, -1))
    return constant - a * log_gap(jnp.expm1(up), up) - b * log_gap(jnp.expm1(down), down)


def of_gamma(shape: Array, log_x: Array) -> Tails:
    """The tails of a gamma distribution with a rate of 1."""
    density, shoulder = partial(log_gamma_density, shape), jnp.log1p(1 / shape)
    u = log_x - jnp.log(shape)
    return of_log_concave(density, u, -1 / shape, (shoulder, shoulder), (shape, np.inf))


def of_beta(a: Array, b: Array, logit: Array) -> Tails:
    mean, shoulder = jnp.log(a / b) - 1 / a + 1 / b, jnp.log((a + 1) / (b + 1))
    density, u = partial(log_beta_density, a, b), logit + jnp.zeros_like(mean)
    return of_log_concave(density, u, mean, (shoulder, shoulder), (a, b))


def _column(values: np.ndarray, like: Array) -> np.ndarray:
    return values.astype(like.dtype).reshape(-1, *[1] * like.ndim)
