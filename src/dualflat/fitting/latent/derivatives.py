"""Reverse-mode derivatives of a mixed model's estimate in its data, by implicit differentiation.

The estimate θ solves g(θ, data) = 0, for the gradient g of the marginal loss. So a cotangent c of θ
pulls back to −vᵀ ∂g/∂data, where v solves Hessian v = c. That mixed derivative is a central
difference, along v, of the marginal loss's exact gradient in the data.

At fixed θ, the marginal loss changes with the data as a weighted sum of the joint loss and its
first two derivatives does. The weights are the `Cotangents` that also give g.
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
_TOLERANCE = 1e-5
"""The relative error to which v is refined. Each refinement costs two gradients in the data."""


@eqx.filter_custom_vjp
def mixed_minimum(problem: FitProblem, minimum: tuple[Array, Array]) -> tuple[Array, Array]:
    """Return `minimum`, the estimate and the loss, as differentiable functions of the problem."""
    return minimum


@mixed_minimum.def_fwd
def _forward(_perturbed: Any, problem: FitProblem, minimum: tuple[Array, Array]) -> Any:
    return minimum, None


@mixed_minimum.def_bwd
def _backward(
    _: None, cotangents: Any, perturbed: Any, problem: FitProblem, minimum: Any
) -> PyTree:
    of_point, of_loss = (
        jnp.zeros_like(value) if cotangent is None else cotangent
        for cotangent, value in zip(cotangents, minimum, strict=True)
    )
    is_wanted, (leaves, layout) = jax.tree.leaves(perturbed), jax.tree.flatten(problem)
    pull_back = partial(_pull_back, is_wanted=is_wanted)
    arguments = problem.without_progress(), of_point, of_loss
    gradients = each_on_host(pull_back, arguments, eqx.filter(leaves, is_wanted))
    return jax.tree.unflatten(layout, gradients)


def _pull_back(problem: FitProblem, of_point: Any, of_loss: Any, is_wanted: list[bool]) -> Any:
    """Return the gradient of `of_point` · estimate + `of_loss` × loss, in the wanted leaves.

    It is NaN if the fit has failed, or if its estimate is not unique.
    """
    unknown = jax.tree.map(lambda a: np.nan * a, eqx.filter(jax.tree.leaves(problem), is_wanted))
    try:  # The fit is made again, since its factorisations cannot pass through `jit`.
        estimator, limits, start, _, settings = problem.analysed()
        endpoint = estimator.minimise(start, limits, settings)
    except DomainError:
        return unknown
    if endpoint.run.cause != Cause.NONE:
        return unknown
    # A structure's correlation is arbitrary once its variance is 0, but nothing depends on it.
    at_limit = endpoint.mixed.optional["vanished"]
    is_added = np.arange(start.size) >= problem.estimator.random.given.start.size
    if (endpoint.inverse.unidentified & ~(is_added & at_limit)).any():
        return unknown

    # First hold the outer parameters, while the mode moves with the data.
    marginal, _, point, *_ = endpoint.mixed.problem
    evaluation, in_data = marginal.at(point), _DataGradient(problem, marginal, is_wanted)
    total = in_data(point, of_loss, evaluation.solve(of_point))
    residual = of_point @ evaluation.mode_jacobian
    of_outer = residual + of_loss * marginal.gradient(point)

    # Then let them move. The covariance is only roughly the Hessian's inverse, so v is refined.
    covariance = endpoint.mixed.frame @ endpoint.mixed.frame.T
    tolerance = _TOLERANCE * np.sqrt(abs(residual @ covariance @ residual))
    for _ in range(_MAX_REFINEMENTS):
        v = covariance @ residual
        if not (length := np.sqrt(abs(v @ residual))) > tolerance:
            break
        change = 0.0
        for sign in 1, -1:
            moved, weight = point + sign * _STEP * v / length, -sign * length / (2 * _STEP)
            if marginal.integral.at(moved) is None:
                return unknown
            total = jax.tree.map(np.add, total, in_data(moved, weight, np.zeros(start.size)))
            change += weight * marginal.gradient(moved)
        of_outer, residual = of_outer + change, residual + change

    # What is left belongs to parameters that are fixed or on a bound, which move with that value.
    direct = jax.tree.map(lambda _: 0.0, problem)
    if limits is not None:
        of_held, sides = np.zeros(start.size), endpoint.sides * ~at_limit
        of_held[evaluation.joint.outer] = of_outer
        of_limits = type(limits)(of_held * (sides < 0), of_held * (sides > 0), 0.0)
        direct = direct._replace(limits=of_limits, start=of_held * limits.is_fixed)
    return [a if a is None else a + b for a, b in zip(total, jax.tree.leaves(direct), strict=True)]


class _DataGradient:
    """The gradient of the marginal loss in the wanted leaves of a problem, at fixed θ."""

    def __init__(self, problem: FitProblem, marginal: Marginal, is_wanted: list[bool]):
        self._integral, self._colours = marginal.integral, _colouring(marginal.integral.joint)
        self._is_wanted, (self._leaves, layout) = is_wanted, jax.tree.flatten(problem)
        # Compiled code sees only the rows, the penalty and the effects' distribution, so that it
        # serves every fit of this model. `_read` has the indices of those leaves.
        numbered = jax.tree.unflatten(layout, range(len(self._leaves))).estimator
        self._read, self._layout = jax.tree.flatten((numbered.terms, numbered.arrays[0]))

    def __call__(self, outer: np.ndarray, weight: float, adjoint: np.ndarray) -> list[Any]:
        """Differentiate weight × the marginal loss − adjoint · the joint loss's gradient."""
        evaluation = self._integral.at(outer)
        assert evaluation is not None
        joint, (cotangents, gradient) = evaluation.joint, evaluation.partial_derivatives()
        adjoint = adjoint + weight * evaluation.solve(gradient)
        weighted = joint.block.matrix(cotangents.hessian / joint.block.multiplicity) @ self._colours
        left, right = (
            joint.embed(np.hstack([columns, cotangents.hessian_root]))
            for columns in (self._colours, weighted)
        )
        arrays = adjoint, left, weight * right, weight * cotangents.precision, weight
        total = self._gradient_of(_terms_at_mode, evaluation.mode.point, *arrays)
        for batch in cotangents.nodes:
            of_batch = self._gradient_of(_terms_at_nodes, *batch)
            total = jax.tree.map(lambda a, b: a + weight * b, total, of_batch)
        return total

    def _gradient_of(self, function: Any, *arrays: Any) -> list[Any]:
        """Return the gradient of `function(terms, prior, *arrays)`, as a list over all leaves."""
        data = jax.tree.unflatten(self._layout, [self._leaves[i] for i in self._read])
        is_wanted = tuple(self._is_wanted[i] for i in self._read)
        gradients = _gradient(
            function, data, is_wanted, self._integral.joint.structure.prior, arrays
        )
        by_number = dict(zip(self._read, gradients, strict=True))
        return [
            np.asarray(by_number.get(i, 0 * leaf)) if self._is_wanted[i] else None
            for i, leaf in enumerate(self._leaves)
        ]


def _colouring(joint: Joint) -> np.ndarray:
    """Return columns of 0s and 1s that partition the inner parameters into uncoupled sets.

    For a matrix W on the pattern of the Hessian H, trace(W H) is the sum of cᵀ H W c over those
    columns c. So it takes as many Hessian-vector products as the largest coupled set has members.
    """
    block = joint.block
    sparse = block.interior[0]
    components = block.among(sparse)[0].components()
    order = np.argsort(components, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(components[order], components[order])
    count = ranks.max(initial=-1) + 1
    check_size(joint.size, count, "The derivative of coupled effects", "Use fewer crossed levels.")
    colours = np.zeros((block.size, count))
    colours[sparse[order], ranks] = 1
    return colours


@lazy_jit
def _gradient(
    function: Any, data: Any, is_wanted: tuple[bool, ...], prior: Prior, arrays: tuple[Any, ...]
) -> list[Any]:
    """Differentiate `function` in the wanted leaves of `data`: the terms and `prior.function`."""
    leaves, layout = jax.tree.flatten(data)
    wanted, others = eqx.partition(leaves, list(is_wanted))

    def value(wanted: list[Any]) -> Array:
        terms, distribution = jax.tree.unflatten(layout, eqx.combine(wanted, others))
        return function(terms, eqx.tree_at(lambda p: p.function, prior, distribution), *arrays)

    return jax.grad(value)(wanted)


def _joint_loss(
    rows: Any, prior: Prior, point: Array, row_weights: Any = 1, term_weights: Any = 1
) -> Array:
    losses = rows.losses(point, rows.table.whole())
    return jnp.sum(row_weights * losses) + jnp.sum(term_weights * prior.terms(point))


def _terms_at_nodes(terms: Any, prior: Prior, *batch: Array) -> Array:
    """Return the joint loss, summed over quadrature nodes with their posterior weights."""
    return jax.vmap(partial(_joint_loss, terms[0], prior))(*batch).sum()


def _terms_at_mode(
    terms: Any,
    prior: Prior,
    point: Array,
    adjoint: Array,
    left: Array,
    right: Array,
    of_precision: Array,
    of_penalty: Array,
) -> Array:
    """Return tr(leftᵀ H right) − adjoint · gradient + of_precision · Q + of_penalty × penalty."""
    loss = partial(_joint_loss, terms[0], prior)

    @jax.checkpoint
    def curvature(pair: tuple[Array, Array]) -> Array:
        return directional(directional(loss, pair[0]), pair[1])(point)

    total = jax.lax.map(curvature, (left.T, right.T)).sum() - directional(loss, adjoint)(point)
    total += jnp.sum(of_precision * prior.function(point).precision)
    return total + of_penalty * sum(penalty.loss(point) for penalty in terms[1:])
