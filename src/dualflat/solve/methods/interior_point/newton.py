"""One Newton step of the interior-point method, on the subproblem loss + weight × barrier.

The subproblem's minimum is its *centre*, and the steps at one weight are a *stage*. A *frame* is a
basis, as columns, that is orthonormal in its Hessian. It is empty if the method is matrix-free.
"""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.geometry.sources import PotentialSource
from dualflat.numerics.domains import poison
from dualflat.numerics.krylov import Krylov, Linear, conjugate_gradient, estimate_diagonal
from dualflat.numerics.linalg import epsilon, finite_part, generic, huge, matmul, or_one
from dualflat.numerics.line_search import Probe, line_search
from dualflat.numerics.tolerances import rounding_tolerance
from dualflat.solve.methods.interior_point.barrier import Barrier, whitened
from dualflat.solve.methods.newton_cg.problem import Problem
from dualflat.solve.spaces.base import MAX_PRODUCTS
from dualflat.solve.spaces.natural import NaturalSpace
from dualflat.solve.spaces.primal import JointPotential
from dualflat.staging.tracing import kernel

_CLEARANCE = 5
"""A point is centred only if this many Newton steps, forwards or back, stay in the domain.

Near a face whose Lagrange multiplier is negative, each step moves away by 1/2 or 1/3 of the
distance to it, however small that is. So this test shows that all multipliers are positive, without
knowing the faces. A larger number would cost more steps in each stage.
"""
_RATIO, _MAX_SHARES = 1.4, 100
"""The ratio and the length of the geometric grid in `meets_edge`. `huge` is the largest float to
the power 0.45, and 1.4² < 1 / 0.45, so even for exp(x²) a node lies between `huge` and overflow."""


class Subproblem(NamedTuple):
    """The function that a stage minimises, loss + weight × barrier, and the current point."""

    point: Array
    barrier: Barrier
    weight: Array
    frame: Array
    """The frame at the previous point."""
    loss_diagonal: Array
    """If matrix-free, an estimate of the loss's Hessian's diagonal at the start of the stage."""


class Move(NamedTuple):
    """The result of one Newton step."""

    point: Array
    loss: Array
    gap: Array
    """The weight times the barrier. At a centre, the duality gap is once or twice that."""
    frame: Array
    gradient: Array
    """The gradient of the loss, at the point that the step left."""
    noise: Array
    """The change in the loss that rounding can explain."""
    is_finite: Array
    is_centred: Array
    """Whether the point that the step left was already near the subproblem's minimum."""


class SubproblemModel(NamedTuple):
    """The value, the gradient and the Hessian of both terms of a subproblem, at its point."""

    loss: Array
    gradient: Array
    """The gradient of the loss alone."""
    barrier: Array
    residual: Array
    """The subproblem's gradient."""
    hessian: Linear
    barrier_hessian: Linear


def space_of(problem: Problem) -> NaturalSpace:
    """Return the problem's space, which for this method is always a `NaturalSpace`."""
    return cast(NaturalSpace, problem.space)


def potential_of(problem: Problem) -> JointPotential:
    """Return the potential whose domain the method keeps to."""
    return cast(JointPotential, cast(PotentialSource, space_of(problem).source).potential)


@kernel
def refitted(problem: Problem, sub: Subproblem) -> Subproblem:
    """Return the subproblem of a new stage, with the barrier fitted at the current point."""
    sub = sub._replace(barrier=sub.barrier.fitted(potential_of(problem), sub.point))
    if sub.frame.size:
        return sub
    return sub._replace(loss_diagonal=estimate_diagonal(expand(problem, sub).hessian, sub.point))


@kernel
def width(problem: Problem, sub: Subproblem) -> Array:
    """Return how far a centre can move before the subproblem rises by about its weight.

    The unit is the size of each coordinate, and the largest counts. Negative curvature gives NaN.
    """
    if sub.frame.size:
        widths = jnp.linalg.norm(sub.frame, axis=1)
    else:
        operator, diagonal = _newton_matrix(expand(problem, sub), sub, sub.weight)
        push = generic(diagonal.shape, diagonal.dtype) * jnp.sqrt(diagonal)
        response = _solve(operator, diagonal, push)
        is_solved = ~response.is_indefinite & (response.steps < MAX_PRODUCTS)
        widths = poison(abs(response.solution), is_solved)
    return jnp.sqrt(sub.weight) * (widths / sub.barrier.sizes).max()


@kernel
def meets_edge(problem: Problem, inside: Array, far: Array) -> Array:
    """Return whether the segment from `inside` to `far` crosses an edge of the domain.

    A potential such as cosh overflows far out, which is no edge. On the way to an overflow the
    gradient is huge but finite over a long stretch, so a grid along the segment tells them apart.
    """

    def is_huge(share: Array) -> Array:
        size = abs(potential_of(problem)._gradient(inside + share * (far - inside))).max()
        return (size > huge(far)) & (size < jnp.inf)

    def is_true_edge() -> Array:
        shares = _RATIO ** -jnp.arange(_MAX_SHARES, dtype=far.dtype)
        return ~jax.lax.map(is_huge, shares, batch_size=1 + 10_000 // far.size).any()

    return jax.lax.cond(problem.contains(far), lambda: jnp.array(False), is_true_edge)


def expand(problem: Problem, sub: Subproblem) -> SubproblemModel:
    """Return the second-order Taylor expansion of a subproblem at its point."""
    point, potential = sub.point, potential_of(problem)
    (barrier, barrier_gradient), linearized = jax.linearize(
        jax.value_and_grad(lambda x: sub.barrier.value(potential, x)), point
    )
    loss, gradient, hessian = problem.derivatives(point)

    def barrier_hessian(v: Array) -> Array:
        return linearized(v)[1]

    def by_differences(v: Array) -> Array:
        # The barrier's curvature tells how long a step stays well inside the domain.
        h = 1e-3 / or_one(jnp.sqrt(point.size * abs(matmul(v, barrier_hessian(v)))))
        return finite_part((jax.grad(problem.function)(point + h * v) - gradient) / h)

    hessian = hessian if problem.has_hessian else by_differences
    residual = gradient + sub.weight * barrier_gradient
    return SubproblemModel(loss, gradient, barrier, residual, hessian, barrier_hessian)


def direction(
    model: SubproblemModel, sub: Subproblem, stiffness: Array
) -> tuple[Array, Array, Array]:
    """Return Newton's step, the new frame, and a direction of negative curvature or 0.

    `stiffness` is the barrier's weight in the Hessian. Negative curvature counts as positive, so
    the step always leads downhill.
    """
    operator, diagonal = _newton_matrix(model, sub, stiffness)
    if sub.frame.size:
        frame, concave = whitened(operator, sub.frame)
        return -matmul(frame, matmul(model.residual, frame)), frame, concave
    heading = _solve(operator, diagonal, -model.residual).solution
    return heading + 0 * diagonal.sum(), sub.frame, jnp.zeros_like(diagonal)


def _newton_matrix(
    model: SubproblemModel, sub: Subproblem, stiffness: Array
) -> tuple[Linear, Array]:
    """Return the product with the subproblem's Hessian, and if matrix-free a rough diagonal."""

    def operator(v: Array) -> Array:
        return model.hessian(v) + stiffness * model.barrier_hessian(v)

    if sub.frame.size:
        return operator, sub.loss_diagonal
    # The barrier's part changes with every step, but its products are the cheap ones.
    barrier_diagonal = estimate_diagonal(model.barrier_hessian, sub.point)
    return operator, or_one(sub.loss_diagonal + stiffness * barrier_diagonal)


def _solve(operator: Linear, diagonal: Array, covector: Array) -> Krylov:
    """Solve by conjugate gradients, with Jacobi's preconditioner."""
    return conjugate_gradient(
        operator,
        covector,
        lambda residual: residual / diagonal,
        tolerance=rounding_tolerance(diagonal) ** 0.5,
        max_steps=MAX_PRODUCTS,
    )


@kernel
def move(
    problem: Problem, sub: Subproblem, stiffness: Array, is_first_order: Array, is_wanted: Array
) -> Move:
    """Take one Newton step on a subproblem, with a line search.

    Args:
        problem: The loss and its space.
        sub: The subproblem. With a weight of 0, the step only shows how far the loss can fall along
            one line, from which the first weight is chosen.
        stiffness: The barrier's weight in the Hessian, which may lag behind `sub.weight`.
        is_first_order: Follow the natural gradient along the user's `path` instead.
        is_wanted: False if the run has ended. A compiled step then skips its line search.
    """
    point, weight, potential = sub.point, sub.weight, potential_of(problem)
    model, space = expand(problem, sub), space_of(problem)
    stiffness = jnp.where(weight > 0, stiffness, matmul(abs(model.gradient), sub.barrier.sizes))
    heading, frame, concave = direction(model, sub, stiffness)
    decrement = -matmul(model.residual, heading)
    is_centred = (decrement <= weight * model.barrier / 4) & _has_clearance(space, point, heading)
    is_centred &= (stiffness == weight) & ~concave.any() & ~is_first_order
    # Step downhill along any direction of negative curvature, to leave a saddle.
    heading -= jnp.copysign(jnp.sqrt(weight), matmul(model.residual, concave)) * concave

    def curve(time: Array) -> Array:
        return point + time * heading

    if space.path != "straight":  # The first steps are natural gradient steps along that path.
        near, straight = space.near(point), curve
        natural = -near.precondition(model.residual)
        natural *= decrement / or_one(-matmul(model.residual, natural))
        requested = near.curve(natural)
        curve = lambda time: jax.lax.cond(is_first_order, requested, straight, time)  # noqa: E731

    def merit(x: Array) -> Array:
        return problem.function(x) + weight * sub.barrier.value(potential, x)

    def probe(time: Array) -> Probe:
        x, velocity = jax.jvp(curve, (time,), (jnp.ones_like(time),))
        # Reverse mode, which a `custom_vjp` rule allows too.
        value, gradient = jax.value_and_grad(merit)(x)
        return Probe(time, x, poison(value, potential.is_connected(x)), matmul(gradient, velocity))

    start = model.loss + weight * model.barrier
    noise = _rounding_error(model, point)
    is_finite = jnp.isfinite(start + decrement)
    end = line_search(
        probe,
        Probe(jnp.zeros_like(start), point, start, matmul(model.residual, heading)),
        noise=noise + 8 * epsilon(point) * weight * model.barrier,
        flatness=0.4,
        limit=problem.time_limit(point, curve, _length(problem, point, heading)),
        wanted=is_wanted & is_finite,
    ).point
    gap = weight * sub.barrier.value(potential, end)
    return Move(
        end, problem.function(end), gap, frame, model.gradient, noise, is_finite, is_centred
    )


def _rounding_error(model: SubproblemModel, point: Array) -> Array:
    """Return how much the loss can change by its own rounding, and by that of the point.

    Where the loss and its gradient are both 0, only the second-order term is left. Without it the
    weight would fall until the steps follow nothing but rounding errors.
    """
    relative, nudge = 8 * epsilon(point), generic(point.shape, point.dtype) * point
    first_order = abs(model.loss) + matmul(abs(model.gradient), abs(point))
    return relative * first_order + finite_part(
        relative**2 * abs(matmul(nudge, model.hessian(nudge)))
    )


def _has_clearance(space: NaturalSpace, point: Array, heading: Array) -> Array:
    """Return whether `_CLEARANCE` times a step, forwards and back, stays in the domain."""
    ends = jax.lax.map(space.position, point + _CLEARANCE * jnp.stack([heading, -heading]))
    return jnp.isfinite(ends).all()


def _length(problem: Problem, point: Array, heading: Array) -> Array:
    """Return a step's length in the potential's metric. Only a trust region needs it."""
    if problem.max_divergence is None:
        return jnp.ones((), point.dtype)
    lowered = jax.jvp(potential_of(problem)._gradient, (point,), (heading,))[1]
    return jnp.sqrt(abs(matmul(lowered, heading)))
