"""Where does floating point lose a function's derivatives? Two interpreters that restore them.

Both evaluate a user's jaxpr to the same values as JAX does, and change only its derivatives.

- `with_fixed_limits` serves `fit`. For a dose of 0, `(dose / scale) ** power` is 0 whatever the
  parameters are, but autodiff computes 0 × ∞ = NaN for its derivative. This interpreter tracks the
  entries that a 0 or an ∞ in the data has fixed, and gives them the derivative 0.
- `with_restored_slopes` serves the test of convergence. The slope of `exp(w)` underflows to 0 at
  w = −800, so w seems to have no effect. This interpreter gives it a slope of 1, which tells a
  parameter on a plateau from one that the model does not use.
"""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr
from jaxtyping import PyTree

from dualflat.execution.equations import apply_equation, interpret, opened
from dualflat.execution.marks import Mark, has_mark
from dualflat.execution.primitives import Equation, Kind, Operation
from dualflat.numerics.derivatives import slope
from dualflat.staging.tracing import Staged


def with_fixed_limits(function: Staged, leaves: int = 1) -> Staged:
    """Return the function with a derivative of 0 wherever data of 0 or ∞ fix a value.

    Its first argument holds the parameters, and has this many `leaves`.
    """
    is_singular = _is_singular(function.program.jaxpr)
    return _with_interpreter(function, _fixing_limits(leaves)) if is_singular else function


def with_restored_slopes(tree: PyTree) -> PyTree:
    """Return the tree with a slope of 1 for each `exp`, `tanh` or the like whose slope is 0.

    This changes every `Staged` function in the tree. A parameter that has a derivative only after
    this change lies on a plateau.
    """

    def is_staged(node: object) -> bool:
        return isinstance(node, Staged)

    def restored(node: Any) -> Any:
        return _with_interpreter(node, _restore_slopes) if is_staged(node) else node

    return jax.tree.map(restored, tree, is_leaf=is_staged)


def _with_interpreter(function: Staged, evaluate: Callable[..., list[Any]]) -> Staged:
    """Return the function with another interpreter for its jaxpr."""
    return eqx.tree_at(lambda f: f.evaluate, function, jax.tree_util.Partial(evaluate))


def _restore_slopes(jaxpr: Jaxpr, constants: Sequence[Array], *inputs: Array) -> list[Array]:
    """Evaluate a jaxpr, with a slope of 1 for each saturating function whose slope is 0."""

    def rule(equation: Equation, operands: list[Array]) -> list[Array] | None:
        if not Operation(equation).is_a(Kind.SATURATING):
            return None

        def function(x: Array) -> Array:
            return apply_equation(equation, [x])[0]

        (x,) = operands
        return [function(x) + jnp.where(slope(function)(x) == 0, x - jax.lax.stop_gradient(x), 0)]

    return interpret(jaxpr, constants, inputs, rule)


class _Varying(NamedTuple):
    """A value that is computed from the parameters."""

    value: Any
    is_fixed: Any = False
    """Which entries a 0 or an ∞ in the data has fixed. It is `False` if none can be."""


def _is_users(call: Operation) -> bool:
    """Return whether a called function is not one of the library's."""
    return not has_mark(call, Mark.LIBRARY)


def _is_singular(jaxpr: Jaxpr) -> bool:
    """Return whether the user's code in a jaxpr may have an infinite slope, as `log` has at 0."""
    return any(
        a.is_a(Kind.SINGULAR, Kind.UNKNOWN)
        or (a.is_a(Kind.TRANSPARENT) and _is_users(a) and _is_singular(opened(a.body)[0]))
        for a in map(Operation, jaxpr.eqns)
    )


@cache  # Kernels are told apart by the identity of this function.
def _fixing_limits(leaves: int) -> Callable[..., list[Any]]:
    """Return the interpreter of `with_fixed_limits`, for this many leaves of parameters."""

    def evaluate(jaxpr: Jaxpr, constants: Sequence[Array], *inputs: Array) -> list[Array]:
        marked = [*map(_Varying, inputs[:leaves]), *inputs[leaves:]]
        return list(map(_value, interpret(jaxpr, constants, marked, _track, _is_users)))

    return evaluate


def _value(operand: Any) -> Any:
    return operand.value if isinstance(operand, _Varying) else operand


def _track(equation: Equation, operands: list[Any]) -> list[Any] | None:
    """Apply an equation, mark the entries of its result that are fixed, and stop their gradients.

    An entry is fixed if all its operands are, or if one fixed operand decides it, as in 0 × x,
    ∞ + x or 0 ** x.
    """
    if not any(isinstance(a, _Varying) for a in operands):
        return None
    operation, values = Operation(equation), list(map(_value, operands))
    fixed = [a.is_fixed if isinstance(a, _Varying) else True for a in operands]
    if operation.is_a(Kind.RESHAPING, Kind.SUM) and fixed[0] is not False:
        (value,), (free_count,) = (apply_equation(equation, [a]) for a in (values[0], 1 - fixed[0]))
        return [_Varying(value, free_count == 0)]
    is_followed = operation.is_a(Kind.SINGULAR, Kind.SATURATING, Kind.ARITHMETIC)
    if not is_followed or all(f is False for f in fixed):
        return list(map(_Varying, apply_equation(equation, values)))

    is_fixed = reduce(jnp.logical_and, fixed)
    zero_decides = not operation.is_a(Kind.ADD, Kind.SUBTRACT)
    deciding = 1 if operation.is_a(Kind.POWER) else 2
    for value, flags in list(zip(values, fixed, strict=True))[:deciding]:
        if flags is not False:
            is_fixed |= flags & (jnp.isinf(value) | ((value == 0) & zero_decides))
    is_fixed = jnp.broadcast_to(is_fixed, equation.outvars[0].aval.shape)

    def stopped(x: Any) -> Any:
        return jnp.where(is_fixed, jax.lax.stop_gradient(x), x)

    # Both sides are needed: forward mode makes its NaN in the result, reverse mode in the operands.
    (result,) = apply_equation(
        equation, [stopped(a.value) if isinstance(a, _Varying) else a for a in operands]
    )
    return [_Varying(stopped(result), is_fixed)]
