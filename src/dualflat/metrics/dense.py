"""A metric stored as a full matrix.

A positive definite matrix is solved by Cholesky's method. A singular one goes through its
eigendecomposition, after scaling to a unit diagonal so that its rank does not depend on units.
"""

from collections.abc import Callable

import equinox as eqx
from jax import Array
from jax.typing import ArrayLike

from dualflat.metrics.base import (
    INDEFINITE,
    Inverse,
    Metric,
    Solve,
    check_damping,
    entries,
    unless_failed,
)
from dualflat.metrics.root import RootMetric
from dualflat.numerics.errors import DomainError, check_size
from dualflat.numerics.linalg import epsilon, inverse_cholesky, matmul, namespace, signed_root
from dualflat.numerics.matrices import symmetric
from dualflat.numerics.tolerances import rounding_tolerance


class DenseMetric(Metric):
    """A metric stored as a full matrix, G = matrix.

    Eigenvalues at rounding level, of either sign, count as zero. `solve` refuses a matrix with a
    clearly negative one.

    Attributes:
        matrix: A symmetric positive semidefinite array of shape (n, n).

    Raises:
        ValueError: If the array is not a square matrix.

    Examples:
        A singular metric gives the shortest solution.

        >>> print(dfl.DenseMetric([[1.0, 1.0], [1.0, 1.0]]).solve([2.0, 2.0]).round(6))
        [1. 1.]
    """

    matrix: Array = eqx.field(converter=entries(2))

    def __check_init__(self) -> None:
        if len(set(self.matrix.shape)) > 1:
            raise ValueError(f"`matrix` must be square, got shape {self.matrix.shape}.")

    def mv(self, v: Array) -> Array:
        return matmul(self.matrix, self._read(v, len(self.matrix)))

    def diagonal(self) -> Array:
        return self.matrix.diagonal()

    def dense(self) -> Array:
        return self.matrix

    def solve(self, v: Array, *, damping: ArrayLike = 0.0) -> Array:
        v = self._read(v, len(self.matrix))
        is_definite, factor, (positive, negative) = self._factors(damping)
        direct = matmul(factor, matmul(v, factor))
        singular = RootMetric(positive).solve(v, damping=damping)
        solution = namespace(direct).where(is_definite, direct, singular)
        solution = self._nan_if_invalid(solution, damping)
        rounding = rounding_tolerance(self.matrix) * abs(self.diagonal()).sum()
        return unless_failed(solution, (negative**2).sum() > rounding, DomainError(INDEFINITE))

    def log_det(self, *, damping: ArrayLike = 0.0) -> Array:
        """Return log det(G + damping I), or NaN if that matrix is indefinite."""
        is_definite, frame, (positive, negative) = self._factors(damping)
        xp = namespace(frame)
        direct = -2 * xp.log(frame.diagonal()).sum()
        singular = xp.where(negative.any(), xp.nan, RootMetric(positive).log_det(damping=damping))
        return self._nan_if_invalid(xp.where(is_definite, direct, singular), damping)

    def _factors(self, damping: ArrayLike) -> tuple[Array, Array, tuple[Array, Array]]:
        """Return whether G + damping I is definite, its inverse Cholesky factor, and G's `roots`.

        The rank is judged before the damping is added, since a damping far below rounding still
        counts. The roots serve only if the factor does not. The unused one is taken of the
        identity, because its derivatives could be NaN.
        """
        xp = namespace(self.matrix, damping)
        damped = self.damped(check_damping(damping))
        is_definite = xp.greater(damping, 0) | self.roots()[0].any(1).all()
        is_definite &= ~xp.isnan(damped.frame()).any()
        identity = xp.eye(len(self.matrix), dtype=self.matrix.dtype)
        frame = DenseMetric(xp.where(is_definite, symmetric(damped.matrix), identity)).frame()
        return is_definite, frame, DenseMetric(xp.where(is_definite, identity, self.matrix)).roots()

    def restricted(self, is_kept: Array) -> "DenseMetric":
        return DenseMetric(self.matrix * is_kept * is_kept[:, None])

    def damped(self, damping: Array) -> "DenseMetric":
        """Return G + damping I."""
        identity = namespace(self.matrix).eye(len(self.matrix), dtype=self.matrix.dtype)
        return DenseMetric(self.matrix + damping.astype(identity.dtype) * identity)

    def factorize(self, scale: Array) -> Callable[[ArrayLike], Solve]:
        """Return the map λ ↦ (v ↦ (G + λ diag(scale)²)⁻¹ v), by Cholesky's method.

        The smallest ridge that keeps a singular matrix factorable is added.
        """
        xp = namespace(self.matrix)
        floor = xp.where(self.diagonal() == 0, 1, self.ridge * self.diagonal())

        def with_damping(damping: ArrayLike) -> Solve:
            frame = DenseMetric(self.matrix + xp.diag(floor + damping * scale**2)).frame()
            return lambda v: matmul(frame, matmul(v, frame))

        return with_damping

    @property
    def ridge(self) -> float:
        """Return the multiple of the diagonal that `factorize` adds: the level of rounding."""
        return 16 * len(self.matrix) ** 0.5 * epsilon(self.matrix)

    def invert(self) -> Inverse:
        return RootMetric(self.roots()[0]).invert()

    def frame(self) -> Array:
        """Return the inverse Cholesky factor F, with Fᵀ G F = I, or NaN unless G is definite."""
        return inverse_cholesky(self.matrix)

    def roots(self) -> tuple[Array, Array]:
        """Return A and B with matrix = AᵀA − BᵀB: the roots of its positive and negative parts."""
        values, rows = signed_root(self.matrix, self.ridge)
        return (values > 0)[:, None] * rows, (values < 0)[:, None] * rows


class DenseFallback(Metric):
    """A base class that forms the dense matrix for each operation that a subclass lacks."""

    def log_det(self, *, damping: ArrayLike = 0.0) -> Array:
        size = self.vector.size
        check_size(size, size, "The dense metric", "Use a structure such as `Kronecker`.")
        return DenseMetric(self.dense()).log_det(damping=damping)

    def factorize(self, scale: Array) -> Callable[[ArrayLike], Solve]:
        return DenseMetric(self.dense()).factorize(scale)

    def invert(self) -> Inverse:
        return DenseMetric(self.dense()).invert()
