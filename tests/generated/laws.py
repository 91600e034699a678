"""Univariate distributions in mpmath, written from their textbook definitions.

A `Law` is a list of atoms and of weighted pieces of families. Censoring, truncating and inflating
act on that list directly, which is not how the library computes them.
"""

from collections.abc import Callable
from functools import cache
from itertools import count, pairwise
from typing import NamedTuple

import mpmath as mp
import numpy as np

DIGITS = 60
INF = mp.inf
_RUNGS = [0, *(side * k for side in (-1, 1) for k in (2, 6, 20, 100, 1e4, 1e7))]


class Family(NamedTuple):
    density: Callable
    tails: Callable
    """P(X ≤ x) and P(X > x), for an x strictly inside the support, or a count below the last."""
    ends: tuple
    marks: list
    """Pairs of a centre and a width, on the scale of `value`, that show where the mass lies."""
    value: Callable = lambda u: u
    is_counts: bool = False
    tail_index: float = np.inf
    """Moments of this order and above are infinite."""

    def sides(self, x):
        x = mp.floor(x) if self.is_counts and mp.isfinite(x) else x
        if x >= self.ends[1]:
            return 1, 0
        is_under = x < self.ends[0] or (x == self.ends[0] and not self.is_counts)
        return (0, 1) if is_under else self.tails(mp.mpf(x))

    def chance(self, low, high):
        """P(`low` < X ≤ `high`)."""
        if low >= high:
            return mp.mpf(0)
        first, last = self.sides(low), self.sides(high)
        return mp.mpf(last[0] - first[0] if last[0] < first[1] else first[1] - last[1])


def _continued_fraction(term):
    """1 / (b₁ + a₂ / (b₂ + ...)) by Lentz's method, where `term(n)` gives aₙ and bₙ."""
    value = c = term(1)[1]
    d = 0
    for n in count(2):
        a, b = term(n)
        d, c = 1 / (b + a * d or mp.eps**2), b + a / c or mp.eps**2
        value *= c * d
        if abs(c * d - 1) < 1e3 * mp.eps:
            return 1 / value


def gamma_tails(a, x):
    front = mp.exp(a * mp.log(x) - x - mp.loggamma(a))
    if x > a + 8:
        above = front * _continued_fraction(lambda n: ((n - 1) * (a - n + 1), x + 2 * n - 1 - a))
        return 1 - above, above
    below = front / a * mp.hyp1f1(1, a + 1, x, maxterms=10**6)
    return below, 1 - below


def beta_tails(a, b, x):
    if x > (a + 1) / (a + b + 2):
        return beta_tails(b, a, 1 - x)[::-1]

    def term(n):
        m, is_odd = divmod(n - 1, 2)
        top = -(a + m) * (a + b + m) if is_odd else m * (b - m)
        return (top * x / (a + n - 2) / (a + n - 1) if n > 1 else 1), mp.mpf(1)

    below = x**a * (1 - x) ** b / a / mp.beta(a, b) * _continued_fraction(term)
    return below, 1 - below


def _located(loc, scale, density, cdf, tail_index=np.inf):
    def tails(x):
        return cdf((x - loc) / scale), cdf((loc - x) / scale)

    scaled = lambda x: density((x - loc) / scale) / scale  # noqa: E731
    return Family(scaled, tails, (-INF, INF), [(loc, scale)], tail_index=tail_index)


def normal(loc, scale):
    return _located(loc, scale, mp.npdf, mp.ncdf)


def logistic(loc, scale):
    return _located(loc, scale, lambda z: mp.sigmoid(z) * mp.sigmoid(-z), mp.sigmoid)


def student(df, loc, scale):
    constant = 1 / mp.sqrt(df) / mp.beta(df / 2, 0.5)

    def cdf(z):
        outside = beta_tails(df / 2, mp.mpf(0.5), df / (df + z**2))[0] / 2 if z else mp.mpf(0.5)
        return outside if z < 0 else 1 - outside

    return _located(loc, scale, lambda z: constant * (1 + z**2 / df) ** (-(df + 1) / 2), cdf, df)


def log_normal(loc, scale):
    inner = normal(loc, scale)
    density, tails = lambda x: inner.density(mp.log(x)) / x, lambda x: inner.tails(mp.log(x))
    return Family(density, tails, (0, INF), inner.marks, mp.exp)


def gamma_power(shape, scale, power):
    """The distribution of `scale` G^(1 / `power`), for a standard gamma variable G."""
    constant = abs(power) / mp.gamma(shape)

    def density(x):
        g = (x / scale) ** power
        return constant * g**shape * mp.exp(-g) / x if g < 1e100 else mp.mpf(0)

    def tails(x):
        return gamma_tails(shape, (x / scale) ** power)[:: 1 if power > 0 else -1]

    marks = [(mp.log(scale) + mp.log(shape + 1) / power, 1 / mp.sqrt(shape + 1) / abs(power))]
    index = np.inf if power > 0 else -shape * power
    return Family(density, tails, (0, INF), marks, mp.exp, tail_index=index)


def inverse_gaussian(mean, shape):
    def density(x):
        exponent = shape * (x - mean) ** 2 / (2 * mean**2 * x)
        return mp.sqrt(shape / (2 * mp.pi * x**3)) * mp.exp(-min(exponent, 1e100))

    def tails(x):
        root = min(mp.sqrt(shape / x), 1e100)  # Beyond it, mpmath's erfc overflows.
        both = mp.exp(2 * shape / mean) * mp.ncdf(-root * (x / mean + 1))
        return mp.ncdf(root * (x / mean - 1)) + both, mp.ncdf(root * (1 - x / mean)) - both

    width, reach = 1 / mp.sqrt(1 + shape / mean), mp.log(1 + mean / shape)
    marks = [(mp.log(mean) + side * reach, width) for side in (-1, 1)]
    return Family(density, tails, (0, INF), marks, mp.exp)


def beta(a, b):
    constant = 1 / mp.beta(a, b)
    marks = [(mp.log((a + 1) / (b + 1)), mp.sqrt(1 / (a + 1) + 1 / (b + 1)))]
    density = lambda x: constant * x ** (a - 1) * (1 - x) ** (b - 1)  # noqa: E731
    return Family(density, lambda x: beta_tails(a, b, x), (0, 1), marks, mp.sigmoid)


def von_mises(loc, concentration):
    constant, width = 2 * mp.pi * mp.besseli(0, concentration), 1 / mp.sqrt(1 + concentration)
    mode, end = (loc + mp.pi) % (2 * mp.pi) - mp.pi, mp.mpf(np.pi)

    def density(x):
        return mp.exp(concentration * mp.cos(x - loc)) / constant

    def mass(low, high):
        breaks = sorted({low, high, min(max(mode, low), high)})
        top = max(map(density, breaks))
        with mp.workdps(22):
            return top * mp.quad(lambda x: density(x) / top, breaks)

    def tails(x):
        below, above = mass(-end, x), mass(x, end)
        return (below, 1 - below) if below < above else (1 - above, above)

    return Family(density, tails, (-end, end), [(mode, width / 8)])


def _counts(mass, tails, last, mean, variance):
    marks = [(mean, mp.sqrt(variance) + 0.5), (0, 1 + variance / mean)]
    return Family(mass, tails, (0, last), marks, lambda u: min(abs(mp.nint(u)), last), True)


def poisson(rate):
    mass = lambda k: mp.exp(k * mp.log(rate) - rate - mp.loggamma(k + 1))  # noqa: E731
    return _counts(mass, lambda k: gamma_tails(k + 1, rate)[::-1], INF, rate, rate)


def binomial(n, p):
    mass = lambda k: mp.binomial(n, k) * p**k * (1 - p) ** (n - k)  # noqa: E731
    return _counts(mass, lambda k: beta_tails(n - k, k + 1, 1 - p), n, n * p, n * p * (1 - p))


def negative_binomial(mean, r):
    p = r / (r + mean)
    mass = lambda k: mp.binomial(k + r - 1, k) * p**r * (1 - p) ** k  # noqa: E731
    return _counts(mass, lambda k: beta_tails(r, k + 1, p), INF, mean, mean / p)


def categorical(*weights):
    chances = [weight / sum(weights) for weight in weights]
    tails = lambda k: (sum(chances[: int(k) + 1]), sum(chances[int(k) + 1 :]))  # noqa: E731
    return _counts(lambda k: chances[int(k)], tails, len(chances) - 1, 1, 1)


def ordinal(loc, first, gap):
    """Four categories, whose cuts are 0, 1 and 3 gaps beyond the first."""
    variable = logistic(loc, mp.mpf(1))
    cuts = [-INF, first, first + gap, first + 3 * gap, INF]
    return categorical(*(variable.chance(*pair) for pair in pairwise(cuts)))


class Piece(NamedTuple):
    """`weight` times a family's mass on `low` < x ≤ `high`."""

    family: Family
    weight: mp.mpf = 1
    low: mp.mpf = -INF
    high: mp.mpf = INF

    def within(self, low, high):
        """Its part on the closed interval."""
        low = mp.ceil(low) - 1 if self.family.is_counts and mp.isfinite(low) else low
        return self._replace(low=max(self.low, low), high=min(self.high, high))

    def mass(self):
        return self.weight * self.family.chance(self.low, self.high)

    def density(self, x):
        first, last = self.family.ends
        if self.family.is_counts:
            is_inside = x == mp.floor(x) and self.low < x <= self.high and first <= x <= last
        else:
            is_inside = self.low <= x <= self.high and first < x < last
        return self.weight * self.family.density(mp.mpf(x)) if is_inside else 0

    def powers(self, centre):
        """The integrals of (x − centre)^k for k = 0, 1 and 2, or `None` if they are too hard."""
        first, last = self.family.ends
        low, high = max(self.low, first - self.family.is_counts), min(self.high, last)
        if low >= high:
            return np.zeros(3, object)
        found = (_summed if self.family.is_counts else _integrated)(self.family, low, high, centre)
        return None if found is None else np.array(found) * self.weight


def _summed(family, low, high, centre):
    (mean, deviation), (_, decay) = family.marks
    peak, reach = min(max(mean, low), high), 12 * deviation + 60 * decay
    first, last = int(max(mp.floor(low) + 1, peak - reach)), int(min(high, peak + reach))
    if last - first > 3e6:
        return None
    if last - first < 10:
        masses = {k: family.density(mp.mpf(k)) for k in range(first, last + 1)}
        return [mp.fsum(mass * (k - centre) ** n for k, mass in masses.items()) for n in range(3)]
    # In each of these families, k P(k) / P(k − 1) is linear in k (Panjer).
    zero, one, two = (family.density(mp.mpf(k)) for k in range(3))
    k, start = np.arange(first, last + 1.0), one / zero
    ratios = (float(start) + float(2 * two / one - start) * (k[1:] - 1)) / k[1:]
    logs = np.append(0, np.cumsum(np.log(ratios)))
    masses, top = np.exp(logs - logs.max()), family.density(mp.mpf(k[logs.argmax()]))
    return [top * (masses @ (k - float(centre)) ** n) for n in range(3)]


def _integrated(family, low, high, centre):
    """By parts of the range, on the scale of the logarithm or the logit if the support has ends."""
    line, stretch = {
        mp.exp: (mp.log, lambda x: x),
        mp.sigmoid: (lambda x: mp.log(x) - mp.log(1 - x), lambda x: x * (1 - x)),
    }.get(family.value, (lambda x: x, lambda x: 1))
    first, last = line(mp.mpf(low)), line(mp.mpf(high))
    inner = [c + w * k for c, w in family.marks for k in _RUNGS]
    breaks = sorted({first, last, *(u for u in inner if first < u < last)})
    total = family.chance(low, high)

    @cache
    def term(u):
        with mp.workdps(DIGITS):
            if family.value in (mp.exp, mp.sigmoid) and abs(u) > 1e12:
                return 0, 0
            x = family.value(u)
            is_inside = family.ends[0] < x < family.ends[1]
            return (family.density(x) * stretch(x) / total if is_inside else 0), x - centre

    def integrals(n, degree):
        integrand = lambda u: term(u)[0] * term(u)[1] ** n  # noqa: E731
        return [mp.quad(integrand, ends, maxdegree=degree) for ends in pairwise(breaks)]

    with mp.workdps(18):
        coarse, values = (np.array([integrals(n, degree) for n in range(3)]) for degree in (3, 4))
    is_accurate = (abs(values - coarse).sum(1) <= 1e-5 * abs(values).sum(1)).all()
    return values.sum(1) * total if is_accurate and abs(values[0].sum() - 1) < 1e-9 else None


class Law(NamedTuple):
    pieces: list
    atoms: list
    """Pairs of a place and a mass."""

    @classmethod
    def of(cls, family):
        return cls([Piece(family._replace(tails=cache(family.tails)))], [])

    def __add__(self, other):
        return Law(self.pieces + other.pieces, self.atoms + other.atoms)

    def times(self, factor):
        pieces = [piece._replace(weight=piece.weight * factor) for piece in self.pieces]
        return Law(pieces, [(place, mass * factor) for place, mass in self.atoms])

    def within(self, low, high):
        atoms = [(place, mass) for place, mass in self.atoms if low <= place <= high]
        return Law([piece.within(low, high) for piece in self.pieces], atoms)

    def beside(self, x, side):
        """Its part strictly below x for a `side` of −1, or strictly above x for 1."""
        atoms = [(place, mass) for place, mass in self.atoms if side * place > side * x]
        if side > 0:
            return Law([piece._replace(low=max(piece.low, x)) for piece in self.pieces], atoms)
        tops = [mp.ceil(x) - 1 if piece.family.is_counts else x for piece in self.pieces]
        return Law([p.within(-INF, top) for p, top in zip(self.pieces, tops, strict=True)], atoms)

    def mass(self):
        return mp.fsum([*(piece.mass() for piece in self.pieces), *(m for _, m in self.atoms)])

    def normalised(self):
        """It raises `ZeroDivisionError` if there is no mass."""
        return self.times(1 / self.mass())

    def censored(self, lower, upper):
        limits = [(lower, self.beside(lower, -1).mass()), (upper, self.beside(upper, 1).mass())]
        return self.within(lower, upper) + Law([], [a for a in limits if mp.isfinite(a[0])])

    def truncated(self, lower, upper):
        return self.within(lower, upper).normalised()

    def inflated(self, chance):
        return self.times(1 - mp.mpf(chance)) + Law([], [(0, mp.mpf(chance))])

    def hurdle(self, chance):
        return (self.beside(0, -1) + self.beside(0, 1)).normalised().inflated(chance)

    def tails(self, x):
        return self.within(-INF, x).mass(), self.beside(x, 1).mass()

    def probability(self, x):
        """The mass of an atom or a count at x, and otherwise the density."""
        return (
            self.within(x, x).mass() if self.is_atom(x) else sum(p.density(x) for p in self.pieces)
        )

    def is_atom(self, x):
        return self.pieces[0].family.is_counts or any(place == x for place, _ in self.atoms)

    def tail_index(self):
        """The least order of a moment that is infinite."""
        unbounded = [
            p.family.tail_index
            for p in self.pieces
            if p.low < p.high
            and INF in (min(p.high, p.family.ends[1]), -max(p.low, p.family.ends[0]))
        ]
        return float(min(unbounded, default=np.inf))

    def moments(self, centre):
        """The mean and the variance, or `None` if they could not be computed accurately."""
        parts = [piece.powers(centre) for piece in self.pieces]
        if any(part is None for part in parts):
            return None
        parts += [
            np.array([m * (mp.mpf(x) - centre) ** n for n in range(3)]) for x, m in self.atoms
        ]
        _, first, second = sum(parts)
        return float(centre + first), float(second - first**2)
