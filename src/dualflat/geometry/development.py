"""The affine coordinates and the canonical divergence of a dually flat space, by integration.

The method is Cartan's development. Along any path with velocity v, the vector P = θ − θ(start)
obeys ∇ᵥP = v for α = +1, and Q = η − η(start) does so for α = −1. The divergence from the start
grows at the rate g(Q, v). Without curvature the result does not depend on the path. So the path is
a polygon in the coordinates, and no geodesic has to be found.
"""

from itertools import combinations
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.execution.policy import lazy_jit
from dualflat.geometry import routes
from dualflat.geometry.flatness import measure_flatness
from dualflat.geometry.flow import MAX_STEPS, PathEquation, flow, integrate, lengths
from dualflat.geometry.sources import Source, dense_metric
from dualflat.numerics.domains import poison
from dualflat.numerics.errors import DomainError
from dualflat.numerics.linalg import matmul, solve_definite
from dualflat.numerics.tolerances import acceptance_tolerance, solve_tolerance

_SAMPLES = 100
"""The points of a path among which an error message looks for the largest curvature."""


class _Development(PathEquation):
    """The equation along one side of the polygon. A state's rows are x, v, P, Q and divergence."""

    unit: Array
    """A vector of length near 1. The last row holds the divergence as a multiple of it."""
    extent: Array
    """The length of the whole path, but at least 1."""

    @lazy_jit  # The loops that call this are traced several times, and can then share one trace.
    def __call__(self, state: Array) -> tuple[Array, Array]:
        x, v, natural, expectation, _ = state
        local = self.source.at(x)
        metric = local.metric().dense()
        forces = jax.vmap(lambda u, alpha: local.bilinear_connection(v, u, alpha))(
            jnp.stack([natural, expectation]), jnp.array([1, -1], x.dtype)
        )
        rates = [v - solve_definite(metric, force) for force in forces]
        growth = matmul(expectation, matmul(metric, v))
        return jnp.stack([v, jnp.zeros_like(v), *rates, growth * self.unit]), metric

    def is_valid_at(self, x: Array) -> Array:
        """Return whether the geometry is flat at `x`.

        One test for each step is enough. A patch of curvature that alters the integrand between
        two tests also spoils the step's error estimate, so the steps shrink until one lands in it.
        """
        flatness = measure_flatness(self.source, x, self.extent)
        return flatness.is_flat & flatness.is_resolved


class _Offsets(NamedTuple):
    """The result of a development from a start to an end. Its vectors are tangent at the end."""

    natural: Array
    """P = θ(end) − θ(start)."""
    expectation: Array
    """Q = η(end) − η(start)."""
    metric: Array
    """The metric at the end."""
    divergence: Array
    """The canonical divergence from the start to the end."""


def _plan(source: Source, start: Array, end: Array) -> tuple[_Development, Array]:
    """Return the equation, and the polygon's vertices after the start. Only `end` has a tangent."""
    fixed, first, last = jax.lax.stop_gradient((source, start, end))
    line_length = routes.line_length(fixed, first, last)
    route, detour_length = routes.detour(fixed, first, last, line_length == jnp.inf)
    extent = jnp.maximum(1, jnp.nan_to_num(jnp.minimum(line_length, detour_length), posinf=1))
    unit = jnp.zeros_like(first).at[0].set(dense_metric(fixed, first)[0, 0] ** -0.5)
    # The end comes twice. The last side corrects earlier rounding, and tests the end's flatness.
    return _Development(source, unit, extent), jnp.concatenate([route[1:-1], jnp.stack([end, end])])


def _initial_state(start: Array) -> Array:
    return jnp.zeros((5, start.size), start.dtype).at[0].set(start)


def _develop(source: Source, start: Array, end: Array) -> _Offsets:
    """Integrate along a polygon from `start` to `end`. The result is NaN if it meets curvature."""
    equation, vertices = _plan(source, start, end)

    def leg(state: Array, vertex: Array) -> tuple[Array, None]:
        return flow(equation, state.at[1].set(vertex - state[0]), jnp.ones((), end.dtype)), None

    _, _, natural, expectation, total = jax.lax.scan(leg, _initial_state(start), vertices)[0]
    return _Offsets(natural, expectation, equation.metric(end), total[0] / equation.unit[0])


def charts(source: Source, t: Array, base: Array) -> tuple[Array, Array]:
    """Return θ(t) and η(t). They are 0 at the base, where their Jacobians are I and the metric."""
    to_base = _develop(source, t, base)
    return -to_base.natural, -matmul(to_base.metric, to_base.expectation)


def divergence(source: Source, a: Array, b: Array, base: Array) -> Array:
    """Return the canonical divergence, or NaN if the triangle with the base encloses curvature.

    It is integrated from a to b, since a difference of potentials would cancel for close points.
    """
    ends = jnp.stack([a, a, b]), jnp.stack([b, base, base])
    sides = jax.lax.map(lambda pair: _develop(source, *pair), ends)
    (p, *natural), (q, *expectation), (at_b, at_base, _), _ = jax.lax.stop_gradient(sides)
    # Δθ·Δη is the sum of the divergences in both directions, whichever way leads from a to b.
    direct = matmul(p, matmul(at_b, q))
    through_base = matmul(jnp.subtract(*natural), matmul(at_base, jnp.subtract(*expectation)))
    size = lengths(at_base, jnp.array([natural, expectation])).sum(1).prod()
    ways_agree = jnp.abs(direct - through_base) <= acceptance_tolerance(a) * (size + direct)
    return poison(sides.divergence[0], ways_agree)


def curvature_error(
    source: Source, point: Array, extent: Array | float = 1.0
) -> DomainError | None:
    """Return the error to raise unless the geometry is known to be flat at a point, or `None`."""
    flatness = measure_flatness(source, point, extent)
    if not flatness.is_resolved:
        return DomainError(
            f"The curvature at t = {point} cannot be computed, so the geometry is not known to be "
            "dually flat. Either it is not smooth there, or these coordinates are nearly singular "
            "and `reparametrize` may help"
        )
    if flatness.is_flat:
        return None
    return DomainError(
        f"The geometry is not dually flat: at t = {point} its curvature for α = ±1 is "
        f"{float(flatness.curvature):.3g} in size (the largest component in an orthonormal frame). "
        "`geodesic`, `log` and `transport` need no flatness"
    )


def explain_failure(source: Source, *points: Array) -> DomainError:
    """Return the error that says why `charts` or `divergence` gave NaN for these arguments."""
    for start, end in combinations(points, 2):
        has_arrived, worst, extent = _find_obstacle(source, start, end)
        if not has_arrived:
            return curvature_error(source, worst, extent) or DomainError(
                f"No path was found from {start} to {end} that stays in the domain, and along "
                "which the metric is smooth and invertible"
            )
    return DomainError(
        "The geometry is not dually flat in these coordinates: the paths between the points and "
        "the base are flat, but they enclose curvature, or a point where the chart is singular"
    )


@lazy_jit
def _find_obstacle(source: Source, start: Array, end: Array) -> tuple[Array, Array, Array]:
    """Return whether a development succeeds, the most curved point on its path, and its extent.

    If no point is curved, the point is the one at which the integration stopped.
    """
    equation, vertices = _plan(source, start, end)

    def leg(carry: tuple[Array, Array], vertex: Array) -> tuple[Any, None]:
        state, has_arrived = carry
        state = state.at[1].set(vertex - state[0])
        last = integrate(equation, state, 1.0, solve_tolerance(end), has_arrived * MAX_STEPS)
        return (last.state, last.remaining == 0), None

    def curvature(point: Array) -> Array:
        flatness = measure_flatness(source, point, equation.extent)
        return jnp.where(flatness.is_resolved & ~flatness.is_flat, flatness.curvature, 0)

    state, has_arrived = jax.lax.scan(leg, (_initial_state(start), jnp.array(True)), vertices)[0]
    route = jnp.concatenate([start[None], vertices[:-1]])
    places = jnp.asarray(np.linspace([0, 1], [1, 0], _SAMPLES), end.dtype)
    points = jnp.concatenate([state[:1], jax.vmap(routes.point_at, (None, 0))(route, places)])
    return has_arrived, points[jnp.argmax(jax.lax.map(curvature, points))], equation.extent
