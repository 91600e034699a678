"""A modified distribution taken apart into weighted pieces of families, and knots.

Censoring, truncating and adding zeros only rescale a family's density, restrict it to an interval,
and change the masses of a few values, which are the knots. Mixing collects such pieces. So every
nesting has the same form, and `piecewise.py` integrates over that form.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dualflat.distributions.cumulative import ends, is_composite
from dualflat.execution.policy import lazy_jit


class Pieces(NamedTuple):
    """Away from its knots, a member has the density Σₖ weightₖ familyₖ(x) [lowerₖ ≤ x ≤ upperₖ].

    The first four fields have one entry for each piece.
    """

    families: Any
    log_weights: Array
    lower: Array
    upper: Array
    knots: Array
    """The values at which the member may have an atom or a jump. They may repeat or be infinite."""

    def scaled(self, log_factor: Array) -> "Pieces":
        """The same pieces, with every weight multiplied by one factor."""
        return self._replace(log_weights=self.log_weights + log_factor)

    def with_knot(self, x: ArrayLike) -> "Pieces":
        """The same pieces, with one more knot."""
        return self._replace(knots=jnp.append(self.knots, x))

    def with_zero(self) -> "Pieces":
        """The same pieces, with a knot at 0. For counts, 0 is always taken for one."""
        return self if self.families.support.is_counts else self.with_knot(0)

    def within(self, lower: Array | None, upper: Array | None) -> "Pieces":
        """The parts of the pieces that lie between two limits, which become knots."""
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
    """The pieces of one univariate member. A family with a finite support has only knots."""
    if is_composite(p):
        return p.own_pieces()
    points = p.finite_support()
    log_weight, knots = (0, jnp.zeros(0, p.dtype)) if points is None else (-jnp.inf, points)
    log_weights, lower, upper = (jnp.full(1, a, p.dtype) for a in (log_weight, *ends(p)))
    return Pieces(jax.tree.map(lambda a: a[None], p), log_weights, lower, upper, knots)


def innermost(p: Any) -> Any:
    """The family that lies inside all the wrappers and mixtures of a distribution."""
    while is_composite(p):
        p = p.base if p.is_wrapper else p.components
    return p


def chances_in(p: Any) -> list[Array]:
    """The mixtures' weights and the zeros' chances in a nesting, of those not given as logits."""
    if not is_composite(p):
        return []
    if not p.is_wrapper:
        return [p.weights, *chances_in(p.components)]
    own = p.gate.parameters.get("probs") if hasattr(p, "gate") else None
    return [*([] if own is None else [own, 1 - own]), *chances_in(p.base)]


def wrappers_in(tree: Any) -> list[Any]:
    """Every censored, truncated or inflated distribution in a pytree, however deep it lies."""

    def is_wrapper(node: Any) -> bool:
        return getattr(node, "is_wrapper", False)

    outermost = filter(is_wrapper, jax.tree.leaves(tree, is_leaf=is_wrapper))
    return [found for p in outermost for found in (p, *wrappers_in(p.base))]


def is_modified(tree: Any) -> bool:
    """Whether a pytree holds a censored, truncated or inflated distribution."""
    return bool(wrappers_in(tree))


def limits_in(tree: Any) -> list[Array]:
    """The limits of censoring and of truncation that were given to the wrappers in a pytree."""
    limits = (getattr(p, name, None) for p in wrappers_in(tree) for name in ("lower", "upper"))
    return [limit for limit in limits if limit is not None]
