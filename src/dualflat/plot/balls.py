"""The neighbourhoods of points in a chart: as the metric sees them, and as a divergence does."""

from collections.abc import Callable

import numpy as np
from jax import Array
from matplotlib.axes import Axes

from dualflat.geometry.geometry import Geometry
from dualflat.numerics.arrays import Numbers
from dualflat.numerics.domains import POSITIVE
from dualflat.numerics.errors import DomainError, SingularMetricError
from dualflat.numerics.linalg import epsilon
from dualflat.plot import canvas, grids
from dualflat.plot.inputs import (
    Names,
    check_geometry,
    read_names,
    read_number,
    read_points,
    read_window,
)


def fisher_ellipses(
    geometry: Geometry,
    centres: Numbers,
    level: float = 0.02,
    *,
    names: Names = None,
    label: str | None = None,
    color: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Around each centre, the steps v with ½ g(v, v) = `level`: a divergence ball to second order.

    ```python
    normal = dfl.Geometry.from_model(lambda t: dfl.Normal(t[0], t[1]))
    dfl.plot.fisher_ellipses(normal, [[0, 1], [1, 2]], names=["loc", "scale"])
    ```

    An ellipse lies in the tangent plane, so a large one can reach past the edge of the domain.
    Both axes have one scale, so circles look round, unless the coordinates differ much in units.
    """
    check_geometry(geometry)
    points = read_points(centres, "`centres`")
    level = read_number(level, "`level`", POSITIVE)
    names = read_names(names, 2, centres)
    metrics = geometry.metric(points).dense()
    # Coordinates are scaled to unit length first, so that their units cost no digits.
    norms = np.sqrt(np.diagonal(metrics, 0, 1, 2).clip(np.finfo(metrics.dtype).tiny))
    values, frames = np.linalg.eigh(np.asarray(metrics) / norms[:, None] / norms[..., None])
    if (singular := values[:, 0] < 16 * epsilon(metrics)).any():
        raise SingularMetricError(
            f"The metric is singular at t = {points[singular][0]}, so its ellipse is unbounded."
        )
    angles = np.linspace(0, 2 * np.pi, 121)
    circle = np.sqrt(2 * level) * np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    rings = points[:, None] + (circle / np.sqrt(values[:, None])) @ frames.mT / norms[:, None]

    ax = canvas.one_panel(ax)
    look = canvas.next_style(ax)
    look.update(linewidth=1.2, color=color or look["color"])
    for ring in rings:
        ax.fill(*ring.T, color=look["color"], alpha=0.12, linewidth=0)
    outline = np.pad(rings, [(0, 0), (0, 1), (0, 0)], constant_values=np.nan).reshape(-1, 2)
    canvas.draw(ax, outline, f"½ g(v, v) = {level:g}" if label is None else label, **look)
    top = rings[..., 1].max() + 0.15 * np.ptp(rings[..., 1])
    ax.update_datalim([(points[0, 0], top)])  # A full lattice leaves no other room for the legend.
    if canvas.keep_shapes(ax, np.median(np.ptp(rings, axis=1), axis=0)):
        # A single row or column of centres would otherwise leave the axes a thin strip.
        middle, extent = ax.dataLim.get_points().mean(0), max(ax.dataLim.size)
        ax.update_datalim([middle - extent / 4, middle + extent / 4])
    return _finish(ax, points, names, look["color"])


def divergence_balls(
    divergence: Callable[[Array, Array], Array],
    centres: Numbers,
    level: float = 0.02,
    *,
    window: Numbers,
    names: Names = None,
    label: str | None = None,
    color: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Around each centre, the points t with `divergence(centre, t)` ≤ `level`.

    ```python
    kl = lambda a, b: dfl.kl(dfl.Normal(*a), dfl.Normal(*b))
    dfl.plot.divergence_balls(kl, [[0, 1], [1, 2]], 0.1, window=[(-2, 3), (0, 4)])
    ```

    `window` is [(left, right), (bottom, top)]. A ball is shaded, and outlined only where the
    divergence equals `level`. So it stays open where it leaves the window, or meets the edge of
    the domain. What lies outside the domain is hatched.
    """
    points = read_points(centres, "`centres`")
    level = read_number(level, "`level`", POSITIVE)
    names, window = read_names(names, 2, centres), read_window(window)
    measure = grids.batched(divergence, "`divergence`", arguments=2)
    for centre, own in zip(points, measure(points, points), strict=True):
        if ((centre < window[:, 0]) | (centre > window[:, 1])).any():
            raise ValueError(f"The centre {centre} lies outside `window`.")
        if not abs(own) < level / 100:
            cause = "is no divergence" if np.isfinite(own) else "is outside its domain"
            raise DomainError(f"`divergence` {cause} at t = {centre}: D(t, t) = {own:g}.")
    balls = [_zoom(measure, centre, level, window) for centre in points]
    whole = grids.grid(window)

    ax = canvas.one_panel(ax)
    look = canvas.next_style(ax)
    look.update(color=color or look["color"])
    colours, dashes = [look["color"]], [look["linestyle"]]
    for mesh, values in balls:
        field = mesh[..., 0], mesh[..., 1], values.clip(0, 10 * level)
        ax.contourf(*field, [-level, level], colors=colours, alpha=0.12)
        if (values > level).any():
            ax.contour(*field, [level], colors=colours, linestyles=dashes, linewidths=1.8)
    canvas.draw(ax, np.zeros((0, 2)), f"D = {level:g}" if label is None else label, **look)
    grids.show_window(ax, whole, np.isnan(measure(points[0], whole)))
    canvas.keep_shapes(ax, np.ptp(window, axis=1))
    return _finish(ax, points, names, "black")


def _zoom(
    measure: Callable[..., np.ndarray], centre: np.ndarray, level: float, window: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A grid that the ball's part of the window fills, and the divergences on it."""
    # The grid is a square in a frame that turns and stretches to fit, as a ball can be a sliver.
    square = grids.grid(np.array([[-1.0, 1], [-1, 1]]))
    half = np.ptp(window, axis=1) / 2
    origin = window.mean(1)
    frame = np.diag(half)
    enough = grids.SIDE**2 / 16
    is_rim = np.abs(square).max(-1) == 1
    for _ in range(40):
        mesh = origin + square @ frame
        values = measure(centre, mesh)
        depth = (1 - np.abs(mesh - window.mean(1)) / half).min(-1)  # It is 0 on the window's edge.
        inside = (depth >= 0) & (values <= level)
        if inside.sum() > enough and not (inside & is_rim & (depth > 1e-6)).any():
            return mesh, values
        enough = max(0.8 * enough, 4 * grids.SIDE)  # A bent ball never fills much of a grid.
        found = np.vstack([np.linalg.solve(frame.T, centre - origin), square[inside]])
        turn = np.linalg.eigh(np.cov(found.T, bias=True))[1]
        low, high = (found @ turn).min(0), (found @ turn).max(0)
        origin = origin + (low + high) / 2 @ turn.T @ frame
        frame = np.diag(0.7 * (high - low) + 6 / grids.SIDE) @ turn.T @ frame
    raise ValueError(
        f"The ball around {centre} is too thin to draw. Raise `level`, or use another chart."
    )


def _finish(ax: Axes, centres: np.ndarray, names: tuple[str, ...] | None, color: str) -> Axes:
    canvas.dots(ax, centres, 2, color)
    canvas.name_axes(ax, names)
    canvas.legend(ax)
    return ax
