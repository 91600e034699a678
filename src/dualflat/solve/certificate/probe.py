"""Measuring the loss along rays from a point, and telling real changes from rounding error."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
from jax import Array

from dualflat.numerics.control import map_rows, select, when
from dualflat.numerics.linalg import epsilon, namespace, norm
from dualflat.solve.certificate.rays import MARGIN, Bracket, Ray, first_change
from dualflat.solve.certificate.survey import Survey

SMOOTH_ORDER = 1.5
"""The order of growth that separates a kink (order 1) from a smooth stationary point (order 2)."""

Attains = Callable[[Array, Array], Array]
"""A test of whether a level ray, from one point to another, converges to a point of the domain's
boundary. If the domain includes its boundary, that point is a minimum."""


class Landscape(Protocol):
    """A loss, with its directional derivatives."""

    def loss(self, point: Array) -> Array: ...

    def slope(self, point: Array, v: Array) -> Array: ...


class RayScan(NamedTuple):
    """Where the loss first changes along a ray, and how fast. A first axis may run over rays."""

    row: Array
    """The ray's index in `LossProbe.rays`."""
    bracket: Bracket
    """The loss is level up to `near`, and has changed at `far`."""
    order: Array
    """The k for which the change grows as distanceᵏ there, or NaN."""

    @property
    def falls(self) -> Array:
        return (self.bracket.far_change < 0) & (self.bracket.far_change > -np.inf)

    @property
    def rises(self) -> Array:
        return (self.bracket.far_change > 0) & (self.bracket.far_change < np.inf)

    @property
    def leaves_domain(self) -> Array:
        return ~(abs(self.bracket.far_change) < np.inf)


@dataclass(frozen=True)
class LossProbe:
    """The loss around one point, with the rays along which it is examined."""

    landscape: Landscape
    survey: Survey
    rays: Ray
    attains: Attains | None
    """The test for a minimum on the boundary, or `None` if the domain is open."""
    loss: Array
    """The loss at the point."""
    threshold: Array
    """The smallest change of the loss near the point that is not put down to rounding."""

    @classmethod
    def at(cls, landscape: Landscape, survey: Survey, attains: Attains | None) -> "LossProbe":
        """Measure the loss and its rounding error at the survey's point."""
        loss, noise = survey.measure(landscape.loss)
        return cls(landscape, survey, survey.rays(), attains, loss, MARGIN * noise)

    @property
    def has_closed_domain(self) -> bool:
        return self.attains is not None

    def change(self, ray: Ray, distance: Array) -> tuple[Array, Array]:
        """Return the change of the loss at a distance along a ray, and the threshold there."""
        moved = ray.at(distance)
        change = self.landscape.loss(moved) - self.loss
        return change, self._threshold_at(moved, ray.may_cancel, is_rise=change > 0)

    def scan(self, row: Array) -> RayScan:
        """Follow one of the rays until the loss changes."""
        xp, ray = namespace(self.loss), self.rays.row(row)
        bracket = first_change(ray, partial(self.change, ray), xp.sqrt(MARGIN * self.threshold))
        # Far along a curved ray, terms can cancel that do not cancel at the point.
        is_suspect = (ray.rate > 0) & (bracket.far < xp.inf)
        is_noise = when(is_suspect, partial(self._is_noise, ray, bracket), is_suspect)
        bracket = select(is_noise, Bracket.open_from(bracket.far, 0 * self.loss), bracket)

        scan = RayScan(row, bracket, xp.nan * self.loss)
        at_double = when(
            scan.rises | scan.falls, lambda: self.change(ray, 2 * bracket.far)[0], scan.order
        )
        # The boundary of a closed domain may hide the order, but it is no sign of a tail or a kink.
        is_hidden = scan.rises & xp.isnan(at_double) & self.has_closed_domain
        order = xp.where(is_hidden, SMOOTH_ORDER, xp.log2(at_double / bracket.far_change))
        return scan._replace(order=order)

    def _threshold_at(self, moved: Array, may_cancel: Array, is_rise: Array) -> Array:
        """Return the smallest real change at the point `moved`, where rounding errors are larger.

        A prediction there is a sum of large terms that cancel, which leaves an error e. A squared
        residual r² then errs by about e r + e².
        """
        xp, survey, eps = namespace(moved), self.survey, epsilon(moved)
        terms = norm(may_cancel * survey.norms * (moved - survey.point))
        error = 4 * eps * terms
        # In a square computed as r², e² can only raise the loss. An expanded one, a² − 2ab + b²,
        # errs by ε × terms² either way. The error measured at the point shows which the loss is.
        error_if_multiplied_out = eps * norm(survey.norms * survey.point) ** 2
        multiplied_out = terms * xp.fmin(1, self.threshold / error_if_multiplied_out)
        second_order = xp.where(survey.has_residuals, is_rise * error, multiplied_out)
        threshold = self.threshold + error * (survey.residual + 2 * second_order)
        # Once e exceeds a standard error, no rise is reliable: a link function may exponentiate e.
        is_unreliable = survey.has_residuals & ~survey.is_exact & (error > survey.residual)
        threshold = xp.where(is_unreliable & is_rise, xp.inf, threshold)
        return xp.fmin(threshold, np.finfo(moved.dtype).max)

    def _is_noise(self, ray: Ray, bracket: Bracket) -> Array:
        """Return whether the fourth difference at the bracket's far end rivals the change there."""
        xp = namespace(self.loss)
        distances = bracket.far * (1 + xp.arange(5, dtype=bracket.far.dtype) / 256)
        changes = map_rows(lambda distance: self.change(ray, distance)[0], distances)
        return abs(xp.diff(changes, 4)[0]) > abs(bracket.far_change) / 10
