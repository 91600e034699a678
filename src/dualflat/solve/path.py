"""The second-order approximation of a geodesic, as in geodesic acceleration."""

from jax import Array

from dualflat.numerics.linalg import namespace, norm, or_one


def geodesic(v: Array, acceleration: Array, scale: Array) -> tuple[Array, Array]:
    """Return the displacement t v + ½ t² a along a geodesic, and the time t ≤ 1 that it covers.

    The time is shortened to where the expansion can be trusted, which is one radius of curvature.
    The part of the acceleration a along v only changes the speed. If it brakes, at the rate c, the
    distance covered is taken as log(1 + c t) / c. That is exact for an exponential link, where the
    parabola would turn back.

    Args:
        v: The initial velocity.
        acceleration: The geodesic's second derivative, −Γ(v, v). If not finite, it counts as 0.
        scale: The length of a unit of each coordinate, by which angles are measured.
    """
    xp = namespace(v)
    acceleration = xp.where(xp.isfinite(acceleration).all(), acceleration, 0)
    length = or_one(norm(scale * v))
    heading, relative = scale * v / length, scale * acceleration / length
    braking = -xp.sum(heading * relative)
    turning = norm(relative + braking * heading)

    # Go no further than one radius of curvature, along or across the direction.
    time = 1 / xp.maximum(1, -braking)
    brakes = braking > 0
    distance = xp.where(brakes, xp.log1p(braking) / braking, time - braking * time**2 / 2)
    too_far = distance * turning > 1
    distance = xp.where(too_far, 1 / turning, distance)
    needed = xp.where(brakes, xp.expm1(braking * distance) / braking, distance)
    time = xp.where(too_far, xp.minimum(time, needed), time)

    return distance * v + distance**2 / 2 * (acceleration + braking * v), time
