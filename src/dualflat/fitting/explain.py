"""The messages that say why a fit failed. They are made after the failure, from concrete values.

A failed result's `direction` is a change of the parameters along which the loss falls or stays
level. The first term of a fit's `objective` sums over the rows, and any others are penalties.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from dualflat.data.dataset import Dataset, as_table
from dualflat.data.reader import Data
from dualflat.data.row_functions import check_indices
from dualflat.data.rows import Table
from dualflat.distributions import Bernoulli, Binomial, Categorical, Distribution
from dualflat.execution.policy import lazy_jit
from dualflat.fitting.minimum import Minimum
from dualflat.fitting.model import Foreign
from dualflat.fitting.observations import Observation
from dualflat.fitting.result import Result
from dualflat.fitting.summary import listing
from dualflat.numerics.derivatives import directional
from dualflat.numerics.errors import DomainError
from dualflat.numerics.linalg import epsilon
from dualflat.solve.objective import Sum
from dualflat.solve.status import Cause, Status
from dualflat.staging.tracing import Staged

_NO_DERIVATIVE = (
    "but its derivatives are not. Look for a square root, a power or a norm at 0, an `exp` that "
    "overflows, or a `where` with NaN in its other branch."
)
_CAUSES = {
    Cause.KINK: "No step lowers the loss, yet its gradient is not zero. It may have a kink or be "
    "noisy here.",
    Cause.ROUNDING: "Rounding errors in the loss hide its optimum. Centre covariates and responses "
    "that lie far from 0, such as dates, and avoid what cancels: give `logits` in place of a "
    "probability that is nearly 1.",
    Cause.PLATEAU: "The loss does not change near this point, so nothing shows the way to an "
    "optimum. Start closer to the data.",
    Cause.OBSTACLE: "No step lowers the loss, yet its gradient is not zero: this is the edge of "
    "its domain. To keep within a set, give that set's potential as the `geometry`.",
    Cause.INTEGRATION: "The random effects cannot be integrated out accurately here. A variance "
    "may be running to infinity, as when each group's binary responses are all alike, and a "
    "`log_prior` on it would then hold it. Or the model may have a kink in the effects.",
    Cause.RUNAWAY: "No optimum exists: the fit keeps improving as {moves}.",
    Cause.BOUNDARY: "No interior optimum exists: the fit keeps improving up to the edge of the "
    "model's domain, which it meets by moving {names}.",
    Cause.COLLAPSE: "No maximum exists: the model reproduces observations to within rounding, "
    "so the likelihood grows without bound as the fitted spread shrinks to zero.",
    Cause.BAD_START: "The loss or its derivatives are not finite at the start.",
    Cause.NO_DERIVATIVE: f"The way down leads to points where the loss is finite, {_NO_DERIVATIVE}",
}


def explain_minimum(result: Minimum, gradient: Array, *, has_potential: bool) -> str:
    """Return why `minimize` failed. `has_potential` says whether its geometry has a domain."""
    cause, loss = Cause(int(result.cause)), float(result.loss)
    if cause == Cause.BAD_START:
        if not np.isfinite(loss):
            return f"The loss is {loss} at the start. Start where it is finite."
        if np.isfinite(gradient).all():
            return (
                "The natural gradient is not finite at the start, which lies outside the "
                "geometry's domain or where the gradient's square overflows."
            )
        return f"The loss is finite at the start, {_NO_DERIVATIVE}"
    if cause == Cause.NO_DERIVATIVE:
        return "The way down leads to a point where the metric is not finite and positive."
    if result.status == Status.NO_OPTIMUM:
        return (
            "No minimum exists: the loss has no lower bound, or nears it only at infinity or at "
            f"the edge of the geometry's domain. It had reached {loss:.6g}."
        )
    if cause == Cause.OBSTACLE and has_potential:
        return (
            "No step lowers the loss, yet its gradient is not zero. Either the loss is not finite "
            "in a part of the potential's domain, or that domain has an edge at which the "
            "potential's gradient stays finite. Add a term such as s log s or −log s for the "
            "distance s to that edge."
        )
    gap = f" The duality gap is {result.gap:.2g}." * bool(np.isfinite(result.gap))
    return _CAUSES.get(cause, "") + gap


def explain_least_squares(result: Result, objective: Sum) -> str:
    """Return why `least_squares` failed, and name the residual at fault if there is one."""
    point, direction = _flat(result)
    residuals = objective.terms[0].function
    if result.cause == Cause.NO_DERIVATIVE:
        slopes = directional(residuals, jnp.ones_like(point))(point + direction)
        culprit = "".join(f" See residual {i}." for i in np.flatnonzero(~np.isfinite(slopes))[:1])
        return explain_cause(result, objective) + culprit
    if result.cause != Cause.BAD_START:
        return explain_cause(result, objective)
    values = np.asarray(residuals(point))
    for index in np.flatnonzero(~np.isfinite(values))[:1]:
        return (
            f"Residual {index} is {values[index]} at the start. Look for NaN in that row of the "
            "data, or start where the model is defined."
        )
    if np.abs(values).max() > np.finfo(values.dtype).max ** 0.49:  # Near the square root.
        return "The sum of squared residuals overflows at the start. Start closer to the data."
    return f"The sum of squared residuals is finite at the start, {_NO_DERIVATIVE}"


def explain_scored(result: Result, objective: Sum, dataset: Dataset) -> str:
    """Return why a fit by a scoring rule failed."""
    if result.cause != Cause.BAD_START:
        remedy = " A `loss` needs second derivatives, which |y − mean| lacks: smooth it."
        return explain_cause(result, objective) + remedy * bool(result.cause == Cause.KINK)
    point, rows = _flat(result)[0], objective.terms[0]
    dataset.check(partial(check_indices, rows.observation.model, point, rows.table.example))
    return _first_message(objective, dataset, _name_unscored_row, point, rows.observation) or (
        "The loss is finite at the start, but its derivatives or its metric are not. It must "
        "be smooth, and proper: least on average for the true distribution."
    )


def explain_fit(
    result: Result,
    objective: Sum,
    dataset: Dataset,
    model: Callable[[Array, PyTree], Distribution],
) -> str:
    """Return why a fit by maximum likelihood failed, and name any rows that are at fault."""
    point, direction = _flat(result)
    if result.cause == Cause.BAD_START:
        return _explain_bad_start(point, objective, dataset, model)
    message = explain_cause(result, objective)
    if result.cause == Cause.NO_DERIVATIVE:
        culprit = _first_message(objective, dataset, _name_row_without_slope, point + direction)
        return message + culprit
    # A `Foreign` distribution is another library's, of which only the log-probability is known.
    is_foreign = isinstance(objective.terms[0].observation.model.output_shapes, Foreign)
    if result.status != Status.NO_OPTIMUM or is_foreign:
        return message
    return _explain_no_maximum(result, objective, dataset, message)


def _explain_bad_start(
    start: Array, objective: Sum, dataset: Dataset, model: Callable[[Array, PyTree], Distribution]
) -> str:
    """Return which row, or the prior, has no finite log-likelihood or derivative at the start."""
    rows, *penalties = objective.terms
    dataset.check(partial(check_indices, rows.observation.model, start, rows.table.example))
    if message := _first_message(objective, dataset, _name_bad_row, start, model):
        return message
    if penalties and not np.isfinite(prior := -penalties[0].loss(start)):
        return f"`log_prior` is {prior} at the start. Start where the prior is positive."
    if not dataset.is_local:
        return "The likelihood is not finite at the start, for rows of another process."
    culprit = _first_message(objective, dataset, _name_row_without_slope, start)
    return f"The likelihood is finite at the start, {_NO_DERIVATIVE}{culprit}"


def _explain_no_maximum(result: Result, objective: Sum, dataset: Dataset, message: str) -> str:
    """Add to the general `message` what it means for this response, such as separation."""
    point, direction = _flat(result)
    certain = count = 0  # `certain` counts the rows whose response has a fitted probability of 1.
    for data, table in _batches(objective, dataset):
        fitted, log_probs = _predict(objective.terms[0].observation.model, table, point)
        certain += np.sum(data.used_rows() & (np.asarray(log_probs) > -1e-9))
        count += data.used_rows().sum()
    if isinstance(fitted, Bernoulli | Binomial | Categorical) and result.cause == Cause.RUNAWAY:
        kind = "Complete" if certain == count else "Quasi-complete"
        return (
            f"{kind} separation: the covariates rule out some outcomes for certain, and predict "
            f"{certain} of {count} rows perfectly. {message} Pass `reduce_bias=True`, add "
            "a `log_prior`, or drop the covariates that separate."
        )
    if result.cause != Cause.COLLAPSE:
        remedy = " A `log_prior` would hold them, and so would `random` for a factor's levels."
        limit = _first_message(objective, dataset, _describe_limit, point - direction, point)
        return message + limit + remedy * bool(result.cause == Cause.RUNAWAY)
    if fitted.support.is_discrete:
        return (
            "No interior optimum exists: the fit keeps improving as the probability of some "
            "outcome goes to zero. Look for an outcome or a level that never occurs in the data."
        )
    return message + _first_message(objective, dataset, _name_collapsed_rows, point)


def _batches(objective: Sum, dataset: Dataset) -> Iterator[tuple[Data, Table]]:
    """Yield each batch of the rows, both as it was read and as the arrays that the model takes."""
    example = objective.terms[0].table.example
    return ((data, as_table(data, example, objective.dtype)) for data in dataset.pieces())


def _first_message(
    objective: Sum, dataset: Dataset, describe: Callable[..., str], *more: object
) -> str:
    """Return the first message that `describe(model, data, table, *more)` gives for a batch."""
    model = objective.terms[0].observation.model
    messages = (describe(model, *piece, *more) for piece in _batches(objective, dataset))
    return next(filter(None, messages), "")


def _flat(result: Result) -> tuple[Array, Array]:
    """Return a result's `params` and `direction` as flat vectors."""
    point = ravel_pytree(eqx.filter(result.params, eqx.is_array))[0]
    return point, ravel_pytree(result.direction)[0]


def explain_cause(result: Result, objective: Sum) -> str:
    """Return the general message for a failure's cause.

    If there is no optimum, it names the parameters that account for at least 1% as much of the
    loss's slope along `result.direction` as the leading one does.
    """
    words = _CAUSES.get(Cause(int(result.cause)), "")
    if "{" not in words:
        return words
    point, direction = map(np.asarray, _flat(result))
    gradients = (objective.expand(t, robust=False).gradient for t in (point - direction, point))
    gradient = next((g for g in gradients if np.isfinite(g).all() and (g * direction).any()), 1)
    shares = abs(gradient * direction)
    leading = [i for i in np.argsort(-shares) if shares[i] >= shares.max() / 100]
    names = np.array(result.names)[leading].tolist()
    moves = [
        f"{name} -> {'+' if direction[i] > 0 else '-'}inf"
        for name, i in zip(names, leading, strict=True)
    ]
    return words.format(names=listing(names), moves=listing(moves))


def _describe_limit(staged: Staged, data: Data, table: Table, start: Array, end: Array) -> str:
    """Name the parameter of the distribution that about doubles or halves from `start` to `end`."""
    before, after = (_predict(staged, table, point)[0] for point in (start, end))
    for name, value in after.parameters.items():
        if isinstance(value, Distribution):
            continue
        sizes = [np.abs(a).reshape(len(data), -1).max(1) for a in (before.parameters[name], value)]
        for limit, (small, large) in {"infinity": sizes, "zero": sizes[::-1]}.items():
            if rows := _name_rows(data, 1.9 * small < large):
                meaning = " (degrees of freedom)" * (name == "df")
                return f" {type(after).__name__}'s `{name}`{meaning} runs to {limit} in {rows}."
    return ""


def _name_collapsed_rows(staged: Staged, data: Data, table: Table, point: Array) -> str:
    """Name the rows whose fitted variance is lost in the rounding of their mean."""
    p = _predict(staged, table, point)[0]
    has_collapsed = (
        np.asarray(p.variance <= epsilon(point) * p.mean**2).reshape(len(data), -1).any(1)
    )
    return f" That is so in {rows}." if (rows := _name_rows(data, has_collapsed)) else ""


def _name_rows(data: Data, flags: Any) -> str:
    """List the flagged rows of nonzero weight."""
    rows = np.flatnonzero(flags & data.used_rows())
    if len(rows) == data.used_rows().sum():
        return "every row"
    return listing([data.name_row(row) for row in rows], 3)


def _name_bad_row(
    staged: Staged,
    data: Data,
    table: Table,
    start: Array,
    model: Callable[[Array, PyTree], Distribution],
) -> str:
    """Describe the first row whose log-likelihood is not finite at the start, and the reason."""
    predicted, log_probs = _predict(staged, table, start)
    used, y = data.used_rows(), np.asarray(table.y)
    if isinstance(predicted, Foreign):
        rows = np.flatnonzero(used & ~np.isfinite(log_probs))[:1]
        return "".join(
            f"The model gives y = {y[row]} the log-probability {log_probs[row]} at the start, in "
            f"{data.name_row(row)}. Check that value, or start elsewhere."
            for row in rows
        )
    supported = np.asarray(predicted.support.contains(table.y)).reshape(len(y), -1).all(axis=1)
    defined = ~np.isnan(np.asarray(log_probs))
    for row in np.flatnonzero(used & ~supported & defined)[:1]:
        return (
            f"`y` is {y[row]} in {data.name_row(row)}, but an observation of a "
            f"{type(predicted).__name__} must be {predicted.support.description}."
        )
    for row in np.flatnonzero(used & ~np.isfinite(log_probs))[:1]:
        x = jax.tree.map(lambda a, row=row: a[row], table.x)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(x)):
            return (
                f"`x` is infinite in {data.name_row(row)}, and the likelihood is not finite there."
            )
        try:  # Run with concrete values, the distribution names the parameter that is at fault.
            model(start, x)
            reason = f"the model gives y = {y[row]} the log-probability {log_probs[row]}."
        except DomainError as error:
            reason = str(error)
        return (
            f"The likelihood is not finite at the start. In {data.name_row(row)}, {reason} "
            "Start elsewhere, or use a link such as `exp` that keeps the model in its domain."
        )
    return ""


def _name_unscored_row(
    _: Staged, data: Data, table: Table, start: Array, observation: Observation
) -> str:
    """Describe the first row whose scoring rule is not finite at the start."""
    losses = np.asarray(lazy_jit(_losses)(observation, table, start))
    return "".join(
        f"The loss is {losses[row]} at the start, for y = {table.y[row]} in {data.name_row(row)}. "
        "Check that value, or start where the model and the loss are defined."
        for row in np.flatnonzero(data.used_rows() & ~np.isfinite(losses))[:1]
    )


def _losses(observation: Observation, table: Table, point: Array) -> Array:
    return jax.lax.map(partial(observation.loss, point), table.whole(), batch_size=256)


def _name_row_without_slope(staged: Staged, data: Data, table: Table, point: Array) -> str:
    """Name the first row whose log-likelihood has no finite derivative at the point."""
    slope = directional(lambda t: _predict(staged, table, t)[1], jnp.ones_like(point))
    culprit = np.flatnonzero(~np.isfinite(slope(jnp.asarray(point))) & data.used_rows())
    return "".join(f" See {data.name_row(row)}." for row in culprit[:1])


@lazy_jit
def _predict(model: Staged, table: Table, point: Array) -> tuple[Distribution, Array]:
    """Return each row's distribution and log-likelihood at a point."""

    def one(row: tuple[PyTree, Array]) -> tuple[Distribution, Array]:
        p = model(point, row[0])
        return p, p.log_prob(row[1]).sum()

    return jax.lax.map(one, (table.x, table.y), batch_size=4096)
