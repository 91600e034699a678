"""A variable of which only an interval that holds it is observed."""

from typing import Any, ClassVar, NoReturn, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.distributions.base import Distribution
from dualflat.distributions.cumulative import log_chances
from dualflat.distributions.cuts import Cuts
from dualflat.distributions.modified import on_limits, read_base
from dualflat.distributions.validity import held_where
from dualflat.numerics.arrays import Numbers, Shape
from dualflat.numerics.control import is_concrete
from dualflat.numerics.domains import Domain

_INTERVALS = Domain(
    "a pair (lower, upper) with lower ≤ upper, of which an open end is -inf or inf",
    lambda y: (y[..., 0] <= y[..., 1]) & (y[..., 0] < np.inf) & (y[..., 1] > -np.inf),
    ndim=1,
)


class IntervalCensored(Distribution):
    """The likelihood of a pair (lower, upper) between which `base`'s variable is known to lie.

    `log_prob` is log P(lower ≤ X ≤ upper), with both ends included. An end may be infinite. Equal
    ends are an exact value, and get `base.log_prob`. `mean` and `variance` are those of X.

    The intervals are taken to be chosen independently of X, in a way that is not modelled. So
    there are no draws, entropy, KL divergence or Fisher metric, and those raise `TypeError`.

    ```python
    p = dfl.IntervalCensored(dfl.Weibull(7.0, 1.5))
    p.log_prob([[2.0, 4.0], [5.0, jnp.inf], [3.0, 3.0]])  # Between visits, still alive, exact.
    ```

    Args:
        base: The univariate distribution of X. It may be truncated, inflated or a mixture.

    Raises:
        TypeError: If `base` is not a univariate distribution of dualflat's.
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
        """log P(lower ≤ X ≤ upper) for pairs along a last axis, or the log-density if they agree.

        It raises `DomainError` for a pair whose ends are in the wrong order.
        """
        x = self._observation(x)
        if is_concrete(x) and not np.isnan(x).any():
            _INTERVALS.check(x, "An observation of an IntervalCensored")
        return super().log_prob(x)

    def log_density(self, x: Array) -> Array:
        shape = jnp.broadcast_shapes(x.shape[:-1], self.batch_shape)
        lower, upper = (jnp.broadcast_to(x[..., end], shape) for end in (0, 1))
        is_exact = lower == upper
        exact = held_where(~is_exact, self.base).log_prob(held_where(~is_exact, lower))
        lower, upper = (on_limits(self.base, held_where(is_exact, end)) for end in (lower, upper))
        cuts = Cuts.around(lower, upper)
        return jnp.where(is_exact, exact, log_chances(held_where(is_exact, self.base), cuts)[1])

    def rough(self) -> Distribution:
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
