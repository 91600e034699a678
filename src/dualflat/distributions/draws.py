"""Exact random variates at any parameters, in float32 too.

JAX's samplers resolve probabilities only to the dtype's epsilon, and their acceptance tests cancel
for large parameters. Here uniform variates have extra digits, and the acceptance tests are written
without cancellation. Gamma variates follow Marsaglia and Tsang (2000), and Poisson and binomial
counts follow Stadlober's (1990) ratio of uniforms. The functions `*_gap` are special functions
without their leading terms: `exp_gap` is exp x − 1 − x, and `log_gap` is x − log(1 + x).
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from dualflat.numerics.arrays import Shape
from dualflat.numerics.linalg import at_least_tiny
from dualflat.numerics.quadrature import EXPONENTIAL_RULE
from dualflat.numerics.special import (
    count_gap,
    digamma_gap,
    exp_gap,
    log_factorial_gap,
    log_gap,
    log_quotient,
)

_SMALL_MEAN = 10  # Below this mean, counting events one by one is quicker than rejection sampling.


def uniform(key: Array, shape: Shape, dtype: jnp.dtype) -> tuple[Array, Array]:
    """Draw a uniform u, and return u and 1 − u. Neither is 0, and each resolves 1e-14 near 0."""
    coarse = jax.random.uniform(key, shape, dtype)
    step = jnp.finfo(dtype).eps
    if dtype == jnp.float64:
        return coarse + step / 2, (1 - coarse) - step / 2
    fine = jax.random.uniform(jax.random.fold_in(key, 2**31), shape, dtype) + step / 2
    return coarse + step * fine, (1 - coarse) - step * fine


def _minus_log(u: Array, complement: Array) -> Array:
    """Return −log u, from whichever of u and its `complement` 1 − u has the more digits."""
    return jnp.where(u < complement, -jnp.log(u), -jnp.log1p(-complement))


def exponential(key: Array, shape: Shape, dtype: jnp.dtype) -> Array:
    """Draw exponential variates with rate 1."""
    return _minus_log(*reversed(uniform(key, shape, dtype)))


def _symmetric(
    quantile: Callable[[Array], Array], key: Array, shape: Shape, dtype: jnp.dtype
) -> Array:
    """Draw from a symmetric distribution, by inversion in the nearer tail."""
    below, above = uniform(key, shape, dtype)
    return jnp.where(below < above, 1, -1) * quantile(jnp.minimum(below, above))


def normal(key: Array, shape: Shape, dtype: jnp.dtype) -> Array:
    """Draw standard normal variates."""
    if dtype == jnp.float64:  # JAX's own reaches as far into the tails, and compiles faster.
        return jax.random.normal(key, shape, dtype)
    return _symmetric(ndtri, key, shape, dtype)


def cauchy(key: Array, shape: Shape, dtype: jnp.dtype) -> Array:
    """Draw standard Cauchy variates."""
    return _symmetric(lambda u: -1 / jnp.tan(math.pi * u), key, shape, dtype)


def logistic(key: Array, shape: Shape, dtype: jnp.dtype) -> Array:
    """Draw standard logistic variates."""
    return jnp.log(jnp.divide(*uniform(key, shape, dtype)))


def bernoulli(key: Array, success: Array, failure: Array, shape: Shape) -> Array:
    """Draw booleans that are true with the odds `success` : `failure`."""
    below, above = uniform(key, shape, success.dtype)
    return below * failure < above * success


def categorical(key: Array, logits: Array, shape: Shape) -> Array:
    """Draw an index along the last axis of `logits`, by the Gumbel-max trick."""
    noise = -jnp.log(_minus_log(*uniform(key, shape + logits.shape[-1:], logits.dtype)))
    # The noise would be lost in a large common offset.
    return jnp.argmax(logits - logits.max(-1, keepdims=True) + noise, axis=-1)


def choice(key: Array, logits: Array, shape: Shape) -> Array:
    """Draw indices into one long vector of `logits`, in logarithmic time for each draw."""
    depth = (len(logits) - 1).bit_length()
    leaves = 2**depth
    # A binary tree of log-masses, in which node i has the children 2i and 2i + 1.
    tree = jnp.pad(logits - logits.max(), (leaves, leaves - len(logits)), constant_values=-jnp.inf)
    tree = jax.lax.fori_loop(
        0, depth, lambda _, t: t.at[:leaves].set(jnp.logaddexp(t[::2], t[1::2])), tree
    )

    def descend(level: Array, node: Array) -> Array:
        noise = logistic(jax.random.fold_in(key, level), shape, logits.dtype)
        return 2 * node + (tree[2 * node + 1] - tree[2 * node] > noise)

    return jax.lax.fori_loop(0, depth, descend, jnp.ones(shape, int)) - leaves


def by_rejection(
    propose: Callable[[Array], tuple[Array, Array]],
    key: Array,
    otherwise: Array,
    needed: Array | bool = True,
) -> Array:
    """Run rejection sampling until each entry that is `needed` has an accepted proposal.

    `propose(key)` returns proposals and whether each is rejected. The entries that are not needed
    keep their value in `otherwise`.
    """

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, values, pending = carry
        key, fresh = jax.random.split(key)
        proposals, rejected = propose(fresh)
        return key, jnp.where(pending, proposals, values), pending & rejected

    first = key, otherwise, jnp.broadcast_to(needed, otherwise.shape)
    return jax.lax.while_loop(lambda carry: carry[2].any(), attempt, first)[1]


def times_exp(size: Array, exponent: Array) -> Array:
    """Return `size` exp(`exponent`), even if the exponential is out of range. It is never 0."""
    near = jnp.abs(exponent) < 1
    product = jnp.where(near, size, 1) * jnp.exp(exponent + jnp.log(jnp.where(near, 1, size)))
    return at_least_tiny(product)


def log_unit_gamma(key: Array, concentration: Array, shape: Shape) -> Array:
    """Draw the logarithm of a gamma variate with mean 1, differentiably in the concentration.

    The logarithm neither underflows for a tiny concentration nor rounds to 0 for a huge one.
    """
    main, boost = jax.random.split(key)
    # Below 1, a variate of concentration a is one of a + 1, times u^(1/a).
    is_small = concentration < 1
    small = jnp.where(is_small, concentration, 1)
    log_correction = log_quotient(1 + small, small) - exponential(boost, shape, small.dtype) / small
    raised = concentration + is_small
    drawn = _marsaglia_tsang(main, jax.lax.stop_gradient(raised), shape)
    return _at_fixed_quantile(raised, drawn) + jnp.where(is_small, log_correction, 0)


def _marsaglia_tsang(key: Array, concentration: Array, shape: Shape) -> Array:
    """Draw `log_unit_gamma` for a concentration of 1 or more, by Marsaglia and Tsang's method."""
    d, dtype = concentration - 1 / 3, concentration.dtype

    def propose(key: Array) -> tuple[Array, Array]:
        proposal, test = jax.random.split(key)
        z = normal(proposal, shape, dtype)
        w = z / (3 * jnp.sqrt(d))
        log_cube = 3 * jnp.log1p(w)
        minus_log_acceptance = d * log_gap(w * (3 + w * (3 + w)), log_cube) - z**2 / 2
        return log_cube, (w <= -1) | (exponential(test, shape, dtype) < minus_log_acceptance)

    log_cube = by_rejection(propose, key, jnp.zeros(shape, dtype))
    return log_cube + jnp.log1p(-1 / 3 / concentration)


@jax.custom_jvp
def _at_fixed_quantile(concentration: Array, y: Array) -> Array:
    """Return a draw `y` of `log_unit_gamma`, with its implicit reparameterisation gradient.

    As the concentration changes, the draw moves so that its cumulative probability stays the same.
    """
    return y


@_at_fixed_quantile.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # For the cdf F, the derivative of log x is −∂F/∂a over the density, and ∂F/∂a is the integral
    # of the score over the nearer tail. Since y = log x − log a, 1/a is subtracted at the end.
    y = _at_fixed_quantile(*primals)
    a, at = primals[0][..., None], y[..., None]
    nodes, weights = (array.astype(y.dtype) for array in EXPONENTIAL_RULE)
    decay_rate, curvature = a * jnp.expm1(at), a * jnp.exp(at)
    decay_length = jax.lax.stop_gradient(
        jnp.where(at > 0, 1, -1) / (jnp.abs(decay_rate) + jnp.sqrt(curvature))
    )
    s = decay_length * nodes
    densities = jnp.exp(nodes - decay_rate * s - curvature * exp_gap(s))
    slope = jnp.sum(decay_length * weights * densities * (at + s - digamma_gap(a)), axis=-1)
    return y, (slope - 1 / primals[0]) * tangents[0]


def dirichlet(key: Array, concentration: Array, shape: Shape) -> Array:
    """Draw Dirichlet vectors along a last axis, as gamma variates divided by their sum."""
    logs = log_unit_gamma(key, concentration, shape + concentration.shape[-1:])
    sizes = jnp.broadcast_to(concentration, logs.shape)
    top = jnp.argmax(logs + jnp.log(sizes), axis=-1, keepdims=True)
    size, log = (jnp.take_along_axis(a, top, axis=-1) for a in (sizes, logs))
    parts = times_exp(sizes / size, logs - log)
    return jnp.maximum(parts / parts.sum(-1, keepdims=True), 4 * jnp.finfo(logs.dtype).tiny)


def largest_count() -> int:
    """Return the largest integer, which stands for any count that has overflowed."""
    return int(jnp.iinfo(jnp.result_type(int)).max)


def geometric(key: Array, log_failure: Array, shape: Shape) -> Array:
    """Draw geometric counts, given the log-probability of a failure.

    The binary digits of a count are independent: that of value 2ʲ is 1 with the odds failure^(2ʲ).
    """
    log_failure = jax.lax.stop_gradient(log_failure)
    digits = largest_count().bit_length()

    def add_digit(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        j, log_odds, count = carry
        odds = jnp.exp(log_odds)
        # The last iteration stands for all the digits that the integer dtype lacks.
        is_one = bernoulli(jax.random.fold_in(key, j), odds, 1 - (j == digits) * odds, shape)
        raised = jnp.where(j == digits, largest_count(), count + (1 << j))
        return j + 1, 2 * log_odds, jnp.where(is_one, raised, count)

    def may_grow(carry: tuple[Array, Array, Array]) -> Array:
        return (carry[0] <= digits) & (jnp.exp(carry[1]) > 0).any()

    first = jnp.zeros((), int), log_failure, jnp.zeros(shape, int)
    return jax.lax.while_loop(may_grow, add_digit, first)[2]


def poisson(key: Array, rate: Array, shape: Shape) -> Array:
    """Draw Poisson counts."""
    return _count(key, jax.lax.stop_gradient(rate), None, shape)


def binomial(key: Array, trials: Array, success: Array, failure: Array, shape: Shape) -> Array:
    """Draw the successes among `trials`, each of which has the odds `success` : `failure`."""
    trials, success, failure = jax.lax.stop_gradient((trials, success, failure))
    n = trials.astype(success.dtype)
    whole = trials.astype(int)
    rarer = jnp.minimum(success, failure)
    count = _count(key, n * jnp.where(rarer > 0, rarer / (success + failure), 0), n, shape)
    rest = jnp.where(whole == largest_count(), whole, whole - count)
    return jnp.where(success <= failure, count, rest)


def multinomial(key: Array, trials: Array, probs: Array, shape: Shape) -> Array:
    """Draw multinomial counts. Each outcome in turn takes a binomial share of the trials left."""

    def take(left: Array, outcome: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        key, prob, later = outcome
        count = binomial(key, left, prob, later, shape)
        return left - count, count

    probs = jnp.moveaxis(probs, -1, 0)
    whole = jnp.broadcast_to(trials.astype(int), shape)
    outcomes = jax.random.split(key, len(probs) - 1), probs[:-1], jax.lax.cumsum(probs, 0, True)[1:]
    last, counts = jax.lax.scan(take, whole, outcomes)
    counts = jnp.where(whole == largest_count(), whole, jnp.concatenate([counts, last[None]]))
    return jnp.moveaxis(counts, 0, -1)


def _count(key: Array, mean: Array, trials: Array | None, shape: Shape) -> Array:
    """Draw a binomial count with a probability ≤ ½, or a Poisson one if `trials` is None."""
    small_key, large_key = jax.random.split(key)
    is_large = mean >= _SMALL_MEAN
    counted = _by_waiting(small_key, jnp.where(is_large, 0, mean), trials, shape)
    # A large count has more digits than its float, so an offset is drawn, and added as an integer.
    offset = by_rejection(_ratio_of_uniforms(mean, trials, shape), large_key, counted, is_large)
    base = jnp.where(is_large, jnp.floor(mean), 0)
    fits = jnp.maximum(base, base + offset) < float(largest_count())
    return jnp.where(fits, base.astype(int) + offset.astype(int), largest_count())


def _by_waiting(key: Array, mean: Array, trials: Array | None, shape: Shape) -> Array:
    """Draw a small count as the number of exponential waiting times that end before a deadline."""
    deadline = mean if trials is None else -jnp.log1p(-mean / trials)

    def wait(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, count, time_left = carry
        key, fresh = jax.random.split(key)
        rate = 1 if trials is None else trials - count
        time_left -= exponential(fresh, shape, mean.dtype) / rate
        return key, count + (time_left > 0), time_left

    first = key, jnp.zeros(shape, mean.dtype), jnp.broadcast_to(deadline, shape)
    return jax.lax.while_loop(lambda carry: (carry[2] > 0).any(), wait, first)[1]


def _ratio_of_uniforms(
    mean: Array, trials: Array | None, shape: Shape
) -> Callable[[Array], tuple[Array, Array]]:
    """Return Stadlober's proposal function for a large count, for use in `by_rejection`.

    It proposes offsets from the integer part of the mean.
    """
    base = jnp.floor(mean)
    fraction, prob = mean - base, 0 if trials is None else mean / trials
    half_width = jnp.sqrt(2 / math.e * (mean * (1 - prob) + 0.5)) + 1.5 - math.sqrt(3 / math.e)

    def deviance(count: Array, mean: Array, shortfall: Array) -> Array:
        terms = count_gap(count, mean, jnp.log(mean), shortfall) + log_factorial_gap(count)
        return jnp.where(count < 0, jnp.inf, terms)

    def minus_log_prob(offset: Array) -> Array:
        """Return the negative log-probability of a count, up to a constant."""
        successes = deviance(base + offset, mean, fraction - offset)
        if trials is None:
            return successes
        return successes + deviance(trials - base - offset, trials - mean, offset - fraction)

    at_mode = minus_log_prob(jnp.floor(fraction + prob))

    def propose(key: Array) -> tuple[Array, Array]:
        (u, v), (_, w) = uniform(key, (2, *shape), mean.dtype)
        offset = jnp.floor(fraction + 0.5 + half_width * (v - w) / u)
        return offset, minus_log_prob(offset) - at_mode > -2 * jnp.log(u)

    return propose
