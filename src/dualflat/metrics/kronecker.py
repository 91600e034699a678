"""A metric stored as a Kronecker product, as K-FAC approximates a layer's Fisher information.

With a vector reshaped to a matrix X, the product (A ⊗ B) v is A X B. The eigenvalues of A ⊗ B are
the products of those of A and B, so a damped solve needs only the factors' eigendecompositions.

Inside the library, a factor may be block diagonal, and has a leading *stack* axis, with one matrix
for each network layer that a `lax.scan` runs. A user's matrix is a stack of one, with one block.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dualflat.execution.policy import lazy_jit
from dualflat.metrics.base import INDEFINITE, Solve, check_damping, entries
from dualflat.metrics.dense import DenseFallback
from dualflat.metrics.diagonal import DiagonalMetric
from dualflat.metrics.implicit import differentiated_implicitly
from dualflat.numerics.control import any_in_batch, is_concrete
from dualflat.numerics.domains import poison
from dualflat.numerics.errors import DomainError
from dualflat.numerics.linalg import (
    epsilon,
    finite_part,
    matmul,
    or_one,
    signed_root,
)
from dualflat.numerics.matrices import symmetric
from dualflat.numerics.tolerances import rounding_tolerance

Factor = tuple[Array, ...]
"""A factor is its diagonal blocks. Each has shape (stack, n, n), or (stack, n) if diagonal."""


def traces(factor: Factor) -> Array:
    """Return the trace of each matrix in a factor's stack."""
    return _diagonals(factor).sum(1)


def stacked_product(a: Array, b: Array, precision: str | None = "highest") -> Array:
    """Multiply two stacks of matrices, layer by layer."""
    if len(a) == 1:  # XLA has quicker code for a single product.
        return jnp.matmul(a[0], b[0], precision=precision)[None]
    return jnp.matmul(a, b, precision=precision)


def multiply(left: Factor, right: Factor, x: Array, precision: str | None = "highest") -> Array:
    """Return left @ x @ right, for block diagonal factors and x of shape (stack, rows, columns)."""

    def cut(factor: Factor, x: Array, axis: int) -> Any:
        ends = np.cumsum([p.shape[1] for p in factor])[:-1]
        return zip(factor, jnp.split(x, ends, axis), strict=True)

    def on_left(p: Array, a: Array) -> Array:
        return p[..., None] * a if p.ndim == 2 else stacked_product(p, a, precision)

    def on_right(p: Array, a: Array) -> Array:
        return a * p[:, None] if p.ndim == 2 else stacked_product(a, p, precision)

    x = jnp.concatenate([on_left(p, a) for p, a in cut(left, x, 1)], axis=1)
    return jnp.concatenate([on_right(p, a) for p, a in cut(right, x, 2)], axis=2)


def _transposed(factor: Factor) -> Factor:
    return tuple(piece if piece.ndim == 2 else piece.mT for piece in factor)


def _diagonals(factor: Factor) -> Array:
    """Return the diagonal of each matrix in a factor's stack, of shape (stack, n)."""
    return jnp.concatenate([p if p.ndim == 2 else p.diagonal(0, 1, 2) for p in factor], axis=1)


def _decompose(factor: Factor) -> tuple[Array, Factor]:
    """Return a factor's eigenvalues, and its eigenvectors as a block diagonal factor."""
    pairs = [(piece, jnp.ones_like(piece)) if piece.ndim == 2 else _eigh(piece) for piece in factor]
    values, axes = zip(*pairs, strict=True)
    return jnp.concatenate(values, axis=1), axes


@jax.custom_jvp
def _eigh(stack: Array) -> tuple[Array, Array]:
    """Return the eigendecompositions of positive semidefinite matrices, or NaN for any other.

    A plain `eigh` would lose the eigenvalues of coordinates in small units to rounding. The
    singular values of a square root keep twice the range. If the diagonal spans even more, the
    matrix is *graded*, and QR iteration after a pivoted QR keeps them all (Drmač), at several times
    the cost.
    """
    diagonal, eps = stack.diagonal(0, 1, 2), epsilon(stack)
    scaled_values, roots = signed_root(stack, 8 * eps)
    is_kept = scaled_values > 0
    roots = finite_part(is_kept[..., None] * roots)

    def graded(root: Array) -> tuple[Array, Array]:
        triangle, order = jax.scipy.linalg.qr(root, mode="r", pivoting=True)
        axes, values, _ = jax.lax.linalg.svd(triangle.T, algorithm=jax.lax.linalg.SvdAlgorithm.QR)
        return axes[jnp.argsort(order)], values

    def plain(root: Array) -> tuple[Array, Array]:
        axes, values, _ = jnp.linalg.svd(root.T)
        return axes, values

    is_graded = ((diagonal > 0) & (diagonal < eps * diagonal.max(1, keepdims=True))).any()
    axes, values = jax.lax.cond(any_in_batch(is_graded), jax.vmap(graded), jax.vmap(plain), roots)
    is_valid = scaled_values[:, 0] >= -rounding_tolerance(stack) * scaled_values[:, -1]
    is_valid &= jnp.isfinite(stack).all((1, 2))
    return poison(is_kept[:, ::-1] * values**2, is_valid), axes


@_eigh.defjvp
def _eigh_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Differentiate the eigendecompositions, by first-order perturbation theory."""
    values, axes = _eigh(*primals)
    change = matmul(matmul(axes.mT, symmetric(tangents[0])), axes)
    gaps = values[:, None] - values[..., None]
    # The eigenvectors of equal eigenvalues have no derivative.
    gaps = jnp.where(jnp.abs(gaps) > rounding_tolerance(gaps) * values[:, None], gaps, jnp.nan)
    gaps = jnp.where(jnp.eye(values.shape[1], dtype=bool), jnp.inf, gaps)
    return (values, axes), (change.diagonal(0, 1, 2), matmul(axes, change / gaps))


class KroneckerMetric(DenseFallback):
    """A Kronecker product of two matrices, G = left ⊗ right, as `np.kron` forms it.

    Damping is exact: it is added to G, and not to each factor.

    Args:
        left: A symmetric positive semidefinite array of shape (a, a).
        right: Another of shape (b, b). The metric acts on vectors of shape (a b,).

    Examples:
        >>> metric = dfl.KroneckerMetric(np.diag([1.0, 2.0]), np.diag([1.0, 5.0]))
        >>> print(metric.solve(np.ones(4)).round(6))
        [1.  0.2 0.5 0.1]
    """

    left: Factor
    right: Factor

    def __init__(self, left: Any, right: Any):
        self.left, self.right = (
            a if isinstance(a, tuple) else (jnp.asarray(entries(2)(a))[None],)
            for a in (left, right)
        )

    def mv(self, v: Array) -> Array:
        return multiply(self.left, self.right, self._matrices(v)).ravel()

    def diagonal(self) -> Array:
        return (_diagonals(self.left)[:, :, None] * _diagonals(self.right)[:, None]).ravel()

    def solve(self, v: Array, *, damping: ArrayLike = 0.0) -> Array:
        check_damping(damping)
        v = self._matrices(v).ravel()
        return self._checked(self._solve(v, damping), v)

    def log_det(self, *, damping: ArrayLike = 0.0) -> Array:
        check_damping(damping)
        return self._checked(self._log_det(damping))

    def _checked(self, result: Array, *given: Array) -> Array:
        """Return the result, or raise if finite inputs gave NaN, as an indefinite factor does."""
        has_failed = is_concrete(result) and np.isnan(result).any()
        if has_failed and all(np.isfinite(a).all() for a in jax.tree.leaves((self, given))):
            raise DomainError(INDEFINITE)
        return result

    @lazy_jit
    def _solver(self, damping: ArrayLike) -> Solve:
        """Decompose both factors, and return the map from v to (G + damping I)⁻¹ v."""
        scaled, scale = self._scaled(damping)
        return jax.tree_util.Partial(_solve_by_spectrum, self, *scaled._spectrum(), scale, damping)

    _solve = differentiated_implicitly(_solver)

    @lazy_jit
    def _log_det(self, damping: ArrayLike) -> Array:
        scaled, scale = self._scaled(damping)
        return scaled._spectrum()[0].log_det(damping=damping) + 2 * jnp.log(scale).sum()

    def _scaled(self, damping: ArrayLike) -> tuple["KroneckerMetric", Array]:
        """Return G scaled to a unit diagonal, and the scale of each coordinate.

        A singular solve is the shortest in those units. With damping nothing is scaled, since the
        damping is a multiple of the identity only in the given units.
        """

        def scale(piece: Array) -> Array:
            return jnp.where(jnp.greater(damping, 0), 1, jnp.sqrt(or_one(_diagonals((piece,)))))

        def scaled(piece: Array) -> Array:
            s = scale(piece)
            return piece / s / s if piece.ndim == 2 else piece / s[:, None] / s[..., None]

        factors = self.left, self.right
        scales = KroneckerMetric(*jax.tree.map(scale, factors)).diagonal()
        return KroneckerMetric(*jax.tree.map(scaled, factors)), scales

    def eigenpairs(self, count: int) -> tuple[Array, Array]:
        spectrum, (left, right) = self._spectrum()
        axes = left, _transposed(right)
        values, units = spectrum.eigenpairs(count)
        return values, jax.vmap(lambda v: multiply(*axes, self._matrices(v)).ravel(), 1, 1)(units)

    def _matrices(self, v: Array) -> Array:
        """Check a vector, and reshape it to (stack, rows, columns)."""
        rows, columns = (sum(piece.shape[1] for piece in f) for f in (self.left, self.right))
        shape = len(self.left[0]), rows, columns
        return jnp.reshape(self._read(v, math.prod(shape)), shape)

    def _spectrum(self) -> tuple[DiagonalMetric, tuple[Factor, Factor]]:
        """Return the eigenvalues of G as a diagonal metric, and both factors' eigenvectors."""
        (a, left), (b, right) = _decompose(self.left), _decompose(self.right)
        return DiagonalMetric((a[:, :, None] * b[:, None]).ravel()), (left, right)


@lazy_jit
def _solve_by_spectrum(
    metric: KroneckerMetric,
    spectrum: DiagonalMetric,
    axes: tuple[Factor, Factor],
    scale: Array,
    damping: ArrayLike,
    v: Array,
) -> Array:
    """Rotate v into the eigenbasis, divide by the damped eigenvalues, and rotate back."""
    left, right = axes
    rotated = multiply(_transposed(left), right, metric._matrices(v / scale))
    solved = spectrum.solve(rotated.ravel(), damping=damping)
    return multiply(left, _transposed(right), metric._matrices(solved)).ravel() / scale
