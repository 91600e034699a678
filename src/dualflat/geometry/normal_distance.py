"""The Fisher-Rao distance between multivariate normals.

A normal in d dimensions lifts to a positive definite matrix of size 2d + 1, up to a skew matrix,
and that lift is a Riemannian submersion (Kobayashi). So the distance is the shortest one between
the lifts, each of which is known in closed form.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.distributions import MultivariateNormal
from dualflat.numerics.errors import check_size
from dualflat.numerics.linalg import generic, matmul
from dualflat.numerics.matrices import (
    cholesky_ratio,
    identity_like,
    outer,
    solve_lower,
    whiten_vector,
)
from dualflat.numerics.newton import solve_gradient
from dualflat.numerics.tolerances import rounding_tolerance


def squared_normal_distance(p: MultivariateNormal, q: MultivariateNormal) -> Array:
    size, lower = len(p.loc), jnp.linalg.cholesky(p.covariance)
    rows, columns = np.tril_indices(size, -1)
    check_size(
        len(rows), (4 * size + 2) ** 2, "The Hessian's terms", "Use `kl`, or fewer dimensions."
    )
    # An affine map, which is an isometry, takes p to the standard normal.
    mean = whiten_vector(lower, q.loc - p.loc)
    root = cholesky_ratio(q.covariance, p.covariance)[0]
    inverse = solve_lower(root, identity_like(root)).T
    blank = jnp.zeros_like(mean)[:, None]

    def squared(entries: Array) -> Array:
        skew = jnp.zeros_like(root).at[rows, columns].set(entries)
        corner = matmul(skew - skew.T - outer(mean) / 2, inverse)
        lift = jnp.block(
            [
                [inverse, blank, jnp.zeros_like(root)],
                [matmul(mean, inverse)[None], jnp.ones((1, 1), mean.dtype), blank.T],
                [corner, -mean[:, None], root],
            ]
        )
        # The singular values come in reciprocal pairs, and only the large ones are accurate.
        zeros = jnp.zeros_like(lift)
        return 2 * _log_squares(jnp.block([[zeros, lift], [lift.T, zeros]]))

    if size == 1:
        return squared(jnp.zeros(0, mean.dtype))
    # Symmetry can make 0 a saddle, so the search starts a little off it.
    nudge = 0.01 * jnp.minimum(1, jax.lax.stop_gradient(jnp.sum(mean**2)))
    start = nudge * generic(rows.shape, mean.dtype)
    return squared(solve_gradient(lambda k: 1 + squared(k), 0 * start, start, convex=False)[0])


@jax.custom_jvp
def _log_squares(x: Array) -> Array:
    """Σ log² λ over the eigenvalues λ > 1 of a symmetric matrix."""
    return jnp.sum(jnp.log(jnp.maximum(jnp.linalg.eigvalsh(x), 1)) ** 2)


def _slopes(values: Array) -> Array:
    above = jnp.maximum(values, 1)
    return 2 * jnp.log(above) / above


@jax.custom_jvp
def _gradient(x: Array) -> Array:
    values, axes = jnp.linalg.eigh(x)
    return matmul(axes * _slopes(values), axes.T)


def _hessian_product(tangent: Array, _: Array, x: Array) -> Array:
    """Return the Hessian's product with a tangent.

    It uses divided differences, which stay finite at repeated eigenvalues.
    """
    values, axes = jnp.linalg.eigh(x)
    gaps, middle = values[:, None] - values, (values[:, None] + values) / 2
    near = rounding_tolerance(x)
    tied = jnp.abs(gaps) <= near * jnp.maximum(middle, 1)
    above = jnp.maximum(middle, 1)
    share = jnp.where(jnp.abs(middle - 1) <= near, 0.5, middle > 1)
    bend = 2 * (1 - jnp.log(above)) / above**2 * share
    rises = _slopes(values)[:, None] - _slopes(values)
    ratios = jnp.where(tied, bend, rises / jnp.where(tied, 1, gaps))
    return matmul(matmul(axes, ratios * matmul(matmul(axes.T, tangent), axes)), axes.T)


_log_squares.defjvps(lambda tangent, _, x: jnp.sum(_gradient(x) * tangent))
_gradient.defjvps(_hessian_product)
