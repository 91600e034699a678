"""NUTS chains for one mode of a posterior: their warm-up, their length and their diagnostics.

As in Stan, the warm-up refits the mass matrix after windows of growing length, and tunes the step
size by dual averaging. The mass matrix, or preconditioner, is a Gaussian fitted to the draws and
the gradients of log p there. A draw is an unconstrained vector u, with `others` for any unknowns
that have no such coordinates. q is the variational approximation.
"""

import math
from typing import NamedTuple

import jax
import numpy as np
from blackjax.adaptation.step_size import DualAveragingAdaptationState

from dualflat.inference.posteriors.density import Density, Others, Work, concatenate_rows, rows_of
from dualflat.inference.posteriors.gaussians import Gaussian
from dualflat.inference.posteriors.mixing import r_hat_and_size
from dualflat.inference.posteriors.transitions import (
    LENGTH,
    Stratum,
    Transitions,
    Tuning,
    advance,
    most_evaluations,
)
from dualflat.numerics.errors import MAX_DENSE_ENTRIES

CHAINS = 4
"""The number of chains, which is the fewest that R-hat's authors recommend."""
_WINDOWS = (25, 50, 75)
"""The transitions of each chain before each refit of the preconditioner. They are far fewer than
Stan's, since the chains start from weighted draws and from q's covariance.
"""
_LAST_WINDOW = 50
"""The transitions of each chain that then settle the step size."""
_LEAST_MOVES = 0.2
"""A chain counts as stuck if it moves in less than this fraction of a window's transitions."""
_ACCEPTANCES = (0.8, 0.95, 0.99)
"""The acceptance rates to aim for. The next is tried if the chains diverge or stick."""
_MAX_R_HAT, _LEAST_SIZE = 1.01, 400
"""The limits on R-hat and on the effective sample size that Vehtari et al. (2021) recommend."""
_MAX_OVERRUN = 5
"""Chains give up early if they would need this many times the limit on evaluations. A lower factor
would refuse sooner, and more often on a noisy forecast.
"""
_MAX_DIVERGENT = 0.01
"""The divergences allowed for each effective draw. Chains that mix slowly seldom reach a funnel's
neck, so a share of all transitions would understate the mass there."""


class ChainDiagnostics(NamedTuple):
    """The convergence diagnostics of a set of chains, each for the worst quantity.

    The quantities are the unknowns, their distances from their means, and log p.
    """

    length: int
    """The number of draws of all the chains together."""
    r_hat: float
    size: float
    """The least effective sample size for the mean of an unknown."""
    spread_size: float
    """The least effective sample size for a distance from the mean, or for log p."""
    divergences: int

    @property
    def is_divergent(self) -> bool:
        return self.divergences > _MAX_DIVERGENT * self.size

    def growth(self, size: float) -> float:
        """Estimate by what factor the chains must grow, to pass R-hat and be worth `size` draws."""
        return max(
            max(size, _LEAST_SIZE) / self.size,
            max(size / 2, _LEAST_SIZE) / self.spread_size,
            (self.r_hat - 1) / (_MAX_R_HAT - 1),
        )

    def fault(self, size: float) -> str:
        """Return why the chains cannot stand for `size` independent draws, or an empty string."""
        if self.growth(size) <= 1 and not self.is_divergent:
            return ""
        return (
            f"The Markov chains cannot be trusted. Split R-hat is {self.r_hat:.3f} (at most "
            f"{_MAX_R_HAT} is needed). Their effective size is {self.size:,.0f} for means (at "
            f"least {max(size, _LEAST_SIZE):,.0f}) and {self.spread_size:,.0f} for spreads (at "
            f"least {max(size / 2, _LEAST_SIZE):,.0f}). {self.divergences:,} transitions diverged "
            f"(at most {_MAX_DIVERGENT:.0%} of the effective size)."
        )


class Chains:
    """Four chains that share a preconditioner and a step size, and run one after another.

    Attributes:
        stratum: The part of the posterior to draw from, or None for the whole.
        has_failed: Whether neither longer chains nor smaller steps are worth trying.
        visited: The points u of the last window of the warm-up.
        draws: The transitions since the last warm-up, along (transition, chain).
        diagnostics: The diagnostics of `draws`.
    """

    stratum: Stratum | None = None
    has_failed = False
    visited: np.ndarray
    draws: Transitions
    diagnostics: ChainDiagnostics

    def __init__(
        self,
        density: Density,
        preconditioner: Gaussian,
        starts: tuple[np.ndarray, Others],
        rng: np.random.Generator,
        work: Work,
    ):
        self.density, self.preconditioner = jax.device_put(density), preconditioner
        self.rng, self.work = rng, work
        self.positions = [rows_of(starts, k) for k in range(CHAINS)]
        self._host_density, self._acceptances = density, list(_ACCEPTANCES)
        self._step_size = max(density.size, 1) ** -0.25

    @property
    def points(self) -> tuple[np.ndarray, Others]:
        """The draws of all chains, along one axis."""
        count, both = self.diagnostics.length, (self.draws.u.astype(float), self.draws.others)
        return jax.tree.map(lambda a: a.reshape(count, *a.shape[2:]), both)

    def adapt(self) -> None:
        """Move the chains to where the mass is, and fit the preconditioner to it."""
        for window in _WINDOWS if self.density.size else ():
            self._refit(run := self._run(window, is_adapting=True))
            self.visited = np.concatenate(run.u, dtype=float)

    def start(self, length: float) -> None:
        """Warm up, and replace the draws by at least `length` new ones in all."""
        self.adapt()
        self._run(_LAST_WINDOW, is_adapting=True)
        self._diagnose(self._run(length / CHAINS))

    def extend(self, length: float, size: float) -> None:
        """Run until there are `length` reliable draws with an effective size of `size`.

        If the chains diverge or mix too slowly, they start again with smaller steps. When the
        smallest steps fail too, `has_failed` is set.
        """
        while not self.has_failed:
            diagnostics = self.diagnostics
            growth = max(diagnostics.growth(size), length / diagnostics.length)
            is_failing = diagnostics.is_divergent or (growth > 1 and self._is_unaffordable(growth))
            if is_failing and len(self._acceptances) > 1:
                del self._acceptances[0]
                self.start(length)
            elif is_failing:
                self.has_failed = True
            elif growth > 1:
                more = diagnostics.length * min(1.1 * growth - 1, 1)
                self._diagnose(concatenate_rows([self.draws, self._run(more / CHAINS)]))
            else:
                return

    def _is_unaffordable(self, growth: float) -> bool:
        """Whether longer chains would exceed the memory, or take many times the work allowed."""
        is_too_slow = growth * self.draws.evaluations.sum() > _MAX_OVERRUN * self.work.limit
        return is_too_slow or 4 * self.draws.u.size > MAX_DENSE_ENTRIES

    def _run(self, length: float, *, is_adapting: bool = False) -> Transitions:
        """Advance each chain. While adapting, all feed one dual averaging of the step size."""
        log_size, acceptance = np.log(self._step_size), np.float64(self._acceptances[0])
        # By default dual averaging aims at ten times the step size, which suits only a first guess.
        averaging = DualAveragingAdaptationState(
            log_size, log_size, np.int32(1), np.float64(0), log_size + np.log(2)
        )
        preconditioner, stratum = jax.device_put((self.preconditioner, self.stratum))
        rounds, cost = [], most_evaluations(self.density)
        for _ in range(math.ceil(length / LENGTH)):
            runs = []
            for k, (u, others) in enumerate(self.positions):
                self.work.reserve(cost)
                tuning = Tuning(preconditioner, averaging, acceptance, np.bool_(is_adapting))
                seed = self.rng.integers(2**32, dtype=np.uint32)
                result = advance(self.density, stratum, tuning, u, others, seed)
                run, averaging = jax.tree.map(np.asarray, result)
                self.positions[k] = rows_of((run.u, run.others), -1)
                self.work.evaluations += int(run.evaluations.sum()) + 1
                runs.append(run if is_adapting else run._replace(scores=None))
            rounds.append(jax.tree.map(lambda *each: np.stack(each, 1), *runs))
        self._step_size = math.exp(averaging.log_step_size_avg)
        return concatenate_rows(rounds)

    def _refit(self, run: Transitions) -> None:
        """Fit the preconditioner to the chains that moved, and restart the others from those."""
        has_moved = np.mean(np.diff(run.log_p, axis=0) != 0, 0) > _LEAST_MOVES
        if not has_moved.any():
            return
        for k in np.flatnonzero(~has_moved):
            place = self.rng.integers(len(run.u)), self.rng.choice(np.flatnonzero(has_moved))
            self.positions[k] = rows_of((run.u, run.others), place)
        u, scores = (np.concatenate(a[:, has_moved], dtype=float) for a in (run.u, run.scores))
        if preconditioner := Gaussian.fitted(u, scores, 0.1 * u.shape[1] / len(u)):
            self.preconditioner = preconditioner
            self.work.refits += 1

    def _diagnose(self, draws: Transitions) -> None:
        """Store the draws, and compute their diagnostics."""
        shape = draws.log_p.shape
        unknowns = self._host_density.unwhiten(draws.u.reshape(math.prod(shape), self.density.size))
        parts = [
            a.reshape(*shape, a.size // math.prod(shape))
            for a in (unknowns, *draws.others.values())
        ]
        x = np.concatenate(parts, 2, dtype=float).swapaxes(0, 1)
        spreads = np.dstack([abs(x - x.mean((0, 1))), draws.log_p.T])
        (r_hat, size), (spread_r_hat, spread_size) = map(r_hat_and_size, (x, spreads))
        # A discrete unknown may be constant, but a continuous one only if the chains are stuck.
        r_hat[: self.density.size] = np.nan_to_num(r_hat[: self.density.size], nan=np.inf)
        length = math.prod(shape)
        self.draws = draws
        self.diagnostics = ChainDiagnostics(
            length,
            float(np.fmax.reduce(np.r_[r_hat, spread_r_hat], initial=1)),
            float(np.fmin.reduce(size, initial=length)),
            float(np.fmin.reduce(spread_size, initial=length)),
            int(draws.is_divergent.sum()),
        )
