"""The Fisher geometry of any model that has a log-density, by summation, quadrature or Monte Carlo.

Each class chooses a *rule*, a set of outcomes (*nodes*) with weights, for the distribution at the
point in question. The rule then stays fixed while the log-density is differentiated. So the
geometry is that of a finite distribution on the rule's nodes, which is normalised numerically.
"""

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
from dualflat.numerics.quadrature import Quadrature, adaptive_rule, does_not_underflow, point_rule
from dualflat.staging.tracing import Staged

_WINDOW = 8192
"""The counts around the mode that are summed. More would serve wider distributions, but slowly."""
_WINDOW_MARGIN = 256
"""The counts at each end of the window whose share of a sum must be negligible."""
_PROBE_STEP = 0.02
"""The length, in the metric, of the finite difference that looks for a kink. A shorter one would
straddle the kink at fewer nodes, and a longer one would mistake fourth derivatives for it."""
_MAX_ROUGHNESS = 0.01
"""The share of the second derivative that autodiff may miss in a log-density that is smooth."""


class DensitySource(Source):
    """A model of independent observations, one for each row of covariates."""

    log_prob: Staged
    """The log-density, as a function of the point, a row and one observation."""
    rows: PyTree
    is_normalised: bool = eqx.field(static=True)
    """Whether the density claims a total mass of 1. That then tests the rule."""

    @abstractmethod
    def _rule(self, point: Array, row: PyTree, index: Array, replica: int) -> Quadrature:
        """Return the rule for row number `index`. Comparing its `replica`s estimates its error."""

    def _log_densities(self, t: Array, row: PyTree, nodes: Array) -> Array:
        return jax.vmap(lambda x: self.log_prob(t, row, x))(nodes)

    def _row_indices(self) -> Array:
        return jnp.arange(len(jax.tree.leaves(self.rows)[0]))

    def at(self, point: Array, replica: int = 0) -> LocalGeometry:
        fixed, here = jax.lax.stop_gradient((self, point))
        indices = self._row_indices()
        rules, are_smooth = jax.vmap(lambda row, i: fixed._checked_rule(here, row, i, replica))(
            fixed.rows, indices
        )

        def at_nodes(t: Array, row: PyTree, rule: Quadrature) -> tuple[Array, Array]:
            logs = self._log_densities(t, row, rule.nodes)
            logs -= jax.nn.logsumexp(logs + rule.log_weights)
            return jnp.exp(logs + rule.log_weights), logs

        def embed(t: Array) -> tuple[Array, Array]:
            return jax.tree.map(jnp.ravel, jax.vmap(at_nodes, (None, 0, 0))(t, self.rows, rules))

        return EmbeddedLocal(embed, point, are_smooth.all(), len(indices))

    def divergence(self, a: Array, b: Array) -> Array:
        def kl_of_row(row: PyTree, index: Array) -> Array:
            def integrate(t: Array) -> tuple[Quadrature, Array, Array]:
                rule = self._rule(t, row, index, 0)
                logs = self._log_densities(t, row, rule.nodes)
                return rule, logs, jax.nn.logsumexp(logs + rule.log_weights)

            (rule, logs, log_total), (*_, other_log_total) = integrate(a), integrate(b)
            masses = jnp.exp(logs + rule.log_weights - log_total)
            other_logs = self._log_densities(b, row, rule.nodes)
            log_ratios = logs - log_total - other_logs + other_log_total
            return jnp.sum(masses * jnp.where(masses == 0, 0, log_ratios))

        return jax.vmap(kl_of_row)(self.rows, self._row_indices()).sum()

    def _checked_rule(
        self, point: Array, row: PyTree, index: Array, replica: int
    ) -> tuple[Quadrature, Array]:
        """Return a row's rule, or NaN if it is unreliable, and whether the density is smooth."""
        rule = self._rule(point, row, index, replica)
        log_masses = self._log_densities(point, row, rule.nodes) + rule.log_weights
        has_failed = jnp.isnan(rule.log_weights).any()
        has_failed |= ~self._is_complete(point, row, rule.keep(does_not_underflow(log_masses)))
        # Nodes without mass are dropped, since higher derivatives overflow far out in a heavy tail.
        rule = rule.keep(log_masses > jnp.nanmax(log_masses) + 3 * math.log(epsilon(point)))
        roughness = self._roughness(point, row, rule)
        return rule.unless(has_failed | (roughness == jnp.inf)), ~(roughness > _MAX_ROUGHNESS)

    def _roughness(self, point: Array, row: PyTree, rule: Quadrature) -> Array:
        """Return the share of log p's second derivative in t that autodiff misses, as at a kink.

        It is ∞ if the support moves with t. Only an integral needs this test.
        """
        return jnp.zeros((), point.dtype)

    def _is_complete(self, point: Array, row: PyTree, rule: Quadrature) -> Array:
        """Return whether the rule holds all the mass, and gives a finite information."""
        direction = generic(point.shape, point.dtype)
        logs, scores = jax.jvp(
            lambda t: self._log_densities(t, row, rule.nodes), (point,), (direction,)
        )
        log_total = jax.nn.logsumexp(logs + rule.log_weights)
        masses = jnp.exp(logs + rule.log_weights - log_total)
        is_complete = jnp.isfinite(rule.total(masses * (1 + scores**2)))
        if self.is_normalised:  # Other libraries' constants can be off in the seventh digit.
            is_complete &= jnp.abs(log_total) < epsilon(masses) ** 0.35
        return is_complete


class Summed(DensitySource):
    """A model whose outcomes the user has listed."""

    points: Array

    def _rule(self, point: Array, row: PyTree, index: Array, replica: int) -> Quadrature:
        return point_rule(self.points)


class Counted(DensitySource):
    """A model of counts, which is summed over a window around its mode."""

    bounds: Staged
    """The least and the greatest count, as a function of the point and a row."""

    def _rule(self, point: Array, row: PyTree, index: Array, replica: int) -> Quadrature:
        lower, upper = self.bounds(point, row)
        if self.is_normalised:  # A Bernoulli's formula may give numbers beyond the outcome 1.
            first_two = jnp.exp(self._log_densities(point, row, jnp.arange(2, dtype=point.dtype)))
            upper = jnp.where(jnp.abs(first_two.sum() - 1) < 8 * epsilon(point), 1, upper)
        # A geometric grid up to about a million finds the mode, and any mass outside the window.
        grid = lower + jnp.round(jnp.expm1(jnp.linspace(0, 14, 4096, dtype=point.dtype)))
        logs = self._log_densities(point, row, grid)
        logs = jnp.where((grid <= upper) & ~jnp.isnan(logs), logs, -jnp.inf)
        first = jnp.maximum(grid[jnp.argmax(logs)] - _WINDOW // 2, lower)
        is_outside = (grid < first) | (grid >= first + _WINDOW)
        misses_mass = (is_outside & (logs > logs.max() + math.log(epsilon(point)))).any()

        counts = first + jnp.arange(_WINDOW, dtype=point.dtype)
        in_margin = counts > first + _WINDOW - _WINDOW_MARGIN
        in_margin |= (counts < first + _WINDOW_MARGIN) & (first > lower)
        log_weights = jnp.where(counts <= upper, 0, -jnp.inf).astype(point.dtype)
        return Quadrature(counts, log_weights, in_margin).unless(misses_mass)


class Integrated(DensitySource):
    """A continuous univariate model, which is integrated by adaptive quadrature."""

    bounds: Staged
    """The ends of the support, as a function of the point and a row."""

    replicas: ClassVar = 2

    def _rule(self, point: Array, row: PyTree, index: Array, replica: int) -> Quadrature:
        log_density = jnp.vectorize(lambda x: self.log_prob(point, row, x))
        return adaptive_rule(log_density, self.bounds(point, row), point.dtype, parts=replica + 1)

    def _roughness(self, point: Array, row: PyTree, rule: Quadrature) -> Array:
        # Autodiff's second derivative is compared with a central difference along one direction.
        def logs(t: Array) -> Array:
            return self._log_densities(t, row, rule.nodes)

        masses = jax.nn.softmax(logs(point) + rule.log_weights)
        scores = jax.jacfwd(logs)(point)
        deviations = jnp.sqrt(matmul(masses, (scores - matmul(masses, scores)) ** 2))
        units = jnp.minimum(1 / deviations, jnp.maximum(jnp.abs(point), 1))
        v = _PROBE_STEP * units * jnp.sign(generic(point.shape, point.dtype)) / point.size**0.5
        behind, here, ahead = jax.vmap(logs)(jnp.stack([point - v, point, point + v]))
        second = directional(directional(logs, v), v)(point)
        missed = jnp.where(masses > 1e-6, jnp.abs(ahead + behind - 2 * here - second), 0)
        return matmul(masses, missed) / (matmul(masses, jnp.abs(second)) + _PROBE_STEP**2)


class Sampled(DensitySource):
    """Any model that can be sampled. Nearby members reweight its draws, by importance sampling."""

    draw: Staged
    """The sampler, as a function of the point, a row and a random key."""
    key: Array

    replicas: ClassVar = 8

    def _rule(self, point: Array, row: PyTree, index: Array, replica: int) -> Quadrature:
        key = jax.random.fold_in(jax.random.fold_in(self.key, replica), index)
        draws = self.draw(point, row, key)
        log_weights = -self._log_densities(point, row, draws) - math.log(len(draws))
        return Quadrature(draws, log_weights, jnp.zeros(len(draws), bool))
