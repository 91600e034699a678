"""A metric stored as a square root R, with G = Rᵀ R, as a Jacobian gives a Gauss-Newton matrix.

Forming G would square the condition number, and so lose half the digits. All solves therefore go
through QR and singular value decompositions of R itself.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
from jax import Array
from jax.typing import ArrayLike

from dualflat.metrics.base import (
    MAX_FRAME_DIMENSION,
    Inverse,
    Metric,
    Solve,
    check_damping,
    entries,
)
from dualflat.metrics.implicit import differentiated_implicitly
from dualflat.numerics.errors import check_size
from dualflat.numerics.linalg import epsilon, finite_part, matmul, namespace, or_one
from dualflat.numerics.tolerances import rank_tolerance


class _Spectrum(NamedTuple):
    """The SVD root / scale = U diag(values) axes, with the values at rounding level set to zero."""

    values: Array
    axes: Array
    scale: Array

    def solve(self, v: Array, damping: ArrayLike) -> Array:
        """Solve (G + damping diag(scale)²) x = v, within the directions of nonzero values."""
        gains = (self.values > 0) / or_one(self.values**2 + damping)
        return matmul(gains * matmul(self.axes, v / self.scale), self.axes) / self.scale


class RootMetric(Metric):
    """A metric stored as a square root, G = rootᵀ root.

    This keeps twice as many digits of small eigenvalues as the matrix G would. The decompositions
    work in the smaller of the root's two dimensions.

    Attributes:
        root: An array of shape (samples, n), such as a Jacobian.

    Examples:
        >>> metric = dfl.RootMetric([[1.0, 2.0, 2.0]])
        >>> print(metric.solve([5.0, 10.0, 10.0], damping=1.0).round(6))
        [0.5 1.  1. ]
        >>> int(metric.invert().rank)
        1
    """

    root: Array = eqx.field(converter=entries(2))

    def mv(self, v: Array) -> Array:
        return matmul(matmul(self.root, self._read(v, self.root.shape[1])), self.root)

    def diagonal(self) -> Array:
        return (self.root**2).sum(0)

    def dense(self) -> Array:
        dimension = self.root.shape[1]
        check_size(dimension, dimension, "The dense metric", "Use `mv` and `solve` instead.")
        return matmul(self.root.T, self.root)

    def solve(self, v: Array, *, damping: ArrayLike = 0.0) -> Array:
        v = self._nan_if_invalid(self._read(v, self.root.shape[1]), damping)
        return self._solve(v, damping)

    def _solver(self, damping: ArrayLike) -> Solve:
        """Decompose the root, and return the map from v to (G + damping I)⁻¹ v.

        With fewer rows than columns, v's part outside their span is just divided by the damping.
        """
        samples, dimension = self.root.shape
        xp = namespace(self.root, damping)
        if samples >= dimension:
            damped = self._damped(damping)
            return damped.factorize(or_one(damped.norms()))(0.0)
        is_damped = xp.greater(damping, 0)
        spectrum = self._spectrum(xp.where(is_damped, 1, or_one(self.norms())))

        def solve(v: Array) -> Array:
            in_span = matmul((spectrum.values > 0) * matmul(spectrum.axes, v), spectrum.axes)
            outside_span = namespace(in_span).where(is_damped, v - in_span, 0)
            return spectrum.solve(v, damping) + outside_span / or_one(xp.asarray(damping))

        return solve

    _solve = differentiated_implicitly(_solver)

    def log_det(self, *, damping: ArrayLike = 0.0) -> Array:
        """Return log det(G + damping I), from the triangle of a QR factorisation of the root."""
        xp = namespace(self.root, damping)
        samples, dimension = self.root.shape
        if samples < dimension:
            # RᵀR has the eigenvalues of R Rᵀ, and further zeros.
            rest = (dimension - samples) * xp.log(check_damping(damping)).astype(self.root.dtype)
            return RootMetric(self.root.T).log_det(damping=damping) + rest
        # Unlike singular values, QR has derivatives of every order where they tie.
        triangle = RootMetric(xp.linalg.qr(finite_part(self._damped(damping).root), mode="r"))
        values = triangle._spectrum(or_one(triangle.norms())).values
        is_definite = xp.greater(damping, 0) | (values > 0).all()
        logs = xp.log(xp.abs(is_definite * triangle.root.diagonal()))
        return self._nan_if_invalid(2 * logs.sum(), damping)

    def factorize(self, scale: Array) -> Callable[[ArrayLike], Solve]:
        spectrum = self._spectrum(scale)
        return lambda damping: lambda v: spectrum.solve(v, damping)

    def invert(self) -> Inverse:
        """Invert by the SVD of the root, with its columns scaled to length 1."""
        values, axes, scale = self._spectrum(or_one(self.norms()))
        kept = values > 0
        frame = axes.T * (kept / or_one(values)) / scale[:, None]
        outside = 1 - matmul(kept.astype(axes.dtype), axes**2)
        samples, dimension = self.root.shape
        return Inverse(
            diagonal=(frame**2).sum(1),
            frame=frame if dimension <= max(samples, MAX_FRAME_DIMENSION) else None,
            rank=kept.sum(),
            unidentified=outside > 1e3 * epsilon(self.root),
        )

    def frames(self) -> tuple[Array, Array]:
        """Return F and R: F Fᵀ inverts G on its range, Rᵀ R = G, and R F = diag(ones and zeros).

        F maps orthonormal coordinates to the given ones, and R maps them back.
        """
        values, axes, scale = self._spectrum(or_one(self.norms()))
        frame = axes.T * ((values > 0) / or_one(values)) / scale[:, None]
        return frame, values[:, None] * axes * scale * self.root.any(0)

    def weak_parts(self, vectors: Array, ridges: Array) -> Array:
        """Shrink each row along each scaled eigenvalue λ by the factor (ridge / (λ + ridge))³."""
        values, axes, scale = self._spectrum(or_one(self.norms()))
        along = matmul(vectors * scale, axes.T)
        kept = 1 / (1 + values**2 / ridges[:, None]) ** 3
        if len(axes) < len(scale):
            return vectors - matmul((1 - kept) * along, axes) / scale
        return matmul(kept * along, axes) / scale

    def minus(self, other: Array) -> "RootMetric":
        """Return G − otherᵀ other on the range of G, with any negative eigenvalue made positive."""
        xp = namespace(self.root)
        values, axes, scale = self._spectrum(or_one(self.norms()))
        whitened = matmul(other / scale, axes.T) * ((values > 0) / or_one(values))
        removed, rotation = xp.linalg.eigh(matmul(whitened.T, whitened))
        shrink = xp.sqrt(xp.abs(1 - removed))[:, None] * rotation.T
        return RootMetric(matmul(shrink * values, axes) * scale)

    def _damped(self, damping: ArrayLike) -> "RootMetric":
        """Return G + damping I, by appending the rows √damping I to the root."""
        xp = namespace(self.root, damping)
        ridge = xp.sqrt(damping) * xp.eye(self.root.shape[1], dtype=self.root.dtype)
        return RootMetric(xp.concatenate([self.root, ridge.astype(self.root.dtype)]))

    def _spectrum(self, scale: Array) -> _Spectrum:
        """Return the SVD of root / scale. A tall root is first reduced to a triangle by QR."""
        xp = namespace(self.root)
        scaled = finite_part(self.root / scale)
        if scaled.shape[0] > scaled.shape[1]:
            scaled = xp.linalg.qr(scaled, mode="r")
        axes, values, _ = xp.linalg.svd(scaled.T, full_matrices=False)
        resolved = values > rank_tolerance(self.root) * values[:1]
        return _Spectrum(xp.where(resolved, values, 0), axes.T, scale)
