"""Reading a label for each row, such as the name of its cluster, into integer codes."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from dualflat.data.reader import Data
from dualflat.numerics.control import is_concrete
from dualflat.numerics.errors import DomainError
from dualflat.numerics.frames import as_frame, axis_labels, is_missing


def read_labels(labels: Any, data: Data, name: str) -> Any:
    """Return a code from 0 for each row's label. The labels may be of any hashable kind.

    A missing label raises `DomainError`, unless its row has weight 0. Under `jit` nothing can be
    raised, so all rows then get the same code.
    """
    if not is_concrete(labels):
        labels = jnp.asarray(labels)
        _check_shape(labels.shape, data, name)
        is_absent = jnp.isnan(labels) & (True if data.weights is None else data.weights != 0)
        return jnp.unique(labels, return_inverse=True, size=len(data))[1] * ~is_absent.any()
    index = axis_labels(labels)[0]
    if index is not None and data.row_labels is not None and not index.equals(data.row_labels):
        raise ValueError(f"{name} has another index than the data. Align them first.")
    _check_shape(np.shape(frame if (frame := as_frame(labels)) is not None else labels), data, name)
    codes: dict[Any, int] = {}
    row_codes = np.array(
        [-1 if is_missing(a) else codes.setdefault(a, len(codes)) for a in _entries(labels)]
    )
    is_used = data.used_rows() if is_concrete(data.weights) else True
    for row in np.flatnonzero((row_codes < 0) & is_used)[:1]:
        raise DomainError(f"{name} is missing in {data.name_row(row)}.")
    return np.maximum(row_codes, 0)


def _entries(labels: Any) -> list[Any]:
    """Return the labels as Python objects. NumPy would round long integers, and make NaN text."""
    if (series := as_frame(labels)) is not None:
        return series.to_list()  # type: ignore[union-attr]
    if isinstance(labels, list | tuple):
        return [a.tolist() if hasattr(a, "ndim") else a for a in labels]
    return labels.tolist() if hasattr(labels, "tolist") else np.asarray(labels).tolist()


def _check_shape(shape: tuple[int, ...], data: Data, name: str) -> None:
    """Raise `ValueError` unless there is one label for each row."""
    if shape != (len(data),):
        raise ValueError(
            f"{name} must have one label for each of {len(data)} rows, got shape {shape}."
        )
