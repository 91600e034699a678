"""Detects estimates on the boundary: a variance of 0, a correlation of ±1, or no noise at all.

In a parameter such as a log standard deviation, that boundary lies at infinity, and the likelihood
flattens on the way. Gradients then say nothing, so each such parameter is searched in long strides.
Those are measured in the *log SNR*, the log of the data's information on an effect over its prior
precision.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dualflat.fitting.bounds import Limits
from dualflat.fitting.latent.correlated import FreeCovariance
from dualflat.fitting.latent.marginal import Marginal
from dualflat.fitting.latent.scales import STRIDE, Scale
from dualflat.numerics.linalg import epsilon, generic
from dualflat.solve.certificate.rays import MARGIN
from dualflat.solve.objective import Sum

NEGLIGIBLE = 1e-8
"""A change of the log-likelihood that is not worth following."""
_WELL_INFORMED = 2.5
"""A variance is clear of 0 if the information on its logarithm exceeds this, which five well
observed effects give. More would search again in more fits, and less would miss more maxima."""
_COLLAPSED = 1e-4
"""No mode can be found once a prediction's rounding exceeds this share of its spread."""
_MAX_STRIDES = 40
_MAX_RETREATS = 5
"""How often a search may quarter its stride because the loss is not finite."""


def has_collapsed(marginal: Marginal, point: np.ndarray) -> bool:
    """Return whether the effects fit rows so well that a response's spread is down to rounding."""
    mode, rows = marginal.at(point).mode, marginal.integral.joint.structure.rows.whole
    if mode.resolution < _COLLAPSED:  # This bound saves a pass over the rows.
        return False
    last_digits = epsilon(point) * mode.point * generic(mode.point.shape, point.dtype)
    return bool(Sum((rows,), point.dtype).sharpness(mode.point, last_digits)[0] > _COLLAPSED)


def is_weakly_informed(marginal: Marginal, point: np.ndarray) -> np.ndarray:
    """Return which variance parameters the data say so little of that they may be at a limit."""
    joint, slopes = marginal.integral.joint, marginal.log_snr_slopes(point)
    information = np.sum(marginal.information_root(point) ** 2, 0)
    is_scale = np.isin(np.arange(point.size), list(marginal.scales))
    is_clear_of_zero = is_scale & (information > _WELL_INFORMED * slopes**2)
    return joint.structure.is_variance[joint.outer] & ~is_clear_of_zero


def search_variance_axes(
    marginal: Marginal, point: np.ndarray, limits: Limits
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Minimise the loss along the whole axis of each weakly informed variance parameter in turn.

    Returns:
        The lowest point found; −1 or 1 for each parameter whose loss is lowest at its lower or
        upper limit, and otherwise 0; and which parameters have no effect in either direction.
    """
    sides, (is_inert, has_vanished) = np.zeros(point.size, int), np.zeros((2, point.size), bool)
    for covariance in marginal.covariances:  # A matrix can go to 0 with no one parameter doing so.
        shrink = partial(_rescaled, marginal, covariance)
        point, is_zero = _search_ray(marginal, point, shrink, -STRIDE, growth=1)
        has_vanished |= is_zero & np.isin(marginal.integral.joint.outer, covariance.indices)

    for index in map(int, np.flatnonzero(is_weakly_informed(marginal, point) & ~limits.is_fixed)):
        scale, value = marginal.scales.get(index), point[index]
        move, is_flat = partial(_along_axis, scale, index, limits), dict[int, bool]()
        if scale is None:  # The strides double from a standard error, or from a unit of log SNR.
            norm = np.linalg.norm(marginal.information_root(point)[:, index])
            rate = max(norm, abs(marginal.log_snr_slopes(point)[index])) or 1
            stride = min(1 / rate, abs(value) or np.inf)
            for sign in (1, -1):
                point, is_flat[sign] = _search_ray(marginal, point, move, sign * stride, growth=2)
            is_inert[index] = has_vanished[index] or all(is_flat.values())
        else:
            to_zero = -int(np.sign(scale.slope(value)))
            point, is_flat[-to_zero] = _search_ray(marginal, point, move, STRIDE, growth=1)
            point, is_flat[to_zero] = _search_ray(marginal, point, move, -STRIDE, growth=1)
            is_flat[to_zero] |= has_vanished[index]
            is_inert[index] = all(is_flat.values())
        sides[index] = 0 if is_inert[index] else sum(sign for sign in is_flat if is_flat[sign])
    return point, sides, is_inert


def _along_axis(scale: Scale | None, index: int, limits: Limits, point: Any, stride: float) -> Any:
    """Move one parameter within its bounds, by `stride` in its log SNR or else in its own unit."""
    value = point[index] + stride if scale is None else scale.moved(point[index], stride)
    value = np.clip(value, limits.lower[index], limits.upper[index])
    return np.where(np.arange(point.size) == index, value, point)


def _rescaled(marginal: Marginal, covariance: FreeCovariance, point: Any, stride: float) -> Any:
    """Return the point with a covariance multiplied by exp(`stride`), or NaN if none exists."""
    whole, outer = marginal.integral.start.copy(), marginal.integral.joint.outer
    whole[outer] = point
    moved = covariance.with_root(whole, np.exp(stride / 2) * covariance.root(whole))
    return np.nan * point if moved is None else moved[outer]


def _search_ray(
    marginal: Marginal, point: np.ndarray, move: Callable[..., Any], stride: float, growth: float
) -> tuple[np.ndarray, bool]:
    """Apply `move(point, stride)` until the loss rises, with strides that grow by `growth`.

    Returns:
        The lowest point, and whether the loss stays flat from there to the end of the ray.
    """
    lowest, best, retreats = marginal.loss(point), point, 0
    first_magnitude = marginal.at(point).magnitude
    # Equal strides down in a log SNR follow an exponential tail, which stays flat once it is flat.
    is_tail = growth == 1 and stride < 0
    for _ in range(_MAX_STRIDES):
        if np.array_equal(trial := move(point, stride), point):  # It has met the user's bound.
            return best, is_tail
        if not np.isfinite(change := marginal.loss(trial) - lowest):
            stride, growth, retreats = stride / 4, 1, retreats + 1
            if retreats == _MAX_RETREATS:
                break
            continue
        evaluation: Any = marginal.integral.at(trial)
        noise = max(NEGLIGIBLE, MARGIN * epsilon(trial) * evaluation.magnitude)
        if change > noise:
            return best, False
        if change < -noise:
            lowest, best = lowest + change, trial
            marginal.integral.anchor(best)
        elif is_tail or (noise > NEGLIGIBLE**0.5 and evaluation.magnitude > 2 * first_magnitude):
            break  # From here on, rounding would hide any change.
        point, stride = trial, growth * stride
    return best, True
