"""Axes, line styles, and text that stays text. Nothing here changes matplotlib's settings."""

from collections.abc import Iterable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patheffects import withStroke

Panels = tuple[Axes, Axes]

# Okabe and Ito's colours. The three lists have coprime lengths, so styles repeat late.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#000000", "#E69F00", "#56B4E9"]
_DASHES = ["-", "--", "-.", ":", (0, (5, 1.5, 1, 1.5, 1, 1.5))]
_MARKERS = "os^Dvx"
_ENTRY = "dualflat-entry"
_UNLIKE = 8
"""Coordinates in which a shape is this many times longer than wide are taken to differ in units."""


def one_panel(ax: Axes | None) -> Axes:
    if ax is None:
        return plt.subplots(figsize=(5.6, 4), layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"`ax` must be one matplotlib Axes, got {type(ax).__name__}.")
    return ax


def two_panels(axes: Iterable[Axes] | None) -> Panels:
    if axes is None:
        axes = plt.subplots(1, 2, figsize=(9, 3.9), layout="constrained")[1]
    panels = list(axes) if isinstance(axes, Iterable) else [axes]
    if len(panels) != 2 or not all(isinstance(ax, Axes) for ax in panels):
        raise TypeError(f"`axes` must be two matplotlib Axes, got {axes!r}.")
    return panels[0], panels[1]


def style(index: int, *, marked: bool = False) -> dict[str, Any]:
    line = {"color": _COLOURS[index % len(_COLOURS)], "linestyle": _DASHES[index % len(_DASHES)]}
    marker = {"marker": _MARKERS[index % len(_MARKERS)], "markersize": 4} if marked else {}
    return {**line, **marker, "linewidth": 1.8}


def next_style(ax: Axes, *, marked: bool = False) -> dict[str, Any]:
    """A style that earlier calls have not put in the legend."""
    return style(len(entries(ax)), marked=marked)


def verbatim(text: str) -> dict[str, Any]:
    """Properties under which `text` is no formula. They outlast it, so as few as will do."""
    return {"usetex": False} | ({"parse_math": False} if "$" in text else {})


def name_axes(ax: Axes, names: tuple[str, ...] | None) -> None:
    """Label the axes. Without names, the labels that the axes already have are kept."""
    for i, axis in enumerate([ax.xaxis, ax.yaxis]):
        if names or not axis.get_label_text():
            text = names[i] if names else f"t[{i}]"
            axis.set_label_text(text, **verbatim(text))


def keep_shapes(ax: Axes, sizes: np.ndarray) -> bool:
    """Give both axes one scale, so that a circle looks round, and return whether that was done.

    `sizes` are the width and the height of a typical shape. If they are unlike, one scale would
    flatten it to a line, and each axis keeps its own.
    """
    if is_alike := bool(sizes.max() <= _UNLIKE * sizes.min()):
        ax.set_aspect("equal")
    return is_alike


def set_title(ax: Axes, text: str) -> None:
    ax.set_title(text, fontsize="medium", **verbatim(text))


def write(ax: Axes, text: str, point: Any, offset: Any, **options: Any) -> None:
    """Text beside a point, `offset` typographic points away, and legible over lines."""
    options = {"ha": "center", "va": "center", **verbatim(text), **options}
    halo = [withStroke(linewidth=3, foreground="white")]
    ax.annotate(
        text, point, tuple(offset), textcoords="offset points", path_effects=halo, **options
    )


def dots(ax: Axes, points: Any, size: float = 5, color: str = "black") -> None:
    ax.plot(*np.transpose(points), "o", color=color, markersize=size, zorder=4)


def draw(ax: Axes, points: Any, label: object, **look: Any) -> None:
    """A line through the rows of `points`, which `legend` lists."""
    ax.plot(*np.transpose(points), label=str(label), gid=f"{_ENTRY}-{len(entries(ax))}", **look)


def legend(ax: Axes, **options: Any) -> None:
    """List our lines on these axes, and whatever the user has labelled."""
    ours = entries(ax)
    handles = [*(h for h in ax.get_legend_handles_labels()[0] if h not in ours), *ours]
    # The text is set afterwards, as matplotlib can drop a label that starts with an underscore.
    box = ax.legend(handles, ["?"] * len(handles), fontsize="small", handlelength=3, **options)
    for handle, text in zip(handles, box.get_texts(), strict=True):
        label = str(handle.get_label())
        text.set(text=label, **(verbatim(label) if handle in ours else {}))


def entries(ax: Axes) -> list[Artist]:
    """The lines that `draw` has put on these axes."""
    return [line for line in ax.lines if (line.get_gid() or "").startswith(_ENTRY)]
