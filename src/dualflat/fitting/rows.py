"""Sums over the rows of data, in chunks, so that memory does not grow with the rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.numerics.linalg import namespace
from dualflat.numerics.sharding import Merge, Split, is_readable, on_one_device
from dualflat.numerics.tracing import Staged

T = TypeVar("T")


class Rows(NamedTuple):
    x: PyTree
    y: Any
    weights: Any


def add(a: T, b: T) -> T:
    return jax.tree.map(jnp.add, a, b)


class Table(eqx.Module):
    """Rows that are held on one device, or split among several."""

    x: PyTree
    y: Any
    weights: Array | None
    dtype: jnp.dtype = eqx.field(static=True)
    split: Split | None = eqx.field(static=True, default=None)
    stride: int = 1
    """Only every so many rows are used, each standing in for those skipped. It is not static, so
    a thinned table shares the compiled code of the whole."""
    ranks: Any = None
    """For each row, how many rows of nonzero weight there are up to it."""
    count: Any = None
    total: Any = None
    """The number of rows of nonzero weight, and the sum of the weights."""

    is_streamed: ClassVar = False

    def __len__(self) -> int:
        return len(jax.tree.leaves((self.x, self.y))[0])

    @property
    def example(self) -> tuple[PyTree, Any]:
        """The shapes of one row."""
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), (self.x, self.y))

    def reduce(self, function: Callable[[Rows], T], size: int, merge: Merge | None = None) -> T:
        """The sum of a function of chunks of at most `size` rows, or what `merge` makes of them.

        Zeros must be neutral for `merge`.
        """

        def of_part(part: Table, function: Staged) -> T:
            return part._fold(function, size, merge or add)

        return self._on_devices(of_part, Staged(function, self.chunk_shapes(size)), merge)

    def whole(self) -> Rows:
        return self._take(jnp.arange(len(self)), jnp.ones(len(self), bool), self._heaviest())

    def chunk_shapes(self, size: int) -> Rows:
        """What `reduce` passes to its function."""
        return self._shapes((self._even(size),))

    def counted(self) -> "Table":
        """The same table, with its `count` and `total`."""
        count: Any = len(self)
        total = count
        if self.weights is not None:
            weights = np.asarray(self.weights) if is_readable(self.weights) else self.weights
            count, total = on_one_device(((weights != 0).sum(), weights.sum()))
        xp = namespace(count)
        return replace(self, count=xp.asarray(count, int), total=xp.asarray(total, self.dtype))

    @jax.jit
    def take(self, picks: Array) -> Rows:
        """Some rows of nonzero weight, which `picks` counts from 0."""

        def held(rows: Rows) -> Rows:
            blank = jax.tree.map(jnp.zeros_like, rows)
            return jax.tree.map(partial(jax.vmap(jnp.where), rows.weights != 0), rows, blank)

        return self.ranked().reduce_at(held, picks)

    def ranked(self) -> "Table":
        """The same table, ready for `reduce_at`."""
        return replace(self, ranks=self.split.place(self._ranks()) if self.split else self._ranks())

    def reduce_at(self, function: Callable[[Rows], T], picks: Array) -> T:
        """A weighted sum over some of the rows of nonzero weight, which `picks` counts from 0.

        Each device gives weight 0 to the rows that it does not hold.
        """

        def of_part(part: Table, shared: tuple[Staged, Array]) -> T:
            function, picks = shared
            places = jnp.searchsorted(part.ranks, picks + 1)
            is_held = jnp.take(part.ranks, places, mode="clip") == picks + 1
            return part._or_zeros(function(part._take(places, is_held, part._heaviest())))

        return self._on_devices(of_part, (Staged(function, self._shapes(picks.shape)), picks), None)

    @jax.jit
    def _ranks(self) -> Array:
        if self.weights is None:
            return jnp.arange(1, len(self) + 1)
        is_used = self.weights != 0
        if self.split is None:
            return jnp.cumsum(is_used)
        return self.split.running_count(is_used)

    def _shapes(self, axes: tuple[int, ...]) -> Rows:
        row = Rows(*self.example, jax.ShapeDtypeStruct((), self.dtype))
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(axes + a.shape, a.dtype), row)

    def _on_devices(
        self, function: Callable[["Table", Any], T], shared: Any, merge: Merge | None
    ) -> T:
        """What the rows' function closes over must be an argument, so that function is staged."""
        if self.split is None:
            return function(self, shared)

        def of_part(arrays: tuple[Any, ...], shared: Any) -> T:
            (x, y, weights, ranks), (stride, shared) = arrays, shared
            return function(Table(x, y, weights, self.dtype, None, stride, ranks), shared)

        arrays = self.x, self.y, self.weights, self.ranks
        return self.split.reduce(of_part, arrays, (self.stride, shared), merge)

    def _fold(self, function: Staged, size: int, merge: Merge) -> Any:
        size, heaviest = self._even(size), self._heaviest()

        def of_chunk(index: Any) -> PyTree:
            places = (index * size + jnp.arange(size)) * self.stride
            rows = self._take(places, places < len(self), heaviest)
            return function(rows._replace(weights=self.stride * rows.weights))

        if size == len(self):
            return self._or_zeros(of_chunk(0))
        zeros = jax.tree.map(jnp.zeros_like, function.output_shapes)
        chunks = -(-len(self) // (size * self.stride))
        return self._or_zeros(
            jax.lax.fori_loop(0, chunks, lambda i, total: merge(total, of_chunk(i)), zeros)
        )

    def _even(self, size: int) -> int:
        """The size of equal chunks, so that little of the last is padding."""
        rows = len(self) // (self.split.size if self.split else 1)
        return -(-rows // -(-rows // size))

    def _heaviest(self) -> Array | None:
        return None if self.weights is None else jnp.argmax(self.weights)

    def _take(self, places: Array, counts: Array, heaviest: Array | None) -> Rows:
        def take(tree: PyTree, places: Array) -> PyTree:
            return jax.tree.map(lambda a: jnp.take(a, places, axis=0, mode="clip"), tree)

        weights = counts.astype(self.dtype)
        if self.weights is not None:
            own = take(self.weights, places)
            weights *= jnp.where(own >= 0, own, jnp.nan)
            # A row of weight 0 may hold anything, NaN included, so another row stands in for it.
            places = jnp.where(own > 0, places, heaviest)  # type: ignore[arg-type]
        return Rows(take(self.x, places), take(self.y, places), weights)

    def _or_zeros(self, total: T) -> T:
        """One device's rows can all have weight 0, which leaves none to stand in."""
        if self.weights is None:
            return total
        is_used = (self.weights != 0).any()
        return jax.tree.map(lambda a: jnp.where(is_used, a, jnp.zeros_like(a)), total)
