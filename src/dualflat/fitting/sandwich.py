"""Robust (Huber-White) and cluster-robust standard errors.

The sandwich covariance is H⁻¹ (Σ s sᵀ) H⁻¹, for the Hessian H (the bread) and the clusters' scores
s (the meat). Without `clusters`, each row is one. It estimates a variance from the scatter between
clusters. If one cluster alone determines a direction, as a single treated cluster does, then the
fit sets its score to 0 and no scatter is left to see. Such a direction has a leverage of 1, and
whatever depends on it gets NaN in place of a standard error that is too small.

A `frame` is a matrix whose columns are a basis of the parameters, orthonormal in the metric.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.data.dataset import Dataset
from dualflat.data.labels import read_labels
from dualflat.data.rows import Rows
from dualflat.fitting.covariance import RootCovariance
from dualflat.numerics.arrays import on_host
from dualflat.numerics.control import is_concrete, while_loop, with_entry
from dualflat.numerics.errors import DomainError
from dualflat.numerics.linalg import finite_part, matmul, namespace
from dualflat.numerics.tolerances import rank_tolerance
from dualflat.staging.tracing import kernel

MAX_LEVERAGE = 0.999
"""The leverage above which a direction gets no standard error. The sandwich's is then 30 times too
small. A lower limit would also refuse the designs in which it is merely poor."""
_MAX_UNSEEN_SHARE = 0.01
"""The largest share of a model-based variance that may lie along such directions. Leaving that
share out shortens a standard error by half a percent."""


def read_clusters(clusters: Any, dataset: Dataset) -> Array | np.ndarray:
    """Return an integer code for each row, from labels of any kind. By default, each is its own."""
    rows = len(dataset.first)
    if not dataset.is_whole:
        raise ValueError(
            "`clusters` and `survey_weights` need rows that are in memory, on one device."
        )
    if clusters is None:
        return np.arange(rows)
    codes = read_labels(clusters, dataset.first, "`clusters`")
    is_used = dataset.first.used_rows() if is_concrete(dataset.first.weights) else slice(None)
    if is_concrete(codes) and len(np.unique(codes[is_used])) < 2:
        raise DomainError("Clustered errors need at least two clusters.")
    return codes


class SandwichCovariance(RootCovariance):
    """The sandwich covariance, with NaN for a variance that the scores' scatter cannot show."""

    frame: Array
    """A root of the model-based covariance, scaled to the scatter of the rows' scores."""
    is_unseen: Array
    """For each column of `frame`, whether one cluster alone determines that direction."""

    def dense(self) -> Array:
        is_seen = ~namespace(on_host(self.variances)).isnan(on_host(self.variances))
        return RootCovariance.dense(replace(self, is_known=on_host(self.is_known) & is_seen))

    def _quadratic(self, slopes: Array) -> Array:
        parts = matmul(slopes, on_host(self.frame)) ** 2
        return _if_seen(super()._quadratic(slopes), parts, on_host(self.is_unseen))


def _if_seen(variances: Array, parts: Array, is_unseen: Array) -> Array:
    """Return the variances, with NaN for those that rest on one cluster or have vanished.

    Each row of `parts` splits the corresponding model-based variance among the directions.
    """
    is_missed = (parts * is_unseen).sum(1) > _MAX_UNSEEN_SHARE * parts.sum(1)
    has_vanished = variances < rank_tolerance(variances) * parts.sum(1)
    return namespace(variances, parts).where(is_missed | has_vanished, np.nan, variances)


def sandwich_covariance(
    estimator: Any, point: Array, frame: Array, bread: Array, clusters: Any, is_known: Array
) -> SandwichCovariance:
    """Return the sandwich covariance of a dense fit.

    Args:
        estimator: The fit's objective.
        point: The estimate.
        frame: A square root of the metric's inverse.
        bread: The inverse Hessian, in the basis of the frame's columns.
        clusters: An integer code for each row, or `None`.
        is_known: For each parameter, whether it has a standard error.
    """
    xp, meat = namespace(point), estimator.score_products(point, frame)
    scatter = xp.trace(meat) / len(meat)
    whitened, total, unit = estimator.terms[0].leverage_frame(frame, meat)
    freedom: Array | float = np.inf
    if clusters is None:
        squares = estimator.leverage_products(point, whitened / unit)
    else:
        meat, freedom = _cluster_products(estimator, point, clusters, frame)
        squares = _cluster_leverages(_row_roots(estimator, point, whitened / unit), clusters)
    # ΣG − ΣG² has the eigenvalue 0 along a direction that one cluster alone determines.
    shared, axes = xp.linalg.eigh(finite_part(total - squares))
    values, directions = xp.linalg.eigh(finite_part(meat))
    root = matmul(matmul(frame, bread), directions * xp.sqrt(xp.maximum(values, 0)))
    model_root, is_unseen = matmul(whitened, axes) * xp.sqrt(scatter), shared < 1 - MAX_LEVERAGE
    variances = _if_seen((root**2).sum(1), model_root**2, is_unseen)
    is_known &= xp.isfinite(meat).all()
    freedom = xp.asarray(freedom, point.dtype)
    return SandwichCovariance(variances, is_known, freedom, "sandwich", root, model_root, is_unseen)


@kernel
def _cluster_products(
    estimator: Any, point: Array, codes: Array, frame: Array
) -> tuple[Array, Array]:
    """Return Σ s sᵀ × n / (n − 1) over the n clusters' total scores s in a frame, and n − 1."""
    rows = estimator.terms[0]
    table = jax.tree.map(lambda a: a[: len(codes)], rows.table.whole())

    def score(row: Rows) -> Array:
        return row.weights * matmul(jax.grad(rows.observation.loss)(point, row), frame)

    totals = jax.ops.segment_sum(jax.lax.map(score, table, batch_size=4096), codes, len(codes))
    count = jnp.count_nonzero(jax.ops.segment_sum(table.weights, codes, len(codes)))
    return matmul(totals.T, totals) * count / (count - 1), count - 1


@kernel
def _row_roots(estimator: Any, point: Array, frame: Array) -> Array:
    """Return the root of each row's metric, in a frame."""
    rows = estimator.terms[0]
    return jax.lax.map(
        lambda row: matmul(rows.root_of_row(point, row), frame), rows.table.whole(), batch_size=4096
    )


def _cluster_leverages(roots: Array, codes: Array) -> Array:
    """Return Σ G² over the metrics G of the clusters that may have a leverage of 1.

    Those have a trace of about 1 or more. All traces add up to the dimension, so there are few.
    """
    xp, size, roots = namespace(roots, codes), roots.shape[-1], roots[: len(codes)]
    length = {"minlength" if xp is np else "length": len(codes)}
    traces = xp.bincount(codes, (roots**2).sum((1, 2)), **length)
    total = xp.zeros((size, size), roots.dtype)

    def add_next(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        total, traces = carry
        is_member = codes == (code := traces.argmax())
        stacked = (roots[is_member] if xp is np else roots * is_member[:, None, None]).reshape(
            -1, size
        )
        metric = matmul(stacked.T, stacked)
        return total + matmul(metric, metric), with_entry(traces, code, 0 * traces[code])

    return while_loop(lambda carry: carry[1].max() > MAX_LEVERAGE, add_next, (total, traces))[0]
