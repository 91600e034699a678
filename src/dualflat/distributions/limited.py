"""Censored and truncated distributions, with a lower limit, an upper limit, or both.

Censoring moves the mass beyond a limit onto that limit. Truncation drops it, and renormalises.
`Cuts` are ordered points that divide the line into intervals, or *cells*. An *atom* is a point
mass. The methods `*_from_parts` derive a result from the same result for the base distribution.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.distributions.base import Distribution
from dualflat.distributions.cumulative import (
    ends,
    log_cell_probs,
    masses_between,
)
from dualflat.distributions.cuts import Cuts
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
from dualflat.distributions.rounded_limits import onto_limit
from dualflat.numerics.arrays import Numbers, Shape, as_floats, to_jax
from dualflat.numerics.control import is_concrete
from dualflat.numerics.domains import EXTENDED_REAL, Domain, describe_first_bad, poison
from dualflat.numerics.errors import DomainError
from dualflat.numerics.quadrature import Quadrature, concatenate
from dualflat.numerics.tails import log_sum

_CENSORING_COUNT = Domain(
    "a whole number or infinite, since a censored count is recorded as its limit",
    lambda x: x == x.round(),
)


def _present(values: dict[str, Any]) -> dict[str, Any]:
    """Drop the entries that are `None`."""
    return {name: value for name, value in values.items() if value is not None}


class _Limited(Modified):
    """The base of both classes. It checks and stores the limits, and a missing one is `None`."""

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
                    "`lower` must not exceed `upper`, "
                    f"got {describe_first_bad(self.lower, ~is_ordered)}."
                )
            self.lower = poison(self.lower, is_ordered)

    @property
    def parameters(self) -> dict[str, Any]:
        return _present({"base": self.base.checked(), "lower": self.lower, "upper": self.upper})

    @property
    def limits(self) -> tuple[Array, Array]:
        """The lower and the upper limit, with ∓∞ for one that was not given."""
        infinity = jnp.full(self.batch_shape, jnp.inf, self.dtype)
        return (
            -infinity if self.lower is None else self.lower,
            infinity if self.upper is None else self.upper,
        )

    def _domain_of_limits(self) -> Domain:
        return EXTENDED_REAL

    def _within_limits(self, bounds: tuple[Array, Array], has_atoms: bool) -> Domain:
        """Return the base's support between the limits, with the finite limits if `has_atoms`."""
        support, (lower, upper) = self.base.closed_support, self.limits

        def contains(x: Array) -> Array:
            x = self._on_limits(x)
            inside = support.contains(x) & (x >= lower) & (x <= upper)
            if support.is_periodic:  # Limits apply to an angle as it is written in [−π, π].
                inside &= abs(x) <= np.pi
            return inside | (has_atoms & ((x == lower) | (x == upper)) & (abs(x) < np.inf))

        description = f"{support.description}, and within its limits"
        return Domain(description, contains, bounds=bounds, is_discrete=support.is_discrete)

    def _on_limits(self, x: Array) -> Array:
        """Replace the values that differ from a limit only by rounding by that limit."""
        for limit in (self.lower, self.upper):
            if limit is not None and not self.base.support.is_counts:
                x = onto_limit(x, limit)
        return x

    def _clamped(self, cuts: Cuts) -> Cuts:
        """Move the cuts that lie beyond a limit onto that limit."""
        lower, upper = self.limits
        return cuts.at_least(lower, is_after=False).at_most(upper, is_after=True)


class Censored(_Limited):
    """The distribution of a variable that is clipped to [`lower`, `upper`], as in a Tobit model.

    `log_prob` is log P(X ≤ lower) at the lower limit, log P(X ≥ upper) at the upper limit, and the
    base's log-density between them. For right-censored survival times, let `upper` be the time for
    the censored rows, and ∞ for the others.

    A value that differs from a limit only by rounding counts as that limit. That covers the floats
    next to the limit, the limit's float32 copy, and a decimal of up to 7 digits whose float32 copy
    the limit is. Multiples of ¼ are taken as exact. For a `VonMises` base, limits and moments apply
    to the angle as written in [−π, π]. An infinite mean or variance raises `ConvergenceError`.

    Args:
        base: The univariate distribution of X. It may itself be censored, truncated, inflated or a
            mixture.
        lower: The lower limit. It may be infinite, and broadcasts against the batch.
        upper: The upper limit, likewise. At least one of the two must be given.

    Raises:
        DomainError: If `lower` exceeds `upper`, or counts get a limit that is no whole number.
        TypeError: If `base` is not univariate, or no limit is given.

    Examples:
        >>> p = dfl.Censored(dfl.Exponential(2.0), upper=3.0)
        >>> print(p.log_prob([1.0, 3.0]).round(4))  # The density log 2 − 2, and the survival −6.
        [-1.3069 -6.    ]
    """

    @property
    def support(self) -> Domain:
        low, high = (jnp.clip(end, *self.limits) for end in ends(self.base))
        return self._within_limits((low, high), has_atoms=True)

    def _domain_of_limits(self) -> Domain:
        return _CENSORING_COUNT if self.base.support.is_counts else EXTENDED_REAL

    def _at(self, x: Array, of_base: Pointwise) -> Array:
        """At a limit, return the log-probability of its tail, and elsewhere `of_base(base, x)`."""
        x = self._on_limits(x)
        is_lower, is_upper = (x == limit for limit in self.limits)
        below, above = log_cell_probs(self.base, Cuts.at(x, is_lower, self.batch_shape))
        on_limit = jnp.where(is_lower, jnp.where(is_upper, 0, below), above)
        return jnp.where(is_lower | is_upper, on_limit, of_base(self.base, x))

    def log_cells_from_parts(self, cuts: Cuts) -> Array:
        """Return the cells' log-probabilities. A cut beyond a limit has all mass on one side."""
        lower, upper = self.limits
        places = jnp.where(cuts.lie_after(upper), jnp.inf, cuts.places)
        places = jnp.where(cuts.lie_after(lower), places, -jnp.inf)
        return log_cell_probs(self.base, cuts._replace(places=places))

    def masses_from_parts(self, cuts: Cuts) -> Quadrature:
        """Return the base's quadrature rule between the limits, and an atom on each limit."""
        below, _, above = log_cell_probs(self.base, Cuts.around(*self.limits))
        on_limits = atoms_between(jnp.stack(self.limits), jnp.stack([below, above]), cuts)
        return concatenate(masses_between(self.base, self._clamped(cuts)), on_limits)

    def pieces_from_parts(self) -> Pieces:
        return pieces_of(self.base).within(self.lower, self.upper)

    def _censoring_limits(self) -> tuple[Array, ...]:
        return self.limits


class Truncated(_Limited):
    """The distribution of a variable, given that it lies in [`lower`, `upper`].

    Its density is p(x) / P(lower ≤ X ≤ upper) between the limits, which are included. SciPy's
    equivalents are `truncate` and `truncnorm`. Limits that were rounded, angles and infinite
    moments are treated as in `Censored`.

    Args:
        base: The univariate distribution of X. It may itself be censored, truncated, inflated or a
            mixture.
        lower: The lower limit. It may be infinite, and broadcasts against the batch.
        upper: The upper limit, likewise. At least one of the two must be given.

    Raises:
        DomainError: If `lower` exceeds `upper`, or `base` has no mass between them.
        TypeError: If `base` is not univariate, or no limit is given.

    Examples:
        >>> p = dfl.Truncated(dfl.Normal(0.0, 1.0), lower=0.0)
        >>> print(f"{p.mean:.4f}")  # The half-normal's √(2/π)
        0.7979
    """

    def __check_init__(self) -> None:
        check_condition(self, Truncated._log_mass, "within its limits")

    @property
    def support(self) -> Domain:
        (lower, upper), (low, high) = self.limits, ends(self.base)
        if self.base.support.is_counts:
            lower, upper = jnp.ceil(lower), jnp.floor(upper)
        bounds = jnp.maximum(low, lower), jnp.minimum(high, upper)
        return self._within_limits(bounds, has_atoms=False)

    def _at(self, x: Array, of_base: Pointwise) -> Array:
        return of_base(self.base, x) - as_condition(self._log_mass())

    def log_cells_from_parts(self, cuts: Cuts) -> Array:
        cells = self._cells_within(cuts.shape, self._clamped(cuts))
        return cells - as_condition(log_sum(cells))

    def masses_from_parts(self, cuts: Cuts) -> Quadrature:
        """Return the base's quadrature rule between the limits, renormalised."""
        return scaled(
            masses_between(self.base, self._clamped(cuts)), -as_condition(self._log_mass())
        )

    def pieces_from_parts(self) -> Pieces:
        pieces = pieces_of(self.base).within(self.lower, self.upper)
        return pieces.scaled(-as_condition(self._log_mass()))

    def _log_mass(self) -> Array:
        """Return the base's log-probability of lying between the limits: the log-normaliser."""
        return self._cells_within(self.batch_shape)[0]

    def _cells_within(self, shape: Shape, *inner: Cuts) -> Array:
        """Return the base's log-probabilities of the cells between the limits and `inner` cuts."""
        first = [] if self.lower is None else [Cuts.at(self.lower, False, shape)]
        last = [] if self.upper is None else [Cuts.at(self.upper, True, shape)]
        cells = log_cell_probs(self.base, Cuts.join(*first, *inner, *last))
        return cells[len(first) : len(cells) - len(last)]
