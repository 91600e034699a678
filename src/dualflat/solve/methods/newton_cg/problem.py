"""The problem that `minimize` solves, a loss in a space, and one step down that loss.

A first-order step follows the natural gradient, with momentum. A second-order step solves with the
loss's Hessian plus a multiple of the metric, and becomes Newton's as that damping shrinks. A
*point* is what the optimizer moves, and its *position* is what the loss sees: under mirror descent
they are dual to each other. A *heading* is a change of point, and *time* is the step length.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from dualflat.numerics.control import PlainModule
from dualflat.numerics.krylov import Linear
from dualflat.numerics.linalg import epsilon, finite_part, matmul, or_one
from dualflat.numerics.line_search import Probe, line_search, time_at_limit
from dualflat.solve.certificate.rays import MARGIN
from dualflat.solve.spaces.base import MAX_PRODUCTS, Curve, Neighbourhood, Space
from dualflat.staging.tracing import kernel

DEFAULT_GAP = 1e-8
"""The default duality gap to stop at. Convergence is superlinear, so a looser one saves little."""


class LocalModel(NamedTuple):
    """The loss and its first derivatives at a point."""

    point: Array
    position: Array
    loss: Array
    gradient: Array
    """The gradient with respect to the position, within the domain's equality constraints."""
    gradient_norm: Array
    """The length of the natural gradient, in the metric."""
    gap: Array
    """The Frank-Wolfe duality gap, or ∞ if the domain is unbounded."""
    noise: Array
    """The change in the loss that rounding can explain."""


class StepSettings(NamedTuple):
    """What one step needs to know from the steps before it."""

    is_wanted: Array
    """False if the run has ended. A compiled step then skips its loops."""
    is_second_order: Array
    damping: Array
    """The inverse of the step size."""
    tolerance: Array
    """The relative tolerance of the linear solve."""
    previous: LocalModel
    momentum: Array
    """The last heading, times its damping."""


class LastPoint(NamedTuple):
    """Where a run ended, in the flattened parameters that the loss takes."""

    position: Array
    direction: Array
    """After a failure, a change of position along which the loss falls or stays level."""
    gradient: Array
    gap: Array


class Problem(PlainModule):
    """A loss in a space, with the user's options. Both of the methods of `minimize` solve it."""

    function: Callable[[Array], Array]
    """The loss as a function of the position."""
    space: Space
    tolerance: float | None
    """The duality gap to stop at, or `None` for the default."""
    max_divergence: float | None
    """The trust region's limit on the divergence of one step, if any."""
    has_hessian: bool = eqx.field(static=True)
    """Whether the loss may be differentiated twice, which is the option `second_order`."""
    dtype: jnp.dtype = eqx.field(static=True)

    @kernel
    def loss(self, point: Array) -> Array:
        """Return the loss at a point, or NaN outside the domain."""
        x = self.space.position(point)
        return self.function(x) + 0 * x.sum()

    @kernel
    def slope(self, point: Array, heading: Array) -> Array:
        """Return the derivative of the loss along a heading."""
        x, velocity = self.space.follow(point, heading)
        return matmul(jax.grad(self.function)(x), velocity)

    @kernel
    def displacement(self, point: Array, heading: Array) -> Array:
        """Return the change of position from `point - heading` to `point`.

        If the former lies outside the domain, return the change on to `point + heading` instead.
        """
        x, before, after = jax.lax.map(
            self.space.position, point + jnp.outer(jnp.array([0, -1, 1]), heading)
        )
        return jnp.where(jnp.isfinite(before).all(), x - before, finite_part(after - x))

    @kernel
    def attains(self, point: Array, rim: Array, far: Array) -> Array:
        """Return whether a dual ray from `rim` through `point` to `far` closes in on one position.

        It does if the position moves less over the second stretch than over the first. Then the ray
        ends on the edge of the domain, and not at infinity. Each entry is weighted by the loss's
        slope at `rim`.
        """
        x, before, after = jax.lax.map(self.space.position, jnp.stack([point, rim, far]))
        gradient = jax.grad(self.function)(before)
        return abs(matmul(gradient, after - x)) < abs(matmul(gradient, x - before))

    @kernel
    def recomputed(self, here: LocalModel) -> Array:
        """Return the dual point computed anew from the position, if that has the same position.

        Near the edge of the domain the position saturates, and its dual point can grow to any size.
        A step back into the domain would then be lost in that point's rounding error.
        """
        point = self.space.normalized(self.space.point_at(here.position))
        # The loss alone cannot tell, since terms that cancel in it make it noisier than is known.
        last_digits = MARGIN * epsilon(point) * abs(here.position).max()
        is_same = abs(self.space.position(point) - here.position).max() <= last_digits
        is_same |= abs(self.loss(point) - here.loss) <= here.noise
        return jnp.where(is_same & jnp.isfinite(point).all(), point, here.point)

    @kernel
    def contains(self, point: Array) -> Array:
        """Return whether a point lies in the domain."""
        return jnp.isfinite(self.space.position(point)).all()

    def derivatives(self, x: Array) -> tuple[Array, Array, Linear]:
        """Return the loss at a position, its gradient, and the product with its Hessian, or 0."""
        differentiate = jax.value_and_grad(self.function)
        if not self.has_hessian:
            return *differentiate(x), jnp.zeros_like
        # Reverse mode twice, which a `custom_vjp` rule allows too.
        gradient, pull_back, loss = jax.vjp(lambda x: differentiate(x)[::-1], x, has_aux=True)
        return loss, gradient, lambda v: pull_back(v)[0]

    def evaluate(self, point: Array) -> tuple[Neighbourhood, LocalModel, Linear]:
        """Return the geometry at a point, the loss there, and the product with its Hessian."""
        near = self.space.near(point)
        x = near.position
        loss, gradient, hessian = self.derivatives(x)
        noise = 8 * epsilon(x) * (jnp.abs(loss) + jnp.abs(gradient * x).sum())
        gradient = near.tangential(gradient)
        gradient_norm = jnp.sqrt(jnp.abs(near.pair(gradient, near.precondition(gradient))))
        here = LocalModel(point, x, loss, gradient, gradient_norm, near.gap(gradient), noise)
        return near, here, hessian

    def move(
        self, near: Neighbourhood, here: LocalModel, hessian: Linear, settings: StepSettings
    ) -> tuple[Array, Probe]:
        """Choose a heading, and return it with the result of a line search along its path."""
        heading, correction = self._direction(near, here, hessian, settings)
        first_order = near.curve(heading)

        def second_order(time: Array) -> Array:
            # The Hessian refers to the positions, so the correction keeps the path straight there.
            return here.point + time * (heading + jnp.minimum(time, 1) * correction)

        def curve(time: Array) -> Array:
            return jax.lax.cond(settings.is_second_order, second_order, first_order, time)

        def probe(time: Array) -> Probe:
            point, tangent = jax.jvp(curve, (time,), (jnp.ones_like(time),))
            x, velocity = self.space.follow(point, tangent)
            loss, gradient = jax.value_and_grad(self.function)(x)
            return Probe(time, point, loss + 0 * x.sum(), matmul(gradient, velocity))

        slope = near.pair(here.gradient, heading)
        return heading, line_search(
            probe,
            Probe(jnp.zeros_like(slope), here.point, here.loss, slope),
            noise=here.noise,
            flatness=jnp.where(settings.is_second_order, 0.5, 0.2).astype(self.dtype),
            limit=self.time_limit(here.point, curve, near.length(heading)),
            wanted=settings.is_wanted,
        )

    def _direction(
        self, near: Neighbourhood, here: LocalModel, hessian: Linear, settings: StepSettings
    ) -> tuple[Array, Array]:
        """Return the heading, and a second-order correction of its path.

        A straight dual step moves the position along a curve, which drifts from the line that
        Newton's model assumed. A second solve cancels the change of gradient due to that drift.
        """
        gradient, is_second_order = here.gradient, settings.is_second_order

        def product(v: Array) -> Array:
            return jax.lax.cond(is_second_order, hessian, jnp.zeros_like, v)

        damping = near.damping(settings.damping, is_second_order * gradient, product)

        def solve(case: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
            step = near.solve(
                case[0],
                hessian=product,
                damping=damping,
                tolerance=case[1],
                max_steps=settings.is_wanted * MAX_PRODUCTS,
            ).solution
            drift = self.space.position(here.point + step) - here.position - near.velocity(step)
            gradient_error = near.tangential(product(finite_part(drift)))
            return (-gradient_error, jnp.full_like(case[1], 0.1)), step

        # `lax.scan` traces and compiles the solver once for both solves.
        solves = 2 if self.has_hessian and self.space.is_mirrored else 1
        heading, *corrections = jax.lax.scan(solve, (-gradient, settings.tolerance), length=solves)[
            1
        ]
        correction = finite_part(corrections[0]) if corrections else jnp.zeros_like(heading)
        correction *= jnp.minimum(1, near.length(heading) / or_one(near.length(correction)))

        # Polak and Ribière's momentum, which restarts whenever it would lead uphill.
        previous = settings.previous
        share = near.pair(previous.gradient - gradient, heading) / previous.gradient_norm**2
        heading += jnp.where(~is_second_order & (share > 0), share, 0) * settings.momentum
        steepest = -near.precondition(gradient) / settings.damping
        return jnp.where(near.pair(gradient, heading) < 0, heading, steepest), correction

    def time_limit(self, point: Array, curve: Curve, length: Array) -> Array:
        """Return how far the trust region lets a step follow a curve whose speed is `length`."""
        limit = self.max_divergence
        if limit is None:
            return jnp.full_like(length, jnp.inf)
        guess = (jnp.sqrt(2 * limit) / length).astype(self.dtype)
        return time_at_limit(
            lambda t: self.space.divergence(point, curve(t)), limit, guess, jnp.inf
        )
