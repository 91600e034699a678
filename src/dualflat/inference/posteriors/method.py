"""Natural-gradient ascent of the ELBO, by sample average approximation.

Within a stage the draws are fixed, so that steps can be compared exactly. When the gradient has
sunk into their noise, the next stage takes new draws, and more of them (Burroni, Domke and Sheldon,
2024). The fit has converged when such new draws find nothing left to gain.
"""

from functools import partial, reduce
from typing import NamedTuple

from jax import Array

from dualflat.distributions import Normal
from dualflat.inference.posteriors.curvature import follow_ridge, leave_saddle
from dualflat.inference.posteriors.elbo import FINAL_BLOCKS, Draws, Elbo, Estimate
from dualflat.inference.posteriors.jumps import largest_jump
from dualflat.inference.posteriors.members import (
    Factors,
    count_members,
    family_of,
    narrowing,
    needs_newton,
    rule_of,
)
from dualflat.inference.posteriors.rare import has_rare_parts, restore_rare
from dualflat.inference.posteriors.rules import GaussianRule
from dualflat.inference.posteriors.search import Memory, no_memory, search
from dualflat.numerics.control import first_that_holds, select, when, while_loop
from dualflat.numerics.linalg import epsilon, huge, namespace
from dualflat.solve.driver import Method, Step
from dualflat.solve.status import RUNNING, STOPPED, Cause

_MAX_BLOCKS = 2**14  # About a million draws.
_MAX_SMALL_STEPS = 10
_MAX_STEPS_AT_EDGE = 100
_MAX_REFUSALS = 4
_MAX_NON_FINITE = 3
_MAX_NARROWINGS = 20
_FAR_WIDER = 1000
_SPREADING_IF_STUCK, _SPREADING_AT_LIMIT = 15, 150
"""A fit that fails after q has been spreading for so many steps has an improper target."""
_CLEAR = 10
"""A predicted increase this many times the noise is real, and more draws would not change it."""
_SWAMPED = 1e5
"""Noise this many times the tolerance is more than the largest stage could average away."""


class Ascent(NamedTuple):
    estimate: Estimate
    memory: Memory
    shortened: Array
    """How many steps were cut short, to stay in the family."""
    at_edge: Array
    """How many in a row were."""
    spreading: Array
    """How many in a row were, or left q far wider than the start."""
    small_steps: Array
    """How many steps of this stage gained less than its draws can resolve."""
    refusals: Array
    """How many stages in a row ended with a clear increase predicted, but no step to take."""
    non_finite: Array
    """How many stages began with a draw at which the target is not finite."""

    @property
    def loss(self) -> Array:
        return -self.estimate.elbo


class NaturalGradientInference(Method):
    elbo: Elbo
    start: Factors
    tolerance: float

    def init(self, zero: Array) -> Ascent:
        none = namespace(zero).int32(0)
        estimate = self.elbo.after_step(self.start, zero, Draws(none, none + 1))
        return Ascent(self._narrowed(estimate), no_memory(zero), *[none] * 6)

    def step(self, state: Ascent, is_running: Array) -> Step:
        """Take one step. Its cause is `STOPPED` at the end of a stage."""
        bad = Step(state, namespace(state.loss).int32(Cause.BAD_START))
        return when(is_running & state.estimate.is_finite, lambda: self._step(state), bad)

    def certify(self, last: Step) -> Step:
        """Judge q by new draws, which begin the next stage if it fails. It finds the largest jump.

        The steps rest on a gradient that is blind to a jump, so a jump voids any other verdict.
        """
        state, cause, _ = when(last.cause == STOPPED, lambda: self._next_stage(last.state), last)
        is_stuck = (cause == Cause.NOISE) | (cause == Cause.OBSTACLE)
        is_improper = is_stuck & (state.spreading >= _SPREADING_IF_STUCK)
        is_improper |= (cause == Cause.MAX_STEPS) & (state.spreading >= _SPREADING_AT_LIMIT)
        cause = first_that_holds([(is_improper, Cause.RUNAWAY)], cause)
        here, is_over = state.estimate, namespace(cause).asarray(cause == Cause.NONE)
        is_due = (last.cause == STOPPED) | (cause == Cause.RUNAWAY)
        jump = when(is_due, lambda: largest_jump(self.elbo, here, is_over), 0 * here.metric[0])
        matters = jump**2 / 4 > self.tolerance  # About what the gradient's error would cost.
        return Step(state, first_that_holds([(matters, Cause.KINK)], cause), jump)

    def _step(self, state: Ascent) -> Step:
        xp, before, tolerance = namespace(state.loss), state.estimate, self.tolerance
        found = search(self.elbo, before, state.memory)
        after, is_refused = found.estimate, ~found.is_accepted
        was_shortened = found.is_accepted & after.was_shortened
        at_edge = xp.where(is_refused, state.at_edge, (state.at_edge + 1) * was_shortened)
        growth = _width(after.q) / _width(self.start)
        # A stage is solved as well as its noise warrants, within two orders of the tolerance.
        resolution = xp.clip(after.noise, tolerance / 25, 400 * tolerance)
        is_small = after.increase_over(before) < resolution
        is_stuck = is_refused & (found.predicted > _CLEAR * xp.maximum(tolerance, before.noise))
        state = state._replace(
            estimate=after,
            memory=found.memory,
            shortened=state.shortened + was_shortened,
            at_edge=at_edge,
            spreading=(state.spreading + 1) * ((at_edge > 0) | (growth > _FAR_WIDER)),
            small_steps=state.small_steps + is_small,
            refusals=(state.refusals + 1) * is_stuck,
        )
        is_solved = is_small & (after.predicted_increase < resolution / 4)
        is_solved |= after.predicted_increase < epsilon(resolution) * tolerance
        may_overflow = growth > huge(resolution) ** 0.25
        cases = [
            (may_overflow | (at_edge >= _MAX_STEPS_AT_EDGE), Cause.RUNAWAY),
            (is_solved | is_refused | (state.small_steps >= _MAX_SMALL_STEPS), STOPPED),
        ]
        return Step(state, first_that_holds(cases, RUNNING))

    def _next_stage(self, state: Ascent) -> Step:
        xp, old, tolerance = namespace(state.loss), state.estimate, self.tolerance
        # Noise falls as 1 / draws. The aim is half the tolerance, at 2 to 8 times the last cost.
        growth = xp.fmin(xp.fmax(2 * old.noise / tolerance, 2), 8)
        growth = xp.where(old.predicted_increase > _CLEAR * old.noise + 1, 1, growth)
        blocks = xp.clip(xp.ceil(growth * old.draws.blocks), FINAL_BLOCKS, _MAX_BLOCKS)
        here = self.elbo.after_step(old.q, 0 * old.gradient, old.draws.following(blocks))
        non_finite = state.non_finite + ~here.is_finite
        is_done = (here.noise < tolerance) & (here.predicted_increase < tolerance + here.noise)
        is_done &= here.is_finite & (state.refusals == 0)

        # A small gradient proves no maximum. Each of these may find a way up after all.
        memory, blank = state.memory, no_memory(0 * old.gradient)
        for applies, check in [
            (needs_newton(old.q), follow_ridge),
            (count_members(p for p in old.q if rule_of(p).is_smooth) > 1, leave_saddle),
            (has_rare_parts(old.q), restore_rare),
        ]:
            if applies:
                run = partial(check, self.elbo, here, tolerance)
                better, is_better = when(is_done, run, (here, xp.array(False)))
                here, memory = select(is_better, (better, blank), (here, memory))
                is_done &= ~is_better

        here = when(~is_done, partial(self._narrowed, here), here)
        is_spent = (old.draws.blocks == _MAX_BLOCKS) | (state.refusals >= _MAX_REFUSALS)
        is_blocked = ~here.is_finite | (non_finite >= xp.where(is_spent, 1, _MAX_NON_FINITE))
        cases = [(is_done, Cause.NONE), (is_blocked, Cause.OBSTACLE), (is_spent, Cause.NOISE)]
        state = state._replace(estimate=here, memory=memory, non_finite=non_finite)
        return Step(state._replace(small_steps=xp.int32(0)), first_that_holds(cases, RUNNING))

    def _narrowed(self, estimate: Estimate) -> Estimate:
        """Draw q together while a few draws swamp the rest, as they do under an `exp`."""
        xp = namespace(estimate.elbo)

        def is_swamped(carry: tuple[Estimate, Array]) -> Array:
            here, tries_left = carry
            # A gradient that is right to a tenth of its length will do, however large its noise.
            is_noisy = here.noise > _SWAMPED * self.tolerance + here.predicted_increase / 100
            return (tries_left > 0) & (is_noisy | ~here.is_finite)

        def narrow(carry: tuple[Estimate, Array]) -> tuple[Estimate, Array]:
            here, tries_left = carry
            after = self.elbo.after_step(here.q, xp.asarray(narrowing(here.q)), here.draws)
            helps = ~here.is_finite | (after.elbo > here.elbo)
            return select(helps, after, here), helps * (tries_left - 1)

        return while_loop(is_swamped, narrow, (estimate, xp.int32(_MAX_NARROWINGS)))[0]


def _width(q: Factors) -> Array | float:
    """The largest standard deviation of any Gaussian."""
    gaussians = [family_of(p) for p in q if isinstance(rule_of(p), GaussianRule)]
    widths = [
        p.scale.max() if isinstance(p, Normal) else p.covariance.max() ** 0.5 for p in gaussians
    ]
    return reduce(namespace(*widths).maximum, widths) if widths else 1.0
