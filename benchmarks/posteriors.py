"""Bayesian logistic regression on the breast cancer data, with its ELBO by quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_breast_cancer

BEST_ELBO = -55.465137


def cancer(standardised=True):
    """The covariates with a constant, each row signed by its label."""
    x, y = load_breast_cancer(return_X_y=True)
    x = (x - x.mean(0)) / x.std(0) if standardised else x
    return np.c_[np.ones(len(x)), x] * (2 * y - 1)[:, None]


def log_density_for(x):
    return lambda w: jax.nn.log_sigmoid(x @ w).sum() + jax.scipy.stats.norm.logpdf(w).sum()


def true_elbo(x, mean, covariance):
    """Each row's term is an integral in one dimension, and the prior's is known."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    deviations = jnp.sqrt(jnp.sum(x @ covariance * x, axis=1))
    terms = jax.nn.log_sigmoid((x @ mean)[:, None] + deviations[:, None] * nodes)
    kl = (jnp.trace(covariance) + mean @ mean - len(mean) - jnp.linalg.slogdet(covariance)[1]) / 2
    return terms.sum(0) @ weights / weights.sum() - kl
