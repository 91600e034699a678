"""A mixed model with its data, as a pytree that `jit`, `vmap` and `grad` can trace.

The group codes decide the sparsity, and so the shape of the computation. Under a transformation,
each fit is therefore made on the host in a callback, by the same steps as a plain call.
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
from dualflat.fitting.latent.conditional import satterthwaite_indices
from dualflat.fitting.latent.derivatives import mixed_minimum
from dualflat.fitting.latent.estimator import MixedEstimator
from dualflat.fitting.latent.frames import EffectFrames
from dualflat.fitting.latent.joint import Joint
from dualflat.fitting.latent.presentation import for_user
from dualflat.fitting.latent.random_effects import RandomEffects
from dualflat.fitting.latent.specification import EffectSpecification
from dualflat.fitting.latent.structure import MixedStructure
from dualflat.fitting.result import Result
from dualflat.fitting.small_sample import VarianceComponents
from dualflat.fitting.sparse.estimator import fits_on_host
from dualflat.fitting.terms import RowSum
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
    """What `fit` builds for `random=`. `analysed` turns it into a `MixedEstimator`."""

    model: Staged = eqx.field(kw_only=True)
    """The model of one row, as a function of the flat parameters."""
    random: RandomEffects = eqx.field(kw_only=True)
    arrays: tuple[Staged, EffectSpecification, EffectFrames] = eqx.field(kw_only=True)
    """The `function`, `source` and `frames` of `random`. `random` is not a pytree, so JAX's
    transformations would otherwise miss its arrays."""
    reml: bool = eqx.field(static=True, kw_only=True)
    integration: str = eqx.field(static=True, kw_only=True)
    needs_small_sample: bool = eqx.field(static=True, kw_only=True, default=True)

    @classmethod
    def of(
        cls,
        estimator: Estimator,
        model: Staged,
        random: RandomEffects,
        reml: bool,
        integration: str,
    ) -> "MixedModel":
        """Add random effects to a plain estimator's rows and prior."""
        if integration not in _METHODS:
            raise ValueError(f"`integration` must be one of {_METHODS}, got {integration!r}.")
        if not fits_on_host(estimator.terms[0].table):
            raise ValueError("`random` needs float64 rows that are in memory on one device.")
        return cls(
            estimator.terms,
            estimator.dtype,
            model=model,
            random=random,
            arrays=(random.function, random.source, random.frames),
            reml=bool(reml),
            integration=integration,
        )

    @property
    def route(self) -> str:
        return "random effects"

    @property
    def is_maximum_likelihood(self) -> bool:
        return len(self.terms) == 1 and not self.reml

    def limits(self, given: Limits | None) -> Limits | None:
        """Extend the user's limits with none for the parameters that covariance structures add."""
        if given is None:
            return None
        free = Limits.none(np.zeros(self.random.parameters.start.size - given.is_fixed.size))
        return jax.tree.map(lambda *parts: namespace(*parts).concatenate(parts), given, free)

    def present(self, flat: Result, _parameters: Parameters) -> Result:
        """Return the user's result, from one over the flat parameters."""
        return for_user(self.random, replace(flat, is_reml=self.reml))

    def with_rows(self, rows: RowSum) -> "MixedModel":
        """Return the model for a bootstrap's responses. Only the estimate of that fit is read."""
        return replace(super().with_rows(rows), needs_small_sample=False)

    def analysed(self, problem: FitProblem) -> MixedEstimator:
        """Find the sparsity and each parameter's role, and refuse options that conflict with it."""
        (rows, *penalties), limits, start = self.terms, problem.limits, np.asarray(problem.start)
        slots = find_slots(self.model, start.size, rows.table.x, len(rows.table))
        random = self.random.with_values(*self.arrays)
        structure = MixedStructure(rows, slots, random, start)
        is_inner = structure.is_effect | (self.reml and structure.coefficients())
        note = "Under `reml=True`, the coefficients of the mean are among those."
        if limits is not None and np.asarray(limits.is_limited)[is_inner].any():
            raise ValueError(
                f"A parameter that is integrated out cannot be bounded or fixed. {note}"
            )
        if penalties and Sum(self.terms[1:], self.dtype).gradient(structure.probe)[is_inner].any():
            raise ValueError(
                f"`log_prior` must not read a parameter that is integrated out. {note}"
            )
        plain, joint = Estimator(self.terms, self.dtype), Joint(structure, is_inner)
        options = self.integration, self.needs_small_sample
        return MixedEstimator.of(plain, structure.rows, joint, random.parameters, *options)

    def solve_traced(self, problem: FitProblem) -> FlatFit:
        """Solve each member of a batch on the host. One that cannot start gives `_failure`."""
        failure = self._failure(problem.start.size, problem.settings.max_steps)

        def solve(problem: FitProblem) -> Result:
            if not np.isfinite(problem.estimator.loss(problem.start)):
                return failure
            try:
                result = solve_problem(problem.analysed()).result
            except DomainError:  # As in any traced fit, bad data fail only their own member.
                return failure
            # Every member must have the shapes of `failure`, also one that found no mode.
            filled = {name: a for name, a in result.optional.items() if jax.tree.leaves(a)}
            optional = failure.optional | filled
            count, _, width = failure.optional["small_sample"].changes.shape
            optional["small_sample"] = optional["small_sample"].padded(width, count)
            return replace(result, optional=optional)

        return FlatFit(each_on_host(solve, (problem.without_progress(),), failure))

    def differentiable(self, problem: FitProblem, fit: FlatFit) -> Result:
        """Return the result with derivatives, whose backward pass repeats the fit on the host."""
        refit = problem._replace(estimator=replace(self, needs_small_sample=False))
        point, loss = mixed_minimum(refit, (fit.result.params, fit.result.loss))
        log_likelihood = sum(penalty.loss(point) for penalty in self.terms[1:]) - loss
        return with_derivatives(fit.result, (point, loss, log_likelihood))

    def _failure(self, size: int, max_steps: int) -> Result:
        """Return the result of a fit that could not start, with the shapes that any fit has."""

        def unknown(*shape: int) -> Any:
            return np.full(shape, np.nan)

        random = self.random
        nowhere: Any = np.zeros(size, bool)
        indices = satterthwaite_indices(random)
        empty: Any = np.zeros(0), indices, np.zeros((0, 0)), np.zeros((0, 0, 0)), np.zeros(0)
        width = len(indices) + size - random.given.start.size
        optional = {
            "effects": {
                name: Effects(unknown(*leaf.shape), unknown(*leaf.shape), unknown())
                for name, leaf in random.leaves.items()
            },
            "sides": nowhere.astype(np.int32),
            "vanished": nowhere,
            "pinned": nowhere,
            "integration": UNCHECKED,
            "flat": np.zeros(2),
            "small_sample": VarianceComponents(*empty).padded(width, size - len(random.indices)),
        }
        fields: Any = unknown(size), nowhere, unknown(), "observed"
        return Result(
            params=unknown(size),
            loss=unknown(),
            cause=np.int32(Cause.BAD_START),
            steps=np.int32(0),
            history=unknown(max_steps),
            uncertainty=ImplicitCovariance(*fields)
            if size > MAX_FRAME_DIMENSION
            else MatrixCovariance(*fields, unknown(size, size)),  # type: ignore[call-arg]
            log_likelihood=unknown(),
            aic=unknown(),
            bic=unknown(),
            direction=unknown(size),
            rank=np.int32(0),
            observations=np.int32(0),
            is_identified=nowhere,
            optional=optional,
        )
