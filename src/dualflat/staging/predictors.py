"""Through which linear predictors does a model depend on its parameters?

A generalised linear model such as `Poisson(exp(x @ b + u[g]))` reads many parameters, but only
through one number, the linear predictor `x @ b + u[g]`. This file finds such numbers by abstract
interpretation of the model's jaxpr: they are the last values that are still affine in the
parameters. It then splits the model there, into an affine part and a response function.

Sparse fits and fits with random effects ask for this split. They take all derivatives in the one or
two predictors of a row, and the chain rule to the parameters is sparse linear algebra.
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
    """A model of one row, split into an affine map and a response function.

    Attributes:
        linear: The map from (parameters, row) to the vector of all predictors. It is `None` if the
            parameters themselves serve as the predictors.
        response: The map from (linear parts, (row, `is_live`, offsets)) to the model's result. Each
            predictor is its linear part × `is_live` + its offset. `is_live` is 0 where a predictor
            reads no parameter, so that no derivative is taken there.
        shapes: The shapes of the predictors. Linear parts, `is_live` and offsets are tuples of such
            arrays, so that autodiff can skip whole ones.
    """

    linear: Staged | None
    response: Staged
    shapes: tuple[tuple[int, ...], ...]


class _OfParameters:
    """A value of the jaxpr that depends on the parameters, and whether it is affine in them."""

    def __init__(self, value: Any, is_affine: bool):
        self.value, self.is_affine = value, is_affine


@cached_by_value
def find_predictors(model: Staged, values: tuple[Any, Any], row: PyTree) -> Predictors:
    """Split `model((shared, looked_up), row)` at its linear predictors.

    `shared` is the vector of the parameters that all rows read, and `looked_up` of those that this
    row selects by index. `values` holds the shapes of those two, and `row` the shapes of a row.
    """
    count, size = len(values[0]), len(values[0]) + len(values[1])
    shapes: list[tuple[int, ...]] = []

    def linear(point: Array, row: PyTree) -> Array:
        predictors: list[Array] = []
        _run_part(model, jnp.split(point, [count]), row, predictors.append)
        shapes.extend(a.shape for a in predictors)
        return jnp.concatenate([np.zeros(0), *map(jnp.ravel, predictors)])

    staged = Staged(linear, jax.ShapeDtypeStruct((size,), float), row)
    is_shorter = 0 < len(staged.output_shapes) <= min(size, _MAX_PREDICTORS)

    if not is_shorter:
        shapes = [a.shape for a in values]

    def response(point: tuple[Array, ...], given: tuple[PyTree, PyTree, PyTree]) -> PyTree:
        if not is_shorter:
            return model(point, given[0])
        parts = (
            part * is_live + offset for part, is_live, offset in zip(point, *given[1:], strict=True)
        )
        return _run_part(model, [None, None], given[0], lambda _: next(parts))

    blocks = tuple(jax.ShapeDtypeStruct(shape, float) for shape in shapes)
    traced = Staged(response, blocks, (row, blocks, blocks))
    return Predictors(staged if is_shorter else None, traced, tuple(shapes))


def _run_part(
    model: Staged, values: list[Any], row: PyTree, at_predictor: Callable[[Any], Any]
) -> PyTree:
    """Run one of the two parts of the model, and call `at_predictor` once for each predictor.

    Given the parameters as `values`, run the affine part, and pass each predictor to that function.
    If they are `None`, run the response function, take each predictor from it, and return the
    result.
    """
    is_response, predictors = values[0] is None, dict[_OfParameters, Any]()

    def read(operand: Any) -> Any:
        if not isinstance(operand, _OfParameters):
            return operand
        if operand.is_affine and operand not in predictors:
            predictors[operand] = at_predictor(operand.value)
        return predictors.get(operand, operand.value)

    def rule(equation: Equation, operands: list[Any]) -> list[Any] | None:
        """Mark an equation's results as affine or not, and compute them if in this part."""
        varying = [a for a in operands if isinstance(a, _OfParameters)]
        if not varying:
            return None
        flags = [isinstance(a, _OfParameters) for a in operands]
        is_affine = all(a.is_affine for a in varying) and _is_affine(equation, flags)
        inputs = [
            a.value if is_affine and varies else read(a)
            for a, varies in zip(operands, flags, strict=True)
        ]
        is_run = is_affine != is_response
        results = apply_equation(equation, inputs) if is_run else [None] * len(equation.outvars)
        return [_OfParameters(a, is_affine) for a in results]

    inputs = [*(_OfParameters(a, True) for a in values), *jax.tree.leaves(row)]
    outputs = [*map(read, interpret(model.program.jaxpr, model.constants, inputs, rule))]
    return jax.tree.unflatten(model.program.output_structure, outputs) if is_response else None


def _is_affine(equation: Equation, varies: list[bool]) -> bool:
    """Return whether an equation is affine in the operands that vary, and stays in float64."""
    operation = Operation(equation)
    if any(var.aval.dtype != np.float64 for var in equation.outvars):
        return False
    if operation.is_a(Kind.MULTIPLY, Kind.DOT):
        return sum(varies) == 1
    if operation.is_a(Kind.DIVIDE, Kind.READ):
        return not any(varies[1:])
    return operation.is_a(Kind.LINEAR, Kind.MOVING, Kind.SUM)
