"""The normal and log-normal families, which share their geometry."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from dualflat.distributions import draws
from dualflat.distributions.base import moved
from dualflat.distributions.flat import ExponentialFamily, coordinates, split
from dualflat.numerics.arrays import Numbers, Shape, average
from dualflat.numerics.domains import POSITIVE, REAL
from dualflat.numerics.linalg import at_least_tiny
from dualflat.numerics.quadrature import Landmarks
from dualflat.numerics.special import LOG_2PI, log_gap


class NormalShaped(ExponentialFamily):
    """The base of the families in which z = x or z = log x is normal.

    `centre_of` maps x to z. The statistics are F = (z, z²), and θ = (loc, −½) / scale².
    """

    loc: Array
    scale: Array

    domains: ClassVar = {"loc": REAL, "scale": POSITIVE}
    dimension: ClassVar = 2

    def __init__(self, loc: Numbers, scale: Numbers):
        self.assign(loc=loc, scale=scale)

    @property
    def natural(self) -> Array:
        return coordinates(self.loc / self.scale**2, -0.5 / self.scale**2)

    @property
    def expectation(self) -> Array:
        return coordinates(self.loc, self.loc**2 + self.scale**2)

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        """Scale a tangent by the root of the Fisher information, which is diag(1, 2) / scale²."""
        return tangent.loc / self.scale, 2**0.5 * tangent.scale / self.scale

    def connection(self, v: Self, w: Self) -> Array:
        """Return Γᵢⱼₖ vⁱ vʲ wᵏ for the mixture connection, whose geodesics are straight in E[F]."""
        return 2 * ((v.loc / self.scale) ** 2 + (v.scale / self.scale) ** 2) * w.scale / self.scale

    def log_density(self, x: Array) -> Array:
        return self.log_base_measure(x) + self.log_density_on_line(self.centre_of(x))

    def draw(self, key: Array, shape: Shape) -> Array:
        return self.loc + self.scale * draws.normal(key, shape, self.dtype)

    def shannon_entropy(self) -> Array:
        return (1 + LOG_2PI) / 2 + jnp.log(self.scale)

    def kl_to(self, other: Self) -> Array:
        """Return (r² − 1) / 2 − log r + (Δ loc / scale₂)² / 2, for the ratio r of the scales."""
        growth, ratio = (self.scale - other.scale) / other.scale, self.scale / other.scale
        shift = (self.loc - other.loc) / other.scale
        return log_gap(growth, jnp.log(ratio)) + (growth**2 + shift**2) / 2

    def relative_to(self, anchor: Self) -> Self:
        """Shift z so that `anchor` lies at 0, where moments and quadratures keep more digits."""
        return moved(self, -anchor.loc)

    def log_density_on_line(self, u: Array) -> Array:
        """Return the log-density of z at `u`."""
        return -(((u - self.loc) / self.scale) ** 2 + LOG_2PI) / 2 - jnp.log(self.scale)

    def landmarks(self) -> Landmarks:
        """Return the centre and the width of the mass of z, where a quadrature puts its nodes."""
        return Landmarks(self.loc, self.scale)

    @classmethod
    def sufficient_statistics(cls, x: Array) -> Array:
        return coordinates(cls.centre_of(x), cls.centre_of(x) ** 2)

    @classmethod
    def log_partition(cls, theta: Array, **_: Any) -> Array:
        linear, square = split(theta)
        return (LOG_2PI - jnp.log(-2 * square)) / 2 - linear**2 / (4 * square)

    @classmethod
    def at_natural(cls, theta: Array, **_: Any) -> Self:
        linear, square = split(theta)
        return cls.at_centre_and_spread(-0.5 * linear / square, -0.5 / square)

    @classmethod
    def at_expectation(cls, eta: Array, **_: Any) -> Self:
        return cls.at_centre_and_spread(eta[..., 0], eta[..., 1] - eta[..., 0] ** 2)

    def centre_and_spread(self) -> tuple[Array, Array]:
        """Return the mean and variance of z, which average better than raw moments do."""
        return self.loc, self.scale**2

    @classmethod
    def scatter(cls, centres: Array, centre: Array, weights: Array) -> Array:
        return average((centres - centre) ** 2, weights)

    @classmethod
    def at_centre_and_spread(cls, centre: Array, spread: Any, **_: Any) -> Self:
        return cls(centre, jnp.sqrt(spread))


class Normal(NormalShaped):
    """The normal distribution, with density exp(−(x − μ)² / 2σ²) / (σ √(2π)).

    SciPy's equivalent is `norm(loc, scale)`. The arguments broadcast to the batch shape.

    Args:
        loc: The mean μ, which is any finite number.
        scale: The standard deviation σ > 0.

    Examples:
        >>> p = dfl.Normal(1.0, 2.0)
        >>> print(p.variance, f"{p.quantile(0.975):.2f}")  # 1 + 1.96 × 2
        4.0 4.92
    """

    support: ClassVar = REAL
    feasible: ClassVar = "a positive variance, E[x²] > E[x]²"

    @property
    def mean(self) -> Array:
        return self.loc

    @property
    def variance(self) -> Array:
        return self.scale**2

    def centred_on(self, anchor: Self) -> tuple[Self, Array]:
        return self.relative_to(anchor), anchor.loc

    @classmethod
    def centre_of(cls, x: Array) -> Array:
        return x


class LogNormal(NormalShaped):
    """The log-normal distribution, with density exp(−(log x − μ)² / 2σ²) / (x σ √(2π)) on x > 0.

    SciPy's equivalent is `lognorm(scale, scale=exp(loc))`. The arguments broadcast to the batch
    shape.

    Args:
        loc: The mean μ of log x, which is any finite number.
        scale: The standard deviation σ > 0 of log x.

    Examples:
        >>> p = dfl.LogNormal(0.0, 1.0)
        >>> print(f"{p.quantile(0.5):.4f} {p.mean:.4f}")  # The median 1, and the mean √e
        1.0000 1.6487
    """

    support: ClassVar = POSITIVE
    feasible: ClassVar = "a positive variance, E[log² x] > E[log x]²"

    @property
    def mean(self) -> Array:
        return jnp.exp(self.loc + self.scale**2 / 2)

    @property
    def variance(self) -> Array:
        return self.mean**2 * jnp.expm1(self.scale**2)

    def draw(self, key: Array, shape: Shape) -> Array:
        return at_least_tiny(jnp.exp(super().draw(key, shape)))

    def shannon_entropy(self) -> Array:
        return super().shannon_entropy() + self.loc

    def log_base_measure(self, x: Array) -> Array:
        return -jnp.log(x)

    @classmethod
    def centre_of(cls, x: Array) -> Array:
        return jnp.log(x)
