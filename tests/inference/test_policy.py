"""Policy updates, against closed forms and NumPy. Tests share shapes, and so compiled code."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import rel_entr, softmax

import dualflat as dfl

BOTH = [dfl.natural_policy_gradient, dfl.trpo_step]


def tabular(logits, state):
    return dfl.Categorical(logits=logits[state])


def centred(table):
    return table - np.mean(table, axis=1, keepdims=True)


def solved_mdp(seed, states=4, choices=3):
    """Logits, and a row for each state and action with its exact advantage and occupancy."""
    rng = np.random.default_rng(seed)
    logits, rewards = rng.normal(size=(2, states, choices))
    moves, chances = 0.9 * rng.dirichlet(np.ones(states), (states, choices)), softmax(logits, 1)
    visits = np.linalg.inv(np.eye(states) - np.einsum("sa,sat->st", chances, moves))
    values = visits @ (chances * rewards).sum(1)
    observations, actions = np.divmod(np.arange(logits.size), choices)
    return {
        "params": logits,
        "observations": observations,
        "actions": actions,
        "advantages": (rewards + moves @ values - values[:, None]).ravel(),
        "weights": (visits.mean(0)[:, None] * chances).ravel(),
    }


MDP = solved_mdp(0)


def with_row(name, value, batch=MDP):
    column = batch[name].astype(np.result_type(batch[name], value))
    column[5] = value
    return batch | {name: column}


def assert_same(a, b):
    jax.tree.map(lambda x, y: assert_allclose(x, y, rtol=1e-6, atol=1e-7), a, b)


def test_the_tabular_natural_gradient_is_the_advantage():
    direction = dfl.natural_policy_gradient(tabular, **MDP)
    assert_allclose(centred(direction), centred(MDP["advantages"].reshape(4, 3)), atol=1e-13)


@pytest.mark.parametrize("max_kl", [1e-6, 0.01, 2.0])
def test_a_tabular_step_is_multiplicative_weights_within_the_limit(max_kl):
    for batch in map(solved_mdp, range(5)):
        step = dfl.trpo_step(tabular, **batch, max_kl=max_kl)
        old, new = softmax(batch["params"], 1), softmax(step.params, 1)
        advantages = batch["advantages"].reshape(4, 3)
        shares = batch["weights"].reshape(4, 3).sum(1) / batch["weights"].sum()
        assert_allclose(new, softmax(np.log(old) + step.step_size * advantages, 1), rtol=1e-6)
        assert_allclose(step.kl, shares @ rel_entr(old, new).sum(1), rtol=1e-8)
        assert_allclose(step.gain, shares @ ((new - old) * advantages).sum(1), rtol=1e-8)
        assert 0.99 * max_kl <= step.kl <= max_kl
        assert (step.failed, step.damping) == (False, 0)


def test_a_step_that_the_quadratic_model_misjudges_ends_at_the_limit():
    logits = np.tile([0, -6, -50.0], (4, 1))
    step = dfl.trpo_step(
        tabular, logits, np.zeros(12, int), np.ones(12, int), np.ones(12), max_kl=0.05
    )
    true_kl = rel_entr(softmax(logits[0]), softmax(step.params[0])).sum()
    assert step.kl == pytest.approx(true_kl, rel=1e-9)
    assert 0.99 * 0.05 <= true_kl <= 0.05


def test_damping_and_the_solvers_status():
    chances, weights = softmax(MDP["params"], 1), MDP["weights"].reshape(4, 3)
    weights = weights / weights.sum()
    expected = [
        np.linalg.solve(w.sum() * (np.diag(p) - np.outer(p, p)) + 0.3 * np.eye(3), w * a)
        for p, w, a in zip(chances, weights, MDP["advantages"].reshape(4, 3), strict=True)
    ]
    assert_allclose(dfl.natural_policy_gradient(tabular, **MDP, damping=0.3), expected)
    step = dfl.trpo_step(tabular, **MDP, damping=0.3)
    assert_same((step.params - MDP["params"]) / step.step_size, np.array(expected))
    rough = dfl.trpo_step(tabular, **MDP, max_products=1)
    assert step.residual < 1e-7 < 1e-3 < rough.residual
    assert 0 < rough.kl <= 0.01


@pytest.mark.parametrize("constant", [0.0, 7.0])
def test_a_gradient_that_is_zero_or_cancels_gives_no_step(constant):
    batch = MDP | {"advantages": np.full(12, constant)}
    assert_array_equal(dfl.natural_policy_gradient(tabular, **batch), 0)
    step = dfl.trpo_step(tabular, **batch)
    assert_array_equal(step.params, MDP["params"])
    assert (step.kl, step.gain, step.step_size, step.failed) == (0, 0, 0, False)


def test_a_limit_that_no_step_can_meet_keeps_the_old_point():
    step = dfl.trpo_step(tabular, **MDP, max_kl=1e-300)
    assert step.failed
    assert_array_equal(step.params, MDP["params"])


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_the_units_of_the_advantages_do_not_matter(scale):
    step = dfl.trpo_step(tabular, **MDP | {"advantages": scale * MDP["advantages"]})
    assert_same(step.params, dfl.trpo_step(tabular, **MDP).params)


@pytest.mark.parametrize("update", BOTH)
def test_padding_and_the_form_of_the_data_do_not_matter(update, compilations):
    clean = with_row("weights", 0, MDP | {"advantages": np.arange(12.0) % 2})
    expected = update(tabular, **clean)
    compilations.clear()
    padded = with_row("actions", np.nan, with_row("advantages", np.inf, clean))
    assert_same(
        update(lambda t, s: tabular(t, s), **with_row("observations", -99, padded)), expected
    )
    assert compilations == []
    assert_same(update(tabular, **{name: a.tolist() for name, a in clean.items()}), expected)
    assert_same(update(tabular, **clean | {"advantages": clean["advantages"] > 0}), expected)


@pytest.mark.parametrize("update", BOTH)
@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (with_row("advantages", np.nan), "`advantages` must be finite, got nan at index 5"),
        (with_row("observations", np.nan), "`observations` is NaN or missing in row 5"),
        (with_row("observations", 4), "out of range, in row 5"),
        (with_row("actions", np.nan), "`actions` is NaN or missing in row 5"),
        (with_row("actions", 3), "action 3.0 in row 5 is outside the policy's support"),
        (with_row("actions", 0.5), "action 0.5 in row 5 is outside the policy's support"),
        (with_row("weights", -1), "`weights` must be nonnegative"),
        (MDP | {"params": MDP["params"] * np.nan}, "`params` must be finite"),
        (MDP | {"observations": np.zeros(11, int)}, "`observations` has 11 rows"),
        (MDP | {"advantages": np.ones((12, 1))}, r"`advantages` must have shape \(12,\)"),
        (MDP | {"actions": np.ones((12, 1))}, r"`actions` must have shape \(12,\)"),
        (MDP | {"damping": -1.0}, "`damping` must be nonnegative"),
    ],
)
def test_bad_input_is_named(update, batch, message):
    with pytest.raises(ValueError, match=message):
        update(tabular, **batch)


@pytest.mark.jax_version
@pytest.mark.usefixtures("always_compile")
def test_under_jit_bad_input_fails_and_keeps_the_old_point():
    run = jax.jit(lambda batch: [update(tabular, **batch) for update in BOTH])
    batch = MDP | {"actions": MDP["actions"].astype(float)}
    assert_same(run(batch), [update(tabular, **batch) for update in BOTH])
    for fault in [("actions", 3), ("advantages", np.nan), ("weights", -1), ("observations", 4)]:
        direction, step = run(with_row(*fault, batch))
        assert np.isnan(direction).all()
        assert step.failed
        assert np.isnan(step.gain)
        assert_array_equal(step.params, MDP["params"])


def test_a_large_table_in_float32_with_a_parameter_that_does_nothing():
    batch = solved_mdp(1, states=200)
    batch["params"] = batch["params"].astype("f4"), np.float32(0.3)
    table, shift = dfl.natural_policy_gradient(lambda t, s: tabular(t[0] + t[1], s), **batch)
    assert table.dtype == np.float32
    assert_allclose(centred(table), centred(batch["advantages"].reshape(200, 3)), atol=2e-3)
    assert abs(shift) < 1e-3


def test_an_equinox_network_with_vector_actions_in_float32():
    def policy(params, seen):
        x = jnp.append(seen["place"], seen["is_lit"])
        return dfl.Normal(
            params["last"] @ params["act"](params["first"](x)), jnp.exp(params["log"])
        )

    def moments(params):
        x = np.column_stack([seen["place"], seen["is_lit"]])
        hidden = np.tanh(x @ np.float64(params["first"].weight).T + params["first"].bias[None])
        return hidden @ np.float64(params["last"]).T, np.exp(np.float64(params["log"]))

    rng = np.random.default_rng(0)
    seen = {"place": rng.normal(size=(40, 2)), "is_lit": rng.random(40) < 0.5}
    first = eqx.filter_eval_shape(eqx.nn.Linear, 3, 8, key=jax.random.key(0))
    first = jax.tree.map(lambda a: rng.normal(size=a.shape).astype("f4"), first)
    params = {
        "first": first,
        "act": jnp.tanh,
        "last": np.eye(2, 8, dtype="f4"),
        "log": np.zeros(2, "f4"),
    }
    for _ in range(5):
        loc, scale = moments(jax.device_get(params))
        actions = rng.normal(loc, scale)
        step = dfl.trpo_step(policy, params, seen, actions, actions[:, 0] - loc[:, 0])
        params = step.params
        new_loc, new_scale = moments(jax.device_get(params))
        each = np.log(new_scale / scale) + (scale**2 + (loc - new_loc) ** 2) / 2 / new_scale**2
        true_kl = (each - 0.5).sum(1).mean()
        assert 0.001 < true_kl <= 0.01
        assert_allclose(step.kl, true_kl, rtol=1e-4)
        assert step.gain > 0
        assert step.damping == np.float32(0.1)
        assert (params["act"], params["last"].dtype) == (jnp.tanh, np.float32)


def test_a_trust_region_does_not_halve_a_step_whose_quadratic_model_is_exact():
    region = dfl.trust_region(dfl.Geometry.from_divergence(lambda a, b: ((a - b) ** 2).sum()), 0.1)
    for point, gradient in np.random.default_rng(0).normal(size=(8, 2, 2)):
        change, _ = region.update(gradient, region.init(point), point)
        assert 0.0999 < np.sum(np.square(change)) <= 0.1


@pytest.mark.parametrize("features", [3, 130])
def test_the_units_of_the_features_do_not_matter(features, rng):
    """F is singular: a feature is repeated, and a last parameter shifts all logits alike."""

    def policy(w, x):
        return dfl.Categorical(logits=x @ w[:, :3] + x @ w[:, 3])

    x, actions = rng.normal(0.5, 1, (1000, features)), rng.integers(0, 3, 1000)
    x[:, -1] = x[:, 0]
    advantages, start = x[:, 1] * (actions == 0), rng.normal(0, 0.3 / features, (features, 4))
    p = softmax(x @ start[:, :3], 1)
    root = np.einsum("na,nab,ni->naib", p**0.5, np.eye(3) - p[:, None], x).reshape(3000, -1)
    scores = np.eye(3)[actions] * advantages[:, None] / p**0.5
    expected = centred(x @ np.linalg.lstsq(root, scores.ravel(), 1e-10)[0].reshape(-1, 3))
    units = rng.permutation(np.logspace(-7, 7, features))
    x, start = (x * units).astype("f4"), (start / units[:, None]).astype("f4")
    batch = start, x, actions, advantages.astype("f4")
    directions = [dfl.natural_policy_gradient(policy, *batch)]
    if features == 3:  # The step is matrix-free at any size.
        step = dfl.trpo_step(policy, *batch)
        directions.append((step.params - start) / step.step_size)
    for direction in directions:
        changes = x @ np.float64(direction)
        assert_allclose(centred(changes[:, :3]), expected, atol=3e-3 * abs(expected).max())
        assert abs(changes).max() < 10 * abs(expected).max()


def test_no_state_of_a_large_table_with_two_actions_is_dropped():
    states, actions = np.divmod(np.arange(2000), 2)
    direction = dfl.natural_policy_gradient(tabular, np.zeros((1000, 2)), states, actions, actions)
    assert_allclose(np.diff(direction), 1)
