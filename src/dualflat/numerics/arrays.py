"""Checked conversion of users' numbers to arrays, and a few functions along batch axes.

No conversion here changes a value silently. A missing entry becomes NaN, and an integer that the
target dtype would round, such as a timestamp in float32, is refused.
"""

import math
from collections.abc import Callable
from functools import partial
from numbers import Complex
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from dualflat.execution.marks import library_code
from dualflat.execution.policy import is_plain, lazy_jit
from dualflat.execution.values import owned
from dualflat.numerics.containers import integers_in, to_ndarray
from dualflat.numerics.control import is_concrete
from dualflat.numerics.domains import REAL, Domain
from dualflat.numerics.errors import PrecisionError
from dualflat.numerics.frames import check_paired, is_missing
from dualflat.numerics.linalg import leading
from dualflat.numerics.sharding import is_readable

Shape = tuple[int, ...]
Numbers = Any
"""A number, a nested list, a NumPy or JAX array, or a frame or series of any library."""


def as_array(value: Numbers, name: str, floats: DTypeLike = np.float64) -> Any:
    """Convert to a real NumPy or JAX array of the value's dtype, with NaN for missing entries.

    `name` is what error messages call the value. Integers that have to become floats, because they
    stand beside a missing entry or a column of floats, must be exact in the dtype `floats`.

    Raises:
        TypeError: If the value is ragged, or holds text, dates or complex numbers.
        PrecisionError: If an integer would be rounded.
    """
    if not is_concrete(value):
        value = jnp.asarray(value)
    elif not isinstance(value, jax.Array):
        try:
            value = to_ndarray(value, partial(_exact_floats, dtype=floats, name=name))
        except (OverflowError, TypeError, ValueError) as error:
            raise TypeError(f"{name} must be a rectangular array of numbers: {error}") from None
    if not (value.dtype == bool or jnp.isdtype(value.dtype, ("integral", "real floating"))):
        raise TypeError(f"{name} must hold real numbers, got dtype {value.dtype}.")
    return value


def _exact_floats(array: np.ndarray, dtype: DTypeLike, name: str) -> np.ndarray:
    """Convert an array of integers or of objects to floats, unless `dtype` would round one."""
    if array.dtype != object:
        return cast(array, dtype, name) if array.dtype.kind in "iu" else array
    with np.errstate(over="ignore"):
        for integer in integers_in(array):
            if abs(integer) > 2**8 and float(np.array(float(integer), dtype)) != integer:
                raise _rounding_error(integer, dtype, name)
    numbers = [np.nan if is_missing(item) else item for item in array.flat]
    return np.array(numbers, object).astype(float).reshape(array.shape)


def _rounding_error(integer: int, dtype: DTypeLike, name: str) -> PrecisionError:
    return PrecisionError(
        f"{name} holds the integer {integer}, which {np.dtype(dtype)} cannot hold. Subtract an "
        "origin first, or convert it to floats yourself to accept the rounding."
    )


def cast(array: Any, dtype: DTypeLike, name: str) -> Any:
    """Convert an array to a dtype, after checking its integers with `with_exact_integers`."""
    return array if array.dtype == dtype else with_exact_integers(array, dtype, name).astype(dtype)


def with_exact_integers(array: Any, dtype: DTypeLike, name: str) -> Any:
    """Return the array, after checking that `dtype` would not round or wrap any integer in it.

    Such an integer raises `PrecisionError`. If the array is traced or sharded, its values cannot be
    read. It is then cast to a float `dtype` here, with NaN for such an integer.
    """
    if not (jnp.issubdtype(array.dtype, jnp.integer) and array.size):
        return array
    is_float = jnp.issubdtype(dtype, jnp.floating)
    limit = 2 ** (jnp.finfo(dtype).nmant + 1) if is_float else jnp.iinfo(dtype).max
    if jnp.iinfo(array.dtype).max <= limit:
        return array
    if not is_readable(array):
        with library_code():
            new = array.astype(dtype)
            return jnp.where(new.astype(array.dtype) == array, new, jnp.nan) if is_float else array
    given = np.asarray(array)
    if -limit <= given.min() and given.max() <= limit:
        return array
    with np.errstate(invalid="ignore"):
        stored = given.astype(dtype).astype(given.dtype) if is_float else given.clip(-limit, limit)
    for integer in given[stored != given][:1]:
        raise _rounding_error(integer, dtype, name)
    return array


def is_list_of_numbers(node: object) -> bool:
    """Return whether a node of a pytree is really an array, written as nested lists."""
    if not isinstance(node, list) or not node:
        return False
    if all(isinstance(item, Complex) for item in node):
        return True
    return all(map(is_list_of_numbers, node)) and len({np.shape(item) for item in node}) == 1


def as_floats(values: dict[str, Numbers], like: Numbers = 0.0) -> list[Any]:
    """Convert named values to arrays of one float dtype, which share no memory with the caller's.

    The dtype is that of the float arrays among them and `like`, or else JAX's default. The values
    will be paired by position, so pandas labels that would pair them otherwise are refused.
    """
    arrays = [as_array(value, name) for name, value in values.items()]
    check_paired(values)
    typed = [
        array
        for array, value in zip(arrays, values.values(), strict=True)
        if hasattr(value, "__array__") or not is_concrete(value)
        if jnp.issubdtype(array.dtype, jnp.floating)
    ]
    dtype = jnp.result_type(like, *typed)
    return [owned(array) if array.dtype == dtype else array.astype(dtype) for array in arrays]


def as_inside(domain: Domain, value: Numbers, name: str, like: Any = 0.0) -> Array:
    """Convert to a float array that must lie in the domain. Its dtype is promoted with `like`."""
    return domain.guard(as_floats({name: value}, like=like)[0], name)


def as_scalar_inside(domain: Domain, value: Numbers, name: str, like: Any = 0.0) -> Array:
    """Convert to one float, and check that it lies in the domain."""
    scalar = as_inside(domain, value, name, like)
    if scalar.ndim:
        raise ValueError(f"{name} must be one number, got shape {scalar.shape}. Use `jax.vmap`.")
    return scalar


def as_point(value: Numbers, name: str, like: Any = 0.0) -> jax.Array:
    """Convert to one vector of finite coordinates. A number counts as a vector of length 1."""
    point = as_inside(REAL, value, name, like)
    if point.ndim > 1 or not point.size:
        raise ValueError(f"{name} must be one vector, got shape {point.shape}. Use `jax.vmap`.")
    return to_jax(point.reshape(-1))


def average(values: jax.Array, weights: jax.Array) -> jax.Array:
    """Return the weighted mean along the first axis, for weights that sum to 1.

    A second pass corrects the rounding, so equal values give exactly that value. An entry of weight
    0 may be NaN or infinite.
    """
    weights = leading(weights, values)
    values = jnp.where((weights == 0) & ~jnp.isfinite(values), 0, values)
    rough = jnp.sum(weights * values, axis=0)
    correction = jax.lax.stop_gradient(jnp.sum(weights * (values - rough), axis=0))
    return rough + jnp.where(jnp.isfinite(rough), correction, 0)


def weighted_median(values: jax.Array, weights: jax.Array) -> jax.Array:
    """Return the least value at which the cumulative weight reaches ½. The weights sum to 1."""
    values, weights = jax.lax.sort_key_val(values, weights)
    return values[jnp.argmax(jnp.cumsum(weights) >= 0.5)]


def map_batch(
    function: Callable[..., Any], batch: tuple[int, ...], *args: Any, chunk: int = 1024
) -> Any:
    """Apply a function to each member of a batch, as nested `vmap`s would.

    All leaves of `args` begin with the axes `batch`. At most `chunk` members are computed at once,
    which bounds the memory of the function's intermediate results.
    """
    if not batch:
        return function(*args)
    size = math.prod(batch)
    flat = jax.tree.map(lambda a: a.reshape(size, *a.shape[len(batch) :]), args)
    if size <= chunk:
        results = jax.vmap(function)(*flat)
    else:  # Equal chunks, so that the function is compiled once.
        chunks = -(-size // chunk)
        indices = jnp.minimum(jnp.arange(chunks * -(-size // chunks)), size - 1).reshape(chunks, -1)
        results = jax.lax.map(
            lambda i: jax.vmap(function)(*jax.tree.map(lambda a: a[i], flat)), indices
        )
        results = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:size], results)
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), results)


@lazy_jit
def fill_zero_weight_rows(rows: Any, weights: jax.Array) -> Any:
    """Replace each row of weight 0 by the heaviest row, since it may hold anything, even NaN."""
    is_heaviest = jnp.arange(len(weights)) == jnp.argmax(weights)

    def filled(a: jax.Array) -> jax.Array:
        if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
            return a
        # A sum finds that row without gathering the others from their devices.
        heaviest = jax.vmap(jnp.where, (0, 0, None))(is_heaviest, a, 0).sum(0).astype(a.dtype)
        return jax.vmap(jnp.where, (0, 0, None))(weights != 0, a, heaviest)

    return jax.tree.map(filled, rows)


def on_host(array: Any) -> Any:
    """Return a concrete CPU array as NumPy's, since JAX would compile each operation on it."""
    return np.asarray(array) if is_plain([array]) else array


def to_jax(value: Any, dtype: Any = None) -> jax.Array:
    """Convert as `jnp.asarray` does, but without compiling a program for a NumPy value."""
    if isinstance(value, jax.Array) and (dtype is None or dtype == value.dtype):
        return value
    if is_plain([value]):
        return jax.device_put(np.array(value, dtype))
    return jnp.asarray(value, dtype)
