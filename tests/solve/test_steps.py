"""Single steps of `mirror_descent` and `trust_region`, against the identities that they obey."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import linalg
from scipy.special import expit, rel_entr

import dualflat as dfl
from dualflat import potentials

SIMPLEX = potentials.SimplexEntropy()


def stepped(optimizer, params, grads, **extra):
    params, grads = jax.tree.map(jnp.asarray, (params, grads))
    updates, state = optimizer.update(grads, optimizer.init(params), params, **extra)
    return optax.apply_updates(params, updates), state


def natural_step(geometry, loss, t, size, **options):
    optimizer = dfl.trust_region(geometry, np.inf, learning_rate=size, **options)
    return stepped(optimizer, t, jax.grad(loss)(t))[0]


def test_mirror_descent_in_theta_is_natural_gradient_in_eta():
    p = dfl.Gamma(3.0, 2.0)

    def loss(theta):
        return jnp.sum(jnp.sin(theta) * jnp.array([0.3, -0.2]))

    mirrored, _ = stepped(
        dfl.mirror_descent(p.potential, 0.1), p.natural, jax.grad(loss)(p.natural)
    )
    in_eta = dfl.Geometry.from_model(dfl.Gamma.from_expectation)
    slope = in_eta.natural_gradient(
        lambda e: loss(dfl.Gamma.from_expectation(e).natural), p.expectation
    )
    expected = dfl.Gamma.from_expectation(p.expectation - 0.1 * slope).natural
    np.testing.assert_allclose(mirrored, expected, rtol=1e-13)
    # It is also the exact m-step in θ.
    in_theta = dfl.Geometry.from_potential(p.potential)
    np.testing.assert_allclose(
        natural_step(in_theta, loss, p.natural, 0.1, path="m"), expected, rtol=1e-12
    )


@pytest.mark.parametrize(
    ("gradient", "expected"), [([1e12] * 3, [0.1, 0.3, 0.6]), ([0, 0, 1e12], [0.25, 0.75, 0])]
)
def test_huge_float32_gradients_keep_the_ratios_of_weights(gradient, expected):
    weights, gradient = jnp.array([[0.1, 0.3, 0.6], gradient], jnp.float32)
    new, _ = stepped(dfl.mirror_descent(dfl.potentials.SimplexEntropy(), 0.1), weights, gradient)
    np.testing.assert_allclose(new, expected, atol=1e-6)


@pytest.mark.jax_version
def test_the_euclidean_potential_gives_gradient_descent():
    rate = optax.linear_schedule(0.3, 0.1, 3)

    def run(optimizer):
        def step(carry, _):
            updates, state = optimizer.update(jax.tree.map(jnp.cos, carry[0]), carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        params = {"w": jnp.arange(6.0).reshape(3, 2), "b": jnp.array(0.5)}
        return jax.lax.scan(step, (params, optimizer.init(params)), length=5)[0][0]

    ours = run(optax.chain(optax.clip(0.9), dfl.mirror_descent(potentials.Euclidean(), rate)))
    theirs = run(optax.chain(optax.clip(0.9), optax.sgd(rate)))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-7), ours, theirs)


@pytest.mark.parametrize("spread", [1, 1000])
def test_one_unit_m_step_reaches_the_maximum_likelihood(spread):
    data = spread * np.array([3.0, 5, 4.5, 6])

    def model(t):
        return dfl.Normal(t[0], jnp.exp(t[1]))

    geometry = dfl.Geometry.from_model(model)
    end = natural_step(
        geometry, lambda t: -model(t).log_prob(data).mean(), jnp.zeros(2), 1.0, path="m"
    )
    np.testing.assert_allclose(end, [data.mean(), np.log(data.std())], rtol=1e-10)


@pytest.mark.parametrize(("path", "order"), [("straight", 2), ("geodesic", 3), ("e", np.inf)])
def test_how_a_step_depends_on_the_chart(path, order):
    def loss(t):
        return (t[0] - 3) ** 2 + t[0] * t[1]

    plain, t = dfl.Geometry.from_model(lambda t: dfl.Gamma(t[0], t[1])), jnp.array([2.0, 0.5])
    logged = plain.reparametrize(jnp.exp)

    def mismatch(size):
        other = natural_step(logged, lambda s: loss(jnp.exp(s)), jnp.log(t), size, path=path)
        return np.linalg.norm(natural_step(plain, loss, t, size, path=path) - jnp.exp(other))

    if order == np.inf:
        assert mismatch(0.1) < 1e-10
    else:
        assert np.log2(mismatch(2e-3) / mismatch(1e-3)) == pytest.approx(order, abs=0.05)


def test_an_entropic_step_neither_overflows_nor_revives_a_zero():
    new, _ = stepped(
        dfl.mirror_descent(SIMPLEX, 1.0), np.array([0.5, 0.5, 0]), np.array([1001.0, 1000, 0])
    )
    np.testing.assert_allclose(new, [1 / (1 + np.e), np.e / (1 + np.e), 0], rtol=1e-12)


def test_the_dual_point_remembers_a_weight_that_underflowed():
    optimizer, weights = dfl.mirror_descent(SIMPLEX, 1.0), jnp.array([0.25, 0.75], jnp.float32)
    state, seen = optimizer.init(weights), []
    for losses in ([500.0, 0], [np.nan, 0], [0, 500.0]):
        updates, state = optimizer.update(jnp.array(losses, jnp.float32), state, weights)
        seen.append(weights := optax.apply_updates(weights, updates))
    np.testing.assert_allclose(seen, [[0, 1], [0, 1], [0.25, 0.75]], atol=1e-4)
    assert state.skipped == 1
    assert weights.dtype == jnp.float32


QUBIT = np.array([[0.6, 0.1 - 0.2j], [0.1 + 0.2j, 0.4]])
OBSERVABLE = np.array([[1, 0.5 + 1j], [0.5 - 1j, -0.3]])


def expected_value(state):
    return jnp.trace(OBSERVABLE @ state).real


@pytest.mark.parametrize(
    ("potential", "mirror_map", "inverse"),
    [
        (potentials.VonNeumann(), linalg.logm, linalg.expm),
        (
            potentials.VonNeumann(True),
            linalg.logm,
            lambda y: linalg.expm(y) / linalg.expm(y).trace(),
        ),
        (potentials.LogDet(), lambda x: -linalg.inv(x), lambda y: -linalg.inv(y)),
    ],
)
def test_a_mirror_step_on_a_complex_hermitian_matrix(potential, mirror_map, inverse):
    new, _ = stepped(dfl.mirror_descent(potential, 0.3), QUBIT, jax.grad(expected_value)(QUBIT))
    np.testing.assert_allclose(new, inverse(mirror_map(QUBIT) - 0.3 * OBSERVABLE), atol=1e-13)


def test_a_complex_state_comes_back_from_being_pure_to_rounding():
    optimizer, matrix = dfl.mirror_descent(potentials.VonNeumann(True), 0.3), jnp.asarray(QUBIT)
    state, gradient = optimizer.init(matrix), jax.grad(expected_value)(QUBIT)
    for size in [30, 30, 30, -90]:
        updates, state = optimizer.update(size * gradient, state, matrix)
        matrix = optax.apply_updates(matrix, updates)
    np.testing.assert_allclose(matrix, QUBIT, atol=1e-10)


def test_a_dual_step_that_would_leave_the_domain_is_shortened():
    new, state = stepped(dfl.mirror_descent(potentials.Burg(), 1.0), np.ones(1), np.array([-3.0]))
    assert new == pytest.approx(4)  # −1/x goes from −1 to −1 + 3/4.
    assert state.shortened == 1


BERNOULLI = dfl.Geometry.from_model(lambda t: dfl.Bernoulli(logits=t))


@pytest.mark.jax_version
def test_the_trust_region_holds_for_the_true_divergence():
    new, state = stepped(dfl.trust_region(BERNOULLI, 0.05), -6.0, -1.0)
    assert state.divergence == pytest.approx(bernoulli_kl(-6.0, new), rel=1e-9)
    assert 0.99 * 0.05 <= state.divergence <= 0.05


def bernoulli_kl(a, b):
    return rel_entr(expit([a, -a]), expit([b, -b])).sum()


@pytest.mark.parametrize("start", [-6.0, -2.0, 0.0, 1.0])
def test_a_trust_region_uses_its_budget_whichever_way_the_quadratic_model_errs(start):
    new, _ = stepped(dfl.trust_region(BERNOULLI, 0.2), start, -1.0)
    assert 0.99 * 0.2 <= bernoulli_kl(start, new) <= 0.2


@pytest.mark.parametrize("rate", [1e-4, 1e-9])
def test_a_trust_region_uses_its_budget_on_a_rare_event(rate):
    new, _ = stepped(dfl.trust_region(dfl.Geometry.from_model(dfl.Poisson), 0.1), rate, -1.0)
    assert 0.99 * 0.1 <= rate * np.log(rate / new) + new - rate <= 0.1


def test_a_limit_that_cannot_be_reached_sends_no_step_far_or_to_the_edge():
    bounded = dfl.Geometry.from_divergence(lambda a, b: -jnp.expm1(-jnp.sum((a - b) ** 2) / 2))
    new, _ = stepped(dfl.trust_region(bounded, 2.0), 0.0, -1.0)
    assert new == pytest.approx(2, rel=1e-6)
    half_line = dfl.Geometry.from_model(lambda t: dfl.Normal(jnp.sqrt(t) ** 2, 1.0))
    new, _ = stepped(dfl.trust_region(half_line, 4.5), 1.0, 1.0)
    assert new == pytest.approx(1 - 3 / 4, rel=1e-6)


@pytest.mark.parametrize(
    ("gradient", "extra", "failed"),
    [(0.0, {}, False), (np.nan, {}, True), (-1.0, {"value_fn": lambda t: t}, True)],
)
def test_a_trust_region_that_cannot_move_keeps_its_point(gradient, extra, failed):
    new, state = stepped(dfl.trust_region(BERNOULLI, 0.05), -6.0, gradient, **extra)
    assert (new, state.failed, state.failures) == (-6, failed, failed)


def test_a_trust_region_for_a_bare_density_that_comes_with_the_batch():
    geometry = dfl.Geometry.from_model(lambda t: lambda x: -t[0] * x, interval=(0, np.inf))
    new, state = stepped(dfl.trust_region(None, 0.1), np.ones(1), np.ones(1), geometry=geometry)
    assert state.divergence == pytest.approx(dfl.kl(dfl.Exponential(1.0), dfl.Exponential(new[0])))
    assert 0.099 < state.divergence <= 0.1


@pytest.mark.parametrize(
    "optimizer",
    [
        dfl.mirror_descent(SIMPLEX, 0.1),
        dfl.trust_region(dfl.Geometry.from_model(lambda t: dfl.Normal(t, 1.0)), 0.01),
    ],
)
def test_earlier_gradients_do_not_move_a_point_whose_gradient_has_vanished(optimizer):
    params = jnp.array([0.2, 0.3, 0.5])
    state, path = optimizer.init(params), []
    for step in range(8):
        updates, state = optimizer.update((step < 3) * jnp.arange(3.0), state, params)
        path.append(params := optax.apply_updates(params, updates))
    assert abs(path[2] - path[1]).max() > 0.01
    np.testing.assert_allclose(path[-1], path[2], rtol=1e-14)


def test_the_parameters_are_needed():
    optimizer = dfl.mirror_descent(SIMPLEX, 0.1)
    with pytest.raises(TypeError, match="needs the parameters"):
        optimizer.update(jnp.ones(2), optimizer.init(jnp.ones(2) / 2))
    with pytest.raises(dfl.DomainError, match="sum 1"):
        optimizer.init(jnp.ones(2))


@pytest.mark.parametrize(
    ("potential", "first", "edited"),
    [
        (potentials.Euclidean(), [1e8, 4.5], [1e8, 5.0]),
        (SIMPLEX, [1.0, 0.0], [1 - 1e-20, 1e-20]),
        (SIMPLEX, [0.5, 0.5], [1.0, 0.0]),
        (potentials.Burg(), [1.0, 1e-18], [1.0, 2e-18]),
        (potentials.FermiDirac(), [0.3, 1.0], [0.5, 1.0]),
        (potentials.PNorm(3), [1.0, 2.0], [1.0, 3.0]),
        (potentials.LogDet(), np.eye(2), [[1, 0.5], [0.5, 1]]),
        (dfl.Potential(lambda x: jnp.cosh(x).sum()), [1.0, 2.0], [1.0, -1.0]),
    ],
)
def test_a_mirror_step_starts_from_parameters_that_were_changed(potential, first, edited):
    optimizer, edited = dfl.mirror_descent(potential, 0.1), jnp.array(edited)
    state = optimizer.init(jnp.array(first))
    updates, state = optimizer.update(jnp.ones_like(edited), state, edited, value=0.0)
    expected = potential.inverse_gradient(potential.gradient(edited) - 0.1)
    np.testing.assert_allclose(edited + updates, expected, rtol=1e-10)
    assert state.skipped == 0


@pytest.mark.parametrize("loss", [10.0, 40.0, 500.0])
@pytest.mark.parametrize(
    "potential", [SIMPLEX, potentials.OrthantEntropy(), potentials.FermiDirac()]
)
def test_what_adding_an_update_rounds_away_is_not_taken_for_a_change(potential, loss):
    optimizer, weights = dfl.mirror_descent(potential, 1.0), jnp.array([0.3, 0.7], jnp.float32)
    state = optimizer.init(weights)
    for losses in np.array([[loss, 0], [-loss, 0]], np.float32):
        updates, state = optimizer.update(losses, state, weights)
        weights += updates
    np.testing.assert_allclose(weights, [0.3, 0.7], rtol=2e-7 * loss)


def test_an_underflowed_weight_outlives_a_change_to_the_others():
    optimizer, weights = dfl.mirror_descent(SIMPLEX, 1.0), jnp.array([0.5, 0.25, 0.25])
    _, state = optimizer.update(jnp.array([1000.0, 0, 0]), optimizer.init(weights), weights)
    weights = jnp.array([0, 0.2, 0.8])
    updates, _ = optimizer.update(jnp.array([-1000.0, 0, 0]), state, weights)
    np.testing.assert_allclose(weights + updates, [0.5, 0.1, 0.4])


def test_parameters_that_left_the_domain_are_refused():
    optimizer = dfl.mirror_descent(SIMPLEX, 1.0)
    arguments = jnp.ones(2), optimizer.init(jnp.ones(2) / 2), jnp.ones(2)
    with pytest.raises(dfl.DomainError, match="sum 1"):
        optimizer.update(*arguments)
    updates, state = jax.jit(optimizer.update)(*arguments)
    assert (updates.any(), state.skipped) == (False, 1)


@pytest.mark.parametrize(
    "value_fn", [lambda t, y=0.0: (t - y) ** 2, lambda t, **given: (t - given["y"]) ** 2]
)
def test_value_fn_gets_the_extra_arguments_that_it_accepts(value_fn):
    region = dfl.trust_region(dfl.Geometry.from_model(lambda t: dfl.Normal(t, 1.0)), 0.5)
    new, _ = stepped(region, 0.0, -6.0, value_fn=value_fn, y=3.0, value=9.0, inputs=None)
    assert new == pytest.approx(1)


@pytest.mark.parametrize("options", [{"matrix_free": True}, {"path": "e"}])
def test_a_trust_region_does_not_depend_on_units(options):
    units = np.array([1e-30, 1e-30, 1e30])
    mixing = np.array([[1, 1, 0.5], [0, 0, 1]]) * units  # The metric is singular.
    geometry = dfl.Geometry.from_model(lambda t: dfl.Normal(mixing @ t, 1.0))
    new, _ = stepped(dfl.trust_region(geometry, 0.5, **options), np.zeros(3), [-3, -4] @ mixing)
    np.testing.assert_allclose(mixing @ new, [0.6, 0.8], rtol=1e-6)
