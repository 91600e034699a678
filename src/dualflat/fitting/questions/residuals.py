"""Randomised quantile residuals, standard normal if the model is right (Dunn and Smyth, 1996)."""

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions import Distribution, IntervalCensored
from dualflat.distributions.cumulative import log_cell_probs, log_tails
from dualflat.distributions.cuts import Cuts
from dualflat.distributions.modified import as_read, on_limits
from dualflat.distributions.normal import Normal
from dualflat.execution.policy import lazy_jit


@lazy_jit
def quantile_residuals(p: Distribution, y: Array, key: Array) -> Array:
    """Return Φ⁻¹(F(y)) for each response y, where F is the distribution function of `p`.

    Where F jumps at y, or y is a censoring interval, a value is drawn uniformly from the range that
    F covers there. The smaller tail is used, in logarithms, so extreme residuals keep their digits.
    """
    ends = y, y
    if isinstance(p, IntervalCensored):
        p, ends = p.base, (y[..., 0], y[..., 1])
    share = jax.random.uniform(key, ends[0].shape, y.dtype, jnp.finfo(y.dtype).eps)
    is_exact = ends[0] == ends[1]
    lower, upper = (jnp.where(is_exact, as_read(p, end), on_limits(p, end)) for end in ends)
    below, atom, above = log_cell_probs(p, Cuts.around(lower, upper, p.batch_shape))
    below = jnp.logaddexp(below, atom + jnp.log1p(-share))
    above = jnp.logaddexp(above, atom + jnp.log(share))
    smaller = jnp.minimum(below, above)
    z = jax.scipy.special.ndtri(jnp.exp(jnp.maximum(smaller, jnp.log(jnp.finfo(y.dtype).tiny) + 1)))
    for _ in range(6):  # Newton's method goes on where the probability itself would underflow.
        log_cdf = log_tails(standard := Normal(0 * z, 0 * z + 1), z)[0]
        z += (smaller - log_cdf) * jnp.exp(log_cdf - standard.log_density(z))
    return jnp.where(below < above, 1, -1) * jnp.where(smaller == -jnp.inf, -jnp.inf, z)
