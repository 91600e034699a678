"""The route of a fit with random effects: from its start to the search's end."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from dualflat.data.parameters import Parameters
from dualflat.fitting.bounds import Limits
from dualflat.fitting.conclusion import Endpoint
from dualflat.fitting.estimator import Settings
from dualflat.fitting.latent.boundary import Dependence
from dualflat.fitting.latent.ending import lifted_ending, without_mode
from dualflat.fitting.latent.integral import Integral
from dualflat.fitting.latent.joint import Joint
from dualflat.fitting.latent.marginal import Marginal
from dualflat.fitting.latent.search import FLEXIBLE, STIFF, MarginalSearch
from dualflat.fitting.latent.starts import levelled_start, pooled_start
from dualflat.fitting.latent.structure import nearby
from dualflat.fitting.sparse.estimator import SparseEstimator
from dualflat.fitting.terms import Penalty
from dualflat.metrics.sparse import unit_vectors
from dualflat.numerics.lanczos import SlowConvergenceError
from dualflat.numerics.threads import serial_numpy
from dualflat.numerics.tolerances import acceptance_tolerance
from dualflat.solve.objective import Sum
from dualflat.solve.status import Cause
from dualflat.staging.tracing import Staged


@dataclass(frozen=True, eq=False)
class MixedEstimator(SparseEstimator):
    """The estimator that minimises the marginal loss.

    As an objective, it is the loss of the rows, given the effects.
    """

    joint: Joint
    parameters: Parameters
    integration: str

    @serial_numpy()
    def minimise(self, start: Any, limits: Limits | None, settings: Settings) -> Endpoint:
        limits = limits or Limits.none(start)
        pooled = pooled_start(self.joint.structure, start, limits, settings.geodesic)
        try:
            return self._minimise(self.joint, start, pooled, limits, settings)
        except SlowConvergenceError:  # The design is poorly connected, which suits a direct factor.
            joint = self.joint.with_plan(self.joint.block.elimination)
            return self._minimise(joint, start, pooled, limits, settings)

    def _minimise(
        self,
        joint: Joint,
        start: np.ndarray,
        pooled: np.ndarray,
        limits: Limits,
        settings: Settings,
    ) -> Endpoint:
        joint = _without_dependent_coefficients(joint, pooled)
        search = self._search(joint, start, pooled, limits)
        run, inverse = settings.solve(search, search.start.point[joint.outer])
        ending = lifted_ending(self, run, inverse, search)
        if run.cause == Cause.BAD_START and np.isfinite(joint.expand(start).loss):
            return without_mode(ending, joint, pooled)
        return ending

    def _search(self, joint: Joint, start: Any, pooled: Any, limits: Limits) -> MarginalSearch:
        """The search from the pooled fit with flexible effects, or from the user's better start."""
        structure, outer_limits = joint.structure, limits.among(joint.outer)
        if not np.isfinite(structure.log_normaliser(pooled)):  # A weight is too small to count.
            is_moved = structure.in_precision & ~limits.is_fixed
            generic = np.clip(structure.generic_point, limits.lower, limits.upper)
            pooled = np.where(is_moved, generic, pooled)
        flexible = levelled_start(joint, pooled, outer_limits, FLEXIBLE)
        fields = self._penalty(joint, start), flexible.scales, flexible.leaves
        ours, users = (
            Marginal(Integral(joint, point), *fields, ~outer_limits.is_fixed)
            for point in (flexible.point, start)
        )
        loss, given = ours.loss(flexible.point[joint.outer]), start[joint.outer]
        # A factor of 0 on the effects is a saddle. It may be lower, but no step leads away from it.
        is_saddle = any(scale.is_power and given[i] == 0 for i, scale in flexible.scales.items())
        is_usable = np.isfinite(loss + structure.rows.loss(start) + structure.prior.loss(start))
        if is_usable and (is_saddle or not users.loss(given) < loss):
            return MarginalSearch(ours, flexible, (STIFF,), outer_limits, self.integration)
        first = flexible._replace(point=start)
        return MarginalSearch(users, first, (FLEXIBLE, STIFF), outer_limits, self.integration)

    def _penalty(self, joint: Joint, start: np.ndarray) -> Sum | None:
        """The user's prior, as a function of the outer parameters."""
        if len(self.terms) == 1:
            return None

        def log_prior(outer: Any) -> Any:
            return self.terms[1].log_prior(jnp.asarray(start).at[joint.outer].set(outer))

        return Sum((Penalty(Staged(log_prior, start[joint.outer])),), start.dtype)


def _without_dependent_coefficients(joint: Joint, point: np.ndarray) -> Joint:
    """The joint loss, with one coefficient of each dependence left out of REML's integral."""
    structure = joint.structure
    places = np.flatnonzero(~structure.is_effect[joint.inner])
    if not len(places):
        return joint
    block = joint.inner_block(joint.expand(nearby(point), is_fisher=True))
    if not np.isfinite(block.diagonal()).all() or (factor := block.factor(joint.plan)).is_definite:
        return joint
    axes = unit_vectors(len(joint.inner), places) / factor.scale[:, None]
    lost = (axes - factor.solve(block.accurate_product(axes))) * factor.scale[:, None]
    directions, lengths, _ = np.linalg.svd(lost[places])
    flat = directions[:, lengths > acceptance_tolerance(lengths)]
    is_inner = joint.is_inner.copy()
    is_inner[joint.inner[places]] = ~Dependence.of(flat, np.ones(len(places))).is_spare
    return Joint(structure, is_inner).with_plan(joint.plan)
