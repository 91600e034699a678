"""`Posterior.resample`: checked draws from the posterior itself.

It searches for modes, and tries Pareto-smoothed importance sampling. If the weights are too uneven
it runs NUTS. The weighted draws of either method are then resampled to equal weights.
"""

import math
from numbers import Integral

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.inference.posteriors.density import BLOCK, Density, Work, rows_of
from dualflat.inference.posteriors.funnels import check_neck
from dualflat.inference.posteriors.importance import effective_size
from dualflat.inference.posteriors.members import Factors
from dualflat.inference.posteriors.modes import MAX_MODES, find_modes
from dualflat.inference.posteriors.stratified import balanced
from dualflat.inference.posteriors.target import Target
from dualflat.inference.posteriors.weighting import Proposal, weighted_draws
from dualflat.numerics.control import is_concrete, is_tracing
from dualflat.numerics.errors import ConvergenceError, check_count, check_key, check_size
from dualflat.numerics.sharding import outside_mesh
from dualflat.numerics.text import Text
from dualflat.numerics.threads import serial_numpy

_LEAST_SIZE = 4000
"""The diagnostics rest on at least this many draws, however few are asked for."""
_EVALUATIONS_PER_DRAW = 1000
"""The default limit on evaluations for each draw. It trades waiting time against refusals."""
_REMEDY = (
    "So the draws may miss part of the posterior. Write a hierarchical model in its non-centred "
    "form, sum out discrete unknowns, or raise `max_draws`."
)
_TOO_MANY_MODES = (
    f"The posterior has more than {MAX_MODES} modes, so the draws miss some. If the modes are "
    "copies of one another, as when labels can be switched, order the labels or pass `starts=0`."
)


class Resampled(eqx.Module):
    """The draws of `Posterior.resample`, and how far they can be trusted.

    Importance sampling is reliable if `pareto_k` is at most 0.7, and the 20 largest weights hold at
    most 1% of the total. MCMC is reliable if split R-hat is at most 1.01, the effective size is at
    least 1,500 for every mean and 750 for every spread, and at most 1 transition diverges for each
    100 effective draws. An energy error of 20 nats counts as a divergence. For either method, there
    must be at most 24 modes, and no standard deviation may be found 10% too low for lack of the
    tail that leads to the highest density.

    Examples:
        The integral of exp(−z² / 2) is √(2π), whose logarithm is 0.92.

        >>> key = jax.random.key(0)
        >>> posterior = dfl.fit_posterior(lambda z: -(z**2) / 2, dfl.Normal(0, 1), key=key)
        >>> result = posterior.resample(key, 1000)
        >>> print(result.draws.shape, result.method, f"{result.log_evidence:.1f}")
        (1000,) importance sampling 0.9
    """

    draws: PyTree
    """The draws, in the form that `log_density` takes, with a first axis of `count`. Their order
    is random."""
    method: str = eqx.field(static=True)
    """How the draws were made: "importance sampling" or "MCMC"."""
    effective_size: float
    """How many independent draws they are worth for a mean. It is near `count` for importance
    sampling, and at least about half of it for MCMC.
    """
    log_evidence: float
    """The logarithm of the integral of the unnormalised density, which the ELBO bounds."""
    log_evidence_stderr: float
    """The Monte Carlo standard error of `log_evidence`."""
    modes: int
    """How many separated modes were found."""
    pareto_k: float
    """The tail index of the importance weights, which are tried first."""
    r_hat: float
    """The largest split R-hat of the Markov chains, or NaN if none were run."""
    divergences: int
    """How many transitions of NUTS diverged after the warm-up, or 0 if it did not run."""
    evaluations: int
    """The number of points at which importance sampling and the chains evaluated the log-density.
    For 4,000 draws it is about 5,000 if q is good, and 50,000 or more for NUTS. Each round of the
    search for modes takes some thousands more.
    """
    refits: int
    """How often the proposal, or the chains' preconditioner, was fitted again."""
    undefined: int
    """How many weighted draws had a log-density of NaN, which counts as outside the support."""
    message: str = eqx.field(static=True)
    """Why the draws are not reliable, or an empty string."""

    @property
    def is_reliable(self) -> bool:
        """Whether the draws passed the diagnostics of their `method`."""
        return not self.message

    def summary(self) -> Text:
        """Describe the effective size, the diagnostics, and the work done."""
        count = len(jax.tree.leaves(self.draws)[0])
        checks = f"R-hat {self.r_hat:.3f}   divergences {self.divergences:,}"
        lines = [
            "NOT RELIABLE: " * (not self.is_reliable)
            + f"{count:,} draws, with an effective size of {self.effective_size:,.0f}, by "
            + self.method
            + f" in {self.modes} modes" * (self.modes > 1),
            f"log evidence {self.log_evidence:.3f} ± {self.log_evidence_stderr:.2g}   "
            + (checks if self.method == "MCMC" else f"Pareto k {self.pareto_k:.2f}")
            + f"   evaluations {self.evaluations:,}",
            f"The log-density was NaN at {self.undefined:,} draws, which were left out."
            * bool(self.undefined),
            self.message,
        ]
        return Text("\n".join(filter(None, lines)))

    def __repr__(self) -> str:
        try:
            return str(self.summary())
        except (TypeError, ValueError, IndexError):  # `jax.tree.map` has replaced the leaves.
            return "Resampled(...)"


@outside_mesh
def resample(
    target: Target,
    q: Factors,
    structure: jax.tree_util.PyTreeDef,
    key: Array,
    count: int,
    starts: int,
    max_draws: int | None,
    throw: bool,
) -> Resampled:
    """Implement `Posterior.resample`, for q given as a list of factors and their `structure`."""
    check_key(key)
    count = check_count(count, "count")
    if isinstance(starts, bool) or not isinstance(starts, Integral) or starts < 0:
        raise ValueError(f"`starts` must be an integer of at least 0, got {starts!r}.")
    if is_tracing() or not is_concrete((target, q, key)):
        raise TypeError("`resample` adapts in Python, so call it outside `jit`, `vmap` and `grad`.")
    size = max(count, _LEAST_SIZE)
    work = Work(_read_limit(q, size, max_draws))
    if (seed := np.asarray(jax.random.key_data(key))).ndim > 1:
        raise ValueError(f"`key` must be one key, got a batch of shape {seed.shape[:-1]}.")
    rng = np.random.default_rng(seed)
    with np.errstate(all="ignore"), serial_numpy():
        density = Density.of(target, q, key)
        modes, summit = find_modes(density, rng, starts)
        proposal = Proposal.around(density, [m.gaussian for m in modes], [m.elbo for m in modes])
        weighted, diagnostics = weighted_draws(proposal, rng, size, work)
        sample = check_neck(diagnostics.sample(weighted, len(modes)), density, summit, rng)
        if len(modes) <= MAX_MODES and (sample.fault or sample.effective_size < size / 2):
            # Only this route needs BlackJAX, which takes a fifth of a second to import.
            from dualflat.inference.posteriors.strata import run_chains

            if from_chains := run_chains(proposal, weighted, rng, size, work):
                sample = check_neck(from_chains, density, summit, rng)
        picks = balanced(rng, sample.weights, sample.u, count)
        draws = density.points(*rows_of((sample.u, sample.others), picks))
    message = sample.fault and f"{sample.fault} {_REMEDY}"
    result = Resampled(
        draws=jax.tree.unflatten(structure, draws),
        method=sample.method,
        effective_size=min(effective_size(np.bincount(picks)), sample.effective_size),
        log_evidence=sample.log_evidence,
        log_evidence_stderr=sample.log_evidence_stderr,
        modes=sample.modes,
        pareto_k=diagnostics.shape,
        r_hat=sample.r_hat,
        divergences=sample.divergences,
        evaluations=work.evaluations,
        refits=work.refits,
        undefined=weighted.undefined,
        message=_TOO_MANY_MODES if len(modes) > MAX_MODES else message,
    )
    if throw and not result.is_reliable:
        raise ConvergenceError(f"{result.message} `throw=False` returns the draws.", result)
    return result


def _read_limit(q: Factors, size: int, max_draws: int | None) -> int:
    """Return the limit on evaluations, after checking it and the memory for `size` draws."""
    least = -(-size // BLOCK) * BLOCK
    if max_draws is not None and check_count(max_draws, "max_draws") < least:
        raise ValueError(f"`max_draws` must be at least {least:,} here, got {max_draws:,}.")
    entries = 2 * sum(math.prod(p.batch_shape + p.event_shape) for p in q)  # Twice, for x and u.
    check_size(least, entries, "The weighted draws", "Ask for fewer, or use `sample`.")
    return max_draws or _EVALUATIONS_PER_DRAW * size
