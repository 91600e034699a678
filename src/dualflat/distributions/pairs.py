"""Checking and broadcasting the two arguments of a divergence, and cleaning up its value."""

from functools import reduce
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions.base import Distribution
from dualflat.distributions.validity import is_invalid_member
from dualflat.numerics.control import same_structure
from dualflat.numerics.domains import poison
from dualflat.numerics.special import as_divergence

D = TypeVar("D", bound=Distribution)


def check_pair(p: Distribution, q: Distribution) -> None:
    """Raise an error unless both are distributions, with the same event shape."""
    if not (isinstance(p, Distribution) and isinstance(q, Distribution)):
        raise TypeError(
            f"Expected two distributions, got {type(p).__name__} and {type(q).__name__}."
        )
    if p.event_shape != q.event_shape:
        raise ValueError(f"Event shapes differ: {p.event_shape} and {q.event_shape}.")


def in_common_family(p: Distribution, q: Distribution) -> tuple[Distribution, Distribution]:
    """Check a pair. If the family of one contains the other, return both as members of that."""
    check_pair(p, q)
    return p.as_member_of(type(q)), q.as_member_of(type(p))


def check_same_class(p: Distribution, q: Distribution) -> None:
    """Raise an error unless both are members of one family, with the same event shape."""
    check_pair(p, q)
    if type(p) is not type(q):
        raise TypeError(f"Expected one family, got {type(p).__name__} and {type(q).__name__}.")


def broadcast_pair(p: D, q: D) -> tuple[D, D]:
    """Return both distributions with a common batch shape and dtype."""
    batch = jnp.broadcast_shapes(p.batch_shape, q.batch_shape)
    dtype = jnp.result_type(p.dtype, q.dtype)
    return jax.tree.map(lambda a: a.astype(dtype), (p.broadcast_to(batch), q.broadcast_to(batch)))


def are_equal(p: Distribution, q: Distribution) -> Array:
    """Return which members of two batches have the same parameters, given in the same form."""
    pairs = list(zip(jax.tree.leaves(p), jax.tree.leaves(q), strict=False))
    rank = len(p.batch_shape)
    if not same_structure(p, q) or any(a.shape != b.shape for a, b in pairs):
        return jnp.zeros(p.batch_shape, bool)
    return reduce(jnp.logical_and, [(a == b).all(range(rank, a.ndim)) for a, b in pairs])


def as_divergence_of(values: Array, p: Distribution, q: Distribution) -> Array:
    """Remove the rounding errors that no divergence of a broadcast pair may show.

    The result is never negative, exactly 0 for equal members, and NaN for invalid ones. Its
    derivatives are those of `values`.
    """
    return poison(
        as_divergence(values, are_equal(p, q)), ~(is_invalid_member(p) | is_invalid_member(q))
    )
