"""One loss under two geometries: a normal law moved onto Engel's incomes by a transport loss.

Fisher's metric counts distance in standard deviations, and Wasserstein's in francs, as this loss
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
standard = ndtri((np.arange(len(incomes)) + 0.5) / len(incomes))


def law(t):
    return dfl.Normal(t[0], t[1])


def loss(t):
    return jnp.mean((t[0] + t[1] * standard - incomes) ** 2)


geometries = {
    "Fisher": dfl.Geometry.from_model(law),
    "Wasserstein": dfl.Geometry.from_divergence(
        lambda a, b: dfl.divergences.wasserstein_squared(law(a), law(b))
    ),
}
for name, geometry in geometries.items():
    result = dfl.minimize(loss, [0, 1], geometry=geometry)
    near = np.argmax(result.history < 1.001 * result.loss)
    print(f"{name}: within 0.1% after {near} steps\n{result.summary()}")
