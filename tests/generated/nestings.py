"""Censored, truncated, inflated and mixed distributions, from SciPy's and their definitions.

A `Nesting` knows its atoms, its density and its two tails. Its expectations are plain sums over
the counts, or Gauss's rule between quantiles of the families inside it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

_LOGITS = np.arange(-120, 121, 1.5)
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(20)
# For each kind of support: a map onto the line, its inverse, and the slope of that.
_MAPS = {
    "line": (np.arcsinh, np.sinh, np.cosh),
    "half": (np.log, np.exp, np.exp),
    "shares": (logit, expit, lambda u: expit(u) * expit(-u)),
}


class Unresolved(Exception):
    """The reference's own integral is not accurate. It may be infinite."""


class Nesting(NamedTuple):
    log_density: Callable
    """Of the part that is no atom. For counts, it is the log-probability of every count."""
    below: Callable
    """P(X ≤ x)."""
    above: Callable
    """P(X > x)."""
    atoms: dict
    peers: tuple
    """The SciPy distributions inside it."""
    limits: tuple = ()

    @classmethod
    def of(cls, peer):
        logs = peer.logpdf if hasattr(peer, "logpdf") else peer.logpmf
        return cls(logs, peer.cdf, peer.sf, {}, (peer,))

    @property
    def is_counts(self):
        return not hasattr(self.peers[0], "logpdf")

    def atom(self, x):
        return float(np.exp(self.log_density(x))) if self.is_counts else self.atoms.get(x, 0.0)

    def under(self, x):
        """P(X < x)."""
        if self.is_counts:
            return self.below(np.ceil(x) - 1)
        return self.below(np.nextafter(x, -np.inf)) if x in self.atoms else self.below(x)

    def from_on(self, x):
        """P(X ≥ x)."""
        return self.above(np.ceil(x) - 1) if self.is_counts else self.above(x) + self.atom(x)

    def censored(self, lower, upper):
        def cut(tail, under, over):
            return lambda x: np.where(x < lower, under, np.where(x >= upper, over, tail(x)))

        ends = {lower: self.below(lower), upper: self.from_on(upper)}
        ends = {lower: 1.0} if lower == upper else ends
        atoms = {x: m for x, m in self.atoms.items() if lower < x < upper}
        atoms |= {x: float(m) for x, m in ends.items() if np.isfinite(x)}
        inner = self._restricted(lower, upper, 1, atoms)
        return inner._replace(below=cut(self.below, 0, 1), above=cut(self.above, 1, 0))

    def truncated(self, lower, upper):
        first, last = (
            (self.under(lower), self.from_on(lower)),
            (self.below(upper), self.above(upper)),
        )

        def between(start, end):
            return np.maximum(np.where(end[0] < start[1], end[0] - start[0], start[1] - end[1]), 0)

        def tails(x):
            x = np.minimum(x, upper)
            return tuple(
                np.where(x < lower, a, f(x)) for a, f in zip(first, self[1:3], strict=True)
            )

        mass = float(between(first, last))
        if not mass > 1e-7 * min(last[0], first[1]):
            raise Unresolved
        atoms = {x: m / mass for x, m in self.atoms.items() if lower <= x <= upper}
        return self._restricted(lower, upper, 1 / mass, atoms)._replace(
            below=lambda x: between(first, tails(x)) / mass,
            above=lambda x: between(tails(x), last) / mass,
        )

    def _restricted(self, lower, upper, factor, atoms):
        def log_density(x):
            logs = np.where((x >= lower) & (x <= upper), self.log_density(x), -np.inf)
            logs = logs + np.log(factor)
            for place, mass in atoms.items() if self.is_counts else ():
                logs = np.where(x == place, np.log(mass), logs)
            return logs

        limits = *self.limits, lower, upper
        return self._replace(log_density=log_density, atoms=atoms, limits=limits)

    def inflated(self, chance, zero):
        return self._with_zero(1 - chance, chance + (1 - chance) * self.atom(zero), zero)

    def hurdle(self, chance, zero):
        if not (nonzero := self.under(zero) + self.above(zero)) > 1e-100:
            raise Unresolved
        return self._with_zero((1 - chance) / float(nonzero), chance, zero)

    def _with_zero(self, factor, mass, zero):
        """The other values' chances times a `factor`, and the `mass` at zero."""
        atoms = {x: m * factor for x, m in self.atoms.items()} | {zero: mass}
        return self._restricted(-np.inf, np.inf, factor, atoms)._replace(
            below=lambda x: np.where(
                x < zero,
                factor * self.below(x),
                mass + factor * (self.under(zero) + self._from_zero(zero, x)),
            ),
            above=lambda x: np.where(
                x < zero,
                mass
                + factor * (self.above(zero) + np.maximum(self.under(zero) - self.below(x), 0)),
                factor * self.above(x),
            ),
        )

    def _from_zero(self, zero, x):
        """P(zero < X ≤ x)."""
        if self.below(zero) < 0.5:
            return np.maximum(self.below(x) - self.below(zero), 0)
        return np.maximum(self.above(zero) - self.above(x), 0)

    def mixed(self, other, weight):
        def average(f, g):
            return lambda x: weight * f(x) + (1 - weight) * g(x)

        def log_density(x):
            own, rest = np.log(weight) + self.log_density(x), other.log_density(x)
            return np.logaddexp(own, np.log1p(-weight) + rest)

        atoms = {x: average(self.atom, other.atom)(x) for x in self.atoms | other.atoms}
        tails = average(self.below, other.below), average(self.above, other.above)
        return Nesting(
            log_density, *tails, atoms, self.peers + other.peers, self.limits + other.limits
        )

    def log_prob(self, y):
        return np.array([np.log(self.atom(a)) if self.atom(a) else self.log_density(a) for a in y])


class Grid:
    """Nodes that cover some nestings: first those of the density, and then the atoms."""

    def __init__(self, kind, *members, breaks=()):
        peers = [peer for p in members for peer in p.peers]
        self.atoms = [] if kind == "counts" else sorted({x for p in members for x in p.atoms})
        if kind == "counts":
            top = max(p.mean() + 25 * p.std() + 130 * (1 + p.var() / p.mean()) for p in peers)
            self.x = np.arange(min(max([top, *breaks]), 3e6) + 1)
            self.widths, self.is_outer = np.ones(len(self.x)), self.x == self.x[-1]
        else:
            limits = [x for p in members for x in p.limits]
            self._between_quantiles(kind, peers, [*self.atoms, *limits, *breaks])
        self.weights = np.append(self.widths, np.ones(len(self.atoms)))
        if not all(abs(self.weights @ np.exp(self.logs(p)) - 1) < 1e-8 for p in members):
            raise Unresolved

    def _between_quantiles(self, kind, peers, breaks):
        forward, back, stretch = _MAPS[kind]
        shares = expit(_LOGITS[_LOGITS <= 0])
        edges = forward(
            np.concatenate([breaks, *(f(shares) for p in peers for f in (p.ppf, p.isf))])
        )
        edges = edges[np.isfinite(edges)]
        edges = np.concatenate([edges, np.arange(edges.min() - 40, edges.max() + 1, 2), [36]])
        edges = np.unique(
            edges.clip(-700 if kind != "line" else -300, 36 if kind == "shares" else 300)
        )
        half = np.diff(edges)[:, None] / 2
        u = edges[:-1, None] + half * (1 + _NODES)
        self.x, self.widths = back(u).ravel(), (half * _WEIGHTS * stretch(u)).ravel()
        self.is_outer = ((u < edges[0] + 2) | (u > edges[-1] - 2)).ravel()

    def logs(self, p):
        return np.append(p.log_density(self.x), np.log([p.atom(x) for x in self.atoms]))

    def total(self, terms):
        """The integral of a function with these values at the nodes, with or without the atoms."""
        terms = self.weights[: terms.shape[-1]] * terms
        outer = abs(terms[..., : len(self.x)][..., self.is_outer]).sum(-1)
        if not np.all(outer <= 1e-9 * abs(terms).sum(-1)):
            raise Unresolved
        return terms.sum(-1)

    def expect(self, p, values):
        masses = np.exp(self.logs(p))
        return self.total(np.where(masses > 0, masses * values, 0))
