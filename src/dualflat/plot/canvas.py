"""The matplotlib helpers that all plots share: axes, line styles, labels and legends.

Text from users is shown as written, so that a `$` in a column's name starts no formula.
"""

from collections.abc import Iterable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patheffects import withStroke

Panels = tuple[Axes, Axes]

# Okabe and Ito's colours suit colour-blind readers. The three lists have coprime lengths, so that a
# whole style is repeated only after many lines.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#000000", "#E69F00", "#56B4E9"]
_DASHES = ["-", "--", "-.", ":", (0, (5, 1.5, 1, 1.5, 1, 1.5))]
_MARKERS = "os^Dvx"
_ENTRY = "dualflat-entry"
"""The prefix of the matplotlib id that marks a line as drawn by `draw`."""
_MAX_ELONGATION = 8
"""If a shape is this many times longer than wide, its coordinates are taken to differ in units."""


def one_panel(ax: Axes | None) -> Axes:
    """Return the given axes, or those of a new figure."""
    if ax is None:
        return plt.subplots(figsize=(5.6, 4), layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"`ax` must be one matplotlib Axes, got {type(ax).__name__}.")
    return ax


def two_panels(axes: Iterable[Axes] | None) -> Panels:
    """Return the given pair of axes, or two side by side in a new figure."""
    if axes is None:
        axes = plt.subplots(1, 2, figsize=(9, 3.9), layout="constrained")[1]
    panels = list(axes) if isinstance(axes, Iterable) else [axes]
    if len(panels) != 2 or not all(isinstance(ax, Axes) for ax in panels):
        raise TypeError(f"`axes` must be two matplotlib Axes, got {axes!r}.")
    return panels[0], panels[1]


def style(index: int, *, marked: bool = False) -> dict[str, Any]:
    """Return the properties of the line style with this index, with markers if `marked`."""
    line = {"color": _COLOURS[index % len(_COLOURS)], "linestyle": _DASHES[index % len(_DASHES)]}
    marker = {"marker": _MARKERS[index % len(_MARKERS)], "markersize": 4} if marked else {}
    return {**line, **marker, "linewidth": 1.8}


def next_style(ax: Axes, *, marked: bool = False) -> dict[str, Any]:
    """Return the first style that earlier lines on these axes have not used."""
    return style(len(entries(ax)), marked=marked)


def verbatim(text: str) -> dict[str, Any]:
    """Return the text properties under which matplotlib does not read `text` as a formula.

    They would also apply to any text that the user sets later, so they are no more than needed.
    """
    return {"usetex": False} | ({"parse_math": False} if "$" in text else {})


def name_axes(ax: Axes, names: tuple[str, ...] | None) -> None:
    """Label the axes. Without names, keep the labels that they have, or else use t[0] and t[1]."""
    for i, axis in enumerate([ax.xaxis, ax.yaxis]):
        if names or not axis.get_label_text():
            text = names[i] if names else f"t[{i}]"
            axis.set_label_text(text, **verbatim(text))


def keep_shapes(ax: Axes, sizes: np.ndarray) -> bool:
    """Give both axes one scale, so that a circle looks round, and return whether that was done.

    `sizes` are the width and the height of a typical shape. If they are unlike, one scale would
    flatten it to a line, and each axis keeps its own.
    """
    if is_alike := bool(sizes.max() <= _MAX_ELONGATION * sizes.min()):
        ax.set_aspect("equal")
    return is_alike


def set_title(ax: Axes, text: str) -> None:
    """Set the title of the axes, exactly as written."""
    ax.set_title(text, fontsize="medium", **verbatim(text))


def write(ax: Axes, text: str, point: Any, offset: Any, **options: Any) -> None:
    """Write text `offset` typographic points from a point, with a halo that keeps it legible."""
    options = {"ha": "center", "va": "center", **verbatim(text), **options}
    halo = [withStroke(linewidth=3, foreground="white")]
    ax.annotate(
        text, point, tuple(offset), textcoords="offset points", path_effects=halo, **options
    )


def dots(ax: Axes, points: Any, size: float = 5, color: str = "black") -> None:
    """Mark each row of `points` with a dot, on top of the lines."""
    ax.plot(*np.transpose(points), "o", color=color, markersize=size, zorder=4)


def draw(ax: Axes, points: Any, label: object, **properties: Any) -> None:
    """Draw a line through the rows of `points`, and mark it as an entry for `legend`."""
    ax.plot(
        *np.transpose(points), label=str(label), gid=f"{_ENTRY}-{len(entries(ax))}", **properties
    )


def legend(ax: Axes, **options: Any) -> None:
    """Show a legend of the lines that `draw` has added, and of whatever the user has labelled."""
    our_lines = entries(ax)
    handles = [*(h for h in ax.get_legend_handles_labels()[0] if h not in our_lines), *our_lines]
    # The text is set afterwards, as matplotlib can drop a label that starts with an underscore.
    box = ax.legend(handles, ["?"] * len(handles), fontsize="small", handlelength=3, **options)
    for handle, text in zip(handles, box.get_texts(), strict=True):
        label = str(handle.get_label())
        text.set(text=label, **(verbatim(label) if handle in our_lines else {}))


def entries(ax: Axes) -> list[Artist]:
    """Return the lines that `draw` has put on these axes."""
    return [line for line in ax.lines if (line.get_gid() or "").startswith(_ENTRY)]
