"""Trust region policy optimisation (TRPO) on a Gymnasium environment.

python examples/policy.py CartPole-v1 --updates 40  # or Pendulum-v1

`dfl.trpo_step` updates the policy. This script supplies the rollouts and the advantages.
"""

import argparse
from itertools import pairwise

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import dualflat as dfl

DISCOUNT, GAE_LAMBDA = 0.99, 0.95
OPTIONS = {"max_kl": 0.02, "damping": 0.1, "max_products": 20}


def policy(params, x):
    """Return the distribution of the action for one observation."""
    *hidden, (weight, bias) = params["layers"]
    for w, b in hidden:
        x = jnp.tanh(x @ w + b)
    if "log_scale" in params:
        return dfl.Normal(x @ weight + bias, jnp.exp(params["log_scale"]))
    return dfl.Categorical(logits=x @ weight + bias)


def initial_params(envs, rng):
    space = envs.single_action_space
    is_discrete = isinstance(space, gym.spaces.Discrete)
    outputs = space.n if is_discrete else space.shape[0]
    sizes = [*envs.single_observation_space.shape, 32, 32, outputs]
    layers = [(rng.normal(0, 0.5 / m**0.5, (m, n)), np.zeros(n)) for m, n in pairwise(sizes)]
    return {"layers": layers} | ({} if is_discrete else {"log_scale": np.zeros(outputs)})


@jax.jit
def act(params, observations, seed):
    return jax.vmap(policy, (None, 0))(params, observations).sample(jax.random.key(seed))


def rollout(envs, params, rng):
    """Play one episode in each environment.

    Return the observations, actions, rewards, and whether the episode was still running. Each has
    the axes (time, episode, ...), and is padded with zeros to the environment's time limit.
    """
    observations, _ = envs.reset(seed=int(rng.integers(2**31)))
    alive, rows = np.ones(envs.num_envs, bool), []
    while alive.any():
        actions = np.asarray(act(params, observations, rng.integers(2**31)))
        next_observations, rewards, ended, timed_out, _ = envs.step(actions)
        rows.append((observations, actions, rewards * alive, alive))
        observations, alive = next_observations, alive & ~ended & ~timed_out
    rows += [tuple(map(np.zeros_like, rows[0]))] * (envs.spec.max_episode_steps - len(rows))
    return [np.stack(column) for column in zip(*rows, strict=True)]


def discounted_sums(values, factor):
    """Return for each time t the sum over k of factorᵏ × values[t + k]."""
    sums = values.copy()
    for t in reversed(range(len(sums) - 1)):
        sums[t] += factor * sums[t + 1]
    return sums


def baseline(observations, returns, alive):
    """Estimate the value function by ridge regression on random Fourier features."""
    time = np.linspace(0, 1, len(alive))[:, None] * alive
    x = np.dstack([observations, time])[alive]
    x = (x - x.mean(0)) / x.std(0)
    rng = np.random.default_rng(0)
    features = np.cos(x @ rng.normal(0, 0.7, (x.shape[1], 128)) + rng.uniform(0, 2 * np.pi, 128))
    mean, values = returns[alive].mean(), np.zeros(alive.shape)
    gram = features.T @ features + np.eye(128)
    values[alive] = mean + features @ np.linalg.solve(gram, (returns[alive] - mean) @ features)
    return values


def estimate_advantages(observations, rewards, alive):
    """Return centred advantages, by generalised advantage estimation (GAE)."""
    values = baseline(observations, discounted_sums(rewards, DISCOUNT), alive)
    next_values = np.vstack([values[1:], np.zeros_like(values[:1])])
    advantages = discounted_sums(rewards + DISCOUNT * next_values - values, DISCOUNT * GAE_LAMBDA)
    return advantages - advantages[alive].mean()


def train(name, updates, seed, episodes=16, options=OPTIONS):
    """Yield the mean return of each batch of episodes, and the step that was taken from it."""
    envs, rng = gym.make_vec(name, episodes), np.random.default_rng(seed)
    params = initial_params(envs, rng)
    for _ in range(updates):
        observations, actions, rewards, alive = rollout(envs, params, rng)
        advantages = estimate_advantages(observations, rewards, alive)
        *batch, weights = map(np.concatenate, (observations, actions, advantages, alive))
        # Steps after an episode's end have weight 0. So shapes stay fixed, and it compiles once.
        step = dfl.trpo_step(policy, params, *batch, weights=weights, **options)
        params = step.params
        yield rewards.sum(0).mean(), step


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="CartPole-v1")
    parser.add_argument("--updates", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    for i, (mean_return, step) in enumerate(train(**vars(parser.parse_args()))):
        print(f"{i:3}  return {mean_return:7.1f}  KL {step.kl:.4f}  gain {step.gain:.3f}")
