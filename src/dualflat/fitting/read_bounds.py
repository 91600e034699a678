"""Reading the options `bounds` and `fixed` into one value for each flat parameter."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from dualflat.data.parameters import Parameters, parameter_names
from dualflat.fitting.bounds import Limits
from dualflat.numerics.arrays import as_array, is_list_of_numbers, on_host
from dualflat.numerics.control import is_concrete
from dualflat.numerics.errors import DomainError
from dualflat.numerics.frames import axis_labels
from dualflat.numerics.linalg import namespace

_FORM = "`bounds` is one pair (lower, upper), each a number or like `params`."


def read_limits(bounds: object, fixed: object, parameters: Parameters) -> Limits | None:
    """Return the limits of the flat parameters, or `None` if neither option is given.

    A start outside its bounds raises `DomainError`. If the values are traced, the bound becomes NaN
    instead, so that the fit ends with `BAD_START`.
    """
    if bounds is None and fixed is None:
        return None
    is_pairs = isinstance(bounds, list) and all(isinstance(pair, tuple) for pair in bounds)
    if bounds is not None and (
        is_pairs or not isinstance(bounds, tuple | list) or len(bounds) != 2
    ):
        raise TypeError(_FORM)
    start = on_host(parameters.start)
    lower, upper = (None, None) if bounds is None else bounds
    lower = _flat(lower, -np.inf, parameters, "The lower bounds").astype(start.dtype)
    upper = _flat(upper, np.inf, parameters, "The upper bounds").astype(start.dtype)
    limits = Limits(lower, upper, _flat(fixed, False, parameters, "`fixed`"))
    if limits.is_fixed.dtype != bool:
        raise TypeError("`fixed` takes True or False for each parameter. Its value is its start.")
    if is_concrete((lower, upper)) and (lower >= upper).any():
        raise ValueError(f"Each lower bound must be below its upper. {_FORM} See also `fixed`.")
    is_inside = (lower <= start) & (start <= upper)
    if not is_concrete(is_inside):
        return replace(limits, lower=jnp.where(is_inside, lower, jnp.nan))
    for i in np.flatnonzero(~np.asarray(is_inside))[:1]:
        name = parameter_names(parameters.unravel(start), parameters.labels)[i]
        raise DomainError(
            f"{name} starts at {start[i]}, outside its bounds [{lower[i]}, {upper[i]}]."
        )
    return limits


def _flat(given: PyTree, default: float, parameters: Parameters, name: str) -> Any:
    """Return a value for each flat parameter, from a pytree like `params` or a prefix of it.

    A dict may leave keys out, and `None` stands for the default. Errors call the option by `name`.
    """

    def broadcast(given: Any, like: PyTree) -> list[Any]:
        """Return a flat array for each leaf of the subtree `like`, from its part of the option."""
        if given is None or not (jax.tree.leaves(like)):
            return [np.full(leaf.size, default) for leaf in jax.tree.leaves(like)]
        if isinstance(like, dict) and isinstance(given, dict):
            if unknown := given.keys() - like.keys():
                raise ValueError(f"{name}: `params` has no key {unknown.pop()!r}.")
            return [a for key in sorted(like) for a in broadcast(given.get(key), like[key])]
        if hasattr(like, "shape"):
            if isinstance(given, dict):
                given = _by_label(given, parameters, like, name)
            values = as_array(_with_default(given, default), name)
            if values.size == 1 < like.size and values.ndim:
                raise ValueError(f"{name}: one entry was given for {like.size}.")
            try:
                return [namespace(values).broadcast_to(values, like.shape).ravel()]
            except ValueError:
                raise ValueError(
                    f"{name}: the shape {values.shape} does not fit {like.shape}."
                ) from None
        children, structure = jax.tree.flatten(like, lambda node: node is not like)
        if np.isscalar(given) or getattr(given, "shape", None) == ():
            parts = [given] * len(children)
        else:
            parts = jax.tree.leaves(given, lambda node: node is not given)
        if len(parts) != len(children):
            raise ValueError(f"{name} must have the structure of `params`, {structure}.")
        return [
            a for part, child in zip(parts, children, strict=True) for a in broadcast(part, child)
        ]

    labelled: Any = (axis_labels(a)[0] for a in jax.tree.leaves(given, is_list_of_numbers))
    for labels in filter(lambda axis: axis is not None, labelled):
        if tuple(map(str, labels)) not in parameters.labels:
            raise ValueError(
                f"{name}: the labels {list(labels)} are not the parameters', in order."
            )
    parts = broadcast(given, parameters.unravel(on_host(parameters.start)))
    return namespace(*parts).concatenate(parts)


def _by_label(given: dict[Any, Any], parameters: Parameters, like: Any, name: str) -> list[Any]:
    """Order a dict's values by the labels that a vector has from pandas or from a frame."""
    keys = {str(key): value for key, value in given.items()}
    matches = {labels for labels in parameters.labels if labels and like.shape == (len(labels),)}
    matches = {labels for labels in matches if keys.keys() <= set(labels)}
    if len(matches) != 1:
        raise ValueError(f"{name}: {list(keys)} are not the labels of one vector of parameters.")
    return [keys.get(label) for label in matches.pop()]


def _with_default(given: object, default: float) -> object:
    """Replace `None` by the default, in nested lists too."""
    if isinstance(given, list | tuple):
        return [_with_default(item, default) for item in given]
    return default if given is None else given
