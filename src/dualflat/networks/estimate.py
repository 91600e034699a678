"""Each block's statistics in a batch, and the Fisher matrix that they give as a metric."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from dualflat.data.parameters import split_parameters
from dualflat.distributions.validity import is_poisoned
from dualflat.metrics import MatrixFreeMetric, Metric
from dualflat.networks.blocks import RootBlock
from dualflat.networks.network import Model, Network, as_batch
from dualflat.networks.scores import Batch, Estimator
from dualflat.networks.structures import Kronecker, Layout, MatrixFree, Structure
from dualflat.networks.tree_metric import TreeMetric
from dualflat.numerics.control import is_concrete, is_tracing
from dualflat.numerics.domains import poison
from dualflat.numerics.errors import DomainError, check_size
from dualflat.numerics.sharding import automatically, device_count, has_explicit_axes
from dualflat.numerics.text import Text
from dualflat.staging.indices import has_lookups, out_of_range

T = TypeVar("T")

_CHUNK_ENTRIES = 2**24


def fisher(
    model: Model,
    params: PyTree,
    inputs: PyTree,
    *,
    structure: Structure = MatrixFree(),
    estimator: Estimator = "exact",
    key: Array | None = None,
    targets: Any = None,
    weights: Any = None,
    reduction: Literal["mean", "sum"] = "mean",
) -> Metric:
    """The Fisher matrix of `model(params, example)`, as a mean or a sum over a batch of inputs.

    ```python
    model = lambda w, x: dfl.Normal(w * x, 1.0)
    dfl.fisher(model, 2.0, jnp.array([1.0, 2.0, 3.0]), reduction="sum").dense()  # 14
    ```

    The metric's `mv` and `solve` take a pytree like `params`, or a vector in the order of
    `jax.flatten_util.ravel_pytree`.

    Args:
        structure: `MatrixFree()`, `Dense()`, `SampleSpace()`, or one of the approximations
            `Kronecker()`, `BlockDiagonal()`, `LowRank(rank)` and `Diagonal()`.
        estimator: "exact" takes a backward pass for each predicted value. "sampled" is unbiased,
            takes one, and needs a `key`. "empirical" squares the gradients at `targets`, and is
            another matrix.
        weights: How many times each example counts.
    """
    check_structure(structure)
    if reduction not in ("mean", "sum"):
        raise ValueError(f'`reduction` must be "mean" or "sum", got {reduction!r}.')
    like, given = split_parameters(params)[0], (params, inputs, key, targets, weights)

    def read(
        params: PyTree, inputs: PyTree, key: Any, targets: Any, weights: Any
    ) -> tuple[Batch, Any]:
        network = Network(model, params, inputs, weights=weights, targets=targets)
        batch = Batch(network, estimator, key, targets)
        return batch, 1.0 if reduction == "sum" else 1 / batch.network.mass

    def estimate(*given: PyTree) -> tuple[Any, Any]:
        batch, weight = read(*given)
        check_finite(batch.network, batch.extras if estimator == "empirical" else None)
        weight = unless_out_of_range(weight, batch.network)
        if isinstance(structure, MatrixFree):
            return _whole(jax.tree_util.Partial(_product, batch, weight), batch.network)
        return _estimate(batch, structure, weight)

    if isinstance(structure, MatrixFree) and has_explicit_axes(given):
        # The rows must stay where they are, so each product makes the axes automatic anew.
        product = eqx.Partial(_explicit_product, read, given)
        return matrix_free(product, Network(model, params, inputs), like)
    return TreeMetric(*automatically(estimate, *given), like)


@eqx.filter_jit
def _explicit_product(read: Callable[..., Any], given: tuple[PyTree, ...], v: Array) -> Array:
    return automatically(lambda given, v: _product(*read(*given), v), given, v)


def block_summary(
    model: Model, params: PyTree, example_input: PyTree, *, structure: Structure = Kronecker()
) -> Text:
    """A table of the parameters, each with the block that `structure` gives it."""
    check_structure(structure)
    network = Network(model, params, as_batch(example_input))
    blocks, lines = structure.layout(network).blocks, []
    for i, (name, leaf) in enumerate(zip(network.names, network.leaves, strict=True)):
        found = [block.describe(i) for block in blocks if i in block.leaves] or ["matrix-free"]
        lines.append((name, str(leaf.shape), " + ".join(found)))
    first, second = (max(len(line[i]) for line in lines) for i in (0, 1))
    return Text("\n".join(f"{a:{first}}   {b:{second}}   {c}" for a, b, c in lines))


def check_structure(structure: object) -> None:
    if not isinstance(structure, Structure):
        raise TypeError(
            f"`structure` must be one such as `dualflat.Kronecker()`, got {structure!r}."
        )


def check_finite(network: Network, targets: Array | None = None) -> None:
    """Name an example that the model cannot take. Under `jit`, the results are NaN."""
    if not (is_concrete((network, targets)) and is_concrete(rows := _faults(network, targets))):
        return
    if (row := int(rows[0])) < network.examples:
        raise DomainError(
            f"The model's distribution is not valid for example {row}. Look for NaN there or in "
            "the parameters, for an index that is out of range, or for a negative weight."
        )
    if (row := int(rows[1])) < network.examples:
        raise DomainError(f"The target of example {row} is missing, or impossible under the model.")


def unless_out_of_range(factor: Any, network: Network) -> Any:
    """NaN for an index out of range that `check_finite` cannot see, as JAX would clip it."""
    if not (has_lookups(network.function) and (is_tracing() or not is_concrete(network))):
        return factor
    is_valid = _faults(jax.lax.stop_gradient(network), None)[0] == network.examples
    return poison(jnp.asarray(factor, network.dtype), is_valid)


@jax.jit
def _faults(network: Network, targets: Array | None) -> Array:
    """The first example with a bad distribution, and with a bad target. Past the end if none."""
    function, leaves, count = network.function, network.leaves, network.examples

    def of_example(example: PyTree, target: Any, weight: Any, index: Array) -> Array:
        p = function(leaves, example)
        weight = 1 if weight is None else weight
        is_bad = is_poisoned(p).any() | out_of_range(function, leaves, example)
        is_lost = ~jnp.isfinite(0.0 if target is None else p.log_prob(target).sum())
        flags = jnp.stack([is_bad | ~jnp.isfinite(weight), is_lost])
        return jnp.where(flags & (weight != 0), index, count)

    rows = network.inputs, targets, network.weights, jnp.arange(count)
    return _in_chunks(lambda rows: jax.vmap(of_example)(*rows).min(0), jnp.minimum, rows, 256)


def _in_chunks(
    function: Callable[[PyTree], T], merge: Callable[[Array, Array], Array], rows: PyTree, size: int
) -> T:
    """A chunk takes `size` rows from each device, so that none have to move."""
    count, devices = len(jax.tree.leaves(rows)[0]), device_count(rows)
    devices = math.gcd(count, devices)
    if (chunks := (count // devices - 1) // size) == 0:
        return function(rows)
    rows = jax.tree.map(lambda a: a.reshape(devices, -1, *a.shape[1:]), rows)

    def of_chunk(start: Array | int, size: int) -> T:
        part = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, start, size, axis=1), rows)
        return function(jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), part))

    def include(index: Array, total: T) -> T:
        return jax.tree.map(merge, total, of_chunk(index * size, size))

    tail = of_chunk(chunks * size, count // devices - chunks * size)
    return jax.lax.fori_loop(0, chunks, include, tail)


def matrix_free(product: Any, network: Network, like: PyTree) -> Metric:
    return TreeMetric(*_whole(product, network), like)


def _whole(product: Any, network: Network) -> tuple[list[Metric], Any]:
    whole = MatrixFreeMetric(product, network.size, network.dtype)
    return [whole], (RootBlock(tuple(range(len(network.leaves)))),)


@jax.jit
def _product(batch: Batch, weight: float, v: Array) -> Array:
    network = batch.network
    unravel = ravel_pytree([leaf.astype(network.dtype) for leaf in network.leaves])[1]
    return weight * network.mass * ravel_pytree(batch.product()(unravel(v)))[0]


@eqx.filter_jit
def _estimate(batch: Batch, structure: Structure, weight: float) -> tuple[list[Metric], Any]:
    layout = structure.layout(batch.network)
    statistics = measure(layout, batch, weight)
    parts = [block.metric(own) for block, own in zip(layout.blocks, statistics, strict=True)]
    return parts, tuple(layout.blocks)


def measure(layout: Layout, batch: Batch, weight: float) -> list[PyTree]:
    """The statistics of each block, for `weight` × the sum over the examples."""
    wanted = [leaf for block in layout.blocks for leaf in block.gradients]

    @jax.jit
    def score(rows: PyTree) -> Any:
        return batch.scores(layout.uses, wanted, rows)

    def total(rows: PyTree) -> list[PyTree]:
        scores = score(rows)
        return [block.measure(scores, weight) for block in layout.blocks]

    count = batch.network.examples
    entries = sum(a.size for a in jax.tree.leaves(jax.eval_shape(score, batch.rows))) // count
    is_additive = all(block.is_additive for block in layout.blocks)
    if batch.estimator == "exact" or not is_additive:
        remedy = 'Use fewer examples, or `estimator="sampled"`.'
        check_size(1 if is_additive else count, entries, "The scores", remedy)
    size = max(1, _CHUNK_ENTRIES // max(entries, 1)) if is_additive else count
    sums = _in_chunks(total, jnp.add, batch.rows, size)
    return [block.finish(own) for block, own in zip(layout.blocks, sums, strict=True)]
