"""Reading and checking weights, which say how many times each row or point counts."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from dualflat.numerics.arrays import Numbers, as_floats, to_jax
from dualflat.numerics.control import is_concrete
from dualflat.numerics.errors import DomainError
from dualflat.numerics.sharding import is_readable


def read_weights(weights: Numbers | None, count: int, like: Array | DTypeLike) -> Array:
    """Return `count` weights as floats of the dtype of `like`. They are 1 by default.

    A negative or non-finite weight raises `DomainError`, or becomes NaN if it is traced or sharded.
    """
    (array,) = as_floats({"`weights`": np.ones(count, bool) if weights is None else weights}, like)
    check_shape(array, count)
    if not is_readable(array):
        return jnp.where((array >= 0) & (array < np.inf), array, jnp.nan)
    check_weights(np.asarray(array))
    return array


def read_shares(weights: Numbers | None, count: int, like: Array | DTypeLike) -> Array:
    """Return the weights of `read_weights`, scaled to sum to 1."""
    if count == 0:
        raise ValueError("There is nothing to average: the batch is empty.")
    array = read_weights(weights, count, like)
    check_some_weight(total := array.sum())
    return to_jax(array / total)


def check_shape(weights: Array, count: int) -> None:
    """Raise `ValueError` unless the weights are a vector of length `count`."""
    if weights.shape != (count,):
        raise ValueError(f"`weights` must have shape ({count},), got {weights.shape}.")


def check_weights(weights: np.ndarray, name_row: Callable[[int], str] = "row {}".format) -> None:
    """Raise `DomainError` for the first weight that is negative, infinite or NaN."""
    for row in np.flatnonzero(~((weights >= 0) & (weights < np.inf)))[:1]:
        raise DomainError(
            f"`weights` must be nonnegative and finite, got {weights[row]} in {name_row(row)}."
        )


def check_some_weight(total: ArrayLike) -> None:
    """Raise `DomainError` if the total weight is concrete and zero."""
    if is_concrete(total) and not total:
        raise DomainError("The sum of `weights` must be positive, but they are all zero.")
