"""Variance reduction: Latin hypercube draws, and systematic and balanced resampling.

Each leaves every expectation as it is, with less noise in averages than independent draws have.
"""

import numpy as np
import scipy

_HALVINGS = 2
"""How often an oversized sample is halved. More would balance it better, and take more memory."""
_RUN = 500
"""How many pairs are balanced against each other. Such runs are processed side by side, so a longer
one cancels errors better but takes more steps in Python.
"""


def latin_hypercube(rng: np.random.Generator, count: int, size: int) -> np.ndarray:
    """Return `count` standard normal rows of length `size`, one in each stratum of each axis."""
    strata = rng.permuted(np.broadcast_to(np.arange(count), (size, count)), axis=1)
    return scipy.special.ndtri((strata + rng.random((size, count))) / count).T


def systematic(rng: np.random.Generator, weights: np.ndarray, count: int) -> np.ndarray:
    """Return sorted indices by systematic resampling: each count is its expectation, rounded."""
    ends = np.cumsum(weights)
    return np.searchsorted(ends, (np.arange(count) + 1 - rng.random()) / count * ends[-1])


def balanced(
    rng: np.random.Generator, weights: np.ndarray, u: np.ndarray, count: int
) -> np.ndarray:
    """Return `count` shuffled indices of rows u, whose means and variances match the weighted ones.

    A larger systematic sample is halved repeatedly. Odd counts are paired, and in each pair one is
    rounded up and the other down, so that the errors in the moments cancel. Each row's expected
    count is still in proportion to its weight.
    """
    kept = np.flatnonzero(weights > 0)
    z = u[kept] - weights[kept] @ u[kept]
    z /= np.maximum(np.sqrt(weights[kept] @ z**2), np.finfo(float).tiny)
    order = np.argsort(-np.sum(z**2, 1), kind="stable")  # Nearer rows make up for farther ones.
    kept, z = kept[order], z[order]
    counts = np.bincount(systematic(rng, weights[kept], count * 2**_HALVINGS))
    for _ in range(_HALVINGS):
        counts, is_odd = np.divmod(counts, 2)
        pairs = rng.permuted(np.flatnonzero(is_odd).reshape(-1, 2), axis=1)
        first, second = z[pairs.T]
        takes_first = _cancelling_signs(np.c_[first - second, (first**2 - second**2) / 2]) > 0
        counts[np.where(takes_first, *pairs.T)] += 1
    return rng.permutation(np.repeat(kept[: len(counts)], counts))


def _cancelling_signs(rows: np.ndarray) -> np.ndarray:
    """Choose a sign for each row greedily, so that the sum of the signed rows stays small.

    Negating all the rows would change no sign, so the choice favours neither member of a pair.
    """
    runs = len(rows) // _RUN + 1
    signs, sums = np.empty(len(rows)), np.zeros((runs, rows.shape[1]))
    for start in range(0, len(rows), runs):
        part = rows[start : start + runs]
        chosen = np.where(np.sum(part * sums[: len(part)], 1) > 0, -1, 1)
        sums[: len(part)] += chosen[:, None] * part
        signs[start : start + runs] = chosen
    return signs
