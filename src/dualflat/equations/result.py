"""What `fit_equations` returns."""

from collections.abc import Callable

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from dualflat.data.parameters import read_parameters
from dualflat.equations.uncertainty import MAX_PARAMETERS, ConstrainedCovariance
from dualflat.fitting.questions import wald
from dualflat.numerics.errors import SizeError
from dualflat.numerics.text import Text
from dualflat.solve.results import Outcome


class EquationsResult(Outcome):
    """The best parameters that `fit_equations` found, and the residuals that they leave.

    `converged` is true if the residuals met the `tolerance`. Without a tolerance, it is true if
    they were all small when they stopped falling. `loss` and `history` are the weighted sum of the
    mean squares, in which each is divided by the mean squared norm of its residual's gradient.

    Examples:
        Estimate a slope from four measurements, under the constraint that the line passes through
        the origin. The estimate is Σty / Σt² = 59.7 / 30, as in a regression without intercept.

        >>> u = lambda p, t: p["offset"] + p["slope"] * t
        >>> origin = (lambda p, t: u(p, 0 * t), np.linspace(0, 1, 100))
        >>> rows = {"t": np.array([1.0, 2, 3, 4]), "y": np.array([2.1, 3.9, 6.2, 7.8])}
        >>> data = (lambda p, row: u(p, row["t"]) - row["y"], rows)
        >>> start, key = {"offset": 1.0, "slope": 1.0}, jax.random.key(0)
        >>> result = dfl.fit_equations({"origin": origin}, start, key=key, data=data)
        >>> slope = result.derive(lambda p: p["slope"])
        >>> print(f"{slope.value:.3f} ± {slope.stderr:.3f}")
        1.990 ± 0.033
    """

    residuals: dict[str, float]
    """Each equation's root mean square residual, on points that no step was trained on."""
    residual_history: dict[str, np.ndarray]
    """Each equation's root mean square residual at the start and after each step. It is estimated
    from fewer points than `residuals`."""
    pointwise: dict[str, tuple[PyTree, np.ndarray]]
    """The points behind each equation's `residuals`, and the residual at each of them, of shape
    (points, components)."""
    misfit: float | None
    """The root mean square misfit of the measurements, if there are any."""
    _validated: tuple[str, ...] = eqx.field(static=True)  # The equations with unseen points.
    _covariance: ConstrainedCovariance | None
    _units: np.ndarray  # The covariance is that of the flattened parameters over these units.

    def derive(self, function: Callable[[PyTree], PyTree]) -> wald.Derived:
        """Estimate a function of the parameters, with its standard error by the delta method.

        The standard error accounts for the noise of the measurements, and takes the equations to
        be exact. It is NaN for a value that the measurements do not determine, and for one that
        was still changing when the run ended.

        Args:
            function: It takes the parameters, and returns numbers, such as `lambda p: p["rate"]`.

        Returns:
            Its `value`, its `stderr`, and an `interval(level)` from Student's t distribution.

        Raises:
            ValueError: The fit had no `data`, or was interrupted.
            SizeError: There are more than 4,000 parameters.
        """
        if self.misfit is None:
            raise ValueError("`derive` needs a fit with `data`, whose noise gives the errors.")
        if len(self._units) > MAX_PARAMETERS:
            raise SizeError(
                f"Standard errors are kept for at most {MAX_PARAMETERS:,} parameters, and there "
                f"are {len(self._units):,}. Use a smaller network."
            )
        if self._covariance is None:
            raise ValueError(f"This run left no standard errors. {self.message}")
        given = read_parameters(self.params, self._units.dtype)
        scaled = given._replace(
            start=jax.device_put(np.asarray(given.start) / self._units),
            unravel=lambda theta: given.unravel(theta * self._units),
        )
        return wald.derive(function, scaled, self._covariance)

    def summary(self) -> Text:
        """Return a table of each equation's first and final residual, and why the run ended."""
        table = [["equation", "at the start", "residual", "largest", "judged on"]]
        for name, residual in self.residuals.items():
            values = self.pointwise[name][1]
            figures = self.residual_history[name][0], residual, abs(values).max()
            kind = "unseen" if name in self._validated else "fitted"
            points = f"{len(values):,} {kind} point" + "s" * (len(values) != 1)
            table.append([name, *(f"{a:.2e}" for a in figures), points])
        misfit = "" if self.misfit is None else f"Root mean square misfit: {self.misfit:.4g}"
        return Text.of(self._headline(), table, misfit, self.message)
