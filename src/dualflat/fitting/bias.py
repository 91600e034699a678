"""The first-order bias of an estimate, and Firth's (1993) estimate, which has none.

The bias is −½ G⁻¹ tr(G⁻¹ Γ), for the Fisher metric G and the mixture connection Γ.
"""

from typing import Any, NamedTuple, cast

import jax
from jax import Array

from dualflat.distributions import ExponentialFamily, Independent
from dualflat.fitting.observations import Likelihood, ObservedLikelihood
from dualflat.fitting.scoring import DivergenceScore, Scored
from dualflat.fitting.terms import RowSum
from dualflat.losses import ScoringRule
from dualflat.metrics import DenseMetric, Inverse, RootMetric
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

_LEAST_SHARE = 1 / 16
_MAX_HALVINGS = 40
_LEAST_INFORMATION_KEPT = 0.01
"""Along any direction, over one step. A logit may then move out by about 5."""


def with_mixture_connection(objective: Any) -> Objective:
    """Steps in other than exponential families follow another, so theirs is taken from KL."""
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
    """The same objective with the Fisher metric, if it has one and was fitted by the Hessian."""
    rows = objective.terms[0]
    if not (isinstance(rows, RowSum) and isinstance(rows.observation, ObservedLikelihood)):
        return objective
    expected = Likelihood.of(rows.observation.model, needs_expected=True)
    return Sum((rows.with_observation(expected),), objective.dtype)


def traced_connection(objective: Objective, point: Array, frame: Array) -> Array:
    """tr(G⁻¹ Γ), for G⁻¹ = frame frameᵀ."""
    return map_rows(lambda axis: objective.connection(point, axis), frame.T).sum(0)


def bias(objective: Objective, point: Array, dispersion: Array) -> Array:
    objective = _with_expected_information(objective)
    inverse = objective.expand(point, robust=True).metric.invert()
    if inverse.frame is None:
        raise ValueError("The bias needs at least as many observations as parameters.")
    trace = traced_connection(with_mixture_connection(objective), point, inverse.frame)
    return -dispersion * matmul(inverse.frame, matmul(trace, inverse.frame)) / 2


class FirthState(NamedTuple):
    trial: Array
    point: Array
    loss: Array
    natural: Array
    """The natural gradient of the adjusted score, at the point."""
    decrement: Array
    frame: Array
    """A root of the metric's inverse, at the point."""
    secants: Array
    """Broyden's estimate of the map from that to Newton's step."""
    share: Array
    """The share of the step that leads to the trial."""
    direction: Array


class Firth(Method):
    """The adjusted score is no gradient, so its root is found by Fisher's scoring and Broyden's
    update. A step is halved until it shortens the natural gradient, and leaves the metric
    much as it was. The first test alone would accept a leap to where the model has saturated."""

    objective: Objective
    mixture: Objective

    def init(self, start: Array) -> FirthState:
        xp, zeros = namespace(start), 0 * start
        infinity = xp.array(xp.inf, start.dtype)
        identity = xp.eye(start.size, dtype=start.dtype)
        one = xp.ones((), start.dtype)
        return FirthState(
            start, start, infinity, zeros, infinity, 0 * identity, identity, one, zeros
        )

    def step(self, state: FirthState, is_running: Array) -> Step:
        xp, trial = namespace(state.trial), state.trial
        expansion = self.objective.expand(trial, robust=True)
        loss, gradient, metric = (
            expansion.loss,
            expansion.gradient,
            cast(RootMetric, expansion.metric),
        )
        inverse: Inverse = metric.invert()
        frame: Any = inverse.frame
        whitened = matmul(traced_connection(self.mixture, trial, frame) / 2 - gradient, frame)
        natural = matmul(frame, whitened)
        decrement = xp.sqrt(xp.sum(whitened**2))

        identity = xp.eye(trial.size, dtype=trial.dtype)
        move = trial - state.point
        image = matmul(state.secants, state.natural - natural)
        dual = metric.mv(move)
        overlap = matmul(dual, image)
        update = xp.outer(move - image, matmul(dual, state.secants)) / or_one(overlap)
        secants = xp.where(overlap > 0, state.secants + update, identity)
        step = matmul(secants, natural)
        accepted = FirthState(
            trial + step, trial, loss, natural, decrement, frame, secants, 1 + 0 * loss, step
        )
        share = state.share / 2
        refused = state._replace(trial=state.point + share * state.natural, share=share)
        is_finite = xp.isfinite(loss + decrement + metric.norms().sum())
        # The length need not fall along the scoring step, so a short one is taken in any case.
        is_short = (state.share <= _LEAST_SHARE) & (decrement < 2 * state.decrement)
        kept = matmul(metric.root, state.frame)
        kept = finite_part(matmul(kept.T, kept)) + xp.diag(~state.frame.any(0))
        is_near = xp.linalg.eigvalsh(kept)[0] > _LEAST_INFORMATION_KEPT
        is_accepted = is_finite & is_near & ((decrement < state.decrement) | is_short)
        is_lost = ~is_accepted & (state.decrement < acceptance_tolerance(trial))
        cases = [
            (~is_finite & (state.loss == xp.inf), Cause.BAD_START),
            ((is_accepted & (decrement < rounding_tolerance(trial))) | is_lost, STOPPED),
            (~is_accepted & (share < 0.5**_MAX_HALVINGS), Cause.ROUNDING),
        ]
        new = select(is_accepted, accepted, refused._replace(secants=identity))
        return Step(new, first_that_holds(cases, RUNNING))

    def certify(self, last: Step) -> Step:
        """The steps see only the directions that the metric does. It may miss others because they
        are not identified, but not because the parameters along them have saturated the model."""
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


def adjusted_gradient(objective: Objective, point: Array) -> Array:
    """The negative of Firth's adjusted score, in a form that can be differentiated."""
    _, gradient, metric, *_ = objective.expand(point, robust=False)
    frame = inverse_cholesky(metric.dense())
    return gradient - traced_connection(with_mixture_connection(objective), point, frame) / 2


class JeffreysPenalised(PlainModule, Objective):
    """The loss less ½ log det G, whose minimum is Firth's estimate if the link is canonical."""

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
        own = self.objective.expand(point, robust=True)
        log_root, frame = self._roots(own)
        return own._replace(
            loss=own.loss - log_root,
            gradient=own.gradient - traced_connection(self.mixture, point, frame) / 2,
            metric=own.metric if robust else DenseMetric(own.metric.dense()),
            magnitude=own.magnitude + abs(log_root),
        )

    def hessian(self, point: Array, frame: Array) -> Array:
        step, metric = difference_step(point), self.objective.expand(point, robust=True).metric

        def product(axis: Array) -> Array:
            length = step / or_one(matmul(axis, metric.mv(axis))) ** 0.5
            ahead, behind = (self.gradient(point + sign * length * axis) for sign in (1, -1))
            return (ahead - behind) / (2 * length)

        matrix = matmul(map_rows(product, frame.T), frame)
        return (matrix + matrix.T) / 2

    def is_level_at(self, point: Array) -> Array:
        """Return whether the loss's slope is 0 there, which the adjusted score does not show."""
        step = difference_step(point) * matmul(self.frame, generic(point.shape, point.dtype))
        change = abs(self.loss(point + step) - self.loss(point - step)) / difference_step(point)
        return change < acceptance_tolerance(point) ** 0.5

    def _roots(self, expansion: Expansion) -> tuple[Array, Array]:
        """Return ½ log det G and a root of G⁻¹, among the columns of `frame`."""
        xp, root = (
            namespace(expansion.loss),
            matmul(cast(RootMetric, expansion.metric).root, self.frame),
        )
        unseen = xp.diag(~self.frame.any(0)).astype(root.dtype)
        triangle = xp.linalg.qr(xp.vstack([root, unseen]), mode="r")
        diagonal = abs(triangle.diagonal())
        inverse = xp.linalg.inv(finite_part(triangle) + xp.diag(~(diagonal > 0)))
        return xp.log(diagonal).sum(), matmul(self.frame, inverse)
