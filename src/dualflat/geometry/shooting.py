"""The geodesic between two points, by multiple shooting.

The path is cut into segments, so that errors cannot grow exponentially along it, and Newton's
method joins them up. If that fails, the far end is first moved only part of the way from the start,
along a route. `search.py` chooses the routes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.geometry import routes
from dualflat.geometry.flow import (
    MAX_STEPS,
    Spray,
    flow,
    integrate,
    lengths,
    rounding,
)
from dualflat.numerics.control import any_in_batch, select, when
from dualflat.numerics.derivatives import differentiated_as, solve_linear
from dualflat.numerics.domains import poison
from dualflat.numerics.errors import SizeError
from dualflat.numerics.linalg import epsilon, matmul
from dualflat.numerics.tolerances import acceptance_tolerance, solve_tolerance

SEGMENTS = 6
MAX_DIMENSION = 200
MAX_TURNS = 800
_MAX_BUDGET = MAX_STEPS // 8
_MAX_TRIES = 8
_LOOSE_TOLERANCE = 1e-4
"""The relative error of the geodesics on the way. A smaller move of the far end is no progress."""


def _as_root(spray: Spray, nodes: Array, start: Array, end: Array) -> Array:
    duration = jnp.asarray(1 / SEGMENTS, start.dtype)

    def mismatch(nodes: Array) -> Array:
        arrivals = jax.vmap(flow, (None, 0, None))(spray, nodes[:-1], duration)
        return _mismatch(nodes, arrivals - nodes[:-1], start, end)

    return jax.lax.custom_root(mismatch, nodes, lambda _, nodes: nodes, solve_linear)


@differentiated_as(_as_root)
def joining(spray: Spray, nodes: Array, start: Array, end: Array) -> Array:
    """The `nodes` that were found, with the derivatives that keep them on the geodesic."""
    return nodes


def squared_length(spray: Spray, nodes: Array) -> Array:
    x, v = nodes[SEGMENTS // 2]
    return jnp.sum(v[:, None] * spray.metric(x) * v)


def _mismatch(nodes: Array, moves: Array, start: Array, end: Array) -> Array:
    """Row 0 holds the misses at the two ends, and row k the gap before node k."""
    misses = jnp.stack([nodes[0, 0] - start, nodes[-1, 0] - end])
    return jnp.concatenate([misses[None], jnp.diff(nodes, axis=0) - moves])


def _correction(mismatch: Array, jacobians: Array, units: Array) -> Array:
    """Newton's step. `units` are the lengths of the coordinates at each node."""
    count, size = len(mismatch), mismatch[0].size
    half, scales = size // 2, jnp.tile(units, 2)
    blocks = jacobians.reshape(-1, size, size) * scales[1:, :, None] / scales[:-1, None, :]
    constant = np.eye(count * size, dtype=units.dtype)
    constant[half:size] = np.roll(constant[half:size], (count - 1) * size - half, axis=1)
    subdiagonal = np.eye(count, k=-1, dtype=units.dtype)[:, None, :, None]
    below = subdiagonal * jnp.pad(blocks, ((1, 0), (0, 0), (0, 0)))[:, :, None]
    rows = scales.at[0, half:].set(units[-1])
    matrix = constant - below.reshape(constant.shape)
    solution = jnp.linalg.solve(matrix, (mismatch.reshape(count, size) * rows).ravel())
    return -(solution.reshape(count, size) / scales).reshape(mismatch.shape)


class _Linearised(NamedTuple):
    """A geodesic to first order."""

    jacobians: Array
    """The Jacobian of each segment's last state in its first."""
    metrics: Array
    """The metric at each node."""


def _has_no_conjugate_point(path: _Linearised) -> Array:
    """Jacobi's condition: the energy's Hessian in the inner nodes has positive definite pivots.

    Along the Jacobi fields that vanish at the start, δv = `spread` δx obeys Riccati's equation.
    """

    def divide(a: Array, b: Array) -> Array:
        return jnp.linalg.solve(b.T, a.T).T

    def advance(spread: Array, segment: tuple[Array, Array]) -> tuple[Array, Array]:
        jacobian, metric = segment
        x, v = jacobian[:, :, 0] + matmul(jacobian[:, :, 1], spread)
        pivot = matmul(metric, jnp.linalg.solve(jacobian[0, :, 1], x))
        return divide(v, x), jnp.isfinite(jnp.linalg.cholesky(pivot)).all()

    x, v = path.jacobians[0, :, :, 1]
    return jax.lax.scan(advance, divide(v, x), (path.jacobians[1:], path.metrics[1:-1]))[1].all()


class _Search(NamedTuple):
    nodes: Array
    reached: Array
    """The last geodesic that was found, to some point on the way."""
    followed: Array
    """The same before its last correction, which may have led where it cannot be integrated."""
    shares: Array
    """Where `reached` and `followed` end: for each, the shares of the route before and after."""
    stride: Array
    """The fraction of the rest of the way that is being tried."""
    size: Array
    """The size of the last correction."""
    tries: Array
    budget: Array
    """The integrator's steps per segment. A bad guess must not use many."""
    is_polishing: Array
    is_wary: Array
    """Whether the geodesics on the way are tested for conjugate points too. Their loose tolerance
    can fake one, so they are tested only after the search has once ended the long way round."""
    turns: Array
    done: Array


def shoot(
    spray: Spray,
    route: Array,
    *,
    stride: Array | float = 1.0,
    is_minimal: Array | bool = True,
    turns: Array | int = MAX_TURNS,
) -> Array:
    """The states at the times k / `SEGMENTS` of a geodesic between the ends of a route, or NaN.

    They have no derivatives until they have passed through `joining`.

    Args:
        stride: The fraction of the route that is tried first. With 0 the search fails at once.
        is_minimal: Whether to reject a Levi-Civita geodesic that passes a conjugate point, and so
            is longer than some paths near it. The search then starts again with shorter strides.
        turns: The most steps of Newton's method, over the whole route.
    """
    spray, route = jax.lax.stop_gradient((spray, route))
    start, end = route[0], route[-1]
    if start.size > MAX_DIMENSION:
        raise SizeError(f"A geodesic between points is limited to {MAX_DIMENSION} dimensions.")

    def turn(now: _Search) -> _Search:
        tolerance = jnp.where(now.is_polishing, solve_tolerance(end), _LOOSE_TOLERANCE)
        budget = jnp.where(now.is_polishing, MAX_STEPS // 4, now.budget)
        # Under `vmap` a turn costs what its slowest pair needs, so the pairs polish together.
        others_search = any_in_batch(unfinished(now) & ~now.is_polishing)
        waits = ~unfinished(now) | (now.is_polishing & others_search)
        budget = jnp.where(waits, 0, budget)

        def segment(state: Array) -> tuple[Array, tuple[Array, Array]]:
            run = integrate(spray, state, 1 / SEGMENTS, tolerance, budget)
            return run.state, (poison(run.moved, run.left == 0), run.trials)

        jacobians, (moves, trials) = jax.vmap(jax.jacfwd(segment, has_aux=True))(now.nodes[:-1])
        metrics = jax.vmap(spray.metric)(now.nodes[:, 0])
        is_last = now.stride == 1
        covered, left = now.shares[0]
        goal = jnp.stack([covered + now.stride * left, (1 - now.stride) * left])
        target = routes.point_at(route, goal)
        units = jnp.sqrt(jnp.diagonal(metrics, 0, -2, -1))
        correction = _correction(_mismatch(now.nodes, moves, start, target), jacobians, units)
        nodes = (now.nodes + correction).at[0, 0].set(start).at[-1, 0].set(target)

        size = jnp.max(lengths(metrics[:, None], correction) / np.array([1, SEGMENTS], end.dtype))
        scale = jnp.minimum(1, lengths(metrics[0], nodes[0, 1]))
        noise = 16 * rounding(metrics, nodes[:, 0]).max()
        tolerable = jnp.where(now.is_polishing, acceptance_tolerance(end), 0.05)
        settled = size <= tolerable * scale + noise
        failed = ~settled & (~(size < 0.9 * now.size) | (now.tries == _MAX_TRIES))
        path = _Linearised(jacobians, metrics)
        is_judged = settled & is_minimal & (now.is_polishing | now.is_wary)
        is_long = when(is_judged, lambda: ~_has_no_conjugate_point(path), no)
        settled, failed = settled & ~is_long, failed | is_long
        moves_on, restarts = settled & ~is_last, failed | (settled & ~now.is_polishing)
        # Then even the last geodesic was not followed, for want of steps.
        failed_at_once = failed & (now.tries == 0) & ~now.is_polishing & ~is_long
        reached = jnp.where(failed_at_once, now.followed, now.reached)
        shares = jnp.where(failed_at_once, now.shares[1], now.shares)
        move = lengths(spray.metric(now.reached[-1, 0]), target - now.reached[-1, 0])
        so_far = jnp.minimum(1, lengths(metrics[0], now.reached[0, 1]))
        can_retry = failed_at_once & (now.budget < _MAX_BUDGET)
        is_stalled = failed & ~can_retry & ~is_last & (move < _LOOSE_TOLERANCE * so_far)
        before_last = jnp.where(now.tries == 0, now.shares[0], goal)
        after = _Search(
            nodes=jnp.where(failed, reached, nodes),
            reached=jnp.where(moves_on, nodes, reached),
            followed=jnp.where(moves_on, now.nodes, now.followed),
            shares=jnp.where(moves_on, jnp.stack([goal, before_last]), shares),
            stride=jnp.select(
                [is_stalled, failed, moves_on],
                [0, now.stride / 3, jnp.minimum(2 * now.stride, 1)],
                now.stride,
            ),
            size=jnp.where(restarts, jnp.inf, size),
            tries=jnp.where(restarts, 0, now.tries + 1),
            budget=jnp.select(
                [failed_at_once, failed, moves_on],
                [2 * now.budget, now.budget + 1, 2 * trials.max() + 1],
                now.budget,
            ).clip(0, _MAX_BUDGET),
            is_polishing=(now.is_polishing | (settled & is_last)) & ~failed,
            is_wary=now.is_wary,
            turns=now.turns + 1,
            done=settled & now.is_polishing,
        )
        anew = first._replace(stride=first.stride / 3, is_wary=~no, turns=after.turns)
        return select(waits, now, select(is_long & ~now.is_wary, anew, after))

    def unfinished(now: _Search) -> Array:
        return ~now.done & (now.turns < turns) & (now.stride > epsilon(end))

    one = jnp.ones((), end.dtype)
    zero = jnp.int32(0)
    no = jnp.array(False)
    state = jnp.stack([start, jnp.zeros_like(start)])
    at_rest = jnp.broadcast_to(state, (SEGMENTS + 1, *state.shape))
    whole = jnp.array([[0, 1], [0, 1]], end.dtype)
    first = _Search(
        at_rest,
        at_rest,
        at_rest,
        whole,
        stride * one,
        jnp.inf * one,
        zero,
        zero + 3,
        no,
        no,
        zero,
        no,
    )
    last = jax.lax.while_loop(unfinished, turn, first)
    return poison(last.nodes, last.done)
