"""The Hessian of the marginal loss, by finite differences of its exact gradient.

The differences are taken in coordinates in which an approximate Fisher information, here called
the metric, is the identity. So no step depends on the parameters' units, and the Hessian is often
so near the identity that a few gradients determine it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dualflat.metrics import RootMetric
from dualflat.numerics.linalg import generic

_STEP = 1e-3
"""The length of a difference in standard errors, which is also about its relative error."""
_LEAST_EIGENVALUE = 1e-6
"""Central differences cannot tell a smaller eigenvalue, relative to the metric, from 0."""
_GRADIENT_ROUNDING = 30
"""A gradient's rounding error in the metric, over that of the loss. The largest seen was 16."""
_MAX_RATIO = 30
"""Forward differences are accurate enough while the Hessian is within this factor of the metric."""
_MAX_RESCALINGS = 5
"""How often the axes may be shortened to bring the Hessian within `_MAX_RATIO` of the metric."""
_TOLERANCE = 0.01
"""The metric stands in for the Hessian along directions in which they differ by less than this
share. That saves gradients, and changes a standard error by half as much."""


class Hessian(NamedTuple):
    """The matrix dualᵀ diag(values) dual. Unlike that product, the factors keep their digits."""

    point: np.ndarray
    """The point at which it was computed."""
    dual: np.ndarray
    """The rows that take a vector to its coordinates in `frame`."""
    values: np.ndarray
    """The eigenvalues relative to the metric, which are 0 along directions that are flat."""
    frame: np.ndarray
    """The eigenvectors, as columns."""
    norms: np.ndarray
    """The length of each parameter's unit vector in the metric."""

    @property
    def root(self) -> np.ndarray:
        """A square root of the matrix with its eigenvalues made positive."""
        return np.sqrt(abs(self.values))[:, None] * self.dual

    def along(self, axes: np.ndarray) -> np.ndarray:
        """Return axesᵀ H axes."""
        projected = self.dual @ axes
        return projected.T * self.values @ projected

    def holds_at(self, point: np.ndarray, root: np.ndarray) -> bool:
        """Return whether a point and its metric are so near that a new matrix would be no better.

        The smaller the least eigenvalue, the sooner a move changes it, and the shorter the reach.
        """
        least = max(abs(self.values).min(initial=1), _LEAST_EIGENVALUE)
        reach = 3 * _STEP * min(_MAX_RATIO * least, 1)
        is_near = bool(np.linalg.norm(self.dual @ (point - self.point)) <= reach)
        return is_near and np.allclose(np.linalg.norm(root, axis=0), self.norms, 1 / _MAX_RATIO, 0)


def hessian_by_differences(
    gradient: Callable[[np.ndarray, float], np.ndarray],
    point: np.ndarray,
    root: Any,
    rounding: float,
) -> Hessian:
    """Return the Hessian, by forward differences if it is near the metric, or else central ones.

    Args:
        gradient: A function of a point, and of the error that its result may have in the metric.
        point: Where to differentiate.
        root: A square root of the metric. The Hessian is left 0 along the metric's null space.
        rounding: The loss's rounding error. It grows towards a singular covariance, and curvature
            that it hides is reported as 0.
    """
    here, frame = gradient(point, 0), np.asarray(RootMetric(root).invert().frame)
    frame = frame[:, frame.any(0)] * root.any(0)[:, None]
    dual, norms = (root @ frame).T @ root, np.linalg.norm(root, axis=0)

    def quotient(axis: np.ndarray, step: float = _STEP, error: float = _STEP**2) -> np.ndarray:
        return (gradient(point + step * frame @ axis, error) - here) @ frame / step

    def central_differences() -> np.ndarray:
        ahead, behind = (
            np.array([quotient(axis, step, 0) for axis in np.eye(len(dual))])
            for step in (_STEP, -_STEP)
        )
        # On the edge of the domain one side serves alone. An axis that leaves the domain on both
        # sides counts as very curved, so that its step is shortened.
        matrix = np.fmax(ahead, behind) / 2 + np.fmin(ahead, behind) / 2
        is_outside = np.isnan(matrix).any(1)
        matrix = np.where(is_outside | is_outside[:, None], np.diag(is_outside) / _STEP**2, matrix)
        return (matrix + matrix.T) / 2

    values, axes = np.linalg.eigh(_identity_plus_low_rank(quotient, len(dual)))
    if (abs(values) > 1 / _MAX_RATIO).all():
        return Hessian(point, axes.T @ dual, values, frame @ axes, norms)
    for _ in range(_MAX_RESCALINGS):
        values, axes = np.linalg.eigh(central_differences())
        if (abs(values) < _MAX_RATIO).all():
            break
        shortening = np.sqrt(np.maximum(abs(values), 1))
        frame, dual = frame @ axes / shortening, (axes * shortening).T @ dual
    else:
        values = np.nan * values
    noise = max(_GRADIENT_ROUNDING * rounding / _STEP, _LEAST_EIGENVALUE)
    values = np.where(abs(values) < noise, 0, values)
    return Hessian(point, axes.T @ dual, values, frame @ axes, norms)


def _identity_plus_low_rank(product: Callable[[np.ndarray], np.ndarray], size: int) -> np.ndarray:
    """Recover a symmetric matrix from as few products as its distance from the identity needs.

    Lanczos's method finds the directions in which it differs, until an arbitrary new one shows that
    none is left. The result is 0 if a product is too far from its vector to be trusted.
    """
    basis, changes, residual = np.zeros((size, 0)), np.zeros((size, 0)), np.zeros(size)
    for arbitrary in generic((size, size), np.dtype(float)):
        is_restart = np.linalg.norm(residual) < _TOLERANCE / 2
        axis = arbitrary - basis @ (arbitrary @ basis) if is_restart else residual
        axis = axis / np.linalg.norm(axis)
        change = product(axis) - axis
        if not np.linalg.norm(change) < _MAX_RATIO / size**0.5:
            return np.zeros((size, size))
        unseen = np.linalg.norm(change - basis @ (change @ basis)) * (size - len(basis.T)) ** 0.5
        basis, changes = np.column_stack([basis, axis]), np.column_stack([changes, change])
        if is_restart and unseen < _TOLERANCE:
            break
        residual = change - basis @ (change @ basis)
    half = (changes - basis @ (basis.T @ changes) / 2) @ basis.T
    return np.eye(size) + half + half.T
