"""Fisher scoring with BFGS updates and a line search, for a loss whose Hessian is expensive.

The metric need only be roughly right, since BFGS learns the rest in a basis that is orthonormal in
the metric. So no step depends on the parameters' units or on their linear combinations. The method
only brings another one near the minimum, and has no convergence test. It runs on NumPy alone.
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
"""The most evaluations in one line search. The last tries 3⁻¹⁹ of the step, about 1e-9."""
_SIMILAR = 0.3
"""The largest relative change of the metric's norms over which a BFGS estimate is kept. A larger
value keeps curvature that no longer holds, and a smaller one falls back on plain scoring."""


class ScoringState(NamedTuple):
    """What Fisher scoring carries from one step to the next."""

    point: Any
    loss: Any
    direction: Any
    """Zero, since this method finds no direction of failure."""
    decrement: Any = np.inf
    """The length √(gᵀ B g) of the last quasi-Newton step −B g, in standard errors."""
    norms: Any = np.nan
    """The square roots of the last metric's diagonal. The next three fields are in a basis that is
    orthonormal in that metric."""
    gradient: Any = None
    step: Any = None
    inverse: Any = None
    """The BFGS estimate of the inverse Hessian."""


class Scoring(Method):
    """Fisher scoring. It ends as `STOPPED`, for another method to finish and to certify."""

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
        """Evaluate the metric, update BFGS's estimate, and search along the quasi-Newton step."""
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
        length, point, new_loss = 0.0, state.point, loss
        if decrement > max(self.enough, (4 * epsilon(step) * magnitude) ** 0.5):
            length, point, new_loss = self._search(point, frame @ step, loss, decrement**2)
        is_slow = decrement > state.decrement / 2 and loss - new_loss < self.least_gain
        state = ScoringState(
            point, new_loss, state.direction, decrement, norms, gradient, length * step, inverse
        )
        return Step(state, code(STOPPED if is_slow or not length else RUNNING, norms))

    def certify(self, last: Step) -> Step:
        return last

    def _search(self, start: Any, step: Any, loss: Any, slope: Any) -> tuple[float, Any, Any]:
        """Return a step length that lowers the loss, or 0, with its point and its loss.

        `slope` is the rate at which the loss falls at `start`. The length is doubled while the loss
        falls almost linearly, and cut to a third until it falls at all.
        """
        best, length = (0.0, start, loss), 1.0
        for _ in range(_MAX_TRIALS):
            point = self.retract(start, length * step)
            if (new_loss := self.objective.loss(point)) < best[2]:
                best = length, point, new_loss
                # At the minimum of a parabola, the gain is half of the length times the slope.
                if length < 1 or loss - new_loss < 2 / 3 * length * slope:
                    break
                length *= 2
            elif best[0]:
                break
            else:
                length /= 3
        return best


def _symmetric_frame(metric: Any) -> Any:
    """Return a matrix F with F Fᵀ = G⁻¹, the symmetric one in the units of G's diagonal.

    Unlike a basis of eigenvectors, it changes smoothly with G, so the BFGS estimate stays valid.
    """
    units = or_one(metric.norms())
    _, values, axes = np.linalg.svd(metric.root / units, full_matrices=False)
    is_kept = values > rank_tolerance(values) * values[0]
    return axes.T * (is_kept / or_one(values)) @ axes / units[:, None]


def secant_update(inverse: Any, step: Any, change: Any) -> Any:
    """Return the BFGS update of an inverse Hessian, from a step and the gradient's change."""
    if not step @ change > 0:
        return inverse
    back = np.eye(len(step), dtype=step.dtype) - np.outer(step, change) / (step @ change)
    return back @ inverse @ back.T + np.outer(step, step) / (step @ change)
