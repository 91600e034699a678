"""Differential equations with manufactured solutions, and inverse problems with closed forms.

A reported residual is judged by our own evaluation on other points, a solution by the manufactured
one, and a coefficient by SciPy's fit of the closed form.
"""

import warnings
from importlib import import_module
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
from numpy.testing import assert_allclose
from scipy.optimize import least_squares

import dualflat as dfl

SHARE, QUICK = 1, 10


def run(case):
    problems = {"forward": forward, "inverse": inverse}
    if find_spec("torch"):
        problems["graph"] = import_module("tests.generated.torch_graphs").run
    case.pick("problem", problems)(case)


def network(p, x):
    return jnp.tanh((2 * jnp.atleast_1d(x) - 1) @ p["w"] + p["b"]) @ p["v"] + p["c"]


def draw_network(case, inputs, outputs, width):
    rng, has_zeros = case.rng, case.flag("last layer of zeros", 0.2)
    return {
        "w": rng.normal(size=(inputs, width)),
        "b": rng.normal(size=width) / 2,
        "v": rng.normal(size=(width, outputs)) / width**0.5 * (not has_zeros),
        "c": np.zeros(outputs),
    }


def draw_points(case, name, place, dimension):
    """Choose a source of the points `place(u)`, for u uniform in the unit cube."""
    rows = np.asarray(place(case.rng.random((2000, dimension))))
    sources = {
        "JAX draw": lambda key, count: place(jax.random.uniform(key, (count, dimension))),
        "NumPy draw": lambda _key, count: np.asarray(place(case.rng.random((count, dimension)))),
        "keyless draw": lambda _key, count: place(
            np.random.default_rng(0).random((count, dimension))
        ),
        "array": rows,
        "lists": rows.tolist(),
        "pandas": pd.DataFrame(rows),
        "polars": pl.DataFrame(rows),
    }
    return case.pick(f"points of {name}", sources, [4, 2, 1, 2, 1, 1, 1])


def forward(case):
    """−aΔu + b·∇u + c u³ = f for each output, which is coupled to the next, with u on the faces."""
    rng, dimension = case.rng, case.pick("dimension", [1, 2], [2, 1])
    outputs, dtype = (
        case.pick("outputs", [1, 2], [2, 1]),
        case.pick("dtype", [None, "float32"], [6, 1]),
    )
    waves, phases = rng.uniform(-2, 2, (outputs, dimension)), rng.uniform(0, 6, outputs)
    size, drift = case.pick("size", [1, 0.01, 30], [3, 1, 1]), rng.normal(size=dimension)
    cubic = case.pick("cubic", [0, 1]) / size**2
    units = [10.0 ** case.pick(f"unit {i}", [0, -6, 6]) for i in range(2)]
    flaw = case.pick("contradiction", [0, 0.3], [9, 1])

    def truth(x):
        return size * jnp.sin(waves @ x + phases)

    def operator(u, x):
        linear = jax.jacfwd(u)(x) @ drift - jnp.trace(jax.hessian(u)(x), axis1=1, axis2=2)
        return linear + cubic * u(x) ** 3 + jnp.roll(u(x), 1)

    def on_faces(u):
        return jnp.where(np.arange(len(u))[:, None] % dimension == np.arange(dimension), u > 0.5, u)

    def inside(p, x):
        return units[0] * (operator(lambda x: network(p, x), x) - operator(truth, x))

    terms = {
        "inside": (inside, lambda u: u),
        "faces": (lambda p, x: units[1] * (network(p, x) - truth(x)), on_faces),
    }
    if flaw:
        terms["flaw"] = (lambda p, x: network(p, x) - truth(x) - flaw * size, on_faces)
    equations = {n: (f, draw_points(case, n, place, dimension)) for n, (f, place) in terms.items()}
    goals = dict(zip(terms, 1e-3 * size * np.array([*units, 1]), strict=False))
    endings = {
        "tolerance": {"tolerance": goals},
        "max_steps": {"max_steps": 7},
        "max_seconds": {"max_seconds": 1e-3},
        "callback": {"callback": lambda steps, _params, _residuals: steps == 4},
        "by itself": {},
    }
    ending = case.pick("ending", list(endings), [5, 1, 1, 1, 2])
    start, key = (
        draw_network(case, dimension, outputs, 12 * dimension),
        jax.random.key(rng.integers(99)),
    )
    with warnings.catch_warnings(record=True, action="always") as warned:
        result = dfl.fit_equations(equations, start, key=key, dtype=dtype, **endings[ending])
    assert len(warned) == (result.status == dfl.Status.STALLED), warned

    unit = rng.random((4000, dimension))
    for name, (residual, place) in terms.items():
        actual = np.sqrt(np.mean(jax.vmap(residual, (None, 0))(result.params, place(unit)) ** 2))
        rounding = 1e-1 * goals[name] if dtype else 1e-9 * goals[name]
        assert actual / 2 - rounding <= result.residuals[name] <= 2 * actual + rounding, (
            name,
            actual,
        )
    if ending in ("max_steps", "max_seconds", "callback"):
        assert result.steps == {"max_steps": 7, "max_seconds": 1, "callback": 4}[ending]
        assert result.status == dfl.Status.MAX_STEPS
    elif flaw:
        assert result.status == dfl.Status.STALLED
        assert "'flaw'" in result.message or "'faces'" in result.message
    elif not result.converged:
        raise dfl.ConvergenceError(result.message)
    else:
        errors = jax.vmap(lambda x: network(result.params, x) - truth(x))(unit)
        assert abs(errors).max() < size * (1e-2 if ending == "tolerance" or dtype else 1e-4)


MODELS = {  # The residual given u and its two derivatives, the solution, and the coefficients
    "decay": (lambda k, u, du, _: du + k[0] * u, lambda k, t: np.exp(-k[0] * t), [1.5]),
    "logistic": (
        lambda k, u, du, _: du - k[0] * u * (1 - u / k[1]),
        lambda k, t: k[1] / (1 + (k[1] - 1) * np.exp(-k[0] * t)),
        [4.0, 3.0],
    ),
    "oscillator": (lambda k, u, _, ddu: ddu + k[0] ** 2 * u, lambda k, t: np.cos(k[0] * t), [4.0]),
}


def inverse_problem(case):
    """Return our estimate, the closed form's estimate and standard errors, and the true values."""
    rng, name = case.rng, case.pick("model", list(MODELS))
    (equation, solution, truth), count = MODELS[name], case.pick("measurements", [12, 60, 400])
    noise, unit = (
        case.pick("noise", [1e-3, 0.01, 0.05]),
        case.pick("unit", [1, 1e-4, 1e4], [3, 1, 1]),
    )
    times = rng.random(count)
    y = solution(truth, times) + noise * rng.normal(size=count)
    weight = 10.0 ** case.pick("unit of the misfit", [0, -5, 5])

    def u(p, t):
        return network(p, t)[0]

    def residual(p, x):
        t, slope = x[0], jax.grad(u, 1)
        return equation(p["k"] / unit, u(p, t), slope(p, t), jax.grad(slope, 1)(p, t))

    def initial(p, t):
        return [u(p, t) - 1, jax.grad(u, 1)(p, t)][: 1 + (name == "oscillator")]

    start = draw_network(case, 1, 1, 14)
    start["k"] = unit * np.multiply(truth, rng.uniform(0.6, 1.5, len(truth)))
    result = dfl.fit_equations(
        {"ode": (residual, draw_points(case, "ode", lambda u: u, 1)), "start": (initial, [0])},
        start,
        key=jax.random.key(rng.integers(99)),
        data=(lambda p, row: weight * (u(p, row["t"]) - row["y"]), {"t": times, "y": y}),
    )
    exact = least_squares(
        lambda k: solution(k, times) - y, truth, "3-point", xtol=1e-14, ftol=1e-14
    )
    variances = (
        np.diag(np.linalg.inv(exact.jac.T @ exact.jac)) * 2 * exact.cost / (count - len(truth))
    )
    return result.derive(lambda p: p["k"] / unit), exact.x, np.sqrt(variances), truth


def inverse(case):
    found, estimate, stderr, _ = inverse_problem(case)
    if np.isnan(found.stderr).any():
        raise dfl.ConvergenceError("An identified coefficient has no standard error.")
    assert_allclose((found.value - estimate) / stderr, 0, atol=0.1)
    assert_allclose(found.stderr, stderr, rtol=0.05)
