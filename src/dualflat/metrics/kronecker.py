"""A metric held as a Kronecker product."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dualflat.metrics.base import Metric, check_damping, entries
from dualflat.metrics.diagonal import DiagonalMetric
from dualflat.metrics.implicit import differentiated_implicitly
from dualflat.numerics.linalg import epsilon, finite_part, or_one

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
        ends = np.cumsum([p.shape[1] for p in factor])[:-1]
        return zip(factor, jnp.split(x, ends, axis), strict=True)

    def on_left(p: Array, a: Array) -> Array:
        return p[..., None] * a if p.ndim == 2 else stacked_product(p, a, precision)

    def on_right(p: Array, a: Array) -> Array:
        return a * p[:, None] if p.ndim == 2 else stacked_product(a, p, precision)

    x = jnp.concatenate([on_left(p, a) for p, a in cut(left, x, 1)], axis=1)
    return jnp.concatenate([on_right(p, a) for p, a in cut(right, x, 2)], axis=2)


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
            a if isinstance(a, tuple) else (jnp.asarray(entries(2)(a))[None],)
            for a in (left, right)
        )

    def mv(self, v: Array) -> Array:
        return multiply(self.left, self.right, self._matrices(v)).ravel()

    def diagonal(self) -> Array:
        return (_diagonals(self.left)[:, :, None] * _diagonals(self.right)[:, None]).ravel()

    def solve(self, v: Array, *, damping: ArrayLike = 0.0) -> Array:
        check_damping(damping)
        return self._solve(self._matrices(v).ravel(), damping)

    def log_det(self, *, damping: ArrayLike = 0.0) -> Array:
        check_damping(damping)
        return self._log_det(damping)

    @differentiated_implicitly
    @jax.jit
    def _solve(self, v: Array, damping: ArrayLike) -> Array:
        scaled, scale = self._scaled(damping)
        spectrum, (left, right) = scaled._spectrum()
        turned = multiply(_transposed(left), right, self._matrices(v / scale))
        solved = spectrum.solve(turned.ravel(), damping=damping)
        return multiply(left, _transposed(right), self._matrices(solved)).ravel() / scale

    @jax.jit
    def _log_det(self, damping: ArrayLike) -> Array:
        scaled, scale = self._scaled(damping)
        return scaled._spectrum()[0].log_det(damping=damping) + 2 * jnp.log(scale).sum()

    def _scaled(self, damping: ArrayLike) -> tuple["KroneckerMetric", Array]:
        """G with a unit diagonal, so that small units are not taken for rounding, and the scale.

        Damping is a multiple of the identity in the given units only, so with it they are kept.
        """

        def scale(piece: Array) -> Array:
            return jnp.where(jnp.greater(damping, 0), 1, jnp.sqrt(or_one(_diagonals((piece,)))))

        def scaled(piece: Array) -> Array:
            s = scale(piece)
            return piece / s / s if piece.ndim == 2 else piece / s[:, None] / s[..., None]

        factors = self.left, self.right
        scales = KroneckerMetric(*jax.tree.map(scale, factors)).diagonal()
        return KroneckerMetric(*jax.tree.map(scaled, factors)), scales

    def eigenpairs(self, count: int) -> tuple[Array, Array]:
        spectrum, (left, right) = self._spectrum()
        axes = left, _transposed(right)
        values, units = spectrum.eigenpairs(count)
        return values, jax.vmap(lambda v: multiply(*axes, self._matrices(v)).ravel(), 1, 1)(units)

    def _matrices(self, v: Array) -> Array:
        rows, columns = (sum(piece.shape[1] for piece in f) for f in (self.left, self.right))
        shape = len(self.left[0]), rows, columns
        return jnp.reshape(self._read(v, math.prod(shape)), shape)

    def _spectrum(self) -> tuple[DiagonalMetric, tuple[Factor, Factor]]:
        (a, left), (b, right) = _decompose(self.left), _decompose(self.right)
        return DiagonalMetric((a[:, :, None] * b[:, None]).ravel()), (left, right)
