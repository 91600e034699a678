"""The sandwich covariance H⁻¹ (Σ s sᵀ) H⁻¹, for the Hessian H and the scores s of the clusters.

Without `clusters`, each row is one. The sandwich estimates a variance from the scatter between
clusters. If one cluster alone determines a direction, as a single treated cluster does, then the
fit sets its score to 0 and no scatter is left to see. Such a direction has a leverage of 1, and
whatever depends on it gets NaN in place of an error that is too small.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.data.rows import Rows
from dualflat.fitting.covariance import RootCovariance
from dualflat.numerics.arrays import on_host
from dualflat.numerics.control import while_loop, with_entry
from dualflat.numerics.linalg import finite_part, matmul, namespace
from dualflat.numerics.tolerances import rank_tolerance
from dualflat.staging.tracing import kernel

MAX_LEVERAGE = 0.999
"""Along a direction of higher leverage, the sandwich's standard error is 30 times too small."""
_MAX_UNSEEN_SHARE = 0.01
"""The largest share of a model-based variance that may lie along such directions."""


class SandwichCovariance(RootCovariance):
    """The sandwich covariance.

    It gives NaN for a variance that the scatter of the scores cannot show.
    """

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
    """The variances, or NaN. `parts` are the terms of their model-based counterparts."""
    is_missed = (parts * is_unseen).sum(1) > _MAX_UNSEEN_SHARE * parts.sum(1)
    has_vanished = variances < rank_tolerance(variances) * parts.sum(1)
    return namespace(variances, parts).where(is_missed | has_vanished, np.nan, variances)


def sandwich_covariance(
    estimator: Any, point: Array, frame: Array, bread: Array, clusters: Any, is_known: Array
) -> SandwichCovariance:
    """`frame` is a root of the metric's inverse, and `bread` is the inverse Hessian in it."""
    xp, meat = namespace(point), estimator.score_products(point, frame)
    scatter = xp.trace(meat) / len(meat)
    whitened, total, unit = estimator.terms[0].leverage_frame(frame, meat)
    freedom: Array | float = np.inf
    if clusters is None:
        squares = estimator.leverage_products(point, whitened / unit)
    else:
        meat, freedom = _cluster_products(estimator, point, clusters, frame)
        squares = _cluster_leverages(_row_roots(estimator, point, whitened / unit), clusters)
    spare, axes = xp.linalg.eigh(finite_part(total - squares))
    values, directions = xp.linalg.eigh(finite_part(meat))
    root = matmul(matmul(frame, bread), directions * xp.sqrt(xp.maximum(values, 0)))
    model_root, is_unseen = matmul(whitened, axes) * xp.sqrt(scatter), spare < 1 - MAX_LEVERAGE
    variances = _if_seen((root**2).sum(1), model_root**2, is_unseen)
    is_known &= xp.isfinite(meat).all()
    freedom = xp.asarray(freedom, point.dtype)
    return SandwichCovariance(variances, is_known, freedom, "sandwich", root, model_root, is_unseen)


@kernel
def _cluster_products(
    estimator: Any, point: Array, codes: Array, frame: Array
) -> tuple[Array, Array]:
    """Σ s sᵀ over the clusters' total scores s in a frame, times G / (G − 1), and G − 1."""
    rows = estimator.terms[0]
    table = jax.tree.map(lambda a: a[: len(codes)], rows.table.whole())

    def score(row: Rows) -> Array:
        return row.weights * matmul(jax.grad(rows.observation.loss)(point, row), frame)

    totals = jax.ops.segment_sum(jax.lax.map(score, table, batch_size=4096), codes, len(codes))
    count = jnp.count_nonzero(jax.ops.segment_sum(table.weights, codes, len(codes)))
    return matmul(totals.T, totals) * count / (count - 1), count - 1


@kernel
def _row_roots(estimator: Any, point: Array, frame: Array) -> Array:
    """For each row, the root of its metric in a frame."""
    rows = estimator.terms[0]
    return jax.lax.map(
        lambda row: matmul(rows.root_of_row(point, row), frame), rows.table.whole(), batch_size=4096
    )


def _cluster_leverages(roots: Array, codes: Array) -> Array:
    """Σ G² over the metrics G of the clusters that may have a leverage of 1.

    The traces of all the metrics add up to the dimension, so there are at most that many.
    """
    xp, size, roots = namespace(roots, codes), roots.shape[-1], roots[: len(codes)]
    length = {"minlength" if xp is np else "length": len(codes)}
    traces = xp.bincount(codes, (roots**2).sum((1, 2)), **length)
    total = xp.zeros((size, size), roots.dtype)

    def add_next(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        total, traces = carry
        is_own = codes == (code := traces.argmax())
        own = (roots[is_own] if xp is np else roots * is_own[:, None, None]).reshape(-1, size)
        metric = matmul(own.T, own)
        return total + matmul(metric, metric), with_entry(traces, code, 0 * traces[code])

    return while_loop(lambda carry: carry[1].max() > MAX_LEVERAGE, add_next, (total, traces))[0]
