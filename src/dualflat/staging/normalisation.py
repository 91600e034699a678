"""Does a model hold batch normalisation? Pattern matching on the dataflow graph of its jaxpr.

The library calls a model on one example at a time. Batch normalisation would then take its
statistics from that example alone, and silently become another function. So `stage_rows` refuses
such a model, and the optimizers for networks ask here which equations compute the statistics.

The pattern is `x - mean(x)`, where the mean pools a batch axis or feeds a running average. For
example, `x - x.mean((0, 1, 2))` on an image of shape (1, height, width, channels) matches. Layer
normalisation, `x - x.mean(-1)`, does not. Centring a vector without scaling it is taken to be meant
within the example, as for effects that sum to zero.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import jax
from jax.extend.core import Jaxpr, Literal
from jaxtyping import PyTree

from dualflat.execution.equations import inner_traces
from dualflat.execution.primitives import Kind, Operation

MESSAGE = (
    "The model normalises over the batch, but is called on one example at a time. Give it frozen "
    "statistics (`use_running_average=True`, `module.eval()` or `eqx.nn.inference_mode`), or use "
    "LayerNorm or GroupNorm. If a mean is meant to be within an example, count its axes from the "
    "end, as in `axis=-1`."
)
_STEPS_OF_A_MEAN = {
    Kind.SUM, Kind.RESHAPING, Kind.TRANSPOSE, Kind.IDENTITY, Kind.CONVERT, Kind.MULTIPLY,
    Kind.DIVIDE, Kind.UNKNOWN,
}  # fmt: skip
"""An operation of these kinds, with only one array among its operands, may be a step of a mean."""


@dataclass(eq=False)
class _Value:
    """A node of the dataflow graph: an array, with the operation and the operands that made it."""

    shape: tuple[int, ...]
    varies: bool
    """Whether the array depends on the example."""
    kinds: frozenset[Kind] = frozenset()
    operands: tuple["_Value", ...] = ()
    axes: tuple[int, ...] = ()
    """For a sum, the axes that it sums over."""
    equation: Any = None


def check_normalisation(
    trace: Jaxpr, model: Callable[[PyTree, PyTree], Any], params: PyTree, example: PyTree
) -> None:
    """Raise `ValueError` for batch normalisation. `trace` is the jaxpr of the model's call."""
    if batch_sums(trace, model, params, example):
        raise ValueError(MESSAGE)


def batch_sums(
    trace: Jaxpr, model: Callable[[PyTree, PyTree], Any], params: PyTree, example: PyTree
) -> set[Any]:
    """Return the equations that sum values or their squares for the statistics of a batch.

    `trace` is the jaxpr of `model(params, example)`. The set is empty if it has no such layer.
    """
    values, outputs = _graph(trace, example)
    if not (sums := list(_centring_sums(values))):
        return set()
    squares = [
        total for value in values if _is_sum_of_squares(value) for total in _sums_behind(value)[0]
    ]

    def sums_like(chosen: list[_Value]) -> set[Any]:
        """Return the equations of all sums with the operand shape and axes of a chosen one."""
        forms = {(a.operands[0].shape, a.axes) for a in chosen}
        return {a.equation for a in sums + squares if (a.operands[0].shape, a.axes) in forms}

    # A running average is only stored, so the outputs do not depend on it. If they do, the sum
    # of a stored array and a mean is an ordinary term of the model.
    unused = set(values) - _ancestors(outputs)
    averaged = {term for value in unused for term in _running_average_terms(value)}
    if certain := [total for total in sums if total in averaged or _channel_axes(total, 1)]:
        return sums_like(certain)
    possible = [a for a in sums if not a.axes or (0 in a.axes and (a.shape or squares))]
    if not possible:
        return set()

    # A mean over a first axis may be meant for a batch, which only a call on a batch can show.
    # That batch gets a size that no other axis has, so that its axis can be recognised.
    lengths = {length for value in values for length in value.shape}
    size = next(length for length in count(2) if length not in lengths)
    batch = jax.tree.map(lambda a: jax.ShapeDtypeStruct((size, *a.shape), a.dtype), example)

    def as_far_as_it_runs(params: PyTree, batch: PyTree) -> None:
        with suppress(Exception):  # The model need not accept a batch.
            model(params, batch)

    values, _ = _graph(jax.make_jaxpr(as_far_as_it_runs)(params, batch).jaxpr, batch)
    is_pooled = any(_channel_axes(total, size) == 1 for total in _centring_sums(values))
    return sums_like(possible) if is_pooled else set()


@contextmanager
def without_batch_axis() -> Iterator[None]:
    """Return a context that explains the error of a layer which needs a named batch axis."""
    try:
        yield
    except NameError as error:
        if "unbound axis name" not in str(error):
            raise
        raise ValueError(MESSAGE) from error


def _graph(trace: Jaxpr, example: PyTree) -> tuple[list[_Value], list[_Value]]:
    """Return all the nodes of a jaxpr's graph, and its outputs. Its last inputs are the example."""
    values: list[_Value] = []

    def walk(jaxpr: Any, inputs: list[_Value]) -> list[_Value]:
        """Add a jaxpr's nodes, given those of its last inputs, and return its outputs' nodes."""
        known = dict(zip(reversed(jaxpr.invars), reversed(inputs), strict=False))

        def read(atom: Any) -> _Value:
            constant = _Value(getattr(atom.aval, "shape", ()), False)
            return constant if isinstance(atom, Literal) else known.setdefault(atom, constant)

        for equation in jaxpr.eqns:
            operation, operands = Operation(equation).at_face_value(), [*map(read, equation.invars)]
            varies = any(operand.varies for operand in operands)
            if operation.is_a(Kind.SCAN, Kind.WHILE):  # A carry comes to depend on all operands.
                operands = [_Value(a.shape, varies) if a.shape else a for a in operands]
            bodies = [walk(body, operands) for body in inner_traces(equation)]
            results = [_result_node(operation, operands, read(v).shape) for v in equation.outvars]
            values.extend(results)
            is_inlined = operation.is_a(Kind.TRANSPARENT)
            known.update(zip(equation.outvars, bodies[0] if is_inlined else results, strict=True))
        return [*map(read, jaxpr.outvars)]

    return values, walk(trace, [_Value(leaf.shape, True) for leaf in jax.tree.leaves(example)])


def _result_node(operation: Operation, operands: list[_Value], shape: tuple[int, ...]) -> _Value:
    """Return the node for a result. An unknown operation that drops axes is taken to sum them."""
    kinds = operation.kinds
    axes: tuple[int, ...] = ()
    if operation.is_a(Kind.SUM, Kind.SUM_OVER_BATCH):
        kinds, axes = kinds | {Kind.SUM}, operation.axes
    elif kinds == {Kind.UNKNOWN} and operands and len(before := operands[0].shape) > len(shape):
        dropped = range(len(before) - len(shape))
        is_leading = before[len(dropped) :] == shape
        kinds |= {Kind.SUM}
        axes = tuple(i if is_leading else len(shape) + i for i in dropped)
    varies = any(operand.varies for operand in operands)
    return _Value(shape, varies, kinds, tuple(operands), axes, operation.equation)


def _ancestors(values: list[_Value]) -> set[_Value]:
    """Return these nodes and all that they are computed from."""
    visited, frontier = set(values), set(values)
    while frontier := {operand for value in frontier for operand in value.operands} - visited:
        visited |= frontier
    return visited


def _is_sum_of_squares(value: _Value) -> bool:
    """Return whether a node is a sum of x² or x × x, as in a variance of the example."""
    sums, source = _sums_behind(value)
    is_square = source.kinds >= {Kind.PRODUCT, Kind.ELEMENTWISE}
    return bool(sums) and value.varies and is_square and len(set(source.operands)) == 1


def _sums_behind(value: _Value) -> tuple[list[_Value], _Value]:
    """Walk back from a node through sums, reshapes and scalings, as would make a mean.

    Return the sums on the way, and the node at which the walk ends.
    """
    sums: list[_Value] = []
    while True:
        arrays = [a for a in value.operands if a.varies or a.shape]
        if value.kinds.isdisjoint(_STEPS_OF_A_MEAN) or len(arrays) != 1:
            return sums, value
        sums += [value] * (Kind.SUM in value.kinds)
        (value,) = arrays


def _centring_sums(values: list[_Value]) -> Iterator[_Value]:
    """Yield the sums within each mean that is subtracted from its own operand: x − mean(x)."""
    for value in values:
        if Kind.SUBTRACT in value.kinds and value.varies:
            (shared_sums, x), (sums, source) = map(_sums_behind, value.operands)
            if x is source:
                yield from (total for total in sums if total not in shared_sums)


def _running_average_terms(value: _Value) -> list[_Value]:
    """Return the sums in the mean if a node is `stored + rate * mean`, and otherwise none."""
    if Kind.ADD not in value.kinds:
        return []
    stored, new = sorted(value.operands, key=lambda term: term.varies)
    is_stored = not stored.varies and stored.shape == new.shape != ()
    return _sums_behind(new)[0] if is_stored and Kind.MULTIPLY in new.kinds else []


def _channel_axes(total: _Value, batch_size: int) -> int:
    """Return how many axes a sum keeps if it pools a first axis of `batch_size`, or else 0."""
    shape = total.operands[0].shape
    return len(total.shape) if 0 in total.axes and shape[0] == batch_size else 0
