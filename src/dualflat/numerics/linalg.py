"""Small pieces of linear algebra."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

T = TypeVar("T")


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` at full precision, which accelerators lower by default."""
    return jnp.matmul(a, b, precision="highest")


def epsilon(x: Array) -> float:
    return float(jnp.finfo(x.dtype).eps)


def or_one(x: Array) -> Array:
    """`x` where it is positive and 1 elsewhere: a safe divisor."""
    return jnp.where(x > 0, x, 1)


def at_least_tiny(x: Array) -> Array:
    return jnp.maximum(x, jnp.finfo(x.dtype).tiny)


def generic(shape: tuple[int, ...], dtype: jnp.dtype) -> np.ndarray:
    """Fixed numbers of order 1 that share no symmetry with any problem."""
    draws = np.random.default_rng(0).standard_normal(shape)
    return (draws + np.sign(draws) / 2).astype(dtype)


def directional(function: Callable[[Array], T], v: Array) -> Callable[[Array], T]:
    """The derivative of a function along `v`, as a function."""
    return lambda x: jax.jvp(function, (x,), (v,))[1]


def jacobian(function: Callable[[Array], Array], x: Array, batch_size: int | None = None) -> Array:
    """The Jacobian of a map between vectors, by columns or by rows, whichever are fewer."""
    y, push = jax.linearize(function, x)
    if x.size <= y.size:
        return _on_basis(push, x, batch_size).T
    pull = jax.linear_transpose(push, x)
    return _on_basis(lambda row: pull(row)[0], y, batch_size)


def _on_basis(linear: Callable[[Array], Array], like: Array, batch_size: int | None) -> Array:
    def image(i: Array) -> Array:
        return linear((jnp.arange(like.size) == i).astype(like.dtype))

    if batch_size is None or batch_size >= like.size:
        return jax.vmap(linear)(np.eye(like.size, dtype=like.dtype))
    return jax.lax.map(image, jnp.arange(like.size), batch_size=batch_size)
