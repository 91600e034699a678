"""The checks of the plots' arguments, which return plain NumPy arrays and strings.

Each function takes the argument's name, to use in its error messages.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dualflat.geometry.geometry import Geometry
from dualflat.numerics.arrays import Numbers, as_array
from dualflat.numerics.domains import REAL, Domain

Names = Iterable[object] | None


def read_numbers(value: Numbers, name: str, domain: Domain = REAL) -> np.ndarray:
    """Return a nonempty float array whose entries all lie in the domain."""
    array = np.asarray(as_array(value, name), float)
    if not array.size:
        raise ValueError(f"{name} is empty.")
    return domain.guard(array, name)


def read_number(value: Numbers, name: str, domain: Domain = REAL) -> float:
    """Return a single float that lies in the domain."""
    array = read_numbers(value, name, domain)
    if array.size != 1:
        raise ValueError(f"{name} must be one number, got shape {array.shape}.")
    return array.item()


def read_points(value: Numbers, name: str) -> np.ndarray:
    """Return points of a plane as the rows of an array, flattening any batch axes."""
    points = read_numbers(value, name)
    if points.shape[-1:] != (2,):
        raise ValueError(
            f"{name} must have two coordinates along the last axis, got shape {points.shape}."
        )
    return points.reshape(-1, 2)


def read_point(value: Numbers, name: str) -> np.ndarray:
    """Return one point or vector of a plane, with the shape (2,)."""
    if len(points := read_points(value, name)) != 1:
        raise ValueError(f"{name} must be one pair of coordinates, got {len(points)} pairs.")
    return points[0]


def check_geometry(geometry: object) -> None:
    """Raise `TypeError` unless the argument is a `Geometry`."""
    if not isinstance(geometry, Geometry):
        raise TypeError(f"`geometry` must be a Geometry, got {type(geometry).__name__}.")


def read_window(window: Numbers) -> np.ndarray:
    """Return the limits [(left, right), (bottom, top)] as an array."""
    ends = read_numbers(window, "`window`")
    if ends.shape != (2, 2) or not (ends[:, 0] < ends[:, 1]).all():
        raise ValueError(f"`window` must be [(left, right), (bottom, top)], rising. Got {window}.")
    return ends


def read_names(
    names: Names, count: int, table: object = None, name: str = "`names`"
) -> tuple[str, ...] | None:
    """Return `count` names: those given, or the columns of a data frame `table`, or `None`."""
    names = getattr(table, "columns", None) if names is None else names
    if names is None:
        return None
    is_list = isinstance(names, Iterable) and not isinstance(names, str)
    texts = tuple(map(str, names)) if is_list else ()
    if len(texts) != count:
        raise ValueError(f"{name} must list {count} names, got {names!r}.")
    return texts


def read_named(items: Any, name: str) -> dict[Any, Any]:
    """Return a nonempty dict, from a mapping or from the columns of a data frame."""
    if not (isinstance(items, Mapping) or hasattr(items, "columns")):
        raise TypeError(f"{name} must be a dict with a name for each, got {type(items).__name__}.")
    if not (named := dict(items)):
        raise ValueError(f"{name} is empty.")
    return named
