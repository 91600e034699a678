"""The base class of every solver's result, and the errors that a failed solve raises."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.numerics.arrays import to_jax
from dualflat.numerics.control import is_concrete
from dualflat.numerics.errors import (
    ConvergenceError,
    DomainError,
    Interrupted,
    NoOptimumError,
    RoundingError,
)
from dualflat.numerics.text import Text, call, show
from dualflat.solve.driver import Run
from dualflat.solve.status import Cause, Status, status_of


class Outcome(eqx.Module):
    """What every solver returns. It is a pytree: under `vmap`, each array gains a leading axis."""

    params: PyTree
    """The solution. Unless it is a distribution, it has the shape of the start."""
    loss: Array
    """The value of the minimised function at `params`."""
    cause: Any
    """Why the solver ended: a `Cause`, or an integer array of them under `jit` and `vmap`."""
    steps: Any
    """The number of steps. In a fit, each evaluates the metric (in least squares, the Jacobian)
    once."""
    history: Any
    """The loss at each step. Under `jit` and `vmap` it is padded to `max_steps` with NaN."""
    iterates: PyTree = eqx.field(default=None, kw_only=True)
    """With `iterates=True`, the points that the solver visited, from the start to `params`. They
    are shaped like `params`, with a first axis."""
    message: str = eqx.field(static=True, default="", kw_only=True)
    """Why the solver failed. It is empty under `jit` and `vmap`."""

    @property
    def status(self) -> Any:
        """How the solver ended: a `Status`, or an integer array of them under `jit` and `vmap`."""
        return status_of(self.cause)

    @property
    def converged(self) -> Any:
        """Whether `status` is `CONVERGED`."""
        return self.status == Status.CONVERGED

    @abstractmethod
    def summary(self) -> Text:
        """Return the result as text, for people to read."""

    def __repr__(self) -> str:
        return str(self._shown())

    def _repr_html_(self) -> str:
        return self._shown()._repr_html_()

    def _shown(self) -> Text:
        """Return the summary, a count for a batch of results, or else the bare fields."""
        fields = {name: getattr(self, name, None) for name in ("params", "cause", "steps")}
        # Tracers, and whatever else `jax.tree.map` has put in the leaves, have no summary.
        with suppress(Exception):
            if not np.ndim(self.status):
                return self.summary()
            converged = np.asarray(self.status, int) == Status.CONVERGED
            return Text(
                f"A batch of results, of shape {converged.shape}: {converged.sum():,} of "
                f"{converged.size:,} converged\n{self._estimate()}"
            )
        return Text(call(type(self).__name__, fields))

    def _estimate(self) -> str:
        with np.printoptions(precision=6):
            return f"params {show(self.params)}"

    def _headline(self) -> str:
        word = "Converged" if self.converged else f"NOT CONVERGED ({Status(int(self.status)).name})"
        return f"{word} after {int(self.steps)} step" + "s" * (int(self.steps) != 1)


R = TypeVar("R", bound=Outcome)


def shared_fields(run: Run) -> dict[str, Any]:
    """Return the fields of an `Outcome` that a finished run determines."""
    loss = jax.device_put(run.state.loss)
    return {"loss": loss, "cause": run.cause, "steps": run.steps, "history": run.history}


def stacked_path(points: list[Any], shaped: Callable[[Any], PyTree]) -> PyTree:
    """Stack flat iterates in the user's shape, without the repeats that rejected steps leave."""
    rows = np.stack(points)
    has_moved = np.r_[True, (rows[1:] != rows[:-1]).any(1)]
    return jax.tree.map(lambda *leaves: to_jax(np.stack(leaves)), *map(shaped, rows[has_moved]))


def has_failed(result: Outcome) -> bool:
    """Return whether the result is a failure that needs a message. A traced one never is."""
    return is_concrete(result) and not result.converged


def deliver(result: R, throw: bool) -> R:
    """Trim the history, convert the counts to Python's, and raise a failure if `throw`.

    A traced result is returned as it is.
    """
    if not is_concrete(result):
        return result
    cause, steps = Cause(int(result.cause)), int(result.steps)
    message = _cut_short(cause, steps) + result.message
    history = np.asarray(result.history)[:steps]
    result = replace(result, cause=cause, steps=steps, history=history, message=message.strip())
    if cause == Cause.INTERRUPTED:  # Never swallowed, or a loop of fits could not be stopped.
        raise Interrupted(result.message, result)
    if result.converged or not throw:
        return result
    if cause == Cause.BAD_START:
        raise DomainError(result.message)
    if result.status == Status.NO_OPTIMUM:
        raise NoOptimumError(result.message, result)
    raise (RoundingError if cause == Cause.ROUNDING else ConvergenceError)(result.message, result)


def _cut_short(cause: Cause, steps: int) -> str:
    """Return the opening of the message for a run that was interrupted or ran out of steps."""
    return {
        Cause.INTERRUPTED: f"Interrupted after {steps} steps. The best point is in `result`. ",
        Cause.MAX_STEPS: f"The limit of {steps} steps was reached without convergence. Raise "
        "`max_steps`, or start again from the `params` of the partial result. ",
    }.get(cause, "")
