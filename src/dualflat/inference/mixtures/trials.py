"""Trials: short runs of plain EM on the sample, by which the search compares mixtures.

A trial may begin with a few steps of deterministic annealing (Ueda and Nakano, 1998). Its score
gives no credit for a component that has *collapsed* to the *floor*, the lower bound on its
variances, since that likelihood is unbounded.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions import Mixture
from dualflat.inference.mixtures.em import (
    EM,
    FAR_NARROWER,
    Iterate,
    moments_of,
    replace_members,
    with_parts,
)
from dualflat.numerics.control import select, when
from dualflat.numerics.linalg import namespace
from dualflat.numerics.tolerances import rank_tolerance
from dualflat.staging.tracing import kernel

_TOLERANCE, _PATIENCE = 3e-4, 2
"""A trial ends when `_PATIENCE` steps in a row gain less than `_TOLERANCE` nats for each row. A
smaller tolerance would tell closer maxima apart, and lengthen every trial."""
_HORIZON = 30
"""A trial also ends if at its present rate it would not reach the score to beat in this many steps,
or in three times its own limit if that is less. A longer horizon would give slow runs more time."""
_ANNEALING_STEPS = 6
"""The steps at a raised temperature. More would free more rows, and blur the start."""


class Candidate(NamedTuple):
    """The mixture at the end of a trial, with the floor that it needs."""

    mixture: Mixture
    floor: Any
    collapsed: Array
    score: Array
    """The objective, less what it owes to collapse, and less a penalty for unused components."""
    is_promising: Array
    """Whether the trial ran out of steps while it was on course to reach the score to beat."""


def run_trial(
    em: EM, start: Mixture, steps: int, to_beat: Array | float, anneals: Array | bool = False
) -> Candidate:
    """Run at most `steps` steps of EM, and give up early if the score `to_beat` is out of reach.

    Each collapsed or empty component is charged BIC's penalty for its parameters.
    """
    xp = namespace(em.row_weight)
    limits = xp.int32(steps), xp.asarray(to_beat, em.dtype), xp.int32(_ANNEALING_STEPS * anneals)
    end, is_promising = _run_em(em, start, *limits)
    em, score = em._replace(floor=end.floor), end.objective
    if em.reference is not None:

        def without_collapse() -> Array:
            return one_step(em, widened(em.without_rows, end.mixture, end.collapsed)).objective

        score = when(end.collapsed.any(), without_collapse, score)
    is_unused = end.collapsed | (end.successor.weights < rank_tolerance(score))
    score = xp.fmax(score - is_unused.sum(dtype=em.dtype) * em.bic_penalty, -xp.inf)
    return Candidate(end.mixture, em.floor, end.collapsed, score, is_promising)


def trial_tolerance(em: EM) -> Array:
    """Return the gain of a step below which a trial counts as converged."""
    return _TOLERANCE * em.observations * em.gain_unit


def better(em: EM, old: Candidate, new: Candidate) -> Candidate:
    """Return the candidate with the higher score, or `old` if they differ only by rounding.

    The choice then does not depend on the order in which chunks or devices add up the rows.
    """
    return select(new.score > old.score + 1e-3 * trial_tolerance(em), new, old)


def one_step(em: EM, start: Mixture) -> Iterate:
    """Return `em.step(start)` without its divergence, reusing the trials' compiled code."""
    xp = namespace(em.row_weight)
    return _run_em(em, start, xp.int32(1), xp.asarray(-xp.inf, em.dtype), xp.int32(0))[0]


@kernel
def _run_em(
    em: EM, start: Mixture, steps: Array, to_beat: Array, annealing_steps: Array
) -> tuple[Iterate, Array]:
    """Return the last iterate of a trial, and whether its last step still gained enough.

    It is one traced loop, since on few rows a call from Python takes longer than a step.
    """
    horizon = jnp.minimum(_HORIZON, 3 * steps)
    # Annealing frees the rows that a component holds only because it was fitted to them. That
    # advantage is about a nat for each parameter, which sets the temperature.
    heat = 2 * len(start.weights) * em.component_size / em.observations

    def step(carry: tuple[Iterate, Array, Array]) -> tuple[Iterate, Array, Array]:
        old, done, small_steps = carry
        temperature = 1 + heat * (done < annealing_steps)
        new = em._replace(floor=old.floor, temperature=temperature).step(old.successor)
        least = jnp.maximum(trial_tolerance(em), (to_beat - new.objective) / horizon)
        small_steps = (small_steps + 1) * ~(new.objective - old.objective > least)
        small_steps *= done > annealing_steps
        if old.floor is not None:  # If only the floor has stopped the trial, lower it and go on.
            lowers_floor = (small_steps >= _PATIENCE) & (new.floor < old.floor).any()
            new = new._replace(floor=jnp.where(lowers_floor, new.floor, old.floor))
            small_steps *= ~lowers_floor
        # Dropping the divergence lets the compiler skip its computation.
        return new._replace(divergence=old.divergence), done + 1, small_steps

    def goes_on(carry: tuple[Iterate, Array, Array]) -> Array:
        _, done, small_steps = carry
        return (done < steps) & (small_steps < _PATIENCE)

    lowest, no_flags = jnp.full((), -jnp.inf, em.dtype), jnp.zeros(len(start.weights), bool)
    before = Iterate(start, lowest, lowest, lowest, start, lowest, no_flags, em.floor)
    end, _, small_steps = jax.lax.while_loop(goes_on, step, (before, jnp.int32(0), jnp.int32(0)))
    return end, small_steps == 0


@kernel
def widened(em: EM, p: Mixture, collapsed: Array) -> Mixture:
    """Return p with each collapsed component widened, which takes away its gain from collapse.

    In every direction, its variance becomes at least a hundredth of its columns' variances. For a
    column near the floor, `em.reference` stands in.
    """
    components = em.components
    _, centre, spread = moments_of(p)
    columns, reference = components.by_column(spread), components.by_column(em.reference)
    floors = jnp.where(columns > FAR_NARROWER * em.floor, columns, reference) / FAR_NARROWER
    spread = components.floored(spread, jnp.maximum(floors, em.floor))[0]
    members = replace_members(collapsed, components.members(centre, spread), p.components)
    return with_parts(p, p.weights, members)
