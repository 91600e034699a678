"""Judging the result of a generated regression by the independent reference."""

from typing import NamedTuple

import jax
import numpy as np
from numpy.testing import assert_allclose

from tests.generated.reference import Local, largest_leverage, sandwich_root
from tests.generated.responses import FAMILIES, Response


class Judged(NamedTuple):
    """What the reference finds at the library's estimate."""

    point: np.ndarray
    local: Local
    is_bound: np.ndarray
    model_root: np.ndarray
    """A square root of the model-based covariance."""
    root: np.ndarray
    """Of the covariance that intervals must use."""
    freedom: float
    may_lack_errors: bool
    """Whether the sandwich is right to withhold some errors."""
    exact: tuple | None
    """In a normal linear model: which parameters are coefficients, the observations, and the
    degrees of freedom that the coefficients leave."""

    def reference(self):
        """For each parameter, the degrees of freedom of its t, and the factor on its error."""
        if self.exact is None:
            return np.full(len(self.point), self.freedom), np.ones(len(self.point))
        is_coefficient, count, spare = self.exact
        return np.where(is_coefficient, [[spare], [np.sqrt(count / spare)]], [[np.inf], [1]])


def judge_estimate(case, problem, likelihood, result, tolerance):
    """Assert that the estimate is a maximum, to so many standard errors, with the right value."""
    point = problem.flat(result.params).astype(float)
    slack = 4 * np.finfo(result.loss.dtype).eps * abs(point)
    assert (abs(point - np.clip(point, likelihood.lower, likelihood.upper)) <= slack).all()
    assert (abs(point - problem.start) <= slack)[likelihood.is_fixed].all()
    is_at_bound = (abs(point - likelihood.lower) <= slack) | (
        abs(point - likelihood.upper) <= slack
    )
    is_bound = is_at_bound & ~likelihood.is_fixed & np.isnan(problem.flat(result.stderr))
    own = likelihood.log_likelihood(point)
    if not np.isfinite(own):
        case.give_up("SciPy's likelihood is not finite at the estimate")
    if "loss" in problem.options:
        assert np.isnan(result.log_likelihood)
        assert_allclose(-result.loss, likelihood.value(point), rtol=tolerance**2, atol=tolerance)
    else:
        assert_allclose(result.log_likelihood, own, rtol=tolerance**2, atol=tolerance)
    if "reduce_bias" not in problem.options:
        assert not (problem.may_separate and likelihood.is_separated()), "It has no maximum."
        best = likelihood.maximise(np.clip(point, likelihood.lower, likelihood.upper))
        assert best.value - likelihood.value(point) < 10 * tolerance**2, "The likelihood can rise."
        if not best.is_regular:
            case.give_up("the maximum is too flat for differences")
    local = likelihood.expand(point, *likelihood.basis(likelihood.is_fixed | is_bound))
    information = likelihood.information(point, local)
    is_firth = "reduce_bias" in problem.options
    score = likelihood.adjusted_score(point, local) if is_firth else local.gradient
    assert score @ np.linalg.solve(information, score) < tolerance**2, "The score is not 0."
    root = model_root = local.root(information)
    freedom, may_lack_errors = np.inf, False
    if problem.clusters is not None or problem.options.keys() & {"sandwich", "loss"}:
        root, freedom = sandwich_root(likelihood, local, problem.clusters)
        may_lack_errors = len(score) > 0 and (
            largest_leverage(likelihood, point, local, problem.clusters) > 0.99
            or (np.linalg.norm(root, axis=1) < 1e-4 * np.linalg.norm(model_root, axis=1)).any()
        )
    exact = _exact_t(problem, likelihood, is_bound)
    return Judged(point, local, is_bound, model_root, root, freedom, may_lack_errors, exact)


def _exact_t(problem, likelihood, is_bound):
    """`Judged.exact`, if the fit is a plain one of normal responses with one free scale."""
    is_plain = not problem.options.keys() - {"weights", "bounds", "fixed"}
    if not is_plain or problem.response != Response(FAMILIES["normal"]):
        return None
    spread = likelihood.matrices["spread"][likelihood.weights > 0]
    is_scale = spread.any(0) & ~likelihood.is_fixed & ~is_bound
    if is_scale.sum() != 1 or np.ptp(spread[:, is_scale]):
        return None
    count, rank = likelihood.weights.sum(), likelihood.basis(likelihood.is_fixed)[0].shape[1]
    return ~is_scale, count, count - rank + 1


def assert_errors(errors, judged, slopes, tolerance, is_model_based=False):
    """Assert the standard errors of the functions whose gradients are the rows of `slopes`."""
    model_based = np.linalg.norm(slopes @ judged.model_root, axis=1)
    expected = model_based if is_model_based else np.linalg.norm(slopes @ judged.root, axis=1)
    expected = np.where(slopes[:, ~judged.local.is_identified].any(1), np.nan, expected)
    if judged.may_lack_errors and not is_model_based:
        assert not (errors < 1e-7 * model_based).any(), "An error has vanished."
        expected = np.where(np.isnan(errors), np.nan, expected)
    scale = np.where(model_based > 0, model_based, 1)
    assert_allclose(errors / scale, expected / scale, rtol=tolerance, atol=tolerance / 10)


def check_path(result, start):
    """Assert that a result's iterates lead from the start to the estimate."""
    leaves = (jax.tree.leaves(tree) for tree in (result.iterates, start, result.params))
    for path, first, last in zip(*leaves, strict=True):
        assert_allclose(path[np.array([0, -1])], [first, last], rtol=1e-6)
