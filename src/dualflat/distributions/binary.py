"""Families built on trials that succeed or fail."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions.base import Distribution, Shape
from dualflat.numerics.arrays import Numbers
from dualflat.numerics.domains import (
    BINARY,
    COUNT,
    EXTENDED_REAL,
    PROBABILITY,
    Domain,
    counts_up_to,
)
from dualflat.numerics.linalg import at_least_tiny, epsilon
from dualflat.numerics.special import count_gap, log_factorial_gap, safe_log, safe_log1p


def check_one_of(probs: Numbers | None, logits: Numbers | None) -> None:
    if (probs is None) == (logits is None):
        raise TypeError("Give exactly one of `probs` and `logits`.")


class Trials(Distribution):
    """A chance of success. It is kept in the form given, as either conversion loses digits."""

    _probs: Array | None
    _logits: Array | None

    domains: ClassVar[dict[str, Domain]] = {"_probs": PROBABILITY, "_logits": EXTENDED_REAL}

    @property
    def probs(self) -> Array:
        return self._chances()[0]

    @property
    def logits(self) -> Array:
        return jnp.subtract(*self._log_chances()) if self._logits is None else self._logits

    def _chances(self) -> tuple[Array, Array]:
        """Of success and of failure."""
        if self._probs is not None:
            return self._probs, 1 - self._probs
        return jax.nn.sigmoid(self.logits), jax.nn.sigmoid(-self.logits)

    def _log_chances(self) -> tuple[Array, Array]:
        if self._probs is not None:
            return safe_log(self._probs), safe_log1p(-self._probs)
        return jax.nn.log_sigmoid(self.logits), jax.nn.log_sigmoid(-self.logits)

    def _whiten_trial(self, tangent: Self) -> Array:
        p, q = self._chances()
        if self._probs is None:
            return jnp.sqrt(p * q) * tangent.logits
        # A link function that has rounded to 0 or 1 is not really at the boundary.
        return tangent.probs / jnp.sqrt(at_least_tiny(p * jnp.maximum(q, epsilon(q) / 4)))

    def _trial_connection(self, v: Self, w: Self) -> Array:
        p, q = self._chances()
        if self._probs is None:
            return p * q * (q - p) * v.logits**2 * w.logits
        return jnp.zeros_like(p)


class Bernoulli(Trials):
    """One trial, which gives 1 with probability `probs` = sigmoid(`logits`), and otherwise 0."""

    support: ClassVar = BINARY

    def __init__(self, probs: Numbers | None = None, *, logits: Numbers | None = None):
        check_one_of(probs, logits)
        self._assign(_probs=probs, _logits=logits)

    @property
    def mean(self) -> Array:
        return self.probs

    @property
    def variance(self) -> Array:
        return jnp.multiply(*self._chances())

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        return (self._whiten_trial(tangent),)

    def connection(self, v: Self, w: Self) -> Array:
        return self._trial_connection(v, w)

    def _log_density(self, x: Array) -> Array:
        if self._probs is None:
            return jax.nn.log_sigmoid((2 * x - 1) * self.logits)
        return jnp.where(x == 1, *self._log_chances())

    def _draw(self, key: Array, shape: Shape) -> Array:
        return jax.random.bernoulli(key, self.probs, shape).astype(int)


class Binomial(Trials):
    """The number of successes in `total_count` trials."""

    total_count: Array

    domains: ClassVar = {"total_count": COUNT, **Trials.domains}

    def __init__(
        self, total_count: Numbers, probs: Numbers | None = None, *, logits: Numbers | None = None
    ):
        check_one_of(probs, logits)
        self._assign(total_count=total_count, _probs=probs, _logits=logits)

    @property
    def support(self) -> Domain:
        return counts_up_to(self.total_count, "an integer from 0 to `total_count`")

    @property
    def mean(self) -> Array:
        return self.total_count * self.probs

    @property
    def variance(self) -> Array:
        return self.total_count * jnp.multiply(*self._chances())

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        return (jnp.sqrt(self._count) * self._whiten_trial(tangent),)

    def connection(self, v: Self, w: Self) -> Array:
        return self._count * self._trial_connection(v, w)

    @property
    def _count(self) -> Array:
        return jax.lax.stop_gradient(self.total_count)

    def _log_density(self, x: Array) -> Array:
        n = self._count
        outcomes = list(zip((x, n - x), self._chances(), self._log_chances(), strict=True))
        mixed = log_factorial_gap(n) - sum(
            count_gap(k, n * chance, jnp.log(n) + log_chance) + log_factorial_gap(k)
            for k, chance, log_chance in outcomes
        )
        unanimous = sum(k * jnp.where(k == 0, 0, log_chance) for k, _, log_chance in outcomes)
        return jnp.where((x == 0) | (x == n), unanimous, mixed)

    def _draw(self, key: Array, shape: Shape) -> Array:
        return jax.random.binomial(key, self._count, self.probs, shape, self.dtype).astype(int)
