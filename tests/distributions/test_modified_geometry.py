"""Divergences, metrics and scores of modified distributions, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats as st
from numpy.testing import assert_allclose
from scipy import integrate

import dualflat as dfl
from dualflat import losses
from dualflat.execution.policy import lazy_jit
from dualflat.numerics.derivatives import slope


def shares(weights, a, b):
    """A beta distribution between an atom at 0 and an atom at 1."""
    return dfl.Mixture(weights, dfl.Censored(dfl.Beta(a, b), [0, 0, 1], [0, 1, 1]))


def test_shares_with_zeros_and_ones_keep_their_poles_apart_from_their_atoms():
    first, second = [0.1, 0.7, 0.2], [0.3, 0.3, 0.4]
    between = dfl.kl(dfl.Beta(0.01, 0.02), dfl.Beta(0.03, 0.5))
    found = dfl.kl(shares(first, 0.01, 0.02), shares(second, 0.03, 0.5))
    assert_allclose(found, st.entropy(first, second) + 0.7 * between, rtol=1e-9)


def test_the_metric_of_a_tobit_and_of_a_normal_truncated_far_out():
    def metric(wrap, lower):
        return dfl.Geometry.from_model(lambda t: wrap(dfl.Normal(t[0], 1), lower)).metric([0.5])

    n = st.norm
    tobit = n.cdf(0.5) - 0.5 * n.pdf(0.5) + n.pdf(0.5) ** 2 / n.sf(0.5)
    assert_allclose(metric(dfl.Censored, 0).dense(), [[tobit]], rtol=1e-10)
    series = 1e-4 - 6e-8 + 50e-12  # The variance beyond 100 standard deviations.
    assert_allclose(metric(dfl.Truncated, 100.5).dense(), [[series]], rtol=1e-8)


def test_mass_where_the_other_has_none_makes_kl_infinite_however_little_it_is():
    normal = dfl.Normal(0, 1)
    truncated = dfl.Truncated(normal, jnp.array([-50.0, 1.0]))
    assert dfl.kl(normal, truncated).tolist() == [np.inf] * 2
    assert_allclose(dfl.kl(truncated, normal), [0, -st.norm.logsf(1)], atol=1e-12)


def test_the_crps_of_rainfall_and_its_slope_in_the_limit():
    def score(lower):
        return losses.crps(dfl.Censored(dfl.Normal(0.3, 1.0), lower), 1.0)

    peer = st.norm(0.3)
    below = integrate.quad(lambda x: peer.cdf(x) ** 2, 0, 1)[0]
    above = integrate.quad(lambda x: peer.sf(x) ** 2, 1, 15)[0]
    found = lazy_jit(lambda lower: jax.jvp(score, (lower,), (1.0,)))(0.0)
    assert_allclose(found, [below + above, -(peer.cdf(0) ** 2)], rtol=1e-9)


def test_the_crps_of_wide_censored_counts():
    k, y = np.arange(30_001), 24_945
    chances = st.binom.cdf(k, 30_000, 0.83) * (k >= 24_850)
    found = losses.crps(dfl.Censored(dfl.Binomial(30_000, 0.83), 24_850), y)
    assert_allclose(found, np.sum((chances - (k >= y)) ** 2), rtol=1e-7)


def test_hyvarinens_score_of_a_truncated_normal_is_weighted_to_vanish_at_its_limits():
    y = 0.5
    weight, rise = (y + 1) * (2 - y), 1 - 2 * y
    wanted = -2 * weight * rise * y - weight**2 + (weight * y) ** 2 / 2
    assert_allclose(losses.hyvarinen(dfl.Truncated(dfl.Normal(0, 1), -1, 2), y), wanted)


def test_what_is_not_defined_is_refused():
    normal = dfl.Normal(0, 1)
    with pytest.raises(dfl.DomainError, match="limit of censoring or truncation depends"):
        dfl.Geometry.from_model(lambda t: dfl.Censored(normal, t[0])).metric([0.0])
    with pytest.raises(TypeError, match="no atoms or jumps"):
        losses.hyvarinen(dfl.Censored(normal, 0), 1.0)
    with pytest.raises(dfl.DomainError, match="same ends"):
        losses.hyvarinen.divergence(dfl.Truncated(normal, 0), dfl.Truncated(normal, 1))
    with pytest.raises(TypeError, match="the family inside it"):
        dfl.kl(dfl.Censored(normal, 0), dfl.Hurdle(dfl.Poisson(1), 0.5))


def test_a_chance_of_zeros_that_is_0_gives_the_right_slope_or_none():
    def inflated(t):
        return dfl.ZeroInflated(dfl.Poisson(1.0), t[0])

    assert_allclose(lazy_jit(jax.grad(lambda t: inflated(t).log_prob(0)))(np.zeros(1)), np.e - 1)
    with pytest.raises(dfl.DomainError):
        dfl.Geometry.from_model(inflated).metric([0.0])


def test_a_divergence_has_no_finite_curvature_in_one_of_two_equal_limits():
    def divergence(lower):
        return dfl.kl(dfl.Truncated(dfl.Normal(0, 1), lower), dfl.Truncated(dfl.Normal(0, 1), 0.5))

    assert not np.isfinite(lazy_jit(slope(slope(divergence)))(np.float64(0.5)))


def rain(loc, lower):
    return dfl.Censored(dfl.Normal(loc, 1.0), lower)


@pytest.mark.jax_version
@pytest.mark.default_flags
def test_a_limit_that_meets_another_has_no_derivative_unless_both_move(always_compile):
    def divergence(t):
        return dfl.kl(rain(t[0], t[1]), rain(0.0, t[2]))

    def exact(loc, limit):
        p, q = st.norm(loc), st.norm()
        between = loc * p.pdf(limit) + loc**2 / 2 * p.sf(limit)
        return p.cdf(limit) * (p.logcdf(limit) - q.logcdf(limit)) + between

    t, h = np.array([0.3, 0.5, 0.5]), 1e-5
    in_loc = (exact(0.3 + h, 0.5) - exact(0.3 - h, 0.5)) / (2 * h)
    in_both = (exact(0.3, 0.5 + h) - exact(0.3, 0.5 - h)) / (2 * h)
    along = jax.jit(jax.vmap(lambda v: jax.jvp(divergence, (t,), (v,))))
    directions = np.array([[1.0, 0, 0], [0, 1, 0], [0, 1, 1]])
    values, slopes = along(directions)
    assert_allclose(values, exact(0.3, 0.5))
    assert_allclose(slopes, [in_loc, np.nan, in_both], rtol=1e-7)


def test_a_limit_on_an_atom_has_a_nan_gradient():
    def score(t):
        return losses.crps(dfl.ZeroInflated(rain(t[0], t[1]), 0.2), 1.0)

    assert np.isnan(lazy_jit(jax.grad(score))(np.array([0.3, 0.0]))).tolist() == [False, True]


def test_the_components_of_a_mixture_may_share_a_limit_that_moves():
    def score(lower):
        return losses.crps(dfl.Mixture([0.25, 0.75], rain(np.array([0.3, 1.0]), lower)), 1.0)

    below = st.norm.cdf(0, [0.3, 1.0]) @ [0.25, 0.75]
    assert_allclose(lazy_jit(jax.grad(score))(np.float64(0)), -(below**2), rtol=1e-9)
