"""Draws at extreme parameters against SciPy's distribution functions, and their derivatives."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import dualflat as dfl
from dualflat.distributions import draws
from dualflat.execution.policy import lazy_jit

KEY = jax.random.key(0)
EXTREMES = {  # The family, its peer, and a batch of each parameter
    "poisson": (dfl.Poisson, stats.poisson, [[0.01, 9.9, 10, 55.5, 2e9]]),
    "binomial": (
        dfl.Binomial,
        stats.binom,
        [[5, 20, 1e8, 1e9, 2e9], [0.9, 0.5, 1e-6, 2e-8, 0.75]],
    ),
    "geometric": (dfl.Geometric, lambda p: stats.geom(p, loc=-1), [[0.9, 0.3, 2e-8]]),
    "negative binomial": (
        dfl.NegativeBinomial,
        lambda mean, r: stats.nbinom(r, r / (r + mean)),
        [[3, 1e8], [0.01, 1e8]],
    ),
    "gamma": (
        dfl.Gamma,
        lambda a, rate: stats.gamma(a, scale=1 / rate),
        [[0.01, 1, 1e10], [1e-30, 2, 1]],
    ),
    "beta": (dfl.Beta, stats.beta, [[0.1, 0.5, 1e10], [5, 1e9, 1e12]]),
    "student t": (dfl.StudentT, stats.t, [[0.3, 1e9], [0, 0], [1e-10, 1]]),
    "inverse gaussian": (
        dfl.InverseGaussian,
        lambda mean, shape: stats.invgauss(mean / shape, scale=shape),
        [[1, 1e10], [1, 1e-10]],
    ),
}


@pytest.mark.parametrize("name", EXTREMES)
def test_float32_draws_follow_the_distribution_function(name, rng):
    family, peer, parameters = EXTREMES[name]
    parameters = np.array(parameters, "f4")
    p, peer = family(*parameters), peer(*parameters.astype(float))
    x = np.asarray(p.sample(KEY, 10_000), float)
    below = x - 1 if p.support.is_discrete else np.where(x == np.finfo("f4").tiny, 0, x)
    levels = rng.uniform(peer.cdf(below), peer.cdf(x))  # A random place within each jump
    assert stats.kstest(levels, "uniform", axis=0).pvalue.min() > 1e-3
    if p.support.is_discrete:  # Past 2²⁴, float32 holds only even counts.
        assert_allclose((x[:, -1] % 2).mean(), 0.5, atol=0.02)


def test_multinomial_draws_add_up_and_keep_their_rare_outcomes():
    p = dfl.Multinomial(np.float32(1e9), np.array([0.5, 0, 0.5, 2e-8], "f4"))
    x = np.asarray(p.sample(KEY, 10_000))
    assert (x.sum(1) == 10**9).all()
    assert_allclose(x.var(0), [2.5e8, 0, 2.5e8, 20], rtol=0.06)
    assert np.isfinite(p.log_prob(x)).all()


def test_float32_draws_resolve_rare_events():
    # Among this key's 2²¹ plain uniforms is an exact 0, which passes for any chance at all.
    key, count = next(
        (key, 2**21)
        for key in map(jax.random.key, range(40))
        if jax.random.uniform(key, (2**21,), "f4").min() == 0
    )
    assert dfl.Bernoulli(np.float32(1e-12)).sample(key, count).sum() == 0
    assert dfl.Exponential(np.float32(1)).sample(key, count).min() > 0


def test_a_choice_among_many_keeps_each_chance():
    chances = np.array([0.1, 0, 0.2, 0.3, 0.4])
    logits = jnp.log(chances.astype("f4")) + 1000
    counts = np.bincount(jax.jit(draws.choice, static_argnums=2)(KEY, logits, (20_000,)))
    assert_allclose(counts / 20_000, chances, rtol=0.08)


@pytest.mark.parametrize(
    "p",
    [
        lambda: dfl.StudentT(np.float32([0.01, 0.01]), 0, 1),
        lambda: dfl.Independent(dfl.LogNormal(np.float32([100, 0]), 1)),
    ],
)
def test_a_draw_that_overflows_is_refused(p):
    with pytest.raises(dfl.PrecisionError, match="too large for float32"):
        p().sample(KEY, 10_000)


def test_a_count_that_overflows_is_refused():
    for p in dfl.Poisson(np.float32([1, 1, 1, 1, 1e19])), dfl.Geometric(np.float32([1, 1, 1e-19])):
        with pytest.raises(dfl.PrecisionError, match="too large for int64"):
            p.sample(KEY, 10_000)


@pytest.mark.parametrize(("dtype", "rtol"), [("f4", 3e-5), ("f8", 1e-10)])
def test_a_gamma_draw_moves_as_its_quantile_does(dtype, rtol):
    a = np.array([1, 1, 1, 1, 3, 3, 50, 1e4, 1e9], dtype)
    levels = [1e-9, 0.3, 0.7, 1 - 1e-9, 0.01, 0.9, 0.5, 0.2, 0.99]
    y = np.log(special.gammaincinv(a.astype(float), levels) / a).astype(dtype)

    def exact(a, y):
        if a > 1e6:  # Wilson and Hilferty's cube: exp(y/3) = 1 − 1/9a + z/(3 √a).
            return 3 * (1 / (18 * a) - mp.expm1(y / 3) / 2) / a / mp.exp(y / 3)
        x = a * mp.exp(y)
        rise = mp.diff(lambda a: mp.gammainc(a, 0, x, regularized=True), a)
        return -rise / mp.exp(a * mp.log(x) - x - mp.loggamma(a)) - 1 / a

    with mp.workdps(30):
        expected = np.array(
            [exact(mp.mpf(float(s)), mp.mpf(float(t))) for s, t in zip(a, y, strict=True)], float
        )
    slopes = lazy_jit(jax.grad(lambda a: draws._at_fixed_quantile(a, y).sum()))(a)
    assert_allclose(slopes + 1 / a, expected + 1 / a.astype(float), rtol=rtol)


def test_derivatives_of_draws_are_unbiased_at_extremes():
    def means(a):
        return dfl.Gamma(a, 1).sample(KEY, 20_000).mean(0)

    a = np.array([0.1, 2, 1e9], "f4")
    assert_allclose(jax.jit(lambda a: jax.jvp(means, (a,), (a / a,))[1])(a), 1, rtol=0.06)


@pytest.mark.parametrize(
    "build",
    [
        lambda t: dfl.VonMises(0, t),
        lambda t: dfl.Independent(dfl.InverseGaussian([1, 2], t)),
        lambda t: dfl.Mixture([0.5, 0.5], dfl.Normal([0, 1], t)),
    ],
)
def test_draws_with_a_random_choice_refuse_derivatives(build):
    with pytest.raises(TypeError, match="no derivative"):
        jax.eval_shape(jax.grad(lambda t: build(t).sample(KEY).sum()), 1.0)
