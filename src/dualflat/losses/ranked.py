"""The continuous ranked probability score, ∫ (F(x) − 1{y ≤ x})² dx.

Integration by parts makes it 2 E[|X − y| T(X)], where T(x) is the chance of lying beyond x as seen
from y, with half of any atom at x. That form has no poles, and serves densities and counts alike.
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
    is_finite,
    kink_where_tied,
    log_atoms,
    no_slope_on_edge,
)
from dualflat.losses.base import IntegralRule, check_ours, over_members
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
"""The most that log(distance) may grow over a panel. A power law then falls little enough for its
tail to be interpolated, even where the mean is infinite."""


class _Ranked(IntegralRule):
    def excess(self, p: Distribution, q: Distribution, is_close: bool) -> Array:
        """Cramér's ∫ (F − G)² dx, which by parts is 2 ∫ (c − x) (F − G) (dF − dG) for any c."""
        if isinstance(p, Normal) and isinstance(q, Normal):
            spread = jnp.sqrt(p.scale**2 + q.scale**2)
            return _mean_distance(p.loc - q.loc, spread) - (p.scale + q.scale) / np.pi**0.5
        if p.support.is_periodic != q.support.is_periodic:
            raise TypeError("`crps` cannot compare a distribution on a circle with one on a line.")

        def of_pair(p: Distribution, q: Distribution) -> Array:
            if p.support.is_periodic:
                widths, (first, second) = _half_circles(jnp.zeros((), p.dtype), p, q)
                return jnp.sum(widths * (first - second) ** 2)
            rule, _, (own, other), _, kink = _tabulate(*centred(p, q))
            is_low = own.below < own.above
            gaps = jnp.where(is_low, own.below - other.below, other.above - own.above)
            median = rule.nodes[jnp.argmin(jnp.abs(own.below - own.above))]
            return 2 * rule.total((median - rule.nodes) * gaps * (own.masses - other.masses)) + kink

        return over_members(of_pair, p, q)


def _score(p: Any, y: Array) -> Array:
    check_ours(p, "crps")
    if isinstance(p, Normal):
        return _mean_distance(y - p.loc, p.scale) - p.scale / np.pi**0.5
    ends(p)

    def of_member(p: Distribution, y: Array) -> Array:
        if p.support.is_periodic:
            widths, (chances,) = _half_circles(y, p)
            return jnp.sum(widths * chances**2)
        p, origin = p.centred_on(jax.lax.stop_gradient(p))
        rule, is_below, (own,), shift, _ = _tabulate(p, cut=y - origin)
        tails = jnp.where(is_below, -own.below, own.above)
        return 2 * rule.total(own.masses * tails * (rule.nodes - (y - origin - shift)))

    is_infinite = jnp.isinf(y)
    return jnp.where(is_infinite, jnp.inf, over_members(of_member, p, jnp.where(is_infinite, 0, y)))


def _mean_distance(loc: Array, scale: Array) -> Array:
    """E|x| for a normal x."""
    z = loc / scale
    return loc * erf(z / 2**0.5) + scale * (2 / np.pi) ** 0.5 * jnp.exp(-(z**2) / 2)


class _Table(NamedTuple):
    rule: Quadrature
    is_below: Array
    """Which nodes stand for values up to the cut."""
    members: list[Tabulated]
    origin: Array | float = 0.0
    """The value that a node at 0 stands for."""
    kink: Array | float = 0.0
    """The members' `kink_where_tied`."""


def _tabulate(*members: Distribution, cut: Array | float = np.inf) -> _Table:
    """The members' masses and tails at common nodes, in panels that do not straddle the `cut`."""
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
    return _Table(rule, is_below, [*map(_unless_mass_is_missed, columns)], *table[3:])


def _unless_mass_is_missed(column: Tabulated) -> Tabulated:
    is_whole = jnp.abs(column.masses.sum() - 1) < tolerance(column.masses)
    return column._replace(masses=poison(column.masses, is_whole))


def _of_counts(members: tuple[Distribution, ...], cut: Array) -> _Table:
    fixed = jax.lax.stop_gradient(members)
    last = jnp.max(jnp.array([jnp.asarray(ends(p)[1], cut.dtype) for p in fixed]))
    panels = CountPanels.covering(join(*(p.landmarks() for p in fixed)), last, jnp.floor(cut) + 1)
    nodes = panels.nodes()
    columns = [panels.tabulate(jnp.exp(log_density(p, nodes))) for p in members]
    return _Table(
        point_rule(nodes.ravel()), jnp.broadcast_to(panels.starts <= cut, nodes.shape), columns
    )


def _of_densities(members: tuple[Distribution, ...], cut: Array) -> _Table:
    bounds = ends(members[0])
    marks = jax.lax.stop_gradient(members[0]).landmarks()
    rule, logs = line_rule(*members, breaks=_breaks(marks, bounds, to_line(bounds, cut)))
    columns = [tabulate_masses(jnp.exp(own + rule.log_weights)) for own in logs]
    reversed_columns = [Tabulated(masses, above, below) for masses, below, above in columns]
    rule = rule.onto(bounds)
    return _Table(
        rule, rule.nodes <= cut, select(runs_downwards(bounds), reversed_columns, columns)
    )


def _breaks(marks: Landmarks, bounds: Bounds, cut: Array) -> Array:
    """The places on the line at which panels end: the `cut`, and steps far out into the tails."""
    centre, width = jnp.max(marks.centres), jnp.min(marks.widths)
    far = np.arange(_SPAN, 0.42 * np.log(jnp.finfo(cut.dtype).max), _SPAN).astype(cut.dtype)
    far = [width * np.sinh(np.r_[-far, far]), far, far[:0]][np.isfinite(bounds).sum()]
    return jnp.append(centre + far, jnp.where(jnp.isfinite(cut), cut, centre))


def _of_pieces(partition: Partition, cut: Array) -> _Table:
    """For modified distributions: a table of what lies between the knots, and then the knots."""
    axis, knots = partition.axis, partition.knots
    if all(map(is_finite, partition.members)):
        places, rule = knots[:0], point_rule(knots[:0])
        columns = [Tabulated(places, places, places) for _ in partition.members]
    elif axis.bounds is None:
        centres, widths = partition.landmarks()
        # Beyond a limit, the masses may fall only exponentially, and so reach over more widths.
        marks = join(Landmarks(centres, widths), Landmarks(centres, 4 * widths))
        starts = jnp.concatenate([knots, knots + 1, jnp.floor(cut)[None] + 1])
        panels = CountPanels.covering(marks, partition.top(), starts)
        places, rule = panels.nodes(), point_rule(panels.nodes().ravel())
        is_knot = (places[..., None] == knots).any(-1)
        terms = (jnp.exp(axis.log_density(own, places)) for own in partition.pieces)
        columns = [panels.tabulate(jnp.where(is_knot, 0, own)) for own in terms]
    else:
        breaks = _breaks(partition.landmarks(), axis.bounds, axis.place_of(cut))
        whole = partition.rule(reads_values=False, breaks=breaks)
        places = whole.places
        log_weights, is_outer = (a[: places.size].reshape(places.shape) for a in whole[1:3])
        offsets, is_huge, _ = axis.offsets_at(places)
        rule = Quadrature(offsets, log_weights, is_outer | is_huge)
        logs = (axis.log_density(own, places) for own in partition.pieces)
        columns = [tabulate_masses(jnp.exp(own + log_weights)) for own in logs]
    follows = places.ravel() > axis.place_of(knots)[:, None]
    atoms = (
        jnp.exp(log_atoms(p, knots, partition.is_repeated())) + no_slope_on_edge(p)
        for p in partition.members
    )
    columns = [_with_atoms(*pair, follows) for pair in zip(columns, atoms, strict=True)]
    rule = concatenate(rule, point_rule(finite_part(knots) - axis.origin))
    # A node between the counts stands for the nearest one.
    values = jnp.round(rule.nodes) if partition.members[0].support.is_counts else rule.nodes
    return _Table(rule, values <= cut - axis.origin, columns, axis.origin, kink_where_tied(knots))


def _with_atoms(column: Tabulated, atoms: Array, follows: Array) -> Tabulated:
    """A column with some ordered atoms appended. `follows` says which nodes lie above each atom."""
    masses, below, above = map(jnp.ravel, column)
    own = Tabulated(*map(jnp.ravel, tabulate_masses(atoms[None])))

    def total(is_counted: Array, values: Array, axis: int) -> Array:
        return jnp.where(is_counted, values, 0).sum(axis)

    return Tabulated(
        jnp.append(masses, atoms),
        jnp.append(
            below + total(follows, atoms[:, None], 0), own.below + total(~follows, masses, 1)
        ),
        jnp.append(
            above + total(~follows, atoms[:, None], 0), own.above + total(follows, masses, 1)
        ),
    )


def _half_circles(origin: Array, *members: Distribution) -> tuple[Array, list[Array]]:
    """Weights for t from 0 to π, and each member's chance of the arc from origin + t to π beyond.

    On a circle, half circles take the place of half-lines. The score then equals
    E d(X, y) − ½ E d(X, X′) for the angular distance d, whichever way the angles are written.
    """
    marks = join(*(_angular_landmarks(p, origin) for p in members))
    panels = ladder(marks, 0, np.pi)
    angles, widths = origin + panels.position(panels.fractions()), panels.weights()

    def chances(p: Distribution) -> Array:
        near, far = (
            tabulate_masses(widths * jnp.exp(p.log_density(angles + turn))) for turn in (0, np.pi)
        )
        is_whole = jnp.abs(near.masses.sum() + far.masses.sum() - 1) < tolerance(widths)
        return poison(near.above + far.below, is_whole)

    return widths, [*map(chances, members)]


def _angular_landmarks(p: Any, origin: Array) -> Landmarks:
    """The modes as angles from `origin`, modulo π, on both sides of the nearer end of [0, π]."""
    while isinstance(p, Mixture):
        p = p.components
    centres, widths = (p.loc - origin) % np.pi, (p.concentration + 4) ** -0.5
    copies = centres + jnp.where(centres < np.pi / 2, np.pi, -np.pi)
    return join(Landmarks(centres, widths), Landmarks(copies, widths))


crps = _Ranked(_score)
"""The continuous ranked probability score of a univariate distribution, in the units of `y`."""
