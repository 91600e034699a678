"""The continuous ranked probability score ∫ (F(x) − 1{y ≤ x})² dx (Matheson and Winkler, 1976).

Integration by parts makes it 2 E[|X − y| T(X)], where T(x) is the probability of lying beyond x as
seen from y, with half of any atom at x. That form has no poles, and serves densities and counts
alike. It is summed over a table that has a *column* for each distribution, with each quadrature
node's mass and the probabilities below and above it. The *cut* is y, where the integrand has a
kink. The quadrature's intervals, or *panels*, must end there.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erf

from dualflat.distributions import Distribution, Mixture, Normal
from dualflat.distributions.cumulative import ends
from dualflat.distributions.integrals import (
    centred,
    check_integrable,
    line_rule,
    log_density,
    shared_points,
)
from dualflat.distributions.pieces import is_modified
from dualflat.distributions.piecewise import (
    Partition,
    has_finite_support,
    log_atoms,
    no_slope_on_edge,
)
from dualflat.losses.base import IntegralRule, check_native, over_members
from dualflat.numerics.control import select
from dualflat.numerics.domains import poison
from dualflat.numerics.linalg import finite_part
from dualflat.numerics.partial_sums import CountPanels, Tabulated, tabulate_masses
from dualflat.numerics.quadrature import (
    Bounds,
    Landmarks,
    Quadrature,
    concatenate,
    join,
    ladder,
    point_rule,
    runs_downwards,
    to_line,
    tolerance,
)

_SPAN = 8
"""The most that log(distance from the mode) may grow over one panel. Less costs more panels.

A power law then falls little enough for its tail to be interpolated, even with an infinite mean.
"""


class _CRPS(IntegralRule):
    """The continuous ranked probability score, whose divergence is Cramér's.

    Examples:
        >>> print(f"{dfl.losses.crps(dfl.Normal(0.0, 1.0), 0.0):.4f}")  # (√2 − 1) / √π
        0.2337
    """

    def excess(self, p: Distribution, q: Distribution, is_close: bool) -> Array:
        """Return Cramér's ∫ (F − G)² dx, as 2 ∫ (c − x) (F − G) (dF − dG) for the median c."""
        if isinstance(p, Normal) and isinstance(q, Normal):
            spread = jnp.sqrt(p.scale**2 + q.scale**2)
            return _mean_distance(p.loc - q.loc, spread) - (p.scale + q.scale) / np.pi**0.5
        if p.support.is_periodic != q.support.is_periodic:
            raise TypeError("`crps` cannot compare a distribution on a circle with one on a line.")

        def of_pair(p: Distribution, q: Distribution) -> Array:
            if p.support.is_periodic:
                widths, (first, second) = _half_circles(jnp.zeros((), p.dtype), p, q)
                return jnp.sum(widths * (first - second) ** 2)
            rule, _, (of_p, of_q), _, kink = _tabulate(*centred(p, q))
            is_low = of_p.below < of_p.above
            gaps = jnp.where(is_low, of_p.below - of_q.below, of_q.above - of_p.above)
            median = rule.nodes[jnp.argmin(jnp.abs(of_p.below - of_p.above))]
            return 2 * rule.total((median - rule.nodes) * gaps * (of_p.masses - of_q.masses)) + kink

        return over_members(of_pair, p, q)


def _score(p: Any, y: Array) -> Array:
    """Return the score of each observation: in closed form for a normal, and else by quadrature."""
    check_native(p, "crps")
    if isinstance(p, Normal):
        return _mean_distance(y - p.loc, p.scale) - p.scale / np.pi**0.5
    ends(p)  # Raises unless the distribution is univariate.

    def of_member(p: Distribution, y: Array) -> Array:
        if p.support.is_periodic:
            widths, (probabilities,) = _half_circles(y, p)
            return jnp.sum(widths * probabilities**2)
        p, origin = p.centred_on(jax.lax.stop_gradient(p))
        rule, is_below, (column,), shift, kink = _tabulate(p, cut=y - origin)
        tails = jnp.where(is_below, -column.below, column.above)
        return 2 * rule.total(column.masses * tails * (rule.nodes - (y - origin - shift))) + kink

    is_infinite = jnp.isinf(y)
    return jnp.where(is_infinite, jnp.inf, over_members(of_member, p, jnp.where(is_infinite, 0, y)))


def _mean_distance(loc: Array, scale: Array) -> Array:
    """Return E|x| for a normal x."""
    z = loc / scale
    return loc * erf(z / 2**0.5) + scale * (2 / np.pi) ** 0.5 * jnp.exp(-(z**2) / 2)


class _Table(NamedTuple):
    """A quadrature rule, with each member's mass and two tail probabilities at each node."""

    rule: Quadrature
    is_below: Array
    """Which nodes stand for values up to the cut."""
    members: list[Tabulated]
    origin: Array | float = 0.0
    """The value that a node at 0 stands for."""
    kink: Array | float = 0.0
    """A 0 to add to the score. Its derivative is NaN where a limit meets another, or an atom."""


def _tabulate(*members: Distribution, cut: Array | float = np.inf) -> _Table:
    """Tabulate the members' masses and tails at common nodes. No panel straddles the `cut`."""
    check_integrable(*members)
    cut = jax.lax.stop_gradient(jnp.asarray(cut, members[0].dtype))
    if is_modified(members):
        table = _of_pieces(Partition.of(*members), cut)
    elif (points := shared_points(*members)) is not None:
        points = jnp.sort(points)
        columns = [tabulate_masses(jnp.exp(p.log_prob(points))[None]) for p in members]
        table = _Table(point_rule(points), points <= cut, columns)
    else:
        table = (_of_counts if members[0].support.is_counts else _of_densities)(members, cut)
    rule, is_below, columns = jax.tree.map(jnp.ravel, table[:3])
    return _Table(rule, is_below, [*map(_nan_unless_complete, columns)], *table[3:])


def _nan_unless_complete(column: Tabulated) -> Tabulated:
    """Make a member's masses NaN unless they sum to 1."""
    sums_to_one = jnp.abs(column.masses.sum() - 1) < tolerance(column.masses)
    return column._replace(masses=poison(column.masses, sums_to_one))


def _of_counts(members: tuple[Distribution, ...], cut: Array) -> _Table:
    """Tabulate distributions on the counts that are not censored, truncated or inflated."""
    fixed = jax.lax.stop_gradient(members)
    last = jnp.max(jnp.array([jnp.asarray(ends(p)[1], cut.dtype) for p in fixed]))
    panels = CountPanels.covering(join(*(p.landmarks() for p in fixed)), last, jnp.floor(cut) + 1)
    nodes = panels.nodes()
    columns = [panels.tabulate(jnp.exp(log_density(p, nodes))) for p in members]
    return _Table(
        point_rule(nodes.ravel()), jnp.broadcast_to(panels.starts <= cut, nodes.shape), columns
    )


def _of_densities(members: tuple[Distribution, ...], cut: Array) -> _Table:
    """Tabulate continuous distributions that are not censored, truncated or inflated."""
    bounds = ends(members[0])
    landmarks = jax.lax.stop_gradient(members[0]).landmarks()
    rule, logs = line_rule(*members, breaks=_breaks(landmarks, bounds, to_line(bounds, cut)))
    columns = [tabulate_masses(jnp.exp(log_densities + rule.log_weights)) for log_densities in logs]
    reversed_columns = [Tabulated(masses, above, below) for masses, below, above in columns]
    rule = rule.onto(bounds)
    return _Table(
        rule, rule.nodes <= cut, select(runs_downwards(bounds), reversed_columns, columns)
    )


def _breaks(landmarks: Landmarks, bounds: Bounds, cut: Array) -> Array:
    """Return where panels must end: at the `cut`, and at steps of `_SPAN` far into the tails."""
    centre, width = jnp.max(landmarks.centres), jnp.min(landmarks.widths)
    far = np.arange(_SPAN, 0.42 * np.log(jnp.finfo(cut.dtype).max), _SPAN).astype(cut.dtype)
    far = [width * np.sinh(np.r_[-far, far]), far, far[:0]][np.isfinite(bounds).sum()]
    return jnp.append(centre + far, jnp.where(jnp.isfinite(cut), cut, centre))


def _of_pieces(partition: Partition, cut: Array) -> _Table:
    """Tabulate censored, truncated or inflated members: first between the knots, then at them.

    A knot is a value at which a member may have an atom, or a jump in its density. `places` are
    values of the variable of integration: the count, or x, log x or logit x.
    """
    axis, knots = partition.axis, partition.knots
    if all(map(has_finite_support, partition.members)):
        places, rule = knots[:0], point_rule(knots[:0])
        columns = [Tabulated(places, places, places) for _ in partition.members]
    elif axis.bounds is None:
        centres, widths = partition.landmarks()
        # Beyond a limit, the masses may fall only exponentially, and so reach over more widths.
        landmarks = join(Landmarks(centres, widths), Landmarks(centres, 4 * widths))
        starts = jnp.concatenate([knots, knots + 1, jnp.floor(cut)[None] + 1])
        panels = CountPanels.covering(landmarks, partition.top(), starts)
        places, rule = panels.nodes(), point_rule(panels.nodes().ravel())
        is_knot = (places[..., None] == knots).any(-1)
        terms = (jnp.exp(axis.log_density(part, places)) for part in partition.pieces)
        columns = [panels.tabulate(jnp.where(is_knot, 0, part)) for part in terms]
    else:
        breaks = _breaks(partition.landmarks(), axis.bounds, axis.place_of(cut))
        whole = partition.rule(reads_values=False, breaks=breaks)
        places = whole.places
        log_weights, is_outer = (a[: places.size].reshape(places.shape) for a in whole[1:3])
        offsets, is_huge, _ = axis.offsets_at(places)
        rule = Quadrature(offsets, log_weights, is_outer | is_huge)
        logs = (axis.log_density(part, places) for part in partition.pieces)
        columns = [tabulate_masses(jnp.exp(part + log_weights)) for part in logs]
    follows = places.ravel() > axis.place_of(knots)[:, None]
    atoms = (
        jnp.exp(log_atoms(p, knots, partition.is_repeated())) + no_slope_on_edge(p)
        for p in partition.members
    )
    columns = [_with_atoms(*pair, follows) for pair in zip(columns, atoms, strict=True)]
    rule = concatenate(rule, point_rule(finite_part(knots) - axis.origin))
    # A node between the counts stands for the nearest one.
    values = jnp.round(rule.nodes) if partition.members[0].support.is_counts else rule.nodes
    return _Table(rule, values <= cut - axis.origin, columns, axis.origin, partition.kink_at_ties())


def _with_atoms(column: Tabulated, atoms: Array, follows: Array) -> Tabulated:
    """Append ordered atoms to a member's column. `follows` says which nodes lie above each atom."""
    masses, below, above = map(jnp.ravel, column)
    of_atoms = Tabulated(*map(jnp.ravel, tabulate_masses(atoms[None])))

    def total(is_counted: Array, values: Array, axis: int) -> Array:
        return jnp.where(is_counted, values, 0).sum(axis)

    return Tabulated(
        jnp.append(masses, atoms),
        jnp.append(
            below + total(follows, atoms[:, None], 0), of_atoms.below + total(~follows, masses, 1)
        ),
        jnp.append(
            above + total(~follows, atoms[:, None], 0), of_atoms.above + total(follows, masses, 1)
        ),
    )


def _half_circles(origin: Array, *members: Distribution) -> tuple[Array, list[Array]]:
    """Return quadrature weights for t in [0, π], and each member's probability of a half circle.

    That is the arc that begins at `origin` + t. Half circles take the place of half-lines. The
    score then equals E d(X, y) − ½ E d(X, X′) for the angular distance d, taken modulo 2π.
    """
    landmarks = join(*(_angular_landmarks(p, origin) for p in members))
    panels = ladder(landmarks, 0, np.pi)
    angles, widths = origin + panels.position(panels.fractions()), panels.weights()

    def probabilities(p: Distribution) -> Array:
        near, far = (
            tabulate_masses(widths * jnp.exp(p.log_density(angles + turn))) for turn in (0, np.pi)
        )
        sums_to_one = jnp.abs(near.masses.sum() + far.masses.sum() - 1) < tolerance(widths)
        return poison(near.above + far.below, sums_to_one)

    return widths, [*map(probabilities, members)]


def _angular_landmarks(p: Any, origin: Array) -> Landmarks:
    """Return the modes as angles from `origin`, modulo π, each with a copy shifted by ±π."""
    while isinstance(p, Mixture):
        p = p.components
    centres, widths = (p.loc - origin) % np.pi, (p.concentration + 4) ** -0.5
    copies = centres + jnp.where(centres < np.pi / 2, np.pi, -np.pi)
    return join(Landmarks(centres, widths), Landmarks(copies, widths))


crps = _CRPS(_score)
"""The continuous ranked probability score ∫ (F(x) − 1{y ≤ x})² dx, in the units of `y`.

It is a `ScoringRule`: pass it as `fit(..., loss=crps)`, or call `crps(p, y)` with any univariate
distribution `p` of dualflat's. For angles it is E d(X, y) − ½ E d(X, X′), with the angular
distance d. Tails as heavy as those of a t with `df` below ½ raise `ConvergenceError`.

Examples:
    >>> print(f"{dfl.losses.crps(dfl.Normal(0.0, 1.0), 0.0):.4f}")  # (√2 − 1) / √π
    0.2337
"""
