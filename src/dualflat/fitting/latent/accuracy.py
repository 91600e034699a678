"""Checks the integral over the random effects at an estimate, and chooses a finer rule if needed.

Small independent groups are checked by adaptive quadrature, which can also take over. Other
designs are checked by importance sampling, which only reports. Where the log-determinant comes from
random probe vectors, their Monte Carlo error is measured too. A `point` holds the outer parameters,
which are those that are not integrated out.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from dualflat.fitting.effects import (
    MAX_INTEGRATION_ERROR,
    MIN_EFFECTIVE_DRAWS,
    Accuracy,
    MonteCarlo,
    error_of_mean,
)
from dualflat.fitting.latent.integral import Evaluation, Integral
from dualflat.fitting.latent.marginal import Marginal
from dualflat.fitting.latent.quadrature import Groups, Rule
from dualflat.numerics.linalg import epsilon, generic
from dualflat.numerics.probing import MAX_PROBES, Probing
from dualflat.numerics.tolerances import acceptance_tolerance
from dualflat.solve.certificate.rays import MARGIN

_MIN_DRAWS, _MAX_DRAWS, _DRAWN_ROWS = 32, 1000, 2e7
"""Importance sampling evaluates about `_DRAWN_ROWS` rows in all, within these numbers of draws."""
_MAX_NOISE_IN_ESTIMATE, _MAX_NOISE_IN_SPREADS = 0.015, 0.03
"""More probes are taken above these Monte Carlo errors: that of the estimate, in standard errors,
and the relative error of the effects' conditional standard deviations."""
_STEP = 1e-2
"""The length of a finite difference, in standard errors."""
_CHEAP_ROWS = 2e5
"""A check uses up to this many rows × nodes, which cost little, to see a distant second mode."""
_TARGET_ERROR = MAX_INTEGRATION_ERROR / 5
"""Once quadrature is needed it aims this low, so that it still passes at the new estimate."""


def choose_rule(marginal: Marginal, point: np.ndarray, method: str) -> tuple[Integral, Accuracy]:
    """Return the current integral if it is accurate enough, or else a finer one, and its accuracy.

    `method` is the user's "auto", "laplace" or "quadrature".
    """
    joint, noise = marginal.integral.joint, None
    if isinstance(joint.plan, Probing):
        noise = _probing_error(marginal, point, joint.plan.count)
        is_noisy = noise.shift > _MAX_NOISE_IN_ESTIMATE or noise.spreads > _MAX_NOISE_IN_SPREADS
        if is_noisy and noise.probes < MAX_PROBES:
            finer = Integral(joint.with_more_probes(), marginal.at(point).mode.point)
            return finer, Accuracy("laplace")
    integral, accuracy = _choose_order(marginal, point, method)
    return integral, accuracy._replace(monte_carlo=noise)


def _probing_error(marginal: Marginal, point: np.ndarray, probes: int) -> MonteCarlo:
    """Return the Monte Carlo errors of the probes, from the scatter among their batches.

    The estimate's error is that of the whitened gradient. One slope stands in for that gradient:
    the slope along a step of ±1 standard error on every axis, which has the same total variance.
    """
    evaluation, root = marginal.at(point), _covariance_root(marginal, point)
    joint, factor = evaluation.joint, evaluation.factor
    direction = evaluation.mode_jacobian @ root @ np.sign(generic(root.shape[1:], root.dtype))
    moved = joint.factor(joint.expand(evaluation.mode.point + _STEP * direction))
    here, there = -factor.log_det_deviations / 2, -moved.log_det_deviations / 2
    shift = error_of_mean((there - here) / _STEP)
    return MonteCarlo(probes, shift, factor.variance_error() / 2, tuple(here.tolist()))


def _covariance_root(marginal: Marginal, point: np.ndarray) -> np.ndarray:
    """Return a square root of the covariance of the outer parameters that are free."""
    metric = marginal.expand(point, robust=True).metric.restricted(marginal.is_free)
    return np.asarray(metric.invert().frame) * marginal.is_free[:, None]


def _choose_order(marginal: Marginal, point: np.ndarray, method: str) -> tuple[Integral, Accuracy]:
    """Choose the number of quadrature nodes, which never falls. One node is Laplace's method."""
    integral, evaluation = marginal.integral, marginal.at(point)
    if integral.rule is None and _is_gaussian(evaluation):
        return integral, Accuracy("exact")
    groups = Groups.find(integral.joint) if integral.rule is None else integral.rule.groups
    if groups is None:
        if method == "quadrature":
            raise ValueError(
                "Quadrature needs one grouping with at most three effects in each group, and "
                "`reml=False`."
            )
        return integral, _importance_sampling(evaluation)

    order, accuracy_of = integral.order, _accuracy_by_order(marginal, point, groups)
    may_keep_laplace = method == "auto" and order == 1
    if method == "laplace" or (may_keep_laplace and accuracy_of(1).size < MAX_INTEGRATION_ERROR):
        return integral, accuracy_of(1)
    orders = [nodes for nodes in groups.orders if nodes >= order]
    chosen = next((n for n in orders if accuracy_of(n).size < _TARGET_ERROR), orders[-1])
    if chosen != order:
        integral = Integral(integral.joint, evaluation.mode.point, Rule(groups, chosen))
    return integral, accuracy_of(chosen)


def _accuracy_by_order(
    marginal: Marginal, point: np.ndarray, groups: Groups
) -> Callable[[int], Accuracy]:
    """Return the function from a number of nodes to its `Accuracy`, as a finer rule shows it."""
    current, root = marginal.at(point), _covariance_root(marginal, point)
    rows = len(groups.row_groups)
    cheap = [nodes for nodes in groups.orders if rows * nodes**groups.width <= _CHEAP_ROWS]

    @cache
    def evaluate(nodes: int) -> Evaluation:
        rule = Rule(groups, nodes) if nodes > 1 else None
        if rule == marginal.integral.rule:
            return current
        return Evaluation(current.joint, current.mode, current.factor, rule)

    @cache
    def accuracy_of(nodes: int) -> Accuracy:
        finer = [order for order in groups.orders if order > nodes]
        # The finest rule can only be compared with the one before it.
        pair = (nodes, max(finer[0], *cheap, 0)) if finer else groups.orders[-2:]
        coarse, fine = map(evaluate, pair)
        whitened = (fine.gradient - coarse.gradient) @ root
        shift = float(np.linalg.norm(whitened))
        if nodes > 1 and coarse is current and shift > 0 and groups.is_near_fold(current.mode):
            # The rule's own error can then put a narrow pit in the loss, whose curvature would make
            # any shift look small. So the finer rule's curvature along the shift is used instead.
            axis = _STEP * root @ whitened / shift
            beside = Integral(current.joint, current.mode.point, Rule(groups, pair[1]))
            if (moved := beside.evaluate(point + axis)) is not None:
                curvature = float(abs((moved.gradient - fine.gradient) @ axis)) / _STEP**2
                shift /= np.clip(curvature, _STEP**2, 1).item() ** 0.5
        method = "quadrature" if nodes > 1 else "laplace"
        return Accuracy(method, nodes, float(coarse.loss - fine.loss), shift)

    return accuracy_of


def _log_weights(evaluation: Evaluation, z: np.ndarray) -> np.ndarray:
    """Return how far the joint loss lies below its quadratic model, at the whitened offsets ±z."""
    structure, mode = evaluation.joint.structure, evaluation.mode
    offset = evaluation.joint.embed(evaluation.factor.colour(z[:, None]))[:, 0]
    points = mode.point + offset, mode.point - offset
    losses = [structure.rows.loss(t) + structure.prior.loss(t, mode.precision) for t in points]
    return mode.loss + z @ z / 2 - np.array(losses)


def _is_gaussian(evaluation: Evaluation) -> bool:
    """Return whether the joint loss is still quadratic far out, so Laplace's method is exact."""
    z = 10 * generic(evaluation.joint.inner.shape, evaluation.mode.point.dtype)
    rounding = MARGIN**2 * epsilon(z) * evaluation.magnitude
    tolerance = acceptance_tolerance(z) * (z @ z) + rounding
    return bool((abs(_log_weights(evaluation, z)) < tolerance).all())


def _importance_sampling(evaluation: Evaluation) -> Accuracy:
    """Measure the error of Laplace's method, with antithetic draws from its Gaussian."""
    rng, rows = np.random.default_rng(0), len(evaluation.joint.structure.rows.whole.table)
    count, logs = int(np.clip(_DRAWN_ROWS / rows, _MIN_DRAWS, _MAX_DRAWS)), list[float]()
    while len(logs) < count - 1:
        logs += [*_log_weights(evaluation, rng.standard_normal(len(evaluation.joint.inner)))]
        top = np.nanmax(logs)
        weights = np.nan_to_num(np.exp(np.array(logs) - top))
        effective = weights.sum() ** 2 / np.sum(weights**2)
        if effective / len(logs) * count < MIN_EFFECTIVE_DRAWS / 2:  # The rest would not suffice.
            break
    error = float(np.log(weights.mean()) + top)
    return Accuracy("laplace", 1, error, effective_size=float(effective))
