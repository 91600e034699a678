"""Fisher scoring with a line search, for a loss whose Hessian is expensive. It runs on NumPy.

The metric need only be roughly right: BFGS updates, in its orthonormal frame, learn the rest. No
step depends on the parameters' units or on their linear combinations. The method brings another
one near the minimum, and gives no verdict of its own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from dualflat.numerics.linalg import epsilon, or_one
from dualflat.numerics.tolerances import rank_tolerance
from dualflat.solve.driver import Method, Step
from dualflat.solve.objective import Objective
from dualflat.solve.status import RUNNING, STOPPED, Cause, code

_MAX_TRIALS = 20
_SIMILAR = 0.3
"""The relative change of the metric's norms over which two gradients still tell of one Hessian."""


class ScoringState(NamedTuple):
    point: Any
    loss: Any
    direction: Any
    """Zero, since this method finds no direction of failure."""
    decrement: Any = np.inf
    """The length of the last natural gradient, in standard errors."""
    norms: Any = np.nan
    """The coordinates' lengths in the last metric. The next three fields are in its frame."""
    gradient: Any = None
    step: Any = None
    inverse: Any = None
    """The secants' estimate of the inverse Hessian."""


class Scoring(Method):
    objective: Objective
    enough: float
    """The distance from the minimum, in standard errors, at which scoring stops."""
    least_gain: float
    """Scoring also stops once a step gains less than this, and does not halve that distance."""
    retract: Callable[[Any, Any], Any] = eqx.field(static=True, default=np.add)
    """The function from a point and a step to the point at which that step ends."""

    def init(self, start: Any) -> ScoringState:
        return ScoringState(start, self.objective.loss(start), 0 * start)

    def step(self, state: ScoringState, is_running: Any) -> Step:
        loss, gradient, metric, magnitude, *_ = self.objective.expand(state.point, robust=True)
        norms = metric.norms()
        if not np.isfinite(loss + gradient.sum() + norms.sum()):
            is_first = state.step is None
            return Step(state, code(Cause.BAD_START if is_first else Cause.NO_DERIVATIVE, norms))
        frame = _symmetric_frame(metric)
        gradient, inverse = gradient @ frame, np.eye(len(norms))
        if np.allclose(norms, state.norms, _SIMILAR, 0):
            inverse = secant_update(state.inverse, state.step, gradient - state.gradient)
        step = -inverse @ gradient
        decrement = np.sqrt(-gradient @ step)
        time, point, reached = 0.0, state.point, loss
        if decrement > max(self.enough, (4 * epsilon(step) * magnitude) ** 0.5):
            time, point, reached = self._search(point, frame @ step, loss, decrement**2)
        is_slow = decrement > state.decrement / 2 and loss - reached < self.least_gain
        state = ScoringState(
            point, reached, state.direction, decrement, norms, gradient, time * step, inverse
        )
        return Step(state, code(STOPPED if is_slow or not time else RUNNING, norms))

    def certify(self, last: Step) -> Step:
        return last

    def _search(self, start: Any, step: Any, loss: Any, slope: Any) -> tuple[float, Any, Any]:
        """A multiple of the step that lowers the loss, or 0, with its point and its loss."""
        best, time = (0.0, start, loss), 1.0
        for _ in range(_MAX_TRIALS):
            point = self.retract(start, time * step)
            if (reached := self.objective.loss(point)) < best[2]:
                best = time, point, reached
                # At the minimum of a parabola, the gain is half of the time times the slope.
                if time < 1 or loss - reached < 2 / 3 * time * slope:
                    break
                time *= 2
            elif best[0]:
                break
            else:
                time /= 3
        return best


def _symmetric_frame(metric: Any) -> Any:
    """The inverse's symmetric root in the units of the norms, which is a smooth function of it."""
    units = or_one(metric.norms())
    _, values, axes = np.linalg.svd(metric.root / units, full_matrices=False)
    is_kept = values > rank_tolerance(values) * values[0]
    return axes.T * (is_kept / or_one(values)) @ axes / units[:, None]


def secant_update(inverse: Any, step: Any, change: Any) -> Any:
    """The BFGS update of an inverse Hessian, for a step and the gradient's change over it."""
    if not step @ change > 0:
        return inverse
    back = np.eye(len(step), dtype=step.dtype) - np.outer(step, change) / (step @ change)
    return back @ inverse @ back.T + np.outer(step, step) / (step @ change)
