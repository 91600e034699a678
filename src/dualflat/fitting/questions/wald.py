"""Wald intervals and tests, for the parameters and, by the delta method, for functions of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from dualflat.data.parameters import Parameters, ravel
from dualflat.distributions import StudentT
from dualflat.distributions.cumulative import quantile
from dualflat.execution.policy import lazy_jit
from dualflat.fitting.covariance import Covariance
from dualflat.fitting.model import stage_flat
from dualflat.fitting.small_sample import Reference, SmallSample
from dualflat.numerics.arrays import on_host
from dualflat.numerics.control import device_put, is_concrete
from dualflat.numerics.derivatives import jacobian
from dualflat.numerics.domains import OPEN_UNIT_INTERVAL
from dualflat.numerics.errors import check_size
from dualflat.numerics.linalg import namespace, or_one
from dualflat.numerics.tolerances import acceptance_tolerance, rank_tolerance
from dualflat.staging.tracing import Staged


def critical_value(level: float, freedom: Any) -> Any:
    """Return the quantile of Student's t that gives a two-sided interval at that level."""
    OPEN_UNIT_INTERVAL.guard(np.asarray(level) if is_concrete(level) else level, "`level`")
    if is_concrete((level, freedom)):
        distinct, places = np.unique(np.asarray(freedom, float), return_inverse=True)
        values = -scipy.special.stdtrit(distinct, (1 - level) / 2).astype(freedom.dtype)
        return values[places].reshape(freedom.shape)
    # With this many degrees of freedom, Student's t is the normal to rounding.
    student = StudentT(jnp.minimum(freedom, 1e17), 0, 1)
    return -quantile(student, jnp.full(freedom.shape, (1 - level) / 2, freedom.dtype))


class AtLimits(NamedTuple):
    """The parameters that have no variance only because their estimate lies at a limit."""

    sides: Array
    """Each parameter's side: −1 on a lower bound, 1 on an upper bound, and otherwise 0."""
    is_vanished: Any = False
    """The parameters at whose limit a variance is 0, or a correlation is ±1."""
    is_pinned: Any = False
    """The random effects whose variance is 0."""

    def leaves_no_error(self, gradients: Array, nearby: Array, errors: Array) -> Array:
        """Return which functions get NaN as their standard error, from their gradients as rows.

        Their intervals would have no width, or would ignore the uncertainty of a variance that is
        estimated as 0. `nearby` are the gradients a little inside the bounds.
        """
        is_read = nearby != 0
        is_on_bound = (is_read & (self.sides != 0)).any(1) & (errors == 0)
        is_pinned = (is_read & self.is_pinned).any(1) & ~((gradients != 0) & ~self.is_pinned).any(1)
        return is_on_bound | is_pinned | (is_read & self.is_vanished).any(1)


class Derived(NamedTuple):
    """A function of the parameters, with its standard errors by the delta method."""

    value: PyTree
    stderr: PyTree
    degrees_of_freedom: PyTree
    """The degrees of freedom of each entry's t distribution. ∞ is the normal limit."""
    inflation: PyTree
    """The factor by which each entry's interval corrects `stderr` for the bias of a variance
    that was estimated by maximum likelihood."""

    def interval(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """Return the lower and the upper ends, for each entry by itself."""

        def half_width(error: Array, freedom: Array, inflation: Array) -> Array:
            return critical_value(level, freedom) * on_host(error) * on_host(inflation)

        return around(self.value, jax.tree.map(half_width, *self[1:]))


@lazy_jit
def around(value: PyTree, half_width: PyTree) -> tuple[PyTree, PyTree]:
    """Return value − half_width and value + half_width, leaf by leaf."""
    return jax.tree.map(jnp.subtract, value, half_width), jax.tree.map(jnp.add, value, half_width)


def linearise(
    function: Callable[[PyTree], PyTree],
    parameters: Parameters,
    covariance: Covariance,
    at_limits: AtLimits | None,
) -> tuple[PyTree, Array, Array]:
    """Return the function's value, and the gradient and the standard error of each entry."""

    def flat(point: Array) -> PyTree:
        values = function(parameters.unflatten(point))
        return jax.tree.map(lambda a: jnp.asarray(a, point.dtype), values)

    point = on_host(parameters.start)
    staged = stage_flat(flat, point, "The function")
    count = sum(a.size for a in jax.tree.leaves(staged.output_shapes))
    check_size(count, point.size, "The function's Jacobian", "Derive fewer values at a time.")
    value, gradients = _linearised(staged, point)
    with np.errstate(all="ignore"):
        errors = covariance.standard_errors_of(gradients := on_host(gradients))
    if at_limits is not None:
        inside = point - at_limits.sides * acceptance_tolerance(point) * or_one(abs(point))
        nearby = on_host(_linearised(staged, inside.astype(point.dtype))[1])
        has_no_error = at_limits.leaves_no_error(gradients, nearby, errors)
        errors = namespace(errors, has_no_error).where(has_no_error, np.nan, errors)
    return value, gradients, errors


@lazy_jit
def _linearised(function: Staged, point: Array) -> tuple[PyTree, Array]:
    return function(point), jacobian(lambda t: ravel_pytree(function(t))[0], point)


def derive(
    function: Callable[[PyTree], PyTree],
    parameters: Parameters,
    covariance: Covariance,
    small_sample: SmallSample | None = None,
    at_limits: AtLimits | None = None,
) -> Derived:
    """Return a function's value, with its standard errors and their degrees of freedom."""
    value, gradients, errors = linearise(function, parameters, covariance, at_limits)
    xp, unravel = namespace(errors), ravel(value)[1]
    fields = errors, *_reference(gradients, errors**2, covariance, small_sample)
    shaped = (unravel(xp.broadcast_to(a, errors.shape).astype(errors.dtype)) for a in fields)
    return Derived(value, *map(device_put, shaped))


def _reference(
    gradients: Array, variances: Any, covariance: Covariance, small_sample: SmallSample | None
) -> Reference:
    """Return the t distribution of each function over its standard error."""
    if small_sample is None:
        return Reference(on_host(covariance.degrees_of_freedom))
    return small_sample.reference(small_sample.slopes(gradients, variances))


class WaldTest(NamedTuple):
    """The outcome of `Result.test`."""

    statistic: float
    """Wald's statistic, which in large samples is χ² with `degrees_of_freedom`."""
    degrees_of_freedom: float
    """The number of independent constraints. For a smooth it is an effective number."""
    p_value: float
    denominator_degrees_of_freedom: float
    """The F distribution's second parameter, for `f_statistic`. ∞ gives the χ² test."""

    @property
    def f_statistic(self) -> float:
        """The statistic over its degrees of freedom."""
        return self.statistic / self.degrees_of_freedom

    @classmethod
    def of(cls, statistic: float, count: float, denominator: float) -> "WaldTest":
        """Return the test with the P-value of the F distribution."""
        p_value = scipy.special.chdtrc(count, statistic)
        if denominator < np.inf:
            p_value = scipy.special.fdtrc(count, denominator, statistic / count)
        return cls(float(statistic), count, float(p_value), float(denominator))


def joint_test(
    values: np.ndarray, gradients: Any, covariance: Covariance, small_sample: SmallSample | None
) -> WaldTest:
    """Test that some linear functions of the coefficients are all 0.

    Their principal components each have a t distribution. The sum of their squares is referred to
    the F distribution that has the same mean (Fai and Cornelius, 1996).
    """
    root = covariance.root_of(gradients)
    whitening = _whitening(values, root)
    # The components are those of the functions as they were given, as in lmerTest.
    components = np.linalg.svd(whitening, full_matrices=False)[0].T @ whitening
    count = len(components)
    reference = _reference(components @ gradients, np.ones(count), covariance, small_sample)
    freedom = np.broadcast_to(reference.degrees_of_freedom, count).astype(float)
    denominator = freedom.min()
    if 2 < denominator < np.inf:
        denominator = 2 + 1 / np.mean(1 / (freedom - 2))
    return WaldTest.of(np.sum((components @ values / reference.inflation) ** 2), count, denominator)


def random_effects_test(
    values: np.ndarray, covariance: np.ndarray, of_prior: np.ndarray, denominator: float
) -> WaldTest:
    """Test that some linear functions of random effects, such as a smooth's values, are all 0.

    The functions have the posterior `covariance`, of which the effects' own distribution accounts
    for `of_prior`. The statistic is then a sum of χ²'s with one degree of freedom, whose weights λ
    are the shares that the data account for. Estimating the smoothness makes it larger, so its
    degrees of freedom are Σ (2λ − λ²), as Wood (2013) advises, and at least 1.
    """
    whitening = _whitening(values, Covariance.root_of_matrix(covariance))
    shares = 1 - np.clip(np.linalg.eigvalsh(whitening @ of_prior @ whitening.T), 0, 1)
    count = max(float(shares @ (2 - shares)), 1.0)
    return WaldTest.of(np.sum((whitening @ values) ** 2), count, denominator)


def _whitening(values: np.ndarray, root: np.ndarray) -> np.ndarray:
    """Return the matrix that maps the values to independent standard normal numbers.

    `root` is a square root of their covariance. Values outside its range are refused.
    """
    errors = np.linalg.norm(root, axis=1)
    axes, lengths, _ = np.linalg.svd(root / or_one(errors)[:, None], full_matrices=False)
    axes, lengths = axes[:, (is_kept := lengths > rank_tolerance(root))], lengths[is_kept]
    scaled = values / or_one(errors)
    unexplained = np.linalg.norm(scaled - axes @ (scaled @ axes))
    if (
        not len(lengths)
        or unexplained > acceptance_tolerance(root) ** 0.5 * np.hypot(1, scaled).sum()
    ):
        raise ValueError(
            "Some combination of the function's values has no sampling error, so it cannot be "
            "tested. It may be constant or read only fixed parameters, its values may contradict "
            "each other, or they may outnumber the clusters."
        )
    return (axes / lengths).T / or_one(errors)
