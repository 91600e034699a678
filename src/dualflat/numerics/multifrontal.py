"""Multifrontal sparse Cholesky factorisation, for lattices and meshes (Duff and Reid, 1983).

It follows the tree of a nested dissection, from the leaves up, on NumPy. Each node has a dense
matrix, its *front*. That covers the *inner* unknowns, which the node eliminates, and its *border*:
the ancestors' unknowns that are coupled to them. What the elimination leaves on the border is added
to the parent's front. Fronts of one depth and about one size are padded and factored as a batch.
Run from the roots down, the fronts give the inverse wherever the matrix has an entry.

A matrix is one vector: its diagonal, which should be about 1, and then its entries below that.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dualflat.numerics.elimination import DenseFactor, DirectFactor, dense_cost
from dualflat.numerics.errors import MAX_DENSE_ENTRIES, SizeError
from dualflat.numerics.linalg import epsilon
from dualflat.numerics.separators import Tree
from dualflat.numerics.tolerances import rank_tolerance

_GROWTH = 1.2
"""Fronts whose sizes lie within this factor share a batch. More pads more, for fewer batches."""
_BATCH_ENTRIES = 2**17
"""A batch holds about this many entries, which trades overhead against the size of the cache."""
_MAX_ENTRIES = 4 * MAX_DENSE_ENTRIES
"""The most numbers that a factor may hold, which bounds its memory."""


class _Batch(NamedTuple):
    """Fronts of one padded size. The index one past the last unknown pads them.

    Attributes:
        start: Where they begin in the flat buffer of all the fronts of their depth.
        inner: For each front, the unknowns that it eliminates.
        border: For each front, the unknowns that it passes to its parent.
        lines: For each unknown of a border, where its row begins in the parents' buffer.
        columns: For each unknown of a border, its column in the parent's front.
    """

    start: int
    inner: np.ndarray
    border: np.ndarray
    lines: np.ndarray
    columns: np.ndarray

    def fronts(self, entries: np.ndarray) -> np.ndarray:
        """Return a view of this batch's fronts in the buffer, of shape (fronts, side, side)."""
        count, side = len(self.inner), self.inner.shape[1] + self.border.shape[1]
        return entries[self.start : self.start + count * side**2].reshape(count, side, side)

    @property
    def in_parents(self) -> np.ndarray:
        """Return the index in the parents' buffer of each entry of the border blocks."""
        return self.lines[..., None] + self.columns[:, None]


class _Depth:
    """The memory layout of the `count` fronts at one depth of the tree.

    `inner` and `border` are sorted keys, each of which is node × `span` + unknown, where `span` is
    the number of unknowns plus 1. Arrays with two rows hold a number for the inner part and one for
    the border of each front.
    """

    def __init__(self, count: int, span: int, inner: np.ndarray, border: np.ndarray):
        self.span, self._keys = span, (inner, border)
        self._counts = np.array([np.bincount(keys // span, minlength=count) for keys in self._keys])
        self._firsts = np.cumsum(self._counts, 1) - self._counts
        # Fronts are grouped by the size classes of both parts, and padded to their group's largest.
        classes = np.ceil(np.log1p(self._counts) / np.log(_GROWTH))
        self._order = np.lexsort(classes)
        edges = np.flatnonzero(np.diff(classes[:, self._order]).any(0)) + 1
        self._groups, self._widths = np.split(self._order, edges), np.empty_like(self._counts)
        for group in self._groups:
            self._widths[:, group] = self._counts[:, group].max(1, keepdims=True)
        self._sides, self._starts = self._widths.sum(0), np.empty(count, int)
        areas = self._sides[self._order] ** 2
        self._starts[self._order], self.length = np.cumsum(areas) - areas, int(areas.sum())
        eliminated, passed = self._widths.astype(float)
        self.stored = int(eliminated @ self._sides)
        work = dense_cost(eliminated + passed) - dense_cost(passed)
        self.cost = self.length + float(np.sum(work))

    def locate(self, nodes: np.ndarray, unknowns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return where each unknown's row in its node's front begins, and its column there."""
        keys = nodes * self.span + unknowns
        inner, border = (np.searchsorted(a, keys) for a in self._keys)
        is_inner = np.append(self._keys[0], -1)[inner] == keys
        beyond = border - self._firsts[1, nodes] + self._widths[0, nodes]
        columns = np.where(is_inner, inner - self._firsts[0, nodes], beyond)
        return self._starts[nodes] + columns * self._sides[nodes], columns

    def batches(self, parents: np.ndarray, above: "_Depth | None") -> Iterator[_Batch]:
        """Yield the batches of this depth. `above` is the layout of their parents' depth."""
        nodes, unknowns = np.divmod(self._keys[1], self.span)
        places = above.locate(parents[nodes], unknowns) if above else (nodes, nodes)
        # Padding has only zeros to add to a parent, so it may add them anywhere.
        inner = np.append(self._keys[0] % self.span, self.span - 1)
        border = np.append(unknowns, self.span - 1), *(np.append(a, 0) for a in places)
        for group in self._groups:
            size = max(_BATCH_ENTRIES // max(self._sides[group[0]] ** 2, 1), 1)
            for nodes in np.split(group, range(size, len(group), size)):
                inside, outside = (self._picks(side, nodes) for side in (0, 1))
                yield _Batch(self._starts[nodes[0]], inner[inside], *(a[outside] for a in border))

    def _picks(self, side: int, nodes: np.ndarray) -> np.ndarray:
        """Return the indices of these nodes' inner (0) or border (1) keys, padded with −1."""
        steps = np.arange(self._widths[side, nodes[0]])
        is_used = steps < self._counts[side, nodes, None]
        return np.where(is_used, self._firsts[side, nodes, None] + steps, -1)


class _Level(NamedTuple):
    """One depth of the tree: the length of its buffer, its batches, and its part of the matrix.

    `places` are the indices of the matrix's entries that start in these fronts. `cells` has, for
    each, its two mirrored positions in the buffer.
    """

    length: int
    batches: list[_Batch]
    places: np.ndarray
    cells: np.ndarray


class Dissection:
    """The symbolic factorisation of all matrices with these entries below the diagonal.

    Attributes:
        cost: The time of a factorisation, in the unit of `dense_cost`.
        entries: How many numbers a factor holds.
        levels: The levels of the tree, from the deepest one up.
    """

    def __init__(self, size: int, rows: np.ndarray, columns: np.ndarray, tree: Tree):
        self.size, self.length, span = size, size + len(rows), size + 1
        rows, columns = (np.concatenate([np.arange(size), a]) for a in (rows, columns))
        # Each entry starts in the front of the deeper of its two unknowns.
        is_deeper = tree.depths[rows] >= tree.depths[columns]
        deep, high = np.where(is_deeper, rows, columns), np.where(is_deeper, columns, rows)
        depths, entries, passed = [], [], np.zeros(0, int)
        of_entries = tree.depths[deep]
        for depth, parents in reversed([*enumerate(tree.parents)]):
            places = np.flatnonzero(of_entries == depth)
            nodes = tree.nodes[deep[places]]
            keys = np.sort(np.concatenate([nodes * span + high[places], passed]))
            keys = keys[np.diff(keys, prepend=-1) > 0]
            is_inner = tree.depths[keys % span] == depth
            depths.append(_Depth(len(parents), span, keys[is_inner], keys[~is_inner]))
            ends = [depths[-1].locate(nodes, a[places]) for a in (deep, high)]
            entries.append((places, np.array([ends[0][0] + ends[1][1], ends[1][0] + ends[0][1]])))
            passed = parents[keys[~is_inner] // span] * span + keys[~is_inner] % span
        self.cost, self.entries = sum(a.cost for a in depths), sum(a.stored for a in depths)
        parts = zip(depths, tree.parents[::-1], [*depths[1:], None], entries, strict=True)
        self.levels = [
            _Level(layout.length, [*layout.batches(parents, above)], *located)
            for layout, parents, above, located in parts
        ]

    def factor(self, matrix: np.ndarray) -> "FrontalFactor":
        """Factor one matrix with this pattern."""
        if self.entries > _MAX_ENTRIES:
            raise SizeError(
                f"The factorisation would hold {self.entries:,} numbers, and the limit is "
                f"{_MAX_ENTRIES:,}. Use a coarser lattice."
            )
        return FrontalFactor(self, matrix)


class _FactoredBatch(NamedTuple):
    """The part of the Cholesky factor L that belongs to one batch of fronts."""

    batch: _Batch
    whitening: np.ndarray
    """The inverse of L's diagonal block for the inner unknowns."""
    coupling: np.ndarray
    """The block of Lᵀ between the inner unknowns and the border."""


class FrontalFactor(DirectFactor):
    """The numerical factorisation of one matrix, along the tree of a `Dissection`."""

    def __init__(self, plan: Dissection, matrix: np.ndarray):
        self.plan, self._levels = plan, list[list[_FactoredBatch]]()
        # An unknown with a zero diagonal is held at 0, and so is the extra one that pads fronts.
        is_held, pivots = np.append(matrix[: plan.size] == 0, True), np.zeros(plan.size + 1)
        # The pivot of a flat direction gathers the rounding of all the unknowns that it moves.
        tolerance = max(rank_tolerance(matrix), plan.size * epsilon(matrix))
        entries = np.zeros(plan.levels[0].length)
        for level, length in zip(
            plan.levels, [a.length for a in plan.levels[1:]] + [0], strict=True
        ):
            for cells in level.cells[0], level.cells[1]:  # On the diagonal, each adds a half.
                np.add.at(entries, cells, matrix[level.places] / (1 + (level.places < plan.size)))
            above, eliminated = np.zeros(length), []
            for batch in level.batches:
                fronts, width = batch.fronts(entries), batch.inner.shape[1]
                whitening, pivots[batch.inner] = _whitening(
                    fronts[:, :width, :width], is_held[batch.inner], tolerance
                )
                coupling = whitening @ fronts[:, :width, width:]
                update = coupling.mT @ coupling
                np.subtract(fronts[:, width:, width:], update, out=update)
                np.add.at(above, batch.in_parents.ravel(), update.ravel())
                eliminated.append(_FactoredBatch(batch, whitening, coupling))
            entries = above
            self._levels.append(eliminated)
        self.pivots = pivots[:-1]

    def whiten(self, v: np.ndarray) -> np.ndarray:
        """Return L⁻¹ v for a matrix of columns, by forward substitution from the leaves up."""
        lines = np.pad(v.T, [(0, 0), (0, 1)]).copy()
        for batch, whitening, coupling in (a for level in self._levels for a in level):
            whitened = lines[:, batch.inner].transpose(1, 0, 2) @ whitening.mT
            lines[:, batch.inner] = whitened.transpose(1, 0, 2)
            for line, change in zip(lines, (whitened @ coupling).transpose(1, 0, 2), strict=True):
                np.subtract.at(line, batch.border.ravel(), change.ravel())
        return lines[:, :-1].T

    def colour(self, z: np.ndarray) -> np.ndarray:
        """Return L⁻ᵀ z for a matrix of columns, by back substitution from the roots down."""
        z = np.pad(z, [(0, 1), (0, 0)])
        for batch, whitening, coupling in (a for level in self._levels[::-1] for a in level):
            z[batch.inner] = whitening.mT @ (z[batch.inner] - coupling @ z[batch.border])
        return z[:-1]

    def inverse(self) -> np.ndarray:
        """Return the inverse's entries wherever the matrix has one, in the same flat order."""
        return self._inverse

    @cached_property
    def _inverse(self) -> np.ndarray:
        """Invert each front from the roots down, given its border's block from its parent."""
        values, above = np.empty(self.plan.length), np.zeros(0)
        for level, eliminated in zip(self.plan.levels[::-1], self._levels[::-1], strict=True):
            entries = np.empty(level.length)
            for batch, whitening, coupling in eliminated:
                fronts, width = batch.fronts(entries), batch.inner.shape[1]
                fronts[:, width:, width:] = border = above.take(batch.in_parents)
                ratios = whitening.mT @ coupling
                fronts[:, :width, width:] = across = -ratios @ border
                fronts[:, width:, :width] = across.mT
                fronts[:, :width, :width] = whitening.mT @ whitening - across @ ratios.mT
            values[level.places], above = entries[level.cells[0]], entries
        return values


def _whitening(
    blocks: np.ndarray, is_held: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return L⁻¹ and the pivots of each block, with zeros for the unknowns that are held at 0.

    Plain Cholesky is tried first. Only a batch that may be singular takes the slower, pivoted one.
    """
    identity = np.eye(blocks.shape[1])
    with suppress(np.linalg.LinAlgError):
        lower = np.linalg.cholesky(blocks + identity * is_held[:, None])
        whitening = np.linalg.inv(lower) * ~is_held[:, None]
        if abs(whitening).max(initial=0) ** 2 * len(identity) ** 2 < 1 / tolerance:
            return whitening, lower.diagonal(0, 1, 2) ** 2 * ~is_held
    factors = [DenseFactor(block.copy(), tolerance) for block in blocks]
    return np.array([a.whiten(identity) for a in factors]), np.array([a.pivots for a in factors])
