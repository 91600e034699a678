"""One compiled loop for each task and optimizer, which serves every rate, length and seed."""

import time
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dualflat as dfl
from benchmarks.suite.baselines import BASELINES

HELD_OUT_ROWS = 1000


class Run(NamedTuple):
    losses: list
    """On the held-out rows, at equal intervals."""
    seconds: float
    params: Any
    state: Any


class Trainer:
    def __init__(self, task, name):
        self.task, self.name = task, name
        self.rows = jax.device_put([a[HELD_OUT_ROWS:] for a in task.rows])
        self.held_out = task.augment(jax.random.key(0), *(a[:HELD_OUT_ROWS] for a in task.rows))
        self.init = task.init if task.readings == 1 else jax.jit(task.init)
        self.start = jax.jit(lambda params: self.optimizer(1.0, 1).init(params))
        self.advance = jax.jit(self._advance, donate_argnums=0)
        self.read = jax.jit(task.score or task.loss)

    def optimizer(self, rate, steps):
        if not self.task.has_players:
            return self._for_one_player(rate, steps)
        players = {name: self._for_one_player(rate, steps) for name in ("critic", "generator")}
        return optax.partition(players, {name: name for name in players})

    def _for_one_player(self, rate, steps):
        if self.name in BASELINES:
            return BASELINES[self.name](rate, steps)
        if self.name == "whitened_gradient":
            return dfl.whitened_gradient(total_steps=steps)

        def model(params, example):
            return jax.tree.map(lambda a: a[0], self.task.law(params, example[None]))

        return dfl.natural_gradient(model, self.task.rows[0][0], total_steps=steps)

    def gradient(self, params, rows, key, index):
        """Return the gradient on the batch of one step, and that batch's inputs."""
        task, keys = self.task, jax.random.split(jax.random.fold_in(key, index))
        picks = jax.random.randint(keys[0], (task.batch_size,), 0, len(rows[0]))
        x, y = task.augment(keys[1], *(a[picks] for a in rows))
        return jax.grad(task.loss)(params, x, y), x

    def _advance(self, run, rows, key, first, last, rate, steps):
        optimizer = optax.with_extra_args_support(self.optimizer(rate, steps))

        def step(index, run):
            params, state = run
            grads, x = self.gradient(params, rows, key, index)
            updates, state = optimizer.update(grads, state, params, inputs=x)
            return optax.apply_updates(params, updates), state

        return jax.lax.fori_loop(first, last, step, run)

    def run(self, rate=1.0, seed=0, steps=None, params=None):
        """Its seconds leave out the readings, and compilation."""
        steps, key = steps or self.task.steps, jax.random.key(seed)
        params = jax.tree.map(jnp.copy, self.init(key) if params is None else params)
        run, losses, seconds = (params, self.start(params)), [], 0.0
        ends = np.linspace(0, steps, self.task.readings + 1).astype(int).tolist()
        for first, last in [(0, 0), *pairwise(ends)]:
            began = time.perf_counter()
            run = jax.block_until_ready(self.advance(run, self.rows, key, first, last, rate, steps))
            if last:
                seconds += time.perf_counter() - began
                loss = float(self.read(run[0], *self.held_out))
                losses.append(np.inf if np.isnan(loss) else loss)
        return Run(losses, seconds, *run)
