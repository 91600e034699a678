"""An iterative substitute for a sparse Cholesky factor, where that factor would fill in.

It serves large crossed random effects, on NumPy. The *first* block, a set of unknowns that are not
coupled to each other, is eliminated exactly. The Schur complement S on the *rest* is never formed:
it is solved by conjugate gradients, with its diagonal as the preconditioner.

log det S is estimated by stochastic Lanczos quadrature (Ubaru, Chen and Saad, 2017): the mean of vᵀ
log(S) v over fixed random *probes* v of ±1. That estimate is a smooth function of the matrix, and
`inverse` is its exact gradient, so an optimizer sees a consistent loss.

A matrix is one vector: its diagonal, and then its entries below the diagonal. An entry's *place* is
its index in that vector. The diagonal is 1, or 0 for an unknown that is held at 0.
"""

from collections.abc import Iterator
from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy

from dualflat.numerics.elimination import DenseFactor, zero_tiny_pivots
from dualflat.numerics.lanczos import Lanczos, Product
from dualflat.numerics.linalg import or_one

BATCHES = 8
"""The probes fall into this many independent batches, whose scatter shows the Monte Carlo error."""
MAX_STEPS = 2000
MAX_PROBES = 512
"""A fit refines its plan up to this many probes. Halving the error takes four times the work."""
_USUAL_STEPS = 15
"""The estimate of the cost assumes that conjugate gradients take this many steps."""
_STEP_COST = 0.3
"""One step for one column costs this much per entry, where updating one sparse entry costs 1."""
_BATCH_ENTRIES = 2**19
"""Columns are solved in chunks of this many entries. More is quicker, but needs more memory."""
_CACHED_ENTRIES = 2**15
"""`_Submatrix.sampled` takes this many entries at a time, which fit in the processor's cache."""


class _Submatrix(NamedTuple):
    """The pattern of one block of the matrix: its entries' places, and each entry's row in it."""

    places: "scipy.sparse.csr_array"
    rows: np.ndarray

    @classmethod
    def of(
        cls, places: np.ndarray, rows: np.ndarray, columns: np.ndarray, shape: tuple
    ) -> "_Submatrix":
        matrix = scipy.sparse.csr_array((places, (rows, columns)), shape)
        return cls(matrix, np.repeat(np.arange(shape[0]), np.diff(matrix.indptr)))

    def matrix(self, values: np.ndarray) -> "scipy.sparse.csr_array":
        """Return the sparse block that has these values."""
        return scipy.sparse.csr_array(
            (values, self.places.indices, self.places.indptr), self.places.shape
        )

    def sampled(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return the entries of left rightᵀ on this block's pattern, without forming the rest."""
        values, size = np.empty(len(self.rows)), max(_CACHED_ENTRIES // left.shape[1], 1)
        for part in (slice(first, first + size) for first in range(0, len(values), size)):
            ends = left.take(self.rows[part], 0), right.take(self.places.indices[part], 0)
            np.einsum("ij,ij->i", *ends, out=values[part])
        return values


class Probing:
    """The plan for all matrices with these entries below the diagonal.

    `labels` gives each unknown's grouping factor. The first block is the largest set that has one
    label and no entry between its members.

    Attributes:
        across: The block between the rest and the first unknowns.
        within: The entries below the diagonal among the rest.
        count: The number of probes.
        exact: How many unknowns, those of the highest degree, are left out of the probes. They are
            eliminated last, in a small dense Schur complement.
        max_steps: The limit on the steps of conjugate gradients.
    """

    def __init__(self, size: int, rows: np.ndarray, columns: np.ndarray, labels: np.ndarray):
        is_first = np.ones(size, bool)
        is_first[rows[labels[rows] == labels[columns]]] = False
        is_first &= labels == np.bincount(labels, is_first, 1).argmax()
        self.first, self.rest = np.flatnonzero(is_first), np.flatnonzero(~is_first)
        self.size, self.length = size, size + len(rows)
        self.count, self.exact, self.max_steps = BATCHES, 0, MAX_STEPS
        rank = np.where(is_first, np.cumsum(is_first), np.cumsum(~is_first)) - 1
        places = np.arange(size, self.length)
        # Mirror the entries as needed, so that an unknown of the first block is always the column.
        rows, columns = np.where(is_first[rows], [columns, rows], [rows, columns])

        def block(mask: np.ndarray, width: int) -> _Submatrix:
            shape = len(self.rest), width
            return _Submatrix.of(places[mask], rank[rows[mask]], rank[columns[mask]], shape)

        self.across = block(is_first[columns], len(self.first))
        self.within = block(~is_first[columns], len(self.rest))
        self.degrees = np.bincount(np.concatenate([rows, columns]), minlength=size)[self.rest]

    @property
    def cost(self) -> float:
        """Estimate the time of a factorisation and its inverse, in updates of single entries."""
        return _STEP_COST * _USUAL_STEPS * (self.count + self.exact) * self.length

    @property
    def fill(self) -> float:
        """Return how many updates of single entries it would take to form S."""
        return float(np.sum(np.bincount(self.across.places.indices) ** 2.0)) / 2

    def within_cost(self, cost: float) -> "Probing":
        """Return this plan, with its steps limited so that it costs no more than `cost`."""
        plan = copy(self)
        plan.max_steps = int(min(_USUAL_STEPS * cost / self.cost, MAX_STEPS))
        return plan

    def refined(self) -> "Probing":
        """Return a plan with four times the probes, and so at most half the Monte Carlo error."""
        plan = copy(self)
        plan.count = 4 * self.count
        plan.exact = min(plan.count, len(self.rest))
        return plan

    def factor(self, matrix: np.ndarray) -> "ProbedFactor":
        """Prepare the solves and the estimates for one matrix with this pattern."""
        return ProbedFactor(self, matrix)


class _Estimate(NamedTuple):
    """What the probes give: each batch's estimate of log det M, and the gradient of their mean."""

    remainders: np.ndarray
    roots: list[np.ndarray]
    """The mean changes by trace(Aᵀ dM A), where A has all these columns.

    They come from each batch of probes in turn, and then from the exact unknowns.
    """


class ProbedFactor:
    """An implicit factorisation, matrix = L Lᵀ, with the methods of a `DirectFactor`.

    Write S = D M D, where D is diagonal and M has a unit diagonal. The block of L for S is D M^½.
    """

    def __init__(self, plan: Probing, matrix: np.ndarray):
        self.plan, self._diagonal = plan, matrix[plan.rest]
        self._across, self._within = (
            block.matrix(matrix[block.places.data]) for block in (plan.across, plan.within)
        )
        eliminated = np.bincount(plan.across.rows, self._across.data**2, len(plan.rest))
        self.pivots = matrix[: plan.size].copy()
        """The diagonals of the first block and of S. An indefinite S solves to NaN."""
        self.pivots[plan.rest] = zero_tiny_pivots(self._diagonal - eliminated)
        self._is_first_kept = self.pivots[plan.first, None] > 0
        self._scale = np.sqrt(abs(self.pivots[plan.rest]))
        self._inverse_scale = ((self.pivots[plan.rest] > 0) / or_one(self._scale))[:, None]
        self._is_exact = np.zeros(len(plan.rest), bool)
        self._is_exact[np.argsort(-plan.degrees, kind="stable")[: plan.exact]] = True

    def solve(self, v: np.ndarray) -> np.ndarray:
        """Return matrix⁻¹ v, for a matrix of columns."""
        first, rest = self._forward(v)
        return self._backward(first, self._solved(self._product, rest))

    def whiten(self, v: np.ndarray) -> np.ndarray:
        """Return L⁻¹ v, for a matrix of columns."""
        z, (first, rest) = np.empty_like(v), self._forward(v)
        z[self.plan.first], z[self.plan.rest] = first, self._inverse_root(rest)
        return z

    def colour(self, z: np.ndarray) -> np.ndarray:
        """Return L⁻ᵀ z, for a matrix of columns."""
        first = z[self.plan.first] * self._is_first_kept
        return self._backward(first, self._inverse_root(z[self.plan.rest]))

    @property
    def remainders(self) -> np.ndarray:
        """Return each batch's estimate of log det, minus the logarithms of the `pivots`."""
        return self._estimate.remainders

    def inverse(self) -> np.ndarray:
        """Return an estimate of the inverse's entries, wherever the matrix has one."""
        return self._inverse

    def diagonal_error(self) -> float:
        """Return the root mean square of the relative Monte Carlo errors in the diagonal of S⁻¹."""
        terms = [np.sum(a * (a - self._product(a)), 1) for a in self._estimate.roots]
        errors = np.std(terms[:BATCHES], 0, ddof=1) * BATCHES**0.5 / (1 + np.sum(terms, 0))
        return float(np.sqrt(np.mean(errors**2)))

    @cached_property
    def _inverse(self) -> np.ndarray:
        """Differentiate the estimate of log det in the entries, by the chain rule through M."""
        plan, across, within = self.plan, self._across, self._within
        roots = np.hstack(self._estimate.roots) * self._inverse_scale
        diagonal = np.einsum("ij,ij->i", roots, roots)
        of_within = plan.within.sampled(roots, roots)
        of_across = plan.across.sampled(roots, across.T @ roots)
        # The preconditioner changes with the matrix too, which adds a diagonal to the gradient.
        inner = plan.within.matrix(of_within * within.data)
        images = diagonal * self._diagonal + inner.sum(0) + inner.sum(1)
        images -= np.bincount(plan.across.rows, of_across * across.data, len(plan.rest))
        extra = (1 - images) * self._inverse_scale[:, 0] ** 2
        of_across += extra[plan.across.rows] * across.data
        values = np.empty(plan.length)
        values[plan.rest] = diagonal + extra
        values[plan.first] = self._is_first_kept[:, 0]
        values[plan.first] += np.bincount(across.indices, of_across * across.data, len(plan.first))
        values[plan.within.places.data], values[plan.across.places.data] = of_within, -of_across
        return values

    @cached_property
    def _estimate(self) -> _Estimate:
        """Run Lanczos on each probe, and add the exact unknowns' dense Schur complement."""
        plan, is_probed = self.plan, ~self._is_exact[:, None] * (self._inverse_scale > 0)

        def probed(v: np.ndarray) -> np.ndarray:
            return self._product(v) * is_probed if plan.exact else self._product(v)

        signs = np.random.default_rng(0).integers(
            2, size=(plan.count, len(plan.rest)), dtype=np.int8
        )
        logarithms, roots = [], []
        for batch in _batches((2.0 * signs.T - 1) * is_probed):
            lanczos = Lanczos(probed, batch, plan.max_steps)
            logarithms.append(lanczos.logarithms())
            roots += [*lanczos.logarithm_roots() / plan.count**0.5]
        per_batch = plan.count // BATCHES
        roots = [np.hstack(roots[i : i + per_batch]) for i in range(0, plan.count, per_batch)]
        remainders = np.concatenate(logarithms).reshape(BATCHES, -1).mean(1)
        if plan.exact:
            basis = np.zeros((len(plan.rest), plan.exact))
            basis[self._is_exact] = np.eye(plan.exact)
            basis -= self._solved(probed, self._product(basis) * is_probed)
            last = DenseFactor(basis.T @ self._product(basis))
            is_kept = self._inverse_scale[self._is_exact, 0] > 0
            remainders += np.log(np.where(last.pivots > 0, last.pivots, np.nan)[is_kept]).sum()
            roots.append(last.whiten(basis.T).T)
        return _Estimate(remainders, roots)

    def _product(self, v: np.ndarray) -> np.ndarray:
        """Return M v, without forming S."""
        v = v * self._inverse_scale
        image = self._diagonal[:, None] * v - self._across @ (self._across.T @ v)
        if self._within.nnz:
            image += self._within @ v + self._within.T @ v
        return np.multiply(image, self._inverse_scale, out=image)

    def _solved(self, product: Product, v: np.ndarray) -> np.ndarray:
        """Solve `product(x) = v` by conjugate gradients, for a matrix of columns."""
        runs = (Lanczos(product, batch, self.plan.max_steps, False) for batch in _batches(v))
        return np.hstack([v[:, :0], *(run.solution for run in runs)])

    def _inverse_root(self, v: np.ndarray) -> np.ndarray:
        """Return M^(−½) v."""
        v = v * (self._inverse_scale > 0)
        runs = (Lanczos(self._product, batch, self.plan.max_steps) for batch in _batches(v))
        return np.hstack([v[:, :0], *(run.applied(lambda value: value**-0.5) for run in runs)])

    def _forward(self, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Eliminate the first block from v. Return its part, and the right-hand side for M."""
        first = v[self.plan.first] * self._is_first_kept
        return first, (v[self.plan.rest] - self._across @ first) * self._inverse_scale

    def _backward(self, first: np.ndarray, rest: np.ndarray) -> np.ndarray:
        """Substitute a solution for M back into the first block, and return the whole vector."""
        v = np.empty((self.plan.size, rest.shape[1]))
        v[self.plan.rest] = rest = rest * self._inverse_scale
        v[self.plan.first] = first - self._across.T @ rest
        return v


def _batches(columns: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the columns, in chunks whose Lanczos vectors fit in memory."""
    size = max(_BATCH_ENTRIES // max(len(columns), 1), 1)
    for first in range(0, columns.shape[1], size):
        yield np.ascontiguousarray(columns[:, first : first + size])
