"""The random effects' negative log-density: ½ (u − μ)ᵀ Q (u − μ) − ½ log det Q, up to a constant.

The mean μ and the sparse precision Q are functions of the flat parameters. Q is stored as the
values in its lower triangle.
"""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.data.rows import row_kernel
from dualflat.fitting.latent.random_effects import MeansAndPrecision, RandomEffects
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
    """The quadratic form ½ (u − μ)ᵀ Q (u − μ), as a function of all the flat parameters."""

    function: Staged
    """The function from the flat parameters to a `MeansAndPrecision`."""
    effects: Array
    """The indices of u."""
    rows: Array
    columns: Array
    """The row and the column of each stored value of Q."""
    dtype: jnp.dtype = eqx.field(static=True)

    @classmethod
    def of(cls, random: RandomEffects) -> "Prior":
        effects, rows, columns = map(to_jax, (random.indices, random.rows, random.columns))
        return cls(random.function, effects, rows, columns, np.dtype(float))

    @row_kernel
    def at(self, point: Array) -> MeansAndPrecision:
        """Return μ and the values of Q."""
        return self.function(point)

    @row_kernel
    def vjp(self, point: Array, of_means: Array, of_precision: Array) -> Array:
        """Return the gradient of `of_means` · μ + `of_precision` · the values of Q."""
        return self._vjp(point, (of_means, of_precision))

    @row_kernel
    def jvp(self, point: Array, axes: Array) -> tuple[MeansAndPrecision, MeansAndPrecision]:
        """Return μ and the values of Q, and their derivatives along each column of `axes`."""
        return jax.vmap(lambda v: jax.jvp(self.function, (point,), (v,)), 1, (None, 1))(axes)

    def _vjp(self, point: Array, weights: tuple[Array, Array]) -> Array:
        return jax.vjp(self.function, point)[1](MeansAndPrecision(*weights))[0]

    @row_kernel
    def _jvp_of_vjp(
        self, point: Array, weights: tuple[Array, Array], axes: Array, changes: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        """Return `vjp`, and its derivatives as the point and the weights move along each column."""
        along = partial(jax.jvp, self._vjp, (point, weights))
        return jax.vmap(lambda *v: along(v), 1, (None, 1))(axes, changes)

    @row_kernel
    def loss(self, point: Array, precision: Array) -> Array:
        return self.terms(point, precision).sum()

    def terms(self, point: Array, precision: Array | None = None) -> Array:
        """Return the terms of the quadratic form, one for each stored value of Q.

        Pass the `precision` that was found at the mode if the terms are to be compared with what
        was computed there. Near a singular covariance, the rounding in the user's function decides
        Q, and it differs between compiled functions.
        """
        means, computed = self.function(point)
        precision = computed if precision is None else precision
        offsets = point - jnp.zeros(point.size).at[self.effects].add(means)
        halves = jnp.where(self.rows == self.columns, 0.5, 1)
        return halves * precision * offsets[self.rows] * offsets[self.columns]

    def expand(self, point: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the loss, its terms' total size, its gradient, Q's values, and Hessian @ axes.

        The sums over indices are differentiated by hand on NumPy, since they are slow to compile.
        The first row of each array below holds its value, and the others hold its derivatives.
        """
        effects, rows, columns = map(np.asarray, (self.effects, self.rows, self.columns))
        with_derivatives = zip(*jax.device_get(self.jvp(point, axes)), strict=True)
        means, precision = (np.vstack([value, changes.T]) for value, changes in with_derivatives)
        offsets = np.vstack([point, axes.T])
        offsets[:, effects] -= means
        halves = np.where(rows == columns, 0.5, 1)
        left, right = offsets.take(rows, 1), offsets.take(columns, 1)
        # The loss has the derivatives `squares` in Q's values, and `scores` = Q (u − μ) in u.
        squares, scores = halves * _product_rule(left, right), np.zeros_like(offsets)
        for indices, other in (rows, right), (columns, left):
            for score, terms in zip(scores, halves * _product_rule(precision, other), strict=True):
                np.add.at(score, indices, terms)
        weights = -scores.take(effects, 1), squares
        gradient, products = self._jvp_of_vjp(
            point, tuple(a[0] for a in weights), axes, tuple(a[1:].T for a in weights)
        )
        terms, gradient = precision[0] * squares[0], scores[0] + gradient
        return terms.sum(), abs(terms).sum(), gradient, precision[0], scores[1:].T + products

    @row_kernel
    def third_derivative(self, point: Array, axes: Array) -> Array:
        """Return the gradient of trace(axesᵀ Hessian axes)."""

        def curvature(t: Array, v: Array) -> Array:
            return directional(directional(lambda t: self.terms(t).sum(), v), v)(t)

        return jax.grad(lambda t: jax.vmap(curvature, (None, 1))(t, axes).sum())(point)


def _product_rule(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Multiply two arrays whose first row is a value, and whose other rows are its derivatives."""
    product = a * b[0]
    product[1:] += a[0] * b[1:]
    return product


class PseudoDeterminant:
    """The product of the nonzero eigenvalues of Q, whose null space must be constant.

    Pivots that are 0 are dropped from the Cholesky factorisation. The product of the others differs
    from the pseudo-determinant by a constant factor, which depends only on the null space.

    Attributes:
        rank: The rank of Q.
        cost: The estimated cost of one factorisation.
    """

    def __init__(self, random: RandomEffects, size: int, values: Any, generic_values: Any):
        """Find the null space from Q's `values` at the start, and those at an arbitrary point.

        The start alone can mislead, since a weight of 1e-14 there looks like no weight at all.
        """
        self._sparsity = Sparsity(size, random.rows, random.columns, np.zeros(0, int))
        self._places = self._sparsity.places(random.rows, random.columns)
        self.cost = self._sparsity.elimination.cost
        self._last: Factorisation | None = None
        factor = self._factor(self._matrix(values))
        if (factor.pivots < 0).any():
            raise DomainError("A precision matrix has a negative eigenvalue at the start.")
        self.rank = int(np.sum(factor.pivots > 0))
        if self.has_higher_rank(generic_values):
            values, factor = generic_values, self._factor(self._matrix(generic_values))
        self._is_kept, precision = factor.pivots > 0, self._matrix(values)
        self.rank = int(self._is_kept.sum())

        # Each dropped pivot gives a null vector. One with a zero diagonal is a coordinate axis.
        is_axis = precision.diagonal()[random.indices] == 0
        self._null_axes = random.indices[is_axis]
        null = unit_vectors(size, random.indices[~self._is_kept[random.indices] & ~is_axis])
        if null.size:
            null -= factor.solve(precision.product(null))
        self._null_vectors, self._log_constant = null, np.linalg.slogdet(null.T @ null)[1]

    def null_space(self) -> np.ndarray:
        """Return an orthonormal basis of the effects' directions that have a flat prior."""
        axes = unit_vectors(self._sparsity.size, self._null_axes)
        return np.hstack([np.linalg.qr(self._null_vectors)[0], axes])

    def has_higher_rank(self, values: np.ndarray) -> bool:
        """Return whether these values give a valid precision whose rank exceeds `rank`."""
        if self.rank == len(np.unique(self._sparsity.rows[self._places])):
            return False
        pivots = self._factor(self._matrix(values)).pivots
        return bool((pivots >= 0).all() and np.sum(pivots > rounding_tolerance(pivots)) > self.rank)

    def factor(self, values: Any) -> Factorisation:
        """Return the factorisation of the Q with these values, without the dropped pivots."""
        return self._factor(self._matrix(values).restricted(self._is_kept))

    def log_det(self, factor: Factorisation) -> float:
        """Return the log of the pseudo-determinant, or NaN if Q has lost some of its rank."""
        has_full_rank = (factor.pivots[self._is_kept] > 0).all()
        return factor.log_det + self._log_constant if has_full_rank else np.nan

    def gradient(self, factor: Factorisation) -> np.ndarray:
        """Return the gradient of `log_det` in the values of Q."""
        return (self._sparsity.multiplicity * factor.selected_inverse())[self._places]

    def _factor(self, precision: SparseMetric) -> Factorisation:
        """Factor a matrix. The last factor is reused if only scales have changed, as is usual."""
        self._last = precision.factor(like=self._last)
        return self._last

    def _matrix(self, values: np.ndarray) -> SparseMetric:
        placed = np.bincount(self._places, values, len(self._sparsity.rows))
        return SparseMetric(self._sparsity, placed, np.zeros((self._sparsity.size, 0)))
