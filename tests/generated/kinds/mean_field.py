"""Projections of a correlated normal on independent normals in a bent chart, in closed form."""

import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import dualflat as dfl
from tests.generated.charts import BentChart

SHARE, QUICK = 1, 1


def exact_kl(mean, covariance, other_mean, other_covariance):
    ratio, shift = np.linalg.solve(other_covariance, covariance), mean - other_mean
    distance = shift @ np.linalg.solve(other_covariance, shift)
    return (np.trace(ratio) - len(mean) - np.linalg.slogdet(ratio)[1] + distance) / 2


def run(case):
    size, rng = case.pick("dimension", [1, 2, 3, 5]), case.rng
    root = rng.normal(size=(size, size))
    mean, covariance = rng.normal(size=size), root @ root.T + 0.05 * np.eye(size)
    p, chart = dfl.MultivariateNormal(mean, covariance), BentChart(case, 2 * size)

    def model(t):
        loc, log_scale = chart.plain(t).reshape(2, size)
        return dfl.Independent(dfl.Normal(loc, jnp.exp(log_scale)))

    plain = rng.normal(size=2 * size) / 2
    start = chart.bent(plain)
    ends = (mean, covariance), (plain[:size], np.diag(np.exp(2 * plain[size:])))
    assert_allclose(dfl.kl(p, model(start)), exact_kl(*ends[0], *ends[1]), rtol=1e-9)
    assert_allclose(dfl.kl(model(start), p), exact_kl(*ends[1], *ends[0]), rtol=1e-9)

    # The m-projection keeps the variances, and the e-projection the diagonal of the precision.
    alpha = case.pick("alpha", [-1, 1])
    variance = np.diag(covariance) if alpha < 0 else 1 / np.diag(np.linalg.inv(covariance))
    q = model(dfl.curved_projection(p, model, start, alpha))
    assert_allclose(q.mean, mean, atol=1e-6)
    assert_allclose(q.variance, variance, rtol=1e-6)
