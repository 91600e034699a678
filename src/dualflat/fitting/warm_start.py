"""Warm starts for large fits, so good that the exact metric of all rows is needed only once.

A search direction needs only a rough metric: that of a sample of the rows, or a closed form in
place of a quadrature. From near the sample's minimum, BFGS goes on with gradients alone.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from dualflat.fitting.terms import STRIDE, RowSum
from dualflat.numerics.linalg import inverse_cholesky
from dualflat.numerics.tolerances import rounding_tolerance
from dualflat.solve.driver import Method, Step, run_method
from dualflat.solve.methods.levenberg_marquardt.method import Approach, LevenbergMarquardt
from dualflat.solve.methods.scoring import secant_update
from dualflat.solve.objective import Objective
from dualflat.solve.status import RUNNING, STOPPED, Cause, code

_MAX_STEPS = 100
"""The most steps in each cheap stage. A stage that needs more is unlikely to repay them."""
_SLOWEST_RATE = 0.7
"""BFGS stops once a step leaves more than this share of the gradient. Nearer 1, it spends passes
over the rows on what one exact metric would do sooner."""


def warmed_up(
    method: LevenbergMarquardt, start: Array, data: RowSum, with_rows: Callable[[RowSum], Objective]
) -> list[tuple[LevenbergMarquardt, Array]]:
    """Return a list of one pair, the method and a better start, or an empty list if none is cheap.

    `with_rows` gives the method's objective with other rows in place of its `data`.
    """
    thinned, rough = data.thinned(), data.observation.rough()
    if thinned is None and rough is None:
        return []
    cheap = with_rows((thinned or data).with_observation(rough or data.observation))
    if thinned is None:
        run = run_method(replace(method, objective=cheap, has_fallback=False), start, _MAX_STEPS)[0]
        warm = replace(method, damping=run.state.damping), run.state.point
        return [warm] if run.cause == Cause.NONE else []

    # The sample's minimum is this many standard errors from the true one, so that is enough.
    sampling_error = np.sqrt(STRIDE * start.size)
    approach = Approach(cheap, method.damping, geodesic=method.geodesic, distance=sampling_error)
    run, local = run_method(approach, start, _MAX_STEPS)
    if run.cause != Cause.NONE:
        return []
    point, damping = run.state.trial, run.state.damping
    frame = local.expansion.metric.frame()
    if rough:  # The Hessian is much nearer the truth than the rough metric.
        frame = frame @ inverse_cholesky(cheap.hessian(point, frame))
    refinement = _FullStepBFGS(method.objective, frame, local.expansion.unit)
    point = run_method(refinement, point, _MAX_STEPS)[0].state.point
    return [(replace(method, damping=damping), point)]


class _BFGSState(NamedTuple):
    """A point, with the gradient and the estimate of the inverse Hessian in the fixed frame."""

    point: Any
    gradient: Array
    inverse: Any
    loss: float = np.nan
    """The loss is never evaluated, which halves the passes over the rows."""


class _FullStepBFGS(Method):
    """BFGS in a fixed frame with no line search, for as long as its steps shrink the gradient."""

    objective: Objective
    frame: Any
    """Columns that are orthonormal in the sample's metric or Hessian, from which BFGS starts."""
    unit: Array
    """The length of one standard error in that metric."""

    def init(self, start: Array) -> _BFGSState:
        identity = np.eye(len(start), dtype=start.dtype)
        return _BFGSState(start, self.objective.gradient(start) @ self.frame, identity)

    def step(self, state: _BFGSState, is_running: Any) -> Step:
        """Take one full BFGS step, or stop if it does not shrink the gradient enough."""
        step = -state.inverse @ state.gradient
        point = state.point + self.frame @ step
        gradient = self.objective.gradient(point) @ self.frame
        change, length = gradient - state.gradient, np.linalg.norm(gradient)
        rate = length / np.linalg.norm(state.gradient)
        if not (rate < _SLOWEST_RATE and step @ change > 0):
            return Step(state, code(STOPPED, point))
        state = _BFGSState(point, gradient, secant_update(state.inverse, step, change))
        # If the next step would leave a negligible gradient, it is taken without being checked.
        if rate * length < self.unit * rounding_tolerance(point) / 2:
            last = point - self.frame @ (state.inverse @ gradient)
            return Step(state._replace(point=last), code(STOPPED, point))
        return Step(state, code(RUNNING, point))
