"""What a geometry computes, for one point of a source. `Geometry` batches and checks these."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.geometry import search, shooting
from dualflat.geometry.flow import Spray, flow, rounding
from dualflat.geometry.local import LocalGeometry
from dualflat.geometry.sources import Source
from dualflat.geometry.twins import as_twin, find_twin
from dualflat.metrics import Metric
from dualflat.numerics.domains import poison
from dualflat.numerics.linalg import einsum, epsilon, matmul, or_one
from dualflat.numerics.matrices import symmetric

Alpha = Array | None


class Errors(NamedTuple):
    """Estimates of the absolute error in each entry."""

    metric: Array
    cubic_tensor: Array


def frame_of(metric: Metric) -> Array:
    """Columns that are orthonormal in the metric, or NaN if it is singular. They are constants.

    Components in this frame are of order 1, however badly the coordinates are scaled.
    """
    inverse = jax.lax.stop_gradient(metric).invert()
    size = len(inverse.diagonal)
    if inverse.frame is None or inverse.frame.shape != (size, size):
        return jnp.full((size, size), jnp.nan, inverse.diagonal.dtype)
    return poison(inverse.frame, inverse.rank == size)


def _gram(metric: Metric, frame: Array) -> Array:
    return symmetric(matmul(jax.vmap(metric.mv)(frame.T), frame))


def raise_index(local: LocalGeometry, covector: Array) -> Array:
    metric = local.metric()
    frame = frame_of(metric)
    return matmul(frame, jnp.linalg.solve(_gram(metric, frame), matmul(covector, frame)))


def _identity(t: Array) -> Array:
    return jnp.eye(t.size, dtype=t.dtype)


def _number(alpha: Alpha, t: Array) -> Array:
    return jnp.zeros((), t.dtype) if alpha is None else alpha


def metric(source: Source, t: Array) -> Metric:
    return source.at(t).metric()


def natural_gradient(source: Source, t: Array, gradient: Array) -> Array:
    return raise_index(source.at(t), gradient)


def steepest_descent(source: Source, t: Array, gradient: Array) -> Array:
    gradient /= or_one(jnp.abs(gradient).max())  # Its square could underflow or overflow.
    ascent = natural_gradient(source, t, gradient)
    return -ascent / jnp.sqrt(or_one(matmul(ascent, gradient)))


def log_jeffreys_volume(source: Source, t: Array) -> Array:
    at_point = source.at(t).metric()
    frame = frame_of(at_point)
    logs = jnp.linalg.slogdet(_gram(at_point, frame))[1] / 2 - jnp.linalg.slogdet(frame)[1]
    return jnp.where(jnp.isnan(frame).any(), -jnp.inf, logs)


def jeffreys_volume(source: Source, t: Array) -> Array:
    return jnp.exp(log_jeffreys_volume(source, t))


def cubic_tensor(source: Source, t: Array) -> Array:
    return source.at(t).tensors(_identity(t)).cubic


def christoffel(source: Source, t: Array, *, alpha: Alpha) -> Array:
    return source.at(t).tensors(_identity(t)).christoffel(_number(alpha, t))


def connection(source: Source, t: Array, v: Array, *, alpha: Alpha) -> Array:
    return source.at(t).connection(v, alpha)


def covariant_derivative(
    source: Source, t: Array, v: Array, field: Array, slope: Array, *, alpha: Alpha
) -> Array:
    local = source.at(t)
    bend = jax.jvp(lambda v: local.connection(v, alpha), (v,), (field,))[1] / 2
    return slope + raise_index(local, bend)


def _curvature(source: Source, t: Array, alpha: Alpha) -> tuple[Array, Array, Array]:
    """The metric and the Riemann tensor in an orthonormal frame, and that frame.

    In coordinates that are nearly singular, its terms cancel. A second frame rounds them otherwise,
    and the tensor is NaN unless both agree. The terms exceed their sum by the condition number of
    the metric, and once that is 1/ε both frames may lose the same part of it.
    """
    local = source.at(t)
    frame = frame_of(local.metric())

    def in_frame(scale: Array) -> tuple[Array, Array, Array]:
        tensors, riemann = local.riemann(scale * frame, _number(alpha, t))
        return tensors.metric, tensors.cubic / scale**3, riemann / scale**4

    def agree(pair: Array, floor: Array | float) -> Array:
        size = floor + jnp.abs(pair).max()
        return jnp.abs(pair[0] - pair[1]).max() <= epsilon(t) ** (1 / 3) * size

    metrics, cubics, riemanns = jax.lax.map(in_frame, jnp.array([1, 0.7], t.dtype))
    is_resolved = agree(cubics, 1) & agree(riemanns, 1 + jnp.max(cubics**2))
    is_resolved &= jnp.max(local.metric().diagonal() * jnp.sum(frame**2, 1)) < 1 / epsilon(t)
    return metrics[0], poison(riemanns[0], is_resolved), frame


def _ricci(metric: Array, riemann: Array) -> Array:
    return einsum("il,ijkl->jk", jnp.linalg.inv(metric), riemann)


def riemann(source: Source, t: Array, *, alpha: Alpha) -> Array:
    _, tensor, frame = _curvature(source, t, alpha)
    return einsum("abcd,ai,bj,ck,dl->ijkl", tensor, *[jnp.linalg.inv(frame)] * 4)


def ricci(source: Source, t: Array, *, alpha: Alpha) -> Array:
    metric, tensor, frame = _curvature(source, t, alpha)
    return einsum("ab,ai,bj->ij", _ricci(metric, tensor), *[jnp.linalg.inv(frame)] * 2)


def scalar_curvature(source: Source, t: Array, *, alpha: Alpha) -> Array:
    metric, tensor, _ = _curvature(source, t, alpha)
    return jnp.trace(jnp.linalg.solve(metric, _ricci(metric, tensor)))


def sectional_curvature(source: Source, t: Array, u: Array, v: Array, *, alpha: Alpha) -> Array:
    metric, tensor, frame = _curvature(source, t, alpha)
    plane = jnp.linalg.solve(frame, jnp.stack([u, v], axis=1))
    u, v = (plane / jax.lax.stop_gradient(jnp.abs(plane).max(0))).T  # Fourth powers stay in range.

    def inner(a: Array, b: Array) -> Array:
        return einsum("i,ij,j->", a, metric, b)

    across = v - u * inner(u, v) / inner(u, u)
    curvature = einsum("ijkl,i,j,k,l->", tensor, u, across, across, u)
    value = curvature / inner(u, u) / inner(across, across)
    return poison(value, inner(across, across) > epsilon(t) * inner(v, v))


def error(source: Source, t: Array) -> Errors:
    versions = [source.at(t, replica).tensors(_identity(t)) for replica in range(source.replicas)]
    stacked = jax.tree.map(lambda *a: jnp.stack(a), *[Errors(v.metric, v.cubic) for v in versions])
    return jax.tree.map(lambda a: a.std(0, ddof=min(len(a) - 1, 1)), stacked)


def exp(source: Source, t: Array, v: Array, *, alpha: Alpha) -> Array:
    return flow(Spray(source, alpha), jnp.stack([t, v]), jnp.ones((), t.dtype))[0]


def log(source: Source, start: Array, end: Array, *, alpha: Alpha) -> Array:
    return search.connect(Spray(source, alpha), start, end)[0, 1]


def geodesic(source: Source, start: Array, end: Array, *, times: Array, alpha: Alpha) -> Array:
    spray = Spray(source, alpha)
    nodes = search.connect(spray, start, end)

    def at(time: Array) -> Array:
        nearest = jnp.clip(jnp.round(time * shooting.SEGMENTS), 0, shooting.SEGMENTS)
        return flow(spray, nodes[nearest.astype(int)], time - nearest / shooting.SEGMENTS)[0]

    return jax.vmap(at)(times.ravel()).reshape(times.shape + start.shape)


def transport(
    source: Source, start: Array, end: Array, v: Array, *, alpha: Alpha, along: Alpha
) -> Array:
    nodes = search.connect(Spray(source, along), start, end)
    spray = Spray(source, along, alpha)
    duration = jnp.asarray(1 / shooting.SEGMENTS, v.dtype)

    def carry(v: Array, node: Array) -> tuple[Array, None]:
        return flow(spray, jnp.concatenate([node, v[None]]), duration)[2], None

    return jax.lax.scan(carry, v, nodes[:-1])[0]


def squared_distance(source: Source, start: Array, end: Array) -> Array:
    fixed, first, last = jax.lax.stop_gradient((source, start, end))
    has_twin, twin = find_twin(fixed, first, last)

    def to(known: Array, goal: tuple[Array, Array]) -> tuple[Array, Any]:
        end, counts = goal
        nodes, bound = search.shortest(Spray(fixed), first, end, known)
        length = jnp.sqrt(shooting.squared_length(Spray(fixed), nodes))
        return jnp.where(counts, jnp.fmin(known, length), known), (nodes, bound)

    # The twin comes first, as it is usually the nearer. Without one, a search that ends where it
    # starts takes no time.
    goals = jnp.stack([jnp.where(has_twin, twin, first), last]), jnp.append(has_twin, True)
    found: Any = jax.lax.scan(to, jnp.full((), jnp.inf, end.dtype), goals)[1]
    paths, bounds = found
    is_shorter = has_twin & jnp.isnan(paths[1]).any()
    end = jnp.where(is_shorter, as_twin(source, end, jnp.where(is_shorter, twin, last)), end)
    spray = Spray(source)
    nodes = jnp.where(is_shorter, paths[0], paths[1])
    square = shooting.squared_length(spray, shooting.joining(spray, nodes, start, end))
    bound = jnp.where(has_twin, bounds.min(), bounds[1])
    noise = 16 * rounding(Spray(fixed).metric(last), last)
    return poison(square, square <= (bound + noise) ** 2)
