"""A metric held as a matrix."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dualflat.metrics.base import Inverse, Metric, Solve
from dualflat.metrics.root import RootMetric
from dualflat.numerics.linalg import epsilon, matmul, or_one


class DenseMetric(Metric):
    """G = matrix. Eigenvalues at or below rounding level, negative ones too, count as zero."""

    matrix: Array

    def mv(self, v: Array) -> Array:
        return matmul(self.matrix, v)

    def diagonal(self) -> Array:
        return jnp.diagonal(self.matrix)

    def dense(self) -> Array:
        return self.matrix

    def solve(self, v: Array, *, damping: ArrayLike = 0.0) -> Array:
        damped = DenseMetric(self.matrix + damping * jnp.eye(len(v), dtype=self.matrix.dtype))
        return RootMetric(damped.roots()[0]).factorize(or_one(damped.norms()))(0.0)(v)

    def factorize(self, scale: Array) -> Callable[[ArrayLike], Solve]:
        """By Cholesky. The smallest ridge that keeps a singular matrix factorable is added."""
        floor = jnp.where(self.diagonal() == 0, 1, self.ridge * self.diagonal())

        def with_damping(damping: ArrayLike) -> Solve:
            frame = DenseMetric(self.matrix + jnp.diag(floor + damping * scale**2)).frame()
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
        lower = jax.lax.linalg.cholesky(self.matrix, symmetrize_input=False)
        identity = jnp.eye(len(lower), dtype=lower.dtype)
        return jax.lax.linalg.triangular_solve(lower, identity, lower=True, left_side=True).T

    def roots(self) -> tuple[Array, Array]:
        """A and B such that matrix = AᵀA − BᵀB."""
        scale = or_one(jnp.sqrt(jnp.abs(self.diagonal())))
        values, axes = jnp.linalg.eigh(self.matrix / scale / scale[:, None])
        values = jnp.where(jnp.abs(values) > self.ridge * jnp.abs(values).max(), values, 0)
        rows = jnp.sqrt(jnp.abs(values))[:, None] * axes.T * scale
        return (values > 0)[:, None] * rows, (values < 0)[:, None] * rows
