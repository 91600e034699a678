"""A check that the draws have not missed the neck of a funnel.

Neither importance sampling nor NUTS enters a narrow neck, and their diagnostics see only where they
have been. But the density is highest in the neck, so the search for modes climbs into it. If the
highest point is far from the draws in some unknown, this check computes that unknown's marginal
density along the way, and compares that tail with the draws'.

At each value of the unknown, a Gaussian is fitted to all the others, much as in the Laplace
approximation of a marginal (Tierney and Kadane, 1986). Its ELBO bounds the marginal density from
below, so a poor fit cannot raise a false alarm.
"""

from collections.abc import Iterator

import numpy as np

from dualflat.inference.posteriors.density import Density
from dualflat.inference.posteriors.gaussians import Gaussian
from dualflat.inference.posteriors.score_matching import ScoreMatcher
from dualflat.inference.posteriors.weighting import PosteriorSample

_DISTANCES = np.geomspace(3, 100, 20)
"""Where the marginal density is computed, in standard deviations of the draws from their mean.
More points would make the trapezoid rule more exact, and each costs some hundred evaluations."""
_NEGLIGIBLE = 1e-4
"""The tail is cut off where it adds less than this share of the variance per standard deviation."""
_MAX_SHORTFALL = 0.1
"""The most by which a standard deviation may be too low. A lower limit would also refuse good
chains for their Monte Carlo error in a long tail."""


def check_neck(
    sample: PosteriorSample, density: Density, summit: np.ndarray | None, rng: np.random.Generator
) -> PosteriorSample:
    """Return the sample, with a `fault` if it misses the tail to `summit`, the highest point."""
    if sample.fault or summit is None or density.uncharted or density.size < 2:
        return sample
    weights, v = sample.weights[sample.weights > 0], density.unwhiten(sample.u[sample.weights > 0])
    mean = weights @ v
    scales = np.sqrt(weights @ (v - mean) ** 2)
    offsets = (density.unwhiten(summit[None])[0] - mean) / scales
    axis = int(np.argmax(abs(offsets)))
    if not abs(offsets[axis]) > _DISTANCES[0]:
        return sample

    unit = np.sign(offsets[axis]) * scales[axis]
    z = (v[:, axis] - mean[axis]) / unit
    nearest_draw = v[np.argmin(abs(z - _DISTANCES[0]))]
    start = Gaussian.standard(density.size - 1)._replace(
        mean=np.delete(nearest_draw, axis), scales=np.delete(scales, axis) / 10
    )
    marginals = _log_marginals(density, axis, mean[axis] + unit * _DISTANCES, start, rng)
    terms = np.zeros_like(_DISTANCES)  # The integrand of the variance of z.
    for k, log_marginal in enumerate(marginals):
        terms[k] = _DISTANCES[k] ** 2 * abs(unit) * np.exp(log_marginal - sample.log_evidence)
        if terms[k] < _NEGLIGIBLE:
            break
    missed = np.trapezoid(terms, _DISTANCES) - weights @ (z**2 * (z > _DISTANCES[0]))
    if (shortfall := 1 - (1 + max(missed, 0)) ** -0.5) <= _MAX_SHORTFALL:
        return sample
    return sample._replace(
        fault=f"The draws miss a tail that leads to the highest density, such as the neck of a "
        f"funnel. The standard deviation of unknown number {axis} is about {shortfall:.0%} too low."
    )


def _log_marginals(
    density: Density, axis: int, values: np.ndarray, start: Gaussian, rng: np.random.Generator
) -> Iterator[float]:
    """Yield a lower bound on the unnormalised marginal log-density of one unknown, at each value.

    The fit for the other unknowns begins at the previous value's Gaussian, or at first at `start`.
    """
    unwhitened = density.without_whitening()
    for value in values:

        def conditional(rows: np.ndarray, value: float = value) -> tuple[np.ndarray, np.ndarray]:
            log_p, scores = unwhitened.with_scores(np.insert(rows, axis, value, 1), {})
            return log_p, np.delete(scores, axis, 1)

        if not (fit := ScoreMatcher(conditional, density.size - 1, rng).fit(start.unwhiten)):
            return
        start = fit.gaussian
        yield fit.elbo
