"""Transport on the line: its metric, and the fit of least distance to a sample."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special, stats

import dualflat as dfl
from dualflat.divergences import wasserstein_squared
from dualflat.fitting import transport


def gamma(t):
    return dfl.Gamma(t[0], t[1])


def gamma_metric(a):
    """At the rate 1. The shape's entry is ∫ (∂Q)², from differences of SciPy's quantiles."""

    def square(z):
        ahead, behind = stats.gamma.isf(np.exp(-z), [a * (1 + 1e-5), a * (1 - 1e-5)])
        return ((ahead - behind) / (2e-5 * a)) ** 2 * np.exp(-z)

    shape = integrate.quad(square, 0, 60, epsrel=1e-7)[0]
    return [[shape, -a - 0.5], [-a - 0.5, a * (a + 1)]]


@pytest.mark.parametrize("shape", [0.01, 0.5, 1, 30])
def test_the_information_of_a_gamma(shape):
    assert_allclose(dfl.wasserstein_information(gamma, [shape, 1]), gamma_metric(shape), rtol=1e-7)


@pytest.mark.slow
def test_the_distance_gives_that_metric_beside_a_pole():
    g = dfl.Geometry.from_divergence(lambda a, b: wasserstein_squared(gamma(a), gamma(b)) / 2)
    assert_allclose(g.metric([0.5, 1]).dense(), gamma_metric(0.5), rtol=1e-7)


def test_the_information_of_a_mixture_is_right_or_refused():
    def model(t):
        return dfl.Mixture(jnp.array([t[0], 1 - t[0]]), dfl.Normal(jnp.array([0, t[1]]), 1))

    def integrand(x):
        densities = stats.norm.pdf([x, x - 8])
        gap = (
            stats.norm.cdf(x) - stats.norm.cdf(x - 8)
            if x < 4
            else np.diff(stats.norm.sf([x, x - 8]))[0]
        )
        slopes = np.array([gap, -0.7 * densities[1]])
        return np.outer(slopes, slopes) / (densities @ [0.3, 0.7])

    exact = integrate.quad_vec(integrand, -10, 18, epsrel=1e-10)[0]
    assert_allclose(dfl.wasserstein_information(model, [0.3, 8]), exact, rtol=1e-8)
    with pytest.raises(dfl.ConvergenceError, match="gaps"):
        dfl.wasserstein_information(model, [0.3, 100])


def test_the_distance_across_gaps_and_below_an_upper_end():
    # So far apart, 0.3 of the mass moves from one normal to the other.
    p, q = (dfl.Mixture([w, 1 - w], dfl.Normal([0, 40], 1)) for w in (0.3, 0.6))
    shares = [(0, 0.3, 0, 0), (0.3, 0.6, 1, 0), (0.6, 1, 1, 1)]

    def gap(u, i, j):
        first = 40 * i + special.ndtri([u / 0.3, (u - 0.3) / 0.7][i])
        return (first - 40 * j - special.ndtri([u / 0.6, (u - 0.6) / 0.4][j])) ** 2

    exact = sum(integrate.quad(gap, *share[:2], share[2:])[0] for share in shares)
    assert_allclose(wasserstein_squared(p, q), exact, rtol=1e-8)
    # The quantiles of −|z| and of z are Φ⁻¹(u/2) and Φ⁻¹(u).
    exact = integrate.quad(lambda u: (special.ndtri(u / 2) - special.ndtri(u)) ** 2, 0, 1)[0]
    normal = dfl.Normal(0, 1)
    assert_allclose(wasserstein_squared(dfl.Truncated(normal, upper=0), normal), exact, rtol=1e-8)


def test_the_information_as_a_geometry_and_where_there_is_none():
    def information(t):
        return dfl.wasserstein_information(lambda t: dfl.Normal(t[0], jnp.exp(t[1])), t)

    symbols = dfl.Geometry.from_metric(information).christoffel([1, 0.5])
    assert_allclose(symbols, [[[0, 0], [0, 0]], [[0, 0], [0, np.e]]], atol=1e-10)
    with pytest.raises(dfl.ConvergenceError, match="infinite"):
        dfl.wasserstein_information(lambda t: dfl.Cauchy(0, t[0]), [1])
    with pytest.raises(TypeError, match="continuous"):
        dfl.wasserstein_information(dfl.Poisson, [1])


def fit(family, x, **options):
    return dfl.fit_distribution(family, x, loss="wasserstein", **options)


def nearest_normal(x, w):
    order = np.argsort(x)
    levels = np.r_[0, np.cumsum(w[order])[:-1] / w.sum(), 1]
    return np.array([x @ w / w.sum(), -x[order] @ np.diff(stats.norm.pdf(stats.norm.ppf(levels)))])


def test_the_nearest_normal_and_its_errors(rng, monkeypatch):
    x, w = rng.gamma(3, size=40).round(1), rng.integers(1, 4, 40).astype(float)
    result = fit(dfl.Normal, np.r_[x, np.nan], weights=np.r_[w, 0])
    loc, scale = nearest_normal(x, w)
    assert_allclose([result.params.loc, result.params.scale], [loc, scale], rtol=1e-9)
    assert_allclose(result.loss, (x - loc) ** 2 @ w / w.sum() - scale**2, rtol=1e-9)
    assert_allclose(result.history[-1], result.loss)

    changes = [nearest_normal(x, w + h) - nearest_normal(x, w - h) for h in 1e-5 * np.eye(40)]
    influences = np.array(changes) / 2e-5
    with monkeypatch.context() as patch:  # Past the cache of traces, which would keep the patch.
        patch.setattr(transport, "_unseen_scores", lambda *_: np.zeros((1, 2)))
        normal, point = lambda z: dfl.Normal(z[0], z[1]), jnp.array([loc, scale])
        seen, _ = transport._sandwich.__wrapped__(normal, point, jnp.asarray(x), jnp.asarray(w))
    assert_allclose(seen, (influences.T * w) @ influences, rtol=1e-6)
    # What is added lies beyond the sample, and is at most the normal's own variance out there.
    added, edge = result.covariance - (influences.T * w) @ influences, stats.norm.isf(0.5 / w.sum())
    beyond = [stats.norm.expect(f, lb=edge) for f in (np.square, lambda z: (z**2 - 1) ** 2 / 4)]
    shares = added.diagonal() / (2 * scale**2 / w.sum() * np.array(beyond))
    assert 0.5 < shares.min() < shares.max() < 1.1
    assert np.isnan([result.aic, result.bic, result.log_likelihood]).all()
    with pytest.raises(ValueError, match="does not hold"):
        dfl.likelihood_ratio(result, result)
    with pytest.raises(ValueError, match="wald"):
        result.interval(method="profile")


def test_the_nearest_gamma(rng):
    x = np.sort(rng.gamma(0.4, 3, 200))

    def best(a):
        """The cost and the scale, from the integral of Q over each row's share."""
        shares = a * np.diff(special.gammainc(a + 1, stats.gamma.ppf(np.arange(201) / 200, a)))
        return np.mean(x**2) - (x @ shares) ** 2 / (a * (a + 1)), x @ shares / (a * (a + 1))

    a = optimize.minimize_scalar(lambda a: best(a)[0], bounds=(0.1, 2), options={"xatol": 1e-9}).x
    result = fit(dfl.Gamma, x)
    assert_allclose(result.params.concentration, a, rtol=1e-6)
    assert_allclose([result.loss, 1 / result.params.rate], best(a), rtol=1e-6)


def test_intervals_have_their_coverage_under_a_wrong_model(rng):
    samples = rng.uniform(size=(1000, 150))
    results = jax.jit(jax.vmap(lambda x: fit(dfl.Exponential, x, throw=False)))(samples)
    assert results.converged.all()
    rate = 2 / 0.75  # ∫ Q² / ∫ Q u, for Q = −log(1 − u).
    covered = np.abs(results.params.rate - rate) < 1.96 * results.stderr.rate
    assert 0.93 < covered.mean() < 0.97


def test_fits_that_have_no_answer():
    with pytest.raises(dfl.NoOptimumError, match="no spread"):
        fit(dfl.Normal, np.ones(41))
    with pytest.raises(TypeError, match="continuous univariate"):
        fit(dfl.Poisson, [1, 2])
    with pytest.raises(dfl.DomainError, match="finite variance"):
        fit(dfl.Cauchy, [1, 2, 4])
    with pytest.raises(ValueError, match='"kl" or "wasserstein"'):
        dfl.fit_distribution(dfl.Normal, [1, 2], loss="crps")


def test_intervals_have_their_coverage_in_a_long_tail(rng):
    fits = [fit(dfl.LogNormal, x) for x in rng.lognormal(0, 1, (100, 200))]
    assert np.mean([abs(r.params.scale - 1) < 1.96 * r.stderr.scale for r in fits]) > 0.85
