"""The quadratic model of an objective at one point, with the scales that follow from it."""

from typing import NamedTuple

from jax import Array

from dualflat.metrics import Metric
from dualflat.numerics.control import when
from dualflat.numerics.linalg import epsilon, namespace, norm, or_one
from dualflat.numerics.tolerances import rounding_tolerance
from dualflat.solve.certificate.survey import rounding_error
from dualflat.solve.objective import Expansion, Objective


class Local(NamedTuple):
    """An objective's expansion at a point, restricted to the parameters that can still move.

    A parameter is *held* fixed if the natural gradient is too small to change its last digit. The
    others are then optimised given it, and its size does not count towards their rounding error.
    """

    point: Array
    expansion: Expansion
    is_free: Array
    """False for each parameter that is held."""
    norms: Array
    """The square roots of the metric's diagonal."""

    @property
    def size(self) -> Array:
        """The length of the free parameters in the units of `norms`, in which nothing cancels."""
        return norm(self.is_free * self.norms * self.point)

    @property
    def noise(self) -> Array:
        """The change in the loss that rounding can explain."""
        return rounding_error(self.expansion.magnitude, self.size, self.expansion.unit)

    @property
    def gradient(self) -> Array:
        """The gradient, with zeros for the held parameters."""
        return self.is_free * self.expansion.gradient

    @property
    def metric(self) -> Metric:
        """The metric on the free parameters."""
        whole = self.expansion.metric
        return when(~self.is_free.all(), lambda: whole.restricted(self.is_free), whole)

    def freeing(self, more: Array) -> "Local":
        """Return the same expansion, with the parameters of the mask `more` set free."""
        return self._replace(is_free=self.is_free | more)


def expand_at(objective: Objective, point: Array, *, robust: bool) -> Local:
    """Expand the objective at a point, and find which parameters are free to move."""
    xp, point = namespace(point), point.astype(objective.dtype)
    expansion = objective.expand(point, robust=robust)
    digits = epsilon(point) * abs(point)
    norms = expansion.metric.norms()
    is_coarse = digits * norms > rounding_tolerance(point) * expansion.unit

    def moves() -> Array:
        natural = expansion.metric.factorize(or_one(norms))(0.0)(expansion.gradient)
        return ~is_coarse | (point - natural != point)

    is_free = when(is_coarse.any(), moves, xp.ones(point.shape, bool))
    return Local(point, expansion, is_free, norms)


def newton_step(objective: Objective, local: Local) -> Array:
    """Return Newton's step in the free parameters, or NaN unless their Hessian is definite."""
    units = local.is_free / or_one(local.norms)
    is_ignored = (units == 0) | (local.norms == 0)
    solve = objective.newton_solver(local.point, units, is_ignored.astype(units.dtype))
    return -units * solve(units * local.gradient)
