"""What one row of data contributes to a fit: its loss, its metric and its connection."""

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
    """The user's model, as a function of the flat parameters and of `row.x`."""

    information: ClassVar[Source] = "expected"
    """Which information the metric is: the expected (Fisher) or the observed."""
    is_likelihood: ClassVar[bool] = True
    """Whether the metric is also the covariance of the scores, so that its inverse gives standard
    errors."""

    @abstractmethod
    def loss(self, point: Array, row: Rows) -> Array: ...

    @abstractmethod
    def differential(self, point: Array, row: Rows) -> Callable[[Array], Array]:
        """Return the linear map A, on changes of the parameters, for which the metric is AᵀA."""

    def christoffel(self, point: Array, row: Rows, v: Array, w: Array) -> Array:
        """Return Γ(v, v; w), which bends the steps. The default is the Levi-Civita connection."""

        def inner(point: Array, a: Array, b: Array) -> Array:
            differential = self.differential(point, row)
            return jnp.sum(differential(a) * differential(b))

        return levi_civita(inner, point, v, w)

    def rough(self) -> "Observation | None":
        """Return the same loss with a far cheaper, approximate metric, if there is one."""
        return None

    def sensitivity(self, point: Array, row: Rows) -> Array:
        """Return how much the rounding of the prediction changes the loss, or 0 if unknown."""
        return jnp.zeros((), point.dtype)

    def sharpness(self, point: Array, row: Rows, offset: Array) -> Array:
        """Return two measures of how far rounding moves this row's prediction, over its spread.

        The first is for a change of the parameters by `offset`, and is 0 if the spread is a known
        constant. The second is for a change of the prediction's own last digits.
        """
        shapes, zero = self.model.output_shapes, jnp.zeros((), point.dtype)
        if isinstance(shapes, Foreign):
            return jnp.stack([abs(self._score(point, row)(offset)[0]), zero])
        if not isinstance(shapes, Distribution):
            return jnp.stack([zero, zero])
        chart = lambda t: self.model(t, row.x).rough()  # noqa: E731
        p, change = jax.jvp(chart, (point,), (offset,))
        p_nearby = chart(point + offset * (difference_step(point) / epsilon(point)))
        values, unravel = ravel_pytree(p)
        digits = unravel(epsilon(point) * finite_part(values) * generic(values.shape, values.dtype))
        pairs = (p, change), (p_nearby, change), (p, digits)
        here, nearby, from_digits = (abs(ravel_pytree(q.whiten(v))[0]) for q, v in pairs)
        # If the spread is known, the same change of the prediction has the same length nearby.
        is_known = abs(nearby - here) <= rank_tolerance(here) * here
        return jnp.stack([jnp.where(is_known, 0, here).max(), from_digits.max()])

    def _score(self, point: Array, row: Rows) -> Callable[[Array], Array]:
        """Return the derivative of the row's loss, as a linear map to a vector of one entry."""
        return lambda v: directional(lambda t: self.loss(t, row), v)(point)[None]


class Observed(Observation):
    """A loss with no known Fisher metric, so that its Hessian serves. Its steps are straight."""

    information: ClassVar[Source] = "observed"

    def differential(self, point: Array, row: Rows) -> Callable[[Array], Array]:
        """Return the row's score. It stands in for the metric's root where only size matters."""
        return self._score(point, row)

    def christoffel(self, point: Array, row: Rows, v: Array, w: Array) -> Array:
        return jnp.zeros_like(row.weights)


class Likelihood(Observation):
    """The negative log-likelihood of a model, with its Fisher metric."""

    is_rough: bool = eqx.field(static=True, default=False)
    """Whether the metric is that of the distribution's `rough()` approximation, which needs no
    quadrature."""

    @staticmethod
    def of(model: Staged, needs_expected: bool = False) -> "Likelihood":
        """Return a model's likelihood, with the observed information if the expected is unknown.

        It is unknown for a modified response, such as a censored one, since a row's limit may be
        set by its `y`. An ordinal response gets the observed information too, as in other software,
        unless the caller `needs_expected`.
        """
        p = model.output_shapes
        is_known = not isinstance(p, Foreign) and not is_modified(p)
        is_ordinal = isinstance(innermost(p.entries if isinstance(p, Independent) else p), Ordinal)
        is_expected = is_known and (needs_expected or not is_ordinal)
        return Likelihood(model) if is_expected else ObservedLikelihood(model)

    def rough(self) -> Observation | None:
        p = self.model.output_shapes
        is_quicker = not same_structure(jax.eval_shape(_approximation, p), p)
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
        """Return the function from the flat parameters to this row's distribution."""
        return lambda t: self.model(t, row.x).rough() if is_rough else self.model(t, row.x)


class ObservedLikelihood(Observed, Likelihood):
    """The negative log-likelihood with its Hessian, as for a censored or ordinal response."""


def _approximation(p: Distribution) -> Distribution:
    """Return `p.rough()`. As a function of the module, it has its traces cached."""
    return p.rough()
