"""Minimise one loss by natural gradient in two geometries: Fisher's and Wasserstein's.

The loss is the squared Wasserstein distance from a normal distribution to Engel's incomes. Fisher's
metric measures steps in standard deviations. Wasserstein's measures them in francs, as this loss
does. They take different routes to the same minimum.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri

import dualflat as dfl

jax.config.update("jax_enable_x64", True)

table = np.genfromtxt(Path(__file__).parent / "data" / "engel.csv", delimiter=",", names=True)
incomes = np.sort(table["income"])
standard_quantiles = ndtri((np.arange(len(incomes)) + 0.5) / len(incomes))


def normal(t):
    return dfl.Normal(t[0], t[1])


def loss(t):
    return jnp.mean((t[0] + t[1] * standard_quantiles - incomes) ** 2)


geometries = {
    "Fisher": dfl.Geometry.from_model(normal),
    "Wasserstein": dfl.Geometry.from_divergence(
        lambda a, b: dfl.divergences.wasserstein_squared(normal(a), normal(b))
    ),
}
for name, geometry in geometries.items():
    result = dfl.minimize(loss, [0, 1], geometry=geometry)
    near = np.argmax(result.history < 1.001 * result.loss)
    print(f"{name}: within 0.1% after {near} steps\n{result.summary()}")
