"""A metric that is sparse but for a few dense columns, as in a regression with many levels.

Each row of the data reads a few *shared* parameters, such as slopes, and looks up a few of many
others, such as its group's intercept. So the metric has an arrow shape: a sparse *interior* block,
and dense rows and columns for the shared parameters. It lives on NumPy, and cannot be traced.

`Factorisation` solves it by sparse Cholesky, and `IterativeSolver` by conjugate gradients.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import equinox as eqx
import numpy as np
import scipy

from dualflat.metrics.base import MAX_FRAME_DIMENSION, Inverse, Metric, Solve
from dualflat.metrics.sparsity import Sparsity
from dualflat.numerics.elimination import DenseFactor, DirectFactor
from dualflat.numerics.errors import MAX_DENSE_ENTRIES, ConvergenceError, check_size
from dualflat.numerics.linalg import epsilon, generic, or_one
from dualflat.numerics.plans import Plan
from dualflat.numerics.probing import ProbedFactor
from dualflat.numerics.tolerances import (
    acceptance_tolerance,
    rank_tolerance,
    rounding_tolerance,
    solve_tolerance,
)

_PROBES = 8
"""The search for a null space starts with this many random vectors. Each costs one solve."""
_MAX_ITERATIONS = 5000
_LEAST_EIGENVALUE = 1e-5
"""A smaller pivot of the shared block has fewer than eleven digits, as G = JᵀJ for a Jacobian J.

That block is then computed again from the rows, which costs one more pass over the data.
"""


class SparseMetric(Metric):
    """A sparse metric with dense shared columns, G = S + C Eᵀ + E Cᵀ.

    E holds the unit vectors of the shared parameters.

    Attributes:
        sparsity: The pattern of S, and the indices of the shared parameters.
        values: The entries of S, in the order of that pattern.
        columns: The dense matrix C, of shape (parameters, shared parameters).
        unsquared: If given, it computes G V as Jᵀ(J V) from the rows' Jacobian J. That keeps the
            digits which G = JᵀJ has lost along nearly dependent columns, such as a year and its
            square.
    """

    sparsity: Sparsity = eqx.field(static=True)
    values: Any
    columns: Any
    unsquared: Callable[[np.ndarray], np.ndarray] | None = eqx.field(static=True, default=None)

    def mv(self, v: Any) -> Any:
        """Return G v: from the stored entries, or from the rows if those entries have cancelled."""
        product = self.product(v)
        has_cancelled = abs(v @ product) < rounding_tolerance(product) * (v**2 @ self.diagonal())
        return self.accurate_product(v[:, None])[:, 0] if has_cancelled else product

    def product(self, columns: Any) -> Any:
        """Multiply a vector or a matrix by G, from the stored entries."""
        shared = self.sparsity.shared
        product = self.sparsity.matrix(self.values) @ columns + self.columns @ columns[shared]
        product[shared] += self.columns.T @ columns
        return product

    def accurate_product(self, columns: np.ndarray) -> np.ndarray:
        """Multiply a matrix by G, through `unsquared` if there is one."""
        return (self.unsquared or self.product)(columns)

    def diagonal(self) -> Any:
        diagonal, shared = self.values[: self.sparsity.size].copy(), self.sparsity.shared
        diagonal[shared] += 2 * self.columns[shared].diagonal()
        return diagonal

    def at(self, indices: np.ndarray) -> np.ndarray:
        """Return the columns of G at these indices."""
        return self.product(unit_vectors(self.sparsity.size, indices))

    def restricted(self, is_kept: Any) -> "SparseMetric":
        return self.scaled(is_kept)

    def scaled(self, factors: Any) -> "SparseMetric":
        """Return diag(factors) G diag(factors)."""
        pattern = self.sparsity
        values = self.values * factors[pattern.rows] * factors[pattern.columns]
        columns = self.columns * factors[:, None] * factors[pattern.shared]

        def unsquared(v: np.ndarray) -> np.ndarray:
            return factors[:, None] * self.accurate_product(factors[:, None] * v)

        return SparseMetric(pattern, values, columns, unsquared)

    def plus_diagonal(self, diagonal: Any) -> "SparseMetric":
        """Return G + diag(diagonal), for a vector or a number."""
        values = self.values.copy()
        values[: self.sparsity.size] += diagonal

        def unsquared(v: np.ndarray) -> np.ndarray:
            return self.accurate_product(v) + np.reshape(diagonal, (-1, 1)) * v

        return SparseMetric(self.sparsity, values, self.columns, unsquared)

    def factor(
        self, plan: Plan | None = None, like: "Factorisation | None" = None
    ) -> "Factorisation":
        """Factor G by a `plan`, the symbolic analysis of its pattern, by default an exact one.

        An earlier factorisation, `like`, is reused if its interior block differs only in scaling.
        """
        return Factorisation(self, plan or self.sparsity.elimination, like)

    def solver(self) -> "Factorisation | IterativeSolver":
        """Return the direct factorisation if it fits in memory, and else conjugate gradients."""
        fits_in_memory = self.sparsity.dense_entries <= MAX_DENSE_ENTRIES
        return self.factor() if fits_in_memory else IterativeSolver(self)

    def solve(self, v: Any, *, damping: Any = 0.0) -> Any:
        return self.plus_diagonal(damping).solver().solve(v)

    def log_det(self, *, damping: Any = 0.0) -> Any:
        factor = self.plus_diagonal(damping).factor()
        return factor.log_det if factor.is_definite else -np.inf

    def factorize(self, scale: Any) -> Callable[[Any], Solve]:
        """Prepare damped solves, whose solutions are NaN if the damped matrix is indefinite."""

        def with_damping(damping: Any) -> Solve:
            if self.sparsity.dense_entries <= MAX_FRAME_DIMENSION**2:
                return self.plus_diagonal(damping * scale**2).factor().step
            # The ridge keeps a singular matrix's solutions short.
            ridge = 16 * self.sparsity.size**0.5 * epsilon(scale) * abs(self.diagonal())
            return IterativeSolver(self.plus_diagonal(ridge + damping * scale**2)).step

        return with_damping

    def invert(self) -> Inverse:
        solver = self.solver()
        return Inverse(solver.variances(), None, *solver.null_space())


def unit_vectors(size: int, indices: np.ndarray) -> np.ndarray:
    """Return the columns of the identity matrix of this size at these indices."""
    vectors = np.zeros((size, len(indices)))
    vectors[indices, np.arange(len(indices))] = 1
    return vectors


class Factorisation:
    """The Cholesky factorisation G = L Lᵀ: first the sparse interior, then its Schur complement.

    It inverts G on the unknowns whose pivots are positive. `unit` is G / (scale scaleᵀ), whose
    diagonal is 1. Shared columns that are nearly dependent, on each other or on the interior, are
    made orthonormal and their block is recomputed, as in CholeskyQR2. So they lose only as many
    digits as a QR factorisation of the Jacobian would.
    """

    def __init__(self, metric: SparseMetric, plan: Plan, like: "Factorisation | None"):
        self.sparsity, self.scale = metric.sparsity, or_one(np.sqrt(abs(metric.diagonal())))
        self.unit, shared = metric.scaled(1 / self.scale), self.sparsity.shared
        self._interior, self._places, _ = self.sparsity.interior
        self._values: np.ndarray = self.unit.values[self._places]
        self._interior_factor: DirectFactor | ProbedFactor
        rounding = 4 * epsilon(self.scale) * abs(self._values)
        if like and (abs(self._values - like._values) <= rounding).all():
            self._values, self._interior_factor = like._values, like._interior_factor
        else:
            self._interior_factor = plan.factor(self._values)
        self._frame, self._log_stretch = unit_vectors(self.sparsity.size, shared), 0.0
        """`_frame` spans the directions that are orthogonal, in G, to all interior coordinates.

        `_log_stretch` is the log-determinant of any later change of that basis.
        """
        schur = np.zeros((0, 0))
        if len(shared):
            coupling = self.unit.at(shared)[self._interior]
            self._frame[self._interior] = -self._interior_factor.solve(coupling)
            schur = self._frame.T @ self.unit.product(self._frame)
        self._shared_factor = DenseFactor((schur + schur.T) / 2)
        if np.isfinite(schur).all() and (self._shared_factor.pivots < _LEAST_EIGENVALUE).any():
            self._orthonormalise(schur)
        self.pivots = np.empty(self.sparsity.size)
        self.pivots[self._interior] = self._interior_factor.pivots
        self.pivots[shared] = self._shared_factor.pivots

    def _orthonormalise(self, schur: np.ndarray) -> None:
        """Factor the shared block again, in the basis in which `schur` is the identity."""
        values, axes = np.linalg.eigh(schur)
        # With this floor, a pivot counts as 0 where a singular value of the Jacobian would.
        lengths = np.sqrt(np.maximum(abs(values), rank_tolerance(values)))
        self._frame, self._log_stretch = self._frame @ (axes / lengths), np.log(lengths).sum()
        border = self.unit.accurate_product(self._frame)
        correction = self._interior_factor.solve(border[self._interior])
        schur = self._frame.T @ border - border[self._interior].T @ correction
        self._frame[self._interior] -= correction
        self._shared_factor = DenseFactor((schur + schur.T) / 2)

    @property
    def is_definite(self) -> bool:
        """Return whether all pivots are positive."""
        return bool((self.pivots > 0).all())

    @property
    def log_pivots(self) -> float:
        """Return `log_det` without the term that an inexact factor estimates by Monte Carlo."""
        kept = self.pivots > 0
        return np.sum(np.log(self.pivots[kept] * self.scale[kept] ** 2)) + 2 * self._log_stretch

    @property
    def log_det(self) -> float:
        """Return the log-determinant, over the unknowns with positive pivots."""
        return self.log_pivots + self._interior_factor.remainders.mean()

    @property
    def log_det_deviations(self) -> np.ndarray:
        """Return each independent Monte Carlo estimate of the log-determinant, minus their mean."""
        return self._interior_factor.remainders - self._interior_factor.remainders.mean()

    def variance_error(self) -> float:
        """Return the typical relative Monte Carlo error of the `variances`."""
        return self._interior_factor.diagonal_error()

    def whiten(self, v: np.ndarray) -> np.ndarray:
        """Return L⁻¹ v, for a matrix of columns."""
        z = v / self.scale[:, None]
        z[self.sparsity.shared] = self._shared_factor.whiten(self._frame.T @ z)
        z[self._interior] = self._interior_factor.whiten(z[self._interior])
        return z

    def colour(self, z: np.ndarray) -> np.ndarray:
        """Return L⁻ᵀ z, which turns standard normal columns into ones with covariance G⁻¹."""
        v = self._frame @ self._shared_factor.colour(z[self.sparsity.shared])
        v[self._interior] += self._interior_factor.colour(z[self._interior])
        return v / self.scale[:, None]

    def solve(self, v: Any) -> Any:
        """Return G⁻¹ v for a vector or a matrix, with 0 for the unknowns that were dropped."""
        z = v.reshape(len(v), -1) / self.scale[:, None]
        whitened = self._shared_factor.whiten(self._frame.T @ z)
        solution = self._frame @ self._shared_factor.colour(whitened)
        solution[self._interior] += self._interior_factor.solve(z[self._interior])
        return (solution / self.scale[:, None]).reshape(v.shape)

    def step(self, v: Any) -> Any:
        """Return G⁻¹ v, or NaN if G is indefinite, so that an optimizer rejects the step."""
        return self.solve(v) if (self.pivots >= 0).all() else np.nan * v

    @cached_property
    def inverse_parts(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the two parts of G⁻¹ = A⁻¹ + F Fᵀ, where A is the interior block.

        They are the entries of A⁻¹ on the sparsity pattern, and F, with a column per shared
        parameter.
        """
        pattern, scale = self.sparsity, self.scale
        values = np.zeros(len(pattern.rows))
        values[self._places] = self._interior_factor.inverse()
        root = self._shared_factor.colour(np.eye(len(pattern.shared)))
        frame = self._frame @ root / scale[:, None]
        return values / (scale[pattern.rows] * scale[pattern.columns]), frame

    def selected_inverse(self) -> np.ndarray:
        """Return the entries of G⁻¹ on the sparsity pattern."""
        pattern, (values, frame) = self.sparsity, self.inverse_parts
        return sum((axis[pattern.rows] * axis[pattern.columns] for axis in frame.T), values)

    def variances(self) -> Any:
        """Return the diagonal of G⁻¹."""
        values, frame = self.inverse_parts
        return values[: self.sparsity.size] + np.sum(frame**2, 1)

    def null_space(self) -> tuple[Any, Any]:
        """Return the rank, and which coordinates take part in the null space.

        Those are the nonzeros of a random vector, after its projection onto the null space.
        """
        rank, scale = np.int32(np.sum(self.pivots > 0)), self.scale[:, None]
        if rank == len(scale):
            return rank, np.zeros(rank, bool)
        projected = generic(scale.shape, scale.dtype)
        for _ in range(2):  # The second projection removes what weak columns leak into the first.
            in_range = scale * self.solve(scale * self.unit.accurate_product(projected))
            projected = projected - in_range
        return rank, abs(projected[:, 0]) > acceptance_tolerance(projected)


class IterativeSolver:
    """Conjugate gradients with a diagonal preconditioner, for a metric too large to factor."""

    def __init__(self, metric: SparseMetric):
        self.sparsity, self.scale = metric.sparsity, or_one(np.sqrt(abs(metric.diagonal())))
        self.unit = metric.scaled(1 / self.scale)

    def solve(self, v: Any) -> Any:
        """Return G⁻¹ v for a vector or a matrix, or raise `ConvergenceError`."""
        columns = v.reshape(len(v), -1).T
        if np.isnan(solutions := np.array([*map(self.step, columns)])).any():
            raise ConvergenceError(
                "The metric is too large to factor, and too badly conditioned for conjugate "
                "gradients. Centre the covariates, and drop any that are dependent."
            )
        return solutions.T.reshape(v.shape)

    def step(self, v: Any) -> Any:
        """Return G⁻¹ v for one vector, or NaN if the iteration does not converge."""
        size, shared, columns = len(v), self.sparsity.shared, self.unit.columns
        matrix = self.sparsity.matrix(self.unit.values)

        def product(v: np.ndarray) -> np.ndarray:
            result = matrix @ v + columns @ v[shared]
            result[shared] += v @ columns
            return result

        operator = scipy.sparse.linalg.LinearOperator((size, size), product, dtype=float)
        solution, status = scipy.sparse.linalg.cg(
            operator, v / self.scale, rtol=solve_tolerance(v), maxiter=_MAX_ITERATIONS
        )
        return solution / self.scale * (np.nan if status else 1)

    def variances(self) -> Any:
        """Return the shared part of the diagonal of G⁻¹. Each costs a solve, so the rest is NaN."""
        size, shared = self.sparsity.size, self.sparsity.shared
        variances, shared = np.full(size, np.nan), shared[~self._null_space[1][shared]]
        if len(shared):
            variances[shared] = self.solve(unit_vectors(size, shared))[shared].diagonal()
        return variances

    def null_space(self) -> tuple[Any, Any]:
        """Return the rank, and which coordinates take part in the null space."""
        return self._null_space

    @cached_property
    def _null_space(self) -> tuple[Any, np.ndarray]:
        """Project random vectors onto the null space, and count the dimensions that they span.

        k vectors can show at most k dimensions, so they are doubled until half of them are spare.
        """
        is_zero, scale = self.unit.diagonal() == 0, self.scale[:, None]
        tolerance = acceptance_tolerance(scale) ** 0.5
        projected, nullity, count = np.zeros((len(scale), 0)), 0, _PROBES
        while not projected.size or 2 * nullity > projected.shape[1]:
            remedy = "Drop the redundant parameters, or give them a prior."
            check_size(len(scale), count, "The search for the metric's null space", remedy)
            probes = generic((count, len(scale)), scale.dtype)[projected.shape[1] :].T
            probes = probes * ~is_zero[:, None]
            in_range = scale * self.solve(scale * self.unit.product(probes))
            projected = np.hstack([projected, probes - in_range])
            nullity, count = np.linalg.matrix_rank(projected, tolerance * 100), 2 * count
        is_unidentified = is_zero | (abs(projected).max(1) > tolerance / 10)
        return np.int32(len(scale) - is_zero.sum() - nullity), is_unidentified
