"""The Levenberg-Marquardt method, with Transtrum and Sethna's geodesic acceleration.

A step solves (G + λ D²) v = −g, for the gradient g, the metric G (the Fisher information, or JᵀJ in
least squares), the damping λ and a diagonal scale D. Where G is far from the Hessian, as when
residuals are large, convergence is only linear. Newton's step then competes with the damped one, as
in Fletcher and Xu's hybrid method.
"""

from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
from jax import Array

from dualflat.metrics import DenseMetric, GramMetric, Solve
from dualflat.numerics.control import first_that_holds, select, when
from dualflat.numerics.linalg import huge, namespace, or_one
from dualflat.numerics.tolerances import rounding_tolerance
from dualflat.solve.driver import Method, Step
from dualflat.solve.methods.levenberg_marquardt.damping import (
    Trial,
    damping_scale,
    sample_space_scale,
    search,
)
from dualflat.solve.methods.levenberg_marquardt.examiner import Examiner, SampleSpaceExaminer
from dualflat.solve.methods.levenberg_marquardt.local import Local, expand_at, newton_step
from dualflat.solve.objective import Objective
from dualflat.solve.status import RUNNING, STOPPED, Cause

INITIAL_DAMPING = 1e-2
"""The first λ. A smaller one saves steps on easy problems, and risks a wild first step on hard
ones."""
_MAX_IDLE_STEPS = 8
"""How many steps in a row may gain less than rounding hides. They can still shrink the gradient,
which adds digits to the estimate, but each costs a Jacobian."""
_MAX_RETREATS = 40
"""How many steps may be taken back, for want of finite derivatives, before the run fails."""
_MAX_PLATEAU_RETREATS = 6
"""How many steps onto a plateau may be taken back. After that, the optimum is presumed to lie
there."""


class State(NamedTuple):
    """What Levenberg-Marquardt carries from one step to the next."""

    trial: Array
    """The point at which the next step evaluates the metric."""
    point: Array
    """The last point at which it was evaluated. `loss`, `decrement` and `norms` belong to this
    point."""
    loss: Array
    decrement: Array
    """The Newton decrement √(gᵀG⁻¹g): the length of the natural gradient in the metric."""
    norms: Array
    """The square roots of the diagonal of G."""
    damping: Array
    scale: Array
    """The diagonal of D, in the units of `norms`."""
    idle: Array
    """How many steps in a row gained no more than rounding."""
    slow: Array
    """How many steps in a row converged only linearly, since Newton's step was last rejected."""
    patience: Array
    """How many slow steps to wait for before Newton's step is tried. Each rejection doubles it."""
    retreats: Array
    """How many steps were taken back."""
    direction: Array
    """The last step that was taken back, or the direction in which the convergence test failed."""


class LevenbergMarquardt(Method):
    """The method, in a quick form and a robust one.

    The quick form factorises the metric by Cholesky, and most problems end there. A point that it
    cannot certify goes on to the robust form, which takes the same steps with an SVD of the
    metric's square root, and so does not square the condition number.
    """

    objective: Objective
    damping: Array | float = INITIAL_DAMPING
    enough: float = 0.0
    """The distance from the minimum, in standard errors, at which the steps end early."""
    geodesic: bool = eqx.field(static=True, default=True)
    robust: bool = eqx.field(static=True, default=False)
    has_fallback: bool = eqx.field(static=True, default=True)

    examiner: ClassVar[type[Examiner]] = Examiner

    @property
    def fallback(self) -> Method | None:
        return replace(self, robust=True, has_fallback=False) if self.has_fallback else None

    def init(self, start: Array) -> State:
        xp = namespace(start)
        zeros, infinity = xp.zeros_like(start), xp.array(xp.inf, start.dtype)
        return State(
            trial=start,
            point=start,
            loss=infinity,
            decrement=infinity,
            norms=zeros,
            damping=xp.asarray(self.damping, start.dtype),
            scale=zeros,
            idle=xp.int32(0),
            slow=xp.int32(0),
            patience=xp.int32(1),
            retreats=xp.int32(0),
            direction=zeros,
        )

    def parameters_in(self, state: State) -> Array:
        return self.objective.parameters_at(state.point)

    def step(self, state: State, is_running: Any) -> Step:
        """Evaluate the metric at `state.trial`, and find the next trial or take the step back."""
        xp = namespace(state.trial)
        local = expand_at(self.objective, state.trial, robust=self.robust)
        loss, gradient, norms = local.expansion.loss, local.gradient, local.norms
        # A parameter that loses all its effect in one step is on a plateau, and would never return.
        is_on_plateau = (norms < rounding_tolerance(norms) * state.norms).any()
        is_valid = xp.isfinite(loss + gradient.sum() + norms.sum())
        is_valid &= ~(is_on_plateau & (state.retreats < _MAX_PLATEAU_RETREATS))

        scale = self._damping_scale(local, state)
        factored = local.metric.factorize(or_one(scale))

        def solver(damping: Array | float) -> Solve:
            solve = factored(damping)
            return lambda covector: local.is_free * solve(local.is_free * covector)

        natural = solver(0.0)(gradient)
        decrement = xp.sqrt(abs(xp.sum(gradient * natural)))
        has_given_up = state.retreats >= _MAX_RETREATS
        should_stop = has_given_up | self._should_stop(state, local, scale, natural, decrement)
        is_wanted = is_running & is_valid & ~should_stop
        candidate = search(
            self.objective,
            local,
            solver,
            decrement,
            state.damping,
            scale,
            is_wanted=is_wanted,
            geodesic=self.geodesic,
        )
        is_slow = (candidate.gain < local.expansion.unit**2) & (decrement > state.decrement / 10)
        slow = (state.slow + 1) * is_slow
        candidate, has_lost = self._try_newton(
            local, candidate, is_wanted & (slow >= state.patience)
        )
        advanced = state._replace(
            trial=local.point + candidate.displacement,
            point=local.point,
            loss=xp.minimum(loss, state.loss),  # They differ at most by rounding.
            decrement=decrement,
            norms=norms,
            damping=candidate.damping,
            scale=scale,
            idle=(state.idle + 1) * ~(candidate.gain > local.noise),
            slow=slow * ~has_lost,
            patience=state.patience * (1 + has_lost.astype(xp.int32)),
        )
        retreated = state._replace(
            trial=state.point,
            decrement=xp.full_like(decrement, xp.inf),
            damping=xp.maximum(100 * state.damping, 1),
            retreats=state.retreats + 1,
            direction=state.trial - state.point,
        )
        cases = [
            (~is_valid & (state.trial == state.point).all(), Cause.BAD_START),
            (is_valid & has_given_up, Cause.NO_DERIVATIVE),
            (is_valid & ~candidate.is_accepted, STOPPED),
        ]
        return Step(select(is_valid, advanced, retreated), first_that_holds(cases, RUNNING), local)

    def certify(self, last: Step) -> Step:
        """Judge the last point. Unless it is final, restart from it or from a lower point."""
        state, claim, local = last
        (cause, direction), inverse = self.examiner(self.objective).judge(
            local, claim, robust=self.robust
        )
        resumed = self.init(
            select(cause == RUNNING, state.point + direction, state.point)
        )._replace(
            point=state.point,
            loss=state.loss,
            damping=namespace(cause).minimum(state.damping, INITIAL_DAMPING),
            retreats=state.retreats,
            direction=state.direction,
        )
        judged = state._replace(direction=select(cause == claim, state.direction, direction))
        return Step(
            select((cause == RUNNING) | (cause == STOPPED), resumed, judged), cause, inverse
        )

    def _should_stop(
        self, state: State, local: Local, scale: Array, natural: Array, decrement: Array
    ) -> Array:
        """Return whether another step is useless, or needs the robust form. `natural` is G⁻¹g."""
        xp, metric = namespace(decrement), local.expansion.metric
        # A negligible step is tiny both beside a standard error and beside the parameters.
        negligible = rounding_tolerance(decrement) * xp.minimum(local.expansion.unit, local.size)
        negligible = xp.maximum(negligible, self.enough * local.expansion.unit)
        should_stop = (decrement <= negligible) | (local.expansion.loss < -huge(decrement))
        should_stop |= (state.idle >= _MAX_IDLE_STEPS) | (
            (state.idle > 0) & (decrement >= state.decrement)
        )
        if not isinstance(metric, DenseMetric | GramMetric):
            return should_stop
        # If the step lies along eigenvalues below Cholesky's ridge, the robust form takes over.
        scaled = self._ridge_units(local, scale) * natural
        is_hidden = metric.ridge * xp.sum(scaled**2) > 0.1 * decrement**2
        is_hidden |= ((local.norms == 0) & (local.gradient != 0)).any()
        return should_stop | (is_hidden & (state.damping < metric.ridge))

    def _damping_scale(self, local: Local, state: State) -> Array:
        return damping_scale(local, state.scale, is_first=state.loss == float("inf"))

    def _ridge_units(self, local: Local, scale: Array) -> Array:
        """Return the units in which the quick form's factorisation adds its ridge."""
        return local.norms

    def _try_newton(self, local: Local, candidate: Trial, is_due: Array) -> tuple[Trial, Array]:
        """Return the better of Newton's step and the candidate, and whether Newton's was worse."""
        objective, point = self.objective, local.point

        def compare() -> tuple[Trial, Array]:
            displacement = objective.straightened(point, newton_step(objective, local))
            gain = local.expansion.loss - objective.loss(point + displacement)
            has_won = gain > candidate.gain - local.noise
            newton = candidate._replace(displacement=displacement, gain=gain, is_accepted=has_won)
            return select(has_won, newton, candidate), ~has_won

        return when(is_due, compare, (candidate, is_due))


class SampleSpaceMarquardt(LevenbergMarquardt):
    """The method for more parameters than samples. It never forms a Hessian to take a step.

    The metric is singular, so the quick form certifies nothing, and every run ends in the robust
    one.
    """

    examiner: ClassVar[type[Examiner]] = SampleSpaceExaminer

    @property
    def seldom_falls_back(self) -> bool:
        return False

    def _damping_scale(self, local: Local, state: State) -> Array:
        return sample_space_scale(local, state.scale)

    def _ridge_units(self, local: Local, scale: Array) -> Array:
        return scale

    def _try_newton(self, local: Local, candidate: Trial, is_due: Array) -> tuple[Trial, Array]:
        return candidate, is_due & False


class Approach(LevenbergMarquardt):
    """The same steps with no convergence test, to find a start near a minimum.

    It stops after the first step that begins within `distance` standard errors of the minimum. The
    state's `trial` is then the end of that step.
    """

    distance: float = eqx.field(kw_only=True)
    has_fallback: bool = eqx.field(static=True, default=False)

    def step(self, state: State, is_running: Any) -> Step:
        # Newton's step pays only near the end, and its Hessian would cost a trace.
        state, cause, local = super().step(state._replace(patience=state.slow + 2), is_running)
        is_near = state.decrement < self.distance * local.expansion.unit
        return Step(state, first_that_holds([(is_near, Cause.NONE)], cause), local)

    def certify(self, last: Step) -> Step:
        return last
