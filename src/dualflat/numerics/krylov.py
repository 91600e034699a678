"""Krylov methods, for a linear operator that is known only through its products with vectors.

This file has preconditioned conjugate gradients, generalised conjugate residuals, leading
eigenpairs by LOBPCG, and randomised estimates of an operator's diagonal and of its rounding error.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dualflat.execution.policy import lazy_jit
from dualflat.numerics.control import is_concrete, while_loop
from dualflat.numerics.domains import poison
from dualflat.numerics.errors import ConvergenceError
from dualflat.numerics.linalg import matmul, namespace, norm, or_one
from dualflat.numerics.tolerances import acceptance_tolerance, rank_tolerance

Linear = Callable[[Array], Array]

MEMORY = 2**14
"""Conjugate gradients keep this many entries of earlier residuals, to reorthogonalise against.

More would help ill-conditioned problems, but would cost more than a cheap product does.
"""


class Krylov(NamedTuple):
    """The result of conjugate gradients.

    Attributes:
        solution: The last iterate.
        residual: The residual's preconditioned norm, relative to that of the right-hand side.
        direction: The next search direction, or the one that showed the operator to be indefinite.
        is_indefinite: Whether the operator's curvature along `direction` was not positive.
        steps: The number of products that were taken.
    """

    solution: Array
    residual: Array
    direction: Array
    is_indefinite: Array
    steps: Array


class _Carry(NamedTuple):
    """The state of conjugate gradients. `square` is the residual's squared preconditioned norm."""

    result: Krylov
    residual: Array
    square: Array
    earlier: tuple[Array, Array]
    """The earliest residuals, and their dual vectors, which give the components along them."""


def conjugate_gradient(
    operator: Linear,
    rhs: Array,
    precondition: Linear,
    *,
    tolerance: ArrayLike,
    max_steps: ArrayLike,
    weigh: Linear = lambda v: v,
) -> Krylov:
    """Solve `operator(x) = rhs` by preconditioned conjugate gradients, to a relative `tolerance`.

    The operator must be symmetric in the inner product a·weigh(b). Unlike the solvers of JAX and
    lineax, this one stops at negative curvature, after a last step that counts it as positive. So
    the solution always has a positive product with `rhs`, as a descent direction needs. It also
    reorthogonalises the residuals as far as `MEMORY` allows, which ill-conditioned problems need.
    """

    def remember(earlier: Any, index: Any, residual: Array) -> tuple[Array, Array, Any]:
        """Precondition a residual, and store it in `earlier` if there is still room."""
        preconditioned = precondition(residual)
        weighed = weigh(preconditioned)
        square = jnp.abs(matmul(residual, weighed))
        rows = zip(earlier, (residual, weighed / or_one(square)), strict=True)
        stored = tuple(array.at[index].set(row, mode="drop") for array, row in rows)
        return preconditioned, square, stored

    def advance(carry: _Carry) -> _Carry:
        """Step to the minimum along the direction, and make the next direction conjugate to it."""
        before, steps = carry.result, carry.result.steps + 1
        direction, image = before.direction, operator(before.direction)
        curvature = matmul(image, weigh(direction))
        size = carry.square / jnp.abs(curvature)
        is_convex = (curvature > 0) & (size < jnp.inf)
        residual = carry.residual - jnp.where(is_convex, size * image, 0)
        residual -= is_convex * matmul(matmul(carry.earlier[1], residual), carry.earlier[0])
        preconditioned, square, earlier = remember(carry.earlier, steps, residual)
        conjugate = preconditioned + square / carry.square * direction
        after = Krylov(
            solution=before.solution + jnp.where(size < jnp.inf, size, 0) * direction,
            residual=jnp.sqrt(square / first_square),
            direction=jnp.where(is_convex, conjugate, direction),
            is_indefinite=~is_convex,
            steps=steps,
        )
        return _Carry(after, residual, square, earlier)

    def unfinished(carry: _Carry) -> Array:
        state = carry.result
        return (state.residual > tolerance) & ~state.is_indefinite & (state.steps < max_steps)

    blank = jnp.zeros((max(1, min(rhs.size, MEMORY // rhs.size)), rhs.size), rhs.dtype)
    preconditioned, first_square, earlier = remember((blank, blank), 0, rhs)
    relative = first_square / or_one(first_square)  # 1, or 0 if there is nothing to solve.
    first = Krylov(jnp.zeros_like(rhs), relative, preconditioned, jnp.array(False), jnp.int32(0))
    return jax.lax.while_loop(unfinished, advance, _Carry(first, rhs, first_square, earlier)).result


def conjugate_residual(
    operator: Linear, rhs: Array, precondition: Linear, *, goal: ArrayLike, max_steps: int
) -> Array:
    """Solve `operator(x) = rhs` by generalised conjugate residuals, to a residual length of `goal`.

    The operator need not be symmetric, nor the preconditioner linear, so both may be estimates. The
    loop runs in Python if `rhs` is a NumPy array.
    """
    xp = namespace(rhs)

    def advance(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        directions, images, steps = carry
        direction = precondition(residual(images))
        image = operator(direction)
        along = matmul(images, image)
        direction, image = direction - matmul(along, directions), image - matmul(along, images)
        row = (xp.arange(max_steps) == steps)[:, None] / or_one(norm(image)).astype(rhs.dtype)
        return directions + row * direction, images + row * image, steps + 1

    def residual(images: Array) -> Array:
        return rhs - matmul(matmul(images, rhs), images)

    def unfinished(carry: tuple[Array, Array, Array]) -> Array:
        return (norm(residual(carry[1])) > goal) & (carry[2] < max_steps)

    blank = xp.zeros((max_steps, rhs.size), rhs.dtype)
    directions, images, _ = while_loop(unfinished, advance, (blank, blank, xp.int32(0)))
    return matmul(matmul(images, rhs), directions)


def estimate_diagonal(operator: Linear, like: Array, rounds: int = 3) -> Array:
    """Estimate the diagonal of a positive semidefinite operator, as a preconditioner.

    This is matrix-free equilibration: it finds the scaling that gives each row length 1, from 8
    products in each round. Unlike Hutchinson's estimate it cannot be negative. It is exact for a
    diagonal operator.
    """

    def refine(scale: Array, seed: Array) -> tuple[Array, None]:
        probes = _probes(seed, 8, like)
        images = jax.lax.map(lambda z: operator(z / or_one(scale)) / or_one(scale), probes)
        return scale * jnp.sqrt(_root_mean_square(images)), None

    seeds = jnp.arange(rounds, dtype=jnp.uint32) << 28
    return jax.lax.scan(refine, jnp.ones_like(like), seeds)[0] ** 2


class Response(NamedTuple):
    """The typical size and rounding error of each output of a linear map, for inputs of size 1."""

    size: Array
    rounding: Array

    @property
    def is_lost(self) -> Array:
        """Return which outputs are only rounding error, because their terms cancel."""
        return self.size <= 16 * self.rounding


def probe_outputs(linear: Linear, like: Array) -> Response:
    """Estimate the size and the rounding error of a linear map's outputs, from 8 products.

    Rounding shows as a failure to be linear, whatever the outputs' units.
    """
    probes, factor = _probes(0, 4, like), 0.5**0.5
    images, scaled = jnp.split(jax.lax.map(linear, jnp.vstack([probes, factor * probes])), 2)
    return Response(_root_mean_square(images), _root_mean_square(scaled / factor - images))


def _probes(seed: ArrayLike, count: int, like: Array) -> Array:
    """Return `count` pseudo-random vectors as rows, with a mean square of 1 in each column.

    Their sizes vary, since plain signs would often cancel exactly in a row such as (1, −1). They
    are hashed from their indices, as `jax.random` takes longer to compile than most operators.
    """
    bits = jnp.arange(count * like.size, dtype=jnp.uint32).reshape(count, -1)
    for _ in range(3):
        bits = (bits + seed + 1) * jnp.uint32(2654435761)  # 2³² over the golden ratio.
        bits ^= bits >> 15
    draws = (bits.astype(jnp.float32) / 2.0**31 - 1).astype(like.dtype)
    draws += jnp.where(draws < 0, -1, 1)
    return draws / jnp.sqrt(jnp.mean(draws**2, axis=0))


def _root_mean_square(rows: Array) -> Array:
    largest = jnp.abs(rows).max(0)  # Taken out, so that squares cannot overflow.
    return largest * jnp.sqrt(jnp.mean((rows / or_one(largest)) ** 2, axis=0))


def leading_eigenpairs(
    operator: Linear, vector: jax.ShapeDtypeStruct, count: int
) -> tuple[Array, Array]:
    """Return the `count` largest eigenvalues of a symmetric operator, and their eigenvectors.

    The method is Knyazev's LOBPCG. A failure raises `ConvergenceError`, or gives NaN under `jit`.
    """
    # A few spare vectors speed up the convergence of the last ones that are wanted.
    start = jax.random.normal(jax.random.key(0), (vector.size, count + 4), vector.dtype)
    values, axes = _lobpcg(operator, start, count)
    if is_concrete(values) and jnp.isnan(values).any():
        raise ConvergenceError("The eigenvalues did not converge. Ask for fewer, or use float64.")
    return values, axes


@lazy_jit
def _lobpcg(operator: Linear, start: Array, count: int) -> tuple[Array, Array]:
    """Run LOBPCG from the columns of `start`, and return NaN unless the residuals are small."""
    from jax.experimental.sparse.linalg import lobpcg_standard  # It is slow to import.

    multiply = jax.vmap(operator, 1, 1)
    tolerance = rank_tolerance(start) / len(start)
    values, axes, _ = lobpcg_standard(multiply, start, m=300, tol=tolerance)
    values, axes = values[:count], axes[:, :count]
    error = jnp.linalg.norm(multiply(axes) - values * axes, axis=0).max()
    has_converged = error <= acceptance_tolerance(start) * jnp.abs(values).max()
    return poison(values, has_converged), poison(axes, has_converged)
