"""The standard errors of a sparse fit, whose covariance is known only by its products."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np
import scipy

from dualflat.fitting.bounds import Bounded
from dualflat.fitting.conclusion import Endpoint
from dualflat.fitting.covariance import Covariance, ImplicitCovariance, Product
from dualflat.metrics import SparseMetric
from dualflat.metrics.sparse import unit_vectors
from dualflat.numerics.errors import MAX_DENSE_ENTRIES
from dualflat.solve.status import Cause

_BATCH_ENTRIES = 2**18
"""The entries in one batch of right-hand sides. More saves calls, but leaves the cache."""


def sparse_sandwich(ending: Endpoint, clusters: Any) -> Covariance:
    """Return the Huber-White sandwich covariance H⁻¹ (Σ s sᵀ) H⁻¹, for each cluster's score s.

    A parameter that only one cluster reads has a score of 0 there, and so gets no standard error.
    """
    rows, size = ending.estimator.rows, ending.point.size
    if ending.run.cause != Cause.NONE:
        return _implicit(np.full(size, np.nan), ending.is_known, np.inf, np.zeros_like)
    bread, (scores, freedom) = _inverse(ending, _hessian), _cluster_scores(ending, clusters)

    def product(v: np.ndarray) -> np.ndarray:
        return bread(scores.T @ (scores @ bread(v)))

    variances = _variances(product, size, rows.slots.shared)
    is_fixed, has_prior = ending.inverse.diagonal == 0, len(ending.estimator.terms) > 1
    has_error = ((scores != 0).sum(0) > 1) | is_fixed | has_prior
    return _implicit(variances, ending.is_known & has_error, freedom, product)


def _implicit(variances: Any, is_known: Any, freedom: Any, product: Product) -> Covariance:
    variances, is_known, freedom = jax.device_put((variances, is_known, np.float64(freedom)))
    return ImplicitCovariance(variances, is_known, freedom, "sandwich").with_product(product)


def inverse_product(ending: Endpoint) -> Product:
    """Return the product with the inverse metric, which is 0 for parameters on a bound or fixed."""
    return _inverse(ending, lambda objective, z: objective.expand(z, robust=False).metric)


def _inverse(ending: Endpoint, matrix_at: Callable[..., SparseMetric]) -> Product:
    """Return the product with the inverse of `matrix_at(objective, z)`, factored at its first use.

    The matrix is in the solver's coordinates z, and the product in the user's parameters.
    """
    objective, z = ending.objective, ending.run.state.point
    slope = objective.at(z)[2] if isinstance(objective, Bounded) else np.ones_like(z)
    slope = np.where(ending.sides == 0, slope, 0)[:, None]
    solver = cache(lambda: matrix_at(objective, z).solver())
    return lambda v: slope * solver().solve(slope * v)


def _hessian(objective: Any, z: Any) -> SparseMetric:
    """Return the sparse Hessian in z, by the chain rule if z is mapped into bounds."""
    if not isinstance(objective, Bounded):
        return objective.sparse_hessian(z)
    point, slope, extra = objective.second_order(z)
    return _hessian(objective.objective, point).scaled(slope).plus_diagonal(extra)


def _cluster_scores(ending: Endpoint, clusters: Any) -> tuple[Any, float]:
    """Return each cluster's total score as a sparse row, and the degrees of freedom.

    The scores of G clusters are scaled by √(G / (G − 1)). Without clusters, each row is its own.
    """
    rows = ending.estimator.rows
    scores, weights = rows.scores(ending.point), jax.device_get(rows.whole.table.weights)
    if clusters is None:
        repeats = np.ones(scores.shape[0]) if weights is None else np.where(weights > 0, weights, 1)
        return scipy.sparse.diags_array(repeats**-0.5) @ scores, np.inf
    places = clusters, np.arange(len(clusters))
    shape = clusters.max() + 1, scores.shape[0]
    totals = scipy.sparse.csr_array((np.ones(len(clusters)), places), shape) @ scores
    count = len(np.unique(clusters if weights is None else clusters[weights[: len(clusters)] > 0]))
    return totals * np.sqrt(count / (count - 1)), count - 1


def _variances(product: Product, size: int, shared: np.ndarray) -> Any:
    """Return the diagonal, at one product each. A huge fit gets only the entries at `shared`."""
    wanted = np.arange(size) if size**2 <= MAX_DENSE_ENTRIES else shared
    variances = np.full(size, np.nan)
    batch = max(_BATCH_ENTRIES // size, 1)
    for part in np.split(wanted, range(batch, len(wanted), batch)):
        variances[part] = product(unit_vectors(size, part))[part].diagonal()
    return variances
