"""Does a function mean the same if its integer arguments are given in a wider dtype?

`stage_rows` would like to pass integer data as floats, since `age**2` overflows in `int8`. But a
model of images may divide by `iinfo(x.dtype).max`, or rescale only if it gets `uint8`, or flip
bits. Widening would silently change such a model.

So the function is traced with both dtypes, and the two jaxprs are compared, source expression by
source expression. They must have the same expressions and the same literals, and no operation whose
result depends on the dtype may have had its dtype changed.
"""

from collections import defaultdict
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal
from jax.extend.source_info_util import summarize

from dualflat.execution.equations import inner_traces
from dualflat.execution.marks import Mark, has_mark, is_library_code, is_part_of_jax
from dualflat.execution.primitives import MODULAR_FUNCTIONS, Equation, Kind, Operation


def means_the_same(narrow: Jaxpr, wide: Jaxpr) -> bool:
    """Return whether two jaxprs of one function, for narrow and wide dtypes, have one meaning."""
    before, after = _expressions(narrow), _expressions(wide)
    if before.keys() != after.keys():
        return False
    if any(_opaque_inputs(before[key]) != _opaque_inputs(after[key]) for key in before):
        return False
    # An expression such as `2**x` traces to other primitives for floats. That is JAX's choice, and
    # keeps the meaning, so only expressions with the same primitives are compared.
    pairs = [
        pair
        for location, operations in before.items()
        if [*map(_name, operations)] == [*map(_name, after[location])]
        for pair in zip(operations, after[location], strict=True)
    ]
    widened = [a for a, b in pairs if _integer_dtypes(a) != _integer_dtypes(b)]
    made_float = [a for a, b in pairs if _integer_dtypes(a) and not _integer_dtypes(b)]
    # `x % 100` needs an integer's exact digits, but a product needs a float's range even more.
    needs_digits = any(_name(a) in MODULAR_FUNCTIONS for a in made_float)
    is_changed = (
        any(a.is_a(Kind.READING_BITS) for a in widened)
        or any(a.is_a(Kind.TRUNCATING) for a in made_float)
        or (needs_digits and not any(a.is_a(Kind.PRODUCT) for a in made_float))
    )
    return not is_changed and all(_has_same_numbers(a.equation, b.equation) for a, b in pairs)


def _expressions(jaxpr: Jaxpr) -> dict[str, list[Operation]]:
    """Group the operations that the user wrote by their source location. Skip the library's."""
    by_location = defaultdict(list)

    def walk(body: Jaxpr) -> None:
        for equation in body.eqns:
            operation = Operation(equation)
            if is_library_code(equation) or has_mark(operation, Mark.LIBRARY):
                continue
            if not _is_promotion(operation):
                by_location[summarize(equation.source_info)].append(operation)
            for inner in () if is_part_of_jax(operation) else inner_traces(equation):
                walk(inner)

    walk(jaxpr)
    return by_location


def _is_promotion(operation: Operation) -> bool:
    """Return whether a cast may be JAX's type promotion, which never goes below 32-bit integers."""
    if not operation.is_a(Kind.CONVERT):
        return False
    return not (jnp.issubdtype(operation.dtype, jnp.integer) and operation.dtype.itemsize < 4)


def _opaque_inputs(operations: list[Operation]) -> list[list[np.dtype]]:
    """Return the integer dtypes that go into unknown primitives, which may depend on the dtype."""
    unknown = [a for a in operations if a.is_a(Kind.UNKNOWN) and not inner_traces(a.equation)]
    return [*filter(None, map(_integer_dtypes, unknown))]


def _name(operation: Operation) -> str:
    """Return the name of the primitive, or for a `jit` that of the function that it calls."""
    return operation.label if operation.is_a(Kind.JIT) else operation.name


def _integer_dtypes(operation: Operation) -> list[np.dtype]:
    """Return the dtypes of those operands that are integers, and not literals."""
    arrays = [atom.aval for atom in operation.equation.invars if not isinstance(atom, Literal)]
    dtypes: list[Any] = [getattr(a, "dtype", bool) for a in arrays]
    return [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.integer)]


def _has_same_numbers(first: Equation, second: Equation) -> bool:
    """Return whether two equations have the same scalar literals, up to the coarsest rounding."""
    return all(
        np.isclose(complex(a.val), complex(b.val), jnp.finfo(jnp.bfloat16).eps, 0, equal_nan=True)
        for a, b in zip(first.invars, second.invars, strict=False)
        if isinstance(a, Literal) and isinstance(b, Literal) and np.ndim(a.val) == 0
    )
