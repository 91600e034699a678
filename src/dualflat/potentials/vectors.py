"""The common potentials on vectors, with closed forms that keep their digits for close points.

Each overrides private methods of `Potential`, which take checked arrays. `_conjugate` is the value
of the Legendre transform, and `_conjugate_divergence` its Bregman divergence. `_gap` is the
Frank-Wolfe gap, and `_tangential` removes a gradient's part across an equality constraint.
"""

from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.numerics import matrices
from dualflat.numerics.arrays import Numbers, as_floats
from dualflat.numerics.domains import (
    LOGITS,
    NONNEGATIVE,
    POSITIVE,
    POSITIVE_DEFINITE,
    SIMPLEX,
    VECTOR,
    Domain,
    between,
    vectors,
)
from dualflat.numerics.errors import DomainError
from dualflat.numerics.linalg import matmul, or_one
from dualflat.numerics.special import (
    burg,
    entropy_gap,
    log_ratio,
    log_softmax,
    power_gap,
    softmax_log_ratio,
)
from dualflat.potentials.base import Potential
from dualflat.potentials.bregman import bregman

_BELOW_INFINITY = vectors(Domain("finite or -inf", lambda y: y < np.inf))


def _x_log_x(x: Array) -> Array:
    """Return x log x, which is 0 at x = 0."""
    return x * jnp.log(or_one(x))


def _relative_entropy(x: Array, y: Array, difference: Array | None = None) -> Array:
    """Return Σ x log(x/y) − x + y. Pass `difference` if y − x is known more accurately."""
    return entropy_gap(x, y, log_ratio(y, x, difference)).sum(-1)


class Euclidean(Potential):
    """The potential ψ(x) = ½‖x‖², whose divergence is half the squared distance.

    Mirror descent under it is plain gradient descent.

    Examples:
        >>> print(dfl.potentials.Euclidean().divergence([3.0, 4.0], [0.0, 0.0]))
        12.5
    """

    @property
    def conjugate(self) -> Potential:
        return self

    def _value(self, x: Array) -> Array:
        return jnp.sum(x**2, axis=-1) / 2

    def _gradient(self, x: Array) -> Array:
        return x

    def _divergence(self, x: Array, y: Array) -> Array:
        return self._value(x - y)


class Mahalanobis(Potential):
    """The potential ψ(x) = ½ xᵀAx, whose divergence is half the squared Mahalanobis distance.

    Args:
        matrix: The symmetric positive definite matrix A.

    Raises:
        DomainError: If the matrix is not positive definite.

    Examples:
        >>> print(dfl.potentials.Mahalanobis([[2.0, 1.0], [1.0, 3.0]]).gradient([1.0, 1.0]))
        [3. 4.]
    """

    matrix: Array

    def __init__(self, matrix: Numbers):
        (matrix,) = as_floats({"`matrix`": matrix})
        if matrix.ndim != 2:
            raise ValueError(f"`matrix` must be one square matrix, got shape {matrix.shape}.")
        self.matrix = matrices.symmetric(jnp.asarray(POSITIVE_DEFINITE.guard(matrix, "`matrix`")))

    @property
    def conjugate(self) -> Potential:
        return Mahalanobis(matrices.inverse(self.matrix))

    def _value(self, x: Array) -> Array:
        return jnp.sum(matmul(x, jnp.linalg.cholesky(self.matrix)) ** 2, axis=-1) / 2

    def _gradient(self, x: Array) -> Array:
        return matmul(x, self.matrix)

    def _divergence(self, x: Array, y: Array) -> Array:
        return self._value(x - y)


class OrthantEntropy(Potential):
    """The unnormalised negative entropy ψ(x) = Σ x log x − x, on nonnegative vectors.

    Its divergence is the generalised KL divergence Σ x log(x/y) − x + y, and its conjugate is
    Σ exp y.

    Examples:
        >>> print(dfl.potentials.OrthantEntropy().gradient([1.0, 2.0]).round(4))
        [0.     0.6931]
    """

    domain: ClassVar = vectors(NONNEGATIVE)
    dual_domain: ClassVar = _BELOW_INFINITY

    def _value(self, x: Array) -> Array:
        return jnp.sum(_x_log_x(x) - x, axis=-1)

    def _gradient(self, x: Array) -> Array:
        return jnp.log(x)

    def _inverse_gradient(self, y: Array) -> Array:
        return jnp.exp(y)

    def _conjugate(self, y: Array) -> Array:
        return jnp.exp(y).sum(-1)

    def _divergence(self, x: Array, y: Array) -> Array:
        return _relative_entropy(x, y)

    def _conjugate_divergence(self, x: Array, y: Array) -> Array:
        return entropy_gap(jnp.exp(y), jnp.exp(x), x - y).sum(-1)


class SimplexEntropy(Potential):
    """The negative entropy ψ(x) = Σ x log x, on the probability simplex.

    Its divergence is the KL divergence, and its conjugate is log Σ exp y. Each row of a matrix lies
    on a simplex of its own.

    Examples:
        The inverse of the gradient is the softmax.

        >>> print(dfl.potentials.SimplexEntropy().inverse_gradient(np.log([1.0, 3.0])).round(3))
        [0.25 0.75]
    """

    domain: ClassVar = SIMPLEX
    dual_domain: ClassVar = LOGITS
    is_constrained: ClassVar = True

    def _value(self, x: Array) -> Array:
        return _x_log_x(x).sum(-1)

    def _gradient(self, x: Array) -> Array:
        return jnp.log(x) + 1

    def _inverse_gradient(self, y: Array) -> Array:
        return jnp.exp(log_softmax(y))

    def _conjugate(self, y: Array) -> Array:
        return jax.nn.logsumexp(y, axis=-1)

    def _divergence(self, x: Array, y: Array) -> Array:
        return _relative_entropy(x, y)

    def _conjugate_divergence(self, x: Array, y: Array) -> Array:
        log_p, log_q = log_softmax(y), log_softmax(x)
        change = softmax_log_ratio(log_p, log_q, x - y)
        return entropy_gap(jnp.exp(log_p), jnp.exp(log_q), change).sum(-1)

    def _inverse_hessian(self, y: Array) -> Callable[[Array], Array]:
        x = self._inverse_gradient(y)
        return lambda covector: x * self._tangential(x, covector)

    def _tangential(self, x: Array, covector: Array) -> Array:
        return covector - self.pairing(x, covector)[..., None]

    def _gap(self, x: Array, gradient: Array) -> Array:
        return self.pairing(x, gradient - gradient.min(-1, keepdims=True))


class Burg(Potential):
    """Burg's entropy, or the logarithmic barrier, ψ(x) = −Σ log x, on positive vectors.

    Its divergence is the Itakura-Saito divergence Σ x/y − log(x/y) − 1.

    Examples:
        >>> print(f"{dfl.potentials.Burg().divergence([2.0], [1.0]):.4f}")  # 1 − log 2
        0.3069
    """

    domain: ClassVar = vectors(POSITIVE)
    dual_domain: ClassVar = vectors(between(-np.inf, 0, "negative and finite"))

    def _value(self, x: Array) -> Array:
        return -jnp.log(x).sum(-1)

    def _inverse_gradient(self, y: Array) -> Array:
        return -1 / y

    def _divergence(self, x: Array, y: Array) -> Array:
        return burg(x, y).sum(-1)

    def _conjugate_divergence(self, x: Array, y: Array) -> Array:
        return burg(x, y).sum(-1)


class FermiDirac(Potential):
    """The Fermi-Dirac entropy ψ(x) = Σ (x − l) log(x − l) + (u − x) log(u − x), on a box.

    Args:
        lower: The lower bounds l: a number, or one for each entry.
        upper: The upper bounds u, likewise.

    Raises:
        DomainError: Unless all bounds are finite, with `lower` below `upper`.

    Examples:
        The inverse of the gradient is a logistic function onto the box.

        >>> box = dfl.potentials.FermiDirac(0.0, 4.0)
        >>> print(box.inverse_gradient(np.log([1.0, 3.0])).round(3))
        [2. 3.]
    """

    lower: Array
    upper: Array

    dual_domain: ClassVar = vectors(Domain("a number", lambda y: y == y))

    def __init__(self, lower: Numbers = 0.0, upper: Numbers = 1.0):
        # Plain numbers stay weakly typed, so that they take the dtype of the points.
        are_plain = {type(lower), type(upper)} <= {int, float}
        lower, upper = as_floats({"`lower`": lower, "`upper`": upper})
        lower = lower + 0 * POSITIVE.guard(upper - lower, "`upper` - `lower`")
        self.lower, self.upper = (jnp.asarray(float(a) if are_plain else a) for a in (lower, upper))

    @property
    def domain(self) -> Domain:
        return vectors(Domain("inside the box", lambda x: (x >= self.lower) & (x <= self.upper)))

    def _value(self, x: Array) -> Array:
        return jnp.sum(_x_log_x(x - self.lower) + _x_log_x(self.upper - x), axis=-1)

    def _gradient(self, x: Array) -> Array:
        return jnp.log((x - self.lower) / (self.upper - x))

    def _inverse_gradient(self, y: Array) -> Array:
        width = self.upper - self.lower
        # Measuring from the nearer side keeps the digits of the distance to it.
        rising, falling = width * jax.nn.sigmoid(y), width * jax.nn.sigmoid(-y)
        return jnp.where(y < 0, self.lower + rising, self.upper - falling)

    def _conjugate(self, y: Array) -> Array:
        width = self.upper - self.lower
        return jnp.sum(self.lower * y + width * (jax.nn.softplus(y) - jnp.log(width)), axis=-1)

    def _divergence(self, x: Array, y: Array) -> Array:
        below = _relative_entropy(x - self.lower, y - self.lower, y - x)
        return below + _relative_entropy(self.upper - x, self.upper - y, x - y)

    def _conjugate_divergence(self, x: Array, y: Array) -> Array:
        # Each entry is a distribution on the two sides of its interval, with the logits (0, y).
        pairs = (jnp.stack([jnp.zeros_like(z), z], axis=-1) for z in (x, y))
        each = SimplexEntropy()._conjugate_divergence(*pairs)
        return jnp.sum((self.upper - self.lower) * each, axis=-1)

    def _gap(self, x: Array, gradient: Array) -> Array:
        return self.pairing(x - jnp.where(gradient > 0, self.lower, self.upper), gradient)


class PNorm(Potential):
    """Half the squared p-norm, ψ(x) = ½‖x‖ₚ², on all vectors.

    Its conjugate is the same for the dual exponent p / (p − 1).

    Attributes:
        p: The exponent.

    Raises:
        DomainError: Unless `p` is finite and greater than 1.

    Examples:
        >>> print(dfl.potentials.PNorm(3).conjugate.p)
        1.5
    """

    p: float = eqx.field(static=True, converter=float)

    def __check_init__(self) -> None:
        if not 1 < self.p < np.inf:
            raise DomainError(f"`p` must be finite and greater than 1, got {self.p}.")

    @property
    def conjugate(self) -> Potential:
        return PNorm(self.p / (self.p - 1))

    def _value(self, x: Array) -> Array:
        return self._norm(x)[..., 0] ** 2 / 2 if self.p != 2 else jnp.sum(x**2, axis=-1) / 2

    def _gradient(self, x: Array) -> Array:
        norm = or_one(self._norm(x))
        if self.p >= 2:
            return x * jnp.abs(x / norm) ** (self.p - 2)
        return jnp.sign(x) * norm * jnp.abs(x / norm) ** (self.p - 1)

    def _norm(self, x: Array) -> Array:
        """Return ‖x‖ₚ with a last axis of length 1, scaled on the way so as not to overflow."""
        largest = jax.lax.stop_gradient(jnp.abs(x).max(-1, keepdims=True))
        powers = jnp.where(x == 0, 0, or_one(jnp.abs(x) / or_one(largest)) ** self.p)
        return largest * or_one(powers.sum(-1, keepdims=True)) ** (1 / self.p)


class Tsallis(Potential):
    """The negative Tsallis entropy ψ(x) = Σ (x^q − x) / (q − 1), on nonnegative vectors.

    At q = 1 it is Σ x log x. For q > 1 the gradient is bounded below, and `inverse_gradient` gives
    0 beyond that bound.

    Attributes:
        q: The entropic index.

    Raises:
        DomainError: Unless `q` is positive and finite.

    Examples:
        For q = 2 the divergence is the squared distance.

        >>> print(f"{dfl.potentials.Tsallis(2).divergence([1.0, 4.0], [2.0, 1.0]):.3f}")
        10.000
    """

    q: float = eqx.field(static=True, converter=float)

    domain: ClassVar = vectors(NONNEGATIVE)

    def __check_init__(self) -> None:
        if not 0 < self.q < np.inf:
            raise DomainError(f"`q` must be positive and finite, got {self.q}.")

    @property
    def dual_domain(self) -> Domain:
        if self.q >= 1:
            return VECTOR
        return vectors(between(-np.inf, 1 / (1 - self.q), "below 1/(1 - q)"))

    def _value(self, x: Array) -> Array:
        return jnp.sum(x * self._deformed_log(jnp.log(or_one(x))), axis=-1)

    def _gradient(self, x: Array) -> Array:
        return self.q * self._deformed_log(jnp.log(x)) + 1

    def _inverse_gradient(self, y: Array) -> Array:
        u, power = (y - 1) / self.q, self.q - 1
        if power == 0:
            return jnp.exp(u)
        inside = power * u > -1
        x = jnp.exp(jnp.log1p(jnp.where(inside, power * u, 0)) / power)
        return jnp.where(inside, x, 0 if power > 0 else jnp.nan)

    def _conjugate(self, y: Array) -> Array:
        x = self._inverse_gradient(y)
        return jnp.sum(x * (1 + (self.q - 1) * y) / self.q, axis=-1)

    def _divergence(self, x: Array, y: Array) -> Array:
        # Entries at 0 have their own formula. Each formula gets harmless inputs where the other
        # applies, so that no NaN reaches a derivative.
        inside, k = (x > 0) & (y > 0), self.q - 1
        terms = self.q * power_gap(jnp.where(inside, x, 1), jnp.where(inside, y, 1), self.q)
        x, y = jnp.where(inside, 1, x), jnp.where(inside, 1, y)
        factor = jnp.where(x == 0, 1, 1 / k if k > 0 else np.inf)
        at_edge = jnp.where(x == 0, y, x) ** self.q * factor
        if k >= 1:  # The plain formula is smooth at 0, and cannot cancel there.
            power = int(k) if k == int(k) else k
            at_edge = (x ** (power + 1) - self.q * x * y**power) / k + y ** (power + 1)
        elif k > 0:  # This term is 0, but has a slope in x.
            at_edge -= jnp.where(y > 0, self.q / k * x * or_one(y) ** k, 0)
        return jnp.where(inside, terms, at_edge).sum(-1)

    def _conjugate_divergence(self, x: Array, y: Array) -> Array:
        return bregman(self._conjugate, x, y, ndim=1)

    def _deformed_log(self, logarithm: Array) -> Array:
        """Return (x^(q − 1) − 1) / (q − 1) from log x. It tends to log x as q nears 1."""
        return jnp.expm1((self.q - 1) * logarithm) / (self.q - 1) if self.q != 1 else logarithm
