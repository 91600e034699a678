"""The backtracking search for one step up the ELBO, at fixed draws.

The first trial is a memoryless BFGS step, if the last step gave a secant pair. The others follow
the natural gradient, with Newton's method for the Gaussian means, and get ever shorter.
"""

from typing import NamedTuple

from jax import Array

from dualflat.inference.posteriors.elbo import ROUNDING, Elbo, Estimate
from dualflat.metrics import Solve
from dualflat.numerics.control import select, when, while_loop
from dualflat.numerics.linalg import epsilon, namespace

_MAX_TRIALS = 11
"""The most trials of one search. The last is about 10⁻¹⁴ times as long as the first."""
_MAX_TRIALS_IN_NOISE = 3
"""The most trials where the gradient is within its noise. New draws then help more than trials."""


class SearchMemory(NamedTuple):
    """What one search passes on to the next."""

    size: Array
    """The step size, as a multiple of the natural gradient."""
    damping: Array
    """The damping of Newton's method for the Gaussian means."""
    step: Array
    """The last step, if it was short enough for a quadratic model, and otherwise 0."""
    change: Array
    """The gradient before that step, less the gradient after it."""


class SearchOutcome(NamedTuple):
    """The state of a search after its latest trial."""

    estimate: Estimate
    memory: SearchMemory
    predicted: Array
    """The largest increase of the ELBO that was predicted for any trial."""
    trials: Array
    is_accepted: Array


def empty_memory(zero: Array) -> SearchMemory:
    """Return the memory for a full, undamped step. `zero` is a vector of zeros."""
    return SearchMemory(zero[0] + 1, zero[0], zero, zero)


def search_step(elbo: Elbo, here: Estimate, memory: SearchMemory) -> SearchOutcome:
    """Try ever shorter steps until one raises the ELBO's estimate. If none does, q stays."""
    xp, covector = namespace(here.elbo), here.metric * here.gradient
    has_secant = xp.sum(memory.step * memory.change) > 0
    gradient_error = xp.minimum(4 * here.noise, 1)  # Two standard errors of the gradient, in nats.
    # The estimated gradient is not exactly the gradient of the estimated ELBO. So a step that
    # loses less than this is accepted if it shrinks the gradient.
    slack = gradient_error + ROUNDING * epsilon(covector) * abs(here.elbo)

    def trial(last: SearchOutcome) -> SearchOutcome:
        size, damping = last.memory.size, last.memory.damping

        def solve(covector: Array) -> Array:
            return elbo.newton_means(here.q, covector / here.metric, damping, here.draws)[0]

        use_secant = has_secant & (last.trials == 0)
        step = when(use_secant, lambda: _bfgs_direction(solve, covector, memory), covector)
        step = when(~use_secant, lambda: size * solve(covector), step)
        after = elbo.after_step(here.q, step, here.draws)
        increase = after.increase_over(here)
        is_flatter = after.predicted_increase < here.predicted_increase
        is_accepted = after.is_finite & ((increase > 0) | ((increase > -slack) & is_flatter))
        # The size is halved four times, and then falls ever faster. Damping starts at trial 2.
        is_rejected = ~is_accepted & ~use_secant
        size = xp.where(is_rejected, xp.ldexp(size, -xp.maximum(1, 2 * last.trials - 6)), size)
        damping = xp.where(is_rejected & (last.trials > 0), xp.clip(30 * damping, 1e-3, 1), damping)
        tried = SearchMemory(size, damping, step, covector - here.metric * after.gradient)
        predicted = xp.fmax(last.predicted, xp.sum(step * covector) / 2)
        return SearchOutcome(after, tried, predicted, last.trials + 1, is_accepted)

    limit = xp.where(here.predicted_increase < gradient_error, _MAX_TRIALS_IN_NOISE, _MAX_TRIALS)
    first = SearchOutcome(here, memory, 0 * gradient_error, xp.int32(0), xp.array(False))
    outcome = while_loop(lambda last: ~last.is_accepted & (last.trials < limit), trial, first)
    return outcome._replace(
        estimate=select(outcome.is_accepted, outcome.estimate, here),
        memory=_next_memory(here, outcome),
    )


def _next_memory(before: Estimate, outcome: SearchOutcome) -> SearchMemory:
    """Double the step size up to 1 after an accepted step, and cut damping after an easy one."""
    xp = namespace(before.elbo)
    size, damping, step, change = outcome.memory
    is_near = before.predicted_increase < 1  # Within about a standard deviation.
    return SearchMemory(
        xp.where(outcome.is_accepted, xp.minimum(1, 2 * size), 1),
        xp.where((outcome.trials == 1) & (size == 1), damping / 10, damping),
        (outcome.is_accepted & is_near & ~outcome.estimate.was_shortened) * step,
        xp.where(outcome.is_accepted, change, 0),
    )


def _bfgs_direction(solve: Solve, covector: Array, memory: SearchMemory) -> Array:
    """Return the natural gradient after one BFGS update of the metric with the last step."""
    xp = namespace(covector)
    _, _, step, change = memory
    curvature = xp.sum(step * change)
    along = xp.sum(step * covector) / curvature
    across = solve(covector - along * change)
    return across + step * (along - xp.sum(change * across) / curvature)
