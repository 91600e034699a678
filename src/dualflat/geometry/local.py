"""A geometry near one point.

Every geometry here comes from a function ρ(a, b) of two points, which is −D for a divergence:

    g = ∂∂′ρ,    Γ⁽⁻¹⁾ = ∂∂∂′ρ,    Γ⁽⁺¹⁾ = ∂′∂′∂ρ,

where a prime marks the second argument. A model or a potential gives ρ as a dot product.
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


class Defect(IntEnum):
    NONE = 0
    OUTSIDE = 1
    NOT_ZERO = 2
    NOT_STATIONARY = 3
    NOT_SMOOTH = 4
    INDEFINITE = 5
    NOT_SYMMETRIC = 6


class Tensors(NamedTuple):
    """The metric and the two dual connections in some frame, with the lowered index last."""

    metric: Array
    mixture: Array
    exponential: Array

    @property
    def cubic(self) -> Array:
        return self.mixture - self.exponential

    def christoffel(self, alpha: Array | float) -> Array:
        return (1 + alpha) / 2 * self.exponential + (1 - alpha) / 2 * self.mixture

    def raised(self, tensor: Array) -> Array:
        return einsum("ijk,km->ijm", tensor, jnp.linalg.inv(self.metric))


class LocalGeometry(ABC):
    """The columns of a `frame` are the directions in which components are taken."""

    point: Array
    is_smooth: Any = True
    """False where autodiff misses a part of the second derivatives, so only the metric is right."""

    @abstractmethod
    def metric(self) -> Metric: ...

    def operator(self) -> Callable[[Array], Array]:
        """v ↦ g v, with no matrix formed."""
        return jax.linearize(lambda t: self.secant(t, -1), self.point)[1]

    def secant(self, other: Array, alpha: float) -> Array:
        """g v, for the v whose α-geodesic reaches `other`, with α = ±1.

        It is exact for the canonical divergence of a flat space, and otherwise to second order.
        """
        raise NotImplementedError

    def approach(self, other: Array) -> tuple[Array, Array]:
        """−∇ of a divergence to `other`, and a separation that is the squared distance nearby."""
        raise NotImplementedError

    @abstractmethod
    def connection(self, v: Array, alpha: Array | None) -> Array:
        """Γ(v, v) with its index lowered, with no tensor formed. `None` stands for α = 0."""

    @abstractmethod
    def tensors(self, frame: Array) -> Tensors: ...

    @abstractmethod
    def bending(self, frame: Array) -> tuple[Tensors, Array]:
        """The tensors, and B[i, l, j, k] = ∂ᵢ∂ₗ∂′ⱼ∂′ₖρ less the product of the two connections."""

    def defect(self) -> Array:
        """Why there is no geometry at this point, as a `Defect`."""
        return _defect_of(self.metric())

    def riemann(self, frame: Array, alpha: Array) -> tuple[Tensors, Array]:
        """The tensors, and R[i, j, k, l] = g(R(∂ᵢ, ∂ⱼ) ∂ₖ, ∂ₗ)."""
        size = frame.shape[1]
        check_size(size**2, size**2, "The curvature tensor", "Restrict it with `pullback`.")
        tensors, bending = self.bending(frame)
        cubic = tensors.cubic
        products = einsum("ilm,jkm->iljk", tensors.raised(cubic), cubic)
        both = (1 + alpha) / 2 * bending + (1 - alpha) / 2 * einsum("jkil->iljk", bending)
        half = einsum("iljk->ijkl", both - (1 - alpha**2) / 4 * products)
        return tensors, half - half.swapaxes(0, 1)


def _defect_of(metric: Metric) -> Array:
    finite = jnp.isfinite(metric.diagonal()).all()
    indefinite = jnp.array(False)
    if isinstance(metric, DenseMetric):
        indefinite = scaled_eigh(metric.matrix)[0][0] < -rounding_tolerance(metric.matrix)
    return jnp.where(finite, jnp.where(indefinite, Defect.INDEFINITE, Defect.NONE), Defect.OUTSIDE)


def _check_square(size: int) -> None:
    check_size(size, size, "The metric", "Restrict it with `pullback`.")


def check_cube(size: int) -> None:
    check_size(size, size**2, "The tensor", "`connection` and `metric` form none.")


class Contrast(LocalGeometry):
    """The geometry of a divergence."""

    def __init__(self, divergence: Callable[[Array, Array], Array], point: Array):
        self.divergence, self.point = divergence, point

    def metric(self) -> Metric:
        _check_square(self.point.size)
        t = self.point
        mixed = jax.jacfwd(jax.grad(self.divergence, 1))(t, t)
        return DenseMetric(poison(-symmetric(mixed), jnp.isfinite(self.divergence(t, t))))

    def secant(self, other: Array, alpha: float) -> Array:
        if alpha > 0:
            return -jax.grad(self.divergence, 0)(self.point, other)
        return -jax.grad(self.divergence, 1)(other, self.point)

    def approach(self, other: Array) -> tuple[Array, Array]:
        value, gradient = jax.value_and_grad(self.divergence)(self.point, other)
        return -gradient, 2 * value

    def connection(self, v: Array, alpha: Array | None) -> Array:
        def bend(side: float) -> Array:
            return directional(directional(lambda t: self.secant(t, side), v), v)(self.point)

        a = 0 if alpha is None else alpha
        return (1 + a) / 2 * bend(1) + (1 - a) / 2 * bend(-1)

    def tensors(self, frame: Array) -> Tensors:
        check_cube(frame.shape[1])
        zero = jnp.zeros(frame.shape[1], frame.dtype)
        mixed = self._mixed(frame)
        value, (first, second) = value_and_jacobian(lambda ends: mixed(*ends), (zero, zero))
        return Tensors(symmetric(value), einsum("ikj->ijk", first), einsum("kij->ijk", second))

    def bending(self, frame: Array) -> tuple[Tensors, Array]:
        zero = jnp.zeros(frame.shape[1], frame.dtype)
        tensors = self.tensors(frame)
        fourth = jax.jacfwd(jax.jacfwd(self._mixed(frame), 0), 1)(zero, zero)
        products = einsum("ilm,jkm->iljk", tensors.raised(tensors.mixture), tensors.exponential)
        return tensors, einsum("ijlk->iljk", fourth) - products

    def defect(self) -> Array:
        t = self.point
        _check_square(t.size)

        def slope(ends: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
            both = jax.value_and_grad(self.divergence, 1)(*ends)
            return both[1], both

        (mixed, second), (value, slopes) = jax.jacfwd(slope, has_aux=True)((t, t))
        metric = DenseMetric(-symmetric(mixed))
        norms, eps = jnp.sqrt(jnp.abs(metric.diagonal())), epsilon(t)
        rounding = rounding_tolerance(t) + 1e3 * eps * jnp.sum((norms * t) ** 2)
        mismatch = jnp.abs(second - metric.dense())
        return jnp.select(
            [
                ~jnp.isfinite(value),
                jnp.abs(value) > rounding,
                (jnp.abs(slopes) > rounding * norms + 1e3 * eps).any(),
                ~(mismatch <= eps**0.25 * (norms * norms[:, None]) + 1e3 * eps).all()
                | self._grows_linearly(metric, value),
            ],
            [Defect.OUTSIDE, Defect.NOT_ZERO, Defect.NOT_STATIONARY, Defect.NOT_SMOOTH],
            _defect_of(metric),
        )

    def _grows_linearly(self, metric: Metric, value: Array) -> Array:
        """Whether D has a kink on the diagonal, as 1 − Σ min(p, q) has.

        Autodiff averages the slopes of `minimum` at a tie, so only the values show that kink.
        """
        t = self.point
        units = jnp.minimum(jnp.abs(metric.diagonal()) ** -0.5, jnp.where(t == 0, 1, jnp.abs(t)))
        direction = generic(t.shape, t.dtype) * units
        steps = difference_step(t) * np.array([4, 2, 1], t.dtype)
        rises = jax.lax.map(lambda h: self.divergence(t, t + h * direction), steps) - value
        expected = steps[-1] ** 2 * matmul(direction, matmul(metric.dense(), direction))
        is_linear = jnp.abs(rises[:-1] / rises[1:] - 2).max() < 0.1
        return is_linear & (rises[-1] > 10 * jnp.abs(expected) + 1e3 * epsilon(t))

    def _mixed(self, frame: Array) -> Callable[[Array, Array], Array]:
        """∂ᵢ∂′ⱼρ, as a function of two displacements in the frame."""

        def contrast(a: Array, b: Array) -> Array:
            return -self.divergence(self.point + matmul(frame, a), self.point + matmul(frame, b))

        return jax.jacfwd(jax.jacfwd(contrast, 0), 1)


class Embedded(LocalGeometry):
    """ρ(a, b) = m(a)·e(b), where `embed` gives m and e: the probabilities and their logarithms at
    some nodes, or expectation and natural parameters. Independent `observations` lie end to end."""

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
        _check_square(self.point.size)
        m, e = jax.jacfwd(self.embed)(self.point)
        return DenseMetric(symmetric(matmul(m.T, e)))

    def secant(self, other: Array, alpha: float) -> Array:
        flat, dual = (1, 0) if alpha > 0 else (0, 1)

        def embed(t: Array) -> tuple[Array, Array]:
            pair = self.embed(t)
            return pair[dual], pair[flat]

        _, pull, here = jax.vjp(embed, self.point, has_aux=True)
        return pull(self.embed(other)[flat] - here)[0]

    def approach(self, other: Array) -> tuple[Array, Array]:
        here, pull = jax.vjp(self.embed, self.point)
        m, e = map(jnp.subtract, self.embed(other), here)
        return pull((e, jnp.zeros_like(e)))[0], matmul(m, e)

    def connection(self, v: Array, alpha: Array | None) -> Array:
        a = 0 if alpha is None else alpha
        m, e = directional(directional(self.embed, v), v)(self.point)
        pull = jax.vjp(self.embed, self.point)[1]
        return poison(pull(((1 + a) / 2 * e, (1 - a) / 2 * m))[0], self.is_smooth)

    def tensors(self, frame: Array) -> Tensors:
        return self._jets(frame)[0]

    def bending(self, frame: Array) -> tuple[Tensors, Array]:
        # Gauss's equation. The connections are removed before the product, so less cancels.
        tensors, (m1, e1), (m2, e2) = self._jets(frame)
        m2 -= einsum("ijk,nk->nij", tensors.raised(tensors.mixture), m1)
        e2 -= einsum("ijk,nk->nij", tensors.raised(tensors.exponential), e1)
        return tensors, einsum("nil,njk->iljk", m2, e2)

    def _jets(self, frame: Array) -> tuple[Tensors, tuple[Array, Array], tuple[Array, Array]]:
        size, embed = frame.shape[1], self.embed
        check_cube(size)
        rows = jax.eval_shape(embed, self.point)[0].size
        check_size(rows, size**2, "The second derivatives", "`connection` and `metric` form none.")
        slopes = jax.jacfwd(lambda z: embed(self.point + matmul(frame, z)))
        (m1, e1), (m2, e2) = value_and_jacobian(slopes, jnp.zeros(size, frame.dtype))
        metric = symmetric(matmul(m1.T, e1))
        m2, e2 = poison(m2, self.is_smooth), poison(e2, self.is_smooth)
        tensors = Tensors(metric, einsum("nij,nk->ijk", m2, e1), einsum("nij,nk->ijk", e2, m1))
        return tensors, (m1, e1), (m2, e2)
