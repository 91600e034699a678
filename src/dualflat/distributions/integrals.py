"""Expectations under univariate distributions, by quadrature or summation."""

from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions.base import Distribution
from dualflat.numerics.arrays import map_batch
from dualflat.numerics.domains import poison
from dualflat.numerics.quadrature import (
    Rule,
    counting_rule,
    interval_rule,
    join,
    ladder,
    tolerance,
)
from dualflat.numerics.special import entropy_gap


def check_integrable(*members: Distribution) -> None:
    """Refuse distributions that are not all on the counts, or all on one interval."""
    supports = [p.support for p in members]
    kinds = {None if s.bounds is None else s.is_discrete or s.bounds for s in supports}
    if len(kinds) > 1 or None in kinds:
        names = " and ".join(dict.fromkeys(type(p).__name__ for p in members))
        raise TypeError(
            f"For {names} there is no closed form. Numerical integration needs univariate "
            "distributions that are all on the counts, or all on the same interval."
        )


def rule_for(*members: Distribution) -> Rule:
    """One rule that covers several unbatched distributions. NaN if it misses mass of any."""
    check_integrable(*members)
    members = jax.lax.stop_gradient(members)
    landmarks, bounds = join(*(p._landmarks() for p in members)), members[0].support.bounds
    assert bounds is not None
    if members[0].support.is_discrete:
        limits = [p.support.bounds[1] for p in members if p.support.bounds]
        rule = counting_rule(landmarks, reduce(jnp.maximum, limits))
    else:
        rule = interval_rule(ladder(landmarks), bounds)
    masses = jnp.exp(jnp.stack([log_density(p, rule.nodes) for p in members]) + rule.log_weights)
    masses = jnp.where(masses > 0, masses, 0)
    complete = jnp.all(jnp.abs(masses.sum(1) - 1) < tolerance(masses))
    rule = rule.keep(masses.sum(0) > 0)
    return rule._replace(log_weights=poison(rule.log_weights, complete))


def log_density(p: Distribution, nodes: Array) -> Array:
    """At the nodes of a rule, which can lie between the counts or beyond the last one."""
    if not p.support.is_discrete:
        return p._log_density(nodes)
    assert p.support.bounds is not None
    limit = p.support.bounds[1]
    return jnp.where(nodes <= limit, p._log_density(jnp.minimum(nodes, limit)), -jnp.inf)


def expect(p: Distribution, function: Callable[[Distribution, Array], Array]) -> Array:
    """E[function(member, x)] for each member of a batch. The function must be smooth in x."""

    def of_member(p: Distribution) -> Array:
        rule = rule_for(p)
        return rule.total(
            jnp.exp(log_density(p, rule.nodes) + rule.log_weights) * function(p, rule.nodes)
        )

    return map_batch(of_member, p.batch_shape, p)


def integrate_entropy(p: Distribution) -> Array:
    return -expect(p, log_density)


def integrate_kl(p: Distribution, q: Distribution) -> Array:
    """KL(p ‖ q), as the integral of p log(p/q) − p + q, which is never negative."""

    def of_pair(p: Distribution, q: Distribution) -> Array:
        rule = rule_for(p, q)
        log_p, log_q = log_density(p, rule.nodes), log_density(q, rule.nodes)
        mass_p, mass_q = jnp.exp(log_p + rule.log_weights), jnp.exp(log_q + rule.log_weights)
        return rule.total(
            entropy_gap(mass_p, mass_q, jnp.where(mass_p > 0, log_q - log_p, jnp.inf))
        )

    return map_batch(of_pair, p.batch_shape, p, q)
