"""The geometry of any model that has a log-density: by a sum, a quadrature, or Monte Carlo."""

import math
from abc import abstractmethod
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from dualflat.geometry.local import EmbeddedLocal, LocalGeometry
from dualflat.geometry.sources import Source
from dualflat.numerics.derivatives import directional
from dualflat.numerics.linalg import epsilon, generic, matmul
from dualflat.numerics.quadrature import Quadrature, adaptive_rule, is_weighty, point_rule
from dualflat.staging.tracing import Staged

_WINDOW = 8192  # How many counts are summed, around the mode.


class DensitySource(Source):
    """Independent observations, one for each of `rows`."""

    log_prob: Staged
    """The log-density, as a function of the point, a row and one observation."""
    rows: PyTree
    is_normalised: bool = eqx.field(static=True)

    @abstractmethod
    def _rule(self, point: Array, row: PyTree, index: Array, replica: int) -> Quadrature: ...

    def _logs(self, t: Array, row: PyTree, nodes: Array) -> Array:
        return jax.vmap(lambda x: self.log_prob(t, row, x))(nodes)

    def at(self, point: Array, replica: int = 0) -> LocalGeometry:
        fixed, anchor = jax.lax.stop_gradient((self, point))

        def checked_rule(row: PyTree, index: Array) -> tuple[Quadrature, Array]:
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

        def at_nodes(t: Array, row: PyTree, rule: Quadrature) -> tuple[Array, Array]:
            logs = self._logs(t, row, rule.nodes)
            logs -= jax.nn.logsumexp(logs + rule.log_weights)
            return jnp.exp(logs + rule.log_weights), logs

        def embed(t: Array) -> tuple[Array, Array]:
            return jax.tree.map(jnp.ravel, jax.vmap(at_nodes, (None, 0, 0))(t, self.rows, rules))

        return EmbeddedLocal(embed, point, smooth.all(), len(indices))

    def divergence(self, a: Array, b: Array) -> Array:
        def of_row(row: PyTree, index: Array) -> Array:
            def normalize(t: Array) -> tuple[Quadrature, Array, Array]:
                rule = self._rule(t, row, index, 0)
                logs = self._logs(t, row, rule.nodes)
                return rule, logs, jax.nn.logsumexp(logs + rule.log_weights)

            (rule, logs, log_total), (*_, other_total) = normalize(a), normalize(b)
            masses = jnp.exp(logs + rule.log_weights - log_total)
            ratios = logs - log_total - self._logs(b, row, rule.nodes) + other_total
            return jnp.sum(masses * jnp.where(masses == 0, 0, ratios))

        indices = jnp.arange(len(jax.tree.leaves(self.rows)[0]))
        return jax.vmap(of_row)(self.rows, indices).sum()

    def _roughness(self, point: Array, row: PyTree, rule: Quadrature) -> Array:
        """The share of the log-density's bend that autodiff misses. ∞ if the support moves."""
        return jnp.zeros((), point.dtype)

    def _is_sound(self, point: Array, row: PyTree, rule: Quadrature) -> Array:
        """Whether the rule holds all the mass, and the information in it is finite."""
        direction = generic(point.shape, point.dtype)
        logs, scores = jax.jvp(lambda t: self._logs(t, row, rule.nodes), (point,), (direction,))
        log_total = jax.nn.logsumexp(logs + rule.log_weights)
        masses = jnp.exp(logs + rule.log_weights - log_total)
        sound = jnp.isfinite(rule.total(masses * (1 + scores**2)))
        if self.is_normalised:  # Other libraries' constants can be off in the seventh digit.
            sound &= jnp.abs(log_total) < epsilon(masses) ** 0.35
        return sound


class Summed(DensitySource):
    points: Array

    def _rule(self, point: Array, row: PyTree, index: Array, replica: int) -> Quadrature:
        return point_rule(self.points)


class Counted(DensitySource):
    bounds: Staged

    def _rule(self, point: Array, row: PyTree, index: Array, replica: int) -> Quadrature:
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
        log_weights = jnp.where(counts <= upper, 0, -jnp.inf).astype(point.dtype)
        return Quadrature(counts, log_weights, is_outer).unless(missed)


class Integrated(DensitySource):
    bounds: Staged

    replicas: ClassVar = 2

    def _rule(self, point: Array, row: PyTree, index: Array, replica: int) -> Quadrature:
        log_density = jnp.vectorize(lambda x: self.log_prob(point, row, x))
        return adaptive_rule(log_density, self.bounds(point, row), point.dtype, parts=replica + 1)

    def _roughness(self, point: Array, row: PyTree, rule: Quadrature) -> Array:
        def logs(t: Array) -> Array:
            return self._logs(t, row, rule.nodes)

        masses = jax.nn.softmax(logs(point) + rule.log_weights)
        scores = jax.jacfwd(logs)(point)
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

    def _rule(self, point: Array, row: PyTree, index: Array, replica: int) -> Quadrature:
        key = jax.random.fold_in(jax.random.fold_in(self.key, replica), index)
        draws = self.draw(point, row, key)
        log_weights = -self._logs(point, row, draws) - math.log(len(draws))
        return Quadrature(draws, log_weights, jnp.zeros(len(draws), bool))
