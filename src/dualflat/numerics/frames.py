"""Data frames and series of any library: recognising them, and checking their labels.

pandas, Polars and Arrow are all read through narwhals. The library pairs arrays by position, where
pandas would align them by label. The checks here refuse inputs for which the two would differ.
"""

import sys
from collections.abc import Collection, Mapping, Sequence
from itertools import combinations
from numbers import Number
from typing import TYPE_CHECKING

import jax
import numpy as np

if TYPE_CHECKING:
    import narwhals as nw
    from pandas import Index


def as_frame(value: object) -> "nw.DataFrame | nw.Series | None":
    """Return narwhals' view of a data frame or a series, and `None` for anything else."""
    if value is None or isinstance(value, np.ndarray | jax.Array | Number | Sequence):
        return None
    import narwhals as nw  # Only now, since most programs have no frames.

    # narwhals takes no repeated column names, and only Arrow's chunked containers.
    native = nw.to_native(value, pass_through=True)
    if nw.dependencies.is_pandas_like_dataframe(native) and not native.columns.is_unique:
        native = native.set_axis([f"{name} ({i})" for i, name in enumerate(native)], axis=1)
    elif (arrow := nw.dependencies.get_pyarrow()) and isinstance(native, arrow.Array):
        native = arrow.chunked_array([native])
    elif arrow and isinstance(native, arrow.RecordBatch):
        native = arrow.table(native)
    frame = nw.from_native(native, eager_only=True, allow_series=True, pass_through=True)
    return frame if isinstance(frame, nw.DataFrame | nw.Series) else None


def is_missing(item: object) -> bool:
    """Return whether one entry is missing: `None`, NaN, NaT, pandas' NA or NumPy's `masked`."""
    if isinstance(item, Number | np.generic):
        return bool(item != item)
    pandas = sys.modules.get("pandas")
    is_pandas_missing = pandas is not None and (item is pandas.NA or item is pandas.NaT)
    return is_pandas_missing or item is None or item is np.ma.masked


def axis_labels(value: object) -> tuple["Index | None", list | None]:
    """Return a value's row index and its column names, with `None` for any that it lacks."""
    if (frame := as_frame(value)) is None:
        return None, None
    import narwhals as nw

    return nw.maybe_get_index(frame), frame.columns if len(frame.shape) == 2 else None


def columns_of(value: object) -> tuple[str, ...] | None:
    """Return a data frame's column names as strings, and `None` for anything else."""
    columns = axis_labels(value)[1]
    return None if columns is None else tuple(map(str, columns))


def common_index(values: Mapping[str, object]) -> "Index | None":
    """Return the pandas index that the named values share, or `None` if none has one.

    Raises:
        ValueError: If two of them have different indexes.
    """
    indexes = [(name, axis_labels(value)[0]) for name, value in values.items()]
    labelled = [(name, index) for name, index in indexes if index is not None]
    for name, index in labelled[1:]:
        if not index.equals(labelled[0][1]):
            raise ValueError(
                f"{labelled[0][0]} and {name} have different pandas indexes, so their rows may not "
                "correspond. Align them, or pass `.to_numpy()` to pair them by position."
            )
    return labelled[0][1] if labelled else None


def check_paired(values: Mapping[str, object]) -> None:
    """Refuse named values that will be broadcast together, if their labels do not line up."""
    if len(values) < 2:
        return
    frames = {name: frame for name, a in values.items() if (frame := as_frame(a)) is not None}
    for (first, a), (second, b) in combinations(frames.items(), 2):
        if a.shape == b.shape:
            common_index({first: a, second: b})
        one, other = (columns or rows for rows, columns in (axis_labels(a), axis_labels(b)))
        if one is None or other is None or len(a.shape) == len(b.shape) == 1:
            continue
        check_same_order(one, other, f"{first} is", f"{second} is")


def check_same_order(one: Collection, other: Collection, first: str, second: str) -> None:
    """Refuse two lists of the same labels in different orders.

    `first` and `second` name them in the message, each with its verb, as in "The start is".
    """
    if list(one) != list(other) and set(one) == set(other):
        raise ValueError(
            f"{first} labelled {list(one)}, but {second} in the order {list(other)}. "
            "They are paired by position, so put them in the same order."
        )
