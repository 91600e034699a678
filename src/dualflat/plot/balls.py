"""Neighbourhoods of points: the ellipses of a metric, and the balls of a divergence."""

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

_MAX_ZOOMS = 40
"""The most grids to try for one ball. Each can be over 20 times finer than the one before."""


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
    """Draw the metric as an ellipse around each centre, like Tissot's indicatrix on a map.

    An ellipse is the set of steps v with ½ g(v, v) = `level`, which is a divergence ball to second
    order. It lies in the tangent plane, so a large one can reach past the edge of the domain. Both
    axes get one scale, so that circles look round, unless a typical ellipse is over eight times
    longer along one axis than along the other.

    Args:
        geometry: A geometry with two coordinates.
        centres: The points, along a last axis of length 2. A data frame's columns name the axes.
        level: The size of the ellipses, in the units of the divergence.
        names: The labels of the two axes.
        label: The entry in the legend. By default it gives the level.
        color: A matplotlib colour. By default it is one that these axes have not used.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.

    Raises:
        DomainError: If a centre lies outside the domain.
        SingularMetricError: If the metric is singular at a centre.

    Examples:
        >>> normal = dfl.Geometry.from_model(lambda t: dfl.Normal(t[0], t[1]))
        >>> ax = dfl.plot.fisher_ellipses(normal, [[0, 1], [1, 2]], names=["loc", "scale"])
    """
    check_geometry(geometry)
    points = read_points(centres, "`centres`")
    level = read_number(level, "`level`", POSITIVE)
    names = read_names(names, 2, centres)
    metrics = geometry.metric(points).dense()
    # Coordinates are scaled to unit length first, so that their units cost no digits.
    norms = np.sqrt(np.diagonal(metrics, 0, 1, 2).clip(np.finfo(metrics.dtype).tiny))
    eigenvalues, eigenvectors = np.linalg.eigh(
        np.asarray(metrics) / norms[:, None] / norms[..., None]
    )
    if (singular := eigenvalues[:, 0] < 16 * epsilon(metrics)).any():
        raise SingularMetricError(
            f"The metric is singular at t = {points[singular][0]}, so its ellipse is unbounded."
        )
    angles = np.linspace(0, 2 * np.pi, 121)
    circle = np.sqrt(2 * level) * np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    rings = (
        points[:, None]
        + (circle / np.sqrt(eigenvalues[:, None])) @ eigenvectors.mT / norms[:, None]
    )

    ax = canvas.one_panel(ax)
    style = canvas.next_style(ax)
    style.update(linewidth=1.2, color=color or style["color"])
    for ring in rings:
        ax.fill(*ring.T, color=style["color"], alpha=0.12, linewidth=0)
    # A row of NaN lifts the pen between ellipses, so that one line and one legend entry serve all.
    outline = np.pad(rings, [(0, 0), (0, 1), (0, 0)], constant_values=np.nan).reshape(-1, 2)
    canvas.draw(ax, outline, f"½ g(v, v) = {level:g}" if label is None else label, **style)
    top = rings[..., 1].max() + 0.15 * np.ptp(rings[..., 1])
    ax.update_datalim([(points[0, 0], top)])  # Room for the legend above the ellipses.
    if canvas.keep_shapes(ax, np.median(np.ptp(rings, axis=1), axis=0)):
        # A single row or column of centres would otherwise leave the axes a thin strip.
        middle, extent = ax.dataLim.get_points().mean(0), max(ax.dataLim.size)
        ax.update_datalim([middle - extent / 4, middle + extent / 4])
    return _mark_centres(ax, points, names, style["color"])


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
    """Draw the ball of a divergence around each centre: the points t with D(centre, t) ≤ `level`.

    A ball is shaded, and outlined only where the divergence equals `level`. So it stays open where
    it leaves the window, or meets the edge of the domain. What lies outside the domain is hatched.
    Balls are found on a grid, so a tiny separate piece of one can be missed.

    Args:
        divergence: The function D of two points, each with two coordinates.
        centres: The points, along a last axis of length 2. A data frame's columns name the axes.
        level: The radius of the balls.
        window: The region to show, as [(left, right), (bottom, top)].
        names: The labels of the two axes.
        label: The entry in the legend. By default it gives the level.
        color: A matplotlib colour. By default it is one that these axes have not used.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.

    Raises:
        DomainError: If D(centre, centre) is not 0.
        ValueError: If a centre lies outside the window, or a ball is too thin to draw.

    Examples:
        >>> kl = lambda a, b: dfl.kl(dfl.Normal(*a), dfl.Normal(*b))
        >>> ax = dfl.plot.divergence_balls(kl, [0, 1], 0.1, window=[(-2, 2), (0, 3)])
    """
    points = read_points(centres, "`centres`")
    level = read_number(level, "`level`", POSITIVE)
    names, window = read_names(names, 2, centres), read_window(window)
    evaluate = grids.batched(divergence, "`divergence`", arguments=2)
    for centre, at_centre in zip(points, evaluate(points, points), strict=True):
        if ((centre < window[:, 0]) | (centre > window[:, 1])).any():
            raise ValueError(f"The centre {centre} lies outside `window`.")
        if not abs(at_centre) < level / 100:
            cause = "is no divergence" if np.isfinite(at_centre) else "is outside its domain"
            raise DomainError(f"`divergence` {cause} at t = {centre}: D(t, t) = {at_centre:g}.")
    balls = [_grid_around_ball(evaluate, centre, level, window) for centre in points]
    whole = grids.grid(window)

    ax = canvas.one_panel(ax)
    style = canvas.next_style(ax)
    style.update(color=color or style["color"])
    colours, dashes = [style["color"]], [style["linestyle"]]
    for mesh, values in balls:
        field = mesh[..., 0], mesh[..., 1], values.clip(0, 10 * level)
        ax.contourf(*field, [-level, level], colors=colours, alpha=0.12)
        if (values > level).any():
            ax.contour(*field, [level], colors=colours, linestyles=dashes, linewidths=1.8)
    # Contours get no entry in a legend, so an empty line stands in for them.
    canvas.draw(ax, np.zeros((0, 2)), f"D = {level:g}" if label is None else label, **style)
    grids.show_window(ax, whole, np.isnan(evaluate(points[0], whole)))
    canvas.keep_shapes(ax, np.ptp(window, axis=1))
    return _mark_centres(ax, points, names, "black")


def _grid_around_ball(
    evaluate: Callable[..., np.ndarray], centre: np.ndarray, level: float, window: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a grid that the ball's part of the window fills well, and the divergences on it.

    A ball can be tiny, or a slanted sliver. So the grid is the affine image of a square. It
    starts as the window, and is turned and stretched until it fits.
    """
    square = grids.grid(np.array([[-1.0, 1], [-1, 1]]))
    half = np.ptp(window, axis=1) / 2
    origin = window.mean(1)
    frame = np.diag(half)
    wanted_inside = grids.SIDE**2 / 16
    on_border = np.abs(square).max(-1) == 1
    for _ in range(_MAX_ZOOMS):
        mesh = origin + square @ frame
        values = evaluate(centre, mesh)
        depth = (1 - np.abs(mesh - window.mean(1)) / half).min(-1)  # It is 0 on the window's edge.
        inside = (depth >= 0) & (values <= level)
        if inside.sum() > wanted_inside and not (inside & on_border & (depth > 1e-6)).any():
            return mesh, values
        # A curved ball never fills much of a grid, so each round asks for less.
        wanted_inside = max(0.8 * wanted_inside, 4 * grids.SIDE)
        # The next grid covers the points that were inside, along their principal axes.
        ball = np.vstack([np.linalg.solve(frame.T, centre - origin), square[inside]])
        rotation = np.linalg.eigh(np.cov(ball.T, bias=True))[1]
        low, high = (ball @ rotation).min(0), (ball @ rotation).max(0)
        origin = origin + (low + high) / 2 @ rotation.T @ frame
        frame = np.diag(0.7 * (high - low) + 6 / grids.SIDE) @ rotation.T @ frame
    raise ValueError(
        f"The ball around {centre} is too thin to draw. Raise `level`, or use another chart."
    )


def _mark_centres(ax: Axes, centres: np.ndarray, names: tuple[str, ...] | None, color: str) -> Axes:
    """Add a dot at each centre, the names of the axes and the legend."""
    canvas.dots(ax, centres, 2, color)
    canvas.name_axes(ax, names)
    canvas.legend(ax)
    return ax
