"""Derivatives along a direction, and Jacobians in bounded memory."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.execution.marks import Mark, marked

T = TypeVar("T")
X = TypeVar("X")
Map = Callable[[Array], Array]


def directional(function: Callable[[X], T], v: X) -> Callable[[X], T]:
    """The derivative of a function along `v`, as a function."""
    return lambda x: jax.jvp(function, (x,), (v,))[1]


def slope(function: Map) -> Map:
    """The derivative of an elementwise function."""
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def value_and_jacobian(function: Callable[[X], T], x: X) -> tuple[T, Any]:
    """Both from one pass in forward mode."""
    jacobian, value = jax.jacfwd(lambda x: (function(x),) * 2, has_aux=True)(x)
    return value, jacobian


def batched_value_and_gradient(
    function: Callable[[X], Array],
) -> Callable[[X], tuple[Array, X]]:
    """Return `value_and_grad` for a function that gives one value for each point of a batch."""

    def both(x: X) -> tuple[Array, X]:
        values, pull = jax.vjp(function, x)
        return values, pull(jnp.ones_like(values))[0]

    return both


def with_value(accurate: Array, formula: Array) -> Array:
    """The value of `accurate`, with the derivatives of a simpler `formula` for it."""
    formula = jnp.where(jnp.isfinite(formula), formula, 0)
    return jax.lax.stop_gradient(accurate) + (formula - jax.lax.stop_gradient(formula))


def differentiated_as(smooth: Callable[..., Array]) -> Callable[[Callable], Callable[..., Array]]:
    """Decorate a function to take its derivatives from another formula for the same value."""

    def decorate(function: Callable[..., Array]) -> Callable[..., Array]:
        wrapped = jax.custom_jvp(function)
        wrapped.defjvp(lambda x, dx: (wrapped(*x), jax.jvp(smooth, x, dx)[1]))
        return wrapped

    return decorate


@partial(jax.custom_jvp, nondiff_argnums=(0,))
@marked(Mark.SELF_CONTAINED)
def refuse_derivatives(reason: str, inputs: T) -> T:
    """The inputs, for a computation whose derivative would be wrong."""
    return inputs


@refuse_derivatives.defjvp
def _(reason: str, *_: object) -> NoReturn:
    raise TypeError(f"{reason} Put `jax.lax.stop_gradient` around the inputs.")


@jax.custom_jvp
@marked(Mark.SELF_CONTAINED)
def without_slope(x: Array, where: Array) -> Array:
    """x itself, with a NaN derivative where a formula in x would give a wrong one."""
    return x


without_slope.defjvps(lambda tangent, _, x, where: tangent * jnp.where(where, jnp.nan, 1), None)


@jax.custom_jvp
@marked(Mark.SELF_CONTAINED)
@marked(Mark.SELF_CONTAINED)
def without_curvature(x: Array, where: Array) -> Array:
    """x itself, with its own first derivatives, and NaN for the higher ones where asked."""
    return x


without_curvature.defjvps(
    lambda tangent, _, x, where: tangent * without_slope(1 + 0 * jnp.tanh(x), where), None
)


@jax.custom_jvp
@marked(Mark.SELF_CONTAINED)
def safe_sqrt(x: Array) -> Array:
    """Return the square root.

    At 0 its slope is 0, as a distance has no better one, and higher derivatives are NaN.
    """
    return jnp.sqrt(x)


def _sqrt_jvp(tangent: Array, root: Array, x: Array) -> Array:
    return tangent * without_slope((x != 0) / jnp.where(x == 0, 1, 2 * root), x == 0)


safe_sqrt.defjvps(_sqrt_jvp)


def jacobian(function: Map, x: Array, batch_size: int | None = None) -> Array:
    """The Jacobian of a map between vectors, by columns or by rows, whichever are fewer."""
    y, push = jax.linearize(function, x)
    if x.size <= y.size:
        return _on_basis(push, x, batch_size).T
    pull = jax.linear_transpose(push, x)
    return _on_basis(lambda row: pull(row)[0], y, batch_size)


def solve_linear(linear: Map, v: Array) -> Array:
    """linear⁻¹ v, by forming the matrix: the tangent solve of a small `custom_root`."""
    matrix = jax.jacfwd(linear)(v).reshape(v.size, v.size)
    return jnp.linalg.solve(matrix, v.ravel()).reshape(v.shape)


def _on_basis(linear: Map, like: Array, batch_size: int | None) -> Array:
    indices = jnp.arange(like.size)

    def image(i: Array) -> Array:
        return linear((indices == i).astype(like.dtype))

    if batch_size is None or batch_size >= like.size:
        return jax.vmap(linear)(jnp.eye(like.size, dtype=like.dtype))
    return jax.lax.map(image, indices, batch_size=batch_size)
