"""A check for discrete outcomes and mixture components that q has wrongly all but ruled out.

Draws never show such an outcome, and the metric gives such a component almost no weight. So the
estimated gradient vanishes there, whether or not the ELBO is at a maximum. One step of coordinate
ascent variational inference (CAVI) tells the two cases apart. It multiplies the odds of each
outcome by exp(s), where s is how much higher the mean of log p − log q is at that outcome.
A factor of the approximation q has *members*: its batch's entries, or its mixture's components.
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

_LOG_RARE = math.log(0.05)
"""The log-odds against the likeliest outcome below which an outcome is checked. More common ones
are drawn often enough for the ordinary steps.
"""
_PAIRS = 16
"""Each outcome is evaluated at this many pairs of draws of the other unknowns."""


class CoordinateStep(NamedTuple):
    """A step of coordinate ascent for each member of one factor."""

    increase: Array
    """The increase of the ELBO that each member's step would give by itself."""
    natural: Array | None = None
    """The change of the natural parameters, if the members are discrete."""
    part: tuple[Array, Array] | None = None
    """The step of a mixture's components, and the change of the logarithms of their weights."""


def has_rare_parts(q: Factors) -> bool:
    """Whether q has outcomes or components whose probability could become tiny."""
    return any(isinstance(p, Mixture) or is_discrete(family_of(p)) for p in q)


def restore_rare(elbo: Elbo, start: Estimate, tolerance: float) -> tuple[Estimate, Array]:
    """Restore the rare outcomes and components that would raise the ELBO.

    Return the new estimate, and whether they were worth more than `tolerance` together.
    """
    xp, updates = namespace(start.elbo), _find_updates(elbo, start)
    increases = xp.sort(xp.concatenate([update.increase for update in updates]))[::-1]

    def attempt(carry: tuple[Estimate, Array]) -> tuple[Estimate, Array]:
        """Apply the best `count` updates. Together they may overshoot, so then try half as many."""
        _, count = carry
        q = jax.tree.map(xp.asarray, _apply_updates(start.q, updates, increases[count - 1]))
        here = elbo.after_step(q, 0 * start.gradient, start.draws.following(FINAL_BLOCKS))
        return here, ~(here.elbo > start.elbo) * (count // 2)

    count = (increases.sum() > tolerance) * (increases > 0).sum(dtype=xp.int32)
    return while_loop(lambda carry: carry[1] > 0, attempt, (start, count))[0], count > 0


@row_kernel
def _find_updates(elbo: Elbo, here: Estimate) -> list[CoordinateStep]:
    """Compute the step of coordinate ascent for each factor, with the others held fixed."""
    q, key, updates = here.q, jax.random.fold_in(elbo.key, here.draws.first), []
    draws = [a.reshape(-1, *a.shape[2:]) for a in members.sample_pairs(q, key, _PAIRS)]
    anchor = elbo.target.anchor(q)

    def log_ratio(x: Point) -> Array:
        return elbo.target.evaluate(x, key, anchor)[0] - members.log_density(q, x)

    for i, (p, part) in enumerate(zip(q, members.split(q, here.gradient), strict=True)):
        update = CoordinateStep(jnp.zeros(len(part[0]), p.dtype))
        if is_discrete(family_of(p)):
            update = _update_outcomes(p, _with_member_set(log_ratio, draws, i, p.event_shape), key)
        if isinstance(p, Mixture):
            increase, part = _update_components(p, part)
            update = CoordinateStep(p.weights * update.increase + increase, update.natural, part)
        updates.append(update)
    return updates


@lazy_jit
def _apply_updates(q: Factors, updates: list[CoordinateStep], least: Array) -> Factors:
    """Apply the updates that increase the ELBO by at least `least`."""

    def of_factor(p: Distribution, update: CoordinateStep) -> Distribution:
        is_chosen, each = update.increase >= least, members.members(p)
        if update.natural is not None:
            each = each.with_natural(each.natural + is_chosen[:, None] * update.natural)
        if not isinstance(p, Mixture) or update.part is None:
            return jax.tree.map(lambda a, b: a.reshape(b.shape), each, p)
        rows, logit_changes = update.part
        weights = jax.nn.softmax(jnp.log(p.weights) + is_chosen * logit_changes)
        each = members.move_members(each, is_chosen[:, None] * rows, is_shift=False)[0]
        return eqx.tree_at(lambda p: (p.weights, p.components), p, (weights, each))

    return list(map(of_factor, q, updates))


def _with_member_set(
    log_ratio: Callable[[Point], Array], draws: Point, factor: int, event: tuple[int, ...]
) -> Callable[[Array, Array], Array]:
    """Return the function (member, values) → log p − log q, with that member set to each value.

    Its result has a row for each of the draws, which supply the other unknowns.
    """

    def at(member: Array, values: Array) -> Array:
        x = [a[:, None].repeat(len(values), axis=1) for a in draws]
        by_member = x[factor].reshape(*x[factor].shape[:2], -1, *event)
        place = member % by_member.shape[2]  # A mixture's components share one unknown.
        x[factor] = by_member.at[:, :, place].set(values).reshape(x[factor].shape)
        return log_ratio(x)

    return at


def _update_outcomes(
    p: Distribution, log_ratio: Callable[[Array, Array], Array], key: Array
) -> CoordinateStep:
    """Update the odds of the rare outcomes next to each discrete member's likeliest outcome."""

    def of_member(index: Array, member: ExponentialFamily) -> CoordinateStep:
        draws = member.sample(key, 16)
        likeliest = draws[jnp.argmax(member.log_density(draws.astype(p.dtype)))]
        neighbours = _neighbours(member, likeliest)
        is_possible = member.support.contains(neighbours)
        neighbours = jax.vmap(jnp.where, (0, 0, None))(is_possible, neighbours, likeliest)
        outcomes = jnp.concatenate([likeliest[None], neighbours])
        f = log_ratio(index, outcomes)
        logs = member.log_density(outcomes.astype(p.dtype))
        changes, log_odds = f[:, 1:] - f[:, :1], logs[1:] - logs[0]
        logit_changes = changes.mean(0)
        # Require two standard errors beyond a factor of e. The ordinary steps handle less.
        is_significant = jnp.abs(logit_changes) > 1 + 2 * changes.std(0) / len(f) ** 0.5
        logit_changes = jnp.where(is_significant & (log_odds < _LOG_RARE), logit_changes, 0)
        # An outcome rises at most to even odds, where draws see it again, and never sinks to 0.
        increases = _elbo_increase(log_odds, logit_changes)
        lowest, highest = math.log(epsilon(log_odds)) / 4, jnp.maximum(-log_odds, 0)
        logit_changes = finite_part(jnp.clip(logit_changes, lowest, highest))
        # Least squares finds the change of the natural parameters that changes the odds so.
        statistics = member.sufficient_statistics(outcomes.astype(p.dtype))
        moves = statistics[1:] - statistics[0]
        gram = matmul(moves.T, moves)
        gram += rank_tolerance(gram) * identity_like(gram)
        return CoordinateStep(increases.sum(), jnp.linalg.solve(gram, matmul(logit_changes, moves)))

    each = members.members(p)
    return jax.lax.map(lambda a: of_member(*a), (jnp.arange(each.batch_shape[0]), each))


def _neighbours(p: ExponentialFamily, x: Array) -> Array:
    """Return the outcomes that differ from x by one trial. Some may lie outside the support."""
    if isinstance(p, Categorical):
        return jnp.arange(p.logits.size, dtype=x.dtype)
    if p.event_shape:
        return x.at[jnp.argmax(x)].add(-1) + jnp.eye(len(x), dtype=x.dtype)
    return jnp.stack([x - 1, x + 1])


def _update_components(p: Mixture, gradient: Part) -> tuple[Array, tuple[Array, Array]]:
    """Return the ELBO's increase from reviving each rare component, and the step that does so.

    A component's own natural-gradient step counts too, as it may deserve weight only after that.
    """
    rows, logit_changes = gradient
    assert logit_changes is not None
    logs = jnp.log(p.weights)
    attainable = logit_changes + jnp.sum(rows**2, axis=1) / 2
    is_missed = (logs < _LOG_RARE) & (attainable > 1)
    increases = jnp.where(is_missed, _elbo_increase(logs, attainable), 0)
    logit_changes = jnp.clip(logit_changes, 0, _LOG_RARE - logs)
    return increases, (is_missed[:, None] * rows, is_missed * logit_changes)


def _elbo_increase(log_odds: Array, logit_changes: Array) -> Array:
    """Return KL(old ‖ new) for an outcome whose log-odds change, which is the gain of that step."""
    normaliser_change = jax.nn.softplus(log_odds + logit_changes) - jax.nn.softplus(log_odds)
    return finite_part(normaliser_change - jax.nn.sigmoid(log_odds) * logit_changes)
