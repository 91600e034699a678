"""Sets of allowed values for parameters and observations, and the checks against them.

A concrete value outside its domain raises `DomainError`, which names the first bad entry. Under
`jit` nothing can be raised, so that entry becomes NaN.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dualflat.execution.policy import lazy_jit
from dualflat.numerics.control import is_concrete
from dualflat.numerics.errors import DomainError
from dualflat.numerics.linalg import leading


@dataclass(frozen=True)
class Domain:
    """A set of scalars, vectors or matrices.

    Attributes:
        description: The words that complete "x must be ..." in an error message.
        contains: Maps a NumPy or JAX batch of elements to whether each lies in the set.
        ndim: The number of axes of one element: 0, 1 or 2.
        bounds: The two ends of a set of scalars that can be summed or integrated over.
        is_discrete: Whether expectations over the set are sums.
        is_periodic: Whether its elements are angles, so that both `bounds` are the same point.
    """

    description: str
    contains: Callable[[Any], Any]
    ndim: int = 0
    bounds: tuple[Any, Any] | None = None
    is_discrete: bool = False
    is_periodic: bool = False

    @property
    def is_counts(self) -> bool:
        """Return whether the set is the integers between its `bounds`."""
        return self.is_discrete and self.bounds is not None

    def batch_shape(self, value: Any, name: str) -> tuple[int, ...]:
        """Return the axes of `value` before those of one element, whose shape is checked."""
        rank = value.ndim - self.ndim
        batch, element = value.shape[:rank], value.shape[rank:]
        if value.ndim < self.ndim or 0 in element or len(set(element)) > 1:
            kind = "vector" if self.ndim == 1 else "square matrix"
            raise ValueError(
                f"{name} must be a {kind} or a batch of them, got shape {value.shape}."
            )
        return batch

    def guard(self, value: Any, name: str) -> Any:
        """Return the value if it is in the set. If not, raise, or give NaN if it is traced."""
        self.batch_shape(value, name)
        if not is_concrete(value):
            return poison(value, self.contains(jax.lax.stop_gradient(value)))
        self.check(value, name)
        return value

    def check(self, value: Any, name: str) -> None:
        """Raise `DomainError` for the first entry of a concrete batch that lies outside."""
        value = np.asarray(value)
        with np.errstate(all="ignore"), jax.core.eval_context():
            inside = np.asarray(self.contains(value))
        if not inside.all():
            raise DomainError(
                f"{name} must be {self.description}, got {describe_first_bad(value, ~inside)}."
            )


def first_index(flags: ArrayLike) -> tuple[int, ...]:
    """Return the index of the first true entry."""
    return tuple(int(i) for i in np.argwhere(np.asarray(flags))[0])


def describe_first_bad(value: ArrayLike, is_bad: ArrayLike) -> str:
    """Describe the first bad member of a batch for a message, as in "-1.0 at index 3"."""
    index = first_index(is_bad)
    place = f" at index {index[0] if len(index) == 1 else index}" if index else ""
    with np.printoptions(threshold=20):
        return f"{np.asarray(value)[index]}{place}"


@lazy_jit
def poison(value: Any, valid: Any) -> Any:
    """Return the batch with NaN for its members that are not `valid`.

    It multiplies by NaN, so that the gradient is NaN too. With `where`, that would be a silent 0.
    """
    flags = jnp.multiply(valid, 1.0)
    factor = flags / flags  # JAX 0.10.1 cannot map a `where` of two scalars over explicit axes.
    return value * leading(factor, value)


def _is_count(x: Array) -> Array:
    return (x >= 0) & (x < np.inf) & (x == x.round())


def slack(x: Array) -> float:
    """Return the tolerance of a constraint such as sum 1. It admits data stored in float32."""
    return max(1e-6, 8 * float(jnp.finfo(x.dtype).eps))


def _on_simplex(x: Array) -> Array:
    return (x >= 0).all(-1) & (abs(x.sum(-1) - 1) <= slack(x))


def _is_symmetric(x: Array) -> Array:
    """Test symmetry, with a tolerance that follows the units of each row and column."""
    scale = abs(x.diagonal(0, -2, -1)) ** 0.5
    allowed = 16 * slack(x) * (abs(x) + scale[..., None] * scale[..., None, :])
    return (abs(x - x.mT) <= allowed).all((-2, -1))


@lazy_jit
def _is_definite(x: Array) -> Array:
    return _is_symmetric(x) & (jnp.linalg.cholesky(x).diagonal(0, -2, -1) > 0).all(-1)


@lazy_jit
def _is_semidefinite(x: Array) -> Array:
    """Test that no eigenvalue is negative by more than the rounding of the largest."""
    values = jnp.linalg.eigvalsh(jnp.where(jnp.isfinite(x), x, 0))
    rounding = 8 * x.shape[-1] * jnp.finfo(x.dtype).eps * values[..., -1]
    return _is_symmetric(x) & (values[..., 0] >= -rounding)


def between(lower: float, upper: float, description: str) -> Domain:
    """Return the open interval between two numbers."""
    return Domain(description, lambda x: (x > lower) & (x < upper), bounds=(lower, upper))


def counts_up_to(limit: ArrayLike, description: str) -> Domain:
    """Return the set of the integers from 0 to `limit`."""
    return Domain(description, lambda x: _is_count(x) & (x <= limit), 0, (0, limit), True)


def vectors(entries: Domain) -> Domain:
    """Return the set of vectors whose entries all lie in a set of scalars."""
    return replace(entries, contains=lambda x: entries.contains(x).all(-1), ndim=1, bounds=None)


REAL = between(-np.inf, np.inf, "finite")
EXTENDED_REAL = Domain("a number", lambda x: x == x)
POSITIVE = between(0, np.inf, "positive and finite")
NONNEGATIVE = replace(
    POSITIVE, description="nonnegative and finite", contains=lambda x: (x >= 0) & (x < np.inf)
)
PROBABILITY = Domain("between 0 and 1", lambda x: (x >= 0) & (x <= 1))
OPEN_UNIT_INTERVAL = between(0, 1, "strictly between 0 and 1")
ANGLE = replace(REAL, bounds=(-np.pi, np.pi), is_periodic=True)
BINARY = Domain("0 or 1", lambda x: (x == 0) | (x == 1), 0, (0, 1), True)
COUNT = counts_up_to(np.inf, "a nonnegative integer")

VECTOR = vectors(REAL)
SIMPLEX = Domain("nonnegative with sum 1", _on_simplex, ndim=1)
OPEN_SIMPLEX = Domain("positive with sum 1", lambda x: _on_simplex(x) & (x > 0).all(-1), ndim=1)
LOGITS = Domain("finite or -inf, and not all -inf", lambda x: abs(x.max(-1)) < np.inf, ndim=1)

SYMMETRIC = Domain("symmetric and finite", _is_symmetric, ndim=2)
POSITIVE_DEFINITE = Domain("symmetric and positive definite", _is_definite, ndim=2)
POSITIVE_SEMIDEFINITE = Domain("symmetric and positive semidefinite", _is_semidefinite, ndim=2)


def check_positive(value: Any, name: str) -> None:
    """Raise `DomainError` unless an option is positive. `None` and schedules are accepted."""
    if value is not None and not callable(value) and is_concrete(value) and not value > 0:
        raise DomainError(f"`{name}` must be positive, got {value}.")
