"""From the point at which a fit has ended to its result: estimates, covariance and criteria."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dualflat.data.parameters import Parameters
from dualflat.fitting.bounds import Bounded
from dualflat.fitting.covariance import (
    Covariance,
    ImplicitCovariance,
    Product,
    RootCovariance,
    Source,
)
from dualflat.fitting.faces import active_face
from dualflat.fitting.profile import Optimum
from dualflat.fitting.result import Result
from dualflat.fitting.sandwich import sandwich_covariance
from dualflat.metrics import DenseMetric, Inverse
from dualflat.numerics.arrays import on_host
from dualflat.numerics.batches import run_on_host_if
from dualflat.numerics.control import device_put, is_concrete, select, when
from dualflat.numerics.linalg import matmul, namespace
from dualflat.solve.driver import Run
from dualflat.solve.methods.levenberg_marquardt.survey import inverse_metric
from dualflat.solve.objective import Objective
from dualflat.solve.results import shared_fields
from dualflat.solve.status import Cause


class Statistics(NamedTuple):
    """What the information criteria and the covariance need, beside the inverse metric."""

    log_likelihood: ArrayLike
    spent: Any
    """The effective number of parameters, or `None` if the loss is not a likelihood."""
    dispersion: ArrayLike = 1.0
    """The factor by which the inverse metric becomes the covariance."""
    freedom: ArrayLike = np.inf
    """The degrees of freedom with which that factor is known."""
    gain: ArrayLike = 0.0
    """The amount that the information criteria add to the log-likelihood. It is 0 unless the
    likelihood integrates over directions that they count as parameters, such as a spline's linear
    part."""


class Mixed(NamedTuple):
    """What a fit with random effects adds to its `Endpoint`."""

    statistics: Statistics
    problem: Optimum
    """The marginal likelihood and its maximum, for profile intervals."""
    frame: Any
    """A square root of the covariance of the parameters that are not integrated out."""
    optional: dict[str, Any]
    """Further entries for `Result.optional`."""
    message: str
    """Why the fit failed, if the reason is peculiar to random effects."""
    objection: Exception | None
    """The error for a fit that has converged, but that cannot tell its variances apart."""
    conditional: Any = None
    """The random effects' distribution given the data, if the fit has converged."""


class Endpoint(NamedTuple):
    """The point at which a fit has ended, with the inverse metric there.

    `point`, `direction`, `inverse` and `sides` are in the user's flat parameters. `objective`,
    `run` and `frame` are in the solver's coordinates, which differ if the fit has bounds.
    """

    estimator: Any
    point: Array
    direction: Array
    inverse: Inverse
    sides: Array
    """For each parameter, −1 on an active lower bound, 1 on an active upper bound, and otherwise
    0."""
    objective: Any
    run: Run
    frame: Any
    """A square root of the inverse metric, or `None` if it is too large."""
    product: Product | None = None
    """The inverse metric as a linear map, if `frame` is `None`."""
    certified: "Endpoint | None" = None
    """The endpoint that the convergence test saw, before `on_active_set`. `None` after Ctrl-C."""
    mixed: "Mixed | None" = None

    @property
    def is_known(self) -> Array:
        """For each parameter, whether it has a standard error."""
        return (self.run.cause == Cause.NONE) & ~self.inverse.unidentified

    @property
    def loss(self) -> Array:
        """The loss at `point`, which may lie on bounds that the run stopped just short of."""
        last = self.run.state.loss
        if self.mixed is not None or not isinstance(self.objective, Bounded):
            return last
        loss = when(self.sides.any(), lambda: self.estimator.loss(self.point), last)
        return select(namespace(loss).isfinite(loss), loss, last)

    @property
    def statistics(self) -> Statistics:
        if self.mixed is not None:
            return self.mixed.statistics
        return self.estimator.statistics(self.point, self.loss, self.inverse)

    @classmethod
    def of(cls, objective: Objective, run: Run, inverse: Inverse | None) -> "Endpoint":
        """Convert a finished run, and the inverse of its metric, to the user's flat parameters."""
        z = run.state.point
        xp = namespace(z)
        is_bounded = isinstance(objective, Bounded)
        estimator: Any = objective.objective if isinstance(objective, Bounded) else objective
        frame: Any = xp.full((z.size, 1), xp.nan, z.dtype) if inverse is None else inverse.frame
        if inverse is None:  # After Ctrl-C.
            inverse = Inverse(xp.nan * z, frame, xp.int32(0), xp.ones(z.size, bool))
        elif (
            frame is not None
            and estimator.information == "observed"
            and (is_bounded or len(estimator.terms) > 1)
        ):
            # The data's Hessian alone need not be definite here, and then it is not the metric.
            frame = matmul(frame, _whitening(objective, z, frame))
            inverse = inverse._replace(frame=frame, diagonal=xp.sum(frame**2, axis=1))
        direction = run.state.direction * (run.cause != Cause.NONE)
        sides = xp.zeros(z.size, xp.int32)
        if not isinstance(objective, Bounded):
            return cls(estimator, z, direction, inverse, sides, objective, run, inverse.frame)

        _, point, slope, _, is_fixed = objective.at(z)
        limits = objective.chart.limits
        sides = objective.sides(z, inverse.diagonal) * (run.cause == Cause.NONE)
        point = limits.on_sides(sides, point)
        free = xp.where(sides == 0, slope, 0)
        frame = None if frame is None else free[:, None] * frame
        rank = inverse.rank - is_fixed.sum().astype(xp.int32)
        converted = Inverse(free**2 * inverse.diagonal, frame, rank, inverse.unidentified)
        return cls(
            estimator, point, slope * direction, converted, sides, objective, run, inverse.frame
        )

    def on_active_set(self) -> "Endpoint":
        """Return the endpoint with parameters fixed on active bounds, and other bounds ignored.

        The coordinates of the bounds add a term to the metric that is 0 only at the exact optimum.
        What is left of it would give dependent parameters a standard error, and spoil those of
        nearly dependent ones.
        """
        if not isinstance(self.objective, Bounded):
            return self
        inside = self.objective.point_for_errors(self.run.state.point, self.sides, self.point)
        face = active_face(self.objective, inside, self.sides, self.run.cause == Cause.NONE)
        (held, z), sides = face.held(self.objective), face.sides
        on_face = self.objective.chart.limits.on_sides(sides, face.point)
        point = select((sides == self.sides).all(), self.point, on_face)
        run = self.run._replace(state=self.run.state._replace(point=z))
        ending = self.of(held, run, face.inverse)
        rank = ending.inverse.rank + (count := abs(sides).sum(dtype=np.int32))
        if self.estimator.information == "expected":  # A Hessian may be flat across a bound.
            may_depend = (count > 1) | ((count > 0) & ending.inverse.unidentified.any())
            rank = run_on_host_if(may_depend, _rank_with_sides, (held, z, sides), rank)
        inverse = ending.inverse._replace(rank=rank)
        return ending._replace(point=point, direction=self.direction, inverse=inverse, sides=sides)


def _rank_with_sides(held: Bounded, z: Array, sides: Array) -> Array:
    """Return the rank with the parameters on their bounds set free, since they may be dependent."""
    limits = replace(held.chart.limits, is_fixed=held.chart.limits.is_fixed & (sides == 0))
    rank = inverse_metric(*Bounded.of(held.objective, limits, held.at(z)[1])).rank
    return rank - limits.is_fixed.sum(dtype=np.int32)


def _whitening(objective: Objective, point: Array, frame: Array) -> Array:
    """Return the matrix T for which frame @ T is orthonormal in the loss's Hessian."""
    xp = namespace(point)
    return DenseMetric(objective.hessian(point, frame) + xp.diag(~frame.any(axis=0))).frame()


def dense_sandwich(ending: Endpoint, clusters: Any) -> Covariance:
    """Return the sandwich covariance of a dense fit, by rows or by `clusters`."""
    # The bread is the observed Hessian: the Fisher metric equals it only if the model is right.
    whitening = _whitening(ending.objective, ending.run.state.point, ending.frame)
    estimator, point, _, inverse, *_ = ending
    frame: Any = inverse.frame
    bread = matmul(whitening, whitening.T)
    covariance = sandwich_covariance(estimator, point, frame, bread, clusters, ending.is_known)
    if clusters is None:
        freedom = ending.statistics.freedom
        covariance = replace(
            covariance, degrees_of_freedom=namespace(point).asarray(freedom, point.dtype)
        )
    return device_put(covariance)


def _model_covariance(ending: Endpoint, dispersion: Any, freedom: Any) -> Covariance:
    """Return the model-based covariance: the inverse metric times the dispersion."""
    xp, dtype, frame = namespace(ending.point), ending.point.dtype, ending.inverse.frame
    variances = (dispersion * ending.inverse.diagonal).astype(dtype)
    is_known = ending.is_known & ~xp.isnan(dispersion)
    variances, is_known, freedom = device_put((variances, is_known, xp.asarray(freedom, dtype)))
    source: Source = "observed" if ending.mixed else ending.estimator.information
    fields = variances, is_known, freedom, source
    if frame is not None:
        return RootCovariance(*fields, device_put((xp.sqrt(dispersion) * frame).astype(dtype)))
    implicit = ImplicitCovariance(*fields)
    return implicit if ending.product is None else implicit.with_product(ending.product)


def conclude(
    ending: Endpoint, sandwich: Covariance | None, clusters: Array | None
) -> tuple[Result, ArrayLike]:
    """Return the result over flat parameters, and the dispersion that scales its covariance.

    Args:
        ending: Where the fit has ended.
        sandwich: The covariance for intervals and tests, in place of the model-based one.
        clusters: The rows' clusters. A fit that has them gets no information criteria, and no
            model-based covariance beside the sandwich.
    """
    estimator, point, direction, inverse, sides, objective, run, *_ = ending
    xp, mixed = namespace(point), ending.mixed
    log_likelihood, count, dispersion, freedom, gain = ending.statistics
    trusts_model = count is not None and clusters is None
    count = count if trusts_model else log_likelihood * xp.nan
    numbers = {
        "params": point,
        "direction": direction,
        "loss": ending.loss,
        "log_likelihood": log_likelihood,
        "aic": 2 * (count - log_likelihood - gain),
        "bic": count * xp.log(estimator.observations[1]) - 2 * (log_likelihood + gain),
    }
    fields = device_put(jax.tree.map(lambda a: a.astype(estimator.dtype), numbers))
    optional: dict[str, object] = {"sides": sides} if isinstance(objective, Bounded) else {}
    model_based = partial(_model_covariance, ending, dispersion, freedom)
    if sandwich is not None and trusts_model:
        optional["model_based"] = model_based()
    result = Result(
        **shared_fields(run) | fields,
        uncertainty=model_based() if sandwich is None else sandwich,
        optional=optional | (mixed.optional if mixed else {}),
        rank=int(inverse.rank) if is_concrete(inverse) else inverse.rank,
        is_identified=~inverse.unidentified,
    )
    return result, dispersion


def shaped(result: Result, parameters: Parameters) -> Result:
    """Return a result over flat parameters in the shape of the user's parameters."""
    params, direction = (
        device_put(parameters.unravel(on_host(flat))) for flat in (result.params, result.direction)
    )
    params = eqx.combine(params, parameters.fixed)
    return replace(result, params=params, direction=direction, labels=parameters.labels)
