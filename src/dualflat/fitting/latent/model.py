"""A model with random effects, before its rows are analysed. It is a pytree, and may be traced.

The groups decide the shape of the computation, so under `jit` and `vmap` each fit is made on the
host, by the same steps as a plain call.
"""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import numpy as np

from dualflat.data.parameters import Parameters
from dualflat.fitting.bounds import Limits
from dualflat.fitting.covariance import ImplicitCovariance, MatrixCovariance
from dualflat.fitting.derivatives import with_derivatives
from dualflat.fitting.effects import UNCHECKED, Effects
from dualflat.fitting.estimator import Estimator, FitProblem, FlatFit, solve_problem
from dualflat.fitting.latent.conditional import covered_places
from dualflat.fitting.latent.derivatives import mixed_minimum
from dualflat.fitting.latent.estimator import MixedEstimator
from dualflat.fitting.latent.frames import EffectFrames
from dualflat.fitting.latent.joint import Joint
from dualflat.fitting.latent.laws import Laws
from dualflat.fitting.latent.presentation import presented
from dualflat.fitting.latent.sources import LawSource
from dualflat.fitting.latent.structure import MixedStructure
from dualflat.fitting.result import Result
from dualflat.fitting.small_sample import VarianceComponents
from dualflat.fitting.sparse.estimator import fits_on_host
from dualflat.metrics.base import MAX_FRAME_DIMENSION
from dualflat.numerics.batches import each_on_host
from dualflat.numerics.errors import DomainError
from dualflat.numerics.linalg import namespace
from dualflat.solve.objective import Sum
from dualflat.solve.status import Cause
from dualflat.staging.slots import find_slots
from dualflat.staging.tracing import Staged

_METHODS = ("auto", "laplace", "quadrature")


class MixedModel(Estimator):
    model: Staged = eqx.field(kw_only=True)
    """The model of one row, as a function of the flat parameters."""
    law: Staged = eqx.field(kw_only=True)
    """The `function` of the `laws`, which are not a pytree."""
    parts: tuple[LawSource, EffectFrames] = eqx.field(kw_only=True)
    """Likewise, their `source` and their `frames`."""
    laws: Laws = eqx.field(kw_only=True)
    reml: bool = eqx.field(static=True, kw_only=True)
    integration: str = eqx.field(static=True, kw_only=True)

    @classmethod
    def of(
        cls, estimator: Estimator, model: Staged, laws: Laws, reml: bool, integration: str
    ) -> "MixedModel":
        if integration not in _METHODS:
            raise ValueError(f"`integration` must be one of {_METHODS}, got {integration!r}.")
        if not fits_on_host(estimator.terms[0].table):
            raise ValueError("`random` needs float64 rows that are in memory on one device.")
        return cls(
            estimator.terms,
            estimator.dtype,
            model=model,
            law=laws.function,
            parts=(laws.source, laws.frames),
            laws=laws,
            reml=bool(reml),
            integration=integration,
        )

    def limits(self, given: Limits | None) -> Limits | None:
        """The user's limits, and none for the parameters that short forms own."""
        free = Limits.none(np.zeros(self.laws.parameters.start.size - self.laws.given.start.size))
        join = lambda *parts: namespace(*parts).concatenate(parts)  # noqa: E731
        return None if given is None else jax.tree.map(join, given, free)

    def present(self, flat: Result, _parameters: Parameters) -> Result:
        """The user's result, from one over the flat parameters."""
        return presented(self.laws, replace(flat, is_reml=self.reml))

    @property
    def route(self) -> str:
        return "random effects"

    @property
    def is_maximum_likelihood(self) -> bool:
        return len(self.terms) == 1 and not self.reml

    def analysed(self, problem: FitProblem) -> MixedEstimator:
        """Find what the rows read, and refuse the options that have no meaning for that."""
        (rows, *penalties), limits, start = self.terms, problem.limits, np.asarray(problem.start)
        slots = find_slots(self.model, start.size, rows.table.x, len(rows.table))
        laws = self.laws.with_values(self.law, *self.parts)
        structure = MixedStructure(rows, slots, laws, start)
        is_inner = structure.is_effect | (self.reml and structure.coefficients())
        among = "Under `reml=True`, the coefficients of the mean are among those."
        if limits is not None and np.asarray(limits.is_limited)[is_inner].any():
            raise ValueError(
                f"A parameter that is integrated out cannot be bounded or fixed. {among}"
            )
        if penalties and Sum(self.terms[1:], self.dtype).gradient(structure.probe)[is_inner].any():
            raise ValueError(
                f"`log_prior` must not read a parameter that is integrated out. {among}"
            )
        whole, joint = Estimator(self.terms, self.dtype), Joint(structure, is_inner)
        return MixedEstimator.of(whole, structure.rows, joint, laws.parameters, self.integration)

    def solve_traced(self, problem: FitProblem) -> FlatFit:
        failure = self._failure(problem.start.size, problem.settings.max_steps)

        def solve(problem: FitProblem) -> Result:
            if not np.isfinite(problem.estimator.loss(problem.start)):
                return failure
            try:
                result = solve_problem(problem.analysed()).result
            except DomainError:  # As in any traced fit, bad data fail only their own member.
                return failure
            optional = failure.optional | _filled(result.optional)
            count, _, width = failure.optional["small_sample"].changes.shape
            optional["small_sample"] = optional["small_sample"].padded(width, count)
            return replace(result, optional=optional)

        return FlatFit(each_on_host(solve, (problem.without_progress(),), failure))

    def differentiable(self, problem: FitProblem, found: FlatFit) -> Result:
        point, loss = mixed_minimum(problem, (found.result.params, found.result.loss))
        log_likelihood = sum(penalty.loss(point) for penalty in self.terms[1:]) - loss
        return with_derivatives(found.result, (point, loss, log_likelihood))

    def _failure(self, size: int, max_steps: int) -> Result:
        """The result of a fit that could not start, which has the shapes of any other."""

        def unknown(*shape: int) -> Any:
            return np.full(shape, np.nan)

        effects = {
            name: Effects(unknown(*own.shape), unknown(*own.shape), unknown())
            for name, own in self.laws.leaves.items()
        }
        nowhere: Any = np.zeros(size, bool)
        fields = unknown(size), nowhere, unknown()
        is_large = size > MAX_FRAME_DIMENSION
        others = {"sides": nowhere.astype(np.int32), "vanished": nowhere, "integration": UNCHECKED}
        places, count = covered_places(self.laws), size - len(self.laws.effects)
        empty: Any = np.zeros(0), places, np.zeros((0, 0)), np.zeros((0, 0, 0)), np.zeros(0)
        width = len(places) + size - self.laws.given.start.size
        small_sample = VarianceComponents(*empty).padded(width, count)
        others |= {"pinned": nowhere, "flat": np.zeros(2), "small_sample": small_sample}
        return Result(
            params=unknown(size),
            loss=unknown(),
            cause=np.int32(Cause.BAD_START),
            steps=np.int32(0),
            history=unknown(max_steps),
            uncertainty=ImplicitCovariance(*fields, "observed")
            if is_large
            else MatrixCovariance(*fields, "observed", unknown(size, size)),
            log_likelihood=unknown(),
            aic=unknown(),
            bic=unknown(),
            direction=unknown(size),
            rank=np.int32(0),
            observations=np.int32(0),
            is_identified=nowhere,
            optional={"effects": effects, **others},
        )


def _filled(optional: dict[str, Any]) -> dict[str, Any]:
    """The entries that hold arrays. A fit whose effects have no mode has an empty one."""
    return {name: value for name, value in optional.items() if jax.tree.leaves(value)}
