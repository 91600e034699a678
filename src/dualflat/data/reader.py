"""Reading `x`, `y` and `weights` as users hold them, and naming the row where they are bad.

Every entry point that takes data calls `read_data`, which checks shapes and labels, and then
`check_data`, which checks values.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import PyTree

from dualflat.data.parameters import Labels
from dualflat.data.weights import check_shape, check_weights
from dualflat.execution.values import aligned_zeros, owned
from dualflat.numerics.arrays import Numbers, as_array, cast, with_exact_integers
from dualflat.numerics.control import is_concrete
from dualflat.numerics.errors import DomainError
from dualflat.numerics.frames import columns_of, common_index, is_missing
from dualflat.numerics.sharding import gathered

Example = tuple[PyTree, Any]
"""The shapes and dtypes in which the model takes one row, as the pair (of `x`, of `y`)."""


@dataclass(frozen=True, eq=False)
class Data:
    """Arrays with one row for each example, and the labels that error messages need.

    Attributes:
        x: The inputs, as a pytree of arrays that still have the dtypes that they came with.
        y: The responses, or `None`.
        weights: How many times each row counts, or `None` for once.
        names: What the user calls `x` and `y`.
        tables: For each leaf of `x`, its column names if it was a data frame.
        responses: The column names of `y`, if it was a data frame.
        row_labels: The pandas index, if there is one.
        first_row: The number of the first row, if these rows are a part of larger data.
    """

    x: PyTree
    y: Any
    weights: Any | None
    names: tuple[str, str]
    tables: Labels
    responses: tuple[str, ...] | None
    row_labels: Any | None
    first_row: int = 0

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.arrays)[0])

    @property
    def arrays(self) -> tuple[PyTree, Any, Any]:
        return self.x, self.y, self.weights

    def part(self, start: int, stop: int) -> "Data":
        """Return the rows from `start` up to `stop`."""
        x, y, weights, labels = jax.tree.map(
            lambda a: a[start:stop], (*self.arrays, self.row_labels)
        )
        return replace(self, x=x, y=y, weights=weights, row_labels=labels, first_row=start)

    def inputs(self, row: PyTree = None) -> PyTree:
        """Return `x` as JAX arrays with the same sharding, in the dtypes of an example `row`."""

        def convert(array: Any, like: Any) -> Array:
            dtype: Any = jax.dtypes.canonicalize_dtype(like.dtype, allow_extended_dtype=True)
            array = cast(array, dtype, f"`{self.names[0]}`")
            return array if isinstance(array, jax.Array) else jnp.asarray(owned(array))

        return jax.tree.map(convert, self.x, self.x if row is None else row)

    def all_weights(self) -> np.ndarray:
        """Return the weights as a NumPy array, with ones if none were given."""
        return np.ones(len(self), bool) if self.weights is None else np.asarray(self.weights)

    def used_rows(self) -> np.ndarray:
        """Return a mask of the rows with positive weight."""
        return self.all_weights() > 0

    def name_row(self, row: Any) -> str:
        """Describe a row for a message, as in "row 5 (index 105)"."""
        number = self.first_row + row
        if self.row_labels is None or str(self.row_labels[row]) == str(number):
            return f"row {number}"
        return f"row {number} (index {self.row_labels[row]})"


def read_data(
    x: PyTree,
    y: Numbers,
    weights: Numbers | None,
    names: tuple[str, str] = ("x", "y"),
    dtype: DTypeLike = float,
    *,
    beside: Mapping[str, Numbers] | None = None,
    may_be_empty: bool = False,
) -> Data:
    """Convert data to arrays, and check that their lengths and pandas indexes agree.

    Args:
        x: The inputs: an array, a data frame, nested lists, or a pytree of those.
        y: The responses. They are ignored if their name is "".
        weights: One number for each row, or `None`.
        names: What error messages call `x` and `y`.
        dtype: The dtype of later work, in which integers that become floats must be exact.
        beside: Further named values, whose pandas indexes must agree too.
        may_be_empty: Whether to accept data with no rows.
    """
    floats = jax.dtypes.canonicalize_dtype(dtype)
    responses = as_array(y, f"`{names[1]}`", floats) if names[1] else None

    def is_leaf(node: Any) -> bool:
        if responses is None or not responses.ndim:
            return _lists_numbers(node)
        return _is_table(node, len(responses))

    leaves, structure = jax.tree.flatten_with_path(x, is_leaf=is_leaf)
    given = {f"`{names[0]}{jax.tree_util.keystr(path)}`": leaf for path, leaf in leaves}
    # A JAX array may be of any dtype, such as that of a key for dropout.
    inputs = [a if isinstance(a, Array) else as_array(a, name, floats) for name, a in given.items()]
    arrays: dict[str, Any] = {f"`{names[1]}`": responses} if names[1] else {}
    arrays |= zip(given, inputs, strict=True)
    first_name, first = next(iter(arrays.items()), (f"`{names[0]}`", np.empty(0)))
    if first.ndim == 0 or not (may_be_empty or (first.size if names[1] else len(first))):
        also = "" if may_be_empty else ", and at least one example"
        raise ValueError(
            f"{first_name} must have a row for each example{also}, got shape {first.shape}."
        )
    if weights is not None:
        arrays["`weights`"] = as_array(weights, "`weights`")
    for name, array in arrays.items():
        if array.shape[:1] != first.shape[:1]:
            length = f"{len(array)} rows" if array.ndim else "no rows (it is a scalar)"
            is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
            raise ValueError(
                f"Lengths differ: {name} has {length}, but {first_name} has {len(first)}."
                + " Split a dropout key into one for each example." * is_key
            )
    if weights is not None:
        check_shape(arrays["`weights`"], len(first))
    labelled = {**given, f"`{names[1]}`": y, "`weights`": weights, **(beside or {})}
    return Data(
        x=jax.tree.unflatten(structure, inputs),
        y=responses,
        weights=arrays.get("`weights`"),
        names=names,
        tables=tuple(map(columns_of, given.values())),
        responses=columns_of(y),
        row_labels=common_index(labelled),
    )


def check_data(data: Data) -> Data:
    """Return the data, or raise `DomainError` for a bad weight or a NaN in a row that counts."""
    if not is_concrete(data.weights):
        return data
    if data.weights is not None:
        check_weights(data.all_weights(), data.name_row)
    leaves = jax.tree.leaves_with_path(data.x)
    named = [(data.names[0] + jax.tree_util.keystr(path), leaf) for path, leaf in leaves]
    named.append((data.names[1], data.y))
    for (name, array), columns in zip(named, [*data.tables, data.responses], strict=True):
        if array is not None and is_concrete(array) and jnp.issubdtype(array.dtype, jnp.inexact):
            _check_missing(data, name, np.asarray(array), columns)
    return data


def exact_rows(data: Data, example: Example) -> tuple[PyTree, Any]:
    """Return `x` and `y`, after checking that the dtypes of `example` can hold their integers."""
    x, y = (
        jax.tree.map(lambda a, like, name=name: with_exact_integers(a, like.dtype, f"`{name}`"), *p)
        for name, *p in zip(data.names, (data.x, data.y), example, strict=True)
    )
    return x, y


def _lists_numbers(node: Any) -> bool:
    """Return whether a node is an array written as nested lists, perhaps with missing entries."""
    if not isinstance(node, list) or not node:
        return False
    is_flat = all(map(_is_entry, node))
    return is_flat or all(map(_lists_numbers, node))


def _is_entry(item: Any) -> bool:
    """Return whether an item is one number, or a missing value."""
    return isinstance(item, Number | np.generic) or is_missing(item)


def _is_table(node: Any, rows: int) -> bool:
    """Return whether a list or tuple holds one item for each example, and so is one array.

    Otherwise it holds several inputs, as `(x1, x2)` does, and each has `rows` rows. If both
    readings fit, a list or a tuple of tuples holds examples, and any other tuple holds inputs.
    """
    if type(node) not in (list, tuple) or any(isinstance(item, Mapping) for item in node[:1]):
        return False
    if not node or _is_entry(node[0]):
        return True
    holds_inputs = all(np.shape(leaf)[:1] == (rows,) for leaf in node if hasattr(leaf, "__len__"))
    if isinstance(node, list):
        return len(node) == rows or not (holds_inputs or hasattr(node[0], "shape"))
    return len(node) == rows and (not holds_inputs or type(node[0]) is tuple)


def check_columns(fitted: tuple[str, ...] | None, given: tuple[str, ...] | None) -> None:
    """Refuse new data whose column names differ from those that the model was fitted to."""
    if fitted and given and fitted != given:
        raise ValueError(
            f"The model was fitted to the columns {list(fitted)}, but these are {list(given)}."
        )


def _check_missing(data: Data, name: str, array: np.ndarray, columns: Any) -> None:
    """Raise `DomainError` for the first NaN in a row with positive weight."""
    if not array.size or not np.isnan(array.min()):  # The minimum finds a NaN without a mask.
        return
    missing = np.isnan(array).reshape(len(array), -1) & data.used_rows()[:, None]
    for row, column in np.argwhere(missing)[:1]:
        label = repr(columns[column]) if columns else column
        raise DomainError(
            f"`{name}` is NaN or missing in {data.name_row(row)}"
            + (f", column {label}" if array.ndim == 2 else "")
            + f". Drop or fill the {missing.any(axis=1).sum()} incomplete row(s), or give them "
            "weight 0."
        )


def to_device(array: Any, dtype: jnp.dtype, padding: int = 0, fill: Any = None) -> Array:
    """Copy an array to the device, with `padding` more rows of `fill`, or of its last row."""
    if isinstance(array, jax.Array) and not padding:
        return gathered(array).astype(dtype)
    aligned = aligned_zeros((len(array) + padding, *array.shape[1:]), dtype)
    aligned[: len(array)] = array
    aligned[len(array) :] = aligned[len(array) - 1 : len(array)] if fill is None else fill
    return jax.device_put(aligned)
