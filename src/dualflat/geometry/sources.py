"""The sources of a geometry: a divergence, a potential, or a model of this library's distributions.

A `Source` is the user's function after tracing. It is a pytree, so it can be passed to `jit`, and
the arrays that the function closes over can be differentiated. `densities.py` has the sources for
any other log-density, and `statistical_manifold.py` that for a metric which is given directly.

An *embedding* is a pair of vectors at each point, from whose derivatives all tensors follow: the
expectation and natural parameters (η, θ), or some outcomes' probabilities and their logarithms.
"""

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
from dualflat.distributions.validity import is_invalid_member
from dualflat.execution.policy import lazy_jit
from dualflat.geometry.local import Alpha, DivergenceLocal, EmbeddedLocal, LocalGeometry, Tensors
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
    """A geometry, as a function from a point to the `LocalGeometry` there."""

    replicas: ClassVar[int] = 1
    """The number of versions of an approximation, such as Monte Carlo samples or quadrature rules.
    Their spread estimates its error."""

    @abstractmethod
    def at(self, point: Array, replica: int = 0) -> LocalGeometry:
        """Return the geometry at a point, in the given version of any approximation."""

    def divergence(self, a: Array, b: Array) -> Array:
        """Return the divergence that induces this geometry. For a model it is KL(a ‖ b)."""
        raise NotImplementedError

    def contains(self, point: Array) -> Array:
        """Return whether a point lies in the domain."""
        return jnp.isfinite(self.divergence(point, point))


@lazy_jit  # A search for a geodesic needs the metric in many places, which then share one trace.
def dense_metric(source: Source, point: Array) -> Array:
    """Return the metric at a point, as a matrix."""
    return source.at(point).metric().dense()


class DivergenceSource(Source):
    """The geometry that a divergence between two points induces."""

    function: Callable[[Array, Array], Array]

    def at(self, point: Array, replica: int = 0) -> LocalGeometry:
        return DivergenceLocal(self.function, point)

    def divergence(self, a: Array, b: Array) -> Array:
        return self.function(a, b)


class PotentialSource(Source):
    """The Hessian geometry of a convex potential ψ, with the embeddings ∇ψ(x) and x."""

    potential: Potential
    chart: Callable[[Array], Array]
    """The map from a point's coordinates to the potential's argument x."""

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
    """The Fisher geometry of a map from coordinates to one of this library's distributions."""

    chart: Chart

    replicas: ClassVar = 2

    def at(self, point: Array, replica: int = 0) -> LocalGeometry:
        local = FamilyLocal(self.chart, point, parts=replica + 1)
        has_no_closed_form = isinstance(local.member, DerivedFamily | Mixture | Modified)
        return local.embedded if has_no_closed_form else local

    def divergence(self, a: Array, b: Array) -> Array:
        return kl(self.chart(a), self.chart(b)).sum()

    def contains(self, point: Array) -> Array:
        return ~is_invalid_member(self.chart(point)).any()


class FamilyLocal(LocalGeometry):
    """The Fisher geometry at a point, from the family's closed forms as far as they go.

    The closed forms give the metric and the geodesic equation. Whole tensors come from `embedded`.
    """

    def __init__(self, chart: Chart, point: Array, parts: int):
        """`parts` is the number of pieces into which each panel of a quadrature rule is cut."""
        self.chart, self.point, self.parts = chart, point, parts
        self.member = jax.lax.stop_gradient(chart(point))

    def metric(self) -> Metric:
        rows = sum(leaf.size for leaf in jax.tree.leaves(self.member))
        check_size(rows, self.point.size, "The metric's square root", "Use fewer examples.")
        return RootMetric(fisher_root(self.chart, self.point))

    def operator(self) -> Callable[[Array], Array]:
        return partial(fisher_product, whitened_differential(self.chart, self.point))

    def secant(self, other: Array, alpha: float) -> Array:
        return self.embedded.secant(other, alpha)

    def descent_towards(self, other: Array) -> tuple[Array, Array]:
        """Return minus the gradient of a divergence to `other`, and a squared separation."""
        if isinstance(self.member, Independent):
            return self.unpacked.descent_towards(other)
        if isinstance(self.member, ExponentialFamily):
            return self.embedded.descent_towards(other)
        # In any other family the parameters identify a member, so their difference serves as well
        # as KL would, and needs no quadrature.
        p, pull_back = jax.vjp(self.chart, self.point)
        gap = jax.tree.map(jnp.subtract, self.chart(other), p)
        separation, lowered_gap = jax.value_and_grad(lambda v: p.inner(v, gap).sum())(gap)
        return pull_back(lowered_gap)[0], separation

    def connection(self, v: Array, alpha: Alpha) -> Array:
        """Return the lowered Christoffel symbols Γ(v, v; ·). An `alpha` of `None` means 0."""
        if alpha is not None and not isinstance(self.member, ExponentialFamily):
            return self.embedded.connection(v, alpha)

        def inner(t: Array, v: Array, w: Array) -> Array:
            p, push_forward = jax.linearize(self.chart, t)
            return p.inner(push_forward(v), push_forward(w)).sum()

        def paired_with(w: Array) -> Array:
            """Return Γ(v, v; w), using Γ⁽ᵅ⁾ = (1 + α) Γ⁽⁰⁾ − α Γ⁽⁻¹⁾."""
            metric_part = levi_civita(inner, self.point, v, w)
            if alpha is None:
                return metric_part
            return (1 + alpha) * metric_part - alpha * christoffel(self.chart, self.point, v, w)

        return jax.grad(paired_with)(v)  # It is linear in w, so any point gives the same gradient.

    def tensors(self, frame: Array) -> Tensors:
        return self.embedded.tensors(frame)

    def curvature_terms(self, frame: Array) -> tuple[Tensors, Array]:
        return self.embedded.curvature_terms(frame)

    @property
    def unpacked(self) -> "FamilyLocal":
        """The same geometry, with the entries of an `Independent` distribution as a batch."""
        if not isinstance(self.member, Independent):
            return self
        return FamilyLocal(lambda t: self.chart(t).entries, self.point, self.parts)  # type: ignore[attr-defined]

    @cached_property
    def embedded(self) -> EmbeddedLocal:
        """The same geometry from (η, θ), or else from masses and log-densities on a quadrature."""
        if isinstance(self.member, Independent):
            return self.unpacked.embedded
        member, batch = self.member, self.member.batch_shape

        def standardised(t: Array) -> Any:
            # Measuring outcomes relative to the member at `point` keeps the digits of both vectors.
            return self.chart(t).relative_to(member)

        def embedding(pair: Callable[[Array], tuple[Array, Array]]) -> EmbeddedLocal:
            count = math.prod(batch)
            return EmbeddedLocal(
                lambda t: jax.tree.map(jnp.ravel, pair(t)), self.point, observations=count
            )

        if isinstance(member, ExponentialFamily):
            return embedding(lambda t: standardised(t).dual_coordinates())
        standard = member.relative_to(member)
        rules = map_batch(lambda p: rule_for(p, parts=self.parts), batch, standard)

        def at_nodes(p: Distribution, rule: Any) -> tuple[Array, Array]:
            log_densities = logs_at(p, rule)
            return jnp.exp(log_densities + rule.log_weights), log_densities

        return embedding(lambda t: map_batch(at_nodes, batch, standardised(t), rules))
