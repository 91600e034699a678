"""The gradient, sparse Hessian and sparse Fisher metric of a sum of losses over rows.

Each matrix is Jᵀ W J, where J is the design matrix of the linear predictors, and W holds each row's
small Hessian or metric in its predictors. The rows are processed in equal chunks.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, reduce
from typing import NamedTuple

import jax
import numpy as np
import scipy
from jax import Array

from dualflat.data.rows import Rows, Table
from dualflat.fitting.model import with_solver_derivatives
from dualflat.fitting.observations import Observation
from dualflat.fitting.sparse.design import Design, DesignPattern, OuterProduct, Sums, square_root
from dualflat.fitting.sparse.response import RowLosses, as_blocks, linear_parts
from dualflat.fitting.terms import RowSum
from dualflat.metrics import SparseMetric
from dualflat.metrics.sparsity import Sparsity
from dualflat.numerics.arrays import to_jax
from dualflat.numerics.errors import check_size
from dualflat.solve.objective import Expansion
from dualflat.staging.predictors import find_predictors
from dualflat.staging.slots import Slots

_LEAST_CHUNK = 2**13
"""The least number of rows in a chunk of `SparseRows.whole`, unless the user has chosen one."""
_CHUNK_ENTRIES = 2**18
"""A chunk has about so many entries of the Jacobian, so that its arrays stay in the cache."""
_NONE = np.zeros(0, int)


_Terms = tuple[np.ndarray, np.ndarray, Iterable[OuterProduct]]
"""A chunk's losses, their gradients in the predictors, and the terms that add up to W."""


class _Chunk(NamedTuple):
    design: Design
    response: RowLosses
    span: slice
    """The chunk's rows among all of them."""

    def second(self, point: np.ndarray, among: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """For each predictor `among`, yield the losses, the gradients, and its row of W."""
        eta = self.design.push(point)
        for predictor in among if len(among) else [0]:
            yield self.response.second(eta, predictor, among)

    def first(self, point: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the losses and gradients. They reuse the Hessian's compiled function."""
        return next(self.second(point, np.unique(self.design.pattern.lookup_predictors)))[:2]


class SparseRows:
    """The loss of rows that each read few parameters. Points and results are NumPy arrays.

    The *rough* metric is a quick approximation to the Fisher metric, for a response that has one.

    Attributes:
        whole: The same loss as a traced function of all the parameters, for what needs no matrix.
        slots: The parameters that each row reads.
        sparsity: The pattern of the matrices.
    """

    def __init__(
        self,
        rows: RowSum,
        slots: Slots,
        pairs: tuple[np.ndarray, np.ndarray] = (_NONE, _NONE),
        shared: np.ndarray = _NONE,
    ):
        """The pattern also gets a prior's entries: (rows, columns) `pairs`, and dense `shared`."""
        size, self.slots = rows.dimension, slots
        length, width = slots.looked_up.shape
        shared, remedy = np.union1d(slots.shared, shared), "Index each large leaf before using it."
        check_size(length, width * (width + 1) // 2, "The table of the rows' entries", remedy)
        check_size(size, len(shared), "The dense part of the metric", remedy)
        self.whole = replace(rows, chunk_size=rows.chunk_size or _LEAST_CHUNK + size)
        read_pairs = [slots.looked_up.T[side] for side in np.tril_indices(width)]
        i, j = (np.concatenate([a.ravel(), b]) for a, b in zip(read_pairs, pairs, strict=True))
        self.sparsity = Sparsity(size, i, j, shared)
        self._chunks = _chunks(rows, slots, self.sparsity.places(*read_pairs))
        self._pattern = self._chunks[0].design.pattern

    def loss(self, point: np.ndarray) -> np.float64:
        return np.sum([chunk.first(point)[0].sum() for chunk in self._chunks])

    def losses(self, points: np.ndarray) -> np.ndarray:
        """Return each row's weighted loss at a batch of points, with the shape (points, rows)."""
        parts = [chunk.response.losses(chunk.design.push(points.T)) for chunk in self._chunks]
        return np.hstack(parts)[:, : len(self.whole.table)]

    def gradients(self, points: np.ndarray, weights: Callable[[slice], np.ndarray]) -> np.ndarray:
        """Return the gradient at each point. `weights` maps a slice of rows to (points, rows)."""
        total = np.zeros(points.T.shape)
        for design, response, span in self._chunks:
            slopes, factors = response.gradients(design.push(points.T)), weights(span).T
            total += design.pull(
                slopes * np.pad(factors, [(0, design.rows - len(factors)), (0, 0)])
            )
        return total.T

    def metric(self, point: np.ndarray, is_rough: bool = False) -> Expansion:
        """Return the loss and its gradient, with the Fisher metric or the rough one."""
        every = np.arange(self._pattern.count)

        def roots(chunk: _Chunk) -> np.ndarray:
            response = self._rough(chunk) if is_rough else chunk.response
            return response.root(chunk.design.push(point))

        def terms(chunk: _Chunk) -> _Terms:
            losses, slopes = chunk.first(point)
            return losses, slopes, (OuterProduct(every, root, root) for root in roots(chunk))

        def product(chunk: _Chunk, moves: np.ndarray) -> np.ndarray:
            root = roots(chunk)
            return np.einsum("man,mnp->anp", root, np.array(_root_products(root, moves)))

        return self._expansion(terms, product, np.ones(point.size, bool))

    def hessian(self, point: np.ndarray, is_wanted: np.ndarray) -> Expansion:
        """Return the loss and its gradient, with the wanted rows and columns of the Hessian.

        Its other stored entries are incomplete, but its `accurate_product` is right for any vector.
        """
        wanted = self._pattern.predictors_reading(is_wanted)

        def terms(chunk: _Chunk) -> _Terms:
            results, one = [*chunk.second(point, wanted)], np.ones((1, 1))
            pairs = zip(wanted, results, strict=False)
            losses, slopes, _ = results[0]
            return losses, slopes, (OuterProduct(a[None], one, row) for a, (*_, row) in pairs)

        def product(chunk: _Chunk, moves: np.ndarray) -> np.ndarray:
            moves_others = np.delete(moves, wanted, 0).any()
            moving, total = np.arange(len(moves)) if moves_others else wanted, np.zeros_like(moves)
            for a, (*_, row) in zip(moving, chunk.second(point, moving), strict=False):
                total += row[..., None] * moves[a]
            return total

        return self._expansion(terms, product, is_wanted)

    def root_along(self, point: np.ndarray, axes: np.ndarray) -> np.ndarray:
        """Return a square R with RᵀR = axesᵀ G axes for the rough metric G, to full precision."""
        total = np.zeros((axes.shape[1], axes.shape[1]))
        for chunk in self._chunks:
            root = self._rough(chunk).root(chunk.design.push(point))
            total = square_root([total, *_root_products(root, chunk.design.push(axes))])
        return total

    def connection(self, point: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Return the Christoffel term Γ(v, v) of the rough metric, as a covector."""
        total = np.zeros(point.size)
        for chunk in self._chunks:
            design = chunk.design
            total += design.pull(self._rough(chunk).connection(design.push(point), design.push(v)))
        return total

    def third_derivative(
        self, point: np.ndarray, weights: np.ndarray, axes: np.ndarray
    ) -> np.ndarray:
        """Return the gradient of weights · the Hessian's values + trace(axesᵀ Hessian axes)."""
        total = np.zeros(point.size)
        among = self._pattern.predictors_reading(np.count_nonzero(axes, 1) > 0)
        for design, response, _ in self._chunks:
            eta, moves = design.push(point), design.push(axes)
            for a in among:
                v = design.pull_to_hessian(a, weights) + np.einsum("np,bnp->bn", moves[a], moves)
                total += design.pull(response.third(eta, a, among, v))
        return total

    def scores(self, point: np.ndarray) -> "scipy.sparse.csr_array":
        """Return each row's weighted gradient, as the rows of a sparse matrix."""
        parts = [chunk.design.scores(chunk.first(point)[1]) for chunk in self._chunks]
        return scipy.sparse.vstack(parts, "csr")[: len(self.whole.table)]

    def _rough(self, chunk: _Chunk) -> RowLosses:
        kernels, shapes = chunk.response
        return RowLosses.of(self._rough_observation, kernels.rows, shapes)

    @cached_property
    def _rough_observation(self) -> Observation:
        observation = self._chunks[0].response.kernels.observation
        return observation.rough() or observation

    def _expansion(
        self,
        terms: Callable[[_Chunk], _Terms],
        product: Callable[[_Chunk, np.ndarray], np.ndarray],
        is_wanted: np.ndarray,
    ) -> Expansion:
        """Add up the chunks' losses, gradients and matrices Jᵀ W J.

        Args:
            terms: The function from a chunk to its losses, gradients and W.
            product: The function that multiplies a chunk's W by changes of its predictors.
            is_wanted: The parameters whose rows and columns of the matrix must be complete.
        """
        sparsity, indices, table = self.sparsity, self._pattern.shared_indices, self.whole.table
        shapes = len(sparsity.rows), (sparsity.size, len(indices)), (len(indices), len(indices))
        sums, gradient = Sums(*(np.zeros(shape) for shape in shapes)), np.zeros(sparsity.size)
        loss, magnitude, is_kept = np.float64(0), np.float64(table.total), is_wanted[indices]
        for chunk in self._chunks:
            losses, slopes, outer_products = terms(chunk)
            loss, magnitude = loss + losses.sum(), magnitude + abs(losses).sum()
            gradient += chunk.design.pull(slopes)
            for term in outer_products:
                chunk.design.accumulate(term, sums, is_kept.any())
        # The metric adds the dense columns to their transposes, so a pair in both is halved.
        np.add.at(sums.across, indices[is_kept], sums.shared[is_kept] * (1 - is_kept / 2))
        columns = np.zeros((len(sparsity.shared), sparsity.size))
        places = np.searchsorted(sparsity.shared, indices)
        for place, column in zip(places, sums.across.T, strict=True):
            columns[place] += column

        def accurate_product(v: np.ndarray) -> np.ndarray:
            parts = (c.design.pull(product(c, c.design.push(v))) for c in self._chunks)
            return sum(parts, np.zeros(v.shape))

        metric = SparseMetric(sparsity, sums.values, columns.T, accurate_product)
        # Weights below 1 lengthen every standard error, so tolerances shrink with their mean.
        unit = np.sqrt(np.minimum(1, np.float64(table.total) / np.float64(table.count)))
        return Expansion._make((loss, gradient, metric, magnitude, unit, np.False_))


def _root_products(root: np.ndarray, moves: np.ndarray) -> list[np.ndarray]:
    """Multiply a root (rank, predictors, rows) by moves (predictors, rows, columns), row by row.

    Most predictors have no part in a given component of the root, and are skipped.
    """

    def product(component: np.ndarray) -> np.ndarray:
        used = np.flatnonzero(component.any(1)).tolist() or [0]
        return reduce(np.add, (component[a, :, None] * moves[a] for a in used))

    return [*map(product, root)]


def _chunks(rows: RowSum, slots: Slots, places: np.ndarray) -> list[_Chunk]:
    """Split the model at its linear predictors, and the rows into chunks that share one trace.

    `places` has each row's position in the sparse matrix, for each pair of its lookups.
    """
    table, (length, width) = rows.table, slots.looked_up.shape
    x, reads = jax.device_get((table.x, slots.nonzeros)), len(slots.shared) + width
    shared, looked_up = (jax.ShapeDtypeStruct((n,), float) for n in (len(slots.shared), width))
    example = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), x)
    linear, response, shapes = find_predictors(slots.model, (shared, looked_up), example)
    observation = replace(rows.observation, model=with_solver_derivatives(response, len(shapes)))

    # Each chunk's sums are as long as the parameters, so it needs enough rows to pay for that.
    most = rows.chunk_size or max(_CHUNK_ENTRIES // reads, 2 * rows.dimension)
    size = math.ceil(length / math.ceil(length / most))
    spans = [slice(i, i + size) for i in range(0, length, size)]
    weights = np.pad(_row_weights(table), (0, -length % size))
    # A row of weight 0 may hold anything, NaN included, so another stands in for it.
    picks = np.where(weights != 0, np.arange(len(weights)), np.argmax(weights))

    def take(span: slice, array: np.ndarray, axis: int = 0) -> np.ndarray:
        is_view = weights[span].all()
        return array[(slice(None),) * axis + (span,)] if is_view else array.take(picks[span], axis)

    def by_row(array: np.ndarray) -> tuple[Array, ...]:
        return tuple(to_jax(np.moveaxis(block, -1, 0)) for block in as_blocks(array, shapes))

    linears, responses = [], []
    for span in spans:
        inputs, y = jax.tree.map(lambda a, s=span: to_jax(take(s, a)), (x, np.asarray(table.y)))
        linears.append(part := linear_parts(linear, inputs, size, reads))
        data = Rows((inputs, by_row(part.is_live), by_row(part.offsets)), y, to_jax(weights[span]))
        responses.append(RowLosses.of(observation, data, shapes))
    pattern, chunks = DesignPattern(np.any([a.is_read for a in linears], 0), slots.shared), []
    for span, part, losses in zip(spans, linears, responses, strict=True):
        entries = np.zeros((pattern.is_read.sum(), size))
        entries[part.is_read[pattern.is_read]] = part.entries
        lookups = take(span, slots.looked_up).T.astype(np.int32), take(span, places, 1)
        chunks.append(_Chunk(Design(pattern, rows.dimension, entries, *lookups), losses, span))
    return chunks


def _row_weights(table: Table) -> np.ndarray:
    """Return the weight of each row, which is 0 for those that only pad the table."""
    is_real = np.arange(len(table)) < (len(table) if table.length is None else int(table.length))
    return np.where(is_real, 1.0 if table.weights is None else np.asarray(table.weights), 0)
