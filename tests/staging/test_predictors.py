"""Sparse derivatives through linear predictors, against dense ones of the model itself."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dualflat as dfl
from dualflat.execution.policy import lazy_jit
from dualflat.fitting.sparse import estimator

LEVELS = 300
MEANS = {
    "linear": lambda w, u, r: r["x"] @ w + u[r["g"]] - 2 * u[r["h"]] / 3,
    "a factor": lambda w, u, r: w[0] * u[r["g"]] + r["x"][1:] @ w[1:],
    "masked": lambda w, u, r: jnp.where(r["x"][0] > 0, u[r["g"]], w[0]) + r["x"][1:] @ w[1:],
    "many units": lambda w, u, r: jnp.tanh(r["x"] * w).sum() + u[r["g"]],
    "a dose of 0": lambda w, u, r: jnp.sqrt(r["dose"] * (w[0] + 3)) + r["x"] @ w + u[r["g"]],
}


@pytest.mark.parametrize("name", MEANS)
def test_a_sparse_fit_is_the_dense_one(rng, monkeypatch, name):
    size = 10 * LEVELS
    rows = {"x": rng.normal(size=(size, 20)), "dose": rng.integers(3, size=size)}
    rows |= {"g": np.arange(size) % LEVELS, "h": rng.integers(LEVELS, size=size)}
    start = rng.uniform(0.3, 0.6, 20), rng.normal(size=LEVELS)
    y = rng.normal(lazy_jit(jax.vmap(MEANS[name], (None, None, 0)))(*start, rows), 0.1)
    weights = rng.integers(1, 3, size) * (np.arange(size) != 7)
    model = lambda p, r: dfl.Normal(MEANS[name](*p, r), 0.1)  # noqa: E731
    fit = partial(dfl.fit, model, start, log_prior=lambda p: -jnp.sum(jnp.hstack(p) ** 2))
    sparse = fit(rows, y, weights=weights)
    monkeypatch.setattr(estimator, "_ALWAYS_DENSE", np.inf)
    dense = fit(rows, y, weights=weights)
    assert (sparse.route, dense.route) == ("sparse", "dense")
    assert_allclose(sparse.loss, dense.loss, 1e-10)
    assert_allclose(np.hstack(sparse.stderr), np.hstack(dense.stderr), 1e-5)
