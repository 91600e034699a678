"""What follows a linear mixed fit of a few groups, against dense formulas.

The reference forms the responses' covariance V, and takes Satterthwaite's degrees of freedom by
differences in the variance parameters.
"""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from scipy import optimize, stats

import dualflat as dfl

SHARE, QUICK = 0.5, 1


class Design:
    """The reference's parameters `t` are the effects' Cholesky factors, and the noise's scale."""

    def __init__(self, case):
        rng = case.rng
        self.kind = case.pick("design", ["intercept", "slopes", "crossed"], [3, 2, 1])
        self.count, self.width = case.pick("groups", [5, 8, 70]), 1 + (self.kind == "slopes")
        self.spelling = case.pick("spelling", ["short", "function", "factor"])
        self.reml, self.unit = case.flag("reml"), case.pick("unit of y", [1, 1e-4, 1e5])
        sizes = rng.integers(3, 9 if self.count < 70 else 5, self.count)
        # The last two rows are new: one of a known group, and one of a new group.
        self.groups = np.r_[np.repeat(np.arange(self.count), sizes), 0, self.count]
        self.others = np.arange(len(self.groups)) % 4
        self.x = np.c_[
            np.ones(len(self.groups)), rng.normal(size=len(self.groups)), self.groups % 2
        ]
        spread = case.pick("spread of the effects", [0.2, 1, 3])
        truth = spread * np.array(
            {"intercept": [1], "slopes": [1, 0.3, 1], "crossed": [1, 1]}[self.kind]
        )
        if self.width == 2 and case.aside("correlation of 1", 0.5):
            truth[2] = 0
        root = np.linalg.cholesky(self.covariance(np.r_[truth, 1]))
        self.y = (root @ rng.normal(size=len(root)))[:-2]
        self.new = {"u": 1}

    def covariance(self, t):
        """V, for all the rows."""
        lower = np.array([[t[0], 0], [t[1], t[2]]]) if self.width == 2 else np.array([[t[0]]])
        z = self.x[:, : self.width] @ lower
        crossed = t[1] ** 2 * (self.others == self.others[:, None]) * (self.kind == "crossed")
        own = z @ z.T * (self.groups == self.groups[:, None])
        return own + crossed + t[-1] ** 2 * np.eye(len(z))

    def solved(self, t, held=None):
        """The loss, the coefficients and their covariance. `held` is the value of the last one."""
        root = np.linalg.cholesky(self.covariance(t)[:-2, :-2])
        x, y = np.linalg.solve(root, self.x[:-2]), np.linalg.solve(root, self.y)
        x, y = (x, y) if held is None else (x[:, :2], y - held * x[:, 2])
        inverse = np.linalg.inv(x.T @ x)
        b = inverse @ x.T @ y
        loss = np.log(root.diagonal()).sum() + np.sum((y - x @ b) ** 2) / 2
        return loss - self.reml * np.linalg.slogdet(inverse)[1] / 2, b, inverse

    def best(self, held=None):
        size = {"intercept": 2, "slopes": 4, "crossed": 3}[self.kind]
        starts = np.ones(size), np.r_[np.full(size - 1, 0.1), 1], np.r_[3, -np.ones(size - 1)]
        runs = [optimize.minimize(lambda t: self.solved(t, held)[0], t, tol=1e-8) for t in starts]
        return min(runs, key=lambda run: run.fun)

    def predictive_variances(self, t):
        v, inverse = self.covariance(t), self.solved(t)[2]
        weights = np.linalg.solve(v[:-2, :-2], v[:-2, -2:]).T
        rest = self.x[-2:] - weights @ self.x[:-2]
        return np.diag(v[-2:, -2:] - weights @ v[:-2, -2:] + rest @ inverse @ rest.T)

    def rows(self, part):
        return {"x": self.x[part], "g": self.groups[part], "h": self.others[part]}

    def _lower(self, p):
        logs = jnp.diag(jnp.exp(p["t"][: self.width]))
        return logs.at[1, 0].set(p["t"][2]) if self.width == 2 else logs

    def model(self, p, row):
        u = p["u"][row["g"]]
        u = self._lower(p) @ u if self.spelling == "factor" else u
        mean = row["x"] @ p["b"] + row["x"][: self.width] @ u
        return dfl.Normal(mean + (p["v"][row["h"]] if "v" in p else 0), jnp.exp(p["log_sd"]))

    def distributions(self, p):
        lower = jnp.eye(self.width) if self.spelling == "factor" else self._lower(p)
        of_u = {"u": dfl.MultivariateNormal(np.zeros(self.width), lower @ lower.T)}
        return of_u | ({"v": dfl.Normal(0, jnp.exp(p["t"][1]))} if "v" in p else {})

    def fit(self):
        effects = {"u": np.zeros((self.count, self.width))}
        effects |= {"v": np.zeros(4)} if self.kind == "crossed" else {}
        start, random = {"b": np.zeros(3), "log_sd": 0.0} | effects, [*effects]
        if self.spelling != "short":
            start["t"], random = np.zeros(len(effects) + 2 * (self.width - 1)), self.distributions
        rows, y = self.rows(np.s_[:-2]), self.unit * self.y
        return dfl.fit(self.model, start, rows, y, random=random, reml=self.reml, progress=False)


def _differences(function, t, step=1e-3):
    return np.array([function(t + a) - function(t - a) for a in step * np.eye(len(t))]) / (2 * step)


def _reference(design, t, variances):
    """The degrees of freedom and the inflation of the `variances`, which are a function of t."""
    hessian = _differences(lambda t: _differences(lambda t: design.solved(t)[0], t), t)
    slopes, covariance = _differences(lambda t: np.log(variances(t)), t), np.linalg.inv(hessian)
    freedom = np.maximum(2 / np.sum(slopes * (covariance @ slopes), 0), 1)
    pull = _differences(lambda t: np.linalg.slogdet(design.solved(t)[2])[1] / 2, t)
    kept = np.maximum(1 - (not design.reml) * pull @ covariance @ slopes, 1 / freedom)
    return freedom * kept, kept**-0.5


def run(case):
    design = Design(case)
    result, best = design.fit(), design.best()
    (_, b, inverse), unit = design.solved(best.x), design.unit
    errors = np.sqrt(inverse.diagonal())
    assert_allclose(result.params["b"] / unit / errors, b / errors, atol=5e-3)
    if not design.reml and design.count < 70 and case.flag("profile", 0.4):
        for end in result.interval(0.9, method="profile"):
            rise = design.best(float(end["b"][2]) / unit).fun - best.fun
            assert_allclose(2 * rise, stats.chi2.ppf(0.9, 1), atol=0.02)

    freedom, inflation = _reference(design, best.x, lambda t: design.solved(t)[2].diagonal())
    derived = result.derive(lambda p: p["b"])
    assert_allclose(1 / derived.degrees_of_freedom, 1 / freedom, rtol=0.03, atol=1e-3)
    assert_allclose(derived.inflation, inflation, rtol=0.01)
    reach = stats.t.isf(0.025, derived.degrees_of_freedom) * derived.inflation * derived.stderr
    for lower in derived.interval()[0], result.interval()[0]["b"], result.to_frame()["lower"][:3]:
        assert_allclose(derived.value - np.asarray(lower), reach, rtol=1e-5)
    p_values = [result.test(lambda p, i=i: p["b"][i]).p_value for i in range(3)]
    assert_allclose(p_values, result.to_frame().iloc[:3, -3], rtol=1e-4)

    rows, key = design.rows(np.s_[-2:]), jax.random.key(0)
    predictive = result.predictive(design.model, rows, key=key, new=design.new)
    freedom, inflation = _reference(design, best.x, design.predictive_variances)
    scale = unit * inflation * np.sqrt(design.predictive_variances(best.x))
    assert_allclose(predictive.loc, result.predict(design.model, rows, new=design.new).mean)
    assert_allclose(predictive.scale, scale, rtol=0.015)
    assert_allclose(1 / predictive.df, 1 / freedom, rtol=0.06, atol=1e-3)

    if design.count == 70:  # Fewer rows could not tell the residuals' distribution.
        residuals = result.quantile_residuals(
            design.model, design.rows(np.s_[:-2]), unit * design.y
        )
        assert stats.kstest(residuals, "norm").pvalue > 1e-4
    if case.aside("bootstrap", 0.2):
        moves = np.asarray(result.bootstrap(key, 8)["b"] - result.params["b"]) / unit
        squares = np.sum(moves * np.linalg.solve(inverse, moves.T).T)
        assert 1e-4 < stats.chi2.cdf(squares, moves.size) < 1 - 1e-4
