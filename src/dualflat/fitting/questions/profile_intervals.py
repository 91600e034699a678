"""A result's profile-likelihood intervals, and the reasons for which it can have none."""

from itertools import compress
from typing import Any

import numpy as np

from dualflat.data.parameters import ravel
from dualflat.fitting.bias import JeffreysPenalised
from dualflat.fitting.profile import profile_ends
from dualflat.fitting.questions.wald import critical_value
from dualflat.numerics.arrays import on_host
from dualflat.numerics.control import is_concrete
from dualflat.numerics.errors import ConvergenceError
from dualflat.numerics.linalg import namespace


def profile_intervals(result: Any, level: float) -> Any:
    """Return the flat lower and upper ends of a result's profile intervals, as two rows.

    Parameters that a mixed model integrates out have no profile, and keep their Wald intervals.
    """
    critical = critical_value(level, result.uncertainty.degrees_of_freedom)
    optimum, is_identified = result.kept.optimum, on_host(result.is_identified)
    ends: Any
    if optimum.profiles is None:
        ends = profile_ends(optimum, result.covariance, critical)
    else:
        ends = np.stack([ravel(end)[0] for end in result.interval(level)])
        # The variance parameters that `random` has added come last, and get no profile.
        places, size = optimum.profiles.places, len(is_identified)
        is_wanted = np.pad(is_identified & result.converged, (0, result.owned))[places]
        profiled = optimum.profiles.ends(optimum, is_wanted, critical)
        ends[:, places[places < size]] = profiled[:, places < size]
        is_identified = is_identified & np.isin(np.arange(size), places)
    if isinstance(penalised := optimum.objective, JeffreysPenalised):
        is_stationary = penalised.is_stationary_at(optimum.point)
        if is_concrete(is_stationary) and result.converged and not is_stationary:
            raise ValueError(
                "With `reduce_bias`, a profile needs a canonical link and a linear predictor, "
                "as a logistic regression has. Firth's estimate of this model maximises no "
                'penalised likelihood. Use `method="wald"`, or `bootstrap`.'
            )
        ends = namespace(ends).where(is_stationary, ends, np.nan)
    if is_concrete(ends) and result.converged:
        for name in compress(result.names, np.isnan(ends).any(0) & is_identified):
            raise ConvergenceError(
                f"The profile of {name} could not be followed to its end. The likelihood may "
                "have a higher maximum elsewhere, or a parameter at 0 or a bound may leave "
                "another with no effect: fix that other one."
            )
    return ends
