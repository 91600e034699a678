"""The random effects' term of the joint loss, ½ (u − μ)ᵀ Q (u − μ), and its normaliser."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.data.rows import row_kernel
from dualflat.fitting.latent.laws import Law, Laws
from dualflat.metrics import SparseMetric
from dualflat.metrics.sparse import Factorisation, unit_vectors
from dualflat.metrics.sparsity import Sparsity
from dualflat.numerics.arrays import to_jax
from dualflat.numerics.control import PlainModule
from dualflat.numerics.derivatives import directional
from dualflat.numerics.errors import DomainError
from dualflat.numerics.tolerances import rounding_tolerance
from dualflat.staging.tracing import Staged


class Prior(PlainModule):
    """The quadratic form, as a function of all the flat parameters."""

    function: Staged
    effects: Array
    rows: Array
    columns: Array
    dtype: jnp.dtype = eqx.field(static=True)

    @classmethod
    def of(cls, laws: Laws) -> "Prior":
        indices = map(to_jax, (laws.effects, laws.rows, laws.columns))
        return cls(laws.function, next(indices), next(indices), next(indices), np.dtype(float))

    @row_kernel
    def law(self, point: Array) -> Law:
        return self.function(point)

    @row_kernel
    def pull(self, point: Array, means: Array, values: Array) -> Array:
        """The gradient of a weighted sum of the means and the precision's values."""
        return jax.vjp(lambda t: self.function(t)[:2], point)[1]((means, values))[0]

    @row_kernel
    def push(self, point: Array, frame: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        """The means and the precision's values, and their derivatives along each column."""
        along = partial(jax.jvp, lambda t: self.function(t)[:2], (point,))
        return jax.vmap(lambda v: along((v,)), 1, (None, 1))(frame)

    @row_kernel
    def _pull_along(
        self, point: Array, weights: tuple[Array, Array], frame: Array, changes: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        """`pull`, and its derivatives as the point and the weights change along each column."""

        def pull(t: Array, weights: tuple[Array, Array]) -> Array:
            return jax.vjp(lambda t: self.function(t)[:2], t)[1](weights)[0]

        along = partial(jax.jvp, pull, (point, weights))
        return jax.vmap(lambda *v: along(v), 1, (None, 1))(frame, changes)

    @row_kernel
    def loss(self, point: Array) -> Array:
        return self.terms(point).sum()

    def terms(self, point: Array) -> Array:
        """The terms of the quadratic form, one for each value of the precision."""
        return self._quadratic(point, *self.function(point)[:2])

    def expand(self, point: np.ndarray, frame: np.ndarray) -> tuple[np.ndarray, ...]:
        """The loss, its magnitude and gradient, the precision's values, and Hessian @ frame.

        Only the user's function is traced, since sums over indices are slow to compile.
        """
        effects, rows, columns = map(np.asarray, (self.effects, self.rows, self.columns))
        own = zip(*jax.device_get(self.push(point, frame)), strict=True)
        # The first line of each array holds its value, and the others hold its derivatives.
        means, values = (np.vstack([a, changes.T]) for a, changes in own)
        offsets = np.vstack([point, frame.T])
        offsets[:, effects] -= means
        halves = np.where(rows == columns, 0.5, 1)
        left, right = offsets.take(rows, 1), offsets.take(columns, 1)
        squares, scores = halves * _times(left, right), np.zeros_like(offsets)
        for places, other in (rows, right), (columns, left):
            for line, terms in zip(scores, halves * _times(values, other), strict=True):
                np.add.at(line, places, terms)
        weights = -scores.take(effects, 1), squares
        parts = tuple(a[0] for a in weights), frame, tuple(a[1:].T for a in weights)
        gradient, along = self._pull_along(point, *parts)
        terms = values[0] * squares[0]
        return terms.sum(), abs(terms).sum(), scores[0] + gradient, values[0], scores[1:].T + along

    @row_kernel
    def third_derivative(self, point: Array, frame: Array) -> Array:
        """The gradient of trace(frameᵀ Hessian frame)."""

        def curvature(t: Array, v: Array) -> Array:
            return directional(directional(lambda t: self.terms(t).sum(), v), v)(t)

        return jax.grad(lambda t: jax.vmap(curvature, (None, 1))(t, frame).sum())(point)

    def _quadratic(self, point: Array, means: Array, values: Array) -> Array:
        offsets = point - jnp.zeros(point.size).at[self.effects].add(means)
        halves = jnp.where(self.rows == self.columns, 0.5, 1)
        return halves * values * offsets[self.rows] * offsets[self.columns]


def _times(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The product rule, for arrays whose first line is a value and whose others are derivatives."""
    product = a * b[0]
    product[1:] += a[0] * b[1:]
    return product


class Normaliser:
    """The pseudo-determinant of the precision, whose null space must not change."""

    def __init__(self, laws: Laws, size: int, values: Any, generic_values: Any):
        """Find the null space from the precision's values at the start and at an arbitrary point.

        The start alone can mislead, since a weight of 1e-14 there looks like no weight at all.
        """
        self._sparsity = Sparsity(size, laws.rows, laws.columns, np.zeros(0, int))
        self._places = self._sparsity.places(laws.rows, laws.columns)
        self.cost = self._sparsity.elimination.cost
        self._last: Factorisation | None = None
        factor = self._factored(self._matrix(values))
        if (factor.pivots < 0).any():
            raise DomainError("A precision matrix has a negative eigenvalue at the start.")
        self.rank = int(np.sum(factor.pivots > 0))
        if self.is_outranked_by(generic_values):
            values, factor = generic_values, self._factored(self._matrix(generic_values))
        self._is_kept, precision = factor.pivots > 0, self._matrix(values)
        self.rank = int(self._is_kept.sum())
        is_flat = ~self._is_kept[laws.effects] & (precision.diagonal()[laws.effects] != 0)
        flat = unit_vectors(size, laws.effects[is_flat])
        if flat.size:
            flat -= factor.solve(precision.product(flat))
        self._flat = flat
        self._unheld = laws.effects[precision.diagonal()[laws.effects] == 0]
        self._constant = np.linalg.slogdet(flat.T @ flat)[1]

    def null_space(self) -> np.ndarray:
        """Return orthonormal columns that span the directions of no precision."""
        return np.hstack([np.linalg.qr(self._flat)[0], unit_vectors(len(self._flat), self._unheld)])

    def is_outranked_by(self, values: np.ndarray) -> bool:
        """Whether the precision with these values is a valid one, with a smaller null space."""
        if self.rank == len(np.unique(self._sparsity.rows[self._places])):
            return False
        pivots = self._factored(self._matrix(values)).pivots
        return bool((pivots >= 0).all() and np.sum(pivots > rounding_tolerance(pivots)) > self.rank)

    def factor(self, values: Any) -> Factorisation:
        return self._factored(self._matrix(values).restricted(self._is_kept))

    def log_det(self, factor: Factorisation) -> float:
        is_regular = (factor.pivots[self._is_kept] > 0).all()
        return factor.log_det + self._constant if is_regular else np.nan

    def slopes(self, factor: Factorisation) -> np.ndarray:
        """The gradient of `log_det` in the precision's values."""
        return (self._sparsity.multiplicity * factor.selected_inverse())[self._places]

    def _factored(self, precision: SparseMetric) -> Factorisation:
        """Most precisions change only by a scale, and are then factored only once."""
        self._last = precision.factor(like=self._last)
        return self._last

    def _matrix(self, values: np.ndarray) -> SparseMetric:
        placed = np.bincount(self._places, values, len(self._sparsity.rows))
        return SparseMetric(self._sparsity, placed, np.zeros((self._sparsity.size, 0)))
