"""The picture of the generalised Pythagorean theorem in a dually flat space."""

from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes

from dualflat.distributions import ExponentialFamily, kl
from dualflat.distributions.flat import check_same_family
from dualflat.numerics.tolerances import acceptance_tolerance
from dualflat.plot import canvas, curves
from dualflat.plot.inputs import Names, read_names
from dualflat.plot.lines import dual_charts, dual_panels


def pythagoras(
    p: ExponentialFamily,
    q: ExponentialFamily,
    r: ExponentialFamily,
    *,
    names: Names = None,
    axes: Iterable[Axes] | None = None,
) -> canvas.Panels:
    """Draw the triangle of the m-geodesic from p to q and the e-geodesic from q to r, in θ and η.

    The legend compares KL(p ‖ r) with KL(p ‖ q) + KL(q ‖ r). They are equal if the two sides meet
    at a right angle in the Fisher metric, as they do if q is a projection. Only then is that angle
    marked.

    Args:
        p: One member of an exponential family with two parameters.
        q: The corner at which the angle lies.
        r: The third corner.
        names: The labels of the three corners.
        axes: The two axes to draw on. By default a new figure is made.

    Returns:
        The axes of the natural parameters θ and of the expectation parameters η.

    Raises:
        ValueError: If a corner is a batch, or the family does not have two parameters.

    Examples:
        >>> p, r = dfl.Normal(2, 1), dfl.Normal(0, 1)
        >>> in_theta, in_eta = dfl.plot.pythagoras(p, dfl.m_projection(p, r, [0, 1]), r)
        >>> in_theta.get_legend().get_texts()[-1].get_text()
        'KL(p ‖ r) = 2 = their sum'
    """
    for corner in (q, r):
        check_same_family(p, corner)
    if batch := p.batch_shape or q.batch_shape or r.batch_shape:
        raise ValueError(f"Each corner must be one distribution, got a batch {batch}.")
    a, b, c = names = read_names(names, 3) or "pqr"
    sides = [(q, p, -1), (q, r, 1), (p, r, -1)]  # Each is a start, an end and the geodesic's α.
    views = [[curves.trace(*side, chart) for side in sides] for chart in dual_charts(p)]
    first, second, whole = (float(kl(*ends)) for ends in [(p, q), (q, r), (p, r)])
    excess = whole - first - second
    # The excess is an inner product of the two sides, so this bounds the angle's cosine.
    is_right = abs(excess) <= acceptance_tolerance(p.natural) * np.sqrt(first * second)
    sign = "=" if is_right else ">" if excess > 0 else "<"
    labels = [
        f"m-geodesic: KL({a} ‖ {b}) = {first:.3g}",
        f"e-geodesic: KL({b} ‖ {c}) = {second:.3g}",
        f"KL({a} ‖ {c}) = {whole:.3g} {sign} their sum",
    ]
    styles = [canvas.style(1), canvas.style(0), canvas.style(3) | {"color": "0.4"}]

    panels = dual_panels(axes)
    for ax, view, arms in zip(panels, views, _right_angle_arms(views), strict=True):
        for points, label, style in zip(view, labels, styles, strict=True):
            canvas.draw(ax, points, label, **style)
        corners = np.array([view[0][-1], view[0][0], view[1][-1]])
        if is_right:
            ax.plot(*(corners[1] + [arms[0], arms.sum(0), arms[1]]).T, color="black", linewidth=1)
        canvas.dots(ax, corners)
        outwards = np.sign(corners - corners.mean(0))
        for name, corner, side in zip(names, corners, outwards, strict=True):
            canvas.write(ax, name, corner, 8 * side)
        ax.margins(0.12)
    canvas.legend(panels[0])
    return panels


def _right_angle_arms(views: list[list[np.ndarray]]) -> np.ndarray:
    """Return the arms of the right-angle mark: short tangents to both sides at q, in each chart.

    `views` holds the points of the sides in θ and in η. Both arms have the same Fisher length, by
    ds² = dθ·dη. The result has the axes (chart, side, coordinate).
    """
    legs = np.array([view[:2] for view in views])
    tangents = legs[:, :, 1] - legs[:, :, 0]
    # Each side is straight in one chart, and the other chart has it only to first order.
    lengths = np.sqrt(np.abs(tangents.prod(0).sum(-1)))
    if not lengths.all():
        return np.zeros_like(tangents)
    units = tangents / lengths[:, None]
    extents = np.ptp(legs, axis=(1, 2))[:, None] + np.finfo(float).tiny
    return 0.09 * units / np.abs(units / extents).max((1, 2), keepdims=True)
