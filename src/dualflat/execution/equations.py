"""Tools for walking a jaxpr: evaluating it equation by equation, and finding its inner jaxprs.

A jaxpr is JAX's record of a traced function. It is a list of equations, each of which applies one
primitive, such as `c = add a b`. Calls, loops and branches hold further jaxprs in their parameters.
An analysis is usually `interpret` with a rule of its own, which replaces some equations and leaves
the rest to JAX.
"""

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
    """Raised to hand a jaxpr from the NumPy interpreter to XLA. Users never see it.

    The cause is a side effect, a dtype or value that NumPy treats differently, or a long loop.
    """


def apply_equation(equation: Equation, inputs: Sequence[Any]) -> list[Any]:
    """Apply an equation's primitive to new operands, and return the list of its results."""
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
    """Evaluate a jaxpr with a custom rule for its equations, and return its outputs.

    Args:
        jaxpr: The program.
        constants: The values of its `constvars`.
        inputs: The values of its `invars`. They may be any objects that `rule` understands.
        rule: Maps an equation and its operands to its results, or to `None` to let JAX apply it.
        enters: Whether to inline a plain call, such as a `jit`. If not, `rule` gets the whole call.
    """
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
    """Trace a closed jaxpr again, with some operands replaced and the calls in `enters` inlined.

    `replacements(equation)` maps the positions of operands to their new values. Each equation keeps
    its source location and its name scopes, which other analyses read.
    """

    def rule(equation: Equation, operands: list[Any]) -> list[Any]:
        new, source = replacements(equation), equation.source_info
        with user_context(source.traceback, name_stack=source.name_stack):
            return apply_equation(equation, [new.get(i, a) for i, a in enumerate(operands)])

    def run(*inputs: Any) -> list[Any]:
        return interpret(closed.jaxpr, closed.consts, inputs, rule, enters)

    return jax.make_jaxpr(run)(*closed.in_avals)


def opened(trace: Any) -> tuple[Jaxpr, Sequence[Any]]:
    """Return the jaxpr and the constants of a `ClosedJaxpr`. A plain `Jaxpr` has no constants."""
    return getattr(trace, "jaxpr", trace), getattr(trace, "consts", [])


def callee(call: Operation, operands: list[Any]) -> tuple[Any, list[Any]]:
    """Return the inner jaxpr that computes a call's results, and the operands that it takes."""
    if not call.is_a(Kind.LINEAR_SOLVE):
        return call.body, operands
    lengths = call.constants
    start = lengths.matvec + lengths.vecmat
    return call.bodies.solve, operands[start : start + lengths.solve] + operands[sum(lengths) :]


def linear_operator(solve: Operation) -> Any:
    """Return the jaxpr of the matrix-vector product that a `custom_linear_solve` inverts."""
    return solve.bodies.matvec


def scan_parts(scan: Operation) -> tuple[Jaxpr, Sequence[Any], int, int]:
    """Return a scan's body, the body's constants, and the numbers of shared and carried operands.

    A scan's operands are, in order: those that all iterations share, the carry, and those that are
    sliced. The counts are read off the ranks, since JAX's parameters for them vary by version.
    """
    equation, (body, constants) = scan.equation, opened(scan.body)

    def unsliced(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carried = unsliced(equation.outvars, body.outvars)
    return body, constants, unsliced(equation.invars, body.invars) - carried, carried


def inner_traces(equation: Equation) -> list[Jaxpr]:
    """Return the jaxprs inside a call, a loop, a branch or an unknown primitive."""
    has_bodies = equation.params and Operation(equation).is_a(*_NESTING)
    return list(_traces_in(equation.params)) if has_bodies else []


def _traces_in(parameters: dict[str, object]) -> Iterator[Jaxpr]:
    """Yield every jaxpr among an equation's parameters, in any of the forms that JAX uses."""
    for value in jax.tree.leaves(list(parameters.values())):
        if isinstance(value, Jaxpr | ClosedJaxpr):
            yield opened(value)[0]
        elif isinstance(value, jax.stages.Traced):
            yield opened(value.jaxpr)[0]
        elif _is_high_level(value):
            yield from _traces_in(value.params)


def has_references(equation: Equation) -> bool:
    """Return whether an equation makes or takes a mutable array (a `jax.Ref`).

    Values can flow through such an array without showing in the equations' inputs and outputs.
    """
    return any(is_reference(atom) for atom in [*equation.invars, *equation.outvars])


def is_reference(atom: Any) -> bool:
    """Return whether a variable of a jaxpr is a mutable array."""
    return isinstance(atom.aval, jax.ref.AbstractRef)


def expansion(equation: Equation) -> Any | None:
    """Return the closed jaxpr that a high-level (hijax) primitive lowers to, or else `None`."""
    if has_references(equation) or not any(map(_is_high_level, equation.params.values())):
        return None
    inputs = [atom.aval for atom in equation.invars]
    return jax.jit(partial(apply_equation, equation)).trace(inputs).lojax.jaxpr


def _is_high_level(parameter: object) -> bool:
    """Recognise a primitive of `jax.experimental.hijax`, whose class varies by version."""
    return hasattr(parameter, "expand") and isinstance(getattr(parameter, "params", None), dict)


def shape_and_dtype(aval: Any) -> tuple[tuple[int, ...], np.dtype]:
    """Return the shape and dtype of the NumPy array that holds a value of this abstract type.

    A random key is held as one integer.
    """
    return aval.shape, aval.dtype if isinstance(aval.dtype, np.dtype) else np.dtype(np.uint64)
