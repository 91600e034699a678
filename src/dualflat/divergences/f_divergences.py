"""Csiszár's f-divergences E_p f(q/p), and Rényi's divergence, between two distributions.

Within an exponential family, those built on ∫ pᵃ q¹⁻ᵃ have closed forms. The rest are sums or
integrals, which need univariate distributions or a finite support. Every formula keeps its digits
and its derivatives where p is close to q, since a geometry is derived there.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.distributions import Distribution, ExponentialFamily, kl
from dualflat.distributions.base import computed
from dualflat.distributions.flat import check_same_family
from dualflat.distributions.integrals import Rule, escapes, logs_at, rule_for, standardised
from dualflat.distributions.pairs import (
    as_divergence_of,
    broadcast_pair,
    check_pair,
    in_common_family,
)
from dualflat.distributions.paths import on_geodesic
from dualflat.distributions.validity import is_invalid_member
from dualflat.execution.marks import Mark, marked
from dualflat.execution.policy import lazy_jit
from dualflat.numerics.arrays import Numbers, as_scalar_inside, map_batch
from dualflat.numerics.control import is_concrete
from dualflat.numerics.derivatives import nan_second_derivative_where, slope, with_value
from dualflat.numerics.domains import POSITIVE, REAL, Domain, poison
from dualflat.numerics.errors import DomainError
from dualflat.numerics.linalg import epsilon
from dualflat.numerics.quadrature import gauss_legendre, tolerance
from dualflat.numerics.special import entropy_gap, polynomial
from dualflat.numerics.tolerances import difference_step
from dualflat.potentials.bregman import bregman
from dualflat.staging.tracing import Staged

_EXPREL = [1 / math.factorial(k + 1) for k in range(14)]  # The series of (eˣ − 1) / x.
_FLOOR = 1e-4
"""The multiple of p + q that is added to an integrand while the quadrature adapts to it.

A smaller one would let the rule chase the rounding errors of an integrand that is nearly 0."""


def reverse_kl(p: Distribution, q: Distribution) -> Array:
    """Return the reverse Kullback-Leibler divergence KL(q ‖ p) = E_q[log q − log p].

    Args:
        p: A distribution.
        q: A distribution that [`kl`][dualflat.kl] can compare with `p`. The errors are the same.

    Returns:
        An array whose shape is the two batch shapes, broadcast.

    Examples:
        >>> p, q = dfl.Bernoulli(0.5), dfl.Bernoulli(1.0)
        >>> print(f"{dfl.divergences.reverse_kl(p, q):.4f}")  # log 2
        0.6931
    """
    return kl(q, p)


def f_divergence(f: Callable[[Array], Array], p: Distribution, q: Distribution) -> Array:
    """Return the f-divergence E_p f(q/p).

    With f″(1) = 1 it induces the Fisher metric, and the α-connections at α = ±(3 + 2 f‴(1)). If
    f″(1) does not exist, as for total variation, there is no metric: second derivatives are NaN.

    Args:
        f: A convex function of one number, with f(1) = 0, written with `jax.numpy`.
        p: A univariate distribution, or one with a finite support.
        q: A distribution on the same set.

    Returns:
        An array whose shape is the two batch shapes, broadcast.

    Raises:
        DomainError: If f(1) is not 0.
        TypeError: If the two are not on the same interval, the counts or one finite set.
        ConvergenceError: If the integral does not converge, or `f` is not convex.

    Examples:
        >>> total_variation = lambda u: abs(u - 1) / 2
        >>> p, q = dfl.Bernoulli(0.5), dfl.Bernoulli(0.8)
        >>> print(f"{dfl.divergences.f_divergence(total_variation, p, q):.2f}")
        0.30
    """
    check_pair(p, q)
    one = jnp.ones((), jnp.result_type(p.dtype, q.dtype))
    generator = Staged(lambda r: jnp.asarray(f(r), r.dtype).reshape(()), one)
    if is_concrete(at_one := generator(one)) and not abs(at_one) <= 100 * epsilon(one):
        raise DomainError(f"The generator of an f-divergence has f(1) = 0, got {at_one}.")
    values = _over_pairs(_f_divergence, p, q, generator)
    return computed(values, "The divergence (is f convex?)", p, q)


def jensen_shannon(p: Distribution, q: Distribution) -> Array:
    """Return the Jensen-Shannon divergence ½ KL(p ‖ m) + ½ KL(q ‖ m), where m = (p + q) / 2.

    Args:
        p: A univariate distribution, or one with a finite support.
        q: A distribution on the same set.

    Returns:
        Values from 0 to log 2, whose shape is the two batch shapes, broadcast.

    Raises:
        TypeError: If the two are not on the same interval, the counts or one finite set.
        ConvergenceError: If the integral does not converge.

    Examples:
        >>> p, q = dfl.Bernoulli(0.0), dfl.Bernoulli(1.0)
        >>> print(f"{dfl.divergences.jensen_shannon(p, q):.4f}")  # log 2
        0.6931
    """
    check_pair(p, q)
    return computed(_over_pairs(_jensen_shannon, p, q), "The divergence", p, q)


def renyi(p: Distribution, q: Distribution, order: Numbers) -> Array:
    """Return Rényi's divergence log ∫ pᵃ q¹⁻ᵃ / (a − 1) of the order a.

    Args:
        p: A distribution.
        q: A member of the same exponential family, or a univariate distribution on the same set.
        order: The number a > 0. At 1 the result is KL(p ‖ q), and is still differentiable in a.

    Returns:
        An array whose shape is the two batch shapes, broadcast. It may be ∞.

    Raises:
        DomainError: If `order` is not positive.
        TypeError: If the pair has no closed form, and cannot be integrated in one dimension.
        ConvergenceError: If the integral does not converge.

    Examples:
        >>> p, q = dfl.Normal(0.0, 1.0), dfl.Normal(1.0, 1.0)
        >>> print(f"{dfl.divergences.renyi(p, q, 3):.2f}")  # a (Δ loc)² / 2
        1.50
    """
    a = _read_number(order, "`order`", p, POSITIVE)
    return a * _scaled_renyi(p, q, a, is_concrete(order))


def alpha_divergence(p: Distribution, q: Distribution, alpha: Numbers) -> Array:
    """Return Amari's α-divergence (1 − ∫ pᵃ q¹⁻ᵃ) / (a (1 − a)), where a = (1 − α) / 2.

    Args:
        p: A distribution.
        q: A member of the same exponential family, or a univariate distribution on the same set.
        alpha: Any number α. The result is KL(p ‖ q) at −1 and KL(q ‖ p) at 1, and is still
            differentiable in α there.

    Returns:
        An array whose shape is the two batch shapes, broadcast. It may be ∞.

    Raises:
        TypeError: If the pair has no closed form, and cannot be integrated in one dimension.
        ConvergenceError: If the integral does not converge.

    Examples:
        >>> p, q = dfl.Normal(0.0, 1.0), dfl.Normal(1.0, 1.0)
        >>> print(f"{dfl.divergences.alpha_divergence(p, q, -1):.2f}")  # KL
        0.50
    """
    a = (1 - _read_number(alpha, "`alpha`", p, REAL)) / 2
    scaled = _scaled_renyi(p, q, a, is_concrete(alpha))
    # The result is expm1(factor × scaled) / factor, by a series where that would be 0 / 0.
    factor = a * (a - 1)
    exponent = factor * jnp.where((factor == 0) & jnp.isinf(scaled), 0, scaled)
    is_small = jnp.abs(exponent) < 0.25
    series = polynomial(_EXPREL, jnp.where(is_small, exponent, 0))
    far = jnp.expm1(exponent) / jnp.where(is_small, 1, factor)
    return jnp.where(is_small, jnp.where(is_small, scaled, 0) * series, far)


def hellinger_squared(p: Distribution, q: Distribution) -> Array:
    """Return the squared Hellinger distance ½ ∫ (√p − √q)² = 1 − ∫ √(p q).

    Args:
        p: A distribution.
        q: A distribution that `alpha_divergence` can compare with `p`. The errors are the same.

    Returns:
        Values from 0 to 1, whose shape is the two batch shapes, broadcast.

    Examples:
        >>> p, q = dfl.Bernoulli(0.1), dfl.Bernoulli(0.9)
        >>> print(f"{dfl.divergences.hellinger_squared(p, q):.2f}")  # 1 − 2 √0.09
        0.40
    """
    return alpha_divergence(p, q, 0) / 4


def chi_squared(p: Distribution, q: Distribution) -> Array:
    """Return Pearson's χ² divergence ∫ (p − q)² / q.

    Args:
        p: A distribution.
        q: A distribution that `alpha_divergence` can compare with `p`. The errors are the same.

    Returns:
        An array whose shape is the two batch shapes, broadcast. It may be ∞.

    Examples:
        >>> p, q = dfl.Bernoulli(0.8), dfl.Bernoulli(0.5)
        >>> print(f"{dfl.divergences.chi_squared(p, q):.2f}")  # 2 × 0.3² / 0.5
        0.36
    """
    return 2 * alpha_divergence(p, q, -3)


def _read_number(value: Numbers, name: str, p: Distribution, domain: Domain) -> Array:
    return as_scalar_inside(domain, value, name, like=getattr(p, "dtype", float))


def _scaled_renyi(p: Distribution, q: Distribution, a: Array, is_fixed: bool) -> Array:
    """Return log ∫ pᵃ q¹⁻ᵃ / (a (a − 1)), which is KL(p ‖ q) at a = 1 and KL(q ‖ p) at a = 0.

    For the normalised m ∝ pᵃ q¹⁻ᵃ, it equals KL(m ‖ p) / (1 − a) + KL(m ‖ q) / a. Those two terms
    keep their digits for close members. `is_fixed` says that no derivative in `a` is needed.
    """
    p, q = in_common_family(p, q)
    has_closed_form = type(p) is type(q) and isinstance(p, ExponentialFamily)
    q = check_same_family(p, q) if has_closed_form else q
    values = _over_pairs(_closed_renyi if has_closed_form else _integrated_renyi, p, q, a, is_fixed)
    return computed(values, "The divergence", p, q)


@lazy_jit
@marked(Mark.SAFE_INDICES)
def _over_pairs(
    function: Callable[..., Array], p: Distribution, q: Distribution, *args: Any
) -> Array:
    """Apply a divergence of two single members to each pair in two batches."""
    p, q = broadcast_pair(p, q)
    values = map_batch(lambda p, q: function(*standardised(p, q), *args), p.batch_shape, p, q)
    return as_divergence_of(values, p, q)


def _kl_over_t(kl_at: Callable[[Array], Array], t: Array, is_fixed: bool) -> Array:
    """Return kl_at(t) / t, where `kl_at` is KL from the point t of an e-geodesic to its start.

    The quotient's derivatives in t cancel near 0. Unless t `is_fixed`, they come from Taylor's
    remainder t ∫ (1 − s) kl_at″(s t) ds, wherever kl_at″ is nearly constant.
    """
    quotient = jnp.where(t == 0, 0, kl_at(t) / jnp.where(t == 0, 1, t))
    if is_fixed:
        return quotient
    nodes, weights = gauss_legendre(8, t.dtype)
    # The first point shows whether the geodesic jumps at its start, as where a support shrinks.
    times = t * jnp.append(epsilon(t) ** 2, nodes)
    along = jax.vmap(lambda t: (kl_at(t), slope(slope(kl_at))(t)))
    values, curvatures = along(times)
    is_constant = (jnp.ptp(curvatures) <= curvatures.max() / 4) & (values[0] <= epsilon(t))
    is_near = is_constant | (t == 0)
    remainder = t * jnp.sum(weights * (1 - nodes) * jnp.where(is_near, curvatures[1:], 0))
    return jnp.where(is_near, with_value(quotient, remainder), quotient)


def _closed_renyi(p: Any, q: Any, a: Array, is_fixed: bool) -> Array:
    """Return `_scaled_renyi` within an exponential family, or ∞ if pᵃ q¹⁻ᵃ has no normaliser."""

    def half(start: Any, end: Any, t: Array) -> Array:
        return _kl_over_t(lambda t: on_geodesic(start, end, t).kl_to(start), t, is_fixed)

    is_outside = is_invalid_member(on_geodesic(q, p, a))
    return jnp.where(is_outside, jnp.inf, half(p, q, 1 - a) + half(q, p, a))


def _tabulate(
    p: Distribution, q: Distribution, log_of: Callable[[Array, Array], Array]
) -> tuple[Rule, Array, Array]:
    """Return a quadrature for exp(log_of(log p, log q)), and log p and log q at its nodes."""
    rule = rule_for(p, q, log_integrand=lambda _, *logs: log_of(*logs), reads_values=False)
    return rule, logs_at(p, rule), logs_at(q, rule)


def _log_between(start: Array, end: Array, t: Array) -> Array:
    """Return (1 − t) start + t end for two log-densities. One whose factor is 0 may be −∞."""
    pairs = (1 - t, start), (t, end)
    total = jnp.add(*(share * jnp.where(jnp.isinf(logs), 0, logs) for share, logs in pairs))
    limit = jnp.add(*(jnp.where(jnp.isinf(logs) & (share != 0), share, 0) for share, logs in pairs))
    return jnp.where(limit == 0, total, -jnp.sign(limit) * jnp.inf)


def _integrated_renyi(p: Distribution, q: Distribution, a: Array, is_fixed: bool) -> Array:
    """Return `_scaled_renyi` by quadrature."""
    rule, log_p, log_q = _tabulate(p, q, lambda log_p, log_q: _log_between(log_q, log_p, a))

    def half(start: Array, end: Array, t: Array) -> Array:
        def kl_at(t: Array) -> Array:
            log_m = _log_between(start, end, t)
            log_m -= jax.nn.logsumexp(log_m + rule.log_weights)
            m = jnp.exp(log_m + rule.log_weights)
            change = jnp.where(m > 0, start - log_m, jnp.inf)
            return rule.total(entropy_gap(m, jnp.exp(start + rule.log_weights), change))

        return _kl_over_t(kl_at, t, is_fixed)

    log_total = jax.nn.logsumexp(_log_between(log_q, log_p, a) + rule.log_weights)
    both = half(log_p, log_q, 1 - a) + half(log_q, log_p, a)
    # `escapes(p, q, ...)` says whether p has mass where q has none.
    is_infinite = ((a >= 1) & escapes(p, q, rule)) | ((a <= 0) & escapes(q, p, rule))
    return jnp.where(jnp.isinf(log_total) | is_infinite, jnp.inf, both)


def _jensen_shannon(p: Distribution, q: Distribution) -> Array:
    rule, log_p, log_q = _tabulate(p, q, lambda a, b: jnp.log(_shannon_terms(a, b, floor=_FLOOR)))
    return rule.total(_shannon_terms(log_p + rule.log_weights, log_q + rule.log_weights))


def _shannon_terms(log_p: Array, log_q: Array, floor: float = 0.0) -> Array:
    """Return the Jensen-Shannon integrand, plus `floor` (p + q)."""
    p, q = jnp.exp(log_p), jnp.exp(log_q)
    # Where a density is 0, any finite log-ratio whose exponential underflows gives the limit.
    change = jnp.where((p > 0) & (q > 0), log_q - log_p, jnp.where(q > p, 2000, -2000))

    def to_mixture(density: Array, change: Array) -> Array:
        close = jnp.log1p(jnp.expm1(jnp.clip(change, -2, 2)) / 2)
        far = jnp.logaddexp(0, change) - jnp.log(2)
        return entropy_gap(density, (p + q) / 2, jnp.where(jnp.abs(change) < 1, close, far))

    return (to_mixture(p, change) + to_mixture(q, -change)) / 2 + floor * (p + q)


def _f_divergence(p: Distribution, q: Distribution, f: Staged) -> Array:
    """Integrate E_p f(q/p) for one pair. It is NaN if too much of it rests on extrapolating f."""

    def log_integrand(log_p: Array, log_q: Array) -> Array:
        return jnp.log(_f_terms(f, log_p, log_q)[0] + _FLOOR * (jnp.exp(log_p) + jnp.exp(log_q)))

    rule, log_p, log_q = _tabulate(p, q, log_integrand)
    terms, uncertain_terms = _f_terms(f, log_p + rule.log_weights, log_q + rule.log_weights)
    total = nan_second_derivative_where(rule.total(terms), ~_is_smooth_at_one(f, terms.dtype))
    return poison(total, uncertain_terms.sum() <= tolerance(total) * total)


def _is_smooth_at_one(f: Staged, dtype: jnp.dtype) -> Array:
    """Return whether f′ changes on both sides of 1 as autodiff's f″(1) says that it does.

    Autodiff takes |u − 1| to have no curvature at 1, and would give total variation a metric of 0.
    """
    f, one = jax.lax.stop_gradient(f), jnp.ones((), dtype)
    step = difference_step(one)
    offsets = np.array([-step, step, -0.5, 0.5, 0], dtype)
    slopes, curvatures = jax.jvp(jax.vmap(slope(f)), (1 + offsets,), (jnp.ones_like(offsets),))
    misses = (slopes[:2] - slopes[-1]) / offsets[:2] - curvatures[-1]
    size = abs(slopes[2:4]).sum() + abs(curvatures[-1])
    return (abs(misses) <= step**0.5 * size).all()


def _f_terms(f: Staged, log_p: Array, log_q: Array) -> tuple[Array, Array]:
    """Return p f(q/p) minus its tangent at q = p, and the part of that which is only extrapolated.

    Far out, the ratio would overflow. There, a term divided by the larger of p and q is continued
    as a straight line in log(q/p), which is exact for growth like r log r or −log r. The second
    result holds the terms for which that line is not straight.
    """
    limit = 0.2 * math.log(jnp.finfo(log_p.dtype).max)  # The ratio's fourth power stays finite.
    larger = jnp.exp(jnp.where(log_q - log_p > 0, log_q, log_p))
    change = jnp.where(larger > 0, log_q - log_p, 0)

    def relative(change: Array) -> Array:
        ratio = jnp.exp(change)
        gap = bregman(jnp.vectorize(f), ratio, jnp.ones_like(ratio), ndim=0)
        return gap * jnp.exp(-jnp.where(change > 0, change, 0))

    inside = jnp.where(jnp.abs(change) < limit, change, jnp.sign(change) * limit)
    outermost = limit - jnp.arange(3, dtype=log_p.dtype)
    ends = relative(jnp.array([[-1], [1]], log_p.dtype) * outermost)
    first, second, third = jnp.unstack(ends[(change > 0).astype(int)], axis=-1)
    rise, beyond = first - second, jnp.abs(change - inside)
    is_constant = jnp.abs(rise) <= 1e3 * epsilon(rise) * jnp.maximum(jnp.abs(first), 1)
    is_straight = is_constant | (jnp.abs(rise - second + third) <= tolerance(rise) * jnp.abs(rise))
    terms = larger * (relative(inside) + jnp.where(is_constant | (beyond == 0), 0, rise * beyond))
    return terms, jnp.where(is_straight | (beyond == 0), 0, terms)
