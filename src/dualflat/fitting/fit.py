"""Maximum likelihood for any model."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from jax import Array
from jax.typing import DTypeLike
from jaxtyping import PyTree

from dualflat.data.dataset import Dataset
from dualflat.data.parameters import label_by_columns, read_parameters
from dualflat.distributions import Distribution
from dualflat.fitting.bounds import read_limits
from dualflat.fitting.conclusion import shaped
from dualflat.fitting.estimator import Estimator, SampleSpaceEstimator, estimate
from dualflat.fitting.explain import explain_fit, explain_scored
from dualflat.fitting.latent.laws import Laws
from dualflat.fitting.latent.model import MixedModel
from dualflat.fitting.model import (
    Foreign,
    ForeignResponse,
    as_foreign,
    mended,
    stage_model,
    stage_scalar,
)
from dualflat.fitting.observations import Likelihood
from dualflat.fitting.questions.ratio import checksum
from dualflat.fitting.result import Result
from dualflat.fitting.robust import read_clusters
from dualflat.fitting.scoring import Scored, total_score, unless_kinked
from dualflat.fitting.sparse.estimator import SparseEstimator, sparse_rows
from dualflat.fitting.terms import Penalty, RowSum
from dualflat.losses import ScoringRule
from dualflat.numerics.arrays import Numbers
from dualflat.numerics.control import is_concrete
from dualflat.numerics.errors import solver_dtype
from dualflat.numerics.sharding import outside_mesh

_ALWAYS_DENSE_WITH_PRIOR = 256  # Up to here the dense solve is as quick, and more accurate.
_EXCLUDED = {
    "survey_weights": ({"weights"}, "Multiply them, if rows are both repeated and sampled."),
    "random": (
        {"loss", "reduce_bias", "sandwich", "clusters", "survey_weights"},
        "Effects are integrated out of a likelihood, whose rows are then not independent.",
    ),
    "reduce_bias": (
        {"loss", "log_prior", "bounds", "fixed", "clusters", "survey_weights"},
        "Firth's method adjusts the score of a plain likelihood.",
    ),
}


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
    """Maximise Σᵢ weightsᵢ log model(params, xᵢ)(yᵢ) + log_prior(params), by natural gradient.

    ```python
    x, y = jnp.array([[1.0, 0.0], [1.0, 1.0]]), jnp.array([3, 8])
    result = dfl.fit(lambda w, x: dfl.Poisson(jnp.exp(x @ w)), jnp.zeros(2), x, y)
    print(result.summary())
    ```

    Args:
        model: Maps the parameters and one row of `x` to the distribution of that row of `y`: one
            of ours, or any object with `log_prob`.
        params: The start, as any pytree of numbers. Zeros will do if the model is defined there.
        x: An array, a data frame or a pytree of them, with one row per example; or `None`.
        y: The responses, with one row per example.
        weights: How many times each row counts. Rows of weight 0 are ignored.
        batches: In place of the arrays, a source of `(x, y)` or `(x, y, weights)` that can be read
            many times. Memory-mapped and sharded arrays can be passed as they are.
        log_prior: A smooth scalar function of the parameters, for a penalised or MAP fit.
        loss: A proper scoring rule `f(distribution, y)` to minimise in place of −`log_prob`, such
            as those in `dualflat.losses`. The errors are then the sandwich's.
        reduce_bias: Use Firth's estimate, which has no bias of order 1/n and is finite under
            separation.
        bounds: (lower, upper), each a number or a pytree like `params`. `None` is no bound, and a
            dict may leave keys out.
        fixed: Likewise, `True` for the parameters that keep their start.
        random: The leaves of `params` that are random effects, and are integrated out. Give their
            names, for one scale in a vector and any covariance over the last axis of a matrix; a
            dict from names to the covariances in `dualflat.effects`, or to a `Spline`; or a
            function from the parameters to such a dict of Gaussian distributions.
        reml: Integrate out the coefficients beside those effects too, with a flat prior.
        integration: "laplace", "quadrature", or "auto" for quadrature where the two differ.
        clusters: A label for each row. Errors then allow for any dependence within a cluster.
        survey_weights: For each row, the inverse of its chance to be sampled. Unlike `weights`,
            they add no information, and the errors are those of the design.
        sandwich: Also compute standard errors that stay valid when the model is wrong. Intervals
            and P-values then use those.
        max_steps: The most evaluations of the metric.
        iterates: Keep the points on the way as `result.iterates`, to plot the path.
        geodesic: Follow the geodesic to second order. With `False`, steps are straight.
        chunk_size: How many rows to process at once. It affects only time and memory.
        dtype: `jnp.float32` to work without float64, and get fewer digits.
        progress: Show a progress bar once a fit has taken three seconds.
        throw: Raise an error if the fit fails. With `False`, check `result.status`; this also
            works under `jit` and `vmap`.

    Raises:
        DomainError: For missing or impossible data, or a start with no finite likelihood.
        NoOptimumError: If the likelihood has no maximum, as under separation.
        ConvergenceError: If no maximum was reached for another reason.
        PrecisionError: If float64 is off and `dtype` does not ask for float32.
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
    _check_together({name for name, value in optional.items() if value is not None})
    if random is None and (reml or integration != "auto"):
        raise TypeError("`reml` and `integration` need effects to integrate out: give `random`.")
    weights = weights if survey_weights is None else survey_weights
    rule = loss if loss is None or isinstance(loss, ScoringRule) else ScoringRule(loss)

    laws = None if random is None else Laws(random, parameters)

    def flat_model(point: Array, row: PyTree) -> Any:
        return model((laws or parameters).unflatten(point), row)

    start = (parameters if laws is None else laws.parameters).start
    read = partial(Dataset, x, y, weights, batches, dtype=dtype)
    first, function = (dataset := read()).first, flat_model
    try:
        staged, example = stage_model(function, start, first, rule is not None)
        row = example[0]
    except ForeignResponse:
        dataset, function = read(is_joined=True), partial(_foreign, flat_model, rule)
        staged, example = stage_model(function, start, dataset.first)
        row = example[0]["x"]
    if laws is not None:
        laws = laws.framed(staged, dataset.first, example[0])
        if laws.frames.spans:  # `flat_model` now reads the effects through those.
            start = laws.parameters.start
            staged, example = stage_model(function, start, dataset.first)
    if any(first.tables):
        parameters = label_by_columns(
            parameters, lambda *given: _traceable(model(*given)), row, first.tables
        )
    smooth = mended(staged)
    observation = (
        Scored.of(smooth, rule, example[1]) if rule else Likelihood.of(smooth, reduce_bias)
    )
    limits = read_limits(bounds, fixed, parameters)
    rows = RowSum.over(
        dataset, observation, start, example, chunk_size=chunk_size, progress=progress
    )
    if rule is not None:
        checked = unless_kinked(start, rule, flat_model, dataset, example)
        parameters = parameters._replace(start=checked)
    terms: list[Any] = [rows if survey_weights is None else rows.with_mean_weight_1()]
    if log_prior is not None:
        terms.append(
            Penalty(stage_scalar(log_prior, parameters._replace(start=start), "`log_prior`"))
        )

    estimator: Any = Estimator(tuple(terms), dtype)
    is_plain = rule is None and not reduce_bias
    if laws is not None:
        estimator = MixedModel.of(estimator, staged, laws.labelled(parameters), reml, integration)
        parameters, limits = estimator.laws.parameters, estimator.limits(limits)
    elif is_plain and is_concrete(limits) and (sparse := sparse_rows(staged, start, *terms)):
        estimator = SparseEstimator.of(estimator, sparse)
    else:
        if is_plain and limits is None and _suits_sample_space(start, *terms):
            estimator = SampleSpaceEstimator(estimator.terms, dtype)
        estimator.check_memory(start.size)
    explain = explain_scored if rule else partial(explain_fit, model=flat_model)
    is_clustered = clusters is not None or survey_weights is not None
    return estimate(
        estimator,
        parameters,
        explain=partial(explain, dataset=dataset),
        present=shaped if laws is None else estimator.present,
        columns=first.tables,
        responses=checksum(first.y, first.weights) if dataset.is_whole else None,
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


def _check_together(given: set[str]) -> None:
    for name, (others, reason) in _EXCLUDED.items():
        for other in sorted(given & others) if name in given else ():
            raise TypeError(f"Give either `{other}` or `{name}`. {reason}")


def _foreign(
    model: Callable[..., Any], rule: ScoringRule | None, point: Array, row: Any
) -> Foreign:
    p = model(point, row["x"])
    return as_foreign(p, row["y"]) if rule is None else Foreign(-total_score(rule, p, row["y"]))


def _traceable(p: object) -> Distribution | Array | None:
    """Tracing records what the model computes, whatever is returned."""
    return p if isinstance(p, Distribution | Array) else None


def _suits_sample_space(start: Array, data: RowSum, penalty: Penalty | None = None) -> bool:
    """Whether sample space is the smaller one, and no prior couples the parameters."""
    if penalty is None:
        return data.has_few_samples()
    is_large = start.size > _ALWAYS_DENSE_WITH_PRIOR and data.has_few_samples()
    return is_large and is_concrete((data, penalty, start)) and bool(penalty.is_separable(start))
