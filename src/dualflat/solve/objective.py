"""What a solver needs of a loss, and the commonest kind of loss: a sum of terms.

Points are flat vectors of parameters. The metric is a positive semidefinite stand-in for the
Hessian, such as the Fisher information. A frame is a matrix whose columns are directions, often
orthonormal in the metric.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.data.rows import row_kernel
from dualflat.metrics import DenseMetric, GramMetric, LowRankMetric, Metric, RootMetric, Solve
from dualflat.numerics.control import PlainModule
from dualflat.numerics.derivatives import directional
from dualflat.numerics.linalg import inverse_cholesky, matmul, namespace
from dualflat.numerics.matrices import symmetric

Form = Literal["matrix", "root", "rows"]
"""The form of a metric G: the "matrix" itself, any "root" A with G = AᵀA, or the root that has
"rows" for the samples, as a Jacobian does."""


class Expansion(NamedTuple):
    """A loss to second order at a point, with the metric in place of the Hessian."""

    loss: Array
    gradient: Array
    metric: Metric
    magnitude: Array
    """The sum of the absolute values of the loss's terms, which sets its rounding error."""
    unit: Any = None
    """The length of one standard error in the metric: 1 for a likelihood, and the root mean square
    residual in least squares. In a sum, the first term sets it."""
    is_exact: Any = np.False_
    """Whether the loss is at its lower bound to rounding, as when no residual is left."""


class Term(PlainModule):
    """A part of a loss, as a function of flat parameters."""

    @abstractmethod
    def loss(self, point: Array) -> Array:
        """Return the term's value, which is NaN or +∞ outside its domain."""

    @abstractmethod
    def expand(self, point: Array, form: Form) -> Expansion:
        """Return the term to second order, with its metric in the given form."""

    def connection(self, point: Array, v: Array) -> Array:
        """Return the Christoffel symbols Γ(v, v), for the geodesic acceleration −G⁻¹Γ."""
        return jnp.zeros_like(v)

    def sharpness(self, point: Array, offset: Array) -> Array:
        """Return two measures of how far rounding moves a prediction, in standard deviations.

        The first is the largest move when the parameters change by `offset`, their last digits. It
        leaves out a known scale, which cannot go to 0. The second is the largest move when the
        prediction's own last digits change.
        """
        return jnp.zeros(2, point.dtype)

    def sensitivity(self, point: Array) -> Array:
        """Return the largest change of the loss that the rounding of one prediction can cause."""
        return jnp.zeros((), point.dtype)

    def total(self, function: Callable[[Callable[[Array], Array]], Array]) -> Array:
        """Apply a linear operator such as `jax.grad` to the loss. A term may do it in chunks."""
        return function(self.loss)


class Objective(ABC):
    """What a solver needs of a loss: its value, its gradient, a metric and a connection.

    `Sum` adds up terms, `Bounded` puts another objective into coordinates that keep to its bounds,
    and `Marginal` integrates random effects out of one.
    """

    dtype: Any
    corrections: Any = 0
    """How often a step may call `excess` to follow its geodesic more closely. That pays if the
    metric costs far more than the loss."""

    @abstractmethod
    def loss(self, point: Any) -> Any:
        """Return the loss, which is NaN or +∞ outside its domain."""

    @abstractmethod
    def gradient(self, point: Any) -> Any: ...

    @abstractmethod
    def expand(self, point: Any, *, robust: bool) -> Expansion:
        """Return the loss to second order. If `robust`, the metric is kept as a square root."""

    @abstractmethod
    def hessian(self, point: Any, frame: Any) -> Any:
        """Return frameᵀ H frame, for the loss's Hessian H."""

    def slope(self, point: Any, v: Any) -> Any:
        """Return the derivative of the loss along v."""
        return matmul(self.gradient(point), v)

    def connection(self, point: Any, v: Any) -> Any:
        """Return the Christoffel symbols Γ(v, v) as a covector. By default steps are straight."""
        return 0 * v

    def sharpness(self, point: Any, offset: Any) -> Any:
        """Return how far rounding moves a prediction, in standard deviations (`Term.sharpness`)."""
        return namespace(point).zeros(2, point.dtype)

    def sensitivity(self, point: Any) -> Any:
        """Return the largest change of the loss that the rounding of one prediction can cause."""
        return namespace(point).zeros((), point.dtype)

    def parameters_at(self, point: Any) -> Any:
        """Return the user's flat parameters at a point in this objective's coordinates."""
        return point

    def straightened(self, point: Any, displacement: Any) -> Any:
        """Return the step that starts as `displacement` and is straight in user coordinates."""
        return displacement

    def step_off_bounds(self, point: Any, noise: Any, *, robust: bool) -> Any:
        """Return a step away from a bound that lowers the loss by more than `noise`, or zeros."""
        return 0 * point

    def newton_solver(self, point: Array, units: Array, shift: Array) -> Solve:
        """Return v ↦ (U H U + diag(shift))⁻¹ v, for the loss's Hessian H and U = diag(units).

        The solutions are NaN unless that matrix is positive definite.
        """
        xp = namespace(point)
        frame = inverse_cholesky(self.hessian(point, xp.diag(units)) + xp.diag(shift))
        return lambda v: matmul(frame, matmul(v, frame))

    def excess(self, point: Any, expansion: Expansion, displacement: Any) -> Any:
        """Return the covector ½ Γ(d, d) plus all higher orders, for a displacement d."""
        raise NotImplementedError


class Sum(PlainModule, Objective):
    """A sum of terms. Its methods are the only parts of a solve that are traced and compiled."""

    terms: tuple[Any, ...]
    dtype: jnp.dtype = eqx.field(static=True)

    def form(self, *, robust: bool) -> Form:
        """Return the form in which the terms give their metrics."""
        return "root" if robust else "matrix"

    @row_kernel
    def loss(self, point: Array) -> Array:
        return self._sum(lambda term: term.loss(point))

    @row_kernel
    def gradient(self, point: Array) -> Array:
        return self._sum(lambda term: term.total(lambda loss: jax.grad(loss)(point)))

    @row_kernel
    def slope(self, point: Array, v: Array) -> Array:
        return self._sum(lambda term: term.total(lambda loss: directional(loss, v)(point)))

    @row_kernel
    def expand(self, point: Array, *, robust: bool) -> Expansion:
        parts = [term.expand(point, self.form(robust=robust)) for term in self.terms]
        losses, gradients, metrics, magnitudes, units, are_exact = zip(*parts, strict=True)
        metric = reduce(_plus, metrics)
        if isinstance(metric, RootMetric) and not robust:
            metric = GramMetric(metric.root)
        loss, gradient, magnitude = (reduce(add, a) for a in (losses, gradients, magnitudes))
        return Expansion(loss, gradient, metric, magnitude, units[0], jnp.array(are_exact).all())

    @row_kernel
    def connection(self, point: Array, v: Array) -> Array:
        return self._sum(lambda term: term.connection(point, v))

    @row_kernel
    def hessian(self, point: Array, frame: Array) -> Array:
        def projected(loss: Callable[[Array], Array]) -> Array:
            product = lambda v: directional(jax.grad(loss), v)(point)  # noqa: E731
            return symmetric(matmul(jax.lax.map(product, frame.T, batch_size=64), frame))

        return self._sum(lambda term: term.total(projected))

    @row_kernel
    def sharpness(self, point: Array, offset: Array) -> Array:
        return self._sum(lambda term: term.sharpness(point, offset))

    @row_kernel
    def sensitivity(self, point: Array) -> Array:
        return self._sum(lambda term: term.sensitivity(point))

    def _sum(self, function: Callable[[Term], Array]) -> Array:
        return reduce(add, map(function, self.terms))


def _plus(data: Metric, penalty: Metric) -> Metric:
    """Add a penalty's Hessian, which may be indefinite, to the data's metric, keeping its form."""
    if isinstance(data, DenseMetric):
        return DenseMetric(data.matrix + penalty.dense())
    assert isinstance(data, RootMetric)
    if not isinstance(penalty, DenseMetric):
        return LowRankMetric(data.root, penalty.diagonal())
    convex, concave = penalty.roots()
    return RootMetric(jnp.concatenate([data.root, convex])).minus(concave)
