"""A network's leaves as matrices, stacked by shape, and the arithmetic of such stacks.

One call then serves all layers of one shape, so a deep network takes as few as a shallow one. A
*leaf* is one array of parameters. `xp` is the array namespace of JAX or of PyTorch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

Array = Any
Shape = tuple[int, ...]


def as_matrix(shape: Shape) -> tuple[int, int]:
    """Return the squarest (rows, columns) into which a reshape can split a leaf's axes.

    For a convolution's kernel this sets the output channels apart, at whichever end they are.
    """
    cuts = [(prod(shape[:axis]), prod(shape[axis:])) for axis in range(len(shape) + 1)]
    return min(reversed(cuts), key=max)


def real_shape(xp: Any, leaf: Array) -> Shape:
    """Return the shape of `as_real(xp, leaf)`."""
    shape = tuple(leaf.shape)
    if not xp.isdtype(leaf.dtype, "complex floating"):
        return shape
    return (*shape[:-1], 2 * prod(shape[-1:]))


def as_real(xp: Any, leaf: Array) -> Array:
    """Put the real and imaginary part of each entry side by side. A real leaf stays as it is."""
    if not xp.isdtype(leaf.dtype, "complex floating"):
        return leaf
    return xp.reshape(xp.stack([xp.real(leaf), xp.imag(leaf)], axis=-1), real_shape(xp, leaf))


def from_real(xp: Any, values: Array, like: Array) -> Array:
    """Undo `as_real`, for a leaf with the shape and the dtype of `like`."""
    if not xp.isdtype(like.dtype, "complex floating"):
        return values
    parts = xp.reshape(values, (*like.shape, 2))
    return parts[..., 0] + 1j * parts[..., 1]


@dataclass(frozen=True)
class Stacks:
    """The layout of leaves in stacks. A matrix that is wider than tall is transposed."""

    shapes: tuple[Shape, ...]
    """The shapes of the leaves."""

    @property
    def members(self) -> dict[tuple[int, int], list[int]]:
        """The indices of each stack's leaves, by its matrices' shape. An empty leaf is in none."""
        by_shape: dict[tuple[int, int], list[int]] = {}
        for leaf, shape in enumerate(self.shapes):
            if prod(shape):
                by_shape.setdefault((max(matrix := as_matrix(shape)), min(matrix)), []).append(leaf)
        return by_shape

    def stack(self, xp: Any, leaves: Sequence[Array], dtype: Any) -> list[Array]:
        """Return the stacks of the leaves, each with the axes (leaf, row, column)."""

        def tall(leaf: int) -> Array:
            matrix = xp.reshape(
                xp.astype(leaves[leaf], dtype, copy=False), as_matrix(self.shapes[leaf])
            )
            return matrix.mT if matrix.shape[0] < matrix.shape[1] else matrix

        return [xp.stack([*map(tall, members)]) for members in self.members.values()]

    def unstack(self, xp: Any, stacks: Sequence[Array], like: Sequence[Array]) -> list[Array]:
        """Undo `stack`. The empty leaves, which no stack holds, are taken from `like`."""
        leaves = list(like)
        for stack, members in zip(stacks, self.members.values(), strict=True):
            for place, leaf in enumerate(members):
                rows, columns = as_matrix(self.shapes[leaf])
                matrix = stack[place].mT if rows < columns else stack[place]
                leaves[leaf] = xp.reshape(matrix, self.shapes[leaf])
        return leaves


def norm(xp: Any, stack: Array) -> Array:
    """Return the Frobenius norm of each matrix, in the shape (leaves, 1, 1)."""
    return xp.linalg.vector_norm(xp.reshape(stack, (len(stack), 1, -1)), axis=-1, keepdims=True)


def rms(xp: Any, stack: Array) -> Array:
    """Return the root mean square of each matrix, in the shape (leaves, 1, 1)."""
    return norm(xp, stack) / prod(stack.shape[1:]) ** 0.5


def inner(xp: Any, first: Array, second: Array) -> Array:
    """Return the inner product of each pair of matrices, in the shape (leaves, 1, 1)."""
    return xp.sum(first * second, axis=(1, 2), keepdims=True)


def dot(xp: Any, first: Sequence[Array], second: Sequence[Array]) -> Array:
    """Return the inner product of two lists of stacks, over all their entries."""
    pairs = zip(first, second, strict=True)
    return sum(xp.reshape(a, (-1,)) @ xp.reshape(b, (-1,)) for a, b in pairs)


def quotient(xp: Any, a: Array, b: Array) -> Array:
    """Return a / b, with 0 / 0 = 0. The divisor must be positive wherever a is not 0."""
    return a / xp.where(b > 0, b, 1.0)


def blend(old: Array, new: Array, weight: Array) -> Array:
    """Return (1 − weight) · old + weight · new, which is one step of a moving average."""
    change = new - old
    change *= weight  # In place, where the library allows.
    change += old
    return change
