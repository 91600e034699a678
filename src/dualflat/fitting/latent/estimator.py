"""The estimator of a mixed model: it chooses a start, and maximises the marginal likelihood."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from dualflat.data.parameters import Parameters
from dualflat.fitting.bounds import Limits
from dualflat.fitting.conclusion import Endpoint
from dualflat.fitting.estimator import Settings
from dualflat.fitting.latent.dependence import Dependence
from dualflat.fitting.latent.endpoint import explain_missing_mode, mixed_endpoint
from dualflat.fitting.latent.integral import Integral
from dualflat.fitting.latent.joint import Joint
from dualflat.fitting.latent.marginal import Marginal
from dualflat.fitting.latent.search import MarginalSearch
from dualflat.fitting.latent.starts import (
    LARGE_VARIANCE,
    SMALL_VARIANCE,
    pooled_start,
    start_with_log_snr,
)
from dualflat.fitting.latent.structure import jittered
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
    """Maximises the marginal likelihood, or the restricted one under REML.

    As an `Objective` it remains the loss of the rows given the effects, which explains bad data.
    """

    joint: Joint
    parameters: Parameters
    integration: str
    needs_small_sample: bool
    """Whether to prepare Satterthwaite's degrees of freedom, at one more mode for each variance."""

    @serial_numpy()
    def minimise(self, start: Any, limits: Limits | None, settings: Settings) -> Endpoint:
        """Fit the model without its effects, and maximise the marginal likelihood from there."""
        limits = limits or Limits.none(start)
        pooled = pooled_start(self.joint.structure, start, limits, settings.geodesic)

        def minimise_with(joint: Joint) -> Endpoint:
            joint = _without_dependent_coefficients(joint, pooled)
            search = self._search(joint, start, pooled, limits)
            run, inverse = settings.solve(search, search.start.point[joint.outer])
            endpoint = mixed_endpoint(self, run, inverse, search)
            if run.cause == Cause.BAD_START and np.isfinite(joint.expand(start).loss):
                return explain_missing_mode(endpoint, joint, pooled)
            return endpoint

        try:
            return minimise_with(self.joint)
        except SlowConvergenceError:  # The design is poorly connected, which suits a direct factor.
            return minimise_with(self.joint.with_plan(self.joint.block.elimination))

    def _search(self, joint: Joint, start: Any, pooled: Any, limits: Limits) -> MarginalSearch:
        """Return a search from `pooled`, the fit without effects, or from `start` if better."""
        structure, outer_limits = joint.structure, limits.among(joint.outer)
        if not structure.has_full_precision(pooled):  # A matrix's weight is too small to count.
            generic = np.clip(structure.generic_point, limits.lower, limits.upper)
            pooled = np.where(structure.in_precision & ~limits.is_fixed, generic, pooled)
        ours = start_with_log_snr(joint, pooled, outer_limits, LARGE_VARIANCE)
        fields = self._penalty(joint, start), ours.scales, ours.covariances, ~outer_limits.is_fixed
        from_ours = Marginal(Integral(joint, ours.point), *fields)
        from_users = Marginal(Integral(joint, start), *fields)

        our_loss, users = from_ours.loss(ours.point[joint.outer]), start[joint.outer]
        # A factor of 0 on the effects is a saddle. It may be lower, but no step leads away from it.
        is_saddle = any(scale.is_power and users[i] == 0 for i, scale in ours.scales.items())
        # A start at which the loss is not finite is kept, so that the fit fails there and says why.
        of_prior = structure.prior.loss(start, structure.prior.at(start).precision)
        is_finite = np.isfinite(our_loss + structure.rows.loss(start) + of_prior)
        if is_finite and (is_saddle or not from_users.loss(users) < our_loss):
            marginal, first, restarts = from_ours, ours, [SMALL_VARIANCE]
        else:
            marginal, first = from_users, ours._replace(point=start)
            restarts = [LARGE_VARIANCE, SMALL_VARIANCE]
        return MarginalSearch(marginal, first, tuple(restarts), outer_limits, self.integration)

    def _penalty(self, joint: Joint, start: np.ndarray) -> Sum | None:
        """Return the user's −`log_prior`, as a function of the outer parameters."""
        if len(self.terms) == 1:
            return None

        def log_prior(outer: Any) -> Any:
            return self.terms[1].log_prior(jnp.asarray(start).at[joint.outer].set(outer))

        return Sum((Penalty(Staged(log_prior, start[joint.outer])),), start.dtype)


def _without_dependent_coefficients(joint: Joint, point: np.ndarray) -> Joint:
    """Leave one coefficient of each linear dependence out of REML's integral, which would diverge.

    The search then holds that coefficient fixed.
    """
    structure = joint.structure
    coefficients = np.flatnonzero(~structure.is_effect[joint.inner])
    if not len(coefficients):
        return joint
    information = joint.inner_hessian(joint.expand(jittered(point), is_fisher=True))
    if not np.isfinite(information.diagonal()).all():
        return joint
    if (factor := information.factor(joint.plan)).is_definite:
        return joint
    axes = unit_vectors(len(joint.inner), coefficients) / factor.scale[:, None]
    in_null_space = axes - factor.solve(information.accurate_product(axes))
    directions, lengths, _ = np.linalg.svd((in_null_space * factor.scale[:, None])[coefficients])
    flat = directions[:, lengths > acceptance_tolerance(lengths)]
    is_inner = joint.is_inner.copy()
    is_inner[joint.inner[coefficients]] = ~Dependence.of(flat, np.ones(len(flat))).is_redundant
    return Joint(structure, is_inner).with_plan(joint.plan)
