"""Split-and-merge moves, as in the SMEM algorithm of Ueda, Nakano, Ghahramani and Hinton (2000).

A move merges two components and splits a third, or the merged one, so their number stays the same.
The halves of a split are fitted by *partial EM*, which holds the other components' responsibilities
fixed. The split's gain minus the merge's cost is then a lower bound on the gain in log-likelihood.
So a few passes over the rows bound all moves at once, and disjoint moves can be made together.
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
    EM,
    SMOOTHING,
    assign,
    chunk_size,
    moments_of,
    weighted_sum,
    with_parts,
)
from dualflat.numerics.control import while_loop
from dualflat.numerics.linalg import huge, leading, matmul, namespace
from dualflat.staging.tracing import kernel

_STEPS_ALONG_DIRECTION, _STEPS_AT_WORST_ROW = 4, 2
"""The steps of partial EM for each kind of split. More would tighten the bounds, at a pass each. A
cluster around the row of least likelihood shows sooner.
"""


class Merges(NamedTuple):
    """For each component, its merge with the partner that explains its rows next best."""

    partners: Array
    """The index of each component's partner."""
    merged: Mixture
    """A batch of the merged components, each with the total weight of its pair."""
    costs: Array
    """The log-likelihood that each merge loses."""


class Splits(NamedTuple):
    """A split of each of the K components, and last a split of the cheapest merged pair."""

    halves: Mixture
    """The K + 1 first halves, and then the K + 1 second halves."""
    gains: Array
    """The log-likelihood that each split gains."""


class Moves(NamedTuple):
    """The candidate merges and splits of a mixture. A move combines one of each."""

    merges: Merges
    splits: Splits

    @property
    def lower_bounds(self) -> Array:
        """What each move is sure to gain, along (merge, split)."""
        return self.net_gains(self.merges.costs)

    def net_gains(self, costs: Array) -> Array:
        """Return each split's gain minus each merge's cost, or −∞ if the two make no move."""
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
    """For each component, the two of its rows that score highest and lowest. They seed a split."""

    is_found: Array
    """Whether any row is assigned to the component."""
    scores: Array
    """A row's position along the split's direction, or else its negative log-density."""

    centres: Array
    """The rows, as statistics whose average is a component's mean."""


def evaluate_moves(em: EM, p: Mixture, direction: Array) -> Moves:
    """Find a merge and a split for each component, with their costs and gains.

    A split starts from the two rows that lie farthest apart along `direction`. If `direction` is 0,
    it starts from the component itself and from a copy at the row that it explains worst.
    """
    xp = namespace(em.row_weight)
    partners, extremes = _partners_and_extremes(em, p, direction)
    merges, halves = _evaluate_merges(em, p, partners, extremes, direction)

    def step(carry: tuple[Splits, Array]) -> tuple[Splits, Array]:
        splits, done = carry
        return _partial_em_step(em, p, merges, splits.halves, done == 0), done + 1

    steps = xp.where(direction.any(), _STEPS_ALONG_DIRECTION, _STEPS_AT_WORST_ROW)
    first = Splits(halves, xp.zeros(len(p.weights) + 1, em.dtype)), xp.int32(0)
    return Moves(merges, while_loop(lambda carry: carry[1] < steps, step, first)[0])


@row_kernel
def _partners_and_extremes(em: EM, p: Mixture, direction: Array) -> tuple[Array, Extremes]:
    """Find each component's partner and its extreme rows, in one pass."""
    components, count = em.components, len(p.weights)
    log_densities = components.log_densities(p.components)

    def of_rows(rows: Rows) -> tuple[Array, Extremes]:
        densities, centres = log_densities(rows.y), components.centres(rows.y)
        shares = rows.weights * assign(densities, p.weights, em.is_hard)[0]
        affinities = matmul(shares, jnp.maximum(densities, -huge(densities)).T)
        along = matmul((centres - em.mean).reshape(len(centres), -1), direction.ravel())
        is_assigned = (shares == shares.max(0)) & (shares > 0)
        scores = jnp.where(direction.any(), along, -densities)
        scores = jnp.where(is_assigned[:, None], jnp.stack([scores, -scores], 1), -jnp.inf)
        is_found = jnp.broadcast_to(is_assigned.any(1)[:, None], (count, 2))
        return affinities, Extremes(is_found, scores.max(2), centres[scores.argmax(2)])

    def merge(a: tuple[Array, Extremes], b: tuple[Array, Extremes]) -> tuple[Array, Extremes]:
        return a[0] + b[0], _more_extreme(a[1], b[1])

    affinities, extremes = em.table.reduce(of_rows, chunk_size(em.table, count), merge)
    return _partners(affinities), extremes


@lazy_jit
def _partners(affinities: Array) -> Array:
    """Return each component's partner: the other one with the highest likelihood for its rows."""
    return jnp.where(jnp.eye(len(affinities), dtype=bool), -jnp.inf, affinities).argmax(1)


def _more_extreme(a: Extremes, b: Extremes) -> Extremes:
    """Keep the more extreme of two candidate rows, for each component and each end."""
    is_beaten = b.is_found & (~a.is_found | (b.scores > a.scores))
    return jax.tree.map(lambda a, b: _where(is_beaten, b, a), a, b)


@row_kernel
def _evaluate_merges(
    em: EM, p: Mixture, partners: Array, extremes: Extremes, direction: Array
) -> tuple[Merges, Mixture]:
    """Return the merges with their costs, from one pass, and the starting halves of the splits."""
    merged = _merged_pairs(em.without_rows, p, partners)
    before, after = (em.components.log_densities(q.components) for q in (p, merged))

    def of_rows(rows: Rows) -> Array:
        densities = before(rows.y)
        shares = rows.weights * assign(densities, p.weights, em.is_hard)[0]
        pair_densities, pair_weights = (jnp.stack([a, a[partners]]) for a in (densities, p.weights))
        apart = assign(pair_densities, pair_weights, em.is_hard)[1]
        losses = apart - _objective_alone(em, after(rows.y), merged.weights)
        return weighted_sum(shares + shares[partners], losses)

    costs = em.table.reduce(of_rows, chunk_size(em.table, 2 * len(partners)))
    return _seed_splits(em.without_rows, p, Merges(partners, merged, costs), extremes, direction)


@lazy_jit
def _merged_pairs(em: EM, p: Mixture, partners: Array) -> Mixture:
    """Return each component pooled with its partner, by matching moments."""
    moments = moments_of(p)
    mass, centre, spread = em.components.merge(moments, _take(moments, partners))
    return with_parts(p, mass, em.members(centre, spread)[0])


@lazy_jit
def _seed_splits(
    em: EM, p: Mixture, merges: Merges, extremes: Extremes, direction: Array
) -> tuple[Merges, Mixture]:
    """Place the halves of each split at its extreme rows. A merge whose cost is NaN gets ∞."""
    merges = merges._replace(costs=jnp.where(jnp.isnan(merges.costs), jnp.inf, merges.costs))
    components = em.components
    pair = _cheapest_pair(merges)
    is_at_worst_row = ~direction.any()
    mass, centre, spread = moments_of(_parents(p, merges))
    extremes = _join(extremes, _more_extreme(_take(extremes, pair[:1]), _take(extremes, pair[1:])))
    is_used = extremes.is_found & ~(is_at_worst_row & (jnp.arange(2) == 1))
    seeds = _where(is_used, extremes.centres, centre[:, None])
    centres = jnp.concatenate([seeds[:, 0], seeds[:, 1]])
    if spread is None:
        centres += SMOOTHING * (em.mean - centres)
    else:
        # A component that covers two clusters is so wide that halves of its shape would not
        # separate them. So the halves start with a typical component's spread.
        spread = jnp.where(is_at_worst_row, spread, components.spread_of(_typical_spread(em, p)))
    mass, spread = _join((mass / 2, spread), (mass / 2, spread))
    return merges, with_parts(p, mass, em.members(centres, spread)[0])


def _typical_spread(em: EM, p: Mixture) -> Array:
    """Return the components' variance in each column, as a weighted geometric mean."""
    logs = jnp.log(em.components.by_column(moments_of(p).spread))
    return jnp.exp(jnp.tensordot(p.weights, logs, 1, precision="highest"))


@row_kernel
def _partial_em_step(
    em: EM, p: Mixture, merges: Merges, halves: Mixture, is_first: Array
) -> Splits:
    """Take a step of EM for the halves of each component, on that component's share of the rows.

    The first step assigns each row wholly to one half. The gains are those before the step.
    """
    parents = _parents(p, merges)
    before, after = (em.components.log_densities(q.components) for q in (parents, halves))
    weights, pair = _by_half(halves.weights), _cheapest_pair(merges)

    def of_rows(rows: Rows) -> tuple[Moments, Array]:
        densities = before(rows.y)
        shares = rows.weights * assign(densities[:-1], p.weights, em.is_hard)[0]
        shares = jnp.concatenate([shares, shares[pair].sum(0, keepdims=True)])
        parts, objective, _ = assign(_by_half(after(rows.y)), weights, em.is_hard | is_first)
        parts = jnp.where(shares > 0, shares * parts, 0).reshape(weights.size, -1)
        gains = weighted_sum(shares, objective - _objective_alone(em, densities, parents.weights))
        return em.components.moments(rows.y, parts), gains

    moments, gains = em.table.reduce(of_rows, chunk_size(em.table, weights.size), em.merge)
    return _regularised_halves(em.without_rows, parents, halves, moments, gains, is_first)


@lazy_jit
def _regularised_halves(
    em: EM, parents: Mixture, old: Mixture, moments: Moments, gains: Array, is_first: Array
) -> Splits:
    """Run the M-step for the halves. A few pseudo-rows with the old moments prevent collapse."""
    before = moments_of(jax.tree.map(partial(jnp.where, is_first), _join(parents, parents), old))
    pseudo_rows = em.components.min_rows(moments.centre) * em.row_weight
    _, centre, spread = em.components.merge(
        moments, before._replace(mass=jnp.full_like(before.mass, pseudo_rows))
    )
    mass = _by_half(moments.mass + em.row_weight / 2)
    weights = (parents.weights * mass / mass.sum(0)).ravel()
    halves = with_parts(old, weights, em.members(centre, spread)[0])
    return Splits(halves, jnp.where(jnp.isnan(gains), -jnp.inf, gains))


@kernel
def apply_moves(em: EM, p: Mixture, moves: Moves, net_gains: Array, least: Array) -> Mixture:
    """Return the mixture after the best move, and all disjoint ones that gain more than `least`."""
    count = len(p.weights)
    merges, splits = moves
    places, cheapest = jnp.arange(count), _cheapest_pair(merges)
    # For each row and column of `net_gains`, the components that it changes.
    in_merge = (places == places[:, None]) | (places == merges.partners[:, None])
    in_split = jnp.concatenate([places == places[:, None], in_merge[cheapest[:1]]])

    def move(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # `sources` index the old components, the merged pairs and the halves, joined in that order.
        sources, net_gains, _ = carry
        first, split = jnp.divmod(net_gains.argmax(), count + 1)
        second = merges.partners[first]
        sources = jnp.where(places == second, count + first, sources)
        sources = jnp.where(places == first, 2 * count + split, sources)
        last = jnp.where(split == count, second, split)
        sources = jnp.where(places == last, 3 * count + 1 + split, sources)
        is_changed = sources != places
        is_barred = (in_merge & is_changed).any(1)[:, None] | (in_split & is_changed).any(1)
        net_gains = jnp.where(is_barred, -jnp.inf, net_gains)
        return sources, net_gains, net_gains.max() > least

    unmoved = places, net_gains, jnp.bool(True)
    sources, _, _ = jax.lax.while_loop(lambda carry: carry[2], move, unmoved)
    return _take(_join(p, merges.merged, splits.halves), sources)


def _objective_alone(em: EM, log_densities: Array, weights: Array) -> Array:
    """Return each row's objective if it belonged wholly to each component."""
    return log_densities + jnp.where(em.is_hard, 0, jnp.log(weights))[:, None]


@lazy_jit
def _cheapest_pair(merges: Merges) -> Array:
    """Return the indices of the two components whose merge costs least."""
    first = merges.costs.argmin()
    return jnp.stack([first, merges.partners[first]])


@lazy_jit
def _parents(p: Mixture, merges: Merges) -> Mixture:
    """Return the K + 1 components to split: those of p, and the cheapest merged pair."""
    return _join(p, _take(merges.merged, _cheapest_pair(merges)[:1]))


def _by_half(halves: Array) -> Array:
    """Reshape the first axis from 2 (K + 1) halves to (half, parent)."""
    return halves.reshape(2, -1, *halves.shape[1:])


def _take(tree: Any, places: Array) -> Any:
    return jax.tree.map(lambda a: a[places], tree)


def _join(*trees: Any) -> Any:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *trees)


def _where(flags: Array, if_true: Array, if_false: Array) -> Array:
    """Return `jnp.where`, with `flags` along the first axes."""
    return jnp.where(leading(flags, if_true), if_true, if_false)
