"""Random changes of coordinates whose inverses have closed forms."""

import jax.numpy as jnp
import numpy as np


class BentChart:
    """New coordinates t for a space with plain coordinates x: units, a warp, a turn and waves.

    The waves make a convex domain concave, so that straight lines in t can leave it.
    """

    def __init__(self, case, size):
        rng = case.rng
        height = case.pick("waves", [0.0, 0.3, 1.0]) * (size > 1)
        self.heights = height * rng.uniform(0.5, 1, size)
        self.rates, self.phases = rng.uniform(0.5, 1.5, size), rng.uniform(0, 2 * np.pi, size)
        self.turn = np.linalg.qr(rng.normal(size=(size, size)))[0]
        self.is_warped = case.flag("warped")
        self.units = 10 ** (case.pick("decades of units", [0, 1, 6]) * rng.uniform(-1, 1, size))

    def plain(self, t):
        """The plain coordinates of one point, for JAX to differentiate."""
        s = t / self.units
        x = list(self.turn @ (jnp.sinh(s) if self.is_warped else s))
        for i in range(len(x)):
            x[i] += self._wave(jnp, i, x[i - 1])
        return jnp.stack(x)

    def bent(self, points):
        """The inverse of `plain`, for points along the last axis."""
        x = list(np.array(points, float).T)
        for i in reversed(range(len(x))):
            x[i] = x[i] - self._wave(np, i, x[i - 1])
        s = np.array(x).T @ self.turn
        return (np.arcsinh(s) if self.is_warped else s) * self.units

    def _wave(self, xp, i, x):
        return self.heights[i] * xp.sin(self.rates[i] * x + self.phases[i])
