"""Kronecker blocks: one for each weight matrix, with its bias and all the places that use it."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.metrics import KroneckerMetric, Metric
from dualflat.metrics.kronecker import Factor, multiply, stacked_product, traces
from dualflat.networks.blocks import Block, DiagonalBlock, bulk
from dualflat.networks.layers import Layers, Use
from dualflat.networks.scores import Scores
from dualflat.networks.views import View
from dualflat.numerics.linalg import matmul, or_one
from dualflat.numerics.matrices import blocked_inverse, identity_like
from dualflat.numerics.sharding import shared_out

_MAX_PIECES = 8
_REASONS = {"mul": "a scale", "add": "a shift"}


class Factors(NamedTuple):
    left: Factor
    right: Factor
    trace: Array
    """That of the true block, which the product of the factors is scaled to."""


@dataclass(frozen=True)
class KroneckerBlock(Block):
    """`leaves` are the weight and, if it has one, the bias, which is a last row of the matrix."""

    kind: str
    view: View
    shape: tuple[int, int, int]
    uses: tuple[tuple[int, bool], ...]
    """The number of each use, and whether it sees the matrix transposed."""
    pieces: tuple[int, int]
    """How many diagonal blocks each factor is cut into, or 0 if it is a diagonal."""

    @property
    def gradients(self) -> tuple[int, ...]:
        return ()

    def take(self, leaves: list[Array]) -> Array:
        stack, _, out = self.shape
        bias = [leaves[i].reshape(stack, 1, out) for i in self.leaves[1:]]
        weight = self.view.of(leaves[self.leaves[0]]).reshape(stack, -1, out)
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
        sides, sums = [], []
        for use, is_transposed in self.uses:
            rows, turn = scores.inputs[use], -1 if is_transposed else 1
            if len(self.leaves) > 1:
                rows = jnp.concatenate([rows, jnp.ones_like(rows[..., :1])], axis=-1)
            shares, totals, count = _shares(rows, scores.outputs[use], scores.weights)
            sides.append(pair := (rows, scores.outputs[use])[::turn])
            factors = tuple(map(_factor, pair, shares[::turn], self.shape[1:], self.pieces))
            sums.append((factors, totals[::turn], count))
        trace = _squared_gradients(*map(_joined, zip(*sides, strict=True), self.shape[1:]))
        return jax.tree.map(lambda a: weight * a, (sums, trace))

    def finish(self, sums: tuple[list[Any], Array]) -> Factors:
        """Each side of a use is scaled by the other's mean size, so it counts as it matters."""

        def scaled(factor: Factor, total: Array, count: Array) -> Factor:
            return tuple((piece.T * (total / or_one(count))).T for piece in factor)

        uses = [
            tuple(map(scaled, factors, totals, [count] * 2)) for factors, totals, count in sums[0]
        ]
        left, right = jax.tree.map(lambda *parts: sum(parts), *uses)
        return Factors(left, right, sums[1])

    def metric(self, statistics: Factors) -> Metric:
        return KroneckerMetric(*self._balanced(statistics))

    def trace(self, statistics: Factors) -> Array:
        return statistics.trace.sum()

    def level(self, statistics: Factors) -> Array:
        return statistics.trace / math.prod(self.shape[1:])

    def invert(self, statistics: Factors, damping: Array) -> tuple[Factor, Factor]:
        """Invert with factored damping.

        √damping is added to each factor, so two products apply it.
        """
        return invert_together([(self, statistics, damping)], False, None)[0]

    def precondition(self, inverted: tuple[Factor, Factor], part: Array) -> Array:
        return multiply(*inverted, part, precision=None)

    def _balanced(self, statistics: Factors) -> tuple[Factor, Factor]:
        """Factors with equal mean eigenvalues, whose product has the true trace."""

        def scaled(factor: Factor, size: int) -> Factor:
            total = or_one(traces(factor))
            goal = size * jnp.sqrt(self.level(statistics))
            return tuple((piece.T / total * goal).T for piece in factor)

        return scaled(statistics.left, self.shape[1]), scaled(statistics.right, self.shape[2])


def invert_together(
    blocks: list[tuple[Any, Factors, Array]], is_automatic: bool, mesh: Any
) -> list[tuple[Factor, Factor]]:
    """Invert several matrices at once.

    With a mesh, each matrix is inverted on one device, and sent to the others.
    """

    def damped(piece: Array, shift: Array) -> Array:
        if piece.ndim == 1:
            return 1 / (piece + shift)
        shift *= bulk(piece.diagonal(), piece) if is_automatic else 1
        return blocked_inverse(piece + shift * identity_like(piece))

    def of_stack(pieces: Array, shifts: Array) -> Array:
        if len(pieces) == 1:  # XLA has quicker code for single products.
            return damped(pieces[0], shifts[0])[None]
        return jax.vmap(damped)(pieces, shifts)

    factors = [block._balanced(statistics) for block, statistics, _ in blocks]
    jobs = [
        (piece, jnp.sqrt(d))
        for both, (*_, d) in zip(factors, blocks, strict=True)
        for piece in jax.tree.leaves(both)
    ]
    inverses = shared_out(damped, jobs, mesh) if mesh and jobs else [of_stack(*job) for job in jobs]
    return jax.tree.unflatten(jax.tree.structure(factors), inverses)


# Rows have the axes (example, score, stack, row, feature). Indices into a table lack the last.


def _shares(inputs: Array, outputs: Array, weights: Any) -> tuple[Any, Any, Array]:
    """For each side, its rows' weights and the other side's total size. Then the count of rows.

    A row that has no effect on the prediction, as padding has none, is left out.
    """
    effects = jnp.sum(outputs**2, axis=(1, 4))[:, None]
    is_live = (effects != 0).astype(outputs.dtype)
    counts = is_live if weights is None else is_live * weights[:, None, None, None]
    sizes = counts * (1 if inputs.ndim == 4 else jnp.sum(inputs**2, axis=4))
    effect, size, count = (jnp.sum(a, axis=(0, 1, 3)) for a in (effects, sizes, counts))
    return (counts, is_live), (effect, size), count


def _factor(rows: Array, shares: Array, size: int, pieces: int) -> Factor:
    if rows.ndim == 4:
        layers = jnp.arange(rows.shape[2])[:, None]
        return (jnp.zeros((len(layers), size), shares.dtype).at[layers, rows].add(shares),)
    rows = jnp.moveaxis(rows * jnp.sqrt(shares)[..., None], 2, 0).reshape(rows.shape[2], -1, size)
    if not pieces:
        return (jnp.sum(rows**2, axis=1),)
    return tuple(stacked_product(part.mT, part) for part in jnp.array_split(rows, pieces, -1))


def _joined(uses: tuple[Array, ...], size: int) -> Array:
    dense = [rows for rows in uses if rows.ndim == 5]
    if dense:
        uses = tuple(
            rows if rows.ndim == 5 else jax.nn.one_hot(rows, size, dtype=dense[0].dtype)
            for rows in uses
        )
    scores = max(rows.shape[1] for rows in uses)
    return jnp.concatenate([jnp.repeat(rows, scores // rows.shape[1], 1) for rows in uses], axis=3)


def _squared_gradients(left: Array, right: Array) -> Array:
    """Σ ‖leftᵀ right‖² for each layer. Rows of one example add up before they are squared."""
    if right.ndim == 4:
        left, right = right, left
    if left.ndim == 4:
        sums = jnp.vectorize(_summed_by_index, signature="(r),(r,n)->(r,n)")(left, right)
        return jnp.sum(sums**2, (0, 1, 3, 4))

    def gram(rows: Array) -> Array:
        return jnp.sum(rows**2, -1, keepdims=True) if rows.shape[3] == 1 else matmul(rows, rows.mT)

    count, sizes = left.shape[3], (left.shape[-1], right.shape[-1])
    is_short = count * sum(sizes) <= math.prod(sizes)
    terms = gram(left) * gram(right) if is_short else matmul(left.mT, right) ** 2
    return jnp.abs(terms.sum((0, 1, 3, 4)))


def _summed_by_index(indices: Array, rows: Array) -> Array:
    places = jnp.searchsorted(jnp.sort(indices), indices)
    return jax.ops.segment_sum(rows, places, len(rows))


def kronecker_blocks(layers: Layers, leaves: list[Array], max_width: int) -> list[Block]:
    blocks: list[Block] = []
    for i, leaf in enumerate(leaves):
        uses = {number: use for number, use in enumerate(layers.uses) if use.view.leaf == i}
        for group in [] if layers.others.get(i) else _matrices(uses, leaf.shape):
            blocks.append(_block(group, layers, max_width))
    taken = {leaf for block in blocks for leaf in block.leaves}
    for i in sorted(set(range(len(leaves))) - taken):
        operations = set(layers.others.get(i, ()))
        is_multiplied = any(use.view.leaf == i for use in layers.uses)
        reason = "no layer matched" if operations or is_multiplied else "unused"
        if len(operations) == 1 and not is_multiplied:
            reason = _REASONS.get(operations.pop(), reason)
        blocks.append(DiagonalBlock((i,), reason))
    return blocks


def _matrices(uses: dict[int, Use], shape: tuple[int, ...]) -> list[list[tuple[int, bool]]]:
    """The uses of each matrix in a leaf. There are none unless those matrices tile the leaf."""
    if len(uses) == 1:
        ((number, use),) = uses.items()
        return [[(number, False)]] * (math.prod(use.shape) == math.prod(shape))
    groups: list[tuple[np.ndarray, list[tuple[int, bool]]]] = []
    for number, use in uses.items():
        indices = use.view.indices(shape).reshape(use.shape)
        for known, members in groups:
            if (is_same := np.array_equal(known, indices)) or np.array_equal(known, indices.mT):
                members.append((number, not is_same))
                break
        else:
            groups.append((indices, [(number, False)]))
    counts = sum(np.bincount(known.ravel(), minlength=math.prod(shape)) for known, _ in groups)
    return [members for _, members in groups] if np.all(counts == 1) else []


def _block(group: list[tuple[int, bool]], layers: Layers, max_width: int) -> KroneckerBlock:
    uses = [(layers.uses[number], is_transposed) for number, is_transposed in group]
    first, bias = uses[0][0], uses[0][0].bias
    is_shared = all(
        use.bias == bias and use.readers == 1 and use.kind != "embedding" and not turned
        for use, turned in uses
    )
    has_bias = bias is not None and is_shared and len(layers.others[bias]) == len(uses)
    has_bias = has_bias and not any(use.view.leaf == bias for use in layers.uses)
    stack, *sizes = first.shape

    def pieces(side: int) -> int:
        # A side is at most a few times as wide as the other, which bounds the factors' memory.
        width = min(max(4 * sizes[1 - side], 256), max_width)
        count = -(-sizes[side] // width)
        is_lookup = any(use.kind == "embedding" and turned == side for use, turned in uses)
        return 0 if is_lookup or count > _MAX_PIECES else count

    leaves = (first.view.leaf, bias) if has_bias and bias is not None else (first.view.leaf,)
    kind = " and ".join(dict.fromkeys(use.kind for use, _ in uses))
    shape = (stack, sizes[0] + has_bias, sizes[1])
    return KroneckerBlock(leaves, kind, first.view, shape, tuple(group), (pieces(0), pieces(1)))
