"""Does the result of a jaxpr depend on an index out of range? A dynamic taint analysis.

`indices.py` asks this about a user's model, for each row of the data. The jaxpr is run on the real
values, with a byte of flags beside each entry of each array. A read or a write out of range sets a
flag, and each primitive passes flags on to the entries that it computes from them.

It is a fault only if that flag reaches the result. For `w` of length 3 and `g = 5`, the model
`w[g]` is refused. But `where(g < 3, w[g], 0)` and `(g < 3) * w[g]` are accepted, since the bad read
is masked, and so is one in a branch that is not taken.

A negative index needs more care. `w[-1]` is deliberate, but a -1 in the data usually codes a
missing category. So further flags track where each negative number came from.
"""

from collections.abc import Hashable, Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr
from jax.lax import GatherScatterMode
from jax.typing import ArrayLike

from dualflat.execution.equations import (
    apply_equation,
    callee,
    expansion,
    has_references,
    inner_traces,
    interpret,
    is_reference,
    opened,
    scan_parts,
)
from dualflat.execution.primitives import Equation, Kind, Operation
from dualflat.staging.lookups import (
    can_be_out_of_range,
    clips_silently,
    has_explicit_mode,
    index_operands,
    is_signed,
)

# The flags are bits. The more serious ones are higher, so that a maximum keeps them.
_FROM_PARAMETERS = 1
"""The entry depends on the parameters. As a factor it masks nothing, even where it is now 0."""
_FROM_INPUT = 2
"""The entry is an input or arithmetic on one, and not an index that JAX makes, as in `nonzero`."""
_NEGATIVE = 4
"""The entry is a negative float or constant. It may be an offset, so arithmetic clears the flag."""
_NEGATIVE_CODE = 8
"""The entry is a negative integer of the inputs, or an integer that is computed from one."""
_OUT_OF_RANGE = 16
"""The entry was read or written out of range, or is computed from one that was."""

_INHERITED = _FROM_PARAMETERS | _OUT_OF_RANGE
"""Every operation passes these flags on."""
_BAD_INDEX = _NEGATIVE | _NEGATIVE_CODE | _OUT_OF_RANGE
"""An index with any of these flags is at fault, even if JAX finds it in range."""


class _Tainted(NamedTuple):
    """An array, and an `int8` array of the same shape with the flags of its entries."""

    value: Array
    flags: Array
    addend: Any = None
    """If the array is a sum, this is its first term. It identifies JAX's `i + n` for i < 0."""


def depends_on_bad_index(
    jaxpr: Jaxpr, constants: list[Any], point: list[Any], row: list[Any], holds_data: bool
) -> Array:
    """Return whether any output of the jaxpr depends on an index out of range.

    The jaxpr's inputs are the leaves of the parameters, `point`, and then those of the data, `row`.
    With `holds_data`, a negative entry of its constants is a bad index too.
    """
    inputs = [_input(a, _NEGATIVE_CODE, _FROM_PARAMETERS) for a in point]
    inputs += [_input(a, _NEGATIVE_CODE) for a in row]
    return _union(_Analysis(holds_data).run(jaxpr, constants, inputs)) >= _OUT_OF_RANGE


class _Analysis:
    """An interpreter of jaxprs over `_Tainted` values. It handles control flow and calls."""

    def __init__(self, holds_data: bool) -> None:
        self.holds_data = holds_data

    def run(self, jaxpr: Jaxpr, constants: Sequence[Any], inputs: Sequence[Any]) -> list[_Tainted]:
        """Evaluate a jaxpr, and return its outputs with their flags."""
        stored: dict[Any, Array] = {}  # For each mutable array, all the flags that it may hold.

        def rule(equation: Equation, operands: list[Any]) -> list[_Tainted]:
            operation, operands = Operation(equation), [*map(_lifted, operands)]
            if operation.is_a(Kind.UNKNOWN) or has_references(equation):
                return self._unknown(operation, operands, stored)
            return self._known(operation, operands)

        flagged_constants = [*map(self._constant, constants)]
        outputs = interpret(jaxpr, flagged_constants, inputs, rule, enters=lambda _: False)
        return [*map(_lifted, outputs)]

    def _call(self, trace: Any, inputs: Sequence[_Tainted]) -> list[_Tainted]:
        return self.run(*opened(trace), inputs)

    def _constant(self, value: ArrayLike) -> _Tainted:
        """Flag a constant. A single entry is not data: the -1 in `take(p, [-1])` is deliberate."""
        value = value if isinstance(value, jax.Ref) else jnp.asarray(value)
        return _input(value, _NEGATIVE if self.holds_data and value.size > 1 else 0)

    def _known(self, operation: Operation, operands: list[_Tainted]) -> list[_Tainted]:
        """Apply an operation that the table of primitives describes in full."""
        if operation.is_a(Kind.CALL):
            return self._call(*callee(operation, operands))
        if operation.is_a(Kind.COND):
            return self._cond(operation, operands)
        if operation.is_a(Kind.SCAN):
            return self._scan(operation, operands)
        if operation.is_a(Kind.WHILE):
            return self._while(operation, operands)
        values = apply_equation(operation.equation, [a.value for a in operands])
        addend = operands[0] if operation.is_a(Kind.ADD) else None
        flags = _propagate(operation, operands, values)
        return [_tainted(*pair)._replace(addend=addend) for pair in zip(values, flags, strict=True)]

    def _unknown(
        self, operation: Operation, operands: list[_Tainted], stored: dict[Hashable, Array]
    ) -> list[_Tainted]:
        """Apply an unknown operation, and assume the worst of it.

        Any entry may reach any result, and any integer may be used as an index.
        """
        equation, apparent = operation.equation, operation.at_face_value()
        if expanded := expansion(equation):
            return self._call(expanded, operands)
        values = apply_equation(equation, [a.value for a in operands])
        references = [*filter(is_reference, [*equation.invars, *equation.outvars])]
        worst = reduce(or_, [stored.get(var, 0) for var in references], _union(operands))
        integers = _union([a for a in operands if is_signed(a.value)])
        worst |= _fault_where(integers & _BAD_INDEX > 0)

        usual_flags: list[Any] = [0] * len(values)
        if not references and apparent.kinds != {Kind.UNKNOWN}:
            usual_flags = [a.flags for a in self._known(apparent, operands)]
        elif any(can_be_out_of_range(body, True) for body in inner_traces(equation)):
            worst |= _OUT_OF_RANGE
        stored.update(dict.fromkeys(references, worst))
        return [
            _tainted(value, _by_sign(worst, value) | worst & _FROM_INPUT | flags)
            for value, flags in zip(values, usual_flags, strict=True)
        ]

    def _cond(self, cond: Operation, operands: list[_Tainted]) -> list[_Tainted]:
        """Run the branch that is taken. Its results also depend on the index that chose it."""
        index, *inputs = operands
        branches = [lambda b=b: _without_addends(self._call(b, inputs)) for b in cond.branches]
        return _chosen_by(index.flags, jax.lax.switch(index.value, branches))

    def _scan(self, scan: Operation, operands: list[_Tainted]) -> list[_Tainted]:
        """Run a scan, with the flags as part of its carry and of its stacked results."""
        *_, shared, carried = scan_parts(scan)

        def step(carry: list[_Tainted], slices: list[_Tainted]) -> tuple[Any, Any]:
            results = _without_addends(self._call(scan.body, [*operands[:shared], *carry, *slices]))
            return results[:carried], results[carried:]

        rest = _without_addends(operands[shared:])
        carry, stacked = jax.lax.scan(
            step, rest[:carried], rest[carried:], scan.length, scan.is_reversed
        )
        return [*carry, *stacked]

    def _while(self, loop: Operation, operands: list[_Tainted]) -> list[_Tainted]:
        """Run a `while` loop. Its results also depend on whatever its condition depends on."""
        first, last = loop.condition_constants, loop.condition_constants + loop.body_constants

        def tested(carry: list[_Tainted]) -> tuple[Array, list[_Tainted]]:
            (is_running,) = self._call(loop.condition, [*operands[:first], *carry])
            return is_running.value, _chosen_by(_union([is_running]), carry)

        def step(state: tuple[Array, list[_Tainted]]) -> tuple[Array, list[_Tainted]]:
            is_running, carry = state

            def keep(new: Array, old: Array) -> Array:
                """Keep the old state for the members of a `vmap` batch that have finished."""
                return jnp.where(is_running.reshape(-1, *[1] * (new.ndim - 1)), new, old)

            new = _without_addends(self._call(loop.body, [*operands[first:last], *carry]))
            return tested(jax.tree.map(keep, new, carry) if is_running.ndim else new)

        return jax.lax.while_loop(lambda state: state[0].any(), step, tested(operands[last:]))[1]


def _propagate(operation: Operation, operands: list[_Tainted], values: list[Any]) -> list[Any]:
    """Return the flags of an operation's results. `values` are the results themselves."""
    flags = [a.flags for a in operands]
    if operation.is_a(Kind.IDENTITY):
        return flags
    if operation.is_a(Kind.MOVING):  # A reshape or a slice moves the flags as it does the values.
        return apply_equation(operation.equation, flags)
    if operation.is_a(Kind.SORT):
        return _sorted(operation, operands)
    if operation.is_a(Kind.READ):
        return [_read(operation, *operands)]
    if operation.is_a(Kind.WRITE):
        return [_write(operation, operands)]
    if operation.is_a(Kind.ELEMENTWISE):
        return [_elementwise(operation, operands, values[0])]
    if operation.is_a(Kind.REDUCTION):
        return [jax.lax.reduce_or(flags[0], operation.axes) & ~_NEGATIVE]
    if operation.is_a(Kind.DOT):
        return [_product(operands[0], operands[1], operation.axes, is_signed(values[0]))]
    worst = _union(operands)
    return [_by_sign(worst, value) for value in values]


def _elementwise(operation: Operation, operands: list[_Tainted], result: Array) -> Array:
    """Return the flags of an elementwise result. `where`, `&`, `|` and `*` can mask a fault."""
    flags = [a.flags for a in operands]
    if operation.is_a(Kind.SELECT):
        is_wrap = operands[-1].addend is operands[1]  # JAX indexes with where(i < 0, i + n, i).
        chosen = flags[1] if is_wrap else jax.lax.select_n(operands[0].value, *flags[1:])
        return chosen | flags[0] & _INHERITED
    if operation.is_a(Kind.CONVERT):
        return flags[0]
    union = reduce(or_, flags)
    if result.dtype == bool and operation.is_a(Kind.AND, Kind.OR):
        deciding_value = operation.is_a(Kind.OR)  # True | x and False & x do not depend on x.
        decides = [(a.flags < _OUT_OF_RANGE) & (a.value == deciding_value) for a in operands]
        return jnp.where(reduce(or_, decides), union & _FROM_PARAMETERS, union)
    is_arithmetic = is_signed(result) and not operation.is_a(Kind.HEEDING_SIGNS)
    passed_on = _INHERITED | _FROM_INPUT * (result.dtype != bool) | _NEGATIVE_CODE * is_arithmetic
    kept = union & passed_on
    if operation.is_a(Kind.MULTIPLY):
        return kept * (_is_not_mask(operands[0]) & _is_not_mask(operands[1]))
    return kept


def _is_not_mask(factor: _Tainted) -> Array:
    """Return where a factor lets the other factor's flags through. A 0 from the data does not."""
    return (factor.flags & ~_FROM_INPUT > 0) | (factor.value != 0)


def _product(a: _Tainted, b: _Tainted, axes: Any, is_integer: bool) -> Array:
    """Return the flags of a `dot_general`. As in any product, a 0 from the data masks a term."""

    def carried(flag: int) -> Array:
        pairs = [(a.flags & flag > 0, _is_not_mask(b)), (_is_not_mask(a), b.flags & flag > 0)]
        counts = [jax.lax.dot_general(1.0 * left, 1.0 * right, axes) for left, right in pairs]
        return np.int8(flag) * (counts[0] + counts[1] > 0)

    maskable = carried(_OUT_OF_RANGE) | (carried(_NEGATIVE_CODE) if is_integer else 0)
    return maskable | _union([a, b]) & ~_BAD_INDEX


def _sorted(sort: Operation, operands: list[_Tainted]) -> list[Array]:
    """Sort the flags with their entries. A tainted key taints the whole axis that it orders."""
    keys = operands[: sort.keys]
    arrays = [a.value for a in keys] + [a.flags for a in operands]
    moved = jax.lax.sort(arrays, sort.axis, num_keys=len(keys))[len(keys) :]
    of_keys = _union_along(reduce(or_, [a.flags for a in keys]), [sort.axis]) & _INHERITED
    return [flags | of_keys for flags in moved]


def _read(read: Operation, table: _Tainted, *indices: _Tainted) -> Array:
    """Return the flags of a read from the array `table`: its own, plus those of bad indices."""
    places, of_indices = [index.value for index in indices], _union(indices)
    if not read.is_a(Kind.GATHER):
        is_bad = _sticks_out(table, read.sizes, places) | (of_indices & _BAD_INDEX > 0)
        (flags,) = apply_equation(read.equation, [table.flags, *places])
        return flags | _fault_where(is_bad) | of_indices & _FROM_PARAMETERS

    def gather(places: Array, outside: int) -> Array:
        filling = read.changed(mode=GatherScatterMode.FILL_OR_DROP, fill=outside)
        return apply_equation(filling, [table.flags, places])[0]

    # To learn which entries a bad index reads, only those indices are sent out of range.
    is_bad = indices[0].flags & (_OUT_OF_RANGE if has_explicit_mode(read) else _BAD_INDEX) > 0
    by_bad = gather(jnp.where(is_bad, np.iinfo(places[0].dtype).max, 0), -1) < 0
    # By default `take` fills floats with NaN, which needs no flag, but integers with the least one.
    fills_nan = not clips_silently(read) and jnp.issubdtype(table.value.dtype, jnp.inexact)
    outside = 0 if fills_nan or has_explicit_mode(read) else _OUT_OF_RANGE
    return gather(places[0], outside) | _fault_where(by_bad) | of_indices & _FROM_PARAMETERS


def _write(write: Operation, operands: list[_Tainted]) -> Array:
    """Return the flags of an array after a scatter or a `dynamic_update_slice`.

    A write out of range is at fault only if its index comes from the inputs. `jnp.nonzero`,
    `jnp.repeat` and `where(is_kept, index, length)` drop entries on purpose.
    """
    table, indices = operands[0], index_operands(write, operands)
    places, of_indices = [index.value for index in indices], _union(indices)
    if not write.is_a(Kind.SCATTER):
        update = operands[1]
        is_outside = _sticks_out(table, update.flags.shape, places) & (of_indices & _FROM_INPUT > 0)
        (flags,) = apply_equation(write.equation, [table.flags, update.flags, *places])
        is_bad = is_outside | (of_indices & _BAD_INDEX > 0)
        return flags | _fault_where(is_bad) | of_indices & _FROM_PARAMETERS

    update, axes = operands[2], write.axes
    blank = jnp.zeros_like(table.flags)
    if write.combiner is None:
        (flags,) = apply_equation(write.equation, [table.flags, places[0], update.flags])
    else:
        flags = table.flags | jax.lax.scatter_max(blank, places[0], update.flags, axes)
    is_bad = _bad_updates(write, table, indices[0], update)
    clipped = jax.lax.scatter_max(blank, places[0], _fault_where(is_bad), axes, mode="clip")
    # A bad update may have been meant for any position along the axes that are indexed.
    faults = _union_along(clipped, axes.scatter_dims_to_operand_dims)
    return flags | faults | of_indices & _FROM_PARAMETERS


def _bad_updates(scatter: Operation, table: _Tainted, index: _Tainted, update: _Tainted) -> Array:
    """Return which entries of a scatter's update have a bad index. Adding a 0 is harmless."""
    axes, shape = scatter.axes, update.flags.shape
    if has_explicit_mode(scatter):
        is_bad = index.flags >= _OUT_OF_RANGE
    else:
        dropped = (*axes.inserted_window_dims, *axes.operand_batching_dims)
        spanned = [axis for axis in range(table.flags.ndim) if axis not in dropped]
        window = {a: shape[b] for a, b in zip(spanned, axes.update_window_dims, strict=True)}
        indexed = axes.scatter_dims_to_operand_dims
        last_starts = [table.flags.shape[a] - window.get(a, 1) for a in indexed]
        is_outside = (index.value < 0) | (index.value > np.array(last_starts, int))
        is_bad = (index.flags & _BAD_INDEX > 0) | is_outside & (index.flags & _FROM_INPUT > 0)
    each = jnp.broadcast_to(jnp.expand_dims(is_bad.any(-1), axes.update_window_dims), shape)
    return each & _is_not_mask(update) if scatter.is_a(Kind.ACCUMULATE) else each


def _sticks_out(table: _Tainted, sizes: Sequence[int], starts: list[Array]) -> Array:
    """Return whether the slice with these sizes and starts reaches outside the array `table`."""
    last_starts = np.subtract(table.flags.shape, sizes)
    return ((jnp.array(starts) < 0) | (jnp.array(starts) > last_starts)).any()


def _input(value: Array, if_negative: int, more: int = 0) -> _Tainted:
    """Flag an input or a constant with `_FROM_INPUT` and `more`.

    A negative integer also gets the flag `if_negative`. Unless that is 0, a negative float gets
    `_NEGATIVE`.
    """
    if not jnp.issubdtype(value.dtype, jnp.number):
        return _tainted(value, more)
    if if_negative and (is_signed(value) or jnp.issubdtype(value.dtype, jnp.floating)):
        negatives = np.int8(if_negative if is_signed(value) else _NEGATIVE) * (value < 0)
        return _tainted(value, negatives | (more | _FROM_INPUT))
    return _tainted(value, more | _FROM_INPUT)


def _by_sign(flags: Array, value: Array) -> Array:
    """Return the `_INHERITED` flags, plus those of a bad index wherever the value is negative."""
    is_real = is_signed(value) or jnp.issubdtype(getattr(value, "dtype", bool), jnp.floating)
    if not is_real or isinstance(jax.typeof(value), jax.ref.AbstractRef):
        return flags & _INHERITED
    return flags & jnp.where(value < 0, np.int8(~_FROM_INPUT), np.int8(_INHERITED))


def _tainted(value: Any, flags: Any) -> _Tainted:
    """Pair a value with flags, which are broadcast to its shape."""
    return _Tainted(value, jnp.broadcast_to(flags, getattr(value, "shape", ())).astype(np.int8))


def _lifted(operand: Any) -> _Tainted:
    """Return an operand as `_Tainted`. A literal gets no flags."""
    return operand if isinstance(operand, _Tainted) else _tainted(operand, np.int8(0))


def _without_addends(arrays: Sequence[_Tainted]) -> list[_Tainted]:
    """Drop each `addend`, so that a loop's carry or a branch's result has a fixed structure."""
    return [_Tainted(a.value, a.flags) for a in arrays]


def _chosen_by(flags: Array, results: list[_Tainted]) -> list[_Tainted]:
    """Add a condition's `_INHERITED` flags to the results that the condition has chosen."""
    return [_Tainted(a.value, a.flags | flags & _INHERITED) for a in results]


def _fault_where(condition: Array) -> Array:
    return np.int8(_OUT_OF_RANGE) * condition


def _union_along(flags: Array, axes: Sequence[int]) -> Array:
    """Return the union of the flags along some axes, which are kept with length 1."""
    return jnp.expand_dims(jax.lax.reduce_or(flags, sorted(axes)), axes)


def _union(arrays: Sequence[_Tainted]) -> Any:
    """Return the union of the flags of all the entries of these arrays."""
    unions = [jax.lax.reduce_or(a.flags, range(a.flags.ndim)) for a in arrays]
    return reduce(or_, unions) if unions else np.int8(0)
