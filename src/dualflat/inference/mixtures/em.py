"""One step of expectation-maximisation (EM; Dempster, Laird and Rubin, 1977).

The E-step computes each row's responsibilities, and the M-step matches each component to its
weighted moments. In information geometry these are the e-projection and the m-projection (Amari,
1995). A component's moments are its *centre*, or mean, and its *spread*, such as a variance. The
likelihood is unbounded if a component can shrink onto a point, so spreads have a lower bound, the
*floor*. A component at the floor has *collapsed*. *Members* are a batch of components, and a
*held* spread is one that the user has fixed.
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
from dualflat.distributions.validity import is_invalid_member
from dualflat.execution.policy import lazy_jit
from dualflat.inference.mixtures.components import CACHED_ENTRIES, Components, Moments
from dualflat.numerics.arrays import average
from dualflat.numerics.domains import poison
from dualflat.numerics.linalg import epsilon, leading, namespace, or_one
from dualflat.numerics.sharding import on_one_device
from dualflat.staging.tracing import kernel

_FLOOR_POWER = 0.625
"""The default floor is the data's spread times this power of the machine epsilon. A lower one would
hide fewer narrow clusters, but this one leaves an inverse covariance 3/8 of its digits.
"""
FAR_NARROWER = 100
"""The ratio from which one spread counts as far narrower than another."""
SMOOTHING = 1e-4
"""The fraction by which a start is moved towards the data's mean, since EM never revives a
probability of 0. More would blur the start.
"""
TIE_POWER = 1.5
"""A spread is only rounding if its ratio to the data's is below this power of the epsilon."""


class Iterate(NamedTuple):
    """A mixture, and the results of one step of EM from it."""

    mixture: Mixture
    objective: Array
    """What EM raises: the log-likelihood, or if hard the sum of each row's best log-density."""
    log_likelihood: Array
    rounding: Array
    """A bound on the rounding error of `objective`."""
    successor: Mixture
    """The mixture after the step."""
    divergence: Array
    """The length of the step, as the KL divergence for one row and its label."""
    collapsed: Array
    """Whether each component of `successor` is at the floor, or is invalid."""
    floor: Any
    """The floor to use next. It is lowered if a real cluster is narrower than the present one."""


class EM(NamedTuple):
    """The rows, the family and the settings that define a step of EM."""

    table: Any
    """The rows and their weights, in memory or streamed."""

    components: Components
    mean: Array
    """The centre of all the data."""
    reference: Any
    """The spread that starts are shrunk towards, or the spread that the user holds. Like `floor`,
    it is `None` for a family without a spread.
    """
    floor: Any
    """The lower bound on a spread, by column."""
    is_floor_given: Any
    shrinkage: Array
    """The fraction by which the M-step moves each spread to `reference`. It is 1 for a held one."""
    is_hard: Any
    """Whether the E-step gives each row wholly to the component with the highest density."""
    temperature: Array
    """The temperature of the E-step. Above 1, it flattens the responsibilities."""
    row_weight: Array
    """The weight that counts as one observation: 1, or the rows' mean weight if that is less."""
    gain_unit: Array
    """The change of the objective that counts as one nat. It is `row_weight`, except for k-means,
    whose objective depends on an arbitrary held scale.
    """
    component_size: int
    """The number of parameters of one component, its weight included."""

    @property
    def dtype(self) -> jnp.dtype:
        return self.row_weight.dtype

    @property
    def without_rows(self) -> "EM":
        """A copy without the table, so that one trace serves data of any length."""
        return self._replace(table=None)

    @property
    def observations(self) -> Array:
        """The effective number of rows."""
        return (self.table.total / self.row_weight).astype(self.dtype)

    @property
    def bic_penalty(self) -> Array:
        """The log-likelihood that BIC charges for one component."""
        log_rows = namespace(self.row_weight).log(self.observations)
        return self.component_size / 2 * self.gain_unit * log_rows

    def scaled_to(self, p: Mixture) -> "EM":
        """Return a copy with a lower reference and floor, if p's components are very narrow.

        Otherwise one far outlier, which inflates the data's spread, would put all clusters at the
        floor.
        """
        if self.reference is None:
            return self
        reference, floor, gain_unit = _rescaled(self.without_rows, p)
        return self._replace(reference=reference, floor=floor, gain_unit=gain_unit)

    @row_kernel
    def step(self, mixture: Mixture) -> Iterate:
        """Make one pass over the rows, for the objective at `mixture` and the mixture after it."""
        log_densities = self.components.log_densities(mixture.components)

        def of_rows(rows: Rows) -> tuple[Moments, Array]:
            tempered = log_densities(rows.y) / self.temperature
            weights = mixture.weights ** (1 / self.temperature)
            responsibilities, objective, log_likelihoods = assign(tempered, weights, self.is_hard)
            terms = jnp.stack([objective, log_likelihoods, jnp.abs(log_likelihoods) + 1])
            moments = self.components.moments(rows.y, rows.weights * responsibilities)
            return moments, weighted_sum(rows.weights, terms)

        size = chunk_size(self.table, len(mixture.weights))
        moments, totals = self.table.reduce(of_rows, size, self.merge)
        objective, log_likelihood, magnitude = totals
        rounding = 16 * epsilon(magnitude) * magnitude
        step = _maximise(self.without_rows, mixture, moments)
        return Iterate(mixture, objective, log_likelihood, rounding, *step)

    def merge(self, a: tuple[Moments, Array], b: tuple[Moments, Array]) -> tuple[Moments, Array]:
        """Combine the moments and the sums of two chunks of rows."""
        return self.components.merge(a[0], b[0]), a[1] + b[1]

    def members(self, centre: Array, spread: Any) -> tuple[Any, Array]:
        """Return the members for these moments after shrinkage, and which are at the floor."""
        collapsed = jnp.zeros(len(centre), bool)
        if spread is None:
            centre += jnp.minimum(self.shrinkage, SMOOTHING) * (self.mean - centre)
        else:
            spread = (1 - self.shrinkage) * spread + self.shrinkage * self.reference
            spread, collapsed = self.components.floored(spread, self.floor)
        return self.components.members(centre, spread), collapsed


def prepare_em(
    table: Any,
    components: Components,
    component_size: int,
    held: Any,
    floor: float | None,
    hard: bool,
    one: Array,
) -> EM:
    """Return EM for a whole data set. Its `mean` is NaN if a row lies outside the support.

    `held` is a spread for all components, and `floor` a fraction of the data's spread. Both may be
    `None`. `one` is a scalar 1 that gives the dtype and the array library.
    """
    mean, columns, reference = on_one_device(_data_moments(table, components))
    share = 0 if held is not None else epsilon(one) ** _FLOOR_POWER if floor is None else floor
    if held is not None:
        reference = on_one_device(namespace(held).broadcast_to(held, reference.shape))
    row_weight = namespace(one).minimum(table.total / table.count, 1).astype(one.dtype)
    return EM(
        table,
        components,
        mean,
        reference,
        floor=jax.tree.map(lambda a: one * share * a, columns),
        is_floor_given=np.bool_(floor is not None),
        shrinkage=one * (held is not None),
        is_hard=np.bool_(hard),
        temperature=one,
        row_weight=row_weight,
        gain_unit=row_weight,
        component_size=component_size,
    )


@over_rows
def _data_moments(table: Any, components: Components) -> tuple[Array, Any, Any]:
    """Return the data's centre, its spread by column, and that as a spread without correlations.

    A constant column gets a spread of 1.
    """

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
    """Return how many rows to process at once, so that `count` components' work fits the cache."""
    return max(64, CACHED_ENTRIES // (count + table.example[1].size))


def assign(log_densities: Array, weights: Array, is_hard: Array) -> tuple[Array, Array, Array]:
    """Run the E-step: return the responsibilities, and each row's objective and log-likelihood.

    Components lie along the first axis, and rows along the last.
    """
    joint = log_densities + jnp.log(weights)[..., None]
    peak = joint.max(0)
    peak = jnp.where(jnp.isfinite(peak), peak, 0)
    odds = jnp.exp(joint - peak)
    sums = odds.sum(0)
    log_likelihoods = peak + jnp.log(sums)

    def to_nearest() -> tuple[Array, Array]:
        places = jax.lax.broadcasted_iota(int, joint.shape, 0)
        return (places == log_densities.argmax(0)).astype(odds.dtype), log_densities.max(0)

    shares, objective = jax.lax.cond(is_hard, to_nearest, lambda: (odds / sums, log_likelihoods))
    return shares, objective, log_likelihoods


def weighted_sum(weights: Array, terms: Array) -> Array:
    """Sum over the last axis. Rows of weight 0 add nothing, even if their terms are NaN."""
    return jnp.sum(jnp.where(weights == 0, 0, weights * terms), axis=-1)


@lazy_jit
def _maximise(em: EM, old: Mixture, moments: Moments) -> tuple[Mixture, Array, Array, Any]:
    """Run the M-step: return the last four fields of an `Iterate`."""
    mass, centre, spread = moments
    members, collapsed = em.members(centre, spread)
    # A component without a valid maximum stays as it is, which cannot lower the likelihood.
    is_invalid = is_invalid_member(members)
    members = replace_members(is_invalid | (mass == 0), old.components, members)
    new = with_parts(old, mass / mass.sum(), members)
    divergence = jnp.sum(whiten(new, jax.tree.map(jnp.subtract, new, old)) ** 2) / 2
    floor = None if spread is None else _lowered_floor(em, moments, collapsed)
    return new, divergence, (collapsed | is_invalid) & (mass > 0), floor


def _lowered_floor(em: EM, moments: Moments, collapsed: Array) -> Array:
    """Return the floor, lowered to fit any collapsed component that is a real cluster.

    A real cluster has enough rows, and a spread well above rounding. A user's floor is not lowered.
    """
    mass, centre, spread = moments
    columns = em.components.by_column(spread)
    has_enough_rows = mass >= 2 * em.components.min_rows(centre) * em.row_weight
    is_cluster = leading(collapsed & has_enough_rows & ~em.is_floor_given, columns)
    is_near_floor = columns < FAR_NARROWER / 2 * em.floor
    is_above_rounding = columns > FAR_NARROWER * em.components.resolution(centre, em.floor)
    lowers_floor = is_cluster & is_near_floor & is_above_rounding
    return jnp.where(lowers_floor, columns / FAR_NARROWER, em.floor).min(0)


def replace_members(flags: Array, if_true: Any, if_false: Any) -> Any:
    """Choose each member from one batch or the other, by its flag."""
    return jax.tree.map(partial(jax.vmap(jnp.where), flags), if_true, if_false)


def with_parts(like: Mixture, weights: Array, members: Distribution) -> Mixture:
    """Return a mixture with these weights and members, without the constructor's checks."""
    return eqx.tree_at(lambda p: (p.weights, p.components), like, (weights, members))


def whiten(p: Mixture, v: Mixture) -> Array:
    """Return the tangent v at p as a flat vector, whose length is its Fisher norm.

    The metric is that of the complete data, which are the rows and their labels.
    """
    roots = jnp.sqrt(jnp.where(p.weights > epsilon(p.weights), p.weights, 0))
    parts = [(roots > 0) * v.weights / or_one(roots)]
    parts += [jax.vmap(jnp.multiply)(roots, part) for part in p.components.whiten(v.components)]
    return ravel_pytree(parts)[0]


@lazy_jit
def standardise(em: EM, p: Mixture) -> Mixture:
    """Convert a mixture to the dtype and the form that steps give, and apply the floor."""
    p = jax.tree.map(lambda a: a.astype(em.dtype), p)
    return with_parts(p, p.weights, em.members(*moments_of(p)[1:])[0])


@kernel
def floor_below(em: EM, p: Mixture, total: Array) -> Array:
    """Return a floor low enough for a start's very narrow components, if they have enough rows.

    `total` is the total weight of the data.
    """
    moments = moments_of(p)._replace(mass=total * p.weights)
    columns = em.components.by_column(moments.spread)
    is_far_below = (FAR_NARROWER * columns < em.floor).reshape(len(columns), -1).any(1)
    return _lowered_floor(em, moments, is_far_below)


@lazy_jit
def smoothed(em: EM, p: Mixture) -> Mixture:
    """Move p slightly towards equal weights and the data's mean, so that no probability is 0."""
    _, centre, spread = moments_of(p)
    weights = p.weights + SMOOTHING * (1 / len(p.weights) - p.weights)
    if spread is not None:
        return with_parts(p, weights, p.components)
    centre += SMOOTHING * (em.mean - centre)
    return with_parts(p, weights, em.components.members(centre, None))


@lazy_jit
def with_growth(em: EM, p: Mixture, probe: Iterate) -> Mixture:
    """Return p with each probability that EM moves away from 0 or 1 set to its value after EM.

    `probe` is a step of EM from `smoothed(p)`. Where that step carries the smoothing further, p was
    stuck at the boundary.
    """

    def chosen(old: Array, moved: Array, successor: Array) -> Array:
        return jnp.where((successor - moved) * (moved - old) > 0, successor, old)

    stages = p, probe.mixture, probe.successor
    weights, members = chosen(*(stage.weights for stage in stages)), p.components
    if em.reference is None:
        centre = chosen(*(moments_of(stage).centre for stage in stages))
        if issubclass(em.components.family, Outcomes):
            centre /= centre.sum(-1, keepdims=True)
        members = em.components.members(centre, None)
    return with_parts(p, weights / weights.sum(), members)


@kernel
def _rescaled(em: EM, p: Mixture) -> tuple[Array, Array, Array]:
    """Return the `reference`, the `floor` and the `gain_unit` that suit p's mean spread."""
    components = em.components
    within = components.by_column(average(moments_of(p).spread, p.weights))
    share = within / components.by_column(em.reference)
    # Clusters of equal values say nothing about the scale, and a held spread must not change.
    is_informative = (share > 2 * epsilon(share) ** TIE_POWER) & (em.shrinkage == 0)
    ratio = jnp.where(is_informative, jnp.minimum(FAR_NARROWER * share, 1), 1)
    floor = ratio * em.floor
    floor = jnp.maximum(floor, components.resolution(em.mean, floor) * (floor > 0))
    gain_unit = em.row_weight * jnp.where(em.is_hard & (em.shrinkage == 1), share.mean(), 1)
    return ratio * em.reference, floor, gain_unit


def moments_of(p: Mixture) -> Moments:
    """Return a mixture's weights, centres and spreads."""
    members: Any = getattr(p.components, "entries", p.components)
    return Moments(p.weights, *members.centre_and_spread())
