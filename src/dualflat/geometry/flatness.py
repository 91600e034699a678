"""The test of whether a geometry is dually flat at a point, and whether its coordinates are affine.

A geometry is dually flat if the curvature of its exponential connection vanishes. Coordinates are
affine for a flat connection if its Christoffel symbols vanish. Both are judged up to rounding.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from dualflat.execution.policy import lazy_jit
from dualflat.geometry.operations import orthonormal_frame
from dualflat.geometry.sources import Source
from dualflat.numerics.linalg import epsilon
from dualflat.numerics.tolerances import rounding_tolerance


class Flatness(NamedTuple):
    """The largest components of three tensors, in a basis that is orthonormal in the metric."""

    curvature: Array
    """The Riemann tensor for α = +1. It vanishes exactly where that for α = −1 does."""
    exponential: Array
    """The Christoffel symbols for α = +1."""
    mixture: Array
    """The Christoffel symbols for α = −1."""
    inverse_length: Array
    """1 over the shortest length that matters: that of the region of interest, or that over which
    the coordinates bend. The curvature is a sum of terms as large as its square."""
    tolerance: Array
    """The relative error of such a term that is put down to rounding."""

    @property
    def is_flat(self) -> Array:
        """Whether the curvature is 0 up to rounding."""
        return self.curvature <= self.tolerance * self.inverse_length**2

    @property
    def is_resolved(self) -> Array:
        """Whether rounding leaves enough digits, about five in float64, to see a curvature."""
        return jnp.isfinite(self.curvature) & (self.tolerance < epsilon(self.tolerance) ** (1 / 3))

    def is_affine(self, alpha: int) -> Array:
        """Return whether the Christoffel symbols for α = ±1 are 0 up to rounding."""
        symbols = self.exponential if alpha > 0 else self.mixture
        return symbols <= self.tolerance * self.inverse_length


@lazy_jit
def measure_flatness(source: Source, point: Array, extent: Array | float = 1.0) -> Flatness:
    """Return the `Flatness` at a point of a region whose length in the metric is `extent`.

    In a larger region, a fainter curvature adds up to an error, and so counts as curved.
    """
    local = source.at(point)
    metric = local.metric()
    frame = orthonormal_frame(metric)
    tensors, riemann = local.riemann(frame, jnp.ones((), frame.dtype))
    curvature, exponential, mixture = (
        jnp.abs(a).max() for a in (riemann, tensors.exponential, tensors.mixture)
    )
    # tr g · tr g⁻¹, with each coordinate scaled to length 1, bounds the condition number.
    condition = len(frame) * jnp.sum(metric.diagonal()[:, None] * frame**2)
    tolerance = rounding_tolerance(frame) + 100 * epsilon(frame) * condition
    return Flatness(curvature, exponential, mixture, 1 / extent + exponential + mixture, tolerance)
