"""Points along α-geodesics, close enough to join by straight lines."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from dualflat.distributions import (
    Categorical,
    ExponentialFamily,
    LogNormal,
    Multinomial,
    Normal,
    e_geodesic,
    m_geodesic,
)
from dualflat.distributions.flat import check_same_family
from dualflat.distributions.pairs import broadcast_pair, check_pair
from dualflat.geometry.geometry import Geometry
from dualflat.numerics.errors import DomainError
from dualflat.numerics.tolerances import rank_tolerance, rounding_tolerance

Coordinates = Callable[[Any], Any]
"""A function from a batch of distributions to a pair of arrays: their x and their y."""

POINTS = 201
"""The number of points on a curve. It is fixed, so that one compilation serves every curve."""
_MAX_GAP = 0.025
"""The longest straight piece of a curve, as a share of the curve's extent."""


def natural(p: ExponentialFamily) -> np.ndarray:
    """Return the natural parameters of a batch, as `Coordinates` do."""
    return np.asarray(p.natural).T


def expectation(p: ExponentialFamily) -> np.ndarray:
    """Return the expectation parameters of a batch, as `Coordinates` do."""
    return np.asarray(p.expectation).T


def pairs(p: Any, q: Any) -> list[tuple[Any, Any]]:
    """Split two batches of one exponential family, which broadcast, into pairs of members."""
    q = check_same_family(p, q)
    check_pair(p, q)
    p, q = ends = jax.tree.map(np.asarray, broadcast_pair(p, q))
    if 0 in p.batch_shape:
        raise ValueError("The batch of distributions is empty.")
    return [
        jax.device_put(jax.tree.map(lambda a, i=i: a[i], ends)) for i in np.ndindex(p.batch_shape)
    ]


def trace(p: Any, q: Any, alpha: float, coordinates: Coordinates) -> np.ndarray:
    """Return points on the α-geodesic from the member p to q, as rows of two coordinates."""

    def locate(t: np.ndarray) -> np.ndarray:
        return _checked_coordinates(_geodesic_members(p, q, t.astype(p.dtype), alpha), coordinates)

    return resolved(locate, alpha, jax.tree.leaves(p)[0])


def resolved(locate: Callable[[np.ndarray], np.ndarray], alpha: float, like: Any) -> np.ndarray:
    """Return the rows `locate(times)`, for times from 0 to 1 that leave no visible gap.

    `alpha` is for the error message, and the dtype of `like` gives the size of rounding errors.

    Raises:
        DomainError: If the curve still jumps after the times have been spaced anew 7 times.
    """
    t = np.linspace(0, 1, POINTS)
    for _ in range(8):
        points = locate(t)
        # A coordinate that is constant up to rounding must not be stretched to fill the picture.
        sizes = np.abs(points).max(0)
        noise = 100 * rounding_tolerance(like) * sizes + rank_tolerance(like) * sizes.max()
        noise += np.finfo(float).tiny
        steps = np.hypot(*(np.diff(points, axis=0) / np.maximum(np.ptp(points, axis=0), noise)).T)
        if steps.max() < _MAX_GAP:
            return points
        # A geodesic can cover most of its way at once, so times are respaced by arc length.
        lengths = np.append(0, np.cumsum(steps + 1e-4))
        t = np.interp(np.linspace(0, lengths[-1], POINTS), lengths, t)
    raise DomainError(
        f"The geodesic for α = {alpha:g} jumps near {points[steps.argmax()]}. An end is on or too "
        "near the edge of the domain, or the coordinates are not continuous."
    )


def _checked_coordinates(members: ExponentialFamily, coordinates: Coordinates) -> np.ndarray:
    """Return the user's coordinates of the members as rows, which must be finite pairs."""
    points = np.asarray(coordinates(members), float)
    if points.shape != (2, POINTS):
        raise ValueError(
            f"`coordinates` must return two numbers for each of {POINTS} distributions, as a pair "
            f"of arrays. Got shape {points.shape}."
        )
    if not np.isfinite(points).all():
        raise DomainError(
            "The geodesic has coordinates that are not finite. On the edge of a family, as for a "
            "probability of 0, θ is infinite."
        )
    return points.T


def _geodesic_members(
    p: ExponentialFamily, q: ExponentialFamily, t: np.ndarray, alpha: float
) -> ExponentialFamily:
    """Return members on the α-geodesic, with p at t = 0 and q at t = 1.

    Only the curve's shape is drawn, so t need not be the geodesic's affine parameter.
    """
    if abs(alpha) == 1:
        return (e_geodesic if alpha == 1 else m_geodesic)(p, q, t)
    if isinstance(p, Normal | LogNormal):
        return _normal_geodesic(p, q, t, alpha)
    if isinstance(p, Categorical | Multinomial):
        return _categorical_geodesic(p, q, t[:, None], alpha)
    # As an array, α = 0 shares its compiled code with the others.
    theta = Geometry.from_potential(p.potential).geodesic(p.natural, q.natural, t, np.array(alpha))
    return p.from_natural(theta, **p.fixed_parameters)


def _normal_geodesic(p: Any, q: Any, t: np.ndarray, alpha: float) -> ExponentialFamily:
    """Return normals whose variance is a parabola in the mean, with second derivative α − 1."""
    (a, u), (b, v) = ((float(r.loc), float(r.scale) ** 2) for r in (p, q))
    variance = (1 - t) * u + t * v + (1 - alpha) / 2 * t * (1 - t) * (b - a) ** 2
    if (variance <= 0).any():
        raise DomainError(f"No geodesic joins these for α = {alpha:g}: its scale would reach 0.")
    return type(p)((1 - t) * a + t * b, np.sqrt(variance))


def _categorical_geodesic(p: Any, q: Any, t: np.ndarray, alpha: float) -> ExponentialFamily:
    """Return members whose unnormalised probabilities to the power (1 − α)/2 are linear in t."""
    power = (1 - alpha) / 2
    start, end = (power * np.asarray(r.log_probs) for r in (p, q))
    if np.isposinf([start, end]).any():
        raise DomainError(f"No geodesic for α = {alpha:g} reaches a probability of 0.")
    with np.errstate(divide="ignore"):
        logits = np.logaddexp(np.log1p(-t) + start, np.log(t) + end) / power
    return type(p)(**p.fixed_parameters, logits=logits)
