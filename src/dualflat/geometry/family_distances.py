"""The squared Fisher-Rao distance of one pair in each family: a closed form, or a geodesic."""

import math
from collections.abc import Callable
from functools import partial, singledispatch
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat import distributions as d
from dualflat.distributions.base import levi_civita
from dualflat.distributions.binary import Successes
from dualflat.distributions.categorical import Outcomes
from dualflat.distributions.derived import DerivedFamily
from dualflat.distributions.dirichlet import Proportions
from dualflat.distributions.gamma import GammaShaped
from dualflat.distributions.normal import NormalShaped
from dualflat.distributions.wishart import log_multigamma_gap
from dualflat.geometry.flow import GeodesicEquation
from dualflat.geometry.normal_distance import squared_normal_distance
from dualflat.geometry.routes import straight
from dualflat.geometry.shooting import shoot, squared_length, with_derivatives
from dualflat.geometry.sources import FamilySource, PotentialSource, Source
from dualflat.metrics import DenseMetric, Metric
from dualflat.numerics.derivatives import safe_sqrt, slope
from dualflat.numerics.linalg import matmul
from dualflat.numerics.matrices import cholesky_ratio, matrix_log
from dualflat.numerics.special import (
    log_bessel_of_square,
    log_ratio,
    polynomial,
    scaled_squares,
    stirling,
    trigamma_gap,
)
from dualflat.numerics.tolerances import rounding_tolerance


@singledispatch
def squared_distance(p: Any, q: Any) -> Array:
    """Return the squared Fisher-Rao distance between one pair of distributions."""
    raise TypeError(f"For {type(p).__name__}, choose coordinates and use `Geometry.from_model`.")


def _half_plane(shift: Array, s: Array, t: Array, g_shift: Any, g_scale: Any) -> Array:
    """For the metric (g_shift dx² + g_scale ds²) / s², between the heights s and t."""
    unit = 2 * jnp.sqrt(s) * jnp.sqrt(t)
    size, square = scaled_squares((g_shift / g_scale) ** 0.5 * shift / unit, (s - t) / unit)
    root = jnp.sqrt(jnp.where(size > 1, square, 1))
    far = jnp.log(size) + jnp.log(root + jnp.sqrt(root**2 + size**-2))
    return 4 * g_scale * jnp.where(size > 1, far**2, _arcsinh_squared(square))


def _arcsinh_squared(square: Array) -> Array:
    """arcsinh²(√square), which is smooth at 0."""
    small = square < 1e-5
    series = square * (1 - square / 3 + 8 * square**2 / 45)
    return jnp.where(small, series, jnp.arcsinh(jnp.sqrt(jnp.where(small, 1, square))) ** 2)


def _root_gaps(p: Array, q: Array, log_q_over_p: Array) -> Array:
    """(√p − √q)²."""
    near = jnp.abs(log_q_over_p) < 1
    close = p * jnp.expm1(jnp.where(near, log_q_over_p, 0) / 2) ** 2
    return jnp.where(near, close, (safe_sqrt(p) - safe_sqrt(q)) ** 2)


@squared_distance.register
def _(p: NormalShaped, q: NormalShaped) -> Array:
    return _half_plane(p.loc - q.loc, p.scale, q.scale, 1, 2)


@squared_distance.register
def _(p: d.Cauchy, q: d.Cauchy) -> Array:
    return _half_plane(p.loc - q.loc, p.scale, q.scale, 0.5, 0.5)


@squared_distance.register
def _(p: d.Logistic, q: d.Logistic) -> Array:
    return _half_plane(p.loc - q.loc, p.scale, q.scale, 1 / 3, (math.pi**2 + 3) / 9)


@squared_distance.register
def _(p: d.Weibull, q: d.Weibull) -> Array:
    s, t = 1 / p.concentration, 1 / q.concentration
    shift = log_ratio(p.scale, q.scale) + (1 - jnp.euler_gamma) * (s - t)
    return _half_plane(shift, s, t, 1, math.pi**2 / 6)


@squared_distance.register
def _(p: d.InverseGaussian, q: d.InverseGaussian) -> Array:
    shift = 2 * jnp.expm1(log_ratio(q.mean, p.mean) / 2) / jnp.sqrt(q.mean)
    return _half_plane(shift, p.concentration**-0.5, q.concentration**-0.5, 1, 2)


@squared_distance.register
def _(p: d.Exponential, q: d.Exponential) -> Array:
    return log_ratio(p.rate, q.rate) ** 2


@squared_distance.register
def _(p: d.Poisson, q: d.Poisson) -> Array:
    return 4 * _root_gaps(p.rate, q.rate, log_ratio(q.rate, p.rate))


@squared_distance.register
def _(p: d.Geometric, q: d.Geometric) -> Array:
    return 4 * _arcsinh_squared(_root_gaps(*p.compare(q))[1] / p.probs / q.probs)


@squared_distance.register(Successes)
@squared_distance.register(Outcomes)
def _(p: Any, q: Any) -> Array:
    # 2√probs lies on a sphere.
    sine2 = _root_gaps(*p.compare(q)).sum() / 4
    series = sine2 * (1 + sine2 / 3 + 8 * sine2**2 / 45)
    angle2 = jnp.where(sine2 < 1e-5, series, jnp.arcsin(jnp.sqrt(jnp.maximum(sine2, 1e-6))) ** 2)
    return 16 * p.trials * angle2


squared_distance.register(d.MultivariateNormal, squared_normal_distance)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solved(make: Callable[[], Source], start: Array, end: Array) -> Array:
    spray = GeodesicEquation(make())
    return squared_length(spray, shoot(spray, straight(start, end)))


@_solved.defjvp
def _first_variation(make: Callable[[], Source], ends: Any, moves: Any) -> tuple[Array, Array]:
    spray = GeodesicEquation(make())
    nodes = with_derivatives(spray, shoot(spray, straight(*ends)), *ends)
    outer = nodes[np.array([0, -1])]
    first, last = jax.vmap(lambda node: matmul(spray.metric(node[0]), node[1]))(outer)
    return squared_length(spray, nodes), 2 * jnp.sum(last * moves[1] - first * moves[0])


def _unless_close(p: Any, q: Any, solved: Array) -> Array:
    """Logarithms blur close points. There, the symmetrised KL is the squared distance."""
    symmetrised = p.kl_to(q) + q.kl_to(p)
    return jnp.where(symmetrised < rounding_tolerance(solved), symmetrised, solved)


def _in_chart(chart: Callable[[Array], Any], start: Array, end: Array) -> Array:
    return _solved(lambda: FamilySource(jax.tree_util.Partial(chart)), start, end)


class _Riemannian(Source):
    """A metric `inner(t, v, w)` alone: all that a distance needs, and the quickest to evaluate."""

    inner: Callable[[Array, Array, Array], Array] = eqx.field(static=True)
    point: Any = None

    def at(self, point: Array, replica: int = 0) -> Any:
        return _Riemannian(self.inner, point)

    def metric(self) -> Metric:
        basis = jnp.eye(self.point.size, dtype=self.point.dtype)
        return DenseMetric(jax.vmap(lambda v: jax.grad(self.inner, 2)(self.point, v, v))(basis))

    def connection(self, v: Array, alpha: None) -> Array:
        return jax.grad(lambda w: levi_civita(self.inner, self.point, v, w))(v)


def _warped(
    curvature: Callable[[Array], Array], offset: float, span: Array, a: Array, b: Array
) -> Array:
    """For the metric (e + offset) ds² + curvature(e) de², from (0, a) to (span, b).

    For a gamma, s is the log of the mean and e the shape. A Wishart's mean follows a geodesic of
    the matrices, so it reduces to this too.
    """

    def inner(t: Array, v: Array, w: Array) -> Array:
        e = jnp.exp(t[1])
        return (e + offset) * v[0] * w[0] + curvature(e) * e**2 * v[1] * w[1]

    start, end = jnp.stack([0, jnp.log(a)]), jnp.stack([span, jnp.log(b)])
    return _solved(lambda: _Riemannian(inner), start, end)


def _dirichlet_inner(t: Array, v: Array, w: Array) -> Array:
    """Return a Dirichlet's Fisher inner product, in its log-concentrations.

    The leading terms of the trigamma functions are combined.
    """
    alpha = jnp.exp(t)
    total = alpha.sum()
    gaps = trigamma_gap(jnp.append(alpha, total))
    mean_v, mean_w = jnp.sum(alpha * v) / total, jnp.sum(alpha * w) / total
    terms = alpha * (v - mean_v) * (w - mean_w) + gaps[:-1] * alpha**2 * v * w
    return terms.sum() - gaps[-1] * total**2 * mean_v * mean_w


@squared_distance.register
def _(p: GammaShaped, q: GammaShaped) -> Array:
    span = log_ratio(q.concentration, p.concentration) - log_ratio(q.gamma_rate, p.gamma_rate)
    return _unless_close(p, q, _warped(trigamma_gap, 0.0, span, p.concentration, q.concentration))


@squared_distance.register
def _(p: d.Wishart, q: d.Wishart) -> Array:
    root = cholesky_ratio(q.scale, p.scale)[0]
    ratio = matmul(root, root.T) * (q.df / p.df)
    curvature = slope(slope(partial(log_multigamma_gap, size=p.size)))
    span = safe_sqrt(jnp.sum(matrix_log(ratio) ** 2))
    return _unless_close(p, q, _warped(curvature, (p.size - 1) / 2, span, p.excess, q.excess))


@squared_distance.register
def _(p: Proportions, q: Proportions) -> Array:
    ends = jnp.log(p.natural), jnp.log(q.natural)
    return _unless_close(p, q, _solved(lambda: _Riemannian(_dirichlet_inner), *ends))


@squared_distance.register
def _(p: d.VonMises, q: d.VonMises) -> Array:
    # In the plane of z = arcsinh(κ) (cos loc, sin loc), which is smooth also at κ = 0.
    def inner(z: Array, v: Array, w: Array) -> Array:
        def concentration2(radius2: Array) -> Array:
            return radius2 * _sinh_ratio(radius2) ** 2

        radius2, one = jnp.sum(z**2), jnp.ones((), z.dtype)
        square, growth = jax.jvp(concentration2, (radius2,), (one,))
        first, second = jax.jvp(slope(log_bessel_of_square), (square,), (one,))
        stretch, widening = jax.jvp(_sinh_ratio, (radius2,), (one,))
        radial = 4 * second * growth**2 + 8 * first * widening * (stretch + radius2 * widening)
        return 2 * first * stretch**2 * jnp.sum(v * w) + radial * jnp.sum(z * v) * jnp.sum(z * w)

    ends = (jnp.arcsinh(r.concentration) * r.sufficient_statistics(r.loc) for r in (p, q))
    return _solved(lambda: _Riemannian(inner), *ends)


def _sinh_ratio(square: Array) -> Array:
    """sinh(x) / x, as a function of x²."""
    series = polynomial([1 / math.factorial(2 * k + 1) for k in range(10)], square)
    x = jnp.sqrt(jnp.where(square < 1, 1, square))
    return jnp.where(square < 1, series, (jnp.exp(x) - jnp.exp(-x)) / (2 * x))


@squared_distance.register
def _(p: DerivedFamily, q: DerivedFamily) -> Array:
    potential, identity = p.potential, jax.tree_util.Partial(jnp.asarray)
    return _solved(lambda: PotentialSource(potential, identity), p.natural, q.natural)


@squared_distance.register
def _(p: d.NegativeBinomial, q: d.NegativeBinomial) -> Array:
    ends = (jnp.log(jnp.stack([r.mean, r.concentration])) for r in (p, q))
    return _in_chart(lambda t: d.NegativeBinomial(*jnp.exp(t)), *ends)


@squared_distance.register
def _(p: d.StudentT, q: d.StudentT) -> Array:
    first, last = jnp.log1p(1 / p.df), jnp.log1p(1 / q.df)
    start = jnp.stack([first, 0, first])
    end = jnp.stack([last, (q.loc - p.loc) / p.scale, last + log_ratio(q.scale, p.scale)])
    return _solved(lambda: _Riemannian(_student_inner), start, end)


def _student_inner(t: Array, v: Array, w: Array) -> Array:
    """Return the Fisher inner product of Student's t.

    The coordinates are log(1 + u), loc and log((1 + u) scale), for u = 1/df. There the metric is
    diagonal.

    A series continues it past the normal limit u = 0, which a search may cross on its way.
    """
    u = jnp.expm1(t[0])
    is_small = u < 0.03
    small = jnp.where(is_small, u, 0)
    df = 1 / jnp.where(is_small, 1, u)
    genocchi = polynomial([-1, 3, -17, 155, -2073, 38227, -929569], small**2)
    series = (3 + small + (1 + small) ** 2 * small * genocchi) / 2
    drop = stirling(df / 2, 2) - stirling(df / 2 + 0.5, 2)
    tails = jnp.where(is_small, series, (df * (df + 1)) ** 2 * drop / 4 + 0.5)
    shift = (1 + u) * jnp.exp(2 * (t[0] - t[2]))
    return tails * v[0] * w[0] + (shift * v[1] * w[1] + 2 * v[2] * w[2]) / (1 + 3 * u)
