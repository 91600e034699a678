"""Pareto-smoothed importance sampling (PSIS), and bridge sampling.

PSIS is from Vehtari, Simpson, Gelman, Yao and Gabry (2024). It fits a generalised Pareto
distribution to the largest importance weights, whose shape k tells how far they can be trusted.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from dualflat.numerics.linalg import epsilon, namespace

RELIABLE_SHAPE = 0.7
"""The largest Pareto k at which importance sampling is reliable, according to the PSIS paper."""
_TIED = 1.05
"""Weights within this factor of the median count as ties, as most are where q is almost exact. They
are left out of the tail, since they would make the few others seem heavy-tailed.
"""
_FLAT = 1.5
"""Unless the largest weight exceeds the tail's threshold by this factor, k is reported as −∞."""
_BRIDGE_STEPS = 100
"""The most fixed-point iterations of bridge sampling. What they leave is added to the error."""


class ParetoTail(NamedTuple):
    """A generalised Pareto distribution for the `length` weights above `threshold`.

    The weights are scaled so that the largest is 1.
    """

    shape: Array
    """The tail index k, or −∞ if the weights are nearly equal."""
    scale: Array
    threshold: Array
    length: Array


def pareto_shape(log_ratios: Array | np.ndarray) -> Array:
    """Return the Pareto k of importance weights, from their logarithms."""
    return pareto_tail(log_ratios).shape


def pareto_tail(log_ratios: Array | np.ndarray) -> ParetoTail:
    """Fit a generalised Pareto distribution to the largest weights.

    The estimator is that of Zhang and Stephens (2009), with a weak prior on the shape.
    """
    xp, count = namespace(log_ratios), len(log_ratios)
    size = math.ceil(min(count / 5, 3 * count**0.5))
    ordered = xp.sort(log_ratios)
    largest = ordered[-size - 1 :]
    weights = xp.exp(xp.maximum(largest - largest[-1], math.log(epsilon(largest)) * 4))
    threshold = xp.maximum(weights[0], _TIED * xp.exp(ordered[count // 2] - largest[-1]))
    excess = xp.maximum(weights[1:] - threshold, 0)
    length, grid_size = (excess > 0).sum(), 30 + math.isqrt(size)
    # The rate −k / scale is averaged over a grid, with its profile likelihood as the weight.
    spacing = 1 - xp.sqrt(grid_size / (xp.arange(grid_size, dtype=excess.dtype) + 0.5))
    quartile = xp.maximum(excess[-1 - 3 * length // 4], epsilon(excess) ** 4)
    rates = 1 / excess[-1] + spacing / (3 * quartile)
    shapes = xp.log1p(-rates[:, None] * excess).sum(1) / length
    profile = length * (xp.log(-rates / shapes) - shapes - 1)
    posterior = xp.exp(profile - profile.max())
    rate = xp.sum(posterior * rates) / posterior.sum()
    total = xp.log1p(-rate * excess).sum()
    is_flat = (largest[-1] - largest[0] < math.log(_FLAT)) | (excess[size // 2] == excess[-1])
    shape = xp.where(is_flat, -xp.inf, (total + 5) / (length + 10))
    return ParetoTail(shape, -total / length / rate, threshold, length)


def smoothed_weights(log_weights: np.ndarray) -> np.ndarray:
    """Return weights with sum 1, whose tail is replaced by the fitted Pareto quantiles.

    No weight is raised above the largest that was observed.
    """
    shape, scale, threshold, length = (a.item() for a in pareto_tail(log_weights))
    weights = np.exp(log_weights - log_weights.max())
    if np.isfinite(shape):
        survival = (np.arange(length) + 0.5) / length
        quantiles = threshold + scale * np.expm1(-shape * np.log(survival)) / shape
        weights[np.argsort(-weights)[:length]] = np.minimum(quantiles, 1)
    return weights / weights.sum()


def bridge_sampling(
    at_target: np.ndarray, at_proposal: np.ndarray, size: float
) -> tuple[float, float]:
    """Return the log of a density's integral by bridge sampling, and its standard error.

    This is the optimal bridge of Meng and Wong (1996). The arguments are the log-ratios of the
    density to a proposal, at draws from each of the two. The draws from the density are worth
    `size` independent ones.
    """
    log_odds, estimate = math.log(size / len(at_proposal)), float(np.median(at_target))
    for _ in range(_BRIDGE_STEPS):
        # Each draw's log-probability of being from the other sample. The estimate balances them.
        first = -np.logaddexp(0, at_target - estimate + log_odds)
        second = -np.logaddexp(0, estimate - at_proposal - log_odds)
        means = [np.logaddexp.reduce(a) - math.log(len(a)) for a in (first, second)]
        estimate += (change := means[1] - means[0] - log_odds)
        if not abs(change) > 1e-6:
            break
    spreads = [np.exp(a - mean).var() for a, mean in zip((first, second), means, strict=True)]
    # The last change is part of the error, as the iteration is slow where the sides hardly overlap.
    return estimate, math.sqrt(spreads[0] / size + spreads[1] / len(second) + change**2)


def normalised(log_weights: Any) -> Any:
    """Return the weights with these logarithms, scaled to sum to 1 along the first axis."""
    weights = namespace(log_weights).exp(log_weights - log_weights.max(0))
    return weights / weights.sum(0)


def effective_size(weights: np.ndarray) -> float:
    """Return Kish's effective sample size (Σ w)² / Σ w²."""
    return float(weights.sum() ** 2 / (weights @ weights))
