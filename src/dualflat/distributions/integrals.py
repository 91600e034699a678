"""Expectations under univariate distributions, by quadrature or summation.

A *rule* is a set of nodes and log-weights. `rule_for` builds one that covers the mass of several
distributions, and `rule.total` sums an integrand. An integral that misses mass or does not
converge is NaN, which the public functions turn into `ConvergenceError`.

A continuous rule applies Gauss-Legendre nodes on intervals called *panels*, which `ladder` makes
finest near each member's `landmarks` (the centres and widths of its mass). A *modified*
distribution is censored, truncated or zero-inflated, and gets a `PiecewiseRule`.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.distributions.base import Distribution
from dualflat.distributions.pieces import innermost, is_modified, limits_in
from dualflat.distributions.piecewise import LogIntegrand, Partition, PiecewiseRule
from dualflat.numerics.arrays import map_batch
from dualflat.numerics.control import same_structure
from dualflat.numerics.derivatives import with_value
from dualflat.numerics.linalg import epsilon
from dualflat.numerics.quadrature import (
    Quadrature,
    counting_rule,
    does_not_underflow,
    frozen,
    interval_rule,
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
    """Return whether the members' supports are one finite set, all counts, or one interval."""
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
    """Raise `TypeError` unless one rule can cover all the distributions."""
    if not is_integrable(*members):
        names = " and ".join(dict.fromkeys(map(_name, members)))
        hint = " For a censored, truncated or inflated one, that goes for the family inside it."
        raise TypeError(
            f"For {names} there is no closed form. Numerical integration needs univariate "
            "distributions that are all on the counts, or all on the same interval."
            + (hint if is_modified(members) else "")
        )


def _name(p: Any) -> str:
    return f"{type(p).__name__}({_name(p.base)})" if p.is_wrapper else type(p).__name__


def shared_points(*members: Distribution) -> Array | None:
    """Return the finite support that members of one family share, or `None` if there is none."""
    sets: list[Any] = [p.finite_support() for p in members]
    alike = len({(type(p), np.shape(points)) for p, points in zip(members, sets, strict=True)}) == 1
    return sets[0] if alike else None


def rule_for(
    *members: Distribution,
    log_integrand: LogIntegrand | None = None,
    parts: int = 1,
    reads_values: bool = True,
) -> Rule:
    """Build one rule that covers several unbatched distributions.

    Its weights are NaN if it misses any member's mass. `logs_at` gives the densities at its nodes.

    Args:
        *members: The distributions.
        log_integrand: The logarithm of an integrand to which the rule also adapts.
        parts: The number of parts into which each panel is cut, for a finer rule.
        reads_values: Whether the integrand reads the nodes themselves, and not only the densities.
    """
    check_integrable(*members)
    if is_modified(members):
        return Partition.of(*members).rule(log_integrand, parts, reads_values)
    members, support, failed = jax.lax.stop_gradient(members), members[0].support, jnp.array(False)

    def log_integrand_at(x: Array) -> Array:
        assert log_integrand is not None
        return log_integrand(x, *(log_density(p, x) for p in members))

    if (points := shared_points(*members)) is not None:
        rule = point_rule(points)
    elif support.is_discrete:
        limit = reduce(jnp.maximum, [p.support.bounds[1] for p in members if p.support.bounds])
        rule = counting_rule(join(*(p.landmarks() for p in members)), limit, parts)
    else:
        assert support.bounds is not None
        panels = ladder(join(*(p.landmarks() for p in members)))
        if log_integrand is not None:
            integrand = on_line(frozen(log_integrand_at, members[0].dtype), support.bounds)
            panels, error = refine(panels, integrand)
            failed = ~(error < tolerance(error))
        rule = interval_rule(panels.split(parts), support.bounds)
    masses = jnp.exp(jnp.stack([log_density(p, rule.nodes) for p in members]) + rule.log_weights)
    masses = jnp.where(masses > 0, masses, 0)
    useful = masses.sum(0) > 0
    if log_integrand is not None:
        useful |= does_not_underflow(
            jax.lax.stop_gradient(log_integrand_at(rule.nodes)) + rule.log_weights
        )
    failed |= jnp.any(jnp.abs(masses.sum(1) - 1) > tolerance(masses))
    return rule.keep(useful).unless(failed)


def logs_at(p: Distribution, rule: Rule) -> Array:
    """Return a member's log-density at a rule's nodes, in the rule's variable of integration."""
    return rule.logs(p) if isinstance(rule, PiecewiseRule) else log_density(p, rule.nodes)


def log_jacobian_of(rule: Rule) -> Array | float:
    """Return `logs_at` minus `log_prob`: the log-derivative of x in the rule's variable."""
    return rule.log_slope_of_onto() if isinstance(rule, PiecewiseRule) else 0.0


def escapes(p: Distribution, q: Distribution, rule: Rule) -> Array:
    """Return whether truncation or an atom gives `p` any mass, however tiny, where `q` has none."""
    return rule.escapes(p, q) if isinstance(rule, PiecewiseRule) else jnp.array(False)


def line_rule(*members: Distribution, breaks: Array | None = None) -> tuple[Quadrature, Array]:
    """Return a rule in u = x, log x or logit x, and each member's log-density of u at its nodes.

    Since u is never mapped back to x, the rule also covers mass that lies within rounding of an end
    of the support. Its arrays have a column for each panel, in order, and no panel straddles one of
    the `breaks`. Its weights are NaN if it misses mass.
    """
    check_integrable(*members)
    fixed = jax.lax.stop_gradient(members)
    rule = ladder(join(*(p.landmarks() for p in fixed)), breaks=breaks).rule()
    logs = jnp.stack([_logs_on_line(p, rule.nodes) for p in members])
    masses = jnp.exp(jax.lax.stop_gradient(logs) + rule.log_weights).sum((1, 2))
    # An integrand must have died out before the place where its density can no longer be computed.
    is_dropped = (logs == -jnp.inf).all(0).T
    borders_dropped = (jnp.roll(is_dropped, 1) | jnp.roll(is_dropped, -1)).T
    rule = rule._replace(is_outer=rule.is_outer | borders_dropped)
    return rule.unless(~(jnp.abs(masses - 1) < tolerance(masses)).all()), logs


def _logs_on_line(p: Distribution, nodes: Array) -> Array:
    """Return `log_density_on_line`, or −∞ so far out that it has lost half of its digits."""
    logs = jax.lax.stop_gradient(p).log_density_on_line(nodes)
    is_useful = logs > -1 / rounding_tolerance(nodes)
    safe = nodes.ravel()[jnp.argmax(jnp.where(is_useful, logs, -jnp.inf))]
    values = p.log_density_on_line(jnp.where(is_useful, nodes, safe))
    return jnp.where(is_useful, values, -jnp.inf)


def centred(p: Distribution, q: Distribution) -> tuple[Distribution, Distribution]:
    """Shift two members of one location family by the offset that centres the first on 0."""
    if not same_structure(p, q):
        return p, q
    anchor = jax.lax.stop_gradient(p)
    return p.centred_on(anchor)[0], q.centred_on(anchor)[0]


def standardised(p: Distribution, q: Distribution) -> tuple[Distribution, Distribution]:
    """Apply the change of variable that standardises `p` to both, if they are of one family."""
    if type(p) is not type(q):
        return p, q
    anchor = jax.lax.stop_gradient(p)
    return p.relative_to(anchor), q.relative_to(anchor)


def log_density(p: Distribution, nodes: Array) -> Array:
    """Return the log-density at a rule's nodes, which may lie between or beyond the counts."""
    if not p.support.is_counts:
        return p.log_density(nodes)
    assert p.support.bounds is not None
    first, last = p.support.bounds
    is_inside = (nodes >= first) & (nodes <= last)
    return jnp.where(is_inside, p.log_density(jnp.where(is_inside, nodes, first)), -jnp.inf)


def node_masses(p: Distribution, rule: Rule) -> Array:
    """Return the probability that each node of a rule stands for."""
    return jnp.exp(logs_at(p, rule) + rule.log_weights)


def expect(p: Distribution, function: Callable[[Distribution, Array], Array]) -> Array:
    """Return E[function(member, x)] for each member of a batch. `function` must be smooth in x."""

    def of_member(p: Distribution) -> Array:
        rule = rule_for(p)
        return rule.total(node_masses(p, rule) * function(p, rule.nodes))

    return map_batch(of_member, p.batch_shape, p)


def integrate_entropy(p: Distribution) -> Array:
    """Return the entropy −E[log p(x)] of each member of a batch."""

    def of_member(p: Distribution) -> Array:
        rule = rule_for(p, reads_values=False)
        logs = logs_at(p, rule)
        return -rule.total(jnp.exp(logs + rule.log_weights) * (logs - log_jacobian_of(rule)))

    return map_batch(of_member, p.batch_shape, p)


def weighted_scores(p: Distribution, tangent: Distribution) -> Array:
    """Return one member's scores along `tangent` at a rule's nodes, times √(the nodes' masses).

    Their squares sum to the tangent's squared length in the Fisher metric. Moving a limit of
    censoring or truncation moves an atom or an end of the support, which has infinite length. So
    the change of each limit is appended, times the largest factor that can be squared.
    """
    rule = rule_for(jax.lax.stop_gradient(p), reads_values=False)
    logs, scores = jax.jvp(lambda p: logs_at(p, rule), (p,), (tangent,))
    huge = float(jnp.finfo(logs.dtype).tiny) ** -0.5
    moves = [huge * jnp.ravel(change) for change in limits_in(tangent)]
    return jnp.concatenate([jnp.exp((logs + rule.log_weights) / 2) * scores, *moves])


def integrate_kl(p: Distribution, q: Distribution) -> Array:
    """Return KL(p ‖ q) as the integral of p log(p/q) − p + q, which is nowhere negative."""

    def of_pair(p: Distribution, q: Distribution) -> Array:
        p, q = standardised(p, q)
        rule = rule_for(p, q, reads_values=False)
        log_p, log_q = logs_at(p, rule), logs_at(q, rule)
        mass_p, mass_q = jnp.exp(log_p + rule.log_weights), jnp.exp(log_q + rule.log_weights)
        change = jnp.where(mass_p > 0, log_q - log_p, jnp.inf)
        total = rule.total(entropy_gap(mass_p, mass_q, change))
        return jnp.where(escapes(p, q, rule), jnp.inf, total)

    return map_batch(of_pair, p.batch_shape, p, q)


def integrate_kl_within_family(p: Distribution, q: Distribution) -> Array:
    """Integrate KL within a family whose Fisher metric F has a closed form.

    For the closest pairs, the quadratic ½ Δᵀ F Δ is more accurate than the integral, and is used.
    """
    step = jax.tree.map(jnp.subtract, q, p)
    quadratic, integral = p.inner(step, step) / 2, integrate_kl(p, q)
    return with_value(jnp.where(quadratic < epsilon(integral), quadratic, integral), integral)
