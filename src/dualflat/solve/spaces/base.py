"""The interface through which `minimize` sees a geometry.

The optimizer moves a *point*, and the loss is evaluated at its *position*. For mirror descent the
point is the dual variable y = ∇ψ(x) and the position is x. For natural gradient they are the same.
A *heading* is a change of point, and its *velocity* is the change of position to first order. A
*covector* is a gradient with respect to the position. All are flat vectors.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dualflat.numerics.krylov import MEMORY, Krylov, Linear, conjugate_gradient, estimate_diagonal
from dualflat.numerics.linalg import finite_part, matmul, or_one

Curve = Callable[[Array], Array]
"""A path of points, as a function of the step length, which is called the time."""
MAX_PRODUCTS = 1000
"""The most steps of conjugate gradients in one solve. More would rarely beat a fresh Newton step.
"""


class Damping(NamedTuple):
    """What Newton's equations add to the loss's Hessian, and a preconditioner for the sum."""

    multiply: Linear
    """Maps a heading to a covector. In the plain case it is a multiple of the metric."""
    precondition: Linear


class Neighbourhood(ABC):
    """The metric and the paths of a space at one point."""

    position: Array
    is_euclidean = False
    """Whether the metric is the identity, and so says nothing about the parameters' units."""

    @abstractmethod
    def velocity(self, heading: Array) -> Array:
        """Return the change of position that a heading causes, to first order."""

    @abstractmethod
    def lower(self, heading: Array) -> Array:
        """Return the metric times the heading's velocity, which is a covector."""

    @abstractmethod
    def precondition(self, covector: Array) -> Array:
        """Return the heading that `lower` maps to the covector, or a cheap approximation of it."""

    @abstractmethod
    def curve(self, heading: Array) -> Curve:
        """Return the path that sets out from this point with the given heading."""

    def tangential(self, covector: Array) -> Array:
        """Return a covector without its part across the domain's equality constraints.

        No feasible move feels that part, so it would only add rounding error.
        """
        return covector

    def gap(self, gradient: Array) -> Array:
        """Return how far a linear function with this gradient can fall within the domain."""
        return jnp.full((), jnp.inf, gradient.dtype)

    def pair(self, covector: Array, heading: Array) -> Array:
        """Return the slope along a heading of a function whose gradient is the covector."""
        return matmul(covector, self.velocity(heading))

    def length(self, heading: Array) -> Array:
        """Return the length of a heading in the metric."""
        return jnp.sqrt(jnp.abs(self.pair(self.lower(heading), heading)))

    def damping(self, weight: Array, gradient: Array, hessian: Linear) -> Damping:
        """Return `weight` times the metric. A subclass may adapt it to the loss's derivatives."""
        return Damping(lambda heading: weight * self.lower(heading), self.precondition)

    def solve(
        self,
        covector: Array,
        *,
        hessian: Linear = jnp.zeros_like,
        damping: Damping | None = None,
        tolerance: ArrayLike,
        max_steps: ArrayLike = MAX_PRODUCTS,
    ) -> Krylov:
        """Find the heading with velocity (hessian + damping)⁻¹ covector, by conjugate gradients.

        At the defaults the matrix is the metric, so the heading is the natural gradient.
        """
        damp, precondition = damping or (self.lower, self.precondition)

        def operator(heading: Array) -> Array:
            return self.tangential(hessian(self.velocity(heading))) + damp(heading)

        # The Euclidean metric ignores the parameters' units, so Jacobi's preconditioner stands in.
        # A small problem needs none: with all residuals kept orthogonal, n steps solve it.
        is_scaled = self.is_euclidean and covector.size**2 > MEMORY
        diagonal = or_one(finite_part(estimate_diagonal(operator, covector))) if is_scaled else None
        return conjugate_gradient(
            operator,
            covector,
            precondition if diagonal is None else lambda v: v / diagonal,
            weigh=self.velocity,
            tolerance=tolerance,
            max_steps=jnp.minimum(max_steps, 10 + 4 * covector.size),
        )


class Space(eqx.Module):
    """A domain with a geometry, in which a descent moves."""

    is_mirrored: ClassVar[bool]
    """Whether points are dual to positions, so that the edge of the domain lies at infinity."""

    @abstractmethod
    def position(self, point: Array) -> Array:
        """Return the position of a point, or NaN outside the domain."""

    @abstractmethod
    def near(self, point: Array) -> Neighbourhood:
        """Return the geometry at a point."""

    @abstractmethod
    def divergence(self, old: Array, new: Array) -> Array:
        """Return the divergence of a step between two points, which a trust region limits."""

    def follow(self, point: Array, heading: Array) -> tuple[Array, Array]:
        """Return the position of a point, and its velocity along a heading."""
        return jax.jvp(self.position, (point,), (heading,))

    def point_at(self, position: Array) -> Array:
        """Return the point that has the given position."""
        return position

    def nears_origin(self, position: Array, share: Array) -> Array:
        """Return whether the position stays in the domain when it is multiplied by `share`."""
        return jnp.isfinite(self.position(share * position)).all()

    def normalized(self, point: Array) -> Array:
        """Return the point with the same position that keeps the most digits."""
        return point
