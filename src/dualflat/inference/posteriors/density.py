"""The posterior as a density of one unconstrained vector u, in which q is about standard normal.

q is the variational approximation. A *chart* maps a factor's support to unconstrained coordinates
v, which whitening maps to u. Factors without one, such as discrete ones, are passed beside u in the
dict `others`, by their position in q. A *score* is the gradient of log p with respect to u.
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
from dualflat.inference.posteriors.charts import WhitenedChart, chart_for
from dualflat.inference.posteriors.members import Factors, Point
from dualflat.inference.posteriors.target import Target

BLOCK, GRADIENT_BLOCK = 1000, 48
"""The numbers of points at which one call evaluates the log-density, and its gradient."""

Others = dict[int, Any]
"""The values of the factors outside u, by their position in q."""


class OutOfEvaluations(Exception):
    """Raised when the next piece of work might exceed the limit on evaluations."""


@dataclass
class Work:
    """Counts the evaluations of the log-density and the refits of Gaussians, for one `resample`."""

    limit: int
    evaluations: int = 0
    refits: int = 0

    def reserve(self, evaluations: int) -> None:
        """Raise `OutOfEvaluations` unless this many more are within the limit."""
        if self.evaluations + evaluations > self.limit:
            raise OutOfEvaluations


class Density(eqx.Module):
    """The log-posterior as a function of u and `others`, with the charts' Jacobians.

    `point` and `with_score` are for use inside traces. The other methods work on NumPy arrays.
    """

    target: Target
    q: Factors
    charts: dict[int, WhitenedChart]
    key: Array
    dtype: jnp.dtype = eqx.field(static=True)

    @classmethod
    def of(cls, target: Target, q: Factors, key: Array) -> "Density":
        """Choose a chart for each continuous factor of q, and whiten it by q's moments."""
        plain = cls(target, q, {}, key, q[0].dtype)

        def draws(i: int) -> np.ndarray:
            return plain._draw(np.uint32(0))[i]

        charts = {
            i: WhitenedChart(chart, p, partial(draws, i))
            for i, p in enumerate(q)
            if (chart := chart_for(p))
        }
        smooth = tuple(i in charts for i in range(len(q)))
        return replace(plain, target=replace(target, smooth=smooth), charts=charts)

    @property
    def size(self) -> int:
        """The length of u."""
        return sum(chart.loc.size for chart in self.charts.values())

    @property
    def uncharted(self) -> dict[int, Any]:
        """The factors of q that are outside u, by their position."""
        return {i: p for i, p in enumerate(self.q) if i not in self.charts}

    @property
    def is_standard(self) -> bool:
        """Whether u is exactly standard normal under q."""
        return all(members.is_gaussian(self.q[i]) for i in self.charts)

    def without_whitening(self) -> "Density":
        """Return the same posterior as a density of the charts' coordinates v, in place of u."""
        return replace(self, charts={i: c.without_whitening() for i, c in self.charts.items()})

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, Others]:
        """Return `BLOCK` draws from q, as u and `others`."""
        x = self._draw(rng.integers(2**32, dtype=np.uint32))
        parts = [c.whiten(c.chart.forward(x[i].astype(float))) for i, c in self.charts.items()]
        return np.hstack([np.empty((BLOCK, 0)), *parts]), {i: x[i] for i in self.uncharted}

    def log_densities(self, u: np.ndarray, others: Others) -> tuple[np.ndarray, np.ndarray]:
        """Return log p and log q at each row, both minus q's log-density of `others`.

        The difference is what an importance weight needs, as `others` is always drawn from q.
        """
        return _in_blocks(self._log_densities, BLOCK, u, others)

    def with_scores(self, u: np.ndarray, others: Others) -> tuple[np.ndarray, np.ndarray]:
        """Return log p and its gradient at each row, for one value of `others`.

        Where either is not finite, log p is −∞ and the gradient is 0.
        """
        log_p, scores = _in_blocks(lambda u: self._with_scores(u, others), GRADIENT_BLOCK, u)
        is_finite = np.isfinite(log_p + np.vecdot(scores, scores))
        return np.where(is_finite, log_p, -np.inf), np.where(is_finite[:, None], scores, 0)

    def unwhiten(self, u: np.ndarray) -> np.ndarray:
        """Return the charts' coordinates v of each row. Unlike u, they do not mix the unknowns."""
        parts = [chart.unwhiten(part).reshape(len(u), -1) for _, chart, part in self._parts(u)]
        return np.hstack([u[:, :0], *parts])

    def whiten(self, v: np.ndarray) -> np.ndarray:
        """Invert `unwhiten`."""
        return np.hstack([chart.whiten(part) for _, chart, part in self._parts(v)])

    def jitter(self, z: np.ndarray) -> np.ndarray:
        """Return the changes of u that move each unknown by z conditional standard deviations."""
        return np.hstack([chart.jitter(part) for _, chart, part in self._parts(z)])

    def points(self, u: np.ndarray, others: Others) -> Point:
        """Return each factor's value at each row."""
        return _points(replace(self, target=None), u.astype(self.dtype), others)  # type: ignore[arg-type]

    def point(self, u: Array, others: Others) -> tuple[Point, Array]:
        """Return the factors' values x at one u, and log |dx/du|."""
        x, volume = dict(others), jnp.zeros((), self.dtype)
        for i, chart, part in self._parts(u):
            x[i], terms = chart.chart.inverse(chart.unwhiten(part))
            volume += terms.sum() + chart.log_volume
        return [x[i] for i in sorted(x)], volume

    def with_score(self, u: Array, others: Others) -> tuple[Array, Array]:
        """Return log p and its gradient at one u, or at each row of u."""
        point = self.point if u.ndim == 1 else jax.vmap(self.point, (0, None))

        def charted(u: Array) -> tuple[Any, Any]:
            x, volume = point(u, others)
            return ([x[i] for i in self.charts], volume), x

        outputs, pullback, x = jax.vjp(charted, u, has_aux=True)
        _, volume = outputs
        value, gradients = self.target.exactly(x, u.shape[:-1])
        (score,) = pullback(([gradients[i] for i in self.charts], jnp.ones_like(volume)))
        return value + volume, score

    def _parts(self, u: Any) -> Iterator[tuple[int, WhitenedChart, Any]]:
        """Yield each charted factor's position, its chart, and its slice of the last axis of u."""
        start = 0
        for i, chart in self.charts.items():
            yield i, chart, u[..., start : (start := start + chart.loc.size)]

    @row_kernel
    def _draw(self, block: Array) -> list[Any]:
        """Return `BLOCK` draws of each factor's value, for the block with this number."""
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


def concatenate_rows(parts: list[Any]) -> Any:
    """Concatenate pytrees of arrays along their first axis."""
    return jax.tree.map(lambda *each: np.concatenate(each), *parts)


def _in_blocks(kernel: Callable[..., Any], size: int, *rows: Any) -> Any:
    """Call `kernel` on blocks of `size` rows, so that it is traced once. Results are float64."""
    count = len(rows[0])
    blocks = np.minimum(np.arange(-(-count // size) * size), count - 1).reshape(-1, size)
    results = concatenate_rows([kernel(*rows_of(rows, block)) for block in blocks])
    return tuple(a[:count].astype(float) for a in results)
