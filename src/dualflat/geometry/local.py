"""The metric, the connections and the curvature of a geometry at one point.

The geometry of a divergence D comes from derivatives of ρ(a, b) = −D(a, b) at a = b (Eguchi, 1983).
With a prime on derivatives in the second argument, the metric and the two dual connections are

    g = ∂∂′ρ,    Γ⁽⁻¹⁾ = ∂∂∂′ρ,    Γ⁽⁺¹⁾ = ∂′∂′∂ρ.

`DivergenceLocal` takes these derivatives directly. For a model or a potential, ρ is a dot product
of two vectors, one for each point, and `EmbeddedLocal` needs only their derivatives up to order 2.

A *frame* is a matrix whose columns are the directions in which a tensor's components are taken.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.metrics import DenseMetric, Metric
from dualflat.numerics.derivatives import directional, value_and_jacobian
from dualflat.numerics.domains import poison
from dualflat.numerics.errors import check_size
from dualflat.numerics.linalg import einsum, epsilon, generic, matmul, scaled_eigh
from dualflat.numerics.matrices import symmetric
from dualflat.numerics.tolerances import difference_step, rounding_tolerance

Alpha = Array | None
"""The α of a connection. `None` is an α of 0 that is known while tracing, which can save work."""


class Defect(IntEnum):
    """The reason why a user's function gives no geometry at a point."""

    NONE = 0
    OUTSIDE = 1  # The point lies outside the domain.
    NOT_ZERO = 2  # D(t, t) ≠ 0.
    NOT_STATIONARY = 3  # The gradient of D is not 0 at a = b.
    NOT_SMOOTH = 4  # D is not twice differentiable at a = b.
    INDEFINITE = 5  # The metric has a negative eigenvalue.
    NOT_SYMMETRIC = 6  # A metric or cubic tensor that was given directly is not symmetric.


class Tensors(NamedTuple):
    """The metric and the Christoffel symbols in some frame, with the lowered index last."""

    metric: Array
    mixture: Array
    """The connection for α = −1."""
    exponential: Array
    """The connection for α = +1."""

    @property
    def cubic(self) -> Array:
        """The Amari–Chentsov tensor T = Γ⁽⁻¹⁾ − Γ⁽⁺¹⁾."""
        return self.mixture - self.exponential

    def christoffel(self, alpha: Array | float) -> Array:
        """Return the Christoffel symbols of the α-connection."""
        return (1 + alpha) / 2 * self.exponential + (1 - alpha) / 2 * self.mixture

    def raised(self, tensor: Array) -> Array:
        """Return a tensor of three indices with the last one raised."""
        return einsum("ijk,km->ijm", tensor, jnp.linalg.inv(self.metric))

    def product(self, first: Array, second: Array) -> Array:
        """Return P[i, l, j, k] = first[i, l, m] g⁻¹[m, n] second[j, k, n]."""
        return einsum("ilm,jkm->iljk", self.raised(first), second)


class LocalGeometry(ABC):
    """A geometry at `point`. A subclass may leave out the methods that its users never call."""

    point: Array
    is_smooth: Any = True
    """False where autodiff misses a part of the second derivatives, as at the kink of a Laplace
    density. The metric is then still right, but the connections are not."""

    @abstractmethod
    def metric(self) -> Metric:
        """Return the metric g."""

    @abstractmethod
    def connection(self, v: Array, alpha: Alpha) -> Array:
        """Return Γ(v, v) with its index lowered, without forming the Christoffel symbols."""

    def bilinear_connection(self, v: Array, u: Array, alpha: Alpha) -> Array:
        """Return Γ(v, u) with its index lowered. It is half the derivative of Γ(v, v) along u."""
        return directional(lambda v: self.connection(v, alpha), u)(v) / 2

    def operator(self) -> Callable[[Array], Array]:
        """Return the function v ↦ g v, without forming a matrix."""
        return jax.linearize(lambda t: self.secant(t, -1), self.point)[1]

    def secant(self, other: Array, alpha: float) -> Array:
        """Return g v, for the velocity v whose α-geodesic reaches `other`. α must be ±1.

        It is exact for the canonical divergence of a flat space, and otherwise to second order.
        """
        raise NotImplementedError

    def descent_towards(self, other: Array) -> tuple[Array, Array]:
        """Return minus the gradient of a divergence to `other`, and a squared separation from it.

        The separation is 0 only if both name the same point, and is the squared distance nearby.
        """
        raise NotImplementedError

    def tensors(self, frame: Array) -> Tensors:
        """Return the metric and both dual connections in a frame."""
        raise NotImplementedError

    def curvature_terms(self, frame: Array) -> tuple[Tensors, Array]:
        """Return `tensors`, and B[i, l, j, k] = ∂ᵢ∂ₗ∂′ⱼ∂′ₖρ − g⁻¹(Γ⁽⁻¹⁾[i, l], Γ⁽⁺¹⁾[j, k]).

        The curvature for α = +1 is the part of B that is antisymmetric in i and j.
        """
        raise NotImplementedError

    def riemann(self, frame: Array, alpha: Array) -> tuple[Tensors, Array]:
        """Return `tensors`, and the curvature R[i, j, k, l] = g(R(∂ᵢ, ∂ⱼ) ∂ₖ, ∂ₗ) for any α."""
        size = frame.shape[1]
        check_size(size**2, size**2, "The curvature tensor", "Restrict it with `pullback`.")
        tensors, terms = self.curvature_terms(frame)
        mixed = (1 + alpha) / 2 * terms + (1 - alpha) / 2 * einsum("jkil->iljk", terms)
        cubic_squared = tensors.product(tensors.cubic, tensors.cubic)
        half = einsum("iljk->ijkl", mixed - (1 - alpha**2) / 4 * cubic_squared)
        return tensors, half - half.swapaxes(0, 1)

    def defect(self) -> Array:
        """Return the `Defect` of this point, as an integer array."""
        return _defect_of(self.metric())


def _defect_of(metric: Metric) -> Array:
    """Return the defect that the metric alone shows. Only a dense metric can be indefinite."""
    is_finite = jnp.isfinite(metric.diagonal()).all()
    is_indefinite = jnp.array(False)
    if isinstance(metric, DenseMetric):
        is_indefinite = scaled_eigh(metric.matrix)[0][0] < -rounding_tolerance(metric.matrix)
    return jnp.select([~is_finite, is_indefinite], [Defect.OUTSIDE, Defect.INDEFINITE], Defect.NONE)


def _check_metric_size(size: int) -> None:
    check_size(size, size, "The metric", "Restrict it with `pullback`.")


def check_tensor_size(size: int) -> None:
    """Raise `SizeError` if a tensor with three indices of this length is too large to form."""
    check_size(size, size**2, "The tensor", "`connection` and `metric` form none.")


def jacobian_and_hessian(function: Callable[[Array], Any], point: Array) -> tuple[Any, Any]:
    """Return the first and second derivatives of a function with one or more vectors as results."""
    rows = jax.tree.leaves(jax.eval_shape(function, point))[0].size
    check_size(rows, point.size**2, "The second derivatives", "Use fewer parameters or examples.")
    return value_and_jacobian(jax.jacfwd(function), point)


class DivergenceLocal(LocalGeometry):
    """The geometry of a divergence, from its mixed derivatives where both arguments are `point`."""

    def __init__(self, divergence: Callable[[Array, Array], Array], point: Array):
        self.divergence, self.point = divergence, point

    def metric(self) -> Metric:
        t = self.point
        _check_metric_size(t.size)
        mixed = jax.jacfwd(jax.grad(self.divergence, 1))(t, t)
        return DenseMetric(poison(-symmetric(mixed), jnp.isfinite(self.divergence(t, t))))

    def secant(self, other: Array, alpha: float) -> Array:
        if alpha > 0:
            return -jax.grad(self.divergence, 0)(self.point, other)
        return -jax.grad(self.divergence, 1)(other, self.point)

    def descent_towards(self, other: Array) -> tuple[Array, Array]:
        value, gradient = jax.value_and_grad(self.divergence)(self.point, other)
        return -gradient, 2 * value

    def connection(self, v: Array, alpha: Alpha) -> Array:
        def dual_connection(sign: float) -> Array:
            return directional(directional(lambda t: self.secant(t, sign), v), v)(self.point)

        a = 0 if alpha is None else alpha
        return (1 + a) / 2 * dual_connection(1) + (1 - a) / 2 * dual_connection(-1)

    def tensors(self, frame: Array) -> Tensors:
        check_tensor_size(frame.shape[1])
        zero, mixed = jnp.zeros(frame.shape[1], frame.dtype), self._mixed_derivative(frame)
        metric, (in_a, in_b) = value_and_jacobian(lambda ends: mixed(*ends), (zero, zero))
        return Tensors(symmetric(metric), einsum("ikj->ijk", in_a), einsum("kij->ijk", in_b))

    def curvature_terms(self, frame: Array) -> tuple[Tensors, Array]:
        zero, tensors = jnp.zeros(frame.shape[1], frame.dtype), self.tensors(frame)
        fourth = jax.jacfwd(jax.jacfwd(self._mixed_derivative(frame), 0), 1)(zero, zero)
        product = tensors.product(tensors.mixture, tensors.exponential)
        return tensors, einsum("ijlk->iljk", fourth) - product

    def defect(self) -> Array:
        t, eps = self.point, epsilon(self.point)
        _check_metric_size(t.size)

        def gradient_in_b(ends: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
            value, gradient = jax.value_and_grad(self.divergence, 1)(*ends)
            return gradient, (value, gradient)

        (mixed, hessian), (value, gradient) = jax.jacfwd(gradient_in_b, has_aux=True)((t, t))
        metric = DenseMetric(-symmetric(mixed))
        norms = jnp.sqrt(jnp.abs(metric.diagonal()))
        # Terms as large as g(t, t) may cancel within D, and leave their rounding behind.
        rounding = rounding_tolerance(t) + 1e3 * eps * jnp.sum((norms * t) ** 2)
        # For a smooth divergence, the Hessian in either argument is the metric too.
        allowed = eps**0.25 * (norms * norms[:, None]) + 1e3 * eps
        has_one_metric = (jnp.abs(hessian - metric.dense()) <= allowed).all()
        tests = {
            Defect.OUTSIDE: ~jnp.isfinite(value),
            Defect.NOT_ZERO: jnp.abs(value) > rounding,
            Defect.NOT_STATIONARY: (jnp.abs(gradient) > rounding * norms + 1e3 * eps).any(),
            Defect.NOT_SMOOTH: ~has_one_metric | self._grows_linearly(metric, value),
        }
        return jnp.select(list(tests.values()), list(tests), _defect_of(metric))

    def _grows_linearly(self, metric: Metric, value: Array) -> Array:
        """Return whether D(t, t + h v) grows like |h|, as 1 − Σ min(p, q) does, and not like h².

        Autodiff averages the slopes of `minimum` at a tie, so only the values show such a kink.
        """
        t = self.point
        units = jnp.minimum(jnp.abs(metric.diagonal()) ** -0.5, jnp.where(t == 0, 1, jnp.abs(t)))
        direction = generic(t.shape, t.dtype) * units
        steps = difference_step(t) * np.array([4, 2, 1], t.dtype)
        rises = jax.lax.map(lambda h: self.divergence(t, t + h * direction), steps) - value
        quadratic = steps[-1] ** 2 * matmul(direction, matmul(metric.dense(), direction))
        halves_with_step = jnp.abs(rises[:-1] / rises[1:] - 2).max() < 0.1
        return halves_with_step & (rises[-1] > 10 * jnp.abs(quadratic) + 1e3 * epsilon(t))

    def _mixed_derivative(self, frame: Array) -> Callable[[Array, Array], Array]:
        """Return ∂ᵢ∂′ⱼρ, as a function of the two arguments' displacements in the frame."""

        def rho(a: Array, b: Array) -> Array:
            return -self.divergence(self.point + matmul(frame, a), self.point + matmul(frame, b))

        return jax.jacfwd(jax.jacfwd(rho, 0), 1)


class EmbeddedLocal(LocalGeometry):
    """The geometry of ρ(a, b) = m(a) · e(b), where `embed(t)` returns the vectors m and e.

    They are the mixture and the exponential embedding: the probabilities of some outcomes and their
    logarithms, or the expectation and the natural parameters. If a model has several independent
    `observations`, their vectors are concatenated.
    """

    def __init__(
        self,
        embed: Callable[[Array], tuple[Array, Array]],
        point: Array,
        is_smooth: Any = True,
        observations: int = 1,
    ):
        self.embed, self.point, self.is_smooth = embed, point, is_smooth
        self.observations = observations

    def metric(self) -> Metric:
        _check_metric_size(self.point.size)
        dm, de = jax.jacfwd(self.embed)(self.point)
        return DenseMetric(symmetric(matmul(dm.T, de)))

    def secant(self, other: Array, alpha: float) -> Array:
        # The geodesic is a straight line in e for α = +1, and in m for α = −1.
        straight, dual = (1, 0) if alpha > 0 else (0, 1)

        def embed(t: Array) -> tuple[Array, Array]:
            pair = self.embed(t)
            return pair[dual], pair[straight]

        _, pull_back, here = jax.vjp(embed, self.point, has_aux=True)
        return pull_back(self.embed(other)[straight] - here)[0]

    def descent_towards(self, other: Array) -> tuple[Array, Array]:
        here, pull_back = jax.vjp(self.embed, self.point)
        m_gap, e_gap = map(jnp.subtract, self.embed(other), here)
        return pull_back((e_gap, jnp.zeros_like(e_gap)))[0], matmul(m_gap, e_gap)

    def connection(self, v: Array, alpha: Alpha) -> Array:
        a = 0 if alpha is None else alpha
        ddm, dde = directional(directional(self.embed, v), v)(self.point)
        pull_back = jax.vjp(self.embed, self.point)[1]
        return poison(pull_back(((1 + a) / 2 * dde, (1 - a) / 2 * ddm))[0], self.is_smooth)

    def tensors(self, frame: Array) -> Tensors:
        return self._derivatives(frame)[0]

    def curvature_terms(self, frame: Array) -> tuple[Tensors, Array]:
        # This is Gauss's equation: B is the product of the two embeddings' normal accelerations.
        # Their tangential parts are removed before the product, so that less cancels.
        tensors, (dm, de), (ddm, dde) = self._derivatives(frame)
        ddm -= einsum("ijk,nk->nij", tensors.raised(tensors.mixture), dm)
        dde -= einsum("ijk,nk->nij", tensors.raised(tensors.exponential), de)
        return tensors, einsum("nil,njk->iljk", ddm, dde)

    def _derivatives(self, frame: Array) -> tuple[Tensors, tuple[Array, ...], tuple[Array, ...]]:
        """Return `tensors`, and the first and the second derivatives of (m, e) in the frame."""
        check_tensor_size(frame.shape[1])
        zero = jnp.zeros(frame.shape[1], frame.dtype)
        (dm, de), second = jacobian_and_hessian(
            lambda z: self.embed(self.point + matmul(frame, z)), zero
        )
        ddm, dde = (poison(a, self.is_smooth) for a in second)
        mixture, exponential = einsum("nij,nk->ijk", ddm, de), einsum("nij,nk->ijk", dde, dm)
        return Tensors(symmetric(matmul(dm.T, de)), mixture, exponential), (dm, de), (ddm, dde)
