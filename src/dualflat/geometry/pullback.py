"""The Fisher metric and the mixture connection of a model, pulled back to its parameters.

A *chart* maps a parameter vector to a distribution. Each family can *whiten* a tangent vector, that
is, express it in coordinates in which its Fisher metric is the identity. The chart's derivative
followed by whitening is therefore a square root A of the model's Fisher metric, G = AᵀA.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from dualflat.distributions import Distribution, ExponentialFamily
from dualflat.metrics import RootMetric
from dualflat.numerics.derivatives import directional, jacobian
from dualflat.numerics.errors import check_size
from dualflat.numerics.linalg import matmul
from dualflat.staging.tracing import outputs_that_vary

Chart = Callable[[Array], Distribution]


def whitened_differential(chart: Chart, point: Array) -> Callable[[Array], Array]:
    """Return the linear map A for which AᵀA is the Fisher metric, less rows that are always 0."""
    return whitened(*jax.linearize(chart, point), point)


def whitened(p: Distribution, push: Callable, like: PyTree) -> Callable[[PyTree], Array]:
    """Return `whitened_differential`, given the chart's value p and its linearisation `push`.

    `like` is an example of a tangent vector. Rows are dropped for those parameters of p that the
    chart holds fixed, such as the scale in a regression with known noise.
    """
    varies = outputs_that_vary(lambda v: p.whiten(push(v)), like)

    def differential(v: PyTree) -> Array:
        parts = [part.ravel() for part, kept in zip(p.whiten(push(v)), varies, strict=True) if kept]
        return jnp.concatenate(parts) if parts else jnp.zeros(1, p.dtype)

    return differential


def fisher_root(chart: Chart, point: Array) -> Array:
    """Return the matrix A, with a column for each parameter, for which AᵀA is the Fisher metric."""
    return jacobian(whitened_differential(chart, point), point)


def fisher_frame(chart: Chart, point: Array) -> Array:
    """Return columns that are orthonormal in the Fisher metric, with zeros for null directions."""
    frame = RootMetric(fisher_root(chart, point)).invert().frame
    assert frame is not None
    return frame


def fisher_product(
    differential: Callable[[PyTree], Array], v: PyTree, weights: ArrayLike = 1
) -> PyTree:
    """Return Aᵀ diag(weights) A v for a whitened differential A, without forming a matrix."""
    image = differential(v)
    return jax.linear_transpose(differential, v)((weights * image).astype(image.dtype))[0]


def natural_frame(p: ExponentialFamily, directions: Array) -> Array:
    """Return a matrix whose columns combine the rows of `directions` into orthonormal ones at p.

    The directions are in the natural parameters θ, whose Hessian can be singular to rounding, so a
    solver works in this basis. Dependent directions give zero columns. It has no derivatives.
    """
    check_size(len(directions), max(directions.shape), "The metric", "Use fewer constraints.")
    p, directions = jax.lax.stop_gradient((p, directions))

    def chart(z: Array) -> Distribution:
        return p.with_natural(p.natural + matmul(z, directions))

    return fisher_frame(chart, jnp.zeros(len(directions), p.dtype))


def christoffel(chart: Chart, point: Array, v: Array, w: Array) -> Array:
    """Return the mixture connection Γ⁽⁻¹⁾(v, v; w) of a model, summed over batch axes.

    One term comes from the chart's second derivative, and the other from the family's connection.
    """
    (p, velocity), (_, acceleration) = jax.jvp(lambda t: jax.jvp(chart, (t,), (v,)), (point,), (v,))
    tangent = directional(chart, w)(point)
    return jnp.sum(p.inner(acceleration, tangent) + p.connection(velocity, tangent))
