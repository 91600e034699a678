"""Do two jaxprs compute the same thing, so that they may share compiled code?

`Staged` asks this each time it traces a user's function. Two separate `lambda w: w @ x` get equal
fingerprints, even for different arrays `x` of one shape, since `x` becomes an input. So the second
is not compiled again. A false match would silently run the wrong program, so in doubt a fingerprint
holds a fresh `object()`, which equals nothing else.

A fingerprint covers the primitives, their parameters and their wiring. It also covers:

- the constants of inner jaxprs, which are compiled in;
- custom derivative rules, with their constants and with the rules of what they call;
- callbacks, which are compared as objects, since they run anew in each call;
- the JAX settings during tracing, such as the way that random bits are drawn.

An unknown primitive may hold any of these in its parameters, so it is shared only if they are plain
data.
"""

import hashlib
from collections.abc import Hashable
from enum import Enum
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from dualflat.execution.equations import apply_equation, inner_traces
from dualflat.execution.marks import Mark, has_mark, source_of
from dualflat.execution.primitives import Kind, Operation

_MAX_ORDER = 5
"""Custom rules are followed to this order of derivative. A jaxpr with more is never shared.

Each further order would cost one more tracing of each rule.
"""
_PLAIN_DATA = bool, int, float, complex, str, Enum, np.dtype, np.generic, np.ndarray

# JAX reuses the jaxpr of a jitted function, so with these caches it is read only once.
_structures: WeakKeyDictionary[Jaxpr, Hashable] = WeakKeyDictionary()
_rule_keys: WeakKeyDictionary[Jaxpr, Hashable] = WeakKeyDictionary()


def fingerprint(jaxpr: Jaxpr) -> Hashable:
    """Return a key that is equal only for jaxprs with the same values and the same derivatives.

    The values of the jaxpr's top-level constants are not part of the key.
    """
    return _structure(jaxpr), _rules(jaxpr)


def _structure(jaxpr: Jaxpr) -> Hashable:
    """Return a key for everything but the derivative rules, with variables named by position."""
    if jaxpr in _structures:
        return _structures[jaxpr]
    numbers: dict[Any, Hashable] = {v: i for i, v in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    lines: list[Hashable] = [(len(jaxpr.constvars), *(var.aval for var in numbers))]

    def operands(atoms: list[Any]) -> Hashable:
        return tuple(
            (atom.aval, content_key(atom.val)) if isinstance(atom, Literal) else numbers[atom]
            for atom in atoms
        )

    for line, equation in enumerate(jaxpr.eqns):
        stated = _parameters(Operation(equation))
        lines.append((equation.primitive, equation.ctx, _freeze(stated), operands(equation.invars)))
        numbers.update({var: (line, i) for i, var in enumerate(equation.outvars)})
    # A frozenset caches its hash, where a long tuple would compute it at each lookup.
    return _structures.setdefault(jaxpr, frozenset([(*lines, operands(jaxpr.outvars))]))


def _parameters(operation: Operation) -> object:
    """Return what identifies an operation's parameters, leaving out any derivative rule."""
    parameters = operation.equation.params
    if operation.is_a(Kind.UNKNOWN) and not all(map(_is_plain, parameters.values())):
        return object()
    return operation.body if _has_rule(operation) else tuple(parameters.items())


def _is_plain(value: object) -> bool:
    """Return whether a parameter is plain data, which can hide no function and no state."""
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, _PLAIN_DATA)


def _rules(jaxpr: Jaxpr, callers: tuple[Hashable, ...] = (), values: int = 0) -> Hashable:
    """Return a key for all the custom derivative rules in a jaxpr.

    Args:
        jaxpr: A function, or the derivative that a rule has traced to.
        callers: The keys of the derivatives that led here, with this jaxpr's own last.
        values: For a derivative, how many of its first outputs are primal values.
    """
    if not callers and jaxpr in _rule_keys:
        return _rule_keys[jaxpr]
    rules: list[Hashable] = []
    for equation in jaxpr.eqns:
        is_value = any(a is b for a in equation.outvars for b in jaxpr.outvars[:values])
        if _has_rule(operation := Operation(equation)):
            rules.append(_rule(operation, callers, is_value))
        else:
            inner = inner_traces(equation)
            rules.extend(_rules(body, callers, is_value * len(body.outvars)) for body in inner)
    return tuple(rules) if callers else _rule_keys.setdefault(jaxpr, tuple(rules))


def _rule(call: Operation, callers: tuple[Hashable, ...], is_value: bool) -> Hashable:
    """Return a key for one custom rule: that of the jaxpr which its derivative traces to.

    The rule itself cannot serve, since it is a new Python object in each trace.
    """
    if has_mark(call, Mark.SELF_CONTAINED):
        return source_of(call)
    if call.takes_zeros or len(callers) == _MAX_ORDER:
        return object()
    try:
        derivative, (values, _) = _trace_derivative(call)
    except Exception:  # It is raised again if the derivative is ever needed.
        return object()
    structure = _freeze(derivative)
    # A rule usually gets its primal value by calling the function again. The recursion ends there.
    if is_value and structure == callers[-1]:
        return None
    return structure, _rules(derivative.jaxpr, (*callers, structure), len(values))


def _trace_derivative(operation: Operation) -> tuple[ClosedJaxpr, Any]:
    """Trace a custom rule. Return the jaxpr of (values, derivatives), and their shapes."""
    equation = operation.equation
    avals, fixed = [atom.aval for atom in equation.invars], operation.constants
    varied = [i for i, a in enumerate(avals) if i >= fixed and jnp.issubdtype(a.dtype, jnp.inexact)]

    def derivative(*inputs: Any) -> Any:
        def call(changed: dict[int, Any]) -> list[Any]:
            outputs = apply_equation(equation, [changed.get(i, a) for i, a in enumerate(inputs)])
            return [a for a in outputs if jnp.issubdtype(a.dtype, jnp.inexact)]

        point = {i: inputs[i] for i in varied}
        if operation.is_a(Kind.FORWARD_RULE):
            return jax.jvp(call, (point,), (point,))
        outputs, pull = jax.vjp(call, point)
        return outputs, pull(outputs)

    return jax.make_jaxpr(derivative, return_shape=True)(*avals)


def _has_rule(operation: Operation) -> bool:
    """Return whether the operation calls a `custom_jvp` or a `custom_vjp` function."""
    return operation.is_a(Kind.FORWARD_RULE, Kind.REVERSE_RULE)


def _freeze(value: object) -> Hashable:
    """Return a hashable form of a parameter, with jaxprs and floats compared by their content."""
    if isinstance(value, ClosedJaxpr):
        return _structure(value.jaxpr), *map(content_key, value.consts)
    if isinstance(value, Jaxpr):
        return _structure(value)
    if isinstance(value, np.ndarray | np.generic | float | complex):  # 0.0 == -0.0, and nan != nan.
        return content_key(value)
    if isinstance(value, tuple | list):
        return tuple(map(_freeze, value))
    return value


def content_key(value: Any) -> Hashable:
    """Return a key for an array's present content, bit for bit. A tracer equals nothing else."""
    if isinstance(value, jax.core.Tracer | jax.Ref):
        return object()
    if jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key):
        return value.dtype, content_key(jax.random.key_data(value))
    array = np.asarray(value)
    return array.dtype, array.shape, hashlib.blake2b(array.tobytes()).digest()
