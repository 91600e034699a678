"""Line searches that cover every scale of distance, since nothing says which scale matters."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from dualflat.numerics.control import while_loop
from dualflat.numerics.linalg import epsilon, huge, namespace

MARGIN = 100
"""A change of the loss counts as real once it is this many times the rounding error, and is then
known to 1%. A smaller margin mistakes noise for a slope, and a larger one overlooks small gains."""
_MAX_EXPONENT = 16
"""On a curved ray, a coordinate whose exponent would exceed this moves linearly. It is too near 0
to follow a power law, and would overflow at once."""
_MAX_TRIALS = 200
"""The most evaluations in one search: twice what it takes to cross all exponents and then to bisect
all digits."""


class Ray(NamedTuple):
    """The path origin + t · direction, for distances t ≥ 0, or a curve that starts in the same way.

    If `rate` is positive, each coordinate is a power of 1 + t · rate. The floor of a curved valley,
    such as a · b = constant, runs to infinity in that way.
    """

    origin: Array
    direction: Array
    rate: Array
    zero_crossing: Array
    """A distance that a search must not step over, or ∞. The coordinate that moves most is 0 there,
    where models often have a narrow pole."""
    may_cancel: Array
    """Whether the coordinates' effects may cancel, so that rounding errors grow along the ray."""

    def row(self, index: Array) -> "Ray":
        """Return one ray of a batch, in which every field but `origin` has a first axis of rays."""
        return Ray(self.origin, *(field[index] for field in self[1:]))

    def at(self, distance: Array) -> Array:
        is_power, powers = self._powers(distance)
        line = self.origin + distance * self.direction
        return namespace(distance).where(is_power, self.origin * powers, line)

    def velocity(self, distance: Array) -> Array:
        is_power, powers = self._powers(distance)
        return self.direction * namespace(distance).where(
            is_power, powers / (1 + distance * self.rate), 1
        )

    def has_ended(self, distance: Array) -> Array:
        """Return whether the ray overflows, or has gone so far that its exponents' errors show."""
        is_finite = namespace(distance).isfinite(self.at(distance) + distance).all()
        return ~is_finite | (distance * self.rate > epsilon(distance) ** -3)

    def _powers(self, distance: Array) -> tuple[Array, Array]:
        """Return which coordinates follow a power law, and the factor by which each has grown."""
        exponents = self.direction / (self.rate * self.origin)
        return abs(exponents) < _MAX_EXPONENT, (1 + distance * self.rate) ** exponents


class Bracket(NamedTuple):
    """Two distances along a ray that enclose what is sought, and the change of the loss at each."""

    near: Array
    near_change: Array
    far: Array
    far_change: Array

    @classmethod
    def open_from(cls, near: Array, change: Array) -> "Bracket":
        """Return the bracket whose far end is not known yet, and is ∞."""
        return cls(near, change, near + np.inf, 0 * near)

    @property
    def is_closed(self) -> Array:
        """Whether the two ends agree to rounding."""
        return self.far <= self.near * (1 + 4 * epsilon(self.near))


Change = Callable[[Array], tuple[Array, Array]]
"""A function from a distance to the change of the loss there, and the smallest change that
counts."""


def first_change(ray: Ray, change_at: Change, distance: Array) -> Bracket:
    """Bracket where the loss first falls, rises or leaves its domain, trying `distance` first."""
    xp, unknown = namespace(distance), Bracket.open_from(0 * distance, 0 * distance)

    def judge(
        bracket: Bracket, distance: Array, change: Array, threshold: Array
    ) -> tuple[Array, Array]:
        is_level = abs(change) <= threshold
        has_risen = (change > threshold) & (change < 10 * MARGIN * threshold)
        # A fall may lead far out onto a plateau, so the search narrows down where it begins.
        has_fallen = (change < -threshold) & xp.isfinite(change) & (distance <= 16 * bracket.near)
        return is_level, has_risen | has_fallen

    def search(carry: tuple[Bracket, Array, Array]) -> tuple[Bracket, Array, Array]:
        _, jump, searches_left = carry

        def above_jump(distance: Array) -> tuple[Array, Array]:
            change, threshold = change_at(distance)
            return change, xp.maximum(threshold, MARGIN * jump)

        located = _bisect(ray, above_jump, judge, unknown, distance)
        # A jump comes from rounding, so the search is repeated with the jump as the rounding error.
        has_jumped = located.is_closed & xp.isfinite(located.far_change) & (located.far_change > 0)
        return located, located.far_change, xp.where(has_jumped, searches_left - 1, 0)

    first = unknown, 0 * distance, xp.int32(2) * ray.direction.any()
    return while_loop(lambda carry: carry[2] > 0, search, first)[0]


def follow_descent(ray: Ray, change_at: Change, start: Bracket) -> Bracket:
    """Bracket where a fall that was found at `start.far` turns, levels off or leaves the domain."""
    xp = namespace(start.far)

    def judge(
        bracket: Bracket, distance: Array, change: Array, threshold: Array
    ) -> tuple[Array, Array]:
        # Until a finite loss has been seen beyond it, a level trial counts as part of the fall.
        slack = xp.where(xp.isfinite(bracket.far_change), -threshold, threshold)
        is_lower = xp.isfinite(change) & (change < bracket.near_change + slack)
        has_turned = xp.isfinite(bracket.far_change) & (bracket.far < 2 * bracket.near)
        return is_lower, (is_lower & (change < -huge(distance))) | has_turned

    fallen = Bracket.open_from(start.far, start.far_change)
    return _bisect(ray, change_at, judge, fallen, 4 * start.far)


def _bisect(
    ray: Ray,
    change_at: Change,
    judge: Callable[[Bracket, Array, Array, Array], tuple[Array, Array]],
    bracket: Bracket,
    distance: Array,
) -> Bracket:
    """Narrow a bracket, with `distance` as the first trial.

    `judge` returns whether a trial lies before what is sought, and whether the search may stop
    there. Until there is a far end, each trial multiplies the distance by the square of the last
    factor. Then the bracket is bisected, first in the exponent. If the ray ends first, `near` is ∞.
    """
    xp, tiny = namespace(distance), float(np.finfo(distance.dtype).tiny)

    def trial(carry: tuple[Bracket, Array, Array, Array]) -> tuple[Bracket, Array, Array, Array]:
        bracket, distance, stride, trials_left = carry
        distance = xp.where(
            bracket.near < ray.zero_crossing, xp.minimum(distance, ray.zero_crossing), distance
        )
        change, threshold = change_at(distance)
        is_before, is_enough = judge(bracket, distance, change, threshold)
        has_ended = (bracket.far == xp.inf) & ray.has_ended(distance)
        is_before |= has_ended
        near = xp.where(has_ended, xp.inf, xp.where(is_before, distance, bracket.near))
        far = xp.where(is_before, bracket.far, distance)
        near_change = xp.where(is_before & ~has_ended, change, bracket.near_change)
        bracket = Bracket(near, near_change, far, xp.where(is_before, bracket.far_change, change))
        middle = xp.where(far > 4 * near, xp.sqrt(near) * xp.sqrt(far), (near + far) / 2)
        distance = xp.where(near == 0, xp.maximum(far / stride, tiny), middle)
        distance = xp.where(far == xp.inf, near * stride, distance)
        is_done = is_enough | bracket.is_closed | (far <= tiny)
        return (
            bracket,
            distance,
            xp.minimum(stride**2, 1 / epsilon(distance)),
            xp.where(is_done, 0, trials_left - 1),
        )

    first = bracket, distance, xp.full_like(distance, 4), xp.int32(_MAX_TRIALS)
    return while_loop(lambda carry: carry[3] > 0, trial, first)[0]
