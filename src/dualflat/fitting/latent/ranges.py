"""Detects an `AR1` series or a `Matern` field whose range of dependence has gone to 0 or to ∞.

A range may do so by itself. Under REML the model's constant can also absorb a field's mean level.
The likelihood may then be highest where the scale and the range grow together without limit, as
those of an autoregression do on its way to a random walk. The search stops where the gain fades.
"""

from typing import NamedTuple

import numpy as np

from dualflat.fitting.latent.integral import Evaluation
from dualflat.fitting.latent.search import Held

_LONG_RANGE_RATIO = 100
"""A range counts as long once an effect's variance is this many times that given its neighbours."""
_FLAT_STDERR = 10
"""The standard error of a log range from which the likelihood counts as flat in it. A factor of e
then changes the log-likelihood by less than 0.005."""
_STEP = 0.01
"""The most that `RangeLimits.step` moves the unconstrained scale or range of a series or field."""


class RangeLimits(NamedTuple):
    """The series and fields that are at a limit. The arrays omit integrated parameters."""

    is_reached: np.ndarray
    """The scale and the range parameters of those series and fields."""
    step: np.ndarray
    """A short move back from those limits, which leaves the likelihood as it is."""

    @classmethod
    def none(cls, size: int) -> "RangeLimits":
        return cls(np.zeros(size, bool), np.zeros(size))

    @classmethod
    def at(
        cls, evaluation: Evaluation, variances: np.ndarray, root: np.ndarray, held: Held
    ) -> "RangeLimits":
        """Find the limits that the end of a search has reached.

        Args:
            evaluation: The evaluation at the estimate.
            variances: The variances of all parameters, at fixed outer ones.
            root: A square root of the covariance of the outer parameters that were not held.
            held: The parameters that the search held fixed.
        """
        joint, random = evaluation.joint, evaluation.joint.structure.random
        precisions, confounded = (
            random.precision_diagonal(evaluation.mode.precision),
            held.variances,
        )
        is_reached, step = cls.none(len(joint.outer))
        for name, indices in random.added.items():
            if name in random.correlated or len(indices) < 2:
                continue
            (scale, range_), leaf = np.searchsorted(joint.outer, indices), random.leaves[name]
            is_long = np.mean(variances[leaf] * precisions[leaf]) > _LONG_RANGE_RATIO
            if is_long and confounded.is_involved[range_]:
                direction = confounded.directions @ confounded.directions[range_]
            elif is_long and np.linalg.norm(root[range_]) > _FLAT_STDERR:
                direction = root @ root[range_]
            elif held.is_inert[range_] and not held.is_inert[scale]:
                direction = np.eye(len(step))[range_]
            else:
                continue
            is_reached[[scale, range_]] = True
            step -= _STEP * direction / abs(direction[[scale, range_]]).max()
        return cls(is_reached, step)
