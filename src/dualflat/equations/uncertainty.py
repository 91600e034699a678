"""The covariance of an estimate from noisy measurements, with the equations as constraints.

To first order the estimate is θ + J⁺ε, where ε is the noise of the measurements and J⁺ is the
damped pseudo-inverse of the last step. That is the constrained estimate only where the equations
far outweigh the data, and the data far outweigh the damping. Both are checked for each function.
"""

from typing import Any

import numpy as np
import scipy
from jax import Array

from dualflat.equations.batch import Linearisation
from dualflat.fitting.covariance import RootCovariance
from dualflat.numerics.linalg import epsilon

MAX_PARAMETERS = 4_000
"""The most parameters for which a covariance is kept. It takes two square matrices."""

_LEAST_SHARE = 0.8  # Below it, a standard error could be wrong by a tenth.
_MAX_REMAINDER = 0.3  # In standard errors. It costs a 90% interval 1.5 points of its coverage.


class ConstrainedCovariance(RootCovariance):
    """The covariance of an inverse problem.

    It gives NaN for a function that the measurements do not determine, or that has not settled.

    With A the damped metric, and G its part from the measurements, a function with the gradient c
    is determined by the measurements in the share cᵀA⁻¹GA⁻¹c / cᵀA⁻¹c.
    """

    measured: Array
    """A square root of A⁻¹GA⁻¹."""
    total: Array
    """A square root of A⁻¹."""
    remainder: Array
    """The step that the linear model would still take."""

    def _quadratic(self, slopes: Array) -> Array:
        variances = np.asarray(super()._quadratic(slopes))
        measured, total = (((slopes @ root) ** 2).sum(1) for root in (self.measured, self.total))
        has_settled = (slopes @ self.remainder) ** 2 <= _MAX_REMAINDER**2 * variances
        is_sound = has_settled & (measured >= _LEAST_SHARE * total)
        return np.where(is_sound, variances, np.nan)  # type: ignore[return-value]


def constrained_covariance(
    batch: Linearisation, components: int, damping: float, *, is_solved: bool
) -> ConstrainedCovariance:
    """Return the covariance from a batch whose last block is the misfit.

    Each component of the misfit has its own variance.
    """
    jacobian, block = batch.metric.jacobian, batch.blocks[-1]
    size, dtype = jacobian.shape[1], jacobian.dtype
    identity = np.eye(size, dtype=dtype)
    upper = np.linalg.qr(np.vstack([jacobian, damping**0.5 * identity]), mode="r")
    total = scipy.linalg.solve_triangular(upper, identity)
    whitened = jacobian[block] @ total
    leverages = np.vecdot(whitened, whitened).reshape(-1, components)
    freedom = np.maximum((1 - leverages).sum(0), epsilon(jacobian))
    noise = np.sqrt((batch.residuals[block].reshape(-1, components) ** 2).sum(0) / freedom)

    def root_with(deviations: np.ndarray) -> np.ndarray:
        rows = whitened * np.resize(deviations, len(whitened))[:, None]
        return total @ np.transpose(np.linalg.qr(rows, mode="r"))

    root, remainder = root_with(noise), total @ (total.T @ (jacobian.T @ batch.residuals))
    is_known = np.full(size, is_solved and freedom.min() >= 0.5)
    fields: list[Any] = [np.vecdot(root, root), is_known, np.asarray(freedom.min()), "expected"]
    fields += root, root_with(np.ones(1, dtype)), total, remainder
    return ConstrainedCovariance(*fields)
