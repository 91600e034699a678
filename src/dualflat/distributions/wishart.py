"""The Wishart family of positive definite matrices.

To keep their digits at a large df, the formulas use `log_multigamma_gap`, which is the multivariate
log Γ without its leading terms, and `log_det_gap(A, B)` = tr(B⁻¹A) − d − log det(B⁻¹A).
"""

import math
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions import draws
from dualflat.distributions.flat import ExponentialFamily, with_first
from dualflat.numerics.arrays import Numbers, Shape, as_array, average
from dualflat.numerics.derivatives import slope
from dualflat.numerics.domains import POSITIVE, POSITIVE_DEFINITE, POSITIVE_SEMIDEFINITE, between
from dualflat.numerics.linalg import matmul
from dualflat.numerics.matrices import (
    diagonal,
    identity_like,
    inverse,
    log_det,
    log_det_gap,
    outer,
    pack,
    unpack,
    whiten_matrix,
)
from dualflat.numerics.newton import invert_power_law
from dualflat.numerics.special import edge_limit, log_gamma_gap, log_ratio, scalar_bregman


class Wishart(ExponentialFamily):
    """The Wishart distribution, with density ∝ det(X)^((ν − d − 1)/2) exp(−½ tr(V⁻¹ X)).

    An observation X is a positive definite d × d matrix, and the density is that of its lower
    triangle. SciPy's equivalent is `wishart(df, scale)`. The statistics F are log det X, followed
    by the lower triangle of X, row by row. θ is ν/2, followed by the lower triangle of −V⁻¹ with
    its diagonal halved.

    Args:
        df: The degrees of freedom ν > d − 1. It broadcasts against the batch.
        scale: The positive definite V, of shape `batch_shape + (d, d)`. The mean is ν V.

    Examples:
        >>> p = dfl.Wishart(3.0, [[2.0, 1.0], [1.0, 1.0]])
        >>> p.mean.tolist()
        [[6.0, 3.0], [3.0, 3.0]]
    """

    df: Array
    scale: Array

    domains: ClassVar = {"df": POSITIVE, "scale": POSITIVE_DEFINITE}
    support: ClassVar = POSITIVE_DEFINITE
    closed_support: ClassVar = POSITIVE_SEMIDEFINITE
    feasible: ClassVar = "a positive definite E[X], and E[log det X] < log det E[X]"

    def __init__(self, df: Numbers, scale: Numbers):
        least = max(as_array(scale, "Wishart's `scale`").shape[-1:], default=1) - 1
        allowed = between(least, math.inf, f"finite and greater than {least}")
        self.assign({"df": allowed}, df=df, scale=scale)

    @property
    def event_shape(self) -> Shape:
        return self.scale.shape[-2:]

    @property
    def mean(self) -> Array:
        return self.df[..., None, None] * self.scale

    @property
    def variance(self) -> Array:
        return self.df[..., None, None] * (self.scale**2 + outer(diagonal(self.scale)))

    @property
    def natural(self) -> Array:
        return with_first(self.df / 2, pack(-inverse(self.scale) / 2, dual=True))

    @property
    def expectation(self) -> Array:
        mean, spread = self.centre_and_spread()
        return with_first(log_det(mean) - spread, pack(mean))

    def whiten(self, tangent: Self) -> tuple[Array, ...]:
        """Return the Fisher lengths of the changes of the mean and of df, which are orthogonal."""
        growth = whiten_matrix(jnp.linalg.cholesky(self.scale), tangent.scale)
        growth += (tangent.df / self.df)[..., None, None] * identity_like(growth)
        curvature = slope(slope(self._gap))(self.excess)
        return jnp.sqrt(self.df / 2)[..., None, None] * growth, jnp.sqrt(curvature) * tangent.df / 2

    @property
    def size(self) -> int:
        """The number d of rows of an observation."""
        return self.scale.shape[-1]

    @property
    def excess(self) -> Array:
        """Half the amount by which df exceeds its lower bound d − 1."""
        return (self.df - (self.size - 1)) / 2

    def _gap(self, excess: Array) -> Array:
        return log_multigamma_gap(excess, self.size)

    def log_density(self, x: Array) -> Array:
        """Return the log-density. At a singular matrix it is the limit from the definite ones."""
        half = self.df / 2
        size = self.size
        gap = self._gap(self.excess)
        is_singular = ~POSITIVE_DEFINITE.contains(jax.lax.stop_gradient(x))
        definite = jnp.where(is_singular[..., None, None], identity_like(x), x)
        inside = self.log_base_measure(definite) - half * log_det_gap(definite, self.mean)
        trace = jnp.sum(inverse(self.mean) * x, axis=(-2, -1))
        rest = half * (size - trace - log_det(self.mean))
        limit = edge_limit(half - (size + 1) / 2, rest, is_singular)
        return jnp.where(is_singular, limit, inside) - gap

    def draw(self, key: Array, shape: Shape) -> Array:
        """Draw by Bartlett's decomposition."""
        diagonal_key, lower_key = jax.random.split(key)
        halves = (self.df[..., None] - jnp.arange(self.size, dtype=self.dtype)) / 2
        logs = draws.log_unit_gamma(diagonal_key, halves, (*shape, self.size))
        pivots = draws.times_exp(jnp.sqrt(2 * halves), logs / 2)
        noise = jnp.tril(draws.normal(lower_key, shape + self.event_shape, self.dtype), -1)
        triangle = noise + pivots[..., None] * identity_like(noise)
        root = matmul(jnp.linalg.cholesky(self.scale), triangle)
        return matmul(root, root.mT)

    def shannon_entropy(self) -> Array:
        mean, spread = self.centre_and_spread()
        of_carrier = (self.size + 1) / 2 * (log_det(mean) - spread)
        return self._gap(self.excess) + self.df / 2 * spread + of_carrier

    def kl_to(self, other: Self) -> Array:
        """Return KL as one term in the two mean matrices, and one in the two degrees of freedom."""
        m, n = self.df[..., None, None], other.df[..., None, None]
        close = m * (self.scale - other.scale) + (m - n) * other.scale
        difference = jnp.where(m < 2 * n, close, self.mean - other.mean)
        of_means = other.df / 2 * log_det_gap(self.mean, other.mean, difference)
        return of_means + scalar_bregman(self._gap, other.excess, self.excess)

    @classmethod
    def sufficient_statistics(cls, x: Array) -> Array:
        return with_first(log_det(x), pack(x))

    def log_base_measure(self, x: Array) -> Array:
        return -(self.size + 1) / 2 * log_det(x)

    @classmethod
    def log_partition(cls, theta: Array, **_: Any) -> Array:
        half, rate = theta[..., 0], -unpack(theta[..., 1:], dual=True)
        return jax.scipy.special.multigammaln(half, rate.shape[-1]) - half * log_det(rate)

    @classmethod
    def at_natural(cls, theta: Array, **_: Any) -> Self:
        return cls(2 * theta[..., 0], inverse(-2 * unpack(theta[..., 1:], dual=True)))

    @classmethod
    def at_expectation(cls, eta: Array, **_: Any) -> Self:
        mean = unpack(eta[..., 1:])
        return cls.at_centre_and_spread(mean, log_det(mean) - eta[..., 0])

    def centre_and_spread(self) -> tuple[Array, Array]:
        """Return E[X], and the spread log det E[X] − E[log det X], which determines df."""
        return self.mean, -slope(self._gap)(self.excess)

    @classmethod
    def centre_of(cls, x: Array) -> Array:
        return x

    @classmethod
    def scatter(cls, centres: Array, centre: Array, weights: Array) -> Array:
        """Return log det(mean of the centres) − mean of their log det, without cancellation."""
        return average(log_det_gap(centres, centre), weights)

    @classmethod
    def at_centre_and_spread(cls, centre: Array, spread: Any, **_: Any) -> Self:
        """Solve for the df that has this `spread`, and the scale that gives the mean `centre`."""
        size = centre.shape[-1]
        gap = partial(log_multigamma_gap, size=size)
        df = 2 * invert_power_law(lambda e: -slope(gap)(e), spread, size / spread) + (size - 1)
        return cls(df, centre / df[..., None, None])


def log_multigamma_gap(excess: Array, size: int) -> Array:
    """Return log Γ_d(x) − d (x log x − x) for d = `size`, at x = `excess` + (d − 1)/2."""
    shifts = jnp.arange(size, dtype=excess.dtype) / 2
    x, y = excess[..., None] + (size - 1) / 2, excess[..., None] + shifts[::-1]
    terms = log_gamma_gap(y) + y * log_ratio(y, x, -shifts) + shifts * (1 - jnp.log(x))
    return terms.sum(-1) + size * (size - 1) / 4 * math.log(math.pi)
