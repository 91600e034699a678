"""Straight paths between two distributions: in natural parameters, in moments, or in densities."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions.base import Distribution
from dualflat.distributions.flat import F, check_same_family, valid
from dualflat.distributions.mixture import Mixture
from dualflat.distributions.pairs import broadcast_pair, check_pair, check_same_class
from dualflat.execution.policy import lazy_jit
from dualflat.numerics.arrays import Numbers, as_inside
from dualflat.numerics.control import same_structure
from dualflat.numerics.domains import PROBABILITY, REAL


def e_geodesic(p: F, q: F, t: Numbers) -> F:
    """Return the point at `t` on the exponential geodesic: the member with density ∝ p¹⁻ᵗ qᵗ.

    The path is a straight line in the natural parameters.

    Args:
        p: The member of an exponential family at t = 0.
        q: The member of the same family at t = 1.
        t: The position, which may lie outside [0, 1]. It broadcasts against the batches.

    Returns:
        A member of the same family, or a batch of them.

    Raises:
        TypeError: If `p` and `q` are not of one exponential family.
        DomainError: If the line has left the family at `t`.

    Examples:
        >>> print(f"{dfl.e_geodesic(dfl.Poisson(1.0), dfl.Poisson(9.0), 0.5).rate:.1f}")  # √(1 × 9)
        3.0
    """
    return _geodesic(p, q, t, "e_average")


def m_geodesic(p: F, q: F, t: Numbers) -> F:
    """Return the point at `t` on the mixture geodesic, a straight line in expectation parameters.

    It is the member whose sufficient statistics have the same means as under (1 − t) p + t q.

    Args:
        p: The member of an exponential family at t = 0.
        q: The member of the same family at t = 1.
        t: The position, which may lie outside [0, 1]. It broadcasts against the batches.

    Returns:
        A member of the same family, or a batch of them.

    Raises:
        TypeError: If `p` and `q` are not of one exponential family.
        DomainError: If the line has left the family at `t`.

    Examples:
        >>> dfl.m_geodesic(dfl.Poisson(1.0), dfl.Poisson(9.0), 0.5)
        Poisson(rate=5.0)
    """
    return _geodesic(p, q, t, "m_average")


def mixture_path(p: Distribution, q: Distribution, t: Numbers) -> Mixture:
    """Return the mixture (1 − t) p + t q, which unlike `m_geodesic` usually leaves the family.

    Args:
        p: The distribution at t = 0.
        q: A member of the same family, at t = 1.
        t: The weight of `q`, in [0, 1]. It broadcasts against the batches.

    Returns:
        A `Mixture` of two components.

    Raises:
        TypeError: If `p` and `q` are of different families.
        DomainError: If `t` lies outside [0, 1].

    Examples:
        >>> middle = dfl.mixture_path(dfl.Poisson(1.0), dfl.Poisson(9.0), 0.5)
        >>> print(middle.mean, middle.variance)
        5.0 21.0
    """
    check_same_class(p, q)
    t = as_inside(PROBABILITY, t, "`t`", like=p.dtype)
    pair = _stacked(p, q, t)
    rank = len(pair.batch_shape) - 1
    components = jax.tree.map(lambda a: jnp.moveaxis(a, 0, rank), pair)
    return Mixture(jnp.stack([1 - t, t], axis=-1), components)


def _geodesic(p: F, q: F, t: Numbers, average: str) -> F:
    """Call `on_geodesic`, and raise an error if its arguments or its result are invalid."""
    q = check_same_family(p, q)
    check_pair(p, q)
    t = as_inside(REAL, t, "`t`", like=p.dtype)
    problem = f"The geodesic does not lie in the domain of {type(p).__name__} at this `t`"
    return valid(on_geodesic(p, q, t, average), t[..., None], problem)


@lazy_jit
def on_geodesic(p: F, q: F, t: Array, average: str = "e_average") -> F:
    """Return the member at `t`, or NaN. `average` names the method, "e_average" or "m_average"."""
    pair = _stacked(p, q, t)
    t = jnp.broadcast_to(t, pair.batch_shape[1:])
    return getattr(pair, average)(jnp.stack([1 - t, t]))


def _stacked(p: Any, q: Any, t: Array) -> Any:
    """Stack `p` and `q` along a new first batch axis, after broadcasting them against `t`."""
    if not same_structure(p, q):  # One has `probs`, and the other `logits`.
        p, q = (type(r)(**r.fixed_parameters, logits=r.logits) for r in (p, q))
    p, q = broadcast_pair(p.broadcast_to(jnp.broadcast_shapes(p.batch_shape, t.shape)), q)
    return jax.tree.map(lambda a, b: jnp.stack([a, b]), p, q)
