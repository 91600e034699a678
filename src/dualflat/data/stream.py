"""Sums over rows that do not fit in memory. They are read anew for each sum, a block at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree
from tqdm import tqdm

from dualflat.data.rows import Rows, Table, add
from dualflat.execution.policy import lazy_jit
from dualflat.execution.values import aligned_zeros
from dualflat.numerics.sharding import Merge
from dualflat.numerics.text import PROGRESS_DELAY
from dualflat.staging.tracing import Staged

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Stream:
    """Rows that are read block by block. It has a `Table`'s interface, but cannot run under `jit`.

    Attributes:
        read: Starts one pass over the data, in NumPy batches of any lengths.
        example: The shapes and dtypes of one row of `x` and of `y`.
        length: The number of rows.
        count: The number of rows of nonzero weight.
        total: The sum of the weights.
        block_size: The number of rows that are on the device at once.
        progress: Whether a long pass shows a progress bar.
        stride: Only every `stride`-th row is used, with its weight multiplied by `stride`.
    """

    read: Callable[[], Iterator[Rows]]
    example: tuple[PyTree, Any]
    dtype: jnp.dtype
    length: int
    count: int
    total: float
    block_size: int
    progress: bool
    stride: int = 1
    is_streamed: ClassVar = True
    split: ClassVar = None

    def __len__(self) -> int:
        return self.length

    def reduce(self, function: Callable[[Rows], T], size: int, merge: Merge | None = None) -> T:
        """Sum a function of chunks of at most `size` rows in one pass, or fold with `merge`."""
        total: Any = None
        for block in self.blocks():
            if total is None:
                staged = Staged(function, block.chunk_shapes(size))
                total = jax.tree.map(jnp.zeros_like, staged.output_shapes)
                merged = Staged(merge or add, total, total)
            # Waiting here lets the next block be read meanwhile, but no more than that one.
            total = _absorb(jax.block_until_ready(total), block, staged, merged, size)
        return total

    def take(self, picks: Array) -> Rows:
        """Return the rows with these sorted numbers, which count only rows of nonzero weight."""
        parts, seen, wanted = [], 0, np.asarray(picks)
        for block in self.blocks():
            rows = jax.device_get(Rows(block.x, block.y, block.weights))
            used = np.flatnonzero(rows.weights)
            places = used[wanted[(wanted >= seen) & (wanted < seen + len(used))] - seen]
            parts.append(jax.tree.map(lambda a, places=places: a[places], rows))
            seen += len(used)
        return jax.device_put(jax.tree.map(lambda *a: np.concatenate(a), *parts))

    def thinned(self, stride: int) -> "Stream":
        """Return a stream of every `stride`-th row, whose sums estimate those over all rows."""
        return replace(self, stride=stride)

    def blocks(self) -> Iterator[Table]:
        """Repack the batches into tables of one shape, so that they share compiled code.

        The last one is padded with rows of weight 0.
        """
        shapes, structure = jax.tree.flatten(
            Rows(*self.example, jax.ShapeDtypeStruct((), self.dtype))
        )
        buffers: list[np.ndarray] = []
        filled = 0

        def table() -> Table:
            x, y, weights = jax.device_put(jax.tree.unflatten(structure, buffers))
            return Table(x, y, weights, self.dtype)

        for batch in self._batches():
            arrays, done = jax.tree.leaves(batch), 0
            while done < len(batch.weights):
                if not filled:
                    buffers = [aligned_zeros((self.block_size, *s.shape), s.dtype) for s in shapes]
                size = min(self.block_size - filled, len(batch.weights) - done)
                for buffer, array in zip(buffers, arrays, strict=True):
                    part = array[done : done + size].reshape(size, *buffer.shape[1:])
                    np.copyto(buffer[filled : filled + size], part)
                filled, done = (filled + size) % self.block_size, done + size
                if not filled:
                    yield table()
        if filled:
            yield table()

    def _batches(self) -> Iterator[Rows]:
        """Yield the thinned batches of one pass, and show its progress."""
        seen, options = 0, {"unit": " rows", "unit_scale": True, "delay": PROGRESS_DELAY}
        with tqdm(total=self.length, leave=False, disable=not self.progress, **options) as bar:  # type: ignore[call-overload]
            for batch in self.read():
                kept = slice(-seen % self.stride, None, self.stride)
                x, y, weights = jax.tree.map(lambda a, kept=kept: a[kept], batch)
                yield Rows(x, y, self.stride * weights.astype(self.dtype))
                seen += len(batch.weights)
                bar.update(len(batch.weights))


@lazy_jit
def _absorb(total: T, block: Table, function: Staged, merge: Staged, size: int) -> T:
    """Merge one block's sum into the running total."""
    return merge(total, block.reduce(function, size, merge))
