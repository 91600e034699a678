"""The geometry of any model that has a log-density: by a sum, a quadrature, or Monte Carlo."""

import inspect
import math
from abc import abstractmethod
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.distributions import Distribution
from dualflat.distributions.integrals import is_integrable
from dualflat.distributions.sample_spaces import Interval, Points
from dualflat.geometry.local import Embedded, Local
from dualflat.geometry.sources import FamilySource, Source
from dualflat.numerics.derivatives import directional
from dualflat.numerics.domains import poison
from dualflat.numerics.errors import DomainError, SizeError
from dualflat.numerics.linalg import epsilon, generic, matmul
from dualflat.numerics.quadrature import Rule, adaptive_rule, is_weighty, point_rule
from dualflat.numerics.tracing import Staged, outputs_that_vary

_WINDOW = 8192  # How many counts are summed, around the mode.
_MAX_BATCH = 256

Model = Callable[[Array, PyTree], Any]


class Support(NamedTuple):
    """What the user said about the observations."""

    points: Points | None
    interval: Interval | None
    counts: bool
    key: Array | None
    samples: int


class DensitySource(Source):
    """Independent observations, one for each of `rows`."""

    log_prob: Staged
    """Of the point, a row and one observation."""
    rows: PyTree
    is_normalised: bool = eqx.field(static=True)

    @abstractmethod
    def _rule(self, point: Array, row: PyTree, index: Array, replica: int) -> Rule: ...

    def _logs(self, t: Array, row: PyTree, nodes: Array) -> Array:
        return jax.vmap(lambda x: self.log_prob(t, row, x))(nodes)

    def at(self, point: Array, replica: int = 0) -> Local:
        fixed, anchor = jax.lax.stop_gradient((self, point))

        def checked_rule(row: PyTree, index: Array) -> tuple[Rule, Array]:
            rule = fixed._rule(anchor, row, index, replica)
            failed = jnp.isnan(rule.log_weights).any()
            log_masses = fixed._logs(anchor, row, rule.nodes) + rule.log_weights
            failed |= ~fixed._is_sound(anchor, row, rule.keep(is_weighty(log_masses)))
            # Far out in a heavy tail, a formula's higher derivatives overflow.
            matters = log_masses > jnp.nanmax(log_masses) + 3 * math.log(epsilon(point))
            rule = rule.keep(matters)
            roughness = fixed._roughness(anchor, row, rule)
            return rule.unless(failed | (roughness == jnp.inf)), ~(roughness > 0.01)

        indices = jnp.arange(len(jax.tree.leaves(self.rows)[0]))
        rules, smooth = jax.vmap(checked_rule)(fixed.rows, indices)

        def at_nodes(t: Array, row: PyTree, rule: Rule) -> tuple[Array, Array]:
            logs = self._logs(t, row, rule.nodes)
            logs -= jax.nn.logsumexp(logs + rule.log_weights)
            return jnp.exp(logs + rule.log_weights), logs

        def embed(t: Array) -> tuple[Array, Array]:
            return jax.tree.map(jnp.ravel, jax.vmap(at_nodes, (None, 0, 0))(t, self.rows, rules))

        return Embedded(embed, point, smooth.all())

    def divergence(self, a: Array, b: Array) -> Array:
        def of_row(row: PyTree, index: Array) -> Array:
            def normalize(t: Array) -> tuple[Rule, Array, Array]:
                rule = self._rule(t, row, index, 0)
                logs = self._logs(t, row, rule.nodes)
                return rule, logs, jax.nn.logsumexp(logs + rule.log_weights)

            (rule, logs, log_total), (*_, other_total) = normalize(a), normalize(b)
            masses = jnp.exp(logs + rule.log_weights - log_total)
            ratios = logs - log_total - self._logs(b, row, rule.nodes) + other_total
            return jnp.sum(masses * jnp.where(masses == 0, 0, ratios))

        indices = jnp.arange(len(jax.tree.leaves(self.rows)[0]))
        return jax.vmap(of_row)(self.rows, indices).sum()

    def _roughness(self, point: Array, row: PyTree, rule: Rule) -> Array:
        """The share of the log-density's bend that autodiff misses. ∞ if the support moves."""
        return jnp.zeros((), point.dtype)

    def _is_sound(self, point: Array, row: PyTree, rule: Rule) -> Array:
        """Whether the rule holds all the mass, and the information in it is finite."""
        direction = generic(point.shape, point.dtype)
        logs, scores = jax.jvp(lambda t: self._logs(t, row, rule.nodes), (point,), (direction,))
        log_total = jax.nn.logsumexp(logs + rule.log_weights)
        masses = jnp.exp(logs + rule.log_weights - log_total)
        sound = jnp.isfinite(rule.total(masses * (1 + scores**2)))
        # Other libraries' normalising constants can be off in the seventh digit.
        return (
            sound & (jnp.abs(log_total) < epsilon(masses) ** 0.35) if self.is_normalised else sound
        )


class Summed(DensitySource):
    points: Array

    def _rule(self, point: Array, row: PyTree, index: Array, replica: int) -> Rule:
        return point_rule(self.points)


class Counted(DensitySource):
    bounds: Staged

    def _rule(self, point: Array, row: PyTree, index: Array, replica: int) -> Rule:
        def logs(counts: Array) -> Array:
            values = self._logs(point, row, counts)
            return jnp.where((counts <= upper) & ~jnp.isnan(values), values, -jnp.inf)

        lower, upper = self.bounds(point, row)
        if self.is_normalised:  # A Bernoulli's formula may go on past 1.
            first_two = jnp.exp(self._logs(point, row, jnp.arange(2, dtype=point.dtype))).sum()
            upper = jnp.where(jnp.abs(first_two - 1) < 8 * epsilon(point), 1, upper)
        ladder = lower + jnp.round(jnp.expm1(jnp.linspace(0, 14, 4096, dtype=point.dtype)))
        heights = logs(ladder)
        first = jnp.maximum(ladder[jnp.argmax(heights)] - _WINDOW // 2, lower)
        outside = (ladder < first) | (ladder >= first + _WINDOW)
        missed = (outside & (heights > heights.max() + math.log(epsilon(point)))).any()
        counts = first + jnp.arange(_WINDOW, dtype=point.dtype)
        is_outer = (counts > first + _WINDOW - 256) | ((counts < first + 256) & (first > lower))
        return Rule(
            counts, jnp.where(counts <= upper, 0, -jnp.inf).astype(point.dtype), is_outer
        ).unless(missed)


class Integrated(DensitySource):
    bounds: Staged

    replicas: ClassVar = 2

    def _rule(self, point: Array, row: PyTree, index: Array, replica: int) -> Rule:
        log_density = jnp.vectorize(lambda x: self.log_prob(point, row, x))
        return adaptive_rule(log_density, self.bounds(point, row), point.dtype, parts=replica + 1)

    def _roughness(self, point: Array, row: PyTree, rule: Rule) -> Array:
        def logs(t: Array) -> Array:
            return self._logs(t, row, rule.nodes)

        masses, scores = jax.nn.softmax(logs(point) + rule.log_weights), jax.jacfwd(logs)(point)
        deviations = jnp.sqrt(matmul(masses, (scores - matmul(masses, scores)) ** 2))
        units = jnp.minimum(1 / deviations, jnp.maximum(jnp.abs(point), 1))
        v = 0.02 * units * jnp.sign(generic(point.shape, point.dtype)) / point.size**0.5
        behind, here, ahead = jax.vmap(logs)(jnp.stack([point - v, point, point + v]))
        bend = directional(directional(logs, v), v)(point)
        missed = jnp.where(masses > 1e-6, jnp.abs(ahead + behind - 2 * here - bend), 0)
        return matmul(masses, missed) / (matmul(masses, jnp.abs(bend)) + 0.02**2)


class Sampled(DensitySource):
    draw: Staged
    key: Array

    replicas: ClassVar = 8

    def _rule(self, point: Array, row: PyTree, index: Array, replica: int) -> Rule:
        key = jax.random.fold_in(jax.random.fold_in(self.key, replica), index)
        draws = self.draw(point, row, key)
        log_weights = -self._logs(point, row, draws) - math.log(len(draws))
        return Rule(draws, log_weights, jnp.zeros(len(draws), bool))


def model_source(model: Model, rows: PyTree, support: Support, point: Array) -> Source:
    """The most exact source that what `model` returns allows. `rows` may be `None`."""
    has_rows, rows = rows is not None, jnp.zeros(1) if rows is None else rows
    row = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), rows)
    facts = _inspect(model, point, row)
    if facts.is_closed:
        if has_rows:
            return FamilySource(Staged(lambda t: jax.vmap(model, (None, 0))(t, rows), point))
        return FamilySource(Staged(lambda t: model(t, None), point))
    if facts.batch_size > 1 and not has_rows and facts.event_shape == ():
        if facts.batch_size > _MAX_BATCH:
            raise SizeError(
                f"The model returned a batch of {facts.batch_size:,} distributions, and the "
                f"limit is {_MAX_BATCH}. Write it for one example, and pass the examples as `x`."
            )
        members = jnp.arange(facts.batch_size)
        return model_source(lambda t, i: _Member(model(t, None), i), members, support, point)

    event_shape = facts.event_shape if support.points is None else support.points.event_shape

    def log_prob(t: Array, row: PyTree, x: Array) -> Array:
        p = model(t, row)
        x = x.astype(facts.dtype) if facts.is_discrete else x
        value = jnp.sum(p.log_prob(x) if hasattr(p, "log_prob") else p(x)).astype(t.dtype)
        return poison(value, _obeys_constraints(p))

    observation = jax.ShapeDtypeStruct(facts.batch_shape + event_shape, point.dtype)
    shared = Staged(log_prob, point, row, observation), rows, facts.has_log_prob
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


class _Facts(NamedTuple):
    is_closed: bool
    has_log_prob: bool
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
        is_closed = isinstance(p, Distribution) and (
            is_integrable(p) or not hasattr(p, "components")
        )
        dtype = t.dtype
        if hasattr(p, "sample") and not is_closed:
            dtype = jax.eval_shape(lambda key: _sample(p, key, ()), jax.random.key(0)).dtype
        shapes = (tuple(getattr(p, name, ())) for name in ("batch_shape", "event_shape"))
        facts.append(_Facts(is_closed, hasattr(p, "log_prob"), next(shapes), next(shapes), dtype))

    jax.eval_shape(look, point, row)
    return facts[0]


def _obeys_constraints(p: Any) -> Array:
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
            below, above = (
                jnp.isnan(model(t, row).log_prob(jnp.array(x, t.dtype))) for x in (-1, 2)
            )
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
            self.support = SimpleNamespace(
                **{name: self._pick(getattr(own, name)) for name in names}
            )

    def log_prob(self, x: Array) -> Array:
        return poison(self._pick(self._batch.log_prob(x)), _obeys_constraints(self._batch))

    def sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return _sample(self._batch, key, shape).reshape(*shape, -1)[..., self._index]

    def _pick(self, values: Any) -> Array:
        return jnp.broadcast_to(values, self._batch.batch_shape).ravel()[self._index]
