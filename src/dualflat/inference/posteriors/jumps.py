"""A test for discontinuities of the log-density, to which gradient estimates are blind.

Along a segment between two draws, the change of log p must equal the integral of its gradient. What
is left over is a jump.
"""

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.data.rows import row_kernel
from dualflat.inference.posteriors.elbo import ROUNDING, Elbo, Estimate
from dualflat.inference.posteriors.members import Factors, sample_pairs, widened
from dualflat.inference.posteriors.target import Anchor, Target
from dualflat.numerics.linalg import epsilon, or_one

_SEGMENTS = 16
"""The segments tested at each width. More would find rarer jumps, at a proportional cost."""
_NODES = 16
"""The nodes of the trapezoid rule on a segment. More would tell smaller jumps from curvature."""
_WIDTHS = (1, 1.5, 2, 3, 4)
"""The widths of the draws, as multiples of q's. The last reaches about 8 standard deviations."""


@row_kernel
def largest_jump(elbo: Elbo, here: Estimate, checks_tails: Array) -> Array:
    """Return the mean jump of log p between two draws from the approximation q, in nats.

    With `checks_tails`, wider draws are tested too. A jump that they cross is discounted by how
    much lower q's density is there, and the largest result is returned.
    """
    anchor = elbo.target.anchor(here.q)

    def include(index: Array, largest: Array) -> Array:
        width = jnp.asarray(_WIDTHS, elbo.dtype)[index]
        key = jax.random.fold_in(elbo.key, here.draws.first + index)
        jumps = _unexplained_changes(elbo.target, [widened(p, width) for p in here.q], key, anchor)
        # The fraction of draws beyond the jump tells how many standard deviations away it is.
        beyond = jumps.mean() ** 2 / or_one(jnp.mean(jumps**2)) / 2
        discount = width * jnp.exp((1 - width**2) * jax.scipy.special.ndtri(beyond) ** 2 / 2)
        return jnp.fmax(largest, jumps.mean() * discount)

    count = jnp.where(checks_tails, len(_WIDTHS), 1).astype(jnp.int32)
    return jax.lax.fori_loop(0 * count, count, include, jnp.zeros((), elbo.dtype))


def _unexplained_changes(target: Target, q: Factors, key: Array, anchor: Anchor) -> Array:
    """Return, for random segments, the change of log p that its gradient does not integrate to."""
    ends = sample_pairs(q, key, _SEGMENTS)
    times = jnp.linspace(0, 1, _NODES, dtype=q[0].dtype)

    def between(a: Array, is_smooth: bool) -> Array:
        start, t = a[:, :1], times.reshape(-1, *[1] * (a.ndim - 2))
        return (1 - t) * start + t * a[:, 1:] if is_smooth else start.repeat(_NODES, axis=1)

    values, gradients = target.evaluate(list(map(between, ends, target.smooth)), key, anchor)
    rates = jnp.zeros_like(values)
    for gradient, a in zip(gradients, ends, strict=True):
        if gradient is not None:
            rates += (gradient * jnp.diff(a, axis=1)).reshape(*rates.shape, -1).sum(2)
    remainder = values[:, -1] - values[:, 0] - jnp.trapezoid(rates, times)
    # This bounds the error of the trapezoid rule, also at a kink.
    error = jnp.abs(jnp.diff(rates, 2)).mean(1)
    error += ROUNDING * epsilon(remainder) * jnp.abs(values).max(1)
    return jnp.fmax(jnp.abs(remainder) - error, 0)
