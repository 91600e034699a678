"""The bounds that are active in the quadratic model of a fit, at the point where it has ended.

Along a valley of nearly dependent parameters, such as an intercept and the coefficient of a date,
the last of the way to a bound gains less than rounding hides. The steps then end short of it, and
one parameter cannot be put there unless the others follow. The gradient still resolves that way,
so the primal active-set method for quadratic programs completes it: Newton's step, with the active
bounds held, is followed to the first bound that blocks it, which becomes active too.
"""

from typing import NamedTuple

from jax import Array

from dualflat.fitting.bounds import Bounded
from dualflat.metrics import Inverse
from dualflat.numerics.batches import seldom
from dualflat.numerics.control import when, while_loop
from dualflat.numerics.linalg import matmul, namespace, norm, or_one
from dualflat.solve.certificate.rays import MARGIN
from dualflat.solve.certificate.survey import rounding_error
from dualflat.solve.methods.levenberg_marquardt.survey import inverse_metric


class Face(NamedTuple):
    """A point, and the bounds that are held there."""

    point: Array
    sides: Array
    """−1 for a parameter on its lower bound, 1 for one on its upper, and otherwise 0."""
    inverse: Inverse
    """The inverse of the metric of `held`."""

    def held(self, objective: Bounded) -> tuple[Bounded, Array]:
        """The objective with those parameters fixed and no bounds, and the point in its chart."""
        return objective.holding(self.sides, self.point)


def active_face(objective: Bounded, point: Array, sides: Array, has_converged: Array) -> Face:
    """The face on which the model's minimum lies, from the `sides` that are known to be active."""
    limits = objective.chart.limits
    face = Face(point, sides, inverse_metric(*objective.holding(sides, point)))
    is_loose = (limits.is_limited & ~limits.is_fixed & (sides == 0)).any() & has_converged
    is_blocked = when(is_loose, lambda: _next_bound(objective, face)[1].any(), is_loose)
    return seldom(is_blocked, _completed, (objective, face), face)


def _next_bound(objective: Bounded, face: Face) -> tuple[Array, Array]:
    """Where Newton's step first meets a bound, and the side that it meets, or zeros if none."""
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
    shares = xp.where(is_crossed, room / or_one(abs(step)), 1)
    sides = xp.where(is_crossed & (shares == shares.min()), xp.sign(step), 0).astype(xp.int32)
    moved = xp.clip(point + shares.min() * step, limits.lower, limits.upper)
    return limits.on_sides(sides, moved), sides


def _completed(objective: Bounded, first: Face) -> Face:
    """Bounds are added while the loss itself agrees, to rounding, that they cost nothing."""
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
