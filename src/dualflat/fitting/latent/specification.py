"""The common form to which every spelling of `fit`'s `random` argument is translated.

`random` is either a function that returns distributions (`function_form.py`), or names leaves of
the parameters, each perhaps with a covariance structure such as `AR1` (`named_form.py`).
"""

import math
from abc import abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import equinox as eqx
import numpy as np
from jax import Array

from dualflat.fitting.effects import Description

Shape = tuple[int, ...]
Pattern = tuple[np.ndarray, np.ndarray]
"""The row and column indices of the entries in the lower triangle of a sparse precision matrix."""


class Span(NamedTuple):
    """The position of one leaf of the parameters in the flat parameter vector."""

    start: int
    shape: Shape

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    @property
    def indices(self) -> np.ndarray:
        return np.arange(self.start, self.stop).reshape(self.shape)

    def of(self, point: Array) -> Array:
        """Return the leaf's values, in its shape, from a flat parameter vector."""
        return point[self.start : self.stop].reshape(self.shape)


class EffectSpecification(eqx.Module):
    """The Gaussian distribution of each random leaf, as a function of the flat parameters."""

    @abstractmethod
    def precisions(self, point: Array) -> dict[str, tuple[Array, Array]]:
        """Return each leaf's mean, and the values of its precision matrix on its `Pattern`.

        A leaf of correlated effects gives the Cholesky factor of their covariance in place of those
        values. If the leaf is orthogonalised as u = frame w (see `frames.py`), a user's function
        describes u, and a covariance structure describes w.
        """

    @abstractmethod
    def descriptions(self, point: Array, frames: dict[str, Array]) -> dict[str, Description]:
        """Return the scale, correlation and range that a result reports for each leaf's u."""


class ParsedRandom(NamedTuple):
    """The `random` argument once it has been read. The keys are the names of leaves."""

    source: EffectSpecification
    patterns: dict[str, Pattern]
    correlated: tuple[str, ...]
    """The leaves that have a covariance matrix over their last axis."""
    added_starts: dict[str, dict[str, np.ndarray]]
    """For each covariance structure, the starting values of its parameters, by name."""


def diagonal_pattern(shape: Shape) -> Pattern:
    """Return the pattern of a leaf whose effects are all independent."""
    indices = np.arange(math.prod(shape))
    return indices, indices


def block_diagonal_pattern(shape: Shape, block: Pattern | None = None) -> Pattern:
    """Return the pattern that repeats `block`, by default a dense one, along a leaf's last axis."""
    rows, columns = np.tril_indices(shape[-1]) if block is None else block
    indices = Span(0, shape).indices
    return indices[..., rows].ravel(), indices[..., columns].ravel()


def check_leaves(names: Iterable[str], spans: dict[str, Span], advice: str = "") -> None:
    """Raise `ValueError` for a name that is not that of a leaf of the parameters."""
    for name in names:
        if name not in spans:
            raise ValueError(
                f"`random` names {name!r}, but the leaves of `params` are "
                f"{', '.join(map(repr, spans))}. {advice}".strip()
            )
