"""What all exponential families share."""

from abc import abstractmethod
from typing import Any, ClassVar, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.distributions.base import Distribution
from dualflat.distributions.validity import is_poisoned
from dualflat.numerics.arrays import Numbers, as_floats, average
from dualflat.numerics.control import is_concrete
from dualflat.numerics.derivatives import directional
from dualflat.numerics.domains import culprit, poison
from dualflat.numerics.errors import DomainError
from dualflat.numerics.linalg import finite_part
from dualflat.potentials import Potential
from dualflat.staging.tracing import compiled


class ExponentialFamily(Distribution):
    """log p(x) = ⟨θ, F(x)⟩ − ψ(θ) + carrier(x).

    The natural parameters θ, the expectation parameters η = E[F(x)] and the statistics F all lie
    along one last axis, also where that has a single entry. Parameters that are not coordinates,
    such as `total_count`, are passed to `from_natural` and `from_expectation` by name.

    The members from `sufficient_statistics` on are for writing a family. They assume checked
    arrays, and fail with NaN.
    """

    dimension: ClassVar[int | None] = None
    """The number of coordinates, if all members have the same."""
    feasible: ClassVar[str]
    """The condition on expectation parameters, in words."""

    @property
    @abstractmethod
    def natural(self) -> Array:
        """θ, in which e-geodesics are straight."""

    @property
    @abstractmethod
    def expectation(self) -> Array:
        """η = E[F(x)] = ∇ψ(θ), in which m-geodesics are straight."""

    @property
    def potential(self) -> Potential:
        """The log-partition function ψ, as a function of θ."""
        return LogPartition(type(self), self.fixed_parameters)

    @property
    def dual_potential(self) -> Potential:
        """The potential's conjugate φ, as a function of η. It is −entropy − E[carrier(x)]."""
        return self.potential.conjugate

    def statistics(self, x: Numbers) -> Array:
        """The sufficient statistics F(x)."""
        x = jnp.asarray(self._observation(x))
        return poison(self.sufficient_statistics(x), self.closed_support.contains(x))

    def carrier(self, x: Numbers) -> Array:
        """The part of the log-density that does not depend on θ. It is −∞ outside the support."""
        x = jnp.asarray(self._observation(x))
        value = jnp.where(self.closed_support.contains(x), self.log_base_measure(x), -jnp.inf)
        return jnp.where(jnp.isnan(x).any(range(-len(self.event_shape), 0)), jnp.nan, value)

    @classmethod
    def from_natural(cls, theta: Numbers, **fixed: Numbers) -> Self:
        """The member with natural parameters θ."""
        theta, fixed = cls._read(theta, "The natural parameters", fixed)
        p = compiled(cls, "at_natural", theta, **fixed)
        return valid(p, theta, f"The natural parameters lie outside the domain of {cls.__name__}")

    @classmethod
    def from_expectation(cls, eta: Numbers, **fixed: Numbers) -> Self:
        """The member with expectation parameters η."""
        eta, fixed = cls._read(eta, "The expectation parameters", fixed)
        p = compiled(cls, "at_expectation", eta, **fixed)
        problem = f"The expectation parameters are infeasible: a {cls.__name__} has {cls.feasible}"
        return valid(p, eta, problem)

    def connection(self, v: Self, w: Self) -> Array:
        """Γ(v, v; w), for the mixture connection."""
        bend = directional(directional(lambda p: p.expectation, v), v)(self)
        return jnp.sum(bend * directional(lambda p: p.natural, w)(self), axis=-1)

    @classmethod
    def sufficient_statistics(cls, x: Array) -> Array:
        """The formula behind `statistics`. The default is F(x) = x."""
        return x[..., None]

    def log_base_measure(self, x: Array) -> Array | float:
        """The formula behind `carrier`."""
        return 0.0

    @classmethod
    @abstractmethod
    def log_partition(cls, theta: Array, **fixed: Any) -> Array:
        """ψ(θ), which `potential` wraps."""

    @classmethod
    @abstractmethod
    def at_natural(cls, theta: Array, **fixed: Any) -> Self:
        """The formula behind `from_natural`."""

    @classmethod
    @abstractmethod
    def at_expectation(cls, eta: Array, **fixed: Any) -> Self:
        """The formula behind `from_expectation`."""

    def dual_coordinates(self) -> tuple[Array, Array]:
        """η and θ, or any pair that is affine in each and keeps more digits."""
        return self.expectation, self.natural

    def with_natural(self, theta: Array) -> Self:
        """The member at θ that has this one's fixed parameters."""
        return self.at_natural(theta, **self.fixed_parameters)

    @property
    def fixed_parameters(self) -> dict[str, Array]:
        """The parameters that are not coordinates, by name."""
        return {}

    def centre_and_spread(self) -> tuple[Array, Array | None]:
        """η in two parts, for a family in which averaging η itself can cancel.

        A variance does so in raw moments. An observation is a centre with no spread.
        """
        return self.expectation, None

    @classmethod
    def centre_of(cls, x: Array) -> Array:
        """The centre of an observation, which is F(x) if there is no spread."""
        return cls.sufficient_statistics(x)

    @classmethod
    def scatter(cls, centres: Array, centre: Array, weights: Array) -> Array | None:
        """The spread that weighted centres have about their average."""
        return None

    @classmethod
    def at_centre_and_spread(cls, centre: Array, spread: Any, **fixed: Any) -> Self:
        """The inverse of `centre_and_spread`."""
        return cls.at_expectation(centre, **fixed)

    @classmethod
    def estimate(cls, x: Array, weights: Array, **fixed: Any) -> Self:
        """The maximum-likelihood member, for weights of sum 1."""
        centres = cls.centre_of(x)
        centre = average(centres, weights)
        return cls.at_centre_and_spread(centre, cls.scatter(centres, centre, weights), **fixed)

    def m_average(self, weights: Array) -> Self:
        """The member whose η is the average of those along the first batch axis."""
        centres, spreads = self.centre_and_spread()
        centre = average(centres, weights)
        spread = self.scatter(centres, centre, weights)
        if spreads is not None and spread is not None:
            spread += average(spreads, weights)
        return self.at_centre_and_spread(centre, spread, **self._shared_fixed())

    def e_average(self, weights: Array) -> Self:
        """The member whose θ is the average of those along the first batch axis."""
        return self.at_natural(extrapolate(self.natural, weights), **self._shared_fixed())

    def _shared_fixed(self) -> dict[str, Array]:
        return {name: poison(a[0], (a == a[0]).all(0)) for name, a in self.fixed_parameters.items()}

    @classmethod
    def _read(
        cls, values: Numbers, name: str, fixed: dict[str, Any]
    ) -> tuple[Array, dict[str, Any]]:
        values, *others = as_floats({name: values} | {f"`{key}`": a for key, a in fixed.items()})
        values = values[None] if values.ndim == 0 else values
        cls._check_dimension(values, name)
        if unknown := set(fixed) - set(cls.domains):
            raise TypeError(f"{cls.__name__} has no parameter `{unknown.pop()}`.")
        fixed = {
            key: cls.domains[key].guard(a, f"`{key}`") for key, a in zip(fixed, others, strict=True)
        }
        return values, fixed

    @classmethod
    def _check_dimension(cls, values: Array, name: str) -> None:
        if cls.dimension not in (None, values.shape[-1]):
            raise ValueError(
                f"{name} of {cls.__name__} lie along a last axis of length {cls.dimension}, but "
                f"the shape is {values.shape}."
            )


F = TypeVar("F", bound=ExponentialFamily)


def valid(p: F, source: Any, problem: str) -> F:
    """Raise `DomainError` for a concrete member that is NaN, showing what it came from."""
    if is_concrete(p) and (bad := np.asarray(is_poisoned(p))).any():
        source = np.broadcast_to(source, bad.shape + np.shape(source)[-1:])
        raise DomainError(f"{problem}. Got {culprit(source, bad)}.")
    return p


def check_same_family(p: Any, q: Any) -> Any:
    """`q`, if it lies in the same exponential family as `p`. Otherwise an error, or NaN."""
    if not isinstance(p, ExponentialFamily) or type(q) is not type(p):
        raise TypeError(
            f"Expected two members of one exponential family, got {type(p).__name__} and "
            f"{type(q).__name__}."
        )
    for name, value in p.fixed_parameters.items():
        same = value == q.fixed_parameters[name]
        if not is_concrete(same):
            q = jax.tree.map(lambda a, same=same: poison(a, same), q.broadcast_to(same.shape))
        elif not same.all():
            raise DomainError(
                f"`{name}` must be the same in both, got {value} and {q.fixed_parameters[name]}."
            )
    return q


class LogPartition(Potential):
    """A family's ψ. Its conjugate and its divergences come from the family's closed forms."""

    family: type[ExponentialFamily] = eqx.field(static=True)
    fixed: dict[str, Array]

    def _value(self, x: Array) -> Array:
        inside = ~is_poisoned(self._member(jax.lax.stop_gradient(x)))
        return poison(self.family.log_partition(x, **self.fixed), inside)

    def _inverse_gradient(self, y: Array) -> Array:
        return self._dual_member(y).natural

    def _divergence(self, x: Array, y: Array) -> Array:
        return _poisoned_kl(self._member(y), self._member(x))

    def _conjugate_divergence(self, x: Array, y: Array) -> Array:
        return _poisoned_kl(self._dual_member(x), self._dual_member(y))

    def _member(self, theta: Array) -> ExponentialFamily:
        self.family._check_dimension(theta, "The natural parameters")
        return self.family.at_natural(theta, **self.fixed)

    def _dual_member(self, eta: Array) -> ExponentialFamily:
        self.family._check_dimension(eta, "The expectation parameters")
        return self.family.at_expectation(eta, **self.fixed)


def _poisoned_kl(p: Distribution, q: Distribution) -> Array:
    return poison(p.kl_to(q), ~(is_poisoned(p) | is_poisoned(q)))


def extrapolate(thetas: Array, weights: Array) -> Array:
    """`average`, for weights that may be negative: an infinity that all share stays as it is."""
    is_shared = jnp.isinf(thetas[0]) & (thetas == thetas[0]).all(0)
    limit = jax.lax.stop_gradient(jnp.where(is_shared, thetas[0], average(thetas, weights)))
    return jnp.where(jnp.isfinite(limit), average(finite_part(thetas), weights), limit)


def coordinates(*entries: Array) -> Array:
    return jnp.stack(jnp.broadcast_arrays(*entries), axis=-1)


def with_first(first: Any, rest: Array) -> Array:
    first = jnp.broadcast_to(jnp.asarray(first, rest.dtype), rest.shape[:-1])
    return jnp.concatenate([first[..., None], rest], axis=-1)


def split(values: Array) -> tuple[Array, ...]:
    return jnp.unstack(values, axis=-1)
