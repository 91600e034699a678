"""The response of an ordinal regression: McCullagh's (1980) proportional-odds model."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions.base import Distribution
from dualflat.distributions.categorical import Categorical
from dualflat.numerics.arrays import Numbers, Shape
from dualflat.numerics.domains import REAL, Domain, counts_up_to
from dualflat.numerics.special import log_sigmoid
from dualflat.numerics.tails import Tails, log_complement

_INCREASING = Domain(
    "finite and strictly increasing, such as [-1, 0, 1]",
    lambda x: REAL.contains(x).all(-1) & (x[..., 1:] > x[..., :-1]).all(-1),
    ndim=1,
)


class Ordinal(Distribution):
    """An ordered category 0, ..., K, with P(y ≤ k) = sigmoid(`cuts`[k] − `loc`).

    This is the proportional-odds, or cumulative logit, model: y counts the cuts that lie below a
    logistic variable with the location `loc`. The cuts take the place of an intercept, so leave
    that out of `loc`. The signs are those of R's `polr` and of statsmodels' `OrderedModel`. SciPy
    has no equivalent. Fit it with `fit`, since `fit_distribution` does not take it.

    Args:
        cuts: The K strictly increasing thresholds, of shape `batch_shape + (K,)`.
        loc: The linear predictor, which broadcasts against the batch. A larger one makes the
            higher categories likelier.

    Raises:
        DomainError: If the cuts are not finite and strictly increasing, or `loc` is not finite.
        ValueError: If `cuts` is not a vector or a batch of them.

    Examples:
        >>> p = dfl.Ordinal([0.0, np.log(3)], loc=0.0)
        >>> print(p.probs)
        [0.5  0.25 0.25]
    """

    cuts: Array
    loc: Array

    domains: ClassVar = {"cuts": _INCREASING, "loc": REAL}

    def __init__(self, cuts: Numbers, loc: Numbers = 0.0):
        self.assign(cuts=cuts, loc=loc)

    @property
    def support(self) -> Domain:
        last = self.cuts.shape[-1]
        return counts_up_to(last, f"an integer from 0 to {last}, which is the number of its cuts")

    @property
    def log_probs(self) -> Array:
        """The log-probability of each category, along a last axis."""
        # σ(b) − σ(a) = σ(b) σ(−a) (1 − exp(a − b)), in which nothing cancels in either tail.
        logits, no_padding = self.cuts - self.loc[..., None], [(0, 0)] * self.loc.ndim
        gaps = log_complement(self.cuts[..., :-1] - self.cuts[..., 1:])
        terms = (log_sigmoid(logits), (0, 1)), (log_sigmoid(-logits), (1, 0)), (gaps, (1, 1))
        below, above, between = (jnp.pad(logs, [*no_padding, padding]) for logs, padding in terms)
        return below + above + between

    @property
    def probs(self) -> Array:
        """The probability of each category, along a last axis."""
        return jnp.exp(self.log_probs)

    @property
    def mean(self) -> Array:
        return self._categorical().mean

    @property
    def variance(self) -> Array:
        return self._categorical().variance

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        """Return √p d(log p) for each category, whose squares sum to the Fisher metric."""
        logs, scores = jax.jvp(lambda p: p.log_probs, (self,), (tangent,))
        return (jnp.exp(logs / 2) * scores,)

    def finite_support(self) -> Array:
        return jnp.arange(self.cuts.shape[-1] + 1, dtype=self.dtype)

    def log_density(self, x: Array) -> Array:
        return _entry(self.log_probs, x)

    def log_tails_at(self, x: Array) -> Tails:
        """Return log P(y ≤ x) and log P(y > x), for a category `x` below the highest."""
        logit = _entry(self.cuts, x) - self.loc
        return log_sigmoid(logit), log_sigmoid(-logit)

    def draw(self, key: Array, shape: Shape) -> Array:
        return self._categorical().draw(key, shape)

    def shannon_entropy(self) -> Array:
        return -jnp.sum(self.probs * self.log_probs, -1)

    def kl_to(self, other: Self) -> Array:
        return self._categorical().kl_to(other._categorical())

    def _categorical(self) -> Categorical:
        return Categorical(logits=self.log_probs)


def _entry(table: Array, index: Array) -> Array:
    """Look up `index` along the last axis of `table`. It broadcasts against the other axes."""
    return jnp.sum(jnp.where(index[..., None] == jnp.arange(table.shape[-1]), table, 0), axis=-1)
