"""Telling a minimum from an asymptote, on a line along which the loss does not fall.

Far out along exp(−t), the loss is level to rounding ahead, and rises behind. The same is true at
the edge of a flat minimum, such as that of max(−t, 0)². The shape of the rise tells them apart.
A *line* is two opposite rays from the solver's last point, and a *tail* is such an asymptote.
"""

from typing import NamedTuple

from jax import Array

from dualflat.numerics.control import first_that_holds, when
from dualflat.numerics.linalg import epsilon, huge, namespace
from dualflat.solve.certificate.probe import LossProbe, RayScan
from dualflat.solve.certificate.rays import Ray
from dualflat.solve.status import Cause, code

HORIZON = 16
"""A ray counts as level for ever if it is level for this many times the distance at which the
opposite ray rises. A smaller value mistakes a lopsided minimum for an asymptote: at 16, it would
have to be 256 times as curved on one side. A larger one lets the error of the ray's direction hide
an asymptote."""
MAX_ORDER = 10
"""A loss that rises faster than this power of the distance counts as an exponential tail. A smaller
value mistakes flat minima such as t⁸ for tails, and a larger one misses tails."""


def judge_line(probe: LossProbe, ahead: RayScan, behind: RayScan) -> Array:
    """Return the `Cause` for which there is no minimum in the direction `ahead`, or `NONE`."""
    line = _RayPair(probe, probe.rays.row(ahead.row), probe.rays.row(behind.row), ahead, behind)
    is_suspect = behind.rises & (line.never_rises_ahead() | line.lies_between_tails())
    return when(is_suspect, line.cause, code(Cause.NONE, probe.loss))


class _RayPair(NamedTuple):
    """Two opposite rays from the point, and what the loss does along each."""

    probe: LossProbe
    forward: Ray
    backward: Ray
    ahead: RayScan
    behind: RayScan

    def cause(self) -> Array:
        """Return the verdict on a line that rises behind the point, and seems level ahead."""
        # The domain ends ahead sooner than the loss rises behind.
        is_at_edge = self._hits_boundary & (self.ahead.bracket.far < self.behind.bracket.far)
        cases = [
            ((self._has_flat_bottom() & ~is_at_edge) | self._has_minimum_ahead(), Cause.NONE),
            (is_at_edge, Cause.BOUNDARY),
            (self.never_rises_ahead(), Cause.RUNAWAY),
            (self._is_blurred_by_rounding(), Cause.NONE),
        ]
        return first_that_holds(cases, Cause.PLATEAU)

    def never_rises_ahead(self) -> Array:
        """Return whether the loss is level ahead up to the horizon or the end of the domain."""
        # A curved ray may also converge, with all its coordinates shrinking to 0.
        goes_out = (
            self._is_straight | (self.forward.at(self._horizon) / self.forward.origin > 2).any()
        )
        return (self._passes_horizon & goes_out) | self._hits_boundary

    def lies_between_tails(self) -> Array:
        """Return whether the loss rises exponentially on both sides, as around a plateau."""
        lower_order = namespace(self.probe.loss).minimum(self.ahead.order, self.behind.order)
        return self.ahead.rises & ~(lower_order <= MAX_ORDER)

    @property
    def _is_straight(self) -> Array:
        return self.forward.rate == 0

    @property
    def _hits_boundary(self) -> Array:
        return self.ahead.leaves_domain & self._is_straight

    @property
    def _horizon(self) -> Array:
        xp = namespace(self.probe.loss)
        return HORIZON * xp.where(self._is_straight, self.behind.bracket.far, 1 / self.forward.rate)

    @property
    def _passes_horizon(self) -> Array:
        return self.ahead.bracket.far > self._horizon

    def _has_flat_bottom(self) -> Array:
        """Return whether the rise behind is a power of the distance, and not an exponential.

        Three e-folding lengths back from where it rose, an exponential keeps 1/20 of its slope. A
        power up to the fourth keeps at most 1/64. The test draws the line at 1/50.
        """
        landscape, survey, ray = self.probe.landscape, self.probe.survey, self.backward
        _, _, distance, rise = self.behind.bracket
        slope = landscape.slope(ray.at(distance), ray.velocity(distance))
        nearer = distance - 3 * rise / slope
        has_levelled = abs(landscape.slope(ray.at(nearer), ray.velocity(nearer))) < slope / 50
        # Seen from further off than a standard error, a tail such as log(1 + eᵗ) is a hinge.
        is_close_enough = ~survey.has_residuals | survey.is_exact | (rise < survey.residual**2)
        return has_levelled & is_close_enough

    def _has_minimum_ahead(self) -> Array:
        """Return whether the loss rises ahead after all, or is least on a closed boundary."""
        probe, xp = self.probe, namespace(self.probe.loss)
        # The search ahead may have stepped over the horizon, so the loss is evaluated there.
        distance = xp.where(self._passes_horizon, self._horizon, self.ahead.bracket.near)
        change, threshold = probe.change(self.forward, distance)
        rises = change > 4 * self.behind.bracket.far_change
        # In low precision the rise behind is itself so large that this test is too lax. A rise of
        # more than a standard error's worth is never level.
        is_significant = change > xp.maximum(threshold, probe.survey.residual**2)
        rises |= is_significant & probe.survey.has_residuals & ~probe.survey.is_exact
        if probe.attains is None:
            return rises
        risen_point = self.backward.at(self.behind.bracket.far)
        # A curve on which the mirror map overflows has not been seen to stay level.
        is_unseen = ~self._is_straight & xp.isnan(change)
        # A rise that ends in an overflow comes from the error of the ray's direction.
        last_change = self.ahead.bracket.near_change
        overflows = (
            self._hits_boundary & (last_change > probe.threshold) & (last_change < huge(change))
        )
        return rises | probe.attains(risen_point, self.forward.at(distance)) | is_unseen | overflows

    def _is_blurred_by_rounding(self) -> Array:
        """Return whether the rise lies so far along a null direction that rounding blurs it."""
        probe = self.probe
        _, threshold = probe.change(self.backward, self.behind.bracket.far)
        return (threshold > probe.threshold / epsilon(threshold)) & ~probe.survey.has_residuals
