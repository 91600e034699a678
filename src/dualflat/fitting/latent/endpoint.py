"""Turns the maximum of the marginal likelihood into an `Endpoint` over all parameters.

The *inner* parameters, which are integrated out, have the covariance H⁻¹ + J C Jᵀ, for their
Hessian H, the derivative J of their mode, and the covariance C of the other, *outer* ones (Kass and
Steffey, 1989). It is given for the user's effects u, also where the fit works with orthogonalised
effects w.
"""

from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from dualflat.data.parameters import Parameters, parameter_names
from dualflat.fitting.bounds import Limits
from dualflat.fitting.conclusion import Endpoint, Mixed, Statistics
from dualflat.fitting.effects import NO_VARIANCE, UNCHECKED, Effects
from dualflat.fitting.latent.conditional import Conditional
from dualflat.fitting.latent.integral import Evaluation
from dualflat.fitting.latent.joint import Joint
from dualflat.fitting.latent.profiles import Profiles
from dualflat.fitting.latent.ranges import RangeLimits
from dualflat.fitting.latent.scales import with_log_snr
from dualflat.fitting.latent.search import Held, MarginalSearch, Stage
from dualflat.fitting.latent.starts import LARGE_VARIANCE, Pooled
from dualflat.fitting.profile import Optimum
from dualflat.fitting.summary import listing
from dualflat.metrics import Inverse
from dualflat.metrics.sparse import unit_vectors
from dualflat.numerics.errors import DomainError, SingularMetricError
from dualflat.numerics.linalg import or_one
from dualflat.numerics.tolerances import acceptance_tolerance
from dualflat.solve.driver import Run, run_method
from dualflat.solve.methods.levenberg_marquardt.method import LevenbergMarquardt
from dualflat.solve.status import Cause, Status, code, status_of

_MAX_STEPS = 1000


def mixed_endpoint(
    estimator: Any, run: Run, inverse: Inverse | None, search: MarginalSearch
) -> Endpoint:
    """Return the estimate, its errors and its statistics over all the parameters."""
    stage, marginal, held = run.state, run.state.marginal, run.state.held
    outer = Endpoint.of(stage.method.objective, run._replace(state=stage.state), inverse)
    root = np.asarray(outer.inverse.frame)
    if run.cause == Cause.NONE and not np.isfinite(root).all():  # Rounding has spoilt the Hessian.
        outer = outer._replace(run=outer.run._replace(cause=code(Cause.ROUNDING, run.cause)))
    has_converged = outer.run.cause == Cause.NONE
    joint, evaluation = marginal.integral.joint, marginal.integral.at(stage.point)
    random = joint.structure.random

    def embed_outer(values: Any, otherwise: Any = 0) -> Any:
        full = np.array(np.broadcast_to(otherwise, joint.size), values.dtype)
        full[joint.outer] = values
        return full

    is_arbitrary = held.is_inert | held.coefficients.is_involved | held.variances.is_involved
    unidentified = embed_outer(outer.inverse.unidentified | is_arbitrary)
    point, variances = marginal.integral.start, np.full(joint.size, np.nan)
    effects, ranges = dict[str, Effects](), RangeLimits.none(len(joint.outer))
    if evaluation is not None:
        point, inner_variances = evaluation.mode.point, joint.embed(evaluation.factor.variances())
        propagated = random.frames.multiply(evaluation.mode_jacobian @ root)
        effects, variances = _effects(evaluation, inner_variances)
        variances += np.sum(propagated**2, 1)
        ranges = RangeLimits.at(evaluation, inner_variances, root, held)
        unidentified |= _depends_on_held_coefficient(evaluation, held, inner_variances)
        unidentified |= _error_depends_on_arbitrary_variance(stage, ranges.step)
        if has_converged and joint.structure.determinant.has_higher_rank(evaluation.mode.precision):
            raise DomainError(
                "The null space of a `Precision` must not change, but it is smaller at the "
                "estimate than at the start. Start from weights at which every matrix counts."
            )

    def covariance_product(v: np.ndarray) -> np.ndarray:
        inner = evaluation.solve(random.frames.multiply(v, is_transposed=True))
        return propagated @ (propagated.T @ v) + random.frames.multiply(inner)

    # A variance of 0 was estimated, although it is fixed here. So were REML's coefficients.
    is_estimated = held.is_on_boundary | (ranges.is_reached & held.variances.is_redundant)
    rank = outer.inverse.rank + is_estimated.sum() + len(joint.inner) - len(random.indices)
    at_limit = embed_outer((held.sides != 0) | ranges.is_reached)
    may_be_pinned = at_limit.any() or held.is_inert.any()
    optional: dict[str, Any] = {
        "effects": effects,
        "vanished": at_limit,
        "pinned": _pinned(joint, effects) if may_be_pinned else np.zeros(joint.size, bool),
        "integration": UNCHECKED if stage.accuracy is None else stage.accuracy.packed(),
    }
    conditional, flat_count, flat_gain = None, 0, 0.0
    if has_converged:
        conditional = Conditional(marginal, evaluation, root)
        flat_count, flat_gain = conditional.flat_directions()
        flat_gain *= joint.structure.is_effect[joint.inner].all()  # REML keeps them integrated.
        optional["flat"] = np.array([flat_count, flat_gain], float)
        if estimator.needs_small_sample:
            optional["small_sample"] = conditional.small_sample()

    log_likelihood, parameter_count = -stage.loss, np.float64(rank + flat_count)
    if (penalty := marginal.penalty) is not None:
        log_likelihood += penalty.loss(stage.point)
        parameter_count -= np.trace(penalty.hessian(stage.point, root))
    profiles = Profiles(stage, search.limits, search.start.origin, root, ranges.is_reached)
    mixed = Mixed(
        Statistics(log_likelihood, parameter_count, gain=flat_gain),
        Optimum(marginal, search.limits, stage.point, profiles=profiles),
        root,
        optional=optional,
        message="",
        objection=_confounding_error(estimator.parameters, joint, held, ranges),
        conditional=conditional,
    )
    return outer._replace(
        estimator=estimator,
        point=embed_outer(outer.point, point),
        direction=embed_outer(outer.direction),
        inverse=Inverse(variances, None, rank, unidentified),  # type: ignore[arg-type]
        sides=embed_outer(np.where(held.sides, held.sides, outer.sides)),
        product=covariance_product,
        mixed=mixed,
    )


def explain_missing_mode(endpoint: Endpoint, joint: Joint, point: np.ndarray) -> Endpoint:
    """Return the endpoint with the reason why the inner parameters have no mode near `point`.

    Either REML's coefficients run off to infinity, as under separation, or neither the data nor a
    prior determines some parameters.
    """
    structure, mixed = joint.structure, endpoint.mixed
    assert mixed is not None
    if len(coefficients := np.flatnonzero(joint.is_inner & ~structure.is_effect)):
        pooled = Pooled(structure, point, coefficients)
        method = LevenbergMarquardt(pooled, robust=True, has_fallback=False)
        state, cause, *_ = run_method(method, point[coefficients], _MAX_STEPS)[0]  # type: ignore[arg-type]
        if status_of(cause) == Status.NO_OPTIMUM:
            whole: Any = pooled.whole_point(state.point)
            direction = unit_vectors(joint.size, coefficients) @ state.direction
            run = endpoint.run._replace(cause=cause)
            return endpoint._replace(point=whole, direction=direction, run=run)
    message = "No mode of the random effects was found at the start. Start nearer the data."
    factor = joint.factor(joint.expand(point, is_fisher=True))
    if names := _names(endpoint.estimator.parameters, joint.inner[factor.null_space()[1]]):
        message = (
            f"Neither the data nor a prior determines {names}, which can change together. Each "
            "direction in which random effects have a flat prior needs data of its own."
        )
    return endpoint._replace(mixed=mixed._replace(message=message))


def _effects(
    evaluation: Evaluation, variances: np.ndarray
) -> tuple[dict[str, Effects], np.ndarray]:
    """Return each leaf's `Effects`, and the inner `variances` with those of u in place of w's.

    A leaf's effective degrees of freedom are its size less its part of trace(H⁻¹ Q).
    """
    joint, mode, variances = evaluation.joint, evaluation.mode, variances.copy()
    random = joint.structure.random
    inverse = evaluation.factor.selected_inverse()[joint.precision_places]
    for name, span in random.frames.spans:
        in_leaf = (span.start <= random.rows) & (random.rows < span.stop)
        variances[span.start : span.stop] = random.frames.variances(name, inverse[in_leaf])
    trace_terms = (2 - (random.rows == random.columns)) * inverse * mode.precision
    freedom = 1 - np.bincount(random.rows, trace_terms, joint.size)
    effects = {
        name: Effects(mode.point[leaf], np.sqrt(variances[leaf]), freedom[leaf].sum())
        for name, leaf in random.leaves.items()
    }
    return effects, variances


def _pinned(joint: Joint, effects: dict[str, Effects]) -> np.ndarray:
    """Return which effects are constant whatever the data, since their leaf has no variance."""
    structure = joint.structure
    is_pinned, flat = np.zeros(joint.size, bool), structure.determinant.null_space()
    for name, fitted in effects.items():
        leaf = structure.random.leaves[name].ravel()
        penalised_freedom = fitted.degrees_of_freedom - np.sum(flat[leaf] ** 2)
        is_pinned[leaf] = (penalised_freedom < NO_VARIANCE * len(leaf)) & ~flat[leaf].any(1)
    of_means = structure.at_means_jacobian(structure.probe, np.flatnonzero(structure.in_means))
    return is_pinned & ~of_means.any(1)  # An effect whose mean is estimated has that mean's error.


def _confounding_error(
    parameters: Parameters, joint: Joint, held: Held, ranges: RangeLimits
) -> Exception | None:
    """Return the error for confounded variances, unless an estimate at a limit explains them."""
    is_confounded = held.variances.is_involved
    if held.is_on_boundary.any() or not (is_confounded & ~ranges.is_reached).any():
        return None
    return SingularMetricError(
        "The data cannot separate an effect from the noise or from another effect: the likelihood "
        f"stays the same as {_names(parameters, joint.outer[is_confounded])} change together. "
        "Each effect needs groups of its own, with more than one observation."
    )


def _names(parameters: Parameters, indices: np.ndarray) -> str:
    """Return the names of the flat parameters at `indices`, as a list for a message."""
    zeros: Any = np.zeros(parameters.start.shape)  # In a callback, the start is an old tracer.
    names = parameter_names(parameters.unravel(zeros), parameters.labels)
    return listing(list(compress(names, np.isin(np.arange(len(names)), indices))))


def _depends_on_held_coefficient(
    evaluation: Evaluation, held: Held, variances: np.ndarray
) -> np.ndarray:
    """Return which of REML's coefficients are collinear with one that was held as redundant."""
    joint, deviations = evaluation.joint, np.sqrt(or_one(variances))[:, None]
    moves = abs(evaluation.mode_jacobian @ held.coefficients.directions) / deviations
    is_moved = moves > acceptance_tolerance(moves) * moves[joint.inner].max(0)
    return is_moved.any(1) & joint.is_inner & ~joint.structure.is_effect


def _error_depends_on_arbitrary_variance(stage: Stage, range_step: np.ndarray) -> np.ndarray:
    """Return which of REML's coefficients have an error that changes with an arbitrary variance.

    That happens when a factor has both coefficients and random effects, and to the constant beside
    a field of infinite range. `range_step` is a move that leaves the fit of such fields the same.
    """
    marginal, point, is_inert = stage.marginal, stage.point, stage.held.is_inert
    joint, moved = marginal.integral.joint, point + range_step
    if is_inert.any():  # The search may have left such a variance too small to show.
        whole = marginal.at(point).mode.point.copy()
        whole[joint.outer] = moved
        only_inert = replace(Limits.none(point), is_fixed=~is_inert)
        moved = with_log_snr(joint, whole, only_inert, LARGE_VARIANCE)[0][joint.outer]
    for index, scale in marginal.scales.items():
        moved[index] = scale.moved(moved[index], float(is_inert[index]))
    before, after = marginal.integral.at(point), marginal.integral.at(moved)
    if before is None or after is None:
        return np.zeros(joint.size, bool)
    has_changed = ~np.isclose(before.factor.variances(), after.factor.variances(), 1e-3, 0)
    return joint.embed(has_changed) & ~joint.structure.is_effect
