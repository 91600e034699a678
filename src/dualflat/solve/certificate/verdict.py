"""The verdict on the point where a solver stopped, from what the loss does along rays from it.

If the loss falls along some ray, the solver goes on from there, unless the fall has no end. If it
falls along none, the point is a minimum, unless one of the tests below finds a reason for doubt.

The rays come in opposite pairs, called *lines*, and the first follows Newton's step. A *scan* of a
ray brackets the distance at which the loss first changes by more than `probe.threshold`, a multiple
of its rounding error. The scan's `order` is the k for which that change grows as distanceᵏ: 1 at a
kink, and 2 at a smooth stationary point. A *tail* is a fall that levels off, as that of exp(−t).
"""

from functools import partial
from typing import NamedTuple

import jax
from jax import Array

from dualflat.numerics.control import first_that_holds, map_rows, when
from dualflat.numerics.linalg import generic, huge, namespace
from dualflat.solve.certificate.lines import HORIZON, judge_line
from dualflat.solve.certificate.probe import SMOOTH_ORDER, Attains, Landscape, LossProbe, RayScan
from dualflat.solve.certificate.rays import MARGIN, Bracket, follow_descent
from dualflat.solve.certificate.survey import Survey
from dualflat.solve.status import RUNNING, STOPPED, Cause, code
from dualflat.staging.singularities import with_restored_slopes


class Verdict(NamedTuple):
    """What `certify` concludes about a point."""

    cause: Array
    """A `Cause`, or `RUNNING` if the loss is lower at the point plus `direction`."""
    direction: Array
    """After a failure, a displacement along which the loss falls or stays level."""


def certify(
    landscape: Landscape, survey: Survey, claim: Array, attains: Attains | None = None
) -> Verdict:
    """Decide whether a point is a local minimum of the loss, and if it is not, why.

    Args:
        landscape: The loss.
        survey: The point, with the solver's quadratic model of the loss there.
        claim: Why the solver stopped: `STOPPED` if it found no further step, or `NO_DERIVATIVE`,
            which becomes the verdict unless there turns out to be no optimum.
        attains: The test for a minimum on the boundary, if the domain includes its boundary.
    """
    probe = LossProbe.at(landscape, survey, attains)
    scans = map_rows(probe.scan, namespace(probe.loss).arange(len(probe.rays.rate)))
    falls = scans.falls.any()
    verdict = Verdict(code(RUNNING, probe.loss), 0 * survey.point)
    verdict = when(~falls, partial(_verdict_if_none_falls, probe, scans, claim), verdict)
    cause, direction = when(falls, partial(_verdict_if_one_falls, probe, scans, claim), verdict)
    # A loss with no lower bound can fall until its own rounding error hides the whole fall.
    # `depth` is how far the loss has changed on the last stretch from the origin to the point.
    is_swamped = survey.depth < MARGIN * probe.threshold
    return Verdict(first_that_holds([(is_swamped, Cause.RUNAWAY)], cause), direction)


def _verdict_if_one_falls(probe: LossProbe, scans: RayScan, claim: Array) -> Verdict:
    """Follow the ray that falls furthest, to infinity, to the boundary or to a better point."""
    xp, point = namespace(probe.loss), probe.survey.point
    ends = map_rows(partial(_end_of_descent, probe), scans)
    best = xp.argmin(ends.near_change)
    scan, end = jax.tree.map(lambda a: a[best], (scans, ends))
    ray = probe.rays.row(best)
    is_endless = (end.near == xp.inf) | (end.near_change < -huge(point)) | _is_overflowing(probe)
    leaves_domain = ~xp.isfinite(end.far_change) & ~_is_stationary(probe)
    cases = [
        (is_endless, Cause.RUNAWAY),
        (leaves_domain & (not probe.has_closed_domain), Cause.BOUNDARY),
        (claim != STOPPED, claim),
    ]
    # A tail is followed far out at once, so that the next verdict finds it level. If the fall
    # begins quadratically, as off a saddle, the point moves only to where it first shows, and the
    # rest is left to the solver.
    beyond = 2 * HORIZON * end.near
    is_tail = probe.change(ray, beyond)[0] < end.near_change + probe.threshold
    only_begins = is_endless | (is_tail & (scan.order > SMOOTH_ORDER))
    distance = xp.where(only_begins, scan.bracket.far, xp.where(is_tail, beyond, end.near))
    return Verdict(first_that_holds(cases, RUNNING), ray.at(distance) - point)


def _end_of_descent(probe: LossProbe, scan: RayScan) -> Bracket:
    """Return where the fall along a ray ends. `near_change` is its depth, or 0 if there is none."""
    ray = probe.rays.row(scan.row)
    follow = partial(follow_descent, ray, partial(probe.change, ray), scan.bracket)
    return when(scan.falls, follow, scan.bracket._replace(near_change=0 * probe.loss))


def _verdict_if_none_falls(probe: LossProbe, scans: RayScan, claim: Array) -> Verdict:
    """Return the first reason why a point that no ray improves on is no minimum, or `NONE`."""
    xp, survey = namespace(probe.loss), probe.survey
    line_cause, outwards = _worst_line(probe, scans)
    newton = jax.tree.map(lambda a: a[0], scans)
    is_stationary = _is_stationary(probe)
    is_blocked = newton.leaves_domain & ~is_stationary
    cases = [
        (is_blocked & ~_is_overflowing(probe) & probe.has_closed_domain, Cause.OBSTACLE),
        (line_cause != Cause.NONE, line_cause),
        (claim != STOPPED, claim),
        (_is_plateau(probe, scans), Cause.PLATEAU),
        (is_stationary, Cause.NONE),
        # From here on, Newton's step promises a gain that the loss does not deliver.
        (is_blocked, Cause.BOUNDARY),
        (newton.order < SMOOTH_ORDER, Cause.KINK),
        (_would_double_a_parameter(survey), Cause.RUNAWAY),
    ]
    direction = xp.where(line_cause != Cause.NONE, outwards, survey.newton)
    return Verdict(first_that_holds(cases, Cause.ROUNDING), direction)


def _worst_line(probe: LossProbe, scans: RayScan) -> tuple[Array, Array]:
    """Return the highest-numbered `Cause` that any line shows, and the way in which it is level."""
    xp = namespace(probe.loss)
    opposite = jax.tree.map(lambda a: xp.roll(a, len(a) // 2, axis=0), scans)
    causes = map_rows(lambda pair: judge_line(probe, *pair), (scans, opposite))
    worst = xp.argmax(causes)
    risen_point = probe.rays.row(opposite.row[worst]).at(opposite.bracket.far[worst])
    return causes[worst], probe.survey.point - risen_point


def _is_stationary(probe: LossProbe) -> Array:
    """Return whether Newton's step would gain a negligible amount, or less than rounding hides."""
    return probe.survey.is_stationary | (probe.survey.decrease <= probe.threshold)


def _is_overflowing(probe: LossProbe) -> Array:
    """Return whether the square of a parameter or of a slope is about to overflow."""
    point, gradient = probe.survey.point, probe.survey.gradient
    return ~(namespace(point).maximum(abs(point), abs(gradient)).max() < huge(point))


def _is_plateau(probe: LossProbe, scans: RayScan) -> Array:
    """Return whether the loss changes along no ray, or a parameter's effect has underflowed."""
    is_constant = (scans.bracket.far == float("inf")).all()
    return (is_constant | _has_underflowed(probe)) & ~probe.survey.is_exact


def _has_underflowed(probe: LossProbe) -> Array:
    """Return whether parameters with no effect would have one, were it not for underflow.

    Rays cannot tell, since they may step over the narrow region in which such a parameter matters.
    """
    point = probe.survey.point
    # A generic direction among the parameters along which the loss has no curvature.
    inert = (probe.survey.norms == 0) * generic(point.shape, point.dtype)

    def slopes_differ() -> Array:
        without_underflow: Landscape = with_restored_slopes(probe.landscape)
        return abs(without_underflow.slope(point, inert) - probe.landscape.slope(point, inert)) > 0

    return when(inert.any(), slopes_differ, inert.any())


def _would_double_a_parameter(survey: Survey) -> Array:
    """Return whether Newton's step doubles a parameter that matters.

    That is the sign of a valley which runs to infinity, and is too narrow for any ray to stay in.
    """
    # A parameter matters if its effect on the predictions exceeds a typical residual.
    matters = survey.norms * abs(survey.point) > survey.residual
    return ((survey.newton / survey.point > 1) & matters).any()
