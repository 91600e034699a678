"""Sets and moves variance parameters through a signal-to-noise ratio, whatever their link or unit.

An effect's *log SNR* is the logarithm of the data's information on it over its prior precision.
For a random intercept with n rows it is log(n σ_u² / σ²). Far above 0 the data decide the effect,
and far below 0 it is shrunk to its mean. It has no unit, and is the same for `u[g]` with the scale
`s` as for `s * u[g]` with the scale 1.
"""

from typing import NamedTuple

import numpy as np

from dualflat.fitting.bounds import Limits
from dualflat.fitting.latent.joint import Joint

STRIDE = 4.0
"""A long step in the log SNR, which multiplies a standard deviation by e². A longer one would
reach a variance of 0 sooner, but could step over a maximum."""
_MAX_MOVES = 5
"""How often a parameter may be moved towards its target log SNR."""
_NEAR_TARGET = 0.5
"""A mean log SNR this near its target is good enough for a start."""
_DIFFERENCE = 1e-3
"""The step of the central differences that find a `Scale`."""


class Scale(NamedTuple):
    """How the mean log SNR of some effects depends on one parameter t.

    It is `rate` t for a logarithm of a scale, and `rate` log t if t `is_power` of a scale.
    """

    is_affected: np.ndarray
    rate: float
    is_power: bool

    def slope(self, value: float) -> float:
        """Return the derivative of the log SNR at t = `value`."""
        return self.rate / value if self.is_power else self.rate

    def moved(self, value: float, change: float) -> float:
        """Return the t at which the log SNR is higher by `change` than at `value`."""
        return value * np.exp(change / self.rate) if self.is_power else value + change / self.rate


Scales = dict[int, Scale]
"""The `Scale` of each parameter that has one, by its index among those not integrated out."""


def with_log_snr(
    joint: Joint, point: np.ndarray, limits: Limits, target: float
) -> tuple[np.ndarray, Scales]:
    """Move each free variance parameter until its effects have the mean log SNR `target`.

    A parameter that cannot shrink its effects, such as a correlation, is left as it is.

    Returns:
        The moved point over all parameters, and the `Scales` that were found on the way.
    """
    snr, scales = _SignalToNoise(joint, point), {}
    is_free = joint.structure.is_variance[joint.outer] & ~limits.is_fixed
    for i in map(int, np.flatnonzero(is_free)):
        index, bounds = joint.outer[i], (limits.lower[i], limits.upper[i])
        for _ in range(_MAX_MOVES):
            if (scale := snr.scale_of(index)) is None:
                break
            scales[i], gap = scale, target - snr.logs[scale.is_affected].mean()
            value = np.clip(scale.moved(snr.point[index], gap), *bounds)
            if abs(gap) < _NEAR_TARGET or not snr.move(index, value, scale.is_affected):
                break
            if abs(target - snr.logs[scale.is_affected].mean()) < _NEAR_TARGET:
                break
    return snr.point, scales


class _SignalToNoise:
    """The `logs` of all effects' SNRs, at a `point` that is moved one parameter at a time."""

    def __init__(self, joint: Joint, point: np.ndarray):
        self._joint, structure = joint, joint.structure
        self.point, self._information = point, self._information_at(point)
        # A factor of exactly 0 on the effects is a saddle of the likelihood, where the SNR is 0.
        is_zero_factor = structure.is_variance & structure.in_rows & (point == 0)
        if is_zero_factor.any() and not self._information[structure.is_effect].all():
            self.point = np.where(is_zero_factor, structure.probe, point)
            self._information = self._information_at(self.point)
        self.logs = self._logs_at(self.point, self._information)

    def scale_of(self, index: int) -> Scale | None:
        """Return the parameter's `Scale`, or `None` if it does not act as one.

        A power needs a difference relative to its value. A logarithm near 0 needs an absolute one.
        """
        for size in dict.fromkeys([abs(self.point[index]), 1.0]):
            if size and (scale := self._scale_by_differences(index, _DIFFERENCE * size)):
                return scale
        return None

    def _scale_by_differences(self, index: int, step: float) -> Scale | None:
        """Fit a `Scale` to central differences, and keep it if it predicts a whole stride."""
        value = self.point[index]
        behind, ahead = (self._trial(index, value + sign * step)[2] - self.logs for sign in (-1, 1))
        is_affected = np.isfinite(behind + ahead) & (ahead != 0)
        if not is_affected.any():
            return None
        behind, ahead = behind[is_affected].mean(), ahead[is_affected].mean()
        slope, curvature = (ahead - behind) / (2 * step), (ahead + behind) / step**2
        is_power = bool(value * curvature / slope < -0.5)  # It is −1 for log t, and 0 for t.
        scale = Scale(is_affected, slope * value if is_power else slope, is_power)
        changes = self._trial(index, scale.moved(value, -STRIDE))[2] - self.logs
        return scale if abs(changes[is_affected].mean() + STRIDE) < STRIDE / 3 else None

    def move(self, index: int, value: float, is_affected: np.ndarray) -> bool:
        """Set a parameter if its effects keep a finite log SNR, and return whether it was set."""
        point, information, logs = self._trial(index, value)
        if is_finite := bool(np.isfinite(logs[is_affected]).all()):
            self.point, self._information, self.logs = point, information, logs
        return is_finite

    def _trial(self, index: int, value: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the point, the information and the log SNRs, with one parameter changed."""
        point = self.point.copy()
        point[index] = value
        in_rows = self._joint.structure.in_rows[index]
        information = self._information_at(point) if in_rows else self._information
        return point, information, self._logs_at(point, information)

    def _information_at(self, point: np.ndarray) -> np.ndarray:
        joint = self._joint
        return np.abs(joint.structure.rows.hessian(point, joint.is_inner).metric.diagonal())

    def _logs_at(self, point: np.ndarray, information: np.ndarray) -> np.ndarray:
        structure = self._joint.structure
        precision = structure.random.precision_diagonal(structure.prior.at(point).precision)
        return np.log(information) - np.log(precision)
