"""The suite that every family passes, and KL where its textbook formula fails."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy import special, stats

import dualflat as dfl
from dualflat.execution.policy import lazy_jit
from dualflat.geometry.pullback import fisher_root

MATRIX = np.array([[2.0, 0.6], [0.6, 1.0]])
MEMBERS = {
    "bernoulli": lambda: dfl.Bernoulli(0.3),
    "binomial": lambda: dfl.Binomial(400, logits=2.5),
    "geometric": lambda: dfl.Geometric(0.01),
    "categorical": lambda: dfl.Categorical([0.2, 0.5, 0.3]),
    "multinomial": lambda: dfl.Multinomial(7, logits=[0.2, -0.5, 1.3]),
    "poisson": lambda: dfl.Poisson(80),
    "exponential": lambda: dfl.Exponential(2.5),
    "normal": lambda: dfl.Normal(1.5, 2),
    "log normal": lambda: dfl.LogNormal(0.5, 0.7),
    "gamma": lambda: dfl.Gamma(0.7, 2),
    "inverse gamma": lambda: dfl.InverseGamma(3, 2),
    "beta": lambda: dfl.Beta(0.8, 4),
    "dirichlet": lambda: dfl.Dirichlet([0.7, 2, 5]),
    "von mises": lambda: dfl.VonMises(3, 2.5),
    "inverse gaussian": lambda: dfl.InverseGaussian(2, 3),
    "multivariate normal": lambda: dfl.MultivariateNormal([1, -2], MATRIX),
    "wishart": lambda: dfl.Wishart(4.5, MATRIX),
    "negative binomial": lambda: dfl.NegativeBinomial(300, 0.6),
    "student t": lambda: dfl.StudentT(7, 1, 2),
    "cauchy": lambda: dfl.Cauchy(1, 2),
    "logistic": lambda: dfl.Logistic(1, 2),
    "weibull": lambda: dfl.Weibull(2, 1.5),
    "mixture": lambda: dfl.Mixture([0.3, 0.7], dfl.Normal([-40, 1], [0.1, 2])),
}


@pytest.mark.parametrize("name", MEMBERS)
def test_identities(name):
    p = MEMBERS[name]()
    report = dfl.check_family(p)
    assert len(report.checks) >= (13 if isinstance(p, dfl.ExponentialFamily) else 3)


@pytest.mark.parametrize("name", MEMBERS)
def test_the_metric_is_the_second_derivative_of_kl(name):
    p = MEMBERS[name]()
    if isinstance(p, dfl.ExponentialFamily):
        point, chart = p.natural, lambda theta: p.from_natural(theta, **p.fixed_parameters)
    elif isinstance(p, dfl.Mixture):
        point, chart = (
            jnp.array([0.3, 1]),
            lambda t: dfl.Mixture([t[0], 1 - t[0]], dfl.Normal([0, t[1]], 1)),
        )
    else:
        point, chart = ravel_pytree(p)
    v = jnp.linspace(1, -0.5, len(point))

    @lazy_jit
    def both(point):
        def slope(f):
            return lambda s: jax.jvp(f, (s,), (1.0,))[1]

        curvature = slope(slope(lambda s: dfl.kl(chart(point), chart(point + s * v))))(0.0)
        return curvature, jnp.sum((fisher_root(chart, point) @ v) ** 2)

    assert_allclose(*both(point), rtol=1e-9)


@pytest.mark.parametrize(
    ("p", "peer"),
    [
        (lambda: dfl.Binomial(9, 0.3), stats.binom(9, 0.3)),
        (lambda: dfl.Binomial(2000, 0.999), stats.binom(2000, 0.999)),
        (lambda: dfl.Multinomial(6, [0.2, 0.5, 0.3]), stats.multinomial(6, [0.2, 0.5, 0.3])),
        (lambda: dfl.LogNormal(0.5, 0.7), stats.lognorm(0.7, scale=np.exp(0.5))),
    ],
)
def test_entropies_outside_the_reference_set(p, peer):
    assert_allclose(p().entropy(), peer.entropy(), rtol=1e-11)


def test_vectors_of_counts_have_a_discrete_support():
    assert dfl.Multinomial(3, [0.2, 0.8]).support.is_discrete
    assert dfl.Independent(dfl.Poisson([1, 2])).support.is_discrete
    assert not dfl.Independent(dfl.Normal([1, 2], 1)).support.is_discrete
    either = dfl.Mixture([0.5, 0.5], dfl.Multinomial([2, 3], [0.2, 0.8]))
    assert_allclose(either.log_prob([1, 1]), np.log(0.5 * 2 * 0.2 * 0.8))


def test_negative_binomial_sums_with_a_long_tail():
    k = np.arange(3_000_000)
    a, b = stats.nbinom(0.3, 0.3 / 5000.3).logpmf(k), stats.nbinom(2, 2 / 902).logpmf(k)
    p, q = dfl.NegativeBinomial(5000, 0.3), dfl.NegativeBinomial(900, 2)
    assert_allclose([p.entropy(), dfl.kl(p, q)], [-np.exp(a) @ a, np.exp(a) @ (a - b)], rtol=1e-9)


def test_zero_and_saturated_probabilities():
    p, q = dfl.Categorical([0, 0.25, 0.75]), dfl.Categorical([0.2, 0.3, 0.5])
    assert_allclose(dfl.kl(p, q), 0.258518441883, rtol=1e-11)
    assert dfl.kl(q, p) == np.inf
    assert dfl.kl(dfl.Categorical(logits=p.logits), p) < 1e-30
    to_even = lazy_jit(
        jax.value_and_grad(lambda a: dfl.kl(dfl.Bernoulli(logits=a), dfl.Bernoulli(logits=0)))
    )
    assert_allclose(to_even(45.0), [np.log(2), 45 * np.exp(-45)], rtol=1e-12)
    assert_allclose(dfl.kl(dfl.Poisson([0, 0, 2]), dfl.Poisson([0, 3, 0])), [0, 3, np.inf])
    assert_allclose(
        dfl.kl(dfl.Bernoulli([0, 1, 1]), dfl.Bernoulli([0, 0.5, 0])), [0, np.log(2), np.inf]
    )
    assert_allclose(dfl.kl(dfl.Bernoulli(logits=0), dfl.Bernoulli(logits=-2000)), 1000 - np.log(2))


def test_kl_keeps_its_digits_at_close_points():
    assert_allclose(dfl.kl(dfl.Poisson(1), dfl.Poisson(1 + 2**-30)), 2**-61, rtol=1e-9)
    with mp.workdps(60):
        a, b = (1 / (1 + mp.exp(-mp.mpf(x))) for x in (3.0, 3 + 1e-12))
        exact = float(a * mp.log(a / b) + (1 - a) * mp.log((1 - a) / (1 - b)))
    assert_allclose(dfl.kl(dfl.Bernoulli(logits=3), dfl.Bernoulli(logits=3 + 1e-12)), exact, 1e-12)


def test_special_functions_at_extremes():
    assert_allclose(dfl.VonMises(0, 2000).log_prob(0), 2.88145018093, rtol=1e-11)
    assert_allclose(dfl.StudentT(1e15, 0, 1).log_prob(2), -2.9189385332, rtol=1e-10)
    uniform = dfl.VonMises(0, 0)
    assert_allclose(uniform.potential.hessian([0, 0]), np.eye(2) / 2)
    assert dfl.VonMises.from_expectation([0, 0]).concentration == 0


def test_dual_coordinates_are_known_and_infeasible_ones_refused():
    p = dfl.Normal(2, 2)
    assert_allclose([p.natural, p.expectation], [[0.5, -0.125], [2, 8]])
    with pytest.raises(
        dfl.DomainError, match=r"infeasible.*positive variance.*\[2. 3.\] at index 1"
    ):
        dfl.Normal.from_expectation([[2, 8], [2, 3]])
    assert np.isnan(jax.jit(dfl.Normal.from_expectation)(jnp.array([2.0, 3.0])).loc)


@pytest.mark.parametrize(
    ("family", "eta"),
    [
        (dfl.Gamma, [0, 1]),
        (dfl.Gamma, [-1, -1]),
        (dfl.Beta, np.log([0.3, 0.7])),
        (dfl.Dirichlet, [-1, -1, -1]),
        (dfl.VonMises, [0.6, 0.8]),
        (dfl.Categorical, [0.6, 0.5]),
        (dfl.Bernoulli, 1.5),
        (dfl.InverseGaussian, [2, 0.4]),
        (dfl.MultivariateNormal, [0, 0, 1, 2, 1]),
        (dfl.Wishart, [0.1, 1, 0, 1]),
    ],
)
def test_infeasible_expectations(family, eta):
    with pytest.raises(dfl.DomainError, match="infeasible"):
        family.from_expectation(eta)


def test_wrong_coordinates_and_pairs():
    with pytest.raises(dfl.DomainError, match="outside the domain"):
        dfl.Gamma.from_natural([1, 1])
    with pytest.raises(dfl.DomainError, match="outside the domain"):
        dfl.Gamma(1, 1).potential([-0.5, -1])
    with pytest.raises(ValueError, match="last axis of length 1"):
        dfl.Poisson.from_natural([1, 2, 3])
    with pytest.raises(dfl.DomainError, match="total_count"):
        dfl.kl(dfl.Multinomial(3, [0.5, 0.5]), dfl.Multinomial(4, [0.5, 0.5]))
    assert np.isnan(jax.jit(dfl.kl)(dfl.Binomial(3, 0.5), dfl.Binomial(4, 0.5)))
    with pytest.raises(TypeError, match="no closed form"):
        dfl.kl(dfl.Normal(0, 1), dfl.Poisson(1))
    with pytest.raises(dfl.ConvergenceError, match="may be infinite"):
        dfl.kl(dfl.Cauchy(0, 1), dfl.Normal(0, 1))
    with pytest.raises(dfl.DomainError, match="greater than 1"):
        dfl.Wishart(1, MATRIX)
    with pytest.raises(dfl.DomainError, match="positive definite"):
        dfl.MultivariateNormal([0, 0], [[1, 2], [2, 1]])


def test_kl_across_families_and_batches():
    assert_allclose(
        dfl.kl(dfl.Exponential(2), dfl.Gamma(3, 5)), dfl.kl(dfl.Gamma(1, 2), dfl.Gamma(3, 5)), 1e-12
    )
    k = np.arange(10)
    exact = special.rel_entr(stats.binom(9, 0.3).pmf(k), stats.poisson(2).pmf(k)).sum()
    assert_allclose(dfl.kl(dfl.Binomial(9, 0.3), dfl.Poisson(2)), exact, rtol=1e-12)
    assert dfl.kl(dfl.Poisson(2), dfl.Binomial(9, 0.3)) == np.inf
    exact = special.rel_entr(stats.binom(9, 0.3).pmf(k), stats.binom(12, 0.3).pmf(k)).sum()
    assert_allclose(dfl.kl(dfl.Binomial(9, 0.3), dfl.Binomial(12, 0.3)), exact, rtol=1e-12)
    locs = np.linspace(-3, 3, 1030)
    table = dfl.kl(dfl.StudentT(1, locs, 1), dfl.StudentT(1, 0, [[1], [2]]))
    assert_allclose(table, dfl.kl(dfl.Cauchy(locs, 1), dfl.Cauchy(0, [[1], [2]])), rtol=1e-11)


@pytest.mark.parametrize(
    ("size", "low", "high"), [(2, 1e-4, 1e6), (5, 0.02, 1000), (50, 0.02, 1000)]
)
def test_dirichlet_inversions(size, low, high):
    alpha = np.exp(np.random.default_rng(size).uniform(np.log(low), np.log(high), (10_000, size)))
    with_scipy = special.digamma(alpha) - special.digamma(alpha.sum(-1, keepdims=True))
    eta = with_scipy if high <= 1000 else dfl.Dirichlet(alpha).expectation
    assert_allclose(
        dfl.Dirichlet.from_expectation(eta).concentration, alpha, rtol=1e-12 * high**1.2
    )


def test_inversions_over_the_whole_range_and_their_derivatives():
    size = np.geomspace(1e-8, 1e8, 500)
    for p in (dfl.Gamma(size, size), dfl.VonMises(1, size), dfl.Wishart(1 + size, MATRIX)):
        assert dfl.kl(p, p.from_expectation(p.expectation)).max() < 1e-12

    def round_trip(a):
        return dfl.Gamma.from_expectation(dfl.Gamma(a, 2).expectation).concentration ** 2

    assert_allclose(lazy_jit(jax.grad(jax.grad(round_trip)))(3.0), 2, rtol=1e-10)


@pytest.mark.parametrize(
    "p",
    [
        lambda: dfl.Poisson([2e4, 1e12]),
        lambda: dfl.Binomial([1e4, 1e10], 0.3),
        lambda: dfl.InverseGaussian([1, 1e9], [1e9, 1e10]),
        lambda: dfl.Wishart([3, 1e6], MATRIX),
        lambda: dfl.Multinomial([5, 1e6], [0.2, 0.8]),
        lambda: dfl.Mixture([[0.3, 0.7], [0.9, 0.1]], dfl.Dirichlet([[1, 2], [8, 3]])),
    ],
)
def test_batches_of_draws_at_large_scales(p):
    p = p()
    z = (p.sample(jax.random.key(1), 40_000) - p.mean) / np.sqrt(p.variance)
    assert_allclose(z.mean(0), 0, atol=0.025)
    assert_allclose(z.var(0), 1, atol=0.06)


@given(st.floats(-12, 12), st.floats(-12, 12), st.floats(-16, 0), st.floats(-1, 1))
def test_kl_is_never_negative(a, b, distance, tilt):
    p, d = 10.0 ** np.array([a, b]), 10.0**distance * np.array([1, tilt / 2])
    for family in (dfl.Gamma, dfl.Beta, dfl.VonMises, dfl.InverseGaussian, dfl.Normal):
        assert 0 <= dfl.kl(family(*p), family(*p * (1 + d))) < np.inf


def test_draws_are_in_the_support_and_have_no_wrong_derivative():
    key = jax.random.key(0)
    for p in (dfl.Beta(0.05, 0.05), dfl.Dirichlet([0.002] * 3)):
        assert np.isfinite(p.log_prob(p.sample(key, 2000))).all()
    with pytest.raises(dfl.PrecisionError, match="too large"):
        dfl.Geometric(1e-30).sample(key)
    with pytest.raises(TypeError, match="no derivative"):
        jax.grad(lambda m: dfl.InverseGaussian(m, 1).sample(key))(2.0)


def _mean_logs(alpha):
    return mp.matrix([mp.digamma(a) - mp.digamma(mp.fsum(alpha)) for a in alpha])


def test_m_geodesics_keep_their_digits_at_any_concentration():
    a = np.array([[1e12, 3e12], [2e14, 1e14], [1e-9, 2], [1e-4, 1e-3], [5, 1e13]])
    b = a * [[2, 2.000002], [1, 1], [3, 0.5], [2, 9], [2, 3]]
    found = np.asarray(dfl.m_geodesic(dfl.Beta(*a.T), dfl.Beta(*b.T), 0.25).natural)
    with mp.workdps(60):
        for first, second, alpha in zip(a, b, found, strict=True):
            eta = 0.75 * _mean_logs(first) + 0.25 * _mean_logs(second)
            exact = mp.findroot(
                lambda *u, eta=eta: list(_mean_logs([mp.exp(v) for v in u]) - eta),
                list(np.log(alpha)),
            )
            assert_allclose(alpha, [float(mp.exp(u)) for u in exact], rtol=1e-8)


def test_the_negative_binomials_connection_is_levi_civitas():
    def information(r):  # On the concentration, as the variance of the score.
        k = np.arange(2000)
        score = (
            special.digamma(k + r) - special.digamma(r) + np.log(r / (r + 6)) + (6 - k) / (r + 6)
        )
        return stats.nbinom(r, r / (r + 6)).pmf(k) @ score**2

    p = dfl.NegativeBinomial(6, 2)
    v = jax.tree.unflatten(jax.tree.structure(p), [jnp.zeros(()), jnp.ones(())])
    exact = (information(2 + 1e-4) - information(2 - 1e-4)) / 4e-4
    assert_allclose(lazy_jit(type(p).connection)(p, v, v), exact, rtol=1e-7)
