"""Special functions with their leading terms removed, so that nothing cancels.

A divergence between close distributions is a tiny difference of large terms. The library writes it
instead as a sum of *gaps*: functions such as u − log(1 + u), which measure how far a curve lies
from its tangent or its asymptote. Each switches to a series or a quadrature where its plain formula
would cancel. So it is accurate relative to its own, often tiny, value, and has exact derivatives of
every order.

Both branches of a `where` are always computed. So each gets a harmless argument where it is not
chosen, or its NaN would reach the gradient.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.execution.marks import Mark, marked
from dualflat.numerics.derivatives import slope, with_value
from dualflat.numerics.quadrature import EXPONENTIAL_RULE, gauss_legendre

LOG_2PI = math.log(2 * math.pi)

_BERNOULLI_NUMBERS = (  # B_2, B_4, ..., B_20
    1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66,
    -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798, -174611 / 330,
)  # fmt: skip
_ASYMPTOTIC_FROM = 10
"""From this argument on, Stirling's series with these coefficients reaches float64's accuracy."""
_SERIES_RADIUS = 0.25
"""u − log(1 + u) uses its series below this |u|. A larger radius would need more terms."""


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Evaluate c₀ + c₁x + c₂x² + ... by Horner's rule."""
    return _horner(tuple(coefficients), x)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
@marked(Mark.SELF_CONTAINED)
def _horner(coefficients: tuple[float, ...], x: Array) -> Array:
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


@_horner.defjvp
def _horner_jvp(
    coefficients: tuple[float, ...], x: tuple[Array], dx: tuple[Array]
) -> tuple[Array, Array]:
    # Autodiff would double the length of the program with each order.
    derived = [k * c for k, c in enumerate(coefficients)][1:] or [0]
    return _horner(coefficients, x[0]), polynomial(derived, x[0]) * dx[0]


@jax.custom_jvp
@marked(Mark.SELF_CONTAINED)
def _log_gap_series(u: Array) -> Array:
    """Return u − log(1 + u) for a small u."""
    s = u / (2 + u)  # log(1 + u) = 2 atanh(s), whose series converges much faster.
    return s * (u - 2 * s**2 * polynomial([1 / k for k in range(3, 23, 2)], s**2))


_log_gap_series.defjvps(lambda tangent, _, u: tangent * (u / (1 + u)))


def log_gap(u: Array, logarithm: Array) -> Array:
    """Return u − log(1 + u), given both u and `logarithm` = log(1 + u).

    Neither determines the other in floating point: u is needed near 0, the logarithm near −1.
    """
    near = jnp.abs(u) < _SERIES_RADIUS
    return jnp.where(near, _log_gap_series(jnp.where(near, u, 0)), u - logarithm)


@jax.custom_jvp
@marked(Mark.SELF_CONTAINED)
def burg(a: Array, b: Array) -> Array:
    """Return a/b − 1 − log(a/b): the Bregman divergence of −log, or Itakura-Saito divergence."""
    return log_gap((a - b) / b, log_quotient(a, b))


# Autodiff would square b, and lose the term where that overflows.
burg.defjvp(lambda x, dx: (burg(*x), (x[0] - x[1]) / x[1] * (dx[0] / x[0] - dx[1] / x[1])))


@jax.custom_jvp
@marked(Mark.SELF_CONTAINED)
def log_quotient(a: Array, b: Array) -> Array:
    """Return log(a/b), also where a/b would overflow or underflow. Near 1, use `log_ratio`."""
    quotient = a / b
    in_range = (quotient > 0) & (quotient < jnp.inf)
    return jnp.log(jnp.where(in_range, quotient, a)) - jnp.log(jnp.where(in_range, 1, b))


log_quotient.defjvp(lambda x, dx: (log_quotient(*x), dx[0] / x[0] - dx[1] / x[1]))


def gamma_deviance(shape: Array, rate: Array, x: Array) -> Array:
    """Return `shape` × `burg(x, shape / rate)`, such that its slope in `shape` cannot cancel."""
    excess = rate * x - shape
    near = jnp.abs(excess) < _SERIES_RADIUS * shape
    close = shape * _log_gap_series(jnp.where(near, excess, 0) / shape)
    return jnp.where(near, close, excess - shape * log_quotient(x, shape / rate))


def gamma_log_density(shape: Array, rate: Array, x: Array) -> Array:
    """Return a gamma distribution's log-density for x ≥ 0. At 0 it is the limit."""
    at_zero = x == 0
    positive = jnp.where(at_zero, 1, x)
    inside = -gamma_deviance(shape, rate, positive) - jnp.log(positive) - log_gamma_gap(shape)
    return jnp.where(at_zero, edge_limit(shape - 1, jnp.log(rate) - rate * x, at_zero), inside)


def edge_limit(power: Array, rest: Array, on_edge: Array) -> Array:
    """Return the limit of `power` log d + `rest` as d falls to 0, for use where `on_edge`.

    It is finite only for the power 0. There it jumps from ∞ to −∞, so its slope in `power` is −∞.
    """
    jump = _jump(jnp.where(on_edge, power, 1))
    return jump + jnp.where(power == 0, rest, 0)


@jax.custom_jvp
@marked(Mark.SELF_CONTAINED)
def _jump(power: Array) -> Array:
    """Return the limit of `power` log d as d falls to 0: ∞, 0 or −∞."""
    return jnp.where(power == 0, 0, -jnp.inf * power)


_jump.defjvps(lambda tangent, _, power: tangent * jnp.where(power == 0, -jnp.inf, 0))


def scaled_squares(*terms: Array) -> tuple[Array, Array]:
    """Return s = max(1, |terms|) and Σ (term / s)², which cannot overflow. s has no derivative."""
    size = jax.lax.stop_gradient(reduce(jnp.maximum, map(jnp.abs, terms), jnp.ones_like(terms[0])))
    return size, reduce(jnp.add, [(term / size) ** 2 for term in terms])


def exp_gap(x: Array) -> Array:
    """Return exp(x) − 1 − x."""
    return log_gap(jnp.expm1(x), x)


def log_ratio(a: Array, b: Array, difference: Array | None = None) -> Array:
    """Return log(a/b) for a, b ≥ 0. Give `difference` = a − b if it is known more accurately."""
    difference = a - b if difference is None else difference
    near = jnp.abs(difference) < b / 2
    close = jnp.log1p(jnp.where(near, difference, 0) / jnp.where(near, b, 1))
    return jnp.where(near, close, safe_log(a) - safe_log(b))


def entropy_gap(p: Array, q: Array, log_q_over_p: Array) -> Array:
    """Return p log(p/q) − p + q: a term of a KL divergence, in a form that is never negative."""
    near = jnp.abs(log_q_over_p) < 1
    close = p * exp_gap(jnp.where(near, log_q_over_p, 0))
    far = q - p - p * jnp.where(jnp.isfinite(log_q_over_p), log_q_over_p, 0)
    return jnp.where(near, close, jnp.where(log_q_over_p == -jnp.inf, jnp.inf, far))


@partial(jax.custom_jvp, nondiff_argnums=(2,))
@marked(Mark.SELF_CONTAINED)
def power_gap(x: Array, y: Array, power: float) -> Array:
    """Return the Bregman divergence of x^`power` / (`power` (`power` − 1)), for x, y > 0.

    It has two forms, since each would cancel near one of the powers 0 and 1.
    """
    change, k = log_ratio(x, y), power - 1
    near = jnp.abs(change) < 1
    u = jnp.where(near, change, 0)

    def scaled_exp_gap(p: float) -> Array | float:
        return exp_gap(p * u) / p if p else 0.0

    if power < 0.5:
        close = y**power * (scaled_exp_gap(1) - scaled_exp_gap(power))
        far = y**power * ((x - y) / y) - _power_rise(x, y, power)
        return jnp.where(near, close, far) / -k
    close = y**k * x * (scaled_exp_gap(k) - scaled_exp_gap(-1))
    far = x * _power_rise(x, y, k) - y**k * (x - y)
    return jnp.where(near, close, far) / power


@power_gap.defjvp
def _power_gap_jvp(
    power: float, ends: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # Autodiff would divide by powers of y, which overflow in the tail of a density.
    (x, y), (dx, dy) = ends, tangents
    slope_in_y = _times_power(x - y, y, power - 2)
    return power_gap(x, y, power), _power_rise(x, y, power - 1) * dx - slope_in_y * dy


@partial(jax.custom_jvp, nondiff_argnums=(2,))
@marked(Mark.SELF_CONTAINED)
def _power_rise(x: Array, y: Array, p: float) -> Array:
    """Return (xᵖ − yᵖ) / p, with the larger term factored out so that nothing else overflows."""
    change = log_ratio(x, y)
    if p == 0:
        return change
    sign = jnp.where(p * change > 0, -1, 1)
    return sign * jnp.where(sign < 0, x, y) ** p * jnp.expm1(sign * p * change) / p


@_power_rise.defjvp
def _power_rise_jvp(
    p: float, ends: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    first, second = (_times_power(d, end, p - 1) for d, end in zip(tangents, ends, strict=True))
    return _power_rise(*ends, p), first - second


def _times_power(factor: Array, x: Array, p: float) -> Array:
    """Return `factor` xᵖ for x > 0. If `factor` is as tiny as x, no derivative overflows."""
    if p >= 0 and p == int(p):
        return factor * x ** int(p)
    unit = jax.lax.stop_gradient(x)
    scaled = factor / unit * unit ** (p + 1) if p < 0 else factor * unit**p
    return scaled * (x / unit) ** p


def increment(f: Callable[[Array], Array], x: Array, step: Array) -> Array:
    """Return f(x + `step`) − f(x) for `step` ≥ 0, and an elementwise f analytic where Re x > 0.

    A short step integrates the slope by Gauss-Legendre quadrature, since the difference would
    cancel.
    """
    t, weights = gauss_legendre(12, x.dtype)
    slopes = slope(f)(x[..., None] + t * jnp.minimum(step, x)[..., None])
    return jnp.where(step <= x, step * jnp.sum(weights * slopes, axis=-1), f(x + step) - f(x))


def scalar_bregman(
    f: Callable[[Array], Array], x: Array, y: Array, difference: Array | None = None
) -> Array:
    """Return f(x) − f(y) − f′(y)(x − y), for an elementwise f that is analytic where Re x > 0.

    For close points it integrates f″, as in Taylor's remainder. Give `difference` = x − y if it is
    known more accurately than they are.
    """
    x, y = jnp.broadcast_arrays(x, y)
    difference = x - y if difference is None else difference
    near = jnp.abs(difference) <= jnp.minimum(x, y)
    start, stride = jax.lax.stop_gradient((y, jnp.where(near, difference, 0)))
    t, weights = gauss_legendre(12, x.dtype)
    curvatures = jax.vmap(lambda t: slope(slope(f))(start + t * stride), out_axes=-1)(t)
    close = stride**2 * jnp.sum(weights * (1 - t) * curvatures, axis=-1)
    direct = f(x) - jnp.add(*jax.jvp(f, (y,), (jnp.broadcast_to(difference, y.shape),)))
    return with_value(jnp.where(near, close, direct), direct)


def as_divergence(value: Array, equal: Array) -> Array:
    """Return exactly 0 where the points are `equal` or rounding went below 0. Derivatives stay."""
    return value - jax.lax.stop_gradient(jnp.where(equal | (value < 0), value, 0))


def count_gap(a: Array, b: Array, log_b: Array, difference: Array | None = None) -> Array:
    """Return a log(a/b) − a + b for a, b ≥ 0, which is the KL divergence of Poisson distributions.

    `log_b` keeps the value finite where b underflows. Give `difference` = b − a if it is known more
    accurately than they are.
    """
    empty = a == 0
    a = jnp.where(empty, 1, a)
    difference = b - a if difference is None else difference
    near = jnp.abs(difference) < _SERIES_RADIUS * a
    close = a * _log_gap_series(jnp.where(near, difference, 0) / a)
    far = a * (jnp.log(a) - jnp.where(empty, 0, log_b) - 1) + b
    return jnp.where(empty, b, jnp.where(near, close, far))


@jax.custom_jvp
@marked(Mark.SELF_CONTAINED)
def safe_log(x: Array) -> Array:
    """Return log x, with the derivative 0 at 0, so that an unused −∞ puts no NaN in a gradient."""
    return jnp.log(x)


safe_log.defjvps(lambda tangent, _, x: tangent / jnp.where(x == 0, jnp.inf, x))


@jax.custom_jvp
@marked(Mark.SELF_CONTAINED)
def safe_log1p(x: Array) -> Array:
    """Return log(1 + x), with the derivative 0 at −1."""
    return jnp.log1p(x)


safe_log1p.defjvps(lambda tangent, _, x: tangent / jnp.where(x == -1, jnp.inf, 1 + x))


def is_largest(x: Array) -> Array:
    """Return a mask of the largest entry along the last axis. At a tie, only the first is set."""
    return jnp.arange(x.shape[-1]) == jnp.argmax(x, axis=-1, keepdims=True)


def log_softmax(logits: Array) -> Array:
    """Return log-probabilities along the last axis, accurate also for a probability near 1."""
    is_top = is_largest(logits)
    shifted = logits - jnp.sum(jnp.where(is_top, logits, 0), axis=-1, keepdims=True)
    return shifted - jnp.log1p(jnp.sum(jnp.where(is_top, 0, jnp.exp(shifted)), -1, keepdims=True))


def log_shares(x: Array) -> Array:
    """Return log(x / Σx) along the last axis, accurate also for a share that is nearly 1."""
    is_top = is_largest(x)
    top, rest = (jnp.sum(jnp.where(part, x, 0), -1, keepdims=True) for part in (is_top, ~is_top))
    return jnp.where(is_top, 0, safe_log(x / top)) - jnp.log1p(rest / top)


def softmax_log_ratio(log_p: Array, log_q: Array, change: Array) -> Array:
    """Return log q − log p for two softmaxes, given the `change` of the logits from p to q."""
    change = jnp.where((log_p == -jnp.inf) & (log_q == -jnp.inf), 0, change)
    change -= jnp.take_along_axis(change, jnp.argmax(log_p, axis=-1, keepdims=True), axis=-1)
    near = jnp.all(jnp.abs(change) < 1, axis=-1, keepdims=True)
    change = jnp.where(near, change, 0)
    close = change - jnp.log1p(jnp.sum(jnp.exp(log_p) * jnp.expm1(change), -1, keepdims=True))
    return jnp.where(near, close, log_q - log_p)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
@partial(jax.jit, static_argnums=1)
@marked(Mark.SELF_CONTAINED)
def stirling(x: Array, order: int = 0) -> Array:
    """Return Stirling's remainder, log Γ(x) − (x − ½) log x + x − ½ log 2π, or a derivative."""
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
    poles = jnp.sum((x[..., None] + jnp.arange(_ASYMPTOTIC_FROM, dtype=x.dtype)) ** -order, -1)
    recurrence = (-1) ** order * math.factorial(order - 1) * poles
    leading = _leading_terms(shifted, order) - _leading_terms(x, order)
    return series + jnp.where(large, 0, recurrence + leading)


@stirling.defjvp
def _stirling_jvp(order: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return stirling(primals[0], order), stirling(primals[0], order + 1) * tangents[0]


def _leading_terms(x: Array, order: int) -> Array:
    """Return the derivative of this order of (x − ½) log x − x."""
    if order == 1:
        return jnp.log(x) - 0.5 / x
    return (-1) ** order * math.factorial(order - 2) * (x + (order - 1) / 2) * x**-order


def log_gamma_gap(x: Array) -> Array:
    """Return log Γ(x) − x log x + x, which grows only like log x."""
    return stirling(x) + (LOG_2PI - jnp.log(x)) / 2


def log_gamma_gap_bregman(x: Array, y: Array, difference: Array | None = None) -> Array:
    """Return the Bregman divergence of `log_gamma_gap`. `difference` is a more accurate x − y."""
    return scalar_bregman(log_gamma_gap, x, y, difference)


def log_factorial_gap(k: Array) -> Array:
    """Return log k! − k log k + k, for k ≥ 0."""
    positive = jnp.where(k == 0, 1, k)
    return jnp.where(k == 0, 0, stirling(positive) + (LOG_2PI + jnp.log(positive)) / 2)


def digamma_gap(x: Array) -> Array:
    """Return ψ(x) − log x, where ψ is the digamma function."""
    return stirling(x, 1) - 0.5 / x


def trigamma_gap(x: Array) -> Array:
    """Return ψ′(x) − 1/x."""
    return stirling(x, 2) + 0.5 / x**2


def tetragamma_gap(x: Array) -> Array:
    """Return ψ″(x) + 1/x²."""
    return stirling(x, 3) - x**-3


def log_bessel(x: Array, tilt: Array | float = 0.0) -> Array:
    """Return log I₀(x) − `tilt` x. JAX's Bessel functions have wrong slopes at 0 and far out."""
    series = _bessel_series(jnp.where(x < 1, x, 0) ** 2)
    return jnp.where(x < 1, series - tilt * x, _scaled_bessel(x) + (1 - tilt) * x)


def log_bessel_of_square(square: Array) -> Array:
    """Return log I₀(√`square`), which is smooth at 0."""
    series = _bessel_series(jnp.where(square < 1, square, 0))
    x = jnp.sqrt(jnp.where(square < 1, 1, square))
    return jnp.where(square < 1, series, _scaled_bessel(x) + x)


def _bessel_series(square: Array) -> Array:
    """Return log I₀(x) by its power series in x², for x below 1."""
    coefficients = (0, *(1 / (4**k * math.factorial(k) ** 2) for k in range(1, 12)))
    return jnp.log1p(polynomial(coefficients, square))


def _scaled_bessel(x: Array) -> Array:
    """Return log I₀(x) − x, by the midpoint rule for ∫ exp(−2x sin² a) da.

    A sharp peak is integrated in sin a instead, as far as exp(−50).
    """
    sharp = x > 25
    t, reach2 = (np.arange(32) + 0.5) / 32, 25 / jnp.where(sharp, x, 25)
    sines2, bell, t2 = np.array([np.sin(t * np.pi / 2) ** 2, np.exp(-50 * t**2), t**2], x.dtype)
    wide = jnp.exp(-2 * jnp.where(sharp, 25, x)[..., None] * sines2).mean(-1)
    narrow = jnp.mean(bell * jax.lax.rsqrt(1 - reach2[..., None] * t2), axis=-1) * (2 / math.pi)
    return jnp.log(jnp.where(sharp, narrow, wide)) + jnp.log(reach2) / 2


def scaled_exponential_integral(x: Array) -> Array:
    """Return exp(x) E₁(x) for x > 0, by a series below 1 and by quadrature above."""
    nodes, weights = (a.astype(x.dtype) for a in EXPONENTIAL_RULE)
    small = jnp.minimum(x, 1)
    coefficients = [(-1) ** k / (k + 1) / math.factorial(k + 1) for k in range(18)]
    series = small * polynomial(coefficients, small)
    close = jnp.exp(small) * (series - jnp.log(small) - jnp.euler_gamma)
    return jnp.where(x < 1, close, jnp.sum(weights / (x[..., None] + nodes), axis=-1))


@jax.custom_jvp
@marked(Mark.SELF_CONTAINED)
def log_sigmoid(x: Array) -> Array:
    """Return log(1 / (1 + exp(−x))).

    Its derivative costs one exponential, where that of `jax.nn.log_sigmoid` costs two and a
    logarithm.
    """
    return jnp.minimum(x, 0) - jnp.log1p(jnp.exp(-jnp.abs(x)))


@jax.custom_jvp
@marked(Mark.SELF_CONTAINED)
def _sigmoid(x: Array) -> Array:
    return 1 / (1 + jnp.exp(-x))


log_sigmoid.defjvps(lambda tangent, _, x: tangent * _sigmoid(-x))
_sigmoid.defjvps(lambda tangent, value, x: tangent * (value * _sigmoid(-x)))
