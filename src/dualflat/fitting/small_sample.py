"""Satterthwaite's small-sample degrees of freedom, for standard errors that are estimated.

Where a standard error rests on estimated variances, Student's t replaces the normal limit.
The variance v of an estimate changes with the variance parameters. Let s be the gradient of log v,
in coordinates in which the estimates of those parameters are standard normal. Satterthwaite's
(1946) degrees of freedom are then 2 / |s|².

Maximum likelihood also underestimates the variances, by the vector b in those coordinates, since
it ignores that the coefficients are estimated. So v is divided by 1 − b·s, and 2 / |s|² is
multiplied by it. Both steps are exact in a normal linear model, and in a balanced mixed one.
"""

from abc import abstractmethod
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.data.rows import Rows, over_rows
from dualflat.numerics.arrays import on_host
from dualflat.numerics.linalg import epsilon, generic, namespace, or_one
from dualflat.numerics.tolerances import rounding_tolerance

_CHUNK = 2**13
"""The least number of rows that are processed at once, unless the user has chosen one."""


class Reference(NamedTuple):
    """The reference distribution of an error over its standard error: `inflation` × Student's t."""

    degrees_of_freedom: Any
    inflation: Any = 1.0


class SmallSample(eqx.Module):
    """How the standard errors of a fit depend on its variance parameters.

    It gives the vectors s and b that the module's docstring defines. Its arrays may have leading
    axes, for a batch of fits.
    """

    bias: Array
    """The downward bias b of the variance parameters, in their standard errors. REML has none."""

    @abstractmethod
    def slopes(self, gradients: Array, variances: Array) -> Array:
        """Return s for each function of the parameters, from its gradient and its variance."""

    @abstractmethod
    def slopes_of_parameters(self, size: int) -> Array:
        """Return s for each of the parameters."""

    def reference(self, slopes: Array) -> Reference:
        """Return the distribution that belongs to each s. It has at least 1 degree of freedom."""
        bias = on_host(self.bias)[..., None, :]
        xp = namespace(slopes, bias)
        squares = (slopes**2).sum(-1)
        is_exact = ~(squares > epsilon(bias))  # The variance does not depend on any estimate.
        freedom = 2 / xp.clip(squares, epsilon(bias), 2)
        deflation = xp.where(is_exact, 1, xp.maximum(1 - (slopes * bias).sum(-1), 1 / freedom))
        return Reference(xp.where(is_exact, np.inf, freedom * deflation), deflation**-0.5)


class OneScale(SmallSample):
    """A normal response with one unknown scale, to which all coefficients' errors are proportional.

    For n observations and p coefficients, s = √(2 / n) and b = p / √(2 n).
    """

    slope: Array
    """The s of every coefficient. It is 0 if the model turned out not to be of this kind."""
    scale_variances: Array
    """The variance of the scale's parameter, and 0 for every other parameter."""

    @classmethod
    def of(cls, count: Any, coefficients: Any, scale_variances: Array) -> "OneScale":
        """Return the correction for `count` observations. An infinite count gives none."""
        xp, dtype = namespace(scale_variances, count, coefficients), scale_variances.dtype
        slope = xp.asarray((2 / count) ** 0.5, dtype)[None]
        return cls((coefficients * slope / 2).astype(dtype), slope, scale_variances)

    def slopes(self, gradients: Array, variances: Array) -> Array:
        of_scale = (gradients**2 * on_host(self.scale_variances)).sum(1)
        return (1 - of_scale / or_one(variances))[:, None] * on_host(self.slope)

    def slopes_of_parameters(self, size: int) -> Array:
        return (on_host(self.scale_variances) == 0)[..., None] * on_host(self.slope)[..., None, :]


class VarianceComponents(SmallSample):
    """A mixed model, in which s comes from finite differences of a root of the covariance."""

    places: tuple[int, ...] = eqx.field(static=True)
    """The indices that `root` covers. A function of other parameters gets the normal limit."""
    root: Array
    """A matrix R for which R Rᵀ is the covariance at `places`, at known variances."""
    changes: Array
    """For each coordinate of the variance parameters, the difference quotient of `root`."""
    steps: Array
    """The steps of those differences."""

    def slopes(self, gradients: Array, variances: Array) -> Array:
        places, xp = np.array(self.places, int), namespace(gradients)
        is_covered = ~xp.delete(gradients, places, 1).any(1, keepdims=True)
        root, changes = (gradients[:, places] @ on_host(a) for a in (self.root, self.changes))
        return is_covered * self._log_variance_slopes(root, changes)

    def slopes_of_parameters(self, size: int) -> Array:
        slopes = self._log_variance_slopes(on_host(self.root), on_host(self.changes))
        xp, sources = namespace(slopes), np.full(size, -1)  # Index −1 picks a padded row of zeros.
        sources[list(self.places)] = np.arange(len(self.places))
        return xp.pad(slopes, [(0, 0)] * (slopes.ndim - 2) + [(0, 1), (0, 0)])[..., sources, :]

    def _log_variance_slopes(self, root: Array, changes: Array) -> Array:
        """Return s for each row of `root`, whose variance is its sum of squares."""
        midpoints = root[..., None, :, :] + on_host(self.steps)[..., None, None] * changes / 2
        return (2 * midpoints * changes).sum(-1).mT / or_one((root**2).sum(-1, keepdims=True))

    def padded(self, width: int, count: int) -> "VarianceComponents":
        """Pad with zeros to `width` columns and `count` coordinates, so that fits can stack."""

        def pad(array: Array, *shape: int) -> Any:
            return np.pad(array, [(0, n - had) for n, had in zip(shape, array.shape, strict=True)])

        shape, places = (len(self.places), width), self.places
        root, changes = pad(self.root, *shape), pad(self.changes, count, *shape)
        return VarianceComponents(
            pad(self.bias, count), places, root, changes, pad(self.steps, count)
        )


def of_normal_response(rows: Any, point: Array, variances: Array, rank: Any) -> OneScale:
    """Return the `OneScale` of a fit by maximum likelihood, whose `RowSum` has normal responses.

    It applies if just one free parameter moves the scales, moves all of them by the same factor,
    and moves no mean. Otherwise the result stands for the normal limit.
    """
    xp = namespace(point)
    is_free = variances > 0
    sums = _scale_sums(rows, point, is_free * generic(point.shape, point.dtype))
    (count, sum_of_slopes, sum_of_squares), of_means, of_scales = jax.tree.map(on_host, sums)
    is_scale = is_free & (of_scales != 0)
    is_common = (
        count * sum_of_squares - sum_of_slopes**2 <= rounding_tolerance(point) * sum_of_slopes**2
    )
    applies = (is_scale.sum() == 1) & is_common & ~(is_scale & (of_means != 0)).any()
    return OneScale.of(xp.where(applies, count, np.inf), rank - 1, xp.where(is_scale, variances, 0))


@over_rows
def _scale_sums(rows: Any, point: Array, direction: Array) -> tuple[Array, Array, Array]:
    """Return the sums over the rows that show which parameters move the means and the scales.

    Returns:
        Σ (1, a, a²) for the slopes a of the log-scales along `direction`; the gradient of an
        arbitrary combination of the means; and that of one of the log-scales.
    """

    def of_chunk(chunk: Rows) -> tuple[Array, Array, Array]:
        def fields(t: Array) -> tuple[Array, Array]:
            p = jax.vmap(rows.observation.model, (None, 0), axis_size=len(chunk.y))(t, chunk.x)
            return p.loc, jnp.log(p.scale)

        slopes = jax.jvp(fields, (point,), (direction,))[1][1]
        weights = jnp.expand_dims(chunk.weights, range(1, slopes.ndim)) + jnp.zeros_like(slopes)
        pull, arbitrary = jax.vjp(fields, point)[1], weights * generic(slopes.shape, slopes.dtype)
        powers = jnp.stack([weights.sum(), (weights * slopes).sum(), (weights * slopes**2).sum()])
        return powers, pull((arbitrary, 0 * weights))[0], pull((0 * weights, arbitrary))[0]

    return rows.table.reduce(of_chunk, rows.chunk_size or _CHUNK + rows.dimension)
