"""The von Mises family of angles.

Its formulas use the modified Bessel functions I₀ and I₁. `log_bessel(k, c)` is log I₀(k) − c k,
and c = 1 keeps it small for a large concentration k.
"""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import scipy
from jax import Array

from dualflat.distributions import draws
from dualflat.distributions.flat import ExponentialFamily, coordinates, split
from dualflat.numerics.arrays import Numbers, Shape, average
from dualflat.numerics.derivatives import slope
from dualflat.numerics.domains import ANGLE, NONNEGATIVE, REAL, poison
from dualflat.numerics.linalg import epsilon, or_one
from dualflat.numerics.newton import InverseTable, invert_power_law
from dualflat.numerics.quadrature import Landmarks, log_slope_of_onto, to_line
from dualflat.numerics.special import LOG_2PI, log_bessel, log_bessel_of_square, scalar_bregman

_GUESS_CONCENTRATION = InverseTable(
    lambda k: scipy.special.i1e(k) / (scipy.special.i0e(k) - scipy.special.i1e(k))
)
"""A table that gives a rough κ from R / (1 − R), for the mean resultant length R = I₁ / I₀."""


class VonMises(ExponentialFamily):
    """The von Mises distribution of an angle, with density exp(κ cos(x − μ)) / (2π I₀(κ)).

    SciPy's equivalent is `vonmises(concentration, loc)`. The arguments broadcast to the batch
    shape. Draws lie in [−π, π]. `mean` is the circular mean μ, and `variance` is the circular
    variance 1 − E[cos(x − μ)]. The statistics are F = (cos x, sin x), and θ = κ (cos μ, sin μ).

    Args:
        loc: The mean direction μ, in radians.
        concentration: The concentration κ ≥ 0. At 0 the distribution is uniform.

    Examples:
        >>> p = dfl.VonMises(0.0, 2.0)
        >>> print(f"{p.log_prob(0.0) - p.log_prob(np.pi):.1f}")  # 2κ
        4.0
    """

    loc: Array
    concentration: Array

    domains: ClassVar = {"loc": REAL, "concentration": NONNEGATIVE}
    support: ClassVar = ANGLE
    has_smooth_draws: ClassVar = False
    dimension: ClassVar = 2
    feasible: ClassVar = "E[cos x]² + E[sin x]² < 1"

    def __init__(self, loc: Numbers, concentration: Numbers):
        self.assign(loc=loc, concentration=concentration)

    @property
    def mean(self) -> Array:
        return self.loc

    @property
    def variance(self) -> Array:
        return _resultant_and_variance(self.concentration)[1]

    @property
    def natural(self) -> Array:
        return self.concentration[..., None] * self.sufficient_statistics(self.loc)

    @property
    def expectation(self) -> Array:
        length = _resultant_and_variance(self.concentration)[0]
        return length[..., None] * self.sufficient_statistics(self.loc)

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        """Scale a tangent by the root of the Fisher metric diag(κ R, dR/dκ), for R = I₁ / I₀."""
        k = self.concentration
        length, curvature = jax.jvp(
            lambda k: _resultant_and_variance(k)[0], (k,), (jnp.ones_like(k),)
        )
        return jnp.sqrt(k * length) * tangent.loc, jnp.sqrt(curvature) * tangent.concentration

    def log_density(self, x: Array) -> Array:
        k = self.concentration
        return -k * _versine(x - self.loc) - log_bessel(k, 1.0) - LOG_2PI

    def landmarks(self) -> Landmarks:
        """Locate the mass for a quadrature. A mode near ±π spills over to the other end."""
        width, bounds = (self.concentration + 4) ** -0.5, (-math.pi, math.pi)
        mode = jnp.clip(wrapped(self.loc), width - math.pi, math.pi - width)
        centres = to_line(bounds, jnp.stack([mode, jnp.copysign(math.pi - width, -mode)]))
        return Landmarks(
            centres, jnp.minimum(width / jnp.exp(log_slope_of_onto(bounds, centres)), 0.5)
        )

    def draw(self, key: Array, shape: Shape) -> Array:
        """Draw by Best and Fisher's (1979) rejection method, in a form that does not cancel."""
        k = self.concentration
        root = jnp.hypot(2 * k, 1)

        def propose(key: Array) -> tuple[Array, Array]:
            proposal, test = jax.random.split(key)
            angle = 2 * jnp.arctan(draws.cauchy(proposal, shape, k.dtype) / jnp.sqrt(2 * k + root))
            c = (root + 1) / (root + 1 + 2 * k) + k * _versine(angle)
            return angle, draws.exponential(test, shape, k.dtype) < c - 1 - jnp.log(c)

        return wrapped(self.loc + draws.by_rejection(propose, key, jnp.zeros(shape, k.dtype)))

    def shannon_entropy(self) -> Array:
        return LOG_2PI + log_bessel(self.concentration, 1.0) + self.concentration * self.variance

    def kl_to(self, other: Self) -> Array:
        """Return the Bregman divergence of log I₀ in κ, plus a term in the means' angle."""
        k, h = self.concentration, other.concentration
        linear_term = (k > 1).astype(k.dtype)  # A linear term changes nothing but the rounding.
        of_angle = _resultant_and_variance(k)[0] * h * _versine(self.loc - other.loc)
        return scalar_bregman(lambda x: log_bessel(x, linear_term), h, k) + of_angle

    @classmethod
    def log_partition(cls, theta: Array, **_: Any) -> Array:
        return LOG_2PI + log_bessel_of_square(jnp.sum(theta**2, axis=-1))

    @classmethod
    def at_natural(cls, theta: Array, **_: Any) -> Self:
        cosine, sine = split(theta)
        return cls(jnp.arctan2(sine, cosine), jnp.hypot(cosine, sine))

    @classmethod
    def at_expectation(cls, eta: Array, **_: Any) -> Self:
        return cls.at_centre_and_spread(eta, 1 - jnp.hypot(*split(eta)))

    def centre_and_spread(self) -> tuple[Array, Array]:
        """Return η = E[(cos x, sin x)], and the variance 1 − |η|, which η loses for a large κ."""
        return self.expectation, self.variance

    @classmethod
    def sufficient_statistics(cls, x: Array) -> Array:
        return coordinates(jnp.cos(x), jnp.sin(x))

    @classmethod
    def scatter(cls, centres: Array, centre: Array, weights: Array) -> Array:
        """Return the circular variance of the `centres` about their mean direction."""
        (cosines, sines), (cosine, sine) = split(centres), split(centre)
        turns = jnp.arctan2(sines, cosines) - jnp.arctan2(sine, cosine)
        return average(jnp.hypot(cosines, sines) * _versine(turns), weights)

    @classmethod
    def at_centre_and_spread(cls, centre: Array, spread: Any, **_: Any) -> Self:
        """Solve for the concentration whose mean resultant length is that of `centre`."""
        cosine, sine = split(centre)
        length = jnp.hypot(cosine, sine)
        odds = or_one(length) / poison(spread, spread > (8 * epsilon(length)) ** 2)
        k = invert_power_law(
            lambda k: jnp.divide(*_resultant_and_variance(k)), odds, _GUESS_CONCENTRATION(odds)
        )
        return cls(jnp.arctan2(sine, cosine), jnp.where(length == 0, 0, k))


def wrapped(angle: Array) -> Array:
    """Return the same angle, written between −π and π."""
    return angle - 2 * math.pi * jnp.round(angle / (2 * math.pi))


def _versine(angle: Array) -> Array:
    """Return 1 − cos(angle), accurately for a small angle."""
    return 2 * jnp.sin(angle / 2) ** 2


def _resultant_and_variance(k: Array) -> tuple[Array, Array]:
    """Return the mean resultant length R = I₁(k) / I₀(k), and the circular variance 1 − R."""
    linear_term = (k > 1).astype(k.dtype)
    remainder = slope(lambda k: log_bessel(k, linear_term))(k)
    return remainder + linear_term, (1 - linear_term) - remainder
