"""Fitting one distribution, and conjugate updates."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import dualflat as dfl
from dualflat.geometry.pullback import fisher_root
from tests.distributions.test_families import MATRIX, MEMBERS

pytestmark = pytest.mark.default_flags


@pytest.mark.parametrize("name", [name for name in MEMBERS if name != "mixture"])
def test_every_family_recovers_itself(name):
    p = MEMBERS[name]()
    data = p.sample(jax.random.key(0), 2000)
    result = dfl.fit_distribution(
        type(p), data, **({"total_count": 400} if name == "binomial" else {})
    )
    assert_allclose(result.log_likelihood, result.params.log_prob(data).sum(), rtol=1e-12)
    assert 0 < result.log_likelihood - p.log_prob(data).sum() < 12
    for key, value in result.params.parameters.items():
        assert (abs(value - getattr(p, key)) <= 4 * result.stderr.parameters[key]).all()
    assert len(result.summary().split("\n\n")[1].splitlines()) == 1 + len(result.covariance)


def test_a_gamma_fit_needs_no_start_in_any_unit():
    x = np.array([0.5, 1.5, 2, 4, 7])
    for unit in (1, 1e-9):
        p = dfl.fit_distribution(dfl.Gamma, unit * x).params
        assert_allclose([p.concentration, 1 / p.rate], [1.57010058735, 1.91070560967 * unit], 1e-11)
    assert_allclose(
        dfl.fit_distribution(dfl.Gamma, [999, 1000, 1001]).params.concentration, 1499999.417, 3e-10
    )
    counted = dfl.fit_distribution(dfl.Gamma, pd.DataFrame([1, 2, 5, None]), weights=[3, 2, 1, 0])
    assert_allclose(counted.params.concentration, 2.73442294271, rtol=1e-11)
    assert_allclose(
        counted.covariance, dfl.fit_distribution(dfl.Gamma, [1, 1, 1, 2, 2, 5]).covariance
    )
    beta = dfl.fit_distribution(dfl.Beta, [0.1, 0.25, 0.4, 0.8]).params
    assert_allclose([beta.a, beta.b], [1.23917798937, 1.87417470564], rtol=1e-11)
    for unit in (1, 1e12):
        p = dfl.fit_distribution(dfl.Weibull, unit * np.array([120, 450, 900, 2000, 5200])).params
        assert_allclose([p.concentration, p.scale], [0.89114510344, 1635.89614244 * unit], 1e-7)
    p = dfl.fit_distribution(dfl.VonMises, [3.1, -3.1]).params
    assert_allclose([abs(p.loc), p.concentration], [np.pi, 578.385444], rtol=1e-9)


def test_a_variance_far_from_zero_keeps_its_digits_in_float32():
    data = np.array([30000, 30001, 30002], "f4")
    variance = dfl.fit_distribution(dfl.Normal, data, dtype=jnp.float32).params.variance
    assert variance.dtype == "f4"
    assert_allclose(variance, 2 / 3, rtol=1e-6)


@pytest.mark.parametrize(
    ("family", "data", "error", "match"),
    [
        (dfl.Gamma, [0.3] * 7, dfl.NoOptimumError, "no spread"),
        (dfl.Beta, [0.3] * 7, dfl.NoOptimumError, "no spread"),
        (dfl.VonMises, [0.3] * 7, dfl.NoOptimumError, "no spread"),
        (dfl.Normal, [0.3], dfl.NoOptimumError, "no spread"),
        (dfl.Cauchy, [0.3] * 5, dfl.NoOptimumError, "no spread"),
        (
            dfl.Dirichlet,
            [[0, 0.4, 0.6], [0.2, 0.3, 0.5], [0.1, 0.7, 0.2]],
            dfl.DomainError,
            "row 0.*a zero",
        ),
        (dfl.StudentT, [-2, -1, 0, 1, 2], dfl.NoOptimumError, "degrees of freedom.* infinity"),
        (
            dfl.MultivariateNormal,
            [[0.1, 0.3], [0.2, 0.6], [0.7, 2.1]],
            dfl.NoOptimumError,
            "singular",
        ),
        (dfl.Gamma, [1, -2], dfl.DomainError, "row 1.*positive"),
        (dfl.Gamma, [1, np.nan], dfl.DomainError, "`data` is NaN or missing in row 1"),
        (dfl.Categorical, [0, 1.5], dfl.DomainError, "row 1"),
        (dfl.Multinomial, [[1, 2], [2, 2]], dfl.DomainError, "row 1.*total_count"),
        (dfl.Binomial, [1, 2], TypeError, "total_count"),
        (dfl.Normal, [[1, 2], [3, 4]], ValueError, "one number per row"),
        (dfl.Normal, [], ValueError, "a row for each"),
        (dfl.Mixture, [1, 2], TypeError, "Use `fit`"),
        ("gamma", [1, 2], TypeError, "must be a class"),
    ],
)
def test_bad_data_are_refused(family, data, error, match):
    with pytest.raises(error, match=match):
        dfl.fit_distribution(family, data)


def test_held_parameters_and_data_far_from_zero():
    x = np.round(np.random.default_rng(0).standard_t(4, 300) * 64) / 64
    _, loc, scale = stats.t.fit(x, fdf=4)
    result = dfl.fit_distribution(dfl.StudentT, x + 2.0**30, df=4)
    assert_allclose([result.params.loc - 2.0**30, result.params.scale], [loc, scale], atol=2e-4)
    assert_allclose(result.stderr.loc, scale * np.sqrt(7 / 5 / 300), rtol=1e-3)
    assert result.stderr.df == 0
    assert_allclose(dfl.fit_distribution(dfl.Normal, [3, 3], loc=1).params.scale, 2)


def test_standard_errors_in_closed_form():
    result = dfl.fit_distribution(dfl.Categorical, [0, 2, 2, 2], categories=4)
    assert_allclose(result.params.probs, [0.25, 0, 0.75, 0])
    assert_allclose(result.stderr.probs, np.sqrt(3 / 64) * np.array([1, np.nan, 1, np.nan]))
    result = dfl.fit_distribution(
        dfl.MultivariateNormal, np.random.default_rng(0).normal(size=(9, 2))
    )
    point, unravel = jax.flatten_util.ravel_pytree(result.params)
    root = fisher_root(unravel, point)
    assert_allclose(result.covariance, np.linalg.pinv(9 * root.T @ root, 1e-10), atol=1e-13)


def test_a_batch_of_exact_fits():
    data = np.array([[1, 2, 4], [3, 3, 3], [1, -1, 2.0]])
    batch = jax.vmap(lambda x: dfl.fit_distribution(dfl.Gamma, x, throw=False))(data)
    assert batch.status.tolist() == [
        dfl.Status.CONVERGED,
        dfl.Status.NO_OPTIMUM,
        dfl.Status.BAD_START,
    ]
    assert_allclose(batch.params.concentration[0], stats.gamma.fit(data[0], floc=0)[0])


def test_a_conjugate_update_gives_the_posterior_and_the_evidence():
    posterior, log_evidence = dfl.conjugate_update(
        dfl.Beta(2, 3), dfl.Bernoulli, [True, True, False, True]
    )
    assert (posterior.a, posterior.b) == (5, 4)
    ignored = dfl.conjugate_update(dfl.Beta(2, 3), dfl.Bernoulli, [1, np.nan, 0], weights=[3, 0, 1])
    assert_allclose(ignored.log_evidence, log_evidence)
    assert_allclose(np.exp(log_evidence), 3 / 70, rtol=1e-14)
    with pytest.raises(dfl.DomainError, match=r"0 or 1, got 2.0 at index 1"):
        dfl.conjugate_update(dfl.Beta(2, 3), dfl.Bernoulli, [1, 2])
    with pytest.raises(TypeError, match="'scale'"):
        dfl.conjugate_update(dfl.Normal(0, 1), dfl.Normal, [1, 2])
    with pytest.raises(TypeError, match="The pairs are"):
        dfl.conjugate_update(dfl.Normal(0, 1), dfl.Poisson, [1, 2])


X = np.array([1, 0, 3])


@pytest.mark.parametrize(
    ("prior", "family", "known", "density", "likelihood"),
    [
        (
            dfl.Beta,
            dfl.Binomial,
            {"total_count": [4, 2, 3]},
            stats.beta(2, 3),
            lambda z: stats.binom.pmf(X, [4, 2, 3], z),
        ),
        (dfl.Beta, dfl.Geometric, {}, stats.beta(2, 3), lambda z: stats.geom.pmf(X + 1, z)),
        (
            dfl.Gamma,
            dfl.Poisson,
            {"exposure": 2},
            stats.gamma(2, 0, 1 / 3),
            lambda z: stats.poisson.pmf(X, 2 * z),
        ),
        (
            dfl.Gamma,
            dfl.Exponential,
            {},
            stats.gamma(2, 0, 1 / 3),
            lambda z: stats.expon.pdf(X, 0, 1 / z),
        ),
        (
            dfl.Gamma,
            dfl.Normal,
            {"loc": 1},
            stats.gamma(2, 0, 1 / 3),
            lambda z: stats.norm.pdf(X, 1, z**-0.5),
        ),
        (
            dfl.InverseGamma,
            dfl.Normal,
            {"loc": 1},
            stats.invgamma(2, 0, 3),
            lambda z: stats.norm.pdf(X, 1, z**0.5),
        ),
        (dfl.Normal, dfl.Normal, {"scale": 2}, stats.norm(2, 3), lambda z: stats.norm.pdf(X, z, 2)),
        (
            dfl.VonMises,
            dfl.VonMises,
            {"concentration": 2},
            stats.vonmises_line(3, 2),
            lambda z: stats.vonmises.pdf(X, 2, z),
        ),
    ],
)
def test_evidence_against_quadrature(prior, family, known, density, likelihood):
    w = np.array([1, 2, 1])
    evidence = integrate.quad(
        lambda z: density.pdf(z) * np.prod(likelihood(z) ** w),
        *density.support(),
        epsabs=0,
        epsrel=1e-11,
    )[0]
    posterior, log_evidence = dfl.conjugate_update(prior(2, 3), family, X, weights=w, **known)
    assert_allclose(log_evidence, np.log(evidence), rtol=1e-9)
    assert_allclose(
        np.exp(posterior.log_prob(0.4)), density.pdf(0.4) * np.prod(likelihood(0.4) ** w) / evidence
    )


def test_vector_updates():
    prior, x = dfl.Dirichlet([1, 2, 3]), np.array([[1.0, -2.0]])
    counted = dfl.conjugate_update(prior, dfl.Multinomial, [[2, 0, 1]])
    assert_allclose(
        counted.log_evidence, stats.dirichlet_multinomial([1, 2, 3], 3).logpmf([2, 0, 1])
    )
    listed = dfl.conjugate_update(prior, dfl.Categorical, [0, 2, 0])
    assert_allclose(listed.log_evidence, counted.log_evidence - np.log(special.comb(3, 1)))
    of_mean = dfl.conjugate_update(
        dfl.MultivariateNormal([1, 1], MATRIX), dfl.MultivariateNormal, x, covariance=np.eye(2)
    )
    assert_allclose(
        of_mean.log_evidence, stats.multivariate_normal([1, 1], MATRIX + np.eye(2)).logpdf(x)
    )
    of_precision = dfl.conjugate_update(
        dfl.Wishart(5, MATRIX), dfl.MultivariateNormal, x, loc=[0, 0]
    )
    assert_allclose(
        of_precision.log_evidence,
        stats.multivariate_t([0, 0], np.linalg.inv(MATRIX) / 4, 4).logpdf(x),
    )
    of_rate = dfl.conjugate_update(dfl.Gamma(2, 3), dfl.Gamma, [1.5], concentration=4)
    assert_allclose(of_rate.log_evidence, stats.betaprime(4, 2, 0, 3).logpdf(1.5))


def test_rows_of_weight_zero_are_no_observations():
    x, weights = [1.0, 2.0, 4.0, 9.0], [1, 1, 1, 0]
    for options in ({}, {"loc": 2.0}):
        assert dfl.fit_distribution(dfl.Normal, x, weights=weights, **options).observations == 3


def test_a_categorical_refuses_what_it_cannot_hold():
    with pytest.raises(TypeError, match="no parameter `categries`"):
        dfl.fit_distribution(dfl.Categorical, [0, 1, 1], categries=5)
    with pytest.raises(ValueError, match="whole number"):
        dfl.fit_distribution(dfl.Categorical, [0, 1, 1], categories=2.7)
