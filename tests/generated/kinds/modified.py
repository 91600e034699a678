"""Divergences, metrics and scores of nested wrappers and mixtures, against sums and quadratures.

The reference works in standard units. The library gets the same problem in other units, or shifted.
"""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

import dualflat as dfl
from dualflat import divergences, losses
from dualflat.execution.policy import lazy_jit
from tests.generated.kinds import scores
from tests.generated.kinds.scores import Family, differences
from tests.generated.nestings import Grid, Nesting, Unresolved

SHARE, QUICK = 3, 3
WEIGHT = 0.3
STEPS = np.array([0.0, 0.7, 2.0])


def ordinal(a, b):
    chances = np.diff(expit(b * STEPS - np.log(a)), prepend=0, append=1)
    return stats.rv_discrete(values=(np.arange(4), chances))


FAMILIES = {name: family for name, family in scores.FAMILIES.items() if family.kind != "circle"}
FAMILIES["ordinal"] = Family(
    "counts",
    lambda a, b, _: dfl.Ordinal(jnp.asarray(b)[..., None] * STEPS, jnp.log(a)),
    ordinal,
    (0.1, 3),
    (0.05, 20),
)
LIMITED = {"censored": dfl.Censored, "truncated": dfl.Truncated}
GATED = {"inflated": dfl.ZeroInflated, "hurdle": dfl.Hurdle}


class Problem:
    """A point t is the logarithms of a family's size and shape, a change of the zeros' logits,
    and a move of the limits. The last is 0 unless a check is about it."""

    def __init__(self, case, wrappers=(*LIMITED, *GATED)):
        self.case, self.family = case, case.pick("family", FAMILIES)
        self.kind = kind = self.family.kind
        has_unit = kind in ("line", "half") and case.flag("has unit", 0.6)
        self.unit = 2.0 ** round(np.log2(case.magnitude("unit", 1e-6, 1e6))) if has_unit else 1.0
        self.offset = case.pick("shift", [0, 0, 3, 1e5]) if kind == "line" else 0
        ranges = np.log([self.family.sizes, self.family.shapes or (1, 1)])
        self.point = case.note("point", np.append(case.rng.uniform(*ranges.T), [0, 0]))
        self.root = self.family.peer(*np.exp(self.point[:2]))
        self.limits = [float(-self.offset)]
        names = [
            str(a) for a in case.rng.choice(wrappers, case.pick("depth", [1, 2, 3], [4, 4, 1]))
        ]
        self.layers = [
            (a, self.draw_limits() if a in LIMITED else case.rng.normal(0, 2)) for a in names
        ]
        if len(wrappers) > 1 and case.flag("mixed", 0.2):
            self.layers.insert(case.rng.integers(len(names) + 1), ("mixed", None))
        case.note("layers", self.layers)

    def value(self, spread):
        logit = np.clip(self.case.rng.normal(0, spread), -25, 25)
        x = self.root.ppf(expit(logit)) if logit < 0 else self.root.isf(expit(-logit))
        return float(self.standard(self.given(x)))

    def draw_limits(self):
        rng = self.case.rng
        pool = [self.value(1), self.value(2), self.value(12), *self.limits[-2:]]
        lower, upper = sorted(float(a) for a in rng.choice(pool, 2, replace=False))
        self.limits += [lower, upper]
        forms = [lower, upper], [lower, None], [None, upper], [lower, np.inf]
        return forms[rng.choice(4, p=[0.35, 0.3, 0.3, 0.05])]

    def given(self, x):
        return (x + self.offset) * self.unit

    def standard(self, x):
        return x / self.unit - self.offset

    def ours(self, t):
        is_mixed = any(name == "mixed" for name, _ in self.layers)
        size = jnp.exp(t[0]) * self.unit * (np.array([1, 1.5]) if is_mixed else 1)
        p = self.family.ours(size, jnp.exp(t[1]), self.offset * self.unit)
        move = t[3] if len(t) > 3 else 0
        for name, argument in self.layers:
            if name in LIMITED:
                p = LIMITED[name](p, *(a if a is None else self.given(a + move) for a in argument))
            elif name in GATED:
                p = GATED[name](p, logits=argument + t[2])
            else:
                p = dfl.Mixture([WEIGHT, 1 - WEIGHT], p)
        return p

    def peer(self, t):
        parts = [Nesting.of(self.family.peer(np.exp(t[0]) * k, np.exp(t[1]))) for k in (1, 1.5)]
        parts = parts if any(name == "mixed" for name, _ in self.layers) else parts[:1]
        move = t[3] if len(t) > 3 else 0
        for name, argument in self.layers:
            if name in LIMITED:
                ends = zip(argument, [-np.inf, np.inf], strict=True)
                limits = [end if a is None else a + move for a, end in ends]
                parts = [getattr(p, name)(*limits) for p in parts]
            elif name in GATED:
                parts = [getattr(p, name)(expit(argument + t[2]), -self.offset) for p in parts]
            else:
                parts = [parts[0].mixed(parts[1], WEIGHT)]
        return parts[0]

    def pair(self, may_differ=True):
        """Two members, as the library's and as references. The second may have other layers."""
        case = self.case
        change = case.pick("change", [1e-3, 0.1, 0.5]) * case.rng.normal(size=4) * [1, 1, 1, 0]
        change[0] *= min(1, self.width())
        peer, p = self.peer(self.point), self.ours(self.point)
        if may_differ and case.flag("other layers", 0.25):
            self.layers = case.note(
                "others", self.layers[1:] if case.flag("inner") else self.layers[:-1]
            )
        other = case.note("other", self.point + change)
        return peer, self.peer(other), p, self.ours(other)

    def width(self):
        """About the change of log size that moves the family by its own spread."""
        if self.kind == "line":
            return 1
        spread = self.root.isf(0.16) - self.root.ppf(0.16) + (self.kind == "counts")
        return min(1, spread / (self.root.median() + (self.kind == "counts")) + 1e-3)

    def observations(self):
        y = [self.value(1), self.value(3), self.case.rng.choice(self.limits)]
        return self.case.note("y", np.array(y))

    def compare(self, ours, reference, floor=0.0, rtol=2e-6):
        """An integral that the reference cannot do either may be refused."""
        try:
            wanted = np.asarray(reference())
        except Unresolved:
            wanted = None
        with self.case.refusable(dfl.ConvergenceError, lambda: wanted is None):
            found = np.asarray(ours())
        if wanted is None:
            self.case.give_up("The reference's integral is not accurate.")
        assert not np.isnan(found).any(), (found, wanted)
        size = abs(wanted[np.isfinite(wanted)]).max(initial=0)
        assert_allclose(found, wanted, rtol=rtol, atol=rtol * size / 10 + floor)


def check_kl(problem):
    a, b, p, q = problem.pair()

    def reference():
        grid = Grid(problem.kind, a, b)
        own, other = grid.logs(a), grid.logs(b)
        is_lost = (own > -np.inf) & (other == -np.inf)
        if is_lost.any() and "others" in problem.case.choices:
            places = np.append(grid.x, grid.atoms)[is_lost]
            is_underflow = b.peers[0].logcdf(places) + b.peers[0].logsf(places) < -600
            if is_lost[len(grid.x) :].any() or not is_underflow.all():
                return np.inf
        return grid.expect(a, np.where(is_lost & (own < -100), 0, own - other))

    problem.compare(lambda: dfl.kl(p, q), reference, 1e-11)


def check_entropy(problem):
    a = problem.peer(problem.point)

    def reference():
        grid = Grid(problem.kind, a)
        is_density = np.arange(len(grid.weights)) < len(grid.x)
        return grid.expect(a, np.log(problem.unit) * is_density - grid.logs(a))

    problem.compare(problem.ours(problem.point).entropy, reference, 1e-8)


def check_f_divergence(problem):
    a, b, p, q = problem.pair()

    def shannon(x, y):
        return sum(np.where(z > 0, z * np.log(2 * z / (x + y)), 0) for z in (x, y)) / 2

    options = {
        "hellinger": (divergences.hellinger_squared, lambda x, y: (x**0.5 - y**0.5) ** 2 / 2),
        "jensen-shannon": (divergences.jensen_shannon, shannon),
    }
    ours, terms = problem.case.pick("divergence", options)

    def reference():
        grid = Grid(problem.kind, a, b)
        return grid.total(terms(np.exp(grid.logs(a)), np.exp(grid.logs(b))))

    problem.compare(lambda: ours(p, q), reference, 1e-11)


def check_metric(problem):
    """The scores are differences of the reference's log-densities."""
    t, units = problem.point[:3], np.array([problem.width(), 1, 1])
    route = problem.case.pick("route", ["geometry", "inner", "cubic tensor"], [2, 1, 1])
    peer = problem.peer(t)

    def reference():
        grid = Grid(problem.kind, peer)
        slopes = differences(lambda t: grid.logs(problem.peer(t)), t, 1e-3 * units)
        slopes = np.where(grid.logs(peer) > -300, slopes, 0) * units[:, None]
        products = slopes[:, None] * slopes
        return grid.expect(peer, products[:, :, None] * slopes if route[0] == "c" else products)

    def model(s):
        return problem.ours(t + units * s)

    def by_inner(s):
        p, push = jax.linearize(model, s)
        (root,) = jax.vmap(lambda v: p.whiten(push(v)))(np.eye(3))
        return root @ root.T

    def ours():
        if route == "inner":
            return dfl.distributions.base.computed(lazy_jit(by_inner)(np.zeros(3)), "The metric")
        geometry, zeros = dfl.Geometry.from_model(model), np.zeros(3)
        return geometry.cubic_tensor(zeros) if route[0] == "c" else geometry.metric(zeros).dense()

    problem.compare(ours, reference, 1e-9, 1e-5)


def crps_of(kind, p, y):
    grid = Grid(kind, p, breaks=y)
    return grid.total(np.where(grid.x < y[:, None], p.below(grid.x), p.above(grid.x)) ** 2)


def check_crps(problem):
    a, y = problem.peer(problem.point), problem.observations()
    p = problem.ours(problem.point)
    problem.compare(
        lambda: losses.crps(p, problem.given(y)) / problem.unit,
        lambda: crps_of(problem.kind, a, y),
        1e-12,
    )


def check_crps_gradient(problem):
    """In reverse mode, and in the limits too if they can move without crossing a knot."""
    y, limits = np.array([problem.value(1)]), np.array(problem.limits)
    ends = [] if problem.kind == "line" else [0, 1]
    room = np.diff(np.sort([*limits[problem.kind != "line" :], *y, *ends])).min(initial=1)
    count = 4 if problem.case.note("moves", problem.kind != "counts" and room > 1e-3) else 3
    t, units = problem.point[:count], np.array([problem.width(), 1, 1, min(room, 1)])[:count]
    problem.peer(t)

    def score(t):
        return losses.crps(problem.ours(t), problem.given(y[0])) / problem.unit

    def ours():
        return dfl.distributions.base.computed(lazy_jit(jax.grad(score))(t), "The gradient") * units

    def reference():
        slopes = differences(lambda t: crps_of(problem.kind, problem.peer(t), y), t, 2e-3 * units)
        return slopes[:, 0] * units

    problem.compare(ours, reference, 1e-8 * (1 + abs(y[0]) + problem.offset), 1e-4)


def check_cramer(problem):
    a, b, p, q = problem.pair()

    def reference():
        grid = Grid(problem.kind, a, b)
        low, high = a.below(grid.x) - b.below(grid.x), a.above(grid.x) - b.above(grid.x)
        return grid.total(np.where(a.below(grid.x) < 0.5, low, high) ** 2)

    problem.compare(lambda: losses.crps.divergence(p, q) / problem.unit, reference, 1e-13)


def check_density_power(problem):
    """Only a density has a unit, so the score is not the same in every unit."""
    power, is_pair = problem.case.magnitude("power", 0.05, 1.5), problem.case.flag("pair", 0.4)
    rule, (a, b, p, q) = losses.density_power(power), problem.pair(may_differ=False)
    y = problem.observations()
    y = y[np.isfinite(a.log_prob(y))]

    def overlap(grid, first, second):
        units = np.where(np.arange(len(grid.weights)) < len(grid.x), problem.unit, 1)
        return grid.expect(first, (np.exp(grid.logs(second)) / units) ** power)

    def reference():
        grid = Grid(problem.kind, a, b)
        if is_pair:
            mixed = (1 + 1 / power) * overlap(grid, a, b)
            return overlap(grid, b, b) - mixed + overlap(grid, a, a) / power
        own = np.exp(a.log_prob(y)) / [1 if a.atom(x) else problem.unit for x in y]
        return overlap(grid, a, a) - (1 + 1 / power) * own**power

    ours = (lambda: rule.divergence(p, q)) if is_pair else (lambda: rule(p, problem.given(y)))
    problem.compare(ours, reference, 1e-9 * max(1, problem.unit**-power))


def check_own_rule(problem):
    """The divergence of a user's logarithmic score is KL."""
    a, b, p, q = problem.pair(may_differ=False)

    def ours():
        value = lazy_jit(losses.ScoringRule(lambda p, y: -p.log_prob(y)).divergence)(p, q)
        return dfl.distributions.base.computed(value, "The divergence")

    def reference():
        grid = Grid(problem.kind, a, b)
        return grid.expect(a, np.where(grid.logs(a) < -100, 0, grid.logs(a) - grid.logs(b)))

    problem.compare(ours, reference, 1e-9)


def check_hyvarinen(problem):
    """Truncation leaves the slopes of the log-density as they are, and changes only the weight."""
    a, b, p, q = problem.pair(may_differ=False)
    if problem.kind == "counts":
        with problem.case.refusable(TypeError, lambda: True):
            losses.hyvarinen.divergence(p, q)
        raise AssertionError("Counts have no Hyvärinen score.")
    low, high = a.peers[0].support()
    ends = [max([low, *a.limits[::2]]), min([high, *a.limits[1::2]])]
    degree = 2 * np.isfinite(ends).sum() - 2

    def reference():
        grid = Grid(problem.kind, a, b)
        weight = np.prod([np.ones_like(grid.x), *(grid.x - e for e in ends if np.isfinite(e))], 0)
        step = 1e-4 * np.minimum(np.minimum(grid.x - low, high - grid.x), 1 + abs(grid.x))

        def log_ratio(k):
            return a.peers[0].logpdf(grid.x + k * step) - b.peers[0].logpdf(grid.x + k * step)

        (gaps,) = differences(lambda k: log_ratio(k[0]), np.zeros(1), np.ones(1)) / step
        return grid.expect(a, np.where(grid.logs(a) < -300, 0, weight * gaps) ** 2 / 2)

    problem.compare(
        lambda: losses.hyvarinen.divergence(p, q) / problem.unit**degree, reference, 0, 1e-5
    )


# Each check, and its share of the problems.
CHECKS = {
    "kl": (check_kl, 4),
    "entropy": (check_entropy, 1),
    "f-divergence": (check_f_divergence, 1),
    "metric": (check_metric, 4),
    "crps": (check_crps, 4),
    "crps gradient": (check_crps_gradient, 1.5),
    "cramer": (check_cramer, 2),
    "density power": (check_density_power, 2),
    "own rule": (check_own_rule, 0.7),
    "hyvarinen": (check_hyvarinen, 0.7),
}


def run(case):
    check, _ = case.pick("check", CHECKS, [share for _, share in CHECKS.values()])
    with np.errstate(all="ignore"):
        for _ in range(20):  # Limits are drawn again if they leave too little mass to refer to.
            problem = Problem(case, ["truncated"]) if check is check_hyvarinen else Problem(case)
            try:
                return check(problem)
            except Unresolved:
                case.choices.pop("others", None)
    return case.give_up("No nesting with any mass was drawn.")
