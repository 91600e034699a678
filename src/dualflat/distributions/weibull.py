"""The Weibull family. It is not exponential, but its metric and KL have closed forms.

They come from z = k log(x / scale), which has a standard Gumbel distribution for the shape k.
"""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions import draws
from dualflat.distributions.base import Distribution
from dualflat.numerics.arrays import Numbers, Shape, average
from dualflat.numerics.domains import NONNEGATIVE, POSITIVE
from dualflat.numerics.quadrature import Landmarks
from dualflat.numerics.special import edge_limit, exp_gap, log_ratio, scalar_bregman

_GUMBEL_DEVIATION = math.pi / 6**0.5
"""The standard deviation of the standard Gumbel distribution."""


class Weibull(Distribution):
    """The Weibull distribution, with density (k/λ) (x/λ)^(k − 1) exp(−(x/λ)ᵏ) on x > 0.

    Its survival function is exp(−(x/λ)ᵏ). SciPy's equivalent is
    `weibull_min(concentration, scale=scale)`. The arguments broadcast to the batch shape.

    Args:
        scale: The scale λ > 0.
        concentration: The shape k > 0. The hazard rises with x if k > 1, and falls if k < 1.

    Examples:
        >>> p = dfl.Weibull(2.0, 3.0)
        >>> print(f"{p.log_sf(4.0):.1f}")  # −(4/2)³
        -8.0
    """

    scale: Array
    concentration: Array

    domains: ClassVar = {"scale": POSITIVE, "concentration": POSITIVE}
    support: ClassVar = POSITIVE
    closed_support: ClassVar = NONNEGATIVE

    def __init__(self, scale: Numbers, concentration: Numbers):
        self.assign(scale=scale, concentration=concentration)

    @property
    def mean(self) -> Array:
        return self.scale * jnp.exp(jax.lax.lgamma(1 + 1 / self.concentration))

    @property
    def variance(self) -> Array:
        h = 1 / self.concentration
        return self.mean**2 * jnp.expm1(
            _log_gamma_above_tangent(2 * h) - 2 * _log_gamma_above_tangent(h)
        )

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        """Multiply a tangent by a triangular square root of the Fisher information."""
        d_log_shape = tangent.concentration / self.concentration
        d_location = self.concentration * tangent.scale / self.scale
        return d_location - (1 - jnp.euler_gamma) * d_log_shape, _GUMBEL_DEVIATION * d_log_shape

    def log_density(self, x: Array) -> Array:
        """Return the log-density. At x = 0 it is the limit: ∞, −log λ or −∞ as k <, = or > 1."""
        k, at_zero = self.concentration, x == 0
        # The placeholder for x = 0 is constant, as its second derivative could overflow.
        positive = jnp.where(at_zero, jax.lax.stop_gradient(self.scale), x)
        z = k * log_ratio(positive, self.scale)
        limit = edge_limit(k - 1, -jnp.log(self.scale) - x / self.scale, at_zero)
        return jnp.where(at_zero, limit, jnp.log(k) - jnp.log(positive) + z - jnp.exp(z))

    def draw(self, key: Array, shape: Shape) -> Array:
        waiting = draws.exponential(key, shape, self.dtype)
        return draws.times_exp(self.scale, jnp.log(waiting) / self.concentration)

    def shannon_entropy(self) -> Array:
        k = self.concentration
        return jnp.euler_gamma * (1 - 1 / k) + jnp.log(self.scale / k) + 1

    def kl_to(self, other: Self) -> Array:
        """Return KL as a term in the ratio of the shapes, plus one that also reads the scales."""
        k, h = self.concentration, other.concentration
        growth, is_small = (h - k) / k, h < k / 2
        # log Γ(1 + h/k) is 0 where h/k is 0 and where it is 1, so it is expanded about the nearer.
        step = jnp.where(is_small, h / k, growth)
        near = scalar_bregman(jax.lax.lgamma, h / k + is_small, jnp.ones_like(k), step)
        of_shapes = near - jnp.where(is_small, log_ratio(h, k) + jnp.euler_gamma, 0)
        log_gamma = near - jnp.euler_gamma * step + jnp.where(is_small, 0, log_ratio(h, k))
        # exp_gap(x) is exp x − 1 − x.
        return of_shapes + exp_gap(h * log_ratio(self.scale, other.scale) + log_gamma)

    def relative_to(self, anchor: Self) -> Self:
        """Change the variable to (x / λ)ᵏ with the λ and k of `anchor`, which becomes Exp(1)."""
        power = anchor.concentration
        scale = jnp.exp(power * log_ratio(self.scale, anchor.scale))
        return type(self)(scale, self.concentration / power)

    def log_density_on_line(self, u: Array) -> Array:
        """Return the log-density of u = log x."""
        z = self.concentration * (u - jnp.log(self.scale))
        return jnp.log(self.concentration) + z - jnp.exp(z)

    def landmarks(self) -> Landmarks:
        """Return the centre and the width of the mass of log x, for a quadrature's nodes."""
        return Landmarks(jnp.log(self.scale), 0.5 / self.concentration)

    @classmethod
    def estimate(cls, x: Array, weights: Array, **_: Any) -> Self:
        """Return a start for a fit: k from the spread of log x, and the best scale for that k."""
        logs = jnp.log(x)
        centred = logs - average(logs, weights)
        k = _GUMBEL_DEVIATION / jnp.sqrt(average(centred**2, weights))
        return cls(jnp.exp(jax.nn.logsumexp(k * logs, b=weights) / k), k)


def _log_gamma_above_tangent(h: Array) -> Array:
    """Return log Γ(1 + h) + γ h for Euler's constant γ, accurately for a small h."""
    return scalar_bregman(jax.lax.lgamma, 1 + h, jnp.ones_like(h), h)
