"""O'Sullivan's penalised cubic splines, in the mixed-model form of Wand and Ormerod (2008).

The basis is chosen so that the penalty ∫ f″² is proportional to the sum of the squares of all
coefficients but the first, which is the slope of a straight line. Those coefficients are then
independent random effects, and the smoothing parameter is the inverse of their variance.
"""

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
    """A basis of penalised cubic splines, for a smooth term whose smoothness `fit` estimates.

    The curve is `spline(x) @ coefficients`. Pass `random={name: spline}` to `fit`, with the name of
    the coefficients' leaf, and the smoothing parameter is estimated as a variance component.

    Each basis function has the mean 0 over `x`, so a model needs its own constant. The first is a
    straight line, which is not penalised. Beyond the range of `x`, all go on as straight lines.

    Args:
        x: The covariate's values. The knots lie at quantiles of the different ones.
        size: The number of basis functions. Raise it if the fitted `degrees_of_freedom` come near.

    Raises:
        DomainError: If `x` is not finite, or `size` is below 3 or not below the number of different
            values of `x`.

    Examples:
        >>> x = np.linspace(0, 1, 50)
        >>> basis = dfl.Spline(x, size=8)(x)
        >>> basis.shape, np.allclose(basis.mean(0), 0)
        ((50, 8), True)
        >>> print(np.corrcoef(basis[:, 0], x)[0, 1].round(6))
        1.0
    """

    def __init__(self, x: Numbers, size: int = 20):
        x, self.size = _read_covariate(x).ravel(), check_count(size, "size")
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
        penalty_root = (basis(nodes, 2) * np.sqrt(halves)[..., None]).reshape(-1, size + 1)
        _, singular_values, axes = np.linalg.svd(penalty_root)

        # Each column holds the B-spline coefficients of one basis function. Those of the line are
        # the Greville abscissae, and the others whiten the penalty.
        line = np.convolve(knots[1:-1], np.ones(3) / 3, "valid")
        columns = np.column_stack([line, axes[: size - 1].T / singular_values[: size - 1]])

        # Centre the functions. Scale them so that standard normal coefficients give the line, and
        # the rest of the curve, a variance of 1 over `x`.
        design = basis.design_matrix(t, knots, 3)
        columns -= design.mean(0) @ columns
        variances = np.sum(columns * (design.T @ design @ columns), 0) / len(t)
        columns /= np.sqrt(np.r_[variances[0], np.full(size - 1, variances[1:].sum())])

        # Store the Taylor coefficients of each cubic piece, and of a straight line at either end.
        self._starts = np.r_[0, breaks]
        factors = [basis(self._starts, order) / [1, 1, 2, 6][order] for order in range(4)]
        self._pieces = np.stack(factors, 1) @ columns
        self._pieces[[0, -1], 2:] = 0

    def __call__(self, x: Numbers) -> Array:
        """Evaluate the basis functions.

        Args:
            x: The covariate, in any shape. It may be traced.

        Returns:
            The values, with the shape `(*x.shape, size)`.
        """
        xp, x = (np, _read_covariate(x)) if is_concrete(x) else (jnp, x)
        t = (x - self._origin) / self._width
        piece = xp.sum(t[..., None] >= self._starts[1:], -1)
        offset = (t - xp.asarray(self._starts)[piece])[..., None]
        c = xp.moveaxis(xp.asarray(self._pieces)[piece], -2, 0)
        return c[0] + offset * (c[1] + offset * (c[2] + offset * c[3]))

    def law(self, scale: Numbers) -> Precision:
        """Return the distribution of the coefficients that stands for the spline's penalty.

        Use it in a function given as `random`, to bound, fix or test the smoothing parameter.

        Args:
            scale: The typical distance of the curve from a straight line, in the curve's unit.

        Returns:
            A `Precision` that is flat in the first coefficient, and 1 / scale² for each other one.
        """
        is_penalised = np.arange(self.size) > 0
        penalty = Precision(np.diag(is_penalised).astype(float), jnp.asarray(scale) ** -2)
        penalty.scale = abs(jnp.asarray(scale, float)).reshape(())
        return penalty


def _read_covariate(x: Numbers) -> np.ndarray:
    return np.asarray(REAL.guard(as_floats({"A spline's `x`": x})[0], "A spline's `x`"), float)
