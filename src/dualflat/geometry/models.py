"""How `Geometry.from_model` takes expectations, which depends on what the model returns.

This library's distributions have closed forms or quadrature rules of their own. Anything else, such
as a distribution of NumPyro or distrax or a bare log-density, is read through its log-density. It
is summed over a list of outcomes or over counts, integrated over an interval, or sampled.
"""

import inspect
import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jaxtyping import PyTree

from dualflat.data.reader import Data, read_data
from dualflat.data.row_functions import rows_out_of_range, stage_rows
from dualflat.distributions import Distribution
from dualflat.distributions.integrals import is_integrable
from dualflat.distributions.pieces import limits_in
from dualflat.distributions.sample_spaces import Interval, Points
from dualflat.geometry.densities import Counted, Integrated, Sampled, Summed
from dualflat.geometry.sources import FamilySource, Source
from dualflat.numerics.arrays import on_host, to_jax
from dualflat.numerics.domains import poison
from dualflat.numerics.errors import DomainError, SizeError
from dualflat.staging.indices import guarded, has_lookups, stage_checked
from dualflat.staging.normalisation import without_batch_axis
from dualflat.staging.tracing import Staged, outputs_that_vary

_MAX_BATCH = 256
"""The largest batch from another library. Each member evaluates it all, at a quadratic cost."""

Model = Callable[[Array, PyTree], Any]


class Support(NamedTuple):
    """The arguments of `Geometry.from_model` that say how to take expectations."""

    points: Points | None
    interval: Interval | None
    counts: bool
    key: Array | None
    samples: int


def model_source(model: Model, data: Data | None, support: Support, point: Array) -> Source:
    """Return the model's geometry, by the most exact method that its distributions allow.

    Args:
        model: A function of a point and a row of covariates.
        data: The rows, or `None` if the model ignores its second argument.
        support: What the user said about the outcomes.
        point: An example of a point, for its shape and dtype.
    """
    rows = to_jax(np.zeros(1)) if data is None else data.x
    row = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), rows)
    prediction = _inspect_prediction(model, point, row)
    name = f"For a point with {point.size} coordinates, the model"
    if prediction.is_native:
        if data is None:
            return FamilySource(stage_checked(lambda t: model(t, None), point, name=name))
        staged, _, rows, has_bad_index = _stage_rows(model, point, data)
        return FamilySource(Partial(_over_rows, guarded(staged, has_bad_index, name), rows))

    if prediction.batch_size > 1 and data is None and prediction.event_shape == ():
        # Each member of a univariate batch needs its own quadrature, so the members become rows.
        if prediction.batch_size > _MAX_BATCH:
            raise SizeError(
                f"The model returned a batch of {prediction.batch_size:,} distributions, and the "
                f"limit is {_MAX_BATCH}. Write it for one example, and pass the examples as `x`."
            )
        members = read_data(jnp.arange(prediction.batch_size), None, None, ("x", ""))
        return model_source(lambda t, i: _BatchMember(model(t, None), i), members, support, point)

    event_shape = prediction.event_shape if support.points is None else support.points.event_shape

    def log_prob(t: Array, row: PyTree, x: Array) -> Array:
        p = model(t, row)
        x = x.astype(prediction.dtype) if prediction.is_discrete else x
        value = jnp.sum(p.log_prob(x) if hasattr(p, "log_prob") else p(x)).astype(t.dtype)
        return poison(value, obeys_constraints(p))

    first = 0 if support.points is None else on_host(support.points.points)[0]
    outcome = to_jax(np.zeros(prediction.batch_shape + event_shape) + first, point.dtype)
    if data is None:
        staged = stage_checked(log_prob, point, on_host(rows)[0], outcome, name=name)
    else:
        _, row, rows, has_bad_index = _stage_rows(partial(log_prob, x=outcome), point, data)
        staged = guarded(Staged(log_prob, point, row, outcome), has_bad_index, name)

    shared = staged, rows, prediction.has_log_prob
    if support.points is not None:
        return Summed(*shared, jnp.asarray(support.points.points, point.dtype))
    has_support = prediction.has_log_prob or support.counts or support.interval is not None
    if outcome.shape == () and has_support and support.key is None:
        is_discrete = support.counts or (prediction.is_discrete and support.interval is None)
        bounds = _stage_bounds(model, support, is_discrete, point, row)
        return (Counted if is_discrete else Integrated)(*shared, bounds)
    if not prediction.has_log_prob:
        raise TypeError(
            "A bare log-density needs its support: give `points`, `interval` or `counts`."
        )
    if support.key is None:
        raise TypeError(
            f"Observations of shape {outcome.shape} cannot be summed or integrated over. "
            "Give a `key` for Monte Carlo, or list them as `points`."
        )

    def draw(t: Array, row: PyTree, key: Array) -> Array:
        return _sample(model(t, row), key, (support.samples,)).astype(t.dtype)

    return Sampled(*shared, Staged(draw, point, row, support.key), support.key)


def _stage_rows(function: Model, point: Array, data: Data) -> tuple[Staged, PyTree, PyTree, Any]:
    """Return the traced function, a row's shapes, the rows, and whether an index is invalid."""
    staged, row = stage_rows(function, point, data, point.dtype, keep_floats=True)
    rows = data.inputs(row)
    return staged, row, rows, has_lookups(staged) and rows_out_of_range(staged, point, rows).any()


def _over_rows(model: Staged, rows: PyTree, t: Array) -> Distribution:
    return jax.vmap(model, (None, 0))(t, rows)


class _Prediction(NamedTuple):
    """The kind of object that a model returns."""

    is_native: bool
    """Whether it is a distribution of this library that can take its own expectations."""
    has_log_prob: bool
    """Whether it has that method. If not, it is a log-density function, perhaps unnormalised."""
    batch_shape: tuple[int, ...]
    event_shape: tuple[int, ...]
    dtype: Any
    """The dtype of its draws."""

    @property
    def batch_size(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def is_discrete(self) -> bool:
        return not jnp.issubdtype(self.dtype, jnp.floating)


def _inspect_prediction(model: Model, point: Array, row: PyTree) -> _Prediction:
    """Trace the model without running it, and describe what it returns."""
    predictions = []

    def describe(t: Array, row: PyTree) -> None:
        p = model(t, row)
        if not (hasattr(p, "log_prob") or callable(p)):
            raise TypeError(
                "The model must return a distribution, another object with `log_prob`, or a "
                f"log-density function. It returned {type(p).__name__}."
            )
        if isinstance(p, Distribution) and limits_in(p):
            _check_fixed_limits(model, t, row)
        is_native = isinstance(p, Distribution) and (
            is_integrable(p) or not hasattr(p, "components")
        )
        dtype = t.dtype
        if hasattr(p, "sample") and not is_native:
            dtype = jax.eval_shape(lambda key: _sample(p, key, ()), jax.random.key(0)).dtype
        batch, event = (tuple(getattr(p, name, ())) for name in ("batch_shape", "event_shape"))
        predictions.append(_Prediction(is_native, hasattr(p, "log_prob"), batch, event, dtype))

    with without_batch_axis():
        jax.eval_shape(describe, point, row)
    return predictions[0]


def _check_fixed_limits(model: Model, t: Array, row: PyTree) -> None:
    """Refuse a model whose parameters move a limit of censoring or truncation."""

    def change_of_limits(v: Array) -> list[Array]:
        return jax.jvp(lambda t: limits_in(model(t, row)), (t,), (v,))[1]

    if any(outputs_that_vary(change_of_limits, t)):
        raise DomainError(
            "A limit of censoring or truncation depends on the model's parameters. It moves an "
            "atom or an end of the support, so the model has no Fisher metric. Hold it fixed."
        )


def obeys_constraints(p: Any) -> Array:
    """Return whether the parameters of a distribution lie in the domains that NumPyro declares.

    Under `jit` NumPyro does not check them, and may clamp them and return a wrong density. An
    object that declares no domains passes.
    """
    declared, given = getattr(p, "arg_constraints", {}), getattr(p, "__dict__", {})
    known = [
        name
        for name in declared
        if name in given and "Dependent" not in type(declared[name]).__name__
    ]
    return jnp.array([jnp.all(declared[name](given[name])) for name in known]).all()


def _sample(p: Any, key: Array, shape: tuple[int, ...]) -> Array:
    """Return draws from a distribution, in the calling convention of its library."""
    if "seed" in inspect.signature(p.sample).parameters:  # As in distrax.
        return p.sample(seed=key, sample_shape=shape)
    return p.sample(key, shape)


def _stage_bounds(
    model: Model, support: Support, is_discrete: bool, point: Array, row: PyTree
) -> Staged:
    """Return the ends of a univariate support, as a traced function of a point and a row."""

    def declared(t: Array, row: PyTree) -> tuple[Any, Any] | None:
        constraint = getattr(model(t, row), "support", None)  # As in NumPyro.
        if support.interval is not None:
            return support.interval.bounds
        if constraint is None and not is_discrete:
            return None
        lower = getattr(constraint, "lower_bound", 0 if is_discrete else -np.inf)
        return lower, getattr(constraint, "upper_bound", np.inf)

    def bounds(t: Array, row: PyTree) -> tuple[Array, ...]:
        ends = declared(t, row)
        if ends is None:
            # A formula is NaN outside its support, so two probes tell the usual supports apart:
            # the whole line, the positive numbers and (0, 1). The total mass is checked later.
            p = model(t, row)
            below, above = (jnp.isnan(p.log_prob(jnp.array(x, t.dtype))) for x in (-1, 2))
            ends = jnp.where(below, 0, -np.inf), jnp.where(below & above, 1, np.inf)
        return tuple(jnp.asarray(end, t.dtype).reshape(()) for end in ends)

    blank = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), row)
    if any(outputs_that_vary(lambda t: declared(t, blank), point)):
        raise DomainError(
            "The model's support depends on its parameters, so it has no Fisher metric."
        )
    return Staged(bounds, point, row)


class _BatchMember:
    """One member of a batch of univariate distributions from another library."""

    def __init__(self, batch: Any, index: Array):
        self._batch, self._index = batch, index
        constraint = getattr(batch, "support", None)
        if constraint is not None:
            names = [name for name in ("lower_bound", "upper_bound") if hasattr(constraint, name)]
            ends = {name: self._pick(getattr(constraint, name)) for name in names}
            self.support = SimpleNamespace(**ends)

    def log_prob(self, x: Array) -> Array:
        return poison(self._pick(self._batch.log_prob(x)), obeys_constraints(self._batch))

    def sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return _sample(self._batch, key, shape).reshape(*shape, -1)[..., self._index]

    def _pick(self, values: Any) -> Array:
        """Return this member's entry of an array that broadcasts to the batch."""
        return jnp.broadcast_to(values, self._batch.batch_shape).ravel()[self._index]
