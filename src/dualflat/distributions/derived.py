"""Exponential families that a user defines by their sufficient statistics.

The log-partition function ψ is given, or is integrated over the support. The moments, the Fisher
metric and KL are then its derivatives and its Bregman divergence.
"""

import types
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.distributions.base import computed
from dualflat.distributions.flat import ExponentialFamily, valid
from dualflat.distributions.sample_spaces import Interval, ObservationSpace, Points, Unspecified
from dualflat.execution.policy import lazy_jit
from dualflat.metrics import DenseMetric
from dualflat.numerics.arrays import Numbers, Shape, map_batch
from dualflat.numerics.control import is_concrete
from dualflat.numerics.derivatives import Map, directional
from dualflat.numerics.domains import VECTOR, Domain, poison
from dualflat.numerics.linalg import matmul
from dualflat.numerics.quadrature import Quadrature
from dualflat.numerics.special import edge_limit
from dualflat.potentials import Potential
from dualflat.potentials.base import FunctionPotential


def exponential_family(
    statistics: Map,
    *,
    log_partition: Map | None = None,
    points: Numbers | None = None,
    interval: tuple[float, float] | None = None,
    carrier: Map | None = None,
    event_shape: Shape = (),
    start: Numbers | None = None,
    name: str = "CustomFamily",
) -> type["DerivedFamily"]:
    """Define the family with densities ∝ exp(⟨θ, statistics(x)⟩ + carrier(x)).

    Give a support (`points` or `interval`), a `log_partition`, or both. Without a support there are
    no samples and no mean or variance, and with a carrier no entropy either. Every finite x then
    counts as possible, unless the carrier is −∞ there.

    On an `interval`, the quadrature searches for every mode and checks that it resolves each. It
    can hold about 15 narrow, separate modes, or 60 that overlap. More raise `DomainError`.

    Args:
        statistics: Maps one observation to its vector of sufficient statistics.
        log_partition: The log-normaliser ψ(θ), which should be NaN or infinite outside its domain.
        points: Every possible observation, along the first axis. They are converted to floats.
        interval: The ends of the range of a real observation. They may be infinite.
        carrier: The log-density of the base measure at one observation. The default is 0.
        event_shape: The shape of an observation, if there is no support to tell it.
        start: Valid natural parameters, if no simple ones (zeros, ones, mixed signs) are.
        name: The name of the class.

    Returns:
        A subclass of `ExponentialFamily`, whose constructor takes the natural parameters θ.

    Raises:
        TypeError: If both kinds of support are given, or neither a support nor `log_partition`.
        ValueError: If `points` lists an observation twice, or `interval` is empty.

    Examples:
        >>> Die = dfl.exponential_family(lambda x: x, points=[1, 2, 3, 4, 5, 6])
        >>> print(f"{Die([0.0]).mean:.1f}")  # At θ = 0 the die is fair.
        3.5
    """
    if points is not None and interval is not None:
        raise TypeError("Give `points` or `interval`, not both.")
    if points is None and interval is None and log_partition is None:
        raise TypeError("Give `log_partition`, or a support as `points` or `interval`.")
    space: ObservationSpace = Unspecified(tuple(event_shape))
    if points is not None:
        space = Points(points)
    elif interval is not None:
        space = Interval(*interval)

    def features(x: Array) -> Array:
        return jnp.ravel(jnp.asarray(statistics(x), x.dtype))

    def log_carrier(x: Array) -> Array:
        return jnp.asarray(0 if carrier is None else carrier(x), x.dtype).reshape(())

    def integrated_log_partition(theta: Array) -> Array:
        log_kernel = _log_kernel(family, theta)
        rule = _rule(family, jax.lax.stop_gradient(theta))
        return jax.nn.logsumexp(log_kernel(rule.nodes) + rule.log_weights)

    namespace = {
        "__doc__": DerivedFamily.__doc__,
        "dimension": jax.eval_shape(features, np.zeros(space.event_shape)).size,
        "space": space,
        "support": space.domain,
        "features": staticmethod(features),
        "log_carrier": staticmethod(log_carrier),
        "has_carrier": carrier is not None,
        "psi": FunctionPotential(log_partition or integrated_log_partition, start=start),
    }
    family: Any = types.new_class(
        name, (DerivedFamily,), exec_body=lambda body: body.update(namespace)
    )
    return family


def _on_batch(function: Map, x: Array, space: ObservationSpace) -> Array:
    """Apply a function of one observation along all the batch axes of `x`."""
    for _ in range(x.ndim - len(space.event_shape)):
        function = jax.vmap(function)
    return function(x)


def _log_kernel(family: Any, theta: Array) -> Map:
    """Return the unnormalised log-density x ↦ ⟨θ, F(x)⟩ + carrier(x)."""
    return lambda x: _on_batch(
        lambda x: matmul(family.features(x), theta) + family.log_carrier(x), x, family.space
    )


@lazy_jit
def _rule(family: Any, theta: Array) -> Quadrature:
    """Return a quadrature rule over the support, adapted to the member at θ."""
    return family.space.rule(_log_kernel(family, theta), theta.dtype)


class DerivedFamily(ExponentialFamily):
    """An exponential family made by `exponential_family`, constructed from its natural parameters.

    Args:
        theta: The natural parameters θ, of shape `batch_shape + (dimension,)`.

    Raises:
        DomainError: If the density at θ cannot be normalised.
    """

    theta: Array

    domains: ClassVar = {"theta": VECTOR}
    feasible: ClassVar = "a mean of its statistics strictly inside their convex hull"
    support: ClassVar[Domain]
    has_smooth_draws: ClassVar = False
    space: ClassVar[ObservationSpace]
    features: ClassVar[Map]
    """The sufficient statistics of one observation."""
    log_carrier: ClassVar[Map]
    has_carrier: ClassVar[bool]
    psi: ClassVar[Any]
    """The log-partition function, as a `Potential`."""

    def __init__(self, theta: Numbers):
        theta, _ = self._read(theta, "The natural parameters", {})
        self.assign(theta=theta)
        is_inside = _is_normalisable(type(self), jax.lax.stop_gradient(self.theta))
        self.theta = poison(self.theta, is_inside)
        problem = (
            "The natural parameters lie outside the domain: the log-partition is not finite, or "
            "could not be computed accurately, as when the density has too many modes"
        )
        valid(self, theta, problem)

    @classmethod
    def from_expectation(cls, eta: Numbers, **fixed: Numbers) -> Self:
        eta, _ = cls._read(eta, "The expectation parameters", fixed)
        if is_concrete(eta):  # The potential can say why its solver failed.
            return cls(cls.psi.inverse_gradient(eta))
        return cls.at_expectation(eta)

    @property
    def event_shape(self) -> Shape:
        return self.space.event_shape

    @property
    def natural(self) -> Array:
        return self.theta

    @property
    def expectation(self) -> Array:
        return _gradient(type(self), self.theta)

    @property
    def potential(self) -> Potential:
        return self.psi

    @property
    def mean(self) -> Array:
        return computed(_mean_and_variance(self)[0], "The mean", self)

    @property
    def variance(self) -> Array:
        return computed(_mean_and_variance(self)[1], "The variance", self)

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        """Multiply the tangent by a square root of the Fisher metric, which is the Hessian of ψ."""

        def of_member(theta: Array, v: Array) -> Array:
            return matmul(DenseMetric(jax.hessian(self.psi._value)(theta)).roots()[0], v)

        return (map_batch(of_member, self.batch_shape, self.theta, tangent.theta),)

    def inner(self, u: Self, v: Self) -> Array:
        return directional(directional(self.psi._value, u.theta), v.theta)(self.theta)

    def _expect(self, function: Callable[[Quadrature, Array], Any]) -> Any:
        """Call `function` with each member's quadrature rule and the probabilities of its nodes."""

        def of_member(theta: Array) -> Any:
            log_kernel = _log_kernel(self, theta)
            rule = _rule(type(self), jax.lax.stop_gradient(theta))
            return function(rule, jax.nn.softmax(log_kernel(rule.nodes) + rule.log_weights))

        return map_batch(of_member, self.batch_shape, self.theta)

    def finite_support(self) -> Array | None:
        if isinstance(self.space, Points):
            return jnp.asarray(self.space.points, self.dtype)
        return None

    def log_density(self, x: Array) -> Array:
        """Return ⟨θ, F(x)⟩ + carrier(x) − ψ(θ), or its limit where a statistic is infinite."""
        statistics = self.sufficient_statistics(x)
        is_infinite = jnp.isinf(statistics)  # As log x is on the edge of x ≥ 0.
        limits = edge_limit(
            -jnp.sign(statistics) * self.theta, jnp.zeros_like(statistics), is_infinite
        )
        terms = jnp.where(is_infinite, limits, jnp.where(is_infinite, 0, statistics) * self.theta)
        return terms.sum(-1) + self.log_base_measure(x) - self.psi._value(self.theta)

    def draw(self, key: Array, shape: Shape) -> Array:
        """Draw from each member by the sampler of the support, with a key of its own."""
        rank = len(shape) - len(self.batch_shape)

        def of_member(theta: Array, key: Array) -> Array:
            return self.space.draw(_log_kernel(self, theta), key, shape[:rank], theta.dtype)

        keys = jax.random.split(key, self.batch_shape)
        draws = map_batch(of_member, self.batch_shape, self.theta, keys)
        return jnp.moveaxis(draws, range(len(shape) - rank), range(rank, len(shape)))

    def shannon_entropy(self) -> Array:
        """Return ψ(θ) − ⟨θ, η⟩ − E[carrier(x)]."""
        entropy = self.psi._value(self.theta) - jnp.sum(self.theta * self.expectation, axis=-1)
        if not self.has_carrier:
            return entropy
        of_carrier = self._expect(
            lambda rule, mass: rule.total(mass * self.log_base_measure(rule.nodes))
        )
        return entropy - of_carrier

    def kl_to(self, other: Self) -> Array:
        return self.psi._divergence(other.theta, self.theta)  # KL swaps the Bregman arguments.

    def log_base_measure(self, x: Array) -> Array:
        return _on_batch(type(self).log_carrier, x, self.space)

    @classmethod
    def sufficient_statistics(cls, x: Array) -> Array:
        return _on_batch(cls.features, x, cls.space)

    @classmethod
    def log_partition(cls, theta: Array, **_: Any) -> Array:
        return cls.psi._value(theta)

    @classmethod
    def at_natural(cls, theta: Array, **_: Any) -> Self:
        return cls(theta)

    @classmethod
    def at_expectation(cls, eta: Array, **_: Any) -> Self:
        return cls(cls.psi._inverse_gradient(eta))


@lazy_jit
def _is_normalisable(family: type[DerivedFamily], theta: Array) -> Array:
    return jnp.isfinite(family.psi._value(theta))


@lazy_jit
def _gradient(family: type[DerivedFamily], theta: Array) -> Array:
    return family.psi._gradient(theta)


@lazy_jit
def _mean_and_variance(p: DerivedFamily) -> tuple[Array, Array]:
    """Integrate the mean and the variance of x over the support."""

    def moments(rule: Quadrature, mass: Array) -> tuple[Array, Array]:
        x = jnp.moveaxis(rule.nodes, 0, -1)
        mean = rule.total(mass * x)
        return mean, rule.total(mass * (x - mean[..., None]) ** 2)

    return p._expect(moments)
