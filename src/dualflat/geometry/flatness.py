"""How far a geometry is from being dually flat at a point, and its coordinates from affine."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from dualflat.geometry.local import LocalGeometry
from dualflat.geometry.operations import frame_of
from dualflat.numerics.linalg import epsilon
from dualflat.numerics.tolerances import rounding_tolerance


class Departures(NamedTuple):
    """The largest components of three tensors, in a frame that is orthonormal in the metric."""

    curvature: Array
    """The Riemann tensor for α = +1. It vanishes exactly where that for α = −1 does."""
    exponential: Array
    """The connection for α = +1."""
    mixture: Array
    """The connection for α = −1."""
    size: Array
    """The reciprocal of the shortest length that matters: that of the region of interest, or that
    over which the coordinates bend. The curvature is a sum of terms as large as its square."""
    tolerance: Array
    """The share of a term that is put down to rounding."""

    @property
    def is_flat(self) -> Array:
        return self.curvature <= self.tolerance * self.size**2

    @property
    def is_resolved(self) -> Array:
        """Whether rounding leaves enough digits, about five in float64, to see a curvature."""
        return jnp.isfinite(self.curvature) & (self.tolerance < epsilon(self.size) ** (1 / 3))


def departures(local: LocalGeometry, reach: Array | float = 1.0) -> Departures:
    """The departures at a point of a region whose length in the metric is `reach`."""
    metric = local.metric()
    frame = frame_of(metric)
    tensors, riemann = local.riemann(frame, jnp.ones((), frame.dtype))
    curvature, exponential, mixture = (
        jnp.abs(a).max() for a in (riemann, tensors.exponential, tensors.mixture)
    )
    # The trace of the inverse times that of the metric, once each coordinate has length 1.
    condition = len(frame) * jnp.sum(metric.diagonal()[:, None] * frame**2)
    tolerance = rounding_tolerance(frame) + 100 * epsilon(frame) * condition
    return Departures(curvature, exponential, mixture, 1 / reach + exponential + mixture, tolerance)
