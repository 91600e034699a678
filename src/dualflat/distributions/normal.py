"""The normal family."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions.base import Distribution, Shape
from dualflat.numerics.arrays import Numbers
from dualflat.numerics.domains import POSITIVE, REAL
from dualflat.numerics.special import LOG_2PI


class Normal(Distribution):
    """The normal distribution with mean `loc` and standard deviation `scale`."""

    loc: Array
    scale: Array

    domains: ClassVar = {"loc": REAL, "scale": POSITIVE}
    support: ClassVar = REAL

    def __init__(self, loc: Numbers, scale: Numbers):
        self._assign(loc=loc, scale=scale)

    @property
    def mean(self) -> Array:
        return self.loc

    @property
    def variance(self) -> Array:
        return self.scale**2

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        return tangent.loc / self.scale, 2**0.5 * tangent.scale / self.scale

    def connection(self, v: Self, w: Self) -> Array:
        return 2 * ((v.loc / self.scale) ** 2 + (v.scale / self.scale) ** 2) * w.scale / self.scale

    def _log_density(self, x: Array) -> Array:
        return -(((x - self.loc) / self.scale) ** 2 + LOG_2PI) / 2 - jnp.log(self.scale)

    def _draw(self, key: Array, shape: Shape) -> Array:
        return self.loc + self.scale * jax.random.normal(key, shape, self.dtype)
