"""Profile intervals of a mixed model, whose variances may lie at a limit, or reach one on the way.

At a variance of 0 or a correlation of ±1 the likelihood is level in its parameter, so no local
method leaves it. Each point of such a profile is found by the search that found the estimate.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dualflat.fitting.bounds import Limits
from dualflat.fitting.latent.integral import Integral
from dualflat.fitting.latent.search import FLEXIBLE, STIFF, MarginalSearch, Stage
from dualflat.fitting.latent.starts import Start, levelled_start
from dualflat.fitting.profile import Optimum, local_minimum, profile_ends
from dualflat.numerics.linalg import or_one
from dualflat.solve.driver import run_method
from dualflat.solve.status import Cause

_MAX_STEPS = 200
_PROBE = 0.01
"""The share of a parameter's first trial by which it is moved past its limit, to see the domain."""


@dataclass(frozen=True, eq=False)
class Profiles:
    """The profile likelihoods of the outer parameters, which start from the search's end."""

    stage: Stage
    limits: Limits
    origin: np.ndarray
    """All the parameters, before the search moved their variances."""
    frame: np.ndarray
    """A root of the covariance of the outer parameters."""
    is_endless: np.ndarray
    """The parameters of a field whose scale and range have grown without limit."""

    @property
    def places(self) -> np.ndarray:
        """The indices of the outer parameters among all of them."""
        return self.stage.marginal.integral.joint.outer

    @np.errstate(all="ignore")
    def ends(self, optimum: Optimum, is_wanted: np.ndarray, critical: Any) -> np.ndarray:
        """Return the lower and the upper ends for the outer parameters, or NaN for one unwanted."""
        point, sides, marginal = self.stage.point, self.stage.held.sides, self.stage.marginal
        # A parameter at its limit has no standard error. Its first trial is a typical value.
        typical = self._levelled(marginal.at(point).mode.point, self.limits).point[self.places]
        distances = or_one(abs(typical - point))
        variances = np.where(is_wanted, (sides != 0) * (distances / critical) ** 2, np.nan)
        lower, upper = self.limits.lower, self.limits.upper
        cut: Any = np.where([sides < 0, sides > 0], point, [lower, upper])
        inside = replace(self.limits, lower=cut[0], upper=cut[1])
        covariance: Any = self.frame @ self.frame.T + np.diag(variances)
        ends = np.array(profile_ends(optimum._replace(limits=inside), covariance, critical))
        for index in np.flatnonzero(sides * is_wanted).tolist():
            beyond = point + _PROBE * distances * sides * (np.arange(point.size) == index)
            is_power = index in marginal.scales and marginal.scales[index].is_power
            if not is_power and np.isfinite(marginal.loss(beyond)):  # Its limit is at infinity.
                side = int(sides[index] > 0)
                ends[side, index] = (lower, upper)[side][index]
        return ends

    def minimum(self, limits: Limits, start: np.ndarray) -> tuple[np.ndarray, bool]:
        """Return the lowest point with some parameters held, and whether it is a minimum."""
        marginal, held = self.stage.marginal, self.stage.held
        limits = replace(self.limits, is_fixed=limits.is_fixed)
        if not (held.sides.any() or held.is_idle.any() or self.is_endless.any()):
            point, is_minimum = local_minimum(marginal, limits, start)
            if is_minimum:
                return point, True
        if (found := marginal.integral.at(start)) is None:
            return start, False
        flexible, rule = self._levelled(found.mode.point, limits), marginal.integral.rule
        own = replace(
            marginal,
            integral=Integral(found.joint, found.mode.point, rule),
            scales=flexible.scales,
            leaves=flexible.leaves,
        )
        search = MarginalSearch(own, flexible, (FLEXIBLE, STIFF), limits, None)
        run, _ = run_method(search, start, _MAX_STEPS)  # type: ignore[arg-type]
        return run.state.point, run.cause in (Cause.NONE, Cause.RUNAWAY)

    def _levelled(self, point: np.ndarray, limits: Limits) -> Start:
        """Return the point with flexible effects, from the free variances' first values."""
        joint = self.stage.marginal.integral.joint
        is_moved = joint.structure.is_variance.copy()
        is_moved[joint.outer] &= ~limits.is_fixed
        return levelled_start(joint, np.where(is_moved, self.origin, point), limits, FLEXIBLE)
