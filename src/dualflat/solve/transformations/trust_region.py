"""Steps of bounded divergence as an optax transformation, for stochastic and online use."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from jaxtyping import PyTree

from dualflat.execution.policy import lazy_jit
from dualflat.geometry.geometry import Geometry
from dualflat.numerics.domains import check_positive
from dualflat.numerics.linalg import or_one
from dualflat.numerics.line_search import backtrack, time_at_limit
from dualflat.numerics.tolerances import rounding_tolerance
from dualflat.solve.spaces.natural import NaturalSpace, Path
from dualflat.solve.transformations.base import (
    at_step,
    check_params,
    difference,
    is_empty,
    read_damping,
    with_extra_args,
)
from dualflat.solve.transformations.units import equilibrate
from dualflat.staging.tracing import Staged


class TrustRegionState(NamedTuple):
    steps: Array
    step_size: Array
    """The multiple of the natural gradient that the last step took."""
    divergence: Array
    """The step's true divergence, from the old point to the new."""
    failed: Array
    """Whether no allowed step was found, so that the old point was kept."""
    failures: Array
    residual: Array
    """The relative error that the solve for the natural gradient left. It only slows progress."""


def trust_region(
    geometry: Geometry | None,
    max_divergence: optax.ScalarOrSchedule,
    *,
    learning_rate: optax.ScalarOrSchedule | None = None,
    path: Path = "straight",
    alpha: float | None = None,
    matrix_free: bool | None = None,
    damping: ArrayLike = 0.0,
    max_products: int = 100,
) -> optax.GradientTransformationExtraArgs:
    """Natural gradient steps whose true divergence, D(old, new), is at most `max_divergence`.

    A step follows the natural gradient until its divergence is between 99% and 100% of the limit,
    but no further than `learning_rate` times the natural gradient. If the divergence levels off
    below the limit, the step is that of the quadratic model.

    `update` also takes `geometry=`, for one that depends on the batch, and `value_fn=`, a loss. The
    step is then halved until it does not raise that loss. As in optax's line searches, `value_fn`
    is given the other keyword arguments that it accepts.

    The natural gradient comes from at most `max_products` steps of conjugate gradients. `damping`
    times the identity is added to the metric, which keeps a network from moving far in directions
    that barely show at first order. The other options are those of `minimize`.
    """
    check_positive(max_divergence, "max_divergence")
    check_positive(learning_rate, "learning_rate")
    check_positive(max_products, "max_products")
    damping = read_damping(damping)

    def init(params: PyTree) -> TrustRegionState:
        check_params(params, "trust_region")
        zero = jnp.zeros((), ravel_pytree(params)[0].dtype)
        return TrustRegionState(jnp.int32(0), zero, zero, jnp.array(False), jnp.int32(0), zero)

    def update(
        grads: PyTree,
        state: TrustRegionState,
        params: PyTree = None,
        *,
        geometry: Geometry | None = geometry,
        value_fn: Callable[..., Array] | None = None,
        **extra_args: Any,
    ) -> tuple[PyTree, TrustRegionState]:
        check_params(params, "trust_region")
        if is_empty(grads, params):
            return grads, state
        if not isinstance(geometry, Geometry):
            raise TypeError(f"`trust_region` needs a Geometry, got {type(geometry).__name__}.")
        point, unravel = ravel_pytree(params)
        source = geometry._source(point, unravel)
        space = NaturalSpace(source, point, path, alpha, matrix_free, damping=damping)
        limit = at_step(max_divergence, state.steps)
        rate = jnp.inf if learning_rate is None else at_step(learning_rate, state.steps)
        loss = None
        if value_fn is not None:
            of_params = with_extra_args(value_fn, extra_args)
            loss = Staged(lambda t: jnp.reshape(of_params(unravel(t)), ()), point)
        change, size, divergence, failed, residual = _trusted_step(
            space, loss, point, ravel_pytree(grads)[0], limit, rate, max_products
        )
        return unravel(change), TrustRegionState(
            state.steps + 1, size, divergence, failed, state.failures + failed, residual
        )

    return optax.GradientTransformationExtraArgs(init, update)


@lazy_jit
def _trusted_step(
    space: NaturalSpace,
    loss: Staged | None,
    point: Array,
    gradient: Array,
    limit: Array,
    rate: Array,
    max_products: Array,
) -> tuple[Array, Array, Array, Array, Array]:
    before = None if loss is None else loss(point)
    space, units = in_own_units(space, point)
    point, gradient = point / units, gradient * units
    near = space.near(point)
    unit = magnitude(gradient)
    slack = rounding_tolerance(point)
    # However early the solve ends, its result leads downhill, and the step is checked below.
    found = near.solve(-gradient / unit, tolerance=slack, max_steps=max_products)
    curve = near.curve(found.solution)
    length = near.length(found.solution)
    fastest = (rate * unit).astype(point.dtype)
    budget = (1 - slack) * limit

    def arrive(time: Array) -> tuple[Array, Array]:
        new = space.position(point + difference(curve(time), point))
        return new, jnp.where(jnp.isfinite(new).all(), space.divergence(point, new), jnp.nan)

    def is_allowed(time: Array) -> Array:
        new, divergence = arrive(time)
        allowed = divergence <= budget
        # A step that rounds to nothing is no success, unless the learning rate asked for it.
        allowed &= (new != point).any() | (time == fastest)
        return allowed if loss is None else allowed & (loss(units * new) <= before)

    # Rounding must neither hide a breach of the limit, nor shorten a step whose model is exact.
    reach = jnp.sqrt(2 * (1 - 2 * slack) * limit) / or_one(length)
    guess = jnp.where(length > 0, reach, 0).astype(point.dtype)
    time = backtrack(is_allowed, time_at_limit(lambda t: arrive(t)[1], budget, guess, fastest))
    change = jnp.where(time > 0, difference(curve(time), point), 0)
    size = jnp.where(time > 0, time / unit, 0)
    failed = (time == 0) & (gradient != 0).any()
    return units * change, size, space.divergence(point, point + change), failed, found.residual


def in_own_units(space: NaturalSpace, point: Array) -> tuple[NaturalSpace, Array]:
    """The same space with coordinates point / units, in which the metric's rows are alike."""
    damping = jnp.asarray(space.damping, point.dtype)
    source = equilibrate(space.source, point, damping)
    rescaled = source, damping * source.units**2
    return eqx.tree_at(lambda s: (s.source, s.damping), space, rescaled), source.units


def magnitude(v: Array) -> Array:
    """A power of 2 near the largest entry. Divided by it, a vector can be squared safely."""
    largest = jax.lax.stop_gradient(jnp.abs(v).max())
    return jnp.ldexp(jnp.ones_like(largest), jnp.frexp(largest)[1] - 1)
