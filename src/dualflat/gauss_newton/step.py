"""One Levenberg-Marquardt step that follows the geodesic of the Gauss-Newton metric.

Along that geodesic the residuals move on a straight line, as far as the model lets them. Its end
is the fixed point of d ↦ −J⁺(r(θ + d) − Jd), which needs residuals and no new Jacobian. The first
iterate is the plain step, and the second adds Transtrum and Sethna's geodesic acceleration.
Anderson's mixing speeds up the later ones.

The constants were chosen on the tuning problems of `benchmarks/equations`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from array_api_compat import array_namespace

from dualflat.gauss_newton.metric import Array, GaussNewtonMetric, Solve

FIRST_DAMPING = 1e-2
"""The first damping. The residuals are scaled so that the metric has a trace of about 1."""

_MAX_TRIALS = 12
_MAX_CORRECTIONS = 10
# The quality of a step is its gain over the gain that the linear model predicts.
_GOOD_ENOUGH = 0.75  # A further correction would cost more than it gains.
_GOOD, _POOR = 0.5, 0.1  # The damping falls above the first, and rises below the second.
_LINEAR = 1e-3  # A quality this close to 1 without a correction shows a linear model.
# A longer step can fit its own points, but it saturates units and so spoils the next steps.
_RADIUS = 0.1  # A share of the parameters' norm.
_LEAST_NORM = 10.0  # Smaller parameters count as this large, so that they can grow from 0.


class DampedStep(NamedTuple):
    displacement: Array
    """The step, which is 0 if no trial lowered the sum of squares."""
    damping: float
    """The damping with which the next step should start."""
    pseudo_inverse: Solve | None
    """The damped pseudo-inverse that gave the displacement, or `None` if no trial succeeded."""


def step(
    metric: GaussNewtonMetric,
    point: Array,
    residuals: Array,
    residuals_after: Callable[[Array], Array],
    damping: float,
    momentum: Array | None = None,
) -> DampedStep:
    """A displacement of `point` that lowers the sum of squares of the residuals.

    Args:
        residuals_after: The residuals after a displacement. They may be NaN.
        momentum: The damping pulls the displacement towards this vector, and not towards 0. In
            sample space that recalls what earlier points asked for, as in SPRING.
    """
    xp, jacobian = array_namespace(point), metric.jacobian
    radius = _RADIUS * max(math.sqrt(_square(point)), _LEAST_NORM)
    zero = xp.zeros_like(point)
    anchor = zero if momentum is None else momentum
    damping = max(damping, float(xp.finfo(point.dtype).eps) ** 2)
    loss, trial_damping = _square(residuals), damping

    for failures in range(_MAX_TRIALS):
        raised = trial_damping * 4 * 2**failures
        if (inverse := metric.pseudo_inverse(trial_damping)) is None:
            trial_damping = raised
            continue

        def pull(displacement: Array, after: Array, inverse: Solve = inverse) -> Array:
            return anchor - inverse(after - jacobian @ (displacement - anchor))  # noqa: B023

        displacement = pull(zero, residuals)
        change, after = jacobian @ displacement, residuals_after(displacement)
        predicted = -float(change @ (2 * residuals + change))
        length = math.sqrt(_square(displacement)) / radius
        is_linear = abs(loss - _square(after) - predicted) < _LINEAR * predicted
        if predicted > 0 and (length <= 1 or is_linear):
            goal = loss - _GOOD_ENOUGH * predicted
            displacement, after = _corrected(pull, residuals_after, displacement, after, goal)
            if (gain := loss - _square(after)) > 0:
                factor = 0.1 if is_linear else _easing(gain / predicted, length)
                return DampedStep(displacement, trial_damping * factor, inverse)
        trial_damping, anchor = raised, anchor / 2
    # If even the first trial was too short for rounding to show its gain, a longer one may.
    return DampedStep(zero, damping / 100, None)


def _corrected(
    pull: Callable[[Array, Array], Array],
    residuals_after: Callable[[Array], Array],
    displacement: Array,
    after: Array,
    goal: float,
) -> tuple[Array, Array]:
    """A displacement and its residuals, pulled towards the geodesic's end while the loss falls."""
    xp = array_namespace(displacement)
    images: list[Array] = []
    moves: list[Array] = []
    while goal < _square(after) < math.inf and len(images) < _MAX_CORRECTIONS:
        closer = pull(displacement, after)
        if not math.isfinite(_square(closer)):
            break
        images.append(closer)
        moves.append(closer - displacement)
        if len(images) > 1:
            of_images, of_moves = (
                xp.stack(a[:-1], axis=1) - a[-1][:, None] for a in (images, moves)
            )
            closer = closer - of_images @ (xp.linalg.pinv(of_moves) @ moves[-1])
        if not _square(new := residuals_after(closer)) < _square(after):
            break
        displacement, after = closer, new
    return displacement, after


def _easing(quality: float, length: float) -> float:
    """The factor on the damping after a step of this quality, and this share of the radius."""
    if quality > _GOOD:
        return min(max((length / 0.8) ** 2, 1 / 3), 1)
    return 2 if quality < _POOR else 1


def _square(vector: Array) -> float:
    return float(vector @ vector)
