"""The quadratic model of a fit at its last point: the metric's inverse, and Newton's step."""

import jax
from jax import Array

from dualflat.metrics import DenseMetric, Inverse, Metric
from dualflat.metrics.base import MAX_FRAME_DIMENSION
from dualflat.numerics.control import when
from dualflat.numerics.linalg import (
    diagonal_scale,
    epsilon,
    finite_part,
    generic,
    matmul,
    namespace,
    norm,
    or_one,
)
from dualflat.numerics.tolerances import rank_tolerance, rounding_tolerance
from dualflat.solve.certificate.survey import Survey
from dualflat.solve.methods.levenberg_marquardt.local import Local
from dualflat.solve.objective import Objective

NEGLIGIBLE_DISTANCE = 1e-4
"""The distance from the optimum, in standard errors, at which a fit counts as converged. It changes
no reported digit that matters. A smaller one sends more fits to the costly search along rays."""
_SUBSPACE = 64
"""The number of directions in which a large Hessian is examined. Each costs one product with the
Hessian, and raises the chance of finding the way off a saddle."""

_inverse_of = jax.jit(lambda metric: metric.invert())  # Only for its shapes, which are cached.


def inverse_metric(objective: Objective, point: Array) -> Inverse:
    """Invert the metric at a point: by Cholesky if that is accurate, and otherwise by an SVD."""

    def attempt(robust: bool) -> Inverse:
        return invert(objective.expand(point, robust=robust).metric, point, robust)

    quick = attempt(robust=False)
    return when(quick.unidentified.any(), lambda: attempt(robust=True), quick)


def invert(metric: Metric, point: Array, robust: bool) -> Inverse:
    """Invert a metric by an SVD if `robust`, and otherwise by Cholesky.

    Where Cholesky is inaccurate or does not apply, every parameter is marked as unidentified, which
    tells the caller to use the robust form.
    """
    xp = namespace(point)
    if robust:
        inverse = metric.invert()
        return inverse._replace(rank=xp.int32(inverse.rank))
    if not isinstance(metric, DenseMetric):
        blank = jax.tree.map(lambda a: xp.zeros(a.shape, a.dtype), _inverse_of.eval_shape(metric))
        return blank._replace(rank=xp.int32(0), unidentified=~blank.unidentified)
    frame = metric.frame()
    variances = xp.sum(frame**2, axis=1)
    is_accurate = is_well_conditioned(variances, metric.diagonal())
    return Inverse(variances, frame, xp.int32(len(frame)), xp.full(len(frame), ~is_accurate))


def is_well_conditioned(variances: Array, diagonal: Array) -> Array:
    """Return whether Cholesky keeps half the digits, by the largest variance inflation factor."""
    return (variances * diagonal).max() < 1 / rounding_tolerance(diagonal)


def survey_at(objective: Objective, local: Local) -> Survey:
    """Describe a point to the convergence test, which chooses its rays from the result.

    The step is the natural gradient's or Newton's, whichever promises the smaller gain.
    """
    xp, gradient = namespace(local.point), local.gradient
    loss, _, _, _, unit, is_exact = local.expansion
    natural = -local.metric.factorize(or_one(local.norms))(0.0)(gradient) * local.is_free
    least_curved, newton = _examine_hessian(objective, local)
    steps = xp.stack([natural, newton])
    decreases = -matmul(steps, gradient) / 2
    best = xp.int32(decreases[1] < decreases[0])
    return Survey(
        point=local.point,
        gradient=gradient,
        norms=local.norms,
        is_free=local.is_free,
        noise=xp.maximum(local.noise, is_exact * loss),
        residual=unit,
        has_residuals=xp.array(True),
        newton=steps[best],
        decrease=decreases[best],
        is_stationary=decreases[best] <= (NEGLIGIBLE_DISTANCE * unit) ** 2 / 2,
        is_exact=is_exact,
        depth=xp.full_like(loss, xp.inf),
        weak=_weak_directions(local),
        others=least_curved[None],
    )


def _weak_directions(local: Local) -> Array:
    """Return the point's part along the metric's small eigenvalues, and the least eigenvector."""
    xp, point, norms = namespace(local.point), local.point, local.norms
    # Cholesky does not resolve eigenvalues below the first ridge. The second leaves only the least.
    ridges = xp.asarray([rounding_tolerance(point), rank_tolerance(point) ** 2], point.dtype)
    seeds = xp.stack([local.is_free * point, generic(point.shape, point.dtype) / or_one(norms)])
    weak, is_inert = local.expansion.metric.weak_parts(seeds, ridges), norms == 0
    # Beside a parameter that has no effect at all, tiny entries for the others are the ridge's.
    is_tiny = norm(norms * weak) < epsilon(point) ** (1 / 3) * norm(is_inert * weak)
    return weak * (is_inert | ~is_tiny[:, None])


def _examine_hessian(objective: Objective, local: Local) -> tuple[Array, Array]:
    """Return the Hessian's direction of least curvature, and Newton's step.

    The step is NaN unless the Hessian is positive definite. In high dimension, or if the Hessian
    would take more memory than the metric does, only a subspace is examined, and the step is NaN.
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
