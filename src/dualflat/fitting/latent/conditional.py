"""The distribution of a mixed model's coefficients and random effects, given its variances.

It is the Gaussian of Henderson's mixed-model equations, which is exact in a linear mixed model.
Predictions, residuals, the bootstrap and Satterthwaite's degrees of freedom all read it.

A *root* of a covariance C is a matrix R with C = R Rᵀ. R times standard normal numbers is a draw.
The *inner* parameters are those that are integrated out, and the *outer* ones are the rest.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
import scipy
from jax import Array

from dualflat.distributions import Distribution
from dualflat.fitting.latent.integral import Evaluation
from dualflat.fitting.latent.marginal import Marginal
from dualflat.fitting.latent.random_effects import RandomEffects
from dualflat.fitting.small_sample import VarianceComponents
from dualflat.metrics.sparse import unit_vectors
from dualflat.numerics.errors import ConvergenceError
from dualflat.numerics.linalg import epsilon, inverse_cholesky
from dualflat.numerics.special import LOG_2PI

_STEP_RANGE = 1e-4, 3e-2
"""The limits of a forward difference's step in the variance parameters, in their standard errors.
It is long where rounding is large, as at a singular covariance."""
_FEW_PARAMETERS = 128
"""Up to so many, the random effects get Satterthwaite's degrees of freedom too. That takes a dense
matrix for each variance parameter, and matters less as the data grow."""


def satterthwaite_indices(random: RandomEffects) -> tuple[int, ...]:
    """Return the indices of the user's parameters that get degrees of freedom of their own."""
    indices = np.arange(random.given.start.size)
    is_large = len(indices) > _FEW_PARAMETERS
    return tuple((np.setdiff1d(indices, random.indices) if is_large else indices).tolist())


@dataclass(frozen=True, eq=False)
class Conditional:
    """The Gaussian around the estimate of the coefficients and effects, at fixed variances."""

    marginal: Marginal
    evaluation: Evaluation
    outer_root: np.ndarray
    """A root of the covariance of the outer parameters. Fixed ones have rows of zeros."""

    @cached_property
    def is_coefficient(self) -> np.ndarray:
        """Which parameters are free coefficients of the mean, as far as the response shows it."""
        joint = self.evaluation.joint
        structure, is_free = joint.structure, np.zeros(joint.size, bool)
        is_free[joint.outer] = self.outer_root.any(1)
        is_ours = isinstance(structure.rows.whole.observation.model.output_shapes, Distribution)
        is_outer = is_free & (is_ours and is_free.any() and structure.coefficients())
        return is_outer | (joint.is_inner & ~structure.is_effect)

    def root_among(self, is_wanted: Any) -> np.ndarray:
        """Return a triangular root of the wanted outer parameters' covariance.

        `is_wanted` is a mask over all parameters. The root has a row for every outer one.
        """
        is_kept = is_wanted[self.evaluation.joint.outer] & self.outer_root.any(1)
        root = np.zeros((len(is_kept), is_kept.sum()))
        root[is_kept] = np.linalg.qr(self.outer_root[is_kept].T).R.T
        return root

    @cached_property
    def variance_root(self) -> np.ndarray:
        """A root of the covariance of the outer parameters other than coefficients."""
        return self.root_among(~self.is_coefficient)

    @cached_property
    def coefficient_root(self) -> np.ndarray:
        """A root, over all parameters, for the outer coefficients and the modes that follow."""
        evaluation = self.evaluation
        columns = evaluation.mode_jacobian @ self.root_among(self.is_coefficient)
        if not columns.size:
            return columns
        rows = evaluation.joint.structure.rows.root_along(evaluation.mode.point, columns)
        return columns @ inverse_cholesky(rows.T @ rows + self._prior_precision(columns))

    @property
    def dimension(self) -> int:
        """The number of standard normal numbers in a draw."""
        return len(self.evaluation.joint.inner) + self.coefficient_root.shape[1]

    def deviations(self, normals: np.ndarray) -> np.ndarray:
        """Return draws less their mean, as columns, from columns of standard normal numbers."""
        count, evaluation = self.coefficient_root.shape[1], self.evaluation
        of_inner = evaluation.joint.embed(evaluation.factor.colour(normals[count:]))
        return self.coefficient_root @ normals[:count] + of_inner

    def draw(self, key: Array) -> np.ndarray:
        """Return one draw of the flat parameters, with the effects in the user's coordinates."""
        normals = np.asarray(jax.random.normal(key, (self.dimension, 1)))
        point = self.evaluation.mode.point[:, None] + self.deviations(normals)
        return self.evaluation.joint.structure.random.frames.multiply(point)[:, 0]

    def redrawn(self, key: Array) -> np.ndarray:
        """Return the estimate with fresh effects from their fitted distribution, for a bootstrap.

        A leaf whose distribution is improper, such as a smooth, keeps its fitted values.
        """
        structure, mode = self.evaluation.joint.structure, self.evaluation.mode
        random, point = structure.random, mode.point.copy()
        normals = np.asarray(jax.random.normal(key, (point.size, 1)))
        offsets = structure.determinant.factor(mode.precision).colour(normals)[random.indices, 0]
        flat, is_drawn = structure.determinant.null_space(), np.zeros(point.size, bool)
        for leaf in random.leaves.values():
            is_drawn[leaf] = not flat[leaf].any()
        for _ in random.leaves:  # A mean may be another leaf's effect.
            fresh = structure.prior.at(point).means + offsets
            point[random.indices] = np.where(is_drawn[random.indices], fresh, point[random.indices])
        return point

    def residual_freedom(self, of_effects: float) -> float:
        """Return the residual degrees of freedom, or ∞ if no dispersion is estimated.

        They are the observations, less the coefficients and the effects' degrees of freedom.
        """
        structure = self.evaluation.joint.structure
        is_dispersion = structure.in_rows & ~structure.is_variance & ~self.is_coefficient
        if not self.root_among(is_dispersion).size:
            return np.inf
        table = structure.rows.whole.table
        count = float(table.total) * np.prod(table.y.shape[1:])
        return max(count - of_effects - self.is_coefficient.sum(), 1)

    def neighbours(self, step: float) -> Iterator[tuple[float, "Conditional"]]:
        """For each column of `variance_root`, yield a step along it and the distribution there.

        The step is backwards if the model's domain ends ahead.
        """
        outer = self.evaluation.mode.point[self.evaluation.joint.outer]
        for axis in self.variance_root.T:
            for length in step, -step:
                if (moved := self.marginal.integral.evaluate(outer + length * axis)) is not None:
                    break
            else:
                raise ConvergenceError("The random effects have no mode beside the estimate.")
            other = replace(self, evaluation=moved)
            vars(other)["is_coefficient"] = self.is_coefficient  # This fills its cache.
            yield length, other

    def small_sample(self) -> VarianceComponents:
        """Return what Satterthwaite's method needs: the covariance's slopes in the variances."""
        joint = self.evaluation.joint
        indices = satterthwaite_indices(joint.structure.random)
        rounding = epsilon(self.outer_root) * self.evaluation.magnitude
        root, log_volume = self._root_at(indices), self._log_volume()
        steps, changes, bias = [], [], []
        for step, other in self.neighbours(np.clip(rounding**0.5, *_STEP_RANGE)):
            steps.append(step)
            changes.append((other._root_at(indices) - root) / step)
            bias.append((other._log_volume() - log_volume) / step)
        # The variance parameters' own errors get columns too, which count as constant.
        of_variances = (unit_vectors(joint.size, joint.outer) @ self.variance_root)[list(indices)]
        slopes = np.reshape(changes, (len(steps), *root.shape))
        slopes = np.pad(slopes, [(0, 0), (0, 0), (0, of_variances.shape[1])])
        root = np.hstack([root, of_variances])
        fields: Any = np.array(bias), indices, root, slopes, np.array(steps)
        return VarianceComponents(*fields)

    def _root_at(self, indices: tuple[int, ...]) -> np.ndarray:
        """Return a root of the covariance among the user's parameters at `indices`."""
        joint, factor = self.evaluation.joint, self.evaluation.factor
        is_wanted = np.isin(joint.inner, indices)
        if is_wanted.all():
            inner = factor.colour(np.eye(len(joint.inner)))
        elif is_wanted.any():  # The pooled information takes out collinearity before the solve.
            axes = unit_vectors(joint.size, joint.inner[is_wanted])
            pooled = joint.structure.rows.root_along(self.evaluation.mode.point, axes)
            axes = (axes @ pooled.T)[joint.inner]
            inner = factor.solve(axes)
            inner = inner @ inverse_cholesky(axes.T @ inner)
        else:
            inner = np.zeros((len(joint.inner), 0))
        whole = np.hstack([joint.embed(inner), self.coefficient_root])
        return joint.structure.random.frames.multiply(whole)[list(indices)]

    def _log_volume(self) -> float:
        """Return ½ log det of the outer coefficients' covariance, up to a constant."""
        joint = self.evaluation.joint
        # Their rows of `coefficient_root` are a constant triangle times one that varies.
        product = self.coefficient_root[self.is_coefficient & ~joint.is_inner]
        constant = self.root_among(self.is_coefficient)[self.is_coefficient[joint.outer]]
        varying = scipy.linalg.solve_triangular(constant, product, lower=True)
        return np.log(abs(varying.diagonal())).sum()

    def shrinkage(self, gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the covariance of the linear functions with these gradients, and the prior's part.

        The rest of it is the sampling covariance of their shrunken estimates.
        """
        frames, root = self.evaluation.joint.structure.random.frames, self.coefficient_root
        pulled = frames.multiply(gradients.T, is_transposed=True)
        columns = self.evaluation.solve(pulled) + root @ (root.T @ pulled)
        return pulled.T @ columns, self._prior_precision(columns)

    def flat_directions(self) -> tuple[int, float]:
        """Count the effects' directions that have a flat prior, such as a smooth's straight line.

        Returns:
            Their number, and what maximising over them, in place of integrating, adds to the
            log-likelihood.
        """
        joint = self.evaluation.joint
        flat = joint.structure.determinant.null_space()[joint.inner]
        if not (count := flat.shape[1]):
            return 0, 0.0
        log_det = np.linalg.slogdet(flat.T @ self.evaluation.factor.solve(flat))[1]
        return count, -(log_det + count * LOG_2PI) / 2

    def _prior_precision(self, columns: np.ndarray) -> np.ndarray:
        """Return Dᵀ Q D, where D holds the change of u − μ along each of the columns."""
        structure, mode = self.evaluation.joint.structure, self.evaluation.mode
        random, offsets = structure.random, columns.copy()
        if structure.in_means.any():
            offsets[random.indices] -= structure.prior.jvp(mode.point, columns)[1].means
        values = mode.precision * np.where(random.rows == random.columns, 0.5, 1)
        shape = structure.size, structure.size
        lower = scipy.sparse.coo_array((values, (random.rows, random.columns)), shape)
        half = offsets.T @ (lower @ offsets)
        return half + half.T
