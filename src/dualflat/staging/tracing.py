"""`Staged`: a user's function, traced to a jaxpr that can be compared, analysed and compiled.

Every entry point stages the functions that it is given. For `lambda w: x @ w`, the result holds a
jaxpr with one `dot_general`, and the array `x` as a separate constant. The rest of this file
compiles methods that call such functions, and answers two simple questions of dataflow: which
outputs depend on an input, and which inputs are multiplied together.
"""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache, wraps
from itertools import product
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jaxtyping import PyTree

from dualflat.execution.equations import is_reference, opened, retraced
from dualflat.execution.marks import Mark, has_mark, is_part_of_jax
from dualflat.execution.policy import lazy_jit
from dualflat.execution.primitives import Kind, Operation
from dualflat.execution.values import owned
from dualflat.numerics.control import device_put
from dualflat.numerics.linalg import namespace
from dualflat.staging.fingerprint import fingerprint
from dualflat.staging.numbers import with_changing_numbers_lifted

T = TypeVar("T")


def full_precision() -> AbstractContextManager:
    """Return a context in which matrix products keep all their digits.

    Accelerators round the factors of a product by default, which a factorisation would magnify.
    """
    return jax.default_matmul_precision("highest")


@dataclass(frozen=True)
class _Program:
    """A jaxpr that compares equal to every other jaxpr of the same computation."""

    jaxpr: Jaxpr = field(compare=False)
    identity: object
    output_structure: jax.tree_util.PyTreeDef


@lru_cache(maxsize=1024)
def _identity(_fingerprint: Hashable) -> object:
    """Return one object for all equal fingerprints, so that `jit` can compare them quickly."""
    return object()


class Staged(eqx.Module):
    """A user's function, split into its jaxpr and the arrays that it closes over.

    `jit` recognises a function by identity. It compiles each new lambda again, and it keeps using
    the old data after a variable that the function reads has changed. Passed to `jit` as an
    argument, a staged function does neither.
    """

    program: _Program = eqx.field(static=True)
    constants: list[Any]
    evaluate: Callable[..., list[Any]]
    """The interpreter, called with (jaxpr, constants, *inputs). An analysis may replace it."""

    def __init__(self, function: Callable[..., PyTree], *examples: PyTree, precise: bool = True):
        """Trace `function(*examples)`. If `precise`, its matrix products ask for full precision."""
        # The new lambda gets past JAX's cache of traces.
        trace = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)
        try:
            with full_precision() if precise else nullcontext():
                closed, output = trace(*jax.tree.map(_without_mesh, examples))
                closed = with_changing_numbers_lifted(_with_all_arrays_outside(closed))
                identity = _identity(fingerprint(closed.jaxpr))
        except jax.errors.TracerArrayConversionError as error:
            error.add_note(
                "Your function must compute with `jax.numpy`. Convert any pandas object that it "
                "reads with `.to_numpy()` first."
            )
            raise
        self.program = _Program(closed.jaxpr, identity, jax.tree.structure(output))
        self.constants = device_put([*map(owned, closed.consts)])
        self.evaluate = jax.tree_util.Partial(jax.core.eval_jaxpr)

    def __call__(self, *args: PyTree) -> PyTree:
        leaves = self.evaluate(self.program.jaxpr, self.constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(self.program.output_structure, leaves)

    @property
    def output_shapes(self) -> PyTree:
        """Return the result's pytree, with a shape and dtype in place of each array."""
        outputs: Any = self.program.jaxpr.outvars
        shapes = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in outputs]
        return jax.tree.unflatten(self.program.output_structure, shapes)

    @property
    def footprint(self) -> int:
        """Return the number of entries in the largest array that the function computes."""
        equations: Any = self.program.jaxpr.eqns
        return max([1] + [var.aval.size for equation in equations for var in equation.outvars])

    def depends_on_first(self, leaves: int) -> bool:
        """Return whether any output is computed from the first `leaves` inputs."""
        return any(_outputs_reached(self.program.jaxpr, leaves))


def _with_all_arrays_outside(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Inline the user's `jit`s that close over NumPy arrays, so that those can be copied."""
    if not any(map(_holds_arrays, map(Operation, closed.jaxpr.eqns))):
        return closed
    return retraced(closed, lambda _: {}, enters=_holds_arrays)


def _holds_arrays(call: Operation) -> bool:
    """Return whether a call of the user's, or one within it, closes over a NumPy array."""
    if not call.is_a(Kind.TRANSPARENT) or has_mark(call, Mark.LIBRARY):
        return False
    body, constants = opened(call.body)
    if any(isinstance(a, np.ndarray) for a in constants):
        return not is_part_of_jax(call)
    return any(map(_holds_arrays, map(Operation, body.eqns)))


def _without_mesh(example: Any) -> Any:
    """Return an array's shape and dtype without its sharding, so the jaxpr can run on any mesh."""
    if not isinstance(example, jax.Array):
        return example
    return jax.ShapeDtypeStruct(
        example.shape, example.dtype, weak_type=jax.typeof(example).weak_type
    )


@lazy_jit
def compiled(owner: Any, method: str, *args: Any, **options: Any) -> Any:
    """Call a method under `jit`, where a value outside its domain gives NaN and not an error."""
    return getattr(owner, method)(*args, **options)


def kernel(method: Callable[..., T], compiler: Any = lazy_jit) -> Callable[..., T]:
    """Compile a method of a module that has a `dtype`, for a solver to call in its loop.

    Float arguments are cast to that dtype, and products keep full precision. If no argument is a
    JAX array, the results are NumPy arrays, so that the solver's own arithmetic needs no compiling.
    `compiler` may replace `lazy_jit` with a decorator of the same signature.
    """

    @wraps(method)
    def precisely(*args: object, **static: Hashable) -> T:
        with full_precision():  # Derivative rules are traced only now.
            return method(*args, **static)

    jitted = compiler(precisely, is_kernel=True)

    @wraps(method)
    def call(self: Any, *arrays: Any, **static: Hashable) -> T:
        arrays = jax.tree.map(lambda a: a.astype(self.dtype) if a.dtype.kind == "f" else a, arrays)
        result = jitted(self, *arrays, **static)
        xp = namespace(*jax.tree.leaves(arrays))
        return jax.tree.map(np.asarray, result) if xp is np else result

    return call


def outputs_that_vary(function: Callable[[jax.Array], PyTree], x: jax.Array) -> list[bool]:
    """Return, for each leaf of `function(x)`, whether it is computed from `x`."""
    jaxpr = jax.make_jaxpr(function)(x).jaxpr
    return _outputs_reached(jaxpr, len(jaxpr.invars))


def _outputs_reached(jaxpr: Jaxpr, inputs: int) -> list[bool]:
    """Return, for each output, whether it is computed from any of the first `inputs` inputs."""
    reached: set[Any] = set(jaxpr.invars[:inputs])

    def is_reached(atom: Any) -> bool:
        return not isinstance(atom, Literal) and atom in reached

    for equation in jaxpr.eqns:
        if any(map(is_reached, equation.invars)):
            reached.update(equation.outvars, filter(is_reference, equation.invars))
    return [is_reached(atom) for atom in jaxpr.outvars]


def paired_inputs(function: Callable[..., PyTree], *args: PyTree) -> set[tuple[int, int]]:
    """Return the pairs (i, j) of leaves of `args` that are multiplied entry by entry.

    For `x @ w`, entry k of `w` meets entry k of `x`, so it can take the name of that column. A leaf
    is followed only while its entries stay in order.
    """
    pairs: set[tuple[int, int]] = set()

    def follow(jaxpr: Jaxpr, inputs: list[set[int]]) -> list[set[int]]:
        """Return the leaves that each output comes from in order, and record their products."""
        sources = dict(zip(jaxpr.invars, inputs, strict=True))

        def origins(atoms: list[Any]) -> list[set[int]]:
            return [
                set() if isinstance(atom, Literal) else sources.get(atom, set()) for atom in atoms
            ]

        for equation in jaxpr.eqns:
            operation, operands = Operation(equation), origins(equation.invars)
            if operation.is_a(Kind.DOT, Kind.MULTIPLY):
                left, right = operands
                pairs.update(product(left, right), product(right, left))
            if operation.is_a(Kind.TRANSPARENT):
                results = follow(opened(operation.body)[0], operands)
                sources.update(zip(equation.outvars, results, strict=True))
            elif not operation.is_a(Kind.REORDERING, Kind.UNKNOWN):
                sources.update(dict.fromkeys(equation.outvars, set().union(*operands)))
        return origins(jaxpr.outvars)

    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    follow(jaxpr, [{i} for i in range(len(jaxpr.invars))])
    return pairs
