"""kfac-jax on an autoencoder: `python -m benchmarks.kfac_peer seed activation goal` prints JSON."""

import json
import sys
import time
from functools import cache, partial

import jax
import jax.numpy as jnp
import kfac_jax
import numpy as np
import optax

from benchmarks import digits

LENGTH = 400

seed, activation, goal = int(sys.argv[1]), getattr(jax.nn, sys.argv[2]), float(sys.argv[3])
images, start = digits.load(seed)[0][:4000], digits.autoencoder_start(seed)


def loss(params, x, register=True):
    logits = digits.autoencoder_logits(activation, params, x)
    if register:
        kfac_jax.register_sigmoid_cross_entropy_loss(logits, x)
    return optax.sigmoid_binary_cross_entropy(logits, x).sum() / len(x)


evaluate = jax.jit(partial(loss, register=False))


def run(optimizer, most, settings):
    """The steps to the goal, the seconds for each and for compilation, and the last loss."""
    began, params = time.perf_counter(), jax.tree.map(jnp.copy, start)
    keys = list(jax.random.split(jax.random.key(0), most))
    batches = list(images[digits.batches(4000, 256, most, seed)])
    state, times = optimizer.init(params, keys[0], batches[0]), []
    for t, (key, batch) in enumerate(zip(keys, batches, strict=True)):
        options = settings(t)
        began = time.perf_counter() if t else began
        params, state, _ = jax.block_until_ready(
            optimizer.step(params, state, key, batch=batch, global_step_int=t, **options)
        )
        times.append(time.perf_counter() - began)
        if t % 5 == 4 and not (reached := evaluate(params, images)) > goal:
            break
    slow = np.array(times) > 0.5
    steps = len(times) if reached <= goal else np.inf
    return (
        steps,
        np.mean(np.array(times)[~slow]),
        np.sum(np.array(times)[slow]),
        np.nan_to_num(float(reached), nan=np.inf),
    )


make = partial(
    kfac_jax.Optimizer, jax.value_and_grad(loss), l2_reg=0.0, num_burnin_steps=0, multi_device=False
)
adaptive = make(
    use_adaptive_learning_rate=True,
    use_adaptive_momentum=True,
    use_adaptive_damping=True,
    initial_damping=1.0,
)
rows = [["kfac-jax, adaptive", *run(adaptive, 1500, lambda _: {})]]


@cache
def tuned(limit):
    constraint = 0.003 * 3.0**limit
    return make(inverse_update_period=10, curvature_update_period=2, norm_constraint=constraint)


results = {}


def score(setting):
    if setting not in results:
        limit, rate, damping = setting

        def numbers(t):  # The rate has a cosine decay.
            now = 0.01 * 3.0**rate * np.cos(np.pi / 2 * t / LENGTH) ** 2
            values = {"learning_rate": now, "momentum": 0.9, "damping": 0.01 * 3.0**damping}
            return jax.tree.map(np.float32, values)

        results[setting] = run(tuned(limit), LENGTH, numbers)
        print(setting, results[setting], file=sys.stderr)
    return results[setting][0], results[setting][3]


# Move to the best neighbouring setting, until none is better.
best, before = (0, 0, 0), None
while best != before:
    before, moves = best, np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)])
    best = min([best, *map(tuple, (best + moves).tolist())], key=score)
compilation = max(result[2] for result in results.values())
print(json.dumps([rows[0][:4], ["kfac-jax, tuned", *results[best][:2], compilation]]))
