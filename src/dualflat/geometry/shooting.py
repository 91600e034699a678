"""The geodesic between two points, by multiple shooting with continuation.

The geodesic is cut into `SEGMENTS` pieces of equal duration, so that errors cannot grow
exponentially along it. The unknowns are the *nodes*: the position and the velocity at each end of
each piece, in an array of shape (SEGMENTS + 1, 2, dimension). Newton's method closes the gaps
between the pieces, and moves the outer positions onto the two given points.

Newton's method needs a good guess. So the far end starts at the near one, and moves in strides
along a *route*, a polygon that leads to the true end. Each geodesic on the way is the guess for the
next. A stride is cut after a failure and doubled after a success. The geodesics on the way are
solved loosely, and only the last is *polished* to full accuracy. `search.py` chooses the routes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.geometry import routes
from dualflat.geometry.flow import (
    MAX_STEPS,
    GeodesicEquation,
    flow,
    integrate,
    lengths,
    position_noise,
)
from dualflat.numerics.control import any_in_batch, select, when
from dualflat.numerics.derivatives import differentiated_as, solve_linear
from dualflat.numerics.domains import poison
from dualflat.numerics.errors import SizeError
from dualflat.numerics.linalg import epsilon, matmul
from dualflat.numerics.tolerances import acceptance_tolerance, solve_tolerance

SEGMENTS = 6
"""The pieces of a geodesic. More are more stable, but Newton's matrix grows as their square."""
MAX_ITERATIONS = 800
"""The most Newton iterations along one route. It bounds the time that a failure takes."""
_MAX_DIMENSION = 200
"""The most coordinates. Newton's matrix is dense, with 14 rows for each."""
_MAX_RETRIES = 8
"""The most Newton iterations that follow the first of one stride. A shorter stride is cheaper."""
GUESS_STEPS = MAX_STEPS // 4
"""The integration steps that one piece of a given guess may take before polishing."""
_ROUTE_STEPS = MAX_STEPS // 8
"""That limit for a guess at rest. It is lower, since a geodesic that needs more has usually
followed its route towards a singularity, where every further iteration is slow."""
LOOSE_TOLERANCE = 1e-4
"""The relative error of integration before polishing. A smaller move of the far end is noise."""
_LOOSE_CORRECTION = 0.05
"""The largest relative Newton correction that ends a stride. A smaller one takes more iterations,
and gives the next stride a better guess."""


class _Continuation(NamedTuple):
    """The state of `shoot`. A place on the route is a pair: the shares before it and after it."""

    nodes: Array
    """Newton's current iterate."""
    accepted: Array
    """The nodes of the last geodesic that was solved, from which a failed stride starts again."""
    fallback: Array
    """`accepted` before its last correction, which may have made it too hard to integrate."""
    places: Array
    """The places on the route at which `accepted` and `fallback` end."""
    stride: Array
    """The share of the rest of the route that is being tried. 0 ends the search."""
    last_correction: Array
    """The size of the previous correction within this stride, or ∞ before the first."""
    retries: Array
    """The number of iterations that this stride has already taken."""
    max_steps: Array
    """The integration steps that each piece may take."""
    step_limit: Array
    """The constant up to which `max_steps` may grow."""
    is_polishing: Array
    checks_every_stride: Array
    """Whether the geodesics on the way are tested for conjugate points, like the last. Their loose
    tolerance can fake one, so this is set only after the last geodesic has failed the test."""
    iterations: Array
    is_solved: Array


class _NewtonStep(NamedTuple):
    """One Newton iteration, towards the end of the current stride."""

    nodes: Array
    """The corrected nodes."""
    place: Array
    """The place on the route at which they end."""
    size: Array
    """The largest length of the correction in the metric, or NaN if an integration failed."""
    steps: Array
    """The most integration steps that a piece took."""
    jacobians: Array
    """The derivative of each piece's last state with respect to its first."""
    metrics: Array
    """The metric at each node, before the correction."""


def shoot(
    equation: GeodesicEquation,
    route: Array,
    guess: Array | None = None,
    *,
    stride: Array | float = 1.0,
    must_be_minimal: Array | bool = True,
    max_iterations: Array | int = MAX_ITERATIONS,
) -> Array:
    """Return the nodes of a geodesic that ends where a route does, or NaN if none is found.

    The nodes have no derivatives until they have passed through `with_derivatives`.

    Args:
        equation: The geodesic equation.
        route: The vertices of the polygon along which the far end moves.
        guess: The nodes of a geodesic that ends where the route begins. Its start stays fixed. By
            default it rests at the beginning of the route.
        stride: The share of the route that is tried first. With 0 the search fails at once.
        must_be_minimal: Whether to reject a Levi-Civita geodesic that passes a conjugate point, and
            so is longer than some paths near it. The search then starts again with shorter strides.
        max_iterations: The most Newton iterations, over the whole route.
    """
    guess = at_rest(route[0]) if guess is None else guess
    equation, route, guess = jax.lax.stop_gradient((equation, route, guess))
    if route.shape[1] > _MAX_DIMENSION:
        raise SizeError(f"A geodesic between points is limited to {_MAX_DIMENSION} dimensions.")
    first, true = _initial_state(guess, stride), jnp.array(True)

    def unfinished(now: _Continuation) -> Array:
        return ~now.is_solved & (now.iterations < max_iterations) & (now.stride > epsilon(route))

    def iterate(now: _Continuation) -> _Continuation:
        # Under `vmap` an iteration costs what its slowest member needs, so all polish together.
        others_search = any_in_batch(unfinished(now) & ~now.is_polishing)
        is_idle = ~unfinished(now) | (now.is_polishing & others_search)
        step = _newton_step(equation, route, now, is_idle)

        has_converged = _has_converged(now, step)
        is_tested = has_converged & must_be_minimal & (now.is_polishing | now.checks_every_stride)
        is_long_way = when(is_tested, lambda: _has_conjugate_point(step), ~true)
        is_diverging = ~(step.size < 0.9 * now.last_correction) | (now.retries == _MAX_RETRIES)
        has_failed = is_long_way | (is_diverging & ~has_converged)

        after = now._replace(nodes=step.nodes, last_correction=step.size, retries=now.retries + 1)
        after = select(has_converged, _after_success(now, step), after)
        after = select(has_failed, _after_failure(equation, now, step, is_long_way), after)
        restarted = first._replace(stride=first.stride / 3, checks_every_stride=true)
        after = select(is_long_way & ~now.checks_every_stride, restarted, after)
        return select(is_idle, now, after._replace(iterations=now.iterations + 1))

    last = jax.lax.while_loop(unfinished, iterate, first)
    return poison(last.nodes, last.is_solved)


def at_rest(start: Array) -> Array:
    """Return the nodes of the geodesic that stays at `start`."""
    return jnp.zeros((SEGMENTS + 1, 2, start.size), start.dtype).at[:, 0].set(start)


def _initial_state(guess: Array, stride: Array | float) -> _Continuation:
    zero, false, is_moving = jnp.int32(0), jnp.array(False), guess[:, 1].any()
    return _Continuation(
        nodes=guess,
        accepted=guess,
        fallback=guess,
        places=jnp.array([[0, 1], [0, 1]], guess.dtype),
        stride=jnp.asarray(stride, guess.dtype),
        last_correction=jnp.full((), jnp.inf, guess.dtype),
        retries=zero,
        max_steps=zero + jnp.where(is_moving, GUESS_STEPS, 3),
        step_limit=zero + jnp.where(is_moving, GUESS_STEPS, _ROUTE_STEPS),
        is_polishing=false,
        checks_every_stride=false,
        iterations=zero,
        is_solved=false,
    )


def _newton_step(
    equation: GeodesicEquation, route: Array, now: _Continuation, is_idle: Array
) -> _NewtonStep:
    """Integrate each piece with its Jacobian, and correct the nodes. If idle, integrate nothing."""
    tolerance = jnp.where(now.is_polishing, solve_tolerance(route), LOOSE_TOLERANCE)
    max_steps = jnp.where(is_idle, 0, jnp.where(now.is_polishing, MAX_STEPS, now.max_steps))

    def piece(state: Array) -> tuple[Array, tuple[Array, Array]]:
        end = integrate(equation, state, 1 / SEGMENTS, tolerance, max_steps)
        return end.state, (poison(end.change, end.remaining == 0), end.steps)

    jacobians, (changes, steps) = jax.vmap(jax.jacfwd(piece, has_aux=True))(now.nodes[:-1])
    metrics = jax.vmap(equation.metric)(now.nodes[:, 0])
    before, after = now.places[0]
    place = jnp.stack([before + now.stride * after, (1 - now.stride) * after])
    start, target = now.nodes[0, 0], routes.point_at(route, place)
    units = jnp.sqrt(jnp.diagonal(metrics, 0, -2, -1))
    correction = _solve_newton(_residuals(now.nodes, changes, start, target), jacobians, units)
    nodes = (now.nodes + correction).at[0, 0].set(start).at[-1, 0].set(target)
    # An error in a velocity counts by the distance that it makes within one piece.
    size = jnp.max(lengths(metrics[:, None], correction) / np.array([1, SEGMENTS], route.dtype))
    return _NewtonStep(nodes, place, size, steps.max(), jacobians, metrics)


def _has_converged(now: _Continuation, step: _NewtonStep) -> Array:
    """Return whether the correction is small enough to end this stride, or the polishing."""
    tolerance = jnp.where(now.is_polishing, acceptance_tolerance(step.size), _LOOSE_CORRECTION)
    scale = jnp.minimum(1, lengths(step.metrics[0], step.nodes[0, 1]))
    return step.size <= tolerance * scale + position_noise(step.metrics, step.nodes[:, 0]).max()


def _new_stride(now: _Continuation, nodes: Array) -> _Continuation:
    """Return the state in which Newton's method begins afresh from `nodes`."""
    infinite = jnp.full_like(now.last_correction, jnp.inf)
    return now._replace(nodes=nodes, last_correction=infinite, retries=0 * now.retries)


def _after_success(now: _Continuation, step: _NewtonStep) -> _Continuation:
    """Accept the geodesic and double the stride. At the end of the route, polish it or finish."""
    state = _new_stride(now, step.nodes)
    at_end = state._replace(is_polishing=jnp.array(True), is_solved=now.is_polishing)
    on_the_way = state._replace(
        accepted=step.nodes,
        fallback=now.nodes,
        places=jnp.stack([step.place, jnp.where(now.retries == 0, now.places[0], step.place)]),
        stride=jnp.minimum(2 * now.stride, 1),
        max_steps=jnp.minimum(2 * step.steps + 1, now.step_limit),
    )
    return select(now.stride == 1, at_end, on_the_way)


def _after_failure(
    equation: GeodesicEquation, now: _Continuation, step: _NewtonStep, is_long_way: Array
) -> _Continuation:
    """Go back to the accepted geodesic with a third of the stride, or give up if that is noise."""
    # A failure in the first iteration means that the accepted geodesic itself ran out of steps.
    lacks_steps = (now.retries == 0) & ~now.is_polishing & ~is_long_way
    accepted = jnp.where(lacks_steps, now.fallback, now.accepted)
    max_steps = jnp.where(lacks_steps, 2 * now.max_steps, now.max_steps + 1)

    far_end = now.accepted[-1, 0]
    move = lengths(equation.metric(far_end), step.nodes[-1, 0] - far_end)
    scale = jnp.minimum(1, lengths(step.metrics[0], now.accepted[0, 1]))
    can_add_steps = lacks_steps & (now.max_steps < now.step_limit)
    has_stalled = ~can_add_steps & (now.stride < 1) & (move < LOOSE_TOLERANCE * scale)
    return _new_stride(now, accepted)._replace(
        accepted=accepted,
        places=jnp.where(lacks_steps, now.places[1], now.places),
        stride=jnp.where(has_stalled, 0, now.stride / 3),
        max_steps=jnp.minimum(max_steps, now.step_limit),
        is_polishing=jnp.array(False),
    )


def _residuals(nodes: Array, changes: Array, start: Array, end: Array) -> Array:
    """Return the equations that the nodes must solve, given each piece's change of state.

    Row 0 holds the outer positions' errors, and row k the gap just before node k.
    """
    misses = jnp.stack([nodes[0, 0] - start, nodes[-1, 0] - end])
    return jnp.concatenate([misses[None], jnp.diff(nodes, axis=0) - changes])


def _solve_newton(residuals: Array, jacobians: Array, units: Array) -> Array:
    """Return Newton's correction of the nodes.

    The matrix has identities on its block diagonal and minus the pieces' Jacobians below them,
    except that the second half of the first block row reads the last position. It is equilibrated
    by `units`, the length of each coordinate at each node.
    """
    count, size = len(residuals), residuals[0].size
    half, scales = size // 2, jnp.tile(units, 2)
    blocks = jacobians.reshape(-1, size, size) * scales[1:, :, None] / scales[:-1, None, :]
    constant = np.eye(count * size, dtype=units.dtype)
    constant[half:size] = np.roll(constant[half:size], (count - 1) * size - half, axis=1)
    subdiagonal = np.eye(count, k=-1, dtype=units.dtype)[:, None, :, None]
    below = subdiagonal * jnp.pad(blocks, ((1, 0), (0, 0), (0, 0)))[:, :, None]
    row_scales = scales.at[0, half:].set(units[-1])
    matrix = constant - below.reshape(constant.shape)
    solution = jnp.linalg.solve(matrix, (residuals.reshape(count, size) * row_scales).ravel())
    return -(solution.reshape(count, size) / scales).reshape(residuals.shape)


def _has_conjugate_point(step: _NewtonStep) -> Array:
    """Return whether the geodesic fails Jacobi's condition, so that a nearby path is shorter.

    The condition holds if the energy's Hessian in the inner nodes has positive definite pivots.
    They follow from the Jacobi fields that vanish at the start, along which δv = S δx for a matrix
    S that obeys a Riccati recursion.
    """

    def right_divide(a: Array, b: Array) -> Array:
        return jnp.linalg.solve(b.T, a.T).T

    def advance(riccati: Array, piece: tuple[Array, Array]) -> tuple[Array, Array]:
        jacobian, metric = piece
        dx, dv = jacobian[:, :, 0] + matmul(jacobian[:, :, 1], riccati)
        pivot = matmul(metric, jnp.linalg.solve(jacobian[0, :, 1], dx))
        return right_divide(dv, dx), jnp.isfinite(jnp.linalg.cholesky(pivot)).all()

    dx, dv = step.jacobians[0, :, :, 1]
    later_pieces = step.jacobians[1:], step.metrics[1:-1]
    return ~jax.lax.scan(advance, right_divide(dv, dx), later_pieces)[1].all()


def _as_root(equation: GeodesicEquation, nodes: Array, start: Array, end: Array) -> Array:
    """Return `nodes` as a root of the shooting equations, which JAX differentiates implicitly."""
    duration = jnp.asarray(1 / SEGMENTS, start.dtype)

    def residuals(nodes: Array) -> Array:
        arrivals = jax.vmap(flow, (None, 0, None))(equation, nodes[:-1], duration)
        return _residuals(nodes, arrivals - nodes[:-1], start, end)

    return jax.lax.custom_root(residuals, nodes, lambda _, nodes: nodes, solve_linear)


@differentiated_as(_as_root)
def with_derivatives(equation: GeodesicEquation, nodes: Array, start: Array, end: Array) -> Array:
    """Return solved `nodes` unchanged, with their derivatives in the geometry and the two ends."""
    return nodes


def squared_length(equation: GeodesicEquation, nodes: Array) -> Array:
    """Return the squared length of a Levi-Civita geodesic, which is its constant squared speed."""
    x, v = nodes[SEGMENTS // 2]
    return jnp.sum(v[:, None] * equation.metric(x) * v)
