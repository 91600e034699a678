"""What kind of geometry this is, and which optimizer suits it."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.execution.policy import lazy_jit
from dualflat.geometry.densities import Sampled
from dualflat.geometry.faults import describe, examine, has_kink, null_directions, raise_for_point
from dualflat.geometry.flatness import departures
from dualflat.geometry.operations import frame_of
from dualflat.geometry.sources import Source


@dataclass(frozen=True)
class Diagnosis:
    """Each statement holds at all the points given. One that could not be tested is `None`."""

    condition: float
    """The largest condition number of the metric."""
    scaled_condition: float
    """The same once each coordinate has length 1: what a diagonal preconditioner would leave."""
    unidentified: np.ndarray
    """The directions that have no length, as rows, at the first point that has any."""
    is_dually_flat: bool | None
    affine_for: tuple[int, ...] | None
    """The α, of +1 and −1, whose geodesics are straight lines in these coordinates."""
    dimension: int
    """The number of coordinates. With one, every geometry is dually flat."""

    @property
    def optimizer(self) -> str:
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
            f"unidentified        {describe(self.unidentified) or 'none'}",
            f"dually flat         {flat}",
            f"affine coordinates  {affine or words[None if self.affine_for is None else False]}",
            f"optimizer           {self.optimizer}",
        ]
        return "\n".join(lines)


def diagnose(source: Source, points: Array) -> Diagnosis:
    conditions, dimension = [], points.shape[-1]
    for point in points:
        raise_for_point(source, point, needs_inverse=False)
        metric = examine(source, point)[1]
        if len(directions := null_directions(metric)):
            return Diagnosis(np.inf, np.inf, directions, None, None, dimension)
        frame, norms = np.asarray(frame_of(metric)), np.asarray(metric.norms())
        conditions.append([np.linalg.cond(frame) ** 2, np.linalg.cond(frame * norms[:, None]) ** 2])
    condition, scaled = map(float, np.max(conditions, axis=0))
    # Noise would look like curvature, and a kink hides it.
    if isinstance(source, Sampled) or any(has_kink(source, point) for point in points):
        return Diagnosis(condition, scaled, directions, None, None, dimension)
    curvature, exponential, mixture = map(all, np.asarray(_vanishing(source, points)).T)
    affine_for = (1,) * bool(exponential & curvature) + (-1,) * bool(mixture & curvature)
    return Diagnosis(condition, scaled, directions, bool(curvature), affine_for, dimension)


@lazy_jit
def _vanishing(source: Source, points: Array) -> Array:
    """Return, for each point, whether the curvature and each of the two connections is 0 to
    rounding.
    """

    def at(point: Array) -> Array:
        sizes = departures(source.at(point))
        connections = jnp.stack([sizes.exponential, sizes.mixture])
        return jnp.append(sizes.is_flat, connections <= sizes.tolerance * sizes.size)

    return jax.lax.map(at, points)
