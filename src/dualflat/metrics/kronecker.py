"""A metric held as a Kronecker product."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dualflat.metrics.base import Metric
from dualflat.metrics.diagonal import DiagonalMetric
from dualflat.numerics.linalg import epsilon, finite_part

Factor = tuple[Array, ...]
"""The diagonal blocks of a stack of matrices: each is (stack, n, n), or (stack, n) if diagonal."""


def traces(factor: Factor) -> Array:
    return _diagonals(factor).sum(1)


def multiply(left: Factor, right: Factor, x: Array, precision: str | None = "highest") -> Array:
    """left @ x @ rightᵀ."""
    for factor, axis, formula in [(left, 1, "sik,skj->sij"), (right, 2, "sjk,sik->sij")]:
        parts = jnp.split(x, np.cumsum([piece.shape[1] for piece in factor])[:-1], axis)
        products = [
            jnp.expand_dims(piece, 3 - axis) * part
            if piece.ndim == 2
            else jnp.einsum(formula, piece, part, precision=precision)
            for piece, part in zip(factor, parts, strict=True)
        ]
        x = jnp.concatenate(products, axis)
    return x


def _diagonals(factor: Factor) -> Array:
    return jnp.concatenate([p if p.ndim == 2 else p.diagonal(0, 1, 2) for p in factor], axis=1)


def _decompose(factor: Factor) -> tuple[Array, Factor]:
    """The eigenvalues, with those at rounding level set to 0, and the eigenvectors."""

    def of_piece(piece: Array) -> tuple[Array, Array]:
        if piece.ndim == 2:
            return piece, jnp.ones_like(piece)
        values, axes = jnp.linalg.eigh(finite_part(piece))
        rounding = 8 * epsilon(piece) * values[:, -1:]
        return jnp.where(values > rounding, values, 0) + 0 * piece.sum(), axes

    values, axes = zip(*map(of_piece, factor), strict=True)
    return jnp.concatenate(values, axis=1), axes


class KroneckerMetric(Metric):
    """G = left ⊗ right, for two matrices. Damping is exact: it is added to G, not to a factor."""

    left: Factor
    right: Factor

    def __init__(self, left: Any, right: Any):
        self.left, self.right = (
            a if isinstance(a, tuple) else (jnp.asarray(a, float)[None],) for a in (left, right)
        )

    def mv(self, v: Array) -> Array:
        return multiply(self.left, self.right, self._matrices(v)).ravel()

    def diagonal(self) -> Array:
        return (_diagonals(self.left)[:, :, None] * _diagonals(self.right)[:, None]).ravel()

    @jax.jit
    def solve(self, v: Array, *, damping: ArrayLike = 0.0) -> Array:
        spectrum, axes = self._spectrum()
        left, right = jax.tree.map(lambda piece: piece if piece.ndim == 2 else piece.mT, axes)
        solved = spectrum.solve(multiply(left, right, self._matrices(v)).ravel(), damping=damping)
        return multiply(*axes, self._matrices(solved)).ravel()

    @jax.jit
    def log_det(self, *, damping: ArrayLike = 0.0) -> Array:
        return self._spectrum()[0].log_det(damping=damping)

    def eigenpairs(self, count: int) -> tuple[Array, Array]:
        spectrum, axes = self._spectrum()
        values, units = spectrum.eigenpairs(count)
        return values, jax.vmap(lambda v: multiply(*axes, self._matrices(v)).ravel(), 1, 1)(units)

    def _matrices(self, v: Array) -> Array:
        return jnp.asarray(v).reshape(*_diagonals(self.left).shape, -1)

    def _spectrum(self) -> tuple[DiagonalMetric, tuple[Factor, Factor]]:
        (a, left), (b, right) = _decompose(self.left), _decompose(self.right)
        return DiagonalMetric((a[:, :, None] * b[:, None]).ravel()), (left, right)
