"""The squared 2-Wasserstein distance, on the real line and between normal distributions.

On the line, the optimal coupling matches quantiles. Between multivariate normals, the distance is
that of the means, plus the Bures distance of the covariances.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions import Distribution, Mixture, MultivariateNormal, Normal, VonMises
from dualflat.distributions.base import computed
from dualflat.distributions.derived import DerivedFamily
from dualflat.distributions.integrals import log_density
from dualflat.distributions.pairs import as_divergence_of, broadcast_pair, in_common_family
from dualflat.divergences.quantiles import Cumulative, least_tail, tabulate
from dualflat.execution.marks import Mark, marked
from dualflat.execution.policy import lazy_jit
from dualflat.numerics.arrays import map_batch
from dualflat.numerics.derivatives import nan_derivative_where
from dualflat.numerics.domains import poison
from dualflat.numerics.linalg import epsilon, matmul
from dualflat.numerics.quadrature import Quadrature, refine, tolerance

_COUNTS = 2**14
"""The number of counts that are summed. More would allow wider distributions, at more cost."""


def wasserstein_squared(p: Distribution, q: Distribution) -> Array:
    """Return the squared 2-Wasserstein distance: the least E‖x − y‖² over couplings of p and q.

    Args:
        p: A multivariate normal, a continuous univariate distribution, or one on counts below
            16,384.
        q: A distribution of the same one of those three kinds.

    Returns:
        An array whose shape is the two batch shapes, broadcast.

    Raises:
        TypeError: For any other pair, and for angles.
        ConvergenceError: If the integral does not converge, as for an infinite variance.

    Examples:
        >>> p, q = dfl.Normal(0.0, 1.0), dfl.Normal(3.0, 5.0)
        >>> print(dfl.divergences.wasserstein_squared(p, q))  # 3² + (5 − 1)²
        25.0
    """
    p, q = in_common_family(p, q)
    return computed(_wasserstein(p, q), "The transport cost", p, q)


@lazy_jit
@marked(Mark.SAFE_INDICES)
def _wasserstein(p: Distribution, q: Distribution) -> Array:
    """Choose the method that suits the two families, and apply it to each pair of members."""
    p, q = broadcast_pair(p, q)
    method: Any
    if isinstance(p, Normal) and isinstance(q, Normal):
        method = _between_normals
    elif isinstance(p, MultivariateNormal) and isinstance(q, MultivariateNormal):
        method = _bures
    elif p.support.bounds and q.support.bounds and p.support.is_discrete == q.support.is_discrete:
        method = _on_counts if p.support.is_discrete else _on_line
    else:
        raise TypeError(f"There is no method for a {type(p).__name__} and a {type(q).__name__}.")
    if isinstance(p, VonMises) or isinstance(q, VonMises):
        raise TypeError("Transport on a circle is not supported.")
    values = map_batch(method, p.batch_shape, p, q)
    return as_divergence_of(values, p, q)


def _between_normals(p: Normal, q: Normal) -> Array:
    return (p.loc - q.loc) ** 2 + (p.scale - q.scale) ** 2


def _bures(p: MultivariateNormal, q: MultivariateNormal) -> Array:
    """Return ‖Δ loc‖² + min ‖A − B U‖² over rotations U, for roots A, B of the covariances."""
    a, b = jnp.linalg.cholesky(p.covariance), jnp.linalg.cholesky(q.covariance)

    def towards_rotation(x: Array, _: None) -> tuple[Array, None]:
        # Newton's iteration for the polar factor. Unlike an SVD, it is smooth at equal covariances.
        inverse = jnp.linalg.inv(x).T
        scale = jax.lax.stop_gradient(jnp.sqrt(jnp.linalg.norm(inverse) / jnp.linalg.norm(x)))
        return (scale * x + inverse / scale) / 2, None

    # The scaled iteration needs about 10 steps even for a nearly singular matrix, so 14 suffice.
    rotation = jax.lax.scan(towards_rotation, matmul(b.T, a), length=14)[0]
    return jnp.sum((p.loc - q.loc) ** 2) + jnp.sum((a - matmul(b, rotation)) ** 2)


def _on_counts(p: Distribution, q: Distribution) -> Array:
    """Sum the squared difference of the two quantile functions, which are step functions."""
    counts = jnp.arange(_COUNTS, dtype=p.dtype)
    masses = jnp.exp(jnp.stack([log_density(r, counts) for r in (p, q)]))
    above = jax.lax.cumsum(masses, axis=1, reverse=True)  # Small in the tail, where x is large.
    levels = jnp.sort(jnp.append(above, 0))
    first, second = (jnp.searchsorted(-a, -levels[1:], side="right").clip(1) for a in above)
    cost = jnp.sum(jnp.diff(levels) * (first - second).astype(p.dtype) ** 2)
    return poison(cost, jnp.all(jnp.abs(above[:, 0] - 1) < tolerance(cost)))


def _on_line(p: Distribution, q: Distribution) -> Array:
    """Integrate E_p (x − T(x))², for the increasing map T that takes `p` to `q`."""
    if isinstance(q, Mixture) and not isinstance(p, Mixture):
        p, q = q, p  # T jumps across the gaps in q, but is merely flat across those in p.
    source, target = tabulate(p), tabulate(q)
    fixed = jax.lax.stop_gradient((source, target))
    eps = epsilon(source.total)

    def log_integrand(s: Array) -> Array:
        # A floor keeps the rule from chasing the rounding of a cost that is nearly 0.
        moves = _couple(*fixed, s)
        centre = fixed[0].density.image(fixed[0].density.mode)
        floor = (1e-3 * (moves.start - centre)) ** 2 + (16 * eps / tolerance(s) * moves.start) ** 2
        return moves.log_density + jnp.log((moves.start - moves.end) ** 2 + floor)

    may_have_gaps = isinstance(q, Mixture | DerivedFamily)
    # The quadrature may halve more panels where T can jump.
    panels, error = refine(fixed[0].panels, log_integrand, 128 if may_have_gaps else 32)
    rule = panels.flat_rule()
    moves = _couple(source, target, rule.nodes)
    terms = jnp.exp(moves.log_density + rule.log_weights) * (moves.start - moves.end) ** 2
    # Mass just inside the cut-off of the tails must add nothing, or the variance may be infinite.
    cost, outer = terms.sum(), jnp.sum(jnp.where(moves.tail < least_tail(p) ** 0.8, terms, 0))
    is_accurate = (error < tolerance(cost)) & (outer <= tolerance(cost) * cost)
    if may_have_gaps:
        cost = nan_derivative_where(cost, ~_covers(*jax.lax.stop_gradient((target, moves, rule))))
    return poison(cost, source.is_complete & target.is_complete & is_accurate)


class _Moves(NamedTuple):
    """The transport map at the nodes of a quadrature: mass moves from `start` to `end`."""

    log_density: Array
    """The source's log-density of its unconstrained variable (x, log x or logit x, by its support).
    It is −∞ in the tails that are left out."""
    tail: Array
    """The probability of the nearer tail, which the start and the end share."""
    start: Array
    end: Array
    place: Array
    """The end of each move, in the target's unconstrained variable."""


@lazy_jit
def _couple(source: Cumulative, target: Cumulative, s: Array) -> _Moves:
    """Match the source's points `s` with the target's points of the same cumulative probability."""
    logs = source.density(s)
    cell, is_upper = source.locate(s)
    tail = source.tail(s, cell, is_upper)
    is_used = (tail > least_tail(s)) & (logs > -jnp.inf)
    start = source.density.image(jnp.where(is_used, s, source.density.mode))
    place = target.invert(jnp.where(is_used, tail, 0.5), is_upper ^ source.density.is_reversed)
    return _Moves(
        jnp.where(is_used, logs, -jnp.inf), tail, start, target.density.image(place), place
    )


def _covers(target: Cumulative, moves: _Moves, rule: Quadrature) -> Array:
    """Return whether the ends of the moves sample all of the target's range, gaps included.

    The derivative of the cost needs that. It is tested on ∫ F (1 − F), for the target's cumulative
    distribution F, which is computed both on the target's own nodes and on those ends.
    """
    target_rule = target.panels.flat_rule()
    tail = target.tail(target_rule.nodes, *target.locate(target_rule.nodes))
    exact = jnp.sum(tail * (1 - tail) * jnp.exp(target_rule.log_weights))
    widths = jnp.exp(moves.log_density + rule.log_weights - target.density(moves.place))
    from_moves = jnp.nansum(moves.tail * (1 - moves.tail) * widths)
    return jnp.abs(from_moves - exact) < epsilon(exact) ** 0.25 * exact
