"""Gaussian-process random effects with the Matérn covariance (Rasmussen and Williams, 2006)."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from dualflat.fitting.effects import Description
from dualflat.fitting.latent.covariance_structures import (
    CovarianceStructure,
    check_last_axis,
    repeat_block,
)
from dualflat.fitting.latent.specification import Pattern, Shape, block_diagonal_pattern
from dualflat.numerics.arrays import Numbers, as_floats
from dualflat.numerics.control import is_concrete
from dualflat.numerics.domains import REAL
from dualflat.numerics.errors import DomainError, SizeError
from dualflat.numerics.linalg import namespace
from dualflat.numerics.matrices import inverse

_MAX_PLACES = 2000
"""Time grows as the cube of the places, and a fit of this many takes minutes."""
_NUGGET = 1e-8
"""The share of the variance that is independent from place to place. It keeps the covariance of a
smooth field invertible: less would cost the likelihood more in rounding than this does in bias."""
_SMOOTHNESS = 0.25, 10
"""The range of finite ν. Less takes too many quadrature nodes, and more differs little from ∞."""


class Matern(CovarianceStructure):
    """A Gaussian process over `places`, whose correlation falls with the distance d between them.

    The covariance is scale² 2^(1−ν) x^ν K_ν(x) / Γ(ν), where x = √(2ν) d / range. The fitted
    `effects[name]` has the `scale` and the `range`, which is also called the length scale. So that
    the covariance stays invertible, 1e-8 of the variance is independent from place to place.

    The leaf has an entry for each place, and a matrix holds independent fields along its last axis.
    A place that no row reads is predicted, as in kriging.

    Under REML the likelihood can be highest where the scale and the range both grow without limit.
    The estimate then `is_singular`, and the model's constant has no standard error.

    Args:
        places: The coordinates of up to 2,000 different places, with a row for each, or a vector.
            Distances are Euclidean, so all coordinates need the same unit.
        smoothness: ν, from 0.25 to 10, or `math.inf` for exp(−d² / (2 range²)). At 0.5 the
            correlation is exp(−d / range). It has a closed form, which is faster, at 0.5, 1.5, ...

    Raises:
        DomainError: If a place is repeated or not finite, or `smoothness` is out of range.
        SizeError: If there are more than 2,000 places. Time grows as the cube of their number.
        ValueError: If there are fewer than two places, or `places` has more than two axes.

    Examples:
        A sine wave is observed twice at each of 30 places. The fit recovers its peak of 1.

        >>> places, site = np.arange(30) / 3, np.arange(60) // 2
        >>> y = np.sin(places[site]) + np.cos(2.0 * np.arange(60)) / 4
        >>> model = lambda p, i: dfl.Normal(p["mean"] + p["u"][i], jnp.exp(p["log_sd"]))
        >>> start = {"mean": 0.0, "log_sd": 0.0, "u": np.zeros(30)}
        >>> result = dfl.fit(model, start, site, y, random={"u": dfl.effects.Matern(places)})
        >>> print(f"{result.predict(model, site).mean.max():.1f}")
        1.0
    """

    distances: Array
    """Each pair of places' distance divided by `unit`, in the order of `np.tril_indices`."""
    unit: Array
    """The range at which the search starts: a quarter of the mean distance."""
    size: int = eqx.field(static=True)
    smoothness: float = eqx.field(static=True)

    def __init__(self, places: Numbers, smoothness: float = 1.5):
        low, high = _SMOOTHNESS
        if not (low <= smoothness <= high or smoothness == math.inf):
            raise DomainError(
                f"`smoothness` must be from {low} to {high}, or `math.inf`. It is {smoothness}."
            )
        given = as_floats({"`places`": places})[0]
        if given.ndim not in (1, 2) or len(given) < 2 or not given.size:
            raise ValueError(
                f"`places` needs a row of coordinates for each of two or more places, but has "
                f"shape {given.shape}."
            )
        if len(given) > _MAX_PLACES:
            raise SizeError(
                f"A Matérn field has a dense covariance, which allows {_MAX_PLACES:,} places, and "
                f"`places` has {len(given):,}. Round them to a coarser grid, or give the effects a "
                "sparse `Precision` between neighbours."
            )
        given = REAL.guard(given, "`places`")
        points = (np.asarray(given) if is_concrete(given) else given).astype(float)
        points, (rows, columns) = points.reshape(len(given), -1), np.tril_indices(len(given), -1)
        distances = namespace(points).sqrt(sum((a[rows] - a[columns]) ** 2 for a in points.T))
        for i in np.flatnonzero(distances == 0)[:1] if is_concrete(distances) else ():
            raise DomainError(
                f"Rows {columns[i]} and {rows[i]} of `places` are the same place. Give each once: "
                "`np.unique(places, axis=0, return_inverse=True)` also gives the rows' codes."
            )
        self.size, self.smoothness, self.unit = len(given), float(smoothness), distances.mean() / 4
        self.distances = distances / self.unit

    def start(self, shape: Shape, name: str) -> dict[str, np.ndarray]:
        check_last_axis(shape, self.size, name, "of its places")
        return {"log scale": np.zeros(()), "log range": np.zeros(())}

    def pattern(self, shape: Shape) -> Pattern:
        return block_diagonal_pattern(shape)

    def precision(self, theta: Array, shape: Shape) -> Array:
        pairs = (1 - _NUGGET) * _correlation(self.distances * jnp.exp(-theta[1]), self.smoothness)
        sources = np.zeros((self.size, self.size), np.int32)
        sources[np.tril_indices(self.size, -1)] = 1 + np.arange(pairs.size)
        correlations = jnp.concatenate([jnp.ones(1), pairs])[sources + sources.T]
        lower = inverse(correlations)[np.tril_indices(self.size)]
        return repeat_block(jnp.exp(-2 * theta[0]) * lower, shape)

    def describe(self, theta: Array, shape: Shape) -> Description:
        return Description(None, jnp.exp(theta[0]), range=self.unit * jnp.exp(theta[1]))


def _correlation(distances: Array, smoothness: float) -> Array:
    """Return the Matérn correlation at distances that are given in units of the range."""
    if smoothness == math.inf:
        return jnp.exp(-(distances**2) / 2)
    if smoothness % 1 != 0.5:
        return _correlation_by_mixture(distances, smoothness)
    # At a half-integer ν, it is a polynomial times an exponential.
    order, x = int(smoothness), math.sqrt(2 * smoothness) * distances
    polynomial = 0.0
    for k in range(order, -1, -1):
        polynomial = polynomial * x + 2**k * math.comb(order, k) / math.perm(2 * order, k)
    return polynomial * jnp.exp(-x)


def _correlation_by_mixture(distances: Array, smoothness: float) -> Array:
    """Return the Matérn correlation for any ν, as a scale mixture of squared exponentials.

    It is the mean of exp(−ν d² / (2 S)) for S ~ Gamma(ν), here by the trapezoid rule in log S. Each
    term is a correlation function, so the sum is positive definite whatever its error, which is
    about 1e-11.
    """
    low = scipy.special.gammaincinv(smoothness, 1e-12)
    high = scipy.special.gammainccinv(smoothness, 1e-12)
    logs = np.arange(np.log(low), np.log(high), 1 / math.sqrt(8 + 2 * smoothness))
    weights = scipy.special.softmax(smoothness * logs - np.exp(logs))

    @jax.checkpoint
    def term(weight: Array, rate: Array) -> Array:
        return weight * jnp.exp(-rate * distances**2)

    nodes = weights, smoothness / 2 * np.exp(-logs)
    return jax.lax.scan(lambda total, a: (total + term(*a), None), 0 * distances, nodes)[0]
