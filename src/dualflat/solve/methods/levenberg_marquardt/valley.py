"""Following the floor of a curved valley, which no ray can, to see whether it is a tail.

This is the profile of the loss, by Rheinboldt's continuation: the coordinate that moves most is
held, and Gauss-Newton steps take the others back to the floor.
"""

from typing import NamedTuple

from jax import Array

from dualflat.numerics.control import map_rows, select, when, while_loop
from dualflat.numerics.linalg import finite_part, matmul, namespace, norm, or_one
from dualflat.numerics.tolerances import rank_tolerance
from dualflat.solve.certificate.rays import MARGIN
from dualflat.solve.certificate.verdict import MAX_ORDER
from dualflat.solve.methods.levenberg_marquardt.local import Local
from dualflat.solve.objective import Objective

_MAX_JACOBIANS = 100
_MAX_CORRECTIONS = 8


class _Floor(NamedTuple):
    point: Array
    tangent: Array
    """The floor's tangent. It has length 1, with each coordinate taken by itself."""
    shares: Array
    """Each coordinate's part of that length."""
    rise: Array
    slope: Array

    @property
    def folding_lengths(self) -> Array:
        """How far each coordinate moves while the rise grows by a factor of e."""
        return abs(self.tangent) * self.rise / self.slope


class _Walk(NamedTuple):
    floor: _Floor
    rim: _Floor
    """Where the floor first rose, once it has."""
    stride: Array
    trial: Array
    corrections: Array
    jacobians_left: Array


def find_tail(objective: Objective, local: Local, weak: Array, least: Array) -> tuple[Array, Array]:
    """Whether the floor is a tail one way along `weak` and level the other, and the way out.

    `least` is the least change of the loss that counts.
    """
    xp = namespace(least)
    point = local.point
    loss, *_, unit, _ = local.expansion
    tangent = weak / or_one(norm(local.norms * weak))
    shares = abs(local.norms * tangent)
    # Where a valley bends on the scale of its parameters, this leaves it by a standard error.
    stride = xp.sqrt(unit * xp.maximum(unit, xp.sum(shares * local.norms * abs(point))))

    def walk(way: Array) -> tuple[Array, Array, Array]:
        start = _Floor(point, way, shares, 0 * least, 0 * least)
        first = _Walk(start, start, stride, point + stride * way, *xp.int32([0, _MAX_JACOBIANS]))
        floor, rim, *_ = while_loop(
            lambda walk: walk.jacobians_left > 0, lambda w: _step(objective, w, loss, least), first
        )
        # Up the side of a bottom of order k, the lengths grow as the kth root of the rise.
        growth = floor.folding_lengths / rim.folding_lengths
        is_steep = growth < (floor.rise / rim.rise) ** (1 / MAX_ORDER)
        leads = xp.minimum(floor.shares, rim.shares) > floor.shares.max() / 10
        has_risen = rim.rise > least
        is_tail = has_risen & (floor.rise > MARGIN * rim.rise) & (is_steep & leads).any()
        return has_risen, is_tail, point - rim.point

    def walk_both_ways() -> tuple[Array, Array]:
        has_risen, is_tail, outwards = map_rows(walk, xp.stack([tangent, -tangent]))
        return is_tail.any() & ~has_risen.all(), outwards[xp.argmax(is_tail)]

    is_curved = ~(objective.loss(point + stride * tangent) - loss <= least)
    return when(is_curved, walk_both_ways, (is_curved, weak))


def _step(objective: Objective, walk: _Walk, level: Array, least: Array) -> _Walk:
    """Correct the trial, accept it and stride on, or go back and stride less."""
    xp, last = namespace(level), walk.floor
    found, correction, depth = _settle(objective, walk.trial, last, level)
    # The loss must rise by degrees, and as its slope says. Otherwise it is a wall, or rounding.
    has_risen, has_settled = found.rise > least, depth < xp.maximum(least, found.rise) / MARGIN
    is_gentle = found.rise < 10 * MARGIN * xp.maximum(least, last.rise)
    is_explained = ~has_risen | (found.slope * walk.stride > found.rise / MARGIN)
    is_accepted = has_settled & is_gentle & is_explained
    goes_on = ~has_settled & xp.isfinite(depth) & (walk.corrections < _MAX_CORRECTIONS)

    floor = select(is_accepted, found, last)
    stride = walk.stride * xp.where(is_accepted, 2, xp.where(goes_on, 1, 0.25)).astype(level.dtype)
    rim = select(walk.rim.rise > least, walk.rim, floor)
    is_done = (rim.rise > least) & (floor.rise > MARGIN * rim.rise)
    trial = xp.where(goes_on, walk.trial + correction, floor.point + stride * floor.tangent)
    left = (walk.jacobians_left - 1) * ~is_done
    return _Walk(floor, rim, stride, trial, (walk.corrections + 1) * goes_on, left)


def _settle(
    objective: Objective, trial: Array, last: _Floor, level: Array
) -> tuple[_Floor, Array, Array]:
    """The floor below a point, the step to it, and how much lower it is."""
    xp = namespace(trial)
    expansion = objective.expand(trial, robust=False)
    norms = expansion.metric.norms()
    is_held = xp.arange(trial.size) == xp.argmax(last.shares)
    others = Local(trial, expansion, ~is_held, norms)
    solve = others.metric.factorize(or_one(norms))(rank_tolerance(trial))
    correction = -solve(others.gradient)
    depth = -matmul(correction, expansion.gradient) / 2
    lead = is_held * xp.sign(last.tangent)
    tangent = lead - solve(~is_held * expansion.metric.mv(lead))
    tangent = finite_part(tangent / norm(norms * tangent))
    rise = expansion.loss - depth - level
    slope = matmul(expansion.gradient, tangent)
    found = _Floor(trial + correction, tangent, abs(norms * tangent), rise, slope)
    return found, correction, depth + 0 * rise
