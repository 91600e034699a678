"""Control flow that is plain Python for concrete values and compiled under `jit` and `vmap`.

In Python, a branch that is not taken is never compiled, and a loop can be interrupted. Under
`vmap`, a branch runs only if some member of the batch takes it.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dualflat.numerics.tracing import is_concrete

T = TypeVar("T")
Extra = TypeVar("Extra")


def select(condition: ArrayLike, if_true: T, if_false: T) -> T:
    """`jnp.where` for pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


@jax.custom_batching.custom_vmap
def _any_in_batch(flag: Array) -> Array:
    return flag


@_any_in_batch.def_vmap
def _reduce_over_batch(_size: int, _batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _any_in_batch(flags.any()), False


def when(needed: Array, update: Callable[[], T], otherwise: T) -> T:
    """`update() if needed else otherwise`."""
    if is_concrete(needed):
        return update() if needed else otherwise
    return jax.lax.cond(
        _any_in_batch(needed), lambda: select(needed, update(), otherwise), lambda: otherwise
    )


def repeat(
    body: Callable[[T], tuple[T, Extra]],
    state: T,
    unfinished: Callable[[T], ArrayLike],
) -> tuple[T, Extra]:
    """Run `state, extra = body(state)` once, and again for as long as `unfinished(state)`.

    Under `vmap` the body runs until the whole batch has finished, so it must leave a finished
    state as it is. That spares a copy of the state per turn.
    """
    if is_concrete(state):
        state, extra = body(state)
        while unfinished(state):
            state, extra = body(state)
        return state, extra

    def turn(carry: tuple[Array, T, Extra]) -> tuple[Array, T, Extra]:
        state, extra = body(carry[1])
        return _any_in_batch(unfinished(state)), state, extra

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(body, state)[1])
    return jax.lax.while_loop(lambda carry: carry[0], turn, (jnp.array(True), state, blank))[1:]
