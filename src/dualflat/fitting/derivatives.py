"""Derivatives of a fit with respect to its data, weights, prior or bounds.

They come from the implicit function theorem at the optimum, and never from the solver's steps.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from dualflat.fitting.bias import adjusted_gradient
from dualflat.fitting.bounds import Bounded, Chart, Limits
from dualflat.fitting.conclusion import Endpoint
from dualflat.fitting.result import Result
from dualflat.metrics import Inverse
from dualflat.numerics.control import device_put
from dualflat.numerics.domains import poison
from dualflat.numerics.linalg import matmul
from dualflat.solve.implicit import as_root, following, with_unknown_slope
from dualflat.solve.objective import Objective
from dualflat.solve.status import Cause

DIFFERENTIATED = "params", "loss", "log_likelihood", "uncertainty", "aic", "bic", "optional"
"""The fields of a result that `with_derivatives` replaces."""


class Anchor(NamedTuple):
    """What the derivatives of a dense fit need of its optimum, in the solver's coordinates."""

    point: Array
    """The optimum."""
    origin: Array | None
    """The origin of the bounds' chart, or `None` if the fit has no bounds."""
    frame: Array | None
    """A square root of the inverse metric there, which preconditions the Hessian's solve."""
    inverse: Inverse

    @classmethod
    def of(cls, ending: Endpoint) -> "Anchor":
        certified = ending.certified or ending
        origin = (
            certified.objective.chart.origin if isinstance(certified.objective, Bounded) else None
        )
        return cls(certified.run.state.point, origin, certified.frame, ending.inverse)


def with_derivatives(result: Result, formulas: tuple[Array, ...]) -> Result:
    """Return a flat result whose fields keep their values, and take the derivatives of `formulas`.

    The formulas are those of the estimate, the loss and the log-likelihood. The derivatives of the
    other fields are NaN.
    """

    def unknown(leaf: Any) -> Any:
        return with_unknown_slope(leaf, formulas[0]) if eqx.is_inexact_array(leaf) else leaf

    fields = [getattr(result, name) for name in DIFFERENTIATED]
    fields = [*map(following, fields, formulas), *jax.tree.map(unknown, fields[3:])]
    return replace(result, **dict(zip(DIFFERENTIATED, fields, strict=True)))


@eqx.filter_custom_jvp
def with_lazy_derivatives(
    result: Result, arguments: PyTree, *, formulas: Callable[..., tuple[Array, ...]]
) -> Result:
    """Return `with_derivatives(result, formulas(*arguments))`, traced only when differentiated."""
    return result


@with_lazy_derivatives.def_jvp
def _(primals: Any, tangents: Any, *, formulas: Callable[..., Any]) -> Any:
    result, arguments = primals
    followed = lambda arguments: with_derivatives(result, formulas(*arguments))  # noqa: E731
    return eqx.filter_jvp(followed, (arguments,), (tangents[1],))


def dense_minimum(
    estimator: Any,
    limits: Limits | None,
    start: Array,
    anchor: Any,
    cause: Array,
    is_identified: Array,
    reduce_bias: bool,
) -> tuple[Array, Array, Array]:
    """Return the estimate, its loss and its log-likelihood, as differentiable functions.

    The `Anchor` is the known optimum, and `start` gives fixed parameters their values. The
    derivatives are NaN unless the fit has converged and every parameter is identified.
    """
    objective, z = estimator, device_put(anchor.point)
    if limits is not None:
        origin = jnp.where(limits.is_fixed, start, anchor.origin)
        objective = Bounded(estimator, Chart(limits, origin))
    frame = jnp.full((z.size, 1), jnp.nan) if anchor.frame is None else anchor.frame
    z = as_root(
        objective,
        z,
        poison(jnp.asarray(frame, z.dtype), (cause == Cause.NONE) & is_identified.all()),
        equation=adjusted_gradient if reduce_bias else _gradient,
        inverse=_inverse_adjusted_hessian if reduce_bias else _inverse_hessian,
    )
    point = z if limits is None else objective.at(z)[1]
    loss = estimator.loss(point)
    return point, loss, estimator.statistics(point, loss, anchor.inverse)[0]


def _gradient(objective: Objective, point: Array) -> Array:
    return objective.gradient(point)


def _inverse_adjusted_hessian(objective: Objective, point: Array, frame: Array) -> Array:
    """Return the inverse Jacobian of Firth's adjusted gradient, solved in the frame's basis."""
    slopes = jax.jacfwd(lambda z: adjusted_gradient(objective, point + matmul(frame, z)))(0 * point)
    return matmul(frame, jnp.linalg.solve(matmul(frame.T, slopes), frame.T))


def _inverse_hessian(objective: Objective, point: Array, frame: Array) -> Array:
    """Return the inverse Hessian, solved in the frame's basis, where it is well conditioned."""
    return matmul(frame, jnp.linalg.solve(objective.hessian(point, frame), frame.T))
