"""The identities that every geometry obeys, and the inputs that have none."""

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as pyro
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose

import dualflat as dfl
from dualflat import Geometry
from dualflat.geometry.pullback import christoffel as fit_connection

POINTS = st.tuples(st.floats(0.5, 5), st.floats(0.5, 5)).map(np.array)
ALPHA = st.floats(-2, 2).map(np.array)
T, U, V = np.array([[2.3, 1.7], [0.7, -1.1], [0.4, 0.9]])


def gamma(t):
    return dfl.Gamma(t[0], t[1])


def bowl(a, b):
    """A divergence that is not flat, and comes from no model."""
    d = a - b
    return (1 + a[0] ** 2) * d[0] ** 2 + jnp.exp(b[0] / 3) * d[1] ** 2 + d[0] * d[1] / a[1] / 9


GAMMA, BOWL, NORMAL = (
    Geometry.from_model(gamma),
    Geometry.from_divergence(bowl),
    Geometry.from_model(lambda t: dfl.Normal(*t)),
)


BOWL_SLOPES = jax.jit(jax.jacfwd(lambda t: BOWL.metric(t).dense()))


@given(POINTS, ALPHA)
def test_the_connections_at_alpha_and_minus_alpha_are_dual(t, alpha):
    slopes = BOWL_SLOPES(t)
    own, dual = BOWL.christoffel(t, alpha), BOWL.christoffel(t, -alpha)
    assert_allclose(np.moveaxis(slopes, 2, 0), own + dual.swapaxes(1, 2), atol=1e-12)
    assert_allclose(BOWL.riemann(t, alpha), -BOWL.riemann(t, -alpha).swapaxes(2, 3), atol=1e-11)


def test_the_duality_identity_for_vector_fields():
    y, z = jnp.sin, lambda t: t[::-1] * t
    along = jax.jvp(lambda t: y(t) @ GAMMA.metric(t).mv(z(t)), (T,), (V,))[1]
    dy, dz = GAMMA.covariant_derivative(y, T, V, 0.6), GAMMA.covariant_derivative(z, T, V, -0.6)
    assert_allclose(
        along, dy @ GAMMA.metric(T).mv(z(T)) + y(T) @ GAMMA.metric(T).mv(dz), rtol=1e-12
    )


def test_riemann_from_its_definition():
    def raised(t):
        return BOWL.christoffel(t, 0.4) @ jnp.linalg.inv(BOWL.metric(t).dense())

    symbols, slopes = raised(T), jax.jit(jax.jacfwd(raised))(T)
    half = np.einsum("jkmi->ijkm", slopes) + np.einsum("jkn,inm->ijkm", symbols, symbols)
    metric = BOWL.metric(T).dense()
    assert_allclose(BOWL.riemann(T, 0.4), (half - half.swapaxes(0, 1)) @ metric, atol=1e-13)
    assert_allclose(
        BOWL.ricci(T, 0.4), np.einsum("ijki->jk", half - half.swapaxes(0, 1)), atol=1e-13
    )
    assert_allclose(BOWL.connection(T, V, 0.4), V @ (V @ BOWL.christoffel(T, 0.4)))


@pytest.mark.jax_version
def test_the_three_constructors_agree():
    def member(theta):
        return dfl.Gamma.from_natural(theta)

    theta = np.array([2.3, -1.7])
    first, *others = [
        [
            g.metric(theta).dense(),
            g.christoffel(theta, 0.5),
            g.connection(theta, V, 0.5),
            g.scalar_curvature(theta),
        ]
        for g in (
            Geometry.from_model(member),
            Geometry.from_divergence(lambda a, b: dfl.kl(member(a), member(b))),
            Geometry.from_potential(lambda t: gammaln(t[0]) - t[0] * jnp.log(-t[1])),
        )
    ]
    for other in others:
        jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-12), first, other)


def test_a_fit_steps_with_the_mixture_connection():
    lowered = jax.jit(jax.grad(lambda w: fit_connection(gamma, T, V, w)))(V)
    assert_allclose(lowered, V @ (V @ GAMMA.christoffel(T, -1)))


def change(s):
    return jnp.array([s[0] * s[1], jnp.exp(s[1] / 3) + s[1] / s[0]])


@jax.jit
def change_and_derivatives(s):
    return change(s), jax.jacfwd(change)(s), jax.hessian(change)(s)


@given(POINTS, ALPHA)
def test_tensors_transform_under_a_change_of_chart(s, alpha):
    g, (t, j, h) = NORMAL.reparametrize(change), map(np.asarray, change_and_derivatives(s))
    metric = NORMAL.metric(t).dense()
    assert_allclose(g.metric(s).dense(), j.T @ metric @ j, atol=1e-12)
    carried = np.einsum("abc,ai,bj,ck->ijk", NORMAL.christoffel(t, alpha), j, j, j)
    assert_allclose(
        g.christoffel(s, alpha), carried + np.einsum("aij,ab,bk->ijk", h, metric, j), atol=1e-11
    )
    assert_allclose(g.scalar_curvature(s, alpha), alpha**2 - 1, atol=1e-9)
    assert_allclose(g.jeffreys_volume(s), 2**0.5 / t[1] ** 2 * abs(np.linalg.det(j)))
    assert_allclose(
        j @ g.natural_gradient(lambda s: change(s).prod(), s),
        t[::-1] * t[1] ** 2 / np.array([1, 2]),
    )


@given(POINTS, st.sampled_from([-1, 1]))
def test_exponential_families_are_flat(t, alpha):
    assert_allclose(GAMMA.riemann(t, alpha), 0, atol=1e-11)


def test_curved_families_and_spheres():
    simplex = Geometry.from_model(lambda t: dfl.Categorical(logits=jnp.append(0, t)))
    assert_allclose(simplex.sectional_curvature([0.3, -1, 2], [1, 2, 0], [0, 1, 5]), 1 / 4)
    with pytest.raises(dfl.DomainError, match="span a plane"):
        simplex.sectional_curvature([0.3, -1, 2], [1, 2, 0], [2, 4, 0])
    means = Geometry.from_model(lambda m: dfl.Normal(m, 1))
    sphere = means.pullback(
        lambda t: (
            3 * jnp.append(jnp.sin(t[0]) * jnp.array([jnp.cos(t[1]), jnp.sin(t[1])]), jnp.cos(t[0]))
        )
    )
    assert_allclose(sphere.scalar_curvature([1, 2], 1), 2 / 9)
    matrices = Geometry.from_potential(dfl.potentials.LogDet())
    assert_allclose(matrices.metric([1, 0, 1]).dense(), np.diag([1, 2, 1]))


def test_a_geometry_takes_batches_of_points():
    points = np.random.default_rng(0).uniform(1, 2, (5, 2))
    metric = NORMAL.metric(points.tolist())
    assert_allclose(metric.dense(), np.diag([1, 2]) / points[:, 1, None, None] ** 2)
    assert_allclose(metric.solve(metric.mv(V)), [V] * 5)
    assert NORMAL.christoffel(points.astype("f4")).dtype == "f4"


OTHERS = {  # A model and its options, and the same model in our distributions.
    "numpyro": (lambda t: pyro.Gamma(*t), {}, gamma),
    "distrax": (lambda t: distrax.Beta(*t), {}, lambda t: dfl.Beta(*t)),
    "bare": (
        lambda t: lambda x: -(((x - 1e3 * t[0]) / t[1]) ** 2) / 2,
        {"interval": (-np.inf, np.inf)},
        lambda t: dfl.Normal(1e3 * t[0], t[1]),
    ),
    "counts": (
        lambda t: pyro.Binomial(9, logits=t.prod()),
        {},
        lambda t: dfl.Binomial(9, logits=t.prod()),
    ),
    "batch": (
        lambda t: distrax.Bernoulli(logits=t * t[0]),
        {},
        lambda t: dfl.Bernoulli(logits=t * t[0]),
    ),
    "rows": (
        lambda t, x: pyro.Poisson(t @ x),
        {"x": [[1, 2], [3e3, 0]]},
        lambda t: dfl.Poisson(jnp.array([[1, 2], [3e3, 0]]) @ t),
    ),
    "points": (
        lambda t: lambda x: x @ t,
        {"points": [[0, 0], [0, 1], [1, 0], [1, 1]]},
        lambda t: dfl.Bernoulli(logits=t),
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_anything_with_a_log_density(name):
    model, options, ours = OTHERS[name]
    g, exact = Geometry.from_model(model, **options), Geometry.from_model(ours)
    expected = exact.christoffel(T, -0.5)
    assert_allclose(g.christoffel(T, -0.5), expected, atol=1e-9 * abs(expected).max())


def test_a_model_with_covariates():
    x = np.array([[1, 0], [1, 2], [1, 5]])
    g = Geometry.from_model(lambda w, x: dfl.Poisson(jnp.exp(x @ w)), x.tolist())
    assert_allclose(g.metric(V).dense(), x.T * np.exp(x @ V) @ x)


def test_a_kink_leaves_the_metric_and_no_more():
    g = Geometry.from_model(lambda t: pyro.Laplace(*t))
    assert_allclose(g.metric([0, 2]).dense(), np.eye(2) / 4, atol=1e-12)
    with pytest.raises(dfl.DomainError, match="kink"):
        g.scalar_curvature([0, 2])


@pytest.mark.parametrize(
    ("model", "options", "t"),
    [
        (lambda t: distrax.Uniform(0, t[0]), {}, 2),
        (lambda t: pyro.Bernoulli(t[0]), {}, 1.2),
        (
            lambda t: lambda k: jnp.logaddexp(-k * t[0], -((k - 1e4) ** 2) / 1e4),
            {"counts": True},
            1,
        ),
    ],
)
def test_a_moving_support_an_invalid_point_and_a_distant_mode(model, options, t):
    with pytest.raises(dfl.DomainError, match="no Fisher metric"):
        Geometry.from_model(model, **options).metric(t)


def test_approximations_report_their_error():
    def family(build):
        return lambda t: build(t, jnp.diag(t))

    sampled = Geometry.from_model(family(pyro.MultivariateNormal), key=jax.random.key(0))
    exact = Geometry.from_model(family(dfl.MultivariateNormal))
    error = sampled.error(T).metric
    assert (abs(sampled.metric(T).dense() - exact.metric(T).dense()) < 5 * error).all()
    assert error.max() < 0.03
    assert (exact.error(T).metric == 0).all()
    assert Geometry.from_model(lambda t: dfl.Logistic(*t)).error(T).cubic_tensor.max() < 1e-12
    with pytest.raises(TypeError, match="`key`"):
        Geometry.from_model(family(pyro.MultivariateNormal)).metric(T)


@pytest.mark.parametrize(
    ("divergence", "reason"),
    [
        (lambda a, b: jnp.sum(b - a * jnp.log(b)), r"D\(t, t\) is not zero"),
        (lambda a, b: jnp.sum(a * jnp.log(a / b)), "gradient is not zero"),
        (lambda a, b: (a[0] - b[0]) * (a[1] - b[1]), "indefinite"),
        (lambda a, b: jnp.linalg.norm(a - b), "not a smooth"),
        (lambda a, b: jnp.sum((jnp.log(-a) - jnp.log(-b)) ** 2), "outside the domain"),
    ],
)
def test_what_is_no_divergence_is_refused(divergence, reason):
    g = Geometry.from_divergence(divergence)
    with pytest.raises(dfl.DomainError, match=reason):
        g.metric(T)
    assert np.isnan(jax.jit(g.cubic_tensor)(T)).all()
    assert not dfl.check_divergence(divergence, T, throw=False)


def test_check_divergence():
    assert dfl.check_divergence(bowl, [T, T + V])
    with pytest.raises(dfl.CheckError, match="FAILS  D is never negative"):
        dfl.check_divergence(lambda a, b: jnp.sum((a - b) ** 2 - (a - b) ** 4), [T, 3 * T])


@pytest.mark.parametrize(
    ("run", "error", "match"),
    [
        (lambda: GAMMA.metric([[1, 1], [-1, 1]]), dfl.DomainError, r"outside the domain.*-1"),
        (lambda: GAMMA.metric([1]), dfl.DomainError, "index that is out of range"),
        (lambda: GAMMA.metric([1, np.nan]), dfl.DomainError, "must be finite"),
        (lambda: GAMMA.connection(T, [1, 2, 3]), ValueError, "one length"),
        (lambda: GAMMA.reparametrize(jnp.diff).metric([1, 2, 4]), ValueError, "pullback"),
        (
            lambda: Geometry.from_potential(lambda t: -t @ t).metric(T),
            dfl.DomainError,
            "indefinite",
        ),
        (
            lambda: Geometry.from_potential(dfl.potentials.SimplexEntropy()),
            ValueError,
            "free coordinates",
        ),
        (
            lambda: Geometry.from_model(lambda t: t).metric(T),
            TypeError,
            "must return a distribution",
        ),
        (lambda: Geometry.from_model(lambda t: jnp.sin).metric(T), TypeError, "needs its support"),
        (
            lambda: Geometry.from_model(lambda t: pyro.Uniform(0, t[0])).metric(1),
            dfl.DomainError,
            "support depends",
        ),
        (
            lambda: Geometry.from_model(lambda t: pyro.Poisson(t[0])).metric(1e7),
            dfl.DomainError,
            "no Fisher metric",
        ),
        (
            lambda: Geometry.from_divergence(lambda a, b: (a - b) ** 2).metric(T),
            ValueError,
            "scalar",
        ),
        (
            lambda: Geometry.from_potential(lambda t: t @ t).cubic_tensor(np.ones(600)),
            dfl.SizeError,
            "limit",
        ),
    ],
)
def test_bad_input(run, error, match):
    with pytest.raises(error, match=match):
        run()


def test_a_singular_metric_names_its_directions():
    g, t = Geometry.from_model(lambda t: dfl.Normal(t[0] + 2 * t[2], t[1])), [1, 1, 1]
    with pytest.raises(dfl.SingularMetricError, match=r"\+1 t\[0\] -0.5 t\[2\]") as caught:
        g.natural_gradient(jnp.sum, t)
    assert_allclose(caught.value.directions, [[1, 0, -0.5]])
    assert g.jeffreys_volume(t) == 0
    assert "damped" in g.report(t).optimizer


@pytest.mark.parametrize(
    ("geometry", "flat", "affine", "optimizer"),
    [
        (Geometry.from_model(lambda t: dfl.Poisson(t)), True, (-1,), "mirror descent,"),
        (Geometry.from_potential(lambda t: jnp.exp(t).sum()), True, (1,), "mirror descent,"),
        (Geometry.from_potential(lambda t: t @ t), True, (1, -1), "gradient descent"),
        (NORMAL, True, (), "natural gradient along"),
        (BOWL, False, (), "natural gradient with"),
    ],
)
def test_report(geometry, flat, affine, optimizer):
    report = geometry.report([T, T + V])
    assert (report.is_dually_flat, report.affine_for) == (flat, affine)
    assert report.optimizer.startswith(optimizer)
    assert report.optimizer in repr(report)
    assert_allclose(report.condition, np.linalg.cond(geometry.metric([T, T + V]).dense()).max())


def test_curvature_in_nearly_singular_coordinates_is_right_or_refused():
    def curvature(slope):
        def model(t):
            across, along = t[0] - t[1], t[0] + t[1]
            return dfl.Normal(along + across**2, 1 + slope * across + along**2)

        return dfl.Geometry.from_model(model).scalar_curvature([0.3, 0.3])

    assert_allclose(curvature(jnp.array(1e-3)), -1)
    for slope in (1e-7, 1e-9, 1e-11):
        with pytest.raises(dfl.DomainError, match="lost to rounding"):
            curvature(jnp.array(slope))
