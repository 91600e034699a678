"""`Posterior.resample` and `is_misleading`, against closed forms and quadrature."""

import pickle
import re
from functools import cache

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as nd
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import dualflat as dfl
from dualflat.inference.posteriors import charts, importance, mixing, stratified
from dualflat.inference.posteriors.density import Density
from dualflat.inference.posteriors.funnels import check_neck
from dualflat.inference.posteriors.modes import find_modes
from dualflat.inference.posteriors.target import Target
from dualflat.inference.posteriors.weighting import PosteriorSample
from dualflat.staging.indices import stage_checked

KEY, OTHER = jax.random.key(11), jax.random.key(12)
COUNT = 4000


def fit(log_density, size, **options):
    start = dfl.MultivariateNormal(np.zeros(size), np.eye(size))
    return dfl.fit_posterior(log_density, start, key=KEY, **options)


def assert_follows(draws, distribution):
    """Independent draws would fail this once in a thousand times."""
    assert stats.kstest(np.asarray(draws), distribution.cdf).statistic < 1.95 / COUNT**0.5


@cache
def conjugate():
    return dfl.fit_posterior(
        lambda z: norm.logpdf(z) + norm.logpdf(2.0, z), dfl.Normal(0, 1), key=KEY
    )


def test_an_exact_q_needs_no_refit():
    posterior = conjugate()
    result = posterior.resample(OTHER, COUNT)
    assert not posterior.is_misleading
    assert "mislead" not in posterior.summary()
    assert (result.refits, result.is_reliable) == (0, True)
    assert 0.95 * COUNT < result.effective_size <= COUNT
    assert_follows(result.draws, stats.norm(1, 0.5**0.5))
    assert_allclose(result.log_evidence, stats.norm.logpdf(2, 0, 2**0.5), atol=0.01)
    assert abs(result.draws[:400].std() - 0.5**0.5) < 0.1
    assert "4,000 draws, with an effective size of" in repr(result)
    assert_array_equal(posterior.resample(OTHER, COUNT).draws, result.draws)
    assert posterior.resample(jax.random.PRNGKey(0), 1).draws.shape == (1,)


def test_eight_schools():
    y, sigma = np.array([28, 8, -3, 7, -1, 1, 18, 12]), np.array([15, 10, 16, 11, 9, 11, 10, 18])

    def schools():
        mu, tau = numpyro.sample("mu", nd.Normal(0, 5)), numpyro.sample("tau", nd.HalfCauchy(5))
        z = numpyro.sample("z", nd.Normal().expand([8]))
        numpyro.sample("y", nd.Normal(mu + tau * z, sigma), obs=y)

    model = dfl.from_numpyro(schools)
    posterior = dfl.fit_posterior(model.log_density, model.start, key=KEY)
    assert posterior.is_misleading
    assert "q alone may mislead" in posterior.summary()
    result = posterior.resample(OTHER, COUNT)
    mu, tau = np.meshgrid(np.linspace(-25, 25, 201), np.arange(0.025, 100, 0.05))
    logs = stats.norm.logpdf(y, mu[..., None], np.hypot(sigma, tau[..., None])).sum(-1)
    masses = np.exp(logs) * stats.norm.pdf(mu, 0, 5) * stats.halfcauchy.pdf(tau, 0, 5) * 0.25 * 0.05
    assert_allclose(result.log_evidence, np.log(masses.sum()), atol=0.03)
    draws = jax.device_get(model.constrain(result))
    for name, grid in [("mu", mu), ("tau", tau)]:
        mean = np.average(grid, weights=masses)
        deviation = np.average((grid - mean) ** 2, weights=masses) ** 0.5
        assert abs(draws[name].mean() - mean) < 0.06 * deviation
        assert_allclose(draws[name].std(), deviation, rtol=0.08)


def test_a_banana_needs_a_better_proposal():
    posterior = fit(lambda z: norm.logpdf(z[0]) + norm.logpdf(z[1], 2 * z[0] ** 2), 2)
    result = posterior.resample(OTHER, COUNT)
    x, y = np.asarray(result.draws).T
    assert posterior.is_misleading
    assert result.refits > 0
    assert_follows(x, stats.norm)
    assert_follows(y - 2 * x**2, stats.norm)
    assert abs(result.log_evidence) < 0.02


def test_heavy_tails():
    posterior = fit(lambda z: -2 * jnp.log1p(z**2 / 3).sum(), 2)
    result = posterior.resample(OTHER, 10 * COUNT)
    draws = np.asarray(result.draws).ravel()
    assert_follows(draws, stats.t(3))
    assert_allclose(np.mean(abs(draws) > 6), 2 * stats.t(3).sf(6), rtol=0.25)


def test_a_wide_component_that_q_never_draws_from():
    target = dfl.Mixture([0.98, 0.02], dfl.MultivariateNormal([0, 0], [np.eye(2), 100 * np.eye(2)]))
    posterior = fit(target.log_prob, 2)
    assert posterior.is_misleading
    radii = np.linalg.norm(posterior.resample(OTHER, COUNT).draws, axis=1)
    assert_allclose(np.mean(radii > 6), 0.02 * stats.chi(2).sf(0.6), rtol=0.15)


def test_independent_factors_get_their_correlation_back_in_many_dimensions(rng):
    loadings = rng.normal(size=100) / 3
    covariance = np.eye(100) + np.outer(loadings, loadings)
    precision = np.linalg.inv(covariance)
    start = dfl.Normal(np.zeros(100), 1)
    posterior = dfl.fit_posterior(lambda z: -z @ precision @ z / 2, start, key=KEY)
    draws = np.asarray(posterior.resample(OTHER, COUNT).draws)
    assert posterior.is_misleading
    assert_follows(draws @ loadings, stats.norm(0, (loadings @ covariance @ loadings) ** 0.5))
    assert_allclose(draws.var(0), covariance.diagonal(), rtol=0.1)


def test_a_deep_funnel_is_flagged():
    posterior = fit(
        lambda z: norm.logpdf(z[0], 0, 3) + norm.logpdf(z[1:], 0, jnp.exp(z[0] / 2)).sum(), 20
    )
    with pytest.raises(dfl.ConvergenceError, match="too uneven") as caught:
        posterior.resample(OTHER, 10, max_draws=40_500)
    result = posterior.resample(OTHER, 10, max_draws=40_500, throw=False)
    assert_array_equal(caught.value.result.draws, result.draws)
    assert not result.is_reliable
    assert result.evaluations <= 40_500
    assert result.summary().startswith("NOT RELIABLE")
    with pytest.raises(dfl.ConvergenceError, match="chains cannot be trusted") as caught:
        posterior.resample(OTHER, 10, max_draws=200_000)
    assert caught.value.result.r_hat > 1.01
    assert caught.value.result.evaluations <= 200_000


@pytest.mark.parametrize("is_full", [True, False])
def test_draws_that_lack_the_neck_of_a_funnel_are_refused(is_full, rng):
    """Exact draws of 20 centred effects and their log-scale pass, but not without the neck."""
    y = 1.68 * stats.norm.ppf((np.arange(20) + 0.5) / 20)

    def log_density(z):
        terms = norm.logpdf(z[1:], 0, jnp.exp(z[0])) + norm.logpdf(y, z[1:])
        return norm.logpdf(z[0], -1, 1.5) + terms.sum()

    grid, step = np.linspace(-10, 4, 1401, retstep=True)
    logs = stats.norm.logpdf(y, 0, np.hypot(np.exp(grid)[:, None], 1)).sum(1)
    masses = np.exp(logs + stats.norm.logpdf(grid, -1, 1.5)) * step
    log_scales = grid[stratified.systematic(rng, masses, 20_000)]
    shrinkage = special.expit(2 * log_scales)[:, None]
    z = np.c_[log_scales, rng.normal(shrinkage * y, shrinkage**0.5)]

    bulk = log_scales > -1
    q = dfl.Normal(z[bulk].mean(0), z[bulk].std(0))
    q = dfl.MultivariateNormal(q.mean, np.cov(z[bulk].T)) if is_full else q
    target = Target(
        stage_checked(lambda z: log_density(*z), [z[0]], name="", holds_data=True),
        None,
        None,
        (True,),
        None,
    )
    density = Density.of(target, [q], KEY)
    with np.errstate(all="ignore"):
        summit = find_modes(density, rng, 32)[1]

        def fault(kept):
            weights, evidence = np.full(kept.sum(), 1 / kept.sum()), np.log(masses.sum())
            sample = PosteriorSample(density.whiten(z[kept]), {}, weights, 0, evidence, 0, "", 1)
            return check_neck(sample, density, summit, rng).fault

        assert not fault(log_scales > -np.inf)
        shortfall = float(re.search(r"number 0 is about (\d+)% too low", fault(bulk))[1]) / 100
    assert_allclose(shortfall, 1 - log_scales[bulk].std() / log_scales.std(), atol=0.03)


@pytest.mark.parametrize(
    ("means", "scales"),
    [([0, 40, -9], [1, 2, 1]), ([0, 0, 0], [1, 0.02, 10])],
    ids=["distant modes", "a spike and a slab"],
)
def test_modes_that_q_misses_get_their_share(means, scales):
    weights, means, scales = np.array([[0.1, 0.5, 0.4], means, scales])

    def log_density(z):
        return jax.nn.logsumexp(norm.logpdf(z[:, None], means, scales).sum(0), b=weights)

    posterior = fit(log_density, 10)
    result = posterior.resample(OTHER, COUNT)
    nearest = stats.norm.logpdf(np.asarray(result.draws)[..., None], means, scales).sum(1).argmax(1)
    assert_allclose(np.bincount(nearest) / COUNT, weights, atol=0.02)
    assert abs(result.log_evidence) < 4 * result.log_evidence_stderr < 0.06
    assert "in 3 modes" in result.summary()


@pytest.mark.jax_version
def test_the_mirror_image_of_a_non_centred_model_gets_chains_of_its_own(rng):
    """The scale may have either sign, and the highest points are far from the mass."""
    y = rng.normal(0, 2, 30)

    def log_density(z):
        terms = norm.logpdf(z[1:]) + norm.logpdf(y, z[0] * z[1:], 0.5)
        return norm.logpdf(z[0], -2, 2) + terms.sum()

    start = dfl.Normal(np.r_[2, y / 2], 0.1)
    posterior = dfl.fit_posterior(log_density, start, key=KEY, dtype=jnp.float32)
    result = posterior.resample(OTHER, COUNT)
    grid, step = np.linspace(-8, 8, 1601, retstep=True)
    logs = stats.norm.logpdf(y, 0, np.hypot(grid[:, None], 0.5)).sum(1)
    masses = np.exp(logs + stats.norm.logpdf(grid, -2, 2)) * step
    ordered = np.sort(result.draws[:, 0])
    expected = np.interp(ordered, grid + step / 2, np.cumsum(masses) / masses.sum())
    assert (result.method, result.modes) == ("MCMC", 2)
    assert abs(expected - np.arange(COUNT) / COUNT).max() < 1.95 / result.effective_size**0.5
    assert abs(result.log_evidence - np.log(masses.sum())) < 4 * result.log_evidence_stderr < 0.15


def test_countless_modes_are_refused_unless_one_is_asked_for():
    posterior = dfl.fit_posterior(
        lambda z: 30 * jnp.cos(z) - z**2 / 2e4, dfl.Normal(0, 0.3), key=KEY
    )
    with pytest.raises(dfl.ConvergenceError, match="more than 24 modes"):
        posterior.resample(OTHER, COUNT)
    assert posterior.resample(OTHER, COUNT, starts=0, throw=False).modes == 1


@pytest.mark.jax_version
def test_chains_move_discrete_unknowns_that_depend_on_one_another():
    """In an open Ising chain the bonds are independent."""
    coupling, start = 0.45, dfl.Bernoulli(np.full(40, 0.5))  # The start is the best q already.
    options = {"key": KEY, "max_steps": 1, "throw": False}
    posterior = dfl.fit_posterior(
        lambda s: coupling * (2 * s[1:] - 1.0) @ (2 * s[:-1] - 1.0), start, **options
    )
    result = posterior.resample(OTHER, COUNT)
    evidence = np.log(2) + 39 * np.log(2 * np.cosh(coupling))
    assert result.method == "MCMC"
    assert_allclose(np.mean(np.diff(result.draws) == 0), special.expit(2 * coupling), atol=0.006)
    assert abs(result.log_evidence - evidence) < 4 * result.log_evidence_stderr < 0.25


def test_counts_reach_tails_that_q_lacks():
    target = stats.nbinom(4, 0.2)
    options = {"key": KEY, "dtype": jnp.float32}
    posterior = dfl.fit_posterior(
        lambda k: jax.scipy.stats.nbinom.logpmf(k, 4, 0.2), dfl.Poisson(16), **options
    )
    result = posterior.resample(OTHER, COUNT)
    assert result.method == "MCMC"
    assert abs(np.mean(result.draws) - target.mean()) < 0.1 * target.std()
    assert_allclose(np.std(result.draws), target.std(), rtol=0.08)


def test_r_hat_and_the_effective_size_agree_with_theory_and_blackjax(rng):
    correlations = np.array([0, 0.8, -0.3, 0])
    chains = rng.normal(size=(4, 10_000, 4))
    for t in range(1, 10_000):
        chains[:, t] += correlations * chains[:, t - 1]
    chains[:, 5000:, 3] += 1  # All the chains drift alike, which only their halves show.
    r_hat, size = mixing.r_hat_and_size(chains)
    halves = chains.reshape(8, 5000, 4)
    assert_allclose(r_hat, jax.jit(blackjax.diagnostics.potential_scale_reduction)(halves))
    assert_allclose(size[:3], (40_000 * (1 - correlations) / (1 + correlations))[:3], rtol=0.1)
    assert r_hat[3] > 1.1
    assert size[3] < 100


def test_a_pytree_with_positive_and_discrete_factors():
    y = np.array([4.1, 6.3, 3.2, 7.0, 5.5])

    def log_density(z):
        own = norm.logpdf(y, z["mean"] + z["flip"], z["precision"] ** -0.5).sum()
        return own - jnp.log(z["precision"]) + z["flip"] * np.log(3)

    start = {"mean": dfl.Normal(0, 1), "precision": dfl.Gamma(1, 1), "flip": dfl.Bernoulli(0.5)}
    draws = jax.device_get(
        dfl.fit_posterior(log_density, start, key=KEY).resample(OTHER, COUNT).draws
    )
    assert_follows(draws["mean"] + draws["flip"], stats.t(4, y.mean(), stats.sem(y)))
    assert_follows(draws["precision"], stats.gamma(2, scale=1 / (2 * y.var(ddof=1))))
    assert abs(draws["flip"].mean() - 0.75) < 0.03


def test_a_wishart_is_too_narrow_for_a_mixture_of_two():
    target = dfl.Mixture([0.5, 0.5], dfl.Wishart([5, 8], np.array([np.eye(2), np.eye(2) + 1])))
    posterior = dfl.fit_posterior(target.log_prob, dfl.Wishart(4, np.eye(2)), key=KEY)
    result = posterior.resample(OTHER, COUNT)
    assert posterior.scale_shift > 0.02
    assert_allclose(np.mean(result.draws, 0), [[10.5, 4], [4, 10.5]], rtol=0.05)
    assert abs(result.log_evidence) < 0.02


def test_minibatches_in_float32_are_weighted_by_all_rows(rng):
    counts = rng.poisson(0.01, 300).astype(np.float32)
    rows = {"log_likelihood": lambda z, k: k * z - jnp.exp(z), "data": counts, "batch_size": 32}
    posterior = dfl.fit_posterior(lambda z: z, dfl.Normal(0, 1), key=KEY, dtype=jnp.float32, **rows)
    draws = posterior.resample(OTHER, COUNT).draws
    assert draws.dtype == np.float32
    assert_follows(np.exp(draws), stats.gamma(counts.sum() + 1, scale=1 / 300))


def test_nan_in_the_tails_is_outside_the_support_and_is_reported():
    posterior = dfl.fit_posterior(lambda z: 59 * jnp.log(z) - z, dfl.Normal(60, 1), key=KEY)
    result = posterior.resample(OTHER, COUNT)
    assert_follows(result.draws, stats.gamma(60))
    assert_allclose(result.log_evidence, special.gammaln(60), atol=0.02)
    assert f"NaN at {result.undefined} draws" in result.summary()


@pytest.mark.parametrize(
    ("chart", "size", "free"),
    [
        (charts.IntervalChart(-1, 3), 2, np.ravel),
        (charts.IntervalChart(lower=2), 2, np.ravel),
        (charts.IntervalChart(upper=2), 2, np.ravel),
        (charts.SimplexChart(), 3, lambda x: x[:-1]),
        (charts.CholeskyChart(3), 6, lambda x: x[np.tril_indices(3)]),
    ],
)
def test_a_chart_knows_its_inverse_and_its_volume(chart, size, free, rng):
    u = rng.normal(size=size)
    inverse = jax.jit(chart.inverse)
    x, terms = jax.device_get(inverse(u))
    ends = [np.array([inverse(u + h)[0], inverse(u - h)[0]]) for h in 1e-6 * np.eye(size)]
    slopes = [free(after - before) / 2e-6 for after, before in ends]
    assert_allclose(chart.forward(x), u)
    assert_allclose(terms.sum(), np.linalg.slogdet(slopes)[1], atol=1e-7)


def test_smoothing_gives_the_quantiles_of_a_pareto_tail():
    exact = stats.pareto(2).ppf((np.arange(100_000) + 0.5) / 100_000)
    for outlier, rtol in [(1, 0.01), (30, 0.2)]:
        weights = importance.smoothed_weights(np.log(np.r_[exact[:-1], outlier * exact[-1]]))
        assert_allclose(weights * exact[0] / weights[0], exact, rtol=rtol)


def test_a_balanced_sample_keeps_the_moments_and_favours_no_row(rng):
    u, weights = rng.normal(size=(20_000, 3)), rng.dirichlet(np.full(20_000, 5))
    picked = u[stratified.balanced(rng, weights, u, 10_000)]
    assert_allclose(
        [picked.mean(0), (picked**2).mean(0)], [weights @ u, weights @ u**2], atol=0.008
    )
    weights = np.array([0.05, 0.3, 0, 0.15, 0.5])
    picks = [stratified.balanced(rng, weights, u[:5], 3) for _ in range(1000)]
    assert_allclose(np.bincount(np.ravel(picks)) / 3000, weights, atol=0.02)


def test_bad_requests():
    posterior = conjugate()
    with pytest.raises(ValueError, match="`count` must be a positive integer"):
        posterior.resample(KEY, 0)
    with pytest.raises(ValueError, match="`max_draws` must be at least 5,000"):
        posterior.resample(KEY, 5000, max_draws=4500)
    with pytest.raises(ValueError, match="`starts` must be"):
        posterior.resample(KEY, 5, starts=-1)
    with pytest.raises(ValueError, match="must be one key"):
        posterior.resample(jax.random.split(KEY), 5)
    with pytest.raises(dfl.SizeError, match="Ask for fewer"):
        posterior.resample(KEY, 10**9)
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(lambda key: posterior.resample(key, 5))(KEY)
    with pytest.raises(ValueError, match="as `fit_posterior` returned it"):
        pickle.loads(pickle.dumps(posterior)).resample(KEY, 5)
    failed = dfl.fit_posterior(lambda z: z * np.nan, dfl.Normal(0, 1), key=KEY, throw=False)
    assert failed.is_misleading
    with pytest.raises(dfl.DomainError, match="NaN at every draw"):
        failed.resample(KEY, 5)
