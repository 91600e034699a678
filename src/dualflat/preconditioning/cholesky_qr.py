"""The Q of many QR factorisations at once, by shifted Cholesky QR (arXiv:1809.11085).

A GPU forms Householder's Q for one matrix after another. This needs only products, Cholesky factors
and triangular solves, which it does for a whole *stack* of matrices together.
"""

from collections.abc import Callable
from math import prod
from typing import Any

from array_api_compat import device

from dualflat.preconditioning.stacks import Array, Shape

_MIN_ROWS = 256
"""A stack with fewer rows in all is quicker by Householder's method, which has fewer calls."""
_SHIFT = 8
"""The diagonal shift, in units of the rounding error of a Gram matrix."""


def is_quicker(shape: Shape) -> bool:
    """Whether a GPU is quicker this way than by Householder's, for a stack of this shape."""
    return prod(shape[:-1]) > _MIN_ROWS


def orthogonalise(xp: Any, matrices: Array, divide: Callable[[Array, Array], Array]) -> Array:
    """Return each square matrix's Q, or the identity if it is singular.

    `xp` is the array library, whose products must be at full precision. `divide` maps A and G to
    A R⁻¹, where R is triangular and RᵀR = G. It must not raise.
    """
    precision = xp.finfo(matrices.dtype)
    identity = xp.eye(matrices.shape[-1], dtype=matrices.dtype, device=device(matrices))

    def norm(a: Array) -> Array:
        """Return a bound on the largest eigenvalue."""
        return xp.max(xp.sum(xp.abs(a), axis=-1, keepdims=True), axis=-2, keepdims=True)

    # A shifted pass multiplies the condition number by about √eps. Together they handle 1e7.
    for shift in [_SHIFT * precision.eps] * (3 if precision.bits < 64 else 1) + [0]:
        matrices = matrices / xp.linalg.vector_norm(matrices, axis=-2, keepdims=True)
        gram = matrices.mT @ matrices
        matrices = divide(matrices, gram + shift * norm(gram) * identity if shift else gram)
    is_orthogonal = norm(matrices.mT @ matrices - identity) < precision.eps**0.5
    return xp.where(is_orthogonal, matrices, identity)
