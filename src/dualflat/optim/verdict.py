"""Judging a point where the steps have ended: an optimum, a saddle, or a road without end.

A small natural gradient proves little. It is also small at a saddle, on a plateau and far along
the way to an optimum at infinity. So the loss itself is sampled around the point.
"""

from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.metrics import DenseMetric, Inverse
from dualflat.metrics.base import MAX_FRAME_DIMENSION
from dualflat.numerics.control import select
from dualflat.numerics.linalg import epsilon, generic, matmul, or_one
from dualflat.optim.objective import Local, Objective
from dualflat.optim.state import State, Status, resume

_MAX_RESTARTS = 10


class Cause(IntEnum):
    """Why there is no optimum."""

    NONE = 0
    RUNAWAY = 1
    """The loss keeps falling as parameters go to infinity."""
    BOUNDARY = 2
    """The loss keeps falling up to the edge of its domain."""
    COLLAPSE = 3
    """The model reproduces data exactly, and its spread goes to zero."""


class Verdict(NamedTuple):
    inverse: Inverse
    cause: Array
    escape: Array
    """Each parameter's signed share in the direction along which the loss keeps falling."""


@jax.jit
def screen(objective: Objective, status: Array, local: Local) -> tuple[Verdict, Array, Array]:
    """The cheap verdict on a point where the metric is a matrix, and two doubts about it.

    The first is raised unless the loss rises like a bowl around the point and Cholesky is accurate.
    The second, milder one is that the metric is not the Hessian, so the point could be a saddle.
    """
    assert isinstance(local.metric, DenseMetric)
    point, noise, frame = local.point, local.noise, local.metric.frame()
    variances = jnp.sum(frame**2, axis=1)
    conditioned = jnp.max(variances * local.metric.diagonal()) < epsilon(point) ** -0.5

    # One direction serves for all: it has a part along each axis of the metric.
    radius2 = jnp.maximum(jnp.sqrt(noise) * local.unit, 1e3 * noise)
    direction = generic(point.shape, point.dtype)
    reach = matmul(frame, direction) * jnp.sqrt(radius2 / jnp.sum(direction**2))
    ahead, behind = jax.lax.map(objective.loss, point + jnp.stack([reach, -reach])) - local.loss
    curvature = (ahead + behind) / radius2
    bowl = (jnp.abs(ahead - behind) < (ahead + behind) / 4) & (curvature < 1e3)
    resolved = (noise < 1e-3 * local.unit**2) | _is_exact(local)
    is_hessian = jnp.abs(curvature - 1) < 10 * noise / radius2

    inverse = Inverse(variances, frame, jnp.int32(point.size), jnp.zeros(point.shape, bool))
    verdict = Verdict(inverse, jnp.int32(Cause.NONE), jnp.zeros_like(point))
    converged = status == Status.CONVERGED
    doubtful = jnp.where(converged, ~(conditioned & bowl & resolved), status == Status.STALLED)
    return verdict, doubtful, converged & ~(doubtful | is_hessian | _is_exact(local))


@jax.jit
def is_saddle(objective: Objective, point: Array, frame: Array) -> Array:
    """Whether the Hessian fails to be positive definite."""
    lower = jax.lax.linalg.cholesky(objective.hessian(point, frame), symmetrize_input=False)
    return jnp.isnan(lower[-1, -1])


@jax.jit
def judge(objective: Objective, state: State, local: Local) -> tuple[State, Verdict]:
    """The thorough verdict. If it finds a way down, the state that it returns is running again."""
    point, norms = local.point, local.metric.norms()
    inverse = local.metric.invert()
    inverse = inverse._replace(rank=inverse.rank.astype(jnp.int32))
    scale = or_one(state.peak_norms)
    threshold = 1e3 * local.noise
    travel = point - state.anchor

    weakest, newton_gain = _examine_hessian(objective, local, scale)
    solve = local.metric.factorize(scale)(epsilon(point) ** (2 / 3))
    candidates = jnp.stack([travel, point, generic(point.shape, point.dtype) / scale])
    costless = jax.vmap(lambda d: d - solve(local.metric.mv(d)))(candidates)
    natural = -local.metric.solve(local.gradient)
    directions = jnp.concatenate([costless, jnp.stack([travel, natural, weakest])])
    directions = jnp.concatenate([directions, -directions])
    reach = 16 * or_one(jnp.linalg.norm(scale * point) + jnp.linalg.norm(scale * travel))
    directions *= reach / or_one(jnp.linalg.norm(scale * directions, axis=1, keepdims=True))
    rays = jax.lax.map(lambda d: _follow(objective, local, d, threshold), directions)

    falls = rays.change < -threshold
    flat = ~(jnp.abs(rays.change) > threshold)
    endless = flat & jnp.roll(~flat & ~(rays.far_change < 1e3 * threshold), len(directions) // 2)
    endless |= rays.far_change < -1e3 * (local.magnitude + threshold)
    ray = jnp.argmax(endless)
    at_edge = flat[ray] & (rays.time[ray] < 1e-4)

    # A curved valley defeats straight rays, but shows as growth that gains nothing.
    drifting = (jnp.abs(point) > 30 * jnp.abs(state.anchor)) & (state.anchor != 0)
    drifting &= norms * jnp.abs(travel) > local.unit
    drifting &= (state.status != Status.CONVERGED) | inverse.unidentified

    sharpened = norms > 1e3 * or_one(state.first_norms)
    overflowing = norms.max() > jnp.finfo(point.dtype).max ** 0.45
    collapsed = sharpened.any() & ((objective.blur(point) > 1e-2) | overflowing)

    judged = (state.status == Status.CONVERGED) | (state.status == Status.STALLED)
    open_question = judged & ~_is_exact(local)
    escapes = open_question & falls.any() & ~collapsed & ~(endless & falls).any()
    cause = jnp.select(
        [
            ~open_question | escapes,
            collapsed,
            endless.any() & at_edge,
            endless.any() | drifting.any(),
        ],
        [Cause.NONE, Cause.COLLAPSE, Cause.BOUNDARY, Cause.RUNAWAY],
        Cause.NONE,
    ).astype(jnp.int32)
    escape = jnp.where(endless.any(), scale * directions[ray], drifting * jnp.sign(travel))
    stationary = judged & (
        ~open_question | (newton_gain < jnp.maximum(1e-8 * local.unit**2, threshold))
    )
    status = jnp.select(
        [cause != Cause.NONE, stationary], [Status.NO_OPTIMUM, Status.CONVERGED], state.status
    )

    best = jnp.argmin(jnp.where(falls, rays.change, 0))
    resumed = resume(state, point + rays.time[best] * directions[best])
    ended = state._replace(status=jnp.where(escapes, Status.STALLED, status).astype(jnp.int32))
    state = select(escapes & (state.restarts < _MAX_RESTARTS), resumed, ended)
    return state, Verdict(inverse, cause, escape / or_one(jnp.abs(escape).max()))


def _is_exact(local: Local) -> Array:
    """Whether a loss that cannot be negative is zero to rounding, and not through underflow."""
    alive = local.metric.norms().max() > jnp.finfo(local.point.dtype).tiny ** 0.4
    return alive & (local.magnitude <= 1e3 * local.noise) & (local.unit**2 <= 1e4 * local.noise)


def _examine_hessian(objective: Objective, local: Local, scale: Array) -> tuple[Array, Array]:
    """The direction of least curvature, and what a Newton step would gain if that is positive."""
    size, dtype = local.point.size, local.point.dtype
    complete = size <= MAX_FRAME_DIMENSION and not objective.is_wide or size <= 64
    frame = (jnp.eye(size, dtype=dtype) if complete else generic((size, 64), dtype)) / scale[
        :, None
    ]
    values, axes = jnp.linalg.eigh(objective.hessian(local.point, frame))
    floor = epsilon(values) ** 0.75 * jnp.abs(values).max()
    slopes = matmul(matmul(local.gradient, frame), axes)
    gain = jnp.sum(slopes**2 / jnp.maximum(values, floor * 1e-4))
    return jnp.nan_to_num(matmul(frame, axes[:, 0])), jnp.where(complete, gain, jnp.inf)


class _Ray(NamedTuple):
    time: Array
    """Where the loss first departs from its value or leaves its domain, or 1 if it never does."""
    change: Array
    far_change: Array
    """At the end of the ray."""


def _follow(objective: Objective, local: Local, direction: Array, threshold: Array) -> _Ray:
    """Bisect the logarithm of the time, to find what the loss does first along a direction."""

    def bisect(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        turns, low, high, change, far_change, _ = carry
        middle = jnp.where(turns == 0, high, (low + high) / 2)
        here = objective.loss(local.point + jnp.exp(middle) * direction) - local.loss
        departed = ~(jnp.abs(here) <= threshold)
        done = (turns == 60) | jnp.where(departed, jnp.abs(here) < 1e3 * threshold, turns == 0)
        return (
            turns + 1,
            jnp.where(departed, low, middle),
            jnp.where(departed, middle, high),
            jnp.where(departed, here, change),
            jnp.where(turns == 0, here, far_change),
            done,
        )

    zero = jnp.zeros_like(local.loss)
    first = (jnp.int32(0), zero + 2 * jnp.log(epsilon(zero)), zero, zero, zero, jnp.array(False))
    _, _, high, change, far_change, _ = jax.lax.while_loop(lambda c: ~c[-1], bisect, first)
    return _Ray(jnp.exp(high), jnp.where(change == jnp.inf, jnp.nan, change), far_change)
