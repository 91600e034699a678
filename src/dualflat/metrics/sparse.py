"""A metric that is sparse but for a few columns. It lives on the host, and cannot be traced."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import equinox as eqx
import numpy as np
import scipy

from dualflat.metrics.base import MAX_FRAME_DIMENSION, Inverse, Metric, Solve
from dualflat.metrics.sparsity import Sparsity
from dualflat.numerics.elimination import DenseFactor, DirectFactor
from dualflat.numerics.errors import MAX_DENSE_ENTRIES, ConvergenceError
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
_MAX_ITERATIONS = 5000
_LEAST_EIGENVALUE = 1e-5
"""Below this, the squared shared columns leave fewer than eleven digits of their Schur complement,
and it is computed again from the rows. That costs one more pass over the data."""


class SparseMetric(Metric):
    """G = S + C Eᵀ + E Cᵀ. S has the `values`, C the `columns`, and E picks the shared ones."""

    sparsity: Sparsity = eqx.field(static=True)
    values: Any
    columns: Any
    unsquared: Callable[[np.ndarray], np.ndarray] | None = eqx.field(static=True, default=None)
    """G V as Jᵀ(J V), for the Jacobian J of the rows. It keeps the digits that the entries of
    G = JᵀJ have lost along nearly dependent columns, such as a year and its square."""

    def mv(self, v: Any) -> Any:
        product = self.product(v)
        has_cancelled = abs(v @ product) < rounding_tolerance(product) * (v**2 @ self.diagonal())
        return self.accurate_product(v[:, None])[:, 0] if has_cancelled else product

    def product(self, columns: Any) -> Any:
        """G times a vector or a matrix, from the stored entries."""
        shared = self.sparsity.shared
        product = self.sparsity.matrix(self.values) @ columns + self.columns @ columns[shared]
        product[shared] += self.columns.T @ columns
        return product

    def accurate_product(self, columns: np.ndarray) -> np.ndarray:
        """G times a matrix, from the rows if they are at hand."""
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
        """diag(factors) G diag(factors)."""
        where = self.sparsity
        values = self.values * factors[where.rows] * factors[where.columns]
        columns = self.columns * factors[:, None] * factors[where.shared]

        def unsquared(v: np.ndarray) -> np.ndarray:
            return factors[:, None] * self.accurate_product(factors[:, None] * v)

        return SparseMetric(where, values, columns, unsquared)

    def plus_diagonal(self, diagonal: Any) -> "SparseMetric":
        values = self.values.copy()
        values[: self.sparsity.size] += diagonal

        def unsquared(v: np.ndarray) -> np.ndarray:
            return self.accurate_product(v) + np.reshape(diagonal, (-1, 1)) * v

        return SparseMetric(self.sparsity, values, self.columns, unsquared)

    def factor(
        self, plan: Plan | None = None, like: "Factorisation | None" = None
    ) -> "Factorisation":
        """Return the factorisation, which is a direct one unless the plan says otherwise.

        The work of `like` is reused if its matrix is this one but for the scale of each unknown.
        """
        return Factorisation(self, plan or self.sparsity.elimination, like)

    def solver(self) -> "Factorisation | Iteration":
        """For exact standard errors, if a factorisation can fit."""
        return (
            self.factor() if self.sparsity.dense_entries <= MAX_DENSE_ENTRIES else Iteration(self)
        )

    def solve(self, v: Any, *, damping: Any = 0.0) -> Any:
        return self.plus_diagonal(damping).solver().solve(v)

    def log_det(self, *, damping: Any = 0.0) -> Any:
        factor = self.plus_diagonal(damping).factor()
        return factor.log_det if factor.is_definite else -np.inf

    def factorize(self, scale: Any) -> Callable[[Any], Solve]:
        """The solutions are NaN if the damped matrix is indefinite."""

        def with_damping(damping: Any) -> Solve:
            if self.sparsity.dense_entries <= MAX_FRAME_DIMENSION**2:
                return self.plus_diagonal(damping * scale**2).factor().step
            # The ridge keeps a singular matrix's solutions short.
            ridge = 16 * self.sparsity.size**0.5 * epsilon(scale) * abs(self.diagonal())
            return Iteration(self.plus_diagonal(ridge + damping * scale**2)).step

        return with_damping

    def invert(self) -> Inverse:
        solver = self.solver()
        return Inverse(solver.variances(), None, *solver.null_space())


def unit_vectors(size: int, indices: np.ndarray) -> np.ndarray:
    vectors = np.zeros((size, len(indices)))
    vectors[indices, np.arange(len(indices))] = 1
    return vectors


class Factorisation:
    """Cholesky's factorisation, with the shared columns last, by Schur's complement.

    It inverts G on the pivots that it keeps. Shared columns that are nearly dependent, on each
    other or on the rest, are first made orthonormal and then multiplied out again, as in
    CholeskyQR2. So they lose only as many digits as a QR factorisation of the Jacobian would.
    """

    def __init__(self, metric: SparseMetric, plan: Plan, like: "Factorisation | None"):
        self.sparsity, self.scale = metric.sparsity, or_one(np.sqrt(abs(metric.diagonal())))
        self.unit, shared = metric.scaled(1 / self.scale), self.sparsity.shared
        self._interior, self._places, _ = self.sparsity.interior
        self._values: np.ndarray = self.unit.values[self._places]
        self._first: DirectFactor | ProbedFactor
        if (
            like
            and (
                abs(self._values - like._values) <= 4 * epsilon(self.scale) * abs(self._values)
            ).all()
        ):
            self._values, self._first = like._values, like._first
        else:
            self._first = plan.factor(self._values)
        self._frame, self._log_stretch = unit_vectors(self.sparsity.size, shared), 0.0
        """A basis of the directions that are orthogonal in G to all that are not shared."""
        schur = np.zeros((0, 0))
        if len(shared):
            self._frame[self._interior] = -self._first.solve(self.unit.at(shared)[self._interior])
            schur = self._frame.T @ self.unit.product(self._frame)
        self._last = DenseFactor((schur + schur.T) / 2)
        if np.isfinite(schur).all() and (self._last.pivots < _LEAST_EIGENVALUE).any():
            self._orthonormalise(schur)
        self.pivots = np.empty(self.sparsity.size)
        self.pivots[self._interior], self.pivots[shared] = self._first.pivots, self._last.pivots

    def _orthonormalise(self, schur: np.ndarray) -> None:
        """Factor the shared block again, in the basis in which `schur` is the identity."""
        values, axes = np.linalg.eigh(schur)
        # With this floor, a pivot counts as 0 where a singular value of the Jacobian would.
        lengths = np.sqrt(np.maximum(abs(values), rank_tolerance(values)))
        self._frame, self._log_stretch = self._frame @ (axes / lengths), np.log(lengths).sum()
        border = self.unit.accurate_product(self._frame)
        correction = self._first.solve(border[self._interior])
        schur = self._frame.T @ border - border[self._interior].T @ correction
        self._frame[self._interior] -= correction
        self._last = DenseFactor((schur + schur.T) / 2)

    @property
    def is_definite(self) -> bool:
        return bool((self.pivots > 0).all())

    @property
    def log_pivots(self) -> float:
        """The part of `log_det` that needs no probes. A direct factorisation has no other."""
        kept = self.pivots > 0
        return np.sum(np.log(self.pivots[kept] * self.scale[kept] ** 2)) + 2 * self._log_stretch

    @property
    def log_det(self) -> float:
        return self.log_pivots + self._first.remainders.mean()

    @property
    def log_det_deviations(self) -> np.ndarray:
        """For each batch of probes, how far its own estimate lies from `log_det`."""
        return self._first.remainders - self._first.remainders.mean()

    def variance_error(self) -> float:
        """The typical relative Monte Carlo error of the `variances`."""
        return self._first.diagonal_error()

    def whiten(self, v: np.ndarray) -> np.ndarray:
        """L⁻¹ v, for a matrix of columns and G = L Lᵀ."""
        z = v / self.scale[:, None]
        z[self.sparsity.shared] = self._last.whiten(self._frame.T @ z)
        z[self._interior] = self._first.whiten(z[self._interior])
        return z

    def colour(self, z: np.ndarray) -> np.ndarray:
        """L⁻ᵀ z: columns whose covariance is G⁻¹, from standard normal ones."""
        v = self._frame @ self._last.colour(z[self.sparsity.shared])
        v[self._interior] += self._first.colour(z[self._interior])
        return v / self.scale[:, None]

    def solve(self, v: Any) -> Any:
        z = v.reshape(len(v), -1) / self.scale[:, None]
        solution = self._frame @ self._last.colour(self._last.whiten(self._frame.T @ z))
        solution[self._interior] += self._first.solve(z[self._interior])
        return (solution / self.scale[:, None]).reshape(v.shape)

    def step(self, v: Any) -> Any:
        return self.solve(v) if (self.pivots >= 0).all() else np.nan * v

    @cached_property
    def inverse_parts(self) -> tuple[np.ndarray, np.ndarray]:
        """G⁻¹ = A⁻¹ + F Fᵀ, where A is the block that is not shared.

        They are A⁻¹ at the places of the entries, and F, which has a column for each shared one.
        """
        where, scale = self.sparsity, self.scale
        values = np.zeros(len(where.rows))
        values[self._places] = self._first.inverse()
        frame = self._frame @ self._last.colour(np.eye(len(where.shared))) / scale[:, None]
        return values / (scale[where.rows] * scale[where.columns]), frame

    def selected_inverse(self) -> np.ndarray:
        """G⁻¹ at the places of the entries."""
        where, (values, frame) = self.sparsity, self.inverse_parts
        return sum((axis[where.rows] * axis[where.columns] for axis in frame.T), values)

    def variances(self) -> Any:
        values, frame = self.inverse_parts
        return values[: self.sparsity.size] + np.sum(frame**2, 1)

    def null_space(self) -> tuple[Any, Any]:
        """The rank, and which coordinates take part in a direction of no length."""
        rank, scale = np.int32(np.sum(self.pivots > 0)), self.scale[:, None]
        if rank == len(scale):
            return rank, np.zeros(rank, bool)
        lost = generic(scale.shape, scale.dtype)
        for _ in range(2):  # The second projection removes what weak columns leak into the first.
            lost = lost - scale * self.solve(scale * self.unit.accurate_product(lost))
        return rank, abs(lost[:, 0]) > acceptance_tolerance(lost)


class Iteration:
    """Conjugate gradients, for a matrix whose factors would fill in."""

    def __init__(self, metric: SparseMetric):
        self.sparsity, self.scale = metric.sparsity, or_one(np.sqrt(abs(metric.diagonal())))
        self.unit = metric.scaled(1 / self.scale)

    def solve(self, v: Any) -> Any:
        columns = v.reshape(len(v), -1).T
        if np.isnan(solutions := np.array([*map(self.step, columns)])).any():
            raise ConvergenceError(
                "The metric is too large to factor, and too badly conditioned for conjugate "
                "gradients. Centre the covariates, and drop any that are dependent."
            )
        return solutions.T.reshape(v.shape)

    def step(self, v: Any) -> Any:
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
        """Each costs a solve, so only the shared ones are found. The rest are NaN."""
        size, shared = self.sparsity.size, self.sparsity.shared
        variances, shared = np.full(size, np.nan), shared[~self._null_space[1][shared]]
        if len(shared):
            variances[shared] = self.solve(unit_vectors(size, shared))[shared].diagonal()
        return variances

    def null_space(self) -> tuple[Any, Any]:
        """The rank is too high if more directions than a few probes can tell have no length."""
        return self._null_space

    @cached_property
    def _null_space(self) -> tuple[Any, np.ndarray]:
        is_inert, scale = self.unit.diagonal() == 0, self.scale[:, None]
        probes = generic((len(scale), _PROBES), scale.dtype) * ~is_inert[:, None]
        lost = probes - scale * self.solve(scale * self.unit.product(probes))
        tolerance = acceptance_tolerance(lost) ** 0.5
        missing = is_inert.sum() + np.linalg.matrix_rank(lost, tolerance * 100)
        return np.int32(len(scale) - missing), is_inert | (abs(lost).max(1) > tolerance / 10)
