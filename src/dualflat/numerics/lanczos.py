"""Conjugate gradients for many columns at once, and matrix functions from the same iterations.

The residuals of conjugate gradients are Lanczos vectors, so one solve of M x = v also gives f(M) v
for any smooth f (Saad, Iterative Methods for Sparse Linear Systems, section 6.7.3). `probing.py`
uses this for M^(−½) v, and for vᵀ log(M) v in its estimate of log det M. It runs on NumPy.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from dualflat.numerics.errors import ConvergenceError
from dualflat.numerics.linalg import or_one
from dualflat.numerics.tolerances import rank_tolerance

Product = Callable[[np.ndarray], np.ndarray]

_SOLVE_TOLERANCE = 1e-10
"""A plain solve has this relative residual, so one Newton step minimises a quadratic."""
_FUNCTION_TOLERANCE = 1e-7
"""A solve for a function of M has this relative residual. Each digit more costs iterations.

The error of vᵀ f(M) v is about the residual squared, and that of its derivative about the residual.
The error of a fit's gradient, measured in standard errors, is about ten times the residual.
"""


class SlowConvergenceError(ConvergenceError):
    """Conjugate gradients have reached their limit of steps, so a direct method may be quicker."""


class Lanczos:
    """A run of conjugate gradients on M X = V, for a symmetric M with a diagonal of about 1.

    Each column has its own recurrence. All results are NaN if M is not positive definite along the
    directions that were searched.

    Args:
        product: The map from X to M X.
        rhs: The columns V.
        max_steps: The number of steps after which `SlowConvergenceError` is raised.
        keep_basis: Whether to store the Lanczos vectors, which all but `solution` need.
    """

    def __init__(self, product: Product, rhs: np.ndarray, max_steps: int, keep_basis: bool = True):
        squares = np.einsum("ij,ij->j", rhs, rhs)
        self.lengths, self.solution = np.sqrt(squares), np.zeros_like(rhs)
        tolerance = _FUNCTION_TOLERANCE if keep_basis else _SOLVE_TOLERANCE
        goal, residual, direction = tolerance**2 * squares, rhs, rhs
        self._basis: list[np.ndarray] = []
        self._steps: list[tuple[np.ndarray, np.ndarray]] = []
        while (is_active := squares > goal).any() or not self._steps:
            if len(self._steps) == max_steps:
                raise SlowConvergenceError(f"A solve did not converge in {max_steps} steps.")
            image = product(direction)
            curvatures = np.einsum("ij,ij->j", direction, image)
            is_convex = curvatures > rank_tolerance(rhs) * squares
            curvatures = np.where(is_convex, curvatures, np.nan)
            rates = np.where(is_active, curvatures / or_one(squares), 1)  # 1 / CG's step length.
            if keep_basis:
                self._basis.append((residual * (is_active / or_one(np.sqrt(squares)))).T.copy())
            self.solution += direction * (is_active / rates)
            residual = residual - image * (is_active / rates)
            before, squares = squares, np.einsum("ij,ij->j", residual, residual)
            ratios = (squares > goal) * squares / or_one(before)
            direction = residual + direction * ratios
            self._steps.append((rates, ratios))

    def applied(self, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return f(M) V, where `function` applies f to an array of eigenvalues."""
        values, axes, parts = self._spectrum
        return self._combined(axes @ (function(values) * parts)[..., None])[..., 0].T

    def logarithms(self) -> np.ndarray:
        """Return vᵀ log(M) v for each column v, by Lanczos quadrature."""
        values, _, parts = self._spectrum
        return np.sum(parts**2 * np.log(values), 1)

    def logarithm_roots(self) -> np.ndarray:
        """Return, for each v, a matrix A such that vᵀ log(M) v changes by trace(Aᵀ dM A).

        By Daleckii and Krein's formula the derivative holds the divided differences of log. Their
        matrix is positive definite and of low numerical rank, so each v needs only a few columns.
        """
        values, axes, parts = self._spectrum
        if np.isnan(values).any():
            return np.nan * self.solution.T[..., None]
        gaps = values[..., None] / values[:, None] - 1
        quotients = np.where(gaps == 0, 1, np.log1p(gaps) / or_one(gaps)) / values[:, None]
        weights, vectors = np.linalg.eigh(parts[..., None] * quotients * parts[:, None])
        rank = np.sum(weights > _FUNCTION_TOLERANCE * weights[:, -1:], 1).max(initial=1)
        roots = vectors[..., -rank:] * np.sqrt(abs(weights[:, None, -rank:]))
        return self._combined(axes @ roots)

    @cached_property
    def _spectrum(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Diagonalise each column's tridiagonal Lanczos matrix, which the CG coefficients give.

        Return its eigenvalues (the Ritz values), its eigenvectors, and v's components along those.
        """
        rates, ratios = np.transpose(self._steps, (1, 2, 0))
        index = np.arange(len(self._steps))
        lower = np.zeros((*rates.shape, len(index)))
        lower[:, index, index] = rates
        lower[:, index[1:], index[1:]] += (rates * ratios)[:, :-1]
        lower[:, index[1:], index[:-1]] = -(rates * np.sqrt(ratios))[:, :-1]
        values, axes = np.linalg.eigh(np.nan_to_num(lower))
        is_definite = np.isfinite(lower).all() and (values > rank_tolerance(values)).all()
        return values if is_definite else np.nan * values, axes, axes[:, 0] * self.lengths[:, None]

    def _combined(self, weights: np.ndarray) -> np.ndarray:
        """Combine each column's Lanczos vectors, with weights of shape (columns, steps, sums)."""
        return np.stack(self._basis, 1).mT @ weights
