"""The training loop of `fit_equations`: Gauss-Newton steps, each on fresh collocation points.

For a physics-informed network this is also known as the energy natural gradient (Müller and
Zeinhofer, 2023). One iteration:

1. chooses its points among a larger set of candidates, favouring those with large residuals;
2. linearises the weighted residuals there, and takes a Levenberg-Marquardt step;
3. evaluates the new parameters on new candidates, which give an unbiased validation loss.

A *term* of the loss is an equation or, in an inverse problem, the *misfit* of the measurements. The
constants were chosen on the tuning problems of `benchmarks/equations`.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from dualflat.equations.equation import JACOBIAN_CHUNK, RESIDUAL_CHUNK, Equation, NotFinite
from dualflat.equations.linearisation import Linearisation
from dualflat.equations.points import DRAW_COUNT, DrawnPoints, Sample
from dualflat.gauss_newton.metric import Solve
from dualflat.gauss_newton.step import FIRST_DAMPING, levenberg_marquardt_step
from dualflat.numerics.linalg import epsilon, finite_part
from dualflat.solve.driver import Method, Step
from dualflat.solve.status import RUNNING, STOPPED, Cause, code

MAX_JACOBIAN_ENTRIES = 4 * 10**7
"""This bounds the memory of a step: 320 MB in float64, and as much again while it is gathered."""

# A step takes 3 times as many residuals as its Jacobian's effective rank, plus 250. With fewer it
# overfits its points, and with more it costs more than it gains.
_OVERSAMPLING, _EXTRA_RESIDUALS = 3, 250
_CANDIDATES_PER_POINT = 5  # With fewer, a thin front is missed. Each costs one residual.
_MOMENTUM = 0.5  # Used only when memory holds fewer residuals than a step needs.
_MAX_HALVINGS = 5  # Of a step that leads to a residual that is not finite at a new point.

# Once the misfit has stopped falling, its weight shrinks by this factor at each step, for as long
# as it causes more than this share of the equations' loss. Otherwise the weight grows. So the
# equations become constraints, but only as strict as the network is able to meet.
_DATA_WEIGHT_FACTOR, _MAX_SHARE_DUE_TO_DATA = 0.7, 0.1
_MAX_EQUATIONS_CHI_SQUARE = 0.25  # This can shift an estimate by half a standard error.

# A run ends when its second half has not halved the residual, but not before so many steps. It
# gets more while an equation is unsolved, as a network may first spend long on a plateau.
_MIN_STEPS, _MIN_STEPS_IF_UNSOLVED = 100, 600
# An equation is solved if its backward error is below this. That error is the root mean square of
# the residual over that of its gradient's norm: the change of parameters that could account for it.
_MAX_BACKWARD_ERROR = 1e-5
# If the solution is tiny, even the zero function passes that test. So the backward error must also
# be below this share of the largest that any term has when all parameters are 0.
_MAX_SHARE_OF_ERROR_AT_ZERO = 1e-3


class Checkpoint(NamedTuple):
    """Parameters, with their residuals on validation points."""

    theta: np.ndarray
    mean_squares: np.ndarray
    """The mean square of each component of each term, in one vector."""


class TrainingState(NamedTuple):
    """The state of `fit_equations` between two steps."""

    last: Checkpoint
    best: Checkpoint
    candidates: list[Sample]
    """The points of each term that the next step chooses from, with their residuals at `last`."""
    weights: np.ndarray
    """The weight of each mean square in the loss."""
    mean_squares_at_zero: np.ndarray
    """The mean squares with all parameters at 0, which indicate the size of the solution."""
    ranks: np.ndarray
    """A moving average of each equation's effective rank: the directions that it determines."""
    damping: float
    data_weight: float | None
    """The weight of the measurements beside that of one equation, or `None` if there are none."""
    displacement: np.ndarray
    """The last step."""
    is_data_unsettled: bool = False
    """Whether the last test of convergence found that the fit of the measurements could change."""

    @property
    def loss(self) -> float:
        return self.weights @ self.best.mean_squares


class Training(Method):
    """The iteration and its stopping rules. The driver calls `init`, `step` and then `certify`."""

    equations: list[Equation]
    data: Equation | None
    """The misfit of the measurements, in an inverse problem."""
    tolerances: np.ndarray | None
    """The root mean square residual at which each equation may stop, if the user gave any."""
    deadline: float
    """The value of `time.perf_counter` after which no step is begun."""
    callback: Callable[[TrainingState], bool]
    """A function that is called after each step, and ends the run by returning `True`."""
    rng: np.random.Generator
    history: list[np.ndarray]
    """The mean squares on validation points, at the start and after each step."""

    @property
    def terms(self) -> list[Equation]:
        """The equations, followed by the misfit if there is one."""
        return self.equations + ([] if self.data is None else [self.data])

    def init(self, start: Any) -> TrainingState:
        ranks = np.ones(len(self.equations))
        first, candidates = self._evaluate(start, ranks)
        self.history.append(first.mean_squares)
        at_zero: list[Any] = [
            term.residuals(0 * start, sample.rows)
            for term, sample in zip(self.terms, candidates, strict=True)
        ]
        return TrainingState(
            last=first,
            best=first,
            candidates=candidates,
            weights=np.zeros_like(first.mean_squares),
            mean_squares_at_zero=np.concatenate([np.mean(finite_part(r) ** 2, 0) for r in at_zero]),
            ranks=ranks,
            damping=FIRST_DAMPING,
            data_weight=None if self.data is None else 1.0,
            displacement=0 * start,
        )

    def step(self, state: TrainingState, is_running: Any) -> Step:
        try:
            state = self._iterate(state)
        except NotFinite as error:
            if len(self.history) == 1:  # There is no progress to save yet.
                raise
            return _outcome(state, Cause.OBSTACLE, str(error))
        self.history.append(state.last.mean_squares)
        if self.callback(state) or time.perf_counter() > self.deadline:
            return _outcome(state, Cause.MAX_STEPS)
        has_ended = self._meets_tolerance(state) or self._has_stalled(state)
        return _outcome(state, STOPPED if has_ended else RUNNING)

    def certify(self, last: Step) -> Step:
        """Test again on many new points whether the run has ended, and decide how.

        The step's `findings` are each term's `Sample` of those points, or else an error message.
        """
        state, cause = last.state, int(last.cause)
        if cause == Cause.OBSTACLE:
            return last
        try:
            state, samples = self._validate(state)
        except NotFinite as error:
            return _outcome(state, Cause.OBSTACLE, str(error))
        if self.data is not None:
            state = state._replace(is_data_unsettled=self._is_data_unsettled(state, samples))
        if self._meets_tolerance(state):
            cause = Cause.NONE
        elif cause == STOPPED and not self._has_stalled(state):
            cause = RUNNING
        elif cause == STOPPED:
            has_converged = self.tolerances is None and self.is_solved(state)
            cause = Cause.NONE if has_converged else Cause.PLATEAU
        return _outcome(state, cause, samples)

    # One iteration.

    def _iterate(self, state: TrainingState) -> TrainingState:
        """Take one Levenberg-Marquardt step, and evaluate its result on new points."""
        theta, ranks = state.last.theta, state.ranks
        linear = self.linearise(state, state.candidates, theta)
        is_memory_bound = _residuals_needed(ranks).sum() * len(theta) > MAX_JACOBIAN_ENTRIES
        momentum = _MOMENTUM * state.displacement if is_memory_bound else None
        displacement, damping, inverse = levenberg_marquardt_step(
            linear.metric, theta, linear.residuals, linear.residuals_after, state.damping, momentum
        )
        if inverse is not None:
            ranks = (ranks + linear.effective_ranks(inverse, self.rng)[: len(ranks)]) / 2
        last, candidates = self._move(theta, displacement, ranks)
        weights = np.concatenate(linear.weights)
        return state._replace(
            last=last,
            best=min(last, state.best, key=lambda checkpoint: weights @ checkpoint.mean_squares),
            candidates=candidates,
            weights=weights,
            ranks=ranks,
            damping=damping,
            data_weight=_next_data_weight(state, candidates[-1], linear, inverse),
            displacement=displacement,
        )

    def linearise(
        self, state: TrainingState, candidates: list[Sample], theta: np.ndarray
    ) -> Linearisation:
        """Choose a step's points among the candidates, and linearise the residuals at them."""
        counts = self._point_counts(state.ranks, len(theta))
        chosen = [s.resampled(n, self.rng) for s, n in zip(candidates, counts, strict=False)]
        measurements = candidates[len(counts) :]  # All of them are used in every step.
        return Linearisation(self.terms, chosen + measurements, theta, state.data_weight)

    def _point_counts(self, ranks: np.ndarray, parameters: int) -> list[int]:
        """Return how many points of each equation a step takes: whole chunks, if memory allows."""
        components = np.array([equation.components for equation in self.equations])
        chunks = np.round(_residuals_needed(ranks) / components / JACOBIAN_CHUNK)
        counts = JACOBIAN_CHUNK * np.maximum(chunks, 1)
        counts *= min(1, MAX_JACOBIAN_ENTRIES / (parameters * (counts @ components)))
        return np.ceil(counts).astype(int).tolist()

    def _move(
        self, theta: np.ndarray, displacement: np.ndarray, ranks: np.ndarray
    ) -> tuple[Checkpoint, list[Sample]]:
        """Evaluate `theta + displacement`, halving the step while a residual is not finite."""
        for halvings in range(_MAX_HALVINGS):
            with suppress(NotFinite):
                return self._evaluate(theta + 0.5**halvings * displacement, ranks)
        return self._evaluate(theta, ranks)

    def _evaluate(self, theta: np.ndarray, ranks: np.ndarray) -> tuple[Checkpoint, list[Sample]]:
        """Evaluate `theta` on validation points, and on new candidates for the next step."""
        counts = [
            -(-_CANDIDATES_PER_POINT * count // RESIDUAL_CHUNK) * RESIDUAL_CHUNK
            for count in self._point_counts(ranks, len(theta))
        ]
        candidates, validation = [], []
        for term, count in self._with_counts(counts):
            candidates.append(term.sample(theta, term.points.for_training(count)))
            # Drawn candidates have not been trained on yet, so they validate at no extra cost.
            if isinstance(term.points, DrawnPoints) or not term.points.has_validation:
                validation.append(candidates[-1])
            else:
                validation.append(term.sample(theta, term.points.for_validation(count)))
        return Checkpoint(theta, _mean_squares(validation)), candidates

    def _with_counts(self, counts: list[int]) -> list[tuple[Equation, int]]:
        """Pair each equation with its count of points, and the misfit with all of its rows."""
        misfit = [] if self.data is None else [(self.data, len(self.data.points.example))]
        return [*zip(self.equations, counts, strict=True), *misfit]

    # The stopping rules.

    def root_mean_squares(self, mean_squares: np.ndarray) -> np.ndarray:
        """Return each equation's root mean square residual, pooled over its components."""
        return np.sqrt([part.mean(-1) for part in self._by_equation(mean_squares)])

    def is_solved(self, state: TrainingState) -> bool:
        """Whether every equation holds, and the fit of any measurements has settled."""
        return not (self.unsolved(state).any() or state.is_data_unsettled)

    def unsolved(self, state: TrainingState) -> np.ndarray:
        """Return for each equation whether some component has too large a backward error."""
        # A weight is 1 / (the mean squared norm of the gradient), or 0 if that gradient is 0. So a
        # weighted mean square is a squared backward error, once the data's weight is taken out.
        mean_squares, weights = state.best.mean_squares, state.weights.copy()
        if self.data is not None:
            weights[-self.data.components :] /= state.data_weight
        error_at_zero = np.sqrt(weights * state.mean_squares_at_zero).max() or np.inf
        limit = max(_MAX_BACKWARD_ERROR, epsilon(weights) ** 0.5)
        limit = min(limit, _MAX_SHARE_OF_ERROR_AT_ZERO * error_at_zero)
        is_large = np.where(weights > 0, weights * mean_squares > limit**2, mean_squares > 0)
        return np.array([part.any() for part in self._by_equation(is_large)])

    def _meets_tolerance(self, state: TrainingState) -> bool:
        residuals = self.root_mean_squares(state.best.mean_squares)
        return self.tolerances is not None and bool((residuals <= self.tolerances).all())

    def _has_stalled(self, state: TrainingState) -> bool:
        """Whether the second half of the run has failed to halve the equations' residuals."""
        if len(self.history) <= (_MIN_STEPS if self.is_solved(state) else _MIN_STEPS_IF_UNSOLVED):
            return False
        weights = np.concatenate(self._by_equation(state.weights))
        losses = np.array(self.history)[:, : len(weights)] @ weights
        earlier, later = np.array_split(losses, 2)
        return bool(4 * later.min() >= earlier.min())

    def _validate(self, state: TrainingState) -> tuple[TrainingState, list[Sample]]:
        """Compare the best and the last parameters on many new points, and keep the better.

        The best validation loss is the least of many noisy estimates, so it is biased low and must
        not be the one that is reported.
        """
        pairs = self._with_counts([DRAW_COUNT] * len(self.equations))
        points = [(term, term.points.for_validation(count)) for term, count in pairs]
        thetas = [state.best.theta] + ([] if state.last is state.best else [state.last.theta])
        trials = [(theta, [term.sample(theta, rows) for term, rows in points]) for theta in thetas]
        theta, samples = min(trials, key=lambda trial: state.weights @ _mean_squares(trial[1]))
        return state._replace(best=Checkpoint(theta, _mean_squares(samples))), samples

    def _is_data_unsettled(self, state: TrainingState, samples: list[Sample]) -> bool:
        """Whether a further step or the equations' errors could move the fit noticeably."""
        misfits = samples[-1].mean_squares
        if (misfits <= _MAX_BACKWARD_ERROR**2 * state.mean_squares_at_zero[-len(misfits) :]).all():
            return False  # The measurements have no noise, and have been met.
        slight_damping = max(1e-6 * (state.data_weight or 1), 100 * epsilon(state.weights))
        linear = self.linearise(state, samples, state.best.theta)
        return (
            linear.equations_chi_square() > _MAX_EQUATIONS_CHI_SQUARE
            or linear.is_saturated()  # A short step would then prove nothing.
            or linear.step_chi_square(slight_damping) > 1
        )

    def _by_equation(self, values: np.ndarray) -> list[np.ndarray]:
        """Split a last axis of components among the equations, and leave out the misfit's."""
        return np.split(values, np.cumsum([e.components for e in self.equations]), axis=-1)[:-1]


def _next_data_weight(
    state: TrainingState, misfits: Sample, linear: Linearisation, inverse: Solve | None
) -> float | None:
    """Adapt the weight of the measurements to a step from `state` that has left these misfits."""
    if state.data_weight is None or inverse is None:
        return state.data_weight
    before, after = state.candidates[-1].residuals ** 2, misfits.residuals**2
    is_improving = before.sum() - after.sum() > after.mean()  # By a unit of chi-square.
    shrinks = not is_improving and linear.share_due_to_data(inverse) > _MAX_SHARE_DUE_TO_DATA
    weight = state.data_weight * (_DATA_WEIGHT_FACTOR if shrinks else 1 / _DATA_WEIGHT_FACTOR)
    return float(np.clip(weight, epsilon(after) ** 0.5, 1))


def _residuals_needed(ranks: np.ndarray) -> np.ndarray:
    """Return how many residuals of each equation a step should have, given unlimited memory."""
    return ranks * (_OVERSAMPLING + _EXTRA_RESIDUALS / ranks.sum())


def _mean_squares(samples: list[Sample]) -> np.ndarray:
    return np.concatenate([sample.mean_squares for sample in samples])


def _outcome(state: TrainingState, cause: int, findings: object = None) -> Step:
    return Step(state, code(cause, state.displacement), findings)
