"""Recognising a recorded value as a limit of censoring or truncation, in spite of rounding.

An observation is censored if it equals its limit. If one of the two was stored in float32, an
exact comparison would treat the censored observation as an ordinary one.
"""

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.numerics.linalg import epsilon

_FLOAT32_DIGITS = 7
"""The significant decimal digits that float32 holds."""


def onto_limit(x: Array, limit: Array) -> Array:
    """Return `x`, with each value that differs from `limit` only by rounding replaced by `limit`.

    Those are the floats next to the limit, the limit's float32 copy, and the short decimal whose
    float32 copy the limit is. A wider tolerance is not used, since near a large limit such as a
    date it would swallow real observations.
    """
    value, target = jax.lax.stop_gradient((jnp.asarray(x, jnp.result_type(x, limit)), limit))
    is_limit = _is_next_to(value, target) | _is_float32_copy(value, target)
    is_limit |= _is_float32_copy(target, value) & _is_short_decimal(value)
    return jnp.where(is_limit & (value != target), limit, x)


def _is_next_to(x: Array, other: Array) -> Array:
    """Return whether two numbers agree to within a few roundings."""
    return abs(x - other) < 4 * epsilon(other) * abs(other)


def _is_float32_copy(copy: Array, original: Array) -> Array:
    """Return whether `copy` is `original` rounded to float32 (8 exponent and 23 mantissa bits).

    A multiple of ¼ is likely to be an exact observation, so it is never taken for a copy.
    """
    return (copy == jax.lax.reduce_precision(original, 8, 23)) & (4 * copy != jnp.round(4 * copy))


def _is_short_decimal(x: Array) -> Array:
    """Return whether `x` has at most `_FLOAT32_DIGITS` significant decimal digits."""
    shifted = x * 10 ** (_FLOAT32_DIGITS - 1 - jnp.floor(jnp.log10(abs(x))))
    return _is_next_to(shifted, jnp.round(shifted))
