"""Natural policy gradient and trust region policy optimization (TRPO), for a batch of steps."""

from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from dualflat.distributions import Distribution, kl
from dualflat.fisher.network import Model, split_parameters
from dualflat.fitting.data import check_data, check_some_weight, read_data, to_device
from dualflat.fitting.dataset import as_table
from dualflat.fitting.model import check_indices, stage_model, with_index_faults
from dualflat.fitting.parameters import Parameters, read_parameters
from dualflat.geometry import Geometry
from dualflat.geometry.local import Local
from dualflat.geometry.sources import FamilySource, Source
from dualflat.metrics import DenseMetric, MatrixFreeMetric
from dualflat.numerics.arrays import Numbers, as_array, as_weights, stand_in
from dualflat.numerics.domains import POSITIVE, REAL, poison
from dualflat.numerics.errors import ConvergenceError, DomainError
from dualflat.numerics.linalg import epsilon, generic, matmul
from dualflat.numerics.text import show
from dualflat.numerics.tracing import Staged, is_concrete
from dualflat.optim.natural import MAX_DENSE_DIMENSION, NaturalSpace
from dualflat.optim.transformations import check_positive, magnitude, read_damping, trust_region

_NETWORK_DAMPING = 0.1


class PolicyStep(NamedTuple):
    """What `trpo_step` did."""

    params: PyTree
    """The new parameters."""
    kl: Array
    """The true mean KL(old ‖ new) over the observations."""
    gain: Array
    """The rise of the surrogate, which is the mean of advantage × new(action) / old(action)."""
    step_size: Array
    """The multiple of the natural gradient that was taken."""
    failed: Array
    """Whether no allowed step was found, so that the old parameters were kept."""
    damping: Array
    """What was added to the Fisher matrix's diagonal."""
    residual: Array
    """The relative error that the solve for the natural gradient left. It only slows progress."""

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
    """(F + damping I)⁻¹ g, the direction in which to *add* to the parameters.

    g is the mean of advantage × ∇ log policy(action), and F the mean Fisher matrix of the policy
    at the observations. If F is singular this is one of the solutions, which all change the policy
    alike to first order. The result is shaped like `params`, with `None` for leaves that are not
    trained. The arguments are those of `trpo_step`.

    Raises:
        DomainError: For missing or impossible data. Under `jit` the result is NaN.
        ConvergenceError: If the solve fails, as it can for over 500 parameters without `damping`.
            Under `jit` the result is NaN.
    """
    damping = read_damping(damping)
    parameters, batch = _read(policy, params, observations, actions, advantages, weights)
    direction = _direction(batch, damping)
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
    """A step along the natural policy gradient, whose true mean KL(old ‖ new) is at most `max_kl`.

    It goes as far as the quadratic model of the KL allows, and is halved until it obeys the limit
    and does not lower the surrogate. A gradient of zero gives a step of zero, and is no failure.

    ```python
    policy = lambda logits, state: dfl.Categorical(logits=logits[state])
    step = dfl.trpo_step(policy, jnp.zeros((2, 3)), [0, 0, 1], [2, 1, 0], [1.0, -1.0, 0.5])
    step.params, step.kl, step.gain, step.failed
    ```

    Args:
        policy: Maps the parameters and one observation to the distribution of the action.
        params: Those that chose the actions, as any pytree. Its floating-point arrays are trained.
        observations: An array or a pytree of them, with one row per step; or `None`.
        actions: One row per step, each shaped like a draw from the policy.
        advantages: One number per step. They are neither centred nor scaled.
        max_kl: The limit, in nats.
        weights: Each row's share in the means. Rows of weight 0 may hold anything.
        damping: What to add to the Fisher matrix's diagonal. By default it is 0, and the step is
            taken again with 0.1 if the policy is far from linear along it, as networks are.
        max_products: The most steps of conjugate gradients.

    Raises:
        DomainError: For missing or impossible data. Under `jit` the step fails, and `gain` is NaN.
    """
    dampings = (0.0, _NETWORK_DAMPING) if damping is None else (read_damping(damping),) * 2
    check_positive(max_products, "max_products")
    if np.ndim(max_kl):
        raise ValueError(f"`max_kl` must be a scalar, got shape {np.shape(max_kl)}.")
    max_kl = POSITIVE.guard(as_array(max_kl, "`max_kl`"), "`max_kl`")
    parameters, batch = _read(policy, params, observations, actions, advantages, weights)
    step = _step(batch, max_kl, *dampings, max_products)
    if is_concrete(step) and step.failed:
        batch.raise_for_faults()
    return step._replace(params=eqx.combine(parameters.unravel(step.params), parameters.fixed))


class _Batch(Source):
    """The surrogate and the geometry of the mean KL, as functions of flat parameters."""

    policy: Staged
    start: Array
    observations: PyTree
    actions: Array
    advantages: Array
    weights: Array
    """With sum 1."""

    def filled(self) -> "_Batch":
        x, y, z = stand_in((self.observations, self.actions, self.advantages), self.weights)
        return replace(self, observations=x, actions=y, advantages=z)

    def predict(self, point: Array) -> Distribution:
        return jax.vmap(lambda x, _: self.policy(point, x))(self.observations, self.weights)

    def at(self, point: Array, replica: int = 0) -> Local:
        def chart(t: Array) -> Distribution:
            return jax.tree.map(lambda a: _scale_tangent(a, self.weights**0.5), self.predict(t))

        return FamilySource(chart).at(point, replica)

    def divergence(self, a: Array, b: Array) -> Array:
        return matmul(self.weights, _row_sums(kl(self.predict(a), self.predict(b))))

    def contains(self, point: Array) -> Array:
        return FamilySource(self.predict).contains(point)

    def log_probs(self, point: Array) -> Array:
        return _row_sums(self.predict(point).log_prob(self.actions))

    def gain(self, point: Array) -> Array:
        changes = jnp.expm1(self.log_probs(point) - self.log_probs(self.start))
        return matmul(self.weights * self.advantages, changes)

    def gradient(self) -> Array:
        """Of the surrogate, at the start. NaN if the data are bad."""
        logs, pull = jax.vjp(self.log_probs, self.start)
        terms = self.weights * self.advantages
        scrambled = terms * generic(terms.shape, terms.dtype)
        gradient, typical = jax.vmap(pull)(jnp.stack([terms, scrambled]))[0]
        # If the terms cancel, what is left is rounding, which a step would blow up to the limit.
        is_noise = jnp.abs(gradient).max() < 32 * epsilon(terms) * jnp.abs(typical).max()
        is_sound = jnp.isfinite(logs + terms).all() & jnp.isfinite(typical).all()
        for leaf in jax.tree.leaves(self.observations):
            is_sound &= ~jnp.isnan(leaf).any()
        return poison(jnp.where(is_noise, 0, gradient), is_sound)

    def is_nearly_linear(self, change: Array) -> Array:
        """Whether the distributions' velocity changes by less than half along a step."""
        p, before = jax.jvp(self.predict, (self.start,), (change,))
        _, after = jax.jvp(self.predict, (self.start + change,), (change,))
        bend = jax.tree.map(jnp.subtract, after, before)
        speed, drift = (matmul(self.weights, _row_sums(p.inner(v, v))) for v in (before, bend))
        return 4 * drift <= speed

    def raise_for_faults(self) -> None:
        filled, used = self.filled(), np.asarray(self.weights) > 0
        logs = np.asarray(filled.log_probs(self.start))
        for row in np.flatnonzero(used & ~np.isfinite(logs))[:1]:
            if np.isnan(logs[row]):
                raise DomainError(
                    f"The policy gives no valid distribution for the observation in row {row}: a "
                    "parameter of it is not finite, or lies outside its domain."
                )
            raise DomainError(
                f"The action {self.actions[row]} in row {row} is outside the policy's support, or "
                f"on its edge: its log-probability is {logs[row]}."
            )
        if not np.isfinite(filled.gradient()).all():
            raise DomainError(
                "The policy's gradient is not finite. Look for an infinite observation, or for a "
                "root, norm or logarithm taken at 0."
            )


def _row_sums(values: Array) -> Array:
    """The entries of an action are independent, so log-probabilities and divergences add."""
    return values.sum(range(1, values.ndim))


@jax.custom_jvp
def _scale_tangent(rows: Array, factors: Array) -> Array:
    """The same rows, with derivatives times `factors`. Their squares then weigh the metric."""
    return rows


_scale_tangent.defjvps(lambda tangent, _, rows, factors: (tangent.T * factors).T, None)


@jax.jit
def _direction(batch: _Batch, damping: Array) -> Array:
    batch, point, damping = batch.filled(), batch.start, jnp.asarray(damping, batch.start.dtype)
    unit = magnitude(gradient := batch.gradient())
    gradient /= unit
    if point.size <= MAX_DENSE_DIMENSION:
        fisher = MatrixFreeMetric(batch.at(point).operator(), point.size, point.dtype).dense()
        # The solve is blind to units, so it would trust a coordinate whose length is only rounding.
        seen = (fisher.diagonal() > (8 * epsilon(point)) ** 2 * fisher.max()) | (damping > 0)
        direction = DenseMetric(fisher * seen * seen[:, None]).solve(gradient, damping=damping)
        return poison(unit * direction, jnp.isfinite(fisher + damping).all())

    near = NaturalSpace(batch, point, "straight", None, True, damping=damping).near(point)
    direction = near.solve(gradient, tolerance=epsilon(point) ** 0.7).solution
    # The residual is computed afresh, as the solver's own drifts in an ill-conditioned problem.
    left, whole = (
        matmul(r, near.precondition(r)) for r in (gradient - near.lower(direction), gradient)
    )
    return poison(unit * direction, left <= 100 * epsilon(point) * whole)


@jax.jit
def _step(
    batch: _Batch, max_kl: Array, damping: Array, fallback: Array, max_products: int
) -> PolicyStep:
    batch, point = batch.filled(), batch.start
    geometry, gradient = Geometry(lambda _chart, _point: batch), batch.gradient()

    def attempt(damping: Array) -> tuple[Array, PolicyStep]:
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
        return (state.failed | ~batch.is_nearly_linear(change)) & (damping < fallback), step

    # As a loop, both attempts share their compiled code.
    damping, fallback = jnp.array([damping, fallback], point.dtype)
    zero = jnp.zeros_like(damping)
    blank = PolicyStep(point, zero, zero, zero, jnp.array(True), zero, zero)
    first = jnp.array(True), blank, damping
    return jax.lax.while_loop(lambda c: c[0], lambda c: (*attempt(c[2]), fallback), first)[1]


def _read(
    policy: Model,
    params: PyTree,
    observations: PyTree,
    actions: Numbers,
    advantages: Numbers,
    weights: Numbers | None,
) -> tuple[Parameters, _Batch]:
    trained, fixed = split_parameters(params)
    dtype = jnp.result_type(jnp.float32, *(leaf.dtype for leaf in jax.tree.leaves(trained)))
    parameters = read_parameters(trained, dtype)._replace(fixed=fixed)

    def flat_policy(point: Array, observation: PyTree) -> Distribution:
        stored = jax.tree.map(_rounded, parameters.unravel(point), trained)
        p = policy(parameters.complete(stored), observation)
        if not isinstance(p, Distribution):
            raise TypeError(
                f"The policy must return a dualflat distribution, got {type(p).__name__}. Wrap the "
                "network's output, as in `dualflat.Categorical(logits=output)`."
            )
        if (shape := (len(data.y), *p.batch_shape, *p.event_shape)) != data.y.shape:
            raise ValueError(
                f"`actions` must have shape {shape}, got {data.y.shape}: for one observation, the "
                f"policy returned a {type(p).__name__} whose draws have shape {shape[1:]}."
            )
        return p

    data = check_data(read_data(observations, actions, weights, ("observations", "actions")))
    staged, example = stage_model(flat_policy, parameters.start, data)
    check_indices(staged, parameters.start, example, data)
    table = with_index_faults(staged, parameters.start, as_table(data, example, dtype))
    check_some_weight(table.count)
    x, y = table.x, table.y
    advantages = as_array(advantages, "`advantages`")
    if advantages.shape != (len(y),):
        raise ValueError(
            f"`advantages` must have shape ({len(y)},), one for each action, got "
            f"{advantages.shape}."
        )
    if is_concrete((advantages, data.weights)):
        REAL.check(np.where(data.used_rows(), advantages, 0), "`advantages`")
    shares = as_weights(table.weights, len(y), parameters.start).astype(dtype)
    batch = _Batch(staged, parameters.start, x, y, to_device(advantages, dtype), shares)

    def unravel(point: Array) -> PyTree:
        return jax.tree.map(lambda a, old: a.astype(old.dtype), parameters.unravel(point), trained)

    return parameters._replace(unravel=unravel), batch


def _rounded(value: Array, like: Array) -> Array:
    """As a narrower leaf will store it, so that the limit is checked on what is returned."""
    if value.dtype == like.dtype:
        return value
    bits = jnp.finfo(like.dtype)
    stored = jax.lax.reduce_precision(value, bits.nexp, bits.nmant)
    return value + jax.lax.stop_gradient(stored - value)
