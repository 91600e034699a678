"""Rows that are split among devices. JAX does all the communication."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import PyTree

from dualflat.numerics.tracing import is_concrete

T = TypeVar("T")
Merge = Callable[[Any, Any], Any]


class Split(NamedTuple):
    """The axes of a mesh along which rows are split."""

    mesh: Any
    axes: tuple[str, ...]

    @property
    def size(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def place(self, array: Any) -> jax.Array:
        """The array with its rows split in this way, and its other axes whole."""
        move: Any = jax.device_put if is_concrete(array) else jax.sharding.reshard
        return move(array, NamedSharding(self.mesh, PartitionSpec(self.axes)))

    def map(self, function: Callable[[Any], T], rows: PyTree, *, keeps_rows: bool) -> T:
        """Run a function on each device's rows. It gives rows again, or the same on all."""
        spec = PartitionSpec(self.axes)
        return jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=spec,
            out_specs=spec if keeps_rows else PartitionSpec(),
            check_vma=False,
        )(rows)

    def reduce(self, function: Callable[[Any], T], rows: PyTree, merge: Merge | None = None) -> T:
        """The sum of a function of each device's rows, or what `merge` makes of those parts."""

        def combined(rows: PyTree) -> T:
            if merge is None:
                return jax.lax.psum(function(rows), self.axes)
            parts = jax.lax.all_gather(function(rows), self.axes)
            first, rest = (jax.tree.map(lambda a, i=i: a[i], parts) for i in (0, slice(1, None)))
            return jax.lax.scan(lambda total, part: (merge(total, part), None), first, rest)[0]

        return self.map(combined, rows, keeps_rows=False)


def split_of(tree: PyTree) -> Split | None:
    """How the first axis of these arrays is split. Under `jit`, only explicit axes can be seen."""

    def of_leaf(leaf: Any) -> Split | None:
        if not isinstance(leaf, jax.Array):
            return None
        sharding: Any = leaf.sharding if is_concrete(leaf) else jax.typeof(leaf).sharding
        first = next(iter(getattr(sharding, "spec", ())), None)
        split = first and Split(sharding.mesh, (first,) if isinstance(first, str) else tuple(first))
        return split if split and split.size > 1 else None

    return next(filter(None, map(of_leaf, jax.tree.leaves(tree))), None)


def is_readable(tree: PyTree) -> bool:
    """Whether the host can look at these arrays, with no trace in the way and no rows to gather."""
    return is_concrete(tree) and split_of(tree) is None


def on_one_device(tree: T) -> T:
    """Small arrays that every device holds, as NumPy's, which mix with any others."""
    return jax.device_get(tree) if is_concrete(tree) else tree
