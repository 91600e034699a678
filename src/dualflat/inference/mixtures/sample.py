"""The subsample of the rows on which the search for a good start of EM runs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.data.rows import Rows, Table, over_rows
from dualflat.data.stream import Stream
from dualflat.execution.policy import lazy_jit
from dualflat.inference.mixtures.em import chunk_size
from dualflat.numerics.control import is_concrete
from dualflat.numerics.errors import DomainError
from dualflat.numerics.sharding import on_one_device

_LEAST_SAMPLE = 8192
"""The search uses at least this many rows. More would show rarer clusters, and slow every trial."""
_MAX_SAMPLE_ENTRIES = 2**23
"""The most numbers in the sample, which bounds its memory."""


def draw_sample(table: Any, count: int, parameters: int, key: Array) -> Table:
    """Return a sample for a mixture of `count` components with this many parameters in all.

    It has ten rows for each parameter, within the limits above. The same rows are chosen whether
    the data are in memory, streamed or sharded.
    """
    size = min(10 * parameters, _MAX_SAMPLE_ENTRIES // table.example[1].size)
    size = min(max(size, _LEAST_SAMPLE, count), len(table))
    if not table.is_streamed and table.split is None and size == len(table):
        return _with_distinct_rows(table, table, count)
    size = min(size, int(table.count)) if is_concrete(table.count) else size
    rows = on_one_device(table.take(on_one_device(_stratified_indices(key, table.count, size))))
    sample = Table(None, jnp.asarray(rows.y), jnp.asarray(rows.weights), table.dtype)
    return _with_distinct_rows(sample.counted(), table, count)


@lazy_jit
def _stratified_indices(key: Array, count: Array, size: int) -> Array:
    """Cut `count` rows into `size` equal runs, and return one random index from each."""
    places = jnp.arange(size)
    length = jnp.maximum(count // size, 1)
    extra = jnp.where(count < size, 0, count % size)
    offsets = jax.random.randint(key, (size,), 0, length + (places < extra))
    return places * length + jnp.minimum(places, extra) + offsets


def _with_distinct_rows(sample: Table, table: Table | Stream, count: int) -> Table:
    """Add rows from `table` until the sample has `count` distinct ones, or raise `DomainError`."""
    if not is_concrete(sample):
        return sample
    y = np.asarray(sample.y)
    weights = np.ones(len(y), y.dtype) if sample.weights is None else np.asarray(sample.weights)
    used = y[weights > 0]
    if len(known := np.unique(used[: 4 * count], axis=0)) < count:  # A few rows mostly suffice.
        known = np.unique(used, axis=0)
    while len(known) < count:
        weight, row = (0, None) if sample is table else jax.device_get(_first_new_row(table, known))
        if not weight:
            raise DomainError(
                f"{count} components need as many distinct points, but the data have {len(known)}."
            )
        known, y = np.concatenate([known, [row]]), np.concatenate([y, [row]])
        weights = np.append(weights, weight)
        sample = Table(None, jnp.asarray(y), jnp.asarray(weights), sample.dtype).counted()
    return sample


@over_rows
def _first_new_row(table: Table | Stream, known: Array) -> tuple[Array, Array]:
    """Return the weight and the value of the first row not in `known`. The weight is 0 if none."""

    def find(rows: Rows) -> tuple[Array, Array]:
        differs = (rows.y[:, None] != known).reshape(len(rows.y), len(known), -1).any(2).all(1)
        first = jnp.argmax(differs & (rows.weights > 0))
        return differs[first] * rows.weights[first], rows.y[first]

    def earlier(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return jax.tree.map(lambda x, y: jnp.where(a[0] > 0, x, y), a, b)

    return table.reduce(find, chunk_size(table, len(known)), earlier)
