"""Polygons in the coordinates that lead from one point to another without leaving the domain.

A route is an array of `LEGS` + 1 vertices. The straight line is one. Where it leaves the domain or
goes a long way round, a probabilistic roadmap (Kavraki and others, 1996) finds a better one: the
shortest path in a graph of scattered points, whose edges have their lengths in the metric.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.execution.policy import lazy_jit
from dualflat.geometry.sources import Source
from dualflat.numerics.linalg import matmul, or_one

LEGS = 6
_POINTS = 32
"""The scattered points in one roadmap. Its cost grows as their square."""
_ROUNDS = 12
"""The most roadmaps that are drawn, if none joins the two points."""
_COARSE = (1 - np.cos(np.linspace(0, np.pi, 9))) / 2
"""The times at which the metric is sampled along an edge of a roadmap."""
_ENDS = 2.0 ** -np.arange(10, 53)
_FINE = np.r_[(1 - np.cos(np.linspace(0, np.pi, 129))) / 2, _ENDS, 1 - _ENDS]
"""The times along a leg of a route. They crowd geometrically towards its ends, since a leg that
spans many powers of ten has most of its length there."""
_SPIKE = 2.0
"""A peak of the speed that is this many times a neighbouring sample counts as the domain's edge.
A formula such as 1/y² is finite on both sides of its pole, where it peaks by at least 3."""


def straight(start: Array, end: Array) -> Array:
    """The straight line, as a route with legs of equal size."""
    shares = np.linspace(0, 1, LEGS + 1, dtype=start.dtype)[:, None]
    return (start + shares * (end - start)).at[-1].set(end)


def point_at(route: Array, shares: Array) -> Array:
    """The point that divides the legs into two `shares` of sum 1: those before it, and after it.

    It is measured from the nearer end, so that it can come as close to either as rounding allows.
    """
    is_early = shares[0] < shares[1]
    route = jnp.where(is_early, route, route[::-1])
    legs = jnp.clip(shares.min() * LEGS - np.arange(LEGS, dtype=route.dtype), 0, 1)
    return route[0] + matmul(legs, jnp.diff(route, axis=0))


@lazy_jit
def length(source: Source, route: Array) -> Array:
    """The length of a route in the metric, or ∞ if it seems to leave the domain."""
    legs = route[:-1], route[1:]
    return jax.lax.map(lambda ends: _edge_length(source, ends[0], ends[1], _FINE), legs).sum()


def detour(source: Source, start: Array, end: Array, wanted: Array) -> tuple[Array, Array]:
    """A short route and its length. If none is found or `wanted`, the straight line and ∞."""
    # Two guesses at the size of the region to search: the box that the points span, and a ball of
    # the metric. The second serves for coordinates in which the points agree.
    step = end - start
    metrics = jax.vmap(lambda x: source.at(x).metric().dense())(jnp.stack([start, end]))
    squares = jnp.diagonal(metrics, 0, 1, 2)
    ball = jnp.sqrt(matmul(squares, step**2)[:, None] / squares).min(0)
    sizes = jnp.tile(jnp.stack([jnp.abs(step), ball]), (_POINTS // 2, 1))
    rng = np.random.default_rng(0)
    places = rng.random((_ROUNDS, _POINTS, 1))
    offsets = rng.normal(size=(_ROUNDS, _POINTS, start.size))
    offsets *= np.exp(rng.uniform(np.log(0.05), np.log(2), places.shape))

    def draw(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        turn = carry[0]
        place, offset = (jnp.asarray(a, start.dtype)[turn] for a in (places, offsets))
        points = jnp.concatenate([start[None], start + place * step + offset * sizes, end[None]])
        route, estimate = _shortest_in_graph(points, _edge_lengths(source, points))
        return turn + 1, route, jnp.where(estimate < jnp.inf, length(source, route), jnp.inf)

    def unfinished(carry: tuple[Array, Array, Array]) -> Array:
        return wanted & (carry[0] < _ROUNDS) & (carry[2] == jnp.inf)

    line = straight(start, end)
    first = jnp.int32(0), line, jnp.full((), jnp.inf, start.dtype)
    _, route, total = jax.lax.while_loop(unfinished, draw, first)
    return jnp.where(total < jnp.inf, route, line), total


def _edge_length(source: Source, a: Array, b: Array, samples: np.ndarray) -> Array:
    """The length of a straight edge, or ∞ if it seems to leave the domain."""
    times: Any = np.unique(samples.astype(a.dtype))

    def speed(time: Array) -> Array:
        metric = source.at((1 - time) * a + time * b).metric()
        return jnp.sqrt(matmul(b - a, metric.mv(b - a)))

    speeds = jax.vmap(speed)(times)
    before, here, after = speeds[:-2], speeds[1:-1], speeds[2:]
    is_spike = (here >= jnp.maximum(before, after)) & (here > _SPIKE * jnp.minimum(before, after))
    # The reciprocal of the speed is taken as linear between samples, as it is near a pole.
    growth = jnp.log(or_one(speeds[1:]) / or_one(speeds[:-1]))
    means = speeds[1:] * jnp.where(growth == 0, 1, growth / jnp.expm1(growth))
    total = matmul(np.diff(times), means)
    return jnp.where(jnp.isfinite(speeds.sum() + total) & ~is_spike.any(), total, jnp.inf)


def _edge_lengths(source: Source, points: Array) -> Array:
    """The symmetric table of lengths between all the points."""
    count = len(points)
    rows, columns = np.triu_indices(count, 1)
    ends = tuple(points[index].reshape(count - 1, count // 2, -1) for index in (rows, columns))
    some = jax.vmap(lambda a, b: _edge_length(source, a, b, _COARSE))
    lengths = jax.lax.map(lambda pair: some(*pair), ends).ravel()
    table = jnp.zeros((count, count), points.dtype).at[rows, columns].set(lengths)
    return table + table.T


def _shortest_in_graph(points: Array, table: Array) -> tuple[Array, Array]:
    """The best route from the first point to the last, and its length, by Bellman and Ford."""

    def relax(to_end: Array, _: None) -> tuple[Array, Array]:
        return (table + to_end).min(1), (table + to_end).argmin(1)

    last = jnp.full(len(points), jnp.inf, points.dtype).at[-1].set(0)
    to_end, choices = jax.lax.scan(relax, last, length=LEGS)
    first = jnp.zeros((), choices.dtype)
    visited = jax.lax.scan(lambda here, choice: (choice[here],) * 2, first, choices[::-1])[1]
    return points[jnp.append(first, visited)], to_end[0]
