"""Residual plots for a fitted model, from Dunn and Smyth's randomised quantile residuals."""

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
    """Draw a normal Q–Q plot of a fit's quantile residuals, and plot them against fitted values.

    If the model is right, the residuals are standard normal. The points then lie near the diagonal
    in the first panel, whose band holds each of them with a probability of 95%. In the second
    panel, against the fitted medians, they show no pattern.

    Args:
        result: A result of `fit`.
        model: The model that was fitted.
        x: The covariates, or `None`.
        y: The responses.
        key: The random key that spreads the residuals of discrete responses, and draws any random
            effects, as in `Result.quantile_residuals`.
        axes: The two axes to draw on. By default a new figure is made.

    Returns:
        The two axes.

    Examples:
        >>> x, y = jnp.arange(5.0), jnp.array([1, 1, 4, 6, 19])
        >>> model = lambda w, x: dfl.Poisson(jnp.exp(w[0] + w[1] * x))
        >>> qq, against_fit = dfl.plot.diagnostics(dfl.fit(model, [0, 0], x, y), model, x, y)
    """
    residuals = np.asarray(result.quantile_residuals(model, x, y, key))
    p = result.predict(model, np.zeros(len(residuals)) if x is None else x)
    medians = np.asarray((p.base if isinstance(p, IntervalCensored) else p).quantile(0.5))
    # The rows are the first axis, so broadcasting must align the leading axes.
    medians = np.broadcast_to(medians.T, residuals.T.shape).T
    left, right = canvas.two_panels(axes)
    ranks = np.arange(1, residuals.size + 1)
    # The k-th smallest of n uniform numbers has the distribution Beta(k, n + 1 − k).
    probabilities = scipy.special.betaincinv(ranks, ranks[::-1], [[0.025], [0.5], [0.975]])
    low, expected, high = scipy.special.ndtri(probabilities)
    marker: dict[str, Any] = {"color": canvas.style(0)["color"], "s": 9, "linewidths": 0}
    left.fill_between(expected, low, high, color="0.88")
    left.plot(expected, expected, color="0.4", linewidth=1)
    left.scatter(expected, np.sort(residuals, None), zorder=3, **marker)
    canvas.name_axes(left, ("normal quantile", "quantile residual"))
    right.axhline(0, color="0.4", linewidth=1)
    right.scatter(medians.ravel(), residuals.ravel(), **marker)
    canvas.name_axes(right, ("fitted median", "quantile residual"))
    return left, right
