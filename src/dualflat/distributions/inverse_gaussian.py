"""The inverse Gaussian (Wald) family."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions import draws
from dualflat.distributions.flat import ExponentialFamily, coordinates, split
from dualflat.numerics.arrays import Numbers, Shape, average
from dualflat.numerics.domains import POSITIVE
from dualflat.numerics.linalg import at_least_tiny
from dualflat.numerics.quadrature import Landmarks
from dualflat.numerics.special import LOG_2PI, burg, scaled_exponential_integral


def _deviance(x: Array, mean: Array) -> Array:
    """Return the unit deviance (x − mean)² / (mean² x), in a form that does not overflow."""
    excess = (x - mean) / mean
    return excess * (excess / x)


class InverseGaussian(ExponentialFamily):
    """The inverse Gaussian distribution, with density √(λ / 2πx³) exp(−λ (x − μ)² / 2μ²x), x > 0.

    SciPy's equivalent is `invgauss(mean / concentration, scale=concentration)`. The arguments
    broadcast to the batch shape. The statistics are F = (x, 1/x), and θ = −½ λ (1/μ², 1).

    Args:
        mean: The mean μ > 0.
        concentration: The shape λ > 0. The variance is μ³ / λ.

    Examples:
        >>> p = dfl.InverseGaussian(2.0, 4.0)
        >>> print(p.mean, p.variance)
        2.0 2.0
    """

    _mean: Array
    concentration: Array

    domains: ClassVar = {"_mean": POSITIVE, "concentration": POSITIVE}
    support: ClassVar = POSITIVE
    has_smooth_draws: ClassVar = False
    dimension: ClassVar = 2
    feasible: ClassVar = "E[1/x] > 1/E[x] > 0"

    def __init__(self, mean: Numbers, concentration: Numbers):
        self.assign(_mean=mean, concentration=concentration)

    @property
    def mean(self) -> Array:
        return self._mean

    @property
    def variance(self) -> Array:
        return self.mean**3 / self.concentration

    @property
    def natural(self) -> Array:
        return -coordinates(self.concentration / self.mean**2, self.concentration) / 2

    @property
    def expectation(self) -> Array:
        return coordinates(self.mean, 1 / self.mean + 1 / self.concentration)

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        """Scale a tangent by the root of the Fisher information, which is diag(λ / μ³, 1 / 2λ²)."""
        return (
            tangent.mean / self.mean * jnp.sqrt(self.concentration / self.mean),
            tangent.concentration / self.concentration / 2**0.5,
        )

    def log_density(self, x: Array) -> Array:
        shape = self.concentration
        return self.log_base_measure(x) + (jnp.log(shape) - shape * _deviance(x, self.mean)) / 2

    def log_density_of_log_ratio(self, u: Array) -> Array:
        """Return the log-density of u = log(x / mean)."""
        shape = self.concentration / self.mean
        return (jnp.log(shape) - LOG_2PI - u) / 2 - 2 * shape * jnp.sinh(u / 2) ** 2

    def log_density_on_line(self, u: Array) -> Array:
        return self.log_density_of_log_ratio(u - jnp.log(self.mean))

    def landmarks(self) -> Landmarks:
        """Locate the mass of log x, which for a small concentration ends sharply on both sides."""
        shape = self.concentration / self.mean
        reach, width = jnp.log1p(1 / shape), (shape + 4) ** -0.5
        return Landmarks(jnp.log(self.mean) + jnp.stack([-reach, reach]), jnp.stack([width, width]))

    def draw(self, key: Array, shape: Shape) -> Array:
        """Draw by the method of Michael, Schucany and Haas (1976)."""
        # λ times the deviance is χ². Two x share each value, and one of them is chosen at random.
        normal_key, side_key = jax.random.split(key)
        y = draws.normal(normal_key, shape, self.dtype) ** 2 * (self.mean / self.concentration) / 2
        ratio = 1 + y + jnp.sqrt(y) * jnp.sqrt(2 + y)
        is_above = draws.bernoulli(side_key, jnp.ones_like(ratio), ratio, shape)
        x = jnp.where(is_above, self.mean * ratio, self.mean / ratio)
        return jnp.where(ratio < jnp.inf, at_least_tiny(x), jnp.inf)

    def shannon_entropy(self) -> Array:
        """Return the entropy, using E[log x] = log μ − exp(2λ/μ) E₁(2λ/μ)."""
        shape = self.concentration
        mean_log = jnp.log(self.mean) - scaled_exponential_integral(2 * shape / self.mean)
        return (1 + LOG_2PI - jnp.log(shape) + 3 * mean_log) / 2

    def kl_to(self, other: Self) -> Array:
        of_means = other.concentration * _deviance(self.mean, other.mean)
        return (burg(other.concentration, self.concentration) + of_means) / 2

    @classmethod
    def sufficient_statistics(cls, x: Array) -> Array:
        return coordinates(x, 1 / x)

    def log_base_measure(self, x: Array) -> Array:
        return -(LOG_2PI + 3 * jnp.log(x)) / 2

    @classmethod
    def log_partition(cls, theta: Array, **_: Any) -> Array:
        a, b = split(-2 * theta)
        return -jnp.sqrt(a * b) - jnp.log(b) / 2

    @classmethod
    def at_natural(cls, theta: Array, **_: Any) -> Self:
        a, b = split(-2 * theta)
        return cls(jnp.sqrt(b / a), b)

    @classmethod
    def at_expectation(cls, eta: Array, **_: Any) -> Self:
        return cls.at_centre_and_spread(eta[..., 0], eta[..., 1] - 1 / eta[..., 0])

    def centre_and_spread(self) -> tuple[Array, Array]:
        """Return E[x], and the spread E[1/x] − 1/E[x], which is 1 / λ."""
        return self.mean, 1 / self.concentration

    @classmethod
    def centre_of(cls, x: Array) -> Array:
        return x

    @classmethod
    def scatter(cls, centres: Array, centre: Array, weights: Array) -> Array:
        """Return the mean deviance of the means `centres` from their average `centre`."""
        return average(_deviance(centres, centre), weights)

    @classmethod
    def at_centre_and_spread(cls, centre: Array, spread: Any, **_: Any) -> Self:
        return cls(centre, 1 / spread)
