"""Flush-to-zero for the NumPy interpreter, so that it treats subnormal numbers as XLA does.

On a CPU, XLA reads a subnormal number as 0 and rounds a subnormal result to 0. NumPy keeps them, so
log(1e-40) in float32 would be finite until a program is compiled, and −∞ after that.

The interpreter therefore flushes its inputs, and the result of each step that reports an underflow.
A subnormal result that is exact reports none, and is kept: to find it would double the time of
every step.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_SMALLEST = {np.dtype(t): np.finfo(t).smallest_normal for t in (np.float32, np.float64)}


def raising_underflow() -> np.errstate:
    """Return a context in which an underflow raises `FloatingPointError`, and nothing else does.

    A step that does not underflow pays nothing for this check.
    """
    return np.errstate(all="ignore", under="raise")


def flushed(value: Any) -> Any:
    """Return a NumPy array or scalar with each subnormal entry replaced by a zero of its sign."""
    smallest = _SMALLEST.get(value.dtype)
    if smallest is None:
        return value
    if not value.ndim:
        return value * 0 if -smallest < value < smallest else value
    is_small = abs(value) < smallest
    if not np.count_nonzero(is_small) or not np.count_nonzero(value[is_small]):
        return value
    return np.where(is_small, np.copysign(value.dtype.type(0), value), value)


def rerun_flushed(step: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Run a step again after it has raised an underflow, and flush its result or results."""
    with np.errstate(under="ignore"):
        result = step(*operands)
    return [*map(flushed, result)] if isinstance(result, list) else flushed(result)
