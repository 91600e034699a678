"""Fits whose rows read few parameters, against the dense solver, statsmodels and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import statsmodels.api as sm
from numpy.testing import assert_allclose

import dualflat as dfl
from dualflat.fitting.latent.frames import apply_frame
from dualflat.fitting.sparse import estimator
from dualflat.metrics import SparseMetric, sparse
from dualflat.metrics.sparsity import Sparsity
from dualflat.staging.slots import find_slots
from dualflat.staging.tracing import Staged

LEVELS = 300


def as_metric(matrix, shared):
    lower = scipy.sparse.tril(matrix).tocoo()
    where = Sparsity(matrix.shape[0], lower.row, lower.col, np.array(shared, int))
    return SparseMetric(
        where, matrix[where.rows, where.columns], np.zeros((where.size, len(shared)))
    )


def laplacian(side):
    steps = scipy.sparse.csr_array(np.diff(np.eye(side), axis=0))
    return scipy.sparse.kronsum(steps.T @ steps, steps.T @ steps).tocsr()


@pytest.mark.parametrize("shared", [[], [3, 700]])
def test_the_factor_of_a_lattice_agrees_with_numpy(shared, rng):
    matrix = (laplacian(35) + scipy.sparse.diags_array(rng.uniform(0.01, 1, 35**2))).tocsr()
    metric, dense = as_metric(matrix, shared), matrix.toarray()
    factor, inverse, where = metric.factor(), np.linalg.inv(dense), metric.sparsity
    assert len(where.elimination.stages) > 2
    assert_allclose(factor.log_det, np.linalg.slogdet(dense)[1], rtol=1e-12)
    assert_allclose(factor.selected_inverse(), inverse[where.rows, where.columns], rtol=1e-10)
    frame = factor.colour(np.eye(len(dense)))
    assert_allclose(frame @ frame.T, inverse, atol=1e-12)


def test_a_factor_tells_singular_from_indefinite():
    matrix = scipy.sparse.block_diag([laplacian(30), [[2.0]]]).tocsr()
    inverse = as_metric(matrix, []).invert()
    assert inverse.rank == 900
    assert inverse.unidentified.tolist() == [True] * 900 + [False]
    assert (as_metric(matrix, []).plus_diagonal(-0.01).factor().pivots < 0).any()


def turned(t):
    return apply_frame(t[6:].reshape(97, 2), t[2:6].reshape(2, 2))


READERS = {
    "index": (lambda t, g, x: t[0] * x + t[1:][g], 1, 1),
    "difference": (lambda t, g, x: t[g] - t[(3 * g) % 100], 0, 2),
    "scaled first": (lambda t, g, x: (jnp.exp(t[0]) * t[1:])[g], 1, 1),
    "reference level": (lambda t, g, x: jnp.concatenate([jnp.zeros(1), t])[g], 0, 1),
    "set to zero": (lambda t, g, x: t.at[0].set(0)[g], 0, 1),
    "take": (lambda t, g, x: jnp.take(t, g + 150, mode="fill", fill_value=2.0), 0, 1),
    "column": (lambda t, g, x: t.reshape(100, 2)[:, 1][g] * x, 0, 1),
    "mixed": (lambda t, g, x: (t.reshape(100, 2) @ t[:4].reshape(2, 2))[g].sum(), 0, 6),
    "turned line": (lambda t, g, x: turned(t)[g % 97] @ jnp.array([1, x]), 4, 2),
    "turned lines": (lambda t, g, x: turned(t)[jnp.array([g, g // 2]) % 97].std(0)[1], 4, 4),
    "turned entries": (lambda t, g, x: turned(t)[g, g % 2] + x * turned(t)[g, 1], 4, 2),
    "turned column": (lambda t, g, x: turned(t)[:, 1][g], 4, 2),
    "one-hot": (lambda t, g, x: (x * jax.nn.one_hot(g, 200)).at[199].set(1) @ t, 0, 2),
    "centred": (lambda t, g, x: (t - t.mean())[g], 200, 0),
    "own index": (lambda t, g, x: t[g + (t[0] > 0)], 200, 0),
}


@pytest.mark.jax_version
@pytest.mark.parametrize("name", READERS)
def test_a_row_is_rewritten_in_what_it_reads(name, rng):
    function, shared, own = READERS[name]
    point, x = rng.normal(size=200), (np.arange(0, 98, 7), rng.normal(size=14))
    model = Staged(lambda t, row: function(t, *row), point, (x[0][0], x[1][0]))
    slots = find_slots(model, 200, x, 14)
    assert (len(slots.shared), slots.looked_up.shape[1]) == (shared, own)
    local = jax.vmap(lambda own, row: slots.model((point[slots.shared], own), row))
    expected = jax.vmap(lambda row: function(jnp.asarray(point), *row))(x)
    assert_allclose(local(point[slots.looked_up], (x, slots.nonzeros)), expected, rtol=1e-12)


@pytest.fixture
def counts(rng):
    g, x = np.arange(3000) % LEVELS, rng.normal(size=(3000, 2))
    return (g, x), rng.poisson(np.exp(1.5 + rng.normal(0, 0.3, LEVELS)[g] + x @ [0.2, -0.1]))


def poisson(p, row):
    return dfl.Poisson(jnp.exp(p["u"][row[0]] + row[1] @ p["w"]))


START = {"u": np.zeros(LEVELS), "w": np.zeros(2)}


def flat(tree):
    return np.concatenate([np.ravel(a) for a in jax.tree.leaves(tree)])


def is_sparse(result):
    return result.route == "sparse"


@pytest.mark.default_flags
def test_a_factor_agrees_with_statsmodels(counts):
    (g, x), y = counts
    design = np.hstack([np.eye(LEVELS)[g], x])
    peer = sm.GLM(y, design, sm.families.Poisson()).fit(tol=1e-12)
    one_hot = dfl.fit(lambda w, x: dfl.Poisson(jnp.exp(x @ w)), np.zeros(LEVELS + 2), design, y)
    for result in dfl.fit(poisson, START, (g, x), y), one_hot:
        assert is_sparse(result)
        assert_allclose(flat(result.params), peer.params, atol=1e-7)
        assert_allclose(flat(result.stderr), peer.bse, rtol=1e-6)
        assert_allclose(result.covariance, peer.cov_params(), atol=1e-8)
        assert_allclose(result.aic, peer.aic)


def censored(p, row):
    return dfl.Censored(
        dfl.Normal(p["u"][row[0]] + row[1][0] * p["w"][0], jnp.exp(p["w"][1])), lower=2
    )


@pytest.mark.parametrize(
    "options",
    [
        {"sandwich": True},
        {"weights": np.arange(3000) % 7, "sandwich": True},
        {"clusters": np.arange(3000) % 41},
        {"log_prior": lambda p: -jnp.sum(p["u"] ** 2)},
        {"bounds": (None, {"u": 1.8}), "fixed": {"w": [False, True]}},
        {"model": censored},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_give_what_the_dense_solver_gives(options, counts, monkeypatch):
    options = {"model": poisson} | options
    x, y = counts[0], np.maximum(counts[1], 2)
    ours = dfl.fit(params=START, x=x, y=y, **options)
    monkeypatch.setattr(estimator, "_ALWAYS_DENSE", np.inf)
    dense = dfl.fit(params=START, x=x, y=y, **options)
    assert (is_sparse(ours), is_sparse(dense)) == (True, False)
    assert ours.active_bounds == dense.active_bounds
    assert_allclose(ours.to_frame(), dense.to_frame(), rtol=1e-4, atol=1e-6)
    assert_allclose(ours.aic, dense.aic)
    contrast = lambda p: p["u"][:3] - p["w"][0]  # noqa: E731
    assert_allclose(ours.derive(contrast).stderr, dense.derive(contrast).stderr, rtol=1e-5)


@pytest.mark.default_flags
def test_a_level_with_only_zeros_is_named(rng):
    g = np.arange(60_000) % 20_000
    y = (1 + rng.poisson(3, len(g))) * (g != 12_345)
    with pytest.raises(dfl.NoOptimumError, match=r"as params\[12345\] -> -inf\."):
        dfl.fit(lambda u, g: dfl.Poisson(jnp.exp(u[g])), np.zeros(20_000), g, y)


def test_a_constant_beside_every_level_is_not_identified(counts):
    model = lambda p, row: dfl.Poisson(poisson(p, row).rate * jnp.exp(p["c"]))  # noqa: E731
    result, plain = dfl.fit(model, START | {"c": 0.0}, *counts), dfl.fit(poisson, START, *counts)
    assert (result.rank, len(result.unidentified)) == (LEVELS + 2, LEVELS + 1)
    assert_allclose(result.stderr["w"], plain.stderr["w"], rtol=1e-6)
    assert_allclose(result.log_likelihood, plain.log_likelihood)


def test_conjugate_gradients_take_over_where_the_factors_fill_in(rng, monkeypatch):
    a, b = rng.integers(LEVELS, size=(2, 20_000))
    skill, home = rng.normal(0, 0.5, LEVELS), 0.3
    y = rng.logistic(size=len(a)) < home + skill[a] - skill[b]
    model = lambda p, row: dfl.Bernoulli(logits=p["home"] + p["s"][row[0]] - p["s"][row[1]])  # noqa: E731
    start = {"home": 0.0, "s": np.zeros(LEVELS)}
    direct = dfl.fit(model, start, (a, b), y)
    monkeypatch.setattr(sparse, "MAX_FRAME_DIMENSION", 0)
    monkeypatch.setattr(sparse, "MAX_DENSE_ENTRIES", 0)
    monkeypatch.setattr("dualflat.fitting.covariance.MAX_FRAME_DIMENSION", 0)
    result = dfl.fit(model, start, (a, b), y)
    assert result.rank == direct.rank == LEVELS
    assert result.unidentified == direct.unidentified
    assert_allclose(result.log_likelihood, direct.log_likelihood, rtol=1e-12)
    assert_allclose(result.stderr["home"], direct.stderr["home"], rtol=1e-6)


def test_covariances_that_are_too_large_to_keep_are_formed_on_request(counts, monkeypatch):
    kept = dfl.fit(poisson, START, *counts, sandwich=True)
    monkeypatch.setattr("dualflat.fitting.covariance.MAX_FRAME_DIMENSION", 0)
    result = dfl.fit(poisson, START, *counts, sandwich=True)
    assert max(leaf.size for leaf in jax.tree.leaves(result.uncertainty)) == LEVELS + 2
    assert_allclose(result.covariance, kept.covariance)
    assert_allclose(result.sandwich_covariance, kept.sandwich_covariance)


@pytest.mark.parametrize("degree", [2, 3])
def test_powers_of_a_year_beside_many_levels_keep_their_digits(degree, rng):
    g, t = np.arange(3000) % LEVELS, rng.uniform(-20, 20, 3000)
    y = rng.normal(size=LEVELS)[g] + t**2 / 100 + rng.normal(size=3000)
    model = lambda p, row: dfl.Normal(p["u"][row[0]] + row[1] @ p["w"], 1.0)  # noqa: E731
    powers, start = 1 + np.arange(degree), {"u": np.zeros(LEVELS), "w": np.zeros(degree)}
    result = dfl.fit(model, start, (g, (2000 + t[:, None]) ** powers), y)
    peer = sm.OLS(y, np.c_[np.eye(LEVELS)[g], t[:, None] ** powers]).fit()
    assert is_sparse(result)
    assert result.rank == LEVELS + degree
    assert_allclose(result.params["w"][-1], peer.params[-1], atol=1e-4 * peer.bse[-1])
    assert_allclose(result.stderr["w"][-1], peer.bse[-1] / peer.scale**0.5, rtol=1e-5)
