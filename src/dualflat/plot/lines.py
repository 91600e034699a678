"""Pictures of the α-geodesics of an exponential family, or of any two-dimensional geometry."""

from collections.abc import Iterable
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from dualflat.distributions import Categorical, ExponentialFamily, Multinomial
from dualflat.geometry.geometry import Geometry
from dualflat.numerics.arrays import Numbers
from dualflat.plot import canvas, curves
from dualflat.plot.inputs import Names, check_geometry, read_names, read_numbers, read_points

Traces = dict[float, list[np.ndarray]]
"""For each α, the points of the geodesic between each pair of ends."""

_LABELS = {1.0: "e-geodesic (α = 1)", -1.0: "m-geodesic (α = −1)", 0.0: "Fisher-Rao (α = 0)"}
_CORNERS = np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])
"""The corners of the equilateral triangle that shows the simplex."""


def geodesics(
    p: ExponentialFamily,
    q: ExponentialFamily,
    coordinates: curves.Coordinates,
    *,
    alphas: Numbers = (1, 0, -1),
    names: Names = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the α-geodesics between members of an exponential family, in any two coordinates.

    There are closed forms for α = ±1, and for any α in `Normal`, `LogNormal`, `Categorical` and
    `Multinomial`. The rest come from `Geometry.geodesic`, which is slow to compile.

    Args:
        p: The member at which the geodesics begin, or a batch.
        q: The member at which they end. The batches of p and q broadcast.
        coordinates: A function from a batch of members to a pair of arrays, their x and y.
        alphas: The connections. Each has one line style and one entry in the legend.
        names: The labels of the two axes.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.

    Raises:
        DomainError: If a geodesic does not exist, jumps, or has coordinates that are not finite.
        ConvergenceError: If a numerical geodesic is not found.

    Examples:
        >>> p, q = dfl.Normal(0, 1), dfl.Normal(4, 2)
        >>> ax = dfl.plot.geodesics(p, q, lambda r: (r.loc, r.scale), names=["loc", "scale"])
    """
    if not callable(coordinates):
        raise TypeError(f"`coordinates` must be a function, got {type(coordinates).__name__}.")
    names = read_names(names, 2)
    traces = _family_traces(p, q, alphas, coordinates)
    ax = _draw_traces(canvas.one_panel(ax), traces)
    canvas.name_axes(ax, names)
    canvas.legend(ax)
    return ax


def geometry_geodesics(
    geometry: Geometry,
    start: Numbers,
    end: Numbers,
    *,
    alphas: Numbers = (1, 0, -1),
    names: Names = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the α-geodesics of any geometry with two coordinates, in those coordinates.

    Args:
        geometry: The geometry. Use its `reparametrize` to draw in other coordinates.
        start: The points at which the geodesics begin, along a last axis of length 2.
        end: The points at which they end. `start` and `end` broadcast.
        alphas: The connections. Each has one line style and one entry in the legend.
        names: The labels of the two axes.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.

    Raises:
        DomainError: If a point lies outside the domain.
        ConvergenceError: If `Geometry.geodesic` finds no geodesic.

    Examples:
        The geodesics of the hyperbolic half-plane are semicircles. This one has the radius 5.

        >>> half_plane = dfl.Geometry.from_metric(lambda t: jnp.eye(2) / t[1] ** 2)
        >>> ax = dfl.plot.geometry_geodesics(half_plane, [-3, 4], [3, 4], alphas=0)
        >>> print(np.nanmax(ax.lines[0].get_ydata()).round(3))
        5.0
    """
    check_geometry(geometry)
    names = read_names(names, 2, start)
    given = {"`start`": start, "`end`": end}
    ends = np.broadcast_arrays(*(read_points(a, n).reshape(np.shape(a)) for n, a in given.items()))
    pairs = np.stack(ends, axis=-2).reshape(-1, 2, 2)

    def locate(pair: np.ndarray, alpha: float, times: np.ndarray) -> np.ndarray:
        # As an array, α = 0 shares its compiled code with the others.
        return np.asarray(geometry.geodesic(pair[0], pair[1], times, np.array(alpha)))

    traces = {
        alpha: [curves.resolved(partial(locate, pair, alpha), alpha, pair) for pair in pairs]
        for alpha in read_numbers(alphas, "`alphas`").ravel().tolist()
    }
    ax = _draw_traces(canvas.one_panel(ax), traces, _LABELS | {0.0: "Levi-Civita (α = 0)"})
    canvas.name_axes(ax, names)
    canvas.legend(ax)
    return ax


def dual_geodesics(
    p: ExponentialFamily,
    q: ExponentialFamily,
    *,
    alphas: Numbers = (1, 0, -1),
    axes: Iterable[Axes] | None = None,
) -> canvas.Panels:
    """Draw α-geodesics in natural parameters θ and in expectation parameters η, side by side.

    The e-geodesic is a straight line in θ, and the m-geodesic is one in η.

    Args:
        p: A member of an exponential family with two parameters, or a batch.
        q: The member at which the geodesics end. The batches of p and q broadcast.
        alphas: The connections. Each has one line style and one entry in the legend.
        axes: The two axes to draw on. By default a new figure is made.

    Returns:
        The axes of θ and of η.

    Raises:
        DomainError: If a geodesic does not exist, or an end lies on the edge of the family.
        ValueError: If the family does not have two parameters.

    Examples:
        >>> in_theta, in_eta = dfl.plot.dual_geodesics(dfl.Normal(0, 1), dfl.Normal(4, 2))
    """
    views = [_family_traces(p, q, alphas, coordinates) for coordinates in dual_charts(p)]
    panels = dual_panels(axes)
    for ax, traces in zip(panels, views, strict=True):
        _draw_traces(ax, traces)
    canvas.legend(panels[0])
    return panels


def simplex_geodesics(
    p: Categorical | Multinomial,
    q: Categorical | Multinomial,
    *,
    alphas: Numbers = (1, 0, -1),
    names: Names = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the α-geodesics between distributions of three outcomes, on the probability simplex.

    Args:
        p: The distribution at which the geodesics begin, or a batch.
        q: The distribution at which they end. The batches of p and q broadcast.
        alphas: The connections. Each has one line style and one entry in the legend.
        names: The labels of the three corners.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.

    Raises:
        DomainError: If an end has a probability of 0, which a geodesic with α ≥ 1 cannot reach.
        ValueError: If there are not three outcomes.

    Examples:
        >>> p, q = dfl.Categorical([0.7, 0.2, 0.1]), dfl.Categorical([0.1, 0.3, 0.6])
        >>> ax = dfl.plot.simplex_geodesics(p, q, names=["rock", "paper", "scissors"])
    """
    for end in (p, q):
        if not isinstance(end, Categorical | Multinomial):
            raise TypeError(f"Expected a Categorical or a Multinomial, got {type(end).__name__}.")
        if end.probs.shape[-1] != 3:
            raise ValueError(f"A triangle shows three outcomes, got {end.probs.shape[-1]}.")
    names = read_names(names, 3) or [f"outcome {i}" for i in range(3)]
    traces = _family_traces(p, q, alphas, lambda r: (np.asarray(r.probs) @ _CORNERS).T)
    ax = _draw_traces(canvas.one_panel(ax), traces)
    ax.fill(*_CORNERS.T, facecolor="0.97", edgecolor="0.4", linewidth=1, zorder=0)
    for name, corner, rise in zip(names, _CORNERS, [-10, -10, 9], strict=True):
        canvas.write(ax, name, corner, (0, rise))
    ax.set(aspect="equal", xlim=(-0.12, 1.12), ylim=(-0.08, 0.94))
    ax.set_axis_off()
    canvas.legend(ax, loc="upper left", bbox_to_anchor=(0.66, 0.95), frameon=False)
    return ax


def dual_charts(p: ExponentialFamily) -> list[curves.Coordinates]:
    """Return the functions that give θ and η, once p's family is known to have two parameters."""
    if isinstance(p, ExponentialFamily) and p.natural.shape[-1] != 2:
        raise ValueError(
            f"θ and η can be drawn for a family with two parameters, but this {type(p).__name__} "
            f"has {p.natural.shape[-1]}. `geodesics` takes any two coordinates."
        )
    return [curves.natural, curves.expectation]


def dual_panels(axes: Iterable[Axes] | None) -> canvas.Panels:
    """Return two axes with the labels and titles of θ and of η."""
    panels = canvas.two_panels(axes)
    for ax, kind, letter in zip(panels, ["Natural", "Expectation"], "θη", strict=True):
        canvas.name_axes(ax, (f"{letter}[0]", f"{letter}[1]"))
        canvas.set_title(ax, f"{kind} parameters {letter}")
    return panels


def _family_traces(
    p: ExponentialFamily, q: ExponentialFamily, alphas: Numbers, coordinates: curves.Coordinates
) -> Traces:
    """Return the points of each α-geodesic between each pair of members."""
    ends = curves.pairs(p, q)
    return {
        alpha: [curves.trace(*pair, alpha, coordinates) for pair in ends]
        for alpha in read_numbers(alphas, "`alphas`").ravel().tolist()
    }


def _draw_traces(ax: Axes, traces: Traces, labels: dict[float, str] = _LABELS) -> Axes:
    """Draw the geodesics, with one style and one label for each α, and a dot at each end."""
    order = list(_LABELS | traces)  # The named geodesics look the same in every picture.
    for alpha, parts in traces.items():
        # A row of NaN lifts the pen between the geodesics of one α.
        points = np.vstack([row for part in parts for row in (part, [np.nan, np.nan])])
        label = labels.get(alpha, f"α = {alpha:g}".replace("-", "−"))
        canvas.draw(ax, points, label, **canvas.style(order.index(alpha)))
    canvas.dots(ax, [part[end] for part in parts for end in (0, -1)])
    return ax
