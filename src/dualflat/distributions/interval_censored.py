"""Interval censoring: a variable is only known to lie between two observed ends."""

from typing import Any, ClassVar, NoReturn, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.distributions.base import Distribution
from dualflat.distributions.cumulative import log_cell_probs
from dualflat.distributions.cuts import Cuts
from dualflat.distributions.modified import on_limits, read_base
from dualflat.distributions.validity import stop_gradient_where
from dualflat.numerics.arrays import Numbers, Shape
from dualflat.numerics.control import is_concrete
from dualflat.numerics.domains import Domain

_INTERVALS = Domain(
    "a pair (lower, upper) with lower ≤ upper, of which an open end is -inf or inf",
    lambda y: (y[..., 0] <= y[..., 1]) & (y[..., 0] < np.inf) & (y[..., 1] > -np.inf),
    ndim=1,
)


class IntervalCensored(Distribution):
    """The likelihood of interval-censored data: log P(lower ≤ X ≤ upper) for an observed pair.

    An observation has shape `(2,)`. Both ends are included, so write "more than 3 and at most 5" of
    a count as `(4, 5)`. An infinite end means left or right censoring. Equal ends are an exact
    value, and get `base.log_prob`. Narrow intervals and far tails keep their digits. `mean` and
    `variance` are those of X. SciPy's counterpart is `CensoredData`.

    The intervals are taken to be chosen independently of X, in a way that is not modelled. So
    draws, entropy, divergences, scoring rules and the Fisher metric raise `TypeError`: use `base`.

    Args:
        base: The univariate distribution of X. It may be truncated, inflated or a mixture.

    Raises:
        TypeError: If `base` is not a univariate distribution of dualflat's.

    Examples:
        >>> p = dfl.IntervalCensored(dfl.Logistic(0.0, 1.0))
        >>> print(np.exp(p.log_prob([[-np.log(3), np.log(3)], [np.log(3), np.inf]])))
        [0.5  0.25]
    """

    base: Distribution

    domains: ClassVar = {}
    support: ClassVar = _INTERVALS
    is_wrapper: ClassVar = True

    def __init__(self, base: Distribution):
        self.base = read_base(base)

    @property
    def parameters(self) -> dict[str, Any]:
        return {"base": self.base.checked()}

    @property
    def batch_shape(self) -> Shape:
        return self.base.batch_shape

    @property
    def event_shape(self) -> Shape:
        return (2,)

    @property
    def mean(self) -> Array:
        return self.base.mean

    @property
    def variance(self) -> Array:
        return self.base.variance

    def log_prob(self, x: Numbers) -> Array:
        """Return log P(lower ≤ X ≤ upper), or the log-density of X where the two ends are equal.

        Args:
            x: Pairs (lower, upper) along a last axis. The other axes broadcast against the batch.

        Returns:
            One value for each pair and member.

        Raises:
            DomainError: If the ends of a pair are in the wrong order.
        """
        x = self._observation(x)
        if is_concrete(x) and not np.isnan(x).any():
            _INTERVALS.check(x, "An observation of an IntervalCensored")
        return super().log_prob(x)

    def log_density(self, x: Array) -> Array:
        shape = jnp.broadcast_shapes(x.shape[:-1], self.batch_shape)
        lower, upper = (jnp.broadcast_to(x[..., end], shape) for end in (0, 1))
        is_exact = lower == upper
        # Both formulas run on every row, so each has its gradient stopped where it is not used.
        exact = stop_gradient_where(~is_exact, self.base).log_prob(
            stop_gradient_where(~is_exact, lower)
        )
        lower, upper = (
            on_limits(self.base, stop_gradient_where(is_exact, end)) for end in (lower, upper)
        )
        cuts = Cuts.around(lower, upper)
        return jnp.where(
            is_exact, exact, log_cell_probs(stop_gradient_where(is_exact, self.base), cuts)[1]
        )

    def rough(self) -> Distribution:
        """Return the uncensored distribution, whose metric serves to choose the steps of a fit."""
        return self.base.rough()

    def draw(self, key: Array, shape: Shape) -> NoReturn:
        _refuse("draws")

    def whiten(self, tangent: Self) -> NoReturn:
        _refuse("Fisher metric")

    def shannon_entropy(self) -> NoReturn:
        _refuse("entropy")

    def kl_to(self, other: Self) -> NoReturn:
        _refuse("KL divergence")


def _refuse(what: str) -> NoReturn:
    raise TypeError(
        f"An IntervalCensored has no {what}, since it does not say how its intervals are chosen. "
        "Use its `base`, which is the distribution of the variable itself."
    )
