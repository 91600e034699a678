"""The search for a posterior's modes from scattered starts, with a Gaussian for each mode.

A hierarchical model has its highest points where it has almost no mass. So peaks are compared by
the ELBO of a Gaussian that is fitted near them, and half of the searches climb a smoothed density.
"""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from dualflat.inference.posteriors.density import GRADIENT_BLOCK, Density, rows_of
from dualflat.inference.posteriors.gaussians import Gaussian
from dualflat.inference.posteriors.peaks import climb

MAX_MODES = 24
"""The search ends when it has found more modes than this. Each needs chains of its own."""
_MODES_PER_ROUND = 3
"""For every so many modes, one round must find nothing new before the search ends."""
_CANDIDATES = 62
"""How many points are drawn at each width. With 32 starts, they fill one block."""
_NEGLIGIBLE = 10
"""A mode whose ELBO is so many nats below the best is left out."""
_BARRIER = 1
"""Two Gaussians are in different modes if the ELBO dips by so many nats between them."""
_WAYPOINTS = 0.5 + 0.45 * np.sin([0, -0.5, 0.5, -1, 1, -1.5, 1.5])
"""Where to look for that dip. No regular row of modes has a peak at all of them."""
_UNCONVERGED = 2
"""How many searches of each kind are examined in a round although they did not converge."""
_PEAK_WIDTH, _BROAD_WIDTHS = 0.01, (5, 100)
"""The widths, as multiples of q's, from which Gaussians are fitted. The first gives Laplace's."""
_MAX_FITS, _MAX_FIT_BLOCKS = 8, 5


class Mode(NamedTuple):
    gaussian: Gaussian
    elbo: float
    misfit: float = 0
    """The standard deviation of log p less the Gaussian's log-density, at the Gaussian's draws."""


def find_modes(density: Density, rng: np.random.Generator, starts: int) -> list[Mode]:
    """Return q's mode and the others that rounds of `starts` searches find.

    The factors outside u stay at one draw from q.
    """
    if not starts or not density.size:
        return [Mode(Gaussian.standard(density.size), 0)]
    search, quiet_rounds = _ModeSearch(density, rng), 0
    for width in _BROAD_WIDTHS:  # A broad mode around q's, as a slab is, has no peak of its own.
        search.add(search.fitted(np.zeros(density.size), width))
    while quiet_rounds * _MODES_PER_ROUND < len(search.modes) <= MAX_MODES:
        before = search.discoveries
        search.explore(search.scattered(starts))
        quiet_rounds = quiet_rounds + 1 if search.discoveries == before else 0
    return search.modes


class _ModeSearch:
    """The modes found so far, and the peaks that have been examined."""

    def __init__(self, density: Density, rng: np.random.Generator):
        self.others = rows_of(density.draw(rng)[1], 0) if density.uncharted else {}
        self.with_scores = partial(density.with_scores, others=self.others)
        self.density, self.rng = density, rng
        half = rng.normal(size=(GRADIENT_BLOCK // 2, density.size))
        self.noise = np.r_[half, -half] / np.sqrt(np.mean(half**2, 0))
        self.blur = density.jitter(np.sign(half[:1]))
        self.modes, self.discoveries = [self._rated(Gaussian.standard(density.size))], 0
        self.seen: list[tuple[Gaussian, float]] = []

    def scattered(self, count: int) -> np.ndarray:
        """Return q's centre, and starts about the known modes and about the charts' origin.

        Half have q's shape, made up to 1,000 times as wide. The rest have the unknowns' own
        magnitudes, which finds changes of sign and of labels, or else a magnitude of 1 to 10. Each
        width gives two starts: a random one, and the candidate that the known modes explain worst.
        """
        density, rng, size = self.density, self.rng, self.density.size

        def noise(narrowest: float, widest: float, share: int) -> np.ndarray:
            widths = np.geomspace(narrowest, widest, -(-count // share)).repeat(_CANDIDATES)
            return widths[:, None] * rng.normal(size=(len(widths), size))

        about_modes = noise(3, 1000, 4)
        about_modes += rng.choice([mode.gaussian.mean for mode in self.modes], len(about_modes))
        magnitudes = np.sqrt(np.mean(density.unwhiten(self.noise) ** 2, 0))
        u = np.r_[
            about_modes, density.whiten(np.r_[magnitudes * noise(0.7, 3, 8), noise(1, 10, 8)])
        ]
        others = jax.tree.map(lambda a: np.broadcast_to(a, (len(u), *a.shape)), self.others)
        known = np.max([m.elbo + m.gaussian.log_densities(u)[0] for m in self.modes], 0)
        excess = np.nan_to_num(density.log_densities(u, others)[0] - known, nan=-np.inf)
        firsts = np.arange(0, len(u), _CANDIDATES)
        picks = np.r_[firsts, firsts + excess.reshape(-1, _CANDIDATES).argmax(1)]
        return np.r_[np.zeros((1, size)), u[rng.permutation(picks)]][:count]

    def explore(self, starts: np.ndarray) -> None:
        """Climb from each start, and add the mode at each new peak."""
        is_smoothed = np.arange(len(starts)) % 2 == 1
        peaks = climb(partial(self._smoothed, is_smoothed), starts)
        order = np.argsort(-peaks.heights)
        for kind, width in ((is_smoothed, 1), (~is_smoothed, _PEAK_WIDTH)):
            own = order[kind[order]]
            for k in [*own[peaks.converged[own]], *own[~peaks.converged[own]][:_UNCONVERGED]]:
                point, height = peaks.points[k], peaks.heights[k]
                if not self._is_seen(point, height) and (mode := self.fitted(point, width)):
                    self.seen.append((mode.gaussian._replace(mean=point), height))
                    self.add(mode)

    def add(self, mode: Mode | None) -> None:
        """Keep a Gaussian if it is in a new mode that matters, or fits a known mode better."""
        floor = max(known.elbo for known in self.modes) - _NEGLIGIBLE
        if mode is None or mode.elbo + min(mode.misfit, _NEGLIGIBLE) < floor:
            return
        for k, known in enumerate(self.modes):
            if not self._has_barrier(known, mode):
                if mode.elbo > known.elbo and mode.misfit < known.misfit:
                    self.modes[k] = mode
                return
        self.modes = [m for m in self.modes if m.elbo + m.misfit > mode.elbo - _NEGLIGIBLE] + [mode]
        self.discoveries += 1

    def fitted(self, centre: np.ndarray, width: float) -> Mode | None:
        """Match a Gaussian's scores to the posterior's at its own draws, while its ELBO rises."""
        size, best = len(centre), None
        count = GRADIENT_BLOCK * min(1 + 2 * size // GRADIENT_BLOCK, _MAX_FIT_BLOCKS)
        for _ in range(_MAX_FITS):
            half = self.rng.normal(size=(count // 2, size))
            z = np.r_[half, -half]
            u = best.gaussian.unwhiten(z) if best else centre + width * self.density.jitter(z)
            log_p, scores = self.with_scores(u)
            if (is_inside := np.isfinite(log_p)).sum() < count / 2:
                break
            shrinkage = 1e-8 if count > 2 * size else 0.1  # Only many draws fix a covariance.
            if not (gaussian := Gaussian.fitted(u[is_inside], scores[is_inside], shrinkage)):
                break
            mode = self._rated(gaussian)
            gain = mode.elbo - (best.elbo if best else -np.inf)
            best = mode if gain > 0 else best
            if not gain > 0.1:
                break
        return best

    def _smoothed(self, is_smoothed: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return log p and its gradient. Some rows get their means over two points about them."""
        rows = np.r_[u + is_smoothed[:, None] * self.blur, u[is_smoothed] - self.blur]
        partners = np.where(is_smoothed, len(u) + np.cumsum(is_smoothed) - 1, np.arange(len(u)))
        log_p, scores = ((a[: len(u)] + a[partners]) / 2 for a in self.with_scores(rows))
        return log_p, scores

    def _is_seen(self, point: np.ndarray, height: float) -> bool:
        return any(
            abs(height - own) < 1 and np.sum(gaussian.whiten(point) ** 2) < 1
            for gaussian, own in self.seen
        )

    def _has_barrier(self, first: Mode, second: Mode) -> bool:
        """Whether the ELBO dips on a path of Gaussians, whose means and log-scales are linear."""
        a, b = first.gaussian, second.gaussian
        floor = min(mode.elbo - mode.misfit for mode in (first, second)) - _BARRIER
        for t in _WAYPOINTS:
            offsets = a.stretch(b.stretch(self.noise, t), 1 - t) * a.scales ** (1 - t) * b.scales**t
            volume = (1 - t) * a.log_volume + t * b.log_volume
            if self._elbo((1 - t) * a.mean + t * b.mean + offsets, volume)[0] < floor:
                return True
        return False

    def _rated(self, gaussian: Gaussian) -> Mode:
        return Mode(gaussian, *self._elbo(gaussian.unwhiten(self.noise), gaussian.log_volume))

    def _elbo(self, u: np.ndarray, log_volume: float) -> tuple[float, float]:
        """Return the ELBO, less a constant, and the misfit of a Gaussian cut to the support.

        The rows u are that Gaussian's image of the fixed noise.
        """
        ratios = self.with_scores(u)[0] + log_volume + np.sum(self.noise**2, 1) / 2
        if not len(inside := ratios[np.isfinite(ratios)]):
            return -np.inf, 0
        return inside.mean() + np.log(len(inside) / len(u)), inside.std()
