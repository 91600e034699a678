"""Has this very model been analysed before? A cache for the jaxprs derived from a model.

`slots.py` and `predictors.py` derive new jaxprs from a user's model, which can take longer than a
small fit. A bootstrap or a profile fits the same model many times, so their results are cached. The
key is the model's value: its jaxpr, and the entries of the arrays that it closes over.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache, wraps
from typing import Any, TypeVar

import jax
import numpy as np

from dualflat.staging.fingerprint import content_key

T = TypeVar("T")

_MODELS = 4
"""Each function keeps this many results. Each holds the arrays that its model closes over."""


@dataclass(frozen=True)
class _Arguments:
    """The arguments of a call, which are hashed and compared only by their `contents`."""

    values: tuple[Any, ...] = field(compare=False)
    contents: Hashable


def cached_by_value(function: Callable[..., T]) -> Callable[..., T]:
    """Add an `lru_cache` to a function of concrete pytrees, such as a traced model and shapes.

    Arrays are compared by their entries, so a model whose constants have changed is a new one.
    """
    cached = lru_cache(_MODELS)(lambda arguments: function(*arguments.values))

    @wraps(function)
    def call(*values: Any) -> T:
        leaves, layout = jax.tree.flatten(values)
        return cached(_Arguments(values, (layout, *map(_contents, leaves))))

    return call


def _contents(leaf: Any) -> Hashable:
    is_array = isinstance(leaf, jax.Array | np.ndarray)
    return (jax.typeof(leaf), content_key(leaf)) if is_array else leaf
