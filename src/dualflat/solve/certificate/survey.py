"""What a method tells the certificate of a point, and the noise and the rays that follow."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from dualflat.numerics.control import map_rows
from dualflat.numerics.linalg import epsilon, finite_part, generic, namespace, norm, or_one
from dualflat.numerics.tolerances import difference_step
from dualflat.solve.certificate.rays import MARGIN, Ray

_MAX_AXES = 4


def rounding_error(magnitude: Array, size: Array, residual: Array) -> Array:
    """Return the rounding error of a sum of that `magnitude`.

    In it, predictions of that `size` leave such residuals.
    """
    eps = epsilon(size)
    return 4 * eps * (magnitude + size * (residual + 4 * eps * size))


class Survey(NamedTuple):
    """What a method's own quadratic model of the loss says at a point."""

    point: Array
    gradient: Array
    norms: Array
    """The length of each coordinate's unit vector, in the model's curvature."""
    is_free: Array
    """False for a coordinate that is as good as floating point allows, and is held."""
    noise: Array
    """A bound on the loss's rounding error."""
    residual: Array
    """The typical size of what is squared in the loss, which multiplies a prediction's error."""
    has_residuals: Array
    """Whether that is known to be so, and the loss is no polynomial whose terms cancel."""
    newton: Array
    """The step to the model's minimum."""
    decrease: Array
    """What that step is predicted to gain."""
    is_stationary: Array
    """Whether that is known to be negligible, however small the rounding error."""
    is_exact: Array
    """Whether the loss is known to be as low as any can be."""
    depth: Array
    """How far the loss has changed late on the way out from the origin, if it falls there, or ∞."""
    weak: Array
    """The part of the point along which the model barely curves, and its weakest direction."""
    others: Array
    """More directions to look along."""

    def measure(self, loss: Callable[[Array], Array]) -> tuple[Array, Array]:
        """The loss and its rounding error, from the fourth differences of a table of losses.

        This is Moré and Wild's estimate (Estimating computational noise, 2011). It finds
        cancellation inside the user's function, of which no bound can know.
        """
        xp = namespace(self.point)
        eps = epsilon(self.point)
        size = abs(self.point)
        # Wide enough to change the roundings, and so narrow that a cubic fits the true loss.
        length = xp.fmax(xp.sqrt(MARGIN * self.noise), xp.sqrt(self.decrease) / 8)
        spacing = xp.fmin(length / self.norms, difference_step(size) * size)
        step = xp.maximum(spacing, 16 * eps * size) * self.is_free * generic(size.shape, size.dtype)
        losses = map_rows(loss, self.point + xp.arange(9, dtype=size.dtype)[:, None] * step)
        # Three standard deviations, for which 70 is the differences' variance. The point itself is
        # left out, since it may lie on a kink.
        measured = finite_part(3 * abs(xp.diff(losses[1:], 4)).max() / 70**0.5)
        clear_of_underflow = np.finfo(size.dtype).tiny / eps**2
        return losses[0], xp.fmax(xp.maximum(measured, clear_of_underflow), self.noise)

    def rays(self) -> Ray:
        """Newton's comes first, and the second half is the opposite of the first."""
        xp, point, norms = namespace(self.point), self.point, self.norms
        # Far along a tail, a parameter can be doubled with almost no effect. It is moved by itself,
        # since the least error in the others would hide what it does.
        effects = xp.where(point == 0, xp.inf, norms * abs(point))
        has_faded = effects**2 <= xp.sqrt(MARGIN * self.noise) * self.residual
        axes = (xp.arange(point.size) == xp.argsort(effects)[:_MAX_AXES, None]) & self.is_free
        mixed = [self.newton, self.is_free * point, *self.others, *self.weak]
        alone = [has_faded * self.newton, has_faded * point, *axes.astype(point.dtype)]
        directions = finite_part(xp.stack([*mixed, *alone, self.weak[-1]]))
        directions /= or_one(abs(directions).max(1, keepdims=True))
        directions /= or_one(norm(norms * directions))[:, None]

        # The coordinate of most effect sets the landmark, and the pace of the last, curved ray.
        index = xp.arange(len(directions))
        leaders = xp.argmax(abs(or_one(norms) * directions), 1)
        paces = finite_part(directions[index, leaders] / point[leaders])
        is_curved = index == index[-1]
        rates, may_cancel = xp.tile(is_curved * abs(paces), 2), xp.tile(index < len(mixed), 2)
        directions, paces = (xp.concatenate([a, -a]) for a in (directions, ~is_curved * paces))
        landmarks = xp.where(paces < 0, -1 / paces, xp.inf)
        return Ray(point, directions, rates, landmarks, may_cancel)
