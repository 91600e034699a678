"""Levenberg and Marquardt's method, with Transtrum and Sethna's geodesic acceleration.

It serves a loss whose metric stands in for its Hessian. Where it does not, as when residuals are
large, Newton's own step competes with the damped one, as in Fletcher and Xu's hybrid method.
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
from dualflat.solve.methods.levenberg_marquardt.local import Local, near, newton_step
from dualflat.solve.methods.levenberg_marquardt.survey import Examiner, SampleSpaceExaminer
from dualflat.solve.objective import Objective
from dualflat.solve.status import RUNNING, STOPPED, Cause

INITIAL_DAMPING = 1e-2
_MAX_IDLE_STEPS = 8
_MAX_RETREATS = 40
_MAX_PLATEAU_RETREATS = 6


class State(NamedTuple):
    trial: Array
    """Where the next step evaluates the metric."""
    point: Array
    """Where the last one did, and found the next three."""
    loss: Array
    decrement: Array
    """The length of the natural gradient."""
    norms: Array
    damping: Array
    scale: Array
    """The diagonal that the damping multiplies, in the units of `Metric.norms`."""
    idle: Array
    """How many steps in a row gained no more than rounding."""
    slow: Array
    """How many steps in a row converged only linearly, since Newton's last lost."""
    patience: Array
    """How many of those to wait for before Newton's step is tried."""
    retreats: Array
    """How many steps were taken back."""
    direction: Array
    """The last of those steps, or the certificate's direction."""


class LevenbergMarquardt(Method):
    """The quick form uses Cholesky, and most problems end there. What it cannot certify goes on to
    the robust one, which takes the same steps with the metric's square root."""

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
        zeros = xp.zeros_like(start)
        none = xp.int32(0)
        infinity = xp.array(xp.inf, start.dtype)
        damping = xp.asarray(self.damping, start.dtype)
        return State(
            start,
            start,
            infinity,
            infinity,
            zeros,
            damping,
            zeros,
            none,
            none,
            none + 1,
            none,
            zeros,
        )

    def step(self, state: State, is_running: Any) -> Step:
        xp = namespace(state.trial)
        local = near(self.objective, state.trial, robust=self.robust)
        loss, gradient, norms = local.expansion.loss, local.gradient, local.norms
        # A parameter that loses all effect in one step was flung onto a plateau, with no way back.
        was_flung = (norms < rounding_tolerance(norms) * state.norms).any()
        is_sound = xp.isfinite(loss + gradient.sum() + norms.sum())
        is_sound &= ~(was_flung & (state.retreats < _MAX_PLATEAU_RETREATS))

        scale = self._damping_scale(local, state)
        factored = local.metric.factorize(or_one(scale))

        def solver(damping: Array | float) -> Solve:
            solve = factored(damping)
            return lambda covector: local.is_free * solve(local.is_free * covector)

        natural = solver(0.0)(gradient)
        decrement = xp.sqrt(abs(xp.sum(gradient * natural)))
        is_lost = state.retreats >= _MAX_RETREATS
        is_settled = is_lost | self._has_settled(state, local, scale, natural, decrement)
        is_wanted = is_running & is_sound & ~is_settled
        found = search(
            self.objective,
            local,
            solver,
            decrement,
            state.damping,
            scale,
            is_wanted=is_wanted,
            geodesic=self.geodesic,
        )
        is_slow = (found.gain < local.expansion.unit**2) & (decrement > state.decrement / 10)
        slow = (state.slow + 1) * is_slow
        found, has_lost = self._race(local, found, is_wanted & (slow >= state.patience))
        advanced = state._replace(
            trial=local.point + found.displacement,
            point=local.point,
            loss=xp.minimum(loss, state.loss),  # They differ at most by rounding.
            decrement=decrement,
            norms=norms,
            damping=found.damping,
            scale=scale,
            idle=(state.idle + 1) * ~(found.gain > local.noise),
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
            (~is_sound & (state.trial == state.point).all(), Cause.BAD_START),
            (is_sound & is_lost, Cause.NO_DERIVATIVE),
            (is_sound & ~found.is_accepted, STOPPED),
        ]
        return Step(select(is_sound, advanced, retreated), first_that_holds(cases, RUNNING), local)

    def certify(self, last: Step) -> Step:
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

    def _has_settled(
        self, state: State, local: Local, scale: Array, natural: Array, decrement: Array
    ) -> Array:
        xp, metric = namespace(decrement), local.expansion.metric
        # The step left is a tiny part of a standard error and of the parameters both.
        negligible = rounding_tolerance(decrement) * xp.minimum(local.expansion.unit, local.size)
        negligible = xp.maximum(negligible, self.enough * local.expansion.unit)
        is_settled = (decrement <= negligible) | (local.expansion.loss < -huge(decrement))
        is_settled |= (state.idle >= _MAX_IDLE_STEPS) | (
            (state.idle > 0) & (decrement >= state.decrement)
        )
        if not isinstance(metric, DenseMetric | GramMetric):
            return is_settled
        # Cholesky cannot see the directions that matter now, so hand over to the robust form.
        scaled = self._ridge_units(local, scale) * natural
        is_hidden = metric.ridge * xp.sum(scaled**2) > 0.1 * decrement**2
        is_hidden |= ((local.norms == 0) & (local.gradient != 0)).any()
        return is_settled | (is_hidden & (state.damping < metric.ridge))

    def _damping_scale(self, local: Local, state: State) -> Array:
        return damping_scale(local, state.scale, is_first=state.loss == float("inf"))

    def _ridge_units(self, local: Local, scale: Array) -> Array:
        """The units in which the quick form's factorisation adds its ridge."""
        return local.norms

    def _race(self, local: Local, found: Trial, is_due: Array) -> tuple[Trial, Array]:
        """The better of Newton's step and the one that was found, and whether Newton's lost."""
        objective, point = self.objective, local.point

        def race() -> tuple[Trial, Array]:
            displacement = objective.straightened(point, newton_step(objective, local))
            gain = local.expansion.loss - objective.loss(point + displacement)
            has_won = gain > found.gain - local.noise
            newton = found._replace(displacement=displacement, gain=gain, is_accepted=has_won)
            return select(has_won, newton, found), ~has_won

        return when(is_due, race, (found, is_due))


class SampleSpaceMarquardt(LevenbergMarquardt):
    """The method for more parameters than samples. It never forms a Hessian to take a step.

    Its quick form certifies nothing, so every run ends in the robust one.
    """

    examiner: ClassVar[type[Examiner]] = SampleSpaceExaminer

    @property
    def seldom_falls_back(self) -> bool:
        return False

    def _damping_scale(self, local: Local, state: State) -> Array:
        return sample_space_scale(local, state.scale)

    def _ridge_units(self, local: Local, scale: Array) -> Array:
        return scale

    def _race(self, local: Local, found: Trial, is_due: Array) -> tuple[Trial, Array]:
        return found, is_due & False


class Approach(LevenbergMarquardt):
    """The same steps with no verdict, for a start that need only be near a minimum.

    It stops after the first step that begins within `distance` standard errors of that minimum. The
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
