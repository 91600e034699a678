"""Which new rows a fit can predict, when some parameters are unidentified or lie on bounds."""

from collections.abc import Callable
from itertools import compress
from typing import Any

import jax
import numpy as np

from dualflat.fitting.summary import listing
from dualflat.numerics.errors import DomainError
from dualflat.numerics.linalg import generic, or_one

_NUDGE = 1e-2
"""The relative change of a parameter that shows whether a row reads it. It is large enough to
survive rounding, and small enough to stay in the model's domain."""


def check_estimable(
    result: Any,
    predict: Callable[[Any], Any],
    point: np.ndarray,
    deviations: np.ndarray,
) -> None:
    """Refuse a row whose prediction has no standard error.

    Args:
        result: The fit.
        predict: The function from offsets of the flat parameters to the rows' distributions, with
            the batch axes (draw, row).
        point: The flat parameters, followed by any variance parameters that `random` has added.
        deviations: Draws of those parameters less `point`, as rows.
    """
    conditional, padding = result.kept.conditional, (0, result.owned)
    is_read = np.ones(point.shape, bool)
    if conditional is not None:
        is_read = ~conditional.found.joint.structure.is_variance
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
        return np.where(moved == centre, 0, np.nan_to_num(abs(moved - centre), nan=np.inf))

    def reads(direction: np.ndarray) -> Any:
        nudge = _NUDGE * or_one(abs(point)) * abs(generic(point.shape, point.dtype))
        return changes(direction * nudge).any((0, 2))

    centre = fields(0)
    in_draws = changes(deviations)
    is_refused = reads(is_unidentified)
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
