"""The routes for large random effects, against closed forms and the direct factor."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy
from numpy.testing import assert_allclose

import dualflat as dfl
from dualflat.fitting.latent import joint
from dualflat.fitting.questions.ratio import _upper_tail
from dualflat.numerics import probing


@pytest.fixture
def ratings(rng):
    g, h, x = rng.integers(300, size=3000), rng.integers(200, size=3000), rng.normal(size=3000)
    return (g, h, x), rng.normal(rng.normal(size=300)[g] + rng.normal(0, 0.5, 200)[h] + 0.04 * x)


def fit(rows, y, **options):
    def model(p, row):
        return dfl.Normal(
            p["b"] + p["w"] * row[2] + p["u"][row[0]] + p["v"][row[1]], jnp.exp(p["s"])
        )

    start = {"b": 0.0, "w": 0.0, "s": 0.0, "u": np.zeros(300), "v": np.zeros(200)}
    return dfl.fit(model, start, rows, y, random=["u", "v"], **options)


def use_probes(monkeypatch):
    monkeypatch.setattr(joint, "cheaper_plan", lambda _, probes, __: probes)


def test_probes_give_the_same_result_each_time_and_under_jit(ratings, monkeypatch):
    use_probes(monkeypatch)
    first, again = fit(*ratings), jax.jit(lambda y: fit(ratings[0], y, throw=False))(ratings[1])
    assert first.log_likelihood == fit(*ratings).log_likelihood
    assert_allclose(again.log_likelihood, first.log_likelihood, 1e-12)
    assert_allclose(again.integration.monte_carlo.error, first.integration.monte_carlo.error, 1e-6)
    assert "Monte Carlo error" in str(first.summary())


def test_the_probes_errors_cancel_in_a_likelihood_ratio_or_are_allowed_for(ratings, monkeypatch):
    exact = fit(*ratings, fixed={"w": True}), fit(*ratings)
    use_probes(monkeypatch)
    probed = fit(*ratings, fixed={"w": True}), fit(*ratings)
    expected = dfl.likelihood_ratio(*exact)
    assert_allclose(dfl.likelihood_ratio(*probed), expected, 0.01)
    mixed, noise = (
        dfl.likelihood_ratio(exact[0], probed[1]),
        probed[1].integration.monte_carlo.error,
    )
    assert abs(mixed.statistic - expected.statistic) < 8 * noise
    assert mixed.p_value > scipy.stats.chi2.sf(mixed.statistic, 1)


def test_a_noisy_statistic_has_the_tail_of_the_sum():
    # χ² with two degrees of freedom is exponential, and its sum with a normal has a closed form.
    assert_allclose(_upper_tail(7.0, 2, 1.5), scipy.stats.exponnorm.sf(7, 2 / 1.5, 0, 1.5), 1e-6)


def test_slow_conjugate_gradients_give_way_to_a_direct_factor(ratings, monkeypatch):
    expected = fit(*ratings)
    use_probes(monkeypatch)
    monkeypatch.setattr(probing, "MAX_STEPS", 3)
    result = fit(*ratings)
    assert result.integration.monte_carlo is None
    assert_allclose(result.log_likelihood, expected.log_likelihood, 1e-12)


def test_a_lattice_has_the_likelihood_of_its_cosine_transform(rng):
    rows, columns = (2 - 2 * np.cos(np.pi * np.arange(n) / n) for n in (90, 70))
    modes = (rows[:, None] + columns).ravel()[1:]
    z = rng.normal(0, np.sqrt(0.5 / modes + 0.3))
    y = scipy.fft.idctn(np.r_[100, z].reshape(90, 70), norm="ortho").ravel()
    matrix = -scipy.sparse.linalg.LaplacianNd((90, 70), dtype=float).tosparse()
    result = dfl.fit(
        lambda p, i: dfl.Normal(p["u"][i], jnp.exp(p["s"][0])),
        {"u": np.zeros(y.size), "s": np.zeros(2)},
        np.arange(y.size),
        y,
        random=lambda p: {"u": dfl.Precision(matrix, jnp.exp(-2 * p["s"][1]))},
    )

    def loss(s):
        return -scipy.stats.norm.logpdf(z, 0, np.sqrt(np.exp(2 * s) @ [modes**0, 1 / modes])).sum()

    expected = scipy.optimize.minimize(loss, np.zeros(2), method="Nelder-Mead", tol=1e-9)
    assert_allclose(result.params["s"], expected.x, 1e-5)
    assert_allclose(result.log_likelihood, -expected.fun, 1e-10)
