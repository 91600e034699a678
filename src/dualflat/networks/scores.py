"""Rows s such that the Fisher matrix is Σ s sᵀ, in whichever form each block needs them."""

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
from dualflat.networks.layers import Use, run_nudged
from dualflat.networks.network import Network
from dualflat.numerics.domains import poison
from dualflat.numerics.sharding import device_count

Estimator = Literal["exact", "sampled", "empirical"]
Rows = tuple[PyTree, PyTree, Array | None]
"""The inputs, the extras and the weights."""


def check_estimator(estimator: Any) -> Estimator:
    if estimator not in get_args(Estimator):
        raise ValueError(
            f'`estimator` must be "exact", "sampled" or "empirical", got {estimator!r}.'
        )
    return estimator


class Scores(NamedTuple):
    """Each array begins with an axis for the examples, and one for each example's rows s."""

    gradients: dict[int, Array]
    """The rows themselves, for some leaves."""
    inputs: list[Array]
    outputs: list[Array]
    """For each use of a weight, its part of s is inputsᵀ outputs."""
    weights: Any = None
    """The examples' weights, if they have any. The gradients and the outputs carry their roots."""


class Batch(eqx.Module):
    network: Network
    estimator: Estimator = eqx.field(static=True)
    extras: PyTree
    """For each example a key, if the estimator is sampled, or its target, if it is empirical."""

    def __init__(self, network: Network, estimator: Estimator, key: Array | None, targets: Any):
        self.network, self.estimator, self.extras = network, check_estimator(estimator), None
        if estimator == "sampled":
            if key is None:
                raise TypeError("The sampled estimator needs a `key`.")
            self.extras = jax.vmap(jax.random.fold_in, (None, 0))(key, self._ranks)
        elif estimator == "empirical":
            if targets is None:
                raise TypeError("The empirical estimator needs `targets`.")
            self.extras = network.shaped(targets)

    @property
    def rows(self) -> Rows:
        return self.network.inputs, self.extras, self.network.weights

    @property
    def _ranks(self) -> Array:
        """Rows of weight 0 are not counted, so that padding changes no result."""
        weights = self.network.weights
        if weights is None:
            return jnp.arange(self.network.examples)
        return jnp.cumsum(weights != 0) - 1

    def normalised(self) -> "Batch":
        return eqx.tree_at(lambda batch: batch.network, self, self.network.normalised())

    def halved(self, least: int) -> "Batch":
        """Every other example, if there are at least so many."""
        network, (inputs, extras, weights) = self.network, self.rows
        if network.examples < least:
            return self
        devices = device_count(inputs)
        if weights is None and (devices == 1 or network.examples % (2 * devices) == 0):
            kept = jax.tree.map(lambda a: a[::2], self.rows)
        else:  # A slice would move rows between devices.
            is_kept = (self._ranks % 2 == 0) | (network.used < least)
            weights = is_kept.astype(network.dtype) * (1 if weights is None else weights)
            kept = inputs, extras, weights
        return eqx.tree_at(lambda batch: batch.rows, self, kept, is_leaf=lambda node: node is None)

    def scores(self, uses: list[Use], wanted: list[int], rows: Rows) -> Scores:
        """For some of `self.rows`, with the gradients of the leaves that are `wanted`."""
        network = self.network

        def of_example(example: PyTree, extra: PyTree) -> Scores:
            def predict(
                point: tuple[dict[int, Array], list[Array]],
            ) -> tuple[Distribution, list[Array]]:
                leaves = [point[0].get(i, leaf) for i, leaf in enumerate(network.leaves)]
                if not uses:
                    return network.function(leaves, example), []
                return run_nudged(network, uses, point[1], leaves, example)

            point = (
                {i: network.leaves[i] for i in wanted},
                [jnp.zeros_like(use.nudge) for use in uses],
            )
            p, push, inputs = jax.linearize(predict, point, has_aux=True)
            root = self._root(p, push, point, extra)
            size = jax.eval_shape(root, point)
            pull = jax.vmap(jax.linear_transpose(root, point))
            ((gradients, outputs),) = pull(jnp.eye(size.size, dtype=size.dtype))
            outputs = [jax.vmap(use.flat)(rows) for use, rows in zip(uses, outputs, strict=True)]
            return Scores(gradients, [rows[None] for rows in inputs], outputs)

        def widened(a: Array) -> Array:
            return a.astype(network.dtype) if eqx.is_inexact_array(a) else a

        scores, weights = jax.tree.map(widened, jax.vmap(of_example)(*rows[:2])), rows[2]
        if weights is None:
            return scores
        weigh = partial(jax.vmap(jnp.multiply), jnp.sqrt(weights))
        gradients, outputs = jax.tree.map(weigh, (scores.gradients, scores.outputs))
        return Scores(gradients, scores.inputs, outputs, weights)

    def product(self) -> Callable[[list[Array]], list[Array]]:
        """v ↦ F v, for the mean over the examples."""
        network = self.network

        def roots(v: list[Array]) -> Array:
            return jax.vmap(lambda p, dp, extra: self._root(p, lambda t: t, p, extra)(dp))(
                p, push(v), self.extras
            )

        def apply(v: list[Array]) -> list[Array]:
            v = [a.astype(leaf.dtype) for a, leaf in zip(v, network.leaves, strict=True)]
            shares = 1 if network.weights is None else network.weights[:, None]
            image = fisher_product(roots, v, shares / network.mass)
            return [a.astype(network.dtype) for a in image]

        p, push = jax.linearize(network.predict, network.leaves)
        return apply

    def _root(
        self, p: Distribution, push: Callable, like: PyTree, extra: PyTree
    ) -> Callable[[PyTree], Array]:
        """The linear map v ↦ (s·v for each of one example's rows s)."""
        if self.estimator == "empirical":
            value, slope = jax.linearize(lambda p: p.log_prob(extra).sum(), p)
            return lambda v: poison(slope(push(v)), jnp.isfinite(value))[None]
        if self.estimator == "exact":
            return whitened(p, push, like)

        # Random signs have the covariance of a draw's score, with far less noise at rare outcomes.
        def sampled(v: PyTree) -> Array:
            parts = jnp.concatenate([part.ravel() for part in p.whiten(push(v))])
            return jnp.sum(_signs(extra, parts) * parts, keepdims=True)

        return sampled


def _signs(key: Array, like: Array) -> Array:
    """±1 for each entry, from one random bit."""
    words = jax.random.bits(key, (-(-like.size // 32), 1), jnp.uint32)
    bits = (words >> jnp.arange(32, dtype=jnp.uint32)) & 1
    return 1 - 2 * bits.ravel()[: like.size].astype(like.dtype)
