"""Nonlinear least squares: the likelihood of normal errors with one unknown variance."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import DTypeLike
from jaxtyping import PyTree

from dualflat.data.parameters import read_parameters
from dualflat.distributions import Distribution
from dualflat.fitting.conclusion import Statistics
from dualflat.fitting.estimator import Estimator, SampleSpaceEstimator, estimate
from dualflat.fitting.explain import explain_least_squares
from dualflat.fitting.model import stage_flat, with_precision
from dualflat.fitting.read_bounds import read_limits
from dualflat.fitting.result import Result
from dualflat.fitting.terms import DataTerm
from dualflat.metrics import DenseMetric, Inverse, RootMetric
from dualflat.numerics.arrays import Numbers, as_array
from dualflat.numerics.derivatives import directional, jacobian
from dualflat.numerics.domains import POSITIVE
from dualflat.numerics.errors import check_count, check_size, solver_dtype
from dualflat.numerics.linalg import epsilon, matmul, namespace
from dualflat.numerics.special import LOG_2PI
from dualflat.solve.objective import Expansion, Form
from dualflat.staging.rowwise import rowwise_jacobian
from dualflat.staging.tracing import Staged, kernel

_FEW_PASSES = 24
"""Up to this many rows or columns, the Jacobian comes from plain autodiff. Beyond it, the cost of
tracing a row-by-row Jacobian and corrections to the geodesic is repaid."""
_CHUNK_ENTRIES = 2**24
"""The entries of the Jacobian that are computed at once. It trades the memory of the model's
intermediate values against the number of passes."""


class Residuals(DataTerm):
    """Half the sum of squared residuals. Its metric is JᵀJ."""

    function: Staged
    chunk_size: int = eqx.field(static=True)
    is_large: bool = eqx.field(static=True)
    """Whether plain autodiff would need many passes for the Jacobian."""

    @property
    def samples(self) -> int:
        return self.function.output_shapes.size

    def loss(self, point: Array) -> Array:
        return jnp.sum(self.function(point) ** 2) / 2

    def expand(self, point: Array, form: Form) -> Expansion:
        residuals, root = self.function(point), self._jacobian(point)
        metric = DenseMetric(matmul(root.T, root)) if form == "matrix" else RootMetric(root)
        loss = jnp.sum(residuals**2) / 2
        unit = jnp.sqrt(2 * loss / residuals.size)
        # The fit is exact if the rounding of the parameters could explain all nonzero residuals.
        is_involved = ((root != 0) & (residuals != 0)[:, None]).any(0)
        explained = epsilon(point) * matmul(jnp.abs(root), is_involved * jnp.abs(point))
        is_exact = jnp.abs(residuals).max() <= 16 * explained.max()
        return Expansion(loss, matmul(residuals, root), metric, loss, unit, is_exact)

    def connection(self, point: Array, v: Array) -> Array:
        return self.pull(point, directional(directional(self.function, v), v)(point))

    def pull(self, point: Array, residuals: Array) -> Array:
        """Return Jᵀ r for a vector r of residuals."""
        return jax.vjp(self.function, point)[1](residuals)[0]

    def score_products(self, point: Array, frame: Array) -> Array:
        scores = self.function(point)[:, None] * matmul(self._jacobian(point), frame)
        return matmul(scores.T, scores)

    def leverage_products(self, point: Array, frame: Array) -> Array:
        root = matmul(self._jacobian(point), frame)
        return matmul(root.T * jnp.sum(root**2, axis=1), root)

    def _jacobian(self, point: Array) -> Array:
        by_rows = rowwise_jacobian(self.function, point) if self.is_large else None
        return jacobian(self.function, point, self.chunk_size) if by_rows is None else by_rows


class SumOfSquares(Estimator):
    """The least-squares estimator. Unless `sigma` was given, it estimates the residual variance."""

    log_sigma: Array | None = None
    """If the residuals were divided by known errors, the sum of their logarithms."""

    @property
    def observations(self) -> tuple[int, Any]:
        return (self.terms[0].samples,) * 2

    @property
    def corrections(self) -> int:
        """How often a step may be corrected towards its geodesic, if the Jacobian is costly."""
        return 3 * self.terms[0].is_large

    def excess(self, point: Array, expansion: Expansion, displacement: Array) -> Array:
        """Return Jᵀ (r(point + d) − r(point) − J d), the nonlinear part of a displacement d."""
        moved, metric = self._residuals(point + displacement), expansion.metric
        is_root = isinstance(metric, RootMetric)
        pulled = matmul(moved, metric.root) if is_root else self._pull(point, moved)  # type: ignore[attr-defined]
        return pulled - expansion.gradient - metric.mv(displacement)

    def statistics(self, point: Array, loss: Array, inverse: Inverse) -> Statistics:
        xp, count = namespace(point), self.observations[0]
        if self.log_sigma is not None:
            return Statistics(-loss - self.log_sigma - count * LOG_2PI / 2, inverse.rank)
        log_likelihood = -count / 2 * (xp.log(4 * xp.pi * loss / count) + 1)
        residual_freedom = count - inverse.rank
        dispersion = xp.where(residual_freedom > 0, 2 * loss / residual_freedom, xp.nan)
        return Statistics(log_likelihood, inverse.rank + 1, dispersion, residual_freedom)

    @kernel
    def _residuals(self, point: Array) -> Array:
        return self.terms[0].function(point)

    @kernel
    def _pull(self, point: Array, residuals: Array) -> Array:
        return self.terms[0].pull(point, residuals)


class UnderdeterminedSquares(SumOfSquares, SampleSpaceEstimator):
    """A sum of fewer squares than it has parameters."""


def least_squares(
    residuals: Callable[[PyTree], PyTree],
    params: PyTree,
    *,
    sigma: Numbers | None = None,
    bounds: tuple[PyTree, PyTree] | None = None,
    fixed: PyTree = None,
    sandwich: bool = False,
    max_steps: int = 1000,
    iterates: bool = False,
    geodesic: bool = True,
    chunk_size: int | None = None,
    dtype: DTypeLike | None = None,
    progress: bool = True,
    throw: bool = True,
) -> Result:
    """Fit a curve by nonlinear least squares: minimise the sum of `residuals(params)`².

    The method is Levenberg-Marquardt with geodesic acceleration. The standard errors use the
    residual variance, and AIC counts that variance as a parameter. P-values and intervals use
    Student's t, whose degrees of freedom are the number of residuals less the rank.

    Args:
        residuals: A function from the parameters to an array of any shape, or a pytree of them. A
            complex residual counts as two.
        params: The start, as any pytree of numbers.
        sigma: The known standard deviations of the measurements, which broadcast against the
            residuals. They weight the fit, and alone set the standard errors.
        bounds: A pair (lower, upper), each a number or a pytree like `params`. `None` is no bound.
        fixed: A pytree like `params`, with `True` for the parameters that keep their start.
        sandwich: Also compute standard errors that allow for unequal variances.
        max_steps: The most evaluations of the Jacobian.
        iterates: Keep the points on the way as `result.iterates`.
        geodesic: Use the geodesic acceleration. With `False`, steps are straight.
        chunk_size: How many rows or columns of the Jacobian to compute at once.
        dtype: `jnp.float32` to work without float64, and get fewer digits.
        progress: Show a progress bar once a fit has taken three seconds.
        throw: Raise an error if the fit fails. With `False`, check `result.status`; this also works
            under `jit` and `vmap`.

    Returns:
        A `Result`, whose `loss` is half the sum of squares.

    Raises:
        DomainError: A residual or its derivative is not finite at the start.
        NoOptimumError: The sum of squares keeps falling as parameters run to infinity.
        ConvergenceError: No minimum was reached for another reason.
        PrecisionError: Float64 is off and `dtype` does not ask for float32, or rounding hides the
            minimum.

    Examples:
        A signal that starts at 8, and halves in each unit of time:

        >>> t, y = jnp.arange(4.0), jnp.array([8.0, 4.0, 2.0, 1.0])
        >>> result = dfl.least_squares(lambda p: p[0] * jnp.exp(-p[1] * t) - y, [1.0, 1.0])
        >>> print(np.round(result.params, 4))  # The rate is log 2.
        [8. 0.6931]
    """
    dtype = solver_dtype(dtype)
    parameters = read_parameters(params, dtype)
    count, dimension = 0, parameters.start.size
    if sigma is not None:
        sigma = POSITIVE.guard(as_array(sigma, "`sigma`").astype(dtype), "`sigma`")

    def flat_residuals(point: Array) -> Array:
        """Return the residuals as one real vector, each divided by its `sigma`."""
        nonlocal count
        values = residuals(parameters.unflatten(point))
        if isinstance(values, Distribution):
            raise TypeError("`residuals` must return arrays. For a distribution, use `fit`.")
        if sigma is not None:
            if (
                not hasattr(values, "shape")
                or jnp.broadcast_shapes(values.shape, sigma.shape) != values.shape
            ):
                raise ValueError(
                    f"`sigma` has shape {sigma.shape}, and must fit one array of residuals."
                )
            values = values / sigma
        flat = ravel_pytree(
            jax.tree.map(lambda a: (a.real, a.imag) if jnp.iscomplexobj(a) else a, values)
        )[0]
        if flat.size == 0:
            raise ValueError("`residuals` must return real numbers or complex ones, got none.")
        count = flat.size
        return with_precision(flat, dtype, "`residuals`")

    staged = stage_flat(flat_residuals, parameters.start, "`residuals`")
    limits, log_sigma = read_limits(bounds, fixed, parameters), None
    if sigma is not None:
        log_sigma = namespace(sigma).log(sigma).sum() * (count / sigma.size)
    if chunk_size is not None:
        check_count(chunk_size, "chunk_size")
    chunk_size = chunk_size or max(1, _CHUNK_ENTRIES // max(count, dimension))
    term = Residuals(staged, chunk_size, is_large=min(count, dimension) > _FEW_PASSES)
    kind = UnderdeterminedSquares if count < dimension and limits is None else SumOfSquares
    estimator = kind((term,), dtype, log_sigma)
    estimator.check_memory(dimension)
    check_size(count, dimension, "The Jacobian", "Use `fit`, which takes the rows in chunks.")
    return estimate(
        estimator,
        parameters,
        explain=explain_least_squares,
        limits=limits,
        sandwich=sandwich,
        geodesic=geodesic,
        max_steps=max_steps,
        iterates=iterates,
        progress=progress,
        throw=throw,
    )
