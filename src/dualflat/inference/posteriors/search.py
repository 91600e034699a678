"""One step up the ELBO at fixed draws: a quasi-Newton step, or else a natural gradient."""

from typing import NamedTuple

from jax import Array

from dualflat.inference.posteriors.elbo import ROUNDING, Elbo, Estimate
from dualflat.inference.posteriors.members import is_coupled
from dualflat.metrics import Solve
from dualflat.numerics.control import select, when, while_loop
from dualflat.numerics.linalg import epsilon, namespace

_MAX_TRIALS = 11
_MAX_TRIALS_IN_NOISE = 3


class Memory(NamedTuple):
    """What one search leaves to the next."""

    size: Array
    damping: Array
    """The damping of Newton's method for the Gaussian means."""
    step: Array
    """The last one, if it was short enough for a quadratic model, and otherwise 0."""
    change: Array
    """How much it lowered the gradient."""


class Search(NamedTuple):
    estimate: Estimate
    memory: Memory
    predicted: Array
    """The increase that was predicted for the boldest trial."""
    trials: Array
    is_accepted: Array


def no_memory(zero: Array) -> Memory:
    return Memory(zero[0] + 1, zero[0], zero, zero)


def search(elbo: Elbo, here: Estimate, memory: Memory) -> Search:
    """Shorter and shorter steps, until one raises the estimate. If none does, q stays."""
    xp, covector = namespace(here.elbo), here.metric * here.gradient
    has_secant = xp.sum(memory.step * memory.change) > 0
    blur = xp.minimum(4 * here.noise, 1)  # Two standard errors of the gradient, in nats.
    # The gradient is not exactly that of the value, so near the end only it can tell a good step.
    slack = blur + ROUNDING * epsilon(covector) * abs(here.elbo)

    def trial(last: Search) -> Search:
        size, damping = last.memory.size, last.memory.damping

        def solve(covector: Array) -> Array:
            v = covector / here.metric
            return elbo.newton_means(here.q, v, damping, here.draws)[0] if is_coupled(here.q) else v

        use_secant = has_secant & (last.trials == 0)
        step = when(use_secant, lambda: _bfgs_direction(solve, covector, memory), covector)
        step = when(~use_secant, lambda: size * solve(covector), step)
        after = elbo.after_step(here.q, step, here.draws)
        increase = after.increase_over(here)
        is_flatter = after.predicted_increase < here.predicted_increase
        is_accepted = after.is_finite & ((increase > 0) | ((increase > -slack) & is_flatter))
        # The size is halved four times, and then falls ever faster. Damping sets in after one.
        is_refused = ~is_accepted & ~use_secant
        size = xp.where(is_refused, xp.ldexp(size, -xp.maximum(1, 2 * last.trials - 6)), size)
        damping = xp.where(is_refused & (last.trials > 0), xp.clip(30 * damping, 1e-3, 1), damping)
        tried = Memory(size, damping, step, covector - here.metric * after.gradient)
        predicted = xp.fmax(last.predicted, xp.sum(step * covector) / 2)
        return Search(after, tried, predicted, last.trials + 1, is_accepted)

    limit = xp.where(here.predicted_increase < blur, _MAX_TRIALS_IN_NOISE, _MAX_TRIALS)
    first = Search(here, memory, 0 * blur, xp.int32(0), xp.array(False))
    found = while_loop(lambda last: ~last.is_accepted & (last.trials < limit), trial, first)
    return found._replace(
        estimate=select(found.is_accepted, found.estimate, here), memory=_learned(here, found)
    )


def _learned(before: Estimate, found: Search) -> Memory:
    """The size doubles up to 1, unless the step overshot. An easy step lowers the damping."""
    xp = namespace(before.elbo)
    after = found.estimate
    size, damping, step, change = found.memory
    is_near = before.predicted_increase < 1  # Within about a standard deviation.
    has_overshot = is_near & (xp.sum(step * after.metric * after.gradient) < -found.predicted)
    return Memory(
        xp.where(found.is_accepted, xp.minimum(1, xp.where(has_overshot, size / 2, 2 * size)), 1),
        xp.where((found.trials == 1) & (size == 1), damping / 10, damping),
        (found.is_accepted & is_near & ~after.was_shortened) * step,
        xp.where(found.is_accepted, change, 0),
    )


def _bfgs_direction(solve: Solve, covector: Array, memory: Memory) -> Array:
    """The natural gradient after one BFGS update of the metric with the last step."""
    xp = namespace(covector)
    _, _, step, change = memory
    curvature = xp.sum(step * change)
    along = xp.sum(step * covector) / curvature
    across = solve(covector - along * change)
    return across + step * (along - xp.sum(change * across) / curvature)
