"""The diagonal blocks of an approximate Fisher matrix, each for some leaves of the parameters.

The Fisher matrix is Σ s sᵀ, over per-example gradients s called *scores*. A block turns them into
*statistics*, which stand for its part of that sum, and those into a `Metric` or a damped inverse.
It holds no arrays: its statistics and inverse are pytrees, which can live in an optimizer's state.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from dualflat.metrics import DenseMetric, DiagonalMetric, LowRankMetric, Metric, RootMetric
from dualflat.metrics.gram import sample_space_solver
from dualflat.metrics.low_rank import solve_woodbury, woodbury
from dualflat.networks.scores import Scores
from dualflat.numerics.linalg import finite_part, matmul, or_one

MIN_TYPICAL_OVER_MEAN = 0.003
"""The floor of a typical eigenvalue over the mean one. It keeps a matrix of rank 1 damped."""


def typical_over_mean(diagonal: Array, entries: Array) -> Array:
    """Estimate the ratio of a matrix's typical eigenvalue to its mean one, without decomposing it.

    The mean would set too high a damping if a few directions dominate. So this is the smaller of
    two ratios. One leaves out a dominant eigenvalue, such as inputs with a large mean give. The
    other, from the diagonal's geometric mean, discounts coordinates that are in larger units.

    Args:
        diagonal: The matrix's diagonal.
        entries: Any array with the matrix's Frobenius norm, such as its entries or eigenvalues.
    """
    trace, is_positive = or_one(diagonal.sum()), diagonal > 0
    # The Frobenius norm is close to the largest eigenvalue, if that one dominates.
    without_largest = 1 - jnp.sqrt(jnp.sum((entries / trace) ** 2))
    logs = jnp.log(diagonal / trace * diagonal.size + MIN_TYPICAL_OVER_MEAN)
    geometric_mean = jnp.exp(jnp.sum(is_positive * logs) / or_one(is_positive.sum()))
    return jnp.clip(without_largest, 0, 4 * geometric_mean) + MIN_TYPICAL_OVER_MEAN


@dataclass(frozen=True)
class Block(ABC):
    """One diagonal block of the Fisher matrix. A subclass chooses how it is approximated."""

    leaves: tuple[int, ...]
    """The positions of its leaves among the trained ones."""

    label: ClassVar[str]
    """What `block_summary` calls it."""
    is_additive: ClassVar[bool] = True
    """Whether the results of `measure` for two batches add up to that for both."""

    @property
    def gradient_leaves(self) -> tuple[int, ...]:
        """The leaves whose per-example gradients it needs."""
        return self.leaves

    def take(self, leaves: list[Array]) -> Array:
        """Extract its part of a vector that is given as a list of leaves."""
        return jnp.concatenate([leaves[i].ravel() for i in self.leaves])

    def describe(self, leaf: int) -> str:
        """Return the text of `block_summary` for one of its leaves."""
        return self.label

    @abstractmethod
    def measure(self, scores: Scores, weight: float) -> PyTree:
        """Return what it keeps of `weight` × Σ s sᵀ, for one chunk of examples."""

    def finish(self, sums: PyTree) -> PyTree:
        """Turn the sum of `measure` over all chunks of a batch into statistics."""
        return sums

    def blend(self, old: PyTree, new: PyTree, share: Array) -> PyTree:
        """Return the statistics of (1 − share) × old + share × new, for a moving average."""
        return jax.tree.map(lambda a, b: (1 - share) * a + share * b, old, new)

    @abstractmethod
    def metric(self, statistics: PyTree) -> Metric:
        """Return the matrix that the statistics stand for."""

    def trace(self, statistics: PyTree) -> Array:
        return self.metric(statistics).trace()

    @abstractmethod
    def typical_eigenvalue(self, statistics: PyTree) -> Array:
        """Return the scale of the matrix, of which the automatic damping is a multiple."""

    @abstractmethod
    def invert(self, statistics: PyTree, damping: Array) -> PyTree:
        """Return the damped inverse, in the form that `precondition` takes."""

    @abstractmethod
    def precondition(self, inverted: PyTree, part: Array) -> Array:
        """Multiply what `take` has extracted by the damped inverse."""

    def _score_matrix(self, scores: Scores, weight: float) -> Array:
        """Return S with SᵀS = `weight` × Σ s sᵀ. It has a row for each score of each example."""
        parts = [scores.gradients[i] for i in self.leaves]
        rows = parts[0].shape[0] * parts[0].shape[1]
        return weight**0.5 * jnp.concatenate([part.reshape(rows, -1) for part in parts], axis=1)


@dataclass(frozen=True)
class DiagonalBlock(Block):
    """A block whose statistics are its diagonal."""

    reason: str = ""
    """Why the `Kronecker` structure fell back on a diagonal here, if it did."""

    def describe(self, leaf: int) -> str:
        return f"diagonal ({self.reason})" if self.reason else "diagonal"

    def measure(self, scores: Scores, weight: float) -> Array:
        return jnp.sum(self._score_matrix(scores, weight) ** 2, axis=0)

    def metric(self, statistics: Array) -> Metric:
        return DiagonalMetric(statistics)

    def typical_eigenvalue(self, statistics: Array) -> Array:
        # Every example informs every entry, so a diagonal needs less damping than a matrix.
        return statistics.mean() * typical_over_mean(statistics, statistics) / 8

    def invert(self, statistics: Array, damping: Array) -> Array:
        return self.metric(statistics).solve(jnp.ones_like(statistics), damping=damping)

    def precondition(self, inverted: Array, part: Array) -> Array:
        return inverted * part


class FullBlock(Block):
    """A block whose statistics are its whole matrix."""

    label = "dense"

    def measure(self, scores: Scores, weight: float) -> Array:
        return RootMetric(self._score_matrix(scores, weight)).dense()

    def metric(self, statistics: Array) -> Metric:
        return DenseMetric(statistics)

    def typical_eigenvalue(self, statistics: Array) -> Array:
        return statistics.diagonal().mean() * typical_over_mean(statistics.diagonal(), statistics)

    def invert(self, statistics: Array, damping: Array) -> Array:
        # Rounding can leave a singular matrix indefinite by more than a small damping.
        shift = jnp.maximum(damping, DenseMetric(statistics).ridge * statistics.diagonal())
        inverse_root = DenseMetric(statistics + jnp.diag(shift.astype(statistics.dtype))).frame()
        return matmul(inverse_root, inverse_root.T)

    def precondition(self, inverted: Array, part: Array) -> Array:
        return matmul(inverted, part)


@dataclass(frozen=True)
class LowRankBlock(Block):
    """A block RᵀR + diag(d), with the statistics (R, d). It is inverted by Woodbury's identity.

    The rows of R are the leading eigenvectors times the square roots of their eigenvalues, and d is
    the diagonal of the remainder.
    """

    rank: int

    label = "low rank plus diagonal"
    is_additive = False

    def measure(self, scores: Scores, weight: float) -> tuple[Array, Array]:
        return self._truncate(self._score_matrix(scores, weight), 0)

    def blend(self, old: PyTree, new: PyTree, share: Array) -> tuple[Array, Array]:
        root = jnp.concatenate([jnp.sqrt(1 - share) * old[0], jnp.sqrt(share) * new[0]])
        return self._truncate(root, super().blend(old[1], new[1], share))

    def metric(self, statistics: tuple[Array, Array]) -> Metric:
        return LowRankMetric(*statistics)

    def typical_eigenvalue(self, statistics: tuple[Array, Array]) -> Array:
        rough_eigenvalues = jnp.append(jnp.sum(statistics[0] ** 2, axis=1), statistics[1])
        diagonal = self.metric(statistics).diagonal()
        return diagonal.mean() * typical_over_mean(diagonal, rough_eigenvalues)

    def invert(self, statistics: tuple[Array, Array], damping: Array) -> tuple[Array, Array]:
        return woodbury(statistics[0], statistics[1] + damping)

    def precondition(self, inverted: tuple[Array, Array], part: Array) -> Array:
        return solve_woodbury(inverted, part)

    def _truncate(self, root: Array, diagonal: Array | float) -> tuple[Array, Array]:
        """Approximate rootᵀroot + diag(diagonal) by statistics (R, d) with the same diagonal."""
        _, values, vectors = jnp.linalg.svd(finite_part(root), full_matrices=False)
        rows = values[:, None] * vectors + 0 * root.sum()  # Restores a NaN hidden from the SVD.
        kept = jnp.pad(rows[: self.rank], [(0, max(self.rank - len(rows), 0)), (0, 0)])
        return kept, diagonal + jnp.sum(rows[self.rank :] ** 2, axis=0)


class SampleSpaceBlock(Block):
    """An exact block SᵀS, whose statistics are the matrix S of the batch's scores.

    A solve factorises SSᵀ, which is small if the batch is. Nothing is kept from step to step.
    """

    label = "exact, in sample space"
    is_additive = False

    def measure(self, scores: Scores, weight: float) -> Array:
        return self._score_matrix(scores, weight)

    def metric(self, statistics: Array) -> Metric:
        return RootMetric(statistics)

    def typical_eigenvalue(self, statistics: Array) -> Array:
        gram = matmul(statistics, statistics.T)
        return gram.trace() / min(statistics.shape) * typical_over_mean(gram.diagonal(), gram)

    def invert(self, statistics: Array, damping: Array) -> tuple[Array, Array]:
        return statistics, damping

    def precondition(self, inverted: tuple[Array, Array], part: Array) -> Array:
        score_matrix, damping = inverted
        return sample_space_solver(score_matrix)(damping)(part)
