"""The random terms of generated mixed models, as users spell them and as plain matrices."""

import jax.numpy as jnp
import numpy as np
from scipy import spatial, special

import dualflat as dfl


class Term:
    """A random term. Its canonical parameters are in standard units.

    Attributes:
        start: Its part of the start, with zeros wherever a user would write them.
        truth: The canonical parameters that the data are drawn from.
        lower: The lower bounds that the spelling needs.
        rows: What the model reads of each row.
        form: Its covariance structure, or `None` if a function gives its distribution.
    """

    lower: dict = {}  # noqa: RUF012
    form = flat = None
    """The columns on which it has a flat prior."""

    def columns(self, canonical):
        """The matrix that takes standard normal effects to the linear predictor."""
        loadings, indicators = self.loadings(canonical), self.groups[:, None] == range(self.count)
        return (indicators[..., None] * loadings[:, None]).reshape(len(loadings), -1)


SCALES = {
    "log scale in the distribution": (jnp.exp, True, 0.0),
    "log scale in the model": (jnp.exp, False, 0.0),
    "scale in the model": (lambda s: s, False, 0.0),
    "bounded scale in the distribution": (lambda s: s, True, 1.0),
    "log variance in the distribution": (lambda s: jnp.exp(s / 2), True, 0.0),
}


class Scalar(Term):
    """An intercept for each group, or a slope on a covariate in some unit."""

    def __init__(self, case, name, groups, count, is_short, covariate=None, unit=1.0):
        self.name, self.groups, self.count, self.unit = name, groups, count, unit
        self.covariate = np.ones(len(groups)) if covariate is None else covariate
        self.link, self.is_centred, first = case.pick(f"spelling of {name}", SCALES)
        self.truth = np.array([case.pick(f"sd of {name}", [0, 0.3, 1, 2], [1, 2, 3, 1])])
        self.start = {name: np.zeros(count), f"s_{name}": first}
        self.lower = {f"s_{name}": 0.0} if first else {}
        self.rows = {name: groups, f"x_{name}": unit * self.covariate}
        if is_short:
            self.form, self.is_centred, self.lower = dfl.effects.Unstructured(), True, {}
            del self.start[f"s_{name}"], case.choices[f"spelling of {name}"]

    def effect(self, p, row):
        factor = 1 if self.is_centred else self.link(p[f"s_{self.name}"])
        return factor * p[self.name][row[self.name]] * row[f"x_{self.name}"]

    def distribution(self, p):
        return {self.name: dfl.Normal(0, self.link(p[f"s_{self.name}"]) if self.is_centred else 1)}

    def canonical(self, p, effects, unit):
        scale = effects[self.name].scale if self.form else self.link(p[f"s_{self.name}"])
        return abs(np.array([scale])) * self.unit / unit

    def loadings(self, canonical):
        return self.covariate[:, None] * canonical


def _from_cholesky(s):
    return jnp.array([[jnp.exp(s[0]), 0], [s[1], jnp.exp(s[2])]])


def _from_correlation(s):
    return jnp.exp(s[::2])[:, None] * jnp.array([[1, 0], [jnp.tanh(s[1]), 1 / jnp.cosh(s[1])]])


ROOTS = {
    "Cholesky in the distribution": (_from_cholesky, True),
    "correlation in the distribution": (_from_correlation, True),
    "Cholesky in the model": (_from_cholesky, False),
}


class Correlated(Term):
    """A correlated intercept and slope, on a covariate with some unit and offset."""

    name = "u"

    def __init__(self, case, groups, count, is_short, covariate, unit, offset):
        self.groups, self.count, self.covariate = groups, count, covariate
        self.root, self.is_centred = case.pick("spelling of u", ROOTS, [2, 1, 1])
        self.truth = case.pick("root", {
            "regular": np.array([1, 0.2, 0.5]), "singular": np.array([0.8, -0.5, 0]),
            "slope alone": np.array([0, 0, 0.6]), "none": np.zeros(3),
        }, [4, 1, 1, 1])  # fmt: skip
        self.start = {"u": np.zeros((count, 2)), "s_u": np.zeros(3)}
        self.rows = {"u": groups, "x_u": offset + unit * covariate}
        self.to_standard = np.array([[1, offset], [0, unit]])
        if is_short:
            self.form, self.is_centred = dfl.effects.Unstructured(), True
            del self.start["s_u"], case.choices["spelling of u"]

    def effect(self, p, row):
        own = p["u"][row["u"]]
        intercept, slope = own if self.is_centred else self.root(p["s_u"]) @ own
        return intercept + slope * row["x_u"]

    def distribution(self, p):
        root = self.root(p["s_u"])
        normal = dfl.MultivariateNormal(jnp.zeros(2), root @ root.T) if self.is_centred else None
        return {"u": normal or dfl.Normal(0, 1)}

    def canonical(self, p, effects, unit):
        if self.form:
            scale, correlation = effects["u"].scale, effects["u"].correlation[1, 0]
            if np.isnan(correlation):  # Even a vanishing slope cancels much of a year's intercept.
                correlation = np.clip(effects["u"].law.covariance[1, 0] / scale.prod(), -1, 1)
            root = scale[:, None] * [[1, 0], [correlation, np.sqrt(1 - correlation**2)]]
        else:
            root = np.asarray(self.root(p["s_u"]))
        return np.linalg.qr((self.to_standard @ root).T, "r").T[np.tril_indices(2)] / unit

    def loadings(self, canonical):
        a, b, c = canonical
        return np.column_stack([a + b * self.covariate, c * self.covariate])


class Smooth(Term):
    """A penalised spline, whose straight line has a flat prior."""

    name = "f"

    def __init__(self, case, is_short, covariate):
        self.spline = dfl.Spline(covariate, 12)
        self.basis = np.asarray(self.spline(covariate))
        self.truth, self.flat = np.array([case.pick("sd of f", [0, 0.5, 2])]), self.basis[:, :1]
        self.start, self.rows = {"f": np.zeros(12), "s_f": 0.0}, {"f": self.basis}
        if is_short:
            self.form = self.spline
            del self.start["s_f"]

    def effect(self, p, row):
        return row["f"] @ p["f"]

    def distribution(self, p):
        return {"f": self.spline.law(jnp.exp(p["s_f"]))}

    def canonical(self, p, effects, unit):
        return np.array([effects["f"].scale if self.form else np.exp(p["s_f"])]) / unit

    def columns(self, canonical):
        return self.basis[:, 1:] * canonical


class Process(Term):
    """One or two independent copies of a stationary process, such as `AR1`.

    Its canonical parameters are its scale, and an angle whose ends are the correlation's limits.
    """

    name = "t"

    def __init__(self, case, indices, count, angles):
        self.copies = case.pick("copies of t", [1, 2], [2, 1])
        self.index, self.copy = indices, np.arange(len(indices)) % self.copies
        scale = case.pick("sd of t", [0, 1, 2], [1, 5, 2])
        self.truth = np.array([scale, case.pick("dependence of t", angles)])
        self.start = {"t": np.zeros((2, count) if self.copies > 1 else count)}
        self.rows, self.count = {"t": self.index, "copy": self.copy}, count

    def effect(self, p, row):
        return p["t"][row["copy"], row["t"]] if self.copies > 1 else p["t"][row["t"]]

    def columns(self, canonical):
        values, axes = np.linalg.eigh(self.correlations(canonical[1]))
        root = canonical[0] * (axes * np.sqrt(values.clip(0))) @ axes.T
        return np.kron(np.eye(self.copies), root)[self.copy * self.count + self.index]


class Series(Process):
    """An autoregression, whose correlation is the sine of its angle."""

    def __init__(self, case, times, count):
        super().__init__(case, times, count, [-0.6, 0.0, 0.6, 1.1])
        self.form = dfl.effects.AR1()

    def canonical(self, p, effects, unit):
        return np.array(
            [effects["t"].scale / unit, np.arcsin(np.nan_to_num(effects["t"].correlation))]
        )

    def correlations(self, angle):
        times = np.arange(self.count)
        return np.sin(angle) ** abs(times - times[:, None])


class Field(Process):
    """A Matérn field, whose range in standard units is the squared tangent of its angle."""

    def __init__(self, case, sites, count, unit, offset):
        super().__init__(case, sites, count, [0.35, 0.5, 0.7])
        places = case.rng.uniform(size=(count, case.pick("dimension of t", [1, 2])))
        self.smoothness = case.pick("smoothness", [0.5, 1, 1.5, 2.5], [2, 1, 3, 1])
        self.distances, self.unit = spatial.distance_matrix(places, places), unit
        self.form = dfl.effects.Matern(offset + unit * places, self.smoothness)

    def canonical(self, p, effects, unit):
        reach = np.nan_to_num(effects["t"].range / self.unit, nan=1)
        return np.array([effects["t"].scale / unit, np.arctan(reach**0.5)])

    def correlations(self, angle):
        nu = self.smoothness
        x = np.clip(np.sqrt(2 * nu) * self.distances / np.tan(angle) ** 2, 1e-30, 1e3)
        return 2 ** (1 - nu) / special.gamma(nu) * x**nu * special.kv(nu, x)
