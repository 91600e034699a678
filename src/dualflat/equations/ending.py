"""The result and the message of a finished run."""

from typing import Any

import numpy as np
from jaxtyping import PyTree

from dualflat.equations.batch import Sample
from dualflat.equations.equation import Equation
from dualflat.equations.result import EquationsResult
from dualflat.equations.training import Training, TrainingState
from dualflat.equations.uncertainty import MAX_PARAMETERS, constrained_covariance
from dualflat.solve.driver import Run
from dualflat.solve.status import Cause


def conclude(
    training: Training, run: Run, findings: Any, names: list[str], params: PyTree, units: np.ndarray
) -> EquationsResult:
    """`findings` are those of `Training.certify`, and `params` are the best ones."""
    state, cause, steps = run.state, Cause(int(run.cause)), int(run.steps)
    samples, covariance, misfit = findings, None, None
    if cause in (Cause.INTERRUPTED, Cause.OBSTACLE):  # These runs have not been assessed.
        samples = [_unchecked_sample(term, state.best.point) for term in training.terms]
    if training.data is not None:
        misfit = float(np.sqrt(samples[-1].mean_squares.mean()))
        if samples is findings and len(units) <= MAX_PARAMETERS:
            covariance = constrained_covariance(
                training.batch(state, samples, state.best.point),
                training.data.components,
                state.damping,
                is_solved=training.is_solved(state),
            )
    own = dict(zip(names, samples, strict=False))
    histories = training.root_mean_squares(np.array(training.record))
    return EquationsResult(
        params,
        state.loss,
        cause,
        steps,
        run.history[:steps],
        residuals={name: float(np.sqrt(s.mean_squares.mean())) for name, s in own.items()},
        residual_history=dict(zip(names, histories, strict=True)),
        pointwise={name: (s.rows, s.residuals) for name, s in own.items()},
        misfit=misfit,
        _judged_on_own_rows=tuple(
            name
            for name, equation in zip(names, training.equations, strict=True)
            if not equation.points.has_unseen
        ),
        _covariance=covariance,
        _units=units,
        message=_message(training, state, cause, findings),
    )


def _unchecked_sample(term: Equation, point: np.ndarray) -> Sample:
    rows = term.points.unseen(len(term.points.example))
    residuals = term.residuals(point, rows)
    return Sample(rows, residuals, np.full(len(residuals), 1 / len(residuals)))


def _message(training: Training, state: TrainingState, cause: Cause, findings: Any) -> str:
    if cause != Cause.PLATEAU:
        return {
            Cause.NONE: "",
            Cause.MAX_STEPS: "The run was ended by its budget or its callback. To go on, start "
            "again from `params`.",
            Cause.INTERRUPTED: "The run was interrupted. The best parameters are in `result`.",
            Cause.OBSTACLE: f"{findings} The best parameters so far are in `result`.",
        }[cause]
    sizes = training.root_mean_squares(state.best.mean_squares)
    is_large = (
        training.unsolved(state) if training.tolerances is None else sizes > training.tolerances
    )
    culprits = [
        f"The residual of {equation.title} stopped falling at {size:.2g}. "
        for equation, size, is_culprit in zip(training.equations, sizes, is_large, strict=True)
        if is_culprit
    ]
    if state.is_data_unsettled:
        culprits.append(
            "The fit of the measurements has not settled, or the equations' errors are not small "
            "beside their noise. "
        )
    return "".join(culprits) + (
        "The equations may contradict each other, or fixed rows may be too few. The network may be "
        "too small, or its inputs and outputs far from 1 in size. `plot.equation_residuals` shows "
        "where a residual is large."
    )
