"""One equation, compiled to give its residuals and their Jacobian at any number of points."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.data.row_functions import check_indices, stage_rows
from dualflat.equations.points import PointSource, Sample, count_of, rows_at
from dualflat.execution.costs import QUICK_COMPILATION
from dualflat.numerics.errors import DomainError
from dualflat.numerics.linalg import epsilon
from dualflat.numerics.sharding import WHOLE, Split, on_each_device, split_of
from dualflat.numerics.text import show
from dualflat.staging.tracing import Staged, full_precision

# Points go to a device in chunks of a fixed size, so that a change of their count compiles nothing.
# Larger chunks would waste more on padding, and overflow a CPU's cache.
JACOBIAN_CHUNK = 64
RESIDUAL_CHUNK = 256


class NotFinite(DomainError):
    """A residual or its gradient is not finite at some collocation point."""


def _residual(function: Staged, theta: Array, row: PyTree) -> Array:
    return function(theta, row)


_jacobian = jax.jacrev(_residual, 1)


@partial(jax.jit, static_argnums=(0, 1))
def _at_each_point(
    kernel: Callable, split: Split | None, function: Staged, theta: Array, rows: PyTree
) -> Array:
    """Map `kernel`, `_residual` or `_jacobian`, over the rows, which a `split` shards by device."""
    mapped = jax.vmap(kernel, (None, None, 0))
    if split is not None:
        mapped = on_each_device(mapped, split.mesh, (WHOLE, WHOLE, split.rows), split.rows)
    return mapped(function, theta, rows)


class Equation:
    """A residual r(theta, point), with the source of its collocation points.

    The constructor traces and checks the residual. Call `compile_together` before evaluating it.

    Attributes:
        title: How messages refer to the equation, such as "the equation 'heat'".
        components: How many real numbers the residual has at one point.
        points: The source of its points. A *row* is one point, and `rows` is a pytree of them.
    """

    def __init__(
        self,
        title: str,
        residual: Callable[[Array, PyTree], PyTree],
        points: PointSource,
        start: np.ndarray,
    ) -> None:
        def real_vector(theta: Array, row: PyTree) -> Array:
            leaves = [jnp.ravel(a) for a in jax.tree.leaves(residual(theta, row))]
            if not sum(a.size for a in leaves):
                raise ValueError(f"The residual of {title} returned no numbers.")
            parts = [(a.real, a.imag) if jnp.iscomplexobj(a) else (a,) for a in leaves]
            return jnp.concatenate([a for part in parts for a in part], dtype=start.dtype)

        self.title, self.points = title, points
        try:
            self._function, self._row = stage_rows(real_vector, start, points.example, start.dtype)
            check_indices(self._function, start, (self._row, None), points.example)
        except Exception as error:
            error.add_note(f"This happened in the residual of {title}, which is given one point.")
            raise
        if not self._function.depends_on_first(1):
            raise ValueError(f"The residual of {title} does not depend on the parameters.")
        self.components: int = self._function.output_shapes.size
        self._split = split_of(points.example.x)
        devices = 1 if self._split is None else self._split.size
        self._chunk_sizes = {
            kernel: devices * min(size, len(points.example))
            for kernel, size in [(_jacobian, JACOBIAN_CHUNK), (_residual, RESIDUAL_CHUNK)]
        }
        self._compiled: dict[Callable, Callable] = {}

    def residuals(self, theta: np.ndarray, rows: PyTree) -> np.ndarray:
        """Return the residuals, of shape (points, components). They may be NaN."""
        return np.concatenate(self._in_chunks(_residual, theta, rows))

    def jacobian(
        self, theta: np.ndarray, rows: PyTree, out: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the derivatives in `theta`, of shape (points, components, parameters)."""
        return np.concatenate(self._in_chunks(_jacobian, theta, rows), out=out)

    def sample(self, theta: np.ndarray, rows: PyTree, *, check: bool = True) -> Sample:
        """Evaluate the residuals at these points, which all get the same weight."""
        residuals = self.residuals(theta, rows)
        if check:
            self.check_finite(residuals, rows, "residual")
        return Sample(rows, residuals, np.full(len(residuals), 1 / len(residuals), residuals.dtype))

    def check_finite(self, values: np.ndarray, rows: PyTree, what: str) -> None:
        """Raise `NotFinite`, naming the first point whose `values` have no finite square."""
        for index in np.flatnonzero(~np.isfinite(np.square(values)).all(1))[:1]:
            point = show(rows_at(rows, index))
            raise NotFinite(f"The {what} of {self.title} is not finite at the point {point}.")

    @np.errstate(all="ignore")
    def check_not_rounding(self, theta: np.ndarray) -> None:
        """Refuse a component whose gradient is nothing but rounding error, and is not exactly 0.

        That happens if the model meets a condition by construction, as sin(πx) net(x) is 0 at 1.
        Weighting would magnify the error into a false condition, here net(1) = 0. Size is no sign
        of it, since units are arbitrary. But such a gradient changes completely if the parameters
        or the point move in their last digits.
        """
        rows, eps = jax.tree.map(np.asarray, self.points.example.x), epsilon(theta)
        has_signal, has_noise = np.zeros((2, self.components), bool)
        for start in range(0, count_of(rows), self._chunk_sizes[_jacobian]):
            chunk = jax.tree.map(np.asarray, self._chunk(_jacobian, rows, start))
            moved = jax.tree.map(lambda a: a - 1e3 * eps * a if a.dtype.kind == "f" else a, chunk)
            jacobian = self.jacobian(theta, chunk)
            size = abs(jacobian).max((0, 2))
            change = abs(self.jacobian(theta + 30 * eps * theta, chunk) - jacobian).max((0, 2))
            size_if_moved = abs(self.jacobian(theta, moved)).max((0, 2))
            # The second test asks for growth, since a residual may rightly jump at a boundary.
            is_noise = (change > size / 10) | (size_if_moved > 100 * size)
            has_noise |= (size > 0) & is_noise
            has_signal |= (size > 0) & ~is_noise
            if has_signal.all():
                return
        for index in np.flatnonzero(has_noise & ~has_signal)[:1]:
            subject = "The residual" if self.components == 1 else f"Component {index}"
            raise ValueError(
                f"{subject} of {self.title} depends on the parameters only through rounding "
                "errors. If the model meets that condition by construction, leave it out."
            )

    def _in_chunks(self, kernel: Callable, theta: np.ndarray, rows: PyTree) -> list[np.ndarray]:
        """Run `_residual` or `_jacobian` on each chunk of the rows, and drop the padding."""
        count, compiled = count_of(rows), self._compiled[kernel]
        starts = range(0, count, self._chunk_sizes[kernel])
        # All chunks are queued before the first is waited for.
        parts = [compiled(self._function, theta, self._chunk(kernel, rows, i)) for i in starts]
        return [np.asarray(part)[: count - i] for i, part in zip(starts, parts, strict=True)]

    def _chunk(self, kernel: Callable, rows: PyTree, start: int) -> PyTree:
        """Return one chunk of rows from `start` on, padded with the last, in the traced dtypes."""
        index = np.minimum(np.arange(start, start + self._chunk_sizes[kernel]), count_of(rows) - 1)
        chunk = jax.tree.map(lambda a, like: a[index].astype(like.dtype), rows, self._row)
        return chunk if self._split is None else jax.tree.map(self._split.place, chunk)


def compile_together(equations: Sequence[Equation], theta: np.ndarray) -> None:
    """Compile every residual and Jacobian, each in a thread while the next is being traced."""
    jobs = []
    with ThreadPoolExecutor() as threads, full_precision():
        for equation in equations:
            rows = jax.tree.map(np.asarray, equation.points.example.x)
            for kernel in equation._chunk_sizes:
                chunk = equation._chunk(kernel, rows, 0)
                lowered = _at_each_point.lower(
                    kernel, equation._split, equation._function, theta, chunk
                )
                jobs.append((equation, kernel, threads.submit(lowered.compile, QUICK_COMPILATION)))
    for equation, kernel, job in jobs:
        equation._compiled[kernel] = job.result()
