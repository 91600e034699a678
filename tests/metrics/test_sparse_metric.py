"""A sparse metric that is too large to factor, against a graph's known null space."""

import numpy as np
import pytest

from dualflat.metrics import SparseMetric, sparse
from dualflat.metrics.sparsity import Sparsity


@pytest.mark.parametrize("pairs", [1, 8, 30])
def test_conjugate_gradients_find_a_null_space_of_any_dimension(pairs, monkeypatch):
    """Only the difference within each pair is identified. Five other parameters stand alone."""
    monkeypatch.setattr(sparse, "MAX_DENSE_ENTRIES", -1)
    size, first = 2 * pairs + 5, 2 * np.arange(pairs)
    pattern = Sparsity(size, first, first + 1, shared=np.zeros(0, int))
    metric = SparseMetric(pattern, np.r_[np.ones(size), -np.ones(pairs)], np.zeros((size, 0)))
    inverse = metric.invert()
    assert inverse.rank == np.linalg.matrix_rank(metric.at(np.arange(size))) == pairs + 5
    assert inverse.unidentified.tolist() == [True] * 2 * pairs + [False] * 5
