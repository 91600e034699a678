"""Natural gradient steps within a trust region of the true divergence, for optax."""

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
    """The state of `trust_region`, which also reports on the last step."""

    steps: Array
    """The number of calls of `update` so far."""
    step_size: Array
    """The multiple of the natural gradient that the last step took."""
    divergence: Array
    """The step's true divergence, from the old point to the new."""
    failed: Array
    """Whether no allowed step was found, so that the old point was kept."""
    failures: Array
    """The number of steps that have failed so far."""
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
    """Return an optax optimizer whose steps have a divergence D(old, new) ≤ `max_divergence`.

    A step follows the natural gradient until its true divergence, and not only the quadratic model
    of it, is between 99% and 100% of the limit. For a model, D is the KL divergence, as in trust
    region policy optimization. If the divergence levels off below the limit, the step is that of
    the quadratic model. If the domain ends first, that step is halved until it is inside.

    `update` needs the parameters, and takes two more keywords. `geometry=` gives a geometry that
    depends on the batch. `value_fn=` gives a loss, and the step is then halved until it does not
    raise that loss. As in optax's line searches, `value_fn` gets those of the remaining keywords
    that it accepts. If no step is allowed, the updates are zero and `state.failed` is true.

    Args:
        geometry: A `Geometry` of the parameters, or `None` if each `update` is given one.
        max_divergence: The limit of each step's divergence: a positive number or a schedule.
        learning_rate: If given, no step is longer than this multiple of the natural gradient.
        path: How a step moves, as in `minimize`.
        alpha: The connection of a "geodesic" path, as in `minimize`.
        matrix_free: Never form the metric. This is the default above 500 parameters.
        damping: A multiple of the identity to add to the metric. It keeps a network from moving far
            in directions that barely show at first order. Without it, the step does not depend on
            the parameters' units.
        max_products: The most steps of conjugate gradients for the natural gradient.
            `state.residual` is the relative error that they leave.

    Returns:
        An optax transformation.

    Raises:
        DomainError: If a limit or a rate is not positive, or `damping` is negative.
        TypeError: From `update`, if it has no geometry or no parameters.

    Examples:
        A normal's mean has moved by a KL divergence of ½ once it has moved by its scale.

        >>> geometry = dfl.Geometry.from_model(lambda mean: dfl.Normal(mean, 3.0))
        >>> optimizer, mean = dfl.trust_region(geometry, max_divergence=0.5), jnp.array(0.0)
        >>> update, state = optimizer.update(jnp.array(-1.0), optimizer.init(mean), mean)
        >>> print(f"{update:.3f} {state.divergence:.3f}")
        3.000 0.500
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
    """Take one step of `trust_region`.

    Returns:
        The change of the point, its multiple of the natural gradient, its divergence, whether no
        step was allowed, and the relative residual of the solve.
    """
    before = None if loss is None else loss(point)
    space, units = in_own_units(space, point)
    point, gradient = point / units, gradient * units
    near = space.near(point)
    scale = magnitude(gradient)
    slack = rounding_tolerance(point)
    # However early the solve ends, its result leads downhill, and the step is checked below.
    natural = near.solve(-gradient / scale, tolerance=slack, max_steps=max_products)
    curve = near.curve(natural.solution)
    length = near.length(natural.solution)
    longest = (rate * scale).astype(point.dtype)
    budget = (1 - slack) * limit

    def end_and_divergence(time: Array) -> tuple[Array, Array]:
        new = space.position(point + difference(curve(time), point))
        return new, jnp.where(jnp.isfinite(new).all(), space.divergence(point, new), jnp.nan)

    def is_allowed(time: Array) -> Array:
        new, divergence = end_and_divergence(time)
        allowed = divergence <= budget
        # A step that rounds to nothing is no success, unless the learning rate asked for it.
        allowed &= (new != point).any() | (time == longest)
        return allowed if loss is None else allowed & (loss(units * new) <= before)

    # Rounding must neither hide a breach of the limit, nor shorten a step whose model is exact.
    model_time = jnp.sqrt(2 * (1 - 2 * slack) * limit) / or_one(length)
    guess = jnp.where(length > 0, model_time, 0).astype(point.dtype)
    time = backtrack(
        is_allowed, time_at_limit(lambda t: end_and_divergence(t)[1], budget, guess, longest)
    )
    change = jnp.where(time > 0, difference(curve(time), point), 0)
    size = jnp.where(time > 0, time / scale, 0)
    failed = (time == 0) & (gradient != 0).any()
    return units * change, size, space.divergence(point, point + change), failed, natural.residual


def in_own_units(space: NaturalSpace, point: Array) -> tuple[NaturalSpace, Array]:
    """Return the space in coordinates point / units that equilibrate its metric, and the units."""
    damping = jnp.asarray(space.damping, point.dtype)
    source = equilibrate(space.source, point, damping)
    rescaled = source, damping * source.units**2
    return eqx.tree_at(lambda s: (s.source, s.damping), space, rescaled), source.units


def magnitude(v: Array) -> Array:
    """Return a power of 2 near the largest entry. Divided by it, a vector can be squared safely."""
    largest = jax.lax.stop_gradient(jnp.abs(v).max())
    return jnp.ldexp(jnp.ones_like(largest), jnp.frexp(largest)[1] - 1)
