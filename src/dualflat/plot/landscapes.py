"""The paths of optimizers over the contours of a loss."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from dualflat.numerics.arrays import Numbers
from dualflat.numerics.errors import DomainError
from dualflat.plot import canvas, grids
from dualflat.plot.inputs import Names, read_names, read_window
from dualflat.plot.iterates import Iterates, Paths, read_iterates

BatchedLoss = Callable[..., np.ndarray]
"""A loss as a function of an array of points, along its last axis."""


def optimizer_paths(
    loss: Callable[[Any], Any],
    paths: Any,
    *,
    window: Numbers | None = None,
    names: Names = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the paths of optimizers over the contours of a loss with two parameters.

    Darker is higher, and the contours lie at quantiles of the loss. Where the loss is not finite,
    the picture is hatched.

    Args:
        loss: A function of the parameters. For results it takes them in the form of `params`, and
            otherwise as a vector.
        paths: A result of `fit` or `minimize` with `iterates=True`, or a dict of named paths. Each
            is such a result, or an array with a row for each iterate.
        window: The region, as [(left, right), (bottom, top)]. By default it holds the paths.
        names: The labels of the two axes. By default they are the names of the parameters.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.

    Raises:
        DomainError: If the loss is not finite at an iterate, or has no contours in the window.

    Examples:
        >>> ax = dfl.plot.optimizer_paths(lambda t: t @ t, {"halving": [[4, 2], [2, 1], [1, 0.5]]})
    """
    (points, _, path_names), losses = _read_landscape(loss, paths)
    names = read_names(path_names if names is None else names, 2)
    mesh = grids.grid(_window_around(points) if window is None else read_window(window))
    values = losses(mesh)
    levels, ax = _contour_levels(values), canvas.one_panel(ax)
    _draw_panel(ax, mesh, values, levels, points, names)
    canvas.legend(ax)
    return ax


def two_charts(
    loss: Callable[[Any], Any],
    paths: Any,
    forward: Callable[[Any], Any],
    inverse: Callable[[Any], Any],
    *,
    names: Names = None,
    other_names: Names = None,
    axes: Iterable[Axes] | None = None,
) -> canvas.Panels:
    """Draw the same paths and contours in two coordinate systems, t and s, side by side.

    Args:
        loss: A function of the parameters t, as `optimizer_paths` takes it.
        paths: The paths in t, as `optimizer_paths` takes them.
        forward: The map from t to s.
        inverse: The map from s back to t, like the argument of `Geometry.reparametrize`.
        names: The labels of the coordinates t.
        other_names: The labels of the coordinates s.
        axes: The two axes to draw on. By default a new figure is made.

    Returns:
        The axes of t and of s.

    Raises:
        DomainError: If `inverse` does not undo `forward` on the paths, or the loss is not finite
            at an iterate.

    Examples:
        >>> paths = {"halving": [[4, 2], [2, 1], [1, 0.5]]}
        >>> plain, logarithmic = dfl.plot.two_charts(lambda t: t @ t, paths, jnp.log, jnp.exp)
    """
    (points, unravel, path_names), losses = _read_landscape(loss, paths)
    to_s = grids.batched(forward, "`forward`", (2,), unravel=unravel)
    to_t = grids.batched(inverse, "`inverse`", (2,))
    names = read_names(path_names if names is None else names, 2)
    other_names = read_names(other_names, 2, name="`other_names`") or ("s[0]", "s[1]")
    images = {name: to_s(path) for name, path in points.items()}
    window = _window_around(points)
    for name, path in points.items():
        returned = to_t(images[name])
        if (wrong := ~(np.abs(returned - path) < 1e-3 * np.ptp(window, axis=1)).all(1)).any():
            raise DomainError(
                f"`inverse` must undo `forward`, but t = {path[wrong][0]} comes back as "
                f"{returned[wrong][0]}."
            )
    mesh, other = grids.grid(window), grids.grid(_window_around(images))
    values, preimages = losses(mesh), to_t(other)
    # Past the edge of the chart, an inverse such as a square can still give numbers.
    is_image = (np.abs(to_s(preimages) - other) < 1e-3 * np.ptp(other, axis=(0, 1))).all(-1)
    other_values = np.where(is_image, losses(preimages), np.nan)
    levels, panels = _contour_levels(values), canvas.two_panels(axes)
    _draw_panel(panels[0], mesh, values, levels, points, names)
    _draw_panel(panels[1], other, other_values, levels, images, other_names)
    canvas.legend(panels[0])
    return panels


def _read_landscape(loss: Callable[[Any], Any], paths: Any) -> tuple[Iterates, BatchedLoss]:
    """Return the paths and the batched loss, which must be finite at every iterate."""
    iterates = read_iterates(paths)
    losses = grids.batched(loss, "`loss`", unravel=iterates.unravel)
    for name, path in iterates.paths.items():
        if len(steps := np.flatnonzero(~np.isfinite(losses(path)))):
            raise DomainError(
                f"The loss is not finite at row {steps[0]} of the path {name!r}, where t = "
                f"{path[steps[0]]}. Cut the path before it."
            )
    return iterates, losses


def _window_around(paths: Paths) -> np.ndarray:
    """Return a window that holds all the paths with a margin, also if a coordinate is constant."""
    points = np.vstack(list(paths.values()))
    low, high = points.min(0), points.max(0)
    margin = 0.15 * np.where(high > low, high - low, np.where(low == 0, 1, np.abs(low)))
    return np.stack([low - margin, high + margin], axis=1)


def _contour_levels(values: np.ndarray) -> np.ndarray:
    """Return quantiles of the loss, which suit any scale. Two low ones show the minimum."""
    finite = values[np.isfinite(values)]
    shares = [0.003, 0.025, *np.arange(1, 12) / 12]
    levels = np.unique(np.quantile(finite, shares)) if finite.size else finite
    if len(levels) < 2:
        raise DomainError("The loss has no contours in this window: it is constant, or not finite.")
    return levels


def _draw_panel(
    ax: Axes,
    mesh: np.ndarray,
    values: np.ndarray,
    levels: np.ndarray,
    paths: Paths,
    names: tuple[str, ...] | None,
) -> None:
    """Draw the contours of `values` on the grid `mesh`, and the paths with their starts on top."""
    field = mesh[..., 0], mesh[..., 1], np.ma.masked_invalid(values)
    shades = [str(grey) for grey in np.linspace(1, 0.76, len(levels) + 1)]
    ax.contourf(*field, levels, colors=shades, extend="both", zorder=0)
    ax.contour(*field, levels, colors="0.62", linewidths=0.5, linestyles="solid", zorder=0.2)
    for name, path in paths.items():
        canvas.draw(ax, path, name, **canvas.next_style(ax, marked=True))
    starts = np.unique([path[0] for path in paths.values()], axis=0)
    canvas.dots(ax, starts)
    for start in starts:
        canvas.write(ax, "start", start, (0, -11), fontsize="small")
    grids.show_window(ax, mesh, ~np.isfinite(values))
    canvas.name_axes(ax, names)
