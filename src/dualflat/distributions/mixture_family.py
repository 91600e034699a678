"""The mixture family of fixed components, which is dually flat in the weights (Amari, 2016)."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions.base import Distribution, computed
from dualflat.distributions.flat import with_first
from dualflat.distributions.integrals import check_integrable, node_masses, rule_for
from dualflat.distributions.mixture import Mixture
from dualflat.execution.policy import lazy_jit
from dualflat.numerics.arrays import Numbers
from dualflat.numerics.derivatives import directional
from dualflat.numerics.domains import Domain
from dualflat.numerics.errors import check_size
from dualflat.numerics.linalg import matmul, or_one
from dualflat.numerics.special import entropy_gap, log_ratio
from dualflat.potentials import Potential


def _all_weights(w: Array) -> Array:
    """Prepend the first component's weight, which is 1 minus the sum of the others."""
    return with_first(1 - w.sum(-1), w)


class MixtureFamily(Potential):
    """The mixtures of K fixed univariate components, as a `Potential` of their weights.

    A point holds the K − 1 weights of all components but the first. The potential is the mixture's
    negative entropy, and its Bregman divergence is KL between the mixtures, in the same order.

    Args:
        components: Univariate distributions with the batch shape `(K,)`, for K ≥ 2.

    Raises:
        ValueError: If `components` has another batch shape.
        TypeError: If the components are not univariate.
        ConvergenceError: If the quadrature misses some of their mass.

    Examples:
        >>> space = dfl.MixtureFamily(dfl.Bernoulli([0.25, 0.75]))
        >>> print(f"{space([0.5]):.4f}")  # The even mixture is a fair coin, with the entropy log 2.
        -0.6931
    """

    components: Distribution
    masses: Array = eqx.field(repr=False)
    """The probability that each component gives each node of a quadrature rule: (K, nodes)."""
    offsets: Array = eqx.field(repr=False)
    """Each component's mean log-weight of the rule, which turns log-masses into log-densities."""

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
        """Return the `Mixture` whose last K − 1 weights are `weights`."""
        return Mixture(_all_weights(self._read(weights=weights)[1][0]), self.components)

    def _mixed(self, w: Array) -> Array:
        """Return the probability that the mixture at `w` gives each node."""
        if w.shape[-1] != len(self.masses) - 1:
            raise ValueError(
                f"A point has {len(self.masses) - 1} weights, as the first follows from the "
                f"others. Got shape {w.shape}."
            )
        return matmul(_all_weights(w), self.masses)

    def _value(self, x: Array) -> Array:
        """Return the negative entropy of the mixture with the weights `x`."""
        masses, inside = self._mixed(x), self.domain.contains(x)
        offset = matmul(_all_weights(x), self.offsets)
        value = jnp.sum(masses * jnp.log(or_one(masses)), -1) - offset
        return jnp.where(inside, value, jnp.nan)

    def _divergence(self, x: Array, y: Array) -> Array:
        """Return KL between the mixtures with the weights `x` and `y`."""
        p, q = self._mixed(x), self._mixed(y)
        return entropy_gap(p, q, log_ratio(q, p, directional(self._mixed, y - x)(x))).sum(-1)


@lazy_jit
def _tabulate(components: Distribution) -> tuple[Array, Array]:
    """Return the `masses` and the `offsets` of the components, on one rule that covers them all."""
    count = components.batch_shape[0]
    rule = rule_for(Mixture(jnp.full(count, 1 / count), components))
    check_size(count, len(rule.nodes), "The table of densities", "Use fewer components.")
    masses = jax.vmap(node_masses, (0, None))(components, rule)
    # Masses this small add nothing, and their reciprocals would overflow in derivatives.
    masses = jnp.where(masses < jnp.finfo(masses.dtype).eps ** 3, 0, masses)
    return masses, jnp.sum(masses * jnp.where(masses > 0, rule.log_weights, 0), axis=-1)
