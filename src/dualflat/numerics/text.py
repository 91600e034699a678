"""How results, distributions and tables are printed, in a terminal and in a notebook."""

import dataclasses
import html
import inspect
import textwrap
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

Table = list[list[str]]
"""A table is a list of rows of cells. The first row and the first column are headings."""

PROGRESS_DELAY = 3  # Seconds before a run counts as long, and shows a bar.
_WIDTH = 88
_MAX_ENTRIES = 24
"""An array or a list with more entries is abbreviated."""
_MAX_FETCHED = 10**6
"""An array with more entries shows only its shape, so that printing never copies it."""


class Text(str):
    """A string that a prompt shows without quotes, and a notebook with its tables as tables."""

    _parts: tuple[str | Table, ...] = ()

    @classmethod
    def of(cls, *parts: str | Table) -> "Text":
        """Join paragraphs and tables, one below another. Empty ones are left out."""
        parts = tuple(filter(None, parts))
        text = cls("\n\n".join(p if isinstance(p, str) else _aligned(p) for p in parts))
        text._parts = parts
        return text

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        body = "".join(map(_as_html, self._parts or (self,)))
        # Without these classes, a notebook reads what lies between two `$` as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


class Printable(eqx.Module):
    """A module that prints as a call of its constructor, with values where Equinox gives shapes."""

    def __repr__(self) -> str:
        return call(type(self).__name__, self._arguments())

    def _arguments(self) -> dict[str, object]:
        """Return the fields that are set, in the order of the constructor's parameters."""
        names = [field.name for field in dataclasses.fields(self) if field.repr]
        # A constructor that has failed, as seen from a debugger, has not set them all.
        values = {name.lstrip("_"): getattr(self, name, None) for name in names}
        order = dict.fromkeys(inspect.signature(type(self).__init__).parameters)
        return {name: value for name, value in (order | values).items() if value is not None}


def call(name: str, arguments: dict[str, object]) -> str:
    """Format a call with keyword arguments, as in `Normal(loc=0.0, scale=1.0)`."""
    return _enclose(f"{name}(", [f"{key}={show(a)}" for key, a in arguments.items()], ")")


def show(value: Any) -> str:
    """Format any value briefly. Numbers have as many digits as NumPy's print option `precision`."""
    if isinstance(value, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct):
        return _show_array(value)
    if isinstance(value, dict):
        return _enclose("{", [f"{key!r}: {show(a)}" for key, a in value.items()], "}")
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return call(type(value).__name__, value._asdict())
    if isinstance(value, tuple):
        return _enclose("(", [show(a) + "," * (len(value) == 1) for a in value], ")")
    if isinstance(value, list):
        return _enclose("[", list(map(show, value)), "]")
    if inspect.isroutine(value) or inspect.isclass(value):
        return name_of(value)
    return str(value) if isinstance(value, np.dtype) else repr(value)


def name_of(function: object) -> str:
    """Return a function's name, or the name of its type if it has none."""
    return getattr(function, "__name__", type(function).__name__)


def _show_array(array: Any) -> str:
    """Format an array's entries, or only its shape and dtype if it is huge or cannot be read."""
    kind = f"{array.dtype}{list(array.shape)}"
    if isinstance(array, jax.core.Tracer):
        return f"<traced {kind}>"
    if isinstance(array, jax.ShapeDtypeStruct) or array.size > _MAX_FETCHED:
        return f"<{kind}>"
    try:
        values = np.asarray(array)
    except (RuntimeError, TypeError):  # It is deleted, lies on another host, or is a random key.
        return f"<{kind}>"
    if values.size > _MAX_ENTRIES:
        first, second, last = map(_entries, values.flat[[0, 1, -1]])
        return f"<{kind}: {first}, {second}, ..., {last}>"
    return _entries(values) if values.size else f"<{kind}>"


def _entries(values: Any) -> str:
    """Format a number, or a NumPy array as nested lists."""
    if np.ndim(values):
        return _enclose("[", list(map(_entries, values)), "]", fill=values.ndim == 1)
    if not jnp.issubdtype(np.asarray(values).dtype, jnp.floating):
        return str(values)
    digits = max(np.get_printoptions()["precision"] - 1, 0)
    return repr(float(np.format_float_scientific(values[()], digits)))


def _enclose(opening: str, items: list[str], closing: str, fill: bool = False) -> str:
    """Put items between brackets. If too long, each gets a line, or with `fill` they wrap."""
    if len(items) > _MAX_ENTRIES:
        items = [*items[:3], f"... and {len(items) - 3:,} more"]
    line = ", ".join(items)
    if "\n" not in line and len(opening + line + closing) <= _WIDTH:
        return opening + line + closing
    body = textwrap.fill(line, _WIDTH - 8, break_on_hyphens=False) if fill else ",\n".join(items)
    return f"{opening}\n{textwrap.indent(body, '  ')}\n{closing}"


def _aligned(table: Table) -> str:
    """Format a table as plain text, with the first column flush left and the others flush right."""
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join(
        "   ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in table
    )


def _as_html(part: str | Table) -> str:
    """Format a paragraph or a table as HTML."""
    if isinstance(part, str):
        return f'<pre style="white-space: pre-wrap">{html.escape(part)}</pre>'
    headings, *rows = ([html.escape(cell) for cell in row] for row in part)
    head = "".join(f"<th>{cell}</th>" for cell in headings)
    body = "".join(
        f'<tr><th style="text-align: left">{name}</th><td>{"</td><td>".join(cells)}</td></tr>'
        for name, *cells in rows
    )
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
