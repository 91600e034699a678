"""Data-parallel training on the devices of one process or of several, with checkpoints.

python examples/distributed.py
python examples/distributed.py --coordinator HOST:PORT --processes 2 --rank 0  # and --rank 1
"""

import argparse
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import dualflat as dfl


def model(params, x):
    return dfl.Categorical(logits=jnp.tanh(x @ params["hidden"]) @ params["output"])


optimizer = dfl.natural_gradient(model, np.zeros(4, np.float32))


@jax.jit
def step(params, state, x, y, weights):
    def loss(params):
        log_probs = jax.vmap(model, (None, 0))(params, x).log_prob(y)
        return -jnp.sum(weights * log_probs) / weights.sum()

    value, grads = jax.value_and_grad(loss)(params)
    updates, state = optimizer.update(grads, state, params, inputs=x, weights=weights)
    return optax.apply_updates(params, updates), state, value


def own_rows(array):
    """Return this process's share of a batch. In real use, each would load only that share."""
    return np.array_split(array, jax.process_count())[jax.process_index()]


def train(mesh, steps, checkpoint=None, dtype=np.float32):
    """Yield each step's number, loss and new parameters. Resume from `checkpoint` if it exists."""
    rng = np.random.default_rng(0)
    shapes = {"hidden": (4, 16), "output": (16, 2)}
    params = {name: rng.normal(0, 0.5, shape).astype(dtype) for name, shape in shapes.items()}
    run = params, jax.device_get(optimizer.init(params)), 0
    if checkpoint and checkpoint.exists():
        run = eqx.tree_deserialise_leaves(checkpoint, run)
    params, state, done = run
    for i in range(done, steps):
        x = np.random.default_rng(i).normal(size=(101, 4)).astype(dtype)
        # `shard` pads the rows to a multiple of the devices, and gives the padding the weight 0.
        (x, y), weights = dfl.shard((own_rows(x), own_rows(x[:, 0] * x[:, 1] > 0)), mesh)
        params, state, loss = step(params, state, x, y, weights)
        if checkpoint and jax.process_index() == 0 and i % 5 == 4:
            # Every process holds the whole state. The rename keeps a crash from spoiling the file.
            draft = checkpoint.with_suffix(".draft")
            eqx.tree_serialise_leaves(draft, (*jax.device_get((params, state)), i + 1))
            draft.replace(checkpoint)
        yield i, float(loss), params


def join(coordinator, processes, rank):
    """Connect this process to the others, through the coordinator at HOST:PORT."""
    jax.distributed.initialize(
        coordinator,
        processes,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
        heartbeat_timeout_seconds=30,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coordinator")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--checkpoint", type=Path, help="a .eqx file that every process can read")
    options = parser.parse_args()
    if options.coordinator:
        join(options.coordinator, options.processes, options.rank)
    with jax.set_mesh(mesh := jax.make_mesh((jax.device_count(),), ("rows",))):
        for i, loss, _ in train(mesh, 40, options.checkpoint):
            print(f"{i:3}  loss {loss:.4f}")
