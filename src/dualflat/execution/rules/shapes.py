"""NumPy rules for the primitives that rearrange, reduce and sort along axes.

A function that takes an `equation` is a rule: it reads that equation's parameters once, and returns
the function of NumPy operands that runs it, or `None` to leave it to XLA. Each rule is named after
its primitive in `jax.lax`.
"""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np

from dualflat.execution.equations import shape_and_dtype
from dualflat.execution.primitives import Equation
from dualflat.execution.rules.elementwise import total_order

Function = Callable[..., Any]


def _reshape(equation: Equation) -> Function:
    shape, order = equation.outvars[0].aval.shape, equation.params.get("dimensions")
    if equation.primitive.name == "squeeze" or order is None:
        return lambda x: x.reshape(shape)
    return lambda x: x.transpose(order).reshape(shape)


def _broadcast(equation: Equation) -> Function:
    """Return `broadcast_in_dim`, as a view if the result is large and as a copy if it is small."""
    given = equation.invars[0].aval
    shape, dtype = shape_and_dtype(equation.outvars[0].aval)
    lengths = dict(zip(equation.params["broadcast_dimensions"], given.shape, strict=True))
    aligned = tuple(lengths.get(axis, 1) for axis in range(len(shape)))
    if aligned == shape:
        return lambda x: x.reshape(shape)
    if equation.outvars[0].aval.size > 2048:  # Making a view costs as much as copying this many.
        return lambda x: np.broadcast_to(x.reshape(aligned), shape)

    def filled(x: np.ndarray) -> np.ndarray:
        result = np.empty(shape, dtype)
        result[...] = x.reshape(aligned)
        return result

    return filled


def _transpose(equation: Equation) -> Function:
    order = equation.params["permutation"]
    return lambda x: x.transpose(order)


def _slice(equation: Equation) -> Function:
    starts, stops = equation.params["start_indices"], equation.params["limit_indices"]
    strides = equation.params["strides"] or [1] * len(starts)
    return itemgetter(tuple(map(slice, starts, stops, strides)))


def _split(equation: Equation) -> Function:
    before = (slice(None),) * equation.params["axis"]
    ends = np.cumsum(equation.params["sizes"])
    parts = [(*before, part) for part in map(slice, [0, *ends], ends)]
    return lambda x: [x[part] for part in parts]


def _pad(equation: Equation) -> Function:
    """Return XLA's padding: borders before and after each axis, and gaps between its entries.

    A negative border cuts entries off, so the array is padded first and then cropped.
    """
    padded, filled, cropped = [], [], []
    for length, (low, high, gap) in zip(
        equation.invars[0].aval.shape, equation.params["padding_config"], strict=True
    ):
        start, span = max(low, 0), max(length * (gap + 1) - gap, 0)
        padded.append(start + span + max(high, 0))
        filled.append(slice(start, start + span, gap + 1))
        cropped.append(slice(start - low, start + span + high))

    def pad(x: np.ndarray, value: np.ndarray) -> np.ndarray:
        result = np.full(padded, value)
        result[tuple(filled)] = x
        return result[tuple(cropped)]

    return pad


def _iota(equation: Equation) -> Function:
    """Return the function that counts 0, 1, 2, ... along one axis."""
    shape, dtype = shape_and_dtype(equation.outvars[0].aval)
    axis = equation.params["dimension"]
    aligned = [-1] + [1] * (len(shape) - axis - 1)
    return lambda: np.broadcast_to(np.arange(shape[axis], dtype=dtype).reshape(aligned), shape)


def _accumulator(dtype: np.dtype) -> np.dtype:
    """Return float64 for any float, since NumPy's plain running sum loses digits in float32."""
    return np.dtype(float) if dtype.kind == "f" else dtype


def _sum(equation: Equation) -> Function:
    axes, dtype = tuple(equation.params["axes"]), equation.outvars[0].aval.dtype
    wide = _accumulator(dtype)
    if wide == dtype:
        return lambda x: np.add.reduce(x, axes, dtype)
    return lambda x: np.add.reduce(x, axes, wide).astype(dtype)


def _reduction(ufunc: np.ufunc, empty: float | None = None) -> Callable[[Equation], Any]:
    """Make the rule for a reduction. `empty` is its result for no floats, if `ufunc` has none."""

    def rule(equation: Equation) -> Function | None:
        axes, given = tuple(equation.params["axes"]), equation.invars[0].aval
        if given.size or empty is None:
            return lambda x: ufunc.reduce(x, axes, given.dtype)
        return (lambda x: ufunc.reduce(x, axes, initial=empty)) if given.dtype.kind == "f" else None

    return rule


def _cumulative(ufunc: np.ufunc) -> Callable[[Equation], Function]:
    """Make the rule for a running sum, product, maximum or the like."""

    def rule(equation: Equation) -> Function:
        axis, dtype = equation.params["axis"], equation.outvars[0].aval.dtype
        order = (*[slice(None)] * axis, slice(None, None, -1 if equation.params["reverse"] else 1))
        return lambda x: ufunc.accumulate(x[order], axis, _accumulator(dtype))[order].astype(dtype)

    return rule


def _position(find: Function) -> Callable[[Equation], Function]:
    """Make the rule for `argmax` or `argmin`."""
    return lambda e: lambda x: find(x, *e.params["axes"]).astype(e.params["index_dtype"])


def _sort(equation: Equation) -> Function:
    """Return a stable sort of several arrays, by the first `num_keys` of them."""
    axis, keys = equation.params["dimension"], equation.params["num_keys"]

    def sort(*arrays: np.ndarray) -> list[np.ndarray]:
        order = np.lexsort(arrays[:keys][::-1], axis)
        return [np.take_along_axis(a, order, axis) for a in arrays]

    return sort


def _top_k(equation: Equation) -> Function:
    """Return the k largest entries and their indices. Of equal entries, the earlier comes first."""
    axis, count = equation.params["axis"], equation.params["k"]

    def top(x: np.ndarray) -> list[np.ndarray]:
        order = np.argsort(~total_order(x), axis, kind="stable").take(range(count), axis)
        return [np.take_along_axis(x, order, axis), order.astype(np.int32)]

    return top


def _platform(equation: Equation) -> Function:
    """Return the function that picks the CPU's branch of `lax.platform_dependent`."""
    fits = [names is None or "cpu" in names for names in equation.params["platforms"]]
    return lambda: np.int32(fits.index(True))


RULES: dict[str, Callable[[Equation], Function | None]] = {
    "reshape": _reshape,
    "squeeze": _reshape,
    "broadcast_in_dim": _broadcast,
    "transpose": _transpose,
    "slice": _slice,
    "split": _split,
    "pad": _pad,
    "iota": _iota,
    "empty": lambda e: lambda: np.zeros(*shape_and_dtype(e.outvars[0].aval)),
    "rev": lambda e: lambda x: np.flip(x, e.params["dimensions"]),
    "tile": lambda e: lambda x: np.tile(x, e.params["reps"]),
    "concatenate": lambda e: lambda *parts: np.concatenate(parts, e.params["dimension"]),
    "stack": lambda e: lambda *parts: np.stack(parts, e.params["axis"]),
    "unstack": lambda e: lambda x: list(np.moveaxis(x, e.params["axis"], 0)),
    "reduce_sum": _sum,
    "reduce_prod": _reduction(np.multiply),
    "reduce_max": _reduction(np.maximum, -np.inf),
    "reduce_min": _reduction(np.minimum, np.inf),
    "reduce_and": _reduction(np.bitwise_and),
    "reduce_or": _reduction(np.bitwise_or),
    "cumsum": _cumulative(np.add),
    "cumprod": _cumulative(np.multiply),
    "cummax": _cumulative(np.maximum),
    "cummin": _cumulative(np.minimum),
    "cumlogsumexp": _cumulative(np.logaddexp),
    "argmax": _position(np.argmax),
    "argmin": _position(np.argmin),
    "sort": _sort,
    "top_k": _top_k,
    "platform_index": _platform,
}
