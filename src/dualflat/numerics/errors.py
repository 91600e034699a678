"""The exceptions that users catch, and the checks of options, precision and size."""

from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

MAX_DENSE_ENTRIES = 10_000**2
"""The library forms no matrix with more entries than this: 800 MB in float64."""


class DomainError(ValueError):
    """A parameter or an observation lies outside the set where it has a meaning.

    The message names the first bad entry. Under `jit` nothing can be raised, so the result is NaN.

    Examples:
        >>> try:
        ...     dfl.Normal(0.0, -1.0)
        ... except dfl.DomainError as error:
        ...     print("must be positive" in str(error))
        True
    """


class SingularMetricError(DomainError):
    """A metric that had to be inverted is singular: it gives some directions no length.

    Attributes:
        directions: Those directions as the rows of an array, or `None` if they are not known.

    Examples:
        >>> metric = dfl.LowRankMetric([[1.0, 1.0]], [0.0, 0.0])
        >>> try:
        ...     metric.solve([1.0, 0.0])
        ... except dfl.SingularMetricError as error:
        ...     print(error)
        The metric is not positive definite. Pass `damping`.
    """

    def __init__(self, message: str, directions: Any = None):
        super().__init__(message)
        self.directions = directions


class PrecisionError(RuntimeError):
    """The floating-point precision is too low for what was asked.

    A solver raises it if float64 is off and `dtype=jnp.float32` was not passed. It is also raised
    for an integer in the data that the working dtype would round.

    Examples:
        >>> try:
        ...     dfl.fit_distribution(dfl.Poisson, [1, 2**60 + 1])
        ... except dfl.PrecisionError as error:
        ...     print("which float64 cannot hold" in str(error))
        True
    """


class SizeError(ValueError):
    """A request was refused, before any allocation, because it cannot fit in memory.

    The limit for one matrix is 10⁸ entries. The message says what to use instead.

    Examples:
        >>> try:
        ...     dfl.RootMetric(np.ones((1, 100_000))).dense()
        ... except dfl.SizeError as error:
        ...     print("100,000 x 100,000" in str(error))
        True
    """


class ConvergenceError(RuntimeError):
    """A solver or an integral did not converge.

    A solver that takes `throw=False` returns its result, with a `status`, instead of raising this.

    Attributes:
        result: What a solver had reached when it stopped, or `None`.

    Examples:
        >>> try:
        ...     dfl.least_squares(lambda p: jnp.exp(p) - 2, 10.0, max_steps=1)
        ... except dfl.ConvergenceError as error:
        ...     print(bool(error.result.converged))
        False
    """

    def __init__(self, message: str, result: Any = None):
        super().__init__(message)
        self.result = result


class NoOptimumError(ConvergenceError):
    """There is no optimum to reach, as under complete separation. The message says why.

    Examples:
        The sign of x predicts every response, so the likelihood rises for ever with the slope.

        >>> model = lambda slope, x: dfl.Bernoulli(logits=slope * x)
        >>> try:
        ...     dfl.fit(model, 0.0, [-2.0, -1.0, 1.0, 2.0], [0, 0, 1, 1])
        ... except dfl.NoOptimumError as error:
        ...     print("Complete separation" in str(error))
        True
    """


class RoundingError(ConvergenceError, PrecisionError):
    """A solver stopped short because rounding hides the optimum."""


class Interrupted(KeyboardInterrupt):
    """A solver was stopped with Ctrl-C. `throw=False` does not suppress this.

    Attributes:
        result: The result at the best point so far. Pass its `params` as a start to resume.

    Examples:
        >>> try:
        ...     result = dfl.least_squares(lambda p: p - 2, 0.0)
        ... except dfl.Interrupted as stop:
        ...     result = stop.result
        >>> round(float(result.params), 6)
        2.0
    """

    def __init__(self, message: str, result: Any = None):
        super().__init__(message)
        self.result = result


class CheckError(AssertionError):
    """A family, a divergence or a potential breaks an identity that it should obey.

    `check_family`, `check_divergence` and `check_potential` raise it.

    Attributes:
        report: The `Report` with every check, and its error.

    Examples:
        A divergence must vanish where its arguments are equal.

        >>> try:
        ...     dfl.check_divergence(lambda a, b: jnp.sum((a - b) ** 2) + 1, [0.5])
        ... except dfl.CheckError as error:
        ...     print(len(error.report.failures) > 0)
        True
    """

    def __init__(self, report: object):
        super().__init__(str(report))
        self.report = report


def solver_dtype(dtype: DTypeLike | None) -> jnp.dtype:
    """Return the dtype that a solver works in: float64, unless its caller asked for float32."""
    dtype = jnp.dtype(jnp.float64 if dtype is None else dtype)
    if dtype not in (jnp.float32, jnp.float64):
        raise ValueError(f"`dtype` must be float64 or float32, got {dtype}.")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise PrecisionError(
            "This solver needs float64, which JAX turns off by default. Start your program with\n"
            '    jax.config.update("jax_enable_x64", True)\n'
            "or pass `dtype=jnp.float32` to accept about four correct digits."
        )
    return dtype


def check_count(value: object, name: str) -> int:
    """Return an option as an `int`, or raise `ValueError` unless it is a positive integer."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ValueError(f"`{name}` must be a positive integer, got {value!r}.")
    return int(value)


def check_key(key: object) -> None:
    """Raise `TypeError` if a seed was passed in place of a JAX random key."""
    if isinstance(key, Integral):
        raise TypeError(f"`key` must be a JAX key, not a seed. Write `jax.random.key({key})`.")


def check_size(rows: int, columns: int, what: str, remedy: str) -> None:
    """Raise `SizeError` for a matrix of more than `MAX_DENSE_ENTRIES` entries.

    The message begins with `what`, the matrix's name, and ends with `remedy`.
    """
    if rows * columns > MAX_DENSE_ENTRIES:
        raise SizeError(
            f"{what} would have {rows:,} x {columns:,} entries, and the limit is "
            f"{MAX_DENSE_ENTRIES:,}. {remedy}"
        )
