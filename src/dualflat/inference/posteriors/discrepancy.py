"""Diagnostics of how far the approximation q is from the posterior p, by importance sampling.

They are the Pareto k of the weights p/q (Yao, Vehtari, Simpson and Gelman, "Yes, but did it work?",
2018), and the changes that those weights make to q's means and standard deviations.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.data.rows import row_kernel
from dualflat.distributions import Distribution
from dualflat.inference.posteriors import members
from dualflat.inference.posteriors.elbo import Elbo
from dualflat.inference.posteriors.importance import normalised, pareto_shape
from dualflat.inference.posteriors.members import Factors, family_of
from dualflat.inference.posteriors.rules import is_discrete
from dualflat.numerics.control import select
from dualflat.numerics.linalg import huge, or_one

_PAIRS = 50
"""The pairs of draws that are evaluated at once. It trades memory for speed."""
_WIDTH, _WIDE_SHARE = 4, 0.25
"""A further `_WIDE_SHARE` of the draws comes from q made `_WIDTH` times as wide, to reach mass that
q's draws would miss.
"""

WeightedMoments = tuple[Array, Array, Array]
"""Log-weights, means and variances, along (draw, weighting, unknown). The two weightings are to q
and to p.
"""


def discrepancy(elbo: Elbo, q: Factors, count: int) -> tuple[Array, Array, Array]:
    """Return Pareto k, and the largest shift of a mean and of a standard deviation.

    The shifts are in q's standard deviations. `count` is the number of draws from q.
    """
    log_ratios, mean_shift, scale_shift = _ratios_and_shifts(elbo, q, count=count)
    with np.errstate(all="ignore"):
        return pareto_shape(log_ratios), mean_shift, scale_shift


@row_kernel
def _ratios_and_shifts(elbo: Elbo, q: Factors, *, count: int) -> tuple[Array, Array, Array]:
    """Return log p − log q at the draws from q, and the two shifts.

    The same draws are weighted to q and to p, so most of the noise cancels in the differences.
    """
    blocks = count // _PAIRS // 2
    is_wide = np.arange(blocks + math.ceil(_WIDE_SHARE * blocks)) >= blocks
    share = float(is_wide.mean())
    plain, wide = ([members.widened(p, jnp.asarray(w, elbo.dtype)) for p in q] for w in (1, _WIDTH))
    # Not every family has so wide a member: a Wishart's degrees of freedom have a floor.
    wide = [select(_has_nan(p), narrow, p) for narrow, p in zip(plain, wide, strict=True)]

    def of_block(key: Array, is_wide: Array) -> tuple[Array, WeightedMoments]:
        x = members.sample_pairs(select(is_wide, wide, plain), key, _PAIRS)
        log_p, log_q = elbo.target.values(x).ravel(), members.log_density(q, x).ravel()
        log_wide = members.log_density(wide, x).ravel()
        log_proposal = jnp.logaddexp(log_q + math.log(1 - share), log_wide + math.log(share))
        log_weights = (jnp.stack([log_q, log_p], 1) - log_proposal[:, None])[..., None]
        flat = jnp.concatenate([a.reshape(2 * _PAIRS, 1, -1).astype(elbo.dtype) for a in x], 2)
        # A wide draw may overflow, or leave the target's support.
        log_weights = jnp.where(jnp.isfinite(log_weights), log_weights, -huge(flat))
        return log_p - log_q, _pooled(log_weights, jnp.where(jnp.isfinite(flat**2), flat, 0), 0)

    keys = jax.random.split(elbo.key, len(is_wide))
    ratios, moments = jax.lax.map(lambda each: of_block(*each), (keys, is_wide))
    _, means, variances = _pooled(*moments)
    scales_of_q, scales_of_p = jnp.sqrt(variances)
    # A rare outcome's standard deviation rests on a few draws, and only repeats its mean.
    is_continuous = np.concatenate(
        [np.full(p.batch_shape + p.event_shape, not is_discrete(family_of(p))).ravel() for p in q]
    )
    shifts = abs(means[1] - means[0]), abs(scales_of_p - scales_of_q) * is_continuous
    mean_shift, scale_shift = (
        jnp.where(scales_of_q == 0, 0, a / or_one(scales_of_q)).max() for a in shifts
    )
    return ratios[:blocks].ravel(), mean_shift, scale_shift


def _has_nan(p: Distribution) -> Array:
    return jnp.stack([jnp.isnan(a).any() for a in jax.tree.leaves(p)]).any()


def _pooled(log_weights: Array, means: Array, variances: Array | float) -> WeightedMoments:
    """Pool weighted groups along the first axis into one total log-weight, mean and variance."""
    weights = normalised(log_weights)
    centre = means[log_weights[:, 0, 0].argmax()]
    offsets = means - centre  # A constant then has a variance of exactly 0.
    mean = jnp.sum(weights * offsets, 0)
    variance = jnp.sum(weights * (variances + (offsets - mean) ** 2), 0)
    return log_weights.max(0) - jnp.log(weights.max(0)), centre + mean, variance
