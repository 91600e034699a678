"""Derivatives of a constrained minimum with respect to the data, by implicit differentiation.

The loss's gradient does not vanish at a minimum on the edge of the domain. That of the *subproblem*
loss + weight × barrier does, at its minimum, which is called a *centre*. The centres for falling
weights form the central path, so the derivatives are taken from a centre near the end of it.

The solver refits its barrier to the current point for each weight. One that was fitted near a
curved edge has a curvature of its own along that edge, which would distort the derivatives. So the
path is followed again from `state.waypoint`, a centre far from the edge, with that one's barrier.
"""

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.numerics.domains import poison
from dualflat.numerics.errors import check_size
from dualflat.numerics.linalg import matmul
from dualflat.numerics.tolerances import acceptance_tolerance, solve_tolerance
from dualflat.solve.implicit import as_root, constant
from dualflat.solve.methods.interior_point.method import REDUCTION, Progress
from dualflat.solve.methods.interior_point.newton import Subproblem, expand, move
from dualflat.solve.methods.newton_cg.problem import Problem

_STAGE_STEPS = 7
"""The Newton steps for each weight: enough to reach a centre with exact Lagrange multipliers."""
_MAX_STAGES = 12
"""The most reductions of the weight. Each is by 1e-3, so these span 36 decades."""

Given = tuple[Problem, Progress]
"""The problem, and the solver's final state."""


def with_derivatives(problem: Problem, state: Progress, has_converged: Array) -> Array:
    """Return the final point of a run, with its derivatives with respect to the problem."""
    point = jnp.asarray(state.sub.point)
    return as_root((problem, state), point, has_converged, equation=_residual, inverse=_inverse)


def _residual(given: Given, _point: Array) -> Array:
    """Return the subproblem's gradient at the last centre: the equation that is differentiated."""
    return expand(given[0], _last_centre(*constant(given))[0]).residual


def _inverse(given: Given, _point: Array, has_converged: Array) -> Array:
    """Return the inverse of the subproblem's Hessian, or NaN if the minimum has no derivative."""
    sub, is_centred = _last_centre(*given)
    inverse = matmul(sub.frame, sub.frame.T)  # The frame's columns are orthonormal in the Hessian.
    # If the minimum is not unique, only the barrier holds the point in some direction. The inverse
    # is then of the order size² / weight there, where `sizes` are the coordinates' typical sizes.
    compliance = (sub.weight * inverse.diagonal() / sub.barrier.sizes**2).max()
    return poison(
        inverse, has_converged & is_centred & (compliance < acceptance_tolerance(inverse))
    )


def _last_centre(problem: Problem, state: Progress) -> tuple[Subproblem, Array]:
    """Follow the central path again, and return its last subproblem and whether it is centred.

    It stops while the distance from the edge still has enough digits to give a Hessian.
    """
    first, point = jax.tree.map(jnp.asarray, state.waypoint), state.sub.point
    check_size(
        point.size, point.size, "The Hessian", "A minimum of this size has no derivative here."
    )
    # The duality gap to aim for: no smaller than the solver's last, or than the precision allows.
    goal = jnp.maximum(solve_tolerance(point) * abs(state.gradient * point).sum(), state.centre.gap)

    def advance(carry: tuple[Subproblem, Array, Array, Array]) -> tuple:
        sub, _, steps, _ = carry
        # The Hessian keeps the previous weight, so a stage's first step follows the path's tangent.
        stiffness = sub.weight
        is_new_stage = (steps > 0) & (steps % _STAGE_STEPS == 0)
        sub = sub._replace(weight=jnp.where(is_new_stage, REDUCTION * stiffness, stiffness))
        moved = move(problem, sub, stiffness, jnp.array(False), jnp.array(True))
        sub = sub._replace(point=moved.point, frame=moved.frame)
        return sub, moved.gap, steps + 1, moved.is_centred

    def unfinished(carry: tuple[Subproblem, Array, Array, Array]) -> Array:
        _, gap, steps, _ = carry
        return (steps % _STAGE_STEPS > 0) | (
            (gap > 10 * goal) & (steps < _MAX_STAGES * _STAGE_STEPS)
        )

    frame = first.frame if first.frame.size else jnp.eye(point.size, dtype=point.dtype)
    start = first._replace(frame=frame), jnp.inf * (1 + goal), jnp.int32(0), jnp.array(False)
    sub, _, _, is_centred = jax.lax.while_loop(unfinished, advance, start)
    return sub, is_centred
