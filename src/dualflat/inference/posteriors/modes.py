"""The search for a posterior's modes, by multi-start optimisation.

Each round climbs from scattered starts, and fits a Gaussian at each new peak. A hierarchical model
has its highest density where it has almost no mass. So peaks are compared by the ELBO of their
Gaussians and not by their height, and half of the searches climb a smoothed density. Points are
unconstrained vectors u, in which the variational approximation q is about standard normal.
"""

from functools import partial

import jax
import numpy as np

from dualflat.inference.posteriors.density import Density, rows_of
from dualflat.inference.posteriors.gaussians import Gaussian
from dualflat.inference.posteriors.peaks import climb
from dualflat.inference.posteriors.score_matching import LocalFit, ScoreMatcher

MAX_MODES = 24
"""The search ends when it has found more modes than this. Each needs chains of its own."""
_MODES_PER_ROUND = 3
"""For every three modes, one more round must find nothing new before the search ends. Where there
are many modes, more are likely to be hidden."""
_CANDIDATES = 62
"""The points drawn at each width, to choose starts from. For 32 starts, one call evaluates all."""
_NEGLIGIBLE = 10
"""A mode is dropped if its ELBO is this many nats below the best. A higher limit would keep modes
whose Gaussians fit poorly, and spend draws on ones without mass."""
_BARRIER = 1
"""Two Gaussians are in different modes if the ELBO dips by this many nats between them."""
_WAYPOINTS = 0.5 + 0.45 * np.sin([0, -0.5, 0.5, -1, 1, -1.5, 1.5])
"""The fractions of the way at which to look for that dip. They are unevenly spaced, so that a
regular row of modes cannot have a peak at them all."""
_UNCONVERGED = 2
"""How many of a round's highest unconverged searches get a Gaussian, for each kind of search."""
_PEAK_WIDTH, _BROAD_WIDTHS = 0.01, (5, 100)
"""The widths from which Gaussians are fitted, as multiples of q's. The first gives Laplace's
approximation at a peak, and the others find a broad mode around q's."""


def find_modes(
    density: Density, rng: np.random.Generator, starts: int
) -> tuple[list[LocalFit], np.ndarray | None]:
    """Return a Gaussian for each mode, and the highest point reached, if there was a search.

    The first mode is q's. Each round climbs from `starts` points. Unknowns outside u, such as
    discrete ones, stay at one draw from q.
    """
    if not starts or not density.size:
        return [LocalFit(Gaussian.standard(density.size), 0)], None
    search, quiet_rounds = _ModeSearch(density, rng), 0
    for width in _BROAD_WIDTHS:  # The slab of a spike and slab has no peak of its own.
        search.add(search.fit_at(np.zeros(density.size), width))
    while quiet_rounds * _MODES_PER_ROUND < len(search.modes) <= MAX_MODES:
        before = search.discoveries
        search.explore(search.scattered_starts(starts))
        quiet_rounds = quiet_rounds + 1 if search.discoveries == before else 0
    return search.modes, search.highest_point


class _ModeSearch:
    """The modes found so far, and the peaks that have been examined."""

    def __init__(self, density: Density, rng: np.random.Generator):
        self.density, self.rng = density, rng
        self.others = rows_of(density.draw(rng)[1], 0) if density.uncharted else {}
        self.with_scores = partial(density.with_scores, others=self.others)
        self.matcher = ScoreMatcher(self.with_scores, density.size, rng)
        self.smoothing_offset = density.jitter(np.sign(self.matcher.noise[:1]))
        self.modes, self.discoveries = [self.matcher.evaluate(Gaussian.standard(density.size))], 0
        self.examined: list[tuple[Gaussian, float]] = []
        self.highest_point, self.greatest_height = np.zeros(density.size), -np.inf

    def scattered_starts(self, count: int) -> np.ndarray:
        """Return q's centre, and starts around the known modes and the unwhitened origin.

        Half have q's shape, made up to 1,000 times as wide. A quarter have the unknowns' own
        magnitudes, which finds changes of sign and of labels. The rest have magnitudes of 1 to 10.
        Each width gives two starts: a random one, and the one that the known modes explain worst.
        """
        density, rng, size = self.density, self.rng, self.density.size

        def noise(narrowest: float, widest: float, share: int) -> np.ndarray:
            widths = np.geomspace(narrowest, widest, -(-count // share)).repeat(_CANDIDATES)
            return widths[:, None] * rng.normal(size=(len(widths), size))

        around_modes = noise(3, 1000, 4)
        around_modes += rng.choice([mode.gaussian.mean for mode in self.modes], len(around_modes))
        magnitudes = np.sqrt(np.mean(density.unwhiten(self.matcher.noise) ** 2, 0))
        around_origin = density.whiten(np.r_[magnitudes * noise(0.7, 3, 8), noise(1, 10, 8)])
        u = np.r_[around_modes, around_origin]
        others = jax.tree.map(lambda a: np.broadcast_to(a, (len(u), *a.shape)), self.others)
        explained = np.max([m.elbo + m.gaussian.log_densities(u)[0] for m in self.modes], 0)
        excess = np.nan_to_num(density.log_densities(u, others)[0] - explained, nan=-np.inf)
        firsts = np.arange(0, len(u), _CANDIDATES)
        picks = np.r_[firsts, firsts + excess.reshape(-1, _CANDIDATES).argmax(1)]
        return np.r_[np.zeros((1, size)), u[rng.permutation(picks)]][:count]

    def explore(self, starts: np.ndarray) -> None:
        """Climb from each start, and add the mode at each new peak."""
        is_smoothed = np.arange(len(starts)) % 2 == 1
        peaks = climb(partial(self._smoothed, is_smoothed), starts)
        order = np.argsort(-peaks.heights)
        if peaks.heights[top := order[0]] > self.greatest_height:
            self.highest_point, self.greatest_height = peaks.points[top], peaks.heights[top]
        for is_of_kind, width in ((is_smoothed, 1), (~is_smoothed, _PEAK_WIDTH)):
            ranked = order[is_of_kind[order]]
            converged = peaks.converged[ranked]
            for k in [*ranked[converged], *ranked[~converged][:_UNCONVERGED]]:
                point, height = peaks.points[k], peaks.heights[k]
                if not self._was_examined(point, height) and (mode := self.fit_at(point, width)):
                    self.examined.append((mode.gaussian._replace(mean=point), height))
                    self.add(mode)

    def add(self, mode: LocalFit | None) -> None:
        """Keep a Gaussian if it is in a new mode that has mass, or fits a known mode better."""
        # A poor fit's ELBO understates the mass, so its misfit counts in its favour.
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

    def fit_at(self, centre: np.ndarray, width: float) -> LocalFit | None:
        """Fit a Gaussian, from draws around `centre` of `width` times q's conditional spread."""
        return self.matcher.fit(lambda z: centre + width * self.density.jitter(z))

    def _smoothed(self, is_smoothed: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return log p and its gradient. A smoothed row gets their means at u ± a fixed offset.

        That flattens a peak that is far narrower than q, such as the tip of a funnel.
        """
        offset = self.smoothing_offset
        rows = np.r_[u + is_smoothed[:, None] * offset, u[is_smoothed] - offset]
        partners = np.where(is_smoothed, len(u) + np.cumsum(is_smoothed) - 1, np.arange(len(u)))
        log_p, scores = ((a[: len(u)] + a[partners]) / 2 for a in self.with_scores(rows))
        return log_p, scores

    def _was_examined(self, point: np.ndarray, height: float) -> bool:
        """Whether an examined peak is within one nat and one standard deviation of this one."""
        return any(
            abs(height - known_height) < 1 and np.sum(gaussian.whiten(point) ** 2) < 1
            for gaussian, known_height in self.examined
        )

    def _has_barrier(self, first: LocalFit, second: LocalFit) -> bool:
        """Whether the ELBO dips on a path of Gaussians whose means and log-scales are linear."""
        a, b, noise = first.gaussian, second.gaussian, self.matcher.noise
        floor = min(mode.elbo - mode.misfit for mode in (first, second)) - _BARRIER
        for t in _WAYPOINTS:
            offsets = a.stretch(b.stretch(noise, t), 1 - t) * a.scales ** (1 - t) * b.scales**t
            volume = (1 - t) * a.log_volume + t * b.log_volume
            if self.matcher.elbo((1 - t) * a.mean + t * b.mean + offsets, volume)[0] < floor:
                return True
        return False
