"""Fitting a member of a family of distributions to a sample, by least 2-Wasserstein distance.

On the line, the squared distance is ∫ (Q(u) − Qₙ(u))² du, for the quantile functions Q of the
member and Qₙ of the sample. The step function Qₙ is projected once onto the polynomials of a fixed
quadrature rule. What is left is least squares at the rule's nodes, whatever the sample's size, and
JᵀJ is the Wasserstein information matrix.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.data.parameters import ravel
from dualflat.distributions import Distribution, Exponential, Logistic, LogNormal, Normal, Weibull
from dualflat.divergences.quantiles import least_tail, tabulate
from dualflat.execution.policy import lazy_jit
from dualflat.fitting.covariance import MatrixCovariance
from dualflat.fitting.least_squares import least_squares
from dualflat.fitting.result import Result
from dualflat.numerics.arrays import average, on_host
from dualflat.numerics.control import first_that_holds, is_concrete, when
from dualflat.numerics.derivatives import directional
from dualflat.numerics.domains import poison
from dualflat.numerics.linalg import matmul, or_one
from dualflat.numerics.quadrature import gauss_legendre, tolerance
from dualflat.solve.implicit import constant, with_unknown_slope
from dualflat.solve.status import Cause
from dualflat.staging.tracing import Staged

_NODES = 12
"""The Gauss-Legendre nodes in each panel. Each costs a quantile in every evaluation of the loss."""
_EDGES = np.array([1, 2, 3, 4, 6, 8, 11, 15, 20, 28, 40, 56, 80, 112, 150, 190, np.inf])
"""The edges of the quadrature's panels, in logit u. The central ones are narrow enough for Q to be
interpolated to rounding. The outer ones, which hold little mass, are wider to save nodes."""

_LAST_ROWS = 3
"""How many of the most extreme observations on each side are compared with the member's tail. With
fewer the comparison is noisy, and with more it is no longer one of the tail."""
_HEAVY_TAILS = (
    "the tails are too heavy for the Wasserstein distance, which needs a finite variance."
)
_MESSAGES = {
    Cause.BAD_START: f"The fit cannot start: {_HEAVY_TAILS}",
    Cause.BOUNDARY: f"No nearest member was found: the fit keeps improving until {_HEAVY_TAILS}",
    Cause.COLLAPSE: "No nearest member exists: the data have no spread, and the distance keeps "
    "falling as the distribution closes in on their one value.",
}
_NO_ERRORS = "There are no standard errors: under tails this heavy, their variance is infinite."


class _QuantileRule(NamedTuple):
    """A quadrature rule for u in (0, 1). An array over the nodes has a row for each panel."""

    edges: np.ndarray
    tails: np.ndarray
    """Each node's min(u, 1 − u), which keeps its digits in both tails. `is_upper` marks u > ½."""
    is_upper: np.ndarray
    weights: np.ndarray
    is_outer: np.ndarray
    """Whether a node lies so far out that a convergent integral gets nothing from it."""
    remainders: Any
    """For each node, the Legendre coefficients of the share of its Lagrange polynomial's integral
    that lies beyond a point. That share is the node's projection of a unit step at the point."""


@cache
def _rule(dtype: np.dtype) -> _QuantileRule:
    """Build the rule, out to the smallest tail probability that the dtype allows."""
    reach = -np.log(least_tail(np.zeros((), dtype)))
    half = np.unique(np.minimum(_EDGES, reach))
    edges = np.r_[-half[::-1], 0, half]
    nodes, unit = gauss_legendre(_NODES, np.dtype(float))
    widths = np.diff(edges)[:, None]
    logits = edges[:-1, None] + widths * nodes
    tails, legendre = 1 / (1 + np.exp(np.abs(logits))), np.polynomial.legendre
    lagrange = np.linalg.inv(legendre.legvander(2 * nodes - 1, _NODES - 1))
    remainders = -legendre.legint(lagrange, lbnd=1) / 2 / unit
    weights = unit * widths * tails * (1 - tails)
    is_outer = np.abs(logits) > 0.8 * reach
    rule = _QuantileRule(edges, tails, logits > 0, weights, is_outer, remainders)
    return _QuantileRule(*(a.astype(dtype) if a.dtype.kind == "f" else a for a in rule))


@lazy_jit
def _quantiles(p: Distribution) -> Array:
    """Return the quantiles at the nodes. They are NaN if the rule misses mass or variance."""
    rule = _rule(p.dtype)
    values = _invert(p, rule.tails, rule.is_upper)
    terms = rule.weights * (values - values[len(values) // 2, 0]) ** 2
    is_finite = jnp.sum(terms * rule.is_outer) <= tolerance(terms) * terms.sum()
    return poison(values, is_finite)


def _invert(p: Distribution, tails: np.ndarray, is_upper: np.ndarray) -> Array:
    """Return the quantiles that have these tail probabilities, in closed form if there is one."""
    signs = np.where(is_upper, -1, 1).astype(tails.dtype)
    if isinstance(p, Normal | LogNormal):
        scores = np.vectorize(NormalDist().inv_cdf)(tails).astype(tails.dtype)
        values = p.loc + p.scale * (signs * scores)
        return values if isinstance(p, Normal) else jnp.exp(values)
    if isinstance(p, Logistic):
        return p.loc + p.scale * (signs * np.log(tails / (1 - tails)))
    hazards = -np.where(is_upper, np.log(tails), np.log1p(-tails))
    if isinstance(p, Exponential):
        return hazards / p.rate
    if isinstance(p, Weibull):
        return p.scale * jnp.exp(np.log(hazards) / p.concentration)
    table = tabulate(p)
    return poison(table.quantile(jnp.asarray(tails), jnp.asarray(is_upper)), table.is_complete)


@lazy_jit
def _project(x: Array, w: Array) -> tuple[Array, Array]:
    """Return y at the nodes and c, for which the squared distance is Σ weights (Q − y)² + c.

    Qₙ is a sum of steps, one between each pair of neighbours in the sorted sample. Their Legendre
    moments in each panel come from the three-term recurrence.
    """
    rule, order = _rule(x.dtype), jnp.argsort(x)
    x, w, count = x[order], w[order], len(rule.edges) - 1
    sides = jnp.cumsum(w)[:-1], jax.lax.cumsum(w, reverse=True)[1:]
    below, above = (jnp.log(jnp.maximum(side / w.sum(), least_tail(x))) for side in sides)
    panel = jnp.searchsorted(rule.edges, below - above).clip(1, count) - 1
    low, high = (jnp.asarray(rule.edges)[panel + k] for k in (0, 1))
    place = 2 * (below - above - low) / (high - low) - 1
    jumps = jnp.diff(x)

    def next_order(pair: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], Array]:
        following = ((2 * k + 1) * place * pair[1] - k * pair[0]) / (k + 1)
        return (pair[1], following), jax.ops.segment_sum(pair[1], panel, count)

    moments = jax.lax.scan(next_order, (0 * jumps, jumps), jnp.arange(_NODES + 1, dtype=x.dtype))[1]
    # Each panel starts from a value of the sample, so that no far outlier's rounding reaches it.
    starts = x[jnp.searchsorted(panel, jnp.arange(count))]
    values = starts[:, None] + matmul(moments.T, rule.remainders)
    mean = average(x, w / w.sum())
    spreads = jnp.sum(w * (x - mean) ** 2) / w.sum(), jnp.sum(rule.weights * (values - mean) ** 2)
    return values, spreads[0] - spreads[1]


def nearest(members: Distribution, x: Array, w: Array) -> Array:
    """Return the index of the member of a batch that is nearest to the sample."""
    squares = (jax.lax.map(_quantiles, members) - _project(x, w)[0]) ** 2
    distances = jnp.sum(_rule(x.dtype).weights * squares, axis=(1, 2))
    return jnp.argmin(jnp.where(jnp.isnan(distances), jnp.inf, distances))


def fit_quantiles(
    member: Callable[[PyTree], Distribution], start: PyTree, x: Array, w: Array, *, is_point: Array
) -> Result:
    """Fit the member that is nearest to the sample in Wasserstein distance.

    Args:
        member: The function from the parameters to a distribution.
        start: The first parameters.
        x: The sample.
        w: Its weights.
        is_point: Whether the sample is one value, onto which the members can collapse.

    Returns:
        A result whose `loss` is the squared distance, and whose standard errors are the sandwich's.
    """
    values, offset = _project(x, w)
    roots = np.sqrt(_rule(x.dtype).weights)
    values = poison(values, ~on_host(is_point))  # So that the solver ends at once.
    result = least_squares(
        lambda z: roots * (_quantiles(member(z)) - values),
        start,
        geodesic=False,
        dtype=x.dtype,
        throw=False,
    )
    point, unravel = ravel(result.params)
    chart = Staged(lambda z: member(unravel(z)), point)
    cause = first_that_holds([(on_host(is_point), Cause.COLLAPSE)], result.cause)
    blank: Any = np.full((point.size,) * 2, np.nan, x.dtype), np.True_
    covariance, has_variance = when(
        cause == Cause.NONE, lambda: _sandwich(*constant((chart, point, x, w))), blank
    )
    message = result.message
    if is_concrete((cause, has_variance)):
        message = _MESSAGES.get(Cause(int(cause)), message or _NO_ERRORS * (not has_variance))
    if not is_concrete(point):
        covariance = with_unknown_slope(covariance, point)
    unknown = jax.device_put(np.full((), np.nan, x.dtype))
    return replace(
        result,
        loss=_distance(result.loss, offset),
        history=2 * result.history + on_host(offset),
        cause=cause,
        message=message,
        log_likelihood=unknown,
        aic=unknown,
        bic=unknown,
        uncertainty=MatrixCovariance.of(covariance, "sandwich"),
        is_maximum_likelihood=False,
    )


@lazy_jit
def _distance(half_squares: Array, rest: Array) -> Array:
    """Return the squared distance, from the least-squares loss and the constant c of `_project`."""
    return 2 * half_squares + rest


@lazy_jit
def _sandwich(chart: Staged, point: Array, x: Array, w: Array) -> tuple[Array, Array]:
    """Return the sandwich covariance, and whether it is finite under the fitted member.

    `chart` maps the flat parameters to the member. The loss is not a sum over rows, so a row's
    score is the derivative of the gradient in its weight.
    """
    rule = _rule(x.dtype)

    values, pull = jax.vjp(lambda w: _project(x, w)[0], w)

    def loss(z: Array) -> Array:
        return jnp.sum(rule.weights * (_quantiles(chart(z)) - values) ** 2) / 2

    fitted, push = jax.linearize(lambda z: _quantiles(chart(z)), point)
    identity = jnp.eye(point.size, dtype=point.dtype)
    slopes = jnp.moveaxis(jax.vmap(push)(identity), 0, -1)
    weighted = rule.weights[..., None] * slopes
    hessian = jax.vmap(lambda v: directional(jax.grad(loss), v)(point))(identity)
    influences = jnp.linalg.solve(hessian, jax.vmap(pull, -1)(weighted)[0])

    # An observation at Q has a score of about ∂Q Q.
    deviations = fitted - fitted[len(fitted) // 2, 0]
    squares = ((jnp.sqrt(rule.weights) * deviations)[..., None] * slopes) ** 2
    outer = jnp.sum(rule.is_outer[..., None] * squares, axis=(0, 1))
    has_variance = ~(outer > 0.1 * squares.sum((0, 1))).any()

    # In a long tail most of the variance lies beyond the sample, where only the member can tell it.
    unseen = jnp.linalg.solve(hessian, _unseen_scores(fitted, values, slopes, w.sum()).T)
    covariance = matmul(influences * w, influences.T) + matmul(unseen, unseen.T) / w.sum()
    return poison(covariance, has_variance), has_variance


def _unseen_scores(fitted: Array, values: Array, slopes: Array, count: Array) -> Array:
    """Return the scores ∫ ∂Q dQ of the nodes beyond the sample, times the roots of their masses.

    Where the sample's extreme values fall short of the member's, its tail is shrunk to match.
    """
    rule = _rule(fitted.dtype)
    weights: Any
    weights, tails, is_upper = (a.ravel() for a in (rule.weights, rule.tails, rule.is_upper))
    fitted = fitted.ravel()
    values = values.ravel()
    slopes = slopes.reshape(len(weights), -1)
    increments = (slopes[1:] + slopes[:-1]) / 2 * jnp.diff(fitted)[:, None]
    scores = jnp.cumsum(jnp.pad(increments, ((1, 0), (0, 0))), axis=0)
    is_unseen = 2 * count * tails < 1
    sides = np.stack([~is_upper, is_upper])
    last = sides * weights * (~is_unseen & (count * tails < _LAST_ROWS))
    fitted_extent, sample_extent = (
        jnp.abs(matmul(last, a - a[len(a) // 2])) for a in (fitted, values)
    )
    shares = jnp.minimum(sample_extent / or_one(fitted_extent), 1)[is_upper.astype(int)]
    return (scores - matmul(weights, scores)) * (is_unseen * np.sqrt(weights) * shares**2)[:, None]
