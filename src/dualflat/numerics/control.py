"""Control flow that is plain Python for NumPy values, and `jax.lax` for JAX arrays.

A solver written with these functions runs both ways. In Python, a branch that is not taken costs no
compilation, and a loop can be interrupted. With JAX arrays it works under `jit`, and under `vmap` a
branch runs only if some member of the batch takes it.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.numerics.linalg import namespace

T = TypeVar("T")
Extra = TypeVar("Extra")


class PlainModule(eqx.Module):
    """An Equinox module whose methods are quick to look up, for loops in Python.

    Equinox would make a pytree of each method that is looked up.
    """

    __getattribute__ = object.__getattribute__


def is_concrete(tree: PyTree) -> bool:
    """Return whether no leaf is a tracer, as leaves are under `jit`, `vmap` or `grad`."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_tracing() -> bool:
    """Return whether this code runs under `jit`, where even a constant becomes a tracer."""
    return not is_concrete(jax.device_put(0))


def device_put(tree: T) -> T:
    """Apply `jax.device_put`, leaf by leaf if traced: under `vmap` it fails on mixed axes."""
    return jax.device_put(tree) if is_concrete(tree) else jax.tree.map(jax.device_put, tree)


def same_structure(a: PyTree, b: PyTree) -> bool:
    """Return whether two pytrees have the same structure."""
    return len({jax.tree.structure(a), jax.tree.structure(b)}) == 1


def _in_python(tree: object) -> bool:
    """Return whether a pytree holds no JAX array, so that Python can branch on it."""
    return namespace(*jax.tree.leaves(tree)) is np


def select(condition: Array, if_true: T, if_false: T) -> T:
    """Return `if_true if condition else if_false`, for two pytrees of one structure."""
    if _in_python(condition):
        return if_true if condition else if_false
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def first_that_holds(cases: Sequence[tuple[Any, Any]], otherwise: Any) -> Array:
    """Return the integer code of the first true (condition, code) pair, or else `otherwise`."""
    conditions, codes = zip(*cases, strict=True)
    if _in_python(conditions):
        return np.int32(next((code for holds, code in cases if holds), otherwise))  # type: ignore[return-value]
    return jnp.select(list(conditions), list(codes), otherwise).astype(jnp.int32)


def when(needed: Any, update: Callable[[], T], otherwise: T) -> T:
    """Return `update() if needed else otherwise`.

    Under `vmap`, a plain `lax.cond` would always run `update`. This runs it only if a member needs
    it.
    """
    if _in_python(needed):
        return update() if needed else otherwise
    return jax.lax.cond(
        any_in_batch(needed), lambda: select(needed, update(), otherwise), lambda: otherwise
    )


def while_loop(condition: Callable[[T], Array], body: Callable[[T], T], state: T) -> T:
    """Run `lax.while_loop`, or a Python loop if the state holds no JAX array."""
    if not _in_python(state):
        return jax.lax.while_loop(condition, body, state)
    while condition(state):
        state = body(state)
    return state


def map_rows(function: Callable[[Any], T], rows: Any) -> T:
    """Apply a function to one row of a pytree after another, and stack the results."""
    if not _in_python(rows):
        return jax.lax.map(function, rows)
    leaves, structure = jax.tree.flatten(rows)
    results = [function(jax.tree.unflatten(structure, row)) for row in zip(*leaves, strict=True)]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)


def map_in_batches(function: Callable[[Any], T], rows: Any, batch_size: int) -> T:
    """Run `lax.map` with a `batch_size`, avoiding its division by zero for an empty output."""
    count, blanks = len(jax.tree.leaves(rows)[0]), None

    def nonempty(row: Any) -> Any:
        nonlocal blanks
        filled, empty = eqx.partition(function(row), lambda a: jnp.size(a) > 0)
        blanks = jax.tree.map(lambda a: np.zeros((count, *a.shape), a.dtype), empty)
        return filled

    return eqx.combine(jax.lax.map(nonempty, rows, batch_size=batch_size), blanks)


def with_entry(array: Array, index: Array, value: Array) -> Array:
    """Return a copy of a vector with one entry replaced."""
    if _in_python(array):
        return np.where(np.arange(len(array)) == index, value, array)  # type: ignore[return-value]
    return array.at[index].set(value)


def repeat(
    body: Callable[[T], tuple[T, Extra]], state: T, unfinished: Callable[[T], Array]
) -> tuple[T, Extra]:
    """Run `state, extra = body(state)` once, and again for as long as `unfinished(state)`.

    Return the last state and the last `extra`. Under `vmap` the body runs until the whole batch has
    finished, so it must leave a finished state as it is. That saves a copy of the state in each
    iteration.
    """

    def iterate(carry: tuple[Any, T, Any]) -> tuple[Any, T, Any]:
        state, extra = body(carry[1])
        return any_in_batch(unfinished(state)), state, extra

    blank = None
    if not _in_python(state):
        body = jax.jit(body)  # So that it is traced only once.
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(body, state)[1])
    first: tuple[Any, T, Any] = (np.True_, state, blank)
    return while_loop(lambda carry: carry[0], iterate, first)[1:]


def any_in_batch(flag: Array) -> Array:
    """Return the flag itself, or under `vmap` whether it is set for any member of the batch."""
    return flag if _in_python(flag) else _any_under_vmap(flag)


@jax.custom_batching.custom_vmap
def _any_under_vmap(flag: Array) -> Array:
    return flag


@_any_under_vmap.def_vmap
def _reduce_over_batch(_size: int, _batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _any_under_vmap(flags.any()), False
