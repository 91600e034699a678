"""The covariance of one fitted exponential family's parameters: the inverse Fisher information."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from dualflat.distributions import ExponentialFamily, MultivariateNormal, Wishart
from dualflat.distributions.categorical import Outcomes
from dualflat.fitting.covariance import Covariance, ImplicitCovariance, MatrixCovariance, Source
from dualflat.geometry.pullback import fisher_root
from dualflat.metrics import RootMetric
from dualflat.metrics.base import MAX_FRAME_DIMENSION
from dualflat.numerics.errors import check_size
from dualflat.numerics.linalg import matmul


class FamilyCovariance(NamedTuple):
    """The covariance of a distribution's flattened parameters, and which of them are identified."""

    covariance: Covariance
    """A fixed parameter has the variance 0, and one on the boundary of its domain has NaN."""
    rank: Array
    is_identified: Array


def family_covariance(
    p: ExponentialFamily, observations: Array, has_failed: Array
) -> FamilyCovariance:
    """Return the asymptotic covariance of the maximum-likelihood estimate `p`.

    `observations` is their total weight. If the fit `has_failed`, every standard error is NaN.
    """
    point, unravel = ravel_pytree(p)
    index = jnp.arange(point.size)
    rank = jnp.int32(jax.eval_shape(lambda: p.natural).size)
    is_small = point.size <= MAX_FRAME_DIMENSION
    is_identified = jnp.ones(point.size, bool)
    if isinstance(p, Outcomes | MultivariateNormal):  # Often large, and known in closed form.
        entry: Callable[..., Array] = (
            _multinomial_entries if isinstance(p, Outcomes) else _normal_entries
        )
        matrix = entry(p, index[:, None], index) / observations if is_small else None
        variances = entry(p, index, index) / observations
        return FamilyCovariance(_covariance(variances, matrix, ~has_failed), rank, is_identified)

    check_size(
        point.size, point.size, "The metric", "Use `from_expectation` for the estimate alone."
    )
    inverse = RootMetric(fisher_root(unravel, point)).invert()
    if not (p.fixed_parameters or isinstance(p, Wishart)):  # All parameters are free, and distinct.
        rank, is_identified = inverse.rank, ~inverse.unidentified
    is_known = is_identified & jnp.isfinite(p.natural).all() & ~has_failed
    frame = inverse.frame
    matrix = None if frame is None else matmul(frame, frame.T) / observations
    covariance = _covariance(inverse.diagonal / observations, matrix, is_known)
    return FamilyCovariance(covariance, rank, is_identified)


def _covariance(variances: Array, matrix: Array | None, is_known: Array) -> Covariance:
    """Wrap the matrix, or only its diagonal if the matrix is too large to keep."""
    freedom = jnp.array(jnp.inf, variances.dtype)
    fields: tuple[Array, Array, Array, Source] = (
        variances,
        is_known & ~jnp.isnan(variances),
        freedom,
        "expected",
    )
    return ImplicitCovariance(*fields) if matrix is None else MatrixCovariance(*fields, matrix)


def _multinomial_entries(p: Outcomes, i: Array, j: Array) -> Array:
    """Return the entries pᵢ (δᵢⱼ − pⱼ) / trials of the covariance for one observation."""
    interior = jnp.where((p.probs > 0) & (p.probs < 1), p.probs, jnp.nan)
    probs = jnp.append(interior, jnp.zeros(1, p.dtype))  # The last entry is for `total_count`.
    return probs[i] * ((i == j) - probs[j]) / p.trials


def _normal_entries(p: MultivariateNormal, i: Array, j: Array) -> Array:
    """Return the entries (i, j) of the covariance of a multivariate normal's estimates.

    The flat parameters are the mean and then the covariance S, by rows. For one observation, the
    mean has the covariance S, and cov(S_ab, S_cd) = S_ac S_bd + S_ad S_bc.
    """
    size, s = len(p.loc), p.covariance
    (a, b), (c, d) = divmod(i - size, size), divmod(j - size, size)
    of_covariance = jnp.where((i >= size) & (j >= size), s[a, c] * s[b, d] + s[a, d] * s[b, c], 0)
    return jnp.where((i < size) & (j < size), s[b, d], of_covariance)
