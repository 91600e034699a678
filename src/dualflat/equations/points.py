"""Collocation points: where they come from, and how a step's points are chosen among them.

A set of points is a pytree of NumPy arrays, each with one row for each point.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PyTree

from dualflat.data.reader import Data, check_data, read_data

DRAW_COUNT = 15_360
"""The count that the user's `draw` is always asked for, so that it compiles only once. It can be
divided evenly among 2, 3, 4, 5, 6, 8, 10 or 12 faces of a domain."""
MIN_ROWS_TO_HOLD_OUT = 100
"""Fewer fixed rows are likely to be separate conditions, so none is held out for validation."""
_HELD_OUT_SHARE = 0.1


def count_of(rows: PyTree) -> int:
    return len(jax.tree.leaves(rows)[0])


def rows_at(rows: PyTree, index: np.ndarray | slice) -> PyTree:
    return jax.tree.map(lambda a: a[index], rows)


def reciprocal(values: np.ndarray) -> np.ndarray:
    """Return 1 / values where they are positive, and 0 elsewhere."""
    return (values > 0) / np.where(values > 0, values, 1)


class Sample(NamedTuple):
    """Some collocation points of one equation, with its residuals there."""

    rows: PyTree
    residuals: np.ndarray
    """The residuals, of shape (points, components)."""
    weights: np.ndarray
    """The weights with which a sum over the points estimates a mean over the equation's domain."""

    @property
    def mean_squares(self) -> np.ndarray:
        """The mean square of each component of the residual."""
        return self.weights @ self.residuals**2

    def resampled(self, count: int, rng: np.random.Generator) -> "Sample":
        """Choose `count` of the points by importance sampling, favouring large residuals.

        Half of the probability is spread evenly, and half in proportion to the residual's norm.
        The new weights undo that preference, so means stay unbiased.
        """
        if count >= len(self.weights):
            return self
        norms = np.sqrt(self.residuals**2 @ reciprocal(self.mean_squares))
        probs = self.weights + norms * reciprocal(norms.sum())
        probs /= probs.sum()
        quantiles = (np.arange(count) + rng.random()) / count  # Systematic resampling.
        index = np.searchsorted(np.cumsum(probs[:-1]), quantiles)
        weights = self.weights[index] / (count * probs[index])
        return Sample(rows_at(self.rows, index), self.residuals[index], weights)


class PointSource(ABC):
    """The supply of one equation's points, for training and for validation."""

    example: Data
    """Some of the points as the user gave them, which show their shapes, dtypes and devices."""
    has_validation: bool = True
    """Whether `for_validation` returns points that no step has been trained on."""

    @abstractmethod
    def for_training(self, count: int) -> PyTree:
        """Return `count` points for a step to choose from, or all of them if there are fewer."""

    @abstractmethod
    def for_validation(self, count: int) -> PyTree:
        """Return at most `count` points on which to measure the residual."""


class FixedPoints(PointSource):
    """The user's rows. With `hold_out`, and 100 rows or more, a tenth is kept for validation."""

    def __init__(self, data: Data, rng: np.random.Generator, *, hold_out: bool) -> None:
        self.example, self._rng = data, rng
        self.has_validation = hold_out and len(data) >= MIN_ROWS_TO_HOLD_OUT
        self._training = self._validation = rows = jax.tree.map(np.asarray, data.x)
        if self.has_validation:
            test, train = np.split(rng.permutation(len(data)), [int(_HELD_OUT_SHARE * len(data))])
            self._validation, self._training = rows_at(rows, test), rows_at(rows, train)

    def for_training(self, count: int) -> PyTree:
        return self._subset(self._training, count)

    def for_validation(self, count: int) -> PyTree:
        return self._subset(self._validation, count)

    def _subset(self, rows: PyTree, count: int) -> PyTree:
        if count >= count_of(rows):
            return rows
        return rows_at(rows, self._rng.choice(count_of(rows), count, replace=False))


class DrawnPoints(PointSource):
    """Random points from `draw`. Each is handed out only once, so any can serve for validation."""

    def __init__(self, draw: Callable[[], Data], rng: np.random.Generator) -> None:
        self._draw, self._rng, self.example = draw, rng, draw()
        self._unused = self._shuffled(self.example)

    def for_training(self, count: int) -> PyTree:
        while count_of(self._unused) < count:
            more = self._shuffled(self._draw())
            self._unused = jax.tree.map(lambda *parts: np.concatenate(parts), self._unused, more)
        taken = rows_at(self._unused, slice(count))
        self._unused = rows_at(self._unused, slice(count, None))
        return taken

    def for_validation(self, count: int) -> PyTree:
        return self.for_training(count)

    def _shuffled(self, data: Data) -> PyTree:
        """Shuffle a draw: it may be sorted by the domain's faces, and a step takes only a part."""
        return rows_at(jax.tree.map(np.asarray, data.x), self._rng.permutation(len(data)))


def read_rows(rows: PyTree, name: str, dtype: DTypeLike) -> Data:
    """Convert arrays, lists or a data frame to rows, and refuse missing values in them."""
    return check_data(read_data(rows, None, None, (name, ""), dtype))


def read_points(
    source: PyTree, name: str, dtype: DTypeLike, rng: np.random.Generator
) -> PointSource:
    """Wrap the points of the equation `name`, which are rows or a function `draw(key, count)`."""
    if not callable(source):
        return FixedPoints(read_rows(source, f"{name}'s points", dtype), rng, hold_out=True)
    layouts = set()

    def draw() -> Data:
        key = jax.random.key(rng.integers(2**31))
        data = read_rows(source(key, DRAW_COUNT), f"{name}'s draw", dtype)
        shapes = tuple(a.shape for a in jax.tree.leaves(data.x))
        layouts.add((jax.tree.structure(data.x), shapes))
        if len(data) != DRAW_COUNT or len(layouts) > 1:
            raise ValueError(
                f"The `draw` of the equation {name!r} was asked for {DRAW_COUNT} points, and "
                f"returned the shape {', '.join(map(str, shapes))}. It must return a row for each "
                "point, with the same layout at every call."
            )
        return data

    drawn = DrawnPoints(draw, rng)
    # A `draw` that ignores its key never gives new points, so some must be held out instead.
    ignores_key = jax.tree.all(jax.tree.map(np.array_equal, drawn.example.x, draw().x))
    return FixedPoints(drawn.example, rng, hold_out=True) if ignores_key else drawn
