"""A distribution function, tabulated at the nodes of a quadrature rule or of a sum over counts.

The ranked probability scores integrate a function of P(X < x), so they need it at every node.
The range is cut into intervals, or *panels*. In each, the density's interpolating polynomial is
integrated up to each node. A long run of counts is one panel, summed by Euler-Maclaurin's formula.

Arrays have a row for each node of a panel, and a column for each panel, in order.
"""

from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import legendre

from dualflat.numerics.linalg import matmul
from dualflat.numerics.quadrature import Landmarks, gauss_legendre

_ORDER = 12
_STEPS = np.arange(-16, 17)
"""Runs start at these multiples of a step from a peak: out to 8 widths, or at least 192 counts."""
_FIXED_EDGES = _ORDER * np.r_[np.arange(16), 16 * 2 ** np.arange(0, 52, 0.5)]
"""Runs are short up to 192, and then grow until beyond the integers that float64 holds."""


class Tabulated(NamedTuple):
    """The mass at each node, and the mass on each side of it.

    `below` is P(X < node) + ½ P(X = node), and `above` is its complement. Each is summed from its
    own end, so that a small tail keeps its digits.
    """

    masses: Array
    below: Array
    above: Array


def tabulate_masses(masses: Array) -> Tabulated:
    """Tabulate a distribution from its masses: density times weight at Gauss-Legendre nodes.

    If there is only one row, the masses are those of atoms.
    """
    integrals = _interpolation(len(masses), -1)
    within = (integrals[2:] - integrals[0]) / gauss_legendre(len(masses), np.dtype(float))[1]
    return _accumulated(masses, matmul(within.astype(masses.dtype), masses))


def _accumulated(masses: Array, within: Array) -> Tabulated:
    """Add up across panels, given the mass `within` each node's panel up to that node."""
    totals = masses.sum(0)
    before = jnp.cumsum(jnp.append(0, totals[:-1]))
    after = jax.lax.cumsum(jnp.append(totals[1:], 0), reverse=True)
    return Tabulated(masses, before + within, after + (totals - within))


@cache
def _interpolation(order: int, derivative: int) -> np.ndarray:
    """Return the matrix from values at Gauss nodes on [0, 1] to a derivative of their interpolant.

    A `derivative` of −1 gives the integral. The rows are for 0, for 1, and then for the nodes.
    """
    nodes = legendre.leggauss(order)[0]
    basis = np.linalg.inv(legendre.legvander(nodes, order - 1))
    series = legendre.legint(basis) if derivative < 0 else legendre.legder(basis, derivative)
    return legendre.legval(np.r_[-1, 1, nodes], series).T * 2.0**derivative


class CountPanels(NamedTuple):
    """Consecutive runs of integers, over which a distribution of counts is summed.

    A short run is summed term by term. A long one is summed by the Euler-Maclaurin formula, from a
    smooth extension of the terms at Gauss-Legendre nodes.
    """

    starts: Array
    lengths: Array

    @classmethod
    def covering(cls, landmarks: Landmarks, last: Array, starts: Array) -> "CountPanels":
        """Cover the counts from 0 to `last`, with a new run at each of the `starts`.

        `landmarks` has the centres and widths of the distribution's peaks. Runs are short near 0
        and near narrow peaks, where the terms need not be smooth.
        """
        centres, widths = landmarks
        steps = jnp.maximum(widths / 2, _ORDER)[:, None] * _STEPS.astype(widths.dtype)
        fixed = _FIXED_EDGES.astype(widths.dtype)
        parts = [
            (jnp.round(centres)[:, None] + steps).ravel(),
            fixed,
            jnp.ravel(starts),
        ]
        edges = jnp.sort(jnp.round(jnp.concatenate(parts))).clip(
            0, jnp.minimum(last + 1, fixed[-1])
        )
        return cls(edges[:-1], jnp.diff(edges))

    def nodes(self) -> Array:
        """Return where to evaluate the terms: a short run's integers, or a long run's nodes."""
        fractions = gauss_legendre(_ORDER, self.starts.dtype)[0][:, None]
        counts = jnp.where(self._is_count(), self._ranks(), 0)
        return self.starts + jnp.where(
            self.lengths <= _ORDER, counts, self.lengths * fractions - 0.5
        )

    def tabulate(self, terms: Array) -> Tabulated:
        """Tabulate the distribution, given its probabilities at the `nodes`."""
        n = jnp.maximum(self.lengths, 1)
        integral, first, third = (_interpolation(_ORDER, k) for k in (-1, 1, 3))

        def up_to_edge(row: int) -> list[np.ndarray]:  # The midpoint form of the formula.
            return [integral[row], -first[row] / 24, 7 * third[row] / 5760]

        up_to_nodes = [integral[2:], first[2:] / 12, -third[2:] / 720]  # The trapezoidal form.
        weights, within = jnp.zeros_like(terms), jnp.zeros_like(terms)
        for power, start, end, node in zip(
            (1, -1, -3), up_to_edge(0), up_to_edge(1), up_to_nodes, strict=True
        ):
            weights += n**power * (end - start).astype(n.dtype)[:, None]
            within += n**power * matmul((node - start).astype(n.dtype), terms)

        is_short = self.lengths <= _ORDER
        masses = terms * jnp.where(is_short, self._is_count(), weights)
        return _accumulated(masses, jnp.where(is_short, masses.cumsum(0) - masses / 2, within))

    def _ranks(self) -> np.ndarray:
        return np.arange(_ORDER, dtype=self.starts.dtype)[:, None]

    def _is_count(self) -> Array:
        """Return which rows of a short run hold one of its integers. The others are padding."""
        return self.lengths > self._ranks()
