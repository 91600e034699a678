"""The code that censored, truncated and inflated distributions share.

Each is defined through its base's atoms, chances of intervals, masses and pieces, and supplies the
same four. So they nest in any order. On an atom `log_prob` is the log-probability of that value,
and elsewhere it is the log-density.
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
    """A modified `base`. Its entropy, KL and Fisher metric are integrals over its pieces."""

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
        return _with_limits(self, super().quantile(u))

    def log_density(self, x: Array) -> Array:
        return self._at(x, Distribution.log_prob)

    def own_atom(self, x: Array) -> Array:
        return jnp.where(self.support.contains(x), self._at(x, log_atom), -jnp.inf)

    @abstractmethod
    def _at(self, x: Array, of_base: Pointwise) -> Array:
        """The log-density or the log-atom at a point of the support, given that of the base."""

    @abstractmethod
    def own_chances(self, cuts: Cuts) -> Array:
        """The formula behind `log_chances`."""

    @abstractmethod
    def own_masses(self, cuts: Cuts) -> Quadrature:
        """The formula behind `masses_between`."""

    @abstractmethod
    def own_pieces(self) -> Pieces:
        """The formula behind `pieces_of`."""

    def _on_limits(self, x: Array) -> Array:
        """`x`, with the values that are one of its own limits but for rounding replaced by that."""
        return x

    def _censoring_limits(self) -> tuple[Array, ...]:
        """The limits on which it puts an atom."""
        return ()

    def draw(self, key: Array, shape: Shape) -> Array:
        least = jnp.finfo(self.dtype).tiny
        draws = _with_limits(
            self, quantile(self, jax.random.uniform(key, shape, self.dtype, least))
        )
        return draws.astype(int) if self.support.is_counts else draws

    def rough(self) -> Distribution:
        return self.base.rough()

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        return (map_batch(weighted_scores, self.batch_shape, self, tangent),)

    def shannon_entropy(self) -> Array:
        return integrate_entropy(self)

    def kl_to(self, other: Self) -> Array:
        return integrate_kl(self, other)


@lazy_jit
def _moment(p: Modified, order: int) -> Array:
    """The mean for the order 1, or the variance for 2. It is NaN if its integral fails."""

    def of_member(p: Modified) -> Array:
        infinity = jnp.array(jnp.inf, p.dtype)
        rule = p.own_masses(Cuts.around(-infinity, infinity))
        masses = jnp.exp(rule.log_weights)
        is_whole = jnp.abs(masses.sum() - 1) < acceptance_tolerance(masses)
        masses /= masses.sum()
        centre = jax.lax.stop_gradient(rule.nodes[masses.argmax()])
        offsets = jnp.where(masses > 0, rule.nodes - centre, 0)
        shift = rule.total(masses * offsets)
        value = centre + shift if order == 1 else rule.total(masses * (offsets - shift) ** 2)
        return poison(value, is_whole)

    return map_batch(of_member, p.batch_shape, p)


@lazy_jit
def _with_limits(p: Distribution, x: Array) -> Array:
    """The same quantiles, of which those on a limit of censoring have that limit's derivative."""
    if not isinstance(p, Modified):
        return x
    x = _with_limits(p.base, x)
    for limit in p._censoring_limits():
        x = jnp.where(x == limit, limit, x)
    return x


def atoms_between(places: Array, log_masses: Array, cuts: Cuts) -> Quadrature:
    """The rule for those of some point masses that lie between two cuts."""
    is_between = jax.vmap(cuts.cell_of)(places)[:, 1]
    return point_rule(places)._replace(log_weights=jnp.where(is_between, log_masses, -jnp.inf))


def scaled(rule: Quadrature, log_factor: Array) -> Quadrature:
    """The same rule, with every weight multiplied by one factor."""
    return rule._replace(log_weights=rule.log_weights + log_factor)


def as_condition(log_chance: Array) -> Array:
    """The log-chance of a condition, as a divisor. It is NaN if the condition cannot hold."""
    return poison(log_chance, log_chance > -jnp.inf)


def check_condition(p: Modified, log_chance: Callable[[Any], Array], condition: str) -> None:
    """Refuse a concrete distribution that is conditional on what its base never gives."""
    if not is_concrete(p):
        return
    with jax.core.eval_context():
        is_void = np.asarray(lazy_jit(log_chance)(p)) == -np.inf
    if is_void.any():
        place = f", at index {np.argwhere(is_void)[0].tolist()}" * bool(is_void.ndim)
        raise DomainError(
            f"A {type(p).__name__} distribution needs a base that can be {condition}, but this "
            f"{type(p.base).__name__} has no chance of that{place}."
        )


def read_base(base: Any, *shapes: Shape) -> Distribution:
    """A wrapper's first argument, if it is univariate, broadcast against some batch shapes."""
    if not isinstance(base, Distribution):
        raise TypeError(f"The first argument must be a dualflat distribution, got {base!r}.")
    ends(base)
    return base.broadcast_to(jnp.broadcast_shapes(base.batch_shape, *shapes))


def on_limits(p: Distribution, x: Array) -> Array:
    """`x`, with the values that are a limit of `p` but for rounding replaced by that limit."""
    return on_limits(p.base, p._on_limits(x)) if isinstance(p, Modified) else x


def as_read(p: Distribution, x: Array) -> Array:
    """The value that `log_prob` takes `x` for: an angle in [−π, π], or a limit that was rounded."""
    x = on_limits(p, x)
    while isinstance(p, Modified):
        p = p.base
    return wrapped(x) if p.support.is_periodic else x
