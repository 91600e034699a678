"""One Levenberg-Marquardt step with geodesic acceleration (Transtrum and Sethna, 2012).

The plain step is d = −J⁺r(θ), for the residuals r and the damped pseudo-inverse J⁺ of their
Jacobian. Where the model is curved, the residuals at θ + d differ from the predicted r(θ) + Jd.
Iterating d ↦ −J⁺(r(θ + d) − Jd) corrects that with new residuals only, and no new Jacobian or
factorisation. The first correction is the geodesic acceleration. Anderson mixing speeds up the
later ones.

The constants were chosen on the tuning problems of `benchmarks/equations`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from array_api_compat import array_namespace

from dualflat.gauss_newton.metric import Array, GaussNewtonMetric, Solve

FIRST_DAMPING = 1e-2
"""The damping to start from, if the residuals are scaled so that JᵀJ has a trace of about 1."""

_MAX_TRIALS = 12  # Each trial of a damping costs a factorisation.
_MAX_CORRECTIONS = 10  # Each correction costs an evaluation of the residuals.
# The gain ratio is a step's decrease of the loss over the decrease that the linear model predicts.
_SUFFICIENT_RATIO = 0.75  # Above it, a further correction would cost more than it gains.
_GOOD_RATIO, _POOR_RATIO = 0.5, 0.1  # The damping falls above the first, and rises below the other.
_LINEAR_TOLERANCE = 1e-3  # A plain step with a ratio this close to 1 shows a linear model.
# The trust radius, as a share of the parameters' norm. A longer step can fit its own points, but it
# saturates the network's units and so spoils the next steps. A linear model has no such limit.
_RADIUS = 0.1
_MIN_NORM = 10.0  # A smaller norm counts as this large, so that parameters can grow from 0.


class DampedStep(NamedTuple):
    """The result of `levenberg_marquardt_step`."""

    displacement: Array
    """The step, which is 0 if no trial lowered the sum of squares."""
    damping: float
    """The damping with which the next step should start."""
    pseudo_inverse: Solve | None
    """The damped pseudo-inverse that gave the displacement, or `None` if no trial succeeded."""


def levenberg_marquardt_step(
    metric: GaussNewtonMetric,
    theta: Array,
    residuals: Array,
    residuals_after: Callable[[Array], Array],
    damping: float,
    momentum: Array | None = None,
) -> DampedStep:
    """Raise the damping until a step lowers the sum of squares of the residuals, and return it.

    Args:
        metric: The Gauss-Newton matrix at `theta`.
        theta: The parameters, as a vector.
        residuals: The vector of residuals at `theta`.
        residuals_after: It maps a displacement d to the residuals at `theta + d`, which may be NaN.
        damping: The damping to try first.
        momentum: The damping pulls the step towards this vector, and not towards 0. With fewer
            residuals than parameters, that keeps what earlier batches have shown, as in SPRING
            (Goldshlager, Abrahamsen and Lin, 2024).
    """
    xp, jacobian = array_namespace(theta), metric.jacobian
    radius = _RADIUS * max(math.sqrt(_squared_norm(theta)), _MIN_NORM)
    zero = xp.zeros_like(theta)
    centre = zero if momentum is None else momentum
    damping = max(damping, float(xp.finfo(theta.dtype).eps) ** 2)
    loss, trial_damping = _squared_norm(residuals), damping

    for failures in range(_MAX_TRIALS):
        if (inverse := metric.pseudo_inverse(trial_damping)) is not None:
            correct = partial(_correct, jacobian, inverse, centre)
            displacement = correct(zero, residuals)
            change, after = jacobian @ displacement, residuals_after(displacement)
            predicted = -float(change @ (2 * residuals + change))
            length = math.sqrt(_squared_norm(displacement)) / radius
            is_linear = abs(loss - _squared_norm(after) - predicted) < _LINEAR_TOLERANCE * predicted
            if predicted > 0 and (length <= 1 or is_linear):
                goal = loss - _SUFFICIENT_RATIO * predicted
                displacement, after = _refine(correct, residuals_after, displacement, after, goal)
                if (gain := loss - _squared_norm(after)) > 0:
                    factor = 0.1 if is_linear else _damping_factor(gain / predicted, length)
                    return DampedStep(displacement, trial_damping * factor, inverse)
            centre = centre / 2  # More damping would otherwise lead to the momentum, and not to 0.
        trial_damping *= 4 * 2**failures
    # Perhaps even the first trial was too short for its gain to show above rounding.
    return DampedStep(zero, damping / 100, None)


def _correct(
    jacobian: Array, inverse: Solve, centre: Array, displacement: Array, after: Array
) -> Array:
    """Return the d that minimises ‖after + J(d − displacement)‖² + λ‖d − centre‖².

    `after` holds the residuals after `displacement`, and `inverse` is J⁺ at the damping λ.
    """
    return centre - inverse(after - jacobian @ (displacement - centre))


def _refine(
    correct: Callable[[Array, Array], Array],
    residuals_after: Callable[[Array], Array],
    displacement: Array,
    after: Array,
    goal: float,
) -> tuple[Array, Array]:
    """Iterate `correct` with Anderson mixing, until the loss is at most `goal` or stops falling.

    Return the best displacement, and the residuals after it.
    """
    xp = array_namespace(displacement)
    iterates: list[Array] = []
    corrections: list[Array] = []
    while goal < _squared_norm(after) < math.inf and len(iterates) < _MAX_CORRECTIONS:
        trial = correct(displacement, after)
        if not math.isfinite(_squared_norm(trial)):
            break
        iterates.append(trial)
        corrections.append(trial - displacement)
        if len(iterates) > 1:  # Mix the iterates so that their mixed correction is least.
            iterate_changes, correction_changes = (
                xp.stack(a[:-1], axis=1) - a[-1][:, None] for a in (iterates, corrections)
            )
            trial = trial - iterate_changes @ (xp.linalg.pinv(correction_changes) @ corrections[-1])
        if not _squared_norm(after_trial := residuals_after(trial)) < _squared_norm(after):
            break
        displacement, after = trial, after_trial
    return displacement, after


def _damping_factor(gain_ratio: float, length: float) -> float:
    """Return the factor on the damping after a step whose `length` is in trust radii."""
    if gain_ratio > _GOOD_RATIO:  # Lower it, but not so far that the next step leaves the radius.
        return min(max((length / 0.8) ** 2, 1 / 3), 1)
    return 2 if gain_ratio < _POOR_RATIO else 1


def _squared_norm(vector: Array) -> float:
    return float(vector @ vector)
