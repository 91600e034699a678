"""L-BFGS from many starts at once, to find the local maxima of a log-density.

The searches advance together, so that one call of the log-density evaluates a trial point for each.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_MAX_TRIALS = 100
"""The most trial points of each search. More would let slow ones converge, and delay all."""
_MEMORY = 8
"""The number of past steps that L-BFGS keeps."""
_TOLERANCE = 1e-3
"""A search has converged when its quadratic model promises fewer nats than this."""
_STILL_STEEP = 0.4
"""The next step is three times as long if this fraction of the slope is left. Without that, L-BFGS
crawls down an exponential wall.
"""


class Peaks(NamedTuple):
    """The end of each search: its point, its log-density, and whether it converged."""

    points: np.ndarray
    heights: np.ndarray
    converged: np.ndarray


def climb(
    with_scores: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]], starts: np.ndarray
) -> Peaks:
    """Maximise a log-density from each row of `starts`.

    `with_scores` maps rows to their log-densities and gradients. A start outside the support, where
    the log-density is −∞, is first moved towards 0.
    """
    u, (height, score) = starts, with_scores(starts)
    steps, changes = np.zeros((2, _MEMORY, *u.shape))
    size, scale = np.ones(len(u)), 1 / np.maximum(np.linalg.norm(score, axis=1), 1)
    converged = np.zeros(len(u), bool)
    for _ in range(_MAX_TRIALS):
        is_outside = np.isinf(height)
        direction = _lbfgs_directions(score, steps, changes, scale)
        step = np.where(is_outside[:, None], -u / 2, size[:, None] * direction)
        new_height, new_score = with_scores(u + step)
        slope, new_slope = np.vecdot(score, step), np.vecdot(new_score, step)
        is_accepted = is_outside | (new_height > height + slope / 10**4)  # Armijo's condition.
        is_stored = is_accepted & ~is_outside & (new_slope < slope)
        is_short = new_slope > _STILL_STEEP * slope
        converged |= ~is_outside & (slope <= _TOLERANCE * np.minimum(size, 1)) & ~is_short
        if converged.all():
            break
        change = score - new_score
        for memory, newest in ((steps, step), (changes, change)):
            memory[:, is_stored] = np.concatenate([memory[1:, is_stored], newest[None, is_stored]])
        scale = np.where(is_stored, (slope - new_slope) / np.vecdot(change, change), scale)
        scale = np.where(is_outside, 1 / np.maximum(np.linalg.norm(new_score, axis=1), 1), scale)
        size = np.where(is_accepted, np.where(is_short, 3 * size, 1), size / 4)
        u, score = (
            np.where(is_accepted[:, None], *both) for both in ((u + step, u), (new_score, score))
        )
        height = np.where(is_accepted, new_height, height)
    return Peaks(u, height, converged)


def _lbfgs_directions(
    score: np.ndarray, steps: np.ndarray, changes: np.ndarray, scale: np.ndarray
) -> np.ndarray:
    """Run Nocedal's two-loop recursion for each row. An empty place in the memory holds zeros."""
    curvatures = np.vecdot(steps, changes)
    duals = steps / np.where(curvatures > 0, curvatures, np.inf)[..., None]
    direction, along = score.copy(), np.empty((_MEMORY, len(score), 1))
    for k in reversed(range(_MEMORY)):
        along[k, :, 0] = np.vecdot(duals[k], direction)
        direction -= along[k] * changes[k]
    direction *= scale[:, None]
    for k in range(_MEMORY):
        direction += along[k] * steps[k] - np.vecdot(changes[k], direction)[:, None] * duals[k]
    return direction
