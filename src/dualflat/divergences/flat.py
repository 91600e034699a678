"""Divergences that a dually flat space gives in closed form."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions import Distribution, ExponentialFamily, kl
from dualflat.distributions.flat import check_same_family
from dualflat.distributions.kullback_leibler import are_equal, broadcast_pair
from dualflat.distributions.paths import between, e_geodesic
from dualflat.numerics.arrays import Numbers, as_floats
from dualflat.numerics.derivatives import slope
from dualflat.numerics.domains import PROBABILITY
from dualflat.numerics.quadrature import bisect
from dualflat.numerics.special import as_divergence
from dualflat.potentials import Potential


def jeffreys(p: Distribution, q: Distribution) -> Array:
    """KL(p ‖ q) + KL(q ‖ p)."""
    return kl(p, q) + kl(q, p)


def jensen(potential: Potential, x: Numbers, y: Numbers, weight: Numbers = 0.5) -> Array:
    """w ψ(x) + (1 − w) ψ(y) − ψ(w x + (1 − w) y), accurate also for close points."""
    ready, (x, y) = potential._read(x=x, y=y)
    w = jnp.asarray(PROBABILITY.guard(as_floats({"`weight`": weight}, like=x)[0], "`weight`"))
    share = w.reshape(w.shape + (1,) * ready.domain.ndim)
    middle = jnp.where(share < 0.5, y + share * (x - y), x + (1 - share) * (y - x))
    return _blend(w, potential.divergence(x, middle), potential.divergence(y, middle))


def bhattacharyya(p: ExponentialFamily, q: ExponentialFamily, exponent: Numbers = 0.5) -> Array:
    """−log ∫ pᵃ q¹⁻ᵃ for a = `exponent`: the Jensen divergence of the natural parameters."""
    a = PROBABILITY.guard(
        as_floats({"`exponent`": exponent}, like=jnp.zeros((), p.dtype))[0], "`exponent`"
    )
    middle = e_geodesic(q, p, a)
    value = _blend(a, kl(middle, p), kl(middle, q))
    return as_divergence(value, are_equal(*broadcast_pair(p, q)))


def _blend(weight: Array, first: Array, second: Array) -> Array:
    return weight * jnp.where(weight > 0, first, 0) + (1 - weight) * jnp.where(
        weight < 1, second, 0
    )


class Chernoff(NamedTuple):
    information: Array
    """The largest Bhattacharyya divergence: the best error exponent of a test between p and q."""
    exponent: Array
    """The power of p at which it is reached."""
    point: ExponentialFamily
    """The member ∝ pᵃ q¹⁻ᵃ, whose KL divergence to both is the information."""


def chernoff(p: ExponentialFamily, q: ExponentialFamily) -> Chernoff:
    """The Chernoff information of two members of an exponential family, and where it is reached."""
    q = check_same_family(p, q)
    exponent = _balance(p, q)
    return Chernoff(bhattacharyya(p, q, exponent), exponent, e_geodesic(q, p, exponent))


@jax.jit
def _balance(p: ExponentialFamily, q: ExponentialFamily) -> Array:
    p, q = broadcast_pair(p, q)

    def imbalance(exponent: Array) -> Array:
        middle = between(q, p, exponent, "_e_average")
        return middle._kl(p) - middle._kl(q)

    def solve(_: object, half: Array) -> Array:
        return bisect(lambda a: imbalance(a) > 0, half - 0.5, half + 0.5)

    half = jnp.full(p.batch_shape, 0.5, p.dtype)
    exponent = jax.lax.custom_root(imbalance, half, solve, lambda f, v: v / slope(f)(v))
    return jnp.where(are_equal(p, q), 0.5, exponent)
