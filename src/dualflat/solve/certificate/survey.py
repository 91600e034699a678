"""A solver's description of its last point, from which the convergence test chooses its rays."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from dualflat.numerics.control import map_rows
from dualflat.numerics.linalg import epsilon, finite_part, generic, namespace, norm, or_one
from dualflat.numerics.tolerances import difference_step
from dualflat.solve.certificate.rays import MARGIN, Ray

_MAX_AXES = 4
"""How many parameters are also moved one at a time, those of least effect first. Each costs two
searches."""


def rounding_error(magnitude: Array, size: Array, residual: Array) -> Array:
    """Return a bound on the rounding error of a loss.

    Args:
        magnitude: The sum of the absolute values of the loss's terms.
        size: The size of the terms in the predictions, which are rounded too.
        residual: The typical size of a residual, which multiplies the error of its prediction.
    """
    eps = epsilon(size)
    return 4 * eps * (magnitude + size * (residual + 4 * eps * size))


class Survey(NamedTuple):
    """A point, and what a solver's quadratic model of the loss says there."""

    point: Array
    gradient: Array
    norms: Array
    """The square root of the model's curvature along each coordinate."""
    is_free: Array
    """False for a coordinate that stays fixed, because its step is smaller than its last digit."""
    noise: Array
    """A bound on the loss's rounding error."""
    residual: Array
    """The typical size of a residual, that is, of a quantity that the loss squares."""
    has_residuals: Array
    """Whether the loss is known to behave as a sum of squares, as a fit's does. A user's own loss
    may be a polynomial whose terms cancel."""
    newton: Array
    """The step to the model's minimum."""
    decrease: Array
    """The decrease of the loss that the model predicts for that step."""
    is_stationary: Array
    """Whether that decrease is negligible, however small the rounding error may be."""
    is_exact: Array
    """Whether the loss is known to be at its lower bound, as with no residual left."""
    depth: Array
    """|loss(x) − loss(ε^¼ x)| at the point x, or ∞ unless the loss falls on leaving the origin. If
    it is as small as rounding, rounding may be hiding a slow fall, such as that of −log x."""
    weak: Array
    """Two rows: the point's component along directions of little curvature, and the direction of
    least."""
    others: Array
    """Rows with any further directions to examine."""

    def measure(self, loss: Callable[[Array], Array]) -> tuple[Array, Array]:
        """Return the loss and its rounding error, from fourth differences of the loss along a line.

        This is Moré and Wild's estimate (Estimating computational noise, 2011). It finds
        cancellation inside the user's function, which no bound can foresee.
        """
        xp = namespace(self.point)
        eps = epsilon(self.point)
        size = abs(self.point)
        # Wide enough to change the roundings, and so narrow that a cubic fits the true loss.
        length = xp.fmax(xp.sqrt(MARGIN * self.noise), xp.sqrt(self.decrease) / 8)
        spacing = xp.fmin(length / self.norms, difference_step(size) * size)
        step = xp.maximum(spacing, 16 * eps * size) * self.is_free * generic(size.shape, size.dtype)
        losses = map_rows(loss, self.point + xp.arange(9, dtype=size.dtype)[:, None] * step)
        # This is three standard deviations, as a fourth difference has 70 times the noise's
        # variance. The point itself is left out, since it may lie on a kink.
        measured = finite_part(3 * abs(xp.diff(losses[1:], 4)).max() / 70**0.5)
        clear_of_underflow = np.finfo(size.dtype).tiny / eps**2
        return losses[0], xp.fmax(xp.maximum(measured, clear_of_underflow), self.noise)

    def rays(self) -> Ray:
        """Return the batch of rays to examine, each of length 1 in the units of `norms`.

        The first follows Newton's step. The second half are the opposites of the first half.
        """
        xp, point, norms = namespace(self.point), self.point, self.norms
        # Near an asymptote, a parameter can be doubled with almost no effect. It is moved alone,
        # since the least error in the others would hide what it does.
        effects = xp.where(point == 0, xp.inf, norms * abs(point))
        is_weak = effects**2 <= xp.sqrt(MARGIN * self.noise) * self.residual
        axes = (xp.arange(point.size) == xp.argsort(effects)[:_MAX_AXES, None]) & self.is_free
        mixed = [self.newton, self.is_free * point, *self.others, *self.weak]
        alone = [is_weak * self.newton, is_weak * point, *axes.astype(point.dtype)]
        directions = finite_part(xp.stack([*mixed, *alone, self.weak[-1]]))
        directions /= or_one(abs(directions).max(1, keepdims=True))
        directions /= or_one(norm(norms * directions))[:, None]

        # The coordinate of most effect sets the zero crossing, and the curved last ray's rate.
        index = xp.arange(len(directions))
        leaders = xp.argmax(abs(or_one(norms) * directions), 1)
        relative_speeds = finite_part(directions[index, leaders] / point[leaders])
        is_curved = index == index[-1]
        rates, may_cancel = (
            xp.tile(is_curved * abs(relative_speeds), 2),
            xp.tile(index < len(mixed), 2),
        )
        directions, relative_speeds = (
            xp.concatenate([a, -a]) for a in (directions, ~is_curved * relative_speeds)
        )
        zero_crossings = xp.where(relative_speeds < 0, -1 / relative_speeds, xp.inf)
        return Ray(point, directions, rates, zero_crossings, may_cancel)
