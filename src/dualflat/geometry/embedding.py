"""How a submanifold bends within a geometry, and a model within all distributions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions import ExponentialFamily
from dualflat.geometry.local import LocalGeometry
from dualflat.geometry.operations import Alpha, orthonormal_frame, raise_index
from dualflat.geometry.sources import FamilyLocal, FamilySource, Source
from dualflat.numerics.derivatives import Map, directional, value_and_jacobian
from dualflat.numerics.domains import poison
from dualflat.numerics.errors import check_size
from dualflat.numerics.linalg import einsum, matmul


class Submanifold(Source):
    """The image of `function` in `ambient`, with the geometry that it inherits."""

    induced: Source
    ambient: Source
    function: Map

    def at(self, point: Array, replica: int = 0) -> LocalGeometry:
        return self.induced.at(point, replica)


def embedding_curvature(source: Submanifold, s: Array, *, alpha: Alpha) -> Array:
    """H[a, b]: the part of ∇ₐ∂ᵦ that is normal to the submanifold."""
    ambient = source.ambient.at(source.function(s))
    tangents, bends = _jets(source.function, s)

    def normal_part(u: Array, v: Array, bend: Array) -> Array:
        lowered = directional(lambda w: ambient.connection(w, alpha), u)(v) / 2
        acceleration = bend + raise_index(ambient, lowered)
        along = raise_index(source.at(s), matmul(ambient.metric().mv(acceleration), tangents))
        return acceleration - matmul(tangents, along)

    along_row = jax.vmap(normal_part, (None, 1, 1))
    return jax.vmap(along_row, (1, None, 1))(tangents, tangents, bends)


def statistical_curvature(source: Source, t: Array) -> Array:
    """The variance of the second derivatives of log p that no regression on the scores explains."""
    local = source.at(t)
    frame = orthonormal_frame(local.metric())
    logs = _whitened_logs(source, t)
    scores, bends = _jets(lambda z: logs(t + matmul(frame, z)), jnp.zeros_like(t))
    inverse = jnp.linalg.inv(matmul(scores.T, scores))
    residuals = bends - einsum(
        "nc,cab->nab", matmul(scores, inverse), einsum("nd,nab->dab", scores, bends)
    )
    square = einsum("nab,ac,bd,ncd->", residuals, inverse, inverse, residuals)
    return poison(square, local.is_smooth)


def _jets(function: Map, point: Array) -> tuple[Array, Array]:
    """The first and second derivatives of a map between vectors."""
    rows = jax.eval_shape(function, point).size
    check_size(rows, point.size**2, "The second derivatives", "Use fewer parameters or examples.")
    return value_and_jacobian(jax.jacfwd(function), point)


def _whitened_logs(source: Source, point: Array) -> Map:
    """The log-density as a vector, in which the dot product is the covariance at `point`."""
    local: Any = source.at(point)
    if isinstance(source, FamilySource):
        local = FamilyLocal(source.chart, point, parts=1).unpacked
        if isinstance(local.anchor, ExponentialFamily):
            return _whitened_natural(lambda t: local.chart(t).relative_to(local.anchor), point)
        local = local.embedded
    masses = local.embed(point)[0].reshape(local.observations, -1)
    roots = jnp.sqrt(jnp.where(masses > 0, masses, 1)) * (masses > 0)

    def logs(t: Array) -> Array:
        values = local.embed(t)[1].reshape(masses.shape)
        return jnp.ravel(roots * (values - jnp.sum(masses * values, axis=1, keepdims=True)))

    return logs


def _whitened_natural(member: Callable[[Array], ExponentialFamily], point: Array) -> Map:
    """Within an exponential family, the log-density is linear in θ but for a constant."""
    here = member(point)
    p, push = jax.linearize(here.with_natural, here.natural)
    return lambda t: jnp.concatenate([a.ravel() for a in p.whiten(push(member(t).natural))])
