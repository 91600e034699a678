"""Finds the role of each parameter of a mixed model: a random effect, a variance, a coefficient.

The user annotates nothing but the effects. The other roles follow from which derivatives are 0 at
an arbitrary point near the start, and they are found once for each fit.
"""

from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.data.rows import Rows, over_rows
from dualflat.distributions import Distribution
from dualflat.fitting.latent.prior import Prior, PseudoDeterminant
from dualflat.fitting.latent.random_effects import RandomEffects
from dualflat.fitting.sparse.rows import SparseRows
from dualflat.fitting.terms import RowSum
from dualflat.metrics.sparse import unit_vectors
from dualflat.numerics.errors import DomainError
from dualflat.numerics.linalg import generic
from dualflat.numerics.tolerances import rounding_tolerance
from dualflat.staging.slots import Slots


def jittered(point: Any, share: float = 1e-10) -> Any:
    """Return an arbitrary nearby point with the same signs, at which nothing is 0 by accident.

    The default relative change is so small that no link overflows, even on the square of a year.
    """
    return point + share * abs(generic(point.shape, point.dtype)) * np.where(point == 0, 1, point)


class MixedStructure:
    """The parts of a mixed model's joint loss, with masks for the roles of its flat parameters.

    Attributes:
        rows: The negative log-likelihood of the data, given the effects.
        prior: The quadratic form in the negative log-density of the effects.
        determinant: The determinant of their precision, which normalises that density.
        is_effect: The random effects.
        in_rows: The parameters that the model of the rows reads.
        in_means: The parameters that the means of the effects read.
        in_precision: The parameters that their precision reads.
        is_variance: The variance parameters, which only set how much the effects vary. They are in
            the precision, or are factors on the effects in the model, as `s` is in `s * u[g]`.
        probe: An arbitrary point very near the start.
        generic_point: The start, with values near ½ for the parameters of the precision.
    """

    def __init__(self, rows: RowSum, slots: Slots, random: RandomEffects, start: np.ndarray):
        self.random, self.prior, self.size = random, Prior.of(random), start.size
        self.is_effect = np.isin(np.arange(self.size), random.indices)
        self.probe = jittered(start)
        means, precision = self.prior.at(self.probe)
        if not all(np.isfinite(a).all() for a in (means, precision, *self.prior.at(start))):
            random.check_domain(start)
            raise DomainError("The distributions that `random` gives are not finite at the start.")
        weights = [generic(a.shape, a.dtype) for a in (means, precision)]
        self.in_means = self.prior.vjp(self.probe, weights[0], 0 * precision) != 0
        self.in_precision = self.prior.vjp(self.probe, 0 * means, weights[1]) != 0
        if self.in_precision[random.indices].any():
            raise ValueError("The variance of a random effect must not depend on random effects.")
        self.read_by_prior = np.flatnonzero(self.in_means | self.in_precision)
        self.rows = SparseRows(rows, slots, (random.rows, random.columns), self.read_by_prior)
        halves = jittered(np.full(self.size, 0.5), 0.1)
        self.generic_point = np.where(self.in_precision, halves, start)
        generic_precision = self.prior.at(self.generic_point).precision
        self.determinant = PseudoDeterminant(random, self.size, precision, generic_precision)

        # A parameter that acts only through the effects has no slope once they are at their means.
        self.in_rows, acts_directly = (
            self.rows.hessian(point, self.is_effect).gradient != 0
            for point in (self.probe, self.at_means(self.probe))
        )
        has_other_role = acts_directly | self.in_means | self.is_effect
        self.is_variance = (self.in_precision | self.in_rows) & ~has_other_role

    @cached_property
    def effect_counts(self) -> np.ndarray:
        """For each parameter, the number of effects whose precision it changes, but at least 1."""
        point, other = jittered(self.probe, 1e-2), jittered(self.probe + 1e-3, 2e-2)
        counts, precision = np.ones(self.size), self.prior.at(point).precision
        for index in np.flatnonzero(self.in_precision):
            moved = np.where(np.arange(self.size) == index, other, point)
            has_changed = self.prior.at(moved).precision != precision
            counts[index] = max(len(np.unique(self.random.rows[has_changed])), 1)
        return counts

    def has_full_precision(self, point: np.ndarray) -> bool:
        """Return whether the effects' precision has its full rank at this point."""
        factor = self.determinant.factor(self.prior.at(point).precision)
        return bool(np.isfinite(self.determinant.log_det(factor)))

    def at_means(self, point: np.ndarray) -> np.ndarray:
        """Return the point with each random effect at its mean."""
        point = point.copy()
        for _ in self.random.leaves:  # A mean may be another leaf's effect, and so on down.
            point[self.random.indices] = self.prior.at(point).means
        return point

    def at_means_jacobian(self, point: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Return the derivatives of `at_means` in the parameters at `indices`, as columns."""
        jacobian = unit_vectors(self.size, indices)
        for _ in self.random.leaves if self.in_means.any() else ():
            jacobian[self.random.indices] = self.prior.jvp(point, jacobian)[1].means
        return jacobian

    def coefficients(self) -> np.ndarray:
        """Return which parameters are coefficients of the response's mean, as REML needs to know.

        A coefficient moves the mean, and moves only those parameters of the response that some
        effect moves too. A gamma's shape or a beta's precision fails one of the two tests.
        """
        if not isinstance(self.rows.whole.observation.model.output_shapes, Distribution):
            raise TypeError(
                "`reml=True` needs one of dualflat's distributions, in which it can tell the "
                "coefficients of the mean from a dispersion. For another response, name the "
                "coefficients in `random`, with the flat prior `dfl.Precision(np.zeros((k, k)))`."
            )
        gradients = _response_gradients(self.rows.whole, self.at_means(self.probe))
        of_fields, of_mean = map(np.asarray, gradients)
        is_random_field = of_fields[:, self.is_effect].any(1)
        is_beside_effects = of_fields[is_random_field].any(0) & ~of_fields[~is_random_field].any(0)
        keeps_mean = abs(of_mean.sum(0)) <= rounding_tolerance(of_mean) * abs(of_mean).sum(0)
        is_coefficient = self.in_means | (is_beside_effects & ~keeps_mean)
        return is_coefficient & ~self.in_precision & ~self.is_effect


@over_rows
def _response_gradients(rows: Any, point: Array) -> tuple[Array, Array]:
    """Return two gradients for each field of the response, such as a normal's `loc` and `scale`.

    The first is the gradient of the field itself, and the second is the part of the mean's gradient
    that passes through it. The rows are summed with arbitrary weights, so that nothing cancels.
    """

    def arbitrary(like: Array, chunk: Rows) -> Array:
        weights = jnp.expand_dims(chunk.weights, range(1, like.ndim))
        return weights * jnp.where(jnp.isfinite(like), generic(like.shape, like.dtype), 0)

    def of_chunk(chunk: Rows) -> tuple[Array, Array]:
        p, pull = jax.vjp(lambda t: jax.vmap(rows.observation.model, (None, 0))(t, chunk.x), point)
        mean, pull_mean = jax.vjp(jax.vmap(lambda p: p.rough().mean), p)

        def by_field(cotangent: Any) -> Array:
            fields, layout = jax.tree.flatten(cotangent)

            def pull_one(index: Array) -> Array:
                alone = [jnp.where(i == index, field, 0) for i, field in enumerate(fields)]
                return pull(jax.tree.unflatten(layout, alone))[0]

            return jax.vmap(pull_one)(jnp.arange(len(fields)))

        of_fields = by_field(jax.tree.map(lambda field: arbitrary(field, chunk), p))
        of_mean = by_field(pull_mean(arbitrary(mean, chunk))[0])
        # A response with no mean, such as a Cauchy, gets NaN, which counts as moving the mean.
        return of_fields, jnp.where(jnp.isfinite(mean).any(), of_mean, jnp.nan)

    return rows.table.reduce(of_chunk, rows.chunk_size)
