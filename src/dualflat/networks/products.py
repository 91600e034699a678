"""Dense layers, convolutions and embeddings, each rewritten as input rows times a weight matrix.

K-FAC needs every layer in that one form. A convolution's rows are the patches of its input
(im2col), and an embedding's rows are one-hot vectors.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.execution.equations import apply_equation
from dualflat.execution.primitives import Kind, Operation
from dualflat.networks.views import Rearrangement, is_real

AxisGroups = tuple[Sequence[int], Sequence[int], Sequence[int]]
"""For each axis of a stack of matrices, the axes of an array that are merged into it."""


class Product(NamedTuple):
    """An operation as `rows @ matrix`, with the shapes (stack, rows, in) and (stack, in, out).

    `stack` counts independent products: 1, unless there are batch axes, as from `vmap` of weights.
    """

    kind: str
    """The kind of layer: "dense", "convolution" or "embedding"."""
    rows: Array
    """The inputs. An embedding has only the index of each row's 1, or −1 where it read nothing."""
    shape: tuple[int, int, int]
    """The shape of the matrix: (stack, in, out)."""
    to_matrix: list[Rearrangement]
    """The steps from the operation's weight to the matrix."""
    to_result: list[Rearrangement]
    """The steps from `rows @ matrix` to the operation's result."""


def as_product(operation: Operation, operands: list[Array], position: int) -> Product | None:
    """Rewrite an operation whose weight is `operands[position]`, or return `None` for no layer."""
    equation = operation.equation
    if not equation.outvars or not is_real(equation.outvars[0].aval):
        return None
    if operation.is_a(Kind.DOT):
        return _dense(operation, operands, position)
    if operation.is_a(Kind.CONVOLUTION) and position == 1:
        is_ungrouped = operation.feature_groups == operation.batch_groups == 1
        return _convolution(operation, *operands) if is_ungrouped else None
    if operation.is_a(Kind.READ) and position == 0 and operands[0].ndim == 2:
        return _embedding(operation, operands)
    return None


def _dense(dot: Operation, operands: list[Array], position: int) -> Product:
    """Rewrite a `dot_general`. Its result has the batch axes, then each operand's free axes."""
    (summed, batch), other = dot.axes, 1 - position
    free = [
        [i for i in range(jnp.ndim(a)) if i not in (*summed[k], *batch[k])]
        for k, a in enumerate(operands)
    ]
    x, weight = jnp.asarray(operands[other]), operands[position]
    x = x.astype(jnp.result_type(x, weight))  # Squares of integers could overflow.
    rows = _merged(x, (batch[other], free[other], summed[other]))
    first, second = len(batch[0]), len(batch[0]) + len(free[0])
    free_in_result = range(first, second), range(second, second + len(free[1]))
    weight_axes = batch[position], summed[position], free[position]
    result_axes = range(first), free_in_result[other], free_in_result[position]
    return _product("dense", dot, rows, weight, weight_axes, result_axes)


def _convolution(operation: Operation, x: Array, kernel: Array) -> Product:
    """Rewrite a convolution, with a row for the patch of `x` under each position of the kernel."""
    (batch, channel, *space), (outputs, inputs, *window), result = operation.axes
    padding = [
        (*edges, dilation - 1)
        for edges, dilation in zip(operation.padding, operation.input_dilation, strict=True)
    ]
    x = jnp.transpose(x, (batch, *space, channel))
    x = jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *padding, (0, 0, 0)])
    # Each spatial axis becomes two: the position of the patch, and the offset within it.
    for i, axis in reversed(list(enumerate(window))):
        positions = operation.equation.outvars[0].aval.shape[result[2 + i]]
        starts = np.arange(positions) * operation.strides[i]
        offsets = np.arange(kernel.shape[axis]) * operation.kernel_dilation[i]
        x = jnp.take(x, starts[:, None] + offsets, axis=1 + i, mode="clip")
    rows = _merged(x, ([], [0, *range(1, x.ndim - 1, 2)], [*range(2, x.ndim, 2), x.ndim - 1]))
    kernel_axes: AxisGroups = [], [*window, inputs], [outputs]
    result_axes: AxisGroups = [], [result[0], *result[2:]], [result[1]]
    return _product("convolution", operation, rows, kernel, kernel_axes, result_axes)


def _embedding(lookup: Operation, operands: list[Array]) -> Product | None:
    """Rewrite a lookup of whole rows or columns of a table. Return `None` for any other lookup."""
    table, sizes, equation = operands[0], lookup.sizes, lookup.equation
    axis, is_gather = 0 if sizes[0] == 1 else 1, lookup.is_a(Kind.GATHER)  # The vocabulary's axis.
    is_batched = is_gather and lookup.axes.operand_batching_dims
    if sizes[axis] != 1 or sizes[1 - axis] != table.shape[1 - axis] or is_batched:
        return None
    features = list(lookup.axes.offset_dims if is_gather else range(2))
    tokens = [i for i in range(equation.outvars[0].aval.ndim) if i not in features]
    # The same lookup in a table of row numbers says which rows were read. Unless it clips, an
    # index out of range sends its gradient to no row.
    modes = jax.lax.GatherScatterMode
    if is_gather and lookup.mode != modes.CLIP:
        equation = lookup.changed(mode=modes.FILL_OR_DROP, fill=-1)
    row_numbers = jax.lax.broadcasted_iota(jnp.int32, table.shape, axis)
    (indices,) = apply_equation(equation, [row_numbers, *operands[1:]])
    result_axes: AxisGroups = [], tokens, features
    rows = _merged(indices, result_axes)[..., 0]
    return _product("embedding", lookup, rows, table, ([], [axis], [1 - axis]), result_axes)


def _product(
    kind: str,
    operation: Operation,
    rows: Array,
    weight: Array,
    weight_axes: AxisGroups,
    result_axes: AxisGroups,
) -> Product:
    """Build a `Product` from the axes that form (stack, in, out) and (stack, rows, out)."""
    transpose, reshape = _merging(weight.shape, weight_axes)
    result_shape = operation.equation.outvars[0].aval.shape
    order = [axis for group in result_axes for axis in group]
    to_result = [
        Rearrangement("reshape", tuple(result_shape[axis] for axis in order)),
        Rearrangement("transpose", tuple(np.argsort(order).tolist())),
    ]
    return Product(kind, rows, reshape.argument, [transpose, reshape], to_result)


def _merging(shape: tuple[int, ...], groups: AxisGroups) -> tuple[Rearrangement, Rearrangement]:
    """Return the transpose and the reshape that merge each group of axes into one axis."""
    order = tuple(axis for group in groups for axis in group)
    sizes = tuple(math.prod(shape[axis] for axis in group) for group in groups)
    return Rearrangement("transpose", order), Rearrangement("reshape", sizes)


def _merged(array: Array, groups: AxisGroups) -> Array:
    transpose, reshape = _merging(array.shape, groups)
    return reshape.apply(transpose.apply(array))
