"""Optimizer states that earlier releases saved after 10 steps (20 in PyTorch), by their format."""

from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dualflat as dfl
from dualflat.networks import states

STORED = Path(__file__).parent / "stored"
X = np.random.default_rng(0).normal(size=(64, 3)).astype("f4")
Y = (X[:, 0] * X[:, 1] > 0).astype(int)
NETWORK = {"w": X[:3].repeat(2, 1) + X[3:9].T, "b": np.zeros(6, "f4"), "v": X[10:16, :2]}


def model(p, x):
    return dfl.Categorical(logits=jnp.tanh(x @ p["w"] + p["b"]) @ p["v"])


def error(p):
    return -jax.vmap(model, (None, 0))(p, X).log_prob(Y).mean()


def normal(t):
    return dfl.Normal(t[0], jnp.exp(t[1]))


RUNS = {
    "natural_gradient": (dfl.natural_gradient(model, X[0]), NETWORK, error),
    "whitened_gradient": (dfl.whitened_gradient(), NETWORK, error),
    "mirror_descent": (
        dfl.mirror_descent(dfl.potentials.SimplexEntropy(), 0.1),
        np.ones(3, "f4") / 3,
        lambda w: -jnp.log(jnp.exp(X) @ w).mean(),
    ),
    "trust_region": (
        dfl.trust_region(dfl.Geometry.from_model(normal), 0.01),
        np.array([5, 0], "f4"),
        lambda t: -normal(t).log_prob(X[:, 0]).mean(),
    ),
}


@pytest.fixture(autouse=True)
def as_they_were_saved():
    """TF32 would round by more than one step gains."""
    with jax.enable_x64(False), jax.default_matmul_precision("highest"):
        yield


def blank(name):
    optimizer, start, _ = RUNS[name]
    start = jax.tree.map(jnp.asarray, start)
    return start, optimizer.init(start)


def arrays_in(path):
    with path.open("rb") as file:
        while file.peek(1):
            yield np.load(file)


@pytest.mark.parametrize(
    "file",
    [f"{n}/{name}" for n in (1, 2) for name in RUNS if (n, name) != (1, "whitened_gradient")],
)
def test_a_stored_state_opens_whole_and_resumes(file):
    path = STORED / f"{file}.eqx"
    optimizer, start, loss = RUNS[path.stem]
    params, state = dfl.load_state(path, blank(path.stem))
    if file != "1/natural_gradient":  # Its layout has changed, and has a test of its own.
        leaves = jax.tree.leaves_with_path((params, state))
        kept = [a for keys, a in leaves if str(keys[-1]) != ".past_length"]
        for found, saved in zip(kept, arrays_in(path), strict=True):
            assert_array_equal(found, saved, strict=True)
    updates, state = optimizer.update(jax.jit(jax.grad(loss))(params), state, params, inputs=X)
    losses = [*map(jax.jit(loss), (start, params, optax.apply_updates(params, updates)))]
    assert losses[0] > losses[1] > losses[2]
    assert getattr(state, "pace", state).steps == 11


@pytest.mark.parametrize("name", ["mirror_descent", "trust_region"])
def test_a_stored_state_without_momentum_takes_the_step_of_a_fresh_one(name):
    optimizer = RUNS[name][0]
    params, state = eqx.tree_deserialise_leaves(STORED / "1" / f"{name}.eqx", blank(name))
    gradient = jnp.arange(params.size, dtype="f4")
    resumed, fresh = (
        params + optimizer.update(gradient, s, params)[0] for s in (state, optimizer.init(params))
    )
    assert_allclose(resumed, fresh, rtol=1e-6)


def test_a_network_state_of_format_1_keeps_its_momentum_statistics_and_counts(tmp_path):
    path, like = STORED / "1" / "natural_gradient.eqx", blank("natural_gradient")
    params, state = dfl.load_state(path, like)
    old = eqx.tree_deserialise_leaves(path, (like[0], states._as_format_1(like[1])))
    assert len(jax.tree.leaves(old)) == len([*arrays_in(path)])
    assert_allclose(error(params), 0.5958214, rtol=1e-4)  # As that release computes it.
    assert (state.pace.steps, state.fisher.steps) == (10, 10)
    assert eqx.tree_equal(state.fisher[2:], old[1].fisher[3:])
    # Format 1 sums gradients with the weights 0.85ᵏ, where later ones average them.
    assert_allclose(state.momentum * state.pace.usual_length, 0.15 * old[1].momentum, rtol=1e-5)
    orbax = pytest.importorskip("orbax.checkpoint")
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "old", old)
    assert eqx.tree_equal(dfl.load_state(tmp_path / "old", like), (params, state))


@pytest.mark.parametrize("name", ["natural_gradient", "whitened_gradient"])
def test_format_2_and_the_present_one_open_from_orbax(name, tmp_path):
    orbax, like = pytest.importorskip("orbax.checkpoint"), blank(name)
    new = dfl.load_state(path := STORED / "2" / f"{name}.eqx", like)
    old = eqx.tree_deserialise_leaves(
        path, jax.tree.map(states._as_format_2, like, is_leaf=states._is_leaf_state)
    )
    for folder, saved in {"old": old, "new": new}.items():
        with orbax.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / folder, saved)
        assert eqx.tree_equal(dfl.load_state(tmp_path / folder, like), new)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_stored_pytorch_state_opens_whole_and_resumes():
    torch = pytest.importorskip("torch")
    nn = torch.nn
    weights, saved = torch.load(STORED / "2" / "whitened_gradient.pt", weights_only=True)

    def start():
        net = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 2))
        net.load_state_dict(weights)
        return net, dfl.torch.WhitenedGradient(net.parameters(), total_steps=100)

    def train(net, optimizer):
        for _ in range(4):
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(net(torch.tensor(X)), torch.tensor(Y))).backward()
            optimizer.step()
        return loss.item()

    net, optimizer = start()
    optimizer.load_state_dict(saved)
    loaded = optimizer.state_dict()["state"]
    assert loaded.keys() == saved["state"].keys()
    for key, entry in saved["state"].items():
        expected = {name: a for name, a in entry.items() if name not in ("stack", "calls")}
        expected["step"] = torch.tensor(entry["calls"])
        expected["course.past_length"] = torch.zeros(1, 1)
        torch.testing.assert_close(loaded[key], expected, rtol=0, atol=0)
    assert (optimizer.total_steps, optimizer.param_groups[0]["momentum"]) == (100, 0.9)
    assert train(net, optimizer) < train(*start())  # A fresh state starts slowly.
    assert loaded[0]["steps"] == 24
