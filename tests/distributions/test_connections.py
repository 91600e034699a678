"""Each family's metric and connection, against expectations of its log-density's derivatives."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dualflat as dfl
from dualflat.execution.policy import lazy_jit
from dualflat.geometry.pullback import christoffel, fisher_root

GRID, SPACING = np.linspace(-4, 4, 2001, retstep=True)
LINE = np.sinh(2 * np.sinh(GRID)), SPACING * 2 * np.cosh(GRID) * np.cosh(2 * np.sinh(GRID))
HALF_LINE = np.exp(8 * GRID), 8 * SPACING * np.exp(8 * GRID)
INTERVAL = 1 / (1 + np.exp(-8 * GRID)), 2 * SPACING / np.cosh(4 * GRID) ** 2


def counts(size):
    return np.arange(float(size)), np.ones(size)


MIXTURE, LEVI_CIVITA = -1, 0
CASES = {  # chart, point, quadrature rule, and the α of the connection
    "normal": (lambda t: dfl.Normal(*t), [0.3, 1.7], LINE, MIXTURE),
    "poisson": (lambda t: dfl.Poisson(t[0] ** 2), [1.7], counts(60), MIXTURE),
    "bernoulli probs": (lambda t: dfl.Bernoulli(t[0] ** 2), [0.6], counts(2), MIXTURE),
    "bernoulli logits": (lambda t: dfl.Bernoulli(logits=t[0]), [0.6], counts(2), MIXTURE),
    "binomial probs": (lambda t: dfl.Binomial(7, t[0] ** 2), [0.6], counts(8), MIXTURE),
    "binomial logits": (lambda t: dfl.Binomial(7, logits=t[0]), [0.6], counts(8), MIXTURE),
    "categorical probs": (lambda t: dfl.Categorical(t / t.sum()), [1.0, 2, 4], counts(3), MIXTURE),
    "categorical logits": (lambda t: dfl.Categorical(logits=t), [1.0, 2, 4], counts(3), MIXTURE),
    "gamma": (lambda t: dfl.Gamma(*t), [2.3, 1.7], HALF_LINE, MIXTURE),
    "beta": (lambda t: dfl.Beta(*t), [2.3, 4.1], INTERVAL, MIXTURE),
    "negative binomial": (lambda t: dfl.NegativeBinomial(*t), [4.0, 1.5], counts(300), LEVI_CIVITA),
    "student t": (lambda t: dfl.StudentT(*t), [3.5, 0.3, 1.7], LINE, LEVI_CIVITA),
}


@pytest.mark.parametrize("name", CASES)
def test_metric_and_connection(name):
    chart, point, (x, weights), alpha = CASES[name]
    point = jnp.array(point)
    v = jnp.array([0.7, -1.1, 0.4])[: point.size]

    @lazy_jit
    def derivatives(point):
        def log_prob(t):
            return chart(t).log_prob(x)

        def along(f):
            return lambda t: jax.jvp(f, (t,), (v,))[1]

        return log_prob(point), jax.jacfwd(log_prob)(point), along(along(log_prob))(point)

    log_prob, score, second = derivatives(point)
    mass = weights * np.exp(log_prob)
    assert_allclose(mass.sum(), 1, rtol=1e-12)
    root = lazy_jit(lambda t: fisher_root(chart, t))(point)
    assert_allclose(root.T @ root, score.T * mass @ score, rtol=1e-8, atol=1e-12)
    expected = mass * (second + (1 - alpha) / 2 * (score @ v) ** 2) @ score
    lowered = lazy_jit(jax.grad(lambda w: christoffel(chart, point, v, w)))(v)
    if name == "negative binomial":  # For speed, its fits bend by a closed form that is only close.
        assert_allclose(lowered, expected, rtol=0.25)
        lowered = dfl.Geometry.from_model(chart).connection(point, v, alpha)
    assert_allclose(lowered, expected, rtol=1e-7, atol=1e-12)


@lazy_jit
def root_in_concentration(mean, r):
    return fisher_root(lambda t: dfl.NegativeBinomial(mean, t[0]), r)


@pytest.mark.parametrize("mean", [1e-6, 0.3, 40.0, 1e5])
@pytest.mark.parametrize("r", [1e-2, 0.4, 7.0, 1e4, 1e12])
def test_negative_binomial_information_at_extremes(mean, r):
    # ψ′(r) − E ψ′(r + Y) − mean / (r (r + mean)), by the generating function. In units of the
    # last term, the result is as small as mean / r², so that many digits cancel.
    with mp.workdps(22 + max(0, round(np.log10(r**2 / mean)))):
        m, k = mp.mpf(mean), mp.mpf(r)
        unit = m / (k * (k + m))

        def integrand(s):
            u = -mp.expm1(-s / k)
            return mp.exp(-s) * s / k**2 / u * -mp.expm1(-k * mp.log1p(m * u / k)) / unit

        ends = [0, *np.geomspace(1e-8, 1e3, 12)]
        exact = unit * (mp.quad(integrand, ends, method="gauss-legendre") - 1)
    root = root_in_concentration(mean, jnp.array([r]))
    assert_allclose((root**2).sum(), float(exact), rtol=1e-8)


@pytest.mark.parametrize("df", [1e-2, 1.0, 30.0, 1e5, 1e6, 1e15])
def test_student_information_near_the_normal_limit(df):
    with mp.workdps(120):
        n = mp.mpf(df)
        drop = mp.polygamma(1, n / 2) - mp.polygamma(1, (n + 1) / 2)
        exact = drop / 4 - (n + 5) / (2 * n * (n + 1) * (n + 3))
    root = fisher_root(lambda t: dfl.StudentT(t[0], 0, 1), jnp.array([df]))
    assert_allclose((root**2).sum(), float(exact), rtol=1e-9)


def test_fixed_parameters_add_no_rows_to_the_metric():
    assert fisher_root(lambda t: dfl.StudentT(4, t.sum(), 2), jnp.zeros(5)).shape == (1, 5)
