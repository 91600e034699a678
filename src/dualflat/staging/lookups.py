"""Could any index in a jaxpr be out of range? A static analysis, which does not run it.

A *lookup* is a read or a write at computed indices: a gather, a scatter or a dynamic slice.
`indices.py` asks here first, so that most models never pay for a run that checks each index. For
example, `x @ w` has no lookup, and `w.take(g, mode="clip")` says what a bad `g` means. Neither
needs checking, but `w[g]` does. In doubt, the answer is yes.
"""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, Literal
from jax.lax import GatherScatterMode

from dualflat.execution.equations import expansion, inner_traces, linear_operator, opened
from dualflat.execution.marks import Mark, has_mark
from dualflat.execution.primitives import Kind, Operation


def can_be_out_of_range(jaxpr: Jaxpr, has_integers: bool, checks_writes: bool = True) -> bool:
    """Return whether the jaxpr has a lookup whose indices need checking.

    Args:
        jaxpr: The function.
        has_integers: Whether any input or constant is a signed integer, and so may be a category
            code such as the −1 with which pandas marks a missing one.
        checks_writes: Whether writes count too. Within the library's own functions they do not.
    """
    non_constant = {*jaxpr.constvars, *jaxpr.invars}

    def is_variable(atom: object) -> bool:
        return not isinstance(atom, Literal) and atom in non_constant

    for equation in jaxpr.eqns:
        operation = Operation(equation).at_face_value()
        if any(map(is_variable, equation.invars)):
            non_constant.update(equation.outvars)
        if operation.is_a(Kind.UNKNOWN) and has_integers and _takes_integers(operation):
            return True
        if operation.is_a(Kind.READ):
            if clips_silently(operation) or (has_integers and not has_explicit_mode(operation)):
                return True
        elif operation.is_a(Kind.WRITE):
            is_computed = any(map(is_variable, index_operands(operation, equation.invars)))
            if checks_writes and is_computed and not has_explicit_mode(operation):
                return True
        elif equation.params and not has_mark(operation, Mark.SAFE_INDICES):
            in_bodies = checks_writes and not has_mark(operation, Mark.LIBRARY)
            if any(can_be_out_of_range(a, has_integers, in_bodies) for a in _bodies(operation)):
                return True
    return False


def _bodies(operation: Operation) -> list[Jaxpr]:
    """Return the inner jaxprs of an operation that may hold the user's lookups."""
    if operation.is_a(Kind.LINEAR_SOLVE):  # JAX's own solvers permute rows, always in range.
        return [opened(linear_operator(operation))[0]]
    if operation.is_a(Kind.UNKNOWN) and (expanded := expansion(operation.equation)):
        return [expanded.jaxpr]
    return inner_traces(operation.equation)


def _takes_integers(operation: Operation) -> bool:
    """Return whether any operand is a signed integer."""
    return any(is_signed(atom.aval) for atom in operation.equation.invars)


def unknown_primitives(jaxpr: Jaxpr) -> Iterator[str]:
    """Yield the names of the primitives that this library does not know, for a message."""
    for equation in jaxpr.eqns:
        if (operation := Operation(equation)).is_a(Kind.UNKNOWN):
            yield operation.name
        for body in inner_traces(equation):
            yield from unknown_primitives(body)


def index_operands(write: Operation, operands: list[Any]) -> list[Any]:
    """Return those operands of a scatter or a `dynamic_update_slice` that are its indices."""
    return operands[1:2] if write.is_a(Kind.SCATTER) else operands[2:]


def clips_silently(lookup: Operation) -> bool:
    """Return whether a lookup moves a bad index into range without the user having asked for it.

    Plain indexing and dynamic slices do. Under `vmap`, a dynamic slice becomes a gather or a
    scatter that has the mode "clip" and drops no axis.
    """
    if lookup.is_a(Kind.UNKNOWN) or not lookup.is_a(Kind.GATHER, Kind.SCATTER):
        return True
    axes = lookup.axes
    dropped = axes.collapsed_slice_dims if lookup.is_a(Kind.GATHER) else axes.inserted_window_dims
    is_slice = lookup.mode == GatherScatterMode.CLIP and not dropped
    return is_slice or lookup.mode == GatherScatterMode.PROMISE_IN_BOUNDS


def has_explicit_mode(lookup: Operation) -> bool:
    """Return whether the user said what an index out of range means, by a `mode` or a fill value.

    JAX's defaults do not count: `take` fills in NaN or the least integer, and a write is dropped.
    """
    if clips_silently(lookup):
        return False
    if lookup.mode == GatherScatterMode.CLIP:
        return True
    if lookup.is_a(Kind.WRITE):
        return False
    fill, result = lookup.fill, lookup.equation.outvars[0].aval
    # `fill == fill` is false for NaN.
    return fill == fill and not (is_signed(result) and fill == np.iinfo(result.dtype).min)


def is_signed(array: Array) -> bool:
    """Return whether an array or an abstract value holds signed integers."""
    return jnp.issubdtype(getattr(array, "dtype", bool), jnp.signedinteger)
