"""One-dimensional searches for the length of a step, which is called its *time* along a path.

- `line_search` brackets a minimum of the loss, until the slope is flat enough, as in the strong
  Wolfe conditions.
- `backtrack` halves a step until it is allowed.
- `time_at_limit` finds the step at which a divergence reaches the radius of a trust region.

Each is one `lax.while_loop`, and so works under `jit` and `vmap`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.numerics.control import select
from dualflat.numerics.linalg import epsilon, huge
from dualflat.numerics.tolerances import rounding_tolerance

_MAX_TRIALS = 60
"""A search ends after this many evaluations. Bisection alone reaches float64's limit by then."""
_MIN_SHARE_OF_LIMIT = 0.99
"""A step must use this share of a divergence's limit. Each further digit would cost a trial."""
_MAX_GROWTH = 16
"""In `time_at_limit`, a secant step changes the time by at most this factor."""
_MAX_TOTAL_GROWTH = 1e8
"""`time_at_limit` tries up to this many times its guess, which for a rare event is far too short.

Some bound is needed, since a bounded divergence may never reach the limit.
"""


class Probe(NamedTuple):
    """One evaluation along a path. `slope` is the loss's derivative with respect to the time."""

    time: Array
    point: Array
    loss: Array
    slope: Array


class _Bracket(NamedTuple):
    """The state of `line_search`. The minimum lies between the times `short` and `long`.

    `time` is the next trial. `stride` is the factor by which trials grow or shrink until both ends
    of the bracket are known.
    """

    best: Probe
    short: Array
    short_slope: Array
    long: Array
    long_slope: Array
    time: Array
    stride: Array
    trials: Array
    done: Array


def line_search(
    probe: Callable[[Array], Probe],
    here: Probe,
    *,
    noise: Array,
    flatness: Array | float,
    limit: Array | float,
    wanted: Array,
    guess: Array | float = 1,
    is_cautious: bool = False,
    is_convex: bool = False,
) -> Probe:
    """Search along a path for a lower loss with a flatter slope, and return that evaluation.

    Failing that it returns the best trial, which may be `here`. The loss may be in any units, so
    trials grow ever faster until they bracket a minimum. They do not skip the time 1. The bracket
    then shrinks by secant steps and bisection.

    Args:
        probe: Evaluates the path at a time.
        here: The evaluation at time 0.
        noise: Losses this close count as equal, so that slopes lead the way where the loss cannot.
        flatness: The search ends once the slope's size is at most this share of that at time 0.
        limit: The longest time that is allowed.
        wanted: If this is false, nothing is evaluated, as for a finished member of a batch.
        guess: The first time to try.
        is_cautious: Whether to grow more slowly, and to approach the minimum from before it. Far
            beyond it, a lower loss may lie where the curvature has vanished.
        is_convex: Whether to reject a trial that no convex loss could give.
    """
    growth = 2**0.5 if is_cautious else 2

    def advance(before: _Bracket) -> _Bracket:
        """Evaluate one trial, make it an end of the bracket, and choose the next."""
        trial, best, stride = probe(before.time), before.best, before.stride
        is_acceptable = jnp.isfinite(trial.loss + trial.slope) & (trial.loss <= best.loss + noise)
        is_acceptable &= trial.loss <= here.loss + noise
        if is_convex:  # Beyond a pole, as in log Γ, a formula can be finite again.
            is_acceptable &= _lie_on_convex_curve(best, trial, noise)
        is_short = is_acceptable & (trial.slope < 0)
        is_lower = is_acceptable & (trial.loss < best.loss - noise)
        is_better = is_short if is_cautious else is_short | is_lower
        is_flat = is_acceptable & (jnp.abs(trial.slope) <= -flatness * here.slope)
        tried = trial.time, trial.slope
        short, short_slope = select(is_short, tried, (before.short, before.short_slope))
        long, long_slope = select(is_short, (before.long, before.long_slope), tried)

        # Extrapolate while there is no upper end, and shrink fast while there is no lower one. Then
        # take the geometric mean of a wide bracket, and the secant or the middle of a narrow one.
        share = jnp.where(long_slope > 0, short_slope / (short_slope - long_slope), 0)
        share = jnp.where(before.trials < 2, jnp.clip(share, 0.25, 0.9), 0.5)
        further = jnp.minimum(short * stride, jnp.where(short < 1, jnp.minimum(1, limit), limit))
        time = jnp.select(
            [long == jnp.inf, (short == 0) & (before.trials > 0), long > 8 * short + (short == 0)],
            [further, 2 * long / stride, jnp.sqrt(short * long)],
            short + share * (long - short),
        )
        is_exhausted = (short >= limit) | (long - short < 1e-9 * short)
        done = is_flat | is_exhausted | (is_acceptable & (trial.loss < -huge(time)))
        best = select(is_better | is_flat, trial, best)
        trials = before.trials + 1
        done |= (trials == _MAX_TRIALS) | ((short == 0) & (trial.point == here.point).all())
        stride *= growth
        return _Bracket(best, short, short_slope, long, long_slope, time, stride, trials, done)

    zero = here.time
    time = jnp.minimum(guess, limit)
    trials = jnp.int32(0)
    first = _Bracket(here, zero, here.slope, zero + jnp.inf, zero, time, zero + 4, trials, ~wanted)
    return jax.lax.while_loop(lambda bracket: ~bracket.done, advance, first).best


def _lie_on_convex_curve(a: Probe, b: Probe, noise: Array) -> Array:
    """Return whether the chord's slope lies between the slopes at its ends, up to rounding."""
    rise, span = b.loss - a.loss, b.time - a.time
    allowed = noise + 1e3 * epsilon(rise) * jnp.abs(b.loss)
    return (a.slope * span <= rise + allowed) & (rise <= b.slope * span + allowed)


def backtrack(is_allowed: Callable[[Array], Array], time: Array, least: float = 2.0**-40) -> Array:
    """Halve `time` until it is allowed and return it, or 0 once it is below `least` × `time`."""

    def halve(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        shorter = jnp.where(carry[0] > time * least, carry[0] / 2, 0)
        return shorter, is_allowed(shorter) | (shorter == 0)

    return jax.lax.while_loop(lambda carry: ~carry[1], halve, (2 * time, jnp.array(False)))[0]


class _Crossing(NamedTuple):
    """The state of `time_at_limit`.

    Attributes:
        time: The next trial.
        short: The longest time so far that obeys the limit, or 0.
        long: The shortest time so far that breaks it, or ∞.
        result: The first time that obeyed the limit, until one is found that nearly reaches it.
        last: The logarithms of the last trial's time and of its share of the limit.
    """

    time: Array
    short: Array
    long: Array
    result: Array
    last: Array
    trials: Array
    done: Array


def time_at_limit(
    divergence: Callable[[Array], Array], limit: Array | float, guess: Array, longest: Array | float
) -> Array:
    """Return a time up to `longest` at which `divergence(time)` is 99% to 100% of `limit`.

    The divergence is 0 at time 0, and NaN outside its domain. `guess` is where its quadratic model
    reaches the limit. The secant method runs on the logarithms of both, in which any power law is
    a line, and bisection keeps it inside its bracket.

    The result always obeys the limit. It is `longest` if that time does. Where the divergence
    levels off below the limit, or its domain ends first, the result is the first trial that obeyed,
    or 0. A step therefore does not run up to the edge of the domain in search of the limit.
    """
    guess = jnp.minimum(guess, longest)
    longest_tried = jnp.minimum(_MAX_TOTAL_GROWTH * guess, longest)

    def advance(before: _Crossing) -> _Crossing:
        """Evaluate one trial, make it an end of the bracket, and choose the next."""
        time, value = before.time, divergence(before.time)
        share = jnp.where(value == 0, 0, value / limit).astype(time.dtype)
        obeys = value <= limit
        short, long = jnp.where(obeys, time, before.short), jnp.where(obeys, before.long, time)
        logs = jnp.log(jnp.stack([time, share]))
        run, rise = logs - before.last
        power = jnp.where(before.trials == 0, 2, rise / run)
        factor = ((1 + _MIN_SHARE_OF_LIMIT) / 2 / share) ** (1 / power)
        ceiling = jnp.minimum(_MAX_GROWTH * time, longest_tried)
        secant = jnp.minimum(time * jnp.maximum(factor, 1 / _MAX_GROWTH), ceiling)
        middle = jnp.select(
            [long == jnp.inf, short == 0], [ceiling, long / 2], short * jnp.sqrt(long / short)
        )
        # Every fourth trial bisects, so that a secant which creeps cannot use up the trials.
        is_trusted = (short < secant) & (secant < long) & (before.trials % 4 != 3)
        is_trusted &= jnp.isfinite(share)
        is_found = obeys & ((share >= _MIN_SHARE_OF_LIMIT) | (time >= longest) | (limit == jnp.inf))
        result = jnp.where(is_found | (obeys & (before.short == 0)), time, before.result)
        is_exhausted = (short >= longest_tried) | (long - short < rounding_tolerance(time) * short)
        done = is_found | is_exhausted | (before.trials + 1 == _MAX_TRIALS)
        next_time = jnp.where(is_trusted, secant, middle)
        return _Crossing(next_time, short, long, result, logs, before.trials + 1, done)

    zero = jnp.zeros_like(guess)
    is_bad_guess = ~((guess > 0) & (guess < jnp.inf))
    first = _Crossing(
        guess, zero, zero + jnp.inf, zero, jnp.stack([zero, zero]), jnp.int32(0), is_bad_guess
    )
    return jax.lax.while_loop(lambda crossing: ~crossing.done, advance, first).result
