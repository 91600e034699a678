"""Helpers that the optax transformations share, for options, schedules and exact updates."""

import inspect
from collections.abc import Callable
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from dualflat.numerics.control import is_concrete
from dualflat.numerics.domains import NONNEGATIVE, poison


def read_damping(damping: ArrayLike) -> ArrayLike:
    """Check that `damping` is a nonnegative scalar. A traced one that is not becomes NaN."""
    if jnp.ndim(damping):
        raise ValueError(f"`damping` must be a scalar, got shape {jnp.shape(damping)}.")
    if not is_concrete(damping):
        return poison(jnp.asarray(damping), NONNEGATIVE.contains(damping))
    NONNEGATIVE.check(damping, "`damping`")
    return damping


def at_step(value: optax.ScalarOrSchedule, count: Array) -> ArrayLike:
    """Return the value of an optax schedule after `count` steps, or a constant as it is."""
    return value(count) if callable(value) else value


def is_empty(*trees: PyTree) -> bool:
    """Return whether the trees have no leaf, as for an unused group of `optax.multi_transform`."""
    return not jax.tree.leaves(trees)


def check_params(params: PyTree, name: str) -> None:
    """Raise a `TypeError` that names the optimizer, unless `params` holds arrays of floats."""
    if params is None:
        raise TypeError(f"`{name}` needs the parameters: call `update(grads, state, params)`.")
    if not all(map(eqx.is_inexact_array, jax.tree.leaves(params))):
        raise TypeError(f"`{name}` needs arrays of floats. Use `jnp.asarray(values, float)`.")


def with_extra_args(function: Callable[..., Array], extra_args: dict[str, object]) -> Callable:
    """Bind those extra arguments of `update` that the function accepts, as optax does.

    The rest are meant for other transformations in a chain. So are `value` and `grad`, unless the
    function names them.
    """
    accepted = inspect.signature(function).parameters if extra_args else {}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in accepted.values())
    names = extra_args.keys() - {"value", "grad"} if takes_any else set()
    return partial(function, **{k: v for k, v in extra_args.items() if k in {*accepted, *names}})


def difference(new: Array, old: Array) -> Array:
    """Return new − old, rounded so that adding it to `old` does not go past `new`.

    Optax adds updates to the parameters, and an overshoot could leave the domain.
    """
    update = (new - old).astype(old.dtype)
    return jnp.where((old + update - new) * jnp.sign(update) > 0, jnp.nextafter(update, 0), update)
