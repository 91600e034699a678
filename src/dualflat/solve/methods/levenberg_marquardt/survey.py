"""What the metric and the Hessian of a fit tell the certificate."""

from dataclasses import dataclass
from functools import partial

import jax
from jax import Array

from dualflat.metrics import DenseMetric, Inverse, Metric
from dualflat.metrics.base import MAX_FRAME_DIMENSION
from dualflat.numerics.control import first_that_holds, map_rows, select, when
from dualflat.numerics.linalg import (
    diagonal_scale,
    epsilon,
    finite_part,
    generic,
    inverse_cholesky,
    matmul,
    namespace,
    norm,
    or_one,
)
from dualflat.numerics.tolerances import (
    acceptance_tolerance,
    rank_tolerance,
    rounding_tolerance,
)
from dualflat.solve.certificate.rays import MARGIN
from dualflat.solve.certificate.survey import Survey
from dualflat.solve.certificate.verdict import Verdict, certify
from dualflat.solve.methods.levenberg_marquardt.local import Local, newton_step
from dualflat.solve.methods.levenberg_marquardt.valley import find_tail
from dualflat.solve.objective import Objective
from dualflat.solve.status import RUNNING, STOPPED, Cause, Status, code, status_of

_NEGLIGIBLE = 1e-4
"""The distance to an optimum that may be left, in standard errors, unless rounding hides it."""
_TOLERABLE = 0.1
"""The most that rounding may hide, in standard errors. It widens an interval by half a percent."""
_SUBSPACE = 64

_inverse_of = jax.jit(lambda metric: metric.invert())  # Only for its shapes, which are cached.


@dataclass(frozen=True)
class Examiner:
    """The judge of the point at which the steps on an objective have ended."""

    objective: Objective

    def judge(self, local: Local, claim: Array, *, robust: bool) -> tuple[Verdict, Inverse]:
        """The verdict and the metric's inverse. The quick form leaves a doubtful point STOPPED."""
        objective, none = self.objective, namespace(local.point).zeros_like(local.point)
        inverse = _invert(local.expansion.metric, local.point, robust)
        is_open = (claim == STOPPED) | (claim == Cause.NO_DERIVATIVE)
        is_regular = self.is_regular(local, inverse, claim)
        cause = first_that_holds([(is_regular, Cause.NONE), (is_open, STOPPED)], claim)
        verdict = Verdict(cause, none)
        if robust:
            verdict = when(cause == STOPPED, lambda: _examine(self, local, inverse, claim), verdict)
        noise = MARGIN * local.noise
        off_bounds = partial(objective.way_off_bounds, local.point, noise, robust=robust)
        way = when(verdict.cause == Cause.NONE, off_bounds, none)
        return select(way.any(), Verdict(code(RUNNING, way), way), verdict), inverse

    def is_regular(self, local: Local, inverse: Inverse, claim: Array) -> Array:
        """Whether the metric is definite, and the loss is the bowl that it describes."""
        is_whole = (claim == STOPPED) & ~inverse.unidentified.any()
        return when(is_whole, lambda: _is_bowl(self.objective, local, inverse), is_whole)

    def follow_valley(
        self, local: Local, inverse: Inverse, survey: Survey, verdict: Verdict
    ) -> Verdict:
        """The verdict, or `RUNAWAY` if the metric's weakest direction bends into a tail."""
        objective, cause = self.objective, verdict.cause
        is_open = (cause == Cause.NONE) | (cause == Cause.ROUNDING) | (cause == Cause.PLATEAU)
        is_weak = ~_is_well_conditioned(inverse.diagonal, local.norms**2)

        def follow() -> tuple[Array, Array]:
            least = MARGIN * survey.measure(objective.loss)[1]
            return find_tail(objective, local, survey.weak[-1], least)

        may_be_tail = is_open & (is_weak | inverse.unidentified.any()) & ~local.expansion.is_exact
        is_tail, outwards = when(may_be_tail, follow, (may_be_tail, verdict.direction))
        return select(is_tail, Verdict(code(Cause.RUNAWAY, local.point), outwards), verdict)


class SampleSpaceExaminer(Examiner):
    """The examiner for sample space.

    There the data's metric is always singular, so only the rays decide.
    """

    def is_regular(self, local: Local, inverse: Inverse, claim: Array) -> Array:
        return namespace(local.point).array(False)

    def follow_valley(
        self, local: Local, inverse: Inverse, survey: Survey, verdict: Verdict
    ) -> Verdict:
        return verdict


def inverse_metric(objective: Objective, point: Array) -> Inverse:
    """Invert the metric.

    It uses Cholesky's factor where that is accurate, and otherwise by singular values.
    """

    def invert(robust: bool) -> Inverse:
        return _invert(objective.expand(point, robust=robust).metric, point, robust)

    quick = invert(robust=False)
    return when(quick.unidentified.any(), lambda: invert(robust=True), quick)


def _invert(metric: Metric, point: Array, robust: bool) -> Inverse:
    xp = namespace(point)
    if robust:
        inverse = metric.invert()
        return inverse._replace(rank=xp.int32(inverse.rank))
    if not isinstance(metric, DenseMetric):  # The robust form will follow, so nothing is spent.
        blank = jax.tree.map(lambda a: xp.zeros(a.shape, a.dtype), _inverse_of.eval_shape(metric))
        return blank._replace(rank=xp.int32(0), unidentified=~blank.unidentified)
    frame = metric.frame()
    variances = xp.sum(frame**2, axis=1)
    is_accurate = _is_well_conditioned(variances, metric.diagonal())
    return Inverse(variances, frame, xp.int32(len(frame)), xp.full(len(frame), ~is_accurate))


def _is_well_conditioned(variances: Array, diagonal: Array) -> Array:
    """Whether the rounding times the condition number, Cholesky's error, leaves half the digits."""
    return (variances * diagonal).max() < 1 / rounding_tolerance(diagonal)


def _is_bowl(objective: Objective, local: Local, inverse: Inverse) -> Array:
    """The cheap test that most optima pass: the loss is a bowl, as the metric says."""
    xp, point, frame, noise = namespace(local.point), local.point, inverse.frame, local.noise
    loss, _, metric, _, unit, is_exact = local.expansion
    direction = generic(point.shape, point.dtype)
    if frame is None:
        # Among very many axes, one that runs away is lost in any direction but the gradient's.
        solve = local.metric.factorize(local.norms)(0.0)
        natural, arbitrary = solve(local.gradient), solve(local.norms * direction)
        squared_decrement = matmul(natural, local.gradient)
        ways = [v / xp.sqrt(matmul(v, metric.mv(v))) for v in (arbitrary, natural) if v.any()]
    else:
        # One direction serves for all, since it has a part along each axis of the metric.
        squared_decrement = xp.sum(matmul(local.gradient, frame) ** 2)
        ways = [matmul(frame, direction) / norm(direction)]
    is_stationary = squared_decrement <= xp.maximum((_NEGLIGIBLE * unit) ** 2, noise)
    # The rise lies midway, in digits, between the rounding and a standard error.
    rise = xp.maximum(xp.sqrt(noise) * unit, 10 * MARGIN * noise)
    reach = xp.stack(ways) * xp.sqrt(rise)
    changes = map_rows(objective.loss, point + xp.concatenate([reach, -reach])) - loss
    ahead, behind = changes.reshape(2, -1)
    curvature = (ahead + behind) / rise
    is_bowl = ((abs(ahead - behind) < (ahead + behind) / 4) & (curvature < MARGIN)).all()
    is_bowl &= is_stationary & local.is_free.all() & (rise < unit**2)
    may_be_saddle = is_bowl & ~is_exact & ~(abs(curvature - 1) < 10 * noise / rise).all()

    def is_definite() -> Array:
        if frame is None:
            return ~xp.isnan(newton_step(objective, local)).any()
        return ~xp.isnan(inverse_cholesky(objective.hessian(point, frame))).any()

    return (is_exact & is_stationary) | when(may_be_saddle, is_definite, is_bowl)


def _examine(examiner: Examiner, local: Local, inverse: Inverse, claim: Array) -> Verdict:
    """The certificate's verdict, unless rounding has made it meaningless."""
    xp, objective, point = namespace(local.point), examiner.objective, local.point
    loss, _, _, _, unit, is_exact = local.expansion
    survey = _survey(objective, local.freeing(inverse.unidentified & ~is_exact))
    cause, direction = certify(objective, survey, claim)
    # With no residual left nothing can improve. A chart's coordinates hide that rounding from rays.
    cause = first_that_holds([(is_exact & (cause == Cause.RUNAWAY), Cause.NONE)], cause)
    cause, direction = examiner.follow_valley(local, inverse, survey, Verdict(cause, direction))
    # Rounding may hide a step that matters, both as a standard error and in the parameters' digits.
    is_hidden = (survey.decrease > (_TOLERABLE * unit) ** 2 / 2) & (unit > 0)
    is_hidden &= norm(local.norms * survey.newton) > acceptance_tolerance(point) * local.size
    # Where the metric is blind, only changes of the loss can tell, and those must be fine enough,
    # unless the parameters there do no good at all.
    size = norm(inverse.unidentified * local.norms * point)
    is_blurred = MARGIN * epsilon(point) * size > _TOLERABLE**2 * unit
    without = ~inverse.unidentified * point
    is_hidden |= when(is_blurred, lambda: ~(objective.loss(without) < loss), is_blurred)
    has_failed = cause > Cause.NONE
    is_held = (cause == Cause.NONE) & ~local.is_free.all() & ~is_exact
    # Where a chance is 0 or 1, the metric holds parameters that the loss does not.
    stiffness = when(is_held, lambda: _stiffness(objective, local), xp.ones_like(loss))
    is_rounded = (cause == Cause.NONE) & is_hidden & ~is_exact
    is_rounded |= when(has_failed, lambda: objective.sensitivity(point) > _TOLERABLE**2, has_failed)
    is_falling = (cause == RUNNING) | (status_of(cause) == Status.NO_OPTIMUM)
    is_coarse = rounding_tolerance(point) * norm(local.norms * point) > unit
    reached = point + (cause == RUNNING) * direction
    digits, blank = (
        epsilon(point) * reached * generic(point.shape, point.dtype),
        xp.zeros(2, point.dtype),
    )
    moved, own = when(is_coarse, lambda: objective.sharpness(reached, digits), blank)
    is_sharp, is_tiny = ~(moved <= _TOLERABLE), ~(own <= rounding_tolerance(point)) & (moved != 0)
    # A fitted spread that is lost in the parameters' last digits need not have collapsed. An
    # offset, such as a date, may have used those digits up.
    has_collapsed = is_sharp & (is_tiny | is_falling | ~xp.isfinite(stiffness))
    # A tiny spread can also hide its own direction from the metric, and so end the steps early.
    has_collapsed |= is_tiny & (is_rounded | (cause == Cause.ROUNDING)) & inverse.unidentified.any()
    cases = [
        (abs(stiffness) < 1 / MARGIN, Cause.BOUNDARY),
        (has_collapsed, Cause.COLLAPSE),
        (~xp.isfinite(stiffness), Cause.BOUNDARY),
        (is_sharp | is_rounded, Cause.ROUNDING),
    ]
    return Verdict(first_that_holds(cases, cause), direction)


def _stiffness(objective: Objective, local: Local) -> Array:
    """How much the loss rises when the held parameters move, as a share of what the metric says."""
    xp = namespace(local.point)
    point = local.point
    loss, _, metric, _, unit, _ = local.expansion
    length = xp.maximum(unit, MARGIN * xp.sqrt(local.noise))
    reach = xp.maximum(length / or_one(local.norms), 16 * epsilon(point) * abs(point))
    step = ~local.is_free * reach * generic(point.shape, point.dtype)
    rise = xp.sum(map_rows(objective.loss, point + xp.stack([step, -step])) - loss)
    return rise / xp.minimum(matmul(step, metric.mv(step)), length**2)


def _survey(objective: Objective, local: Local) -> Survey:
    xp, point, metric, gradient = namespace(local.point), local.point, local.metric, local.gradient
    scale = or_one(local.norms)
    loss, _, whole, _, unit, is_exact = local.expansion
    natural = -metric.factorize(scale)(0.0)(gradient) * local.is_free
    least_curved, newton = _examine_hessian(objective, local)
    steps = xp.stack([natural, newton])
    decreases = -matmul(steps, gradient) / 2
    best = xp.int32(decreases[1] < decreases[0])

    # Cholesky does not trust eigenvalues below the first. The second leaves only the weakest.
    ridges = xp.asarray([rounding_tolerance(point), rank_tolerance(point) ** 2], point.dtype)
    seeds = xp.stack([local.is_free * point, generic(point.shape, point.dtype) / scale])
    weak, is_inert = whole.weak_parts(seeds, ridges), local.norms == 0
    # Beside a parameter that has no effect at all, a trace of the others is only the ridge's.
    is_trace = norm(local.norms * weak) < epsilon(point) ** (1 / 3) * norm(is_inert * weak)
    return Survey(
        point=point,
        gradient=gradient,
        norms=local.norms,
        is_free=local.is_free,
        noise=xp.maximum(local.noise, is_exact * loss),
        residual=unit,
        has_residuals=xp.array(True),
        newton=steps[best],
        decrease=decreases[best],
        is_stationary=decreases[best] <= (_NEGLIGIBLE * unit) ** 2 / 2,
        is_exact=is_exact,
        depth=xp.full_like(loss, xp.inf),
        weak=weak * (is_inert | ~is_trace[:, None]),
        others=least_curved[None],
    )


def _examine_hessian(objective: Objective, local: Local) -> tuple[Array, Array]:
    """The direction of least curvature, and Newton's step, or NaN if the Hessian is not definite.

    In high dimension, or if the whole Hessian would take more memory than the metric does, it looks
    at a subspace only. That is enough to find a way off a saddle.
    """
    xp, size, dtype = namespace(local.point), local.point.size, local.point.dtype
    entries = sum(leaf.size for leaf in jax.tree.leaves(local.expansion.metric))
    is_complete = size <= (MAX_FRAME_DIMENSION if size**2 <= entries else _SUBSPACE)
    frame = xp.eye(size, dtype=dtype) if is_complete else generic((size, _SUBSPACE), dtype)
    frame = frame * (local.is_free / or_one(local.norms))[:, None]
    hessian = finite_part(objective.hessian(local.point, frame))
    units = diagonal_scale(hessian)
    values, axes = xp.linalg.eigh(hessian / units / units[:, None] + xp.diag(~hessian.any(0)))
    axes = matmul(frame / units, axes)
    is_definite = is_complete & (values[0] > rounding_tolerance(values))
    newton = -matmul(axes, matmul(local.gradient, axes) / values)
    return axes[:, 0], xp.where(is_definite, newton, xp.nan)
