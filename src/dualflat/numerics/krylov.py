"""Solving with an operator that is known only through its products."""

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

MEMORY = 2**14  # Entries of earlier residuals. More would cost more than a cheap product.


class Krylov(NamedTuple):
    solution: Array
    residual: Array
    """The residual's length in the preconditioner's norm, relative to the right-hand side's."""
    direction: Array
    """The last one that was searched."""
    is_indefinite: Array
    """Whether the operator failed to curve upwards along it."""
    steps: Array


class _Carry(NamedTuple):
    result: Krylov
    residual: Array
    square: Array
    earlier: tuple[Array, Array]
    """The first residuals, and rows that give a vector's components along them."""


def conjugate_gradient(
    operator: Linear,
    rhs: Array,
    precondition: Linear,
    *,
    tolerance: ArrayLike,
    max_steps: ArrayLike,
    weigh: Linear = lambda v: v,
) -> Krylov:
    """operator⁻¹ rhs, for an operator that is symmetric in the inner product a·weigh(b).

    Unlike the solvers of JAX and lineax, it ends at negative curvature, after a last step that
    counts it as positive. So the solution always has a positive product with `rhs`. It also keeps
    the residuals orthogonal as far as memory allows, which ill-conditioned problems need.
    """

    def remember(earlier: Any, index: Any, residual: Array) -> tuple[Array, Array, Any]:
        guess = precondition(residual)
        weighed = weigh(guess)
        square = jnp.abs(matmul(residual, weighed))
        rows = zip(earlier, (residual, weighed / or_one(square)), strict=True)
        return guess, square, tuple(array.at[index].set(row, mode="drop") for array, row in rows)

    def advance(carry: _Carry) -> _Carry:
        before, steps = carry.result, carry.result.steps + 1
        direction, image = before.direction, operator(before.direction)
        curvature = matmul(image, weigh(direction))
        size = carry.square / jnp.abs(curvature)
        is_convex = (curvature > 0) & (size < jnp.inf)
        residual = carry.residual - jnp.where(is_convex, size * image, 0)
        residual -= is_convex * matmul(matmul(carry.earlier[1], residual), carry.earlier[0])
        guess, square, earlier = remember(carry.earlier, steps, residual)
        after = Krylov(
            solution=before.solution + jnp.where(size < jnp.inf, size, 0) * direction,
            residual=jnp.sqrt(square / first_square),
            direction=jnp.where(is_convex, guess + square / carry.square * direction, direction),
            is_indefinite=~is_convex,
            steps=steps,
        )
        return _Carry(after, residual, square, earlier)

    def unfinished(carry: _Carry) -> Array:
        state = carry.result
        return (state.residual > tolerance) & ~state.is_indefinite & (state.steps < max_steps)

    blank = jnp.zeros((max(1, min(rhs.size, MEMORY // rhs.size)), rhs.size), rhs.dtype)
    guess, first_square, earlier = remember((blank, blank), 0, rhs)
    left = first_square / or_one(first_square)
    first = Krylov(jnp.zeros_like(rhs), left, guess, jnp.array(False), jnp.int32(0))
    return jax.lax.while_loop(unfinished, advance, _Carry(first, rhs, first_square, earlier)).result


def conjugate_residual(
    operator: Linear, rhs: Array, precondition: Linear, *, goal: ArrayLike, max_steps: int
) -> Array:
    """operator⁻¹ rhs by generalised conjugate residuals, until the residual's length is `goal`.

    The operator need not be symmetric, nor the preconditioner linear, so both may be estimates. It
    runs in Python if `rhs` is NumPy's.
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
    """A stand-in for the diagonal of a positive semidefinite operator, from 8 products a round.

    It is the scaling that gives each row length 1. Unlike Hutchinson's estimate it cannot be
    negative, and it too is exact for a diagonal operator.
    """

    def refine(scale: Array, seed: Array) -> tuple[Array, None]:
        probes = _probes(seed, 8, like)
        images = jax.lax.map(lambda z: operator(z / or_one(scale)) / or_one(scale), probes)
        return scale * jnp.sqrt(_root_mean_square(images)), None

    seeds = jnp.arange(rounds, dtype=jnp.uint32) << 28
    return jax.lax.scan(refine, jnp.ones_like(like), seeds)[0] ** 2


class Response(NamedTuple):
    """For each output of a linear map, how it answers to random inputs of size 1."""

    size: Array
    rounding: Array

    @property
    def is_lost(self) -> Array:
        """Whether its terms cancel, so that only rounding is left."""
        return self.size <= 16 * self.rounding


def respond(linear: Linear, like: Array) -> Response:
    """Estimate the size and the rounding error of a linear map's outputs, from 8 products.

    Rounding shows as a failure to be linear, whatever the outputs' units.
    """
    probes, factor = _probes(0, 4, like), 0.5**0.5
    images, scaled = jnp.split(jax.lax.map(linear, jnp.vstack([probes, factor * probes])), 2)
    return Response(_root_mean_square(images), _root_mean_square(scaled / factor - images))


def _probes(seed: ArrayLike, count: int, like: Array) -> Array:
    """Scrambled rows with mean square 1 in each column. Mere signs would cancel in a row (1, −1).

    They are hashed from their indices, as `jax.random` takes longer to compile than most operators.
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
    """Return the leading eigenpairs of a symmetric operator, by LOBPCG. A failure raises an error,
    or gives NaN under `jit`.
    """
    start = jax.random.normal(jax.random.key(0), (vector.size, count + 4), vector.dtype)
    values, axes = _lobpcg(operator, start, count)
    if is_concrete(values) and jnp.isnan(values).any():
        raise ConvergenceError("The eigenvalues did not converge. Ask for fewer, or use float64.")
    return values, axes


@lazy_jit
def _lobpcg(operator: Linear, start: Array, count: int) -> tuple[Array, Array]:
    from jax.experimental.sparse.linalg import lobpcg_standard  # It is slow to import.

    multiply = jax.vmap(operator, 1, 1)
    tolerance = rank_tolerance(start) / len(start)
    values, axes, _ = lobpcg_standard(multiply, start, m=300, tol=tolerance)
    values, axes = values[:count], axes[:, :count]
    error = jnp.linalg.norm(multiply(axes) - values * axes, axis=0).max()
    is_found = error <= acceptance_tolerance(start) * jnp.abs(values).max()
    return poison(values, is_found), poison(axes, is_found)
