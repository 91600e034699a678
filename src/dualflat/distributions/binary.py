"""The Bernoulli, binomial and geometric families, which count trials that succeed or fail."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions import draws
from dualflat.distributions.flat import ExponentialFamily, coordinates
from dualflat.distributions.integrals import integrate_entropy
from dualflat.numerics.arrays import Numbers, Shape
from dualflat.numerics.domains import (
    BINARY,
    COUNT,
    EXTENDED_REAL,
    PROBABILITY,
    Domain,
    counts_up_to,
)
from dualflat.numerics.linalg import at_least_tiny, epsilon
from dualflat.numerics.special import (
    count_gap,
    entropy_gap,
    log_factorial_gap,
    log_ratio,
    log_sigmoid,
    safe_log,
    safe_log1p,
    softmax_log_ratio,
)
from dualflat.numerics.tails import log_complement


def check_one_of(probs: Numbers | None, logits: Numbers | None) -> None:
    """Raise `TypeError` unless exactly one of the two forms of a probability is given."""
    if (probs is None) == (logits is None):
        raise TypeError("Give exactly one of `probs` and `logits`.")


def log_multinomial(counts: Array, total: Array, probs: Array, log_probs: Array) -> Array:
    """Return the multinomial log-probability of `counts`, which lie along the last axis.

    Stirling's formula turns it into a sum of small deviances, as in Loader's (2000) algorithm for
    the binomial, so that it is accurate also for a huge `total`. `count_gap` is the deviance
    k log(k/m) − k + m from the expected count m, and `log_factorial_gap` is log k! − k log k + k.
    """
    n = total[..., None]
    terms = count_gap(counts, n * probs, jnp.log(n) + log_probs) + log_factorial_gap(counts)
    if_one_outcome = jnp.sum(counts * jnp.where(counts == 0, 0, log_probs), axis=-1)
    return jnp.where(
        (counts == n).any(-1), if_one_outcome, log_factorial_gap(total) - terms.sum(-1)
    )


class Trials(ExponentialFamily):
    """The base of the families with a probability of success, and the sufficient statistic x.

    It keeps `probs` or `logits` in the form given, since either conversion loses digits.
    """

    _probs: Array | None
    _logits: Array | None

    domains: ClassVar[dict[str, Domain]] = {"_probs": PROBABILITY, "_logits": EXTENDED_REAL}
    dimension: ClassVar = 1

    @property
    def probs(self) -> Array:
        return self._probabilities()[0]

    @property
    def logits(self) -> Array:
        return jnp.subtract(*self._log_probabilities()) if self._logits is None else self._logits

    @property
    def expectation(self) -> Array:
        return self.mean[..., None]

    def _probabilities(self) -> tuple[Array, Array]:
        """Return the probabilities of success and of failure."""
        if self._probs is not None:
            return self._probs, 1 - self._probs
        return jax.nn.sigmoid(self.logits), jax.nn.sigmoid(-self.logits)

    def _log_probabilities(self) -> tuple[Array, Array]:
        """Return the log-probabilities of success and of failure."""
        if self._probs is not None:
            return safe_log(self._probs), safe_log1p(-self._probs)
        return jax.nn.log_sigmoid(self.logits), jax.nn.log_sigmoid(-self.logits)

    def _whiten_trial(self, tangent: Self) -> Array:
        """Return a tangent's signed length in the Fisher metric of one trial: dp / √(p (1 − p))."""
        p, q = self._probabilities()
        if self._probs is None:
            return jnp.sqrt(p * q) * tangent.logits
        # A link function that has rounded to 0 or 1 is not really at the boundary.
        return tangent.probs / jnp.sqrt(at_least_tiny(p * jnp.maximum(q, epsilon(q) / 4)))

    def _trial_entropy(self) -> Array:
        pairs = zip(self._probabilities(), self._log_probabilities(), strict=True)
        return -jnp.add(*(p * jnp.where(p > 0, log_p, 0) for p, log_p in pairs))

    def _trial_kl(self, other: Self) -> Array:
        """Return one trial's KL, as the sum of p log(p/q) − p + q over success and failure."""
        return entropy_gap(*self.compare(other)).sum(-1)

    def compare(self, other: Self) -> tuple[Array, Array, Array]:
        """Return this member's probabilities p, the other's q, and an accurate log(q/p).

        Each has a last axis with two entries, for success and for failure.
        """
        logs = [coordinates(*trial._log_probabilities()) for trial in (self, other)]
        # The sigmoid's own derivative is 0 once it has rounded to 1.
        p, q = jnp.exp(logs[0]), jnp.exp(logs[1])
        if self._probs is not None and other._probs is not None:
            p, q = coordinates(*self._probabilities()), coordinates(*other._probabilities())
            difference = other._probs - self._probs
            log_q_over_p = log_ratio(q, p, coordinates(difference, -difference))
        else:
            difference = other.logits - self.logits
            log_q_over_p = softmax_log_ratio(
                logs[0], logs[1], coordinates(difference, jnp.zeros_like(difference))
            )
        return p, q, log_q_over_p


class Successes(Trials):
    """The base of the Bernoulli and binomial families. The natural parameter θ is the logit."""

    feasible: ClassVar = "a mean from 0 to the number of trials"

    @property
    def mean(self) -> Array:
        return self.trials * self.probs

    @property
    def variance(self) -> Array:
        return self.trials * jnp.multiply(*self._probabilities())

    @property
    def natural(self) -> Array:
        return self.logits[..., None]

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        """Return a tangent's signed length in the Fisher metric, which is n times one trial's."""
        return (self.trials**0.5 * self._whiten_trial(tangent),)

    def connection(self, v: Self, w: Self) -> Array:
        """Return Γᵢⱼₖ vⁱ vʲ wᵏ for the mixture connection. It is 0 in the affine chart `probs`."""
        p, q = self._probabilities()
        if self._probs is None:
            return self.trials * p * q * (q - p) * v.logits**2 * w.logits
        return jnp.zeros_like(p)

    @property
    def trials(self) -> Any:
        """The number of trials: `total_count`, or 1 for a Bernoulli."""
        fixed = self.fixed_parameters
        return jax.lax.stop_gradient(fixed["total_count"]) if fixed else 1

    def dual_coordinates(self) -> tuple[Array, Array]:
        """Return both outcomes' expected counts and log-probabilities, in place of η and θ."""
        logs = coordinates(*self._log_probabilities())
        probs = jnp.exp(logs) if self._probs is None else coordinates(*self._probabilities())
        return jnp.asarray(self.trials)[..., None] * probs, logs

    def kl_to(self, other: Self) -> Array:
        return self.trials * jnp.where(self.trials == 0, 0, self._trial_kl(other))

    @classmethod
    def log_partition(cls, theta: Array, total_count: Any = 1, **_: Any) -> Array:
        # Unlike softplus, this keeps its second derivative for a large θ.
        is_positive = theta[..., 0] > 0
        shifted = jnp.where(is_positive, -theta[..., 0], theta[..., 0])
        return total_count * (
            jnp.where(is_positive, theta[..., 0], 0) + jnp.log1p(jnp.exp(shifted))
        )

    @classmethod
    def at_natural(cls, theta: Array, **fixed: Any) -> Self:
        return cls(**fixed | {"logits": theta[..., 0]})

    @classmethod
    def at_expectation(cls, eta: Array, **fixed: Any) -> Self:
        return cls(**fixed | {"probs": eta[..., 0] / fixed.get("total_count", 1)})


class Bernoulli(Successes):
    """The Bernoulli distribution of one trial: P(1) = p and P(0) = 1 − p.

    SciPy's equivalent is `bernoulli(probs)`. Give exactly one of the two arguments.

    Args:
        probs: The probability p, in [0, 1]. Its shape is the batch shape.
        logits: The log-odds log(p / (1 − p)), which may be infinite.

    Examples:
        >>> p = dfl.Bernoulli(0.25)
        >>> print(p.mean, p.variance)
        0.25 0.1875
    """

    support: ClassVar = BINARY

    def __init__(self, probs: Numbers | None = None, *, logits: Numbers | None = None):
        check_one_of(probs, logits)
        self.assign(_probs=probs, _logits=logits)

    def log_density(self, x: Array) -> Array:
        if self._probs is None:
            return log_sigmoid((2 * x - 1) * self.logits)
        return jnp.where(x == 1, *self._log_probabilities())

    def draw(self, key: Array, shape: Shape) -> Array:
        return draws.bernoulli(key, *self._probabilities(), shape).astype(int)

    def shannon_entropy(self) -> Array:
        return self._trial_entropy()

    def finite_support(self) -> Array:
        return jnp.arange(2, dtype=self.dtype)


class Binomial(Successes):
    """The binomial distribution: P(k) = C(n, k) pᵏ (1 − p)ⁿ⁻ᵏ for k = 0, ..., n successes.

    SciPy's equivalent is `binom(total_count, probs)`. Give exactly one of `probs` and `logits`.
    The arguments broadcast to the batch shape.

    Args:
        total_count: The number of trials n, a nonnegative integer.
        probs: The probability p of a success, in [0, 1].
        logits: The log-odds log(p / (1 − p)), which may be infinite.

    Examples:
        >>> p = dfl.Binomial(8, 0.25)
        >>> print(p.mean, p.variance)
        2.0 1.5
    """

    total_count: Array

    domains: ClassVar = {"total_count": COUNT, **Trials.domains}

    def __init__(
        self, total_count: Numbers, probs: Numbers | None = None, *, logits: Numbers | None = None
    ):
        check_one_of(probs, logits)
        self.assign(total_count=total_count, _probs=probs, _logits=logits)

    @property
    def support(self) -> Domain:
        return counts_up_to(self.total_count, "an integer from 0 to `total_count`")

    @property
    def fixed_parameters(self) -> dict[str, Array]:
        return {"total_count": self.total_count}

    def log_density(self, x: Array) -> Array:
        n = self.trials
        probs, logs = coordinates(*self._probabilities()), coordinates(*self._log_probabilities())
        return log_multinomial(coordinates(x, n - x), n, probs, logs)

    def draw(self, key: Array, shape: Shape) -> Array:
        return draws.binomial(key, self.trials, *self._probabilities(), shape)

    def shannon_entropy(self) -> Array:
        return integrate_entropy(self)

    def log_base_measure(self, x: Array) -> Array:
        n = self.trials
        return jax.lax.lgamma(n + 1) - jax.lax.lgamma(x + 1) - jax.lax.lgamma(n - x + 1)


class Geometric(Trials):
    """The geometric distribution: P(k) = p (1 − p)ᵏ for k = 0, 1, ... failures before a success.

    SciPy's equivalent is `geom(probs, loc=-1)`. Give exactly one of the two arguments. The natural
    parameter is θ = log(1 − p).

    Args:
        probs: The probability p of a success, in (0, 1]. Its shape is the batch shape.
        logits: The log-odds log(p / (1 − p)), which may be +∞.

    Examples:
        >>> p = dfl.Geometric(0.25)
        >>> print(p.mean, p.variance)
        3.0 12.0
    """

    domains: ClassVar = {
        "_probs": Domain("positive and at most 1", lambda p: (p > 0) & (p <= 1)),
        "_logits": Domain("greater than -inf", lambda logits: logits > -jnp.inf),
    }
    support: ClassVar = COUNT
    feasible: ClassVar = "a nonnegative mean"

    def __init__(self, probs: Numbers | None = None, *, logits: Numbers | None = None):
        check_one_of(probs, logits)
        self.assign(_probs=probs, _logits=logits)

    @property
    def mean(self) -> Array:
        return self._probabilities()[1] / self.probs

    @property
    def variance(self) -> Array:
        return self.mean / self.probs

    @property
    def natural(self) -> Array:
        return self._log_probabilities()[1][..., None]

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        """Return a tangent's signed length in the Fisher metric, which is 1/p times one trial's."""
        return (self._whiten_trial(tangent) / jnp.sqrt(self.probs),)

    def log_density(self, x: Array) -> Array:
        success, failure = self._log_probabilities()
        return success + x * jnp.where(x == 0, 0, failure)

    def draw(self, key: Array, shape: Shape) -> Array:
        return draws.geometric(key, self._log_probabilities()[1], shape)

    def shannon_entropy(self) -> Array:
        return self._trial_entropy() / self.probs

    def kl_to(self, other: Self) -> Array:
        return self._trial_kl(other) / self.probs

    @classmethod
    def log_partition(cls, theta: Array, **_: Any) -> Array:
        return -log_complement(theta[..., 0])

    @classmethod
    def at_natural(cls, theta: Array, **_: Any) -> Self:
        return cls(logits=log_complement(theta[..., 0]) - theta[..., 0])

    @classmethod
    def at_expectation(cls, eta: Array, **_: Any) -> Self:
        return cls(1 / (1 + eta[..., 0]))
