"""Mixed models and smooths in raw units and from zeros, against closed forms and quadrature."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from scipy import optimize

import dualflat as dfl
from tests.generated.mixed_reference import (
    RESPONSES,
    by_grid,
    by_laplace,
    by_nested_grid,
    closed_form,
)
from tests.generated.mixed_terms import Correlated, Field, Scalar, Series, Smooth

SHARE, QUICK = 1, 10

DISTRIBUTIONS = {
    "normal": lambda eta, d: dfl.Normal(eta, jnp.exp(d)),
    "poisson": lambda eta, _: dfl.Poisson(jnp.exp(eta)),
    "bernoulli": lambda eta, _: dfl.Bernoulli(logits=eta),
    "gamma": lambda eta, d: dfl.Gamma(jnp.exp(d), jnp.exp(d - eta)),
    "zero-inflated": lambda eta, d: dfl.ZeroInflated(dfl.Poisson(jnp.exp(eta)), logits=d),
}
TIMES = {"standard": (1, 0), "small unit": (1e-4, 0), "large unit": (1e5, 0), "year": (4, 2015)}
DESIGNS = ["intercept", "correlated", "slope", "nested", "crossed", "smooth", "smooth and groups"]
SHORT_DESIGNS = ["series", "field", "series and groups"]
"""Designs that only a covariance structure such as `AR1` gives, and no function."""
FAR = 6
"""A canonical parameter this large is on its way to infinity."""


class Problem:
    """The canonical point holds the coefficients, the log-dispersion and the terms' parameters."""

    has_nested_quadrature = False
    """Whether the fit took two groups and their parent as one group of three effects."""

    def __init__(self, case):
        rng, self.case = case.rng, case
        self.family = case.pick("family", list(RESPONSES), [10, 3, 3, 2, 1])
        self.response, self.is_normal = RESPONSES[self.family], self.family == "normal"
        has_laplace = self.is_normal or self.response.slopes is not None
        # This choice has a stream of its own, so a seed that spells a function keeps its problem.
        self.is_short = case.note("short", bool(rng.spawn(44)[-1].random() < 0.45))
        designs = DESIGNS + SHORT_DESIGNS * self.is_short
        chances = [2, 5, 1, 1, 2, 2, 1, 3, 3, 1] if self.is_short else [5, 4, 1, 2, 2, 2, 1]
        self.design = case.pick(
            "design", designs, chances if has_laplace else np.eye(len(designs))[0]
        )
        count, size = case.pick("groups and rows", [(6, 60), (25, 100), (40, 100)])
        shares = rng.dirichlet(np.full(count, case.pick("evenness", [1, 100])))
        groups = np.r_[np.arange(count), rng.choice(count, size - count, p=shares)]
        t, x = rng.uniform(-1.5, 1.5, size), rng.normal(size=size)
        self.terms = self._terms(groups, count, t, *(time := case.pick("time", TIMES)))

        powers = np.arange(2 + case.flag("square", 0.3))
        self.x_unit = case.pick("unit of x", [1, 1e-3, 1e4])
        self.standard = np.column_stack([t[:, None] ** powers, x])
        self.raw = np.column_stack([(time[1] + time[0] * t[:, None]) ** powers, self.x_unit * x])
        coefficients = np.r_[1, rng.normal(0, 0.3, len(powers))]
        self.truth = np.concatenate([coefficients, [0], *(term.truth for term in self.terms)])
        mean, _, random = self._parts(self.truth)
        self.y = self.response.draw(rng, mean + random @ rng.normal(size=random.shape[1]))
        self.unit, self.offset = 1, 0
        if self.is_normal:
            self.unit = case.pick("unit of y", [1, 1e-5, 1e6], [2, 1, 1])
            self.offset = self.unit * case.pick("offset of y", [0, 1e4], [3, 1])

        self.reml = has_laplace and case.flag("reml", 0.3)
        self.is_grouped = self.design in ("intercept", "correlated", "slope") and not self.reml
        rules = {"auto": 4, "laplace": has_laplace, "quadrature": self.is_grouped}
        self.integration = case.pick("integration", list(rules), list(rules.values()))
        self.weights = rng.integers(0, 4, size) if case.flag("weights", 0.2) else None
        self.has_prior = self.response.has_dispersion and case.flag("prior", 0.15)
        self.limit = (
            None if self.reml else case.pick("limit", [None, "fixed", "bounded"], [6, 1, 1])
        )
        self.repeated = np.repeat(np.arange(size), 1 if self.weights is None else self.weights)

    def _terms(self, groups, count, t, unit, offset):
        case, is_short = self.case, self.is_short
        if self.design == "correlated":
            return [Correlated(case, groups, count, is_short, t, unit, offset)]
        if self.design == "slope":
            return [Scalar(case, "u", groups, count, is_short, t, unit)]
        if self.design == "field":
            return [Field(case, groups, count, unit, offset)]
        if "series" in self.design:
            others = [Scalar(case, "v", case.rng.integers(8, size=len(t)), 8, True)]
            return [Series(case, groups, count), *others * ("groups" in self.design)]
        terms = [Scalar(case, "u", groups, count, is_short)] if self.design != "smooth" else []
        if self.design == "nested":
            terms.append(Scalar(case, "v", groups % (count // 2), count // 2, is_short))
        if self.design == "crossed":
            terms.append(Scalar(case, "v", case.rng.integers(8, size=len(t)), 8, is_short))
        if "smooth" in self.design:
            terms.append(Smooth(case, is_short, offset + unit * case.rng.uniform(size=len(t))))
        return terms

    def fit(self, stretch=1.0, throw=True):
        """`stretch` multiplies the last covariate."""

        def model(p, row):
            eta = row["x"] @ p["b"] + sum(term.effect(p, row) for term in self.terms)
            return DISTRIBUTIONS[self.family](eta, p.get("d"))

        start, rows, lower = {"b": np.zeros(self.raw.shape[1])}, {"x": self.raw}, {}
        for term in self.terms:
            start, rows, lower = start | term.start, rows | term.rows, lower | term.lower
        start |= {"d": 0.0} if self.response.has_dispersion else {}
        is_last = np.arange(self.raw.shape[1]) == self.raw.shape[1] - 1
        rows["x"] = self.raw * stretch**is_last
        lower |= {"b": np.where(is_last, 0, -np.inf)} if self.limit == "bounded" else {}
        return dfl.fit(
            model,
            start,
            rows,
            self.offset + self.unit * self.y,
            random=self._random(),
            reml=self.reml,
            integration=self.integration,
            weights=self.weights,
            log_prior=(lambda p: -((p["d"] - np.log(self.unit)) ** 2)) if self.has_prior else None,
            bounds=(lower, None) if lower else None,
            fixed={"b": is_last} if self.limit == "fixed" else None,
            progress=False,
            throw=throw,
        )

    def _random(self):
        if not self.is_short:
            return lambda p: {k: d for term in self.terms for k, d in term.distribution(p).items()}
        forms = {term.name: term.form for term in self.terms}
        are_plain = all(isinstance(form, dfl.effects.Unstructured) for form in forms.values())
        return list(forms) if are_plain else forms

    def fit_under(self, call):
        """A failure under a transformation is only a status, so a plain call must name it."""
        if call == "plain":
            return self.fit()
        if call == "jit":
            result = jax.jit(partial(self.fit, throw=False))(1.0)
        elif call == "vmap":
            batch = jax.vmap(partial(self.fit, throw=False))(np.array([np.nan, 1]))
            result = jax.tree.map(lambda a: a[1], batch)
            assert batch.cause[0] == dfl.Cause.BAD_START
        else:
            result = self._fit_with_slope()
        if not result.converged:
            self.fit()
            raise AssertionError(f"Only the plain call converges: {result.cause}")
        return result

    def _fit_with_slope(self):
        """A coefficient times its stretched covariate does not change, nor does the likelihood."""

        def invariant(stretch):
            result = self.fit(stretch)
            effect = self.x_unit / self.unit * stretch * result.params["b"][-1]
            return effect + result.log_likelihood + self.reml * jnp.log(stretch), result

        slope, result = jax.grad(invariant, has_aux=True)(1.0)
        assert_allclose(slope, np.nan if result.unidentified else 0, atol=1e-3)
        return result

    def canonical(self, result):
        params, effects = jax.device_get((result.params, result.effects))
        mean = (self.raw @ params["b"] - self.offset) / self.unit
        dispersion = params.get("d", 0.0) - np.log(self.unit)
        scales = [term.canonical(params, effects, self.unit) for term in self.terms]
        return np.concatenate([np.linalg.lstsq(self.standard, mean)[0], [dispersion], *scales])

    def _parts(self, point):
        size = self.standard.shape[1]
        ends = np.cumsum([len(term.truth) for term in self.terms])
        scales = np.split(point[size + 1 :], ends[:-1])
        random = np.hstack([term.columns(a) for term, a in zip(self.terms, scales, strict=True)])
        return self.standard @ point[:size], point[size], random

    def log_likelihood(self, point):
        """In standard units, with the flat priors on the standard columns."""
        rows, (mean, dispersion, random) = self.repeated, self._parts(point)
        flat = [term.flat for term in self.terms if term.flat is not None]
        flat = np.hstack([self.standard[:, : None if self.reml else 0], *flat])[rows]
        given = self.y[rows], mean[rows], dispersion
        if self.is_normal:
            return closed_form(*given, random[rows], flat)
        if self.is_grouped and self.integration != "laplace":
            loadings = self.terms[0].loadings(point[self.standard.shape[1] + 1 :])
            return by_grid(self.response, *given, loadings[rows], self.terms[0].groups[rows])
        if self.has_nested_quadrature:
            groups = (term.groups[rows] for term in self.terms)
            return by_nested_grid(self.response, *given, point[-2:], *groups)
        return by_laplace(self.response, *given, random[rows], flat)

    def loss(self, point):
        return self.has_prior * point[self.standard.shape[1]] ** 2 - self.log_likelihood(point)

    @property
    def constant(self):
        """What the raw units add to the log-likelihood."""
        flat = sum(term.flat is not None for term in self.terms) + self.reml * self.raw.shape[1]
        raw, standard = (np.linalg.qr(a, "r").diagonal() for a in (self.raw, self.standard))
        return (flat - len(self.repeated)) * np.log(self.unit) - self.reml * np.sum(
            np.log(abs(raw / standard))
        )

    @property
    def free(self):
        size = self.standard.shape[1]
        is_free = np.arange(len(self.truth)) >= (size if self.reml else 0)
        is_free[size - 1] &= self.limit != "fixed"
        is_free[size] = self.response.has_dispersion
        return np.flatnonzero(is_free)

    def minimum(self, start):
        """The reference's own minimum from a canonical start, as the loss and the point."""
        point, last = start.copy(), self.standard.shape[1] - 1
        point[last] *= self.limit != "fixed"
        bounds = [(0 if i == last and self.limit else -9, 9) for i in self.free]

        def loss(values):
            point[self.free] = values
            return np.nan_to_num(self.loss(point), nan=1e9)

        found = optimize.minimize(loss, point[self.free], bounds=bounds, tol=1e-11)
        return loss(found.x), point

    def has_no_optimum(self):
        """Whether the reference runs off to a huge parameter too."""
        return abs(self.minimum(self.truth + 0.1)[1][self.free]).max() > FAR


def run(case):
    problem = Problem(case)
    with case.refusable(dfl.ConvergenceError, problem.has_no_optimum):
        result = problem.fit_under(
            case.pick("call", ["plain", "jit", "vmap", "grad"], [9, 1, 1, 1])
        )
    point, accuracy = problem.canonical(result), result.integration
    assert (accuracy.method == "exact") >= problem.is_normal
    problem.has_nested_quadrature = problem.design == "nested" and accuracy.method == "quadrature"
    is_approximate = problem.has_nested_quadrature or (
        problem.is_grouped and not problem.is_normal and problem.integration != "laplace"
    )
    # The documented accuracy: 0.5 in the log-likelihood, and 0.1 standard errors in the estimate.
    atol = (
        {"exact": 1e-5, "quadrature": 0.1, "laplace": 0.5}[accuracy.method]
        if is_approximate
        else 1e-5
    )
    expected = problem.log_likelihood(point) + problem.constant
    if not np.isfinite(expected) or abs(point[problem.free]).max() > FAR:
        case.give_up("The reference is not accurate at so extreme an estimate.")
    assert_allclose(result.log_likelihood, expected, 0, 10 * atol if atol < 0.1 else atol)

    # A start from the estimate could stay on a saddle, where a scale is 0.
    is_dear = problem.design == "correlated" and is_approximate
    starts = [point + 0.05] + [problem.truth + 0.3] * (not is_dear)
    lowest = min(problem.minimum(start)[0] for start in starts)
    excess = problem.loss(point) - lowest
    assert excess < (0.01 if is_approximate else 1e-4), (point, excess)
    is_singular = result.active_bounds or any(own.is_singular for own in result.effects.values())
    if not (is_singular or result.unidentified or problem.has_prior):
        count = len(problem.free) + problem.reml * problem.raw.shape[1]
        is_smooth = "smooth" in problem.design  # Its line counts, and is maximised over.
        total = len(problem.y) if problem.weights is None else problem.weights.sum()
        assert_allclose(result.bic - result.aic, (count + is_smooth) * (np.log(total) - 2))
        if problem.reml or not is_smooth:
            assert_allclose(result.aic, 2 * (count + is_smooth - result.log_likelihood))
    if not (is_singular or result.unidentified or problem.limit or problem.reml):
        _check_error(problem, point, result, 0.05 if is_approximate else 0.01)


def _check_error(problem, point, result, rtol):
    """The last coefficient's standard error, against second differences of the reference."""
    steps = 1e-3 * np.eye(len(point))[problem.free]
    hessian = np.zeros((len(steps), len(steps)))
    for i, j in zip(*np.tril_indices(len(steps)), strict=True):
        both, apart = steps[i] + steps[j], steps[i] - steps[j]
        losses = [problem.loss(point + step) for step in (both, -both, apart, -apart)]
        hessian[i, j] = hessian[j, i] = np.dot(losses, [1, 1, -1, -1]) / 4e-6
    last = problem.standard.shape[1] - 1
    expected = np.linalg.inv(hessian)[last, last] ** 0.5 * problem.unit / problem.x_unit
    assert_allclose(result.stderr["b"][last], expected, rtol)
