"""The terms of a fit's objective: a sum over the rows of the data, and a penalty.

A *root* of a metric G is a matrix A with G = AᵀA, and its rows are called *samples*. A *frame* is a
matrix whose columns are a basis of the parameters. A metric's `form` is the "matrix" G, any "root",
or the root that has all its "rows".
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from dualflat.data.dataset import Dataset
from dualflat.data.reader import Example
from dualflat.data.row_functions import check_indices, nan_weights_for_bad_indices
from dualflat.data.rows import Rows, padding_multiple
from dualflat.execution import costs
from dualflat.execution.policy import lazy_jit
from dualflat.fitting.covariance import Source
from dualflat.fitting.observations import Observation, Observed
from dualflat.metrics import DenseMetric, DiagonalMetric, Metric, RootMetric
from dualflat.numerics.arrays import on_host, to_jax
from dualflat.numerics.derivatives import directional, jacobian
from dualflat.numerics.errors import check_count
from dualflat.numerics.linalg import (
    finite_part,
    generic,
    inverse_cholesky,
    matmul,
    namespace,
    or_one,
    signed_root,
)
from dualflat.numerics.matrices import symmetric
from dualflat.numerics.sharding import Merge
from dualflat.numerics.tolerances import acceptance_tolerance, rank_tolerance, rounding_tolerance
from dualflat.solve.objective import Expansion, Form, Term
from dualflat.staging.tracing import Staged

T = TypeVar("T")

_CHUNK_ENTRIES = 2**15
"""The entries of the Jacobian in one chunk of rows. More would leave the processor's cache, and
fewer would spend the time on the loop."""
_GRAM_ENTRIES = 2**17
"""The same for a chunk that is multiplied by itself, which gains more from size than from the
cache."""
STRIDE = 13
"""A warm start fits one row in this many. A larger stride is cheaper, and ends further from the
estimate. It is a prime, so as not to fall in step with data that repeat a pattern."""
_ROWS_PER_PARAMETER = 100
"""The rows per parameter that such a sample must keep. With fewer, it too often has no maximum, or
a metric that is too rough to help."""


class DataTerm(Term):
    """The loss of the observations, with the sums over them that sandwich errors need."""

    information: ClassVar[Source] = "expected"

    @property
    @abstractmethod
    def samples(self) -> int:
        """The number of rows in the metric's square root, before it is made triangular."""

    @abstractmethod
    def score_products(self, point: Array, frame: Array) -> Array:
        """Return Σ s sᵀ over the observations' scores s, in the basis of the frame's columns."""

    @abstractmethod
    def leverage_products(self, point: Array, frame: Array) -> Array:
        """Return Σ G² over the observations' metrics G, in the basis of the frame's columns.

        If the frame is orthonormal in ΣG, an eigenvalue of 1 marks a direction that one observation
        alone determines.
        """

    def leverage_frame(self, frame: Array, meat: Array) -> tuple[Array, Array, Array | float]:
        """Return a frame for the leverages, the sum of the metrics in it, and their roots' unit.

        The given `frame` is orthonormal in the metric, and `meat` is the `score_products` in it.
        """
        return frame, namespace(meat).eye(len(meat), dtype=meat.dtype), 1


class RowSum(DataTerm):
    """The weighted sum of an observation's loss over the rows of a table.

    Every sum runs in chunks, so its memory does not grow with the rows.
    """

    observation: Observation
    table: Any
    """The rows, as a `Table` in memory or as a `Stream`."""
    dimension: int = eqx.field(static=True)
    chunk_size: int | None = eqx.field(static=True)

    @staticmethod
    def of(
        observation: Observation, table: Any, dimension: int, chunk_size: int | None
    ) -> "RowSum":
        """Return the sum of the class that the observation's metric needs."""
        kind = ObservedSum if isinstance(observation, Observed) else RowSum
        return kind(observation, table, dimension, chunk_size)

    @classmethod
    def over(
        cls,
        dataset: Dataset,
        observation: Observation,
        start: Array,
        example: Example,
        *,
        chunk_size: int | None = None,
        progress: bool = False,
    ) -> "RowSum":
        """Load and check the rows, and return their sum. `example` has a row's shapes."""
        check = partial(check_indices, observation.model, start, example)
        chunk_size = None if chunk_size is None else check_count(chunk_size, "chunk_size")
        rows = len(dataset.first)
        work = costs.entries(_trace_of_row(observation, start, example).jaxpr)
        grain = 1 if rows < start.size else padding_multiple(rows, work)
        table = dataset.load(
            example, start.dtype, check=check, block_size=chunk_size, progress=progress, grain=grain
        )
        return cls.of(
            observation,
            nan_weights_for_bad_indices(observation.model, start, table),
            start.size,
            chunk_size,
        )

    def with_observation(self, observation: Observation) -> "RowSum":
        return self.of(observation, self.table, self.dimension, self.chunk_size)

    def loss(self, point: Array) -> Array:
        return self.total(lambda loss: loss(point))

    def total(self, function: Callable[[Callable[[Array], Array]], Array]) -> Array:
        """Apply a linear operator such as `jax.grad` to the loss, one chunk of rows at a time."""
        return self._sum(lambda rows: function(lambda point: self.losses(point, rows).sum()))

    def expand(self, point: Array, form: Form) -> Expansion:
        """Return the loss, its gradient and its metric. A root takes a second pass."""
        observation, arbitrary = self.observation, generic(point.shape, point.dtype)

        def sums(rows: Rows) -> tuple[dict[str, Array], Array | None]:
            losses, pull = jax.vjp(lambda t: self.losses(t, rows), point)
            totals = {"loss": losses.sum(), "gradient": pull(jnp.ones_like(losses))[0]}
            totals["size"] = jnp.abs(losses).sum()
            if not observation.is_likelihood:
                each = lambda t: jax.vmap(observation.loss, (None, 0))(t, rows)  # noqa: E731
                totals["scatter"] = jnp.sum(rows.weights * directional(each, arbitrary)(point) ** 2)
            return totals, self._matrix(point, rows, form)

        totals, matrix = self._sum(sums, entries=_GRAM_ENTRIES)
        metric = self._metric(point, matrix, form)
        # For a loss that is no likelihood, a standard error follows from the scores' variance,
        # which is measured as a multiple of the metric along one arbitrary direction.
        dispersion: Array | int = 1
        if not observation.is_likelihood:
            dispersion = totals["scatter"] / or_one(matmul(arbitrary, metric.mv(arbitrary)))
        # Weights that are all tiny must not loosen the tolerances.
        weight = jnp.minimum(1, self.table.total / self.table.count)
        magnitude = totals["size"] + jnp.asarray(dispersion * self.table.total, point.dtype)
        unit = jnp.sqrt(weight * dispersion).astype(point.dtype)
        return Expansion(totals["loss"], totals["gradient"], metric, magnitude, unit)

    def connection(self, point: Array, v: Array) -> Array:
        def against(w: Array, rows: Rows) -> Array:
            each = jax.vmap(lambda row: self.observation.christoffel(point, row, v, w))(rows)
            return jnp.sum(rows.weights * each)

        return self._sum(lambda rows: jax.grad(against)(v, rows))

    def sharpness(self, point: Array, offset: Array) -> Array:
        return self._largest(lambda row: self.observation.sharpness(point, row, offset))

    def sensitivity(self, point: Array) -> Array:
        return self._largest(lambda row: self.observation.sensitivity(point, row))

    def score_products(self, point: Array, frame: Array) -> Array:
        def products(rows: Rows) -> Array:
            scores = jax.vmap(jax.grad(self.observation.loss), (None, 0))(point, rows)
            scores = matmul(scores, frame)
            return matmul(scores.T * rows.weights, scores)

        return self._sum(products, entries=_GRAM_ENTRIES)

    def leverage_products(self, point: Array, frame: Array) -> Array:
        """Return Σ G² over the rows' metrics G, in a frame. A weight w above 1 counts as w rows."""

        def of_row(row: Rows) -> tuple[Array, Array]:
            root = matmul(self.root_of_row(point, row), frame)
            return root, matmul(matmul(root, root.T), root) / jnp.maximum(row.weights, 1)

        def products(rows: Rows) -> Array:
            left, right = (a.reshape(-1, frame.shape[1]) for a in jax.vmap(of_row)(rows))
            return matmul(left.T, right)

        return self._sum(products, entries=_GRAM_ENTRIES)

    def root_of_row(self, point: Array, row: Rows) -> Array:
        """Return the matrix A for which the row's weighted metric is AᵀA."""
        root = jnp.sqrt(row.weights) * jacobian(self.observation.differential(point, row), point)
        return root.reshape(-1, point.size)

    def with_mean_weight_1(self) -> "RowSum":
        """Return the sum with its weights scaled to the mean 1, as survey weights must be."""
        table = self.table
        weights = on_host(table.weights) * (table.count / table.total).astype(table.dtype)
        return replace(self, table=replace(table, weights=to_jax(weights)).counted())

    def thinned(self) -> "RowSum | None":
        """Return the sum over every `STRIDE`th row, or `None` if that would leave too few."""
        plenty = len(self.table) >= STRIDE * max(_ROWS_PER_PARAMETER * self.dimension, 2000)
        return replace(self, table=self.table.thinned(STRIDE)) if plenty else None

    @property
    def samples(self) -> int:
        return len(self.table) * self.samples_per_row()

    def has_few_samples(self) -> bool:
        """Return whether the metric's root has fewer rows than columns, and lies on one device."""
        table = self.table
        is_short = len(table) < self.dimension and self.samples < self.dimension
        return is_short and table.split is None and not table.is_streamed

    def samples_per_row(self) -> int:
        """Return the number of rows that one example adds to the metric's square root."""
        point = jax.ShapeDtypeStruct((self.dimension,), self.table.dtype)
        return _trace_of_row(self.observation, point, self.table.example).out_info.size

    def losses(self, point: Array, rows: Rows) -> Array:
        """Return the weighted loss of each row."""
        return rows.weights * jax.vmap(self.observation.loss, (None, 0))(point, rows)

    def _matrix(self, point: Array, rows: Rows, form: Form) -> Array | None:
        """Return what some rows add to the metric's matrix, or `None` if the form is a root."""
        if form != "matrix":
            return None
        root = self._root(point, rows)
        return matmul(root.T, root)

    def _metric(self, point: Array, matrix: Array | None, form: Form) -> Metric:
        return RootMetric(self._whole_root(point, form)) if matrix is None else DenseMetric(matrix)

    def _root(self, point: Array, rows: Rows, batch_size: int | None = None) -> Array:
        """Stack the roots of some rows' metrics."""
        of_row = partial(self.root_of_row, point)
        if batch_size is None:
            return jax.vmap(of_row)(rows).reshape(-1, point.size)
        return jax.lax.map(of_row, rows, batch_size=batch_size).reshape(-1, point.size)

    def _whole_root(self, point: Array, form: Form) -> Array:
        """Return the root of all rows' metric: stacked, or reduced by a QR of each chunk."""
        if form == "rows":
            return self._root(point, self.table.whole(), self.chunk_size)
        blank = jnp.zeros((point.size, point.size), point.dtype)
        return self._sum(
            lambda rows: stacked_root(blank, self._root(point, rows)), stacked_root, _GRAM_ENTRIES
        )

    def _largest(self, function: Callable[[Rows], Array]) -> Array:
        return self._sum(lambda rows: jax.vmap(function)(rows).max(0), jnp.maximum)

    def _sum(
        self,
        function: Callable[[Rows], T],
        merge: Merge | None = None,
        entries: int = _CHUNK_ENTRIES,
    ) -> T:
        """Add up or `merge` the values of `function` on chunks of `entries` Jacobian entries."""
        samples = max(entries // self.dimension, min(self.dimension, 1024))
        size = self.chunk_size or -(-samples // self.samples_per_row())
        return self.table.reduce(function, size, merge)


class ObservedSum(RowSum):
    """A sum whose metric is its Hessian, with absolute eigenvalues so that steps leave saddles."""

    information: ClassVar[Source] = "observed"

    def has_few_samples(self) -> bool:
        return False

    def leverage_frame(self, frame: Array, meat: Array) -> tuple[Array, Array, Array]:
        """Return a frame that whitens the scores, which stand in for the rows' metrics' roots."""
        xp = namespace(meat)
        scatter, identity = xp.trace(meat) / len(meat), xp.eye(len(meat), dtype=meat.dtype)
        whitening = inverse_cholesky(meat / scatter + rounding_tolerance(meat) * identity)
        return (
            matmul(frame, whitening),
            matmul(whitening.T, matmul(meat, whitening)) / scatter,
            xp.sqrt(scatter),
        )

    def _matrix(self, point: Array, rows: Rows, form: Form) -> Array:
        return jax.hessian(lambda t: self.losses(t, rows).sum())(point)

    def _metric(self, point: Array, matrix: Array | None, form: Form) -> Metric:
        assert matrix is not None
        root = signed_root(symmetric(matrix), rank_tolerance(matrix))[1] + 0 * matrix.sum()
        if form == "matrix":
            return DenseMetric(matmul(root.T, root))
        return self._accurate_root(point, root)

    def _accurate_root(self, point: Array, rough: Array) -> RootMetric:
        """Return a root of the observed information, with the digits that a `rough` one has lost.

        Forming the Hessian squares the condition number of the covariates, while the matrix of
        scores does not. So the Hessian is formed again, in a basis in which the scores are
        orthonormal.
        """
        scores = self._whole_root(point, "root")
        frame, coframe = RootMetric(scores).frames()
        # Directions in which no row has a score join the basis only if their curvature is large.
        # Along a curved ridge, such as a·b = constant, the Hessian has a trace of it, which is only
        # the remaining gradient times the ridge's own curvature.
        seen, units = matmul(matmul(rough, frame), coframe), or_one(RootMetric(rough).norms())
        _, lengths, axes = jnp.linalg.svd(finite_part((rough - seen) / units))
        unseen = (lengths * (lengths**2 > acceptance_tolerance(lengths)))[:, None] * axes * units
        frame, coframe = RootMetric(jnp.concatenate([scores, seen, unseen])).frames()

        def projected(loss: Callable[[Array], Array]) -> Array:
            return jax.hessian(lambda z: loss(point + matmul(frame, z)))(jnp.zeros_like(point))

        hessian = self.total(projected)
        values, axes = jnp.linalg.eigh(finite_part(hessian))
        values = jnp.where(abs(values) > rank_tolerance(values) * abs(values).max(), abs(values), 0)
        root = matmul(jnp.sqrt(values)[:, None] * axes.T, coframe)
        # Adding 0 × the inputs passes on any NaN that `finite_part` has hidden.
        return RootMetric(root + 0 * (scores.sum() + rough.sum() + hessian.sum()))


def _trace_of_row(
    observation: Observation, point: Array | jax.ShapeDtypeStruct, example: Example
) -> jax.stages.Traced:
    """Trace the root of one row's metric, to read off its size and its cost."""
    point = jax.ShapeDtypeStruct(point.shape, point.dtype)
    return _row_differential.trace(observation, point, Rows(*example, None))


@jax.jit  # Only for its traces, which are cached.
def _row_differential(observation: Observation, point: Array, row: Rows) -> Array:
    return observation.differential(point, row)(point)


def stacked_root(triangle: Array, root: Array) -> Array:
    """Return the triangular root of the sum of two metrics, from a root of each."""
    return jnp.linalg.qr(jnp.concatenate([triangle, root]), mode="r")


class Penalty(Term):
    """A negative log-prior. Its metric is its Hessian, taken as diagonal in the form "rows"."""

    log_prior: Staged

    def loss(self, point: Array) -> Array:
        return -self.log_prior(point)

    def expand(self, point: Array, form: Form) -> Expansion:
        loss, gradient = jax.value_and_grad(self.loss)(point)
        metric: Metric = DiagonalMetric(self._curvature(point, jnp.ones_like(point)))
        if form != "rows":
            metric = DenseMetric(jax.hessian(self.loss)(point))
        return Expansion(loss, gradient, metric, abs(loss))

    @lazy_jit
    def is_separable(self, point: Array) -> Array:
        """Return whether the Hessian is diagonal, as judged at an arbitrary point near this one."""
        shift, v = generic((2, point.size), point.dtype)
        point = point + 1e-3 * shift * (jnp.abs(point) + (point == 0))
        diagonal = self._curvature(point, jnp.ones_like(point))
        return jnp.allclose(self._curvature(point, v), diagonal * v, rtol=1e-5, atol=0)

    def _curvature(self, point: Array, v: Array) -> Array:
        """Return the product of the Hessian with v."""
        return directional(jax.grad(self.loss), v)(point)
