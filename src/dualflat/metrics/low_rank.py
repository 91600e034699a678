"""A metric stored as a low-rank matrix plus a diagonal, and solved by Woodbury's identity."""

from collections.abc import Callable
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dualflat.execution.policy import lazy_jit
from dualflat.metrics.base import (
    MAX_FRAME_DIMENSION,
    Inverse,
    Metric,
    Solve,
    check_damping,
    entries,
    unless_failed,
)
from dualflat.metrics.dense import DenseMetric
from dualflat.metrics.root import RootMetric
from dualflat.numerics.errors import SingularMetricError
from dualflat.numerics.linalg import epsilon, finite_part, matmul, namespace, or_one


class LowRankMetric(Metric):
    """A low-rank matrix plus a diagonal, G = rootᵀ root + diag(shift).

    A solve takes time k² n, and forms no n × n matrix. Without damping, `solve` raises
    `SingularMetricError` if G is singular.

    Attributes:
        root: An array of shape (k, n), with fewer rows than columns.
        shift: The nonnegative diagonal, of shape (n,).

    Examples:
        >>> metric = dfl.LowRankMetric([[1.0, 1.0]], [1.0, 1.0])
        >>> print(metric.dense())
        [[2. 1.]
         [1. 2.]]
        >>> print(metric.solve([3.0, 3.0]).round(6))
        [1. 1.]
    """

    root: Array = eqx.field(converter=entries(2))
    shift: Array = eqx.field(converter=entries(1))

    def mv(self, v: Array) -> Array:
        v = self._read(v, self.root.shape[1])
        return RootMetric(self.root).mv(v) + self.shift * v

    def diagonal(self) -> Array:
        return RootMetric(self.root).diagonal() + self.shift

    def dense(self) -> Array:
        return RootMetric(self.root).dense() + namespace(self.shift).diag(self.shift)

    def solve(self, v: Array, *, damping: ArrayLike = 0.0) -> Array:
        v = self._nan_if_invalid(self._read(v, self.root.shape[1]), damping)
        error = SingularMetricError("The metric is not positive definite. Pass `damping`.")
        solution, is_singular = self._solve(v, damping)
        return unless_failed(solution, is_singular, error)

    def log_det(self, *, damping: ArrayLike = 0.0) -> Array:
        return self._nan_if_invalid(self._log_det(check_damping(damping)), damping)

    @lazy_jit
    def _log_det(self, damping: ArrayLike) -> Array:
        return self._eliminate(damping)[1]

    @lazy_jit
    def _solve(self, v: Array, damping: ArrayLike) -> tuple[Array, Array]:
        """Return the solution, with implicit derivatives, and whether the matrix is singular."""
        solve, log_det = LowRankMetric._eliminate(*jax.lax.stop_gradient((self, damping)))
        product = LowRankMetric(self.root, self.shift + jnp.asarray(damping, v.dtype)).mv
        x = jax.lax.custom_linear_solve(product, v, lambda _, u: solve(u), symmetric=True)
        return x, ~jnp.isfinite(log_det) & jnp.isfinite(v).all()

    def _eliminate(self, damping: ArrayLike) -> tuple[Solve, Array]:
        """Factor G + damping I, and return the map from v to the solution, and the log-determinant.

        Woodbury's identity divides by the shift, which may be tiny or 0. A root with k rows can
        make up for k such entries. So the k coordinates whose shifts are the smallest shares of the
        diagonal are left out of the identity, and solved through their Schur complement.
        """
        root, damping = jnp.asarray(self.root), jnp.asarray(damping, self.root.dtype)
        shares = (self.shift + damping) / or_one(self.diagonal() + damping)
        order = jnp.argsort(shares)
        few, rest = order[: len(root)], order[len(root) :]
        shift = jnp.asarray(self.shift)
        unit = 1 / jnp.sqrt(or_one(shift[rest] + damping))
        identity = jnp.eye(len(root), dtype=root.dtype)
        axes, triangle = jnp.linalg.qr(jnp.concatenate([(root[:, rest] * unit).T, identity]))
        axes, coupling = axes[: len(rest)], matmul(axes[len(rest) :].T, root[:, few])
        schur = DenseMetric(matmul(coupling.T, coupling) + jnp.diag(shift[few]))

        def solve(v: Array) -> Array:
            projected = matmul(unit * v[rest], axes)
            first = schur.solve(v[few] - matmul(projected, coupling), damping=damping)
            second = unit * (unit * v[rest] - matmul(axes, projected + matmul(coupling, first)))
            return jnp.zeros_like(first, shape=v.shape).at[order].set(jnp.append(first, second))

        logs = jnp.log(jnp.abs(triangle.diagonal())).sum() - jnp.log(unit).sum()
        is_definite = (shares[rest] > (damping == 0) * epsilon(root)).all()
        return solve, schur.log_det(damping=damping) + jnp.where(is_definite, 2 * logs, -jnp.inf)

    # The methods below serve fits. They raise a tiny shift to `_floor()`, and run on NumPy too.

    def factorize(self, scale: Array) -> Callable[[ArrayLike], Solve]:
        def with_damping(damping: ArrayLike) -> Solve:
            shift = self._floored(self.shift + damping * scale**2)
            return partial(solve_woodbury, woodbury(self.root, shift))

        return with_damping

    def invert(self) -> Inverse:
        """Invert by Woodbury's identity. The rank is that of G before tiny shifts are raised."""
        xp = namespace(self.root)
        unit, values, axes = _whiten(self.root, self._floored(self.shift))
        scaled_diagonal = 1 - matmul(axes**2, values**2 / (1 + values**2))
        frame = None
        if len(unit) <= MAX_FRAME_DIMENSION:
            shrink = matmul(axes * (1 - 1 / xp.sqrt(1 + values**2)), axes.T)
            frame = unit[:, None] * (xp.eye(len(unit), dtype=unit.dtype) - shrink)
        # Where the floor matters, the inverse would describe the floor and not the metric.
        floored = self.shift < self._floor()
        unidentified = floored & (scaled_diagonal > 1e-4) | xp.any(self.shift < 0)
        rank = len(unit) - xp.round(xp.sum(floored * scaled_diagonal)).astype(int)
        return Inverse(unit**2 * scaled_diagonal, frame, rank, unidentified)

    def _floored(self, shift: Array) -> Array:
        return namespace(shift).maximum(shift, self._floor())

    def _floor(self) -> Array:
        """Return the least shift that Woodbury's identity can divide by and keep some digits."""
        return epsilon(self.root) ** (2 / 3) * or_one(self.diagonal())


def woodbury(root: Array, shift: Array) -> tuple[Array, Array]:
    """Return u and S such that (rootᵀ root + diag(shift))⁻¹ = diag(u) (I − SᵀS) diag(u)."""
    unit, values, axes = _whiten(root, shift)
    return unit, (values / namespace(values).hypot(1, values))[:, None] * axes.T


def solve_woodbury(factors: tuple[Array, Array], v: Array) -> Array:
    """Apply that inverse to v, given the factors (u, S) from `woodbury`."""
    unit, rows = factors
    return unit * (unit * v - matmul(matmul(rows, unit * v), rows))


def _whiten(root: Array, shift: Array) -> tuple[Array, Array, Array]:
    """Return u = 1 / √shift, and the singular values and right singular vectors of root × u."""
    xp = namespace(root)
    unit = 1 / xp.sqrt(shift)
    axes, values, _ = xp.linalg.svd(finite_part(root * unit).T, full_matrices=False)
    return unit, values, axes
