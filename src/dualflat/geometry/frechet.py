"""The Fréchet mean, or Riemannian centre of mass, in the Fisher-Rao distance.

It is found by natural gradient descent with Barzilai and Borwein's step size, and is differentiated
implicitly.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from dualflat.data.weights import read_shares
from dualflat.distributions import Distribution, ExponentialFamily
from dualflat.distributions.flat import check_same_family
from dualflat.distributions.validity import is_invalid_member
from dualflat.execution.policy import lazy_jit
from dualflat.geometry.centroids import centred
from dualflat.geometry.family_distances import squared_distance
from dualflat.geometry.fisher_rao import check_one_axis, in_solver_precision, take_members
from dualflat.geometry.pullback import fisher_frame
from dualflat.numerics.arrays import Numbers, average
from dualflat.numerics.control import is_concrete, select
from dualflat.numerics.derivatives import solve_linear
from dualflat.numerics.domains import poison
from dualflat.numerics.errors import ConvergenceError, check_size
from dualflat.numerics.linalg import matmul
from dualflat.numerics.tolerances import acceptance_tolerance, rounding_tolerance, solve_tolerance

D = TypeVar("D", bound=Distribution)

_MAX_STEPS = 500
"""The most steps of the descent, counting rejected ones. It bounds the time of a failure."""


def frechet_mean(
    members: D,
    *,
    weights: Numbers | None = None,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> D:
    """Return the member c that minimises Σ wᵢ `fisher_rao_distance`(c, membersᵢ)².

    Args:
        members: A distribution with one batch axis.
        weights: A nonnegative weight wᵢ for each member. By default they are equal.
        dtype: The precision, as for `fisher_rao_distance`.
        throw: Whether a failed solve raises an error. If not, and under `jit`, it gives NaN.

    Returns:
        One member of the same family.

    Raises:
        ConvergenceError: If no mean is found, as when it lies on the edge of the family.

    Examples:
        The mean of Poisson distributions averages the square roots of their rates.

        >>> print(dfl.frechet_mean(dfl.Poisson([1, 25])).rate.round(6))
        9.0
    """
    check_one_axis(members)
    (members,) = in_solver_precision((members,), dtype)
    weights = read_shares(weights, members.batch_shape[0], members.dtype)
    first = take_members(members, 0)
    if isinstance(members, ExponentialFamily):
        members = check_same_family(first, members)
    mean = _solve_mean(members, weights)
    if throw and is_concrete(mean) and is_invalid_member(mean):
        raise ConvergenceError(
            "The Fréchet mean was not found. It may lie on the edge of the family."
        )
    return mean


def _free_coordinates(members: Any, weights: Array) -> tuple[Callable[[Array], Any], Array]:
    """Return a map from a vector to a member of the family, and a first guess at the mean.

    The vector holds the natural parameters, or else the location and the logarithms of the others.
    """
    if isinstance(members, ExponentialFamily):
        start = members.m_average(weights)
        return start.with_natural, start.natural
    parameters = members.parameters

    def chart(t: Array) -> Any:
        pairs = zip(parameters, t, strict=True)
        return type(members)(**{name: z if name == "loc" else jnp.exp(z) for name, z in pairs})

    free = [a if name == "loc" else jnp.log(a) for name, a in parameters.items()]
    return chart, jnp.stack([average(a, weights) for a in free])


class _Descent(NamedTuple):
    """The state of natural gradient descent on half the weighted sum of squared distances."""

    point: Array
    cost: Array
    gradient: Array
    direction: Array
    """The natural gradient."""
    rate: Array
    """The step size."""
    steps: Array


@lazy_jit
def _solve_mean(members: Any, weights: Array) -> Any:
    """Return the Fréchet mean of checked members, or NaN if the descent does not converge."""
    members, restore = centred(members, weights)
    chart, start = _free_coordinates(members, weights)
    check_size(start.size, start.size, "The metric", "Use `centroid`.")

    def cost(t: Array) -> Array:
        c = chart(t)
        squares = jax.vmap(squared_distance, (None, 0))(c, members)
        return poison(matmul(weights, squares) / 2, ~is_invalid_member(c))

    def norm(now: _Descent) -> Array:
        return jnp.sqrt(jnp.sum(now.gradient * now.direction))

    def step(now: _Descent) -> _Descent:
        """Try a step. If it is no improvement, stay and halve the rate."""
        point = now.point - now.rate * now.direction
        value, gradient = jax.value_and_grad(cost)(point)
        frame = fisher_frame(chart, point)
        direction = matmul(frame, matmul(gradient, frame))
        secant_curvature = jnp.sum((now.gradient - gradient) * now.direction)
        # The rate 1 is exact in a flat space. A cap of 4 guards against a curvature near 0.
        rate = jnp.minimum(now.rate * norm(now) ** 2 / secant_curvature, 4)
        rate = jnp.where(secant_curvature > 0, rate, 1)
        new = _Descent(point, value, gradient, direction, rate, now.steps + 1)
        # Near the minimum the cost is level to rounding, and only the gradient shows progress.
        is_level = value < now.cost * (1 + rounding_tolerance(start))
        is_better = (value < now.cost) | (is_level & (norm(new) < norm(now)))
        retry = now._replace(rate=now.rate / 2, steps=now.steps + 1)
        return select(is_better & jnp.isfinite(norm(new)), new, retry)

    def unfinished(now: _Descent) -> Array:
        is_solved = norm(now) <= solve_tolerance(start) * jnp.sqrt(now.cost)
        can_go_on = (now.rate > 1e-9) & (now.steps < _MAX_STEPS) & (now.cost < jnp.inf)
        return (now.steps == 0) | (~is_solved & can_go_on)

    def descend(_: Any, start: Array) -> Array:
        zero, one = jnp.zeros_like(start), jnp.ones((), start.dtype)
        # The first step has length 0, and only evaluates the cost and its gradient at the start.
        first = _Descent(start, jnp.inf * one, zero, zero, one, jnp.int32(0))
        last = jax.lax.while_loop(unfinished, step, first)
        is_stationary = norm(last) <= acceptance_tolerance(start) * (1 + jnp.sqrt(last.cost))
        return poison(last.point, (last.cost < jnp.inf) & is_stationary)

    return restore(chart(jax.lax.custom_root(jax.grad(cost), start, descend, solve_linear)))
