"""Symmetric location-scale families that are not exponential: Cauchy, logistic and Student's t."""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions import draws
from dualflat.distributions.base import Distribution, moved
from dualflat.distributions.integrals import integrate_kl_within_family
from dualflat.numerics.arrays import Numbers, Shape, average, weighted_median
from dualflat.numerics.domains import POSITIVE, REAL, Domain
from dualflat.numerics.linalg import epsilon
from dualflat.numerics.quadrature import Landmarks
from dualflat.numerics.special import LOG_2PI, digamma_gap, log_gap, scaled_squares, stirling


class LocationScale(Distribution):
    """The base of the families x = `loc` + `scale` z, where z is symmetric about 0.

    A subclass's `whiten` multiplies a tangent by a square root of its Fisher information.
    """

    loc: Array
    scale: Array

    domains: ClassVar[dict[str, Domain]] = {"loc": REAL, "scale": POSITIVE}
    support: ClassVar = REAL

    def __init__(self, loc: Numbers, scale: Numbers):
        self.assign(loc=loc, scale=scale)

    def kl_to(self, other: Self) -> Array:
        return integrate_kl_within_family(self, other)

    def relative_to(self, anchor: Self) -> Self:
        """Shift the variable so that `anchor` lies at 0, where a quadrature keeps more digits."""
        return moved(self, -anchor.loc)

    def centred_on(self, anchor: Self) -> tuple[Self, Array]:
        return self.relative_to(anchor), anchor.loc

    def log_density_on_line(self, u: Array) -> Array:
        return self.log_density(u)

    def landmarks(self) -> Landmarks:
        """Return the centre and the width of the mass, where a quadrature puts its nodes."""
        return Landmarks(self.loc, self.scale)

    @classmethod
    def estimate(cls, x: Array, weights: Array, **_: Any) -> Self:
        """Return a robust start for a fit: the median, and the median absolute deviation."""
        return cls(*_median_and_deviation(x, weights))


def _median_and_deviation(x: Array, weights: Array) -> tuple[Array, Array]:
    """Return the weighted median, and the median absolute deviation (the mean one if that is 0)."""
    median = weighted_median(x, weights)
    distances = jnp.abs(x - median)
    deviation = weighted_median(distances, weights)
    return median, jnp.where(deviation > 0, deviation, average(distances, weights))


def _log1p_square(*z: Array) -> Array:
    """Return log(1 + Σ z²), without overflow for a huge z."""
    size, square = scaled_squares(*z)
    return 2 * jnp.log(size) + jnp.log1p(square + (size**-2 - 1))


class Cauchy(LocationScale):
    """The Cauchy distribution, with density 1 / (π scale (1 + z²)) for z = (x − loc) / scale.

    SciPy's equivalent is `cauchy(loc, scale)`. The arguments broadcast to the batch shape. The
    mean and the variance do not exist, and are NaN.

    Args:
        loc: The median, which is any finite number.
        scale: Half the interquartile range, which is positive.

    Examples:
        >>> p = dfl.Cauchy(1.0, 2.0)
        >>> print(p.cdf([-1.0, 1.0, 3.0]))
        [0.25 0.5  0.75]
    """

    @property
    def mean(self) -> Array:
        return jnp.full_like(self.loc, jnp.nan)

    @property
    def variance(self) -> Array:
        return self.mean

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        return tangent.loc / self.scale / 2**0.5, tangent.scale / self.scale / 2**0.5

    def log_density(self, x: Array) -> Array:
        return -_log1p_square((x - self.loc) / self.scale) - jnp.log(math.pi * self.scale)

    def draw(self, key: Array, shape: Shape) -> Array:
        return self.loc + self.scale * draws.cauchy(key, shape, self.dtype)

    def shannon_entropy(self) -> Array:
        return jnp.log(4 * math.pi * self.scale)

    def kl_to(self, other: Self) -> Array:
        """Return log(1 + ((Δ loc)² + (Δ scale)²) / (4 scale₁ scale₂))."""
        unit = 2 * jnp.sqrt(self.scale) * jnp.sqrt(other.scale)
        return _log1p_square((self.loc - other.loc) / unit, (self.scale - other.scale) / unit)


class Logistic(LocationScale):
    """The logistic distribution, with P(X ≤ x) = σ(z) and density σ(z) σ(−z) / scale.

    Here σ is the sigmoid, and z = (x − loc) / scale. SciPy's equivalent is `logistic(loc, scale)`.
    The arguments broadcast to the batch shape.

    Args:
        loc: The mean, which is any finite number.
        scale: The positive scale. The standard deviation is π scale / √3.

    Examples:
        >>> p = dfl.Logistic(0.0, 1.0)
        >>> print(p.cdf([0.0, np.log(3)]))
        [0.5  0.75]
    """

    @property
    def mean(self) -> Array:
        return self.loc

    @property
    def variance(self) -> Array:
        return (math.pi * self.scale) ** 2 / 3

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        stretch = (math.pi**2 + 3) ** 0.5 / 3
        return tangent.loc / self.scale / 3**0.5, stretch * tangent.scale / self.scale

    def log_density(self, x: Array) -> Array:
        z = (x - self.loc) / self.scale
        return jax.nn.log_sigmoid(z) + jax.nn.log_sigmoid(-z) - jnp.log(self.scale)

    def draw(self, key: Array, shape: Shape) -> Array:
        return self.loc + self.scale * draws.logistic(key, shape, self.dtype)

    def shannon_entropy(self) -> Array:
        return jnp.log(self.scale) + 2


class StudentT(LocationScale):
    """Student's t distribution, with density ∝ (1 + z²/ν)^(−(ν + 1)/2) for z = (x − loc) / scale.

    SciPy's equivalent is `t(df, loc, scale)`. The arguments broadcast to the batch shape.

    Args:
        df: The degrees of freedom ν > 0. The mean exists for ν > 1, and the variance is finite for
            ν > 2.
        loc: The centre, which is any finite number.
        scale: The positive scale. The variance is scale² ν / (ν − 2).

    Examples:
        >>> p = dfl.StudentT(4.0, 1.0, 2.0)
        >>> print(p.mean, p.variance)
        1.0 8.0
    """

    df: Array

    domains: ClassVar = {"df": POSITIVE, **LocationScale.domains}

    def __init__(self, df: Numbers, loc: Numbers, scale: Numbers):
        self.assign(df=df, loc=loc, scale=scale)

    @property
    def mean(self) -> Array:
        return jnp.where(self.df > 1, self.loc, jnp.nan)

    @property
    def variance(self) -> Array:
        heavy = jnp.where(self.df > 1, jnp.inf, jnp.nan)
        return jnp.where(self.df > 2, self.scale**2 * self.df / (self.df - 2), heavy)

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        df = self.df
        # The information on df, less the part that it shares with the scale (a Schur complement).
        # It holds a difference of trigamma terms, which a derivative replaces for a large df.
        # `stirling(x, k)` is the k-th derivative of the remainder of Stirling's formula for log Γ.
        trigamma_difference = jnp.where(
            df < epsilon(df) ** (-1 / 3),
            stirling(df / 2, 2) - stirling(df / 2 + 0.5, 2),
            -stirling(df / 2 + 0.25, 3) / 2,
        )
        information_on_df = trigamma_difference / 4 + (1 / df / (df + 1)) ** 2 / 2
        widening = tangent.scale / self.scale - tangent.df / df / (df + 1)
        return (
            jnp.sqrt((df + 1) / (df + 3)) * tangent.loc / self.scale,
            jnp.sqrt(2 * df / (df + 3)) * widening,
            jnp.sqrt(information_on_df) * tangent.df,
        )

    def log_density(self, x: Array) -> Array:
        """Return the log-density, with Stirling's remainder in place of log Γ, for a large df."""
        half = self.df / 2
        gap = log_gap(1 / self.df, jnp.log1p(1 / self.df))  # log_gap is u − log(1 + u).
        constant = stirling(half + 0.5) - stirling(half) - half * gap - LOG_2PI / 2
        z = (x - self.loc) / self.scale
        log1p = _log1p_square(z / jnp.sqrt(self.df))
        is_tail = z**2 > self.df
        # Near the normal limit, the second form keeps the derivative in df accurate.
        z2 = jnp.where(is_tail, 0, z) ** 2
        central = z2 / 2 - half * log_gap(z2 / self.df, log1p)
        minus_log_kernel = jnp.where(is_tail, half * log1p, central) + log1p / 2
        return constant - minus_log_kernel - jnp.log(self.scale)

    def draw(self, key: Array, shape: Shape) -> Array:
        """Draw a normal variate, divided by the root of a gamma variate with mean 1."""
        numerator, denominator = jax.random.split(key)
        spread = draws.times_exp(
            self.scale, -draws.log_unit_gamma(denominator, self.df / 2, shape) / 2
        )
        return self.loc + spread * draws.normal(numerator, shape, self.dtype)

    def shannon_entropy(self) -> Array:
        half = self.df / 2
        rise = jnp.log1p(1 / self.df) + digamma_gap(half + 0.5) - digamma_gap(half)
        return (half + 0.5) * rise - self.log_density(self.loc)

    @classmethod
    def estimate(cls, x: Array, weights: Array, **_: Any) -> Self:
        """Return a robust start for a fit, with moderately heavy tails."""
        return cls(4, *_median_and_deviation(x, weights))
