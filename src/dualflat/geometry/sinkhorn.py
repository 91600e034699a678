"""Sinkhorn's algorithm in the log domain, where no entry of the table can underflow.

Sinkhorn's sweeps alone slow down without limit as the entries move apart. So each sweep is followed
by a damped Newton step on the dual problem. If that is still slow, the logarithms are first shrunk,
and then restored to their size in stages, which is known as ε-scaling.

A *target* is a required margin. It has all the table's axes, with the length 1 where it sums. A
*shift* is a dual variable: a number for each entry of each target, which is added to the logarithms
of the cells that this entry sums.
"""

from collections.abc import Callable
from functools import reduce
from itertools import combinations
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from dualflat.execution.policy import lazy_jit
from dualflat.numerics.control import select
from dualflat.numerics.errors import check_size
from dualflat.numerics.krylov import conjugate_gradient
from dualflat.numerics.linalg import cholesky_solver, epsilon, matmul, or_one
from dualflat.numerics.line_search import Probe, line_search
from dualflat.numerics.tails import log_sum
from dualflat.numerics.tolerances import rank_tolerance

_MAX_STEPS = 200
"""The most Newton steps at one level, and the most conjugate gradient steps within each."""
_FIRST_STEPS = 20
"""The Newton steps that the unshrunk problem gets, and the extra steps for each easier level.
With fewer, easy problems would be annealed needlessly. With more, hard ones would start late."""
_MAX_DENSE = 4096
"""The most constraints whose Hessian is factorised. Beyond, conjugate gradients save its memory."""
_MAX_LOG_STEP = 16
"""Roughly the most that one damped step moves a logarithm in a direction without curvature."""


def margin_tolerance(table: Array) -> float:
    """Return the relative error at which a margin is met. It is a little above rounding."""
    return epsilon(table) ** 0.8


def sum_like(table: Array, margin: Array) -> Array:
    """Return the table's sums over the axes along which `margin` has the length 1."""
    return table.sum(_summed_axes(margin), keepdims=True)


def _summed_axes(margin: Array) -> tuple[int, ...]:
    return tuple(axis for axis, length in enumerate(margin.shape) if length == 1)


class _Annealing(NamedTuple):
    """The state of ε-scaling."""

    logs: Array
    level: Array
    """The given logarithms are divided by 4 to this power. A higher level is an easier problem."""
    highest_level: Array
    is_met: Array
    """Whether `logs` has the margins, at this level."""
    has_failed: Array


@lazy_jit
def scale_logs(given: Array, targets: list[Array]) -> tuple[Array, Array]:
    """Return the logarithms of the table after scaling it, and whether it has the margins."""
    given = _sweep(given, targets)
    spread = jnp.max(jnp.where(jnp.isfinite(given), jnp.abs(given), 0))

    def advance(now: _Annealing) -> _Annealing:
        # The level rises by 3 until one is solved, and then falls by 1 back to 0. Starting from the
        # easiest would round away ordinary entries if one is hugely negative, to forbid its cell.
        level = jnp.where(now.is_met, now.level - 1, now.level + 3)
        factor = jnp.ldexp(jnp.ones_like(spread), -2 * level)
        is_last_chance = now.is_met | ~(spread * factor > 1)
        steps = jnp.where(is_last_chance, _MAX_STEPS, _FIRST_STEPS * (1 + level // 3))
        start = jnp.where(now.is_met, 4 * now.logs, factor * given)
        logs, is_met = _solve_level(start, targets, jnp.minimum(steps, _MAX_STEPS))
        return _Annealing(
            logs, level, jnp.maximum(level, now.highest_level), is_met, is_last_chance & ~is_met
        )

    def unfinished(now: _Annealing) -> Array:
        return ~now.has_failed & ~(now.is_met & (now.level == 0))

    no = jnp.array(False)
    last = jax.lax.while_loop(
        unfinished, advance, _Annealing(given, jnp.int32(-3), jnp.int32(0), no, no)
    )
    # Each level has magnified the rounding by 4. In all, it may reach 2²⁰ times the rounding of the
    # given logarithms in the cells that end up with mass.
    used = jnp.max(jnp.where(jnp.exp(last.logs) > 0, jnp.abs(given), 0))
    return last.logs, last.is_met & (jnp.ldexp(1 + used, 20 - 2 * last.highest_level) > 1)


def _log_sums(logs: Array, target: Array) -> Array:
    """Return the logarithm of `sum_like(exp(logs), target)`, without underflow."""
    axes = _summed_axes(target)
    moved = jnp.moveaxis(logs, axes, tuple(range(len(axes))))
    return log_sum(moved.reshape(-1, target.size)).reshape(target.shape)


def _sweep(logs: Array, targets: list[Array]) -> Array:
    """Return the logarithms after one Sinkhorn sweep, which rescales to each margin in turn."""
    for target in targets:
        # The largest is subtracted first, since a huge logarithm would swallow the rest.
        largest = logs.max(_summed_axes(target), keepdims=True)
        logs -= jnp.where(largest > -jnp.inf, largest, 0)
        logs += jnp.log(target) - jnp.where(largest > -jnp.inf, _log_sums(logs, target), 0)
    return logs


def _solve_level(logs: Array, targets: list[Array], max_steps: Array) -> tuple[Array, Array]:
    """Alternate sweeps and Newton steps. Return the logarithms, and whether the margins are met."""
    wanted = ravel_pytree(targets)[0]
    # A logarithm holds fewer of its number's digits the larger it is.
    tolerance = margin_tolerance(logs) + 2 * epsilon(logs) * jnp.abs(jnp.log(or_one(wanted)))

    def advance(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        logs = _sweep(carry[0], targets)
        shortfall = wanted - _margin_vector(jnp.exp(logs), targets)
        is_met = (jnp.abs(shortfall) <= tolerance * wanted).all()
        return select(is_met, logs, _newton_step(logs, targets, shortfall)), is_met, carry[2] + 1

    first = logs, jnp.array(False), jnp.int32(0)
    return jax.lax.while_loop(lambda c: ~c[1] & (c[2] < max_steps), advance, first)[:2]


def _margin_vector(table: Array, targets: list[Array]) -> Array:
    """Return all the table's margins, concatenated into one vector."""
    return ravel_pytree([sum_like(table, target) for target in targets])[0]


def _spread_over_cells(shift: Array, targets: list[Array]) -> Array:
    """Return what a shift adds to the logarithm of each cell. It transposes `_margin_vector`."""
    return reduce(jnp.add, ravel_pytree(targets)[1](shift))


def _newton_step(logs: Array, targets: list[Array], shortfall: Array) -> Array:
    """Return the logarithms after a Newton step on the dual Σ exp(logs + shift) − shift·targets.

    `shortfall` is the targets less the present margins. The step is damped by a ridge in proportion
    to that error, as in Levenberg–Marquardt, and its length comes from a line search.
    """
    table, wanted = jnp.exp(logs), or_one(ravel_pytree(targets)[0])
    scale, error = jnp.sqrt(wanted), jnp.abs(shortfall / wanted).max()
    ridge = error / _MAX_LOG_STEP + 16 * epsilon(logs)
    if wanted.size <= _MAX_DENSE:
        scaled = _ridge_solver(_hessian(table, targets, scale), ridge)(shortfall / scale)
    else:
        scaled = conjugate_gradient(
            lambda v: (
                _margin_vector(table * _spread_over_cells(v / scale, targets), targets) / scale
                + ridge * v
            ),
            shortfall / scale,
            lambda v: v,
            tolerance=1e-2,
            max_steps=_MAX_STEPS,
        ).solution
    change = jnp.broadcast_to(_spread_over_cells(scaled / scale, targets), logs.shape)
    zero = jnp.zeros_like(error)
    decrease = matmul(scaled / scale, shortfall)

    def along(time: Array) -> Probe:
        # The objective is lost to rounding long before its slope is, so only the slope is given.
        step = time * change
        gain = jnp.where(step < 1, table * jnp.expm1(step), jnp.exp(logs + step) - table)
        return Probe(time, time, zero, jnp.sum(gain * change) - decrease)

    here = Probe(zero, zero, zero, -decrease)
    time = line_search(along, here, noise=zero, flatness=0.5, limit=64, wanted=decrease > 0).time
    return jnp.where(time > 0, logs + time * change, logs)


def _hessian(table: Array, targets: list[Array], scale: Array) -> Array:
    """Return the dual's Hessian, divided by `scale` on both sides. Each block is a joint margin."""
    places = ravel_pytree(jax.tree.map(lambda a: jnp.zeros(a.shape, int), targets))[1]
    upper = jnp.zeros((scale.size, scale.size), table.dtype)
    for rows, columns in combinations(places(jnp.arange(scale.size)), 2):
        rows, columns = jnp.broadcast_arrays(rows, columns)
        upper = upper.at[rows, columns].add(sum_like(table, rows))
    return (upper + upper.T + jnp.diag(_margin_vector(table, targets))) / scale / scale[:, None]


def _ridge_solver(matrix: Array, ridge: Array | float) -> Callable[[Array], Array]:
    return cholesky_solver(matrix + ridge * jnp.eye(len(matrix), dtype=matrix.dtype))


def tangent_of_logs(
    table: Array, targets: list[Array], input_change: Array, target_changes: list[Array]
) -> Array:
    """Return the change of a scaled table's logarithms, by implicit differentiation.

    Args:
        table: The scaled table.
        targets: Its margins.
        input_change: The change of the logarithms of the table before scaling.
        target_changes: The change of each margin.
    """
    scale = jnp.sqrt(or_one(ravel_pytree(targets)[0]))
    check_size(scale.size, scale.size, "The Hessian", "So many margins cannot be differentiated.")
    hessian = _hessian(table, targets, scale)
    solve = _ridge_solver(hessian, rank_tolerance(table))
    shortfall = (
        ravel_pytree(target_changes)[0] - _margin_vector(table * input_change, targets)
    ) / scale
    # Margins share their total, so the Hessian H is singular. Solving with the ridge twice, around
    # a product with H, acts as its pseudo-inverse, and drops any change that breaks that equality.
    return input_change + _spread_over_cells(
        solve(matmul(hessian, solve(shortfall))) / scale, targets
    )
