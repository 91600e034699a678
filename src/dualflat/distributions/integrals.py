"""Expectations under univariate distributions, by quadrature or summation."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.distributions.base import Distribution
from dualflat.distributions.pieces import innermost, is_modified, limits_in
from dualflat.distributions.piecewise import Emphasis, Partition, PiecewiseRule
from dualflat.numerics.arrays import map_batch
from dualflat.numerics.control import same_structure
from dualflat.numerics.derivatives import with_value
from dualflat.numerics.linalg import epsilon
from dualflat.numerics.quadrature import (
    Quadrature,
    counting_rule,
    frozen,
    interval_rule,
    is_weighty,
    join,
    ladder,
    on_line,
    point_rule,
    refine,
    tolerance,
)
from dualflat.numerics.special import entropy_gap
from dualflat.numerics.tolerances import rounding_tolerance

Rule = Quadrature | PiecewiseRule


def is_integrable(*members: Distribution) -> bool:
    """Whether one rule can cover them: their families share a finite set, counts or an interval."""
    if is_modified(members):
        if any(p.event_shape for p in members):
            return False
        members = tuple(map(innermost, members))
    if shared_points(*members) is not None:
        return True
    supports = [p.support for p in members]
    kinds = {None if s.bounds is None else s.is_discrete or s.bounds for s in supports}
    return len(kinds) == 1 and None not in kinds


def check_integrable(*members: Distribution) -> None:
    if not is_integrable(*members):
        names = " and ".join(dict.fromkeys(map(_name, members)))
        inner = " For a modified distribution, that goes for the family inside it."
        raise TypeError(
            f"For {names} there is no closed form. Numerical integration needs univariate "
            "distributions that are all on the counts, or all on the same interval."
            + inner
            * is_modified(members)
        )


def _name(p: Any) -> str:
    return f"{type(p).__name__}({_name(p.base)})" if p.is_wrapper else type(p).__name__


def shared_points(*members: Distribution) -> Array | None:
    """The finite support of members of one family, if it has one."""
    sets: list[Any] = [p.finite_support() for p in members]
    alike = len({(type(p), np.shape(points)) for p, points in zip(members, sets, strict=True)}) == 1
    return sets[0] if alike else None


def rule_for(
    *members: Distribution,
    emphasis: Emphasis | None = None,
    parts: int = 1,
    reads_values: bool = True,
) -> Rule:
    """One rule that covers several unbatched distributions. NaN if it misses mass of any.

    Read the members' densities at its nodes with `logs_at`.

    Args:
        emphasis: An integrand to which the rule also adapts.
        parts: More than 1 make the rule finer.
        reads_values: Whether the integrand reads the nodes themselves, and not only the densities.
    """
    check_integrable(*members)
    if is_modified(members):
        return Partition.of(*members).rule(emphasis, parts, reads_values)
    members, support, failed = jax.lax.stop_gradient(members), members[0].support, jnp.array(False)

    def emphasised(x: Array) -> Array:
        assert emphasis is not None
        return emphasis(x, *(log_density(p, x) for p in members))

    if (points := shared_points(*members)) is not None:
        rule = point_rule(points)
    elif support.is_discrete:
        limit = reduce(jnp.maximum, [p.support.bounds[1] for p in members if p.support.bounds])
        rule = counting_rule(join(*(p.landmarks() for p in members)), limit, parts)
    else:
        assert support.bounds is not None
        panels = ladder(join(*(p.landmarks() for p in members)))
        if emphasis is not None:
            integrand = on_line(frozen(emphasised, members[0].dtype), support.bounds)
            panels, error = refine(panels, integrand)
            failed = ~(error < tolerance(error))
        rule = interval_rule(panels.split(parts), support.bounds)
    masses = jnp.exp(jnp.stack([log_density(p, rule.nodes) for p in members]) + rule.log_weights)
    masses = jnp.where(masses > 0, masses, 0)
    useful = masses.sum(0) > 0
    if emphasis is not None:
        useful |= is_weighty(jax.lax.stop_gradient(emphasised(rule.nodes)) + rule.log_weights)
    failed |= jnp.any(jnp.abs(masses.sum(1) - 1) > tolerance(masses))
    return rule.keep(useful).unless(failed)


def logs_at(p: Distribution, rule: Rule) -> Array:
    """A member's log-density at the nodes of a rule, against the measure that its weights have."""
    return rule.logs(p) if isinstance(rule, PiecewiseRule) else log_density(p, rule.nodes)


def log_stretch_of(rule: Rule) -> Array | float:
    """Return `logs_at` less `log_prob`: the log-Jacobian of the rule's variable against x."""
    return rule.log_stretch() if isinstance(rule, PiecewiseRule) else 0.0


def escapes(p: Distribution, q: Distribution, rule: Rule) -> Array:
    """Whether a limit or an atom leaves `p` some mass, however little, where `q` has none."""
    return rule.escapes(p, q) if isinstance(rule, PiecewiseRule) else jnp.array(False)


def line_rule(*members: Distribution, breaks: Array | None = None) -> tuple[Quadrature, Array]:
    """A rule that covers several continuous members, and their `log_density_on_line` at its nodes.

    It stays on the line, so it also covers mass that lies within rounding of an end of the support.
    Its arrays have a column for each panel, in order. Its weights are NaN if it misses mass.
    """
    check_integrable(*members)
    fixed = jax.lax.stop_gradient(members)
    rule = ladder(join(*(p.landmarks() for p in fixed)), breaks=breaks).rule()
    logs = jnp.stack([_logs_on_line(p, rule.nodes) for p in members])
    masses = jnp.exp(jax.lax.stop_gradient(logs) + rule.log_weights).sum((1, 2))
    # An integrand must have died out before the place where its density can no longer be computed.
    is_lost = (logs == -jnp.inf).all(0).T
    is_last = (jnp.roll(is_lost, 1) | jnp.roll(is_lost, -1)).T
    rule = rule._replace(is_outer=rule.is_outer | is_last)
    return rule.unless(~(jnp.abs(masses - 1) < tolerance(masses)).all()), logs


def _logs_on_line(p: Distribution, nodes: Array) -> Array:
    """−∞ at the nodes that lie so far out that the logarithm has lost half of its digits."""
    logs = jax.lax.stop_gradient(p).log_density_on_line(nodes)
    is_useful = logs > -1 / rounding_tolerance(nodes)
    harmless = nodes.ravel()[jnp.argmax(jnp.where(is_useful, logs, -jnp.inf))]
    values = p.log_density_on_line(jnp.where(is_useful, nodes, harmless))
    return jnp.where(is_useful, values, -jnp.inf)


def centred(p: Distribution, q: Distribution) -> tuple[Distribution, Distribution]:
    """Two members of one family, both shifted by the offset that centres the first."""
    if not same_structure(p, q):
        return p, q
    anchor = jax.lax.stop_gradient(p)
    return p.centred_on(anchor)[0], q.centred_on(anchor)[0]


def standardised(p: Distribution, q: Distribution) -> tuple[Distribution, Distribution]:
    if type(p) is not type(q):
        return p, q
    anchor = jax.lax.stop_gradient(p)
    return p.relative_to(anchor), q.relative_to(anchor)


def log_density(p: Distribution, nodes: Array) -> Array:
    """Return the log-density at a rule's nodes.

    Those can lie between the counts or outside their range.
    """
    if not p.support.is_counts:
        return p.log_density(nodes)
    assert p.support.bounds is not None
    first, last = p.support.bounds
    is_inside = (nodes >= first) & (nodes <= last)
    return jnp.where(is_inside, p.log_density(jnp.where(is_inside, nodes, first)), -jnp.inf)


def node_masses(p: Distribution, rule: Rule) -> Array:
    """The probability that each node of a rule stands for."""
    return jnp.exp(logs_at(p, rule) + rule.log_weights)


def expect(p: Distribution, function: Callable[[Distribution, Array], Array]) -> Array:
    """E[function(member, x)] for each member of a batch. The function must be smooth in x."""

    def of_member(p: Distribution) -> Array:
        rule = rule_for(p)
        return rule.total(node_masses(p, rule) * function(p, rule.nodes))

    return map_batch(of_member, p.batch_shape, p)


def integrate_entropy(p: Distribution) -> Array:
    """−E[log p(x)] for each member of a batch."""

    def of_member(p: Distribution) -> Array:
        rule = rule_for(p, reads_values=False)
        logs = logs_at(p, rule)
        return -rule.total(jnp.exp(logs + rule.log_weights) * (logs - log_stretch_of(rule)))

    return map_batch(of_member, p.batch_shape, p)


def weighted_scores(p: Distribution, tangent: Distribution) -> Array:
    """Return one member's scores at a rule's nodes, times the roots of the nodes' masses.

    To move a limit is to move an atom or an end of the support, which has infinite length. So the
    change of each limit follows as a further entry, with the largest factor that can be squared.
    """
    rule = rule_for(jax.lax.stop_gradient(p), reads_values=False)
    logs, scores = jax.jvp(lambda p: logs_at(p, rule), (p,), (tangent,))
    huge = float(jnp.finfo(logs.dtype).tiny) ** -0.5
    moves = [huge * jnp.ravel(change) for change in limits_in(tangent)]
    return jnp.concatenate([jnp.exp((logs + rule.log_weights) / 2) * scores, *moves])


def integrate_kl(p: Distribution, q: Distribution) -> Array:
    """KL(p ‖ q), as the integral of p log(p/q) − p + q, which is never negative."""

    def of_pair(p: Distribution, q: Distribution) -> Array:
        p, q = standardised(p, q)
        rule = rule_for(p, q, reads_values=False)
        log_p, log_q = logs_at(p, rule), logs_at(q, rule)
        mass_p, mass_q = jnp.exp(log_p + rule.log_weights), jnp.exp(log_q + rule.log_weights)
        change = jnp.where(mass_p > 0, log_q - log_p, jnp.inf)
        total = rule.total(entropy_gap(mass_p, mass_q, change))
        return jnp.where(escapes(p, q, rule), jnp.inf, total)

    return map_batch(of_pair, p.batch_shape, p, q)


def integrate_own_kl(p: Distribution, q: Distribution) -> Array:
    """Within a family whose metric is known. For the closest pairs, that is the more accurate."""
    step = jax.tree.map(jnp.subtract, q, p)
    quadratic, integral = p.inner(step, step) / 2, integrate_kl(p, q)
    return with_value(jnp.where(quadratic < epsilon(integral), quadratic, integral), integral)
