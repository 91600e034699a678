"""The one covariance of a result, and the errors that it withholds."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import dualflat as dfl


def linear(w, x):
    return dfl.Normal(x @ w, 1.0)


def influences(x, y):
    """Each row's effect on the coefficients of least squares."""
    solver = np.linalg.pinv(x)
    return solver * (y - x @ solver @ y)


@pytest.mark.parametrize("entry", ["fit", "least_squares"])
def test_every_interval_and_table_reads_the_sandwich(entry, rng):
    x = np.c_[np.ones(60), rng.normal(size=60)]
    y = np.exp(x[:, 1]) * rng.normal(size=60)
    if entry == "fit":
        result, law = dfl.fit(linear, np.zeros(2), x, y, sandwich=True), stats.norm
    else:
        result, law = dfl.least_squares(lambda w: x @ w - y, [0, 0], sandwich=True), stats.t(58)
    reach = law.isf(0.025) * np.linalg.norm(influences(x, y), axis=1)
    expected = np.linalg.pinv(x) @ y + np.outer([-1, 1], reach)
    assert_allclose(result.interval(), expected, atol=1e-7)
    assert_allclose(result.derive(lambda w: w).interval(), expected, atol=1e-7)
    assert_allclose(result.to_frame()[["lower", "upper"]].T, expected, atol=1e-7)
    assert_allclose(pickle.loads(pickle.dumps(result)).interval(), expected, atol=1e-7)
    with pytest.raises(ValueError, match="without the sandwich"):
        result.interval(method="profile")


@pytest.mark.parametrize("is_censored", [False, True])
def test_a_single_treated_cluster_leaves_its_effect_without_an_error(is_censored, rng):
    groups, y = np.arange(200) % 10, rng.normal(size=200)
    x = np.c_[np.ones(200), groups == 0]
    model = (lambda w, x: dfl.Censored(linear(w, x), lower=-9)) if is_censored else linear
    result = dfl.fit(model, np.zeros(2), x, y, clusters=groups)
    totals = np.bincount(groups, influences(x, y)[0])
    assert_allclose(result.stderr, [np.sqrt(totals @ totals * 10 / 9), np.nan], rtol=1e-6)
    assert np.isnan(result.derive(jnp.sum).stderr)
    assert np.isnan(result.covariance).tolist() == [[False, True], [True, True]]
    assert "no error for params[1]" in result.summary()
    with pytest.raises(dfl.DomainError, match="One cluster or one row alone"):
        result.predictive(model, x[:1], key=jax.random.key(0))


def test_fixed_effects_of_the_clusters_leave_a_slope_its_error(rng):
    groups, year, y = np.arange(90) % 6, rng.integers(1990, 2020, 90), rng.normal(size=90)
    x = np.c_[year, np.eye(6)[groups]]
    result = dfl.fit(linear, np.zeros(7), x, y, clusters=groups)
    totals = np.bincount(groups, influences(x, y)[0])
    assert_allclose(result.stderr[0], np.sqrt(totals @ totals * 6 / 5), rtol=1e-6)
    assert np.isnan(result.derive(lambda w: 2005 * w[0] + w[1]).stderr)


def test_a_row_that_has_a_parameter_to_itself_leaves_it_without_an_error(rng):
    x, y = np.c_[np.ones(30), np.arange(30) == 0], rng.normal(size=30)
    expected = [np.linalg.norm(influences(x, y)[0]), np.nan]
    curve = dfl.least_squares(lambda w: x @ w - y, np.zeros(2), sandwich=True)
    for result in curve, dfl.fit(linear, np.zeros(2), x, y, sandwich=True):
        assert_allclose(result.sandwich_stderr, expected, rtol=1e-6)


def test_clusters_that_agree_exactly_give_no_error():
    rate = lambda w, _: dfl.Poisson(jnp.exp(w))  # noqa: E731
    assert np.isnan(dfl.fit(rate, 0.0, None, [1, 3, 4, 0], clusters=[0, 0, 1, 1]).stderr)


def test_the_levels_of_a_sparse_fit_have_no_error_if_they_are_the_clusters(rng):
    groups, x, y = np.arange(900) % 300, rng.normal(size=900), rng.normal(size=900)
    model = lambda p, row: dfl.Normal(p["slope"] * row[1] + p["u"][row[0]], 1.0)  # noqa: E731
    result = dfl.fit(model, {"slope": 0.0, "u": np.zeros(300)}, (groups, x), y, clusters=groups)
    totals = np.bincount(groups, influences(np.c_[x, np.eye(300)[groups]], y)[0])
    assert_allclose(result.stderr["slope"], np.sqrt(totals @ totals * 300 / 299), rtol=1e-6)
    assert np.isnan(result.stderr["u"]).all()


@pytest.mark.parametrize("bounds", [None, ([None, None, -1], None)], ids=["free", "bounded"])
def test_errors_keep_their_digits_for_a_year_and_its_square(bounds, rng):
    """No response is censored, so the observed information is that of least squares."""
    year, y = rng.integers(1995, 2015, 80).astype(float), rng.normal(size=80)
    x, centred = (np.vander(t, 3, increasing=True) for t in (year, year - 2005))
    model = lambda w, x: dfl.Censored(linear(w, x), lower=-9)  # noqa: E731
    result = dfl.fit(model, np.zeros(3), x, y, bounds=bounds)
    solver = np.linalg.pinv(centred)
    assert_allclose(result.stderr[2], np.linalg.norm(solver[2]), rtol=1e-6)
    fitted = result.derive(lambda w: x @ w)
    assert_allclose(fitted.stderr, np.linalg.norm(centred @ solver, axis=1), rtol=1e-6)
    assert result.steps < 40


def test_a_bound_that_is_not_met_gives_dependent_parameters_no_error(rng):
    result = dfl.fit(linear, [0.0, 0.0], np.ones((20, 2)), rng.normal(size=20), bounds=(-9, 9))
    assert (result.rank, len(result.unidentified)) == (1, 2)


def test_a_batch_of_results_has_its_errors_in_the_shape_of_its_parameters(rng):
    x, y = rng.normal(size=(20, 3)), rng.normal(size=20)
    model = lambda p, x: dfl.Normal(x[:2] @ p["a"] + x[2] * p["b"], 1.0)  # noqa: E731
    result = dfl.fit(model, {"a": np.zeros(2), "b": 0.0}, x, y)
    batch = jax.tree.map(lambda a: np.stack([a, a]), result)
    expected = np.linalg.inv(x.T @ x)
    assert_allclose(batch.covariance, [expected] * 2)
    assert_allclose(batch.stderr["b"], [expected[2, 2] ** 0.5] * 2)


def test_clusters_and_bounds_under_jit(rng):
    groups, y = np.arange(60) % 6, rng.normal(size=60)
    x = np.c_[np.ones(60), groups == 0]

    def errors(groups):
        return dfl.fit(
            linear, np.zeros(2), x, y, clusters=groups, bounds=(-9, 9), throw=False
        ).stderr

    totals = np.bincount(groups, influences(x, y)[0])
    assert_allclose(jax.jit(errors)(groups), [np.sqrt(totals @ totals * 6 / 5), np.nan], rtol=1e-6)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("wrapper", ["censored", "inflated"])
def test_a_curved_ridge_is_unidentified_under_the_observed_information(wrapper, seed):
    rng = np.random.default_rng(seed)
    y = np.minimum(rng.poisson(3, 200) * (rng.random(200) < 0.8), 5)
    wrap = {
        "censored": lambda p: dfl.Censored(p, upper=5),
        "inflated": lambda p: dfl.ZeroInflated(p, 0.2),
    }[wrapper]
    values, counts = np.unique(y, return_counts=True)
    fit = partial(dfl.fit, x=None, y=values, weights=counts)
    ridge = fit(lambda w, _: wrap(dfl.Poisson(w[0] * w[1])), rng.uniform(0.5, 3, 2))
    plain = fit(lambda w, _: wrap(dfl.Poisson(w)), 1.0)
    assert (ridge.rank, len(ridge.unidentified)) == (1, 2)
    assert_allclose(ridge.aic, plain.aic)


def test_a_profile_that_levels_off_where_the_model_loses_its_digits_is_unbounded():
    # R's BOD data. At rates of 0 and ∞ the curve is a line and a constant, which both fit at 99%.
    t, demand = np.array([1, 2, 3, 4, 5, 7]), np.array([8.3, 10.3, 19, 16, 15.6, 19.8])
    curve = lambda p: p[0] * (1 - jnp.exp(-jnp.exp(p[1]) * t)) - demand  # noqa: E731
    lower, upper = dfl.least_squares(curve, [20.0, -1.0]).interval(0.99, "profile")
    assert (lower[1], upper[1]) == (-np.inf, np.inf)
