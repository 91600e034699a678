"""Reading data as users hold it, and naming the row where it is bad."""

from collections.abc import Mapping
from numbers import Number
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.fitting.parameters import Labels
from dualflat.numerics.arrays import Numbers, as_array
from dualflat.numerics.errors import DomainError
from dualflat.numerics.tracing import is_concrete


class Data(NamedTuple):
    """Arrays with one row per example. Those in `x` still have the dtype that they came with."""

    x: PyTree
    y: Any
    weights: Any | None
    tables: Labels
    row_labels: Any | None
    """The pandas index, if there is one."""

    def used_rows(self) -> np.ndarray:
        return np.ones(len(self.y), bool) if self.weights is None else np.asarray(self.weights) > 0

    def name_row(self, row: Any) -> str:
        if self.row_labels is None or str(self.row_labels[row]) == str(row):
            return f"row {row}"
        return f"row {row} (index {self.row_labels[row]})"


def read_data(x: PyTree, y: Numbers, weights: Numbers | None, y_name: str = "`y`") -> Data:
    responses = as_array(y, y_name)
    if responses.ndim == 0 or responses.size == 0:
        raise ValueError(f"{y_name} must have a row for each example, got shape {responses.shape}.")
    rows = len(responses)

    leaves, structure = jax.tree.flatten_with_path(x, is_leaf=lambda node: _is_table(node, rows))
    given = {f"`x{jax.tree_util.keystr(path)}`": leaf for path, leaf in leaves}
    given |= {y_name: y} | ({} if weights is None else {"`weights`": weights})
    arrays = {n: responses if n == y_name else as_array(value, n) for n, value in given.items()}
    for name, array in arrays.items():
        if array.shape[:1] != (rows,):
            found = f"{len(array)} rows" if array.ndim else "no rows (it is a scalar)"
            raise ValueError(f"Lengths differ: {name} has {found}, but {y_name} has {rows}.")

    frames = {name: value for name, value in given.items() if hasattr(value, "iloc")}
    data = Data(
        x=jax.tree.unflatten(structure, list(arrays.values())[: len(leaves)]),
        y=responses,
        weights=arrays.pop("`weights`", None),
        tables=tuple(tuple(map(str, a.columns)) if _has_columns(a) else None for _, a in leaves),
        row_labels=_common_index(frames),
    )
    if data.weights is not None:
        _check_weights(data)
    for name, array in arrays.items():
        if is_concrete((array, data.weights)):
            _check_missing(data, name, np.asarray(array), given[name])
    return data


def _is_table(node: Any, rows: int) -> bool:
    """Whether a sequence lists examples, as opposed to holding several inputs."""
    if type(node) not in (list, tuple) or any(isinstance(item, Mapping) for item in node[:1]):
        return False
    if not node or isinstance(node[0], Number | np.generic) or node[0] is None:
        return True
    holds_inputs = all(np.shape(leaf)[:1] == (rows,) for leaf in node if hasattr(leaf, "__len__"))
    if isinstance(node, list):
        return len(node) == rows or not (holds_inputs or hasattr(node[0], "shape"))
    return len(node) == rows and (not holds_inputs or type(node[0]) is tuple)


def _has_columns(value: Any) -> bool:
    return hasattr(value, "columns")


def _common_index(frames: dict[str, Any]) -> Any | None:
    if not frames:
        return None
    (first_name, first), *others = frames.items()
    for name, other in others:
        if not other.index.equals(first.index):
            raise ValueError(
                f"{first_name} and {name} have different pandas indexes, so their rows may not "
                "correspond. Align them, or pass `.to_numpy()` to pair them by position."
            )
    return first.index


def _check_weights(data: Data) -> None:
    assert data.weights is not None
    if data.weights.ndim != 1:
        raise ValueError(f"`weights` must have one entry per row, got shape {data.weights.shape}.")
    if is_concrete(data.weights):
        weights = np.asarray(data.weights)
        for row in np.flatnonzero(~((weights >= 0) & (weights < np.inf)))[:1]:
            raise DomainError(
                f"`weights` must be nonnegative and finite, got {weights[row]} in "
                f"{data.name_row(row)}."
            )
        if not weights.any():
            raise DomainError("`weights` are all zero, so there is nothing to fit.")


def _check_missing(data: Data, name: str, array: np.ndarray, original: Any) -> None:
    if not array.size or not np.isnan(array.min()):
        return
    missing = np.isnan(array).reshape(len(array), -1) & data.used_rows()[:, None]
    for row, column in np.argwhere(missing)[:1]:
        label = repr(original.columns[column]) if _has_columns(original) else column
        raise DomainError(
            f"{name} is NaN or missing in {data.name_row(row)}"
            + (f", column {label}" if array.ndim == 2 else "")
            + f". Drop or fill the {missing.any(axis=1).sum()} incomplete row(s), or give them "
            "weight 0."
        )


def to_device(array: Any, dtype: jnp.dtype) -> Array:
    if isinstance(array, jax.Array):
        return array.astype(dtype)
    # JAX adopts a buffer that is aligned to 64 bytes. Its own copy takes several times as long.
    size = array.size * jnp.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    offset = -memory.ctypes.data % 64
    aligned = memory[offset : offset + size].view(dtype).reshape(array.shape)
    aligned[...] = array
    return jax.device_put(aligned)
