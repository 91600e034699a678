"""The surrogate objective of TRPO and the Fisher metric of a policy, on one batch of data.

The surrogate is the mean of advantage × new(action) / old(action) (Schulman et al., 2015).
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.data.dataset import as_table
from dualflat.data.parameters import Parameters, check_trainable, read_parameters, split_parameters
from dualflat.data.reader import check_data, read_data, to_device
from dualflat.data.row_functions import check_indices, nan_weights_for_bad_indices
from dualflat.data.weights import read_shares
from dualflat.distributions import Distribution, kl
from dualflat.fitting.model import stage_model
from dualflat.geometry.local import LocalGeometry
from dualflat.geometry.sources import FamilySource, Source
from dualflat.networks.network import Model, check_prediction
from dualflat.numerics.arrays import Numbers, as_array, fill_zero_weight_rows
from dualflat.numerics.control import is_concrete
from dualflat.numerics.domains import REAL, poison
from dualflat.numerics.errors import DomainError
from dualflat.numerics.krylov import probe_outputs
from dualflat.numerics.linalg import epsilon, matmul
from dualflat.staging.tracing import Staged


class Surrogate(Source):
    """The surrogate objective and the mean KL divergence, as functions of the flat parameters."""

    policy: Staged
    """Maps the flat parameters and one observation to the distribution of the action."""
    start: Array
    """The flat parameters of the old policy, which chose the actions."""
    observations: PyTree
    actions: Array
    advantages: Array
    weights: Array
    """The rows' weights, which sum to 1."""

    def filled(self) -> "Surrogate":
        """Return a copy whose rows of weight 0, which may hold NaN, are replaced by a used row."""
        x, y, z = fill_zero_weight_rows(
            (self.observations, self.actions, self.advantages), self.weights
        )
        return replace(self, observations=x, actions=y, advantages=z)

    def predict(self, point: Array) -> Distribution:
        """Return the batch of the actions' distributions, with one member for each row."""
        return jax.vmap(lambda x, _: self.policy(point, x))(self.observations, self.weights)

    def at(self, point: Array, replica: int = 0) -> LocalGeometry:
        """Return the local geometry, whose metric is the weighted mean of the Fisher metrics."""

        def chart(t: Array) -> Distribution:
            return jax.tree.map(lambda a: _scale_tangent(a, self.weights**0.5), self.predict(t))

        return FamilySource(chart).at(point, replica)

    def divergence(self, a: Array, b: Array) -> Array:
        """Return the weighted mean of KL(policy at a ‖ policy at b)."""
        return matmul(self.weights, _row_sums(kl(self.predict(a), self.predict(b))))

    def contains(self, point: Array) -> Array:
        """Whether the policy gives a valid distribution for every observation."""
        return FamilySource(self.predict).contains(point)

    def log_probs(self, point: Array) -> Array:
        """Return the log-probability of each row's action."""
        return _row_sums(self.predict(point).log_prob(self.actions))

    def gain(self, point: Array) -> Array:
        """Return the increase of the surrogate objective from `start` to `point`."""
        changes = jnp.expm1(self.log_probs(point) - self.log_probs(self.start))
        return matmul(self.weights * self.advantages, changes)

    def gradient(self) -> Array:
        """Return the surrogate's gradient at the start, or NaN if the data are bad."""
        logs, pullback = jax.vjp(self.log_probs, self.start)
        terms = self.weights * self.advantages
        gradient = pullback(terms)[0]
        response = probe_outputs(lambda v: pullback(terms * v)[0], terms)
        # If the terms cancel, what is left is rounding, which a step would scale to `max_kl`.
        rounding = jnp.maximum(epsilon(terms) * response.size, response.rounding)
        has_cancelled = (response.is_lost | (jnp.abs(gradient) <= 32 * rounding)).all()
        is_noise = response.is_lost | has_cancelled  # The first marks parameters without effect.
        is_valid = jnp.isfinite(logs + terms).all() & jnp.isfinite(response.size).all()
        for leaf in jax.tree.leaves(self.observations):
            is_valid &= ~jnp.isnan(leaf).any()
        return poison(jnp.where(is_noise, 0, gradient), is_valid)

    def is_nearly_linear(self, change: Array) -> Array:
        """Whether the distributions' velocity changes by less than half along a step."""
        p, before = jax.jvp(self.predict, (self.start,), (change,))
        _, after = jax.jvp(self.predict, (self.start + change,), (change,))

        def squared_norm(velocity: Distribution) -> Array:
            return matmul(self.weights, _row_sums(p.inner(velocity, velocity)))

        return 4 * squared_norm(jax.tree.map(jnp.subtract, after, before)) <= squared_norm(before)

    def raise_for_faults(self) -> None:
        """Raise a `DomainError` that names the cause, if bad data have made the gradient NaN."""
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
    """Sum over the entries of each action. They are independent, so log-probabilities add."""
    return values.sum(range(1, values.ndim))


@jax.custom_jvp
def _scale_tangent(rows: Array, factors: Array) -> Array:
    """Return the rows unchanged, but scale their derivatives. A metric gets weights `factors`²."""
    return rows


_scale_tangent.defjvps(lambda tangent, _, rows, factors: (tangent.T * factors).T, None)


def read_surrogate(
    policy: Model,
    params: PyTree,
    observations: PyTree,
    actions: Numbers,
    advantages: Numbers,
    weights: Numbers | None,
) -> tuple[Parameters, Surrogate]:
    """Check the arguments of `trpo_step`, and return the flattened parameters and the batch."""
    trained, fixed = split_parameters(params)
    check_trainable(jax.tree.leaves(trained))
    dtype = jnp.result_type(jnp.float32, *(leaf.dtype for leaf in jax.tree.leaves(trained)))
    parameters = read_parameters(trained, dtype)._replace(fixed=fixed)

    def flat_policy(point: Array, observation: PyTree) -> Distribution:
        stored = jax.tree.map(_rounded, parameters.unravel(point), trained)
        p = policy(parameters.complete(stored), observation)
        check_prediction(p, "policy")
        if (shape := (len(data.y), *p.batch_shape, *p.event_shape)) != data.y.shape:
            raise ValueError(
                f"`actions` must have shape {shape}, got {data.y.shape}: for one observation, the "
                f"policy returned a {type(p).__name__} whose draws have shape {shape[1:]}."
            )
        return p

    names, beside = ("observations", "actions"), {"`advantages`": advantages}
    data = check_data(read_data(observations, actions, weights, names, dtype, beside=beside))
    staged, example = stage_model(flat_policy, parameters.start, data)
    check_indices(staged, parameters.start, example, data)
    table = nan_weights_for_bad_indices(staged, parameters.start, as_table(data, example, dtype))
    x, y = table.x, table.y
    advantages = as_array(advantages, "`advantages`")
    if advantages.shape != (len(y),):
        raise ValueError(
            f"`advantages` must have shape ({len(y)},), one for each action, got "
            f"{advantages.shape}."
        )
    if is_concrete((advantages, data.weights)):
        REAL.check(np.where(data.used_rows(), advantages, 0), "`advantages`")
    shares = read_shares(table.weights, len(y), parameters.start).astype(dtype)
    batch = Surrogate(staged, parameters.start, x, y, to_device(advantages, dtype), shares)

    def unravel(point: Array) -> PyTree:
        return jax.tree.map(lambda a, old: a.astype(old.dtype), parameters.unravel(point), trained)

    return parameters._replace(unravel=unravel), batch


def _rounded(value: Array, like: Array) -> Array:
    """Round a value to the dtype of `like`, and keep its derivative.

    A leaf of low precision is rounded when it is returned, so the KL limit must hold after that.
    """
    if value.dtype == like.dtype:
        return value
    bits = jnp.finfo(like.dtype)
    stored = jax.lax.reduce_precision(value, bits.nexp, bits.nmant)
    return value + jax.lax.stop_gradient(stored - value)
