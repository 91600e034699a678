"""A mixed model's `Endpoint` over all parameters, from the end of the search in the outer ones."""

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
from dualflat.fitting.latent.marginal import Marginal
from dualflat.fitting.latent.profiles import Profiles
from dualflat.fitting.latent.ranges import RangeLimits
from dualflat.fitting.latent.scales import levelled
from dualflat.fitting.latent.search import FLEXIBLE, Held, MarginalSearch
from dualflat.fitting.latent.starts import Pooled
from dualflat.fitting.profile import Optimum
from dualflat.fitting.summary import listing
from dualflat.metrics import Inverse
from dualflat.metrics.sparse import unit_vectors
from dualflat.numerics.errors import DomainError, SingularMetricError
from dualflat.numerics.linalg import or_one
from dualflat.numerics.tolerances import acceptance_tolerance
from dualflat.solve.driver import Run, run_method
from dualflat.solve.methods.levenberg_marquardt.method import LevenbergMarquardt
from dualflat.solve.status import Cause, Status, status_of

_MAX_STEPS = 1000


def lifted_ending(
    estimator: Any, run: Run, inverse: Inverse | None, search: MarginalSearch
) -> Endpoint:
    """The outer parameters' errors reach the inner ones through the derivative of the mode.

    The errors are those of the user's effects u, also where the point holds them in a frame.
    """
    stage, limits, origin = run.state, search.limits, search.start.origin
    ending = Endpoint.of(stage.method.objective, run._replace(state=stage.state), inverse)
    marginal, held, outer = stage.marginal, stage.held, ending.inverse
    joint, found = marginal.integral.joint, marginal.integral.at(stage.point)

    def among_all(values: Any, otherwise: Any = 0) -> Any:
        full = np.array(np.broadcast_to(otherwise, joint.size), values.dtype)
        full[joint.outer] = values
        return full

    is_lost = held.is_idle | held.coefficients.is_involved | held.variances.is_involved
    unidentified = among_all(outer.unidentified | is_lost)
    point, variances = marginal.integral.start, np.full(joint.size, np.nan)
    effects: dict[str, Effects] = {}
    ranges = RangeLimits.none(len(joint.outer))
    if found is not None:
        point, laws = found.mode.point, joint.structure.laws
        frame = laws.frames.multiplied(found.lift @ outer.frame)
        spreads = joint.among_all(found.factor.variances())
        effects, variances = _effects(found, spreads)
        variances += np.sum(frame**2, 1)
        unidentified |= _follows_held_coefficient(found, held, spreads)
        root = np.asarray(outer.frame)
        ranges = RangeLimits.at(found, spreads, root, held.is_idle, held.variances)
        unidentified |= _rests_on_idle_variance(marginal, stage.point, held, ranges.step)
        is_outranked = joint.structure.normaliser.is_outranked_by(found.mode.precision)
        if run.cause == Cause.NONE and is_outranked:
            raise DomainError(
                "The null space of a `Precision` must not change, but it is smaller at the "
                "estimate than at the start. Start from weights at which every matrix counts."
            )

    def product(v: np.ndarray) -> np.ndarray:
        pulled = laws.frames.multiplied(v, is_transposed=True)
        inner = joint.among_all(found.factor.solve(pulled[joint.inner]))
        return frame @ (frame.T @ v) + laws.frames.multiplied(inner)

    # A variance of 0 was estimated, although it is held here. So were REML's coefficients.
    rank = outer.rank + np.count_nonzero(
        held.sides | held.is_idle | (ranges.is_reached & held.variances.is_spare)
    )
    rank += len(joint.inner) - len(joint.structure.laws.effects)
    conditional, flat, optional = None, (0, 0.0), dict[str, Any]()
    if run.cause == Cause.NONE:
        conditional = Conditional(marginal, found, np.asarray(outer.frame))
        count, gain = conditional.flat_directions()
        flat = count, gain * joint.structure.is_effect[joint.inner].all()  # REML's is as it is.
        optional = {"small_sample": conditional.small_sample(), "flat": np.array(flat, float)}
    log_likelihood, spent = -stage.loss, np.float64(rank + flat[0])
    if (penalty := marginal.penalty) is not None:
        log_likelihood += penalty.loss(stage.point)
        spent -= np.trace(penalty.hessian(stage.point, outer.frame))
    check = UNCHECKED if stage.accuracy is None else stage.accuracy.packed()
    vanished = among_all((held.sides != 0) | ranges.is_reached)
    has_vanished = vanished.any() or held.is_idle.any()
    optional["pinned"] = _pinned(joint, effects) if has_vanished else np.zeros(joint.size, bool)
    profiles = Profiles(stage, limits, origin, np.asarray(outer.frame), ranges.is_reached)
    mixed = Mixed(
        Statistics(log_likelihood, spent, gain=flat[1]),
        Optimum(marginal, limits, stage.point, profiles=profiles),
        outer.frame,
        optional=optional | {"effects": effects, "vanished": vanished, "integration": check},
        message="",
        objection=_confounding(estimator.parameters, joint, held, ranges),
        conditional=conditional,
    )
    return ending._replace(
        estimator=estimator,
        point=among_all(ending.point, point),
        direction=among_all(ending.direction),
        inverse=Inverse(variances, None, rank, unidentified),  # type: ignore[arg-type]
        sides=among_all(np.where(held.sides, held.sides, ending.sides)),
        product=product,
        mixed=mixed,
    )


def without_mode(ending: Endpoint, joint: Joint, point: np.ndarray) -> Endpoint:
    """The ending with the reason that the inner parameters have no mode near the point.

    Either REML's coefficients run away, as under separation, or nothing holds some parameters.
    """
    structure, mixed = joint.structure, ending.mixed
    assert mixed is not None
    if len(indices := np.flatnonzero(joint.is_inner & ~structure.is_effect)):
        pooled = Pooled(structure, point, indices)
        method = LevenbergMarquardt(pooled, robust=True, has_fallback=False)
        state, cause, *_ = run_method(method, point[indices], _MAX_STEPS)[0]  # type: ignore[arg-type]
        if status_of(cause) == Status.NO_OPTIMUM:
            whole: Any = pooled.whole_point(state.point)
            direction = unit_vectors(joint.size, indices) @ state.direction
            run = ending.run._replace(cause=cause)
            return ending._replace(point=whole, direction=direction, run=run)
    message = "No mode of the effects was found at the start. Start nearer the data."
    factor = joint.factor(joint.expand(point, is_fisher=True))
    if loose := _names(ending.estimator.parameters, joint.inner[factor.null_space()[1]]):
        message = (
            f"Neither the data nor a law holds {loose}, which can change together. Each flat "
            "direction of a law needs data of its own."
        )
    return ending._replace(mixed=mixed._replace(message=message))


def _pinned(joint: Joint, effects: dict[str, Effects]) -> np.ndarray:
    """Return which effects are 0 whatever the data, since their whole leaf has no variance."""
    is_pinned, flat = np.zeros(joint.size, bool), joint.structure.normaliser.null_space()
    for name, own in effects.items():
        indices = joint.structure.laws.leaves[name].ravel()
        spare = own.degrees_of_freedom - np.sum(flat[indices] ** 2)
        is_pinned[indices] = (spare < NO_VARIANCE * len(indices)) & ~flat[indices].any(1)
    return is_pinned & ~joint.structure.following_means(
        joint.structure.probe, np.flatnonzero(joint.structure.in_means)
    ).any(1)


def _confounding(
    parameters: Parameters, joint: Joint, held: Held, ranges: RangeLimits
) -> Exception | None:
    """The error for variances that trade places, unless one that is 0 leaves others to spare."""
    if (held.sides | held.is_idle).any() or not (
        held.variances.is_involved & ~ranges.is_reached
    ).any():
        return None
    return SingularMetricError(
        "The data cannot separate an effect from the noise or from another effect: the likelihood "
        f"stays the same as {_names(parameters, joint.outer[held.variances.is_involved])} change "
        "together. Each effect needs groups of its own, with more than one observation."
    )


def _names(parameters: Parameters, indices: np.ndarray) -> str:
    zeros: Any = np.zeros(parameters.start.shape)  # In a callback, the start is an old tracer.
    names = parameter_names(parameters.unravel(zeros), parameters.labels)
    return listing(list(compress(names, np.isin(np.arange(len(names)), indices))))


def _follows_held_coefficient(found: Evaluation, held: Held, variances: np.ndarray) -> np.ndarray:
    """Which of REML's coefficients depend on one that was left out of the integral and held."""
    joint = found.joint
    moves = abs(found.lift @ held.coefficients.directions) / np.sqrt(or_one(variances))[:, None]
    is_moved = moves > acceptance_tolerance(moves) * moves[joint.inner].max(0)
    return is_moved.any(1) & joint.is_inner & ~joint.structure.is_effect


def _rests_on_idle_variance(
    marginal: Marginal, point: np.ndarray, held: Held, step: np.ndarray
) -> np.ndarray:
    """Which of REML's coefficients have an error that changes with a variance that is arbitrary.

    That happens when a factor is given both coefficients and random effects, and to the constant
    beside a field of endless range. `step` is the way along which such fields have the same fit.
    """
    joint, moved = marginal.integral.joint, point + step
    if held.is_idle.any():  # The search may have left such a variance too small to show.
        whole = marginal.at(point).mode.point.copy()
        whole[joint.outer] = moved
        only_idle = replace(Limits.none(point), is_fixed=~held.is_idle)
        moved = levelled(joint, whole, only_idle, FLEXIBLE)[0][joint.outer]
    for index, scale in marginal.scales.items():
        moved[index] = scale.moved(moved[index], float(held.is_idle[index]))
    before, after = (marginal.integral.at(a) for a in (point, moved))
    if before is None or after is None:
        return np.zeros(joint.size, bool)
    has_changed = ~np.isclose(before.factor.variances(), after.factor.variances(), 1e-3, 0)
    return joint.among_all(has_changed) & ~joint.structure.is_effect


def _effects(found: Evaluation, variances: np.ndarray) -> tuple[dict[str, Effects], np.ndarray]:
    """Each leaf's effects, and the variances at fixed outer parameters with u's in place of w's.

    A leaf's degrees of freedom are its size less its part of trace(H⁻¹ Q).
    """
    joint, point, variances = found.joint, found.mode.point, variances.copy()
    laws, inverse = joint.structure.laws, found.factor.selected_inverse()[joint.precision_places]
    for name, span in laws.frames.spans:
        is_own = (span.start <= laws.rows) & (laws.rows < span.stop)
        variances[span.start : span.stop] = laws.frames.variances(name, inverse[is_own])
    shares = (2 - (laws.rows == laws.columns)) * inverse * found.mode.precision
    freedom = 1 - np.bincount(laws.rows, shares, joint.size)
    effects = {
        name: Effects(point[own], np.sqrt(variances[own]), freedom[own].sum())
        for name, own in laws.leaves.items()
    }
    return effects, variances
