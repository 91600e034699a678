"""Geodesics, transport, Fisher-Rao distances and Fréchet means."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate
from scipy.special import i0e, i1e

import dualflat as dfl
from dualflat import Geometry
from dualflat.geometry.aiming import aim
from dualflat.geometry.flow import GeodesicEquation

NORMAL = Geometry.from_model(lambda t: dfl.Normal(*t))
P, Q = np.array([[0.0, 1.0], [3.0, 2.0]])


def test_the_fisher_rao_distance_is_the_same_in_any_chart():
    ends = np.array([[3, 2], [0, 1000], [0, 1]])
    exact = [2.13623711533, 9.76904120109, 0]
    assert_allclose(
        dfl.fisher_rao_distance(dfl.Normal(0, 1), dfl.Normal(*ends.T)), exact, rtol=1e-11
    )
    natural = Geometry.from_potential(dfl.Normal(0, 1).potential)
    assert_allclose(natural.distance([0, -0.5], dfl.Normal(*ends.T).natural), exact, rtol=1e-8)
    assert_allclose(
        dfl.fisher_rao_distance(dfl.Categorical([1, 0]), dfl.Categorical([0.5, 0.5])), np.pi / 2
    )


def test_e_and_m_geodesics_are_straight_in_their_coordinates():
    times = np.array([0, 0.2, 0.77, 1])
    for alpha, path in [(1, dfl.e_geodesic), (-1, dfl.m_geodesic)]:
        exact = path(dfl.Normal(*P), dfl.Normal(*Q), times)
        assert_allclose(
            NORMAL.geodesic(P, Q, times, alpha), np.c_[exact.loc, exact.scale], atol=1e-8
        )


@pytest.mark.jax_version
def test_exp_undoes_log_and_both_differentiate():
    g = Geometry.from_potential(lambda t: jnp.exp(t[0]) + jnp.exp(t.sum()))
    v = g.log(P, Q, 0.5)
    assert_allclose(g.exp(P, v, 0.5), Q, rtol=1e-8)
    forward = jax.jacfwd(lambda v: g.exp(P, v, 0.5))(v)
    backward = jax.jacrev(lambda q: g.log(P, q, 0.5))(Q)
    assert_allclose(forward @ backward, np.eye(2), atol=1e-7)


def test_a_distance_differentiates_in_what_the_model_closes_over():
    def distance(scale):
        return Geometry.from_model(lambda t: dfl.Poisson(scale * t[0])).distance(1.0, 9.0)

    assert_allclose(jax.jit(jax.value_and_grad(distance))(4.0), [8, 1], rtol=1e-7)


def test_dual_transports_preserve_the_inner_product():
    u, v = np.array([[0.7, -1.1], [0.4, 0.9]])
    moved = [NORMAL.transport(P, Q, w, alpha, along=0.3) for w, alpha in [(u, 0.6), (v, -0.6)]]
    assert_allclose(moved[0] @ NORMAL.metric(Q).mv(moved[1]), u @ NORMAL.metric(P).mv(v), rtol=1e-8)

    def natural(t, w):
        return jax.jvp(lambda t: dfl.Normal(*t).natural, (t,), (w,))[1]

    assert_allclose(natural(Q, NORMAL.transport(P, Q, u, 1, along=0.3)), natural(P, u), rtol=1e-8)


def test_a_geodesic_that_ends_is_no_number():
    g = Geometry.from_model(lambda t: dfl.Poisson(t[0]))
    speeds = np.array([[-1.0], [-3.0]])  # The rate (1 + v s / 2)² touches 0, and would bounce.
    assert_allclose(g.exp(1, speeds, throw=False), [[0.25], [np.nan]], rtol=1e-8)
    with pytest.raises(dfl.DomainError, match=r"leaves the domain.*-3"):
        g.exp(1, speeds)
    split = Geometry.from_potential(lambda t: -jnp.log(t[0] ** 2))
    with pytest.raises(dfl.ConvergenceError, match="No geodesic"):
        split.distance(-1, 2)


def length(speed, start, end):
    return integrate.quad(speed, start, end, epsabs=1e-13)[0]


def test_closed_forms_against_the_metric():
    assert_allclose(
        dfl.fisher_rao_distance(dfl.Geometric(0.1), dfl.Geometric(0.7)),
        length(lambda p: 1 / p / np.sqrt(1 - p), 0.1, 0.7),
    )
    assert_allclose(
        dfl.fisher_rao_distance(dfl.Binomial(9, 0.1), dfl.Binomial(9, logits=0)),
        length(lambda p: 3 / np.sqrt(p * (1 - p)), 0.1, 0.5),
    )


@pytest.mark.parametrize("family", [dfl.LogNormal, dfl.Logistic, dfl.Weibull, dfl.InverseGaussian])
def test_closed_forms_solve_the_eikonal_equation(family):
    """A distance grows at unit speed, and this one starts at 0 with the right slope."""
    start, ends = np.array([1.3, 0.8]), np.array([[4, 0.2], [1.3 + 1e-9, 0.8 - 1e-9]])
    distance = jax.vmap(
        jax.value_and_grad(lambda t: dfl.fisher_rao_distance(family(*start), family(*t)))
    )
    values, slopes = jax.jit(distance)(ends)
    metrics = Geometry.from_model(lambda t: family(*t)).metric(ends).dense()
    assert_allclose(np.einsum("ni,nij,nj->n", slopes, np.linalg.inv(metrics), slopes), 1, rtol=1e-6)
    assert values[1] < 1e-8


def test_multivariate_normals_against_the_general_solver():
    def normal(t):
        root = jnp.array([[jnp.exp(t[2]), 0], [t[3], jnp.exp(t[4])]])
        return dfl.MultivariateNormal(t[:2], root @ root.T)

    start, end = np.array([[0.2, -1, 0.3, 0.5, -0.4], [2, 1.5, -0.6, -1, 0.7]])
    assert_allclose(
        dfl.fisher_rao_distance(normal(start), normal(end)),
        Geometry.from_model(normal).distance(start, end),
        rtol=1e-8,
    )
    far = dfl.fisher_rao_distance(
        dfl.MultivariateNormal([0, 0], np.eye(2)), dfl.MultivariateNormal([3e3, 4e3], np.eye(2))
    )
    assert_allclose(far, 2**0.5 * np.arccosh(1 + 25e6 / 4), rtol=1e-8)


def test_other_solved_families():
    # A 1 × 1 Wishart is a gamma. The value is the reference for (shape, mean) = (1, 100), (100, 1).
    wishart = dfl.fisher_rao_distance(dfl.Wishart(2, [[50]]), dfl.Wishart(200, [[0.005]]))
    assert_allclose(wishart, 6.9713, atol=5e-5)

    def speed(k):
        a = i1e(k) / i0e(k)
        return np.sqrt(1 - a / k - a**2)

    # Opposite angles are joined through the uniform distribution.
    across = dfl.fisher_rao_distance(dfl.VonMises(0.5, 3), dfl.VonMises(0.5 - np.pi, 40))
    assert_allclose(across, length(speed, 0, 3) + length(speed, 0, 40), rtol=1e-7)


def test_pairwise_distances_and_frechet_means():
    rates, w = np.array([0, 1, 9, 4e3]), np.array([1, 2, 3, 4]) / 10
    assert_allclose(
        dfl.pairwise_distances(dfl.Poisson(rates)),
        2 * abs(np.subtract.outer(rates**0.5, rates**0.5)),
    )
    assert_allclose(
        dfl.frechet_mean(dfl.Poisson(rates), weights=w).rate, (w @ rates**0.5) ** 2, rtol=1e-8
    )
    mean = dfl.frechet_mean(dfl.Cauchy([1e6 - 300, 1e6 + 300], 400))  # The top of a semicircle.
    assert_allclose([mean.loc, mean.scale], [1e6, 500], rtol=1e-8)


def test_the_frechet_mean_of_two_gammas_is_their_midpoint():
    ends = dfl.Gamma([1, 100], [0.01, 100])
    mean = dfl.frechet_mean(ends)
    halves = [dfl.fisher_rao_distance(mean, dfl.Gamma(*end)) for end in ([1, 0.01], [100, 100])]
    assert_allclose(halves, 6.9713 / 2, atol=3e-5)


def test_only_the_squared_distance_is_smooth_at_zero():
    def distance(loc, **options):
        return dfl.fisher_rao_distance(dfl.Normal(0, 1), dfl.Normal(loc, 1), **options)

    assert_allclose(jax.hessian(lambda loc: distance(loc, squared=True))(0.0), 2)
    assert jax.grad(distance)(0.0) == 0
    assert np.isnan(jax.hessian(lambda loc: distance(loc) ** 2)(0.0))


def test_a_wishart_distance_grows_at_unit_speed():
    def wishart(t):
        return dfl.Wishart(t[0], jnp.array([[t[1], t[2]], [t[2], t[3]]]))

    start, end = np.array([[3, 1, 0.2, 2], [9, 4, -1, 0.5]])
    slope = jax.jit(jax.grad(lambda t: dfl.fisher_rao_distance(wishart(start), wishart(t))))(end)
    assert_allclose(slope @ Geometry.from_model(wishart).metric(end).solve(slope), 1, rtol=1e-7)


def test_a_student_distance_grows_at_unit_speed_also_where_df_is_equal():
    start = np.array([5.0, 0, 1])
    ends = np.array([[5, 10, 1], [5 + 1e-9, 10, 1], [0.5, 1, 3], [100, -1, 2], [5, 1e6, 1]])

    def distance(t):
        return dfl.fisher_rao_distance(dfl.StudentT(*start), dfl.StudentT(*t))

    values, slopes = jax.jit(lambda ts: jax.lax.map(jax.value_and_grad(distance), ts))(ends)
    metrics = Geometry.from_model(lambda t: dfl.StudentT(*t)).metric(ends).dense()
    assert_allclose(np.einsum("ni,nij,nj->n", slopes, np.linalg.inv(metrics), slopes), 1, rtol=1e-6)
    assert_allclose(values[0], values[1], rtol=1e-9)


def test_a_distance_takes_the_short_way_round_a_period():
    """It also has derivatives in its end, and in a number that the divergence closes over."""

    def distance(end, speed):
        circle = lambda t: jnp.append(jnp.cos(speed * t), jnp.sin(speed * t))  # noqa: E731
        chords = Geometry.from_divergence(lambda a, b: jnp.sum((circle(a) - circle(b)) ** 2) / 2)
        return chords.distance(0.0, end)

    ends = np.array([1, 2, 3, np.pi, 20, 1e-9])
    angles = np.angle(np.exp(2j * ends))
    slope = jax.jit(jax.value_and_grad(distance, (0, 1)))
    values, slopes = zip(*(slope(end, 2.0) for end in ends), strict=True)
    assert_allclose(values, np.abs(angles), rtol=1e-8, atol=1e-15)
    expected = np.sign(angles)[:, None] * np.c_[0 * ends + 2, ends]
    assert_allclose(np.delete(slopes, 3, 0), np.delete(expected, 3, 0), rtol=1e-7)


def test_a_geodesic_past_a_conjugate_point_is_no_distance():
    def on_sphere(t):  # In three dimensions, conjugate points come in pairs.
        return jnp.append(2 * t, 1 - t @ t) / (1 + t @ t)

    g = Geometry.from_divergence(lambda a, b: jnp.sum((on_sphere(a) - on_sphere(b)) ** 2) / 2)
    assert_allclose(g.distance([-0.9, 0, 0], [0.9, 0, 0]), 4 * np.arctan(0.9), rtol=1e-8)
    # The straight line goes the long way round, and the short arc reaches far beyond both ends.
    a, b = np.array([[2, 0, 0], [-2, 0.5, 0]])
    assert_allclose(g.distance(a, b), np.arccos(on_sphere(a) @ on_sphere(b)), rtol=1e-8)
    with pytest.raises(dfl.ConvergenceError, match="shorter"):  # This one passes through infinity.
        g.distance([-1.1, 0, 0], [1.1, 0, 0])


def test_a_geodesic_is_found_where_the_straight_line_leaves_the_domain():
    def metric(t):
        """The half-plane above a sine wave. The formula is finite below the wave too."""
        slopes = jnp.array([[1, 0], [-2 * jnp.cos(t[0]), 1]])
        return slopes.T @ slopes / (t[1] - 2 * jnp.sin(t[0])) ** 2

    distance = Geometry.from_metric(metric).distance([0, 1], [np.pi, 1])
    assert_allclose(distance, np.arccosh(1 + np.pi**2 / 2), rtol=1e-8)


def test_aiming_finds_the_short_arc_behind_a_pole():
    """The straight line passes through the origin, and the short arc close to infinity."""

    def on_sphere(t):
        return np.append(2 * t, 1 - t @ t) / (1 + t @ t)

    start, end = jnp.array([[6.6, -3.2], [-1.3, 0.2]])
    sphere = Geometry.from_metric(lambda t: 4 * jnp.eye(2) / (1 + t @ t) ** 2)
    nodes = jax.jit(aim)(GeodesicEquation(sphere._source(start)), start, end, 2.5)
    p, middle, last, q = map(on_sphere, np.array([start, nodes[3, 0], nodes[-1, 0], end]))
    assert_allclose([last, middle], [q, (p + q) / np.linalg.norm(p + q)], atol=0.05)
