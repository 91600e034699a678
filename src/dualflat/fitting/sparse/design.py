"""The design matrix J from the parameters to the rows' linear predictors, and products with it.

Arrays over predictors have the shape (predictors, rows), or (predictors, rows, columns).
"""

from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
import scipy

from dualflat.numerics.linalg import or_one

_LEAST_EIGENVALUE = 1e-3
"""Above this eigenvalue, a Gram matrix of unit columns keeps 13 digits, and is quicker than QR."""


class DesignPattern:
    """The entries of J that are nonzero in some row of the data.

    Every row reads the *shared* parameters, such as slopes. It also *looks up* a few others by an
    index, such as its group's level. Each such read is a *slot*.

    Attributes:
        is_read: Whether each predictor reads each of those, with the shape (predictors, reads).
        count: The number of predictors.
        is_shared: For each entry, whether its parameter is shared.
        shared_predictors: The predictor of each shared entry.
        shared_indices: The index of its parameter.
        lookup_predictors: The predictor of each looked-up entry.
        lookup_slots: Its slot.
        spans: For each predictor that has shared entries, their slice among all the shared ones.
    """

    def __init__(self, is_read: np.ndarray, shared: np.ndarray):
        self.is_read, self.count = is_read, len(is_read)
        predictors, reads = np.nonzero(is_read)
        self.is_shared = reads < len(shared)
        self.shared_predictors = predictors[self.is_shared]
        self.shared_indices = shared[reads[self.is_shared]]
        self.lookup_predictors = predictors[~self.is_shared]
        self.lookup_slots = reads[~self.is_shared] - len(shared)
        ends = np.searchsorted(self.shared_predictors, np.arange(self.count + 1))
        self.spans = {a: slice(*ends[a : a + 2]) for a in np.unique(self.shared_predictors)}

    def predictors_reading(self, is_wanted: np.ndarray) -> np.ndarray:
        """Return the predictors that read a looked-up parameter, or a wanted shared one."""
        reading_shared = self.shared_predictors[is_wanted[self.shared_indices]]
        return np.union1d(self.lookup_predictors, reading_shared)


class OuterProduct(NamedTuple):
    """One term left ⊗ right of W, each data row's Hessian or metric in its predictors."""

    predictors: np.ndarray
    left: np.ndarray
    """The left factor at the `predictors`. It is 0 at the others."""
    right: np.ndarray
    """The right factor, at all predictors."""


class Sums(NamedTuple):
    """The three blocks of Jᵀ W J, which `Design.accumulate` adds to in place."""

    values: np.ndarray
    """The sparse block among the looked-up parameters, as the values of its lower triangle."""
    across: np.ndarray
    """The block between all parameters and the shared entries of the `DesignPattern`."""
    shared: np.ndarray
    """The block among those shared entries."""


class Design:
    """J for one chunk of rows: dense for the shared parameters, and sparse for the rest."""

    def __init__(
        self,
        pattern: DesignPattern,
        size: int,
        entries: np.ndarray,
        indices: np.ndarray,
        places: np.ndarray,
    ):
        """Store J, and each product of two of its looked-up entries.

        Args:
            pattern: The entries that J has.
            size: The number of parameters.
            entries: Their values, with the shape (entries, rows).
            indices: The parameter that each row looks up, with the shape (slots, rows).
            places: The position in `Sums.values` for each pair of slots, as (pairs, rows).
        """
        self.pattern, self.size, self.rows = pattern, size, entries.shape[1]
        self._dense, looked_up = entries[pattern.is_shared], entries[~pattern.is_shared]
        self._sparse = {}
        """For each predictor that looks parameters up, its sparse matrix and the transpose."""
        for a in np.unique(pattern.lookup_predictors):
            in_a = pattern.lookup_predictors == a
            starts = np.arange(self.rows + 1, dtype=np.int32) * int(in_a.sum())
            parts = looked_up[in_a].T.ravel(), indices[pattern.lookup_slots[in_a]].T.ravel(), starts
            matrix = scipy.sparse.csr_array(parts, (self.rows, size))
            self._sparse[a] = matrix, matrix.T
        self._pairs = []
        """For each pair of looked-up entries: their two predictors, and for each row, the position
        in `Sums.values` and the product of the two entries."""
        for e, f in combinations_with_replacement(range(len(looked_up)), 2):
            low, high = sorted(pattern.lookup_slots[[e, f]])
            place = places[high * (high + 1) // 2 + low]
            # Where a row reads one parameter twice, both of the pair's entries lie on the diagonal.
            products = looked_up[e] * looked_up[f] * (1 + ((place < size) & (e != f)))
            products = products[:1].copy() if (products == products[0]).all() else products
            self._pairs.append((*pattern.lookup_predictors[[e, f]], place, products))

    def push(self, v: np.ndarray) -> np.ndarray:
        """Return J v, for a vector or a matrix over the parameters."""
        pattern, product = self.pattern, np.zeros((self.pattern.count, self.rows, *v.shape[1:]))
        for a, span in pattern.spans.items():
            np.dot(self._dense[span].T, v[pattern.shared_indices[span]], out=product[a])
        for a, (matrix, _) in self._sparse.items():
            product[a] += matrix @ v
        return product

    def pull(self, covectors: np.ndarray) -> np.ndarray:
        """Return Jᵀ times an array over the predictors."""
        pattern, total = self.pattern, np.zeros((self.size, *covectors.shape[2:]))
        for a, span in pattern.spans.items():
            total[pattern.shared_indices[span]] += self._dense[span] @ covectors[a]
        for a, (_, transposed) in self._sparse.items():
            total += transposed @ covectors[a]
        return total

    def accumulate(self, term: OuterProduct, sums: Sums, with_shared_block: bool) -> None:
        """Add Jᵀ W J to the sums, for one term of W. `Sums.shared` is skipped unless asked for."""
        pattern, left = self.pattern, dict(zip(term.predictors, term.left, strict=True))
        for a, b, places, products in self._pairs:
            if a in left:
                np.add.at(sums.values, places, products * left[a] * term.right[b])
        if not pattern.spans:
            return
        weighted = np.empty(self._dense.shape[::-1])
        spans = pattern.spans if with_shared_block else {}
        for a in left.keys() & (self._sparse.keys() | spans.keys()):
            for b, span in pattern.spans.items():
                np.multiply(self._dense[span], left[a] * term.right[b], out=weighted.T[span])
            if a in self._sparse:
                sums.across[:] += self._sparse[a][1] @ weighted
            if a in spans:
                sums.shared[spans[a]] += self._dense[spans[a]] @ weighted

    def pull_to_hessian(self, predictor: int, weights: np.ndarray) -> np.ndarray:
        """Return the gradient of weights · `Sums.values` in W[predictor, :], for each data row."""
        gradient = np.zeros((self.pattern.count, self.rows))
        for a, b, places, products in self._pairs:
            if a == predictor:
                gradient[b] += products * weights.take(places)
        return gradient

    def scores(self, slopes: np.ndarray) -> "scipy.sparse.csr_array":
        """Return each row's gradient in the parameters, from its gradient in the predictors."""
        indices = self.pattern.shared_indices
        values = (self._dense * slopes[self.pattern.shared_predictors]).T.ravel()
        parts = values, np.tile(indices, self.rows), np.arange(self.rows + 1) * len(indices)
        shared = scipy.sparse.csr_array(parts, (self.rows, self.size))
        looked_up = (matrix * slopes[a][:, None] for a, (matrix, _) in self._sparse.items())
        return scipy.sparse.csr_array(sum(looked_up, shared))


def square_root(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """Return a square R with RᵀR = AᵀA, for the stacked blocks A, to the digits of A itself."""
    gram = np.sum([block.T @ block for block in blocks], 0)
    norms = np.sqrt(np.diagonal(gram))
    units = or_one(norms)
    if not np.isfinite(norms).all():
        return np.nan * gram
    values, axes = np.linalg.eigh(gram / units / units[:, None] + np.diag(norms == 0))
    if values.min(initial=1) > _LEAST_EIGENVALUE:
        return (axes * np.sqrt(values)).T * norms
    return np.asarray(np.linalg.qr(np.vstack([0 * gram, *blocks]), "r"))
