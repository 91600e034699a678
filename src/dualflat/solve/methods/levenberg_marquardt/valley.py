"""Following the floor of a curved valley, to see if it runs to infinity.

The floor is the profile of the loss. It is traced by Rheinboldt's continuation: a predictor steps
along the tangent, and a corrector fixes the coordinate that moves most and takes Gauss-Newton steps
in the others. A floor that is level one way and rises exponentially the other way is a *tail*,
with no minimum.
"""

from typing import NamedTuple

from jax import Array

from dualflat.numerics.control import map_rows, select, when, while_loop
from dualflat.numerics.linalg import finite_part, matmul, namespace, norm, or_one
from dualflat.numerics.tolerances import rank_tolerance
from dualflat.solve.certificate.lines import MAX_ORDER
from dualflat.solve.certificate.rays import MARGIN
from dualflat.solve.methods.levenberg_marquardt.local import Local
from dualflat.solve.objective import Objective

_MAX_JACOBIANS = 100
"""The most evaluations of the metric in each direction. A valley that is level for ever, as in a
product of two parameters, costs all of them. With fewer, a distant rise is missed."""
_MAX_CORRECTIONS = 8
"""The most corrector steps from one prediction. After that a shorter stride is the cheaper
remedy."""


class _Floor(NamedTuple):
    """A point on the valley's floor."""

    point: Array
    tangent: Array
    """The floor's tangent, of length 1 in the units of the metric's diagonal."""
    shares: Array
    """The size of each of the tangent's components in those units."""
    rise: Array
    """The loss here, less the loss at the fit's point."""
    slope: Array
    """The derivative of the loss along the tangent."""

    @property
    def folding_lengths(self) -> Array:
        """How far each coordinate moves while the rise grows by a factor of e."""
        return abs(self.tangent) * self.rise / self.slope


class _Walk(NamedTuple):
    """The state of the continuation in one direction."""

    floor: _Floor
    first_rise: _Floor
    """The first point at which the floor had risen, or the latest point until then."""
    stride: Array
    trial: Array
    corrections: Array
    jacobians_left: Array


def find_tail(
    objective: Objective, local: Local, weak: Array, threshold: Array
) -> tuple[Array, Array]:
    """Return whether the valley is a tail, and a displacement towards its level end.

    Args:
        objective: The loss.
        local: Its expansion at the point where the fit has ended.
        weak: The direction of the valley there.
        threshold: The smallest change of the loss that is not put down to rounding.
    """
    xp = namespace(threshold)
    point = local.point
    loss, *_, unit, _ = local.expansion
    tangent = weak / or_one(norm(local.norms * weak))
    shares = abs(local.norms * tangent)
    # Where a valley bends on the scale of its parameters, this leaves it by a standard error.
    stride = xp.sqrt(unit * xp.maximum(unit, xp.sum(shares * local.norms * abs(point))))

    def walk(heading: Array) -> tuple[Array, Array, Array]:
        """Return whether the floor rises this way, whether as a tail, and the way back."""
        start = _Floor(point, heading, shares, 0 * threshold, 0 * threshold)
        first = _Walk(
            start, start, stride, point + stride * heading, *xp.int32([0, _MAX_JACOBIANS])
        )
        floor, first_rise, *_ = while_loop(
            lambda walk: walk.jacobians_left > 0,
            lambda w: _step(objective, w, loss, threshold),
            first,
        )
        # Beside a minimum of order k, the e-folding lengths grow as the kth root of the rise. On an
        # exponential they stay constant.
        growth = floor.folding_lengths / first_rise.folding_lengths
        is_steep = growth < (floor.rise / first_rise.rise) ** (1 / MAX_ORDER)
        leads = xp.minimum(floor.shares, first_rise.shares) > floor.shares.max() / 10
        has_risen = first_rise.rise > threshold
        is_tail = has_risen & (floor.rise > MARGIN * first_rise.rise) & (is_steep & leads).any()
        return has_risen, is_tail, point - first_rise.point

    def walk_both_ways() -> tuple[Array, Array]:
        has_risen, is_tail, outwards = map_rows(walk, xp.stack([tangent, -tangent]))
        return is_tail.any() & ~has_risen.all(), outwards[xp.argmax(is_tail)]

    is_curved = ~(objective.loss(point + stride * tangent) - loss <= threshold)
    return when(is_curved, walk_both_ways, (is_curved, weak))


def _step(objective: Objective, walk: _Walk, base_loss: Array, threshold: Array) -> _Walk:
    """Correct the trial point further, accept it and double the stride, or retry with a quarter."""
    xp, last = namespace(base_loss), walk.floor
    corrected, correction, gain = _correct(objective, walk.trial, last, base_loss)
    # The loss must rise gradually, and as its slope predicts. A jump is a boundary, or rounding.
    has_risen, has_settled = (
        corrected.rise > threshold,
        gain < xp.maximum(threshold, corrected.rise) / MARGIN,
    )
    is_gentle = corrected.rise < 10 * MARGIN * xp.maximum(threshold, last.rise)
    matches_slope = ~has_risen | (corrected.slope * walk.stride > corrected.rise / MARGIN)
    is_accepted = has_settled & is_gentle & matches_slope
    goes_on = ~has_settled & xp.isfinite(gain) & (walk.corrections < _MAX_CORRECTIONS)

    floor = select(is_accepted, corrected, last)
    stride = walk.stride * xp.where(is_accepted, 2, xp.where(goes_on, 1, 0.25)).astype(
        base_loss.dtype
    )
    first_rise = select(walk.first_rise.rise > threshold, walk.first_rise, floor)
    is_done = (first_rise.rise > threshold) & (floor.rise > MARGIN * first_rise.rise)
    trial = xp.where(goes_on, walk.trial + correction, floor.point + stride * floor.tangent)
    left = (walk.jacobians_left - 1) * ~is_done
    return _Walk(floor, first_rise, stride, trial, (walk.corrections + 1) * goes_on, left)


def _correct(
    objective: Objective, trial: Array, last: _Floor, base_loss: Array
) -> tuple[_Floor, Array, Array]:
    """Return the floor's point near a trial, the Gauss-Newton step to it, and that step's gain."""
    xp = namespace(trial)
    expansion = objective.expand(trial, robust=False)
    norms = expansion.metric.norms()
    is_held = xp.arange(trial.size) == xp.argmax(last.shares)
    others = Local(trial, expansion, ~is_held, norms)
    solve = others.metric.factorize(or_one(norms))(rank_tolerance(trial))
    correction = -solve(others.gradient)
    gain = -matmul(correction, expansion.gradient) / 2
    lead = is_held * xp.sign(last.tangent)
    tangent = lead - solve(~is_held * expansion.metric.mv(lead))
    tangent = finite_part(tangent / norm(norms * tangent))
    rise = expansion.loss - gain - base_loss
    slope = matmul(expansion.gradient, tangent)
    corrected = _Floor(trial + correction, tangent, abs(norms * tangent), rise, slope)
    return corrected, correction, gain + 0 * rise
