"""Distribution functions against mpmath, and the modified families against their definitions."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
import scipy.integrate
import scipy.stats as st
from numpy.testing import assert_allclose

import dualflat as dfl
from dualflat.execution.policy import lazy_jit


def gamma(a, x):
    return mp.gammainc(a, 0, x, regularized=True), mp.gammainc(a, x, mp.inf, regularized=True)


def beta(a, b, x):
    return mp.betainc(a, b, 0, x, regularized=True), mp.betainc(b, a, 0, 1 - x, regularized=True)


def symmetric(cdf):
    return lambda z: (cdf(z), cdf(-z))


def student(df, t):
    tail = beta(df / 2, 0.5, df / (df + t**2))[0] / 2
    return (tail, 1 - tail) if t < 0 else (1 - tail, tail)


def inverse_gaussian(mean, shape, x):
    root = mp.sqrt(shape / x)
    both = mp.exp(2 * shape / mean) * mp.ncdf(-root * (x / mean + 1))
    return mp.ncdf(root * (x / mean - 1)) + both, mp.ncdf(-root * (x / mean - 1)) - both


def von_mises(loc, k, x):
    def density(t):
        return mp.exp(k * mp.cos(t - loc)) / normaliser

    with mp.workdps(25):
        normaliser = 2 * mp.pi * mp.besseli(0, k)
        return [mp.quad(density, mp.linspace(*ends, 9)) for ends in [(-mp.pi, x), (x, mp.pi)]]


def hazard(h):
    return -mp.expm1(-h), mp.exp(-h)


# The family, its tails, and then cases: the parameters, ordinary points and extreme ones.
FAMILIES = {
    "normal": (
        dfl.Normal,
        lambda m, s, x: symmetric(mp.ncdf)((x - m) / s),
        [((1, 2), [-3, 1, 6], [-70, -39.1, 73])],
    ),
    "log-normal": (
        dfl.LogNormal,
        lambda m, s, x: symmetric(mp.ncdf)((mp.log(x) - m) / s),
        [((1, 2), [0.1, 9], [1e-30, 1e30])],
    ),
    "logistic": (
        dfl.Logistic,
        lambda m, s, x: symmetric(mp.sigmoid)((x - m) / s),
        [((1, 2), [-3, 1, 6], [-1300, 1300])],
    ),
    "cauchy": (
        dfl.Cauchy,
        lambda m, s, x: symmetric(lambda z: mp.atan2(1, -z) / mp.pi)((x - m) / s),
        [((1, 2), [-3, 1, 6], [-1e100, 1e290])],
    ),
    "student": (
        lambda df: dfl.StudentT(df, 0, 1),
        student,
        [((0.3,), [-3, 0.1, 50], [1e100]), ((7,), [-2, 1e-9, 4], [-1e40]), ((900,), [-1, 3], [55])],
    ),
    "exponential": (dfl.Exponential, lambda r, x: hazard(r * x), [((2,), [0.1, 3], [1e-300, 340])]),
    "weibull": (
        dfl.Weibull,
        lambda s, k, x: hazard((x / s) ** k),
        [((2, 1.5), [0.1, 3], [1e-190, 150])],
    ),
    "gamma": (
        dfl.Gamma,
        lambda a, r, x: gamma(a, r * x),
        [
            ((0.05, 1), [1e-9, 0.05, 2], [1e-300, 650]),
            ((3, 2), [0.2, 1.5, 5], [1e-90, 340]),
            ((5000, 1), [4900, 5000], [3000, 8000]),
        ],
    ),
    "inverse gamma": (
        dfl.InverseGamma,
        lambda a, s, x: gamma(a, s / x)[::-1],
        [((3, 2), [0.2, 5], [0.003, 1e90])],
    ),
    "inverse gaussian": (
        dfl.InverseGaussian,
        inverse_gaussian,
        [((2, 3), [0.3, 2, 9], [0.003, 1500]), ((1, 0.05), [0.02, 1, 30], [1e4])],
    ),
    "beta": (
        dfl.Beta,
        beta,
        [((0.2, 0.5), [0.01, 0.5, 0.99], [1e-300]), ((30, 400), [0.05, 0.1], [1e-9, 0.8])],
    ),
    "von mises": (
        dfl.VonMises,
        von_mises,
        [((1, 2), [-2, 1, 3], []), ((-3, 30), [-3.1, -2.7, 3], [])],
    ),
    "poisson": (
        dfl.Poisson,
        lambda r, k: gamma(k + 1, r)[::-1],
        [((3,), [0, 2, 9], [190]), ((600,), [580], [3, 1500])],
    ),
    "binomial": (
        lambda p: dfl.Binomial(400, p),
        lambda p, k: beta(400 - k, k + 1, 1 - p),
        [((0.25,), [90, 110], [0, 399])],
    ),
    "negative binomial": (
        dfl.NegativeBinomial,
        lambda m, r, k: beta(r, k + 1, r / (r + m)),
        [((3, 0.5), [0, 2, 20], [4000])],
    ),
    "geometric": (
        dfl.Geometric,
        lambda p, k: hazard(-(k + 1) * mp.log1p(-p)),
        [((0.25,), [0, 5], [2000])],
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_tails_their_derivatives_and_quantiles(name):
    family, tails, cases = FAMILIES[name]
    for parameters, ordinary, extreme in cases:
        p, x = family(*map(float, parameters)), np.array(ordinary + extreme, float)

        def logs(first, x, parameters=parameters):
            return [mp.log(a) for a in tails(first, *map(mp.mpf, parameters[1:]), mp.mpf(x))]

        with mp.workdps(340):
            wanted = np.array([logs(mp.mpf(parameters[0]), a) for a in x], float).T
        found, count = np.array([p.log_cdf(x), p.log_sf(x)]), len(ordinary)
        assert_allclose(np.exp(found - wanted)[:, :count], 1, rtol=1e-12)
        assert_allclose(found, wanted, rtol=1e-8)
        assert_allclose(np.exp(found - wanted), 1, rtol=1e-8)
        is_usable = wanted[1] > -8
        assert_allclose(
            p.quantile(np.exp(wanted[0][is_usable])),
            x[is_usable],
            rtol=1e-7,
            atol=1e-13 * (x.min() < 0),
        )

    def log_sf(first):
        return family(first, *parameters[1:]).log_sf(x[0])

    with mp.workdps(40):
        first, h = mp.mpf(parameters[0]), mp.mpf(1e-7)
        low, middle, high = (logs(first + k * h, x[0])[1] for k in (-1, 0, 1))
        wanted = [float((high - low) / (2 * h)), float((high - 2 * middle + low) / h**2)]
    found = lazy_jit(lambda a: jax.jvp(jax.grad(log_sf), (a,), (1.0,)))(float(first))
    assert_allclose(found, wanted, rtol=1e-6, atol=1e-10)


def test_beyond_the_support_and_at_its_ends():
    p = dfl.Gamma(2.0, 1.0)
    assert p.cdf([-np.inf, -1, 0, np.inf]).tolist() == [0, 0, 0, 1]
    assert p.quantile([0, 1]).tolist() == [0, np.inf]
    assert dfl.Binomial(3, 0.5).cdf([-1, 0.5, 3, 9]).tolist() == pytest.approx([0, 0.125, 1, 1])
    assert_allclose(dfl.Categorical([0.2, 0.5, 0.3]).cdf([0, 1, 2]), [0.2, 0.7, 1])
    assert_allclose(
        dfl.Mixture([0.3, 0.7], dfl.Normal([0, 2], 1)).cdf(1), st.norm.cdf([1, -1]) @ [0.3, 0.7]
    )
    with pytest.raises(dfl.DomainError, match="between 0 and 1"):
        p.quantile(1.5)
    with pytest.raises(TypeError, match="not univariate"):
        dfl.Dirichlet([1, 2, 3]).cdf([0.2, 0.3, 0.5])


def test_a_quantile_has_derivatives():
    wanted = (st.gamma.ppf(0.3, 2 + 1e-6) - st.gamma.ppf(0.3, 2 - 1e-6)) / 2e-6
    assert_allclose(
        lazy_jit(jax.grad(lambda a: dfl.Gamma(a, 1).quantile(0.3)))(2.0), wanted, rtol=1e-7
    )


def test_a_batch_is_indexed_like_an_array():
    loc = np.arange(12.0).reshape(2, 3, 2)
    p = dfl.MultivariateNormal(loc, np.eye(2))
    assert_allclose(p[..., 1].mean, loc[:, 1])
    assert_allclose(p[np.array([False, True])].mean, loc[1:])
    assert_allclose(jax.jit(lambda i: p[i, 0].mean)(1), loc[1, 0])
    assert [q.batch_shape for q in p] == [(3,), (3,)]


COUNTS = np.arange(80)
POISSON = st.poisson.pmf(COUNTS, 3)
KEPT = POISSON * (COUNTS >= 2) * (COUNTS <= 5)


@pytest.mark.parametrize(
    ("make", "masses"),
    [
        (lambda p: dfl.Truncated(p, 2, 5), KEPT / KEPT.sum()),
        (lambda p: dfl.Censored(p, 2, 5), np.bincount(COUNTS.clip(2, 5), POISSON, 80)),
        (lambda p: dfl.ZeroInflated(p, 0.3), 0.7 * POISSON + 0.3 * (COUNTS == 0)),
        (lambda p: dfl.Hurdle(p, 0.3), np.where(COUNTS, 0.7 * POISSON / (1 - POISSON[0]), 0.3)),
    ],
)
def test_modified_counts(make, masses):
    p, mean = make(dfl.Poisson(3.0)), masses @ COUNTS
    assert_allclose(np.exp(p.log_prob(COUNTS)), masses, rtol=1e-11)
    assert_allclose(p.cdf(COUNTS), masses.cumsum(), rtol=1e-11)
    assert_allclose([p.mean, p.variance], [mean, masses @ (COUNTS - mean) ** 2], rtol=1e-11)
    draws = p.sample(jax.random.key(0), 300)
    assert abs(draws.mean() - mean) < 4 * np.sqrt(p.variance / 300)
    assert np.isfinite(p.log_prob(draws)).all()


@pytest.mark.parametrize(("lower", "upper"), [(-1, 2), (30, np.inf), (-np.inf, -20)])
def test_a_truncated_normal(lower, upper):
    p, peer = dfl.Truncated(dfl.Normal(0, 1), lower, upper), st.truncnorm(lower, upper)
    x = peer.ppf([0.1, 0.8])
    assert_allclose(
        [p.log_prob(x), p.cdf(x), p.quantile([0.1, 0.8])],
        [peer.logpdf(x), [0.1, 0.8], x],
        rtol=1e-9,
    )
    assert_allclose([p.mean, p.variance], peer.stats(), rtol=1e-6)


def test_the_mean_of_a_censored_time_is_the_area_under_its_survival():
    area = scipy.integrate.quad(lambda t: np.exp(-((t / 7) ** 1.5)), 0, 5)[0]
    assert_allclose(dfl.Censored(dfl.Weibull(7, 1.5), upper=jnp.array([5])).mean, [area], rtol=1e-9)


def test_a_student_tail_goes_on_where_the_standardised_value_overflows():
    """Far out, the tail is a power of x with the exponent −df."""
    logs = dfl.StudentT(1e-7, 0, 2).log_sf(np.array([1e290, 1e307]))
    assert_allclose(logs[1] - logs[0], -1e-7 * np.log(1e17), rtol=1e-6)
