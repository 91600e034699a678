"""The distribution of a mixed model's coefficients and random effects, given its variances."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
import scipy
from jax import Array

from dualflat.distributions import Distribution
from dualflat.fitting.latent.integral import Evaluation
from dualflat.fitting.latent.laws import Laws
from dualflat.fitting.latent.marginal import Marginal
from dualflat.fitting.small_sample import VarianceComponents
from dualflat.metrics.sparse import unit_vectors
from dualflat.numerics.linalg import inverse_cholesky
from dualflat.numerics.special import LOG_2PI

_STEP = 1e-4
"""The step of a forward difference in the variance parameters, in their standard errors."""
_FEW_PARAMETERS = 128
"""Up to so many, the random effects get Satterthwaite's degrees of freedom too. That takes a dense
matrix for each variance parameter, and matters less as the data grow."""


def covered_places(laws: Laws) -> tuple[int, ...]:
    """Return the user's parameters that get degrees of freedom of their own."""
    places = np.arange(laws.given.start.size)
    is_large = len(places) > _FEW_PARAMETERS
    return tuple((np.setdiff1d(places, laws.effects) if is_large else places).tolist())


@dataclass(frozen=True, eq=False)
class Conditional:
    """A Gaussian around the estimate, which is exact in a linear mixed model.

    A root is a matrix with a row for each flat parameter, whose columns times standard normal
    numbers give a draw.
    """

    marginal: Marginal
    found: Evaluation
    frame: np.ndarray
    """A root of the covariance of the outer parameters."""

    @cached_property
    def is_coefficient(self) -> np.ndarray:
        """Which parameters are coefficients of the mean. Another library's response has none."""
        joint = self.found.joint
        structure, is_own = joint.structure, np.zeros(joint.size, bool)
        is_own[joint.outer] = self.frame.any(1)
        response = structure.rows.whole.observation.model.output_shapes
        is_own &= isinstance(response, Distribution) and is_own.any() and structure.coefficients()
        return is_own | (joint.is_inner & ~structure.is_effect)

    @cached_property
    def variance_root(self) -> np.ndarray:
        """A root of the covariance of the outer parameters that are no coefficients."""
        return self.root_among(~self.is_coefficient)

    def root_among(self, is_wanted: Any) -> np.ndarray:
        """Return a root of some outer parameters' covariance, with a row for each outer one."""
        is_own = is_wanted[self.found.joint.outer] & self.frame.any(1)
        root = np.zeros((len(is_own), is_own.sum()))
        root[is_own] = np.linalg.qr(self.frame[is_own].T).R.T
        return root

    @cached_property
    def coefficient_root(self) -> np.ndarray:
        """The root for the outer coefficients, which the inner parameters follow."""
        return self._whitened(self.found.lift @ self.root_among(self.is_coefficient))

    @property
    def dimension(self) -> int:
        """The number of standard normal numbers in a draw."""
        return len(self.found.joint.inner) + self.coefficient_root.shape[1]

    def deviations(self, normals: np.ndarray) -> np.ndarray:
        """Return draws less their mean, as columns, from columns of standard normal numbers."""
        count, inner = self.coefficient_root.shape[1], self.found.factor.colour
        of_inner = self.found.joint.among_all(inner(normals[count:]))
        return self.coefficient_root @ normals[:count] + of_inner

    def draw(self, key: Array) -> np.ndarray:
        """Return one draw, with the user's own effects in place of those in a frame."""
        normals = np.asarray(jax.random.normal(key, (self.dimension, 1)))
        point = self.found.mode.point[:, None] + self.deviations(normals)
        return self.found.joint.structure.laws.frames.multiplied(point)[:, 0]

    def residual_freedom(self, of_effects: float) -> float:
        """Return the observations beyond the coefficients and the effects' degrees of freedom, or
        ∞ if the response has no dispersion that they estimate."""
        joint = self.found.joint
        structure, table = joint.structure, joint.structure.rows.whole.table
        is_dispersion = structure.in_rows & ~structure.is_variance & ~self.is_coefficient
        if not self.root_among(is_dispersion).size:
            return np.inf
        count = float(table.total) * np.prod(table.y.shape[1:])
        return max(count - of_effects - self.is_coefficient.sum(), 1)

    def moved(self, step: np.ndarray) -> "Conditional | None":
        """Return it after a step in the outer parameters, or `None` if that finds no mode."""
        found = self.marginal.integral.find(self.found.mode.point[self.found.joint.outer] + step)
        if found is None:
            return None
        other = replace(self, found=found)
        vars(other)["is_coefficient"] = self.is_coefficient
        return other

    def redrawn(self, key: Array) -> np.ndarray:
        """Return the estimate with fresh effects from their fitted distribution.

        A leaf whose distribution is improper, such as a smooth, keeps its fitted values.
        """
        structure, point = self.found.joint.structure, self.found.mode.point.copy()
        normaliser, laws = structure.normaliser, structure.laws
        normals = np.asarray(jax.random.normal(key, (point.size, 1)))
        offsets = normaliser.factor(self.found.mode.precision).colour(normals)[:, 0]
        flat, is_drawn = normaliser.null_space(), np.zeros(point.size, bool)
        for indices in laws.leaves.values():
            is_drawn[indices] = not flat[indices].any()
        for _ in laws.leaves:  # A mean may be another leaf's effect.
            fresh = structure.prior.law(point).means + offsets[laws.effects]
            point[laws.effects] = np.where(is_drawn[laws.effects], fresh, point[laws.effects])
        return point

    def small_sample(self) -> VarianceComponents:
        """Return the slopes of the covariance in the variance parameters, by differences."""
        found, joint, laws = self.found, self.found.joint, self.found.joint.structure.laws
        places, point = covered_places(laws), found.mode.point
        is_covered = np.isin(joint.inner, places)
        if is_covered.all():
            inner = found.factor.colour(np.eye(len(joint.inner)))
        else:  # The pooled information takes out the covariates' collinearity before the solve.
            axes = unit_vectors(joint.size, joint.inner[is_covered])
            axes = axes @ joint.structure.rows.root_along(point, axes).T if axes.size else axes
            inner = found.factor.solve(axes[joint.inner])
        root = self._whitened(np.hstack([joint.among_all(inner), self.coefficient_root]))
        width, here = root.shape[1], self._information(point, root)
        steps = _STEP * (found.lift @ self.variance_root).T
        changes = [(here - self._information(point + step, root)) / _STEP for step in steps]
        slopes: Any = np.reshape(changes, (len(steps), width, width))
        bias = slopes.diagonal(0, 1, 2)[:, inner.shape[1] :].sum(1) / 2
        others = unit_vectors(joint.size, joint.outer) @ self.variance_root
        whole: Any = np.hstack([laws.frames.multiplied(root), others])
        return VarianceComponents(bias, places, whole[list(places)], slopes)

    def shrinkage(self, gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the covariance of some linear functions, and the part that the effects' own
        distribution accounts for. The rest is the covariance of their estimates."""
        joint, laws = self.found.joint, self.found.joint.structure.laws
        pulled, root = (
            laws.frames.multiplied(gradients.T, is_transposed=True),
            self.coefficient_root,
        )
        columns = joint.among_all(self.found.factor.solve(pulled[joint.inner]))
        columns += root @ (root.T @ pulled)
        return pulled.T @ columns, self._penalty(self.found.mode.point, columns)

    def flat_directions(self) -> tuple[int, float]:
        """Return the number of directions that no distribution holds, such as a smooth's line.

        The second value is what maximising over them, in place of integrating, adds to the
        log-likelihood.
        """
        joint = self.found.joint
        flat = joint.structure.normaliser.null_space()[joint.inner]
        if not (count := flat.shape[1]):
            return 0, 0.0
        log_det = np.linalg.slogdet(flat.T @ self.found.factor.solve(flat))[1]
        return count, -(log_det + count * LOG_2PI) / 2

    def _whitened(self, columns: np.ndarray) -> np.ndarray:
        """Return the columns made orthonormal in the joint information, by Gram-Schmidt."""
        information = self._information(self.found.mode.point, columns)
        return columns @ inverse_cholesky(information) if columns.size else columns

    def _information(self, point: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the Fisher information of the rows and the effects, among some directions."""
        if not columns.size:
            return np.zeros((0, 0))
        root = self.found.joint.structure.rows.root_along(point, columns)
        return root.T @ root + self._penalty(point, columns)

    def _penalty(self, point: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the precision of the effects' own distribution, among some directions."""
        structure = self.found.joint.structure
        laws, offsets = structure.laws, columns.copy()
        if structure.in_means.any():
            offsets[laws.effects] -= structure.prior.push(point, columns)[1][0]
        values = structure.prior.law(point).precision * np.where(laws.rows == laws.columns, 0.5, 1)
        lower = scipy.sparse.coo_array((values, (laws.rows, laws.columns)), (point.size,) * 2)
        half = offsets.T @ (lower @ offsets)
        return half + half.T
