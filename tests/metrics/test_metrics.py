import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import dualflat as dfl
from dualflat.execution.policy import lazy_jit
from dualflat.geometry.pullback import christoffel, fisher_root
from dualflat.metrics import MatrixFreeMetric
from dualflat.solve import path


def normals(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in shapes]


TALL, WIDE, SHIFT, V, SKEW = normals((9, 5), (3, 5), 5, 5, (9, 6))
FORMS = {
    "dense": (dfl.DenseMetric(TALL.T @ TALL), TALL.T @ TALL),
    "tall root": (dfl.RootMetric(TALL), TALL.T @ TALL),
    "wide root": (dfl.RootMetric(WIDE), WIDE.T @ WIDE),
    "low rank": (dfl.LowRankMetric(WIDE, SHIFT**2), WIDE.T @ WIDE + np.diag(SHIFT**2)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["numpy", "jit"])
def test_every_form_acts_like_its_matrix(form, transform):
    metric, matrix = FORMS[form]
    in_range, scale = matrix @ V, 1 + SHIFT**2
    cases = [
        (lambda m: m.dense(), matrix),
        (lambda m: m.diagonal(), np.diag(matrix)),
        (lambda m: m.mv(V), in_range),
        (lambda m: m.solve(V, damping=0.3), np.linalg.solve(matrix + 0.3 * np.eye(5), V)),
        (lambda m: m.mv(m.solve(in_range)), in_range),
        (
            lambda m: m.factorize(scale)(0.3)(in_range),
            np.linalg.solve(matrix + 0.3 * np.diag(scale**2), in_range),
        ),
        (lambda m: matrix @ m.invert().frame @ m.invert().frame.T @ matrix, matrix),
        (lambda m: m.invert().rank, np.linalg.matrix_rank(matrix)),
    ]
    for operation, expected in cases:
        assert_allclose(transform(operation)(metric), expected, rtol=1e-9)


TIED = {  # Orthonormal rows or columns make all the values of a spectrum equal.
    "tall root": (dfl.RootMetric, np.linalg.qr(SKEW)[0]),
    "wide root": (dfl.RootMetric, np.kron([1.0, 1.0], np.eye(3))),
    "low rank": (lambda a: dfl.LowRankMetric(a, 1 + a[0] * a[1]), np.eye(3, 6)),
    "kronecker": (lambda a: dfl.KroneckerMetric(a[:2, :2] + a[:2, :2].T, a @ a.T), np.eye(3)),
    "singular kronecker": (lambda a: dfl.KroneckerMetric(np.eye(2), a @ a.T), np.ones((3, 1))),
}
TIED_MATRICES = {
    "tall root": lambda a: a.T @ a,
    "wide root": lambda a: a.T @ a,
    "low rank": lambda a: a.T @ a + np.diag(1 + a[0] * a[1]),
    "kronecker": lambda a: np.kron(a[:2, :2] + a[:2, :2].T, a @ a.T),
    "singular kronecker": lambda a: np.kron(np.eye(2), a @ a.T),
}


def shortest_solution(matrix, v):
    scale = np.sqrt(np.diag(matrix))
    return np.linalg.pinv(matrix / scale / scale[:, None], 1e-10) @ (v / scale) / scale


@pytest.mark.jax_version
@pytest.mark.parametrize("form", TIED)
def test_a_solve_has_derivatives_where_its_spectrum_ties(form):
    build, entries = TIED[form]
    v, (da, dv, weights) = np.arange(6.0) ** 2 / 10, normals(entries.shape, 6, 6)

    @jax.jit
    def derivatives(damping, d_damping):
        def along(t):
            return build(entries + t * da).solve(v + t * dv, damping=damping + t * d_damping)

        value, push = jax.linearize(along, 0.0)
        return value, push(1.0), jax.linear_transpose(push, 0.0)(weights)[0]

    for damping, d_damping in [(0.0, 0.0), (0.3, 1.0)]:
        behind, here, ahead = (
            shortest_solution(
                TIED_MATRICES[form](entries + t * da) + (damping + t * d_damping) * np.eye(6),
                v + t * dv,
            )
            for t in (-1e-6, 0, 1e-6)
        )
        value, forward, reverse = derivatives(damping, d_damping)
        assert_allclose(value, here, atol=1e-12)
        assert_allclose(forward, (ahead - behind) / 2e-6, rtol=1e-6, atol=1e-7)
        assert_allclose(reverse, weights @ (ahead - behind) / 2e-6, rtol=1e-6, atol=1e-7)


@pytest.mark.jax_version
@pytest.mark.parametrize(("form", "damping"), [("wide root", 0.0), ("singular kronecker", 0.3)])
def test_second_derivatives_where_the_spectrum_ties(form, damping):
    build, entries = TIED[form]
    v = np.arange(6.0) ** 2 / 10

    @lazy_jit
    def derivatives(a):
        gradient, pull = jax.vjp(jax.grad(lambda a: v @ build(a).solve(v, damping=damping)), a)
        return gradient, pull(step)[0]

    step = np.cos(np.arange(entries.size)).reshape(entries.shape)
    ahead, behind = (np.asarray(derivatives(entries + h * step)[0]) for h in (1e-5, -1e-5))
    assert_allclose(derivatives(entries)[1], (ahead - behind) / 2e-5, rtol=1e-6, atol=1e-7)


def test_log_dets_have_derivatives_where_the_spectrum_ties():
    for form, derivative in [("wide root", jax.hessian), ("kronecker", jax.grad)]:
        build, entries = TIED[form]

        def both(a, build=build):
            dense = jnp.linalg.slogdet(build(a).dense() + 0.3 * np.eye(6))[1]
            return build(a).log_det(damping=0.3) - dense

        assert_allclose(jax.jit(derivative(both))(entries), 0, atol=1e-12)


@pytest.mark.parametrize("span", [6, 20])
def test_a_damped_kronecker_solve_keeps_coordinates_in_small_units(span, rng):
    units = rng.permutation(np.logspace(span, 0, 30))
    rows = rng.normal(size=(60, 30)) * units
    left, v = rows.T @ rows / 60, rng.normal(size=30) * units
    metric = dfl.KroneckerMetric(left, [[2.0]])
    with mp.workdps(80):
        damped = 2 * mp.matrix(left) + mp.eye(30) / 2
        exact, log_det = mp.lu_solve(damped, mp.matrix(v)), float(mp.log(mp.det(damped)))
    assert_allclose(metric.solve(v, damping=0.5), np.array(exact, float).ravel(), rtol=1e-7)
    assert_allclose(metric.log_det(damping=0.5), log_det, rtol=1e-11)


def test_a_low_rank_root_makes_up_for_tiny_shifts():
    shift = np.array([0, 1, 1e-30, 2, 0])
    metric, matrix = dfl.LowRankMetric(WIDE, shift), WIDE.T @ WIDE + np.diag(shift)
    for damping in (0.0, 1e-15):
        assert_allclose(metric.solve(V, damping=damping), np.linalg.solve(matrix, V), rtol=1e-11)
        assert_allclose(metric.log_det(damping=damping), np.linalg.slogdet(matrix)[1], rtol=1e-11)
    tiny = dfl.LowRankMetric([[1.0, 1.0]], [1e-13, 1e-13])
    assert_allclose(tiny.solve(np.array([1.0, -1.0])), [1e13, -1e13], rtol=1e-2)


@pytest.mark.parametrize(
    "metric",
    [
        dfl.LowRankMetric(np.ones((1, 2)), np.zeros(2)),
        dfl.DenseMetric(np.diag([1.0, -1.0])),
        dfl.KroneckerMetric(np.diag([1.0, -1.0]), np.eye(1)),
    ],
    ids=["singular", "indefinite", "indefinite factor"],
)
def test_a_solve_with_no_answer_is_refused(metric):
    with pytest.raises(dfl.DomainError, match=r"positive definite|negative eigenvalue"):
        metric.solve(np.array([1.0, 0.5]))
    assert np.isnan(jax.jit(lambda m: m.solve(np.array([1.0, 0.5])))(metric)).all()


def matrix_free(matrix):
    return MatrixFreeMetric(jax.tree_util.Partial(jnp.matmul, matrix), len(matrix), matrix.dtype)


@pytest.mark.parametrize(("dtype", "least", "error"), [("f8", 1e-10, 1e-5), ("f4", 2e-5, 1e-2)])
def test_a_matrix_free_solve_bounds_its_error_and_not_only_its_residual(dtype, least, error):
    axes = scipy.linalg.hadamard(4) / 2
    matrix = (axes * [1, 1, 1, least] @ axes).astype(dtype)
    v = (matrix @ axes.sum(1)).astype(dtype)
    assert_allclose(matrix_free(matrix).solve(v), axes.sum(1), atol=error)


def test_a_matrix_free_solve_has_the_derivatives_of_its_equation():
    # One iteration solves for an eigenvector, but not for its change.
    def solve(v):
        return matrix_free(jnp.diag(jnp.array([1.0, 4.0]))).solve(v)

    both = lazy_jit(lambda v: (jax.jacfwd(solve)(v), jax.jacrev(solve)(v)))
    assert_allclose(both(np.array([1.0, 0.0])), [np.diag([1, 0.25])] * 2)


def fisher(chart, point):
    return dfl.RootMetric(np.asarray(lazy_jit(fisher_root)(chart, np.array(point))))


def test_the_metric_is_a_sum_over_rows():
    def fitted(x, **options):
        return dfl.fit(lambda w, x: dfl.Normal(w * x, 1), 0.0, x, 2 * np.array(x), **options)

    assert_allclose(1 / fitted([1, 2, 3]).covariance, 14)
    assert_allclose(1 / fitted([1, 2, 3], weights=[1 / 3] * 3).covariance, 14 / 3)
    assert_allclose(1 / fitted([1, 2, 3] * 2).covariance, 28)
    first_steps = [
        fitted(x, chunk_size=size, max_steps=2, throw=False).params
        for x, size in [([1, 2, 3], None), ([1, 2, 3] * 2, None), ([1, 2, 3], 2)]
    ]
    assert_allclose(first_steps, first_steps[0], rtol=1e-13)


def test_the_metric_is_not_a_squared_gradient():
    metric = fisher(lambda m: dfl.Normal(m[0], 1), [0.0])
    gradient = lazy_jit(jax.grad(lambda m: -dfl.Normal(m, 1).log_prob([3, 5]).mean()))(np.zeros(1))
    assert_allclose(metric.dense(), 1)
    assert_allclose(-metric.solve(gradient), 4)
    assert_allclose(dfl.fit(lambda m, _: dfl.Normal(m, 1), 0.0, None, [-3, 11]).covariance, 1 / 2)


def test_singular_and_slightly_indefinite_metrics():
    softmax = fisher(lambda logits: dfl.Categorical(logits=logits), [0.0, 0.0])
    for metric in (softmax, dfl.DenseMetric(softmax.dense())):
        assert_allclose(metric.solve(np.array([0.5, -0.5])), [1, -1])
    assert_allclose(fisher(lambda t: dfl.Bernoulli(logits=t), [40.0]).dense(), np.exp(-40), 1e-14)
    indefinite = dfl.DenseMetric(jnp.diag(jnp.array([1, -1e-17])))
    assert_allclose(indefinite.solve(jnp.ones(2)), [1, 0])
    assert indefinite.invert().unidentified.tolist() == [False, True]


@pytest.mark.parametrize("unit", [1, 1e-7])
def test_rows_of_zeros_leave_a_float32_solve_accurate(unit, rng):
    root = unit * rng.normal(size=(4, 8)) * [1, 0, 1, 1, 0, 1, 1, 1]
    matrix, scale = root.T @ root, np.where(root.any(0), np.linalg.norm(root, axis=0), 1)
    v, single = matrix @ rng.normal(size=8), matrix.astype("f4")
    shortest = np.linalg.pinv(matrix / scale / scale[:, None], 1e-10) @ (v / scale) / scale
    assert_allclose(dfl.DenseMetric(single).solve(v.astype("f4")), shortest, atol=1e-4)
    kronecker = dfl.KroneckerMetric(single, np.ones((1, 1), "f4"))
    damped = np.linalg.solve(matrix + unit**2 * np.eye(8), v)
    assert_allclose(kronecker.solve(v.astype("f4"), damping=unit**2), damped, atol=1e-4)


def test_both_spaces_give_the_same_step():
    jacobian = np.array([[1.0, 2.0, 2.0]])
    for metric in (dfl.RootMetric(jacobian), dfl.DenseMetric(jacobian.T @ jacobian)):
        assert_allclose(metric.solve(5 * jacobian[0], damping=1), [0.5, 1, 1])


def test_a_dense_matrix_too_large_is_refused():
    with pytest.raises(dfl.SizeError, match="`mv` and `solve`"):
        dfl.RootMetric(np.ones((2, 100_000))).dense()


def test_the_path_follows_the_mixture_geodesic_to_second_order():
    def chart(t):
        return dfl.Normal(t[0] * t[1], jnp.exp(t[1]))

    def moments(t):
        return jnp.array([chart(t).mean, chart(t).mean ** 2 + chart(t).variance])

    point, direction = jnp.array([0.7, 0.4]), jnp.array([1.0, -0.6])

    @lazy_jit
    def miss(size, move):
        v = size * direction
        lowered = jax.grad(lambda w: christoffel(chart, point, v, w))(v)
        step = move(v, -dfl.RootMetric(fisher_root(chart, point)).solve(lowered))
        return jnp.linalg.norm(moments(point + step) - sum(jax.jvp(moments, (point,), (v,))))

    moves = {2: lambda v, _: v, 3: lambda v, a: path.geodesic(v, a, jnp.ones(2))[0]}
    for order, move in moves.items():
        assert_allclose(
            np.log10(float(miss(1e-2, move)) / float(miss(1e-3, move))), order, atol=0.05
        )
