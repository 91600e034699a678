"""Both modes of differentiation for a function that has only one, as an ODE solver has.

Its Jacobian is formed in the mode that it has. A product with that matrix can be pushed or pulled.
"""

from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr
from jax.flatten_util import ravel_pytree

from dualflat.execution.equations import inner_traces
from dualflat.execution.primitives import Kind, Operation
from dualflat.numerics.linalg import epsilon, or_one
from dualflat.staging.tracing import Staged


def with_both_modes(function: Staged, leaves: int = 1) -> Staged:
    """The function, differentiable both ways in its first argument, which has so many leaves."""
    kinds = set(_differentiated(function.program.jaxpr))
    is_unknown = Kind.UNKNOWN in kinds
    jacobian: Callable[..., Any]
    if Kind.REVERSE_RULE in kinds or (is_unknown and not _allows(jax.jacfwd, function, leaves)):
        jacobian = jax.jacrev
    elif Kind.WHILE in kinds or (is_unknown and not _allows(jax.jacrev, function, leaves)):
        jacobian = jax.jacfwd
    else:
        return function
    return eqx.tree_at(lambda f: f.evaluate, function, _Evaluate(function.evaluate, jacobian))


def _differentiated(jaxpr: Jaxpr) -> Iterator[Kind]:
    """The kinds of its operations. One with a forward rule of its own hides what it calls."""
    for equation in jaxpr.eqns:
        operation = Operation(equation)
        yield from operation.kinds
        if not operation.is_a(Kind.FORWARD_RULE, Kind.UNKNOWN):
            for body in inner_traces(equation):
                yield from _differentiated(body)


def _allows(jacobian: Callable[..., Any], function: Staged, leaves: int) -> bool:
    """Whether a mode works for so many of its first inputs. Only a trial tells, for an unknown."""
    jaxpr: Any = function.program.jaxpr

    def outputs(moved: list[Array], others: list[Array]) -> list[Array]:
        results = function.evaluate(jaxpr, function.constants, *moved, *others)
        return [a for a in results if eqx.is_inexact_array(a)]

    inputs = [var.aval for var in jaxpr.invars]
    try:
        _ = jax.jit(jacobian(outputs)).trace(inputs[:leaves], inputs[leaves:]).lojax
    except Exception:  # Each primitive has its own way to say so.
        return False
    return True


class _Evaluate(eqx.Module):
    evaluate: Callable[..., list[Any]]
    jacobian: Callable[..., Any] = eqx.field(static=True)

    def __call__(self, jaxpr: Jaxpr, constants: list[Array], *inputs: Array) -> list[Array]:
        def function(arrays: list[Array]) -> list[Array]:
            return self.evaluate(jaxpr, arrays[: len(constants)], *arrays[len(constants) :])

        return _call([*constants, *inputs], function=function, jacobian=self.jacobian)


@eqx.filter_custom_jvp
def _call(arrays: list[Any], *, function: Any, jacobian: Any) -> Any:
    return function(arrays)


@_call.def_jvp
def _call_jvp(primals: Any, tangents: Any, *, function: Any, jacobian: Any) -> tuple[Any, Any]:
    (arrays,) = primals
    moved = {i: v for i, v in enumerate(tangents[0]) if v is not None}

    def matrices(arrays: list[Any]) -> Any:
        def of_moved(some: dict[int, Array]) -> Any:
            return function([some.get(i, array) for i, array in enumerate(arrays)])

        return jacobian(of_moved)({i: arrays[i] for i in moved})

    def product(_value: Array, blocks: dict[int, Array]) -> Array:
        return sum(
            (jnp.tensordot(blocks[i], v, v.ndim) for i, v in moved.items()), jnp.zeros_like(_value)
        )

    values = _call(arrays, function=function, jacobian=jacobian)
    further = jacobian if jacobian is jax.jacfwd else _by_differences  # A pullback has none itself.
    return values, jax.tree.map(product, values, _call(arrays, function=matrices, jacobian=further))


def _by_differences(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return what `jax.jacfwd` would, by central differences.

    They are wide enough for a solver's own errors.
    """

    def jacobian(inputs: Any) -> Any:
        point, unravel = ravel_pytree(inputs)
        sizes = jnp.maximum(jnp.abs(point), 1e-2 * or_one(jnp.abs(point).max()))
        steps = epsilon(point) ** 0.25 * sizes
        found = jax.lax.map(
            lambda v: function(unravel(point + v)),
            jnp.concatenate([jnp.diag(steps), -jnp.diag(steps)]),
        )

        def blocks(values: Array) -> Any:
            ahead, behind = jnp.split(jnp.moveaxis(values, 0, -1), 2, -1)
            rows = jax.vmap(unravel)(((ahead - behind) / (2 * steps)).reshape(-1, point.size))
            return jax.tree.map(lambda a: a.reshape(values.shape[1:] + a.shape[1:]), rows)

        return jax.tree.map(blocks, found)

    return jacobian
