"""A metric held as a square root, which keeps the digits that squaring would lose."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dualflat.metrics.base import MAX_FRAME_DIMENSION, Inverse, Metric, Solve
from dualflat.numerics.errors import check_size
from dualflat.numerics.linalg import epsilon, matmul, or_one


class _Spectrum(NamedTuple):
    """root / scale = U diag(values) axes, with the values at rounding level set to zero."""

    values: Array
    axes: Array
    scale: Array

    def solve(self, v: Array, damping: ArrayLike) -> Array:
        gains = jnp.where(self.values > 0, 1 / (self.values**2 + damping), 0)
        return matmul(gains * matmul(self.axes, v / self.scale), self.axes) / self.scale


class RootMetric(Metric):
    """G = rootᵀ root, for a root of shape (samples, dimension).

    All work is done in the smaller of those two spaces, by QR and singular value decompositions.
    """

    root: Array

    def mv(self, v: Array) -> Array:
        return matmul(matmul(self.root, v), self.root)

    def diagonal(self) -> Array:
        return jnp.sum(self.root**2, axis=0)

    def dense(self) -> Array:
        dimension = self.root.shape[1]
        check_size(dimension, dimension, "The dense metric", "Use `mv` and `solve` instead.")
        return matmul(self.root.T, self.root)

    def solve(self, v: Array, *, damping: ArrayLike = 0.0) -> Array:
        samples, dimension = self.root.shape
        if samples >= dimension:
            ridge = jnp.sqrt(damping) * jnp.eye(dimension, dtype=self.root.dtype)
            damped = RootMetric(jnp.concatenate([self.root, ridge]))
            return damped.factorize(or_one(damped.norms()))(0.0)(v)
        is_damped = jnp.greater(damping, 0)
        spectrum = self._spectrum(jnp.where(is_damped, 1, or_one(self.norms())))
        seen = matmul((spectrum.values > 0) * matmul(spectrum.axes, v), spectrum.axes)
        unseen = jnp.where(is_damped, v - seen, 0) / or_one(jnp.asarray(damping))
        return spectrum.solve(v, damping) + unseen

    def factorize(self, scale: Array) -> Callable[[ArrayLike], Solve]:
        spectrum = self._spectrum(scale)
        return lambda damping: lambda v: spectrum.solve(v, damping)

    def invert(self) -> Inverse:
        values, axes, scale = self._spectrum(or_one(self.norms()))
        kept = values > 0
        frame = axes.T * (kept / or_one(values)) / scale[:, None]
        outside = 1 - matmul(kept.astype(axes.dtype), axes**2)
        samples, dimension = self.root.shape
        return Inverse(
            diagonal=jnp.sum(frame**2, axis=1),
            frame=frame if dimension <= max(samples, MAX_FRAME_DIMENSION) else None,
            rank=kept.sum(),
            unidentified=outside > 1e3 * epsilon(axes),
        )

    def minus(self, other: Array) -> "RootMetric":
        """G − otherᵀ other on the range of G, with negative curvature counted as positive."""
        values, axes, scale = self._spectrum(or_one(self.norms()))
        whitened = matmul(other / scale, axes.T) * ((values > 0) / or_one(values))
        removed, turn = jnp.linalg.eigh(matmul(whitened.T, whitened))
        shrink = jnp.sqrt(jnp.abs(1 - removed))[:, None] * turn.T
        return RootMetric(matmul(shrink * values, axes) * scale)

    def _spectrum(self, scale: Array) -> _Spectrum:
        scaled = self.root / scale
        if scaled.shape[0] > scaled.shape[1]:
            scaled = jnp.linalg.qr(scaled, mode="r")
        axes, values, _ = jnp.linalg.svd(scaled.T, full_matrices=False)
        resolved = values > epsilon(values) ** 0.75 * values[0]
        return _Spectrum(jnp.where(resolved, values, 0), axes.T, scale)
