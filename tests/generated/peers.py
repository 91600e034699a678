"""Scores and their divergences from the definitions, for SciPy's distributions."""

import numpy as np
from scipy import special, stats

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(10)


class Unbounded(Exception):
    """An integral has not died out at the end of its range. Its argument is whether it grows."""


def panels(edges):
    """Gauss's nodes and weights, with a row for each panel."""
    half = np.diff(edges)[:, None] / 2
    return edges[:-1, None] + half * (1 + _NODES), half * _WEIGHTS


def total(terms):
    sizes = abs(terms).sum(1)
    for outer, inner in [
        (sizes[:2].sum(), sizes[2:4].sum()),
        (sizes[-2:].sum(), sizes[-4:-2].sum()),
    ]:
        if not outer <= 1e-11 * sizes.sum() < np.inf:
            raise Unbounded(not outer < inner)
    return terms.sum()


class Density:
    """A weighted list of SciPy's distributions on one interval.

    Its methods take a point u of the line, which is asinh x, log x or logit x.
    """

    def __init__(self, *parts, weights=(1,)):
        self.parts, self.weights = parts, weights
        self.ends = int(np.isfinite(parts[0].support()).sum())
        self.value = [np.sinh, np.exp, special.expit][self.ends]
        self.place = [np.arcsinh, np.log, special.logit][self.ends]

    def log_slope_of_onto(self, u):
        return [np.logaddexp(u, -u) - np.log(2), u, -np.logaddexp(0, u) - np.logaddexp(0, -u)][
            self.ends
        ]

    def _each(self, u, method, mirrored):
        for part in self.parts:
            values = getattr(part, method)(self.value(u))
            if self.ends == 2:  # Near 1, a beta distribution is read from its mirror image.
                other = getattr(stats.beta, mirrored)(self.value(-u), *part.args[::-1])
                values = np.where(u > 0, other, values)
            yield values

    def log_density(self, u):
        logs = np.nan_to_num(list(self._each(u, "logpdf", "logpdf")), nan=-np.inf, neginf=-np.inf)
        return np.logaddexp.reduce(logs.T + np.log(self.weights), -1).T

    def tails(self, u):
        sides = (self._each(u, *names) for names in [("cdf", "sf"), ("sf", "cdf")])
        return [np.tensordot(self.weights, np.nan_to_num(list(side)), 1) for side in sides]

    def edges(self):
        found = [np.arange(-300, 301, 6.0), np.arange(-12, 12, 0.5)]
        for part in self.parts:
            low, middle, high = self.place(
                part.ppf([0.2, 0.5, 0.8]).clip(-np.inf, part.support()[1] - 1e-15)
            )
            around = middle + (high - low) * np.sinh(np.arange(-6, 6, 0.2))
            found.append(around.clip(-270, 270))  # The last panels stay equal, for `total`.
        return np.concatenate(found)

    def grid(self, *others, breaks=()):
        """Edges of panels in u, nodes in u, and the logarithms of their weights in x."""
        edges = np.unique(
            np.concatenate([p.edges() for p in (self, *others)] + [self.place(breaks)])
        )
        u, weights = panels(edges)
        return edges, u, np.log(weights) + self.log_slope_of_onto(u)

    def mean(self):
        return np.dot(self.weights, [part.mean() for part in self.parts])

    def log_prob(self, y):
        return self.log_density(self.place(y))

    def power_mass(self, power, other):
        """∫ p q^power."""
        _, u, logs = self.grid(other)
        return total(np.exp(self.log_density(u) + power * other.log_density(u) + logs))

    def crps(self, y):
        edges, u, logs = self.grid(breaks=y)
        below, above = (np.exp(logs) * side**2 for side in self.tails(u))
        cuts = np.searchsorted(edges, self.place(y))
        return np.array([total(np.concatenate([below[:i], above[i:]])) for i in cuts])

    def cramer(self, other):
        _, u, logs = self.grid(other)
        (below, above), (other_below, other_above) = self.tails(u), other.tails(u)
        gaps = np.where(below < above, below - other_below, above - other_above)
        return total(np.exp(logs) * gaps**2)

    def slopes(self, u):
        """w ∂ log p and w ∂ (w ∂ log p), for the weight w(x) = 1, x or x (1 − x)."""
        step = np.min(
            [
                np.diff(
                    self.place(
                        p.ppf([0.3, 0.7]).clip(
                            1e-300 if self.ends else -np.inf, p.support()[1] - 1e-15
                        )
                    )
                )
                for p in self.parts
            ]
        )
        step = min(step, 1) / 100
        logs = np.array([self.log_density(u + k * step) for k in range(-3, 4)])
        first = np.tensordot([-1, 9, -45, 0, 45, -9, 1], logs, 1) / 60 / step
        second = np.tensordot([2, -27, 270, -490, 270, -27, 2], logs, 1) / 180 / step**2
        if self.ends:
            return first, second
        return first / np.cosh(u), (second - first * np.tanh(u)) / np.cosh(u) ** 2

    def hyvarinen(self, y):
        """∂ (w² ∂ log p) + ½ (w ∂ log p)²."""
        first, second = self.slopes(self.place(y))
        return second + first * [0, 1, 1 - 2 * y][self.ends] + first**2 / 2

    def fisher_divergence(self, other):
        _, u, logs = self.grid(other)
        masses = np.exp(self.log_density(u) + logs)
        gaps = self.slopes(u)[0] - other.slopes(u)[0]
        return total(np.where(masses > 0, masses * gaps**2, 0)) / 2

    def expect(self, function, breaks=()):
        _, u, logs = self.grid(breaks=breaks)
        masses = np.exp(self.log_density(u) + logs)
        return total(np.where(masses > 0, masses * function(self.value(u)), 0))


class Counts:
    """A weighted list of SciPy's distributions of counts. Every integral is a plain sum."""

    def __init__(self, *parts, weights=(1,)):
        self.parts, self.weights = parts, weights

    def counts(self, *others):
        parts = [part for p in (self, *others) for part in p.parts]
        return np.arange(max(p.mean() + 12 * p.std() + 40 * p.var() / p.mean() for p in parts) + 30)

    def masses(self, k):
        return np.dot(self.weights, [part.pmf(k) for part in self.parts])

    def mean(self):
        return np.dot(self.weights, [part.mean() for part in self.parts])

    def log_prob(self, y):
        logs = np.transpose([part.logpmf(y) for part in self.parts])
        return special.logsumexp(logs, -1, np.asarray(self.weights))

    def power_mass(self, power, other):
        k = self.counts(other)
        return self.masses(k) @ other.masses(k) ** power

    def crps(self, y):
        masses = self.masses(np.arange(max(self.counts()[-1], y.max() + 2)))
        below, above = masses.cumsum()[:-1] ** 2, masses[::-1].cumsum()[::-1][1:] ** 2
        return np.array([below[: int(a)].sum() + above[int(a) :].sum() for a in y])

    def cramer(self, other):
        k = self.counts(other)
        return np.sum((self.masses(k) - other.masses(k))[::-1].cumsum() ** 2)

    def expect(self, function, breaks=()):
        return self.masses(k := self.counts()) @ function(k)


class Circle:
    """A weighted list of von Mises distributions. Every integral is a Fourier series."""

    ORDERS = np.arange(1, 2000)

    def __init__(self, *parts, weights=(1,)):
        self.parts, self.weights = parts, weights
        self.angles = np.linspace(-np.pi, np.pi, 4000, endpoint=False)

    def moments(self):
        """E exp(i k x)."""
        k = self.ORDERS
        each = [special.ive(k, c) / special.ive(0, c) * np.exp(1j * k * m) for m, c in self.parts]
        return np.dot(self.weights, each)

    def jets(self, y):
        """log p and its first two derivatives."""
        loc, c = np.transpose(self.parts)[..., None]
        logs = (
            np.log(self.weights)[:, None]
            + c * (np.cos(y - loc) - 1)
            - np.log(2 * np.pi * special.i0e(c))
        )
        shares, slopes = special.softmax(logs, 0), -c * np.sin(y - loc)
        first = (shares * slopes).sum(0)
        second = (shares * ((slopes - first) ** 2 - c * np.cos(y - loc))).sum(0)
        return special.logsumexp(logs, 0), first, second

    def log_prob(self, y):
        return self.jets(y)[0]

    def expect(self, function, breaks=()):
        return 2 * np.pi * np.mean(np.exp(self.log_prob(self.angles)) * function(self.angles))

    def power_mass(self, power, other):
        return self.expect(lambda y: np.exp(power * other.log_prob(y)))

    def _distance(self, products):
        """The angular distance is π/2 − (4/π) Σ cos(k d) / k² over the odd k."""
        return np.pi / 2 - 4 / np.pi * products.real @ (self.ORDERS % 2 / self.ORDERS**2)

    def crps(self, y):
        own = self.moments()
        to_y = self._distance(own * np.exp(-1j * self.ORDERS * y[:, None]))
        return to_y - self._distance(abs(own) ** 2) / 2

    def cramer(self, other):
        return (np.pi / 2 - self._distance(abs(self.moments() - other.moments()) ** 2)) / 2

    def hyvarinen(self, y):
        _, first, second = self.jets(y)
        return second + first**2 / 2

    def fisher_divergence(self, other):
        return self.expect(lambda y: (self.jets(y)[1] - other.jets(y)[1]) ** 2) / 2
