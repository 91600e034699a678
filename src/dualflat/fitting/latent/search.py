"""The method that maximises a marginal likelihood, whose maximum may lie where a variance is 0.

It runs in stages: Fisher scoring with the rough metric, and then Levenberg-Marquardt with the
Hessian. Whenever a stage ends, all that it has assumed is judged at the point that it has reached:
which parameters are held, and whether the rule of integration is accurate. If a judgement changes,
another stage follows. Otherwise the common certificate has the last word.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from dualflat.fitting.bounds import Bounded, Limits
from dualflat.fitting.effects import Accuracy
from dualflat.fitting.latent.accuracy import choose_rule
from dualflat.fitting.latent.boundary import (
    Dependence,
    dependent_coefficients,
    dependent_variances,
    follow_variances,
    has_collapsed,
    is_doubtful,
)
from dualflat.fitting.latent.covariances import retracted
from dualflat.fitting.latent.integral import Integral
from dualflat.fitting.latent.marginal import Marginal
from dualflat.fitting.latent.starts import Start, levelled_start
from dualflat.solve.driver import Method, Step, run_method
from dualflat.solve.methods.levenberg_marquardt.method import LevenbergMarquardt
from dualflat.solve.methods.scoring import Scoring
from dualflat.solve.status import RUNNING, STOPPED, Cause, code

FLEXIBLE, STIFF = 1.5, -2.5
"""The levels at which searches start. The data then decide 80% of each effect, or 8%."""
_NOTICEABLE = 1e-3
"""A gain of the log-likelihood that is worth more steps of Fisher scoring."""
_FAR = 0.1
"""A gain which shows that a point was not near the maximum."""
_NEAR, _CONVERGED = 2e-3, 1e-5
"""The distances from the maximum, in standard errors, at which Fisher scoring and Newton's method
end. The first is so small that one Hessian serves.
"""
_MAX_RESTART_STEPS = 100


class Held(NamedTuple):
    """The parameters that a stage does not move, besides those that the user has fixed."""

    coefficients: Dependence
    variances: Dependence
    sides: np.ndarray
    """For a variance that is 0, the sign of its parameter's way to that limit."""
    is_idle: np.ndarray
    """Which variance parameters have no effect, as a correlation has none without a variance."""

    @classmethod
    def only(cls, coefficients: Dependence) -> "Held":
        nothing = Dependence.none(len(coefficients.is_spare))
        return cls(coefficients, nothing, nothing.is_spare.astype(int), nothing.is_spare)

    @property
    def mask(self) -> np.ndarray:
        is_spare = self.coefficients.is_spare | self.variances.is_spare
        return (self.sides != 0) | self.is_idle | is_spare


class Stage(NamedTuple):
    """The state of the search: one method's run, and what that run assumes."""

    method: Any
    state: Any
    marginal: Marginal
    held: Held
    first_loss: Any
    levels: tuple[float, ...]
    """The levels from which the search has yet to start, if a variance is in doubt."""
    accuracy: Accuracy | None = None
    is_blocked: bool = False
    """Whether the last step has tried a point at which the effects have no mode."""

    @property
    def loss(self) -> Any:
        return self.state.loss

    @property
    def point(self) -> np.ndarray:
        """The outer parameters."""
        return self.method.objective.at(self.state.point)[1]


class MarginalSearch(Method):
    marginal: Marginal
    start: Start
    """The search begins at its point, and each restart from the origin that it was made from."""
    levels: tuple[float, ...]
    limits: Limits
    integration: str | None = eqx.field(static=True)
    """The choice of a rule: "auto", "laplace" or "quadrature". `None` keeps the marginal's."""

    def init(self, start: Any) -> Stage:
        dependence, marginal = Dependence.none(start.size), self.marginal
        if np.isfinite(marginal.loss(start) + marginal.gradient(start).sum()):
            dependence = dependent_coefficients(marginal, start, ~self.limits.is_fixed)
        return self._scoring(marginal, start, dependence, self.levels)

    def step(self, stage: Stage, is_running: Any) -> Step:
        integral = stage.marginal.integral
        lost_modes = integral.lost_modes
        state, cause, findings = stage.method.step(stage.state, is_running)
        stage = stage._replace(is_blocked=integral.lost_modes > lost_modes)
        if (
            cause == RUNNING
            and not stage.marginal.is_rough
            and state.loss < stage.first_loss - _FAR
        ):
            cause = code(STOPPED, cause)  # What is held may no longer belong where it is.
        stage = stage._replace(state=state)
        if np.isfinite(state.loss) and has_collapsed(stage.marginal, stage.point):
            cause = code(Cause.COLLAPSE, cause)
        return Step(stage, cause, findings)

    def parameters_in(self, stage: Stage) -> np.ndarray:
        """Return all the parameters at a stage, with the effects at their mode if they have one."""
        found = stage.marginal.integral.at(stage.point)
        return stage.marginal.integral.start if found is None else found.mode.point

    def certify(self, last: Step) -> Step:
        stage, claim, findings = last
        if claim == STOPPED:
            following, is_stalled = self._following(stage), stage.state.decrement**2 > _FAR
            # Laplace's method can draw a search to where it is worst, and stall it there.
            if self.integration and (following is None or is_stalled):
                integral, accuracy = choose_rule(stage.marginal, stage.point, self.integration)
                stage = stage._replace(accuracy=accuracy)
                if integral is not stage.marginal.integral:
                    marginal, held = replace(stage.marginal, integral=integral), stage.held
                    following = self._scoring(
                        marginal, stage.point, held.coefficients, stage.levels
                    )
                elif accuracy.has_failed or (is_stalled and stage.is_blocked):
                    following, claim = None, code(Cause.INTEGRATION, claim)
            if following is not None:
                return Step(following, code(RUNNING, claim))
        state, cause, inverse = stage.method.certify(Step(stage.state, claim, findings))
        return Step(stage._replace(state=state), cause, inverse)

    def _following(self, stage: Stage) -> Stage | None:
        """The next stage, unless this one has taken Newton's steps and held what it should."""
        marginal, coefficients = stage.marginal, stage.held.coefficients
        point, sides, is_idle = follow_variances(marginal, stage.point, self.limits)
        loss = marginal.loss(point)
        was_far = not marginal.is_rough and loss < stage.first_loss - _FAR
        if was_far or loss < stage.loss - _NOTICEABLE:
            return self._scoring(marginal, point, coefficients, stage.levels)
        if (restarted := self._restarted(stage, point)) is not None:
            return restarted
        if coefficients.is_spare.any():
            found = dependent_coefficients(marginal, point, ~self.limits.is_fixed)
            coefficients = coefficients.unless_changed(found)
        held = Held.only(coefficients)._replace(sides=sides, is_idle=is_idle)
        if not marginal.is_rough:
            is_free = ~(self.limits.is_fixed | held.mask)
            is_same = np.array_equal(is_free, marginal.is_free)
            found = dependent_variances(
                marginal if is_same else replace(marginal, is_free=is_free), point
            )
            held = held._replace(variances=stage.held.variances.unless_changed(found))
            now, before = (
                (point, sides, held.mask),
                (stage.point, stage.held.sides, stage.held.mask),
            )
            if all(map(np.array_equal, now, before)):
                return None
        return self._newton(marginal, point, held)

    def _restarted(self, stage: Stage, point: np.ndarray) -> Stage | None:
        """Scoring from another level of the effects, if a variance is in doubt and that wins.

        The likelihood of a variance that few effects tell of can have several maxima.
        """
        marginal, joint = stage.marginal, stage.marginal.integral.joint
        if not (is_doubtful(marginal, point) & ~self.limits.is_fixed).any():
            return None
        structure, here = joint.structure, marginal.at(point).mode.point
        origin = structure.at_means(np.where(structure.is_variance, self.start.origin, here))
        for turn, level in enumerate(stage.levels):
            start = levelled_start(joint, origin, self.limits, level).point
            other = replace(marginal, integral=Integral(joint, start, marginal.integral.rule))
            trial = self._scoring(other, start[joint.outer], stage.held.coefficients, ())
            rough = replace(trial.method, enough=_NOTICEABLE**0.5)
            end = run_method(rough, trial.state.point, _MAX_RESTART_STEPS)[0].state
            if end.loss < marginal.loss(point) - _NOTICEABLE:
                return trial._replace(state=end, levels=stage.levels[turn + 1 :])
        return None

    def _scoring(
        self, marginal: Marginal, point: Any, dependence: Dependence, levels: Any
    ) -> Stage:
        held, joint = Held.only(dependence), marginal.integral.joint
        objective, z = self._bounded(replace(marginal, is_rough=True), point, held)

        def retract(z: Any, step: Any) -> np.ndarray:
            """The parameters of a covariance have no bounds, so they are their own coordinates."""
            if not marginal.leaves:
                return z + step
            ends = np.tile(marginal.integral.start, (2, 1))
            ends[:, joint.outer] = objective.at(z)[1], objective.at(z + step)[1]
            curved = retracted(marginal.leaves, ends[0], ends[1] - ends[0])
            return z + step + (curved - ends[1])[joint.outer]

        method = Scoring(objective, _NEAR, _NOTICEABLE, retract)
        state = method.init(z)
        return Stage(method, state, objective.objective, held, state.loss, levels)

    def _newton(self, marginal: Marginal, point: Any, held: Held) -> Stage:
        objective, z = self._bounded(replace(marginal, is_rough=False), point, held)
        method = LevenbergMarquardt(
            objective, 1e-12, _CONVERGED, geodesic=False, robust=True, has_fallback=False
        )
        # The start is a fitted one, so its size says nothing of how far a parameter may move.
        state = method.init(z)._replace(loss=objective.loss(z))
        return Stage(method, state, objective.objective, held, state.loss, ())

    def _bounded(self, marginal: Marginal, point: Any, held: Held) -> tuple[Bounded, Any]:
        limits = replace(self.limits, is_fixed=self.limits.is_fixed | held.mask)
        return Bounded.of(replace(marginal, is_free=~limits.is_fixed), limits, point)
