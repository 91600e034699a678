"""A metric held as its diagonal."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dualflat.metrics.base import Metric


class DiagonalMetric(Metric):
    """G = diag(values)."""

    values: Array

    def mv(self, v: Array) -> Array:
        return self.values * v

    def diagonal(self) -> Array:
        return self.values

    def solve(self, v: Array, *, damping: ArrayLike = 0.0) -> Array:
        damped = self.values + damping
        return jnp.where(damped == 0, 0, v / jnp.where(damped == 0, 1, damped))

    def log_det(self, *, damping: ArrayLike = 0.0) -> Array:
        return jnp.log(self.values + damping).sum()

    def eigenpairs(self, count: int) -> tuple[Array, Array]:
        self._check_count(count)
        values, places = jax.lax.top_k(self.values, count)
        return values, jax.nn.one_hot(places, self.values.size, dtype=values.dtype).T
