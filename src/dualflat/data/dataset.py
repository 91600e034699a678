"""One interface to a fit's data: in memory, sharded over devices, memory-mapped, or in batches."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PyTree

from dualflat.data.reader import Data, Example, check_data, exact_rows, read_data, to_device
from dualflat.data.rows import Rows, Table
from dualflat.data.stream import Stream
from dualflat.data.weights import check_some_weight
from dualflat.numerics.arrays import Numbers
from dualflat.numerics.control import is_concrete
from dualflat.numerics.sharding import is_readable, split_of

_BLOCK_ENTRIES = 2**21
"""Streamed rows are read in blocks of this many numbers: more takes memory, but saves calls."""


class Dataset:
    """The rows of a fit, wherever they lie. `load` makes them ready to be summed over.

    Args:
        x: The inputs, as any pytree of arrays with a row for each example.
        y: The responses.
        weights: How many times each row counts, or `None`.
        batches: In place of those three, a source of batches that can be iterated many times. A
            batch holds those of `x` and `y` that have a name, and then perhaps weights.
        names: What the caller's interface calls `x` and `y`. One that it lacks has the name "".
        dtype: The dtype that the solver works in.
        is_joined: Whether the inputs become {"x": x, "y": y}. A model that takes `y` among its
            inputs then gets it in the dtype that it needs, as it does `x`.

    Attributes:
        first: All of the data, or their first batch. It gives the shapes of a row.
        split: How the rows are sharded over devices, or `None`.
        is_streamed: Whether the rows are read anew in each pass, from batches or a mapped file.
    """

    def __init__(
        self,
        x: PyTree,
        y: Numbers,
        weights: Numbers | None,
        batches: Iterable | None = None,
        names: tuple[str, str] = ("x", "y"),
        dtype: DTypeLike = float,
        is_joined: bool = False,
    ):
        self.is_joined = is_joined
        self.names, self.dtype, self.batches, self.split = names, dtype, batches, None
        self._passes: set[tuple[int, int]] = set()
        if batches is None:
            self.first = self._read(x, y, weights)
            self.split = split_of(self.first.arrays)
            is_mapped = any(isinstance(a, np.memmap) for a in jax.tree.leaves((x, y)))
            self.is_streamed = is_mapped and is_readable(self.first.arrays)
            if self.is_whole:
                check_data(self.first)
            return
        if any(a is not None for a in (x, y, weights)):
            raise TypeError("Give either `batches` or arrays. A batch holds its own weights.")
        if isinstance(batches, Iterator | FunctionType):
            raise TypeError(
                "`batches` is iterated many times, so it cannot be a function, nor a generator, "
                "which runs only once. Pass a list, or an object whose `__iter__` starts again."
            )
        for first in self._read_batches(batches):
            self.first, self.is_streamed = first, True
            return
        raise ValueError("`batches` holds no rows.")

    @property
    def is_whole(self) -> bool:
        """Return whether all rows are in memory on one device, and so are in `first`."""
        return self.split is None and not self.is_streamed

    @property
    def is_local(self) -> bool:
        """Return whether this process holds all the rows."""
        return self.split is None or not self.split.mesh.is_multi_process

    def pieces(self) -> Iterator[Data]:
        """Yield the rows that this process holds, in order, in pieces that fit in memory."""
        if self.is_whole:
            yield self.first
        elif self.batches is not None:
            yield from self._read_batches(self.batches)
        elif self.split is None:
            size = _block_size(self.first.arrays, axis=1)
            yield from (self.first.part(i, i + size) for i in range(0, len(self.first), size))
        elif is_concrete(self.first.arrays):
            yield from self._read_shards()

    def check(self, check: Callable[[Data], None]) -> None:
        """Check each piece for missing values, and then with `check`, to name the row at fault.

        Sharded rows are checked only after a fit has failed, which all processes learn together. An
        earlier error in one process would leave the others waiting.
        """
        for piece in self.pieces():
            check(check_data(piece))

    def load(
        self,
        example: Example,
        dtype: jnp.dtype,
        *,
        check: Callable[[Data], None],
        block_size: int | None = None,
        progress: bool = False,
        grain: int = 1,
    ) -> Table | Stream:
        """Check the rows, and return a `Table`, or a `Stream` for streamed rows beyond one block.

        Args:
            example: The shapes and dtypes in which the model takes a row.
            dtype: The dtype of the weights.
            check: Raises an error for a bad piece. It is not called for sharded rows.
            block_size: The number of rows in a block of a stream.
            progress: Whether a long pass over a stream shows a progress bar.
            grain: Rows in memory are padded to a multiple of this, so similar sizes share a trace.
        """
        if not self.is_streamed:
            if self.split is None:
                check(self.first)
            return _nonempty(as_table(self.first, example, dtype, grain))
        length, count, total = 0, 0, 0.0
        for piece in self.pieces():
            _check_indices_stay_integers(check_data(piece), example)
            exact_rows(piece, example)
            check(piece)
            weights = piece.all_weights()
            length, count = length + len(piece), count + int(np.count_nonzero(weights))
            total += float(weights.sum(dtype=float))

        def read() -> Iterator[Rows]:
            return (Rows(*jax.device_get((p.x, p.y, p.all_weights()))) for p in self.pieces())

        size = min(block_size or _block_size(example, axis=0), length)
        stream = Stream(read, example, dtype, length, count, total, size, progress)
        if size < length:
            return _nonempty(stream)
        (block,) = stream.blocks()
        return _nonempty(block.counted())

    def _read(self, x: PyTree, y: Numbers, weights: Numbers | None) -> Data:
        return read_data(
            {"x": x, "y": y} if self.is_joined else x, y, weights, self.names, self.dtype
        )

    def _read_batches(self, batches: Iterable) -> Iterator[Data]:
        """Make one pass over the batches. Refuse them if their form varies, or if passes differ."""
        seen, checksum, first_form, names = 0, 0, None, [name for name in self.names if name]
        for batch in batches:
            parts = batch if len(names) == 2 or _holds_parts(batch) else (batch,)
            if not isinstance(parts, tuple | list) or len(parts) - len(names) not in (0, 1):
                form = ", ".join(names)
                raise TypeError(f"Each of `batches` must be ({form}) or ({form}, weights).")
            given: Any = [None] * (2 - len(names)) + [*parts, None]
            x, y, weights = given[:3]
            if np.shape(y)[:1] == (0,):
                continue
            piece = replace(self._read(x, y, weights), first_row=seen)
            first_form, seen = first_form or _form(piece), seen + len(piece)
            if _form(piece) != first_form:
                raise ValueError(
                    f"In the batch that starts at row {piece.first_row}, rows have the shapes and "
                    f"columns {_form(piece)[1:]}, but in the first they have {first_form[1:]}."
                )
            checksum += _checksum(piece)
            yield piece
        self._passes.add((seen, checksum % 2**64))
        if len(self._passes) > 1:
            raise ValueError(
                "Two passes over `batches` differ. Every pass must give the same rows, though "
                "their order may change. So a loader must not drop or augment any."
            )

    def _read_shards(self) -> Iterator[Data]:
        """Yield the shard of each of this process's devices, as NumPy arrays."""
        assert self.split is not None
        arrays, structure = jax.tree.flatten(jax.tree.map(self.split.place, self.first.arrays))
        starts = [{s.index[0].start: s.data for s in a.addressable_shards} for a in arrays]
        for start in sorted(starts[0]):
            x, y, weights = jax.tree.unflatten(structure, [np.asarray(a[start]) for a in starts])
            yield replace(self.first, x=x, y=y, weights=weights, row_labels=None, first_row=start)


def as_table(data: Data, example: Example, dtype: jnp.dtype, grain: int = 1) -> Table:
    """Put data on their devices in the dtypes of `example`, padded to a multiple of `grain`."""
    split = split_of(data.arrays)
    is_padded = grain > 1 and split is None and is_concrete(data.arrays)
    padding = -len(data) % grain if is_padded else 0

    def place(array: Any, like: jax.ShapeDtypeStruct, fill: Any = None) -> jax.Array:
        array = array if array.shape[1:] == like.shape else array.reshape(len(array), *like.shape)
        if split is None:
            return to_device(array, like.dtype, padding, fill)
        return split.place(array).astype(like.dtype)

    x, y = jax.tree.map(place, exact_rows(data, example), example)
    like = jax.ShapeDtypeStruct((), dtype)
    weights = None if data.weights is None else place(data.weights, like, 0)
    length = np.asarray(len(data), int) if is_padded else None
    return Table(x, y, weights, dtype, split, length).counted()


def _holds_parts(batch: Any) -> bool:
    """Return whether a batch is (rows,) or (rows, weights). Data loaders give these as lists."""
    is_short = isinstance(batch, list) and 0 < len(batch) <= 2
    return isinstance(batch, tuple) or (is_short and all(getattr(a, "ndim", 0) for a in batch))


def _checksum(data: Data) -> int:
    """Sum the bits of each array's first column, which gives the same for rows in any order."""
    arrays = [np.asarray(a) for a in jax.tree.leaves((data.x, data.y)) if a.size]
    columns = [a.reshape(len(a), -1)[:, 0].astype(float) for a in arrays]
    return sum(int(column.view(np.uint64).sum()) for column in columns)


def _form(data: Data) -> tuple:
    """Return what all batches must share: their structure, row shapes and column names."""
    leaves, structure = jax.tree.flatten((data.x, data.y))
    return structure, [leaf.shape[1:] for leaf in leaves], *data.tables, data.responses


def _check_indices_stay_integers(data: Data, example: Example) -> None:
    """Refuse a later batch that has floats in a column which the model uses as an index."""
    for array, like in zip(jax.tree.leaves(data.x), jax.tree.leaves(example[0]), strict=True):
        if not np.can_cast(array.dtype, like.dtype, "same_kind"):
            raise TypeError(
                f"The model indexes with a column of `{data.names[0]}`, which is {array.dtype} in "
                f"the batch that starts at row {data.first_row}. Convert it to {like.dtype}."
            )


def _block_size(arrays: PyTree, axis: int) -> int:
    """Return how many rows fit in a block. A row's shape is that of the arrays from `axis` on."""
    entries = sum(math.prod(a.shape[axis:]) for a in jax.tree.leaves(arrays))
    return max(1, _BLOCK_ENTRIES // max(entries, 1))


def _nonempty(table: Any) -> Any:
    """Return the table, or raise `DomainError` if all of its weights are 0."""
    check_some_weight(table.count)
    return table
