import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import dualflat as dfl
from benchmarks import nist

pytestmark = pytest.mark.default_flags

needs_nist = pytest.mark.skipif(
    nist.DIRECTORY is None, reason="DUALFLAT_NIST_DIR does not name the folder of NIST's files"
)


@needs_nist
def test_nist_certified_values_in_any_units_within_the_budget():
    rng, jacobians = np.random.default_rng(0), 0
    for problem in map(nist.load, nist.MODELS):
        for start in problem.starts:
            for spread in (0, 4, 4):
                units = 10 ** rng.uniform(-spread, spread, len(start))
                result = problem.solve(start, units)
                assert nist.digits(result.params * units, problem.certified) >= 6, problem.name
                if problem.name != "Lanczos1":  # Its residuals are at the level of rounding.
                    assert nist.digits(result.stderr * units, problem.certified_stderr) >= 4
                jacobians += result.steps * (spread == 0)
    assert jacobians <= 900


def test_linear_regression_matches_statsmodels():
    rng = np.random.default_rng(0)
    x = sm.add_constant(rng.normal(size=(50, 2)))
    y = x @ [1, 2, 3] + np.exp(x[:, 1]) * rng.normal(size=50)
    result = dfl.least_squares(lambda w: x @ w - y, np.zeros(3), sandwich=True)
    peer = sm.OLS(y, x).fit()
    assert_allclose(result.params, peer.params, rtol=1e-8)
    assert_allclose(result.covariance, peer.cov_params(), rtol=1e-9)
    assert_allclose(result.sandwich_stderr, peer.HC0_se, rtol=1e-7)
    assert_allclose(result.log_likelihood, peer.llf, rtol=1e-12)
    assert_allclose(result.aic, peer.aic + 2, rtol=1e-12)  # The variance is a parameter too.


def test_longley_needs_more_than_the_normal_equations():
    data = sm.datasets.longley.load_pandas()
    x, y = sm.add_constant(data.exog).to_numpy(), data.endog.to_numpy()
    result = dfl.least_squares(lambda w: x @ w - y, np.zeros(7))
    # NIST's certified intercept and its standard deviation.
    assert_allclose(result.params[0], -3482258.63459582, rtol=1e-8)
    assert_allclose(result.stderr[0], 890420.383607373, rtol=1e-9)


def test_dependent_columns_are_reported_as_unidentified():
    x = np.column_stack([np.ones(4), np.arange(4), 2 * np.arange(4)])
    result = dfl.least_squares(lambda w: x @ w - np.array([1, 3, 4, 8]), np.zeros(3), sandwich=True)
    assert result.rank == 2
    assert_allclose(x @ result.params, [0.7, 2.9, 5.1, 7.3], rtol=1e-8)
    assert_allclose(result.stderr, [(0.7 * 1.8 / 2) ** 0.5, np.nan, np.nan], rtol=1e-8)
    assert np.isnan(result.sandwich_stderr).tolist() == [False, True, True]


@pytest.mark.slow
def test_far_more_parameters_than_residuals():
    a = np.random.default_rng(0).normal(size=(8, 200_000)) / 400

    def residuals(w):
        return jnp.sinh(a @ w) - jnp.arange(8.0)

    whole = dfl.least_squares(residuals, np.zeros(200_000))
    assert abs(residuals(whole.params)).max() < 1e-10
    assert whole.rank == 8
    assert np.isnan(whole.stderr).all()
    with pytest.raises(dfl.SizeError, match="stderr"):
        _ = whole.covariance
    steps = [
        dfl.least_squares(residuals, np.zeros(200_000), chunk_size=size, max_steps=2, throw=False)
        for size in (3, 8)
    ]
    assert steps[0].loss < steps[0].history[0]
    assert_allclose(steps[0].params, steps[1].params, atol=1e-12)
    assert "199,800 more" in whole.summary()


CLASSICS = {  # Moré, Garbow and Hillstrom's problems: residuals, start, least sum of squares.
    "rosenbrock": (lambda p: (10 * (p[1] - p[0] ** 2), 1 - p[0]), [-1.2, 1], 0),
    "powell singular": (
        lambda p: (
            p[0] + 10 * p[1],
            5**0.5 * (p[2] - p[3]),
            (p[1] - 2 * p[2]) ** 2,
            10**0.5 * (p[0] - p[3]) ** 2,
        ),
        [3, -1, 0, 1],
        0,
    ),
    "brown badly scaled": (lambda p: (p[0] - 1e6, p[1] - 2e-6, p[0] * p[1] - 2), [1, 1], 0),
    "powell badly scaled": (
        lambda p: (1e4 * p[0] * p[1] - 1, jnp.exp(-p).sum() - 1.0001),
        [0, 1],
        0,
    ),
    "freudenstein roth": (
        lambda p: (
            p[0] - 13 + ((5 - p[1]) * p[1] - 2) * p[1],
            p[0] - 29 + ((p[1] + 1) * p[1] - 14) * p[1],
        ),
        [0.5, -2],
        48.9843,
    ),
    "jennrich sampson": (
        lambda p: [2 + 2 * i - jnp.exp(i * p).sum() for i in range(1, 11)],
        [0.3, 0.4],
        124.362,
    ),
    "brown dennis": (
        lambda p: [
            (p[0] + t * p[1] - np.exp(t)) ** 2 + (p[2] + p[3] * np.sin(t) - np.cos(t)) ** 2
            for t in [np.arange(1, 21) / 5]
        ],
        [25, 5, -5, -1],
        85822.2,
    ),
}


@pytest.mark.parametrize("name", CLASSICS)
def test_classic_hard_problems(name):
    residuals, start, least = CLASSICS[name]
    result = dfl.least_squares(residuals, start)
    assert 2 * result.loss <= least * (1 + 1e-5) + 1e-18


@pytest.mark.parametrize("unit", [1e-100, 1e-12, 1e12, 1e100])
def test_the_unit_of_the_residuals_changes_nothing(unit):
    t, y = np.arange(5.0), np.array([5.1, 2.9, 1.9, 1.1, 0.8])
    plain, scaled = (
        dfl.least_squares(lambda p, u=u: u * (p[0] * jnp.exp(-p[1] * t) - y), [1.0, 1.0])
        for u in (1.0, unit)
    )
    assert_allclose(scaled.params, plain.params, rtol=1e-7)
    assert_allclose(scaled.stderr, plain.stderr, rtol=1e-7)


def test_no_spare_residuals_leave_no_standard_errors():
    result = dfl.least_squares(lambda p: p**2 - 2, 1.0)
    assert_allclose(result.params, 2**0.5, rtol=1e-12)
    assert np.isnan(result.stderr)


@pytest.mark.parametrize(
    ("residuals", "error", "match"),
    [
        (lambda p: p - np.array([1, np.nan]), dfl.DomainError, "Residual 1 is nan"),
        (lambda p: jnp.sqrt(p) - 1, dfl.DomainError, "derivatives are not"),
        (lambda p: p + 1e200, dfl.DomainError, "overflows"),
        (lambda p: None, ValueError, "got none"),
        (lambda p: dfl.Normal(p, 1), TypeError, "use `fit`"),
        (lambda p: p.astype("float32") - 1, dfl.PrecisionError, "float32"),
    ],
)
def test_bad_residuals(residuals, error, match):
    with pytest.raises(error, match=match):
        dfl.least_squares(residuals, 0.0)


def test_a_problem_too_large_is_refused_at_once():
    with pytest.raises(dfl.SizeError, match="20,000 x 20,000"):
        dfl.least_squares(lambda p: p - 1, np.zeros(20_000))


def test_p_values_use_students_law_and_a_likelihood_the_normal_one(rng):
    x = rng.normal(size=8)
    y = 3 * x + rng.normal(size=8)

    def last_cell(result):
        return float(str(result).splitlines()[-1].split()[-1])

    line = dfl.least_squares(lambda p: p[0] + p[1] * x - y, [0.0, 0.0])
    assert line.degrees_of_freedom == 6
    assert last_cell(line) == pytest.approx(stats.linregress(x, y).pvalue, rel=1e-2)
    mean = dfl.fit(lambda m, _: dfl.Normal(m, 5.0), 0.0, None, y)
    assert last_cell(mean) == pytest.approx(2 * stats.norm.sf(abs(y.sum()) / 200**0.5), rel=1e-2)
