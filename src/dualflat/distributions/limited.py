"""A univariate distribution that is censored or truncated at a lower limit, an upper, or both."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.distributions.base import Distribution
from dualflat.distributions.cumulative import (
    ends,
    log_chances,
    masses_between,
)
from dualflat.distributions.cuts import Cuts
from dualflat.distributions.limits import onto_limit
from dualflat.distributions.modified import (
    Modified,
    Pointwise,
    as_condition,
    atoms_between,
    check_condition,
    read_base,
    scaled,
)
from dualflat.distributions.pieces import Pieces, pieces_of
from dualflat.numerics.arrays import Numbers, Shape, as_floats, to_jax
from dualflat.numerics.control import is_concrete
from dualflat.numerics.domains import EXTENDED_REAL, Domain, culprit, poison
from dualflat.numerics.errors import DomainError
from dualflat.numerics.quadrature import Quadrature, concatenate
from dualflat.numerics.tails import log_sum

_CENSORING_COUNT = Domain(
    "a whole number or infinite, since a censored count is recorded as its limit",
    lambda x: x == x.round(),
)


def _present(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


class _Limited(Modified):
    lower: Array | None
    upper: Array | None

    def __init__(
        self, base: Distribution, lower: Numbers | None = None, upper: Numbers | None = None
    ):
        given = _present({"`lower`": lower, "`upper`": upper})
        if not given:
            raise TypeError(f"{type(self).__name__} needs `lower`, `upper` or both.")
        base = read_base(base)
        limits = dict(zip(given, as_floats(given, like=jax.tree.leaves(base)[0]), strict=True))
        self.base = read_base(base, *(a.shape for a in limits.values()))
        for name, limit in limits.items():
            checked = to_jax(self._domain_of_limits().guard(limit, name), base.dtype)
            limits[name] = jnp.broadcast_to(checked, self.batch_shape)
        self.lower, self.upper = limits.get("`lower`"), limits.get("`upper`")
        if self.lower is not None and self.upper is not None:
            is_ordered = self.lower <= self.upper
            if is_concrete(is_ordered) and not is_ordered.all():
                raise DomainError(
                    f"`lower` must not exceed `upper`, got {culprit(self.lower, ~is_ordered)}."
                )
            self.lower = poison(self.lower, is_ordered)

    @property
    def parameters(self) -> dict[str, Any]:
        return _present({"base": self.base.checked(), "lower": self.lower, "upper": self.upper})

    @property
    def limits(self) -> tuple[Array, Array]:
        infinity = jnp.full(self.batch_shape, jnp.inf, self.dtype)
        return (
            -infinity if self.lower is None else self.lower,
            infinity if self.upper is None else self.upper,
        )

    def _domain_of_limits(self) -> Domain:
        return EXTENDED_REAL

    def _within_limits(self, bounds: tuple[Array, Array], has_limits: bool) -> Domain:
        """The base's values between `bounds`, and the finite limits too if it `has_limits`."""
        own, (lower, upper) = self.base.closed_support, self.limits

        def contains(x: Array) -> Array:
            x = self._on_limits(x)
            inside = own.contains(x) & (x >= lower) & (x <= upper)
            if own.is_periodic:  # Limits apply to an angle as it is written in [−π, π].
                inside &= abs(x) <= np.pi
            return inside | (has_limits & ((x == lower) | (x == upper)) & (abs(x) < np.inf))

        description = f"{own.description}, and within its limits"
        return Domain(description, contains, bounds=bounds, is_discrete=own.is_discrete)

    def _on_limits(self, x: Array) -> Array:
        for limit in (self.lower, self.upper):
            if limit is not None and not self.base.support.is_counts:
                x = onto_limit(x, limit)
        return x

    def _clamped(self, cuts: Cuts) -> Cuts:
        lower, upper = self.limits
        return cuts.at_least(lower, is_after=False).at_most(upper, is_after=True)


class Censored(_Limited):
    """The distribution of `base`'s variable once it is clipped to [`lower`, `upper`].

    ```python
    time, has_died = jnp.array([5.0, 8.0]), jnp.array([True, False])
    p = dfl.Censored(dfl.Weibull(7.0, 1.5), upper=jnp.where(has_died, jnp.inf, time))
    p.log_prob(time)  # A density, and then the chance of surviving.
    ```

    Args:
        base: A univariate distribution, which may itself be modified or a mixture.
        lower: The lower limit. It may be infinite, and broadcasts against the batch.
        upper: The upper limit, likewise. At least one of the two must be given.

    Raises:
        DomainError: If `lower` exceeds `upper`, or counts get a limit that is no whole number.
        TypeError: If `base` is not univariate, or no limit is given.
    """

    @property
    def support(self) -> Domain:
        low, high = (jnp.clip(end, *self.limits) for end in ends(self.base))
        return self._within_limits((low, high), has_limits=True)

    def _domain_of_limits(self) -> Domain:
        return _CENSORING_COUNT if self.base.support.is_counts else EXTENDED_REAL

    def _at(self, x: Array, of_base: Pointwise) -> Array:
        x = self._on_limits(x)
        is_lower, is_upper = (x == limit for limit in self.limits)
        below, above = log_chances(self.base, Cuts.at(x, is_lower, self.batch_shape))
        on_limit = jnp.where(is_lower, jnp.where(is_upper, 0, below), above)
        return jnp.where(is_lower | is_upper, on_limit, of_base(self.base, x))

    def own_chances(self, cuts: Cuts) -> Array:
        lower, upper = self.limits
        places = jnp.where(cuts.lie_after(upper), jnp.inf, cuts.places)
        places = jnp.where(cuts.lie_after(lower), places, -jnp.inf)
        return log_chances(self.base, cuts._replace(places=places))

    def own_masses(self, cuts: Cuts) -> Quadrature:
        below, _, above = log_chances(self.base, Cuts.around(*self.limits))
        on_limits = atoms_between(jnp.stack(self.limits), jnp.stack([below, above]), cuts)
        return concatenate(masses_between(self.base, self._clamped(cuts)), on_limits)

    def own_pieces(self) -> Pieces:
        return pieces_of(self.base).within(self.lower, self.upper)

    def _censoring_limits(self) -> tuple[Array, ...]:
        return self.limits


class Truncated(_Limited):
    """The distribution of `base`'s variable, given that it lies in [`lower`, `upper`].

    ```python
    dfl.Truncated(dfl.Poisson(2.0), lower=1).log_prob(1)
    ```

    Args:
        base: A univariate distribution, which may itself be modified or a mixture.
        lower: The lower limit. It may be infinite, and broadcasts against the batch.
        upper: The upper limit, likewise. At least one of the two must be given.

    Raises:
        DomainError: If `lower` exceeds `upper`, or `base` has no mass between them.
        TypeError: If `base` is not univariate, or no limit is given.
    """

    def __check_init__(self) -> None:
        check_condition(self, Truncated._log_mass, "within its limits")

    @property
    def support(self) -> Domain:
        (lower, upper), (low, high) = self.limits, ends(self.base)
        if self.base.support.is_counts:
            lower, upper = jnp.ceil(lower), jnp.floor(upper)
        bounds = jnp.maximum(low, lower), jnp.minimum(high, upper)
        return self._within_limits(bounds, has_limits=False)

    def _at(self, x: Array, of_base: Pointwise) -> Array:
        return of_base(self.base, x) - as_condition(self._log_mass())

    def own_chances(self, cuts: Cuts) -> Array:
        cells = self._cells_within(cuts.shape, self._clamped(cuts))
        return cells - as_condition(log_sum(cells))

    def own_masses(self, cuts: Cuts) -> Quadrature:
        return scaled(
            masses_between(self.base, self._clamped(cuts)), -as_condition(self._log_mass())
        )

    def own_pieces(self) -> Pieces:
        pieces = pieces_of(self.base).within(self.lower, self.upper)
        return pieces.scaled(-as_condition(self._log_mass()))

    def _log_mass(self) -> Array:
        """The base's log-chance of lying between the limits."""
        return self._cells_within(self.batch_shape)[0]

    def _cells_within(self, shape: Shape, *inner: Cuts) -> Array:
        """The base's log-chances of the cells between the limits and any `inner` cuts."""
        first = [] if self.lower is None else [Cuts.at(self.lower, False, shape)]
        last = [] if self.upper is None else [Cuts.at(self.upper, True, shape)]
        cells = log_chances(self.base, Cuts.join(*first, *inner, *last))
        return cells[len(first) : len(cells) - len(last)]
