"""Outcomes and mixture components that q all but rules out, and what restoring them would gain.

Draws never show such an outcome, and the metric weighs such a component by next to nothing. So the
gradient vanishes there, whether or not the ELBO is at a maximum. Coordinate ascent tells the two
apart: it multiplies each chance by exp(s), where s is how much higher log p − log q is there.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from dualflat.data.rows import row_kernel
from dualflat.distributions import Categorical, Distribution, ExponentialFamily, Mixture
from dualflat.execution.policy import lazy_jit
from dualflat.inference.posteriors import members
from dualflat.inference.posteriors.elbo import FINAL_BLOCKS, Elbo, Estimate
from dualflat.inference.posteriors.members import Factors, Part, Point, family_of
from dualflat.inference.posteriors.rules import is_discrete
from dualflat.numerics.control import while_loop
from dualflat.numerics.linalg import epsilon, finite_part, matmul, namespace
from dualflat.numerics.matrices import identity_like
from dualflat.numerics.tolerances import rank_tolerance

_LOG_RARE = math.log(0.05)  # Beside the likeliest outcome. What is more common gets drawn.
_PAIRS = 16


class CoordinateStep(NamedTuple):
    """A step of coordinate ascent, for each member of a factor."""

    increase: Array
    natural: Array | None = None
    """What to add to the natural parameters of a discrete one."""
    part: tuple[Array, Array] | None = None
    """A step for a mixture's components, and what to add to the logarithms of their weights."""


def has_rare_parts(q: Factors) -> bool:
    return any(isinstance(p, Mixture) or is_discrete(family_of(p)) for p in q)


def restore_rare(elbo: Elbo, start: Estimate, tolerance: float) -> tuple[Estimate, Array]:
    """The estimate with those restored that the ELBO misses, and whether it misses any."""
    xp, updates = namespace(start.elbo), _find_updates(elbo, start)
    increases = xp.sort(xp.concatenate([update.increase for update in updates]))[::-1]

    def attempt(carry: tuple[Estimate, Array]) -> tuple[Estimate, Array]:
        """Each is right alone, but together they may overshoot. Then fewer are tried."""
        q = jax.tree.map(xp.asarray, _apply(start.q, updates, increases[carry[1] - 1]))
        here = elbo.after_step(q, 0 * start.gradient, start.draws.following(FINAL_BLOCKS))
        return here, ~(here.elbo > start.elbo) * (carry[1] // 2)

    count = (increases.sum() > tolerance) * (increases > 0).sum(dtype=xp.int32)
    return while_loop(lambda carry: carry[1] > 0, attempt, (start, count))[0], count > 0


@row_kernel
def _find_updates(elbo: Elbo, here: Estimate) -> list[CoordinateStep]:
    q, key, updates = here.q, jax.random.fold_in(elbo.key, here.draws.first), []
    draws = [a.reshape(-1, *a.shape[2:]) for a in members.sample_pairs(q, key, _PAIRS)]
    anchor = elbo.target.anchor(q)

    def log_ratio(x: Point) -> Array:
        return elbo.target.evaluate(x, key, anchor)[0] - members.log_density(q, x)

    for i, (p, part) in enumerate(zip(q, members.split(q, here.gradient), strict=True)):
        found = CoordinateStep(jnp.zeros(len(part[0]), p.dtype))
        if is_discrete(family_of(p)):
            found = _of_outcomes(p, _with_member_set(log_ratio, draws, i, p.event_shape), key)
        if isinstance(p, Mixture):
            increase, part = _of_components(p, part)
            found = CoordinateStep(p.weights * found.increase + increase, found.natural, part)
        updates.append(found)
    return updates


@lazy_jit
def _apply(q: Factors, updates: list[CoordinateStep], least: Array) -> Factors:
    """Apply the updates that increase the ELBO by at least `least`."""

    def of_factor(p: Distribution, update: CoordinateStep) -> Distribution:
        is_chosen, each = update.increase >= least, members.members(p)
        if update.natural is not None:
            each = each.with_natural(each.natural + is_chosen[:, None] * update.natural)
        if not isinstance(p, Mixture) or update.part is None:
            return jax.tree.map(lambda a, b: a.reshape(b.shape), each, p)
        rows, rises = update.part
        weights = jax.nn.softmax(jnp.log(p.weights) + is_chosen * rises)
        each = members.move_members(each, is_chosen[:, None] * rows, is_shift=False)[0]
        return eqx.tree_at(lambda p: (p.weights, p.components), p, (weights, each))

    return list(map(of_factor, q, updates))


def _with_member_set(
    log_ratio: Callable[[Point], Array], draws: Point, factor: int, event: tuple[int, ...]
) -> Callable[[Array, Array], Array]:
    """log p − log q for each draw and each value of one member."""

    def at(member: Array, values: Array) -> Array:
        x = [a[:, None].repeat(len(values), axis=1) for a in draws]
        own = x[factor].reshape(*x[factor].shape[:2], -1, *event)
        own = own.at[:, :, member % own.shape[2]].set(values)  # A mixture's members share one.
        x[factor] = own.reshape(x[factor].shape)
        return log_ratio(x)

    return at


def _of_outcomes(
    p: Distribution, log_ratio: Callable[[Array, Array], Array], key: Array
) -> CoordinateStep:
    def of_member(index: Array, member: ExponentialFamily) -> CoordinateStep:
        own = member.sample(key, 16)
        usual = own[jnp.argmax(member.log_density(own.astype(p.dtype)))]
        others = _neighbours(member, usual)
        others = jax.vmap(jnp.where, (0, 0, None))(member.support.contains(others), others, usual)
        outcomes = jnp.concatenate([usual[None], others])
        f = log_ratio(index, outcomes)
        logs = member.log_density(outcomes.astype(p.dtype))
        changes, odds = f[:, 1:] - f[:, :1], logs[1:] - logs[0]
        rises = changes.mean(0)
        # Two standard errors beyond a factor of e, since the steps see to smaller changes.
        is_clear = jnp.abs(rises) > 1 + 2 * changes.std(0) / len(f) ** 0.5
        rises = jnp.where(is_clear & (odds < _LOG_RARE), rises, 0)
        # It rises no further than to even odds, where draws take over, and never sinks to 0.
        increases = _increase(odds, rises)
        rises = jnp.clip(rises, math.log(epsilon(odds)) / 4, jnp.maximum(-odds, 0))
        statistics = member.sufficient_statistics(outcomes.astype(p.dtype))
        moves = statistics[1:] - statistics[0]
        gram = matmul(moves.T, moves)
        gram += rank_tolerance(gram) * identity_like(gram)
        return CoordinateStep(
            increases.sum(), jnp.linalg.solve(gram, matmul(finite_part(rises), moves))
        )

    each = members.members(p)
    return jax.lax.map(lambda a: of_member(*a), (jnp.arange(each.batch_shape[0]), each))


def _neighbours(p: ExponentialFamily, x: Array) -> Array:
    """The outcomes that are one trial away. Some may lie outside the support."""
    if isinstance(p, Categorical):
        return jnp.arange(p.logits.size, dtype=x.dtype)
    if p.event_shape:
        return x.at[jnp.argmax(x)].add(-1) + jnp.eye(len(x), dtype=x.dtype)
    return jnp.stack([x - 1, x + 1])


def _of_components(p: Mixture, gradient: Part) -> tuple[Array, tuple[Array, Array]]:
    """A light component may be worth its weight only after a step of its own."""
    rows, rises = gradient
    assert rises is not None
    logs = jnp.log(p.weights)
    attainable = rises + jnp.sum(rows**2, axis=1) / 2
    is_missed = (logs < _LOG_RARE) & (attainable > 1)
    increases = jnp.where(is_missed, _increase(logs, attainable), 0)
    return increases, (is_missed[:, None] * rows, is_missed * jnp.clip(rises, 0, _LOG_RARE - logs))


def _increase(odds: Array, rises: Array) -> Array:
    """KL(old ‖ new), when the log-odds of an outcome rise by so much."""
    rise = jax.nn.softplus(odds + rises) - jax.nn.softplus(odds)
    return finite_part(rise - jax.nn.sigmoid(odds) * rises)
