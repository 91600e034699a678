"""A barrier for the domain of any potential, built from the potential's Hessian H.

The potential itself is a poor barrier. Under an entropy, the distance s to the edge falls as
exp(−1/μ) with the barrier's weight μ, and rounds to 0 while the loss is still far from its minimum.
But where a gradient has no bound, its Hessian grows as a power of 1/s: as 1/s for an entropy, and
as 1/s² for a logarithm. So the barrier is trace(H(a)⁻¹ H(x)), for a recent point a. That is the
linearisation in H of Vaidya's volumetric barrier log det H(x), so it is the same in all affine
coordinates. A few probe vectors estimate the trace.

A quadratic term, the *spring*, pulls towards the start. Without it the barrier would push the point
to infinity along any direction in which the loss is flat.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.numerics.derivatives import directional
from dualflat.numerics.domains import poison
from dualflat.numerics.krylov import Linear, estimate_diagonal
from dualflat.numerics.linalg import epsilon, generic, matmul, or_one, scaled_eigh
from dualflat.numerics.matrices import symmetric
from dualflat.numerics.tolerances import rounding_tolerance
from dualflat.potentials import Potential

_PROBES = 4
"""The number of probes for the trace. Fewer cost less, but weight the faces less evenly."""
_SPRING = 20
"""The spring's stiffness. A weaker one lets a flat direction drift for so long that the path seems
to have no end. A stiffer one widens the duality gap, and so costs iterations."""


class Barrier(NamedTuple):
    """A convex function that is 1 at the point where it was fitted, and infinite on the edge."""

    probes: Array
    """The directions along which it sums the potential's second derivatives."""
    frame: Array
    """A basis, as columns, that is orthonormal in H. It is empty if the method is matrix-free."""
    origin: Array
    """The point towards which the spring pulls."""
    least_sizes: Array
    """The `sizes` at the origin."""
    sizes: Array
    """A typical size of each coordinate, and the spring's unit. It grows away from the origin."""
    scale: Array
    """The divisor that makes the value 1 where the barrier was fitted. It is 0 before that."""

    @classmethod
    def unfitted(cls, origin: Array, frame: Array) -> "Barrier":
        """Return a placeholder of the right shapes, for the state before the first step."""
        probes = 0 * origin[None].repeat(_probe_count(origin, frame), 0)
        return cls(probes, frame, origin, 0 * origin, 0 * origin, 0 * origin.sum())

    def value(self, potential: Potential, point: Array) -> Array:
        """Return the barrier at a point: the sum of pᵀ H p over the probes p, plus the spring."""

        def curvature(probe: Array) -> Array:
            return matmul(probe, directional(potential._gradient, probe)(point))

        stretch = (point - self.origin) / self.sizes
        if not self.frame.size:
            # Conjugate gradients are blind to negative curvature along which the gradient is 0,
            # so a lopsided spring pushes the point off any saddle that symmetry would keep it on.
            stretch += generic(point.shape, point.dtype) / 10
        spring = _SPRING * jnp.sum(stretch**2)
        return (jax.vmap(curvature)(self.probes).sum() + spring) / self.scale

    def fitted(self, potential: Potential, point: Array) -> "Barrier":
        """Return the barrier in which every face near `point` has about the same weight."""
        hessian = jax.linearize(potential._gradient, point)[1]
        size, count = point.size, len(self.probes)
        mixing = np.eye(size) if count == size else generic((count, size), point.dtype)
        mixing = (mixing / np.linalg.norm(mixing, axis=0)).astype(point.dtype)
        if self.frame.size:
            # A point where the potential is concave is outside. That is tested in fixed
            # coordinates, since the previous `frame` would magnify rounding errors.
            identity = jnp.eye(size, dtype=point.dtype)
            matrix = jax.lax.map(hessian, identity, batch_size=min(size, 50))
            is_concave = whitened(partial(matmul, matrix), identity)[1].any()
            # A probe along a slanted face also crosses it, by its own rounding error. The ridge
            # keeps the probe so short that this error does not swamp the barrier.
            ridge = epsilon(point) ** 1.5 * abs(matrix.diagonal())
            frame = poison(whitened(lambda v: hessian(v) + ridge * v, self.frame)[0], ~is_concave)
            probes, widths = matmul(mixing, frame.T), jnp.linalg.norm(frame, axis=1)
        else:
            frame, widths = self.frame, or_one(estimate_diagonal(hessian, point)) ** -0.5
            probes = mixing * widths
        least_sizes = jnp.maximum(abs(point) + widths, rounding_tolerance(point) * abs(point).max())
        least_sizes = jnp.where(self.scale == 0, least_sizes, self.least_sizes)
        sizes = least_sizes + abs(point - self.origin)
        unscaled = Barrier(
            probes, frame, self.origin, least_sizes, sizes, jnp.ones_like(self.scale)
        )
        value = unscaled.value(potential, point)
        return unscaled._replace(scale=jnp.where(value < 0, jnp.nan, value + (value == 0)))


def _probe_count(point: Array, frame: Array) -> int:
    """Return the number of probes. A matrix-free barrier has one, to keep its memory small."""
    return min(point.size, _PROBES) if frame.size else 1


def whitened(operator: Linear, frame: Array) -> tuple[Array, Array]:
    """Return a basis orthonormal in |operator|, and a direction of negative curvature or 0.

    |operator| has the absolute values of the operator's eigenvalues. The operator is measured in
    `frame`, an earlier point's basis, where it is well conditioned. In fixed coordinates,
    its part along a face would be lost in the rounding of the part across it.
    """
    images = jax.lax.map(operator, frame.T, batch_size=min(len(frame), 50))
    matrix = symmetric(matmul(images, frame))
    values, axes, scale = scaled_eigh(matrix)
    floor = 16 * len(values) * epsilon(values)
    columns = matmul(frame / scale, axes / jnp.sqrt(jnp.maximum(abs(values), floor)))
    is_concave = values[0] < -(floor**0.5)
    # The symmetric root rotates the basis least, and so keeps the barrier steady.
    return matmul(columns, axes.T) + 0 * matrix.sum(), is_concave * columns[:, 0]
