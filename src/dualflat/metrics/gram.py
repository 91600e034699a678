"""A metric with a short, wide square root, solved quickly through the Gram matrix of its rows."""

from collections.abc import Callable

from jax import Array
from jax.typing import ArrayLike

from dualflat.metrics.base import Solve
from dualflat.metrics.root import RootMetric
from dualflat.numerics.linalg import cholesky_solver, epsilon, gram_matrix, matmul, namespace


class GramMetric(RootMetric):
    """As `DenseMetric` does, its `factorize` gives up half the digits for Cholesky's speed."""

    def factorize(self, scale: Array) -> Callable[[ArrayLike], Solve]:
        """For a `scale` of at least `norms()`."""
        root = self.root / scale
        gram, identity = gram_matrix(root), namespace(root).eye(len(root), dtype=root.dtype)

        def with_damping(damping: ArrayLike) -> Solve:
            shift = damping + self.ridge
            solve = cholesky_solver(gram + shift * identity)

            def in_units(z: Array) -> Array:
                return (z - matmul(solve(matmul(root, z)), root)) / shift

            return lambda v: in_units(v / scale) / scale

        return with_damping

    @property
    def ridge(self) -> float:
        return 16 * self.root.shape[1] * epsilon(self.root)
