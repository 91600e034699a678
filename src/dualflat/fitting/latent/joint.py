"""The joint loss −log p(y, u) of data and random effects, and its mode in the effects u."""

from collections.abc import Iterable
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from dualflat.fitting.latent.structure import MixedStructure
from dualflat.metrics import SparseMetric
from dualflat.metrics.sparse import Factorisation, unit_vectors
from dualflat.numerics.errors import check_size
from dualflat.numerics.linalg import epsilon
from dualflat.numerics.plans import Plan, cheaper_plan
from dualflat.numerics.probing import Probing
from dualflat.numerics.tolerances import acceptance_tolerance, solve_tolerance

_MAX_STEPS = 200
_SHORTEST_STEP = 1e-4
"""A step this short, in conditional standard deviations, that gains nothing has met a kink."""
_BLEND_RATIO = 4
"""Where the loss is not convex, each step may be up to this much longer than the last. A larger
ratio would leave such a region sooner, but could leap past the nearest mode."""
_SETTLED_LOG_DET = 1e-2
"""The most that the last Newton step may change the Hessian's log-determinant. On the way to a
mode at infinity, as under separation, the gradient fades but each step changes that by 1."""


class Quadratic(NamedTuple):
    """The joint loss to second order at a point, without the effects' normalising constant."""

    point: np.ndarray
    loss: float
    magnitude: float
    """The sum of the sizes of the loss's terms. Times ε, it bounds the loss's rounding error."""
    gradient: np.ndarray
    hessian: SparseMetric
    precision: Any
    """The values of the effects' precision matrix."""
    data_hessian: SparseMetric
    """The data's part of `hessian`."""

    @property
    def resolution(self) -> float:
        """How far the last digits of the parameters move the rows, in standard errors."""
        return epsilon(self.point) * np.sqrt(abs(self.data_hessian.diagonal()) @ self.point**2)


class Cotangents(NamedTuple):
    """The partial derivatives of −log ∫ exp(−joint loss) du, in the inputs of its approximation."""

    point: np.ndarray
    """The derivatives in all the flat parameters, with the Hessian and the precision held."""
    hessian: np.ndarray
    """The derivatives in the stored values of the inner Hessian H."""
    hessian_root: np.ndarray
    """A matrix F for the rest of the dependence on H, which is that of trace(Fᵀ H F)."""
    precision: Any
    """The derivatives in the values of the effects' precision, other than through H."""
    nodes: Iterable[tuple[Any, ...]]
    """Batches of the points at which the joint loss was read, each with the posterior weights there
    of the rows and of the prior's terms. `point` is the gradient of that weighted sum."""


class Joint:
    """The joint loss, with the parameters split into inner and outer ones.

    Attributes:
        inner: The indices of the parameters that are integrated out. They are the random effects,
            and under REML also the coefficients of the mean.
        outer: The indices of the others.
        block: The sparsity pattern of the Hessian among the inner parameters.
        plan: How that Hessian is factored: directly, or by conjugate gradients and random probes.
        precision_places: The positions of the precision's values among those of `block`.
    """

    def __init__(self, structure: MixedStructure, is_inner: np.ndarray):
        self.structure, self.is_inner, self.size = structure, is_inner, structure.size
        self.inner, self.outer = np.flatnonzero(is_inner), np.flatnonzero(~is_inner)
        if not len(self.outer):
            raise ValueError("Every parameter would be integrated out, so none is left to fit.")
        check_size(self.size, len(self.outer), "The effects' slopes", "Make more leaves random.")
        rows, columns = structure.random.rows, structure.random.columns
        sparsity, read = structure.rows.sparsity, structure.read_by_prior
        self.block, self._block_places = sparsity.among(self.inner)
        self.plan = self._cheaper_plan(Probing(*self.block.interior[2].below, self._leaf_numbers()))
        self.precision_places = self.block.places(*np.searchsorted(self.inner, [rows, columns]))

        # The prior's Hessian has Q's entries, and a dense column for each parameter that it reads.
        self._entry_places = sparsity.places(rows, columns)
        self._column_places = np.searchsorted(sparsity.shared, read)
        self._read_axes = unit_vectors(self.size, read)
        # Those columns are added with their transposes, and nothing in them may be counted twice.
        self._column_shares = 1 - self._read_axes.sum(1, keepdims=True) / 2
        self._is_outside_columns = ~np.isin(rows, read) & ~np.isin(columns, read)

    def with_more_probes(self) -> "Joint":
        """Return a copy with more random probes, or with a direct factor if that is now cheaper."""
        assert isinstance(self.plan, Probing)
        return self.with_plan(self._cheaper_plan(self.plan.refined()))

    def with_plan(self, plan: Plan) -> "Joint":
        other = copy(self)
        other.plan = plan
        return other

    def _cheaper_plan(self, probing: Probing) -> Plan:
        return cheaper_plan(self.block.interior[2].below, probing, self.structure.determinant.cost)

    def _leaf_numbers(self) -> np.ndarray:
        """Return the number of the leaf of each inner parameter that has no dense column."""
        numbers = np.zeros(self.size, int)
        for number, indices in enumerate(self.structure.random.leaves.values(), 1):
            numbers[indices] = number
        return numbers[self.inner[self.block.interior[0]]]

    def embed(self, inner: np.ndarray) -> np.ndarray:
        """Extend an array over the inner parameters to all of them, with rows of zeros."""
        full = np.zeros((self.size, *inner.shape[1:]), inner.dtype)
        full[self.inner] = inner
        return full

    def expand(self, point: np.ndarray, is_fisher: bool = False) -> Quadratic:
        """Return the joint loss to second order, at a point over all the parameters.

        The Hessian is complete only in the rows and columns of the inner parameters. With
        `is_fisher`, the data contribute their Fisher information in place of their Hessian.
        """
        rows, prior = self.structure.rows, self.structure.prior
        data: Any = rows.metric(point, True) if is_fisher else rows.hessian(point, self.is_inner)
        loss, magnitude, gradient, precision, read_columns = prior.expand(point, self._read_axes)
        values, columns = np.array(data.metric.values), np.array(data.metric.columns)
        values[self._entry_places] += self._is_outside_columns * precision
        columns[:, self._column_places] += self._column_shares * read_columns

        def accurate_product(v: np.ndarray) -> np.ndarray:
            return data.metric.accurate_product(v) + prior.expand(point, v)[-1]

        hessian = SparseMetric(rows.sparsity, values, columns, accurate_product)
        totals = data.loss + loss, data.magnitude + magnitude, data.gradient + gradient
        return Quadratic(point, *totals, hessian, precision, data.metric)

    def inner_hessian(self, quadratic: Quadratic) -> SparseMetric:
        """Return the block of the Hessian among the inner parameters."""
        whole = quadratic.hessian
        columns = whole.columns[np.ix_(self.inner, self.is_inner[whole.sparsity.shared])]

        def accurate_product(v: np.ndarray) -> np.ndarray:
            return whole.accurate_product(self.embed(v))[self.inner]

        return SparseMetric(self.block, whole.values[self._block_places], columns, accurate_product)

    def factor(self, quadratic: Quadratic) -> Factorisation:
        """Return the factorisation of the `inner_hessian`."""
        return self.inner_hessian(quadratic).factor(self.plan)

    def pull_back(self, point: np.ndarray, cotangents: Cotangents) -> np.ndarray:
        """Return the gradient in all parameters, by the chain rule through H and the precision.

        The part through H needs third derivatives of the joint loss.
        """
        rows, prior = self.structure.rows, self.structure.prior
        of_values, root = np.zeros(len(rows.sparsity.rows)), self.embed(cotangents.hessian_root)
        of_values[self._block_places] = cotangents.hessian
        through_hessian = self._is_outside_columns * of_values[self._entry_places]
        no_means = np.zeros(len(self.structure.random.indices))
        of_prior = prior.vjp(point, no_means, cotangents.precision + through_hessian)
        if root.size:
            of_prior = of_prior + prior.third_derivative(point, root)
        of_rows = rows.third_derivative(point, of_values, root)
        return cotangents.point + (of_rows + np.asarray(of_prior))

    def mode(self, here: Quadratic, tolerance: float = 0) -> tuple[Quadratic, Factorisation] | None:
        """Minimise in the inner parameters by Newton's method, with a backtracking line search.

        Where the loss is not convex, the first step is one of Fisher scoring. The information can
        be far larger than the Hessian, as where a second mode has just vanished, and its steps then
        crawl. So after each such step that succeeds, the matrix moves nearer to the Hessian.

        Args:
            here: The expansion at the starting point.
            tolerance: A distance from the mode that is near enough, in standard deviations.

        Returns:
            The expansion at the mode and the factor of its inner Hessian, or `None` for no mode.
        """
        factor: Factorisation | None = None
        last_decrement, share = np.inf, 1.0
        for _ in range(_MAX_STEPS):
            hessian, gradient = self.inner_hessian(here), here.gradient[self.inner]
            if not np.isfinite(here.loss + hessian.values.sum() + hessian.columns.sum()):
                return None
            last_log_det = None if factor is None else factor.log_pivots
            factor = hessian.factor(self.plan, factor)
            step, may_lengthen = -factor.solve(gradient), False
            if not (is_convex := factor.is_definite and np.isfinite(step).all()):
                blend, used = self._definite_blend(here, share)
                step, may_lengthen, share = -blend.solve(gradient), used == share, used
            decrement = np.sqrt(abs(gradient @ step))
            noise = 4 * (epsilon(step) * here.magnitude + here.resolution)
            is_within_rounding = decrement < max(acceptance_tolerance(step), noise) ** 0.5
            has_stalled = is_within_rounding and decrement > last_decrement / 2 and not may_lengthen
            if (has_stalled or decrement < max(tolerance, solve_tolerance(step))) and (
                last_log_det is None or abs(factor.log_pivots - last_log_det) < _SETTLED_LOG_DET
            ):
                return (here, factor) if is_convex else None

            length = decrement
            while True:  # Backtrack, unless the loss is too coarse to judge the step.
                there = self.expand(here.point + self.embed(step))
                if there.loss < here.loss + noise or is_within_rounding:
                    break
                shortening = 2 if np.isfinite(there.loss) else 16
                step, length = step / shortening, length / shortening
                if not _SHORTEST_STEP * min(decrement, 1) < length < np.inf:
                    return None
            share = share / _BLEND_RATIO if not is_convex and length == decrement else 1.0
            here, last_decrement = there, decrement
        return None

    def _definite_blend(self, here: Quadratic, share: float) -> tuple[Factorisation, float]:
        """Factor share × information + (1 − share) × Hessian, raising the share until definite."""
        information = self.inner_hessian(self.expand(here.point, is_fisher=True))
        hessian = self.inner_hessian(here)
        while share < 1:
            values = hessian.values + share * (information.values - hessian.values)
            columns = hessian.columns + share * (information.columns - hessian.columns)
            if (factor := SparseMetric(self.block, values, columns).factor(self.plan)).is_definite:
                return factor, share
            share *= _BLEND_RATIO
        return information.factor(self.plan), 1.0
