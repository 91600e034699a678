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


def stacked_product(a: Array, b: Array, precision: str | None = "highest") -> Array:
    if len(a) == 1:  # XLA has quicker code for a single product.
        return jnp.matmul(a[0], b[0], precision=precision)[None]
    return jnp.matmul(a, b, precision=precision)


def multiply(left: Factor, right: Factor, x: Array, precision: str | None = "highest") -> Array:
    """left @ x @ right."""

    def cut(factor: Factor, x: Array, axis: int) -> Any:
        return zip(
            factor, jnp.split(x, np.cumsum([p.shape[1] for p in factor])[:-1], axis), strict=True
        )

    x = jnp.concatenate(
        [
            p[..., None] * a if p.ndim == 2 else stacked_product(p, a, precision)
            for p, a in cut(left, x, 1)
        ],
        1,
    )
    return jnp.concatenate(
        [
            a * p[:, None] if p.ndim == 2 else stacked_product(a, p, precision)
            for p, a in cut(right, x, 2)
        ],
        2,
    )


def _transposed(factor: Factor) -> Factor:
    return tuple(piece if piece.ndim == 2 else piece.mT for piece in factor)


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
        spectrum, (left, right) = self._spectrum()
        turned = multiply(_transposed(left), right, self._matrices(v))
        solved = spectrum.solve(turned.ravel(), damping=damping)
        return multiply(left, _transposed(right), self._matrices(solved)).ravel()

    @jax.jit
    def log_det(self, *, damping: ArrayLike = 0.0) -> Array:
        return self._spectrum()[0].log_det(damping=damping)

    def eigenpairs(self, count: int) -> tuple[Array, Array]:
        spectrum, (left, right) = self._spectrum()
        axes = left, _transposed(right)
        values, units = spectrum.eigenpairs(count)
        return values, jax.vmap(lambda v: multiply(*axes, self._matrices(v)).ravel(), 1, 1)(units)

    def _matrices(self, v: Array) -> Array:
        return jnp.asarray(v).reshape(*_diagonals(self.left).shape, -1)

    def _spectrum(self) -> tuple[DiagonalMetric, tuple[Factor, Factor]]:
        (a, left), (b, right) = _decompose(self.left), _decompose(self.right)
        return DiagonalMetric((a[:, :, None] * b[:, None]).ravel()), (left, right)
