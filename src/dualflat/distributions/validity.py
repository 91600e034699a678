"""Handling the members of a batch that are invalid, or for which a formula is not used.

Under `jit` a bad parameter cannot raise an error, so its member is "poisoned": filled with NaN.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.execution.policy import lazy_jit
from dualflat.numerics.linalg import leading


@lazy_jit
def is_invalid_member(p: Any) -> Array:
    """Return which members of a batch have a NaN parameter, as an array of `batch_shape`."""
    rank = len(p.batch_shape)
    flags = [jnp.isnan(leaf).any(range(rank, leaf.ndim)) for leaf in jax.tree.leaves(p)]
    return jnp.stack(flags).any(0)


def stop_gradient_where(mask: Array, value: Any) -> Any:
    """Stop the gradient of a distribution or of arrays, in the members for which `mask` is true.

    Use it on the inputs of a formula whose result is discarded there. Reverse mode would multiply
    the formula's derivative by 0, which gives NaN if that derivative is infinite.
    """
    value = value.broadcast_to(mask.shape) if hasattr(value, "batch_shape") else value
    return jax.tree.map(lambda a: jnp.where(leading(mask, a), jax.lax.stop_gradient(a), a), value)
