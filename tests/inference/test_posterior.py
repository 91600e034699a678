"""`fit_posterior`, against closed forms, quadrature and NumPyro's densities."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as nd
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import dualflat as dfl
from benchmarks.posteriors import BEST_ELBO, cancer, log_density_for, true_elbo
from dualflat.inference.posteriors import members
from dualflat.inference.posteriors.importance import pareto_shape
from tests.generated.case import judge

KEY = jax.random.key(7)
STANDARD = dfl.Normal(0, 1)
X = np.c_[np.ones(200), np.random.default_rng(7).normal([50, 3e4, 0], [3, 1e4, 1e-3], (200, 3))]


def full(size):
    return dfl.MultivariateNormal(np.zeros(size), np.eye(size))


def normal_mean(z, y=(1.0, 2.0, 3.0)):
    return norm.logpdf(z) + norm.logpdf(jnp.asarray(y), z).sum()


def test_one_unit_step_solves_a_conjugate_model():
    result = dfl.fit_posterior(normal_mean, STANDARD, key=KEY)
    assert (result.steps, result.shortened, result.pareto_k) == (1, 0, -np.inf)
    assert_allclose([result.params.mean, result.params.variance], [1.5, 0.25], rtol=1e-13)
    evidence = stats.multivariate_normal(np.zeros(3), np.eye(3) + 1).logpdf([1, 2, 3])
    assert_allclose(result.elbo, evidence, rtol=1e-13)
    assert result.elbo_stderr < 1e-13


def test_a_step_that_would_leave_the_family_is_shortened():
    # From precision 1, half a step towards -3 adds -2 to it.
    (moved,), was_shortened = members.move([STANDARD], jnp.array([0, -2 / 2**0.5]))
    size = (1 - 1 / moved.variance) / 4
    assert was_shortened
    assert 0 < size < 0.25

    def double_well(z):
        return 3 * z**2 - z**4 / 40

    result = dfl.fit_posterior(double_well, dfl.Normal(1, 1), key=KEY)
    assert result.shortened > 0
    assert "shortened" in result.summary()
    assert_allclose(abs(result.params.mean), 60**0.5, rtol=0.02)


def test_one_step_solves_other_conjugate_families_too():
    def log_density(z):
        return 4 * jnp.log(z) + 3 * jnp.log1p(-z)

    result = dfl.fit_posterior(log_density, dfl.Beta(1, 1), key=KEY, max_steps=1)
    assert_allclose([result.params.a, result.params.b], [5, 4], rtol=1e-8)
    assert_allclose(result.elbo, special.betaln(5, 4), rtol=1e-8)
    chances = jnp.array([0.1, 0.6, 0.3])
    label = dfl.fit_posterior(lambda k: jnp.log(chances)[k], dfl.Categorical([1 / 3] * 3), key=KEY)
    assert label.steps == 1
    assert_allclose(label.params.probs, chances, rtol=1e-8)


def test_breast_cancer():
    x = cancer()
    result = dfl.fit_posterior(log_density_for(x), full(31), key=KEY)
    elbo = true_elbo(x, result.params.mean, result.params.covariance)
    assert 0 < BEST_ELBO - elbo < 0.02
    assert abs(result.elbo - elbo) < 4 * result.elbo_stderr < 0.1
    assert result.pareto_k < 0.7
    assert result.loss == result.history[-1] == -result.elbo
    raw = cancer(standardised=False)
    unscaled = dfl.fit_posterior(log_density_for(raw), full(31), key=KEY).params
    slopes = jax.grad(true_elbo, 1)(raw, unscaled.mean, unscaled.covariance)
    assert slopes @ unscaled.covariance @ slopes / 2 < 0.01


def test_a_diagonal_gaussian_follows_a_ridge_in_unscaled_covariates(rng):
    y = X @ [900, 20, 0.02, 1e5] + rng.normal(0, 200, 200)
    precision = X.T @ X / 200**2 + np.eye(4) / 1e12
    mean = np.linalg.solve(precision, X.T @ y / 200**2)

    def log_density(w):
        return norm.logpdf(y, X @ w, 200).sum() + norm.logpdf(w, 0, 1e6).sum()

    result = dfl.fit_posterior(log_density, dfl.Normal(np.zeros(4), 1), key=KEY)
    assert_allclose(result.params.mean, mean, rtol=1e-6)
    assert_allclose(result.params.variance * precision.diagonal(), 1, atol=0.2)
    assert result.pareto_k > 0.7
    assert "understated" in result.summary()


def test_an_exponential_that_overflows_at_the_start(rng):
    counts = rng.poisson(np.exp(X @ [1, 0.02, 2e-5, 100]))
    result = dfl.fit_posterior(lambda w: counts @ (X @ w) - jnp.exp(X @ w).sum(), full(4), key=KEY)
    mean, covariance = result.params.mean, result.params.covariance
    rates = np.exp(X @ mean + np.sum(X @ covariance * X, axis=1) / 2)
    slope = X.T @ (counts - rates)
    assert slope @ covariance @ slope < 0.01
    assert_allclose(np.linalg.eigvals(covariance @ (X.T * rates) @ X), 1, atol=0.05)


@pytest.mark.parametrize("unit", [1e-12, 1e-6, 1e6, 1e12])
@pytest.mark.parametrize("is_compiled", [True, False])
def test_any_units(unit, is_compiled, request):
    if is_compiled:
        request.getfixturevalue("always_compile")
    # On NumPy, the run in the most extreme units stops within its tolerance, and not exactly.
    rtol = 1e-3 if unit == 1e-12 and not is_compiled else 1e-6
    units = np.array([unit, 1 / unit])
    q = dfl.fit_posterior(lambda z: norm.logpdf(z / units, 3).sum(), full(2), key=KEY).params
    assert_allclose([q.loc / units, np.diag(q.covariance) / units**2], [[3, 3], [1, 1]], rtol=rtol)


def test_an_improper_target_at_the_edge_of_the_family_does_not_converge():
    with pytest.raises(dfl.ConvergenceError, match="improper"):
        dfl.fit_posterior(lambda z: -jnp.log(z), dfl.Gamma(1, 1), key=KEY)


def test_an_almost_exact_fit_raises_no_alarm():
    ratios = np.log1p(1e-4 * stats.genpareto(0.9).rvs(2000, random_state=0))
    assert pareto_shape(ratios) == -np.inf


def test_a_rare_outcome_beside_exact_ties_raises_no_alarm():
    # Given that outcome, q misses a mean by one deviation. The weights are then log-normal.
    ratios = np.r_[np.zeros(1940), stats.norm.ppf((np.arange(60) + 0.5) / 60, -0.5)]
    assert 0 < pareto_shape(ratios) < 0.5


def test_a_kink_has_curvature():
    result = dfl.fit_posterior(lambda z: -jnp.abs(z - 3).sum(), dfl.Normal([0, 0], 1), key=KEY)
    assert dfl.kl(result.params, dfl.Normal(3, (np.pi / 2) ** 0.5)).sum() < 0.02


def test_a_pytree_reaches_the_fixed_point_of_coordinate_ascent(rng):
    y = rng.normal(5, 2, 12)

    def log_density(z):
        return norm.logpdf(y, z["mean"], z["precision"] ** -0.5).sum() - jnp.log(z["precision"])

    start = {"mean": STANDARD, "precision": dfl.Gamma(1, 1)}
    result = dfl.fit_posterior(log_density, start, key=KEY)
    variance = y.var(ddof=1)
    assert dfl.kl(result.params["mean"], dfl.Normal(y.mean(), (variance / 12) ** 0.5)) < 0.02
    assert dfl.kl(result.params["precision"], dfl.Gamma(6, 6 * variance)) < 0.02
    assert result.sample(KEY, 5)["precision"].shape == (5,)


def test_a_mixture_finds_both_modes():
    target = dfl.Mixture([0.3, 0.7], dfl.Normal([-3, 2], [0.5, 1]))
    start = dfl.Mixture([0.5, 0.5], dfl.Normal([-2, 1], 1))
    result = dfl.fit_posterior(target.log_prob, start, key=KEY)
    assert_allclose(jax.tree.leaves(result.params), jax.tree.leaves(target), atol=0.02)
    assert abs(result.elbo) < 0.01


def test_eight_schools_through_numpyro():
    y, sigma = np.array([28, 8, -3, 7, -1, 1, 18, 12]), np.array([15, 10, 16, 11, 9, 11, 10, 18])

    def schools(sigma, y):
        mu, tau = numpyro.sample("mu", nd.Normal(0, 5)), numpyro.sample("tau", nd.HalfCauchy(5))
        with numpyro.plate("schools", 8):
            theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", nd.Normal()))
            numpyro.sample("y", nd.Normal(theta, sigma), obs=y)

    model = dfl.from_numpyro(schools, sigma, y=y)
    result = dfl.fit_posterior(model.log_density, model.start, key=KEY)
    draws = model.constrain(result.sample(KEY, 1000))
    mu, tau = np.meshgrid(np.linspace(-25, 25, 201), np.arange(0.025, 100, 0.05))
    logs = stats.norm.logpdf(y, mu[..., None], np.hypot(sigma, tau[..., None])).sum(-1)
    masses = np.exp(logs) * stats.norm.pdf(mu, 0, 5) * stats.halfcauchy.pdf(tau, 0, 5) * 0.25 * 0.05
    assert 0 < np.log(masses.sum()) - result.elbo < 0.3
    assert abs(draws["mu"].mean() - np.average(mu, weights=masses)) < 0.5
    assert draws["tau"].min() > 0
    assert draws["theta"].shape == (1000, 8)
    with pytest.raises(ValueError, match="`k` is discrete"):
        dfl.from_numpyro(lambda: numpyro.sample("k", nd.Poisson(1.0)))


def test_minibatches_reach_the_posterior_of_all_rows(rng):
    x = rng.normal(size=(3000, 3)) + 1
    x *= np.where(rng.random(3000) < special.expit(x @ [1, -2, 0.5]), 1, -1)[:, None]
    weights = np.r_[np.zeros(5), np.ones(3000)]
    result = dfl.fit_posterior(
        lambda w: norm.logpdf(w).sum(),
        full(3),
        key=KEY,
        log_likelihood=lambda w, row: jax.nn.log_sigmoid(row @ w),
        data=np.r_[np.full((5, 3), np.nan), x],
        weights=weights,
        batch_size=32,
    )

    def loss(flat):
        root = jnp.tril(flat[3:].reshape(3, 3)) / 20
        return -true_elbo(x, flat[:3], root @ root.T)

    start = np.r_[1, -2, 0.5, np.eye(3).ravel()]
    best = optimize.minimize(jax.jit(jax.value_and_grad(loss)), start, jac=True).fun
    assert 0 < -best - true_elbo(x, result.params.mean, result.params.covariance) < 0.02
    assert abs(result.elbo + best) < 4 * result.elbo_stderr + 0.02


@pytest.mark.jax_version
def test_a_batch_of_fits_in_float32():
    def fit(y):
        options = {"key": KEY, "throw": False, "dtype": jnp.float32, "max_steps": 20}
        return dfl.fit_posterior(lambda z: normal_mean(z, y), STANDARD, **options)

    result = jax.vmap(fit)(jnp.array([[1, 2, 3], [4, 4, 0], [0, np.nan, 0]], jnp.float32))
    assert result.status.tolist() == [0, 0, dfl.Status.BAD_START]
    assert result.params.dtype == np.float32
    assert_allclose(result.params.mean[:2], [1.5, 2], rtol=1e-4)
    assert (result.history[np.arange(2), result.steps[:2] - 1] == -result.elbo[:2]).all()


BAD_TARGETS = [
    (lambda z: jnp.log(z - 5), dfl.DomainError, "not finite at the start"),
    (lambda z: 0 * z, dfl.NoOptimumError, "improper"),
    (lambda z: z, dfl.NoOptimumError, "improper"),
    (lambda z: z**2, dfl.NoOptimumError, "improper"),
    (lambda z: jnp.log(z + 1) - z, dfl.ConvergenceError, "not finite at some draws"),
    (lambda z: -(z**2) / 2 - 5 * (z < 0), dfl.ConvergenceError, "jumps"),
    (lambda z: -(jnp.round(z, 3) ** 2) - z**2 / 2, dfl.ConvergenceError, "jumps"),
]


@pytest.mark.parametrize("case", range(len(BAD_TARGETS)))
def test_bad_targets(case):
    targets, errors, matches = zip(*BAD_TARGETS, strict=True)

    def log_density(z):  # The case is data, so that all share their compiled code.
        return jax.lax.switch(jnp.sum(np.array([case, 0])), targets, z)

    with pytest.raises(errors[case], match=matches[case]):
        dfl.fit_posterior(log_density, STANDARD, key=KEY)


def test_a_steep_smooth_wall_far_from_the_optimum_is_no_jump(monkeypatch):
    """In this generated problem, the first stage ends on an exponential wall between two modes."""
    monkeypatch.setattr(dfl, "fit_posterior", partial(dfl.fit_posterior, max_steps=10))
    assert "limit of 10 steps" in judge("posteriors", 5050).detail


def test_a_target_must_give_a_scalar():
    with pytest.raises(ValueError, match="must return a scalar"):
        dfl.fit_posterior(lambda z: jnp.stack([z, z]), STANDARD, key=KEY)


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"start": {"a": 0.0}}, TypeError, r"`start\['a'\]` must be"),
        ({"start": dfl.Cauchy(0, 1)}, TypeError, "exponential family"),
        ({"start": dfl.Bernoulli(0.0)}, dfl.DomainError, "rules out"),
        ({"start": dfl.Mixture([0.5, 0.5], dfl.Normal([0, 0], 1))}, dfl.DomainError, "must differ"),
        ({"start": dfl.Normal(np.zeros(0), 1)}, ValueError, "empty batch"),
        ({"start": dfl.Normal(np.zeros(10**6), 1)}, dfl.SizeError, "fewer unknowns"),
        ({"batch_size": 5}, TypeError, "need `log_likelihood`"),
        ({"data": [1, np.nan], "log_likelihood": jnp.add}, dfl.DomainError, "`data` .* row 1"),
    ],
)
def test_bad_arguments(options, error, match):
    with pytest.raises(error, match=match):
        dfl.fit_posterior(normal_mean, **{"start": STANDARD, "key": KEY} | options)


@pytest.mark.parametrize("shape", [0.2, 0.9])
def test_the_tail_index_of_pareto_weights(shape):
    logs = np.log(stats.genpareto(shape).rvs((20, 50_000), random_state=0))
    assert abs(np.mean(list(map(pareto_shape, logs))) - shape) < 0.04
