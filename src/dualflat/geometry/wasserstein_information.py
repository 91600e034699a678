"""The Wasserstein information matrix of a univariate model (Li and Zhao, 2019).

When a parameter tᵢ changes, optimal transport moves the mass at x with the velocity −∂ᵢF(x) / p(x),
where F is the distribution function. The matrix is the second moment of these velocities under p.
It is integrated in a variable s, with x(s) mapping the whole line onto the support. A *table* holds
F at the ends of *panels*: the intervals of s that adaptive quadrature has chosen for the density.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.distributions import Distribution
from dualflat.divergences.quantiles import (
    Cumulative,
    check_on_line,
    least_tail,
    per_density,
    tabulate,
)
from dualflat.execution.policy import lazy_jit
from dualflat.geometry.construction import stage
from dualflat.numerics.arrays import Numbers, as_point, map_batch
from dualflat.numerics.control import is_concrete
from dualflat.numerics.domains import poison
from dualflat.numerics.errors import ConvergenceError
from dualflat.numerics.linalg import epsilon, matmul, or_one
from dualflat.numerics.quadrature import onto, refine, tolerance
from dualflat.staging.tracing import Staged


def wasserstein_information(model: Callable[[Array], Distribution], t: Numbers) -> Array:
    """Return the Wasserstein information matrix, ∫ ∂ᵢF ∂ⱼF / p dx, where F is the cdf of p.

    It is the metric of half of `wasserstein_squared`, as the Fisher matrix is that of KL.
    `Geometry.from_metric` takes it.

    Args:
        model: A function from a parameter vector to a continuous univariate distribution p. A batch
            counts as independent observations.
        t: One parameter vector, of shape (d,).

    Returns:
        A matrix of shape (d, d). Under `jit` it is NaN in place of an error.

    Raises:
        ConvergenceError: If the integral is infinite, as for the scale of a heavy tail, or cannot
            be resolved, as between modes with almost no mass between them.

    Examples:
        Shifting a distribution moves all its mass at unit speed, whatever its scale.

        >>> print(dfl.wasserstein_information(lambda t: dfl.Normal(t[0], 3.0), [0.0]).round(6))
        [[1.]]
    """
    t = as_point(t, "`t`")

    def member(t: Array) -> Distribution:
        if not isinstance(p := model(t), Distribution):
            raise TypeError(f"The model must return a distribution, got {type(p).__name__}.")
        check_on_line(type(p), p.support)
        return p

    matrix = _information(stage(member, t), t)
    if is_concrete(matrix) and np.isnan(matrix).any():
        model(t)  # A parameter outside its domain has an error of its own.
        raise ConvergenceError(
            f"The Wasserstein information at t = {t} could not be computed. It may be infinite, "
            "as for the scale of a heavy tail, or the mass may have atoms or nearly empty gaps."
        )
    return matrix


@lazy_jit
def _information(model: Staged, t: Array) -> Array:
    """Return the matrix summed over the model's batch, or NaN if it is not resolved."""
    p, tangents = model(t), jax.jacfwd(model)(t)
    matrices = map_batch(_information_of_member, p.batch_shape, p, tangents, chunk=16)
    return matrices.reshape(-1, t.size, t.size).sum(0)


def _information_of_member(p: Distribution, tangents: Distribution) -> Array:
    """Return the matrix for one distribution, whose `tangents` have a last axis of parameters."""
    fixed, directions = jax.lax.stop_gradient((p, tangents))
    table = tabulate(fixed)
    first = table.panels.flat_rule()
    rough = _weighted_velocities(fixed, directions, table, first.nodes)[0]
    rough *= jnp.exp(first.log_weights / 2)
    units = or_one(jnp.sum(rough**2, axis=1))[:, None]

    # The panels were chosen for the density. They are refined for the integrand too, with each
    # parameter's part scaled to a total of 1.
    def log_integrand(s: Array) -> Array:
        squares = _weighted_velocities(fixed, directions, table, s.ravel())[0] ** 2 / units
        return jnp.log(squares.sum(0) + jnp.exp(table.density(s.ravel()))).reshape(s.shape)

    panels, error = refine(table.panels, log_integrand)
    rule = panels.flat_rule()
    velocities, noise, tails = _weighted_velocities(p, tangents, table, rule.nodes)
    root, noise = (a * jnp.exp(rule.log_weights / 2) for a in (velocities, noise))
    # Beside rounding, the part of the integral that lies in the outermost tails counts as error.
    errors = noise**2 + jnp.where(tails < least_tail(p) ** 0.8, root**2, 0)
    is_resolved = (errors.sum(1) <= tolerance(root) * jnp.sum(root**2, axis=1)).all()
    return poison(matmul(root, root.T), table.is_complete & is_resolved & (error < tolerance(root)))


@lazy_jit
def _weighted_velocities(
    p: Distribution, tangents: Distribution, like: Cumulative, s: Array
) -> tuple[Array, Array, Array]:
    """Return the mass's velocity at the nodes s for each tangent, times the root of the density.

    The other two results are its rounding error, and the probability of the nearer tail at each
    node. `like` is a table of the distribution function, whose panels are reused.
    """

    def measure(p: Distribution) -> tuple[tuple[Array, ...], tuple[Cumulative, Array]]:
        """Return the nearer tail, signed to change as F does, x(s), and F at the panels' ends."""
        table = tabulate(p, like)
        cell, is_upper = table.locate(s)
        tails = table.tail(s, cell, is_upper)
        is_used = (tails > least_tail(p)) & ~table.panels.is_outer[cell]
        images = table.density.image(jnp.where(is_used, s, table.density.mode))
        return (jnp.where(is_upper, -tails, tails), images, table.below), (table, is_used)

    def along(tangent: Distribution) -> tuple[Array, Array, Array]:
        (signed, *_), (d_tail, d_position, d_cumulative), (table, is_used) = jax.jvp(
            measure, (p,), (tangent,), has_aux=True
        )
        safe = jnp.where(is_used, s, table.density.mode)
        logs = table.density(safe)
        dx_ds = jnp.exp(onto(table.density.bounds, safe)[1])
        dx_ds *= jnp.where(table.density.is_reversed, -1, 1)
        # Mass moves with the point x(s) itself, and relative to it by −∂F / p.
        velocity = d_position * jnp.exp(logs / 2) - dx_ds * per_density(d_tail, logs, 0.5)
        # Between distant modes, the tail's derivative is a small difference of larger terms.
        rounding = 16 * epsilon(s) * jnp.abs(d_cumulative).max() * jnp.abs(signed)
        noise = jax.lax.stop_gradient(dx_ds * rounding * jnp.exp(-logs / 2))
        return jnp.where(is_used, velocity, 0), jnp.where(is_used, noise, 0), jnp.abs(signed)

    return jax.vmap(along, -1, (0, 0, None))(tangents)
