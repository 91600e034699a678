"""Complex Hermitian matrices, as real symmetric ones of twice the size.

The real form of A + iB is [[A, −B], [B, A]]. It has each eigenvalue twice, and a function of the
eigenvalues commutes with it. So a spectral potential needs no complex arithmetic.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.numerics.control import is_concrete
from dualflat.numerics.linalg import namespace


def is_complex(given: Any) -> bool:
    """Return whether an array, or a nest of lists, holds complex numbers."""
    return any(map(jnp.iscomplexobj, jax.tree.leaves(given)))


def real_form(given: Any, name: str) -> Any:
    """Return [[A, −B], [B, A]] for A + iB, or for a batch. `name` is for the error message."""
    matrix = (np if is_concrete(given) else jnp).asarray(given)
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError(f"{name} must be a square matrix, got shape {matrix.shape}.")
    return namespace(matrix).block([[matrix.real, -matrix.imag], [matrix.imag, matrix.real]])


def complex_form(matrix: Any) -> Any:
    """Return the inverse of `real_form`, and for any other matrix that of the nearest real form.

    It keeps a matrix positive semidefinite, and halves its trace.
    """
    size = matrix.shape[-1] // 2
    top, bottom = matrix[..., :size, :], matrix[..., size:, :]
    return (top[..., :size] + bottom[..., size:] + 1j * (bottom[..., :size] - top[..., size:])) / 2


def on_hermitian(potential: Any, method: str, points: dict[str, Any], *, is_dual: bool) -> Array:
    """Evaluate a private method of a spectral potential at complex points, by their real forms.

    A real form has each eigenvalue twice. So a sum over its eigenvalues is halved. For a density
    matrix the real form itself is halved instead, to keep its trace at 1, and the log 2 that this
    adds to the entropy is taken off again. `is_dual` says that `potential` is a conjugate.
    """
    if method == "_hessian":
        raise TypeError(
            "Complex matrices have no `hessian`. Apply `jax.jvp` to `gradient` instead."
        )
    primal = potential.conjugate if is_dual else potential
    scale = 2 if primal.is_constrained else 1
    forms = {
        name: real_form(a, f"`{name}`") / (1 if is_dual else scale) for name, a in points.items()
    }
    try:
        result = potential._run(method, **forms)
    except ValueError as error:
        error.add_note("A complex A + iB must be Hermitian, and is checked as [[A, −B], [B, A]].")
        raise
    if method == "_gradient":
        matrix = complex_form(result)
        return (
            scale * matrix
            if is_dual
            else matrix + math.log(scale) * np.eye(matrix.shape[-1], dtype=result.dtype)
        )
    shift = math.log(scale) * (method == "_value")
    return scale * result / 2 + (-shift if is_dual else shift)
