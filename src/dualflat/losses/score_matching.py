"""Hyvärinen's score (2005, 2007), which needs no normaliser."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat import distributions
from dualflat.distributions import Distribution, Normal, Truncated
from dualflat.distributions.cumulative import ends, is_discrete
from dualflat.distributions.integrals import centred, line_rule, node_masses, rule_for
from dualflat.distributions.pieces import innermost, is_modified
from dualflat.losses.base import IntegralRule, expected, over_members
from dualflat.numerics.arrays import map_batch
from dualflat.numerics.control import is_concrete
from dualflat.numerics.derivatives import slope
from dualflat.numerics.domains import VECTOR, poison
from dualflat.numerics.errors import DomainError
from dualflat.numerics.kinks import find_kink
from dualflat.numerics.linalg import finite_part, generic
from dualflat.numerics.quadrature import log_stretch, onto, to_line

_SEARCHED = 8
"""The most members of a batch that are searched for kinks."""


class _Hyvarinen(IntegralRule):
    needs_smooth_density = True

    def divergence(self, p: Any, q: Any) -> Array:
        if is_modified((p, q)):
            _check_smooth(p)
            _check_smooth(q)
            if is_concrete(agree := _have_same_ends(p, q)) and not agree.all():
                raise DomainError(
                    "`hyvarinen` weights a score by the distances to the ends of the support, so "
                    "it compares only distributions with the same ends. These have other limits."
                )
        return super().divergence(p, q)

    def excess(self, p: Distribution, q: Distribution, is_close: bool) -> Array:
        """Fisher's divergence ½ E[(∇ log p − ∇ log q)²], with the weight that the score has."""
        if isinstance(p, Normal) and isinstance(q, Normal):
            narrowing = p.scale / q.scale**2 - 1 / p.scale
            return (((p.loc - q.loc) / q.scale**2) ** 2 + narrowing**2) / 2
        _check_smooth(p)
        _check_smooth(q)
        if p.support.is_periodic != q.support.is_periodic:
            raise TypeError("`hyvarinen` cannot compare a density on a circle with one on a line.")
        if is_modified((p, q)):
            return over_members(_within_limits, p, q)
        return over_members(_on_circle if p.support.is_periodic else _on_line, p, q)

    def kink_search(self, p: Any) -> Callable[[Any, Array], Array] | None:
        """Return the search for kinks in the log-density, if it needs one.

        At a kink, the Laplacian has a point mass that no observation would meet.
        """
        # The families that the library exports are smooth. A user's own, or a function, may not be.
        is_ours = type(innermost(p)) in vars(distributions).values()
        return None if is_ours else _kinks


def _kinks(p: Distribution, y: Array) -> Array:
    if not isinstance(p, Distribution):
        return _kink_near(getattr(p, "log_prob", p), y)[None]
    batch = jnp.broadcast_shapes(p.batch_shape, y.shape[: y.ndim - len(p.event_shape)])
    members = p.broadcast_to(batch), jnp.broadcast_to(y, batch + p.event_shape)
    chosen = np.unique(np.linspace(0, math.prod(batch) - 1, _SEARCHED).astype(int))
    members = jax.tree.map(lambda a: a.reshape(-1, *a.shape[len(batch) :])[chosen], members)

    def of_member(p: Distribution, y: Array) -> Array:
        if (bounds := p.support.bounds) is None:
            return _kink_near(p.log_prob, y)
        place = _kink_near(p.log_density_on_line, to_line(bounds, y))
        return onto(bounds, place)[0]

    return jax.vmap(of_member)(*members)


def _kink_near(log_density: Callable[[Array], Array], y: Array) -> Array:
    """Search a line through `y`, in a generic direction, which crosses every plane of kinks."""
    direction = generic((y.size,), y.dtype).reshape(y.shape)
    direction = direction / abs(direction).max() * (1 + abs(y))
    place = find_kink(lambda s: jnp.sum(log_density(y + s * direction)), y.dtype)
    return y + place * direction


def _on_circle(p: Distribution, q: Distribution) -> Array:
    rule = rule_for(p, q)
    gaps = slope(p.log_density)(rule.nodes) - slope(q.log_density)(rule.nodes)
    return rule.total(node_masses(p, rule) * gaps**2) / 2


def _on_line(p: Distribution, q: Distribution) -> Array:
    """The weight on an interval makes the score that of log x or logit x, but for a constant."""
    p, q = centred(p, q)
    rule, logs = line_rule(p, q)
    rule, log_masses = jax.tree.map(jnp.ravel, (rule, logs[0] + rule.log_weights))
    # The gaps can grow exponentially, so terms count as outer well before the masses underflow.
    reach = np.log(jnp.finfo(log_masses.dtype).max)
    is_used = ~(log_masses < -0.95 * reach)
    rule = rule._replace(is_outer=rule.is_outer | (logs[0].ravel() < -0.5 * reach))
    nodes = jnp.where(is_used, rule.nodes, rule.nodes[log_masses.argmax()])
    gaps = slope(p.log_density_on_line)(nodes) - slope(q.log_density_on_line)(nodes)
    terms = jnp.where(is_used, jnp.exp(log_masses / 2) * gaps, 0) ** 2
    return rule.total(terms) / 2 * _squared_width(p)


def _within_limits(p: Distribution, q: Distribution) -> Array:
    """The divergence of truncated densities, whose weight vanishes at their common limits."""

    def half_square(y: Array) -> Array:
        low, high = (jnp.where(jnp.isinf(end), 1, abs(y - finite_part(end))) for end in ends(p))
        return (low * high * (slope(p.log_density)(y) - slope(q.log_density)(y))) ** 2 / 2

    return poison(expected(half_square, p, q), _have_same_ends(p, q))


def _have_same_ends(p: Distribution, q: Distribution) -> Array:
    return jnp.logical_and(*map(jnp.equal, ends(p), ends(q)))


def _check_smooth(p: object) -> None:
    if isinstance(p, Distribution):
        whole = p
        while isinstance(whole, Truncated):
            whole = whole.base
        is_smooth = not is_modified(whole) and not is_discrete(whole)
        is_allowed = is_smooth and (p.support.bounds is not None or p.support is VECTOR)
    else:
        is_allowed = "Real" in repr(getattr(p, "support", "Real"))  # As NumPyro names it.
    if not is_allowed:
        raise TypeError(
            f"`hyvarinen` needs a smooth density on all of Rⁿ, or one of dualflat's on an "
            f"interval, with no atoms or jumps. It got a {type(p).__name__}."
        )


def _score(p: Any, y: Array) -> Array:
    _check_smooth(p)
    if not isinstance(p, Distribution):
        return _on_vectors(getattr(p, "log_prob", p), y)
    if not p.event_shape:
        return over_members(_on_interval, p, y)
    batch = jnp.broadcast_shapes(p.batch_shape, y.shape[:-1])
    members = p.broadcast_to(batch), jnp.broadcast_to(y, batch + y.shape[-1:])
    return map_batch(lambda p, y: _on_vectors(p.log_prob, y), batch, *members)


def _on_vectors(log_density: Callable[[Array], Array], y: Array) -> Array:
    gradient, push = jax.linearize(jax.grad(lambda y: jnp.sum(log_density(y))), y)
    axes = jnp.eye(y.size, dtype=y.dtype).reshape(y.size, *y.shape)
    return jnp.sum(jax.vmap(push)(axes) * axes) + jnp.sum(gradient**2) / 2


def _on_interval(p: Distribution, y: Array) -> Array:
    """∂(w² ∂ log p) + ½ (w ∂ log p)², where w(y) is the product of the distances to finite ends.

    The weight w vanishes at the ends, so no boundary term is left. A circle has no ends. On the
    line of log y or logit y, this is the plain score less that of the map's slope.
    """
    bounds = ends(p)
    if p.support.is_periodic:
        return jnp.where(p.support.contains(y), _plain_score(p.log_density, y), jnp.inf)
    is_inner = (y > bounds[0]) & (y < bounds[1])
    u = to_line(bounds, jnp.where(is_inner, y, onto(bounds, jnp.zeros_like(y))[0]))
    value = _plain_score(p.log_density_on_line, u) - _plain_score(partial(log_stretch, bounds), u)
    on_end = jnp.where(p.support.contains(y) & jnp.isfinite(p.log_density(y)), 0, jnp.inf)
    return jnp.where(is_inner, value * _squared_width(p), on_end)


def _plain_score(log_density: Callable[[Array], Array], y: Array) -> Array:
    first, second = jax.jvp(slope(log_density), (y,), (jnp.ones_like(y),))
    return second + first**2 / 2


def _squared_width(p: Distribution) -> Array:
    """The square of the ratio of the weight to the slope of the map from the line."""
    low, high = ends(p)
    width = jnp.asarray(high - low, p.dtype)
    return jnp.where(width < jnp.inf, width, 1) ** 2


hyvarinen = _Hyvarinen(_score)
"""Δ log p(y) + ½ |∇ log p(y)|². The model may return a function: any unnormalised log-density."""
