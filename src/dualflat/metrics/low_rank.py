"""A metric held as a low-rank matrix plus a diagonal."""

from collections.abc import Callable

import equinox as eqx
import jax
from jax import Array
from jax.typing import ArrayLike

from dualflat.metrics.base import MAX_FRAME_DIMENSION, Inverse, Metric, Solve, entries
from dualflat.metrics.root import RootMetric
from dualflat.numerics.linalg import epsilon, finite_part, matmul, namespace, or_one


class LowRankMetric(Metric):
    """G = rootᵀ root + diag(shift), for a root with fewer rows than columns.

    Solves are in the space of the rows. They divide by the shift, so without damping a shift below
    about 1e-10 of the diagonal (in float64) is raised to that.
    """

    root: Array = eqx.field(converter=entries(2))
    shift: Array = eqx.field(converter=entries(1))

    def mv(self, v: Array) -> Array:
        v = self._read(v, self.root.shape[1])
        return RootMetric(self.root).mv(v) + self.shift * v

    def diagonal(self) -> Array:
        return RootMetric(self.root).diagonal() + self.shift

    def dense(self) -> Array:
        return RootMetric(self.root).dense() + namespace(self.shift).diag(self.shift)

    def solve(self, v: Array, *, damping: ArrayLike = 0.0) -> Array:
        v = self._vetted(self._read(v, self.root.shape[1]), damping)
        shift = self._damped(damping)
        # Derivatives come from the product, as those of the spectrum are NaN where values tie.
        product, solve = LowRankMetric(self.root, shift).mv, self._solver(shift)
        return jax.lax.custom_linear_solve(product, v, lambda _, u: solve(u), symmetric=True)

    def log_det(self, *, damping: ArrayLike = 0.0) -> Array:
        xp, shift = namespace(self.root), self.shift + damping
        unit, values, _ = self._whiten(self._damped(damping))
        is_singular = xp.sum(shift == 0) > xp.sum(values > 0)
        value = xp.log1p(values**2).sum() - 2 * xp.log(unit).sum()
        return self._vetted(xp.where(is_singular, -xp.inf, value), damping)

    def factorize(self, scale: Array) -> Callable[[ArrayLike], Solve]:
        return lambda damping: self._solver(self._floored(self.shift + damping * scale**2))

    def invert(self) -> Inverse:
        xp = namespace(self.root)
        unit, values, axes = self._whiten(self._floored(self.shift))
        left = 1 - matmul(axes**2, values**2 / (1 + values**2))
        frame = None
        if len(unit) <= MAX_FRAME_DIMENSION:
            shrink = matmul(axes * (1 - 1 / xp.sqrt(1 + values**2)), axes.T)
            frame = unit[:, None] * (xp.eye(len(unit), dtype=unit.dtype) - shrink)
        # Where the floor matters, the inverse would describe the floor and not the metric.
        floored = self.shift < self._floor()
        unidentified = floored & (left > 1e-4) | xp.any(self.shift < 0)
        rank = len(unit) - xp.round(xp.sum(floored * left)).astype(int)
        return Inverse(unit**2 * left, frame, rank, unidentified)

    def _solver(self, shift: Array) -> Solve:
        unit, values, axes = self._whiten(shift)
        seen = values**2 / (1 + values**2)
        return lambda v: unit * (unit * v - matmul(axes, seen * matmul(unit * v, axes)))

    def _damped(self, damping: ArrayLike) -> Array:
        xp = namespace(self.shift, damping)
        return xp.where(xp.greater(damping, 0), self.shift + damping, self._floored(self.shift))

    def _floored(self, shift: Array) -> Array:
        return namespace(shift).maximum(shift, self._floor())

    def _floor(self) -> Array:
        return epsilon(self.root) ** (2 / 3) * or_one(self.diagonal())

    def _whiten(self, shift: Array) -> tuple[Array, Array, Array]:
        """The units in which the shift is the identity, and the root's spectrum in them."""
        xp = namespace(self.root)
        unit = 1 / xp.sqrt(shift)
        axes, values, _ = xp.linalg.svd(finite_part(self.root * unit).T, full_matrices=False)
        return unit, values, axes
