"""The sparsity pattern of a symmetric matrix that also has a few dense rows and columns."""

from functools import cached_property
from typing import Any

import numpy as np
import scipy

from dualflat.numerics.plans import DirectPlan, Pattern, direct_plan


class Sparsity:
    """A pattern: the whole diagonal, some entries below it, and the whole of a few columns.

    The entries may be given on either side of the diagonal, and more than once.

    Attributes:
        size: The number of rows of the matrix.
        rows: The row of each stored entry: first the diagonal, then the entries below it. An
            entry's *place* is its index in this list, and in any vector of values.
        columns: The column of each stored entry.
        shared: The indices of the dense columns, which belong to parameters that all data rows
            read.
    """

    def __init__(self, size: int, rows: np.ndarray, columns: np.ndarray, shared: np.ndarray):
        self.size, self.shared = size, shared
        low, high = np.minimum(rows, columns), np.maximum(rows, columns)
        given = np.ones(np.count_nonzero(low < high), bool), (high[low < high], low[low < high])
        self._lower = scipy.sparse.csr_array(given, (size, size)).astype(int)
        self._lower.data = size + np.arange(self._lower.nnz)
        entries, diagonal = self._lower.tocoo(), np.arange(size)
        self.rows = np.concatenate([diagonal, entries.row])
        self.columns = np.concatenate([diagonal, entries.col])

    def places(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the places of some entries among the stored values."""
        low, high = np.minimum(rows, columns), np.maximum(rows, columns)
        if (is_below := low < high).any():
            low[is_below] = self._lower[high[is_below], low[is_below]]
        return low

    @cached_property
    def multiplicity(self) -> np.ndarray:
        """Return how often each stored entry occurs in the matrix: once or twice."""
        return 2.0 - (self.rows == self.columns)

    def matrix(self, values: np.ndarray) -> Any:
        """Return the whole symmetric matrix with these values, as a SciPy sparse array."""
        places = self._symmetric
        return scipy.sparse.csr_array(
            (values[places.data], places.indices, places.indptr), places.shape
        )

    def components(self) -> np.ndarray:
        """Return the number of each index's connected component, in the graph of stored entries."""
        links = self.matrix(np.ones(len(self.rows)))
        return scipy.sparse.csgraph.connected_components(links, directed=False)[1]

    def among(self, chosen: np.ndarray) -> "tuple[Sparsity, np.ndarray]":
        """Return the pattern of the block at these sorted indices, and its entries' places here."""
        rank = np.full(self.size, -1)
        rank[chosen] = np.arange(len(chosen))
        rows, columns, shared = rank[self.rows], rank[self.columns], rank[self.shared]
        places = np.flatnonzero((rows >= 0) & (columns >= 0))
        return Sparsity(len(chosen), rows[places], columns[places], shared[shared >= 0]), places

    @cached_property
    def interior(self) -> "tuple[np.ndarray, np.ndarray, Sparsity]":
        """Return the indices that are not shared, the places of their block, and its pattern."""
        chosen = np.delete(np.arange(self.size), self.shared)
        if not len(self.shared):
            return chosen, np.arange(len(self.rows)), self
        block, places = self.among(chosen)
        return chosen, places, block

    @cached_property
    def elimination(self) -> DirectPlan:
        """Return the plan for a direct factorisation of the `interior`."""
        return direct_plan(self.interior[2].below)

    @property
    def below(self) -> Pattern:
        """Return the size, and the rows and columns of the entries below the diagonal."""
        return self.size, self.rows[self.size :], self.columns[self.size :]

    @property
    def dense_entries(self) -> int:
        """Return how many numbers the dense parts of a direct factorisation would hold."""
        return max(self.elimination.entries, len(self.shared) ** 2)

    @cached_property
    def _symmetric(self) -> Any:
        """Return the whole symmetric matrix, with each entry's place as its value."""
        rows = np.concatenate([self.rows, self.columns[self.size :]])
        columns = np.concatenate([self.columns, self.rows[self.size :]])
        places = np.arange(len(self.rows))
        return scipy.sparse.csr_array(
            (np.concatenate([places, places[self.size :]]), (rows, columns)), (self.size, self.size)
        )
