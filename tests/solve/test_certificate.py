"""A verdict belongs to the point: neither the way there nor any unit may change it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import dualflat as dfl
from dualflat import Cause, Status

pytestmark = pytest.mark.default_flags

ROWS = 40
KINDS = {
    "overlapping": Status.CONVERGED,
    "dependent": Status.CONVERGED,
    "separated": Status.NO_OPTIMUM,
    "one level separated": Status.NO_OPTIMUM,
    "one level separated, in contrasts": Status.NO_OPTIMUM,
}


def seeded(test):
    """Six seeds. A smaller seed is no simpler case, so a failure is not shrunk."""
    return settings(max_examples=6, phases=[Phase.generate])(given(st.integers(0, 10_000))(test))


def labels(kind, rng):
    """Three columns and their labels. Each value of the last column occurs with both labels."""
    z, level = np.repeat(rng.normal(size=ROWS // 2), 2), np.arange(ROWS) >= 32
    y = rng.random(ROWS) < special.expit(z)
    y[[0, 1, 2, 3, 32, 33]] = [0, 1] * 3
    y = {"separated": z > np.median(z), "overlapping": y, "dependent": y}.get(kind, y | level)
    last = {"dependent": 1 - 2 * z, "one level separated, in contrasts": 0.3 - level}
    return np.c_[np.ones(ROWS), z, last.get(kind, level)], y


def logistic(x, y, start=(0, 0, 0), *, origin=(0, 0, 0), other=0.0):
    """The status and the fitted logits. A fourth parameter has only a prior, about `other`."""
    origin, other = np.array(origin, float), np.array([other])
    result = dfl.fit(
        lambda w, x: dfl.Bernoulli(logits=x @ (w[:3] - origin)),
        np.r_[origin + start, other],
        x,
        y,
        log_prior=lambda w: -jnp.sum((w[3:] - other) ** 2),
        throw=False,
    )
    return result.status, result.params[:3] - origin


@pytest.mark.parametrize("kind", KINDS)
@seeded
def test_a_fit_ends_alike_however_it_is_posed(kind, seed):
    rng = np.random.default_rng(seed)
    x, y = labels(kind, rng)
    status, w = logistic(x, y)
    assert status == KINDS[kind]
    units, order = 10 ** rng.uniform(-12, 12, 3), rng.permutation(ROWS)
    shifted = x + np.outer(x[:, 0], [0, 1, 1] * rng.normal(0, 100, 3))
    cases = {
        "refit": (x, logistic(x, y, w)),
        "further on": (x, logistic(x, y, w * rng.uniform(1, 30) ** (status != Status.CONVERGED))),
        "another start": (x, logistic(x, y, rng.normal(size=3))),
        "units": (x * units, logistic(x * units, y)),
        "origin of the data": (shifted, logistic(shifted, y)),
        "origin of the parameters": (x, logistic(x, y, origin=rng.normal(0, 1e4, 3))),
        "order": (x, logistic(x[order], y[order])),
        "mirrored": (-x, logistic(x, ~y)),
        "another parameter": (x, logistic(x, y, other=10 ** rng.uniform(-30, 30))),
    }
    for name, (design, (other_status, other_w)) in cases.items():
        assert other_status == status, name
        if status == Status.CONVERGED:
            assert_allclose(design @ other_w, x @ w, atol=1e-5, err_msg=name)


TIMES = np.linspace(0, 4, 12)


def decay(solver, y, start=(1, 1), *, units=(1, 1), size=1.0, origin=(0, 0), other=0.0):
    units, origin, size, other = (np.array(a, float, ndmin=1) for a in (units, origin, size, other))

    def residuals(p):
        height, rate = (p[:2] - origin) / units
        return size * jnp.append(height * jnp.exp(-rate * TIMES) - y, p[2:] - other)

    function = residuals if solver is dfl.least_squares else lambda p: jnp.sum(residuals(p) ** 2)
    result = solver(function, np.r_[origin + units * np.array(start), other], throw=False)
    return result.status, (result.params[:2] - origin) / units


@pytest.mark.parametrize("solver", [dfl.least_squares, dfl.minimize])
@pytest.mark.parametrize("is_spike", [False, True])
@seeded
def test_a_curve_ends_alike_however_it_is_posed(solver, is_spike, seed):
    rng = np.random.default_rng(seed)
    y = 3 * np.exp(-rng.uniform(0.5, 1.5) * TIMES) + rng.normal(0, 0.05, 12)
    if is_spike:  # Only the first value is positive, so the rate runs to infinity.
        y[1:] = -abs(y[1:]) / 10
    status, found = decay(solver, y)
    assert status == (Status.NO_OPTIMUM if is_spike else Status.CONVERGED)
    cases = {
        "refit": decay(solver, y, found),
        "another start": decay(solver, y, rng.uniform(0.5, 3, 2)),
        "units": decay(solver, y, units=10 ** rng.uniform(-6, 6, 2)),
        "unit of the loss": decay(solver, y, size=10 ** rng.uniform(-30, 30)),
        "origin": decay(solver, y, origin=rng.normal(0, 1e4, 2)),
        "another parameter": decay(solver, y, other=10 ** rng.uniform(-30, 30)),
    }
    for name, (other_status, other_found) in cases.items():
        assert other_status == status, name
        assert_allclose(other_found[: 2 - is_spike], found[: 2 - is_spike], rtol=1e-6, err_msg=name)


def scipys(residuals, start):
    return optimize.least_squares(residuals, start, xtol=1e-15, ftol=1e-15, gtol=1e-15).x


@pytest.mark.parametrize("centre", [0, 4.3e14, 7e16])
def test_a_parameter_with_few_digits_to_spare_leaves_the_others_theirs(centre):
    offsets = 16 * np.arange(-6.0, 7)
    y = np.round(2 * np.exp(-(((offsets - 8) / 40) ** 2)), 3)
    line = lambda p, f: p[0] * jnp.exp(-(((f - p[1]) / p[2]) ** 2)) - y  # noqa: E731
    result = dfl.least_squares(lambda p: line(p, centre + offsets), [1, centre, 60])
    expected = scipys(lambda p: line(p, offsets), [1, 0, 60])
    assert_allclose(result.params - np.array([0, centre, 0]), expected, rtol=1e-4)


def test_an_optimum_with_a_tiny_amplitude():
    years, y = np.arange(2000.0, 2005), np.array([50, 53, 55, 59, 61.0])
    height, rate = scipys(lambda p: p[0] * np.exp(p[1] * (years - 2000)) - y, [50, 0.05])
    result = dfl.least_squares(lambda p: p[0] * jnp.exp(p[1] * years) - y, [1.0, 0.0])
    assert_allclose(result.params, [height * np.exp(-2000 * rate), rate], rtol=1e-4)


@pytest.mark.parametrize("outlier", [1e14, 1e20, 1e37])
def test_one_huge_covariate_is_no_separation(outlier, rng):
    x, y = labels("overlapping", rng)
    peer = sm.Logit(y[:-1], x[:-1]).fit(disp=0).params
    x[-1, 1], y[-1] = outlier * np.sign(peer[1]), True
    status, found = logistic(x, y)
    assert status == Status.CONVERGED
    assert_allclose(found, peer, rtol=1e-6)


@pytest.mark.parametrize("seconds", [600, 14_400, 1e6])
def test_a_quadratic_in_unix_time_is_right_or_blames_rounding(seconds, rng):
    t = 1.7e9 + rng.uniform(0, seconds, 300)
    z, x = (t - t.mean()) / t.std(), t[:, None] ** np.arange(3)
    y = rng.normal(0.6 * z - 0.3 * z**2, 0.5)
    best = np.sum((y - np.polyval(np.polyfit(z, y, 2), z)) ** 2) / 2
    result = dfl.least_squares(lambda w: x @ w - y, np.zeros(3), throw=False)
    if result.converged and result.rank == 2:  # t² is a line in t, to rounding, and it says so.
        line = np.sum((y - np.polyval(np.polyfit(z, y, 1), z)) ** 2) / 2
        assert (seconds < 1e4, np.isnan(result.stderr).all()) == (True, True)
        assert best <= result.loss <= line + 1e-3
    elif result.converged:
        assert result.loss == pytest.approx(best, abs=1e-3)
    else:
        assert (result.cause, seconds < 1e6) == (Cause.ROUNDING, True)
        assert "Centre" in result.message


def fit_in_float32(seed, span, last_column):
    """A logistic regression on a calendar year, and statsmodels' fit of it on centred columns."""
    rng = np.random.default_rng(seed)
    year, z = 2000 + rng.integers(0, span + 1, 200), rng.normal(size=200)
    logits = 0.3 + 0.5 * stats.zscore(year) + 0.3 * z * (last_column != "square")
    y = rng.random(200) < special.expit(logits)
    last = {"normal": z, "square": year**2, "separating": z > 1}[last_column]
    if last_column == "separating":
        y &= ~last
    model, x = lambda w, x: dfl.Bernoulli(logits=x @ w), np.c_[np.ones(200), year, last]
    result = dfl.fit(model, np.zeros(3), x, y, dtype=jnp.float32, throw=False)
    return result, sm.Logit(y, np.linalg.qr(x)[0])


@pytest.mark.parametrize(
    ("seed", "span", "last_column"),
    [(2, 20, "normal"), (13, 20, "square"), (16, 20, "square"), (2, 60, "square")],
)
def test_a_calendar_year_in_float32_is_right_or_blames_rounding(seed, span, last_column):
    result, peer = fit_in_float32(seed, span, last_column)
    if result.converged:
        assert result.log_likelihood == pytest.approx(peer.fit(disp=0).llf, abs=0.02)
    else:
        assert (result.cause, last_column) == (Cause.ROUNDING, "square")


def test_separation_beside_a_calendar_year_is_found_in_float32():
    assert fit_in_float32(0, 20, "separating")[0].cause == Cause.RUNAWAY


def test_a_probability_that_rounds_to_one_is_a_precision_error():
    x, y, weights = [-1, -1, 1, 1, 10], [1, 0, 1, 0, 0], [100, 900, 850, 150, 1]
    model = lambda w, x: dfl.Bernoulli(jax.scipy.stats.norm.cdf(w[0] + w[1] * x))  # noqa: E731
    with pytest.raises(dfl.PrecisionError, match="logits") as caught:
        dfl.fit(model, [0, 0], x, y, weights=weights)
    assert isinstance(caught.value, dfl.ConvergenceError)


def test_a_variance_whose_estimate_is_zero():
    y, errors = np.array([0.30, 0.42, 0.25, 0.38]), np.array([0.1, 0.2, 0.15, 0.3])
    result = dfl.fit(lambda p, e: dfl.Normal(p[0], jnp.hypot(e, p[1])), [0, 1], errors, y)
    mean = np.average(y, weights=errors**-2)
    assert_allclose(result.params, [mean, 0], atol=1e-8)
    assert_allclose(result.log_likelihood, stats.norm(mean, errors).logpdf(y).sum())


DOSES = np.array([0, 0.1, 0.3, 1, 3, 10.0])


@pytest.mark.parametrize(
    "share",
    [
        lambda half, slope: 1 / (1 + (DOSES / half) ** slope),
        lambda half, slope: 1 - 1 / (1 + (half / DOSES) ** slope),
        lambda half, slope: 1 / (1 + jnp.exp(slope * (jnp.log(DOSES) - jnp.log(half)))),
    ],
)
def test_a_zero_dose_under_a_fitted_exponent(share):
    y = np.array([100, 80, 63, 42, 24, 11.0])
    expected = scipys(lambda p: p[0] / (1 + (DOSES / p[1]) ** p[2]) - y, [100, 1, 1])
    result = dfl.least_squares(lambda p: p[0] * share(*p[1:]) - y, [100, 1, 1], sandwich=True)
    assert_allclose(result.params, expected, rtol=1e-6)
    assert np.isfinite(result.sandwich_stderr).all()


@pytest.mark.parametrize("centre", [0, 5000, 9000])
def test_a_start_on_a_plateau_is_no_optimum(centre):
    t = 6563 + np.linspace(-5, 5, 50)
    y = 1 + 3 * np.exp(-((t - 6563) ** 2))
    peak = lambda p: p[0] + p[1] * jnp.exp(-((t - p[2]) ** 2)) - y  # noqa: E731
    with pytest.raises(dfl.ConvergenceError, match="Start closer") as caught:
        dfl.least_squares(peak, [0, 1, centre])
    assert caught.value.result.cause == Cause.PLATEAU


@given(st.floats(-8, 8), st.floats(-8, 8))
def test_a_product_of_parameters_is_unidentified_and_no_runaway(a, b):
    y = 2 * TIMES + np.sin(9 * TIMES)
    result = dfl.least_squares(lambda p: p[0] * p[1] * TIMES - y, np.exp([a, b]))
    assert_allclose(result.params.prod(), TIMES @ y / (TIMES @ TIMES), rtol=1e-7)
    assert result.rank == 1


def test_the_direction_of_a_runaway_is_a_value(rng):
    x, y = labels("one level separated", rng)
    result = dfl.fit(lambda w, x: dfl.Bernoulli(logits=x @ w), np.zeros(3), x, y, throw=False)
    assert result.cause == Cause.RUNAWAY
    assert_allclose(result.direction / abs(result.direction).max(), [0, 0, 1], atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_a_repeated_column_under_a_log_link_is_only_unidentified(seed):
    rng = np.random.default_rng(seed)
    x = np.c_[np.ones(120), rng.normal(size=(120, 2))][:, [0, 1, 2, 2]]
    y = rng.poisson(np.exp(x @ [0.5, 0.4, -0.3, 0]))
    result = dfl.fit(lambda w, x: dfl.Poisson(jnp.exp(x @ w)), np.zeros(4), x, y)
    assert result.unidentified == ["params[2]", "params[3]"]
