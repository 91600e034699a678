"""Quadrature for distributions that have atoms (point masses), or jumps in their density.

Such a distribution is a sum of *pieces*, each a family's density restricted to an interval, and has
*knots*, where it may have an atom or a jump. The rule is a plain sum over the knots, and a
quadrature of the pieces on intervals (*panels*) that straddle no knot. A density is integrated over
x, log x or logit x, so that mass within rounding of an end of the support stays apart from an atom
there. A *limit* is one of censoring or truncation.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from dualflat.distributions.cumulative import ends, log_atom
from dualflat.distributions.pieces import (
    Pieces,
    innermost,
    limits_in,
    pieces_of,
    probabilities_in,
    wrappers_in,
)
from dualflat.distributions.validity import stop_gradient_where
from dualflat.execution.policy import lazy_jit
from dualflat.numerics.control import same_structure
from dualflat.numerics.derivatives import nan_derivative_where
from dualflat.numerics.linalg import epsilon, finite_part
from dualflat.numerics.quadrature import (
    Landmarks,
    Quadrature,
    concatenate,
    counting_rule,
    frozen,
    join,
    ladder,
    log_slope_of_onto,
    onto,
    point_rule,
    refine,
    to_line,
    tolerance,
)
from dualflat.numerics.tails import decay_length, log_sum
from dualflat.numerics.tolerances import rounding_tolerance

LogIntegrand = Callable[..., Array]
"""The logarithm of an integrand, given x and each member's log-density there. Adding a number to
all the log-densities must add it to the result, so that any variable of integration will do."""

_CLEARANCE = 4
"""The distance from a knot within which a sum over counts drops its non-integer nodes. Their
weights are below 1e-17."""


class Axis(eqx.Module):
    """The variable of integration: the count, or an increasing map of x − origin onto the line.

    A value of this variable is called a *place*.
    """

    anchor: Any
    """The member of a location family on which all pieces are centred, or `None`."""
    origin: Array
    bounds: tuple[float, float] | None = eqx.field(static=True)
    """The ends of the families' interval, or `None` if the families are discrete."""

    @property
    def sign(self) -> int:
        """The sign of du/dx, for the families' unconstrained variable u."""
        return -1 if self.bounds and self.bounds[0] == -math.inf < self.bounds[1] < math.inf else 1

    def place_of(self, x: Array) -> Array:
        """Map x to its place. That is infinite at an end of the interval, and beyond."""
        if self.bounds is None:
            return x
        x, (low, high) = x - self.origin, self.bounds
        is_inside, placeholder = (x > low) & (x < high), onto(self.bounds, jnp.zeros_like(x))[0]
        place = self.sign * to_line(self.bounds, jnp.where(is_inside, x, placeholder))
        return jnp.where(is_inside, place, jnp.where(x <= low, -jnp.inf, jnp.inf))

    def offsets_at(self, places: Array) -> tuple[Array, Array, Array]:
        """Return x − origin, and masks of where its square overflows and it rounds to an end."""
        nowhere = jnp.zeros(places.shape, bool)
        if self.bounds is None:
            return places, nowhere, nowhere
        on_line = Quadrature(self.sign * places, places, nowhere)
        x, _, is_huge = on_line.onto(self.bounds)
        tiny = float(jnp.finfo(x.dtype).tiny)
        low, high = (
            end if math.isinf(end) else end + side * (epsilon(x) * abs(end) + tiny)
            for end, side in zip(self.bounds, (1, -1), strict=True)
        )
        rounds_to_end = (x < low) | (x > high)
        return jnp.where(rounds_to_end, stop_gradient(x).clip(low, high), x), is_huge, rounds_to_end

    def log_slope_of_onto(self, places: Array) -> Array:
        """Return the log-Jacobian log(dx / d place)."""
        if self.bounds is None:
            return jnp.zeros_like(places)
        return log_slope_of_onto(self.bounds, self.sign * places)

    def covers(self, pieces: Pieces, places: Array) -> Array:
        """Return whether each piece (along the first axis) has a positive density at each place."""
        lower, upper = (self.place_of(stop_gradient(a)) for a in (pieces.lower, pieces.upper))
        is_used = ~(pieces.log_weights == -jnp.inf) & ((lower < upper) | (self.bounds is None))
        lower, upper, is_used = (a.reshape(-1, *[1] * places.ndim) for a in (lower, upper, is_used))
        return is_used & (places >= lower) & (places <= upper)

    def log_density(self, pieces: Pieces, places: Array) -> Array:
        """Return the log-density of the sum of the pieces, in the variable of this axis."""
        if pieces.families.finite_support() is not None:
            return jnp.full_like(places, -jnp.inf)

        def of_piece(family: Any, log_weight: Array, is_inside: Array) -> Array:
            # Far out, the derivatives of a log-density overflow, so only its value is kept there.
            values = self._of_family(*stop_gradient((family, places)))
            values = jnp.where(values < jnp.inf, values, -jnp.inf)
            is_moderate = is_inside & (values > -(float(jnp.finfo(values.dtype).max) ** 0.25))
            safe = stop_gradient(places).ravel()[values.argmax()]
            logs = self._of_family(family, jnp.where(is_moderate, places, safe))
            return log_weight + jnp.where(is_moderate, logs, jnp.where(is_inside, values, -jnp.inf))

        covers = self.covers(pieces, places)
        return log_sum(jax.vmap(of_piece)(pieces.families, pieces.log_weights, covers))

    def landmarks(self, pieces: Pieces) -> Landmarks:
        """Locate the pieces' mass. A mode that a limit cuts off is replaced by that limit."""

        def of_piece(family: Any, lower: Array, upper: Array) -> Landmarks:
            centres, widths = join(self._centred(family).landmarks())
            centres = self.sign * centres
            nearest = jnp.clip(centres, self.place_of(lower), self.place_of(upper))
            nearest = jnp.where(jnp.isfinite(nearest), nearest, centres)
            decay = decay_length(lambda u: self._of_family(family, u), nearest)
            decay = jnp.fmin(jnp.where(decay > 0, decay, widths), widths + abs(nearest - centres))
            decay = jnp.maximum(decay, 1) if self.bounds is None else decay
            return Landmarks(nearest, jnp.where(nearest == centres, widths, decay))

        pieces = stop_gradient(pieces)
        return join(jax.vmap(of_piece)(pieces.families, pieces.lower, pieces.upper))

    def _centred(self, family: Any) -> Any:
        return family if self.anchor is None else family.centred_on(self.anchor)[0]

    def _of_family(self, family: Any, places: Array) -> Array:
        """Return one plain distribution's log-density in the variable of this axis."""
        if self.bounds is None:
            return family.log_density(places)
        return self._centred(family).log_density_on_line(self.sign * places)


class PiecewiseRule(NamedTuple):
    """A quadrature rule whose first nodes stand for the `places`, and whose last are the `knots`.

    Its weights are lengths along the `axis`, and 1 for a knot. The first three fields are those of
    a `Quadrature`.
    """

    nodes: Array
    log_weights: Array
    is_outer: Array
    axis: Axis
    places: Array
    """The places of the nodes. For a density, they have a column for each panel."""
    knots: Array
    kink: Array
    """A 0 that is added to every integral, to spoil its derivative where two limits are equal."""

    def total(self, terms: Array) -> Array:
        """Sum weighted terms along the last axis, or return NaN if the sum has not converged."""
        return Quadrature(*self[:3]).total(terms) + self.kink

    def logs(self, p: Any) -> Array:
        """Return a member's log-density at the places, and then its log-probabilities of the knots.

        The entries of the nodes that have no weight are 0.
        """
        is_unused = self.log_weights == -jnp.inf
        atoms = log_atoms(p, self.knots, is_unused[self.places.size :])
        logs = jnp.append(self.axis.log_density(pieces_of(p), self.places), atoms)
        return jnp.where(is_unused, 0, logs + no_slope_on_edge(p))

    def log_slope_of_onto(self) -> Array:
        """Return `logs` minus the log-density of x, at each node that has a weight."""
        stretch = jnp.append(self.axis.log_slope_of_onto(self.places), jnp.zeros_like(self.knots))
        return jnp.where(self.log_weights == -jnp.inf, 0, stretch)

    def escapes(self, p: Any, q: Any) -> Array:
        """Return whether `p` has any mass, however little, where `q` has none."""
        p, q, places, knots = stop_gradient((p, q, self.places.ravel(), self.knots))
        places = jnp.round(places) if self.axis.bounds is None else places
        in_p, in_q = (self.axis.covers(pieces_of(a), places).any(0) for a in (p, q))
        if self.axis.bounds is None:
            in_p &= jnp.isfinite(places) & (places[:, None] != knots).all(1)
        is_unused = self.log_weights[places.size :] == -jnp.inf
        atoms = [log_atoms(a, knots, is_unused) > -jnp.inf for a in (p, q)]
        return (in_p & ~in_q).any() | (atoms[0] & ~atoms[1]).any()


@lazy_jit
def log_atoms(p: Any, knots: Array, is_unused: Array) -> Array:
    """Return one member's log-probability of each knot, or −∞ for a knot that is not in use."""
    logs = log_atom(
        stop_gradient_where(is_unused, p), stop_gradient_where(is_unused, finite_part(knots))
    )
    return jnp.where(is_unused, -jnp.inf, logs)


class Partition(NamedTuple):
    """Several unbatched members, split into their pieces along one common axis."""

    members: tuple[Any, ...]
    pieces: list[Pieces]
    axis: Axis
    knots: Array
    """The knots of all the members, in increasing order."""

    @classmethod
    def of(cls, *members: Any) -> "Partition":
        """Split members whose families are all discrete, or all on the same interval."""
        pieces = [pieces_of(p) for p in members]
        families = [jax.tree.map(lambda a: a[0], stop_gradient(part.families)) for part in pieces]
        first, zero = families[0], jnp.zeros((), members[0].dtype)
        knots = jnp.concatenate([part.knots for part in pieces])
        if first.support.is_discrete or first.finite_support() is not None:
            if not all(map(has_finite_support, members)):  # Each run of counts then follows a knot.
                knots = jnp.append(knots, zero)
            return cls(members, pieces, Axis(None, zero, None), jnp.sort(stop_gradient(knots)))
        anchor = first if all(same_structure(first, other) for other in families) else None
        origin = zero if anchor is None else anchor.centred_on(anchor)[1]
        low, high = ends(first)
        return cls(
            members, pieces, Axis(anchor, origin, (float(low), float(high))), jnp.sort(knots)
        )

    def landmarks(self) -> Landmarks:
        """Locate the members' mass along the axis."""
        return join(*map(self.axis.landmarks, self.pieces))

    def top(self) -> Array:
        """Return the greatest value at which any piece has mass."""
        return stop_gradient(jnp.concatenate([part.upper for part in self.pieces])).max()

    def is_repeated(self) -> Array:
        """Return which knots to skip, since they are infinite or equal to the one before."""
        return jnp.isinf(self.knots) | jnp.append(False, self.knots[1:] == self.knots[:-1])

    def kink_at_ties(self) -> Array:
        """Return 0, with no finite derivative along a change that separates two equal limits.

        An integral has a kink or a jump where a limit meets another limit, or an atom at 0. The
        nodes of one rule cannot show that, so this term is added to the integral.
        """
        zero = jnp.zeros((), self.knots.dtype)
        if self.axis.bounds is None:  # A limit on a discrete variable has no derivative anyway.
            return zero
        has_zeros = any(hasattr(p, "gate") for p in wrappers_in(self.members))
        return _kink_where_equal([*limits_in(self.members), *[zero] * has_zeros])

    def rule(
        self,
        log_integrand: LogIntegrand | None = None,
        parts: int = 1,
        reads_values: bool = True,
        breaks: Array | None = None,
    ) -> PiecewiseRule:
        """Build a rule that covers the members. Its weights are NaN if it misses any mass.

        Args:
            log_integrand: An integrand to which the panels adapt. They are then in no order.
            parts: The number of parts into which each panel is cut.
            reads_values: Whether the integrand reads x itself, and not only the densities.
            breaks: More places that no panel may straddle.
        """
        axis, knots, is_repeated = self.axis, self.knots, self.is_repeated()
        failed = jnp.array(False)
        if all(map(has_finite_support, self.members)):
            between = point_rule(knots[:0])
        elif axis.bounds is None:
            between = self._between_counts(parts)
        else:
            between, failed = self._between_reals(log_integrand, parts, breaks)
        offsets, is_huge, rounds_to_end = axis.offsets_at(between.nodes)
        is_outer = between.is_outer | ((is_huge | rounds_to_end) & reads_values)
        rule = concatenate(
            Quadrature(offsets + axis.origin, between.log_weights, is_outer),
            point_rule(finite_part(knots))._replace(
                log_weights=jnp.where(is_repeated, -jnp.inf, jnp.zeros_like(knots))
            ),
        )
        whole = PiecewiseRule(*rule, axis, between.nodes, knots, self.kink_at_ties())
        logs = jnp.stack([stop_gradient(whole).logs(p) for p in stop_gradient(self.members)])
        masses = jnp.exp(logs + stop_gradient(rule.log_weights))
        failed |= ~(jnp.abs(masses.sum(1) - 1) <= tolerance(masses)).all()

        # A node is dropped once its logarithms have lost half of their digits. An integrand must
        # have died out well before that place.
        top, max_drop = logs.max(0), 1 / rounding_tolerance(logs)
        is_knot = jnp.arange(len(top)) >= between.nodes.size
        is_useful = jnp.where(is_knot, top > -jnp.inf, top > -max_drop)
        rule = rule._replace(
            log_weights=jnp.where(is_useful, rule.log_weights, -jnp.inf),
            is_outer=rule.is_outer | (~is_knot & (top < -(max_drop**0.5))),
        )
        return whole._replace(**rule.unless(failed)._asdict())

    def _between_counts(self, parts: int) -> Quadrature:
        """Return a rule that sums over the run of counts after each knot."""
        centres, widths = self.landmarks()

        def of_run(first: Array, last: Array) -> Quadrature:
            is_empty = ~(first <= last) | (first <= 0) | (first == jnp.inf)
            first, length = jnp.where(is_empty, 0, first), jnp.where(is_empty, 0, last - first)
            nodes, log_weights, is_outer = counting_rule(
                Landmarks(centres - first, widths), length, parts
            )
            is_clear = jnp.minimum(nodes, length - nodes) >= _CLEARANCE
            is_used = (
                (is_clear | (nodes == jnp.round(nodes))) & (log_weights > -jnp.inf) & ~is_empty
            )
            nodes = first + jnp.where(is_used, nodes, 0)
            return Quadrature(nodes, jnp.where(is_used, log_weights, -jnp.inf), is_outer)

        lasts = jnp.minimum(jnp.append(self.knots[1:] - 1, jnp.inf), self.top())
        return concatenate(jax.vmap(of_run)(self.knots + 1, lasts))

    def _between_reals(
        self, log_integrand: LogIntegrand | None, parts: int, breaks: Array | None
    ) -> tuple[Quadrature, Array]:
        """Return a quadrature along the axis, and whether it failed to adapt to the integrand."""
        axis, failed = self.axis, jnp.array(False)
        edges = axis.place_of(self.knots)
        panels = ladder(
            self.landmarks(), breaks=edges if breaks is None else jnp.append(edges, breaks)
        )
        if log_integrand is not None:

            def integrand(places: Array) -> Array:
                logs = (axis.log_density(part, places) for part in self.pieces)
                return log_integrand(axis.offsets_at(places)[0] + axis.origin, *logs)

            panels, error = refine(panels, frozen(integrand, edges.dtype))
            failed = error >= tolerance(error)  # It is NaN if all the mass lies on the knots.
        return _moving_with_edges(panels.split(parts).rule(), edges), failed


def _kink_where_equal(arrays: list[Array]) -> Array:
    """Return 0, whose first derivative is NaN and second ∞ along the gap of two equal entries.

    A NaN factor would also spoil the changes that keep the two equal. So the gap, which is 0, is
    multiplied by two huge factors: any change of it overflows to ∞, and ∞ − ∞ is NaN.
    """
    values = jnp.concatenate([jnp.ravel(a) for a in arrays])
    source = np.repeat(np.arange(len(arrays)), [a.size for a in arrays])
    is_tied = (values[:, None] == values) & jnp.isfinite(values) & ~np.eye(len(values), dtype=bool)
    gaps = finite_part(values)[:, None] - finite_part(values)
    huge = float(jnp.finfo(values.dtype).max) ** 0.75

    # A `where` stands between any two huge factors, or XLA would multiply them first: 0 × ∞.
    def magnified(mask: Array) -> Array:
        return huge * jnp.where(mask, huge * gaps, 0)

    # Reverse mode cannot know that two limits move together, and a mixture's components usually
    # share theirs. So within one array only forward mode gives NaN: in reverse, the term that is
    # subtracted from itself cancels before it is magnified.
    forward_only, across = magnified(is_tied), is_tied & (source[:, None] != source)
    first_order = (forward_only - forward_only) + (magnified(across) - magnified(across))
    return jnp.sum(first_order + jnp.where(is_tied, huge * gaps, 0) ** 2)


def no_slope_on_edge(p: Any) -> Array | int:
    """Return 0, with a NaN derivative in any mixture weight or `probs` of `p` that is exactly 0.

    The piece or the atom that such a weight would bring in has no nodes, so its share is unknown.
    """
    return sum(
        jnp.where(a == 0, nan_derivative_where(a, a == 0), 0).sum() for a in probabilities_in(p)
    )


def has_finite_support(p: Any) -> bool:
    """Return whether `p` has finitely many values, all of which are then knots."""
    return innermost(p).finite_support() is not None


def _moving_with_edges(rule: Quadrature, edges: Array) -> Quadrature:
    """Return the same rule, with nodes that move as the `edges` on either side of them do.

    An integral then has the right derivatives in a limit of censoring or truncation.
    """
    fixed = stop_gradient(edges)
    moves = jnp.pad(finite_part(edges) - finite_part(fixed), 1)
    cell = jnp.sum(rule.nodes[..., None] > fixed, -1)
    fixed = jnp.pad(fixed, 1, constant_values=(-jnp.inf, jnp.inf))
    low, width, below, above = fixed[cell], jnp.diff(fixed)[cell], moves[cell], moves[cell + 1]
    is_closed = jnp.isfinite(width)
    rate = jnp.where(is_closed, above - below, 0) / jnp.where(is_closed, width, 1)
    shift = jnp.where(is_closed, below + rate * (rule.nodes - finite_part(low)), below + above)
    return rule._replace(nodes=rule.nodes + shift, log_weights=rule.log_weights + jnp.log1p(rate))
