"""kfac-jax on an autoencoder: `python -m benchmarks.kfac_peer seed activation goal` prints JSON."""

import json
import sys
import time
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import kfac_jax
import numpy as np
import optax

from benchmarks import digits

seed, activation, goal = int(sys.argv[1]), getattr(jax.nn, sys.argv[2]), float(sys.argv[3])
images, start = digits.load(seed)[0][:4000], digits.autoencoder_start(seed)


def loss(params, x, register=True):
    logits = digits.autoencoder_logits(activation, params, x)
    if register:
        kfac_jax.register_sigmoid_cross_entropy_loss(logits, x)
    return optax.sigmoid_binary_cross_entropy(logits, x).sum() / len(x)


evaluate = jax.jit(partial(loss, register=False))


def run(optimizer, most, settings):
    """The steps to the goal, the seconds for each, and those that compilation took."""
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
    return steps, np.mean(np.array(times)[~slow]), np.sum(np.array(times)[slow])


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

tuned = make(inverse_update_period=10, curvature_update_period=2, norm_constraint=0.1)
best, compilation = (np.inf, np.nan, ""), 0
for rate, damping in product([0.03, 0.1, 0.3], [0.001, 0.01, 0.1]):
    numbers = jax.tree.map(
        jnp.float32, {"learning_rate": rate, "momentum": 0.9, "damping": damping}
    )
    steps, cost, first = run(tuned, int(min(best[0], 500)), lambda _, numbers=numbers: numbers)
    compilation = max(compilation, first)
    if steps <= best[0]:
        best = steps, cost, f"kfac-jax, rate {rate} and damping {damping}"
print(json.dumps([*rows, [best[2], *best[:2], compilation]]))
