"""Short runs of plain EM on the sample, which tell the better of two mixtures."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions import Mixture
from dualflat.inference.mixtures.em import (
    SPAN,
    Iterate,
    Projections,
    assemble,
    moments_of,
    replace_members,
)
from dualflat.numerics.control import select, when
from dualflat.numerics.linalg import namespace
from dualflat.numerics.tolerances import rank_tolerance
from dualflat.staging.tracing import kernel

_TOLERANCE, _PATIENCE = 3e-4, 2
"""A trial ends when so many steps in a row gain less than so many nats for each row."""
_HORIZON = 30
"""A trial also ends if, at its present pace, it would not pass its rival in so many steps, or in
three times those that it is allowed.
"""
_HOT_STEPS = 6
"""Annealing (Ueda and Nakano, 1998) frees the rows that a component holds only because it was
fitted to them. That advantage is about a nat for each parameter, which sets the temperature."""


class Candidate(NamedTuple):
    mixture: Mixture
    floor: Any
    collapsed: Array
    score: Array
    """The objective, without what it owes to collapse."""
    is_rising: Array
    """Whether its trial was cut short while it still had a prospect of passing the rival."""


def trial(
    em: Projections, start: Mixture, steps: int, rival: Array | float, anneals: Array | bool = False
) -> Candidate:
    """Where so many steps lead. A collapsed or empty component must pay for its parameters."""
    xp = namespace(em.unit)
    end, is_rising = _run(
        em, start, xp.int32(steps), xp.asarray(rival, em.dtype), xp.int32(_HOT_STEPS * anneals)
    )
    em, score = em._replace(floor=end.floor), end.objective
    if em.reference is not None:

        def without_collapse() -> Array:
            return one_pass(em, widened(em.bare, end.mixture, end.collapsed)).objective

        score = when(end.collapsed.any(), without_collapse, score)
    faults = end.collapsed | (end.successor.weights < rank_tolerance(score))
    score = xp.fmax(score - faults.sum(dtype=em.dtype) * em.penalty, -xp.inf)
    return Candidate(end.mixture, em.floor, end.collapsed, score, is_rising)


def tolerance(em: Projections) -> Array:
    return _TOLERANCE * em.observations * em.nat


def better(em: Projections, old: Candidate, new: Candidate) -> Candidate:
    """Rounding breaks no tie, so the choice does not depend on where the rows are held."""
    return select(new.score > old.score + 1e-3 * tolerance(em), new, old)


def one_pass(em: Projections, start: Mixture) -> Iterate:
    """`em.project` without the divergence, by the program that trials compile anyway."""
    xp = namespace(em.unit)
    return _run(em, start, xp.int32(1), xp.asarray(-xp.inf, em.dtype), xp.int32(0))[0]


@kernel
def _run(
    em: Projections, start: Mixture, steps: Array, rival: Array, hot_steps: Array
) -> tuple[Iterate, Array]:
    """One loop, since on few rows a call from Python takes longer than a step."""

    horizon = jnp.minimum(_HORIZON, 3 * steps)
    heat = 2 * len(start.weights) * em.size / em.observations

    def step(carry: tuple[Iterate, Array, Array]) -> tuple[Iterate, Array, Array]:
        old, done, small_steps = carry
        temperature = 1 + heat * (done < hot_steps)
        new = em._replace(floor=old.floor, temperature=temperature).project(old.successor)
        least = jnp.maximum(tolerance(em), (rival - new.objective) / horizon)
        small_steps = (small_steps + 1) * ~(new.objective - old.objective > least)
        small_steps *= done > hot_steps
        if old.floor is not None:
            is_held = (small_steps >= _PATIENCE) & (new.floor < old.floor).any()
            new = new._replace(floor=jnp.where(is_held, new.floor, old.floor))
            small_steps *= ~is_held
        # The divergence is not needed, and so is not computed.
        return new._replace(divergence=old.divergence), done + 1, small_steps

    def goes_on(carry: tuple[Iterate, Array, Array]) -> Array:
        return (carry[1] < steps) & (carry[2] < _PATIENCE)

    low = jnp.full((), -jnp.inf, em.dtype)
    none = jnp.zeros(len(start.weights), bool)
    blank = Iterate(start, low, low, low, start, low, none, em.floor)
    end, _, small_steps = jax.lax.while_loop(goes_on, step, (blank, jnp.int32(0), jnp.int32(0)))
    return end, small_steps == 0


@kernel
def widened(em: Projections, p: Mixture, collapsed: Array) -> Mixture:
    """Return the mixture with no collapsed component far narrower one way than another."""
    kind = em.components
    _, centre, spread = moments_of(p)
    own = kind.by_column(spread)
    floors = jnp.where(own > SPAN * em.floor, own, kind.by_column(em.reference)) / SPAN
    members = kind.members(centre, kind.floored(spread, jnp.maximum(floors, em.floor))[0])
    return assemble(p, p.weights, replace_members(collapsed, members, p.components))
