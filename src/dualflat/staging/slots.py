"""A model of one row, rewritten as a function of only the parameters that the row reads.

Some are *shared*: all rows read them. The others it *looks up*, with an index or through the few
nonzero entries of a long vector. To find those, whatever is computed from the parameters is put
off until entries of it are asked for, so that `(scale * u)[g]` is read as `scale * u[g]`.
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
"""A vector is sparse if no more of its entries than this are nonzero, in any row."""
_LEAST_LENGTH = 64

Widths = list[int | None]
"""The width of each long vector that a row holds: its most nonzeros, or `None` if it is dense."""


class Slots(NamedTuple):
    model: Staged
    """A function of (the shared values, those looked up) and (the row, its `nonzeros`)."""
    shared: np.ndarray
    looked_up: np.ndarray
    """For each row, the indices of its own parameters. One may come twice."""
    nonzeros: list[Any]


def find_slots(model: Staged, size: int, x: PyTree, rows: int) -> Slots:
    """Find which parameters each row reads.

    The model takes a vector of that size and a row of `x`.
    """
    row = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), x)
    tape, locate = _survey(model, size, row, None)
    if tape.lengths:
        counts = map(np.max, map(np.asarray, _of_rows(locate, x, rows)[2]))
        pairs = zip(counts, tape.lengths, strict=True)
        widths = [max(int(k), 1) if k <= _SPARSE_SHARE * n else None for k, n in pairs]
        tape, locate = _survey(model, size, row, widths)
    shared = np.unique(np.concatenate([np.zeros(0, int), *tape.shared]))
    every, nonzeros, _ = _of_rows(locate, x, rows)
    looked_up, repeats = _distinct_columns(np.asarray(every))
    example = row, locate.output_shapes[1]
    local = _in_slots(model, size, example, tape.widths, shared, repeats)
    return Slots(local, shared, looked_up, nonzeros)


@cached_by_value
def _survey(model: Staged, size: int, row: PyTree, widths: Widths | None) -> tuple["_Tape", Staged]:
    """A record of what the model reads, and the function from a row to where it reads that."""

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
    """The model as `Slots` holds it."""

    def local(values: tuple[Array, Array], row: tuple[PyTree, list[Any]]) -> PyTree:
        return _run(model, size, row[0], _Replay(widths, shared, *values, repeats, iter(row[1])))

    lengths = len(shared), len(np.unique(repeats))
    return Staged(local, tuple(jax.ShapeDtypeStruct((n,), float) for n in lengths), example)


def _distinct_columns(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns that differ, and which of them each column is. A model may read one twice."""
    if indices.shape[1] < 2:
        return indices, np.arange(indices.shape[1])
    seen: dict[bytes, int] = {}
    repeats = np.array([seen.setdefault(column.tobytes(), len(seen)) for column in indices.T])
    first = np.unique(repeats, return_index=True)[1]
    return indices if len(first) == len(repeats) else indices[:, first], repeats


@lazy_jit
def _of_rows(function: Staged, x: PyTree, rows: int) -> PyTree:
    each = lambda pair: function(pair[0])  # noqa: E731
    return map_in_batches(each, (x, jnp.zeros(rows)), max(2**22 // function.footprint, 1))


class _Tape:
    """Records what a row reads."""

    def __init__(self, widths: Widths | None):
        self.widths, self._width = widths, iter(widths or [])
        self.shared: list[np.ndarray] = []
        self.indices: list[Array] = []
        self.nonzeros: list[Any] = []
        self.counts: list[Array] = []
        self.lengths: list[int] = []

    def read(self, places: Any) -> Any:
        (self.shared if _is_static(places) else self.indices).append(places.ravel())
        return jnp.zeros(places.shape)

    def sparse(self, vector: Array) -> tuple[Array, Array] | None:
        """The places and the values of its nonzeros, if it is sparse."""
        if self.widths is None:
            self.counts.append(jnp.count_nonzero(vector))
            self.lengths.append(vector.size)
        return None if (width := next(self._width, None)) is None else self._nonzeros(vector, width)

    def _nonzeros(self, vector: Array, width: int) -> tuple[Array, Array]:
        def following(last: Array, _: None) -> tuple[Array, Array]:
            index = jnp.arange(vector.size)
            place = jnp.where((index > last) & (vector != 0), index, vector.size).min()
            return place, place

        places = jax.lax.scan(following, jnp.array(-1), length=width)[1]
        values = vector.at[places].get(mode="fill", fill_value=0)
        self.nonzeros.append((jnp.where(values == 0, places[0] % vector.size, places), values))
        return self.nonzeros[-1]


class _Replay(_Tape):
    """Hands out the values of what was recorded."""

    def __init__(
        self,
        widths: Widths | None,
        indices: np.ndarray,
        shared: Array,
        own: Array,
        repeats: np.ndarray,
        nonzeros: Iterator[Any],
    ):
        super().__init__(widths or [])
        self._indices, self._shared, self._own, self._given = indices, shared, own, nonzeros
        self._repeats, self._used = repeats, 0

    def read(self, places: Any) -> Any:
        if _is_static(places):
            return _take(self._shared, np.searchsorted(self._indices, places))
        self._used += places.size
        slots = self._repeats[self._used - places.size : self._used]
        return _take(self._own, slots.reshape(places.shape))

    def _nonzeros(self, vector: Array, width: int) -> tuple[Array, Array]:
        return next(self._given)


class _Deferred:
    """An array that depends on the parameters. `read` gives its entries at flat places."""

    def __init__(self, shape: Sequence[int], read: Callable[[Any], Any], whole: Any = None):
        self.shape, self._read, self._whole = tuple(shape), read, whole

    @classmethod
    def known(cls, value: Any) -> "_Deferred":
        varying = cls(np.shape(value), lambda places: _take(value, places))
        varying.value = value
        return varying

    @property
    def is_known(self) -> bool:
        return "value" in vars(self) or math.prod(self.shape) <= 1

    @cached_property
    def value(self) -> Any:
        return self._whole() if self._whole else self._read(_places(self.shape))

    def read(self, places: Any) -> Any:
        return _take(self.value, places) if self.is_known else self._read(places)


class _Transformed(_Deferred):
    """The array w @ matrixᵀ, each of whose entries needs a whole line of w's last axis."""

    def __init__(self, w: _Deferred, matrix: Array):
        super().__init__(w.shape, self._entries, lambda: w.value @ matrix.T)
        self._w, self._matrix = w, matrix

    def lines(self, places: Any) -> Array:
        """`read`, for places whose last axis is a whole line. That takes far fewer operations."""
        return jnp.sum(self._matrix * jnp.expand_dims(self._w.read(places), -2), -1)

    def _entries(self, places: Any) -> Array:
        columns, line = (places % self.shape[-1])[..., None], np.arange(self.shape[-1])
        return jnp.where(columns == line, self.lines(places[..., None] - columns + line), 0).sum(-1)


def _run(model: Staged, size: int, row: PyTree, tape: _Tape) -> PyTree:
    def rule(equation: Equation, operands: list[Any]) -> list[Any] | None:
        varying = [a for a in operands if isinstance(a, _Deferred)]
        if not varying:
            return None
        found = None if all(a.is_known for a in varying) else _put_off(equation, operands, tape)
        return found or [*map(_Deferred.known, _evaluate(equation, operands))]

    inputs = [_Deferred((size,), tape.read), *jax.tree.leaves(row)]
    enters = lambda call: not has_mark(call, Mark.BY_LINES)  # noqa: E731
    outputs = interpret(model.program.jaxpr, model.constants, inputs, rule, enters)
    return jax.tree.unflatten(model.program.output_structure, map(_value, outputs))


def _put_off(equation: Equation, operands: list[Any], tape: _Tape) -> list[_Deferred] | None:
    """The results, if their entries can be had without all of the operands'."""
    operation, shape = Operation(equation), equation.outvars[0].aval.shape
    if has_mark(operation, Mark.BY_LINES):
        return [_Transformed(operands[0], _value(operands[1]))]
    rule = RULES.get(operation.name) if operation.is_a(Kind.MOVING) else None
    if rule and (move := rule(equation)):
        sources = move(*_numbered(operands))
        sources = sources if equation.primitive.multiple_results else [sources]
        return [_moved(operands, np.asarray(a, int)) for a in sources]
    if operation.is_a(Kind.ELEMENTWISE):

        def read(places: Any) -> Any:
            own = [_spread(np.shape(a), shape, places) for a in operands]
            return apply_equation(equation, [*map(_read, operands, own)])[0]

        return [_Deferred(shape, read, lambda: _evaluate(equation, operands)[0])]
    if operation.is_a(Kind.READ) and not any(map(_is_varying, operands[1:])):
        return [_Deferred.known(_look_up(operation, operands[0], operands[1:]))]
    if operation.is_a(Kind.SCATTER) and not (operation.combiner or _is_varying(operands[1])):
        array, updates = _numbered(operands[::2])
        return [_moved(operands[::2], apply_equation(equation, [array, operands[1], updates])[0])]
    if operation.is_a(Kind.DOT) and not any(operation.axes[1]):
        return [_product(operation, operands, tape)]
    return None


def _moved(operands: list[Any], sources: Any) -> _Deferred:
    """An array of the operands' entries, which `sources` counts through all of them in turn."""
    if len(operands) == 1 and _is_static(sources) and _is_range(sources):  # A slice or a reshape.
        first = int(sources.min())
        return _Deferred(sources.shape, lambda at: _read(operands[0], at + first if first else at))

    def read(places: Any) -> Any:
        wanted, start, result = _take(sources, places), 0, None
        xp = np if _is_static(wanted) else jnp
        for operand in operands:
            size = math.prod(np.shape(operand))
            if size and (xp is jnp or ((wanted >= start) & (wanted < start + size)).any()):
                own = _read(operand, xp.clip(wanted - start, 0, size - 1))
                result = own if result is None else jnp.where(wanted >= start, own, result)
            start += size
        return jnp.zeros(places.shape) if result is None else result

    return _Deferred(sources.shape, read)


def _look_up(read: Operation, table: _Deferred, indices: list[Any]) -> Any:
    count = jax.lax.iota(int, math.prod(table.shape)).reshape(table.shape)
    entries = table.lines if isinstance(table, _Transformed) and _keeps_lines(read) else table.read
    if not read.is_a(Kind.GATHER) or read.mode != GatherScatterMode.FILL_OR_DROP:
        return entries(apply_equation(read.equation, [count, *indices])[0])
    (places,) = apply_equation(read.changed(fill=-1), [count, *indices])
    return jnp.where(places < 0, read.fill, entries(jnp.maximum(places, 0)))


def _keeps_lines(read: Operation) -> bool:
    """Whether the last axis of the result is the whole last axis of the table."""
    table, result = read.equation.invars[0].aval, read.equation.outvars[0].aval
    if read.sizes[-1] != table.shape[-1] or table.shape[-1] == 1:
        return False
    return not read.is_a(Kind.GATHER) or result.ndim - 1 in read.axes.offset_dims


def _product(dot: Operation, operands: list[Any], tape: _Tape) -> _Deferred:
    equation = dot.equation
    shape, matrices = equation.outvars[0].aval.shape, []
    for operand, axes in zip(operands, dot.axes[0], strict=True):
        length = math.prod(np.shape(operand)[axis] for axis in axes)
        places = np.moveaxis(_places(np.shape(operand)), axes, range(-len(axes), 0))
        matrices.append(places.reshape(-1, length))

    for own, other in (0, 1), (1, 0):
        is_long = np.shape(operands[own]) == (length,) and length >= _LEAST_LENGTH
        if is_long and not _is_varying(operands[own]) and (found := tape.sparse(operands[own])):
            entries = operands[other].read(jnp.asarray(matrices[other])[:, found[0]])
            return _Deferred.known(jnp.sum(entries * found[1], -1).reshape(shape))

    def read(places: Any) -> Any:
        lines = zip(matrices, divmod(places, len(matrices[1])), strict=True)
        own = [a[line] if _is_static(line) else jnp.asarray(a)[line] for a, line in lines]
        return jnp.sum(jnp.multiply(*map(_read, operands, own)), -1)

    return _Deferred(shape, read, lambda: _evaluate(equation, operands)[0])


def _evaluate(equation: Equation, operands: list[Any]) -> list[Any]:
    return apply_equation(equation, [*map(_value, operands)])


def _is_varying(operand: Any) -> bool:
    return isinstance(operand, _Deferred)


def _is_static(places: Any) -> bool:
    return isinstance(places, np.ndarray | np.generic)


def _is_range(places: np.ndarray) -> bool:
    return places.size > 0 and bool((np.diff(places.ravel()) == 1).all())


def _value(operand: Any) -> Any:
    return operand.value if _is_varying(operand) else operand


def _read(operand: Any, places: Any) -> Any:
    return operand.read(places) if _is_varying(operand) else _take(jnp.asarray(operand), places)


def _places(shape: tuple[int, ...]) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


def _spread(own: tuple[int, ...], shape: tuple[int, ...], places: Any) -> Any:
    """The places in an array that are these once it is broadcast to a shape."""
    if math.prod(own) == 1:
        return np.zeros(places.shape, int)
    return places if own == shape else _take(np.broadcast_to(_places(own), shape), places)


def _numbered(operands: list[Any]) -> list[np.ndarray]:
    arrays = [_places(np.shape(a)) for a in operands]
    return [a + sum(b.size for b in arrays[:i]) for i, a in enumerate(arrays)]


def _take(array: Any, places: Any) -> Any:
    """The entries at flat places, by the cheapest operation."""
    if _is_static(array) and _is_static(places):
        return array.ravel()[places]
    if np.size(array) == 1:
        return jnp.broadcast_to(jnp.reshape(array, ()), places.shape)
    if _is_static(places) and _is_range(places):
        return array.ravel()[places.min() : places.max() + 1].reshape(places.shape)
    return jnp.ravel(array).at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)
