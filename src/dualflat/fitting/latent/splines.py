"""O'Sullivan's penalised cubic splines, whose penalty is the law of their coefficients."""

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from dualflat.fitting.latent.precision import Precision
from dualflat.numerics.arrays import Numbers, as_floats
from dualflat.numerics.control import is_concrete
from dualflat.numerics.domains import REAL
from dualflat.numerics.errors import DomainError, check_count, check_size


class Spline:
    """A basis of `size` smooth functions, with knots at quantiles of `x`.

    ```python
    spline = dfl.Spline(jnp.linspace(0, 1, 50))
    curve = lambda p, t: p["level"] + spline(t) @ p["u"]
    random = {"u": spline}  # For `fit`, which then estimates the smoothness.
    ```

    Each function has the mean 0 over `x`, so a model needs its own constant. Beyond the range of
    `x` they go on as straight lines.
    """

    def __init__(self, x: Numbers, size: int = 20):
        x, self.size = _read(x).ravel(), check_count(size, "size")
        values = np.unique(x)
        if not 3 <= size < len(values):
            raise DomainError(
                f"A spline's `size` must be at least 3, and below the {len(values)} different "
                f"values of `x`. It is {size}."
            )
        check_size(4 * size, size, "The spline's pieces", "Lower `size`.")
        self._origin, self._width = values[0], values[-1] - values[0]
        breaks = (np.quantile(values, np.linspace(0, 1, size - 1)) - self._origin) / self._width
        knots = np.pad(breaks, 3, "edge")
        t = (x - self._origin) / self._width
        basis = scipy.interpolate.BSpline(knots, np.eye(size + 1), 3)

        # Two Gauss nodes on each piece integrate the square of a second derivative exactly.
        halves = np.diff(breaks)[:, None] / 2
        nodes = breaks[:-1, None] + halves * (1 + np.array([-1, 1]) / 3**0.5)
        bends = (basis(nodes, 2) * np.sqrt(halves)[..., None]).reshape(-1, size + 1)
        _, roots, axes = np.linalg.svd(bends)
        line = np.convolve(knots[1:-1], np.ones(3) / 3, "valid")
        columns = np.column_stack([line, axes[: size - 1].T / roots[: size - 1]])
        design = basis.design_matrix(t, knots, 3)
        columns -= design.mean(0) @ columns
        variances = np.sum(columns * (design.T @ design @ columns), 0) / len(t)
        columns /= np.sqrt(np.r_[variances[0], np.full(size - 1, variances[1:].sum())])

        # The polynomial on each piece, between a straight line on either side.
        self._starts = np.r_[0, breaks]
        factors = [basis(self._starts, order) / [1, 1, 2, 6][order] for order in range(4)]
        self._pieces = np.stack(factors, 1) @ columns
        self._pieces[[0, -1], 2:] = 0

    def __call__(self, x: Numbers) -> Array:
        """The functions' values, along a new last axis."""
        xp, x = (np, _read(x)) if is_concrete(x) else (jnp, x)
        t = (x - self._origin) / self._width
        piece = xp.sum(t[..., None] >= self._starts[1:], -1)
        offset = (t - xp.asarray(self._starts)[piece])[..., None]
        c = xp.moveaxis(xp.asarray(self._pieces)[piece], -2, 0)
        return c[0] + offset * (c[1] + offset * (c[2] + offset * c[3]))

    def law(self, scale: Numbers) -> Precision:
        """Return the distribution of the coefficients, which is the spline's penalty.

        The curve departs from a free straight line by about `scale`.
        """
        law = Precision(np.diag(np.arange(self.size) > 0).astype(float), jnp.asarray(scale) ** -2)
        law.scale = abs(jnp.asarray(scale, float)).reshape(())
        return law


def _read(x: Numbers) -> np.ndarray:
    return np.asarray(REAL.guard(as_floats({"A spline's `x`": x})[0], "A spline's `x`"), float)
