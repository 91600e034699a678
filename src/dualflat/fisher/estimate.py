"""From a batch to the statistics of each block, and to the Fisher matrix as a metric."""

from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from dualflat.distributions.base import is_poisoned
from dualflat.fisher.blocks import RootBlock
from dualflat.fisher.network import Model, Network, as_batch, split_parameters
from dualflat.fisher.scores import Batch, Estimator
from dualflat.fisher.structures import Kronecker, Layout, MatrixFree, Structure
from dualflat.fisher.tree_metric import TreeMetric
from dualflat.metrics import MatrixFreeMetric, Metric
from dualflat.numerics.errors import DomainError, check_size
from dualflat.numerics.text import Text
from dualflat.numerics.tracing import is_concrete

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
    """
    check_structure(structure)
    if reduction not in ("mean", "sum"):
        raise ValueError(f'`reduction` must be "mean" or "sum", got {reduction!r}.')
    batch = Batch(Network(model, params, inputs), estimator, key, targets)
    check_finite(batch.network, batch.extras if estimator == "empirical" else None)
    weight = 1.0 if reduction == "sum" else 1 / batch.network.examples
    like = split_parameters(params)[0]
    if isinstance(structure, MatrixFree):
        return matrix_free(jax.tree_util.Partial(_product, batch, weight), batch.network, like)
    return TreeMetric(*_estimate(batch, structure, weight), like)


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


def check_structure(structure: Any) -> None:
    if not isinstance(structure, Structure):
        raise TypeError(
            f"`structure` must be one such as `dualflat.Kronecker()`, got {structure!r}."
        )


def check_finite(network: Network, targets: Array | None = None) -> None:
    """Name an example that the model cannot take. Under `jit`, the results are NaN."""
    if not (is_concrete((network, targets)) and is_concrete(faults := _faults(network, targets))):
        return
    for row in np.flatnonzero(faults[0])[:1]:
        raise DomainError(
            f"The model's distribution is not valid for example {row}. Look for NaN there or in "
            "the parameters, or for an index that is out of range."
        )
    for row in np.flatnonzero(faults[1])[:1]:
        raise DomainError(f"The target of example {row} is missing, or impossible under the model.")


@jax.jit
def _faults(network: Network, targets: Array | None) -> tuple[Array, Array]:
    def of_example(row: tuple[PyTree, Array | None]) -> tuple[Array, Array]:
        (example, target), leaves = row, network.leaves
        p, clipped = (
            network.function(leaves, example),
            network.function.indexes_out_of_range(leaves, example),
        )
        return is_poisoned(p).any() | clipped, ~jnp.isfinite(
            0.0 if target is None else p.log_prob(target).sum()
        )

    return jax.lax.map(of_example, (network.inputs, targets), batch_size=256)


def matrix_free(product: Any, network: Network, like: PyTree) -> Metric:
    whole = MatrixFreeMetric(product, network.size, network.dtype)
    return TreeMetric([whole], (RootBlock(tuple(range(len(network.leaves)))),), like)


@jax.jit
def _product(batch: Batch, weight: float, v: Array) -> Array:
    network = batch.network
    unravel = ravel_pytree([leaf.astype(network.dtype) for leaf in network.leaves])[1]
    return weight * network.examples * ravel_pytree(batch.product()(unravel(v)))[0]


@eqx.filter_jit
def _estimate(batch: Batch, structure: Structure, weight: float) -> tuple[list[Metric], Any]:
    layout = structure.layout(batch.network)
    statistics = measure(layout, batch, weight)
    return [b.metric(s) for b, s in zip(layout.blocks, statistics, strict=True)], tuple(
        layout.blocks
    )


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
    size = max(1, _CHUNK_ENTRIES // max(entries, 1))
    if size >= count or not is_additive:
        return total(batch.rows)

    chunks = (count - 1) // size
    head = jax.tree.map(
        lambda a: a[: chunks * size].reshape(chunks, size, *a.shape[1:]), batch.rows
    )
    tail = total(jax.tree.map(lambda a: a[chunks * size :], batch.rows))
    return jax.lax.scan(
        lambda sums, rows: (jax.tree.map(jnp.add, sums, total(rows)), None), tail, head
    )[0]
