"""The squared Fisher-Rao distance between two members of each family.

Location-scale families are hyperbolic half-planes, and finite families are parts of spheres, so
both have closed forms. For the others a geodesic is found by shooting, in coordinates chosen so
that the straight line is a good guess and the metric keeps its digits.
"""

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
    """Return the squared Fisher-Rao distance between two single members, or NaN on failure."""
    raise TypeError(f"For {type(p).__name__}, choose coordinates and use `Geometry.from_model`.")


def _half_plane(shift: Array, s: Array, t: Array, g_shift: Any, g_scale: Any) -> Array:
    """Return the squared distance in the metric (g_shift dx² + g_scale ds²) / s².

    The two points are `shift` apart in x, and have the heights s and t.
    """
    unit = 2 * jnp.sqrt(s) * jnp.sqrt(t)
    # The distance is 2 √g_scale arcsinh(size × √square). `size` exceeds 1 only for far points.
    size, square = scaled_squares((g_shift / g_scale) ** 0.5 * shift / unit, (s - t) / unit)
    root = jnp.sqrt(jnp.where(size > 1, square, 1))
    # For far points, arcsinh(size × root) is written so that nothing overflows.
    far = jnp.log(size) + jnp.log(root + jnp.sqrt(root**2 + size**-2))
    return 4 * g_scale * jnp.where(size > 1, far**2, _arcsinh_squared(square))


def _arcsinh_squared(square: Array) -> Array:
    """Return arcsinh²(√square), with a series that keeps it smooth at 0."""
    small = square < 1e-5
    series = square * (1 - square / 3 + 8 * square**2 / 45)
    return jnp.where(small, series, jnp.arcsinh(jnp.sqrt(jnp.where(small, 1, square))) ** 2)


def _squared_root_gaps(p: Array, q: Array, log_q_over_p: Array) -> Array:
    """Return (√p − √q)², using the log-ratio to avoid cancellation when p is near q."""
    near = jnp.abs(log_q_over_p) < 1
    close = p * jnp.expm1(jnp.where(near, log_q_over_p, 0) / 2) ** 2
    return jnp.where(near, close, (safe_sqrt(p) - safe_sqrt(q)) ** 2)


@squared_distance.register
def _normal(p: NormalShaped, q: NormalShaped) -> Array:
    return _half_plane(p.loc - q.loc, p.scale, q.scale, 1, 2)


@squared_distance.register
def _cauchy(p: d.Cauchy, q: d.Cauchy) -> Array:
    return _half_plane(p.loc - q.loc, p.scale, q.scale, 0.5, 0.5)


@squared_distance.register
def _logistic(p: d.Logistic, q: d.Logistic) -> Array:
    return _half_plane(p.loc - q.loc, p.scale, q.scale, 1 / 3, (math.pi**2 + 3) / 9)


@squared_distance.register
def _weibull(p: d.Weibull, q: d.Weibull) -> Array:
    # log x has a location and the scale 1/concentration. A shear makes the metric diagonal.
    s, t = 1 / p.concentration, 1 / q.concentration
    shift = log_ratio(p.scale, q.scale) + (1 - jnp.euler_gamma) * (s - t)
    return _half_plane(shift, s, t, 1, math.pi**2 / 6)


@squared_distance.register
def _inverse_gaussian(p: d.InverseGaussian, q: d.InverseGaussian) -> Array:
    # In the coordinates 2/√mean and 1/√concentration, the metric is that of a normal.
    shift = 2 * jnp.expm1(log_ratio(q.mean, p.mean) / 2) / jnp.sqrt(q.mean)
    return _half_plane(shift, p.concentration**-0.5, q.concentration**-0.5, 1, 2)


@squared_distance.register
def _exponential(p: d.Exponential, q: d.Exponential) -> Array:
    return log_ratio(p.rate, q.rate) ** 2


@squared_distance.register
def _poisson(p: d.Poisson, q: d.Poisson) -> Array:
    return 4 * _squared_root_gaps(p.rate, q.rate, log_ratio(q.rate, p.rate))


@squared_distance.register
def _geometric(p: d.Geometric, q: d.Geometric) -> Array:
    # `compare` gives both members' probabilities of (success, failure), and their log-ratios.
    return 4 * _arcsinh_squared(_squared_root_gaps(*p.compare(q))[1] / p.probs / q.probs)


@squared_distance.register(Successes)
@squared_distance.register(Outcomes)
def _categorical(p: Any, q: Any) -> Array:
    # 2√probs lies on a sphere of radius 2. The chord gives the sine of half the angle between p
    # and q, and a series keeps the squared half-angle smooth at 0.
    sine_squared = _squared_root_gaps(*p.compare(q)).sum() / 4
    series = sine_squared * (1 + sine_squared / 3 + 8 * sine_squared**2 / 45)
    angle_squared = jnp.where(
        sine_squared < 1e-5, series, jnp.arcsin(jnp.sqrt(jnp.maximum(sine_squared, 1e-6))) ** 2
    )
    return 16 * p.trials * angle_squared


squared_distance.register(d.MultivariateNormal, squared_normal_distance)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _squared_geodesic_length(make_source: Callable[[], Source], start: Array, end: Array) -> Array:
    """Return the squared length of the geodesic that shooting finds along the straight line."""
    equation = GeodesicEquation(make_source())
    return squared_length(equation, shoot(equation, straight(start, end)))


@_squared_geodesic_length.defjvp
def _first_variation(
    make_source: Callable[[], Source], ends: Any, tangents: Any
) -> tuple[Array, Array]:
    """Differentiate by the first variation formula, which needs only the velocities at the ends."""
    equation = GeodesicEquation(make_source())
    nodes = with_derivatives(equation, shoot(equation, straight(*ends)), *ends)
    end_nodes = nodes[np.array([0, -1])]
    first, last = jax.vmap(lambda node: matmul(equation.metric(node[0]), node[1]))(end_nodes)
    return squared_length(equation, nodes), 2 * jnp.sum(last * tangents[1] - first * tangents[0])


def _unless_close(p: Any, q: Any, solved: Array) -> Array:
    """Return `solved`, or for very close members their symmetrised KL divergence.

    Logarithmic coordinates round away the difference of such members, and to second order that
    divergence is the squared distance.
    """
    symmetrised = p.kl_to(q) + q.kl_to(p)
    return jnp.where(symmetrised < rounding_tolerance(solved), symmetrised, solved)


class _MetricOnly(Source):
    """A geometry given only by its inner product `inner(t, v, w)`, which suffices for distances.

    It is the quickest source to trace and evaluate. With a `point`, it is its own `LocalGeometry`.
    """

    inner: Callable[[Array, Array, Array], Array] = eqx.field(static=True)
    point: Any = None

    def at(self, point: Array, replica: int = 0) -> Any:
        return _MetricOnly(self.inner, point)

    def metric(self) -> Metric:
        basis = jnp.eye(self.point.size, dtype=self.point.dtype)
        return DenseMetric(jax.vmap(lambda v: jax.grad(self.inner, 2)(self.point, v, v))(basis))

    def connection(self, v: Array, alpha: None) -> Array:
        return jax.grad(lambda w: levi_civita(self.inner, self.point, v, w))(v)


def _warped_product(size: int, span: Array, a: Array, b: Array) -> Array:
    """Return the squared distance between two Wisharts on `size` × `size` matrices, or two gammas.

    The metric is x ds² + (Σⱼ ψ′(x − j/2) − size/x) dx², over j < size, with the trigamma function
    ψ′. Here x is df/2, or a gamma's shape at the size 1, and s is the length along the geodesic
    between the two means, which are `span` apart. a and b are the amounts by which x exceeds its
    lower bound (size − 1)/2, and the geodesic is solved in their logarithm.
    """

    def inner(t: Array, v: Array, w: Array) -> Array:
        excess, shifts = jnp.exp(t[1]), np.arange(size, dtype=t.dtype) / 2
        x, shifted = excess + shifts[-1], excess + shifts[::-1]
        g_shape = jnp.sum(trigamma_gap(shifted) + shifts / x / shifted)  # No terms cancel.
        return x * v[0] * w[0] + g_shape * excess**2 * v[1] * w[1]

    start, end = jnp.stack([0, jnp.log(a)]), jnp.stack([span, jnp.log(b)])
    return _squared_geodesic_length(lambda: _MetricOnly(inner), start, end)


def _dirichlet_inner(t: Array, v: Array, w: Array) -> Array:
    """Return the Fisher inner product of a Dirichlet, at the logarithms t of its concentrations.

    The leading terms 1/α of the trigamma functions nearly cancel, so they are combined by hand.
    """
    alpha = jnp.exp(t)
    total = alpha.sum()
    gaps = trigamma_gap(jnp.append(alpha, total))
    mean_v, mean_w = jnp.sum(alpha * v) / total, jnp.sum(alpha * w) / total
    terms = alpha * (v - mean_v) * (w - mean_w) + gaps[:-1] * alpha**2 * v * w
    return terms.sum() - gaps[-1] * total**2 * mean_v * mean_w


@squared_distance.register
def _gamma(p: GammaShaped, q: GammaShaped) -> Array:
    span = log_ratio(q.concentration, p.concentration) - log_ratio(q.gamma_rate, p.gamma_rate)
    return _unless_close(p, q, _warped_product(1, span, p.concentration, q.concentration))


@squared_distance.register
def _wishart(p: d.Wishart, q: d.Wishart) -> Array:
    # The mean follows a geodesic of positive definite matrices, so only its length matters.
    root = cholesky_ratio(q.scale, p.scale)[0]
    ratio = matmul(root, root.T) * (q.df / p.df)
    span = safe_sqrt(jnp.sum(matrix_log(ratio) ** 2))
    return _unless_close(p, q, _warped_product(p.size, span, p.excess, q.excess))


@squared_distance.register
def _dirichlet(p: Proportions, q: Proportions) -> Array:
    ends = jnp.log(p.natural), jnp.log(q.natural)
    return _unless_close(
        p, q, _squared_geodesic_length(lambda: _MetricOnly(_dirichlet_inner), *ends)
    )


@squared_distance.register
def _von_mises(p: d.VonMises, q: d.VonMises) -> Array:
    ends = (jnp.arcsinh(r.concentration) * r.sufficient_statistics(r.loc) for r in (p, q))
    return _squared_geodesic_length(lambda: _MetricOnly(_von_mises_inner), *ends)


def _von_mises_inner(z: Array, v: Array, w: Array) -> Array:
    """Return the Fisher inner product of a von Mises, at z = arcsinh(κ) (cos loc, sin loc).

    These coordinates are smooth also at the concentration κ = 0. The natural parameters are
    θ = `stretch` z, and the log-partition function is log I₀ as a function of κ² = ‖θ‖².
    """

    def squared_concentration(radius2: Array) -> Array:
        return radius2 * _sinh_ratio(radius2) ** 2

    radius2, one = jnp.sum(z**2), jnp.ones((), z.dtype)
    kappa2, d_kappa2 = jax.jvp(squared_concentration, (radius2,), (one,))
    first, second = jax.jvp(slope(log_bessel_of_square), (kappa2,), (one,))
    stretch, d_stretch = jax.jvp(_sinh_ratio, (radius2,), (one,))
    radial = 4 * second * d_kappa2**2 + 8 * first * d_stretch * (stretch + radius2 * d_stretch)
    return 2 * first * stretch**2 * jnp.sum(v * w) + radial * jnp.sum(z * v) * jnp.sum(z * w)


def _sinh_ratio(square: Array) -> Array:
    """Return sinh(x) / x as a smooth function of x²."""
    series = polynomial([1 / math.factorial(2 * k + 1) for k in range(10)], square)
    x = jnp.sqrt(jnp.where(square < 1, 1, square))
    return jnp.where(square < 1, series, (jnp.exp(x) - jnp.exp(-x)) / (2 * x))


@squared_distance.register
def _derived_family(p: DerivedFamily, q: DerivedFamily) -> Array:
    potential, identity = p.potential, jax.tree_util.Partial(jnp.asarray)
    return _squared_geodesic_length(
        lambda: PotentialSource(potential, identity), p.natural, q.natural
    )


@squared_distance.register
def _negative_binomial(p: d.NegativeBinomial, q: d.NegativeBinomial) -> Array:
    ends = (jnp.log(jnp.stack([r.mean, r.concentration])) for r in (p, q))
    chart = jax.tree_util.Partial(lambda t: d.NegativeBinomial(*jnp.exp(t)))
    return _squared_geodesic_length(lambda: FamilySource(chart), *ends)


@squared_distance.register
def _student(p: d.StudentT, q: d.StudentT) -> Array:
    # The coordinates are those of `_student_inner`, after an isometry that standardises p.
    first, last = jnp.log1p(1 / p.df), jnp.log1p(1 / q.df)
    start = jnp.stack([first, 0, first])
    end = jnp.stack([last, (q.loc - p.loc) / p.scale, last + log_ratio(q.scale, p.scale)])
    return _squared_geodesic_length(lambda: _MetricOnly(_student_inner), start, end)


def _student_inner(t: Array, v: Array, w: Array) -> Array:
    """Return the Fisher inner product of Student's t, in coordinates in which it is diagonal.

    With u = 1/df, they are log(1 + u), loc and log((1 + u) scale). A series continues the metric
    past the normal limit u = 0, which a search may cross on its way.
    """
    u = jnp.expm1(t[0])
    is_small = u < 0.03
    small = jnp.where(is_small, u, 0)
    df = 1 / jnp.where(is_small, 1, u)
    # Its coefficients are Genocchi numbers. Above u = 0.03, Stirling's remainder is accurate.
    genocchi = polynomial([-1, 3, -17, 155, -2073, 38227, -929569], small**2)
    series = (3 + small + (1 + small) ** 2 * small * genocchi) / 2
    drop = stirling(df / 2, 2) - stirling(df / 2 + 0.5, 2)
    g_tails = jnp.where(is_small, series, (df * (df + 1)) ** 2 * drop / 4 + 0.5)
    shift = (1 + u) * jnp.exp(2 * (t[0] - t[2]))
    return g_tails * v[0] * w[0] + (shift * v[1] * w[1] + 2 * v[2] * w[2]) / (1 + 3 * u)
