"""Densities, tails, quantiles and moments of families and their nested wrappers, against mpmath."""

from contextlib import nullcontext
from functools import partial
from itertools import pairwise

import jax
import mpmath as mp
import numpy as np
from numpy.testing import assert_allclose

import dualflat as dfl
from dualflat.execution.policy import lazy_jit
from tests.generated import laws
from tests.generated.laws import Law

SHARE, QUICK = 4, 12
POINTS = 6


def located(case):
    scale = case.magnitude("scale", 1e-9, 1e9)
    return [scale * case.rng.normal() * case.pick("offset", [0, 1, 30, 1e6]), scale]


def shape(case, high=1e6):
    is_extreme = case.flag("extreme shape")
    return case.magnitude("shape", *((1e-8, high) if is_extreme else (0.2, 20)))


def unit(case):
    return case.magnitude("unit", 1e-9, 1e9)


def chance(case):
    return 1 / (1 + np.exp(case.rng.normal() * case.pick("spread of logit", [1, 8])))


def multiples(case):
    size = unit(case)
    return [size, size * shape(case)]


# Each family, its reference, and how to draw its parameters.
FAMILIES = {
    "normal": (dfl.Normal, laws.normal, located),
    "logistic": (dfl.Logistic, laws.logistic, located),
    "cauchy": (dfl.Cauchy, lambda *a: laws.student(mp.mpf(1), *a), located),
    "student": (dfl.StudentT, laws.student, lambda c: [shape(c), *located(c)]),
    "log-normal": (
        dfl.LogNormal,
        laws.log_normal,
        lambda c: [np.log(unit(c)), c.magnitude("scale", 1e-4, 9)],
    ),
    "exponential": (
        dfl.Exponential,
        lambda rate: laws.gamma_power(mp.mpf(1), 1 / rate, 1),
        lambda c: [unit(c)],
    ),
    "gamma": (
        dfl.Gamma,
        lambda a, rate: laws.gamma_power(a, 1 / rate, 1),
        lambda c: [shape(c), unit(c)],
    ),
    "inverse gamma": (
        dfl.InverseGamma,
        partial(laws.gamma_power, power=-1),
        lambda c: [shape(c), unit(c)],
    ),
    "weibull": (
        dfl.Weibull,
        lambda *a: laws.gamma_power(mp.mpf(1), *a),
        lambda c: [unit(c), c.magnitude("shape", 0.05, 1e3)],
    ),
    "inverse gaussian": (dfl.InverseGaussian, laws.inverse_gaussian, multiples),
    "beta": (dfl.Beta, laws.beta, lambda c: [shape(c), shape(c)]),
    "von mises": (dfl.VonMises, laws.von_mises, lambda c: [3 * c.rng.normal(), shape(c, 1e3)]),
    "poisson": (dfl.Poisson, laws.poisson, lambda c: [shape(c, 1e7)]),
    "binomial": (
        dfl.Binomial,
        laws.binomial,
        lambda c: [np.ceil(c.magnitude("trials", 0.5, 1e6)), chance(c)],
    ),
    "bernoulli": (dfl.Bernoulli, partial(laws.binomial, mp.mpf(1)), lambda c: [chance(c)]),
    "geometric": (
        dfl.Geometric,
        lambda p: laws.negative_binomial(1 / p - 1, mp.mpf(1)),
        lambda c: [chance(c)],
    ),
    "negative binomial": (
        dfl.NegativeBinomial,
        laws.negative_binomial,
        lambda c: [c.magnitude("mean", 1e-4, 1e5), shape(c, 1e9)],
    ),
    "categorical": (
        lambda *w: dfl.Categorical(logits=jax.numpy.log(jax.numpy.stack(w, -1))),
        laws.categorical,
        lambda c: list(np.exp(5 * c.rng.normal(size=4))),
    ),
    "ordinal": (
        lambda loc, first, gap: dfl.Ordinal(
            jax.numpy.stack([first, first + gap, first + 3 * gap], -1), loc
        ),
        laws.ordinal,
        lambda c: [c.rng.normal() * c.pick("reach", [1, 30]), c.rng.normal(), shape(c, 20)],
    ),
}
# Each wrapper, and the same change to a reference.
WRAPPERS = {
    "Censored": (dfl.Censored, Law.censored),
    "Truncated": (dfl.Truncated, Law.truncated),
    "ZeroInflated": (dfl.ZeroInflated, Law.inflated),
    "Hurdle": (dfl.Hurdle, Law.hurdle),
}


class Problem:
    """A family, inside some wrappers, and perhaps mixed with a copy that has other parameters."""

    def __init__(self, case):
        self.case = case
        self.family, self.reference, draw = case.pick("family", FAMILIES)
        self.parameters = case.note("parameters", [float(a) for a in draw(case)])
        self.root = self.reference(*map(mp.mpf, self.parameters))
        self.limits, self.layers = [], []
        for _ in range(case.pick("depth", [0, 1, 2, 3], [4, 3, 3, 1])):
            name = case.rng.choice(list(WRAPPERS))
            is_limited = name in ("Censored", "Truncated")
            self.layers.append((str(name), self.draw_limits() if is_limited else [chance(case)]))
        case.note("layers", self.layers)
        self.is_mixed = case.flag("mixed", 0.12)

    def value(self, reach=3.0):
        centre, width = self.root.marks[self.case.rng.integers(len(self.root.marks))]
        value = self.root.value(centre + width * np.sinh(self.case.rng.uniform(-reach, reach)))
        return float(min(max(value, self.root.ends[0], -1e250), self.root.ends[1], 1e250))

    def draw_limits(self):
        rng = self.case.rng
        pool = [self.value(2), self.value(2), self.value(), 0.0, *self.limits]
        lower, upper = sorted(float(a) for a in rng.choice(pool, 2, replace=False))
        if rng.random() < 0.15 and not self.root.is_counts:
            lower = upper - (upper - lower) * 1e-5
        self.limits += [lower, upper]
        forms = [lower, upper], [lower, None], [None, upper], [lower, np.inf]
        return forms[rng.choice(4, p=[0.35, 0.3, 0.3, 0.05])]

    def copies(self, last):
        """The last parameter of each component of the mixture."""
        return [last, last * 0.7] if self.is_mixed else [last]

    def build(self, last):
        own = jax.numpy.stack(self.copies(last)) if self.is_mixed else last
        p = self.family(*(a + 0 * own for a in self.parameters[:-1]), own)
        for name, arguments in self.layers:
            p = WRAPPERS[name][0](p, *arguments)
        return dfl.Mixture([0.25, 0.75], p) if self.is_mixed else p

    def law(self, last):
        parts = []
        for own in self.copies(last):
            law = Law.of(self.reference(*map(mp.mpf, [*self.parameters[:-1], own])))
            for name, arguments in self.layers:
                filled = zip(arguments, [-np.inf, np.inf], strict=False)
                law = WRAPPERS[name][1](law, *(end if a is None else a for a, end in filled))
            parts.append(law)
        return parts[0].times(0.25) + parts[1].times(0.75) if self.is_mixed else parts[0]

    def points(self):
        """Ordinary values, extreme ones, the limits, and values close to those."""
        near = [a + (self.value(1) - a) * 1e-4 for a in self.limits]
        pool = [self.value(reach) for reach in (1, 2, 2, 3, 4, 5)] + self.limits + near
        pool += [0.0] * bool(self.layers)
        return self.case.note("x", self.case.rng.choice(pool, POINTS, replace=False))


def assert_logs_close(found, wanted, floor):
    """To 7 digits of the chance, and of its complement too if the `floor` is 0."""
    found, wanted = np.asarray(found), np.array(wanted, float)
    allowed = 1e-7 * np.clip(abs(wanted), floor, 1) + 1e-10 * abs(wanted) + 1e-290
    is_close = (abs(found - wanted) <= allowed) & np.isfinite(wanted)
    is_close |= (found == wanted) | (np.maximum(found, wanted) < -1e15)
    assert is_close.all(), (found.tolist(), wanted.tolist())


def log_tails(law, x):
    below, above = law.tails(x)
    if below < above:
        return mp.log(below), mp.log1p(-below)
    return mp.log1p(-above), mp.log(above)


def check_tails(problem, p, law):
    x = problem.points()
    below, above = zip(*(log_tails(law, a) for a in x), strict=True)
    assert_logs_close(p.log_cdf(x), below, 0)
    assert_logs_close(p.log_sf(x), above, 0)
    assert_allclose(p.cdf(x), np.exp(np.array(below, float)), rtol=1e-6, atol=1e-300)


def check_density(problem, p, law):
    x = problem.points()
    # On an end of the family's own support the density is a limit, which the reference omits.
    is_judged = np.array([law.is_atom(a) or a not in problem.root.ends for a in x])
    wanted = [mp.log(law.probability(a)) for a in x[is_judged]]
    assert_logs_close(np.asarray(p.log_prob(x))[is_judged], wanted, 1)


def check_quantiles(problem, p, law):
    logits = problem.case.rng.normal(size=POINTS) * [1, 1, 1, 5, 5, 30]
    u = problem.case.note("u", 1 / (1 + np.exp(np.maximum(logits, -30))))
    for share, x in zip(u, np.asarray(p.quantile(u)), strict=True):
        x = mp.mpf(np.clip(x, -1e307, 1e307))
        step = 1e-13 * abs(x) + 1e-306
        before, after = law.tails(x - step), law.tails(x + step)
        slack = 1e-7 * min(share, 1 - share)
        assert before[0] <= mp.mpf(share) + slack or x == -1e307, (share, x, before)
        assert after[0] >= mp.mpf(share) - slack or x == 1e307, (share, x, after)


def check_moments(problem, p, law):
    index = law.tail_index()
    if problem.family is dfl.VonMises and not problem.layers:
        return check_circular_moments(problem, p, law)
    for order, name in enumerate(["mean", "variance"], 1):
        # Within half an order of being infinite, an integral outruns the range of the floats.
        with problem.case.refusable(dfl.ConvergenceError, lambda k=order: index < k + 0.5):
            found = float(getattr(p, name))
        if index <= order:
            assert not np.isfinite(found), found
            return None
        if order == 1:
            centre = found if np.isfinite(found) else 0
            wanted = law.moments(mp.mpf(centre)) if index > 2 else None
            mean, variance = wanted or problem.case.give_up("The reference has no moments here.")
            assert_allclose(found, mean, rtol=1e-12, atol=1e-6 * variance**0.5 + 1e-300)
        else:
            assert_allclose(
                found,
                variance,
                rtol=1e-6,
                atol=1e-13 * abs(mean) * variance**0.5 + (1e-14 * mean) ** 2 + 1e-300,
            )
    return None


def check_circular_moments(problem, p, law):
    loc, last = problem.parameters
    lengths = [mp.besseli(1, k) / mp.besseli(0, k) for k in problem.copies(last)]
    length = sum(piece.weight * a for piece, a in zip(law.pieces, lengths, strict=True))
    assert_allclose([np.sin((p.mean - loc) / 2), p.variance], [0, float(1 - length)], 1e-9, 1e-6)


def check_derivatives(problem, _, law):
    """Of the log-density and the log-survival in the last parameter, in reverse mode."""
    last = problem.parameters[-1]
    x = [a for a in problem.points() if law.is_atom(a) or a not in problem.root.ends]
    x = [a for a in x if min(law.probability(a), law.tails(a)[1]) > 1e-200]
    x = x[0] if x else problem.case.give_up("No point has a chance.")
    step = last * mp.mpf(1e-7) * (1 - last if last < 1 else 1) * 1e-2

    def logs(law):
        return np.array([mp.log(law.probability(x)), log_tails(law, x)[1]])

    def ours(last):
        p = problem.build(last)
        return jax.numpy.stack([p.log_prob(x), p.log_sf(x)])

    change = logs(problem.law(last + step)) - logs(problem.law(last - step))
    found = lazy_jit(jax.jacrev(ours))(last)
    assert_allclose(found * last, (change / (2 * step) * last).astype(float), 1e-5, 1e-6)


def check_intervals(problem, _, law):
    """Of `IntervalCensored`: wide, narrow, open and exact intervals, and a derivative."""
    last, x = problem.parameters[-1], np.sort(problem.points())
    exact = [a for a in x if law.is_atom(a) or a not in problem.root.ends][:1]
    narrow = x[2] + max((x[3] - x[2]) * 1e-6, abs(x[2]) * 1e-6)
    pairs = [*pairwise(x), (x[0], x[-1]), (x[2], narrow), (-np.inf, x[0]), (x[-1], np.inf)]
    pairs = [(a, b) for a, b in pairs if a < b] + [(a, a) for a in exact] + [(-np.inf, np.inf)]
    pairs = np.array((pairs * 11)[:11])

    def logs(law):
        chances = (law.probability(a) if a == b else law.within(a, b).mass() for a, b in pairs)
        return np.array([mp.log(chance) for chance in chances])

    def ours(last):
        return dfl.IntervalCensored(problem.build(last)).log_prob(pairs)

    wanted = logs(law)
    assert_logs_close(ours(last), wanted, 1)
    if problem.case.flag("differentiated", 0.25):
        pairs = np.where(wanted[:, None] > -400, pairs, [-np.inf, np.inf])
        step = last * mp.mpf(1e-9) * (1 - last if last < 1 else 1)
        change = (logs(problem.law(last + step)) - logs(problem.law(last - step))).sum()
        found = lazy_jit(jax.grad(lambda last: ours(last).sum()))(last)
        assert_allclose(found * last, float(change / (2 * step) * last), 1e-5, 1e-5)


CHECKS = {
    "tails": check_tails,
    "density": check_density,
    "quantiles": check_quantiles,
    "moments": check_moments,
    "derivatives": check_derivatives,
    "intervals": check_intervals,
}


def run(case):
    with mp.workdps(laws.DIGITS):
        problem = Problem(case)
        check = case.pick("check", CHECKS, [5, 4, 2, 3, 1, 3])
        is_compiled = check is not check_derivatives and case.flag("compiled", 0.04)
        try:
            law = problem.law(problem.parameters[-1])
        except ZeroDivisionError:
            law = None
        with dfl.always_compile() if is_compiled else nullcontext():
            with case.refusable(dfl.DomainError, lambda: law is None):
                p = problem.build(problem.parameters[-1])
            assert law is not None, "A condition that cannot hold was accepted."
            check(problem, p, law)
