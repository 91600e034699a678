"""NumPy implementations of JAX's primitives, which match XLA's results in corner cases too.

`RULES` maps a primitive's name to its *rule*. A rule takes an equation of a jaxpr, and returns a
function from NumPy operands to the result, or `None` to leave these parameters to XLA. The
interpreter makes that function once and calls it often, so the rule does all the work that does not
depend on the operands' values.
"""

from collections.abc import Callable
from typing import Any

from dualflat.execution.primitives import Equation
from dualflat.execution.rules import elementwise, indexing, linalg, random, shapes

RULES: dict[str, Callable[[Equation], Callable[..., Any] | None]] = (
    elementwise.RULES | shapes.RULES | indexing.RULES | linalg.RULES | random.RULES
)
