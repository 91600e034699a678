"""A first guess at a geodesic, by random search over its initial velocity.

Moving a geodesic's far end gradually to its goal fails if the geodesic must sweep across a place
that the coordinates omit, such as a pole. A *fan* of geodesics with random velocities has no such
obstacle: one that hits the pole is discarded. Each round centres a narrower fan on the best so far.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.geometry import routes
from dualflat.geometry.flow import GeodesicEquation, integrate, lengths
from dualflat.geometry.shooting import GUESS_STEPS, LOOSE_TOLERANCE, SEGMENTS, at_rest
from dualflat.numerics.control import select
from dualflat.numerics.domains import poison
from dualflat.numerics.linalg import inverse_cholesky, matmul

_GEODESICS = 32
"""The geodesics in one fan. More would serve more dimensions, at a proportional cost."""
_SPREADS = 0.7 ** np.arange(1, 13)
"""The width of each round's fan, as a share of `route_length`. Narrowing faster would take
fewer rounds, but could settle before the fan has reached the end."""
_MISS_WEIGHT = 3
"""A geodesic costs its length plus this many times the distance by which it misses the end. A
weight above 1 makes it pay to reach the end, and the length prefers the short way round."""


def aim(equation: GeodesicEquation, start: Array, end: Array, route_length: Array) -> Array:
    """Return positions and velocities, at equal times, of a geodesic from `start` to near `end`.

    `route_length` is the length of some path between the two, and sets the range of the speeds. If
    it is ∞, no search is made, and the result is the geodesic that rests at `start`.
    """
    metric = equation.metric(start)
    draws = np.random.default_rng(0).normal(size=(len(_SPREADS), _GEODESICS, start.size))
    draws = (draws * _SPREADS[:, None, None] / start.size**0.5).astype(start.dtype)
    perturbations = route_length * matmul(draws, inverse_cholesky(metric).T)

    def piece(state: Array, _: None) -> tuple[Array, Array]:
        last = integrate(equation, state, 1 / SEGMENTS, LOOSE_TOLERANCE, GUESS_STEPS)
        # A geodesic whose integration failed is stopped, so that its later pieces take no time.
        has_arrived = last.remaining == 0
        return last.state.at[1].multiply(has_arrived), poison(last.state, has_arrived)

    def launch(velocity: Array) -> tuple[Array, Array]:
        first = jnp.stack([start, velocity])
        nodes = jnp.concatenate([first[None], jax.lax.scan(piece, first, length=SEGMENTS)[1]])
        miss = routes.rough_length(equation.source, nodes[-1, 0], end)
        cost = lengths(metric, velocity) + _MISS_WEIGHT * miss
        return nodes, jnp.where(jnp.isfinite(nodes.sum() + cost), cost, jnp.inf)

    def narrow(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        index, best, best_cost = carry
        fan, costs = jax.vmap(launch)(best[0, 1] + perturbations[index])
        winner = fan[costs.argmin()], costs.min()
        return index + 1, *select(costs.min() < best_cost, winner, (best, best_cost))

    def unfinished(carry: tuple[Array, Array, Array]) -> Array:
        return (carry[0] < len(_SPREADS)) & (route_length < jnp.inf)

    first = jnp.int32(0), at_rest(start), jnp.full((), jnp.inf, start.dtype)
    return jax.lax.while_loop(unfinished, narrow, first)[1]
