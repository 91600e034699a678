"""A search along a line for a kink, a jump or an edge of a log-density.

Score matching needs a smooth density on the whole line, and autodiff cannot tell that it is not: it
gives |x| a second derivative of 0. But over a cell of a grid, the change of a smooth function is
the integral of its slope. The cells where the trapezoidal rule misses that by most are bisected
again and again. A mismatch that survives the bisection is a discontinuity.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.numerics.derivatives import slope
from dualflat.numerics.linalg import epsilon

_GRID = 1e-3 * np.sinh(np.linspace(-21, 21, 512))
"""The grid reaches ±7e5. Except near 0, a cell's width is 9% of its distance from 0."""
_SUSPECTS = 16
"""This many cells are bisected. More would find a small kink among steeper smooth parts."""
_NEGLIGIBLE = 30
"""A discontinuity does no harm where the log-density is lower by this much than it is at 0."""


def find_kink(log_density: Callable[[Array], Array], dtype: jnp.dtype) -> Array:
    """Return a point at which a function of one number, or its slope, jumps, or else NaN.

    The search is finest near 0, and assumes that the argument has a scale of about 1.
    """

    def jets(s: Array) -> Array:
        """Stack the point s, the function's value there, and its first two derivatives."""
        value, first = jax.jvp(log_density, (s,), (jnp.ones_like(s),))
        return jnp.stack([s, value, first, slope(slope(log_density))(s)]).astype(dtype)

    at = jax.vmap(jets, out_axes=1)
    grid = at(jnp.asarray(_GRID, dtype))
    low, high, origin = grid[:, :-1], grid[:, 1:], grid[:, len(_GRID) // 2]
    threshold = epsilon(grid) ** 0.25
    slopes = jnp.fmax(abs(low[2]), abs(high[2])) + abs(origin[2]) + threshold
    scales = jnp.stack([1 + slopes * (high[0] - low[0]), slopes])

    def matters(low: Array, high: Array) -> Array:
        return jnp.fmax(low[1], high[1]) > origin[1] - _NEGLIGIBLE

    # A cell whose ends are both negligible can still hold the peak.
    is_relevant = matters(low, high) | ((low[2] > 0) & (high[2] <= 0))
    suspects = jnp.argsort(-jnp.where(is_relevant, _mismatch(low, high, scales), 0))[:_SUSPECTS]
    scales = scales[:, suspects]

    def halve(_: int, cells: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = cells
        middle = at((low[0] + high[0]) / 2)
        is_left = _mismatch(low, middle, scales) > _mismatch(middle, high, scales)
        return jnp.where(is_left, low, middle), jnp.where(is_left, middle, high)

    first = low[:, suspects], high[:, suspects]
    low, high = jax.lax.fori_loop(0, jnp.finfo(dtype).nmant, halve, first)
    is_found = (_mismatch(low, high, scales) > threshold) & matters(low, high)
    return jnp.where(is_found.any(), low[0, jnp.argmax(is_found)], jnp.nan)


def _mismatch(low: Array, high: Array, scales: Array) -> Array:
    """Return how far the trapezoidal rule misses the change of value or slope over each cell.

    `low` and `high` stack (point, value, slope, second derivative) at the cells' ends. The result
    is infinite where the support ends near 0. Further out, that is put down to overflow.
    """
    misses = (high - low)[1:3] - (high[0] - low[0]) * (high + low)[2:] / 2
    rounding = 1e3 * epsilon(low) * (abs(low) + abs(high))[1:3]
    sizes = ((abs(misses) - rounding) / scales).max(0)
    is_edge = (jnp.isfinite(low[1]) != jnp.isfinite(high[1])) & (abs(low[0]) < 2)
    return jnp.where(is_edge, jnp.inf, jnp.where(jnp.isfinite(sizes), sizes, 0))
