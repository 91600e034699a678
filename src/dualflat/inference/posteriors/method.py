"""Natural-gradient ascent of the ELBO, by sample average approximation.

The fit runs in stages (Burroni, Domke and Sheldon, 2024). Within a stage the random draws are
fixed, so that the ELBO is a deterministic function and steps can be compared exactly. Once the
gradient is no larger than its Monte Carlo noise, the next stage takes new draws, and more of them.
The fit has converged when new draws find nothing left to gain. q is the approximation, and draws
come in *blocks* of at least 64.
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
from dualflat.inference.posteriors.search import SearchMemory, empty_memory, search_step
from dualflat.numerics.control import first_that_holds, select, when, while_loop
from dualflat.numerics.linalg import epsilon, huge, namespace
from dualflat.solve.driver import Method, Step
from dualflat.solve.status import RUNNING, STOPPED, Cause

_MAX_BLOCKS = 2**14
"""The most blocks of draws in a stage, which is about a million draws. It bounds a step's time."""
_MAX_SMALL_STEPS = 10
"""A stage ends after this many steps too small for its draws to resolve. More would fit noise."""
# The next three limits trade the time spent on a hopeless target against false refusals.
_MAX_SHORTENED = 100
"""The target is improper if this many steps in a row must be shortened to stay in the family."""
_MAX_STALLS = 4
"""The fit fails after this many stages in a row with a gradient above its noise, but no step up."""
_MAX_NON_FINITE = 3
"""The fit fails after this many stages with a draw at which the target is not finite."""
_MAX_NARROWINGS = 20
"""The most times that q is made ten times as narrow, which covers 20 orders of magnitude."""
_FAR_WIDER = 1000
"""q counts as spreading while it is this many times as wide as the start."""
_IMPROPER_IF_STUCK, _IMPROPER_AT_LIMIT = 15, 150
"""A failure is blamed on an improper target if q had been spreading for this many steps: the first
number if no step was found, and the second at `max_steps`.
"""
_SIGNAL_TO_NOISE = 10
"""A predicted increase this many times the noise is real, and more draws would not change it."""
_MAX_NOISE = 1e5
"""Noise this many times the tolerance is more than the largest stage could average away."""


class AscentState(NamedTuple):
    """The current estimate of the ELBO, and the counters that end a stage or the fit."""

    estimate: Estimate
    memory: SearchMemory
    shortened: Array
    """How many steps were cut short to keep q inside its family."""
    shortened_in_a_row: Array
    """How many of the latest steps were all cut short."""
    spreading: Array
    """How many steps in a row were cut short, or left q far wider than the start."""
    small_steps: Array
    """How many steps of this stage gained less than its draws can resolve."""
    stalls: Array
    """How many stages in a row ended with a clear increase predicted, but no acceptable step."""
    non_finite: Array
    """How many stages began with a draw at which the target is not finite."""

    @property
    def loss(self) -> Array:
        return -self.estimate.elbo


class NaturalGradientInference(Method):
    """The steps and the convergence test of `fit_posterior`, for the common solver loop."""

    elbo: Elbo
    start: Factors
    tolerance: float
    """The increase of the ELBO, in nats, that counts as nothing."""

    def init(self, zero: Array) -> AscentState:
        """Estimate the ELBO at the start from one block of draws. `zero` is a step of length 0."""
        none = namespace(zero).int32(0)
        estimate = self.elbo.after_step(self.start, zero, Draws(none, none + 1))
        return AscentState(self._narrowed(estimate), empty_memory(zero), *[none] * 6)

    def step(self, state: AscentState, is_running: Array) -> Step:
        """Take one step. Its cause is `STOPPED` at the end of a stage."""
        bad = Step(state, namespace(state.loss).int32(Cause.BAD_START))
        return when(is_running & state.estimate.is_finite, lambda: self._step(state), bad)

    def certify(self, last: Step) -> Step:
        """At the end of a stage, declare convergence or failure, or begin the next stage.

        The result's `findings` holds the largest jump of the log-density, in nats. The gradient
        is blind to a jump, so a jump that matters overrides any other verdict.
        """
        state, cause, _ = when(last.cause == STOPPED, lambda: self._next_stage(last.state), last)
        xp, here = namespace(cause), state.estimate
        cause = first_that_holds([(_seems_improper(state, cause), Cause.RUNAWAY)], cause)
        measure = partial(largest_jump, self.elbo, here, xp.asarray(cause == Cause.NONE))
        jump = when((last.cause == STOPPED) | (cause == Cause.RUNAWAY), measure, 0 * here.metric[0])
        # Far from the optimum, a steep smooth wall can pass for a jump. So while the fit can go
        # on, a jump must also outweigh the gradient and its noise.
        allowance = xp.where(cause == RUNNING, here.noise + here.predicted_increase, 0)
        matters = jump**2 / 4 > self.tolerance + allowance  # About the ELBO that the jump costs.
        return Step(state, first_that_holds([(matters, Cause.KINK)], cause), jump)

    def _step(self, state: AscentState) -> Step:
        """Search for a step, update the counters, and decide whether the stage is over."""
        xp, before, tolerance = namespace(state.loss), state.estimate, self.tolerance
        outcome = search_step(self.elbo, before, state.memory)
        after, is_rejected = outcome.estimate, ~outcome.is_accepted
        was_shortened = outcome.is_accepted & after.was_shortened
        in_a_row = state.shortened_in_a_row
        in_a_row = xp.where(is_rejected, in_a_row, (in_a_row + 1) * was_shortened)
        growth = _largest_scale(after.q) / _largest_scale(self.start)
        # Gains below the noise are not worth pursuing at these draws. The bounds keep that
        # resolution within reach of the tolerance.
        resolution = xp.clip(after.noise, tolerance / 25, 400 * tolerance)
        is_small = after.increase_over(before) < resolution
        expects_gain = outcome.predicted > _SIGNAL_TO_NOISE * xp.maximum(tolerance, before.noise)
        state = state._replace(
            estimate=after,
            memory=outcome.memory,
            shortened=state.shortened + was_shortened,
            shortened_in_a_row=in_a_row,
            spreading=(state.spreading + 1) * ((in_a_row > 0) | (growth > _FAR_WIDER)),
            small_steps=state.small_steps + is_small,
            stalls=(state.stalls + 1) * (is_rejected & expects_gain),
        )
        is_solved = is_small & (after.predicted_increase < resolution / 4)
        is_solved |= after.predicted_increase < epsilon(resolution) * tolerance
        may_overflow = growth > huge(resolution) ** 0.25
        cases = [
            (may_overflow | (in_a_row >= _MAX_SHORTENED), Cause.RUNAWAY),
            (is_solved | is_rejected | (state.small_steps >= _MAX_SMALL_STEPS), STOPPED),
        ]
        return Step(state, first_that_holds(cases, RUNNING))

    def _next_stage(self, state: AscentState) -> Step:
        """Estimate the ELBO from new draws. The fit has converged if they show nothing to gain."""
        xp, old, tolerance = namespace(state.loss), state.estimate, self.tolerance
        here = self.elbo.after_step(old.q, 0 * old.gradient, _next_draws(old, tolerance))
        non_finite = state.non_finite + ~here.is_finite
        is_done = (here.noise < tolerance) & (here.predicted_increase < tolerance + here.noise)
        is_done &= here.is_finite & (state.stalls == 0)

        # A small gradient proves no maximum. Each of these checks may find a higher ELBO.
        memory, blank = state.memory, empty_memory(0 * old.gradient)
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
        is_exhausted = (old.draws.blocks == _MAX_BLOCKS) | (state.stalls >= _MAX_STALLS)
        is_blocked = ~here.is_finite | (non_finite >= xp.where(is_exhausted, 1, _MAX_NON_FINITE))
        cases = [(is_done, Cause.NONE), (is_blocked, Cause.OBSTACLE), (is_exhausted, Cause.NOISE)]
        state = state._replace(estimate=here, memory=memory, non_finite=non_finite)
        return Step(state._replace(small_steps=xp.int32(0)), first_that_holds(cases, RUNNING))

    def _narrowed(self, estimate: Estimate) -> Estimate:
        """Narrow q while a few huge values dominate the estimate, as they do under an `exp`."""
        xp = namespace(estimate.elbo)

        def is_too_noisy(carry: tuple[Estimate, Array]) -> Array:
            here, tries_left = carry
            # A gradient that is right to a tenth of its length will do, however large its noise.
            is_noisy = here.noise > _MAX_NOISE * self.tolerance + here.predicted_increase / 100
            return (tries_left > 0) & (is_noisy | ~here.is_finite)

        def narrow(carry: tuple[Estimate, Array]) -> tuple[Estimate, Array]:
            here, tries_left = carry
            after = self.elbo.after_step(here.q, xp.asarray(narrowing(here.q)), here.draws)
            helps = ~here.is_finite | (after.elbo > here.elbo)
            return select(helps, after, here), helps * (tries_left - 1)

        return while_loop(is_too_noisy, narrow, (estimate, xp.int32(_MAX_NARROWINGS)))[0]


def _next_draws(old: Estimate, tolerance: float) -> Draws:
    """Return the next stage's draws: 2 to 8 times as many, for a noise of half the tolerance.

    Noise falls as 1 / draws. While the gradient stands far above the noise, their number stays.
    """
    xp = namespace(old.elbo)
    growth = xp.fmin(xp.fmax(2 * old.noise / tolerance, 2), 8)
    growth = xp.where(old.predicted_increase > _SIGNAL_TO_NOISE * old.noise + 1, 1, growth)
    blocks = xp.clip(xp.ceil(growth * old.draws.blocks), FINAL_BLOCKS, _MAX_BLOCKS)
    return old.draws.following(blocks)


def _seems_improper(state: AscentState, cause: Array) -> Array:
    """Whether the fit has failed after q had been spreading for a long time."""
    is_stuck = (cause == Cause.NOISE) | (cause == Cause.OBSTACLE)
    has_run_out = (cause == Cause.MAX_STEPS) & (state.spreading >= _IMPROPER_AT_LIMIT)
    return has_run_out | (is_stuck & (state.spreading >= _IMPROPER_IF_STUCK))


def _largest_scale(q: Factors) -> Array | float:
    """Return the largest standard deviation of q's Gaussian factors, or 1 if it has none."""
    gaussians = [family_of(p) for p in q if isinstance(rule_of(p), GaussianRule)]
    widths = [
        p.scale.max() if isinstance(p, Normal) else p.covariance.max() ** 0.5 for p in gaussians
    ]
    return reduce(namespace(*widths).maximum, widths) if widths else 1.0
