"""Unconstrained coordinates for q's continuous factors, in which q is about standard normal.

q is the variational approximation. A chart maps a factor's value x to unconstrained coordinates v,
as Stan's transforms do. Whitening by q's moments then maps v to u.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.distributions import Distribution, MultivariateNormal, Normal
from dualflat.inference.posteriors.members import family_of
from dualflat.inference.posteriors.rules import is_discrete
from dualflat.numerics.domains import OPEN_SIMPLEX, POSITIVE_DEFINITE, VECTOR
from dualflat.numerics.linalg import matmul


class SupportChart(ABC):
    """A bijection between a factor's support and a space of unconstrained real numbers."""

    @abstractmethod
    def forward(self, x: np.ndarray) -> np.ndarray:
        """Return the coordinates v of draws x."""

    @abstractmethod
    def inverse(self, v: Array) -> tuple[Array, Array]:
        """Return the draws x at coordinates v, and terms whose sum is log |dx/dv|."""


@dataclass(frozen=True)
class IntervalChart(SupportChart):
    """The chart of an interval: a logit, a logarithm or the identity, for 2, 1 or 0 finite ends."""

    lower: float = -math.inf
    upper: float = math.inf

    def forward(self, x: np.ndarray) -> np.ndarray:
        above = np.log(x - self.lower) if self.lower > -math.inf else 0
        below = np.log(self.upper - x) if self.upper < math.inf else 0
        return x if self == IntervalChart() else np.subtract(above, below)

    def inverse(self, v: Array) -> tuple[Array, Array]:
        if math.isfinite(width := self.upper - self.lower):
            terms = math.log(width) - jax.nn.softplus(v) - jax.nn.softplus(-v)
            return self.lower + width * jax.nn.sigmoid(v), terms
        if self.lower > -math.inf:
            return self.lower + jnp.exp(v), v
        if self.upper < math.inf:
            return self.upper - jnp.exp(-v), -v
        return v, jnp.zeros((), v.dtype)


@dataclass(frozen=True)
class SimplexChart(SupportChart):
    """The stick-breaking chart of a simplex, whose logits are independent under a Dirichlet."""

    def forward(self, x: np.ndarray) -> np.ndarray:
        return np.log(x[..., :-1] / np.cumsum(x[..., ::-1], -1)[..., -2::-1])

    def inverse(self, v: Array) -> tuple[Array, Array]:
        zero = jnp.zeros_like(v[..., :1])
        taken, left = -jax.nn.softplus(-v), jnp.cumsum(-jax.nn.softplus(v), -1)
        logs = jnp.concatenate([taken, zero], -1) + jnp.concatenate([zero, left], -1)
        return jnp.exp(logs), logs


@dataclass(frozen=True)
class CholeskyChart(SupportChart):
    """The log-Cholesky chart of a positive definite matrix: its factor, with a log diagonal."""

    size: int

    def forward(self, x: np.ndarray) -> np.ndarray:
        root, each = np.zeros_like(x), np.arange(self.size)
        for j in each:  # NumPy's Cholesky would raise if one member were singular.
            column = x[..., j:, j] - np.sum(root[..., j:, :] * root[..., j : j + 1, :], -1)
            root[..., j:, j] = column / np.sqrt(column[..., :1])
        root[..., each, each] = np.log(root[..., each, each])
        return root[..., *np.tril_indices(self.size)]

    def inverse(self, v: Array) -> tuple[Array, Array]:
        root = jnp.zeros((*v.shape[:-1], self.size, self.size), v.dtype)
        root, each = root.at[..., *np.tril_indices(self.size)].set(v), np.arange(self.size)
        logs = root[..., each, each]
        root = root.at[..., each, each].set(jnp.exp(logs))
        return matmul(root, root.mT), math.log(2) + (self.size + 1 - each).astype(v.dtype) * logs


class WhitenedChart(eqx.Module):
    """A factor's chart, with the flat coordinates u for which v = loc + root u.

    A Gaussian factor p is whitened by its parameters, and any other by the moments of `draw()`.
    """

    chart: SupportChart = eqx.field(static=True)
    loc: Any
    root: Any
    """A Cholesky factor for each `MultivariateNormal` of a batch, or a scale for each entry."""
    log_volume: Any
    """The logarithm of |dv/du|."""

    def __init__(self, chart: SupportChart, p: Distribution, draw: Callable[[], np.ndarray]):
        if isinstance(p, Normal | MultivariateNormal):
            loc, root = p.loc, p.scale if isinstance(p, Normal) else p._cholesky
        else:
            v = np.ma.masked_invalid(chart.forward(draw().astype(float)))
            loc, root = v.mean(0), v.std(0)
        self.chart, self.loc, self.root = chart, np.asarray(loc, p.dtype), np.asarray(root, p.dtype)
        scales = self.root.diagonal(0, -2, -1) if self._is_dense else self.root
        self.log_volume = np.log(abs(scales)).sum()

    @property
    def _is_dense(self) -> bool:
        return self.root.ndim > self.loc.ndim

    def without_whitening(self) -> "WhitenedChart":
        """Return the chart in which u is v. Its arrays keep their shapes, so traces are reused."""
        identity = np.eye(self.root.shape[-1]) if self._is_dense else 1
        root = np.broadcast_to(identity, self.root.shape).astype(self.root.dtype)
        new = np.zeros_like(self.loc), root, 0 * self.log_volume
        return eqx.tree_at(lambda chart: (chart.loc, chart.root, chart.log_volume), self, new)

    def unwhiten(self, u: Any) -> Any:
        """Return v, in the chart's shape, for u of shape (..., size)."""
        u = u.reshape(*u.shape[:-1], *self.loc.shape)
        return self.loc + (self._times(self.root, u) if self._is_dense else self.root * u)

    def whiten(self, v: np.ndarray) -> np.ndarray:
        """Return u for a batch of v."""
        offsets = v.reshape(len(v), *self.loc.shape) - self.loc
        if self._is_dense:
            return self._times(np.linalg.inv(self.root), offsets).reshape(len(v), -1)
        return (offsets / self.root).reshape(len(v), -1)

    def jitter(self, z: np.ndarray) -> np.ndarray:
        """Return the changes of u that move v by z times q's conditional standard deviations."""
        if not self._is_dense:
            return z
        inverse = np.linalg.inv(self.root)
        inverse /= np.linalg.norm(inverse, axis=-2, keepdims=True)
        return self._times(inverse, z.reshape(len(z), *self.loc.shape)).reshape(z.shape)

    @staticmethod
    def _times(blocks: Any, u: Any) -> Any:
        """Multiply each member's vector by its matrix, for a batch of u."""
        # For `u @ blocks.T`, XLA would transpose the matrix again in each leapfrog step.
        return matmul(blocks, u.T).T if blocks.ndim == 2 else matmul(blocks, u[..., None])[..., 0]


def chart_for(p: Distribution) -> SupportChart | None:
    """Return the chart of a factor's support, or `None` if it is discrete or of another kind."""
    members: Any = family_of(p)
    support = members.support
    if is_discrete(members):
        return None
    if support.bounds is not None:
        return IntervalChart(*map(float, support.bounds))
    if support == POSITIVE_DEFINITE:
        return CholeskyChart(p.event_shape[0])
    return {VECTOR: IntervalChart(), OPEN_SIMPLEX: SimplexChart()}.get(support)
