"""Maximum likelihood for any model: the entry point that reads the input and picks a solver."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from jax import Array
from jax.typing import DTypeLike
from jaxtyping import PyTree

from dualflat.data.dataset import Dataset
from dualflat.data.parameters import label_by_columns, read_parameters
from dualflat.distributions import Distribution
from dualflat.fitting.bounds import Limits
from dualflat.fitting.conclusion import shaped
from dualflat.fitting.estimator import Estimator, SampleSpaceEstimator, estimate
from dualflat.fitting.explain import explain_fit, explain_scored
from dualflat.fitting.latent.model import MixedModel
from dualflat.fitting.latent.random_effects import RandomEffects
from dualflat.fitting.model import (
    Foreign,
    ForeignResponse,
    as_foreign,
    stage_model,
    stage_scalar,
    with_solver_derivatives,
)
from dualflat.fitting.observations import Likelihood
from dualflat.fitting.questions.ratio import checksum
from dualflat.fitting.read_bounds import read_limits
from dualflat.fitting.result import Result
from dualflat.fitting.sandwich import read_clusters
from dualflat.fitting.scoring import Scored, checked_for_kinks, total_score
from dualflat.fitting.sparse.estimator import SparseEstimator, sparse_rows
from dualflat.fitting.terms import Penalty, RowSum
from dualflat.losses import ScoringRule
from dualflat.numerics.arrays import Numbers
from dualflat.numerics.control import is_concrete
from dualflat.numerics.errors import solver_dtype
from dualflat.numerics.sharding import outside_mesh
from dualflat.staging.tracing import Staged

_ALWAYS_DENSE_WITH_PRIOR = 256
"""Up to this many parameters, a penalised fit uses the dense solve even if it has fewer samples
than parameters. That solve is as quick there, and more accurate."""
_EXCLUDED = {
    "survey_weights": ({"weights"}, "Multiply them, if rows are both repeated and sampled."),
    "random": (
        {"loss", "reduce_bias", "sandwich", "clusters", "survey_weights"},
        "Random effects are integrated out of a likelihood, whose rows are then not independent.",
    ),
    "reduce_bias": (
        {"loss", "log_prior", "bounds", "fixed", "clusters", "survey_weights"},
        "Firth's method adjusts the score of a plain likelihood.",
    ),
}
"""For each option, the options that it cannot be combined with, and the reason."""


@outside_mesh
def fit(
    model: Callable[[PyTree, PyTree], Any],
    params: PyTree,
    x: PyTree = None,
    y: Numbers = None,
    *,
    weights: Numbers | None = None,
    batches: Iterable | None = None,
    log_prior: Callable[[PyTree], Array] | None = None,
    loss: Callable[[Any, Array], Array] | None = None,
    reduce_bias: bool = False,
    bounds: tuple[PyTree, PyTree] | None = None,
    fixed: PyTree = None,
    random: str | Sequence[str] | dict[str, Any] | Callable[[PyTree], PyTree] | None = None,
    reml: bool = False,
    integration: str = "auto",
    sandwich: bool = False,
    clusters: Any = None,
    survey_weights: Numbers | None = None,
    max_steps: int = 1000,
    iterates: bool = False,
    geodesic: bool = True,
    chunk_size: int | None = None,
    dtype: DTypeLike | None = None,
    progress: bool = True,
    throw: bool = True,
) -> Result:
    """Fit a model by maximum likelihood, and return the estimates with their standard errors.

    It maximises Σᵢ weightsᵢ log model(params, xᵢ)(yᵢ) + log_prior(params) by damped natural
    gradient steps, that is, by Fisher scoring with Levenberg-Marquardt damping. The model may be a
    generalised linear model, a nonlinear or distributional regression, or a mixed model.

    Args:
        model: A function from the parameters and one row of `x` to the distribution of that row of
            `y`. That is one of dualflat's distributions, or any object with `log_prob`.
        params: The start, as any pytree of numbers: an array, a dict, a pandas Series, an Equinox
            module. Every number in it is fitted. Zeros will do if the model is defined there.
        x: The covariates, with one row per example: an array, a list, a data frame (pandas, Polars
            or Arrow), a pytree of them, or `None`. A frame's row arrives as one vector, so pass
            `dict(frame)` to read columns by name. Nonnegative integer columns can index `params`.
        y: The responses, with one row per example. If a row has several entries, their
            log-densities add.
        weights: Frequency weights: how many times each row counts, also for the standard errors. A
            row of weight 0 is ignored, and may hold NaN.
        batches: In place of the arrays, a source of `(x, y)` or `(x, y, weights)` that can be read
            many times. Memory-mapped and sharded arrays can be passed as they are.
        log_prior: A smooth scalar function of the parameters, for a penalised or MAP fit. The
            standard errors are then those of the Laplace approximation with the Fisher metric.
        loss: A proper scoring rule `f(distribution, y)` to minimise in place of −`log_prob`, such
            as those in `dualflat.losses`. The standard errors are then the sandwich's.
        reduce_bias: Use Firth's estimate, which has no bias of order 1/n and is finite under
            separation.
        bounds: A pair (lower, upper), each a number or a pytree like `params`. `None` is no bound,
            and a dict may leave keys out.
        fixed: A pytree of the same kind, with `True` for the parameters that keep their start.
        random: The leaves of `params` that are random effects, and are integrated out. Give their
            names, for one scale in a vector and any covariance over the last axis of a matrix; a
            dict from names to the covariances in `dualflat.effects`, or to a `Spline`; or a
            function from the parameters to such a dict of Gaussian distributions.
        reml: Use restricted maximum likelihood, which also integrates out the coefficients of the
            mean (the fixed effects), with a flat prior.
        integration: How to integrate over the random effects: "laplace", "quadrature", or "auto"
            for quadrature where the two differ.
        sandwich: Also compute robust (Huber-White) standard errors, which stay valid when the model
            is wrong. Intervals, P-values and `derive` then use those, while `stderr` stays
            model-based.
        clusters: A label for each row. The standard errors then allow for any dependence within a
            cluster.
        survey_weights: For each row, the inverse of its probability of being sampled. Unlike
            `weights`, they add no information, and the standard errors are design-based.
        max_steps: The most evaluations of the metric.
        iterates: Keep the points on the way as `result.iterates`, to plot the path.
        geodesic: Follow the geodesic to second order. With `False`, steps are straight.
        chunk_size: How many rows to process at once. It affects only time and memory.
        dtype: `jnp.float32` to work without float64, and get fewer digits.
        progress: Show a progress bar once a fit has taken three seconds.
        throw: Raise an error if the fit fails. With `False`, check `result.status`; this also works
            under `jit` and `vmap`. Missing values, mismatched lengths and an index out of range
            raise an error in either case, unless the data are traced.

    Returns:
        A `Result`, with the estimates as `params` and their standard errors as `stderr`.

    Raises:
        DomainError: The data are missing or impossible, or the start has no finite likelihood.
        NoOptimumError: The likelihood has no maximum, as under separation.
        ConvergenceError: No maximum was reached for another reason.
        PrecisionError: Float64 is off and `dtype` does not ask for float32, or rounding hides the
            maximum.
        TypeError: Two options cannot be combined, or the model returns no distribution.

    Examples:
        A Poisson regression with a baseline rate of 3, and a rate ratio of 12 / 3:

        >>> x, y = jnp.array([[1.0, 0.0], [1.0, 1.0]]), jnp.array([3, 12])
        >>> result = dfl.fit(lambda w, x: dfl.Poisson(jnp.exp(x @ w)), jnp.zeros(2), x, y)
        >>> print(np.exp(result.params).round(4))
        [3. 4.]
        >>> print(np.round(result.stderr, 3))  # √(1/3) and √(1/3 + 1/12)
        [0.577 0.645]
    """
    dtype = solver_dtype(dtype)
    parameters = read_parameters(params, dtype)
    if y is None and batches is None:
        raise TypeError("Give the responses `y`, or `batches`.")
    optional = {
        "weights": weights, "log_prior": log_prior, "loss": loss, "bounds": bounds, "fixed": fixed,
        "random": random, "clusters": clusters, "survey_weights": survey_weights,
        "reduce_bias": reduce_bias or None, "sandwich": sandwich or None,
    }  # fmt: skip
    _check_compatible({name for name, value in optional.items() if value is not None})
    if random is None and (reml or integration != "auto"):
        raise TypeError(
            "`reml` and `integration` need random effects to integrate out: give `random`."
        )
    weights = weights if survey_weights is None else survey_weights
    rule = loss if loss is None or isinstance(loss, ScoringRule) else ScoringRule(loss)

    effects = None if random is None else RandomEffects(random, parameters)

    def flat_model(point: Array, row: PyTree) -> Any:
        return model((effects or parameters).unflatten(point), row)

    start = (parameters if effects is None else effects.parameters).start
    read = partial(Dataset, x, y, weights, batches, dtype=dtype)
    first_batch, function = (dataset := read()).first, flat_model
    try:
        staged, example = stage_model(function, start, first_batch, rule is not None)
        row = example[0]
    except ForeignResponse:  # Such a model is traced together with its `log_prob(y)`.
        dataset, function = read(is_joined=True), partial(_foreign_model, flat_model, rule)
        staged, example = stage_model(function, start, dataset.first)
        row = example[0]["x"]
    if effects is not None:
        effects = effects.framed(staged, dataset.first, example[0])
        if effects.frames.spans:  # The effects have new coordinates, so trace the model again.
            start = effects.parameters.start
            staged, example = stage_model(function, start, dataset.first)
    if any(first_batch.tables):
        parameters = label_by_columns(
            parameters, lambda *given: _array_output(model(*given)), row, first_batch.tables
        )
    differentiable = with_solver_derivatives(staged)
    observation = (
        Scored.of(differentiable, rule, example[1])
        if rule
        else Likelihood.of(differentiable, reduce_bias)
    )
    limits = read_limits(bounds, fixed, parameters)
    rows = RowSum.over(
        dataset, observation, start, example, chunk_size=chunk_size, progress=progress
    )
    if rule is not None:
        checked = checked_for_kinks(start, rule, flat_model, dataset, example)
        parameters = parameters._replace(start=checked)
    terms: list[Any] = [rows if survey_weights is None else rows.with_mean_weight_1()]
    if log_prior is not None:
        terms.append(
            Penalty(stage_scalar(log_prior, parameters._replace(start=start), "`log_prior`"))
        )

    estimator: Any = Estimator(tuple(terms), dtype)
    if effects is not None:
        estimator = MixedModel.of(
            estimator, staged, effects.labelled(parameters), reml, integration
        )
        parameters, limits = estimator.random.parameters, estimator.limits(limits)
    elif rule is None and not reduce_bias:
        estimator = _cheapest_estimator(estimator, staged, start, limits)
    else:
        estimator.check_memory(start.size)
    explain = explain_scored if rule else partial(explain_fit, model=flat_model)
    is_clustered = clusters is not None or survey_weights is not None
    return estimate(
        estimator,
        parameters,
        explain=partial(explain, dataset=dataset),
        present=shaped if effects is None else estimator.present,
        columns=first_batch.tables,
        responses=checksum(first_batch.y, first_batch.weights) if dataset.is_whole else None,
        limits=limits,
        clusters=read_clusters(clusters, dataset) if is_clustered else None,
        sandwich=sandwich,
        geodesic=geodesic,
        reduce_bias=reduce_bias,
        max_steps=max_steps,
        iterates=iterates,
        progress=progress,
        throw=throw,
    )


def _check_compatible(given: set[str]) -> None:
    """Refuse options that cannot be combined."""
    for name, (others, reason) in _EXCLUDED.items():
        if name in given and (conflicts := given & others):
            raise TypeError(f"Give either `{min(conflicts)}` or `{name}`. {reason}")


def _cheapest_estimator(
    dense: Estimator, model: Staged, start: Array, limits: Limits | None
) -> Estimator | SparseEstimator:
    """Return the estimator of a likelihood whose linear algebra suits the problem's shape."""
    if is_concrete(limits) and (sparse := sparse_rows(model, start, *dense.terms)):
        return SparseEstimator.of(dense, sparse)
    is_wide = limits is None and _suits_sample_space(start, *dense.terms)
    estimator = SampleSpaceEstimator(dense.terms, dense.dtype) if is_wide else dense
    estimator.check_memory(start.size)
    return estimator


def _foreign_model(
    model: Callable[..., Any], rule: ScoringRule | None, point: Array, row: Any
) -> Foreign:
    """Return one row's log-probability, or negative score, under another library's distribution."""
    p = model(point, row["x"])
    return as_foreign(p, row["y"]) if rule is None else Foreign(-total_score(rule, p, row["y"]))


def _array_output(p: object) -> Distribution | Array | None:
    """Drop an output that cannot be traced. The trace still records what the model computes."""
    return p if isinstance(p, Distribution | Array) else None


def _suits_sample_space(start: Array, data: RowSum, penalty: Penalty | None = None) -> bool:
    """Return whether there are fewer samples than parameters, and no prior couples the latter."""
    if penalty is None:
        return data.has_few_samples()
    is_large = start.size > _ALWAYS_DENSE_WITH_PRIOR and data.has_few_samples()
    return is_large and is_concrete((data, penalty, start)) and bool(penalty.is_separable(start))
