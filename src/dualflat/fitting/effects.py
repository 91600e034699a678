"""What a result says of its random effects."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree
from numpy.typing import ArrayLike

from dualflat.distributions import MultivariateNormal, Normal
from dualflat.numerics.errors import check_count
from dualflat.numerics.matrices import outer
from dualflat.numerics.probing import BATCHES

MATTERS = 0.1
"""The `Accuracy.size` from which an approximation is too rough."""
FEW_DRAWS = 20
"""The effective size below which an importance sample confirms nothing."""
NO_VARIANCE = 1e-6
"""If the data explain less than this share of an effect's variance, that variance counts as 0."""
_METHODS = ("exact", "laplace", "quadrature")
UNCHECKED = np.full(8 + BATCHES, np.nan)
"""The packed `Accuracy` of a fit that failed before its integral was checked."""


class Autoregression(NamedTuple):
    """A stationary Gaussian series with mean 0 and cov(u[s], u[t]) = scale² correlation^|s − t|."""

    scale: Array
    correlation: Array

    def following(self, leaf: Array, normals: Array) -> Array:
        """Return more times of a vector, or more series of a matrix, from standard normal noise."""
        noise = self.scale * normals

        def step(last: Array, noise: Array) -> tuple[Array, Array]:
            value = self.correlation * last + jnp.sqrt(1 - self.correlation**2) * noise
            return value, value

        if leaf.ndim == 1:
            return jax.lax.scan(step, leaf[-1], noise)[1]
        noise = jnp.moveaxis(noise, -1, 0)
        series = jnp.concatenate([noise[:1], jax.lax.scan(step, noise[0], noise[1:])[1]])
        return jnp.moveaxis(series, 0, -1)


class Description(NamedTuple):
    """The fields of `Effects` that describe a leaf's fitted distribution."""

    law: Normal | MultivariateNormal | Autoregression | None
    scale: Array | None
    correlation: Array | None = None
    range: Array | None = None

    @classmethod
    def of(cls, law: Normal | MultivariateNormal) -> "Description":
        if isinstance(law, Normal):
            return cls(law, law.scale)
        scale = jnp.sqrt(law.variance)
        correlation = jnp.clip(law.covariance / outer(scale), -1, 1)
        return cls(law, scale, jnp.where(np.eye(scale.shape[-1], dtype=bool), 1, correlation))


class Effects(NamedTuple):
    """One leaf of random effects in a result. A field that its distribution lacks is `None`."""

    mode: Array
    spread: Array
    """The effects' conditional standard deviations. `stderr` adds the estimate's uncertainty."""
    degrees_of_freedom: Array
    """How many parameters they are worth."""
    law: Any = None
    """The effects' fitted distribution.

    It is `None` for a `Precision`, a `Spline` or a `Matern`.
    """
    scale: Array | None = None
    """The standard deviation in that distribution: for correlated columns, that of each."""
    correlation: Array | None = None
    """The columns' correlation matrix, or for `AR1` the correlation of consecutive times. It is NaN
    for an effect whose scale is 0."""
    range: Array | None = None
    """The range of a `Matern` field, in the unit of its places."""
    is_singular: Array | None = None
    """For a short form, whether its estimate lies at a limit: a scale of 0, a correlation of ±1,
    or a range of 0 or ∞. For a function, `active_bounds` names the parameter at that limit."""


class MonteCarlo(NamedTuple):
    """The standard errors that random probes leave, where the Hessian is too costly to factor."""

    probes: int
    shift: float
    """The error of the estimate, in its own standard errors."""
    spreads: float
    """The root mean square of the relative errors in the effects' spreads."""
    deviations: tuple[float, ...]
    """For each batch of probes, how far its log-likelihood lies from the reported one."""

    @property
    def error(self) -> float:
        """The error of the log-likelihood."""
        return error_of_mean(self.deviations)

    def __str__(self) -> str:
        return (
            f"A log-determinant is estimated from {self.probes} fixed probes. Their Monte Carlo "
            f"error is {self.error:.2g} in the log-likelihood, {self.shift:.1g} standard errors in "
            f"the estimate, and {self.spreads:.1%} in the effects' spreads."
        )


def error_of_mean(values: ArrayLike) -> float:
    """The standard error of the mean of a figure from each batch of probes."""
    return float(np.std(np.asarray(values), ddof=1) / BATCHES**0.5)


class Accuracy(NamedTuple):
    """How the effects were integrated out, and what a check of that found."""

    method: str
    """"exact", "laplace" or "quadrature"."""
    nodes: int = 1
    """The number of quadrature nodes for each effect."""
    error: float = 0.0
    """What a finer rule, or importance sampling, adds to the log-likelihood."""
    shift: float | None = None
    """How many standard errors a finer rule moves the estimate by."""
    effective_size: float | None = None
    """The effective size of the importance sample."""
    monte_carlo: MonteCarlo | None = None
    """`None` if the Hessian of the effects was factored directly."""

    def packed(self) -> np.ndarray:
        """This accuracy as one array, which `jit` and `vmap` can return. NaN stands for `None`."""
        noise = UNCHECKED[5:] if self.monte_carlo is None else np.hstack(self.monte_carlo)
        return np.array([_METHODS.index(self.method), *self[1:5], *noise], float)

    @classmethod
    def unpacked(cls, numbers: np.ndarray) -> "Accuracy | None":
        """The inverse of `packed`. An array of NaN stands for an integral that was not checked."""
        method, nodes, error, shift, size, probes, *noise = numbers.tolist()
        if np.isnan(method):
            return None
        shift, size = (None if np.isnan(a) else a for a in (shift, size))
        errors = noise[0], noise[1]
        probed = None if np.isnan(probes) else MonteCarlo(int(probes), *errors, tuple(noise[2:]))
        return cls(_METHODS[int(method)], int(nodes), error, shift, size, probed)

    @property
    def size(self) -> float:
        """The larger of `shift` and a fifth of `error`."""
        return max(self.shift or 0, abs(self.error) / 5)

    @property
    def has_failed(self) -> bool:
        """Whether it has a quadrature or probes, which claim to be accurate, and are not."""
        is_noisy = self.monte_carlo is not None and not self.monte_carlo.shift < MATTERS / 2
        return is_noisy or (self.method == "quadrature" and not self.size < MATTERS)

    def __str__(self) -> str:
        return self._rule() + (f" {self.monte_carlo}" if self.monte_carlo else "")

    def _rule(self) -> str:
        if self.method == "exact":
            return "The effects are integrated out exactly."
        words = (
            f"adaptive quadrature with {self.nodes} nodes" if self.nodes > 1 else "Laplace's method"
        )
        text = f"The effects are integrated out by {words}. "
        if self.effective_size is None:
            text += f"More nodes move the estimate by {self.shift:.1g} standard errors, "
            text += f"and the log-likelihood by {self.error:+.2g}."
        elif self.effective_size < FEW_DRAWS:
            return text + (
                f"Importance sampling is too uneven to confirm it: {self.effective_size:.0f} "
                f"effective draws add {self.error:+.2g} to the log-likelihood. Variances may be "
                "biased."
            )
        else:
            text += f"Importance sampling adds {self.error:+.2g} to the log-likelihood."
        return text + " That is enough to bias the result." * (self.size > MATTERS)


def leaf_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def is_effect(like: PyTree, effects: dict[str, Effects], batch_axes: int = 0) -> np.ndarray:
    """Return whether each of the flat parameters is a random effect."""
    leaves = jax.tree.leaves_with_path(like)
    sizes = [math.prod(a.shape[batch_axes:]) for _, a in leaves]
    return np.repeat([leaf_name(path) in effects for path, _ in leaves], sizes)


def new_shapes(effects: dict[str, Effects], new: dict[str, int]) -> dict[str, tuple[int, ...]]:
    """Return the shape of the levels that `new` adds to each of its leaves."""
    for name in new.keys() - effects.keys():
        raise ValueError(f"`new` names {name!r}, but the random leaves are {list(effects)}.")
    counts = {name: check_count(new[name], "new") for name in effects if name in new}
    return {name: (count, *effects[name].mode.shape[1:]) for name, count in counts.items()}


def with_new_groups(
    params: PyTree,
    effects: dict[str, Effects],
    new: dict[str, int],
    normals: dict[str, Array] | None,
) -> PyTree:
    """Return the parameters with more levels on some random leaves.

    They are drawn by means of standard normal numbers in the `new_shapes`, or are at their mean.
    """
    shapes = new_shapes(effects, new)

    def extended(path: Any, leaf: Any) -> Any:
        if (name := leaf_name(path)) not in new:
            return leaf
        law, noise = effects[name].law, np.zeros(shapes[name]) if normals is None else normals[name]
        if isinstance(law, Autoregression):
            return jnp.concatenate([leaf, law.following(leaf, jnp.asarray(noise))])
        if effects[name].range is not None:
            raise ValueError(
                f"`new` cannot extend the field {name!r}. Put the new places among its `places` "
                "before the fit, which then predicts them."
            )
        if law is None or np.ndim(law.mean) >= leaf.ndim:
            raise ValueError(f"The levels of {name!r} do not share one law, so a new one has none.")
        if isinstance(law, Normal):
            return jnp.concatenate([leaf, law.mean + law.scale * noise])
        offsets = jnp.linalg.cholesky(law.covariance) @ noise[..., None]
        return jnp.concatenate([leaf, law.mean + offsets[..., 0]])

    return jax.tree.map_with_path(extended, params)
