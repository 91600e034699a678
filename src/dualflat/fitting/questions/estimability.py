"""Which new rows a fit can predict, when some parameters are unidentified or lie on bounds.

If columns are dependent, the parameters can move along the null space of the information without
changing the likelihood. A row is estimable if no such move changes its prediction either.
"""

from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

import jax
import numpy as np

from dualflat.fitting.bounds import Limits
from dualflat.fitting.covariance import RootCovariance
from dualflat.fitting.summary import listing
from dualflat.numerics.errors import DomainError
from dualflat.numerics.linalg import generic, or_one
from dualflat.numerics.tolerances import rank_tolerance, rounding_tolerance

_NUDGE = 1e-2
"""The relative change of a parameter that shows whether a row reads it. It is large enough to
survive rounding, and small enough to stay in the model's domain."""
_TOLERANCE = 0.05
"""How far `null_step` may move an estimable row's prediction, as a share of what a typical draw of
the parameters does. Rounding gives at most ε^¼, which is 0.02 in float32."""


class Collinearity(NamedTuple):
    """The parameters that have an effect, but are unidentified because others can undo it."""

    is_dependent: np.ndarray
    null_step: np.ndarray
    """An arbitrary step in the null space of the information. Taken alone, each of its components
    would be about 1 / √ε standard errors."""

    @classmethod
    def of(cls, result: Any) -> "Collinearity":
        """Find them in a dense fit. Find none in other fits, or if any of them has a bound."""
        optimum, is_unidentified = result.kept.optimum, ~np.asarray(result.is_identified)
        none = cls(np.zeros_like(is_unidentified), np.zeros(len(is_unidentified)))
        is_dense = result.kept.conditional is None and isinstance(
            result.uncertainty, RootCovariance
        )
        if not (is_dense and is_unidentified.any()):
            return none
        point, limits = optimum.point, optimum.limits or Limits.none(optimum.point)
        if (limits.is_limited & is_unidentified).any():
            return none
        is_free = ~limits.is_fixed & (np.asarray(result.optional.get("sides", 0)) == 0)
        metric = optimum.objective.expand(point, robust=True).metric
        is_dependent = is_unidentified & (np.asarray(metric.norms()) > 0)
        seed = is_dependent * generic(point.shape, point.dtype) / or_one(metric.norms())
        ridge = np.full(1, rank_tolerance(point) ** 2, point.dtype)
        direction = is_free * metric.restricted(is_free).weak_parts(seed[None], ridge)[0]
        length = np.sqrt(optimum.dispersion) / rounding_tolerance(point)
        return cls(is_dependent, np.asarray(length * direction))


def check_estimable(
    result: Any,
    predict: Callable[[Any], Any],
    point: np.ndarray,
    deviations: np.ndarray,
    collinearity: Collinearity,
) -> None:
    """Refuse a row whose prediction has no standard error.

    Args:
        result: The fit.
        predict: The function from offsets of the flat parameters to the rows' distributions, with
            the batch axes (draw, row).
        point: The flat parameters, followed by any variance parameters that `random` has added.
        deviations: Draws of those parameters less `point`, as rows.
        collinearity: The fit's dependent parameters.
    """
    conditional, padding = result.kept.conditional, (0, result.owned)
    is_read = np.ones(point.shape, bool)
    if conditional is not None:
        is_read = ~conditional.evaluation.joint.structure.is_variance
    is_identified = np.asarray(result.is_identified)
    sides = np.pad(result.optional.get("sides", 0 * is_identified), padding) * is_read
    is_unidentified = np.pad(~is_identified, padding) & is_read
    if not (is_unidentified.any() or sides.any()):
        return

    def fields(offsets: Any) -> np.ndarray:
        leaves = jax.tree.leaves(predict(offsets))
        return np.concatenate([np.reshape(a, (*a.shape[:2], -1)) for a in leaves], axis=2)

    def changes(offsets: Any) -> np.ndarray:
        """Return how far each field of each row's distribution moves, with ∞ for an invalid one."""
        moved = fields(offsets)
        return np.where(moved == fitted, 0, np.nan_to_num(abs(moved - fitted), nan=np.inf))

    def reads(direction: np.ndarray) -> Any:
        nudge = _NUDGE * or_one(abs(point)) * abs(generic(point.shape, point.dtype))
        return changes(direction * nudge).any((0, 2))

    fitted = fields(0)
    in_draws = changes(deviations)
    is_refused = reads(is_unidentified)
    if is_refused.any() and collinearity.is_dependent.any():
        typical = np.median(np.where(np.isfinite(in_draws), in_draws, 0), axis=0)
        is_estimable = (changes(collinearity.null_step)[0] <= _TOLERANCE * typical).all(1)
        is_refused &= ~is_estimable | reads(is_unidentified & ~collinearity.is_dependent)
    for row in np.flatnonzero(is_refused)[:1]:
        names = listing([*compress(result.names, is_unidentified)])
        raise DomainError(
            f"The prediction for row {row} depends on parameters that the data do not identify: "
            f"{names}. Drop or fix the dependent ones."
        )
    for row in np.flatnonzero(reads(-sides) & ~in_draws.any((0, 2)))[:1]:
        raise DomainError(
            f"The prediction for row {row} rests on parameters that lie on their bounds, and have "
            'no standard error. `interval(method="profile")` shows how far from those they may be.'
        )
