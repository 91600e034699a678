"""Second-order checks of the ELBO, for ridges and saddle points.

At both, the natural gradient is small although much is left to gain. The Fisher metric has no terms
between the independent parts of the approximation q, so only the Hessian of the ELBO at fixed draws
reveals them. Each check returns a new estimate, and whether the fit must go on from it.
"""

from typing import NamedTuple

from jax import Array

from dualflat.inference.posteriors.elbo import Draws, Elbo, Estimate
from dualflat.inference.posteriors.members import free_entries, needs_newton, rule_of
from dualflat.numerics.control import map_rows, select, when, while_loop
from dualflat.numerics.krylov import conjugate_residual
from dualflat.numerics.linalg import finite_part, generic, namespace, norm, or_one
from dualflat.numerics.tolerances import difference_step

_MAX_TRIALS = 50
"""The most Newton steps in one check. If they do not suffice, the fit goes on with new draws."""
_MAX_PRODUCTS = 12
"""The most Hessian-vector products in a solve. Each costs one or two estimates of the gradient."""
_BATCHES = 8
"""The number of batch means behind a variance. It must not exceed the blocks of draws in use."""
_CORRECTIONS = 3
"""The gradient steps that follow each Newton step. More allow longer steps on a curved ridge."""
_INVERSE_ITERATIONS = 3
"""The iterations that seek the direction of least curvature. Each costs a solve."""
_MAX_LENGTH = 1000
"""The longest step away from a saddle, in standard deviations."""
_DISCRETE_STEP = 0.25
"""The finite-difference step for a discrete factor, in standard deviations. A shorter one would
change too few draws, and show only noise.
"""


class _RidgeState(NamedTuple):
    """The state of Newton's method along a ridge."""

    estimate: Estimate
    step: Array
    size: Array
    """The fraction of `step` to try next."""
    excess: Array
    """The most by which Newton's decrement has exceeded the increase that the metric predicts."""
    settled: Array
    """The number of steps in a row for which that excess was negligible."""
    trials: Array


def follow_ridge(elbo: Elbo, start: Estimate, tolerance: float) -> tuple[Estimate, Array]:
    """Take Newton steps until two in a row predict no more than the natural gradient does.

    One such step is not enough, since the Newton decrement can be small beside a curved ridge.
    """
    xp = namespace(start.elbo)

    def advance(old: _RidgeState) -> _RidgeState:
        before, here = old.estimate, _step_along_ridge(elbo, old.estimate, old.size * old.step)

        def accepted() -> _RidgeState:
            step = _newton_solve(elbo, here, here.sample_gradient, _MAX_PRODUCTS)
            covector = here.metric * here.sample_gradient * xp.asarray(free_entries(here.q, False))
            decrement = (step * covector).sum() / 2
            excess = abs(decrement) - (here.sample_gradient * covector).sum() / 2
            settled = (old.settled + 1) * (excess < tolerance / 4)
            # Newton's method magnifies noise too, so allow for the decrement's sampling error.
            excess *= 1 + finite_part(_slope_variance(elbo, here, step) / (2 * decrement) ** 2)
            size = xp.minimum(2 * old.size, 1)
            excess = xp.maximum(old.excess, excess)
            return _RidgeState(here, xp.sign(decrement) * step, size, excess, settled, old.trials)

        # The ELBO and its gradient are separate estimates, so a fall within the noise is accepted.
        is_kept = (here.elbo > before.elbo - before.noise - before.error) | (old.trials == 0)
        new = when(is_kept & here.is_finite, accepted, old._replace(size=old.size / 4))
        return new._replace(trials=old.trials + 1)

    def is_unsettled(new: _RidgeState) -> Array:
        return (new.settled < 2) & (new.trials < _MAX_TRIALS) & xp.isfinite(new.excess)

    zero, none = 0 * start.noise, xp.int32(0)
    first = _RidgeState(start, 0 * start.gradient, zero + 1, zero, none, none)
    last = while_loop(is_unsettled, advance, first)
    return last.estimate, ~(last.excess < tolerance)


def leave_saddle(elbo: Elbo, start: Estimate, tolerance: float) -> tuple[Estimate, Array]:
    """Search along a direction of negative curvature, or else the direction of least curvature."""
    xp, q = namespace(start.elbo), start.q
    probe = xp.asarray(free_entries(q, True)) * generic(start.gradient.shape, elbo.dtype)
    # Antithetic draws keep Gaussian means on a symmetric saddle, however steep it is.
    v = elbo.newton_means(q, probe, 0 * start.noise, start.draws)[1]
    v = when(~v.any(), lambda: _flattest_direction(elbo, start, probe), v / or_one(norm(v)))
    v = xp.where((v * start.metric * start.sample_gradient).sum() < 0, -v, v)

    def try_length(carry: tuple[Estimate, Array]) -> tuple[Estimate, Array]:
        """Double the length after a gain, and otherwise end the search with a length of 0."""
        best, length = carry
        here = elbo.after_step(q, length * v, start.draws)
        is_better = here.is_finite & (here.increase_over(best) > 0)
        return select(is_better, here, best), 2 * length * is_better

    first = start, 1 + 0 * start.noise
    best, _ = while_loop(lambda carry: (carry[1] > 0) & (carry[1] < _MAX_LENGTH), try_length, first)
    return best, best.increase_over(start) > tolerance


def _flattest_direction(elbo: Elbo, here: Estimate, probe: Array) -> Array:
    """Return the unit vector along which the ELBO curves least, by inverse iteration."""

    def iterate(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        v, iterations_left = carry
        v = _newton_solve(elbo, here, v, _MAX_PRODUCTS, smooth_only=True)
        return v / or_one(norm(v)), iterations_left - 1

    first = probe, namespace(here.elbo).int32(_INVERSE_ITERATIONS)
    return while_loop(lambda carry: carry[1] > 0, iterate, first)[0]


def _slope_variance(elbo: Elbo, here: Estimate, step: Array) -> Array:
    """Return the variance of the ELBO's slope along a step, by the method of batch means."""
    xp, size = namespace(step), here.draws.blocks // _BATCHES

    def slope(index: Array) -> Array:
        part = elbo.after_step(here.q, 0 * step, Draws(here.draws.first + index * size, size))
        return (step * here.metric * part.sample_gradient).sum()

    return map_rows(slope, xp.arange(_BATCHES, dtype=xp.int32)).var(ddof=1) / _BATCHES


def _step_along_ridge(elbo: Elbo, start: Estimate, step: Array) -> Estimate:
    """Take a step, then a few gradient steps, which lead back to a ridge that has curved away."""

    def correct(carry: tuple[Estimate, Array, Array]) -> tuple[Estimate, Array, Array]:
        here, step, left = carry
        here = elbo.after_step(here.q, step, here.draws)
        step = when(left > 0, lambda: _newton_solve(elbo, here, here.sample_gradient, 1), step)
        return here, step, left - 1

    first = start, step, namespace(step).int32(_CORRECTIONS)
    return while_loop(lambda carry: carry[2] >= 0, correct, first)[0]


def _newton_solve(
    elbo: Elbo, here: Estimate, v: Array, products: int, *, smooth_only: bool = False
) -> Array:
    """Return (−Hessian)⁻¹ metric v, by preconditioned conjugate residuals.

    Hessian-vector products are finite differences, since draws may have no second derivatives.
    """
    q, root = here.q, here.metric**0.5
    free = [p for p in q if rule_of(p).is_smooth or not smooth_only]
    weights = root * namespace(v).asarray(free_entries(q, smooth_only))
    is_smooth = all(rule_of(p).is_smooth for p in free)

    def gradient_after(step: Array) -> Array:
        return elbo.after_step(q, step, here.draws).sample_gradient

    def hessian_times(v: Array) -> Array:
        if is_smooth:
            size = difference_step(v) / or_one(norm(v))
            return weights * (here.sample_gradient - gradient_after(size * v)) / size
        size = _DISCRETE_STEP / or_one(abs(v).max())
        return weights * (gradient_after(-size * v) - gradient_after(size * v)) / (2 * size)

    def precondition(residual: Array) -> Array:
        return elbo.newton_means(q, residual / root, 0 * here.noise, here.draws)[0]

    if not needs_newton(free):
        return precondition(weights * v)
    goal = norm(weights * v) / (1000 if is_smooth else 30)  # About as exact as the products.
    steps = min(products, v.size)
    return conjugate_residual(hessian_times, weights * v, precondition, goal=goal, max_steps=steps)
