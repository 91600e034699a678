"""Defensive importance sampling of a posterior (Hesterberg, 1995), and its diagnostics.

The proposal is a mixture of the variational approximation q, a Gaussian for each mode, and a
Student t beside each Gaussian, whose heavy tails reach mass that the Gaussian would miss. A draw is
an unconstrained vector u, with `others` for any unknowns that have no such coordinates.
"""

import math
from typing import NamedTuple

import numpy as np

from dualflat.inference.posteriors.density import BLOCK, Density, Others, Work, concatenate_rows
from dualflat.inference.posteriors.gaussians import FREEDOM, Gaussian
from dualflat.inference.posteriors.importance import (
    RELIABLE_SHAPE,
    effective_size,
    normalised,
    pareto_shape,
    smoothed_weights,
)
from dualflat.inference.posteriors.stratified import latin_hypercube, systematic
from dualflat.numerics.errors import MAX_DENSE_ENTRIES, DomainError

_DEFENSIVE_SHARE = 0.15
"""The fraction of the draws that come from the Student t's. More would guard the tails better, and
lower the effective size where q is good.
"""
_HEAVIEST, _HEAVIEST_SHARE = 20, 0.01
"""The `_HEAVIEST` largest weights may hold at most `_HEAVIEST_SHARE` of the total. Pareto k
describes hundreds of weights, and can stay low at the edge of mass that no draw has reached, such
as the neck of a funnel.
"""
_WEIGHTED_PER_DRAW = 12
"""The most proposals for each draw that is wanted. NUTS would cost about as many evaluations."""
_MAX_REFITS, _SIZE_TO_REFIT = 3, 20
"""The proposal is refitted at most `_MAX_REFITS` times, as each refit discards the draws so far. A
refit needs an effective size of `_SIZE_TO_REFIT` for each unknown, or it would fit noise.
"""


class PosteriorSample(NamedTuple):
    """Weighted draws that stand for the posterior, from importance sampling or from chains."""

    u: np.ndarray
    others: Others
    weights: np.ndarray
    effective_size: float
    log_evidence: float
    log_evidence_stderr: float
    fault: str
    """Why the draws are not reliable, or an empty string."""
    modes: int
    method: str = "importance sampling"
    r_hat: float = np.nan
    divergences: int = 0


class WeightedDraws(NamedTuple):
    """Draws from a proposal, with the log-densities of the posterior and of the proposal."""

    u: np.ndarray
    others: Others
    log_p: np.ndarray
    log_proposal: np.ndarray

    @property
    def log_weights(self) -> np.ndarray:
        """The log-weights. A draw at which a density is NaN counts as outside the support."""
        ratios = self.log_p - self.log_proposal
        return np.where(np.isnan(ratios) | np.isinf(self.log_proposal), -np.inf, ratios)

    @property
    def undefined(self) -> int:
        """How many draws had a log-density of NaN."""
        return int(np.sum(np.isnan(self.log_p) & np.isfinite(self.log_proposal)))


class Proposal(NamedTuple):
    """The mixture from which u is drawn. The factors outside u are always drawn from q."""

    density: Density
    gaussians: list[Gaussian]
    shares: np.ndarray
    """The weights of q, of each Gaussian, and of each Student t."""

    @classmethod
    def around(cls, density: Density, gaussians: list[Gaussian], elbos: list[float]) -> "Proposal":
        """Return a proposal for modes whose Gaussians have these ELBOs."""
        # Half of the draws are shared equally, as an ELBO may understate a mode's mass by far.
        mode_shares = (normalised(np.nan_to_num(elbos)) + 1 / len(elbos)) / 2
        light_tailed = np.r_[1 / len(mode_shares), mode_shares] / (1 / len(mode_shares) + 1)
        return cls(
            density,
            gaussians,
            np.r_[(1 - _DEFENSIVE_SHARE) * light_tailed, _DEFENSIVE_SHARE * mode_shares],
        )

    def draw(self, rng: np.random.Generator, count: float) -> WeightedDraws:
        """Return at least `count` draws."""
        return concatenate_rows([self._block(rng) for _ in np.arange(0, count, BLOCK)])

    def weigh(self, u: np.ndarray, others: Others) -> WeightedDraws:
        """Evaluate the posterior and this proposal at the given points."""
        log_p, log_q = self.density.log_densities(u, others)
        plain, heavy = zip(*(g.log_densities(u) for g in self.gaussians), strict=True)
        terms = np.array([log_q, *plain, *heavy]) + np.log(self.shares)[:, None]
        terms = np.where(np.isnan(terms), -np.inf, terms)
        return WeightedDraws(u, others, log_p, np.logaddexp.reduce(terms))

    def _block(self, rng: np.random.Generator) -> WeightedDraws:
        """Return `BLOCK` draws, with each part of the mixture drawn in proportion to its share."""
        density, size = self.density, self.density.size
        counts = np.bincount(systematic(rng, self.shares, BLOCK), minlength=len(self.shares))
        parts = [latin_hypercube(rng, count, size) for count in counts]
        others: Others = {}
        if density.uncharted or not density.is_standard:
            from_q, others = density.draw(rng)
            parts[0] = from_q[: counts[0]]
        for k, gaussian in enumerate(self.gaussians * 2, 1):
            if k > len(self.gaussians):
                parts[k] /= np.sqrt(rng.chisquare(FREEDOM, (counts[k], 1)) / FREEDOM)
            parts[k] = gaussian.unwhiten(parts[k])
        return self.weigh(np.concatenate(parts), others)


class WeightDiagnostics(NamedTuple):
    """Diagnostics of the raw importance weights, since smoothing would hide an outlier."""

    length: int
    """The number of draws."""
    size: float
    """The effective sample size."""
    shape: float
    """Pareto k."""
    heaviest_share: float
    """The fraction of the total that the largest weights hold."""

    @classmethod
    def of(cls, draws: WeightedDraws) -> "WeightDiagnostics":
        """Diagnose the weights, or raise `DomainError` if they are all 0 or any is infinite."""
        if not np.isfinite(largest := (log_weights := draws.log_weights).max()):
            where = "+∞ at some draws" if largest > 0 else "−∞ or NaN at every draw"
            raise DomainError(f"The log-density is {where}, so they cannot be weighted.")
        weights = normalised(log_weights)
        share = np.sort(weights)[-_HEAVIEST:].sum()
        return cls(len(weights), effective_size(weights), float(pareto_shape(log_weights)), share)

    @property
    def fault(self) -> str:
        """Why the weights are not reliable, or an empty string."""
        if self.shape <= RELIABLE_SHAPE and self.heaviest_share <= _HEAVIEST_SHARE:
            return ""
        return (
            f"The importance weights are too uneven to trust: Pareto k is {self.shape:.2f} (at "
            f"most {RELIABLE_SHAPE} is needed), and the {_HEAVIEST} largest of {self.length:,} "
            f"hold {self.heaviest_share:.1%} of the total (at most {_HEAVIEST_SHARE:.0%})."
        )

    def sample(self, draws: WeightedDraws, modes: int) -> PosteriorSample:
        """Return the draws that were diagnosed, with Pareto-smoothed weights."""
        log_weights = draws.log_weights
        evidence = float(np.logaddexp.reduce(log_weights)) - math.log(self.length)
        error = math.sqrt(max(1 / self.size - 1 / self.length, 0))
        weights = smoothed_weights(log_weights)
        return PosteriorSample(
            draws.u, draws.others, weights, self.size, evidence, error, self.fault, modes
        )

    def needed(self, size: int) -> float:
        """Estimate how many draws would be reliable, and have an effective size of `size`."""
        # The largest of n weights grow as nᵏ. A k above the limit may fall with twice the draws.
        shape = min(max(0, self.shape), RELIABLE_SHAPE)
        is_heavy = not self.shape <= RELIABLE_SHAPE
        growth = (self.heaviest_share / _HEAVIEST_SHARE) ** (1 / (1 - shape))
        return self.length * max(growth, size / self.size, 2 * is_heavy)


def weighted_draws(
    proposal: Proposal, rng: np.random.Generator, size: int, work: Work
) -> tuple[WeightedDraws, WeightDiagnostics]:
    """Draw until the weights are reliable and worth `size` draws, or that is out of reach.

    If that would take many draws and there is only one mode, its Gaussian is refitted to the
    weighted draws. Those draws would flatter the new proposal, so they are discarded.
    """
    density = proposal.density
    entries = 2 * sum(math.prod(p.batch_shape + p.event_shape) for p in density.q)
    most = min(_WEIGHTED_PER_DRAW * size, MAX_DENSE_ENTRIES // entries)
    draws = proposal.draw(rng, size)
    work.evaluations += len(draws.u)
    while True:
        diagnostics, count = WeightDiagnostics.of(draws), len(draws.u)
        needed = diagnostics.needed(size)
        limit = min(most, count + work.limit - work.evaluations) // BLOCK * BLOCK
        is_informative = diagnostics.size > _SIZE_TO_REFIT * density.size > 0
        has_budget = work.refits < _MAX_REFITS and work.evaluations + size + BLOCK <= work.limit
        if needed > most / 2 and len(proposal.gaussians) == 1 and is_informative and has_budget:
            weights = smoothed_weights(draws.log_weights)
            gaussian = Gaussian.covering(draws.u[weights > 0], weights[weights > 0])
            proposal = proposal._replace(gaussians=[gaussian])
            draws = more = proposal.draw(rng, size)
            work.refits += 1
        elif count < min(needed, limit) and needed <= 2 * limit:  # At most double the draws.
            more = proposal.draw(rng, min(needed, limit, 2 * count) - count)
            draws = concatenate_rows([draws, more])
        else:
            return draws, diagnostics
        work.evaluations += len(more.u)
