"""The picture of parallel transport by two dual connections along a geodesic."""

from collections.abc import Iterable
from itertools import accumulate

import numpy as np
from matplotlib.axes import Axes

from dualflat.geometry.geometry import Geometry
from dualflat.numerics.arrays import Numbers
from dualflat.plot import canvas, curves
from dualflat.plot.inputs import Names, check_geometry, read_names, read_number, read_point

_POINTS_PER_STEP = 5
"""The points of the drawn geodesic that one step of transport spans."""
_STEPS_PER_ARROW = 8
"""The steps between two arrows. Fewer would crowd the picture."""
_ARROW_SIZE = 0.3
"""The length of the longest arrow, as a share of the geodesic's extent."""


def dual_transport(
    geometry: Geometry,
    start: Numbers,
    end: Numbers,
    u: Numbers,
    v: Numbers,
    *,
    alpha: float = 1.0,
    along: float = 0.0,
    names: Names = None,
    axes: Iterable[Axes] | None = None,
) -> canvas.Panels:
    """Draw the parallel transport of u and v by dual connections, which keeps g(u, v) constant.

    The first panel has the two vectors along a geodesic. The second has g(u, v) for that dual
    pair, and for both vectors carried by the same connection, which in general changes it.

    Args:
        geometry: A geometry with two coordinates.
        start: The point at which u and v are given.
        end: The point to which they are carried.
        u: The vector that the connection of `alpha` carries.
        v: The vector that the connection of `-alpha` carries.
        alpha: The connection of u.
        along: The α of the geodesic that both follow.
        names: The labels of the two coordinates.
        axes: The two axes to draw on. By default a new figure is made.

    Returns:
        The two axes. The legend gives the factor by which each vector's arrows are scaled.

    Raises:
        DomainError: If a point lies outside the domain.
        ConvergenceError: If `Geometry.geodesic` finds no geodesic.

    Examples:
        At the start, g(u, v) = (4 × 8 + 0 × 4) / 4² = 2, and so it stays.

        >>> half_plane = dfl.Geometry.from_metric(lambda t: jnp.eye(2) / t[1] ** 2)
        >>> arrows, product = dfl.plot.dual_transport(half_plane, [-3, 4], [3, 4], [4, 0], [8, 4])
        >>> print(product.lines[0].get_ydata()[-1].round(6))
        2.0
    """
    check_geometry(geometry)
    names = read_names(names, 2, start)
    given = {"`start`": start, "`end`": end, "`u`": u, "`v`": v}
    first, last, *vectors = (read_point(value, name) for name, value in given.items())
    alpha, along = read_number(alpha, "`alpha`"), read_number(along, "`along`")
    if (first == last).all():
        raise ValueError(f"`start` and `end` must differ, but both are {first}.")
    times = np.linspace(0, 1, curves.POINTS)
    curve = np.asarray(geometry.geodesic(first, last, times, np.array(along)))
    times, path = times[::_POINTS_PER_STEP], curve[::_POINTS_PER_STEP]
    metrics = np.asarray(geometry.metric(path).dense())
    primal, dual = (
        _transported(geometry, path, np.array(vectors), a, along) for a in (alpha, -alpha)
    )

    left, right = panels = canvas.two_panels(axes)
    canvas.draw(left, curve, f"geodesic ({_alpha_label(along)})", color="0.4", linewidth=1.2)
    _draw_field(left, path, primal[:, 0], f"u by {_alpha_label(alpha)}", 0)
    _draw_field(left, path, dual[:, 1], f"v by {_alpha_label(-alpha)}", 1)
    canvas.dots(left, path[[0, -1]])
    canvas.write(left, "start", first, (0, -11), fontsize="small")
    pairs = [
        (primal, dual, f"u by {_alpha_label(alpha)}, v by {_alpha_label(-alpha)}", 4),
        (primal, primal, f"both by {_alpha_label(alpha)}", 0),
        (dual, dual, f"both by {_alpha_label(-alpha)}", 1),
    ]
    for index, (a, b, label, colour) in enumerate(pairs[: 3 if alpha else 1]):
        products = np.einsum("ni,nij,nj->n", a[:, 0], metrics, b[:, 1])
        style = canvas.style(index) | {"color": canvas.style(colour)["color"]}
        canvas.draw(right, np.c_[times, products], label, **style)
    # The axis spans at least a tenth of |u| |v|, so that rounding does not look like a change.
    size = np.sqrt(np.einsum("ki,ij,kj->k", vectors, metrics[0], vectors).prod())
    right.update_datalim([(0, products[0] - size / 20), (0, products[0] + size / 20)])
    canvas.name_axes(left, names)
    canvas.name_axes(right, ("time along the geodesic", "g(u, v)"))
    for ax, title in zip(panels, ["Parallel transport", "The inner product"], strict=True):
        canvas.set_title(ax, title)
        canvas.legend(ax)
    return panels


def _transported(
    geometry: Geometry, path: np.ndarray, vectors: np.ndarray, alpha: float, along: float
) -> np.ndarray:
    """Return the rows of `vectors` after transport to each point of the path.

    Transport is linear, so each step is a matrix, and all are computed in one batch. The steps are
    short, so that their geodesics are pieces of the path.
    """
    ends = path[:-1, None], path[1:, None]
    steps = geometry.transport(*ends, np.eye(2), np.array(alpha), along=np.array(along))
    return np.array([*accumulate(np.asarray(steps), np.matmul, initial=vectors)])


def _draw_field(ax: Axes, path: np.ndarray, field: np.ndarray, label: str, index: int) -> None:
    """Draw vectors along a path as arrows, scaled by a round factor that the legend gives."""
    feet, arrows = path[::_STEPS_PER_ARROW], field[::_STEPS_PER_ARROW]
    extents, longest = np.ptp(path, axis=0), np.abs(arrows).max(0)
    # A coordinate that is constant along the path sets no limit, as its axis fits the arrows.
    is_varied = extents > 1e-6 * (np.abs(path).max(0) + longest)
    shares = longest[is_varied] / extents[is_varied]
    factor = float(f"{_ARROW_SIZE / shares.max():.1g}") if shares.any() else 1.0
    style = canvas.style(index) | {"linestyle": "-"}
    arrow = {"arrowstyle": ["-|>", "->"][index], "color": style["color"], "linewidth": 1.5}
    for foot, tip in zip(feet, feet + factor * arrows, strict=True):
        ax.annotate("", tip, foot, arrowprops=arrow | {"shrinkA": 0, "shrinkB": 0})
        # The limits and the legend make room for lines, but not for arrows.
        ax.plot(*np.transpose([foot, tip]), linestyle="none", color=style["color"])
    canvas.draw(ax, np.zeros((0, 2)), f"{label} (× {factor:g})", **style)
    ax.margins(0.1)


def _alpha_label(alpha: float) -> str:
    """Return text such as "α = −1". Adding 0 turns a negative zero into a plain one."""
    return f"α = {alpha + 0:g}".replace("-", "−")
