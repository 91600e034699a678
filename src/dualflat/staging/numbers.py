"""Which Python numbers in a function change from one call to the next? Make them inputs.

A jaxpr holds a Python number as a literal, which lets the compiler simplify around it. But a sweep
over `lambda w: strength * jnp.sum(w**2)` would then compile a program for each `strength`. So
`Staged` remembers the literals of each function. One that has been seen to change is lifted into
the jaxpr's constants, and from then on the sweep shares one program.
"""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from dualflat.execution.equations import retraced
from dualflat.execution.policy import CACHE_SIZE
from dualflat.execution.primitives import Equation
from dualflat.execution.values import from_numpy


@lru_cache(CACHE_SIZE)
def _history(_primitives: Hashable) -> dict[Hashable, float | None]:
    """Return the record of literals for all jaxprs with this sequence of primitives.

    It maps (equation, operand) to the value seen there, or to `None` once that has changed. If two
    functions share a record by chance, that costs only speed.
    """
    return {}


def with_changing_numbers_lifted(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Return the jaxpr with each float literal that has ever changed turned into a constant."""
    equations: list[Equation] = closed.jaxpr.eqns
    history = _history(tuple(equation.primitive for equation in equations))
    lifted: dict[Equation, dict[int, Any]] = {}
    for line, equation in enumerate(equations):
        for i, atom in enumerate(equation.invars):
            aval = atom.aval
            if isinstance(atom, Literal) and aval.dtype.kind == "f" and not aval.shape:
                value = float(atom.val)
                if not np.isnan(value) and history.setdefault((line, i), value) != value:
                    history[line, i] = None
                    number = from_numpy(np.asarray(value, aval.dtype), aval)
                    lifted.setdefault(equation, {})[i] = number
    if not lifted:
        return closed

    return retraced(closed, lambda equation: lifted.get(equation, {}), enters=lambda _: False)
