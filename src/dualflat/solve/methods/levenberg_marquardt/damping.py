"""Levenberg-Marquardt's damping: its diagonal scale, and the search for a value that works."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from dualflat.metrics import Solve
from dualflat.numerics.control import select, while_loop
from dualflat.numerics.linalg import epsilon, namespace, or_one
from dualflat.numerics.tolerances import rank_tolerance
from dualflat.solve import path
from dualflat.solve.methods.levenberg_marquardt.local import Local
from dualflat.solve.objective import Objective

_SCALE_DECAY = 0.8
"""The factor by which a parameter's damping scale may fall in one step. Nearer 1, a parameter whose
effect fades is safer from running away. Nearer 0, it recovers sooner from a poor start."""
_MAX_LIFT = 1e3
"""The largest factor by which a weak parameter's scale is raised to the typical one. A parameter
that is weaker still is presumed to be in other units, and would otherwise never move."""
_MAX_TRIALS = 40
"""The most values of the damping in one search. It grows faster than geometrically, so these span
its whole range."""


def damping_scale(local: Local, previous: Array, *, is_first: Array) -> Array:
    """Return the diagonal scale of the damping, which makes steps independent of the units.

    Each parameter is damped by its largest recent effect on the model, so that one whose effect
    fades does not run away. This is Moré's scaling, with a memory that decays. In the first step, a
    nonzero start also states a parameter's size: equal relative changes are damped equally.
    """
    xp, norms = namespace(local.point), local.norms
    effects = local.is_free * norms * xp.abs(local.point)
    has_effect = effects > rank_tolerance(norms) * effects.max()
    relative = xp.where(has_effect, effects.max() / xp.abs(local.point), 0)
    return xp.maximum(norms, xp.where(is_first, relative, _SCALE_DECAY * previous))


def sample_space_scale(local: Local, previous: Array) -> Array:
    """Return the diagonal scale of the damping when parameters outnumber samples.

    No single parameter then has to move, and the weak ones would have to move furthest. So those
    are damped as much as a typical one.
    """
    xp, norms = namespace(local.point), local.norms
    typical = xp.minimum(xp.sqrt(xp.mean(norms**2)), _MAX_LIFT * norms)
    return xp.maximum(xp.maximum(norms, typical), _SCALE_DECAY * previous)


class Trial(NamedTuple):
    """A trial step, and the state of the search for the damping."""

    displacement: Array
    gain: Array
    """The decrease of the loss, or 0 unless the step is accepted."""
    is_accepted: Array
    damping: Array
    """The damping for the next trial, or for the next step once this one is accepted."""
    growth: Array
    """The factor by which the next failure raises the damping. It starts at 2, and doubles each
    time."""
    trials_left: Array


def search(
    objective: Objective,
    local: Local,
    solver: Callable[[Array], Solve],
    decrement: Array,
    damping: Array,
    scale: Array,
    *,
    is_wanted: Array,
    geodesic: bool,
) -> Trial:
    """Try damped steps until one lowers the loss, updating the damping by Nielsen's (1999) rule.

    Args:
        objective: The loss.
        local: Its expansion at the current point.
        solver: The function from a damping λ to the solver of (G + λ D²) v = b.
        decrement: The length of the undamped step, in the metric G.
        damping: The first λ to try.
        scale: The diagonal of D.
        is_wanted: If false, nothing is tried. Under `vmap`, a finished run is stepped with the
            rest.
        geodesic: Whether to add the geodesic acceleration to each step.
    """
    xp, point, gradient, noise = namespace(local.point), local.point, local.gradient, local.noise
    least_damping = epsilon(point) ** 2

    def trial(previous: Trial) -> Trial:
        """Try the step for one damping, and choose the next damping."""
        solve = solver(previous.damping)
        v = -solve(gradient)
        slope = -xp.sum(gradient * v)
        curvature = xp.sum(v * local.expansion.metric.mv(v))
        displacement, time = v, xp.ones_like(slope)
        if geodesic:
            displacement, time = path.geodesic(
                v, -solve(objective.connection(point, v)), or_one(scale)
            )
        displacement = objective.straightened(point, displacement)
        gain = local.expansion.loss - objective.loss(point + displacement)
        predicted = time * (slope - time * curvature / 2)
        if geodesic and objective.corrections:
            goal = xp.where(time < 1, -xp.inf, 0.9 * predicted)
            displacement, gain = _corrected(objective, local, solve, v, (displacement, gain), goal)

        # A gain below the loss's rounding error cannot be checked. Such a step is accepted if it is
        # nearly undamped, and is otherwise tried again with far less damping.
        is_unresolved = slope <= noise
        is_overdamped = is_unresolved & ~(slope > 0.8 * decrement**2) & (previous.growth == 2)
        is_overdamped &= previous.damping > least_damping
        is_accepted = ~is_overdamped & (gain > xp.where(is_unresolved, -noise, 0))
        after_success = xp.where(
            time < 1, 2, _damping_factor(xp.where(is_unresolved, 1, gain / predicted))
        )
        has_failed = ~(is_accepted | is_overdamped)
        factor = xp.where(
            is_accepted, after_success, xp.where(is_overdamped, 1e-3, previous.growth)
        )
        return Trial(
            displacement=xp.where(is_accepted, displacement, 0),
            gain=xp.where(is_accepted, gain, 0),
            is_accepted=is_accepted,
            damping=xp.maximum(previous.damping * factor, least_damping),
            growth=xp.where(has_failed, 2 * previous.growth, previous.growth),
            trials_left=~(is_accepted | (has_failed & is_unresolved)) * (previous.trials_left - 1),
        )

    zero = xp.zeros_like(noise)
    trials = is_wanted * xp.int32(_MAX_TRIALS)
    first = Trial(xp.zeros_like(point), zero, xp.array(False), damping, zero + 2, trials)
    return while_loop(lambda last: last.trials_left > 0, trial, first)


def _corrected(
    objective: Objective,
    local: Local,
    solve: Solve,
    v: Array,
    trial: tuple[Array, Array],
    goal: Array,
) -> tuple[Array, Array]:
    """Return a displacement and its gain, after moving its end towards that of the exact geodesic.

    `v` is the geodesic's initial velocity, and `trial` the displacement and the gain so far. The
    corrections reuse the factorised metric, and stop once the gain reaches `goal`.
    """

    def correct(carry: tuple[tuple[Array, Array], Array]) -> tuple[tuple[Array, Array], Array]:
        (displacement, gain), left = carry
        closer = v - solve(objective.excess(local.point, local.expansion, displacement))
        new_gain = local.expansion.loss - objective.loss(local.point + closer)
        return select(new_gain > gain, ((closer, new_gain), left - 1), (carry[0], 0 * left))

    first = trial, namespace(v).int32(objective.corrections)
    return while_loop(lambda carry: (carry[0][1] < goal) & (carry[1] > 0), correct, first)[0]


def _damping_factor(gain_ratio: Array) -> Array:
    """Return the factor on the damping after a full step, from its actual over its predicted gain.

    This is Nielsen's cubic, except that an almost exact prediction cuts the damping by 100.
    """
    xp = namespace(gain_ratio)
    return xp.where(
        abs(1 - gain_ratio) < 0.01, 0.01, xp.clip(1 - (2 * gain_ratio - 1) ** 3, 0.2, 2)
    )
