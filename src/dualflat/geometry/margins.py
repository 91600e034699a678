"""Scaling a table to given margins, by iterative proportional fitting (Deming and Stephan, 1940).

The method is also known as raking, and for a matrix as Sinkhorn's algorithm. Its result is the
e-projection of the table onto the margins. Where it is slow, or the table is given by its
logarithms, `sinkhorn.py` takes over.
"""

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
from dualflat.geometry.sinkhorn import margin_tolerance, scale_logs, sum_like, tangent_of_logs
from dualflat.numerics.arrays import Numbers, as_array, as_floats, on_host, to_jax
from dualflat.numerics.control import is_concrete, when
from dualflat.numerics.derivatives import nan_derivative_where
from dualflat.numerics.domains import NONNEGATIVE, Domain, poison
from dualflat.numerics.errors import ConvergenceError, DomainError
from dualflat.numerics.frames import axis_labels
from dualflat.numerics.linalg import or_one
from dualflat.numerics.newton import solve_gradient

_MAX_SWEEPS = 1_000
"""The cheap sweeps of proportional fitting that are tried before the costlier Newton's method."""
_MAX_NEWTON_ENTRIES = 2 * 10**7
"""The most cells × constraints for the test of feasibility, whose Jacobian is dense."""
_LOGARITHM = Domain("finite or -inf", lambda x: x < np.inf)


def fit_margins(
    table: Numbers, margins: Mapping[int | tuple[int, ...], Numbers], *, log: bool = False
) -> Array:
    """Return the table with given margins that is nearest to `table` in KL, as raking does.

    The result keeps the table's zeros and odds ratios. The method is iterative proportional
    fitting, followed by Newton's method if that is slow. It can be compiled and differentiated.

    Args:
        table: A nonnegative array with any number of axes, or a data frame.
        margins: The required sums. Each key names the axis or axes that its margin keeps, as in
            `{0: row_sums, 1: column_sums}`. A margin with labels is put in the table's order.
        log: Whether `table` and the result are logarithms. The margins never are. For `table` =
            −cost/ε, the result is the logarithm of the entropic optimal transport plan, however
            small ε is.

    Returns:
        An array with the shape of `table`. Under `jit` it is NaN in place of an error.

    Raises:
        DomainError: If the margins disagree on a sum that they share, or the table's zeros rule
            them out.
        ConvergenceError: If the iterations end before the margins are met.

    Examples:
        A table without association becomes the product of its margins.

        >>> print(dfl.fit_margins(np.ones((2, 2)), {0: [4, 6], 1: [5, 5]}).round(6))
        [[2. 2.]
         [3. 3.]]
    """
    if not isinstance(margins, Mapping) or not margins:
        raise TypeError(
            "`margins` must map axes to their sums, as in {0: row_sums, 1: column_sums}."
        )
    given = {"`table`": table}
    given |= {f"`margins[{key}]`": _match_labels(a, key, table) for key, a in margins.items()}
    domains = [_LOGARITHM if log else NONNEGATIVE] + [NONNEGATIVE] * len(margins)
    table, *sums = map(Domain.guard, domains, as_floats(given), given)
    targets = [_with_table_axes(a, key, table.shape) for key, a in zip(margins, sums, strict=True)]
    if is_concrete(targets):
        _check_agreement(dict(zip(margins, map(np.asarray, targets), strict=True)))
    else:  # A margin of 0 zeroes its slice, whose proportions the derivative would need.
        targets = [nan_derivative_where(a, a == 0) if not is_concrete(a) else a for a in targets]

    fitted, is_feasible, is_met = _scale_table(table, targets, log)
    if not is_concrete(is_met) or is_met:
        return poison(fitted, is_met)
    if not is_feasible:
        raise DomainError(
            "The margins are infeasible: no table has them that is positive wherever `table` is, "
            "and zero elsewhere." + " If its zeros come from underflow, use `log=True`." * (not log)
        )
    raise ConvergenceError(
        "The margins were not met. The zeros of `table` may rule them out.", fitted
    )


def _match_labels(margin: Numbers, key: int | tuple[int, ...], table: Numbers) -> Numbers:
    """Return a margin in the order of the table's labels, if both have labels, as in pandas."""
    if all(labels is None for labels in axis_labels(margin)):
        return margin
    array = as_array(margin, f"`margins[{key}]`")
    for i, axis in enumerate(normalize_axis_tuple(key, len(np.shape(table)))[:2]):
        given, wanted = axis_labels(margin)[i], axis_labels(table)[axis] if axis < 2 else None
        if given is None or wanted is None or list(given) == list(wanted):
            continue
        places = {label: place for place, label in enumerate(given)}
        if not len(given) == len(places) == len(wanted) or places.keys() != set(wanted):
            raise ValueError(
                f"`margins[{key}]` is labelled {list(given)}, but axis {axis} of `table` is "
                f"labelled {list(wanted)}. Align them, or pass `.to_numpy()` to pair them by "
                "position."
            )
        array = array.take([places[label] for label in wanted], i)
    return array


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _scale_table(table: Array, targets: list[Array], log: bool) -> tuple[Array, Array, Array]:
    """Return the table scaled to the margins `targets`, and if they may be feasible and are met."""

    def in_log_domain() -> tuple[Array, Array, Array]:
        logs = table if log else lazy_jit(jnp.log)(table)
        is_feasible = _may_be_feasible(logs, targets)
        logs, is_met = _when(is_feasible, lambda: scale_logs(logs, targets), (logs, is_feasible))
        return logs if log else lazy_jit(jnp.exp)(logs), is_feasible, is_met

    if log:
        return in_log_domain()
    fitted, is_met = _proportional_fitting(table, targets)
    return _when(~on_host(is_met), in_log_domain, (fitted, is_met, is_met))


@_scale_table.defjvp
def _scale_table_jvp(log: bool, primals: Any, tangents: Any) -> Any:
    """Differentiate the solution implicitly, and not the iterations that led to it."""
    (table, targets), (change, target_changes) = primals, tangents
    fitted, *flags = _scale_table(table, targets, log)
    if log:
        tangent = tangent_of_logs(jnp.exp(fitted), targets, change, target_changes)
    else:
        tangent = fitted * tangent_of_logs(fitted, targets, change / or_one(table), target_changes)
    return (fitted, *flags), (tangent, *[np.zeros((), jax.dtypes.float0)] * 2)


def _when(needed: Any, update: Callable[[], Any], otherwise: Any) -> Any:
    """Return `update() if needed else otherwise`. A concrete flag compiles no unused branch."""
    return when(np.asarray(needed) if is_concrete(needed) else needed, update, otherwise)


def _may_be_feasible(logs: Array, targets: list[Array]) -> Array:
    """Return false if no table with the same pattern of zeros has these margins.

    Only the zeros matter, so the test scales a table of zeros and ones, which is well conditioned.
    A table that is too large to test passes.
    """
    if logs.size * sum(target.size for target in targets) > _MAX_NEWTON_ENTRIES:
        return to_jax(True)
    ones = to_jax((on_host(logs) > -np.inf).astype(logs.dtype))
    fitted, is_met = _proportional_fitting(ones, targets)
    return _when(~on_host(is_met), lambda: _has_interior(fitted, targets), is_met)


def _with_table_axes(margin: Array, key: int | tuple[int, ...], shape: tuple[int, ...]) -> Array:
    """Return a margin with all the table's axes, of length 1 where the margin sums."""
    axes = normalize_axis_tuple(key, len(shape))
    if margin.shape != (expected := tuple(shape[axis] for axis in axes)):
        raise ValueError(f"`margins[{key}]` must have shape {expected}, got {margin.shape}.")
    kept = [length if axis in axes else 1 for axis, length in enumerate(shape)]
    return jnp.transpose(margin, np.argsort(axes).tolist()).reshape(kept)


def _check_agreement(targets: dict) -> None:
    """Raise `DomainError` if two margins differ once summed down to the axes that they share."""
    for (first, a), (second, b) in combinations(targets.items(), 2):
        one, other = sum_like(a, b), sum_like(b, a)
        if not np.allclose(one, other, rtol=margin_tolerance(a) / 4, atol=0):
            raise DomainError(
                f"`margins[{first}]` and `margins[{second}]` disagree on the sums that they share: "
                f"{one.squeeze()} and {other.squeeze()}."
            )


def _has_margins(table: Array, targets: list[Array]) -> Array:
    """Return whether every sum of the table is within the tolerance of its target."""
    close = [jnp.abs(sum_like(table, t) - t) <= margin_tolerance(table) * t for t in targets]
    return ravel_pytree(close)[0].all()


@lazy_jit
def _proportional_fitting(table: Array, targets: list[Array]) -> tuple[Array, Array]:
    """Rescale the table to each margin in turn. Return it, and whether all margins are met."""

    def sweep(carry: tuple[Array, int]) -> tuple[Array, int]:
        table, count = carry
        for target in targets:
            table *= target / or_one(sum_like(table, target))
        return table, count + 1

    def unfinished(carry: tuple[Array, int]) -> Array:
        return ~_has_margins(carry[0], targets) & (carry[1] < _MAX_SWEEPS)

    table = jax.lax.while_loop(unfinished, sweep, (table, 0))[0]
    return table, _has_margins(table, targets)


@lazy_jit
def _has_interior(table: Array, targets: list[Array]) -> Array:
    """Return whether Newton's method finds finite scaling factors that meet the margins.

    That fails if the margins hold only in a limit in which more cells become 0.
    """
    flat, unravel = ravel_pytree(targets)

    def scaled(z: Array) -> Array:
        return table * jnp.exp(sum(unravel(z)))

    z = solve_gradient(lambda z: scaled(z).sum(), flat, jnp.zeros_like(flat))[0]
    return _has_margins(scaled(z), targets)
