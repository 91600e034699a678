"""The length of each step, whatever its direction.

As a root mean square, a leaf moves by rate × signal × size × decay.

- The *rate* is shared by all leaves. It is gentle until the optimum is seen to be far, by the
  estimate of Prodigy (Mishchenko and Defazio, 2024), and has a ceiling that is lower for a longer
  run.
- The *signal* is the length of the leaf's momentum over that of its past gradients, as in Adam. It
  is 1 for noise and 3 for a steady gradient, and it falls only if the gradient fades.
- The *size* is the leaf's own at the start, or how far it has travelled, up to a limit.
- The *decay* is linear, to the end of the run.

The constants were chosen on the tuning tasks in `benchmarks/suite`.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import mul
from typing import Any, NamedTuple

from dualflat.preconditioning.stacks import Array, blend, dot, length, magnitude, quotient

MOMENTUM = 0.9
SHORT_MEMORY, LONG_MEMORY = 0.8, 0.98
"""The shares that one step keeps of the averages that follow the run, and of a leaf's past. A
longer past is safer where a gradient fades for a while, and slower once it has fallen for good."""
SPIKE = 5.0
"""A gradient counts as at most this many times the usual length."""
CHANCE, AGREEMENT = 0.4, 0.9
"""When gradients are pure noise, their `agreement` has the standard deviation `CHANCE`. It seldom
passes `AGREEMENT`, so gradients beyond that are taken to agree."""

FIRST_RATE = 1e-4
"""The rate starts here, and at most doubles in a step, so that a trained network is not jolted."""
GENTLE, REACH = 0.0015, 2.0
"""The rate is at most `GENTLE` + `REACH` × the estimated distance to the optimum. Larger values
start a new network sooner, and lose more of what a pretrained one knows."""
CEILING, SETTLING = 0.06, 200.0
"""The rate is at most `CEILING` / √(1 + total steps / `SETTLING`). A higher ceiling goes further,
and leaves more noise for the decay to remove."""
WARM_UP = 40.0
"""The ceiling rises over so many steps, or over the first fifth of a shorter run."""

NOISE = 0.3
"""The momentum of independent gradients has about this share of their length. A shorter one, of
gradients that oscillate, counts as this much, since shorter steps there slow a transformer."""
FADED = 0.01
"""A gradient enters a leaf's past as at least this share of it, so the past outlasts a lull."""
LEAD = 2.0
"""A momentum counts as at most this many times the present gradient, so an idle leaf stops."""

FLOOR = 0.5
"""A matrix's size is at least this share of that of a random matrix that keeps lengths."""
VECTOR_SIZE = 0.2
"""The first size of every vector. A gain of 1 need move no further than a bias of 0."""
ROOM = 3.0
"""Noise alone can raise a size by this factor. Beyond it, the gradients must agree."""

ADAM_STEP = 0.4
"""The root mean square of Adam's step is about this share of its learning rate."""

Pool = Callable[[Sequence[Array]], Sequence[Array]]
"""A pool replaces each leaf's length by that of its group. The leaves of a group share one
multiplier, so their step keeps its direction. `tuple` makes each leaf a group of its own."""


class Course(NamedTuple):
    """The step rule's state for each leaf of a stack: its travel, sizes and gradients' length."""

    travel: Array
    """The start, less the present point."""
    start_size: Array
    room: Array
    """The upper limit of the size."""
    past_length: Array
    """A moving average of the lengths of its gradients, or 0 before the first."""


class Pace(NamedTuple):
    """The state of the rule."""

    steps: Array
    skipped: Array
    bounded: Array
    usual_length: Array
    """The recent length of the whole gradient, which is the unit of the tamed gradients."""
    pull: Array
    pull_squared: Array
    """Moving averages of the gradient's product with the travel over the rate, and its square."""
    slope: Array
    """The moving average of the gradient's product with a step at a rate of 1."""
    reach: Array
    """The estimated distance to the optimum, in units of the sizes."""
    rate: Array
    relative_step: Array
    courses: list[Course]


def init(xp: Any, params: Sequence[Array]) -> Pace:
    def zero(dtype: Any = params[0].dtype) -> Array:
        return xp.zeros_like(params[0][0, 0, 0], dtype=dtype)

    counts = {name: zero(xp.int32) for name in ("steps", "skipped", "bounded")}
    numbers = {name: zero() for name in Pace._fields} | counts | {"rate": zero() + FIRST_RATE}
    return Pace(**numbers | {"courses": [course(xp, stack) for stack in params]})


def course(xp: Any, params: Array) -> Course:
    _, rows, columns = params.shape
    size = xp.clip(magnitude(xp, params), min=FLOOR / rows**0.5)
    size = size if columns > 1 else xp.zeros_like(size) + VECTOR_SIZE
    return Course(xp.zeros_like(params), size, ROOM * size, xp.zeros_like(size))


def tame(xp: Any, pace: Pace, gradients: Sequence[Array]) -> tuple[list[Array], Array, Pace]:
    """The gradients in units of their usual length, and 1. Zeros and 0 if they are not finite."""
    length = xp.sqrt(dot(xp, gradients, gradients))
    is_taken = xp.isfinite(length)
    length = xp.where(is_taken, length, 0.0)
    usual = xp.where(pace.usual_length > 0, pace.usual_length, length)
    # A geometric average, which soon forgets even a first gradient that was wild.
    ratio = xp.where(length > 0, xp.clip(quotient(xp, length, usual), max=SPIKE), 1.0)
    usual = usual * ratio ** (1 - SHORT_MEMORY)
    unit = xp.maximum(usual, length / SPIKE)
    scale = quotient(xp, 1.0, unit)
    tamed = [xp.where(is_taken, scale * stack, 0.0) for stack in gradients]
    counts = {"skipped": pace.skipped + ~is_taken, "bounded": pace.bounded + (unit > usual)}
    return tamed, xp.astype(is_taken, length.dtype), pace._replace(usual_length=usual, **counts)


def with_momentum(
    momentum: Array, gradient: Array, is_taken: Array, memory: Any = MOMENTUM
) -> tuple[Array, Array]:
    """The new momentum, which keeps the share `memory` of the old, and Nesterov's look ahead."""
    momentum = blend(momentum, gradient, (1 - memory) * is_taken)
    return momentum, blend(momentum, gradient, 1 - memory)


def adapt(
    xp: Any, pace: Pace, gradients: Sequence[Array], is_taken: Array, total_steps: Any
) -> Pace:
    """The state with the rate and the room for this step, given its tamed gradients."""
    pull = dot(xp, gradients, [leaves.travel for leaves in pace.courses]) / pace.rate
    share = (1 - SHORT_MEMORY) * is_taken
    pace = pace._replace(
        pull=blend(pace.pull, pull, share), pull_squared=blend(pace.pull_squared, pull**2, share)
    )
    sure_pull = (pace.pull - CHANCE * xp.sqrt(pace.pull_squared)) / (1 - CHANCE)
    travelled = pace.rate * quotient(xp, sure_pull * (pace.slope > 0), pace.slope)
    reach, ceiling = xp.maximum(pace.reach, travelled), _ceiling(xp, pace, total_steps)
    rate = xp.minimum(xp.minimum(GENTLE + REACH * reach, ceiling), 2 * pace.rate)
    rate, reach = xp.where(is_taken > 0, rate, pace.rate), xp.where(is_taken > 0, reach, pace.reach)
    widening = 1 + rate * (is_taken * agreement(xp, pace) > AGREEMENT)
    courses = [leaves._replace(room=leaves.room * widening) for leaves in pace.courses]
    return pace._replace(reach=reach, rate=rate, courses=courses)


def agreement(xp: Any, pace: Pace) -> Array:
    """The recent gradients' agreement with the travel so far.

    It is 1 if all of them ask to go further from the start, and −1 if all ask to go back.
    """
    return quotient(xp, pace.pull, xp.sqrt(pace.pull_squared))


def _ceiling(xp: Any, pace: Pace, total_steps: Any) -> Array:
    """A run of unknown length is taken to be a third of the way through."""
    time = xp.astype(pace.steps, pace.rate.dtype)
    length, warmth = 3 * time, (time + 1) / WARM_UP
    if total_steps is not None:
        length, warmth = total_steps, xp.maximum(warmth, 5 * (time + 1) / total_steps)
    return CEILING * xp.clip(warmth, max=1.0) / (1 + length / SETTLING) ** 0.5


def signals(
    xp: Any,
    pace: Pace,
    gradients: Sequence[Array],
    momenta: Sequence[Array],
    pool: Pool = tuple,
) -> tuple[list[Array], Pace]:
    """The signal of each leaf, and the state with this gradient in its past.

    Args:
        gradients: For each stack, the lengths of its tamed gradients.
        momenta: For each stack, the lengths of its momenta with Nesterov's look ahead.
    """
    # Nothing has bounded the first gradient, so the second replaces it.
    share = xp.clip(1 / xp.clip(xp.astype(pace.steps, pace.rate.dtype), min=1.0), 1 - LONG_MEMORY)

    def remembered(leaves: Course, length: Array) -> Course:
        length = pace.usual_length * length
        past = xp.where(leaves.past_length > 0, leaves.past_length, length)
        ratio = xp.where(length > 0, xp.clip(quotient(xp, length, past), min=FADED), 1.0)
        # It rises as a root mean square does, and falls as a geometric mean, which is sooner.
        risen = xp.hypot(xp.sqrt(1 - share), xp.sqrt(share) * ratio)
        return leaves._replace(past_length=past * xp.where(ratio > 1, risen, ratio**share))

    def signal(gradient: Array, momentum: Array, past: Array) -> Array:
        counted = pace.usual_length * xp.minimum(
            xp.maximum(momentum, NOISE * gradient), LEAD * gradient
        )
        return xp.clip(quotient(xp, counted, past), max=1.0) / NOISE

    courses = [*map(remembered, pace.courses, gradients)]
    lengths = gradients, momenta, [leaves.past_length for leaves in courses]
    pooled = map(signal, *map(pool, lengths))
    found = [value * (gradient > 0) for value, gradient in zip(pooled, gradients, strict=True)]
    return found, pace._replace(courses=courses)


def decay(xp: Any, pace: Pace, total_steps: Any) -> Any:
    """Linear, to the end of a run whose length is known. Later steps stay as small as its last."""
    if total_steps is None:
        return 1.0
    return xp.clip(total_steps - xp.astype(pace.steps, pace.rate.dtype), min=1.0) / total_steps


def sized(
    xp: Any,
    pace: Pace,
    gradients: Sequence[Array],
    directions: Sequence[Array],
    signals: Sequence[Array],
    shares: Sequence[Any],
    is_taken: Array,
    *,
    longest: Array | None = None,
    pool: Pool = tuple,
    moving: Sequence[Array | None] | None = None,
) -> tuple[list[Array], Array, Pace]:
    """The steps to subtract, each times its stack's share, and the new state.

    Between those it returns the learning rate at which Adam would step as far on noise at a share
    of 1, for weight decay.

    Args:
        longest: The most that a direction may be multiplied by, if its length has a meaning.
        moving: For each stack, `None` or a 1 for each row that moves. The other rows count neither
            in a leaf's size nor in the root mean square of its step.
    """
    pairs = zip(pace.courses, moving or [None] * len(directions), strict=True)
    sizes, entries = zip(*(_size(xp, leaves, rows) for leaves, rows in pairs), strict=True)
    lengths = [length(xp, direction) for direction in directions]

    def total(values: Iterable[Array]) -> Array:
        return xp.linalg.vector_norm(xp.concat([*values]))

    def limited(gains: Iterable[Array]) -> list[Array]:
        return [gain if longest is None else xp.minimum(gain, longest) for gain in gains]

    pairs = zip(pool(sizes), pool(lengths), strict=True)
    gains = [is_taken * quotient(xp, pace.rate * size, length) for size, length in pairs]
    on_noise, gains = limited(gains), [*map(mul, shares, limited(map(mul, signals, gains)))]
    count = xp.sum(xp.concat(entries))
    adam_rate = quotient(xp, total(map(mul, on_noise, lengths)), xp.sqrt(count)) / ADAM_STEP

    products = (
        xp.sum(a * b, axis=(1, 2), keepdims=True)
        for a, b in zip(gradients, directions, strict=True)
    )
    slope = sum(map(xp.sum, map(mul, on_noise, products))) / pace.rate
    steps = [*map(mul, gains, directions)]
    pace = pace._replace(
        steps=pace.steps + (is_taken > 0),
        slope=blend(pace.slope, xp.abs(slope), (1 - SHORT_MEMORY) * is_taken),
        relative_step=quotient(xp, total(map(mul, gains, lengths)), total(sizes)),
        courses=[a._replace(travel=a.travel + b) for a, b in zip(pace.courses, steps, strict=True)],
    )
    return steps, adam_rate, pace


def _size(xp: Any, course: Course, moving: Array | None) -> tuple[Array, Array]:
    """Return each leaf's size as a Frobenius norm, and the number of entries that it covers."""
    _, rows, columns = course.travel.shape
    travel, entries = course.travel, xp.full_like(course.room, rows * columns)
    if moving is not None:
        travel, entries = travel * moving, columns * xp.sum(moving, axis=1, keepdims=True)
    root = xp.sqrt(entries)
    size = xp.hypot(root * course.start_size, length(xp, travel))
    return xp.minimum(size, root * course.room), entries
