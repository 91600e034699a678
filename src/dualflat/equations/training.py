"""The method of `fit_equations`: Gauss-Newton steps on fresh points, judged on unseen ones.

The constants were chosen on the tuning problems of `benchmarks/equations`.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dualflat.equations.batch import Linearisation, Sample
from dualflat.equations.equation import JACOBIAN_CHUNK, RESIDUAL_CHUNK, Equation, NotFinite
from dualflat.equations.points import DRAWN, DrawnPoints
from dualflat.gauss_newton import step as gauss_newton
from dualflat.numerics.linalg import epsilon, finite_part
from dualflat.solve.driver import Method, Step
from dualflat.solve.status import RUNNING, STOPPED, Cause, code

MAX_JACOBIAN_ENTRIES = 4 * 10**7
"""This bounds the memory of a step: 320 MB in float64, and as much again while it is gathered."""

# A step takes this many residuals for each direction that it determines, and some more. With fewer
# it fits the noise of its sample, and with more it costs more than it gains.
_OVERSAMPLING = 3
_MORE_RESIDUALS = 250
_CANDIDATES = 5  # For each point that is chosen. With fewer, a thin front is missed.
_MOMENTUM = 0.5  # Used only when memory holds fewer residuals than a step wants.
# The data's weight falls while they are fitted and their pull causes this share of the equations'
# loss, and rises otherwise. So it ends as low as the network's own errors allow, and no lower.
_STRAIN, _DATA_DECAY = 0.1, 0.7
_MAX_VIOLATION = 0.25  # As a chi-square. It could shift an estimate by half a standard error.
_RETREATS = 0.5 ** np.arange(5)  # Shares of a step to try, if a residual beyond it is not finite.

# A run ends when its second half has not halved the residual, but not before so many steps. An
# unsolved equation gets more, as a network may first spend long on a plateau.
_LEAST_STEPS, _LEAST_STEPS_IF_UNSOLVED = 100, 600
_SOLVED = 1e-5
"""The largest distance at which an equation counts as solved. Its distance is the root mean square
of its residual over that of its gradient's norm, so it is a length in the space of parameters."""
_SOLVED_SHARE = 1e-3
"""A network's errors do not shrink with its solution. So the distance must also be below this share
of the largest that any equation has when all parameters are 0."""


class Checkpoint(NamedTuple):
    point: np.ndarray
    mean_squares: np.ndarray
    """The mean squares on unseen points: of each equation's components, then of the
    data's misfit."""


class TrainingState(NamedTuple):
    last: Checkpoint
    best: Checkpoint
    candidates: list[Sample]
    """The points from which the next step chooses, with the residuals at `last`."""
    weights: np.ndarray
    """What each mean square counts in the loss."""
    sources: np.ndarray
    """The mean squares with all parameters at 0, which show how small the solution may be."""
    ranks: np.ndarray
    """A running mean of each equation's effective rank."""
    damping: float
    data_weight: float | None
    displacement: np.ndarray
    is_data_unsettled: bool = False
    """Whether the last verdict found that the measurements could still be fitted better."""

    @property
    def loss(self) -> float:
        return self.weights @ self.best.mean_squares


class Training(Method):
    equations: list[Equation]
    data: Equation | None
    tolerances: np.ndarray | None
    deadline: float
    """A time of `time.perf_counter`."""
    watch: Callable[[TrainingState], object]
    """A function that is called after each step. It ends the run by returning a true value."""
    rng: np.random.Generator
    record: list[np.ndarray]
    """The mean squares at the start and after each step."""

    @property
    def terms(self) -> list[Equation]:
        return self.equations + ([] if self.data is None else [self.data])

    def init(self, start: Any) -> TrainingState:
        ranks = np.ones(len(self.equations))
        first, candidates = self._surveyed(start, ranks)
        self.record.append(first.mean_squares)
        at_zero: list[Any] = [
            t.residuals(0 * start, s.rows) for t, s in zip(self.terms, candidates, strict=True)
        ]
        sources = np.concatenate([np.mean(finite_part(own) ** 2, 0) for own in at_zero])
        return TrainingState(
            last=first,
            best=first,
            candidates=candidates,
            weights=np.zeros_like(sources),
            sources=sources,
            ranks=ranks,
            damping=gauss_newton.FIRST_DAMPING,
            data_weight=None if self.data is None else 1.0,
            displacement=0 * start,
        )

    def step(self, state: TrainingState, is_running: Any) -> Step:
        try:
            state = self._stepped(state)
        except NotFinite as error:
            if len(self.record) == 1:
                raise
            return _step(state, Cause.OBSTACLE, str(error))
        self.record.append(state.last.mean_squares)
        if self.watch(state) or time.perf_counter() > self.deadline:
            return _step(state, Cause.MAX_STEPS)
        has_ended = self.meets_tolerance(state.best) or self._has_stalled(state)
        return _step(state, STOPPED if has_ended else RUNNING)

    def certify(self, last: Step) -> Step:
        """The verdict on many new points. The findings are these points, or a failure in words."""
        state, cause = last.state, int(last.cause)
        if cause == Cause.OBSTACLE:
            return last
        try:
            state, samples = self.assessed(state)
        except NotFinite as error:
            return _step(state, Cause.OBSTACLE, str(error))
        if self.data is not None:
            state = state._replace(is_data_unsettled=self._is_data_unsettled(state, samples))
        if self.meets_tolerance(state.best):
            cause = Cause.NONE
        elif cause == STOPPED and not self._has_stalled(state):
            cause = RUNNING
        elif cause == STOPPED:
            is_solved = self.tolerances is None and self.is_solved(state)
            cause = Cause.NONE if is_solved else Cause.PLATEAU
        return _step(state, cause, samples)

    def assessed(self, state: TrainingState) -> tuple[TrainingState, list[Sample]]:
        """The state with the better of its best and its last point, as many new points judge them.

        The best of many noisy estimates is biased low, so it must not be the one that is reported.
        """
        rows = [term.points.unseen(self._all(term, DRAWN)) for term in self.terms]
        points = [state.best.point] + [state.last.point] * (state.last is not state.best)
        trials = [
            (
                point,
                [Sample.of(term, point, own) for term, own in zip(self.terms, rows, strict=True)],
            )
            for point in points
        ]
        point, samples = min(trials, key=lambda trial: state.weights @ _mean_squares(trial[1]))
        return state._replace(best=Checkpoint(point, _mean_squares(samples))), samples

    def by_equation(self, values: np.ndarray) -> list[np.ndarray]:
        """Split a last axis of components among the equations, and leave out the data's."""
        return np.split(values, np.cumsum([e.components for e in self.equations]), axis=-1)[:-1]

    def root_mean_squares(self, mean_squares: np.ndarray) -> np.ndarray:
        return np.sqrt([own.mean(-1) for own in self.by_equation(mean_squares)])

    def meets_tolerance(self, iterate: Checkpoint) -> bool:
        sizes = self.root_mean_squares(iterate.mean_squares)
        return self.tolerances is not None and bool((sizes <= self.tolerances).all())

    def unsolved(self, state: TrainingState) -> np.ndarray:
        """For each equation, whether a component is too distant, or no parameter can move it."""
        mean_squares, weights = state.best.mean_squares, state.weights.copy()
        if self.data is not None:
            weights[-self.data.components :] /= state.data_weight
        rounding = epsilon(weights) ** 0.5
        from_zero = np.sqrt(weights * state.sources).max() or np.inf
        limit = min(max(_SOLVED, rounding), _SOLVED_SHARE * from_zero)
        is_large = np.where(weights > 0, weights * mean_squares > limit**2, mean_squares > 0)
        return np.array([own.any() for own in self.by_equation(is_large)])

    def is_solved(self, state: TrainingState) -> bool:
        return not (self.unsolved(state).any() or state.is_data_unsettled)

    def _is_data_unsettled(self, state: TrainingState, samples: list[Sample]) -> bool:
        """Whether an undamped step, or the equations' errors, could move the fit noticeably."""
        misfits = samples[-1].mean_squares
        if (misfits <= _SOLVED**2 * state.sources[-len(misfits) :]).all():
            return False  # The measurements are exact, and have been met.
        damping = max(1e-6 * (state.data_weight or 1), 100 * epsilon(state.weights))
        batch = self.batch(state, samples, state.best.point)
        is_held_back = batch.violation() > _MAX_VIOLATION or batch.is_saturated()
        return is_held_back or batch.remaining_misfit(damping) > 1

    def batch(
        self, state: TrainingState, samples: list[Sample], point: np.ndarray
    ) -> Linearisation:
        counts = [*self._counts(state.ranks, len(point)), len(samples[-1].weights)]
        chosen = [sample.thinned(n, self.rng) for sample, n in zip(samples, counts, strict=False)]
        return Linearisation(self.terms, chosen, point, state.data_weight)

    def _stepped(self, state: TrainingState) -> TrainingState:
        point = state.last.point
        batch = self.batch(state, state.candidates, point)
        is_cramped = _wanted(state.ranks).sum() * len(point) > MAX_JACOBIAN_ENTRIES
        momentum = _MOMENTUM * state.displacement if is_cramped else None
        displacement, damping, inverse = gauss_newton.step(
            batch.metric, point, batch.residuals, batch.residuals_after, state.damping, momentum
        )
        ranks, data_weight = state.ranks, state.data_weight
        if inverse is not None:
            ranks = (ranks + batch.effective_ranks(inverse, self.rng)[: len(ranks)]) / 2
        last, candidates = self._advanced(point, displacement, ranks)
        if inverse is not None and data_weight is not None:
            before, after = (own[-1].residuals ** 2 for own in (state.candidates, candidates))
            is_improving = before.sum() - after.sum() > after.mean()  # By a unit of chi-square.
            falls = not is_improving and batch.strain(inverse) > _STRAIN
            data_weight *= _DATA_DECAY if falls else 1 / _DATA_DECAY
            data_weight = float(np.clip(data_weight, epsilon(point) ** 0.5, 1))
        weights = np.concatenate(batch.weights)
        return state._replace(
            last=last,
            best=min(last, state.best, key=lambda iterate: weights @ iterate.mean_squares),
            candidates=candidates,
            weights=weights,
            ranks=ranks,
            damping=damping,
            data_weight=data_weight,
            displacement=displacement,
        )

    def _advanced(
        self, point: np.ndarray, displacement: np.ndarray, ranks: np.ndarray
    ) -> tuple[Checkpoint, list[Sample]]:
        for share in _RETREATS.tolist():
            try:
                return self._surveyed(point + share * displacement, ranks)
            except NotFinite:
                continue
        return self._surveyed(point, ranks)

    def _surveyed(self, point: np.ndarray, ranks: np.ndarray) -> tuple[Checkpoint, list[Sample]]:
        """The residuals on unseen points, and on the candidates for the next step."""
        candidates, unseen = [], []
        counts = [*self._counts(ranks, len(point)), 0]
        for term, chosen in zip(self.terms, counts, strict=False):
            count = self._all(term, -(-_CANDIDATES * chosen // RESIDUAL_CHUNK) * RESIDUAL_CHUNK)
            candidates.append(Sample.of(term, point, term.points.candidates(count)))
            serves_both = isinstance(term.points, DrawnPoints) or not term.points.has_unseen
            unseen.append(
                candidates[-1] if serves_both else Sample.of(term, point, term.points.unseen(count))
            )
        return Checkpoint(point, _mean_squares(unseen)), candidates

    def _all(self, term: Equation, count: int) -> int:
        """`count`, except that measurements are always taken whole."""
        return len(term.points.example) if term is self.data else count

    def _counts(self, ranks: np.ndarray, size: int) -> list[int]:
        """How many points of each equation a step takes, in whole chunks if memory allows."""
        wanted, components = _wanted(ranks), np.array([e.components for e in self.equations])
        counts = JACOBIAN_CHUNK * np.maximum(np.round(wanted / components / JACOBIAN_CHUNK), 1)
        counts *= min(1, MAX_JACOBIAN_ENTRIES / (size * (counts @ components)))
        return np.ceil(counts).astype(int).tolist()

    def _has_stalled(self, state: TrainingState) -> bool:
        least = _LEAST_STEPS if self.is_solved(state) else _LEAST_STEPS_IF_UNSOLVED
        if len(self.record) <= least:
            return False
        weights = np.concatenate(self.by_equation(state.weights))
        losses = np.array(self.record)[:, : len(weights)] @ weights
        earlier, later = np.array_split(losses, 2)
        return bool(4 * later.min() >= earlier.min())


def _step(state: TrainingState, cause: int, findings: object = None) -> Step:
    return Step(state, code(cause, state.displacement), findings)


def _wanted(ranks: np.ndarray) -> np.ndarray:
    """How many residuals of each equation a step wants."""
    return ranks * (_OVERSAMPLING + _MORE_RESIDUALS / ranks.sum())


def _mean_squares(samples: list[Sample]) -> np.ndarray:
    return np.concatenate([sample.mean_squares for sample in samples])
