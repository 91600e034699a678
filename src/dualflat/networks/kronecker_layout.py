"""Deciding which parameters get a K-FAC block, given how the model uses them.

A leaf gets Kronecker blocks if it is read only as the weight matrix of layers. Each such reading is
a *use*. A bias joins the block of its weight. Every other leaf gets a diagonal block.
"""

import math

import numpy as np
from jax import Array

from dualflat.networks.blocks import Block, DiagonalBlock
from dualflat.networks.kronecker import KroneckerBlock
from dualflat.networks.layers import Layers, Use

# A factor is cut into *pieces*, its diagonal blocks, if it is wider than both a multiple of the
# other factor's width and a fixed width. Wider pieces are more exact, but a thin matrix's factors
# would then take far more memory than the matrix itself.
_MAX_ASPECT_RATIO, _UNCUT_WIDTH = 4, 256
_MAX_PIECES = 8  # A factor that would need more, such as a vocabulary's, keeps only its diagonal.

Group = list[tuple[int, bool]]
"""The uses of one matrix: each one's position among the uses, and whether it is transposed."""


def kronecker_blocks(layers: Layers, leaves: list[Array], max_width: int) -> list[Block]:
    """Return blocks that cover every leaf, with no piece of a factor wider than `max_width`."""
    blocks: list[Block] = []
    for i, leaf in enumerate(leaves):
        if not layers.other_reads.get(i):
            uses = {position: use for position, use in enumerate(layers.uses) if use.view.leaf == i}
            blocks += [_block(group, layers, max_width) for group in _groups(uses, leaf.shape)]
    covered = {leaf for block in blocks for leaf in block.leaves}
    rest = [i for i in range(len(leaves)) if i not in covered]
    return blocks + [DiagonalBlock((i,), _reason_for_diagonal(i, layers)) for i in rest]


def _groups(uses: dict[int, Use], shape: tuple[int, ...]) -> list[Group]:
    """Group a leaf's uses by the matrix that they read, which may be a slice of the leaf.

    Return no group unless those matrices cover each entry of the leaf exactly once.
    """
    if len(uses) == 1:  # The usual case, which needs no array of indices as large as the leaf.
        ((position, use),) = uses.items()
        return [[(position, False)]] if math.prod(use.shape) == math.prod(shape) else []
    matrices: list[tuple[np.ndarray, Group]] = []
    for position, use in uses.items():
        indices = use.view.indices(shape).reshape(use.shape)
        for known, group in matrices:
            if (is_same := np.array_equal(known, indices)) or np.array_equal(known, indices.mT):
                group.append((position, not is_same))
                break
        else:
            matrices.append((indices, [(position, False)]))
    counts = sum(np.bincount(known.ravel(), minlength=math.prod(shape)) for known, _ in matrices)
    return [group for _, group in matrices] if np.all(counts == 1) else []


def _block(group: Group, layers: Layers, max_width: int) -> KroneckerBlock:
    """Return the block of one matrix, with its bias and the number of pieces of each factor."""
    uses = [(layers.uses[position], is_transposed) for position, is_transposed in group]
    first, bias = uses[0][0], _shared_bias(uses, layers)
    stack, *sizes = first.shape

    def pieces(side: int) -> int:
        width = min(max(_MAX_ASPECT_RATIO * sizes[1 - side], _UNCUT_WIDTH), max_width)
        count = -(-sizes[side] // width)
        # An embedding's vocabulary is on side 0, or on side 1 if it has the matrix transposed.
        is_vocabulary = any(use.kind == "embedding" and flip == side for use, flip in uses)
        return 0 if is_vocabulary or count > _MAX_PIECES else count

    return KroneckerBlock(
        leaves=(first.view.leaf,) if bias is None else (first.view.leaf, bias),
        kind=" and ".join(dict.fromkeys(use.kind for use, _ in uses)),
        view=first.view,
        shape=(stack, sizes[0] + (bias is not None), sizes[1]),
        uses=tuple(group),
        pieces=(pieces(0), pieces(1)),
    )


def _shared_bias(uses: list[tuple[Use, bool]], layers: Layers) -> int | None:
    """Return the leaf that acts as one more row of the matrix in all of these uses, if one does."""
    if (bias := uses[0][0].bias) is None:
        return None
    follows_every_use = all(
        use.bias == bias and use.readers == 1 and use.kind != "embedding" and not is_transposed
        for use, is_transposed in uses
    )
    is_read_elsewhere = len(layers.other_reads[bias]) != len(uses) or _is_weight(bias, layers)
    return bias if follows_every_use and not is_read_elsewhere else None


def _reason_for_diagonal(leaf: int, layers: Layers) -> str:
    """Say, for `block_summary`, why a leaf has no Kronecker block."""
    operations = frozenset(layers.other_reads.get(leaf, ()))
    reasons = {frozenset(): "unused", frozenset(["mul"]): "a scale", frozenset(["add"]): "a shift"}
    is_explained = operations in reasons and not _is_weight(leaf, layers)
    return reasons[operations] if is_explained else "no layer matched"


def _is_weight(leaf: int, layers: Layers) -> bool:
    return any(use.view.leaf == leaf for use in layers.uses)
