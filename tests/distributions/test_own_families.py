"""Families that users define, and mixtures of fixed components."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import dualflat as dfl

SPINS = np.array(list(product([-1, 1], repeat=4)))
Ising = dfl.exponential_family(lambda s: jnp.append(s * jnp.roll(s, 1), s.sum()), points=SPINS)
Quartic = dfl.exponential_family(lambda x: [x, x**2, x**3, x**4], interval=(-np.inf, np.inf))


def test_ising_ring():
    p = Ising([0.7] * 4 + [0])
    assert_allclose(
        p.potential(p.natural), np.log((2 * np.cosh(0.7)) ** 4 + (2 * np.sinh(0.7)) ** 4)
    )
    assert dfl.check_family(Ising([0.7, -0.2, 0.1, 0.4, 0.3]))
    assert p.log_prob([1, 1, 0, 1]) == -np.inf
    draws = Ising([[0.7, -0.2, 0.1, 0.4, 0.3]] * 2).sample(jax.random.key(0), 500)[:, 1]
    fitted = dfl.fit_distribution(Ising, draws).params
    assert_allclose(fitted.expectation, p.statistics(draws).mean(0), atol=1e-12)
    with pytest.raises(dfl.NoOptimumError, match="convex hull"):
        dfl.fit_distribution(Ising, jnp.abs(draws).at[0].set(-1))


@pytest.mark.jax_version
def test_quartic_density():
    thetas = np.array([[0.5, 2, -0.3, -1], [0.01, 2e4, 0, -1e4], [0, 0, 0, -1e-20]])
    exact = []
    for theta, reach in zip(thetas, [9, 1.1, 1e6], strict=True):  # By the trapezoid rule.
        x, spacing = np.linspace(-reach, reach, 20_001, retstep=True)
        exact.append(special.logsumexp(np.polyval([*theta[::-1], 0], x), b=spacing))
    assert_allclose(Quartic(thetas[0]).potential(thetas), exact, rtol=1e-12)
    with pytest.raises(dfl.DomainError, match="not finite"):
        Quartic([0, -1, 0, 1e-9])


@pytest.mark.slow
def test_the_quartic_family_obeys_the_identities():
    assert dfl.check_family(Quartic([0.5, 2, -0.3, -1]))


def test_a_family_on_a_half_line_is_the_gamma():
    family = dfl.exponential_family(
        lambda x: [jnp.log(x), x], carrier=lambda x: -jnp.log(x), interval=(0, np.inf)
    )
    p, q = dfl.Gamma([0.2, 3, 1e4], [1e-9, 2, 1e9]), dfl.Gamma(3, 2 + 1e-7)
    own = family(p.natural)
    assert_allclose(own.entropy(), p.entropy(), rtol=1e-9)
    assert_allclose([own.mean, own.variance], [p.mean, p.variance], rtol=1e-9)
    assert_allclose(dfl.kl(own, family(q.natural)), dfl.kl(p, q), rtol=1e-9)


def test_a_kink_in_the_statistics():
    laplace = dfl.exponential_family(lambda x: abs(x - 0.3), interval=(-np.inf, np.inf))
    assert_allclose(laplace([-4]).log_prob(1), stats.laplace(0.3, 0.25).logpdf(1), rtol=1e-11)


def test_a_family_from_its_log_partition():
    counts = dfl.exponential_family(
        lambda k: k, log_partition=lambda t: jnp.exp(t[0]), carrier=lambda k: -gammaln(k + 1)
    )
    p = counts.from_expectation(3)
    assert_allclose(p.log_prob([0, 4]), stats.poisson(3).logpmf([0, 4]))
    assert dfl.check_family(p).skipped
    with pytest.raises(TypeError, match="support"):
        p.sample(jax.random.key(0))
    x, y = np.column_stack([np.ones(5), np.arange(5)]), [1, 0, 4, 6, 9]
    own, known = (
        dfl.fit(lambda w, x, f=f: f.from_natural(x @ w), [0, 0], x, y)
        for f in (counts, dfl.Poisson)
    )
    assert_allclose([own.params, own.stderr], [known.params, known.stderr], rtol=1e-7)


def test_check_family_finds_a_wrong_log_partition():
    family = dfl.exponential_family(
        lambda x: x, log_partition=lambda t: jnp.exp(t[0]), points=[0, 1]
    )
    failures = dfl.check_family(family([0.3]), throw=False).failures
    assert {"the density has total mass 1", "η = E[F]"} <= set(failures)


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({}, TypeError, "support"),
        ({"points": [0, 1], "interval": (0, 1)}, TypeError, "not both"),
        ({"points": [0, 1, 1]}, ValueError, "twice"),
        ({"interval": (1, 0)}, ValueError, "lower < upper"),
    ],
)
def test_bad_definitions(options, error, match):
    with pytest.raises(error, match=match):
        dfl.exponential_family(lambda x: x, **options)


def test_mixtures_of_fixed_components_are_flat():
    space = dfl.MixtureFamily(dfl.Normal([-2, 0, 3], [1, 0.3, 2]))
    w = np.array([[0.2, 0.3], [0.6, 0.1], [0.05, 0.9]])
    density = lambda x: stats.norm([-2, 0, 3], [1, 0.3, 2]).pdf(x) @ [0.5, 0.2, 0.3]  # noqa: E731
    entropy = integrate.quad(lambda x: special.entr(density(x)), -30, 30, points=[0], epsabs=1e-13)[
        0
    ]
    assert_allclose(space(w[0]), -entropy, rtol=1e-11)
    p, q = space.distribution(w[0]), space.distribution(w[1])
    assert_allclose(space.divergence(w[0], w[1]), dfl.kl(p, q), rtol=1e-12)
    assert dfl.check_potential(space, w)


def test_a_moment_that_diverges_is_no_number():
    pareto = dfl.exponential_family(jnp.log, interval=(1, np.inf))
    assert_allclose(pareto([-2.5]).mean, 3)
    with pytest.raises(dfl.ConvergenceError, match="may be infinite"):
        _ = pareto([-2.0]).mean


def test_any_number_of_modes_is_right_or_refused():
    @jax.jit
    def mean(centres):
        bumps = dfl.exponential_family(
            lambda x: -jnp.min((x - centres) ** 2) / 2e-4, interval=(-np.inf, np.inf)
        )
        return bumps([1.0]).mean

    for centres in (10.0 * np.arange(9), [0, 1000, 1010, 1020], [0, 5, 3e4, 3e4 + 1, -70, -71]):
        assert_allclose(mean(np.resize(centres, 90).astype(float)), np.mean(centres), rtol=1e-9)
    for count in (40, 90):  # Too many to resolve, and too many to list.
        assert np.isnan(mean(np.resize(10.0 * np.arange(count), 90)))


def test_ripples_without_end_in_the_tails():
    family = dfl.exponential_family(lambda x: [jnp.cos(8 * x), x**2], interval=(-np.inf, np.inf))
    x, spacing = np.linspace(-12, 12, 4001, retstep=True)
    exact = special.logsumexp(3 * np.cos(8 * x) - x**2 / 2, b=spacing)
    assert_allclose(family.psi([3, -0.5]), exact, rtol=1e-10)


def test_a_subclass_is_fitted_through_its_own_statistics():
    class Squared(dfl.Exponential):  # Of x², so that F is not x.
        @classmethod
        def sufficient_statistics(cls, x):
            return x[..., None] ** 2

    assert_allclose(Squared.estimate(jnp.array([1.0, 3.0]), jnp.array([0.5, 0.5])).rate, 1 / 5)
