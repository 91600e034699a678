"""Leaves as matrices, stacked by shape, so that a deep network takes as few calls as a shallow."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

Array = Any
Shape = tuple[int, ...]


def as_matrix(shape: Shape) -> tuple[int, int]:
    """The squarest cut between its axes. It finds a kernel's outputs at either end."""
    cuts = [(prod(shape[:axis]), prod(shape[axis:])) for axis in range(len(shape) + 1)]
    return min(reversed(cuts), key=max)


def real_shape(xp: Any, leaf: Array) -> Shape:
    """The shape of `as_real(xp, leaf)`."""
    shape = tuple(leaf.shape)
    if not xp.isdtype(leaf.dtype, "complex floating"):
        return shape
    return (*shape[:-1], 2 * prod(shape[-1:]))


def as_real(xp: Any, leaf: Array) -> Array:
    """A complex leaf with the two parts of each entry side by side, or a real leaf as it is."""
    if not xp.isdtype(leaf.dtype, "complex floating"):
        return leaf
    return xp.reshape(xp.stack([xp.real(leaf), xp.imag(leaf)], axis=-1), real_shape(xp, leaf))


def from_real(xp: Any, values: Array, like: Array) -> Array:
    """The inverse of `as_real`, for a leaf of that shape and kind."""
    if not xp.isdtype(like.dtype, "complex floating"):
        return values
    parts = xp.reshape(values, (*like.shape, 2))
    return parts[..., 0] + 1j * parts[..., 1]


@dataclass(frozen=True)
class Stacks:
    """Each stack holds matrices of one shape, turned so that they are at least as tall as wide."""

    shapes: tuple[Shape, ...]
    """The shapes of the leaves."""

    @property
    def members(self) -> dict[tuple[int, int], list[int]]:
        """The leaves of each stack, by the shape of its matrices. An empty leaf is in none."""
        found: dict[tuple[int, int], list[int]] = {}
        for leaf, shape in enumerate(self.shapes):
            if prod(shape):
                found.setdefault((max(matrix := as_matrix(shape)), min(matrix)), []).append(leaf)
        return found

    def stack(self, xp: Any, leaves: Sequence[Array], dtype: Any) -> list[Array]:
        def tall(leaf: int) -> Array:
            matrix = xp.reshape(
                xp.astype(leaves[leaf], dtype, copy=False), as_matrix(self.shapes[leaf])
            )
            return matrix.mT if matrix.shape[0] < matrix.shape[1] else matrix

        return [xp.stack([*map(tall, members)]) for members in self.members.values()]

    def unstack(self, xp: Any, stacks: Sequence[Array], like: Sequence[Array]) -> list[Array]:
        """`like` gives the empty leaves."""
        leaves = list(like)
        for stack, members in zip(stacks, self.members.values(), strict=True):
            for place, leaf in enumerate(members):
                rows, columns = as_matrix(self.shapes[leaf])
                matrix = stack[place].mT if rows < columns else stack[place]
                leaves[leaf] = xp.reshape(matrix, self.shapes[leaf])
        return leaves


def length(xp: Any, stack: Array) -> Array:
    """The Frobenius norm of each matrix, with axes of length 1 to broadcast against the stack."""
    return xp.linalg.vector_norm(xp.reshape(stack, (len(stack), 1, -1)), axis=-1, keepdims=True)


def magnitude(xp: Any, stack: Array) -> Array:
    """The root mean square of each matrix, in the shape of `length`."""
    return length(xp, stack) / prod(stack.shape[1:]) ** 0.5


def dot(xp: Any, first: Sequence[Array], second: Sequence[Array]) -> Array:
    pairs = zip(first, second, strict=True)
    return sum(xp.reshape(a, (-1,)) @ xp.reshape(b, (-1,)) for a, b in pairs)


def quotient(xp: Any, a: Array, b: Array) -> Array:
    """a / b, for a b that is 0 only where a is."""
    return a / xp.where(b > 0, b, 1.0)


def blend(old: Array, new: Array, share: Array) -> Array:
    change = new - old
    change *= share  # In place, where the library allows.
    change += old
    return change
