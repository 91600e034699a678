"""A geometry in units of its own, so that no solve depends on those of the parameters."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.geometry.local import LocalGeometry, Tensors
from dualflat.geometry.sources import Source
from dualflat.metrics import MatrixFreeMetric, Metric
from dualflat.numerics.krylov import respond
from dualflat.numerics.linalg import epsilon, or_one

_MAX_ROUNDS = 10  # Each takes the square root of the ratio between two rows.
_BALANCED = 64


class Rescaled(Source):
    """A source whose coordinates are those of another source, divided by `units`."""

    source: Source
    units: Array
    """Powers of 2, so that the change is exact."""
    is_seen: Array
    """False where the metric's row is only rounding, as for a shift of all logits. It is then 0."""

    def at(self, point: Array, replica: int = 0) -> LocalGeometry:
        return _RescaledLocal(self, point, self.source.at(self.units * point, replica))

    def divergence(self, a: Array, b: Array) -> Array:
        return self.source.divergence(self.units * a, self.units * b)

    def contains(self, point: Array) -> Array:
        return self.source.contains(self.units * point)


def equilibrate(source: Source, point: Array, damping: Array) -> Rescaled:
    """Ruiz's scaling of the damped metric, from products alone.

    A row's size is that of its terms before they cancel, which its rounding reveals. Its size after
    that would blow rounding up until it looked like a real coordinate.
    """
    point, damping = jax.lax.stop_gradient((point, damping))
    product = jax.lax.stop_gradient(source).at(point).operator()

    def refine(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        units, _, rounds_left = carry
        rows = respond(lambda v: units * (product(units * v) + damping * units * v), point)
        sizes = rows.size + rows.rounding / epsilon(point)
        is_uneven = ((sizes > 0) & (_BALANCED * sizes < sizes.max())).any()
        units = jnp.ldexp(units, -(jnp.frexp(or_one(sizes))[1] // 2))
        return units, ~rows.is_lost, is_uneven * (rounds_left - 1)

    first = jnp.ones_like(point), jnp.ones(point.shape, bool), jnp.int32(_MAX_ROUNDS)
    units, is_seen, _ = jax.lax.while_loop(lambda carry: carry[2] > 0, refine, first)
    return Rescaled(source, units, is_seen)


class _RescaledLocal(LocalGeometry):
    def __init__(self, source: Rescaled, point: Array, local: LocalGeometry):
        self.point, self.local = point, local
        self.units, self.seen = source.units, source.units * source.is_seen

    def metric(self) -> Metric:
        return MatrixFreeMetric(self.operator(), self.point.size, self.point.dtype)

    def operator(self) -> Callable[[Array], Array]:
        product = self.local.operator()
        return lambda v: self.seen * product(self.seen * v)

    def secant(self, other: Array, alpha: float) -> Array:
        return self.seen * self.local.secant(self.units * other, alpha)

    def connection(self, v: Array, alpha: Array | None) -> Array:
        return self.seen * self.local.connection(self.units * v, alpha)

    def tensors(self, frame: Array) -> Tensors:
        return self.local.tensors(self.units[:, None] * frame)

    def bending(self, frame: Array) -> tuple[Tensors, Array]:
        return self.local.bending(self.units[:, None] * frame)
