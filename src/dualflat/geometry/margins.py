"""Fitting a table to its margins: an e-projection with many sparse constraints."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import combinations
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from numpy.lib.array_utils import normalize_axis_tuple

from dualflat.execution.policy import lazy_jit
from dualflat.geometry.sinkhorn import change_of_logs, margin_tolerance, scale_logs, sum_like
from dualflat.numerics.arrays import Numbers, as_array, as_floats, on_host, to_jax
from dualflat.numerics.control import is_concrete, when
from dualflat.numerics.derivatives import without_slope
from dualflat.numerics.domains import NONNEGATIVE, Domain, poison
from dualflat.numerics.errors import ConvergenceError, DomainError
from dualflat.numerics.frames import axis_labels
from dualflat.numerics.linalg import or_one
from dualflat.numerics.newton import solve_gradient

_MAX_SWEEPS = 1_000
_MAX_NEWTON_ENTRIES = 2 * 10**7  # Cells times constraints.
_LOGARITHM = Domain("finite or -inf", lambda x: x < np.inf)


def fit_margins(
    table: Numbers, margins: Mapping[int | tuple[int, ...], Numbers], *, log: bool = False
) -> Array:
    """The table nearest to `table` in KL whose sums are `margins`. It keeps zeros and odds ratios.

    Each key names the axis or axes that a margin keeps: `{0: row_sums, 1: column_sums}`. The method
    is iterative proportional fitting, with Newton's method if that is slow. A margin with labels is
    put in the order of the table's.

    With `log=True`, `table` and the result are logarithms, and the margins are not. For `table` =
    −cost/ε, the result is the logarithm of Sinkhorn's transport plan, however small ε is.
    """
    if not isinstance(margins, Mapping) or not margins:
        raise TypeError(
            "`margins` must map axes to their sums, as in {0: row_sums, 1: column_sums}."
        )
    given = {"`table`": table}
    given |= {f"`margins[{key}]`": _in_order(a, key, table) for key, a in margins.items()}
    domains = [_LOGARITHM if log else NONNEGATIVE] + [NONNEGATIVE] * len(margins)
    table, *sums = map(Domain.guard, domains, as_floats(given), given)
    targets = [_aligned(a, key, table.shape) for key, a in zip(margins, sums, strict=True)]
    if is_concrete(targets):
        _check_agreement(dict(zip(margins, map(np.asarray, targets), strict=True)))
    else:  # An empty slice has lost the odds by which it would fill.
        targets = [without_slope(a, a == 0) if not is_concrete(a) else a for a in targets]

    fitted, is_feasible, done = _scale(table, targets, log)
    if not is_concrete(done) or done:
        return poison(fitted, done)
    if not is_feasible:
        raise DomainError(
            "The margins are infeasible: no table has them that is positive wherever `table` is, "
            "and zero elsewhere." + " If its zeros come from underflow, use `log=True`." * (not log)
        )
    raise ConvergenceError(
        "The margins were not met. The zeros of `table` may rule them out.", fitted
    )


def _in_order(margin: Numbers, key: int | tuple[int, ...], table: Numbers) -> Numbers:
    """A margin that has labels, as an array in the order of the table's."""
    labels, wanted = axis_labels(margin), axis_labels(table)
    if all(own is None for own in labels):
        return margin
    array = as_array(margin, f"`margins[{key}]`")
    for i, axis in enumerate(normalize_axis_tuple(key, len(np.shape(table)))[:2]):
        own, theirs = labels[i], wanted[axis] if axis < 2 else None
        if own is None or theirs is None or list(own) == list(theirs):
            continue
        places = {label: place for place, label in enumerate(own)}
        if not len(own) == len(places) == len(theirs) or places.keys() != set(theirs):
            raise ValueError(
                f"`margins[{key}]` is labelled {list(own)}, but axis {axis} of `table` is labelled "
                f"{list(theirs)}. Align them, or pass `.to_numpy()` to pair them by position."
            )
        array = array.take([places[label] for label in theirs], i)
    return array


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _scale(table: Array, targets: list[Array], log: bool) -> tuple[Array, Array, Array]:
    """The scaled table, whether the margins may be feasible, and whether they were met."""

    def in_log_domain() -> tuple[Array, Array, Array]:
        logs = table if log else lazy_jit(jnp.log)(table)
        is_feasible = _may_be_feasible(logs, targets)
        logs, done = _when(is_feasible, lambda: scale_logs(logs, targets), (logs, is_feasible))
        return logs if log else lazy_jit(jnp.exp)(logs), is_feasible, done

    if log:
        return in_log_domain()
    fitted, done = _sweep(table, targets)
    return _when(~on_host(done), in_log_domain, (fitted, done, done))


@_scale.defjvp
def _scale_jvp(log: bool, primals: Any, tangents: Any) -> Any:
    (table, targets), (change, moves) = primals, tangents
    fitted, *flags = _scale(table, targets, log)
    if log:
        slope = change_of_logs(jnp.exp(fitted), targets, change, moves)
    else:
        slope = fitted * change_of_logs(fitted, targets, change / or_one(table), moves)
    return (fitted, *flags), (slope, *[np.zeros((), jax.dtypes.float0)] * 2)


def _when(needed: Any, update: Callable[[], Any], otherwise: Any) -> Any:
    return when(np.asarray(needed) if is_concrete(needed) else needed, update, otherwise)


def _may_be_feasible(logs: Array, targets: list[Array]) -> Array:
    """Return whether a table with these zeros may have those margins.

    Only the zeros matter, so the test scales a table of ones. A large one is skipped.
    """
    if logs.size * sum(target.size for target in targets) > _MAX_NEWTON_ENTRIES:
        return to_jax(True)
    ones = to_jax((on_host(logs) > -np.inf).astype(logs.dtype))
    fitted, done = _sweep(ones, targets)
    return _when(~on_host(done), lambda: _has_interior(fitted, targets), done)


def _aligned(margin: Array, key: int | tuple[int, ...], shape: tuple[int, ...]) -> Array:
    """A margin with the table's axes, of length 1 where it sums."""
    axes = normalize_axis_tuple(key, len(shape))
    if margin.shape != (expected := tuple(shape[axis] for axis in axes)):
        raise ValueError(f"`margins[{key}]` must have shape {expected}, got {margin.shape}.")
    kept = [length if axis in axes else 1 for axis, length in enumerate(shape)]
    return jnp.transpose(margin, np.argsort(axes).tolist()).reshape(kept)


def _check_agreement(targets: dict) -> None:
    for (first, a), (second, b) in combinations(targets.items(), 2):
        one, other = sum_like(a, b), sum_like(b, a)
        if not np.allclose(one, other, rtol=margin_tolerance(a) / 4, atol=0):
            raise DomainError(
                f"`margins[{first}]` and `margins[{second}]` disagree on the sums that they share: "
                f"{one.squeeze()} and {other.squeeze()}."
            )


def _meets(table: Array, targets: list[Array]) -> Array:
    close = [jnp.abs(sum_like(table, t) - t) <= margin_tolerance(table) * t for t in targets]
    return ravel_pytree(close)[0].all()


@lazy_jit
def _sweep(table: Array, targets: list[Array]) -> tuple[Array, Array]:
    def sweep(carry: tuple[Array, int]) -> tuple[Array, int]:
        table, count = carry
        for target in targets:
            table *= target / or_one(sum_like(table, target))
        return table, count + 1

    def unfinished(carry: tuple[Array, int]) -> Array:
        return ~_meets(carry[0], targets) & (carry[1] < _MAX_SWEEPS)

    table = jax.lax.while_loop(unfinished, sweep, (table, 0))[0]
    return table, _meets(table, targets)


@lazy_jit
def _has_interior(table: Array, targets: list[Array]) -> Array:
    """The inner Newton fails if the margins hold only in a limit, where more cells are zero."""
    flat, unravel = ravel_pytree(targets)

    def scaled(z: Array) -> Array:
        return table * jnp.exp(sum(unravel(z)))

    z = solve_gradient(lambda z: scaled(z).sum(), flat, jnp.zeros_like(flat))[0]
    return _meets(scaled(z), targets)
