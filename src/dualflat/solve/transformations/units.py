"""Ruiz's equilibration of a metric, so that no solve depends on the units of the parameters."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.geometry.local import LocalGeometry
from dualflat.geometry.sources import Source
from dualflat.metrics import MatrixFreeMetric, Metric
from dualflat.numerics.krylov import probe_outputs
from dualflat.numerics.linalg import epsilon, or_one

_MAX_ROUNDS = 10
"""Each round halves the log-ratio of two rows' sizes, so ten span all of float64."""
_BALANCED = 64
"""Rounds end once all rows are within this ratio. A smaller one costs more products."""


class Rescaled(Source):
    """A geometry whose coordinates are those of `source`, divided by `units`."""

    source: Source
    units: Array
    """The unit of each coordinate. It is a power of 2, so that rescaling is exact."""
    has_length: Array
    """False where the metric's row is only rounding error, as for a shift of all logits. That row
    is then set to 0.
    """

    def at(self, point: Array, replica: int = 0) -> LocalGeometry:
        return _RescaledLocal(self, point, self.source.at(self.units * point, replica))

    def divergence(self, a: Array, b: Array) -> Array:
        return self.source.divergence(self.units * a, self.units * b)

    def contains(self, point: Array) -> Array:
        return self.source.contains(self.units * point)


def equilibrate(source: Source, point: Array, damping: Array) -> Rescaled:
    """Return the geometry in units that give all rows of the damped metric about the same size.

    It uses only products with the metric. A row's size is taken as that of its terms before they
    cancel, which its rounding error reveals. Scaling by its size after they cancel would magnify
    that error until it looked like a real coordinate.
    """
    point, damping = jax.lax.stop_gradient((point, damping))
    product = jax.lax.stop_gradient(source).at(point).operator()

    def refine(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        units, _, rounds_left = carry
        rows = probe_outputs(lambda v: units * (product(units * v) + damping * units * v), point)
        sizes = rows.size + rows.rounding / epsilon(point)
        is_uneven = ((sizes > 0) & (_BALANCED * sizes < sizes.max())).any()
        units = jnp.ldexp(units, -(jnp.frexp(or_one(sizes))[1] // 2))
        return units, ~rows.is_lost, is_uneven * (rounds_left - 1)

    first = jnp.ones_like(point), jnp.ones(point.shape, bool), jnp.int32(_MAX_ROUNDS)
    units, has_length, _ = jax.lax.while_loop(lambda carry: carry[2] > 0, refine, first)
    return Rescaled(source, units, has_length)


class _RescaledLocal(LocalGeometry):
    """The local geometry of a `Rescaled`, which converts the arguments and results of another."""

    def __init__(self, source: Rescaled, point: Array, local: LocalGeometry):
        self.point, self.local = point, local
        self.units, self.factors = source.units, source.units * source.has_length

    def metric(self) -> Metric:
        return MatrixFreeMetric(self.operator(), self.point.size, self.point.dtype)

    def operator(self) -> Callable[[Array], Array]:
        product = self.local.operator()
        return lambda v: self.factors * product(self.factors * v)

    def secant(self, other: Array, alpha: float) -> Array:
        return self.factors * self.local.secant(self.units * other, alpha)

    def connection(self, v: Array, alpha: Array | None) -> Array:
        return self.factors * self.local.connection(self.units * v, alpha)
