"""The operations that multiply by a weight, each rewritten as rows times a stack of matrices."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.execution.equations import apply_equation
from dualflat.execution.primitives import Equation, Kind, Operation
from dualflat.networks.views import Step, is_real


class Product(NamedTuple):
    """result = rows @ matrix, with shapes (stack, rows, in) and (stack, in, out)."""

    kind: str
    rows: Array
    """For an embedding, the index of the 1 in each row, or −1 where no row was read."""
    shape: tuple[int, int, int]
    to_matrix: list[Step]
    to_result: list[Step]
    """The steps that lead to the result from the shape (stack, rows, out)."""


def as_product(operation: Operation, operands: list[Array], position: int) -> Product | None:
    """`position` is that of the weight among the operands."""
    equation = operation.equation
    if not equation.outvars or not is_real(equation.outvars[0].aval):
        return None
    if operation.is_a(Kind.DOT):
        return _dense(operation, operands, position)
    if operation.is_a(Kind.CONVOLUTION) and position == 1:
        is_plain = operation.feature_groups == operation.batch_groups == 1
        return _convolution(operation, *operands) if is_plain else None
    if operation.is_a(Kind.READ) and position == 0 and operands[0].ndim == 2:
        return _embedding(operation, operands)
    return None


def _grouped(shape: tuple[int, ...], *groups: Any) -> tuple[tuple[int, ...], Any]:
    """The order of axes, and the sizes, that merge each group of axes into one."""
    order = tuple(axis for group in groups for axis in group)
    return order, tuple(math.prod(shape[axis] for axis in group) for group in groups)


def _product(
    kind: str, rows: Array, weight: Array, weight_axes: Any, equation: Equation, result_axes: Any
) -> Product:
    order, shape = _grouped(weight.shape, *weight_axes)
    result = equation.outvars[0].aval.shape
    laid_out = _grouped(result, *result_axes)[0]
    to_result: list[Step] = [
        ("reshape", tuple(result[axis] for axis in laid_out)),
        ("transpose", tuple(np.argsort(laid_out).tolist())),
    ]
    return Product(kind, rows, shape, [("transpose", order), ("reshape", shape)], to_result)


def _dense(dot: Operation, operands: list[Array], position: int) -> Product:
    equation, (summed, batch) = dot.equation, dot.axes
    free = [
        [i for i in range(jnp.ndim(a)) if i not in (*summed[k], *batch[k])]
        for k, a in enumerate(operands)
    ]
    other, x = 1 - position, jnp.asarray(operands[1 - position])
    x = x.astype(jnp.result_type(x, operands[position]))  # Squares of integers could overflow.
    order, shape = _grouped(x.shape, batch[other], free[other], summed[other])
    first, second = len(batch[0]), len(batch[0]) + len(free[0])
    places = range(first, second), range(second, second + len(free[1]))
    return _product(
        "dense",
        x.transpose(order).reshape(shape),
        operands[position],
        (batch[position], summed[position], free[position]),
        equation,
        (range(first), places[other], places[position]),
    )


def _convolution(operation: Operation, x: Array, kernel: Array) -> Product:
    equation = operation.equation
    (batch, channel, *space), (out, into, *window), result = operation.axes
    edges = [
        (*pad, gap - 1)
        for pad, gap in zip(operation.padding, operation.input_dilation, strict=True)
    ]
    x = jnp.transpose(x, (batch, *space, channel))
    x = jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    for i, axis in reversed(list(enumerate(window))):  # Each spatial axis becomes two.
        length = equation.outvars[0].aval.shape[result[2 + i]]
        starts = np.arange(length) * operation.strides[i]
        offsets = np.arange(kernel.shape[axis]) * operation.kernel_dilation[i]
        x = jnp.take(x, starts[:, None] + offsets, axis=1 + i, mode="clip")
    order, shape = _grouped(
        x.shape, [], [0, *range(1, x.ndim - 1, 2)], [*range(2, x.ndim, 2), x.ndim - 1]
    )
    rows, places = x.transpose(order).reshape(shape), [result[0], *result[2:]]
    return _product(
        "convolution",
        rows,
        kernel,
        ([], [*window, into], [out]),
        equation,
        ([], places, [result[1]]),
    )


def _embedding(lookup: Operation, operands: list[Array]) -> Product | None:
    equation = lookup.equation
    table, sizes, result = operands[0], lookup.sizes, equation.outvars[0].aval
    axis = 0 if sizes[0] == 1 else 1
    numbers = lookup.axes if lookup.is_a(Kind.GATHER) else None
    features = list(range(2) if numbers is None else numbers.offset_dims)
    is_batched = numbers is not None and numbers.operand_batching_dims
    if sizes[axis] != 1 or sizes[1 - axis] != table.shape[1 - axis] or is_batched:
        return None
    others = [i for i in range(result.ndim) if i not in features]
    order, shape = _grouped(result.shape, [], others, features)
    # The same lookup in a table of row numbers says which rows were read. Unless it clips, an
    # index out of range sends its gradient to no row.
    modes = jax.lax.GatherScatterMode
    if lookup.is_a(Kind.GATHER) and lookup.mode != modes.CLIP:
        equation = lookup.changed(mode=modes.FILL_OR_DROP, fill=-1)
    numbered = jax.lax.broadcasted_iota(jnp.int32, table.shape, axis)
    (read,) = apply_equation(equation, [numbered, *operands[1:]])
    rows = read.transpose(order).reshape(shape)[..., 0]
    return _product(
        "embedding", rows, table, ([], [axis], [1 - axis]), equation, ([], others, features)
    )
