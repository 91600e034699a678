"""The points of one step: which are chosen, how they are weighted, and the linear model on them.

The loss is the sum, over the equations and the components of their residuals, of the mean square
divided by that component's trace in the metric. So no equation's units matter.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import PyTree

from dualflat.equations.equation import Equation
from dualflat.equations.points import rows_at
from dualflat.gauss_newton.metric import GaussNewtonMetric, Solve
from dualflat.numerics.linalg import epsilon

_PROBES = 4  # For Hutchinson's estimate of a trace, which only sets a count of points.


class Sample(NamedTuple):
    """Points of one equation, with the residuals there."""

    rows: PyTree
    residuals: np.ndarray
    """The residuals, in the shape (points, components)."""
    weights: np.ndarray
    """The weights with which a sum over the points estimates a mean over the equation's domain."""

    @classmethod
    def of(cls, equation: Equation, point: np.ndarray, rows: PyTree) -> "Sample":
        residuals = equation.checked(equation.residuals(point, rows), rows)
        return cls(rows, residuals, np.full(len(residuals), 1 / len(residuals), residuals.dtype))

    @property
    def mean_squares(self) -> np.ndarray:
        """The mean square of each component."""
        return self.weights @ self.residuals**2

    def thinned(self, count: int, rng: np.random.Generator) -> "Sample":
        """`count` of the points by importance sampling, weighted so that means stay unbiased.

        Half of the chances are even, and half are in proportion to the size of the residual.
        """
        if count >= len(self.weights):
            return self
        sizes = np.sqrt(self.residuals**2 @ reciprocal(self.mean_squares))
        chances = self.weights + sizes * reciprocal(sizes.sum())
        chances /= chances.sum()
        marks = (np.arange(count) + rng.random()) / count  # Systematic resampling.
        index = np.searchsorted(np.cumsum(chances[:-1]), marks)
        weights = self.weights[index] / (count * chances[index])
        return Sample(rows_at(self.rows, index), self.residuals[index], weights)


def reciprocal(values: np.ndarray) -> np.ndarray:
    """1 / values, and 0 where they are 0."""
    return (values > 0) / np.where(values > 0, values, 1)


class HostMetric(GaussNewtonMetric):
    """The metric in SciPy's BLAS and LAPACK, which work in place and on one triangle."""

    def gram(self, columns: np.ndarray) -> np.ndarray:
        syrk: Any = scipy.linalg.get_blas_funcs("syrk", (columns,))
        if columns.flags.f_contiguous:
            return syrk(1, columns, trans=1, lower=1)
        return syrk(1, columns.T, lower=1)

    def cholesky(self, matrix: np.ndarray, shift: float) -> Solve | None:
        potrf: Any = scipy.linalg.get_lapack_funcs("potrf", (matrix,))
        trsv: Any = scipy.linalg.get_blas_funcs("trsv", (matrix,))
        shifted = matrix.copy("F")
        shifted[np.diag_indices(len(matrix))] += shift
        lower, has_failed = potrf(shifted, lower=1, overwrite_a=1, clean=0)
        if has_failed:
            return None
        return lambda b: trsv(lower, trsv(lower, b, lower=1), lower=1, trans=1)


class Linearisation:
    """The weighted residuals of all equations on their samples, and the metric there.

    Args:
        data_weight: If it is given, the last equation is the misfit of the measurements. Its
            components keep the user's weights, and together have this trace.

    Attributes:
        weights: For each equation, what the mean square of each component counts in the loss.
        blocks: The rows of the Jacobian that belong to each equation.
    """

    def __init__(
        self,
        equations: Sequence[Equation],
        samples: Sequence[Sample],
        point: np.ndarray,
        data_weight: float | None,
    ) -> None:
        self._parts, self._point = list(zip(equations, samples, strict=True)), point
        ends = np.cumsum([0, *(sample.residuals.size for sample in samples)])
        self.blocks = [slice(*pair) for pair in pairwise(ends)]
        jacobian = np.empty((ends[-1], len(point)), point.dtype)
        self.weights, scales = [], []
        for (equation, sample), block in zip(self._parts, self.blocks, strict=True):
            own = jacobian[block].reshape(*sample.residuals.shape, -1)
            equation.jacobian(point, sample.rows, out=own)
            norms = np.vecdot(own, own)
            equation.checked(np.sqrt(norms), sample.rows, "residual's gradient")
            traces = sample.weights @ norms
            if data_weight is not None and equation is equations[-1]:
                traces[:] = traces.sum() / data_weight
            self.weights.append(reciprocal(traces))
            scales.append(np.sqrt(np.outer(sample.weights, self.weights[-1])).ravel())
        self.scales = np.concatenate(scales)
        jacobian *= self.scales[:, None]
        self.residuals = self.scales * np.concatenate([s.residuals.ravel() for s in samples])
        self.metric = HostMetric(jacobian)

    def residuals_after(self, displacement: np.ndarray) -> np.ndarray:
        point = self._point + displacement
        parts = [equation.residuals(point, sample.rows).ravel() for equation, sample in self._parts]
        return self.scales * np.concatenate(parts)

    def effective_ranks(self, pseudo_inverse: Solve, rng: np.random.Generator) -> np.ndarray:
        """How many directions each equation determines at this damping: its sum of leverages."""
        probes = rng.choice(np.array([-1, 1], self.scales.dtype), (_PROBES, len(self.scales)))
        leverages = np.mean([z * (self.metric.jacobian @ pseudo_inverse(z)) for z in probes], 0)
        return np.array([max(leverages[block].sum(), 1) for block in self.blocks])

    def strain(self, pseudo_inverse: Solve) -> float:
        """The share of the equations' loss that is due to the pull of the measurements."""
        own, pull = slice(self.blocks[-1].start), self.residuals.copy()
        pull[own] = 0
        response = self.metric.jacobian[own] @ pseudo_inverse(pull)
        return float(response @ response * reciprocal(self.residuals[own] @ self.residuals[own]))

    def remaining_misfit(self, damping: float) -> float:
        """How far a step with this damping would still move the predictions, as a chi-square."""
        if (pseudo_inverse := self.metric.pseudo_inverse(damping)) is None:
            return np.inf
        misfits, block = self.residuals[self.blocks[-1]], self.blocks[-1]
        change = self.metric.jacobian[block] @ pseudo_inverse(self.residuals)
        return float(change @ change * reciprocal(np.mean(misfits**2)))

    def violation(self) -> float:
        """The equations' loss as a chi-square, that is, over the loss of one measurement."""
        own, misfits = np.split(self.residuals, [self.blocks[-1].start])
        return float(own @ own * reciprocal(np.mean(misfits**2)))

    def is_saturated(self) -> bool:
        """Whether most parameters have no effect, so that no step can show what the data want."""
        effects = np.linalg.norm(self.metric.jacobian, axis=0)
        return bool(np.median(effects) <= epsilon(effects) * effects.max())
