"""Paths: how a direction becomes a step."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from dualflat.numerics.linalg import or_one


class Move(NamedTuple):
    displacement: Array
    time: Array
    """The fraction of the direction that was followed."""
    bending: Array
    """The length of the acceleration relative to that of the direction."""


def straight(v: Array) -> Move:
    return Move(v, jnp.ones((), v.dtype), jnp.zeros((), v.dtype))


def geodesic(v: Array, acceleration: Array, scale: Array) -> Move:
    """t v + ½ t² a to second order, for the largest t ≤ 1 at which that expansion can be trusted.

    The part of the acceleration along `v` only changes the speed. If it brakes, at the rate c, the
    distance covered is taken as log(1 + c t) / c. That is exact for an exponential link, where the
    parabola would turn back. Lengths are measured in the units `scale`.
    """
    acceleration = jnp.where(jnp.isfinite(acceleration).all(), acceleration, 0)
    length = or_one(jnp.linalg.norm(scale * v))
    heading, relative = scale * v / length, scale * acceleration / length
    braking = -jnp.sum(heading * relative)
    turning = jnp.linalg.norm(relative + braking * heading)

    # Go no further than one radius of curvature, along or across the direction.
    time = 1 / jnp.maximum(1, -braking)
    brakes = braking > 0
    distance = jnp.where(brakes, jnp.log1p(braking) / braking, time - braking * time**2 / 2)
    too_far = distance * turning > 1
    distance = jnp.where(too_far, 1 / turning, distance)
    needed = jnp.where(brakes, jnp.expm1(braking * distance) / braking, distance)
    time = jnp.where(too_far, jnp.minimum(time, needed), time)

    displacement = distance * v + distance**2 / 2 * (acceleration + braking * v)
    return Move(displacement, time, jnp.hypot(braking, turning))
