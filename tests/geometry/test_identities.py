"""The definitions of the field, each against the public function that stands for it.

The models have three outcomes, so that every expectation is a short sum.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import dualflat as dfl

OUTCOMES, T, SLOPE = np.arange(3), np.array([0.4, -0.7]), np.array([1.0, 3.0])
P, Q = dfl.Categorical([0.2, 0.5, 0.3]), dfl.Categorical([0.6, 0.1, 0.3])
PSI = P.potential


def model(t):
    """Coordinates that are affine for no connection."""
    return dfl.Categorical(logits=jnp.array([0, t[0] * t[1], t[0] + t[1] ** 2]))


FISHER = dfl.Geometry.from_model(model)


@jax.jit
def probabilities_scores_and_hessians(t):
    def scores(t):
        return dfl.score(model, t, OUTCOMES)

    return model(t).probs, scores(t), jax.jacfwd(scores)(t)


def test_the_score_has_mean_zero_and_gives_the_metric_both_ways():
    probabilities, scores, hessians = map(np.asarray, probabilities_scores_and_hessians(T))
    assert_allclose(
        probabilities[:, None] * scores, jax.jit(jax.jacfwd(lambda t: model(t).probs))(T)
    )
    assert_allclose(probabilities @ scores, 0, atol=1e-15)
    metric = FISHER.metric(T).dense()
    assert_allclose(metric, np.einsum("n,ni,nj->ij", probabilities, scores, scores))
    assert_allclose(metric, -np.einsum("n,nij->ij", probabilities, hessians))


@pytest.mark.parametrize("alpha", [1, 0.4, -1])
def test_the_connections_are_expectations_of_scores(alpha):
    probabilities, scores, hessians = map(np.asarray, probabilities_scores_and_hessians(T))
    exponential = np.einsum("n,nij,nk->ijk", probabilities, hessians, scores)
    cubic = np.einsum("n,ni,nj,nk->ijk", probabilities, scores, scores, scores)
    expected = exponential + (1 - alpha) / 2 * cubic
    assert_allclose(FISHER.christoffel(T, alpha), expected, atol=1e-15)


def test_the_natural_score_is_the_centred_statistic():
    scores = dfl.score(dfl.Categorical.from_natural, P.natural, OUTCOMES.tolist())
    assert_allclose(scores, np.eye(3)[:, 1:] - [0.5, 0.3])


def test_where_there_is_no_score():
    def waiting(t):
        return dfl.Exponential(t[0])

    assert_allclose(dfl.score(waiting, 2, [1, 3]), [[-0.5], [-2.5]])
    with pytest.raises(dfl.DomainError, match=r"no score at index \(1,\)"):
        dfl.score(waiting, 2, [1, -3])
    with pytest.raises(dfl.DomainError, match="`rate` must be positive"):
        dfl.score(waiting, -2, [1, 3])
    with pytest.raises(ValueError, match="one vector"):
        dfl.score(waiting, [[2], [3]], 1)


def test_each_connection_vanishes_in_its_own_coordinates():
    in_theta = dfl.Geometry.from_model(dfl.Categorical.from_natural)
    in_eta = dfl.Geometry.from_model(dfl.Categorical.from_expectation)
    for g, t, alpha in [(in_theta, P.natural, 1), (in_eta, P.expectation, -1)]:
        assert_allclose(g.christoffel(t, alpha), 0, atol=1e-14)
        assert np.abs(g.christoffel(t, -alpha)).max() > 0.01


def test_the_exponential_path_is_straight_in_log_densities():
    tilted = np.asarray(P.probs) ** 0.7 * np.asarray(Q.probs) ** 0.3
    assert_allclose(dfl.e_geodesic(P, Q, 0.3).probs, tilted / tilted.sum())
    # These distributions are closed under mixing, so a line in η is the mixture itself.
    assert_allclose(dfl.m_geodesic(P, Q, 0.3).probs, [0.32, 0.38, 0.3])


def test_cross_entropy_is_entropy_plus_kl():
    assert_allclose(P.entropy() + dfl.kl(P, Q), -np.log([0.6, 0.1, 0.3]) @ [0.2, 0.5, 0.3])


def log_partition(theta):
    return special.logsumexp([0, *theta])


def test_the_conjugate_is_a_supremum_and_the_negative_entropy():
    eta = np.array([0.5, 0.3])
    best = optimize.minimize(lambda theta: log_partition(theta) - theta @ eta, [0, 0], tol=1e-10)
    assert_allclose([P.dual_potential(eta), -P.entropy()], -best.fun)
    assert_allclose(P.dual_potential.gradient(eta), best.x, atol=1e-6)


def test_a_carrier_separates_the_conjugate_from_the_negative_entropy():
    p = dfl.Binomial(2, 0.3)  # Only the outcome 1 has a carrier, log 2.
    assert_allclose(p.dual_potential(p.expectation), -p.entropy() - 0.42 * np.log(2))


def test_the_bregman_divergence_is_the_gap_above_the_tangent():
    theta = np.log([2.5, 1.5])
    tangent = np.log(5) + np.array([0.5, 0.3]) @ (T - theta)
    assert_allclose(PSI.tangent([T, theta], theta), [tangent, np.log(5)])
    assert_allclose(PSI.divergence(T, theta), log_partition(T) - tangent)
    assert_allclose(dfl.potentials.Burg().tangent([-1], [1]), 2)  # It extends past the domain.
    with pytest.raises(ValueError, match="differ in shape"):
        PSI.tangent([1], theta)


def test_the_bregman_divergence_is_the_metric_to_second_order():
    form = SLOPE @ np.asarray(PSI.hessian(T)) @ SLOPE / 2
    errors = [PSI.divergence(T + h * SLOPE, T) - h**2 * form for h in (2e-3, 1e-3)]
    assert np.log2(errors[0] / errors[1]) == pytest.approx(3, abs=0.01)


def test_the_steepest_direction_is_the_best_on_the_unit_ellipse():
    angles = np.linspace(0, 2 * np.pi, 100_000)
    root = np.linalg.cholesky(np.linalg.inv(FISHER.metric(T).dense()))
    ellipse = np.c_[np.cos(angles), np.sin(angles)] @ root.T
    best = ellipse[np.argmin(ellipse @ SLOPE)]
    for scale in (1, 1e-200):
        found = FISHER.steepest_descent(lambda t, scale=scale: scale * t @ SLOPE, T)
        assert_allclose(found, best, atol=1e-3)
    assert_allclose(FISHER.steepest_descent(lambda t: 0 * t[0], T), 0)


def test_a_mirror_step_minimises_the_linear_loss_plus_the_divergence():
    optimizer, eta = dfl.mirror_descent(PSI, 0.05), special.softmax([0, *T])[1:]
    new = optax.apply_updates(T, optimizer.update(SLOPE, optimizer.init(T), T)[0])
    best = optimize.minimize(lambda t: SLOPE @ t + (log_partition(t) - eta @ t) / 0.05, T, tol=1e-9)
    assert_allclose(new, best.x, atol=1e-5)
