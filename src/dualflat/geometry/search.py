"""Which geodesic joins two points: the routes that `shoot` follows, and the choice among results.

There are up to three attempts. The first follows the straight line, if that stays in the domain.
The second follows a detour, if the first failed or found a geodesic that the detour undercuts. The
third is the straight line again, on whatever terms have not been tried.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.geometry import routes
from dualflat.geometry.flow import Spray
from dualflat.geometry.shooting import MAX_TURNS, SEGMENTS, joining, shoot, squared_length
from dualflat.numerics.control import select

_FIRST_STRIDE = 0.25
"""The share of a detour that is tried first. Given all of it, Newton's method would ignore it."""
_RIVAL_TURNS = 50
"""The steps along the straight line when a geodesic to a twin is known, since most such searches
fail. If one ends too soon, the length of the line still bounds the distance."""
_MARGIN = 1.02
"""A route must be shorter by this factor to refute a geodesic, as its length is only sampled."""


def connect(spray: Spray, start: Array, end: Array) -> Array:
    """The states of a geodesic at the times k / `SEGMENTS`, or NaN, differentiated implicitly.

    For Levi-Civita's connection it is the shortest one, if that is found.
    """
    nodes, _ = _search(*jax.lax.stop_gradient((spray, start, end)), jnp.inf, must_be_minimal=False)
    return joining(spray, nodes, start, end)


def shortest(spray: Spray, start: Array, end: Array, known: Array) -> tuple[Array, Array]:
    """The states of a locally shortest Levi-Civita geodesic or NaN, and a bound on the distance.

    The bound comes from the routes that were measured, so a longer geodesic is not the shortest.
    Only a geodesic shorter than the length `known` is returned. Neither result has derivatives.
    """
    return _search(*jax.lax.stop_gradient((spray, start, end)), known, must_be_minimal=True)


def _search(
    spray: Spray, start: Array, end: Array, known: Array | float, *, must_be_minimal: bool
) -> tuple[Array, Array]:
    line = routes.straight(start, end)
    line_length = routes.length(spray.source, line)
    is_clear = line_length < jnp.inf
    is_metric = jnp.array(True) if spray.alpha is None else spray.alpha == 0
    is_relaxed = is_metric & (not must_be_minimal)

    def attempt(best: tuple[Array, Array, Array], index: Array) -> tuple[Any, None]:
        nodes, length, bound = best
        is_open = length == jnp.inf
        is_detour = (index == 1) & (is_open | is_metric)
        route, route_length = routes.detour(spray.source, start, end, is_detour)
        reasons = [
            is_clear,
            (route_length < jnp.inf) & (_MARGIN * route_length < length),
            is_open & (~is_clear | is_relaxed),
        ]
        stride = jnp.stack(reasons)[index] * jnp.array([1, _FIRST_STRIDE, 1], end.dtype)[index]
        is_minimal = is_metric & ((index < 2) | must_be_minimal)
        turns = jnp.where(is_open | (index == 1), MAX_TURNS, _RIVAL_TURNS)
        found = shoot(spray, route, stride=stride, is_minimal=is_minimal, turns=turns)
        found_length = jnp.sqrt(squared_length(spray, found))
        is_better = (found_length < length) & jnp.isfinite(found).all()
        nodes, length = select(is_better, (found, found_length), (nodes, length))
        return (nodes, length, jnp.minimum(bound, route_length)), None

    blank = jnp.full((SEGMENTS + 1, 2, end.size), jnp.nan, end.dtype)
    first = blank, jnp.asarray(known, end.dtype), line_length
    (nodes, _, bound), _ = jax.lax.scan(attempt, first, jnp.arange(3))
    return nodes, _MARGIN * bound
