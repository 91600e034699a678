"""What `minimize` needs to know about a geometry.

A space has *points*, which the optimizer moves, and each stands for a *position*, which the loss
sees. A *heading* is a change of point. For mirror descent the point is the dual one.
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
MAX_PRODUCTS = 1000


class Damping(NamedTuple):
    """What Newton's equations add to the loss's Hessian, and a preconditioner for the sum."""

    multiply: Linear
    """Maps a heading to a covector. In the plain case it is a multiple of the metric."""
    precondition: Linear


class Neighbourhood(ABC):
    """A space near one point."""

    position: Array
    is_euclidean = False

    @abstractmethod
    def velocity(self, heading: Array) -> Array:
        """The change of position."""

    @abstractmethod
    def lower(self, heading: Array) -> Array:
        """The metric times the velocity."""

    @abstractmethod
    def precondition(self, covector: Array) -> Array:
        """The inverse of `lower`, or a cheap stand-in for it."""

    @abstractmethod
    def curve(self, heading: Array) -> Curve:
        """The point at each time, on the path that sets out with this heading."""

    def tangential(self, covector: Array) -> Array:
        """Return the covector without its part across the domain's constraints.

        That part only costs digits.
        """
        return covector

    def gap(self, gradient: Array) -> Array:
        """How far a linear function with this gradient can fall in the domain."""
        return jnp.full((), jnp.inf, gradient.dtype)

    def pair(self, covector: Array, heading: Array) -> Array:
        return matmul(covector, self.velocity(heading))

    def length(self, heading: Array) -> Array:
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
        """The heading with velocity (hessian + damping)⁻¹ covector."""
        damp, precondition = damping or (self.lower, self.precondition)

        def operator(heading: Array) -> Array:
            return self.tangential(hessian(self.velocity(heading))) + damp(heading)

        # A geometry that says nothing of the units leaves them to Jacobi's preconditioner, unless
        # there are so few that conjugate gradients keep all residuals orthogonal, and so end.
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
    is_mirrored: ClassVar[bool]
    """Whether points are dual to positions, so that the edge of the domain lies at infinity."""

    @abstractmethod
    def position(self, point: Array) -> Array:
        """NaN outside the domain."""

    @abstractmethod
    def near(self, point: Array) -> Neighbourhood: ...

    @abstractmethod
    def divergence(self, old: Array, new: Array) -> Array:
        """Between two points."""

    def follow(self, point: Array, heading: Array) -> tuple[Array, Array]:
        """Return the position of a point, and its velocity along a heading."""
        return jax.jvp(self.position, (point,), (heading,))

    def point_at(self, position: Array) -> Array:
        return position

    def nears_origin(self, position: Array, share: Array) -> Array:
        """Whether positions stay in the domain when they shrink to that share."""
        return jnp.isfinite(self.position(share * position)).all()

    def normalized(self, point: Array) -> Array:
        """The point with the same position that keeps the most digits."""
        return point
