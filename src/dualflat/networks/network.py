"""A model with its parameters and a batch, read from the forms in which users hold them."""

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
    is_list_of_numbers,
    stand_in,
    with_exact_integers,
)
from dualflat.numerics.sharding import is_readable
from dualflat.staging.tracing import Staged

Model = Callable[[PyTree, PyTree], Distribution]


class Network(eqx.Module):
    """`function(leaves, example)` is the distribution, in at least float32."""

    function: Staged
    leaves: list[Array]
    """The parameters that are trained."""
    inputs: PyTree
    weights: Array | None
    """How many times each example counts."""
    statistics: BatchStatistics | None
    names: tuple[str, ...] = eqx.field(static=True)

    def __init__(
        self,
        model: Model,
        params: PyTree,
        inputs: PyTree,
        mask: PyTree = True,
        weights: Numbers | None = None,
        targets: Numbers | None = None,
        *,
        may_pool: bool = False,
    ):
        """`targets` are not kept. They are only checked to be labelled as the inputs are.

        If it `may_pool` the batch, `function` is right only after `normalised`.
        """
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
                may_pool=may_pool,
            )
        except Exception as error:
            shapes = [leaf.shape[1:] for leaf in jax.tree.leaves(data.x)]
            error.add_note(
                f"This came from calling the model on one example, with shapes {shapes}. Check "
                "that the parameters are the model's, and that only a batch has a batch axis."
            )
            raise
        self.statistics = None
        if may_pool:
            found = with_constant_statistics(self.function, predict, leaves, row)
            self.function, self.statistics = found
        self.inputs, self.weights = data.inputs(row), None
        if weights is not None:
            counts = read_weights(data.weights, len(data), self.dtype)
            if is_readable(counts):
                check_some_weight(counts.sum())
            self.weights = jnp.asarray(counts, self.dtype)
            self.inputs = stand_in(self.inputs, self.weights)
        if not self.function.depends_on_first(len(leaves)):
            raise ValueError(
                "The model's output depends on none of the trained parameters. It must use its "
                "first argument, and not a module that it closes over."
            )

    def normalised(self) -> "Network":
        """Return the network with the statistics of its batch, which take a forward pass."""
        if self.statistics is None:
            return self
        function = self.statistics.filled(self.function, self.leaves, self.inputs)
        return eqx.tree_at(lambda network: network.function, self, function)

    @property
    def example(self) -> PyTree:
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), self.inputs)

    @property
    def examples(self) -> int:
        return len(jax.tree.leaves(self.inputs)[0])

    @property
    def used(self) -> Any:
        """The number of examples that count."""
        if self.weights is None:
            return self.examples
        return (self.weights != 0).sum().astype(self.dtype)

    @property
    def mass(self) -> Any:
        return self.examples if self.weights is None else self.weights.sum()

    def mean(self, values: Array) -> Array:
        """Over the examples, and over any further axes."""
        each = values.reshape(self.examples, -1).mean(1)
        return each.mean() if self.weights is None else jnp.sum(self.weights * each) / self.mass

    @property
    def size(self) -> int:
        """The number of trained parameters."""
        return sum(leaf.size for leaf in self.leaves)

    @property
    def dtype(self) -> jnp.dtype:
        """That of the statistics."""
        return jnp.result_type(jnp.float32, *self.leaves)

    @property
    def variables(self) -> int:
        """How many values one example predicts."""
        p = self.function.output_shapes
        return math.prod(p.batch_shape)

    def predict(self, leaves: list[Array]) -> Distribution:
        return jax.vmap(self.function, (None, 0))(leaves, self.inputs)

    def loss(self, leaves: list[Array], targets: Array) -> Array:
        """The mean, over the examples, of the negative log-likelihood."""
        return -self.predict(leaves).log_prob(self.shaped(targets)).sum() / self.examples

    def shaped(self, targets: Numbers) -> Array:
        """Observations, in the shape that the model predicts."""
        p, targets = self.function.output_shapes, read_targets(targets)
        shape = (self.examples, *p.batch_shape, *p.event_shape)
        if len(targets) != self.examples or targets.size != math.prod(shape):
            raise ValueError(f"`targets` must have shape {shape}, got {targets.shape}.")
        targets = with_exact_integers(targets, p.dtype, "`targets`").reshape(shape)
        return targets if self.weights is None else stand_in(targets, self.weights)


def check_prediction(p: object, source: str) -> None:
    if not isinstance(p, Distribution):
        raise TypeError(
            f"The {source} must return a dualflat distribution, got {type(p).__name__}. Wrap the "
            "network's output, as in `dualflat.Categorical(logits=output)`."
        )


def read_inputs(inputs: PyTree, weights: Numbers | None, targets: Numbers | None) -> Data:
    return read_data(inputs, None, weights, ("inputs", ""), beside={"`targets`": targets})


def read_targets(targets: Numbers) -> Array:
    return read_data(targets, None, None, ("targets", "")).inputs()


def as_batch(example: PyTree) -> PyTree:
    """A batch that holds this one example."""

    def lift(leaf: Any) -> Array:
        return (leaf if isinstance(leaf, jax.Array) else as_array(leaf, "`example_input`"))[None]

    return jax.tree.map(lift, example, is_leaf=is_list_of_numbers)
