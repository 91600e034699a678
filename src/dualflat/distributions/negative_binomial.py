"""The negative binomial family, by its mean and dispersion (NB2).

With a free concentration it is no exponential family, so its entropy and KL are numerical sums.
"""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions import draws
from dualflat.distributions.base import Distribution
from dualflat.distributions.integrals import integrate_entropy, integrate_kl_within_family
from dualflat.numerics.arrays import Numbers, Shape, average
from dualflat.numerics.domains import COUNT, NONNEGATIVE, POSITIVE
from dualflat.numerics.linalg import at_least_tiny
from dualflat.numerics.quadrature import EXPONENTIAL_RULE
from dualflat.numerics.special import log_factorial_gap, log_gap, stirling


class NegativeBinomial(Distribution):
    """The negative binomial distribution: P(k) = Γ(k + r) / (Γ(r) k!) (1 − q)ʳ qᵏ, k = 0, 1, ...

    Here q = μ / (μ + r). SciPy's equivalent is `nbinom(r, r / (r + μ))`. The arguments broadcast to
    the batch shape.

    Args:
        mean: The mean μ ≥ 0.
        concentration: The inverse dispersion r > 0. The variance is μ + μ² / r, and a large r
            gives the Poisson distribution.

    Examples:
        >>> p = dfl.NegativeBinomial(4.0, 2.0)
        >>> print(p.mean, p.variance)
        4.0 12.0
    """

    _mean: Array
    concentration: Array

    domains: ClassVar = {"_mean": NONNEGATIVE, "concentration": POSITIVE}
    support: ClassVar = COUNT

    def __init__(self, mean: Numbers, concentration: Numbers):
        self.assign(_mean=mean, concentration=concentration)

    @property
    def mean(self) -> Array:
        return self._mean

    @property
    def variance(self) -> Array:
        return self.mean * (1 + self.mean / self.concentration)

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        """Scale a tangent by the root of the Fisher information, which is diagonal in (μ, r)."""
        root = jnp.sqrt(self._with_positive_mean()._information_on_concentration())
        return (
            tangent._mean / jnp.sqrt(at_least_tiny(self.variance)),
            tangent.concentration * (self.mean > 0) * root,
        )

    def rough(self) -> Distribution:
        """Return a stand-in whose approximate metric needs no quadrature, for a fit's steps."""
        return _RoughNegativeBinomial(self.mean, self.concentration)

    def _information_on_concentration(self) -> Array:
        """Return the Fisher information on r, which is Σₖ qᵏ B(k, r) / k over k ≥ 2.

        Here q = μ / (μ + r), and B is the beta function. The series can converge slowly, so it is
        summed under B's integral. That gives ∫ exp(−r t) f(x) dt with x = 1 − exp(−t), which does
        not cancel near the Poisson limit. For a small r the integrand has two scales, 1 and 1 / r.
        The long one is all in the term f(1) x, which is integrated exactly. The integrand is
        f(x) = (−q x − log(1 − q x)) / x.
        """
        mean, r = self.mean[..., None], self.concentration[..., None]

        def f(x: Array | float, rest: Array | float) -> Array:  # `rest` is 1 − x.
            return log_gap(-x * mean / (mean + r), jnp.log((r + mean * rest) / (mean + r))) / x

        nodes, weights = (a.astype(self.dtype) for a in EXPONENTIAL_RULE)
        rate = r + 0.5  # What remains falls at the rate r at first, and at r + 1 in the end.
        x = -jnp.expm1(-nodes / rate)
        growth = jnp.exp(nodes / rate / 2)
        limit = f(1, 0)
        remainder = jnp.sum(weights * growth * (f(x, growth**-2) - limit * x), -1, keepdims=True)
        return (remainder / rate + limit / r / (1 + r))[..., 0]

    def log_density(self, x: Array) -> Array:
        """Return the log-probability, as two deviances that stay small in the Poisson limit."""
        # `stirling` is what Stirling's formula leaves of log Γ, and `log_gap` is u − log(1 + u).
        mean, r = self._with_positive_mean().mean, self.concentration
        count = jnp.where(x == 0, 1, x)
        excess = (x - mean) / (r + mean)
        close = jnp.log1p(jnp.maximum(excess, -0.5))
        log_ratio = jnp.where(excess > -0.5, close, jnp.log((r + x) / (r + mean)))
        of_failures = r * log_gap(excess, log_ratio)
        shortfall = (mean - x) / count / (1 + mean / r)
        of_count = count * log_gap(shortfall, jnp.log(mean / count) + log_ratio)
        constant = stirling(r + x) - stirling(r) - jnp.log1p(x / r) / 2 - log_factorial_gap(x)
        value = constant - of_failures - jnp.where(x == 0, mean / (1 + mean / r), of_count)
        return jnp.where(self.mean == 0, jnp.where(x == 0, -self.mean, -jnp.inf), value)

    def _with_positive_mean(self) -> Self:
        """Return a copy with 1 for a mean of 0, where the formulas have no derivative."""
        return eqx.tree_at(lambda p: p._mean, self, jnp.where(self.mean == 0, 1, self.mean))

    def draw(self, key: Array, shape: Shape) -> Array:
        """Draw a Poisson count whose rate is a gamma variate."""
        mixing, counting = jax.random.split(key)
        rate = draws.times_exp(self.mean, draws.log_unit_gamma(mixing, self.concentration, shape))
        return draws.poisson(counting, rate, shape)

    def shannon_entropy(self) -> Array:
        return integrate_entropy(self)

    def kl_to(self, other: Self) -> Array:
        return integrate_kl_within_family(self, other)

    @classmethod
    def estimate(cls, x: Array, weights: Array, **_: Any) -> Self:
        """Return a start for a fit by matching moments, with at least 10% overdispersion."""
        mean = average(x, weights)
        excess = average((x - mean) ** 2, weights) - mean
        return cls(mean, mean**2 / jnp.maximum(excess, mean / 10))


class _RoughNegativeBinomial(NegativeBinomial):
    """A negative binomial with a closed-form approximation to the information on r.

    In the exact series, it replaces B(k, r) by (1 + r)¹⁻ᵏ / r, which is exact for the first term.
    """

    def _information_on_concentration(self) -> Array:
        r = self.concentration
        u = self.mean / (self.mean + r) / (1 + r)
        return log_gap(-u, jnp.log1p(-u)) * (1 + r) / r
