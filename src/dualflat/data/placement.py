"""Sharding rows over a mesh of devices, when their number need not divide evenly."""

from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from dualflat.data.reader import read_data
from dualflat.numerics.arrays import Numbers, cast


def shard(data: PyTree, mesh: Mesh, *, weights: Numbers | None = None) -> tuple[PyTree, Array]:
    """Split the rows of some data among the devices of a mesh.

    JAX needs equally many rows on each device, so copies of the last row are added, with weight 0.
    Pass the returned weights on with the data. With several processes, each one gives only the rows
    that it has read.

    Args:
        data: A pytree of arrays or data frames, such as `(x, y)`, with a row for each example.
        mesh: The devices. The rows are split over all of its axes.
        weights: How many times each row counts. The default is 1.

    Returns:
        The sharded data, in the same pytree, and a sharded weight for each row.

    Raises:
        ValueError: If the arrays have different numbers of rows, or none.
        PrecisionError: If float64 is off, and an integer does not fit in 32 bits.

    Examples:
        >>> mesh = jax.make_mesh((jax.device_count(),), ("rows",))
        >>> (x, y), weights = dfl.shard((np.ones((7, 2)), np.arange(7)), mesh)
        >>> len(x) % jax.device_count(), float(np.sum(np.asarray(weights)))
        (0, 7.0)
    """
    rows = read_data(data, None, weights, ("data", ""))
    per_device = -(-len(rows) // len(mesh.local_devices))
    if mesh.is_multi_process:
        per_device = int(process_allgather(np.int32(per_device)).max())
    padding = per_device * len(mesh.local_devices) - len(rows)
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))

    def place(array: Any, mode: Any = "edge") -> Array:
        array = cast(array, jax.dtypes.canonicalize_dtype(array.dtype), "`data`")
        padded = np.pad(array, [(0, padding)] + [(0, 0)] * (array.ndim - 1), mode)
        return jax.make_array_from_process_local_data(sharding, padded)

    counts = rows.all_weights().astype(np.float32 if weights is None else float)
    return jax.tree.map(place, rows.x), place(counts, "constant")
