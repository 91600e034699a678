"""Running a trace one equation at a time, and finding the traces within an equation."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.extend.source_info_util import user_context

from dualflat.execution.primitives import Equation, Kind, Operation

_NESTING = Kind.CALL, Kind.COND, Kind.SCAN, Kind.WHILE, Kind.UNKNOWN


class NeedsCompiling(Exception):
    """A trace has a side effect, a type or value that NumPy treats unlike XLA, or a long loop."""


def apply_equation(equation: Equation, inputs: Sequence[Any]) -> list[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def interpret(
    jaxpr: Jaxpr,
    constants: Sequence[Any],
    inputs: Sequence[Any],
    rule: Callable[[Equation, list[Any]], list[Any] | None],
    enters: Callable[[Operation], bool] = lambda _: True,
) -> list[Any]:
    """Evaluate a trace, with calls inlined. `rule` gives an equation's results, or `None`."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        operands, operation = read(equation.invars), Operation(equation)
        if operation.is_a(Kind.TRANSPARENT) and enters(operation):
            results: list[Any] | None = interpret(*opened(operation.body), operands, rule, enters)
        else:
            results = rule(equation, operands)
        if results is None:
            results = apply_equation(equation, operands)
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def retraced(
    closed: ClosedJaxpr,
    replacements: Callable[[Equation], dict[int, Any]],
    enters: Callable[[Operation], bool],
) -> ClosedJaxpr:
    """A closed trace again, with some calls inlined, and some operands replaced by position.

    Each equation keeps its place in the source, and its name scopes.
    """

    def rule(equation: Equation, operands: list[Any]) -> list[Any]:
        new, source = replacements(equation), equation.source_info
        with user_context(source.traceback, name_stack=source.name_stack):
            return apply_equation(equation, [new.get(i, a) for i, a in enumerate(operands)])

    def run(*inputs: Any) -> list[Any]:
        return interpret(closed.jaxpr, closed.consts, inputs, rule, enters)

    return jax.make_jaxpr(run)(*closed.in_avals)


def opened(trace: Any) -> tuple[Jaxpr, Sequence[Any]]:
    """A trace and its constants, whether or not JAX has closed it over them."""
    return getattr(trace, "jaxpr", trace), getattr(trace, "consts", [])


def callee(call: Operation, operands: list[Any]) -> tuple[Any, list[Any]]:
    """The trace that gives a call's results, and those of the operands that it takes."""
    if not call.is_a(Kind.LINEAR_SOLVE):
        return call.body, operands
    lengths = call.constants
    start = lengths.matvec + lengths.vecmat
    return call.bodies.solve, operands[start : start + lengths.solve] + operands[sum(lengths) :]


def linear_operator(solve: Operation) -> Any:
    """The trace of the product with the matrix that a linear solve inverts."""
    return solve.bodies.matvec


def scan_parts(scan: Operation) -> tuple[Jaxpr, Sequence[Any], int, int]:
    """A scan's body and its constants, and how many of its operands are shared and carried."""
    equation, (body, constants) = scan.equation, opened(scan.body)

    def unsliced(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carried = unsliced(equation.outvars, body.outvars)
    return body, constants, unsliced(equation.invars, body.invars) - carried, carried


def inner_traces(equation: Equation) -> list[Jaxpr]:
    """The bodies of a call, a loop or a branch, and any that an unknown primitive shows."""
    has_bodies = equation.params and Operation(equation).is_a(*_NESTING)
    return list(_traces_in(equation.params)) if has_bodies else []


def _traces_in(parameters: dict[str, object]) -> Iterator[Jaxpr]:
    for value in jax.tree.leaves(list(parameters.values())):
        if isinstance(value, Jaxpr | ClosedJaxpr):
            yield opened(value)[0]
        elif isinstance(value, jax.stages.Traced):
            yield opened(value.jaxpr)[0]
        elif _is_high_level(value):
            yield from _traces_in(value.params)


def has_references(equation: Equation) -> bool:
    """Whether it makes or is given a mutable array, through which values flow out of sight."""
    return any(is_reference(atom) for atom in [*equation.invars, *equation.outvars])


def is_reference(atom: Any) -> bool:
    return isinstance(atom.aval, jax.ref.AbstractRef)


def expansion(equation: Equation) -> Any | None:
    """The closed trace that JAX runs in place of a higher-level primitive, if this is one."""
    if has_references(equation) or not any(map(_is_high_level, equation.params.values())):
        return None
    inputs = [atom.aval for atom in equation.invars]
    return jax.jit(partial(apply_equation, equation)).trace(inputs).lojax.jaxpr


def _is_high_level(parameter: object) -> bool:
    """Whether it is a primitive of `jax.experimental.hijax`, whose class varies by version."""
    return hasattr(parameter, "expand") and isinstance(getattr(parameter, "params", None), dict)


def shape_and_dtype(aval: Any) -> tuple[tuple[int, ...], np.dtype]:
    """Return the shape and dtype of the NumPy array for such a value.

    A random key is held as one integer.
    """
    return aval.shape, aval.dtype if isinstance(aval.dtype, np.dtype) else np.dtype(np.uint64)
