"""What the driver needs to know about a problem."""

from abc import abstractmethod
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from dualflat.metrics import Metric
from dualflat.numerics.linalg import directional, epsilon, matmul


class Local(NamedTuple):
    """An objective near one point."""

    point: Array
    loss: Array
    gradient: Array
    metric: Metric
    magnitude: Array
    """The size of the terms that were added to give the loss."""
    unit: Array
    """The length, in the metric, of one standard error."""

    @property
    def size(self) -> Array:
        """The length of the parameter vector, with each coordinate taken by itself."""
        return jnp.linalg.norm(self.metric.norms() * self.point)

    @property
    def noise(self) -> Array:
        """The change in the loss that rounding can explain."""
        eps = epsilon(self.point)
        blur = eps * self.size
        return 4 * (eps * self.magnitude + blur * (self.unit + blur))


class Objective(eqx.Module):
    """A loss on flat parameter vectors, with a metric and a connection."""

    is_wide: eqx.AbstractVar[bool]
    """Whether to solve in sample space, because parameters outnumber samples."""

    @abstractmethod
    def loss(self, point: Array) -> Array:
        """The loss, which is NaN or +∞ outside its domain."""

    @abstractmethod
    def gradient(self, point: Array) -> Array:
        """The gradient of the loss."""

    @abstractmethod
    def linearize(self, point: Array, *, robust: bool) -> Local:
        """The loss, gradient and metric. A robust metric is never formed by squaring."""

    @abstractmethod
    def connection(self, point: Array, v: Array) -> Array:
        """Γ(v, v), with its index lowered."""

    def blur(self, point: Array) -> Array:
        """How far rounding the parameters moves the sharpest prediction, in units of its spread."""
        return jnp.zeros((), point.dtype)

    def hessian(self, point: Array, frame: Array) -> Array:
        """frameᵀ H frame, for the loss's own Hessian H."""
        columns = jax.lax.map(
            lambda v: directional(self.gradient, v)(point), frame.T, batch_size=64
        )
        hessian = matmul(columns, frame)
        return (hessian + hessian.T) / 2
