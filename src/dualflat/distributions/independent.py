"""The product of a batch of univariate distributions, as one distribution of vectors."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from dualflat.distributions.base import Distribution
from dualflat.distributions.kullback_leibler import kl
from dualflat.distributions.multivariate_normal import MultivariateNormal
from dualflat.distributions.normal import Normal
from dualflat.numerics.arrays import Shape
from dualflat.numerics.domains import Domain, vectors


class Independent(Distribution):
    """The distribution of a vector with independent entries, with density Πₖ pₖ(xₖ).

    Log-densities, entropies and KL divergences are sums over the entries. SciPy has no equivalent.

    Args:
        entries: Univariate distributions with the batch shape `batch_shape + (K,)`. An observation
            has shape `(K,)`.

    Raises:
        ValueError: If `entries` is not a batch of univariate distributions.

    Examples:
        >>> p = dfl.Independent(dfl.Bernoulli([0.5, 0.5, 0.8]))
        >>> print(p.event_shape, f"{np.exp(p.log_prob([0, 1, 1])):.2f}")
        (3,) 0.20
    """

    entries: Distribution
    domains: ClassVar = {}

    def __init__(self, entries: Distribution):
        if not isinstance(entries, Distribution) or entries.event_shape or not entries.batch_shape:
            raise ValueError(
                f"`entries` must be a batch of univariate distributions, got {entries}."
            )
        self.entries = entries

    @property
    def has_smooth_draws(self) -> bool:  # type: ignore[override]
        return self.entries.has_smooth_draws

    @property
    def parameters(self) -> dict[str, Any]:
        return {"entries": self.entries.checked()}

    @property
    def batch_shape(self) -> Shape:
        return self.entries.batch_shape[:-1]

    @property
    def event_shape(self) -> Shape:
        return self.entries.batch_shape[-1:]

    @property
    def support(self) -> Domain:
        return vectors(self.entries.support)

    @property
    def mean(self) -> Array:
        return self.entries.mean

    @property
    def variance(self) -> Array:
        return self.entries.variance

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        """Whiten each entry by itself, since the joint Fisher metric is block diagonal."""
        return self.entries.whiten(tangent.entries)

    def connection(self, v: Self, w: Self) -> Array:
        return self.entries.connection(v.entries, w.entries).sum(-1)

    def rough(self) -> Distribution:
        """Return the product of the entries' stand-ins, whose metrics need no quadrature."""
        return eqx.tree_at(lambda p: p.entries, self, self.entries.rough())

    def as_member_of(self, family: type) -> Distribution:
        """Convert independent normals to a `MultivariateNormal`, if that is the `family`."""
        if family is not MultivariateNormal or not isinstance(self.entries, Normal):
            return self
        identity = jnp.eye(self.event_shape[0], dtype=self.dtype)
        return MultivariateNormal(self.mean, self.variance[..., None] * identity)

    @property
    def closed_support(self) -> Domain:
        return vectors(self.entries.closed_support)

    def log_density(self, x: Array) -> Array:
        return self.entries.log_density(x).sum(-1)

    def draw(self, key: Array, shape: Shape) -> Array:
        return self.entries.draw(key, shape + self.event_shape)

    def shannon_entropy(self) -> Array:
        return self.entries.shannon_entropy().sum(-1)

    def kl_to(self, other: Self) -> Array:
        return kl(self.entries, other.entries).sum(-1)
