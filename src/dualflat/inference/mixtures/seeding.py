"""Starts for a mixture, by greedy k-means++ (Arthur and Vassilvitskii, 2007).

No one distance suits all data. The first start measures by the family's Bregman divergence. The
others run k-means: in turn in the data's own units, with the columns standardised, and for full
covariances with the columns decorrelated too. Clusters that all stretch one way, as measurements of
a body do with its size, part only then.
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
from dualflat.inference.mixtures.em import SMOOTHING, TIE_POWER, Projections, chunk_size
from dualflat.inference.mixtures.trials import one_pass
from dualflat.numerics.arrays import average
from dualflat.numerics.linalg import epsilon, inverse_cholesky, matmul, namespace, or_one

_MAX_LLOYD_STEPS = 20


def first_start(em: Projections, key: Array, count: int) -> tuple[Projections, Mixture]:
    """Return projections and a first mixture.

    The projections' reference and floor suit the scale of its clusters.
    """
    seeds = jax.tree.map(namespace(em.unit).asarray, _bregman_seeds(em, key, count))
    if em.reference is not None:
        floor = epsilon(em.unit) ** TIE_POWER * em.components.by_column(em.reference)
        free = em._replace(is_hard=np.True_, floor=floor, shrinkage=0 * em.shrinkage)
        em = em.scaled_to(one_pass(free, seeds).successor)
    return em, one_pass(_smoothing(em)._replace(is_hard=np.True_), seeds).successor


def other_start(em: Projections, key: Array, index: Array, count: int) -> Mixture:
    return jax.tree.map(namespace(em.unit).asarray, _k_means(_smoothing(em), key, index, count))


def _smoothing(em: Projections) -> Projections:
    """So that no component starts collapsed, or with a chance of 0."""
    return em._replace(shrinkage=namespace(em.unit).maximum(em.shrinkage, 10 * SMOOTHING))


@lazy_jit
def _bregman_seeds(em: Projections, key: Array, count: int) -> Mixture:
    rows, kind = em.table.whole(), em.components
    centres, units = kind.centres(rows.y), kind.by_column(em.reference)
    if units is None:
        centres += SMOOTHING * (em.mean - centres)

    def divergences(pick: Array) -> Array:
        return kind.divergences(centres, centres[pick], units)

    picks = _picks(divergences, rows.weights, key, count)
    spreads = jax.tree.map(lambda a: jnp.broadcast_to(a, (count, *a.shape)), em.reference)
    return Mixture(jnp.full(count, 1 / count, em.dtype), kind.members(centres[picks], spreads))


@lazy_jit
def _k_means(em: Projections, key: Array, index: Array, count: int) -> Mixture:
    rows = em.table.whole()
    kind = em.components
    size = chunk_size(em.table, count)

    def offsets(y: Array) -> Array:
        return (kind.centres(y) - em.mean).reshape(len(y), -1)

    centred = offsets(rows.y)
    frame = _frame(kind, centred, rows.weights, (index - 1) % frames(kind))
    apply: Callable[[Array, Array], Array] = matmul if frame.ndim == 2 else jnp.multiply
    points = apply(centred, frame)

    def squares(pick: Array) -> Array:
        return jnp.sum((points.T - points[pick, :, None]) ** 2, axis=0)

    def shares_of(means: Array, rows: Rows) -> Array:
        closeness = matmul(apply(means, frame.T), offsets(rows.y).T)
        closeness -= jnp.sum(means**2, 1)[:, None] / 2
        is_nearest = closeness == closeness.max(0)
        return is_nearest * (rows.weights / is_nearest.sum(0, dtype=em.dtype))

    def lloyd(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        old, steps = carry

        def sums_of(rows: Rows) -> tuple[Array, Array]:
            shares = shares_of(old, rows)
            return shares.sum(1, keepdims=True), matmul(shares, offsets(rows.y))

        mass, sums = em.table.reduce(sums_of, size)
        new = jnp.where(mass > 0, apply(sums, frame) / or_one(mass), old)
        return new, (steps - 1) * (new != old).any()

    seeds = points[_picks(squares, rows.weights, jax.random.fold_in(key, index), count)]
    first = seeds, jnp.int32(_MAX_LLOYD_STEPS)
    means = jax.lax.while_loop(lambda carry: carry[1] > 0, lloyd, first)[0]
    mass, centre, spread = em.table.reduce(
        lambda rows: kind.moments(rows.y, shares_of(means, rows)), size, kind.merge
    )
    return Mixture(mass / mass.sum(), em.members(centre, spread)[0])


def frames(kind: Components) -> int:
    """How many take turns."""
    return 2 + (kind.family is MultivariateNormal)


def _frame(kind: Components, offsets: Array, weights: Array, turn: Array) -> Array:
    """What the rows are multiplied by: a factor for each column, or a matrix."""
    shares = weights / weights.sum()
    variances = or_one(average(offsets**2, shares))
    factors = jnp.where(turn == 0, variances.max(), variances) ** -0.5
    if kind.family is not MultivariateNormal:
        return factors
    z, identity = offsets * factors, jnp.eye(len(factors), dtype=offsets.dtype)
    correlations = matmul(z.T * shares, z) + SMOOTHING * identity
    return factors[:, None] * inverse_cholesky(jnp.where(turn == 2, correlations, identity))


def _picks(distances: Callable[[Array], Array], weights: Array, key: Array, count: int) -> Array:
    """Each seed is the best of a few rows, drawn by their distance from the seeds so far."""

    def add_seed(nearest: Array, draws: Array) -> tuple[Array, Array]:
        is_first = jnp.isinf(nearest).all()
        chances = jnp.cumsum(weights * jnp.where(is_first, 1, nearest))
        picks = jnp.sum(chances < (1 - draws[:, None]) * chances[-1], axis=1)
        each = jnp.minimum(nearest, jnp.maximum(jax.vmap(distances)(picks), 0))
        best = jnp.where(is_first, 0, jnp.argmin(jnp.sum(weights * each, axis=1)))
        return each[best], picks[best]

    draws = jax.random.uniform(key, (count, 2 + int(math.log(count)))).astype(weights.dtype)
    return jax.lax.scan(add_seed, jnp.full_like(weights, jnp.inf), draws)[1]
