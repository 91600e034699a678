"""Densities on the edge of their support."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import dualflat as dfl
from dualflat.execution.policy import lazy_jit

POWERS = np.array([0.5, 1, 3])
DATA = np.array([0, 0.5, 1, 2, 4])


@pytest.mark.parametrize(
    ("p", "peer"),
    [
        (lambda: dfl.Gamma(POWERS, 2), stats.gamma(POWERS, scale=0.5)),
        (lambda: dfl.Weibull(2, POWERS), stats.weibull_min(POWERS, scale=2)),
        (lambda: dfl.Beta(POWERS, 4), stats.beta(POWERS, 4)),
        (lambda: dfl.Beta(0.3, POWERS), stats.beta(0.3, POWERS)),
        (lambda: dfl.InverseGamma(POWERS, 2), stats.invgamma(POWERS, scale=2)),
        (lambda: dfl.LogNormal(0, POWERS), stats.lognorm(POWERS)),
        (lambda: dfl.InverseGaussian(POWERS, 1), stats.invgauss(POWERS)),
    ],
)
def test_against_scipy(p, peer):
    x = np.array([[-1], [0], [0.5], [1]])
    with np.errstate(divide="ignore"):
        assert_allclose(p().log_prob(x), peer.logpdf(x), rtol=1e-13)


def test_vectors_matrices_and_mixtures():
    x = [0, 0.4, 0.6]
    limits = dfl.Dirichlet([[a, 2, 3] for a in POWERS]).log_prob(x)
    assert_allclose(limits, [np.inf, stats.dirichlet([1, 2, 3]).logpdf(x), -np.inf])

    scale, singular = np.array([[2, 0.6], [0.6, 1]]), np.array([[1.0, 2], [2, 4]])
    nearby = stats.wishart(3, scale).logpdf(singular + 1e-10 * np.eye(2))
    assert_allclose(dfl.Wishart([2, 3, 4], scale).log_prob(singular), [np.inf, nearby, -np.inf])

    parts = dfl.Gamma(POWERS, 2)
    mixed = dfl.Mixture([[0, 0.25, 0.75], [0.1, 0.2, 0.7], [0, 0, 1]], parts)
    assert_allclose(mixed.log_prob(0), [np.log(0.5), np.inf, -np.inf])
    assert_allclose(dfl.Independent(parts).log_prob([1, 0, 1]), parts.log_prob([1, 0, 1]).sum())
    with pytest.raises(dfl.DomainError, match=r"no log-density at \[0. 1. 0.\]"):
        dfl.Independent(parts).log_prob([0, 1, 0])


def test_a_family_of_ones_own():
    gamma = dfl.exponential_family(
        lambda x: [jnp.log(x), x],
        log_partition=lambda t: jax.lax.lgamma(t[0] + 1) - (t[0] + 1) * jnp.log(-t[1]),
        interval=(0, np.inf),
    )
    assert_allclose(gamma([[a - 1, -2] for a in POWERS]).log_prob(0), [np.inf, np.log(2), -np.inf])


def test_derivatives():
    @lazy_jit
    def slopes(a):
        def log_prob(family, x):
            return jax.grad(lambda a, b, x: family(a, b).log_prob(x), (0, 1, 2))(a, 2.0, x)

        weibull = log_prob(lambda k, scale: dfl.Weibull(scale, k), 0.0)
        return (
            log_prob(dfl.Gamma, 0.0),
            log_prob(dfl.Beta, 0.0),
            weibull,
            log_prob(dfl.LogNormal, 0.0),
        )

    # The densities are b exp(−bx), b (1 − x)^(b − 1) and exp(−x/b) / b. They jump as `a` moves.
    exact = [[-np.inf, 0.5, -2], [-np.inf, 0.5, -1], [-np.inf, -0.5, -0.5], [0, 0, 0]]
    assert_allclose(slopes(1.0), exact)
    assert np.isfinite(slopes(3.0)).all()


def test_fits_to_data_on_the_edge():
    with pytest.raises(dfl.DomainError, match="must be positive"):
        dfl.fit_distribution(dfl.Gamma, DATA)
    for start in (-1.0, 0.0, 1.0):  # The likelihood is infinite, finite and zero.
        with pytest.raises(dfl.DomainError, match=r"row 0.*must be positive"):
            dfl.fit(lambda t, _: dfl.Gamma(*jnp.exp(t)), [start, 0.0], None, DATA)
    rate = dfl.fit(lambda t, _: dfl.Gamma(1, jnp.exp(t)), 0.0, None, DATA).params
    assert_allclose(np.exp(rate), 1 / DATA.mean())
