"""Estimate a precision matrix with a ridge penalty, keeping it positive definite at every step.

The data are 13 measurements of 178 wines (Forina and others, UCI), from scikit-learn.
"""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_wine

import dualflat as dfl

jax.config.update("jax_enable_x64", True)

wine = load_wine()
correlation, identity = np.corrcoef(wine.data.T), np.eye(13)


def loss(precision):
    """Return the mean Gaussian deviance, plus a penalty on the off-diagonal entries."""
    deviance = jnp.sum(correlation * precision) - jnp.linalg.slogdet(precision)[1]
    return deviance + 0.05 * jnp.sum((precision * (1 - identity)) ** 2)


result = dfl.minimize(loss, identity, geometry=dfl.potentials.LogDet())
print(result.summary())

# Print the strongest partial correlations.
scale = np.sqrt(np.diag(result.params))
partial = np.tril(-result.params / scale / scale[:, None], -1)
for i, j in np.argwhere(np.abs(partial) > 0.3):
    print(f"  {partial[i, j]:+.2f}  {wine.feature_names[i]} and {wine.feature_names[j]}")
