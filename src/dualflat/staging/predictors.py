"""A model of one row, split into linear predictors and a response function of those.

The predictors are the last values of the trace that are still affine in the parameters, such as
`x @ b + u[g]`. Most models have one or two, however many parameters a row reads. All derivatives
are then taken in those few numbers, and the chain rule to the parameters is sparse linear algebra.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.execution.equations import apply_equation, interpret
from dualflat.execution.primitives import Equation, Kind, Operation
from dualflat.staging.reuse import cached_by_value
from dualflat.staging.tracing import Staged

_MAX_PREDICTORS = 16
"""The most linear predictors that a row may have.

With more, their Jacobian would cost more than it saves, so the parameters themselves serve.
"""


class Predictors(NamedTuple):
    linear: Staged | None
    """The map from the parameters and a row to the predictors, or `None` if they are the same."""
    response: Staged
    """The map from the predictors' linear parts and (a row, `is_live`, offsets) to the model's
    result.

    Each of the three is a tuple of arrays of the `shapes`, so that autodiff can skip whole ones.
    `is_live` is 0 where a predictor reads no parameter, so that no derivative is taken there.
    """
    shapes: tuple[tuple[int, ...], ...]


class _OfParameters:
    """A value of the trace that depends on the parameters."""

    def __init__(self, value: Any, is_affine: bool):
        self.value, self.is_affine = value, is_affine


@cached_by_value
def find_predictors(model: Staged, values: tuple[Any, Any], row: PyTree) -> Predictors:
    """For a model of two vectors of parameters and a row, with these shapes."""
    count, size = len(values[0]), len(values[0]) + len(values[1])
    shapes: list[tuple[int, ...]] = []

    def linear(point: Array, row: PyTree) -> Array:
        found: list[Array] = []
        _split(model, jnp.split(point, [count]), row, found.append)
        shapes.extend(a.shape for a in found)
        return jnp.concatenate([np.zeros(0), *map(jnp.ravel, found)])

    staged = Staged(linear, jax.ShapeDtypeStruct((size,), float), row)
    is_shorter = 0 < len(staged.output_shapes) <= min(size, _MAX_PREDICTORS)

    if not is_shorter:
        shapes = [a.shape for a in values]

    def response(point: tuple[Array, ...], given: tuple[PyTree, PyTree, PyTree]) -> PyTree:
        if not is_shorter:
            return model(point, given[0])
        parts = (
            own * is_live + offset for own, is_live, offset in zip(point, *given[1:], strict=True)
        )
        return _split(model, [None, None], given[0], lambda _: next(parts))

    blocks = tuple(jax.ShapeDtypeStruct(shape, float) for shape in shapes)
    traced = Staged(response, blocks, (row, blocks, blocks))
    return Predictors(staged if is_shorter else None, traced, tuple(shapes))


def _split(model: Staged, values: list[Any], row: PyTree, meet: Callable[[Any], Any]) -> PyTree:
    """Run the affine part of the trace, or the rest if the `values` are `None`.

    `meet` is called once for each predictor. The first part gives it the value, and the rest takes
    the value from it.
    """
    is_second, met = values[0] is None, dict[_OfParameters, Any]()

    def read(operand: Any) -> Any:
        if not isinstance(operand, _OfParameters):
            return operand
        if operand.is_affine and operand not in met:
            met[operand] = meet(operand.value)
        return met.get(operand, operand.value)

    def rule(equation: Equation, operands: list[Any]) -> list[Any] | None:
        varying = [a for a in operands if isinstance(a, _OfParameters)]
        if not varying:
            return None
        flags = [isinstance(a, _OfParameters) for a in operands]
        is_affine = all(a.is_affine for a in varying) and _is_affine(equation, flags)
        inputs = [
            a.value if is_affine and own else read(a)
            for a, own in zip(operands, flags, strict=True)
        ]
        is_run = is_affine != is_second
        results = apply_equation(equation, inputs) if is_run else [None] * len(equation.outvars)
        return [_OfParameters(a, is_affine) for a in results]

    inputs = [*(_OfParameters(a, True) for a in values), *jax.tree.leaves(row)]
    outputs = [*map(read, interpret(model.program.jaxpr, model.constants, inputs, rule))]
    return jax.tree.unflatten(model.program.output_structure, outputs) if is_second else None


def _is_affine(equation: Equation, varies: list[bool]) -> bool:
    """Whether the operation is affine in the operands that vary, and keeps their digits."""
    operation = Operation(equation)
    if any(var.aval.dtype != np.float64 for var in equation.outvars):
        return False
    if operation.is_a(Kind.MULTIPLY, Kind.DOT):
        return sum(varies) == 1
    if operation.is_a(Kind.DIVIDE, Kind.READ):
        return not any(varies[1:])
    return operation.is_a(Kind.LINEAR, Kind.MOVING, Kind.SUM)
