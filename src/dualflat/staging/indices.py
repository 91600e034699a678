"""Does a user's function use an index out of range? If so, refuse it.

NumPy raises `IndexError` for `effects[7]` if there are 5 effects. JAX silently reads the last one,
and drops such a write. It also counts -1 from the end, although pandas uses -1 as the code of a
missing category. Either would give a plausible but wrong fit, so every entry point that traces a
user's function asks here first.

The check has two stages. `lookups.py` tells from the jaxpr alone whether any index could be bad.
Only then does `taint.py` run the function, to see whether a bad one reaches the result.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.execution.policy import lazy_jit
from dualflat.numerics.control import is_concrete
from dualflat.numerics.domains import poison
from dualflat.numerics.errors import DomainError
from dualflat.staging.lookups import can_be_out_of_range, is_signed, unknown_primitives
from dualflat.staging.taint import depends_on_bad_index
from dualflat.staging.tracing import Staged


def stage_checked(
    function: Callable[..., PyTree], *points: PyTree, name: str, holds_data: bool = False
) -> Staged:
    """Trace a function, and check its indices at the arguments `points`.

    `name` is the subject of the error message. With `holds_data`, a negative entry of an array that
    the function closes over counts as a bad index too.

    Raises:
        DomainError: If an index is out of range. Under `jit`, the function returns NaN instead.
    """
    staged = Staged(function, *points)
    return guarded(staged, out_of_range(staged, points, holds_data=holds_data), name)


def guarded(function: Staged, is_at_fault: Array | np.bool_, name: str) -> Staged:
    """Return the function unless `is_at_fault`: then raise, or if that is traced, give NaN."""
    if is_concrete(is_at_fault):
        if is_at_fault:
            raise index_error(function, name)
        return function
    inputs: Any = function.program.jaxpr.invars
    return Staged(
        lambda *args: jax.tree.map(lambda a: poison(a, ~is_at_fault), function(*args)),
        *(jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in inputs),
    )


def index_error(function: Staged, name: str, place: str = "") -> DomainError:
    """Return the error for an index out of range. `place` may name the row, as in "row 4"."""
    claim, advice = f"{name} uses an index that is out of range", ""
    if unknown := sorted(set(unknown_primitives(function.program.jaxpr))):
        claim += f", or one that cannot be checked within the JAX primitives {unknown}"
        advice = (
            ' Within such a primitive, state `mode="clip"` for each index, and give it negative '
            "numbers as floats."
        )
    return DomainError(
        f"{claim}{place and f', in {place}'}. Codes count from 0, so an array must be longer than "
        "the largest. A negative one is refused, since pandas codes a missing category as -1. To "
        f"drop a write on purpose, index with `jnp.where(is_kept, index, len(array))`.{advice}"
    )


def out_of_range(
    function: Staged, point: PyTree, row: PyTree = None, holds_data: bool = False
) -> Array | np.bool_:
    """Return whether `function(point, row)` depends on a read or a write out of range.

    A negative integer in the arguments counts as out of range. With `holds_data`, so does one in an
    array that the function closes over.
    """
    if not has_lookups(function):
        return np.False_
    return _out_of_range(*jax.lax.stop_gradient((function, point, row)), holds_data)


def has_lookups(function: Staged) -> bool:
    """Return whether the function has any index that needs checking, judging by its jaxpr alone."""
    jaxpr: Any = function.program.jaxpr
    has_integers = any(is_signed(var.aval) for var in [*jaxpr.constvars, *jaxpr.invars])
    return can_be_out_of_range(jaxpr, has_integers)


@lazy_jit
def _out_of_range(function: Staged, point: PyTree, row: PyTree, holds_data: bool) -> Array:
    leaves = jax.tree.leaves(point), jax.tree.leaves(row)
    return depends_on_bad_index(function.program.jaxpr, function.constants, *leaves, holds_data)
