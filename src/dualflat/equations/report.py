"""Turning a finished run of `fit_equations` into its result, with a message on why it ended."""

from typing import Any

import numpy as np
from jaxtyping import PyTree

from dualflat.equations.result import EquationsResult
from dualflat.equations.training import Training, TrainingState
from dualflat.equations.uncertainty import MAX_PARAMETERS, constrained_covariance
from dualflat.solve.driver import Run
from dualflat.solve.status import Cause


def build_result(
    training: Training, run: Run, findings: Any, names: list[str], params: PyTree, units: np.ndarray
) -> EquationsResult:
    """Collect the residuals, their history and, for an inverse problem, the covariance.

    Args:
        training: The method that was run.
        run: Its final state, and the cause of its end.
        findings: A validation `Sample` for each equation, and then for any measurements. After a
            residual that was not finite it is the error message, and after Ctrl-C it is `None`.
        names: The names of the equations.
        params: The best parameters, as the user's pytree.
        units: The unit of each parameter: the flattened `params` are `units * theta`.
    """
    state, cause, steps = run.state, Cause(int(run.cause)), int(run.steps)
    samples, theta, covariance, misfit = findings, state.best.theta, None, None
    is_validated = cause not in (Cause.INTERRUPTED, Cause.OBSTACLE)
    if not is_validated:
        samples = [
            term.sample(theta, term.points.for_validation(len(term.points.example)), check=False)
            for term in training.terms
        ]
    if training.data is not None:
        misfit = float(np.sqrt(samples[-1].mean_squares.mean()))
        if is_validated and len(theta) <= MAX_PARAMETERS:
            covariance = constrained_covariance(
                training.linearise(state, samples, theta),
                training.data.components,
                state.damping,
                is_solved=training.is_solved(state),
            )
    by_name = dict(zip(names, samples, strict=False))
    histories = training.root_mean_squares(np.array(training.history))
    equations = zip(names, training.equations, strict=True)
    return EquationsResult(
        params,
        state.loss,
        cause,
        steps,
        run.history[:steps],
        residuals={name: float(np.sqrt(s.mean_squares.mean())) for name, s in by_name.items()},
        residual_history=dict(zip(names, histories, strict=True)),
        pointwise={name: (s.rows, s.residuals) for name, s in by_name.items()},
        misfit=misfit,
        _validated=tuple(name for name, equation in equations if equation.points.has_validation),
        _covariance=covariance,
        _units=units,
        message=_message(training, state, cause, findings),
    )


def _message(training: Training, state: TrainingState, cause: Cause, findings: Any) -> str:
    """Say why the run ended. For a stalled run, name the equations that do not hold."""
    if cause != Cause.PLATEAU:
        return {
            Cause.NONE: "",
            Cause.MAX_STEPS: "The run was ended by its budget or its callback. To go on, start "
            "again from `params`.",
            Cause.INTERRUPTED: "The run was interrupted. The best parameters are in `result`.",
            Cause.OBSTACLE: f"{findings} The best parameters so far are in `result`.",
        }[cause]
    residuals, tolerances = training.root_mean_squares(state.best.mean_squares), training.tolerances
    are_unsolved = training.unsolved(state) if tolerances is None else residuals > tolerances
    sentences = [
        f"The residual of {training.equations[i].title} stopped falling at {residuals[i]:.2g}. "
        for i in np.flatnonzero(are_unsolved)
    ]
    if state.is_data_unsettled:
        sentences.append(
            "The fit of the measurements has not settled, or the equations' errors are not small "
            "beside their noise. "
        )
    return "".join(sentences) + (
        "The equations may contradict each other, or fixed rows may be too few. The network may be "
        "too small, or its inputs and outputs far from 1 in size. `plot.equation_residuals` shows "
        "where a residual is large."
    )
