"""Importance weights: Pareto smoothing, their diagnostics, and bridge sampling.

The smoothing is that of Vehtari, Simpson, Gelman, Yao and Gabry, "Pareto smoothed importance
sampling" (2024).
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from dualflat.numerics.linalg import epsilon, namespace

RELIABLE_SHAPE = 0.7
_TIED = 1.05
"""Weights within this factor of the median are ties, as most are where q is almost exact. They
belong to no tail, and would make the few others seem a heavy one."""
_FLAT = 1.5
"""Unless a weight stands out by this factor, there is no tail to speak of, whatever its shape."""
_BRIDGE_STEPS = 100


class Tail(NamedTuple):
    """A generalised Pareto law for the `length` weights above a threshold. The largest is 1."""

    shape: Array
    """k, or −∞ if the weights are alike."""
    scale: Array
    threshold: Array
    length: Array


def pareto_shape(log_ratios: Array | np.ndarray) -> Array:
    return pareto_tail(log_ratios).shape


def pareto_tail(log_ratios: Array | np.ndarray) -> Tail:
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
    length, nodes = (excess > 0).sum(), 30 + math.isqrt(size)
    spacing = 1 - xp.sqrt(nodes / (xp.arange(nodes, dtype=excess.dtype) + 0.5))
    quartile = xp.maximum(excess[-1 - 3 * length // 4], epsilon(excess) ** 4)
    rates = 1 / excess[-1] + spacing / (3 * quartile)
    shapes = xp.log1p(-rates[:, None] * excess).sum(1) / length
    profile = length * (xp.log(-rates / shapes) - shapes - 1)
    belief = xp.exp(profile - profile.max())
    rate = xp.sum(belief * rates) / belief.sum()
    total = xp.log1p(-rate * excess).sum()
    is_flat = (largest[-1] - largest[0] < math.log(_FLAT)) | (excess[size // 2] == excess[-1])
    shape = xp.where(is_flat, -xp.inf, (total + 5) / (length + 10))
    return Tail(shape, -total / length / rate, threshold, length)


def smoothed(log_weights: np.ndarray) -> np.ndarray:
    """Weights with sum 1, whose tail is replaced by its law's quantiles, up to the largest seen."""
    shape, scale, threshold, length = (a.item() for a in pareto_tail(log_weights))
    weights = np.exp(log_weights - log_weights.max())
    if np.isfinite(shape):
        survival = (np.arange(length) + 0.5) / length
        quantiles = threshold + scale * np.expm1(-shape * np.log(survival)) / shape
        weights[np.argsort(-weights)[:length]] = np.minimum(quantiles, 1)
    return weights / weights.sum()


def bridge(at_target: np.ndarray, at_proposal: np.ndarray, size: float) -> tuple[float, float]:
    """Return the log of a density's integral by Meng and Wong's bridge sampling, and its error.

    The arguments are the log-ratios of the density to a proposal, at draws from each of the two.
    The draws from the density are worth `size` independent ones.
    """
    log_odds, estimate = math.log(size / len(at_proposal)), float(np.median(at_target))
    for _ in range(_BRIDGE_STEPS):
        # Each draw's chance to have come from the other side. The right estimate balances them.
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
    """Weights with sum 1 along the first axis."""
    weights = namespace(log_weights).exp(log_weights - log_weights.max(0))
    return weights / weights.sum(0)


def effective_size(weights: np.ndarray) -> float:
    """Kish's: how many independent draws would give a mean as well."""
    return float(weights.sum() ** 2 / (weights @ weights))
