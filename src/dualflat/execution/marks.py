"""Marks that let an analysis of a jaxpr tell the library's code from the user's.

A user's model calls library functions, so its jaxpr holds both. The check for indices out of range,
for example, must skip a lookup that the library makes in a table of its own.

A function's mark is a suffix of its name, which JAX keeps through every transformation. Library
code that runs inline in a user's function is marked by a name scope instead.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import StrEnum
from typing import Any, TypeVar

from jax.extend.source_info_util import extend_name_stack, summarize

from dualflat.execution.primitives import Equation, Kind, Operation

F = TypeVar("F", bound=Callable[..., Any])

_SCOPE = "dualflat"
_ALL_FRAMES = 1000
"""This depth of traceback is more than any stack has, so that no frame is cut off."""


class Mark(StrEnum):
    """A promise that a library function makes to the analyses. Its value is the suffix."""

    LIBRARY = ".dualflat"
    """The function belongs to the library, and handles its dtypes and singular points itself."""
    SAFE_INDICES = ".own_indices"
    """The function reads only at indices that it has computed to be in range."""
    SELF_CONTAINED = ".self_contained"
    """The function's derivative rule closes over no data, so its name identifies that rule."""
    BY_ROWS = ".by_lines"
    """The function maps (w, matrix) to w @ matrixᵀ, so a row of its result needs one row of w."""


def marked(mark: Mark) -> Callable[[F], F]:
    """Return a decorator that marks a private function. Apply it before `lazy_jit` or JAX's own."""

    def decorate(function: F) -> F:
        function.__name__ += mark
        return function

    return decorate


def has_mark(operation: Operation, mark: Mark) -> bool:
    """Return whether an operation calls a function that has this mark."""
    if operation.is_a(Kind.JIT):
        return mark in operation.label
    return operation.is_a(Kind.FORWARD_RULE) and mark in source_of(operation)


def source_of(call: Operation) -> str:
    """Return the name of the called function, with the file and line where it is defined."""
    return call.body.jaxpr.debug_info.func_src_info


def library_code() -> AbstractContextManager:
    """Return a context that marks the equations traced within it as the library's."""
    return extend_name_stack(_SCOPE)


def is_library_code(equation: Equation) -> bool:
    """Return whether an equation was traced within `library_code`."""
    return any(scope.name == _SCOPE for scope in equation.source_info.name_stack.stack)


def is_part_of_jax(operation: Operation) -> bool:
    """Return whether an operation calls one of JAX's jitted functions, such as `jnp.where`.

    We cannot mark those, but JAX leaves them out of the frames that it reports for an equation.
    """
    if not operation.is_a(Kind.JIT):
        return False
    body = operation.body.jaxpr
    file = body.debug_info.func_filename
    return all(file and file not in summarize(a.source_info, _ALL_FRAMES) for a in body.eqns[:1])
