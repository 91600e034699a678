"""Whether a fitted model describes its data."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import scipy
from jax import Array
from matplotlib.axes import Axes

from dualflat.distributions import Distribution, IntervalCensored
from dualflat.fitting.result import Result
from dualflat.numerics.arrays import Numbers
from dualflat.plot import canvas


def diagnostics(
    result: Result,
    model: Callable[..., Distribution],
    x: Any,
    y: Numbers,
    *,
    key: Array | None = None,
    axes: Iterable[Axes] | None = None,
) -> canvas.Panels:
    """A fit's quantile residuals, against normal quantiles and against the fitted medians.

    ```python
    x, y = jnp.arange(5.0), jnp.array([1, 1, 4, 6, 19])
    model = lambda w, x: dfl.Poisson(jnp.exp(w[0] + w[1] * x))
    dfl.plot.diagnostics(dfl.fit(model, [0, 0], x, y), model, x, y)
    ```

    If the model is right, the first lie on the diagonal, and the second show no pattern. The band
    holds each ordered residual with a chance of 95%.
    """
    residuals = np.asarray(result.quantile_residuals(model, x, y, key))
    p = result.predict(model, np.zeros(len(residuals)) if x is None else x)
    medians = np.asarray((p.base if isinstance(p, IntervalCensored) else p).quantile(0.5))
    medians = np.broadcast_to(medians.T, residuals.T.shape).T
    left, right = canvas.two_panels(axes)
    ranks = np.arange(1, residuals.size + 1)
    chances = scipy.special.betaincinv(ranks, ranks[::-1], [[0.025], [0.5], [0.975]])
    low, expected, high = scipy.special.ndtri(chances)
    dots: dict[str, Any] = {"color": canvas.style(0)["color"], "s": 9, "linewidths": 0}
    left.fill_between(expected, low, high, color="0.88")
    left.plot(expected, expected, color="0.4", linewidth=1)
    left.scatter(expected, np.sort(residuals, None), zorder=3, **dots)
    canvas.name_axes(left, ("normal quantile", "quantile residual"))
    right.axhline(0, color="0.4", linewidth=1)
    right.scatter(medians.ravel(), residuals.ravel(), **dots)
    canvas.name_axes(right, ("fitted median", "quantile residual"))
    return left, right
