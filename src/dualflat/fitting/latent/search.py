"""Maximises a mixed model's marginal likelihood, also where a variance component is 0.

The search is a sequence of stages, each of which is one run of an ordinary optimizer:

- *Scoring*: Fisher scoring with the average information, which is cheap, comes near the maximum.
- *Newton*: Levenberg-Marquardt with the Hessian converges, and gives the standard errors. It fixes
  (*holds*) the variances that are 0 and the parameters that the likelihood does not determine.

Whenever a stage stops, its assumptions are checked at the point that it has reached, in this order:

1. Each weakly informed variance is searched along its axis. A gain there leads to more scoring.
2. Such a variance can have several maxima, so scoring is tried from another start.
3. The parameters to hold are found again. If they have changed, a Newton stage follows.
4. The integral is compared with a finer rule. If it is too rough, scoring goes on with that rule.

Once a Newton stage passes all four, the optimizer's own convergence test decides.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from dualflat.fitting.bounds import Bounded, Limits
from dualflat.fitting.effects import Accuracy
from dualflat.fitting.latent.accuracy import choose_rule
from dualflat.fitting.latent.boundary import (
    has_collapsed,
    is_weakly_informed,
    search_variance_axes,
)
from dualflat.fitting.latent.correlated import retract
from dualflat.fitting.latent.dependence import (
    Dependence,
    dependent_coefficients,
    dependent_variances,
)
from dualflat.fitting.latent.integral import Integral
from dualflat.fitting.latent.marginal import Marginal
from dualflat.fitting.latent.quadrature import Rule
from dualflat.fitting.latent.starts import Start, start_with_log_snr
from dualflat.solve.driver import Method, Step, run_method
from dualflat.solve.methods.levenberg_marquardt.method import LevenbergMarquardt
from dualflat.solve.methods.scoring import Scoring
from dualflat.solve.status import RUNNING, STOPPED, Cause, code

_SMALL_GAIN = 1e-3
"""The least gain in log-likelihood that is worth more scoring. Newton's steps take what is left."""
_LARGE_GAIN = 0.1
"""A gain in log-likelihood which shows that a point was not near the maximum."""
_SCORING_TOLERANCE, _NEWTON_TOLERANCE = 2e-3, 1e-5
"""The distances from the maximum, in standard errors, at which the two kinds of stage stop. The
first is so small that one Hessian, the costliest part of a fit, serves all of Newton's steps."""
_NEWTON_DAMPING = 1e-12
"""The first damping of a Newton stage, which starts so near the maximum that it needs none."""
_MAX_RESTART_STEPS = 100


class Held(NamedTuple):
    """The parameters that a stage does not move, besides those that the user has fixed."""

    coefficients: Dependence
    """Coefficients that depend linearly on each other."""
    variances: Dependence
    """Variance parameters that are confounded with each other or with the noise."""
    sides: np.ndarray
    """−1 or 1 for a parameter at whose lower or upper limit a variance is 0, and otherwise 0."""
    is_inert: np.ndarray
    """The variance parameters that have no effect, as a correlation has none without a variance."""

    @classmethod
    def only(cls, coefficients: Dependence) -> "Held":
        """Hold nothing but the redundant coefficients."""
        size = len(coefficients.is_redundant)
        return cls(coefficients, Dependence.none(size), np.zeros(size, int), np.zeros(size, bool))

    @property
    def is_on_boundary(self) -> np.ndarray:
        """The parameters at a variance of 0, and those that have no effect because of one."""
        return (self.sides != 0) | self.is_inert

    @property
    def mask(self) -> np.ndarray:
        return self.is_on_boundary | self.coefficients.is_redundant | self.variances.is_redundant

    def equals(self, other: "Held") -> bool:
        return np.array_equal(self.sides, other.sides) and np.array_equal(self.mask, other.mask)


class Stage(NamedTuple):
    """The state of the search: one optimizer's run, and what that run assumes."""

    method: Any
    state: Any
    marginal: Marginal
    held: Held
    first_loss: Any
    restarts: tuple[float, ...]
    """The log signal-to-noise ratios from which a restart has yet to be tried."""
    accuracy: Accuracy | None = None
    has_missed_mode: bool = False
    """Whether the last step tried a point at which the effects have no mode."""

    @property
    def loss(self) -> Any:
        return self.state.loss

    @property
    def point(self) -> np.ndarray:
        """The parameters that are not integrated out."""
        return self.method.objective.at(self.state.point)[1]

    @property
    def is_newton(self) -> bool:
        return self.marginal.uses_hessian

    @property
    def has_stalled(self) -> bool:
        """Whether it has stopped although its gradient promises a large gain."""
        return self.state.decrement**2 > _LARGE_GAIN

    def was_premature(self, loss: Any) -> bool:
        """Return whether it is a Newton stage that began far from a point with this loss."""
        return self.is_newton and loss < self.first_loss - _LARGE_GAIN


class MarginalSearch(Method):
    """The sequence of stages, as one method for the common driver."""

    marginal: Marginal
    start: Start
    """The search begins at its `point`. Restarts set the variances afresh from its `origin`."""
    restarts: tuple[float, ...]
    limits: Limits
    integration: str | None = eqx.field(static=True)
    """The user's "auto", "laplace" or "quadrature". `None` keeps the marginal's rule, unchecked."""

    def init(self, start: Any) -> Stage:
        coefficients, marginal = Dependence.none(start.size), self.marginal
        if np.isfinite(marginal.loss(start) + marginal.gradient(start).sum()):
            coefficients = dependent_coefficients(marginal, start, ~self.limits.is_fixed)
        return self._scoring_stage(marginal, start, coefficients, self.restarts)

    def step(self, stage: Stage, is_running: Any) -> Step:
        integral = stage.marginal.integral
        failed_before = integral.failed_modes
        state, cause, findings = stage.method.step(stage.state, is_running)
        stage = stage._replace(state=state, has_missed_mode=integral.failed_modes > failed_before)
        if cause == RUNNING and stage.was_premature(state.loss):
            cause = code(STOPPED, cause)  # The held parameters may no longer be the right ones.
        if np.isfinite(state.loss) and has_collapsed(stage.marginal, stage.point):
            cause = code(Cause.COLLAPSE, cause)
        return Step(stage, cause, findings)

    def certify(self, last: Step) -> Step:
        """Make the four checks on a stopped stage, and start the next or test for convergence."""
        stage, cause, findings = last
        if cause == STOPPED:
            next_stage = self._next_stage(stage)
            # A rough rule can draw the search to where it is worst, and stall it there.
            if self.integration and (next_stage is None or stage.has_stalled):
                integral, accuracy = choose_rule(stage.marginal, stage.point, self.integration)
                stage = stage._replace(accuracy=accuracy)
                if integral is not stage.marginal.integral:
                    next_stage = self._scoring_with_finer_rule(stage, integral)
                elif accuracy.has_failed or (stage.has_stalled and stage.has_missed_mode):
                    next_stage, cause = None, code(Cause.INTEGRATION, cause)
            if next_stage is not None:
                return Step(next_stage, code(RUNNING, cause))
        state, cause, inverse = stage.method.certify(Step(stage.state, cause, findings))
        return Step(stage._replace(state=state), cause, inverse)

    def parameters_in(self, stage: Stage) -> np.ndarray:
        """Return all the parameters at a stage, with the effects at their mode if they have one."""
        evaluation = stage.marginal.integral.at(stage.point)
        return stage.marginal.integral.start if evaluation is None else evaluation.mode.point

    def _next_stage(self, stage: Stage) -> Stage | None:
        """Make checks 1 to 3, and return the stage that one calls for, or `None` if all pass."""
        marginal = stage.marginal
        point, sides, is_inert = search_variance_axes(marginal, stage.point, self.limits)
        loss = marginal.loss(point)
        if loss < stage.loss - _SMALL_GAIN or stage.was_premature(loss):
            return self._scoring_after(stage, marginal, point)
        if (restart := self._better_restart(stage, point)) is not None:
            return restart
        held = self._held_at(stage, point, sides, is_inert)
        if stage.is_newton and np.array_equal(point, stage.point) and held.equals(stage.held):
            return None
        return self._newton_stage(marginal, point, held)

    def _better_restart(self, stage: Stage, point: np.ndarray) -> Stage | None:
        """Return a scoring stage from other variances, if one reaches a higher likelihood."""
        marginal, joint = stage.marginal, stage.marginal.integral.joint
        if not (is_weakly_informed(marginal, point) & ~self.limits.is_fixed).any():
            return None
        structure, here = joint.structure, marginal.at(point).mode.point
        origin = structure.at_means(np.where(structure.is_variance, self.start.origin, here))
        for tried, log_snr in enumerate(stage.restarts, 1):
            start = start_with_log_snr(joint, origin, self.limits, log_snr).point
            fresh = replace(marginal, integral=Integral(joint, start, marginal.integral.rule))
            trial = self._scoring_after(stage, fresh, start[joint.outer])
            rough = replace(trial.method, enough=_SMALL_GAIN**0.5)
            end = run_method(rough, trial.state.point, _MAX_RESTART_STEPS)[0].state
            if end.loss < marginal.loss(point) - _SMALL_GAIN:
                return trial._replace(state=end, restarts=stage.restarts[tried:])
        return None

    def _held_at(self, stage: Stage, point: np.ndarray, sides: Any, is_inert: Any) -> Held:
        """Return what a Newton stage should hold, given the variances that are on the boundary."""
        marginal, coefficients = stage.marginal, stage.held.coefficients
        if coefficients.is_redundant.any():
            now = dependent_coefficients(marginal, point, ~self.limits.is_fixed)
            coefficients = coefficients.updated(now)
        held = Held.only(coefficients)._replace(sides=sides, is_inert=is_inert)
        if not stage.is_newton:  # Only the Hessian shows which variances are confounded.
            return held
        is_free = ~(self.limits.is_fixed | held.mask)
        if not np.array_equal(is_free, marginal.is_free):  # A copy would lose the cached Hessian.
            marginal = replace(marginal, is_free=is_free)
        variances = stage.held.variances.updated(dependent_variances(marginal, point))
        return held._replace(variances=variances)

    def _scoring_with_finer_rule(self, stage: Stage, integral: Integral) -> Stage:
        """Return a scoring stage with a finer integral, from where the rough one has led.

        If the finer one shows that point to be worse than the start, the rough rule has found a
        maximum of its own error, as Laplace's method does in item-response models. The search then
        begins again from the start, with the next order of quadrature.
        """
        finer, rule = replace(stage.marginal, integral=integral), integral.rule
        start, first = self.start.point, self.start.point[integral.joint.outer]

        def from_start(rule: Rule) -> Marginal:
            return replace(finer, integral=Integral(integral.joint, start, rule))

        if rule and from_start(rule).loss(first) < finer.loss(stage.point):
            order = min(n for n in rule.groups.orders if n > stage.marginal.integral.order)
            return self._scoring_after(stage, from_start(rule._replace(order=order)), first)
        return self._scoring_after(stage, finer, stage.point)

    def _scoring_after(self, stage: Stage, marginal: Marginal, point: Any) -> Stage:
        return self._scoring_stage(marginal, point, stage.held.coefficients, stage.restarts)

    def _scoring_stage(
        self, marginal: Marginal, point: Any, coefficients: Dependence, restarts: tuple[float, ...]
    ) -> Stage:
        held, outer = Held.only(coefficients), marginal.integral.joint.outer
        objective, z = self._bounded(replace(marginal, uses_hessian=False), point, held)

        def curved_step(z: Any, step: Any) -> np.ndarray:
            """Return the end of a step, on which each covariance matrix follows its retraction."""
            if not marginal.covariances:
                return z + step
            here, straight = np.tile(marginal.integral.start, (2, 1))
            here[outer], straight[outer] = objective.at(z)[1], objective.at(z + step)[1]
            # A covariance's parameters have no bounds, so they change in z as in the point.
            correction = retract(marginal.covariances, here, straight - here) - straight
            return z + step + correction[outer]

        method = Scoring(objective, _SCORING_TOLERANCE, _SMALL_GAIN, curved_step)
        state = method.init(z)
        return Stage(method, state, objective.objective, held, state.loss, restarts)

    def _newton_stage(self, marginal: Marginal, point: Any, held: Held) -> Stage:
        objective, z = self._bounded(replace(marginal, uses_hessian=True), point, held)
        options: Any = {"geodesic": False, "robust": True, "has_fallback": False}
        method = LevenbergMarquardt(objective, _NEWTON_DAMPING, _NEWTON_TOLERANCE, **options)
        # A known loss tells the method not to limit its first step by the size of the start.
        state = method.init(z)._replace(loss=objective.loss(z))
        return Stage(method, state, objective.objective, held, state.loss, restarts=())

    def _bounded(self, marginal: Marginal, point: Any, held: Held) -> tuple[Bounded, Any]:
        """Return the objective in unconstrained coordinates z, and the point in those."""
        limits = replace(self.limits, is_fixed=self.limits.is_fixed | held.mask)
        return Bounded.of(replace(marginal, is_free=~limits.is_fixed), limits, point)
