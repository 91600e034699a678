"""What `fit` and `least_squares` share: from an objective to a result, or to an error."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, cast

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
from dualflat.fitting.result import Kept, Result
from dualflat.fitting.small_sample import of_normal_response
from dualflat.fitting.terms import RowSum
from dualflat.fitting.warm_start import warmed_up
from dualflat.metrics import DenseMetric, Inverse
from dualflat.numerics.arrays import on_host
from dualflat.numerics.batches import lazy_vmap
from dualflat.numerics.control import device_put, is_concrete, select, when
from dualflat.numerics.errors import check_size
from dualflat.numerics.linalg import matmul, namespace
from dualflat.solve.driver import Run, check_max_steps, check_observable, solve, start_for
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
    """How the user wants a minimum to be sought."""

    max_steps: int
    progress: bool
    geodesic: bool
    reduce_bias: bool
    sandwich: bool
    iterates: list[Any] | None = None
    """A list that gets the flat parameters after each step."""

    def solve(self, method: Any, start: Any) -> tuple[Run, Any]:
        def observe(state: Any) -> None:
            cast(list, self.iterates).append(_parameters_in(method, state))

        watcher = None if self.iterates is None else observe
        return solve(
            method, start, max_steps=self.max_steps, progress=self.progress, observe=watcher
        )


def _parameters_in(method: Any, state: Any) -> Any:
    """Return the flat parameters at a method's state. A mixed model's search knows its own."""
    if not hasattr(method, "objective"):
        return method.parameters_in(state)
    is_bounded = isinstance(method.objective, Bounded)
    return method.objective.at(state.point)[1] if is_bounded else state.point


class FitProblem(NamedTuple):
    """All that an estimate depends on."""

    estimator: Any
    limits: Limits | None
    start: Array
    clusters: Array | None
    settings: Settings

    def without_progress(self) -> "FitProblem":
        """The same problem with no progress bar, for a fit that a transformation repeats."""
        return self._replace(settings=self.settings._replace(progress=False, iterates=None))

    def analysed(self) -> "FitProblem":
        """The problem as Python solves it, once its arrays can be read."""
        problem = self._replace(limits=jax.device_get(self.limits), start=np.asarray(self.start))  # type: ignore[arg-type]
        return problem._replace(estimator=self.estimator.analysed(problem))


class FlatFit(NamedTuple):
    """A result over flat parameters, with what its intervals and its derivatives will need."""

    result: Result
    dispersion: ArrayLike = 1.0
    anchor: Anchor | None = None
    mixed: Mixed | None = None


def solve_problem(problem: FitProblem) -> FlatFit:
    """The way of every fit: minimise, certify, and find the errors."""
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
    """An objective whose minimum is an estimate: a term for the data, then perhaps a `Penalty`.

    This is the dense route for a likelihood. Its subclasses, `SparseEstimator` and `MixedEstimator`
    change parts of it, and share the rest of the way to a result.
    """

    solver: ClassVar[type[LevenbergMarquardt]] = LevenbergMarquardt

    @property
    def route(self) -> str:
        return "dense"

    def check_memory(self, dimension: int) -> None:
        """Refuse a problem whose metric would be too large."""
        check_size(dimension, dimension, "The metric", _REMEDY)

    def analysed(self, problem: FitProblem) -> Any:
        """The estimator that solves a problem whose arrays can be read."""
        return self

    def with_rows(self, rows: RowSum) -> Any:
        """Return the same estimator for other rows."""
        return replace(self, terms=(rows, *self.terms[1:]))

    def solve_traced(self, problem: FitProblem) -> FlatFit:
        """The solution of a problem under `jit` or `vmap`."""
        return _solve_traced(problem)

    def differentiable(self, problem: FitProblem, found: FlatFit) -> Result:
        """The result that was found, as a function of the problem's traced arrays."""
        result, (_, limits, start, _, settings) = found.result, problem
        verdict = result.cause, result.is_identified
        arguments = self, limits, start, found.anchor, *verdict, settings.reduce_bias
        return with_lazy_derivatives(result, arguments, formulas=dense_minimum)

    def minimise(self, start: Array, limits: Limits | None, settings: Settings) -> Endpoint:
        objective, z = (self, start) if limits is None else Bounded.of(self, limits, start)
        method, data = self.solver(objective, geodesic=settings.geodesic), self.terms[0]

        def with_rows(rows: RowSum) -> Objective:
            other = self.with_rows(rows)
            return Bounded(other, objective.chart) if isinstance(objective, Bounded) else other

        has_rows = namespace(z) is np and isinstance(data, RowSum)
        warm_starts = warmed_up(method, z, data, with_rows) if has_rows else []
        for begun, point in [*warm_starts, (method, z)]:
            run, inverse = settings.solve(begun, point)
            if not is_concrete(run) or run.cause != Cause.BAD_START:
                break
        if inverse is not None and settings.reduce_bias:
            point = select(run.cause == Cause.NONE, run.state.point, z)
            run, inverse = settings.solve(Firth(self, with_mixture_connection(self)), point)
        if inverse is None:
            return Endpoint.of(objective, run, inverse)
        if isinstance(objective, Bounded):
            certified = bounded_ending(objective, run, inverse)
        else:
            certified = Endpoint.of(objective, run, inverse)
        return certified.on_active_set()._replace(certified=certified)

    def sandwich(self, ending: Endpoint, clusters: Array | None) -> Covariance:
        return dense_sandwich(ending, clusters)

    @property
    def observations(self) -> tuple[Any, Any]:
        """How many there are, and their total weight."""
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
        if len(self.terms) == 1:
            return Statistics(-loss, inverse.rank)
        # A prior takes over some of the parameters: what is left is trace(F (F + P)⁻¹).
        penalty, _, curvature = self.penalty(point)
        return Statistics(penalty - loss, inverse.rank - self._trace(curvature, inverse))

    @row_kernel
    def penalty(self, point: Array) -> tuple[Array, Array, Array]:
        """The penalty's loss, gradient and Hessian."""
        loss, gradient, metric, *_ = self.terms[1].expand(point, "matrix")
        return loss, gradient, metric.dense()

    def _trace(self, curvature: Array, inverse: Inverse) -> Array:
        """The trace of the penalty's Hessian times the metric's inverse."""
        assert inverse.frame is not None
        return (inverse.frame * matmul(curvature, inverse.frame)).sum()


class SampleSpaceEstimator(Estimator):
    """The route for more parameters than samples. A penalty's Hessian must be diagonal."""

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
        """The penalty's loss and gradient, and the diagonal of its Hessian."""
        loss, gradient, metric, *_ = self.terms[1].expand(point, "rows")
        return loss, gradient, metric.diagonal()

    def _trace(self, curvature: Array, inverse: Inverse) -> Array:
        return (curvature * inverse.diagonal).sum()


class MEstimator(Estimator):
    """The minimum of a loss that is no likelihood. Its only errors are the sandwich's."""

    @property
    def is_maximum_likelihood(self) -> bool:
        return False

    def minimise(self, start: Array, limits: Limits | None, settings: Settings) -> Endpoint:
        ending = super().minimise(start, limits, settings)
        return ending if ending.certified is None else _unless_kinked(ending, limits)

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
    """The estimate with its standard errors, or its failure, which `explain` puts into words.

    `present` turns a result over the solver's flat parameters into the one that the user gets.
    `responses` is their checksum, by which two results can tell that they have the same.
    """
    if isinstance(data := estimator.terms[0], RowSum) and not data.observation.is_likelihood:
        estimator, sandwich = MEstimator(estimator.terms, estimator.dtype), True
    sandwich |= clusters is not None
    if reduce_bias:
        with_mixture_connection(estimator)  # It refuses some responses, and should before the fit.
    flags: Any = map(bool, (progress, geodesic, reduce_bias, sandwich))
    settings = Settings(check_max_steps(max_steps), *flags)
    given = FitProblem(estimator, limits, parameters.start, clusters, settings)
    problem = constant(given)
    problem = problem._replace(start=start_for(problem, problem.start, throw))
    visited = [problem.start] if iterates else None
    with np.errstate(all="ignore"):
        if namespace(problem.start) is np:
            problem = problem.analysed()
            problem = problem._replace(settings=settings._replace(iterates=visited))
            result, dispersion, anchor, mixed = solve_problem(problem)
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
            explain = explain if is_concrete(given) else explain_cause  # It may read the data.
            message = explain(shaped(flat, parameters), problem.estimator)
    result = present(replace(flat, message=message), parameters)
    if visited is not None:

        def presented(point: Array) -> PyTree:
            return eqx.filter(present(replace(flat, params=point), parameters).params, eqx.is_array)

        result = replace(result, iterates=stacked_path([*visited, flat.params], presented))
    result = deliver(result, throw)
    if throw and mixed and mixed.objection:
        raise mixed.objection
    if not is_concrete(given):
        followed = estimator.differentiable(given, FlatFit(flat, anchor=anchor))
        followed = present(followed, parameters)
        result = replace(result, **{name: getattr(followed, name) for name in DIFFERENTIATED})
    if anchor is None or (reduce_bias and anchor.frame is None):
        return result

    def refit(rows: RowSum) -> Result:
        start = parameters.start if mixed else flat.params  # A mixed fit makes its own start.
        other = FitProblem(estimator.with_rows(rows), limits, start, None, settings)
        with np.errstate(all="ignore"):
            found = solve_problem(other.without_progress().analysed()).result
        return deliver(present(found, parameters), throw=False)

    point, objective = on_host(flat.params), problem.estimator
    if reduce_bias and anchor.frame is not None:
        objective = JeffreysPenalised(objective, with_mixture_connection(objective), anchor.frame)
    optimum = mixed.problem if mixed else Optimum(objective, problem.limits, point, dispersion)
    refitting = Refitting(estimator.terms[0], point, refit, settings.progress)
    return result.keeping(Kept(optimum, refitting, mixed and mixed.conditional))


def _unless_kinked(ending: Endpoint, limits: Limits | None) -> Endpoint:
    """Rows that have slopes along a direction with no curvature are held there by a kink."""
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
