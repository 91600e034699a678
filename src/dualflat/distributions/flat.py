"""The base class of exponential families, which are dually flat.

Each member has two sets of affine coordinates: the natural parameters θ, and the expectation
parameters η = ∇ψ(θ), where ψ is the log-partition function (Amari and Nagaoka, 2000).
"""

from abc import abstractmethod
from typing import Any, ClassVar, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.distributions.base import Distribution
from dualflat.distributions.validity import is_invalid_member
from dualflat.numerics.arrays import Numbers, as_floats, average
from dualflat.numerics.control import is_concrete
from dualflat.numerics.derivatives import directional
from dualflat.numerics.domains import describe_first_bad, poison
from dualflat.numerics.errors import DomainError
from dualflat.numerics.linalg import finite_part
from dualflat.potentials import Potential
from dualflat.staging.tracing import compiled


class ExponentialFamily(Distribution):
    """The base class of the families with log p(x) = ⟨θ, F(x)⟩ − ψ(θ) + carrier(x).

    The natural parameters θ, the expectation parameters η = E[F(x)] and the sufficient statistics F
    all lie along one last axis, even if it has a single entry. Parameters that are not coordinates,
    such as `total_count`, are passed to `from_natural` and `from_expectation` by name.

    The methods from `sufficient_statistics` on are hooks for writing a family. They assume checked
    arrays, and signal failure with NaN.

    Examples:
        >>> p = dfl.Normal(2.0, 2.0)
        >>> print(p.natural, p.expectation)  # (loc, −½) / scale², and (E[x], E[x²])
        [ 0.5   -0.125] [2. 8.]
        >>> dfl.Normal.from_expectation([2.0, 8.0])
        Normal(loc=2.0, scale=2.0)
    """

    dimension: ClassVar[int | None] = None
    """The length of θ and of η, or `None` if it depends on the member."""
    feasible: ClassVar[str]
    """The condition that expectation parameters must meet, in words for an error message."""

    @property
    @abstractmethod
    def natural(self) -> Array:
        """The natural parameters θ, in which exponential (e-) geodesics are straight."""

    @property
    @abstractmethod
    def expectation(self) -> Array:
        """The expectation parameters η = E[F(x)], in which mixture (m-) geodesics are straight."""

    @property
    def potential(self) -> Potential:
        """The log-partition function ψ, as a function of θ."""
        return LogPartition(type(self), self.fixed_parameters)

    @property
    def dual_potential(self) -> Potential:
        """The Legendre conjugate φ of ψ, as a function of η. It equals −entropy − E[carrier(x)]."""
        return self.potential.conjugate

    def statistics(self, x: Numbers) -> Array:
        """Return the sufficient statistics F(x) along a last axis, or NaN outside the support."""
        x = jnp.asarray(self._observation(x))
        return poison(self.sufficient_statistics(x), self.closed_support.contains(x))

    def carrier(self, x: Numbers) -> Array:
        """Return the term of the log-density that is free of θ. It is −∞ outside the support."""
        x = jnp.asarray(self._observation(x))
        value = jnp.where(self.closed_support.contains(x), self.log_base_measure(x), -jnp.inf)
        return jnp.where(jnp.isnan(x).any(range(-len(self.event_shape), 0)), jnp.nan, value)

    @classmethod
    def from_natural(cls, theta: Numbers, **fixed: Numbers) -> Self:
        """Construct the member with the natural parameters θ.

        Args:
            theta: The natural parameters, of shape `batch_shape + (dimension,)`.
            **fixed: Parameters that are not coordinates, such as `total_count`.

        Returns:
            A member of this family, or a batch of them.

        Raises:
            DomainError: If the density at θ cannot be normalised.
            ValueError: If the last axis has the wrong length.
        """
        theta, fixed = cls._read(theta, "The natural parameters", fixed)
        p = compiled(cls, "at_natural", theta, **fixed)
        return valid(p, theta, f"The natural parameters lie outside the domain of {cls.__name__}")

    @classmethod
    def from_expectation(cls, eta: Numbers, **fixed: Numbers) -> Self:
        """Construct the member with the expectation parameters η, which is moment matching.

        Args:
            eta: The means of the sufficient statistics, of shape `batch_shape + (dimension,)`.
            **fixed: Parameters that are not coordinates, such as `total_count`.

        Returns:
            A member of this family, or a batch of them.

        Raises:
            DomainError: If no member has these moments.
            ValueError: If the last axis has the wrong length.
        """
        eta, fixed = cls._read(eta, "The expectation parameters", fixed)
        p = compiled(cls, "at_expectation", eta, **fixed)
        problem = f"The expectation parameters are infeasible: a {cls.__name__} has {cls.feasible}"
        return valid(p, eta, problem)

    def connection(self, v: Self, w: Self) -> Array:
        """Return Γᵢⱼₖ vⁱ vʲ wᵏ for the mixture connection, which is ⟨d²η(v, v), dθ(w)⟩."""
        second_derivative = directional(directional(lambda p: p.expectation, v), v)(self)
        return jnp.sum(second_derivative * directional(lambda p: p.natural, w)(self), axis=-1)

    @classmethod
    def sufficient_statistics(cls, x: Array) -> Array:
        """Return F(x): the formula behind `statistics`. The default is F(x) = x."""
        return x[..., None]

    def log_base_measure(self, x: Array) -> Array | float:
        """Return the formula behind `carrier`. The default is 0."""
        return 0.0

    @classmethod
    @abstractmethod
    def log_partition(cls, theta: Array, **fixed: Any) -> Array:
        """Return the log-normaliser ψ(θ): the formula behind `potential`."""

    @classmethod
    @abstractmethod
    def at_natural(cls, theta: Array, **fixed: Any) -> Self:
        """Return the member at θ: the formula behind `from_natural`."""

    @classmethod
    @abstractmethod
    def at_expectation(cls, eta: Array, **fixed: Any) -> Self:
        """Return the member at η: the formula behind `from_expectation`."""

    def dual_coordinates(self) -> tuple[Array, Array]:
        """Return η and θ, or affine images of them that keep more digits."""
        return self.expectation, self.natural

    def with_natural(self, theta: Array) -> Self:
        """Return the member at θ that has this one's fixed parameters."""
        return self.at_natural(theta, **self.fixed_parameters)

    @property
    def fixed_parameters(self) -> dict[str, Array]:
        """The parameters that are not coordinates, by name."""
        return {}

    def centre_and_spread(self) -> tuple[Array, Array | None]:
        """Return η in two parts that average without cancellation, as a mean and a variance do.

        Averaging the raw moments E[x] and E[x²] would lose a small variance. Instead, the centres
        are averaged, and their `scatter` is added to the average spread, as in the law of total
        variance. An observation is a centre with no spread. By default, the centre is all of η.
        """
        return self.expectation, None

    @classmethod
    def centre_of(cls, x: Array) -> Array:
        """Return the centre of an observation. By default that is F(x)."""
        return cls.sufficient_statistics(x)

    @classmethod
    def scatter(cls, centres: Array, centre: Array, weights: Array) -> Array | None:
        """Return the spread of weighted `centres` about their average, such as a variance."""
        return None

    @classmethod
    def at_centre_and_spread(cls, centre: Array, spread: Any, **fixed: Any) -> Self:
        """Return the member with this centre and spread: the inverse of `centre_and_spread`."""
        return cls.at_expectation(centre, **fixed)

    @classmethod
    def estimate(cls, x: Array, weights: Array, **fixed: Any) -> Self:
        """Return the maximum-likelihood member for the rows of `x`, whose `weights` sum to 1."""
        centres = cls.centre_of(x)
        centre = average(centres, weights)
        return cls.at_centre_and_spread(centre, cls.scatter(centres, centre, weights), **fixed)

    def m_average(self, weights: Array) -> Self:
        """Return the member whose η is the weighted average of η along the first batch axis."""
        centres, spreads = self.centre_and_spread()
        centre = average(centres, weights)
        spread = self.scatter(centres, centre, weights)
        if spreads is not None and spread is not None:
            spread += average(spreads, weights)
        return self.at_centre_and_spread(centre, spread, **self._shared_fixed())

    def e_average(self, weights: Array) -> Self:
        """Return the member whose θ is the weighted average of θ along the first batch axis."""
        return self.at_natural(extrapolate(self.natural, weights), **self._shared_fixed())

    def _shared_fixed(self) -> dict[str, Array]:
        """Return the fixed parameters shared along the first batch axis, or NaN if they differ."""
        return {name: poison(a[0], (a == a[0]).all(0)) for name, a in self.fixed_parameters.items()}

    @classmethod
    def _read(
        cls, values: Numbers, name: str, fixed: dict[str, Any]
    ) -> tuple[Array, dict[str, Any]]:
        """Convert and check a vector of coordinates, and the fixed parameters that go with it."""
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
    """Return `p`, or raise `DomainError` if a member is NaN, quoting the `source` that gave it."""
    if is_concrete(p) and (bad := np.asarray(is_invalid_member(p))).any():
        source = np.broadcast_to(source, bad.shape + np.shape(source)[-1:])
        raise DomainError(f"{problem}. Got {describe_first_bad(source, bad)}.")
    return p


def check_same_family(p: Any, q: Any) -> Any:
    """Return `q`, after checking that it has the exponential family and fixed parameters of `p`.

    Under `jit`, the members whose fixed parameters differ become NaN.
    """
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
    """A family's log-partition function ψ, as a `Potential` that uses the family's closed forms.

    The Bregman divergence of ψ is KL with the arguments swapped, and that of its conjugate is KL.
    """

    family: type[ExponentialFamily] = eqx.field(static=True)
    fixed: dict[str, Array]

    def _value(self, x: Array) -> Array:
        inside = ~is_invalid_member(self._member(jax.lax.stop_gradient(x)))
        return poison(self.family.log_partition(x, **self.fixed), inside)

    def _inverse_gradient(self, y: Array) -> Array:
        return self._dual_member(y).natural

    def _divergence(self, x: Array, y: Array) -> Array:
        return _kl_if_valid(self._member(y), self._member(x))

    def _conjugate_divergence(self, x: Array, y: Array) -> Array:
        return _kl_if_valid(self._dual_member(x), self._dual_member(y))

    def _member(self, theta: Array) -> ExponentialFamily:
        self.family._check_dimension(theta, "The natural parameters")
        return self.family.at_natural(theta, **self.fixed)

    def _dual_member(self, eta: Array) -> ExponentialFamily:
        self.family._check_dimension(eta, "The expectation parameters")
        return self.family.at_expectation(eta, **self.fixed)


def _kl_if_valid(p: Distribution, q: Distribution) -> Array:
    return poison(p.kl_to(q), ~(is_invalid_member(p) | is_invalid_member(q)))


def extrapolate(thetas: Array, weights: Array) -> Array:
    """Average along the first axis with weights that may be negative.

    An infinite entry that all the rows share stays as it is, and does not become ∞ − ∞.
    """
    is_shared = jnp.isinf(thetas[0]) & (thetas == thetas[0]).all(0)
    limit = jax.lax.stop_gradient(jnp.where(is_shared, thetas[0], average(thetas, weights)))
    return jnp.where(jnp.isfinite(limit), average(finite_part(thetas), weights), limit)


def coordinates(*entries: Array) -> Array:
    """Broadcast the entries, and stack them along a new last axis."""
    return jnp.stack(jnp.broadcast_arrays(*entries), axis=-1)


def with_first(first: Any, rest: Array) -> Array:
    """Prepend the entry `first` to the last axis of `rest`."""
    first = jnp.broadcast_to(jnp.asarray(first, rest.dtype), rest.shape[:-1])
    return jnp.concatenate([first[..., None], rest], axis=-1)


def split(values: Array) -> tuple[Array, ...]:
    """Return the entries along the last axis: the inverse of `coordinates`."""
    return jnp.unstack(values, axis=-1)
