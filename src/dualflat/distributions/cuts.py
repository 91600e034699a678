"""Cut points on the real line, each of which says on which side a point mass at it falls.

They express intervals with open or closed ends, which differ for a distribution with atoms.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dualflat.numerics.arrays import Shape


class Cuts(NamedTuple):
    """K cut points in increasing order, which divide the real line into K + 1 cells."""

    places: Array
    """The positions, of shape `(K, *batch_shape)`."""
    is_after: Array
    """Whether a cut lies just after its position, so that an atom there is in the lower cell."""

    @classmethod
    def at(cls, x: Array, is_after: ArrayLike, shape: Shape) -> "Cuts":
        """Return a single cut (K = 1) at `x`, broadcast against the batch shape `shape`."""
        shape = (1, *jnp.broadcast_shapes(x.shape, shape))
        return cls(jnp.broadcast_to(x, shape), jnp.broadcast_to(is_after, shape))

    @classmethod
    def join(cls, *parts: "Cuts") -> "Cuts":
        """Concatenate sets of cuts, which must be given in increasing order."""
        return cls(*map(jnp.concatenate, zip(*parts, strict=True)))

    @classmethod
    def around(cls, lower: Array, upper: Array, shape: Shape = ()) -> "Cuts":
        """Return the two cuts whose middle cell is the closed interval [`lower`, `upper`]."""
        return cls.join(cls.at(lower, False, shape), cls.at(upper, True, shape))

    @property
    def shape(self) -> Shape:
        """The batch shape."""
        return self.places.shape[1:]

    def lie_after(self, x: ArrayLike) -> Array:
        """Return whether each cut lies above the point `x`."""
        return (self.places > x) | ((self.places == x) & self.is_after)

    def cell_of(self, x: ArrayLike) -> Array:
        """Return whether `x` lies in each of the K + 1 cells, along a first axis."""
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
