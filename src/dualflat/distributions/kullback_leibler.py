"""The Kullback-Leibler divergence."""

from functools import reduce
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions.base import Distribution, computed, is_poisoned
from dualflat.distributions.binary import Binomial
from dualflat.distributions.flat import ExponentialFamily, check_same_family
from dualflat.distributions.integrals import integrate_kl
from dualflat.numerics.domains import poison
from dualflat.numerics.special import as_divergence
from dualflat.numerics.tracing import is_concrete, same_structure

D = TypeVar("D", bound=Distribution)


def kl(p: Distribution, q: Distribution) -> Array:
    """KL(p ‖ q) = E_p[log p − log q], broadcast over batch axes.

    It is never negative, exactly 0 for equal arguments, and accurate for close ones. Univariate
    distributions on the same support may be of different families.
    """
    check_pair(p, q)
    is_closed = type(p) is type(q)
    if isinstance(p, Binomial) and isinstance(q, Binomial):
        same = p.total_count == q.total_count
        is_closed = not is_concrete(same) or bool(same.all())
    if is_closed and isinstance(p, ExponentialFamily):
        q = check_same_family(p, q)
    return computed(_kl(p, q, is_closed), "The divergence", p, q)


def check_pair(p: Distribution, q: Distribution) -> None:
    if not (isinstance(p, Distribution) and isinstance(q, Distribution)):
        raise TypeError(
            f"Expected two distributions, got {type(p).__name__} and {type(q).__name__}."
        )
    if p.event_shape != q.event_shape:
        raise ValueError(f"Event shapes differ: {p.event_shape} and {q.event_shape}.")


def broadcast_pair(p: D, q: D) -> tuple[D, D]:
    """Both with the same batch shape and dtype."""
    batch, dtype = (
        jnp.broadcast_shapes(p.batch_shape, q.batch_shape),
        jnp.result_type(p.dtype, q.dtype),
    )
    return jax.tree.map(lambda a: a.astype(dtype), (p.broadcast_to(batch), q.broadcast_to(batch)))


def are_equal(p: Distribution, q: Distribution) -> Array:
    """Which members of two batches have the same parameters in the same form."""
    pairs, rank = (
        list(zip(jax.tree.leaves(p), jax.tree.leaves(q), strict=False)),
        len(p.batch_shape),
    )
    if not same_structure(p, q) or any(a.shape != b.shape for a, b in pairs):
        return jnp.zeros(p.batch_shape, bool)
    return reduce(jnp.logical_and, [(a == b).all(range(rank, a.ndim)) for a, b in pairs])


@jax.jit(static_argnums=2)
def _kl(p: Distribution, q: Distribution, is_closed: bool) -> Array:
    p, q = broadcast_pair(p, q)
    value = p._kl(q) if is_closed else integrate_kl(p, q)
    return poison(as_divergence(value, are_equal(p, q)), ~(is_poisoned(p) | is_poisoned(q)))
