"""The base class of all distributions.

A family supplies plain formulas, such as `log_density` and `draw`. The base class wraps them in
public methods, such as `log_prob` and `sample`, which check their input and report failures.
"""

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
from dualflat.distributions.validity import is_invalid_member
from dualflat.execution.policy import lazy_jit
from dualflat.numerics.arrays import Numbers, Shape, as_floats, as_inside, to_jax
from dualflat.numerics.control import is_concrete
from dualflat.numerics.derivatives import refuse_derivatives
from dualflat.numerics.domains import POSITIVE, PROBABILITY, Domain, describe_first_bad, poison
from dualflat.numerics.errors import ConvergenceError, DomainError, PrecisionError, check_key
from dualflat.numerics.quadrature import Landmarks, find_modes, on_line
from dualflat.numerics.text import Printable


class Distribution(Printable):
    """The base class of all distributions: an immutable pytree of parameters with batch axes.

    A subclass is a family, and an instance is one member of it or a batch of members. Parameters
    broadcast against each other, and results have their dtype. A parameter outside its domain
    raises `DomainError`. Under `jit` it makes that member NaN, in the gradient too.

    A *tangent* is a change of the parameters. It is stored as an instance of the same class, which
    is what `jax.jvp` returns for a function whose value is a distribution.

    The methods from `closed_support` on are hooks for writing a family. They assume checked arrays,
    and signal failure with NaN.

    Examples:
        >>> p = dfl.Normal([0.0, 1.0, 2.0], 2.0)
        >>> p.batch_shape, p.sample(jax.random.key(0), 5).shape
        ((3,), (5, 3))
        >>> print(p[1].mean, p[1].variance, f"{p[1].cdf(1.0):.2f}")
        1.0 4.0 0.50
    """

    domains: ClassVar[dict[str, Domain]]
    """The domain of each parameter, by field name."""
    has_smooth_draws: ClassVar[bool] = True
    """Whether differentiating a continuous draw gives unbiased (reparameterisation) gradients."""
    is_wrapper: ClassVar[bool] = False
    """Whether the class censors, truncates or inflates another distribution, called its `base`."""

    @property
    @abstractmethod
    def support(self) -> Domain:
        """The set of possible observations."""

    @property
    @abstractmethod
    def mean(self) -> Array:
        """The mean E[x], of shape `batch_shape + event_shape`."""

    @property
    @abstractmethod
    def variance(self) -> Array:
        """The variance of each entry of x, of shape `batch_shape + event_shape`."""

    @property
    def parameters(self) -> dict[str, Array]:
        """The constructor's arguments by name, in the form in which they were given."""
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
        """Return the log-density at `x`, or the log-probability if `x` has a positive one.

        It is −∞ outside the support. On the edge of the support it is the limit from inside, as in
        SciPy: at 0, that is ∞ for `Gamma(0.5, 2)`, log 2 for `Gamma(1, 2)`, and −∞ for
        `Gamma(3, 2)`. A finite limit has the derivative −∞ in the concentration, as it jumps there.

        Args:
            x: Observations, whose shape ends with `event_shape`. They broadcast against the batch.

        Returns:
            One value for each observation and member. It is NaN where `x` is.

        Raises:
            ValueError: If the shape of `x` does not end with `event_shape`.
            DomainError: If there is no limit, as where a pole meets a zero on the simplex.
        """
        x = self._observation(x)
        value = _log_prob(self, x)
        if is_concrete(value) and np.isnan(value).any():
            has_no_limit = np.isnan(value) & ~np.asarray(_is_undefined(self, x))
            if has_no_limit.any():
                place = describe_first_bad(
                    np.broadcast_to(x, value.shape + self.event_shape), has_no_limit
                )
                raise DomainError(
                    f"This {type(self).__name__} has no log-density at {place}: some of its terms "
                    "are ∞ there, and others −∞."
                )
        return value

    def sample(self, key: Array, shape: int | Shape = ()) -> Array:
        """Draw random observations, by methods that are exact at all parameters, in float32 too.

        Events with probabilities down to 1e-14 are resolved. Counts are integers with all their
        digits, and have no derivative. A positive draw that would round to 0, or a `Beta`'s that
        would round to 1, is the nearest number inside the support. The derivative of a continuous
        draw is an unbiased estimate of the derivative of an expectation.

        Args:
            key: A key from `jax.random.key`.
            shape: The number or the shape of the draws from each member.

        Returns:
            An array of shape `shape + batch_shape + event_shape`.

        Raises:
            PrecisionError: If a draw is too large for its dtype. Under `jit` it is NaN, or −1
                for a count.
            TypeError: On differentiating a draw that involves a discrete choice: that of a
                `VonMises`, an `InverseGaussian`, a `Mixture` or an `exponential_family`.
        """
        check_key(key)
        shape = tuple(map(operator.index, shape if np.ndim(shape) else [shape]))  # type: ignore[arg-type]
        name = type(self).__name__
        refusal = f"Draws from a {name} involve a random choice, and have no derivative."
        p = self if self.has_smooth_draws else refuse_derivatives(refusal, self)
        draws = _sample(p, key, shape + self.batch_shape)
        if not is_concrete(draws):
            return _mark_failed(draws, _overflowed(draws))
        if _overflowed(np.asarray(draws)).any():
            raise PrecisionError(f"A draw from this {name} is too large for {draws.dtype}.")
        return computed(draws, "The distribution function", self)

    def cdf(self, x: Numbers) -> Array:
        """Return the cumulative distribution function P(X ≤ x) of a univariate distribution.

        It is differentiable in `x` and in the parameters. For an angle it runs from −π to π.

        Args:
            x: Values, which broadcast against the batch.

        Returns:
            One probability for each value and member.

        Raises:
            TypeError: If the distribution is not univariate.
            ConvergenceError: If the function needs an integral, and that does not converge.
        """
        return lazy_jit(jnp.exp)(self.log_cdf(x))

    def log_cdf(self, x: Numbers) -> Array:
        """Return log P(X ≤ x), accurately in both tails. It takes and raises what `cdf` does."""
        return self._cumulative(log_tails, x)[0]

    def log_sf(self, x: Numbers) -> Array:
        """Return the log survival function log P(X > x). It takes and raises what `cdf` does."""
        return self._cumulative(log_tails, x)[1]

    def quantile(self, u: Numbers) -> Array:
        """Return the inverse of `cdf`: the least x for which P(X ≤ x) ≥ u.

        Args:
            u: Probabilities, which broadcast against the batch.

        Returns:
            One value for each probability and member, differentiable in `u` and in the parameters.

        Raises:
            DomainError: If `u` lies outside [0, 1].
            TypeError: If the distribution is not univariate.
        """
        u = as_inside(PROBABILITY, u, "`u`", like=jax.tree.leaves(self)[0])
        return self._cumulative(quantile, u)

    def __getitem__(self, index: Any) -> Self:
        """Select members of the batch, with any index that an array of `batch_shape` accepts."""
        batch, xp = self.batch_shape, np if is_concrete(index) else jnp
        flat_indices = xp.arange(math.prod(batch)).reshape(batch)[index]
        return _pick(self, xp.asarray(flat_indices), len(batch))

    def entropy(self) -> Array:
        """Return the entropy −E[log p(x)] in nats, of shape `batch_shape`.

        Raises:
            ConvergenceError: If it needs an integral, and that does not converge.
        """
        return computed(_entropy(self), "The entropy", self)

    @abstractmethod
    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        """Return a tangent's components in a basis that is orthonormal in the Fisher metric.

        The map is linear, and the squares of all the components sum to vᵀ F v for the Fisher
        information F. For a normal it gives (d loc / scale, √2 d scale / scale).

        Args:
            tangent: A change v of the parameters, stored in an instance of the same class.

        Returns:
            Arrays whose leading axes are `batch_shape`.
        """

    def inner(self, u: Self, v: Self) -> Array:
        """Return the inner product uᵀ F v of two tangents, for the Fisher information F."""
        rank = len(self.batch_shape)
        products = (a * b for a, b in zip(self.whiten(u), self.whiten(v), strict=True))
        return sum((p.sum(range(rank, p.ndim)) for p in products), jnp.zeros((), self.dtype))

    def connection(self, v: Self, w: Self) -> Array:
        """Return Γᵢⱼₖ vⁱ vʲ wᵏ for two tangents, with Christoffel symbols of the first kind.

        A fit follows the geodesics of this connection. It is the mixture connection for an
        exponential family, and by default the Levi-Civita connection of the Fisher metric.
        """
        return levi_civita(type(self).inner, self, v, w)

    def broadcast_to(self, batch_shape: Shape) -> Self:
        """Return the same members, repeated to fill a larger batch."""
        rank = len(self.batch_shape)
        return jax.tree.map(lambda a: jnp.broadcast_to(a, batch_shape + a.shape[rank:]), self)

    def checked(self) -> Self:
        """Return a copy that has passed the constructor's checks, which pytree operations skip."""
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
        """Return the log-density at an `x` in `closed_support`: the formula behind `log_prob`."""

    @abstractmethod
    def draw(self, key: Array, shape: Shape) -> Array:
        """Draw for a `shape` that ends with the batch shape: the formula behind `sample`."""

    @abstractmethod
    def shannon_entropy(self) -> Array:
        """Return −E[log p(x)]: the formula behind `entropy`."""

    @abstractmethod
    def kl_to(self, other: Self) -> Array:
        """Return KL(self ‖ other) for equal batch shapes, accurately also for close members."""

    @classmethod
    def estimate(cls, x: Array, weights: Array, **fixed: Any) -> Self:
        """Return a member that fits the rows of `x`, whose `weights` sum to 1.

        It is either the maximum-likelihood estimate, or a start from which to search for that.
        """
        raise NotImplementedError(f"{cls.__name__} cannot be fitted without a start. Use `fit`.")

    def rough(self) -> "Distribution":
        """Return a stand-in whose metric is cheap, if this distribution's needs a quadrature.

        The stand-in's metric is only close enough to choose the steps of a fit.
        """
        return self

    def as_member_of(self, family: type) -> "Distribution":
        """Return this distribution as an instance of a wider `family` if possible, or else itself.

        A divergence between the two classes can then use the closed form of the wider one.
        """
        return self

    def finite_support(self) -> Array | None:
        """Return every possible observation, or `None` to sum or integrate over a range instead."""
        return None

    def relative_to(self, anchor: Self) -> Self:
        """Return this member after a change of variable that standardises the member `anchor`.

        The change leaves divergences as they are, but quadratures and moments keep more digits.
        """
        return self

    def centred_on(self, anchor: Self) -> tuple[Self, Array]:
        """Return the distribution of x − origin, and that origin: the location of `anchor`.

        Quadrature nodes near 0 resolve a narrow density that nodes near a distant location would
        not. The default, for a family with no location, is the origin 0.
        """
        return self, jnp.zeros(self.batch_shape, self.dtype)

    def log_density_on_line(self, u: Array) -> Array:
        """Return the log-density of the unconstrained variable u, over which quadratures run.

        That is u = x on the real line, log x on a half-line, and logit x on an interval. Override
        it if the family can have mass so near an end of its support that x would round to that end.
        """
        assert self.support.bounds is not None
        return on_line(self.log_density, self.support.bounds)(u)

    def landmarks(self) -> Landmarks:
        """Return the centres and widths of the regions where one univariate member has its mass.

        A quadrature puts its nodes there. They are counts for a discrete family, and otherwise
        values of the u of `log_density_on_line`. The default keeps the six heaviest modes.
        """
        if not self.support.is_discrete:
            return find_modes(self.log_density_on_line, self.dtype)[0].heaviest(6)
        mean, variance = self.mean, self.variance
        widths = jnp.stack([jnp.sqrt(variance), variance / (mean + 1)])
        return Landmarks(jnp.stack([mean, 0]), jnp.maximum(widths, 1))

    def assign(self, narrower: dict[str, Domain] | None = None, /, **given: Numbers) -> None:
        """Convert, check, broadcast and store a constructor's arguments.

        Args:
            narrower: Domains that replace those in `domains` for this instance.
            **given: The value of each field, or `None` for one that is not in use.
        """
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
        for name, value, given_batch in zip(names, values, batches, strict=True):
            event = value.shape[len(given_batch) :]
            stored[name] = _broadcast(to_jax(value), batch + event)
            for inside in valid:
                stored[name] = poison(stored[name], jnp.broadcast_to(inside, batch))
        for name, value in stored.items():
            setattr(self, name, value)

    def _cumulative(self, function: Callable[..., Any], x: Numbers) -> Any:
        """Call `function`, which is `log_tails` or `quantile`, and raise an error if it fails."""
        ends(self)  # Raises unless the distribution is univariate.
        values = function(self, x := self._observation(x))
        if is_concrete(x) and not np.isnan(x).any():
            computed(jax.tree.leaves(values)[0], "The distribution function", self)
        return values

    def _fields(self) -> dict[str, Array]:
        fields = {name: getattr(self, name) for name in self.domains}
        return {name: value for name, value in fields.items() if value is not None}

    def _observation(self, x: Numbers) -> Array:
        """Convert `x` to floats, and check that its shape ends with `event_shape`."""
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
def _pick(p: Any, flat_indices: Array, rank: int) -> Any:
    """Gather members from a batch of `rank` axes, by their indices in the flattened batch."""
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[rank:])[flat_indices], p)


def moved(p: Any, offset: Array) -> Any:
    """Return a member of a location family, with `offset` added to its `loc`."""
    return eqx.tree_at(lambda p: p.loc, p, p.loc + offset)


def levi_civita(inner: Callable[[Any, Any, Any], Array], point: Any, v: Any, w: Any) -> Array:
    """Return Γᵢⱼₖ vⁱ vʲ wᵏ for the Levi-Civita connection of the metric `inner(point, v, w)`."""
    along_v = jax.jvp(lambda p: inner(p, v, w), (point,), (v,))[1]
    along_w = jax.jvp(lambda p: inner(p, v, v), (point,), (w,))[1]
    return along_v - along_w / 2


@lazy_jit
def _log_prob(p: Distribution, x: Array) -> Array:
    """Extend `log_density` by −∞ outside the support, and by NaN for invalid input."""
    undefined, inside = _is_undefined(p, x), p.closed_support.contains(x)
    if p.support is POSITIVE:  # log 0 would put NaN in the gradient, even of other rows.
        x = jnp.where(inside, x, 1)
    value = jnp.where(inside | undefined, p.log_density(x), -jnp.inf)
    return value * jnp.where(undefined, jnp.nan, 1.0)


def _is_undefined(p: Distribution, x: Array) -> Array:
    """Return where the observation or the member is NaN."""
    return jnp.isnan(x).any(range(-len(p.event_shape), 0)) | is_invalid_member(p)


@lazy_jit
def _sample(p: Distribution, key: Array, shape: Shape) -> Array:
    """Draw in float32 or wider, and mark the draws of invalid members as failed."""
    promoted = jax.tree.map(lambda a: a.astype(jnp.promote_types(a.dtype, jnp.float32)), p)
    draws = promoted.draw(key, shape)
    draws = draws if _are_counts(draws) else draws.astype(p.dtype)
    return _mark_failed(
        draws, is_invalid_member(p).reshape(p.batch_shape + (1,) * len(p.event_shape))
    )


def _are_counts(draws: Any) -> bool:
    return jnp.issubdtype(draws.dtype, jnp.integer)


def _overflowed(draws: Any) -> Any:
    """Return which draws were too large for their dtype."""
    return abs(draws) == (largest_count() if _are_counts(draws) else np.inf)


def _mark_failed(draws: Array, failed: Array) -> Array:
    """Replace the failed draws by NaN, or by −1 if they are counts."""
    return jnp.where(failed, -1 if _are_counts(draws) else jnp.nan, draws)


@lazy_jit
def _entropy(p: Distribution) -> Array:
    return poison(p.shannon_entropy(), ~is_invalid_member(p))


def computed(value: Array, what: str, *inputs: Distribution) -> Array:
    """Return `value`, or raise `ConvergenceError` if it is NaN although the `inputs` are valid."""
    failed = is_concrete(value) and np.isnan(value).any()
    if failed and not any(is_invalid_member(p).any() for p in inputs):
        raise ConvergenceError(
            f"{what} could not be computed: its integral does not converge in floating point. "
            "It may be infinite."
        )
    return value
