"""A metric held as a matrix."""

from collections.abc import Callable

from jax import Array
from jax.typing import ArrayLike

from dualflat.metrics.base import Inverse, Metric, Solve
from dualflat.metrics.root import RootMetric
from dualflat.numerics.linalg import (
    epsilon,
    finite_part,
    inverse_cholesky,
    matmul,
    namespace,
    or_one,
)


class DenseMetric(Metric):
    """G = matrix. Eigenvalues at or below rounding level, negative ones too, count as zero."""

    matrix: Array

    def mv(self, v: Array) -> Array:
        return matmul(self.matrix, v)

    def diagonal(self) -> Array:
        return self.matrix.diagonal()

    def dense(self) -> Array:
        return self.matrix

    # Rounding is judged before the damping is added, which may be far below it and still count.

    def solve(self, v: Array, *, damping: ArrayLike = 0.0) -> Array:
        xp, frame = namespace(self.matrix, v, damping), self._damped(damping).frame()
        direct = matmul(frame, matmul(v, frame))
        is_definite = xp.greater(damping, 0) & ~xp.isnan(frame).any()
        return xp.where(is_definite, direct, RootMetric(self.roots()[0]).solve(v, damping=damping))

    def log_det(self, *, damping: ArrayLike = 0.0) -> Array:
        """NaN if the damped matrix is indefinite."""
        xp, (convex, concave) = namespace(self.matrix, damping), self.roots()
        direct = -2 * xp.log(self._damped(damping).frame().diagonal()).sum()
        singular = xp.where(concave.any(), xp.nan, RootMetric(convex).log_det(damping=damping))
        return xp.where(
            xp.greater(damping, 0) & ~xp.isnan(direct), direct, singular + 0 * self.trace()
        )

    def _damped(self, damping: ArrayLike) -> "DenseMetric":
        identity = namespace(self.matrix).eye(len(self.matrix), dtype=self.matrix.dtype)
        return DenseMetric(self.matrix + damping * identity)

    def factorize(self, scale: Array) -> Callable[[ArrayLike], Solve]:
        """By Cholesky. The smallest ridge that keeps a singular matrix factorable is added."""
        xp = namespace(self.matrix)
        floor = xp.where(self.diagonal() == 0, 1, self.ridge * self.diagonal())

        def with_damping(damping: ArrayLike) -> Solve:
            frame = DenseMetric(self.matrix + xp.diag(floor + damping * scale**2)).frame()
            return lambda v: matmul(frame, matmul(v, frame))

        return with_damping

    @property
    def ridge(self) -> float:
        """What `factorize` adds, relative to the diagonal."""
        return 16 * len(self.matrix) ** 0.5 * epsilon(self.matrix)

    def invert(self) -> Inverse:
        return RootMetric(self.roots()[0]).invert()

    def frame(self) -> Array:
        """Columns that are orthonormal in the metric. NaN unless it is positive definite."""
        return inverse_cholesky(self.matrix)

    def roots(self) -> tuple[Array, Array]:
        """A and B such that matrix = AᵀA − BᵀB."""
        xp = namespace(self.matrix)
        scale = or_one(xp.sqrt(xp.abs(self.diagonal())))
        values, axes = xp.linalg.eigh(finite_part(self.matrix / scale / scale[:, None]))
        values = xp.where(xp.abs(values) > self.ridge * xp.abs(values).max(), values, 0)
        rows = xp.sqrt(xp.abs(values))[:, None] * axes.T * scale
        return (values > 0)[:, None] * rows, (values < 0)[:, None] * rows
