"""Two readings of a trace that keep its values, and mend derivatives which floating point loses."""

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
    """Data of 0 or ∞ can fix a value whatever the first argument is, as in (0 / scale) ** power.

    Autodiff takes its derivative for 0 × ∞, which is NaN. In this reading it is 0. That argument
    has so many `leaves`.
    """
    is_singular = _is_singular(function.program.jaxpr)
    return _reread(function, _fixing_limits(leaves)) if is_singular else function


def unsaturated(tree: PyTree) -> PyTree:
    """Return the tree with its functions' saturated slopes replaced.

    A slope is 1 wherever that of an `exp` or its kin has underflowed to 0.

    A parameter that has a derivative only in this reading lies on a plateau.
    """

    def is_staged(node: object) -> bool:
        return isinstance(node, Staged)

    reread = lambda node: _reread(node, _restore_slopes) if is_staged(node) else node  # noqa: E731
    return jax.tree.map(reread, tree, is_leaf=is_staged)


def _reread(function: Staged, evaluate: Callable[..., list[Any]]) -> Staged:
    return eqx.tree_at(lambda f: f.evaluate, function, jax.tree_util.Partial(evaluate))


def _restore_slopes(jaxpr: Jaxpr, constants: Sequence[Array], *inputs: Array) -> list[Array]:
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
    """Which entries do not depend on them after all."""


def _is_foreign(call: Operation) -> bool:
    return not has_mark(call, Mark.OWN)


def _is_singular(jaxpr: Jaxpr) -> bool:
    """Whether it may have a slope that is infinite. Our own functions look after theirs."""
    return any(
        a.is_a(Kind.SINGULAR, Kind.UNKNOWN)
        or (a.is_a(Kind.TRANSPARENT) and _is_foreign(a) and _is_singular(opened(a.body)[0]))
        for a in map(Operation, jaxpr.eqns)
    )


@cache  # Kernels are told apart by the identity of this function.
def _fixing_limits(leaves: int) -> Callable[..., list[Any]]:
    def evaluate(jaxpr: Jaxpr, constants: Sequence[Array], *inputs: Array) -> list[Array]:
        marked = [*map(_Varying, inputs[:leaves]), *inputs[leaves:]]
        return list(map(_value, interpret(jaxpr, constants, marked, _track, _is_foreign)))

    return evaluate


def _value(operand: Any) -> Any:
    return operand.value if isinstance(operand, _Varying) else operand


def _track(equation: Equation, operands: list[Any]) -> list[Any] | None:
    if not any(isinstance(a, _Varying) for a in operands):
        return None
    operation, values = Operation(equation), list(map(_value, operands))
    fixed = [a.is_fixed if isinstance(a, _Varying) else True for a in operands]
    if operation.is_a(Kind.RESHAPING, Kind.SUM) and fixed[0] is not False:
        (value,), (loose,) = (apply_equation(equation, [a]) for a in (values[0], 1 - fixed[0]))
        return [_Varying(value, loose == 0)]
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

    def held(x: Any) -> Any:
        return jnp.where(is_fixed, jax.lax.stop_gradient(x), x)

    # Forward mode drops its NaN after the operation, and reverse mode before it.
    (result,) = apply_equation(
        equation, [held(a.value) if isinstance(a, _Varying) else a for a in operands]
    )
    return [_Varying(held(result), is_fixed)]
