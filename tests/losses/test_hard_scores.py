"""Scoring rules where they are hard: wide counts, poles, angles and kinks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats as st
from numpy.testing import assert_allclose

import dualflat as dfl
from dualflat import losses
from dualflat.execution.policy import lazy_jit

SHARES = (np.arange(60) + 0.5) / 60


def test_crps_of_wide_counts_and_of_distant_ones():
    k = np.arange(100_000)
    wide, narrow = st.nbinom(2, 2 / 1002).cdf(k), st.nbinom(2, 2 / 5).cdf(k)
    p, q = dfl.NegativeBinomial(1000.0, 2.0), dfl.NegativeBinomial(3.0, 2.0)
    assert_allclose(losses.crps(p, 800), np.sum((wide - (k >= 800)) ** 2), rtol=1e-10)
    assert_allclose(losses.crps.divergence(q, p), np.sum((wide - narrow) ** 2), rtol=1e-10)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_crps_has_the_slope_of_its_definition_in_y(dtype):
    p = dfl.Gamma(dtype(2), dtype(1))
    slope = lazy_jit(jax.grad(lambda y: losses.crps(p, y)))(dtype(3))
    assert_allclose(slope, 2 * st.gamma.cdf(3, 2) - 1, rtol=1e-5)


def test_a_divergence_of_the_users_is_exact_for_wide_counts():
    squared = losses.ScoringRule(lambda p, y: (p.mean - y) ** 2)
    assert_allclose(squared.divergence(dfl.Poisson(1000), dfl.Poisson(1000.5)), 0.25, rtol=1e-8)


def test_a_divergence_of_the_users_is_exact_at_a_kink():
    absolute = losses.ScoringRule(lambda p, y: abs(p.mean - y))
    found = absolute.divergence(dfl.Normal(0, 1), dfl.Normal(0.3, 1))
    assert_allclose(found, st.foldnorm.mean(0.3) - st.halfnorm.mean(), rtol=1e-7)


def test_a_pole_can_make_a_density_power_infinite():
    loss = losses.density_power(1.0)
    assert loss(dfl.Gamma(0.4, 1), 1.0) == np.inf
    assert loss.divergence(dfl.Gamma(0.4, 1), dfl.Gamma(2, 1)) == np.inf


@pytest.mark.parametrize(
    ("rule", "p", "y", "error", "words"),
    [
        (losses.crps, dfl.StudentT(0.4, 0, 1), 1.0, dfl.ConvergenceError, "may be infinite"),
        (losses.density_power(1), dfl.Gamma(0.5, 1), 1.0, dfl.ConvergenceError, "may be infinite"),
        (losses.crps, dfl.Normal(0, 1), np.nan, dfl.DomainError, "`y` must be a number"),
        (losses.bregman(jnp.square), dfl.Cauchy(0, 1), 1.0, dfl.DomainError, "mean must exist"),
        (losses.bregman(jnp.square), dfl.VonMises(0, 1), 1.0, TypeError, "is an angle"),
        (
            losses.ScoringRule(lambda p, y: jnp.log(y)),
            1.0,
            [1, -1],
            dfl.DomainError,
            r"\[1\] is NaN",
        ),
    ],
)
def test_a_score_with_no_value_is_refused(rule, p, y, error, words):
    with pytest.raises(error, match=words):
        rule(p, y)


@pytest.mark.parametrize("rule", [losses.crps, losses.hyvarinen, losses.density_power(0.5)])
def test_a_score_of_angles_is_the_same_after_any_turn(rule):
    y = np.array([-2.0, 0.3, 3.0])
    assert_allclose(rule(dfl.VonMises(2.5, 3.0), y + 2.5), rule(dfl.VonMises(0.0, 3.0), y))


def test_score_matching_gives_each_vector_its_own_loss():
    p, y = dfl.MultivariateNormal([0, 0], [[4, 0], [0, 1]]), np.array([[2.0, 1], [0, 3]])
    assert_allclose(losses.hyvarinen(p, y), ((y / [4, 1]) ** 2).sum(1) / 2 - 1.25)


def test_score_matching_at_the_end_of_a_half_line():
    a = 0.01
    assert_allclose(losses.hyvarinen(dfl.Gamma(a, 1), 1e-250), (a - 1) + (a - 1) ** 2 / 2)
    assert losses.hyvarinen(dfl.Exponential(2), [0, -1]).tolist() == [0, np.inf]


def test_score_matching_of_a_gamma_from_a_shape_of_one():
    y = st.gamma.ppf(SHARES, 3)
    result = dfl.fit(lambda t, _: dfl.Gamma(*t), [1.0, 1.0], None, y, loss=losses.hyvarinen)
    assert_allclose(result.params, np.array([y.mean() ** 2, y.mean()]) / y.var(), rtol=1e-7)


def test_a_loss_that_reads_only_the_mean_identifies_no_shape():
    y, loss = st.beta.ppf(SHARES, 10, 0.7), losses.bregman(dfl.potentials.OrthantEntropy())
    result = dfl.fit(lambda t, _: dfl.Beta(*jnp.exp(t)), [3.0, -1.0], None, y, loss=loss)
    assert np.isnan(result.stderr).all()
    assert_allclose(result.params[0] - result.params[1], np.log(y.mean() / (1 - y.mean())), 1e-6)


KINKED = {
    "absolute value": lambda t, y: -t[0] * abs(y),
    "far from the data": lambda t, y: -jnp.exp(t[0]) * abs(y + 100),
    "slight": lambda t, y: -(y**2) + t[0] * jax.nn.relu(y - 0.7),
    "jump": lambda t, y: -(y**2) + t[0] * (y > 1),
    "edge": lambda t, y: jnp.where(y > -5, -t[0] * y, -jnp.inf),
}


@pytest.mark.parametrize("name", KINKED)
def test_score_matching_refuses_a_kink(name):
    with pytest.raises(dfl.DomainError, match="has a kink"):
        dfl.fit(
            lambda t, _: lambda y: KINKED[name](t, y),
            [0.0],
            None,
            st.laplace.ppf(SHARES),
            loss=losses.hyvarinen,
        )


def test_a_kink_is_refused_at_every_entry_point():
    laplace = dfl.exponential_family(
        abs, interval=(-np.inf, np.inf), log_partition=lambda t: jnp.log(-2 / t[0])
    )
    for p, y in [(lambda y: -abs(y).sum(), [0.3, 2.0]), (laplace([-1.0]), [0.3, 2.0])]:
        with pytest.raises(dfl.DomainError, match="has a kink"):
            losses.hyvarinen(p, y)

    def status(y):
        model = lambda t, _: lambda y: -t[0] * abs(y)  # noqa: E731
        return dfl.fit(model, [1.0], None, y, loss=losses.hyvarinen, throw=False).converged

    assert not jax.jit(status)(st.laplace.ppf(SHARES))


@pytest.mark.parametrize(
    ("log_density", "score"),
    [
        (lambda y: -jnp.where(abs(y) < 1, y**2 / 2, abs(y) - 0.5), 0.5),  # Huber's.
        (lambda y: -jnp.sqrt(y**2 + 1e-12), 0.5),
        (lambda y: -jax.nn.softplus(50 * y) / 50, 0.5),
        (lambda y: -(y**2) / 2 + jnp.tanh(30 * y), 1.0),
    ],
)
def test_a_sharp_bend_is_no_kink(log_density, score):
    assert_allclose(losses.hyvarinen(log_density, 2.0), score)


def total_variation(a, b):
    return dfl.divergences.f_divergence(
        lambda u: abs(u - 1) / 2, dfl.Bernoulli(a[0]), dfl.Bernoulli(b[0])
    )


@pytest.mark.parametrize(
    "divergence", [total_variation, lambda a, b: 1 - jnp.minimum(a, b) - jnp.minimum(1 - a, 1 - b)]
)
def test_total_variation_has_no_metric(divergence):
    with pytest.raises(dfl.DomainError, match="not a smooth divergence"):
        dfl.Geometry.from_divergence(divergence).metric([0.3])


def test_total_variation_has_a_slope_but_no_curvature():
    along = lambda b: total_variation([0.3], [b])  # noqa: E731
    assert_allclose(lazy_jit(lambda b: jax.jvp(jax.grad(along), (b,), (1.0,)))(0.5), [1, np.nan])


def test_a_kink_gives_nan_under_jit():
    score = jax.jit(lambda a: losses.hyvarinen(lambda y: -(y**2) / 2 - a * abs(y), 3.0))
    assert_allclose([score(0.0), score(1.0)], [3.5, np.nan])


def test_a_kink_in_one_member_of_a_large_batch_is_refused():
    family = dfl.exponential_family(
        lambda y: [y**2, abs(y)], log_partition=lambda t: 0 * t[0], interval=(-np.inf, np.inf)
    )
    theta = np.tile([-0.5, 0.0], (100, 1))
    assert_allclose(losses.hyvarinen(family(theta), 3.0), 3.5)
    theta[1, 1] = -1
    with pytest.raises(dfl.DomainError, match="has a kink"):
        losses.hyvarinen(family(theta), 3.0)
