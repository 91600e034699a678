"""The Fisher-Rao distance: the Riemannian distance within a family, in its Fisher metric.

This module checks the input and maps over batches. `family_distances.py` has each family's formula.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from dualflat import distributions as d
from dualflat.distributions.derived import DerivedFamily
from dualflat.distributions.dirichlet import Proportions
from dualflat.distributions.flat import check_same_family
from dualflat.distributions.gamma import GammaShaped
from dualflat.distributions.pairs import (
    as_divergence_of,
    broadcast_pair,
    check_same_class,
)
from dualflat.distributions.validity import is_invalid_member
from dualflat.execution.policy import lazy_jit
from dualflat.geometry.family_distances import squared_distance
from dualflat.numerics.arrays import map_batch
from dualflat.numerics.control import is_concrete
from dualflat.numerics.derivatives import safe_sqrt
from dualflat.numerics.domains import first_index
from dualflat.numerics.errors import ConvergenceError, check_size, solver_dtype

_SOLVED_NUMERICALLY = (
    GammaShaped,
    Proportions,
    d.VonMises,
    d.Wishart,
    d.MultivariateNormal,
    d.NegativeBinomial,
    d.StudentT,
    DerivedFamily,
)


def fisher_rao_distance(
    p: d.Distribution,
    q: d.Distribution,
    *,
    squared: bool = False,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> Array:
    """Return the length of the shortest path from p to q in their family's Fisher metric.

    Every parameter but a `total_count` varies along the path, also one on which p and q agree. To
    fix a parameter, leave it out of a model and use `Geometry.distance`.

    Args:
        p: A distribution, or a batch.
        q: A distribution of the same family, whose batch broadcasts with that of p.
        squared: Whether to return the square, which unlike the distance is smooth at p = q.
        dtype: The precision. A family with no closed form needs float64, unless this is
            `jnp.float32`.
        throw: Whether a failed solve raises an error. If not, and under `jit`, it gives NaN.

    Returns:
        The distances, with the broadcast batch shape.

    Raises:
        TypeError: If the families differ, or have no distance without a choice of coordinates.
        ConvergenceError: If no geodesic is found.

    Examples:
        Poisson rates λ and μ are 2 |√λ − √μ| apart.

        >>> print(dfl.fisher_rao_distance(dfl.Poisson(1), dfl.Poisson(9)).round(6))
        4.0
    """
    check_same_class(p, q)
    q = check_same_family(p, q) if isinstance(p, d.ExponentialFamily) else q
    p, q = in_solver_precision((p, q), dtype)
    squares = _squared_distances(p, q)
    if throw and is_concrete(squares) and np.isnan(squares).any():
        failed = np.isnan(squares) & ~np.asarray(is_invalid_member(p) | is_invalid_member(q))
        if failed.any():
            place = f" at index {first_index(failed)}" if failed.ndim else ""
            raise ConvergenceError(
                f"No geodesic was found between the two {type(p).__name__} distributions{place}. "
                "The shortest path may run along the edge of the family."
            )
    return squares if squared else lazy_jit(safe_sqrt)(squares)


def pairwise_distances(
    members: d.Distribution,
    *,
    squared: bool = False,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> Array:
    """Return the Fisher-Rao distances between all pairs of a batch, solving each pair only once.

    Args:
        members: A distribution with one batch axis, of length n.
        squared: Whether to return the squares.
        dtype: The precision, as for `fisher_rao_distance`.
        throw: Whether a failed solve raises an error. If not, and under `jit`, it gives NaN.

    Returns:
        A symmetric matrix of shape (n, n), with zeros on its diagonal.

    Raises:
        ConvergenceError: If no geodesic is found for some pair.

    Examples:
        >>> print(dfl.pairwise_distances(dfl.Poisson([1, 4, 9])).round(6))
        [[0. 2. 4.]
         [2. 0. 2.]
         [4. 2. 0.]]
    """
    check_one_axis(members)
    count = members.batch_shape[0]
    check_size(count, count, "The table of distances", "Use `fisher_rao_distance` on blocks.")
    rows, columns = np.tril_indices(count, -1)
    ends = (take_members(members, index) for index in (rows, columns))
    lower = fisher_rao_distance(*ends, squared=squared, dtype=dtype, throw=throw)
    return _fill_symmetric(lower, count)


@lazy_jit
def take_members(members: Any, index: Any) -> Any:
    """Return the members at `index` of the first batch axis."""
    return jax.tree.map(lambda a: a[index], members)


@lazy_jit
def _fill_symmetric(lower: Array, count: int) -> Array:
    """Return the symmetric matrix with these entries below its diagonal, and zeros on it."""
    table = jnp.zeros((count, count), lower.dtype).at[np.tril_indices(count, -1)].set(lower)
    return table + table.T


def check_one_axis(members: d.Distribution) -> None:
    """Raise `ValueError` unless `members` is a distribution with exactly one batch axis."""
    if len(getattr(members, "batch_shape", ())) != 1:
        raise ValueError(f"`members` must be a distribution with one batch axis, got {members}.")


def in_solver_precision(members: Any, dtype: DTypeLike | None) -> Any:
    """Cast a tuple of distributions to a solver's dtype, if they need a solver or one is given."""
    if dtype is None and not isinstance(members[0], _SOLVED_NUMERICALLY):
        return members
    return jax.tree.map(lambda a: a.astype(solver_dtype(dtype)), members)


@lazy_jit
def _squared_distances(p: Any, q: Any) -> Array:
    """Return the squared distance of each pair in two batches that broadcast."""
    p, q = broadcast_pair(p, q)
    return as_divergence_of(map_batch(squared_distance, p.batch_shape, p, q), p, q)
