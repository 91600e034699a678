"""Tables of embeddings, of which a batch reads only a few rows.

A tall matrix is a sparse table in a step in which most rows of its gradient are zero. The step is
then that of the other rows alone: an idle row keeps its value, its momentum and its statistics, as
in lazy Adam. So unused rows change nothing, and a sparse gradient need not be made dense.

The columns of a sparse table are not whitened. With few examples for each row, their weak
directions are noise, and raising those would only memorise it.
"""

from typing import Any, NamedTuple

from dualflat.preconditioning.stacks import Array

STEP_FACTOR = 2.0
"""A sparse table's rows step this many times as far as a matrix's, as they are idle in between. At
1, word vectors learn too slowly. Longer steps overfit a matrix factorisation sooner."""
ROW_DAMPING = 1.0
"""The damping of the rows' second moments in a sparse table, as a share of their mean. With less,
a rare row memorises its few examples. With more, it learns much more slowly than a common one."""


class TableRows(NamedTuple):
    """Which of some matrices of one shape are sparse tables in this step, and their active rows."""

    is_sparse: Array
    """For each matrix, 1 if it is a sparse table and 0 if it is not."""
    active: Array
    """For each row, 1 if it takes part and 0 if it is idle."""


def is_sparse(touched: Any, height: int) -> Any:
    """Whether a matrix of `height` rows is a sparse table, if `touched` rows have a gradient."""
    return 2 * touched < height


def rows_of(xp: Any, gradient: Array, height: int) -> TableRows:
    """Classify gradients of shape (matrices, rows, columns), which may omit rows that are zero."""
    is_touched = xp.any(gradient != 0, axis=2, keepdims=True)
    sparse = is_sparse(xp.sum(is_touched, axis=1, keepdims=True), height)
    return TableRows(
        *(xp.astype(flags, gradient.dtype) for flags in (sparse, is_touched | ~sparse))
    )
