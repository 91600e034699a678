"""Integrating the geodesic equation, with errors measured in the metric.

A state has a position and a velocity as its first rows. Any further rows are transported along.
"""

from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from dualflat.execution.policy import lazy_jit
from dualflat.geometry.dormand_prince import RESULTS, STAGES
from dualflat.geometry.local import LocalGeometry
from dualflat.geometry.sources import Source
from dualflat.numerics.control import when
from dualflat.numerics.derivatives import directional
from dualflat.numerics.domains import poison
from dualflat.numerics.linalg import epsilon, matmul, or_one, solve_definite
from dualflat.numerics.tolerances import solve_tolerance

MAX_STEPS = 400


class Motion(Protocol):
    """A differential equation for a state. It is a pytree, so that it can be passed to `jit`."""

    def __call__(self, state: Array, /) -> tuple[Array, Array]:
        """The state's rate of change, and the metric at its position."""


def force(local: LocalGeometry, v: Array, u: Array, alpha: Array | None) -> Array:
    """Γ(v, u) with its index lowered. A parallel u changes at −g⁻¹ times it, along v."""
    return directional(lambda v: local.connection(v, alpha), u)(v) / 2


class Spray(eqx.Module):
    """The geodesic equation of one connection, and transport by another. `None` is α = 0."""

    source: Source
    alpha: Array | None = None
    transport_alpha: Array | None = None

    def metric(self, x: Array) -> Array:
        return self.source.at(x).metric().dense()

    @lazy_jit  # Each loop around it is transformed several times, and this only once.
    def __call__(self, state: Array) -> tuple[Array, Array]:
        """The state's rate of change, and the metric."""
        x, v, *carried = state
        local = self.source.at(x)
        metric = local.metric().dense()
        forces = [local.connection(v, self.alpha)]
        forces += [force(local, v, u, self.transport_alpha) for u in carried]
        return jnp.stack([v, *(-solve_definite(metric, each) for each in forces)]), metric


def lengths(metric: Array, vectors: Array) -> Array:
    products = vectors[..., :, None] * metric * vectors[..., None, :]
    return jnp.sqrt(jnp.abs(products.sum((-2, -1))))


def rounding(metric: Array, x: Array) -> Array:
    """How far rounding moves a point."""
    return epsilon(x) * jnp.sqrt(jnp.sum(jnp.diagonal(metric, 0, -2, -1) * x**2, axis=-1))


@lazy_jit
def _step(spray: Motion, state: Array, h: Array) -> tuple[Array, Array]:
    """The change of the state, and its error relative to the speed."""
    stages, results = (table.astype(state.dtype) for table in (STAGES, RESULTS))

    def combine(weights: Any, rates: Array) -> Array:
        return h * matmul(jnp.asarray(weights), rates).reshape(*weights.shape[:-1], *state.shape)

    def stage(rates: Array, index: Array) -> tuple[Array, Array]:
        rate, metric = spray(state + combine(jnp.asarray(stages)[index], rates))
        return jax.lax.dynamic_update_index_in_dim(rates, rate.ravel(), index, 0), metric

    blank = jnp.zeros((len(stages), state.size), state.dtype)
    rates, metrics = jax.lax.scan(stage, blank, jnp.arange(len(stages)))
    change = combine(results[0], rates)
    metric, sums = jax.lax.stop_gradient((metrics[0], combine(results, rates)))

    old = jax.lax.stop_gradient(state)
    sizes = or_one(lengths(metric, old.at[0].set(old[1])))
    fifth, third = (jnp.max(lengths(metric, sums[k]) / sizes) for k in (1, 2))
    error = fifth**2 / or_one(jnp.hypot(fifth, 0.1 * third))
    # A geodesic can touch the edge of the domain and bounce back smoothly. It must end there.
    onwards = jnp.sum(old[1, :, None] * metric * (old[1] + sums[0, 1])) >= 0
    return change, jnp.where(onwards & jnp.isfinite(sums.sum()), error, jnp.inf)


class Integration(NamedTuple):
    state: Array
    moved: Array
    """The change of the state, free of the state's own rounding."""
    left: Array
    """The fraction of the duration that was not covered."""
    trials: Array
    h: Array
    grid: Array
    """The fraction that each trial covered."""


def integrate(
    spray: Motion, state: Array, duration: Any, tolerance: Any, budget: Any, record: int = 0
) -> Integration:
    """Adaptive steps, at most `budget` of them. It can be differentiated in forward mode."""

    def trial(before: Integration) -> Integration:
        h = jnp.minimum(before.h, before.left)
        change, error = _step(spray, before.state, h * duration)
        error = jax.lax.stop_gradient(error)
        covered, change = (jnp.where(error <= tolerance, a, 0) for a in (h, change))
        return Integration(
            state=before.state + change,
            moved=before.moved + change,
            left=before.left - covered,
            trials=before.trials + 1,
            h=h * jnp.clip(0.8 * (tolerance / error) ** (1 / 8), 0.25, 5),
            grid=before.grid.at[before.trials].set(covered) if record else before.grid,
        )

    def unfinished(now: Integration) -> Array:
        return (now.left > 0) & (now.trials < budget) & (now.h > epsilon(state))

    one = jnp.ones((), state.dtype)
    grid = jnp.zeros(record, state.dtype)
    first = Integration(state, jnp.zeros_like(state), one, jnp.int32(0), one, grid)
    return jax.lax.while_loop(unfinished, trial, first)


@jax.custom_jvp
def flow(spray: Motion, state: Array, duration: Array) -> Array:
    """The state after `duration`, or NaN if the geodesic ends before that."""
    end = integrate(spray, state, duration, solve_tolerance(state), MAX_STEPS)
    return poison(end.state, end.left == 0)


@flow.defjvp
def _flow_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    # An adaptive loop has no reverse mode, so its steps are recorded and taken again.
    spray, state, duration = jax.lax.stop_gradient(primals)
    end = integrate(spray, state, duration, solve_tolerance(state), MAX_STEPS, record=MAX_STEPS)
    grid = end.grid[jnp.argsort(end.grid == 0, stable=True)]

    def replay(spray: Motion, state: Array, duration: Array) -> Array:
        @jax.checkpoint
        def advance(state: Array, h: Array) -> tuple[Array, None]:
            return when(h > 0, lambda: state + _step(spray, state, h * duration)[0], state), None

        return poison(jax.lax.scan(advance, state, grid)[0], end.left == 0)

    return jax.jvp(replay, primals, tangents)
