"""Finding the poles of a function from its trace. No sample of its values can rule one out."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.execution.equations import apply_equation, interpret, opened
from dualflat.execution.primitives import Equation, Kind, Operation
from dualflat.staging.tracing import Staged

_BISECTIONS = 26
"""So many bisections locate a time between the least float and 1 to five digits."""
_STANDOFFS = np.array([1e-3, 2e-3, 4e-3])
"""Where slopes are compared before a divisor's zero, as shares of the way there."""


def crosses_pole(function: Staged, start: Array, end: Array) -> Array:
    """Whether a convex scalar function has a pole on the segment from `start` to `end`.

    A divisor changes its sign at a pole. It also does at a removable singularity, such as that of
    sinh(x) / x, but there the curvature does not grow on the way in.
    """
    start, end = jax.lax.stop_gradient((start, end))
    function = jax.lax.stop_gradient(function)
    signs = _divisor_signs(function, start)
    if not signs:
        return jnp.array(False)

    def has_changed(point: Array) -> Array:
        pairs = zip(signs, _divisor_signs(function, point), strict=True)
        return jnp.stack([(a * b < 0).any() for a, b in pairs]).any()

    def halve(_: int, logs: Array) -> Array:
        middle = logs.mean()
        is_beyond = has_changed(start + jnp.exp(middle) * (end - start))
        return jnp.where(jnp.arange(2) == is_beyond, middle, logs)

    def is_pole() -> Array:
        logs = jnp.array([np.log(np.finfo(start.dtype).tiny), 0], start.dtype)
        way = jnp.exp(jax.lax.fori_loop(0, _BISECTIONS, halve, logs)[0]) * (end - start)
        near, middle, far = jax.lax.map(
            lambda share: jnp.vdot(jax.grad(function)(start + share * way), way),
            (1 - _STANDOFFS).astype(start.dtype),
        )
        return ~(abs(near - middle) < abs(middle - far))

    return jax.lax.cond(has_changed(end), is_pole, lambda: jnp.array(False))


class _Dependent(NamedTuple):
    """A value that is computed from the function's argument."""

    value: Any
    factors: tuple[Array, ...] = ()
    """If it is a product, a power or an absolute value: the values at whose zeros it is 0."""


def _divisor_signs(function: Staged, point: Array) -> list[Array]:
    """The signs of all that the function divides by. For 1 / s² and log |s|, that is s."""
    divisors: list[Any] = []

    def factors(operand: object) -> tuple[Array, ...]:
        return (operand.factors or (operand.value,)) if isinstance(operand, _Dependent) else ()

    def rule(equation: Equation, operands: list[Any]) -> list[Any] | None:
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
