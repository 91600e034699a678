"""The density power loss of Basu, Harris, Hjort and Jones (1998)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions import Distribution, MultivariateNormal, Normal
from dualflat.distributions.cumulative import is_discrete
from dualflat.distributions.integrals import (
    Rule,
    centred,
    line_rule,
    log_jacobian_of,
    logs_at,
    rule_for,
)
from dualflat.distributions.pieces import is_modified
from dualflat.losses.base import IntegralRule, ScoringRule, check_native, over_members
from dualflat.numerics.arrays import as_scalar_inside
from dualflat.numerics.domains import POSITIVE
from dualflat.numerics.matrices import log_det
from dualflat.numerics.quadrature import log_slope_of_onto
from dualflat.numerics.special import LOG_2PI, exp_gap


def density_power(power: float) -> ScoringRule:
    """Return the density power loss ∫ p^(1 + β) − (1 + 1/β) p(y)^β, which is robust to outliers.

    Each observation counts in proportion to p(y)^β. The prediction is a univariate distribution or
    a `MultivariateNormal`. If it has both atoms and a density, the integral has a term for each
    atom, and a fit then depends on the unit of `y`. In `divergence`, an atom that one side lacks
    has the probability 0 there. A strong pole makes the integral diverge, as for β = 1 and a gamma
    of shape below ½. The result is then ∞, or `ConvergenceError`.

    Args:
        power: The number β > 0. As it falls to 0, a fit becomes maximum likelihood. A larger one
            ignores more outliers, and is less efficient: at 0.5, a normal mean keeps 84%.

    Returns:
        A `ScoringRule`, for `fit(..., loss=)` or to call as `rule(p, y)`.

    Raises:
        DomainError: If `power` is not positive.

    Examples:
        >>> loss = dfl.losses.density_power(1.0)
        >>> print(loss(dfl.Bernoulli(0.75), [0, 1]))  # ¼² + ¾² − 2 p(y)
        [ 0.125 -0.875]
    """
    return _DensityPower(as_scalar_inside(POSITIVE, power, "`power`"))


class _DensityPower(IntegralRule):
    """The density power loss, with closed forms for normals and quadrature for other families."""

    def __init__(self, power: Array):
        self.power = power
        super().__init__(self._score)

    def has_divergence(self, p: object) -> bool:
        return isinstance(p, MultivariateNormal) or super().has_divergence(p)

    def excess(self, p: Any, q: Any, is_close: bool) -> Array:
        """Return the density power divergence ∫ q^(1 + β) − (1 + 1/β) p q^β + p^(1 + β) / β."""
        power = self.power
        if _are_normal(p, q):
            mixed, of_p, of_q = (self._normal_overlap(*pair) for pair in [(p, q), (p, p), (q, q)])
            return of_q - mixed + (of_p - mixed) / power

        def of_pair(p: Distribution, q: Distribution) -> Array:
            rule, (log_p, log_q) = self._tabulate(*centred(p, q))
            # The integrand is divided by its largest term. Where p is near q its terms cancel, and
            # `exp_gap(x)` = exp(x) − 1 − x keeps the digits.
            top = jax.lax.stop_gradient(jnp.maximum(log_p, log_q))
            is_near = jnp.abs(log_p - log_q) < 1
            a, b = (jnp.where(top > -jnp.inf, logs - top, 0) for logs in (log_p, log_q))
            change = jnp.where(is_near, a - b, 0)
            near = (exp_gap((1 + power) * change) - (1 + power) * exp_gap(change)) / power
            of_p, of_q, mixed = map(jnp.exp, ((1 + power) * a, (1 + power) * b, a + power * b))
            gaps = jnp.where(is_near, of_q * near, of_q - mixed + (of_p - mixed) / power)
            return rule.total(gaps * jnp.exp((1 + power) * top + rule.log_weights))

        return over_members(of_pair, p, q)

    def _score(self, p: Any, y: Array) -> Array:
        """Return the loss of each observation, which is ∞ outside the support."""
        check_native(p, "density_power")  # Another library's distribution cannot be integrated.
        mass = self._normal_overlap(p, p) if _are_normal(p, p) else over_members(self._mass, p)
        value = mass - (1 + 1 / self.power) * jnp.exp(self.power * p.log_prob(y))
        return jnp.where(p.closed_support.contains(y), value, jnp.inf)

    def _mass(self, p: Distribution) -> Array:
        """Return ∫ p^(1 + β), which is infinite if the density has a strong pole."""
        rule, (logs,) = self._tabulate(centred(p, p)[0])
        return rule.total(jnp.exp((1 + self.power) * logs + rule.log_weights))

    @staticmethod
    def _tabulate(*members: Distribution) -> tuple[Rule, Array]:
        """Return a quadrature over x, and each member's log-density at its nodes."""
        bounds = members[0].support.bounds
        if bounds is None or is_discrete(members[0]) or is_modified(members):
            rule = rule_for(*members, reads_values=False)
            logs, log_jacobian = (
                jnp.stack([logs_at(p, rule) for p in members]),
                log_jacobian_of(rule),
            )
        else:  # Integrate in u = x, log x or logit x, which resolves a pole at an end.
            rule, logs = line_rule(*members)
            rule, logs = jax.tree.map(jnp.ravel, rule), logs.reshape(len(members), -1)
            log_jacobian = log_slope_of_onto(bounds, rule.nodes)
        return rule._replace(log_weights=rule.log_weights + log_jacobian), logs - log_jacobian

    def _normal_overlap(self, p: Normal, q: Normal) -> Array:
        """Return ∫ p q^β for two normals, using that q^β is a multiple of a normal density."""
        power = self.power
        if isinstance(p, Normal):
            growth = power * (p.scale / q.scale) ** 2
            squares = ((p.loc - q.loc) / q.scale) ** 2 / (1 + growth)
            exponent = power * (squares + LOG_2PI + 2 * jnp.log(q.scale)) + jnp.log1p(growth)
            return jnp.exp(-exponent / 2)
        both = MultivariateNormal(q.loc, p.covariance + q.covariance / power)
        size = q.loc.shape[-1]
        volume = (1 - power) * (size * LOG_2PI + log_det(q.covariance)) - size * jnp.log(power)
        return jnp.exp(both.log_prob(p.loc) + volume / 2)


def _are_normal(p: object, q: object) -> bool:
    return any(
        isinstance(p, family) and isinstance(q, family) for family in (Normal, MultivariateNormal)
    )
