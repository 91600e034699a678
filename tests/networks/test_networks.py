"""`natural_gradient` and `scale_by_fisher` in a user's own training loop."""

import pickle
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal

import dualflat as dfl
from benchmarks.architectures import language_model
from dualflat.numerics.matrices import blocked_inverse


def problem():
    rng = np.random.default_rng(8)
    x = (rng.normal(size=(64, 3)) * [1, 10, 0.1]).astype(np.float32)
    params = {"w": rng.normal(size=(3, 2)) / 10, "b": np.zeros(2)}
    labels = (x @ [1, 0.1, 10] > 0).astype(np.int32)
    return x, labels, jax.tree.map(lambda a: jnp.asarray(a, jnp.float32), params)


X, Y, PARAMS = problem()
STRUCTURES = [
    dfl.Kronecker(),
    dfl.Dense(),
    dfl.BlockDiagonal(),
    dfl.Diagonal(),
    dfl.LowRank(2),
    dfl.SampleSpace(),
    dfl.MatrixFree(),
]


def model(p, x):
    return dfl.Categorical(logits=x @ p["w"] + p["b"])


def line(w, x):
    return dfl.Normal(x @ w, 1.0)


@partial(jax.jit, static_argnames="model")
def loss(params, x=X, y=Y, model=model):
    return -jax.vmap(model, (None, 0))(params, x).log_prob(y).mean()


GRADS = jax.jit(jax.grad(loss))


def train(optimizer, params, steps, x=X, y=Y, model=model):
    def step(carry, _):
        updates, state = optimizer.update(
            jax.grad(loss)(carry[0], x, y, model), carry[1], carry[0], inputs=x
        )
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, optimizer.init(params)), length=steps)[0]


def flat(tree):
    return ravel_pytree(tree)[0]


@pytest.mark.parametrize("structure", STRUCTURES, ids=repr)
def test_every_structure_trains_at_its_defaults(structure):
    params, state = train(dfl.natural_gradient(model, X[0], structure=structure), PARAMS, 150)
    assert loss(params) < 0.4 * loss(PARAMS)
    assert state.skipped == 0
    assert {leaf.dtype.name for leaf in jax.tree.leaves((params, state))} == {"float32", "int32"}


@pytest.mark.parametrize("structure", STRUCTURES, ids=repr)
def test_scale_by_fisher_solves_with_the_structure(structure, rng):
    w, x = rng.normal(size=(3, 2)), X.astype(float)
    scale = dfl.scale_by_fisher(line, x[0], structure=structure, estimator="exact", damping=0.01)
    updates, _ = scale.update(w, scale.init(w), w, inputs=x)
    second = x.T @ x / 64
    if isinstance(structure, dfl.Kronecker):  # Its damping is factored.
        level = np.sqrt(np.trace(second) / 3)
        expected = np.linalg.solve(second / level + 0.1 * np.eye(3), w) / (level + 0.1)
    else:
        values, axes = np.linalg.eigh(second)
        leading = values[-1] * np.outer(axes[:, -1], axes[:, -1])
        kept = {dfl.Diagonal: 0 * second, dfl.LowRank: leading}.get(type(structure), second)
        expected = np.linalg.solve(kept + np.diag(np.diag(second - kept) + 0.01), w)
    assert_allclose(updates, expected, rtol=1e-6)


@pytest.mark.jax_version
def test_a_saved_run_equals_an_unbroken_one(tmp_path):
    def optimizer():
        rate = optax.cosine_decay_schedule(1.0, 10)
        inner = dfl.natural_gradient(model, X[0], learning_rate=rate, weight_decay=1e-3)
        return optax.chain(optax.clip_by_global_norm(1.0), inner)

    def run(update, params, state, steps):
        for _ in range(steps):
            updates, state = update(GRADS(params), state, params, inputs=X)
            params = optax.apply_updates(params, updates)
        return params, state

    first, second = optimizer(), optimizer()
    halfway = run(first.update, PARAMS, first.init(PARAMS), 3)
    unbroken = run(first.update, *halfway, 3)
    eqx.tree_serialise_leaves(tmp_path / "run", halfway)
    restored = eqx.tree_deserialise_leaves(tmp_path / "run", (PARAMS, second.init(PARAMS)))
    assert eqx.tree_equal(restored, pickle.loads(pickle.dumps(halfway)), typematch=True)
    assert eqx.tree_equal(run(second.update, *restored, 3), unbroken, typematch=True)
    assert_allclose(
        flat(run(jax.jit(second.update), *restored, 3)), flat(unbroken), rtol=1e-4, atol=1e-7
    )


def test_a_batch_that_is_not_finite_is_skipped_and_counted():
    def kept(state):
        pace = state.pace._replace(skipped=0, relative_step=0)
        return state.momentum, pace, state.fisher._replace(skipped=0)

    optimizer = dfl.natural_gradient(model, X[0], weight_decay=0.1)
    _, state = optimizer.update(GRADS(PARAMS), optimizer.init(PARAMS), PARAMS, inputs=X)
    spoiled = np.where(np.arange(64)[:, None] == 0, np.nan, X).astype(np.float32)
    for grads, inputs in [(GRADS(PARAMS, spoiled), spoiled), (GRADS(PARAMS), spoiled)]:
        updates, after = optimizer.update(grads, state, PARAMS, inputs=inputs)
        assert_array_equal(flat(updates), 0)
        assert after.skipped == 1
        assert eqx.tree_equal(kept(after), kept(state))


def test_masked_leaves_are_frozen():
    params, _ = train(dfl.natural_gradient(model, X[0], mask={"w": True, "b": False}), PARAMS, 5)
    assert_array_equal(params["b"], 0)
    assert loss(params) < loss(PARAMS)
    with pytest.raises(TypeError, match="Pass `mask=`"):
        optax.masked(dfl.natural_gradient(model, X[0]), {"w": True, "b": False}).init(PARAMS)


def test_bfloat16_parameters_keep_float32_statistics():
    def rounded(p, x):
        return dfl.Categorical(
            logits=(x.astype(jnp.bfloat16) @ p["w"] + p["b"]).astype(jnp.float32)
        )

    start = optax.tree.cast(PARAMS, jnp.bfloat16)
    params, state = train(dfl.natural_gradient(rounded, X[0]), start, 100, model=rounded)
    assert params["w"].dtype == jnp.bfloat16
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state)} == {"float32", "int32"}
    assert loss(params) < 0.4 * loss(PARAMS)


@jax.jit
def regression(x, y):
    def affine(p, x):
        return dfl.Normal(x @ p[0] + p[1], 1.0)

    start = jnp.zeros(3), jnp.zeros(())
    return train(dfl.natural_gradient(affine, np.zeros(3)), start, 1500, x, y, affine)[0]


@pytest.mark.parametrize("unit", [1e-2, 1e2])
def test_a_regression_converges_in_any_units(unit, rng):
    x = rng.normal(size=(64, 3)) @ np.triu(np.ones((3, 3)))
    y = unit * (x @ [1, -2, 3] + 4 + rng.normal(size=64))
    params = regression(x, y)
    assert_allclose(flat(params), np.linalg.lstsq(np.c_[x, np.ones(64)], y)[0], rtol=1e-4)


def test_shared_weights_an_embedding_and_a_scale_train_behind_a_zero_layer(rng):
    def network(p, token):
        x = jnp.tanh(p["table"][token] @ p["twice"]) @ p["twice"] * p["scale"]
        return dfl.Categorical(logits=x @ p["head"])

    start = {"twice": rng.normal(size=(4, 4)) / 2, "table": rng.normal(size=(10, 4))}
    start |= {"scale": np.ones(4), "head": np.zeros((4, 3))}
    tokens = np.arange(40) % 10
    params, _ = train(dfl.natural_gradient(network, 0), start, 100, tokens, tokens % 3, network)
    assert loss(params, tokens, tokens % 3, network) < 0.05
    assert all(np.abs(params[name] - start[name]).max() > 0.01 for name in start)


@pytest.mark.parametrize("vocabulary", [94, 50_000])
def test_the_state_is_at_most_ten_times_the_parameters(vocabulary):
    network, params = language_model(0, vocabulary)
    state = jax.eval_shape(dfl.natural_gradient(network, np.zeros(48, int)).init, params)
    assert sum(a.size for a in jax.tree.leaves(state)) <= 10 * optax.tree.size(params)


@jax.jit
def clipped_regression(x, y, limit):
    inner = dfl.natural_gradient(line, np.zeros(3))
    optimizer = optax.chain(optax.clip_by_global_norm(limit), inner)

    def step(carry, batch):
        updates, state = optimizer.update(
            jax.grad(loss)(carry[0], *batch, line), carry[1], carry[0], inputs=batch[0]
        )
        return (carry[0] + updates, state), None

    return jax.lax.scan(step, (jnp.ones(3), optimizer.init(jnp.ones(3))), (x, y))[0][0]


@pytest.mark.parametrize("trouble", ["clipping", "an outlier", "a first outlier"])
def test_a_regression_gets_over(trouble):
    x = np.random.default_rng(0).normal(size=(300, 64, 3)) * 50
    y = x @ [1, -2, 3]
    x[5 * (trouble == "an outlier"), 0, 0] *= 1 if trouble == "clipping" else 1e4
    limit = 1.0 if trouble == "clipping" else np.inf
    assert_allclose(clipped_regression(x, y, limit), [1, -2, 3], atol=0.03)


def test_bad_input():
    optimizer = dfl.natural_gradient(model, X[0])
    state, wider = optimizer.init(PARAMS), {"w": jnp.ones((3, 4)), "b": jnp.ones(4)}
    for arguments, extra, error, words in [
        ((PARAMS, state, PARAMS), {}, TypeError, "inputs=batch"),
        ((PARAMS, state), {"inputs": X}, TypeError, "inputs=batch"),
        ((PARAMS, state, PARAMS), {"inputs": X[0]}, ValueError, "batch of examples"),
        ((wider, state, PARAMS), {"inputs": X}, ValueError, "parameters' shapes"),
        ((wider, state, wider), {"inputs": X}, ValueError, "made for other parameters"),
        (({"w": PARAMS["w"]}, state, PARAMS), {"inputs": X}, ValueError, "pytree like"),
    ]:
        with pytest.raises(error, match=words):
            optimizer.update(*arguments, **extra)
    with pytest.raises(KeyError, match="parameters are the model's"):
        optimizer.init({"weight": PARAMS["w"]})


def test_the_blocked_inverse(rng):
    rows = rng.normal(size=(90, 71))
    assert_allclose(
        jax.jit(blocked_inverse)(rows.T @ rows), np.linalg.inv(rows.T @ rows), atol=1e-12
    )


def test_a_model_that_ignores_its_parameters_is_refused():
    optimizer = dfl.natural_gradient(lambda _, x: dfl.Normal(x @ np.ones(2), 1.0), np.ones(2))
    with pytest.raises(ValueError, match="none of the trained parameters"):
        optimizer.init(jnp.ones(2))
