"""The gamma, inverse gamma and exponential families.

To keep their digits at large shapes, the formulas use special functions with the leading terms
removed: `log_gamma_gap` is log Γ(x) − x log x + x, and `digamma_gap` is ψ(x) − log x.
"""

from abc import abstractmethod
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from dualflat.distributions import draws
from dualflat.distributions.flat import ExponentialFamily, coordinates, split
from dualflat.numerics.arrays import Numbers, Shape, average
from dualflat.numerics.domains import NONNEGATIVE, POSITIVE
from dualflat.numerics.newton import InverseTable, invert_power_law
from dualflat.numerics.quadrature import Landmarks
from dualflat.numerics.special import (
    burg,
    digamma_gap,
    gamma_deviance,
    gamma_log_density,
    log_gamma_gap,
    log_gamma_gap_bregman,
    log_gap,
    log_quotient,
    tetragamma_gap,
    trigamma_gap,
)
from dualflat.numerics.tails import log_gamma_density

_GUESS_SHAPE = InverseTable(lambda shape: np.log(shape) - scipy.special.digamma(shape))
"""A table that roughly solves log a − ψ(a) = spread for the shape a, to start Newton's method."""


class GammaShaped(ExponentialFamily):
    """The base of the families in which z = x or z = 1/x has a gamma distribution.

    The sufficient statistics are (log z, z), and the natural parameters θ = (concentration, −rate).
    """

    concentration: Array

    support: ClassVar = POSITIVE
    dimension: ClassVar = 2
    power: ClassVar[int]
    """The exponent in z = x^power, which is 1 or −1."""

    @property
    @abstractmethod
    def gamma_rate(self) -> Array:
        """The rate of the gamma distribution of z."""

    @property
    def natural(self) -> Array:
        return coordinates(self.concentration, -self.gamma_rate)

    @property
    def expectation(self) -> Array:
        mean, spread = self.centre_and_spread()
        return coordinates(jnp.log(mean) - spread, mean)

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        """Return the Fisher lengths of the changes of mean and shape, which are orthogonal."""
        shape = self.concentration
        return (
            jnp.sqrt(shape) * self._change_of_log_mean(tangent),
            jnp.sqrt(trigamma_gap(shape)) * tangent.concentration,
        )

    def connection(self, v: Self, w: Self) -> Array:
        """Return the mixture connection's Γᵢⱼₖ vⁱ vʲ wᵏ, in terms of the shape and the log-mean."""
        shape = self.concentration
        mean_v, mean_w = self._change_of_log_mean(v), self._change_of_log_mean(w)
        along_shape = tetragamma_gap(shape) * v.concentration**2 - mean_v**2
        along_rate = 2 * shape * v.gamma_rate / self.gamma_rate * mean_v * mean_w
        return along_shape * w.concentration - along_rate

    def _change_of_log_mean(self, tangent: Self) -> Array:
        return tangent.concentration / self.concentration - tangent.gamma_rate / self.gamma_rate

    def log_density_on_line(self, u: Array) -> Array:
        shape = self.concentration
        return log_gamma_density(shape, self.power * u - jnp.log(shape / self.gamma_rate))

    def landmarks(self) -> Landmarks:
        """Locate the mass of log x. For a small shape it is wide, with a steep drop on one side."""
        shape = self.concentration
        centres = self.power * jnp.log(jnp.stack([shape, shape + 1]) / self.gamma_rate)
        return Landmarks(centres, jnp.stack([jnp.sqrt(shape + 1) / shape, (shape + 4) ** -0.5]))

    def _entropy_of_logarithm(self) -> Array:
        """Return the entropy of log z, which depends only on the shape."""
        shape = self.concentration
        return log_gamma_gap(shape) - shape * digamma_gap(shape)

    def kl_to(self, other: Self) -> Array:
        """Return KL as one term in the ratio of the means, and one in the two shapes."""
        a, b, c, d = self.concentration, self.gamma_rate, other.concentration, other.gamma_rate
        ratio = (a / c) * (d / b)  # The ratio of the means.
        ratio_minus_one = jnp.where(d < 2 * b, (a - c) / c * (d / b) + (d - b) / b, ratio - 1)
        of_means = c * log_gap(ratio_minus_one, log_quotient(a / c, b / d))
        return jnp.where(ratio < jnp.inf, of_means, a * (d / b)) + log_gamma_gap_bregman(c, a)

    @classmethod
    def sufficient_statistics(cls, x: Array) -> Array:
        return coordinates(jnp.log(cls.centre_of(x)), cls.centre_of(x))

    def log_base_measure(self, x: Array) -> Array:
        return -jnp.log(x)

    @classmethod
    def log_partition(cls, theta: Array, **_: Any) -> Array:
        return jax.lax.lgamma(theta[..., 0]) - theta[..., 0] * jnp.log(-theta[..., 1])

    @classmethod
    def at_natural(cls, theta: Array, **_: Any) -> Self:
        return cls(*split(theta * jnp.array([1, -1], theta.dtype)))

    @classmethod
    def at_expectation(cls, eta: Array, **_: Any) -> Self:
        return cls.at_centre_and_spread(eta[..., 1], jnp.log(eta[..., 1]) - eta[..., 0])

    def centre_and_spread(self) -> tuple[Array, Array]:
        """Return E[z], and the spread log E[z] − E[log z], which determines the shape."""
        return self.concentration / self.gamma_rate, -digamma_gap(self.concentration)

    @classmethod
    def scatter(cls, centres: Array, centre: Array, weights: Array) -> Array:
        """Return log(mean of the centres) − mean of their logarithms, without cancellation."""
        return average(burg(centres, centre), weights)

    @classmethod
    def at_centre_and_spread(cls, centre: Array, spread: Any, **_: Any) -> Self:
        """Solve log a − ψ(a) = `spread` for the shape a, and give z the mean `centre`."""
        shape = invert_power_law(lambda shape: -digamma_gap(shape), spread, _GUESS_SHAPE(spread))
        return cls.at_natural(coordinates(shape, -shape / centre))


class Gamma(GammaShaped):
    """The gamma distribution, with density bᵃ x^(a − 1) exp(−b x) / Γ(a) on x > 0.

    SciPy's equivalent is `gamma(concentration, scale=1 / rate)`. The arguments broadcast to the
    batch shape.

    Args:
        concentration: The shape a > 0.
        rate: The rate, or inverse scale, b > 0. The mean is a / b.

    Examples:
        >>> p = dfl.Gamma(2.0, 4.0)
        >>> print(p.mean, p.variance)
        0.5 0.125
    """

    rate: Array

    domains: ClassVar = {"concentration": POSITIVE, "rate": POSITIVE}
    closed_support: ClassVar = NONNEGATIVE
    power: ClassVar = 1
    feasible: ClassVar = "E[log x] < log E[x]"

    def __init__(self, concentration: Numbers, rate: Numbers):
        self.assign(concentration=concentration, rate=rate)

    @property
    def mean(self) -> Array:
        return self.concentration / self.rate

    @property
    def variance(self) -> Array:
        return self.mean / self.rate

    @property
    def gamma_rate(self) -> Array:
        return self.rate

    def log_density(self, x: Array) -> Array:
        return gamma_log_density(self.concentration, self.rate, x)

    def draw(self, key: Array, shape: Shape) -> Array:
        return draws.times_exp(self.mean, draws.log_unit_gamma(key, self.concentration, shape))

    def shannon_entropy(self) -> Array:
        return self._entropy_of_logarithm() + self.expectation[..., 0]

    @classmethod
    def centre_of(cls, x: Array) -> Array:
        """Return the gamma variable z, which is x."""
        return x


class InverseGamma(GammaShaped):
    """The inverse gamma distribution, with density bᵃ x^(−a − 1) exp(−b / x) / Γ(a) on x > 0.

    SciPy's equivalent is `invgamma(concentration, scale=scale)`. The arguments broadcast to the
    batch shape.

    Args:
        concentration: The shape a > 0. The mean is finite for a > 1, and the variance for a > 2.
        scale: The scale b > 0.

    Examples:
        >>> p = dfl.InverseGamma(3.0, 4.0)
        >>> print(p.mean, p.variance)
        2.0 4.0
    """

    scale: Array

    domains: ClassVar = {"concentration": POSITIVE, "scale": POSITIVE}
    power: ClassVar = -1
    feasible: ClassVar = "E[log(1/x)] < log E[1/x]"

    def __init__(self, concentration: Numbers, scale: Numbers):
        self.assign(concentration=concentration, scale=scale)

    @property
    def mean(self) -> Array:
        return self.scale / jnp.maximum(self.concentration - 1, 0)

    @property
    def variance(self) -> Array:
        return self.mean**2 / jnp.maximum(self.concentration - 2, 0)

    @property
    def gamma_rate(self) -> Array:
        return self.scale

    def log_density(self, x: Array) -> Array:
        shape = self.concentration
        return -gamma_deviance(shape, self.scale, 1 / x) - jnp.log(x) - log_gamma_gap(shape)

    def draw(self, key: Array, shape: Shape) -> Array:
        logs = draws.log_unit_gamma(key, self.concentration, shape)
        return draws.times_exp(self.scale / self.concentration, -logs)

    def shannon_entropy(self) -> Array:
        return self._entropy_of_logarithm() - self.expectation[..., 0]

    @classmethod
    def centre_of(cls, x: Array) -> Array:
        """Return the gamma variable z, which is 1/x."""
        return 1 / x


class Exponential(ExponentialFamily):
    """The exponential distribution, with density λ exp(−λ x) on x ≥ 0.

    SciPy's equivalent is `expon(scale=1 / rate)`. The statistic is F(x) = x, and θ = −λ.

    Args:
        rate: The rate λ > 0. Its shape is the batch shape.

    Examples:
        >>> p = dfl.Exponential(2.0)
        >>> print(p.mean, p.log_sf(3.0))
        0.5 -6.0
    """

    rate: Array

    domains: ClassVar = {"rate": POSITIVE}
    support: ClassVar = NONNEGATIVE
    dimension: ClassVar = 1
    feasible: ClassVar = "a positive mean"

    def __init__(self, rate: Numbers):
        self.assign(rate=rate)

    @property
    def mean(self) -> Array:
        return 1 / self.rate

    @property
    def variance(self) -> Array:
        return self.mean**2

    @property
    def natural(self) -> Array:
        return -self.rate[..., None]

    @property
    def expectation(self) -> Array:
        return self.mean[..., None]

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        """Return dλ / λ, since the Fisher information is 1 / λ²."""
        return (tangent.rate / self.rate,)

    def log_density(self, x: Array) -> Array:
        return jnp.log(self.rate) - self.rate * x

    def draw(self, key: Array, shape: Shape) -> Array:
        return draws.exponential(key, shape, self.dtype) / self.rate

    def shannon_entropy(self) -> Array:
        return 1 - jnp.log(self.rate)

    def kl_to(self, other: Self) -> Array:
        """Return r − 1 − log r, where r is the other's rate over this one's."""
        return burg(other.rate, self.rate)

    def landmarks(self) -> Landmarks:
        return Landmarks(-jnp.log(self.rate), jnp.full_like(self.rate, 0.5))

    @classmethod
    def log_partition(cls, theta: Array, **_: Any) -> Array:
        return -jnp.log(-theta[..., 0])

    @classmethod
    def at_natural(cls, theta: Array, **_: Any) -> Self:
        return cls(-theta[..., 0])

    @classmethod
    def at_expectation(cls, eta: Array, **_: Any) -> Self:
        return cls(1 / eta[..., 0])
