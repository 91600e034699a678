"""Profile-likelihood confidence intervals.

A parameter's profile is the loss, minimised over the other parameters. An interval ends where the
signed root of the likelihood ratio, √(2 × the profile's rise), reaches the critical value. That
root is nearly linear in the parameter, so each end is found by Newton's method within a bracket.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dualflat.execution.policy import lazy_jit
from dualflat.fitting.bounds import Bounded, Limits, switched_off
from dualflat.numerics.arrays import on_host
from dualflat.numerics.batches import run_on_host_if
from dualflat.numerics.control import map_rows, select, when, while_loop
from dualflat.numerics.linalg import epsilon, finite_part, namespace, or_one
from dualflat.numerics.tolerances import acceptance_tolerance
from dualflat.solve.driver import run_method, start_for
from dualflat.solve.methods.levenberg_marquardt.method import LevenbergMarquardt
from dualflat.solve.objective import Objective
from dualflat.solve.status import Cause

_MAX_TRIALS = 120
"""The most refits for one end. That allows a long search outwards and then a full bisection."""
_MAX_STEPS = 200
"""The most steps in one refit, which starts near its minimum."""
_GROWTH = 3
"""Until an end is bracketed, a trial may be this many times as far out as the last. A larger factor
takes fewer refits, but starts them further from their minima."""
_MAX_GROWTH = 1e3
"""The largest factor, which applies while the loss has hardly risen."""


class Optimum(NamedTuple):
    """A fit's objective with its minimum, from which profiles start."""

    objective: Objective
    limits: Limits | None
    point: Array
    dispersion: ArrayLike = 1.0
    profiles: Any = None
    """The `Profiles` of a mixed model, whose `point` holds only the parameters not integrated."""


class _Bracketing(NamedTuple):
    """The search for one end. Distances are those of the profiled parameter from its estimate."""

    inner: Array
    """The furthest constrained minimum that lies within the interval."""
    inner_root: Array
    """The signed root of the likelihood ratio at `inner`."""
    trend: Array
    """The derivative of `inner` in the distance, which predicts the start of the next refit."""
    outer: Array
    """The smallest distance that is known to lie outside the interval, or ∞."""
    is_doubtful: Array
    """Whether the refit at `outer` failed, perhaps only because it began too far away."""
    trial: Array
    """The next distance to try."""
    end: Array
    """The distance of the interval's end, or NaN while it is not known."""
    trials_left: Array


def profile_ends(problem: Optimum, covariance: Array, critical: Array) -> Array:
    """Return the lower ends and the upper ends of all profile intervals, as two rows.

    An end is the bound, or ±∞, if the signed root never reaches `critical`. It is NaN if the
    profile could not be followed. The `covariance` only guides the first trials.
    """
    point = start_for(problem, problem.point, throw=False)
    if namespace(point) is not np:
        return lazy_jit(_ends)(problem._replace(point=point), covariance, critical)
    with np.errstate(all="ignore"):
        return _ends(problem._replace(point=point), on_host(covariance), critical)


def _ends(problem: Optimum, covariance: Array, critical: Array) -> Array:
    """Follow each profile both ways, and then allow for parameters that can lose all effect."""
    xp, point, size = namespace(problem.point), problem.point, problem.point.size
    limits = problem.limits or Limits.none(point)
    lowest = problem.objective.loss(point)
    # A parameter on a bound has no variance, so its own slope and curvature give a first distance.
    # Neither need be finite there, as at a rate of 0.
    _, gradient, metric, *_ = problem.objective.expand(point, robust=False)
    steepness = xp.fmax(
        metric.norms() / xp.sqrt(problem.dispersion), abs(gradient) / problem.dispersion
    )
    first_distance = 1 / or_one(finite_part(steepness))
    stderr = xp.where(covariance.diagonal() == 0, first_distance, xp.sqrt(covariance.diagonal()))

    def end(job: tuple[Array, Array]) -> Array:
        """Return one end of one interval, for the parameter's index and the sign −1 or 1."""
        index, sign = job
        is_profiled = xp.arange(size) == index
        column = xp.nan_to_num(covariance[index] / or_one(covariance[index, index]))
        trend = sign * xp.where(is_profiled, 1, column)
        held = replace(limits, is_fixed=limits.is_fixed | is_profiled)
        max_distance = xp.where(sign > 0, limits.upper - point, point - limits.lower)[index]
        is_open = (max_distance > 0) & ~limits.is_fixed[index]
        profile = _Profile(
            problem, held, is_profiled, sign, lowest, stderr[index], max_distance, critical
        )
        trial = xp.minimum(critical * stderr[index], max_distance)
        first = _Bracketing(
            inner=point,
            inner_root=0 * trial,
            trend=trend,
            outer=xp.inf + 0 * trial,
            is_doubtful=xp.array(False),
            trial=trial,
            end=xp.where(is_open, xp.nan, 0 * trial),
            trials_left=xp.int32(_MAX_TRIALS) * (is_open & (trial > 0)),
        )
        distance = while_loop(lambda search: search.trials_left > 0, profile.advance, first).end
        bound = xp.where(sign > 0, limits.upper, limits.lower)[index]
        return xp.where(distance == max_distance, bound, point[index] + sign * distance)

    signs = xp.repeat(xp.asarray([-1, 1], point.dtype), size)
    follow = partial(map_rows, end, (xp.tile(xp.arange(size), 2), signs))
    if problem.profiles is not None:
        return follow().reshape(2, size)
    is_off = xp.zeros(size, bool)
    if problem.limits is not None:
        inside = limits.chart(point).origin
        is_off = switched_off(problem.objective, point, inside) & ~limits.is_fixed
    ends = when(~is_off.any(), follow, xp.nan * signs).reshape(2, size)
    highest = lowest + problem.dispersion * critical**2 / 2
    is_off = _switched_off_within(problem.objective, limits, point, ends, highest)
    # A parameter that is switched off, as a rate is by an amplitude of 0, could take any value.
    # Each value starts another branch of the others' profiles, so only an end at a bound is then
    # known.
    furthest = xp.where(limits.is_fixed, point, xp.stack([limits.lower, limits.upper]))
    is_known = ~is_off.any() | (ends == furthest)
    return xp.where(is_off, furthest, xp.where(is_known, ends, xp.nan))


def _switched_off_within(
    objective: Objective, limits: Limits, point: Array, ends: Array, highest: Array
) -> Array:
    """Return which parameters lose all effect where another is 0 or on a bound, within its `ends`.

    `highest` is the loss on the boundary of the confidence region.
    """
    xp, size = namespace(point), point.size
    values = xp.stack([limits.lower, 0 * point, limits.upper])
    is_within = (ends[0] <= values) & (values <= ends[1]) & xp.isfinite(values) & ~limits.is_fixed

    def switched_off_by(job: tuple[Array, Array, Array]) -> Array:
        """Return which other parameters lose their effect when this one takes this value."""
        index, value, is_needed = job
        is_profiled, none = xp.arange(size) == index, xp.zeros(size, bool)
        moved = xp.where(is_profiled, value, point)
        is_off = when(is_needed, partial(switched_off, objective, moved, point), none)
        is_off &= ~is_profiled & ~limits.is_fixed
        held = replace(limits, is_fixed=limits.is_fixed | is_profiled | is_off)
        arguments = objective, held, moved, point, highest
        return is_off & run_on_host_if(is_off.any(), _switched_off_after_refit, arguments, none)

    jobs = xp.tile(xp.arange(size), 3), values.ravel(), is_within.ravel()
    return map_rows(switched_off_by, jobs).any(0)


def _switched_off_after_refit(
    objective: Objective, limits: Limits, start: Array, estimate: Array, highest: Array
) -> Array:
    """Return which parameters have no effect at the minimum from `start`, if it is below `highest`.

    The minimum is needed because an effect may merely underflow far outside the confidence region.
    """
    charted, z = Bounded.of(objective, limits, start)
    run, _ = run_method(LevenbergMarquardt(charted), z, _MAX_STEPS)
    point = charted.at(run.state.point)[1]
    return switched_off(objective, point, estimate) & (objective.loss(point) <= highest)


def local_minimum(objective: Objective, limits: Limits, start: Any) -> tuple[Any, Any]:
    """Minimise within the limits, and return the last point and whether it is a minimum."""
    charted, z = Bounded.of(objective, limits, start)
    run, _ = run_method(LevenbergMarquardt(charted, damping=1e-6), z, _MAX_STEPS)
    # Other parameters may run to a limit, and the profile is then the loss in that limit.
    return charted.at(run.state.point)[1], (run.cause == Cause.NONE) | (run.cause == Cause.RUNAWAY)


class _Profile(NamedTuple):
    """One parameter's profile on one side, as a function of the distance from the estimate."""

    problem: Optimum
    limits: Limits
    """The fit's limits, with the profiled parameter fixed."""
    is_profiled: Array
    sign: Array
    lowest: Array
    """The loss at the estimate."""
    stderr: Array
    max_distance: Array
    """The distance to the parameter's bound on this side, or ∞."""
    critical: Array

    def distance(self, point: Array) -> Array:
        return self.sign * (self.is_profiled * (point - self.problem.point)).sum()

    def advance(self, search: _Bracketing) -> _Bracketing:
        """Refit at the trial distance, narrow the bracket, and choose the next trial or the end."""
        xp, trial, near = namespace(search.trial), search.trial, self.distance(search.inner)
        point, rise, slope, is_minimum = self._minimum(search, trial - near)
        root = xp.sqrt(2 * xp.maximum(rise, 0))

        is_inside = root < self.critical
        inner = xp.where(is_inside, trial, near)
        # A doubtful outer end that proves to be inside on a second try is dropped.
        outer = xp.where(is_inside, xp.where(trial < search.outer, search.outer, xp.inf), trial)
        is_doubtful = xp.where(is_inside, search.is_doubtful & (outer < xp.inf), ~is_minimum)

        # From far outside, Newton's steps would crawl down an exponential.
        newton = trial + (self.critical - root) * root / slope
        is_newton_usable = (newton > inner) & (newton < outer) & (root < _GROWTH * self.critical)
        growth = xp.fmax(xp.minimum(self.critical / root, _MAX_GROWTH), _GROWTH)
        furthest = xp.minimum(growth * trial, self.max_distance)
        fallback = xp.where(is_inside & is_doubtful, outer, (inner + outer) / 2)
        next_trial = xp.minimum(xp.where(is_newton_usable, newton, fallback), furthest)

        tolerance = acceptance_tolerance(point) ** 0.5
        polished = xp.where(is_newton_usable, newton, trial)
        has_levelled = (outer == xp.inf) & self._has_levelled(search, root, slope)
        is_closed = outer - inner < epsilon(point) ** 0.6 * inner
        endings: list[tuple[Array, Array | float]] = [
            (rise < -tolerance, xp.nan),  # The estimate is not the lowest minimum.
            (abs(root - self.critical) < tolerance / 10, xp.where(is_minimum, polished, xp.nan)),
            (is_inside & ((trial == self.max_distance) | has_levelled), self.max_distance),
            (is_closed, xp.where(self._is_edge(search, point, outer), inner, xp.nan)),
        ]
        conditions, ends = map(list, zip(*endings, strict=True))
        moved = point, root, (point - search.inner) / (trial - near)
        return _Bracketing(
            *select(is_inside, moved, search[:3]),
            outer=outer,
            is_doubtful=is_doubtful,
            trial=next_trial,
            end=xp.select(conditions, ends, xp.nan).astype(point.dtype),
            trials_left=(search.trials_left - 1) * ~xp.stack(conditions).any(),
        )

    def _has_levelled(self, search: _Bracketing, root: Array, slope: Array) -> Array:
        """Return whether the root has stopped growing, while a long distance was doubled."""
        xp, trial, near = namespace(root), search.trial, self.distance(search.inner)
        is_far = (trial > 10 * self.stderr) & (trial >= 2 * near) & (near > 0)
        # The tangent shows a level profile a trial sooner, before the model's own digits run out.
        change = xp.fmin(abs(root - search.inner_root), abs(slope) * trial / root)
        return is_far & (change < 1e-4 * xp.minimum(root, self.critical - root))

    def _is_edge(self, search: _Bracketing, point: Array, outer: Array) -> Array:
        """Return whether the profile ends at the boundary of the domain, and not in a jump."""
        beyond = search.inner + self.is_profiled * self.sign * 2 * (
            outer - self.distance(search.inner)
        )
        return ~namespace(point).isfinite(self.problem.objective.loss(beyond))

    def _minimum(self, search: _Bracketing, step: Array) -> tuple[Array, Array, Array, Array]:
        """Refit one `step` beyond the inner end, from the better of two starts.

        Return the point, the profile's rise and slope there, and whether the refit found a minimum.
        """
        xp, objective, limits = namespace(step), self.problem.objective, self.limits
        guess = xp.clip(search.inner + step * search.trend, limits.lower, limits.upper)
        plain = xp.where(self.is_profiled, guess, search.inner)
        losses = xp.stack([objective.loss(guess), objective.loss(plain)])
        start = select(losses[0] == xp.fmin(*losses), guess, plain)
        profiles = self.problem.profiles
        minimise = partial(local_minimum, objective) if profiles is None else profiles.minimum
        point, is_minimum = minimise(limits, start)
        rise = objective.loss(point) - self.lowest
        slope = self.sign * xp.where(self.is_profiled, objective.gradient(point), 0).sum()
        return point, rise / self.problem.dispersion, slope / self.problem.dispersion, is_minimum
