"""Scaling a table to its margins in the log domain, where no entry can underflow.

Sinkhorn's sweeps alone slow down without limit as the entries move apart. So each is followed by a
damped Newton step, and the logarithms are scaled up to their size in stages (ε-scaling).

A margin has the table's axes, of length 1 where it sums. A *shift* holds a number for each entry of
each margin, which is added to the logarithms of the cells that this entry sums.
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
_FIRST_STEPS = 20  # What a try at the full size may take. Each smaller one gets as many more.
_MAX_DENSE = 4096  # Constraints. With more, Newton's step comes from conjugate gradients.
_REACH = 16  # About how far one step may move a logarithm that nothing else holds.


def margin_tolerance(table: Array) -> float:
    return epsilon(table) ** 0.8


def sum_like(table: Array, margin: Array) -> Array:
    return table.sum(_summed_axes(margin), keepdims=True)


def _summed_axes(margin: Array) -> tuple[int, ...]:
    return tuple(axis for axis, length in enumerate(margin.shape) if length == 1)


class _Annealing(NamedTuple):
    logs: Array
    level: Array
    """The logarithms that were given are divided by 4 to this power."""
    deepest: Array
    is_met: Array
    has_failed: Array


@lazy_jit
def scale_logs(given: Array, targets: list[Array]) -> tuple[Array, Array]:
    """The logarithms of the scaled table, and whether it has the margins."""
    given = _sweep(given, targets)
    spread = jnp.max(jnp.where(jnp.isfinite(given), jnp.abs(given), 0))

    def advance(now: _Annealing) -> _Annealing:
        # Levels go down until one is easy, and then back up. Starting from the lowest would lose
        # the ordinary entries beside a huge one that only forbids its cell.
        level = jnp.where(now.is_met, now.level - 1, now.level + 3)
        factor = jnp.ldexp(jnp.ones_like(spread), -2 * level)
        is_last_chance = now.is_met | ~(spread * factor > 1)
        steps = jnp.where(is_last_chance, _MAX_STEPS, _FIRST_STEPS * (1 + level // 3))
        start = jnp.where(now.is_met, 4 * now.logs, factor * given)
        logs, is_met = _balance(start, targets, jnp.minimum(steps, _MAX_STEPS))
        return _Annealing(
            logs, level, jnp.maximum(level, now.deepest), is_met, is_last_chance & ~is_met
        )

    def unfinished(now: _Annealing) -> Array:
        return ~now.has_failed & ~(now.is_met & (now.level == 0))

    no = jnp.array(False)
    last = jax.lax.while_loop(
        unfinished, advance, _Annealing(given, jnp.int32(-3), jnp.int32(0), no, no)
    )
    # Each stage has magnified the rounding, which must stay near that of the entries in use.
    used = jnp.max(jnp.where(jnp.exp(last.logs) > 0, jnp.abs(given), 0))
    return last.logs, last.is_met & (jnp.ldexp(1 + used, 20 - 2 * last.deepest) > 1)


def _log_sums(logs: Array, target: Array) -> Array:
    axes = _summed_axes(target)
    moved = jnp.moveaxis(logs, axes, tuple(range(len(axes))))
    return log_sum(moved.reshape(-1, target.size)).reshape(target.shape)


def _sweep(logs: Array, targets: list[Array]) -> Array:
    for target in targets:
        # The top goes first, since a huge logarithm would swallow the rest of the change.
        top = logs.max(_summed_axes(target), keepdims=True)
        logs -= jnp.where(top > -jnp.inf, top, 0)
        logs += jnp.log(target) - jnp.where(top > -jnp.inf, _log_sums(logs, target), 0)
    return logs


def _balance(logs: Array, targets: list[Array], max_steps: Array) -> tuple[Array, Array]:
    wanted = ravel_pytree(targets)[0]
    # A logarithm holds fewer of its number's digits the larger it is.
    tolerance = margin_tolerance(logs) + 2 * epsilon(logs) * jnp.abs(jnp.log(or_one(wanted)))

    def advance(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        logs = _sweep(carry[0], targets)
        shortfall = wanted - _sums(jnp.exp(logs), targets)
        is_met = (jnp.abs(shortfall) <= tolerance * wanted).all()
        return select(is_met, logs, _newton_step(logs, targets, shortfall)), is_met, carry[2] + 1

    first = logs, jnp.array(False), jnp.int32(0)
    return jax.lax.while_loop(lambda c: ~c[1] & (c[2] < max_steps), advance, first)[:2]


def _sums(table: Array, targets: list[Array]) -> Array:
    return ravel_pytree([sum_like(table, target) for target in targets])[0]


def _on_cells(shift: Array, targets: list[Array]) -> Array:
    return reduce(jnp.add, ravel_pytree(targets)[1](shift))


def _newton_step(logs: Array, targets: list[Array], shortfall: Array) -> Array:
    """Return Newton's step on the dual, Σ exp(logs + shift) − shift · targets.

    Its ridge follows the error.
    """
    table, wanted = jnp.exp(logs), or_one(ravel_pytree(targets)[0])
    unit, error = jnp.sqrt(wanted), jnp.abs(shortfall / wanted).max()
    ridge = error / _REACH + 16 * epsilon(logs)
    if wanted.size <= _MAX_DENSE:
        scaled = _ridge_solver(_hessian(table, targets, unit), ridge)(shortfall / unit)
    else:
        scaled = conjugate_gradient(
            lambda v: _sums(table * _on_cells(v / unit, targets), targets) / unit + ridge * v,
            shortfall / unit,
            lambda v: v,
            tolerance=1e-2,
            max_steps=_MAX_STEPS,
        ).solution
    change = jnp.broadcast_to(_on_cells(scaled / unit, targets), logs.shape)
    zero = jnp.zeros_like(error)
    decrease = matmul(scaled / unit, shortfall)

    def along(time: Array) -> Probe:
        # The loss is lost to rounding long before its slope is, so the slope alone leads.
        step = time * change
        gain = jnp.where(step < 1, table * jnp.expm1(step), jnp.exp(logs + step) - table)
        return Probe(time, time, zero, jnp.sum(gain * change) - decrease)

    here = Probe(zero, zero, zero, -decrease)
    time = line_search(along, here, noise=zero, flatness=0.5, limit=64, wanted=decrease > 0).time
    return jnp.where(time > 0, logs + time * change, logs)


def _hessian(table: Array, targets: list[Array], unit: Array) -> Array:
    """Return the dual's Hessian, in the given units. Each block is a joint margin of the table."""
    places = ravel_pytree(jax.tree.map(lambda a: jnp.zeros(a.shape, int), targets))[1]
    upper = jnp.zeros((unit.size, unit.size), table.dtype)
    for rows, columns in combinations(places(jnp.arange(unit.size)), 2):
        rows, columns = jnp.broadcast_arrays(rows, columns)
        upper = upper.at[rows, columns].add(sum_like(table, rows))
    return (upper + upper.T + jnp.diag(_sums(table, targets))) / unit / unit[:, None]


def _ridge_solver(matrix: Array, ridge: Array | float) -> Callable[[Array], Array]:
    return cholesky_solver(matrix + ridge * jnp.eye(len(matrix), dtype=matrix.dtype))


def change_of_logs(table: Array, targets: list[Array], direct: Array, moves: list[Array]) -> Array:
    """The derivative of a scaled table's logarithms, given those of its input's and its margins."""
    unit = jnp.sqrt(or_one(ravel_pytree(targets)[0]))
    check_size(unit.size, unit.size, "The Hessian", "So many margins cannot be differentiated.")
    hessian = _hessian(table, targets, unit)
    solve = _ridge_solver(hessian, rank_tolerance(table))
    shortfall = (ravel_pytree(moves)[0] - _sums(table * direct, targets)) / unit
    # Margins share their total. Solving twice leaves out any change that breaks this.
    return direct + _on_cells(solve(matmul(hessian, solve(shortfall))) / unit, targets)
