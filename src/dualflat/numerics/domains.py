"""Sets of allowed values, for parameters and for observations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from dualflat.numerics.errors import DomainError


@dataclass(frozen=True)
class Domain:
    """A set of scalars, vectors or matrices. `contains` takes NumPy and JAX arrays alike."""

    description: str
    contains: Callable[[Any], Any]
    ndim: int = 0

    def batch_shape(self, value: Any, name: str) -> tuple[int, ...]:
        """The axes of `value` that come before those of one element."""
        batch, element = (
            value.shape[: value.ndim - self.ndim],
            value.shape[value.ndim - self.ndim :],
        )
        if value.ndim < self.ndim or 0 in element or len(set(element)) > 1:
            kind = "vector" if self.ndim == 1 else "square matrix"
            raise ValueError(
                f"{name} must be a {kind} or a batch of them, got shape {value.shape}."
            )
        return batch

    def check(self, value: Any, name: str) -> None:
        """Raise `DomainError` for the first entry of a concrete batch that lies outside."""
        value = np.asarray(value)
        with np.errstate(all="ignore"):
            inside = np.asarray(self.contains(value))
        if not inside.all():
            index = tuple(int(i) for i in np.argwhere(~inside)[0])
            place = f" at index {index[0] if len(index) == 1 else index}" if index else ""
            raise DomainError(f"{name} must be {self.description}, got {value[index]}{place}.")


def _is_count(x: Any) -> Any:
    return (x >= 0) & (x < np.inf) & (x == x.round())


def _on_simplex(x: Any) -> Any:
    # Loose enough for probabilities that passed through float32.
    tolerance = max(1e-6, 8 * float(jnp.finfo(x.dtype).eps))
    return (x >= 0).all(-1) & (abs(x.sum(-1) - 1) <= tolerance)


REAL = Domain("finite", lambda x: abs(x) < np.inf)
EXTENDED_REAL = Domain("a number", lambda x: x == x)
POSITIVE = Domain("positive and finite", lambda x: (x > 0) & (x < np.inf))
NONNEGATIVE = Domain("nonnegative and finite", lambda x: (x >= 0) & (x < np.inf))
PROBABILITY = Domain("between 0 and 1", lambda x: (x >= 0) & (x <= 1))
OPEN_UNIT_INTERVAL = Domain("strictly between 0 and 1", lambda x: (x > 0) & (x < 1))
BINARY = Domain("0 or 1", lambda x: (x == 0) | (x == 1))
COUNT = Domain("a nonnegative integer", _is_count)
SIMPLEX = Domain("nonnegative with sum 1", _on_simplex, ndim=1)
LOGITS = Domain("finite or -inf, and not all -inf", lambda x: abs(x.max(-1)) < np.inf, ndim=1)


def counts_up_to(limit: Any, description: str) -> Domain:
    return Domain(description, lambda x: _is_count(x) & (x <= limit))
