"""A normal form for any nesting of censored, truncated, zero-inflated and mixed distributions.

Censoring, truncating and adding zeros only rescale a family's density, restrict it to an interval,
and change the probabilities of a few values, called *knots*. Such a weighted, restricted density is
a *piece*, and a mixture has several. `piecewise.py` integrates over this form.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dualflat.distributions.cumulative import ends, is_composite
from dualflat.execution.policy import lazy_jit


class Pieces(NamedTuple):
    """One member in normal form. Off its knots, its density is Σₖ wₖ pₖ(x) [lowerₖ ≤ x ≤ upperₖ].

    The first four fields have one entry for each piece k.
    """

    families: Any
    """The distributions pₖ, as a batch of one family that is neither a wrapper nor a mixture."""
    log_weights: Array
    lower: Array
    upper: Array
    knots: Array
    """The values at which the member may have an atom or a jump. They may repeat or be infinite."""

    def scaled(self, log_factor: Array) -> "Pieces":
        """Multiply every weight by exp(`log_factor`)."""
        return self._replace(log_weights=self.log_weights + log_factor)

    def with_knot(self, x: ArrayLike) -> "Pieces":
        """Add a knot at `x`."""
        return self._replace(knots=jnp.append(self.knots, x))

    def with_zero(self) -> "Pieces":
        """Add a knot at 0. Counts need none, since their sums always treat 0 as a knot."""
        return self if self.families.support.is_counts else self.with_knot(0)

    def within(self, lower: Array | None, upper: Array | None) -> "Pieces":
        """Restrict the pieces to lie between two limits, which become knots. `None` is no limit."""
        is_counts = self.families.support.is_counts
        if lower is not None:
            lower = jnp.ceil(lower) if is_counts else lower
            self = self._replace(lower=jnp.maximum(self.lower, lower)).with_knot(lower)
        if upper is not None:
            upper = jnp.floor(upper) if is_counts else upper
            self = self._replace(upper=jnp.minimum(self.upper, upper)).with_knot(upper)
        return self


@lazy_jit
def pieces_of(p: Any) -> Pieces:
    """Return the normal form of one univariate member. A finite support consists only of knots."""
    if is_composite(p):
        return p.pieces_from_parts()
    points = p.finite_support()
    log_weight, knots = (0, jnp.zeros(0, p.dtype)) if points is None else (-jnp.inf, points)
    log_weights, lower, upper = (jnp.full(1, a, p.dtype) for a in (log_weight, *ends(p)))
    return Pieces(jax.tree.map(lambda a: a[None], p), log_weights, lower, upper, knots)


def innermost(p: Any) -> Any:
    """Return the plain family that lies inside all the wrappers and mixtures of a distribution."""
    while is_composite(p):
        p = p.base if p.is_wrapper else p.components
    return p


def probabilities_in(p: Any) -> list[Array]:
    """Return all the mixture weights in `p`, and each `probs` of extra zeros with 1 − `probs`."""
    if not is_composite(p):
        return []
    if not p.is_wrapper:
        return [p.weights, *probabilities_in(p.components)]
    probs = p.gate.parameters.get("probs") if hasattr(p, "gate") else None
    return [*([] if probs is None else [probs, 1 - probs]), *probabilities_in(p.base)]


def wrappers_in(tree: Any) -> list[Any]:
    """Return every censored, truncated or inflated distribution in a pytree, at any depth."""

    def is_wrapper(node: Any) -> bool:
        return getattr(node, "is_wrapper", False)

    outermost = filter(is_wrapper, jax.tree.leaves(tree, is_leaf=is_wrapper))
    return [wrapper for p in outermost for wrapper in (p, *wrappers_in(p.base))]


def is_modified(tree: Any) -> bool:
    """Return whether a pytree holds a censored, truncated or inflated distribution."""
    return bool(wrappers_in(tree))


def limits_in(tree: Any) -> list[Array]:
    """Return the limits of censoring and truncation that were given to the wrappers in a pytree."""
    limits = (getattr(p, name, None) for p in wrappers_in(tree) for name in ("lower", "upper"))
    return [limit for limit in limits if limit is not None]
