"""The natural policy gradient (Kakade, 2001), and TRPO (Schulman et al., 2015).

Both update a policy from one batch of observations, actions and advantages.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from dualflat.execution.policy import lazy_jit
from dualflat.geometry.geometry import Geometry
from dualflat.inference.policies.surrogate import Surrogate, read_surrogate
from dualflat.metrics import DenseMetric
from dualflat.networks.network import Model
from dualflat.numerics.arrays import Numbers, as_scalar_inside
from dualflat.numerics.control import is_concrete
from dualflat.numerics.domains import POSITIVE, check_positive, poison
from dualflat.numerics.errors import ConvergenceError
from dualflat.numerics.linalg import epsilon, matmul
from dualflat.numerics.text import show
from dualflat.solve.spaces.natural import MAX_DENSE_DIMENSION, NaturalSpace
from dualflat.solve.transformations.base import read_damping
from dualflat.solve.transformations.trust_region import in_own_units, magnitude, trust_region

_NETWORK_DAMPING = 0.1
"""The damping for a policy that is far from linear in its parameters. More keeps the step where the
quadratic model holds, but turns it towards the plain gradient.
"""


class PolicyStep(NamedTuple):
    """The result of `trpo_step`: the new parameters, and diagnostics of the step.

    Examples:
        >>> policy = lambda logits, state: dfl.Categorical(logits=logits[state])
        >>> step = dfl.trpo_step(policy, np.zeros((1, 2)), [0, 0], [0, 1], [1.0, -1.0])
        >>> print(step.failed, step.damping, step.gain > 0)
        False 0.0 True
    """

    params: PyTree
    """The new parameters."""
    kl: Array
    """The mean KL(old ‖ new) over the observations, computed exactly at the new parameters."""
    gain: Array
    """The increase of the surrogate objective: the mean of advantage × new(action) / old(action).
    """
    step_size: Array
    """The multiple of the natural gradient that was taken."""
    failed: Array
    """Whether no allowed step was found, so that the old parameters were kept."""
    damping: Array
    """The number that was added to the diagonal of the Fisher matrix."""
    residual: Array
    """The relative residual of conjugate gradients. A large one slows progress, but the limit on
    the KL still holds.
    """

    def __repr__(self) -> str:
        return show(self)


def natural_policy_gradient(
    policy: Model,
    params: PyTree,
    observations: PyTree,
    actions: Numbers,
    advantages: Numbers,
    *,
    weights: Numbers | None = None,
    damping: ArrayLike = 0.0,
) -> PyTree:
    """Return the natural policy gradient (F + damping I)⁻¹ g. It points uphill, so *add* it.

    g is the mean of advantage × ∇ log policy(action), and F is the exact Fisher matrix of the
    policy, averaged over the observations. If F is singular, the result is one of the solutions,
    which all change the policy alike to first order. Up to 500 parameters the solve is direct.
    Above that it uses conjugate gradients.

    Args:
        policy: Maps the parameters and one observation to the distribution of the action.
        params: The parameters that chose the actions, as any pytree.
        observations: An array or a pytree of arrays, with one row per time step; or `None`.
        actions: One row per time step, each shaped like a draw from the policy.
        advantages: One number per time step. They are neither centred nor scaled.
        weights: Each row's share in the means. Rows of weight 0 may hold anything.
        damping: The number to add to the diagonal of F, in the parameters' own units.

    Returns:
        The direction, shaped like `params`, with `None` for leaves that are not trained.

    Raises:
        ValueError: If the lengths differ, or an array has shape `(n, 1)` in place of `(n,)`.
        DomainError: For a NaN, a negative weight, or an action outside the policy's support. Under
            `jit` the result is NaN.
        ConvergenceError: If the solve fails, as it can for over 500 parameters without `damping`.
            Under `jit` the result is NaN.

    Examples:
        For a table of logits, the natural gradient is the table of advantages, plus a constant for
        each state.

        >>> policy = lambda logits, state: dfl.Categorical(logits=logits[state])
        >>> table = dfl.natural_policy_gradient(policy, np.zeros((1, 2)), [0, 0], [0, 1], [3., 1.])
        >>> print(f"{table[0, 0] - table[0, 1]:.4f}")
        2.0000
    """
    damping = read_damping(damping)
    parameters, batch = read_surrogate(policy, params, observations, actions, advantages, weights)
    direction = _natural_gradient(batch, damping)
    if is_concrete(direction) and not np.isfinite(direction).all():
        batch.raise_for_faults()
        raise ConvergenceError(
            "The natural gradient was not found: the Fisher matrix is too ill-conditioned for "
            f"{direction.dtype} with `damping={damping}`. Raise `damping`."
        )
    return parameters.unravel(direction)


def trpo_step(
    policy: Model,
    params: PyTree,
    observations: PyTree,
    actions: Numbers,
    advantages: Numbers,
    *,
    max_kl: ArrayLike = 0.01,
    weights: Numbers | None = None,
    damping: ArrayLike | None = None,
    max_products: int = 100,
) -> PolicyStep:
    """Take one step of trust region policy optimization (TRPO).

    The step follows the natural policy gradient until the exact mean KL(old ‖ new) is between 99%
    and 100% of `max_kl`. It is then halved until the surrogate objective has not fallen. A gradient
    of zero gives a step of zero, and is no failure.

    Args:
        policy: Maps the parameters and one observation to the distribution of the action. The
            entries of a batch, such as `Normal(means, scales)`, count as independent.
        params: The parameters that chose the actions, as any pytree. Its floating-point arrays are
            trained, and set the precision. Other leaves come back as they were.
        observations: An array or a pytree of arrays, with one row per time step; or `None`.
        actions: One row per time step, each shaped like a draw from the policy.
        advantages: One number per time step. They are neither centred nor scaled.
        max_kl: The limit on the mean KL divergence, in nats.
        weights: Each row's share in the means. Rows of weight 0 may hold anything.
        damping: The number to add to the diagonal of the Fisher matrix, which also shortens the
            step. By default it is 0, and the step is taken again with 0.1 if it fails or the policy
            is far from linear along it, as networks are.
        max_products: The most iterations of conjugate gradients.

    Returns:
        The new parameters, with the step's KL divergence and gain.

    Raises:
        ValueError: If the lengths differ, or an array has shape `(n, 1)` in place of `(n,)`.
        DomainError: For a NaN, a negative weight, or an action outside the policy's support. Under
            `jit` the step has `failed`, a NaN `gain` and the old parameters.

    Examples:
        >>> policy = lambda logits, state: dfl.Categorical(logits=logits[state])
        >>> step = dfl.trpo_step(policy, np.zeros((1, 2)), [0, 0], [0, 1], [1., -1.], max_kl=0.02)
        >>> print(f"{step.kl:.3f}", policy(step.params, 0).probs.round(2))
        0.020 [0.6 0.4]
    """
    dampings = (0.0, _NETWORK_DAMPING) if damping is None else (read_damping(damping),) * 2
    check_positive(max_products, "max_products")
    max_kl = as_scalar_inside(POSITIVE, max_kl, "`max_kl`")
    parameters, batch = read_surrogate(policy, params, observations, actions, advantages, weights)
    step = _trust_region_step(batch, max_kl, *dampings, max_products)
    if is_concrete(step) and step.failed:
        batch.raise_for_faults()
    return step._replace(params=eqx.combine(parameters.unravel(step.params), parameters.fixed))


@lazy_jit
def _natural_gradient(batch: Surrogate, damping: Array) -> Array:
    """Solve (F + damping I) v = g for flat parameters. The result is NaN if the solve fails."""
    batch, damping = batch.filled(), jnp.asarray(damping, batch.start.dtype)
    space = NaturalSpace(batch, batch.start, "straight", None, True, damping=damping)
    # Rescaling the parameters and the gradient makes the solve independent of their units.
    space, units = in_own_units(space, batch.start)
    point, gradient = batch.start / units, batch.gradient() * units
    gradient_scale = magnitude(gradient)
    gradient /= gradient_scale
    if point.size <= MAX_DENSE_DIMENSION:
        fisher = space.source.at(point).metric().dense()
        # A parameter with no effect has a row of zeros, where the solve would magnify rounding.
        fisher += jnp.diag(fisher.diagonal() == 0)
        # Damping is a multiple of the identity in the user's units, so it is added in those.
        damping_units = jnp.where(damping > 0, units, 1)
        metric = DenseMetric(fisher / damping_units / damping_units[:, None])
        direction = metric.solve(gradient / damping_units, damping=damping) / damping_units
        return poison(gradient_scale * units * direction, jnp.isfinite(fisher + damping).all())

    near = space.near(point)
    direction = near.solve(gradient, tolerance=epsilon(point) ** 0.7).solution
    # The residual is computed afresh, as the solver's estimate drifts if F is ill-conditioned.
    residual = gradient - near.lower(direction)
    error, reference = (matmul(r, near.precondition(r)) for r in (residual, gradient))
    is_solved = error <= 100 * epsilon(point) * reference
    return poison(gradient_scale * units * direction, is_solved)


@lazy_jit
def _trust_region_step(
    batch: Surrogate, max_kl: Array, damping: Array, retry_damping: Array, max_products: int
) -> PolicyStep:
    """Take the step for flat parameters, and again with `retry_damping` if the first is poor."""
    batch, point = batch.filled(), batch.start
    geometry = Geometry(lambda _chart, _point: batch)
    gradient = batch.gradient()

    def attempt(damping: Array) -> tuple[Array, PolicyStep]:
        """Return whether to retry, and the step for this damping."""
        region = trust_region(
            geometry, max_kl, matrix_free=True, damping=damping, max_products=max_products
        )
        change, state = region.update(
            -gradient, region.init(point), point, value_fn=lambda t: -batch.gain(t)
        )
        gain = jnp.where(state.step_size > 0, batch.gain(point + change), 0)
        step = PolicyStep(
            params=point + change,
            kl=state.divergence,
            gain=poison(gain, jnp.isfinite(gradient).all()),
            step_size=state.step_size,
            failed=state.failed,
            damping=damping,
            residual=state.residual,
        )
        return (state.failed | ~batch.is_nearly_linear(change)) & (damping < retry_damping), step

    # As a loop, both attempts share their compiled code.
    damping, retry_damping = jnp.array([damping, retry_damping], point.dtype)
    zero = jnp.zeros_like(damping)
    blank = PolicyStep(point, zero, zero, zero, jnp.array(True), zero, zero)
    first = jnp.array(True), blank, damping
    return jax.lax.while_loop(lambda c: c[0], lambda c: (*attempt(c[2]), retry_damping), first)[1]
