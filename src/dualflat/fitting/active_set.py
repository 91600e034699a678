"""Refitting a bounded problem whose outcome may be an artefact of the bounds' coordinates.

Those coordinates (the chart) never quite meet a bound, and resolve the distance to it only relative
to the start's. In a · exp(−b t), an amplitude a that belongs on a bound of 0 then stays just above
it, and the rate b seems to run away. So the fit is repeated with a held at 0. And an amplitude that
belongs at 1e-16 seems unable to move, so the fit goes on in a chart that is centred there.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from jax import Array

from dualflat.fitting.bounds import Bounded, Chart
from dualflat.fitting.conclusion import Endpoint
from dualflat.metrics import Inverse
from dualflat.numerics.batches import run_on_host_if
from dualflat.numerics.control import select, when
from dualflat.numerics.linalg import namespace
from dualflat.numerics.tolerances import rounding_tolerance
from dualflat.solve.driver import Run, run_method
from dualflat.solve.methods.levenberg_marquardt.method import LevenbergMarquardt
from dualflat.solve.status import Cause, Status, code, status_of

_MIN_RESOLVED_DISTANCE = 0.05
"""The smallest distance to a bound, in standard errors, that the chart must resolve. A smaller
value would refit problems whose estimate is on the bound for every statistical purpose."""


class _ChartedRun(NamedTuple):
    """A solver's run and its chart. `sides` is −1 or 1 for a parameter fixed on a bound, else 0."""

    run: Run
    inverse: Inverse
    chart: Chart
    sides: Array


def bounded_ending(objective: Bounded, run: Run, inverse: Inverse) -> Endpoint:
    """Return where a run ended, after a refit if it found no optimum or lacked digits."""
    z = run.state.point
    outcome = _ChartedRun(run, inverse, objective.chart, namespace(z).zeros(z.size, "int32"))
    is_suspect = _is_unresolved(objective, run) | _has_no_optimum(run)
    run, inverse, chart, sides = run_on_host_if(is_suspect, _refit, (objective, outcome), outcome)
    ending = Endpoint.of(replace(objective, chart=chart), run, inverse)
    rank = ending.inverse.rank + abs(sides).sum(dtype="int32")
    return ending._replace(sides=ending.sides + sides, inverse=ending.inverse._replace(rank=rank))


def _has_no_optimum(run: Run) -> Array:
    return (status_of(run.cause) == Status.NO_OPTIMUM) | (run.cause == Cause.PLATEAU)


def _is_unresolved(objective: Bounded, run: Run) -> Array:
    """Return whether the run converged too near a bound for the chart to resolve the distance."""
    limits, point = objective.chart.limits, objective.at(run.state.point)[1]
    distance, origin = limits.distance(point), objective.chart.origin
    is_coarse = (distance < rounding_tolerance(point) * abs(point - origin)) & ~limits.is_fixed

    def matters() -> Array:
        _, _, metric, _, unit, is_exact = objective.objective.expand(point, robust=False)
        return (
            is_coarse & (distance * metric.norms() > _MIN_RESOLVED_DISTANCE * unit)
        ).any() & ~is_exact

    is_suspect = is_coarse.any() & (run.cause == Cause.NONE)
    return when(is_suspect, matters, is_suspect)


def _refit(objective: Bounded, outcome: _ChartedRun) -> _ChartedRun:
    """Recentre the chart if it lacks digits, and then hold the bounds if there is no optimum."""
    outcome = when(
        _is_unresolved(objective, outcome.run), partial(_recentred, objective, outcome), outcome
    )
    objective = replace(objective, chart=outcome.chart)
    return when(
        _has_no_optimum(outcome.run), partial(_with_bounds_held, objective, outcome), outcome
    )


def _recentred(objective: Bounded, first: _ChartedRun) -> _ChartedRun:
    """Continue the run in a chart whose origin is where it has ended."""
    run, point = first.run, objective.at(first.run.state.point)[1]
    nearer, origin = Bounded.of(objective.objective, objective.chart.limits, point)
    second, inverse = run_method(LevenbergMarquardt(nearer), origin, len(run.history))
    cause = select(_is_unresolved(nearer, second), code(Cause.ROUNDING, point), second.cause)
    return _ChartedRun(
        run._replace(state=second.state, cause=cause), inverse, nearer.chart, first.sides
    )


def _with_bounds_held(objective: Bounded, first: _ChartedRun) -> _ChartedRun:
    """Refit with the parameters fixed that have reached their bounds.

    The refit replaces the first run if it is as low, satisfies the Karush-Kuhn-Tucker conditions,
    and leaves some parameter with no effect, which explains why the first run found no optimum.
    """
    run, limits, z = first.run, objective.chart.limits, first.run.state.point
    sides = objective.sides(z, first.inverse.diagonal)

    def refit() -> _ChartedRun:
        given = objective.chart.origin  # The first run may have left the others on a plateau.
        start = limits.on_sides(sides, given)
        fixed = replace(limits, is_fixed=limits.is_fixed | (sides != 0))
        held, origin = Bounded.of(objective.objective, fixed, start)
        (state, cause, *_), inverse = run_method(LevenbergMarquardt(held), origin, len(run.history))
        gradient = held.objective.gradient(held.at(state.point)[1])
        is_minimum = (cause == Cause.NONE) & ((sides == 0) | (sides * gradient < 0)).all()
        is_minimum &= state.loss - run.state.loss <= rounding_tolerance(z) * abs(state.loss)
        outcome = _ChartedRun(run._replace(state=state, cause=cause), inverse, held.chart, sides)
        return select(is_minimum & inverse.unidentified.any(), outcome, first)

    return when(sides.any(), refit, first)
