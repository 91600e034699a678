"""Each row's loss as a function of its linear predictors, with derivatives up to the third.

These are the only traces of a sparse or mixed fit that hold the response's distribution. Each
derivative is taken of the trace of the one before it, so that no work of tracing is done twice.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from dualflat.data.rows import Rows
from dualflat.execution.policy import lazy_jit
from dualflat.fitting.observations import Observation
from dualflat.numerics.control import PlainModule
from dualflat.numerics.linalg import signed_root
from dualflat.numerics.tolerances import rank_tolerance
from dualflat.staging.tracing import Staged, kernel

T = TypeVar("T")
Blocks = tuple[Array, ...]
"""The predictors of some rows, split into the model's own arrays, with a last axis of rows."""
Shapes = tuple[tuple[int, ...], ...]


class RowLosses(NamedTuple):
    """The weighted losses of a chunk of rows, as functions of their predictors `eta`.

    That has the shape (predictors, rows), and so has each derivative.
    """

    kernels: "_Kernels"
    shapes: Shapes
    """The shape of each of the `Blocks`, for one row."""

    @classmethod
    def of(cls, observation: Observation, rows: Rows, shapes: Shapes) -> "RowLosses":
        return cls(_Kernels(observation, rows), shapes)

    def losses(self, eta: np.ndarray) -> np.ndarray:
        """Return the losses as (points, rows), for `eta` with a last axis of points."""
        return np.asarray(self.kernels.losses(as_blocks(eta, self.shapes)))

    def gradients(self, eta: np.ndarray) -> np.ndarray:
        """Return the gradients, for `eta` with a last axis of points."""
        return _joined(self.kernels.gradients(as_blocks(eta, self.shapes)), eta)

    def second(self, eta: np.ndarray, predictor: int, among: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the losses, their gradients, and the gradients' derivative in one predictor.

        All the predictors `among` share one trace, which takes no derivative in the others.
        """
        axis = self._blocks_among(np.eye(len(eta))[predictor, :, None], among)
        losses, *derivatives = self.kernels.second(as_blocks(eta, self.shapes), axis)
        return np.asarray(losses), *(_joined(a, eta) for a in derivatives)

    def third(
        self, eta: np.ndarray, predictor: int, among: np.ndarray, v: np.ndarray
    ) -> np.ndarray:
        """Differentiate the last result of `second` along `v`, which is 0 outside `among`."""
        axis = self._blocks_among(np.eye(len(eta))[predictor, :, None], among)
        along = self._blocks_among(v, among)
        return _joined(self.kernels.third(as_blocks(eta, self.shapes), axis, along), eta)

    def root(self, eta: np.ndarray) -> np.ndarray:
        """Return a square root of each row's metric, with the shape (rank, predictors, rows)."""
        return np.asarray(self.kernels.root(as_blocks(eta, self.shapes)))

    def connection(self, eta: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Return each row's Christoffel term Γ(v, v), as a covector."""
        blocks = as_blocks(eta, self.shapes), as_blocks(v, self.shapes)
        return _joined(self.kernels.connection(*blocks), eta)

    def _blocks_among(self, v: np.ndarray, among: np.ndarray) -> dict[int, np.ndarray]:
        """Return the blocks of `v` that hold any of the predictors `among`, by their number."""
        numbers = np.repeat(range(len(self.shapes)), [math.prod(shape) for shape in self.shapes])
        blocks = as_blocks(v, self.shapes)
        return {int(number): blocks[number] for number in np.unique(numbers[among])}


def as_blocks(eta: np.ndarray, shapes: Shapes) -> tuple[np.ndarray, ...]:
    """Split an array whose first axis runs over the predictors into views of the given shapes."""
    ends = [*accumulate(map(math.prod, shapes), initial=0)]
    parts = zip(ends, ends[1:], shapes, strict=False)
    return tuple(eta[a:b].reshape(shape + eta.shape[1:]) for a, b, shape in parts)


def _joined(blocks: Blocks, like: np.ndarray) -> np.ndarray:
    """Undo `as_blocks`."""
    return np.concatenate([np.reshape(a, (-1, *like.shape[1:])) for a in blocks])


class _Kernels(PlainModule):
    """The compiled functions behind the methods of `RowLosses` that have the same names."""

    observation: Observation
    rows: Rows

    dtype = np.dtype(float)

    @kernel
    def losses(self, eta: Blocks) -> Array:
        return jax.vmap(partial(_losses, self), -1)(eta)

    @kernel
    def gradients(self, eta: Blocks) -> Blocks:
        return jax.vmap(partial(_first, self), -1, -1)(eta)[1]

    @kernel
    def second(self, eta: Blocks, axis: dict[int, Array]) -> tuple[Array, Blocks, Blocks]:
        return _second(self, eta, axis)

    @kernel
    def third(self, eta: Blocks, axis: dict[int, Array], v: dict[int, Array]) -> Blocks:
        return _along(lambda t: _second(self, t, axis), eta, v)[1][2]

    @kernel
    def root(self, eta: Blocks) -> Array:
        def of_row(point: Blocks, row: Rows) -> Array:
            flat, unravel = ravel_pytree(point)
            if self.observation.information == "observed":
                hessian = jax.hessian(lambda t: self.observation.loss(unravel(t), row))(flat)
                return jnp.sqrt(row.weights) * signed_root(hessian, rank_tolerance(hessian))[1]
            differential = self.observation.differential(point, row)  # type: ignore[arg-type]
            return jnp.sqrt(row.weights) * jax.jacfwd(lambda t: differential(unravel(t)))(flat)

        return jax.vmap(of_row, (-1, 0), 2)(eta, self.rows)

    @kernel
    def connection(self, eta: Blocks, v: Blocks) -> Blocks:
        def of_row(point: Array, v: Array, row: Rows) -> Blocks:
            against = partial(self.observation.christoffel, point, row, v)
            return jax.grad(lambda w: row.weights * against(w))(v)

        return jax.vmap(of_row, (-1, -1, 0), -1)(eta, v, self.rows)  # type: ignore[arg-type]


@jax.jit
def _losses(kernels: _Kernels, eta: Blocks) -> Array:
    rows = kernels.rows
    return rows.weights * jax.vmap(kernels.observation.loss, (-1, 0))(eta, rows)  # type: ignore[arg-type]


@jax.jit
def _first(kernels: _Kernels, eta: Blocks) -> tuple[Array, Blocks]:
    """Return the losses and their gradients."""
    losses, pull = jax.vjp(partial(_losses, kernels), eta)
    return losses, pull(jnp.ones_like(losses))[0]


@jax.jit
def _second(kernels: _Kernels, eta: Blocks, axis: dict[int, Array]) -> tuple[Array, Blocks, Blocks]:
    """Return the losses, their gradients, and their Hessians times `axis`."""
    along = {number: jnp.broadcast_to(a, eta[number].shape) for number, a in axis.items()}
    (losses, gradients), (_, products) = _along(partial(_first, kernels), eta, along)
    return losses, gradients, products


def _along(function: Callable[[Blocks], T], eta: Blocks, v: dict[int, Array]) -> tuple[T, T]:
    """Return the function and its derivative along `v`, whose missing blocks are 0."""

    def of_some(some: dict[int, Array]) -> T:
        return function(tuple(some.get(number, a) for number, a in enumerate(eta)))

    return jax.jvp(of_some, ({number: eta[number] for number in v},), (v,))


class LinearParts(NamedTuple):
    """The predictors of some rows, as affine functions of the parameters that those read."""

    is_read: np.ndarray
    """The Jacobian's pattern, with the shape (predictors, parameters)."""
    entries: np.ndarray
    """The values on that pattern, with the shape (entries, rows)."""
    is_live: np.ndarray
    """1 where a row's predictor depends on some parameter, and else 0, as (predictors, rows)."""
    offsets: np.ndarray
    """The predictors when all parameters are 0, with the shape (predictors, rows)."""


def linear_parts(linear: Staged | None, x: PyTree, rows: int, size: int) -> LinearParts:
    """Evaluate the affine map `linear` for rows that each read `size` parameters.

    `None` stands for the identity, in which each parameter that is read is its own predictor.
    """
    if linear is None:
        ones = np.ones((size, rows))
        return LinearParts(np.eye(size, dtype=bool), ones, ones, 0 * ones)
    offsets, jacobian = map(np.asarray, _linearised(linear, x, np.zeros(size), rows))
    is_entry = jacobian != 0
    is_read = is_entry.any(2)
    return LinearParts(is_read, jacobian[is_read], is_entry.any(1).astype(float), offsets)


@lazy_jit
def _linearised(linear: Staged, x: PyTree, origin: Array, rows: int) -> tuple[Array, Array]:
    """Return the value and the Jacobian of `linear` at `origin`, with the rows on the last axis."""

    def of_row(row: PyTree) -> tuple[Array, Array]:
        offsets, pull = jax.vjp(lambda t: linear(t, row), origin)
        return offsets, jax.vmap(pull)(jnp.eye(len(offsets)))[0]

    return jax.vmap(of_row, out_axes=-1, axis_size=rows)(x)
