"""A cost model that decides when a jaxpr should be compiled instead of interpreted on NumPy.

This is the ski-rental problem. Compiling is a purchase, whose *price* is paid once. Each run on
NumPy pays *rent*: the time that it loses against compiled code. `lazy_jit` and the interpreter's
loops each keep an `Account`, and compile once the rent reaches the price. For example, 100
additions of small arrays cost about 0.1 s to compile and lose 0.09 ms per run, so they are compiled
after about 1,100 runs.

All costs are in seconds. They are counted from the jaxpr and never timed, so a program takes the
same route in every run.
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
"""These XLA options trade run time for compile time, for a long program that runs briefly."""

# Raising a price keeps programs on NumPy for longer, and raising a rent compiles them sooner.
_PRICE_PER_PROGRAM = 4e-2
_PRICE_PER_EQUATION = 6e-4
_RENT_PER_CALL = 9e-7
_RENT_PER_ENTRY = 5e-10

_CALLS = {Kind.RANDOM: 100, Kind.SLOW: 15}
_CALLS |= dict.fromkeys([Kind.DOT, Kind.REDUCTION, Kind.SELECT, Kind.PAD], 2)
"""An operation of each kind takes as long as this many simple NumPy calls, and any other as one."""

_equation_counts: WeakKeyDictionary[Jaxpr, int] = WeakKeyDictionary()


def _equation_count(equation: Equation) -> int:
    """Count an equation and all the equations in its inner jaxprs."""
    total = 1
    if equation.params:
        for body in inner_traces(equation):
            if body not in _equation_counts:
                _equation_counts[body] = sum(map(_equation_count, body.eqns))
            total += _equation_counts[body]
    return total


_entry_counts: WeakKeyDictionary[Jaxpr, float] = WeakKeyDictionary()


def entries(trace: Any) -> float:
    """Return the total size of all the arrays that a jaxpr computes, or ∞ if it has a `while`."""
    jaxpr = getattr(trace, "jaxpr", trace)
    if jaxpr not in _entry_counts:
        total = 1.0
        for equation in jaxpr.eqns:
            operation = Operation(equation)
            iterations = operation.length if operation.is_a(Kind.SCAN) else 1
            iterations = inf if operation.is_a(Kind.WHILE) else iterations
            total += iterations * sum(map(entries, inner_traces(equation)))
            total += sum(prod(getattr(var.aval, "shape", ())) for var in equation.outvars)
        _entry_counts[jaxpr] = total
    return _entry_counts[jaxpr]


def rent(operation: Operation) -> float:
    """Estimate how many seconds longer one primitive takes on NumPy than in a compiled program."""
    if operation.is_a(Kind.VIEW):
        return _RENT_PER_CALL
    equation = operation.equation
    # A matrix product reads its operands no more slowly through BLAS than in compiled code.
    atoms: list[Any] = [] if operation.is_a(Kind.READ, Kind.DOT) else equation.invars
    size = max(prod(atom.aval.shape) for atom in [*atoms, *equation.outvars])
    return _calls(operation.kinds) * (_RENT_PER_CALL + _RENT_PER_ENTRY * size)


@cache
def _calls(kinds: frozenset[Kind]) -> int:
    return max((_CALLS.get(kind, 1) for kind in kinds), default=1)


class Account:
    """The rent that some equations have paid on NumPy, and the price of compiling them.

    It applies the ski-rental rule (Karlin et al., 1988): buy once the rent paid reaches the price.
    However many runs follow, the time lost is at most twice that of the best choice in hindsight.
    """

    def __init__(self, equations: list[Equation]) -> None:
        self.price = _PRICE_PER_PROGRAM + _PRICE_PER_EQUATION * sum(map(_equation_count, equations))
        self.paid = 0.0

    def should_buy(self, next_rent: float) -> bool:
        """Return whether to compile now, given the rent that the next run would cost."""
        return self.paid + next_rent >= self.price
