"""Derivatives along a direction, and Jacobians in bounded memory."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

T = TypeVar("T")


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
    indices = jnp.arange(like.size)

    def image(i: Array) -> Array:
        return linear((indices == i).astype(like.dtype))

    if batch_size is None or batch_size >= like.size:
        return jax.vmap(linear)(jnp.eye(like.size, dtype=like.dtype))
    return jax.lax.map(image, indices, batch_size=batch_size)
