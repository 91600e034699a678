"""Covariance structures for random effects: unstructured, AR(1), and a spline's penalty.

The library adds their parameters to the user's. Those are unconstrained, such as the logarithm of
a scale, so a variance of 0 or a correlation of ±1 lies at infinity. `boundary.py` detects that.
"""

from abc import abstractmethod

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.distributions import MultivariateNormal, Normal
from dualflat.fitting.effects import Autoregression, Description
from dualflat.fitting.latent.specification import (
    Pattern,
    Shape,
    block_diagonal_pattern,
    diagonal_pattern,
)
from dualflat.numerics.linalg import epsilon, matmul


class CovarianceStructure(eqx.Module):
    """A family of Gaussian distributions with mean 0, for a random leaf of a given `shape`.

    `theta` is the flat vector of the family's unconstrained parameters.
    """

    @abstractmethod
    def start(self, shape: Shape, name: str) -> dict[str, np.ndarray]:
        """Return the starting values by name, in the order of `theta`, or refuse the leaf's shape.

        The starting value of a scale has no effect, because the fit sets scales from the data.
        """

    @abstractmethod
    def pattern(self, shape: Shape) -> Pattern:
        """Return the sparsity pattern of the precision matrix."""

    @abstractmethod
    def precision(self, theta: Array, shape: Shape) -> Array:
        """Return the precision's values on its `pattern`.

        For correlated effects, `Unstructured` returns their covariance's Cholesky factor instead.
        """

    @abstractmethod
    def describe(self, theta: Array, shape: Shape) -> Description:
        """Return the scale, correlation and range that a result reports."""


class Unstructured(CovarianceStructure):
    """Random effects that are independent between groups, and have any covariance within one.

    A leaf of shape (groups,) gets one standard deviation, as in lme4's `(1 | group)`. A leaf of
    shape (groups, k) gets a full k × k covariance matrix, as in `(x | group)`. This is the default
    for a leaf that `random` only names. The fitted `effects[name]` has a `scale` for each column,
    and their `correlation` matrix.

    Examples:
        In a balanced layout, REML gives the variance component of the analysis of variance. The
        group means 1, 4 and 7 have the variance 9, of which the noise explains 2 / 2.

        >>> group, y = np.array([0, 0, 1, 1, 2, 2]), np.array([0.0, 2, 3, 5, 6, 8])
        >>> model = lambda p, i: dfl.Normal(p["mean"] + p["u"][i], jnp.exp(p["log_sd"]))
        >>> start = {"mean": 0.0, "log_sd": 0.0, "u": np.zeros(3)}
        >>> random = {"u": dfl.effects.Unstructured()}
        >>> result = dfl.fit(model, start, group, y, random=random, reml=True)
        >>> print(f"{result.effects['u'].scale ** 2:.2f}")
        8.00
    """

    def start(self, shape: Shape, name: str) -> dict[str, np.ndarray]:
        needed = "a vector of two or more levels, or a matrix with a row for each"
        _check_two_or_more(shape, 0, name, needed)
        if len(shape) == 1:
            return {"log scale": np.zeros(())}
        width = shape[-1]
        below = np.zeros(width * (width - 1) // 2)
        return {"log Cholesky diagonal": np.zeros(width), "Cholesky off-diagonal": below}

    def pattern(self, shape: Shape) -> Pattern:
        return diagonal_pattern(shape) if len(shape) == 1 else block_diagonal_pattern(shape)

    def precision(self, theta: Array, shape: Shape) -> Array:
        if len(shape) > 1:
            return _cholesky_factor(theta, shape[-1])
        return jnp.broadcast_to(jnp.exp(-2 * theta), shape)

    def describe(self, theta: Array, shape: Shape) -> Description:
        if len(shape) == 1:
            return Description.of(Normal(jnp.zeros(()), jnp.exp(theta[0])))
        return describe_correlated(_cholesky_factor(theta, shape[-1]))


def describe_correlated(root: Array) -> Description:
    """Return the description of correlated effects whose covariance is root rootᵀ."""
    # The diagonal gains a few roundings, so that a singular covariance can still be sampled.
    covariance = matmul(root, root.T) * (1 + 8 * len(root) * epsilon(root) * np.eye(len(root)))
    return Description.of(MultivariateNormal(np.zeros(len(root)), covariance))


def _cholesky_factor(theta: Array, width: int) -> Array:
    """Return the lower triangle with exp(theta[:width]) on its diagonal, and the rest below it."""
    sources = np.diag(np.arange(1, width + 1))
    sources[np.tril_indices(width, -1)] = np.arange(width + 1, theta.size + 1)
    return jnp.concatenate([jnp.zeros(1), jnp.exp(theta[:width]), theta[width:]])[sources]


class AR1(CovarianceStructure):
    """A stationary autoregression of order 1: cov(u[s], u[t]) = scale² correlation^|s − t|.

    The leaf has an entry for each of equally spaced times, also for those with no data. A matrix
    holds independent series along its last axis, which share the `scale` and the `correlation` of
    the fitted `effects[name]`. Time and memory grow in proportion to the length.

    Under REML the likelihood can be highest in the limit of a random walk. The estimate then
    `is_singular`, its scale is merely large, and the model's constant has no standard error.

    Examples:
        A slow wave is observed twice at each time, so consecutive states are highly correlated.

        >>> time = np.arange(60) // 2
        >>> y = np.sin(time / 3) + np.cos(2.0 * np.arange(60)) / 4
        >>> model = lambda p, i: dfl.Normal(p["mean"] + p["u"][i], jnp.exp(p["log_sd"]))
        >>> start = {"mean": 0.0, "log_sd": 0.0, "u": np.zeros(30)}
        >>> result = dfl.fit(model, start, time, y, random={"u": dfl.effects.AR1()})
        >>> print(f"{result.effects['u'].correlation:.1f}")
        0.9
    """

    def start(self, shape: Shape, name: str) -> dict[str, np.ndarray]:
        _check_two_or_more(shape, -1, name, "two or more times along its last axis")
        # With no correlation, a series with one row for each time could not be told from noise.
        return {"log scale": np.zeros(()), "atanh correlation": np.arctanh(np.array(0.5))}

    def pattern(self, shape: Shape) -> Pattern:
        times = np.arange(shape[-1])
        return block_diagonal_pattern(shape, (np.r_[times, times[1:]], np.r_[times, times[:-1]]))

    def precision(self, theta: Array, shape: Shape) -> Array:
        """Return the diagonal and then the subdiagonal of the tridiagonal precision.

        For the correlation ρ = tanh(t) they are (1, 1 + ρ², …, 1 + ρ², 1) and −ρ, each divided by
        scale² (1 − ρ²). Hyperbolic functions of 2t give them without cancellation as ρ → ±1.
        """
        interior, subdiagonal = jnp.cosh(2 * theta[1]), -jnp.sinh(2 * theta[1]) / 2
        end, length = (interior + 1) / 2, shape[-1]
        runs = (end, 1), (interior, length - 2), (end, 1), (subdiagonal, length - 1)
        values = jnp.concatenate([jnp.broadcast_to(value, (count,)) for value, count in runs])
        return repeat_block(jnp.exp(-2 * theta[0]) * values, shape)

    def describe(self, theta: Array, shape: Shape) -> Description:
        scale, correlation = jnp.exp(theta[0]), jnp.tanh(theta[1])
        return Description(Autoregression(scale, correlation), scale, correlation)


class SplinePenalty(CovarianceStructure):
    """The penalty of a `Spline`: a flat prior on its first coefficient, and one scale for the rest.

    The smoothing parameter is 1 / scale². A matrix holds several curves, which share it.
    """

    size: int = eqx.field(static=True)

    def start(self, shape: Shape, name: str) -> dict[str, np.ndarray]:
        check_last_axis(shape, self.size, name, "function of its spline")
        return {"log scale": np.zeros(())}

    def pattern(self, shape: Shape) -> Pattern:
        return diagonal_pattern(shape)

    def precision(self, theta: Array, shape: Shape) -> Array:
        return repeat_block(jnp.exp(-2 * theta) * np.minimum(np.arange(self.size), 1.0), shape)

    def describe(self, theta: Array, shape: Shape) -> Description:
        return Description(None, jnp.exp(theta[0]))


def repeat_block(values: Array, shape: Shape) -> Array:
    """Return the values on a `block_diagonal_pattern`, from those of one block."""
    return jnp.broadcast_to(values, shape[:-1] + values.shape).ravel()


def _check_two_or_more(shape: Shape, axis: int, name: str, needed: str) -> None:
    """Raise `ValueError` for a leaf with fewer than two entries along `axis`."""
    if not shape or shape[axis] < 2 or 0 in shape:
        raise ValueError(f"The random leaf {name!r} has shape {shape}, but needs {needed}.")


def check_last_axis(shape: Shape, length: int, name: str, what: str) -> None:
    """Raise `ValueError` unless a leaf's last axis has `length` entries, one for each `what`."""
    if shape[-1:] != (length,) or 0 in shape:
        raise ValueError(
            f"The random leaf {name!r} has shape {shape}, but needs a last axis of {length}: an "
            f"entry for each {what}."
        )
