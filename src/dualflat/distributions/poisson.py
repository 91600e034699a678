"""The Poisson family."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions.base import Distribution, Shape
from dualflat.numerics.arrays import Numbers
from dualflat.numerics.domains import COUNT, NONNEGATIVE
from dualflat.numerics.linalg import at_least_tiny
from dualflat.numerics.special import count_gap, log_factorial_gap, safe_log


class Poisson(Distribution):
    """Counts with mean `rate`."""

    rate: Array

    domains: ClassVar = {"rate": NONNEGATIVE}
    support: ClassVar = COUNT

    def __init__(self, rate: Numbers):
        self._assign(rate=rate)

    @property
    def mean(self) -> Array:
        return self.rate

    @property
    def variance(self) -> Array:
        return self.rate

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        return (tangent.rate / jnp.sqrt(at_least_tiny(self.rate)),)

    def connection(self, v: Self, w: Self) -> Array:
        return jnp.zeros_like(self.rate)  # The rate is an expectation parameter.

    def _log_density(self, x: Array) -> Array:
        return -count_gap(x, self.rate, safe_log(self.rate)) - log_factorial_gap(x)

    def _draw(self, key: Array, shape: Shape) -> Array:
        return jax.random.poisson(key, self.rate, shape)
