"""Correcting the convergence test's verdict on a fit where floating point has run out of digits.

The test only knows that the loss does not change by more than its rounding error. In a fit,
that error can be compared with a standard error, which tells whether the verdict means anything.

A *held* parameter is one whose step is smaller than its last digit. A *spread* is the scale of a
predicted distribution, and it *collapses* if it goes to 0.
"""

from jax import Array

from dualflat.metrics import Inverse
from dualflat.numerics.control import first_that_holds, map_rows, when
from dualflat.numerics.linalg import epsilon, generic, matmul, namespace, norm, or_one
from dualflat.numerics.tolerances import acceptance_tolerance, rank_tolerance, rounding_tolerance
from dualflat.solve.certificate.rays import MARGIN
from dualflat.solve.certificate.survey import Survey
from dualflat.solve.certificate.verdict import Verdict
from dualflat.solve.methods.levenberg_marquardt.local import Local
from dualflat.solve.objective import Objective
from dualflat.solve.status import RUNNING, Cause, Status, status_of

_TOLERABLE = 0.1
"""The largest error that rounding may cause, in standard errors. It widens an interval by half a
percent. A smaller value would refuse more fits in float32, or with dates as covariates."""


def corrected_for_rounding(
    objective: Objective, local: Local, inverse: Inverse, survey: Survey, verdict: Verdict
) -> Array:
    """Return the verdict's cause, or `ROUNDING`, `COLLAPSE` or `BOUNDARY` in its place."""
    xp, cause = namespace(local.point), verdict.cause
    has_converged = (cause == Cause.NONE) & ~local.expansion.is_exact
    has_failed = cause > Cause.NONE

    is_rounded = has_converged & (
        _hides_a_step(local, survey) | _hides_a_direction(objective, local, inverse)
    )
    is_rounded |= (cause == Cause.RUNAWAY) & _may_be_collinearity(local, inverse, verdict.direction)
    is_rounded |= when(has_failed, lambda: _has_coarse_predictions(objective, local), has_failed)

    # At a probability of 0 or 1, the metric holds parameters that the loss leaves free.
    is_held = has_converged & ~local.is_free.all()
    stiffness = when(is_held, lambda: _stiffness(objective, local), xp.ones_like(local.noise))
    is_at_boundary = ~xp.isfinite(stiffness)

    # An unresolved spread alone is no collapse, since an offset such as a date may have used up the
    # digits. A tiny spread can also hide its own direction from the metric, and end the steps
    # early.
    is_unresolved, is_tiny = _examine_spread(objective, local, verdict)
    is_falling = (cause == RUNNING) | (status_of(cause) == Status.NO_OPTIMUM)
    has_ended_early = (is_rounded | (cause == Cause.ROUNDING)) & inverse.unidentified.any()
    cases = [
        (abs(stiffness) < 1 / MARGIN, Cause.BOUNDARY),
        (is_unresolved & (is_tiny | is_falling | is_at_boundary), Cause.COLLAPSE),
        (is_tiny & has_ended_early, Cause.COLLAPSE),
        (is_at_boundary, Cause.BOUNDARY),
        (is_unresolved | is_rounded, Cause.ROUNDING),
    ]
    return first_that_holds(cases, cause)


def _hides_a_step(local: Local, survey: Survey) -> Array:
    """Return whether Newton's step is large both in standard errors and beside the parameters."""
    unit = local.expansion.unit
    is_significant = (survey.decrease > (_TOLERABLE * unit) ** 2 / 2) & (unit > 0)
    length = norm(local.norms * survey.newton)
    return is_significant & (length > acceptance_tolerance(local.point) * local.size)


def _hides_a_direction(objective: Objective, local: Local, inverse: Inverse) -> Array:
    """Return whether the loss is too coarse to show a slope along the metric's null space.

    Only changes of the loss can tell of such a slope, and large unidentified parameters blur them.
    That does not matter if the fit is better with those parameters at 0.
    """
    point, expansion = local.point, local.expansion
    size = norm(inverse.unidentified * local.norms * point)
    is_coarse = MARGIN * epsilon(point) * size > _TOLERABLE**2 * expansion.unit
    zeroed = ~inverse.unidentified * point
    return when(is_coarse, lambda: ~(objective.loss(zeroed) < expansion.loss), is_coarse)


def _may_be_collinearity(local: Local, inverse: Inverse, direction: Array) -> Array:
    """Return whether a slope along a long step could come from columns that are nearly dependent.

    The metric takes columns that agree to the rank tolerance as dependent, so steps ignore their
    difference. Far enough along it, the loss changes all the same, and that looks like a runaway.
    """
    length = norm(inverse.unidentified * local.norms * direction)
    return rank_tolerance(local.point) * length > _TOLERABLE * local.expansion.unit


def _has_coarse_predictions(objective: Objective, local: Local) -> Array:
    """Return whether the last digit of a prediction matters, as in a probability near 1."""
    return objective.sensitivity(local.point) > _TOLERABLE**2


def _examine_spread(objective: Objective, local: Local, verdict: Verdict) -> tuple[Array, Array]:
    """Return whether the smallest spread is unresolved, and whether tiny, after any next step.

    The spread is *unresolved* if the parameters' last digits move a prediction by a noticeable part
    of it. It is *tiny* if it lies in the second half of the prediction's own digits.
    """
    xp, point = namespace(local.point), local.point
    is_at_risk = rounding_tolerance(point) * norm(local.norms * point) > local.expansion.unit
    reached = point + (verdict.cause == RUNNING) * verdict.direction
    last_digits = epsilon(point) * reached * generic(point.shape, point.dtype)
    from_parameters, from_prediction = when(
        is_at_risk, lambda: objective.sharpness(reached, last_digits), xp.zeros(2, point.dtype)
    )
    is_tiny = ~(from_prediction <= rounding_tolerance(point)) & (from_parameters != 0)
    return ~(from_parameters <= _TOLERABLE), is_tiny


def _stiffness(objective: Objective, local: Local) -> Array:
    """Return the rise of the loss when the held parameters move, over the metric's prediction.

    It is about 1 at an ordinary minimum, and is not finite if the move leaves the domain.
    """
    xp, point = namespace(local.point), local.point
    loss, _, metric, _, unit, _ = local.expansion
    length = xp.maximum(unit, MARGIN * xp.sqrt(local.noise))
    sizes = xp.maximum(length / or_one(local.norms), 16 * epsilon(point) * abs(point))
    step = ~local.is_free * sizes * generic(point.shape, point.dtype)
    rise = xp.sum(map_rows(objective.loss, point + xp.stack([step, -step])) - loss)
    return rise / xp.minimum(matmul(step, metric.mv(step)), length**2)
