"""Following the loss along a ray from a point, on every scale, since nothing says which matters."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from dualflat.numerics.control import while_loop
from dualflat.numerics.linalg import epsilon, huge, namespace

MARGIN = 100
"""A change counts once it is this many times the rounding error, which then costs it 1%."""
_MAX_EXPONENT = 16
_MAX_TRIALS = 200  # To cross the exponents, to resolve all the digits, and to do both again.


class Ray(NamedTuple):
    """origin + t·direction. With a `rate`, each coordinate goes as a power of 1 + t·rate instead.

    That is how the floor of a curved valley runs to infinity, as in a·b = constant.
    """

    origin: Array
    direction: Array
    rate: Array
    landmark: Array
    """A time not to step over, or ∞: where a coordinate is 0, models often have a narrow pole."""
    may_cancel: Array
    """Whether its coordinates' effects may cancel, so that rounding errors grow along it."""

    def row(self, index: Array) -> "Ray":
        """One of a stack of rays, which share their origin."""
        return Ray(self.origin, *(field[index] for field in self[1:]))

    def at(self, time: Array) -> Array:
        is_power, powers = self._powers(time)
        line = self.origin + time * self.direction
        return namespace(time).where(is_power, self.origin * powers, line)

    def velocity(self, time: Array) -> Array:
        is_power, powers = self._powers(time)
        return self.direction * namespace(time).where(is_power, powers / (1 + time * self.rate), 1)

    def has_ended(self, time: Array) -> Array:
        """Whether it overflows, or is a power so large that the exponents' rounding shows."""
        is_finite = namespace(time).isfinite(self.at(time) + time).all()
        return ~is_finite | (time * self.rate > epsilon(time) ** -3)

    def _powers(self, time: Array) -> tuple[Array, Array]:
        exponents = self.direction / (self.rate * self.origin)
        return abs(exponents) < _MAX_EXPONENT, (1 + time * self.rate) ** exponents


class Bracket(NamedTuple):
    """Two times on a ray, with the change of the loss at each. `far` is ∞ if the ray has no end."""

    near: Array
    near_change: Array
    far: Array
    far_change: Array


Change = Callable[[Array], tuple[Array, Array]]
"""A function from a time to the change of the loss, and the least change that counts there."""


def departure(ray: Ray, change_at: Change, time: Array) -> Bracket:
    """Where the loss first falls, rises or leaves its domain. The search begins at `time`."""
    xp = namespace(time)

    def judge(known: Bracket, time: Array, change: Array, least: Array) -> tuple[Array, Array]:
        is_level = abs(change) <= least
        has_risen = (change > least) & (change < 10 * MARGIN * least)
        # A fall may go on far out onto a plateau, so it is its beginning that is wanted.
        has_fallen = (change < -least) & xp.isfinite(change) & (time <= 16 * known.near)
        return is_level, has_risen | has_fallen

    def search(carry: tuple[Bracket, Array, Array]) -> tuple[Bracket, Array, Array]:
        _, stair, turns = carry

        def above_stair(time: Array) -> tuple[Array, Array]:
            change, least = change_at(time)
            return change, xp.maximum(least, MARGIN * stair)

        found = _bisect(ray, above_stair, judge, _open(0 * time, 0 * time), time)
        # A loss that rises by a jump does so through rounding, and the jump is then its error.
        has_jumped = _is_closed(found) & xp.isfinite(found.far_change) & (found.far_change > 0)
        return found, found.far_change, xp.where(has_jumped, turns - 1, 0)

    first = _open(0 * time, 0 * time), 0 * time, xp.int32(2) * ray.direction.any()
    return while_loop(lambda carry: carry[2] > 0, search, first)[0]


def descent(ray: Ray, change_at: Change, start: Bracket) -> Bracket:
    """How far the loss goes on falling after its departure: until it rises, levels off or ends."""
    xp = namespace(start.far)

    def judge(known: Bracket, time: Array, change: Array, least: Array) -> tuple[Array, Array]:
        # Up to a wall, level will do.
        slack = xp.where(xp.isfinite(known.far_change), -least, least)
        is_lower = xp.isfinite(change) & (change < known.near_change + slack)
        has_turned = xp.isfinite(known.far_change) & (known.far < 2 * known.near)
        return is_lower, (is_lower & (change < -huge(time))) | has_turned

    return _bisect(ray, change_at, judge, _open(start.far, start.far_change), 4 * start.far)


def _open(near: Array, change: Array) -> Bracket:
    return Bracket(near, change, near + np.inf, 0 * near)


def _is_closed(known: Bracket) -> Array:
    return known.far <= known.near * (1 + 4 * epsilon(known.near))


def _bisect(
    ray: Ray,
    change_at: Change,
    judge: Callable[[Bracket, Array, Array, Array], tuple[Array, Array]],
    known: Bracket,
    time: Array,
) -> Bracket:
    """`judge` says whether a trial comes before what is sought, and whether it will do.

    The strides are squared until there is a bracket. A ray that ends first has `near` = ∞.
    """
    xp, tiny = namespace(time), float(np.finfo(time.dtype).tiny)

    def trial(carry: tuple[Bracket, Array, Array, Array]) -> tuple[Bracket, Array, Array, Array]:
        known, time, stride, trials_left = carry
        time = xp.where(known.near < ray.landmark, xp.minimum(time, ray.landmark), time)
        change, least = change_at(time)
        is_before, will_do = judge(known, time, change, least)
        has_ended = (known.far == xp.inf) & ray.has_ended(time)
        is_before |= has_ended
        near = xp.where(has_ended, xp.inf, xp.where(is_before, time, known.near))
        far = xp.where(is_before, known.far, time)
        near_change = xp.where(is_before & ~has_ended, change, known.near_change)
        known = Bracket(near, near_change, far, xp.where(is_before, known.far_change, change))
        middle = xp.where(far > 4 * near, xp.sqrt(near) * xp.sqrt(far), (near + far) / 2)
        time = xp.where(near == 0, xp.maximum(far / stride, tiny), middle)
        time = xp.where(far == xp.inf, near * stride, time)
        is_done = will_do | _is_closed(known) | (far <= tiny)
        return (
            known,
            time,
            xp.minimum(stride**2, 1 / epsilon(time)),
            xp.where(is_done, 0, trials_left - 1),
        )

    first = known, time, xp.full_like(time, 4), xp.int32(_MAX_TRIALS)
    return while_loop(lambda carry: carry[3] > 0, trial, first)[0]
