"""Variances whose best value is 0, and parameters that the marginal likelihood does not depend on.

Both are held while the others are fitted, and both are judged again at the final point.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy

from dualflat.fitting.bounds import Limits
from dualflat.fitting.latent.covariances import FreeCovariance
from dualflat.fitting.latent.marginal import Marginal
from dualflat.fitting.latent.scales import STRIDE, Scale
from dualflat.numerics.linalg import epsilon, generic, or_one
from dualflat.numerics.tolerances import acceptance_tolerance, rank_tolerance
from dualflat.solve.certificate.rays import MARGIN
from dualflat.solve.objective import Sum

NEGLIGIBLE = 1e-8
"""A change of the log-likelihood that is not worth following."""
_WELL_KNOWN = 2.5
"""The information on a level above which a variance is clear of 0. It is that of five effects that
the data decide. More would search again in more fits, and less would miss more local optima."""
_SHARP = 1e-4
"""The share of a fitted spread that rounding may take. Past it, modes can no longer be found."""
_MAX_STRIDES = 40
_MAX_RETREATS = 5


def has_collapsed(marginal: Marginal, point: np.ndarray) -> bool:
    """Whether the effects reproduce rows so well that a fitted spread has shrunk to rounding."""
    mode, rows = marginal.at(point).mode, marginal.integral.joint.structure.rows.whole
    if mode.blur < _SHARP:
        return False
    digits = epsilon(point) * mode.point * generic(mode.point.shape, point.dtype)
    return bool(Sum((rows,), point.dtype).sharpness(mode.point, digits)[0] > _SHARP)


def is_doubtful(marginal: Marginal, point: np.ndarray) -> np.ndarray:
    """Which variance parameters the data say so little of that they may belong at a limit."""
    joint, slopes = marginal.integral.joint, marginal.level_slopes(point)
    information = np.sum(marginal.rough_root(point) ** 2, 0)
    is_scale = np.isin(np.arange(point.size), list(marginal.scales))
    is_clear = is_scale & (information > _WELL_KNOWN * slopes**2)
    return joint.structure.is_variance[joint.outer] & ~is_clear


def follow_variances(
    marginal: Marginal, point: np.ndarray, limits: Limits
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Minimise along the axis of each doubtful variance parameter, on every scale.

    Returns:
        The point; for each parameter, the sign of the way in which its variance goes to 0, if the
        loss is lowest there, or else 0; and which parameters have no effect either way.
    """
    sides, is_idle = np.zeros(point.size, int), np.zeros(point.size, bool)
    has_vanished = is_idle.copy()
    for leaf in marginal.leaves:  # All of a covariance can go to 0 with no one parameter doing so.
        point, is_zero = _walk(marginal, point, partial(_rescaled, marginal, leaf), -STRIDE, 1)
        has_vanished |= is_zero & np.isin(marginal.integral.joint.outer, leaf.indices)
    for index in map(int, np.flatnonzero(is_doubtful(marginal, point) & ~limits.is_fixed)):
        scale, value, is_level = marginal.scales.get(index), point[index], dict[int, bool]()
        move = partial(_along_axis, scale, index, limits)
        if scale is None:  # Its strides grow from a standard error, or from one unit of level.
            norm = np.linalg.norm(marginal.rough_root(point)[:, index])
            rate = max(norm, abs(marginal.level_slopes(point)[index])) or 1
            for sign in (1, -1):
                stride = sign * min(1 / rate, abs(value) or np.inf)
                point, is_level[sign] = _walk(marginal, point, move, stride, 2)
            is_idle[index] = has_vanished[index] or all(is_level.values())
        else:
            inwards = -int(np.sign(scale.slope(value)))
            point, is_level[-inwards] = _walk(marginal, point, move, STRIDE, 1)
            point, is_level[inwards] = _walk(marginal, point, move, -STRIDE, 1)
            is_level[inwards] |= has_vanished[index]
            is_idle[index] = all(is_level.values())
        sides[index] = 0 if is_idle[index] else sum(sign for sign in is_level if is_level[sign])
    return point, sides, is_idle


def _along_axis(scale: Scale | None, index: int, limits: Limits, point: Any, stride: float) -> Any:
    """The point after a change of one parameter, or of its level if it has a scale."""
    value = point[index] + stride if scale is None else scale.moved(point[index], stride)
    value = np.clip(value, limits.lower[index], limits.upper[index])
    return np.where(np.arange(point.size) == index, value, point)


def _rescaled(marginal: Marginal, leaf: FreeCovariance, point: Any, stride: float) -> Any:
    """The point after a change of the level of all of a leaf's effects."""
    whole, outer = marginal.integral.start.copy(), marginal.integral.joint.outer
    whole[outer] = point
    moved = leaf.with_root(whole, np.exp(stride / 2) * leaf.root(whole))
    return np.nan * point if moved is None else moved[outer]


def _walk(
    marginal: Marginal, point: np.ndarray, move: Callable[..., Any], stride: float, growth: float
) -> tuple[np.ndarray, bool]:
    """The lowest point of a ray, and whether the loss is level from there to the ray's end.

    Strides that grow are in a parameter's own unit. The others are in the level, and if they lower
    it they lead down an exponential tail, which stays level once it is so.
    """
    lowest, best, retreats = marginal.loss(point), point, 0
    is_tail, magnitude = growth == 1 and stride < 0, marginal.at(point).magnitude
    for _ in range(_MAX_STRIDES):
        if np.array_equal(trial := move(point, stride), point):  # The chart deals with a bound.
            return best, is_tail
        if not np.isfinite(change := marginal.loss(trial) - lowest):
            stride, growth, retreats = stride / 4, 1, retreats + 1
            if retreats == _MAX_RETREATS:
                break
            continue
        found: Any = marginal.integral.at(trial)
        least = max(NEGLIGIBLE, MARGIN * epsilon(trial) * found.magnitude)
        if change > least:
            return best, False
        if change < -least:
            lowest, best = lowest + change, trial
            marginal.integral.anchor(best)
        elif is_tail or (least > NEGLIGIBLE**0.5 and found.magnitude > 2 * magnitude):
            break  # From here on, rounding would hide any change.
        point, stride = trial, growth * stride
    return best, True


class Dependence(NamedTuple):
    """Directions along which the likelihood does not change."""

    is_spare: np.ndarray
    """One parameter of each direction, which is held."""
    directions: np.ndarray
    """The directions, as columns."""
    is_involved: np.ndarray

    def unless_changed(self, found: "Dependence") -> "Dependence":
        """This one if the other has as many directions, so that the same parameters stay held."""
        return self if self.is_spare.sum() == found.is_spare.sum() else found

    @classmethod
    def none(cls, size: int) -> "Dependence":
        return cls.of(np.zeros((size, 0)), np.ones(size))

    @classmethod
    def of(cls, scaled: np.ndarray, units: Any) -> "Dependence":
        """Return the dependence along some directions.

        They are given in those units, in which no coordinate is favoured.
        """
        is_spare = np.zeros(len(scaled), bool)
        if scaled.size:
            scaled = np.linalg.qr(scaled)[0]
            is_spare[scipy.linalg.qr(scaled.T, pivoting=True)[2][: scaled.shape[1]]] = True
        is_involved = np.sum(scaled**2, 1) > acceptance_tolerance(units)
        return cls(is_spare, scaled / units[:, None], is_involved)


def dependent_coefficients(
    marginal: Marginal, point: np.ndarray, is_free: np.ndarray
) -> Dependence:
    """Coefficients that depend linearly on each other, or on a flat direction of a law.

    A direction that has no length only here, as on a plateau, is left to the certificate.
    """
    joint, whole = marginal.integral.joint, marginal.at(point).mode.point
    is_among = is_free & ~joint.structure.is_variance[joint.outer]
    # Where effects can take a coefficient's place, only rounding is left of its own length.
    pooled = joint.structure.rows.root_along(
        whole, joint.structure.following_means(whole, joint.outer)
    )
    root = marginal.rough_root(point)
    units = or_one(np.maximum(np.linalg.norm(pooled, axis=0), np.linalg.norm(root, axis=0)))
    _, values, axes = np.linalg.svd(np.vstack([root * is_among / units, np.diag(~is_among)]))

    def is_level(axis: np.ndarray) -> bool:
        leader = np.argmax(abs(axis))
        step = 2 * (1 + abs(point[leader])) * axis / units / (axis / units)[leader]
        changes = [marginal.loss(point + sign * step) - marginal.loss(point) for sign in (1, -1)]
        return bool(np.max(np.abs(changes)) < NEGLIGIBLE**0.5)

    flat = [axis for axis in axes[values < rank_tolerance(values)] if is_level(axis)]
    return Dependence.of(np.reshape(flat, (-1, point.size)).T, units)


def dependent_variances(marginal: Marginal, point: np.ndarray) -> Dependence:
    """Variances that can trade places with each other or with the noise, by the Hessian."""
    joint, hessian = marginal.integral.joint, marginal.curvature(point)
    units = or_one(np.linalg.norm(hessian.dual, axis=0))
    flat = hessian.frame[:, hessian.values == 0] * units[:, None]
    shares = np.sum(flat[joint.structure.is_variance[joint.outer]] ** 2, 0) / np.sum(flat**2, 0)
    return Dependence.of(flat[:, shares > acceptance_tolerance(flat) ** 0.5], units)
