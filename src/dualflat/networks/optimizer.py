"""Natural gradient for networks, as optax transformations."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from dualflat.data.parameters import split_parameters
from dualflat.networks.estimate import check_structure
from dualflat.networks.network import Model, Network, as_batch, read_inputs, read_targets
from dualflat.networks.preconditioner import FisherState, Preconditioner
from dualflat.networks.scores import Batch, Estimator, check_estimator
from dualflat.networks.steps import (
    StepOptions,
    check_shapes,
    flags_like,
    init_step_rule,
    placeholder,
    pool_of,
    read_mask,
    stacks_of,
    warn_if_overrun,
    zeros,
)
from dualflat.networks.structures import Kronecker, Structure
from dualflat.numerics.control import same_structure, select
from dualflat.numerics.domains import check_positive, poison
from dualflat.numerics.linalg import or_one
from dualflat.numerics.sharding import automatically
from dualflat.preconditioning import step_rule
from dualflat.preconditioning.momentum import nesterov
from dualflat.preconditioning.stacks import inner, norm
from dualflat.preconditioning.step_rule import StepRuleState
from dualflat.solve.transformations.base import is_empty


class NaturalGradientState(NamedTuple):
    """The state of `natural_gradient`."""

    momentum: Array
    """The moving average of the normalized gradients, as one vector."""
    pace: StepRuleState
    """The state of the rule that chooses the step size."""
    fisher: FisherState
    stretch: Array
    """The logarithm of a factor on the longest step, a multiple of the natural gradient."""
    kl: Array
    """The last step's KL divergence for one example, by the damped approximate Fisher matrix."""

    @property
    def skipped(self) -> Array:
        return self.pace.skipped

    @property
    def bounded(self) -> Array:
        return self.pace.bounded

    @property
    def relative_step(self) -> Array:
        return self.pace.relative_step


def natural_gradient(
    model: Model,
    example_input: PyTree,
    *,
    total_steps: int | None = None,
    learning_rate: optax.ScalarOrSchedule = 1.0,
    structure: Structure = Kronecker(),
    estimator: Estimator | None = None,
    damping: optax.ScalarOrSchedule | None = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: PyTree = True,
    mask: PyTree = True,
) -> optax.GradientTransformationExtraArgs:
    """Natural gradient with momentum, which sizes its own steps and its own damping.

    `grads` are those of the mean, over the examples, of their negative log-likelihood. If the mean
    is weighted, as for a padded batch, pass `weights=` to `update`. The options that are not listed
    here are those of `whitened_gradient`, and so are the state's diagnostics, with `kl` besides.

    Args:
        model: Maps the parameters and one example to a distribution.
        example_input: One example, without a batch axis.
        structure: The form of the Fisher matrix, as in `fisher`.
        estimator: "sampled" by default, but "exact" for `SampleSpace` and `MatrixFree`. For
            "empirical", pass `targets=` to `update`.
        damping: A fixed amount, in place of the automatic one. For `Kronecker` it is factored: its
            square root is added to each factor.
        mask: A pytree of booleans like the parameters or their upper levels, or a function that
            gives one. Leaves that are `False` are frozen.

    Returns:
        An optax transformation. Its `update` needs the parameters, and the batch as `inputs=`.

    Raises:
        TypeError: If `update` lacks those, or `optax.masked` hides parameters from the model.
        SizeError: If the `structure` is too large for the network.

    Examples:
        >>> model = lambda w, x: dfl.Normal(x @ w, 1.0)
        >>> x, w = np.array([[1.0, 0.0], [1.0, 1.0]]), jnp.zeros(2)
        >>> loss = lambda w: -model(w, x).log_prob(np.array([1.0, 3.0])).mean()
        >>> optimizer = dfl.natural_gradient(model, x[0])
        >>> updates, state = optimizer.update(jax.grad(loss)(w), optimizer.init(w), w, inputs=x)
        >>> print(loss(w + updates) < loss(w))
        True
    """
    options = StepOptions.checked(total_steps, learning_rate, weight_decay)
    preconditioner = Preconditioner(structure, damping)

    def init(leaves: list[Array], fisher: FisherState) -> NaturalGradientState:
        pace = init_step_rule(leaves)
        flat = jax.ShapeDtypeStruct((sum(leaf.size for leaf in leaves),), pace.rate.dtype)
        return NaturalGradientState(zeros(flat), pace, fisher, zeros(pace.rate), zeros(pace.rate))

    def update(
        grads: list[Array], state: NaturalGradientState, batch: Batch, decays: list[Any]
    ) -> tuple[list[Array], NaturalGradientState]:
        # The step rule works on *stacks*: arrays that each hold the leaves of one shape.
        stacks, dtype = stacks_of(grads), batch.network.dtype
        gradients, is_taken, pace = step_rule.normalize_gradients(
            jnp, state.pace, stacks.stack(jnp, grads, dtype)
        )
        # Momentum comes first, so that old gradients are measured in the present metric.
        gradient, unravel = ravel_pytree(stacks.unstack(jnp, gradients, grads))
        # It has no soft restart, which slowed autoencoders and is meant for adversarial losses.
        momentum, look_ahead = nesterov(state.momentum, gradient, is_taken)
        # One batch's Fisher matrix knows nothing of the directions that older gradients had.
        look_ahead = look_ahead if structure.is_averaged else gradient
        covectors = unravel(poison(look_ahead, is_taken > 0))
        layout = structure.layout(batch.network)
        directions, fisher = preconditioner.apply(layout, covectors, state.fisher, batch)
        is_finite = fisher.skipped == state.fisher.skipped
        before = state.momentum, state.pace._replace(skipped=state.pace.skipped + 1)
        momentum, pace = select(is_finite, (momentum, pace), before)

        is_taken = is_finite.astype(dtype)
        directions = stacks.stack(jnp, directions, dtype)
        pace = step_rule.adapt_rate(jnp, pace, gradients, is_taken, total_steps)
        momenta = stacks.stack(jnp, unravel(look_ahead), dtype)
        gradient_norms = [is_taken * norm(jnp, stack) for stack in gradients]
        momentum_norms = [is_taken * norm(jnp, stack) for stack in momenta]
        # Leaves that share a block of the Fisher matrix are pooled, and get one step size.
        pool = pool_of(stacks, [block.leaves for block in layout.blocks] or [range(len(grads))])
        signals, pace = step_rule.signal_to_noise(jnp, pace, gradient_norms, momentum_norms, pool)
        # Clipped gradients make the natural gradient too short. They then keep pointing one way.
        is_short = abs(step_rule.agreement(jnp, pace)) > step_rule.SIGNIFICANT_AGREEMENT
        stretch = jnp.clip(state.stretch + is_taken * (is_short - 0.5) / 2, 0, 30).astype(dtype)
        # The loss may be a mean, and not a sum, over the values that one example predicts.
        natural = pace.usual_length * batch.network.variables
        max_gain = natural * jnp.exp(stretch) * pace.rate / step_rule.MAX_RATE
        steps, adam_rate, new = step_rule.scale_directions(
            jnp,
            pace,
            gradients,
            directions,
            signals,
            [options.multiplier(pace)] * len(signals),
            is_taken,
            max_gain=max_gain,
            pool=pool,
        )
        kl = sum(map(_kl_of_steps, steps, directions, momenta))
        moves = stacks.unstack(jnp, steps, grads)
        updates = options.updates(moves, batch.network.leaves, decays, adam_rate, pace)
        return updates, NaturalGradientState(momentum, new, fisher, stretch, jnp.asarray(kl))

    return _transformation(
        init,
        update,
        model,
        example_input,
        preconditioner,
        estimator,
        mask,
        weight_decay_mask,
        total_steps,
    )


def _kl_of_steps(steps: Array, directions: Array, covectors: Array) -> Array:
    """Return ½ stepᵀ F step, for steps that are multiples of the directions F⁻¹ covectors."""
    gains = inner(jnp, steps, directions) / or_one(inner(jnp, directions, directions))
    return jnp.sum(gains * inner(jnp, steps, covectors)) / 2


def scale_by_fisher(
    model: Model,
    example_input: PyTree,
    *,
    structure: Structure = Kronecker(),
    estimator: Estimator | None = None,
    damping: optax.ScalarOrSchedule | None = None,
    mask: PyTree = True,
) -> optax.GradientTransformationExtraArgs:
    """Multiply by the damped inverse of the Fisher matrix, with no momentum, step size or sign.

    The arguments are those of `natural_gradient`.

    Returns:
        An optax transformation to chain with others. Its `update` needs the batch as `inputs=`.

    Examples:
        The Fisher information of a normal's mean is 1 / 2² here, so the gradient grows fourfold.

        >>> model, x = lambda w, x: dfl.Normal(w * x, 2.0), np.ones(3)
        >>> scale = dfl.scale_by_fisher(model, x[0], estimator="exact", damping=1e-9)
        >>> w = jnp.array(0.0)
        >>> print(scale.update(jnp.array(1.0), scale.init(w), w, inputs=x)[0].round(2))
        4.0
    """
    preconditioner = Preconditioner(structure, damping)

    def init(_leaves: list[Array], fisher: FisherState) -> FisherState:
        return fisher

    def update(
        grads: list[Array], state: FisherState, batch: Batch, _decays: list[Any]
    ) -> tuple[list[Array], FisherState]:
        return preconditioner.apply(structure.layout(batch.network), grads, state, batch)

    return _transformation(init, update, model, example_input, preconditioner, estimator, mask)


def _transformation(
    start: Callable[[list[Array], Any], Any],
    advance: Callable[[list[Array], Any, Batch, list[Any]], tuple[list[Array], Any]],
    model: Model,
    example_input: PyTree,
    preconditioner: Preconditioner,
    estimator: Estimator | None,
    mask: PyTree,
    weight_decay_mask: PyTree = True,
    total_steps: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Wrap two functions of lists of leaves as an optax transformation.

    `start(leaves, fisher_state)` is its `init`, and `advance(grads, state, batch, decays)` is its
    `update`, where `decays` says which leaves have weight decay.
    """
    check_structure(preconditioner.structure)
    check_positive(preconditioner.damping, "damping")
    default = "sampled" if preconditioner.structure.is_averaged else "exact"
    chosen = check_estimator(estimator or default)
    example = as_batch(example_input)

    def mask_for(params: PyTree) -> PyTree:
        nodes = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, optax.MaskedNode))
        if any(isinstance(node, optax.MaskedNode) for node in nodes):
            raise TypeError(
                "The model needs all its parameters, but `optax.masked` hides some. "
                "Pass `mask=` instead."
            )
        return read_mask(mask, params)

    blank_fisher = jax.jit(preconditioner.init).eval_shape  # Only for its shapes, which are cached.

    def example_network(params: PyTree) -> Network:
        return Network(model, params, example, mask_for(params), allow_batch_norm=True)

    def init(params: PyTree) -> Any:
        if is_empty(params):
            return start([], placeholder())
        network = example_network(params)
        return start(network.leaves, jax.tree.map(zeros, blank_fisher(network)))

    @eqx.filter_jit
    def step(grads: PyTree, *others: Any) -> tuple[PyTree, Any]:
        return automatically(transform, grads, *others, like=grads)

    def transform(
        grads: PyTree, state: Any, params: PyTree, inputs: PyTree, targets: Any, weights: Any
    ) -> tuple[PyTree, Any]:
        trained = mask_for(params)
        network = Network(model, params, inputs, trained, weights, allow_batch_norm=True)
        free, frozen = split_parameters(grads, trained)
        leaves, structure = jax.tree.flatten(free)
        if not same_structure(free, split_parameters(params, trained)[0]):
            raise ValueError("The gradients must be a pytree like the parameters.")
        check_shapes(leaves, network.leaves, "The gradients do not have the parameters' shapes")
        blank = jax.eval_shape(start, network.leaves, blank_fisher(example_network(params)))
        check_shapes(state, blank, "The state was made for other parameters")
        key = jax.random.fold_in(jax.random.key(0), getattr(state, "fisher", state).steps)
        batch = Batch(network, chosen, key, targets)
        decays = flags_like(read_mask(weight_decay_mask, params), params, free)
        parts, state = advance([a.astype(network.dtype) for a in leaves], state, batch, decays)
        updates = jax.tree.unflatten(
            structure, [p.astype(g.dtype) for p, g in zip(parts, leaves, strict=True)]
        )
        return eqx.combine(updates, jax.tree.map(jnp.zeros_like, frozen)), state

    def update(
        grads: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        inputs: PyTree = None,
        targets: Any = None,
        weights: Any = None,
        **_: Any,
    ) -> tuple[PyTree, Any]:
        if is_empty(grads, params):
            return grads, state
        warn_if_overrun(state, total_steps)
        if params is None or inputs is None:
            raise TypeError(
                "The Fisher matrix depends on the parameters and on the batch, so call "
                "`update(grads, state, params, inputs=batch)`. Flax's `TrainState.apply_gradients` "
                "cannot pass `inputs` on, so call its `tx.update` yourself."
            )
        data = read_inputs(inputs, weights, targets if chosen == "empirical" else None)
        inputs = data.inputs()
        if [a.ndim for a in jax.tree.leaves(inputs)] != [a.ndim for a in jax.tree.leaves(example)]:
            raise ValueError(
                f"`inputs` must be a batch of examples like `example_input`, but the shapes are "
                f"{_shapes(inputs)} and {[shape[1:] for shape in _shapes(example)]}."
            )
        has_targets = chosen == "empirical" and targets is not None
        targets = read_targets(targets) if has_targets else None
        params = eqx.combine(*split_parameters(params))
        return step(grads, state, params, inputs, targets, data.weights)

    return optax.GradientTransformationExtraArgs(init, update)


def _shapes(tree: PyTree) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(tree)]
