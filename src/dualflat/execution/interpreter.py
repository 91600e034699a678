"""An interpreter that runs a jaxpr as a flat list of NumPy calls, so that nothing is compiled.

`lazy_jit` builds a `Program` for a function's first runs. For `sin(x) * sin(x)` it holds two calls:
`np.sin` from slot 0 into slot 1, and a product of slot 1 with itself. A primitive that has no NumPy
rule is compiled by XLA on its own, and so is a loop that turns out to be long.

Costs are in the terms of `costs.py`: *rent* is the time that a run on NumPy loses against compiled
code, and the *price* is the time that compiling takes.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from dualflat.execution import costs
from dualflat.execution.equations import (
    NeedsCompiling,
    apply_equation,
    callee,
    opened,
    scan_parts,
    shape_and_dtype,
)
from dualflat.execution.primitives import Equation, Kind, Operation
from dualflat.execution.rules import RULES
from dualflat.execution.subnormals import flushed, rerun_flushed
from dualflat.execution.values import from_numpy, has_numpy_form, to_numpy


class Meter:
    """A whole program's price, and the rent paid so far by it, its loops and its branches."""

    def __init__(self, price: float) -> None:
        self.seconds, self.price = 0.0, price


class _Step(NamedTuple):
    """One equation of a program, with the slots of its operands and its results."""

    operation: Operation
    is_understood: bool
    """Whether the table of primitives covers all its parameters, so that NumPy may run it."""
    inputs: list[int]
    outputs: list[int]


class Program:
    """A closed jaxpr, prepared to run on NumPy.

    Calls are inlined, and common subexpressions and dead code are eliminated. Each value lives in a
    numbered slot, which is cleared after its last use.

    Attributes:
        slots: The constants, and `None` in the slots of inputs and intermediate results.
        calls: For each step, its function, the slots of its operands, the slot or slots of its
            results, and the slots to clear after it.
        rent: The least rent that one run pays, including that of its scans.

    Raises:
        NeedsCompiling: If the jaxpr has side effects, or values that NumPy cannot hold.
    """

    def __init__(self, closed: ClosedJaxpr, meter: Meter) -> None:
        if closed.jaxpr.effects:
            raise NeedsCompiling
        self.meter, self.arity = meter, len(closed.jaxpr.invars)
        self.slots: list[Any] = [None] * self.arity
        self._steps: list[_Step] = []
        self._seen: dict[Hashable, Any] = {}
        self.outputs = self._inline(closed, list(range(self.arity)))
        self.calls: list[tuple[Callable[..., Any], list[int], Any, list[int]]] = []
        self.rent = 0.0
        self._primitive_rent = 0.0
        self._schedule()
        del self._steps, self._seen

    def __call__(self, *inputs: Any) -> list[Any]:
        self.meter.seconds += self._primitive_rent
        slots = self.slots.copy()
        slots[: self.arity] = inputs
        for function, operands, target, dead in self.calls:
            try:  # The common arities are written out, because this loop is the hot path.
                if len(operands) == 2:
                    result = function(slots[operands[0]], slots[operands[1]])
                elif len(operands) == 1:
                    result = function(slots[operands[0]])
                else:
                    result = function(*[slots[i] for i in operands])
            except FloatingPointError:  # An underflow, which XLA would round to 0.
                result = rerun_flushed(function, [slots[i] for i in operands])
            if type(target) is int:
                slots[target] = result
            else:
                for i, part in zip(target, result, strict=True):
                    slots[i] = part
            for i in dead:
                slots[i] = None
        return [slots[i] for i in self.outputs]

    def _inline(self, closed: ClosedJaxpr, inputs: list[int]) -> list[int]:
        """Add the equations of a jaxpr that reads these slots, and return its output slots."""
        jaxpr, constants = opened(closed)
        slot_of = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, constants, strict=True):
            slot_of[var] = self._constant(value, var.aval)

        def slots_of(atoms: Sequence[Any]) -> list[int]:
            return [self._literal(a) if isinstance(a, Literal) else slot_of[a] for a in atoms]

        for equation in jaxpr.eqns:
            slot_of.update(zip(equation.outvars, self._add(equation, slots_of(equation.invars))))  # noqa: B905
        return slots_of(jaxpr.outvars)

    def _add(self, equation: Equation, operands: list[int]) -> list[int]:
        """Add an equation unless an equal one is already there, and return its output slots."""
        operation = Operation(equation)
        is_understood = not operation.is_a(Kind.UNKNOWN) and operation.has_plain_context
        if is_understood and operation.is_a(Kind.CALL):
            return self._inline(*callee(operation, operands))
        if is_understood and _changes_nothing(operation):
            return operands
        key = (operation.name, *operands, *equation.params.values()) if is_understood else object()
        if key not in self._seen:
            self._seen[key] = list(range(len(self.slots), len(self.slots) + len(equation.outvars)))
            self.slots += [None] * len(equation.outvars)
            self._steps.append(_Step(operation, is_understood, operands, self._seen[key]))
        return self._seen[key]

    def _literal(self, literal: Any) -> int:
        """Return the slot of a literal. Equal scalars share one."""
        if literal.aval.shape:
            return self._constant(literal.val, literal.aval)
        key = literal.aval.dtype, np.asarray(literal.val).tobytes()
        if key not in self._seen:
            self._seen[key] = self._constant(literal.val, literal.aval)
        return self._seen[key]

    def _constant(self, value: Any, aval: Any) -> int:
        """Store a constant in a new slot, and return that slot."""
        if isinstance(value, jax.core.Tracer) or not has_numpy_form(aval):
            raise NeedsCompiling
        # A program outlives its call, so it must not see later changes to the caller's array.
        self.slots.append(flushed(to_numpy(value, aval)).copy())
        return len(self.slots) - 1

    def _schedule(self) -> None:
        """Fill `calls` with the steps that the outputs need, and find each value's last use."""
        needed = set(self.outputs)
        for operation, is_understood, operands, outputs in reversed(self._steps):
            if needed.isdisjoint(outputs):
                continue
            function = self._function(operation, is_understood)
            dead = [i for i in operands if i not in needed]
            target = outputs if operation.equation.primitive.multiple_results else outputs[0]
            self.calls.append((function, operands, target, dead))
            needed.update(operands)
        self.calls.reverse()
        self.rent += self._primitive_rent

    def _function(self, operation: Operation, is_understood: bool) -> Callable[..., Any]:
        """Return the Python function that runs one equation, and add its cost to the rent."""
        equation, name = operation.equation, operation.name
        if not all(has_numpy_form(atom.aval) for atom in [*equation.invars, *equation.outvars]):
            raise NeedsCompiling
        if is_understood and operation.is_a(*_CONTROL):
            (kind,) = operation.kinds
            control = _CONTROL[kind](operation, self.meter)
            self.rent += control.rent
            return control
        self._primitive_rent += costs.rent(operation)
        function = RULES[name](equation) if is_understood and name in RULES else None
        if function is None:
            function = _Compiled(equation)
            self.rent += function.account.price
        return function


def _changes_nothing(operation: Operation) -> bool:
    """Return whether an operation returns its operands as they are, so that it can be skipped."""
    if operation.is_a(Kind.CONVERT):
        return operation.equation.invars[0].aval.dtype == operation.dtype
    if operation.is_a(Kind.PLACE):
        return not jax.tree.leaves(operation.devices)
    return operation.is_a(Kind.IDENTITY)


class _Compiled:
    """One equation that XLA compiles by itself. It takes and returns NumPy values."""

    def __init__(self, equation: Equation) -> None:
        self.equation, self.account = equation, costs.Account([equation])

    @cached_property
    def _jitted(self) -> Callable[..., list[Any]]:
        return jax.jit(partial(apply_equation, self.equation))

    def __call__(self, *operands: Any) -> Any:
        equation = self.equation
        with jax.core.eval_context():  # An outer `jit` may be tracing.
            inputs = [
                from_numpy(a, atom.aval) for a, atom in zip(operands, equation.invars, strict=True)
            ]
            outputs = zip(self._jitted(inputs), equation.outvars, strict=True)
            results = [flushed(to_numpy(a, var.aval)) for a, var in outputs]
        return results if equation.primitive.multiple_results else results[0]


class _Control(_Compiled):
    """A loop or a branch, which runs on NumPy until its own rent would pay for compiling it."""

    def __init__(self, operation: Operation, meter: Meter) -> None:
        super().__init__(operation.equation)
        self.operation, self.meter, self.rent = operation, meter, 0.0

    def compiled(self, *operands: Any) -> Any:
        """Run this equation on XLA, or raise `NeedsCompiling` if it is most of the program."""
        # Compiled alone, so large a part would soon be compiled again with the rest.
        if 2 * self.account.price > self.meter.price:
            raise NeedsCompiling
        return super().__call__(*operands)


class _While(_Control):
    """A `while` loop. It can hand its current state to XLA between two iterations."""

    def __init__(self, operation: Operation, meter: Meter) -> None:
        super().__init__(operation, meter)
        self.condition = Program(operation.condition, meter)
        self.body = Program(operation.body, meter)

    def __call__(self, *operands: Any) -> Any:
        first = self.operation.condition_constants
        shared = first + self.operation.body_constants
        for_condition, for_body, state = operands[:first], operands[first:shared], operands[shared:]
        while (is_running := self.condition(*for_condition, *state)[0]).any():
            if self.account.should_buy(self.body.rent):
                return self.compiled(*operands[:shared], *state)
            before = self.meter.seconds
            new = self.body(*for_body, *state)
            state = tuple(new if is_running.all() else map(partial(_where, is_running), new, state))
            self.account.paid += self.meter.seconds - before
        return state


def _where(is_running: np.ndarray, new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """Select the new state, except for members of a `vmap` batch whose loop has finished."""
    aligned = is_running.shape + (1,) * (new.ndim - is_running.ndim)
    return np.where(is_running.reshape(aligned), new, old)


class _Scan(_Control):
    """A `scan`. Its length is known, so the choice of NumPy or XLA is made before it starts."""

    def __init__(self, operation: Operation, meter: Meter) -> None:
        super().__init__(operation, meter)
        self.body = Program(operation.body, meter)
        self.shared, self.carried = scan_parts(operation)[2:]
        self.rent = min(operation.length * self.body.rent, self.account.price)

    def __call__(self, *operands: Any) -> Any:
        if self.account.should_buy(self.rent):
            return self.compiled(*operands)
        before, end = self.meter.seconds, self.shared + self.carried
        shared, state, sliced = operands[: self.shared], operands[self.shared : end], operands[end:]
        stacks = [np.empty(*shape_and_dtype(v.aval)) for v in self.equation.outvars[self.carried :]]
        iterations = range(self.operation.length)
        for i in reversed(iterations) if self.operation.is_reversed else iterations:
            results = self.body(*shared, *state, *[a[i] for a in sliced])
            state = tuple(results[: self.carried])
            for stack, result in zip(stacks, results[self.carried :], strict=True):
                stack[i] = result
        self.account.paid += self.meter.seconds - before
        return [*state, *stacks]


class _Cond(_Control):
    """A `cond` or `switch`. Each branch is prepared for NumPy only when it is first taken."""

    def __init__(self, operation: Operation, meter: Meter) -> None:
        super().__init__(operation, meter)
        self.branches: dict[int, Program] = {}

    def __call__(self, *operands: Any) -> Any:
        traces = self.operation.branches
        taken = min(max(int(operands[0]), 0), len(traces) - 1)
        if taken not in self.branches:
            try:
                self.branches[taken] = Program(traces[taken], self.meter)
            except NeedsCompiling:
                return super().__call__(*operands)
        if self.account.should_buy(self.branches[taken].rent):
            return self.compiled(*operands)
        before, results = self.meter.seconds, self.branches[taken](*operands[1:])
        self.account.paid += self.meter.seconds - before
        return results


_CONTROL: dict[Kind, Any] = {Kind.WHILE: _While, Kind.SCAN: _Scan, Kind.COND: _Cond}
