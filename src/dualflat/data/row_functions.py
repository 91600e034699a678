"""Tracing a user's function of the parameters and one row, and checking it against the data.

`stage_rows` chooses the dtypes in which the function gets its row. `check_indices` and
`nan_weights_for_bad_indices` then make sure that no row makes it index out of range, which JAX
would allow.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr
from jaxtyping import PyTree

from dualflat.data.reader import Data, Example
from dualflat.execution.policy import lazy_jit
from dualflat.numerics.control import is_concrete, is_tracing
from dualflat.numerics.sharding import WHOLE, is_readable, on_each_device
from dualflat.staging.indices import has_lookups, index_error, out_of_range
from dualflat.staging.normalisation import check_normalisation, without_batch_axis
from dualflat.staging.tracing import Staged
from dualflat.staging.widening import means_the_same

Dtypes = tuple[np.dtype, ...]


def stage_rows(
    function: Callable[[PyTree, PyTree], PyTree],
    point: PyTree,
    data: Data,
    dtype: jnp.dtype,
    *,
    keep_floats: bool = False,
    precise: bool = True,
    allow_batch_norm: bool = False,
) -> tuple[Staged, PyTree]:
    """Trace `function(point, row)`, and return it with the shapes and dtypes of that row of `x`.

    Integers and booleans become `dtype`, so that they cannot overflow or lower the precision. Those
    that the function needs as they are, for an index, a mask or their bits, are found by trial.

    Args:
        function: The user's function.
        point: The parameters, or their shapes.
        data: The data, whose `x` gives the row.
        dtype: The float dtype to work in.
        keep_floats: Whether float inputs keep their dtype, instead of becoming `dtype` too.
        precise: Whether the function's matrix products ask for full precision.
        allow_batch_norm: Whether to accept batch normalisation, which is otherwise a `ValueError`.
    """
    leaves, structure = jax.tree.flatten(data.x)
    canonical = partial(jax.dtypes.canonicalize_dtype, allow_extended_dtype=True)
    candidates = [[*map(canonical, _candidate_dtypes(a.dtype, dtype, keep_floats))] for a in leaves]

    @cache
    def trace(dtypes: Dtypes) -> tuple[Staged, PyTree]:
        shapes = [jax.ShapeDtypeStruct(a.shape[1:], d) for a, d in zip(leaves, dtypes, strict=True)]
        row = jax.tree.unflatten(structure, shapes)
        with without_batch_axis():
            return Staged(function, point, row, precise=precise), row

    @cache
    def attempt(dtypes: Dtypes) -> Jaxpr | None:
        """Return the jaxpr for these dtypes, or `None` if the function fails with them."""
        # The final trace raises any error that is not about dtypes. `one_hot` only warns of floats.
        with suppress(Exception), warnings.catch_warnings():
            warnings.filterwarnings("error", ".*integer", DeprecationWarning)
            return trace(dtypes)[0].program.jaxpr
        return None

    try:
        traced = trace(_widest(candidates, attempt))
    except TypeError as error:
        if any(data.tables):
            error.add_note(
                "A frame's row is one vector. To index with a column, pass `dict(frame)`."
            )
        raise
    if not allow_batch_norm:
        check_normalisation(traced[0].program.jaxpr, function, point, traced[1])
    return traced


def _candidate_dtypes(given: np.dtype, dtype: jnp.dtype, keep_floats: bool) -> Dtypes:
    """Return the dtypes in which an array may be passed: as given, as an index, and as numbers."""
    if jnp.issubdtype(given, bool) or given == np.uint32:  # A mask, or a raw random key.
        return given, given, dtype
    if jnp.issubdtype(given, jnp.integer):
        return given, np.dtype(int), dtype
    return (dtype if jnp.issubdtype(given, jnp.floating) and not keep_floats else given,) * 3


def _widest(candidates: list[list[np.dtype]], attempt: Callable[[Dtypes], Jaxpr | None]) -> Dtypes:
    """Return, for each array, the last of its candidate dtypes that keeps the function's meaning.

    All arrays are first widened at once, which usually works. Otherwise they are tried one by one.
    """
    given, indices, numbers = (tuple(dtypes[k] for dtypes in candidates) for k in range(3))

    def can_widen(narrow: Dtypes, wide: Dtypes) -> bool:
        if (after := attempt(wide)) is None:
            return False
        # Booleans count as 0 and 1, although JAX's own sum of two is their `or`.
        are_booleans = all(a in (b, bool) for a, b in zip(narrow, wide, strict=True))
        return are_booleans or (before := attempt(narrow)) is None or means_the_same(before, after)

    if given == numbers or can_widen(given, numbers):
        return numbers
    chosen = indices if attempt(given) is None else given
    for i, dtypes in enumerate(candidates):
        trials = ((*chosen[:i], dtype, *chosen[i + 1 :]) for dtype in dtypes[:0:-1])
        chosen = next((trial for trial in trials if can_widen(chosen, trial)), chosen)
    return chosen


def check_indices(function: Staged, point: PyTree, example: Example, data: Data) -> None:
    """Refuse a row for which JAX would clip an index, drop a write, or count from the end."""
    if not (has_lookups(function) and is_concrete((function, point, data.arrays))):
        return
    used = data.used_rows()
    if is_concrete(is_bad := rows_out_of_range(function, point, data.inputs(example[0]), used)):
        for row in np.flatnonzero(np.asarray(is_bad) & used)[:1]:
            raise index_error(function, "The model", data.name_row(row))


def nan_weights_for_bad_indices(function: Staged, point: PyTree, table: Any) -> Any:
    """Give each row of a `Table` that indexes out of range the weight NaN, which fails a fit.

    This serves traced and sharded tables, whose rows `check_indices` cannot read.
    """
    if table.is_streamed or not has_lookups(function):
        return table
    if is_readable((function, point, table)) and not is_tracing():
        return table
    weights = jnp.ones(len(table), table.dtype) if table.weights is None else table.weights
    find: Callable[..., Array] = rows_out_of_range
    if (split := table.split) is not None:
        weights = split.place(weights)
        find = on_each_device(find, split.mesh, (WHOLE, WHOLE, split.rows, split.rows), split.rows)
    is_bad = find(function, point, table.x, weights) & (weights != 0)
    return replace(table, weights=jnp.where(is_bad, jnp.nan, weights))


@lazy_jit
def rows_out_of_range(function: Staged, point: PyTree, x: PyTree, like: PyTree = None) -> Array:
    """Return whether each row indexes out of range. `like` gives their number if `x` is empty."""
    return jax.vmap(lambda row, _: jnp.asarray(out_of_range(function, point, row)))(x, like)
