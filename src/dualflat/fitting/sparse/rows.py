"""The derivatives of a sum over rows, from each row's derivatives in its linear predictors."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, reduce
from typing import NamedTuple

import jax
import numpy as np
import scipy

from dualflat.data.rows import Rows, Table
from dualflat.fitting.model import mended
from dualflat.fitting.observations import Observation
from dualflat.fitting.sparse.design import Design, Lines, Reads, Sums, square_root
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
_CHUNK_ENTRIES = 2**18
"""A chunk has about so many entries of the Jacobian, so that its arrays stay in the cache."""
_NONE = np.zeros(0, int)


class _Chunk(NamedTuple):
    design: Design
    response: RowLosses
    places: slice
    """The chunk's rows among all of them."""

    def lines(self, point: np.ndarray, among: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """For each of those predictors: the losses, the gradients, and its line of the Hessians."""
        values = self.design.push(point)
        for line in among if len(among) else [0]:
            yield self.response.second(values, line, among)

    def first(self, point: np.ndarray) -> tuple[np.ndarray, ...]:
        """The losses and their gradients. The Hessian's kernel serves, to compile no other."""
        return next(self.lines(point, np.unique(self.design.pattern.of_own)))[:2]


class SparseRows:
    """A sum over rows that each read few parameters. Points and results are NumPy's.

    Its matrices also have room for the entries `pairs` and the columns `shared`.
    """

    def __init__(
        self,
        rows: RowSum,
        slots: Slots,
        pairs: tuple[np.ndarray, np.ndarray] = (_NONE, _NONE),
        shared: np.ndarray = _NONE,
    ):
        size, self.slots = rows.dimension, slots
        length, width = slots.looked_up.shape
        shared, remedy = np.union1d(slots.shared, shared), "Index each large leaf before using it."
        check_size(length, width * (width + 1) // 2, "The table of the rows' entries", remedy)
        check_size(size, len(shared), "The dense part of the metric", remedy)
        self.whole = replace(rows, chunk_size=rows.chunk_size or _LEAST_CHUNK + size)
        """The same sum as a function of all the parameters, for what needs no matrix."""
        own = [slots.looked_up.T[side] for side in np.tril_indices(width)]
        ends = (np.concatenate([a.ravel(), b]) for a, b in zip(own, pairs, strict=True))
        self.sparsity = Sparsity(size, next(ends), next(ends), shared)
        self._chunks = _chunks(rows, slots, self.sparsity.places(*own))
        self._pattern = self._chunks[0].design.pattern

    def loss(self, point: np.ndarray) -> np.float64:
        return np.sum([own.first(point)[0].sum() for own in self._chunks])

    def losses(self, points: np.ndarray) -> np.ndarray:
        """Each row's weighted loss at each of a batch of points, with a line for each point."""
        parts = [own.response.losses(own.design.push(points.T)) for own in self._chunks]
        return np.hstack(parts)[:, : len(self.whole.table)]

    def gradients(self, points: np.ndarray, weights: Callable[[slice], np.ndarray]) -> np.ndarray:
        """The gradient at each of the points. `weights` gives theirs for a slice of the rows."""
        total = np.zeros(points.T.shape)
        for design, response, places in self._chunks:
            slopes, own = response.slopes(design.push(points.T)), weights(places).T
            total += design.pull(slopes * np.pad(own, [(0, design.rows - len(own)), (0, 0)]))
        return total.T

    def metric(self, point: np.ndarray, is_rough: bool = False) -> Expansion:
        """Return the expansion with the Fisher metric, or with a quicker one close to it."""
        every = np.arange(self._pattern.count)

        def roots(chunk: _Chunk) -> np.ndarray:
            response = self._rough(chunk) if is_rough else chunk.response
            return response.root(chunk.design.push(point))

        def terms(chunk: _Chunk) -> tuple[np.ndarray, np.ndarray, Iterable[Lines]]:
            losses, slopes = chunk.first(point)
            return losses, slopes, (Lines(every, root, root) for root in roots(chunk))

        def product(chunk: _Chunk, moved: np.ndarray) -> np.ndarray:
            root = roots(chunk)
            return np.einsum("man,mnp->anp", root, np.array(_products(root, moved)))

        return self._expansion(terms, product, np.ones(point.size, bool))

    def hessian(self, point: np.ndarray, is_wanted: np.ndarray) -> Expansion:
        """Return the expansion with the Hessian.

        Its entries are complete in the rows and columns that are wanted.
        """
        wanted = self._pattern.touched(is_wanted)

        def terms(chunk: _Chunk) -> tuple[np.ndarray, np.ndarray, Iterable[Lines]]:
            found, ones = [*chunk.lines(point, wanted)], np.ones((1, 1))
            lines = (Lines(a[None], ones, own[2]) for a, own in zip(wanted, found, strict=False))
            return found[0][0], found[0][1], lines

        def product(chunk: _Chunk, moved: np.ndarray) -> np.ndarray:
            is_wider = np.delete(moved, wanted, 0).any()
            moving, image = np.arange(len(moved)) if is_wider else wanted, np.zeros_like(moved)
            for a, (*_, line) in zip(moving, chunk.lines(point, moving), strict=False):
                image += line[..., None] * moved[a]
            return image

        return self._expansion(terms, product, is_wanted)

    def root_along(self, point: np.ndarray, frame: np.ndarray) -> np.ndarray:
        """A square R with RᵀR = frameᵀ G frame for the rough metric G, with all of its digits."""
        total = np.zeros((frame.shape[1], frame.shape[1]))
        for chunk in self._chunks:
            root, moved = (
                self._rough(chunk).root(chunk.design.push(point)),
                chunk.design.push(frame),
            )
            total = square_root([total, *_products(root, moved)])
        return total

    def connection(self, point: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Γ(v, v) as a covector, for the rough metric."""
        total = np.zeros(point.size)
        for chunk in self._chunks:
            design = chunk.design
            total += design.pull(self._rough(chunk).connection(design.push(point), design.push(v)))
        return total

    def third_derivative(
        self, point: np.ndarray, weights: np.ndarray, frame: np.ndarray
    ) -> np.ndarray:
        """The gradient of Σ weights × the Hessian's values + trace(frameᵀ Hessian frame)."""
        total, among = np.zeros(point.size), self._pattern.touched(np.count_nonzero(frame, 1) > 0)
        for design, response, _ in self._chunks:
            values, moved = design.push(point), design.push(frame)
            for a in among:
                line = design.weights_of_line(a, weights) + np.einsum("np,bnp->bn", moved[a], moved)
                total += design.pull(response.third(values, a, among, line))
        return total

    def scores(self, point: np.ndarray) -> "scipy.sparse.csr_array":
        """SciPy's matrix of each row's weighted gradient."""
        parts = [own.design.scores(own.first(point)[1]) for own in self._chunks]
        return scipy.sparse.vstack(parts, "csr")[: len(self.whole.table)]

    def _rough(self, chunk: _Chunk) -> RowLosses:
        return RowLosses.of(
            self._rough_observation, chunk.response.kernels.rows, chunk.response.shapes
        )

    @cached_property
    def _rough_observation(self) -> Observation:
        observation = self._chunks[0].response.kernels.observation
        return observation.rough() or observation

    def _expansion(
        self,
        terms: Callable[[_Chunk], tuple[np.ndarray, np.ndarray, Iterable[Lines]]],
        product: Callable[[_Chunk, np.ndarray], np.ndarray],
        is_wanted: np.ndarray,
    ) -> Expansion:
        """Add up each chunk's losses, gradients and matrices.

        `product` multiplies by those matrices.
        """
        where, indices, table = self.sparsity, self._pattern.indices, self.whole.table
        shapes = len(where.rows), (where.size, len(indices)), (len(indices), len(indices))
        sums, gradient, is_line = (
            Sums(*(np.zeros(shape) for shape in shapes)),
            np.zeros(where.size),
            is_wanted[indices],
        )
        loss, magnitude = np.float64(0), np.float64(table.total)
        for chunk in self._chunks:
            losses, slopes, all_lines = terms(chunk)
            loss, magnitude = loss + losses.sum(), magnitude + abs(losses).sum()
            gradient += chunk.design.pull(slopes)
            for lines in all_lines:
                chunk.design.assemble(lines, sums, is_line.any())
        # A pair of wanted parameters leaves half of its entry to the transpose.
        np.add.at(sums.across, indices[is_line], sums.shared[is_line] * (1 - is_line / 2))
        columns = np.zeros((len(where.shared), where.size))
        for place, column in zip(
            np.searchsorted(where.shared, indices), sums.across.T, strict=True
        ):
            columns[place] += column

        def unsquared(v: np.ndarray) -> np.ndarray:
            images = (own.design.pull(product(own, own.design.push(v))) for own in self._chunks)
            return sum(images, np.zeros(v.shape))

        metric = SparseMetric(where, sums.values, columns.T, unsquared)
        unit = np.sqrt(np.minimum(1, np.float64(table.total) / np.float64(table.count)))
        return Expansion._make((loss, gradient, metric, magnitude, unit, np.False_))


def _products(root: np.ndarray, moved: np.ndarray) -> list[np.ndarray]:
    """Each line of the rows' roots, times the changes of their predictors. Most entries are 0."""

    def product(line: np.ndarray) -> np.ndarray:
        used = np.flatnonzero(line.any(1))
        return reduce(np.add, (line[a, :, None] * moved[a] for a in (used if len(used) else [0])))

    return [*map(product, root)]


def _chunks(rows: RowSum, slots: Slots, places: np.ndarray) -> list[_Chunk]:
    """The rows in equal chunks. `places` has a line for each pair of slots that they look up."""
    table, (length, width) = rows.table, slots.looked_up.shape
    x = jax.device_get((table.x, slots.nonzeros))
    values = [jax.ShapeDtypeStruct((n,), float) for n in (len(slots.shared), width)]
    example = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), x)
    linear, response, shapes = find_predictors(slots.model, (values[0], values[1]), example)
    observation = replace(rows.observation, model=mended(response, len(shapes)))
    read = len(slots.shared) + width
    # Each chunk's sum is as long as the parameters, so it must have rows enough to fill that.
    most = rows.chunk_size or max(_CHUNK_ENTRIES // read, 2 * rows.dimension)
    size, weights = -(-length // -(-length // most)), _row_weights(table)
    weights = np.pad(weights, (0, -length % size))
    # A row of weight 0 may hold anything, NaN included, so another stands in for it.
    picks = np.where(weights != 0, np.arange(len(weights)), np.argmax(weights))

    def take(part: slice, array: np.ndarray, axis: int = 0) -> np.ndarray:
        is_whole = weights[part].all()
        return array[(slice(None),) * axis + (part,)] if is_whole else array.take(picks[part], axis)

    parts, found, data = [slice(i, i + size) for i in range(0, length, size)], [], []
    for part in parts:
        own, y = jax.tree.map(lambda a, part=part: to_jax(take(part, a)), (x, np.asarray(table.y)))
        found.append(linear_parts(linear, own, size, read))
        given = (
            tuple(to_jax(np.moveaxis(b, -1, 0)) for b in as_blocks(a, shapes))
            for a in found[-1][2:]
        )
        data.append(Rows((own, *given), y, to_jax(weights[part])))
    pattern, chunks = Reads(np.any([own.is_read for own in found], 0), slots.shared), []
    for part, own, of_part in zip(parts, found, data, strict=True):
        entries = np.zeros((pattern.is_read.sum(), size))
        entries[own.is_read[pattern.is_read]] = own.entries
        lookups = take(part, slots.looked_up).T.astype(np.int32), take(part, places, 1)
        design = Design(pattern, rows.dimension, entries, *lookups)
        chunks.append(_Chunk(design, RowLosses.of(observation, of_part, shapes), part))
    return chunks


def _row_weights(table: Table) -> np.ndarray:
    """The weight of each row, which is 0 for those that only pad the table."""
    counts = np.arange(len(table)) < (len(table) if table.length is None else int(table.length))
    return np.where(counts, 1.0 if table.weights is None else np.asarray(table.weights), 0)
