"""The short forms of `random`: covariances of random effects whose parameters the library owns.

Those parameters have no bounds. A variance of 0 or a correlation of ±1 is their limit, which the
search follows as it does that of a user's own parameter.
"""

from abc import abstractmethod

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.distributions import MultivariateNormal, Normal
from dualflat.fitting.effects import Autoregression, Description
from dualflat.fitting.latent.sources import Pattern, diagonal_pattern, repeated_pattern
from dualflat.numerics.linalg import epsilon, matmul

Shape = tuple[int, ...]


class ShortForm(eqx.Module):
    """A Gaussian distribution with mean 0 for a leaf of some shape. `own` are its parameters."""

    @abstractmethod
    def start(self, shape: Shape, name: str) -> dict[str, np.ndarray]:
        """Return the form's starting parameters by name, in the order of `own`.

        It refuses a shape that does not fit.

        The fit sets scales from the data, so the values of those here have no effect.
        """

    @abstractmethod
    def pattern(self, shape: Shape) -> Pattern:
        """Where the precision has entries."""

    @abstractmethod
    def precision(self, own: Array, shape: Shape) -> Array:
        """The precision's values at its `pattern`, or a covariance matrix's Cholesky factor."""

    @abstractmethod
    def described(self, own: Array, shape: Shape) -> Description:
        """What a result reports of it."""


class Unstructured(ShortForm):
    """Independent groups: one scale for a vector, or any covariance over a matrix's last axis.

    It is what a list of names in `random` gives to each. The fitted `effects[name]` has a `scale`
    for each column, and their `correlation` matrix.

    ```python
    group, y = jnp.arange(12) % 4, jnp.array([1.0, 4, 6, 9, 2, 3, 7, 8, 0, 5, 5, 9])
    model = lambda p, group: dfl.Normal(p["mean"] + p["u"][group], jnp.exp(p["log_noise"]))
    start = {"mean": 0.0, "log_noise": 0.0, "u": jnp.zeros(4)}
    dfl.fit(model, start, group, y, random={"u": dfl.effects.Unstructured()}).effects["u"].scale
    ```
    """

    def start(self, shape: Shape, name: str) -> dict[str, np.ndarray]:
        check_axis(
            shape, 0, name, "a vector of two or more levels, or a matrix with a row for each"
        )
        if len(shape) == 1:
            return {"log scale": np.zeros(())}
        width = shape[-1]
        below = np.zeros(width * (width - 1) // 2)
        return {"log Cholesky diagonal": np.zeros(width), "Cholesky off-diagonal": below}

    def pattern(self, shape: Shape) -> Pattern:
        return diagonal_pattern(shape) if len(shape) == 1 else repeated_pattern(shape)

    def precision(self, own: Array, shape: Shape) -> Array:
        if len(shape) > 1:
            return _cholesky_factor(own, shape[-1])
        return jnp.broadcast_to(jnp.exp(-2 * own), shape)

    def described(self, own: Array, shape: Shape) -> Description:
        if len(shape) == 1:
            return Description.of(Normal(jnp.zeros(()), jnp.exp(own[0])))
        return described_by_root(_cholesky_factor(own, shape[-1]))


def described_by_root(root: Array) -> Description:
    """Correlated effects with the covariance root rootᵀ."""
    # A covariance that is singular to rounding must still be one that can be drawn from.
    covariance = matmul(root, root.T) * (1 + 8 * len(root) * epsilon(root) * np.eye(len(root)))
    return Description.of(MultivariateNormal(np.zeros(len(root)), covariance))


def _cholesky_factor(own: Array, width: int) -> Array:
    """The root of an `Unstructured` matrix's covariance, from that form's parameters."""
    places = np.diag(np.arange(1, width + 1))
    places[np.tril_indices(width, -1)] = np.arange(width + 1, own.size + 1)
    return jnp.concatenate([jnp.zeros(1), jnp.exp(own[:width]), own[width:]])[places]


class AR1(ShortForm):
    """A stationary autoregression of order 1: cov(u[s], u[t]) = scale² correlation^|s − t|.

    The leaf has an entry for each of equally spaced times, also for those with no data. A matrix
    holds independent series along its last axis, which share the `scale` and the `correlation`.
    Time and memory grow in proportion to the length.

    ```python
    time = jnp.arange(60) // 2
    y = jnp.sin(time / 3) + jnp.cos(2.0 * jnp.arange(60)) / 4
    model = lambda p, time: dfl.Normal(p["mean"] + p["u"][time], jnp.exp(p["log_noise"]))
    start = {"mean": 0.0, "log_noise": 0.0, "u": jnp.zeros(30)}
    dfl.fit(model, start, time, y, random={"u": dfl.effects.AR1()}).effects["u"].correlation
    ```
    """

    def start(self, shape: Shape, name: str) -> dict[str, np.ndarray]:
        check_axis(shape, -1, name, "two or more times along its last axis")
        # With no correlation, a series with one row for each time could not be told from noise.
        return {"log scale": np.zeros(()), "atanh correlation": np.arctanh(np.array(0.5))}

    def pattern(self, shape: Shape) -> Pattern:
        times = np.arange(shape[-1])
        return repeated_pattern(shape, (np.r_[times, times[1:]], np.r_[times, times[:-1]]))

    def precision(self, own: Array, shape: Shape) -> Array:
        """For the correlation tanh(t), it is cosh²(t) × (1, 1 + tanh²(t), −tanh(t)) / scale²."""
        inside, beside = jnp.cosh(2 * own[1]), -jnp.sinh(2 * own[1]) / 2
        end, length = (inside + 1) / 2, shape[-1]
        counts = (end, 1), (inside, length - 2), (end, 1), (beside, length - 1)
        values = jnp.concatenate([jnp.broadcast_to(value, (count,)) for value, count in counts])
        return for_each_series(jnp.exp(-2 * own[0]) * values, shape)

    def described(self, own: Array, shape: Shape) -> Description:
        scale, correlation = jnp.exp(own[0]), jnp.tanh(own[1])
        return Description(Autoregression(scale, correlation), scale, correlation)


class SplinePenalty(ShortForm):
    """The short form that a `Spline` stands for. A matrix holds curves that share one scale."""

    size: int = eqx.field(static=True)

    def start(self, shape: Shape, name: str) -> dict[str, np.ndarray]:
        check_length(shape, self.size, name, "function of its spline")
        return {"log scale": np.zeros(())}

    def pattern(self, shape: Shape) -> Pattern:
        return diagonal_pattern(shape)

    def precision(self, own: Array, shape: Shape) -> Array:
        return for_each_series(jnp.exp(-2 * own) * np.minimum(np.arange(self.size), 1.0), shape)

    def described(self, own: Array, shape: Shape) -> Description:
        return Description(None, jnp.exp(own[0]))


def for_each_series(values: Array, shape: Shape) -> Array:
    """The values of a `repeated_pattern`, from those of the last axis."""
    return jnp.broadcast_to(values, shape[:-1] + values.shape).ravel()


def check_axis(shape: Shape, axis: int, name: str, needed: str) -> None:
    """Refuse a leaf with fewer than two entries along that axis."""
    if not shape or shape[axis] < 2 or 0 in shape:
        raise ValueError(f"The random leaf {name!r} has shape {shape}, but needs {needed}.")


def check_length(shape: Shape, length: int, name: str, what: str) -> None:
    """Refuse a leaf whose last axis has another length."""
    if shape[-1:] != (length,) or 0 in shape:
        raise ValueError(
            f"The random leaf {name!r} has shape {shape}, but needs a last axis of {length}: an "
            f"entry for each {what}."
        )
