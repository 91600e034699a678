"""The choice of how to factor a sparse matrix, from its pattern and the estimated costs.

A *plan* is the symbolic analysis of a pattern, whose `factor` then takes each matrix. There are
three: `Elimination` (minimum degree) suits nested groups, `Dissection` (multifrontal) suits
lattices, and `Probing` (conjugate gradients and Monte Carlo) suits large crossed groups, whose
factor would fill in. The unit of cost is the time to update one entry of a sparse matrix.
"""

import numpy as np
import scipy

from dualflat.numerics.elimination import Elimination, dense_cost
from dualflat.numerics.multifrontal import Dissection
from dualflat.numerics.probing import Probing
from dualflat.numerics.separators import dissect

DirectPlan = Elimination | Dissection
Plan = DirectPlan | Probing
Pattern = tuple[int, np.ndarray, np.ndarray]
"""A matrix's size, and the rows and the columns of its entries below the diagonal."""

_CHEAP = 8e6
"""Up to this cost, about a tenth of a second, a factorisation is always direct."""
_EXACTNESS = 3
"""A direct factorisation may cost this many times as much as `Probing`, since it is exact."""
_PLANNING = 20
"""Planning one update of minimum degree takes as long as performing this many."""


def direct_plan(pattern: Pattern, budget: float = np.inf) -> DirectPlan:
    """Plan by minimum degree, within a `budget` of updates, or by nested dissection if quicker."""
    size, rows, _ = pattern
    is_large = dense_cost(size) > _CHEAP and len(rows) > size
    if not is_large or (tree := dissect(*pattern)) is None:
        return Elimination(*pattern, budget)
    dissection = Dissection(*pattern, tree)
    elimination = Elimination(*pattern, min(budget, dissection.cost / _PLANNING))
    return dissection if dissection.cost < elimination.cost else elimination


def cheaper_plan(pattern: Pattern, probing: Probing, paid: float) -> Plan:
    """Return a direct plan if it is estimated to be worth its cost, and otherwise `probing`.

    Planning takes longer than factoring. So it is tried only if a bound shows that it will pay, or
    if eliminating the first block of `probing` fills in little. `paid` is the cost of the other
    work that goes with each factorisation, whichever plan is chosen.
    """
    size, rows, columns = pattern
    if dense_cost(size) <= _CHEAP:
        return direct_plan(pattern)
    affordable = _CHEAP + _EXACTNESS * (paid + probing.cost)
    links = scipy.sparse.coo_array((np.ones(len(rows), bool), (rows, columns)), (size, size))
    components = np.bincount(scipy.sparse.csgraph.connected_components(links, directed=False)[1])
    direct_bound = min(probing.fill + dense_cost(len(probing.rest)), np.sum(components**3.0) / 6)
    if direct_bound <= affordable:
        return direct_plan(pattern)
    budget = affordable / _PLANNING + 2 * paid
    if probing.fill <= budget and (direct := direct_plan(pattern, budget)).cost <= affordable:
        return direct
    return probing.within_cost(direct_bound)
