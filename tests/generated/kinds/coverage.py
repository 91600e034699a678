"""Simulations of small, unbalanced designs, for the coverage of intervals and the level of tests.

A problem repeats one design many times, and counts how often something that should happen one time
in 20 does. `make test` runs none, since each takes a minute.
"""

from collections import defaultdict
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import dualflat as dfl

SHARE, QUICK = 0.02, 0

_REPEATS = 200
_SLACK = 0.02
"""How far a rate may be from 5%, beyond three standard errors of the simulation."""
KEY = jax.random.key(0)


def _misses(result, truth):
    lower, upper = (np.asarray(end["b"]) for end in result.interval())
    return (truth < lower) | (truth > upper)


def _outside(predictive, truth):
    """The chance that a new normal response is outside the predictive interval."""
    lower, upper = (np.asarray(predictive.quantile(u)) for u in (0.025, 0.975))
    return truth.cdf(lower) + truth.sf(upper)


def _linear_model(p, x):
    return dfl.Normal(x @ p["b"], jnp.exp(p["log_sd"]))


def linear(rng, _reml):
    """Eight rows for three coefficients."""
    x = np.c_[np.ones(9), rng.lognormal(size=9), np.arange(9) < 2]
    fit = partial(dfl.fit, _linear_model, {"b": np.zeros(3), "log_sd": 0.0}, x[:8])
    while True:
        result = fit(y := rng.normal(size=8))
        small = fit(y, fixed={"b": [False, True, True]})
        yield {
            "interval": _misses(result, 0)[2],
            "prediction": _outside(result.predictive(_linear_model, x[8:], key=KEY), stats.norm)[0],
            "test": result.test(lambda p: p["b"][1:]).p_value < 0.05,
            "ratio": dfl.likelihood_ratio(small, result).p_value < 0.05,
        }


def _grouped(rng, count, width):
    """The rows of groups of 2 to 15, then a new row of group 0 and one of a new group."""
    groups = np.r_[np.repeat(np.arange(count), rng.integers(2, 16, count)), 0, count]
    x = np.c_[np.ones(len(groups)), rng.normal(size=len(groups)), groups % 2]
    rows = {"x": x, "z": x[:, :width], "g": groups}
    return rows, *({name: a[part] for name, a in rows.items()} for part in np.s_[:-2, -2:])


def _predictor(p, row):
    return row["x"] @ p["b"] + row["z"] @ p["u"][row["g"]]


def _mixed_model(p, row):
    return dfl.Normal(_predictor(p, row), jnp.exp(p["log_sd"]))


def _mixed(count, width, rng, reml):
    every, rows, future = _grouped(rng, count, width)
    start = {"b": np.zeros(3), "log_sd": 0.0, "u": np.zeros((count, width))}
    fit = partial(dfl.fit, _mixed_model, start, rows, random="u", reml=reml, progress=False)
    while True:
        means = (every["z"] * rng.normal(size=(count + 1, width))[every["g"]]).sum(1)
        result = fit(y := means[:-2] + rng.normal(size=len(rows["g"])))
        predictive = result.predictive(_mixed_model, future, key=KEY, new={"u": 1})
        spreads = [1, np.sqrt(1 + future["z"][1] @ future["z"][1])]
        known, new = _outside(predictive, stats.norm([means[-2], 0], spreads))
        found = dict(zip(["slope", "treatment"], _misses(result, 0)[1:], strict=True))
        found |= {"known group": known, "new group": new}
        found["test"] = result.test(lambda p: p["b"][1:]).p_value < 0.05
        if not reml:
            small = fit(y, fixed={"b": [False, False, True]})
            found["ratio"] = dfl.likelihood_ratio(small, result).p_value < 0.05
        yield found


def _count_model(p, row):
    return dfl.Poisson(jnp.exp(1.5 + _predictor(p, row)))


def counts(rng, reml):
    """Poisson counts in eight groups."""
    _, rows, future = _grouped(rng, 8, 1)
    start, values = {"b": np.zeros(3), "u": np.zeros((8, 1))}, np.arange(300)[:, None]
    while True:
        effects = 0.6 * rng.normal(size=8)
        y = rng.poisson(np.exp(1.5 + effects[rows["g"]]))
        result = dfl.fit(_count_model, start, rows, y, random="u", reml=reml, progress=False)
        mixture = result.predictive(_count_model, future, key=KEY, new={"u": 1}, draws=200)
        chances = stats.poisson.pmf(values[..., None], np.asarray(mixture.components.rate)).mean(-1)
        # An atom that straddles an end of the interval counts in part.
        above, below = np.clip([chances.cumsum(0), chances.cumsum(0) - chances], 0.025, 0.975)
        inside = (above - below) / np.maximum(chances, 1e-300)
        fresh = 0.6 * stats.norm.ppf(np.linspace(0.005, 0.995, 100))
        truths = [stats.poisson.pmf(values, np.exp(1.5 + a)).mean(1) for a in (effects[:1], fresh)]
        known, new = 1 - (inside * np.transpose(truths)).sum(0)
        found = dict(zip(["slope", "treatment"], _misses(result, 0)[1:], strict=True))
        yield found | {"known group": known, "new group": new}


def _smooth_model(p, row):
    return dfl.Normal(p["b"] + row @ p["u"], jnp.exp(p["log_sd"]))


def smooth(rng, reml):
    """A smooth of pure noise, in 50 rows."""
    places = rng.beta(1, 2, 50)
    spline, start = dfl.Spline(places, 8), {"b": 0.0, "log_sd": 0.0, "u": np.zeros(8)}
    fit = partial(dfl.fit, _smooth_model, start, spline(places), progress=False)
    while True:
        result = fit(rng.normal(size=50), random={"u": spline}, reml=reml)
        yield {"test": result.test(lambda p: p["u"]).p_value < 0.05}


def _pooled_model(p, row):
    return _linear_model(p, row["x"])


def variance(rng, _reml):
    """A variance component that is 0, in twelve groups."""
    _, rows, _ = _grouped(rng, 12, 1)
    start = {"b": np.zeros(3), "log_sd": 0.0}
    while True:
        small = dfl.fit(_pooled_model, start, rows, y := rng.normal(size=len(rows["g"])))
        large = dfl.fit(_mixed_model, start | {"u": np.zeros((12, 1))}, rows, y, random="u")
        yield {"ratio": dfl.likelihood_ratio(small, large).p_value < 0.05}


DESIGNS = {
    "linear": linear,
    "six groups": partial(_mixed, 6, 1),
    "ten groups with slopes": partial(_mixed, 10, 2),
    "counts": counts,
    "smooth": smooth,
    "variance": variance,
}


def simulate(design, rng, reml, repeats):
    """For each interval and test of the design: its rate of errors, and that rate's own error."""
    errors = defaultdict(list)
    for _, found in zip(range(repeats), design(rng, reml), strict=False):
        for name, value in found.items():
            errors[name].append(float(value))
    return {name: (np.mean(a), stats.sem(a)) for name, a in errors.items()}


def run(case):
    design, reml = case.pick("design", DESIGNS), case.flag("reml")
    for name, (rate, _) in simulate(design, case.rng, reml, _REPEATS).items():
        assert abs(rate - 0.05) < _SLACK + 3 * np.sqrt(0.05 * 0.95 / _REPEATS), (name, rate)
