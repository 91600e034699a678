"""Cholesky's method along a tree of separators, for lattices and meshes (Duff and Reid, 1983).

Each node of the tree has a dense front: its own unknowns, and then those of its ancestors that they
are coupled to. Fronts of one depth and about one size are padded and factored as a batch. Run from
the roots down, the fronts give the inverse wherever the matrix has an entry.

A matrix is one vector, and is scaled, as in `elimination.py`.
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
"""Fronts whose sizes lie within this factor share a batch."""
_BATCH_ENTRIES = 2**17
_MAX_ENTRIES = 4 * MAX_DENSE_ENTRIES


class _Batch(NamedTuple):
    """Fronts of one size. The index one past the last unknown pads them."""

    start: int
    """Where they begin among the entries of all the fronts of their depth."""
    own: np.ndarray
    border: np.ndarray
    lines: np.ndarray
    columns: np.ndarray
    """For the border, where its rows begin and which columns it has in the parent's front."""

    def fronts(self, entries: np.ndarray) -> np.ndarray:
        count, side = len(self.own), self.own.shape[1] + self.border.shape[1]
        return entries[self.start : self.start + count * side**2].reshape(count, side, side)

    @property
    def in_parents(self) -> np.ndarray:
        return self.lines[..., None] + self.columns[:, None]


class _Depth:
    """The layout of the fronts of one depth. A key is a node times `span`, plus an unknown."""

    def __init__(self, count: int, span: int, own: np.ndarray, border: np.ndarray):
        self.span, self._keys = span, (own, border)
        self._counts = np.array([np.bincount(keys // span, minlength=count) for keys in self._keys])
        self._firsts = np.cumsum(self._counts, 1) - self._counts
        classes = np.ceil(np.log1p(self._counts) / np.log(_GROWTH))
        self._order = np.lexsort(classes)
        edges = np.flatnonzero(np.diff(classes[:, self._order]).any(0)) + 1
        self._groups, self._widths = np.split(self._order, edges), np.empty_like(self._counts)
        for group in self._groups:
            self._widths[:, group] = self._counts[:, group].max(1, keepdims=True)
        self._sides, self._starts = self._widths.sum(0), np.empty(count, int)
        areas = self._sides[self._order] ** 2
        self._starts[self._order], self.length = np.cumsum(areas) - areas, int(areas.sum())
        inner, outer = self._widths.astype(float)
        self.stored = int(inner @ self._sides)
        self.cost = self.length + float(np.sum(dense_cost(inner + outer) - dense_cost(outer)))

    def locate(self, nodes: np.ndarray, unknowns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each unknown's row begins in its node's front, and the number of its column."""
        keys = nodes * self.span + unknowns
        own, border = (np.searchsorted(a, keys) for a in self._keys)
        is_own = np.append(self._keys[0], -1)[own] == keys
        beyond = border - self._firsts[1, nodes] + self._widths[0, nodes]
        columns = np.where(is_own, own - self._firsts[0, nodes], beyond)
        return self._starts[nodes] + columns * self._sides[nodes], columns

    def batches(self, parents: np.ndarray, above: "_Depth | None") -> Iterator[_Batch]:
        nodes, unknowns = np.divmod(self._keys[1], self.span)
        places = above.locate(parents[nodes], unknowns) if above else (nodes, nodes)
        # Padding has only zeros to add to a parent, so it may add them anywhere.
        own = np.append(self._keys[0] % self.span, self.span - 1)
        border = np.append(unknowns, self.span - 1), *(np.append(a, 0) for a in places)
        for group in self._groups:
            size = max(_BATCH_ENTRIES // max(self._sides[group[0]] ** 2, 1), 1)
            for nodes in np.split(group, range(size, len(group), size)):
                inner, outer = (self._picks(side, nodes) for side in (0, 1))
                yield _Batch(self._starts[nodes[0]], own[inner], *(a[outer] for a in border))

    def _picks(self, side: int, nodes: np.ndarray) -> np.ndarray:
        steps = np.arange(self._widths[side, nodes[0]])
        is_used = steps < self._counts[side, nodes, None]
        return np.where(is_used, self._firsts[side, nodes, None] + steps, -1)


class _Level(NamedTuple):
    length: int
    batches: list[_Batch]
    places: np.ndarray
    cells: np.ndarray
    """The matrix's entries that these fronts hold, and the two cells in which each lies."""


class Dissection:
    """The plan for all matrices with these entries below the diagonal.

    Attributes:
        cost: The time of a factorisation, as `Elimination.cost` counts it.
        entries: How many numbers a factor holds.
    """

    def __init__(self, size: int, rows: np.ndarray, columns: np.ndarray, tree: Tree):
        self.size, self.length, span = size, size + len(rows), size + 1
        rows, columns = (np.concatenate([np.arange(size), a]) for a in (rows, columns))
        is_deeper = tree.depths[rows] >= tree.depths[columns]
        deep, high = np.where(is_deeper, rows, columns), np.where(is_deeper, columns, rows)
        depths, entries, passed = [], [], np.zeros(0, int)
        of_entries = tree.depths[deep]
        for depth, parents in reversed([*enumerate(tree.parents)]):
            places = np.flatnonzero(of_entries == depth)
            nodes = tree.nodes[deep[places]]
            keys = np.sort(np.concatenate([nodes * span + high[places], passed]))
            keys = keys[np.diff(keys, prepend=-1) > 0]
            is_own = tree.depths[keys % span] == depth
            depths.append(_Depth(len(parents), span, keys[is_own], keys[~is_own]))
            ends = [depths[-1].locate(nodes, a[places]) for a in (deep, high)]
            entries.append((places, np.array([ends[0][0] + ends[1][1], ends[1][0] + ends[0][1]])))
            passed = parents[keys[~is_own] // span] * span + keys[~is_own] % span
        self.cost, self.entries = sum(a.cost for a in depths), sum(a.stored for a in depths)
        parts = zip(depths, tree.parents[::-1], [*depths[1:], None], entries, strict=True)
        self.levels = [_Level(a.length, [*a.batches(b, c)], *own) for a, b, c, own in parts]
        """The levels of the tree, from the deepest one up."""

    def factor(self, matrix: np.ndarray) -> "FrontalFactor":
        if self.entries > _MAX_ENTRIES:
            raise SizeError(
                f"The factorisation would hold {self.entries:,} numbers, and the limit is "
                f"{_MAX_ENTRIES:,}. Use a coarser lattice."
            )
        return FrontalFactor(self, matrix)


class _FactoredBatch(NamedTuple):
    batch: _Batch
    whitening: np.ndarray
    """L⁻¹ for the fronts' own unknowns."""
    coupling: np.ndarray
    """The block of Lᵀ between those and the border."""


class FrontalFactor(DirectFactor):
    def __init__(self, plan: Dissection, matrix: np.ndarray):
        self.plan, self._levels = plan, list[list[_FactoredBatch]]()
        is_held, pivots = np.append(matrix[: plan.size] == 0, True), np.zeros(plan.size + 1)
        # The pivot of a flat direction gathers the rounding of all the unknowns that it moves.
        tolerance = max(rank_tolerance(matrix), plan.size * epsilon(matrix))
        entries = np.zeros(plan.levels[0].length)
        for level, length in zip(
            plan.levels, [a.length for a in plan.levels[1:]] + [0], strict=True
        ):
            for cells in level.cells[0], level.cells[1]:
                np.add.at(entries, cells, matrix[level.places] / (1 + (level.places < plan.size)))
            above, eliminated = np.zeros(length), []
            for batch in level.batches:
                fronts, width = batch.fronts(entries), batch.own.shape[1]
                whitening, pivots[batch.own] = _whitening(
                    fronts[:, :width, :width], is_held[batch.own], tolerance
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
        lines = np.pad(v.T, [(0, 0), (0, 1)]).copy()
        for batch, whitening, coupling in (a for level in self._levels for a in level):
            own = lines[:, batch.own].transpose(1, 0, 2) @ whitening.mT
            lines[:, batch.own] = own.transpose(1, 0, 2)
            for line, change in zip(lines, (own @ coupling).transpose(1, 0, 2), strict=True):
                np.subtract.at(line, batch.border.ravel(), change.ravel())
        return lines[:, :-1].T

    def colour(self, z: np.ndarray) -> np.ndarray:
        z = np.pad(z, [(0, 1), (0, 0)])
        for batch, whitening, coupling in (a for level in self._levels[::-1] for a in level):
            z[batch.own] = whitening.mT @ (z[batch.own] - coupling @ z[batch.border])
        return z[:-1]

    def inverse(self) -> np.ndarray:
        return self._inverse

    @cached_property
    def _inverse(self) -> np.ndarray:
        values, above = np.empty(self.plan.length), np.zeros(0)
        for level, eliminated in zip(self.plan.levels[::-1], self._levels[::-1], strict=True):
            entries = np.empty(level.length)
            for batch, whitening, coupling in eliminated:
                fronts, width = batch.fronts(entries), batch.own.shape[1]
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
    """L⁻¹ and the pivots of each block. Only a batch that may be singular is pivoted."""
    identity = np.eye(blocks.shape[1])
    with suppress(np.linalg.LinAlgError):
        lower = np.linalg.cholesky(blocks + identity * is_held[:, None])
        whitening = np.linalg.inv(lower) * ~is_held[:, None]
        if abs(whitening).max(initial=0) ** 2 * len(identity) ** 2 < 1 / tolerance:
            return whitening, lower.diagonal(0, 1, 2) ** 2 * ~is_held
    factors = [DenseFactor(block.copy(), tolerance) for block in blocks]
    return np.array([a.whiten(identity) for a in factors]), np.array([a.pivots for a in factors])
