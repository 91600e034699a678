"""Divergences against SciPy's quadrature, and the geometry that each one induces."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import dualflat as dfl
from dualflat import Geometry
from dualflat import divergences as D
from dualflat.execution.policy import lazy_jit

PAIRS = {
    "closed": (lambda: (dfl.Gamma(4, 2), dfl.Gamma(3, 1)), stats.gamma(4, 0, 0.5), stats.gamma(3)),
    "integrated": (
        lambda: (dfl.Logistic(0, 1), dfl.StudentT(3, 1, 2)),
        stats.logistic,
        stats.t(3, 1, 2),
    ),
    "finite": (
        lambda: (dfl.Categorical([0, 0, 0.3, 0.7]), dfl.Categorical([0, 0.2, 0.5, 0.3])),
        np.array([0, 0.3, 0.7]),
        np.array([0.2, 0.5, 0.3]),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_values(name):
    build, a, b = PAIRS[name]
    p, q = build()

    def total(f):
        if name == "finite":
            return f(a, b).sum()
        ends = np.maximum([-np.inf, -90, 0, 90, np.inf], 0 if name == "closed" else -np.inf)
        return sum(
            integrate.quad(
                lambda x: f(a.pdf(x), b.pdf(x) + 1e-300),
                *ends[i : i + 2],
                epsabs=1e-13,
                epsrel=1e-13,
                limit=200,
            )[0]
            for i in range(4)
        )

    assert_allclose(D.hellinger_squared(p, q), 1 - total(lambda p, q: np.sqrt(p * q)), rtol=1e-9)
    assert_allclose(D.chi_squared(p, q), total(lambda p, q: p**2 / q) - 1, rtol=1e-9)
    assert_allclose(
        D.renyi(p, q, 0.3), np.log(total(lambda p, q: p**0.3 * q**0.7)) / -0.7, rtol=1e-9
    )
    assert_allclose(
        [D.renyi(p, q, 1), D.alpha_divergence(p, q, -1), D.reverse_kl(q, p)],
        total(special.rel_entr),
        rtol=1e-9,
    )
    shannon = (
        total(lambda p, q: special.rel_entr(p, (p + q) / 2) + special.rel_entr(q, (p + q) / 2)) / 2
    )
    assert_allclose(D.jensen_shannon(p, q), shannon, rtol=1e-9)


def test_a_generator_of_ones_own():
    p, q = dfl.Normal(0, 1), dfl.Normal([1e-6, 1, 60], 1)
    assert_allclose(D.f_divergence(lambda r: -jnp.log(r), p, q), dfl.kl(p, q), rtol=1e-8)
    variation = D.f_divergence(lambda r: abs(r - 1) / 2, p, dfl.Normal([0.3, 1, 60], 1))
    assert_allclose(variation, special.erf(np.array([0.3, 1, 60]) / 8**0.5), rtol=1e-8)
    with pytest.raises(dfl.DomainError, match=r"f\(1\) = 0"):
        D.f_divergence(jnp.exp, p, q)
    with pytest.raises(dfl.ConvergenceError, match="convex"):
        D.f_divergence(jnp.log, dfl.Bernoulli(0.2), dfl.Bernoulli(0.5))


def test_close_far_and_infinite():
    p = dfl.Normal(0, 1)
    assert_allclose(D.hellinger_squared(p, dfl.Normal(1e-9, 1)), 1e-18 / 8)
    assert_allclose(D.renyi(p, dfl.Normal(1e3, 1), 1 + 1e-12), 5e5)
    slope = lazy_jit(jax.grad(lambda order: D.renyi(p, dfl.Normal(1, 1), order)))
    assert_allclose([slope(0.9), slope(1.0)], 0.5)
    assert D.chi_squared(p, dfl.Normal(0, 0.5)) == np.inf
    assert_allclose(D.jensen_shannon(p, dfl.Normal([1e-7, 1e4], 1)), [1e-14 / 8, np.log(2)])


def normal_overlap(a, variance=1e3):
    """log ∫ pᵃ q¹⁻ᵃ, for Normal(0, 1) and a normal with mean 1."""
    mixed = a * variance + 1 - a
    return (a * (a - 1) / mixed + a * mp.log(variance) - mp.log(mixed)) / 2


def finite_overlap(p, q):
    return lambda a: mp.log(
        sum((x / 8) ** a * (y / 8) ** (1 - a) for x, y in mp.matrix([p, q]).T.tolist() if x)
    )


OVERLAPS = {
    "closed": (lambda: (dfl.Normal(0, 1), dfl.Normal(1, 1e3**0.5)), normal_overlap),
    "zeros": (
        lambda: (dfl.Categorical([0, 0, 1 / 8, 7 / 8]), dfl.Categorical([0, 1 / 8, 3 / 8, 1 / 2])),
        finite_overlap([0, 1, 7], [1, 3, 4]),
    ),
    "summed": (
        lambda: (dfl.Bernoulli(1 / 4), dfl.Binomial(3, 1 / 2)),
        finite_overlap([6, 2], [1, 3]),
    ),
}


@pytest.mark.parametrize("name", OVERLAPS)
def test_derivatives_in_the_order_where_the_divergence_is_kl(name):
    build, overlap = OVERLAPS[name]
    p, q = build()
    orders = [1, 1 - 1e-13, 1 + 1e-7, 0.99, 0.5, 1e-3, 1e-6, 3]

    def both(a):
        return jnp.stack([D.renyi(p, q, a), D.alpha_divergence(p, q, 1 - 2 * a)])

    exact = [lambda a: overlap(a) / (a - 1), lambda a: mp.expm1(overlap(a)) / (a * (a - 1))]
    with mp.workdps(50):
        slopes = [[float(mp.diff(f, a, h=mp.mpf(1e-18))) for f in exact] for a in orders]
    assert_allclose(lazy_jit(jax.vmap(jax.jacrev(both)))(np.array(orders)), slopes, rtol=1e-8)


def test_higher_derivatives_in_alpha_at_both_ends():
    def divergence(alpha):
        return D.alpha_divergence(dfl.Poisson(2.0), dfl.Poisson(3.0), alpha)

    def exact(alpha):
        a = (1 - alpha) / 2
        return mp.expm1(2**a * 3 ** (1 - a) - 2 * a - 3 * (1 - a)) / (a * (a - 1))

    with mp.workdps(60):
        bends = [float(mp.diff(exact, end + mp.mpf(1e-20), 2, h=1e-9)) for end in (-1, 1)]
    assert_allclose(lazy_jit(jax.vmap(jax.hessian(divergence)))(np.array([-1.0, 1])), bends)


def categorical(t):
    return dfl.Categorical(logits=jnp.append(0, t))


def logistic(t):
    return dfl.Logistic(*t)


@pytest.mark.parametrize(
    ("model", "divergence", "factor", "alpha"),
    [  # The first-argument connection is the model's at α = 3 + 2 f‴(1), for f″(1) = 1.
        (categorical, lambda p, q: D.f_divergence(lambda r: (r**3 - 1) / 6, p, q), 1, 5),
        (categorical, lambda p, q: D.f_divergence(lambda r: r * jnp.log(r), p, q), 1, 1),
        (categorical, D.jensen_shannon, 1 / 4, 0),
        (lambda t: dfl.Normal(*t), lambda p, q: D.alpha_divergence(p, q, 0.4), 1, 0.4),
        (logistic, D.chi_squared, 2, -3),
    ],
)
def test_an_f_divergence_gives_the_fisher_metric(model, divergence, factor, alpha):
    t, fisher = [0.4, 1.3], Geometry.from_model(model)
    g = Geometry.from_divergence(lambda a, b: divergence(model(a), model(b)) / factor)
    assert_allclose(g.metric(t).dense(), fisher.metric(t).dense(), atol=1e-10)
    assert_allclose(g.christoffel(t, -1), fisher.christoffel(t, alpha), atol=1e-9)


@pytest.mark.parametrize("beta", [-1.5, 0.5, 2])
def test_beta_divergence(beta):
    x, y = np.array([[1, 0.2, 7], [3, 0.21, 0.5]])
    exact = np.sum(x**beta + (beta - 1) * y**beta - beta * x * y ** (beta - 1)) / (
        beta * (beta - 1)
    )
    assert_allclose(D.beta_divergence(x, y, beta), exact, rtol=1e-13)
    assert_allclose(D.beta_divergence(x, y, 0), D.itakura_saito(x, y))
    assert_allclose(D.beta_divergence(x, y, 1), special.kl_div(x, y).sum())
    assert_allclose(D.bregman(lambda x: x @ x, x, y), np.sum((x - y) ** 2))


def test_wasserstein_between_normals():
    a, b = (root @ root.T for root in np.random.default_rng(0).normal(size=(2, 3, 3)))
    half = scipy.linalg.sqrtm(a)
    exact = 3 + np.trace(a + b - 2 * scipy.linalg.sqrtm(half @ b @ half))
    assert_allclose(
        D.wasserstein_squared(
            dfl.MultivariateNormal([0] * 3, a), dfl.MultivariateNormal([1] * 3, b)
        ),
        exact,
    )

    def normal(t):
        return dfl.MultivariateNormal([0, 0], jnp.array([[t[0], t[1]], [t[1], t[2]]]))

    bures = Geometry.from_divergence(lambda s, t: D.wasserstein_squared(normal(s), normal(t)))
    assert_allclose(bures.metric([1, 0, 1]).dense(), np.diag([1, 2, 1]) / 2, atol=1e-13)


def test_wasserstein_on_the_line():
    gap = lambda u: (stats.gamma(0.5).ppf(u) - stats.t(5, 1, 2).ppf(u)) ** 2  # noqa: E731
    exact = integrate.quad(gap, 0, 1, epsabs=1e-9)[0]
    assert_allclose(
        D.wasserstein_squared(dfl.Gamma(0.5, 1), dfl.StudentT(5, 1, 2)), exact, rtol=1e-7
    )
    u = (np.arange(400_000) + 0.5) / 400_000
    cdfs = stats.poisson(3).cdf(np.arange(40)), stats.binom(20, 0.4).cdf(np.arange(21))
    exact = np.mean((np.searchsorted(cdfs[0], u) - np.searchsorted(cdfs[1], u)) ** 2)
    assert_allclose(D.wasserstein_squared(dfl.Poisson(3), dfl.Binomial(20, 0.4)), exact, rtol=1e-4)
    g = Geometry.from_divergence(lambda a, b: D.wasserstein_squared(logistic(a), logistic(b)) / 2)
    assert_allclose(g.metric([0.4, 1.3]).dense(), np.diag([1, np.pi**2 / 3]), atol=1e-8)


@pytest.mark.parametrize("beta", [0.5, 1.5, 2, 3])
def test_the_beta_geometry_of_densities_whose_tails_are_tiny(beta):
    def density(t):  # Down to 1e-196, and for a smooth power to 0.
        return jnp.exp(dfl.Normal(t[0], t[1]).log_prob(np.arange(-reach, reach, 0.125)))

    reach = 30 if beta < 2 else 45
    g = Geometry.from_divergence(lambda a, b: D.beta_divergence(density(a), density(b), beta) / 8)
    exact = (2 * np.pi) ** ((1 - beta) / 2) / beta**1.5  # ∫ x² p^β
    assert_allclose(g.metric([0, 1]).dense()[0, 0], exact)


@pytest.mark.parametrize("beta", [1.5, 2, 2.5])
def test_the_beta_divergence_has_its_slope_at_zero(beta):
    slope = lazy_jit(jax.grad(lambda x: D.beta_divergence(x, np.array([4.0]), beta)))(np.zeros(1))
    assert_allclose(slope, -(4 ** (beta - 1)) / (beta - 1))
