"""One step of the driver: evaluate the metric, decide whether to stop, and otherwise move."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.metrics import DenseMetric
from dualflat.numerics.control import select
from dualflat.numerics.linalg import epsilon, or_one
from dualflat.optim.control import damping_scale, search
from dualflat.optim.objective import Local, Objective
from dualflat.optim.state import RUNNING, State, Status, Visit

_MAX_IDLE_STEPS = 8


@partial(jax.jit, static_argnames=("robust", "geodesic"))
def step(
    objective: Objective, state: State, *, robust: bool, geodesic: bool
) -> tuple[State, Local]:
    """Advance a running state. Once it has stopped, the `Local` belongs to its point."""
    local = objective.linearize(state.point, robust=robust)
    norms = local.metric.norms()
    finite = jnp.isfinite(local.loss + jnp.sum(local.gradient) + jnp.sum(local.metric.diagonal()))
    running, first, steps = state.status == RUNNING, state.steps == 0, state.steps + 1
    out_of_steps = steps >= len(state.history)

    scale = damping_scale(state, local)
    solver = local.metric.factorize(or_one(scale))
    natural = solver(0.0)(local.gradient)
    decrement = jnp.sqrt(jnp.abs(jnp.sum(local.gradient * natural)))
    settled = _is_negligible(decrement, local) | (state.idle >= _MAX_IDLE_STEPS)
    settled |= (state.idle > 0) & (decrement >= state.last.decrement)
    if isinstance(local.metric, DenseMetric):
        # Cholesky cannot see the directions that matter now, so hand over to the robust form.
        hidden = local.metric.ridge * jnp.sum((norms * natural) ** 2) > 0.1 * decrement**2
        settled |= hidden & (state.damping < local.metric.ridge)

    found = search(
        objective,
        state._replace(scale=scale),
        local,
        solver,
        decrement,
        wanted=running & finite & ~settled & ~out_of_steps,
        geodesic=geodesic,
    )
    close = (decrement <= 1e-4 * local.unit) | (decrement**2 <= 100 * local.noise)
    unfinished = jnp.where(out_of_steps & ~settled, Status.MAX_STEPS, RUNNING)
    stopped = settled | ~(found.accepted | out_of_steps)
    status = jnp.where(stopped, jnp.where(close, Status.CONVERGED, Status.STALLED), unfinished)
    loss = jnp.minimum(local.loss, state.last.loss)  # They differ at most by rounding.
    weighty = found.gain > jnp.maximum(1e-6 * local.unit**2, 1e3 * local.noise)
    advanced = state._replace(
        point=found.point,
        status=status.astype(jnp.int32),
        steps=steps,
        history=None,
        last=Visit(state.point, loss, local.gradient, decrement),
        damping=found.damping,
        scale=scale,
        was_straight=found.bending < 0.1,
        idle=jnp.where(found.gain > local.noise, 0, state.idle + 1),
        anchor=jnp.where(weighty, found.point, state.anchor),
        first_norms=jnp.where(first, norms, state.first_norms),
        peak_norms=jnp.maximum(norms, state.peak_norms),
    )

    # Where the derivatives overflow, go back and take a shorter step.
    failure = jnp.where(first, Status.BAD_START, jnp.where(out_of_steps, Status.MAX_STEPS, RUNNING))
    retreated = state._replace(
        point=state.last.point,
        status=failure.astype(jnp.int32),
        steps=steps,
        history=None,
        last=state.last._replace(decrement=jnp.full_like(decrement, jnp.inf)),
        damping=jnp.maximum(100 * state.damping, 1),
        was_straight=jnp.array(False),
        idle=state.idle + 1,
    )
    new = select(running, select(finite, advanced, retreated), state._replace(history=None))
    return new._replace(history=state.history.at[new.steps - 1].set(new.last.loss)), local


def _is_negligible(decrement: Array, local: Local) -> Array:
    """Whether the step left is a tiny part of a standard error and of the parameters both."""
    eps = epsilon(decrement)
    return decrement <= eps**0.5 * jnp.minimum(local.unit, local.size) + 2 * eps * local.size
