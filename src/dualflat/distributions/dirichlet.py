"""The Dirichlet family, and the beta family as its case of two parts.

The textbook formulas subtract large log Γ and digamma (ψ) terms, and lose their digits at large
concentrations. Here the leading terms are cancelled by hand, and the functions `*_gap` are what
remains: `log_gamma_gap` is log Γ(x) − x log x + x, and `digamma_gap` is ψ(x) − log x. The *parts*
are the entries of an observation, which for a beta are x and 1 − x.
"""

from abc import abstractmethod
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions import draws
from dualflat.distributions.flat import ExponentialFamily, coordinates, split
from dualflat.numerics.arrays import Numbers, Shape, average
from dualflat.numerics.derivatives import with_value
from dualflat.numerics.domains import (
    OPEN_SIMPLEX,
    OPEN_UNIT_INTERVAL,
    POSITIVE,
    PROBABILITY,
    SIMPLEX,
    poison,
    vectors,
)
from dualflat.numerics.linalg import epsilon
from dualflat.numerics.newton import invert_by
from dualflat.numerics.quadrature import Landmarks, bisect, gauss_legendre
from dualflat.numerics.special import (
    digamma_gap,
    entropy_gap,
    gamma_log_density,
    increment,
    is_largest,
    log_gamma_gap,
    log_gamma_gap_bregman,
    log_ratio,
    log_shares,
    log_softmax,
    softmax_log_ratio,
    tetragamma_gap,
    trigamma_gap,
)
from dualflat.numerics.tails import log_beta_density
from dualflat.numerics.tolerances import rounding_tolerance


def _total(x: Array) -> Array:
    return x.sum(-1, keepdims=True)


class Proportions(ExponentialFamily):
    """The base of both families. The statistics are the log-parts, and θ the concentrations α."""

    feasible: ClassVar = "Σ exp(E[log part]) < 1"

    @property
    def expectation(self) -> Array:
        return log_shares(self.natural) + _jensen_gaps(self.natural)

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        """Multiply the tangent by a square root of the Fisher metric diag ψ′(α) − ψ′(Σα) 11ᵀ."""
        # The rank-one term shrinks one direction of the diagonal term.
        alpha, v = self.natural, tangent.natural
        trigamma, deficit = _trigamma_and_deficit(alpha)
        trigamma_of_total, deficit_of_total = _trigamma_and_deficit(_total(alpha))
        shrink = jnp.sqrt(trigamma_of_total * (_total(deficit) - deficit_of_total))
        along = _total(v) / _total(1 / trigamma) / trigamma
        return (jnp.sqrt(trigamma) * (v - along + shrink * along),)

    def connection(self, v: Self, w: Self) -> Array:
        """Return the mixture connection: the log-partition's third derivative along v, v and w."""
        alpha, dv, dw = self.natural, v.natural, w.natural
        growth = _total(dv) / _total(alpha)
        d_log_mean_v, d_log_mean_w = dv / alpha - growth, dw / alpha - _total(dw) / _total(alpha)
        leading = d_log_mean_v**2 * dw + 2 * alpha * growth * d_log_mean_v * d_log_mean_w
        of_total = tetragamma_gap(_total(alpha)) * _total(dv) ** 2 * _total(dw)
        return jnp.sum(tetragamma_gap(alpha) * dv**2 * dw - leading, axis=-1) - of_total[..., 0]

    @classmethod
    @abstractmethod
    def _parts(cls, x: Array) -> Array:
        """Return an observation as parts with sum 1, along a last axis."""

    def log_density(self, x: Array) -> Array:
        alpha = self.natural
        terms = gamma_log_density(alpha, _total(alpha), self._parts(x))
        return log_gamma_gap(alpha.sum(-1)) + terms.sum(-1)

    def shannon_entropy(self) -> Array:
        alpha = _with_total(self.natural)
        gaps = log_gamma_gap(alpha) - alpha * digamma_gap(alpha)
        return _parts_minus_total(gaps) + self.expectation.sum(-1)

    def kl_to(self, other: Self) -> Array:
        """Return KL as a relative entropy of the means, plus Bregman terms of `log_gamma_gap`."""
        a, c = _with_total(self.natural), _with_total(other.natural)
        difference = _with_total(other.natural - self.natural)
        log_a_c = log_ratio(a, c, -difference)
        scaled = self.natural * (c / a)[..., -1:]
        of_means = entropy_gap(other.natural, scaled, log_a_c[..., :-1] - log_a_c[..., -1:]).sum(-1)
        gaps = log_gamma_gap_bregman(c, a, difference)
        constants = jax.lax.stop_gradient((gaps, self.natural, other.natural))
        return of_means + with_value(
            _parts_minus_total_accurately(*constants), _parts_minus_total(gaps)
        )

    def log_base_measure(self, x: Array) -> Array:
        return -self.sufficient_statistics(x).sum(-1)

    @classmethod
    def log_partition(cls, theta: Array, **_: Any) -> Array:
        leading = jnp.sum(theta * log_shares(theta), -1)
        return leading + _parts_minus_total(log_gamma_gap(_with_total(theta)))

    @classmethod
    def at_expectation(cls, eta: Array, **_: Any) -> Self:
        """Return the member at η, or NaN if 1 − Σ exp η is lost in rounding."""
        spread = jnp.sum(jnp.where(is_largest(eta), log_softmax(eta) - eta, 0), axis=-1)
        rounding = 4 * epsilon(eta) * -jnp.expm1(eta.max(-1))
        return cls.at_centre_and_spread(eta, poison(spread, spread > rounding))

    def centre_and_spread(self) -> tuple[Array, Array]:
        """Split the expectation parameters as η = log_softmax(centre) − spread.

        The spread is about (parts − 1) / (2 Σα), so η itself holds few digits of a large Σα.
        """
        return _centre_and_spread(self.natural)

    @classmethod
    def scatter(cls, centres: Array, centre: Array, weights: Array) -> Array:
        """Return the weighted mean KL from the average composition to each of the `centres`."""
        middle, each = jnp.broadcast_arrays(log_softmax(centre), log_softmax(centres))
        change = softmax_log_ratio(middle, each, each - middle)
        return average(entropy_gap(jnp.exp(middle), jnp.exp(each), change).sum(-1), weights)

    @classmethod
    def at_centre_and_spread(cls, centre: Array, spread: Any, **_: Any) -> Self:
        """Solve for the concentrations that have this centre and spread, by Newton's method."""

        def step(alpha: Array, target: Array) -> tuple[Array, Array]:
            centre, spread = _centre_and_spread(alpha)
            wanted, eps = target[..., :-1], epsilon(alpha)
            # Centres differ only along the simplex. Rounding across it would pass for spread.
            centre_error = softmax_log_ratio(wanted, centre, centre - wanted)
            excess = spread[..., None] - target[..., -1:]
            change = _solve_metric(alpha, centre_error - excess) / alpha
            is_off = jnp.abs(centre_error) > 8 * eps * (1 + target[..., -1:] - wanted)
            is_off |= jnp.abs(excess) > 8 * eps * (target[..., -1:] - digamma_gap(_total(alpha)))
            is_moving = is_off.any(-1) & (jnp.abs(change).max(-1) > 0.1 * rounding_tolerance(alpha))
            # Newton's step in 1/α, in which the equations are nearly linear at both extremes.
            return alpha / jnp.clip(1 + change, 0.2, 5), is_moving

        def solve_jacobian(alpha: Array, v: Array) -> Array:
            return _solve_metric(alpha, v[..., :-1] - v[..., -1:])

        centre = log_softmax(centre)
        target = jnp.concatenate([centre, spread[..., None]], axis=-1)
        return cls.at_natural(invert_by(step, target, _first_guess(centre, spread), solve_jacobian))


class Dirichlet(Proportions):
    """The Dirichlet distribution, with density ∝ Π xₖ^(αₖ − 1) on K positive parts with sum 1.

    SciPy's equivalent is `dirichlet(concentration)`. An observation has shape `(K,)`, and the
    density is that of its first K − 1 parts.

    Args:
        concentration: The positive α, of shape `batch_shape + (K,)` with K ≥ 2.

    Examples:
        >>> p = dfl.Dirichlet([1.0, 1.0, 2.0])
        >>> print(p.mean)
        [0.25 0.25 0.5 ]
    """

    concentration: Array

    domains: ClassVar = {"concentration": vectors(POSITIVE)}
    support: ClassVar = OPEN_SIMPLEX
    closed_support: ClassVar = SIMPLEX

    def __init__(self, concentration: Numbers):
        self.assign(concentration=concentration)
        if self.event_shape == (1,):
            raise ValueError("A Dirichlet's `concentration` needs at least two entries.")

    @property
    def event_shape(self) -> Shape:
        return self.concentration.shape[-1:]

    @property
    def natural(self) -> Array:
        return self.concentration

    @property
    def mean(self) -> Array:
        return self.concentration / _total(self.concentration)

    @property
    def variance(self) -> Array:
        rest = -jnp.expm1(log_shares(self.concentration))
        return self.mean * rest / (_total(self.concentration) + 1)

    def draw(self, key: Array, shape: Shape) -> Array:
        return draws.dirichlet(key, self.concentration, shape)

    @classmethod
    def _parts(cls, x: Array) -> Array:
        return x / _total(x)

    @classmethod
    def sufficient_statistics(cls, x: Array) -> Array:
        return log_shares(x)

    @classmethod
    def at_natural(cls, theta: Array, **_: Any) -> Self:
        return cls(theta)


class Beta(Proportions):
    """The beta distribution, with density x^(a − 1) (1 − x)^(b − 1) / B(a, b) on 0 < x < 1.

    SciPy's equivalent is `beta(a, b)`. The arguments broadcast to the batch shape.

    Args:
        a: The first shape parameter, which is positive. The mean is a / (a + b).
        b: The second shape parameter, which is positive.

    Examples:
        >>> p = dfl.Beta(1.0, 3.0)
        >>> print(p.mean, f"{p.cdf(0.5):.3f}")  # 1 − 0.5³
        0.25 0.875
    """

    a: Array
    b: Array

    domains: ClassVar = {"a": POSITIVE, "b": POSITIVE}
    support: ClassVar = OPEN_UNIT_INTERVAL
    closed_support: ClassVar = PROBABILITY
    dimension: ClassVar = 2

    def __init__(self, a: Numbers, b: Numbers):
        self.assign(a=a, b=b)

    @property
    def natural(self) -> Array:
        return coordinates(self.a, self.b)

    @property
    def mean(self) -> Array:
        return self.a / (self.a + self.b)

    @property
    def variance(self) -> Array:
        total = self.a + self.b
        return self.mean * self.b / total / (total + 1)

    def draw(self, key: Array, shape: Shape) -> Array:
        x, rest = split(draws.dirichlet(key, self.natural, shape))
        return jnp.where(x < rest, x, 1 - jnp.maximum(rest, jnp.finfo(self.dtype).epsneg))

    def log_density_on_line(self, u: Array) -> Array:
        return log_beta_density(self.a, self.b, u)

    def landmarks(self) -> Landmarks:
        """Locate the mass of logit x. For a small a or b it is wide, with a steep drop."""
        a, b = self.a, self.b
        variances = (a + 1) / a**2 + (b + 1) / b**2, 1 / (a + 4) + 1 / (b + 4)
        centres = jnp.log(jnp.stack([a / b, (a + 1) / (b + 1)]))
        return Landmarks(centres, jnp.sqrt(jnp.stack(variances)))

    @classmethod
    def _parts(cls, x: Array) -> Array:
        return coordinates(x, 1 - x)

    @classmethod
    def sufficient_statistics(cls, x: Array) -> Array:
        return coordinates(jnp.log(x), jnp.log1p(-x))

    @classmethod
    def at_natural(cls, theta: Array, **_: Any) -> Self:
        return cls(*split(theta))


def _with_total(x: Array) -> Array:
    """Append the sum along the last axis."""
    return jnp.concatenate([x, _total(x)], axis=-1)


def _parts_minus_total(x: Array) -> Array:
    """Sum the parts' terms, and subtract the total's term, which `_with_total` put last."""
    return x[..., :-1].sum(-1) - x[..., -1]


def _parts_minus_total_accurately(gaps: Array, a: Array, c: Array) -> Array:
    """Return `_parts_minus_total(gaps)` for the KL between the concentrations `a` and `c`.

    The terms of the total and of a dominant part cancel, so their difference is formed directly.
    """
    is_top = is_largest(a)
    a_top, c_top = (jnp.where(is_top, x, 0).sum(-1) for x in (a, c))
    a_rest, c_rest, others = (jnp.where(is_top, 0, x).sum(-1) for x in (a, c, gaps[..., :-1]))
    terms = coordinates(
        increment(log_gamma_gap, a_top, a_rest),
        -increment(log_gamma_gap, c_top, c_rest),
        (c_top - a_top) * increment(digamma_gap, a_top, a_rest),
        (c_rest - a_rest) * digamma_gap(a_top + a_rest),
    )
    rounds_less = jnp.abs(terms).sum(-1) < gaps[..., -1]
    return jnp.where(rounds_less, others + terms.sum(-1), _parts_minus_total(gaps))


def _jensen_gaps(alpha: Array) -> Array:
    """Return E[log part] − log E[part] for each part.

    For a dominant part the two terms of the formula cancel, so their difference is integrated.
    """
    gaps, is_top = digamma_gap(_with_total(alpha)), is_largest(alpha)
    formula = gaps[..., :-1] - gaps[..., -1:]
    top, rest = (_total(jnp.where(part, alpha, 0)) for part in (is_top, ~is_top))
    t, weights = gauss_legendre(12, alpha.dtype)
    of_top = -rest * _total(weights * trigamma_gap(jax.lax.stop_gradient(top + t * rest)))
    return with_value(jnp.where(is_top & (rest < top), of_top, formula), formula)


def _centre_and_spread(alpha: Array) -> tuple[Array, Array]:
    """Return log_softmax(η) and the spread −log Σ exp η, without cancellation."""
    logs, gaps = log_shares(alpha), _jensen_gaps(alpha)
    deficit = -jnp.sum(jnp.exp(logs) * jnp.expm1(gaps), axis=-1)  # 1 − Σ exp η
    far = -jax.nn.logsumexp(logs + gaps, axis=-1)
    near = -jnp.log1p(-jnp.minimum(deficit, 0.5))
    return log_softmax(logs + gaps), jnp.where(deficit < 0.5, near, far)


def _trigamma_and_deficit(x: Array) -> tuple[Array, Array]:
    """Return the trigamma function ψ′(x), and the deficit x − 1/ψ′(x), which lies in (0, ½)."""
    gap = trigamma_gap(x)
    return gap + 1 / x, x * gap / (gap + 1 / x)


def _solve_metric(alpha: Array, v: Array) -> Array:
    """Return the inverse Fisher metric times v, by the Sherman-Morrison formula."""
    trigamma, deficit = _trigamma_and_deficit(alpha)
    denominator = _total(deficit) - _trigamma_and_deficit(_total(alpha))[1]
    return (v + _total(v / trigamma) / denominator) / trigamma


def _first_guess(centre: Array, spread: Array) -> Array:
    """Return a start for Newton's method, or NaN if no concentrations have this spread.

    It solves the equations by bisection in Σα, with the approximation exp ψ(α) ≈ 1 / expm1(1/α).
    """
    eta, deficit = centre - spread[..., None], -jnp.expm1(-spread)
    # Equal observations leave a spread of the order of their rounding, squared.
    feasible = spread > jnp.sum(jnp.exp(centre) * (4 * epsilon(eta) * (1 - centre)) ** 2, axis=-1)

    def parts(total: Array) -> Array:
        inverse = 1 / total[..., None]
        return 1 / jax.nn.softplus(inverse + jnp.log(-jnp.expm1(-inverse)) - eta)

    def is_short(log_total: Array) -> Array:
        return parts(total := jnp.exp(log_total)).sum(-1) > total

    ends = jnp.log(-0.5 / eta.min(-1)), jnp.log(eta.shape[-1] / deficit)
    return poison(parts(jnp.exp(bisect(is_short, *ends, halvings=8))), feasible)
