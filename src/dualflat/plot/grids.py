"""Evaluation of a user's function on a grid, with NaN outside the function's domain."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from matplotlib.axes import Axes

from dualflat.execution.policy import lazy_jit
from dualflat.geometry.construction import stage
from dualflat.numerics.arrays import map_batch
from dualflat.staging.tracing import Staged

SIDE = 160
"""The number of points on a side of a grid. More give smoother contours, at a quadratic cost."""


def grid(window: np.ndarray) -> np.ndarray:
    """Return points of shape (SIDE, SIDE, 2) that fill a window [(left, right), (bottom, top)]."""
    return np.stack(np.meshgrid(*np.linspace(window[:, 0], window[:, 1], SIDE).T), axis=-1)


def batched(
    function: Callable[..., Array],
    name: str,
    shape: tuple[int, ...] = (),
    arguments: int = 1,
    unravel: Callable[[Array], Any] = lambda t: t,
) -> Callable[..., np.ndarray]:
    """Return a version of a function of single points that takes NumPy arrays of points.

    Args:
        function: The user's function.
        name: Its name in error messages.
        shape: The shape that its result must have: () for a scalar, or (2,) for a point.
        arguments: The number of points that it takes. Their arrays broadcast.
        unravel: The map from a pair of coordinates to the form that the function takes.
    """
    if not callable(function):
        raise TypeError(f"{name} must be a function, got {type(function).__name__}.")

    def checked(*points: Array) -> Array:
        result = function(*map(unravel, points))
        is_tree = shape and not isinstance(result, Array | np.ndarray)
        value = jnp.asarray(ravel_pytree(result)[0] if is_tree else result, points[0].dtype)
        if value.squeeze().shape != shape:
            wanted = "two coordinates" if shape else "a scalar"
            raise ValueError(f"{name} must return {wanted}, got shape {value.shape}.")
        return value.squeeze()

    staged = stage(checked, *[jnp.zeros(2)] * arguments)

    def evaluate(*arrays: np.ndarray) -> np.ndarray:
        # Every call is padded to whole grids, so that one compilation serves them all.
        points = np.stack(np.broadcast_arrays(*arrays), axis=-2)
        count = points[..., 0, 0].size
        padded = np.resize(points, (-(-count // SIDE**2), SIDE**2, arguments, 2))
        values = np.concatenate([_evaluate(staged, part) for part in padded])
        return values[:count].reshape(points.shape[:-2] + shape).astype(float)

    return evaluate


@lazy_jit
def _evaluate(function: Staged, points: Array) -> Array:
    """Apply a function to each row of an array of shape (rows, arguments, 2)."""
    return map_batch(function, points.shape[:1], *points.swapaxes(0, 1))


def show_window(ax: Axes, points: np.ndarray, is_outside: np.ndarray) -> None:
    """Fit the axes to a grid, and hatch its part that lies outside the domain."""
    x, y = points[..., 0], points[..., 1]
    if is_outside.any():
        hatched = ax.contourf(x, y, is_outside * 1.0, [0.5, 1.5], colors="none", hatches=["///"])
        hatched.set(edgecolor="0.6", linewidth=0, zorder=0.5)
    ax.set(xlim=(x.min(), x.max()), ylim=(y.min(), y.max()))
