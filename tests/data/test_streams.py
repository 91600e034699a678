"""Data that come in batches or from disk, interrupted fits, and what accelerators need."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as orbax
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import dualflat as dfl
from dualflat.data import dataset, stream
from dualflat.execution import policy

KEY = jax.random.key(11)
X = np.random.default_rng(11).normal(size=(301, 3))
Y = np.random.default_rng(12).poisson(np.exp(X @ [0.5, -0.3, 0.1]))
CUTS = [(0, 7), (7, 7), (7, 200), (200, 301)]
PEER = sm.Poisson(Y, X).fit(disp=0, cov_type="HC0")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(dataset, "_BLOCK_ENTRIES", 256)


def model(w, x):
    return dfl.Poisson(jnp.exp(x @ w))


def batches(*arrays):
    return [tuple(a[start:stop] for a in arrays) for start, stop in CUTS]


def mapped(path, array):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


@pytest.mark.jax_version
def test_batches_and_mapped_files_give_the_fit_of_all_rows(tmp_path, compilations):
    frame = pd.DataFrame(X, columns=list("abc"))
    result = dfl.fit(model, np.zeros(3), batches=batches(frame, Y), sandwich=True)
    assert (result.names, result.observations) == (["a", "b", "c"], 301)
    assert_allclose(result.params, PEER.params, rtol=1e-9)
    assert_allclose(result.sandwich_stderr, PEER.bse, rtol=1e-7)
    compilations.clear()
    result = dfl.fit(model, np.zeros(3), mapped(tmp_path / "x.npy", X), Y)
    assert_allclose(result.log_likelihood, PEER.llf, rtol=1e-12)
    assert not compilations


def test_a_long_stream_is_thinned_at_first_and_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(stream, "PROGRESS_DELAY", 0)
    source = [(X, Y, np.full(301, 2))] * 90
    result = dfl.fit(model, np.zeros(3), batches=source, chunk_size=4000)
    assert_allclose(result.params, PEER.params, rtol=1e-9)
    assert_allclose(result.log_likelihood, 180 * PEER.llf, rtol=1e-12)
    assert " rows" in capsys.readouterr().err


def test_a_streamed_failure_is_explained(monkeypatch):
    monkeypatch.setattr(dataset, "_BLOCK_ENTRIES", 400)  # Two blocks.

    def logistic(w, x):
        return dfl.Bernoulli(logits=x @ w)

    with pytest.raises(dfl.NoOptimumError, match=r"Complete separation.* 301 of 301 rows"):
        dfl.fit(logistic, np.zeros(1), batches=batches(np.sign(X[:, :1]), X[:, 0] > 0))


def spoiled(array, value):
    return np.where((np.arange(301) == 250).reshape(-1, *[1] * (array.ndim - 1)), value, array)


class DroppingOne:
    order = np.random.default_rng(0)

    def __iter__(self):
        kept = self.order.permutation(len(X))[1:]
        return iter([(X[kept], Y[kept])])


class Shrinking(list):
    def __iter__(self):
        return iter([*super().__iter__(), self.pop()] if len(self) > 1 else super().__iter__())


@pytest.mark.parametrize(
    ("source", "error", "match"),
    [
        (batches(spoiled(X, np.nan), Y), dfl.DomainError, "`x` is NaN or missing in row 250"),
        (batches(X, spoiled(Y, -1)), dfl.DomainError, "`y` is -1.0 in row 250"),
        (batches(X, Y, spoiled(Y + 1, -1)), dfl.DomainError, "`weights` .* row 250"),
        (iter(batches(X, Y)), TypeError, "runs only once"),
        ([], ValueError, "no rows"),
        ([X], TypeError, r"must be \(x, y\)"),
        ([(X, Y), (X[:, :2], Y)], ValueError, "starts at row 301"),
        (Shrinking(batches(X, Y)), ValueError, "same rows"),
        (DroppingOne(), ValueError, "same rows"),
        (lambda: batches(X, Y), TypeError, "cannot be a function"),
    ],
)
def test_bad_batches(source, error, match):
    with pytest.raises(error, match=match):
        dfl.fit(model, np.zeros(3), batches=source)


def test_a_streamed_mixture_and_rare_rows(tmp_path, rng):
    x = np.r_[rng.normal(0, 1, 200), rng.normal(4, 0.5, 101)]
    options = {"components": 2, "key": KEY, "restarts": 2}
    whole = dfl.fit_mixture(dfl.Normal, x, **options)
    for given in [{"batches": np.array_split(x, 9)}, {"data": mapped(tmp_path / "x.npy", x)}]:
        streamed = dfl.fit_mixture(dfl.Normal, **given, **options)
        assert_allclose(*(jax.tree.leaves(r.params) for r in (streamed, whole)), rtol=1e-9)
    rare = np.where(np.arange(200_000) == 77, 30, 0)
    assert_allclose(dfl.fit_mixture(dfl.Poisson, rare, **options).params.components.rate.max(), 30)


def test_an_interrupted_fit_gives_its_best_point():
    class Impatient(list):
        passes = 0

        def __iter__(self):
            self.passes += 1
            if self.passes == 10:
                raise KeyboardInterrupt
            return super().__iter__()

    with pytest.raises(dfl.Interrupted, match="best point") as caught:
        dfl.fit(model, np.zeros(3), batches=Impatient(batches(X, Y)), throw=False)
    partial = caught.value.result
    assert partial.status == dfl.Status.INTERRUPTED
    assert PEER.model.loglike(np.zeros(3)) < partial.log_likelihood < PEER.llf
    assert_allclose(partial.log_likelihood, PEER.model.loglike(partial.params))
    assert np.isnan(partial.stderr).all()
    assert_allclose(dfl.fit(model, partial.params, batches=batches(X, Y)).params, PEER.params)


def test_an_optimizer_state_goes_through_orbax(tmp_path):
    optimizer, params = dfl.natural_gradient(model, X[0]), jnp.zeros(3)
    state = optimizer.update(jnp.ones(3), optimizer.init(params), params, inputs=X)[1]
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", optimizer.init(params))
    assert eqx.tree_equal(restored, state)
    step = jax.jit(optimizer.update).lower(params, state, params, inputs=X).as_text()
    assert "callback" not in step  # A training step never waits for the host.


@jax.custom_jvp
def by_rule(w):
    return X @ w


by_rule.defjvp(lambda w, dw: (by_rule(*w), X @ dw[0]))


@pytest.mark.parametrize(
    "solve",
    [
        lambda x: dfl.fit(model, jnp.zeros(3), x, Y, throw=False),
        lambda x: dfl.least_squares(lambda w: by_rule(w**2) - 1, x[0], throw=False),
        lambda x: dfl.minimize(
            lambda w: jnp.sum(by_rule(w) ** 4),
            x[0],
            geometry=dfl.Geometry.from_model(model, X),
            throw=False,
        ),
        lambda x: dfl.Geometry.from_model(model, X).cubic_tensor(x[0]),
        lambda x: dfl.fit_mixture(dfl.MultivariateNormal, x, components=2, key=KEY, throw=False),
        lambda x: dfl.fit_posterior(
            lambda w: -jnp.sum((x @ w) ** 2),
            dfl.MultivariateNormal(x[0], jnp.eye(3)),
            key=KEY,
            throw=False,
        ),
    ],
)
def test_on_an_accelerator_a_solver_has_full_precision_and_never_calls_the_host(solve, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(policy, "_routine", policy._Routine)  # No trace for a CPU is reused.
    program = jax.jit(solve).lower(X).as_text()
    products = re.findall(r"dot_general .*", program)
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)
    assert "callback" not in program
