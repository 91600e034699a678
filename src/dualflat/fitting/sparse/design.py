"""The constant Jacobian J of the rows' linear predictors, and the chain rule through it, on NumPy.

Arrays over predictors have the shape (predictors, rows), or (predictors, rows, columns).
"""

from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
import scipy

_LEAST_EIGENVALUE = 1e-3
"""Above this, the Gram matrix of unit columns keeps 13 digits, and is much quicker than QR."""


class Reads:
    """Which of a row's parameters each predictor reads. The shared ones are counted first."""

    def __init__(self, is_read: np.ndarray, shared: np.ndarray):
        self.is_read, self.count = is_read, len(is_read)
        predictors, slots = np.nonzero(is_read)
        self.is_shared = slots < len(shared)
        self.of_shared, self.slots = predictors[self.is_shared], slots[self.is_shared]
        self.indices = shared[self.slots]
        self.of_own, self.own_slots = (
            predictors[~self.is_shared],
            slots[~self.is_shared] - len(shared),
        )
        ends = np.searchsorted(self.of_shared, np.arange(self.count + 1))
        self.spans = {a: slice(*ends[a : a + 2]) for a in np.unique(self.of_shared)}
        """For each predictor that reads shared parameters, its columns among all such entries."""

    def touched(self, is_moved: np.ndarray) -> np.ndarray:
        """The predictors that read a parameter that is looked up, or a shared one that is moved."""
        return np.union1d(self.of_own, self.of_shared[is_moved[self.indices]])


class Lines(NamedTuple):
    """One term, left ⊗ right, of some lines of each row's symmetric matrix over the predictors."""

    predictors: np.ndarray
    left: np.ndarray
    """The left factor, with a line for each of the `predictors`."""
    right: np.ndarray


class Sums(NamedTuple):
    """The parts of Jᵀ W J, which `Design.assemble` adds to. Columns are the `Reads`'s entries."""

    values: np.ndarray
    across: np.ndarray
    shared: np.ndarray


class Design:
    """J for one chunk of rows."""

    def __init__(
        self,
        pattern: Reads,
        size: int,
        entries: np.ndarray,
        indices: np.ndarray,
        places: np.ndarray,
    ):
        """The last three have a line for each entry, looked-up slot and pair of slots."""
        self.pattern, self.size, self.rows = pattern, size, entries.shape[1]
        self._dense, sparse = entries[pattern.is_shared], entries[~pattern.is_shared]
        self._sparse = {}
        for a in np.unique(pattern.of_own):
            own = pattern.of_own == a
            starts = np.arange(self.rows + 1, dtype=np.int32) * int(own.sum())
            parts = sparse[own].T.ravel(), indices[pattern.own_slots[own]].T.ravel(), starts
            matrix = scipy.sparse.csr_array(parts, (self.rows, size))
            self._sparse[a] = matrix, matrix.T
        self._pairs = []
        """Each item is a pair of looked-up entries of J: their two predictors, each row's place in
        the sparse matrix, and each row's product of the two entries."""
        for e, f in combinations_with_replacement(range(len(sparse)), 2):
            low, high = sorted(pattern.own_slots[[e, f]])
            own = places[high * (high + 1) // 2 + low]
            # Where a row reads one parameter twice, both of the pair's entries lie on the diagonal.
            products = sparse[e] * sparse[f] * (1 + ((own < size) & (e != f)))
            products = products[:1].copy() if (products == products[0]).all() else products
            self._pairs.append((*pattern.of_own[[e, f]], own, products))

    def push(self, frame: np.ndarray) -> np.ndarray:
        """J times a vector or a matrix."""
        pattern, pushed = self.pattern, np.zeros((self.pattern.count, self.rows, *frame.shape[1:]))
        for a, span in pattern.spans.items():
            np.dot(self._dense[span].T, frame[pattern.indices[span]], out=pushed[a])
        for a, (matrix, _) in self._sparse.items():
            pushed[a] += matrix @ frame
        return pushed

    def pull(self, covectors: np.ndarray) -> np.ndarray:
        """Jᵀ times an array over the predictors."""
        pattern, total = self.pattern, np.zeros((self.size, *covectors.shape[2:]))
        for a, span in pattern.spans.items():
            total[pattern.indices[span]] += self._dense[span] @ covectors[a]
        for a, (_, transposed) in self._sparse.items():
            total += transposed @ covectors[a]
        return total

    def assemble(self, lines: Lines, sums: Sums, has_shared_lines: bool) -> None:
        """Add Jᵀ W J to the sums, for the part of W that the lines hold."""
        pattern, left = self.pattern, dict(zip(lines.predictors, lines.left, strict=True))
        for a, b, places, products in self._pairs:
            if a in left:
                np.add.at(sums.values, places, products * left[a] * lines.right[b])
        if not len(pattern.of_shared):
            return
        right = np.empty(self._dense.shape[::-1])
        spans = pattern.spans if has_shared_lines else {}
        for a in left.keys() & (self._sparse.keys() | spans.keys()):
            for b, span in pattern.spans.items():
                np.multiply(self._dense[span], left[a] * lines.right[b], out=right.T[span])
            if a in self._sparse:
                sums.across[:] += self._sparse[a][1] @ right
            if a in spans:
                sums.shared[spans[a]] += self._dense[spans[a]] @ right

    def weights_of_line(self, line: int, weights: np.ndarray) -> np.ndarray:
        """The gradient of weights · `Sums.values` in one line of each row's matrix."""
        gradient = np.zeros((self.pattern.count, self.rows))
        for a, b, places, products in self._pairs:
            if a == line:
                gradient[b] += products * weights.take(places)
        return gradient

    def scores(self, slopes: np.ndarray) -> "scipy.sparse.csr_array":
        """Each row's gradient in the parameters, from its gradient in the predictors."""
        pattern = self.pattern
        starts = np.arange(self.rows + 1) * len(pattern.indices)
        values = (self._dense * slopes[pattern.of_shared]).T.ravel()
        parts = values, np.tile(pattern.indices, self.rows), starts
        total = scipy.sparse.csr_array(parts, (self.rows, self.size))
        own = (matrix * slopes[a][:, None] for a, (matrix, _) in self._sparse.items())
        return scipy.sparse.csr_array(sum(own, total))


def square_root(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """A square matrix R with RᵀR = AᵀA, for the blocks of A, to the digits of A itself."""
    gram = np.sum([block.T @ block for block in blocks], 0)
    norms = np.sqrt(np.diagonal(gram))
    units = np.where(norms > 0, norms, 1)
    if not np.isfinite(norms).all():
        return np.nan * gram
    values, axes = np.linalg.eigh(gram / units / units[:, None] + np.diag(norms == 0))
    if values.min(initial=1) > _LEAST_EIGENVALUE:
        return (axes * np.sqrt(values)).T * norms
    return np.asarray(np.linalg.qr(np.vstack([0 * gram, *blocks]), "r"))
