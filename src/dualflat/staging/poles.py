"""Does a convex function have a pole between two points?

A user's potential can be finite again beyond the edge of its domain, as `1 / x**2` and
`-log(det(X))` are. A step across the edge then looks valid, so `minimize` asks here before it takes
one. Two tests cover each other's blind spots:

- The slope of a convex function rises along any segment, and falls across a pole. Samples show
  that for any formula, but not for a pole that is weak beside the other terms.
- The jaxpr shows what the function divides by, and a divisor changes its sign at a pole, however
  weak. That misses a divisor with two zeros on the way, as a cone's or a determinant's can have.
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
"""Quotients are compared at these distances before a divisor's zero, as shares of the way there."""
_POLE_GROWTH = 0.75
"""The least ratio of a quotient's last change to the one before, between those distances, at a
pole. It is 1/2 for a smooth quotient, 1 for a logarithm, and 2 for 1 / s."""
_SAMPLES = np.concatenate([[0], 0.1 * 5.0 ** np.arange(-7, 0), np.linspace(0.1, 1, 8) ** 1.01])
"""The shares of a segment at which slopes are sampled. They crowd at the start, since a trial step
can be far too long, and avoid round numbers, where 0 / 0 is likely. Each costs a gradient."""
_SLOPE_TOLERANCE = 1e-3
"""A slope may fall by this share of its terms. Near the edge, rounding leaves it few digits."""


def crosses_pole(function: Staged, start: Array, end: Array) -> Array:
    """Return whether a convex scalar function has a pole on the segment from `start` to `end`."""
    function, start, end = jax.lax.stop_gradient((function, start, end))
    return _slope_falls(function, start, end) | _divisor_vanishes(function, start, end)


def _slope_falls(function: Staged, start: Array, end: Array) -> Array:
    """Return whether samples show that the function is not finite and convex on the segment."""

    def sample(share: Array) -> tuple[Array, Array, Array]:
        value, gradient = jax.value_and_grad(function)((1 - share) * start + share * end)
        terms = gradient * (end - start)
        return value, terms.sum(), abs(terms).sum()

    chunk = 1 + 10_000 // start.size  # This bounds the memory.
    values, slopes, sizes = jax.lax.map(sample, _SAMPLES.astype(start.dtype), batch_size=chunk)
    falls = jnp.diff(slopes) < -_SLOPE_TOLERANCE * (sizes[1:] + sizes[:-1])
    return falls.any() | ~jnp.isfinite(values[1:-1]).all()


def _divisor_vanishes(function: Staged, start: Array, end: Array) -> Array:
    """Return whether a divisor changes its sign on the segment, and its quotient blows up there.

    A divisor also changes its sign at a removable singularity, such as that of sinh(x) / x. So its
    zero is found by bisection, and the quotients are watched on the way towards it.
    """
    signs, _ = _singular_parts(function, start)
    if not signs:
        return jnp.array(False)

    def has_changed(point: Array) -> Array:
        pairs = zip(signs, _singular_parts(function, point)[0], strict=True)
        return jnp.stack([(a * b < 0).any() for a, b in pairs]).any()

    def halve(_: int, log_bracket: Array) -> Array:
        middle = log_bracket.mean()
        is_beyond = has_changed(start + jnp.exp(middle) * (end - start))
        return jnp.where(jnp.arange(2) == is_beyond, middle, log_bracket)

    def quotients(point: Array) -> Array:
        return jnp.concatenate([a.ravel() for a in _singular_parts(function, point)[1]])

    def is_pole() -> Array:
        log_bracket = jnp.array([np.log(np.finfo(start.dtype).tiny), 0], start.dtype)
        to_zero = jnp.exp(jax.lax.fori_loop(0, _BISECTIONS, halve, log_bracket)[0]) * (end - start)
        near, middle, far = jax.lax.map(
            lambda share: quotients(start + share * to_zero), (1 - _STANDOFFS).astype(start.dtype)
        )
        # The last term keeps a quotient that only rounds from counting as one that grows.
        return ~(abs(near - middle) <= _POLE_GROWTH * abs(middle - far) + 1e-4 * abs(near)).all()

    return jax.lax.cond(has_changed(end), is_pole, lambda: jnp.array(False))


class _Dependent(NamedTuple):
    """A value that is computed from the function's argument."""

    value: Any
    factors: tuple[Array, ...] = ()
    """If it is a product, a power or an absolute value, it is 0 wherever one of these is."""


def _singular_parts(function: Staged, point: Array) -> tuple[list[Array], list[Array]]:
    """Return the signs of all that the function divides by, and the results of those divisions.

    For 1 / s² and for log |s|, the divisor is s.
    """
    divisors: list[Any] = []
    quotients: list[Array] = []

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
        results, count = apply_equation(equation, values), len(divisors)
        if operation.is_a(Kind.DIVIDE):
            divisors.extend(factors(operands[1]))
        elif operation.is_a(Kind.POWER):
            divisors.extend(a * jnp.any(values[1] < 0) for a in factors(first))
        elif operation.is_a(Kind.INTEGER_POWER) and operation.exponent < 0:
            divisors.extend(factors(first))
        elif operation.is_a(Kind.SINGULAR):  # A logarithm of s itself is NaN beyond the zero.
            divisors.extend(first.factors)
        if len(divisors) > count:
            quotients.extend(results)
        keeps_zeros = operation.is_a(Kind.KEEPING_ZEROS)
        kept = tuple(a for operand in operands for a in factors(operand)) if keeps_zeros else ()
        return [_Dependent(result, kept) for result in results]

    interpret(function.program.jaxpr, function.constants, [_Dependent(point)], rule)
    return [jnp.sign(a) for a in divisors if jnp.issubdtype(a.dtype, jnp.floating)], quotients
