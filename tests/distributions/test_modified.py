"""Nested wrappers, limits that were rounded, and families of the user's inside wrappers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats as st
from numpy.testing import assert_allclose

import dualflat as dfl
from dualflat.execution.policy import lazy_jit
from dualflat.fitting.questions.residuals import quantile_residuals


def test_zeros_are_added_to_the_atom_of_a_censored_base():
    base, peer = dfl.Censored(dfl.Normal(0.4, 0.5), 0, 1), st.norm(0.4, 0.5)
    own = np.array([peer.cdf(0), peer.pdf(0.3), peer.sf(1)])
    inflated, hurdle = (
        wrap(base, 0.2).log_prob([0, 0.3, 1]) for wrap in (dfl.ZeroInflated, dfl.Hurdle)
    )
    assert_allclose(np.exp(inflated), 0.8 * own + [0.2, 0, 0])
    assert_allclose(np.exp(hurdle), [0.2, *(0.8 * own[1:] / peer.sf(0))])


def test_shares_with_zeros_and_ones_as_a_mixture():
    p = dfl.Mixture([0.1, 0.7, 0.2], dfl.Censored(dfl.Beta(0.5, 0.5), [0, 0, 1], [0, 1, 1]))
    assert_allclose(np.exp(p.log_prob([0, 0.3, 1])), [0.1, 0.7 * st.beta.pdf(0.3, 0.5, 0.5), 0.2])
    assert_allclose([p.cdf(0.5), p.mean], [0.45, 0.55])


def test_an_atom_of_one_component_outweighs_the_density_of_another():
    p = dfl.Mixture([0.5, 0.5], dfl.Censored(dfl.Normal(0, 1), upper=[1, 2]))
    assert_allclose(np.exp(p.log_prob(1)), st.norm.sf(1) / 2)
    assert p.responsibilities(1).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("limit", "x", "is_censored"),
    [
        (0.1, np.float32(0.1), True),
        (np.float32(0.1), 0.1, True),
        (np.log(7), np.float32(np.log(7)), True),
        (2460000.5, 2460000.45, False),
        (2460000.3, 2460000.25, False),
        (60000.125, 60000.124, False),
        (1700000001, 1700000000, False),
    ],
)
def test_only_rounding_makes_a_value_a_limit(limit, x, is_censored):
    limit, x = float(limit), float(x)
    p, peer = dfl.Censored(dfl.Normal(limit, 0.1), upper=limit), st.norm(limit, 0.1)
    assert_allclose(p.log_prob(x), np.log(0.5) if is_censored else peer.logpdf(x))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda a: dfl.Truncated(dfl.Gamma(2, 1), upper=-a), "within its limits"),
        (lambda a: dfl.Truncated(dfl.Poisson(2), a, a + 0.25), "within its limits"),
        (lambda a: dfl.Hurdle(dfl.Poisson(a - 1.5), 0.5), "nonzero"),
        (lambda a: dfl.Censored(dfl.Poisson(2), upper=a), "whole number"),
    ],
)
def test_a_wrapper_with_no_meaning_is_refused(make, words):
    with pytest.raises(dfl.DomainError, match=words):
        make(1.5)
    assert np.isnan(jax.jit(lambda a: make(a).log_cdf(1.0))(1.5))


def test_a_narrow_truncation_is_uniform():
    p = dfl.Truncated(dfl.Normal(0.3, 1e12), 0, 1)
    assert_allclose([p.log_prob(0.2) + 1, p.cdf(0.2), p.mean, p.variance], [1, 0.2, 0.5, 1 / 12])


def test_moments_of_wide_counts_and_of_heavy_tails():
    p, k = dfl.Truncated(dfl.NegativeBinomial(1e4, 2), lower=5000), np.arange(5000, 400_000)
    masses = st.nbinom.pmf(k, 2, 2 / 10_002)
    assert_allclose(
        [p.mean, p.variance], [np.average(k, weights=masses), np.cov(k, aweights=masses, ddof=0)]
    )
    half = dfl.Truncated(dfl.StudentT(2.4, 0, 1), lower=0)
    assert_allclose(half.variance + half.mean**2, 2.4 / 0.4)
    with pytest.raises(dfl.ConvergenceError, match="may be infinite"):
        _ = dfl.Censored(dfl.Cauchy(0, 1), lower=0).mean


def test_a_variance_that_lies_far_out_in_the_tail():
    for p in dfl.LogNormal(0, 9), dfl.Weibull(1, 0.04):
        assert_allclose(dfl.Truncated(p, lower=0).variance, p.variance)


def test_a_quantile_on_a_limit_moves_with_that_limit():
    def quantile(t):
        return dfl.Censored(dfl.Normal(t[0], 1), lower=t[1]).quantile(0.2)

    assert lazy_jit(jax.grad(quantile))(np.zeros(2)).tolist() == [0, 1]


def test_a_family_of_the_users_has_tails_and_atoms():
    negative = dfl.exponential_family(lambda x: x, interval=(-np.inf, 0))([2.0])
    assert_allclose(negative.cdf(-1), np.exp(-2))
    listed = dfl.exponential_family(lambda x: x, points=[-1, 0, 2.5])([0.0])
    assert_allclose(listed.cdf([-1, 0, 1]), [1 / 3, 2 / 3, 2 / 3])
    assert_allclose(np.exp(dfl.Hurdle(listed, 0.2).log_prob([-1, 0, 2.5])), [0.4, 0.2, 0.4])


def test_a_mixture_of_angles_has_circular_moments():
    p = dfl.Mixture([0.5, 0.5], dfl.VonMises([0.5, 2 * np.pi - 0.3], 4.0))
    length = 1 - dfl.VonMises(0, 4.0).variance
    assert_allclose([p.mean, p.variance], [0.1, 1 - length * np.cos(0.4)])


def test_residuals_do_not_depend_on_how_angles_are_written():
    y, key = jnp.array([-2.0, 0.5]), jax.random.key(0)
    found = quantile_residuals(dfl.VonMises([0.0, 0.0], 2.0), y + 2 * np.pi, key)
    assert_allclose(found, st.norm.ppf(st.vonmises.cdf(y, 2)), rtol=1e-8)


def test_float32_keeps_its_digits():
    f = np.float32
    p, peer = dfl.Truncated(dfl.Gamma(f(0.5), f(2)), f(0.1)), st.gamma(0.5, scale=0.5)
    found = jnp.stack([p.log_sf(f(1)), p.mean])
    wanted = [peer.logsf(1) - peer.logsf(0.1), peer.expect(lb=0.1, conditional=True)]
    assert found.dtype == f
    assert_allclose(found, wanted, rtol=2e-5)
