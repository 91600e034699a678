"""Divergences between a correlated normal and independent normals."""

import numpy as np
from numpy.testing import assert_allclose

import dualflat as dfl


def test_independent_normals_count_as_a_multivariate_normal_in_either_order():
    p = dfl.MultivariateNormal([0, 0], [[1, 0.6], [0.6, 1]])
    q = dfl.Independent(dfl.Normal(0, [[1, 1], [0.8, 0.8]]))
    assert_allclose(dfl.kl(p, q)[0], -np.log(0.8))
    assert_allclose(dfl.kl(q, p)[1], -np.log(0.8))
    affinity = 0.64**0.25 / np.sqrt(1 - 0.3**2)
    assert_allclose(dfl.divergences.hellinger_squared(q, p)[0], 1 - affinity)
    cost = (1.6**0.5 - 1) ** 2 + (0.4**0.5 - 1) ** 2
    assert_allclose(dfl.divergences.wasserstein_squared(p, q)[0], cost)
