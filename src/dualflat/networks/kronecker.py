"""The K-FAC block of one weight matrix (Martens and Grosse, 2015).

A layer's block of the Fisher matrix is approximated by a Kronecker product A ⊗ G. The left factor A
is the second moment of the layer's inputs, and the right factor G is that of the gradients at its
outputs. Positions that share the weight, such as a convolution's patches or a sequence's tokens,
count as separate rows. The product is then scaled to have the trace of the exact block.

Inputs and output gradients have the axes (example, score, stack, row, feature). A *score* is one
backward pass, and the *stack* lists the layers whose weights share an array, as under `scan`. An
embedding's inputs are indices that stand for one-hot rows, so they lack the last axis. A *use* is
a place where the model multiplies by the weight, and a *piece* is a diagonal block of a factor.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.metrics import KroneckerMetric, Metric
from dualflat.metrics.kronecker import Factor, multiply, stacked_product, traces
from dualflat.networks.blocks import Block, typical_over_mean
from dualflat.networks.scores import Scores
from dualflat.networks.views import View
from dualflat.numerics.linalg import matmul, or_one
from dualflat.numerics.matrices import blocked_inverse, identity_like
from dualflat.numerics.sharding import map_over_devices


class Factors(NamedTuple):
    """The statistics of a Kronecker block. Each factor is a tuple of its diagonal pieces."""

    left: Factor
    right: Factor
    trace: Array
    """The trace of the exact block, for each layer of the stack."""


@dataclass(frozen=True)
class KroneckerBlock(Block):
    """The block of a weight matrix, or of a stack of them, for all the places that use it.

    `leaves` holds the weight and then any bias. A bias is a last row of the matrix, with input 1.
    """

    kind: str
    """The kinds of layer that use it, for `block_summary`."""
    view: View
    """How the weight's leaf is rearranged into the matrix."""
    shape: tuple[int, int, int]
    """The shape (stack, in, out), with the bias's row."""
    uses: tuple[tuple[int, bool], ...]
    """For each use, its position in the model's list, and whether it has the matrix transposed."""
    pieces: tuple[int, int]
    """How many diagonal pieces each factor is cut into, or 0 if only its diagonal is kept."""

    @property
    def gradient_leaves(self) -> tuple[int, ...]:
        return ()

    def take(self, leaves: list[Array]) -> Array:
        stack, _, out = self.shape
        bias = [leaves[i].reshape(stack, 1, out) for i in self.leaves[1:]]
        weight = self.view.apply(leaves[self.leaves[0]]).reshape(stack, -1, out)
        return jnp.concatenate([weight, *bias], 1)

    def describe(self, leaf: int) -> str:
        if leaf != self.leaves[0]:
            return "Kronecker (a bias, with its weight)"
        sides = [
            f"{size}" + {0: " diagonal", 1: ""}.get(pieces, f" in {pieces} pieces")
            for size, pieces in zip(self.shape[1:], self.pieces, strict=True)
        ]
        notes = [f", {self.shape[0]} layers"] * (self.shape[0] > 1)
        notes += [f", used {len(self.uses)} times"] * (len(self.uses) > 1)
        return f"Kronecker ({self.kind}, {' by '.join(sides)}{''.join(notes)})"

    def measure(self, scores: Scores, weight: float) -> tuple[list[Any], Array]:
        """Return each use's two second moments with their scales, and the exact block's trace."""
        sides, sums = [], []
        for use, is_transposed in self.uses:
            inputs, outputs = scores.inputs[use], scores.outputs[use]
            if len(self.leaves) > 1:
                inputs = jnp.concatenate([inputs, jnp.ones_like(inputs[..., :1])], axis=-1)
            row_weights, scales, count = _weights_and_scales(inputs, outputs, scores.weights)
            order = -1 if is_transposed else 1  # A transposed use has its inputs on the right.
            sides.append(rows := (inputs, outputs)[::order])
            moments = map(_second_moment, rows, row_weights[::order], self.shape[1:], self.pieces)
            sums.append((tuple(moments), scales[::order], count))
        left, right = map(_concatenate_uses, zip(*sides, strict=True), self.shape[1:])
        return jax.tree.map(lambda a: weight * a, (sums, _exact_trace(left, right)))

    def finish(self, sums: tuple[list[Any], Array]) -> Factors:
        """Add up the uses' moments, each weighted by the mean squared norm of the other side.

        So a use counts in both factors in proportion to its effect on the prediction.
        """
        by_use, trace = sums
        weighted = [
            [_scaled(moment, scale / or_one(count)) for moment, scale in zip(*sides, strict=True)]
            for *sides, count in by_use
        ]
        left, right = jax.tree.map(lambda *parts: sum(parts), *weighted)
        return Factors(left, right, trace)

    def metric(self, statistics: Factors) -> Metric:
        return KroneckerMetric(*self.balanced_factors(statistics))

    def trace(self, statistics: Factors) -> Array:
        return statistics.trace.sum()

    def typical_eigenvalue(self, statistics: Factors) -> Array:
        """Return each layer's mean eigenvalue. `invert_factored` discounts the dominant ones."""
        return statistics.trace / math.prod(self.shape[1:])

    def invert(self, statistics: Factors, damping: Array) -> tuple[Factor, Factor]:
        return invert_factored([(self, statistics, damping)], False, None)[0]

    def precondition(self, inverted: tuple[Factor, Factor], part: Array) -> Array:
        return multiply(*inverted, part, precision=None)

    def balanced_factors(self, statistics: Factors) -> tuple[Factor, Factor]:
        """Rescale the factors to equal mean eigenvalues, so that A ⊗ G has the exact trace."""
        mean_eigenvalue = jnp.sqrt(self.typical_eigenvalue(statistics))

        def balanced(factor: Factor, size: int) -> Factor:
            trace = or_one(traces(factor))  # Dividing first keeps float32 in range.
            return tuple((piece.T / trace * (size * mean_eigenvalue)).T for piece in factor)

        return balanced(statistics.left, self.shape[1]), balanced(statistics.right, self.shape[2])


def invert_factored(
    blocks: list[tuple[Any, Factors, Array]], is_automatic: bool, mesh: Any
) -> list[tuple[Factor, Factor]]:
    """Return (A + √λ I)⁻¹ and (G + √λ I)⁻¹ for each block: K-FAC's factored Tikhonov damping.

    Args:
        blocks: Each block, with its statistics and its damping λ for each layer.
        is_automatic: Whether λ was derived from the mean eigenvalue. Each piece's damping is then
            lowered by the ratio of its typical eigenvalue to its mean one.
        mesh: The devices, if there are several. Each piece is then inverted on only one of them,
            and sent to the others.
    """

    def invert_piece(piece: Array, shift: Array) -> Array:
        if piece.ndim == 1:
            return 1 / (piece + shift)
        shift *= typical_over_mean(piece.diagonal(), piece) if is_automatic else 1
        return blocked_inverse(piece + shift * identity_like(piece))

    def invert_stack(pieces: Array, shifts: Array) -> Array:
        if len(pieces) == 1:  # XLA has quicker code for single products.
            return invert_piece(pieces[0], shifts[0])[None]
        return jax.vmap(invert_piece)(pieces, shifts)

    factors = [block.balanced_factors(statistics) for block, statistics, _ in blocks]
    jobs = [
        (piece, jnp.sqrt(damping))
        for pair, (*_, damping) in zip(factors, blocks, strict=True)
        for piece in jax.tree.leaves(pair)
    ]
    if mesh and jobs:
        inverses = map_over_devices(invert_piece, jobs, mesh)
    else:
        inverses = [invert_stack(*job) for job in jobs]
    return jax.tree.unflatten(jax.tree.structure(factors), inverses)


def _are_indices(rows: Array) -> bool:
    return rows.ndim == 4


def _scaled(factor: Factor, scales: Array) -> Factor:
    """Multiply each layer of a factor by its scale."""
    return tuple((piece.T * scales).T for piece in factor)


def _weights_and_scales(inputs: Array, outputs: Array, weights: Any) -> tuple[Any, Any, Array]:
    """Return one use's row weights, the *other* side's sum of squared norms, and its row count.

    The first two are pairs, for (inputs, outputs). A row with no effect on the prediction, such as
    padding, gets the weight 0. The outputs already include the examples' `weights`.
    """
    output_norms = jnp.sum(outputs**2, axis=(1, 4))[:, None]
    has_effect = (output_norms != 0).astype(outputs.dtype)
    counts = has_effect if weights is None else has_effect * weights[:, None, None, None]
    input_norms = counts * (1 if _are_indices(inputs) else jnp.sum(inputs**2, axis=4))
    *scales, count = (jnp.sum(a, axis=(0, 1, 3)) for a in (output_norms, input_norms, counts))
    return (counts, has_effect), tuple(scales), count


def _second_moment(rows: Array, weights: Array, size: int, pieces: int) -> Factor:
    """Return Σ weight × row rowᵀ for each layer: its diagonal, or so many diagonal pieces."""
    if _are_indices(rows):
        layers = jnp.arange(rows.shape[2])[:, None]
        return (jnp.zeros((len(layers), size), weights.dtype).at[layers, rows].add(weights),)
    rows = jnp.moveaxis(rows * jnp.sqrt(weights)[..., None], 2, 0).reshape(rows.shape[2], -1, size)
    if not pieces:
        return (jnp.sum(rows**2, axis=1),)
    return tuple(stacked_product(part.mT, part) for part in jnp.array_split(rows, pieces, -1))


def _concatenate_uses(uses: tuple[Array, ...], size: int) -> Array:
    """Join one side's rows of all uses. If only some are indices, those become one-hot rows."""
    if dense := [rows for rows in uses if not _are_indices(rows)]:
        uses = tuple(
            jax.nn.one_hot(rows, size, dtype=dense[0].dtype) if _are_indices(rows) else rows
            for rows in uses
        )
    scores = max(rows.shape[1] for rows in uses)  # Inputs are the same for every score.
    return jnp.concatenate([jnp.repeat(rows, scores // rows.shape[1], 1) for rows in uses], axis=3)


def _exact_trace(left: Array, right: Array) -> Array:
    """Return for each layer the sum of its squared per-example gradients, Σ ‖leftᵀ right‖²."""
    if _are_indices(right):
        left, right = right, left
    if _are_indices(left):
        sums = jnp.vectorize(_sum_by_index, signature="(r),(r,n)->(r,n)")(left, right)
        return jnp.sum(sums**2, (0, 1, 3, 4))

    def gram(rows: Array) -> Array:
        return jnp.sum(rows**2, -1, keepdims=True) if rows.shape[3] == 1 else matmul(rows, rows.mT)

    # ‖LᵀR‖² is also the sum of the entries of LLᵀ ∘ RRᵀ, which is cheaper if the rows are few.
    count, sizes = left.shape[3], (left.shape[-1], right.shape[-1])
    has_few_rows = count * sum(sizes) <= math.prod(sizes)
    terms = gram(left) * gram(right) if has_few_rows else matmul(left.mT, right) ** 2
    return jnp.abs(terms.sum((0, 1, 3, 4)))


def _sum_by_index(indices: Array, rows: Array) -> Array:
    """Add up the rows that have the same index, without an array as long as the vocabulary."""
    segments = jnp.searchsorted(jnp.sort(indices), indices)
    return jax.ops.segment_sum(rows, segments, len(rows))
