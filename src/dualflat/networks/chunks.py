"""Passes over a batch in chunks of bounded memory: to measure its statistics, and to check it."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from dualflat.distributions.validity import is_invalid_member
from dualflat.networks.network import Network
from dualflat.networks.scores import Batch
from dualflat.networks.structures import Layout
from dualflat.numerics.control import is_concrete, is_tracing
from dualflat.numerics.domains import poison
from dualflat.numerics.errors import DomainError, check_size
from dualflat.numerics.sharding import device_count
from dualflat.staging.indices import has_lookups, out_of_range

T = TypeVar("T")

# Larger chunks take fewer passes, and more memory.
_CHUNK_ENTRIES = 2**24  # In one chunk's scores, or per-example gradients: 64 MB in float32.
_CHUNK_EXAMPLES = 256  # The examples in one chunk of a check.


def measure(layout: Layout, batch: Batch, weight: float) -> list[PyTree]:
    """Return the arrays of each diagonal block of `weight` × the examples' summed Fisher matrix."""
    gradient_leaves = [leaf for block in layout.blocks for leaf in block.gradient_leaves]

    @jax.jit  # So that the trace which finds the size of the scores can be reused.
    def scores_of(rows: PyTree) -> Any:
        return batch.scores(layout.uses, gradient_leaves, rows)

    def measure_chunk(rows: PyTree) -> list[PyTree]:
        scores = scores_of(rows)
        return [block.measure(scores, weight) for block in layout.blocks]

    examples, shapes = batch.network.examples, jax.eval_shape(scores_of, batch.rows)
    entries = sum(a.size for a in jax.tree.leaves(shapes)) // examples  # For each example.
    is_additive = all(block.is_additive for block in layout.blocks)
    if batch.estimator == "exact" or not is_additive:
        remedy = 'Use fewer examples, or `estimator="sampled"`.'
        check_size(1 if is_additive else examples, entries, "The scores", remedy)
    chunk_size = max(1, _CHUNK_ENTRIES // max(entries, 1)) if is_additive else examples
    sums = _reduce_chunks(measure_chunk, jnp.add, batch.rows, chunk_size)
    return [block.finish(total) for block, total in zip(layout.blocks, sums, strict=True)]


def check_examples(network: Network, targets: Array | None = None) -> None:
    """Raise `DomainError` for the first invalid example or target. Under `jit`, do nothing."""
    if not is_concrete((network, targets)):
        return
    if not is_concrete(rows := _first_invalid(network, targets)):
        return
    if (row := int(rows[0])) < network.examples:
        raise DomainError(
            f"The model's distribution is not valid for example {row}. Look for NaN there or in "
            "the parameters, for an index that is out of range, or for a negative weight."
        )
    if (row := int(rows[1])) < network.examples:
        raise DomainError(f"The target of example {row} is missing, or impossible under the model.")


def nan_if_out_of_range(factor: Any, network: Network) -> Any:
    """Return `factor`, or NaN if the model reads an index that is out of range.

    This stands in for `check_examples` under `jit`. Other invalid inputs give NaN by themselves,
    but JAX would silently clip an index.
    """
    if not (has_lookups(network.function) and (is_tracing() or not is_concrete(network))):
        return factor
    is_valid = _first_invalid(jax.lax.stop_gradient(network), None)[0] == network.examples
    return poison(jnp.asarray(factor, network.dtype), is_valid)


@jax.jit
def _first_invalid(network: Network, targets: Array | None) -> Array:
    """Return the positions of the first invalid prediction and of the first impossible target.

    Either is the number of examples if there is none. Examples of weight 0 are not checked.
    """
    function, leaves, count = network.function, network.leaves, network.examples

    def of_example(example: PyTree, target: Any, weight: Any, position: Array) -> Array:
        p = function(leaves, example)
        weight = 1 if weight is None else weight
        is_invalid = is_invalid_member(p).any() | out_of_range(function, leaves, example)
        is_impossible = ~jnp.isfinite(0.0 if target is None else p.log_prob(target).sum())
        flags = jnp.stack([is_invalid | ~jnp.isfinite(weight), is_impossible])
        return jnp.where(flags & (weight != 0), position, count)

    rows = network.inputs, targets, network.weights, jnp.arange(count)
    return _reduce_chunks(
        lambda chunk: jax.vmap(of_example)(*chunk).min(0), jnp.minimum, rows, _CHUNK_EXAMPLES
    )


def _reduce_chunks(
    function: Callable[[PyTree], T], merge: Callable[[Array, Array], Array], rows: PyTree, size: int
) -> T:
    """Apply `function` to each chunk of the rows, and `merge` the results leaf by leaf.

    A chunk takes `size` rows from each device, so that no row has to move to another device.
    """
    count = len(jax.tree.leaves(rows)[0])
    devices = math.gcd(count, device_count(rows))
    # The last chunk, which may be short, is not counted.
    if (full_chunks := (count // devices - 1) // size) == 0:
        return function(rows)
    rows = jax.tree.map(lambda a: a.reshape(devices, -1, *a.shape[1:]), rows)

    def of_chunk(start: Array | int, size: int) -> T:
        part = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, start, size, axis=1), rows)
        return function(jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), part))

    def include(index: Array, total: T) -> T:
        return jax.tree.map(merge, total, of_chunk(index * size, size))

    last = of_chunk(full_chunks * size, count // devices - full_chunks * size)
    return jax.lax.fori_loop(0, full_chunks, include, last)
