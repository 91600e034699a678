"""`fit_posterior` and its result: variational inference by natural-gradient ascent of the ELBO.

Throughout this package p is the unnormalised posterior, q is its approximation, and the evidence
lower bound (ELBO) is E_q[log p − log q].
"""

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
from dualflat.data.row_functions import check_indices, nan_weights_for_bad_indices, stage_rows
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

_MAX_SHIFT = 0.1
"""The error of q, in standard deviations, above which it counts as misleading. A lower limit would
raise false alarms from the Monte Carlo error of the shifts.
"""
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
    """The result of `fit_posterior`: the approximation q, its ELBO and its diagnostics.

    `params` is q, in the form of `start`. `loss` and `history` hold estimates of −ELBO.

    Examples:
        Where q is exact, the ELBO is the log evidence: here log √(2π) = 0.919.

        >>> log_density = lambda z: -((z - 1) ** 2) / 2
        >>> posterior = dfl.fit_posterior(log_density, dfl.Normal(0, 1), key=jax.random.key(0))
        >>> print(f"{posterior.elbo:.3f}", posterior.is_misleading)
        0.919 False
    """

    elbo: Array
    """The evidence lower bound E_q[log p − log q], from draws that were not used to fit q."""
    elbo_stderr: Array
    """The Monte Carlo standard error of `elbo`."""
    pareto_k: Array
    """The tail index of the importance weights p/q, or −∞ if no weight stands out. Above 0.7, q's
    tails are too light. It and the two shifts are NaN unless the fit converged.
    """
    mean_shift: Array
    """The most that importance weights move the mean of any unknown, in q's standard deviations."""
    scale_shift: Array
    """The most that importance weights change the standard deviation of any continuous unknown, as
    a fraction of q's.
    """
    shortened: Array | int
    """How many steps were cut short to keep q inside its family."""

    @property
    def is_misleading(self) -> Any:
        """Whether q is too far from the posterior to stand in for it.

        That is so if `mean_shift` or `scale_shift` is above 0.1, or above 0.05 with `pareto_k`
        above 0.7, or NaN. The check sees only mass near q.
        """
        values = self.pareto_k, self.mean_shift, self.scale_shift
        pareto_k, mean, scale = map(np.asarray, values) if is_concrete(values) else values
        # A heavy tail makes the shifts too low. It is no alarm by itself, as it may hold no mass.
        limit = _MAX_SHIFT / (1 + (pareto_k > RELIABLE_SHAPE))
        return ~((mean <= limit) & (scale <= limit))

    def sample(self, key: Array, shape: int | tuple[int, ...] = ()) -> PyTree:
        """Draw from the approximation q.

        Args:
            key: A JAX random key.
            shape: The number of draws, or the shape of their leading axes.

        Returns:
            The draws, as a pytree like the one that `log_density` takes.
        """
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

        It searches for modes that q misses, and tries Pareto-smoothed importance sampling. If the
        weights are too uneven, it runs BlackJAX's NUTS in each mode, preconditioned by q. It runs
        in Python, so not under `jit` or `vmap`.

        Args:
            key: One JAX random key.
            count: How many draws to return.
            starts: The number of random starts in each round of the search for modes. With 0 there
                is no search, and the draws may come from q's mode alone.
            max_draws: The most points at which importance sampling and NUTS may evaluate the
                log-density, each time on all the data. The default is 4,000,000, or 1,000 times
                `count` if that is more.
            throw: Whether to raise if the draws are not reliable.

        Returns:
            The draws, with their effective size, their diagnostics and the log evidence.

        Raises:
            ConvergenceError: If the draws are not reliable. Its `result` holds them.
            DomainError: If the log-density is +∞ at a draw, or finite at none.
            SizeError: If the draws would not fit in memory.

        Examples:
            A standard logistic distribution has a standard deviation of π / √3 = 1.81.

            >>> log_density = jax.scipy.stats.logistic.logpdf
            >>> posterior = dfl.fit_posterior(log_density, dfl.Normal(0, 1), key=jax.random.key(0))
            >>> print(f"{np.std(posterior.resample(jax.random.key(1), 4000).draws):.1f}")
            1.8
        """
        if (target := vars(self).get("_target")) is None:
            raise ValueError(
                "`resample` needs the result as `fit_posterior` returned it, which alone holds the "
                "log-density. A copy, a pickle and what comes out of `jit` or `vmap` do not."
            )
        q, structure = jax.tree.flatten(self.params, is_leaf=_is_distribution)
        return resample(target, q, structure, key, count, starts, max_draws, throw)

    def summary(self) -> Text:
        """Describe the ELBO and q, with a warning if q is misleading."""
        lines = [
            self._headline() + f", {self.shortened} of them shortened" * bool(self.shortened),
            f"ELBO {float(self.elbo):.3f} ± {float(self.elbo_stderr):.2g}   "
            f"Pareto k {float(self.pareto_k):.2f}",
            self._estimate(),
            self._caution() if self.converged and self.is_misleading else self.message,
        ]
        return Text("\n".join(lines).strip())

    def _caution(self) -> str:
        """Return the warning that says why q is misleading."""
        if float(self.pareto_k) > RELIABLE_SHAPE:
            cause = "The posterior has mass that this family misses, so its spread is understated."
        else:
            cause = (
                f"Importance weights move a mean by {float(self.mean_shift):.2f} standard "
                f"deviations, and a standard deviation by {float(self.scale_shift):.0%}."
            )
        return f"q alone may mislead. {cause} Draw with `resample`."

    def __getstate__(self) -> dict[str, object]:
        """Leave the log-density out of a pickle, since it is a traced function."""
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
    """Approximate a posterior by variational inference.

    It finds the member q of the family of `start` that minimises KL(q ‖ p), for an unnormalised
    density p. It takes natural-gradient steps, needs no step size, and stops by itself. One step
    solves a conjugate model. The optimum is a local one.

    Args:
        log_density: Maps one draw from `start` to log p. With `data`, it is the log-prior.
        start: A member of an exponential family, a `Mixture` of them whose components differ, or a
            pytree of these. The leaves of a pytree are independent, as are the members of a batch.
        key: A JAX random key.
        log_likelihood: Maps a draw and one row of `data` to a scalar, which is summed over rows.
        data: An array or a pytree of arrays, with one row per example.
        weights: How many times each row counts.
        batch_size: How many rows each draw sees. By default it sees all. Each step also makes one
            pass over all rows, and the final diagnostics make 300.
        tolerance: The fit ends when the ELBO can rise by less than this many nats. The default is
            0.01, or 0.0002 for each unknown if that is more.
        max_steps: The most steps to take.
        dtype: The precision of the computation, as in `fit`.
        progress: Whether a slow fit shows a progress bar.
        throw: Whether a failure raises. If not, and under `jit` or `vmap`, read `status`.

    Returns:
        The approximation q as `params`, with its ELBO and diagnostics.

    Raises:
        DomainError: If the log-density or its gradient is not finite at the start.
        NoOptimumError: If the target is improper, so that the ELBO rises without bound.
        ConvergenceError: If the log-density jumps or is not finite at some draws, if noise hides
            the gradient, or at `max_steps`. The `cause` of its `result` says which.

    Examples:
        A standard normal prior and one observation of 2 give a posterior with mean 1 and variance
        1/2.

        >>> log_density = lambda z: dfl.Normal(0, 1).log_prob(z) + dfl.Normal(z, 1).log_prob(2.0)
        >>> q = dfl.fit_posterior(log_density, dfl.Normal(0, 1), key=jax.random.key(0)).params
        >>> print(f"{q.mean:.4f} {q.variance:.4f}")
        1.0000 0.5000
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
    # The solver's own variable is a step from q. `narrowing` serves only to give a step's size.
    zero_step = start_for(
        (elbo, q, tolerance), np.zeros(jax.eval_shape(narrowing, q).size, dtype), throw
    )
    q = jax.device_get(q) if isinstance(zero_step, np.ndarray) else q
    method = NaturalGradientInference(elbo, q, tolerance)
    run, jump = solve(method, zero_step, max_steps=max_steps, progress=progress)
    state, estimate = run.state, run.state.estimate
    diagnostics: Any = (np.nan,) * 3
    if not is_concrete(run) or run.cause == Cause.NONE:
        # Each draw takes a pass over all rows, so a fit by minibatches affords fewer.
        measured = discrepancy(elbo, estimate.q, 2000 if batch_size is None else 200)
        diagnostics = select(run.cause == Cause.NONE, measured, diagnostics)
    pareto_k, mean_shift, scale_shift = (to_jax(a, dtype) for a in diagnostics)
    result = Posterior(
        params=jax.tree.unflatten(structure, device_put(estimate.q)),
        **shared_fields(run),
        elbo=to_jax(estimate.elbo),
        elbo_stderr=to_jax(estimate.error),
        pareto_k=pareto_k,
        mean_shift=mean_shift,
        scale_shift=scale_shift,
        shortened=int(state.shortened) if is_concrete(state) else state.shortened,
    )
    if has_failed(result):
        if dataset and run.cause == Cause.BAD_START:
            dataset.check(lambda _: None)  # This raises for a missing value, and names its row.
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
    """Flatten `start` into a list of checked factors, and the structure that rebuilds it."""
    leaves, structure = jax.tree.flatten_with_path(start, is_leaf=_is_distribution)
    if not leaves:
        raise ValueError("`start` holds no distribution.")
    factors = [_read_factor(p, f"`start{jax.tree_util.keystr(at)}`", dtype) for at, p in leaves]
    return factors, structure


def _read_factor(p: Any, name: str, dtype: jnp.dtype) -> Distribution:
    """Check one leaf of `start`, and convert it to the dtype and the form that steps give."""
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
        # A step builds its result this way, and a loop needs one pytree structure throughout.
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
    """Raise `SizeError` if the draws of one step would not fit in memory."""
    strata = math.prod(len(p.weights) for p in q if isinstance(p, Mixture))
    # A step holds about eight arrays of antithetic pairs of draws, for each choice of components.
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
    """Trace the user's functions on a list of the factors' values, and load the data."""
    point = [
        np.zeros(p.batch_shape + p.event_shape, int if is_discrete(family_of(p)) else dtype)
        for p in q
    ]

    def flat(function: Any, name: str) -> Callable[..., Array]:
        return lambda z, *row: as_scalar(
            function(jax.tree.unflatten(structure, z), *row), dtype, name
        )

    smooth = tuple(rule_of(p).is_smooth for p in q)
    staged = stage_checked(
        flat(log_density, "`log_density`"), point, name="`log_density`", holds_data=True
    )
    if dataset is None:
        return Target(staged, None, None, smooth, None)
    of_row, row = stage_rows(flat(log_likelihood, "`log_likelihood`"), point, dataset.first, dtype)
    check = partial(check_indices, of_row, point, (row, None))
    table = dataset.load((row, None), dtype, check=check, block_size=len(dataset.first))
    table = nan_weights_for_bad_indices(of_row, point, table)
    if batch_size is None or check_count(batch_size, "batch_size") >= len(table):
        return Target(staged, of_row, table, smooth, None)
    return Target(staged, of_row, table.ranked(), smooth, int(batch_size))
