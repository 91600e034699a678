"""Does a function support both forward and reverse mode? If not, supply the missing one.

`fit` needs both JVPs and VJPs of a model. But a `while_loop` has no reverse mode, and a
`custom_vjp` function, such as an ODE solver with an adjoint, has no forward mode. For such a model
the whole Jacobian is formed in the mode that it has. A product with that matrix is linear, so JAX
can use it in either mode.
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
    """Return the function, made differentiable in both modes if its jaxpr allows only one.

    `leaves` counts the arrays in its first argument, which is the one that is differentiated.
    """
    kinds = set(_differentiated_kinds(function.program.jaxpr))
    is_unknown = Kind.UNKNOWN in kinds
    jacobian: Callable[..., Any]
    if Kind.REVERSE_RULE in kinds or (is_unknown and not _allows(jax.jacfwd, function, leaves)):
        jacobian = jax.jacrev
    elif Kind.WHILE in kinds or (is_unknown and not _allows(jax.jacrev, function, leaves)):
        jacobian = jax.jacfwd
    else:
        return function
    evaluate = _ThroughJacobian(function.evaluate, jacobian)
    return eqx.tree_at(lambda f: f.evaluate, function, evaluate)


def _differentiated_kinds(jaxpr: Jaxpr) -> Iterator[Kind]:
    """Yield the kinds of all operations that autodiff meets. A `custom_jvp` hides its body."""
    for equation in jaxpr.eqns:
        operation = Operation(equation)
        yield from operation.kinds
        if not operation.is_a(Kind.FORWARD_RULE, Kind.UNKNOWN):
            for body in inner_traces(equation):
                yield from _differentiated_kinds(body)


def _allows(jacobian: Callable[..., Any], function: Staged, leaves: int) -> bool:
    """Return whether `jacobian` can be traced. For an unknown primitive, only a trial tells."""
    jaxpr: Any = function.program.jaxpr

    def outputs(varied: list[Array], others: list[Array]) -> list[Array]:
        results = function.evaluate(jaxpr, function.constants, *varied, *others)
        return [a for a in results if eqx.is_inexact_array(a)]

    inputs = [var.aval for var in jaxpr.invars]
    try:
        _ = jax.jit(jacobian(outputs)).trace(inputs[:leaves], inputs[leaves:]).lojax
    except Exception:  # Primitives raise many kinds of error for a missing rule.
        return False
    return True


class _ThroughJacobian(eqx.Module):
    """A replacement for `Staged.evaluate`, whose JVP is a product with an explicit Jacobian."""

    evaluate: Callable[..., list[Any]]
    jacobian: Callable[..., Any] = eqx.field(static=True)

    def __call__(self, jaxpr: Jaxpr, constants: list[Array], *inputs: Array) -> list[Array]:
        def function(arrays: list[Array]) -> list[Array]:
            return self.evaluate(jaxpr, arrays[: len(constants)], *arrays[len(constants) :])

        return _call([*constants, *inputs], function=function, jacobian=self.jacobian)


@eqx.filter_custom_jvp
def _call(arrays: list[Any], *, function: Any, jacobian: Any) -> Any:
    """Return `function(arrays)`. Its derivative rule calls `jacobian`, such as `jax.jacrev`."""
    return function(arrays)


@_call.def_jvp
def _call_jvp(primals: Any, tangents: Any, *, function: Any, jacobian: Any) -> tuple[Any, Any]:
    """Form the Jacobian in the inputs that have tangents, and multiply it by those tangents."""
    (arrays,) = primals
    nonzero_tangents = {i: v for i, v in enumerate(tangents[0]) if v is not None}

    def matrices(arrays: list[Any]) -> Any:
        def of_varied(some: dict[int, Array]) -> Any:
            return function([some.get(i, array) for i, array in enumerate(arrays)])

        return jacobian(of_varied)({i: arrays[i] for i in nonzero_tangents})

    def product(_value: Array, blocks: dict[int, Array]) -> Array:
        terms = (jnp.tensordot(blocks[i], v, v.ndim) for i, v in nonzero_tangents.items())
        return sum(terms, jnp.zeros_like(_value))

    values = _call(arrays, function=function, jacobian=jacobian)
    # A `custom_vjp`'s backward pass need not be differentiable, so the next order is numerical.
    next_jacobian = jacobian if jacobian is jax.jacfwd else _by_differences
    jacobians = _call(arrays, function=matrices, jacobian=next_jacobian)
    return values, jax.tree.map(product, values, jacobians)


def _by_differences(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return what `jax.jacfwd` would, by central differences.

    The relative step is ε^¼, wider than usual, because an ODE solver's error is far above rounding.
    """

    def jacobian(inputs: Any) -> Any:
        point, unravel = ravel_pytree(inputs)
        sizes = jnp.maximum(jnp.abs(point), 1e-2 * or_one(jnp.abs(point).max()))
        steps = epsilon(point) ** 0.25 * sizes
        shifted = jax.lax.map(
            lambda v: function(unravel(point + v)),
            jnp.concatenate([jnp.diag(steps), -jnp.diag(steps)]),
        )

        def blocks(values: Array) -> Any:
            ahead, behind = jnp.split(jnp.moveaxis(values, 0, -1), 2, -1)
            rows = jax.vmap(unravel)(((ahead - behind) / (2 * steps)).reshape(-1, point.size))
            return jax.tree.map(lambda a: a.reshape(values.shape[1:] + a.shape[1:]), rows)

        return jax.tree.map(blocks, shifted)

    return jacobian
