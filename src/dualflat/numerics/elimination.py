"""Sparse Cholesky factorisation in minimum-degree order, with selected entries of the inverse.

It factors the positive semidefinite Hessians of sparse fits and of random effects, on NumPy.
`Elimination` is the symbolic analysis, done once for a sparsity pattern. `SparseFactor` is the
numerical factorisation, done for each matrix.

Unknowns that are not coupled to each other are eliminated together, those of least degree first
(Liu's multiple minimum degree), so each *stage* is a few array operations. The dense *core* that is
left goes to LAPACK. Run backwards, the stages give the inverse wherever the matrix has an entry
(Takahashi's recurrence).

A matrix is one vector: its diagonal, and then its entries below the diagonal. An entry's *place* is
its index in that vector. The matrix should be scaled to a diagonal of about 1. An unknown whose
pivot is rounding error is held at 0, which handles a singular matrix.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import scipy

from dualflat.numerics.errors import check_size
from dualflat.numerics.tolerances import rank_tolerance, rounding_tolerance

_MAX_UPDATES = 50_000_000
"""The stages make at most this many updates, whose indices must all be held in memory."""
_UPDATE_COST = 400
"""A dense core of m unknowns takes as long as m³ divided by this many scattered updates."""
_MIN_STAGE_SHARE = 1 / 100
"""A stage that eliminates a smaller share of the unknowns is not worth the search for it."""

_Size = TypeVar("_Size", float, np.ndarray)


def dense_cost(size: _Size) -> _Size:
    """Return the time of a dense factorisation of this size, counted in scattered updates.

    An update subtracts one product from one entry of a sparse matrix. It is the unit of all costs.
    """
    return size**3 / _UPDATE_COST


class _Stage:
    """A set of mutually uncoupled unknowns, the `pivots`, that are eliminated together.

    `couplings` holds the pivots' rows, and `after` the lower triangle that is left afterwards. Both
    are sparse matrices whose values are places.
    """

    def __init__(self, pivots: np.ndarray, couplings: Any, after: Any):
        self.pivots, self.couplings = pivots, couplings
        self.degrees, self._after = np.diff(couplings.indptr), after

    @cached_property
    def updates(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each pair of entries in a pivot's row, and the place that their product updates.

        Eliminating k subtracts A[k, i] A[k, j] / A[k, k] from A[i, j].
        """
        starts, ends = self.couplings.indptr[:-1], self.couplings.indices
        earlier = np.arange(len(ends)) - np.repeat(starts, self.degrees)
        first = np.repeat(np.arange(len(ends)), earlier)
        offsets = np.cumsum(earlier) - np.arange(len(ends))
        second = np.arange(len(first)) - np.repeat(offsets, earlier)
        after, self._after = self._after, None
        return first, second, after[ends[first], ends[second]] if len(first) else first


class Elimination:
    """The symbolic factorisation of all matrices with these entries below the diagonal.

    Stages are added while they save time and take at most `budget` updates in all.

    Attributes:
        cost: The time of a factorisation, counted in scattered updates.
        entries: How many numbers the dense core holds.
        given: The number of the matrix's stored entries. `length` also counts the fill-in.
        core: The unknowns that no stage eliminates.
        core_places: The places of the core's entries. `core_cells` has their indices in the dense,
            column-major core.
    """

    def __init__(self, size: int, rows: np.ndarray, columns: np.ndarray, budget: float = np.inf):
        self.size, self.given = size, size + len(rows)
        self.length, self.stages = self.given, []
        places = np.arange(size, self.given)
        lower = scipy.sparse.csr_array((places, (rows, columns)), (size, size))
        is_left, updates = np.ones(size, bool), 0
        while left := int(is_left.sum()):
            graph = (lower + lower.T).tocsr()
            pivots = _independent_set(graph, is_left)
            cost = int(np.sum(np.diff(graph.indptr)[pivots].astype(int) ** 2)) // 2
            saving = dense_cost(left) - dense_cost(left - len(pivots))
            is_useful = saving > cost + lower.nnz / 10 and len(pivots) > _MIN_STAGE_SHARE * left
            if not is_useful or updates + cost > min(budget, _MAX_UPDATES):
                break
            updates += cost
            is_left[pivots], couplings = False, graph[pivots].sorted_indices()
            lower = self._filled(lower, is_left, couplings)
            self.stages.append(_Stage(pivots, couplings, lower))
        self.core, entries = np.flatnonzero(is_left), lower.tocoo()
        self.cost, self.entries = updates + dense_cost(left), left**2
        rank, diagonal = np.cumsum(is_left) - 1, np.arange(len(self.core))
        self.core_places = np.concatenate([self.core, entries.data])
        self.core_cells = np.concatenate(
            [diagonal * (len(diagonal) + 1), rank[entries.row] + len(diagonal) * rank[entries.col]]
        )

    def factor(self, matrix: np.ndarray) -> "SparseFactor":
        """Factor one matrix with this pattern."""
        size = len(self.core)
        check_size(size, size, "The dense part of the factorisation", "Use fewer crossed levels.")
        return SparseFactor(self, matrix)

    def _filled(self, lower: Any, is_left: np.ndarray, couplings: Any) -> Any:
        """Return the lower triangle that a stage leaves, with new places for its fill-in."""
        old, links = lower.tocoo(), couplings.astype(bool)
        kept = is_left[old.row] & is_left[old.col]
        old = scipy.sparse.csr_array((old.data[kept], (old.row[kept], old.col[kept])), old.shape)
        # The sum marks each fill with 1, and the old places are doubled to stand clear of that.
        new = scipy.sparse.tril(links.T @ links, -1, "csr") + 2 * old
        is_new, new.data = new.data == 1, new.data // 2
        new.data[is_new] = self.length + np.arange(is_new.sum())
        self.length += int(is_new.sum())
        return new.sorted_indices()


def _independent_set(graph: Any, is_left: np.ndarray) -> np.ndarray:
    """Choose the next stage: unknowns of low degree, no two of which are neighbours.

    This is Luby's algorithm: an unknown is chosen once it outranks each undecided neighbour. The
    rank is its degree relative to its neighbours'. With plain degrees, a rare level of one grouping
    factor would block many levels of another.
    """
    degrees, count = np.diff(graph.indptr), is_left.sum()
    limit = min(2 * degrees.sum() / count, count * (6 / _UPDATE_COST) ** 0.5)
    candidates = np.flatnonzero(is_left & (degrees <= limit))
    ties = np.random.default_rng(0).random(len(degrees)) / 8
    ratios = (degrees + ties) ** 2 / (1 + graph.astype(bool) @ degrees)
    priority = np.argsort(np.argsort(ratios[candidates]))
    edges = graph[candidates][:, candidates].tocoo()
    is_ahead = priority[edges.row] < priority[edges.col]
    ahead, behind = edges.row[is_ahead], edges.col[is_ahead]
    is_undecided = np.ones(len(candidates), bool)
    is_chosen = np.zeros(len(candidates), bool)
    while is_undecided.any():
        wins = is_undecided.copy()
        wins[behind] = False
        is_chosen, is_undecided = is_chosen | wins, is_undecided & ~wins
        is_undecided[behind[wins[ahead]]] = False
        is_live = is_undecided[ahead] & is_undecided[behind]
        ahead, behind = ahead[is_live], behind[is_live]
    return candidates[is_chosen]


class DenseFactor:
    """A dense Cholesky factorisation with pivoting (LAPACK's `pstrf`), which reveals the rank.

    Only the lower triangle is read, and the matrix may be overwritten. A pivot below `tolerance`
    counts as 0, and its unknown is dropped. A negative entry of `pivots` shows an indefinite
    matrix.
    """

    def __init__(self, matrix: np.ndarray, tolerance: float | None = None):
        self.size, diagonal = len(matrix), matrix.diagonal().copy()
        tolerance = tolerance or rank_tolerance(matrix)
        lower, order, rank = matrix, np.arange(1, self.size + 1), 0
        if (diagonal > tolerance).any():  # LAPACK takes any positive first pivot.
            lower, order, rank, _ = scipy.linalg.lapack.dpstrf(
                matrix, tol=tolerance, lower=True, overwrite_a=True
            )
        self.kept = order[:rank] - 1
        self.lower = np.asfortranarray(lower[:rank, :rank])
        dropped_pivots = diagonal[order[rank:] - 1] - np.sum(lower[rank:, :rank] ** 2, axis=1)
        self.pivots = np.zeros(self.size)
        self.pivots[self.kept] = self.lower.diagonal() ** 2
        self.pivots[order[rank:] - 1] = zero_tiny_pivots(np.minimum(dropped_pivots, 0))

    def whiten(self, v: np.ndarray) -> np.ndarray:
        """Return L⁻¹ v, for a matrix of columns."""
        return self._substitute(v, "N")

    def colour(self, z: np.ndarray) -> np.ndarray:
        """Return L⁻ᵀ z, for a matrix of columns."""
        return self._substitute(z, "T")

    def inverse(self, cells: np.ndarray) -> np.ndarray:
        """Return the inverse's entries at these column-major indices: 0 for a dropped unknown."""
        if not len(self.kept):
            return np.zeros(len(cells))
        rank = np.full(self.size, -1)
        rank[self.kept] = np.arange(len(self.kept))
        i, j = rank[cells % self.size], rank[cells // self.size]
        inverse = scipy.linalg.lapack.dpotri(self.lower, lower=True)[0]
        return inverse[np.maximum(i, j), np.minimum(i, j)] * ((i >= 0) & (j >= 0))

    def _substitute(self, v: np.ndarray, trans: Any) -> np.ndarray:
        result = np.zeros_like(v)
        result[self.kept] = scipy.linalg.solve_triangular(
            self.lower, v[self.kept], trans, lower=True, check_finite=False
        )
        return result


def zero_tiny_pivots(pivots: np.ndarray) -> np.ndarray:
    """Set pivots that are rounding error to 0. A negative one that is left shows indefiniteness."""
    is_rounding = (pivots <= rank_tolerance(pivots)) & (pivots > -rounding_tolerance(pivots))
    return np.where(is_rounding, 0, pivots)


class _Eliminated(NamedTuple):
    """A stage's numbers: its pivots' reciprocals, and its rows divided by those pivots."""

    stage: _Stage
    reciprocals: np.ndarray
    multipliers: Any


class DirectFactor(ABC):
    """An exact factorisation, matrix = L Lᵀ, on the unknowns whose `pivots` are positive.

    `ProbedFactor` has the same interface, with Monte Carlo estimates in place of exact results.
    """

    pivots: np.ndarray
    remainders = np.zeros(1)
    """Monte Carlo estimates of log det minus the pivots' logarithms. An exact factor has one 0."""

    @abstractmethod
    def whiten(self, v: np.ndarray) -> np.ndarray:
        """Return L⁻¹ v, for a matrix of columns."""

    @abstractmethod
    def colour(self, z: np.ndarray) -> np.ndarray:
        """Return L⁻ᵀ z. For standard normal columns z, its covariance is the matrix's inverse."""

    @abstractmethod
    def inverse(self) -> np.ndarray:
        """Return the inverse's entries wherever the matrix has one, in the same order."""

    def solve(self, v: np.ndarray) -> np.ndarray:
        """Return matrix⁻¹ v, for a matrix of columns."""
        return self.colour(self.whiten(v))

    def diagonal_error(self) -> float:
        """Return the Monte Carlo error of the inverse's diagonal, which is 0 here."""
        return 0.0


class SparseFactor(DirectFactor):
    """The numerical factorisation of one matrix, by the stages of an `Elimination`."""

    def __init__(self, plan: Elimination, matrix: np.ndarray):
        self.plan, self.pivots, self._stages = plan, np.zeros(plan.size), []
        values = np.concatenate([matrix, np.zeros(plan.length - plan.given)])
        for stage in plan.stages:
            pivots = self.pivots[stage.pivots] = zero_tiny_pivots(values[stage.pivots])
            reciprocals = (pivots > 0) / np.where(pivots > 0, pivots, 1)
            links, (first, second, targets) = stage.couplings, stage.updates
            couplings = values[links.data]
            ratios = couplings * np.repeat(reciprocals, stage.degrees)
            np.subtract.at(values, links.indices, ratios * couplings)
            np.subtract.at(values, targets, ratios.take(first) * couplings.take(second))
            multipliers = scipy.sparse.csr_array((ratios, links.indices, links.indptr), links.shape)
            self._stages.append(_Eliminated(stage, reciprocals, multipliers))
        size = len(plan.core)
        core = np.zeros(size**2)
        core[plan.core_cells] = values[plan.core_places]
        self._core = DenseFactor(core.reshape(size, size).T)
        self.pivots[plan.core] = self._core.pivots

    def whiten(self, v: np.ndarray) -> np.ndarray:
        v, core = v.copy(), self.plan.core
        for stage, reciprocals, multipliers in self._stages:
            of_pivots = v[stage.pivots]
            v -= multipliers.T @ of_pivots
            v[stage.pivots] = of_pivots * np.sqrt(reciprocals)[:, None]
        v[core] = self._core.whiten(v[core])
        return v

    def colour(self, z: np.ndarray) -> np.ndarray:
        z, core = z.copy(), self.plan.core
        z[core] = self._core.colour(z[core])
        for stage, reciprocals, multipliers in reversed(self._stages):
            z[stage.pivots] = z[stage.pivots] * np.sqrt(reciprocals)[:, None] - multipliers @ z
        return z

    def inverse(self) -> np.ndarray:
        return self._inverse

    @cached_property
    def _inverse(self) -> np.ndarray:
        """Run Takahashi's recurrence, from the core back through the stages."""
        plan, values = self.plan, np.zeros(self.plan.length)
        values[plan.core_places] = self._core.inverse(plan.core_cells)
        for stage, reciprocals, multipliers in reversed(self._stages):
            links, (first, second, targets) = stage.couplings, stage.updates
            ratios, between = multipliers.data, values.take(targets)
            couplings = -ratios * values[links.indices]
            np.subtract.at(couplings, first, between * ratios.take(second))
            np.subtract.at(couplings, second, between * ratios.take(first))
            owners = np.repeat(np.arange(len(reciprocals)), stage.degrees)
            values[links.data] = couplings
            shared = np.bincount(owners, ratios * couplings, len(reciprocals))
            values[stage.pivots] = reciprocals - shared
        return values[: plan.given]
