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

Measure = Callable[..., np.ndarray]


def optimizer_paths(
    loss: Callable[[Any], Any],
    paths: Any,
    *,
    window: Numbers | None = None,
    names: Names = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the paths of optimizers over the contours of a loss with two parameters.

    ```python
    dfl.plot.optimizer_paths(lambda t: t @ t, {"halving": [[4, 2], [2, 1], [1, 0.5]]})
    ```

    Darker is higher, and contours lie at quantiles of the loss. Where the loss is not finite, the
    chart is hatched.

    Args:
        loss: A function of the parameters. For results it takes them in the form of `params`, and
            otherwise as a vector.
        paths: A result of `fit` or `minimize` with `iterates=True`, or a dict of named paths. Each
            is such a result, or an array with a row for each iterate.
        window: [(left, right), (bottom, top)]. By default it holds the paths.
        names: The labels of the axes. By default they are the names of the parameters.
        ax: The axes to draw on. By default a figure is made.

    Returns:
        The axes.

    Raises:
        DomainError: If the loss is not finite at an iterate, or has no contours in the window.
    """
    (points, _, own_names), measure = _read_landscape(loss, paths)
    names = read_names(own_names if names is None else names, 2)
    mesh = grids.grid(_around(points) if window is None else read_window(window))
    values = measure(mesh)
    levels, ax = _levels(values), canvas.one_panel(ax)
    _draw(ax, mesh, values, levels, points, names)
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
    """`optimizer_paths` in t, and beside it the same paths and contours in s = `forward(t)`.

    `inverse` maps s back to t, as the argument of `Geometry.reparametrize` does.
    """
    (points, unravel, own_names), measure = _read_landscape(loss, paths)
    there = grids.batched(forward, "`forward`", (2,), unravel=unravel)
    back = grids.batched(inverse, "`inverse`", (2,))
    names = read_names(own_names if names is None else names, 2)
    other_names = read_names(other_names, 2, name="`other_names`") or ("s[0]", "s[1]")
    images = {name: there(path) for name, path in points.items()}
    window = _around(points)
    for name, path in points.items():
        returned = back(images[name])
        if (wrong := ~(np.abs(returned - path) < 1e-3 * np.ptp(window, axis=1)).all(1)).any():
            raise DomainError(
                f"`inverse` must undo `forward`, but t = {path[wrong][0]} comes back as "
                f"{returned[wrong][0]}."
            )
    mesh, other = grids.grid(window), grids.grid(_around(images))
    values, sources = measure(mesh), back(other)
    # Past the edge of the chart, an inverse such as a square can still give numbers.
    is_image = (np.abs(there(sources) - other) < 1e-3 * np.ptp(other, axis=(0, 1))).all(-1)
    other_values = np.where(is_image, measure(sources), np.nan)
    levels, panels = _levels(values), canvas.two_panels(axes)
    _draw(panels[0], mesh, values, levels, points, names)
    _draw(panels[1], other, other_values, levels, images, other_names)
    canvas.legend(panels[0])
    return panels


def _read_landscape(loss: Callable[[Any], Any], paths: Any) -> tuple[Iterates, Measure]:
    iterates = read_iterates(paths)
    measure = grids.batched(loss, "`loss`", unravel=iterates.unravel)
    for name, path in iterates.paths.items():
        if len(steps := np.flatnonzero(~np.isfinite(measure(path)))):
            raise DomainError(
                f"The loss is not finite at row {steps[0]} of the path {name!r}, where t = "
                f"{path[steps[0]]}. Cut the path before it."
            )
    return iterates, measure


def _around(paths: Paths) -> np.ndarray:
    points = np.vstack(list(paths.values()))
    low, high = points.min(0), points.max(0)
    margin = 0.15 * np.where(high > low, high - low, np.where(low == 0, 1, np.abs(low)))
    return np.stack([low - margin, high + margin], axis=1)


def _levels(values: np.ndarray) -> np.ndarray:
    """Quantiles, which suit a loss of any scale. Two more show where its minimum is."""
    finite = values[np.isfinite(values)]
    shares = [0.003, 0.025, *np.arange(1, 12) / 12]
    levels = np.unique(np.quantile(finite, shares)) if finite.size else finite
    if len(levels) < 2:
        raise DomainError("The loss has no contours in this window: it is constant, or not finite.")
    return levels


def _draw(
    ax: Axes,
    mesh: np.ndarray,
    values: np.ndarray,
    levels: np.ndarray,
    paths: Paths,
    names: tuple[str, ...] | None,
) -> None:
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
