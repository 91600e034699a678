"""Special functions with their leading terms removed, so that nothing cancels.

Each is accurate relative to its own, often tiny, value and has exact derivatives of every order.
"""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

LOG_2PI = math.log(2 * math.pi)

_BERNOULLI_NUMBERS = (  # B_2, B_4, ..., B_20
    1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66,
    -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798, -174611 / 330,
)  # fmt: skip
_ASYMPTOTIC_FROM = 10
_SERIES_RADIUS = 0.25


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """c₀ + c₁x + c₂x² + ..., by Horner's rule."""
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


@jax.custom_jvp
def _log_gap_series(u: Array) -> Array:
    s = u / (2 + u)  # log(1 + u) = 2 atanh(s), whose series converges much faster.
    return s * (u - 2 * s**2 * polynomial([1 / k for k in range(3, 23, 2)], s**2))


_log_gap_series.defjvps(lambda tangent, _, u: tangent * (u / (1 + u)))


def log_gap(u: Array, log_ratio: Array) -> Array:
    """u − log(1 + u), given both u and `log_ratio` = log(1 + u).

    Neither determines the other in floating point: u is needed near 0, the logarithm near −1.
    """
    near = jnp.abs(u) < _SERIES_RADIUS
    return jnp.where(near, _log_gap_series(jnp.where(near, u, 0)), u - log_ratio)


def burg(a: Array, b: Array) -> Array:
    """a/b − 1 − log(a/b), the Bregman divergence of −log."""
    return log_gap((a - b) / b, jnp.log(a / b))


def count_gap(a: Array, b: Array, log_b: Array) -> Array:
    """a log(a/b) − a + b for a, b ≥ 0. `log_b` keeps the value finite where b underflows."""
    empty = a == 0
    a = jnp.where(empty, 1, a)
    near = jnp.abs(b - a) < _SERIES_RADIUS * a
    close = a * _log_gap_series(jnp.where(near, b - a, 0) / a)
    far = a * (jnp.log(a) - jnp.where(empty, 0, log_b) - 1) + b
    return jnp.where(empty, b, jnp.where(near, close, far))


@jax.custom_jvp
def safe_log(x: Array) -> Array:
    """log x, with a zero derivative at 0, so that an unused −∞ cannot put NaN in a gradient."""
    return jnp.log(x)


safe_log.defjvps(lambda tangent, _, x: tangent / jnp.where(x == 0, jnp.inf, x))


@jax.custom_jvp
def safe_log1p(x: Array) -> Array:
    """log(1 + x), with a zero derivative at −1."""
    return jnp.log1p(x)


safe_log1p.defjvps(lambda tangent, _, x: tangent / jnp.where(x == -1, jnp.inf, 1 + x))


def log_softmax(logits: Array) -> Array:
    """Log-probabilities along the last axis, accurate also where one of them is nearly 0."""
    is_top = jnp.arange(logits.shape[-1]) == jnp.argmax(logits, axis=-1, keepdims=True)
    shifted = logits - jnp.sum(jnp.where(is_top, logits, 0), axis=-1, keepdims=True)
    return shifted - jnp.log1p(jnp.sum(jnp.where(is_top, 0, jnp.exp(shifted)), -1, keepdims=True))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
@partial(jax.jit, static_argnums=1)
def stirling(x: Array, order: int = 0) -> Array:
    """The remainder log Γ(x) − (x − ½) log x + x − ½ log 2π, or its derivative of some order."""
    large = x >= _ASYMPTOTIC_FROM
    shifted = jnp.where(large, x, x + _ASYMPTOTIC_FROM)
    coefficients = [
        (-1) ** order * number * math.factorial(2 * k + order) / math.factorial(2 * k + 2)
        for k, number in enumerate(_BERNOULLI_NUMBERS)
    ]
    series = polynomial(coefficients, (1 / shifted) ** 2) * (1 / shifted) ** (order + 1)
    if order == 0:
        direct = jax.lax.lgamma(x) - (x - 0.5) * jnp.log(x) + x - LOG_2PI / 2
        return jnp.where(large, series, direct)
    # Γ(x + 1) = x Γ(x) carries the series down to small arguments.
    poles = sum((x + k) ** -order for k in range(_ASYMPTOTIC_FROM))
    recurrence = (-1) ** order * math.factorial(order - 1) * poles
    leading = _leading_terms(shifted, order) - _leading_terms(x, order)
    return series + jnp.where(large, 0, recurrence + leading)


@stirling.defjvp
def _stirling_jvp(order: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return stirling(primals[0], order), stirling(primals[0], order + 1) * tangents[0]


def _leading_terms(x: Array, order: int) -> Array:
    """A derivative of (x − ½) log x − x."""
    if order == 1:
        return jnp.log(x) - 0.5 / x
    return (-1) ** order * math.factorial(order - 2) * (x + (order - 1) / 2) * x**-order


def log_gamma_gap(x: Array) -> Array:
    """log Γ(x) − x log x + x, which grows only like log x."""
    return stirling(x) + (LOG_2PI - jnp.log(x)) / 2


def log_factorial_gap(k: Array) -> Array:
    """log k! − k log k + k, for k ≥ 0."""
    positive = jnp.where(k == 0, 1, k)
    return jnp.where(k == 0, 0, stirling(positive) + (LOG_2PI + jnp.log(positive)) / 2)


def trigamma_gap(x: Array) -> Array:
    """ψ′(x) − 1/x."""
    return stirling(x, 2) + 0.5 / x**2


def tetragamma_gap(x: Array) -> Array:
    """ψ″(x) + 1/x²."""
    return stirling(x, 3) - x**-3
