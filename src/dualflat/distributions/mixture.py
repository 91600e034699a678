"""Finite mixtures of the members of one family.

The methods `*_from_parts` derive atoms (point masses), probabilities of intervals and quadrature
rules from those of the components.
"""

import math
from dataclasses import replace
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.distributions import draws
from dualflat.distributions.base import Distribution
from dualflat.distributions.cumulative import is_composite, log_atom, log_cell_probs, masses_between
from dualflat.distributions.cuts import Cuts
from dualflat.distributions.integrals import (
    integrate_entropy,
    integrate_kl,
    log_density,
    rule_for,
    weighted_scores,
)
from dualflat.distributions.pieces import Pieces, is_modified, pieces_of
from dualflat.numerics.arrays import Numbers, Shape, map_batch
from dualflat.numerics.control import any_in_batch, is_concrete
from dualflat.numerics.domains import SIMPLEX, Domain, describe_first_bad
from dualflat.numerics.errors import DomainError
from dualflat.numerics.linalg import at_least_tiny, epsilon, finite_part, leading
from dualflat.numerics.quadrature import Landmarks, Quadrature, concatenate, join
from dualflat.numerics.special import safe_log
from dualflat.numerics.tails import log_sum

_SHORT_SUM = 128
"""A Fisher metric on the counts is summed directly, if all the mass lies below this count.

A longer sum would serve larger counts, but would cost more for every row."""


class Mixture(Distribution):
    """The finite mixture with density Σₖ wₖ pₖ(x), whose K components are of one family.

    SciPy's equivalent is `Mixture(components, weights=weights)`. The entropy, KL and the Fisher
    metric are integrals, which need univariate components. The mean and variance of a mixture of
    angles are circular, like those of its components.

    Args:
        weights: The nonnegative w with sum 1, of shape `batch_shape + (K,)`.
        components: A distribution whose last batch axis has length K. Its other batch axes
            broadcast against those of `weights`.

    Raises:
        DomainError: If the weights are negative, or do not sum to 1.
        ValueError: If the numbers of weights and of components differ.

    Examples:
        >>> p = dfl.Mixture([0.25, 0.75], dfl.Normal([-2.0, 2.0], 1.0))
        >>> print(p.mean, p.variance, p.responsibilities(0.0))
        1.0 4.0 [0.25 0.75]
    """

    weights: Array
    components: Distribution

    domains: ClassVar = {"weights": SIMPLEX}
    has_smooth_draws: ClassVar = False

    def __init__(self, weights: Numbers, components: Distribution):
        self.assign(weights=weights)
        if getattr(components, "batch_shape", ())[-1:] != self.weights.shape[-1:]:
            raise ValueError(
                f"`components` must be a distribution whose last batch axis has length "
                f"{self.weights.shape[-1]}, like `weights`. Got {components}."
            )
        batch = jnp.broadcast_shapes(self.weights.shape, components.batch_shape)
        self.weights = jnp.broadcast_to(self.weights, batch).astype(components.dtype)
        self.components = components.broadcast_to(batch)

    @property
    def parameters(self) -> dict[str, Numbers]:
        return {"weights": self.weights, "components": self.components.checked()}

    @property
    def event_shape(self) -> Shape:
        return self.components.event_shape

    @property
    def support(self) -> Domain:
        return self._union(self.components.support)

    @property
    def mean(self) -> Array:
        if self.support.is_periodic:
            lengths, angles = 1 - self.components.variance, self.components.mean
            return jnp.arctan2(*(self._average(lengths * f(angles)) for f in (jnp.sin, jnp.cos)))
        return self._average(self.components.mean)

    @property
    def variance(self) -> Array:
        variances = self.components.variance
        offsets = self.components.mean - self._with_component_axis(self.mean)
        if self.support.is_periodic:  # The circular variance is E[1 − cos(x − mean)].
            return self._average(variances + 2 * (1 - variances) * jnp.sin(offsets / 2) ** 2)
        return self._average(variances + finite_part(offsets) ** 2)

    def responsibilities(self, x: Numbers) -> Array:
        """Return the posterior probability that each component produced `x`.

        Args:
            x: Observations, which broadcast against the batch.

        Returns:
            Probabilities with sum 1, along a last axis of length K.

        Raises:
            DomainError: If no component can give an observation, or one has a pole there.
        """
        logs = self._log_probs(self._with_component_axis(self._observation(x)))
        shares = jax.nn.softmax(logs + jnp.log(self.weights))
        if is_concrete(shares) and (is_undefined := np.isnan(shares).any(-1)).any():
            raise DomainError(
                f"No component can give the observation {describe_first_bad(x, is_undefined)}, "
                "or one has an infinite density there."
            )
        return shares

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        """Return the scores along a tangent at a quadrature's nodes, times √(their masses)."""
        return (map_batch(_weighted_scores, self.batch_shape, self, tangent),)

    def rough(self) -> Distribution:
        """Return a stand-in with EM's complete-data metric, which needs no quadrature."""
        return _LabelledMixture(self.weights, self.components.rough())

    def _with_component_axis(self, x: Array) -> Array:
        """Insert an axis before the event axes, so that `x` broadcasts against the components."""
        return jnp.expand_dims(x, -1 - len(self.event_shape))

    @property
    def closed_support(self) -> Domain:
        return self._union(self.components.closed_support)

    def _union(self, supports: Domain) -> Domain:
        """Return the union of the components' supports."""

        def contains(x: Array) -> Array:
            inside = supports.contains(self._with_component_axis(x))
            return (inside & jnp.ones_like(self.weights, bool)).any(-1)

        bounds = supports.bounds
        if bounds is not None:  # Ends that are arrays differ between the components.
            low, high = bounds
            bounds = low.min(-1) if np.ndim(low) else low, high.max(-1) if np.ndim(high) else high
        return replace(supports, contains=contains, bounds=bounds)

    def _log_probs(self, x: Array) -> Array:
        """Return the components' log-densities. An atom in one outweighs the others' densities."""
        components = self.components
        logs = components.log_prob(x)
        if components.event_shape or components.support.is_discrete or not is_composite(components):
            return logs
        is_atom = log_atom(*jax.lax.stop_gradient((components, x))) > -jnp.inf
        has_atom = (is_atom & (self.weights > 0)).any(-1, keepdims=True)
        return jnp.where(has_atom & ~is_atom, -jnp.inf, logs)

    def _average(self, values: Array) -> Array:
        """Average over the components, ignoring an infinite value whose weight is 0."""
        weights = self.weights.reshape(self.weights.shape + (1,) * len(self.event_shape))
        values = jnp.where(weights > 0, values, finite_part(values))
        return jnp.sum(weights * values, axis=len(self.batch_shape))

    def log_density(self, x: Array) -> Array:
        x = self._with_component_axis(x)
        # A quadrature over counts has nodes between them, where `log_prob` would give −∞.
        is_count = self.components.support.is_counts and not is_modified(self.components)
        return self._log_mix(log_density(self.components, x) if is_count else self._log_probs(x))

    def log_density_on_line(self, u: Array) -> Array:
        return self._log_mix(self.components.log_density_on_line(u[..., None]))

    def log_atom_from_parts(self, x: Array) -> Array:
        return self._log_mix(log_atom(self.components, x[..., None]))

    def log_cells_from_parts(self, cuts: Cuts) -> Array:
        """Return the log-probabilities of the intervals that `cuts` make, mixed over components."""
        each = (*cuts.places.shape, self.weights.shape[-1])
        cuts = Cuts(*(jnp.broadcast_to(a[..., None], each) for a in cuts))
        return log_sum(safe_log(self.weights) + log_cell_probs(self.components, cuts), -1)

    def masses_from_parts(self, cuts: Cuts) -> Quadrature:
        """Join the components' quadrature rules between two `cuts`, each scaled by its weight."""
        rules = jax.vmap(masses_between, (0, None))(self.components, cuts)
        weights = rules.log_weights + safe_log(self.weights)[:, None]
        return concatenate(rules._replace(log_weights=weights))

    def pieces_from_parts(self) -> Pieces:
        """Join the components' restricted densities and atoms, each scaled by its weight."""
        each = jax.vmap(pieces_of)(self.components).scaled(safe_log(self.weights)[:, None])
        return jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), each)

    def finite_support(self) -> Array | None:
        return self.components.finite_support()

    def centred_on(self, anchor: Self) -> tuple[Self, Array]:
        """Shift all the components by the location of the first component of `anchor`."""
        first = anchor.components[..., np.zeros(self.weights.shape[-1], int)]
        components, origins = self.components.centred_on(first)
        return eqx.tree_at(lambda p: p.components, self, components), origins[..., 0]

    def _log_mix(self, logs: Array) -> Array:
        """Return log Σ weights exp(`logs`) along the last axis."""
        is_pole = logs == jnp.inf
        logs = jnp.where(is_pole, -jnp.inf, logs)
        # The weights stay factors, so that one of 0 keeps its derivative.
        weighted = jax.lax.stop_gradient(logs + jnp.log(self.weights))
        top = finite_part(weighted.max(-1, keepdims=True))
        ratios = jnp.exp(jnp.minimum(logs - top, math.log(jnp.finfo(logs.dtype).max) - 1))
        value = safe_log(jnp.sum(self.weights * ratios, axis=-1)) + top[..., 0]
        return jnp.where((is_pole & (self.weights > 0)).any(-1), jnp.inf, value)

    def draw(self, key: Array, shape: Shape) -> Array:
        """Draw a component's label, and then an observation from that component."""
        label_key, draw = jax.random.split(key)
        labels = draws.categorical(label_key, jnp.log(self.weights), shape)
        rank = len(self.batch_shape)

        def chosen(leaf: Array) -> Array:
            index = labels.reshape(shape + (1,) * (leaf.ndim - rank))
            leaf = leaf.reshape((1,) * (len(shape) - rank) + leaf.shape)
            return jnp.take_along_axis(leaf, index, axis=len(shape)).squeeze(len(shape))

        return jax.tree.map(chosen, self.components).draw(draw, shape)

    def shannon_entropy(self) -> Array:
        return integrate_entropy(self)

    def kl_to(self, other: Self) -> Array:
        return integrate_kl(self, other)

    def landmarks(self) -> Landmarks:
        return join(jax.vmap(lambda p: p.landmarks())(self.components))


def _weighted_scores(p: Mixture, tangent: Mixture) -> Array:
    """Return the scores at a quadrature's nodes, times the roots of the nodes' masses.

    Their squares sum to the squared length of `tangent` in the Fisher metric.
    """

    def by_rule() -> Array:
        return weighted_scores(p, tangent)

    def by_sum() -> Array:
        logs, scores = jax.jvp(lambda p: log_density(p, counts), (p,), (tangent,))
        return jnp.pad(jnp.exp(logs / 2) * scores, (0, size - _SHORT_SUM))

    if not p.components.support.is_counts or is_modified(p):
        return by_rule()
    # Most counts are small, and then a short sum does the work of the rule's thousands of nodes.
    counts = jnp.arange(_SHORT_SUM, dtype=p.dtype)
    logs = log_density(jax.lax.stop_gradient(p), counts)
    is_enough = jnp.isfinite(logs).all() & (logs[-1] < 2 * jnp.log(epsilon(logs)))
    is_enough &= abs(jnp.exp(logs).sum() - 1) < _SHORT_SUM * epsilon(logs)
    size = jax.eval_shape(rule_for, p).nodes.size
    if size <= _SHORT_SUM:
        return by_rule()
    return jax.lax.cond(any_in_batch(~is_enough), by_rule, by_sum)


class _LabelledMixture(Mixture):
    """A mixture with the Fisher metric that it would have if the labels were observed, as in EM."""

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        roots = jnp.sqrt(at_least_tiny(self.weights))
        parts = self.components.whiten(tangent.components)
        weighted = (part * leading(roots, part) for part in parts)
        return tangent.weights / roots, *weighted

    def connection(self, v: Self, w: Self) -> Array:
        within = self.components.connection(v.components, w.components)
        across = self.components.inner(v.components, w.components)
        return jnp.sum(self.weights * within + 2 * v.weights * across, -1)
