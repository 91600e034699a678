"""The geometry of a metric g and a cubic tensor T that are given directly.

This is Lauritzen's statistical manifold (1987). Its connections are Γ⁽ᵅ⁾ = Γ⁽⁰⁾ − α T / 2, where
Γ⁽⁰⁾ is Levi-Civita's connection of g.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.geometry.local import Alpha, Defect, LocalGeometry, Tensors, check_tensor_size
from dualflat.geometry.sources import Source
from dualflat.metrics import DenseMetric, Metric
from dualflat.numerics.derivatives import Map, directional, value_and_jacobian
from dualflat.numerics.domains import poison, slack
from dualflat.numerics.linalg import einsum, matmul
from dualflat.numerics.matrices import symmetric


class MetricSource(Source):
    """A metric and an optional cubic tensor, each as a function from a point to an array."""

    metric: Map
    cubic: Map | None
    descent_towards: Callable[[Array, Array], tuple[Array, Array]]
    """Maps two points to g δ and g(δ, δ) at the first. Their difference δ is taken in the
    coordinates that the metric was given in, so it is 0 across a period of a later chart."""

    def at(self, point: Array, replica: int = 0) -> LocalGeometry:
        return MetricLocal(self, point)

    def squared_speed(self, t: Array, v: Array) -> Array:
        """Return g(v, v) at the point t."""
        return matmul(v, matmul(self.metric(t), v))

    def divergence(self, a: Array, b: Array) -> Array:
        """Return the energy of the straight line by Simpson's rule. It induces g, but not T."""
        points = jnp.stack([a, (a + b) / 2, b])
        start, middle, end = jax.vmap(self.squared_speed, (0, None))(points, b - a)
        return poison((start + 4 * middle + end) / 12, (start >= 0) & (middle >= 0) & (end >= 0))

    def contains(self, point: Array) -> Array:
        return self.at(point).defect() == Defect.NONE


class MetricLocal(LocalGeometry):
    """The geometry of a `MetricSource` at a point, from the derivatives of its metric."""

    def __init__(self, source: MetricSource, point: Array):
        self.source, self.point = source, point

    def metric(self) -> Metric:
        return DenseMetric(symmetric(self.source.metric(self.point)))

    def operator(self) -> Map:
        return self.metric().mv

    def secant(self, other: Array, alpha: float) -> Array:
        """Return g v to second order, for the velocity v whose α-geodesic reaches `other`."""
        step = other - self.point
        return self.metric().mv(step) + self.connection(step, jnp.asarray(alpha, step.dtype)) / 2

    def descent_towards(self, other: Array) -> tuple[Array, Array]:
        return self.source.descent_towards(self.point, other)

    def connection(self, v: Array, alpha: Alpha) -> Array:
        """Return Γ(v, v) with its index lowered. An α of `None` is 0."""
        source, t = self.source, self.point
        along = directional(lambda t: matmul(source.metric(t), v), v)(t)
        levi_civita = along - jax.grad(source.squared_speed)(t, v) / 2
        if alpha is None or source.cubic is None:
            return levi_civita
        return levi_civita - alpha / 2 * einsum("ijk,i,j->k", source.cubic(t), v, v)

    def tensors(self, frame: Array) -> Tensors:
        return self._tensors_at(frame, jnp.zeros(frame.shape[1], frame.dtype))

    def curvature_terms(self, frame: Array) -> tuple[Tensors, Array]:
        # There is no divergence, so ∂ᵢΓ⁽⁺¹⁾[j, k, l] stands in for minus its fourth derivative.
        # The two differ by a part that is symmetric in i and j, which the curvature omits.
        def exponential(z: Array) -> tuple[Array, Tensors]:
            tensors = self._tensors_at(frame, z)
            return tensors.exponential, tensors

        zero = jnp.zeros(frame.shape[1], frame.dtype)
        derivatives, tensors = jax.jacfwd(exponential, has_aux=True)(zero)
        products = tensors.product(tensors.mixture, tensors.exponential)
        return tensors, einsum("jkli->iljk", derivatives) - products

    def defect(self) -> Array:
        fields = [self.source.metric, self.source.cubic]
        tensors = [field(self.point) for field in fields if field is not None]
        norms = jnp.sqrt(jnp.abs(tensors[0].diagonal()))
        are_finite = jnp.array([jnp.isfinite(a).all() for a in tensors]).all()
        are_symmetric = jnp.array([_is_symmetric(a, norms) for a in tensors]).all()
        return jnp.select(
            [~are_finite, ~are_symmetric], [Defect.OUTSIDE, Defect.NOT_SYMMETRIC], super().defect()
        )

    def _tensors_at(self, frame: Array, z: Array) -> Tensors:
        """Return the tensors at the point + frame @ z, in that frame."""
        check_tensor_size(frame.shape[1])

        def metric(z: Array) -> Array:
            return symmetric(in_frame(self.source.metric(self.point + matmul(frame, z)), frame))

        value, derivatives = value_and_jacobian(metric, z)
        levi_civita = (
            einsum("jki->ijk", derivatives) + einsum("ikj->ijk", derivatives) - derivatives
        ) / 2
        if self.source.cubic is None:
            return Tensors(value, levi_civita, levi_civita)
        half = in_frame(self.source.cubic(self.point + matmul(frame, z)), frame) / 2
        return Tensors(value, levi_civita + half, levi_civita - half)


def in_frame(tensor: Array, frame: Array) -> Array:
    """Return a covariant tensor's components along the columns of the matrix `frame`."""
    for _ in range(tensor.ndim):
        tensor = einsum("i...,ia->...a", tensor, frame)
    return tensor


def _is_symmetric(tensor: Array, norms: Array) -> Array:
    """Return whether a tensor is symmetric in all its indices, up to rounding.

    `norms` are the lengths of the coordinate vectors, which give each entry its natural size.
    """
    sizes = jnp.prod(jnp.stack(jnp.meshgrid(*[norms] * tensor.ndim, indexing="ij")), axis=0)
    allowed = 16 * slack(tensor) * (jnp.abs(tensor) + sizes)
    swaps = [tensor.swapaxes(0, axis) for axis in range(1, tensor.ndim)]
    return (jnp.abs(jnp.stack(swaps) - tensor) <= allowed).all()
