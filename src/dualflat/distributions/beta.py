"""The beta family, with formulas that hold for a Dirichlet distribution of any size."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions.base import Distribution, Shape
from dualflat.numerics.arrays import Numbers
from dualflat.numerics.domains import OPEN_UNIT_INTERVAL, POSITIVE
from dualflat.numerics.special import burg, log_gamma_gap, tetragamma_gap, trigamma_gap


def _total(x: Array) -> Array:
    return x.sum(-1, keepdims=True)


class Beta(Distribution):
    """The density ∝ x^(`a` − 1) (1 − x)^(`b` − 1) on 0 < x < 1."""

    a: Array
    b: Array

    domains: ClassVar = {"a": POSITIVE, "b": POSITIVE}
    support: ClassVar = OPEN_UNIT_INTERVAL

    def __init__(self, a: Numbers, b: Numbers):
        self._assign(a=a, b=b)

    @property
    def concentration(self) -> Array:
        return jnp.stack([self.a, self.b], axis=-1)

    @property
    def mean(self) -> Array:
        return self.a / (self.a + self.b)

    @property
    def variance(self) -> Array:
        total = self.a + self.b
        return self.mean * self.b / total / (total + 1)

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        # The metric is diag ψ′(α) − ψ′(Σα) 11ᵀ, which shrinks one direction of the diagonal part.
        alpha, v = self.concentration, tangent.concentration
        trigamma, deficit = _trigamma_and_deficit(alpha)
        trigamma_of_total, deficit_of_total = _trigamma_and_deficit(_total(alpha))
        shrink = jnp.sqrt(trigamma_of_total * (_total(deficit) - deficit_of_total))
        along = _total(v) / _total(1 / trigamma) / trigamma
        return (jnp.sqrt(trigamma) * (v - along + shrink * along),)

    def connection(self, v: Self, w: Self) -> Array:
        # The third derivative of the log-partition function, with its leading terms combined.
        alpha, dv, dw = self.concentration, v.concentration, w.concentration
        growth = _total(dv) / _total(alpha)
        tilt_v, tilt_w = dv / alpha - growth, dw / alpha - _total(dw) / _total(alpha)
        leading = tilt_v**2 * dw + 2 * alpha * growth * tilt_v * tilt_w
        of_total = tetragamma_gap(_total(alpha)) * _total(dv) ** 2 * _total(dw)
        return jnp.sum(tetragamma_gap(alpha) * dv**2 * dw - leading, axis=-1) - of_total[..., 0]

    def _log_density(self, x: Array) -> Array:
        alpha, x = self.concentration, jnp.stack([x, 1 - x], axis=-1)
        terms = alpha * burg(x, alpha / _total(alpha)) + jnp.log(x) + log_gamma_gap(alpha)
        return log_gamma_gap(alpha.sum(-1)) - terms.sum(-1)

    def _draw(self, key: Array, shape: Shape) -> Array:
        return jax.random.beta(key, self.a, self.b, shape, self.dtype)


def _trigamma_and_deficit(x: Array) -> tuple[Array, Array]:
    """ψ′(x), and x − 1/ψ′(x)."""
    gap = trigamma_gap(x)
    return gap + 1 / x, x * gap / (gap + 1 / x)
