"""The first-order bias of a maximum-likelihood estimate, and Firth's (1993) bias reduction.

The bias is −½ G⁻¹ tr(G⁻¹ Γ), for the Fisher metric G and the mixture connection Γ (Cox and Snell,
1968). Firth's estimate is the root of the score plus ½ tr(G⁻¹ Γ), and has no bias of that order.

A `frame` is a square root of the metric's inverse: G⁻¹ = frame frameᵀ.
"""

from typing import Any, NamedTuple, cast

import jax
from jax import Array

from dualflat.distributions import ExponentialFamily, Independent
from dualflat.fitting.observations import Likelihood, ObservedLikelihood
from dualflat.fitting.scoring import DivergenceScore, Scored
from dualflat.fitting.terms import RowSum
from dualflat.losses import ScoringRule
from dualflat.metrics import DenseMetric, Metric, RootMetric
from dualflat.numerics.control import PlainModule, first_that_holds, map_rows, select, when
from dualflat.numerics.linalg import (
    finite_part,
    generic,
    inverse_cholesky,
    matmul,
    namespace,
    or_one,
)
from dualflat.numerics.tolerances import (
    acceptance_tolerance,
    difference_step,
    rank_tolerance,
    rounding_tolerance,
)
from dualflat.solve.driver import Method, Step
from dualflat.solve.objective import Expansion, Objective, Sum
from dualflat.solve.status import RUNNING, STOPPED, Cause

_SHORT_STEP_LENGTH = 1 / 16
"""A step that has been halved to this length is accepted unless it doubles the natural gradient,
which need not shrink along a scoring step. A smaller value wastes halvings, and a larger one risks
cycles."""
_MAX_HALVINGS = 40
"""How often a step may be halved before the failure is put down to rounding."""
_LEAST_INFORMATION_KEPT = 0.01
"""The share of the information that one step must keep, along every direction. A logit may then
move out by about 5. A smaller share allows leaps into saturation, and a larger one slows the steps.
"""


def with_mixture_connection(objective: Any) -> Objective:
    """Return the objective with the mixture connection as its `connection`.

    Least squares and exponential families have it already. Other families get it from KL.
    """
    rows = objective.terms[0]
    if not isinstance(rows, RowSum):
        return objective
    model = rows.observation.model
    p = model.output_shapes
    if isinstance(p.entries if isinstance(p, Independent) else p, ExponentialFamily):
        return objective
    scored = Scored.of(model, ScoringRule(lambda p, y: -p.log_prob(y)), rows.table.example[1])
    if not (isinstance(scored, DivergenceScore) and isinstance(rows.observation, Likelihood)):
        raise TypeError(
            "The bias needs a response from an exponential family or a univariate one of "
            f"dualflat's, uncensored. This one is a {type(p).__name__}."
        )
    return Sum((rows.with_observation(scored),), objective.dtype)


def _with_expected_information(objective: Any) -> Objective:
    """Return the objective with the Fisher metric, if it has one but was fitted by its Hessian."""
    rows = objective.terms[0]
    if not (isinstance(rows, RowSum) and isinstance(rows.observation, ObservedLikelihood)):
        return objective
    expected = Likelihood.of(rows.observation.model, needs_expected=True)
    return Sum((rows.with_observation(expected),), objective.dtype)


def connection_trace(objective: Objective, point: Array, frame: Array) -> Array:
    """Return tr(G⁻¹ Γ) as a covector."""
    return map_rows(lambda axis: objective.connection(point, axis), frame.T).sum(0)


def bias(objective: Objective, point: Array, dispersion: Array) -> Array:
    """Return the bias of the flat estimate `point`. In least squares, `dispersion` is σ²."""
    objective = _with_expected_information(objective)
    inverse = objective.expand(point, robust=True).metric.invert()
    if inverse.frame is None:
        raise ValueError("The bias needs at least as many observations as parameters.")
    trace = connection_trace(with_mixture_connection(objective), point, inverse.frame)
    return -dispersion * matmul(inverse.frame, matmul(trace, inverse.frame)) / 2


class FirthState(NamedTuple):
    """The state of Firth's bias reduction between two steps."""

    trial: Array
    """The point at which the next step evaluates the adjusted score. `point` is the last accepted
    one."""
    point: Array
    loss: Array
    natural: Array
    """The natural gradient of the adjusted score, at the point."""
    decrement: Array
    """The length of `natural` in the metric."""
    frame: Array
    inverse_jacobian: Array
    """Broyden's estimate of the map from `natural` to Newton's step."""
    length: Array
    """The fraction of the full step that leads from the point to the trial."""
    direction: Array


class Firth(Method):
    """The solver for Firth's estimate: Fisher scoring on the adjusted score, with Broyden's update.

    The adjusted score is in general no gradient, so there is no loss to search along. A step is
    halved until it shortens the natural gradient and keeps much of the information. The first test
    alone would accept a leap to where the model has saturated.
    """

    objective: Objective
    mixture: Objective
    """The same objective, with the mixture connection."""

    def init(self, start: Array) -> FirthState:
        xp, zeros = namespace(start), 0 * start
        infinity = xp.array(xp.inf, start.dtype)
        identity = xp.eye(start.size, dtype=start.dtype)
        one = xp.ones((), start.dtype)
        return FirthState(
            start, start, infinity, zeros, infinity, 0 * identity, identity, one, zeros
        )

    def step(self, state: FirthState, is_running: Array) -> Step:
        """Evaluate the adjusted score at the trial, and step on from there or halve the step."""
        xp, trial = namespace(state.trial), state.trial
        loss, gradient, metric, *_ = self.objective.expand(trial, robust=True)
        frame: Any = metric.invert().frame
        whitened = matmul(connection_trace(self.mixture, trial, frame) / 2 - gradient, frame)
        natural = matmul(frame, whitened)
        decrement = xp.sqrt(xp.sum(whitened**2))

        identity = xp.eye(trial.size, dtype=trial.dtype)
        inverse_jacobian = _broyden_update(state, natural, metric)
        step = matmul(inverse_jacobian, natural)
        accepted = FirthState(
            trial + step,
            trial,
            loss,
            natural,
            decrement,
            frame,
            inverse_jacobian,
            1 + 0 * loss,
            step,
        )
        length = state.length / 2
        refused = state._replace(trial=state.point + length * state.natural, length=length)
        is_finite = xp.isfinite(loss + decrement + metric.norms().sum())
        is_short = (state.length <= _SHORT_STEP_LENGTH) & (decrement < 2 * state.decrement)
        is_near = _information_kept(metric, state.frame) > _LEAST_INFORMATION_KEPT
        is_accepted = is_finite & is_near & ((decrement < state.decrement) | is_short)
        is_at_rounding = ~is_accepted & (state.decrement < acceptance_tolerance(trial))
        cases = [
            (~is_finite & (state.loss == xp.inf), Cause.BAD_START),
            ((is_accepted & (decrement < rounding_tolerance(trial))) | is_at_rounding, STOPPED),
            (~is_accepted & (length < 0.5**_MAX_HALVINGS), Cause.ROUNDING),
        ]
        new = select(is_accepted, accepted, refused._replace(inverse_jacobian=identity))
        return Step(new, first_that_holds(cases, RUNNING))

    def certify(self, last: Step) -> Step:
        """Accept the root, unless the metric has lost rank because the model has saturated.

        The steps see only the directions that the metric does. It may miss others because they are
        not identified, but not because the parameters along them are too large.
        """
        point = last.state.point
        xp, metric = namespace(point), self.objective.expand(point, robust=True).metric
        inverse = metric.invert()
        inverse = jax.tree.map(xp.asarray, inverse._replace(rank=xp.int32(inverse.rank)))

        def is_saturated() -> Array:
            ridge = xp.full(1, rank_tolerance(point) ** 2, point.dtype)
            unseen = metric.weak_parts(point[None], ridge)[0]
            without = self.objective.expand(point - unseen, robust=True).metric
            return without.invert().rank > inverse.rank

        has_stopped = last.cause == STOPPED
        is_doubtful = has_stopped & inverse.unidentified.any()
        cases = [
            (when(is_doubtful, is_saturated, is_doubtful), Cause.PLATEAU),
            (has_stopped, Cause.NONE),
        ]
        return Step(last.state, first_that_holds(cases, last.cause), inverse)


def _broyden_update(state: FirthState, natural: Array, metric: Metric) -> Array:
    """Return Broyden's update of the inverse Jacobian, or the identity if it is not positive."""
    xp, move = namespace(natural), state.trial - state.point
    image, dual = matmul(state.inverse_jacobian, state.natural - natural), metric.mv(move)
    overlap = matmul(dual, image)
    update = xp.outer(move - image, matmul(dual, state.inverse_jacobian)) / or_one(overlap)
    identity = xp.eye(move.size, dtype=move.dtype)
    return xp.where(overlap > 0, state.inverse_jacobian + update, identity)


def _information_kept(metric: Metric, frame: Array) -> Array:
    """Return a metric's least eigenvalue, in a frame that is orthonormal in the previous metric."""
    xp, root = namespace(frame), matmul(cast(RootMetric, metric).root, frame)
    return xp.linalg.eigvalsh(finite_part(matmul(root.T, root)) + xp.diag(~frame.any(0)))[0]


def adjusted_gradient(objective: Objective, point: Array) -> Array:
    """Return the negative of Firth's adjusted score, in a form that can be differentiated."""
    _, gradient, metric, *_ = objective.expand(point, robust=False)
    frame = inverse_cholesky(metric.dense())
    return gradient - connection_trace(with_mixture_connection(objective), point, frame) / 2


class JeffreysPenalised(PlainModule, Objective):
    """The loss minus ½ log det G, that is, the likelihood penalised by Jeffreys's prior.

    With a canonical link, its minimum is Firth's estimate, so it serves for profile intervals.
    """

    objective: Objective
    mixture: Objective
    frame: Array
    """A root of G⁻¹ at the estimate. The determinant is taken among its columns."""

    @property
    def dtype(self) -> Any:
        return self.objective.dtype

    def loss(self, point: Array) -> Array:
        expansion = self.objective.expand(point, robust=True)
        return expansion.loss - self._roots(expansion)[0]

    def gradient(self, point: Array) -> Array:
        return self.expand(point, robust=True).gradient

    def expand(self, point: Array, *, robust: bool) -> Expansion:
        plain = self.objective.expand(point, robust=True)
        log_root, frame = self._roots(plain)
        return plain._replace(
            loss=plain.loss - log_root,
            gradient=plain.gradient - connection_trace(self.mixture, point, frame) / 2,
            metric=plain.metric if robust else DenseMetric(plain.metric.dense()),
            magnitude=plain.magnitude + abs(log_root),
        )

    def hessian(self, point: Array, frame: Array) -> Array:
        """Return frameᵀ H frame, by central differences of the gradient."""
        step, metric = difference_step(point), self.objective.expand(point, robust=True).metric

        def product(axis: Array) -> Array:
            length = step / or_one(matmul(axis, metric.mv(axis))) ** 0.5
            ahead, behind = (self.gradient(point + sign * length * axis) for sign in (1, -1))
            return (ahead - behind) / (2 * length)

        matrix = matmul(map_rows(product, frame.T), frame)
        return (matrix + matrix.T) / 2

    def is_stationary_at(self, point: Array) -> Array:
        """Return whether `loss` has the slope 0. Only a canonical link makes `gradient` exact."""
        step = difference_step(point) * matmul(self.frame, generic(point.shape, point.dtype))
        change = abs(self.loss(point + step) - self.loss(point - step)) / difference_step(point)
        return change < acceptance_tolerance(point) ** 0.5

    def _roots(self, expansion: Expansion) -> tuple[Array, Array]:
        """Return ½ log det G and a root of G⁻¹, among the columns of `frame`."""
        xp = namespace(expansion.loss)
        root = matmul(cast(RootMetric, expansion.metric).root, self.frame)
        unseen = xp.diag(~self.frame.any(0)).astype(root.dtype)
        triangle = xp.linalg.qr(xp.vstack([root, unseen]), mode="r")
        diagonal = abs(triangle.diagonal())
        inverse = xp.linalg.inv(finite_part(triangle) + xp.diag(~(diagonal > 0)))
        return xp.log(diagonal).sum(), matmul(self.frame, inverse)
