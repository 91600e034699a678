"""`fit` and `least_squares` beside their peers."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.special
from glum import GeneralizedLinearRegressor
from sklearn.linear_model import LogisticRegression

import dualflat as dfl
from benchmarks import likelihoods, nist
from benchmarks.timing import loosest, race, seconds, table

TOLERANCES = 10.0 ** -np.arange(1, 16)


def connection(_seed):
    """Steps and time with and without the geodesic term."""
    rows = []
    for load in likelihoods.WORKLOADS:
        row = [load.__name__]
        for geodesic in (True, False):
            run = partial(load().fit, geodesic=geodesic, progress=False)
            row += [run().steps, f"{1e3 * np.median([seconds(run) for _ in range(9)]):.0f}"]
        rows.append(row)
    header = ["", "geodesic: steps", "ms", "straight: steps", "ms"]
    table("Real data from a zero start", header, rows)


def certified(_seed):
    """NIST's 27 problems from both starts."""
    if nist.DIRECTORY is None:
        print("\nSkipped NIST: DUALFLAT_NIST_DIR is not set.")
        return

    def ours(problem, start, geodesic):
        result = problem.solve(start, geodesic=geodesic, throw=False, progress=False)
        return result.params, result.steps

    def theirs(problem, start, **tolerances):
        residuals, jacobian = jax.jit(problem.residuals), jax.jit(jax.jacfwd(problem.residuals))
        result = scipy.optimize.least_squares(residuals, start, jacobian, **tolerances)
        return result.x, result.njev

    tight = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "max_nfev": 100_000}
    solvers = {
        "dualflat": partial(ours, geodesic=True),
        "dualflat, `geodesic=False`": partial(ours, geodesic=False),
        "SciPy, defaults": theirs,
        "SciPy, tolerances 1e-15": partial(theirs, **tight),
        "SciPy `lm`, tolerances 1e-15": partial(theirs, method="lm", **tight),
    }
    rows = []
    for name, solve in solvers.items():
        with np.errstate(all="ignore"):
            runs = [(p, *solve(p, s)) for p in map(nist.load, nist.MODELS) for s in p.starts]
        digits = np.array([nist.digits(found, p.certified) for p, found, _ in runs])
        rows.append([name, (digits >= 6).sum(), f"{digits.min():.1f}", sum(r[2] for r in runs)])
    table("NIST, 54 runs", ["", "runs with 6 digits", "fewest digits", "Jacobians"], rows)


def logistic(seed):
    """200,000 × 50. Peers get the loosest tolerance that is within 0.001 standard errors."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(200_000, 50))
    y = (rng.random(len(x)) < scipy.special.expit(x @ rng.normal(0, 0.3, 50))).astype(float)

    def ours():
        return dfl.fit(likelihoods.logistic, np.zeros(50), x, y, progress=False)

    def sklearn(tol):
        peer = LogisticRegression(C=np.inf, solver="newton-cholesky", fit_intercept=False, tol=tol)
        return peer.fit(x, y).coef_[0]

    def glum(tol):
        peer = GeneralizedLinearRegressor(family="binomial", fit_intercept=False, gradient_tol=tol)
        return peer.fit(x, y).coef_

    best = ours()
    jax.clear_caches()
    contenders = {"dualflat, with standard errors": ours}
    for name, peer in (("scikit-learn newton-cholesky", sklearn), ("glum", glum)):
        tol = loosest(peer, TOLERANCES, lambda w: (abs(w - best.params) < 1e-3 * best.stderr).all())
        contenders[f"{name}, tolerance {tol:.0e}"] = partial(peer, tol)
    race("Logistic regression, 200,000 × 50", contenders)


def curves(seed):
    """1,000 decay curves of 30 points and 3 parameters."""
    rng = np.random.default_rng(seed)
    t, start = np.linspace(0, 5, 30), np.array([1.0, 1.0, 0.0])
    size, rate, floor = rng.uniform([1, 0.5, -1], [5, 2, 1], (1000, 3)).T[..., None]
    ys = size * np.exp(-rate * t) + floor + rng.normal(0, 0.05, (1000, 30))

    @jax.jit
    @jax.vmap
    def ours(y):
        r = dfl.least_squares(lambda p: p[0] * jnp.exp(-p[1] * t) + p[2] - y, start, throw=False)
        return r.params, r.stderr, r.converged

    def residuals(p, y):
        return p[0] * np.exp(-p[1] * t) + p[2] - y

    def jacobian(p, _):
        decay = np.exp(-p[1] * t)
        return np.column_stack([decay, -p[0] * t * decay, np.ones_like(t)])

    def loop(**options):
        return [scipy.optimize.least_squares(residuals, start, args=(y,), **options).x for y in ys]

    contenders = {
        "dualflat, with standard errors": lambda: ours(ys),
        "SciPy loop, defaults": loop,
        "SciPy loop, `lm` with a hand-written Jacobian": partial(loop, method="lm", jac=jacobian),
    }
    race("1,000 small curve fits", contenders)
    params, stderr, converged = ours(ys)
    assert converged.all()
    assert (abs(params - np.array(loop())) < 1e-2 * stderr).all()


SMALL_DATA = """
import numpy as np
rng = np.random.default_rng({seed})
x = rng.normal(size=(500, 5))
y = rng.poisson(np.exp(x @ np.full(5, 0.2)))
"""
PROGRAMS = {
    "dualflat": """
import jax, jax.numpy as jnp, dualflat as dfl
jax.config.update("jax_enable_x64", True)
dfl.fit(lambda w, x: dfl.Poisson(jnp.exp(x @ w)), np.zeros(5), x, y).summary()
""",
    "statsmodels": """
import statsmodels.api as sm
sm.GLM(y, x, sm.families.Poisson()).fit().summary()
""",
}


def first_fit(seed):
    """A whole process: start Python, import, compile, and fit a Poisson regression."""
    data = SMALL_DATA.format(seed=seed)
    contenders = {
        name: partial(subprocess.run, [sys.executable, "-c", data + program], check=True)
        for name, program in PROGRAMS.items()
    }
    race("A first small fit, as a whole process", contenders)


BENCHMARKS = [connection, certified, logistic, curves, first_fit]
