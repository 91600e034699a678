"""Integration of the geodesic equation, with step sizes that control the error in the metric.

The method is DOP853, Dormand and Prince's adaptive Runge–Kutta method of order 8 (Hairer, Nørsett
and Wanner, 1993). Errors are measured as lengths in the metric, so the accuracy does not depend on
the units of the coordinates.

A *state* is a matrix whose first row is the position and whose second row is the velocity. Any
further rows are vectors that are carried along the path.
"""

from abc import abstractmethod
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.execution.policy import lazy_jit
from dualflat.geometry.local import Alpha
from dualflat.geometry.sources import Source, dense_metric
from dualflat.numerics.control import when
from dualflat.numerics.domains import poison
from dualflat.numerics.linalg import epsilon, matmul, or_one, solve_definite
from dualflat.numerics.tolerances import solve_tolerance

MAX_STEPS = 400
"""The most steps of one integration, counting rejected ones. More steps would follow a geodesic
closer to a singularity, but make each failure and each derivative slower."""


class PathEquation(eqx.Module):
    """An ordinary differential equation for a state, along a path in a geometry."""

    source: Source

    def metric(self, x: Array) -> Array:
        """Return the metric at the position `x`, as a matrix."""
        return dense_metric(self.source, x)

    @abstractmethod
    def __call__(self, state: Array) -> tuple[Array, Array]:
        """Return the state's time derivative, and the metric at its position."""

    def is_valid_at(self, x: Array) -> Any:
        """Return whether a step may begin at the position `x`. If not, the integration fails."""
        return True


class GeodesicEquation(PathEquation):
    """The equation ẍ = −g⁻¹ Γ(ẋ, ẋ), and u̇ = −g⁻¹ Γ(ẋ, u) for each vector u that is carried."""

    alpha: Alpha = None
    """The α of the connection whose geodesic is followed. `None` stands for 0."""
    transport_alpha: Alpha = None
    """The connection in which the carried vectors stay parallel."""

    @lazy_jit  # The loops that call this are traced several times, and can then share one trace.
    def __call__(self, state: Array) -> tuple[Array, Array]:
        x, v, *carried = state
        local = self.source.at(x)
        metric = local.metric().dense()
        forces = [local.connection(v, self.alpha)]
        forces += [local.bilinear_connection(v, u, self.transport_alpha) for u in carried]
        return jnp.stack([v, *(-solve_definite(metric, force) for force in forces)]), metric


def lengths(metric: Array, vectors: Array) -> Array:
    """Return √g(v, v) for the vectors v along the last axis. Leading axes broadcast."""
    products = vectors[..., :, None] * metric * vectors[..., None, :]
    return jnp.sqrt(jnp.abs(products.sum((-2, -1))))


def position_noise(metric: Array, x: Array) -> Array:
    """Return the distance, in the metric, by which 16 roundings of its coordinates move `x`."""
    return 16 * epsilon(x) * jnp.sqrt(jnp.sum(jnp.diagonal(metric, 0, -2, -1) * x**2, axis=-1))


@lazy_jit
def _runge_kutta_step(equation: PathEquation, state: Array, h: Array) -> tuple[Array, Array]:
    """Return the state's change over the time `h`, and its error relative to the speed."""
    from scipy.integrate import DOP853  # It is slow to import, and only its tableau is needed.

    stages = DOP853.A.astype(state.dtype)
    # The weights of the step itself, and of its error estimates of orders 5 and 3.
    outputs = np.array([DOP853.B, DOP853.E5[:-1], DOP853.E3[:-1]], state.dtype)

    def combine(weights: Any, rates: Array) -> Array:
        return h * matmul(jnp.asarray(weights), rates).reshape(*weights.shape[:-1], *state.shape)

    def stage(rates: Array, index: Array) -> tuple[Array, Array]:
        rate, metric = equation(state + combine(jnp.asarray(stages)[index], rates))
        return jax.lax.dynamic_update_index_in_dim(rates, rate.ravel(), index, 0), metric

    no_rates = jnp.zeros((len(stages), state.size), state.dtype)
    rates, metrics = jax.lax.scan(stage, no_rates, jnp.arange(len(stages)))
    change = combine(outputs[0], rates)
    state, metric, sums = jax.lax.stop_gradient((state, metrics[0], combine(outputs, rates)))

    # The position's error is compared with the speed, and that of any other row with its length.
    velocity = state[1]
    sizes = or_one(lengths(metric, state.at[0].set(velocity)))
    fifth, third = (jnp.max(lengths(metric, sums[k]) / sizes) for k in (1, 2))
    error = fifth**2 / or_one(jnp.hypot(fifth, 0.1 * third))
    # A geodesic can touch the edge of the domain and bounce back smoothly, but it must end there.
    keeps_direction = jnp.sum(velocity[:, None] * metric * (velocity + sums[0, 1])) >= 0
    return change, jnp.where(keeps_direction & jnp.isfinite(sums.sum()), error, jnp.inf)


class Integration(NamedTuple):
    """The progress of `integrate`. Times are fractions of the whole duration."""

    state: Array
    change: Array
    """The state minus the initial state. It is summed separately, so it keeps its own digits."""
    remaining: Array
    """The time that is not yet covered. It is exactly 0 after a success."""
    steps: Array
    """The number of steps that were tried, whether accepted or rejected."""
    h: Array
    """The size of the next step."""
    step_sizes: Array
    """The time that each step covered, which is 0 for a rejected one."""


def integrate(
    equation: PathEquation,
    state: Array,
    duration: Any,
    tolerance: Any,
    max_steps: Any,
    record: int = 0,
) -> Integration:
    """Integrate with adaptive steps, until `duration` is covered or the steps run out.

    The result can be differentiated in forward mode only. `tolerance` is the relative error of one
    step, and `record` is the number of step sizes to keep.
    """

    def try_step(now: Integration) -> Integration:
        h = jnp.minimum(now.h, now.remaining) * equation.is_valid_at(now.state[0])
        change, error = _runge_kutta_step(equation, now.state, h * duration)
        error = jax.lax.stop_gradient(error)
        covered, change = (jnp.where(error <= tolerance, a, 0) for a in (h, change))
        return Integration(
            state=now.state + change,
            change=now.change + change,
            remaining=now.remaining - covered,
            steps=now.steps + 1,
            h=h * jnp.clip(0.8 * (tolerance / error) ** (1 / 8), 0.25, 5),
            step_sizes=now.step_sizes.at[now.steps].set(covered) if record else now.step_sizes,
        )

    def unfinished(now: Integration) -> Array:
        return (now.remaining > 0) & (now.steps < max_steps) & (now.h > epsilon(state))

    one, step_sizes = jnp.ones((), state.dtype), jnp.zeros(record, state.dtype)
    first = Integration(state, jnp.zeros_like(state), one, jnp.int32(0), one, step_sizes)
    return jax.lax.while_loop(unfinished, try_step, first)


@jax.custom_jvp
def flow(equation: PathEquation, state: Array, duration: Array) -> Array:
    """Return the state after `duration`, or NaN if the path ends before that.

    Unlike `integrate`, this can be differentiated in both modes.
    """
    end = integrate(equation, state, duration, solve_tolerance(state), MAX_STEPS)
    return poison(end.state, end.remaining == 0)


@flow.defjvp
def _flow_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    # A while loop has no reverse mode, so the accepted steps are recorded and replayed in a scan.
    equation, state, duration = jax.lax.stop_gradient(primals)
    end = integrate(equation, state, duration, solve_tolerance(state), MAX_STEPS, record=MAX_STEPS)
    accepted_first = end.step_sizes[jnp.argsort(end.step_sizes == 0, stable=True)]

    def replay(equation: PathEquation, state: Array, duration: Array) -> Array:
        @jax.checkpoint
        def advance(state: Array, h: Array) -> tuple[Array, None]:
            def stepped() -> Array:
                return state + _runge_kutta_step(equation, state, h * duration)[0]

            return when(h > 0, stepped, state), None

        return poison(jax.lax.scan(advance, state, accepted_first)[0], end.remaining == 0)

    return jax.jvp(replay, primals, tangents)
