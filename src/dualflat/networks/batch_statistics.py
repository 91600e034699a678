"""Batch normalisation, for a model that is called on one example at a time.

A first pass over the batch computes its means and variances. They then become constants of the
function of one example. The Fisher matrix of that function leaves out how one example moves the
others through those statistics, which is a share of about 1 / (the batch's size).
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from dualflat.execution.equations import apply_equation, interpret
from dualflat.execution.primitives import Equation, Kind, Operation
from dualflat.staging.normalisation import MESSAGE, batch_sums
from dualflat.staging.tracing import Staged


class BatchStatistics(eqx.Module):
    """The pass that computes a batch's statistics."""

    model: Staged
    """The model of one example, with its inner calls inlined."""
    sums: tuple[int, ...] = eqx.field(static=True)
    """The positions in its jaxpr of the sums that should run over the whole batch."""

    def insert_into(self, function: Staged, leaves: list[Array], inputs: PyTree) -> Staged:
        """Return `function` with this batch's statistics in place of its first constant."""

        def statistics_of(example: PyTree) -> list[Array]:
            means = []

            def batch_mean(equation: Equation, operands: list[Array]) -> Array:
                means.append(jax.lax.pmean(apply_equation(equation, operands)[0], "examples"))
                return means[-1]

            _run_replacing(self.model, self.sums, batch_mean, leaves, example)
            return means

        statistics = jax.vmap(statistics_of, out_axes=None, axis_name="examples")(inputs)
        constants = [ravel_pytree(statistics)[0], *function.constants[1:]]
        return eqx.tree_at(lambda function: function.constants, function, constants)


def with_constant_statistics(
    function: Staged, model: Callable[..., object], leaves: list[Array], example: PyTree
) -> tuple[Staged, BatchStatistics | None]:
    """Replace the batch statistics in `function`, the traced `model(leaves, example)`.

    Return a function that reads them from a constant, for now a placeholder, and the pass that
    computes that constant. Without batch normalisation, return `function` and `None`.
    """
    if not batch_sums(function.program.jaxpr, model, leaves, example):
        return function, None
    inlined = Staged(
        lambda *args: _run_replacing(function, (), None, *args), leaves, example, precise=False
    )
    jaxpr = inlined.program.jaxpr
    sums = batch_sums(jaxpr, model, leaves, example)
    positions = tuple(i for i, equation in enumerate(jaxpr.eqns) if equation in sums)
    if len(positions) < len(sums) or not all(Operation(e).is_a(Kind.SUM) for e in sums):
        raise ValueError(MESSAGE)  # A sum is in a loop, over a named axis, or of an unknown kind.
    shapes: list[Any] = [jaxpr.eqns[i].outvars[0].aval for i in positions]
    placeholder, unravel = ravel_pytree([jnp.ones(a.shape, a.dtype) for a in shapes])

    def frozen(*args: Any) -> Any:
        statistics = iter(unravel(placeholder))  # Being read first, it becomes the first constant.
        return _run_replacing(inlined, positions, lambda *_: next(statistics), *args)

    return Staged(frozen, leaves, example, precise=False), BatchStatistics(inlined, positions)


def _run_replacing(
    function: Staged, positions: tuple[int, ...], replacement: Any, *args: PyTree
) -> PyTree:
    """Run `function`, with `replacement(equation, operands)` for the equations at `positions`."""
    jaxpr = function.program.jaxpr
    replaced = {jaxpr.eqns[i] for i in positions}

    def rule(equation: Equation, operands: list[Array]) -> list[Array] | None:
        return [replacement(equation, operands)] if equation in replaced else None

    results = interpret(jaxpr, function.constants, jax.tree.leaves(args), rule)
    return jax.tree.unflatten(function.program.output_structure, results)
