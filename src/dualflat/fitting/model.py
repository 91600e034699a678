"""Tracing a user's model and prior, and checking what they return."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.distributions import Categorical, Distribution
from dualflat.fitting.data import Data, to_device
from dualflat.fitting.parameters import Parameters
from dualflat.numerics.errors import DomainError, PrecisionError
from dualflat.numerics.tracing import Staged, is_concrete


def stage_model(
    model: Callable[[Array, PyTree], Distribution], start: Array, data: Data
) -> tuple[Staged, PyTree, Array]:
    """The model as a function of flat parameters, and `x` and `y` in the form that it takes.

    Integers and booleans become floats, so that they cannot overflow or lower the precision. Those
    that the model needs as they are, for an index or a mask, are found by trying.
    """
    leaves, structure = jax.tree.flatten(data.x)
    shape = data.y.shape[1:]

    def for_response(point: Array, x: PyTree) -> Distribution:
        nonlocal shape
        p = model(point, x)
        if not isinstance(p, Distribution):
            kind = "an array" if isinstance(p, jax.Array) else f"a {type(p).__name__}"
            raise TypeError(
                f"The model must return a dualflat distribution, but returned {kind}. Wrap its "
                "prediction, as in `dualflat.Normal(prediction, scale)`, or use `least_squares`."
            )
        p, shape = _match_response(p, data.y.shape[1:])
        return jax.tree.map(lambda leaf: with_precision(leaf, start.dtype, "The model"), p)

    def trace(dtypes: list[Any]) -> Staged:
        row = [jax.ShapeDtypeStruct(a.shape[1:], t) for a, t in zip(leaves, dtypes, strict=True)]
        return Staged(for_response, start, jax.tree.unflatten(structure, row))

    dtypes = [start.dtype] * len(leaves)
    discrete = [i for i, a in enumerate(leaves) if not jnp.issubdtype(a.dtype, jnp.floating)]
    staged = _attempt(trace, dtypes)
    if staged is None:
        for i in discrete:
            dtypes[i] = jnp.result_type(bool if leaves[i].dtype == bool else int)
        try:
            staged = trace(dtypes)
        except TypeError as error:
            if any(data.tables):
                error.add_note(
                    "A frame's row is one vector. To index with a column, pass `dict(frame)`."
                )
            raise
        for i in discrete:
            trial = [*dtypes[:i], start.dtype, *dtypes[i + 1 :]]
            if (better := _attempt(trace, trial)) is not None:
                staged, dtypes = better, trial
    for i in discrete:
        if (
            staged.has_lookups
            and dtypes[i] != start.dtype
            and is_concrete((leaves[i], data.weights))
        ):
            _check_negative(np.asarray(leaves[i]), data)
    x = jax.tree.unflatten(structure, list(map(to_device, leaves, dtypes)))
    y = to_device(data.y.reshape(-1, *shape), start.dtype)
    return staged, x, _check_indices(staged, start, x, y, data) if staged.has_lookups else y


def _check_negative(indices: np.ndarray, data: Data) -> None:
    negative = (indices < 0).reshape(len(indices), -1).any(axis=1)
    for row in np.flatnonzero(negative & data.used_rows())[:1]:
        raise DomainError(
            f"`x` holds the negative index {indices[row]} in {data.name_row(row)}, which would "
            "count from the end. pandas codes a missing category as -1."
        )


def _check_indices(model: Staged, start: Array, x: PyTree, y: Array, data: Data) -> Array:
    """Refuse a row for which JAX would clip an index. Under `jit`, make its response NaN."""
    clipped = _clipped_rows(model, start, x, y)
    if not is_concrete((clipped, data.weights)):
        return jax.vmap(jnp.where, (0, None, 0))(clipped, jnp.nan, y)
    for row in np.flatnonzero(np.asarray(clipped) & data.used_rows())[:1]:
        raise DomainError(f"The model uses an index that is out of range, in {data.name_row(row)}.")
    return y


@jax.jit
def _clipped_rows(model: Staged, start: Array, x: PyTree, y: Array) -> Array:
    return jax.vmap(lambda row, _: model.indexes_out_of_range(start, row))(x, y)


def _attempt(trace: Callable[[list[Any]], Staged], dtypes: list[Any]) -> Staged | None:
    try:
        return trace(dtypes)
    except (TypeError, IndexError, ValueError):
        return None


def _match_response(
    p: Distribution, shape: tuple[int, ...]
) -> tuple[Distribution, tuple[int, ...]]:
    """A distribution with one member for each entry of a response, and the shape of both."""
    own = p.batch_shape + p.event_shape
    if isinstance(p, Categorical) and shape == p.logits.shape != (1,):
        raise ValueError(
            f"A row of `y` has shape {shape}, like a one-hot code, but an observation of a "
            "Categorical is an index. Pass `y.argmax(-1)`, or use `Multinomial`."
        )
    try:
        common = jnp.broadcast_shapes(own, shape)
    except ValueError:
        common = None
    events = len(p.event_shape)
    # Broadcasting may repeat a distribution, but never an observation.
    if (
        common is None
        or math.prod(common) != math.prod(shape)
        or common[len(common) - events :] != p.event_shape
    ):
        raise ValueError(
            f"For one example, the model returned a {type(p).__name__} over shape {own}, but a row "
            f"of `y` has shape {shape}. The model sees one row of `x`, not the whole table."
        )
    return p.broadcast_to(common[: len(common) - events]), common


def stage_scalar(function: Callable[[PyTree], Array], parameters: Parameters, name: str) -> Staged:
    """A prior or a loss, as a function of flat parameters."""

    def flat(point: Array) -> Array:
        value = function(parameters.unflatten(point))
        if not eqx.is_array_like(value) or jnp.shape(value) != () or jnp.iscomplexobj(value):
            got = (
                f"{value.dtype} of shape {value.shape}"
                if eqx.is_array(value)
                else f"a {type(value).__name__}"
            )
            raise ValueError(f"{name} must return a scalar, got {got}. Sum its terms.")
        return with_precision(jnp.asarray(value), point.dtype, name)

    return stage_checked(flat, parameters.start, name)


def stage_checked(function: Callable[[Array], Array], start: Array, name: str) -> Staged:
    """A function of the parameters alone, which is NaN or refused if JAX would clip an index."""
    staged = Staged(function, start)
    if not staged.has_lookups:
        return staged
    clipped = _clipped(staged, start)
    if not is_concrete(clipped):
        return Staged(lambda point: jnp.where(clipped, jnp.nan, staged(point)), start)
    if clipped:
        raise DomainError(f"{name} uses an index that is out of range.")
    return staged


_clipped = jax.jit(Staged.indexes_out_of_range)


def with_precision(value: Array, dtype: jnp.dtype, source: str) -> Array:
    """Cast a user's output to the solver's dtype, unless it has already lost those digits."""
    is_float = jnp.issubdtype(value.dtype, jnp.floating)
    if is_float and value.dtype.itemsize < dtype.itemsize and not is_concrete(value):
        raise PrecisionError(
            f"{source} computes in {value.dtype}, but the fit is in {dtype}. Remove the cast, or "
            "pass `dtype=jnp.float32` to accept fewer digits."
        )
    return value.astype(dtype)
