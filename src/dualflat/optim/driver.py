"""The driver loop.

It has two stages, which take the same steps. The quick one forms the metric as a matrix and uses
Cholesky, and most problems end there. Whatever it cannot certify goes on to the robust one, which
works on the metric's square root and examines the point where it ends.
"""

from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from tqdm import tqdm

from dualflat.numerics.control import repeat, select, when
from dualflat.numerics.derivatives import refuse_derivatives
from dualflat.numerics.linalg import namespace
from dualflat.optim.objective import Local, Objective
from dualflat.optim.state import RUNNING, State, Status, begin, resume
from dualflat.optim.step import step
from dualflat.optim.verdict import Verdict, is_saddle, judge, screen

_PROGRESS_DELAY = 3  # Seconds before a run counts as long.
_MAX_WARM_UP_STEPS = 60


class Solution(NamedTuple):
    state: State
    verdict: Verdict


def solve(
    objective: Objective, start: Array, *, max_steps: int, geodesic: bool, progress: bool
) -> Solution:
    """Minimise an objective, evaluating its metric at most `max_steps` times.

    A NumPy start gives a solve driven from Python. A JAX start gives one compiled loop.
    """
    if not isinstance(max_steps, Integral) or max_steps < 1:
        raise ValueError(f"`max_steps` must be a positive integer, got {max_steps!r}.")
    if namespace(start) is not np:
        reason = "A fit cannot be differentiated: its iterations have another derivative."
        objective, start = refuse_derivatives(reason, (objective, start))
        return _solve_traced(objective, start, int(max_steps), geodesic)

    with (
        tqdm(unit=" steps", delay=_PROGRESS_DELAY, leave=False, disable=not progress) as bar,
        np.errstate(all="ignore"),
    ):

        def report(state: State) -> None:
            bar.set_postfix_str(f"loss {float(state.last.loss):.10g}", refresh=False)
            bar.update()

        state = begin(start, max_steps)
        if (warm := _warm_up(objective, state, geodesic)) is not None:
            solution = _solve(objective, warm, geodesic, report)
            if solution.state.status != Status.BAD_START:
                return solution
        return _solve(objective, state, geodesic, report)


def _warm_up(objective: Objective, state: State, geodesic: bool) -> State | None:
    """A state at the minimum of the thinned objective, provided that it is a regular one."""
    thinned = objective.thinned()
    if thinned is None:
        return None
    rough, local = repeat(
        lambda rough: step(thinned, rough, robust=False, geodesic=geodesic),
        begin(state.point, _MAX_WARM_UP_STEPS),
        _is_running,
    )
    if rough.status != Status.CONVERGED or screen(thinned, rough.status, local)[1]:
        return None
    return state._replace(point=rough.point, damping=rough.damping)


def _solve(
    objective: Objective,
    state: State,
    geodesic: bool,
    report: Callable[[State], None] = lambda _: None,
) -> Solution:
    def descend(state: State, *, robust: bool) -> tuple[State, Local]:
        def advance(state: State) -> tuple[State, Local]:
            state, local = step(objective, state, robust=robust, geodesic=geodesic)
            report(state)
            return state, local

        return repeat(advance, state, _is_running)

    def solve_robustly(state: State) -> Solution:
        return Solution(
            *repeat(lambda s: judge(objective, *descend(s, robust=True)), state, _is_running)
        )

    if objective.is_wide:
        return solve_robustly(state)
    state, local = descend(state, robust=False)
    verdict, doubtful, may_be_saddle = screen(objective, state.status, local)
    frame = verdict.inverse.frame
    assert frame is not None
    doubtful = when(may_be_saddle, lambda: is_saddle(objective, state.point, frame), doubtful)
    return when(
        doubtful, lambda: solve_robustly(_reopen(state, doubtful)), Solution(state, verdict)
    )


@partial(jax.jit, static_argnums=(2, 3))
def _solve_traced(objective: Objective, start: Array, max_steps: int, geodesic: bool) -> Solution:
    return _solve(objective, begin(start, max_steps), geodesic)


def _is_running(state: State) -> Array:
    return state.status == RUNNING


def _reopen(state: State, doubtful: Array) -> State:
    return select(doubtful, resume(state, state.point), state)
