"""Finding which bounds are active at the end of a fit, by the primal active-set method.

Along a valley of nearly dependent parameters, such as an intercept and the coefficient of a date,
the last part of the way to a bound lowers the loss by less than its rounding error. The steps then
end short of the bound, and one parameter cannot be put there unless the others follow. The gradient
is still accurate enough to show the way. So this module minimises the fit's quadratic model:
Newton's step, with the active bounds held, is followed to the first bound that blocks it, which
becomes active too.
"""

from typing import NamedTuple

from jax import Array

from dualflat.fitting.bounds import Bounded
from dualflat.metrics import Inverse
from dualflat.numerics.batches import run_on_host_if
from dualflat.numerics.control import when, while_loop
from dualflat.numerics.linalg import matmul, namespace, norm, or_one
from dualflat.solve.certificate.rays import MARGIN
from dualflat.solve.certificate.survey import rounding_error
from dualflat.solve.methods.levenberg_marquardt.survey import inverse_metric


class Face(NamedTuple):
    """A point on a face of the box of bounds, with the bounds that are active there."""

    point: Array
    sides: Array
    """−1 for a parameter on its lower bound, 1 for one on its upper, and otherwise 0."""
    inverse: Inverse
    """The inverse of the metric, with the parameters on their bounds held fixed."""

    def held(self, objective: Bounded) -> tuple[Bounded, Array]:
        """Return the objective with the active parameters fixed, and the point in its chart."""
        return objective.holding(self.sides, self.point)


def active_face(objective: Bounded, point: Array, sides: Array, has_converged: Array) -> Face:
    """Return the face that has the quadratic model's minimum, from the active `sides` so far."""
    limits = objective.chart.limits
    face = Face(point, sides, inverse_metric(*objective.holding(sides, point)))
    has_inactive_bound = (limits.is_limited & ~limits.is_fixed & (sides == 0)).any() & has_converged
    is_blocked = when(
        has_inactive_bound, lambda: _next_bound(objective, face)[1].any(), has_inactive_bound
    )
    return run_on_host_if(is_blocked, _with_blocking_bounds, (objective, face), face)


def _next_bound(objective: Bounded, face: Face) -> tuple[Array, Array]:
    """Follow Newton's step to the first bound that it meets.

    Returns:
        The point reached, and −1 or 1 for the parameter that has met its lower or upper bound. All
        are 0 if the whole step fits.
    """
    xp, limits, point = namespace(face.point), objective.chart.limits, face.point
    (held, z), frame = face.held(objective), face.inverse.frame
    if frame is None:
        _, gradient, metric, *_ = held.expand(z, robust=False)
        step = -metric.factorize(or_one(metric.norms()))(0.0)(gradient)
    else:
        step = -matmul(frame, matmul(held.gradient(z), frame))
    step = xp.where(held.chart.limits.is_fixed, 0, step)
    room = xp.where(step < 0, point - limits.lower, limits.upper - point)
    # Along a direction that changes nothing, the step is only rounding error.
    is_crossed = (room < abs(step)) & ~face.inverse.unidentified
    fractions = xp.where(is_crossed, room / or_one(abs(step)), 1)
    sides = xp.where(is_crossed & (fractions == fractions.min()), xp.sign(step), 0).astype(xp.int32)
    moved = xp.clip(point + fractions.min() * step, limits.lower, limits.upper)
    return limits.on_sides(sides, moved), sides


def _with_blocking_bounds(objective: Bounded, first: Face) -> Face:
    """Add blocking bounds one by one, while the loss rises by no more than its rounding error."""
    loss, _, metric, magnitude, unit, is_exact = objective.objective.expand(
        first.point, robust=False
    )
    highest = loss + MARGIN * rounding_error(magnitude, norm(metric.norms() * first.point), unit)

    def advance(state: tuple[Face, Array]) -> tuple[Face, Array]:
        face = state[0]
        point, added = _next_bound(objective, face)
        is_taken = added.any() & (objective.objective.loss(point) <= highest)

        def moved() -> Face:
            sides = face.sides + added
            return Face(point, sides, inverse_metric(*objective.holding(sides, point)))

        return when(is_taken, moved, face), is_taken

    return while_loop(lambda state: state[1], advance, (first, ~is_exact))[0]
