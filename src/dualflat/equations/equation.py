"""One equation, compiled: its residuals and their Jacobian at any number of points."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.data.row_functions import check_indices, stage_rows
from dualflat.equations.points import PointSource, count_of, rows_at
from dualflat.execution.costs import QUICK_COMPILATION
from dualflat.numerics.errors import DomainError
from dualflat.numerics.sharding import WHOLE, Split, on_each, split_of
from dualflat.numerics.text import show
from dualflat.staging.tracing import Staged, full_precision

# Points go to a device in chunks of a fixed size, so that a change of their count compiles nothing.
# Larger chunks would waste more on padding, and leave a CPU's cache.
JACOBIAN_CHUNK = 64
RESIDUAL_CHUNK = 256


class NotFinite(DomainError):
    """A residual or its gradient is not finite at some point."""


@partial(jax.jit, static_argnums=(0, 1))
def _at_each_point(
    quantity: Callable, split: Split | None, function: Staged, point: Array, rows: PyTree
) -> Array:
    mapped = jax.vmap(quantity, (None, None, 0))
    if split is not None:
        mapped = on_each(mapped, split.mesh, (WHOLE, WHOLE, split.rows), split.rows)
    return mapped(function, point, rows)


def _residuals(function: Staged, point: Array, row: PyTree) -> Array:
    return function(point, row)


_jacobian = jax.jacrev(_residuals, 1)


class Equation:
    """A residual as a function of the flat parameters, with its points.

    Attributes:
        title: How messages refer to it.
        components: How many numbers the residual has at one point.
    """

    def __init__(
        self,
        title: str,
        residual: Callable[[Array, PyTree], PyTree],
        points: PointSource,
        start: np.ndarray,
    ) -> None:
        def flat(point: Array, row: PyTree) -> Array:
            leaves = [jnp.ravel(a) for a in jax.tree.leaves(residual(point, row))]
            if not sum(a.size for a in leaves):
                raise ValueError(f"The residual of {title} returned no numbers.")
            parts = [(a.real, a.imag) if jnp.iscomplexobj(a) else (a,) for a in leaves]
            return jnp.concatenate([a for part in parts for a in part], dtype=start.dtype)

        self.title, self.points, self._start = title, points, start
        try:
            self._function, self._row = stage_rows(flat, start, points.example, start.dtype)
            check_indices(self._function, start, (self._row, None), points.example)
        except Exception as error:
            error.add_note(f"This happened in the residual of {title}, which is given one point.")
            raise
        if not self._function.depends_on_first(1):
            raise ValueError(f"The residual of {title} does not depend on the parameters.")
        self.components: int = self._function.output_shapes.size
        self._split = split_of(points.example.x)
        devices = 1 if self._split is None else self._split.size
        self._chunks = {
            kernel: devices * min(size, len(points.example))
            for kernel, size in [(_jacobian, JACOBIAN_CHUNK), (_residuals, RESIDUAL_CHUNK)]
        }
        self._compiled: dict[Callable, Callable] = {}

    def residuals(self, point: np.ndarray, rows: PyTree) -> np.ndarray:
        """An array of shape (points, components), which may hold NaN."""
        return np.concatenate(self._in_chunks(_residuals, point, rows))

    def jacobian(self, point: np.ndarray, rows: PyTree, out: np.ndarray) -> None:
        """Fill `out`, of shape (points, components, parameters)."""
        np.concatenate(self._in_chunks(_jacobian, point, rows), out=out)

    def checked(self, values: np.ndarray, rows: PyTree, what: str = "residual") -> np.ndarray:
        """`values`, which have a row for each point, if their squares are finite."""
        for index in np.flatnonzero(~np.isfinite(np.square(values)).all(1))[:1]:
            at = show(rows_at(rows, index))
            raise NotFinite(f"The {what} of {self.title} is not finite at the point {at}.")
        return values

    def _in_chunks(self, kernel: Callable, point: np.ndarray, rows: PyTree) -> list[np.ndarray]:
        count, compiled = count_of(rows), self._compiled[kernel]
        starts = range(0, count, self._chunks[kernel])
        # All chunks are queued before the first is waited for.
        parts = [compiled(self._function, point, self._chunk(kernel, rows, i)) for i in starts]
        return [np.asarray(part)[: count - i] for i, part in zip(starts, parts, strict=True)]

    def _chunk(self, kernel: Callable, rows: PyTree, start: int) -> PyTree:
        """The rows from `start` on, padded with the last, in the residual's dtypes."""
        index = np.minimum(np.arange(start, start + self._chunks[kernel]), count_of(rows) - 1)
        chunk = jax.tree.map(lambda a, like: a[index].astype(like.dtype), rows, self._row)
        return chunk if self._split is None else jax.tree.map(self._split.place, chunk)


def compile_together(equations: Sequence[Equation]) -> None:
    """Compile the kernels of all equations, each while the next is being traced."""
    jobs = []
    with ThreadPoolExecutor() as threads, full_precision():
        for equation in equations:
            rows = jax.tree.map(np.asarray, equation.points.example.x)
            for kernel in equation._chunks:
                chunk = equation._chunk(kernel, rows, 0)
                lowered = _at_each_point.lower(
                    kernel, equation._split, equation._function, equation._start, chunk
                )
                jobs.append((equation, kernel, threads.submit(lowered.compile, QUICK_COMPILATION)))
    for equation, kernel, job in jobs:
        equation._compiled[kernel] = job.result()
