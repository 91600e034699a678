"""Families built on trials with several outcomes."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions.base import Distribution, Shape
from dualflat.distributions.binary import check_one_of
from dualflat.numerics.arrays import Numbers
from dualflat.numerics.domains import LOGITS, SIMPLEX, Domain, counts_up_to
from dualflat.numerics.linalg import at_least_tiny
from dualflat.numerics.special import log_softmax, safe_log


class Categorical(Distribution):
    """An index 0, ..., K − 1, drawn with `probs` = softmax(`logits`) along the last axis."""

    _probs: Array | None
    _logits: Array | None

    domains: ClassVar = {"_probs": SIMPLEX, "_logits": LOGITS}

    def __init__(self, probs: Numbers | None = None, *, logits: Numbers | None = None):
        check_one_of(probs, logits)
        self._assign(_probs=probs, _logits=logits)

    @property
    def probs(self) -> Array:
        return jax.nn.softmax(self.logits) if self._probs is None else self._probs

    @property
    def logits(self) -> Array:
        return safe_log(self.probs) if self._logits is None else self._logits

    @property
    def support(self) -> Domain:
        last = len(self._outcomes) - 1
        return counts_up_to(last, f"an integer from 0 to {last}")

    @property
    def mean(self) -> Array:
        return jnp.sum(self.probs * self._outcomes, axis=-1)

    @property
    def variance(self) -> Array:
        return jnp.sum(self.probs * (self._outcomes - self.mean[..., None]) ** 2, axis=-1)

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        if self._probs is None:
            return (jnp.sqrt(self.probs) * self._centred(tangent),)
        return (tangent.probs / jnp.sqrt(at_least_tiny(self.probs)),)

    def connection(self, v: Self, w: Self) -> Array:
        if self._probs is None:
            return jnp.sum(self.probs * self._centred(v) ** 2 * self._centred(w), axis=-1)
        return jnp.zeros(self.batch_shape, self.dtype)

    @property
    def _outcomes(self) -> Array:
        return jnp.arange(jax.tree.leaves(self)[0].shape[-1], dtype=self.dtype)

    def _centred(self, tangent: Self) -> Array:
        return tangent.logits - jnp.sum(self.probs * tangent.logits, axis=-1, keepdims=True)

    def _log_density(self, x: Array) -> Array:
        log_probs = log_softmax(self.logits) if self._probs is None else self.logits
        return jnp.sum(jnp.where(x[..., None] == self._outcomes, log_probs, 0), axis=-1)

    def _draw(self, key: Array, shape: Shape) -> Array:
        return jax.random.categorical(key, self.logits, shape=shape)
