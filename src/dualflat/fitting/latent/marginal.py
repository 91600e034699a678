"""The negative marginal log-likelihood of a mixed model, as an objective for the optimizers."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dualflat.fitting.latent.correlated import FreeCovariance
from dualflat.fitting.latent.hessian import Hessian, hessian_by_differences
from dualflat.fitting.latent.integral import Evaluation, Integral
from dualflat.fitting.latent.scales import STRIDE, Scales
from dualflat.metrics import DenseMetric, RootMetric
from dualflat.numerics.linalg import epsilon
from dualflat.solve.objective import Expansion, Objective


@dataclass(frozen=True, eq=False)
class Marginal(Objective):
    """The loss −log ∫ p(y, u) du − log prior, in the *outer* parameters, which are not integrated.

    It is NaN where the effects u have no mode. An effect's *log SNR* is the log of the data's
    information on it over its prior precision.
    """

    integral: Integral
    penalty: Objective | None
    """The user's −`log_prior`."""
    scales: Scales
    covariances: list[FreeCovariance]
    is_free: Any
    """The parameters among which the Hessian is computed."""
    uses_hessian: bool = False
    """Whether the metric is the Hessian with its eigenvalues made positive, which costs a gradient
    per free parameter. Otherwise it is the approximate information, which costs a solve each."""
    _last_hessian: list[Hessian] = field(default_factory=list, init=False)

    dtype = np.dtype(float)
    information = "observed"

    def at(self, point: np.ndarray) -> Evaluation:
        """Return the evaluation at a point whose loss is finite, and warm-start others from it."""
        return self.integral.anchor(point)

    def loss(self, point: Any) -> Any:
        evaluation = self.integral.at(point)
        loss = np.float64(np.nan if evaluation is None else evaluation.loss)
        return loss if self.penalty is None else loss + self.penalty.loss(point)

    def gradient(self, point: Any, error: float = 0) -> Any:
        """Return the gradient. The effects may stop `error` standard errors short of their mode."""
        evaluation = self.integral.evaluate(point, error) if error else self.integral.at(point)
        gradient = np.nan * point if evaluation is None else evaluation.gradient
        return gradient if self.penalty is None else gradient + self.penalty.gradient(point)

    def hessian(self, point: Any, frame: Any) -> Any:
        return self.factored_hessian(point).along(frame)

    def expand(self, point: Any, *, robust: bool) -> Expansion:
        loss, gradient = self.loss(point), self.gradient(point)
        root: Any = np.full((point.size, point.size), np.nan)
        magnitude: Any = np.float64(np.nan)
        if np.isfinite(loss + gradient.sum()):
            magnitude = self.at(point).magnitude
            root = self.factored_hessian(point).root if self.uses_hessian else self._damped(point)
        metric = RootMetric(root) if robust else DenseMetric(root.T @ root)
        return Expansion(loss, gradient, metric, magnitude, np.float64(1), np.False_)

    def _damped(self, point: np.ndarray) -> np.ndarray:
        """Return the `information_root`, damped so that no log SNR moves by more than `STRIDE`.

        A small variance has almost no information, so its undamped step would be huge.
        """
        slopes = self.log_snr_slopes(point)
        for covariance in self.covariances:  # Their retraction limits their steps.
            slopes[np.isin(self.integral.joint.outer, covariance.indices)] = 0
        damping = np.sqrt(abs(self.gradient(point) * slopes) / STRIDE)
        return np.vstack([self.information_root(point), np.diag(damping)])

    def information_root(self, point: np.ndarray) -> np.ndarray:
        """Return a square root of the approximate Fisher information plus the prior's curvature."""
        evaluation = self.at(point)
        roots = [evaluation.information_root]
        for covariance in self.covariances:
            selection = covariance.indices[:, None] == evaluation.joint.outer
            roots.append(covariance.information_floor(evaluation.mode.point) @ selection)
        if self.penalty is not None:
            curvature: Any = self.penalty.hessian(point, np.eye(point.size))
            roots += map(np.asarray, DenseMetric(curvature).roots())
        return np.vstack(roots)

    def log_snr_slopes(self, point: np.ndarray) -> np.ndarray:
        """Return, for each parameter, the derivative of its effects' log signal-to-noise ratio."""
        slopes = self.at(point).log_variance_slopes.copy()
        for index, scale in self.scales.items():
            slopes[index] = scale.slope(point[index])
        return np.nan_to_num(slopes, posinf=0, neginf=0)

    def factored_hessian(self, point: np.ndarray) -> Hessian:
        """Return the Hessian among the free parameters. The last one is reused near its point."""
        root = np.vstack([self.information_root(point), np.diag(self.log_snr_slopes(point))])
        root *= self.is_free
        if not (self._last_hessian and self._last_hessian[0].holds_at(point, root)):
            rounding = epsilon(point) * self.at(point).magnitude
            self._last_hessian[:] = [hessian_by_differences(self.gradient, point, root, rounding)]
        return self._last_hessian[0]
