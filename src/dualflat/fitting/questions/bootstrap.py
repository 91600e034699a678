"""The parametric bootstrap: fits to responses that are drawn from the fitted model."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree
from tqdm import tqdm

from dualflat.data.rows import Table
from dualflat.distributions import Distribution
from dualflat.execution.policy import lazy_jit
from dualflat.numerics.errors import DomainError, check_count
from dualflat.numerics.text import PROGRESS_DELAY
from dualflat.staging.tracing import Staged


class Refitting(NamedTuple):
    """A fit's rows and estimate, with the function that repeats it on other responses."""

    rows: Any
    """The fit's `RowSum`: its model and its data."""
    point: np.ndarray
    """The estimate, as the flat parameters that the rows' model reads."""
    refit: Callable[[Any], Any]
    """The function from another `RowSum` to its `Result`."""
    progress: bool


def bootstrap(
    refitting: Refitting, conditional: Any, like: PyTree, key: Array, count: int
) -> PyTree:
    """Return `count` estimates, shaped as `like` with a first axis. A fit that fails gives NaN.

    `conditional` draws the random effects of a mixed model, and is `None` for any other.
    """
    rows, count = refitting.rows, check_count(count, "count")
    _check_drawable(rows)
    estimates, failures = [], []
    keys = jax.random.split(key, (count, 2))
    for effects_key, responses_key in tqdm(
        keys, unit=" fits", delay=PROGRESS_DELAY, leave=False, disable=not refitting.progress
    ):
        point = refitting.point if conditional is None else conditional.redrawn(effects_key)
        y = _responses(rows.observation.model, point, rows.table, responses_key)
        try:
            result = refitting.refit(replace(rows, table=replace(rows.table, y=y)))
            reason = "" if result.converged else result.status.name
        except DomainError as error:
            reason = type(error).__name__
        failures += [reason] if reason else []
        numbers = jax.device_get(eqx.filter(like if reason else result.params, eqx.is_array))
        estimates.append(jax.tree.map(lambda a: np.nan * a, numbers) if reason else numbers)
    if failures:
        warnings.warn(
            f"{len(failures)} of {count} fits to simulated responses failed, with "
            f"{', '.join(sorted(set(failures)))}. Their estimates are NaN. They are often the most "
            "extreme ones, so the others understate the spread.",
            stacklevel=3,
        )
    return jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *estimates))


def _check_drawable(rows: Any) -> None:
    """Refuse a fit for whose rows new responses cannot be drawn."""
    table = rows.table
    if not isinstance(rows.observation.model.output_shapes, Distribution):
        raise TypeError("A bootstrap draws responses, so it needs one of dualflat's distributions.")
    if table.is_streamed or table.split is not None:
        raise ValueError("A bootstrap needs rows that are in memory on one device.")
    if table.weights is not None and not np.isin(table.weights, (0, 1)).all():
        raise ValueError(
            "A row with a weight stands for several observations, which would each need a response "
            "of their own. Repeat the rows, and fit without `weights`."
        )


@lazy_jit
def _responses(model: Staged, point: Array, table: Table, key: Array) -> Array:
    """Draw a response for each row of the table, from the model at `point`."""
    p = jax.vmap(model, (None, 0), axis_size=len(table))(point, table.whole().x)
    return jnp.reshape(p.sample(key), table.y.shape).astype(table.y.dtype)
