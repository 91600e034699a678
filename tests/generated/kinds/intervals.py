"""What follows a fit: Wald and profile intervals, tables, `derive` and `likelihood_ratio`."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import dualflat as dfl
from tests.generated.estimates import assert_errors, judge_estimate
from tests.generated.regressions import draw_regression

SHARE = 2
QUICK = 3

_SIZES = {"tiny": 3, "small": 6, "levels": 1}
_TOLERANCE = 2e-3


def run(case):
    level = case.pick("level", [0.5, 0.9, 0.95, 0.999])
    if case.flag("rare events", 0.12):
        return _check_rare_events(case, level)
    problem = draw_regression(case, _SIZES)
    likelihood = problem.likelihood()
    with problem.refusable(case, likelihood):
        result = dfl.fit(**problem.arguments())
    judged = judge_estimate(case, problem, likelihood, result, _TOLERANCE)
    _check_wald(problem, result, judged, level)
    _check_derive(case, problem, likelihood, result, judged, level)
    others = problem.options.keys() - {"weights", "bounds", "fixed"}
    if not others and case.flag("ratio", 0.3):
        _check_ratio(case, problem, likelihood, result, judged)
    elif others <= {"log_prior"} and case.flag("profile", 0.6):
        _check_profile(case, problem, likelihood, result, judged, level)


def _check_wald(problem, result, judged, level):
    """`interval` and `to_frame` agree, and reach so many of the right standard errors."""
    lower, upper = map(problem.flat, result.interval(level))
    (freedom, inflation), free = judged.reference(), ~judged.is_bound
    critical = stats.t.isf((1 - level) / 2, freedom)
    for reach in upper - judged.point, judged.point - lower:
        errors = reach / critical / inflation
        assert_errors(errors[free], judged, np.eye(len(free))[free], _TOLERANCE)
    table = result.to_frame(level)
    assert_allclose(np.sort(table[["lower", "upper"]], 0), np.sort([lower, upper]).T)
    freedom = table["df"].to_numpy() if "df" in table else judged.freedom
    ratios = stats.t.isf((1 - level) / 2, freedom) * table["estimate"]
    ratios /= (table["upper"] - table["lower"]) / 2
    p_values = 2 * stats.t.sf(abs(ratios), freedom)[np.isfinite(ratios)]
    assert_allclose(table.iloc[:, -3][np.isfinite(ratios)], p_values, rtol=1e-3, atol=1e-9)


def _check_derive(case, problem, likelihood, result, judged, level):
    """A function of some rows' predictors, in which a year and its square nearly cancel."""
    rows = likelihood.matrices["mean"][:3] / problem.units["mean"]
    derived = result.derive(lambda p: jnp.arcsinh(rows @ problem.flat(p, jnp)))
    values = rows @ judged.point
    assert_allclose(derived.value, np.arcsinh(values), atol=1e-6)
    errors = np.asarray(derived.stderr)
    # A value that a bound alone decides has no error, in place of one of 0.
    is_held = rows[:, judged.is_bound].any(1) & ~(rows @ judged.model_root).any(1)
    assert np.isnan(errors[is_held]).all()
    slopes = rows / np.hypot(1, values)[:, None]
    assert_errors(errors[~is_held], judged, slopes[~is_held], _TOLERANCE)
    freedom, inflation = (a[problem.places["mean"].start] for a in judged.reference())
    reach = stats.t.isf((1 - level) / 2, freedom) * inflation * errors
    assert_allclose(derived.interval(level), derived.value + np.outer([-1, 1], reach), atol=1e-9)
    if np.isfinite(errors[0]) and errors[0] > 0:
        test = result.test(lambda p: jnp.arcsinh(rows[0] @ problem.flat(p, jnp)))
        ratio = derived.value[0] / errors[0] / inflation
        assert_allclose(test.p_value, 2 * stats.t.sf(abs(ratio), freedom), rtol=1e-3, atol=1e-9)


def _check_ratio(case, problem, likelihood, result, judged):
    """Against the model in which one parameter is held a standard error or two away."""
    errors = np.linalg.norm(judged.model_root, axis=1)
    places = np.flatnonzero((errors > 0) & judged.local.is_identified)
    if not len(places):
        return
    index = case.rng.choice(places)
    start = _along_profile(judged, index, judged.point[index] + errors[index] * case.rng.normal())
    start, held = np.clip(start, likelihood.lower, likelihood.upper), likelihood.holding(index)
    best = held.maximise(start)
    if not best.is_regular:
        case.give_up("the smaller model has no clear maximum")
    small = replace(problem, start=start, options=problem.options | {"fixed": held.is_fixed})
    test = dfl.likelihood_ratio(dfl.fit(**small.arguments()), result)
    statistic = max(2 * (likelihood.value(judged.point) - best.value), 0)
    p_value, (freedom, inflation) = stats.chi2.sf(statistic, 1), judged.reference()
    if (spare := freedom[index]) < np.inf:
        p_value = stats.f.sf(spare * np.expm1(statistic / spare / inflation[index] ** 2), 1, spare)
    assert_allclose(test, [statistic, 1, p_value], atol=_TOLERANCE)


def _along_profile(judged, index, value):
    """The maximum of the quadratic model, with one parameter at that value."""
    column = judged.model_root @ judged.model_root[index]
    point = judged.point + column / (column[index] or 1) * (value - judged.point[index])
    return np.where(np.arange(len(point)) == index, value, point)


def _check_profile(case, problem, likelihood, result, judged, level):
    """The deviance reaches the critical value at each end, unless a bound or a limit is first."""
    top, critical = likelihood.value(judged.point), stats.norm.isf((1 - level) / 2)
    ends = np.array([problem.flat(end) for end in result.interval(level, method="profile")])
    assert np.isnan(ends).any(0).tolist() == (~judged.local.is_identified).tolist()
    index = case.rng.integers(len(judged.point))
    if likelihood.is_fixed[index] or not judged.local.is_identified[index]:
        return
    estimate, error = judged.point[index], np.linalg.norm(judged.model_root[index])
    bounds = likelihood.lower[index], likelihood.upper[index]
    for sign, end, bound in zip((-1, 1), ends[:, index], bounds, strict=True):
        assert sign * estimate <= sign * end <= sign * bound
        far = end if np.isfinite(end) else estimate + 10 * sign * error
        best = _profile(likelihood, judged, index, far)
        root = np.sqrt(2 * max(top - best.value, 0))
        if not best.is_regular and not root < critical - 5 * _TOLERANCE:
            case.give_up("the profile has no clear maximum at its end")
        assert root < critical + 5 * _TOLERANCE, ("Too long", end, best)
        assert end == bound or root > critical - 5 * _TOLERANCE, ("Too short", end, best)


def _profile(likelihood, judged, index, value):
    """The maximum with one parameter at that value, which it approaches in stages."""
    held, point = likelihood.holding(index), judged.point
    for stage in np.linspace(point[index], value, 5)[1:]:
        guess = _along_profile(judged._replace(point=point), index, stage)
        starts = np.clip(guess, held.lower, held.upper), np.where(held.is_fixed, guess, point)
        best = held.maximise(max(starts, key=lambda t: np.nan_to_num(held.value(t), nan=-np.inf)))
        point = best.point
    return best


def _check_rare_events(case, level):
    """Rates or chances that are written as they are, between bounds, with few events or none."""
    is_chance, groups = case.flag("chances"), case.pick("groups", [1, 2, 3])
    exposures = np.ceil(10 ** case.rng.uniform(0.5, 7, groups))
    events = case.note("events", case.rng.choice([0, 0, 1, 3], groups))
    if is_chance and case.flag("mirrored"):
        events = exposures - events

    def model(p, row):
        own, exposure = p[row["group"]], row["exposure"]
        return dfl.Binomial(exposure, probs=own) if is_chance else dfl.Poisson(exposure * own)

    rows, top = {"group": np.arange(groups), "exposure": exposures}, 1 if is_chance else np.inf
    result = dfl.fit(model, np.full(groups, 0.5), rows, events, bounds=(0, top), progress=False)
    ends = np.transpose(result.interval(level, method="profile"))
    for found, count, exposure in zip(ends, events, exposures, strict=True):
        expected = _exact_profile(count, exposure, is_chance, stats.chi2.ppf(level, 1))
        assert_allclose(found, expected, rtol=0, atol=_TOLERANCE * (expected[1] - expected[0]))


def _exact_profile(count, exposure, is_chance, critical):
    def excess(p):
        others = special.kl_div(exposure - count, exposure * (1 - p)) if is_chance else 0
        return min(2 * (special.kl_div(count, exposure * p) + others) - critical, 1e3)

    edges = 0, 1 if is_chance else 100 / exposure
    return [
        optimize.brentq(excess, edge, count / exposure, xtol=1e-15) if excess(edge) > 0 else edge
        for edge in edges
    ]
