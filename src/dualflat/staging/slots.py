"""Which parameters does each row of the data read? Rewrite the model to take only those.

A sparse fit asks this to learn the sparsity of its metric. In `x @ b + (scale * u)[g]`, all rows
read `b` and `scale`, which are *shared*. Each row *looks up* only one of the many effects `u`. The
rewritten model takes the shared values and that one *slot*, so its cost does not grow with `u`. A
product with a long vector that has few nonzeros, such as a one-hot code, is a lookup too.

The method is lazy evaluation of the model's jaxpr. An array that depends on the parameters is not
computed until some of its entries are asked for, so `(scale * u)[g]` becomes `scale * u[g]`. Each
request passes back through the operations to the parameter vector. A first run records those
requests on a tape, and a second one answers them from the slots.

Here, *positions* are indices into a flattened array. They are *static*, in a NumPy array, if they
are the same for all rows, and traced otherwise.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import GatherScatterMode
from jaxtyping import PyTree

from dualflat.execution.equations import apply_equation, interpret
from dualflat.execution.marks import Mark, has_mark
from dualflat.execution.policy import lazy_jit
from dualflat.execution.primitives import Equation, Kind, Operation
from dualflat.execution.rules import RULES
from dualflat.numerics.control import map_in_batches
from dualflat.staging.reuse import cached_by_value
from dualflat.staging.tracing import Staged

_SPARSE_SHARE = 1 / 8
"""A vector is sparse if no row has a larger share of nonzeros. Above it, dense is quicker."""
_MIN_SPARSE_LENGTH = 64
"""A shorter vector is taken to be dense, since a search for its nonzeros would not pay."""

Widths = list[int | None]
"""For each long vector of a row, its most nonzeros in any row, or `None` if it is dense."""


class Slots(NamedTuple):
    """A model in terms of the parameters that one row reads, and where each row reads them.

    Attributes:
        model: A function of (shared values, looked-up values) and (row, that row's `nonzeros`).
        shared: The indices of the parameters that all rows read.
        looked_up: The indices of each row's other parameters, of shape (rows, slots). An index may
            occur twice in a row.
        nonzeros: For each sparse vector, the positions and the values of its nonzeros in each row.
    """

    model: Staged
    shared: np.ndarray
    looked_up: np.ndarray
    nonzeros: list[Any]


def find_slots(model: Staged, size: int, x: PyTree, rows: int) -> Slots:
    """Find which parameters each row reads, for a model of a vector of `size` and a row of `x`."""
    row = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), x)
    tape, locate = _record_reads(model, size, row, None)
    if tape.lengths:  # There are long vectors. Trace again, now that their sparsity is known.
        counts = map(np.max, map(np.asarray, _map_over_rows(locate, x, rows)[2]))
        pairs = zip(counts, tape.lengths, strict=True)
        widths = [max(int(k), 1) if k <= _SPARSE_SHARE * n else None for k, n in pairs]
        tape, locate = _record_reads(model, size, row, widths)
    shared = np.unique(np.concatenate([np.zeros(0, int), *tape.shared]))
    all_lookups, nonzeros, _ = _map_over_rows(locate, x, rows)
    looked_up, repeats = _distinct_columns(np.asarray(all_lookups))
    example = row, locate.output_shapes[1]
    local = _in_slots(model, size, example, tape.widths, shared, repeats)
    return Slots(local, shared, looked_up, nonzeros)


@cached_by_value
def _record_reads(
    model: Staged, size: int, row: PyTree, widths: Widths | None
) -> tuple["_Tape", Staged]:
    """Return the tape of the model's reads, and a function that locates them for one row.

    That function returns the indices that the row looks up, the nonzeros of its sparse vectors,
    and, while `widths` is `None`, the number of nonzeros in each long vector.
    """

    def of_row(row: PyTree) -> tuple[Array, list[Any], list[Array]]:
        _run(model, size, row, tape)
        return jnp.concatenate([np.zeros(0, int), *tape.indices]), tape.nonzeros, tape.counts

    tape = _Tape(widths)
    return tape, Staged(of_row, row)


@cached_by_value
def _in_slots(
    model: Staged,
    size: int,
    example: PyTree,
    widths: Widths | None,
    shared: np.ndarray,
    repeats: np.ndarray,
) -> Staged:
    """Return the rewritten model, which `Slots.model` holds."""

    def local(values: tuple[Array, Array], row: tuple[PyTree, list[Any]]) -> PyTree:
        return _run(model, size, row[0], _Replay(widths, shared, *values, repeats, iter(row[1])))

    lengths = len(shared), len(np.unique(repeats))
    return Staged(local, tuple(jax.ShapeDtypeStruct((n,), float) for n in lengths), example)


def _distinct_columns(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct columns, and which of them each column is. A model may read twice."""
    if indices.shape[1] < 2:
        return indices, np.arange(indices.shape[1])
    seen: dict[bytes, int] = {}
    repeats = np.array([seen.setdefault(column.tobytes(), len(seen)) for column in indices.T])
    first = np.unique(repeats, return_index=True)[1]
    return indices if len(first) == len(repeats) else indices[:, first], repeats


@lazy_jit
def _map_over_rows(function: Staged, x: PyTree, rows: int) -> PyTree:
    """Apply a function to each row of `x`, in batches whose arrays have about 4 million entries."""
    each = lambda pair: function(pair[0])  # noqa: E731
    return map_in_batches(each, (x, jnp.zeros(rows)), max(2**22 // function.footprint, 1))


class _Tape:
    """The parameter vector in the first run, which records the positions that are asked for."""

    def __init__(self, widths: Widths | None):
        self.widths, self._width = widths, iter(widths or [])
        self.shared: list[np.ndarray] = []
        self.indices: list[Array] = []
        self.nonzeros: list[Any] = []
        self.counts: list[Array] = []
        self.lengths: list[int] = []

    def read(self, positions: Any) -> Any:
        """Record a read of the parameters, and return zeros in place of their values."""
        (self.shared if _is_static(positions) else self.indices).append(positions.ravel())
        return jnp.zeros(positions.shape)

    def sparse(self, vector: Array) -> tuple[Array, Array] | None:
        """Return the positions and values of a long vector's nonzeros, or `None` if it is dense."""
        if self.widths is None:
            self.counts.append(jnp.count_nonzero(vector))
            self.lengths.append(vector.size)
        return None if (width := next(self._width, None)) is None else self._nonzeros(vector, width)

    def _nonzeros(self, vector: Array, width: int) -> tuple[Array, Array]:
        """Find the first `width` nonzeros. If there are fewer, pad them with the value 0."""

        def following(last: Array, _: None) -> tuple[Array, Array]:
            index = jnp.arange(vector.size)
            position = jnp.where((index > last) & (vector != 0), index, vector.size).min()
            return position, position

        positions = jax.lax.scan(following, jnp.array(-1), length=width)[1]
        values = vector.at[positions].get(mode="fill", fill_value=0)
        padded = jnp.where(values == 0, positions[0] % vector.size, positions)
        self.nonzeros.append((padded, values))
        return self.nonzeros[-1]


class _Replay(_Tape):
    """The parameter vector in the second run, which answers the same reads from the slots."""

    def __init__(
        self,
        widths: Widths | None,
        indices: np.ndarray,
        shared: Array,
        looked_up: Array,
        repeats: np.ndarray,
        nonzeros: Iterator[Any],
    ):
        super().__init__(widths or [])
        self._indices, self._shared, self._looked_up = indices, shared, looked_up
        self._given, self._repeats, self._used = nonzeros, repeats, 0

    def read(self, positions: Any) -> Any:
        if _is_static(positions):
            return _take(self._shared, np.searchsorted(self._indices, positions))
        self._used += positions.size
        slots = self._repeats[self._used - positions.size : self._used]
        return _take(self._looked_up, slots.reshape(positions.shape))

    def _nonzeros(self, vector: Array, width: int) -> tuple[Array, Array]:
        return next(self._given)


class _Deferred:
    """An array that depends on the parameters, and whose entries are computed on request.

    `read(positions)` computes some entries, and `value` all of them. `whole` is an optional,
    quicker way to compute all.
    """

    def __init__(self, shape: Sequence[int], read: Callable[[Any], Any], whole: Any = None):
        self.shape, self._read, self._whole = tuple(shape), read, whole

    @classmethod
    def known(cls, value: Any) -> "_Deferred":
        """Wrap an array that has already been computed."""
        deferred = cls(np.shape(value), lambda positions: _take(value, positions))
        deferred.value = value
        return deferred

    @property
    def is_known(self) -> bool:
        """Return whether the whole array is at hand, or is too small to be worth deferring."""
        return "value" in vars(self) or math.prod(self.shape) <= 1

    @cached_property
    def value(self) -> Any:
        return self._whole() if self._whole else self._read(_positions(self.shape))

    def read(self, positions: Any) -> Any:
        return _take(self.value, positions) if self.is_known else self._read(positions)


class _Transformed(_Deferred):
    """The deferred array w @ matrixᵀ. Each entry needs one whole row of w: its last axis."""

    def __init__(self, w: _Deferred, matrix: Array):
        super().__init__(w.shape, self._entries, lambda: w.value @ matrix.T)
        self._w, self._matrix = w, matrix

    def lines(self, positions: Any) -> Array:
        """Read whole rows of the result, which takes far fewer operations than single entries."""
        return jnp.sum(self._matrix * jnp.expand_dims(self._w.read(positions), -2), -1)

    def _entries(self, positions: Any) -> Array:
        columns, line = (positions % self.shape[-1])[..., None], np.arange(self.shape[-1])
        whole_lines = self.lines(positions[..., None] - columns + line)
        return jnp.where(columns == line, whole_lines, 0).sum(-1)


def _run(model: Staged, size: int, row: PyTree, tape: _Tape) -> PyTree:
    """Evaluate the model lazily for one row, with `tape` in place of the parameter vector."""

    def rule(equation: Equation, operands: list[Any]) -> list[Any] | None:
        varying = [a for a in operands if isinstance(a, _Deferred)]
        if not varying:
            return None
        deferred = None if all(a.is_known for a in varying) else _defer(equation, operands, tape)
        return deferred or [*map(_Deferred.known, _evaluate(equation, operands))]

    inputs = [_Deferred((size,), tape.read), *jax.tree.leaves(row)]
    enters = lambda call: not has_mark(call, Mark.BY_ROWS)  # noqa: E731
    outputs = interpret(model.program.jaxpr, model.constants, inputs, rule, enters)
    return jax.tree.unflatten(model.program.output_structure, map(_value, outputs))


def _defer(equation: Equation, operands: list[Any], tape: _Tape) -> list[_Deferred] | None:
    """Return an equation's results as deferred arrays, or `None` if it needs its operands whole."""
    operation, shape = Operation(equation), equation.outvars[0].aval.shape
    if has_mark(operation, Mark.BY_ROWS):  # A call that the library has marked as w @ matrixᵀ.
        return [_Transformed(operands[0], _value(operands[1]))]
    rule = RULES.get(operation.name) if operation.is_a(Kind.MOVING) else None
    if rule and (move := rule(equation)):
        # Applied to the numbers of the entries, the operation shows where each one comes from.
        sources = move(*_numbered(operands))
        sources = sources if equation.primitive.multiple_results else [sources]
        return [_moved(operands, np.asarray(a, int)) for a in sources]
    if operation.is_a(Kind.ELEMENTWISE):

        def read(positions: Any) -> Any:
            in_operands = [_before_broadcast(np.shape(a), shape, positions) for a in operands]
            return apply_equation(equation, [*map(_read, operands, in_operands)])[0]

        return [_Deferred(shape, read, lambda: _evaluate(equation, operands)[0])]
    if operation.is_a(Kind.READ) and not any(map(_is_varying, operands[1:])):
        return [_Deferred.known(_look_up(operation, operands[0], operands[1:]))]
    if operation.is_a(Kind.SCATTER) and not (operation.combiner or _is_varying(operands[1])):
        array, updates = _numbered(operands[::2])
        return [_moved(operands[::2], apply_equation(equation, [array, operands[1], updates])[0])]
    if operation.is_a(Kind.DOT) and not any(operation.axes[1]):  # It has no batch axes.
        return [_product(operation, operands, tape)]
    return None


def _moved(operands: list[Any], sources: Any) -> _Deferred:
    """Return the array that takes each entry from the operands, at the numbers in `sources`.

    The numbers run through all the operands in turn, as `_numbered` gives them.
    """
    if len(operands) == 1 and _is_static(sources) and _is_range(sources):  # A slice or a reshape.
        first = int(sources.min())
        return _Deferred(sources.shape, lambda at: _read(operands[0], at + first if first else at))

    def read(positions: Any) -> Any:
        wanted, start, result = _take(sources, positions), 0, None
        xp = np if _is_static(wanted) else jnp
        for operand in operands:
            size = math.prod(np.shape(operand))
            if size and (xp is jnp or ((wanted >= start) & (wanted < start + size)).any()):
                entries = _read(operand, xp.clip(wanted - start, 0, size - 1))
                result = entries if result is None else jnp.where(wanted >= start, entries, result)
            start += size
        return jnp.zeros(positions.shape) if result is None else result

    return _Deferred(sources.shape, read)


def _look_up(read: Operation, table: _Deferred, indices: list[Any]) -> Any:
    """Apply a gather or a dynamic slice to a deferred table, and compute only what it reads."""
    numbers = jax.lax.iota(int, math.prod(table.shape)).reshape(table.shape)
    entries = table.lines if isinstance(table, _Transformed) and _keeps_lines(read) else table.read
    if not read.is_a(Kind.GATHER) or read.mode != GatherScatterMode.FILL_OR_DROP:
        return entries(apply_equation(read.equation, [numbers, *indices])[0])
    (positions,) = apply_equation(read.changed(fill=-1), [numbers, *indices])
    return jnp.where(positions < 0, read.fill, entries(jnp.maximum(positions, 0)))


def _keeps_lines(read: Operation) -> bool:
    """Return whether the last axis of a read's result is the whole last axis of its table."""
    table, result = read.equation.invars[0].aval, read.equation.outvars[0].aval
    if read.sizes[-1] != table.shape[-1] or table.shape[-1] == 1:
        return False
    return not read.is_a(Kind.GATHER) or result.ndim - 1 in read.axes.offset_dims


def _product(dot: Operation, operands: list[Any], tape: _Tape) -> _Deferred:
    """Return a deferred `dot_general`. With a sparse vector, it reads only at the nonzeros."""
    equation = dot.equation
    shape, matrices = equation.outvars[0].aval.shape, []
    for operand, axes in zip(operands, dot.axes[0], strict=True):
        length = math.prod(np.shape(operand)[axis] for axis in axes)
        positions = np.moveaxis(_positions(np.shape(operand)), axes, range(-len(axes), 0))
        matrices.append(positions.reshape(-1, length))

    for side, other in (0, 1), (1, 0):
        vector = operands[side]
        is_long = np.shape(vector) == (length,) and length >= _MIN_SPARSE_LENGTH
        if is_long and not _is_varying(vector) and (nonzeros := tape.sparse(vector)):
            entries = operands[other].read(jnp.asarray(matrices[other])[:, nonzeros[0]])
            return _Deferred.known(jnp.sum(entries * nonzeros[1], -1).reshape(shape))

    def read(positions: Any) -> Any:
        lines = zip(matrices, divmod(positions, len(matrices[1])), strict=True)
        in_operands = [a[line] if _is_static(line) else jnp.asarray(a)[line] for a, line in lines]
        return jnp.sum(jnp.multiply(*map(_read, operands, in_operands)), -1)

    return _Deferred(shape, read, lambda: _evaluate(equation, operands)[0])


def _evaluate(equation: Equation, operands: list[Any]) -> list[Any]:
    """Apply an equation to the whole of its operands."""
    return apply_equation(equation, [*map(_value, operands)])


def _is_varying(operand: Any) -> bool:
    return isinstance(operand, _Deferred)


def _is_static(positions: Any) -> bool:
    return isinstance(positions, np.ndarray | np.generic)


def _is_range(positions: np.ndarray) -> bool:
    """Return whether the positions are consecutive, so that a slice can read them."""
    return positions.size > 0 and bool((np.diff(positions.ravel()) == 1).all())


def _value(operand: Any) -> Any:
    return operand.value if _is_varying(operand) else operand


def _read(operand: Any, positions: Any) -> Any:
    """Return the entries of a deferred or a plain array at these positions."""
    if _is_varying(operand):
        return operand.read(positions)
    return _take(jnp.asarray(operand), positions)


def _positions(shape: tuple[int, ...]) -> np.ndarray:
    """Return an array of this shape that holds each entry's position."""
    return np.arange(math.prod(shape)).reshape(shape)


def _before_broadcast(
    operand_shape: tuple[int, ...], shape: tuple[int, ...], positions: Any
) -> Any:
    """Map positions in an array of `shape` to those in an operand that is broadcast to it."""
    if math.prod(operand_shape) == 1:
        return np.zeros(positions.shape, int)
    if operand_shape == shape:
        return positions
    return _take(np.broadcast_to(_positions(operand_shape), shape), positions)


def _numbered(operands: list[Any]) -> list[np.ndarray]:
    """Return arrays like the operands, whose entries count on from one operand to the next."""
    arrays = [_positions(np.shape(a)) for a in operands]
    return [a + sum(b.size for b in arrays[:i]) for i, a in enumerate(arrays)]


def _take(array: Any, positions: Any) -> Any:
    """Return an array's entries at these positions, by the cheapest operation that can."""
    if _is_static(array) and _is_static(positions):
        return array.ravel()[positions]
    if np.size(array) == 1:
        return jnp.broadcast_to(jnp.reshape(array, ()), positions.shape)
    if _is_static(positions) and _is_range(positions):
        return array.ravel()[positions.min() : positions.max() + 1].reshape(positions.shape)
    return jnp.ravel(array).at[positions].get(mode="promise_in_bounds", wrap_negative_indices=False)
