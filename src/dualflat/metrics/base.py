"""The interface that every form of metric shares."""

from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
from jax import Array
from jax.typing import ArrayLike

from dualflat.numerics.linalg import namespace

Solve = Callable[[Array], Array]

MAX_FRAME_DIMENSION = 2_000
"""Above this dimension, a form that is smaller than the dense matrix gives no dense inverse."""


class Inverse(NamedTuple):
    """A metric's inverse on the directions that it can tell apart."""

    diagonal: Array
    frame: Array | None
    """Columns that are orthonormal in the metric, or zero: the inverse is `frame @ frame.T`."""
    rank: Array
    unidentified: Array
    """Which coordinates take part in a direction that the metric gives no length."""


class Metric(eqx.Module):
    """A positive semidefinite operator G on vectors."""

    @abstractmethod
    def mv(self, v: Array) -> Array:
        """G v."""

    @abstractmethod
    def diagonal(self) -> Array:
        """The diagonal of G."""

    @abstractmethod
    def dense(self) -> Array:
        """G as a matrix."""

    @abstractmethod
    def solve(self, v: Array, *, damping: ArrayLike = 0.0) -> Array:
        """(G + damping I)⁻¹ v.

        If that matrix is singular, the directions that it gives no length are dropped. The
        solution is then the shortest, with each coordinate measured in units of `norms()`.
        """

    @abstractmethod
    def factorize(self, scale: Array) -> Callable[[ArrayLike], Solve]:
        """The map λ ↦ (v ↦ (G + λ diag(scale)²)⁻¹ v) for v in the range of G.

        This is what an optimizer's inner loop calls, so it is as cheap as the form allows.
        """

    @abstractmethod
    def invert(self) -> Inverse:
        """The inverse, with the rank and the coordinates that cannot be identified."""

    def norms(self) -> Array:
        """The length of each coordinate's unit vector."""
        diagonal = self.diagonal()
        return namespace(diagonal).where(diagonal < 0, 0, diagonal) ** 0.5
