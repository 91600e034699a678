"""Where the points of an equation come from: fixed rows, or the user's `draw`."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import PyTree

from dualflat.data.reader import Data, check_data, read_data

DRAWN = 15_360
"""The count that `draw` is always asked for, so that it compiles once. It can be divided among 2,
3, 4, 5, 6, 8, 10 or 12 faces."""
MIN_ROWS_TO_HOLD_OUT = 100
"""Fewer rows are likely to be separate conditions, each of which must hold."""
_HELD_OUT_SHARE = 0.1


def count_of(rows: PyTree) -> int:
    return len(jax.tree.leaves(rows)[0])


def rows_at(rows: PyTree, index: np.ndarray | slice) -> PyTree:
    return jax.tree.map(lambda a: a[index], rows)


class PointSource(ABC):
    """A source of points, each of which is a row of some NumPy arrays."""

    example: Data
    """Some of the points, as the user gave them."""
    has_unseen: bool = True
    """Whether `unseen` gives points that no step has used."""

    @abstractmethod
    def candidates(self, count: int) -> PyTree:
        """Points for the next step to choose from: `count` of them, or all if there are fewer."""

    @abstractmethod
    def unseen(self, count: int) -> PyTree:
        """Return at most `count` points on which to judge the solution."""


class FixedPoints(PointSource):
    """Rows that the user gave. A tenth of them is held out, if `holds_out` and there are enough."""

    def __init__(self, data: Data, rng: np.random.Generator, *, holds_out: bool) -> None:
        self.example, self._rng = data, rng
        self.has_unseen = holds_out and len(data) >= MIN_ROWS_TO_HOLD_OUT
        self._used = self._held_out = jax.tree.map(np.asarray, data.x)
        if self.has_unseen:
            held, used = np.split(rng.permutation(len(data)), [int(_HELD_OUT_SHARE * len(data))])
            self._held_out, self._used = rows_at(self._used, held), rows_at(self._used, used)

    def candidates(self, count: int) -> PyTree:
        return self._some(self._used, count)

    def unseen(self, count: int) -> PyTree:
        return self._some(self._held_out, count)

    def _some(self, rows: PyTree, count: int) -> PyTree:
        if count >= count_of(rows):
            return rows
        return rows_at(rows, self._rng.choice(count_of(rows), count, replace=False))


class DrawnPoints(PointSource):
    """Points from `draw`, each of which is handed out once."""

    def __init__(self, draw: Callable[[], Data], rng: np.random.Generator) -> None:
        self._draw, self._rng, self.example = draw, rng, draw()
        self._left = self._shuffled(self.example)

    def candidates(self, count: int) -> PyTree:
        while count_of(self._left) < count:
            more = self._shuffled(self._draw())
            self._left = jax.tree.map(lambda *parts: np.concatenate(parts), self._left, more)
        taken = rows_at(self._left, slice(count))
        self._left = rows_at(self._left, slice(count, None))
        return taken

    def unseen(self, count: int) -> PyTree:
        return self.candidates(count)

    def _shuffled(self, data: Data) -> PyTree:
        """A draw may list one face after another, and a step takes only a part of it."""
        return rows_at(jax.tree.map(np.asarray, data.x), self._rng.permutation(len(data)))


def read_rows(rows: PyTree, name: str, dtype: DTypeLike) -> Data:
    return check_data(read_data(rows, None, None, (name, ""), dtype))


def read_points(
    source: PyTree, name: str, dtype: DTypeLike, rng: np.random.Generator
) -> PointSource:
    """The points of the equation `name`. A `draw` that ignores its key gives fixed rows."""
    if not callable(source):
        return FixedPoints(read_rows(source, f"{name}'s points", dtype), rng, holds_out=True)
    layouts = set()

    def draw() -> Data:
        key: Array = jax.random.key(rng.integers(2**31))
        data = read_rows(source(key, DRAWN), f"{name}'s draw", dtype)
        shapes = tuple(a.shape for a in jax.tree.leaves(data.x))
        layouts.add((jax.tree.structure(data.x), shapes))
        if len(data) != DRAWN or len(layouts) > 1:
            raise ValueError(
                f"The `draw` of the equation {name!r} was asked for {DRAWN} points, and returned "
                f"the shape {', '.join(map(str, shapes))}. It must return a row for each point, "
                "with the same layout at every call."
            )
        return data

    drawn = DrawnPoints(draw, rng)
    repeats = jax.tree.map(np.array_equal, drawn.example.x, draw().x)
    return FixedPoints(drawn.example, rng, holds_out=True) if jax.tree.all(repeats) else drawn
