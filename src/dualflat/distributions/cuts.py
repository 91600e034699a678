"""Cuts of the real line, which say on which side of them a point mass falls."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dualflat.numerics.arrays import Shape


class Cuts(NamedTuple):
    """K cuts in increasing order along a first axis. They part the line into K + 1 cells."""

    places: Array
    is_after: Array
    """Whether a cut lies just after its place, so that an atom there belongs to the lower cell."""

    @classmethod
    def at(cls, x: Array, is_after: ArrayLike, shape: Shape) -> "Cuts":
        """One cut for each entry of `x`, broadcast against `shape`."""
        shape = (1, *jnp.broadcast_shapes(x.shape, shape))
        return cls(jnp.broadcast_to(x, shape), jnp.broadcast_to(is_after, shape))

    @classmethod
    def join(cls, *parts: "Cuts") -> "Cuts":
        return cls(*map(jnp.concatenate, zip(*parts, strict=True)))

    @classmethod
    def around(cls, lower: Array, upper: Array, shape: Shape = ()) -> "Cuts":
        """The two cuts whose middle cell is the closed interval [`lower`, `upper`]."""
        return cls.join(cls.at(lower, False, shape), cls.at(upper, True, shape))

    @property
    def shape(self) -> Shape:
        """The shape of one cut."""
        return self.places.shape[1:]

    def lie_after(self, x: ArrayLike) -> Array:
        return (self.places > x) | ((self.places == x) & self.is_after)

    def cell_of(self, x: ArrayLike) -> Array:
        """For each cell, whether `x` lies in it."""
        cells = jnp.arange(len(self.places) + 1).reshape(-1, *[1] * len(self.shape))
        return cells == jnp.sum(~self.lie_after(x), axis=0)

    def at_least(self, x: ArrayLike, is_after: bool) -> "Cuts":
        """Return the cuts, with any below the cut at `x` moved up to it."""
        return self._moved(~self.lie_after(x), x, is_after)

    def at_most(self, x: ArrayLike, is_after: bool) -> "Cuts":
        """Return the cuts, with any above the cut at `x` moved down to it."""
        return self._moved(self.lie_after(x), x, is_after)

    def _moved(self, where: Array, x: ArrayLike, is_after: bool) -> "Cuts":
        return Cuts(jnp.where(where, x, self.places), jnp.where(where, is_after, self.is_after))
