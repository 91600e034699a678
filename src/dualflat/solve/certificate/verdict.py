"""The cause of a run's end, as judged by what the loss does along each ray."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax import Array

from dualflat.numerics.control import first_that_holds, map_rows, select, when
from dualflat.numerics.linalg import epsilon, generic, huge, namespace, norm
from dualflat.solve.certificate.rays import MARGIN, Bracket, Ray, departure, descent
from dualflat.solve.certificate.survey import Survey
from dualflat.solve.status import RUNNING, STOPPED, Cause, code
from dualflat.staging.singularities import unsaturated

_HORIZON = 16
"""A ray is endless if it stays level for this many times as far as the opposite one takes to rise.
A bowl would have to be 256 times as curved on one side as on the other."""
_SMOOTH_ORDER = 1.5
"""From a stationary point, a smooth loss changes as the distance squared. A kink is linear."""
MAX_ORDER = 10
"""A loss that rises faster than this power of the distance is the tail of an exponential."""

Attains = Callable[[Array, Array], Array]
"""Whether an endless ray, from one point to another, closes in on a place on the domain's edge."""


class Landscape(Protocol):
    def loss(self, point: Array) -> Array: ...

    def slope(self, point: Array, v: Array) -> Array: ...


class Verdict(NamedTuple):
    cause: Array
    """`RUNNING` if the loss is lower at the point plus `direction`."""
    direction: Array
    """After a failure, a displacement along which the loss falls or stays level."""


class _View(NamedTuple):
    """Where the loss departs from its level along a ray, and as which power of the time."""

    row: Array
    end: Bracket
    order: Array

    @property
    def falls(self) -> Array:
        return (self.end.far_change < 0) & (self.end.far_change > -np.inf)

    @property
    def rises(self) -> Array:
        return (self.end.far_change > 0) & (self.end.far_change < np.inf)

    @property
    def meets_wall(self) -> Array:
        return ~(abs(self.end.far_change) < np.inf)


def certify(
    landscape: Landscape, survey: Survey, claim: Array, attains: Attains | None = None
) -> Verdict:
    """`claim` is `STOPPED`, or `NO_DERIVATIVE`, which stands unless there is no optimum.

    Give `attains` if the edge of the domain belongs to it.
    """
    loss, noise = survey.measure(landscape.loss)
    judge = _Judge(landscape, survey, survey.rays(), claim, attains, loss, MARGIN * noise)
    views = map_rows(judge.look, namespace(loss).arange(len(judge.rays.rate)))
    falls = views.falls.any()
    blank = Verdict(code(RUNNING, loss), 0 * survey.point)
    stays = when(~falls, lambda: judge.stay(views), blank)
    cause, direction = when(falls, lambda: judge.go_down(views), stays)
    # A loss with no lower bound can fall until its own rounding hides all that it has gained.
    is_swamped = survey.depth < MARGIN * judge.least
    return Verdict(first_that_holds([(is_swamped, Cause.RUNAWAY)], cause), direction)


@dataclass(frozen=True)
class _Judge:
    landscape: Landscape
    survey: Survey
    rays: Ray
    claim: Array
    attains: Attains | None
    loss: Array
    least: Array
    """The least change of the loss that counts."""

    def change(self, ray: Ray, time: Array) -> tuple[Array, Array]:
        """Return the change of the loss along the ray, and the least change that counts there."""
        survey, moved = self.survey, ray.at(time)
        change = self.landscape.loss(moved) - self.loss
        travel = norm(ray.may_cancel * survey.norms * (moved - survey.point))
        # Errors in residuals can only raise their squares. An expanded square errs both ways.
        xp, error = namespace(time), 4 * epsilon(moved) * travel
        # If the loss were one, its error at the point would show as much.
        expanded = epsilon(moved) * norm(survey.norms * survey.point) ** 2
        cancelling = travel * xp.fmin(1, self.least / expanded)
        squared = xp.where(survey.has_residuals, (change > 0) * error, cancelling)
        least = self.least + error * (survey.residual + 2 * squared)
        # An error of a whole standard error is no longer in a square: a link may exponentiate it.
        is_lost = survey.has_residuals & ~survey.is_exact & (error > survey.residual) & (change > 0)
        return change, xp.fmin(xp.where(is_lost, xp.inf, least), np.finfo(moved.dtype).max)

    def look(self, row: Array) -> _View:
        xp, ray = namespace(self.loss), self.rays.row(row)
        end = departure(ray, partial(self.change, ray), xp.sqrt(MARGIN * self.least))

        def is_rough() -> Array:
            """Far along a curve, terms can cancel that do not at the point."""
            times = end.far * (1 + xp.arange(5, dtype=end.far.dtype) / 256)
            changes = map_rows(lambda time: self.change(ray, time)[0], times)
            return abs(xp.diff(changes, 4)[0]) > abs(end.far_change) / 10

        is_curved = (ray.rate > 0) & (end.far < xp.inf)
        level = Bracket(end.far, 0 * self.loss, end.far + xp.inf, 0 * self.loss)
        end = select(when(is_curved, is_rough, is_curved), level, end)
        view = _View(row, end, xp.nan * self.loss)
        further = when(
            view.rises | view.falls, lambda: self.change(ray, 2 * end.far)[0], view.order
        )
        # An edge that belongs to the domain hides the order, but is no sign of a tail or a kink.
        is_hidden = view.rises & xp.isnan(further) & (self.attains is not None)
        order = xp.where(is_hidden, _SMOOTH_ORDER, xp.log2(further / end.far_change))
        return view._replace(order=order)

    def go_down(self, views: _View) -> Verdict:
        """Along the ray that falls furthest."""
        xp, point = namespace(self.loss), self.survey.point

        def follow(view: _View) -> Bracket:
            ray = self.rays.row(view.row)
            onwards = partial(descent, ray, partial(self.change, ray), view.end)
            return when(view.falls, onwards, view.end._replace(near_change=0 * self.loss))

        ends = map_rows(follow, views)
        best = xp.argmin(ends.near_change)
        (_, first, order), end = jax.tree.map(lambda a: a[best], (views, ends))
        ray = self.rays.row(best)
        is_bottomless = end.near_change < -huge(point)
        is_endless = (end.near == xp.inf) | is_bottomless | self._is_overflowing()
        is_blocked = ~xp.isfinite(end.far_change) & ~self._is_stationary()
        cases = [
            (is_endless, Cause.RUNAWAY),
            (is_blocked & (self.attains is None), Cause.BOUNDARY),
            (self.claim != STOPPED, self.claim),
        ]
        # A tail is followed far out at once, but the way off a saddle is left to the method.
        beyond = 2 * _HORIZON * end.near
        is_tail = self.change(ray, beyond)[0] < end.near_change + self.least
        time = xp.where(is_tail, beyond, end.near)
        time = xp.where(is_endless | (is_tail & (order > _SMOOTH_ORDER)), first.far, time)
        return Verdict(first_that_holds(cases, RUNNING), ray.at(time) - point)

    def stay(self, views: _View) -> Verdict:
        """Return the verdict for a point from which no ray falls."""
        xp, survey, point = namespace(self.loss), self.survey, self.survey.point
        opposite = jax.tree.map(lambda a: xp.roll(a, len(a) // 2, axis=0), views)
        causes = map_rows(lambda sides: self._judge_line(*sides), (views, opposite))
        worst, is_stationary = xp.argmax(causes), self._is_stationary()
        is_blocked = views.meets_wall[0] & ~is_stationary
        is_flat = (views.end.far == xp.inf).all() | self._is_saturated()
        # In a valley too narrow for any ray, Newton's step would still double a parameter.
        is_growing = (survey.newton / point > 1) & (survey.norms * abs(point) > survey.residual)
        cases = [
            (is_blocked & ~self._is_overflowing() & (self.attains is not None), Cause.OBSTACLE),
            (causes[worst] != Cause.NONE, causes[worst]),
            (self.claim != STOPPED, self.claim),
            (is_flat & ~survey.is_exact, Cause.PLATEAU),
            (is_stationary, Cause.NONE),
            (is_blocked, Cause.BOUNDARY),
            (views.order[0] < _SMOOTH_ORDER, Cause.KINK),
            (is_growing.any(), Cause.RUNAWAY),
        ]
        rim = self.rays.row(opposite.row[worst]).at(opposite.end.far[worst])
        direction = xp.where(causes[worst] != Cause.NONE, point - rim, survey.newton)
        return Verdict(first_that_holds(cases, Cause.ROUNDING), direction)

    def _judge_line(self, ahead: _View, behind: _View) -> Array:
        """Whether the loss only stays level ahead because it has no minimum."""
        xp, survey = namespace(self.loss), self.survey
        ray, back = self.rays.row(ahead.row), self.rays.row(behind.row)
        _, _, rim_time, rise = behind.end
        is_straight = ray.rate == 0
        horizon = _HORIZON * xp.where(is_straight, rim_time, 1 / ray.rate)
        is_walled, rim = ahead.meets_wall & is_straight, back.at(rim_time)
        is_outward = is_straight | (ray.at(horizon) / ray.origin > 2).any()
        # A bracket may be wide, so it is only `examine` that sees the loss at the horizon.
        may_reach = ahead.end.far > horizon
        is_endless = (may_reach & is_outward) | is_walled
        is_between_tails = ahead.rises & ~(xp.minimum(ahead.order, behind.order) <= MAX_ORDER)

        def examine() -> Array:
            # Three e-folding lengths in from the rim, an exponential keeps 1/20 of its slope. A
            # power up to the fourth, which ends in a truly flat bottom, keeps at most 1/64.
            slope = self.landscape.slope(rim, back.velocity(rim_time))
            inner = rim_time - 3 * rise / slope
            is_flat = abs(self.landscape.slope(back.at(inner), back.velocity(inner))) < slope / 50
            # Seen from further off than a standard error, a tail looks like a hinge.
            is_flat &= ~survey.has_residuals | survey.is_exact | (rise < survey.residual**2)
            is_at_edge = is_walled & (ahead.end.far < rim_time)
            # A rise ahead, no smaller than the one behind, may have been missed.
            far = xp.where(may_reach, horizon, ahead.end.near)
            is_minimum = (is_flat & ~is_at_edge) | (self.change(ray, far)[0] > 4 * rise)
            if self.attains is not None:
                is_minimum |= self.attains(rim, ray.at(far))
                # A curve on which the mirror map overflows has not been seen to stay level.
                is_minimum |= ~is_straight & xp.isnan(self.change(ray, far)[0])
                # A rise that ends in an overflow comes from the error of the ray's direction.
                last_rise = ahead.end.near_change
                is_minimum |= is_walled & (last_rise > self.least) & (last_rise < huge(rim))
            # Far along a null direction, the growth of the rounding error hides a bowl's bottom.
            is_blurred = self.change(back, rim_time)[1] > self.least / epsilon(rim)
            cases = [
                (is_minimum, Cause.NONE),
                (is_at_edge, Cause.BOUNDARY),
                (is_endless, Cause.RUNAWAY),
                (is_blurred & ~survey.has_residuals, Cause.NONE),
            ]
            return first_that_holds(cases, Cause.PLATEAU)

        is_suspect = behind.rises & (is_endless | is_between_tails)
        return when(is_suspect, examine, code(Cause.NONE, rim))

    def _is_stationary(self) -> Array:
        """Whether Newton's step would gain a negligible amount, or less than the least change."""
        return self.survey.is_stationary | (self.survey.decrease <= self.least)

    def _is_overflowing(self) -> Array:
        point, gradient = self.survey.point, self.survey.gradient
        return ~(namespace(point).maximum(abs(point), abs(gradient)).max() < huge(point))

    def _is_saturated(self) -> Array:
        """Whether parameters have no effect only because of underflow. Rays can miss the rim."""
        point = self.survey.point
        inert = (self.survey.norms == 0) * generic(point.shape, point.dtype)

        def differs() -> Array:
            readings = self.landscape, unsaturated(self.landscape)
            plain, restored = (landscape.slope(point, inert) for landscape in readings)
            return abs(restored - plain) > 0

        return when(inert.any(), differs, inert.any())
