"""Judging the point where a descent has ended, as `verdict.py` does for a fit.

Small steps prove nothing: they also come at a saddle, at a kink, on a road without end, and while
a weight that should grow is still too small to matter.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.numerics.control import first_that_holds, map_rows, select, when
from dualflat.numerics.linalg import epsilon, finite_part, matmul, namespace, norm, or_one
from dualflat.numerics.tracing import kernel
from dualflat.optim.descent import Descent, has_faded
from dualflat.optim.problem import Problem
from dualflat.optim.rays import REACH, follow
from dualflat.optim.spaces import MAX_PRODUCTS
from dualflat.optim.state import RUNNING, Status

_CURVATURE_PRODUCTS = 30


class _Suspects(NamedTuple):
    """Headings along which the loss might still fall."""

    downhill: Array
    newton: Array
    concave: Array
    """Zeros if no negative curvature was found."""
    is_stationary: Array
    """Whether a long step promises no more than rounding could hide."""


def review(problem: Problem, state: Descent, _: None) -> tuple[Descent, None]:
    """The final status, or a running state if there is a way down."""
    is_stalled = state.status == Status.STALLED

    def examine() -> Descent:
        suspects = _find_suspects(problem, state._replace(history=None))
        is_doubtful = is_stalled | suspects.concave.any()
        return when(is_doubtful, lambda: _judge(problem, state, suspects), state)

    return when(is_stalled | (state.status == Status.CONVERGED), examine, state), None


@kernel
def _evaluate(problem: Problem, point: Array) -> tuple[Array, Array]:
    x = problem.space.position(point)
    return problem.loss(x) + 0 * x.sum(), x


def _judge(problem: Problem, state: Descent, suspects: _Suspects) -> Descent:
    xp, here, first = namespace(state.point), state.last, state.first
    onward = xp.stack([here.point - state.anchor, state.momentum])
    others = xp.stack([suspects.newton, suspects.concave, -suspects.concave, suspects.downhill])
    rays = xp.concatenate([onward, -onward, others])
    rays *= (
        REACH * or_one(norm(here.point) + norm(first.point)) / or_one(xp.abs(rays).max(1))[:, None]
    )
    # The last ray goes very far, to where even the smallest weight has come back.
    rays *= xp.array([1] * 7 + [epsilon(rays) ** -0.75], rays.dtype)[:, None]

    def change(point: Array) -> Array:
        return _evaluate(problem, point)[0] - here.loss

    sizes = xp.abs(here.position) + xp.abs(first.position)
    within_reach = state.negligible * epsilon(rays) ** 0.75 * xp.abs(here.gradient * sizes).sum()
    threshold = 1e3 * here.noise + 10 * within_reach
    seen = map_rows(lambda ray: follow(lambda t: change(here.point + t * ray), threshold), rays)
    falls, rises = seen.change < -threshold, seen.change > threshold
    is_level = ~(rises | (seen.far_change > threshold) | (falls & ~has_faded(state)))
    is_endless = is_level[:2] & rises[2:4] & (here.steepness > 0)
    road = rays[xp.argmax(is_endless)]
    (halfway, _), (at_end, far) = (_evaluate(problem, here.point + t * road) for t in (0.5, 1))
    is_endless = is_endless.any() & ~(at_end > halfway + 1e3 * epsilon(rays) * xp.abs(halfway))
    # An endless road in dual coordinates can lead to a position on the edge, which is a minimum.
    has_arrived = (
        xp.abs(far - here.position).max() <= sizes.max() / 100
    ) & problem.space.is_mirrored

    goes_on = falls.any() & ~is_endless
    outcomes = [
        (goes_on & (state.steps < len(state.history)), RUNNING),
        (goes_on, Status.MAX_STEPS),
        (state.status == Status.CONVERGED, Status.CONVERGED),
        (~suspects.is_stationary, Status.STALLED),
        (is_endless & ~has_arrived, Status.NO_OPTIMUM),
    ]
    status, lowest = (
        first_that_holds(outcomes, Status.CONVERGED),
        xp.argmin(xp.where(falls, seen.change, 0)),
    )
    resumed = state._replace(
        point=here.point + xp.exp(seen.departed[lowest]) * rays[lowest],
        damping=xp.zeros_like(state.damping),
        peak_steepness=xp.zeros_like(state.damping),
        negligible=xp.array(False),
    )
    return select(status == RUNNING, resumed, state)._replace(status=status)


@kernel
def _find_suspects(problem: Problem, state: Descent) -> _Suspects:
    near, here, hessian = problem.expand(state.point)
    x, eps = here.position, epsilon(state.point)
    damping = jnp.minimum(state.least_damping, state.first.steepness)

    def solve(case: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        covector, damping, most = case
        found = near.solve(
            covector, hessian=hessian, damping=damping, tolerance=1e-6, max_steps=most
        )
        return found.solution, found.is_indefinite * found.direction

    arbitrary = near.tangential(near.lower(jnp.sin(jnp.arange(1, x.size + 1, dtype=x.dtype) ** 2)))
    most = (state.status == Status.STALLED) * MAX_PRODUCTS
    cases = (
        jnp.stack([-here.gradient, -here.gradient, arbitrary]),
        damping * jnp.array([1, eps**0.5, 0], x.dtype),
        jnp.array([most, most, _CURVATURE_PRODUCTS * problem.has_hessian]),
    )
    (damped, newton, _), (*_, concave) = map(finite_part, jax.lax.map(solve, cases))
    curvature = matmul(near.velocity(concave), hessian(near.velocity(concave)))
    is_concave = curvature < -(eps**0.5) * damping * near.length(concave) ** 2

    hidden = 1e3 * (here.noise + eps * jnp.abs(matmul(x, hessian(x))))
    hidden += eps**0.5 * jnp.minimum(jnp.abs(here.loss), state.first.loss - here.loss)
    is_flat = here.steepness <= eps ** (0.7 if problem.has_hessian else 0.4) * state.peak_steepness
    is_stationary = is_flat | (-near.pair(here.gradient, damped) <= hidden)
    # A gap that rounding keeps open is accepted, unless the user asked for a smaller one.
    allowed = eps**0.4 * state.first.gap + hidden if problem.tolerance is None else 0
    is_stationary &= (here.gap <= allowed) | (here.gap == jnp.inf)
    return _Suspects(-near.precondition(here.gradient), newton, is_concave * concave, is_stationary)
