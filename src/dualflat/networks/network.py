"""The user's model, parameters and batch of inputs, checked and traced into one pytree."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from dualflat.data.parameters import check_trainable, split_parameters
from dualflat.data.reader import Data, read_data
from dualflat.data.row_functions import stage_rows
from dualflat.data.weights import check_some_weight, read_weights
from dualflat.distributions import Distribution
from dualflat.networks.batch_statistics import BatchStatistics, with_constant_statistics
from dualflat.numerics.arrays import (
    Numbers,
    as_array,
    fill_zero_weight_rows,
    is_list_of_numbers,
    with_exact_integers,
)
from dualflat.numerics.sharding import is_readable
from dualflat.staging.tracing import Staged

Model = Callable[[PyTree, PyTree], Distribution]
"""A function of the parameters and one example that returns the predicted distribution."""


class Network(eqx.Module):
    """A traced model, with the values of its trained parameters and a batch of inputs.

    Args:
        model: The user's function of the parameters and one example.
        params: The parameters, as a pytree.
        inputs: The examples, along the first axis of each array.
        mask: Which leaves are trained. The others become constants of `function`.
        weights: How many times each example counts.
        targets: They are not kept. If they have labels, as a pandas series does, those are checked
            against the labels of the inputs.
        allow_batch_norm: Whether the model may normalise batches. `function` is then right only
            after `with_batch_statistics`.
    """

    function: Staged
    """`function(leaves, example)` returns the predicted distribution, in at least float32."""
    leaves: list[Array]
    """The trained parameters."""
    inputs: PyTree
    """The examples. One of weight 0 may be padding with NaN, so it is replaced by a valid one."""
    weights: Array | None
    statistics: BatchStatistics | None
    """The pass that computes the statistics of batch normalisation, if the model has any."""
    names: tuple[str, ...] = eqx.field(static=True)
    """The path of each trained leaf, such as "layers.0.weight"."""

    def __init__(
        self,
        model: Model,
        params: PyTree,
        inputs: PyTree,
        mask: PyTree = True,
        weights: Numbers | None = None,
        targets: Numbers | None = None,
        *,
        allow_batch_norm: bool = False,
    ):
        free, fixed = split_parameters(params, mask)
        leaves, structure = jax.tree.flatten(free)
        check_trainable(leaves)

        def predict(leaves: list[Array], example: PyTree) -> Distribution:
            p = model(eqx.combine(jax.tree.unflatten(structure, leaves), fixed), example)
            check_prediction(p, "model")
            return jax.tree.map(lambda a: a.astype(jnp.promote_types(a.dtype, jnp.float32)), p)

        self.leaves, data = leaves, read_inputs(inputs, weights, targets)
        self.names = tuple(
            jax.tree_util.keystr(path, simple=True, separator=".") or "params"
            for path, _ in jax.tree.leaves_with_path(free)
        )
        try:
            self.function, row = stage_rows(
                predict,
                leaves,
                data,
                self.dtype,
                keep_floats=True,
                precise=False,
                allow_batch_norm=allow_batch_norm,
            )
        except Exception as error:
            shapes = [leaf.shape[1:] for leaf in jax.tree.leaves(data.x)]
            error.add_note(
                f"This came from calling the model on one example, with shapes {shapes}. Check "
                "that the parameters are the model's, and that only a batch has a batch axis."
            )
            raise
        self.statistics = None
        if allow_batch_norm:
            self.function, self.statistics = with_constant_statistics(
                self.function, predict, leaves, row
            )
        self.inputs, self.weights = data.inputs(row), None
        if weights is not None:
            counts = read_weights(data.weights, len(data), self.dtype)
            if is_readable(counts):
                check_some_weight(counts.sum())
            self.weights = jnp.asarray(counts, self.dtype)
            self.inputs = fill_zero_weight_rows(self.inputs, self.weights)
        if not self.function.depends_on_first(len(leaves)):
            raise ValueError(
                "The model's output depends on none of the trained parameters. It must use its "
                "first argument, and not a module that it closes over."
            )

    def with_batch_statistics(self) -> "Network":
        """Fill in the means and variances of any batch normalisation. That takes a forward pass."""
        if self.statistics is None:
            return self
        function = self.statistics.insert_into(self.function, self.leaves, self.inputs)
        return eqx.tree_at(lambda network: network.function, self, function)

    @property
    def example(self) -> PyTree:
        """The shapes and dtypes of one example."""
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), self.inputs)

    @property
    def examples(self) -> int:
        """The number of examples, with any padding."""
        return len(jax.tree.leaves(self.inputs)[0])

    @property
    def used_examples(self) -> Any:
        """The number of examples whose weight is not 0."""
        if self.weights is None:
            return self.examples
        return (self.weights != 0).sum().astype(self.dtype)

    @property
    def total_weight(self) -> Any:
        """The sum of the examples' weights, which are 1 by default."""
        return self.examples if self.weights is None else self.weights.sum()

    @property
    def size(self) -> int:
        """The number of trained parameters."""
        return sum(leaf.size for leaf in self.leaves)

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of the Fisher matrix: that of the parameters, but at least float32."""
        return jnp.result_type(jnp.float32, *self.leaves)

    @property
    def variables(self) -> int:
        """How many random variables one example predicts, such as a sequence's tokens."""
        return math.prod(self.function.output_shapes.batch_shape)

    def predict(self, leaves: list[Array]) -> Distribution:
        """Return the distributions of all examples, as one with a leading batch axis."""
        return jax.vmap(self.function, (None, 0))(leaves, self.inputs)

    def loss(self, leaves: list[Array], targets: Array) -> Array:
        """Return the unweighted mean, over the examples, of the negative log-likelihood."""
        return -self.predict(leaves).log_prob(self.shape_targets(targets)).sum() / self.examples

    def shape_targets(self, targets: Numbers) -> Array:
        """Check the observed targets, and reshape them to the shape that the model predicts."""
        p, targets = self.function.output_shapes, read_targets(targets)
        shape = (self.examples, *p.batch_shape, *p.event_shape)
        if len(targets) != self.examples or targets.size != math.prod(shape):
            raise ValueError(f"`targets` must have shape {shape}, got {targets.shape}.")
        targets = with_exact_integers(targets, p.dtype, "`targets`").reshape(shape)
        return targets if self.weights is None else fill_zero_weight_rows(targets, self.weights)


def check_prediction(p: object, source: str) -> None:
    """Raise `TypeError` unless `p` is a distribution. `source` names what returned it."""
    if not isinstance(p, Distribution):
        raise TypeError(
            f"The {source} must return a dualflat distribution, got {type(p).__name__}. Wrap the "
            "network's output, as in `dualflat.Categorical(logits=output)`."
        )


def read_inputs(inputs: PyTree, weights: Numbers | None, targets: Numbers | None) -> Data:
    """Read a batch from arrays, lists or data frames, whose labels must match the targets'."""
    return read_data(inputs, None, weights, ("inputs", ""), beside={"`targets`": targets})


def read_targets(targets: Numbers) -> Array:
    """Convert targets from an array, a list or a data frame to an array."""
    return read_data(targets, None, None, ("targets", "")).inputs()


def as_batch(example: PyTree) -> PyTree:
    """Give one example a batch axis of length 1."""

    def lift(leaf: Any) -> Array:
        return (leaf if isinstance(leaf, jax.Array) else as_array(leaf, "`example_input`"))[None]

    return jax.tree.map(lift, example, is_leaf=is_list_of_numbers)
