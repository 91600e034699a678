"""What every distribution offers."""

import math
import operator
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.distributions.cumulative import ends, log_tails, quantile
from dualflat.distributions.draws import largest_count
from dualflat.distributions.validity import is_poisoned
from dualflat.execution.policy import lazy_jit
from dualflat.numerics.arrays import Numbers, Shape, as_floats, as_inside, to_jax
from dualflat.numerics.control import is_concrete
from dualflat.numerics.derivatives import refuse_derivatives
from dualflat.numerics.domains import POSITIVE, PROBABILITY, Domain, culprit, poison
from dualflat.numerics.errors import ConvergenceError, DomainError, PrecisionError, check_key
from dualflat.numerics.quadrature import Landmarks, find_modes, on_line
from dualflat.numerics.text import Printable


class Distribution(Printable):
    """An immutable pytree with batch axes. The class is a family, and an instance is a point.

    Parameters are broadcast against each other. A concrete one outside its domain raises
    `DomainError`; a traced one turns the distribution into NaN.

    A *tangent* is a change of parameters. It is stored as an object of the same class, which is
    what `jax.jvp` returns for a function whose value is a distribution.

    The members from `closed_support` on are for writing a family. They assume checked arrays, and
    fail with NaN.
    """

    domains: ClassVar[dict[str, Domain]]
    """The domain of each parameter, by field name."""
    has_smooth_draws: ClassVar[bool] = True
    """Whether the derivative of a continuous draw is an unbiased one for expectations."""
    is_wrapper: ClassVar[bool] = False
    """Whether it censors, truncates or inflates another distribution, which is its `base`."""

    @property
    @abstractmethod
    def support(self) -> Domain:
        """The set of possible observations."""

    @property
    @abstractmethod
    def mean(self) -> Array:
        """E[x]."""

    @property
    @abstractmethod
    def variance(self) -> Array:
        """The variance of each entry of x."""

    @property
    def parameters(self) -> dict[str, Array]:
        """The parameters in the form that they were given, by name."""
        return {name.lstrip("_"): value for name, value in self._fields().items()}

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch, which is () for one distribution."""
        name, value = next(iter(self._fields().items()))
        return value.shape[: value.ndim - self.domains[name].ndim]

    @property
    def event_shape(self) -> Shape:
        """The shape of one observation."""
        return ()

    def log_prob(self, x: Numbers) -> Array:
        """The log-density (or log-probability) at `x`.

        It is −∞ outside the support. On the edge of the support it is the limit from inside.
        """
        x = self._observation(x)
        value = _log_prob(self, x)
        if is_concrete(value) and np.isnan(value).any():
            is_lost = np.isnan(value) & ~np.asarray(_is_undefined(self, x))
            if is_lost.any():
                place = culprit(np.broadcast_to(x, value.shape + self.event_shape), is_lost)
                raise DomainError(
                    f"This {type(self).__name__} has no log-density at {place}: some of its terms "
                    "are ∞ there, and others −∞."
                )
        return value

    def sample(self, key: Array, shape: int | Shape = ()) -> Array:
        """Draws of shape `shape + batch_shape + event_shape`.

        One that is too large for its dtype raises `PrecisionError`. Under `jit` it is NaN, or −1
        for a count.
        """
        check_key(key)
        shape = tuple(map(operator.index, shape if np.ndim(shape) else [shape]))  # type: ignore[arg-type]
        name = type(self).__name__
        refusal = f"Draws from a {name} involve a random choice, and have no derivative."
        p = self if self.has_smooth_draws else refuse_derivatives(refusal, self)
        draws = _sample(p, key, shape + self.batch_shape)
        if not is_concrete(draws):
            return _spoiled(draws, _overflowed(draws))
        if _overflowed(np.asarray(draws)).any():
            raise PrecisionError(f"A draw from this {name} is too large for {draws.dtype}.")
        return computed(draws, "The distribution function", self)

    def cdf(self, x: Numbers) -> Array:
        """P(X ≤ x), for a univariate family. It is differentiable in x and in the parameters."""
        return lazy_jit(jnp.exp)(self.log_cdf(x))

    def log_cdf(self, x: Numbers) -> Array:
        """log P(X ≤ x), which is accurate in both tails."""
        return self._cumulative(log_tails, x)[0]

    def log_sf(self, x: Numbers) -> Array:
        """log P(X > x), the logarithm of the survival function."""
        return self._cumulative(log_tails, x)[1]

    def quantile(self, u: Numbers) -> Array:
        """The least x for which P(X ≤ x) ≥ u."""
        u = as_inside(PROBABILITY, u, "`u`", like=jax.tree.leaves(self)[0])
        return self._cumulative(quantile, u)

    def __getitem__(self, index: Any) -> Self:
        """Members of the batch, chosen as from an array of its shape."""
        batch, xp = self.batch_shape, np if is_concrete(index) else jnp
        places = xp.arange(math.prod(batch)).reshape(batch)[index]
        return _pick(self, xp.asarray(places), len(batch))

    def entropy(self) -> Array:
        """−E[log p(x)], in nats."""
        return computed(_entropy(self), "The entropy", self)

    @abstractmethod
    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        """A tangent's components in a frame that is orthonormal in the Fisher metric."""

    def inner(self, u: Self, v: Self) -> Array:
        """The Fisher inner product of two tangents."""
        rank = len(self.batch_shape)
        products = (a * b for a, b in zip(self.whiten(u), self.whiten(v), strict=True))
        return sum((p.sum(range(rank, p.ndim)) for p in products), jnp.zeros((), self.dtype))

    def connection(self, v: Self, w: Self) -> Array:
        """Γ(v, v; w), for the connection whose geodesics a fit follows.

        Exponential families use the mixture connection. The others use Levi-Civita's.
        """
        return levi_civita(type(self).inner, self, v, w)

    def broadcast_to(self, batch_shape: Shape) -> Self:
        """The same members, repeated to fill a larger batch."""
        rank = len(self.batch_shape)
        return jax.tree.map(lambda a: jnp.broadcast_to(a, batch_shape + a.shape[rank:]), self)

    def checked(self) -> Self:
        """A copy that went through the constructor's checks, as pytree operations do not."""
        return type(self)(**self.parameters)

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of the parameters."""
        return jax.tree.leaves(self)[0].dtype

    @property
    def closed_support(self) -> Domain:
        """The support, and those of its edges at which the density need not vanish."""
        return self.support

    @abstractmethod
    def log_density(self, x: Array) -> Array:
        """The log-density at a point of `closed_support`."""

    @abstractmethod
    def draw(self, key: Array, shape: Shape) -> Array:
        """Draws for a shape that ends with the batch shape."""

    @abstractmethod
    def shannon_entropy(self) -> Array:
        """The formula behind `entropy`."""

    @abstractmethod
    def kl_to(self, other: Self) -> Array:
        """KL(self ‖ other) for the same batch shape, with no cancellation for close members."""

    @classmethod
    def estimate(cls, x: Array, weights: Array, **fixed: Any) -> Self:
        """A member that fits data with weights of sum 1: the best one, or a start."""
        raise NotImplementedError(f"{cls.__name__} cannot be fitted without a start. Use `fit`.")

    def rough(self) -> "Distribution":
        """The same member, with a quick metric in place of one that needs a quadrature.

        It is close enough to steer a fit's steps by.
        """
        return self

    def as_member_of(self, family: type) -> "Distribution":
        """The same distribution as an instance of a wider `family` that holds it, or else itself.

        A divergence between two classes then has the closed form of the wider one.
        """
        return self

    def finite_support(self) -> Array | None:
        """Every possible observation, if they are few and the density has no smooth extension."""
        return None

    def relative_to(self, anchor: Self) -> Self:
        """This member after a change of variable that brings `anchor` near the standard member.

        Divergences and geometry are unchanged, but nodes and moments keep more digits.
        """
        return self

    def centred_on(self, anchor: Self) -> tuple[Self, Array]:
        """The distribution of x − origin, and that origin, which is where `anchor` lies.

        Nodes near 0 resolve a narrow density that nodes near a distant location would not. The
        default, for a family with no location, is the origin 0.
        """
        return self, jnp.zeros(self.batch_shape, self.dtype)

    def log_density_on_line(self, u: Array) -> Array:
        """The log-density of u = x on the line, of log x on a half-line, or of logit x.

        Override it if the family can have mass so near an end that x would round to that end.
        """
        assert self.support.bounds is not None
        return on_line(self.log_density, self.support.bounds)(u)

    def landmarks(self) -> Landmarks:
        """Where the mass of one univariate member lies, as a count or after `on_line`."""
        if not self.support.is_discrete:
            return find_modes(self.log_density_on_line, self.dtype)[0].heaviest(6)
        mean, variance = self.mean, self.variance
        widths = jnp.stack([jnp.sqrt(variance), variance / (mean + 1)])
        return Landmarks(jnp.stack([mean, 0]), jnp.maximum(widths, 1))

    def assign(self, narrower: dict[str, Domain] | None = None, /, **given: Numbers) -> None:
        """Convert, check, broadcast and store the constructor's arguments."""
        domains = self.domains | (narrower or {})
        names = [name for name, value in given.items() if value is not None]
        labels = [f"{type(self).__name__}'s `{name.lstrip('_')}`" for name in names]
        values = as_floats({label: given[name] for name, label in zip(names, labels, strict=True)})
        batches, valid = [], []
        for name, label, value in zip(names, labels, values, strict=True):
            domain = domains[name]
            batches.append(domain.batch_shape(value, label))
            if is_concrete(value):
                domain.check(value, label)
            else:
                valid.append(domain.contains(jax.lax.stop_gradient(value)))
        try:
            batch = jnp.broadcast_shapes(*batches)
        except ValueError:
            shapes = ", ".join(f"{label} {b}" for label, b in zip(labels, batches, strict=True))
            raise ValueError(f"Batch shapes do not broadcast: {shapes}.") from None

        stored: dict[str, Any] = dict.fromkeys(given)
        for name, value, own in zip(names, values, batches, strict=True):
            event = value.shape[len(own) :]
            stored[name] = _broadcast(to_jax(value), batch + event)
            for inside in valid:
                stored[name] = poison(stored[name], jnp.broadcast_to(inside, batch))
        for name, value in stored.items():
            setattr(self, name, value)

    def _cumulative(self, function: Callable[..., Any], x: Numbers) -> Any:
        ends(self)
        values = function(self, x := self._observation(x))
        if is_concrete(x) and not np.isnan(x).any():
            computed(jax.tree.leaves(values)[0], "The distribution function", self)
        return values

    def _fields(self) -> dict[str, Array]:
        fields = {name: getattr(self, name) for name in self.domains}
        return {name: value for name, value in fields.items() if value is not None}

    def _observation(self, x: Numbers) -> Array:
        (x,) = as_floats({"An observation": x}, like=jax.tree.leaves(self)[0])
        event = self.event_shape
        if x.shape[max(x.ndim - len(event), 0) :] != event:
            raise ValueError(
                f"An observation of this {type(self).__name__} has shape {event}, got {x.shape}."
            )
        return x


def _broadcast(value: Array, shape: tuple[int, ...]) -> Array:
    return value if value.shape == shape else lazy_jit(jnp.broadcast_to)(value, shape)


@lazy_jit
def _pick(p: Any, places: Array, rank: int) -> Any:
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[rank:])[places], p)


def moved(p: Any, offset: Array) -> Any:
    """A member of a family with a `loc`, with `offset` added to that."""
    return eqx.tree_at(lambda p: p.loc, p, p.loc + offset)


def levi_civita(inner: Callable[[Any, Any, Any], Array], point: Any, v: Any, w: Any) -> Array:
    """Γ(v, v; w) for the metric `inner(point, v, w)`."""
    along_v = jax.jvp(lambda p: inner(p, v, w), (point,), (v,))[1]
    along_w = jax.jvp(lambda p: inner(p, v, v), (point,), (w,))[1]
    return along_v - along_w / 2


@lazy_jit
def _log_prob(p: Distribution, x: Array) -> Array:
    undefined, inside = _is_undefined(p, x), p.closed_support.contains(x)
    if p.support is POSITIVE:  # log 0 would put NaN in the gradient, even of other rows.
        x = jnp.where(inside, x, 1)
    value = jnp.where(inside | undefined, p.log_density(x), -jnp.inf)
    return value * jnp.where(undefined, jnp.nan, 1.0)


def _is_undefined(p: Distribution, x: Array) -> Array:
    return jnp.isnan(x).any(range(-len(p.event_shape), 0)) | is_poisoned(p)


@lazy_jit
def _sample(p: Distribution, key: Array, shape: Shape) -> Array:
    wide = jax.tree.map(lambda a: a.astype(jnp.promote_types(a.dtype, jnp.float32)), p)
    draws = wide.draw(key, shape)
    draws = draws if _are_counts(draws) else draws.astype(p.dtype)
    return _spoiled(draws, is_poisoned(p).reshape(p.batch_shape + (1,) * len(p.event_shape)))


def _are_counts(draws: Any) -> bool:
    return jnp.issubdtype(draws.dtype, jnp.integer)


def _overflowed(draws: Any) -> Any:
    return abs(draws) == (largest_count() if _are_counts(draws) else np.inf)


def _spoiled(draws: Array, failed: Array) -> Array:
    return jnp.where(failed, -1 if _are_counts(draws) else jnp.nan, draws)


@lazy_jit
def _entropy(p: Distribution) -> Array:
    return poison(p.shannon_entropy(), ~is_poisoned(p))


def computed(value: Array, what: str, *inputs: Distribution) -> Array:
    """Raise an error for a concrete NaN that came from valid distributions."""
    failed = is_concrete(value) and np.isnan(value).any()
    if failed and not any(is_poisoned(p).any() for p in inputs):
        raise ConvergenceError(
            f"{what} could not be computed: its integral does not converge in floating point. "
            "It may be infinite."
        )
    return value
