"""Ordinal and interval-censored regressions, against likelihoods that are written with SciPy.

They are drawn with weights, bounds, a random intercept, and data in many containers.
"""

import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit, logsumexp

import dualflat as dfl
from tests.generated.containers import COLUMNS, TABLES
from tests.generated.kinds.scores import differences

SHARE, QUICK = 2, 2
ROWS, GROUPS = 120, 10
NODES = np.linspace(-7, 7, 113)
"""For the trapezoidal rule over a standardised effect."""

# The library's and SciPy's distribution, of a linear predictor and a spread.
VARIABLES = {
    "normal": (dfl.Normal, stats.norm),
    "logistic": (dfl.Logistic, stats.logistic),
    "log-normal": (dfl.LogNormal, lambda m, s: stats.lognorm(s, 0, np.exp(m))),
    "weibull": (
        lambda m, s: dfl.Weibull(jnp.exp(m), 1 / s),
        lambda m, s: stats.weibull_min(1 / s, 0, np.exp(m)),
    ),
    "gamma": (
        lambda m, s: dfl.Gamma(1 / s, jnp.exp(-m) / s),
        lambda m, s: stats.gamma(1 / s, 0, np.exp(m) * s),
    ),
    "negative binomial": (
        lambda m, s: dfl.NegativeBinomial(4 * jnp.exp(m), 1 / s),
        lambda m, s: stats.nbinom(1 / s, 1 / (1 + 4 * np.exp(m) * s)),
    ),
}


class OrdinalResponse:
    """Its own parameters are the cuts."""

    def __init__(self, case, predictor):
        count = case.pick("cuts", [1, 2, 3, 5])
        latent = predictor + case.rng.logistic(size=ROWS)
        self.truth = np.quantile(latent, np.arange(1, count + 1) / (count + 1))
        self.y = np.searchsorted(self.truth, latent)
        self.start = np.arange(count) * case.pick("spacing", [0.05, 1.0, 4.0]) - 1
        self.given = case.pick("container", COLUMNS)(self.y.tolist())

    def ours(self, own, predictor):
        return dfl.Ordinal(own, predictor)

    def log_probs(self, own, predictor):
        cuts = np.r_[-np.inf, own, np.inf]
        return np.log(expit(cuts[self.y + 1] - predictor) - expit(cuts[self.y] - predictor))


class IntervalResponse:
    """Its own parameters are an intercept and the logarithm of the spread."""

    def __init__(self, case, predictor):
        rng, shares = case.rng, [1, 1, 1, 1, *[0.05 if case.choices["random"] else 0.5] * 2]
        # The last two have tails by quadrature, which take a minute beneath one over the effects.
        self.family, self.peer = case.pick("variable", VARIABLES, shares)
        self.truth, self.start = np.array([0.5, rng.uniform(-1, 0)]), np.zeros(2)
        variable = self.peer(predictor + 0.5, np.exp(self.truth[1]))
        self.is_counts = hasattr(variable, "pmf")
        self.entry = None
        if case.flag("truncated", 0.25):
            self.entry = float(np.quantile(variable.rvs(random_state=rng), 0.1, method="lower"))
        least = 0 if self.entry is None else variable.cdf(self.entry - self.is_counts)
        x = variable.ppf(rng.uniform(least, 1, ROWS))
        # Each row has its own visits, and may miss the first or the last of them.
        step = case.pick("step", [1e-6, 0.4, 1.0]) if not self.is_counts else 3
        phase = rng.integers(3, size=ROWS) if self.is_counts else rng.uniform(0, step, ROWS)
        lower = np.floor((x - phase) / step) * step + phase
        upper = lower + step - self.is_counts
        first, last = np.quantile(x, [0.1, case.pick("last visit", [0.5, 0.9])], method="lower")
        lower, upper = (
            np.where(upper < first, -np.inf, lower),
            np.where(lower > last, np.inf, upper),
        )
        is_exact = rng.random(ROWS) < case.pick("exact", [0, 0.3, 1], [3, 3, 1])
        self.y = np.where(is_exact, x, [lower, upper])
        is_whole = np.isfinite(self.y).all() and self.is_counts
        self.given = case.pick("container", TABLES)(
            self.y.astype(int if is_whole else float).tolist()
        )

    def ours(self, own, predictor):
        p = self.family(own[0] + predictor, jnp.exp(own[1]))
        return dfl.IntervalCensored(p if self.entry is None else dfl.Truncated(p, self.entry))

    def log_probs(self, own, predictor):
        p, (lower, upper) = self.peer(own[0] + predictor, np.exp(own[1])), self.y
        entry = -np.inf if self.entry is None else self.entry
        low = np.maximum(lower, entry) - self.is_counts
        density = p.pmf if self.is_counts else p.pdf
        below = p.cdf(upper)
        chance = np.where(below < 0.5, below - p.cdf(low), p.sf(low) - p.sf(upper))
        is_narrow = (upper - low < 1e-4) & (not self.is_counts)
        chance = np.where(is_narrow, density((low + upper) / 2) * (upper - low), chance)
        chance = np.where(lower == upper, density(lower), chance)
        return np.log(chance) - p.logsf(entry - self.is_counts)


def run(case):
    rng, is_random = case.rng, case.flag("random", 0.2)
    x, groups = rng.normal(size=(ROWS, 2)), np.arange(ROWS) % GROUPS
    slopes = 0.5 * rng.normal(size=2)
    predictor = x @ slopes + is_random * rng.normal(size=GROUPS)[groups]
    kinds = {"ordinal": OrdinalResponse, "intervals": IntervalResponse}
    response = case.pick("response", kinds)(case, predictor)
    is_weighted = case.flag("weighted", 0.4)
    weights = rng.integers(0, 4, ROWS) if is_weighted else np.ones(ROWS)
    ceiling = slopes[0] + rng.normal(0, 0.2) if case.flag("bounded", 0.35) else np.inf
    count = len(response.start)

    def model(p, row):
        return response.ours(p["own"], row["x"] @ p["w"] + (p["u"][row["g"]] if is_random else 0))

    def log_likelihood(t):
        """Of the response's own parameters, the slopes, and any scale of the effects."""
        effects = t[-1] * NODES[:, None] if is_random else np.zeros((1, 1))
        logs = response.log_probs(t[:count], x @ t[count : count + 2] + effects)
        logs = weights * np.where(weights > 0, np.nan_to_num(logs, nan=-1e9, neginf=-1e9), 0)
        if not is_random:
            return logs.sum()
        by_group = logs.reshape(len(NODES), -1, GROUPS).sum(1)
        shares = stats.norm.pdf(NODES) * (NODES[1] - NODES[0])
        return logsumexp(by_group, 0, shares[:, None]).sum()

    def has_no_optimum():
        t = np.r_[response.truth, slopes, [1.0] * is_random]
        found = optimize.minimize(lambda t: -log_likelihood(t), t, method="Nelder-Mead")
        return abs(found.x).max() > 8 or np.diff(found.x[:count]).min(initial=1) ** 2 < 1e-6

    start = {"own": response.start, "w": np.array([min(0, ceiling - 0.1), 0])}
    options = {"weights": weights.tolist()} if is_weighted else {}
    if ceiling < np.inf:
        options["bounds"] = None, {"w": np.array([ceiling, np.inf])}
    if is_random:
        start["u"] = np.zeros(GROUPS)
        options |= {"random": "u", "integration": "quadrature"}
    with (
        np.errstate(all="ignore"),
        case.refusable((dfl.NoOptimumError, dfl.ConvergenceError), has_no_optimum),
    ):
        result = dfl.fit(model, start, {"x": x, "g": groups}, response.given, **options)

    scale = [float(np.ravel(result.effects["u"].scale)[0])] if is_random else []
    t = np.r_[result.params["own"], result.params["w"], scale]
    errors = np.r_[result.stderr["own"], result.stderr["w"]]
    is_free = np.ones(len(t), bool)
    is_free[count] = t[count] < ceiling
    steps, tolerance = np.full(len(t), 2e-3), 1e-2 if is_random else 1e-4
    # The library stops refining its rule for the effects once the error that it reports is small.
    admitted = 1.5 * abs(result.integration.error) if is_random else 0
    with np.errstate(all="ignore"):
        assert_allclose(result.log_likelihood, log_likelihood(t), 0, tolerance / 10 + admitted)
        score = differences(log_likelihood, t, steps)
        hessian = differences(lambda t: differences(log_likelihood, t, steps), t, steps)
    assert is_free[count] or score[count] > 0, "The likelihood rises away from the bound."
    covariance = np.linalg.inv(-hessian[is_free][:, is_free])
    assert np.linalg.eigvalsh(covariance)[0] > 0, "It is no maximum."
    assert score[is_free] @ covariance @ score[is_free] < 9 * tolerance**2, "The score is not 0."
    wanted = np.full(len(t), np.nan)
    wanted[is_free] = np.sqrt(np.diag(covariance))
    assert_allclose(errors, wanted[: count + 2], rtol=tolerance)
