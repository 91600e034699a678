"""Mirror descent or natural gradient descent, finished by a damped Newton-CG method.

The first steps are first-order, with momentum. Once those are slow, each step solves with the
loss's Hessian plus a multiple of the metric, by conjugate gradients (an inexact Newton method, as
in Dembo and Steihaug, 1983). That multiple falls after each full step, as in Levenberg-Marquardt.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from dualflat.numerics.control import first_that_holds, select, when
from dualflat.numerics.krylov import Linear
from dualflat.numerics.linalg import epsilon, huge, namespace
from dualflat.solve.certificate.rays import MARGIN
from dualflat.solve.certificate.verdict import certify
from dualflat.solve.driver import Method, Run, Step
from dualflat.solve.methods.newton_cg.problem import (
    DEFAULT_GAP,
    LastPoint,
    LocalModel,
    Problem,
    StepSettings,
)
from dualflat.solve.methods.newton_cg.survey import has_negative_curvature, survey
from dualflat.solve.spaces.base import Neighbourhood
from dualflat.solve.status import RUNNING, STOPPED, Cause
from dualflat.staging.tracing import kernel

FIRST_ORDER_STEPS = 6
"""The first-order steps before Newton's may begin. They are cheap, and safer from far away."""
_MAX_STALLED_STEPS = 3
"""The Newton steps in a row that may neither lower the loss nor halve the gradient. More would
only spend time on rounding errors. First-order steps, which zigzag, get 20 times as many."""
_MAX_LEVEL_STEPS = 20
"""The Newton steps in a row that may shrink the gradient without lowering the loss. They add digits
to a minimum, but would go on for ever along an exponential tail."""


class Descent(NamedTuple):
    """The state of `NewtonCG`."""

    trial: Array
    """The point at which the next step evaluates the loss."""
    last: LocalModel
    """The loss and its derivatives at the last point."""
    target_gap: Array
    """The duality gap to stop at."""
    momentum: Array
    """The last search direction, times its damping."""
    damping: Array
    """The multiple of the metric, which is the inverse of the step size. It is 0 at the start."""
    first_order_left: Array
    """The number of steps until Newton's may begin."""
    is_second_order: Array
    reference_norm: Array
    """The gradient's norm at the last step that made progress."""
    peak_norm: Array
    """The gradient's largest norm so far."""
    level_steps: Array
    """The number of steps in a row that lowered the loss by no more than its rounding error."""
    stalled_steps: Array
    """The number of steps in a row that neither lowered the loss nor halved the gradient's norm."""
    direction: Array
    """The direction that `certify` found: a way down, or the evidence for a failure."""

    @property
    def loss(self) -> Array:
        return self.last.loss


class NewtonCG(Method):
    """The method of `minimize` for a `Geometry`, and for potentials that have a mirror map."""

    problem: Problem

    def init(self, start: Array) -> Descent:
        xp = namespace(start)
        zero, zeros, count = xp.zeros((), start.dtype), xp.zeros_like(start), xp.int32(0)
        infinity = zero + xp.inf
        return Descent(
            trial=start,
            last=LocalModel(start, start, infinity, zeros, infinity, infinity, zero),
            target_gap=zero,
            momentum=zeros,
            damping=zero,
            first_order_left=count + FIRST_ORDER_STEPS,
            is_second_order=count > 0,
            reference_norm=infinity,
            peak_norm=zero,
            level_steps=count,
            stalled_steps=count,
            direction=zeros,
        )

    def step(self, state: Descent, is_running: Array) -> Step:
        return _step(self.problem, state, is_running)

    def certify(self, last: Step) -> Step:
        """Accept a small duality gap at a convex point, and search around any other point."""
        (state, claim, _), problem = last, self.problem
        has_stopped = (claim == STOPPED) | (claim == Cause.NO_DERIVATIVE)
        is_proven = has_stopped & self._has_small_gap(state)
        if problem.space.is_mirrored:  # No other space has a duality gap.
            is_concave = partial(has_negative_curvature, problem, state.last.point)
            is_proven = when(is_proven, lambda: ~is_concave(), is_proven)
        ending = state, first_that_holds([(is_proven, Cause.NONE)], claim)
        return Step(*when(has_stopped & ~is_proven, partial(self._search, state, claim), ending))

    def last_point(self, run: Run) -> LastPoint:
        """Return where the run ended, in the coordinates that the loss takes."""
        last = run.state.last
        displacement = partial(self.problem.displacement, last.point, run.state.direction)
        direction = when(run.cause != Cause.NONE, displacement, 0 * last.position)
        return LastPoint(last.position, direction, last.gradient, last.gap)

    def _has_small_gap(self, state: Descent) -> Array:
        """Return whether the gap meets its target, or by default is as small as rounding allows."""
        gap = state.last.gap
        is_rounding = (self.problem.tolerance is None) & (gap <= MARGIN * state.last.noise)
        return (gap <= state.target_gap) | is_rounding

    def _search(self, state: Descent, claim: Array) -> tuple[Descent, Array]:
        """Follow the loss along rays from the point, and resume the descent if one leads down."""
        problem, last = self.problem, state.last
        point, attains = last.point, None
        if problem.space.is_mirrored:
            point = problem.recomputed(last)
            attains = partial(problem.attains, point)
        surveyed = survey(problem, point)
        cause, direction = certify(problem, surveyed, claim, attains)
        # A gap that rounding keeps open is accepted, unless the user asked for a smaller one.
        misses_tolerance = (
            (problem.tolerance is not None) & (last.gap < jnp.inf) & ~surveyed.is_exact
        )
        # The rays see only the dual point, which may be moderate while the primal one overflows.
        overflows = abs(last.position).max() > huge(point)
        cases = [
            (overflows & (cause == Cause.NONE), Cause.RUNAWAY),
            (self._has_small_gap(state) & (cause != RUNNING), Cause.NONE),
            (misses_tolerance & (cause == Cause.NONE), Cause.ROUNDING),
        ]
        cause, zero = first_that_holds(cases, cause), namespace(point).zeros_like(state.damping)
        resumed = state._replace(trial=point + direction, damping=zero, peak_norm=zero)
        return select(cause == RUNNING, resumed, state._replace(direction=direction)), cause


@kernel
def _step(problem: Problem, state: Descent, is_running: Array) -> Step:
    """Evaluate the trial point, decide whether to stop there, and if not choose the next one."""
    near, here, hessian = problem.evaluate(state.trial)
    new = _record(problem, state, here)
    is_finite = jnp.isfinite(here.loss + here.gradient_norm + here.gradient.sum())
    cases = [
        (~is_finite & (state.loss == jnp.inf), Cause.BAD_START),
        (~is_finite, Cause.NO_DERIVATIVE),
        (_should_stop(new), STOPPED),
    ]
    cause = first_that_holds(cases, RUNNING)
    moved = _move(problem, new, state.last, near, hessian, is_running & (cause == RUNNING))
    return Step(select(cause == RUNNING, moved, new), cause)


def _should_stop(state: Descent) -> Array:
    """Return whether further steps are pointless. `certify` then says what was reached."""
    here = state.last
    has_stalled = (
        state.stalled_steps >= jnp.where(state.is_second_order, 1, 20) * _MAX_STALLED_STEPS
    )
    is_level = state.is_second_order & (state.level_steps >= _MAX_LEVEL_STEPS)
    has_no_gradient = here.gradient_norm <= epsilon(here.loss) ** 3 * state.peak_norm
    overflows = jnp.maximum(-here.loss, jnp.abs(here.position).max()) > huge(here.loss)
    return (here.gap <= state.target_gap) | has_stalled | is_level | has_no_gradient | overflows


def _record(problem: Problem, state: Descent, here: LocalModel) -> Descent:
    """Return the state with a new evaluation, and with its counts of progress updated."""
    has_fallen = state.loss - here.loss > here.noise
    has_progressed = has_fallen | (here.gradient_norm < state.reference_norm / 2)
    is_slow = (state.first_order_left <= 0) & (here.gradient_norm > state.last.gradient_norm / 4)
    # The default target is looser in float32, and tighter for a loss in small units.
    default = DEFAULT_GAP * (epsilon(here.gap) / 2.0**-52) ** 0.5 * jnp.minimum(here.gap / 100, 1)
    target = default if problem.tolerance is None else problem.tolerance
    return state._replace(
        last=here,
        target_gap=jnp.where(state.loss == jnp.inf, target, state.target_gap).astype(problem.dtype),
        damping=jnp.where(state.damping > 0, state.damping, here.gradient_norm),
        first_order_left=state.first_order_left - 1,
        is_second_order=problem.has_hessian & (state.is_second_order | is_slow | ~has_fallen),
        reference_norm=jnp.where(has_progressed, here.gradient_norm, state.reference_norm),
        peak_norm=jnp.fmax(state.peak_norm, here.gradient_norm),
        level_steps=jnp.where(has_fallen, 0, state.level_steps + 1),
        stalled_steps=jnp.where(has_progressed, 0, state.stalled_steps + 1),
    )


def _move(
    problem: Problem,
    state: Descent,
    previous: LocalModel,
    near: Neighbourhood,
    hessian: Linear,
    is_wanted: Array,
) -> Descent:
    """Choose the next trial point, and adapt the damping to the length of the step."""
    here, damping, is_second_order = state.last, state.damping, state.is_second_order
    # Dembo and Steihaug's forcing term, which makes the convergence superlinear.
    tolerance = jnp.clip(jnp.sqrt(here.gradient_norm / state.peak_norm), 1e-3, 0.1)
    settings = StepSettings(
        is_wanted, is_second_order, damping, tolerance, previous, state.momentum
    )
    heading, end = problem.move(near, here, hessian, settings)

    has_moved = end.time > 0
    relaxation = jnp.where(is_second_order & (end.time >= 0.9), 4, 1)
    new_damping = jnp.where(has_moved, damping / end.time / relaxation, 10 * damping)
    return state._replace(
        trial=problem.space.normalized(end.point),
        momentum=jnp.where(has_moved, heading * damping, 0),
        damping=jnp.clip(new_damping, huge(damping) ** -2, huge(damping) ** 2),
    )
