"""The convergence test of Levenberg-Marquardt.

Most fits end where the metric is well conditioned and the loss is the bowl that it describes, which
a few evaluations of the loss confirm. Any other point goes to the full *certificate*, which
follows the loss along rays. Its verdict is then checked for a curved valley (`valley.py`) and for
rounding (`rounding.py`).
"""

from dataclasses import dataclass
from functools import partial

from jax import Array

from dualflat.metrics import Inverse
from dualflat.numerics.control import first_that_holds, map_rows, select, when
from dualflat.numerics.linalg import generic, inverse_cholesky, matmul, namespace, norm
from dualflat.solve.certificate.rays import MARGIN
from dualflat.solve.certificate.survey import Survey
from dualflat.solve.certificate.verdict import Verdict, certify
from dualflat.solve.methods.levenberg_marquardt.local import Local, newton_step
from dualflat.solve.methods.levenberg_marquardt.rounding import corrected_for_rounding
from dualflat.solve.methods.levenberg_marquardt.survey import (
    NEGLIGIBLE_DISTANCE,
    invert,
    is_well_conditioned,
    survey_at,
)
from dualflat.solve.methods.levenberg_marquardt.valley import find_tail
from dualflat.solve.objective import Objective
from dualflat.solve.status import RUNNING, STOPPED, Cause, code


@dataclass(frozen=True)
class Examiner:
    """The judge of the point at which the steps on an objective have ended."""

    objective: Objective

    def judge(self, local: Local, claim: Array, *, robust: bool) -> tuple[Verdict, Inverse]:
        """Return the verdict on a point, and the inverse of the metric there.

        `claim` is the cause with which the steps ended. Without `robust`, only the cheap test runs,
        and a point that fails it is left `STOPPED`, which means undecided.
        """
        zeros = namespace(local.point).zeros_like(local.point)
        inverse = invert(local.expansion.metric, local.point, robust)
        is_undecided = (claim == STOPPED) | (claim == Cause.NO_DERIVATIVE)
        cases = [(self._is_regular(local, inverse, claim), Cause.NONE), (is_undecided, STOPPED)]
        verdict = Verdict(first_that_holds(cases, claim), zeros)
        if robust:
            examine = partial(self._examine, local, inverse, claim)
            verdict = when(verdict.cause == STOPPED, examine, verdict)
        threshold = MARGIN * local.noise
        leave_bounds = partial(
            self.objective.step_off_bounds, local.point, threshold, robust=robust
        )
        step = when(verdict.cause == Cause.NONE, leave_bounds, zeros)
        return select(step.any(), Verdict(code(RUNNING, step), step), verdict), inverse

    def _is_regular(self, local: Local, inverse: Inverse, claim: Array) -> Array:
        """Return whether the metric has full rank, and the loss is the bowl that it describes."""
        is_candidate = (claim == STOPPED) & ~inverse.unidentified.any()
        return when(is_candidate, lambda: _is_bowl(self.objective, local, inverse), is_candidate)

    def _examine(self, local: Local, inverse: Inverse, claim: Array) -> Verdict:
        """Return the full certificate's verdict, checked for a curved valley and for rounding."""
        objective, is_exact = self.objective, local.expansion.is_exact
        survey = survey_at(objective, local.freeing(inverse.unidentified & ~is_exact))
        cause, direction = certify(objective, survey, claim)
        # With no residual left, nothing can improve. Rays miss that if parameters have bounds.
        cause = first_that_holds([(is_exact & (cause == Cause.RUNAWAY), Cause.NONE)], cause)
        cause, direction = self._follow_valley(local, inverse, survey, Verdict(cause, direction))
        cause = corrected_for_rounding(objective, local, inverse, survey, Verdict(cause, direction))
        return Verdict(cause, direction)

    def _follow_valley(
        self, local: Local, inverse: Inverse, survey: Survey, verdict: Verdict
    ) -> Verdict:
        """Return the verdict, or `RUNAWAY` if the metric's weakest direction curves to infinity."""
        objective, cause = self.objective, verdict.cause
        saw_no_fall = (cause == Cause.NONE) | (cause == Cause.ROUNDING) | (cause == Cause.PLATEAU)
        is_weak = (
            ~is_well_conditioned(inverse.diagonal, local.norms**2) | inverse.unidentified.any()
        )

        def follow() -> tuple[Array, Array]:
            threshold = MARGIN * survey.measure(objective.loss)[1]
            return find_tail(objective, local, survey.weak[-1], threshold)

        may_be_tail = saw_no_fall & is_weak & ~local.expansion.is_exact
        is_tail, outwards = when(may_be_tail, follow, (may_be_tail, verdict.direction))
        return select(is_tail, Verdict(code(Cause.RUNAWAY, local.point), outwards), verdict)


class SampleSpaceExaminer(Examiner):
    """The judge for more parameters than samples. The metric is singular, so only rays decide."""

    def _is_regular(self, local: Local, inverse: Inverse, claim: Array) -> Array:
        return namespace(local.point).array(False)

    def _follow_valley(
        self, local: Local, inverse: Inverse, survey: Survey, verdict: Verdict
    ) -> Verdict:
        return verdict


def _is_bowl(objective: Objective, local: Local, inverse: Inverse) -> Array:
    """Return whether the point is stationary, and the loss rises around it as the metric predicts.

    The loss is evaluated at ±h along a test direction of length 1 in the metric. If the metric is
    the Hessian, the two changes are equal and add up to h².
    """
    xp, noise = namespace(local.point), local.noise
    loss, _, _, _, unit, is_exact = local.expansion
    directions, squared_decrement = _test_directions(local, inverse)
    is_stationary = squared_decrement <= xp.maximum((NEGLIGIBLE_DISTANCE * unit) ** 2, noise)

    # h² lies midway, in digits, between the rounding error and the rise over a standard error.
    predicted = xp.maximum(xp.sqrt(noise) * unit, 10 * MARGIN * noise)
    steps = directions * xp.sqrt(predicted)
    changes = map_rows(objective.loss, local.point + xp.concatenate([steps, -steps])) - loss
    ahead, behind = changes.reshape(2, -1)
    curvature = (ahead + behind) / predicted
    is_parabola = ((abs(ahead - behind) < (ahead + behind) / 4) & (curvature < MARGIN)).all()
    is_bowl = is_stationary & is_parabola & local.is_free.all() & (predicted < unit**2)

    # A Hessian that differs from the metric may be indefinite in a direction that was not tested.
    is_metric_exact = (abs(curvature - 1) < 10 * noise / predicted).all()
    may_be_saddle = is_bowl & ~is_exact & ~is_metric_exact
    is_minimum = when(may_be_saddle, lambda: _is_convex(objective, local, inverse), is_bowl)
    return is_minimum | (is_exact & is_stationary)


def _test_directions(local: Local, inverse: Inverse) -> tuple[Array, Array]:
    """Return test directions of length 1 in the metric G, and gᵀG⁻¹g for the gradient g."""
    xp, frame, metric = namespace(local.point), inverse.frame, local.expansion.metric
    arbitrary = generic(local.point.shape, local.point.dtype)
    if frame is not None:
        # One direction serves for all, since it has a component along each axis of the metric.
        direction = matmul(frame, arbitrary) / norm(arbitrary)
        return direction[None], xp.sum(matmul(local.gradient, frame) ** 2)
    # Among very many axes, one that runs away is lost in any direction but the natural gradient.
    solve = local.metric.factorize(local.norms)(0.0)
    natural = solve(local.gradient)
    nonzero = [v for v in (solve(local.norms * arbitrary), natural) if v.any()]
    directions = xp.stack([v / xp.sqrt(matmul(v, metric.mv(v))) for v in nonzero])
    return directions, matmul(natural, local.gradient)


def _is_convex(objective: Objective, local: Local, inverse: Inverse) -> Array:
    """Return whether the Hessian is positive definite."""
    xp = namespace(local.point)
    if inverse.frame is None:
        return ~xp.isnan(newton_step(objective, local)).any()
    return ~xp.isnan(inverse_cholesky(objective.hessian(local.point, inverse.frame))).any()
