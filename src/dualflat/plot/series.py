"""Plots of several curves over one axis: densities, losses by step, and eigenvalues by rank."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator

from dualflat.distributions import Distribution
from dualflat.metrics import BatchedMetric, Metric
from dualflat.numerics.arrays import Numbers, as_array
from dualflat.numerics.errors import DomainError
from dualflat.plot import canvas
from dualflat.plot.inputs import Names, read_named, read_names, read_number, read_numbers


def densities(
    members: Distribution, x: Numbers, *, labels: Names = None, ax: Axes | None = None
) -> Axes:
    """Draw the densities of a batch of univariate distributions, such as the members on a path.

    The colours run from dark to light along the batch. Probabilities of counts get a marker each.

    Args:
        members: One distribution, or a batch along one axis.
        x: The outcomes at which to draw. The name of a pandas series labels the axis.
        labels: An entry in the legend for each member.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.

    Raises:
        DomainError: If the distributions are discrete and `x` has a fraction, or a density is NaN.

    Examples:
        >>> path = dfl.e_geodesic(dfl.Normal(0, 1), dfl.Normal(4, 2), [0, 0.5, 1])
        >>> ax = dfl.plot.densities(path, np.linspace(-4, 10, 200), labels=["p", "halfway", "q"])
    """
    if not isinstance(members, Distribution):
        raise TypeError(f"`members` must be a distribution, got {type(members).__name__}.")
    if members.event_shape or len(members.batch_shape) > 1 or 0 in members.batch_shape:
        raise ValueError(
            f"`members` must be univariate, along one batch axis. Got observations of shape "
            f"{members.event_shape} and a batch of shape {members.batch_shape}."
        )
    name, is_discrete = getattr(x, "name", None), members.support.is_discrete
    x = np.unique(read_numbers(x, "`x`"))
    if is_discrete and (x != x.round()).any():
        raise DomainError(f"`x` must hold whole numbers for a {type(members).__name__}.")
    heights = np.exp(members.log_prob(x[:, None])).T
    if np.isnan(heights).any():
        raise DomainError("`members` has parameters outside their domain: a density is NaN.")
    count = len(heights)
    labels = read_names(labels, count, name="`labels`") or [f"member {i}" for i in range(count)]

    ax = canvas.one_panel(ax)
    for row, label, share in zip(heights, labels, np.linspace(0, 0.8, count), strict=True):
        style = canvas.next_style(ax, marked=is_discrete) | {"color": colormaps["viridis"](share)}
        canvas.draw(ax, np.c_[x, row], label, **style)
    if is_discrete:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    quantity = "probability" if is_discrete else "density"
    canvas.name_axes(ax, ("x" if name is None else str(name), quantity))
    canvas.legend(ax)
    return ax


def convergence(
    runs: Mapping[Any, Any], *, minimum: float | None = None, ax: Axes | None = None
) -> Axes:
    """Draw learning curves: how far each run's loss is above the minimum, at each step.

    The scale is logarithmic, but turns linear near 0, so that no loss is hidden. The legend says if
    a run has losses that are not finite.

    Args:
        runs: The runs by name. Each is an array of losses, or a result with a `history`, such as
            those of `fit`, `least_squares` and `minimize`.
        minimum: The least possible loss. By default it is the lowest of all these runs.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.

    Raises:
        ValueError: If a run falls below `minimum`, or `ax` already shows runs and no `minimum` is
            given.

    Examples:
        >>> ax = dfl.plot.convergence({"halving": [8, 4, 2, 1], "Newton": [8, 1, 1e-3, 0]})
    """
    histories = {name: _read_losses(run, name) for name, run in read_named(runs, "`runs`").items()}
    lowest = min(float(h[np.isfinite(h)].min()) for h in histories.values())
    base = lowest if minimum is None else read_number(minimum, "`minimum`")
    rounding = 8 * abs(base) * max(float(np.finfo(h.dtype).eps) for h in histories.values())
    if lowest < base - 1e3 * rounding:
        raise ValueError(f"`minimum` is {base}, but a run reaches {lowest}.")

    ax = canvas.one_panel(ax)
    if minimum is None and canvas.entries(ax):
        raise ValueError(
            "Runs on the same axes need the same `minimum`. Give it, or pass all runs in one call."
        )
    for name, history in histories.items():
        is_finite = np.isfinite(history)
        note = "" if is_finite.all() else f" (not finite at step {is_finite.argmin()})"
        gaps = np.where(is_finite, history.astype(float) - base, np.nan)
        _draw_series(ax, np.arange(len(gaps)), gaps, f"{name}{note}")
    canvas.name_axes(ax, ("step", "loss − " + ("lowest loss" if minimum is None else "minimum")))
    return _set_log_scale(ax, rounding)


def _read_losses(run: Any, name: Any) -> np.ndarray:
    """Return a run's losses as a vector. It keeps float32, whose rounding the plot must know."""
    is_result = hasattr(run, "history")
    losses = np.asarray(as_array(run.history if is_result else run, f"The run {name!r}"))
    if losses.ndim != 1:
        raise ValueError(f"The run {name!r} must have one loss a step, got shape {losses.shape}.")
    losses = losses[: int(run.steps)] if is_result else losses  # `jit` pads a history.
    if not np.isfinite(losses).any():
        raise ValueError(f"The run {name!r} has no finite loss to draw.")
    return losses if losses.dtype == np.float32 else losses.astype(float)


def spectrum(
    metrics: Metric | Mapping[Any, Metric], count: int | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw the eigenvalues of one or several metrics, from the largest down.

    The scale is logarithmic, but turns linear near 0. Eigenvalues in the shaded band are 0 up to
    rounding.

    Args:
        metrics: A `Metric` at one point, such as the result of `fisher`, or a dict of them by name.
        count: The number of eigenvalues. By default it is all up to 300 dimensions, and above
            that 20.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.

    Raises:
        DomainError: If an eigenvalue is not finite.

    Examples:
        >>> ax = dfl.plot.spectrum(dfl.DenseMetric(jnp.array([[2.0, 1], [1, 2]])))
        >>> print(ax.lines[0].get_ydata().round(6))
        [3. 1.]
    """
    named = {"metric": metrics} if isinstance(metrics, Metric) else read_named(metrics, "`metrics`")
    spectra = {name: _eigenvalues(metric, count, name) for name, metric in named.items()}
    rounding = max(8 * float(np.finfo(v.dtype).eps * np.abs(v).max()) for v in spectra.values())

    ax = canvas.one_panel(ax)
    for name, values in spectra.items():
        size = named[name].vector.size
        note = "" if len(values) == size else f" (largest {len(values)} of {size:,})"
        _draw_series(ax, 1 + np.arange(len(values)), values, f"{name}{note}")
    canvas.name_axes(ax, ("rank", "eigenvalue"))
    _set_log_scale(ax, rounding)
    if any((np.abs(values) < rounding).any() for values in spectra.values()):
        ax.axhspan(-rounding, rounding, color="0.88", zorder=0)
    return ax


def _eigenvalues(metric: Metric, count: int | None, name: Hashable) -> np.ndarray:
    """Return the `count` largest eigenvalues of a metric. `name` is for error messages."""
    if not isinstance(metric, Metric) or isinstance(metric, BatchedMetric):
        raise TypeError(f"{name!r} must be the Metric at one point, got {type(metric).__name__}.")
    size = metric.vector.size
    if count is None:
        count = size if size <= 300 else 20
    values = np.asarray(metric.eigenpairs(count)[0])
    if not np.isfinite(values).all():
        raise DomainError(f"The eigenvalues of {name!r} are not finite.")
    return values


def _draw_series(ax: Axes, places: np.ndarray, values: np.ndarray, label: str) -> None:
    """Draw one curve in the next style, with at most 50 markers."""
    style = canvas.next_style(ax, marked=True)
    canvas.draw(ax, np.c_[places, values], label, markevery=1 + len(values) // 50, **style)


def _set_log_scale(ax: Axes, rounding: float) -> Axes:
    """Set a logarithmic scale, and add the grid and the legend.

    Such a scale would hide zeros and negative values. So if any value is below `rounding`, the
    scale turns linear near 0.
    """
    values = np.concatenate([np.ravel(line.get_ydata()) for line in ax.lines]).astype(float)
    values = values[np.isfinite(values)]
    if values.min() > rounding:
        ax.set_yscale("log")
    else:
        sizes = np.abs(values[values != 0])
        # A narrow linear stretch overflows matplotlib's transform.
        least = max(sizes.min(), rounding, 1e-100) if sizes.size else 1.0
        low = np.floor(np.log10(least))
        high = np.ceil(np.log10(sizes.max(initial=least)))
        stride = int(high - low) // 7 + 1
        ticks = 10 ** np.arange(low, high + stride, stride)
        ax.set_yscale("symlog", linthresh=ticks[0], linscale=stride)
        negative = -ticks[ticks <= -values.min()]
        ax.set_yticks([*negative[::-1], 0, *ticks[ticks <= 10 * values.max()]])
        ax.yaxis.set_minor_locator(NullLocator())
        ax.set_ylim(min(2 * values.min(), -ticks[0] / 2), max(3 * values.max(), ticks[0]))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.grid(color="0.92")
    canvas.legend(ax, borderaxespad=1)
    return ax
