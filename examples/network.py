"""Swap Adam for natural gradient in a Flax training loop, on scikit-learn's 8 × 8 digits (UCI)."""

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import dualflat as dfl

images, labels = load_digits(return_X_y=True)
order = np.random.default_rng(0).permutation(len(labels))
images, labels = images[order].astype(np.float32) / 16, labels[order]
net = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(64), nn.relu, nn.Dense(10)])


def model(params, image):
    return dfl.Categorical(logits=net.apply(params, image))


def loss(params, x, y):
    return -model(params, x).log_prob(y).mean()


def train(optimizer):
    """Return the held-out loss after 60 minibatches. Adam ignores the argument `inputs`."""

    @jax.jit
    def step(params, state, x, y):
        updates, state = optimizer.update(jax.grad(loss)(params, x, y), state, params, inputs=x)
        return optax.apply_updates(params, updates), state

    params = net.init(jax.random.key(0), images[0])
    state = optimizer.init(params)
    for rows in np.random.default_rng(1).integers(1500, size=(60, 128)):
        params, state = step(params, state, images[rows], labels[rows])
    return loss(params, images[1500:], labels[1500:])


print(f"Held-out loss after 60 steps of Adam: {train(optax.adam(0.01)):.3f}")
print(f"And of natural gradient: {train(dfl.natural_gradient(model, images[0])):.3f}")
