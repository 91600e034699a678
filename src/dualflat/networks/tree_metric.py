"""The `Metric` that `fisher` and `curvature` return: block-diagonal, on a pytree of parameters."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from jaxtyping import PyTree

from dualflat.data.parameters import split_parameters
from dualflat.metrics import MatrixFreeMetric, Metric
from dualflat.metrics.dense import DenseFallback
from dualflat.networks.blocks import Block, SampleSpaceBlock
from dualflat.networks.network import Network
from dualflat.numerics.control import same_structure
from dualflat.numerics.domains import NONNEGATIVE


def assemble(blocks: Sequence[Block], parts: list[Array], like: list[Array]) -> list[Array]:
    """Put each block's part of a vector back into leaves with the shapes of `like`.

    `Block.take` only moves entries, and the blocks take each entry once. So its inverse is its
    transpose, which JAX derives.
    """
    shapes = [jax.ShapeDtypeStruct(leaf.shape, parts[0].dtype) for leaf in like]
    put = jax.linear_transpose(lambda leaves: [b.take(leaves).ravel() for b in blocks], shapes)
    return put([part.ravel() for part in parts])[0]


def matrix_free(product: Callable[[Array], Array], network: Network, like: PyTree) -> Metric:
    """Wrap a product with flat vectors as a metric that also takes pytrees shaped as `like`."""
    all_leaves = SampleSpaceBlock(tuple(range(len(network.leaves))))  # Only its `take` is used.
    return TreeMetric([MatrixFreeMetric(product, network.size, network.dtype)], (all_leaves,), like)


class TreeMetric(DenseFallback):
    """A block-diagonal matrix on a network's parameters.

    `mv` and `solve` take a pytree like the parameters or a flat vector, and return the same form.
    The other methods use the order of `jax.flatten_util.ravel_pytree`.
    """

    parts: list[Metric]
    """The matrix of each block."""
    blocks: tuple[Block, ...] = eqx.field(static=True, repr=False)
    """For each of those matrices, the block that extracts its entries from the leaves."""
    like: PyTree = eqx.field(repr=False)
    """The parameters, of which only the structure and the shapes are used."""

    def mv(self, v: PyTree) -> PyTree:
        return self._blockwise(lambda metric, part: metric.mv(part), v)

    def solve(self, v: PyTree, *, damping: ArrayLike = 0.0) -> PyTree:
        NONNEGATIVE.guard(jnp.asarray(damping), "`damping`")
        return self._blockwise(lambda metric, part: metric.solve(part, damping=damping), v)

    def diagonal(self) -> Array:
        return self._assemble([metric.diagonal() for metric in self.parts])

    def log_det(self, *, damping: ArrayLike = 0.0) -> Array:
        NONNEGATIVE.guard(jnp.asarray(damping), "`damping`")
        return jnp.stack([metric.log_det(damping=damping) for metric in self.parts]).sum()

    def eigenpairs(self, count: int) -> tuple[Array, Array]:
        """Return the `count` largest eigenvalues of all blocks, and their vectors as columns."""
        self._check_count(count)
        pairs = [metric.eigenpairs(min(count, metric.vector.size)) for metric in self.parts]
        values = jnp.concatenate([values for values, _ in pairs])
        largest, start, parts = jnp.argsort(-values)[:count], 0, []
        for block_values, vectors in pairs:  # An eigenvector is 0 outside its own block.
            is_in_block = (largest >= start) & (largest < start + len(block_values))
            chosen = jnp.take(vectors, largest - start, 1, mode="clip")
            parts.append(jnp.where(is_in_block, chosen, 0))
            start += len(block_values)
        return values[largest], jax.vmap(self._assemble, 1, 1)(parts)

    @property
    def vector(self) -> jax.ShapeDtypeStruct:
        size = sum(leaf.size for leaf in jax.tree.leaves(self.like))
        return jax.ShapeDtypeStruct((size,), self.parts[0].vector.dtype)

    def _assemble(self, parts: list[Array]) -> Array:
        """Put each block's part into one flat vector."""
        return ravel_pytree(assemble(self.blocks, parts, jax.tree.leaves(self.like)))[0]

    def _blockwise(self, function: Callable[[Metric, Array], Array], v: PyTree) -> Any:
        """Apply `function(metric, part)` to each block's part of `v`, and keep the form of `v`."""
        vector, like = self.vector, jax.tree.leaves(self.like)
        v = jnp.asarray(v, vector.dtype) if eqx.is_array(v) else split_parameters(v)[0]
        given, structure = jax.tree.flatten(v)
        shapes = [leaf.shape for leaf in given]
        is_alike = same_structure(v, self.like) and shapes == [leaf.shape for leaf in like]
        if not is_alike and shapes != [vector.shape]:
            raise ValueError(
                f"Expected a pytree like the parameters or a vector of length {vector.size}, got "
                f"shapes {shapes}."
            )
        flat, restore = ravel_pytree([leaf.astype(vector.dtype) for leaf in given])
        leaves = ravel_pytree([leaf.astype(vector.dtype) for leaf in like])[1](flat)
        pairs = zip(self.parts, self.blocks, strict=True)
        parts = [function(metric, block.take(leaves).ravel()) for metric, block in pairs]
        return jax.tree.unflatten(structure, restore(self._assemble(parts)))
