"""Functions of symmetric matrices, batched over leading axes.

Most go through Cholesky factors instead of eigenvectors, so that they keep their derivatives where
eigenvalues repeat, as they do at the identity.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.execution.marks import Mark, marked
from dualflat.numerics.derivatives import differentiated_as
from dualflat.numerics.linalg import at_least_tiny, epsilon, inverse_cholesky, matmul
from dualflat.numerics.special import log_gap


def symmetric(x: Array) -> Array:
    """Return the symmetric part, (x + xᵀ) / 2."""
    return (x + x.mT) / 2


def diagonal(x: Array) -> Array:
    """Return the diagonal of each matrix of a batch."""
    return jnp.diagonal(x, axis1=-2, axis2=-1)


def identity_like(x: Array) -> Array:
    return jnp.eye(x.shape[-1], dtype=x.dtype)


def outer(v: Array) -> Array:
    """Return v vᵀ for each vector of a batch."""
    return v[..., :, None] * v[..., None, :]


def apply(x: Array, v: Array) -> Array:
    """Return the matrix-vector products x v, for batches that broadcast."""
    return jnp.einsum("...ij,...j->...i", x, v, precision="highest")


def pack(x: Array, *, dual: bool = False) -> Array:
    """Return the lower triangle as a vector, row by row.

    If `dual`, the entries off the diagonal are doubled, so that the dot product with `pack(y)` is
    trace(x y).
    """
    rows, columns = np.tril_indices(x.shape[-1])
    entries = symmetric(x)[..., rows, columns]
    return jnp.where(rows == columns, entries, 2 * entries) if dual else entries


def unpack(entries: Array, *, dual: bool = False) -> Array:
    """Return the symmetric matrix that `pack` turns into these entries."""
    size = math.isqrt(2 * entries.shape[-1])
    if size == 0 or size * (size + 1) != 2 * entries.shape[-1]:
        raise ValueError(f"{entries.shape[-1]} entries do not fill the triangle of a matrix.")
    places = np.zeros((size, size), int)
    places[np.tril_indices(size)] = np.arange(entries.shape[-1])
    x = entries[..., np.maximum(places, places.T)]
    return jnp.where(np.eye(size, dtype=bool), x, x / 2) if dual else x


def solve_lower(lower: Array, x: Array) -> Array:
    """Return lower⁻¹ x, for lower triangles and matrices x whose batches broadcast."""
    batch = jnp.broadcast_shapes(lower.shape[:-2], x.shape[:-2])
    lower, x = (jnp.broadcast_to(a, batch + a.shape[-2:]) for a in (lower, x))
    return jax.lax.linalg.triangular_solve(lower, x, left_side=True, lower=True)


def whiten_vector(lower: Array, v: Array) -> Array:
    """Return lower⁻¹ v. Vectors that share a matrix are solved together, so it is never copied."""
    if lower.ndim == 2 and v.size > lower.size:  # A product is several times as fast as a solve.
        return matmul(v, solve_lower(lower, identity_like(lower)).T)
    solve = lambda lower, v: solve_lower(lower, v[:, None])[:, 0]  # noqa: E731
    return jnp.vectorize(solve, signature="(n,n),(n)->(n)")(lower, v)


def whiten_matrix(lower: Array, x: Array) -> Array:
    """Return lower⁻¹ x lower⁻ᵀ."""
    return symmetric(solve_lower(lower, solve_lower(lower, x).mT))


def inverse(x: Array) -> Array:
    """Return x⁻¹, or NaN unless x is positive definite."""
    root = solve_lower(jnp.linalg.cholesky(x), identity_like(x))
    return matmul(root.mT, root)


def blocked_inverse(x: Array) -> Array:
    """Invert one positive definite matrix, by block Cholesky elimination with small blocks.

    Nearly all the work is in products. A large call to LAPACK would wake its threads, which then
    spin and slow down the training steps that follow.
    """
    count = -(-len(x) // 31)  # The fewest equal blocks that have at most 31 rows.
    size = -(-len(x) // count)
    if count == 1:
        return inverse(x)
    identity = jnp.eye(count * size, dtype=x.dtype)

    def eliminate(rest: Array, start: Array) -> tuple[Array, Array]:
        rows = jax.lax.dynamic_slice_in_dim(rest, start, size)
        pivot = jax.lax.dynamic_slice_in_dim(rows, start, size, axis=1)
        rows = matmul(inverse_cholesky(pivot).T, rows)
        return rest - matmul(rows[:, : len(identity)].T, rows), rows[:, len(identity) :]

    both = jnp.hstack([identity.at[: len(x), : len(x)].set(x), identity[:, : len(x)]])
    root = jax.lax.scan(eliminate, both, size * jnp.arange(count))[1].reshape(-1, len(x))
    return matmul(root.T, root)


def log_det(x: Array) -> Array:
    """Return log det x, or NaN unless x is positive definite."""
    return 2 * jnp.log(diagonal(jnp.linalg.cholesky(x))).sum(-1)


def cholesky_ratio(x: Array, y: Array, difference: Array | None = None) -> tuple[Array, Array]:
    """Return the triangle R = chol(y)⁻¹ chol(x), and diag(R)² − 1, both accurate for x near y.

    Give `difference` = x − y if it is known more accurately than x and y are.
    """
    lower = jnp.linalg.cholesky(y)
    excess = whiten_matrix(lower, x - y if difference is None else difference)
    near = jnp.sum(excess**2, axis=(-2, -1), keepdims=True) < 0.25
    close = jnp.linalg.cholesky(identity_like(x) + jnp.where(near, excess, 0))
    ratio = jnp.where(near, close, solve_lower(lower, jnp.linalg.cholesky(x)))
    below = jnp.sum(jnp.tril(ratio, -1) ** 2, axis=-1)
    return ratio, jnp.where(near[..., 0], diagonal(excess) - below, diagonal(ratio) ** 2 - 1)


def log_det_gap(x: Array, y: Array, difference: Array | None = None) -> Array:
    """Return trace(y⁻¹x) − log det(y⁻¹x) − n, the Bregman divergence of −log det.

    It is computed as a sum of nonnegative terms, so nothing cancels for x near y.
    """
    ratio, growth = cholesky_ratio(x, y, difference)
    below = jnp.sum(jnp.tril(ratio, -1) ** 2, axis=-1)
    return jnp.sum(below + log_gap(growth, 2 * jnp.log(diagonal(ratio))), axis=-1)


def _on_eigenvalues(function: Callable[[Array], Array], x: Array) -> Array:
    """Apply a scalar function to the eigenvalues of a symmetric matrix."""
    values, axes = jnp.linalg.eigh(x)
    return matmul(axes * function(values)[..., None, :], axes.mT)


def _log_by_resolvents(x: Array) -> Array:
    """Return log x up to a constant, as −∫ (x + s)⁻¹ ds by the trapezoidal rule in log s.

    It is slower than an eigendecomposition, but has derivatives where eigenvalues repeat.
    """
    spectrum = jnp.log(at_least_tiny(jnp.linalg.eigvalsh(jax.lax.stop_gradient(x))))
    # The nodes reach a factor of 1/ε past the eigenvalues, where what is left out is constant.
    margin, count = -math.log(epsilon(x)), 192
    first, last = spectrum[..., :1, None] - margin, spectrum[..., -1:, None] + margin
    spacing = (last - first) / count

    def add_node(total: Array, k: Array) -> tuple[Array, None]:
        s = jnp.exp(first + k * spacing)
        return total - spacing * inverse(x / s + identity_like(x)), None

    return jax.lax.scan(add_node, jnp.zeros_like(x), jnp.arange(count, dtype=x.dtype))[0]


@differentiated_as(_log_by_resolvents)
@marked(Mark.SELF_CONTAINED)
def matrix_log(x: Array) -> Array:
    """Return the logarithm of a positive definite matrix, with derivatives of every order."""
    return _on_eigenvalues(jnp.log, x)


@differentiated_as(lambda x: jax.scipy.linalg.expm(symmetric(x), max_squarings=32))
@marked(Mark.SELF_CONTAINED)
def matrix_exp(x: Array) -> Array:
    """Return the exponential of a symmetric matrix, with derivatives of every order."""
    return _on_eigenvalues(jnp.exp, x)
