"""Local Gaussian approximations of a density by iterated score matching, and their ELBOs.

Each iteration draws from the current Gaussian, and fits the next to the scores (the gradients of
log p) at those draws, as in Gaussian score matching variational inference (Modi et al., 2023). It
is exact in one iteration for a Gaussian density.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dualflat.inference.posteriors.density import GRADIENT_BLOCK
from dualflat.inference.posteriors.gaussians import Gaussian

_MAX_ITERATIONS, _LEAST_GAIN = 8, 0.1
"""A fit ends after this many iterations, or once one raises the ELBO by fewer nats than this. The
fits only have to locate mass, so more accuracy would not pay."""
_MAX_BLOCKS = 5
"""The most draws in an iteration, in `GRADIENT_BLOCK`s. More would fit more correlations."""

WithScores = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps rows to their log-densities and gradients. The former is −∞ outside the support."""


class LocalFit(NamedTuple):
    """A Gaussian that approximates the density somewhere, and how well it does."""

    gaussian: Gaussian
    elbo: float
    """The ELBO, which is a lower bound on the logarithm of the mass near the Gaussian."""
    misfit: float = 0
    """The standard deviation of log p minus the Gaussian's log-density, at the Gaussian's draws."""


class ScoreMatcher:
    """Fits Gaussians to one density. All ELBOs use the same noise, so that they compare well."""

    def __init__(self, with_scores: WithScores, size: int, rng: np.random.Generator):
        self.with_scores, self.size, self.rng = with_scores, size, rng
        noise = self._antithetic_noise(GRADIENT_BLOCK)
        self.noise = noise / np.sqrt(np.mean(noise**2, 0))

    def fit(self, start: Callable[[np.ndarray], np.ndarray]) -> LocalFit | None:
        """Return the Gaussian with the best ELBO, or `None` if no iteration gives one.

        `start` maps standard normal rows to the draws of the first iteration.
        """
        size, best = self.size, None
        count = GRADIENT_BLOCK * min(1 + 2 * size // GRADIENT_BLOCK, _MAX_BLOCKS)
        shrinkage = 1e-8 if count > 2 * size else 0.1  # Few draws do not determine a covariance.
        for _ in range(_MAX_ITERATIONS):
            z = self._antithetic_noise(count)
            u = best.gaussian.unwhiten(z) if best else start(z)
            log_p, scores = self.with_scores(u)
            if (is_inside := np.isfinite(log_p)).sum() < count / 2:
                break
            if not (gaussian := Gaussian.fitted(u[is_inside], scores[is_inside], shrinkage)):
                break
            new = self.evaluate(gaussian)
            gain = new.elbo - (best.elbo if best else -np.inf)
            best = new if gain > 0 else best
            if not gain > _LEAST_GAIN:
                break
        return best

    def evaluate(self, gaussian: Gaussian) -> LocalFit:
        """Estimate a Gaussian's ELBO and misfit."""
        return LocalFit(gaussian, *self.elbo(gaussian.unwhiten(self.noise), gaussian.log_volume))

    def elbo(self, u: np.ndarray, log_volume: float) -> tuple[float, float]:
        """Return the ELBO and the misfit of a Gaussian, truncated to the density's support.

        The rows u are that Gaussian's image of `noise`, and `log_volume` is the map's log-Jacobian.
        """
        log_q = -(np.sum(self.noise**2, 1) + self.size * np.log(2 * np.pi)) / 2 - log_volume
        ratios = self.with_scores(u)[0] - log_q
        if not len(inside := ratios[np.isfinite(ratios)]):
            return -np.inf, 0
        return inside.mean() + np.log(len(inside) / len(u)), inside.std()

    def _antithetic_noise(self, count: int) -> np.ndarray:
        half = self.rng.normal(size=(count // 2, self.size))
        return np.r_[half, -half]
