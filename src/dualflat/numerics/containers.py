"""Reading lists, masked arrays, data frames and series into NumPy arrays, without losing anything.

`np.asarray` would drop a mask, turn a date into a number, and round a large integer that stands
beside a float. Here a missing entry becomes NaN, and text and dates raise `TypeError`. Integers
that must become floats go through `to_floats`, with which the caller refuses any that would round.
"""

from collections.abc import Callable, Sequence, Sized
from decimal import Decimal
from itertools import chain
from numbers import Integral
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from dualflat.numerics.frames import as_frame, is_missing

if TYPE_CHECKING:
    import narwhals as nw

ToFloats = Callable[[np.ndarray], np.ndarray]
"""A function that converts an array of integers or objects to floats, or raises if that rounds."""


def to_ndarray(value: Any, to_floats: ToFloats) -> np.ndarray:
    """Convert any container of numbers to a NumPy array, with NaN for its missing entries."""
    if np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        return np.where(value.mask, np.nan, to_floats(_from_unmasked(value.filled(0), to_floats)))
    if isinstance(value, list | tuple):
        return _from_list(value, to_floats)
    frame: Any = as_frame(value)
    if frame is None:
        return _from_unmasked(value, to_floats)
    if len(frame.shape) == 1:
        return _from_series(frame, to_floats)
    kind, *others = set(frame.schema.dtypes()) or [None]
    if not others and kind is not None and (kind.is_float() or kind.is_integer()):
        array = frame.to_numpy()  # Usually no copy. A null would turn integers into floats.
        if array.dtype.kind in ("f" if kind.is_float() else "iu"):
            return array
    columns = [_from_series(column, to_floats) for column in frame.iter_columns()]
    return np.moveaxis(_stacked(columns, to_floats), 0, 1) if columns else np.empty(frame.shape)


def _from_list(items: Sequence[object], to_floats: ToFloats) -> np.ndarray:
    """Convert a list or a tuple, which may be nested."""
    if _holds_containers(items):
        return _stacked([to_ndarray(item, to_floats) for item in items], to_floats)
    array = _from_unmasked(items, to_floats)
    if array.dtype.kind == "f" and (abs(array) > 2**24).any():  # float32 holds any smaller integer.
        to_floats(np.array(items, object))  # Refuses integers that the floats beside them round.
    return array


def _holds_containers(items: Sequence[object]) -> bool:
    """Return whether nested lists hold a masked array or a series, whose mask NumPy would drop."""
    while types := set(map(type, items)):
        lists = tuple(t for t in types if issubclass(t, list | tuple))
        others = [t for t in types - {*lists, np.ndarray} if not issubclass(t, str | bytes | dict)]
        if any(issubclass(t, Sized) and not issubclass(t, jax.Array) for t in others):
            return True
        items = [*chain.from_iterable(a for a in items if isinstance(a, lists))] if lists else []
    return False


def _stacked(parts: list[np.ndarray], to_floats: ToFloats) -> np.ndarray:
    """Stack arrays along a new first axis. If any holds floats, all are converted to floats."""
    is_float = np.result_type(bool, *{part.dtype for part in parts}).kind == "f"
    return np.array([*map(to_floats, parts)] if is_float else parts)


def _from_series(series: "nw.Series", to_floats: ToFloats) -> np.ndarray:
    """Convert a series of any library, with NaN for its nulls."""
    if series.dtype.is_temporal() or hasattr(series.dtype, "fields"):
        raise TypeError(
            f"it holds dates, durations or records: {series.name!r} is {series.dtype}. Convert "
            "them to numbers, in a unit of your choice."
        )
    if series.dtype.is_float():
        return _from_unmasked(series.to_numpy(), to_floats)
    values = series.drop_nulls() if series.null_count() else series
    is_wide = str(series.dtype).endswith("Int128")  # NumPy has no such dtype.
    present = _from_unmasked(values.to_list() if is_wide else values.to_numpy(), to_floats)
    if values is series:
        return present
    present = to_floats(present)
    array = np.full((len(series), *present.shape[1:]), np.nan)
    array[~series.is_null().to_numpy()] = present
    return array


def _from_unmasked(value: Any, to_floats: ToFloats) -> np.ndarray:
    """Convert a value that has no mask by `np.asarray`, and make numbers of any Python objects."""
    array = np.asarray(value)
    if array.dtype.kind in "USMm":
        raise TypeError(f"it holds text or dates, such as {array.flat[0]!s:.40}")
    if array.dtype != object:
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    for item in array.flat:
        if isinstance(item, str | bytes | np.datetime64 | np.timedelta64):
            remedy = "Code categories with `pandas.get_dummies`, or as integers."
            raise TypeError(f"it holds text or dates, such as {item!r:.40}. {remedy}")
    integers = integers_in(array)
    if 0 < len(integers) == array.size and max(map(abs, integers)) < 2**63:
        return np.array(integers, np.int64).reshape(array.shape)
    return to_floats(array) if array.ndim or is_missing(array[()]) else array.astype(float)


def integers_in(objects: np.ndarray) -> list[int]:
    """Return the integers among some objects, including the decimals that databases give."""
    return [
        int(item)
        for item in objects.flat
        if isinstance(item, Integral)
        or (isinstance(item, Decimal) and item.is_finite() and item == item.to_integral_value())
    ]
