"""`minimize`: its answers, its certificates and its refusals."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.special
from numpy.testing import assert_allclose

import dualflat as dfl
from benchmarks import constrained
from dualflat import potentials
from dualflat.solve.methods.newton_cg.problem import Problem
from dualflat.solve.spaces.mirror import MirrorSpace

pytestmark = pytest.mark.default_flags

SIMPLEX = potentials.SimplexEntropy()
A = np.random.default_rng(5).normal(size=(30, 12)) * np.logspace(0, -3, 12)
B = np.random.default_rng(6).normal(size=30)
SYMMETRIC = (lambda m: (m + m.T) / 4)(np.random.default_rng(7).normal(size=(4, 4)))


def squares(w):
    return jnp.sum((A @ w - B) ** 2)


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def normal(t):
    return dfl.Normal(t[0], t[1])


FISHER = dfl.Geometry.from_model(normal)


def on_simplex(v):
    """The Euclidean projection, by sorting."""
    shifts = (np.cumsum(np.sort(v)[::-1]) - 1) / np.arange(1, len(v) + 1)
    return np.maximum(v - shifts.max(), 0)


@pytest.mark.parametrize(
    ("load", "best"), [(constrained.galaxies, -199.36314), (constrained.portfolio, 1.5204755)]
)
def test_simplex_workloads_are_certified(load, best):
    table = load()
    result = constrained.solve(table)
    assert -result.loss == pytest.approx(best, abs=1e-5)
    assert constrained.gap(table, result.params) < 1e-6
    assert result.gap == pytest.approx(constrained.gap(table, result.params), abs=1e-10)
    assert result.method == "mirror descent with SimplexEntropy"
    assert "duality gap" in result.summary()
    assert (np.diff(result.history) < 1e-11).all()


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_the_units_of_the_loss_do_not_matter(unit):
    target, unit = np.array([0.9, 0.3, -0.5, 0.25]), np.array(unit, float)
    result = dfl.minimize(
        lambda w: unit * jnp.sum((w - target) ** 2), [1, 0, 0, 0], geometry=SIMPLEX
    )
    np.testing.assert_allclose(result.params, on_simplex(target), atol=1e-9)


def test_a_product_of_simplices(rng):
    targets = rng.normal(size=(5, 4))
    start = pd.DataFrame(np.full((5, 4), 0.25))
    result = dfl.minimize(lambda w: jnp.sum((w - targets) ** 2), start, geometry=SIMPLEX)
    np.testing.assert_allclose(result.params, list(map(on_simplex, targets)), atol=1e-7)


@pytest.mark.parametrize(
    ("potential", "start", "bounds"),
    [
        (potentials.OrthantEntropy(), 0, (0, np.inf)),
        (potentials.Burg(), 1, (0, np.inf)),
        (potentials.Tsallis(1.5), 1, (0, np.inf)),
        (potentials.FermiDirac(-2, 3), 3, (-2, 3)),
        (None, 0, (-np.inf, np.inf)),
    ],
)
def test_bounded_least_squares(potential, start, bounds):
    result = dfl.minimize(squares, [start] * 12, geometry=potential)
    expected = scipy.optimize.lsq_linear(A, B, bounds, method="bvls", tol=1e-14).x
    np.testing.assert_allclose(result.params, expected, rtol=1e-6, atol=1e-5)
    assert (result.params >= bounds[0]).all()
    assert (result.params <= bounds[1]).all()


@pytest.mark.parametrize(
    ("potential", "project"),
    [
        (potentials.LogDet(), lambda values: np.maximum(values, 0)),
        (potentials.VonNeumann(unit_trace=True), on_simplex),
    ],
)
def test_the_nearest_matrix(potential, project):
    result = dfl.minimize(
        lambda x: jnp.sum((x - SYMMETRIC) ** 2), np.eye(4) / 4, geometry=potential
    )
    values, axes = np.linalg.eigh(SYMMETRIC)
    np.testing.assert_allclose(result.params, axes * project(values) @ axes.T, atol=1e-5)
    assert np.isfinite(result.gap) == potential.is_constrained


def test_a_singular_density_matrix_is_reached_superlinearly(rng):
    """Newton's steps must count the curvature of the edge, or the gap stalls near 1e-9."""
    axes = np.linalg.qr(rng.normal(size=(8, 8)))[0]
    best = axes[:, :3] * [0.7, 0.29, 0.01] @ axes[:, :3].T
    multipliers = axes[:, 3:] * np.geomspace(1e-3, 0.1, 5) @ axes[:, 3:].T
    weights = rng.uniform(0.1, 1, (8, 8))
    result = dfl.minimize(
        lambda x: jnp.sum(multipliers * x + weights * (x - best) ** 2),
        np.eye(8) / 8,
        geometry=potentials.VonNeumann(unit_trace=True),
        tolerance=1e-12,
        max_steps=25,
    )
    assert result.method == "mirror descent with VonNeumann"
    assert_allclose(result.params, best, atol=1e-10)


def test_a_potential_for_each_leaf():
    def loss(p):
        apart = jnp.sum((p["w"] - jnp.array([1, 0.5, -1])) ** 2) + (p["rate"] - p["free"]) ** 2
        return apart + jnp.sum(jnp.cosh(p["own"] - 2)) + (p["free"] - 3) ** 2

    start = {"w": [0.2, 0.3, 0.5], "rate": 1, "free": 0, "own": [1, 1]}
    geometry = {
        "w": SIMPLEX,
        "rate": potentials.Burg(),
        "free": potentials.Euclidean(),
        "own": dfl.Potential(lambda x: jnp.sum(x * jnp.log(x) + x**2)),
    }
    result = dfl.minimize(loss, start, geometry=geometry)
    found = np.hstack([result.params[key] for key in start])
    np.testing.assert_allclose(found, [0.75, 0.25, 0, 3, 3, 2, 2], atol=1e-7)
    assert result.gap == np.inf


def test_a_weight_that_is_too_small_to_matter_still_grows():
    result = dfl.minimize(
        lambda w: jnp.sum((w - jnp.array([1, 1e-3, -5])) ** 2),
        [3, 1e-100, 1e-100],
        geometry=potentials.OrthantEntropy(),
    )
    np.testing.assert_allclose(result.params, [1, 1e-3, 0], atol=1e-10)


@pytest.mark.parametrize(("size", "sign", "count"), [(5, 1, 37), (12, -1, 9)])
def test_starts_far_out_on_the_wrong_faces_of_a_box(size, sign, count):
    """The dual points of such starts are thrown far beyond where their positions saturate."""
    rng, bounds = np.random.default_rng(0), sorted([0.0, float(sign)])
    for _ in range(count):
        a = rng.normal(size=(size + 4, size))
        b = a @ rng.uniform(0.1, 0.9, size) + 0.01 * rng.normal(size=size + 4)
        start = np.where(rng.random(size) < 0.5, 10.0 ** -rng.uniform(20, 300, size), 0.5)
        result = dfl.minimize(
            lambda w, a=sign * a, b=b: jnp.sum((a @ w - b) ** 2),
            sign * start,
            geometry=potentials.FermiDirac(*bounds),
        )
        best = scipy.optimize.lsq_linear(sign * a, b, bounds, method="bvls")
        assert_allclose(result.loss, 2 * best.cost, atol=1e-8)


def test_a_saturated_dual_point_is_brought_back_however_noisy_the_loss(rng):
    """From a dual point of 1e69, the certificate could not see that its face is the wrong one."""
    space = MirrorSpace([potentials.FermiDirac(0.0, 1.0)], [jnp.full(30, 0.5)])
    noisy = jax.tree_util.Partial(lambda w: jnp.sum(((w + 100) - 100 - w) ** 2))
    problem = Problem(noisy, space, None, None, True, np.dtype(float))
    here = problem.evaluate(jnp.r_[-1e69, rng.normal(size=29)])[1]
    resolved = problem.recomputed(here._replace(noise=0 * here.noise))
    assert_allclose(resolved, scipy.special.logit(here.position), atol=1e-12)


def test_weights_that_would_underflow_keep_the_loss_finite():
    costs = np.array([0, 1e-4, 5, 10])
    result = dfl.minimize(
        lambda w: w @ (costs + 1e-4 * jnp.log(w)), np.ones(4) / 4, geometry=SIMPLEX
    )
    np.testing.assert_allclose(result.params, jax.nn.softmax(-1e4 * costs), atol=1e-6)


def test_momentum_alone_reaches_the_certificate():
    table = constrained.galaxies()[:, ::10]
    result = constrained.solve(table, second_order=False, tolerance=1e-6)
    assert constrained.gap(table, result.params) <= 1e-6
    assert result.steps < 500


@pytest.mark.parametrize(
    "options", [{}, {"path": "geodesic", "alpha": -1}, {"path": "e"}, {"matrix_free": True}]
)
def test_natural_gradient(options):
    target = dfl.Normal(300.0, 0.01)
    result = dfl.minimize(lambda t: dfl.kl(normal(t), target), [0, 1], geometry=FISHER, **options)
    np.testing.assert_allclose(result.params, [300, 0.01], rtol=1e-8)
    assert "natural gradient" in result.method


def test_a_geometry_takes_the_pytree_that_the_loss_takes():
    def model(p):
        return dfl.Categorical(logits=p["logits"] + p["shift"])

    counts = np.array([5.0, 3, 2])
    result = dfl.minimize(
        lambda p: -counts @ model(p).log_prob(np.arange(3)) + (p["shift"] - 7) ** 2,
        {"logits": [0, 0, 0], "shift": 0},
        geometry=dfl.Geometry.from_model(model),
    )
    # The metric is singular, and blind to the shift.
    np.testing.assert_allclose(model(result.params).probs, counts / 10, rtol=1e-8)
    assert result.params["shift"] == pytest.approx(7)


def test_no_step_leaves_the_trust_region_or_the_domain():
    points = dfl.minimize(
        lambda t: (t[0] - 1) ** 2 + (t[1] - 0.3) ** 2,
        [0, 1],
        geometry=FISHER,
        max_divergence=0.05,
        max_steps=24,
        iterates=True,
        throw=False,
    ).iterates.T
    moves = dfl.kl(normal(points[:, :-1]), normal(points[:, 1:]))
    assert 0.01 < moves.max() <= 0.05
    np.testing.assert_allclose(points[:, -1], [1, 0.3])


@pytest.mark.parametrize("kind", ["model", "potential"])
def test_many_parameters_run_in_linear_memory(kind, rng):
    size = 20_000  # A dense metric would take 200 times the memory that is allowed below.
    counts = rng.poisson(np.exp(3 * np.sin(np.arange(size) / 500)))

    def loss(t):
        return jnp.sum(jnp.exp(t) - counts * t) + 5 * jnp.sum(jnp.diff(t) ** 2)

    geometry = {
        "model": dfl.Geometry.from_model(lambda t: dfl.Poisson(jnp.exp(t))),
        "potential": dfl.Potential(lambda t: jnp.sum(jnp.exp(t) + t**2)),
    }[kind]
    start = jnp.zeros(size)
    solve = jax.jit(lambda t: dfl.minimize(loss, t, geometry=geometry, throw=False))
    program = solve.lower(start).compile()
    assert program.memory_analysis().temp_size_in_bytes < 100 * start.nbytes
    result = program(start)
    assert result.converged
    assert result.method.startswith("matrix-free")
    assert np.abs(jax.grad(loss)(result.params)).max() < 1e-8


def test_a_minimum_in_the_corner_of_the_orthant_under_burg():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(12, 5)), rng.normal(size=12)
    assert (a.T @ b < 0).all()  # So the gradient at 0 points inwards.
    geometry = dfl.potentials.Burg()
    result = dfl.minimize(lambda w: jnp.sum((a @ w - b) ** 2), np.ones(5), geometry=geometry)
    assert result.params.max() < 1e-12


def scalar(loss, start, **options):
    """Losses of one variable, which share their compiled code."""
    losses = [
        lambda x: -x,
        lambda x: -jnp.log(x),
        lambda x: x**3,
        lambda x: jnp.exp(-x),
        lambda x: 1 + jnp.exp(-x),
        lambda x: x**4,
        lambda x: (x**2 - 1) ** 2,
        lambda x: jnp.exp(x) - x,
        lambda x: 1e6 + (x - 1e-3) ** 2,
        lambda x: jnp.abs(x - 0.3) + x / 3,
        lambda x: jnp.maximum(x, 0) ** 2,
    ]
    index = np.array([loss])
    return dfl.minimize(lambda x: jax.lax.switch(index[0], losses, x), start, **options)


@pytest.mark.parametrize("loss", range(5))
def test_a_loss_with_no_minimum(loss):
    with pytest.raises(dfl.NoOptimumError, match="no lower bound") as caught:
        scalar(loss, 1.0 if loss != 2 else -1.0)
    assert caught.value.result.status == dfl.Status.NO_OPTIMUM


@pytest.mark.parametrize(
    ("loss", "start", "expected"),
    [(5, 3, 0), (5, 0, 0), (6, 0, 1), (7, 100, 0), (7, 300, 0), (8, 5, 1e-3)],
)
def test_awkward_minima(loss, start, expected):
    assert abs(scalar(loss, start).params) == pytest.approx(expected, abs=1e-9)


def test_parameters_in_very_different_units():
    table = np.c_[np.ones(30), 1e12 * np.abs(A[:, 0]), np.abs(B) / 10]
    y = table @ [2, 3e-13, 20]
    result = dfl.minimize(lambda b: jnp.sum((table @ b - y) ** 2), [1, 1, 1])
    np.testing.assert_allclose(result.params, [2, 3e-13, 20], rtol=1e-6)


@pytest.mark.parametrize("potential", [potentials.LogDet(), potentials.VonNeumann()], ids=repr)
def test_a_precision_matrix_from_too_few_rows(potential):
    for rows in np.random.default_rng(1).normal(size=(4, 2, 3)):
        with pytest.raises(dfl.NoOptimumError):
            dfl.minimize(
                lambda k, rows=rows: jnp.trace(rows @ k @ rows.T) - jnp.linalg.slogdet(k)[1],
                np.eye(3),
                geometry=potential,
            )


def test_a_position_that_overflows_is_no_minimum():
    def loss(x):
        return jnp.sum(-jnp.log(x / 1e-6 + jnp.hypot(1, x / 1e-6)))

    with pytest.raises(dfl.NoOptimumError):
        dfl.minimize(loss, [1e-6], geometry=potentials.OrthantEntropy())


def test_a_flat_bottom_is_a_minimum():
    assert scalar(10, 3).loss < 1e-20


def test_a_kink_is_not_called_a_minimum():
    with pytest.raises(dfl.ConvergenceError, match="kink"):
        scalar(9, 2)


def test_a_stationary_maximum_on_the_simplex_is_left():
    result = dfl.minimize(lambda w: -jnp.sum(w**2), np.ones(3) / 3, geometry=SIMPLEX)
    assert result.loss == pytest.approx(-1)


def test_an_infimum_on_the_edge_of_a_geometry():
    with pytest.raises(dfl.NoOptimumError, match="edge"):
        dfl.minimize(lambda t: t[0] ** 2 + jnp.log(t[1]), [1, 1], geometry=FISHER)


def test_the_step_limit_is_not_convergence():
    with pytest.raises(dfl.ConvergenceError, match="limit of 5 steps") as caught:
        dfl.minimize(rosenbrock, [-1.2, 1], max_steps=5)
    partial = caught.value.result
    assert partial.loss == pytest.approx(rosenbrock(partial.params))
    np.testing.assert_allclose(dfl.minimize(rosenbrock, partial.params).params, 1, rtol=1e-9)


@pytest.mark.parametrize(
    ("loss", "start", "options", "error", "words"),
    [
        (jnp.sum, [0.5, 0.6], {"geometry": SIMPLEX}, dfl.DomainError, "`start`.* sum 1"),
        (
            lambda p: p["a"],
            {"a": -1},
            {"geometry": potentials.Burg()},
            dfl.DomainError,
            r"start\['a'\]",
        ),
        (jnp.sum, [0, -1], {"geometry": FISHER}, dfl.DomainError, "outside"),
        (jnp.sum, [np.nan], {}, dfl.DomainError, "finite"),
        (jnp.log, -1, {}, dfl.DomainError, "loss is nan at the start"),
        (jnp.sqrt, 0, {}, dfl.DomainError, "derivatives are not"),
        (jnp.sin, [1, 2], {}, ValueError, r"scalar, got float64 of shape \(2,\)"),
        (lambda x: (x, x), 1, {}, ValueError, "scalar, got a tuple"),
        (jnp.sum, [1], {"geometry": jnp.sum}, TypeError, r"Potential\(psi\)"),
        (jnp.sum, [1], {"geometry": SIMPLEX, "path": "m"}, ValueError, "only mirror descent"),
        (jnp.sum, [0, 1], {"geometry": FISHER, "path": "bent"}, ValueError, "`path` must be"),
        (jnp.sum, [1], {"tolerance": 0}, dfl.DomainError, "positive"),
        (jnp.sum, np.ones(10**5), {"matrix_free": False}, dfl.SizeError, "matrix_free=True"),
    ],
)
def test_bad_input(loss, start, options, error, words):
    with pytest.raises(error, match=words):
        dfl.minimize(loss, start, **options)


@pytest.mark.jax_version
def test_a_batch_of_problems_in_float32(rng):
    targets = rng.normal(size=(6, 3)).astype(np.float32)

    def nearest(target):
        options = {"geometry": SIMPLEX, "throw": False, "dtype": jnp.float32, "max_steps": 200}
        return dfl.minimize(lambda w: jnp.sum((w - target) ** 2), np.ones(3) / 3, **options)

    results = jax.jit(jax.vmap(nearest))(targets)
    assert results.converged.all()
    assert results.params.dtype == jnp.float32
    np.testing.assert_allclose(results.params, list(map(on_simplex, targets)), atol=1e-4)


@pytest.mark.jax_version
def test_new_data_compiles_nothing(compilations, rng):
    constrained.solve(rng.uniform(size=(9, 3)))
    compilations.clear()
    constrained.solve(rng.uniform(size=(9, 3)))
    assert not compilations


def test_many_parameters_in_very_different_units_need_no_geometry(rng):
    units, best = 10 ** rng.uniform(-3, 3, 600), rng.normal(size=600)
    root = np.eye(600) + rng.normal(size=(600, 600)) / 100
    loss = lambda x: jnp.sum((root @ (x / units - best)) ** 2)  # noqa: E731
    assert_allclose(
        dfl.minimize(loss, np.zeros(600), max_steps=100).params / units, best, atol=1e-7
    )


def test_a_local_minimum_above_the_origin_is_a_minimum():
    result = dfl.minimize(lambda x: jnp.sum(x**2 / 20 - jnp.sin(x)), [7.0])
    assert_allclose(result.params / 10, np.cos(result.params), atol=1e-8)
    assert result.loss > 0


def test_a_complex_start_must_be_hermitian():
    with pytest.raises(dfl.DomainError, match="`start` must be Hermitian"):
        dfl.minimize(jnp.trace, [[0.5, 0.1j], [0.1j, 0.5]], geometry=dfl.potentials.VonNeumann())
