"""A proper scoring rule as the loss of a fit.

A rule S has the divergence D(p, q) = Eₚ[S(q, y) − S(p, y)], whose second and third derivatives are
the metric and the connection that the steps use (Eguchi, 1983). For the log score, D is KL and the
metric is Fisher's.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from dualflat.data.dataset import Dataset, as_table
from dualflat.data.reader import Example
from dualflat.data.rows import Rows
from dualflat.distributions import Distribution
from dualflat.execution.policy import lazy_jit
from dualflat.fitting.model import Foreign, with_precision
from dualflat.fitting.observations import Observation, Observed
from dualflat.losses import ScoringRule
from dualflat.losses.base import refuse_kinks
from dualflat.numerics.control import is_concrete
from dualflat.numerics.derivatives import directional
from dualflat.numerics.domains import poison
from dualflat.numerics.linalg import generic, matmul, signed_root
from dualflat.numerics.matrices import symmetric
from dualflat.numerics.tolerances import rank_tolerance, rounding_tolerance
from dualflat.staging.tracing import Staged, outputs_that_vary

_SEARCHED_ROWS = 8
"""How many evenly spaced rows are searched for kinks. Each costs two searches, and more would catch
a kink that only a few rows have."""


class Scored(Observation):
    """The loss of one row under a scoring rule."""

    score: Staged | None
    """The score, as a function of the model's output and of `y`. It is `None` for another
    library's distribution, whose `Foreign` output is the negative score itself."""

    is_likelihood: ClassVar[bool] = False

    @staticmethod
    def of(model: Staged, rule: ScoringRule, y: jax.ShapeDtypeStruct) -> "Scored":
        """Return the rule's observation, with the metric of its divergence if that is known."""
        p, is_known = model.output_shapes, []

        def score(p: Any, y: Array) -> Array:
            is_known.append(rule.steers_fit(p))  # This needs a traced p, and not only its shapes.
            return total_score(rule, p, y)

        def excess(p: Any, q: Any) -> Array:
            return rule.excess(p, q, is_close=True).sum()

        if isinstance(p, Foreign):
            return ObservedScore(model, None)
        staged = Staged(score, p, y)
        if is_known[0]:
            return DivergenceScore(model, staged, Staged(excess, p, p))
        return ObservedScore(model, staged)

    def loss(self, point: Array, row: Rows) -> Array:
        p = self.model(point, row.x)
        return -p.value if self.score is None else self.score(p, row.y)


class ObservedScore(Observed, Scored):
    """A score whose divergence is unknown, so that its Hessian serves as the metric."""


class DivergenceScore(Scored):
    """A score with the metric and the connection of its divergence D."""

    divergence: Staged
    """The divergence between two outputs of the model, in a form that is accurate when they are
    close."""

    def differential(self, point: Array, row: Rows) -> Callable[[Array], Array]:
        """Return a root of the metric −∂ₚ∂_q D, in the distribution's parameters that vary."""
        chart, divergence = partial(self._chart, row), self.divergence
        p, push = jax.linearize(chart, point)
        flags = jax.tree.unflatten(jax.tree.structure(p), outputs_that_vary(chart, point))
        varying, rest = eqx.partition(p, flags)
        values_of_p, unravel = ravel_pytree(varying)

        def between(a: Array, b: Array) -> Array:
            return divergence(*(eqx.combine(unravel(c), rest) for c in (a, b)))

        metric = -symmetric(jax.jacfwd(jax.jacfwd(between, 1))(values_of_p, values_of_p))
        # A loss that reads only the mean has a singular metric, whose rank the root must keep.
        values, root = signed_root(metric, rank_tolerance(values_of_p))
        is_proper = jnp.isfinite(metric).all() & (values > -rounding_tolerance(values_of_p)).all()
        root = poison(root, is_proper)
        return lambda v: matmul(root, ravel_pytree(eqx.filter(push(v), flags))[0])

    def christoffel(self, point: Array, row: Rows, v: Array, w: Array) -> Array:
        """Return −∂ₚ∂ₚ∂_q D along v, v and w: the connection whose geodesics are mixtures."""
        divergence = self.divergence
        q, tangent = jax.jvp(partial(self._chart, row), (point,), (w,))
        along_w = lambda t: directional(partial(divergence, self._chart(row, t)), tangent)(q)  # noqa: E731
        return -directional(directional(along_w, v), v)(point)

    def _chart(self, row: Rows, point: Array) -> Distribution | Array:
        return self.model(point, row.x)


def checked_for_kinks(
    start: Array,
    rule: ScoringRule,
    model: Callable[[Array, Any], object],
    dataset: Dataset,
    example: Example,
) -> Array:
    """Return the start, if the model's density is as smooth in y as the rule needs.

    Otherwise raise an error, or return NaN if the start is traced. Some rows are searched, both at
    the start and at a point beside it, since the parameter that multiplies a kink may start at 0.
    """
    searches: list[Any] = []

    def kinks(point: Array, x: Any, y: Array) -> Array:
        x, y = (x["x"], x["y"]) if dataset.is_joined else (x, y)
        searches.append(search := rule.kink_search(p := model(point, x)))
        return y[None] if search is None else search(p, y)

    if not rule.needs_smooth_density or not dataset.is_local:
        return start
    staged = Staged(kinks, start, *example)
    if searches[0] is None:
        return start
    table = as_table(next(dataset.pieces(), dataset.first), example, start.dtype)
    places = _search_rows(*jax.lax.stop_gradient((staged, start, table.x, table.y)))
    if is_concrete(places):
        refuse_kinks(places)
        return start
    return poison(start, jnp.isnan(places).all())


@lazy_jit
def _search_rows(kinks: Staged, start: Array, x: Any, y: Array) -> Array:
    """Return where the densities of a few rows have kinks, with NaN where none was found."""
    chosen = np.unique(np.linspace(0, len(y) - 1, _SEARCHED_ROWS).astype(int))
    rows = jax.tree.map(lambda a: a[chosen], (x, y))
    points = jnp.stack(
        [start, start + abs(generic(start.shape, start.dtype)) * (abs(start) + 1) / 100]
    )
    places = jax.vmap(jax.vmap(kinks, (None, 0, 0)), (0, None, None))(points, *rows)
    return places.reshape(-1, *places.shape[3:])


def total_score(rule: ScoringRule, p: Any, y: Array) -> Array:
    """Return the rule's score for one row, summed over the entries of its response."""
    value = jnp.asarray(rule.score(p, y))
    if value.size > y.size:
        raise ValueError(
            f"For one example, the loss has shape {value.shape}, but a row of `y` has shape "
            f"{y.shape}. The model sees one row of `x`, not the whole table."
        )
    return with_precision(value.sum(), y.dtype, "The loss")
