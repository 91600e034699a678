"""The distribution functions of the families that have a quicker formula than a general integral.

Each function returns the pair log P(X ≤ x), log P(X > x) for an x inside the support. The smaller
tail is computed directly, and the larger as its complement, so that both keep their digits.
"""

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import log_ndtr

from dualflat.distributions.binary import Bernoulli, Binomial, Geometric
from dualflat.distributions.cumulative import tails_in_support
from dualflat.distributions.dirichlet import Beta
from dualflat.distributions.gamma import Exponential, Gamma, InverseGamma
from dualflat.distributions.inverse_gaussian import InverseGaussian
from dualflat.distributions.location_scale import Cauchy, Logistic, StudentT
from dualflat.distributions.negative_binomial import NegativeBinomial
from dualflat.distributions.normal import LogNormal, Normal
from dualflat.distributions.ordinal import Ordinal
from dualflat.distributions.poisson import Poisson
from dualflat.distributions.weibull import Weibull
from dualflat.numerics import tails
from dualflat.numerics.linalg import epsilon
from dualflat.numerics.special import log_sigmoid
from dualflat.numerics.tails import Tails


def _of_normal(z: Array) -> Tails:
    """Return both log-tails of the standard normal distribution at `z`."""
    is_lower = z < 0
    return tails.from_one_side(log_ndtr(jnp.where(is_lower, z, -z), series_order=12), is_lower)


@tails_in_support.register
def _(p: Normal, x: Array) -> Tails:
    return _of_normal((x - p.loc) / p.scale)


@tails_in_support.register
def _(p: LogNormal, x: Array) -> Tails:
    return _of_normal((jnp.log(x) - p.loc) / p.scale)


@tails_in_support.register
def _(p: Logistic, x: Array) -> Tails:
    return log_sigmoid((x - p.loc) / p.scale), log_sigmoid((p.loc - x) / p.scale)


@tails_in_support.register
def _(p: Cauchy, x: Array) -> Tails:
    is_lower, z = x < p.loc, (x - p.loc) / p.scale
    angle = jnp.arctan2(1, jnp.where(is_lower, -z, z))
    return tails.from_one_side(jnp.log(angle / jnp.pi), is_lower)


@tails_in_support.register
def _(p: StudentT, x: Array) -> Tails:
    constant = StudentT(p.df, 0, 1).log_density(jnp.zeros((), x.dtype)) + jnp.log(p.df) / 2

    # With x = loc + scale √df sinh(u), the density of u is log-concave and easy to integrate.
    def log_density(u: Array) -> Array:
        is_near = jnp.abs(u) < 1
        near = jnp.log1p(jnp.sinh(jnp.where(is_near, u, 0)) ** 2) / 2
        return constant - p.df * jnp.where(is_near, near, jnp.logaddexp(u, -u) - jnp.log(2))

    # At a tiny df, nearly half of the mass lies where the standardised x overflows.
    offset, unit = x - p.loc, p.scale * jnp.sqrt(p.df)
    is_far = jnp.isinf(offset / unit) & jnp.isfinite(offset)
    far = jnp.log(jnp.abs(jnp.where(is_far, offset, 1))) - jnp.log(unit / 2)
    near = jnp.arcsinh(jnp.where(is_far, 0, offset) / p.scale / jnp.sqrt(p.df))
    u = jnp.where(is_far, jnp.sign(offset) * far, near)
    # Its mean is 0, it falls away from 0 on both sides, and far out its log has the slope ∓df.
    return tails.of_log_concave(log_density, u, 0, (0, 0), (p.df, p.df))


def _of_hazard(log_hazard: Array) -> Tails:
    """Return both log-tails from log H, for the cumulative hazard H = −log P(X > x).

    H itself may underflow, and P(X ≤ x) then equals H.
    """
    is_tiny = log_hazard < jnp.log(epsilon(log_hazard))
    below = tails.log_complement(-jnp.exp(jnp.where(is_tiny, 0, log_hazard)))
    return jnp.where(is_tiny, log_hazard, below), -jnp.exp(log_hazard)


@tails_in_support.register
def _(p: Exponential, x: Array) -> Tails:
    return _of_hazard(jnp.log(p.rate) + jnp.log(x))[0], -p.rate * x


@tails_in_support.register
def _(p: Weibull, x: Array) -> Tails:
    return _of_hazard(p.concentration * (jnp.log(x) - jnp.log(p.scale)))


@tails_in_support.register
def _(p: Gamma, x: Array) -> Tails:
    return tails.of_gamma(p.concentration, jnp.log(p.rate) + jnp.log(x))


@tails_in_support.register
def _(p: InverseGamma, x: Array) -> Tails:
    return tails.of_gamma(p.concentration, jnp.log(p.scale) - jnp.log(x))[::-1]


@tails_in_support.register
def _(p: InverseGaussian, x: Array) -> Tails:
    # The density of u is log-concave, and begins to fall steeply at ±`shoulder`.
    u, shoulder = jnp.log(x / p.mean), jnp.log1p(p.mean / p.concentration)
    mean = -jnp.log1p(p.mean / p.concentration / 2)
    return tails.of_log_concave(
        p.log_density_of_log_ratio, u, mean, (-shoulder, shoulder), (jnp.inf,) * 2
    )


@tails_in_support.register
def _(p: Beta, x: Array) -> Tails:
    return tails.of_beta(p.a, p.b, jnp.log(x) - jnp.log1p(-x))


def _unless_degenerate(logs: Tails, is_below: Array, is_above: Array | bool = False) -> Tails:
    """Replace the tails where a parameter at its bound puts all the mass below x, or above it."""
    below = jnp.where(is_below, 0, jnp.where(is_above, -jnp.inf, logs[0]))
    return below, jnp.where(is_below, -jnp.inf, jnp.where(is_above, 0, logs[1]))


@tails_in_support.register
def _(p: Poisson, x: Array) -> Tails:
    # P(X ≤ x) is the upper tail at the rate, of a gamma distribution with shape x + 1.
    logs = tails.of_gamma(x + 1, jnp.log(jnp.where(p.rate > 0, p.rate, 1)))
    return _unless_degenerate(logs[::-1], p.rate == 0)


@tails_in_support.register
def _(p: NegativeBinomial, x: Array) -> Tails:
    # P(X ≤ x) is the incomplete beta function I(r, x + 1) at r / (r + mean).
    odds = p.concentration / jnp.where(p.mean > 0, p.mean, 1)
    return _unless_degenerate(tails.of_beta(p.concentration, x + 1, jnp.log(odds)), p.mean == 0)


@tails_in_support.register
def _(p: Binomial, x: Array) -> Tails:
    # P(X ≤ x) is the incomplete beta function I(n − x, x + 1) at 1 − probs.
    logits = jnp.where(jnp.isinf(p.logits), 0, p.logits)
    logs = tails.of_beta(jnp.maximum(p.trials - x, 1), x + 1, -logits)
    return _unless_degenerate(logs, p.logits == -jnp.inf, p.logits == jnp.inf)


@tails_in_support.register
def _(p: Bernoulli, x: Array) -> Tails:
    return p.log_prob(x), p.log_prob(1 - x)


@tails_in_support.register
def _(p: Ordinal, x: Array) -> Tails:
    return p.log_tails_at(x)


@tails_in_support.register
def _(p: Geometric, x: Array) -> Tails:
    return tails.from_one_side((x + 1) * p._log_probabilities()[1], False)
