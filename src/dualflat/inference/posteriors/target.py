"""The log-density to approximate, evaluated at many draws on all the data or on minibatches.

Minibatch estimates use the first-order Taylor expansion of the log-likelihood as a control variate,
so that their noise does not grow with the number of rows.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from dualflat.data.rows import Rows, Table, add
from dualflat.inference.posteriors.members import Factors, Point
from dualflat.numerics.arrays import map_batch
from dualflat.numerics.derivatives import batched_value_and_gradient
from dualflat.staging.tracing import Staged

_CHUNK_ENTRIES = 2**20
"""The most intermediate numbers in one vectorised evaluation. It trades memory for speed."""

Evaluation = tuple[Array, list[Any]]
"""A value, and its gradient in each factor's value. That is `None` for a non-smooth factor."""
Anchor = tuple[Point, Evaluation] | None
"""The point of the Taylor expansion with the log-likelihood there, or `None` without minibatches.
"""


class Target(eqx.Module):
    """The unnormalised log-posterior: `log_density`, plus `log_likelihood` summed over `table`."""

    log_density: Staged
    log_likelihood: Staged | None
    """The log-likelihood, as a function of a point and one row."""
    table: Table | None
    """The rows of data and their weights."""

    smooth: tuple[bool, ...] = eqx.field(static=True)
    """For each factor of q, whether to differentiate in its value."""
    batch_size: int | None = eqx.field(static=True)

    def evaluate(self, draws: Point, key: Any, anchor: Anchor) -> Evaluation:
        """Evaluate at draws whose first two axes are (group, draw), such as antithetic pairs.

        Given an anchor, each group sees a minibatch of its own, which `key` chooses.
        """
        pairs = draws[0].shape[:2]
        if anchor is None:
            return self.exactly(draws, pairs)
        prior = replace(self, table=None).exactly(draws, pairs)
        return add(prior, self._from_minibatches(draws, key, anchor))

    def exactly(self, draws: Point, batch: tuple[int, ...]) -> Evaluation:
        """Evaluate on all the data, at draws whose leading axes have the shape `batch`."""
        size = max(1, _CHUNK_ENTRIES // self.log_density.footprint)
        prior = map_batch(self.with_gradients(self.log_density), batch, draws, chunk=size)
        if self.table is None:
            return prior
        count = math.prod(batch)

        def of_rows(rows: Rows) -> Evaluation:
            return map_batch(self._of_rows(rows), batch, draws, chunk=count)

        return add(prior, self.table.reduce(of_rows, self._chunk_size(count)))

    def values(self, draws: Point) -> Array:
        """Return the log-density at pairs of draws, from all the data."""
        return replace(self, smooth=(False,) * len(draws)).evaluate(draws, None, None)[0]

    def anchor(self, q: Factors) -> Anchor:
        """Evaluate the log-likelihood of all rows near the mean of q, if minibatches are used."""
        if self.table is None or self.batch_size is None:
            return None
        draws = [p.sample(jax.random.key(0), 64) for p in q]
        point = [
            x.mean(0) if smooth else x[0] for x, smooth in zip(draws, self.smooth, strict=True)
        ]
        return point, self.table.reduce(
            lambda rows: self._of_rows(rows)(point), self._chunk_size(1)
        )

    def with_gradients(self, function: Callable[[Point], Array]) -> Callable[[Point], Evaluation]:
        """Extend a function of a point to return its gradient in the smooth factors too."""

        def both(point: Point) -> Evaluation:
            free, held = eqx.partition(point, list(self.smooth))
            return batched_value_and_gradient(lambda free: function(eqx.combine(free, held)))(free)

        return both

    def _from_minibatches(self, draws: Point, key: Array, anchor: Any) -> Evaluation:
        """Estimate the log-likelihood as its Taylor expansion plus a minibatch's remainder."""
        (centre, of_all_rows), table, size = anchor, self.table, self.batch_size
        assert table is not None
        assert size is not None

        def expanded(at_centre: Evaluation, point: Point) -> Evaluation:
            value, gradients = at_centre
            terms = zip(gradients, point, centre, strict=True)
            linear = sum(jnp.sum(g * (x - a)) for g, x, a in terms if g is not None)
            return value + linear, gradients

        def remainder(rows: Rows, pair: Point) -> Evaluation:
            of_rows = self._of_rows(rows._replace(weights=rows.weights * table.count / size))
            at_centre = of_rows(centre)
            return jax.vmap(
                lambda point: jax.tree.map(jnp.subtract, of_rows(point), expanded(at_centre, point))
            )(pair)

        picks = jax.random.randint(key, (len(draws[0]), size), 0, table.count, jnp.int32)
        rest = table.reduce_at(lambda rows: jax.vmap(remainder)(rows, draws), picks)
        return add(rest, jax.vmap(jax.vmap(lambda point: expanded(of_all_rows, point)))(draws))

    def _of_rows(self, rows: Rows) -> Callable[[Point], Evaluation]:
        """Return the function that gives the weighted log-likelihood of these rows."""
        assert self.log_likelihood is not None
        each = jax.vmap(self.log_likelihood, (None, 0))
        return self.with_gradients(lambda point: jnp.sum(rows.weights * each(point, rows.x)))

    def _chunk_size(self, draws: int) -> int:
        """Return how many rows to evaluate at once, for this many draws."""
        assert self.log_likelihood is not None
        return max(1, _CHUNK_ENTRIES // (draws * self.log_likelihood.footprint))
