"""The formulas behind the methods of `Geometry`, each for a single point.

An operation takes a `Source`, whose `at(t)` is the geometry at t, then vectors, then options. An
`alpha` of `None` is 0. It assumes valid input and fails with NaN, which `evaluation.py` explains.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.geometry import search
from dualflat.geometry.flow import GeodesicEquation, flow
from dualflat.geometry.local import Alpha, LocalGeometry
from dualflat.geometry.shooting import SEGMENTS
from dualflat.geometry.sources import Source
from dualflat.metrics import Metric
from dualflat.numerics.domains import poison
from dualflat.numerics.linalg import einsum, epsilon, matmul, or_one
from dualflat.numerics.matrices import symmetric


class Errors(NamedTuple):
    """Estimates of the absolute error in each entry of the metric and of the cubic tensor."""

    metric: Array
    cubic_tensor: Array


def orthonormal_frame(metric: Metric) -> Array:
    """Return a matrix whose columns are orthonormal in the metric, or NaN if that is singular.

    Components in this frame are of order 1, however badly the coordinates are scaled. The frame is
    a constant for autodiff.
    """
    inverse = jax.lax.stop_gradient(metric).invert()
    size = len(inverse.diagonal)
    if inverse.frame is None or inverse.frame.shape != (size, size):
        return jnp.full((size, size), jnp.nan, inverse.diagonal.dtype)
    return poison(inverse.frame, inverse.rank == size)


def _gram(metric: Metric, frame: Array) -> Array:
    """Return frameᵀ g frame. For an orthonormal frame it is I, but keeps g's derivatives."""
    return symmetric(matmul(jax.vmap(metric.mv)(frame.T), frame))


def raise_index(local: LocalGeometry, covector: Array) -> Array:
    """Return g⁻¹ `covector`, or NaN if the metric is singular."""
    metric = local.metric()
    frame = orthonormal_frame(metric)
    return matmul(frame, jnp.linalg.solve(_gram(metric, frame), matmul(covector, frame)))


def _coordinate_frame(t: Array) -> Array:
    return jnp.eye(t.size, dtype=t.dtype)


def metric(source: Source, t: Array) -> Metric:
    return source.at(t).metric()


def natural_gradient(source: Source, t: Array, gradient: Array) -> Array:
    """Return g⁻¹ `gradient`."""
    return raise_index(source.at(t), gradient)


def steepest_descent(source: Source, t: Array, gradient: Array) -> Array:
    """Return minus the natural gradient, scaled to length 1 unless it is 0."""
    gradient /= or_one(jnp.abs(gradient).max())  # Its square could underflow or overflow.
    ascent = natural_gradient(source, t, gradient)
    return -ascent / jnp.sqrt(or_one(matmul(ascent, gradient)))


def log_jeffreys_volume(source: Source, t: Array) -> Array:
    """Return ½ log det g, or −∞ if g is singular."""
    g = source.at(t).metric()
    frame = orthonormal_frame(g)
    log_volume = jnp.linalg.slogdet(_gram(g, frame))[1] / 2 - jnp.linalg.slogdet(frame)[1]
    return jnp.where(jnp.isnan(frame).any(), -jnp.inf, log_volume)


def jeffreys_volume(source: Source, t: Array) -> Array:
    """Return √det g."""
    return jnp.exp(log_jeffreys_volume(source, t))


def cubic_tensor(source: Source, t: Array) -> Array:
    """Return the Amari–Chentsov tensor T = Γ⁽⁻¹⁾ − Γ⁽⁺¹⁾."""
    return source.at(t).tensors(_coordinate_frame(t)).cubic


def christoffel(source: Source, t: Array, *, alpha: Alpha) -> Array:
    """Return the Christoffel symbols Γ[i, j, k] = g(∇ᵢ∂ⱼ, ∂ₖ)."""
    return source.at(t).tensors(_coordinate_frame(t)).christoffel(0 if alpha is None else alpha)


def connection(source: Source, t: Array, v: Array, *, alpha: Alpha) -> Array:
    """Return Γ(v, v) with its index lowered."""
    return source.at(t).connection(v, alpha)


def covariant_derivative(
    source: Source, t: Array, v: Array, field: Array, derivative: Array, *, alpha: Alpha
) -> Array:
    """Return ∇ᵥY = ∂ᵥY + g⁻¹ Γ(v, Y), from a vector field's value Y and its derivative ∂ᵥY."""
    local = source.at(t)
    return derivative + raise_index(local, local.bilinear_connection(v, field, alpha))


def _curvature(source: Source, t: Array, alpha: Alpha) -> tuple[Array, Array, Array]:
    """Return the metric and the Riemann tensor in an orthonormal frame, and that frame.

    In nearly singular coordinates the tensor is a small difference of large terms. So it is
    computed again in a rescaled frame, which rounds differently, and is NaN unless both agree.
    """
    local = source.at(t)
    frame = orthonormal_frame(local.metric())
    alpha = jnp.zeros((), t.dtype) if alpha is None else alpha

    def in_scaled_frame(scale: Array) -> tuple[Array, Array, Array]:
        tensors, riemann = local.riemann(scale * frame, alpha)
        return tensors.metric, tensors.cubic / scale**3, riemann / scale**4

    def agree(pair: Array, floor: Array | float) -> Array:
        size = floor + jnp.abs(pair).max()
        return jnp.abs(pair[0] - pair[1]).max() <= epsilon(t) ** (1 / 3) * size

    metrics, cubics, riemanns = jax.lax.map(in_scaled_frame, jnp.array([1, 0.7], t.dtype))
    # The terms exceed their sum by the condition number. Past 1/ε, both frames can be wrong alike.
    condition = jnp.max(local.metric().diagonal() * jnp.sum(frame**2, 1))
    is_resolved = agree(cubics, 1) & agree(riemanns, 1 + jnp.max(cubics**2))
    return metrics[0], poison(riemanns[0], is_resolved & (condition < 1 / epsilon(t))), frame


def _contract_to_ricci(metric: Array, riemann: Array) -> Array:
    return einsum("il,ijkl->jk", jnp.linalg.inv(metric), riemann)


def riemann(source: Source, t: Array, *, alpha: Alpha) -> Array:
    """Return the Riemann tensor in the coordinates, with all four indices lowered."""
    _, tensor, frame = _curvature(source, t, alpha)
    return einsum("abcd,ai,bj,ck,dl->ijkl", tensor, *[jnp.linalg.inv(frame)] * 4)


def ricci(source: Source, t: Array, *, alpha: Alpha) -> Array:
    """Return the Ricci tensor in the coordinates."""
    metric, tensor, frame = _curvature(source, t, alpha)
    return einsum("ab,ai,bj->ij", _contract_to_ricci(metric, tensor), *[jnp.linalg.inv(frame)] * 2)


def scalar_curvature(source: Source, t: Array, *, alpha: Alpha) -> Array:
    """Return the trace of the Ricci tensor."""
    metric, tensor, _ = _curvature(source, t, alpha)
    return jnp.trace(jnp.linalg.solve(metric, _contract_to_ricci(metric, tensor)))


def sectional_curvature(source: Source, t: Array, u: Array, v: Array, *, alpha: Alpha) -> Array:
    """Return the curvature of the plane that u and v span, or NaN if they are parallel."""
    metric, tensor, frame = _curvature(source, t, alpha)
    plane = jnp.linalg.solve(frame, jnp.stack([u, v], axis=1))
    u, v = (plane / jax.lax.stop_gradient(jnp.abs(plane).max(0))).T  # Fourth powers stay in range.

    def inner(a: Array, b: Array) -> Array:
        return einsum("i,ij,j->", a, metric, b)

    normal = v - u * inner(u, v) / inner(u, u)
    curvature = einsum("ijkl,i,j,k,l->", tensor, u, normal, normal, u)
    value = curvature / inner(u, u) / inner(normal, normal)
    return poison(value, inner(normal, normal) > epsilon(t) * inner(v, v))


def error(source: Source, t: Array) -> Errors:
    """Return each entry's standard deviation among several samples or quadrature rules, or 0."""
    replicas = [source.at(t, i).tensors(_coordinate_frame(t)) for i in range(source.replicas)]
    stacked = jnp.stack([r.metric for r in replicas]), jnp.stack([r.cubic for r in replicas])
    return Errors(*(a.std(0, ddof=min(len(a) - 1, 1)) for a in stacked))


def exp(source: Source, t: Array, v: Array, *, alpha: Alpha) -> Array:
    """Return the point at time 1 of the geodesic that leaves t with the velocity v."""
    return flow(GeodesicEquation(source, alpha), jnp.stack([t, v]), jnp.ones((), t.dtype))[0]


def log(source: Source, start: Array, end: Array, *, alpha: Alpha) -> Array:
    """Return the initial velocity of the geodesic that reaches `end` at time 1."""
    return search.connect(GeodesicEquation(source, alpha), start, end)[0, 1]


def geodesic(source: Source, start: Array, end: Array, *, times: Array, alpha: Alpha) -> Array:
    """Return the geodesic's points at `times`, each integrated from the nearest solved state."""
    equation = GeodesicEquation(source, alpha)
    nodes = search.connect(equation, start, end)

    def point_at(time: Array) -> Array:
        nearest = jnp.clip(jnp.round(time * SEGMENTS), 0, SEGMENTS)
        return flow(equation, nodes[nearest.astype(int)], time - nearest / SEGMENTS)[0]

    return jax.vmap(point_at)(times.ravel()).reshape(times.shape + start.shape)


def transport(
    source: Source, start: Array, end: Array, v: Array, *, alpha: Alpha, along: Alpha
) -> Array:
    """Return v after parallel transport by the connection `alpha`, on the geodesic of `along`."""
    nodes = search.connect(GeodesicEquation(source, along), start, end)
    equation, duration = GeodesicEquation(source, along, alpha), jnp.asarray(1 / SEGMENTS, v.dtype)

    def carry(v: Array, node: Array) -> tuple[Array, None]:
        return flow(equation, jnp.concatenate([node, v[None]]), duration)[2], None

    return jax.lax.scan(carry, v, nodes[:-1])[0]
