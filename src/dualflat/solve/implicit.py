"""Derivatives of a minimum with respect to its problem, by the implicit function theorem."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from dualflat.numerics.linalg import matmul


@eqx.filter_custom_jvp
def as_root(
    problem: PyTree,
    point: Array,
    hint: Array,
    *,
    equation: Callable[..., Array],
    inverse: Callable[..., Array],
) -> Array:
    """Return `point`, a root of `equation(problem, point)`, with its derivatives in `problem`.

    Args:
        problem: The arrays on which the equation depends.
        point: The root, which a solver has already found.
        hint: An array for `inverse`, such as a preconditioner. It is not differentiated.
        equation: The function whose value is 0 at the root.
        inverse: `inverse(problem, point, hint)` is the inverse of the equation's Jacobian, or NaN.
    """
    return point


@as_root.def_jvp
def _as_root_jvp(
    primals: Any, tangents: Any, *, equation: Any, inverse: Any
) -> tuple[Array, Array]:
    problem, _, hint = primals
    point = as_root(*primals, equation=equation, inverse=inverse)
    change = eqx.filter_jvp(lambda problem: equation(problem, point), (problem,), (tangents[0],))[1]
    if change is None:
        return point, jnp.zeros_like(point)
    return point, -matmul(inverse(problem, point, hint), change)


def following(value: Array, formula: Array) -> Array:
    """Return `value` unchanged, but with the derivatives of `formula`, which computes the same."""
    return value + jnp.where(jnp.isfinite(formula), formula - jax.lax.stop_gradient(formula), 0)


@jax.custom_jvp
def with_unknown_slope(value: Array, point: Array) -> Array:
    """Return `value`, whose dependence on `point` is not tracked, with NaN as its derivative."""
    return value


with_unknown_slope.defjvp(
    lambda x, dx: (
        with_unknown_slope(*x),
        (jnp.full_like(x[0], jnp.nan) * dx[1].sum()).astype(x[0].dtype),
    )
)


def constant(tree: PyTree) -> PyTree:
    """Apply `stop_gradient` to the traced leaves, and leave the concrete ones as they are."""
    return jax.tree.map(
        lambda a: jax.lax.stop_gradient(a) if isinstance(a, jax.core.Tracer) else a, tree
    )
