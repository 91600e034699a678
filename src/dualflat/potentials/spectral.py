"""Potentials on positive definite matrices, real symmetric or complex Hermitian, in closed form."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from dualflat.numerics.derivatives import differentiated_as
from dualflat.numerics.domains import POSITIVE_DEFINITE, POSITIVE_SEMIDEFINITE, Domain, slack
from dualflat.numerics.linalg import epsilon, matmul, or_one
from dualflat.numerics.matrices import (
    diagonal,
    identity_like,
    inverse,
    log_det,
    log_det_gap,
    matrix_exp,
    matrix_log,
    symmetric,
)
from dualflat.numerics.special import entropy_gap, log_ratio
from dualflat.potentials.base import Potential
from dualflat.potentials.bregman import bregman

_UNIT_TRACE = Domain(
    "positive semidefinite with trace 1",
    lambda x: POSITIVE_SEMIDEFINITE.contains(x) & (abs(diagonal(x).sum(-1) - 1) <= slack(x)),
    ndim=2,
)


class Eigenframe(NamedTuple):
    """The eigendecomposition of X = exp Y, in which the derivative of exp acts entry by entry."""

    axes: Array
    """The eigenvectors, as columns."""
    logs: Array
    """The logarithms of X's eigenvalues, in ascending order."""

    @property
    def means(self) -> Array:
        """The logarithmic mean of each pair of eigenvalues, (xᵢ − xⱼ) / (log xᵢ − log xⱼ).

        By the formula of Daleckii and Krein, the derivative of exp multiplies each entry by it.
        """
        a, b = self.logs[..., :, None], self.logs[..., None, :]
        apart = jnp.abs(a - b)
        return jnp.exp(jnp.maximum(a, b)) * jnp.where(apart > 0, -jnp.expm1(-apart) / apart, 1)

    def express(self, matrix: Array) -> Array:
        """Return a matrix in the basis of the eigenvectors."""
        return matmul(self.axes.mT, matmul(matrix, self.axes))

    def scale(self, factors: Array, matrix: Array) -> Array:
        """Multiply a matrix by `factors`, entry by entry in the basis of the eigenvectors."""
        return matmul(self.axes, matmul(factors * self.express(matrix), self.axes.mT))


class LogDet(Potential):
    """The log-determinant barrier ψ(X) = −log det X, on positive definite matrices.

    Its divergence is Stein's loss, trace(Y⁻¹X) − log det(Y⁻¹X) − n. A matrix may be real symmetric
    or complex Hermitian.

    Examples:
        The gradient is −X⁻¹.

        >>> print(dfl.potentials.LogDet().gradient([[2.0, 1.0], [1.0, 1.0]]).round(3))
        [[-1.  1.]
         [ 1. -2.]]
    """

    _is_spectral: ClassVar = True
    domain: ClassVar = POSITIVE_DEFINITE
    dual_domain: ClassVar = Domain(
        "symmetric and negative definite", lambda y: POSITIVE_DEFINITE.contains(-y), ndim=2
    )

    def _value(self, x: Array) -> Array:
        return -log_det(x)

    def _gradient(self, x: Array) -> Array:
        return -inverse(x)

    def _inverse_gradient(self, y: Array) -> Array:
        return inverse(-y)

    def _conjugate(self, y: Array) -> Array:
        return -log_det(-y) - y.shape[-1]

    def _divergence(self, x: Array, y: Array) -> Array:
        return log_det_gap(x, y)

    def _conjugate_divergence(self, x: Array, y: Array) -> Array:
        return log_det_gap(-x, -y)


class VonNeumann(Potential):
    """The negative von Neumann entropy ψ(X) = trace(X log X − X), on semidefinite matrices.

    Its divergence is the quantum relative entropy. A matrix may be real symmetric or complex
    Hermitian.

    Attributes:
        unit_trace: Restrict the domain to density matrices, whose trace is 1.

    Examples:
        A pure state of a qubit is log 2 away from the fully mixed one.

        >>> pure = jnp.array([[0.5, -0.5j], [0.5j, 0.5]])
        >>> entropy = dfl.potentials.VonNeumann(unit_trace=True)
        >>> print(f"{entropy.divergence(pure, jnp.eye(2) / 2):.4f}")
        0.6931
    """

    unit_trace: bool = eqx.field(static=True, default=False)

    _is_spectral: ClassVar = True

    @property
    def domain(self) -> Domain:
        return _UNIT_TRACE if self.unit_trace else POSITIVE_SEMIDEFINITE

    @property
    def is_constrained(self) -> bool:
        return self.unit_trace

    def _value(self, x: Array) -> Array:
        return _negative_entropy(x)

    def _gradient(self, x: Array) -> Array:
        return matrix_log(x)

    def _inverse_gradient(self, y: Array) -> Array:
        if not self.unit_trace:
            return matrix_exp(y)
        unscaled = _shifted_exp(y)[0]
        return unscaled / diagonal(unscaled).sum(-1)[..., None, None]

    def _conjugate(self, y: Array) -> Array:
        if not self.unit_trace:
            return diagonal(matrix_exp(y)).sum(-1)
        unscaled, shift = _shifted_exp(y)
        return jnp.log(diagonal(unscaled).sum(-1)) + shift + 1

    def _divergence(self, x: Array, y: Array) -> Array:
        return _relative_entropy(x, y)

    def _conjugate_divergence(self, x: Array, y: Array) -> Array:
        return bregman(self._conjugate, x, y, ndim=2)

    def _inverse_hessian(self, y: Array) -> Callable[[Array], Array]:
        """Return the derivative of `inverse_gradient` at y, as a linear map."""
        eigen = self._eigenframe(y)
        x = matmul(eigen.axes * jnp.exp(eigen.logs)[..., None, :], eigen.axes.mT)
        means = eigen.means
        return lambda covector: eigen.scale(means, self._tangential(x, covector))

    def _eigenframe(self, y: Array) -> Eigenframe:
        """Return the eigendecomposition of the matrix X with ∇ψ(X) = y."""
        logs, axes = jnp.linalg.eigh(y)
        return Eigenframe(axes, jax.nn.log_softmax(logs) if self.unit_trace else logs)

    def _tangential(self, x: Array, covector: Array) -> Array:
        """Symmetrise a gradient. Under a unit trace, subtract the multiple ⟨x, gradient⟩ of I."""
        normal_part = self.unit_trace * self.pairing(x, covector)
        return symmetric(covector) - normal_part[..., None, None] * identity_like(x)

    def _gap(self, x: Array, gradient: Array) -> Array:
        """Return the Frank-Wolfe gap, which bounds the excess of a convex loss over its minimum."""
        if not self.unit_trace:
            return super()._gap(x, gradient)
        return jnp.abs(self.pairing(x, gradient) - jnp.linalg.eigvalsh(gradient)[..., 0])


def _shifted_exp(y: Array) -> tuple[Array, Array]:
    """Return exp(Y − s I), which cannot overflow, and s, the largest eigenvalue of Y."""
    shift = jnp.linalg.eigvalsh(jax.lax.stop_gradient(y))[..., -1]
    return matrix_exp(y - shift[..., None, None] * identity_like(y)), shift


@jax.custom_jvp
def _negative_entropy(x: Array) -> Array:
    """Return trace(X log X − X). A custom derivative holds at repeated eigenvalues too."""
    values = jnp.linalg.eigvalsh(x)
    return jnp.sum(values * (jnp.log(or_one(values)) - 1), axis=-1)


_negative_entropy.defjvps(lambda tangent, _, x: jnp.sum(matrix_log(x) * tangent, axis=(-2, -1)))


def _by_definition(x: Array, y: Array) -> Array:
    """Return the relative entropy in a form that can be differentiated, but cancels if X ≈ Y."""
    tangent_plane = _negative_entropy(y) + jnp.sum(matrix_log(y) * (x - y), axis=(-2, -1))
    return _negative_entropy(x) - tangent_plane


@differentiated_as(_by_definition)
def _relative_entropy(x: Array, y: Array) -> Array:
    """Return the relative entropy as a sum of nonnegative terms, one per pair of eigenvectors."""
    (a, u), (b, v) = jnp.linalg.eigh(x), jnp.linalg.eigh(y)
    a, b = jnp.maximum(a, 0)[..., :, None], jnp.maximum(b, 0)[..., None, :]
    overlaps = matmul(u.mT, v) ** 2
    terms = entropy_gap(a, b, log_ratio(b, a))
    # Rounding alone must not put mass of x in the null space of y.
    is_noise = jnp.isinf(terms) & (overlaps * a <= 8 * epsilon(x) * a[..., -1:, :])
    return jnp.sum(jnp.where(is_noise, 0, overlaps * terms), axis=(-2, -1))
