"""A diagonal metric, stored as a vector."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dualflat.metrics.base import check_damping, entries
from dualflat.metrics.dense import DenseFallback


class DiagonalMetric(DenseFallback):
    """A diagonal metric, G = diag(values).

    Attributes:
        values: The nonnegative diagonal, of shape (n,). Where it is 0, an undamped solve gives 0.

    Examples:
        >>> print(dfl.DiagonalMetric([1.0, 3.0]).solve([1.0, 1.0], damping=1.0))
        [0.5  0.25]
    """

    values: Array = eqx.field(converter=entries(1))

    def mv(self, v: Array) -> Array:
        return self.values * self._read(v, self.values.size)

    def diagonal(self) -> Array:
        return self.values

    def solve(self, v: Array, *, damping: ArrayLike = 0.0) -> Array:
        v = self._read(v, self.values.size)
        damped = self._damped(damping)
        return jnp.where(damped == 0, 0, v / jnp.where(damped == 0, 1, damped))

    def log_det(self, *, damping: ArrayLike = 0.0) -> Array:
        return jnp.log(self._damped(damping)).sum()

    def eigenpairs(self, count: int) -> tuple[Array, Array]:
        self._check_count(count)
        values, places = jax.lax.top_k(self.values, count)
        return values, jax.nn.one_hot(places, self.values.size, dtype=values.dtype).T

    def _damped(self, damping: ArrayLike) -> Array:
        return self.values + check_damping(damping).astype(self.values.dtype)
