"""Score matching (Hyvärinen, 2005 and 2007), which fits a density without its normaliser.

The loss Δ log p(y) + ½ |∇ log p(y)|² is proper only if ∇ log p is continuous. Autodiff cannot see a
kink, so a density that is not known to be smooth is searched for one.

Here *score* means that loss, as in "scoring rule", and not the gradient ∇ log p. On an interval it
has a weight w, the product of the distances to the finite ends.
"""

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
from dualflat.numerics.quadrature import log_slope_of_onto, onto, to_line

_SEARCH_CHUNK = 64
"""The observations that are searched for kinks at once. More take more memory, and less time."""


class _Hyvarinen(IntegralRule):
    """Hyvärinen's score, whose divergence is Fisher's.

    Examples:
        >>> print(dfl.losses.hyvarinen(lambda y: -y**2 / 2, 3.0))  # −1 + 3² / 2
        3.5
    """

    needs_smooth_density = True

    def divergence(self, p: Any, q: Any) -> Array:
        """Return Fisher's divergence, after checking that truncated densities share their ends."""
        # A modified distribution is truncated, censored or inflated. Only the first is smooth.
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
        """Return Fisher's divergence ½ E[w² (∇ log p − ∇ log q)²], with the score's weight w."""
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
        """Return the search for kinks in the log-density, or `None` for a built-in family.

        At a kink, the Laplacian has a point mass that no observation would meet.
        """
        is_built_in = type(innermost(p)) in vars(distributions).values()
        return None if is_built_in else _kinks


def _kinks(p: Distribution, y: Array) -> Array:
    """Search near every observation. Each row of the result is the place of a kink, or NaN."""
    if not isinstance(p, Distribution):
        return _kink_near(getattr(p, "log_prob", p), y)[None]

    def of_member(p: Distribution, y: Array) -> Array:
        if (bounds := p.support.bounds) is None:
            return _kink_near(p.log_prob, y)
        place = _kink_near(p.log_density_on_line, to_line(bounds, y))
        return onto(bounds, place)[0]

    return _over_observations(of_member, p, y, chunk=_SEARCH_CHUNK).reshape(-1, *p.event_shape)


def _over_observations(
    function: Callable[[Any, Array], Array], p: Distribution, y: Array, **options: int
) -> Array:
    """Map a function of one member and one observation over batches that broadcast."""
    batch = jnp.broadcast_shapes(p.batch_shape, y.shape[: y.ndim - len(p.event_shape)])
    members = p.broadcast_to(batch), jnp.broadcast_to(y, batch + p.event_shape)
    return map_batch(function, batch, *members, **options)


def _kink_near(log_density: Callable[[Array], Array], y: Array) -> Array:
    """Return a kink on a line through `y`, or NaN. A generic line crosses every plane of kinks."""
    direction = generic((y.size,), y.dtype).reshape(y.shape)
    direction = direction / abs(direction).max() * (1 + abs(y))
    place = find_kink(lambda s: jnp.sum(log_density(y + s * direction)), y.dtype)
    return y + place * direction


def _on_circle(p: Distribution, q: Distribution) -> Array:
    """Return Fisher's divergence between two densities of an angle."""
    rule = rule_for(p, q)
    gaps = slope(p.log_density)(rule.nodes) - slope(q.log_density)(rule.nodes)
    return rule.total(node_masses(p, rule) * gaps**2) / 2


def _on_line(p: Distribution, q: Distribution) -> Array:
    """Return Fisher's divergence between two densities on the line or on an interval.

    On an interval, the weight makes it that of log x or logit x, up to a constant factor.
    """
    p, q = centred(p, q)
    rule, logs = line_rule(p, q)
    rule, log_masses = jax.tree.map(jnp.ravel, (rule, logs[0] + rule.log_weights))
    # The gaps can grow exponentially, so terms count as outer well before the masses underflow.
    log_max = np.log(jnp.finfo(log_masses.dtype).max)
    is_used = ~(log_masses < -0.95 * log_max)
    rule = rule._replace(is_outer=rule.is_outer | (logs[0].ravel() < -0.5 * log_max))
    nodes = jnp.where(is_used, rule.nodes, rule.nodes[log_masses.argmax()])
    gaps = slope(p.log_density_on_line)(nodes) - slope(q.log_density_on_line)(nodes)
    terms = jnp.where(is_used, jnp.exp(log_masses / 2) * gaps, 0) ** 2
    return rule.total(terms) / 2 * _squared_width(p)


def _within_limits(p: Distribution, q: Distribution) -> Array:
    """Return Fisher's divergence of truncated densities, whose weight vanishes at their limits."""

    def half_square(y: Array) -> Array:
        low, high = (jnp.where(jnp.isinf(end), 1, abs(y - finite_part(end))) for end in ends(p))
        return (low * high * (slope(p.log_density)(y) - slope(q.log_density)(y))) ** 2 / 2

    return poison(expected(half_square, p, q), _have_same_ends(p, q))


def _have_same_ends(p: Distribution, q: Distribution) -> Array:
    return jnp.logical_and(*map(jnp.equal, ends(p), ends(q)))


def _check_smooth(p: object) -> None:
    """Raise `TypeError` if `p` has atoms, or a support for which the score has no weight."""
    if isinstance(p, Distribution):
        untruncated = p
        while isinstance(untruncated, Truncated):
            untruncated = untruncated.base
        is_smooth = not is_modified(untruncated) and not is_discrete(untruncated)
        is_allowed = is_smooth and (p.support.bounds is not None or p.support is VECTOR)
    else:
        is_allowed = "Real" in repr(getattr(p, "support", "Real"))  # As NumPyro names it.
    if not is_allowed:
        raise TypeError(
            f"`hyvarinen` needs a smooth density on all of Rⁿ, or one of dualflat's on an "
            f"interval, with no atoms or jumps. It got a {type(p).__name__}."
        )


def _score(p: Any, y: Array) -> Array:
    """Return the score of each observation, for a distribution or a log-density function."""
    _check_smooth(p)
    if not isinstance(p, Distribution):
        return _on_vectors(getattr(p, "log_prob", p), y)
    if not p.event_shape:
        return over_members(_on_interval, p, y)
    return _over_observations(lambda p, y: _on_vectors(p.log_prob, y), p, y)


def _on_vectors(log_density: Callable[[Array], Array], y: Array) -> Array:
    """Return the Laplacian of the log-density at `y`, plus half its squared gradient."""
    gradient, push = jax.linearize(jax.grad(lambda y: jnp.sum(log_density(y))), y)
    axes = jnp.eye(y.size, dtype=y.dtype).reshape(y.size, *y.shape)
    return jnp.sum(jax.vmap(push)(axes) * axes) + jnp.sum(gradient**2) / 2


def _on_interval(p: Distribution, y: Array) -> Array:
    """Return ∂(w² ∂ log p) + ½ (w ∂ log p)², where w is the product of the distances to the ends.

    The weight w vanishes at each finite end, so integration by parts leaves no boundary term. A
    circle has no ends. In u = log y or logit y, this is the plain score of u's density, minus that
    of the Jacobian dy/du.
    """
    bounds = ends(p)
    if p.support.is_periodic:
        return jnp.where(p.support.contains(y), _plain_score(p.log_density, y), jnp.inf)
    is_inner = (y > bounds[0]) & (y < bounds[1])
    u = to_line(bounds, jnp.where(is_inner, y, onto(bounds, jnp.zeros_like(y))[0]))
    value = _plain_score(p.log_density_on_line, u) - _plain_score(
        partial(log_slope_of_onto, bounds), u
    )
    on_end = jnp.where(p.support.contains(y) & jnp.isfinite(p.log_density(y)), 0, jnp.inf)
    return jnp.where(is_inner, value * _squared_width(p), on_end)


def _plain_score(log_density: Callable[[Array], Array], y: Array) -> Array:
    """Return the unweighted score (log p)″ + ½ (log p)′² of a scalar."""
    first, second = jax.jvp(slope(log_density), (y,), (jnp.ones_like(y),))
    return second + first**2 / 2


def _squared_width(p: Distribution) -> Array:
    """Return (w / (dy/du))², which is the squared length of a finite interval, and otherwise 1."""
    low, high = ends(p)
    width = jnp.asarray(high - low, p.dtype)
    return jnp.where(width < jnp.inf, width, 1) ** 2


hyvarinen = _Hyvarinen(_score)
"""Hyvärinen's score-matching loss Δ log p(y) + ½ |∇ log p(y)|², which needs no normaliser.

It is a `ScoringRule`: pass it as `fit(..., loss=hyvarinen)`, or call `hyvarinen(p, y)`. Here `p` is
a continuous distribution, or a function that gives an unnormalised log-density on Rⁿ. For
dualflat's distributions on an interval, truncated ones included, the score is weighted to vanish at
the ends, so `divergence` needs the same ends on both sides. Atoms raise `TypeError`.

The loss is not proper if the log-density has a kink, a jump or an edge, as `abs` and `relu` give
it. Unless `p` is a built-in family, each call searches a line through each observation for one, and
raises `DomainError`, or gives NaN under `jit` or `vmap`. That takes some 1,300 evaluations of the
density for each observation. `hyvarinen.score(p, y)` skips it, for a density known to be smooth.

Examples:
    >>> print(dfl.losses.hyvarinen(lambda y: -y**2 / 2, 3.0))  # −1 + 3² / 2
    3.5
"""
