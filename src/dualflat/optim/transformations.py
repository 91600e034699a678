"""Mirror descent and trust regions as optax transformations, for stochastic and online use."""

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

from dualflat.geometry import Geometry
from dualflat.numerics.control import select
from dualflat.numerics.domains import NONNEGATIVE, poison
from dualflat.numerics.errors import DomainError
from dualflat.numerics.linalg import epsilon, or_one
from dualflat.numerics.tracing import Staged, is_concrete
from dualflat.optim.line_search import backtrack
from dualflat.optim.mirror import as_points, assign_potentials
from dualflat.optim.natural import NaturalSpace, Path
from dualflat.potentials import Potential


class MirrorState(NamedTuple):
    steps: Array
    dual: PyTree
    """∇ψ of the parameters. It remembers a weight that is too small for them to hold."""
    shortened: Array
    """How many steps were cut short, to stay in the domain."""
    skipped: Array
    """How many steps were not taken, as their gradients were not finite."""


def mirror_descent(
    potential: Potential | PyTree, learning_rate: optax.ScalarOrSchedule
) -> optax.GradientTransformation:
    """∇ψ(new) = ∇ψ(old) − learning_rate × gradient, with one potential or one for each leaf.

    With `SimplexEntropy` this is multiplicative weights. It must come last in a `chain`.
    """
    check_positive(learning_rate, "learning_rate")

    def init(params: PyTree) -> MirrorState:
        _check_params(params, "mirror_descent")
        leaves, structure = jax.tree.flatten(params)
        potentials = assign_potentials(potential, params, "params")
        dual = [p._gradient(as_points(p, x)) for p, x in zip(potentials, leaves, strict=True)]
        return MirrorState(
            jnp.int32(0), jax.tree.unflatten(structure, dual), jnp.int32(0), jnp.int32(0)
        )

    def update(
        grads: PyTree, state: MirrorState, params: PyTree = None
    ) -> tuple[PyTree, MirrorState]:
        _check_params(params, "mirror_descent")
        rate, (leaves, structure) = at_step(learning_rate, state.steps), jax.tree.flatten(params)
        potentials = assign_potentials(potential, params, "params")
        parts = jax.tree.leaves(grads), jax.tree.leaves(state.dual)
        updates, dual, time = _mirror_step(potentials, leaves, *parts, rate)
        return jax.tree.unflatten(structure, updates), MirrorState(
            steps=state.steps + 1,
            dual=jax.tree.unflatten(structure, dual),
            shortened=state.shortened + ((time > 0) & (time < 1)),
            skipped=state.skipped + (time == 0),
        )

    return optax.GradientTransformation(init, update)


@jax.jit
def _mirror_step(
    potentials: list[Potential],
    params: list[Array],
    grads: list[Array],
    dual: list[Array],
    rate: Array,
) -> tuple[list[Array], list[Array], Array]:
    def moved(time: Array) -> list[tuple[Potential, Array, Array]]:
        ends = []
        for p, g, y in zip(potentials, grads, dual, strict=True):
            y = y - (time * rate * g.reshape(y.shape)).astype(y.dtype)
            y = (y + y.mT) / 2 if p.domain.ndim == 2 else y
            ends.append((p, p.conjugate._gradient(y), y))
        return ends

    def is_inside(time: Array) -> Array:
        inside = [
            (p.dual_domain.contains(y) & p.domain.contains(x)).all() for p, x, y in moved(time)
        ]
        return jnp.array(inside).all()

    is_finite = jnp.array([jnp.isfinite(g).all() for g in grads]).all()
    time = backtrack(is_inside, is_finite.astype(jnp.result_type(*dual)))
    ends = moved(time)
    updates = [
        difference(x.reshape(old.shape), old) for (_, x, _), old in zip(ends, params, strict=True)
    ]
    stepped = updates, [p._tangential(x, y) for p, x, y in ends]
    return *select(time > 0, stepped, (list(map(jnp.zeros_like, params)), dual)), time


def difference(new: Array, old: Array) -> Array:
    """new − old, rounded so that adding it to `old` does not go past `new`."""
    update = (new - old).astype(old.dtype)
    return jnp.where((old + update - new) * jnp.sign(update) > 0, jnp.nextafter(update, 0), update)


class TrustRegionState(NamedTuple):
    steps: Array
    step_size: Array
    """The multiple of the natural gradient that the last step took."""
    divergence: Array
    """Its true divergence, from the old point to the new."""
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

    A step goes as far as the quadratic model allows, and no further than `learning_rate` times the
    natural gradient. It is then halved until it obeys the limit. `update` also takes `geometry=`,
    for one that depends on the batch, and `value_fn=`, a loss that the step must not raise.

    The natural gradient comes from at most `max_products` steps of conjugate gradients. `damping`
    times the identity is added to the metric, which keeps a network from moving far in directions
    that barely show at first order. The other options are those of `minimize`.
    """
    check_positive(max_divergence, "max_divergence")
    check_positive(learning_rate, "learning_rate")
    check_positive(max_products, "max_products")
    damping = read_damping(damping)

    def init(params: PyTree) -> TrustRegionState:
        _check_params(params, "trust_region")
        zero = jnp.zeros((), ravel_pytree(params)[0].dtype)
        return TrustRegionState(jnp.int32(0), zero, zero, jnp.array(False), jnp.int32(0), zero)

    def update(
        grads: PyTree,
        state: TrustRegionState,
        params: PyTree = None,
        *,
        geometry: Geometry | None = geometry,
        value_fn: Callable[[PyTree], Array] | None = None,
        **_: Any,
    ) -> tuple[PyTree, TrustRegionState]:
        _check_params(params, "trust_region")
        if not isinstance(geometry, Geometry):
            raise TypeError(f"`trust_region` needs a Geometry, got {type(geometry).__name__}.")
        point, unravel = ravel_pytree(params)
        source = geometry._source(point, unravel)
        space = NaturalSpace(source, point, path, alpha, matrix_free, damping=damping)
        limit = at_step(max_divergence, state.steps)
        rate = jnp.inf if learning_rate is None else at_step(learning_rate, state.steps)
        loss = None if value_fn is None else Staged(lambda t: value_fn(unravel(t)), point)
        change, size, divergence, failed, residual = _trusted_step(
            space, loss, point, ravel_pytree(grads)[0], limit, rate, max_products
        )
        return unravel(change), TrustRegionState(
            state.steps + 1, size, divergence, failed, state.failures + failed, residual
        )

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit
def _trusted_step(
    space: NaturalSpace,
    loss: Staged | None,
    point: Array,
    gradient: Array,
    limit: Array,
    rate: Array,
    max_products: Array,
) -> tuple[Array, Array, Array, Array, Array]:
    near, unit, slack = space.near(point), magnitude(gradient), epsilon(point) ** 0.5
    # However early the solve ends, its result leads downhill, and the step is checked below.
    found = near.solve(-gradient / unit, tolerance=slack, max_steps=max_products)
    curve, length = near.curve(found.solution), near.length(found.solution)
    before = None if loss is None else loss(point)
    fastest = (rate * unit).astype(point.dtype)

    def is_allowed(time: Array) -> Array:
        new = space.position(point + difference(curve(time), point))
        allowed = jnp.isfinite(new).all() & (space.divergence(point, new) <= (1 - slack) * limit)
        # A step that rounds to nothing is no success, unless the learning rate asked for it.
        allowed &= (new != point).any() | (time == fastest)
        return allowed if loss is None else allowed & (loss(new) <= before)

    # Rounding must neither hide a breach of the limit, nor halve a step whose model is exact.
    reach = jnp.sqrt(2 * (1 - 2 * slack) * limit) / or_one(length)
    longest = jnp.minimum(fastest, reach).astype(point.dtype)
    time = backtrack(is_allowed, jnp.where((length > 0) & (longest < jnp.inf), longest, 0))
    change = jnp.where(time > 0, difference(curve(time), point), 0)
    size, failed = jnp.where(time > 0, time / unit, 0), (time == 0) & (gradient != 0).any()
    return change, size, space.divergence(point, point + change), failed, found.residual


def magnitude(v: Array) -> Array:
    """A power of 2 near the largest entry. Divided by it, a vector can be squared safely."""
    largest = jax.lax.stop_gradient(jnp.abs(v).max())
    return jnp.ldexp(jnp.ones_like(largest), jnp.frexp(largest)[1] - 1)


def read_damping(damping: ArrayLike) -> ArrayLike:
    if jnp.ndim(damping):
        raise ValueError(f"`damping` must be a scalar, got shape {jnp.shape(damping)}.")
    if not is_concrete(damping):
        return poison(jnp.asarray(damping), NONNEGATIVE.contains(damping))
    NONNEGATIVE.check(damping, "`damping`")
    return damping


def at_step(value: optax.ScalarOrSchedule, count: Array) -> Any:
    return value(count) if callable(value) else value


def check_positive(value: optax.ScalarOrSchedule | None, name: str) -> None:
    if value is not None and not callable(value) and is_concrete(value) and not value > 0:
        raise DomainError(f"`{name}` must be positive, got {value}.")


def _check_params(params: PyTree, name: str) -> None:
    if params is None:
        raise TypeError(f"`{name}` needs the parameters: call `update(grads, state, params)`.")
    if not all(map(eqx.is_inexact_array, jax.tree.leaves(params))):
        raise TypeError(f"`{name}` needs arrays of floats. Use `jnp.asarray(values, float)`.")
