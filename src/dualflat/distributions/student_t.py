"""Student's t family."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions.base import Distribution, Shape
from dualflat.numerics.arrays import Numbers
from dualflat.numerics.domains import POSITIVE, REAL
from dualflat.numerics.linalg import epsilon
from dualflat.numerics.special import LOG_2PI, log_gap, stirling


class StudentT(Distribution):
    """`loc` + `scale` t, where t has Student's distribution with `df` degrees of freedom."""

    df: Array
    loc: Array
    scale: Array

    domains: ClassVar = {"df": POSITIVE, "loc": REAL, "scale": POSITIVE}
    support: ClassVar = REAL

    def __init__(self, df: Numbers, loc: Numbers, scale: Numbers):
        self._assign(df=df, loc=loc, scale=scale)

    @property
    def mean(self) -> Array:
        return jnp.where(self.df > 1, self.loc, jnp.nan)

    @property
    def variance(self) -> Array:
        heavy = jnp.where(self.df > 1, jnp.inf, jnp.nan)
        return jnp.where(self.df > 2, self.scale**2 * self.df / (self.df - 2), heavy)

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        df = self.df
        # What is left of the information on df once the scale has taken its share.
        drop = jnp.where(
            df < epsilon(df) ** (-1 / 3),
            stirling(df / 2, 2) - stirling(df / 2 + 0.5, 2),
            -stirling(df / 2 + 0.25, 3) / 2,
        )
        left = drop / 4 + (1 / df / (df + 1)) ** 2 / 2
        widening = tangent.scale / self.scale - tangent.df / df / (df + 1)
        return (
            jnp.sqrt((df + 1) / (df + 3)) * tangent.loc / self.scale,
            jnp.sqrt(2 * df / (df + 3)) * widening,
            jnp.sqrt(left) * tangent.df,
        )

    def _log_density(self, x: Array) -> Array:
        half = self.df / 2
        gap = log_gap(1 / self.df, jnp.log1p(1 / self.df))
        constant = stirling(half + 0.5) - stirling(half) - half * gap - LOG_2PI / 2
        z2 = ((x - self.loc) / self.scale) ** 2
        u = z2 / self.df
        log1p = jnp.log1p(u)
        # Near the normal limit, the second form keeps the derivative in df accurate.
        kernel = jnp.where(u > 1, half * log1p, z2 / 2 - half * log_gap(u, log1p)) + log1p / 2
        return constant - kernel - jnp.log(self.scale)

    def _draw(self, key: Array, shape: Shape) -> Array:
        return self.loc + self.scale * jax.random.t(key, self.df, shape, self.dtype)
