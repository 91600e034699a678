"""A gamma regression of food spending on income, fitted from a start of all zeros.

An elasticity below 1 is Engel's law: spending on food grows more slowly than income.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import dualflat as dfl

jax.config.update("jax_enable_x64", True)

table = Path(__file__).parent / "data" / "engel.csv"
income, food = np.loadtxt(table, delimiter=",", skiprows=1, unpack=True)


def model(p, income):
    mean = jnp.exp(p["intercept"] + p["elasticity"] * jnp.log(income))
    shape = jnp.exp(p["log_shape"])
    return dfl.Gamma(shape, shape / mean)


result = dfl.fit(model, {"intercept": 0, "elasticity": 0, "log_shape": 0}, income, food)
print(result.summary())
