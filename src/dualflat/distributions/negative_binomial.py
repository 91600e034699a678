"""The negative binomial family."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.distributions.base import Distribution, Shape
from dualflat.numerics.arrays import Numbers
from dualflat.numerics.domains import COUNT, POSITIVE
from dualflat.numerics.special import log_factorial_gap, log_gap, stirling

# A double-exponential rule for ∫ exp(−s) f(s) ds over s > 0.
_GRID, _SPACING = np.linspace(-3.1, 3.6, 96, retstep=True)
_NODES = np.exp(_GRID - np.exp(-_GRID))
_WEIGHTS = _SPACING * _NODES * (1 + np.exp(-_GRID)) * np.exp(-_NODES)


class NegativeBinomial(Distribution):
    """Counts with the given `mean` and the variance mean + mean² / `concentration`."""

    _mean: Array
    concentration: Array

    domains: ClassVar = {"_mean": POSITIVE, "concentration": POSITIVE}
    support: ClassVar = COUNT

    def __init__(self, mean: Numbers, concentration: Numbers):
        self._assign(_mean=mean, concentration=concentration)

    @property
    def mean(self) -> Array:
        return self._mean

    @property
    def variance(self) -> Array:
        return self.mean * (1 + self.mean / self.concentration)

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        return (
            tangent._mean / jnp.sqrt(self.variance),
            tangent.concentration * jnp.sqrt(self._information_on_concentration()),
        )

    def _information_on_concentration(self) -> Array:
        """Σₖ qᵏ B(k, r) / k over k ≥ 2, where q = mean / (mean + r) and B is the beta function.

        The sum can converge slowly. Under B's integral it has a closed form, with a positive
        integrand, so the quadrature stays accurate as the family nears the Poisson.
        """
        mean, r = self.mean[..., None], self.concentration[..., None]
        t = _NODES.astype(self.dtype) / r
        x = -jnp.expm1(-t)
        series = log_gap(-x * mean / (mean + r), jnp.log((r + mean * jnp.exp(-t)) / (mean + r)))
        return jnp.sum(_WEIGHTS.astype(self.dtype) * series / (x * r), axis=-1)

    def _log_density(self, x: Array) -> Array:
        # Stirling's formula leaves two deviances, which stay small in the Poisson limit.
        mean, r = self.mean, self.concentration
        count = jnp.where(x == 0, 1, x)
        excess = (x - mean) / (r + mean)
        log_ratio = jnp.where(
            excess > -0.5, jnp.log1p(jnp.maximum(excess, -0.5)), jnp.log((r + x) / (r + mean))
        )
        of_failures = r * log_gap(excess, log_ratio)
        of_count = count * log_gap(
            (mean - x) / count / (1 + mean / r), jnp.log(mean / count) + log_ratio
        )
        constant = stirling(r + x) - stirling(r) - jnp.log1p(x / r) / 2 - log_factorial_gap(x)
        return constant - of_failures - jnp.where(x == 0, mean / (1 + mean / r), of_count)

    def _draw(self, key: Array, shape: Shape) -> Array:
        mixing, counting = jax.random.split(key)
        factor = jax.random.gamma(mixing, self.concentration, shape, self.dtype)
        return jax.random.poisson(counting, factor * self.mean / self.concentration)
