"""Sums over the rows of data in memory, in chunks, so that the work's memory does not grow.

A loss, its gradient and its metric are all sums over rows. `Table.reduce` computes such a sum, and
`over_rows` compiles the function that calls it, for one device or for each of several.

A row of weight 0 may hold anything, even NaN, and 0 × NaN is NaN. So the row with the largest
weight takes its place before the user's function sees it.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any, ClassVar, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.data.reader import to_device
from dualflat.execution.policy import lazy_jit
from dualflat.numerics.control import PlainModule
from dualflat.numerics.derivatives import nan_derivative_where
from dualflat.numerics.linalg import leading, namespace
from dualflat.numerics.sharding import (
    WHOLE,
    Merge,
    Split,
    is_readable,
    on_each_device,
    on_one_device,
)
from dualflat.staging.tracing import kernel

T = TypeVar("T")

_NEGLIGIBLE_WORK = 2**15
"""This many operations take less time than a call of a compiled function does."""


class Rows(NamedTuple):
    """A chunk of rows: inputs, responses and weights, each with the rows along its first axis."""

    x: PyTree
    y: Any
    weights: Any


def padding_multiple(rows: int, work: float) -> int:
    """Return a power of two to pad the rows to a multiple of, if each takes `work` operations.

    Data of similar sizes then share compiled code. The padding adds at most an eighth to the work,
    or else a negligible amount.
    """
    return 2 ** int(math.log2(max(rows / 8, _NEGLIGIBLE_WORK / work, 1)))


def add(a: T, b: T) -> T:
    """Add two pytrees, leaf by leaf."""
    return jax.tree.map(jnp.add, a, b)


class Table(PlainModule):
    """Rows that are held on one device, or sharded over several. Sum them under `over_rows`.

    Attributes:
        weights: How many times each row counts, or `None` for once.
        split: How the rows are sharded, or `None`.
        length: How many rows are real, if the rest are padding. It is not static, so tables of
            about one size share their traces.
        scale: After `thinned`, how many rows each one stands for.
        ranks: After `ranked`, how many rows of nonzero weight there are up to each row.
        count: After `counted`, the number of rows of nonzero weight.
        total: After `counted`, the sum of the weights.
    """

    x: PyTree
    y: Any
    weights: Array | None
    dtype: jnp.dtype = eqx.field(static=True)
    split: Split | None = eqx.field(static=True, default=None)
    length: Any = None
    scale: Any = None
    ranks: Any = None
    count: Any = None
    total: Any = None

    is_streamed: ClassVar = False

    def __len__(self) -> int:
        return len(jax.tree.leaves((self.x, self.y))[0])

    @property
    def example(self) -> tuple[PyTree, Any]:
        """Return the shapes and dtypes of one row of `x` and of `y`."""
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), (self.x, self.y))

    def reduce(self, function: Callable[[Rows], T], size: int, merge: Merge | None = None) -> T:
        """Apply a function to chunks of at most `size` rows, and return the sum of its results.

        The function must respect the chunk's weights. `merge(a, b)` may replace `a + b`, provided
        that `merge(zeros, b)` is `b`.
        """
        total = self._fold(jax.jit(lambda rows: function(rows)), self._even(size), merge or add)
        return self._combined(total, merge)

    def whole(self) -> Rows:
        """Return all rows as one chunk, in which the padding has weight 0."""
        places = jnp.arange(len(self))
        length = len(self) if self.length is None else self.length
        return self._weighted(lambda a: a, places < length, self._heaviest())

    def chunk_shapes(self, size: int) -> Rows:
        """Return the shapes and dtypes of the chunks that `reduce` passes to its function."""
        size = self._even(size)
        row = Rows(*self.example, jax.ShapeDtypeStruct((), self.dtype))
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct((size, *a.shape), a.dtype), row)

    def counted(self) -> "Table":
        """Return the same table, with its `count` and `total` filled in."""
        count: Any = len(self) if self.length is None else self.length
        total = count
        if self.weights is not None:
            weights = np.asarray(self.weights) if is_readable(self.weights) else self.weights
            count, total = on_one_device(((weights != 0).sum(), weights.sum()))
        xp = namespace(count)
        return replace(self, count=xp.asarray(count, int), total=xp.asarray(total, self.dtype))

    def thinned(self, stride: int) -> "Table":
        """Return a table of every `stride`-th row, whose sums estimate those over all rows."""

        def thin(array: Array) -> Array:
            if self.split is None:
                return to_device(np.asarray(array)[::stride], array.dtype)
            rows = self.split.rows
            return on_each_device(lambda a: a[::stride], self.split.mesh, rows, rows)(array)

        x, y, weights = jax.tree.map(thin, (self.x, self.y, self.weights))
        length = None if self.length is None else -(-self.length // stride)
        scale = np.array(stride, self.dtype)
        return replace(self, x=x, y=y, weights=weights, length=length, scale=scale)

    def take(self, picks: Array) -> Rows:
        """Return the rows with these numbers. They count, from 0, only rows of nonzero weight."""
        return _take_ranked(self.ranked(), picks)

    def ranked(self) -> "Table":
        """Return the same table, with the `ranks` that `reduce_at` needs."""
        return replace(self, ranks=self.split.place(self._ranks()) if self.split else self._ranks())

    def reduce_at(self, function: Callable[[Rows], T], picks: Array) -> T:
        """Apply `function`, a weighted sum over rows, to the rows `picks`, numbered as in `take`.

        Each device gives weight 0 to the rows that it does not hold, and their results are added.
        """
        places = jnp.searchsorted(self.ranks, picks + 1)
        is_held = jnp.take(self.ranks, places, mode="clip") == picks + 1
        return self._combined(function(self._take(places, is_held, self._heaviest())), None)

    @lazy_jit
    def _ranks(self) -> Array:
        if self.weights is None:
            return jnp.arange(1, len(self) + 1)
        is_used = self.weights != 0
        if self.split is None:
            return jnp.cumsum(is_used)
        return self.split.running_count(is_used)

    def _fold(self, function: Callable[[Rows], T], size: int, merge: Merge) -> T:
        """Merge the function's results over this device's rows, in chunks of exactly `size`."""
        length = len(self) if self.length is None else self.length
        heaviest = self._heaviest()

        def of_chunk(first: Any) -> T:
            start = jnp.minimum(first, len(self) - size)  # The last chunk may overlap another.
            places = start + jnp.arange(size)

            def take(array: Array) -> Array:
                return jax.lax.dynamic_slice_in_dim(
                    array, start, size, allow_negative_indices=False
                )

            rows = self._weighted(take, (places >= first) & (places < length), heaviest)
            if self.scale is not None:
                rows = rows._replace(weights=self.scale * rows.weights)
            return function(rows)

        if size == len(self):
            return of_chunk(0)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_chunk, 0))
        chunks = -(-len(self) // size)
        return jax.lax.fori_loop(
            0, chunks, lambda i, total: merge(total, of_chunk(i * size)), zeros
        )

    def _even(self, size: int) -> int:
        """Return the size, at most `size`, that cuts the rows into nearly equal chunks."""
        return -(-len(self) // -(-len(self) // size))

    def _heaviest(self) -> Array | None:
        """Return the index of the row with the largest weight."""
        return None if self.weights is None else jnp.argmax(self.weights)

    def _take(self, places: Array, counts: Array, heaviest: Array | None) -> Rows:
        return self._weighted(lambda a: jnp.take(a, places, axis=0, mode="clip"), counts, heaviest)

    def _weighted(self, take: Callable[[Array], Array], counts: Array, heaviest: Any) -> Rows:
        """Return the rows that `take` picks, with weight 0 where the mask `counts` is false.

        A negative weight becomes NaN. So does the derivative in a weight of 0, whose row is not
        read.
        """
        weights = counts.astype(self.dtype)
        if self.weights is None:
            return Rows(jax.tree.map(take, self.x), jax.tree.map(take, self.y), weights)
        given = take(self.weights)

        def usable(array: Array) -> Array:
            """Take rows of an array, with the heaviest row in place of each one of weight 0."""
            taken = take(array)
            return jnp.where(leading(given > 0, taken), taken, array[heaviest])

        x, y = jax.tree.map(usable, (self.x, self.y))
        checked = nan_derivative_where(jnp.where(given >= 0, given, jnp.nan), given == 0)
        return Rows(x, y, weights * checked)

    def _combined(self, total: T, merge: Merge | None) -> T:
        """Combine this device's total with those of the other devices."""
        if self.weights is not None:  # A device whose weights are all 0 may have computed NaN.
            is_used = (self.weights != 0).any()
            total = jax.tree.map(lambda a: jnp.where(is_used, a, jnp.zeros_like(a)), total)
        return total if self.split is None else self.split.combine(total, merge)


def over_rows(function: Callable[..., T], is_kernel: bool = False) -> Callable[..., T]:
    """Compile a function that sums over a `Table` or a `Stream` among its arguments.

    With sharded rows it runs on each device, and sees only that device's rows. Its results must be
    small, since every device holds them. With a stream it runs in Python, and is not compiled.
    `is_kernel` tells `lazy_jit` that a solver will call the function again and again.
    """

    def is_source(node: Any) -> bool:
        return hasattr(node, "is_streamed")

    def source_in(args: PyTree) -> Any:
        return next(filter(is_source, jax.tree.leaves(args, is_source)), None)

    def layout(node: Any) -> Any:
        """Return the sharding of an argument: a table's rows are split, and all else is whole."""
        if not is_source(node):
            return WHOLE
        split = jax.tree.map(lambda _: node.split.rows, (node.x, node.y, node.weights, node.ranks))
        whole = jax.tree.map(lambda _: WHOLE, node)
        return replace(whole, **dict(zip(("x", "y", "weights", "ranks"), split, strict=True)))

    @wraps(function)
    def placed(*args: PyTree, **static: Any) -> T:
        if (split := getattr(source_in(args), "split", None)) is None:
            return function(*args, **static)
        given = jax.tree.map(layout, args, is_leaf=is_source)
        return on_each_device(partial(function, **static), split.mesh, given)(*args)

    jitted = lazy_jit(placed, is_kernel=is_kernel)

    def call(*args: PyTree, **static: Any) -> T:
        is_streamed = getattr(source_in(args), "is_streamed", False)
        return (function if is_streamed else jitted)(*args, **static)

    return call


def row_kernel(method: Callable[..., T]) -> Callable[..., T]:
    """Compile a method that sums over rows in a solver's loop: `kernel`, through `over_rows`."""
    return kernel(method, over_rows)


@over_rows
def _take_ranked(table: Table, picks: Array) -> Rows:
    """Gather rows from all devices, as a sum in which each gives zeros for those that it lacks."""

    def held(rows: Rows) -> Rows:
        blank = jax.tree.map(jnp.zeros_like, rows)
        return jax.tree.map(partial(jax.vmap(jnp.where), rows.weights != 0), rows, blank)

    return table.reduce_at(held, picks)
