"""The picture of a convex function of one variable beside its Legendre transform."""

from collections.abc import Callable, Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.axes import Axes

from dualflat.execution.policy import lazy_jit
from dualflat.numerics.arrays import Numbers
from dualflat.numerics.errors import DomainError
from dualflat.plot import canvas
from dualflat.plot.inputs import read_number
from dualflat.potentials import Potential
from dualflat.potentials.base import as_potential

_SPAN = 180
"""The number of line segments that draw a curve between x and y."""
_MARGIN = 60
"""The number of segments beyond each of x and y. Its ratio to `_SPAN` sets how far they reach."""
_ROUNDS = 6
"""The rounds of respacing the samples. Each resolves a slope some 100 times steeper."""


def legendre(
    potential: Potential | Callable[[Array], Array],
    x: float,
    y: float,
    *,
    axes: Iterable[Axes] | None = None,
) -> canvas.Panels:
    """Draw a potential ψ with its tangent at y, and its conjugate φ with its tangent at ψ′(x).

    The gaps above the two tangents are the same Bregman divergence B(x, y). The curves go on past
    each point until θ or η = ψ′(θ) has moved by a third of its range between the points, and only
    as far as ψ is finite and convex.

    Args:
        potential: A convex function of one variable, or such a `Potential`.
        x: The point at which the gap is measured.
        y: The point at which the tangent touches.
        axes: The two axes to draw on. By default a new figure is made.

    Returns:
        The axes of ψ and of φ.

    Raises:
        DomainError: If the potential is not convex, with a finite slope, from x to y.

    Examples:
        For ψ = exp, the gap is B(1, 0) = e − 2.

        >>> left, right = dfl.plot.legendre(jnp.exp, 1.0, 0.0)
        >>> left.get_legend().get_texts()[-1].get_text()
        'B(x, y) = 0.718'
    """
    x = read_number(x, "`x`")
    y = read_number(y, "`y`")
    psi = as_potential(potential)
    if psi.domain.ndim == 2:
        raise ValueError(
            f"`potential` must have one variable, not the matrix of {type(psi).__name__}."
        )
    if x == y:
        raise ValueError(f"`x` and `y` must differ, but both are {x:g}.")
    point = (1,) * psi.domain.ndim
    gap = float(psi.divergence(np.reshape(x, point), np.reshape(y, point)))

    @lazy_jit  # Here a point outside the domain gives NaN.
    def evaluate(t: Array, y: Array) -> tuple[Array, ...]:
        return psi(t), psi.gradient(t), psi.tangent(t, y), psi.tangent(jnp.zeros_like(t), t)

    shares = np.arange(-_MARGIN, _SPAN + _MARGIN + 1) / _SPAN
    next_theta = (1 - shares) * min(x, y) + shares * max(x, y)
    for _ in range(_ROUNDS):
        theta = next_theta
        values = evaluate(theta.reshape(-1, *point), np.reshape(y, point))
        heights, eta, tangent, intercepts = (np.ravel(a) for a in values)
        kept = _convex_range(heights, eta)
        next_theta = _respaced(theta, eta, kept)
    ix, iy = (_MARGIN, _MARGIN + _SPAN)[:: 1 if x < y else -1]
    phi = -intercepts  # The tangent of slope η meets the vertical axis at −φ(η).

    left, right = panels = canvas.two_panels(axes)
    primal = np.stack([theta, heights, tangent], axis=1)
    with np.errstate(invalid="ignore"):
        dual = np.stack([eta, phi, phi[ix] + x * (eta - eta[ix])], axis=1)
    labels = ["ψ(θ)", "tangent at y", f"B(x, y) = {gap:.3g}"]
    _draw_panel(left, primal, kept, {"y": iy, "x": ix}, labels)
    labels = ["φ(η)", "tangent at ψ′(x)", f"B*(ψ′(y), ψ′(x)) = {gap:.3g}"]
    _draw_panel(right, dual, kept, {"ψ′(x)": ix, "ψ′(y)": iy}, labels)
    for ax, names, title in [(left, "θψ", "The potential"), (right, "ηφ", "Its conjugate")]:
        canvas.name_axes(ax, tuple(names))
        canvas.set_title(ax, title)
    return panels


def _respaced(theta: np.ndarray, eta: np.ndarray, kept: slice) -> np.ndarray:
    """Return new values of θ that are evenly spread over both panels, and keep x and y in place."""
    ends = np.array([_MARGIN, _MARGIN + _SPAN])
    # Each coordinate runs from 0 to 1 between the two points.
    normalised = [(a[kept] - a[ends[0]]) / (np.ptp(a[ends]) or np.inf) for a in (theta, eta)]
    progress, margin = np.maximum.accumulate(sum(normalised)), _MARGIN / _SPAN
    first = max(np.interp(-margin, a, progress) for a in normalised)
    last = min(np.interp(1 + margin, a, progress) for a in normalised)
    stops = np.interp(
        np.arange(len(theta)),
        [0, *ends, len(theta) - 1],
        [first, 0, progress[ends[1] - kept.start], last],
    )
    spaced = np.interp(stops, progress, theta[kept])
    spaced[ends] = theta[ends]
    return spaced


def _convex_range(heights: np.ndarray, slopes: np.ndarray) -> slice:
    """Return the longest range of samples around x and y in which ψ is finite and convex."""
    with np.errstate(invalid="ignore"):
        rounding = 8 * np.finfo(slopes.dtype).eps * np.abs(slopes[1:])
        is_convex = (np.diff(slopes) >= -rounding) & np.isfinite(np.diff(heights + slopes))
    breaks = np.flatnonzero(~is_convex)
    before, after = breaks[breaks < _MARGIN], breaks[breaks >= _MARGIN + _SPAN]
    if len(before) + len(after) < len(breaks):
        raise DomainError("The potential must be convex, with a finite slope, from `x` to `y`.")
    return slice(before.max(initial=-1) + 1, after.min(initial=len(is_convex)) + 1)


def _draw_panel(
    ax: Axes, table: Numbers, kept: slice, marks: dict[str, int], labels: list[str]
) -> None:
    """Draw a convex curve, its tangent and the gap between them.

    Args:
        ax: The axes.
        table: A row for each sample, with its position, the curve's height and the tangent's.
        kept: The rows to draw.
        marks: The names and rows of two points: where the tangent touches, and where the gap is.
        labels: The legend's entries for the curve, the tangent and the gap.
    """
    place, height, below = table[list(marks.values())[1]]
    canvas.draw(ax, table[kept, :2], labels[0], **canvas.style(0))
    canvas.draw(ax, table[kept, ::2], labels[1], **canvas.style(1))
    gap = canvas.style(2) | {"linestyle": "-", "linewidth": 3, "marker": "_", "markersize": 10}
    gap |= {"markeredgewidth": 2, "solid_capstyle": "butt"}
    canvas.draw(ax, [[place, below], [place, height]], labels[2], **gap)
    for name, index in marks.items():
        canvas.dots(ax, table[index, :2])
        # Above a convex curve there is room on the side towards which it falls.
        side = 1 if table[index + 1, 1] < table[index - 1, 1] else -1
        canvas.write(ax, name, table[index, :2], (4 * side, 10), ha="left" if side > 0 else "right")
    ax.margins(0.1, 0.12)
    canvas.legend(ax)
