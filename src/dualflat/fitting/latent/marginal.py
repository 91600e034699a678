"""The marginal loss of a mixed model, as an objective in the parameters that are not integrated."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dualflat.fitting.latent.covariances import FreeCovariance
from dualflat.fitting.latent.differences import Hessian, by_differences
from dualflat.fitting.latent.integral import Evaluation, Integral
from dualflat.fitting.latent.scales import STRIDE, Scales
from dualflat.metrics import DenseMetric, RootMetric
from dualflat.numerics.linalg import epsilon
from dualflat.solve.objective import Expansion, Objective


@dataclass(frozen=True, eq=False)
class Marginal(Objective):
    """−log ∫ p(y, u) du − log prior. It is NaN where the effects have no mode.

    Its metric is the Hessian with its eigenvalues made positive, which costs a gradient for each
    free parameter. If it `is_rough`, the metric is the `Evaluation`'s, at a solve for each.
    """

    integral: Integral
    penalty: Objective | None
    scales: Scales
    leaves: list[FreeCovariance]
    is_free: Any
    """The parameters among which the Hessian is computed."""
    is_rough: bool = True
    _hessians: list[Hessian] = field(default_factory=list, init=False)

    dtype = np.dtype(float)
    information = "observed"

    def at(self, point: np.ndarray) -> Evaluation:
        """The evaluation at a point whose loss is known to be finite."""
        return self.integral.anchor(point)

    def loss(self, point: Any) -> Any:
        found = self.integral.at(point)
        loss = np.float64(np.nan if found is None else found.loss)
        return loss if self.penalty is None else loss + self.penalty.loss(point)

    def gradient(self, point: Any, error: float = 0) -> Any:
        """Return the gradient. The effects may stop `error` standard errors short of their mode."""
        found = self.integral.find(point, error) if error else self.integral.at(point)
        gradient = np.nan * point if found is None else found.gradient
        return gradient if self.penalty is None else gradient + self.penalty.gradient(point)

    def hessian(self, point: Any, frame: Any) -> Any:
        return self.curvature(point).along(frame)

    def expand(self, point: Any, *, robust: bool) -> Expansion:
        loss, gradient = self.loss(point), self.gradient(point)
        root: Any = np.full((point.size, point.size), np.nan)
        magnitude: Any = np.float64(np.nan)
        if np.isfinite(loss + gradient.sum()):
            magnitude = self.at(point).magnitude
            root = self._braked_root(point) if self.is_rough else self.curvature(point).root
        metric = RootMetric(root) if robust else DenseMetric(root.T @ root)
        return Expansion(loss, gradient, metric, magnitude, np.float64(1), np.False_)

    def _braked_root(self, point: np.ndarray) -> np.ndarray:
        """A small variance has almost no information, so this holds its step to one stride."""
        slopes = self.level_slopes(point)
        for leaf in self.leaves:  # Their own paths are safe.
            slopes[np.isin(self.integral.joint.outer, leaf.indices)] = 0
        brakes = np.sqrt(abs(self.gradient(point) * slopes) / STRIDE)
        return np.vstack([self.rough_root(point), np.diag(brakes)])

    def rough_root(self, point: np.ndarray) -> np.ndarray:
        """A square root of the approximate Fisher metric, with the prior's curvature in it."""
        found = self.at(point)
        roots = [found.root]
        for leaf in self.leaves:
            is_own = leaf.indices[:, None] == found.joint.outer
            roots.append(leaf.least_information(found.mode.point) @ is_own)
        if self.penalty is not None:
            curvature: Any = self.penalty.hessian(point, np.eye(point.size))
            roots += map(np.asarray, DenseMetric(curvature).roots())
        return np.vstack(roots)

    def level_slopes(self, point: np.ndarray) -> np.ndarray:
        """For each parameter, the derivative of its effects' level."""
        slopes = self.at(point).spread_slopes.copy()
        for index, scale in self.scales.items():
            slopes[index] = scale.slope(point[index])
        return np.nan_to_num(slopes, posinf=0, neginf=0)

    def curvature(self, point: np.ndarray) -> Hessian:
        """The Hessian among the free parameters. The last one serves for points near its own."""
        root = np.vstack([self.rough_root(point), np.diag(self.level_slopes(point))]) * self.is_free
        if not (self._hessians and self._hessians[0].holds_at(point, root)):
            rounding = epsilon(point) * self.at(point).magnitude
            self._hessians[:] = [by_differences(self.gradient, point, root, rounding)]
        return self._hessians[0]
