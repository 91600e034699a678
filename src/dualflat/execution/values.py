"""Conversions between JAX's arrays and the NumPy interpreter's, and copies that JAX can adopt.

An `aval` is an abstract value: the shape and dtype of a variable in a jaxpr. On a CPU, JAX may
*adopt* a NumPy array, which means that it uses the same memory instead of copying it.
"""

import math
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from dualflat.execution.equations import shape_and_dtype
from dualflat.execution.rules import random

_DTYPES = {
    np.dtype(code) for code in ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"]
} | {jax.dtypes.float0}
_GENERATOR = "threefry2x32"
_ADOPTED_FROM = 4096
"""A copy with at least this many entries is aligned, which is quicker than JAX's second copy."""


def has_numpy_form(aval: Any) -> bool:
    """Return whether the NumPy interpreter can hold a value of this abstract type.

    It cannot hold half precision, complex numbers, mutable references, or the keys of any random
    generator but Threefry.
    """
    if not isinstance(aval, jax.core.ShapedArray):
        return False
    if isinstance(aval.dtype, np.dtype):
        return aval.dtype in _DTYPES
    return str(aval.dtype) == "key<fry>"


def to_numpy(value: Any, aval: Any) -> Any:
    """Convert a value to a NumPy array or scalar. A random key becomes one 64-bit integer."""
    if isinstance(aval.dtype, np.dtype):
        return np.asarray(value, aval.dtype)[()]
    with jax.core.eval_context():  # An outer `jit` may be tracing.
        return random.wrap(np.asarray(jax.random.key_data(value)))


def from_numpy(value: Any, aval: Any) -> Any:
    """Convert a NumPy value to a JAX array of this abstract type. A weak scalar stays weak."""
    if not isinstance(aval.dtype, np.dtype):
        return jax.random.wrap_key_data(jax.device_put(random.unwrap(value)), impl=_GENERATOR)
    if aval.dtype == jax.dtypes.float0:
        return np.zeros(*shape_and_dtype(aval))
    if aval.weak_type and not aval.shape and aval.dtype == jax.typeof(value.item()).dtype:
        return jax.device_put(value.item())
    return jax.device_put(np.array(value))  # A copy, as it may be a view of the caller's data.


def owned(value: Any) -> Any:
    """Return a copy of a NumPy array, and any other value as it is.

    Without the copy, JAX might adopt the array, and a result would change if the caller wrote to
    it.
    """
    if not isinstance(value, np.ndarray) or value.dtype.hasobject or not value.dtype.itemsize:
        return value
    if value.size < _ADOPTED_FROM:
        return value.copy()
    copy = aligned_zeros(value.shape, value.dtype)
    copy[...] = value
    return copy


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return zeros in memory that is aligned to 64 bytes, which JAX adopts without copying."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    offset = -memory.ctypes.data % 64
    return memory[offset : offset + size].view(dtype).reshape(shape)
