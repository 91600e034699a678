"""Records of how a model has reshaped, transposed or sliced a parameter before using it.

A record can be replayed on any array of the parameter's shape: on its gradient, to bring that into
the layout of a layer's matrix, or on its entries' indices, to see which entries the layer uses.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from dualflat.execution.primitives import Kind, Operation


class Rearrangement(NamedTuple):
    """One reshape, transpose or slice."""

    kind: str
    argument: tuple[Any, ...]
    """The new shape, the order of the axes, or the arguments of `slice` for each axis."""
    skipped: int = 0
    """How many leading axes it leaves alone, because a scan runs over them."""

    def apply(self, array: Any) -> Any:
        kind, argument, skipped = self
        if kind == "reshape":
            return array.reshape(array.shape[:skipped] + argument)
        if kind == "transpose":
            return array.transpose((*range(skipped), *(skipped + axis for axis in argument)))
        return array[(slice(None),) * skipped + tuple(slice(*bounds) for bounds in argument)]


class View(NamedTuple):
    """The rearrangements that lead from a leaf of the parameters to an array in the model."""

    leaf: int
    """The leaf's position among the trained leaves."""
    steps: tuple[Rearrangement, ...] = ()
    scans: tuple[int, ...] = ()
    """For each leading axis that a scan runs over, that scan's depth of nesting, from 0."""

    def then(self, *steps: Rearrangement) -> "View":
        """Return this view followed by further steps, which act within the scans."""
        within_scans = (step._replace(skipped=len(self.scans)) for step in steps)
        return self._replace(steps=(*self.steps, *within_scans))

    def apply(self, array: Any) -> Any:
        """Rearrange a NumPy or JAX array of the leaf's shape."""
        for step in self.steps:
            array = step.apply(array)
        return array

    def indices(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return for each entry of the view its flat index in the leaf, which has this shape."""
        return self.apply(np.arange(math.prod(shape)).reshape(shape))


def is_real(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def as_rearrangements(operation: Operation) -> list[Rearrangement] | None:
    """Return a rearrangement for each result of an operation, or `None` if it does anything else.

    A copy, or a conversion to another real dtype, counts as a reshape.
    """
    equation = operation.equation
    if len(equation.invars) != 1 or not equation.outvars:
        return None
    before, after = equation.invars[0].aval, equation.outvars[0].aval
    is_copy = operation.is_a(Kind.IDENTITY, Kind.CONVERT) and not operation.is_a(Kind.STOP_GRADIENT)
    if is_copy or operation.keeps_order:
        return [Rearrangement("reshape", after.shape)] if is_real(after) else None
    if operation.is_a(Kind.TRANSPOSE):
        return [Rearrangement("transpose", operation.order)]
    if operation.is_a(Kind.REVERSE):
        strides = [-1 if axis in operation.axes else 1 for axis in range(before.ndim)]
        return [Rearrangement("slice", tuple((None, None, stride) for stride in strides))]
    if operation.is_a(Kind.SLICE):
        strides = operation.strides or [1] * before.ndim
        bounds = zip(operation.starts, operation.stops, strides, strict=True)
        return [Rearrangement("slice", tuple(bounds))]
    if operation.is_a(Kind.SPLIT):
        ends = np.cumsum([0, *operation.sizes]).tolist()
        whole_axes = ((None,),) * operation.axis
        return [Rearrangement("slice", (*whole_axes, piece)) for piece in pairwise(ends)]
    return None
