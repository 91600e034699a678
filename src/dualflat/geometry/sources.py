"""What a geometry is derived from: a divergence, a potential, or a model of our distributions."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions import Distribution, ExponentialFamily, Independent, Mixture, kl
from dualflat.distributions.base import levi_civita
from dualflat.distributions.derived import DerivedFamily
from dualflat.distributions.integrals import logs_at, rule_for
from dualflat.distributions.modified import Modified
from dualflat.distributions.validity import is_poisoned
from dualflat.geometry.local import DivergenceLocal, EmbeddedLocal, LocalGeometry, Tensors
from dualflat.geometry.pullback import (
    Chart,
    christoffel,
    fisher_product,
    fisher_root,
    whitened_differential,
)
from dualflat.metrics import Metric, RootMetric
from dualflat.numerics.arrays import map_batch
from dualflat.numerics.errors import check_size
from dualflat.potentials import Potential
from dualflat.potentials.base import to_vector


class Source(eqx.Module):
    """A pytree that can be passed to `jit`."""

    replicas: ClassVar[int] = 1
    """How many versions of an approximation there are to estimate its error from."""

    @abstractmethod
    def at(self, point: Array, replica: int = 0) -> LocalGeometry: ...

    def divergence(self, a: Array, b: Array) -> Array:
        """The divergence that gives this geometry. For a model it is KL(a ‖ b)."""
        raise NotImplementedError

    def contains(self, point: Array) -> Array:
        return jnp.isfinite(self.divergence(point, point))


class DivergenceSource(Source):
    function: Callable[[Array, Array], Array]

    def at(self, point: Array, replica: int = 0) -> LocalGeometry:
        return DivergenceLocal(self.function, point)

    def divergence(self, a: Array, b: Array) -> Array:
        return self.function(a, b)


class PotentialSource(Source):
    potential: Potential
    chart: Callable[[Array], Array]

    def at(self, point: Array, replica: int = 0) -> LocalGeometry:
        def embed(t: Array) -> tuple[Array, Array]:
            x = self.potential.domain.guard(self.chart(t), "The point")
            return to_vector(self.potential._gradient(x), dual=True), to_vector(x)

        return EmbeddedLocal(embed, point)

    def divergence(self, a: Array, b: Array) -> Array:
        return self.potential._divergence(self.chart(b), self.chart(a))

    def contains(self, point: Array) -> Array:
        x = self.chart(point)
        return self.potential.domain.contains(x) & jnp.isfinite(self.potential._gradient(x)).all()


class FamilySource(Source):
    chart: Chart

    replicas: ClassVar = 2

    def at(self, point: Array, replica: int = 0) -> LocalGeometry:
        local = FamilyLocal(self.chart, point, parts=replica + 1)
        is_integrated = isinstance(local.anchor, DerivedFamily | Mixture | Modified)
        return local.embedded if is_integrated else local

    def divergence(self, a: Array, b: Array) -> Array:
        return kl(self.chart(a), self.chart(b)).sum()

    def contains(self, point: Array) -> Array:
        return ~is_poisoned(self.chart(point)).any()


class FamilyLocal(LocalGeometry):
    """The metric and the geodesics come from the family's closed forms, as they do in `fit`."""

    def __init__(self, chart: Chart, point: Array, parts: int):
        self.chart, self.point, self.parts = chart, point, parts
        self.anchor = jax.lax.stop_gradient(chart(point))

    def metric(self) -> Metric:
        rows = sum(leaf.size for leaf in jax.tree.leaves(self.anchor))
        check_size(rows, self.point.size, "The metric's square root", "Use fewer examples.")
        return RootMetric(fisher_root(self.chart, self.point))

    def operator(self) -> Callable[[Array], Array]:
        return partial(fisher_product, whitened_differential(self.chart, self.point))

    def secant(self, other: Array, alpha: float) -> Array:
        return self.embedded.secant(other, alpha)

    def descent_towards(self, other: Array) -> tuple[Array, Array]:
        if isinstance(self.anchor, Independent):
            return self.unpacked.descent_towards(other)
        if isinstance(self.anchor, ExponentialFamily):
            return self.embedded.descent_towards(other)
        # The other families' own parameters tell their members apart, and need no quadrature.
        p, pull = jax.vjp(self.chart, self.point)
        gap = jax.tree.map(jnp.subtract, self.chart(other), p)
        separation, slope = jax.value_and_grad(lambda v: p.inner(v, gap).sum())(gap)
        return pull(slope)[0], separation

    def connection(self, v: Array, alpha: Array | None) -> Array:
        if alpha is not None and not isinstance(self.anchor, ExponentialFamily):
            return self.embedded.connection(v, alpha)

        def inner(t: Array, v: Array, w: Array) -> Array:
            p, push = jax.linearize(self.chart, t)
            return p.inner(push(v), push(w)).sum()

        def against(w: Array) -> Array:
            metric_part = levi_civita(inner, self.point, v, w)
            if alpha is None:
                return metric_part
            return (1 + alpha) * metric_part - alpha * christoffel(self.chart, self.point, v, w)

        return jax.grad(against)(v)

    def tensors(self, frame: Array) -> Tensors:
        return self.embedded.tensors(frame)

    def curvature_terms(self, frame: Array) -> tuple[Tensors, Array]:
        return self.embedded.curvature_terms(frame)

    @property
    def unpacked(self) -> "FamilyLocal":
        """The same geometry, with the entries of an `Independent` as a batch."""
        if not isinstance(self.anchor, Independent):
            return self
        return FamilyLocal(lambda t: self.chart(t).entries, self.point, self.parts)  # type: ignore[attr-defined]

    @cached_property
    def embedded(self) -> EmbeddedLocal:
        if isinstance(self.anchor, Independent):
            return self.unpacked.embedded
        anchor, batch = self.anchor, self.anchor.batch_shape

        def member(t: Array) -> Any:
            return self.chart(t).relative_to(anchor)

        def embedding(pair: Callable[[Array], tuple[Array, Array]]) -> EmbeddedLocal:
            count = math.prod(batch)
            return EmbeddedLocal(
                lambda t: jax.tree.map(jnp.ravel, pair(t)), self.point, True, count
            )

        if isinstance(anchor, ExponentialFamily):
            return embedding(lambda t: member(t).dual_coordinates())
        standard = anchor.relative_to(anchor)
        rules = map_batch(lambda p: rule_for(p, parts=self.parts), batch, standard)

        def at_nodes(p: Distribution, rule: Any) -> tuple[Array, Array]:
            logs = logs_at(p, rule)
            return jnp.exp(logs + rule.log_weights), logs

        return embedding(lambda t: map_batch(at_nodes, batch, member(t), rules))
