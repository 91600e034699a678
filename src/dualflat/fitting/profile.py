"""Profile-likelihood intervals: where the loss, minimised over the others, has risen enough."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dualflat.execution.policy import lazy_jit
from dualflat.fitting.bounds import Bounded, Limits, switched_off
from dualflat.numerics.arrays import on_host
from dualflat.numerics.batches import seldom
from dualflat.numerics.control import map_rows, select, when, while_loop
from dualflat.numerics.linalg import epsilon, finite_part, namespace, or_one
from dualflat.numerics.tolerances import acceptance_tolerance
from dualflat.solve.driver import run_method, start_for
from dualflat.solve.methods.levenberg_marquardt.method import LevenbergMarquardt
from dualflat.solve.objective import Objective
from dualflat.solve.status import Cause

_MAX_TRIALS = 120
_MAX_STEPS = 200
_GROWTH = 3
_MAX_GROWTH = 1e3
"""A trial is 3 times as far out as the last, or up to this many while the loss has hardly risen."""


class Optimum(NamedTuple):
    """What a result keeps of its fit."""

    objective: Objective
    limits: Limits | None
    point: Array
    dispersion: ArrayLike = 1.0
    profiles: Any = None
    """The `Profiles` of a mixed model, whose `point` holds only the parameters not integrated."""


class _Bracketing(NamedTuple):
    inner: Array
    """The furthest minimum that is within the interval."""
    inner_root: Array
    """The signed root of the likelihood ratio at `inner`."""
    trend: Array
    """How the minimum moves with the distance."""
    outer: Array
    """The least distance that was found to be outside."""
    is_doubtful: Array
    """Whether the fit there failed, as it may have only because it began too far away."""
    trial: Array
    end: Array
    trials_left: Array


def profile_ends(problem: Optimum, covariance: Array, critical: Array) -> Array:
    """The lower ends and the upper: ±∞ where the root never reaches `critical`, or NaN."""
    point = start_for(problem, problem.point, throw=False)
    if namespace(point) is not np:
        return lazy_jit(_ends)(problem._replace(point=point), covariance, critical)
    with np.errstate(all="ignore"):
        return _ends(problem._replace(point=point), on_host(covariance), critical)


def _ends(problem: Optimum, covariance: Array, critical: Array) -> Array:
    xp, point, size = namespace(problem.point), problem.point, problem.point.size
    limits = problem.limits or Limits.none(point)
    lowest = problem.objective.loss(point)
    # A parameter on a bound has no variance, so its own slope and curvature give a first distance.
    # Neither need be finite there, as at a rate of 0.
    _, gradient, metric, *_ = problem.objective.expand(point, robust=False)
    pull = xp.fmax(metric.norms() / xp.sqrt(problem.dispersion), abs(gradient) / problem.dispersion)
    on_bound = 1 / or_one(finite_part(pull))
    stderr = xp.where(covariance.diagonal() == 0, on_bound, xp.sqrt(covariance.diagonal()))

    def end(job: tuple[Array, Array]) -> Array:
        index, sign = job
        is_own = xp.arange(size) == index
        column = xp.nan_to_num(covariance[index] / or_one(covariance[index, index]))
        trend = sign * xp.where(is_own, 1, column)
        held = replace(limits, is_fixed=limits.is_fixed | is_own)
        room = xp.where(sign > 0, limits.upper - point, point - limits.lower)[index]
        is_open = (room > 0) & ~limits.is_fixed[index]
        path = _Profile(problem, held, is_own, sign, lowest, stderr[index], room, critical)
        trial = xp.minimum(critical * stderr[index], room)
        trials = xp.int32(_MAX_TRIALS) * (is_open & (trial > 0))
        first = _Bracketing(
            point,
            0 * trial,
            trend,
            xp.inf + 0 * trial,
            xp.array(False),
            trial,
            xp.where(is_open, xp.nan, 0 * trial),
            trials,
        )
        distance = while_loop(lambda search: search.trials_left > 0, path.advance, first).end
        bound = xp.where(sign > 0, limits.upper, limits.lower)[index]
        return xp.where(distance == room, bound, point[index] + sign * distance)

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
    # A parameter that is switched off could take any value, and each value starts another branch
    # of the others' profiles. So an end is then known only if it is the furthest possible.
    furthest = xp.where(limits.is_fixed, point, xp.stack([limits.lower, limits.upper]))
    is_known = ~is_off.any() | (ends == furthest)
    return xp.where(is_off, furthest, xp.where(is_known, ends, xp.nan))


def _switched_off_within(
    objective: Objective, limits: Limits, point: Array, ends: Array, highest: Array
) -> Array:
    """Which parameters lose all effect where another is 0 or on a bound, between its `ends`.

    `highest` is the loss on the rim of the confidence region.
    """
    xp, size = namespace(point), point.size
    values = xp.stack([limits.lower, 0 * point, limits.upper])
    is_within = (ends[0] <= values) & (values <= ends[1]) & xp.isfinite(values) & ~limits.is_fixed

    def others(job: tuple[Array, Array, Array]) -> Array:
        index, value, is_needed = job
        is_own, none = xp.arange(size) == index, xp.zeros(size, bool)
        moved = xp.where(is_own, value, point)
        is_off = when(is_needed, partial(switched_off, objective, moved, point), none)
        is_off &= ~is_own & ~limits.is_fixed
        held = replace(limits, is_fixed=limits.is_fixed | is_own | is_off)
        arguments = objective, held, moved, point, highest
        return is_off & seldom(is_off.any(), _switched_off_after_refit, arguments, none)

    jobs = xp.tile(xp.arange(size), 3), values.ravel(), is_within.ravel()
    return map_rows(others, jobs).any(0)


def _switched_off_after_refit(
    objective: Objective, limits: Limits, start: Array, estimate: Array, highest: Array
) -> Array:
    """Which parameters have no effect at the minimum from `start`, if its loss is below `highest`.

    Far outside the confidence region, an effect may merely have underflowed.
    """
    charted, z = Bounded.of(objective, limits, start)
    run, _ = run_method(LevenbergMarquardt(charted), z, _MAX_STEPS)
    point = charted.at(run.state.point)[1]
    return switched_off(objective, point, estimate) & (objective.loss(point) <= highest)


def local_minimum(objective: Objective, limits: Limits, start: Any) -> tuple[Any, Any]:
    """Return where a descent from the start ends, and whether that is a minimum."""
    charted, z = Bounded.of(objective, limits, start)
    run, _ = run_method(LevenbergMarquardt(charted, damping=1e-6), z, _MAX_STEPS)
    # Other parameters may run to a limit, and the profile is then the loss in that limit.
    return charted.at(run.state.point)[1], (run.cause == Cause.NONE) | (run.cause == Cause.RUNAWAY)


class _Profile(NamedTuple):
    """One parameter's profile on one side, as a function of the distance from the estimate."""

    problem: Optimum
    limits: Limits
    is_own: Array
    sign: Array
    lowest: Array
    stderr: Array
    room: Array
    critical: Array

    def distance(self, point: Array) -> Array:
        return self.sign * (self.is_own * (point - self.problem.point)).sum()

    def advance(self, search: _Bracketing) -> _Bracketing:
        """Newton's method on the signed root, within a bracket."""
        xp, near = namespace(search.trial), self.distance(search.inner)
        point, rise, slope, is_minimum = self._minimum(search, search.trial - near)
        root = xp.sqrt(2 * xp.maximum(rise, 0))
        is_inside = root < self.critical
        inner_distance = xp.where(is_inside, search.trial, near)
        outer = xp.where(search.trial < search.outer, search.outer, xp.inf)
        outer = xp.where(is_inside, outer, search.trial)
        is_doubtful = xp.where(is_inside, search.is_doubtful & (outer < xp.inf), ~is_minimum)
        newton = search.trial + (self.critical - root) * root / slope
        growth = xp.fmax(xp.minimum(self.critical / root, _MAX_GROWTH), _GROWTH)
        furthest = xp.minimum(growth * search.trial, self.room)
        # From far outside, Newton's steps crawl down an exponential.
        is_sound = (newton > inner_distance) & (newton < outer) & (root < _GROWTH * self.critical)
        trial = xp.where(
            is_sound, newton, xp.where(outer < xp.inf, (inner_distance + outer) / 2, furthest)
        )
        trial = xp.where(is_inside & is_doubtful & ~is_sound, outer, trial)

        tolerance = acceptance_tolerance(point)
        is_found = abs(root - self.critical) < tolerance**0.5 / 10
        is_level = (
            is_inside
            & (search.trial > 10 * self.stderr)
            & (search.trial >= 2 * near)
            & (outer == xp.inf)
        )
        margin = xp.minimum(root, self.critical - root)
        # The tangent shows a level profile a trial sooner, before the model's own digits run out.
        change = xp.fmin(abs(root - search.inner_root), abs(slope) * search.trial / root)
        is_level &= (change < 1e-4 * margin) & (near > 0)
        is_closed = outer - inner_distance < epsilon(point) ** 0.6 * inner_distance
        cases: list[tuple[Array, Array | float]] = [
            (rise < -(tolerance**0.5), xp.nan),  # The estimate is not the lowest minimum.
            (is_found, xp.where(is_minimum, xp.where(is_sound, newton, search.trial), xp.nan)),
            (is_inside & (search.trial == self.room), self.room),
            (is_level, self.room),
            (is_closed, xp.where(self._is_edge(search, point, outer), inner_distance, xp.nan)),
        ]
        has_ended = xp.stack([holds for holds, _ in cases]).any()
        moved = (point, root, (point - search.inner) / (search.trial - near))
        inner, inner_root, trend = select(is_inside, moved, search[:3])
        return _Bracketing(
            inner,
            inner_root,
            trend,
            outer=outer,
            is_doubtful=is_doubtful,
            trial=xp.minimum(trial, furthest),
            end=xp.select(
                [holds for holds, _ in cases], [value for _, value in cases], xp.nan
            ).astype(point.dtype),
            trials_left=(search.trials_left - 1) * ~has_ended,
        )

    def _is_edge(self, search: _Bracketing, point: Array, outer: Array) -> Array:
        """Whether the profile ends at the edge of the model's domain, and not in a jump."""
        beyond = search.inner + self.is_own * self.sign * 2 * (outer - self.distance(search.inner))
        return ~namespace(point).isfinite(self.problem.objective.loss(beyond))

    def _minimum(self, search: _Bracketing, step: Array) -> tuple[Array, Array, Array, Array]:
        """The point, the rise of the loss and its slope, and whether it is a minimum."""
        xp, objective, limits = namespace(step), self.problem.objective, self.limits
        guess = xp.clip(search.inner + step * search.trend, limits.lower, limits.upper)
        plain = xp.where(self.is_own, guess, search.inner)
        losses = xp.stack([objective.loss(guess), objective.loss(plain)])
        start = select(losses[0] == xp.fmin(*losses), guess, plain)
        profiles = self.problem.profiles
        minimise = partial(local_minimum, objective) if profiles is None else profiles.minimum
        point, is_minimum = minimise(limits, start)
        rise = objective.loss(point) - self.lowest
        slope = self.sign * xp.where(self.is_own, objective.gradient(point), 0).sum()
        return point, rise / self.problem.dispersion, slope / self.problem.dispersion, is_minimum
