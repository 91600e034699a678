"""Distribution functions, probabilities of intervals and quantiles of univariate distributions.

A plain family is either discrete or has a density. A *composite* distribution, such as a mixture
or a censored one, is built from others, and can have both atoms (point masses) and a density. It
supplies the functions here in terms of its parts, through its methods `*_from_parts`.

The *tails* at x are log P(X ≤ x) and log P(X > x). `Cuts` are ordered points that divide the line
into intervals, or *cells*. An atom on a cut belongs to the cell below if the cut `is_after` it.
"""

import math
from functools import singledispatch
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions.cuts import Cuts
from dualflat.distributions.validity import is_invalid_member, stop_gradient_where
from dualflat.execution.policy import lazy_jit
from dualflat.numerics import tails
from dualflat.numerics.arrays import map_batch
from dualflat.numerics.derivatives import slope
from dualflat.numerics.domains import poison
from dualflat.numerics.linalg import epsilon
from dualflat.numerics.quadrature import (
    Landmarks,
    Quadrature,
    counting_rule,
    gauss_legendre,
    join,
    onto,
    point_rule,
    runs_downwards,
    to_line,
)
from dualflat.numerics.tails import Tails
from dualflat.numerics.tolerances import rank_tolerance

_NARROW = 1e-3
"""The share of its tail below which an interval's probability is integrated, not subtracted.

A difference of tails loses three digits there. A larger value would make `_short_sum` less exact.
"""
_NARROW_NODES = 8
"""The number of Gauss-Legendre nodes on such an interval, or of counts that are summed exactly."""


def ends(p: Any) -> tuple[Any, Any]:
    """Return the least and the greatest possible value, or raise `TypeError` if not univariate."""
    if p.event_shape:
        raise TypeError(f"A {type(p).__name__} is not univariate, so its values have no order.")
    if p.support.bounds is not None:
        return p.support.bounds
    if (points := p.finite_support()) is None:
        raise TypeError(f"This {type(p).__name__} needs its support: `points` or an `interval`.")
    return points.min(), points.max()


def is_composite(p: Any) -> bool:
    """Return whether `p` is a mixture, or a censored, truncated or zero-inflated distribution."""
    return hasattr(p, "log_cells_from_parts")


def is_discrete(p: Any) -> bool:
    """Return whether `p` lies on the counts or on a finite set."""
    return p.support.is_discrete or p.finite_support() is not None


def log_atom(p: Any, x: Array) -> Array:
    """Return log P(X = x), which is −∞ where the distribution has only a density."""
    if is_discrete(p):
        return p.log_prob(x)
    if is_composite(p):
        return p.log_atom_from_parts(x)
    return jnp.full(jnp.broadcast_shapes(p.batch_shape, x.shape), -jnp.inf, p.dtype)


@lazy_jit
def log_tails(p: Any, x: Array) -> Tails:
    """Return log P(X ≤ x) and log P(X > x) at any `x`, which broadcasts against the batch."""
    shape = jnp.broadcast_shapes(p.batch_shape, x.shape)
    if is_composite(p):
        below, above = tails.from_smaller(*p.log_cells_from_parts(Cuts.at(x, True, shape)))
    else:
        low, high = ends(p)
        x = jnp.floor(x) if p.support.is_counts else x
        is_under = (x < low) | ((x == low) & (not is_discrete(p)))
        is_over = x >= high
        placeholder = low if is_discrete(p) else onto((low, high), jnp.zeros((), x.dtype))[0]
        below, above = tails_in_support(
            p, jnp.broadcast_to(jnp.where(is_under | is_over, placeholder, x), shape)
        )
        below = jnp.where(is_under, -jnp.inf, jnp.where(is_over, 0, below))
        above = jnp.where(is_under, 0, jnp.where(is_over, -jnp.inf, above))
    is_valid = jnp.broadcast_to(~(is_invalid_member(p) | jnp.isnan(x)), shape)
    below, above = (poison(jnp.broadcast_to(side, shape), is_valid) for side in (below, above))
    return below, above


@lazy_jit
def log_cell_probs(p: Any, cuts: Cuts) -> Array:
    """Return the log-probabilities of the K + 1 intervals that K `cuts` make, on a first axis."""
    if is_composite(p):
        return p.log_cells_from_parts(cuts)
    x = _last_below(p, cuts)
    below, above = log_tails(p, x)
    if len(x) == 1:
        return jnp.concatenate([below, above])
    between = _log_between(p, x[:-1], x[1:], (below[:-1], above[:-1]), (below[1:], above[1:]))
    return jnp.concatenate([below[:1], between, above[-1:]])


def _last_below(p: Any, cuts: Cuts) -> Array:
    """Return the x for which a plain family's P(X ≤ x) is its probability below each cut."""
    x = cuts.places
    if p.support.is_counts:
        return jnp.where(cuts.is_after, jnp.floor(x), jnp.ceil(x) - 1)
    return jnp.where(cuts.is_after, x, _just_below(x)) if is_discrete(p) else x


def _just_below(x: Array) -> Array:
    """Return a float that lies one or two steps of rounding below `x`."""
    spacing = jnp.where(jnp.isinf(x), 0, epsilon(x) * jnp.abs(x)) + jnp.finfo(x.dtype).tiny
    return x - jax.lax.stop_gradient(spacing)


def _log_between(p: Any, start: Array, end: Array, first: Tails, last: Tails) -> Array:
    """Return log P(`start` < X ≤ `end`), given the tails `first` and `last` at those two points.

    The difference of the smaller tails cancels for a narrow interval. A short quadrature replaces
    it there, provided that the two agree to within the rounding of the difference.
    """
    is_low = last[0] < first[1]
    large, small = jnp.where(is_low, last[0], first[1]), jnp.where(is_low, first[0], last[1])
    is_empty = (start >= end) | (large <= small)
    ratio = jnp.where(is_empty, -1, small - jnp.where(is_empty, 0, large))
    difference = jnp.where(is_empty, -jnp.inf, large + tails.log_complement(ratio))

    is_narrow = (start < end) & (large - small < _NARROW)
    summed = _short_sum(
        stop_gradient_where(~is_narrow, p), *stop_gradient_where(~is_narrow, (start, end))
    )
    mismatch = jnp.abs(jnp.exp(summed - large) - jnp.exp(difference - large))
    agrees = mismatch <= rank_tolerance(large) * (1 - large)
    return jnp.where(is_narrow & agrees, summed, difference)


def _short_sum(p: Any, start: Array, end: Array) -> Array:
    """Return log P(`start` < X ≤ `end`) by a Gauss-Legendre rule, or by summing a few counts."""
    column = (-1, *[1] * start.ndim)
    fractions, shares = (a.reshape(column) for a in gauss_legendre(_NARROW_NODES, start.dtype))
    nodes, log_weights = start + fractions * (end - start), jnp.log(shares * (end - start))
    if p.support.is_counts:
        counts = start + 1 + jnp.arange(_NARROW_NODES, dtype=start.dtype).reshape(column)
        are_few = counts[-1] >= end
        nodes = jnp.where(are_few, jnp.minimum(counts, end), nodes + 0.5)
        log_weights = jnp.where(are_few, jnp.log(counts <= end), log_weights)
    return tails.log_sum(p.log_density(nodes) + log_weights)


@lazy_jit
def quantile(p: Any, u: Array) -> Array:
    """Return the least x with P(X ≤ x) ≥ u, by bisection, with implicit differentiation."""
    u = jnp.broadcast_to(u, jnp.broadcast_shapes(p.batch_shape, u.shape))
    is_inner, is_low = (u > 0) & (u < 1), u < 0.5
    goal = jnp.log(jnp.where(is_inner, jnp.where(is_low, u, 1 - u), 0.5))

    def excess(x: Array) -> Array:  # Increasing in x. The smaller tail has the more digits.
        below, above = log_tails(p, x)
        return jnp.where(is_low, below - goal, goal - above)

    # If u is the cdf at an atom, rounded upwards, the quantile must still be that atom.
    slack = 64 * epsilon(u) * (1 + jnp.abs(goal)) * (is_discrete(p) or is_composite(p))

    def solve(f: Any, like: Array) -> Array:
        return _first_float(lambda x: f(x) >= -jax.lax.stop_gradient(slack), like)

    def divide(linear: Any, v: Array) -> Array:
        density = slope(linear)(v)
        return jnp.where(density > 0, v / jnp.where(density > 0, density, 1), 0)  # 0 on an atom.

    x = jax.lax.custom_root(excess, jnp.zeros_like(u), solve, divide)
    if is_composite(p):  # A quantile that lies on an atom stays there as the parameters change.
        x = stop_gradient_where(log_atom(*jax.lax.stop_gradient((p, x))) > -jnp.inf, x)
    low, high = ends(p)
    x = jnp.where(is_inner, x, jnp.where(is_low, low, high)).astype(u.dtype)
    return poison(x, (u >= 0) & (u <= 1) & ~is_invalid_member(p))


def _first_float(holds: Any, like: Array) -> Array:
    """Return the least float at which the monotone test `holds` is true, shaped as `like`.

    It bisects the floats' bit patterns, which are ordered once the negative ones are mirrored.
    """
    integer = jnp.dtype(f"int{8 * like.dtype.itemsize}")
    infinity = jax.lax.bitcast_convert_type(jnp.full_like(like, jnp.inf), integer)

    def value(bits: Array) -> Array:
        size = jax.lax.bitcast_convert_type(jnp.abs(bits), like.dtype)
        return jnp.where(size < jnp.finfo(like.dtype).tiny, 0, jnp.where(bits < 0, -size, size))

    def halve(_: int, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (pair[0] >> 1) + (pair[1] >> 1) + (pair[0] & pair[1] & 1)
        is_beyond = holds(value(middle))
        return jnp.where(is_beyond, pair[0], middle), jnp.where(is_beyond, middle, pair[1])

    return value(jax.lax.fori_loop(0, 8 * integer.itemsize, halve, (-infinity, infinity))[1])


def masses_between(p: Any, cuts: Cuts) -> Quadrature:
    """Return a quadrature rule for E[f(X); X between two `cuts`] under one member.

    The rule's weights are probabilities: they include the density.
    """
    if is_composite(p):
        return p.masses_from_parts(cuts)
    if (points := p.finite_support()) is not None:
        is_between = jax.vmap(cuts.cell_of)(points)[:, 1]
        logs = jnp.where(is_between, p.log_prob(points), -jnp.inf)
        return point_rule(points)._replace(log_weights=logs)
    start, end = _last_below(p, cuts)
    if p.support.is_counts:
        return _masses_of_counts(p, start + 1, end)
    p, origin = p.centred_on(jax.lax.stop_gradient(p))
    rule = _masses_of_density(p, start - origin, end - origin)
    return rule._replace(nodes=rule.nodes + origin)


def _masses_of_counts(p: Any, first: Array, last: Array) -> Quadrature:
    """Return the rule of `masses_between` for the counts from `first` to `last`, inclusive."""
    low, high = ends(p)
    first, last = jax.lax.stop_gradient((jnp.maximum(first, low), jnp.minimum(last, high)))
    is_empty = ~(first <= last) | (first == jnp.inf)
    first, last = jnp.where(is_empty, 0, first), jnp.where(is_empty, 0, last)
    centres, widths = jax.lax.stop_gradient(p).landmarks()
    rule = counting_rule(Landmarks(centres - first, widths), last - first)
    rule = rule._replace(nodes=rule.nodes + first)
    rule = rule.keep(jnp.isfinite(jax.lax.stop_gradient(p).log_density(rule.nodes)))
    logs = rule.log_weights + p.log_density(rule.nodes)
    return rule._replace(log_weights=jnp.where(is_empty, -jnp.inf, logs))


def _masses_of_density(p: Any, lower: Array, upper: Array) -> Quadrature:
    """Return the rule of `masses_between` for a density, integrated over x, log x or logit x."""
    bounds = low, high = ends(p)
    is_empty = ~(jnp.maximum(lower, low) < jnp.minimum(upper, high))
    is_open = jnp.stack([lower <= low, upper >= high]) | is_empty
    placeholder = onto(bounds, jnp.zeros_like(lower))[0]
    limits = to_line(bounds, jnp.where(is_open, placeholder, jnp.stack([lower, upper])))
    limits, is_open = (jnp.where(runs_downwards(bounds), a[::-1], a) for a in (limits, is_open))
    first, last = jnp.where(is_open, jnp.array([-jnp.inf, jnp.inf], lower.dtype), limits)
    landmarks = jax.lax.stop_gradient(p).landmarks()
    if math.isinf(low) ^ math.isinf(high):  # A moment's integrand peaks well above the mass.
        top = jax.tree.map(lambda a: jnp.ravel(a)[jnp.argmax(landmarks.centres)], landmarks)
        landmarks = join(
            landmarks, *(top._replace(centres=top.centres + k * top.widths) for k in (6, 12))
        )
    rule = tails.masses_on_line(p.log_density_on_line, landmarks, first, last).onto(bounds)
    return rule._replace(log_weights=jnp.where(is_empty, -jnp.inf, rule.log_weights))


@singledispatch
def tails_in_support(p: Any, x: Array) -> Tails:
    """Return a plain family's tails, for an x in its support and below its greatest value.

    `x` has the shape of the result. This default integrates the density on both sides of x, and
    `family_tails.py` registers quicker formulas.
    """

    def of_member(p: Any, x: Array) -> Tails:
        def log_mass(places: Array) -> Array:
            return tails.log_sum(masses_between(p, Cuts(places, jnp.ones(2, bool))).log_weights)

        below, above = jax.vmap(log_mass)(jnp.array([[-jnp.inf, x], [x, jnp.inf]], x.dtype))
        sums_to_one = jnp.abs(jnp.logaddexp(below, above)) < epsilon(x) ** 0.5
        return tails.from_one_side(poison(jnp.minimum(below, above), sums_to_one), below < above)

    return map_batch(of_member, x.shape, p.broadcast_to(x.shape), x)
