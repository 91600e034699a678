"""The metrics at a batch of points, with every method mapped over that batch."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dualflat.metrics.base import Inverse, Metric, Solve
from dualflat.numerics.arrays import map_batch


class BatchedMetric(Metric):
    """A batch of metrics of one form.

    Vectors broadcast against the batch, and results have its axes.

    Attributes:
        members: A metric whose arrays all begin with the axes `batch_shape`.
        batch_shape: The shape of the batch.
    """

    members: Metric
    batch_shape: tuple[int, ...] = eqx.field(static=True)

    def mv(self, v: Array) -> Array:
        return self._each(lambda metric, v: metric.mv(v), v)

    def diagonal(self) -> Array:
        return self._each(lambda metric: metric.diagonal())

    def dense(self) -> Array:
        return self._each(lambda metric: metric.dense())

    def solve(self, v: Array, *, damping: ArrayLike = 0.0) -> Array:
        return self._each(lambda metric, v: metric.solve(v, damping=damping), v)

    def log_det(self, *, damping: ArrayLike = 0.0) -> Array:
        return self._each(lambda metric: metric.log_det(damping=damping))

    def eigenpairs(self, count: int) -> tuple[Array, Array]:
        return self._each(lambda metric: metric.eigenpairs(count))

    def factorize(self, scale: Array) -> Callable[[ArrayLike], Solve]:
        def with_damping(damping: ArrayLike) -> Solve:
            return lambda v: self._each(lambda m, s, v: m.factorize(s)(damping)(v), scale, v)

        return with_damping

    def invert(self) -> Inverse:
        return self._each(lambda metric: metric.invert())

    def _each(self, function: Callable[..., Any], *vectors: Array) -> Any:
        """Call `function(metric, *vectors)` for each member, and stack the results."""
        arrays = [jnp.asarray(v) for v in vectors]
        arrays = [jnp.broadcast_to(v, self.batch_shape + v.shape[-1:]) for v in arrays]
        return map_batch(function, self.batch_shape, self.members, *arrays)
