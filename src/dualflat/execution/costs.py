"""Estimates, in seconds, of what compiling a trace costs and of what it would save.

They are counted from the trace, never timed, so a program takes the same route in every run.
"""

from functools import cache
from math import inf, prod
from typing import Any
from weakref import WeakKeyDictionary

import jax
from jax.extend.core import Jaxpr

from dualflat.execution.equations import inner_traces
from dualflat.execution.primitives import Equation, Kind, Operation

QUICK_COMPILATION: dict[str, Any] = {
    "xla_backend_optimization_level": 1,
    "xla_cpu_parallel_codegen_split_count": 1,
} | ({"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {})
"""XLA's options for a long program that runs for only seconds, so that compiling is what counts."""

_PER_PROGRAM = 4e-2
_PER_EQUATION = 6e-4
_PER_CALL = 9e-7
_PER_ENTRY = 5e-10

_CALLS = {Kind.RANDOM: 100, Kind.SLOW: 15}
_CALLS |= dict.fromkeys([Kind.DOT, Kind.REDUCTION, Kind.SELECT, Kind.PAD], 2)
"""How many calls of NumPy an operation is worth."""

_lengths: WeakKeyDictionary[Jaxpr, int] = WeakKeyDictionary()


def price(equations: list[Equation]) -> float:
    """The time that it takes to compile them."""
    return _PER_PROGRAM + _PER_EQUATION * sum(map(_length, equations))


def _length(equation: Equation) -> int:
    total = 1
    if equation.params:
        for body in inner_traces(equation):
            if body not in _lengths:
                _lengths[body] = sum(map(_length, body.eqns))
            total += _lengths[body]
    return total


_entries: WeakKeyDictionary[Jaxpr, float] = WeakKeyDictionary()


def entries(trace: Any) -> float:
    """How many numbers a trace computes. A `while` loop has no bound."""
    jaxpr = getattr(trace, "jaxpr", trace)
    if jaxpr not in _entries:
        total = 1.0
        for equation in jaxpr.eqns:
            operation = Operation(equation)
            turns = operation.length if operation.is_a(Kind.SCAN) else 1
            turns = inf if operation.is_a(Kind.WHILE) else turns
            total += turns * sum(map(entries, inner_traces(equation)))
            total += sum(prod(getattr(var.aval, "shape", ())) for var in equation.outvars)
        _entries[jaxpr] = total
    return _entries[jaxpr]


def rent(operation: Operation) -> float:
    """How much longer one primitive takes on NumPy than within a compiled program."""
    if operation.is_a(Kind.VIEW):
        return _PER_CALL
    equation = operation.equation
    atoms: list[Any] = [] if operation.is_a(Kind.READ) else equation.invars
    entries = max(prod(atom.aval.shape) for atom in [*atoms, *equation.outvars])
    return _calls(operation.kinds) * (_PER_CALL + _PER_ENTRY * entries)


@cache
def _calls(kinds: frozenset[Kind]) -> int:
    return max((_CALLS.get(kind, 1) for kind in kinds), default=1)


class Account:
    """The ski-rental rule: buy once the rent paid reaches the price (Karlin et al., 1988).

    Whatever follows, the time lost is then at most twice that of the best choice in hindsight.
    """

    def __init__(self, equations: list[Equation]) -> None:
        self.price, self.paid = price(equations), 0.0

    def should_buy(self, next_rent: float) -> bool:
        return self.paid + next_rent >= self.price
