"""Gaussians with a diagonal plus low-rank covariance, and their fit to the scores of a density.

A *score* is the gradient of the log-density. The Gaussians serve as proposals for importance
sampling, and as mass matrices for NUTS.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from dualflat.numerics.linalg import matmul, namespace

_RANK = 40
"""The most directions that are stretched. More would fit better, and slow each leapfrog step."""
_MARGIN = 1.5
"""The largest ratio of a proposal's variance to the draws'. Too narrow costs more than too wide."""
FREEDOM = 2
"""The degrees of freedom of the Student t that accompanies each Gaussian in a proposal. Fewer reach
farther tails, and waste more draws there.
"""


class Gaussian(NamedTuple):
    """The distribution of mean + scales × S z, where z is standard normal.

    S multiplies by `stretches` along the orthonormal columns of `axes`, and by 1 across them.
    """

    mean: Any
    scales: Any
    axes: Any
    stretches: Any

    @classmethod
    def standard(cls, size: int) -> "Gaussian":
        rank = min(size, _RANK)
        return cls(np.zeros(size), np.ones(size), np.eye(size, rank), np.ones(rank))

    @classmethod
    def fitted(cls, u: np.ndarray, scores: np.ndarray, shrinkage: float) -> "Gaussian | None":
        """Return the Gaussian of least Fisher divergence at the rows u, or `None` if degenerate.

        Its covariance Σ solves Σ cov(scores) Σ = cov(u), which is exact for a Gaussian target
        wherever the rows lie. This is the low-rank mass matrix of nutpie. `shrinkage` is added to
        the diagonal of both covariances, after they have been scaled to about 1.
        """
        x, g = u - u.mean(0), scores - scores.mean(0)
        scales = np.sqrt(x.std(0) / g.std(0))
        x, g = x / scales, g * scales
        if not np.isfinite(norm := np.sqrt(np.mean(x**2 + g**2) * len(x) / 2)):
            return None
        # With few rows, work in the subspace that they and their scores span.
        basis = np.linalg.qr(np.r_[x, g].T)[0] if 2 * len(x) < len(scales) else np.eye(len(scales))
        x_covariance, g_covariance = (
            a.T @ a + shrinkage * np.eye(a.shape[1]) for a in (x @ basis / norm, g @ basis / norm)
        )
        # Σ is the matrix geometric mean of cov(u) and the inverse of cov(scores).
        values, axes = np.linalg.eigh(g_covariance)
        root, inverse_root = axes * values**0.5, axes / values**0.5
        values, axes = np.linalg.eigh(np.nan_to_num(root.T @ x_covariance @ root))
        factor = inverse_root @ axes * np.maximum(values, shrinkage**2) ** 0.25
        values, axes = np.linalg.eigh(np.nan_to_num(factor @ factor.T))
        if not values[0] > 0:
            return None
        kept = np.argsort(-abs(np.log(values)))[:_RANK]
        shape = cls(u.mean(0), scales, basis @ axes[:, kept], values[kept] ** 0.5)
        # Newton's step from the rows' mean gives the Gaussian's mean.
        return shape._replace(mean=shape.mean + scales * shape.stretch(scales * scores.mean(0), 2))

    @classmethod
    def covering(cls, u: np.ndarray, weights: np.ndarray) -> "Gaussian":
        """Return the Gaussian with the moments of weighted rows, widened where they are widest.

        The variational approximation has variance 1 in u. Where the rows spread more, its tails are
        too light, and they show only part of what is missing. The weights must have sum 1.
        """
        offsets = u - (mean := weights @ u)
        values, axes = np.linalg.eigh(offsets.T * weights @ offsets)
        values *= np.clip(values, 1, _MARGIN)
        kept = np.argsort(-abs(np.log(values)))[:_RANK]
        return cls(mean, np.ones(len(mean)), axes[:, kept], values[kept] ** 0.5)

    @property
    def log_volume(self) -> Any:
        """Half the log-determinant of the covariance."""
        xp = namespace(self.scales)
        return xp.log(self.scales).sum() + xp.log(self.stretches).sum()

    def stretch(self, z: Any, power: float = 1) -> Any:
        """Multiply rows by a power of S."""
        return z + matmul(self.axes, (matmul(z, self.axes) * (self.stretches**power - 1)).T).T

    def unwhiten(self, z: Any) -> Any:
        """Map standard normal rows z to draws from this Gaussian."""
        return self.mean + self.scales * self.stretch(z)

    def whiten(self, u: Any) -> Any:
        """Invert `unwhiten`."""
        return self.stretch((u - self.mean) / self.scales, -1)

    def log_densities(self, u: Any) -> tuple[Any, Any]:
        """Return the log-density at rows u, and that of the Student t with the same scale."""
        size, squares = len(self.mean), (self.whiten(u) ** 2).sum(-1)
        power = (FREEDOM + size) / 2
        constant = math.lgamma(power) - math.lgamma(FREEDOM / 2) - size / 2 * math.log(FREEDOM / 2)
        peak = -self.log_volume - size / 2 * math.log(2 * math.pi)
        return peak - squares / 2, peak + constant - power * namespace(u).log1p(squares / FREEDOM)


def log_shares(gaussians: list[Gaussian], u: np.ndarray) -> np.ndarray:
    """Return the log-responsibility of each Gaussian for each row, along (Gaussian, row).

    The responsibilities are in proportion to the Student t densities, so they change gently.
    """
    logs = np.array([gaussian.log_densities(u)[1] for gaussian in gaussians])
    return np.nan_to_num(logs - np.logaddexp.reduce(logs))
