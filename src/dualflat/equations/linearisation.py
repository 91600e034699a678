"""The linear least-squares problem that one Gauss-Newton step solves.

Each component of each equation's residual is weighted so that its part of the Gauss-Newton matrix
JᵀJ has a trace of 1. The loss is thus a sum of mean squares, each divided by the mean squared norm
of its gradient, and no equation's units matter.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import scipy

from dualflat.equations.equation import Equation
from dualflat.equations.points import Sample, reciprocal
from dualflat.gauss_newton.metric import GaussNewtonMetric, Solve
from dualflat.numerics.linalg import epsilon

_PROBES = 4  # Random vectors for Hutchinson's trace estimator. It only sets a count of points.


class HostMetric(GaussNewtonMetric):
    """The Gauss-Newton matrix in SciPy's BLAS and LAPACK, which work in place on one triangle."""

    def gram(self, columns: np.ndarray) -> np.ndarray:
        syrk: Any = scipy.linalg.get_blas_funcs("syrk", (columns,))
        if columns.flags.f_contiguous:  # BLAS would copy an array in the other order.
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
    """The weighted residuals of all terms at `theta`, and their Jacobian.

    Args:
        terms: The equations, followed by the misfit of the measurements if there are any.
        samples: The points of each term, with its residuals there.
        theta: The flat parameters.
        data_weight: The trace that the misfit gets in JᵀJ, or `None` without measurements. Its
            components share one weight, so they keep the proportions that the user gave them.

    Attributes:
        weights: For each term, the weight of each component's mean square in the loss.
        blocks: For each term, its slice of `residuals` and of the Jacobian's rows.
        residuals: All weighted residuals in one vector, whose sum of squares is the loss.
        metric: The Gauss-Newton matrix, which holds the weighted Jacobian.
    """

    def __init__(
        self,
        terms: Sequence[Equation],
        samples: Sequence[Sample],
        theta: np.ndarray,
        data_weight: float | None,
    ) -> None:
        self._pairs, self._theta = list(zip(terms, samples, strict=True)), theta
        ends = np.cumsum([0, *(sample.residuals.size for sample in samples)])
        self.blocks = [slice(*pair) for pair in pairwise(ends)]
        jacobian = np.empty((ends[-1], len(theta)), theta.dtype)
        self.weights, scales = [], []
        for (term, sample), block in zip(self._pairs, self.blocks, strict=True):
            gradients = jacobian[block].reshape(*sample.residuals.shape, -1)
            term.jacobian(theta, sample.rows, out=gradients)
            squared_norms = np.vecdot(gradients, gradients)
            term.check_finite(np.sqrt(squared_norms), sample.rows, "residual's gradient")
            traces = sample.weights @ squared_norms
            if data_weight is not None and term is terms[-1]:
                traces[:] = traces.sum() / data_weight
            self.weights.append(reciprocal(traces))
            scales.append(np.sqrt(np.outer(sample.weights, self.weights[-1])).ravel())
        self._scales = np.concatenate(scales)
        jacobian *= self._scales[:, None]
        self.residuals = self._scales * np.concatenate([s.residuals.ravel() for s in samples])
        self.metric = HostMetric(jacobian)

    def residuals_after(self, displacement: np.ndarray) -> np.ndarray:
        """Return the true residuals at `theta + displacement`, with the same points and weights."""
        theta = self._theta + displacement
        parts = [term.residuals(theta, sample.rows).ravel() for term, sample in self._pairs]
        return self._scales * np.concatenate(parts)

    def effective_ranks(self, pseudo_inverse: Solve, rng: np.random.Generator) -> np.ndarray:
        """Estimate how many directions in parameter space each term determines at this damping.

        That is the sum of its leverages: its part of the trace of the hat matrix JJ⁺.
        """
        probes = rng.choice(np.array([-1, 1], self._scales.dtype), (_PROBES, len(self._scales)))
        leverages = np.mean([z * (self.metric.jacobian @ pseudo_inverse(z)) for z in probes], 0)
        return np.array([max(leverages[block].sum(), 1) for block in self.blocks])

    # The rest is for inverse problems, whose last block is the misfit of the measurements.

    def share_due_to_data(self, pseudo_inverse: Solve) -> float:
        """Return the share of the equations' loss that a step on the misfits alone would cause."""
        equations, misfits = slice(self.blocks[-1].start), self.residuals.copy()
        misfits[equations] = 0
        change = self.metric.jacobian[equations] @ pseudo_inverse(misfits)
        residuals = self.residuals[equations]
        return float(change @ change * reciprocal(residuals @ residuals))

    def step_chi_square(self, damping: float) -> float:
        """Return how far one more step would move the predicted measurements, as a chi-square."""
        if (pseudo_inverse := self.metric.pseudo_inverse(damping)) is None:
            return np.inf
        change = self.metric.jacobian[self.blocks[-1]] @ pseudo_inverse(self.residuals)
        return self._chi_square(change)

    def equations_chi_square(self) -> float:
        """Return the loss of the equations alone, as a chi-square."""
        return self._chi_square(self.residuals[: self.blocks[-1].start])

    def is_saturated(self) -> bool:
        """Whether most parameters have no effect, as when a network's units are saturated."""
        column_norms = np.linalg.norm(self.metric.jacobian, axis=0)
        return bool(np.median(column_norms) <= epsilon(column_norms) * column_norms.max())

    def _chi_square(self, values: np.ndarray) -> float:
        """Divide a sum of squares by the noise variance, which the mean square misfit estimates."""
        return float(values @ values * reciprocal(np.mean(self.residuals[self.blocks[-1]] ** 2)))
