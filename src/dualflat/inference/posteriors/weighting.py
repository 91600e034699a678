"""Importance sampling from a mixture of q and a Gaussian for each mode, and its diagnostics.

Each Gaussian has a defensive Student t beside it (Hesterberg, 1995), which reaches mass that the
Gaussian would miss.
"""

import math
from typing import NamedTuple

import numpy as np

from dualflat.inference.posteriors.density import BLOCK, Density, Others, Work, joined
from dualflat.inference.posteriors.gaussians import FREEDOM, Gaussian
from dualflat.inference.posteriors.importance import (
    RELIABLE_SHAPE,
    effective_size,
    normalised,
    pareto_shape,
    smoothed,
)
from dualflat.inference.posteriors.stratified import latin_hypercube, systematic
from dualflat.numerics.errors import MAX_DENSE_ENTRIES, DomainError

_DEFENSIVE = 0.15
"""The share of the draws that come from the Student t's."""
_HEAVIEST, _HEAVIEST_SHARE = 20, 0.01
"""So many of the largest weights may hold this share of the total. k describes hundreds of them,
and can stay low at the edge of mass that no draw has reached, such as the neck of a funnel."""
_WEIGHTED_PER_DRAW = 12
"""A proposal makes at most so many draws for each that is wanted. NUTS takes as many steps."""
_MAX_REFITS, _SIZE_TO_REFIT = 3, 20
"""A Gaussian is refitted so often at most, and only to an effective size of so much per unknown."""
_SCALE_ERROR = 0.02
"""Drawing goes on, within its limit, until standard deviations have this relative error."""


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
    """A mixture for u. The factors outside u are always drawn from q."""

    density: Density
    gaussians: list[Gaussian]
    shares: np.ndarray
    """The weights of q, of each Gaussian, and of each Student t."""

    @classmethod
    def around(cls, density: Density, gaussians: list[Gaussian], elbos: list[float]) -> "Proposal":
        """Return a proposal for modes whose Gaussians have these ELBOs."""
        own = (normalised(np.nan_to_num(elbos)) + 1 / len(elbos)) / 2  # An ELBO may be far too low.
        plain = np.r_[1 / len(own), own] / (1 / len(own) + 1)
        return cls(density, gaussians, np.r_[(1 - _DEFENSIVE) * plain, _DEFENSIVE * own])

    def draw(self, rng: np.random.Generator, count: float) -> WeightedDraws:
        """Return at least `count` draws."""
        return joined([self._block(rng) for _ in np.arange(0, count, BLOCK)])

    def weigh(self, u: np.ndarray, others: Others) -> WeightedDraws:
        log_p, log_q = self.density.log_densities(u, others)
        plain, heavy = zip(*(g.log_densities(u) for g in self.gaussians), strict=True)
        terms = np.array([log_q, *plain, *heavy]) + np.log(self.shares)[:, None]
        terms = np.where(np.isnan(terms), -np.inf, terms)
        return WeightedDraws(u, others, log_p, np.logaddexp.reduce(terms))

    def _block(self, rng: np.random.Generator) -> WeightedDraws:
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
    """Diagnostics of the raw weights, since smoothing would hide an outlier."""

    length: int
    size: float
    shape: float
    heaviest_share: float
    scale_error: float
    """The largest relative standard error of a coordinate's standard deviation."""

    @classmethod
    def of(cls, draws: WeightedDraws) -> "WeightDiagnostics":
        if not np.isfinite(largest := (log_weights := draws.log_weights).max()):
            where = "+∞ at some draws" if largest > 0 else "−∞ or NaN at every draw"
            raise DomainError(f"The log-density is {where}, so they cannot be weighted.")
        weights = normalised(log_weights)
        share = np.sort(weights)[-_HEAVIEST:].sum()
        shape = pareto_shape(log_weights)
        u, kept = draws.u[weights > 0], weights[weights > 0]
        squares = (u - kept @ u) ** 2
        variances = kept**2 @ (squares / (kept @ squares) - 1) ** 2
        error = np.fmax.reduce(variances, initial=0) ** 0.5 / 2
        return cls(len(weights), effective_size(weights), float(shape), share, error)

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
        weights = smoothed(log_weights)
        return PosteriorSample(
            draws.u, draws.others, weights, self.size, evidence, error, self.fault, modes
        )

    def needed(self, size: int) -> float:
        """Estimate how many draws would be reliable, and have that effective size."""
        # The largest of n weights grow as n to the power k. Too high a k may yet fall.
        shape = min(max(0, self.shape), RELIABLE_SHAPE)
        is_heavy = not self.shape <= RELIABLE_SHAPE
        growth = (self.heaviest_share / _HEAVIEST_SHARE) ** (1 / (1 - shape))
        return self.length * max(growth, size / self.size, 2 * is_heavy)


def weighted_draws(
    proposal: Proposal, rng: np.random.Generator, size: int, work: Work
) -> tuple[WeightedDraws, WeightDiagnostics]:
    """Draw until the weights are reliable and worth `size` draws, or that is out of reach.

    While the weights are poor, a single mode's Gaussian is fitted to the draws. Those draws would
    flatter it, so they are not returned.
    """
    density = proposal.density
    entries = 2 * sum(math.prod(p.batch_shape + p.event_shape) for p in density.q)
    most = min(_WEIGHTED_PER_DRAW * size, MAX_DENSE_ENTRIES // entries)
    draws = proposal.draw(rng, size)
    work.evaluations += len(draws.u)
    while True:
        found = WeightDiagnostics.of(draws)
        limit = min(most, found.length + work.limit - work.evaluations) // BLOCK * BLOCK
        needed = found.needed(size)
        wanted = min(max(needed, found.length * (found.scale_error / _SCALE_ERROR) ** 2), limit)
        can_refit = len(proposal.gaussians) == 1 and found.size > _SIZE_TO_REFIT * density.size > 0
        can_refit &= work.refits < _MAX_REFITS and work.evaluations + size + BLOCK <= work.limit
        if can_refit and needed > most / 2:
            weights = smoothed(draws.log_weights)
            gaussian = Gaussian.covering(draws.u[weights > 0], weights[weights > 0])
            proposal = proposal._replace(gaussians=[gaussian])
            draws = more = proposal.draw(rng, size)
            work.refits += 1
        elif found.length < wanted and needed <= 2 * limit:
            more = proposal.draw(rng, min(wanted - found.length, found.length))
            draws = joined([draws, more])
        else:
            return draws, found
        work.evaluations += len(more.u)
