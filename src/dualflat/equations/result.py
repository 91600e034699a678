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

    It has `converged` if the residuals met the `tolerance`, or without one, if they stopped
    falling only when all were small. `loss` and `history` are the sum of the balanced mean squares.
    """

    residuals: dict[str, float]
    """Each equation's root mean square residual, on points that no step has used."""
    residual_history: dict[str, np.ndarray]
    """The same, estimated from fewer points, at the start and after each step."""
    pointwise: dict[str, tuple[PyTree, np.ndarray]]
    """For each equation, the unseen points and the residual at each: (points, components)."""
    misfit: float | None
    """The root mean square misfit of the measurements, if there are any."""
    _judged_on_own_rows: tuple[str, ...] = eqx.field(static=True)
    _covariance: ConstrainedCovariance | None
    _units: np.ndarray

    def derive(self, function: Callable[[PyTree], PyTree]) -> wald.Derived:
        """A function of the parameters, with the standard error that the data's noise gives it.

        The error is NaN for a value that the measurements do not determine, and for one on which
        the run has not settled. It allows for no error in the equations themselves.

        Args:
            function: It takes the parameters, and returns numbers, such as `lambda p: p["rate"]`.

        Returns:
            Its `value`, its `stderr`, and an `interval(level)` from Student's t distribution.

        Raises:
            ValueError: The fit had no `data`.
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
            unravel=lambda point: given.unravel(point * self._units),
        )
        return wald.derive(function, scaled, self._covariance)

    def summary(self) -> Text:
        """Each equation's residual at the start and at the end, and why the run ended."""
        table = [["equation", "at the start", "residual", "largest", "judged on"]]
        for name, residual in self.residuals.items():
            values = self.pointwise[name][1]
            figures = self.residual_history[name][0], residual, abs(values).max()
            kind = "fitted" if name in self._judged_on_own_rows else "unseen"
            points = f"{len(values):,} {kind} point" + "s" * (len(values) != 1)
            table.append([name, *(f"{a:.2e}" for a in figures), points])
        misfit = "" if self.misfit is None else f"Root mean square misfit: {self.misfit:.4g}"
        return Text.of(self._headline(), table, misfit, self.message)
