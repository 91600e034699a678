"""TRPO on Gymnasium, with the training loop of examples/policy.py."""

import time

import gymnasium as gym
import numpy as np

from benchmarks.timing import table
from examples.policy import OPTIONS, rollout, train

HEADER = ["seed", "updates to target", "final return", "largest KL", "failed steps", "time (s)"]


def run(name, updates, target, seed, options):
    """The final return is the mean of 100 fresh episodes, with actions drawn from the policy."""
    start = time.perf_counter()
    returns, steps = zip(*train(name, updates, seed, options=options), strict=True)
    elapsed = time.perf_counter() - start
    _, _, rewards, _ = rollout(
        gym.make_vec(name, 100), steps[-1].params, np.random.default_rng([seed, 1])
    )
    return [
        seed,
        next((i for i, mean in enumerate(returns) if mean >= target), "never"),
        f"{rewards.sum(0).mean():.1f}",
        f"{max(step.kl for step in steps):.6f}",
        sum(bool(step.failed) for step in steps),
        f"{elapsed:.0f}",
    ]


def cartpole(seed):
    for label, options in [("the example's options", OPTIONS), ("the default options", {})]:
        rows = [run("CartPole-v1", 40, 475, seed + i, options) for i in range(5)]
        table(f"CartPole-v1, 40 updates of 16 episodes, target 475, {label}", HEADER, rows)


def pendulum(seed):
    rows = [run("Pendulum-v1", 80, -200, seed + i, OPTIONS) for i in range(3)]
    table("Pendulum-v1, 80 updates of 16 episodes, target -200", HEADER, rows)


BENCHMARKS = [cartpole, pendulum]
