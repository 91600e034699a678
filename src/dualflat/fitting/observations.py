"""What one row of data contributes to a fit."""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from dualflat.data.rows import Rows
from dualflat.distributions import Independent, Ordinal
from dualflat.distributions.base import Distribution, levi_civita
from dualflat.distributions.pieces import innermost, is_modified
from dualflat.fitting.covariance import Source
from dualflat.fitting.model import Foreign
from dualflat.geometry.pullback import Chart, christoffel, whitened_differential
from dualflat.numerics.control import same_structure
from dualflat.numerics.derivatives import directional
from dualflat.numerics.linalg import epsilon, finite_part, generic
from dualflat.numerics.tolerances import difference_step, rank_tolerance
from dualflat.staging.tracing import Staged


class Observation(eqx.Module):
    """The loss of one row, and the metric that stands in for its Hessian.

    A `row` has the fields `x` and `y`. Its weight is applied by the sum over the rows.
    """

    model: Staged
    """The user's function of the point and `row.x`."""

    information: ClassVar[Source] = "expected"
    """The name of the information that its metric gives."""
    is_likelihood: ClassVar[bool] = True
    """Whether its metric is the scores' covariance, so that its units are standard errors."""

    @abstractmethod
    def loss(self, point: Array, row: Rows) -> Array: ...

    @abstractmethod
    def differential(self, point: Array, row: Rows) -> Callable[[Array], Array]:
        """The linear map A, from a change of the parameters to a vector, whose metric is AᵀA."""

    def christoffel(self, point: Array, row: Rows, v: Array, w: Array) -> Array:
        """Γ(v, v; w), for the geodesics that steps follow. The default is Levi-Civita's."""

        def inner(point: Array, a: Array, b: Array) -> Array:
            differential = self.differential(point, row)
            return jnp.sum(differential(a) * differential(b))

        return levi_civita(inner, point, v, w)

    def rough(self) -> "Observation | None":
        """The same loss with a much quicker metric that is close to this one, if there is one."""
        return None

    def sensitivity(self, point: Array, row: Rows) -> Array:
        """How much the rounding of the prediction changes the loss, if that is known."""
        return jnp.zeros((), point.dtype)

    def sharpness(self, point: Array, row: Rows, offset: Array) -> Array:
        """For one row, the two numbers of `Term.sharpness`."""
        shapes, zero = self.model.output_shapes, jnp.zeros((), point.dtype)
        if isinstance(shapes, Foreign):
            return jnp.stack([abs(self._score(point, row)(offset)[0]), zero])
        if not isinstance(shapes, Distribution):
            return jnp.stack([zero, zero])
        chart = lambda t: self.model(t, row.x).rough()  # noqa: E731
        p, change = jax.jvp(chart, (point,), (offset,))
        other = chart(point + offset * (difference_step(point) / epsilon(point)))
        values, unravel = ravel_pytree(p)
        digits = unravel(epsilon(point) * finite_part(values) * generic(values.shape, values.dtype))
        pairs = (p, change), (other, change), (p, digits)
        here, nearby, own = (abs(ravel_pytree(q.whiten(v))[0]) for q, v in pairs)
        # Under a known spread, the same change of the prediction is as long at a point nearby.
        is_known = abs(nearby - here) <= rank_tolerance(here) * here
        return jnp.stack([jnp.where(is_known, 0, here).max(), own.max()])

    def _score(self, point: Array, row: Rows) -> Callable[[Array], Array]:
        """The derivative of the row's loss, as a linear map to a vector of one entry."""
        return lambda v: directional(lambda t: self.loss(t, row), v)(point)[None]


class Observed(Observation):
    """A loss with no known metric, so that its own Hessian must serve. Its steps are straight."""

    information: ClassVar[Source] = "observed"

    def differential(self, point: Array, row: Rows) -> Callable[[Array], Array]:
        """The row's score, which stands in for a root of its metric where only the size matters."""
        return self._score(point, row)

    def christoffel(self, point: Array, row: Rows, v: Array, w: Array) -> Array:
        return jnp.zeros_like(row.weights)


class Likelihood(Observation):
    """The negative log-likelihood of a model, with its Fisher metric."""

    is_rough: bool = eqx.field(static=True, default=False)

    @staticmethod
    def of(model: Staged, needs_expected: bool = False) -> "Likelihood":
        """The model's likelihood, with the observed information if the expected is unknown.

        It is unknown for a modified response, since a row's limit may be set by its `y`. An ordinal
        response gets the observed one too, as is usual, unless the caller `needs_expected`.
        """
        p = model.output_shapes
        is_known = not isinstance(p, Foreign) and not is_modified(p)
        is_ordinal = isinstance(innermost(p.entries if isinstance(p, Independent) else p), Ordinal)
        is_expected = is_known and (needs_expected or not is_ordinal)
        return Likelihood(model) if is_expected else ObservedLikelihood(model)

    def rough(self) -> Observation | None:
        p = self.model.output_shapes
        is_quicker = not same_structure(jax.eval_shape(_rough, p), p)
        return Likelihood(self.model, is_rough=True) if is_quicker else None

    def loss(self, point: Array, row: Rows) -> Array:
        return -self.model(point, row.x).log_prob(row.y).sum()

    def differential(self, point: Array, row: Rows) -> Callable[[Array], Array]:
        return whitened_differential(self._chart(row, self.is_rough), point)

    def christoffel(self, point: Array, row: Rows, v: Array, w: Array) -> Array:
        return christoffel(self._chart(row, is_rough=True), point, v, w)

    def sensitivity(self, point: Array, row: Rows) -> Array:
        p = self.model(point, row.x)
        slopes = jax.grad(lambda p: p.log_prob(row.y).sum())(p)
        changes = jax.tree.map(lambda slope, value: jnp.nansum(abs(slope * value)), slopes, p)
        return epsilon(point) * jax.tree.reduce(jnp.add, changes)

    def _chart(self, row: Rows, is_rough: bool) -> Chart:
        return lambda t: self.model(t, row.x).rough() if is_rough else self.model(t, row.x)


class ObservedLikelihood(Observed, Likelihood):
    """The negative log-likelihood of a modified, ordinal or foreign response, with its Hessian."""


def _rough(p: Distribution) -> Distribution:
    return p.rough()
