"""Maximum likelihood with a sparse metric, for models in which each row reads few parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jax import Array

from dualflat.data.rows import Table
from dualflat.data.stream import Stream
from dualflat.fitting.bounds import Bounded, Limits
from dualflat.fitting.conclusion import Endpoint, Statistics
from dualflat.fitting.covariance import Covariance, Source
from dualflat.fitting.estimator import Estimator, FitProblem, SampleSpaceEstimator, Settings
from dualflat.fitting.sparse.errors import inverse_product, sparse_sandwich
from dualflat.fitting.sparse.rows import SparseRows
from dualflat.fitting.terms import Penalty, RowSum
from dualflat.metrics import Inverse, Solve
from dualflat.numerics.control import is_concrete, is_tracing
from dualflat.numerics.errors import MAX_DENSE_ENTRIES
from dualflat.numerics.threads import serial_numpy
from dualflat.solve.methods.levenberg_marquardt.method import LevenbergMarquardt
from dualflat.solve.objective import Expansion, Objective
from dualflat.staging.slots import find_slots
from dualflat.staging.tracing import Staged

_ALWAYS_DENSE = 256
"""Up to this many parameters the dense solve is as quick, and more accurate."""
_SPARSE_SHARE = 1 / 8
"""The largest share of the parameters that a row may read. Past it, the matrix is nearly dense."""


def fits_on_host(table: Table | Stream) -> bool:
    """Return whether the rows are float64 and in memory on one device, as a sparse fit needs."""
    return not table.is_streamed and table.split is None and table.dtype == np.float64


def sparse_rows(
    model: Staged, start: Array, rows: RowSum, *penalties: Penalty
) -> SparseRows | None:
    """Return the rows in sparse form, or `None` if the dense solver should take them.

    Each row must read few of the parameters, and no prior may couple those.
    """
    is_readable = is_concrete((rows, start, penalties)) and not is_tracing()
    if start.size <= _ALWAYS_DENSE or not (is_readable and fits_on_host(rows.table)):
        return None
    slots = find_slots(model, start.size, rows.table.x, len(rows.table))
    length, width = slots.looked_up.shape
    if len(slots.shared) + width > _SPARSE_SHARE * start.size:
        return None
    entries = max(length * width**2, start.size * len(slots.shared))
    if entries <= MAX_DENSE_ENTRIES and all(penalty.is_separable(start) for penalty in penalties):
        return SparseRows(rows, slots)
    return None


@dataclass(frozen=True, eq=False)
class SparseEstimator(Objective):
    """An estimator that takes sparse matrices from `rows`, and all else from the dense `whole`."""

    whole: Estimator
    rows: SparseRows

    route = "sparse"
    dtype = np.dtype(float)

    @classmethod
    def of(cls, estimator: Estimator, rows: SparseRows, *more: Any) -> Self:
        """Build it from a dense estimator. `more` has the further fields of a subclass."""
        # A `SampleSpaceEstimator` takes only the diagonal of a penalty's Hessian, as we need.
        whole = SampleSpaceEstimator((rows.whole, *estimator.terms[1:]), estimator.dtype)
        return cls(whole, rows, *more)

    @property
    def terms(self) -> tuple[Any, ...]:
        return self.whole.terms

    @property
    def information(self) -> Source:
        return self.whole.information

    @property
    def observations(self) -> tuple[int, Any]:
        return self.whole.observations

    @property
    def is_maximum_likelihood(self) -> bool:
        return self.whole.is_maximum_likelihood

    def analysed(self, _problem: FitProblem) -> Self:
        return self

    def with_rows(self, rows: RowSum) -> "SparseEstimator":
        """Return the same estimator for other responses."""
        return SparseEstimator.of(self.whole, SparseRows(rows, self.rows.slots))

    @serial_numpy()
    def minimise(self, start: Array, limits: Limits | None, settings: Settings) -> Endpoint:
        objective, z = (self, start) if limits is None else Bounded.of(self, limits, start)
        method = LevenbergMarquardt(
            objective, geodesic=settings.geodesic, robust=True, has_fallback=False
        )
        run, inverse = settings.solve(method, z)
        ending = Endpoint.of(objective, run, inverse)
        certified = None if inverse is None else ending
        return ending._replace(product=inverse_product(ending), certified=certified)

    def sandwich(self, ending: Endpoint, clusters: Array | None) -> Covariance:
        return sparse_sandwich(ending, clusters)

    def statistics(self, point: Any, loss: Any, inverse: Inverse) -> Statistics:
        return self.whole.statistics(point, loss, inverse)

    def loss(self, point: Any) -> Any:
        return self.whole.loss(point)

    def gradient(self, point: Array) -> Array:
        return self.whole.gradient(point)

    def slope(self, point: Array, v: Array) -> Array:
        return self.whole.slope(point, v)

    def connection(self, point: Array, v: Array) -> Array:
        return self.whole.connection(point, v)

    def sharpness(self, point: Array, offset: Array) -> Array:
        return self.whole.sharpness(point, offset)

    def sensitivity(self, point: Array) -> Array:
        return self.whole.sensitivity(point)

    def expand(self, point: Any, *, robust: bool) -> Expansion:
        if self.information == "observed":  # The Hessian serves wherever it is positive definite.
            expansion = self._second_order(point)
            solve = expansion.metric.factorize(expansion.metric.norms())(0.0)
            if np.isfinite(solve(expansion.gradient)).all():
                return expansion
        return self._penalised(point, self.rows.metric(point), abs)

    def sparse_hessian(self, point: Any) -> Any:
        return self._second_order(point).metric

    def newton_solver(self, point: Array, units: Array, shift: Array) -> Solve:
        return self.sparse_hessian(point).scaled(units).plus_diagonal(shift).factorize(units)(0.0)

    def hessian(self, point: Any, frame: Any) -> Any:
        return frame.T @ self.sparse_hessian(point).accurate_product(frame)

    def _second_order(self, point: Any) -> Expansion:
        return self._penalised(point, self.rows.hessian(point, np.ones(point.size, bool)), np.array)

    def _penalised(self, point: Any, expansion: Any, transform: Callable[[Any], Any]) -> Expansion:
        """Add the prior's penalty. `transform` is applied to its diagonal Hessian."""
        if len(self.terms) == 1:
            return expansion
        loss, gradient, curvature = self.whole.penalty(point)
        return expansion._replace(
            loss=expansion.loss + loss,
            gradient=expansion.gradient + gradient,
            metric=expansion.metric.plus_diagonal(transform(curvature)),
            magnitude=expansion.magnitude + abs(loss),
        )
