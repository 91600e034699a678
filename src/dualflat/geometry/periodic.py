"""*Equivalent* coordinates: different ones for the same point, such as an angle plus 2π.

With periodic coordinates, the short way from a start to an end may lead to an equivalent of the
end. Natural gradient descent on the divergence to the end finds it, since it heads for the nearest
zero of that divergence.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.geometry.flow import lengths, position_noise
from dualflat.geometry.sources import Source, dense_metric
from dualflat.numerics.control import select
from dualflat.numerics.linalg import matmul, or_one, solve_definite
from dualflat.numerics.tolerances import rank_tolerance, solve_tolerance

_MAX_STEPS = 200
"""The most steps of the descent. It bounds the time that is spent where the descent crawls."""
_MAX_TURN = 0.3
"""The sine of the largest angle by which the direction may turn in one step. Longer steps could
pass on the wrong side of a pole, and so arrive a whole period away from the nearest equivalent."""


class _Approach(NamedTuple):
    """The state of natural gradient descent with a trust region."""

    point: Array
    direction: Array
    """Minus the natural gradient."""
    norm: Array
    """The length of `direction` in the metric."""
    is_equivalent: Array
    """Whether the descent has come to rest at an equivalent of the end."""
    radius: Array
    steps: Array


def find_equivalent(source: Source, start: Array, end: Array) -> tuple[Array, Array]:
    """Return whether the descent from `start` leads to an equivalent of `end`, and where."""
    metric_at_end = dense_metric(source, end)

    def offset(point: Array) -> Array:
        """Return how far the coordinates of a point are from those of the end, but at most 1."""
        return jnp.minimum(1, lengths(metric_at_end, point - end))

    def step(now: _Approach) -> _Approach:
        length = jnp.minimum(now.norm, now.radius)
        point = now.point + length / or_one(now.norm) * now.direction
        local = source.at(point)
        metric = local.metric().dense()
        downhill, squared_separation = local.descent_towards(end)
        direction = solve_definite(metric, downhill)
        norm = lengths(metric, direction)
        is_at_rest = norm <= solve_tolerance(end) * offset(point) + position_noise(metric, point)
        is_equivalent = is_at_rest & (squared_separation < rank_tolerance(end) * offset(point) ** 2)
        radius = jnp.maximum(now.radius, 2 * length)
        accepted = _Approach(point, direction, norm, is_equivalent, radius, now.steps + 1)
        rejected = now._replace(radius=length / 4, steps=now.steps + 1)
        return select(_is_smooth_step(now, metric, downhill, norm), accepted, rejected)

    def unfinished(now: _Approach) -> Array:
        is_near_end = offset(now.point) <= offset(start) / 100
        return ~now.is_equivalent & ~is_near_end & (now.steps < _MAX_STEPS)

    # The first step has length 0, and only evaluates the direction at the start.
    zero = jnp.zeros((), end.dtype)
    first = _Approach(start, 0 * start, zero, jnp.array(False), zero + 1, jnp.int32(0))
    last = jax.lax.while_loop(unfinished, step, first)
    return last.is_equivalent, last.point + last.direction


def _is_smooth_step(before: _Approach, metric: Array, downhill: Array, norm: Array) -> Array:
    """Return whether a step followed the gradient flow closely, judged by the values at its end."""
    progress = matmul(downhill, before.direction)
    has_overshot = ~(progress >= -(before.norm**2) / 2)
    old_norm_here = lengths(metric, before.direction)
    sideways_squared = norm**2 - (progress / or_one(old_norm_here)) ** 2
    turns_little = sideways_squared <= (_MAX_TURN * jnp.maximum(norm, before.norm)) ** 2
    # If the metric changed much within the step, a turn could go unseen.
    keeps_metric = (old_norm_here <= 2 * before.norm) & (before.norm <= 2 * old_norm_here)
    return jnp.isfinite(norm) & ~has_overshot & (turns_little | (before.norm == 0)) & keeps_metric


@jax.custom_jvp
def as_equivalent(source: Source, end: Array, equivalent: Array) -> Array:
    """Return `equivalent` unchanged, with the derivatives that keep it equivalent to `end`."""
    return equivalent


@as_equivalent.defjvp
def _as_equivalent_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    # The divergence's gradient stays 0 at the point, and its Hessian there is the metric.
    point = as_equivalent(*primals)

    def downhill(source: Source, end: Array) -> Array:
        return source.at(point).descent_towards(end)[0]

    change = jax.jvp(downhill, primals[:2], tangents[:2])[1]
    return point, solve_definite(dense_metric(primals[0], point), change)
