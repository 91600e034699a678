"""Starts for EM, by k-means from greedy k-means++ seeds (Arthur and Vassilvitskii, 2007).

No one distance suits all data, so successive starts scale the columns in different ways: they keep
the data's units, standardise the columns, or for full covariances also decorrelate them. Only the
last separates clusters that all stretch the same way, as measurements of a body do with its size.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.data.rows import Rows
from dualflat.distributions import Mixture, MultivariateNormal
from dualflat.execution.policy import lazy_jit
from dualflat.inference.mixtures.components import Components
from dualflat.inference.mixtures.em import EM, SMOOTHING, TIE_POWER, chunk_size
from dualflat.inference.mixtures.trials import one_step
from dualflat.numerics.arrays import average
from dualflat.numerics.linalg import epsilon, inverse_cholesky, matmul, namespace, or_one

_MAX_LLOYD_STEPS = 20
"""The most iterations of k-means. EM follows, so it need not converge."""


def k_means_start(em: EM, key: Array, index: Array, count: int) -> Mixture:
    """Return start number `index`: a mixture with a component for each cluster of k-means."""
    return jax.tree.map(namespace(em.row_weight).asarray, _k_means(_shrunk(em), key, index, count))


def scaled_to_clusters(em: EM, start: Mixture) -> tuple[EM, Mixture]:
    """Return EM with a reference spread and a floor that suit the clusters, and the start refitted.

    The floor is the lower bound on a component's variances, and starts are shrunk towards the
    reference. Both come from the data's spread, which a far outlier can inflate.
    """
    if em.reference is None:
        return em, start
    floor = epsilon(em.row_weight) ** TIE_POWER * em.components.by_column(em.reference)
    unconstrained = em._replace(is_hard=np.True_, floor=floor, shrinkage=0 * em.shrinkage)
    em = em.scaled_to(one_step(unconstrained, start).successor)
    return em, one_step(_shrunk(em)._replace(is_hard=np.True_), start).successor


def _shrunk(em: EM) -> EM:
    """Return EM with a little shrinkage, so that no start has a spread or a probability of 0."""
    return em._replace(shrinkage=namespace(em.row_weight).maximum(em.shrinkage, 10 * SMOOTHING))


@lazy_jit
def _k_means(em: EM, key: Array, index: Array, count: int) -> Mixture:
    """Run k-means on the scaled rows, and fit a component to each cluster."""
    rows, components, key = em.table.whole(), em.components, jax.random.fold_in(key, index)
    size = chunk_size(em.table, count)

    def offsets(y: Array) -> Array:
        return (components.centres(y) - em.mean).reshape(len(y), -1)

    centred = offsets(rows.y)
    scaling = _scaling(components, centred, rows.weights, (index + 1) % count_scalings(components))
    apply: Callable[[Array, Array], Array] = matmul if scaling.ndim == 2 else jnp.multiply
    points = apply(centred, scaling)

    def squared_distances(pick: Array) -> Array:
        return jnp.sum((points.T - points[pick, :, None]) ** 2, axis=0)

    def shares_of(means: Array, rows: Rows) -> Array:
        """Assign each row's weight to the nearest of the scaled means, along (mean, row)."""
        closeness = matmul(apply(means, scaling.T), offsets(rows.y).T)
        closeness -= jnp.sum(means**2, 1)[:, None] / 2
        # A comparison with the maximum could fail, as XLA may round two copies differently.
        return (jnp.arange(count)[:, None] == closeness.argmax(0)) * rows.weights

    def lloyd(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """Move each mean to the centre of its rows. No steps are left once no mean moves."""
        old, steps_left = carry

        def sums_of(rows: Rows) -> tuple[Array, Array]:
            shares = shares_of(old, rows)
            return shares.sum(1, keepdims=True), matmul(shares, offsets(rows.y))

        mass, sums = em.table.reduce(sums_of, size)
        new = jnp.where(mass > 0, apply(sums, scaling) / or_one(mass), old)
        return new, (steps_left - 1) * (new != old).any()

    picks = _k_means_plus_plus(squared_distances, rows.weights, key, count)
    first = points[picks], jnp.int32(_MAX_LLOYD_STEPS)
    means = jax.lax.while_loop(lambda carry: carry[1] > 0, lloyd, first)[0]
    mass, centre, spread = em.table.reduce(
        lambda rows: components.moments(rows.y, shares_of(means, rows)), size, components.merge
    )
    return Mixture(mass / mass.sum(), em.members(centre, spread)[0])


def count_scalings(components: Components) -> int:
    """Return how many ways of scaling the columns there are for this family."""
    return 2 + (components.family is MultivariateNormal)


def _scaling(components: Components, offsets: Array, weights: Array, way: Array) -> Array:
    """Return what the centred rows are multiplied by: a factor for each column, or a matrix.

    `way` is 0 to keep the data's units, 1 to standardise the columns, and 2 to decorrelate them.
    """
    shares = weights / weights.sum()
    variances = or_one(average(offsets**2, shares))
    factors = jnp.where(way == 0, variances.max(), variances) ** -0.5
    if components.family is not MultivariateNormal:
        return factors
    z, identity = offsets * factors, jnp.eye(len(factors), dtype=offsets.dtype)
    correlations = matmul(z.T * shares, z) + SMOOTHING * identity
    return factors[:, None] * inverse_cholesky(jnp.where(way == 2, correlations, identity))


def _k_means_plus_plus(
    distances: Callable[[Array], Array], weights: Array, key: Array, count: int
) -> Array:
    """Return the indices of `count` seeds. `distances` gives all squared distances to one row.

    For each seed, a few rows are drawn in proportion to their squared distance from the seeds so
    far. The one that lowers the total of those distances most is kept.
    """

    def add_seed(nearest: Array, draws: Array) -> tuple[Array, Array]:
        is_first = jnp.isinf(nearest).all()
        cumulative = jnp.cumsum(weights * jnp.where(is_first, 1, nearest))
        picks = jnp.sum(cumulative < (1 - draws[:, None]) * cumulative[-1], axis=1)
        updated = jnp.minimum(nearest, jnp.maximum(jax.vmap(distances)(picks), 0))
        best = jnp.where(is_first, 0, jnp.argmin(jnp.sum(weights * updated, axis=1)))
        return updated[best], picks[best]

    draws = jax.random.uniform(key, (count, 2 + int(math.log(count)))).astype(weights.dtype)
    return jax.lax.scan(add_seed, jnp.full_like(weights, jnp.inf), draws)[1]
