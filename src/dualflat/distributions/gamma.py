"""The gamma family."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions.base import Distribution, Shape
from dualflat.numerics.arrays import Numbers
from dualflat.numerics.domains import POSITIVE
from dualflat.numerics.special import burg, log_gamma_gap, tetragamma_gap, trigamma_gap


class Gamma(Distribution):
    """The density ∝ x^(`concentration` − 1) exp(−`rate` x) on x > 0."""

    concentration: Array
    rate: Array

    domains: ClassVar = {"concentration": POSITIVE, "rate": POSITIVE}
    support: ClassVar = POSITIVE

    def __init__(self, concentration: Numbers, rate: Numbers):
        self._assign(concentration=concentration, rate=rate)

    @property
    def mean(self) -> Array:
        return self.concentration / self.rate

    @property
    def variance(self) -> Array:
        return self.mean / self.rate

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        # The mean and the concentration are orthogonal.
        shape = self.concentration
        return (
            jnp.sqrt(shape) * self._change_of_log_mean(tangent),
            jnp.sqrt(trigamma_gap(shape)) * tangent.concentration,
        )

    def connection(self, v: Self, w: Self) -> Array:
        shape = self.concentration
        mean_v, mean_w = self._change_of_log_mean(v), self._change_of_log_mean(w)
        along_shape = tetragamma_gap(shape) * v.concentration**2 - mean_v**2
        return along_shape * w.concentration - 2 * shape * v.rate / self.rate * mean_v * mean_w

    def _change_of_log_mean(self, tangent: Self) -> Array:
        return tangent.concentration / self.concentration - tangent.rate / self.rate

    def _log_density(self, x: Array) -> Array:
        shape = self.concentration
        return -shape * burg(x, self.mean) - jnp.log(x) - log_gamma_gap(shape)

    def _draw(self, key: Array, shape: Shape) -> Array:
        return jax.random.gamma(key, self.concentration, shape, self.dtype) / self.rate
