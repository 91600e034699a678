"""A proper scoring rule, and the divergence that it defines."""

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
from dualflat.distributions.piecewise import is_finite
from dualflat.distributions.validity import is_poisoned
from dualflat.execution.policy import lazy_jit
from dualflat.numerics.arrays import Numbers, as_floats, map_batch
from dualflat.numerics.control import is_concrete
from dualflat.numerics.domains import EXTENDED_REAL, first_index
from dualflat.numerics.errors import ConvergenceError, DomainError
from dualflat.numerics.linalg import or_one
from dualflat.numerics.special import as_divergence
from dualflat.staging.tracing import Staged, compiled

_STENCIL = np.arange(-3, 5)
"""The counts, relative to the one below a node, between which a score is interpolated."""


class ScoringRule:
    """A loss `score(p, y)` whose expectation is least when `p` is the law of `y`.

    ```python
    brier = dfl.losses.ScoringRule(lambda p, y: (p.mean - y) ** 2)
    brier.divergence(dfl.Bernoulli(0.5), dfl.Bernoulli(0.75))  # 0.0625
    ```
    """

    needs_smooth_density = False
    """Whether it is proper only for densities with a continuous gradient. See `kink_search`."""

    def __init__(self, score: Callable[[Any, Array], Array]):
        if not callable(score):
            raise TypeError(f"A loss is a function of a distribution and `y`, got {score!r}.")
        self.score = score

    def __call__(self, p: Any, y: Numbers) -> Array:
        """The loss of each observation. Where it has no value, it raises; under `jit` it is NaN."""
        y = as_floats({"`y`": y})[0]
        if is_concrete(y):
            EXTENDED_REAL.check(y, "`y`")
        value = self._checked(_evaluate(self.score, p, y), "The loss", p)
        if is_concrete(value) and (search := self.kink_search(p)) is not None:
            refuse_kinks(compiled(Staged(partial(search, p), y), "__call__", y))
        return value

    def divergence(self, p: Any, q: Any) -> Array:
        """E[loss(q, y) − loss(p, y)] for y from `p`. Its geometry is that of a fit."""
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
        """Whether `divergence` can be computed for this kind of prediction."""
        return isinstance(p, Distribution) and is_integrable(p)

    def steers_fit(self, p: object) -> bool:
        """Whether a fit steps by the metric of the divergence, and not by the loss's Hessian.

        A censored row's limit may be set by its response, which an expectation would ignore.
        """
        return self.has_divergence(p) and not is_modified(p)

    def excess(self, p: Any, q: Any, is_close: bool) -> Array:
        """The divergence. If the pair `is_close`, it serves only for the metric that steers a fit.

        The nodes that cover `p` will then do for both.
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
        """A search for kinks, if the rule needs a smooth density and `p` is not known to be one.

        It is a function of `p` and `y`, which gives observations at which the density has a kink,
        along a first axis. The entries are NaN where it found none.
        """
        return None

    def _divergence(self, p: Distribution, q: Distribution) -> Array:
        return self.excess(p, q, is_close=False)

    def _checked(self, value: Array, what: str, *inputs: object) -> Array:
        """Raise an error for a concrete NaN, unless an input was already NaN."""
        if not (is_concrete(value) and np.isnan(value).any()):
            return value
        if any(isinstance(p, Distribution) and is_poisoned(p).any() for p in inputs):
            return value
        place = f" at index {list(first_index(np.isnan(value)))}" * bool(np.ndim(value))
        raise self._failure(what + place)

    def _failure(self, what: str) -> Exception:
        """The error for a NaN that came from valid inputs."""
        return DomainError(
            f"{what} is NaN. The scoring function is not defined there, or its expectation is not "
            "finite."
        )


class IntegralRule(ScoringRule):
    """A strictly proper rule that is defined everywhere, but whose integrals can fail."""

    def _divergence(self, p: Distribution, q: Distribution) -> Array:
        return as_divergence(super()._divergence(p, q), jnp.array(False))

    def _failure(self, what: str) -> Exception:
        return ConvergenceError(
            f"{what} could not be computed: its integral does not converge in floating point. "
            "It may be infinite."
        )


def refuse_kinks(places: Array) -> None:
    """Raise an error if a `kink_search` has found any."""
    for place in np.asarray(places):
        if not np.isnan(place).any():
            raise DomainError(
                "Score matching needs a log-density with a continuous gradient on all of Rⁿ, but "
                f"this one has a kink, a jump or an edge near y = {place.round(12) + 0}. Smooth "
                "any `abs`, `maximum`, `relu` or `where` in it, and transform a bounded variable."
            )


def _weighted(
    function: Callable[[Array], Array], p: Distribution, rule: Rule, nodes: Array
) -> Array:
    """The terms of E[function(y)]. Far out, where no mass is left, a score may overflow."""
    masses = node_masses(p, rule)
    nodes = jax.vmap(jnp.where, (0, 0, None))(masses > 0, nodes, nodes[masses.argmax()])
    return masses * jax.vmap(function)(nodes)


def expected(function: Callable[[Array], Array], p: Distribution, q: Distribution) -> Array:
    """E[function(y)] under `p`, for a function that varies where `p` or `q` has mass."""
    rule = rule_for(p, q)
    if is_finite(p) and is_finite(q):
        return rule.total(_weighted(function, p, rule, rule.nodes))
    if p.support.is_counts:
        between = partial(_between_counts, function, p.support.bounds)
        return rule.total(_weighted(between, p, rule, rule.nodes))
    # A score can have kinks, as the absolute error has, and the panels must close in on those.
    size = jnp.abs(jax.lax.stop_gradient(_weighted(function, p, rule, rule.nodes))).sum()

    def emphasis(y: Array, logs: Array, _: Array) -> Array:
        sizes = jnp.hypot(jnp.vectorize(function)(y), or_one(size))
        return jnp.where(jnp.exp(logs) > 0, logs + jnp.log(sizes), -jnp.inf)

    rule = rule_for(p, q, emphasis=emphasis)
    return rule.total(_weighted(function, p, rule, rule.nodes))


def _between_counts(function: Callable[[Array], Array], bounds: Any, x: Array) -> Array:
    """Lagrange's interpolation of a function of the counts, since a rule has nodes between them."""
    below, stencil = jnp.floor(x), _STENCIL.astype(x.dtype)
    is_other = stencil[:, None] != stencil
    ratios = (x - below - stencil) / np.where(is_other, stencil[:, None] - stencil, 1)
    weights = jnp.prod(jnp.where(is_other, ratios, 1), axis=1)
    counts = jnp.where(weights == 0, below, jnp.clip(below + stencil, *bounds))
    return jnp.sum(weights * jax.vmap(function)(counts))


def _evaluate(function: Callable[..., Array], p: Any, other: Any) -> Array:
    """Call the function, as one compiled program if possible.

    A quadrature has thousands of operations.
    """
    if not isinstance(p, Distribution):
        return function(p, other)
    return compiled(Staged(function, p, other), "__call__", p, other)


def over_members(function: Callable[..., Array], *members: Any) -> Array:
    """A function of single distributions and scalars, for batches that broadcast."""
    shapes = [a.batch_shape if isinstance(a, Distribution) else a.shape for a in members]
    batch = jnp.broadcast_shapes(*shapes)
    whole = [
        a.broadcast_to(batch) if isinstance(a, Distribution) else jnp.broadcast_to(a, batch)
        for a in members
    ]
    return map_batch(function, batch, *whole)


def check_ours(p: object, loss: str) -> None:
    if not (isinstance(p, Distribution) and not isinstance(p, IntervalCensored)):
        raise TypeError(
            f"`{loss}` integrates over the distribution, so it needs one of dualflat's families, "
            f"whose values are observed and not only bracketed. It got a {type(p).__name__}."
        )
