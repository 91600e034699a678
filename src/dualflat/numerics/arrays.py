"""Arrays from numbers as users hold them, and functions that work along batch axes."""

import math
from collections.abc import Callable, Sequence, Sized
from decimal import Decimal
from functools import partial
from itertools import chain
from numbers import Complex, Integral
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from dualflat.execution.marks import own_code
from dualflat.execution.policy import is_plain, lazy_jit
from dualflat.execution.values import owned
from dualflat.numerics.control import is_concrete
from dualflat.numerics.domains import REAL, Domain
from dualflat.numerics.errors import PrecisionError
from dualflat.numerics.frames import as_frame, check_paired, is_missing
from dualflat.numerics.linalg import leading
from dualflat.numerics.sharding import is_readable

if TYPE_CHECKING:
    import narwhals as nw

Shape = tuple[int, ...]
Numbers = Any
"""A number, a nested list, a NumPy or JAX array, or a frame or series of any library."""
ToFloats = Callable[[np.ndarray], np.ndarray]
"""Converts an array of integers or of objects, unless that would round an integer."""


def as_array(value: Numbers, name: str, floats: DTypeLike = np.float64) -> Any:
    """A real NumPy or JAX array in the value's own dtype, with NaN for whatever is missing.

    Integers beside a gap, or beside a column of floats, must be exact in the dtype `floats`.
    """
    if not is_concrete(value):
        value = jnp.asarray(value)
    elif not isinstance(value, jax.Array):
        try:
            value = _to_numpy(value, partial(_exact_floats, dtype=floats, name=name))
        except (OverflowError, TypeError, ValueError) as error:
            raise TypeError(f"{name} must be a rectangular array of numbers: {error}") from None
    if not (value.dtype == bool or jnp.isdtype(value.dtype, ("integral", "real floating"))):
        raise TypeError(f"{name} must hold real numbers, got dtype {value.dtype}.")
    return value


def _to_numpy(value: Numbers, to_floats: ToFloats) -> np.ndarray:
    if np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        return np.where(value.mask, np.nan, to_floats(_plain(value.filled(0), to_floats)))
    if isinstance(value, list | tuple):
        return _of_list(value, to_floats)
    frame: Any = as_frame(value)
    if frame is None:
        return _plain(value, to_floats)
    if len(frame.shape) == 1:
        return _of_series(frame, to_floats)
    kind, *others = set(frame.schema.dtypes()) or [None]
    if not others and kind is not None and (kind.is_float() or kind.is_integer()):
        array = frame.to_numpy()  # As a rule this is no copy. Gaps would make integers floats.
        if array.dtype.kind in ("f" if kind.is_float() else "iu"):
            return array
    columns = [_of_series(column, to_floats) for column in frame.iter_columns()]
    return np.moveaxis(_stacked(columns, to_floats), 0, 1) if columns else np.empty(frame.shape)


def _of_list(items: Sequence[object], to_floats: ToFloats) -> np.ndarray:
    if _holds_containers(items):
        return _stacked([_to_numpy(item, to_floats) for item in items], to_floats)
    array = _plain(items, to_floats)
    if array.dtype.kind == "f" and (abs(array) > 2**24).any():
        to_floats(np.array(items, object))  # Refuses integers that the floats beside them round.
    return array


def _holds_containers(items: Sequence[object]) -> bool:
    """Whether nested lists hold a masked array or a series, whose gaps NumPy would not see."""
    while types := set(map(type, items)):
        lists = tuple(t for t in types if issubclass(t, list | tuple))
        others = [t for t in types - {*lists, np.ndarray} if not issubclass(t, str | bytes | dict)]
        if any(issubclass(t, Sized) and not issubclass(t, jax.Array) for t in others):
            return True
        items = [*chain.from_iterable(a for a in items if isinstance(a, lists))] if lists else []
    return False


def _stacked(parts: list[np.ndarray], to_floats: ToFloats) -> np.ndarray:
    is_float = np.result_type(bool, *{part.dtype for part in parts}).kind == "f"
    return np.array([*map(to_floats, parts)] if is_float else parts)


def _of_series(series: "nw.Series", to_floats: ToFloats) -> np.ndarray:
    if series.dtype.is_temporal() or hasattr(series.dtype, "fields"):
        raise TypeError(
            f"it holds dates, durations or records: {series.name!r} is {series.dtype}. Convert "
            "them to numbers, in a unit of your choice."
        )
    if series.dtype.is_float():
        return _plain(series.to_numpy(), to_floats)
    values = series.drop_nulls() if series.null_count() else series
    is_wide = str(series.dtype).endswith("Int128")  # NumPy has no such dtype.
    present = _plain(values.to_list() if is_wide else values.to_numpy(), to_floats)
    if values is series:
        return present
    present = to_floats(present)
    array = np.full((len(series), *present.shape[1:]), np.nan)
    array[~series.is_null().to_numpy()] = present
    return array


def _plain(value: Numbers, to_floats: ToFloats) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind in "USMm":
        raise TypeError(f"it holds text or dates, such as {array.flat[0]!s:.40}")
    if array.dtype != object:
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    for item in array.flat:
        if isinstance(item, str | bytes | np.datetime64 | np.timedelta64):
            remedy = "Code categories with `pandas.get_dummies`, or as integers."
            raise TypeError(f"it holds text or dates, such as {item!r:.40}. {remedy}")
    integers = _integers_in(array)
    if 0 < len(integers) == array.size and max(map(abs, integers)) < 2**63:
        return np.array(integers, np.int64).reshape(array.shape)
    return to_floats(array) if array.ndim or is_missing(array[()]) else array.astype(float)


def _integers_in(objects: np.ndarray) -> list[int]:
    """Databases give an integer column of over 18 digits as decimals."""
    return [
        int(item)
        for item in objects.flat
        if isinstance(item, Integral)
        or (isinstance(item, Decimal) and item.is_finite() and item == item.to_integral_value())
    ]


def _exact_floats(array: np.ndarray, dtype: DTypeLike, name: str) -> np.ndarray:
    if array.dtype != object:
        return cast(array, dtype, name) if array.dtype.kind in "iu" else array
    with np.errstate(over="ignore"):
        for integer in _integers_in(array):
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
    """The array in a dtype that changes none of its integers. See `with_exact_integers`."""
    return array if array.dtype == dtype else with_exact_integers(array, dtype, name).astype(dtype)


def with_exact_integers(array: Any, dtype: DTypeLike, name: str) -> Any:
    """Refuse an integer that `dtype` would round or wrap. Where it cannot be seen, make it NaN."""
    if not (jnp.issubdtype(array.dtype, jnp.integer) and array.size):
        return array
    is_float = jnp.issubdtype(dtype, jnp.floating)
    limit = 2 ** (jnp.finfo(dtype).nmant + 1) if is_float else jnp.iinfo(dtype).max
    if jnp.iinfo(array.dtype).max <= limit:
        return array
    if not is_readable(array):
        with own_code():
            new = array.astype(dtype)
            return jnp.where(new.astype(array.dtype) == array, new, jnp.nan) if is_float else array
    given = np.asarray(array)
    if -limit <= given.min() and given.max() <= limit:
        return array
    with np.errstate(invalid="ignore"):
        back = given.astype(dtype).astype(given.dtype) if is_float else given.clip(-limit, limit)
    for integer in given[back != given][:1]:
        raise _rounding_error(integer, dtype, name)
    return array


def is_list_of_numbers(node: object) -> bool:
    """Whether a node of a pytree is really an array, written as nested lists."""
    if not isinstance(node, list) or not node:
        return False
    if all(isinstance(item, Complex) for item in node):
        return True
    return all(map(is_list_of_numbers, node)) and len({np.shape(item) for item in node}) == 1


def as_floats(values: dict[str, Numbers], like: Numbers = 0.0) -> list[Any]:
    """Arrays of one float dtype: that of the floats among them and `like`, or JAX's default.

    They are paired by position, so their labels must not say otherwise. None shares its memory
    with a NumPy array of the caller's.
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
    """One float array that has passed the domain's guard. `like` is an array or a dtype."""
    return domain.guard(as_floats({name: value}, like=like)[0], name)


def as_scalar_inside(domain: Domain, value: Numbers, name: str, like: Any = 0.0) -> Array:
    scalar = as_inside(domain, value, name, like)
    if scalar.ndim:
        raise ValueError(f"{name} must be one number, got shape {scalar.shape}. Use `jax.vmap`.")
    return scalar


def as_point(value: Numbers, name: str, like: Any = 0.0) -> jax.Array:
    """One vector of finite coordinates. A number counts as a vector of one."""
    point = as_inside(REAL, value, name, like)
    if point.ndim > 1 or not point.size:
        raise ValueError(f"{name} must be one vector, got shape {point.shape}. Use `jax.vmap`.")
    return to_jax(point.reshape(-1))


def average(values: jax.Array, weights: jax.Array) -> jax.Array:
    """Along the first axis, for weights with sum 1. Equal values give exactly that value."""
    weights = leading(weights, values)
    values = jnp.where((weights == 0) & ~jnp.isfinite(values), 0, values)
    rough = jnp.sum(weights * values, axis=0)
    correction = jax.lax.stop_gradient(jnp.sum(weights * (values - rough), axis=0))
    return rough + jnp.where(jnp.isfinite(rough), correction, 0)


def weighted_median(values: jax.Array, weights: jax.Array) -> jax.Array:
    values, weights = jax.lax.sort_key_val(values, weights)
    return values[jnp.argmax(jnp.cumsum(weights) >= 0.5)]


def map_batch(
    function: Callable[..., Any], batch: tuple[int, ...], *args: Any, chunk: int = 1024
) -> Any:
    """Apply a function to each member of pytrees whose leaves all begin with the axes `batch`.

    Chunks bound the memory of the function's own work.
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
def stand_in(rows: Any, weights: jax.Array) -> Any:
    """A row of weight 0 may hold anything, NaN included, so the heaviest takes its place."""
    is_heaviest = jnp.arange(len(weights)) == jnp.argmax(weights)

    def filled(a: jax.Array) -> jax.Array:
        if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
            return a
        # A sum finds that row without gathering the others from their devices.
        heaviest = jax.vmap(jnp.where, (0, 0, None))(is_heaviest, a, 0).sum(0).astype(a.dtype)
        return jax.vmap(jnp.where, (0, 0, None))(weights != 0, a, heaviest)

    return jax.tree.map(filled, rows)


def on_host(array: Any) -> Any:
    """A NumPy view, if that loses nothing. JAX would compile each small operation on it."""
    return np.asarray(array) if is_plain([array]) else array


def to_jax(value: Any, dtype: Any = None) -> jax.Array:
    """`jnp.asarray`, which for a value from NumPy would compile a program."""
    if isinstance(value, jax.Array) and (dtype is None or dtype == value.dtype):
        return value
    if is_plain([value]):
        return jax.device_put(np.array(value, dtype))
    return jnp.asarray(value, dtype)
