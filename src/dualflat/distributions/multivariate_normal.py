"""The multivariate normal family, with a full covariance matrix."""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions import draws
from dualflat.distributions.base import moved
from dualflat.distributions.flat import ExponentialFamily
from dualflat.numerics.arrays import Numbers, Shape
from dualflat.numerics.domains import POSITIVE_DEFINITE, VECTOR, poison
from dualflat.numerics.linalg import einsum, epsilon, leading
from dualflat.numerics.matrices import (
    apply,
    diagonal,
    inverse,
    log_det,
    log_det_gap,
    outer,
    pack,
    symmetric,
    unpack,
    whiten_matrix,
    whiten_vector,
)
from dualflat.numerics.special import LOG_2PI


class MultivariateNormal(ExponentialFamily):
    """The multivariate normal distribution, with density ∝ exp(−½ (x − μ)ᵀ Σ⁻¹ (x − μ)) on Rᵈ.

    SciPy's equivalent is `multivariate_normal(loc, covariance)`. The statistics F are x, followed
    by the lower triangle of x xᵀ, row by row. θ is Σ⁻¹ μ, followed by the lower triangle of −Σ⁻¹
    with its diagonal halved.

    Args:
        loc: The mean μ, of shape `batch_shape + (d,)`.
        covariance: The positive definite Σ, of shape `batch_shape + (d, d)`. The batch axes of the
            two arguments broadcast.

    Examples:
        >>> p = dfl.MultivariateNormal([1.0, 2.0], [[4.0, 1.0], [1.0, 9.0]])
        >>> print(p.mean, p.variance)
        [1. 2.] [4. 9.]
    """

    loc: Array
    covariance: Array

    domains: ClassVar = {"loc": VECTOR, "covariance": POSITIVE_DEFINITE}
    support: ClassVar = VECTOR
    feasible: ClassVar = "a positive definite covariance, E[x xᵀ] − E[x] E[x]ᵀ"

    def __init__(self, loc: Numbers, covariance: Numbers):
        self.assign(loc=loc, covariance=covariance)
        if self.loc.shape[-1] != self.covariance.shape[-1]:
            raise ValueError(
                f"`loc` has {self.loc.shape[-1]} entries, but `covariance` has "
                f"{self.covariance.shape[-1]} rows."
            )

    @property
    def event_shape(self) -> Shape:
        return self.loc.shape[-1:]

    @property
    def mean(self) -> Array:
        return self.loc

    @property
    def variance(self) -> Array:
        return diagonal(self.covariance)

    @property
    def natural(self) -> Array:
        precision = inverse(self.covariance)
        return jnp.concatenate([apply(precision, self.loc), pack(-precision / 2, dual=True)], -1)

    @property
    def expectation(self) -> Array:
        return jnp.concatenate([self.loc, pack(self.covariance + outer(self.loc))], axis=-1)

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        """Return L⁻¹ dμ and L⁻¹ dΣ L⁻ᵀ / √2, for Σ = L Lᵀ. Their squares sum to the metric."""
        root = self._cholesky
        return whiten_vector(root, tangent.loc), whiten_matrix(root, tangent.covariance) / 2**0.5

    def connection(self, v: Self, w: Self) -> Array:
        """Return the mixture connection's Γᵢⱼₖ vⁱ vʲ wᵏ = v_μᵀ Σ⁻¹ w_Σ Σ⁻¹ v_μ."""
        shift = whiten_vector(self._cholesky, v.loc)
        stretch = whiten_matrix(self._cholesky, w.covariance)
        return jnp.sum(shift * apply(stretch, shift), axis=-1)

    @property
    def _cholesky(self) -> Array:
        return jnp.linalg.cholesky(self.covariance)

    def _squared_mahalanobis(self, x: Array) -> Array:
        return jnp.sum(whiten_vector(self._cholesky, x - self.loc) ** 2, axis=-1)

    def log_density(self, x: Array) -> Array:
        return (
            -(self._squared_mahalanobis(x) + log_det(self.covariance) + x.shape[-1] * LOG_2PI) / 2
        )

    def draw(self, key: Array, shape: Shape) -> Array:
        noise = draws.normal(key, shape + self.event_shape, self.dtype)
        return self.loc + apply(self._cholesky, noise)

    def shannon_entropy(self) -> Array:
        return (log_det(self.covariance) + self.loc.shape[-1] * (1 + LOG_2PI)) / 2

    def kl_to(self, other: Self) -> Array:
        """Return ½ (tr(Σ₂⁻¹Σ₁) − d − log det(Σ₂⁻¹Σ₁) + Δμᵀ Σ₂⁻¹ Δμ)."""
        return (
            log_det_gap(self.covariance, other.covariance) + other._squared_mahalanobis(self.loc)
        ) / 2

    def relative_to(self, anchor: Self) -> Self:
        """Shift the variable so that `anchor` lies at 0, where moments keep more digits."""
        return moved(self, -anchor.loc)

    @classmethod
    def sufficient_statistics(cls, x: Array) -> Array:
        return jnp.concatenate([x, pack(outer(x))], axis=-1)

    @classmethod
    def log_partition(cls, theta: Array, **_: Any) -> Array:
        linear, square = _vector_and_matrix(theta, dual=True)
        quadratic = jnp.sum(whiten_vector(jnp.linalg.cholesky(-2 * square), linear) ** 2, axis=-1)
        return (quadratic - log_det(-2 * square) + linear.shape[-1] * LOG_2PI) / 2

    @classmethod
    def at_natural(cls, theta: Array, **_: Any) -> Self:
        linear, square = _vector_and_matrix(theta, dual=True)
        covariance = inverse(-2 * square)
        return cls(apply(covariance, linear), covariance)

    @classmethod
    def at_expectation(cls, eta: Array, **_: Any) -> Self:
        mean, square = _vector_and_matrix(eta, dual=False)
        return cls.at_centre_and_spread(mean, square - outer(mean))

    def centre_and_spread(self) -> tuple[Array, Array]:
        """Return the mean and the covariance, which average better than raw moments do."""
        return self.loc, self.covariance

    @classmethod
    def centre_of(cls, x: Array) -> Array:
        return x

    @classmethod
    def scatter(cls, centres: Array, centre: Array, weights: Array) -> Array:
        """Return the weighted covariance of the `centres` about their average."""
        offsets = centres - centre
        return symmetric(einsum("n...i,n...j->...ij", leading(weights, offsets) * offsets, offsets))

    @classmethod
    def at_centre_and_spread(cls, centre: Array, spread: Any, **_: Any) -> Self:
        """Return the normal with this mean and covariance, or NaN if that is nearly singular."""
        # Rounding can make a singular matrix look definite. Its variance inflation factors show it.
        inflation = jax.lax.stop_gradient(diagonal(inverse(spread)) * diagonal(spread)).max(-1)
        return cls(centre, poison(spread, 16 * centre.shape[-1] * epsilon(spread) * inflation < 1))


def _vector_and_matrix(entries: Array, *, dual: bool) -> tuple[Array, Array]:
    """Unpack θ (if `dual`) or η into its vector and its symmetric matrix."""
    count = entries.shape[-1]
    size = (math.isqrt(8 * count + 9) - 3) // 2
    if size == 0 or size * (size + 3) != 2 * count:
        raise ValueError(f"A normal in d dimensions has d (d + 3) / 2 coordinates, got {count}.")
    return entries[..., :size], unpack(entries[..., size:], dual=dual)
