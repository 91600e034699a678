"""Variational inference by natural gradient."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import PyTree

from dualflat.data.dataset import Dataset
from dualflat.data.row_functions import check_indices, stage_rows, with_index_faults
from dualflat.distributions import Distribution, ExponentialFamily, Mixture
from dualflat.fitting.model import as_scalar
from dualflat.inference.posteriors.discrepancy import discrepancy
from dualflat.inference.posteriors.elbo import Elbo, pairs_per_block
from dualflat.inference.posteriors.importance import RELIABLE_SHAPE
from dualflat.inference.posteriors.members import Factors, family_of, narrowing, rule_of
from dualflat.inference.posteriors.method import NaturalGradientInference
from dualflat.inference.posteriors.resampling import Resampled, resample
from dualflat.inference.posteriors.rules import GaussianRule, is_discrete, rule_for
from dualflat.inference.posteriors.target import Target
from dualflat.numerics.arrays import Numbers, to_jax
from dualflat.numerics.control import device_put, is_concrete, select
from dualflat.numerics.domains import check_positive
from dualflat.numerics.errors import DomainError, check_count, check_key, check_size, solver_dtype
from dualflat.numerics.sharding import outside_mesh
from dualflat.numerics.text import Text
from dualflat.solve.driver import solve, start_for
from dualflat.solve.results import Outcome, deliver, has_failed, shared_fields
from dualflat.solve.status import Cause
from dualflat.staging.indices import stage_checked

_MATERIAL_SHIFT = 0.1
_REMEDY = (
    "Look for NaN in the data, and give a constrained unknown a family with its support, or fit "
    "its logarithm or logit."
)
_MESSAGES = {
    Cause.KINK: "The log-density jumps: between two draws, its gradient misses {jump:.2g} nats on "
    "average. Smooth a `where` on an unknown into a sigmoid, or give that unknown a discrete "
    "family, such as `Categorical`.",
    Cause.RUNAWAY: "The target seems improper: the ELBO keeps rising as the approximation spreads "
    "without bound. It rose from {first:.6g} to {last:.6g}. Give every unknown a proper prior.",
    Cause.BAD_START: f"The log-density or its gradient is not finite at the start. {_REMEDY}",
    Cause.OBSTACLE: "The log-density or its gradient is not finite at some draws. The target may "
    f"be improper. {_REMEDY}",
    Cause.NOISE: "No step raises the ELBO, yet its gradient is not zero. Its noise amounts to "
    "{noise:.2g} nats. The target may be improper, or have very heavy tails or a narrow, curved "
    "ridge. Raise `tolerance`, or change variables.",
}


class Posterior(Outcome):
    """What `fit_posterior` found. Its `history` holds estimates of −ELBO."""

    elbo: Array
    """E_q[log p − log q], from draws that were not used to fit q."""
    elbo_stderr: Array
    """The Monte Carlo standard error of `elbo`."""
    pareto_k: Array
    """The tail index of the importance weights p/q. Above 0.7, q's tails are too light. It and
    the two shifts are NaN unless the fit converged."""
    mean_shift: Array
    """The most that importance weights move the mean of any unknown, in q's standard deviations."""
    scale_shift: Array
    """The most that they change the standard deviation of a continuous one, as a share of q's."""
    shortened: Array | int
    """How many steps were cut short, to stay in the family."""

    @property
    def is_misleading(self) -> Any:
        """Whether a shift is above 0.1, or above 0.05 with `pareto_k` above 0.7, or unknown."""
        values = self.pareto_k, self.mean_shift, self.scale_shift
        shape, mean, scale = map(np.asarray, values) if is_concrete(values) else values
        # Under a heavy tail the shifts are understated. By itself it may be one of no weight.
        limit = _MATERIAL_SHIFT / (1 + (shape > RELIABLE_SHAPE))
        return ~((mean <= limit) & (scale <= limit))

    def sample(self, key: Array, shape: int | tuple[int, ...] = ()) -> PyTree:
        """Draws from q, as a pytree like the one that `log_density` takes."""
        check_key(key)
        factors, structure = jax.tree.flatten(self.params, is_leaf=_is_distribution)
        keys = jax.random.split(key, len(factors))
        return jax.tree.unflatten(
            structure, [p.sample(k, shape) for p, k in zip(factors, keys, strict=True)]
        )

    def resample(
        self,
        key: Array,
        count: int,
        *,
        starts: int = 32,
        max_draws: int | None = None,
        throw: bool = True,
    ) -> Resampled:
        """Draw from the posterior itself, and check the draws.

        It looks for modes that q misses, and tries Pareto-smoothed importance sampling. If the
        weights are too uneven, it runs BlackJAX's NUTS in each mode, preconditioned by q. It runs
        in Python, so not under `jit` or `vmap`.

        Args:
            key: One random key.
            count: How many draws to return.
            starts: From how many scattered points each round of the search for modes climbs.
                With 0 there is no search, and the draws may come from q's mode alone.
            max_draws: The most points at which importance sampling and NUTS may evaluate the
                log-density, each time on all the data. The default is 4,000,000, or 1,000 times
                `count` if that is more.
            throw: Whether to raise if the draws are not reliable.

        Returns:
            The draws, with their effective size, their diagnostics and the log evidence.

        Raises:
            ConvergenceError: If the draws are not reliable. Its `result` holds them.
            DomainError: If the log-density is +∞ at a draw, or finite at none.

        Example:
            ```python
            log_density = lambda z: dfl.StudentT(5, 0, 1).log_prob(z)
            posterior = dfl.fit_posterior(log_density, dfl.Normal(0, 1), key=jax.random.key(0))
            posterior.resample(jax.random.key(1), 4000).draws.std()  # About 1.3
            ```
        """
        if (target := vars(self).get("_target")) is None:
            raise ValueError(
                "`resample` needs the result as `fit_posterior` returned it, which alone holds the "
                "log-density. A copy, a pickle and what comes out of `jit` or `vmap` do not."
            )
        q, structure = jax.tree.flatten(self.params, is_leaf=_is_distribution)
        return resample(target, q, structure, key, count, starts, max_draws, throw)

    def summary(self) -> Text:
        """The ELBO, the fitted distribution, and whether it can stand for the posterior."""
        lines = [
            self._headline() + f", {self.shortened} of them shortened" * bool(self.shortened),
            f"ELBO {float(self.elbo):.3f} ± {float(self.elbo_stderr):.2g}   "
            f"Pareto k {float(self.pareto_k):.2f}",
            self._estimate(),
            self._caution() if self.converged and self.is_misleading else self.message,
        ]
        return Text("\n".join(lines).strip())

    def _caution(self) -> str:
        if float(self.pareto_k) > RELIABLE_SHAPE:
            cause = "The posterior has mass that this family misses, so its spread is understated."
        else:
            cause = (
                f"Importance weights move a mean by {float(self.mean_shift):.2f} standard "
                f"deviations, and a standard deviation by {float(self.scale_shift):.0%}."
            )
        return f"q alone may mislead. {cause} Draw with `resample`."

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_target"}


@outside_mesh
def fit_posterior(
    log_density: Callable[[PyTree], Array],
    start: PyTree,
    *,
    key: Array,
    log_likelihood: Callable[[PyTree, PyTree], Array] | None = None,
    data: PyTree = None,
    weights: Numbers | None = None,
    batch_size: int | None = None,
    tolerance: float | None = None,
    max_steps: int = 1000,
    dtype: DTypeLike | None = None,
    progress: bool = True,
    throw: bool = True,
) -> Posterior:
    """The member q of a family with the least KL(q ‖ p), for an unnormalised density p.

    ```python
    log_density = lambda z: dfl.Normal(0, 1).log_prob(z) + dfl.Normal(z, 1).log_prob(2.0)
    result = dfl.fit_posterior(log_density, dfl.Normal(0, 1), key=jax.random.key(0))
    result.params, result.elbo, result.pareto_k
    ```

    Args:
        log_density: Maps one draw from `start` to log p. With `data`, it is the prior's part.
        start: An exponential family's member, a `Mixture` of them, or a pytree of these. The
            leaves of a pytree are independent, and so are the members of a batch.
        log_likelihood: Maps a draw and one row of `data` to a scalar, which is summed over rows.
        data: An array or a pytree of them, with one row per example.
        weights: How many times each row counts.
        batch_size: How many rows each draw sees. By default, all.
        tolerance: The nats of ELBO that may be left ungained. The default is 0.01, or 0.0002 for
            each unknown if that is more.

    `max_steps`, `dtype`, `progress` and `throw` are as in `fit`.

    Raises:
        DomainError: If the log-density is not finite at the start.
        NoOptimumError: If the target is improper.
        ConvergenceError: If the optimum was not reached for another reason.
    """
    check_key(key)
    dtype = solver_dtype(dtype)
    check_positive(tolerance, "tolerance")
    q, structure = _read_start(start, dtype)
    unknowns = sum(math.prod(p.batch_shape + p.event_shape) for p in q)
    _check_size(q, unknowns)
    if (log_likelihood is None) != (data is None):
        raise TypeError("Give both `log_likelihood` and `data`, or neither.")
    if data is None and (weights is not None or batch_size is not None):
        raise TypeError("`weights` and `batch_size` need `log_likelihood` and `data`.")
    dataset = (
        None if data is None else Dataset(data, None, weights, names=("data", ""), dtype=dtype)
    )
    target = _read_target(log_density, log_likelihood, q, structure, dataset, batch_size, dtype)
    elbo = Elbo(target, key, dtype)
    tolerance = max(0.01, 2e-4 * unknowns) if tolerance is None else tolerance
    blank = start_for(
        (elbo, q, tolerance), np.zeros(jax.eval_shape(narrowing, q).size, dtype), throw
    )
    q = jax.device_get(q) if isinstance(blank, np.ndarray) else q
    method = NaturalGradientInference(elbo, q, tolerance)
    run, jump = solve(method, blank, max_steps=max_steps, progress=progress)
    state, estimate = run.state, run.state.estimate
    found: Any = (np.nan,) * 3
    if not is_concrete(run) or run.cause == Cause.NONE:
        measured = discrepancy(elbo, estimate.q, 2000 if batch_size is None else 200)
        found = select(run.cause == Cause.NONE, measured, found)
    shape, mean_shift, scale_shift = (to_jax(a, dtype) for a in found)
    result = Posterior(
        params=jax.tree.unflatten(structure, device_put(estimate.q)),
        **shared_fields(run),
        elbo=to_jax(estimate.elbo),
        elbo_stderr=to_jax(estimate.error),
        pareto_k=shape,
        mean_shift=mean_shift,
        scale_shift=scale_shift,
        shortened=int(state.shortened) if is_concrete(state) else state.shortened,
    )
    if has_failed(result):
        if dataset and run.cause == Cause.BAD_START:
            dataset.check(lambda _: None)
        message = _MESSAGES.get(Cause(int(run.cause)), "").format(
            jump=jump, first=-run.history[0], last=estimate.elbo, noise=estimate.noise
        )
        result = replace(result, message=message)
    result = deliver(result, throw)
    vars(result)["_target"] = target  # No part of the pytree, so it is neither mapped nor saved.
    return result


def _is_distribution(node: object) -> bool:
    return isinstance(node, Distribution)


def _read_start(start: PyTree, dtype: jnp.dtype) -> tuple[Factors, jax.tree_util.PyTreeDef]:
    leaves, structure = jax.tree.flatten_with_path(start, is_leaf=_is_distribution)
    if not leaves:
        raise ValueError("`start` holds no distribution.")
    factors = [_read_factor(p, f"`start{jax.tree_util.keystr(at)}`", dtype) for at, p in leaves]
    return factors, structure


def _read_factor(p: Any, name: str, dtype: jnp.dtype) -> Distribution:
    if not isinstance(family_of(p), ExponentialFamily):
        raise TypeError(
            f"{name} must be a member of an exponential family or a Mixture of them, such as "
            f"`dualflat.Normal(0, 1)`. Got {type(family_of(p)).__name__}."
        )
    if 0 in p.batch_shape:
        raise ValueError(f"{name} is an empty batch.")
    p = jax.tree.map(lambda a: a if a.dtype == dtype else a.astype(dtype), p)
    members = family_of(p)
    if not isinstance(rule_for(members), GaussianRule):
        theta = members.natural
        check_size(theta.size, theta.shape[-1], f"The metric of {name}", "Use smaller factors.")
        if is_concrete(theta) and not np.isfinite(theta).all():
            raise DomainError(f"{name} rules out an outcome, and could never come to allow it.")
        # The form that steps give.
        members = members.from_natural(theta, **members.fixed_parameters)
    if not isinstance(p, Mixture):
        return members
    if p.batch_shape:
        raise ValueError(f"{name} is a batch of mixtures. Make each a leaf of its own.")
    if is_concrete(p):
        rows = np.hstack([np.reshape(a, (len(a), -1)) for a in jax.tree.leaves(members)])
        if len(np.unique(rows, axis=0)) < len(rows) or not np.all(p.weights):
            raise DomainError(f"The components of {name} must differ, and have positive weights.")
    return eqx.tree_at(lambda p: p.components, p, members)


def _check_size(q: Factors, unknowns: int) -> None:
    strata = math.prod(len(p.weights) for p in q if isinstance(p, Mixture))
    # A step holds about eight arrays of the draws' size, and sums over every choice of components.
    draws = 16 * pairs_per_block(q) * strata
    check_size(draws, unknowns, "A step's arrays", "Use fewer unknowns, or fewer mixtures.")


def _read_target(
    log_density: Callable[[PyTree], Array],
    log_likelihood: Callable[[PyTree, PyTree], Array] | None,
    q: Factors,
    structure: jax.tree_util.PyTreeDef,
    dataset: Dataset | None,
    batch_size: int | None,
    dtype: jnp.dtype,
) -> Target:
    point = [
        np.zeros(p.batch_shape + p.event_shape, int if is_discrete(family_of(p)) else dtype)
        for p in q
    ]

    def flat(function: Any, name: str) -> Callable[..., Array]:
        return lambda z, *row: as_scalar(
            function(jax.tree.unflatten(structure, z), *row), dtype, name
        )

    smooth = tuple(rule_of(p).is_smooth for p in q)
    whole = stage_checked(
        flat(log_density, "`log_density`"), point, name="`log_density`", holds_data=True
    )
    if dataset is None:
        return Target(whole, None, None, smooth, None)
    of_row, row = stage_rows(flat(log_likelihood, "`log_likelihood`"), point, dataset.first, dtype)
    check = partial(check_indices, of_row, point, (row, None))
    table = dataset.load((row, None), dtype, check=check, block_size=len(dataset.first))
    table = with_index_faults(of_row, point, table)
    if batch_size is None or check_count(batch_size, "batch_size") >= len(table):
        return Target(whole, of_row, table, smooth, None)
    return Target(whole, of_row, table.ranked(), smooth, int(batch_size))
