"""A fitted model's distributions for new rows, which are read and checked as the fit's were."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.data.parameters import Labels, Parameters
from dualflat.data.reader import Data, check_columns, check_data, read_data
from dualflat.data.row_functions import check_indices, stage_rows
from dualflat.distributions import Distribution
from dualflat.distributions.validity import is_invalid_member
from dualflat.execution.policy import lazy_jit
from dualflat.numerics.control import is_concrete
from dualflat.numerics.errors import DomainError
from dualflat.numerics.sharding import gathered
from dualflat.staging.indices import out_of_range
from dualflat.staging.tracing import Staged


class Predictor(NamedTuple):
    """A model applied to some rows, as a function of the flat parameters."""

    model: Staged
    point: Array
    data: Data
    rows: PyTree
    """The inputs of `data`, in the form that the model takes."""

    @classmethod
    def of(
        cls,
        model: Callable[[PyTree, PyTree], Distribution],
        parameters: Parameters,
        x: PyTree,
        columns: Labels,
    ) -> "Predictor":
        """Read the rows `x`, whose data frames must have the `columns` that the fit's had."""
        point = parameters.start
        data = check_data(read_data(x, None, None, ("x", ""), point.dtype))
        for fitted, given in zip(columns, data.tables, strict=False):
            check_columns(fitted, given)
        staged, example = stage_rows(
            lambda point, row: model(parameters.unflatten(point), row), point, data, point.dtype
        )
        check_indices(staged, point, (example, None), data)
        return cls(staged, point, data, jax.tree.map(gathered, data.inputs(example)))

    @property
    def size(self) -> int:
        """The number of entries in the rows' distributions."""
        shapes = jax.tree.leaves(self.model.output_shapes)
        return len(self.data) * sum(math.prod(a.shape) for a in shapes)

    def at_estimate(self) -> Distribution:
        """Return the rows' distributions at `point`, which must all be valid."""
        p, is_invalid = _of_rows(self.model, self.point, self.rows)
        if is_concrete(is_invalid):
            for row in np.flatnonzero(is_invalid)[:1]:
                name = self.data.name_row(row)
                raise DomainError(f"The model gives no valid distribution for {name}.")
        return p

    def at_each(self, points: Array) -> tuple[Any, np.ndarray]:
        """Return the distributions with the axes (point, row), and which of them are invalid."""
        p, is_invalid = _of_points(self.model, points, self.rows)
        return p, np.asarray(is_invalid)


@lazy_jit
def _of_rows(model: Staged, point: Array, rows: PyTree) -> tuple[Distribution, Array]:
    """Return each row's distribution, and whether it is invalid or has an index out of range."""

    def of_row(row: PyTree) -> tuple[Distribution, Array]:
        is_clipped = out_of_range(model, point, row)
        p = jax.tree.map(lambda a: jnp.where(is_clipped, jnp.nan, a), model(point, row))
        return p, (is_invalid_member(p) if isinstance(p, Distribution) else jnp.isnan(p)).any()

    return jax.vmap(of_row)(rows)


@lazy_jit
def _of_points(model: Staged, points: Array, rows: PyTree) -> tuple[Distribution, Array]:
    return jax.vmap(lambda point: _of_rows(model, point, rows))(points)
