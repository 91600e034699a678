"""Mixtures of densities."""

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
from dualflat.distributions.cumulative import is_composite, log_atom, log_chances, masses_between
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
from dualflat.numerics.domains import SIMPLEX, Domain, culprit
from dualflat.numerics.errors import DomainError
from dualflat.numerics.linalg import at_least_tiny, epsilon, finite_part, leading
from dualflat.numerics.quadrature import Landmarks, Quadrature, concatenate, join
from dualflat.numerics.special import safe_log
from dualflat.numerics.tails import log_sum

_FEW = 128


class Mixture(Distribution):
    """The density Σₖ `weights`ₖ `components`ₖ(x). Components lie along their last batch axis.

    ```python
    p = dfl.Mixture([0.3, 0.7], dfl.Normal([-2.0, 1.0], 1.0))
    ```

    The entropy, KL and the Fisher metric are integrals, which need univariate components.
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
        own = self.components.variance
        offsets = self.components.mean - self._against_components(self.mean)
        if self.support.is_periodic:  # The circular variance is E[1 − cos(x − mean)].
            return self._average(own + 2 * (1 - own) * jnp.sin(offsets / 2) ** 2)
        return self._average(own + finite_part(offsets) ** 2)

    def responsibilities(self, x: Numbers) -> Array:
        """Along a last axis, the chance that each component made `x`."""
        logs = self._log_probs(self._against_components(self._observation(x)))
        shares = jax.nn.softmax(logs + jnp.log(self.weights))
        if is_concrete(shares) and (is_lost := np.isnan(shares).any(-1)).any():
            raise DomainError(
                f"No component can give the observation {culprit(x, is_lost)}, or one has an "
                "infinite density there."
            )
        return shares

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        return (map_batch(_weighted_scores, self.batch_shape, self, tangent),)

    def rough(self) -> Distribution:
        return _Labelled(self.weights, self.components.rough())

    def _against_components(self, x: Array) -> Array:
        return jnp.expand_dims(x, -1 - len(self.event_shape))

    @property
    def closed_support(self) -> Domain:
        return self._union(self.components.closed_support)

    def _union(self, own: Domain) -> Domain:
        def contains(x: Array) -> Array:
            inside = own.contains(self._against_components(x))
            return (inside & jnp.ones_like(self.weights, bool)).any(-1)

        bounds = own.bounds
        if bounds is not None:  # Ends that are arrays differ between the components.
            low, high = bounds
            bounds = low.min(-1) if np.ndim(low) else low, high.max(-1) if np.ndim(high) else high
        return replace(own, contains=contains, bounds=bounds)

    def _log_probs(self, x: Array) -> Array:
        """The components' log-densities. Where one has an atom, the others' densities are void."""
        parts = self.components
        logs = parts.log_prob(x)
        if parts.event_shape or parts.support.is_discrete or not is_composite(parts):
            return logs
        is_atom = log_atom(*jax.lax.stop_gradient((parts, x))) > -jnp.inf
        has_atom = (is_atom & (self.weights > 0)).any(-1, keepdims=True)
        return jnp.where(has_atom & ~is_atom, -jnp.inf, logs)

    def _average(self, values: Array) -> Array:
        weights = self.weights.reshape(self.weights.shape + (1,) * len(self.event_shape))
        values = jnp.where(weights > 0, values, finite_part(values))
        return jnp.sum(weights * values, axis=len(self.batch_shape))

    def log_density(self, x: Array) -> Array:
        x = self._against_components(x)
        # A rule has nodes between the counts.
        is_count = self.components.support.is_counts and not is_modified(self.components)
        return self._mixed(log_density(self.components, x) if is_count else self._log_probs(x))

    def log_density_on_line(self, u: Array) -> Array:
        return self._mixed(self.components.log_density_on_line(u[..., None]))

    def own_atom(self, x: Array) -> Array:
        return self._mixed(log_atom(self.components, x[..., None]))

    def own_chances(self, cuts: Cuts) -> Array:
        each = (*cuts.places.shape, self.weights.shape[-1])
        cuts = Cuts(*(jnp.broadcast_to(a[..., None], each) for a in cuts))
        return log_sum(safe_log(self.weights) + log_chances(self.components, cuts), -1)

    def own_masses(self, cuts: Cuts) -> Quadrature:
        rules = jax.vmap(masses_between, (0, None))(self.components, cuts)
        weights = rules.log_weights + safe_log(self.weights)[:, None]
        return concatenate(rules._replace(log_weights=weights))

    def own_pieces(self) -> Pieces:
        each = jax.vmap(pieces_of)(self.components).scaled(safe_log(self.weights)[:, None])
        return jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), each)

    def finite_support(self) -> Array | None:
        return self.components.finite_support()

    def centred_on(self, anchor: Self) -> tuple[Self, Array]:
        first = anchor.components[..., np.zeros(self.weights.shape[-1], int)]
        components, origins = self.components.centred_on(first)
        return eqx.tree_at(lambda p: p.components, self, components), origins[..., 0]

    def _mixed(self, logs: Array) -> Array:
        """log Σ weights exp(`logs`) along the last axis."""
        is_pole = logs == jnp.inf
        logs = jnp.where(is_pole, -jnp.inf, logs)
        # The weights stay factors, so that one of 0 keeps its derivative.
        weighted = jax.lax.stop_gradient(logs + jnp.log(self.weights))
        top = finite_part(weighted.max(-1, keepdims=True))
        ratios = jnp.exp(jnp.minimum(logs - top, math.log(jnp.finfo(logs.dtype).max) - 1))
        value = safe_log(jnp.sum(self.weights * ratios, axis=-1)) + top[..., 0]
        return jnp.where((is_pole & (self.weights > 0)).any(-1), jnp.inf, value)

    def draw(self, key: Array, shape: Shape) -> Array:
        choice, draw = jax.random.split(key)
        labels = draws.categorical(choice, jnp.log(self.weights), shape)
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
    """The scores at the nodes of a rule, times the roots of the nodes' masses."""

    def by_rule() -> Array:
        return weighted_scores(p, tangent)

    def by_sum() -> Array:
        logs, scores = jax.jvp(lambda p: log_density(p, counts), (p,), (tangent,))
        return jnp.pad(jnp.exp(logs / 2) * scores, (0, size - _FEW))

    if not p.components.support.is_counts or is_modified(p):
        return by_rule()
    # Most counts are small, and then a short sum does the work of the rule's thousands of nodes.
    counts = jnp.arange(_FEW, dtype=p.dtype)
    logs = log_density(jax.lax.stop_gradient(p), counts)
    is_enough = jnp.isfinite(logs).all() & (logs[-1] < 2 * jnp.log(epsilon(logs)))
    is_enough &= abs(jnp.exp(logs).sum() - 1) < _FEW * epsilon(logs)
    size = jax.eval_shape(rule_for, p).nodes.size
    if size <= _FEW:
        return by_rule()
    return jax.lax.cond(any_in_batch(~is_enough), by_rule, by_sum)


class _Labelled(Mixture):
    """A mixture with the Fisher metric of labelled observations, which is the one that EM uses."""

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        roots = jnp.sqrt(at_least_tiny(self.weights))
        parts = self.components.whiten(tangent.components)
        weighted = (part * leading(roots, part) for part in parts)
        return tangent.weights / roots, *weighted

    def connection(self, v: Self, w: Self) -> Array:
        own = self.components.connection(v.components, w.components)
        across = self.components.inner(v.components, w.components)
        return jnp.sum(self.weights * own + 2 * v.weights * across, -1)
