"""What a result reports of its random effects: their fit, and how they were integrated out."""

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

MAX_INTEGRATION_ERROR = 0.1
"""The `Accuracy.size` from which an integral is too rough. That is a tenth of a standard error in
the estimate, or 0.5 in the log-likelihood. Less would send more fits to costly quadrature."""
MIN_EFFECTIVE_DRAWS = 20
"""The effective sample size below which importance sampling confirms nothing."""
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
        """Continue a series, or draw more independent series.

        Args:
            leaf: The fitted effects: one series as a vector, or several as the rows of a matrix.
            normals: Standard normal noise, in the shape of the result. Zeros give the mean.

        Returns:
            For a vector, its values at the next times. For a matrix, new rows.
        """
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
    def of(cls, p: Normal | MultivariateNormal) -> "Description":
        if isinstance(p, Normal):
            return cls(p, p.scale)
        scale = jnp.sqrt(p.variance)
        correlation = jnp.clip(p.covariance / outer(scale), -1, 1)
        return cls(p, scale, jnp.where(np.eye(scale.shape[-1], dtype=bool), 1, correlation))


class Effects(NamedTuple):
    """The fit of one leaf of `params` that holds random effects, as in `result.effects[name]`.

    A field that does not apply is `None`.
    """

    mode: Array
    """The conditional modes of the effects. In a linear mixed model they are the BLUPs."""
    spread: Array
    """The effects' conditional standard deviations. `stderr` adds the estimate's uncertainty. Under
    REML they allow for the coefficients' uncertainty too, which lme4's `condsd` does not."""
    degrees_of_freedom: Array
    """The effective degrees of freedom: how many unpenalised parameters the effects are worth."""
    law: Any = None
    """The effects' fitted distribution. It is `None` for a `Precision`, `Spline` or `Matern`."""
    scale: Array | None = None
    """The standard deviation in that distribution. Correlated columns have one each."""
    correlation: Array | None = None
    """The columns' correlation matrix, or for `AR1` the correlation of consecutive times. It is NaN
    for an effect whose scale is 0."""
    range: Array | None = None
    """The range, or length scale, of a `Matern` field, in the unit of its places."""
    is_singular: Array | None = None
    """Whether the estimate lies at a limit: a scale of 0, a correlation of ±1, or a range of 0 or
    ∞. The reported value is then just short of it. If `random` is a function, this is `None`, and
    the result's `active_bounds` names the parameter at the limit."""


class MonteCarlo(NamedTuple):
    """The Monte Carlo errors of a fit whose log-determinant is estimated from random `probes`."""

    probes: int
    shift: float
    """The error of the estimate, in its own standard errors."""
    spreads: float
    """The root mean square of the relative errors in `Effects.spread`."""
    deviations: tuple[float, ...]
    """For each batch of probes, how far its log-likelihood lies from the reported one."""

    @property
    def error(self) -> float:
        """The error of the log-likelihood. That of `aic` and `bic` is twice as large."""
        return error_of_mean(self.deviations)

    def __str__(self) -> str:
        return (
            f"A log-determinant is estimated from {self.probes} fixed probes. Their Monte Carlo "
            f"error is {self.error:.2g} in the log-likelihood, {self.shift:.1g} standard errors in "
            f"the estimate, and {self.spreads:.1%} in the effects' spreads."
        )


def error_of_mean(values: ArrayLike) -> float:
    """Return the standard error of a mean over the batches of probes, from each one's value."""
    return float(np.std(np.asarray(values), ddof=1) / BATCHES**0.5)


class Accuracy(NamedTuple):
    """How the random effects were integrated out and how accurately, as in `result.integration`."""

    method: str
    """The rule, which is "exact", "laplace" or "quadrature"."""
    nodes: int = 1
    """The number of quadrature nodes for each effect."""
    error: float = 0.0
    """The amount that a finer rule, or importance sampling, adds to the log-likelihood."""
    shift: float | None = None
    """The number of standard errors by which a finer rule moves the estimate."""
    effective_size: float | None = None
    """The effective sample size, if the check was by importance sampling."""
    monte_carlo: MonteCarlo | None = None
    """The error of the random probes, or `None` if the effects' Hessian was factored directly."""

    def packed(self) -> np.ndarray:
        """Return the fields as one array, which can leave `jit`. NaN stands for `None`."""
        noise = UNCHECKED[5:] if self.monte_carlo is None else np.hstack(self.monte_carlo)
        return np.array([_METHODS.index(self.method), *self[1:5], *noise], float)

    @classmethod
    def unpacked(cls, numbers: np.ndarray) -> "Accuracy | None":
        """Undo `packed`. An array of NaN stands for an integral that was not checked."""
        method, nodes, error, shift, size, probes, *noise = numbers.tolist()
        if np.isnan(method):
            return None
        shift, size = (None if np.isnan(a) else a for a in (shift, size))
        errors = noise[0], noise[1]
        probed = None if np.isnan(probes) else MonteCarlo(int(probes), *errors, tuple(noise[2:]))
        return cls(_METHODS[int(method)], int(nodes), error, shift, size, probed)

    @property
    def size(self) -> float:
        """The error as one number: the larger of `shift` and a fifth of `error`."""
        return max(self.shift or 0, abs(self.error) / 5)

    @property
    def has_failed(self) -> bool:
        """Whether quadrature or probes, which are meant to remove the error, have left too much."""
        limit = MAX_INTEGRATION_ERROR
        is_noisy = self.monte_carlo is not None and not self.monte_carlo.shift < limit / 2
        return is_noisy or (self.method == "quadrature" and not self.size < limit)

    def __str__(self) -> str:
        return self._describe_rule() + (f" {self.monte_carlo}" if self.monte_carlo else "")

    def _describe_rule(self) -> str:
        if self.method == "exact":
            return "The effects are integrated out exactly."
        words = (
            f"adaptive quadrature with {self.nodes} nodes" if self.nodes > 1 else "Laplace's method"
        )
        text = f"The effects are integrated out by {words}. "
        if self.effective_size is None:
            text += f"More nodes move the estimate by {self.shift:.1g} standard errors, "
            text += f"and the log-likelihood by {self.error:+.2g}."
        elif self.effective_size < MIN_EFFECTIVE_DRAWS:
            return text + (
                f"Importance sampling is too uneven to confirm it: {self.effective_size:.0f} "
                f"effective draws add {self.error:+.2g} to the log-likelihood. Variances may be "
                "biased."
            )
        else:
            text += f"Importance sampling adds {self.error:+.2g} to the log-likelihood."
        return text + " That is enough to bias the result." * (self.size > MAX_INTEGRATION_ERROR)


def leaf_name(path: Any) -> str:
    """Return the dotted name, such as "site.u", by which `random` refers to a leaf."""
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
    """Return the parameters with new groups, or future times, appended to some random leaves.

    Args:
        params: The fitted parameters.
        effects: The fit of each random leaf.
        new: The number of levels to add, by the leaf's name.
        normals: Standard normal noise in the `new_shapes`, from which the new effects are drawn.
            With `None` they are at their mean.
    """
    shapes = new_shapes(effects, new)

    def extended(path: Any, leaf: Any) -> Any:
        if (name := leaf_name(path)) not in new:
            return leaf
        p, noise = effects[name].law, np.zeros(shapes[name]) if normals is None else normals[name]
        if isinstance(p, Autoregression):
            return jnp.concatenate([leaf, p.following(leaf, jnp.asarray(noise))])
        if effects[name].range is not None:
            raise ValueError(
                f"`new` cannot extend the field {name!r}. Put the new places among its `places` "
                "before the fit, which then predicts them."
            )
        if p is None or np.ndim(p.mean) >= leaf.ndim:
            raise ValueError(
                f"The levels of {name!r} do not share one distribution, so a new one has none."
            )
        if isinstance(p, Normal):
            return jnp.concatenate([leaf, p.mean + p.scale * noise])
        offsets = jnp.linalg.cholesky(p.covariance) @ noise[..., None]
        return jnp.concatenate([leaf, p.mean + offsets[..., 0]])

    return jax.tree.map_with_path(extended, params)
