"""Derivatives of a fit with random effects in its data, by the implicit function theorem.

They are found in reverse mode, on the host. At fixed outer parameters, the marginal loss changes
with the data as a weighted sum of the joint loss and its first two derivatives does. The weights
are those of the exact gradient in `integral.py`.
"""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.execution.policy import lazy_jit
from dualflat.fitting.estimator import FitProblem
from dualflat.fitting.latent.joint import Joint
from dualflat.fitting.latent.marginal import Marginal
from dualflat.fitting.latent.prior import Prior
from dualflat.numerics.batches import each_on_host
from dualflat.numerics.derivatives import directional
from dualflat.numerics.errors import DomainError, check_size
from dualflat.solve.status import Cause

_STEP = 1e-4
"""The length of a central difference, in standard errors. A longer one leaves the curved valley of
a covariance whose slope is on the calendar year, and a shorter one is lost in rounding."""
_MAX_REFINEMENTS = 8
_SOLVED = 1e-5
"""The relative error at which the solution of the Hessian's equation is left."""


@eqx.filter_custom_vjp
def mixed_minimum(problem: FitProblem, found: tuple[Array, Array]) -> tuple[Array, Array]:
    """The estimate and the loss that were `found`, as functions of the problem."""
    return found


@mixed_minimum.def_fwd
def _forward(_perturbed: Any, problem: FitProblem, found: tuple[Array, Array]) -> Any:
    return found, None


@mixed_minimum.def_bwd
def _backward(_: None, cotangents: Any, perturbed: Any, problem: FitProblem, found: Any) -> PyTree:
    of_point, of_loss = (
        jnp.zeros_like(value) if own is None else own
        for own, value in zip(cotangents, found, strict=True)
    )
    is_wanted = tuple(jax.tree.leaves(perturbed))
    leaves, layout = jax.tree.flatten(problem)
    like = [a if flag else None for a, flag in zip(leaves, is_wanted, strict=True)]
    pull = partial(_pull_back, is_wanted=is_wanted)
    slopes = each_on_host(pull, (problem.without_progress(), of_point, of_loss), like)
    return jax.tree.unflatten(layout, slopes)


def _pull_back(
    problem: FitProblem, of_point: Any, of_loss: Any, is_wanted: tuple[bool, ...]
) -> Any:
    """The gradient of of_point · estimate + of_loss × loss, in the leaves that are wanted."""
    leaves = jax.tree.leaves(problem)
    wanted = [a if flag else None for a, flag in zip(leaves, is_wanted, strict=True)]
    unknown = jax.tree.map(lambda a: np.nan * a, wanted)
    try:  # The fit is made again, as what it has analysed cannot pass through `jit`.
        estimator, limits, start, _, settings = problem.analysed()
        ending = estimator.minimise(start, limits, settings)
    except DomainError:
        return unknown
    if ending.run.cause != Cause.NONE:
        return unknown
    # A short form's correlation has no effect once its variance is 0, and nothing depends on it.
    is_owned = np.arange(start.size) >= problem.estimator.laws.given.start.size
    if (ending.inverse.unidentified & ~(is_owned & ending.mixed.optional["vanished"])).any():
        return unknown
    marginal, _, point, *_ = ending.mixed.problem
    outer = marginal.integral.joint.outer
    found, slopes = marginal.at(point), _DataSlopes(problem, marginal, is_wanted)
    pulled = of_point @ found.lift
    inner = found.joint.among_all(found.factor.solve(of_point[found.joint.inner]))
    total = slopes.at(point, of_loss, inner)
    pressure = pulled + of_loss * marginal.gradient(point)

    # The covariance is that of a Hessian from rough differences, so its solution is refined.
    covariance, residual = ending.mixed.frame @ ending.mixed.frame.T, pulled
    least = _SOLVED * np.sqrt(abs(pulled @ covariance @ pulled))
    for _ in range(_MAX_REFINEMENTS):
        v = covariance @ residual
        if not (length := np.sqrt(abs(v @ residual))) > least:
            break
        change = 0.0
        for sign in 1, -1:
            moved, weight = point + sign * _STEP * v / length, -sign * length / (2 * _STEP)
            if marginal.integral.at(moved) is None:
                return unknown
            total = jax.tree.map(np.add, total, slopes.at(moved, weight, 0 * inner))
            change += weight * marginal.gradient(moved)
        pressure, residual = pressure + change, residual + change

    # A parameter that is fixed or on a bound moves with its start or with that bound.
    held, sides = np.zeros(start.size), ending.sides * ~ending.mixed.optional["vanished"]
    held[outer] = pressure
    direct = jax.tree.map(lambda _: 0.0, problem)
    if limits is not None:
        ends = type(limits)(held * (sides < 0), held * (sides > 0), 0.0)
        direct = direct._replace(limits=ends, start=held * limits.is_fixed)
    return [a if a is None else a + b for a, b in zip(total, jax.tree.leaves(direct), strict=True)]


class _DataSlopes:
    """Gradients of the marginal loss in the problem's arrays, at given outer parameters."""

    def __init__(self, problem: FitProblem, marginal: Marginal, is_wanted: tuple[bool, ...]):
        self._marginal, joint = marginal, marginal.integral.joint
        self._colours = _colours(joint)
        leaves, layout = jax.tree.flatten(problem)
        # The kernels see only arrays, so that their traces serve every fit of this model.
        numbered = jax.tree.unflatten(layout, range(len(leaves))).estimator
        places, self._layout = jax.tree.flatten((numbered.terms, numbered.law))
        self._leaves, self._is_wanted, self._places = leaves, is_wanted, places

    def at(self, outer: np.ndarray, weight: float, inner: np.ndarray) -> list[Any]:
        """The gradient of weight × the marginal loss − inner · the joint loss's gradient."""
        found = self._marginal.integral.at(outer)
        assert found is not None
        joint, (slopes, gradient), point = found.joint, found.slopes(), found.mode.point
        inner = inner + weight * joint.among_all(found.factor.solve(gradient[joint.inner]))
        paired = joint.block.matrix(slopes.values / joint.block.multiplicity) @ self._colours
        left, right = (
            joint.among_all(np.hstack([own, slopes.frame])) for own in (self._colours, paired)
        )
        total = self._gradient(
            _at_mode, point, inner, left, weight * right, weight * slopes.precision, weight
        )
        for points, *weights in slopes.nodes:
            own = self._gradient(_at_nodes, points, *weights)
            total = jax.tree.map(lambda a, b: a + weight * b, total, own)
        return total

    def _gradient(self, function: Any, *arrays: Any) -> list[Any]:
        own = jax.tree.unflatten(self._layout, [self._leaves[i] for i in self._places])
        chosen = tuple(self._is_wanted[i] for i in self._places)
        prior = self._marginal.integral.joint.structure.prior
        found = dict(
            zip(self._places, _gradient(function, own, chosen, prior, *arrays), strict=True)
        )
        return [
            np.asarray(found.get(i, 0 * leaf)) if flag else None
            for i, (leaf, flag) in enumerate(zip(self._leaves, self._is_wanted, strict=True))
        ]


def _colours(joint: Joint) -> np.ndarray:
    """Columns of 0s and 1s that part the inner parameters, so that no two in one are coupled.

    For a matrix W on the Hessian's pattern, trace(W H) is then the sum of cᵀ H W c over them.
    """
    block = joint.block
    chosen = block.interior[0]
    labels = block.among(chosen)[0].components()
    order = np.argsort(labels, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    count = ranks.max(initial=-1) + 1
    check_size(joint.size, count, "The derivative of coupled effects", "Use fewer crossed levels.")
    colours = np.zeros((block.size, count))
    colours[chosen[order], ranks] = 1
    return colours


@lazy_jit
def _gradient(function: Any, data: Any, is_wanted: tuple[bool, ...], *rest: Any) -> list[Any]:
    leaves, layout = jax.tree.flatten(data)
    wanted, others = eqx.partition(leaves, list(is_wanted))

    def value(wanted: list[Any]) -> Array:
        terms, law = jax.tree.unflatten(layout, eqx.combine(wanted, others))
        return function(terms, eqx.tree_at(lambda p: p.function, rest[0], law), *rest[1:])

    return jax.grad(value)(wanted)


def _joint_loss(
    rows: Any, prior: Prior, point: Array, of_rows: Any = 1, of_terms: Any = 1
) -> Array:
    losses = rows.losses(point, rows.table.whole())
    return jnp.sum(of_rows * losses) + jnp.sum(of_terms * prior.terms(point))


def _at_nodes(terms: Any, prior: Prior, *nodes: Array) -> Array:
    return jax.vmap(partial(_joint_loss, terms[0], prior))(*nodes).sum()


def _at_mode(
    terms: Any,
    prior: Prior,
    point: Array,
    inner: Array,
    left: Array,
    right: Array,
    of_precision: Array,
    of_penalty: Array,
) -> Array:
    """Σ leftᵀ H right − inner · gradient + of_precision · precision + of_penalty × penalty."""
    loss = partial(_joint_loss, terms[0], prior)

    @jax.checkpoint
    def curvature(pair: tuple[Array, Array]) -> Array:
        return directional(directional(loss, pair[0]), pair[1])(point)

    total = jax.lax.map(curvature, (left.T, right.T)).sum() - directional(loss, inner)(point)
    total += jnp.sum(of_precision * prior.function(point).precision)
    return total + of_penalty * sum(penalty.loss(point) for penalty in terms[1:])
