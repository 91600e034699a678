"""Data parallelism: rows that are sharded over a mesh of devices. JAX does the communication.

Sums over rows run under `jax.shard_map`, where each device sees only its rows, and exchange only
their totals. A mesh's axes may be *automatic*, where the compiler places intermediate arrays, or
*explicit*, where the sharding is part of each array's type. Several functions here turn explicit
axes into automatic ones, so that the rest of the library need not state any sharding.
"""

import math
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import PyTree

from dualflat.numerics.control import is_concrete, is_tracing

T = TypeVar("T")
P = ParamSpec("P")
Merge = Callable[[Any, Any], Any]

WHOLE = PartitionSpec()
"""The sharding of an array that is replicated, so that each device holds all of it."""


class Split(NamedTuple):
    """The mesh, and those of its axes along which the rows are sharded."""

    mesh: Any
    axes: tuple[str, ...]

    @property
    def size(self) -> int:
        """Return the number of shards."""
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @property
    def rows(self) -> PartitionSpec:
        """Return the sharding that splits an array's first axis, and no other."""
        return PartitionSpec(self.axes)

    def place(self, array: ArrayLike) -> jax.Array:
        """Return the array with its rows sharded in this way."""
        return jax.device_put(array, NamedSharding(self.mesh, self.rows))

    def combine(self, part: T, merge: Merge | None) -> T:
        """Sum all devices' parts, or fold them with `merge`. Call this within `on_each_device`."""
        if merge is None:
            return jax.lax.psum(part, self.axes)
        parts = jax.lax.all_gather(part, self.axes)
        first, rest = (jax.tree.map(lambda a, i=i: a[i], parts) for i in (0, slice(1, None)))
        return jax.lax.scan(lambda total, part: (merge(total, part), None), first, rest)[0]

    def running_count(self, flags: jax.Array) -> jax.Array:
        """Return the cumulative sum of sharded flags. Only each device's total is sent."""

        def count(flags: jax.Array) -> jax.Array:
            totals = jax.lax.all_gather(flags.sum(), self.axes)
            return jnp.cumsum(flags) + (jnp.cumsum(totals) - totals)[jax.lax.axis_index(self.axes)]

        return on_each_device(count, self.mesh, self.rows, self.rows)(flags)


def on_each_device(
    function: Callable[..., T],
    mesh: jax.sharding.Mesh,
    given: object = WHOLE,
    returned: object = WHOLE,
) -> Callable[..., T]:
    """Apply `shard_map`, with `given` as its `in_specs` and `returned` as its `out_specs`."""
    return jax.shard_map(function, mesh=mesh, in_specs=given, out_specs=returned, check_vma=False)


def split_of(tree: PyTree) -> Split | None:
    """Return how the first axis of these arrays is sharded, or `None` if it is not or is traced."""

    def of_leaf(leaf: Any) -> Split | None:
        if not (isinstance(leaf, jax.Array) and is_concrete(leaf)):
            return None
        sharding = _sharding(leaf)
        first = next(iter(sharding.spec), None)
        split = first and Split(sharding.mesh, (first,) if isinstance(first, str) else tuple(first))
        return split if split and (split.size > 1 or split.mesh.explicit_axes) else None

    return next(filter(None, map(of_leaf, jax.tree.leaves(tree))), None)


def is_readable(tree: PyTree) -> bool:
    """Return whether NumPy can read these arrays: they are neither traced nor sharded by rows."""
    return is_concrete(tree) and split_of(tree) is None


def on_one_device(tree: T) -> T:
    """Fetch small replicated arrays as NumPy's, which mix with arrays on any device."""
    return jax.device_get(tree) if is_concrete(tree) else tree


def outside_mesh(solver: Callable[P, T]) -> Callable[P, T]:
    """Wrap a solver to run as if no mesh were set. It takes the mesh from its data instead."""

    @wraps(solver)
    def run(*args: P.args, **options: P.kwargs) -> T:
        if mesh_of((args, options)) is None:
            return solver(*args, **options)
        if is_tracing() or not is_concrete((args, options)):
            return automatically(lambda args, options: solver(*args, **options), args, options)
        with jax.set_mesh(None):
            return solver(*args, **options)

    return run


def mesh_of(tree: PyTree) -> Any:
    """Return the mesh that these arrays lie on, or else the one that is set, or `None`.

    A mesh of one automatic device does not count, nor does one that `shard_map` is mapping over.
    """
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Iterator))
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    meshes = [*(_sharding(a).mesh for a in arrays), jax.sharding.get_abstract_mesh()]
    relevant = (m for m in meshes if (m.size > 1 or m.explicit_axes) and not m.manual_axes)
    return next(relevant, None)


def device_count(tree: PyTree) -> int:
    """Return the number of devices in `mesh_of(tree)`, or 1 if there is no mesh."""
    return 1 if (mesh := mesh_of(tree)) is None else mesh.size


def has_explicit_axes(tree: PyTree) -> bool:
    """Return whether `mesh_of(tree)` has an explicit axis."""
    return (mesh := mesh_of(tree)) is not None and bool(mesh.explicit_axes)


def gathered(array: jax.Array) -> jax.Array:
    """Replicate an array that has explicit axes, so that results do not inherit its sharding."""
    mesh = _sharding(array).mesh
    return jax.sharding.reshard(array, NamedSharding(mesh, WHOLE)) if mesh.explicit_axes else array


def automatically(function: Callable[..., T], *args: PyTree, like: PyTree = None) -> T:
    """Call a function with explicit axes made automatic, so that the compiler places its work.

    Its results are whole on every device, except that the first is sharded as `like` is.
    """
    if not has_explicit_axes(args):
        return function(*args)
    mesh = mesh_of(args)
    arrays, rest = eqx.partition(args, lambda leaf: isinstance(leaf, jax.Array))
    others = []

    def of_arrays(arrays: PyTree) -> PyTree:
        results, other = eqx.partition(function(*eqx.combine(arrays, rest)), eqx.is_array)
        others.append(other)
        return results

    whole = NamedSharding(mesh, WHOLE)
    first = jax.tree.map(lambda a: NamedSharding(mesh, _sharding(a).spec), like)
    placed = whole if like is None else (first, whole)
    return eqx.combine(jax.sharding.auto_axes(of_arrays, out_sharding=placed)(arrays), others[0])


def _sharding(array: jax.Array) -> Any:
    """Return an array's actual sharding, or that of its type if it is traced or has no mesh."""
    is_placed = is_concrete(array) and isinstance(array.sharding, NamedSharding)
    return array.sharding if is_placed else jax.typeof(array).sharding


def map_over_devices(
    function: Callable[..., jax.Array], jobs: list[Any], mesh: Any
) -> list[jax.Array]:
    """Map a matrix function over arrays of matrices, with the work shared among the devices.

    Each job is a tuple of arrays, and `function(matrix, *more)` gets one slice of each. It must
    return an array shaped like the matrix, at a cost of about the cube of its side. The largest
    matrices are assigned first, each to the least loaded device. Every device gets all the results.
    """
    loads = [0.0] * mesh.size
    owners: list[list[int]] = [[] for _ in jobs]
    for i in sorted(range(len(jobs)), key=lambda i: -math.prod(jobs[i][0].shape[1:])):
        for _ in range(len(jobs[i][0])):
            owners[i].append(device := loads.index(min(loads)))
            loads[device] += math.prod(jobs[i][0].shape[1:]) ** 1.5

    def on_device(jobs: list[tuple[jax.Array, ...]]) -> list[jax.Array]:
        def of_layer(layer: tuple[Any, ...]) -> jax.Array:
            is_assigned = layer[0] == jax.lax.axis_index(mesh.axis_names)
            return jax.lax.cond(is_assigned, function, lambda a, *_: jnp.zeros_like(a), *layer[1:])

        parts = [
            jax.lax.map(of_layer, (jnp.array(o), *job)) for o, job in zip(owners, jobs, strict=True)
        ]
        return jax.lax.psum(parts, mesh.axis_names)

    return on_each_device(on_device, mesh)(jobs)
