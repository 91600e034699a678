"""Proper scoring rules, and the divergences that they define (Gneiting and Raftery, 2007).

A variable named `rule` is a quadrature rule: the nodes and weights that compute an expectation.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.distributions import Distribution, IntervalCensored
from dualflat.distributions.integrals import (
    Rule,
    is_integrable,
    node_masses,
    rule_for,
)
from dualflat.distributions.pairs import broadcast_pair, check_pair
from dualflat.distributions.pieces import is_modified
from dualflat.distributions.piecewise import has_finite_support
from dualflat.distributions.validity import is_invalid_member
from dualflat.execution.policy import lazy_jit
from dualflat.numerics.arrays import Numbers, as_floats, map_batch
from dualflat.numerics.control import is_concrete
from dualflat.numerics.domains import EXTENDED_REAL, first_index, poison
from dualflat.numerics.errors import ConvergenceError, DomainError
from dualflat.numerics.linalg import or_one
from dualflat.numerics.special import as_divergence
from dualflat.staging.tracing import Staged, compiled

_STENCIL = np.arange(-3, 5)
"""The offsets from floor(x) of the counts through which a score is interpolated at x."""


class ScoringRule:
    """A proper scoring rule: a loss whose expectation is least for the true distribution of `y`.

    Wrap a loss of your own in it to get its `divergence`, and so its geometry.

    Args:
        score: A function `score(p, y)` of a predicted distribution and observations.

    Raises:
        TypeError: If `score` is not callable.

    Examples:
        >>> brier = dfl.losses.ScoringRule(lambda p, y: (p.mean - y) ** 2)
        >>> p, q = dfl.Bernoulli(0.5), dfl.Bernoulli(0.75)
        >>> print(brier(q, [0, 1]), f"{brier.divergence(p, q):.4f}")
        [0.5625 0.0625] 0.0625
    """

    needs_smooth_density = False
    """Whether the rule is proper only for densities with a continuous gradient."""

    def __init__(self, score: Callable[[Any, Array], Array]):
        if not callable(score):
            raise TypeError(f"A loss is a function of a distribution and `y`, got {score!r}.")
        self.score = score

    def __call__(self, p: Any, y: Numbers) -> Array:
        """Return the loss of each observation.

        Args:
            p: The prediction, which is usually a distribution or a batch of them.
            y: Observations, which broadcast against the batch.

        Returns:
            The losses. Under `jit`, `vmap` or `grad`, NaN takes the place of the errors below.

        Raises:
            DomainError: If `y` is NaN, or the rule is undefined or improper for this prediction.
            ConvergenceError: If the rule needs an integral, and that does not converge.
        """
        y = as_floats({"`y`": y})[0]
        if is_concrete(y):
            EXTENDED_REAL.check(y, "`y`")
        value = self._checked(_evaluate(self.score, p, y), "The loss", p)
        if (search := self.kink_search(p)) is None:
            return value
        search, y = jax.lax.stop_gradient((Staged(partial(search, p), y), y))
        kinks = compiled(search, "__call__", y)
        if is_concrete(kinks):
            refuse_kinks(kinks)
            return value
        return poison(value, jnp.isnan(kinks).all())

    def divergence(self, p: Any, q: Any) -> Array:
        """Return E_p[loss(q, y) − loss(p, y)]: how much worse `q` scores on draws from `p`.

        A fit with this loss steps by the metric and the connection of this divergence.

        Args:
            p: The true distribution.
            q: The prediction.

        Returns:
            An array whose shape is the two batch shapes, broadcast.

        Raises:
            TypeError: If the expectation cannot be computed for such distributions.
            ConvergenceError: If a built-in rule's integral does not converge.
            DomainError: If the expectation of your own rule is NaN.
        """
        for member in (p, q):
            if not self.has_divergence(member):
                raise TypeError(
                    f"This loss's divergence is not known for a {type(member).__name__}."
                )
        if isinstance(p, Distribution) and isinstance(q, Distribution):
            check_pair(p, q)
            p, q = lazy_jit(broadcast_pair)(p, q)
        return self._checked(_evaluate(self._divergence, p, q), "The loss's divergence", p, q)

    def has_divergence(self, p: object) -> bool:
        """Return whether `divergence` can be computed for this kind of prediction."""
        return isinstance(p, Distribution) and is_integrable(p)

    def steers_fit(self, p: object) -> bool:
        """Return whether a fit steps by the divergence's metric, and not by the loss's Hessian.

        A censored row's limit may be set by its response, which an expectation would ignore.
        """
        return self.has_divergence(p) and not is_modified(p)

    def excess(self, p: Any, q: Any, is_close: bool) -> Array:
        """Compute `divergence` without its checks.

        `is_close` says that only its derivatives at q = p are needed, for the metric of a fit. A
        quadrature that covers `p` then serves for both.
        """

        def of_pair(p: Distribution, q: Distribution) -> Array:
            def change(y: Array) -> Array:
                return self.score(q, y) - self.score(p, y)

            if is_close:
                rule = rule_for(p)
                nodes = jnp.round(rule.nodes) if p.support.is_counts else rule.nodes
                return rule.total(_weighted(change, p, rule, nodes))
            return expected(change, p, q)

        return over_members(of_pair, p, q)

    def kink_search(self, p: Any) -> Callable[[Any, Array], Array] | None:
        """Return a search for kinks, or `None` if the rule allows them or `p` is surely smooth.

        The search is a function of `p` and `y`. It returns, along a first axis, observations at
        which the density has a kink, or NaN where it found none.
        """
        return None

    def _divergence(self, p: Distribution, q: Distribution) -> Array:
        return self.excess(p, q, is_close=False)

    def _checked(self, value: Array, what: str, *inputs: object) -> Array:
        """Raise an error for a concrete NaN, unless an input was already NaN."""
        if not (is_concrete(value) and np.isnan(value).any()):
            return value
        if any(isinstance(p, Distribution) and is_invalid_member(p).any() for p in inputs):
            return value
        place = f" at index {list(first_index(np.isnan(value)))}" * bool(np.ndim(value))
        raise self._failure(what + place)

    def _failure(self, what: str) -> Exception:
        """Return the error for a NaN that came from valid inputs."""
        return DomainError(
            f"{what} is NaN. The scoring function is not defined there, or its expectation is not "
            "finite."
        )


class IntegralRule(ScoringRule):
    """A strictly proper scoring rule that is defined everywhere, but whose integrals can fail."""

    def _divergence(self, p: Distribution, q: Distribution) -> Array:
        return as_divergence(super()._divergence(p, q), jnp.array(False))

    def _failure(self, what: str) -> Exception:
        return ConvergenceError(
            f"{what} could not be computed: its integral does not converge in floating point. "
            "It may be infinite."
        )


def refuse_kinks(places: Array) -> None:
    """Raise `DomainError` if the result of a `kink_search` holds anything but NaN."""
    rows = np.asarray(places)
    kinks = rows[~np.isnan(rows).any(tuple(range(1, rows.ndim)))]
    if len(kinks):
        raise DomainError(
            "Score matching needs a log-density with a continuous gradient on all of Rⁿ, but this "
            f"one has a kink, a jump or an edge near y = {kinks[0].round(12) + 0}. Smooth any "
            "`abs`, `maximum`, `relu` or `where` in it, and transform a bounded variable."
        )


def _weighted(
    function: Callable[[Array], Array], p: Distribution, rule: Rule, nodes: Array
) -> Array:
    """Return the terms of E[function(y)], without evaluating it where `p` has no mass left."""
    masses = node_masses(p, rule)
    nodes = jax.vmap(jnp.where, (0, 0, None))(masses > 0, nodes, nodes[masses.argmax()])
    return masses * jax.vmap(function)(nodes)


def expected(function: Callable[[Array], Array], p: Distribution, q: Distribution) -> Array:
    """Return E[function(y)] under `p`, for a function that varies where `p` or `q` has mass."""
    rule = rule_for(p, q)
    if has_finite_support(p) and has_finite_support(q):
        return rule.total(_weighted(function, p, rule, rule.nodes))
    if p.support.is_counts:
        between = partial(_between_counts, function, p.support.bounds)
        return rule.total(_weighted(between, p, rule, rule.nodes))
    # A score can have kinks, as the absolute error has, so the quadrature adapts to it.
    size = jnp.abs(jax.lax.stop_gradient(_weighted(function, p, rule, rule.nodes))).sum()

    def log_integrand(y: Array, logs: Array, _: Array) -> Array:
        sizes = jnp.hypot(jnp.vectorize(function)(y), or_one(size))
        return jnp.where(jnp.exp(logs) > 0, logs + jnp.log(sizes), -jnp.inf)

    rule = rule_for(p, q, log_integrand=log_integrand)
    return rule.total(_weighted(function, p, rule, rule.nodes))


def _between_counts(function: Callable[[Array], Array], bounds: Any, x: Array) -> Array:
    """Extend a function of the counts to a node `x` between them, by Lagrange interpolation."""
    below, stencil = jnp.floor(x), _STENCIL.astype(x.dtype)
    is_other = stencil[:, None] != stencil
    ratios = (x - below - stencil) / np.where(is_other, stencil[:, None] - stencil, 1)
    weights = jnp.prod(jnp.where(is_other, ratios, 1), axis=1)
    counts = jnp.where(weights == 0, below, jnp.clip(below + stencil, *bounds))
    return jnp.sum(weights * jax.vmap(function)(counts))


def _evaluate(function: Callable[..., Array], p: Any, other: Any) -> Array:
    """Call the function as one traced program, since a quadrature has thousands of operations."""
    if not isinstance(p, Distribution):
        return function(p, other)
    return compiled(Staged(function, p, other), "__call__", p, other)


def over_members(function: Callable[..., Array], *members: Any) -> Array:
    """Map a function of single distributions and scalars over batches that broadcast."""
    shapes = [a.batch_shape if isinstance(a, Distribution) else a.shape for a in members]
    batch = jnp.broadcast_shapes(*shapes)
    broadcast = [
        a.broadcast_to(batch) if isinstance(a, Distribution) else jnp.broadcast_to(a, batch)
        for a in members
    ]
    return map_batch(function, batch, *broadcast)


def check_native(p: object, loss: str) -> None:
    """Raise `TypeError` unless `p` is a distribution of dualflat's, and not interval-censored."""
    if not (isinstance(p, Distribution) and not isinstance(p, IntervalCensored)):
        raise TypeError(
            f"`{loss}` integrates over the distribution, so it needs one of dualflat's families, "
            f"whose values are not interval-censored. It got a {type(p).__name__}."
        )
