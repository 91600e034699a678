"""The joint loss of the data and the effects, and its minimum in the parameters integrated out."""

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
_SHORTEST = 1e-4
"""In the Hessian's metric, the length below which a step that still fails has met a kink."""
_SETTLED = 1e-2
"""The most that the last Newton step may change the Hessian's log-determinant. On the way to a
mode at infinity, as under separation, the gradient fades but each step changes that by 1."""


class Quadratic(NamedTuple):
    """The joint loss to second order, without the laws' normalising constant."""

    point: np.ndarray
    loss: float
    magnitude: float
    gradient: np.ndarray
    matrix: SparseMetric
    precision: Any
    of_data: SparseMetric
    """The data's part of `matrix`."""

    @property
    def blur(self) -> float:
        """How far the last digits of the effects move the rows, in standard errors."""
        return epsilon(self.point) * np.sqrt(abs(self.of_data.diagonal()) @ self.point**2)


class Slopes(NamedTuple):
    """The derivatives of an integral in what it reads at the mode, each with the rest held."""

    point: np.ndarray
    values: np.ndarray
    """The derivatives in the values of the inner Hessian H."""
    frame: np.ndarray
    """A matrix such that the integral also changes as trace(frameᵀ H frame) does."""
    precision: Any
    nodes: Iterable[tuple[Any, ...]]
    """Where the joint loss was read: batches of points, each with the posterior weights there of
    the rows and of the prior's terms. `point` is the gradient of that weighted sum."""


class Joint:
    """The joint loss, with the parameters split into `inner` and `outer` ones.

    The inner ones are integrated out: the effects, and under REML the coefficients of the mean.
    """

    def __init__(self, structure: MixedStructure, is_inner: np.ndarray):
        self.structure, self.is_inner, self.size = structure, is_inner, structure.size
        self.inner, self.outer = np.flatnonzero(is_inner), np.flatnonzero(~is_inner)
        if not len(self.outer):
            raise ValueError("Every parameter would be integrated out, so none is left to fit.")
        check_size(self.size, len(self.outer), "The effects' slopes", "Make more leaves random.")
        laws, read, sparsity = structure.laws, structure.read_by_laws, structure.rows.sparsity
        self.block, self._block_places = sparsity.among(self.inner)
        self.plan = self._cheaper(Probing(*self.block.interior[2].below, self._labels()))
        """How the inner Hessian is factored: directly, or by conjugate gradients and probes."""
        self._places = sparsity.places(laws.rows, laws.columns)
        self.precision_places = self.block.places(
            *(np.searchsorted(self.inner, indices) for indices in (laws.rows, laws.columns))
        )
        """The places of the precision's values among those of the inner `block`."""
        self._columns = np.searchsorted(sparsity.shared, read)
        self._axes = unit_vectors(self.size, read)
        # The columns that the laws read are whole, so nothing in them may be counted again.
        self._shares = 1 - self._axes.sum(1, keepdims=True) / 2
        self._is_apart = ~np.isin(laws.rows, read) & ~np.isin(laws.columns, read)

    def refined(self) -> "Joint":
        """The same loss with a plan that has less Monte Carlo error."""
        assert isinstance(self.plan, Probing)
        return self.with_plan(self._cheaper(self.plan.refined()))

    def with_plan(self, plan: Plan) -> "Joint":
        other = copy(self)
        other.plan = plan
        return other

    def _cheaper(self, probing: Probing) -> Plan:
        return cheaper_plan(self.block.interior[2].below, probing, self.structure.normaliser.cost)

    def _labels(self) -> np.ndarray:
        """For each inner parameter that is not shared, the number of its leaf."""
        labels = np.zeros(self.size, int)
        for number, indices in enumerate(self.structure.laws.leaves.values(), 1):
            labels[indices] = number
        return labels[self.inner[self.block.interior[0]]]

    def factor(self, quadratic: Quadratic) -> Factorisation:
        """The factorisation of the block of the inner parameters."""
        return self.inner_block(quadratic).factor(self.plan)

    def expand(self, point: np.ndarray, is_fisher: bool = False) -> Quadratic:
        """Return the joint loss to second order.

        Its matrix has the Hessian's rows for the inner parameters, or else the data's Fisher
        metric.
        """
        rows, prior = self.structure.rows, self.structure.prior
        data: Any = rows.metric(point, True) if is_fisher else rows.hessian(point, self.is_inner)
        loss, magnitude, gradient, precision, read_columns = prior.expand(point, self._axes)
        values, columns = np.array(data.metric.values), np.array(data.metric.columns)
        values[self._places] += self._is_apart * precision
        columns[:, self._columns] += self._shares * read_columns

        def unsquared(v: np.ndarray) -> np.ndarray:
            return data.metric.accurate_product(v) + prior.expand(point, v)[-1]

        matrix = SparseMetric(rows.sparsity, values, columns, unsquared)
        totals = data.loss + loss, data.magnitude + magnitude, data.gradient + gradient
        return Quadratic(point, *totals, matrix, precision, data.metric)

    def inner_block(self, quadratic: Quadratic) -> SparseMetric:
        matrix = quadratic.matrix
        columns = matrix.columns[np.ix_(self.inner, self.is_inner[matrix.sparsity.shared])]

        def unsquared(v: np.ndarray) -> np.ndarray:
            return matrix.accurate_product(self.among_all(v))[self.inner]

        return SparseMetric(self.block, matrix.values[self._block_places], columns, unsquared)

    def among_all(self, inner: np.ndarray) -> np.ndarray:
        """An array over the inner parameters, with rows of zeros put in for the outer ones."""
        full = np.zeros((self.size, *inner.shape[1:]), inner.dtype)
        full[self.inner] = inner
        return full

    def third_derivative(
        self, point: np.ndarray, by_values: Any, frame: Any, by_precision: Any
    ) -> np.ndarray:
        """The gradient of a sum of three parts, for the inner Hessian H.

        They are H's values and the precision's, each with weights, and trace(frameᵀ H frame).
        """
        structure, frame = self.structure, self.among_all(frame)
        weights = np.zeros(len(structure.rows.sparsity.rows))
        weights[self._block_places] = by_values
        by_precision = by_precision + self._is_apart * weights[self._places]
        no_means = np.zeros(len(structure.laws.effects))
        gradient = structure.prior.pull(point, no_means, by_precision)
        if frame.size:
            gradient = gradient + structure.prior.third_derivative(point, frame)
        return structure.rows.third_derivative(point, weights, frame) + np.asarray(gradient)

    def mode(self, here: Quadratic, enough: float = 0) -> tuple[Quadratic, Factorisation] | None:
        """The minimum in the inner parameters with its Hessian's factors, or `None`.

        It takes Newton's steps, or Fisher's where the loss is not convex. They end early within
        `enough` standard deviations of the minimum.
        """
        factor: Factorisation | None = None
        last_decrement = np.inf
        for _ in range(_MAX_STEPS):
            last, block = None if factor is None else factor.log_pivots, self.inner_block(here)
            if not np.isfinite(here.loss + block.values.sum() + block.columns.sum()):
                return None
            factor = block.factor(self.plan, factor)
            step = -factor.solve(gradient := here.gradient[self.inner])
            if not (is_convex := factor.is_definite and np.isfinite(step).all()):
                step = -self.factor(self.expand(here.point, is_fisher=True)).solve(gradient)
            decrement = np.sqrt(abs(gradient @ step))
            noise = 4 * (epsilon(step) * here.magnitude + here.blur)
            rounding = max(acceptance_tolerance(step), noise) ** 0.5
            has_ended = (
                decrement < max(enough, solve_tolerance(step))
                or last_decrement / 2 < decrement < rounding
            )
            if has_ended and (last is None or abs(factor.log_pivots - last) < _SETTLED):
                return (here, factor) if is_convex else None
            length = decrement
            while True:
                there = self.expand(here.point + self.among_all(step))
                if there.loss < here.loss + noise or decrement < rounding:
                    break
                shortening = 2 if np.isfinite(there.loss) else 16
                step, length = step / shortening, length / shortening
                if not _SHORTEST * min(decrement, 1) < length < np.inf:
                    return None
            here, last_decrement = there, decrement
        return None
