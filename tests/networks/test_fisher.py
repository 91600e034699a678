"""`fisher`: each structure against a dense matrix that is built here, from KL's Hessian."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal, norm

import dualflat as dfl
from dualflat.networks import chunks, comparison


def problem():
    rng = np.random.default_rng(6)
    x, y = rng.normal(size=(9, 3)), rng.integers(0, 3, 9)
    return (
        x,
        y,
        {"w": rng.normal(size=(3, 4)), "b": rng.normal(size=4), "v": rng.normal(size=(4, 3))},
    )


X, Y, PARAMS = problem()
FLAT, UNRAVEL = ravel_pytree(PARAMS)


def classifier(p, x):
    return dfl.Categorical(logits=jnp.tanh(x @ p["w"] + p["b"]) @ p["v"])


def line(w, x):
    return dfl.Normal(x @ w, 1.0)


def predictions(flat):
    return jax.vmap(classifier, (None, 0))(UNRAVEL(flat), X)


def losses(flat):
    return -predictions(flat).log_prob(Y)


@pytest.fixture(scope="module")
def true():
    return np.asarray(
        jax.jit(jax.hessian(lambda t: dfl.kl(predictions(FLAT), predictions(t)).mean()))(FLAT)
    )


def truncated(true, rank):
    values, axes = np.linalg.eigh(true)
    leading = axes[:, -rank:] * values[-rank:] @ axes[:, -rank:].T
    return leading + np.diag(np.diag(true - leading))


LEAF = np.repeat([0, 1, 2], [4, 12, 12])
EXPECTED = {
    dfl.Dense(): lambda true: true,
    dfl.MatrixFree(): lambda true: true,
    dfl.SampleSpace(): lambda true: true,
    dfl.Diagonal(): lambda true: np.diag(np.diag(true)),
    dfl.BlockDiagonal(): lambda true: true * (LEAF[:, None] == LEAF),
    dfl.LowRank(3): lambda true: truncated(true, 3),
    dfl.Kronecker(): None,
    dfl.Kronecker(max_width=2): None,
}


@pytest.mark.parametrize("structure", EXPECTED, ids=repr)
def test_every_structure_has_every_operation(structure, true):
    @jax.jit
    def operations(params):
        metric = dfl.fisher(classifier, params, X, structure=structure)
        solved = metric.solve(params, damping=0.1)
        return (
            metric.dense(),
            solved,
            metric.trace(),
            metric.log_det(damping=0.1),
            *metric.eigenpairs(3),
        )

    matrix, solved, trace, log_det, values, axes = operations(PARAMS)
    if EXPECTED[structure]:
        assert_allclose(matrix, EXPECTED[structure](true), atol=1e-12)
    damped = matrix + 0.1 * np.eye(28)
    assert_allclose(ravel_pytree(solved)[0], np.linalg.solve(damped, FLAT), rtol=1e-7)
    assert trace == pytest.approx(np.trace(true))
    assert log_det == pytest.approx(np.linalg.slogdet(damped)[1])
    assert_allclose(values, np.linalg.eigvalsh(matrix)[:-4:-1])
    assert_allclose(matrix @ axes, axes * values, atol=1e-12)
    assert_allclose(axes.T @ axes, np.eye(3), atol=1e-12)


def test_the_sampled_estimator_is_unbiased(true):
    @jax.jit
    def estimate(x, key):
        options = {"structure": dfl.Dense(), "estimator": "sampled", "key": key}
        return dfl.fisher(classifier, PARAMS, x, **options).dense()

    sampled = estimate(np.tile(X, (3000, 1)), jax.random.key(1))
    assert np.linalg.norm(sampled - true) < 0.03 * np.linalg.norm(true)


@pytest.mark.parametrize("structure", [dfl.Dense(), dfl.MatrixFree()], ids=repr)
def test_the_empirical_estimator_squares_gradients(structure):
    grads = jax.jit(jax.jacrev(losses))(FLAT)
    metric = dfl.fisher(
        classifier, PARAMS, X, structure=structure, estimator="empirical", targets=Y.tolist()
    )
    assert_allclose(metric.mv(FLAT), grads.T @ (grads @ FLAT) / 9)


def test_examples_are_taken_in_chunks(monkeypatch, true):
    monkeypatch.setattr(chunks, "_CHUNK_ENTRIES", 200)
    metric = dfl.fisher(
        classifier, PARAMS, pd.DataFrame(X), structure=dfl.Diagonal(), reduction="sum"
    )
    assert_allclose(metric.diagonal(), 9 * np.diag(true))


def test_a_product_over_explicitly_sharded_rows_checks_its_indices():
    mesh = jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Explicit,))

    def lookup(table, token):
        return dfl.Normal(table[token], 1.0)

    def product(tokens):
        tokens = jax.device_put(np.array(tokens), jax.NamedSharding(mesh, jax.P("rows")))
        with jax.set_mesh(mesh):
            return dfl.fisher(lookup, np.zeros(3), tokens, reduction="sum").mv(np.ones(3))

    assert_allclose(product([0, 2, 2]), [1, 0, 2])
    assert np.isnan(product([0, 2, 3])).all()


def test_sums_and_means():
    def model(w, x):
        return dfl.Normal(w * x, 1.0)

    assert dfl.fisher(model, 2, [1, 2, 3], reduction="sum").trace() == pytest.approx(14)
    assert dfl.fisher(model, 2, [1, 2, 3]).trace() == pytest.approx(14 / 3)


def test_kronecker_damping_is_exact_and_does_not_accumulate():
    metric = dfl.KroneckerMetric(np.diag([4, 1]), np.diag([1, 0.25]))
    for _ in range(3):
        assert_allclose(metric.solve(jnp.ones(4), damping=0.25), [4 / 17, 0.8, 0.8, 2])


def test_a_laplace_approximation_is_exact_for_a_linear_model(rng):
    x, y = rng.normal(size=(6, 400)) * np.linspace(0.1, 1, 400), rng.normal(size=6)
    mode = x.T @ np.linalg.solve(x @ x.T + np.eye(6), y)

    @jax.jit
    def operations(mode):
        metric = partial(dfl.fisher, line, mode, x, reduction="sum")
        return metric(structure=dfl.SampleSpace()).log_det(damping=1.0), metric().eigenpairs(2)[0]

    log_det, values = operations(mode)
    peak = norm.logpdf(y, x @ mode).sum() - mode @ mode / 2
    evidence = multivariate_normal.logpdf(y, cov=x @ x.T + np.eye(6))
    assert peak - log_det / 2 == pytest.approx(evidence)
    assert_allclose(values, np.linalg.svd(x, compute_uv=False)[:2] ** 2)


def test_the_hessian_splits_into_fisher_and_the_models_own_curvature(true):
    parts = dfl.curvature(classifier, PARAMS, X, Y)
    hessian = jax.jit(jax.hessian(lambda t: losses(t).mean()))(FLAT)
    for part, expected in zip(parts, [hessian, true, hessian - true], strict=True):
        assert_allclose(part.mv(FLAT), expected @ FLAT, atol=1e-12)


def test_a_linear_model_of_any_family_has_no_curvature_of_its_own():
    parts = dfl.curvature(lambda w, x: dfl.Cauchy(x @ w, 1.0), np.ones(3), X, Y)
    assert_allclose(parts.model.mv(np.ones(3)), 0, atol=1e-14)
    assert np.abs(parts.hessian.mv(np.ones(3))).min() > 1e-3


def test_preconditioners_are_compared_with_the_natural_gradient():
    x, start = X @ np.array([[1, 3, 0], [0, 1, 0], [0, 2, 9]]), np.zeros(3)
    shares = dfl.compare_preconditioners(line, start, x, Y, damping=0.01)
    gradient, matrix = x.T @ Y, x.T @ x / 9 + 0.01 * np.eye(3)
    plain = (gradient @ gradient) ** 2 / (gradient @ matrix @ gradient)
    assert shares["gradient"] == pytest.approx(
        plain / (gradient @ np.linalg.solve(matrix, gradient))
    )
    assert shares["Kronecker"] == pytest.approx(1)
    assert max(shares["Adam"], shares["Diagonal"], shares["empirical Fisher"]) < 0.999


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"model": lambda p, x: x @ p["w"]}, TypeError, "must return a dualflat distribution"),
        ({"inputs": X[:0]}, ValueError, "at least one example"),
        ({"inputs": np.where(np.arange(9)[:, None] == 4, np.nan, X)}, dfl.DomainError, "example 4"),
        ({"inputs": X[:, :2]}, TypeError, "one example, with shapes"),
        ({"structure": dfl.Kronecker}, TypeError, "`structure`"),
        ({"estimator": "empirical", "targets": Y + 1}, dfl.DomainError, "impossible"),
        ({"estimator": "sampled"}, TypeError, "`key`"),
        ({"estimator": "empirical", "targets": Y[:3]}, ValueError, "`targets` must have shape"),
        (
            {"params": PARAMS | {"more": np.zeros(10**5)}, "structure": dfl.Dense()},
            dfl.SizeError,
            "MatrixFree",
        ),
    ],
)
def test_bad_input(changes, error, words):
    with pytest.raises(error, match=words):
        dfl.fisher(**{"model": classifier, "params": PARAMS, "inputs": X} | changes)


def test_a_solve_that_fails_says_so():
    metric = dfl.fisher(classifier, PARAMS, X)
    with pytest.raises(dfl.ConvergenceError, match="damping"):
        metric.solve(FLAT)
    with pytest.raises(dfl.ConvergenceError, match="damping"):
        comparison._solve(metric, FLAT, 0.0)  # It is traced, and so would otherwise give NaN.


@pytest.mark.parametrize("structure", [dfl.Dense(), dfl.LowRank(5)], ids=repr)
def test_damping_counts_in_float32_however_small_beside_the_matrix(structure, rng):
    x, v = (100 * rng.normal(size=(5, 20))).astype(np.float32), np.ones(20, np.float32)

    @jax.jit
    def operations(v, x):
        metric = dfl.fisher(line, v, x, structure=structure, reduction="sum")
        return metric.log_det(damping=1.0), v @ metric.solve(v, damping=1.0)

    log_det, quadratic = operations(v, x)
    damped = x.T.astype(float) @ x + np.eye(20)
    assert log_det == pytest.approx(np.linalg.slogdet(damped)[1], rel=1e-3)
    assert quadratic == pytest.approx(np.linalg.inv(damped).sum(), rel=1e-2)
