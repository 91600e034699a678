"""A metric Rᵀ R with fewer rows than columns in R, solved through the small Gram matrix R Rᵀ.

This serves a fit with fewer observations than parameters. By Woodbury's identity, a damped solve
needs only a factorisation in *sample space*, whose dimension is the number of rows.
"""

from collections.abc import Callable

from jax import Array
from jax.typing import ArrayLike

from dualflat.metrics.base import Solve
from dualflat.metrics.root import RootMetric
from dualflat.numerics.linalg import cholesky_solver, epsilon, matmul, namespace


def sample_space_solver(root: Array) -> Callable[[ArrayLike], Solve]:
    """Return the map λ ↦ (v ↦ (rootᵀ root + λ I)⁻¹ v) for λ > 0, by Woodbury's identity."""
    gram = matmul(root, root.T)
    identity = namespace(root).eye(len(root), dtype=root.dtype)

    def with_damping(damping: ArrayLike) -> Solve:
        solve = cholesky_solver(gram + damping * identity)
        return lambda v: (v - matmul(solve(matmul(root, v)), root)) / damping

    return with_damping


class GramMetric(RootMetric):
    """A `RootMetric` whose `factorize` takes the Cholesky factor of the Gram matrix of its rows.

    That is quicker than a singular value decomposition, but squares the condition number.
    """

    def factorize(self, scale: Array) -> Callable[[ArrayLike], Solve]:
        """Return λ ↦ (v ↦ (G + λ diag(scale)²)⁻¹ v). `scale` must be at least G's √diagonal."""
        solver = sample_space_solver(self.root / scale)

        def with_damping(damping: ArrayLike) -> Solve:
            in_units = solver(damping + self.ridge)
            return lambda v: in_units(v / scale) / scale

        return with_damping

    @property
    def ridge(self) -> float:
        """Return the damping that `factorize` always adds, to cover the Gram matrix's rounding."""
        return 16 * self.root.shape[1] * epsilon(self.root)
