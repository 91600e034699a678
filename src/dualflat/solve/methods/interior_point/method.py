"""A primal barrier method (Fiacco and McCormick, 1968) for the domain of any potential.

It follows the central path, which consists of the minima of loss + weight × barrier as the weight
falls to 0. Such a minimum is a *centre*. Each *stage* fits the barrier anew, and takes Newton steps
until it reaches the centre for its weight. At a centre, weight × barrier is about the duality gap,
and is called the *gap* here. If the minimum is on the edge, the dual point ∇ψ runs off to infinity,
so only the primal point is judged.
"""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from dualflat.numerics.control import first_that_holds, map_rows, select, when
from dualflat.numerics.linalg import epsilon, huge, namespace
from dualflat.numerics.tolerances import acceptance_tolerance, rounding_tolerance
from dualflat.solve.certificate.verdict import Verdict, certify
from dualflat.solve.driver import Method, Run, Step
from dualflat.solve.methods.interior_point.barrier import Barrier
from dualflat.solve.methods.interior_point.newton import (
    Move,
    Subproblem,
    meets_edge,
    move,
    potential_of,
    refitted,
    space_of,
    width,
)
from dualflat.solve.methods.newton_cg.method import FIRST_ORDER_STEPS
from dualflat.solve.methods.newton_cg.problem import LastPoint, Problem
from dualflat.solve.methods.newton_cg.survey import survey
from dualflat.solve.status import RUNNING, STOPPED, Cause
from dualflat.staging.tracing import compiled

REDUCTION = 1e-3
"""The factor on the barrier's weight in each stage. For an entropy or a logarithm, it brings an
active face 10 to 30 times nearer. A smaller one saves stages, but each takes more steps.
"""
_STAGE_STEPS = 10
"""After so many steps without reaching the centre, the barrier is fitted again. It goes stale as
the point moves, but each fit changes the subproblem and so loses some progress.
"""
_MAX_IDLE_STAGES = 8
"""The run stops after more than this many restarted stages in a row that gain nothing."""
_UNSETTLED_STAGES = 2
"""A path has no end if it did not slow down in so many of its last stages. One could be chance."""


class Centre(NamedTuple):
    """A point on the central path, and what the stage that reached it achieved."""

    point: Array
    loss: Array
    gap: Array
    stride: Array
    """The change of point since the centre before."""
    gain: Array
    """The fall of the loss since the centre before."""
    outward_stages: Array
    """The number of stages in a row that went towards infinity without slowing down."""
    falling_stages: Array
    """The number of stages in a row that lowered the loss about as much as the one before."""


class Progress(NamedTuple):
    """The state of `InteriorPoint`."""

    sub: Subproblem
    """The current point, and the function loss + weight × barrier that this stage minimises."""
    loss: Array
    gradient: Array
    noise: Array
    """The change in the loss that rounding can explain."""
    stiffness: Array
    """The barrier's weight in the next step's Hessian. With the weight of the last stage there, the
    step follows the tangent of the central path."""
    stage_steps: Array
    stage_loss: Array
    """The loss at which this stage began."""
    idle_stages: Array
    """The number of restarted stages in a row that did not lower the loss."""
    first_order_left: Array
    """The number of steps that are still to be natural gradient steps, along the user's `path`."""
    centre: Centre
    """The last centre that was reached."""
    peak_gap: Array
    at_start: tuple[Array, Array]
    """The loss at the start, and its rounding error."""
    last_centres: tuple[Subproblem, Subproblem]
    """The subproblems of the last two centres, the older one first."""
    waypoint: Subproblem
    """The last centre that is still far from the edge. Implicit derivatives start from it."""
    direction: Array
    """The last step, and after `certify` a way down or the evidence for a failure."""


class InteriorPoint(Method):
    """The method of `minimize` for hand-written potentials, and where mirror descent fails."""

    problem: Problem
    """The problem, whose space is the `NaturalSpace` of a potential."""

    def init(self, start: Array) -> Progress:
        xp, space = namespace(start), space_of(self.problem)
        zero, count, zeros = xp.zeros((), start.dtype), xp.int32(0), xp.zeros_like(start)
        infinity = zero + xp.inf
        frame = xp.eye(0 if space.is_matrix_free else start.size, dtype=start.dtype)
        sub = Subproblem(start, Barrier.unfitted(start, frame), zero, frame, zeros)
        return Progress(
            sub=sub,
            loss=infinity,
            gradient=zeros,
            noise=zero,
            stiffness=zero,
            stage_steps=count,
            stage_loss=infinity,
            idle_stages=count,
            first_order_left=count + FIRST_ORDER_STEPS * (space.path != "straight"),
            centre=Centre(start, infinity, infinity, zeros, infinity, count, count),
            peak_gap=zero,
            at_start=(infinity, zero),
            last_centres=(sub, sub),
            waypoint=sub,
            direction=zeros,
        )

    def step(self, state: Progress, is_running: Array) -> Step:
        problem, sub = self.problem, state.sub
        sub = when(state.stage_steps == 0, partial(refitted, problem, sub), sub)
        moved = move(problem, sub, state.stiffness, state.first_order_left > 0, is_running)
        state = state._replace(sub=sub, gradient=moved.gradient, noise=moved.noise)
        is_first = sub.weight == 0
        # A Newton step on the current weight that neither moves nor is centred cannot be improved.
        is_stuck = (moved.point == sub.point).all() & (state.stiffness == sub.weight)
        is_stuck &= ~is_first & ~moved.is_centred & (state.first_order_left <= 0)
        overflows = _overflows(moved)
        new = when(is_first & ~overflows, partial(self._with_first_weight, state, moved), state)
        new = when(~is_first | overflows, partial(self._advanced, state, moved), new)
        is_done = moved.is_centred & _is_final(new, 10)
        cases = [
            (~moved.is_finite & (state.loss == np.inf), Cause.BAD_START),
            (overflows, Cause.RUNAWAY),
            (is_done | is_stuck | ~moved.is_finite | (new.idle_stages > _MAX_IDLE_STAGES), STOPPED),
        ]
        return Step(
            new._replace(direction=moved.point - sub.point), first_that_holds(cases, RUNNING)
        )

    def _with_first_weight(self, state: Progress, moved: Move) -> Progress:
        """Stay at the start, and choose a first weight of a tenth of what a trial step gained."""
        xp, loss = namespace(state.loss), self.problem.loss(state.sub.point)
        weight = xp.maximum((loss - moved.loss) / 10, 1e3 * moved.noise + 1e3 * _least_weight(loss))
        sub = state.sub._replace(weight=weight)
        at_start = select(state.loss == np.inf, (loss, moved.noise), state.at_start)
        state = state._replace(at_start=at_start)
        return state._replace(sub=sub, loss=loss, stiffness=weight, stage_loss=loss, waypoint=sub)

    def _advanced(self, state: Progress, moved: Move) -> Progress:
        """Accept a step, and begin a new stage if it reached the centre or has taken too long."""
        sub = state.sub._replace(point=moved.point, frame=moved.frame)
        state = state._replace(
            sub=sub,
            loss=moved.loss,
            stiffness=sub.weight,
            stage_steps=state.stage_steps + 1,
            first_order_left=state.first_order_left - 1,
        )
        is_late = ~moved.is_centred & (state.stage_steps >= _STAGE_STEPS)
        state = select(is_late, _restarted(state, moved), state)
        return when(moved.is_centred, partial(self._with_smaller_weight, state, moved), state)

    def _with_smaller_weight(self, state: Progress, moved: Move) -> Progress:
        """Record a centre, and begin a stage with a smaller weight."""
        xp, sub, before = namespace(state.loss), state.sub, state.centre
        stride, gain = sub.point - before.point, before.loss - moved.loss
        length, last_length = (abs(s / sub.barrier.sizes).max() for s in (stride, before.stride))
        # On a path that ends, each stride and each gain is a fraction of the one before.
        is_outward = (length > 0.8 * last_length) & (length > 1e-3)
        origin = sub.barrier.origin
        is_outward &= ~meets_edge(self.problem, origin, origin + 1e3 * stride / length)
        is_falling = (gain > 0.8 * before.gain) & (before.gain > moved.noise)
        centre = Centre(
            point=sub.point,
            loss=moved.loss,
            gap=moved.gap,
            stride=stride,
            gain=gain,
            outward_stages=(before.outward_stages + 1) * is_outward,
            falling_stages=(before.falling_stages + 1) * is_falling,
        )
        is_far_from_edge = (
            moved.gap >= rounding_tolerance(stride) ** 0.5 * abs(moved.gradient * sub.point).sum()
        )
        return state._replace(
            sub=sub._replace(weight=REDUCTION * moved.gap),
            stiffness=moved.gap,
            stage_steps=0 * state.stage_steps,
            stage_loss=moved.loss,
            idle_stages=0 * state.idle_stages,
            centre=centre,
            peak_gap=xp.maximum(state.peak_gap, moved.gap),
            last_centres=(state.last_centres[1], sub),
            waypoint=select(is_far_from_edge | (before.gap == np.inf), sub, state.waypoint),
        )

    def certify(self, last: Step) -> Step:
        """Judge the end of the path by its last centres, or else by the loss along rays from it."""
        state, claim, _ = last
        centre, point = state.centre, state.sub.point
        # Centres that do not slow down show that no minimum exists.
        cases = [
            (centre.outward_stages >= _UNSETTLED_STAGES, Cause.RUNAWAY),
            (
                (centre.falling_stages >= _UNSETTLED_STAGES)
                & ~self.problem.contains(centre.point + centre.stride),
                Cause.BOUNDARY,
            ),
        ]
        endless = Verdict(first_that_holds(cases, STOPPED), centre.stride)
        is_endless = (claim == STOPPED) & (endless.cause != STOPPED) & _is_final(state, 1e3)
        verdict = select(is_endless, endless, Verdict(claim, state.direction))
        is_closed = (
            (verdict.cause == STOPPED) & _is_final(state, 10) & (centre.point == point).all()
        )
        is_strict = when(is_closed, partial(self._is_strict_minimum, state), is_closed)
        verdict = verdict._replace(cause=first_that_holds([(is_strict, Cause.NONE)], verdict.cause))
        cause, direction = when(verdict.cause == STOPPED, partial(self._examine, state), verdict)
        cause = first_that_holds(
            [((cause == Cause.NONE) & _is_swamped(state), Cause.ROUNDING)], cause
        )
        resumed = self.init(point + direction)._replace(loss=state.loss, at_start=state.at_start)
        return Step(select(cause == RUNNING, resumed, state._replace(direction=direction)), cause)

    def last_point(self, run: Run) -> LastPoint:
        """Return where the run ended, in the coordinates that the loss takes.

        Its gap is ∞, since the barrier's gap bounds the loss only near the point.
        """
        state, position = run.state, partial(compiled, potential_of(self.problem), "position")
        point, direction = state.sub.point, state.direction
        direction = select(run.cause == Cause.NONE, 0 * direction, direction)
        displacement = position(direction) - position(0 * direction)
        return LastPoint(position(point), displacement, state.gradient, np.inf + 0 * point.sum())

    def _is_strict_minimum(self, state: Progress) -> Array:
        """Return whether the last centres close in on one point, which needs no further search.

        At a strict minimum, the region within the weight of the centre's value shrinks as the
        square root of the weight. At an inflection it shrinks as the fourth root, and along a
        plateau or a tail not at all.
        """
        older, newer = state.last_centres
        widths = map_rows(partial(width, self.problem), jax.tree.map(_stacked, older, newer))
        reduction = newer.weight / older.weight
        return (reduction < 0.5) & (widths[1] < widths[0] * reduction**0.4)

    def _examine(self, state: Progress) -> Verdict:
        """Test the point by the loss along rays. Changes below a tiny gap count as noise."""
        xp, centre, point = namespace(state.loss), state.centre, state.sub.point
        is_near = abs(state.loss - centre.loss) <= 4 * centre.gap + state.noise
        has_settled = _has_moved_less(state, acceptance_tolerance(point))
        has_settled &= centre.gap <= rounding_tolerance(point) * state.peak_gap
        is_closed = is_near & (_is_final(state, 1e3) | has_settled)
        surveyed = survey(self.problem, point)
        surveyed = surveyed._replace(
            noise=xp.maximum(surveyed.noise, xp.where(is_closed, centre.gap, 0)),
            is_stationary=is_closed,
            decrease=xp.where(is_near, centre.gap, xp.maximum(centre.gap, surveyed.decrease)),
            others=xp.concatenate([surveyed.others, centre.stride[None]]),
        )
        claim = xp.int32(STOPPED)
        return certify(self.problem, surveyed, claim, partial(self._meets_edge, point))

    def _meets_edge(self, point: Array, inner: Array, far: Array) -> Array:
        """Return whether the ray from `inner` through `point` and `far` ends at the domain's edge.

        It looks near as well as far, since log |det X| is finite again on negative matrices.
        """
        near, distant = (
            far + (point - inner) * length for length in (2, 1 / rounding_tolerance(point))
        )
        return meets_edge(self.problem, point, near) | meets_edge(self.problem, point, distant)


def _stacked(*rows: Array) -> Array:
    return namespace(*rows).stack(rows)


def _restarted(state: Progress, moved: Move) -> Progress:
    """Begin a stage again, with a weight of at least a tenth of what the stage has gained.

    A much smaller weight lets the steps come so near the edge that they can only creep along it.
    """
    xp, gain = namespace(state.loss), state.stage_loss - moved.loss
    weight = xp.maximum(moved.gap, gain / 10)
    return state._replace(
        sub=state.sub._replace(weight=weight),
        stiffness=weight,
        stage_steps=0 * state.stage_steps,
        stage_loss=xp.minimum(moved.loss, state.stage_loss),
        idle_stages=(state.idle_stages + 1) * (gain <= moved.noise),
    )


def _is_final(state: Progress, roundings: float) -> Array:
    """Return whether the last gap is within so many rounding errors of 0, or has vanished."""
    gap, eps = state.centre.gap, epsilon(state.loss)
    has_vanished = (gap <= eps**3 * state.peak_gap) & _has_moved_less(state, eps)
    return (gap <= roundings * (state.noise + _least_weight(gap))) | has_vanished


def _is_swamped(state: Progress) -> Array:
    """Return whether the gap closed only because the rounding error grew along the descent."""
    loss, noise = state.at_start
    gain = loss - state.loss
    has_grown = (state.noise > 1e3 * noise) & (state.noise > 1e5 * epsilon(gain) * gain)
    return has_grown & (state.noise < gain)


def _has_moved_less(state: Progress, share: float) -> Array:
    """Return whether the last stage moved each coordinate by at most this share of its size.

    A coordinate on which the loss does not depend is exempt, since each new barrier moves it.
    """
    is_small = abs(state.centre.stride) <= share * state.sub.barrier.sizes
    return (is_small | (state.gradient == 0)).all()


def _least_weight(like: Array) -> float:
    """Return a tiny weight whose products with derivatives do not yet underflow."""
    return huge(like) ** -1.5


def _overflows(moved: Move) -> Array:
    """Return whether the loss has fallen, or the point has grown, beyond any plausible size."""
    return (moved.loss < -huge(moved.loss)) | (abs(moved.point).max() > huge(moved.loss))
