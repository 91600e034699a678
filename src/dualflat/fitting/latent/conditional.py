"""The distribution of a mixed model's coefficients and random effects, given its variances."""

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
from dualflat.fitting.latent.laws import Laws
from dualflat.fitting.latent.marginal import Marginal
from dualflat.fitting.small_sample import VarianceComponents
from dualflat.metrics.sparse import unit_vectors
from dualflat.numerics.errors import ConvergenceError
from dualflat.numerics.linalg import epsilon, inverse_cholesky
from dualflat.numerics.special import LOG_2PI

_STEPS = 1e-4, 3e-2
"""The limits of a forward difference's step in the variance parameters, in their standard errors.
It is long where rounding is large, as at a singular covariance."""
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
        columns = self.found.lift @ self.root_among(self.is_coefficient)
        if not columns.size:
            return columns
        rows = self.found.joint.structure.rows.root_along(self.found.mode.point, columns)
        return columns @ inverse_cholesky(rows.T @ rows + self._penalty(columns))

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

    def neighbours(self, step: float) -> Iterator[tuple[float, "Conditional"]]:
        """Yield it after a step along each variance coordinate, with that step.

        The step is backwards if the model's domain ends ahead.
        """
        outer = self.found.mode.point[self.found.joint.outer]
        for axis in self.variance_root.T:
            for length in step, -step:
                if (found := self.marginal.integral.find(outer + length * axis)) is not None:
                    break
            else:
                raise ConvergenceError("The random effects have no mode beside the estimate.")
            other = replace(self, found=found)
            vars(other)["is_coefficient"] = self.is_coefficient
            yield length, other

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
        """Return the slopes of the covariance's root in the variance parameters, by differences."""
        joint, places = self.found.joint, covered_places(self.found.joint.structure.laws)
        rounding = epsilon(self.frame) * self.found.magnitude
        (root, volume), steps, changes, bias = self._root(places), [], [], []
        for step, other in self.neighbours(np.clip(rounding**0.5, *_STEPS)):
            own_root, own_volume = other._root(places)
            steps.append(step)
            changes.append((own_root - root) / step)
            bias.append((own_volume - volume) / step)
        others = (unit_vectors(joint.size, joint.outer) @ self.variance_root)[list(places)]
        slopes = np.reshape(changes, (len(steps), *root.shape))
        slopes = np.pad(slopes, [(0, 0), (0, 0), (0, others.shape[1])])
        fields: Any = np.array(bias), places, np.hstack([root, others]), slopes, np.array(steps)
        return VarianceComponents(*fields)

    def _root(self, places: tuple[int, ...]) -> tuple[np.ndarray, float]:
        """Return a root of the covariance among those of the user's parameters, and ½ log det of
        that of the outer coefficients."""
        joint, factor = self.found.joint, self.found.factor
        is_covered = np.isin(joint.inner, places)
        if is_covered.all():
            inner = factor.colour(np.eye(len(joint.inner)))
        elif is_covered.any():  # The pooled information takes out collinearity before the solve.
            axes = unit_vectors(joint.size, joint.inner[is_covered])
            axes = (axes @ joint.structure.rows.root_along(self.found.mode.point, axes).T)[
                joint.inner
            ]
            inner = factor.solve(axes)
            inner = inner @ inverse_cholesky(axes.T @ inner)
        else:
            inner = np.zeros((len(joint.inner), 0))
        whole = np.hstack([joint.among_all(inner), self.coefficient_root])
        # Those rows of the coefficients' root are a fixed triangle times a varying one.
        own = self.coefficient_root[self.is_coefficient & ~joint.is_inner]
        fixed = self.root_among(self.is_coefficient)[self.is_coefficient[joint.outer]]
        volume = np.log(abs(scipy.linalg.solve_triangular(fixed, own, lower=True).diagonal())).sum()
        return joint.structure.laws.frames.multiplied(whole)[list(places)], volume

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
        return pulled.T @ columns, self._penalty(columns)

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

    def _penalty(self, columns: np.ndarray) -> np.ndarray:
        """Return the precision of the effects' own distribution, among some directions."""
        point = self.found.mode.point
        structure = self.found.joint.structure
        laws, offsets = structure.laws, columns.copy()
        if structure.in_means.any():
            offsets[laws.effects] -= structure.prior.push(point, columns)[1][0]
        values = self.found.mode.precision * np.where(laws.rows == laws.columns, 0.5, 1)
        lower = scipy.sparse.coo_array((values, (laws.rows, laws.columns)), (point.size,) * 2)
        half = offsets.T @ (lower @ offsets)
        return half + half.T
