"""Does a function have a pole between two points? Its jaxpr shows what it divides by.

A user's convex potential, such as `1 / x**2` for x > 0, can be finite again beyond the edge of its
domain. A step from x = 1 to x = −1 then looks valid, and no sample of values can rule that out. So
`minimize` asks here before it takes a step. The jaxpr is interpreted at both ends, and the signs of
all divisors are compared: here, x has changed its sign.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.execution.equations import apply_equation, interpret, opened
from dualflat.execution.primitives import Equation, Kind, Operation
from dualflat.staging.tracing import Staged

_BISECTIONS = 26
"""This many bisections of log t locate a t between the least float and 1 to five digits."""
_STANDOFFS = np.array([1e-3, 2e-3, 4e-3])
"""Slopes are compared at these distances before a divisor's zero, as shares of the way there."""


def crosses_pole(function: Staged, start: Array, end: Array) -> Array:
    """Return whether a convex scalar function has a pole on the segment from `start` to `end`.

    A divisor changes its sign at a pole. It also does at a removable singularity, such as that of
    sinh(x) / x. To tell them apart, the zero is found by bisection: only at a pole does the
    curvature grow on the way towards it.
    """
    start, end = jax.lax.stop_gradient((start, end))
    function = jax.lax.stop_gradient(function)
    signs = _divisor_signs(function, start)
    if not signs:
        return jnp.array(False)

    def has_changed(point: Array) -> Array:
        pairs = zip(signs, _divisor_signs(function, point), strict=True)
        return jnp.stack([(a * b < 0).any() for a, b in pairs]).any()

    def halve(_: int, log_bracket: Array) -> Array:
        middle = log_bracket.mean()
        is_beyond = has_changed(start + jnp.exp(middle) * (end - start))
        return jnp.where(jnp.arange(2) == is_beyond, middle, log_bracket)

    def is_pole() -> Array:
        log_bracket = jnp.array([np.log(np.finfo(start.dtype).tiny), 0], start.dtype)
        to_zero = jnp.exp(jax.lax.fori_loop(0, _BISECTIONS, halve, log_bracket)[0]) * (end - start)
        near, middle, far = jax.lax.map(
            lambda share: jnp.vdot(jax.grad(function)(start + share * to_zero), to_zero),
            (1 - _STANDOFFS).astype(start.dtype),
        )
        return ~(abs(near - middle) < abs(middle - far))

    return jax.lax.cond(has_changed(end), is_pole, lambda: jnp.array(False))


class _Dependent(NamedTuple):
    """A value that is computed from the function's argument."""

    value: Any
    factors: tuple[Array, ...] = ()
    """If it is a product, a power or an absolute value, it is 0 wherever one of these is."""


def _divisor_signs(function: Staged, point: Array) -> list[Array]:
    """Return the signs of all that the function divides by. For 1 / s² and log |s|, that is s."""
    divisors: list[Any] = []

    def factors(operand: object) -> tuple[Array, ...]:
        return (operand.factors or (operand.value,)) if isinstance(operand, _Dependent) else ()

    def rule(equation: Equation, operands: list[Any]) -> list[Any] | None:
        """Apply an equation, record its divisors, and pass on the factors of its result."""
        if not any(isinstance(a, _Dependent) for a in operands):
            return None
        operation, first = Operation(equation), operands[0]
        if operation.is_a(Kind.FORWARD_RULE, Kind.REVERSE_RULE):
            return interpret(*opened(operation.body), operands, rule)
        values = [a.value if isinstance(a, _Dependent) else a for a in operands]
        if operation.is_a(Kind.DIVIDE):
            divisors.extend(factors(operands[1]))
        elif operation.is_a(Kind.POWER):
            divisors.extend(a * jnp.any(values[1] < 0) for a in factors(first))
        elif operation.is_a(Kind.INTEGER_POWER) and operation.exponent < 0:
            divisors.extend(factors(first))
        elif operation.is_a(Kind.SINGULAR):  # A logarithm of s itself is NaN beyond the zero.
            divisors.extend(first.factors)
        keeps_zeros = operation.is_a(Kind.KEEPING_ZEROS)
        kept = tuple(a for operand in operands for a in factors(operand)) if keeps_zeros else ()
        return [_Dependent(result, kept) for result in apply_equation(equation, values)]

    interpret(function.program.jaxpr, function.constants, [_Dependent(point)], rule)
    return [jnp.sign(a) for a in divisors if jnp.issubdtype(a.dtype, jnp.floating)]
