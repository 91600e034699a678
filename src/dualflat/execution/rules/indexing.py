"""NumPy rules for the primitives that index: dynamic slices, gather and scatter.

A function that takes an `equation` is a rule: it returns the function of NumPy operands that runs
that equation, or `None` to leave it to XLA. In XLA's terms, each index gives the start of a
*window* of the operand. An index out of range is clipped, or its window is dropped or filled, as
the equation's `mode` says.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from dualflat.execution.primitives import Equation

Function = Callable[..., Any]


def _window(
    shape: Sequence[int], sizes: Sequence[int], starts: Sequence[np.ndarray]
) -> tuple[slice, ...]:
    """Return the slices of a window. As in XLA, one that would stick out is moved inside."""
    moved = [min(max(int(i), 0), n - size) for i, n, size in zip(starts, shape, sizes, strict=True)]
    return tuple(slice(start, start + size) for start, size in zip(moved, sizes, strict=True))


def _dynamic_slice(equation: Equation) -> Function:
    sizes = equation.params["slice_sizes"]
    return lambda x, *starts: x[_window(x.shape, sizes, starts)]


def _dynamic_update(x: np.ndarray, update: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    """Return a copy of x with `update` written at `starts`."""
    result = np.array(x)
    result[_window(x.shape, update.shape, starts)] = update
    return result


def _locator(
    equation: Equation,
    shape: Sequence[int],
    window_axes: Sequence[int],
    dropped: Sequence[int],
    indexed: Sequence[int],
    batch_pairs: dict[int, int],
) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """Return a function from a gather's or scatter's indices to positions in the flat operand.

    That function also returns whether each window was in range before it was clipped.

    Args:
        equation: The gather or scatter.
        shape: The shape of all the windows together: a gather's result, or a scatter's updates.
        window_axes: The axes of `shape` that run within a window. The others run over the indices.
        dropped: The operand's axes along which a window has length 1 and no axis.
        indexed: The operand's axis for each component of an index.
        batch_pairs: For each batch axis of the operand, the matching axis of the indices.
    """
    operand = equation.invars[0].aval.shape
    strides = np.array([prod(operand[axis + 1 :]) for axis in range(len(operand))], int)
    spanned = [a for a in range(len(operand)) if a not in dropped and a not in batch_pairs]
    index_axes = [axis for axis in range(len(shape)) if axis not in window_axes]
    along = dict(zip(spanned, window_axes, strict=True))
    lengths = [shape[along[a]] if a in along else 1 for a in indexed]
    last_starts = np.array([operand[a] - n for a, n in zip(indexed, lengths, strict=True)], int)
    along |= {a: index_axes[b] for a, b in batch_pairs.items()}
    aligned = [1 if axis in window_axes else n for axis, n in enumerate(shape)]
    grid = np.indices(shape, sparse=True)
    offsets = sum(strides[a] * grid[b] for a, b in along.items())
    steps = strides[list(indexed)]

    def locate(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = np.minimum(np.maximum(indices.astype(int), 0), last_starts)
        is_inside = (starts == indices).all(-1).reshape(aligned)
        return (starts @ steps).reshape(aligned) + offsets, is_inside

    return locate


def _gather(equation: Equation) -> Function | None:
    """Return a gather, which is one `take` from the flat operand."""
    axes, result = equation.params["dimension_numbers"], equation.outvars[0].aval
    if not equation.invars[0].aval.size:
        return None
    pairs = dict(zip(axes.operand_batching_dims, axes.start_indices_batching_dims, strict=True))
    layout = axes.offset_dims, axes.collapsed_slice_dims, axes.start_index_map, pairs
    locate = _locator(equation, result.shape, *layout)
    fills = equation.params["mode"] == GatherScatterMode.FILL_OR_DROP

    def gather(x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        positions, is_inside = locate(indices)
        # Not `unravel_index`: NumPy 2.4's is wrong past 8,192 positions whose last axis has size 1.
        windows = x.take(positions) if x.flags.c_contiguous else x.flat[positions]
        if fills and not is_inside.all():
            return np.where(is_inside, windows, x.dtype.type(equation.params["fill_value"]))
        return windows

    return gather


def _scatter(write: Function) -> Callable[[Equation], Function | None]:
    """Make the rule for a scatter that applies its updates by `write(flat, positions, updates)`."""

    def rule(equation: Equation) -> Function | None:
        axes, shape = equation.params["dimension_numbers"], equation.invars[2].aval.shape
        if equation.primitive.name == "scatter" and equation.params["update_jaxpr"] is not None:
            return None
        pairs = dict(
            zip(axes.operand_batching_dims, axes.scatter_indices_batching_dims, strict=True)
        )
        layout = (
            axes.update_window_dims,
            axes.inserted_window_dims,
            axes.scatter_dims_to_operand_dims,
        )
        locate = _locator(equation, shape, *layout, pairs)
        drops = equation.params["mode"] != GatherScatterMode.CLIP

        def scatter(x: Any, indices: Any, updates: Any) -> Any:
            result = x.flatten()
            positions, is_inside = locate(indices)
            if drops and not is_inside.all():
                kept = np.broadcast_to(is_inside, shape)
                positions, updates = positions[kept], updates[kept]
            write(result, positions.ravel(), updates.ravel())
            return result.reshape(x.shape)

        return scatter

    return rule


RULES: dict[str, Callable[[Equation], Function | None]] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": lambda _: _dynamic_update,
    "gather": _gather,
    "scatter": _scatter(np.put),
    "scatter-add": _scatter(np.add.at),
    "scatter-sub": _scatter(np.subtract.at),
    "scatter-mul": _scatter(np.multiply.at),
    "scatter-max": _scatter(np.maximum.at),
    "scatter-min": _scatter(np.minimum.at),
}
