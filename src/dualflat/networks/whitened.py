"""The whitened gradient, as an optax transformation."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import PyTree

from dualflat.data.parameters import check_trainable, split_parameters
from dualflat.execution.policy import lazy_jit
from dualflat.networks.steps import (
    StepOptions,
    check_shapes,
    flags_like,
    init_step_rule,
    placeholder,
    read_mask,
    stacks_of,
    warn_if_overrun,
)
from dualflat.numerics.control import is_concrete
from dualflat.numerics.matrices import solve_lower
from dualflat.numerics.sharding import automatically
from dualflat.preconditioning import cholesky_qr, whitening
from dualflat.preconditioning.momentum import DEFAULT_DECAY
from dualflat.preconditioning.stacks import as_real, from_real
from dualflat.preconditioning.step_rule import StepRuleState
from dualflat.preconditioning.whitening import Whitening
from dualflat.solve.transformations.base import is_empty
from dualflat.staging.tracing import full_precision


class WhitenedGradientState(NamedTuple):
    """The state of `whitened_gradient`."""

    pace: StepRuleState
    """The state of the rule that chooses the step size."""
    whitenings: list[Whitening]
    """The gradients' statistics for each *stack*, an array that holds the leaves of one shape."""

    @property
    def skipped(self) -> Array:
        return self.pace.skipped

    @property
    def bounded(self) -> Array:
        return self.pace.bounded

    @property
    def relative_step(self) -> Array:
        return self.pace.relative_step


def whitened_gradient(
    *,
    total_steps: int | None = None,
    learning_rate: optax.ScalarOrSchedule = 1.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: PyTree = True,
    momentum: float = DEFAULT_DECAY,
) -> optax.GradientTransformationExtraArgs:
    """An optimizer for any network and loss, which needs only gradients and sizes its own steps.

    Each matrix's momentum is whitened by the Kronecker product that is nearest in KL to its
    gradients' second moment. That is no natural gradient: it divides by the square root of that
    moment, and not by the Fisher matrix.

    A complex entry is trained as two real ones. As for every optax optimizer, pass the conjugate of
    what `jax.grad` returns.

    The state has `skipped`, the number of steps whose gradient was not finite; `bounded`, the
    number whose gradient was unusually long and was clipped; and `relative_step`, the length of
    the last step over the size of the parameters.

    Args:
        total_steps: The length of the run, over which steps decay to nothing. Without it they decay
            slowly, and the run can be stopped or continued at any time.
        learning_rate: Multiplies the step that the optimizer chose. A number, or a schedule's peak,
            of 0.01 or less is taken for Adam's rate, and gives a warning.
        weight_decay: As AdamW's: it is multiplied by the rate at which Adam would step as far.
        weight_decay_mask: A pytree of booleans like the parameters or their upper levels, or a
            function that gives one. Leaves that are `False` do not decay.
        momentum: The share of the momentum that each step keeps, as Adam's `b1`. Less is kept when
            the gradient turns against the momentum.

    Returns:
        An optax transformation, whose updates are to be added to the parameters.

    Raises:
        ValueError: If `total_steps` or `momentum` is out of range.
        DomainError: If `learning_rate` or `weight_decay` is negative.

    Examples:
        >>> import optax
        >>> optimizer, params = dfl.whitened_gradient(total_steps=200), jnp.zeros(2)
        >>> state, target = optimizer.init(params), np.array([1.0, 10.0])
        >>> for _ in range(200):
        ...     updates, state = optimizer.update(params - target, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(params.round(1))
        [ 1. 10.]
    """
    options = StepOptions.checked(total_steps, learning_rate, weight_decay)
    if is_concrete(momentum) and not 0 <= momentum < 1:
        raise ValueError(f"`momentum` must be in [0, 1), got {momentum}.")

    def init(params: PyTree) -> WhitenedGradientState:
        if is_empty(params):
            return WhitenedGradientState(init_step_rule([]), placeholder())
        leaves = jax.tree.leaves(split_parameters(_as_real(params))[0])
        check_trainable(leaves)
        return automatically(_first_state, leaves)

    def transform(
        grads: PyTree, state: WhitenedGradientState, params: PyTree
    ) -> tuple[PyTree, Any]:
        free, others = split_parameters(_as_real(grads))
        leaves, structure = jax.tree.flatten(free)
        pace = state.pace
        stacks = stacks_of(leaves)
        gradients = stacks.stack(jnp, leaves, pace.rate.dtype)
        displacements = [stack_state.travel for stack_state in pace.courses]
        check_shapes(gradients, displacements, "The state was made for other parameters")
        states = jax.lax.cond(
            whitening.are_bases_due(pace.steps + pace.skipped),
            lambda: [*map(_with_new_bases, state.whitenings)],
            lambda: state.whitenings,
        )
        multipliers = [options.multiplier(pace)] * len(gradients)
        momenta = [jnp.asarray(momentum, pace.rate.dtype)] * len(gradients)
        steps, adam_rate, new, states = whitening.step(
            jnp, pace, states, gradients, multipliers, momenta, total_steps
        )
        points, decays = leaves, [0] * len(leaves)
        if params is not None:
            points = jax.tree.leaves(split_parameters(_as_real(params))[0])
            check_shapes(leaves, points, "The gradients do not have the parameters' shapes")
            decays = flags_like(read_mask(weight_decay_mask, params), params, free)
        parts = options.updates(stacks.unstack(jnp, steps, leaves), points, decays, adam_rate, pace)
        updates = jax.tree.unflatten(
            structure, [p.astype(a.dtype) for p, a in zip(parts, leaves, strict=True)]
        )
        return _from_real(eqx.combine(updates, others), grads), WhitenedGradientState(new, states)

    @eqx.filter_jit
    def step(grads: PyTree, *others: Any) -> tuple[PyTree, Any]:
        return automatically(transform, grads, *others, like=grads)

    def update(grads: PyTree, state: Any, params: PyTree = None, **_: Any) -> tuple[PyTree, Any]:
        if is_empty(grads, params):
            return grads, state
        warn_if_overrun(state, total_steps)
        may_decay = callable(weight_decay) or not is_concrete(weight_decay) or weight_decay
        if params is None and may_decay:
            raise TypeError(
                "Weight decay needs the parameters: call `update(grads, state, params)`."
            )
        return step(grads, state, params)

    return optax.GradientTransformationExtraArgs(init, update)


def _is_complex(leaf: Any) -> bool:
    return eqx.is_array(leaf) and jnp.iscomplexobj(leaf)


def _as_real(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda a: as_real(jnp, a) if _is_complex(a) else a, tree)


def _from_real(tree: PyTree, like: PyTree) -> PyTree:
    """Undo `_as_real`: return the tree with a complex leaf wherever `like` has one."""
    return jax.tree.map(lambda a, b: from_real(jnp, a, b) if _is_complex(b) else a, tree, like)


def _with_new_bases(state: Whitening) -> Whitening:
    """Refresh the approximate eigenvectors of the Kronecker factors."""
    with full_precision():
        return whitening.update_bases(jnp, state, _orthogonalise)


def _orthogonalise(matrices: Array) -> Array:
    """Return the Q of each matrix's QR factorisation, by the method that suits the device."""

    def householder(matrices: Array) -> Array:
        return jnp.linalg.qr(matrices)[0]

    if not cholesky_qr.is_quicker(matrices.shape):
        return householder(matrices)
    return jax.lax.platform_dependent(matrices, cuda=_cholesky_qr, default=householder)


@jax.jit
def _cholesky_qr(matrices: Array) -> Array:
    def divide(a: Array, gram: Array) -> Array:  # a R⁻¹, where RᵀR = gram.
        return solve_lower(jnp.linalg.cholesky(gram, symmetrize_input=False), a.mT).mT

    return cholesky_qr.orthogonalise(jnp, matrices, divide)


@lazy_jit
def _first_state(leaves: list[Array]) -> WhitenedGradientState:
    pace = init_step_rule(leaves)
    return WhitenedGradientState(pace, [whitening.init(jnp, a.travel) for a in pace.courses])
