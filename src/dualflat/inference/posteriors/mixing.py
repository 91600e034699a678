"""Split R-hat and the effective sample size of Markov chains, on NumPy.

They follow Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), without rank normalisation.
BlackJAX's versions would be compiled again for each length of the chains.
"""

import numpy as np
import scipy

_COLUMNS = 64
"""How many quantities are transformed at once, which bounds the memory."""


def r_hat_and_size(chains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return split R-hat and the effective size of each quantity, which are NaN for a constant.

    `chains` has the axes (chain, draw, quantity).
    """
    blocks = range(0, chains.shape[2], _COLUMNS)
    r_hat, size = np.hstack([_of_block(chains[..., k : k + _COLUMNS]) for k in blocks])
    return r_hat, size


def _of_block(chains: np.ndarray) -> np.ndarray:
    """Compute both diagnostics for a few quantities, from autocovariances by FFT."""
    length = chains.shape[1] // 4 * 2
    halves = np.r_[chains[:, :length], chains[:, -length:]] - chains[0, 0]
    halves = np.ascontiguousarray(halves.transpose(2, 0, 1))
    means = halves.mean(2, keepdims=True)
    padded = scipy.fft.next_fast_len(2 * length, real=True)
    power = np.mean(abs(np.fft.rfft(halves - means, padded)) ** 2, 1)
    covariances = np.fft.irfft(power, padded)[:, :length] / length
    within = covariances[:, :1] * length / (length - 1)
    total = covariances[:, :1] + means.var(1, ddof=1)
    correlations = 1 - (within - covariances) / total
    # Geyer's initial monotone sequence cuts the sum off where noise takes over.
    pairs = np.minimum.accumulate(correlations[:, ::2] + correlations[:, 1::2], 1).clip(0)
    count = halves[0].size
    autocorrelation_time = np.maximum(2 * pairs.sum(1) - 1, 1 / np.log10(count))
    return np.array([np.sqrt(total / within)[:, 0], count / autocorrelation_time])
