"""The result of `Geometry.report`: conditioning, flatness, and the optimizer that suits them."""

from dataclasses import dataclass

import numpy as np
from jax import Array

from dualflat.geometry.densities import Sampled
from dualflat.geometry.faults import (
    defect_and_metric,
    format_directions,
    has_kink,
    null_directions,
    raise_for_point,
)
from dualflat.geometry.flatness import measure_flatness
from dualflat.geometry.operations import orthonormal_frame
from dualflat.geometry.sources import Source


@dataclass(frozen=True)
class Diagnosis:
    """What holds at all the points that were given. A property that was not tested is `None`."""

    condition: float
    """The largest condition number of the metric."""
    scaled_condition: float
    """The same once each coordinate has length 1: what a diagonal preconditioner would leave."""
    unidentified: np.ndarray
    """The null directions of the metric, as rows, at the first point that has any."""
    is_dually_flat: bool | None
    """Whether the connections for α = ±1 have no curvature."""
    affine_for: tuple[int, ...] | None
    """Those α, of +1 and −1, whose geodesics are straight lines in these coordinates."""
    dimension: int
    """The number of coordinates. With one, every geometry is dually flat."""

    @property
    def optimizer(self) -> str:
        """The method that suits this geometry, with the reason."""
        if len(self.unidentified):
            return "damped natural gradient, as the metric is singular"
        if self.affine_for == (1, -1):
            return "gradient descent with a constant preconditioner, as the geometry is Euclidean"
        if self.affine_for:
            return "mirror descent, as these coordinates have a convex potential"
        if self.is_dually_flat:
            return "natural gradient along geodesics, or mirror descent in affine coordinates"
        return "natural gradient with a trust region"

    def __repr__(self) -> str:
        words = {True: "yes", False: "no", None: "not tested"}
        affine = ", ".join(f"for alpha = {alpha:+d}" for alpha in self.affine_for or ())
        flat = words[self.is_dually_flat]
        if self.is_dually_flat and self.dimension == 1:
            flat += (
                ", as is every curve, since one dimension has no intrinsic curvature.\n"
                f"{'':20}Only `statistical_curvature` tells an exponential family from a curved one"
            )
        lines = [
            f"condition number    {self.condition:.3g} ({self.scaled_condition:.3g} after scaling)",
            f"unidentified        {format_directions(self.unidentified) or 'none'}",
            f"dually flat         {flat}",
            f"affine coordinates  {affine or words[None if self.affine_for is None else False]}",
            f"optimizer           {self.optimizer}",
        ]
        return "\n".join(lines)


def diagnose(source: Source, points: Array) -> Diagnosis:
    """Test a geometry at each row of `points`, and raise an error if one is outside its domain."""
    conditions, dimension = [], points.shape[-1]
    for point in points:
        raise_for_point(source, point, needs_inverse=False)
        metric = defect_and_metric(source, point)[1]
        if len(directions := null_directions(metric)):
            return Diagnosis(np.inf, np.inf, directions, None, None, dimension)
        # An orthonormal frame is a square root of g⁻¹, and so keeps digits that g itself loses.
        frame, norms = np.asarray(orthonormal_frame(metric)), np.asarray(metric.norms())
        conditions.append([np.linalg.cond(frame) ** 2, np.linalg.cond(frame * norms[:, None]) ** 2])
    condition, scaled = map(float, np.max(conditions, axis=0))
    # Monte Carlo noise would look like curvature, and a kink hides curvature from autodiff.
    if isinstance(source, Sampled) or any(has_kink(source, point) for point in points):
        return Diagnosis(condition, scaled, directions, None, None, dimension)
    tests = [measure_flatness(source, point) for point in points]
    is_flat = all(test.is_flat for test in tests)
    affine_for = tuple(a for a in (1, -1) if is_flat and all(test.is_affine(a) for test in tests))
    return Diagnosis(condition, scaled, directions, is_flat, affine_for, dimension)
