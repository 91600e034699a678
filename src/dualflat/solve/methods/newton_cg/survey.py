"""The second-order information by which the last point of `minimize` is judged.

The convergence test, or *certificate*, follows the loss along a few rays. This module chooses their
directions, from products with the loss's Hessian alone.
"""

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.numerics.krylov import Linear, conjugate_gradient, estimate_diagonal
from dualflat.numerics.linalg import epsilon, finite_part, generic, matmul, norm, or_one
from dualflat.numerics.tolerances import difference_step, rank_tolerance, rounding_tolerance
from dualflat.solve.certificate.survey import Survey, rounding_error
from dualflat.solve.methods.newton_cg.problem import DEFAULT_GAP, Problem
from dualflat.solve.spaces.base import Damping
from dualflat.staging.tracing import kernel

_MAX_PRODUCTS = 200
"""The most steps of each solve. More resolve weaker directions, at a Hessian product each."""
_CURVATURE_PRODUCTS = 30
"""The steps that look for a saddle. Every converged run pays for them, so they are few."""


@kernel
def has_negative_curvature(problem: Problem, point: Array) -> Array:
    """Return whether a few steps of conjugate gradients find the loss concave in some direction.

    A duality gap is 0 at any stationary point, so it cannot tell a minimum from a saddle.
    """
    near, here, hessian = problem.evaluate(point)
    return near.solve(
        near.tangential(generic(point.shape, point.dtype)),
        hessian=hessian if problem.has_hessian else _by_differences(problem, here.position),
        damping=Damping(lambda heading: here.gradient_norm * heading, near.precondition),
        tolerance=rank_tolerance(point),
        max_steps=_CURVATURE_PRODUCTS,
    ).is_indefinite


@kernel
def survey(problem: Problem, point: Array) -> Survey:
    """Return Newton's step at a point, and the other directions that the certificate must try.

    The solves are scaled by the Hessian's own diagonal, since the metric's scale may be far off.
    """
    near, here, hessian = problem.evaluate(point)
    x = here.position
    eps = epsilon(point)
    gradient = near.velocity(here.gradient)
    hessian = hessian if problem.has_hessian else _by_differences(problem, x)
    # The mirror map adds about this much curvature to the loss, as in Coleman and Li's scaling.
    # It keeps Newton's step from asking for a gain beyond the edge of the domain.
    edge_curvature = abs(gradient) / (1 + abs(point))

    def curvature(heading: Array) -> Array:
        return near.velocity(hessian(near.velocity(heading))) + edge_curvature * heading

    diagonal = estimate_diagonal(curvature, point, rounds=6)
    units, norms = or_one(diagonal), jnp.sqrt(finite_part(diagonal))

    def solve(case: tuple[Array, Array]) -> tuple[Array, Array]:
        """Return start − H⁻¹(H start + covector), and any direction of negative curvature."""
        start, covector = case
        result = conjugate_gradient(
            lambda heading: curvature(heading) + rank_tolerance(point) * units * heading,
            curvature(start) + covector,
            lambda residual: residual / units,
            tolerance=rank_tolerance(point),
            max_steps=min(_MAX_PRODUCTS, 10 + 2 * point.size),
        )
        return start - result.solution, result.is_indefinite * result.direction

    # The first case gives Newton's step. The others give the parts of the point, and of a generic
    # vector, along which the loss has almost no curvature.
    generic_point = generic(point.shape, point.dtype) / jnp.sqrt(units)
    zeros = jnp.zeros_like(point)
    cases = jnp.stack([zeros, point, generic_point]), jnp.stack([gradient, zeros, zeros])
    solutions, concave = map(finite_part, jax.lax.map(solve, cases))
    newton, resolution = solutions[0], eps * abs(point)
    # A coordinate stays fixed if its last digit matters to the loss, and Newton's step is smaller.
    is_free = ((resolution * norms) ** 2 <= eps * abs(here.loss)) | (abs(newton) > resolution / 2)
    newton *= is_free

    # A positive parameter may be too small to matter, and still be worth raising.
    growth = jnp.maximum(-here.gradient, 0)
    growth *= norm(x) / or_one(norm(growth))
    # Frank and Wolfe's direction, to the vertex that sets the duality gap, leaves any wrong face.
    to_vertex = -jax.grad(near.gap)(here.gradient)
    inwards = rounding_tolerance(point) * jnp.where(here.gap < jnp.inf, to_vertex, growth)
    regrowth = problem.space.point_at(x + inwards) - problem.space.point_at(x)
    downhill = -near.precondition(here.gradient) * is_free
    tolerance = DEFAULT_GAP if problem.tolerance is None else problem.tolerance
    size = norm(is_free * norms * point)
    decrease = abs(matmul(gradient, newton)) / 2 + 0 * here.gradient_norm
    return Survey(
        point=point,
        gradient=here.gradient,
        norms=norms,
        is_free=is_free,
        noise=here.noise + rounding_error(0 * size, size, 0 * size),
        residual=jnp.sqrt(2 * abs(here.loss)),
        has_residuals=jnp.array(False),
        newton=newton,
        decrease=decrease,
        # The Hessian is a square, so it cannot tell a smaller decrease from none.
        is_stationary=(here.gap <= tolerance) | (decrease <= eps * size**2),
        is_exact=here.gap <= tolerance,
        depth=jnp.where(here.gap == jnp.inf, _depth(problem, x, here.loss), jnp.inf),
        weak=solutions[1:],
        others=jnp.stack([concave[2], downhill, regrowth]),
    )


def _depth(problem: Problem, x: Array, loss: Array) -> Array:
    """Return |loss(x) − loss(ε^¼ x)|, for the machine epsilon ε.

    A loss that falls like −log x can reach points where its rounding error exceeds that change, and
    then looks converged. The result is ∞, which raises no suspicion, unless the domain reaches the
    origin and the loss falls on leaving it.
    """
    shares = rounding_tolerance(x) ** jnp.array([1, 0.5], x.dtype)
    inner, middle = jax.lax.map(problem.function, shares[:, None] * x)
    falls = (inner - middle > shares[0] * abs(inner)) & problem.space.nears_origin(x, shares[0])
    return jnp.where(falls, abs(middle - loss), jnp.inf)


def _by_differences(problem: Problem, x: Array) -> Linear:
    """Return the product with the Hessian at x, by central differences of the gradient."""
    gradient, sizes = jax.grad(problem.function), jnp.abs(x) + (x == 0)

    def product(v: Array) -> Array:
        h = difference_step(x) / or_one(jnp.abs(v / sizes).max())
        return finite_part((gradient(x + h * v) - gradient(x - h * v)) / (2 * h))

    return product
