"""The options, masks and checks that `whitened_gradient` and `natural_gradient` share.

Both optimizers choose a direction, and the *step rule* of `preconditioning.step_rule` chooses its
length in place of a learning rate. `pace` is that rule's state. The rule works on *stacks*, each of
which holds the parameters' leaves of one shape.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import PyTree

from dualflat.execution.policy import lazy_jit
from dualflat.numerics.arrays import as_array
from dualflat.numerics.control import is_concrete
from dualflat.numerics.domains import NONNEGATIVE
from dualflat.numerics.errors import check_count
from dualflat.preconditioning import advice, step_rule
from dualflat.preconditioning.stacks import Stacks
from dualflat.preconditioning.step_rule import Pool, StepRuleState
from dualflat.solve.transformations.base import at_step


class StepOptions(NamedTuple):
    """The user's options that scale a step after the step rule has sized it."""

    total_steps: Any
    learning_rate: optax.ScalarOrSchedule
    weight_decay: optax.ScalarOrSchedule

    @classmethod
    def checked(cls, total_steps: Any, learning_rate: Any, weight_decay: Any) -> "StepOptions":
        """Return the options, or raise if one is out of range."""
        if total_steps is not None and is_concrete(total_steps):
            check_count(np.asarray(total_steps).item(), "total_steps")
        for name, value in [("`learning_rate`", learning_rate), ("`weight_decay`", weight_decay)]:
            if not callable(value):
                NONNEGATIVE.guard(as_array(value, name), name)
        _warn_if_adam_rate(learning_rate)
        return cls(total_steps, learning_rate, weight_decay)

    def multiplier(self, pace: StepRuleState) -> Array:
        """Return the user's `learning_rate` at this step, times the linear decay."""
        rate = jnp.asarray(at_step(self.learning_rate, pace.steps), pace.rate.dtype)
        return rate * step_rule.linear_decay(jnp, pace, self.total_steps)

    def updates(
        self,
        steps: Sequence[Array],
        leaves: Sequence[Array],
        decays: Sequence[Any],
        adam_rate: Array,
        pace: StepRuleState,
    ) -> list[Array]:
        """Return what to add to each leaf: minus its step, and minus its weight decay.

        `decays` flags the leaves that decay. `adam_rate` is the learning rate at which Adam would
        step as far, which gives `weight_decay` the meaning that it has in AdamW.
        """
        shrinkage = self.multiplier(pace) * adam_rate * at_step(self.weight_decay, pace.steps)
        if isinstance(self.weight_decay, int | float) and not self.weight_decay:
            return [-step for step in steps]
        return [-s - shrinkage * flag * a for s, a, flag in zip(steps, leaves, decays, strict=True)]


def _warn_if_adam_rate(learning_rate: optax.ScalarOrSchedule) -> None:
    """Warn if `learning_rate`, a multiplier of about 1, is so small as to seem meant for Adam."""
    if callable(learning_rate):
        counts = np.geomspace(1, 1e7, 200).astype(np.int32) - 1
        peak = lazy_jit(lambda counts: jax.vmap(learning_rate)(counts).max())(counts)
        if is_concrete(peak):
            advice.warn_if_adam_rate(float(peak), "The peak of `learning_rate`")
    # An array is not judged: `optax.inject_hyperparams` passes each value of a schedule as one.
    elif isinstance(learning_rate, float | np.floating):
        advice.warn_if_adam_rate(float(learning_rate), "`learning_rate`")


def warn_if_overrun(state: Any, total_steps: Any) -> None:
    """Warn at the first step past `total_steps`. Under `jit` the count cannot be read."""
    if total_steps is None or not is_concrete((state.pace.steps, total_steps)):
        return
    if np.any(np.asarray(state.pace.steps) == np.asarray(total_steps)):
        advice.warn_of_overrun(total_steps)


def placeholder() -> Any:
    """Return a dummy leaf that replaces the per-parameter state, if there are no parameters.

    `optax.tree_utils.tree_map_params` needs that state to be a tree prefix of every other.
    """
    return jnp.zeros((), jnp.float32)


def stacks_of(leaves: Sequence[Array]) -> Stacks:
    return Stacks(tuple(leaf.shape for leaf in leaves))


def pool_of(stacks: Stacks, blocks: Sequence[Sequence[int]]) -> Pool:
    """Return a function that replaces each leaf's norm by the joint norm of its group of leaves.

    Leaves that share a block of the metric, as a layer's kernel and bias do, are one group. If the
    step rule scaled each by a multiplier of its own, their step could go uphill.
    """
    groups = np.arange(len(stacks.shapes))
    for leaves in map(list, blocks):
        groups[np.isin(groups, groups[leaves])] = groups[leaves].min()
    members = list(stacks.members.values())
    groups, ends = groups[np.concatenate(members)], np.cumsum([*map(len, members)])

    def pool(lengths: Sequence[Array]) -> list[Array]:
        squares = jax.ops.segment_sum(jnp.concatenate(lengths) ** 2, groups, len(stacks.shapes))
        return jnp.split(jnp.sqrt(squares)[groups], ends[:-1])

    return pool


@lazy_jit
def init_step_rule(leaves: list[Array]) -> StepRuleState:
    """Return the step rule's first state, in float32 or the leaves' wider dtype."""
    if not leaves:
        return step_rule.init(jnp, [jnp.zeros((1, 1, 1), jnp.float32)])._replace(
            courses=placeholder()
        )
    dtype = jnp.result_type(jnp.float32, *leaves)
    return step_rule.init(jnp, stacks_of(leaves).stack(jnp, leaves, dtype))


def zeros(like: Any) -> Array:
    """Return zeros like an array, from NumPy, since `jnp.zeros` compiles for each shape."""
    return jax.device_put(np.zeros(like.shape, like.dtype))


def read_mask(mask: Any, params: PyTree) -> PyTree:
    """Return a mask as a pytree, if it was given as a function of the parameters."""
    return mask(params) if callable(mask) and not isinstance(mask, eqx.Module) else mask


def flags_like(mask: PyTree, params: PyTree, trained: PyTree) -> list[Any]:
    """Return a flag for each leaf of `trained`, from a mask that is a tree prefix of `params`."""
    flags = jax.tree.map(lambda flag, part: jax.tree.map(lambda _: flag, part), mask, params)
    kept = jax.tree.map(
        lambda a, flag: a if a is None else flag, trained, flags, is_leaf=lambda a: a is None
    )
    return jax.tree.leaves(kept)


def check_shapes(given: PyTree, expected: PyTree, problem: str) -> None:
    """Raise an error that starts with `problem`, unless the leaves have the expected shapes."""
    shapes = ([leaf.shape for leaf in jax.tree.leaves(tree)] for tree in (given, expected))
    for got, wanted in zip_longest(*shapes):
        if got != wanted:
            raise ValueError(f"{problem}: found an array of shape {got} in place of {wanted}.")
