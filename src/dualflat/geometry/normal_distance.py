"""The Fisher-Rao distance between multivariate normals, by a lift to positive definite matrices.

A normal in d dimensions lifts to a positive definite matrix of size 2d + 1. The lift is unique up
to a skew-symmetric matrix of size d, and is a Riemannian submersion (Kobayashi). So the distance
is the least distance between two lifts. That between matrices has a closed form, and Newton's
method minimises it over the skew-symmetric matrix.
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
    """Return the squared Fisher-Rao distance between two normals, or NaN if the solver fails."""
    size, lower = len(p.loc), jnp.linalg.cholesky(p.covariance)
    rows, columns = np.tril_indices(size, -1)
    check_size(
        len(rows), (4 * size + 2) ** 2, "The Hessian's terms", "Use `kl`, or fewer dimensions."
    )
    # An affine map, which is an isometry, takes p to the standard normal.
    mean = whiten_vector(lower, q.loc - p.loc)
    root = cholesky_ratio(q.covariance, p.covariance)[0]
    inverse = solve_lower(root, identity_like(root)).T
    zero_column = jnp.zeros_like(mean)[:, None]

    def squared_lift_distance(entries: Array) -> Array:
        """Return the squared distance from I to q's lift, given the skew matrix's lower entries."""
        skew = jnp.zeros_like(root).at[rows, columns].set(entries)
        corner = matmul(skew - skew.T - outer(mean) / 2, inverse)
        lift = jnp.block(
            [
                [inverse, zero_column, jnp.zeros_like(root)],
                [matmul(mean, inverse)[None], jnp.ones((1, 1), mean.dtype), zero_column.T],
                [corner, -mean[:, None], root],
            ]
        )
        # The singular values come in reciprocal pairs, and only the large ones are accurate. They
        # are the eigenvalues above 1 of a symmetric matrix of twice the size.
        zeros = jnp.zeros_like(lift)
        return 2 * _sum_log_squares(jnp.block([[zeros, lift], [lift.T, zeros]]))

    if size == 1:
        return squared_lift_distance(jnp.zeros(0, mean.dtype))
    # Symmetry can make 0 a saddle, so the search starts a little off it.
    nudge = 0.01 * jnp.minimum(1, jax.lax.stop_gradient(jnp.sum(mean**2)))
    start = nudge * generic(rows.shape, mean.dtype)
    # The solver judges rounding by the cost's size, which the 1 keeps away from 0.
    best, _ = solve_gradient(lambda k: 1 + squared_lift_distance(k), 0 * start, start, convex=False)
    return squared_lift_distance(best)


@jax.custom_jvp
def _sum_log_squares(x: Array) -> Array:
    """Return Σ log² λ over the eigenvalues λ > 1 of a symmetric matrix.

    Its derivatives are written out, since those of `eigh` are infinite at repeated eigenvalues.
    """
    return jnp.sum(jnp.log(jnp.maximum(jnp.linalg.eigvalsh(x), 1)) ** 2)


def _term_derivatives(values: Array) -> Array:
    """Return the derivative of each eigenvalue's term in `_sum_log_squares`."""
    above = jnp.maximum(values, 1)
    return 2 * jnp.log(above) / above


@jax.custom_jvp
def _sum_log_squares_gradient(x: Array) -> Array:
    """Return the gradient of `_sum_log_squares`, as a symmetric matrix."""
    values, axes = jnp.linalg.eigh(x)
    return matmul(axes * _term_derivatives(values), axes.T)


def _hessian_product(tangent: Array, _: Array, x: Array) -> Array:
    """Return the derivative of `_sum_log_squares_gradient` at x along a tangent.

    This is Daleckii and Krein's formula. Its divided differences become second derivatives where
    eigenvalues are tied.
    """
    values, axes = jnp.linalg.eigh(x)
    gaps, middle = values[:, None] - values, (values[:, None] + values) / 2
    near = rounding_tolerance(x)
    tied = jnp.abs(gaps) <= near * jnp.maximum(middle, 1)
    above = jnp.maximum(middle, 1)
    # The second derivative jumps at the eigenvalue 1, where the mean of both sides is right.
    share = jnp.where(jnp.abs(middle - 1) <= near, 0.5, middle > 1)
    second_derivatives = 2 * (1 - jnp.log(above)) / above**2 * share
    rises = _term_derivatives(values)[:, None] - _term_derivatives(values)
    ratios = jnp.where(tied, second_derivatives, rises / jnp.where(tied, 1, gaps))
    return matmul(matmul(axes, ratios * matmul(matmul(axes.T, tangent), axes)), axes.T)


_sum_log_squares.defjvps(lambda tangent, _, x: jnp.sum(_sum_log_squares_gradient(x) * tangent))
_sum_log_squares_gradient.defjvps(_hessian_product)
