"""Divergences that have closed forms in a dually flat space.

These are Bregman's and Jensen's divergences of a convex potential, and their counterparts within an
exponential family, where the potential is the log-partition function.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions import Distribution, ExponentialFamily, kl
from dualflat.distributions.flat import check_same_family
from dualflat.distributions.pairs import are_equal, broadcast_pair
from dualflat.distributions.paths import on_geodesic
from dualflat.distributions.validity import is_invalid_member
from dualflat.execution.marks import Mark, marked
from dualflat.execution.policy import lazy_jit
from dualflat.numerics.arrays import Numbers, as_inside
from dualflat.numerics.control import is_concrete
from dualflat.numerics.derivatives import slope
from dualflat.numerics.domains import PROBABILITY, REAL, poison
from dualflat.numerics.linalg import epsilon, or_one
from dualflat.numerics.quadrature import bisect
from dualflat.numerics.special import as_divergence, power_gap
from dualflat.potentials import Burg, Potential, Tsallis
from dualflat.potentials.base import as_potential


def jeffreys(p: Distribution, q: Distribution) -> Array:
    """Return Jeffreys' symmetric divergence KL(p ‖ q) + KL(q ‖ p).

    Args:
        p: A distribution.
        q: A distribution that [`kl`][dualflat.kl] can compare with `p`. The errors are the same.

    Returns:
        An array whose shape is the two batch shapes, broadcast.

    Examples:
        >>> print(dfl.divergences.jeffreys(dfl.Normal(0.0, 1.0), dfl.Normal(2.0, 1.0)))  # (Δ loc)²
        4.0
    """
    return kl(p, q) + kl(q, p)


def jensen(
    potential: Potential | Callable[[Array], Array], x: Numbers, y: Numbers, weight: Numbers = 0.5
) -> Array:
    """Return the Jensen (Burbea-Rao) divergence w ψ(x) + (1 − w) ψ(y) − ψ(w x + (1 − w) y).

    It is computed as a sum of two Bregman divergences, which is accurate for close points too.

    Args:
        potential: The convex ψ, as a `Potential` or a function of one vector.
        x: A point, or a batch of points along the leading axes.
        y: Another point or batch, which broadcasts against `x`.
        weight: The weight w of `x`, in [0, 1].

    Returns:
        One value for each pair of points.

    Raises:
        DomainError: If a point lies outside the domain of ψ, or `weight` outside [0, 1].

    Examples:
        >>> print(f"{dfl.divergences.jensen(lambda x: x @ x, [0.0], [2.0]):.1f}")  # ½ 0 + ½ 4 − 1
        1.0
    """
    potential = as_potential(potential)
    ready, (x, y) = potential._read(x=x, y=y)
    w = jnp.asarray(as_inside(PROBABILITY, weight, "`weight`", like=x))
    share = w.reshape(w.shape + (1,) * ready.domain.ndim)
    middle = jnp.where(share < 0.5, y + share * (x - y), x + (1 - share) * (y - x))
    return _blend(w, potential.divergence(x, middle), potential.divergence(y, middle))


def bhattacharyya(p: ExponentialFamily, q: ExponentialFamily, exponent: Numbers = 0.5) -> Array:
    """Return the Bhattacharyya divergence −log ∫ pᵃ q¹⁻ᵃ, within an exponential family.

    It is the Jensen divergence of the natural parameters under the log-partition function.

    Args:
        p: A member of an exponential family.
        q: A member of the same family.
        exponent: The power a of `p`, in [0, 1]. It broadcasts against the batches.

    Returns:
        An array whose shape is the batch shapes, broadcast.

    Raises:
        TypeError: If `p` and `q` are not of one exponential family.
        DomainError: If `exponent` lies outside [0, 1].

    Examples:
        >>> p, q = dfl.Normal(0.0, 1.0), dfl.Normal(2.0, 1.0)
        >>> print(f"{dfl.divergences.bhattacharyya(p, q):.2f}")  # (Δ loc)² / 8
        0.50
    """
    a = as_inside(PROBABILITY, exponent, "`exponent`", like=p.dtype)
    return _bhattacharyya(p, check_same_family(p, q), a)


@lazy_jit
@marked(Mark.SAFE_INDICES)
def _bhattacharyya(p: ExponentialFamily, q: ExponentialFamily, a: Array) -> Array:
    """Return −log ∫ pᵃ q¹⁻ᵃ, as a × KL(m ‖ p) + (1 − a) × KL(m ‖ q) for m ∝ pᵃ q¹⁻ᵃ."""
    middle = on_geodesic(q, p, a)
    value = jnp.where(is_invalid_member(middle), jnp.inf, _blend(a, kl(middle, p), kl(middle, q)))
    value = as_divergence(value, are_equal(*broadcast_pair(p, q)))
    is_bad = is_invalid_member(p) | is_invalid_member(q) | jnp.isnan(a)
    return poison(value, jnp.broadcast_to(~is_bad, value.shape))


def _blend(weight: Array, first: Array, second: Array) -> Array:
    """Return `weight` × `first` + (1 − `weight`) × `second`, where 0 × ∞ counts as 0."""
    pairs = (weight, first), (1 - weight, second)
    return jnp.add(*(w * jnp.where((w == 0) & jnp.isinf(value), 0, value) for w, value in pairs))


class Chernoff(NamedTuple):
    """The result of `chernoff`."""

    information: Array
    """The largest Bhattacharyya divergence: the best error exponent of a test between p and q."""
    exponent: Array
    """The power a of p at which the largest divergence is reached."""
    point: ExponentialFamily
    """The member ∝ pᵃ q¹⁻ᵃ, whose KL to both is the information. It is NaN if that is ∞."""


def chernoff(p: ExponentialFamily, q: ExponentialFamily) -> Chernoff:
    """Return the Chernoff information max −log ∫ pᵃ q¹⁻ᵃ over a in [0, 1], and where it is reached.

    The least error probability of a test between p and q falls like exp(−n × information) with the
    number n of observations.

    Args:
        p: A member of an exponential family.
        q: A member of the same family. The two batch shapes broadcast.

    Returns:
        A named tuple of the `information`, the `exponent` a, and the `point` ∝ pᵃ q¹⁻ᵃ, whose KL
            to both members equals the information.

    Raises:
        TypeError: If `p` and `q` are not of one exponential family.

    Examples:
        >>> best = dfl.chernoff(dfl.Normal(0.0, 1.0), dfl.Normal(2.0, 1.0))
        >>> print(f"{best.information:.2f} {best.exponent:.2f} {best.point.loc:.2f}")
        0.50 0.50 1.00
    """
    q = check_same_family(p, q)
    exponent = _chernoff_exponent(p, q)
    return Chernoff(bhattacharyya(p, q, exponent), exponent, on_geodesic(q, p, exponent))


@lazy_jit
@marked(Mark.SAFE_INDICES)
def _chernoff_exponent(p: ExponentialFamily, q: ExponentialFamily) -> Array:
    """Bisect for the a at which m ∝ pᵃ q¹⁻ᵃ has equal KL to `p` and to `q`."""
    p, q = broadcast_pair(p, q)

    def imbalance(exponent: Array) -> Array:
        middle = on_geodesic(q, p, exponent)
        return middle.kl_to(p) - middle.kl_to(q)

    def solve(_: object, half: Array) -> Array:
        return bisect(lambda a: imbalance(a) > 0, half - 0.5, half + 0.5)

    half = jnp.full(p.batch_shape, 0.5, p.dtype)
    exponent = jax.lax.custom_root(imbalance, half, solve, lambda f, v: v / -or_one(-slope(f)(v)))
    # If only one of them has zeros, the best exponent is a limit, and the value jumps at the end.
    eps = epsilon(half)
    return jnp.where(are_equal(p, q), 0.5, jnp.clip(exponent, eps**2, 1 - eps / 2))


def bregman(potential: Potential | Callable[[Array], Array], x: Numbers, y: Numbers) -> Array:
    """Return the Bregman divergence ψ(x) − ψ(y) − ⟨∇ψ(y), x − y⟩.

    Args:
        potential: The convex ψ, as a `Potential` or a function of one vector.
        x: A point, or a batch of points along the leading axes.
        y: The point or batch at which the tangent is taken. It broadcasts against `x`.

    Returns:
        One value for each pair of points.

    Raises:
        DomainError: If a point lies outside the domain of ψ.

    Examples:
        >>> print(f"{dfl.divergences.bregman(lambda x: x @ x, [3.0, 4.0], [0.0, 0.0]):.1f}")
        25.0
    """
    return as_potential(potential).divergence(x, y)


def beta_divergence(x: Numbers, y: Numbers, beta: float) -> Array:
    """Return the β-divergence Σ (x^β + (β − 1) y^β − β x y^(β − 1)) / (β (β − 1)).

    At β = 2 it is half the squared distance, at 1 the generalised KL, and at 0 Itakura and Saito's.

    Args:
        x: Nonnegative vectors along the last axis. They must be positive if β ≤ 0.
        y: Such vectors too, which broadcast against `x`.
        beta: Any finite number β.

    Returns:
        One value for each pair of vectors.

    Raises:
        DomainError: If an entry lies outside that domain.
        TypeError: If `beta` is traced, as an argument of a jitted function is.

    Examples:
        >>> print(f"{dfl.divergences.beta_divergence([1.0, 2.0], [2.0, 4.0], 2):.1f}")  # ½ (1 + 4)
        2.5
    """
    if not is_concrete(beta):
        raise TypeError("`beta` chooses the formula, so it must be a plain number and not traced.")
    REAL.check(beta, "`beta`")
    if beta > 0:
        return Tsallis(beta).divergence(x, y) / beta
    _, (x, y) = Burg()._read(x=x, y=y)
    return power_gap(x, y, float(beta)).sum(-1)


def itakura_saito(x: Numbers, y: Numbers) -> Array:
    """Return the Itakura-Saito divergence Σ (x/y − log(x/y) − 1), as between power spectra.

    Args:
        x: Positive vectors along the last axis.
        y: Positive vectors, which broadcast against `x`.

    Returns:
        One value for each pair of vectors.

    Raises:
        DomainError: If an entry is not positive.

    Examples:
        >>> print(f"{dfl.divergences.itakura_saito([2.0], [1.0]):.4f}")  # 1 − log 2
        0.3069
    """
    return Burg().divergence(x, y)
