"""Everything that looks inside JAX's traces. Jaxprs differ between versions, so it is all here."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache, wraps
from inspect import getfullargspec
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jaxtyping import PyTree

from dualflat.numerics.linalg import namespace

T = TypeVar("T")


def is_concrete(tree: PyTree) -> bool:
    """Whether the values can be read now, as they cannot under `jit`, `vmap` or `grad`."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


@dataclass(frozen=True)
class _Program:
    """A trace that equals every other trace of the same computation."""

    jaxpr: Jaxpr = field(compare=False)
    fingerprint: Hashable
    output_structure: Any


@lru_cache(maxsize=1024)
def _evaluator(program: _Program) -> Callable[..., PyTree]:
    """One function object for all equal programs."""

    def evaluate(constants: list[Any], *args: PyTree) -> PyTree:
        leaves = jax.core.eval_jaxpr(program.jaxpr, constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(program.output_structure, leaves)

    return evaluate


class Staged(eqx.Module):
    """A user's function, split into its computation and the arrays that it closes over.

    `jit` recognises a function by identity. It compiles each new lambda again, and it keeps using
    the old data after a variable that the function reads has changed. Passed to `jit` as an
    argument, a staged function does neither.
    """

    evaluate: Callable[..., PyTree] = eqx.field(static=True)
    constants: list[Any]

    def __init__(self, function: Callable[..., PyTree], *example_args: PyTree):
        # The new lambda gets past JAX's cache of traces.
        trace = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)
        closed, output = trace(*example_args)
        program = _Program(closed.jaxpr, _describe(closed.jaxpr), jax.tree.structure(output))
        self.evaluate = _evaluator(program)
        self.constants = jax.device_put(list(closed.consts))

    def __call__(self, *args: PyTree) -> PyTree:
        return self.evaluate(self.constants, *args)


def kernel(method: Callable[..., T]) -> Callable[..., T]:
    """Compile a method of a module with a `dtype`. Given NumPy arrays, it returns NumPy arrays."""
    compiled = jax.jit(method, static_argnames=getfullargspec(method).kwonlyargs)

    @wraps(method)
    def call(self: Any, *arrays: Any, **static: Hashable) -> T:
        result = compiled(self, *(array.astype(self.dtype) for array in arrays), **static)
        return jax.tree.map(np.asarray, result) if namespace(*arrays) is np else result

    return call


def _describe(jaxpr: Jaxpr) -> Hashable:
    """The operations and their wiring, without the values of the constants."""
    numbers = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    lines: list[Hashable] = [(len(jaxpr.constvars), *(var.aval for var in numbers))]

    def operands(atoms: list[Any]) -> Hashable:
        return tuple(
            (atom.aval, _freeze(np.asarray(atom.val)))
            if isinstance(atom, Literal)
            else numbers[atom]
            for atom in atoms
        )

    for line, equation in enumerate(jaxpr.eqns):
        # A derivative rule is a new object in each trace, but follows from the function's body.
        custom = equation.primitive.name.startswith(("custom_jvp", "custom_vjp"))
        options = equation.params["call_jaxpr"] if custom else tuple(equation.params.items())
        lines.append((equation.primitive, _freeze(options), operands(equation.invars)))
        numbers.update({var: (line, i) for i, var in enumerate(equation.outvars)})  # type: ignore[misc]
    return (*lines, operands(jaxpr.outvars))


def _freeze(value: Any) -> Hashable:
    if isinstance(value, ClosedJaxpr):
        return _describe(value.jaxpr), _freeze([np.asarray(c) for c in value.consts])
    if isinstance(value, Jaxpr):
        return _describe(value)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, tuple | list):
        return tuple(_freeze(item) for item in value)
    return value


def outputs_that_vary(function: Callable[[jax.Array], PyTree], x: jax.Array) -> list[bool]:
    """For each leaf of `function(x)`, whether any chain of operations leads to it from `x`."""
    jaxpr = jax.make_jaxpr(function)(x).jaxpr
    reached = set(jaxpr.invars)

    def is_reached(atom: Any) -> bool:
        return not isinstance(atom, Literal) and atom in reached

    for equation in jaxpr.eqns:
        if any(map(is_reached, equation.invars)):
            reached.update(equation.outvars)
    return [is_reached(atom) for atom in jaxpr.outvars]
