"""Newton's method for small smooth problems, with derivatives by the implicit function theorem.

`solve_gradient` inverts the gradient of a convex function, as a Legendre transform needs.
`invert_power_law` and `invert_by` solve batches of small equations, such as that for a gamma's
shape. Unlike the solvers in `solve`, these compile quickly and nest inside other computations.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.numerics.derivatives import Map, slope
from dualflat.numerics.domains import poison
from dualflat.numerics.errors import check_size
from dualflat.numerics.linalg import (
    epsilon,
    generic,
    matmul,
    scaled_eigh,
)
from dualflat.numerics.line_search import Probe, line_search
from dualflat.numerics.tolerances import acceptance_tolerance

_MAX_STEPS = 300


class NewtonStatus(IntEnum):
    """The outcome of `solve_gradient`."""

    SOLVED = 0
    BAD_START = 1
    NOT_CONVEX = 2
    UNREACHABLE = 3
    """The target lies outside the range of the gradient, or within rounding of its edge."""


def solve_gradient(
    f: Map, target: Array, start: Array, *, convex: bool = True
) -> tuple[Array, Array]:
    """Solve ∇f(x) = target by minimising f(x) − target·x, and return x and the `NewtonStatus`.

    The method is damped Newton with a line search. x is NaN unless it is solved. f may be NaN or
    infinite outside its domain, and constant along some directions. If `convex`, clearly negative
    curvature ends the search as `NOT_CONVEX`.
    """
    check_size(start.size, start.size, "The Hessian", "Newton's method needs a smaller problem.")
    f = jax.jit(partial(f))  # So that it is traced and differentiated only once.

    def solve_linear(hessian: Map, v: Array) -> Array:
        """Solve with the Hessian for the implicit derivative, with 1 for its zero eigenvalues."""
        matrix = jax.jacfwd(hessian)(v)
        curvature = _decompose(jax.lax.stop_gradient(matrix))
        null, scale = curvature.axes * curvature.is_flat, curvature.scale
        definite = matrix / scale / scale[:, None] + matmul(null, null.T)
        return jnp.linalg.solve(definite, v / scale) / scale

    x, outcome = jax.lax.custom_root(
        lambda x: jax.grad(f)(x) - target,
        start,
        lambda _, start: _iterate(f, target, start, convex),
        solve_linear,
        has_aux=True,
    )
    return poison(x, outcome == NewtonStatus.SOLVED), outcome


class _Curvature(NamedTuple):
    """A Hessian as diag(scale) axes diag(values) axesᵀ diag(scale), with the values made positive.

    `is_flat` marks the values at rounding level. `is_concave` says that one was clearly negative.
    """

    values: Array
    axes: Array
    scale: Array
    is_flat: Array
    is_concave: Array

    @property
    def frame(self) -> Array:
        """Return the matrix F for which F Fᵀ is the inverse of this Hessian."""
        return self.axes / jnp.sqrt(self.values) / self.scale[:, None]


def _decompose(hessian: Array) -> _Curvature:
    values, axes, scale = scaled_eigh(hessian)
    eps = epsilon(hessian)
    floor = 16 * len(values) * eps
    is_concave = values[0] < -(eps**0.25)
    return _Curvature(jnp.maximum(jnp.abs(values), floor), axes, scale, values < floor, is_concave)


class _Iterate(NamedTuple):
    """The state of Newton's method.

    Attributes:
        decrement: The last step's Newton decrement, √(gᵀ H⁻¹ g) for the gradient g and Hessian H.
        flat_at_start: How many directions had no curvature at the start.
        outcome: A `NewtonStatus`, or −1 while running. As a float, it has an ordinary tangent.
        probe: Zero until x seems to be the solution, and then a small step that tests it.
        is_probing: Whether the next iteration is that test.
    """

    x: Array
    steps: Array
    decrement: Array
    flat_at_start: Array
    outcome: Array
    hessian: Array
    probe: Array
    is_probing: Array


def _iterate(f: Map, target: Array, start: Array, convex: bool) -> tuple[Array, Array]:
    """Take Newton steps until the gradient's error is rounding, and return x and the outcome.

    A small error does not prove a solution, since exp(x) = 0 has one as x falls. So a last
    iteration takes a further step of the size of that error, and checks that the Hessian hardly
    changes.
    """
    eps, value_and_gradient = epsilon(start), jax.jit(jax.value_and_grad(f))
    zero, blank = jnp.zeros((), start.dtype), jnp.zeros_like(start)

    def step(state: _Iterate) -> _Iterate:
        """Take one Newton step with a line search, or judge the solution if this is the probe."""
        x = state.x
        (value, gradient), push = jax.linearize(value_and_gradient, x + state.probe)
        residual = gradient - target
        hessian = jax.vmap(push)(jnp.eye(len(x), dtype=x.dtype))[1]
        curvature = _decompose(hessian)
        frame, sizes = curvature.frame, jnp.abs(target) + matmul(jnp.abs(hessian), jnp.abs(x))
        # What is left of the residual at rounding level must not steer the step.
        whitened = matmul(residual, frame)
        rounding = jnp.where(curvature.is_flat, 1e3, 1) * (eps * matmul(sizes, jnp.abs(frame)))
        whitened = jnp.where(jnp.abs(whitened) > rounding, whitened, 0)
        direction, decrement = -matmul(frame, whitened), jnp.linalg.norm(whitened)
        noise = eps * (jnp.abs(value) + jnp.sum(sizes * jnp.abs(x)))
        is_close = decrement**2 <= 1e3 * noise

        def along(t: Array) -> Probe:
            there, gradient = value_and_gradient(x + t * direction)
            change = there - value - t * jnp.sum(target * direction)
            return Probe(t, t, change, jnp.sum((gradient - target) * direction))

        # On the way to infinity the residual also rounds to zero. There, the next step or the
        # rounding of the target would change the curvature by a large factor.
        curved_frame = frame * ~curvature.is_flat
        perturbation = 2 * eps * target * jnp.sign(generic(x.shape, x.dtype)) - residual
        relative_change = matmul(curved_frame.T, matmul(hessian - state.hessian, curved_frame))
        is_stable = jnp.abs(relative_change).max() < 0.25

        is_finite = jnp.isfinite(value + residual.sum() + hessian.sum())
        is_concave = curvature.is_concave & convex
        is_stalled = (decrement >= state.decrement) & is_stable
        seems_solved = is_close & ((decrement == 0) | is_stalled)
        stop = seems_solved | ~is_finite | is_concave | state.is_probing
        time = line_search(
            along,
            Probe(zero, zero, zero, -(decrement**2)),
            noise=1e3 * noise,
            flatness=0.1,
            limit=jnp.inf,
            wanted=~stop,
            guess=1 / jnp.maximum(1, decrement),  # The damped Newton step.
            is_cautious=True,
            is_convex=convex,
        ).time
        stop |= (time == 0) | (state.steps == _MAX_STEPS)
        flat_count = curvature.is_flat.sum(dtype=x.dtype)
        flat_at_start = jnp.where(state.steps == 0, flat_count, state.flat_at_start)
        is_regular = is_finite & (flat_count <= flat_at_start) & ~curvature.is_concave
        verdict = jnp.where(is_regular & is_stable, NewtonStatus.SOLVED, NewtonStatus.UNREACHABLE)
        goes_on, is_bad_start = ~stop | (is_regular & is_close), ~is_finite & (state.steps == 0)
        outcome = jnp.select(
            [state.is_probing, goes_on, is_concave, is_bad_start],
            [verdict, -1, NewtonStatus.NOT_CONVEX, NewtonStatus.BAD_START],
            NewtonStatus.UNREACHABLE,
        )
        return _Iterate(
            x=jnp.where(stop, x, x + time * direction),
            steps=state.steps + 1,
            decrement=decrement,
            flat_at_start=flat_at_start,
            outcome=outcome.astype(x.dtype),
            hessian=hessian,
            probe=jnp.where(stop, matmul(curved_frame, matmul(perturbation, curved_frame)), 0),
            is_probing=stop,
        )

    first = _Iterate(start, zero, zero + jnp.inf, zero, zero - 1, jnp.diag(blank), blank, zero > 0)
    last = jax.lax.while_loop(lambda state: state.outcome < 0, step, first)
    return last.x, last.outcome


def invert_power_law(f: Map, target: Array, guess: Array) -> Array:
    """Return the x > 0 with f(x) = target, or NaN, for an elementwise f close to a power of x.

    This is Newton's method on log f against log x, which solves an exact power in one step.
    """

    def step(x: Array, target: Array) -> tuple[Array, Array]:
        error, rate = jax.jvp(lambda x: jnp.log(f(x) / target), (x,), (x,))
        return x * jnp.exp(-error / rate), jnp.abs(error) > acceptance_tolerance(x)

    return invert_by(step, target, guess, lambda x, v: v / slope(f)(x))


class InverseTable:
    """A lookup table whose guess for `invert_power_law` is good enough for one step to finish.

    It interpolates log x against log f(x), and extrapolates linearly beyond the table.
    """

    def __init__(self, f: Callable[[np.ndarray], np.ndarray]):
        self.f = f

    @cached_property
    def _table(self) -> tuple[float, float, np.ndarray]:
        """Return the start and spacing of an even grid in log f, and log x at its points."""
        log_x = np.linspace(-14, 14, 2**17)
        log_f = np.log(self.f(np.exp(log_x)))
        order = np.argsort(log_f)
        grid, spacing = np.linspace(log_f.min(), log_f.max(), 2**14, retstep=True)
        return float(grid[0]), float(spacing), np.interp(grid, log_f[order], log_x[order])

    def __call__(self, target: Array) -> Array:
        first, spacing, log_x = self._table
        place = (jnp.log(target) - first) / spacing
        cell = jnp.clip(place, 0, len(log_x) - 2).astype(int)
        below, above = (jnp.asarray(log_x, target.dtype)[cell + k] for k in (0, 1))
        return jnp.exp(below + (place - cell) * (above - below))


def invert_by(
    step: Callable[[Array, Array], tuple[Array, Array]],
    target: Array,
    guess: Array,
    solve_jacobian: Callable[[Array, Array], Array],
) -> Array:
    """Solve a batch of equations f(x) = target by iterating `step`, with NaN where that fails.

    `step(x, target)` improves them, and flags those that need more steps. `solve_jacobian(x, v)`
    applies the inverse of f's Jacobian. Neither may close over traced values.
    """

    @jax.custom_jvp
    def solve(target: Array, guess: Array) -> Array:
        first = guess, jnp.ones(jax.eval_shape(step, guess, target)[1].shape, bool), 0
        x, unfinished, _ = jax.lax.while_loop(
            lambda carry: carry[1].any() & (carry[2] < 50),
            lambda carry: (*step(carry[0], target), carry[2] + 1),
            first,
        )
        return poison(x, ~unfinished)

    solve.defjvps(lambda tangent, x, *_: solve_jacobian(x, tangent), None)
    return solve(target, jax.lax.stop_gradient(guess))
