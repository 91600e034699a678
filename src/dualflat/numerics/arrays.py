"""From numbers as users hold them to arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dualflat.numerics.tracing import is_concrete

Numbers = Any
"""A number, a nested list, a NumPy or JAX array, or a pandas object."""


def as_array(value: Numbers, name: str) -> Any:
    """A real NumPy or JAX array in the value's own dtype, with NaN for whatever is missing."""
    if not is_concrete(value):
        value = jnp.asarray(value)
    elif not isinstance(value, jax.Array):
        try:
            value = _to_numpy(value)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be a rectangular array of numbers: {error}") from None
    if not (value.dtype == bool or jnp.isdtype(value.dtype, ("integral", "real floating"))):
        raise TypeError(f"{name} must hold real numbers, got dtype {value.dtype}.")
    return value


def _to_numpy(value: Numbers) -> np.ndarray:
    if np.ma.isMaskedArray(value):
        return np.ma.filled(value.astype(float), np.nan)
    array = np.asarray(value)
    if array.dtype == object and hasattr(value, "isna"):
        array = np.where(value.isna(), np.nan, array)
    if array.dtype.kind in "USMm":
        raise TypeError(f"it holds text or dates, such as {array.flat[0]!s:.40}")
    if array.dtype != object:
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    if text := next((item for item in array.flat if isinstance(item, str | bytes)), None):
        raise TypeError(f"it holds text, such as {text!r:.40}")
    return array.astype(float)


def as_floats(values: dict[str, Numbers], like: Numbers = 0.0) -> list[Any]:
    """Arrays of one float dtype: that of the floats among them and `like`, or JAX's default."""
    arrays = [as_array(value, name) for name, value in values.items()]
    typed = [
        array
        for array, value in zip(arrays, values.values(), strict=True)
        if hasattr(value, "__array__") or not is_concrete(value)
        if jnp.issubdtype(array.dtype, jnp.floating)
    ]
    dtype = jnp.result_type(like, *typed)
    return [array if array.dtype == dtype else array.astype(dtype) for array in arrays]
