"""A convex function of one variable beside its Legendre transform."""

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

_MARGIN, _SPAN = 60, 180  # Points beyond each of x and y, and steps between them.
_ROUNDS = 6  # Each spaces the points anew, and resolves a slope some 100 times steeper.


def legendre(
    potential: Potential | Callable[[Array], Array],
    x: float,
    y: float,
    *,
    axes: Iterable[Axes] | None = None,
) -> canvas.Panels:
    """ψ with its tangent at y, and the conjugate φ with its tangent at ψ′(x).

    ```python
    dfl.plot.legendre(jnp.exp, 1.5, 0.0)
    ```

    The gaps above the two tangents are the same Bregman divergence B(x, y). The curves go on
    past each point until θ or η has covered a third of its way between the points, and only as far
    as ψ is finite and convex.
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
    following = (1 - shares) * min(x, y) + shares * max(x, y)
    for _ in range(_ROUNDS):
        theta = following
        values = evaluate(theta.reshape(-1, *point), np.reshape(y, point))
        heights, eta, tangent, intercepts = (np.ravel(a) for a in values)
        kept = _convex_stretch(heights, eta)
        following = _respaced(theta, eta, kept)
    ix, iy = (_MARGIN, _MARGIN + _SPAN)[:: 1 if x < y else -1]
    phi = -intercepts  # The tangent of slope η meets the vertical axis at −φ(η).

    left, right = panels = canvas.two_panels(axes)
    primal = np.stack([theta, heights, tangent], axis=1)
    with np.errstate(invalid="ignore"):
        dual = np.stack([eta, phi, phi[ix] + x * (eta - eta[ix])], axis=1)
    labels = ["ψ(θ)", "tangent at y", f"B(x, y) = {gap:.3g}"]
    _draw(left, primal, kept, {"y": iy, "x": ix}, labels)
    labels = ["φ(η)", "tangent at ψ′(x)", f"B*(ψ′(y), ψ′(x)) = {gap:.3g}"]
    _draw(right, dual, kept, {"ψ′(x)": ix, "ψ′(y)": iy}, labels)
    for ax, names, title in [(left, "θψ", "The potential"), (right, "ηφ", "Its conjugate")]:
        canvas.name_axes(ax, tuple(names))
        canvas.set_title(ax, title)
    return panels


def _respaced(theta: np.ndarray, eta: np.ndarray, kept: slice) -> np.ndarray:
    """New values of θ that are evenly spread over both pictures, with x and y where they were."""
    ends = np.array([_MARGIN, _MARGIN + _SPAN])
    # Each coordinate runs from 0 to 1 between the two points.
    across = [(a[kept] - a[ends[0]]) / (np.ptp(a[ends]) or np.inf) for a in (theta, eta)]
    way, margin = np.maximum.accumulate(sum(across)), _MARGIN / _SPAN
    first = max(np.interp(-margin, a, way) for a in across)
    last = min(np.interp(1 + margin, a, way) for a in across)
    stops = np.interp(
        np.arange(len(theta)),
        [0, *ends, len(theta) - 1],
        [first, 0, way[ends[1] - kept.start], last],
    )
    spaced = np.interp(stops, way, theta[kept])
    spaced[ends] = theta[ends]
    return spaced


def _convex_stretch(heights: np.ndarray, slopes: np.ndarray) -> slice:
    with np.errstate(invalid="ignore"):
        rounding = 8 * np.finfo(slopes.dtype).eps * np.abs(slopes[1:])
        sound = (np.diff(slopes) >= -rounding) & np.isfinite(np.diff(heights + slopes))
    breaks = np.flatnonzero(~sound)
    before, after = breaks[breaks < _MARGIN], breaks[breaks >= _MARGIN + _SPAN]
    if len(before) + len(after) < len(breaks):
        raise DomainError("The potential must be convex, with a finite slope, from `x` to `y`.")
    return slice(before.max(initial=-1) + 1, after.min(initial=len(sound)) + 1)


def _draw(ax: Axes, table: Numbers, kept: slice, marks: dict[str, int], labels: list[str]) -> None:
    """`table` has places, heights and the tangent. `marks` are where it touches, and the gap."""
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
