"""`fisher`, the Fisher information matrix of a network on a batch, and `block_summary`."""

from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from dualflat.data.parameters import split_parameters
from dualflat.metrics import Metric
from dualflat.networks.chunks import check_examples, measure, nan_if_out_of_range
from dualflat.networks.network import Model, Network, as_batch
from dualflat.networks.scores import Batch, Estimator
from dualflat.networks.structures import Kronecker, MatrixFree, Structure
from dualflat.networks.tree_metric import TreeMetric, matrix_free
from dualflat.numerics.sharding import automatically, has_explicit_axes
from dualflat.numerics.text import Text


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
    """Return the Fisher information matrix of a model, for a batch of inputs.

    For one example x it is E[∇log p(y | x) ∇log p(y | x)ᵀ], with the gradient in the parameters
    and the expectation over the model's own predictions y.

    Args:
        model: A function `model(params, example)` that returns a distribution for one example. Any
            batch normalisation in it must use frozen statistics.
        params: The parameters: a pytree, such as Flax's or an Equinox module.
        inputs: The batch: a pytree of arrays, each with the examples along its first axis.
        structure: `MatrixFree()`, `Dense()` or `SampleSpace()` for the exact matrix, or one of the
            approximations `Kronecker()`, `BlockDiagonal()`, `LowRank(rank)` and `Diagonal()`.
        estimator: "exact" takes a backward pass for each value that an example predicts. "sampled"
            is unbiased, and takes one pass. "empirical" uses the observed `targets` in place of the
            expectation, which gives a different matrix.
        key: A JAX key, for the sampled estimator.
        targets: The observations, for the empirical estimator.
        weights: How many times each example counts. Give padding the weight 0.
        reduction: Whether to take the "mean" or the "sum" over the examples.

    Returns:
        The matrix as a `Metric`. Its `mv` and `solve` take a pytree like `params`, or a vector in
            the order of `jax.flatten_util.ravel_pytree`. Their `damping` is added to the diagonal
            exactly, also for `Kronecker`.

    Raises:
        DomainError: A prediction is not a valid distribution, an index is out of range, or a target
            is impossible. Under `jit`, the results are NaN instead.
        SizeError: The structure would need an array of more than 10⁸ entries.
        TypeError: The model returns no distribution, or the estimator lacks its `key` or `targets`.

    Examples:
        For y ~ Normal(wx, 1), the information about w is Σx² = 1 + 4 + 9.

        >>> model = lambda w, x: dfl.Normal(w * x, 1.0)
        >>> metric = dfl.fisher(model, 2.0, np.array([1.0, 2.0, 3.0]), reduction="sum")
        >>> print(metric.dense().round(6))
        [[14.]]
    """
    check_structure(structure)
    if reduction not in ("mean", "sum"):
        raise ValueError(f'`reduction` must be "mean" or "sum", got {reduction!r}.')
    like, arguments = split_parameters(params)[0], (params, inputs, key, targets, weights)

    def read(
        params: PyTree, inputs: PyTree, key: Any, targets: Any, weights: Any
    ) -> tuple[Batch, Any]:
        """Return the checked batch, and the factor on the sum over its examples."""
        network = Network(model, params, inputs, weights=weights, targets=targets)
        batch = Batch(network, estimator, key, targets)
        check_examples(network, batch.keys_or_targets if estimator == "empirical" else None)
        factor = 1.0 if reduction == "sum" else 1 / network.total_weight
        return batch, nan_if_out_of_range(factor, network)

    # `automatically` lets the compiler place the work, if the inputs have explicit mesh axes.
    if not isinstance(structure, MatrixFree):
        parts = automatically(lambda *args: _block_metrics(*read(*args), structure), *arguments)
        return TreeMetric(*parts, like)
    if has_explicit_axes(arguments):
        # `automatically` would copy a returned batch to every device, so each product rereads it.
        product = eqx.Partial(_sharded_product, read, arguments)
        return matrix_free(product, Network(model, params, inputs), like)
    batch, factor = read(*arguments)
    return matrix_free(jax.tree_util.Partial(_product, batch, factor), batch.network, like)


def block_summary(
    model: Model, params: PyTree, example_input: PyTree, *, structure: Structure = Kronecker()
) -> Text:
    """List each parameter with its block of the Fisher matrix, to show which layers were found.

    Args:
        model: A function `model(params, example)` that returns a distribution.
        params: The parameters, as a pytree.
        example_input: One example, without a batch axis.
        structure: The structure whose blocks are listed, as in `fisher`.

    Returns:
        A table with a line for each leaf: its name, its shape and its block.

    Raises:
        SizeError: A block of the structure would have more than 10⁸ entries.

    Examples:
        The bias is a fourth row of the weight matrix.

        >>> model = lambda p, x: dfl.Normal(p["gain"] * jnp.tanh(x @ p["w"] + p["b"]), 1.0)
        >>> params = {"w": np.ones((3, 2)), "b": np.zeros(2), "gain": np.ones(2)}
        >>> dfl.block_summary(model, params, np.ones(3))
        b      (2,)     Kronecker (a bias, with its weight)
        gain   (2,)     diagonal (a scale)
        w      (3, 2)   Kronecker (dense, 4 by 2)
    """
    check_structure(structure)
    network = Network(model, params, as_batch(example_input))
    blocks, lines = structure.layout(network).blocks, []
    for i, (name, leaf) in enumerate(zip(network.names, network.leaves, strict=True)):
        labels = [block.describe(i) for block in blocks if i in block.leaves] or ["matrix-free"]
        lines.append((name, str(leaf.shape), " + ".join(labels)))
    name_width, shape_width = (max(len(line[i]) for line in lines) for i in (0, 1))
    return Text("\n".join(f"{a:{name_width}}   {b:{shape_width}}   {c}" for a, b, c in lines))


def check_structure(structure: object) -> None:
    if not isinstance(structure, Structure):
        raise TypeError(
            f"`structure` must be one such as `dualflat.Kronecker()`, got {structure!r}."
        )


@eqx.filter_jit
def _block_metrics(batch: Batch, factor: float, structure: Structure) -> tuple[list[Metric], Any]:
    """Return the metric of each block of the structure, and the blocks."""
    layout = structure.layout(batch.network)
    pairs = zip(layout.blocks, measure(layout, batch, factor), strict=True)
    return [block.metric(statistics) for block, statistics in pairs], tuple(layout.blocks)


@jax.jit
def _product(batch: Batch, factor: float, v: Array) -> Array:
    """Multiply a flat vector by `factor` × the sum of the examples' Fisher matrices."""
    network = batch.network
    unravel = ravel_pytree([leaf.astype(network.dtype) for leaf in network.leaves])[1]
    return factor * network.total_weight * ravel_pytree(batch.product()(unravel(v)))[0]


@eqx.filter_jit
def _sharded_product(read: Callable[..., Any], arguments: tuple[PyTree, ...], v: Array) -> Array:
    """Return `_product` for the batch and the factor that `read(*arguments)` gives."""
    return automatically(lambda arguments, v: _product(*read(*arguments), v), arguments, v)
