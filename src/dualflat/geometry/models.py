"""Reading what a user's model returns, from this library or another, and choosing its source."""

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

Model = Callable[[Array, PyTree], Any]


class Support(NamedTuple):
    """What the user said about the observations."""

    points: Points | None
    interval: Interval | None
    counts: bool
    key: Array | None
    samples: int


def model_source(model: Model, data: Data | None, support: Support, point: Array) -> Source:
    """The most exact source that what `model` returns allows."""
    has_rows = data is not None
    rows = to_jax(np.zeros(1)) if data is None else data.x
    row = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), rows)
    facts = _inspect(model, point, row)
    name = f"For a point with {point.size} coordinates, the model"
    if facts.has_limits:
        _check_limits(model, point, row)
    if facts.is_closed:
        if data is None:
            return FamilySource(stage_checked(lambda t: model(t, None), point, name=name))
        staged, _, rows, is_at_fault = _stage_rows(model, point, data)
        return FamilySource(Partial(_over_rows, guarded(staged, is_at_fault, name), rows))
    if facts.batch_size > 1 and not has_rows and facts.event_shape == ():
        if facts.batch_size > _MAX_BATCH:
            raise SizeError(
                f"The model returned a batch of {facts.batch_size:,} distributions, and the "
                f"limit is {_MAX_BATCH}. Write it for one example, and pass the examples as `x`."
            )
        members = read_data(jnp.arange(facts.batch_size), None, None, ("x", ""))
        return model_source(lambda t, i: _Member(model(t, None), i), members, support, point)

    event_shape = facts.event_shape if support.points is None else support.points.event_shape

    def log_prob(t: Array, row: PyTree, x: Array) -> Array:
        p = model(t, row)
        x = x.astype(facts.dtype) if facts.is_discrete else x
        value = jnp.sum(p.log_prob(x) if hasattr(p, "log_prob") else p(x)).astype(t.dtype)
        return poison(value, obeys_constraints(p))

    observation = jax.ShapeDtypeStruct(facts.batch_shape + event_shape, point.dtype)
    first = 0 if support.points is None else on_host(support.points.points)[0]
    some = np.zeros(observation.shape, observation.dtype) + first
    some = to_jax(some, point.dtype)
    if data is None:
        staged = stage_checked(log_prob, point, on_host(rows)[0], some, name=name)
    else:
        _, row, rows, is_at_fault = _stage_rows(partial(log_prob, x=some), point, data)
        staged = guarded(Staged(log_prob, point, row, some), is_at_fault, name)
    shared = staged, rows, facts.has_log_prob
    if support.points is not None:
        return Summed(*shared, jnp.asarray(support.points.points, point.dtype))
    is_known = facts.has_log_prob or support.counts or support.interval is not None
    if observation.shape == () and is_known and support.key is None:
        is_discrete = support.counts or (facts.is_discrete and support.interval is None)
        bounds = _stage_bounds(model, support, is_discrete, point, row)
        return (Counted if is_discrete else Integrated)(*shared, bounds)
    if not facts.has_log_prob:
        raise TypeError(
            "A bare log-density needs its support: give `points`, `interval` or `counts`."
        )
    if support.key is None:
        raise TypeError(
            f"Observations of shape {observation.shape} cannot be summed or integrated over. "
            "Give a `key` for Monte Carlo, or list them as `points`."
        )

    def draw(t: Array, row: PyTree, key: Array) -> Array:
        return _sample(model(t, row), key, (support.samples,)).astype(t.dtype)

    return Sampled(*shared, Staged(draw, point, row, support.key), support.key)


def _stage_rows(function: Model, point: Array, data: Data) -> tuple[Staged, PyTree, PyTree, Any]:
    """The function, a row's shapes, the rows, and whether any has an index out of range."""
    staged, row = stage_rows(function, point, data, point.dtype, keep_floats=True)
    rows = data.inputs(row)
    return staged, row, rows, has_lookups(staged) and rows_out_of_range(staged, point, rows).any()


def _over_rows(model: Staged, rows: PyTree, t: Array) -> Distribution:
    return jax.vmap(model, (None, 0))(t, rows)


class _Facts(NamedTuple):
    is_closed: bool
    has_log_prob: bool
    has_limits: bool
    batch_shape: tuple[int, ...]
    event_shape: tuple[int, ...]
    dtype: Any

    @property
    def batch_size(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def is_discrete(self) -> bool:
        return not jnp.issubdtype(self.dtype, jnp.floating)


def _inspect(model: Model, point: Array, row: PyTree) -> _Facts:
    facts = []

    def look(t: Array, row: PyTree) -> None:
        p = model(t, row)
        if not (hasattr(p, "log_prob") or callable(p)):
            raise TypeError(
                "The model must return a distribution, another object with `log_prob`, or a "
                f"log-density function. It returned {type(p).__name__}."
            )
        is_ours = isinstance(p, Distribution)
        is_closed = is_ours and (is_integrable(p) or not hasattr(p, "components"))
        dtype = t.dtype
        if hasattr(p, "sample") and not is_closed:
            dtype = jax.eval_shape(lambda key: _sample(p, key, ()), jax.random.key(0)).dtype
        shapes = (tuple(getattr(p, name, ())) for name in ("batch_shape", "event_shape"))
        kinds = is_closed, hasattr(p, "log_prob"), is_ours and bool(limits_in(p))
        facts.append(_Facts(*kinds, next(shapes), next(shapes), dtype))

    with without_batch_axis():
        jax.eval_shape(look, point, row)
    return facts[0]


def _check_limits(model: Model, point: Array, row: PyTree) -> None:
    """Refuse a model whose parameters move a limit of censoring or truncation."""

    def changes(v: Array, t: Array, row: PyTree) -> list[Array]:
        return jax.jvp(lambda t: limits_in(model(t, row)), (t,), (v,))[1]

    def look(t: Array, row: PyTree) -> None:
        if any(outputs_that_vary(lambda v: changes(v, t, row), t)):
            raise DomainError(
                "A limit of censoring or truncation depends on the model's parameters. It moves an "
                "atom or an end of the support, so the model has no Fisher metric. Hold it fixed."
            )

    with without_batch_axis():
        jax.eval_shape(look, point, row)


def obeys_constraints(p: Any) -> Array:
    """NumPyro declares the domains of its parameters, but under `jit` may clamp them instead."""
    declared, given = getattr(p, "arg_constraints", {}), getattr(p, "__dict__", {})
    known = [
        name
        for name in declared
        if name in given and "Dependent" not in type(declared[name]).__name__
    ]
    return jnp.array([jnp.all(declared[name](given[name])) for name in known]).all()


def _sample(p: Any, key: Array, shape: tuple[int, ...]) -> Array:
    if "seed" in inspect.signature(p.sample).parameters:  # As in distrax.
        return p.sample(seed=key, sample_shape=shape)
    return p.sample(key, shape)


def _stage_bounds(
    model: Model, support: Support, is_discrete: bool, point: Array, row: PyTree
) -> Staged:
    def declared(t: Array, row: PyTree) -> tuple[Any, Any] | None:
        own = getattr(model(t, row), "support", None)  # As in NumPyro.
        if support.interval is not None:
            return support.interval.bounds
        if own is None and not is_discrete:
            return None
        lower = getattr(own, "lower_bound", 0 if is_discrete else -np.inf)
        return lower, getattr(own, "upper_bound", np.inf)

    def bounds(t: Array, row: PyTree) -> tuple[Array, ...]:
        ends = declared(t, row)
        if ends is None:  # A formula is NaN outside its support, which is usually one of three.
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


class _Member:
    """One of a batch of univariate distributions from another library."""

    def __init__(self, batch: Any, index: Array):
        self._batch, self._index = batch, index
        own = getattr(batch, "support", None)
        if own is not None:
            names = [name for name in ("lower_bound", "upper_bound") if hasattr(own, name)]
            ends = {name: self._pick(getattr(own, name)) for name in names}
            self.support = SimpleNamespace(**ends)

    def log_prob(self, x: Array) -> Array:
        return poison(self._pick(self._batch.log_prob(x)), obeys_constraints(self._batch))

    def sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return _sample(self._batch, key, shape).reshape(*shape, -1)[..., self._index]

    def _pick(self, values: Any) -> Array:
        return jnp.broadcast_to(values, self._batch.batch_shape).ravel()[self._index]
