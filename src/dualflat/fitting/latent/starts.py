"""Starting values for a mixed model that do not depend on the units of its data.

The model is first fitted without its random effects: the *pooled* fit. Each variance is then set
from its effects' *log SNR*, the log of the data's information on them over their prior precision.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dualflat.fitting.bounds import Bounded, Limits
from dualflat.fitting.latent.correlated import FreeCovariance, with_isotropic_covariances
from dualflat.fitting.latent.joint import Joint
from dualflat.fitting.latent.scales import Scales, with_log_snr
from dualflat.fitting.latent.structure import MixedStructure
from dualflat.metrics import RootMetric
from dualflat.solve.driver import run_method
from dualflat.solve.methods.levenberg_marquardt.method import Approach
from dualflat.solve.objective import Expansion, Objective

LARGE_VARIANCE, SMALL_VARIANCE = 1.5, -2.5
"""The log SNRs from which searches start. The data then decide 80% of each effect, or 8%."""
_MAX_STEPS = 1000
_POOLED_TOLERANCE = 0.1
"""How far each row's distribution may be left from the pooled optimum's, in its Fisher metric.
Nearer is no use, since the effects will move it further, and a parameter may be running to ∞."""


@dataclass(frozen=True, eq=False)
class Pooled(Objective):
    """The loss of the rows with every effect at its mean, in the parameters at `indices`."""

    structure: MixedStructure
    origin: np.ndarray
    """A point over all parameters, which gives the others their values."""
    indices: np.ndarray

    dtype = np.dtype(float)

    def whole_point(self, point: Any) -> np.ndarray:
        """Return all the parameters, from those at `indices`."""
        whole = self.origin.copy()
        whole[self.indices] = point
        return self.structure.at_means(whole)

    def loss(self, point: Any) -> Any:
        return self.structure.rows.loss(self.whole_point(point))

    def gradient(self, point: Any) -> Any:
        whole, jacobian = self._with_jacobian(point)
        return self.structure.rows.hessian(whole, self.structure.is_effect).gradient @ jacobian

    def expand(self, point: Any, *, robust: bool) -> Expansion:
        (whole, jacobian), rows = self._with_jacobian(point), self.structure.rows
        expansion = rows.hessian(whole, self.structure.is_effect)
        root: Any = rows.root_along(whole, jacobian)
        return expansion._replace(gradient=expansion.gradient @ jacobian, metric=RootMetric(root))

    def connection(self, point: Any, v: Any) -> Any:
        whole, jacobian = self._with_jacobian(point)
        return self.structure.rows.connection(whole, jacobian @ v) @ jacobian

    def hessian(self, point: Any, frame: Any) -> Any:
        whole, jacobian = self._with_jacobian(point)
        hessian: Any = self.structure.rows.hessian(whole, self.structure.is_effect).metric
        return (jacobian @ frame).T @ hessian.accurate_product(jacobian @ frame)

    def _with_jacobian(self, point: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return `whole_point` and its derivative."""
        whole = self.whole_point(point)
        return whole, self.structure.at_means_jacobian(whole, self.indices)


def pooled_start(
    structure: MixedStructure, start: Any, limits: Limits, geodesic: bool
) -> np.ndarray:
    """Return all the parameters, near the best fit of the model without its random effects."""
    indices = np.flatnonzero(~structure.is_effect)
    pooled = Pooled(structure, start, indices)
    objective, z = Bounded.of(pooled, limits.among(indices), start[indices])
    distance = _POOLED_TOLERANCE * np.sqrt(structure.rows.whole.table.count)
    method = Approach(objective, geodesic=geodesic, robust=True, distance=distance)
    run, _ = run_method(method, z, _MAX_STEPS)  # Even a failed run ends on a usable start.
    return pooled.whole_point(objective.at(run.state.trial)[1])


class Start(NamedTuple):
    """A starting point over all parameters, with what was learnt of its variance parameters."""

    point: np.ndarray
    scales: Scales
    covariances: list[FreeCovariance]
    origin: np.ndarray
    """The point before its variance parameters were moved."""


def start_with_log_snr(joint: Joint, origin: np.ndarray, limits: Limits, log_snr: float) -> Start:
    """Return a start at which all effects have about that log SNR, within the `limits`."""
    point, scales = with_log_snr(joint, origin, limits, log_snr)
    unbounded = joint.outer[joint.structure.is_variance[joint.outer] & ~limits.is_limited]
    point, covariances = with_isotropic_covariances(joint, point, unbounded, log_snr)
    return Start(point, scales, covariances, origin)
