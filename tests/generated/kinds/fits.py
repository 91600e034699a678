"""`fit`: estimates, likelihoods and standard errors against SciPy's, and the invariances."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import dualflat as dfl
from dualflat.numerics.threads import serial_numpy
from tests.generated.estimates import assert_errors, check_path, judge_estimate
from tests.generated.regressions import draw_regression

SHARE = 5
QUICK = 6

_SIZES = {
    "tiny": 12, "small": 50, "levels": 20, "chunks": 3, "wide": 5,
    "warm start": 2, "many columns": 0.5, "many levels": 1,
}  # fmt: skip
_TOLERANCE = 2e-3
"""In standard errors for an estimate, and relative for an error."""


@serial_numpy()  # The threads of BLAS gain nothing on these small systems, and spin after each.
def draw(case):
    """The problem, the way in which `fit` is called, and the options that change no answer."""
    is_float32 = case.flag("float32", 0.06)
    problem = draw_regression(case, _SIZES, is_float32=is_float32)
    route = case.pick("route", _ROUTES, [99.1, 0.6, 0.15, 0.15])
    rows, options = len(problem.y), problem.options
    # The metric of a user's loss is a quadrature for each row, so it is kept to few rows.
    if len(problem.start) < rows < 300 and "reduce_bias" not in options and case.aside("loss", 0.1):
        problem = replace(problem, options=options | {"loss": _log_score})
    settings = {"dtype": jnp.float32} if is_float32 else {}
    if case.aside("straight", 0.1):
        settings["geodesic"] = False
    if case.aside("three chunks", 0.1):
        settings["chunk_size"] = rows // 3 + 1
    needs_memory = options.keys() & {"clusters", "survey_weights"}
    if case.choices["route"] in ("plain", "XLA") and not needs_memory and case.aside("stream", 0.1):
        settings["batches"] = np.array_split(np.arange(rows), case.rng.integers(1, 5))
    if case.choices["route"] in ("plain", "XLA") and case.aside("iterates", 0.2):
        settings["iterates"] = True
    return problem, route, settings


def run(case):
    problem, route, settings = draw(case)
    is_float32 = "dtype" in settings
    likelihood, tolerance = problem.likelihood(), 0.05 if is_float32 else _TOLERANCE
    with problem.refusable(case, likelihood):
        result = route(_with_batches(problem.arguments() | settings))
    judged = judge_estimate(case, problem, likelihood, result, tolerance)
    _check_errors(problem, result, judged, tolerance)
    _check_counts(problem, likelihood, result)
    if "iterates" in settings:
        check_path(result, problem.shaped(problem.start))
    if not is_float32 and case.flag("twin", 0.1):
        _check_twin(case, problem, likelihood, judged)


def _log_score(p, y):
    """As a `loss`, it has the likelihood's maximum, and the sandwich's errors."""
    return -p.log_prob(y)


def _check_errors(problem, result, judged, tolerance):
    axes, is_clustered = np.eye(len(judged.point)), problem.clusters is not None
    reported = [(result.stderr, not is_clustered and "loss" not in problem.options)]
    if is_clustered or "sandwich" in problem.options:
        reported.append((result.sandwich_stderr, False))
    for errors, is_model_based in reported:
        free = ~judged.is_bound
        assert_errors(problem.flat(errors)[free], judged, axes[free], tolerance, is_model_based)
    assert_allclose(result.degrees_of_freedom, judged.reference()[0].min(), rtol=1e-4)


def _check_counts(problem, likelihood, result):
    """A parameter at a bound still counts in the rank and in the information criteria."""
    rank = likelihood.basis(likelihood.is_fixed)[0].shape[1]
    assert result.rank == rank
    if problem.clusters is not None or "loss" in problem.options:
        assert np.isnan(result.aic)
    elif "log_prior" not in problem.options:
        prices = np.array([2, np.log(likelihood.weights.sum())])
        expected = rank * prices - 2 * float(result.log_likelihood)
        assert_allclose([result.aic, result.bic], expected, rtol=1e-5, atol=1e-4)


def _check_twin(case, problem, likelihood, judged):
    """The rows may be shuffled, or repeated in place of their weights."""
    rows, twin = np.arange(len(problem.y)), problem
    if problem.weights.dtype.kind == "i":
        rows = np.repeat(rows, problem.weights)
        twin = replace(problem, options=problem.options | {"weights": np.ones(len(problem.y))})
    twin = twin.with_rows(case.rng.permutation(rows))
    if twin.places != problem.places:  # The last level has no rows left.
        return
    result = dfl.fit(**twin.arguments())
    other = judge_estimate(case, problem, likelihood, result, _TOLERANCE)
    if problem.may_separate:  # Only a concave likelihood is sure to have one maximum.
        errors = np.linalg.norm(judged.model_root, axis=1)
        is_close = abs(other.point - judged.point) <= _TOLERANCE * errors
        assert is_close[judged.local.is_identified & (errors > 0)].all()
    _check_errors(problem, result, other, _TOLERANCE)


def _with_batches(arguments):
    """The arguments with the data moved into "batches", if that holds the rows of each batch."""
    if "batches" in arguments:
        data = [arguments.pop(name) for name in ("x", "y", "weights") if name in arguments]
        arguments["batches"] = [
            tuple(jax.tree.map(lambda a, rows=rows: a[rows], data)) for rows in arguments["batches"]
        ]
    return arguments


def _compiled(arguments):
    with dfl.always_compile():
        return dfl.fit(**arguments)


def _traced(arguments, transform):
    """Under a transformation a failure is a status, which a plain call must put into words."""
    y = arguments.pop("y")
    result = transform(lambda y: dfl.fit(**arguments, y=y, throw=False))(y)
    if not result.converged:
        dfl.fit(**arguments, y=y)
        raise dfl.ConvergenceError(f"It fails only when traced, with the cause {result.cause}.")
    return result


def _first_of_batch(function):
    return lambda y: jax.tree.map(lambda a: a[0], jax.vmap(function)(np.stack([y, y[::-1]])))


_ROUTES = {
    "plain": lambda arguments: dfl.fit(**arguments),
    "XLA": _compiled,
    "jit": partial(_traced, transform=jax.jit),
    "vmap": partial(_traced, transform=_first_of_batch),
}
