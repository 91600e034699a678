"""Standard errors for an inverse problem: noisy measurements, with the equations as constraints.

To first order, noise ε in the measurements moves the estimate by J⁺ε, where J⁺ is the damped
pseudo-inverse of the weighted Jacobian. So the covariance is the sandwich J⁺ cov(ε) J⁺ᵀ.

Below, A = JᵀJ + λI is the damped Gauss-Newton matrix, and G is the measurements' part of JᵀJ. The
sandwich is right for a quantity only if the measurements decide it: the damping must not, and the
equations must act as hard constraints. That is checked for each quantity that the user asks for.
"""

from typing import Any

import numpy as np
import scipy
from jax import Array

from dualflat.equations.linearisation import Linearisation
from dualflat.fitting.covariance import RootCovariance
from dualflat.numerics.linalg import epsilon

MAX_PARAMETERS = 4_000
"""The most parameters for which a covariance is kept, since it holds dense square matrices."""

_MIN_MEASURED_SHARE = 0.8  # Below it, a standard error could be wrong by a tenth.
_MAX_REMAINING_STEP = 0.3  # In standard errors. It costs a 90% interval 1.5 points of its coverage.


class ConstrainedCovariance(RootCovariance):
    """The covariance of an inverse problem's parameters.

    For a quantity with the gradient c, the variance is NaN in two cases: the share that the
    measurements determine, cᵀA⁻¹GA⁻¹c / cᵀA⁻¹c, is too small, or one more step would still move it.
    """

    measured_root: Array
    """A matrix R with RRᵀ = A⁻¹GA⁻¹."""
    inverse_root: Array
    """A matrix R with RRᵀ = A⁻¹."""
    remaining_step: Array
    """The next Gauss-Newton step, up to its sign: A⁻¹Jᵀr for the residuals r."""

    def _quadratic(self, slopes: Array) -> Array:
        """Return the variance of each quantity whose gradient is a row of `slopes`, or NaN."""
        variances = np.asarray(super()._quadratic(slopes))
        measured = ((slopes @ self.measured_root) ** 2).sum(1)
        is_determined = measured >= _MIN_MEASURED_SHARE * ((slopes @ self.inverse_root) ** 2).sum(1)
        has_settled = (slopes @ self.remaining_step) ** 2 <= _MAX_REMAINING_STEP**2 * variances
        return np.where(is_determined & has_settled, variances, np.nan)  # type: ignore[return-value]


def constrained_covariance(
    linear: Linearisation, components: int, damping: float, *, is_solved: bool
) -> ConstrainedCovariance:
    """Return the covariance at the final parameters.

    Args:
        linear: The linearised problem, whose last block is the misfit of the measurements.
        components: How many numbers one measurement has. Each has its own noise variance.
        damping: λ, as in the last step.
        is_solved: Whether the run converged. If not, every standard error is NaN.
    """
    jacobian, block = linear.metric.jacobian, linear.blocks[-1]
    size, dtype = jacobian.shape[1], jacobian.dtype
    identity = np.eye(size, dtype=dtype)
    # QR keeps the digits that forming JᵀJ would lose.
    upper = np.linalg.qr(np.vstack([jacobian, damping**0.5 * identity]), mode="r")
    inverse_root = scipy.linalg.solve_triangular(upper, identity)
    whitened = jacobian[block] @ inverse_root
    leverages = np.vecdot(whitened, whitened).reshape(-1, components)
    degrees = np.maximum((1 - leverages).sum(0), epsilon(jacobian))  # Of freedom, by component.
    noise = np.sqrt((linear.residuals[block].reshape(-1, components) ** 2).sum(0) / degrees)

    def sandwich_root(deviations: np.ndarray) -> np.ndarray:
        """Return a root of J⁺ cov(ε) J⁺ᵀ, for these standard deviations of the components."""
        rows = whitened * np.resize(deviations, len(whitened))[:, None]
        return inverse_root @ np.transpose(np.linalg.qr(rows, mode="r"))

    root = sandwich_root(noise)
    fields: dict[str, Any] = {
        "variances": np.vecdot(root, root),
        "is_known": np.full(size, is_solved and degrees.min() >= 0.5),
        "degrees_of_freedom": np.asarray(degrees.min()),
        "root": root,
        "measured_root": sandwich_root(np.ones(1, dtype)),
        "inverse_root": inverse_root,
        "remaining_step": inverse_root @ (inverse_root.T @ (jacobian.T @ linear.residuals)),
    }
    return ConstrainedCovariance(source="expected", **fields)
