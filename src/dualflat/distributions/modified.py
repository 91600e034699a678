"""The base class of censored, truncated, zero-inflated and hurdle distributions.

Each of these *modified* distributions wraps a `base`. It derives four things from those of its
base: its atoms (point masses), its probabilities of intervals, its quadrature rule, and its
`Pieces` (weighted densities, each restricted to an interval). So the wrappers nest in any order. On
an atom, `log_prob` is the log-probability of that value, and elsewhere it is the log-density.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.distributions.base import Distribution, computed
from dualflat.distributions.cumulative import (
    ends,
    log_atom,
    quantile,
)
from dualflat.distributions.cuts import Cuts
from dualflat.distributions.draws import uniform
from dualflat.distributions.integrals import integrate_entropy, integrate_kl, weighted_scores
from dualflat.distributions.pieces import Pieces
from dualflat.distributions.von_mises import wrapped
from dualflat.execution.policy import lazy_jit
from dualflat.numerics.arrays import Numbers, Shape, map_batch
from dualflat.numerics.control import is_concrete
from dualflat.numerics.domains import poison
from dualflat.numerics.errors import DomainError
from dualflat.numerics.quadrature import Quadrature, point_rule
from dualflat.numerics.tolerances import acceptance_tolerance

Pointwise = Callable[[Any, Array], Array]
"""A distribution's `log_prob` or its `log_atom`."""


class Modified(Distribution):
    """A wrapper around a univariate `base`. Its moments, entropy, KL and metric are integrals."""

    base: Distribution

    domains: ClassVar = {}
    is_wrapper: ClassVar = True

    @property
    def batch_shape(self) -> Shape:
        return self.base.batch_shape

    @property
    def mean(self) -> Array:
        return computed(_moment(self, 1), "The mean", self)

    @property
    def variance(self) -> Array:
        return computed(_moment(self, 2), "The variance", self)

    def quantile(self, u: Numbers) -> Array:
        return _following_limits(self, super().quantile(u))

    def log_density(self, x: Array) -> Array:
        return self._at(x, Distribution.log_prob)

    def log_atom_from_parts(self, x: Array) -> Array:
        """Return log P(X = x)."""
        return jnp.where(self.support.contains(x), self._at(x, log_atom), -jnp.inf)

    @abstractmethod
    def _at(self, x: Array, of_base: Pointwise) -> Array:
        """Return the log-density or log P(X = x) in the support. `of_base` gives the base's."""

    @abstractmethod
    def log_cells_from_parts(self, cuts: Cuts) -> Array:
        """Return the log-probabilities of the K + 1 intervals that K `cuts` make."""

    @abstractmethod
    def masses_from_parts(self, cuts: Cuts) -> Quadrature:
        """Return one member's quadrature rule between two `cuts`, weighted by probability."""

    @abstractmethod
    def pieces_from_parts(self) -> Pieces:
        """Return one member as weighted, restricted densities, and where its atoms or jumps lie."""

    def _on_limits(self, x: Array) -> Array:
        """Replace the values that differ from a limit only by rounding by that limit."""
        return x

    def _censoring_limits(self) -> tuple[Array, ...]:
        """Return the limits on which this wrapper puts an atom."""
        return ()

    def draw(self, key: Array, shape: Shape) -> Array:
        """Draw by inverting the distribution function."""
        shares = jnp.minimum(uniform(key, shape, self.dtype)[0], 1 - jnp.finfo(self.dtype).epsneg)
        draws = _following_limits(self, quantile(self, shares))
        return draws.astype(int) if self.support.is_counts else draws

    def rough(self) -> Distribution:
        """Return the unmodified distribution, whose cheap metric can choose the steps of a fit."""
        return self.base.rough()

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        """Return the scores along a tangent at a quadrature's nodes, times √(their masses)."""
        return (map_batch(weighted_scores, self.batch_shape, self, tangent),)

    def shannon_entropy(self) -> Array:
        return integrate_entropy(self)

    def kl_to(self, other: Self) -> Array:
        return integrate_kl(self, other)


@lazy_jit
def _moment(p: Modified, order: int) -> Array:
    """Return the mean for `order` 1, or the variance for 2. It is NaN if its integral fails."""

    def of_member(p: Modified) -> Array:
        infinity = jnp.array(jnp.inf, p.dtype)
        rule = p.masses_from_parts(Cuts.around(-infinity, infinity))
        masses = jnp.exp(rule.log_weights)
        sums_to_one = jnp.abs(masses.sum() - 1) < acceptance_tolerance(masses)
        masses /= masses.sum()
        centre = jax.lax.stop_gradient(rule.nodes[masses.argmax()])
        offsets = jnp.where(masses > 0, rule.nodes - centre, 0)
        shift = rule.total(masses * offsets)
        value = centre + shift if order == 1 else rule.total(masses * (offsets - shift) ** 2)
        return poison(value, sums_to_one)

    return map_batch(of_member, p.batch_shape, p)


@lazy_jit
def _following_limits(p: Distribution, x: Array) -> Array:
    """Return the quantiles `x`, giving those on a censoring limit the derivative of that limit."""
    if not isinstance(p, Modified):
        return x
    x = _following_limits(p.base, x)
    for limit in p._censoring_limits():
        x = jnp.where(x == limit, limit, x)
    return x


def atoms_between(places: Array, log_masses: Array, cuts: Cuts) -> Quadrature:
    """Return a quadrature rule for those of the atoms at `places` that lie between two `cuts`."""
    is_between = jax.vmap(cuts.cell_of)(places)[:, 1]
    return point_rule(places)._replace(log_weights=jnp.where(is_between, log_masses, -jnp.inf))


def scaled(rule: Quadrature, log_factor: Array) -> Quadrature:
    """Multiply every weight of a rule by exp(`log_factor`)."""
    return rule._replace(log_weights=rule.log_weights + log_factor)


def as_condition(log_probability: Array) -> Array:
    """Return the log-probability of an event to condition on, or NaN if the event is impossible."""
    return poison(log_probability, log_probability > -jnp.inf)


def check_condition(p: Modified, log_probability: Callable[[Any], Array], condition: str) -> None:
    """Raise `DomainError` if `p` conditions its base on an event of probability 0."""
    if not is_concrete(p):
        return
    with jax.core.eval_context():
        is_impossible = np.asarray(lazy_jit(log_probability)(p)) == -np.inf
    if is_impossible.any():
        place = f", at index {np.argwhere(is_impossible)[0].tolist()}" * bool(is_impossible.ndim)
        raise DomainError(
            f"A {type(p).__name__} distribution needs a base that can be {condition}, but this "
            f"{type(p.base).__name__} gives that the probability 0{place}."
        )


def read_base(base: Any, *shapes: Shape) -> Distribution:
    """Check that a wrapper's `base` is univariate, and broadcast it against the batch `shapes`."""
    if not isinstance(base, Distribution):
        raise TypeError(f"The first argument must be a dualflat distribution, got {base!r}.")
    ends(base)  # Raises unless the base is univariate.
    return base.broadcast_to(jnp.broadcast_shapes(base.batch_shape, *shapes))


def on_limits(p: Distribution, x: Array) -> Array:
    """Move `x` onto any limit of `p` or of its nested bases that it equals up to rounding."""
    return on_limits(p.base, p._on_limits(x)) if isinstance(p, Modified) else x


def as_read(p: Distribution, x: Array) -> Array:
    """Return `x` as `log_prob` reads it: moved onto a rounded limit, and in [−π, π] if an angle."""
    x = on_limits(p, x)
    while isinstance(p, Modified):
        p = p.base
    return wrapped(x) if p.support.is_periodic else x
