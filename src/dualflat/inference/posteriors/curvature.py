"""Ridges and saddles of the ELBO, where the natural gradient is small while much is left to gain.

The metric has no terms between members, so it takes the Hessian at fixed draws to reveal them.
Each check returns a new estimate, and whether the fit must go on from it.
"""

from typing import NamedTuple

from jax import Array

from dualflat.inference.posteriors.elbo import Draws, Elbo, Estimate
from dualflat.inference.posteriors.members import free_entries, is_coupled, needs_newton, rule_of
from dualflat.numerics.control import map_rows, select, when, while_loop
from dualflat.numerics.krylov import conjugate_residual
from dualflat.numerics.linalg import finite_part, generic, namespace, norm, or_one
from dualflat.numerics.tolerances import difference_step

_MAX_TRIALS = 50
_MAX_PRODUCTS = 12
_BATCHES = 8
_CORRECTIONS = 3
_INVERSE_ITERATIONS = 3
_MAX_LENGTH = 1000  # In standard deviations.
_DISCRETE_STEP = 0.25
"""The step for a discrete factor, in standard deviations.

A difference must change many discrete draws, or it shows only noise.
"""


class _Ridge(NamedTuple):
    estimate: Estimate
    step: Array
    size: Array
    """The share of the step to try next."""
    excess: Array
    """The most by which Newton's decrement has exceeded the increase that the metric predicts."""
    settled: Array
    """The number of steps in a row for which that excess was negligible."""
    trials: Array


def follow_ridge(elbo: Elbo, start: Estimate, tolerance: float) -> tuple[Estimate, Array]:
    """Newton's method, until two decrements in a row vanish. One may do so off a curved ridge."""
    xp = namespace(start.elbo)

    def advance(old: _Ridge) -> _Ridge:
        before, here = old.estimate, _onto_ridge(elbo, old.estimate, old.size * old.step)

        def go_on() -> _Ridge:
            step = _solve(elbo, here, here.sample_gradient, _MAX_PRODUCTS)
            covector = here.metric * here.sample_gradient * xp.asarray(free_entries(here.q, False))
            decrement = (step * covector).sum() / 2
            excess = abs(decrement) - (here.sample_gradient * covector).sum() / 2
            settled = (old.settled + 1) * (excess < tolerance / 4)
            # A ridge magnifies noise as it does the gradient, so a decrement may be small by luck.
            excess *= 1 + finite_part(_variance(elbo, here, step) / (2 * decrement) ** 2)
            size = xp.minimum(2 * old.size, 1)
            excess = xp.maximum(old.excess, excess)
            return _Ridge(here, xp.sign(decrement) * step, size, excess, settled, old.trials)

        # The gradient is not exactly that of the value, so a loss within the noise is none.
        is_kept = (here.elbo > before.elbo - before.noise - before.error) | (old.trials == 0)
        new = when(is_kept & here.is_finite, go_on, old._replace(size=old.size / 4))
        return new._replace(trials=old.trials + 1)

    def is_unsettled(new: _Ridge) -> Array:
        return (new.settled < 2) & (new.trials < _MAX_TRIALS) & xp.isfinite(new.excess)

    zero, none = 0 * start.noise, xp.int32(0)
    first = _Ridge(start, 0 * start.gradient, zero + 1, zero, none, none)
    last = while_loop(is_unsettled, advance, first)
    return last.estimate, ~(last.excess < tolerance)


def leave_saddle(elbo: Elbo, start: Estimate, tolerance: float) -> tuple[Estimate, Array]:
    """The best point on a ray along a direction of negative curvature, or of the least."""
    xp, q = namespace(start.elbo), start.q
    probe = xp.asarray(free_entries(q, True)) * generic(start.gradient.shape, elbo.dtype)

    def iterate(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        v = _solve(elbo, start, carry[0], _MAX_PRODUCTS, smooth_only=True)
        return v / or_one(norm(v)), carry[1] - 1

    def least() -> Array:
        return while_loop(lambda c: c[1] > 0, iterate, (probe, xp.int32(_INVERSE_ITERATIONS)))[0]

    # Antithetic draws keep Gaussian means on a symmetric saddle, however steep it is.
    v = elbo.newton_means(q, probe, 0 * start.noise, start.draws)[1] if is_coupled(q) else 0 * probe
    v = when(~v.any(), least, v / or_one(norm(v)))
    v = xp.where((v * start.metric * start.sample_gradient).sum() < 0, -v, v)

    def double(carry: tuple[Estimate, Array]) -> tuple[Estimate, Array]:
        best, length = carry
        here = elbo.after_step(q, length * v, start.draws)
        is_better = here.is_finite & (here.increase_over(best) > 0)
        return select(is_better, here, best), 2 * length * is_better

    first = start, 1 + 0 * start.noise
    best = while_loop(lambda carry: (carry[1] > 0) & (carry[1] < _MAX_LENGTH), double, first)[0]
    return best, best.increase_over(start) > tolerance


def _variance(elbo: Elbo, here: Estimate, step: Array) -> Array:
    """Return the variance of the ELBO's slope along a step, by the method of batch means."""
    xp, size = namespace(step), here.draws.blocks // _BATCHES

    def slope(index: Array) -> Array:
        part = elbo.after_step(here.q, 0 * step, Draws(here.draws.first + index * size, size))
        return (step * here.metric * part.sample_gradient).sum()

    return map_rows(slope, xp.arange(_BATCHES, dtype=xp.int32)).var(ddof=1) / _BATCHES


def _onto_ridge(elbo: Elbo, start: Estimate, step: Array) -> Estimate:
    """A step, and then a few along the gradient, which lead back if the ridge has curved away."""

    def correct(carry: tuple[Estimate, Array, Array]) -> tuple[Estimate, Array, Array]:
        here, step, left = carry
        here = elbo.after_step(here.q, step, here.draws)
        step = when(left > 0, lambda: _solve(elbo, here, here.sample_gradient, 1), step)
        return here, step, left - 1

    first = start, step, namespace(step).int32(_CORRECTIONS)
    return while_loop(lambda carry: carry[2] >= 0, correct, first)[0]


def _solve(
    elbo: Elbo, here: Estimate, v: Array, products: int, *, smooth_only: bool = False
) -> Array:
    """−Hessian⁻¹ metric v. Products are differences, since draws may have no second derivatives."""
    q, root = here.q, here.metric**0.5
    free = [p for p in q if rule_of(p).is_smooth or not smooth_only]
    weights = root * namespace(v).asarray(free_entries(q, smooth_only))
    is_smooth = all(rule_of(p).is_smooth for p in free)

    def gradient_after(step: Array) -> Array:
        return elbo.after_step(q, step, here.draws).sample_gradient

    def curvature(v: Array) -> Array:
        if is_smooth:
            size = difference_step(v) / or_one(norm(v))
            return weights * (here.sample_gradient - gradient_after(size * v)) / size
        size = _DISCRETE_STEP / or_one(abs(v).max())
        return weights * (gradient_after(-size * v) - gradient_after(size * v)) / (2 * size)

    def precondition(residual: Array) -> Array:
        v = residual / root
        return elbo.newton_means(q, v, 0 * here.noise, here.draws)[0] if is_coupled(q) else v

    if not needs_newton(free):
        return precondition(weights * v)
    goal = norm(weights * v) / (1000 if is_smooth else 30)  # About as exact as the products.
    products = min(products, v.size)
    return conjugate_residual(curvature, weights * v, precondition, goal=goal, max_steps=products)
