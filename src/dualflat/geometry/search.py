"""The choice among the geodesics that join two points.

`shooting.shoot` finds a geodesic by moving its far end, in *strides*, along a polygon or *route*.
It returns *nodes*: positions and velocities at equal times. Different routes can lead to different
geodesics, so this module makes up to four attempts, and keeps the shortest result:

1. The straight line, if it stays in the domain.
2. A detour through random points, if it is shorter than any geodesic found so far.
3. If both failed, the line from the end of a geodesic that a random search has brought near.
4. If all failed, the straight line even if it seems to leave the domain, and, except for a
   distance, with conjugate points allowed.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.geometry import aiming, routes, shooting
from dualflat.geometry.flow import GeodesicEquation, position_noise
from dualflat.geometry.periodic import as_equivalent, find_equivalent
from dualflat.geometry.sources import Source
from dualflat.numerics.control import select
from dualflat.numerics.domains import poison

_LINE, _DETOUR, _AIM, _LINE_AGAIN = _ATTEMPTS = range(4)
_FIRST_DETOUR_STRIDE = 0.25
"""The share of a detour that is tried first. Given all of it, Newton's method would ignore it."""
_RIVAL_ITERATIONS = 50
"""The Newton iterations along the straight line when a geodesic is already known, since most such
attempts fail. If one ends too soon, the length of the line still bounds the distance."""
_LENGTH_MARGIN = 1.02
"""A route must be shorter by this factor to refute a geodesic, as its length is only sampled."""


def connect(equation: GeodesicEquation, start: Array, end: Array) -> Array:
    """Return the nodes of a geodesic from `start` to `end`, with derivatives, or NaN if none.

    For Levi-Civita's connection it is the shortest that is found, and otherwise the first.
    """
    nodes, _ = _search(*jax.lax.stop_gradient((equation, start, end)), jnp.inf, is_distance=False)
    return shooting.with_derivatives(equation, nodes, start, end)


def squared_distance(source: Source, start: Array, end: Array) -> Array:
    """Return the squared length of the shortest geodesic that is found, or NaN.

    An equivalent of the end, such as an angle plus 2π, is tried too. The result is NaN if no
    geodesic without conjugate points is found, or if one of the routes was shorter.
    """
    fixed, first, last = jax.lax.stop_gradient((GeodesicEquation(source), start, end))
    has_equivalent, equivalent = find_equivalent(fixed.source, first, last)

    def search_to(shortest: Array, goal: tuple[Array, Array]) -> tuple[Array, Any]:
        point, is_real = goal
        nodes, bound = _search(fixed, first, point, shortest, is_distance=True)
        length = jnp.sqrt(shooting.squared_length(fixed, nodes))
        return jnp.where(is_real, jnp.fmin(shortest, length), shortest), (nodes, bound)

    # A scan compiles the search once for both goals. The equivalent point comes first, as it is
    # usually the nearer. Without one the goal is the start itself, which takes no time to reach.
    points = jnp.stack([jnp.where(has_equivalent, equivalent, first), last])
    goals = points, jnp.append(has_equivalent, True)
    results: Any = jax.lax.scan(search_to, jnp.full((), jnp.inf, end.dtype), goals)[1]
    (to_equivalent, to_end), bounds = results

    # The second search returns a geodesic only if it is shorter than that of the first.
    uses_equivalent = has_equivalent & jnp.isnan(to_end).any()
    equivalent = as_equivalent(source, end, jnp.where(uses_equivalent, equivalent, last))
    end = jnp.where(uses_equivalent, equivalent, end)
    equation, nodes = GeodesicEquation(source), jnp.where(uses_equivalent, to_equivalent, to_end)
    nodes = shooting.with_derivatives(equation, nodes, start, end)
    square = shooting.squared_length(equation, nodes)
    bound = jnp.where(has_equivalent, bounds.min(), bounds[1])
    return poison(square, square <= (bound + position_noise(fixed.metric(last), last)) ** 2)


def _search(
    equation: GeodesicEquation,
    start: Array,
    end: Array,
    known_length: Array | float,
    *,
    is_distance: bool,
) -> tuple[Array, Array]:
    """Return the nodes of the best geodesic, and the bound on the distance that the routes give.

    The nodes are NaN unless a geodesic is shorter than `known_length`. For a distance, a geodesic
    with a conjugate point is never accepted. Neither result has derivatives.
    """
    line_length = routes.length(equation.source, routes.straight(start, end))
    is_line_inside = line_length < jnp.inf
    is_levi_civita = jnp.array(True) if equation.alpha is None else equation.alpha == 0

    def attempt(best: tuple[Array, Array, Array], index: Array) -> tuple[Any, None]:
        nodes, length, bound = best
        has_none = length == jnp.inf
        wants_detour = (index == _DETOUR) & (has_none | is_levi_civita)
        detour, route_length = routes.detour(equation.source, start, end, wants_detour)
        wants_aim = (index == _AIM) & has_none & (bound < jnp.inf)
        guess = aiming.aim(equation, start, end, jnp.where(wants_aim, bound, jnp.inf))
        can_relax = ~is_line_inside | (is_levi_civita & (not is_distance))
        # Each attempt's first stride is 0 if the attempt is not needed, which skips it.
        strides = [
            is_line_inside,
            (_LENGTH_MARGIN * route_length < length) * _FIRST_DETOUR_STRIDE,
            wants_aim,
            has_none & can_relax,
        ]
        candidate = shooting.shoot(
            equation,
            jnp.where(wants_detour, detour, routes.straight(guess[-1, 0], end)),
            guess,
            stride=jnp.array(strides, end.dtype)[index],
            must_be_minimal=is_levi_civita & ((index != _LINE_AGAIN) | is_distance),
            max_iterations=jnp.where(
                has_none | wants_detour, shooting.MAX_ITERATIONS, _RIVAL_ITERATIONS
            ),
        )
        candidate_length = jnp.sqrt(shooting.squared_length(equation, candidate))
        is_better = (candidate_length < length) & jnp.isfinite(candidate).all()
        nodes, length = select(is_better, (candidate, candidate_length), (nodes, length))
        return (nodes, length, jnp.minimum(bound, route_length)), None

    # A scan compiles the shooting once for all attempts.
    no_nodes = jnp.full((shooting.SEGMENTS + 1, 2, end.size), jnp.nan, end.dtype)
    first = no_nodes, jnp.asarray(known_length, end.dtype), line_length
    (nodes, _, bound), _ = jax.lax.scan(attempt, first, jnp.array(_ATTEMPTS))
    return nodes, _LENGTH_MARGIN * bound
