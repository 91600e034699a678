"""The one loop that runs every solver: take steps, test the last point, and resume if it fails.

It is written once for NumPy and JAX. With a NumPy start it runs in Python, and only the functions
that read the user's model are traced. With a JAX start, as under `jit` or `vmap`, it is one traced
loop, and only the runs that need a method's fallback go back to Python.
"""

import time
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree
from tqdm import tqdm

from dualflat.execution.policy import lazy_jit
from dualflat.numerics.batches import run_on_host_if
from dualflat.numerics.control import PlainModule, is_concrete, repeat, select, when, with_entry
from dualflat.numerics.derivatives import refuse_derivatives
from dualflat.numerics.errors import check_count, check_size
from dualflat.numerics.linalg import namespace
from dualflat.numerics.text import PROGRESS_DELAY
from dualflat.solve.status import RUNNING, STOPPED, Cause, code


class Step(NamedTuple):
    """What `step` and `certify` return."""

    state: Any
    cause: Array
    """`RUNNING`, `STOPPED` if the steps have ended and await `certify`, or the final `Cause`."""
    findings: Any = None
    """By-products, such as a factorised metric, that `step` hands to `certify`, or `certify` to the
    caller of `solve`. They are not carried from step to step."""


class Method(PlainModule):
    """A problem and a way to solve it. Its state is a pytree that has a `loss`."""

    @abstractmethod
    def init(self, start: Array) -> Any:
        """Return the state before the first step, in the same array library as `start`."""

    @abstractmethod
    def step(self, state: Any, is_running: Array) -> Step:
        """Take one step. Under `vmap` a finished run is stepped too, and that step is dropped."""

    def certify(self, last: Step) -> Step:
        """Judge the point where the steps have ended, or return a `RUNNING` state to resume from.

        The default has no test, so it turns `STOPPED` into `ROUNDING`, a stall.
        """
        is_unproven = last.cause == STOPPED
        return last._replace(
            cause=select(is_unproven, code(Cause.ROUNDING, last.cause), last.cause)
        )

    def parameters_in(self, state: Any) -> Any:
        """Return the user's flat parameters at a state."""
        return state.point

    @property
    def fallback(self) -> "Method | None":
        """The method that takes over, with the same state, if `certify` leaves it `STOPPED`."""
        return None

    @property
    def seldom_falls_back(self) -> bool:
        """Whether most runs end without the `fallback`, which is then not compiled with them."""
        return True


class Run(NamedTuple):
    """A method's state, with why it ended and how many steps it took."""

    state: Any
    cause: Array
    steps: Array
    history: Any
    """The loss after each step, padded with NaN. Its length is the limit on the steps."""


def solve(
    method: Method,
    start: Array,
    *,
    max_steps: int,
    progress: bool = False,
    throw: bool = False,
    observe: Callable[[Any], None] | None = None,
) -> tuple[Run, Any]:
    """Run a method from a start until it converges, fails or reaches the step limit.

    Args:
        method: The problem and its solver.
        start: The flat starting point.
        max_steps: The limit on the steps.
        progress: Whether to show a progress bar once the steps have taken a few seconds.
        throw: Whether the caller will raise failures, which is refused under `jit` and `vmap`.
        observe: A function that is called with the state after each step.

    Returns:
        The finished run, and the `findings` of its last `certify`. After Ctrl-C those are `None`.
    """
    max_steps = check_max_steps(max_steps)
    start = start_for(method, start, throw)
    if namespace(start) is not np:
        check_observable(observe is not None)
        reason = "A solver cannot be differentiated: its iterations have another derivative."
        return _compiled(*refuse_derivatives(reason, (method, start)), max_steps)

    latest: list[Run] = []
    bar = tqdm(unit=" steps", delay=np.inf, leave=False, disable=not progress)
    times, quickest = [time.perf_counter()], np.inf

    def report(run: Run) -> None:
        # Tracing and compiling should not bring up the bar, so the quickest step stands for all.
        nonlocal quickest
        times[:] = times[-1], time.perf_counter()
        quickest = min(quickest, times[1] - times[0])
        if progress and bar.delay and (run.steps - 1) * quickest >= PROGRESS_DELAY:
            bar.delay = 0
            bar.refresh()
        bar.set_postfix_str(f"loss {float(run.state.loss):.10g}", refresh=False)
        bar.update()
        latest[:] = [run]
        if observe is not None:
            observe(run.state)

    try:
        with bar, np.errstate(all="ignore"):
            return run_method(method, start, max_steps, report)
    except KeyboardInterrupt:
        if not latest:
            raise
        return latest[0]._replace(cause=code(Cause.INTERRUPTED, start)), None


def check_observable(is_asked: bool) -> None:
    """Refuse to keep the iterates of a traced run, whose number is not known."""
    if is_asked:
        raise TypeError("`iterates=True` cannot be used under `jit` or `vmap`.")


def check_max_steps(max_steps: object) -> int:
    """Return the limit on the steps, if it is a count whose history fits in memory."""
    max_steps = check_count(max_steps, "max_steps")
    check_size(max_steps, 1, "The history of losses", "Lower `max_steps`.")
    return max_steps


def start_for(problem: PyTree, start: Any, throw: bool) -> Any:
    """Return the start as a NumPy array, or as a JAX one if anything is traced."""
    start = jax.device_put(start)  # Under `jit`, even this gives a traced array.
    if is_concrete((problem, start)):
        return np.asarray(start)
    if throw:
        raise TypeError(
            "A solver under `jit` or `vmap` cannot raise an error if it fails. "
            "Pass `throw=False`, and check `result.status`."
        )
    return start


def _ignore(_run: Run) -> None:
    """Report nothing."""


def run_method(
    method: Method, start: Array, max_steps: int, report: Callable[[Run], None] = _ignore
) -> tuple[Run, Any]:
    """Run a method inside another solver. This checks no input, and lets Ctrl-C through."""
    xp = namespace(start)
    history = xp.full(max_steps, xp.nan, start.dtype)
    return _drive(
        method, Run(method.init(start), code(RUNNING, start), xp.int32(0), history), report
    )


_compiled = lazy_jit(run_method)


def _drive(method: Method, run: Run, report: Callable[[Run], None]) -> tuple[Run, Any]:
    """Alternate steps and tests until the run ends. If it ends undecided, run the fallback."""

    def step(run: Run) -> tuple[Run, Any]:
        state, cause, findings = method.step(run.state, _is_running(run))
        stepped = _limited(Run(state, cause, run.steps + 1, run.history))
        new = select(_is_running(run), stepped._replace(history=None), run._replace(history=None))
        new = new._replace(history=with_entry(run.history, new.steps - 1, new.state.loss))
        report(new)
        return new, findings

    def step_and_certify(run: Run) -> tuple[Run, Any]:
        run, findings = repeat(step, run, _is_running)
        state, cause, findings = method.certify(Step(run.state, run.cause, findings))
        history = with_entry(run.history, run.steps - 1, state.loss)
        return _limited(Run(state, cause, run.steps, history)), findings

    run, findings = repeat(step_and_certify, run, _is_running)
    if (fallback := method.fallback) is None:
        return run, findings
    is_undecided = run.cause == STOPPED
    reopened = _limited(
        run._replace(cause=select(is_undecided, code(RUNNING, is_undecided), run.cause))
    )
    needs_fallback, unfinished = _is_running(reopened), (reopened, findings)
    if is_concrete(run) or not method.seldom_falls_back:
        return when(needs_fallback, lambda: _drive(fallback, reopened, report), unfinished)
    return run_on_host_if(needs_fallback, _drive, (fallback, reopened, _ignore), unfinished)


def _is_running(run: Run) -> Array:
    return run.cause == RUNNING


def _limited(run: Run) -> Run:
    """Return the run, ended with `MAX_STEPS` if it is running and has no steps left."""
    is_spent = _is_running(run) & (run.steps >= len(run.history))
    return run._replace(cause=select(is_spent, code(Cause.MAX_STEPS, is_spent), run.cause))
