"""The sided and symmetrised centroids of a Bregman divergence (Nielsen and Nock, 2009).

A Bregman divergence is not symmetric, so a centroid c depends on the side on which it stands. The
right centroid is the mean of the points, and the left one is their mean in the dual coordinates.
The symmetrised, or Jeffreys, centroid depends on the points only through those two.
"""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.data.weights import read_shares
from dualflat.distributions import ExponentialFamily, VonMises
from dualflat.distributions.base import moved
from dualflat.distributions.flat import F
from dualflat.distributions.validity import is_invalid_member
from dualflat.execution.policy import lazy_jit
from dualflat.geometry.pullback import natural_frame
from dualflat.numerics.arrays import Numbers, average, map_batch
from dualflat.numerics.control import is_concrete
from dualflat.numerics.domains import poison
from dualflat.numerics.errors import ConvergenceError, DomainError, check_size
from dualflat.numerics.frames import common_index
from dualflat.numerics.linalg import matmul
from dualflat.numerics.newton import solve_gradient
from dualflat.potentials import Potential
from dualflat.potentials.base import as_potential, to_point, to_vector

Side = Literal["left", "right", "jeffreys"]


def centroid(members: F, *, weights: Numbers | None = None, side: Side = "right") -> F:
    """Return the distribution c with the least total KL divergence to or from some members.

    Args:
        members: A batch from an exponential family. The first batch axis is averaged over.
        weights: A nonnegative weight wᵢ for each member. By default they are equal.
        side: Where c stands in the sum that it minimises. "right" is Σ wᵢ KL(pᵢ ‖ c), which
            averages the expectation parameters and covers every member. "left" is Σ wᵢ KL(c ‖ pᵢ),
            which averages the natural parameters and is narrower. "jeffreys" is the sum of both,
            and is found by Newton's method.

    Returns:
        A member of the same family, without the first batch axis.

    Raises:
        DomainError: If the members differ in a fixed parameter, such as `total_count`.
        ConvergenceError: If no centroid is found, as for members on the edge of the family.

    Examples:
        For Poisson rates, the two sides give the arithmetic and the geometric mean.

        >>> members = dfl.Poisson([1.0, 9.0])
        >>> right, left = dfl.centroid(members), dfl.centroid(members, side="left")
        >>> print(right.rate.round(6), left.rate.round(6))
        5.0 3.0
    """
    if not isinstance(members, ExponentialFamily) or not members.batch_shape:
        raise TypeError(f"`members` must be a batch from an exponential family, got {members}.")
    for name, value in members.fixed_parameters.items():
        if is_concrete(value) and (value != value[0]).any():
            raise DomainError(f"`{name}` must be the same for all members, got {value}.")
    weights = read_shares(weights, members.batch_shape[0], members.dtype)
    centre = _centroid_of_members(members, weights, _check_side(side))
    _raise_if_failed(is_invalid_member(centre), side)
    return centre


def bregman_centroid(
    potential: Potential, points: Numbers, *, weights: Numbers | None = None, side: Side = "right"
) -> Array:
    """Return the point c with the least total Bregman divergence B to or from some points.

    Args:
        potential: The convex potential of B.
        points: The points xᵢ, along the first axis.
        weights: A nonnegative weight wᵢ for each point. By default they are equal.
        side: "right" minimises Σ wᵢ B(xᵢ, c), "left" Σ wᵢ B(c, xᵢ), and "jeffreys" their sum.

    Returns:
        The centroid, with the shape of one point.

    Raises:
        DomainError: If a point lies outside the potential's domain.
        ConvergenceError: If no centroid is found, as for points on the edge of the domain.

    Examples:
        For Burg's entropy −log x, the left centroid is the harmonic mean.

        >>> print(dfl.bregman_centroid(dfl.potentials.Burg(), [[2.0], [6.0]], side="left").round(6))
        [3.]
    """
    potential = as_potential(potential)
    common_index({"`points`": points, "`weights`": weights})
    potential, (points,) = potential._read(points=points)
    if points.ndim != potential.domain.ndim + 1:
        raise ValueError(f"`points` must have one batch axis, got shape {points.shape}.")
    potential(points)  # Refuses points outside the domain.
    centre = _centroid_of_points(
        potential, points, read_shares(weights, len(points), points), _check_side(side)
    )
    _raise_if_failed(jnp.isnan(centre), side)
    return centre


def _check_side(side: Side) -> Side:
    if side not in ("left", "right", "jeffreys"):
        raise ValueError(f'`side` must be "left", "right" or "jeffreys", got {side!r}.')
    return side


def _raise_if_failed(failed: Array, side: Side) -> None:
    if is_concrete(failed) and np.asarray(failed).any():
        raise ConvergenceError(
            f"The {side} centroid was not found. Some of the points may lie on the edge of the "
            "domain."
        )


@lazy_jit
def _centroid_of_members(members: F, weights: Array, side: Side) -> F:
    """Return the centroid of a checked batch of distributions, or NaN if none is found."""
    if side == "right":
        return members.m_average(weights)
    if side == "left":
        return members.e_average(weights)
    members, restore = centred(members, weights)
    right = members.m_average(weights)
    left = members.e_average(weights)
    return restore(map_batch(_jeffreys_member, right.batch_shape, right, left))


def centred(members: Any, weights: Array) -> tuple[Any, Callable[[Any], Any]]:
    """Return the members shifted to lie around 0, and the function that shifts a result back.

    Far from 0, the natural parameters of a location family lose the digits that a solver needs.
    """
    if "loc" not in members.domains or isinstance(members, VonMises):
        return members, lambda centre: centre
    origin = jax.lax.stop_gradient(average(members.loc, weights))
    return moved(members, -origin), lambda centre: moved(centre, origin)


def _jeffreys_member(right: F, left: F) -> F:
    """Return the Jeffreys centroid c, from the right and the left centroids.

    It minimises KL(right ‖ c) + KL(c ‖ left), in coordinates z that whiten the Fisher metric.
    """
    start = jax.lax.stop_gradient((right.natural + left.natural) / 2)
    check_size(start.size, start.size, "The metric", 'Use the side "left" or "right".')
    frame = natural_frame(left.with_natural(start), jnp.eye(start.size, dtype=start.dtype))

    def cost(z: Array) -> Array:
        c = left.with_natural(start + matmul(frame, z))
        # The solver judges rounding by the cost's size, which the 1 keeps away from 0.
        return poison(1 + right.kl_to(c) + c.kl_to(left), ~is_invalid_member(c))

    zero = jnp.zeros_like(start)
    z, _ = solve_gradient(cost, zero, zero, convex=False)
    return left.with_natural(start + matmul(frame, z))


@lazy_jit
def _centroid_of_points(potential: Potential, points: Array, weights: Array, side: Side) -> Array:
    """Return the centroid of checked points, or NaN if none is found."""
    right = average(points, weights)
    if side == "right":
        return right
    dual, dual_mean = potential.conjugate, average(potential._gradient(points), weights)
    if side == "left":
        return dual._gradient(dual_mean)
    if potential.is_constrained:  # The same problem has no constraint in the dual coordinates.
        return dual._gradient(_jeffreys_point(dual, dual_mean, potential._gradient(right)))
    return _jeffreys_point(potential, right, dual._gradient(dual_mean))


def _jeffreys_point(potential: Potential, right: Array, left: Array) -> Array:
    """Return the c that minimises B(right, c) + B(c, left), by Newton's method."""

    def cost(z: Array) -> Array:
        c = to_point(z, right.shape)
        return potential._divergence(right, c) + potential._divergence(c, left)

    start = to_vector((right + left) / 2)
    z, _ = solve_gradient(cost, jnp.zeros_like(start), start, convex=False)
    return to_point(z, right.shape)
