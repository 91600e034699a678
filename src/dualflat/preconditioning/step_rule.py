"""The step size of the optimizers for networks, which needs no learning rate from the user.

In one step, the entries of a leaf move by rate × signal × size × decay, as a root mean square:

- The *rate* (`adapt_rate`) is shared by all leaves. It stays small until the optimum is seen to be
  far away, by the distance estimate of Prodigy (Mishchenko and Defazio, 2024). It has a ceiling,
  which is lower for a longer run.
- The *signal* (`signal_to_noise`) is the norm of the leaf's momentum over that of its past
  gradients, as in Adam. It is 1 for noise and 3 for a steady gradient, and below 1 only if the
  gradient fades.
- The *size* (`scale_directions`) is the leaf's initial root mean square, or the distance that it
  has travelled, up to a limit.
- The *decay* (`linear_decay`) falls linearly to the end of the run.

A step calls `normalize_gradients`, and then these parts in turn. A *leaf* is one array of
parameters, seen as a matrix. A *stack* holds the leaves of one shape on its first axis, and `xp` is
the array library. The constants were chosen on the tuning tasks in `benchmarks/suite`. Users store
the states, so their fields keep their names and their order.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import mul
from typing import Any, NamedTuple

from dualflat.preconditioning.momentum import NOISE_RATIO
from dualflat.preconditioning.stacks import Array, blend, dot, inner, norm, quotient, rms

FAST_DECAY = 0.8
"""The share that one step keeps of the moving averages that must follow the run closely."""
SLOW_DECAY = 0.98
"""The share that one step keeps of the average of a leaf's gradient norms. A higher value is safer
where a gradient fades for a while, and is slower once it has fallen for good."""
CLIP_RATIO = 5.0
"""A gradient is clipped to this many times the recent norm. Less would also clip a true change."""
NOISE_AGREEMENT = 0.4
"""The standard deviation of `agreement` when the gradients are pure noise."""
SIGNIFICANT_AGREEMENT = 0.9
"""Noise seldom takes `agreement` past this value, so gradients beyond it are taken to agree."""

INITIAL_RATE = 1e-4
"""The rate starts here, and at most doubles in a step, so that a trained network is not jolted."""
BASE_RATE, RATE_PER_DISTANCE = 0.0015, 2.0
"""The rate is at most `BASE_RATE` + `RATE_PER_DISTANCE` × the estimated distance to the optimum.
Larger values start a new network sooner, and lose more of what a pretrained one knows."""
MAX_RATE, SHORT_RUN = 0.06, 200.0
"""The rate's ceiling is `MAX_RATE` / √(1 + total steps / `SHORT_RUN`). A higher ceiling goes
further, and leaves more noise for the decay to remove."""
WARM_UP_STEPS = 40.0
"""The ceiling rises over this many steps, or over the first fifth of a shorter run."""

MIN_NORM_RATIO = 0.01
"""A gradient enters the average of a leaf's norms as at least this share of it. The average then
outlasts a few steps with almost no gradient, after which the signal would be far too high."""
MAX_MOMENTUM_RATIO = 2.0
"""A momentum counts as at most this many times the present gradient, so an idle leaf stops."""

MIN_MATRIX_SIZE = 0.5
"""A matrix's size is at least this share of that of a random matrix that preserves norms, so that
one that starts at zero can move."""
VECTOR_SIZE = 0.2
"""The initial size of every vector. A gain that starts at 1 need move no further than a bias."""
NOISE_GROWTH = 3.0
"""Noise alone can raise a leaf's size by this factor. Beyond it, the gradients must agree."""

ADAM_STEP = 0.4
"""The root mean square of Adam's step on noise is about this share of its learning rate."""

Pool = Callable[[Sequence[Array]], Sequence[Array]]
"""A function that replaces each leaf's norm by that of its group of leaves. A group then shares one
multiplier, so its step keeps its direction. `tuple` makes each leaf a group of its own."""


class LeafState(NamedTuple):
    """The step rule's state for each leaf of one stack."""

    travel: Array
    """The leaf's initial value minus its present one."""
    start_size: Array
    """The size that the leaf has before it has travelled."""
    room: Array
    """The upper limit of the leaf's size."""
    past_length: Array
    """A moving average of the norms of the leaf's gradients, or 0 before the first."""


class StepRuleState(NamedTuple):
    """The step rule's state. All fields but the last are numbers."""

    steps: Array
    """The number of steps that were taken."""
    skipped: Array
    """The number of steps that were skipped, since their gradient was not finite."""
    bounded: Array
    """The number of steps whose gradient was clipped."""
    usual_length: Array
    """The recent norm of the whole gradient, which is the unit of the normalized gradients."""
    pull: Array
    """A moving average of ⟨gradient, travel⟩ / rate. It is positive if the optimum lies ahead."""
    pull_squared: Array
    """A moving average of the square of ⟨gradient, travel⟩ / rate."""
    slope: Array
    """A moving average of ⟨gradient, step⟩ / rate."""
    reach: Array
    """The estimated distance to the optimum, in units of the leaves' sizes."""
    rate: Array
    """The learning rate, in units of the leaves' sizes."""
    relative_step: Array
    """The norm of the last step over that of the leaves' sizes."""
    courses: list[LeafState]
    """The state of each stack."""


def init(xp: Any, params: Sequence[Array]) -> StepRuleState:
    """Return the state before the first step, for the stacks `params`."""

    def zero(dtype: Any = params[0].dtype) -> Array:
        return xp.zeros_like(params[0][0, 0, 0], dtype=dtype)

    counts = {name: zero(xp.int32) for name in ("steps", "skipped", "bounded")}
    numbers = {name: zero() for name in StepRuleState._fields} | {"rate": zero() + INITIAL_RATE}
    return StepRuleState(**numbers | counts | {"courses": [init_leaves(xp, a) for a in params]})


def init_leaves(xp: Any, params: Array) -> LeafState:
    """Return the state of one stack before its first step."""
    _, rows, columns = params.shape
    size = xp.clip(rms(xp, params), min=MIN_MATRIX_SIZE / rows**0.5)
    size = size if columns > 1 else xp.zeros_like(size) + VECTOR_SIZE
    return LeafState(xp.zeros_like(params), size, NOISE_GROWTH * size, xp.zeros_like(size))


def normalize_gradients(
    xp: Any, state: StepRuleState, gradients: Sequence[Array]
) -> tuple[list[Array], Array, StepRuleState]:
    """Divide the gradients by their recent norm, and clip them, so the loss's unit has no effect.

    Returns:
        The gradients, `is_taken` and the new state. `is_taken` is 1, unless an entry is not finite:
        then it is 0, the gradients are zeros, and the other parts of the rule skip the step.
    """
    present = xp.sqrt(dot(xp, gradients, gradients))
    is_taken = xp.isfinite(present)
    present = xp.where(is_taken, present, 0.0)
    usual = xp.where(state.usual_length > 0, state.usual_length, present)
    # A geometric average soon forgets even a first gradient that was huge.
    ratio = xp.where(present > 0, xp.clip(quotient(xp, present, usual), max=CLIP_RATIO), 1.0)
    usual = usual * ratio ** (1 - FAST_DECAY)
    unit = xp.maximum(usual, present / CLIP_RATIO)
    scale = quotient(xp, 1.0, unit)
    normalized = [xp.where(is_taken, scale * stack, 0.0) for stack in gradients]
    state = state._replace(
        usual_length=usual,
        skipped=state.skipped + ~is_taken,
        bounded=state.bounded + (unit > usual),
    )
    return normalized, xp.astype(is_taken, present.dtype), state


def adapt_rate(
    xp: Any, state: StepRuleState, gradients: Sequence[Array], is_taken: Array, total_steps: Any
) -> StepRuleState:
    """Update the distance estimate, the rate and the sizes' limits from normalized gradients."""
    pull = dot(xp, gradients, [leaves.travel for leaves in state.courses]) / state.rate
    weight = (1 - FAST_DECAY) * is_taken
    state = state._replace(
        pull=blend(state.pull, pull, weight),
        pull_squared=blend(state.pull_squared, pull**2, weight),
    )
    # If the loss still falls along the way travelled, the optimum is at least that far away.
    # The part of ⟨gradient, travel⟩ that noise could explain is left out.
    pull = (state.pull - NOISE_AGREEMENT * xp.sqrt(state.pull_squared)) / (1 - NOISE_AGREEMENT)
    lower_bound = state.rate * quotient(xp, pull * (state.slope > 0), state.slope)
    distance = xp.maximum(state.reach, lower_bound)
    rate = xp.minimum(BASE_RATE + RATE_PER_DISTANCE * distance, _ceiling(xp, state, total_steps))
    rate = xp.where(is_taken > 0, xp.minimum(rate, 2 * state.rate), state.rate)
    growth = 1 + rate * (is_taken * agreement(xp, state) > SIGNIFICANT_AGREEMENT)
    return state._replace(
        reach=xp.where(is_taken > 0, distance, state.reach),
        rate=rate,
        courses=[leaves._replace(room=leaves.room * growth) for leaves in state.courses],
    )


def agreement(xp: Any, state: StepRuleState) -> Array:
    """Return how well the recent gradients agree with the way travelled so far.

    It is 1 if all of them ask to go further from the start, and −1 if all ask to go back.
    """
    return quotient(xp, state.pull, xp.sqrt(state.pull_squared))


def _ceiling(xp: Any, state: StepRuleState, total_steps: Any) -> Array:
    """Return the rate's upper limit. A run of unknown length is taken to be a third done."""
    time = xp.astype(state.steps, state.rate.dtype)
    run_length, warm_up = 3 * time, (time + 1) / WARM_UP_STEPS
    if total_steps is not None:
        run_length, warm_up = total_steps, xp.maximum(warm_up, 5 * (time + 1) / total_steps)
    return MAX_RATE * xp.clip(warm_up, max=1.0) / (1 + run_length / SHORT_RUN) ** 0.5


def signal_to_noise(
    xp: Any,
    state: StepRuleState,
    gradient_norms: Sequence[Array],
    momentum_norms: Sequence[Array],
    pool: Pool = tuple,
) -> tuple[list[Array], StepRuleState]:
    """Return each leaf's signal, and the state with this gradient in its average of norms.

    Args:
        gradient_norms: For each stack, the norms of its normalized gradients.
        momentum_norms: For each stack, the norms of its momenta with Nesterov's look-ahead.
    """
    # Nothing has clipped the first gradient, so the second replaces it.
    time = xp.clip(xp.astype(state.steps, state.rate.dtype), min=1.0)
    weight = xp.clip(1 / time, min=1 - SLOW_DECAY)

    def with_norm(leaves: LeafState, normalized: Array) -> LeafState:
        present = state.usual_length * normalized
        past = xp.where(leaves.past_length > 0, leaves.past_length, present)
        ratio = xp.where(present > 0, xp.clip(quotient(xp, present, past), min=MIN_NORM_RATIO), 1.0)
        # The average rises as a root mean square does, and falls as a geometric mean: sooner.
        rise = xp.hypot(xp.sqrt(1 - weight), xp.sqrt(weight) * ratio)
        return leaves._replace(past_length=past * xp.where(ratio > 1, rise, ratio**weight))

    def signal(gradient: Array, momentum: Array, past: Array) -> Array:
        # Gradients that oscillate count as noise, since shorter steps there slow a transformer.
        momentum = xp.maximum(momentum, NOISE_RATIO * gradient)
        momentum = state.usual_length * xp.minimum(momentum, MAX_MOMENTUM_RATIO * gradient)
        return xp.clip(quotient(xp, momentum, past), max=1.0) / NOISE_RATIO

    courses = [*map(with_norm, state.courses, gradient_norms)]
    norms = gradient_norms, momentum_norms, [leaves.past_length for leaves in courses]
    pairs = zip(map(signal, *map(pool, norms)), gradient_norms, strict=True)
    return [value * (gradient > 0) for value, gradient in pairs], state._replace(courses=courses)


def linear_decay(xp: Any, state: StepRuleState, total_steps: Any) -> Any:
    """Return the share of the run that is left, but at least one step's, or 1 if it has no end."""
    if total_steps is None:
        return 1.0
    return xp.clip(total_steps - xp.astype(state.steps, state.rate.dtype), min=1.0) / total_steps


def scale_directions(
    xp: Any,
    state: StepRuleState,
    gradients: Sequence[Array],
    directions: Sequence[Array],
    signals: Sequence[Array],
    multipliers: Sequence[Any],
    is_taken: Array,
    *,
    max_gain: Array | None = None,
    pool: Pool = tuple,
    active_rows: Sequence[Array | None] | None = None,
) -> tuple[list[Array], Array, StepRuleState]:
    """Scale each leaf's direction to rate × signal × size × multiplier, and record the step.

    Args:
        gradients, is_taken: The results of `normalize_gradients`.
        directions: The preconditioned momenta, of any length.
        multipliers: For each stack, the user's multiplier times the decay.
        max_gain: The most that a direction may be multiplied by, if its norm has a meaning.
        active_rows: For each stack, `None` or a 1 for each row that moves. The other rows count
            neither in a leaf's size nor in the root mean square of its step.

    Returns:
        The steps to subtract; the learning rate at which Adam would step as far on noise at a
        multiplier of 1, which scales the weight decay; and the new state.
    """
    pairs = zip(state.courses, active_rows or [None] * len(directions), strict=True)
    sizes, entries = zip(*(_size(xp, leaves, rows) for leaves, rows in pairs), strict=True)
    norms = [norm(xp, direction) for direction in directions]

    def total(values: Iterable[Array]) -> Array:
        return xp.linalg.vector_norm(xp.concat([*values]))

    def limited(gains: Iterable[Array]) -> list[Array]:
        return [gain if max_gain is None else xp.minimum(gain, max_gain) for gain in gains]

    pairs = zip(pool(sizes), pool(norms), strict=True)
    unit_gains = [is_taken * quotient(xp, state.rate * size, length) for size, length in pairs]
    noise_gains = limited(unit_gains)
    gains = [*map(mul, multipliers, limited(map(mul, signals, unit_gains)))]
    steps = [*map(mul, gains, directions)]

    noise_rms = quotient(xp, total(map(mul, noise_gains, norms)), xp.sum(xp.concat(entries)) ** 0.5)
    slopes = (inner(xp, *pair) for pair in zip(gradients, directions, strict=True))
    slope = sum(map(xp.sum, map(mul, noise_gains, slopes))) / state.rate
    state = state._replace(
        steps=state.steps + (is_taken > 0),
        slope=blend(state.slope, xp.abs(slope), (1 - FAST_DECAY) * is_taken),
        relative_step=quotient(xp, total(map(mul, gains, norms)), total(sizes)),
        courses=[
            leaves._replace(travel=leaves.travel + step)
            for leaves, step in zip(state.courses, steps, strict=True)
        ],
    )
    return steps, noise_rms / ADAM_STEP, state


def _size(xp: Any, leaves: LeafState, active: Array | None) -> tuple[Array, Array]:
    """Return each leaf's size as a Frobenius norm, and the number of entries that it covers."""
    _, rows, columns = leaves.travel.shape
    travel, entries = leaves.travel, xp.full_like(leaves.room, rows * columns)
    if active is not None:
        travel, entries = travel * active, columns * xp.sum(active, axis=1, keepdims=True)
    root = xp.sqrt(entries)
    size = xp.hypot(root * leaves.start_size, norm(xp, travel))
    return xp.minimum(size, root * leaves.room), entries
