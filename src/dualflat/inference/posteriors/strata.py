"""Stratified MCMC: separate chains for each mode, combined by the modes' masses.

The posterior is divided smoothly into one *stratum* for each mode, so no chain has to cross between
modes. Bridge sampling estimates each stratum's mass, and their sum is the evidence.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from dualflat.inference.posteriors.chains import CHAINS, Chains
from dualflat.inference.posteriors.density import (
    BLOCK,
    Density,
    OutOfEvaluations,
    Work,
    concatenate_rows,
    rows_of,
)
from dualflat.inference.posteriors.gaussians import Gaussian, log_shares
from dualflat.inference.posteriors.importance import bridge_sampling, normalised
from dualflat.inference.posteriors.transitions import Stratum
from dualflat.inference.posteriors.weighting import PosteriorSample, Proposal, WeightedDraws

_LEAST_LENGTH = 1000
"""The fewest draws of a stratum. Fewer would leave its diagnostics and its mass too noisy."""
_RELIABLE_SIZE = 1500
"""The least effective size of all strata together. A mean then errs by 0.1 standard deviations once
in 10,000 times. Chains that need long to get there are often held up by a funnel."""
_NEGLIGIBLE_MASS = 0.02
"""The chains of the smallest strata need not pass the diagnostics, if these strata together hold
less than this fraction of the mass. They often lie in the neck of a mild funnel.
"""
_MAX_ROUNDS = 6
"""The most times that the chains are lengthened and the masses estimated again."""
_OVERLAP = 0.05
"""Two modes are merged if each claims this fraction of the other's draws, as chains can then cross
between them.
"""


def run_chains(
    proposal: Proposal, weighted: WeightedDraws, rng: np.random.Generator, size: int, work: Work
) -> PosteriorSample | None:
    """Return at least `size` draws, or None if the work allowed does not get past the warm-up.

    The chains start from `weighted`, the proposal's draws, and aim to be worth `size / 2` draws.
    """
    strata = [_chains_at(proposal, k, weighted, rng, work) for k in range(len(proposal.gaussians))]
    masses = None
    with suppress(OutOfEvaluations):  # The diagnostics then say what the draws lack.
        strata = _distinct_modes(strata) if len(strata) > 1 else strata
        borders = [chains.preconditioner for chains in strata]
        for k, chains in enumerate(strata):
            chains.stratum = Stratum.of(borders, k) if len(strata) > 1 else None
            chains.start(max(size / len(strata), _LEAST_LENGTH))
        masses = _estimate_masses(proposal.density, strata, borders, rng)
        for growth in 2 ** np.arange(_MAX_ROUNDS):  # Longer chains also make the shares surer.
            spent = work.evaluations
            for k in map(int, np.flatnonzero(masses.is_material)):
                strata[k].extend(growth * masses.shares[k] * size, masses.shares[k] * size / 2)
            if work.evaluations > spent:
                masses = _estimate_masses(proposal.density, strata, borders, rng)
            is_long_enough = _effective_size(strata, masses) >= _RELIABLE_SIZE
            if is_long_enough and not _chain_fault(strata, masses):
                break
            if any(strata[k].has_failed for k in np.flatnonzero(masses.is_material)):
                break
    return masses and _combined(strata, masses)


def _chains_at(
    proposal: Proposal, k: int, weighted: WeightedDraws, rng: np.random.Generator, work: Work
) -> Chains:
    """Start chains in mode k. Gumbel noise picks their starts by weight, without replacement."""
    logs = weighted.log_weights + log_shares(proposal.gaussians, weighted.u)[k]
    picks = np.argsort(-logs - rng.gumbel(size=len(logs)))[:CHAINS]
    starts = rows_of((weighted.u, weighted.others), picks)
    return Chains(proposal.density, proposal.gaussians[k], starts, rng, work)


def _distinct_modes(strata: list[Chains]) -> list[Chains]:
    """Run each mode's chains on the whole posterior, and merge the modes whose chains overlap.

    A Gaussian at a peak can be far from its mode's mass, but one fitted to the chains is not.
    """
    kept: list[Chains] = []
    for k, chains in enumerate(strata):
        # A stratum among equal modes is the whole posterior, and reuses the strata's compiled code.
        chains.stratum = Stratum.of([chains.preconditioner] * len(strata), 0)
        chains.adapt()
        if same := next((other for other in kept if _overlap(chains, other) > _OVERLAP), None):
            same.positions[k % CHAINS] = chains.positions[0]  # So that R-hat checks the merger.
        else:
            kept.append(chains)
    return kept


def _overlap(first: Chains, second: Chains) -> float:
    """Return the lesser of the fractions that each mode's Gaussian claims of the other's draws."""
    pairs = (first, second), (second, first)
    return min(
        np.exp(log_shares([a.preconditioner, b.preconditioner], b.visited)[0]).mean()
        for a, b in pairs
    )


class _Masses(NamedTuple):
    """The logarithm of each stratum's mass, and the standard error of that logarithm."""

    logs: np.ndarray
    errors: np.ndarray

    @property
    def shares(self) -> np.ndarray:
        """Each stratum's fraction of the total mass."""
        return normalised(self.logs)

    @property
    def is_material(self) -> np.ndarray:
        """Whether each stratum is too large to neglect, were its mass 3 standard errors higher."""
        most = self.shares * np.exp(3 * self.errors)
        with_smaller_ones = np.sum(np.where(most <= most[:, None], most, 0), 1)
        return ~(with_smaller_ones < _NEGLIGIBLE_MASS) | np.isnan(most)

    @property
    def variance(self) -> float:
        """The most that these errors add to the variance of a mean, in posterior variances."""
        roots = np.sqrt(self.shares)
        slopes = (np.eye(len(roots)) - np.outer(roots, roots)) * roots * self.errors
        return np.linalg.norm(slopes, 2) ** 2 if np.isfinite(slopes).all() else np.inf


def _estimate_masses(
    density: Density, strata: list[Chains], borders: list[Gaussian], rng: np.random.Generator
) -> _Masses:
    """Estimate each stratum's mass by bridge sampling, with its preconditioner as the proposal.

    The preconditioner, a Gaussian, was fitted to the warm-up, so it is independent of the draws.
    `borders` are the Gaussians that define the strata.
    """
    estimates = []
    for k, chains in enumerate(strata):
        count = -(-chains.diagnostics.length // BLOCK) * BLOCK
        chains.work.reserve(2 * count)
        chains.work.evaluations += 2 * count
        proposal = Proposal.around(density, [chains.preconditioner], [0])
        sides = proposal.weigh(*chains.points), proposal.draw(rng, count)
        at_chains, at_proposal = (
            side.log_weights + log_shares(borders, side.u)[k] for side in sides
        )
        estimates.append(bridge_sampling(at_chains, at_proposal, chains.diagnostics.spread_size))
    return _Masses(*np.transpose(estimates))


def _chain_fault(strata: list[Chains], masses: _Masses) -> str:
    """Return why the chains of some material stratum are not reliable, or an empty string."""
    sizes, is_material = _RELIABLE_SIZE * masses.shares, np.flatnonzero(masses.is_material)
    return next(filter(None, (strata[k].diagnostics.fault(sizes[k]) for k in is_material)), "")


def _effective_size(strata: list[Chains], masses: _Masses) -> float:
    """Return the effective size of all the strata's draws for a mean."""
    sizes = [chains.diagnostics.size for chains in strata]
    return float(1 / (np.sum(masses.shares**2 / sizes) + masses.variance))


def _combined(strata: list[Chains], masses: _Masses) -> PosteriorSample:
    """Pool the strata's draws, with weights that give each stratum its share of the mass."""
    lengths, r_hats, _, _, divergences = np.transpose([chains.diagnostics for chains in strata])
    shares, is_material, size = masses.shares, masses.is_material, _effective_size(strata, masses)
    uncertain = (
        f"The modes' shares of the mass are too uncertain: they leave an effective size of "
        f"{size:,.0f} (at least {_RELIABLE_SIZE:,} is needed)."
    )
    u, others = concatenate_rows([chains.points for chains in strata])
    return PosteriorSample(
        u,
        others,
        weights=np.repeat(shares / lengths, lengths.astype(int)),
        effective_size=size,
        log_evidence=float(np.logaddexp.reduce(masses.logs)),
        log_evidence_stderr=float(np.linalg.norm(shares * masses.errors)),
        fault=_chain_fault(strata, masses) or uncertain * (not size >= _RELIABLE_SIZE),
        modes=len(strata),
        method="MCMC",
        r_hat=float(np.max(r_hats, where=is_material, initial=1)),
        divergences=int(np.sum(divergences, where=is_material)),
    )
