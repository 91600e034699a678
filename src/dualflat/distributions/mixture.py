"""Mixtures of densities, and the flat space of the mixtures of fixed components."""

import math
from dataclasses import replace
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.distributions.base import Distribution, Shape, computed
from dualflat.distributions.integrals import (
    check_integrable,
    integrate_entropy,
    integrate_kl,
    log_density,
    rule_for,
)
from dualflat.numerics.arrays import Numbers, map_batch
from dualflat.numerics.derivatives import directional
from dualflat.numerics.domains import SIMPLEX, Domain, culprit
from dualflat.numerics.errors import DomainError, check_size
from dualflat.numerics.linalg import finite_part, matmul, or_one
from dualflat.numerics.quadrature import Landmarks, join
from dualflat.numerics.special import entropy_gap, log_ratio, safe_log
from dualflat.numerics.tracing import is_concrete
from dualflat.potentials import Potential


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
        self._assign(weights=weights)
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
        own = self.components.support
        support = replace(own, contains=lambda x: self._inside(x).any(-1))
        if own.is_discrete and own.bounds:
            return replace(support, bounds=(0, jnp.max(jnp.asarray(own.bounds[1]))))
        return support

    @property
    def mean(self) -> Array:
        return self._average(self.components.mean)

    @property
    def variance(self) -> Array:
        offsets = self.components.mean - self._against_components(self.mean)
        return self._average(self.components.variance + finite_part(offsets) ** 2)

    def responsibilities(self, x: Numbers) -> Array:
        """Along a last axis, the chance that each component made `x`."""
        logs = self.components.log_prob(self._against_components(self._observation(x)))
        shares = jax.nn.softmax(logs + jnp.log(self.weights))
        if is_concrete(shares) and (is_lost := np.isnan(shares).any(-1)).any():
            raise DomainError(f"No component can give the observation {culprit(x, is_lost)}.")
        return shares

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        def at_nodes(p: Self, tangent: Self) -> Array:
            rule = rule_for(p)
            logs, scores = jax.jvp(lambda p: log_density(p, rule.nodes), (p,), (tangent,))
            return jnp.exp((logs + rule.log_weights) / 2) * scores

        return (map_batch(at_nodes, self.batch_shape, self, tangent),)

    def _against_components(self, x: Array) -> Array:
        return jnp.expand_dims(x, -1 - len(self.event_shape))

    def _inside(self, x: Array) -> Array:
        inside = self.components.support.contains(self._against_components(x))
        return inside & jnp.ones_like(self.weights, bool)

    def _average(self, values: Array) -> Array:
        weights = self.weights.reshape(self.weights.shape + (1,) * len(self.event_shape))
        return jnp.sum(
            weights * jnp.where(weights > 0, values, finite_part(values)),
            axis=len(self.batch_shape),
        )

    def _log_density(self, x: Array) -> Array:
        x = self._against_components(x)
        is_count = self.components.support.is_discrete  # A rule has nodes between the counts.
        logs = log_density(self.components, x) if is_count else self.components.log_prob(x)
        # The weights stay factors, so that one of 0 keeps its derivative.
        top = finite_part(
            jax.lax.stop_gradient(logs + jnp.log(self.weights)).max(-1, keepdims=True)
        )
        ratios = jnp.exp(jnp.minimum(logs - top, math.log(jnp.finfo(logs.dtype).max) - 1))
        return safe_log(jnp.sum(self.weights * ratios, axis=-1)) + top[..., 0]

    def _draw(self, key: Array, shape: Shape) -> Array:
        choice, draw = jax.random.split(key)
        labels = jax.random.categorical(choice, jnp.log(self.weights), shape=shape)
        rank = len(self.batch_shape)

        def chosen(leaf: Array) -> Array:
            index = labels.reshape(shape + (1,) * (leaf.ndim - rank))
            leaf = leaf.reshape((1,) * (len(shape) - rank) + leaf.shape)
            return jnp.take_along_axis(leaf, index, axis=len(shape)).squeeze(len(shape))

        return jax.tree.map(chosen, self.components)._draw(draw, shape)

    def _entropy(self) -> Array:
        return integrate_entropy(self)

    def _kl(self, other: Self) -> Array:
        return integrate_kl(self, other)

    def _landmarks(self) -> Landmarks:
        return join(jax.vmap(lambda p: p._landmarks())(self.components))


def _all_weights(w: Array) -> Array:
    return jnp.concatenate([1 - w.sum(-1, keepdims=True), w], axis=-1)


class MixtureFamily(Potential):
    """The mixtures of fixed univariate components: a space that is flat in the weights.

    A point holds the weights of all components but the first. The potential is the mixture's
    negative entropy, and its Bregman divergence is KL between the mixtures, in the same order.
    """

    components: Distribution
    masses: Array = eqx.field(repr=False)
    """What each component puts on each node of a quadrature rule."""
    offsets: Array = eqx.field(repr=False)
    """Each component's average of the logarithm of the rule's weights."""

    domain: ClassVar = Domain(
        "positive with a sum below 1", lambda w: (w > 0).all(-1) & (w.sum(-1) < 1), ndim=1
    )

    def __init__(self, components: Distribution):
        if len(getattr(components, "batch_shape", ())) != 1 or components.batch_shape[0] < 2:
            raise ValueError(
                "`components` must be a distribution with one batch axis, of 2 or more."
            )
        check_integrable(components)
        self.components = components
        masses, self.offsets = _tabulate(components)
        self.masses = computed(masses, "The entropy of these mixtures", components)

    def distribution(self, weights: Numbers) -> Mixture:
        """The mixture at a point."""
        return Mixture(_all_weights(self._read(weights=weights)[1][0]), self.components)

    def _mixed(self, w: Array) -> Array:
        if w.shape[-1] != len(self.masses) - 1:
            raise ValueError(
                f"A point has {len(self.masses) - 1} weights, as the first follows from the "
                f"others. Got shape {w.shape}."
            )
        return matmul(_all_weights(w), self.masses)

    def _value(self, x: Array) -> Array:
        masses, inside = self._mixed(x), self.domain.contains(x)
        value = jnp.sum(masses * jnp.log(or_one(masses)), -1) - matmul(
            _all_weights(x), self.offsets
        )
        return jnp.where(inside, value, jnp.nan)

    def _divergence(self, x: Array, y: Array) -> Array:
        p, q = self._mixed(x), self._mixed(y)
        return entropy_gap(p, q, log_ratio(q, p, directional(self._mixed, y - x)(x))).sum(-1)


@jax.jit
def _tabulate(components: Distribution) -> tuple[Array, Array]:
    count = components.batch_shape[0]
    rule = rule_for(Mixture(jnp.full(count, 1 / count), components))
    check_size(count, len(rule.nodes), "The table of densities", "Use fewer components.")
    masses = jnp.exp(jax.vmap(log_density, (0, None))(components, rule.nodes) + rule.log_weights)
    # Masses this small add nothing, and their reciprocals would overflow in derivatives.
    masses = jnp.where(masses < jnp.finfo(masses.dtype).eps ** 3, 0, masses)
    return masses, jnp.sum(masses * jnp.where(masses > 0, rule.log_weights, 0), axis=-1)
