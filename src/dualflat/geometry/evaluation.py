"""The common path of `Geometry`'s methods: check the input, map over a batch, explain a NaN."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.execution.policy import lazy_jit
from dualflat.geometry import operations
from dualflat.geometry.faults import has_kink, raise_for_point
from dualflat.geometry.local import Defect
from dualflat.geometry.sources import Source
from dualflat.numerics.arrays import (
    Numbers,
    as_floats,
    as_inside,
    as_scalar_inside,
    map_batch,
    to_jax,
)
from dualflat.numerics.control import is_concrete
from dualflat.numerics.domains import REAL, first_index, poison
from dualflat.numerics.errors import MAX_DENSE_ENTRIES, DomainError, check_size

SourceFactory = Callable[[Array], Source]
"""A function from an example of a point to the `Source`, which gives the geometry at any point."""

_TENSOR_RANKS: dict[Callable[..., Any], int] = {
    operations.metric: 2,
    operations.ricci: 2,
    operations.cubic_tensor: 3,
    operations.christoffel: 3,
    operations.riemann: 4,
}
"""The number of indices of each large result, whose size is checked before it is formed."""


def evaluate(
    make_source: SourceFactory,
    operation: Callable[..., Any],
    points: dict[str, Numbers],
    vectors: dict[str, Numbers] | None = None,
    *,
    failure: Exception | Callable[..., Exception] | None = None,
    dtype: jnp.dtype | None = None,
    throw: bool = True,
    needs_inverse: bool = True,
    **options: Numbers,
) -> Any:
    """Return `operation(source, *points, *vectors, **options)` for each member of a batch.

    Args:
        make_source: The geometry.
        operation: A formula for one member, which fails with NaN.
        points: Points of the geometry, by the names that errors use. Each must lie in the domain.
        vectors: Further arrays that broadcast with the points, by name.
        failure: The error for a NaN at valid points, or a function of the source, the points and
            the vectors that returns it. By default the error says that the geometry is not smooth.
        dtype: The precision to work in. By default it is that of the arrays.
        throw: Whether to raise an error for a NaN. Under `jit` none can be raised.
        needs_inverse: Whether a singular metric is a reason for a NaN.
        **options: The α of connections, and `times`. The whole batch shares them.
    """
    named = points | (vectors or {})
    arrays = read_coordinates(named, dtype)
    *batch, size = arrays[0].shape
    if batch and operation in _TENSOR_RANKS:
        entries = size ** _TENSOR_RANKS[operation]
        check_size(math.prod(batch), entries, "The batch of tensors", "Pass fewer points.")
    source = make_source(arrays[0])
    options = {name: _read_option(name, value, arrays[0]) for name, value in options.items()}
    are_valid = [_is_valid(*jax.lax.stop_gradient((source, t))) for t in arrays[: len(points)]]
    result, has_failed = _run(operation, source, are_valid, arrays, options)
    if not (throw and is_concrete(has_failed) and np.asarray(has_failed).any()):
        return result

    member = [array[first_index(has_failed)] for array in arrays]
    for point in member[: len(points)]:
        raise_for_point(source, point, needs_inverse=needs_inverse)
    if failure is None or has_kink(source, member[0]):
        failure = DomainError("The geometry is not smooth enough for this: look for a kink")
    elif callable(failure):
        failure = failure(source, *member)
    inputs = ", ".join(f"{name} = {array}" for name, array in zip(named, member, strict=True))
    raise type(failure)(f"{failure}. Got {inputs}.")


def read_coordinates(given: dict[str, Numbers], dtype: jnp.dtype | None = None) -> list[Array]:
    """Return finite arrays of one shape, with the coordinates along their last axis.

    Errors put a lower-case name in backticks, as an argument, and print any other as it is.
    """
    named = {f"`{name}`" if name.islower() else name: value for name, value in given.items()}
    arrays = [
        REAL.guard(array if dtype is None else array.astype(dtype), name)
        for name, array in zip(named, as_floats(named), strict=True)
    ]
    arrays = [array if array.ndim else array[None] for array in arrays]
    if len({array.shape[-1] for array in arrays}) > 1 or not arrays[0].shape[-1]:
        shapes = ", ".join(f"{name} {a.shape}" for name, a in zip(named, arrays, strict=True))
        raise ValueError(
            f"Coordinates lie along a last axis of one length, but the shapes are {shapes}."
        )
    return list(lazy_jit(jnp.broadcast_arrays)(*arrays))


def _read_option(name: str, value: Numbers, like: Array) -> Array | None:
    """Return `times` as an array, and an α as a scalar, or as `None` if it is a plain 0."""
    if name == "times":
        return to_jax(as_inside(REAL, value, "`times`"), like.dtype)
    if isinstance(value, int | float) and value == 0:
        return None  # Levi-Civita's connection needs the metric alone.
    return to_jax(as_scalar_inside(REAL, value, f"`{name}`"), like.dtype)


def _map_points(function: Callable[..., Any], t: Array, *args: Any) -> Any:
    """Map a function over the batch axes of t, in chunks that leave room for curvature tensors."""
    chunk = min(max(MAX_DENSE_ENTRIES // t.shape[-1] ** 4, 1), 1024)
    return map_batch(function, t.shape[:-1], *args, chunk=chunk)


@lazy_jit
def _is_valid(source: Source, t: Array) -> Array:
    """Return for each point t whether it is in the domain, and has a valid metric."""
    return _map_points(lambda t: source.at(t).defect() == Defect.NONE, t, t)


@lazy_jit
def _run(
    operation: Callable[..., Any],
    source: Source,
    are_valid: list[Array],
    arrays: list[Array],
    options: dict[str, Any],
) -> tuple[Any, Array]:
    """Return the results for a batch, with NaN at invalid points, and which members have a NaN."""

    def run_member(are_valid: list[Array], *arrays: Array) -> tuple[Any, Array]:
        result = operation(source, *arrays, **options)
        result = jax.tree.map(partial(poison, valid=jnp.array(are_valid).all()), result)
        return result, jnp.array([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(result)]).any()

    return _map_points(run_member, arrays[0], are_valid, *arrays)
