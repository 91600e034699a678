"""`fit_equations` against closed forms, and what it says when it cannot solve."""

import os
import pickle
import subprocess
import sys
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import curve_fit

import dualflat as dfl
from dualflat.equations import training
from dualflat.equations.points import Sample

KEY = jax.random.key(0)
START = {"w": np.linspace(0.5, 2, 8), "b": np.linspace(-1, 1, 8), "v": np.full(8, 0.1)}
GRID = np.linspace(0, 1, 50)


def u(p, t):
    return jnp.tanh(p["w"] * t + p["b"]) @ p["v"]


def times(key, count):
    return jax.random.uniform(key, (count,))


def decay(p, t):
    return jax.grad(u, 1)(p, t) + p.get("rate", 1) * u(p, t)


EQUATIONS = {"decay": (decay, times), "start": (lambda p, t: u(p, t) - 1, [0])}


def solve(equations=None, start=START, **options):
    return dfl.fit_equations(EQUATIONS | (equations or {}), start, key=KEY, **options)


def error(result):
    return abs(jax.vmap(u, (None, 0))(result.params, GRID) - np.exp(-GRID)).max()


@pytest.fixture
def gives_up_sooner(monkeypatch):
    """An unsolvable problem ends after 150 steps. A solved one would still end before that."""
    monkeypatch.setattr(training, "_MIN_STEPS_IF_UNSOLVED", 150)


@pytest.mark.jax_version
@pytest.mark.default_flags
def test_a_run_ends_by_itself_and_can_be_saved_printed_and_repeated():
    result = solve()
    assert result.converged
    assert error(result) < 1e-8
    assert len(result.residual_history["decay"]) == len(result.history) + 1 == result.steps + 1
    assert str(pickle.loads(pickle.dumps(result))) == str(result)
    assert "15,360 unseen points" in str(result)
    assert "1 fitted point" in str(result)
    assert_array_equal(solve().history, result.history)


def test_the_units_of_equations_and_of_their_components_do_not_matter():
    def history(units):
        both = (lambda p, t: jnp.stack([decay(p, t), jax.grad(decay, 1)(p, t)]) * units, times)
        return solve({"decay": both}, max_steps=6).history

    assert_allclose(history(np.array([1e6, 1e-6])), history(np.ones(2)), rtol=1e-5)


def test_a_module_solves_a_complex_equation():
    def wave(net, t):
        return net(t) @ jnp.array([1, 1j])

    equations = {
        "turn": (lambda net, t: jax.jacfwd(wave, 1)(net, t) - 2j * wave(net, t), times),
        "start": (lambda net, t: wave(net, t) - 1, [0]),
    }
    net = eqx.nn.MLP("scalar", 2, 10, 1, jnp.tanh, key=KEY)
    result = dfl.fit_equations(equations, net, key=KEY, tolerance=1e-5)
    assert_allclose(wave(result.params, jnp.array(1.0)), np.exp(2j), atol=1e-4)


def test_points_are_chosen_by_their_residual_and_weighted_back(rng):
    x = rng.random(4000)
    sample = Sample(x, 0.01 + np.exp(-(((x[:, None] - 0.5) / 0.01) ** 2)), np.full(4000, 1 / 4000))
    chosen = [sample.resampled(200, rng) for _ in range(200)]
    assert np.mean(abs(chosen[0].rows - 0.5) < 0.02) > 0.2
    assert_allclose(np.mean([a.mean_squares for a in chosen]), sample.mean_squares, rtol=0.03)
    assert_allclose(np.mean([a.weights @ a.rows for a in chosen]), x.mean(), rtol=0.03)


def test_steps_go_on_in_sample_space_when_memory_holds_few_rows(monkeypatch):
    monkeypatch.setattr(training, "MAX_JACOBIAN_ENTRIES", 24 * 12)
    assert error(solve(max_steps=150)) < 1e-5


def test_contradictory_equations_are_named(gives_up_sooner):
    with pytest.warns(RuntimeWarning, match="'other' stopped falling"):
        result = solve({"other": (u, [0])})
    assert result.status == dfl.Status.STALLED


def test_a_contradiction_is_named_however_small_the_solution_is(gives_up_sooner):
    starts = {
        name: (lambda p, t, a=a: u(p, t) - a, [0]) for name, a in [("start", 1e-5), ("other", 2e-5)]
    }
    with pytest.warns(RuntimeWarning, match="'other' stopped falling"):
        solve(starts)


def test_a_tolerance_out_of_reach_is_no_convergence():
    with pytest.warns(RuntimeWarning, match="'decay' stopped falling"):
        assert not solve(tolerance={"decay": 1e-30, "start": 1}).converged


def test_fixed_rows_are_judged_on_some_that_no_step_uses(gives_up_sooner):
    """A table with an entry for each row can fit any rows, and says nothing of the others."""
    table = {"table": (lambda p, i: p[i] - 1, np.arange(100))}
    with pytest.warns(RuntimeWarning, match="stopped falling at 1"):
        result = dfl.fit_equations(table, np.zeros(100), key=KEY)
    assert result.residuals == pytest.approx({"table": 1})


def test_ctrl_c_keeps_the_best_point():
    seen = []

    def callback(steps, params, _residuals):
        if steps == 20:
            raise KeyboardInterrupt
        seen.append(params)

    with pytest.raises(dfl.Interrupted) as caught:
        solve(callback=callback)
    assert eqx.tree_equal(caught.value.result.params, seen[-1])
    assert caught.value.result.residuals["decay"] < 1e-2


def test_a_residual_that_is_not_finite_at_a_later_point_loses_nothing(rng):
    calls = iter(range(10**6))

    def draw(_key, count):
        return rng.random(count) - (next(calls) > 2)

    with pytest.raises(dfl.ConvergenceError, match="'decay' is not finite") as caught:
        solve({"decay": (lambda p, t: decay(p, t) + 0 * jnp.sqrt(t), draw)})
    assert error(caught.value.result) < 1e-3


@pytest.mark.parametrize(
    ("pair", "error", "message"),
    [
        (
            (lambda p, t: u(p, t) / (t > 0.5), times),
            dfl.DomainError,
            "residual of the equation 'bad'",
        ),
        (
            (lambda p, t: jnp.sqrt(0 * u(p, t)), times),
            dfl.DomainError,
            "gradient of the equation 'bad'",
        ),
        ((u, lambda key, n: jnp.zeros((2, n))), ValueError, r"'bad'.*\(2, 15360\)"),
        ((u, lambda key, n: 0.5), ValueError, "bad's draw"),
        ((u, [0.5, None]), dfl.DomainError, "bad's points"),
        ((u, []), ValueError, "bad's points"),
        ((lambda p, t: t, times), ValueError, "'bad' does not depend"),
        ((lambda p, t: None, times), ValueError, "'bad' returned no numbers"),
        ((lambda p, i: p["v"][i], [3, 8]), dfl.DomainError, "'bad'"),
        (u, TypeError, "'bad' as a pair"),
    ],
)
def test_a_bad_equation_is_named(pair, error, message):
    with pytest.raises(error, match=message):
        solve({"bad": pair})


def pinned(p, t):
    return jnp.sin(jnp.pi * t) * u(p, t)


def periodic(p, t):
    return u(p, jnp.sin(t) + jnp.cos(t)) - u(p, jnp.sin(t + 2 * jnp.pi) + jnp.cos(t + 2 * jnp.pi))


@pytest.mark.parametrize("dtype", [None, "float32"])
@pytest.mark.parametrize("pair", [(pinned, np.repeat([0, 1], 70)), (periodic, GRID)])
def test_a_condition_that_holds_by_construction_is_refused(pair, dtype):
    """Magnified, the rounding error of sin π would demand u(1) = 0."""
    with pytest.raises(ValueError, match="'built in' depends on the parameters only through round"):
        dfl.fit_equations({"built in": pair, "u": (u, times)}, START, key=KEY, dtype=dtype)


def test_a_condition_is_kept_if_it_is_tiny_or_only_some_points_need_it():
    rows = np.r_[np.ones(80), 0.5]
    tiny = {"start": (lambda p, t: 1e-20 * (pinned(p, t) - (t < 1) * np.exp(-0.5)), rows)}
    assert error(solve(tiny, max_steps=40)) < 1e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": 0}, "positive"),
        ({"tolerance": {"decay": 1e-3}}, "keys"),
        ({"max_seconds": np.nan}, "positive"),
        ({"tolerance": 1e-3, "data": (u, GRID)}, "cannot end"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        solve(**options)


def test_a_network_beyond_the_limit_is_refused():
    with pytest.raises(dfl.SizeError, match="too many"):
        solve(start=jax.tree.map(lambda _: np.ones(300_000), START))


def measured(rng, noise=(0.02,)):
    y = np.exp(-1.5 * GRID)[:, None] + np.multiply(noise, rng.normal(size=(50, len(noise))))
    return lambda p, row: u(p, row[0]) - row[1], (GRID, y)


def test_instruments_with_different_noise_get_the_error_of_the_sandwich(rng):
    data = measured(rng, (0.001, 0.05))
    found = solve(start=START | {"rate": 1.0}, data=data).derive(lambda p: p["rate"])
    slopes = GRID * np.exp(-found.value * GRID)
    misfits = np.exp(-found.value * GRID)[:, None] - data[1][1]
    assert_allclose(slopes @ misfits.sum(1), 0, atol=1e-4)
    assert_allclose(found.stderr, np.sqrt(misfits.var(0).sum() / (4 * slopes @ slopes)), rtol=0.04)


def test_only_what_the_measurements_determine_gets_an_error(rng):
    product = (lambda p, t: decay(p | {"rate": p["a"] * p["c"]}, t), times)
    result = solve({"decay": product}, START | {"a": 1.0, "c": 1.0}, data=measured(rng))
    stderr = result.derive(lambda p: jnp.stack([p["a"], p["a"] * p["c"]])).stderr
    assert np.isnan(stderr[0])
    assert 0.005 < stderr[1] < 0.03


@pytest.mark.filterwarnings("ignore:.*(stopped falling|has not settled)")
@pytest.mark.parametrize("unit", [1e-9, 1e-6, 1e3, 1e5])
def test_measurements_in_any_unit_are_fitted_or_the_run_has_not_converged(unit, rng):
    y = np.exp(-1.5 * GRID) + rng.normal(0, 0.02, 50)
    data = lambda p, row: u(p, row[0]) - row[1], (GRID, unit * y)
    result = dfl.fit_equations({"decay": (decay, times)}, START | {"rate": 1.0}, key=KEY, data=data)
    (_, expected), _ = curve_fit(lambda t, a, rate: a * np.exp(-rate * t), GRID, y)
    assert result.converged or unit != 1e3
    assert not result.converged or abs(result.params["rate"] - expected) < 0.005


def test_a_network_that_settles_on_a_false_branch_is_not_called_solved():
    """Logistic growth from 0.01 is nearly solved by falling to 0, and truly rises to 1."""
    growth = (lambda p, t: jax.grad(u, 1)(p, t) - 24 * u(p, t) * (1 - u(p, t)), times)
    with warnings.catch_warnings(action="ignore"):
        result = solve({"decay": growth, "start": (lambda p, t: u(p, t) - 0.01, [0])})
    assert result.converged == (abs(u(result.params, 1.0) - 1) < 1e-3)


def test_a_run_with_no_unseen_points_warns():
    with pytest.warns(UserWarning, match="nothing checks"):
        solve({"decay": (decay, GRID)}, max_steps=1)


def test_a_run_that_was_cut_short_gives_no_error(rng):
    result = solve(start=START | {"rate": 1.0}, data=measured(rng), max_steps=3)
    assert np.isnan(result.derive(lambda p: p["rate"]).stderr)
    with pytest.raises(ValueError, match="needs a fit with `data`"):
        solve(max_steps=1).derive(lambda p: p["v"])


def test_points_that_are_split_over_devices_give_the_same_steps():
    code = """
from tests.equations.test_equations import *
jax.config.update("jax_enable_x64", True)
rows = np.linspace(0, 1, 999)
history = lambda points: solve({"decay": (decay, points)}, max_steps=4).history
expected = history(rows), history(times)
for kind in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
    mesh = jax.make_mesh((3,), ("rows",), (kind,))
    place = lambda a: jax.device_put(a, jax.NamedSharding(mesh, jax.P("rows")))
    split = history(place(rows)), history(lambda *a: place(times(*a)))
    assert_allclose(split, expected, rtol=1e-6)
"""
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"JAX_NUM_CPU_DEVICES": "3"}, check=True
    )


def test_the_plot_shows_the_history_and_the_points():
    plt = pytest.importorskip("matplotlib.pyplot")
    square = (
        lambda p, x: u(p, x[0]) - jnp.exp(-x[0]),
        lambda key, n: jax.random.uniform(key, (n, 2)),
    )
    result = solve({"$x_$": square}, max_steps=5)
    left, right = dfl.plot.equation_residuals(result, "$x_$", names=["x", "t"])
    left.figure.canvas.draw()
    assert_array_equal(left.lines[0].get_ydata(), result.residual_history["decay"])
    rows, residuals = result.pointwise["$x_$"]
    assert_array_equal(right.collections[0].get_offsets()[-1], rows[abs(residuals).argmax()])
    assert dfl.plot.equation_residuals(result)[1].get_title() == "decay"
    plt.close("all")
