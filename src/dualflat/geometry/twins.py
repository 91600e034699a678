"""Twins: other coordinates for the same point, as an angle has 2π away."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.geometry.flow import lengths, rounding
from dualflat.geometry.sources import Source
from dualflat.numerics.control import select
from dualflat.numerics.linalg import matmul, or_one, solve_definite
from dualflat.numerics.tolerances import rank_tolerance, solve_tolerance

_MAX_STEPS = 200
_MAX_TURN = 0.3
"""The sine of the largest angle by which the direction may turn in one step. Longer steps could
pass on the wrong side of a pole, and so arrive a whole period away from the nearest twin."""


class _Approach(NamedTuple):
    point: Array
    direction: Array
    """The natural gradient, downhill."""
    size: Array
    """The length of the natural gradient."""
    is_twin: Array
    radius: Array
    steps: Array


def find_twin(source: Source, start: Array, end: Array) -> tuple[Array, Array]:
    """Whether natural gradient descent on the divergence to `end` leads to a twin, and the twin."""
    unit = source.at(end).metric().dense()

    def apart(point: Array) -> Array:
        return jnp.minimum(1, lengths(unit, point - end))

    def step(now: _Approach) -> _Approach:
        length = jnp.minimum(now.size, now.radius)
        point = now.point + length / or_one(now.size) * now.direction
        local = source.at(point)
        metric = local.metric().dense()
        downhill, separation = local.approach(end)
        direction = solve_definite(metric, downhill)
        size = lengths(metric, direction)
        noise = 16 * rounding(metric, point)
        is_settled = size <= solve_tolerance(end) * apart(point) + noise
        is_twin = is_settled & (separation < rank_tolerance(end) * apart(point) ** 2)
        radius = jnp.maximum(now.radius, 2 * length)
        # A step that ends on a steep rise has gone too far.
        onwards = matmul(downhill, now.direction)
        is_good = jnp.isfinite(size) & (onwards >= -(now.size**2) / 2)
        stride = lengths(metric, now.direction)
        sideways = size**2 - (onwards / or_one(stride)) ** 2
        is_good &= (now.size == 0) | (sideways <= (_MAX_TURN * jnp.maximum(size, now.size)) ** 2)
        # Nor may the metric change much within a step, or the turn could go unseen.
        is_good &= (stride <= 2 * now.size) & (now.size <= 2 * stride)
        moved = _Approach(point, direction, size, is_twin, radius, now.steps + 1)
        return select(is_good, moved, now._replace(radius=length / 4, steps=now.steps + 1))

    def unfinished(now: _Approach) -> Array:
        has_arrived = apart(now.point) <= apart(start) / 100
        return ~now.is_twin & ~has_arrived & (now.steps < _MAX_STEPS)

    zero = jnp.zeros((), end.dtype)
    first = _Approach(start, 0 * start, zero, jnp.array(False), zero + 1, jnp.int32(0))
    last = jax.lax.while_loop(unfinished, step, first)
    return last.is_twin, last.point + last.direction


@jax.custom_jvp
def as_twin(source: Source, end: Array, twin: Array) -> Array:
    """`twin`, with the derivatives that keep it a twin of `end`."""
    return twin


@as_twin.defjvp
def _as_twin_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    twin = as_twin(*primals)
    pull = jax.jvp(lambda source, end: source.at(twin).approach(end)[0], primals[:2], tangents[:2])
    return twin, solve_definite(primals[0].at(twin).metric().dense(), pull[1])
