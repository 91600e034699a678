"""NumPy rules for matrix products and factorisations.

A function that takes an `equation` is a rule: it returns the function of NumPy operands that runs
that equation, or `None` to leave it to XLA. Where NumPy would raise `LinAlgError`, these functions
return NaN, as XLA does.
"""

from collections.abc import Callable
from math import prod
from typing import Any, Literal

import numpy as np
import scipy

from dualflat.execution.primitives import Equation

Function = Callable[..., Any]

_UPPER = np.triu(np.ones((32, 32), bool))
"""This masks the upper triangle of the largest matrix that is solved without recursion."""


def _dot(equation: Equation) -> Function | None:
    """Return `dot_general` as a batched matrix product, after transposing and reshaping."""
    if not isinstance(equation.params["precision"], tuple | None):  # An algorithm that rounds.
        return None
    (summed_x, summed_y), (batch_x, batch_y) = equation.params["dimension_numbers"]
    left, right, result = (atom.aval for atom in [*equation.invars, *equation.outvars])
    free_x = [axis for axis in range(left.ndim) if axis not in (*summed_x, *batch_x)]
    free_y = [axis for axis in range(right.ndim) if axis not in (*summed_y, *batch_y)]
    batch_size, rows, inner = (
        prod(left.shape[a] for a in axes) for axes in (batch_x, free_x, summed_x)
    )
    columns = prod(right.shape[axis] for axis in free_y)
    order_x, order_y = (*batch_x, *free_x, *summed_x), (*batch_y, *summed_y, *free_y)
    product: Function = np.multiply if inner == 1 else np.matmul
    shape, dtype = result.shape, result.dtype

    def dot(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        # For xᵀx, NumPy computes only one triangle.
        x = x.transpose(order_x).reshape(batch_size, rows, inner)
        y = y.transpose(order_y).reshape(batch_size, inner, columns)
        return product(x, y, dtype=dtype).reshape(shape)

    return dot


def _or_nan(equation: Equation, factorise: Function) -> Function:
    """Wrap a factorisation of a stack of matrices, to give NaN for each on which it fails."""

    def one_by_one(stack: np.ndarray) -> list[np.ndarray]:
        results = [np.full(var.aval.shape, np.nan, var.aval.dtype) for var in equation.outvars]
        for index in filter(lambda i: np.isfinite(stack[i]).all(), np.ndindex(stack.shape[:-2])):
            for result, part in zip(results, attempt(stack[index]) or results[:0], strict=False):
                result[index] = part
        return results

    def attempt(stack: np.ndarray) -> list[np.ndarray] | None:
        try:
            return list(factorise(stack)) if np.isfinite(stack).all() else None
        except np.linalg.LinAlgError:
            return None

    return lambda stack: attempt(stack) or one_by_one(stack)


def _cholesky(equation: Equation) -> Function:
    """Return Cholesky's factorisation, which reads only the lower triangle."""
    factorise = _or_nan(equation, lambda a: [np.linalg.cholesky(a)])
    return lambda a: factorise(np.tril(a))[0]


def _eigh(equation: Equation) -> Function | None:
    """Return the symmetric eigendecomposition, in JAX's order: vectors, and then values."""
    if any(equation.params[name] is not None for name in ("subset_by_index", "algorithm")):
        return None
    half: Literal["L", "U"] = "L" if equation.params["lower"] else "U"
    triangle = np.tril if half == "L" else np.triu
    factorise = _or_nan(equation, lambda a: np.linalg.eigh(a, half)[::-1])
    return lambda a: factorise(triangle(a))


def _svd(equation: Equation) -> Function | None:
    """Return the singular value decomposition, in JAX's order: values, U and Vᵀ."""

    def factorise(a: np.ndarray) -> list[np.ndarray]:
        if not equation.params["compute_uv"]:
            return [np.linalg.svdvals(a)]
        left, values, right = np.linalg.svd(a, equation.params["full_matrices"])
        return [values, left, right]

    is_default = all(equation.params[name] is None for name in ("subset_by_index", "algorithm"))
    return _or_nan(equation, factorise) if is_default else None


def _qr(equation: Equation) -> Function | None:
    """Return the QR factorisation. Pivoting is left to XLA."""
    mode: Literal["complete", "reduced"] = (
        "complete" if equation.params["full_matrices"] else "reduced"
    )
    return None if equation.params["pivoting"] else lambda a: list(np.linalg.qr(a, mode))


def _lu(equation: Equation) -> Function | None:
    """Return the LU factorisation: the packed factors, the row swaps, and their permutation."""

    def lu(stack: np.ndarray) -> list[np.ndarray]:
        getrf: Any = scipy.linalg.get_lapack_funcs("getrf", [stack])
        factors, pivots, orders = (np.empty(v.aval.shape, v.aval.dtype) for v in equation.outvars)
        for index in np.ndindex(stack.shape[:-2]):
            factors[index], pivots[index], _ = getrf(stack[index])
            order = list(range(stack.shape[-2]))
            for row, other in enumerate(pivots[index].tolist()):
                order[row], order[other] = order[other], order[row]
            orders[index] = order
        return [factors, pivots, orders]

    return lu if equation.invars[0].aval.size else None


def solve_triangle(a: Any, b: Any, lower: bool) -> Any:
    """Return `inv(a) @ b` for stacks of triangular matrices. The other triangle is not read.

    A large system is split in halves, so that nearly all of the work is in matrix products.
    """
    size = a.shape[-1]
    if size <= 1:
        return b / a
    is_small = size <= len(_UPPER) and b.size < 4096
    if is_small and np.isfinite(a).all() and a.diagonal(0, -2, -1).all():
        # NumPy has no triangular solver. But on an upper triangle, its general one swaps no rows
        # and so does plain back substitution. Reversing both axes makes a lower triangle upper.
        order = slice(None, None, -1 if lower else 1)
        upper = a[..., order, order] * _UPPER[:size, :size]
        return np.linalg.solve(upper, b[..., order, :])[..., order, :]
    top, bottom = slice(size // 2), slice(size // 2, None)
    first, second = (top, bottom) if lower else (bottom, top)
    x = solve_triangle(a[..., first, first], b[..., first, :], lower)
    y = solve_triangle(a[..., second, second], b[..., second, :] - a[..., second, first] @ x, lower)
    return np.concatenate([x, y] if lower else [y, x], -2)


def _triangular_solve(equation: Equation) -> Function:
    """Return a triangular solve. One from the right is transposed into one from the left."""
    options = equation.params
    on_left, transposes = options["left_side"], options["transpose_a"] == options["left_side"]

    def solve(a: Any, b: Any) -> Any:
        if options["unit_diagonal"]:
            a = np.where(np.eye(a.shape[-1], dtype=bool), 1, a)
        triangle = a.mT if transposes else a
        is_lower = options["lower"] != transposes
        if on_left:
            return solve_triangle(triangle, b, is_lower)
        return solve_triangle(triangle, b.mT, is_lower).mT

    return solve


RULES: dict[str, Callable[[Equation], Function | None]] = {
    "dot_general": _dot,
    "cholesky": _cholesky,
    "eigh": _eigh,
    "svd": _svd,
    "qr": _qr,
    "lu": _lu,
    "triangular_solve": _triangular_solve,
}
