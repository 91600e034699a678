"""Score vectors: for each example, rows s such that its Fisher matrix is Σ s sᵀ.

There are three estimators:

- "exact": the rows of RJ, where J is the Jacobian of the predicted distribution's parameters, and
  RᵀR is that distribution's own Fisher matrix. Each row takes one backward pass.
- "sampled": one row, the sum of the exact rows with random signs. Its s sᵀ is unbiased.
- "empirical": one row, the gradient of the log-likelihood of the observed target. That gives the
  empirical Fisher, which is a different matrix.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from dualflat.distributions import Distribution
from dualflat.geometry.pullback import fisher_product, whitened
from dualflat.networks.layers import Use, run_perturbed
from dualflat.networks.network import Network
from dualflat.numerics.domains import poison
from dualflat.numerics.sharding import device_count

Estimator = Literal["exact", "sampled", "empirical"]
Rows = tuple[PyTree, PyTree, Array | None]
"""Everything that has an entry for each example: the inputs, keys or targets, and weights."""


def check_estimator(estimator: Any) -> Estimator:
    if estimator not in get_args(Estimator):
        raise ValueError(
            f'`estimator` must be "exact", "sampled" or "empirical", got {estimator!r}.'
        )
    return estimator


class Scores(NamedTuple):
    """The score vectors of some examples. Each array starts with the axes (example, score)."""

    gradients: dict[int, Array]
    """For some leaves, their part of each score vector."""
    inputs: list[Array]
    """The inputs of each layer, or `Use` of a weight. Their axis of scores has a length of 1."""
    outputs: list[Array]
    """The gradients at the layer's outputs. The weight's part of a score is inputsᵀ outputs."""
    weights: Any = None
    """The examples' weights, if any. `gradients` and `outputs` include their square roots."""


class Batch(eqx.Module):
    """A network with its examples, and the estimator by which its Fisher matrix is taken."""

    network: Network
    estimator: Estimator = eqx.field(static=True)
    keys_or_targets: PyTree
    """Each example's key for the sampled estimator, its target for the empirical one, or `None`."""

    def __init__(self, network: Network, estimator: Estimator, key: Array | None, targets: Any):
        self.network, self.estimator = network, check_estimator(estimator)
        self.keys_or_targets = None
        if estimator == "sampled":
            if key is None:
                raise TypeError("The sampled estimator needs a `key`.")
            self.keys_or_targets = jax.vmap(jax.random.fold_in, (None, 0))(key, self._positions)
        elif estimator == "empirical":
            if targets is None:
                raise TypeError("The empirical estimator needs `targets`.")
            self.keys_or_targets = network.shape_targets(targets)

    @property
    def rows(self) -> Rows:
        return self.network.inputs, self.keys_or_targets, self.network.weights

    @property
    def _positions(self) -> Array:
        """Each example's position among those of nonzero weight, so that padding changes none."""
        weights = self.network.weights
        if weights is None:
            return jnp.arange(self.network.examples)
        return jnp.cumsum(weights != 0) - 1

    def with_batch_statistics(self) -> "Batch":
        """Return the batch with the means and variances of any batch normalisation filled in."""
        return eqx.tree_at(lambda batch: batch.network, self, self.network.with_batch_statistics())

    def halved(self, min_examples: int) -> "Batch":
        """Return every other example, or all of them if there are fewer than `min_examples`."""
        network, (inputs, keys_or_targets, weights) = self.network, self.rows
        if network.examples < min_examples:
            return self
        devices = device_count(inputs)
        if weights is None and (devices == 1 or network.examples % (2 * devices) == 0):
            kept = jax.tree.map(lambda a: a[::2], self.rows)
        else:  # A slice would count padding or move rows between devices, so zero the weights.
            is_kept = (self._positions % 2 == 0) | (network.used_examples < min_examples)
            weights = is_kept.astype(network.dtype) * (1 if weights is None else weights)
            kept = inputs, keys_or_targets, weights
        return eqx.tree_at(lambda batch: batch.rows, self, kept, is_leaf=lambda node: node is None)

    def scores(self, uses: list[Use], gradient_leaves: list[int], rows: Rows) -> Scores:
        """Compute the scores of `rows`, a chunk of `self.rows`, for these layers and leaves."""
        network = self.network

        def of_example(example: PyTree, key_or_target: PyTree) -> Scores:
            def predict(variables: Any) -> tuple[Distribution, list[Array]]:
                free_leaves, perturbations = variables
                leaves = [free_leaves.get(i, leaf) for i, leaf in enumerate(network.leaves)]
                if not uses:
                    return network.function(leaves, example), []
                return run_perturbed(network, uses, perturbations, leaves, example)

            variables = (
                {i: network.leaves[i] for i in gradient_leaves},
                [jnp.zeros_like(use.perturbation) for use in uses],
            )
            p, jvp, inputs = jax.linearize(predict, variables, has_aux=True)
            # The score vectors are the rows of this linear map, so its transpose extracts them.
            score_map = self._score_map(p, jvp, variables, key_or_target)
            image = jax.eval_shape(score_map, variables)
            transpose = jax.vmap(jax.linear_transpose(score_map, variables))
            ((gradients, outputs),) = transpose(jnp.eye(image.size, dtype=image.dtype))
            outputs = [jax.vmap(use.by_layer)(a) for use, a in zip(uses, outputs, strict=True)]
            return Scores(gradients, [a[None] for a in inputs], outputs)

        def widened(a: Array) -> Array:
            return a.astype(network.dtype) if eqx.is_inexact_array(a) else a

        scores, weights = jax.tree.map(widened, jax.vmap(of_example)(*rows[:2])), rows[2]
        if weights is None:
            return scores
        weighted = partial(jax.vmap(jnp.multiply), jnp.sqrt(weights))
        gradients, outputs = jax.tree.map(weighted, (scores.gradients, scores.outputs))
        return Scores(gradients, scores.inputs, outputs, weights)

    def product(self) -> Callable[[list[Array]], list[Array]]:
        """Return v ↦ Fv for the mean Fisher matrix F. It forms neither F nor the scores."""
        network = self.network
        predictions, jvp = jax.linearize(network.predict, network.leaves)

        def of_example(p: Distribution, tangent: Distribution, key_or_target: PyTree) -> Array:
            return self._score_map(p, lambda t: t, p, key_or_target)(tangent)

        def score_products(v: list[Array]) -> Array:
            return jax.vmap(of_example)(predictions, jvp(v), self.keys_or_targets)

        def multiply(v: list[Array]) -> list[Array]:
            v = [a.astype(leaf.dtype) for a, leaf in zip(v, network.leaves, strict=True)]
            weights = 1 if network.weights is None else network.weights[:, None]
            image = fisher_product(score_products, v, weights / network.total_weight)
            return [a.astype(network.dtype) for a in image]

        return multiply

    def _score_map(
        self, p: Distribution, jvp: Callable, like: PyTree, key_or_target: PyTree
    ) -> Callable[[PyTree], Array]:
        """Return the linear map from v to the vector of s·v, over one example's scores s.

        `p` is the example's prediction, and `jvp` maps a v that is shaped as `like` to its change.
        """
        if self.estimator == "empirical":
            value, derivative = jax.linearize(lambda p: p.log_prob(key_or_target).sum(), p)
            return lambda v: poison(derivative(jvp(v)), jnp.isfinite(value))[None]
        if self.estimator == "exact":
            return whitened(p, jvp, like)

        # Random signs give the same mean of s sᵀ as the score of a target drawn from the model,
        # with far less noise where outcomes are rare.
        def sampled(v: PyTree) -> Array:
            exact = jnp.concatenate([part.ravel() for part in p.whiten(jvp(v))])
            return jnp.sum(_random_signs(key_or_target, exact) * exact, keepdims=True)

        return sampled


def _random_signs(key: Array, like: Array) -> Array:
    """Draw ±1 for each entry of a vector, at the cost of only one random bit each."""
    words = jax.random.bits(key, (-(-like.size // 32), 1), jnp.uint32)
    bits = (words >> jnp.arange(32, dtype=jnp.uint32)) & 1
    return 1 - 2 * bits.ravel()[: like.size].astype(like.dtype)
