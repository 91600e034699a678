"""The conversion of optimizers' results, or arrays of iterates, into paths in a plane."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from dualflat.plot.inputs import read_named, read_points

Paths = dict[Hashable, np.ndarray]


class Iterates(NamedTuple):
    """Named paths in a plane, each an array with a row for each iterate."""

    paths: Paths
    unravel: Callable[[Array], PyTree]
    """The map from a point of the plane to the parameters that the user's functions take."""
    names: Any
    """The names of the two coordinates, if the paths have any."""


def read_iterates(given: Any) -> Iterates:
    """Read one result, or a dict of results and arrays. The results' parameters must be alike."""
    named = {"iterates": given} if _is_result(given) else read_named(given, "`paths`")
    paths = {name: _read_path(path, f"The path {name!r}") for name, path in named.items()}
    results = [path.params for path in named.values() if _is_result(path)]
    if not results:
        return Iterates(paths, lambda t: t, getattr(next(iter(named.values())), "columns", None))
    if len({(jax.tree.structure(p), *map(np.shape, jax.tree.leaves(p))) for p in results}) > 1:
        raise ValueError("The results in `paths` must have parameters of the same structure.")
    return Iterates(paths, ravel_pytree(results[0])[1], _coordinate_names(results[0]))


def _is_result(path: object) -> bool:
    """Return whether this looks like a result of `fit` or `minimize`."""
    return hasattr(path, "history") and hasattr(path, "params")


def _read_path(path: Any, name: str) -> np.ndarray:
    """Return the iterates of a result, or the rows of an array, with the shape (steps, 2)."""
    if not _is_result(path):
        points = read_points(path, name)
        if np.ndim(path) > 2:
            raise ValueError(f"{name} is a batch, {np.shape(path)}. Name each member.")
        return points
    if getattr(path, "iterates", None) is None:
        raise TypeError(
            f"{name} is a result without iterates. Pass `iterates=True` to `fit` or `minimize`, "
            "or draw its losses with `convergence`."
        )
    rows = np.hstack([np.reshape(a, (len(a), -1)) for a in jax.tree.leaves(path.iterates)])
    return read_points(rows, name)


def _coordinate_names(params: PyTree) -> list[str] | None:
    """Return names such as "a" and "w[0]" for the parameters, or `None` if some have no name."""
    names = []
    for keys, leaf in jax.tree.leaves_with_path(params):
        key = jax.tree_util.keystr(keys, simple=True, separator=".")
        if not key[:1].isalpha():
            return None
        names += [f"{key}[{i}]" for i in range(np.size(leaf))] if np.ndim(leaf) else [key]
    return names
