"""Does each output of a function come from one row of data? Then one pass gives the Jacobian.

`least_squares` asks this of residuals such as `a * exp(-k * t) - y`, for a vector t. Plain reverse
mode needs a pass for each residual, and each runs through all the data. Yet a single backward pass
already holds every row of the Jacobian side by side, until its last step sums over t.

So this file interprets the jaxpr of the backward pass. It tracks which axis of each cotangent holds
the rows, and keeps that axis wherever the pass would sum over it. Where an operation mixes the
rows, they are expanded into separate cotangents. If those grow too large, it gives up.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.execution.equations import apply_equation, has_references, interpret
from dualflat.execution.primitives import Equation, Kind, Operation


class _Block(NamedTuple):
    """The cotangents of one array for several outputs, stored compactly.

    The cotangent for output `rows[k, j]` is `stack[k]` with all but slice j along `axis` set to
    zero. If `axis` is `None` the block is *expanded*: that for output `rows[k, 0]` is all of
    `stack[k]`.
    """

    stack: Array
    axis: int | None
    rows: np.ndarray

    @property
    def layout(self) -> tuple[Any, ...]:
        """Return a key that is equal for blocks whose stacks can be added entry by entry."""
        return self.axis, self.rows.shape, self.rows.tobytes()


class _Sum(NamedTuple):
    """A value of the backward pass that depends on the outputs' cotangents: a sum of blocks."""

    blocks: list[_Block]


class _TooLargeError(Exception):
    """Raised when the expanded cotangents would cost more than plain autodiff."""

    pass


def rowwise_jacobian(function: Callable[[Array], Array], x: Array) -> Array | None:
    """Return the Jacobian of a map between vectors, or `None` if its rows mix too early."""
    y, pull = jax.vjp(function, x)
    backward = jax.make_jaxpr(pull)(y)
    if any(map(has_references, backward.jaxpr.eqns)):
        return None
    seed = _Block(jnp.ones_like(y)[None], 0, np.arange(y.size)[None])
    limit = 2 * y.size * x.size  # With larger arrays, plain autodiff is as good.

    def rule(equation: Equation, inputs: list[Any]) -> list[Any] | None:
        has_cotangent = any(isinstance(value, _Sum) for value in inputs)
        return _propagate(equation, inputs, limit) if has_cotangent else None

    try:
        (result,) = interpret(backward.jaxpr, backward.consts, [_Sum([seed])], rule)
        blocks = [_expanded(b, limit) for b in result.blocks] if isinstance(result, _Sum) else []
    except _TooLargeError:
        return None
    rows = np.concatenate([np.zeros(0, int), *(block.rows[:, 0] for block in blocks)])
    stack = jnp.concatenate([jnp.zeros((0, x.size), x.dtype), *(block.stack for block in blocks)])
    if np.array_equal(np.sort(rows), np.arange(y.size)):
        return stack[np.argsort(rows)]
    return jax.ops.segment_sum(stack, rows, y.size)


def _check_entries(entries: int, limit: int) -> None:
    if entries > limit:
        raise _TooLargeError


def _propagate(equation: Equation, inputs: list[Any], limit: int) -> list[_Sum]:
    """Apply an equation to sums of blocks.

    A backward pass is linear, so blocks of each layout go through alone, with zeros for the rest.
    An expanded array of more than `limit` entries raises `_TooLargeError`.
    """
    groups: dict[Hashable, dict[int, _Block]] = {}
    for position, value in enumerate(inputs):
        for block in value.blocks if isinstance(value, _Sum) else []:
            group = groups.setdefault(block.layout, {})
            if position in group:
                block = block._replace(stack=block.stack + group[position].stack)
            group[position] = block
    rest = [
        jnp.zeros(atom.aval.shape, atom.aval.dtype) if isinstance(value, _Sum) else value
        for atom, value in zip(equation.invars, inputs, strict=True)
    ]
    results = [_apply(equation, rest, group, limit) for group in groups.values()]
    return [
        _Sum([blocks[i] for blocks in results if blocks[i].rows.size])
        for i in range(len(equation.outvars))
    ]


def _apply(
    equation: Equation, rest: list[Any], group: dict[int, _Block], limit: int
) -> list[_Block]:
    """Apply an equation to blocks of one layout, and return a block for each result.

    `group` has the blocks by their position among the operands, and `rest` the other operands. The
    rows stay along an axis if they can. Otherwise they are expanded.
    """
    operation, ((position, block), *_) = Operation(equation), group.items()
    shapes = [var.aval.shape for var in equation.outvars]

    def mapped(function: Callable[..., Any], *, is_expanded: bool) -> Any:
        if is_expanded:
            _check_entries(block.rows.size * max(map(math.prod, shapes), default=0), limit)

        def one(parts: dict[int, Array]) -> Any:
            return function(*(parts.get(i, value) for i, value in enumerate(rest)))

        return jax.vmap(one)({i: each.stack for i, each in group.items()})

    is_expanded = block.axis is None
    kept = [(None, block.rows)] * len(shapes)
    layouts = kept if is_expanded else _track_rows(operation, position, block)
    if layouts is not None:
        stacks = mapped(lambda *values: apply_equation(equation, values), is_expanded=is_expanded)
        return [_Block(stack, *place) for stack, place in zip(stacks, layouts, strict=True)]
    if (unsummed := _without_the_sum(operation, position, block.axis)) is not None:
        stack = mapped(unsummed, is_expanded=True).reshape(block.rows.size, *shapes[0])
        stack = stack.astype(equation.outvars[0].aval.dtype)
        return [_Block(stack, None, block.rows.reshape(-1, 1))]
    if operation.is_a(Kind.RESHAPE) and block.stack.ndim == 2 and shapes[0][1:]:
        return [_unflatten(block, shapes[0], limit)]
    return _apply(equation, rest, {i: _expanded(each, limit) for i, each in group.items()}, limit)


def _track_rows(
    operation: Operation, position: int, block: _Block
) -> list[tuple[int, np.ndarray]] | None:
    """Return the axis and the rows of each result, or `None` if the equation mixes the rows."""
    equation, axis, rows = operation.equation, block.axis, block.rows
    before, after = block.stack.shape[1:], equation.outvars[0].aval.shape
    assert axis is not None
    if operation.is_a(Kind.SLICE):
        stride = operation.strides and operation.strides[axis]
        start, limit = operation.starts[axis], operation.stops[axis]
        return [(axis, rows[:, start:limit:stride])]
    if operation.is_a(Kind.SPLIT):
        parts = np.split(rows, np.cumsum(operation.sizes)[:-1], axis=1)
        return [(axis, part if operation.axis == axis else rows) for part in parts]

    new_axis = None
    if operation.is_a(Kind.LINEAR, Kind.CONCATENATE):
        new_axis = axis
    elif operation.is_a(Kind.PAD):
        new_axis = None if any(operation.padding[axis]) else axis
    elif operation.is_a(Kind.BROADCAST):
        new_axis = operation.axes[axis]
    elif operation.is_a(Kind.TRANSPOSE):
        new_axis = operation.order.index(axis)
    elif operation.is_a(Kind.SUM) and axis not in operation.axes:
        new_axis = axis - sum(other < axis for other in operation.axes)
    elif operation.keeps_order:
        outer = math.prod(before[:axis])
        same_length = [i for i, n in enumerate(after) if n == before[axis]]
        new_axis = next((i for i in same_length if math.prod(after[:i]) == outer), None)
    elif operation.is_a(Kind.DOT):
        summed, batch = operation.axes
        order = [(position, i) for i in batch[position]]
        for side, atom in enumerate(equation.invars):
            paired = (*summed[side], *batch[side])
            order += [(side, i) for i in range(atom.aval.ndim) if i not in paired]
        new_axis = order.index((position, axis)) if (position, axis) in order else None
    return [(new_axis, rows)] if new_axis is not None and after[new_axis] == before[axis] else None


def _without_the_sum(operation: Operation, position: int, axis: Any) -> Callable[..., Array] | None:
    """If an equation sums over `axis`, return its function with that axis kept as the first."""
    if operation.is_a(Kind.SUM):
        others = [other + (other < axis) for other in operation.axes if other != axis]
        return lambda x: jnp.moveaxis(x, axis, 0).sum(others)
    if not operation.is_a(Kind.DOT):
        return None
    summed, batch = operation.axes
    if axis not in summed[position]:
        return None
    k = summed[position].index(axis)
    numbers = (
        tuple((*axes[:k], *axes[k + 1 :]) for axes in summed),
        tuple((axes[k], *more) for axes, more in zip(summed, batch, strict=True)),
    )
    return lambda a, b: jax.lax.dot_general(a, b, numbers, precision=operation.precision)  # type: ignore[arg-type]


def _unflatten(block: _Block, shape: tuple[int, ...], limit: int) -> _Block:
    """Reshape a flat block that has several outputs for each row of data.

    The longest axis of `shape` is taken to be the data's, and the other axes are expanded.
    """
    axis, count = int(np.argmax(shape)), len(block.stack)
    values = jnp.moveaxis(block.stack.reshape(count, *shape), axis + 1, -1)
    rows = np.moveaxis(block.rows.reshape(count, *shape), axis + 1, -1).reshape(-1, shape[axis])
    others = values.shape[1:-1]
    _check_entries(values.size * math.prod(others), limit)
    each = jnp.eye(math.prod(others), dtype=values.dtype).reshape(-1, *others, 1)
    stack = (values[:, None] * each).reshape(-1, *values.shape[1:])
    return _Block(jnp.moveaxis(stack, -1, axis + 1), axis, rows)


def _expanded(block: _Block, limit: int) -> _Block:
    """Expand a block, so that each output's cotangent is an array of its own."""
    if block.axis is None:
        return block
    shape, length = block.stack.shape[1:], block.rows.shape[1]
    _check_entries(block.stack.size * length, limit)
    along_axis = [n if i == block.axis else 1 for i, n in enumerate(shape)]
    is_diagonal = (np.arange(length)[:, None] == jnp.arange(length)).reshape(length, *along_axis)
    stack = jnp.where(is_diagonal, block.stack[:, None], 0).reshape(block.rows.size, *shape)
    return _Block(stack, None, block.rows.reshape(-1, 1))
