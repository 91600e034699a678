"""The residuals of `fit_equations`: how they fell, and where they are still large."""

from collections.abc import Iterable

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from dualflat.equations.result import EquationsResult
from dualflat.plot import canvas
from dualflat.plot.inputs import Names, read_names

_DECADES = 3
"""The powers of ten that the colours span, below the largest residual. More would blur the top."""


def equation_residuals(
    solution: EquationsResult,
    equation: str | None = None,
    *,
    coordinates: int | tuple[int, ...] = (0, 1),
    names: Names = None,
    axes: Iterable[Axes] | None = None,
) -> canvas.Panels:
    """Draw each equation's residual against the step, and map one equation's final residuals.

    The second panel shows points that the fit has not seen, with the largest residuals on top.

    Args:
        solution: A result of `fit_equations`.
        equation: The name of the equation in the second panel. By default it is the first.
        coordinates: The one or two entries of a point to plot it by. A point that is a pytree is
            flattened first.
        names: The labels of those coordinates.
        axes: The two axes to draw on. By default a new figure is made.

    Returns:
        The two axes.

    Raises:
        ValueError: If there is no such equation, or its points have no such coordinates.

    Examples:
        >>> line = {"line": (lambda p, x: p[0] + p[1] * x - 3 * x, jnp.linspace(0, 1, 200))}
        >>> solution = dfl.fit_equations(line, [1.0, 1.0], key=jax.random.key(0), tolerance=1e-8)
        >>> history, residuals = dfl.plot.equation_residuals(solution)
    """
    if not isinstance(solution, EquationsResult):
        raise TypeError(
            f"`solution` must come from `fit_equations`, got {type(solution).__name__}."
        )
    equation = next(iter(solution.residuals)) if equation is None else equation
    if equation not in solution.residuals:
        raise ValueError(f"There is no equation {equation!r}, only {list(solution.residuals)}.")
    rows, residuals = solution.pointwise[equation]
    points = np.hstack([np.reshape(a, (len(a), -1)) for a in jax.tree.leaves(rows)])
    coordinates = tuple(np.atleast_1d(coordinates).tolist()[: points.shape[1]])
    if len(coordinates) not in (1, 2) or not all(0 <= i < points.shape[1] for i in coordinates):
        raise ValueError(
            f"`coordinates` must be one or two indices below {points.shape[1]}, got {coordinates}."
        )
    labels = read_names(names, len(coordinates)) or [f"point[{i}]" for i in coordinates]

    left, right = canvas.two_panels(axes)
    for name, history in solution.residual_history.items():
        style = canvas.next_style(left) | {"linewidth": 1.2}
        canvas.draw(left, np.c_[np.arange(len(history)), history], name, **style)
    left.set_yscale("log")
    canvas.name_axes(left, ("step", "root mean square residual"))
    canvas.legend(left)

    sizes = np.linalg.norm(residuals, axis=1)
    order = np.argsort(sizes)  # The largest are drawn last, on top.
    points, sizes = points[order][:, coordinates], sizes[order]
    if len(coordinates) == 1:
        right.scatter(points[:, 0], sizes, s=5, linewidths=0, color=canvas.style(0)["color"])
        canvas.name_axes(right, (labels[0], "size of the residual"))
    else:
        top = np.nanmax(sizes) or 1.0
        scale = LogNorm(top / 10**_DECADES, top)
        dots = right.scatter(
            points[:, 0], points[:, 1], c=sizes.clip(scale.vmin), s=7, linewidths=0, norm=scale
        )
        right.figure.colorbar(dots, ax=right, label="size of the residual")
        canvas.name_axes(right, tuple(labels))
    canvas.set_title(right, str(equation))
    return left, right
