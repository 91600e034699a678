"""Extrinsic curvature: of a submanifold within a geometry, and of a model among all distributions.

The first is Amari's α-embedding curvature, a second fundamental form. The second is Efron's
statistical curvature (1975), which measures how far a model is from an exponential family.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions import ExponentialFamily
from dualflat.geometry.local import Alpha, LocalGeometry, jacobian_and_hessian
from dualflat.geometry.operations import orthonormal_frame, raise_index
from dualflat.geometry.sources import FamilyLocal, FamilySource, Source
from dualflat.numerics.derivatives import Map
from dualflat.numerics.domains import poison
from dualflat.numerics.linalg import einsum, matmul


class Submanifold(Source):
    """The image of a map into an ambient geometry."""

    induced: Source
    """The geometry that the submanifold inherits, in its own coordinates s."""
    ambient: Source
    function: Map
    """The map from s to the ambient coordinates."""

    def at(self, point: Array, replica: int = 0) -> LocalGeometry:
        return self.induced.at(point, replica)


def embedding_curvature(source: Submanifold, s: Array, *, alpha: Alpha) -> Array:
    """Return H[a, b], the part of ∇ₐ∂ᵦ that is normal to the submanifold, as an ambient vector."""
    ambient = source.ambient.at(source.function(s))
    tangents, second_derivatives = jacobian_and_hessian(source.function, s)

    def normal_part(u: Array, v: Array, second_derivative: Array) -> Array:
        correction = raise_index(ambient, ambient.bilinear_connection(v, u, alpha))
        acceleration = second_derivative + correction
        along = raise_index(source.at(s), matmul(ambient.metric().mv(acceleration), tangents))
        return acceleration - matmul(tangents, along)

    along_row = jax.vmap(normal_part, (None, 1, 1))
    return jax.vmap(along_row, (1, None, 1))(tangents, tangents, second_derivatives)


def statistical_curvature(source: Source, t: Array) -> Array:
    """Return γ²: the variance of log p's second derivatives, after regression on the scores."""
    local = source.at(t)
    frame = orthonormal_frame(local.metric())
    log_density = _whitened_log_density(source, t)
    scores, hessians = jacobian_and_hessian(
        lambda z: log_density(t + matmul(frame, z)), jnp.zeros_like(t)
    )
    inverse_metric = jnp.linalg.inv(matmul(scores.T, scores))
    covariances = einsum("nd,nab->dab", scores, hessians)
    residuals = hessians - einsum("nc,cab->nab", matmul(scores, inverse_metric), covariances)
    square = einsum("nab,ac,bd,ncd->", residuals, inverse_metric, inverse_metric, residuals)
    return poison(square, local.is_smooth)


def _whitened_log_density(source: Source, point: Array) -> Map:
    """Return t ↦ log p(·; t) as a vector whose dot products are covariances at `point`."""
    local: Any = source.at(point)
    if isinstance(source, FamilySource):
        local = FamilyLocal(source.chart, point, parts=1).unpacked
        if isinstance(local.member, ExponentialFamily):
            return _whitened_natural(lambda t: local.chart(t).relative_to(local.member), point)
        local = local.embedded
    masses = local.embed(point)[0].reshape(local.observations, -1)
    root_masses = jnp.sqrt(jnp.where(masses > 0, masses, 1)) * (masses > 0)  # Smooth also at 0.

    def whitened(t: Array) -> Array:
        logs = local.embed(t)[1].reshape(masses.shape)
        return jnp.ravel(root_masses * (logs - jnp.sum(masses * logs, axis=1, keepdims=True)))

    return whitened


def _whitened_natural(member: Callable[[Array], ExponentialFamily], point: Array) -> Map:
    """Return `_whitened_log_density` in an exponential family, where it is linear in θ."""
    here = member(point)
    p, to_tangent = jax.linearize(here.with_natural, here.natural)
    return lambda t: jnp.concatenate([a.ravel() for a in p.whiten(to_tangent(member(t).natural))])
