"""Polygons in the coordinates that lead from one point to another without leaving the domain.

Such a polygon is called a *route*, and is stored as an array of `LEGS` + 1 vertices. The straight
line is the simplest. Where that leaves the domain or goes a long way round, a probabilistic roadmap
(Kavraki and others, 1996) finds a better one: the shortest path in a graph of scattered points,
whose edges are weighted by their lengths in the metric.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.execution.policy import lazy_jit
from dualflat.geometry.sources import Source, dense_metric
from dualflat.numerics.linalg import matmul, or_one

LEGS = 6
"""A route's straight *legs*. More could follow a winding domain, but each must be measured."""
_MAX_ROADMAPS = 12
"""The most roadmaps that are drawn while none gives a route. It bounds the time of a failure."""
_POINTS = 32
"""The scattered points in one roadmap. More find narrower passages, at a quadratic cost."""
_COARSE_TIMES = (1 - np.cos(np.linspace(0, np.pi, 9))) / 2
"""The times at which the metric is sampled along each of the many edges of a roadmap."""
_NEAR_END = 2.0 ** -np.arange(10, 53)
_FINE_TIMES = np.r_[(1 - np.cos(np.linspace(0, np.pi, 129))) / 2, _NEAR_END, 1 - _NEAR_END]
"""The times along a leg of a chosen route. They crowd geometrically towards its ends, since a leg
that spans many powers of ten has most of its length there."""
_POLE_RATIO = 2.0
"""A peak of the speed that is this many times a neighbouring sample counts as the domain's edge.
A formula such as 1/y² is finite on both sides of its pole, but peaks there by at least 3."""


def straight(start: Array, end: Array) -> Array:
    """Return the straight line between two points, as a route with legs of equal size."""
    shares = np.linspace(0, 1, LEGS + 1, dtype=start.dtype)[:, None]
    return (start + shares * (end - start)).at[-1].set(end)


def point_at(route: Array, place: Array) -> Array:
    """Return a point of a route. `place` is (s, 1 − s), where s is the share of the legs before it.

    The point is measured from the nearer end, so it can come as close to either as rounding allows.
    """
    route = jnp.where(place[0] < place[1], route, route[::-1])
    covered = jnp.clip(place.min() * LEGS - np.arange(LEGS, dtype=route.dtype), 0, 1)
    return route[0] + matmul(covered, jnp.diff(route, axis=0))


def length(source: Source, route: Array) -> Array:
    """Return the length of a route in the metric, or ∞ if it seems to leave the domain."""
    legs = route[:-1], route[1:]
    return jax.lax.map(lambda leg: line_length(source, *leg), legs).sum()


@lazy_jit
def line_length(source: Source, a: Array, b: Array) -> Array:
    """Return the length of the straight line from a to b, or ∞ if it seems to leave the domain."""
    return _sampled_length(source, a, b, _FINE_TIMES)


@lazy_jit
def rough_length(source: Source, a: Array, b: Array) -> Array:
    """Return a cheap estimate of `line_length`."""
    return _sampled_length(source, a, b, _COARSE_TIMES)


def detour(source: Source, start: Array, end: Array, is_wanted: Array) -> tuple[Array, Array]:
    """Return the shortest route in a roadmap, and its length.

    If no route is found, or none `is_wanted`, the result is the straight line with the length ∞.
    """
    scattered = _scatter(source, start, end)

    def draw(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        drawn = carry[0]
        points = jnp.concatenate([start[None], scattered[drawn], end[None]])
        route, estimate = _shortest_in_graph(points, _edge_lengths(source, points))
        return drawn + 1, route, jnp.where(estimate < jnp.inf, length(source, route), jnp.inf)

    def unfinished(carry: tuple[Array, Array, Array]) -> Array:
        drawn, _, route_length = carry
        return is_wanted & (drawn < _MAX_ROADMAPS) & (route_length == jnp.inf)

    line = straight(start, end)
    first = jnp.int32(0), line, jnp.full((), jnp.inf, start.dtype)
    _, route, route_length = jax.lax.while_loop(unfinished, draw, first)
    return jnp.where(route_length < jnp.inf, route, line), route_length


def _scatter(source: Source, start: Array, end: Array) -> Array:
    """Return the points of every roadmap: pseudo-random offsets from the straight line."""
    # Half of the offsets scale with the box that the two points span. The others scale with a ball
    # of the metric, which also extends along coordinates in which the points agree.
    step = end - start
    metrics = jax.vmap(lambda x: dense_metric(source, x))(jnp.stack([start, end]))
    diagonals = jnp.diagonal(metrics, 0, 1, 2)
    ball = jnp.sqrt(matmul(diagonals, step**2)[:, None] / diagonals).min(0)
    sizes = jnp.tile(jnp.stack([jnp.abs(step), ball]), (_POINTS // 2, 1))
    rng = np.random.default_rng(0)
    shares = rng.random((_MAX_ROADMAPS, _POINTS, 1))
    offsets = rng.normal(size=(_MAX_ROADMAPS, _POINTS, start.size))
    offsets *= np.exp(rng.uniform(np.log(0.05), np.log(2), shares.shape))
    return start + shares.astype(start.dtype) * step + offsets.astype(start.dtype) * sizes


def _sampled_length(source: Source, a: Array, b: Array, samples: np.ndarray) -> Array:
    """Return the length of a straight line from its speeds at the times `samples`, or ∞."""
    times: Any = np.unique(samples.astype(a.dtype))

    def speed(time: Array) -> Array:
        metric = source.at((1 - time) * a + time * b).metric()
        return jnp.sqrt(matmul(b - a, metric.mv(b - a)))

    speeds = jax.vmap(speed)(times)
    before, here, after = speeds[:-2], speeds[1:-1], speeds[2:]
    is_peak = here >= jnp.maximum(before, after)
    has_pole = (is_peak & (here > _POLE_RATIO * jnp.minimum(before, after))).any()
    # The reciprocal of the speed is taken as linear between samples, as it is near a pole.
    growth = jnp.log(or_one(speeds[1:]) / or_one(speeds[:-1]))
    mean_speeds = speeds[1:] * jnp.where(growth == 0, 1, growth / jnp.expm1(growth))
    total = matmul(np.diff(times), mean_speeds)
    return jnp.where(jnp.isfinite(speeds.sum() + total) & ~has_pole, total, jnp.inf)


def _edge_lengths(source: Source, points: Array) -> Array:
    """Return the symmetric table of coarse edge lengths between an even number of points."""
    count = len(points)
    rows, columns = np.triu_indices(count, 1)
    # The edges are measured in groups, which bounds the memory.
    groups = tuple(points[index].reshape(count - 1, count // 2, -1) for index in (rows, columns))
    measure = jax.vmap(lambda a, b: rough_length(source, a, b))
    lengths = jax.lax.map(lambda group: measure(*group), groups).ravel()
    table = jnp.zeros((count, count), points.dtype).at[rows, columns].set(lengths)
    return table + table.T


def _shortest_in_graph(points: Array, table: Array) -> tuple[Array, Array]:
    """Return the shortest route from the first point to the last, and its length (Bellman–Ford)."""

    def relax(to_end: Array, _: None) -> tuple[Array, Array]:
        return (table + to_end).min(1), (table + to_end).argmin(1)

    at_end = jnp.full(len(points), jnp.inf, points.dtype).at[-1].set(0)
    to_end, successors = jax.lax.scan(relax, at_end, length=LEGS)
    first = jnp.zeros((), successors.dtype)
    visited = jax.lax.scan(lambda here, after: (after[here],) * 2, first, successors[::-1])[1]
    return points[jnp.append(first, visited)], to_end[0]
