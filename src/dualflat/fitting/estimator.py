"""The pipeline that `fit` and `least_squares` share: minimise, and find the standard errors.

An estimator is an objective whose minimum is the estimate. `estimate` solves it over flat
parameters, and then gives the result the user's shape, its message and its derivatives. To
*certify* a minimum is to run the solver's convergence test on it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from dualflat.data.parameters import Labels, Parameters
from dualflat.data.rows import row_kernel
from dualflat.distributions import Normal
from dualflat.fitting.active_set import bounded_ending
from dualflat.fitting.bias import Firth, JeffreysPenalised, with_mixture_connection
from dualflat.fitting.bounds import Bounded, Limits
from dualflat.fitting.conclusion import (
    Endpoint,
    Mixed,
    Statistics,
    conclude,
    dense_sandwich,
    shaped,
)
from dualflat.fitting.covariance import Covariance, Source
from dualflat.fitting.derivatives import (
    DIFFERENTIATED,
    Anchor,
    dense_minimum,
    with_lazy_derivatives,
)
from dualflat.fitting.explain import explain_cause
from dualflat.fitting.profile import Optimum
from dualflat.fitting.questions.bootstrap import Refitting
from dualflat.fitting.result import FitData, Result
from dualflat.fitting.small_sample import of_normal_response
from dualflat.fitting.terms import RowSum
from dualflat.fitting.warm_start import warmed_up
from dualflat.metrics import DenseMetric, Inverse
from dualflat.numerics.arrays import on_host
from dualflat.numerics.batches import lazy_vmap
from dualflat.numerics.control import device_put, is_concrete, select, when
from dualflat.numerics.errors import check_size
from dualflat.numerics.linalg import matmul, namespace
from dualflat.solve.driver import Method, Run, check_max_steps, check_observable, solve, start_for
from dualflat.solve.implicit import constant
from dualflat.solve.methods.levenberg_marquardt.method import (
    LevenbergMarquardt,
    SampleSpaceMarquardt,
)
from dualflat.solve.objective import Form, Objective, Sum
from dualflat.solve.results import deliver, has_failed, stacked_path
from dualflat.solve.status import Cause, code

_REMEDY = "For a problem of this size, use `minimize` or `natural_gradient`."


class Settings(NamedTuple):
    """The user's options for the search and for the standard errors."""

    max_steps: int
    progress: bool
    geodesic: bool
    reduce_bias: bool
    sandwich: bool
    on_step: Callable[[Array], None] | None = None
    """A function that is called with the flat parameters after each step."""

    def solve(self, method: Method, start: Any) -> tuple[Run, Any]:
        """Run a method with these options, and return the run and the inverse of its metric."""
        on_step = self.on_step
        observe = None if on_step is None else lambda state: on_step(method.parameters_in(state))
        return solve(
            method, start, max_steps=self.max_steps, progress=self.progress, observe=observe
        )


class FitProblem(NamedTuple):
    """Everything that an estimate depends on."""

    estimator: Any
    limits: Limits | None
    start: Array
    clusters: Array | None
    settings: Settings

    def without_progress(self) -> "FitProblem":
        """Return the same problem with no progress bar or iterates, for a fit that is repeated."""
        return self._replace(settings=self.settings._replace(progress=False, on_step=None))

    def analysed(self) -> "FitProblem":
        """Return a concrete problem with NumPy arrays, and with the estimator that solves it."""
        problem = self._replace(limits=jax.device_get(self.limits), start=np.asarray(self.start))  # type: ignore[arg-type]
        return problem._replace(estimator=self.estimator.analysed(problem))


class FlatFit(NamedTuple):
    """A result over flat parameters, with what its intervals and its derivatives will need."""

    result: Result
    dispersion: ArrayLike = 1.0
    """The factor from the inverse metric to the covariance, such as the residual variance."""
    anchor: Anchor | None = None
    mixed: Mixed | None = None


def solve_problem(problem: FitProblem) -> FlatFit:
    """Minimise the objective, certify the minimum, and compute the standard errors."""
    estimator, limits, start, clusters, settings = problem
    ending = estimator.minimise(start, limits, settings)
    is_robust = settings.sandwich and ending.certified
    robust = estimator.sandwich(ending, clusters) if is_robust else None
    result, dispersion = conclude(ending, robust, clusters)
    if _has_normal_errors(problem) and ending.mixed is None and ending.certified:
        rows, inverse = estimator.terms[0], ending.inverse
        scale = of_normal_response(rows, ending.point, inverse.diagonal, inverse.rank)
        result = replace(result, optional=result.optional | {"small_sample": device_put(scale)})
    return FlatFit(result, dispersion, Anchor.of(ending), ending.mixed)


def _has_normal_errors(problem: FitProblem) -> bool:
    """Return whether the fit is by plain maximum likelihood, of a normal response."""
    rows, settings = problem.estimator.terms[0], problem.settings
    is_plain = problem.estimator.is_maximum_likelihood and not (
        settings.sandwich or settings.reduce_bias
    )
    return (
        is_plain
        and isinstance(rows, RowSum)
        and type(rows.observation.model.output_shapes) is Normal
    )


_solve_traced = lazy_vmap(solve_problem)


class Estimator(Sum):
    """An objective whose minimum is an estimate: a term for the data, and perhaps a `Penalty`.

    This class fits a likelihood with dense linear algebra. Its subclasses and `SparseEstimator`
    replace some of its methods, and share the rest of the pipeline.
    """

    solver: ClassVar[type[LevenbergMarquardt]] = LevenbergMarquardt

    @property
    def route(self) -> str:
        """The name of the linear algebra, for `Result.route`."""
        return "dense"

    def check_memory(self, dimension: int) -> None:
        """Refuse a problem whose metric would be too large."""
        check_size(dimension, dimension, "The metric", _REMEDY)

    def analysed(self, problem: FitProblem) -> Any:
        """Return the estimator for a concrete problem. A mixed model finds its groups here."""
        return self

    def with_rows(self, rows: RowSum) -> Any:
        """Return the same estimator for other rows."""
        return replace(self, terms=(rows, *self.terms[1:]))

    def solve_traced(self, problem: FitProblem) -> FlatFit:
        """Solve a problem under `jit` or `vmap`."""
        return _solve_traced(problem)

    def differentiable(self, problem: FitProblem, solved: FlatFit) -> Result:
        """Return the solved result, with its derivatives in the problem's traced arrays."""
        result, (_, limits, start, _, settings) = solved.result, problem
        verdict = result.cause, result.is_identified
        arguments = self, limits, start, solved.anchor, *verdict, settings.reduce_bias
        return with_lazy_derivatives(result, arguments, formulas=dense_minimum)

    def minimise(self, start: Array, limits: Limits | None, settings: Settings) -> Endpoint:
        """Run the solver, from a warm start if there is one, and then Firth's method if asked."""
        objective, z = (self, start) if limits is None else Bounded.of(self, limits, start)
        method, data = self.solver(objective, geodesic=settings.geodesic), self.terms[0]

        def with_rows(rows: RowSum) -> Objective:
            other = self.with_rows(rows)
            return Bounded(other, objective.chart) if isinstance(objective, Bounded) else other

        has_rows = namespace(z) is np and isinstance(data, RowSum)
        warm_starts = warmed_up(method, z, data, with_rows) if has_rows else []
        # A start that is fitted to a sample of the rows may be impossible for the other rows.
        for attempt, point in [*warm_starts, (method, z)]:
            run, inverse = settings.solve(attempt, point)
            if not is_concrete(run) or run.cause != Cause.BAD_START:
                break
        if inverse is not None and settings.reduce_bias:
            point = select(run.cause == Cause.NONE, run.state.point, z)
            run, inverse = settings.solve(Firth(self, with_mixture_connection(self)), point)
        if inverse is None:  # After Ctrl-C.
            return Endpoint.of(objective, run, inverse)
        if isinstance(objective, Bounded):
            certified = bounded_ending(objective, run, inverse)
        else:
            certified = Endpoint.of(objective, run, inverse)
        return certified.on_active_set()._replace(certified=certified)

    def sandwich(self, ending: Endpoint, clusters: Array | None) -> Covariance:
        """Return the robust covariance, for an integer code of each row's cluster if any."""
        return dense_sandwich(ending, clusters)

    @property
    def observations(self) -> tuple[Any, Any]:
        """The number of observations, and their total weight."""
        table = self.terms[0].table
        return table.count, table.total

    @property
    def information(self) -> Source:
        """Whether the data's metric is the expected information or the observed."""
        return self.terms[0].information

    @property
    def is_maximum_likelihood(self) -> bool:
        return len(self.terms) == 1

    @row_kernel
    def score_products(self, point: Array, frame: Array) -> Array:
        return self.terms[0].score_products(point, frame)

    @row_kernel
    def leverage_products(self, point: Array, frame: Array) -> Array:
        return self.terms[0].leverage_products(point, frame)

    def statistics(self, point: Array, loss: Array, inverse: Inverse) -> Statistics:
        """Return the log-likelihood and the effective number of parameters at the estimate."""
        if len(self.terms) == 1:
            return Statistics(-loss, inverse.rank)
        # The effective number is tr(F (F + P)⁻¹), for the information F and the prior's Hessian P.
        penalty, _, curvature = self.penalty(point)
        return Statistics(penalty - loss, inverse.rank - self._trace(curvature, inverse))

    @row_kernel
    def penalty(self, point: Array) -> tuple[Array, Array, Array]:
        """Return the penalty's loss, gradient and Hessian."""
        loss, gradient, metric, *_ = self.terms[1].expand(point, "matrix")
        return loss, gradient, metric.dense()

    def _trace(self, curvature: Array, inverse: Inverse) -> Array:
        """Return the trace of the penalty's Hessian times the metric's inverse."""
        assert inverse.frame is not None
        return (inverse.frame * matmul(curvature, inverse.frame)).sum()


class SampleSpaceEstimator(Estimator):
    """The estimator for more parameters than samples. A penalty's Hessian must be diagonal."""

    solver: ClassVar[type[LevenbergMarquardt]] = SampleSpaceMarquardt

    @property
    def route(self) -> str:
        return "sample space"

    def form(self, *, robust: bool) -> Form:
        return "rows"

    def check_memory(self, dimension: int) -> None:
        check_size(self.terms[0].samples, dimension, "The Jacobian", _REMEDY)

    def minimise(self, start: Array, limits: Limits | None, settings: Settings) -> Endpoint:
        if settings.sandwich:
            raise ValueError("Sandwich errors need at least as many observations as parameters.")
        return super().minimise(start, limits, settings)

    @row_kernel
    def penalty(self, point: Array) -> tuple[Array, Array, Array]:
        """Return the penalty's loss and gradient, and the diagonal of its Hessian."""
        loss, gradient, metric, *_ = self.terms[1].expand(point, "rows")
        return loss, gradient, metric.diagonal()

    def _trace(self, curvature: Array, inverse: Inverse) -> Array:
        return (curvature * inverse.diagonal).sum()


class MEstimator(Estimator):
    """The estimator for a loss that is no likelihood. Its standard errors are the sandwich's."""

    @property
    def is_maximum_likelihood(self) -> bool:
        return False

    def minimise(self, start: Array, limits: Limits | None, settings: Settings) -> Endpoint:
        ending = super().minimise(start, limits, settings)
        return ending if ending.certified is None else _checked_for_kink(ending, limits)

    def statistics(self, point: Array, loss: Array, inverse: Inverse) -> Statistics:
        return Statistics(np.nan * loss, None)


def estimate(
    estimator: Any,
    parameters: Parameters,
    *,
    explain: Callable[[Result, Any], str] = explain_cause,
    present: Callable[[Result, Parameters], Result] = shaped,
    columns: Labels = (),
    responses: Array | None = None,
    limits: Limits | None = None,
    clusters: Any = None,
    sandwich: bool = False,
    geodesic: bool = True,
    reduce_bias: bool = False,
    max_steps: int = 1000,
    iterates: bool = False,
    progress: bool = False,
    throw: bool = True,
) -> Result:
    """Solve an estimator, and return the user's result or raise its failure.

    The options that are not listed here are those of `fit`.

    Args:
        estimator: The objective.
        parameters: The flat start, and the user's shape for it.
        explain: The function that puts a failure into words.
        present: The function from a result over flat parameters to the one that the user gets.
        columns: The column names of the data frames in `x`.
        responses: A checksum of the responses, by which `likelihood_ratio` compares two fits' data.
        limits: The bounds and the fixed parameters.
        clusters: An integer code for each row.
    """
    if isinstance(data := estimator.terms[0], RowSum) and not data.observation.is_likelihood:
        estimator, sandwich = MEstimator(estimator.terms, estimator.dtype), True
    sandwich |= clusters is not None
    if reduce_bias:
        with_mixture_connection(estimator)  # This refuses some responses, before any time is spent.
    flags: Any = map(bool, (progress, geodesic, reduce_bias, sandwich))
    settings = Settings(check_max_steps(max_steps), *flags)
    given = FitProblem(estimator, limits, parameters.start, clusters, settings)
    problem = constant(given)  # The steps are not differentiated. The estimate is, further down.
    problem = problem._replace(start=start_for(problem, problem.start, throw))
    visited = [problem.start]
    with np.errstate(all="ignore"):
        if namespace(problem.start) is np:
            problem = problem.analysed()
            watched = settings._replace(on_step=visited.append if iterates else None)
            result, dispersion, anchor, mixed = solve_problem(problem._replace(settings=watched))
        else:
            check_observable(iterates)
            result, dispersion, anchor, mixed = problem.estimator.solve_traced(problem)
        count = estimator.observations[0]
        flat = replace(
            result,
            observations=int(count) if is_concrete(count) else count,
            optional=result.optional | ({} if responses is None else {"responses": responses}),
            columns=columns,
            route=estimator.route,
            is_maximum_likelihood=estimator.is_maximum_likelihood
            and not (reduce_bias or clusters is not None),
        )
        message = mixed.message if mixed else ""
        if has_failed(flat) and not message:
            # Traced data are unreadable.
            explain = explain if is_concrete(given) else explain_cause
            message = explain(shaped(flat, parameters), problem.estimator)
    result = present(replace(flat, message=message), parameters)
    if iterates:

        def presented(point: Array) -> PyTree:
            return eqx.filter(present(replace(flat, params=point), parameters).params, eqx.is_array)

        result = replace(result, iterates=stacked_path([*visited, flat.params], presented))
    result = deliver(result, throw)
    if throw and mixed and mixed.objection:
        raise mixed.objection
    if not is_concrete(given):  # The call may be under `grad`.
        differentiable = estimator.differentiable(given, FlatFit(flat, anchor=anchor))
        differentiable = present(differentiable, parameters)
        result = replace(result, **{name: getattr(differentiable, name) for name in DIFFERENTIATED})
    if anchor is None or (reduce_bias and anchor.frame is None):
        return result

    # The result keeps its problem, for profiles, predictions and the bootstrap.
    def refit(rows: RowSum) -> Result:
        """Repeat the fit on other rows, for the bootstrap."""
        start = parameters.start if mixed else flat.params  # A mixed fit makes its own start.
        other = FitProblem(estimator.with_rows(rows), limits, start, None, settings)
        with np.errstate(all="ignore"):
            refitted = solve_problem(other.without_progress().analysed()).result
        return deliver(present(refitted, parameters), throw=False)

    point, objective = on_host(flat.params), problem.estimator
    if reduce_bias and anchor.frame is not None:
        objective = JeffreysPenalised(objective, with_mixture_connection(objective), anchor.frame)
    optimum = mixed.problem if mixed else Optimum(objective, problem.limits, point, dispersion)
    refitting = Refitting(estimator.terms[0], point, refit, settings.progress)
    return result.keeping(FitData(optimum, refitting, mixed and mixed.conditional))


def _checked_for_kink(ending: Endpoint, limits: Limits | None) -> Endpoint:
    """Return the ending, with the cause `KINK` if the loss is only piecewise linear there.

    At a smooth minimum, a direction with no curvature changes no row's loss. If the rows' scores
    span more directions than the Hessian does, a kink holds the estimate, as at a median.
    """
    estimator, point, _, inverse, sides, _, run, *_ = ending

    def has_more_slopes() -> Array:
        is_free = (sides == 0) & (limits is None or ~limits.is_fixed)
        axes = namespace(point).diag(is_free.astype(point.dtype))
        rank = DenseMetric(estimator.score_products(point, axes)).invert().rank
        return rank + abs(sides).sum() > inverse.rank

    # With no curvature, Newton's step is endless, and can pass for a runaway or for rounding.
    has_ended = (run.cause == Cause.NONE) | (run.cause == Cause.RUNAWAY)
    is_suspect = (has_ended | (run.cause == Cause.ROUNDING)) & inverse.unidentified.any()
    is_kinked = when(is_suspect, has_more_slopes, is_suspect)
    cause = select(is_kinked, code(Cause.KINK, point), run.cause)
    return ending._replace(run=run._replace(cause=cause))
