"""The posterior as a density of one vector u, in which q is about standard normal.

The factors without a chart, such as the discrete ones, are no part of u. Their values go beside it
in a dict `others`, by the factor's position in q.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.data.rows import row_kernel
from dualflat.execution.policy import lazy_jit
from dualflat.inference.posteriors import members
from dualflat.inference.posteriors.charts import Standardised, chart_for
from dualflat.inference.posteriors.members import Factors, Point
from dualflat.inference.posteriors.target import Target

BLOCK, GRADIENT_BLOCK = 1000, 48
"""The numbers of points at which one call evaluates the log-density, and its gradient."""

Others = dict[int, Any]


class OutOfEvaluations(Exception):
    """The next piece of work might exceed the limit on evaluations."""


@dataclass
class Work:
    """The evaluations of the log-density so far, their limit, and the refits of Gaussians."""

    limit: int
    evaluations: int = 0
    refits: int = 0

    def reserve(self, evaluations: int) -> None:
        if self.evaluations + evaluations > self.limit:
            raise OutOfEvaluations


class Density(eqx.Module):
    """The log-density of u and `others`. Its public methods take and return NumPy arrays."""

    target: Target
    q: Factors
    charts: dict[int, Standardised]
    key: Array
    dtype: jnp.dtype = eqx.field(static=True)

    @classmethod
    def of(cls, target: Target, q: Factors, key: Array) -> "Density":
        plain = cls(target, q, {}, key, q[0].dtype)

        def draws(i: int) -> np.ndarray:
            return plain._draw(np.uint32(0))[i]

        charts = {
            i: Standardised(chart, p, partial(draws, i))
            for i, p in enumerate(q)
            if (chart := chart_for(p))
        }
        smooth = tuple(i in charts for i in range(len(q)))
        return replace(plain, target=replace(target, smooth=smooth), charts=charts)

    @property
    def size(self) -> int:
        return sum(chart.loc.size for chart in self.charts.values())

    @property
    def uncharted(self) -> dict[int, Any]:
        """The factors of q that `others` has values for."""
        return {i: p for i, p in enumerate(self.q) if i not in self.charts}

    @property
    def is_standard(self) -> bool:
        """Whether u is exactly standard normal under q."""
        return all(members.is_gaussian(self.q[i]) for i in self.charts)

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, Others]:
        """Return a block of draws from q."""
        x = self._draw(rng.integers(2**32, dtype=np.uint32))
        parts = [c.whiten(c.chart.forward(x[i].astype(float))) for i, c in self.charts.items()]
        return np.hstack([np.empty((BLOCK, 0)), *parts]), {i: x[i] for i in self.uncharted}

    def log_densities(self, u: np.ndarray, others: Others) -> tuple[np.ndarray, np.ndarray]:
        """Return log p and log q at each row, both less q's log-density of `others`."""
        return _in_blocks(self._log_densities, BLOCK, u, others)

    def with_scores(self, u: np.ndarray, others: Others) -> tuple[np.ndarray, np.ndarray]:
        """Return log p and its gradient at each row, for one value of `others`.

        Where either is not finite, log p is −∞ and the gradient is 0.
        """
        log_p, scores = _in_blocks(lambda u: self._with_scores(u, others), GRADIENT_BLOCK, u)
        is_finite = np.isfinite(log_p + np.vecdot(scores, scores))
        return np.where(is_finite, log_p, -np.inf), np.where(is_finite[:, None], scores, 0)

    def unwhiten(self, u: np.ndarray) -> np.ndarray:
        """Return the charts' coordinates of each row, which keep the unknowns apart."""
        parts = [chart.unwhiten(own).reshape(len(u), -1) for _, chart, own in self._parts(u)]
        return np.hstack([u[:, :0], *parts])

    def whiten(self, v: np.ndarray) -> np.ndarray:
        """Invert `unwhiten`."""
        return np.hstack([chart.whiten(own) for _, chart, own in self._parts(v)])

    def jitter(self, z: np.ndarray) -> np.ndarray:
        """Return the changes of u that move each unknown by z conditional standard deviations."""
        return np.hstack([chart.jitter(own) for _, chart, own in self._parts(z)])

    def points(self, u: np.ndarray, others: Others) -> Point:
        """Return each factor's value at each row."""
        return _points(replace(self, target=None), u.astype(self.dtype), others)  # type: ignore[arg-type]

    def point(self, u: Array, others: Others) -> tuple[Point, Array]:
        """Trace the factors' values x at one u, and log |dx/du|."""
        x, volume = dict(others), jnp.zeros((), self.dtype)
        for i, chart, own in self._parts(u):
            x[i], terms = chart.chart.inverse(chart.unwhiten(own))
            volume += terms.sum() + chart.log_volume
        return [x[i] for i in sorted(x)], volume

    def with_score(self, u: Array, others: Others) -> tuple[Array, Array]:
        """Trace log p and its gradient at one u, or at each row of u."""
        point = self.point if u.ndim == 1 else jax.vmap(self.point, (0, None))

        def charted(u: Array) -> tuple[Any, Any]:
            x, volume = point(u, others)
            return ([x[i] for i in self.charts], volume), x

        found, pull, x = jax.vjp(charted, u, has_aux=True)
        volume = found[1]
        value, slopes = self.target.exactly(x, u.shape[:-1])
        return value + volume, pull(([slopes[i] for i in self.charts], jnp.ones_like(volume)))[0]

    def _parts(self, u: Any) -> Iterator[tuple[int, Standardised, Any]]:
        start = 0
        for i, chart in self.charts.items():
            yield i, chart, u[..., start : (start := start + chart.loc.size)]

    @row_kernel
    def _draw(self, block: Array) -> list[Any]:
        pairs = members.sample_pairs(self.q, jax.random.fold_in(self.key, block), BLOCK // 2)
        return [a.reshape(BLOCK, *a.shape[2:]) for a in pairs]

    @row_kernel
    def _log_densities(self, u: Array, others: Others) -> tuple[Array, Array]:
        x, volume = jax.vmap(self.point)(u, others)
        pairs = [a.reshape(BLOCK // 2, 2, *a.shape[1:]) for a in x]

        def log_q(factors: Any) -> Any:
            return sum(members.log_density([self.q[i]], [pairs[i]]).ravel() for i in factors)

        log_p = self.target.values(pairs).ravel() + volume - log_q(others)
        return log_p, volume + log_q(self.charts)

    @row_kernel
    def _with_scores(self, u: Array, others: Others) -> tuple[Array, Array]:
        return self.with_score(u, others)


@lazy_jit
def _points(density: Density, u: Array, others: Others) -> Point:
    return jax.vmap(density.point)(u, others)[0]


def rows_of(tree: Any, index: Any) -> Any:
    """Index each array of a pytree along its first axis."""
    return jax.tree.map(lambda a: a[index], tree)


def joined(parts: list[Any]) -> Any:
    """Concatenate pytrees of arrays along their first axis."""
    return jax.tree.map(lambda *each: np.concatenate(each), *parts)


def _in_blocks(kernel: Callable[..., Any], size: int, *rows: Any) -> Any:
    """Apply a kernel to blocks of one size, so that it is traced once. The results are float64."""
    count = len(rows[0])
    blocks = np.minimum(np.arange(-(-count // size) * size), count - 1).reshape(-1, size)
    results = joined([kernel(*rows_of(rows, block)) for block in blocks])
    return tuple(a[:count].astype(float) for a in results)
