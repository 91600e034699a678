"""A Gaussian distribution of random effects that is given by its precision matrix."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from dualflat.numerics.arrays import Numbers, as_array
from dualflat.numerics.control import is_concrete
from dualflat.numerics.errors import DomainError


class Precision:
    """The Gaussian distribution with mean `loc` and the precision matrix `weight` × `matrix`.

    Return it from the function that `fit` takes as `random`, for a Gaussian Markov random field
    such as a random walk or a conditional autoregression. The precision may be singular. The
    effects then have a flat prior along its null space, which must not change with the parameters.

    Args:
        matrix: A symmetric positive semidefinite matrix over the flattened leaf, as a SciPy sparse
            matrix or an array. For a list of symmetric matrices, the precision is their weighted
            sum, which must be positive semidefinite.
        weight: A number, or one for each matrix in the list. It may depend on the parameters.
        loc: The mean, which is broadcast to the leaf's shape.

    Raises:
        DomainError: If a matrix is not square, symmetric and finite.
        ValueError: If there is not one weight for each matrix.

    Examples:
        A random walk with unit steps is observed twice with unit noise. Its conditional mean
        solves (I + Q) u = y. Here the noise is held at 1, and the mean of the walk is free.

        >>> steps = np.array([[-1.0, 1.0]])
        >>> walk = lambda p: {"u": dfl.Precision(steps.T @ steps)}
        >>> model = lambda p, t: dfl.Normal(p["u"][t], p["sd"])
        >>> start = {"sd": 1.0, "u": np.zeros(2)}
        >>> result = dfl.fit(model, start, [0, 1], [0.0, 3.0], random=walk, fixed={"sd": True})
        >>> print(np.round(result.params["u"], 3))
        [1. 2.]
    """

    scale: Array | None = None
    """The standard deviation to report for the effects, if they have one."""

    def __init__(self, matrix: Any, weight: Any = 1.0, loc: Numbers = 0.0):
        is_sum = isinstance(matrix, list | tuple) and all(np.ndim(a) == 2 for a in matrix)
        self.matrices = [*map(_read_matrix, matrix if is_sum else [matrix])]
        self.weights, self.loc = jnp.ravel(jnp.asarray(weight)), loc
        if len(self.weights) != len(self.matrices):
            raise ValueError(
                f"`weight` needs a number for each of {len(self.matrices)} matrices, got "
                f"{len(self.weights)}."
            )

    def entries(self, size: int) -> tuple[Any, Any, Array]:
        """Return the rows, columns and values of the lower triangle, for `size` effects."""
        pattern: Any = scipy.sparse.eye_array(size)
        for matrix in self.matrices:
            if matrix.shape != (size, size):
                raise ValueError(f"A precision of shape {matrix.shape} was given {size} effects.")
            pattern += abs(matrix) if is_concrete(matrix) else np.ones(matrix.shape)
        lower = scipy.sparse.tril(pattern).tocoo()
        values = jnp.stack([matrix[lower.row, lower.col] for matrix in self.matrices])
        return lower.row, lower.col, self.weights @ values


def _read_matrix(matrix: Any) -> Any:
    """Return a checked sparse matrix. A traced one cannot be checked, and is symmetrised."""
    if not is_concrete(matrix):
        return (matrix + matrix.T) / 2
    dense = None if scipy.sparse.issparse(matrix) else np.asarray(as_array(matrix, "`matrix`"))
    matrix = scipy.sparse.csr_array(matrix if dense is None else dense, dtype=float)
    is_square = matrix.ndim == 2 and len(set(matrix.shape)) == 1
    if not (is_square and abs(matrix - matrix.T).max() <= 1e-6 * abs(matrix).max()):
        raise DomainError("A precision matrix must be square, symmetric and finite.")
    return matrix
