"""Profile-likelihood intervals of a mixed model, whose variances may be 0 or become so on the way.

At a variance of 0 or a correlation of ±1 the likelihood is flat in its parameter, so no local
method leaves it. Each point of such a profile is found by the same search as the estimate was.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dualflat.fitting.bounds import Limits
from dualflat.fitting.latent.integral import Integral
from dualflat.fitting.latent.search import MarginalSearch, Stage
from dualflat.fitting.latent.starts import LARGE_VARIANCE, SMALL_VARIANCE, Start, start_with_log_snr
from dualflat.fitting.profile import Optimum, local_minimum, profile_ends
from dualflat.numerics.linalg import or_one
from dualflat.solve.driver import run_method
from dualflat.solve.status import Cause

_MAX_STEPS = 200
_OVERSHOOT = 0.01
"""A parameter at its limit is moved past it by this share of a typical distance, to see whether its
domain ends there."""


@dataclass(frozen=True, eq=False)
class Profiles:
    """The profile likelihoods of the *outer* parameters, which are not integrated out."""

    stage: Stage
    """The last stage of the search, from which the profiles start."""
    limits: Limits
    origin: np.ndarray
    """All the parameters, before the search moved their variances."""
    root: np.ndarray
    """A square root of the covariance of the outer parameters."""
    is_at_range_limit: np.ndarray
    """The parameters of a series or a field whose range has gone to 0 or to ∞."""

    @property
    def places(self) -> np.ndarray:
        """The indices of the outer parameters among all of them."""
        return self.stage.marginal.integral.joint.outer

    @np.errstate(all="ignore")
    def ends(self, optimum: Optimum, is_wanted: np.ndarray, critical: Any) -> np.ndarray:
        """Return the intervals' lower and upper ends, as two rows. An unwanted one is NaN.

        At an end, the signed root of the likelihood-ratio statistic equals `critical`.
        """
        point, sides, marginal = self.stage.point, self.stage.held.sides, self.stage.marginal
        # A parameter at its limit has no standard error. Its first trial is a typical value.
        typical = self._start_at(marginal.at(point).mode.point, self.limits).point[self.places]
        distances = or_one(abs(typical - point))
        variances = np.where(is_wanted, (sides != 0) * (distances / critical) ** 2, np.nan)
        covariance: Any = self.root @ self.root.T + np.diag(variances)
        bounds = self.limits.lower, self.limits.upper
        cut: Any = np.where([sides < 0, sides > 0], point, bounds)
        inside = replace(self.limits, lower=cut[0], upper=cut[1])
        ends = np.array(profile_ends(optimum._replace(limits=inside), covariance, critical))

        # Where the domain goes on past the estimate, as a log scale's does, so does the interval.
        for index in np.flatnonzero(sides * is_wanted).tolist():
            beyond = point + _OVERSHOOT * distances * sides * (np.arange(point.size) == index)
            is_power = index in marginal.scales and marginal.scales[index].is_power
            if not is_power and np.isfinite(marginal.loss(beyond)):
                side = int(sides[index] > 0)
                ends[side, index] = bounds[side][index]
        return ends

    def minimum(self, limits: Limits, start: np.ndarray) -> tuple[np.ndarray, bool]:
        """Minimise with `limits.is_fixed` held. Return the point, and whether it is a minimum."""
        marginal, limits = self.stage.marginal, replace(self.limits, is_fixed=limits.is_fixed)
        if not (self.stage.held.is_on_boundary | self.is_at_range_limit).any():
            point, is_minimum = local_minimum(marginal, limits, start)
            if is_minimum:
                return point, True
        if (evaluation := marginal.integral.at(start)) is None:
            return start, False
        fresh = self._start_at(evaluation.mode.point, limits)
        marginal = replace(
            marginal,
            integral=Integral(evaluation.joint, evaluation.mode.point, marginal.integral.rule),
            scales=fresh.scales,
            covariances=fresh.covariances,
        )
        search = MarginalSearch(marginal, fresh, (LARGE_VARIANCE, SMALL_VARIANCE), limits, None)
        run, _ = run_method(search, start, _MAX_STEPS)  # type: ignore[arg-type]
        return run.state.point, run.cause in (Cause.NONE, Cause.RUNAWAY)

    def _start_at(self, point: np.ndarray, limits: Limits) -> Start:
        """Return the point with each free variance parameter set afresh, to a large variance."""
        joint = self.stage.marginal.integral.joint
        is_reset = joint.structure.is_variance.copy()
        is_reset[joint.outer] &= ~limits.is_fixed
        origin = np.where(is_reset, self.origin, point)
        return start_with_log_snr(joint, origin, limits, LARGE_VARIANCE)
