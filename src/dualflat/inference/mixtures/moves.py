"""Split-and-merge moves, after Ueda, Nakano, Ghahramani and Hinton (2000).

A move merges two components, and splits a third or the merged one. With the other components'
responsibilities held, the merge's cost and the split's gain add up to a lower bound on what the
likelihood gains. So all moves are priced in a few passes, and disjoint ones can be made together.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.data.rows import Rows, row_kernel
from dualflat.distributions import Mixture
from dualflat.execution.policy import lazy_jit
from dualflat.inference.mixtures.components import Moments
from dualflat.inference.mixtures.em import (
    SMOOTHING,
    Projections,
    assemble,
    assign,
    chunk_size,
    moments_of,
    total,
)
from dualflat.numerics.control import while_loop
from dualflat.numerics.linalg import huge, leading, matmul, namespace
from dualflat.staging.tracing import kernel

_RANDOM_STEPS, _GUIDED_STEPS = 4, 2
"""The steps of EM for a split. A cluster around the worst row shows sooner."""


class Merges(NamedTuple):
    """Each component's merge with its partner, the one that explains its rows next best."""

    partners: Array
    merged: Mixture
    """The merged components, with the weights of their pairs."""
    costs: Array


class Splits(NamedTuple):
    """A split of each component, and then one of the pair that is cheapest to merge."""

    halves: Mixture
    """All first halves, then all second ones."""
    gains: Array


class Moves(NamedTuple):
    merges: Merges
    splits: Splits

    def merits(self, costs: Array) -> Array:
        """For each merge and each split, the gain less that cost, or −∞ if they make no move."""
        xp, partners = namespace(costs), self.merges.partners
        first = xp.arange(len(costs))[:, None]
        split = xp.arange(len(costs) + 1)
        second = partners[:, None]
        # Two components that are each other's partner make one merge.
        is_copy = (partners[second] == first) & (second < first)
        is_disjoint = (split != first) & (split != second) & ~is_copy
        is_move = xp.where(split == len(costs), first == self.merges.costs.argmin(), is_disjoint)
        return xp.where(is_move, self.splits.gains - costs[:, None], -xp.inf)


class Extremes(NamedTuple):
    """For each component, the centres of its rows that score highest and lowest."""

    is_found: Array
    scores: Array
    centres: Array


def price(em: Projections, p: Mixture, direction: Array) -> Moves:
    """A split starts from the two rows that lie farthest along a `direction` of the centres.

    If that is 0, it starts from the component and a copy of it at the row that it explains worst.
    """
    xp = namespace(em.unit)
    partners, extremes = _survey(em, p, direction)
    merges, halves = _merge(em, p, partners, extremes, direction)

    def step(carry: tuple[Splits, Array]) -> tuple[Splits, Array]:
        splits, done = carry
        return _refine(em, p, merges, splits.halves, done == 0), done + 1

    steps = xp.where(direction.any(), _RANDOM_STEPS, _GUIDED_STEPS)
    first = Splits(halves, xp.zeros(len(p.weights) + 1, em.dtype)), xp.int32(0)
    return Moves(merges, while_loop(lambda carry: carry[1] < steps, step, first)[0])


@row_kernel
def _survey(em: Projections, p: Mixture, direction: Array) -> tuple[Array, Extremes]:
    kind, count = em.components, len(p.weights)
    log_densities = kind.log_densities(p.components)

    def of_rows(rows: Rows) -> tuple[Array, Extremes]:
        own, centres = log_densities(rows.y), kind.centres(rows.y)
        shares = rows.weights * assign(own, p.weights, em.is_hard)[0]
        affinities = matmul(shares, jnp.maximum(own, -huge(own)).T)
        along = matmul((centres - em.mean).reshape(len(centres), -1), direction.ravel())
        is_own = (shares == shares.max(0)) & (shares > 0)
        scores = jnp.where(direction.any(), along, -own)
        scores = jnp.where(is_own[:, None], jnp.stack([scores, -scores], 1), -jnp.inf)
        is_found = jnp.broadcast_to(is_own.any(1)[:, None], (count, 2))
        return affinities, Extremes(is_found, scores.max(2), centres[scores.argmax(2)])

    def merge(a: tuple[Array, Extremes], b: tuple[Array, Extremes]) -> tuple[Array, Extremes]:
        return a[0] + b[0], _farther(a[1], b[1])

    affinities, extremes = em.table.reduce(of_rows, chunk_size(em.table, count), merge)
    return _partners(affinities), extremes


@lazy_jit
def _partners(affinities: Array) -> Array:
    return jnp.where(jnp.eye(len(affinities), dtype=bool), -jnp.inf, affinities).argmax(1)


def _farther(a: Extremes, b: Extremes) -> Extremes:
    is_beaten = b.is_found & (~a.is_found | (b.scores > a.scores))
    return jax.tree.map(lambda a, b: _where(is_beaten, b, a), a, b)


@row_kernel
def _merge(
    em: Projections, p: Mixture, partners: Array, extremes: Extremes, direction: Array
) -> tuple[Merges, Mixture]:
    """The merges, and the start of the splits."""
    merged = _merged(em.bare, p, partners)
    before, after = (em.components.log_densities(q.components) for q in (p, merged))

    def of_rows(rows: Rows) -> Array:
        own = before(rows.y)
        shares = rows.weights * assign(own, p.weights, em.is_hard)[0]
        pairs = jnp.stack([own, own[partners]]), jnp.stack([p.weights, p.weights[partners]])
        losses = assign(*pairs, em.is_hard)[1] - _alone(em, after(rows.y), merged.weights)
        return total(shares + shares[partners], losses)

    costs = em.table.reduce(of_rows, chunk_size(em.table, 2 * len(partners)))
    return _seed_splits(em.bare, p, Merges(partners, merged, costs), extremes, direction)


@lazy_jit
def _merged(em: Projections, p: Mixture, partners: Array) -> Mixture:
    moments = moments_of(p)
    mass, centre, spread = em.components.merge(moments, _take(moments, partners))
    return assemble(p, mass, em.members(centre, spread)[0])


@lazy_jit
def _seed_splits(
    em: Projections, p: Mixture, merges: Merges, extremes: Extremes, direction: Array
) -> tuple[Merges, Mixture]:
    merges = merges._replace(costs=jnp.where(jnp.isnan(merges.costs), jnp.inf, merges.costs))
    kind = em.components
    pair = _cheapest(merges)
    is_guided = ~direction.any()
    mass, centre, spread = moments_of(_parents(p, merges))
    extremes = _join(extremes, _farther(_take(extremes, pair[:1]), _take(extremes, pair[1:])))
    is_used = extremes.is_found & ~(is_guided & (jnp.arange(2) == 1))
    seeds = _where(is_used, extremes.centres, centre[:, None])
    centres = jnp.concatenate([seeds[:, 0], seeds[:, 1]])
    if spread is None:
        centres += SMOOTHING * (em.mean - centres)
    else:
        # In the metric of a component that covers two clusters, they lie close together.
        spread = jnp.where(is_guided, spread, kind.spread_of(_typical_spread(em, p)))
    mass, spread = _join((mass / 2, spread), (mass / 2, spread))
    return merges, assemble(p, mass, em.members(centres, spread)[0])


def _typical_spread(em: Projections, p: Mixture) -> Array:
    """Return the components' spread in each column, as a geometric mean over the rows."""
    logs = jnp.log(em.components.by_column(moments_of(p).spread))
    return jnp.exp(jnp.tensordot(p.weights, logs, 1, precision="highest"))


@row_kernel
def _refine(
    em: Projections, p: Mixture, merges: Merges, halves: Mixture, is_first: Array
) -> Splits:
    """A step of EM for the halves of each component, on that one's share of the rows."""
    parents = _parents(p, merges)
    before, after = (em.components.log_densities(q.components) for q in (parents, halves))
    weights, pair = _pairs(halves.weights), _cheapest(merges)

    def of_rows(rows: Rows) -> tuple[Moments, Array]:
        own = before(rows.y)
        shares = rows.weights * assign(own[:-1], p.weights, em.is_hard)[0]
        shares = jnp.concatenate([shares, shares[pair].sum(0, keepdims=True)])
        parts, objective, _ = assign(_pairs(after(rows.y)), weights, em.is_hard | is_first)
        parts = jnp.where(shares > 0, shares * parts, 0).reshape(weights.size, -1)
        gains = total(shares, objective - _alone(em, own, parents.weights))
        return em.components.moments(rows.y, parts), gains

    moments, gains = em.table.reduce(of_rows, chunk_size(em.table, weights.size), em.merge)
    return _damped(em.bare, parents, halves, moments, gains, is_first)


@lazy_jit
def _damped(
    em: Projections, parents: Mixture, old: Mixture, moments: Moments, gains: Array, is_first: Array
) -> Splits:
    """A few rows of what each half was before keep it from collapsing."""
    before = moments_of(jax.tree.map(partial(jnp.where, is_first), _join(parents, parents), old))
    rows = em.components.fewest_rows(moments.centre) * em.unit
    _, centre, spread = em.components.merge(
        moments, before._replace(mass=jnp.full_like(before.mass, rows))
    )
    mass = _pairs(moments.mass + em.unit / 2)
    weights = (parents.weights * mass / mass.sum(0)).ravel()
    halves = assemble(old, weights, em.members(centre, spread)[0])
    return Splits(halves, jnp.where(jnp.isnan(gains), -jnp.inf, gains))


@kernel
def moved(em: Projections, p: Mixture, moves: Moves, merits: Array, least: Array) -> Mixture:
    """After the move of most merit, and all disjoint ones whose merit is above `least`."""
    count = len(p.weights)
    merges, splits = moves
    places, cheapest = jnp.arange(count), _cheapest(merges)
    # For each row and column of `merits`, the components that it changes.
    in_merge = (places == places[:, None]) | (places == merges.partners[:, None])
    in_split = jnp.concatenate([places == places[:, None], in_merge[cheapest[:1]]])

    def move(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        sources, merits, _ = carry  # They index the old components, the merged, and the halves.
        first, split = jnp.divmod(merits.argmax(), count + 1)
        second = merges.partners[first]
        sources = jnp.where(places == second, count + first, sources)
        sources = jnp.where(places == first, 2 * count + split, sources)
        last = jnp.where(split == count, second, split)
        sources = jnp.where(places == last, 3 * count + 1 + split, sources)
        is_changed = sources != places
        is_barred = (in_merge & is_changed).any(1)[:, None] | (in_split & is_changed).any(1)
        merits = jnp.where(is_barred, -jnp.inf, merits)
        return sources, merits, merits.max() > least

    sources = jax.lax.while_loop(lambda carry: carry[2], move, (places, merits, jnp.bool(True)))[0]
    return _take(_join(p, merges.merged, splits.halves), sources)


def _alone(em: Projections, log_densities: Array, weights: Array) -> Array:
    """The objective of each row, were it given wholly to each component."""
    return log_densities + jnp.where(em.is_hard, 0, jnp.log(weights))[:, None]


@lazy_jit
def _cheapest(merges: Merges) -> Array:
    first = merges.costs.argmin()
    return jnp.stack([first, merges.partners[first]])


@lazy_jit
def _parents(p: Mixture, merges: Merges) -> Mixture:
    return _join(p, _take(merges.merged, _cheapest(merges)[:1]))


def _pairs(halves: Array) -> Array:
    return halves.reshape(2, -1, *halves.shape[1:])


def _take(tree: Any, places: Array) -> Any:
    return jax.tree.map(lambda a: a[places], tree)


def _join(*trees: Any) -> Any:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *trees)


def _where(flags: Array, if_true: Array, if_false: Array) -> Array:
    """Return `jnp.where`, with `flags` along the first axes."""
    return jnp.where(leading(flags, if_true), if_true, if_false)
