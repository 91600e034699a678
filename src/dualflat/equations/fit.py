"""`fit_equations`: check the user's equations and options, train, and report the result."""

import time
import warnings
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import PyTree

from dualflat.data.parameters import Parameters, read_parameters
from dualflat.equations.equation import Equation, compile_together
from dualflat.equations.points import MIN_ROWS_TO_HOLD_OUT, FixedPoints, read_points, read_rows
from dualflat.equations.report import build_result
from dualflat.equations.result import EquationsResult
from dualflat.equations.training import MAX_JACOBIAN_ENTRIES, Training, TrainingState
from dualflat.numerics.control import is_concrete, is_tracing
from dualflat.numerics.errors import (
    ConvergenceError,
    Interrupted,
    SizeError,
    check_key,
    check_size,
    solver_dtype,
)
from dualflat.numerics.sharding import outside_mesh
from dualflat.numerics.threads import serial_numpy
from dualflat.solve.driver import solve
from dualflat.solve.status import Cause

Residual = Callable[[PyTree, Any], PyTree]

_MIN_POINTS = 32  # A step is of no use unless memory holds so many points of each equation.
_MIN_LAYER_NORM = 0.3  # The usual initialisers give a layer of weights at least this norm.
_NO_VALIDATION = (
    f"Every equation has fewer than {MIN_ROWS_TO_HOLD_OUT} fixed rows, so nothing checks the "
    "solution between them, and it may be wrong there. Give a `draw(key, count)`, or more rows."
)


@outside_mesh
def fit_equations(
    equations: Mapping[str, tuple[Residual, Any]],
    params: PyTree,
    *,
    key: Array,
    data: tuple[Residual, Any] | None = None,
    tolerance: float | Mapping[str, float] | None = None,
    max_seconds: float | None = None,
    max_steps: int = 20_000,
    callback: Callable[[int, PyTree, dict[str, float]], object] | None = None,
    progress: bool = True,
    dtype: DTypeLike | None = None,
) -> EquationsResult:
    """Solve differential equations with a physics-informed neural network (PINN), or any model.

    Each step is a damped Gauss-Newton step on fresh collocation points, which is the natural
    gradient for a sum of squares. The equations are weighted automatically, so their units do not
    matter. The run ends once the residuals on unseen points have stopped falling, and warns if one
    of them is still large. A residual counts as small if a change of 10⁻⁵ in the parameters could
    account for it. For a solution that is much smaller than 1, that bound shrinks in proportion.

    Args:
        equations: For each name, a pair `(residual, points)`. Boundary and initial conditions are
            equations too. `residual(params, point)` returns a number or a vector, real or complex.
            `points` is a function `draw(key, count)` that returns `count` random rows, or else
            fixed rows: an array, a list, a data frame, or a dictionary of them. A frame's row is
            one vector, so pass `dict(frame)` to keep the columns' names. Of 100 or more fixed rows,
            a tenth is held out for validation. Fewer are separate conditions, and are all fitted.
        params: The initial parameters: a pytree, such as an Equinox module. All of its numbers are
            adjusted. Start a physical coefficient at about its size, which sets its unit.
        key: A JAX key that seeds the points. The same key gives the same steps.
        data: For an inverse problem, a pair `(misfit, rows)` of noisy measurements, where
            `misfit(params, row)` is the prediction less the measurement. Its sum of squares is
            minimised among the solutions of the equations.
        tolerance: Stop once no equation's root mean square residual is above it. It may be a
            dictionary with a number for each equation. It cannot be combined with `data`.
        max_seconds: Stop after the first step that ends this long after the call. It is no error.
        max_steps: Stop after so many steps. That is no error either.
        callback: It is called after each step as `callback(steps, params, residuals)`, with the
            best parameters so far. If it returns `True`, the run ends.
        progress: Whether a long run shows a progress bar.
        dtype: The precision of the computation: float64, unless float32 is asked for.

    Returns:
        The best parameters, and each equation's residual on unseen points. With `data`, its
            `derive` gives standard errors.

    Raises:
        ValueError: A residual does not depend on the parameters, or does so only through rounding
            errors, as that of a condition which the model meets by construction does.
        DomainError: A residual or its gradient is not finite at the start.
        ConvergenceError: That happens later in the run. Its `result` holds the best parameters.
        Interrupted: Ctrl-C was pressed. Its `result` holds the best parameters.
        SizeError: The parameters are so many that memory would hold too few rows of the Jacobian.

    Examples:
        Solve u′ = −u with u(0) = 1, by a network of six tanh units. Then u(1) is 1/e.

        >>> u = lambda p, t: jnp.tanh(p["w"] * t + p["b"]) @ p["v"]
        >>> start = {"w": np.linspace(0.5, 2, 6), "b": np.linspace(-1, 1, 6), "v": np.zeros(6)}
        >>> decay = lambda p, t: jax.grad(u, 1)(p, t) + u(p, t)
        >>> times = lambda key, count: jax.random.uniform(key, (count,))
        >>> equations = {"decay": (decay, times), "start": (lambda p, t: u(p, t) - 1, [0.0])}
        >>> result = dfl.fit_equations(equations, start, key=jax.random.key(0), tolerance=1e-6)
        >>> print(f"{u(result.params, 1.0):.4f}")
        0.3679
    """
    seconds = np.inf if max_seconds is None else _positive(max_seconds, "max_seconds")
    deadline = time.perf_counter() + seconds
    if is_tracing() or not is_concrete((params, key)):
        raise TypeError("`fit_equations` cannot run under `jit`, `vmap` or `grad`.")
    check_key(key)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    parameters = read_parameters(params, solver_dtype(dtype))
    if not (isinstance(equations, Mapping) and equations):
        raise TypeError("`equations` must be a dictionary such as {'heat': (residual, draw)}.")
    names, units = list(equations), _units(parameters)
    start, tolerances = np.asarray(parameters.start) / units, _tolerances(tolerance, names, data)

    def traced(title: str, residual: Residual, points: Any) -> Equation:
        def of_theta(theta: Array, row: PyTree) -> PyTree:
            return residual(parameters.unflatten(theta * units), row)

        return Equation(title, of_theta, points, start)

    constraints, measurements = [], None
    for name in names:
        title = f"the equation {name!r}"
        residual, points = _pair(equations[name], title)
        constraints.append(traced(title, residual, read_points(points, name, start.dtype, rng)))
    if data is not None:
        misfit, rows = _pair(data, "`data`")
        points = FixedPoints(read_rows(rows, "data", start.dtype), rng, hold_out=False)
        measurements = traced("`data`", misfit, points)
    _check_sizes(constraints, measurements, len(start))
    if not any(equation.points.has_validation for equation in constraints):
        warnings.warn(_NO_VALIDATION, stacklevel=4)

    def best_params(state: TrainingState) -> PyTree:
        return parameters.complete(jax.device_put(parameters.unravel(state.best.theta * units)))

    def should_stop(state: TrainingState) -> bool:
        if callback is None:
            return False
        values = training.root_mean_squares(state.best.mean_squares).tolist()
        residuals = dict(zip(names, values, strict=True))
        answer = callback(len(training.history) - 1, best_params(state), residuals)
        # A callback that only logs may return something else, such as `file.write`'s count.
        return isinstance(answer, bool | np.bool_ | Array) and bool(answer)

    training = Training(constraints, measurements, tolerances, deadline, should_stop, rng, [])
    compile_together(training.terms, start)
    for equation in constraints:
        equation.check_not_rounding(start)
    with serial_numpy():
        run, findings = solve(training, start, max_steps=max_steps, progress=progress)
    result = build_result(training, run, findings, names, best_params(run.state), units)
    if result.cause == Cause.INTERRUPTED:
        raise Interrupted(result.message, result)
    if result.cause == Cause.OBSTACLE:
        raise ConvergenceError(result.message, result)
    if result.cause == Cause.PLATEAU:
        warnings.warn(result.message, RuntimeWarning, stacklevel=4)
    return result


def _pair(pair: Any, title: str) -> tuple[Residual, Any]:
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and callable(pair[0])):
        raise TypeError(f"Give {title} as a pair: a function of (params, point), and its points.")
    return pair[0], pair[1]


def _positive(value: Any, name: str) -> float:
    if isinstance(value, bool) or not (isinstance(value, Real | Array) and float(value) > 0):
        raise ValueError(f"`{name}` must be a positive number, got {value!r}.")
    return float(value)


def _tolerances(tolerance: Any, names: list[str], data: object) -> np.ndarray | None:
    """Check the option `tolerance`, and return its value for each equation."""
    if tolerance is None:
        return None
    if data is not None:
        raise ValueError(
            "`tolerance` cannot end a fit with `data`: the equations may hold long before the "
            "measurements are fitted. Leave it out, or give `max_seconds`."
        )
    if not isinstance(tolerance, Mapping):
        tolerance = dict.fromkeys(names, tolerance)
    if set(tolerance) != set(names):
        raise ValueError(f"`tolerance` has the keys {list(tolerance)}, but needs {names}.")
    return np.array([_positive(tolerance[name], "tolerance") for name in names])


def _units(parameters: Parameters) -> np.ndarray:
    """Return the unit of each parameter. The solver works on parameters divided by their units.

    Damping treats all directions alike, so the parameters must be of comparable size. A leaf that
    starts like a layer of weights, with a norm of at least 0.3 and a root mean square of at most 1,
    has the unit 1. Any other, such as a physical coefficient, is scaled into that range.
    """
    leaves = jax.tree.leaves(parameters.unravel(np.asarray(parameters.start)))  # type: ignore[arg-type]
    counts = [leaf.size for leaf in leaves]
    norms = np.array([np.linalg.norm(leaf) for leaf in leaves])
    units = np.ones_like(parameters.start, shape=len(leaves))
    np.divide(norms, np.clip(norms, _MIN_LAYER_NORM, np.sqrt(counts)), out=units, where=norms > 0)
    return np.repeat(units, counts)


def _check_sizes(equations: list[Equation], data: Equation | None, size: int) -> None:
    """Raise `SizeError` if a useful Jacobian in `size` parameters would not fit in memory."""
    components = sum(equation.components for equation in equations)
    if _MIN_POINTS * components * size > MAX_JACOBIAN_ENTRIES:
        raise SizeError(
            f"{size:,} parameters are too many for residuals with {components} components in all. "
            f"The limit is {MAX_JACOBIAN_ENTRIES // (_MIN_POINTS * components):,}. Use a smaller "
            "network, or `whitened_gradient`."
        )
    if data is not None:
        remedy = "Average neighbouring measurements, or use a smaller network."
        check_size(len(data.points.example) * data.components, size, "The data's Jacobian", remedy)
