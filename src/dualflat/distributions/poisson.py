"""The Poisson family, with formulas that keep their digits at tiny and at huge rates."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions import draws
from dualflat.distributions.flat import ExponentialFamily
from dualflat.distributions.integrals import integrate_entropy
from dualflat.numerics.arrays import Numbers, Shape
from dualflat.numerics.domains import COUNT, NONNEGATIVE
from dualflat.numerics.linalg import at_least_tiny
from dualflat.numerics.special import count_gap, entropy_gap, log_factorial_gap, log_ratio, safe_log


class Poisson(ExponentialFamily):
    """The Poisson distribution: P(k) = λᵏ exp(−λ) / k! for the counts k = 0, 1, ...

    SciPy's equivalent is `poisson(rate)`. The statistic is F(k) = k, and θ = log λ.

    Args:
        rate: The mean λ ≥ 0. Its shape is the batch shape.

    Examples:
        >>> p = dfl.Poisson(2.0)
        >>> print(f"{p.log_prob(0):.1f}", p.variance)
        -2.0 2.0
    """

    rate: Array

    domains: ClassVar = {"rate": NONNEGATIVE}
    support: ClassVar = COUNT
    dimension: ClassVar = 1
    feasible: ClassVar = "a nonnegative mean"

    def __init__(self, rate: Numbers):
        self.assign(rate=rate)

    @property
    def mean(self) -> Array:
        return self.rate

    @property
    def variance(self) -> Array:
        return self.rate

    @property
    def natural(self) -> Array:
        return jnp.log(self.rate)[..., None]

    @property
    def expectation(self) -> Array:
        return self.rate[..., None]

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        """Return dλ / √λ, since the Fisher information is 1 / λ."""
        return (tangent.rate / jnp.sqrt(at_least_tiny(self.rate)),)

    def connection(self, v: Self, w: Self) -> Array:
        """Return the mixture connection, which is 0 as the rate is an expectation parameter."""
        return jnp.zeros_like(self.rate)

    def log_density(self, x: Array) -> Array:
        """Return −(k log(k/λ) − k + λ) − (log k! − k log k + k), whose two terms stay small."""
        # A count of 0 needs no logarithm, whose higher derivatives overflow at a tiny rate.
        log_rate = safe_log(jnp.where(x == 0, 1, self.rate))
        return -count_gap(x, self.rate, log_rate) - log_factorial_gap(x)

    def draw(self, key: Array, shape: Shape) -> Array:
        return draws.poisson(key, self.rate, shape)

    def shannon_entropy(self) -> Array:
        return integrate_entropy(self)

    def kl_to(self, other: Self) -> Array:
        """Return λ log(λ/μ) − λ + μ, where μ is the other's rate."""
        return entropy_gap(self.rate, other.rate, log_ratio(other.rate, self.rate))

    def log_base_measure(self, x: Array) -> Array:
        return -jax.lax.lgamma(x + 1)

    @classmethod
    def log_partition(cls, theta: Array, **_: Any) -> Array:
        return jnp.exp(theta[..., 0])

    @classmethod
    def at_natural(cls, theta: Array, **_: Any) -> Self:
        return cls(jnp.exp(theta[..., 0]))

    @classmethod
    def at_expectation(cls, eta: Array, **_: Any) -> Self:
        return cls(eta[..., 0])
