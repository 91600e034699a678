"""The errors that explain why a user's function gives no geometry at a point.

These functions read concrete values, so they run outside `jit`, usually after a result was NaN.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.execution.policy import lazy_jit
from dualflat.geometry.densities import DensitySource
from dualflat.geometry.embedding import Submanifold
from dualflat.geometry.local import Defect
from dualflat.geometry.sources import DivergenceSource, Source
from dualflat.geometry.statistical_manifold import MetricSource
from dualflat.metrics import Metric
from dualflat.numerics.errors import DomainError, SingularMetricError
from dualflat.numerics.linalg import or_one

_REASONS = {
    Defect.OUTSIDE: "This point lies outside the domain: the metric is not finite",
    Defect.NOT_ZERO: "This is not a divergence: D(t, t) is not zero",
    Defect.NOT_STATIONARY: "This is not a divergence: its gradient is not zero on the diagonal",
    Defect.NOT_SMOOTH: "This is not a smooth divergence: its second derivatives on the diagonal "
    "are not finite, or disagree (look for a square root, a kink, a clamp or a `where`)",
    Defect.INDEFINITE: "The metric is indefinite: this is no divergence or convex potential",
    Defect.NOT_SYMMETRIC: "The metric and the cubic tensor must be symmetric in all indices",
}


@lazy_jit
def defect_and_metric(source: Source, point: Array) -> tuple[Array, Metric]:
    """Return why the point has no geometry, as a `Defect` (0 if it has one), and its metric."""
    local = source.at(point)
    return local.defect(), local.metric()


@lazy_jit
def has_kink(source: Source, point: Array) -> Array:
    """Return whether a log-density has a kink, which makes its connections wrong in autodiff."""
    return jnp.logical_not(source.at(point).is_smooth)


def raise_for_point(source: Source, point: Array, *, needs_inverse: bool) -> None:
    """Raise an error if the source gives no usable geometry at a point, and otherwise do nothing.

    Raises:
        DomainError: For any of the `_REASONS`.
        SingularMetricError: If `needs_inverse` is true and the metric is singular.
    """
    if isinstance(source, Submanifold):
        raise_for_point(source.ambient, source.function(point), needs_inverse=True)
    code, metric = defect_and_metric(source, point)
    if defect := Defect(int(code)):
        raise DomainError(f"{_reason(source, defect)}, at t = {point}.")
    if needs_inverse and len(directions := null_directions(metric)):
        raise SingularMetricError(
            f"The metric is singular at t = {point}. These directions cannot be identified: "
            f"{format_directions(directions)}. Remove them with `pullback`.",
            directions,
        )


def _reason(source: Source, defect: Defect) -> str:
    """Return the description of a defect, in terms of the kind of function that the user gave."""
    if isinstance(source, DensitySource):
        return (
            "The model has no Fisher metric that can be computed here. Its parameters may be "
            "invalid, its information infinite, or its support may move or differ from the one "
            "assumed (give `points`, `interval` or `counts`, or a `key` for Monte Carlo)"
        )
    if defect == Defect.OUTSIDE and isinstance(source, DivergenceSource):
        return "This point lies outside the domain: D(t, t) is not finite"
    if defect == Defect.OUTSIDE and isinstance(source, MetricSource) and source.cubic:
        return "This point lies outside the domain: the metric or cubic tensor is not finite"
    if defect == Defect.INDEFINITE and isinstance(source, MetricSource):
        return "The metric is indefinite"
    return _REASONS[defect]


def null_directions(metric: Metric) -> np.ndarray:
    """Return a basis of the metric's null space as sparse rows, each with a largest entry of 1."""
    from scipy.linalg import qr  # It is slow to import.

    matrix, scale = np.asarray(metric.dense()), np.asarray(or_one(metric.norms()))
    count = len(matrix) - int(metric.invert().rank)
    if not count:
        return np.zeros((0, len(matrix)))
    basis = np.linalg.eigh(matrix / scale / scale[:, None])[1][:, :count].T
    # In echelon form each direction involves few coordinates, which makes it easy to read.
    pivots = np.sort(qr(basis, pivoting=True)[-1][:count])
    basis = np.linalg.solve(basis[:, pivots], basis)
    directions = np.where(np.abs(basis) > 1e-6, basis, 0) / scale
    return directions / np.take_along_axis(directions, np.abs(directions).argmax(1)[:, None], 1)


def format_directions(directions: np.ndarray) -> str:
    """Return rows as text such as "+1 t[0] -0.5 t[2]", with at most 8 rows of at most 8 terms."""

    def format_row(direction: np.ndarray) -> str:
        terms = [f"{direction[i]:+.3g} t[{i}]" for i in np.flatnonzero(direction)]
        return " ".join(terms[:8] + ["..."] * (len(terms) > 8))

    return "; ".join([*map(format_row, directions[:8])] + ["..."] * (len(directions) > 8))
