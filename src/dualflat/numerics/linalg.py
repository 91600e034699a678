"""Small pieces of linear algebra, for NumPy and JAX arrays alike.

A solver's bookkeeping is on a few small arrays, and compiling it would take far longer than running
it. So it is written once for both libraries: it runs in NumPy when its values are concrete, and in
JAX under `jit` and `vmap`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.execution.rules.linalg import solve_triangle


class HasDType(Protocol):
    """An array, a NumPy scalar, or the description of an array's shape and dtype."""

    @property
    def dtype(self) -> np.dtype: ...


def namespace(*arrays: Any) -> Any:
    """Return `jax.numpy` if any of the arrays is JAX's, and otherwise `numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def matmul(a: Array, b: Array) -> Array:
    """Return `a @ b` at full precision, which accelerators lower by default."""
    return a @ b if namespace(a, b) is np else jnp.matmul(a, b, precision="highest")


def einsum(subscripts: str, *operands: Array) -> Array:
    """Return `jnp.einsum` at full precision."""
    return jnp.einsum(subscripts, *operands, precision="highest")


def inverse_cholesky(matrix: Any) -> Array:
    """Return the upper triangle U with Uᵀ matrix U = I, or NaN unless it is positive definite."""
    if namespace(matrix) is jnp:
        identity = jnp.eye(len(matrix), dtype=matrix.dtype)
        lower = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
        return jax.lax.linalg.triangular_solve(lower, identity, lower=True, left_side=True).T
    return solve_triangle(_cholesky(matrix.T).T, np.eye(len(matrix), dtype=matrix.dtype), False)


def cholesky_solver(matrix: Any) -> Callable[[Array], Array]:
    """Factor a matrix, and return v ↦ matrix⁻¹ v. That is NaN unless it is positive definite."""
    if namespace(matrix) is jnp:
        return partial(jax.scipy.linalg.cho_solve, jax.scipy.linalg.cho_factor(matrix))
    lower = _cholesky(matrix)

    def solve(v: Any) -> Any:
        half = solve_triangle(lower, v.reshape(len(v), -1), True)
        return solve_triangle(lower.T, half, False).reshape(v.shape)

    return solve


def _cholesky(matrix: np.ndarray) -> np.ndarray:
    """Return the Cholesky factor, or NaN, as JAX does, where NumPy would raise an error."""
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return matrix * np.nan


def solve_definite(matrix: Array, v: Array) -> Array:
    """Return matrix⁻¹ v, or NaN unless the matrix is positive definite.

    A tiny system is solved by elimination in line, since a library call for each member of a batch
    would cost far more than the arithmetic.
    """
    if len(matrix) > 3:
        return jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(matrix), True), v)
    pivot = jnp.where(matrix[0, 0] > 0, matrix[0, 0], jnp.nan)
    if len(matrix) == 1:
        return v / pivot
    ratios = matrix[1:, 0] / pivot
    rest = solve_definite(matrix[1:, 1:] - ratios[:, None] * matrix[0, 1:], v[1:] - ratios * v[0])
    return jnp.append(v[0] / pivot - jnp.sum(ratios * rest), rest)


def leading(x: Array, like: Array) -> Array:
    """Append axes of length 1 to `x`, so that it broadcasts against the first axes of `like`."""
    return x.reshape(x.shape + (1,) * (like.ndim - x.ndim))


def norm(v: Array) -> Array:
    """Return the Euclidean length along the last axis."""
    return namespace(v).sqrt((v**2).sum(-1))


def epsilon(x: HasDType) -> float:
    """Return the machine epsilon of an array's dtype."""
    return float(jnp.finfo(x.dtype).eps)


def huge(x: HasDType) -> float:
    """Return a number whose square is close to overflowing: about 1e139 in float64."""
    return float(jnp.finfo(x.dtype).max) ** 0.45


def or_one(x: Any) -> Array:
    """Return `x` where it is positive and 1 elsewhere, as a safe divisor."""
    return namespace(x).where(x > 0, x, 1)


def diagonal_scale(matrix: Array | np.ndarray) -> Array:
    """Return s = √|diagonal|, or 1 where that is 0. Dividing by s sᵀ gives a unit diagonal."""
    xp = namespace(matrix)
    return or_one(xp.sqrt(xp.abs(matrix.diagonal(0, -2, -1))))


def scaled_eigh(matrix: Array) -> tuple[Array, Array, Array]:
    """Return the eigenvalues and eigenvectors of matrix / (s sᵀ), and s = `diagonal_scale(matrix)`.

    With this scaling, which eigenvalues are small does not depend on the units of the coordinates.
    """
    scale = diagonal_scale(matrix)
    scaled = finite_part(matrix / scale[..., None, :] / scale[..., None])
    values, axes = namespace(matrix).linalg.eigh(scaled)
    return values, axes, scale


def signed_root(matrix: Array, rounding: float) -> tuple[Array, Array]:
    """Return the eigenvalues of `scaled_eigh`, and R with matrix = Rᵀ diag(sign(values)) R.

    Eigenvalues smaller than `rounding` times the largest are set to 0.
    """
    xp = namespace(matrix)
    values, axes, scale = scaled_eigh(matrix)
    values = xp.where(abs(values) > rounding * abs(values).max(-1, keepdims=True), values, 0)
    # A zero row of the matrix must give exact zeros, since no scale makes their rounding small.
    units = scale * matrix.any(-1)
    return values, xp.sqrt(abs(values))[..., None] * axes.mT * units[..., None, :]


def finite_part(x: Array) -> Array:
    """Return `x` with zeros for NaN and infinity, on which a decomposition would raise or hang."""
    xp = namespace(x)
    return xp.where(xp.isfinite(x), x, 0)


def at_least_tiny(x: Array) -> Array:
    """Return `x`, raised where needed to the least positive normal float."""
    return jnp.maximum(x, jnp.finfo(x.dtype).tiny)


def generic(shape: tuple[int, ...], dtype: jnp.dtype) -> Any:
    """Return fixed pseudo-random numbers of size ½ or more, to break a problem's symmetries."""
    draws = np.random.default_rng(0).standard_normal(shape)
    return (draws + np.sign(draws) / 2).astype(dtype)
