"""One step of expectation-maximisation, as two projections.

The e-projection completes the data with each row's responsibilities. The m-projection returns to
the model, by matching the moments of those complete data.
"""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from dualflat.data.rows import Rows, Table, over_rows, row_kernel
from dualflat.data.stream import Stream
from dualflat.distributions import Distribution, Mixture
from dualflat.distributions.categorical import Outcomes
from dualflat.distributions.validity import is_poisoned
from dualflat.execution.policy import lazy_jit
from dualflat.inference.mixtures.components import CACHED_ENTRIES, Components, Moments
from dualflat.numerics.arrays import average
from dualflat.numerics.domains import poison
from dualflat.numerics.linalg import epsilon, namespace, or_one
from dualflat.numerics.sharding import on_one_device
from dualflat.staging.tracing import kernel

_FLOOR_POWER = 0.625
"""The default floor, as a power of the machine epsilon. It leaves an inverse 3/8 of the digits."""
SPAN = 100
"""The ratio beyond which one spread is far narrower than another."""
SMOOTHING = 1e-4
"""A start leans this far towards the data's mean, as EM never revives a probability of 0."""
TIE_POWER = 1.5
"""A spread below the data's times this power of the machine epsilon is only rounding."""


class Iterate(NamedTuple):
    """A mixture, and what one pass over the data tells of it."""

    mixture: Mixture
    objective: Array
    log_likelihood: Array
    rounding: Array
    """A bound on that of `objective`."""
    successor: Mixture
    """Where the two projections lead."""
    divergence: Array
    """The KL divergence of that step, for the complete data of one row."""
    collapsed: Array
    floor: Any
    """A lower one, if the floor holds up a cluster that has a spread of its own."""


class Projections(NamedTuple):
    table: Any
    components: Components
    mean: Array
    reference: Any
    """The centre and the spread that a start leans towards, or the spread that is held."""
    floor: Any
    """The least spread, by column."""
    is_floor_given: Any
    shrinkage: Array
    """How far each spread is moved to the reference."""
    is_hard: Any
    temperature: Array
    """Above 1, it flattens the responsibilities."""
    unit: Array
    """The weight of one observation. It is 1, unless the rows weigh less on average."""
    nat: Array
    """The unit of gains. It is `unit`, except for k-means, whose held scale is arbitrary."""
    size: int
    """The number of parameters of one component, its weight included."""

    @property
    def dtype(self) -> jnp.dtype:
        return self.unit.dtype

    @property
    def bare(self) -> "Projections":
        """Return a copy without the rows, so that a trace serves any of them."""
        return self._replace(table=None)

    @property
    def observations(self) -> Array:
        return (self.table.total / self.unit).astype(self.dtype)

    @property
    def penalty(self) -> Array:
        """What BIC charges for one component."""
        return self.size / 2 * self.nat * namespace(self.unit).log(self.observations)

    def scaled_to(self, p: Mixture) -> "Projections":
        """Return a copy with a lower reference and floor, if these clusters are far narrower than
        the data.
        """
        if self.reference is None:
            return self
        reference, floor, nat = _rescaled(self.bare, p)
        return self._replace(reference=reference, floor=floor, nat=nat)

    @row_kernel
    def project(self, mixture: Mixture) -> Iterate:
        log_densities = self.components.log_densities(mixture.components)

        def of_rows(rows: Rows) -> tuple[Moments, Array]:
            own = log_densities(rows.y) / self.temperature
            shares, objective, logs = assign(
                own, mixture.weights ** (1 / self.temperature), self.is_hard
            )
            totals = total(rows.weights, jnp.stack([objective, logs, jnp.abs(logs) + 1]))
            return self.components.moments(rows.y, rows.weights * shares), totals

        size = chunk_size(self.table, len(mixture.weights))
        moments, totals = self.table.reduce(of_rows, size, self.merge)
        objective, log_likelihood, magnitude = totals
        rounding = 16 * epsilon(magnitude) * magnitude
        step = _maximise(self.bare, mixture, moments)
        return Iterate(mixture, objective, log_likelihood, rounding, *step)

    def merge(self, a: tuple[Moments, Array], b: tuple[Moments, Array]) -> tuple[Moments, Array]:
        """The moments and the sums of two sets of rows."""
        return self.components.merge(a[0], b[0]), a[1] + b[1]

    def members(self, centre: Array, spread: Any) -> tuple[Any, Array]:
        """The likeliest members that are allowed, and which of them are held at the floor."""
        collapsed = jnp.zeros(len(centre), bool)
        if spread is None:
            centre += jnp.minimum(self.shrinkage, SMOOTHING) * (self.mean - centre)
        else:
            spread = (1 - self.shrinkage) * spread + self.shrinkage * self.reference
            spread, collapsed = self.components.floored(spread, self.floor)
        return self.components.members(centre, spread), collapsed


def projections(
    table: Any,
    components: Components,
    size: int,
    held: Any,
    floor: float | None,
    hard: bool,
    one: Array,
) -> Projections:
    """Return the projections for a whole data set.

    Their `mean` is NaN if a row lies outside the family's support.
    """
    mean, columns, reference = on_one_device(_overall(table, components))
    share = 0 if held is not None else epsilon(one) ** _FLOOR_POWER if floor is None else floor
    if held is not None:
        reference = on_one_device(namespace(held).broadcast_to(held, reference.shape))
    unit = namespace(one).minimum(table.total / table.count, 1).astype(one.dtype)
    return Projections(
        table,
        components,
        mean,
        reference,
        floor=jax.tree.map(lambda a: one * share * a, columns),
        is_floor_given=np.bool_(floor is not None),
        shrinkage=one * (held is not None),
        is_hard=np.bool_(hard),
        temperature=one,
        unit=unit,
        nat=unit,
        size=size,
    )


@over_rows
def _overall(table: Any, components: Components) -> tuple[Array, Any, Any]:
    """The mean, and the spread by column and as a whole, with 1 where there is none."""

    def of_rows(rows: Rows) -> Moments:
        moments = components.moments(rows.y, rows.weights[None])
        is_valid = components.support.contains(rows.y).all() & (rows.weights >= 0).all()
        return moments._replace(centre=poison(moments.centre, is_valid))

    moments = table.reduce(of_rows, chunk_size(table, 1), components.merge)
    _, mean, spread = jax.tree.map(lambda a: a[0], moments)
    if spread is None:
        return mean, None, None
    columns = or_one(components.by_column(spread))
    return poison(mean, jnp.isfinite(spread).all()), columns, components.spread_of(columns)


def chunk_size(table: Table | Stream, count: int) -> int:
    return max(64, CACHED_ENTRIES // (count + table.example[1].size))


def assign(log_densities: Array, weights: Array, is_hard: Array) -> tuple[Array, Array, Array]:
    """Each component's share of each row, and each row's objective and log-likelihood.

    Components lie along the first axis, and rows along the last.
    """
    joint = log_densities + jnp.log(weights)[..., None]
    peak = joint.max(0)
    peak = jnp.where(jnp.isfinite(peak), peak, 0)
    odds = jnp.exp(joint - peak)
    sums = odds.sum(0)
    logs = peak + jnp.log(sums)

    def to_nearest() -> tuple[Array, Array]:
        places = jax.lax.broadcasted_iota(int, joint.shape, 0)
        return (places == log_densities.argmax(0)).astype(logs.dtype), log_densities.max(0)

    shares, objective = jax.lax.cond(is_hard, to_nearest, lambda: (odds / sums, logs))
    return shares, objective, logs


def total(weights: Array, terms: Array) -> Array:
    """A weighted sum over rows, in which those of weight 0 may hold anything."""
    return jnp.sum(jnp.where(weights == 0, 0, weights * terms), axis=-1)


@lazy_jit
def _maximise(em: Projections, old: Mixture, moments: Moments) -> tuple[Mixture, Array, Array, Any]:
    mass, centre, spread = moments
    members, collapsed = em.members(centre, spread)
    # A component that has no best successor stays as it is, which cannot lower the likelihood.
    is_lost = is_poisoned(members)
    members = replace_members(is_lost | (mass == 0), old.components, members)
    new = assemble(old, mass / mass.sum(), members)
    divergence = jnp.sum(whiten(new, jax.tree.map(jnp.subtract, new, old)) ** 2) / 2
    floor = None if spread is None else _lower_floor(em, moments, collapsed)
    return new, divergence, (collapsed | is_lost) & (mass > 0), floor


def _lower_floor(em: Projections, moments: Moments, collapsed: Array) -> Array:
    """Enough rows that are no ties are a narrow cluster, which the default floor must not hide."""
    kind, (mass, centre, spread) = em.components, moments
    own = kind.by_column(spread)
    is_cluster = collapsed & (mass >= 2 * kind.fewest_rows(centre) * em.unit) & ~em.is_floor_given
    is_narrow = is_cluster.reshape(-1, *[1] * em.floor.ndim) & (own < SPAN / 2 * em.floor)
    is_narrow &= own > SPAN * kind.resolution(centre, em.floor)
    return jnp.where(is_narrow, own / SPAN, em.floor).min(0)


def replace_members(flags: Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(partial(jax.vmap(jnp.where), flags), if_true, if_false)


def assemble(like: Mixture, weights: Array, members: Distribution) -> Mixture:
    return eqx.tree_at(lambda p: (p.weights, p.components), like, (weights, members))


def whiten(p: Mixture, v: Mixture) -> Array:
    """A tangent, in a frame that is orthonormal in the Fisher metric of the complete data."""
    roots = jnp.sqrt(jnp.where(p.weights > epsilon(p.weights), p.weights, 0))
    parts = [(roots > 0) * v.weights / or_one(roots)]
    parts += [jax.vmap(jnp.multiply)(roots, part) for part in p.components.whiten(v.components)]
    return ravel_pytree(parts)[0]


@lazy_jit
def admit(em: Projections, p: Mixture) -> Mixture:
    """A mixture in the form that steps give, and with spreads that they could give."""
    p = jax.tree.map(lambda a: a.astype(em.dtype), p)
    return assemble(p, p.weights, em.members(*moments_of(p)[1:])[0])


@kernel
def floor_below(em: Projections, p: Mixture, total: Array) -> Array:
    """A floor that leaves room for a start's far narrower components, if they hold enough rows."""
    moments = moments_of(p)._replace(mass=total * p.weights)
    own = em.components.by_column(moments.spread)
    return _lower_floor(em, moments, (SPAN * own < em.floor).reshape(len(own), -1).any(1))


@lazy_jit
def smoothed(em: Projections, p: Mixture) -> Mixture:
    """A little towards equal weights and the data's mean, so that no chance is 0."""
    _, centre, spread = moments_of(p)
    weights = p.weights + SMOOTHING * (1 / len(p.weights) - p.weights)
    if spread is not None:
        return assemble(p, weights, p.components)
    return assemble(
        p, weights, em.components.members(centre + SMOOTHING * (em.mean - centre), None)
    )


@lazy_jit
def with_growth(em: Projections, p: Mixture, probe: Iterate) -> Mixture:
    """p, with those of the changes from `smoothed` that a step of EM carries further."""

    def chosen(old: Array, moved: Array, successor: Array) -> Array:
        return jnp.where((successor - moved) * (moved - old) > 0, successor, old)

    stages = p, probe.mixture, probe.successor
    weights, members = chosen(*(stage.weights for stage in stages)), p.components
    if em.reference is None:
        centre = chosen(*(moments_of(stage).centre for stage in stages))
        if issubclass(em.components.family, Outcomes):
            centre /= centre.sum(-1, keepdims=True)
        members = em.components.members(centre, None)
    return assemble(p, weights / weights.sum(), members)


@kernel
def _rescaled(em: Projections, p: Mixture) -> tuple[Array, Array, Array]:
    kind = em.components
    within = kind.by_column(average(moments_of(p).spread, p.weights))
    share = within / kind.by_column(em.reference)
    # Clusters of ties tell nothing of the scale. A spread that is held stays as it is.
    is_telling = (share > 2 * epsilon(share) ** TIE_POWER) & (em.shrinkage == 0)
    ratio = jnp.where(is_telling, jnp.minimum(SPAN * share, 1), 1)
    floor = ratio * em.floor
    floor = jnp.maximum(floor, kind.resolution(em.mean, floor) * (floor > 0))
    nat = em.unit * jnp.where(em.is_hard & (em.shrinkage == 1), share.mean(), 1)
    return ratio * em.reference, floor, nat


def moments_of(p: Mixture) -> Moments:
    members: Any = getattr(p.components, "entries", p.components)
    return Moments(p.weights, *members.centre_and_spread())
