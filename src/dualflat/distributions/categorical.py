"""The categorical and multinomial families, whose trials have K possible outcomes."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions import draws
from dualflat.distributions.binary import Binomial, check_one_of, log_multinomial
from dualflat.distributions.flat import ExponentialFamily, extrapolate, with_first
from dualflat.distributions.integrals import expect
from dualflat.numerics.arrays import Numbers, Shape
from dualflat.numerics.domains import COUNT, LOGITS, SIMPLEX, Domain, counts_up_to
from dualflat.numerics.linalg import at_least_tiny, epsilon, or_one
from dualflat.numerics.special import (
    count_gap,
    entropy_gap,
    log_factorial_gap,
    log_ratio,
    log_softmax,
    safe_log,
    softmax_log_ratio,
)


class Outcomes(ExponentialFamily):
    """The base of the families whose parameter is a vector of K probabilities.

    It keeps `probs` or `logits` in the form given, since either conversion loses digits. The
    sufficient statistics count the outcomes 1, ..., K − 1, and the natural parameters θ are their
    log-odds against outcome 0.
    """

    _probs: Array | None
    _logits: Array | None

    domains: ClassVar[dict[str, Domain]] = {"_probs": SIMPLEX, "_logits": LOGITS}
    feasible: ClassVar = "nonnegative expected counts, whose sum is at most the number of trials"

    @property
    def probs(self) -> Array:
        return jnp.exp(self.log_probs) if self._probs is None else self._probs

    @property
    def logits(self) -> Array:
        return safe_log(self.probs) if self._logits is None else self._logits

    @property
    def natural(self) -> Array:
        return self.logits[..., 1:] - self.logits[..., :1]

    @property
    def expectation(self) -> Array:
        return self.trials[..., None] * self.probs[..., 1:]

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        """Return dp √(n / p) for each outcome, whose squares sum to the Fisher metric."""
        root = jnp.sqrt(self.trials)[..., None]
        if self._probs is None:
            return (root * jnp.exp(self.log_probs / 2) * self._change_of_log_probs(tangent),)
        return (root * tangent.probs / jnp.sqrt(at_least_tiny(self.probs)),)

    def connection(self, v: Self, w: Self) -> Array:
        """Return Γᵢⱼₖ vⁱ vʲ wᵏ for the mixture connection. It is 0 in the affine chart `probs`."""
        if self._probs is None:
            return self.trials * jnp.sum(
                self.probs * self._change_of_log_probs(v) ** 2 * self._change_of_log_probs(w), -1
            )
        return jnp.zeros(self.batch_shape, self.dtype)

    @property
    def trials(self) -> Array:
        """The number of trials: `total_count`, or 1 for a categorical."""
        count = self.fixed_parameters.get("total_count", 1)
        return jax.lax.stop_gradient(jnp.asarray(count, self.dtype))

    @property
    def log_probs(self) -> Array:
        return self.logits if self._logits is None else log_softmax(self._logits)

    def _change_of_log_probs(self, tangent: Self) -> Array:
        """Return the change of the log-probabilities that a tangent in the logits causes."""
        return tangent.logits - jnp.sum(self.probs * tangent.logits, axis=-1, keepdims=True)

    def dual_coordinates(self) -> tuple[Array, Array]:
        """Return all K outcomes' expected counts and log-probabilities, in place of η and θ."""
        return self.trials[..., None] * self.probs, self.log_probs

    def kl_to(self, other: Self) -> Array:
        per_trial = entropy_gap(*self.compare(other)).sum(-1)
        return self.trials * jnp.where(self.trials == 0, 0, per_trial)

    def compare(self, other: Self) -> tuple[Array, Array, Array]:
        """Return this member's probabilities p, the other's q, and an accurate log(q/p)."""
        if self.logits.shape != other.logits.shape:
            sizes = self.logits.shape[-1], other.logits.shape[-1]
            raise ValueError(f"The numbers of outcomes differ: {sizes[0]} and {sizes[1]}.")
        if self._logits is None and other._logits is None:
            log_q_over_p = log_ratio(other.probs, self.probs)
        else:
            difference = other.logits - self.logits
            log_q_over_p = softmax_log_ratio(self.log_probs, other.log_probs, difference)
        return self.probs, other.probs, log_q_over_p

    @classmethod
    def log_partition(cls, theta: Array, total_count: Any = 1, **_: Any) -> Array:
        return -total_count * log_softmax(with_first(0, theta))[..., 0]

    @classmethod
    def at_natural(cls, theta: Array, **fixed: Any) -> Self:
        return cls(**fixed | {"logits": with_first(0, theta)})

    @classmethod
    def at_expectation(cls, eta: Array, **fixed: Any) -> Self:
        probs = eta / jnp.asarray(fixed.get("total_count", 1), eta.dtype)[..., None]
        rest = 1 - probs.sum(-1)  # The probability of outcome 0. Rounding can make it negative.
        rest = jnp.where((rest < 0) & (rest > -8 * epsilon(rest)), 0, rest)
        return cls.at_centre_and_spread(with_first(rest, probs), None, **fixed)

    def centre_and_spread(self) -> tuple[Array, None]:
        """Return all K probabilities to average in place of η, which loses a tiny P(outcome 0)."""
        return self.probs, None

    @classmethod
    def at_centre_and_spread(cls, centre: Array, spread: Any, **fixed: Any) -> Self:
        return cls(**fixed | {"probs": centre})

    def e_average(self, weights: Array) -> Self:
        """Average the logits, which unlike θ stay defined where outcome 0 is impossible."""
        logits = extrapolate(self.logits, weights)
        return type(self)(**self._shared_fixed() | {"logits": logits})


class Categorical(Outcomes):
    """The categorical distribution of an index k = 0, ..., K − 1, with P(k) = `probs`[k].

    SciPy's equivalent is `rv_discrete(values=(range(K), probs))`. Give exactly one of the two
    arguments.

    Args:
        probs: Nonnegative probabilities with sum 1, of shape `batch_shape + (K,)`.
        logits: Their logarithms up to a constant, in the same shape. Some may be −∞.

    Examples:
        >>> p = dfl.Categorical([0.25, 0.25, 0.5])
        >>> print(np.exp(p.log_prob([0, 2])), p.mean)
        [0.25 0.5 ] 1.25
    """

    def __init__(self, probs: Numbers | None = None, *, logits: Numbers | None = None):
        check_one_of(probs, logits)
        self.assign(_probs=probs, _logits=logits)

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

    @property
    def _outcomes(self) -> Array:
        return jnp.arange(jax.tree.leaves(self)[0].shape[-1], dtype=self.dtype)

    def finite_support(self) -> Array:
        return self._outcomes

    def log_density(self, x: Array) -> Array:
        if x.ndim and not self.batch_shape:  # A table of all pairs would be quadratic in size.
            return self.log_probs[x.astype(int)]
        return jnp.sum(jnp.where(x[..., None] == self._outcomes, self.log_probs, 0), axis=-1)

    def draw(self, key: Array, shape: Shape) -> Array:
        return draws.categorical(key, self.logits, shape)

    def shannon_entropy(self) -> Array:
        return -jnp.sum(self.probs * jnp.where(self.probs > 0, self.log_probs, 0), axis=-1)

    def sufficient_statistics(self, x: Array) -> Array:  # type: ignore[override]
        # This is not a class method, since only an instance knows the number of outcomes.
        return (x[..., None] == self._outcomes[1:]).astype(x.dtype)

    @classmethod
    def estimate(cls, x: Array, weights: Array, *, categories: int = 0, **_: Any) -> Self:
        """Return the weighted frequencies of the outcomes 0, ..., `categories` − 1."""
        totals = jnp.zeros((categories, *weights.shape[1:]), weights.dtype)
        return cls(jnp.moveaxis(totals.at[x.ravel().astype(int)].add(weights), 0, -1))


class Multinomial(Outcomes):
    """The multinomial distribution: P(x) = n! Π pₖ^xₖ / xₖ! for K counts x with sum n.

    SciPy's equivalent is `multinomial(total_count, probs)`. Give exactly one of `probs` and
    `logits`. An observation has shape `(K,)`.

    Args:
        total_count: The number of trials n, a nonnegative integer. It broadcasts against the batch.
        probs: Nonnegative probabilities with sum 1, of shape `batch_shape + (K,)`.
        logits: Their logarithms up to a constant, in the same shape. Some may be −∞.

    Examples:
        >>> p = dfl.Multinomial(4, [0.25, 0.25, 0.5])
        >>> print(p.mean)
        [1. 1. 2.]
    """

    total_count: Array

    domains: ClassVar = {"total_count": COUNT, **Outcomes.domains}

    def __init__(
        self, total_count: Numbers, probs: Numbers | None = None, *, logits: Numbers | None = None
    ):
        check_one_of(probs, logits)
        self.assign(total_count=total_count, _probs=probs, _logits=logits)

    @property
    def event_shape(self) -> Shape:
        return jax.tree.leaves(self)[0].shape[-1:]

    @property
    def support(self) -> Domain:
        def contains(x: Array) -> Array:
            # Past the last integer that a float holds exactly, the counts have been rounded.
            spacing = epsilon(self.total_count) * self.total_count
            adds_up = abs(x.sum(-1) - self.total_count) <= 4 * spacing * (spacing > 2)
            return COUNT.contains(x).all(-1) & adds_up

        description = "nonnegative integers with sum `total_count`"
        return Domain(description, contains, ndim=1, is_discrete=True)

    @property
    def mean(self) -> Array:
        return self.total_count[..., None] * self.probs

    @property
    def variance(self) -> Array:
        return self.mean * -jnp.expm1(self.log_probs)

    @property
    def fixed_parameters(self) -> dict[str, Array]:
        return {"total_count": self.total_count}

    def log_density(self, x: Array) -> Array:
        return log_multinomial(x, self.trials, self.probs, self.log_probs)

    def draw(self, key: Array, shape: Shape) -> Array:
        return draws.multinomial(key, self.trials, self.probs, shape)

    def shannon_entropy(self) -> Array:
        """Return the entropy as a sum over the outcomes, each of whose counts is binomial."""

        def term(p: Any, k: Array) -> Array:  # −log Poisson(k; mean), in two small parts.
            return count_gap(k, p.mean, safe_log(p.mean)) + log_factorial_gap(k)

        marginals = Binomial(self.trials[..., None], jnp.minimum(self.probs, 1))
        return expect(marginals, term).sum(-1) - log_factorial_gap(self.trials)

    @classmethod
    def sufficient_statistics(cls, x: Array) -> Array:
        return x[..., 1:]

    def log_base_measure(self, x: Array) -> Array:
        return jax.lax.lgamma(self.trials + 1) - jax.lax.lgamma(x + 1).sum(-1)

    @classmethod
    def centre_of(cls, x: Array) -> Array:
        """Return the observed proportions, whose weighted average estimates `probs`."""
        return x / or_one(x.sum(-1, keepdims=True))
