"""Small tools on top of autodiff: directional derivatives, Jacobians, and custom derivatives.

Several functions here return their argument and change only its derivative. They make a derivative
that would be silently wrong into NaN or an error.
"""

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
    """Return the function x ↦ Df(x) v: the derivative of `function` along `v`."""
    return lambda x: jax.jvp(function, (x,), (v,))[1]


def slope(function: Map) -> Map:
    """Return the derivative of an elementwise function, as an elementwise function."""
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def value_and_jacobian(function: Callable[[X], T], x: X) -> tuple[T, Any]:
    """Return `function(x)` and its Jacobian, from one pass in forward mode."""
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
    """Return the value of `accurate`, with the derivatives of a simpler `formula` for it."""
    formula = jnp.where(jnp.isfinite(formula), formula, 0)
    return jax.lax.stop_gradient(accurate) + (formula - jax.lax.stop_gradient(formula))


def differentiated_as(smooth: Callable[..., Array]) -> Callable[[Callable], Callable[..., Array]]:
    """Return a decorator that takes a function's derivatives from `smooth`, an equal formula."""

    def decorate(function: Callable[..., Array]) -> Callable[..., Array]:
        wrapped = jax.custom_jvp(function)
        wrapped.defjvp(lambda x, dx: (wrapped(*x), jax.jvp(smooth, x, dx)[1]))
        return wrapped

    return decorate


@partial(jax.custom_jvp, nondiff_argnums=(0,))
@marked(Mark.SELF_CONTAINED)
def refuse_derivatives(reason: str, inputs: T) -> T:
    """Return the inputs, and raise `TypeError` with this `reason` if they are differentiated."""
    return inputs


@refuse_derivatives.defjvp
def _(reason: str, *_: object) -> NoReturn:
    raise TypeError(f"{reason} Put `jax.lax.stop_gradient` around the inputs.")


@jax.custom_jvp
@marked(Mark.SELF_CONTAINED)
def nan_derivative_where(x: Array, where: Array) -> Array:
    """Return x, with a NaN derivative in the entries where `where` is true."""
    return x


nan_derivative_where.defjvps(
    lambda tangent, _, x, where: tangent * jnp.where(where, jnp.nan, 1), None
)


@jax.custom_jvp
@marked(Mark.SELF_CONTAINED)
def nan_second_derivative_where(x: Array, where: Array) -> Array:
    """Return x, with its first derivative intact, but NaN for higher ones where `where` is true."""
    return x


# The factor is 1, but depends on x, so that a second derivative meets the NaN.
nan_second_derivative_where.defjvps(
    lambda tangent, _, x, where: tangent * nan_derivative_where(1 + 0 * jnp.tanh(x), where), None
)


@jax.custom_jvp
@marked(Mark.SELF_CONTAINED)
def safe_sqrt(x: Array) -> Array:
    """Return the square root, with the derivative 0 at 0 instead of ∞.

    That suits a distance between equal points. Higher derivatives there are NaN.
    """
    return jnp.sqrt(x)


def _sqrt_jvp(tangent: Array, root: Array, x: Array) -> Array:
    return tangent * nan_derivative_where((x != 0) / jnp.where(x == 0, 1, 2 * root), x == 0)


safe_sqrt.defjvps(_sqrt_jvp)


def jacobian(function: Map, x: Array, batch_size: int | None = None) -> Array:
    """Return the Jacobian of a map between vectors, by columns or by rows, whichever are fewer.

    At most `batch_size` of them are computed at once, which bounds the memory.
    """
    y, push = jax.linearize(function, x)
    if x.size <= y.size:
        return _on_basis(push, x, batch_size).T
    pull = jax.linear_transpose(push, x)
    return _on_basis(lambda row: pull(row)[0], y, batch_size)


def solve_linear(linear: Map, v: Array) -> Array:
    """Solve a small `linear(x) = v` by forming the matrix, as `lax.custom_root` needs."""
    matrix = jax.jacfwd(linear)(v).reshape(v.size, v.size)
    return jnp.linalg.solve(matrix, v.ravel()).reshape(v.shape)


def _on_basis(linear: Map, like: Array, batch_size: int | None) -> Array:
    """Apply a linear map to each unit vector shaped like `like`, and stack the results as rows."""
    indices = jnp.arange(like.size)

    def image(i: Array) -> Array:
        return linear((indices == i).astype(like.dtype))

    if batch_size is None or batch_size >= like.size:
        return jax.vmap(linear)(jnp.eye(like.size, dtype=like.dtype))
    return jax.lax.map(image, indices, batch_size=batch_size)
