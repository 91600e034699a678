"""The held-out tasks under PyTorch's `WhitenedGradient`, with the same batches and gradients."""

import jax
import numpy as np
import torch

from benchmarks.suite.report import excesses
from benchmarks.suite.search import SEEDS, tuned
from benchmarks.suite.tasks import HELD_OUT, TASKS
from benchmarks.suite.training import Trainer
from benchmarks.timing import table
from dualflat.torch import WhitenedGradient


def held_out_losses(trainer, seed):
    """Train with JAX's gradients and PyTorch's optimizer, and return the loss at each reading."""
    task, key, gradient = trainer.task, jax.random.key(seed), jax.jit(trainer.gradient)
    tensors = jax.tree.map(lambda a: torch.tensor(np.array(a)), trainer.init(key))
    players = tensors.values() if task.has_players else [tensors]
    optimizers = [WhitenedGradient(jax.tree.leaves(player), task.steps) for player in players]
    params, losses = jax.tree.map(torch.Tensor.numpy, tensors), []  # They share their memory.
    readings = np.linspace(0, task.steps, task.readings + 1).astype(int)[1:]
    for index in range(task.steps):
        grads, _ = gradient(params, trainer.rows, key, index)
        for tensor, grad in zip(jax.tree.leaves(tensors), jax.tree.leaves(grads), strict=True):
            tensor.grad = torch.tensor(np.array(grad))
        for optimizer in optimizers:
            optimizer.step()
        if index + 1 in readings:
            losses.append(float(trainer.read(params, *trainer.held_out)))
    return losses


def held_out_in_pytorch(_seed):
    def row(name):
        trainer = Trainer(TASKS[name](), "whitened_gradient")
        curves = [held_out_losses(trainer, seed) for seed in SEEDS]
        return [name, *excesses(curves, tuned(name, "AdamW"))]

    table("In PyTorch, relative to tuned AdamW", ["", "last loss", "lowest"], map(row, HELD_OUT))


BENCHMARKS = [held_out_in_pytorch]
