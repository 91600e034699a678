"""The affine coordinates and the canonical divergence of a dually flat space, by integration.

Along any path with velocity v, the vector P = θ − θ(start) obeys ∇ᵥP = v for α = +1. The vector
Q = η − η(start) does so for α = −1, and the divergence from the start grows at the rate g(Q, v).
This is Cartan's development. Without curvature the path does not matter, so it is a polygon in the
coordinates, and no geodesic has to be found.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.execution.policy import lazy_jit
from dualflat.geometry import routes
from dualflat.geometry.flatness import Departures, departures
from dualflat.geometry.flow import MAX_STEPS, flow, force, integrate, lengths
from dualflat.geometry.sources import Source
from dualflat.numerics.domains import poison
from dualflat.numerics.errors import DomainError
from dualflat.numerics.linalg import matmul, solve_definite
from dualflat.numerics.tolerances import acceptance_tolerance, solve_tolerance

_SAMPLES = 200
"""The points of a route among which an error message looks for the largest curvature."""


class _Development(eqx.Module):
    """The equation along a straight leg. A state's rows are x, v, P, Q and the divergence.

    Its rate is NaN wherever the geometry is curved, so every point that is used is also checked.
    """

    source: Source
    unit: Array
    """A vector of length near 1. The last row is the divergence times it."""
    reach: Array

    @lazy_jit  # Each loop around it is transformed several times, and this only once.
    def __call__(self, state: Array) -> tuple[Array, Array]:
        x, v, natural, expectation, _ = state
        local, one = self.source.at(x), jnp.ones((), x.dtype)
        metric = local.metric().dense()
        forces = jax.vmap(lambda u, alpha: force(local, v, u, alpha))(
            jnp.stack([natural, expectation]), jnp.stack([one, -one])
        )
        changes = [v - solve_definite(metric, each) for each in forces]
        growth = matmul(expectation, matmul(metric, v))
        rate = jnp.stack([v, jnp.zeros_like(v), *changes, growth * self.unit])
        sizes = _departures(*jax.lax.stop_gradient((self.source, x, self.reach)))
        return poison(rate, sizes.is_flat & sizes.is_resolved), metric


@lazy_jit
def _departures(source: Source, x: Array, reach: Array | float) -> Departures:
    return departures(source.at(x), reach)


class _Offsets(NamedTuple):
    """The changes of θ and η and the divergence from a start to an end.

    The vectors are at the end.
    """

    natural: Array
    expectation: Array
    metric: Array
    divergence: Array


def _plan(source: Source, start: Array, end: Array) -> tuple[_Development, Array]:
    """The equation, and the vertices to pass through. Only the ends have derivatives."""
    fixed, first, last = jax.lax.stop_gradient((source, start, end))
    line = routes.straight(first, last)
    direct = routes.length(fixed, line)
    route, indirect = routes.detour(fixed, first, last, direct == jnp.inf)
    reach = jnp.maximum(1, jnp.nan_to_num(jnp.minimum(direct, indirect), posinf=1))
    unit = jnp.zeros_like(first).at[0].set(fixed.at(first).metric().diagonal()[0] ** -0.5)
    # The end comes twice. The last leg makes up for the rounding of the one before it.
    return _Development(source, unit, reach), jnp.concatenate([route[1:-1], jnp.stack([end, end])])


def _at_rest(start: Array) -> Array:
    return jnp.zeros((5, start.size), start.dtype).at[0].set(start)


def _develop(source: Source, start: Array, end: Array) -> _Offsets:
    equation, vertices = _plan(source, start, end)

    def leg(state: Array, vertex: Array) -> tuple[Array, None]:
        return flow(equation, state.at[1].set(vertex - state[0]), jnp.ones((), end.dtype)), None

    _, _, natural, expectation, total = jax.lax.scan(leg, _at_rest(start), vertices)[0]
    metric = source.at(end).metric().dense()
    return _Offsets(natural, expectation, metric, total[0] / equation.unit[0])


def charts(source: Source, t: Array, base: Array) -> tuple[Array, Array]:
    """θ(t) and η(t). They vanish at the base, where their Jacobians are the identity and g."""
    back = _develop(source, t, base)
    return -back.natural, -matmul(back.metric, back.expectation)


def divergence(source: Source, a: Array, b: Array, base: Array) -> Array:
    """The canonical divergence, or NaN if the triangle with the base encloses curvature.

    It is integrated from a to b, since a difference of potentials would cancel for close points.
    """
    ends = jnp.stack([a, a, b]), jnp.stack([b, base, base])
    sides = jax.lax.map(lambda pair: _develop(source, *pair), ends)
    (p, *natural), (q, *expectation), (at_b, at_base, _), _ = jax.lax.stop_gradient(sides)
    # Δθ·Δη is the sum of the divergences in both directions, whichever way leads from a to b.
    direct = matmul(p, matmul(at_b, q))
    through_base = matmul(jnp.subtract(*natural), matmul(at_base, jnp.subtract(*expectation)))
    size = lengths(at_base, jnp.array([natural, expectation])).sum(1).prod()
    is_closed = jnp.abs(direct - through_base) <= acceptance_tolerance(a) * (size + direct)
    return poison(sides.divergence[0], is_closed)


def refusal_at(source: Source, point: Array, reach: Array | float = 1.0) -> DomainError | None:
    """The error for a point at which the geometry is not known to be dually flat, if it is one."""
    sizes = _departures(source, point, reach)
    if not sizes.is_resolved:
        return DomainError(
            f"The curvature at t = {point} cannot be computed, so the geometry is not known to be "
            "dually flat. Either it is not smooth there, or these coordinates are nearly singular "
            "and `reparametrize` may help"
        )
    if sizes.is_flat:
        return None
    return DomainError(
        f"The geometry is not dually flat: at t = {point} its curvature for α = ±1 is "
        f"{float(sizes.curvature):.3g} in size (the largest component in an orthonormal frame). "
        "`geodesic`, `log` and `transport` need no flatness"
    )


def refusal(source: Source, *points: Array) -> DomainError:
    """Why `charts` or `divergence` gave no number for these points, of which the base is last."""
    for start, end in [(a, b) for i, a in enumerate(points) for b in points[i + 1 :]]:
        is_finished, worst, reach = _survey(source, start, end)
        if not is_finished:
            return refusal_at(source, worst, reach) or DomainError(
                f"No path was found from {start} to {end} that stays in the domain, and along "
                "which the metric is smooth and invertible"
            )
    return DomainError(
        "The geometry is not dually flat: the paths between these points and the base are flat, "
        "but they enclose curvature or a singular point"
    )


@lazy_jit
def _survey(source: Source, start: Array, end: Array) -> tuple[Array, Array, Array]:
    """Whether a route can be followed, its most curved or least resolved point, and its reach."""
    equation, vertices = _plan(source, start, end)

    def leg(carry: tuple[Array, Array, Array], vertex: Array) -> tuple[Any, None]:
        state, stride, is_finished = carry
        state = jnp.where(is_finished, state.at[1].set(vertex - state[0]), state)
        run = integrate(equation, state, 1.0, solve_tolerance(end), is_finished * MAX_STEPS)
        return (run.state, jnp.where(is_finished, run.left, stride), run.left == 0), None

    first = _at_rest(start), jnp.zeros((), end.dtype), jnp.array(True)
    (x, v, *_), left, is_finished = jax.lax.scan(leg, first, vertices)[0]
    # The integration stops just short of the trouble, so the samples crowd behind that place.
    ahead = x + left * v * np.geomspace(solve_tolerance(end), 1, _SAMPLES, dtype=end.dtype)[:, None]
    route = jnp.concatenate([start[None], vertices[:-1]])
    shares = jnp.asarray(np.linspace([0, 1], [1, 0], _SAMPLES), end.dtype)
    points = jnp.concatenate([ahead, jax.vmap(routes.point_at, (None, 0))(route, shares)])

    def badness(point: Array) -> Array:
        sizes = _departures(source, point, equation.reach)
        unresolved = jnp.where(jnp.isfinite(sizes.curvature), 0, -2)
        return jnp.where(
            sizes.is_resolved, jnp.where(sizes.is_flat, -1, sizes.curvature), unresolved
        )

    return is_finished, points[jnp.argmax(jax.lax.map(badness, points))], equation.reach
