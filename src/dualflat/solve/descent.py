"""The choice of method for `minimize`: Newton-CG, and an interior-point method where that fails.

On a constrained domain, Newton-CG runs as mirror descent. Its steps are cheap, but it sees the
domain through dual coordinates. It is slow where the potential's curvature is far from the loss's,
as near a singular matrix. And a minimum on the boundary lies at infinity in those coordinates, so
it can look like no minimum at all. The interior-point method works on the primal positions, and has
neither weakness.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.numerics.control import is_concrete, is_tracing
from dualflat.numerics.domains import VECTOR
from dualflat.numerics.linalg import epsilon, generic
from dualflat.numerics.tolerances import rounding_tolerance
from dualflat.solve.certificate.rays import MARGIN
from dualflat.solve.driver import Run, check_max_steps, solve
from dualflat.solve.implicit import constant
from dualflat.solve.methods.interior_point.method import InteriorPoint
from dualflat.solve.methods.newton_cg.method import NewtonCG
from dualflat.solve.methods.newton_cg.problem import LastPoint, Problem
from dualflat.solve.spaces.mirror import MirrorSpace
from dualflat.solve.spaces.natural import MAX_DENSE_DIMENSION
from dualflat.solve.spaces.primal import InCoordinates, JointPotential, joint_potential
from dualflat.solve.status import Cause, Status, status_of
from dualflat.staging.tracing import kernel

_FIRST_STEPS = 300
"""The steps that each method gets before the other is tried. On generated problems either needs at
most about 200, unless it is stuck. With fewer, runs that are about to converge would be cut off."""
_RUNAWAY_GROWTH = 1e4
"""A position that has grown to this many times the start's size has really run away. A larger value
spends an interior-point run on more of the problems that have no minimum."""


class Attempt(NamedTuple):
    """One method's run on a problem."""

    problem: Problem
    """The problem in the space and the coordinates of the method that ran."""
    run: Run
    end: LastPoint
    positions: list[Array]
    """The flattened parameters after each step, if they were asked for."""


def descend(
    problem: Problem, start: Array, *, max_steps: int, progress: bool, throw: bool, iterates: bool
) -> Attempt:
    """Minimise a problem, and return the attempt whose verdict stands.

    Each attempt begins at the start, and obeys `max_steps`. Under `jit` only the first method runs,
    since every call would otherwise have to compile both.
    """
    attempt = partial(_attempt, progress=progress, throw=throw, iterates=iterates)
    space, max_steps = problem.space, check_max_steps(max_steps)
    is_eager = is_concrete(constant((problem, start))) and not is_tracing()
    if not (is_eager and isinstance(space, MirrorSpace) and start.size <= MAX_DENSE_DIMENSION):
        return attempt(problem, start, max_steps)

    first_steps = min(max_steps, _FIRST_STEPS)
    first = attempt(problem, start, first_steps)
    is_slow = first.run.cause == Cause.MAX_STEPS and first_steps < max_steps
    if not (is_slow or _is_imprecise(first, space) or _may_be_on_edge(first, space)):
        return first

    primal, point = JointPotential(space).space("straight", None, None)
    second = attempt(replace(problem, space=primal), point, first_steps)
    gap = _gap(constant(problem), second.end.position)
    second = second._replace(end=second.end._replace(gap=gap))
    if _is_decisive(second, first):
        return second
    return attempt(problem, start, max_steps) if is_slow else first


def _attempt(
    problem: Problem, start: Array, max_steps: int, progress: bool, throw: bool, iterates: bool
) -> Attempt:
    """Run the interior-point method if the problem's space is primal, and otherwise Newton-CG."""
    joint = joint_potential(problem.space)
    if joint is not None:
        problem = replace(problem, function=InCoordinates(problem.function, joint))
    method = (NewtonCG if joint is None else InteriorPoint)(constant(problem))
    positions: list[Array] = []

    def observe(state: Any) -> None:
        positions.append(method.last_point(Run(state, Cause.NONE, 0, None)).position)  # type: ignore[arg-type]

    options: Any = {"progress": progress, "throw": throw, "observe": observe if iterates else None}
    run, _ = solve(method, constant(start), max_steps=max_steps, **options)
    return Attempt(problem, run, method.last_point(run), positions)


def _is_imprecise(first: Attempt, space: MirrorSpace) -> bool:
    """Return whether rounding ended mirror descent early, with no duality gap to say how early."""
    has_matrices = any(potential.domain.ndim == 2 for potential in space.potentials)
    is_suspect = has_matrices and first.run.cause == Cause.NONE and first.end.gap == float("inf")
    loses_digits = is_suspect and _loses_digits(constant(first.problem), first.run.state.last.point)
    return bool(loses_digits or first.run.cause == Cause.ROUNDING)


@kernel
def _loses_digits(problem: Problem, point: Array) -> Array:
    """Return whether the mirror map loses half the digits, as near a singular matrix."""
    nudged = point * (1 + 2 * epsilon(point) * generic(point.shape, point.dtype))
    x, other = jax.lax.map(problem.space.position, jnp.stack([point, nudged]))
    return abs(other - x).max() > rounding_tolerance(x) * abs(x).max()


def _may_be_on_edge(first: Attempt, space: MirrorSpace) -> bool:
    """Return whether mirror descent found no minimum, though only its dual point has run away."""
    has_edge = any(potential.domain is not VECTOR for potential in space.potentials)
    reached, start = (
        np.abs(np.asarray(a)).max() for a in (first.end.position, constant(space.inside))
    )
    is_near = reached <= _RUNAWAY_GROWTH * start
    return bool(has_edge and is_near and status_of(first.run.cause) == Status.NO_OPTIMUM)


def _is_decisive(second: Attempt, first: Attempt) -> bool:
    """Return whether the interior-point run has a verdict that the first run does not refute."""
    (state, cause, *_), gap, tolerance = second.run, second.end.gap, second.problem.tolerance
    if cause != Cause.NONE:
        is_endless = status_of(cause) == Status.NO_OPTIMUM and gap == float("inf")
        return bool(is_endless or cause == Cause.INTERRUPTED)
    is_as_low = state.loss <= first.run.state.loss + MARGIN * (state.noise + state.centre.gap)
    return bool(is_as_low and (tolerance is None or not tolerance < gap < float("inf")))


@kernel
def _gap(problem: Problem, position: Array) -> Array:
    """Return the Frank-Wolfe duality gap at a primal position, in a `MirrorSpace`."""
    space: Any = problem.space
    return space.gap(position, jax.grad(problem.function)(position))
